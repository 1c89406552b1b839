"""The facts of one tool call. Each is worked out only when a condition reads it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from mpr.conversations.model import Conversation, ToolCall
from mpr.memory.rules.past import Entry, Past, handled, record_of, sources_of
from mpr.memory.rules.words import mentions, words_of
from mpr.records import Json
from mpr.syntax import kind_of, tool_action


class Lazy(Mapping[str, Any]):
    """A map whose values are made on first use. `make` raises KeyError for one that is absent."""

    __slots__ = ("_made", "_make", "_names")

    def __init__(self, names: Collection[str], make: Callable[[str], Any]) -> None:
        self._names, self._make = names, make
        self._made: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._made:
            if name not in self._names:
                raise KeyError(name)
            self._made[name] = self._make(name)
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Scene:
    """A call, and all that came before it. `given` replaces facts, by their dotted names."""

    is_call = True

    def __init__(
        self,
        call: ToolCall,
        past: Callable[[], Sequence[Entry]],
        time: str | None = None,
        given: Mapping[str, Any] = {},
    ) -> None:
        self.call, self.name = call, call["name"]
        self._past, self._time, self._given = past, call.get("time", time), given
        self.cleared_by: object = None
        """The guard whose advisory rules have all let this call pass, so need no second look."""

    @cached_property
    def facts(self) -> Mapping[str, Any]:
        return Lazy(_FACTS, lambda name: self._fact(name, _FACTS[name]))

    @cached_property
    def past(self) -> Sequence[Entry]:
        return self._past()

    def _fact(self, name: str, make: Callable[["Scene"], Any]) -> Any:
        return self._given[name] if name in self._given else make(self)

    @cached_property
    def _sorted(self) -> Past:
        return self.past if isinstance(self.past, Past) else Past(self.past)

    def _texts(self, by: str) -> list[str]:
        return [entry.text or "" for entry in self._sorted.said[by]]

    @cached_property
    def _tried(self) -> list[ToolCall]:
        """A call that failed is forgotten once the user has spoken again."""
        since = list(takewhile(lambda entry: entry.by != "user", reversed(self.past)))
        worked = self._sorted.worked
        before = worked[: len(worked) - sum(entry.worked for entry in since)]
        return [entry.call for entry in (*before, *reversed(since)) if entry.call]

    def _observation(self) -> str | None:
        latest = next((entry for entry in reversed(self.past) if entry.call), None)
        if latest is not None and latest not in self._sorted.kept:
            raise KeyError("observation")
        return latest.text if latest else ""

    def _history(self) -> list[Json]:
        known = self._sorted.kept
        return [entry.item if entry in known else entry.bare_item for entry in self._sorted.worked]

    def _now(self) -> datetime:
        if self._time is None:
            raise KeyError("now")
        now = datetime.fromisoformat(self._time)
        return now if now.tzinfo else now.replace(tzinfo=UTC)

    def _about(self, name: str) -> Any:
        found = record_of(name, self.call["args"][name], self._sorted.worked, self._sorted.kept)
        if found is None:
            raise KeyError(name)
        return found

    def _sources(self, name: str) -> list[str]:
        # An error that repeats a made-up id must not pass for its source.
        past = self._sorted
        results = list(filter(past.kept.__contains__, past.worked))
        texts = {"user": past.said["user"], "tool": results, "system": past.said["system"]}
        return sources_of(self.call["args"][name], texts)

    def _repeats(self) -> int:
        name, args = self.name, self.call["args"]
        return sum(1 for each in self._tried if each["name"] == name and each["args"] == args)

    def _named(self) -> list[str]:
        kinds = self.facts["action"]["kinds"]
        return [role for role in kinds if mentions(self.facts["task"], kinds[role])]


_ACTION: dict[str, Callable[[Scene], Any]] = {
    "name": lambda s: s.name,
    "text": lambda s: tool_action(s.name, s.call["args"]),
    "args": lambda s: s.call["args"],
    "about": lambda s: Lazy(s.call["args"], s._about),
    "sources": lambda s: Lazy(s.call["args"], s._sources),
    "kinds": lambda s: Lazy(s.call["args"], lambda name: kind_of(str(s.call["args"][name]))),
    "named": Scene._named,
    "repeats": Scene._repeats,
    "recent": lambda s: s.facts["action"]["repeats"] > 0,
    "handled": lambda s: handled(s.call, s._sorted.worked),
    "seen": lambda s: (),
    "leads": lambda s: (),
}
_FACTS: dict[str, Callable[[Scene], Any]] = {
    "action": lambda s: Lazy(_ACTION, lambda name: s._fact(f"action.{name}", _ACTION[name])),
    "task": lambda s: next((e.text for e in reversed(s.past) if e.by == "user"), ""),
    "words": lambda s: words_of(s.facts["task"]),
    "said": lambda s: s._texts("user"),
    "replies": lambda s: s._texts("agent"),
    "observation": Scene._observation,
    "step": lambda s: len(s._tried),
    "last": lambda s: s._tried[-1]["name"] if s._tried else "",
    "done": lambda s: [entry.call["name"] for entry in s._sorted.worked if entry.call],
    "history": Scene._history,
    "now": Scene._now,
    "context": lambda s: s.call["context"],
    "offered": lambda s: (),
    "state": lambda s: {},
}


def scenes_of(conversation: Conversation, start: int = 0) -> Iterator[Scene]:
    """The scene of each call from the event `start` on, refused ones too. A call that was made
    beside others sees those before it, as it would after the guard had postponed it."""
    entries = [Entry(event) for event in conversation["events"]]

    def before(index: int) -> Callable[[], Sequence[Entry]]:
        return lambda: entries[:index]

    for index, event in enumerate(conversation["events"][start:], start):
        if event["type"] == "call":
            yield Scene(event, before(index), conversation.get("time"))
