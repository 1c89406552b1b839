"""The `commit` node: pass the edits through the gate, then write them with the outcome."""

from contextlib import suppress

from mpr.errors import EpisodeError
from mpr.memory.learning.outcomes import learn_from, needed_steps
from mpr.memory.learning.reflection import reads_notes
from mpr.memory.mining.plans import shorten
from mpr.nodes.context import Context
from mpr.nodes.distiller import loss_to_compare
from mpr.nodes.state import AgentState, Update, settings_of
from mpr.records import Episode, Shortened

LESSONS_KEPT = 3


def commit(state: AgentState, context: Context) -> Update:
    episode, settings = state["episode"], settings_of(state)
    assert episode is not None
    if state["won"] and _shortens(state, context):
        episode = _shortened(episode, context)
    if state.get("job"):
        # Its caller commits, so that episodes played side by side are judged in a fixed order.
        return {"episode": episode}
    snapshot, changes = context.snapshot(), None
    if settings.learn == "rules" and context.memory is not None and state["outcome"] != "error":
        if state["won"]:
            context.solved.add(state["task"])
        changes = learn_from(
            episode,
            context.memory,
            list(context.wins),
            replay_safe=context.traits.replay_safe,
            state_facts=context.traits.state_facts,
            loss=loss_to_compare(state, context),
            all_won=len(context.solved) >= len(context.task_ids),
        )
        if state["won"]:
            context.wins.append(needed_steps(episode))
    if context.record:
        context.record(episode, snapshot, changes)
    return {
        "episode": episode,
        "decisions": state["decisions"] + (changes.decisions if changes else []),
        "lessons": with_lesson(state["lessons"], episode),
        "retry": state["outcome"] == "lost"
        and context.traits.replay_safe
        and state["attempt"] < settings.attempts,
    }


def with_lesson(lessons: list[str], episode: Episode) -> list[str]:
    """Reflexion's memory: the last few reflections on this one task."""
    lesson, settings = episode["lesson"], episode["settings"]
    if lesson is None or episode["outcome"] != "lost" or not reads_notes(settings):
        return lessons
    # Reflexion, as a baseline, believes whatever was written.
    sound = not lesson["ungrounded"] or settings["learn"] == "lessons"
    note = f"{lesson['reflection'] if sound else ''} {lesson.get('note', '')}".strip()
    return [*lessons, note][-LESSONS_KEPT:] if note else lessons


def _shortens(state: AgentState, context: Context) -> bool:
    settings = settings_of(state)
    if settings.learn != "rules" or not context.traits.replay_safe:
        return False
    # A model-free actor's many wins are left to the study between rounds, and a fork's to nobody.
    now = not state.get("job") or (settings.reflect and not isinstance(context.actor, str))
    return bool(settings.plans) or (settings.gate and now)


def _shortened(win: Episode, context: Context) -> Episode:
    with suppress(EpisodeError):  # A replay that fails takes nothing from the win.
        moves, steps = shorten(win, context.sessions.replay)
        return {**win, "shortened": Shortened(moves=moves, replay_steps=steps)}
    return win
