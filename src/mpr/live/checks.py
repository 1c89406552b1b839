"""Whether a tool call may run, and what the model is told when it may not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from langchain_core.messages import ToolCall as SentCall

from mpr.conversations.holds import CHALLENGED, POSTPONED, REFUSED
from mpr.conversations.model import ToolCall
from mpr.conversations.values import Uncheckable
from mpr.live import approval
from mpr.memory.rules.calls import CallGuard, Hold
from mpr.memory.rules.conditions import Block
from mpr.memory.rules.scene import Scene
from mpr.records import Json, Rejection
from mpr.text import quoted

UNREADABLE = "The rules cannot be read at the moment, so no tool may run."
SAME_IDS = "These calls share an id, so their order is unknown. Make one call at a time."
NOBODY_TO_ASK = "It needs a person's approval, and this agent has no checkpointer to wait with."


@dataclass(frozen=True)
class Check:
    """What one call is checked against."""

    guard: CallGuard
    scene: Callable[[ToolCall], Scene]
    receive: Callable[[Json], Json]
    """From the arguments as they were sent to those that the tool will get."""
    may_challenge: bool
    was_asked: bool
    """Whether some rule for this tool asks a person, or once did."""
    with_context: Callable[[ToolCall], ToolCall]
    approved: list[str]
    """The rules about which a person has let this call pass. `of` adds to it."""

    def of(
        self, call: ToolCall, sent: Json, batch: Sequence[SentCall], edited: Json | None = None
    ) -> tuple[ToolCall, Json | None]:
        """The call with its fate, and a reviewer's arguments if there are any. `call` has no
        arguments yet, and `batch` are the calls that would run beside it."""
        while True:
            try:
                call = {**call, "args": self.receive(sent if edited is None else edited)}
            except Uncheckable as error:
                return refused(call, str(error)), None
            if edited is None and (waiting := self._out_of_turn(call, batch)):
                return waiting, None
            call = self.with_context(call)
            hold = self.guard.hold(self.scene(call), self.may_challenge and edited is None)
            if hold is not None and hold.power != "ask":
                return held(call, hold), None
            asking = [b for b in hold.blocks if _id(b) not in self.approved] if hold else []
            if not asking and not (edited is None and self.was_asked and approval.answer_waits()):
                return call, edited
            if hold is not None and not approval.can_ask():
                return held(call, hold, NOBODY_TO_ASK), None
            answer = approval.ask(call, asking)
            if not answer.approved:
                why = f"A person declined this call. {answer.message}".strip()
                return (
                    held(call, Hold("ask", asking), why) if asking else refused(call, why)
                ), None
            self.approved.extend(map(_id, asking))
            if answer.edited is None:
                return call, edited
            edited = answer.edited

    def _out_of_turn(self, call: ToolCall, batch: Sequence[SentCall]) -> ToolCall | None:
        # A reviewer may have pointed this call at another tool.
        names = [call["name"] if each["id"] == call["id"] else each["name"] for each in batch]
        if (running := self.guard.running_now(names)) is None:
            return None
        ids = [each["id"] or "" for each in batch]
        if len(set(ids)) < len(ids):
            return refused(call, SAME_IDS)
        if call["id"] in ids[running:]:
            return {**call, "status": "postponed", "result": POSTPONED}
        return None


def _id(block: Block) -> str:
    return block.rejection()["rule"] or ""


def held(call: ToolCall, hold: Hold, note: str = "") -> ToolCall:
    rejection = hold.blocks[0].rejection()
    status: Literal["refused", "challenged"] = "refused"
    text = f"{REFUSED} {quoted(' '.join([*(block.reason for block in hold.blocks), note]))}"
    if hold.power == "challenge":
        lessons = (f"- {quoted(block.reason)}" for block in hold.blocks[:5])
        status, text = "challenged", "\n".join([CHALLENGED, *lessons])
    return {**call, "status": status, "result": text, "rejection": rejection}


def refused(call: ToolCall, reason: str) -> ToolCall:
    """For a call that no rule stopped."""
    rejection = Rejection(layer="environment", rule=None, reason=reason, facts={})
    text = f"{REFUSED} {quoted(reason)}"
    return {**call, "status": "refused", "result": text, "rejection": rejection}


def time_of(now: datetime) -> str:
    """With a fixed offset, so that a back-test reads the same hour wherever it runs."""
    return (now if now.tzinfo else now.astimezone()).isoformat()
