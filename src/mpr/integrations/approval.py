"""Asking a person about a call, at a LangGraph interrupt.

The question and the answers have the form of LangChain's `HumanInTheLoopMiddleware`, so that an
inbox made for that works here too.

LangGraph runs a task again on each resume, and hands out its answers by position. But the rules may
change meanwhile, and a tool or other middleware may ask questions of its own. So each answer to us
is stored with its question, and no other is read. No public name reaches a task's answers.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from langgraph.config import get_config
from langgraph.types import Interrupt, interrupt

from mpr.conversations.model import ToolCall
from mpr.memory.rules.conditions import Block
from mpr.records import Json

HOW = (
    'Resume with "approve", "reject", {"type": "reject", "message": "why"} or '
    '{"type": "edit", "edited_action": {"args": {...}}}.'
)
UNCLEAR = "That answer was not understood. An edit cannot change the tool."
NOBODY_TO_ASK = "It needs a person's approval, and this agent has no checkpointer to wait with."
ASK_ANEW = "It now needs a person's approval. Make the call again, and they will be asked."
_OURS = "mpr_question"


@dataclass
class Answers:
    """All that a person has said about one call."""

    approved: list[str] = field(default_factory=list)
    """The rules that asked, and were answered with yes."""
    edited: Json | None = None
    declined: str | None = None
    """Why the call must not run."""
    declined_by: str | None = None
    """The rule that asked."""
    unclear: bool = False


class Approvals:
    """The questions of the tasks that run one message's calls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._replayed: list[object] = []

    def answers(self, key: str, tool: str, so_far: Answers) -> Answers:
        """`key` names the call. If a question of ours is still open, this interrupts again."""
        if (pad := _configurable().get("__pregel_scratchpad")) is None:
            return so_far
        with self._lock:
            # Middleware that retries a call comes here twice in one run of the task.
            if not any(pad is each for each in self._replayed):
                _replay(pad)
                self._replayed.append(pad)
        for each in filter(_is_ours, pad.resume):
            if each[_OURS].get("call", key) == key:
                _apply(so_far, each["answer"], tool, each[_OURS]["rules"])
        return so_far


def ask(key: str, call: ToolCall, blocks: Sequence[Block], unclear: bool) -> str:
    """Stop the run with a question. Where that cannot be done, this says why."""
    if _configurable().get("__pregel_checkpointer") is None:
        return NOBODY_TO_ASK
    reasons = " ".join(block.reason for block in blocks)
    question = {
        "action_requests": [{"name": call["name"], "args": call["args"], "description": reasons}],
        "review_configs": [
            {"action_name": call["name"], "allowed_decisions": ["approve", "edit", "reject"]}
        ],
        "rules": [block.rejection() for block in blocks],
        "how": HOW,
        "call": key,
        "task": _configurable()["__pregel_task_id"],
    }
    interrupt(question | {"problem": UNCLEAR} if unclear else question)
    # A new question has no answer yet, so what came back was meant for someone else.
    return ASK_ANEW


def _replay(pad: Any) -> None:
    """Take our earlier answers again, so that later questions get theirs; and then a new one."""
    if not pad.resume and pad.get_null_resume(False) is None:
        return
    known = list(filter(_is_ours, pad.resume))
    for each in known:
        interrupt(each[_OURS])
    asked = _open_question()
    if asked is None or any(each["id"] == asked.id for each in known):
        return
    answer = interrupt(asked.value)
    place = max(place for place, each in enumerate(pad.resume) if each is answer)
    pad.resume[place] = {_OURS: asked.value, "id": asked.id, "answer": answer}
    _configurable()["__pregel_send"]([("__resume__", pad.resume)])


def _open_question() -> Interrupt | None:
    """The interrupt at which this task last stopped, if it was ours."""
    settings = _configurable()
    if (checkpointer := settings.get("__pregel_checkpointer")) is None:
        return None
    graph = settings["checkpoint_ns"].rpartition("|")[0]
    where = {
        "thread_id": settings["thread_id"],
        "checkpoint_ns": graph,
        "checkpoint_id": settings["checkpoint_map"][graph],
    }
    saved = checkpointer.get_tuple({"configurable": where})
    ours = settings["__pregel_task_id"]
    writes = (saved and saved.pending_writes) or ()
    for asked in (each for *to, value in writes if to == [ours, "__interrupt__"] for each in value):
        question = asked.value if isinstance(asked.value, dict) else {}
        # A sub-agent's question stops its parent's task too, and is answered in the sub-agent's.
        if question.get("how") == HOW and question.get("task", ours) == ours:
            return cast(Interrupt, asked)
    return None


def _is_ours(stored: Any) -> bool:
    return isinstance(stored, dict) and _OURS in stored


def _apply(answers: Answers, answer: Any, tool: str, rules: Sequence[Json]) -> None:
    ids = [each["rule"] for each in rules]
    answers.unclear = False
    match answer:
        case {"decisions": [decision]}:
            _apply(answers, decision, tool, rules)
        case True | "approve" | {"type": "approve"}:
            answers.approved += ids
        case False | "reject" | {"type": "reject"}:
            why = answer.get("message") if isinstance(answer, dict) else None
            answers.declined = f"A person declined this call. {why or ''}".strip()
            answers.declined_by = next(iter(ids), None)
        case {"type": "edit", "edited_action": {"args": dict(args), **rest}} if (
            rest.get("name", tool) == tool
        ):
            answers.approved += ids
            answers.edited = args
        case _:
            answers.unclear = True


def _configurable() -> Json:
    try:
        return get_config().get("configurable", {})
    except RuntimeError:
        return {}
