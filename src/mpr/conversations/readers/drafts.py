"""A conversation as a log has it, before its messages are read. Every format becomes one."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from mpr.conversations.model import Conversation, Event, FailureTest
from mpr.conversations.readers.messages import Report, events_of
from mpr.conversations.readers.old_forms import table
from mpr.conversations.readers.problems import Unreadable
from mpr.conversations.schemas import definition_of
from mpr.conversations.values import parse, whole
from mpr.records import Json
from mpr.text import one_line


@dataclass
class Draft:
    messages: list[Any]
    id: Any = None
    task: Any = None
    time: Any = None
    actor: Any = None
    tools: Any = None
    passed: Any = None
    comment: Any = None
    scores: Json = field(default_factory=dict)
    """By name: a value, or several."""
    comments: Json = field(default_factory=dict)
    """By the name of the score that each came with."""
    earlier_requests: int = 0
    """How many of the user's messages belong to turns before the one that was judged."""
    flaws: list[tuple[str, str]] = field(default_factory=list)

    def conversation(self, id: str, failed: FailureTest | None, report: Report) -> Conversation:
        """Without its verdict."""
        tools = decoded(self.tools) or []
        if isinstance(tools, dict):
            tools = [{"name": name, **table(tools, name)} for name in tools]
        if not isinstance(tools, list):
            raise Unreadable("Its `tools` is not a list.", "List the tools' definitions.")
        # A bare name says nothing of the arguments.
        known = [
            each for tool in tools if not isinstance(tool, str) and (each := definition_of(tool))
        ]
        events = events_of(self.messages, failed, {d.name: d.parameters for d in known}, report)
        if not events:
            raise Unreadable("Its messages hold no text and no call.", "Give each a `content`.")
        found = Conversation(id=id, events=events)
        if known:
            found["tools"] = {each.name: each.tool for each in known}
        if task := label(self.task):
            found["task"] = task
        if actor := label(self.actor):
            found["actor"] = actor
        if time := self.when(report):
            found["time"] = time
        if self.earlier_requests:
            found["judged_from"] = _turn_start(events, self.earlier_requests)
        return found

    def when(self, report: Report) -> str | None:
        if self.time in (None, ""):
            return None
        if moment := moment_of(self.time):
            return moment.isoformat()
        report(
            f"The time {one_line(str(self.time), 40)!r} is not understood, and is left out.",
            "Write it in ISO 8601, as 2024-05-15T15:00:00-05:00.",
        )
        return None


def from_plain(record: Json) -> Draft:
    scores = {name: value for name, value in record.items() if name != "messages"}
    record = {str(name).lower(): value for name, value in record.items()} | record
    messages = decoded(record["messages"])
    if not isinstance(messages, list) or not messages:
        raise Unreadable("Its `messages` is empty or not a list.", "List the messages there.")
    if system := record.get("system"):
        messages = [{"role": "system", "content": system}, *messages]
    return Draft(
        messages,
        id=record.get("id"),
        task=record.get("task"),
        time=record.get("time"),
        actor=record.get("model"),
        tools=record.get("tools") or record.get("functions"),
        passed=record.get("passed"),
        comment=record.get("comment"),
        scores=scores | table(record, "scores"),
    )


def decoded(value: Any) -> Any:
    """Exports hold JSON inside a text, and sometimes that inside another."""
    with suppress(ValueError):
        for _ in range(3):
            if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
                value = parse(value)
    return value


def label(value: Any) -> str:
    """An id or a name as text. A data frame turns 7 into 7.0, and nothing into NaN."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole(str(value)).strip()


def moment_of(value: Any) -> datetime | None:
    """From ISO 8601, or from seconds or milliseconds since 1970."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            return datetime.fromisoformat(value.strip())
        # A smaller number is likelier a duration, or a spreadsheet's count of days.
        if isinstance(value, int | float) and value > 1e8:
            return datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC)
    return value if isinstance(value, datetime) else None


def _turn_start(events: Iterable[Event], earlier: int) -> int:
    requests = [n for n, e in enumerate(events) if e["type"] == "said" and e["by"] == "user"]
    return requests[earlier] if earlier < len(requests) else 0
