"""One task played live, stopping before actions. The stops are interrupts of the agent graph."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from langgraph.checkpoint.memory import InMemorySaver

from mpr.errors import InputError
from mpr.graphs.agent import agent_graph
from mpr.nodes.context import Context, Position
from mpr.nodes.state import AgentState, Job, JobInput
from mpr.runs.folder import HEADER
from mpr.runs.journal import RunJournal, new_header
from mpr.runs.runner import Runner, default_folder, run_header

STOPPED = "You stopped it."


@dataclass(frozen=True)
class Pause:
    """The guard has let `state["proposal"]` through, and it has not run yet."""

    state: AgentState
    position: Position

    @property
    def fired(self) -> list[str]:
        rejections = [each["rejection"] for each in self.state["tries"] if each["rejection"]]
        by = [rejection["rule"] for rejection in rejections if rejection["rule"]]
        return list(dict.fromkeys([*self.position.guard.fired, *by]))

    def involves(self, rule: str) -> bool:
        """Whether the rule fires here, would if it were enforced, or has just been recalled."""
        guard, recall = self.position.guard, self.state["recall"]
        advice = [hit["id"] for hit in recall["injected"]] if recall else []
        if rule in advice and not self.position.snapshot.rules[rule].executable:
            return True
        return rule in (*self.fired, *guard.yielded, *guard.shadowed(self.state["proposal"] or ""))

    def refusal(self, action: str) -> str | None:
        """Why the user may not take this action. Their choice overrides learned rules."""
        guard, offered = self.position.guard, self.position.situation.offered
        if self.position.settings.guard and offered is not None and action not in offered:
            return f"`{action}` is not on offer."
        rejection = guard.check_constraints(action)
        return rejection and f"`{action}` breaks a constraint: {rejection['reason']}"


@dataclass(frozen=True)
class UserChoice:
    then: Literal["step", "finish", "quit"] = "step"
    """`finish` plays on without stopping again."""
    action: str | None = None
    """Runs in place of the proposal."""


def play_live(
    runner: Runner,
    ask: Callable[[Pause], UserChoice],
    rule: str | None = None,
    out: Path | None = None,
) -> Path:
    """Play the runner's first task, and say where it was recorded. `rule` limits the stops."""
    context, task = runner.context, runner.tasks[0]
    watched = None if rule is None else _watched(context, rule)
    out = out or default_folder("live")
    if (out / HEADER).exists():
        raise InputError(f"{out} already holds a run. Name a new folder.")
    made = run_header(context, [task], runner.schedule)
    identity = made["identity"] | {"command": "live"}
    header = new_header("live", identity, [task], made["source"], made["memory_version"])
    with RunJournal(out, header) as journal:
        journal.note_rules(context.snapshot())
        job = Job(id=f"{journal.id}-live", task=task.id, settings=context.settings.as_json())
        episode = _play(context, job, ask, watched)["episode"]
        assert episode is not None
        journal.add_episode(episode)
        journal.append({"type": "end", "stop": episode["stop"] * (episode["outcome"] == "error")})
    return out


def _play(
    context: Context, job: Job, ask: Callable[[Pause], UserChoice], rule: str | None
) -> AgentState:
    graph = agent_graph(lambda _: context, input_schema=JobInput, checkpointer=InMemorySaver())
    config: Any = {"configurable": {"thread_id": "live"}}
    start: Any = {"job": job}
    stops = ["step"]
    while True:
        graph.invoke(start, config, interrupt_before=stops, durability="exit")
        start, snapshot = None, graph.get_state(config)
        state = cast(AgentState, snapshot.values)
        if not snapshot.next:
            return state
        if state["outcome"]:
            continue
        pause = Pause(state, context.position(state))
        answer = ask(pause) if rule is None or pause.involves(rule) else UserChoice()
        stops = stops if answer.then == "step" else []
        if answer.then == "quit":
            graph.update_state(config, {"outcome": "error", "stop": STOPPED}, as_node="guard")
        elif answer.action is not None:
            graph.update_state(config, {"proposal": answer.action}, as_node="guard")


def _watched(context: Context, start: str) -> str:
    if context.memory is None:
        raise InputError("--break-on names a rule, so it needs a --memory.")
    rule = context.memory.get(start)
    if not rule.active:
        raise InputError(f"Rule {rule.id} is {rule.status}, so it never fires. Name another.")
    return rule.id
