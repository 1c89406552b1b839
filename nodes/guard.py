"""The `guard` node: let the proposal through, send it back with the reason, or fall back."""

from mpr.nodes.actor import is_forced
from mpr.nodes.context import Context, Position
from mpr.nodes.state import AgentState, GuardResult, Update
from mpr.records import Rejection, Try

UNREADABLE = "No action could be read from your reply. End it with one line: Action: ..."
CUT_SHORT = "Your reply was cut short at its length limit. Write less."


def guard(state: AgentState, context: Context) -> Update:
    position, tries, proposal = context.position(state), state["tries"], state["proposal"]
    forced = is_forced(position.guard, position.settings.guard)
    own = tries[-1] if tries and tries[-1]["rejection"] is None else None
    action = position.situation.syntax.parse(proposal).text if proposal else None

    if action is None:
        cut = own is not None and any("partial" in call for call in own["calls"])
        reason = CUT_SHORT if cut else UNREADABLE
        rejection: Rejection | None = Rejection(layer="reply", rule=None, reason=reason, facts={})
    else:
        rejection = position.check(action) if position.settings.guard else None
    if rejection is None:
        verdict = GuardResult(action=action, allowed=True, by="user", rejection=None)
        if own and own["action"] == proposal:
            verdict["by"] = "actor"
        elif forced:
            verdict["by"] = "forced"
        return {"proposal": action, "verdict": verdict}
    if position.guard.allowed == [] and position.settings.guard:
        return _fall_back(position, context, [], rejection)

    blank = Try(action=None, thought="", calls=[], rejection=None)
    rejected: Try = {**(own or blank), "action": action, "rejection": rejection}
    tries = [*(tries[:-1] if own else tries), rejected]
    if len(tries) > position.settings.resamples:
        return {"tries": tries, **_fall_back(position, context, tries, rejection)}
    verdict = GuardResult(action=action, allowed=False, by="actor", rejection=rejection)
    return {"tries": tries, "verdict": verdict}


def _fall_back(
    position: Position, context: Context, tries: list[Try], rejection: Rejection
) -> Update:
    """Learned rules yield here. A user's constraint does not, so the episode may have to end."""
    overruled = [t["action"] for t in tries if t["rejection"] and t["rejection"]["layer"] == "rule"]
    for action in (context.traits.fallback, *reversed(overruled)):
        if action is not None and position.check(action, constraints_only=True) is None:
            verdict = GuardResult(action=action, allowed=True, by="fallback", rejection=rejection)
            return {"proposal": action, "verdict": verdict}
    verdict = GuardResult(action=None, allowed=False, by="fallback", rejection=rejection)
    return {"proposal": None, "verdict": verdict, "outcome": "lost", "stop": "no action"}
