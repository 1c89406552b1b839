"""The `evaluator` node. Success comes from the environment, never from the actor."""

import time

from mpr.memory.learning.signals import cycle_length, signals_of
from mpr.nodes.kit import Kit
from mpr.nodes.state import AgentState, Job, Update
from mpr.records import Episode, Outcome
from mpr.settings import Settings


def evaluator(state: AgentState, kit: Kit) -> Update:
    outcome, stop = state["outcome"], state["stop"]
    if outcome is None:
        outcome, stop = _judge(state, kit.stage(state).settings)
    if outcome is None:
        return {}
    episode = _record(state, kit, outcome, stop)
    kit.release(state)
    if kit.record and not state.get("job") and not learns(state, kit, outcome):
        kit.record(episode, kit.snapshot(), None)
    return {"outcome": outcome, "stop": stop, "won": outcome == "won", "episode": episode}


def learns(state: AgentState, kit: Kit, outcome: Outcome | None) -> bool:
    learn = state["settings"]["learn"]
    return outcome != "error" and (learn == "lessons" or (learn == "rules" and kit.can_learn))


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


def _record(state: AgentState, kit: Kit, outcome: Outcome, stop: str) -> Episode:
    job = state.get("job") or Job()
    episode = Episode(
        id=job.get("id") or f"{state['key'][:8]}-{time.time_ns() % 16**6:06x}",
        kind=job.get("kind", "attempt"),
        task=state["task"],
        attempt=state["attempt"],
        actor=kit.actor_name,
        environment=kit.traits.name,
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
    if episode["kind"] == "attempt":
        episode["signals"] = signals_of(episode)
    return episode
