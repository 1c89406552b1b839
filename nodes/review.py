"""The `review` node: stop and let a person approve or retire what was learned."""

from collections.abc import Sequence
from typing import Any

from langgraph.types import interrupt

from mpr.memory.store.memory import RuleMemory
from mpr.nodes.context import Context
from mpr.nodes.state import AgentState, Update
from mpr.records import Decision

HOW = 'Resume with {"approve": [ids], "retire": [ids]}, with "all", or with "none".'


def review(state: AgentState, context: Context) -> Update:
    assert context.memory is not None
    return {"decisions": state["decisions"] + ask_person(context.memory, state["decisions"])}


def ask_person(memory: RuleMemory, decisions: Sequence[Decision]) -> list[Decision]:
    """Interrupt if these decisions left a rule waiting, and carry out the answer."""
    rules = memory.snapshot().rules
    touched = dict.fromkeys(each["rule"] for each in decisions if each["rule"] in rules)
    waiting = [rule for id_ in touched if (rule := rules[id_ or ""]).active and not rule.approved]
    if not waiting:
        return []
    fields = {"id", "text", "effect", "action", "when", "source", "reason"}
    question = {"rules": [rule.model_dump(include=fields) for rule in waiting], "how": HOW}
    ids = [rule.id for rule in waiting]
    answer = _read(interrupt(question), ids, set(rules))
    while answer is None:
        problem = "That answer was not understood, or named an unknown rule."
        answer = _read(interrupt(question | {"problem": problem}), ids, set(rules))
    approved = [memory.approve(id_) for id_ in answer.get("approve", [])]
    retired = [memory.retire(id_) for id_ in answer.get("retire", [])]
    return [
        Decision(
            rule=rule.id,
            text=rule.text,
            verdict="retired" if rule.status == "retired" else "promoted",
            reason=rule.reason,
        )
        for rule in approved + retired
    ]


def _read(answer: Any, waiting: list[str], known: set[str]) -> dict[str, list[str]] | None:
    if answer in ("all", "none"):
        return {"approve": waiting if answer == "all" else []}
    if not isinstance(answer, dict) or not answer.keys() <= {"approve", "retire"}:
        return None
    for ids in answer.values():
        if not isinstance(ids, list) or not all(isinstance(i, str) and i in known for i in ids):
            return None
    return answer
