"""The guard as one function, which recalls, records and learns nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from mpr.conversations.model import Event, FailureTest, Tool, ToolCall, calls_in
from mpr.conversations.readers.messages import arguments_of
from mpr.conversations.schemas import parameters_of
from mpr.conversations.values import Uncheckable, plain
from mpr.errors import InputError
from mpr.guard.arguments import AnyTool, tools_of
from mpr.guard.guard import Guard, with_offset
from mpr.guard.turn import Refusal, Turn, refusal_of
from mpr.memory.store.memory import RuleMemory
from mpr.records import Json


class _Checker(Guard):
    """For `check_call`, which records nothing."""

    def _open_store(self, place: str | Path | None, redact: Callable[[str], str] | None) -> None:
        pass


def check_call(
    name: str,
    args: Json | str,
    messages: Iterable[Any],
    memory: RuleMemory | str | Path,
    *,
    id: str | None = None,
    tools: Iterable[AnyTool] = (),
    namespace: str | None = None,
    context: Mapping[str, Any] | None = None,
    now: datetime | None = None,
    challenge: bool = False,
    failed: FailureTest | None = None,
) -> Refusal | None:
    """None if the call may run. It records nothing, and raises if the rules cannot be read.

    `args` is a dict, or its JSON. `messages` is the conversation so far, in any SDK's form. If the
    last one holds several calls, those before this one count too, and `id` says which this one is.
    """
    if isinstance(messages, str | Mapping) or not isinstance(name, str):
        raise InputError("Call it as check_call(tool_name, arguments, list_of_messages, memory).")
    place = memory if isinstance(memory, RuleMemory) or "://" in str(memory) else _absolute(memory)
    guard = _checker(place, namespace, challenge, failed)
    namespace = guard.memories.named(None)
    guard.memory().current()
    given = {name: tool for tool in tools for name in tools_of([tool])}
    described = tools_of(given.values())
    events = guard.read(messages, described)
    waiting = _waiting(events)
    before = waiting[: _place_of(name, args, id, waiting, described)]
    state = guard.begin([], namespace, None, None)
    state["events"] = [event for event in events if not any(event is call for call in waiting)]
    state["own"] = len(state["events"])
    guard.memories.warn_of_misfits(namespace, described)
    turn = Turn(guard, state, described)

    call = turn.prepare(name, args, id or uuid4().hex, None, given.get(name))
    for each in (*before, call):
        each["time"] = with_offset(now or datetime.now())
        if context is not None:
            each["context"] = plain(context)
    for each in before:
        # A person may agree to it, and a challenge may have been answered. So it may run.
        if not turn.would_forbid(each):
            state["events"].append(each)
    return refusal_of(call, turn.admit(call, keep_questions=True))


@lru_cache(maxsize=32)
def _checker(
    memory: RuleMemory | str | Path,
    namespace: str | None,
    challenge: bool,
    failed: FailureTest | None,
) -> Guard:
    return _Checker(None, memory, namespace=namespace, challenge=challenge, failed=failed)


def _absolute(folder: str | Path) -> str | Path:
    return Path(folder).expanduser().absolute() if str(folder).strip() else folder


def _waiting(events: Sequence[Event]) -> list[ToolCall]:
    """The calls of the model's last message that have no result yet."""
    last = next((event for event in reversed(events) if "parent" not in event), None)
    if last is None or last["type"] != "call":
        return []
    batch = (call for call in calls_in(list(events)) if call.get("message") == last.get("message"))
    return [call for call in batch if call["status"] == "unanswered" and call["result"] is None]


def _place_of(
    name: str, args: Any, id: str | None, waiting: Sequence[ToolCall], tools: Mapping[str, Tool]
) -> int:
    """Of several that fit, the last: it has the most before it, so no limit is passed."""
    read = None
    with suppress(ValueError, Uncheckable):
        read = arguments_of(
            args, parameters_of(tools[name]["parameters"]) if name in tools else None
        )
    named = [place for place, call in enumerate(waiting) if call["name"] == name]
    by_id = [place for place in named if waiting[place]["id"] == id]
    by_args = [place for place in named if waiting[place]["args"] == read]
    return max(by_id or by_args or named or [len(waiting)])
