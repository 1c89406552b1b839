"""The `commit` node: pass the edits through the gate, then write them with the outcome."""

from mpr.memory.learning.step import learn_from
from mpr.memory.mining.plans import shorten
from mpr.memory.rules.facts import Trail
from mpr.nodes.context import Context
from mpr.nodes.state import AgentState, Update, settings_of
from mpr.records import Episode

LESSONS_KEPT = 3


def commit(state: AgentState, context: Context) -> Update:
    episode, settings = state["episode"], settings_of(state)
    assert episode is not None
    if state.get("job"):
        # Its caller commits, so that episodes played side by side are judged in a fixed order.
        return {}
    snapshot, changes = context.snapshot(), None
    if settings.learn == "rules" and context.memory is not None and state["outcome"] != "error":
        changes = learn_from(
            episode, context.memory, list(context.wins), replay_safe=context.traits.replay_safe
        )
        if state["won"]:
            context.wins.append(_needed_steps(episode, context))
    if context.record:
        context.record(episode, snapshot, changes)
    return {
        "decisions": state["decisions"] + (changes.decisions if changes else []),
        "lessons": with_lesson(state["lessons"], episode),
        "retry": state["outcome"] == "lost"
        and context.traits.replay_safe
        and state["attempt"] < settings.attempts,
    }


def with_lesson(lessons: list[str], episode: Episode) -> list[str]:
    """Reflexion's memory: the last few reflections on this one task."""
    if episode["settings"]["learn"] != "lessons" or episode["lesson"] is None:
        return lessons
    return [*lessons, episode["lesson"]["reflection"]][-LESSONS_KEPT:]


def _needed_steps(episode: Episode, context: Context) -> Trail:
    if not context.traits.replay_safe:
        return Trail.of(episode)
    moves, _ = shorten(episode, context.sessions.replay)
    return Trail.walk(episode["id"], episode["task"], episode["start"], moves)
