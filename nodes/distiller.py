"""The `distiller` node: turn a grounded reflection into a few edits of the memory."""

from mpr.memory.learning.distillation import Distiller
from mpr.memory.learning.reflection import Background
from mpr.memory.rules.vocabulary import vocabulary_of
from mpr.nodes.context import Context
from mpr.nodes.state import AgentState, Update


def distiller(state: AgentState, context: Context) -> Update:
    episode = state["episode"]
    assert episode is not None and episode["lesson"] is not None and context.distiller is not None
    background = (state.get("job") or {}).get("background", Background())
    vocabulary = vocabulary_of(episode, context.traits.state_facts)
    lesson = Distiller(context.distiller, context.snapshot(), vocabulary).distil(
        episode, background
    )
    return {"episode": {**episode, "lesson": lesson}}
