"""The facts of one tool call or reply. Each is worked out only when a condition reads it.

What was not seen is not absent. A fact that depends on a result, an argument or a message that was
cut, dropped or unreadable is unknown, or is known only in part.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from mpr.conversations.model import REPLY, UNKNOWN_TOOL, Conversation, Event, Said, Tool, ToolCall
from mpr.conversations.values import dump
from mpr.memory.rules.cel import UNRECORDED, Lazy, Unknown, Unseen, in_part
from mpr.memory.rules.lookups import Entry, handled, record_of, sources_of, unread_repeat
from mpr.records import Json
from mpr.syntax import kind_of, tool_action
from mpr.text import mentions, words_of

KEPT_CHARS = 1_000_000
"""Rules see a conversation's newest results, up to this many characters in all."""
OUT_OF_SIGHT = "(out of sight)"
"""The `message` of a cut `Said` that stands for all of a speaker's messages, however many."""

# The other values of `Unknown.unseen`.
TOO_LONG, TOO_OLD, RUNNING = "too long", "too old", "running"

_EXPIRED = Unknown("Some earlier turns of this conversation are not kept.", unseen=UNRECORDED)
_CHANGED = Unknown("Its latest look-up gave a text, and no record.", unseen=UNRECORDED)
_CUT_MESSAGE = Unknown("A message could not be read, or was not kept whole.", unseen=UNRECORDED)
_NO_MESSAGES = Unknown("The conversation's messages cannot be seen from here.", unseen=UNRECORDED)
_NO_NAME = Unknown("It is not known which tool an earlier call was to.", unseen=UNRECORDED)
_NO_TIME = Unknown("`now` is missing.", "now", UNRECORDED)
_NO_CONTEXT = Unknown("`context` is missing.", "context", UNRECORDED)


class Past(list[Entry]):
    """Earlier events, also sorted by kind. Do not change it."""

    @cached_property
    def worked(self) -> list[Entry]:
        return [entry for entry in self if entry.worked]

    @cached_property
    def kept(self) -> set[Entry]:
        """The calls whose results are within the cap. One that is over it alone is never kept."""
        found, room = set(), KEPT_CHARS
        for entry in reversed(self):
            if entry.call and entry.text is not None and len(entry.text) <= KEPT_CHARS:
                if (room := room - len(entry.text)) < 0:
                    break
                found.add(entry)
        return found

    def said(self, by: str) -> list[Entry]:
        return [entry for entry in self if entry.by == by]

    def gap(self, entry: Entry) -> Unknown | None:
        """Why rules cannot rely on a call's result, if they cannot."""
        if entry in self.kept and not entry.event.get("cut"):
            return None
        assert entry.call is not None
        result = f"The result of `{entry.call['name']}`"
        if isinstance(entry, _Running):
            return Unknown(f"{result} has not come yet.", unseen=RUNNING)
        if entry.call.get("cut"):
            return Unknown(f"{result} could not be read, or was not kept whole.", unseen=UNRECORDED)
        if entry.text is None:
            return Unknown(f"{result} is no longer kept: fetch it again.", unseen=UNRECORDED)
        if len(entry.text) > KEPT_CHARS:
            return Unknown(f"{result} is too long for rules to read.", unseen=TOO_LONG)
        return Unknown(f"{result} is too far back, behind longer results.", unseen=TOO_OLD)


class _Running(Entry):
    """A call that has not ended, counted as if it had worked."""

    def __init__(self, call: ToolCall) -> None:
        super().__init__({**call, "status": "ok", "result": None})


class CallFacts:
    """A call, and all that came before it. `given` replaces facts, by their dotted names."""

    is_call = True

    def __init__(
        self,
        call: ToolCall,
        past: Callable[[], Sequence[Entry]],
        time: str | None = None,
        given: Mapping[str, Any] = {},
        *,
        partial: bool = False,
        schemas: bytes | None = None,
        count_running: bool = True,
    ) -> None:
        self.call, self.name = call, call["name"]
        self.schemas = schemas
        """The tools' parameters, as `schemas_of` gives them."""
        self._entries, self._time, self._given = past, call.get("time", time), given
        self._partial, self._count_running = partial, count_running

    @classmethod
    def of(
        cls,
        call: ToolCall,
        events: Sequence[Event],
        tools: Mapping[str, Tool] | None = None,
        partial: bool = False,
    ) -> "CallFacts":
        return cls(
            call, lambda: Past(map(Entry, events)), partial=partial, schemas=schemas_of(tools)
        )

    @cached_property
    def facts(self) -> Mapping[str, Any]:
        return Lazy(_FACTS, lambda name: self._fact(name, _FACTS[name]))

    @cached_property
    def past(self) -> Past:
        """The earlier events, as they stood when this call was checked."""
        entries = self._entries()
        if "parent" in self.call or self.call.get("running"):
            return Past(reversed(list(self._as_they_stood(entries))))
        return entries if isinstance(entries, Past) else Past(entries)

    @property
    def index(self) -> int:
        """Its place among the conversation's events."""
        return len(self.past)

    @cached_property
    def without_running(self) -> "CallFacts | None":
        """`facts` count the calls that were still running as having worked. These are the facts
        if they fail instead. None if there were no such calls."""
        if not (self._count_running and self.call.get("running")):
            return None
        same = (self.call, self._entries, self._time, self._given)
        return CallFacts(*same, partial=self._partial, schemas=self.schemas, count_running=False)

    @property
    def running(self) -> list[str]:
        """The tools that had not ended."""
        return [e.call["name"] for e in self.past if isinstance(e, _Running) and e.call]

    def _as_they_stood(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Newest first. A record shows how every call ended, which was not yet known of those that
        were running, nor of those whose sub-agent made this one."""
        running, parent = Counter(self.call.get("running", ())), self.call.get("parent")
        for entry in reversed(entries):
            call = entry.event
            if call["type"] == "call" and (call["id"] == parent or running[call["id"]] > 0):
                counted = running[call["id"]] > 0 and self._count_running
                running[call["id"]] -= 1
                parent = call.get("parent") if call["id"] == parent else parent
                entry = _Running(call) if counted else Entry({**call, "status": "unanswered"})
            yield entry

    def _fact(self, name: str, make: Callable[["CallFacts"], Any]) -> Any:
        return self._given[name] if name in self._given else make(self)

    @cached_property
    def _lost(self) -> Unknown | None:
        """Set if there were earlier events that are not among `past`."""
        lacking = self._count_running and len(self.call.get("running", ())) > 0
        lacking = lacking and len(self.running) < len(self.call["running"])
        return _EXPIRED if self._partial or lacking else None

    def _count(self, number: int, gap: Unknown | None) -> int:
        if gap is not None:
            raise Unseen(replace(gap, least=number))
        return number

    # Messages

    def _texts(self, by: str) -> Any:
        said = self.past.said(by)
        seen = [entry for entry in said if entry.event.get("message") != OUT_OF_SIGHT]
        return in_part(list(map(_text, seen)), self._lost if seen == said else _NO_MESSAGES)

    def _task(self) -> Any:
        latest = next((entry for entry in reversed(self.past) if entry.by == "user"), None)
        return _text(latest) if latest else in_part("", self._lost)

    def _words(self) -> Any:
        task = self.facts["task"]
        return in_part(words_of(task), getattr(task, "gap", None))

    # Earlier calls

    @cached_property
    def _tried(self) -> list[ToolCall]:
        """A call that failed is forgotten once the user has spoken again."""
        since = list(takewhile(lambda entry: entry.by != "user", reversed(self.past)))
        worked = self.past.worked
        before = worked[: len(worked) - sum(entry.worked for entry in since)]
        return [entry.call for entry in (*before, *reversed(since)) if entry.call]

    def _last(self) -> Any:
        return _name(self._tried[-1]) if self._tried else in_part("", self._lost)

    def _done(self) -> Any:
        return in_part([_name(entry.call) for entry in self.past.worked if entry.call], self._lost)

    def _history(self) -> Any:
        past = self.past
        items = [_item(entry, entry.call, past.gap(entry)) for entry in past.worked if entry.call]
        return in_part(items, self._lost)

    def _observation(self) -> Any:
        latest = next((entry for entry in reversed(self.past) if entry.call), None)
        if latest is None:
            return in_part("", self._lost)
        return in_part(latest.text if latest in self.past.kept else "", self.past.gap(latest))

    def _results(self) -> Lazy:
        newest = {entry.call["name"]: entry for entry in self.past.worked if entry.call}

        def result(name: str) -> Any:
            if (gap := self.past.gap(newest[name])) is not None:
                raise Unseen(gap)
            return newest[name].value

        return Lazy(in_part(newest, _NO_NAME if UNKNOWN_TOOL in newest else self._lost), result)

    def _repeats(self) -> int:
        count, gap = 0, self._lost
        for each in self._tried:
            if each["name"] not in (self.name, UNKNOWN_TOOL):
                continue
            cut = {*each.get("cut_args", ()), *self.call.get("cut_args", ())}
            if not cut:
                count += each["args"] == self.call["args"]
            elif "*" in cut or _without(each["args"], cut) == _without(self.call["args"], cut):
                gap = _cut_arguments(each)
        return self._count(count, gap)

    def _handled(self) -> Any:
        if self.call.get("cut_args"):
            return in_part([], _cut_arguments(self.call) if self.past.worked else self._lost)
        whole = [entry for entry in self.past.worked if not entry.event.get("cut_args")]
        found = handled(self.call, whole)
        calls = (entry.call for entry in self.past.worked if entry.call)
        doubtful = [call for call in calls if call.get("cut_args") and call["name"] not in found]
        return in_part(found, _cut_arguments(doubtful[-1]) if doubtful else self._lost)

    # This call's arguments

    @cached_property
    def _args(self) -> Any:
        if self.name == REPLY and self.call.get("cut_args"):
            return {"text": in_part(self.call["args"].get("text", ""), _CUT_MESSAGE)}
        return _arguments(self.call)

    def _by_argument(self, make: Callable[[str, Any], Any]) -> Lazy:
        args = _arguments(self.call)
        return Lazy(args, lambda name: make(name, args[name]))

    def record(self, key: str, value: Any, linked: bool = True) -> Json | None:
        """What is known of the thing whose `key` has this value. A result that cannot be read may
        have said anything, so those before it do not count."""
        past, gap, results = self.past, self._lost, []
        for entry in reversed(past.worked) if value is not None else ():
            if (unread := past.gap(entry)) is None:
                results.append(entry)
            elif unread.unseen != RUNNING:
                gap = unread
                break
        results.reverse()
        if (place := unread_repeat(key, value, results)) is not None:
            results, gap = results[place + 1 :], _CHANGED
        found = record_of(key, value, results, self.name, linked)
        if found is None and gap is not None and value is not None:
            raise Unseen(gap)
        return found and in_part(found, gap)

    def _about(self, name: str, value: Any) -> Json:
        if (found := self.record(name, value, linked=False)) is None:
            raise KeyError(name)
        return found

    def _sources(self, name: str, value: Any) -> Any:
        # An error that repeats a made-up id must not pass for its source.
        past = self.past
        texts = {"user": past.said("user"), "tool": past.worked, "system": past.said("system")}
        found = sources_of(value, texts | {"tool": [e for e in past.worked if e in past.kept]})
        if value is None or len(found) == len(texts):
            return found
        gaps = (
            past.gap(entry) if entry.call else getattr(_text(entry), "gap", None)
            for by in texts
            if by not in found
            for entry in reversed(texts[by])
            if (entry.event.get("cut") or entry.call) and not isinstance(entry, _Running)
        )
        return in_part(found, next((gap for gap in gaps if gap is not None), self._lost))

    # The host

    def _now(self) -> datetime:
        if self._time is None:
            raise Unseen(_NO_TIME)
        now = datetime.fromisoformat(self._time)
        return now if now.tzinfo else now.replace(tzinfo=UTC)

    def _context(self) -> Json:
        # The guard records both, so a call with a time and no context really had none.
        if "context" not in self.call and "time" not in self.call:
            raise Unseen(_NO_CONTEXT)
        return self.call["context"]

    # Facts of games, which rules that were stored for tools may read

    def _action_text(self) -> Any:
        gap = _cut_arguments(self.call) if self.call.get("cut_args") else None
        return in_part(tool_action(self.name, self.call["args"]), gap)

    def _named(self) -> Any:
        kinds, task = self.facts["action"]["kinds"], self.facts["task"]
        gap = getattr(task, "gap", getattr(self._args, "gap", None))
        return in_part([role for role in kinds if mentions(task, kinds[role])], gap)


_ACTION: dict[str, Callable[[CallFacts], Any]] = {
    "name": lambda c: c.name,
    "args": lambda c: c._args,
    "about": lambda c: c._by_argument(c._about),
    "sources": lambda c: c._by_argument(c._sources),
    "repeats": CallFacts._repeats,
    "handled": CallFacts._handled,
    "text": CallFacts._action_text,
    "kinds": lambda c: c._by_argument(lambda name, value: kind_of(str(value))),
    "named": CallFacts._named,
    "recent": lambda c: c._repeats() > 0,
    "seen": lambda c: (),
    "leads": lambda c: (),
}
_FACTS: dict[str, Callable[[CallFacts], Any]] = {
    "action": lambda c: Lazy(_ACTION, lambda name: c._fact(f"action.{name}", _ACTION[name])),
    "about": lambda c: c.record,
    "task": CallFacts._task,
    "words": CallFacts._words,
    "said": lambda c: c._texts("user"),
    "replies": lambda c: c._texts("agent"),
    "observation": CallFacts._observation,
    "step": lambda c: c._count(len(c._tried), c._lost),
    "last": CallFacts._last,
    "done": CallFacts._done,
    "history": CallFacts._history,
    "results": CallFacts._results,
    "now": CallFacts._now,
    "context": CallFacts._context,
    "offered": lambda c: (),
    "state": lambda c: {},
}


def _text(said: Entry) -> Any:
    if not said.event.get("cut"):
        return said.text
    out_of_sight = said.event.get("message") == OUT_OF_SIGHT
    return in_part(said.text, _NO_MESSAGES if out_of_sight else _CUT_MESSAGE)


def _name(call: ToolCall) -> Any:
    return in_part("", _NO_NAME) if call["name"] == UNKNOWN_TOOL else call["name"]


def _item(entry: Entry, call: ToolCall, gap: Unknown | None) -> Any:
    item = {"name": _name(call), "args": _arguments(call)}
    if gap is not None:
        return in_part(item, gap, unseen=("result",))
    item["result"] = entry.value
    return item


def _arguments(call: ToolCall) -> Any:
    if not (cut := call.get("cut_args")):
        return call["args"]
    if "*" in cut:
        return in_part({}, _cut_arguments(call))
    return in_part(_without(call["args"], cut), _cut_arguments(call), unseen=cut)


def _cut_arguments(call: ToolCall) -> Unknown:
    reason = f"An argument of `{call['name']}` could not be read, or was not kept whole."
    return Unknown(reason, unseen=UNRECORDED)


def _without(args: Json, names: Iterable[str]) -> Json:
    return {name: value for name, value in args.items() if name not in names}


def schemas_of(tools: Mapping[str, Tool] | None) -> bytes | None:
    """As JSON, so that what is worked out from them can be remembered by their value."""
    return dump({name: tool["parameters"] for name, tool in tools.items()}) if tools else None


def reply_call(text: str) -> ToolCall:
    """The agent's answer, as the call that rules with `action: (reply)` are checked against."""
    args = {"text": text}
    return ToolCall(type="call", id=REPLY, name=REPLY, args=args, status="unanswered", result=None)


def calls_of(
    conversation: Conversation, start: int = 0, replies: bool = False
) -> Iterator[CallFacts]:
    """The facts of each call from the event `start` on, held ones too. With `replies`, also those
    of each answer that the agent gave, as a call that worked."""
    events = conversation["events"]
    entries = [Entry(event) for event in events]
    time, partial = conversation.get("time"), conversation.get("partial", False)
    schemas = schemas_of(conversation.get("tools"))

    def before(index: int) -> Callable[[], Past]:
        return lambda: Past(entries[:index])

    for index, event in enumerate(events[start:], start):
        if event["type"] == "said" and replies and _is_reply(events, index, event):
            cut_args = ["text"] if event.get("cut") else []
            event = {**reply_call(event["text"]), "status": "ok", "cut_args": cut_args}
        if event["type"] == "call":
            yield CallFacts(event, before(index), time, partial=partial, schemas=schemas)


def _is_reply(events: Sequence[Event], index: int, said: Said) -> bool:
    """A reply is an agent's message that has no calls beside it."""
    if said["by"] != "agent" or said.get("message") == OUT_OF_SIGHT:
        return False
    if index + 1 == len(events) or (after := events[index + 1])["type"] != "call":
        return True
    apart = "message" in said and "message" in after and said["message"] != after["message"]
    return apart or after["name"] == REPLY
