"""The `distiller` node: turn a reflection, or a win after a loss, into edits of the memory."""

from mpr.conversations.episodes import conversation_of
from mpr.errors import EpisodeError
from mpr.memory.learning import paper
from mpr.memory.learning.distillation import Distiller, comparison
from mpr.memory.learning.reflection import Background
from mpr.memory.rules.vocabulary import vocabulary_of
from mpr.nodes.context import Context
from mpr.nodes.state import AgentState, Update, settings_of
from mpr.records import Episode
from mpr.settings import Settings


def distiller(state: AgentState, context: Context) -> Update:
    episode, chat, snapshot = state["episode"], context.distiller, context.snapshot()
    assert episode is not None and chat is not None
    background = (state.get("job") or {}).get("background", Background())
    writer = Distiller(chat, snapshot, vocabulary_of(episode, context.traits.state_facts))
    if loss := loss_to_compare(state, context):
        try:
            lesson = writer.compare(loss, episode, background)
        except EpisodeError as error:  # The task stays won.
            lesson = comparison(loss) | {"ungrounded": f"The distiller failed: {error}"}
    elif settings_of(state).loop == "paper":
        lesson = paper.distil(chat, snapshot, episode)
    else:
        lesson = writer.distil(episode, background)
    return {"episode": {**episode, "lesson": lesson}}


def compares(settings: Settings, context: Context) -> bool:
    """A model-free actor wins a retry by its rules or by chance, which shows nothing new."""
    wanted = settings.compare and settings.reflect and settings.loop == "ours"
    able = context.distiller is not None and not isinstance(context.actor, str)
    return wanted and able and settings.learn == "rules"


def loss_to_compare(state: AgentState, context: Context) -> Episode | None:
    loss = state.get("loss")
    if loss is None or state["outcome"] != "won" or conversation_of(loss):
        return None
    return loss if compares(settings_of(state), context) else None
