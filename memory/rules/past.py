"""A conversation's earlier events, with what rules ask of each worked out at most once."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from mpr.conversations.model import RAN, Event, ToolCall
from mpr.records import Json

KEPT_CHARS = 1_000_000
"""Rules see a conversation's newest results, up to this many characters in all."""
MAX_PHRASES = 32
"""An argument's further values are looked for word by word, so that its cost stays linear."""

# An address, an id or a decimal is one word. So is a date, even where a `T` joins a time to it.
_WORD = re.compile(r"\w+(?:[.@+-]\w+)*")
_PLAIN = re.compile(r"[a-z0-9_.@-]+")
_JOINS = re.compile(r"(?<=\d)t(?=\d\d:)")
_PADDING = re.compile(r"(?<=\d),(?=\d{3}\b)|(?<=\d)\.0{1,6}(?![\w.]?\w)")
_TRAILING_ZERO = re.compile(r"(?<=\d\.\d)0(?![\w.]?\w)")


class Entry:
    """One event of the past."""

    def __init__(self, event: Event) -> None:
        self.event = event
        self.call = event if event["type"] == "call" and event["status"] in RAN else None
        """Set only if the call reached its tool."""
        self.worked = self.call is not None and self.call["status"] == "ok"
        self.by = event["by"] if event["type"] == "said" else "tool"
        self.text = event["text"] if event["type"] == "said" else event["result"]

    @cached_property
    def value(self) -> Any:
        return parsed(self.text or "")

    @cached_property
    def item(self) -> Json:
        """As `history` holds it while its result is kept."""
        return self.bare_item | {"result": self.value}

    @cached_property
    def bare_item(self) -> Json:
        assert self.call is not None
        return {"name": self.call["name"], "args": self.call["args"]}

    @cached_property
    def arguments(self) -> Json:
        """In the form in which two calls' arguments are compared."""
        assert self.call is not None
        return {_stem(name): comparable(value) for name, value in self.call["args"].items()}

    @cached_property
    def keys(self) -> frozenset[str]:
        """Two calls that share none of these have no value in common."""
        return frozenset(v if isinstance(v, str) else "" for v in self.arguments.values())

    def may_hold(self, word: str) -> bool:
        """A quick look at the raw text, which spares most results a closer one. JSON may spell
        other characters than these with escapes."""
        return not _PLAIN.fullmatch(word) or word in self.folded

    @cached_property
    def folded(self) -> str:
        return (self.text or "").casefold().replace(",", "")

    @cached_property
    def objects(self) -> dict[str, list[Json]]:
        """A field's name -> the objects that have it: outer ones first, then later ones."""
        found: dict[str, list[Json]] = {}
        queue = [self.value]
        for value in queue:
            if isinstance(value, dict):
                for name in value:
                    found.setdefault(name, []).append(value)
                queue.extend(value.values())
            elif isinstance(value, list):
                queue.extend(reversed(value))
        return found

    @cached_property
    def phrase(self) -> str:
        if self.call is None or isinstance(self.value, str):
            return _phrase(self.value if self.call else self.text or "")
        return _phrase("\n".join(map(str, _leaves(self.value, keys=True))))

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(self.phrase.split())


class Past(list[Entry]):
    """Entries, also sorted by kind. It goes on from an `earlier` one without looking at that one's
    entries again, so a long thread costs a call little more than a short one. Do not change it."""

    def __init__(self, entries: Iterable[Entry] = (), earlier: "Past | None" = None) -> None:
        new = list(entries)
        super().__init__(earlier + new if earlier else new)
        self.worked: list[Entry] = [entry for entry in new if entry.worked]
        self.said: dict[str, list[Entry]] = {
            by: [entry for entry in new if entry.by == by] for by in ("user", "agent", "system")
        }
        self.kept: set[Entry] = kept(new)
        self._chars: int = sum(len(entry.text or "") for entry in new if entry.call)
        if earlier:
            self.worked = earlier.worked + self.worked
            self.said = {by: earlier.said[by] + said for by, said in self.said.items()}
            self._chars += earlier._chars
            self.kept = earlier.kept | self.kept if self._chars <= KEPT_CHARS else kept(self)


def parsed(text: str) -> Any:
    """A result as data if it is JSON, else as text. MCP servers send a list as several objects
    in a row."""
    values, at, text_ = [], 0, text.strip()
    try:
        while at < len(text_):
            value, at = _DECODER.raw_decode(text_, at)
            values.append(value)
            while at < len(text_) and text_[at].isspace():
                at += 1
    except (ValueError, RecursionError):
        return text
    if len(values) == 1:
        return values[0]
    return values if values and all(isinstance(value, dict) for value in values) else text


def kept(past: Sequence[Entry]) -> set[Entry]:
    """The calls whose results are within the cap. One that is over it alone is never kept."""
    found, room = set(), KEPT_CHARS
    for entry in reversed(past):
        if entry.call and entry.text is not None and len(entry.text) <= KEPT_CHARS:
            if (room := room - len(entry.text)) < 0:
                break
            found.add(entry)
    return found


def record_of(name: str, value: Any, results: Sequence[Entry], known: set[Entry]) -> Json | None:
    """The newest object that has this field with this value. A result that is no longer kept may
    have held a newer one than those before it, so the search ends there."""
    wanted = comparable(value)
    hint = wanted.casefold() if isinstance(wanted, str) else ""
    for entry in reversed(results) if value is not None else ():
        if entry not in known:
            break
        for found in entry.objects.get(name, ()) if entry.may_hold(hint) else ():
            if comparable(found[name]) == wanted:
                return found
    return None


def sources_of(value: Any, texts: Mapping[str, Sequence[Entry]]) -> list[str]:
    """Where a value appeared, as whole words in any letter case. A list or a map has the sources
    of its values, or none if one of them has none."""
    phrases = dict.fromkeys(_phrase(str(leaf)) for leaf in _leaves(value))
    if len(phrases) > MAX_PHRASES:
        words = {by: frozenset[str]().union(*(e.words for e in texts[by])) for by in texts}
        each = [{by for by in texts if words[by] >= set(p.split())} for p in phrases if p.strip()]
    else:
        each = [{by for by in texts if _appears(p, texts[by])} for p in phrases if p.strip()]
    return [by for by in texts if any(by in found for found in each)] if all(each) else []


def handled(call: ToolCall, worked: Sequence[Entry]) -> list[str]:
    """The tools that have worked on what this call is about."""
    ours = Entry({**call, "status": "ok"})
    keys = ours.keys
    likely = [entry for entry in worked if not keys.isdisjoint(entry.keys)]
    same = (entry for entry in likely if _same_subject(entry.arguments, ours.arguments))
    return list(dict.fromkeys(entry.bare_item["name"] for entry in same))


def _same_subject(theirs: Json, ours: Json) -> bool:
    """Whether two calls are about one thing: they agree on an argument, and they do not disagree
    on the first argument of either. Equal values alone are not enough: an amount of 5 is not
    customer 5."""
    shared = theirs.keys() & ours.keys()
    if any(theirs[name] != ours[name] for name in shared & {*list(theirs)[:1], *list(ours)[:1]}):
        return False
    if any(theirs[name] == ours[name] and _identifies(ours[name]) for name in shared):
        return True
    # Under other names, only a subject that is too particular to be equal by chance.
    subject = next(iter(ours.values()), None)
    particular = isinstance(subject, str) and len(subject) > 3 and not _is_number(subject)
    return particular and subject in theirs.values()


def comparable(value: Any) -> Any:
    """Tools write one id as 7, 7.0 or "7". True is not 1."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _identifies(value: Any) -> bool:
    return bool(value) and value is not True


def _is_number(text: str) -> bool:
    return text.replace(".", "").lstrip("-").isdigit()


def _stem(name: str) -> str:
    return name.lower().replace("_", "").removesuffix("id") or name


def _appears(phrase: str, entries: Sequence[Entry]) -> bool:
    words = set(phrase.split())
    longest = max(sorted(words), key=len)
    # Newest first, which is where a value most often comes from.
    likely: Iterable[Entry] = reversed(entries)
    if _PLAIN.fullmatch(longest):
        likely = (entry for entry in likely if longest in entry.folded)
    return any(words <= e.words and (len(words) == 1 or phrase in e.phrase) for e in likely)


def _phrase(text: str) -> str:
    text = _TRAILING_ZERO.sub("", _PADDING.sub("", _JOINS.sub(" ", text.casefold())))
    return f" {' '.join(_WORD.findall(text))} "


def _leaves(value: Any, keys: bool = False) -> Iterator[Any]:
    queue = [value]
    for each in queue:
        if isinstance(each, dict):
            queue.extend([*each, *each.values()] if keys else each.values())
        elif isinstance(each, list | tuple):
            queue.extend(each)
        elif each is not None:
            yield each


def _no_constant(name: str) -> None:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_constant=_no_constant)
