"""The `distiller` node: turn a grounded reflection into a few edits of the memory."""

from mpr.memory.learning.distillation import Distiller
from mpr.memory.learning.reflection import Background
from mpr.memory.rules.facts import Vocabulary
from mpr.nodes.kit import Kit
from mpr.nodes.state import AgentState, Update


def distiller(state: AgentState, kit: Kit) -> Update:
    episode = state["episode"]
    assert episode is not None and episode["lesson"] is not None and kit.distiller is not None
    background = (state.get("job") or {}).get("background", Background())
    vocabulary = Vocabulary.of(episode["start"], kit.traits.state_facts)
    lesson = Distiller(kit.distiller, kit.snapshot(), vocabulary).distil(episode, background)
    return {"episode": {**episode, "lesson": lesson}}
