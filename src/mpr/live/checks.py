"""Whether a tool call may run, and what the model is told when it may not."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.types import Command

from mpr.live.turn import NOTE
from mpr.memory.rules.conditions import condition
from mpr.memory.rules.facts import Situation
from mpr.memory.rules.guard import Guard
from mpr.memory.rules.power import ON_REAL_TOOLS, Policy, in_order, policy_for
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Json, Rejection
from mpr.rule import StoredRule
from mpr.text import quoted

POSTPONED = (
    "Not executed yet. A rule depends on the order of these calls, so they cannot run side by "
    "side. Read the other results, then make this call again if it is still needed."
)
UNREADABLE = "The rules cannot be read at the moment, so no tool may run."
SAME_IDS = "These calls share an id, so their order is unknown. Make one call at a time."

# The facts that no other call can change.
_TIMELESS = {("task",), ("words",), ("state",), ("offered",)} | {
    ("action", field) for field in ("name", "text", "args", "kinds", "named")
}


def forbids(snapshot: Snapshot, *, enforced: bool) -> list[StoredRule]:
    """The rules that block, or else those that only would. Nothing blocks unless a person said."""
    policy = policy_for(snapshot.executable, ON_REAL_TOOLS, "")
    rules = [*policy.constraints, *policy.enforced] if enforced else policy.shadow
    return in_order(rule for rule in rules if rule.effect == "forbid")


def objection(rules: Sequence[StoredRule], situation: Situation, action: str) -> Rejection | None:
    """A real tool cannot be undone, so here every rule blocks if it cannot be evaluated."""
    rejection = Guard(Policy(constraints=rules), situation).check(action)
    if rejection and not any(rule.constraint for rule in rules if rule.id == rejection["rule"]):
        rejection["layer"] = "rule"
    return rejection


def verdict_on(
    call: ToolCall,
    action: str,
    batch: Sequence[ToolCall],
    rules: Sequence[StoredRule],
    situation: Situation,
) -> ToolMessage | None:
    """The answer that replaces the call, or None if it may run.

    Calls of one batch run at once, and none sees the others. So a call under an order-dependent
    rule runs only alone: the batch is cut before it or, if it comes first, after it.
    """
    ordered = {rule.action for rule in rules if _depends_on_order(rule)}
    first = next((i for i, each in enumerate(batch) if ordered & {None, each["name"]}), None)
    if first is not None:
        ids = [each["id"] for each in batch]
        if len(set(ids)) < len(ids):
            return refusal(call, action, unchecked(SAME_IDS))
        if call["id"] in ids[max(first, 1) :]:
            return _answer(call, POSTPONED, {"postponed": True})
    rejection = objection(rules, situation, action)
    return refusal(call, action, rejection) if rejection else None


def unchecked(reason: str) -> Rejection:
    return Rejection(layer="environment", rule=None, reason=reason, facts={})


def refusal(call: ToolCall, action: str, rejection: Rejection) -> ToolMessage:
    text = f"Not executed. {quoted(rejection['reason'])}"
    return _answer(call, text, {"action": action, "rejection": rejection})


def note_action(result: Any, call: ToolCall, action: str) -> None:
    """Mark a tool's answer with the arguments that were checked, for later checks to read."""
    if isinstance(result, Command):
        update = result.update
        note_action(update.get("messages") if isinstance(update, dict) else update, call, action)
    elif isinstance(result, list):
        for each in result:
            note_action(each, call, action)
    elif isinstance(result, ToolMessage) and result.tool_call_id == call["id"]:
        result.response_metadata[NOTE] = {"action": action}


def _answer(call: ToolCall, text: str, note: Json) -> ToolMessage:
    return ToolMessage(
        text,
        name=call["name"],
        tool_call_id=call["id"],
        status="error",
        response_metadata={NOTE: note},
    )


def _depends_on_order(rule: StoredRule) -> bool:
    paths = condition(rule.when).paths if rule.when else ()
    return any(not _TIMELESS & {path[:1], path[:2]} for path in paths)
