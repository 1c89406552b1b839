"""The `evaluator` node. Success comes from the environment, never from the actor."""

import time

from mpr.environments.tools import FINISH, answer_in
from mpr.memory.learning.reflection import cycle_length, signals_of
from mpr.nodes.context import Context
from mpr.nodes.state import AgentState, Job, Update, settings_of
from mpr.records import Episode, Outcome
from mpr.settings import Settings


def evaluator(state: AgentState, context: Context) -> Update:
    outcome, stop = state["outcome"], state["stop"]
    if outcome is None:
        outcome, stop = _judge(state, context.position(state).settings)
    if outcome is None:
        return {}
    episode = _record(state, context, outcome, stop)
    context.release(state)
    if context.record and not state.get("job") and not learns(state, context, outcome):
        context.record(episode, context.snapshot(), None)
    return {
        "outcome": outcome,
        "stop": stop,
        "won": outcome == "won",
        "answer": _answer(state),
        "episode": episode,
    }


def learns(state: AgentState, context: Context, outcome: Outcome | None) -> bool:
    learn = settings_of(state).learn
    return outcome != "error" and (learn == "lessons" or (learn == "rules" and context.can_learn))


def _judge(state: AgentState, settings: Settings) -> tuple[Outcome | None, str]:
    steps = state["steps"]
    result = steps[-1]["result"]
    if result.get("won"):
        return "won", "won"
    if result.get("done"):
        return "lost", "lost"
    if len(steps) >= settings.max_steps:
        return "lost", "step limit"
    if settings.stop_when_stuck and cycle_length(steps):
        return "lost", "stuck"
    return None, ""


def _answer(state: AgentState) -> str | None:
    """Where the actor writes its own actions, the one that ends the episode is its answer."""
    last = state["steps"][-1] if state["steps"] else None
    if not last or last["choices"] is not None or last["result"].keys().isdisjoint(("won", "done")):
        return None
    return (
        answer_in(last["action"]) if FINISH in state["start"].get("tools", ()) else last["action"]
    )


def _record(state: AgentState, context: Context, outcome: Outcome, stop: str) -> Episode:
    job = state.get("job") or Job()
    episode = Episode(
        id=job.get("id") or f"{state['key'][:8]}-{time.time_ns() % 16**6:06x}",
        kind=job.get("kind", "attempt"),
        task=state["task"],
        attempt=state["attempt"],
        actor=context.actor_name,
        environment=context.traits.name,
        settings=state["settings"],
        memory=state["memory_version"],
        start=state["start"],
        steps=state["steps"],
        unfinished=state["tries"],
        rules=state["rules"],
        outcome=outcome,
        stop=stop,
        fatal=state["fatal"],
        signals=[],
        lesson=None,
        seconds=round(time.time() - state["began"], 3),
    )
    if plans := state.get("plans"):
        episode["plans"] = plans
    if episode["kind"] == "attempt":
        episode["signals"] = signals_of(episode)
    return episode
