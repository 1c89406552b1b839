"""The `guard` node: let the proposal through, send it back with the reason, or fall back."""

from mpr.nodes.actor import is_forced
from mpr.nodes.kit import Kit
from mpr.nodes.stage import Stage
from mpr.nodes.state import AgentState, Update, Verdict
from mpr.records import Rejection, Try

UNREADABLE = "No action could be read from your reply. End it with one line: Action: ..."


def guard(state: AgentState, kit: Kit) -> Update:
    stage, tries, proposal = kit.stage(state), state["tries"], state["proposal"]
    forced = is_forced(stage.guard, stage.settings.guard)
    own = tries[-1] if tries and tries[-1]["rejection"] is None else None
    action = stage.situation.syntax.parse(proposal).text if proposal else None

    if action is None:
        rejection: Rejection | None = Rejection(
            layer="reply", rule=None, reason=UNREADABLE, facts={}
        )
    else:
        rejection = stage.guard.check(action) if stage.settings.guard else None
    if rejection is None:
        verdict = Verdict(action=action, allowed=True, by="user", rejection=None)
        if own and own["action"] == proposal:
            verdict["by"] = "actor"
        elif forced:
            verdict["by"] = "forced"
        return {"proposal": action, "verdict": verdict}
    if stage.guard.allowed == [] and stage.settings.guard:
        return _fall_back(stage, kit, [], rejection)

    blank = Try(action=None, thought="", calls=[], rejection=None)
    rejected: Try = {**(own or blank), "action": action, "rejection": rejection}
    tries = [*(tries[:-1] if own else tries), rejected]
    if len(tries) > stage.settings.resamples:
        return {"tries": tries, **_fall_back(stage, kit, tries, rejection)}
    verdict = Verdict(action=action, allowed=False, by="actor", rejection=rejection)
    return {"tries": tries, "verdict": verdict}


def _fall_back(stage: Stage, kit: Kit, tries: list[Try], rejection: Rejection) -> Update:
    """Learned rules yield here. A user's constraint does not, so the episode may have to end."""
    overruled = [t["action"] for t in tries if t["rejection"] and t["rejection"]["layer"] == "rule"]
    for action in (kit.traits.fallback, *reversed(overruled)):
        if action is not None and stage.guard.check_constraints(action) is None:
            verdict = Verdict(action=action, allowed=True, by="fallback", rejection=rejection)
            return {"proposal": action, "verdict": verdict}
    verdict = Verdict(action=None, allowed=False, by="fallback", rejection=rejection)
    return {"proposal": None, "verdict": verdict, "outcome": "lost", "stop": "no action"}
