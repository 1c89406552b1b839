"""The `reflector` node: say why an episode was lost, and which step is to blame."""

from mpr.memory.learning import paper
from mpr.memory.learning.reflection import Background, reflect
from mpr.nodes.context import Context
from mpr.nodes.state import AgentState, Update, settings_of


def reflector(state: AgentState, context: Context) -> Update:
    episode = state["episode"]
    assert episode is not None and context.reflector is not None
    if settings_of(state).loop == "paper":
        return {"episode": {**episode, "lesson": paper.reflect(context.reflector, episode)}}
    background = (state.get("job") or {}).get("background", Background())
    return {"episode": {**episode, "lesson": reflect(context.reflector, episode, background)}}
