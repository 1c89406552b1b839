"""The two nodes that touch the environment: `reset` and `step`."""

import re
import time
from difflib import get_close_matches
from uuid import uuid4

from mpr.errors import EpisodeError, InputError
from mpr.memory.learning.outcomes import nearest
from mpr.memory.rules.game_facts import goal_of
from mpr.nodes.context import Context
from mpr.nodes.state import AgentState, Job, Update
from mpr.records import Seen, ShownPlan, Step, Try
from mpr.rule import shown
from mpr.text import one_line


def failed(error: EpisodeError) -> Update:
    return {"outcome": "error", "stop": str(error), "fatal": error.final}


def reset(state: AgentState, context: Context) -> Update:
    """Begin an attempt. Every key is set, since a thread keeps the state of its last run."""
    job, retry = state.get("job") or Job(), state.get("retry", False)
    task = job.get("task") or _known_task(state.get("task"), context)
    steps = job.get("steps", [])
    fresh = AgentState(
        task=task,
        attempt=state["attempt"] + 1 if retry else job.get("attempt", 1),
        settings=state["settings"] if retry else job.get("settings") or context.settings.as_json(),
        lessons=state["lessons"] if retry else job.get("lessons", []),
        plans=job.get("plans", []),
        loss=state["episode"] if retry else job.get("loss"),
        decisions=state["decisions"] if retry else [],
        key=uuid4().hex,
        began=time.time(),
        start=Seen(text=""),
        steps=steps,
        actions=[step["action"] for step in steps],
        rules={},
        memory_version=None,
        recalled=[],
        recall=None,
        tries=[],
        proposal=None,
        verdict=None,
        dropped=0,
        outcome=None,
        won=False,
        answer=None,
        stop="",
        fatal=False,
        retry=False,
        episode=None,
    )
    try:
        fresh["start"] = context.sessions.start(fresh["key"], task)
    except EpisodeError as error:
        return {**fresh, **failed(error)}
    snapshot = context.position(fresh).snapshot
    hits = [hit["id"] for step in steps if step["recall"] for hit in step["recall"]["injected"]]
    past = [snapshot.rules[id_] for id_ in hits if id_ in snapshot.rules]
    fresh["rules"] = {rule.id: shown(rule) for rule in past if rule.active}
    fresh["recalled"] = [rule["text"] for rule in fresh["rules"].values()]
    if "plans" not in job:
        fresh["plans"] = _plans_for(fresh, context)
    fresh["memory_version"] = snapshot.version if context.memory else None
    fresh["observation"] = (steps[-1]["result"] if steps else fresh["start"])["text"]
    return fresh


def step(state: AgentState, context: Context) -> Update:
    """Execute the action that the guard let through."""
    position, verdict = context.position(state), state["verdict"]
    action, guard = state["proposal"], position.guard
    if verdict is None or action is None:
        raise InputError("There is no action to execute. Set `proposal` before the guard.")
    edited = action != verdict["action"]
    if edited and (rejection := position.check(action, constraints_only=True)):
        raise InputError(f"`{action}` breaks a constraint: {rejection['reason']} Choose another.")
    try:
        result = context.sessions.step(state["key"], state["task"], state["steps"], action)
    except EpisodeError as error:
        # The action may have taken effect, so the record must show that it was sent.
        sent = Try(action=action, thought="", calls=[], rejection=None)
        unsent = [] if verdict["by"] == "actor" else [sent]
        return failed(error) | {"tries": state["tries"] + unsent}

    rejections = [each["rejection"] for each in state["tries"] if each["rejection"]]
    rejected_by = [rejection["rule"] for rejection in rejections if rejection["rule"]]
    overridden = position.check(action) if position.settings.guard else None
    yielded = [overridden["rule"]] if overridden and overridden["rule"] else []
    record = Step(
        recall=state["recall"],
        tries=state["tries"],
        action=action,
        by="user" if edited else verdict["by"],
        choices=None if guard.allowed is None else len(guard.allowed),
        allowed=guard.allowed if guard.fired else None,
        fired=list(dict.fromkeys(guard.fired + rejected_by)),
        yielded=list(dict.fromkeys(guard.yielded + yielded)),
        shadow=guard.shadowed(result.get("received", action)),
        result=result,
    )
    used = (*record["fired"], *record["yielded"], *record["shadow"])
    new = {id_: shown(position.rules[id_]) for id_ in used if id_ in position.rules}
    if context.on_step:
        context.on_step()
    return {
        "steps": [*state["steps"], record],
        "actions": [*state["actions"], action],
        "observation": result["text"],
        "rules": new | state["rules"],
        "recall": None,
        "tries": [],
    }


def _plans_for(state: AgentState, context: Context) -> list[ShownPlan]:
    position = context.position(state)
    if not position.settings.plans or isinstance(context.actor, str):
        return []
    wanted = (context.traits.name, state["task"], goal_of(state["start"]), position.settings.plans)
    plans = nearest(position.snapshot.plans, *wanted)
    return [ShownPlan(task=p.task, goal=p.goal, actions=list(p.actions)) for p in plans]


def _known_task(task: str | None, context: Context) -> str:
    if not context.task_ids:
        raise InputError(
            f"{context.traits.name} has no tasks. Its tasks() must return at least one."
        )
    if task is None or task in context.task_ids:
        return context.task_ids[0] if task is None else task
    containing = [known for known in context.task_ids if task in known]
    # With real tools, `ticket-1` must not play `ticket-17`. A part must be whole words there.
    whole = re.compile(rf"(?<![^\W_]){re.escape(task)}(?![^\W_])")
    if len(containing) == 1 and (context.traits.replay_safe or whole.search(containing[0])):
        return containing[0]
    close = containing or get_close_matches(task, context.task_ids) or context.task_ids
    raise InputError(
        f"No single task is named `{one_line(task, 200)}`. Try one of: {', '.join(close[:3])}."
    )
