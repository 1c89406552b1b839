"""Asking a person about a call, at a LangGraph interrupt.

The question and the answers have the form of LangChain's `HumanInTheLoopMiddleware`, so that an
inbox made for that works here too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langgraph.config import get_config
from langgraph.types import interrupt

from mpr.conversations.model import ToolCall
from mpr.memory.rules.conditions import Block
from mpr.records import Json

HOW = (
    'Resume with "approve", "reject", {"type": "reject", "message": "why"} or '
    '{"type": "edit", "edited_action": {"args": {...}}}.'
)


@dataclass(frozen=True)
class Answer:
    approved: bool
    message: str = ""
    edited: Json | None = None


def can_ask() -> bool:
    """Without a checkpointer, a pause could never be resumed."""
    return _configurable().get("__pregel_checkpointer") is not None


def answer_waits() -> bool:
    """Whether this run was resumed with a refusal or an edit that nothing has read yet. It holds
    even if the rule that asked has stopped matching in the meantime."""
    pad = _configurable().get("__pregel_scratchpad")
    given = [*pad.resume, pad.get_null_resume(False)] if pad else []
    answers = filter(None, (_read(each, None) for each in given))
    return any(not answer.approved or answer.edited is not None for answer in answers)


def ask(call: ToolCall, blocks: Sequence[Block]) -> Answer:
    reasons = " ".join(block.reason for block in blocks)
    question = {
        "action_requests": [{"name": call["name"], "args": call["args"], "description": reasons}],
        "review_configs": [
            {"action_name": call["name"], "allowed_decisions": ["approve", "edit", "reject"]}
        ],
        "rules": [block.rejection() for block in blocks],
        "how": HOW,
    }
    answer = _read(interrupt(question), call["name"])
    while answer is None:
        problem = "That answer was not understood. An edit cannot change the tool."
        answer = _read(interrupt(question | {"problem": problem}), call["name"])
    return answer


def _read(answer: Any, tool: str | None) -> Answer | None:
    match answer:
        case {"decisions": [decision]}:
            return _read(decision, tool)
        case True | "approve" | {"type": "approve"}:
            return Answer(True)
        case {"type": "reject", "message": str(message)}:
            return Answer(False, message)
        case False | "reject" | {"type": "reject"}:
            return Answer(False)
        case {"type": "edit", "edited_action": {"args": dict(args), **rest}}:
            same = tool is None or rest.get("name", tool) == tool
            return Answer(True, edited=args) if same else None
    return None


def _configurable() -> Json:
    try:
        return get_config().get("configurable", {})
    except RuntimeError:
        return {}
