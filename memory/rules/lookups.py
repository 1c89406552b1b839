"""Looking a value up in a conversation's earlier events: the record of the thing that it names,
where it came from, and which tools have worked on it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from mpr.conversations.model import RAN, Event, ToolCall
from mpr.conversations.results import result_value
from mpr.records import Json

MAX_PHRASES = 32
"""An argument's further values are looked for word by word, so that its cost stays linear."""

# An address, an id or a decimal is one word. So is a date, even where a `T` joins a time to it.
_WORD = re.compile(r"\w+(?:[.@+-]\w+)*")
_PLAIN = re.compile(r"[a-z0-9_.@-]+")
_JOINS = re.compile(r"(?<=\d)t(?=\d\d:)")
_PADDING = re.compile(r"(?<=\d),(?=\d{3}\b)|(?<=\d)\.0{1,6}(?![\w.]?\w)")
_TRAILING_ZERO = re.compile(r"(?<=\d\.\d)0(?![\w.]?\w)")

_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+")
_READING = {"get", "read", "find", "fetch", "look", "lookup", "search", "list", "show", "view"}
_READING |= {"load", "query", "retrieve", "describe"}
# Words of a tool's name, or keys of a result, that do not say what kind of thing it holds.
_VAGUE = _READING | {"up", "all", "data", "result", "response", "record", "row", "item", "entry"}
_VAGUE |= {"value", "content", "body", "detail", "info", "status", "summary", "profile"}


class Place(NamedTuple):
    """An object within a result."""

    fields: Json
    under: str
    """The nearest key above it that says what it is, or '' for what the tool itself answered."""
    listed: bool


class Entry:
    """One earlier event, with what rules ask of it worked out at most once."""

    def __init__(self, event: Event) -> None:
        self.event = event
        self.call = event if event["type"] == "call" and event["status"] in RAN else None
        """Set only if the call reached its tool."""
        self.worked = self.call is not None and self.call["status"] == "ok"
        self.by = event["by"] if event["type"] == "said" else "tool"
        self.text = event["text"] if event["type"] == "said" else event["result"]

    @cached_property
    def value(self) -> Any:
        return result_value(self.text or "")

    @cached_property
    def arguments(self) -> Json:
        """In the form in which two calls' arguments are compared."""
        assert self.call is not None
        return {stem(name): comparable(value) for name, value in self.call["args"].items()}

    @cached_property
    def folded(self) -> str:
        """For a quick look at the raw text, which spares most results a closer one."""
        return (self.text or "").casefold().replace(",", "")

    @cached_property
    def objects(self) -> dict[str, list[Place]]:
        """A field's name -> the objects that have it: outer ones first, then later ones."""
        found: dict[str, list[Place]] = {}
        queue: list[tuple[Any, str, bool]] = [(self.value, "", False)]
        for value, under, listed in queue:
            if isinstance(value, dict):
                place = Place(value, under, listed)
                for name, item in value.items():
                    found.setdefault(name, []).append(place)
                    if isinstance(item, dict | list):
                        wraps = not _noun(name)
                        queue.append((item, under if wraps else name, listed))
            elif isinstance(value, list):
                queue.extend((item, under, True) for item in reversed(value))
        return found

    @cached_property
    def phrase(self) -> str:
        if self.call is None or isinstance(self.value, str):
            return _phrase(self.value if self.call else self.text or "")
        return _phrase("\n".join(map(str, _leaves(self.value, keys=True))))

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(self.phrase.split())


# The record of a thing


def record_of(key: str, value: Any, results: Sequence[Entry], tool: str) -> Json | None:
    """All that these results say of the thing whose `key` has this value. Each field comes from
    the newest result that has it. `tool` is the one that is about to be called.

    An order that names its customer is no record of that customer. Its fields are used only while
    the customer has not been looked up, and never in place of the customer's own.
    """
    wanted = comparable(value)
    # JSON may spell other characters than these with escapes.
    hint = wanted.casefold() if isinstance(wanted, str) and _PLAIN.fullmatch(wanted.lower()) else ""
    own: list[tuple[Entry, Place]] = []
    mention = None
    for entry in reversed(results) if value is not None else ():
        if hint not in entry.folded:
            continue
        naming = [p for p in entry.objects.get(key, ()) if comparable(p.fields[key]) == wanted]
        keyed = [p for p in naming if not _is_another_thing(entry, p, key, wanted)]
        if found := keyed or list(_under_its_own_key(entry, key, wanted)):
            own.append((entry, found[0]))
        elif naming and mention is None:
            mention = naming[0].fields
    if not stem(key):
        own = _of_one_kind(own, tool, wanted)
    if not own:
        return mention
    looked_up = any(only_reads(_name(entry)) for entry, _ in own)
    record = {} if looked_up or mention is None else dict(mention)
    for _, place in reversed(own):
        record |= place.fields
    return record


def _is_another_thing(entry: Entry, place: Place, key: str, wanted: Any) -> bool:
    """Whether an object that has the key plainly has an identity of its own."""
    ours, kind, fields = stem(key), _kind(entry, place), place.fields
    if not ours or name_parts(key)[-1:] != ("id",) or (kind and ours.endswith(kind)):
        return False
    if "id" in fields:
        return bool(comparable(fields["id"]) != wanted)
    # A receipt has an id of its own, but answers a call about our thing.
    if not place.listed and not place.under and wanted in entry.arguments.values():
        return False
    return bool(kind) and any(stem(name) == kind for name in fields)


def _under_its_own_key(entry: Entry, key: str, wanted: Any) -> Iterator[Place]:
    """The objects that have the value as their `id`, or as the `user_id` of a user. A number
    counts only where something says that it is the same kind of thing."""
    ours = stem(key)
    given = [name for name, value in entry.arguments.items() if value == wanted]
    word = isinstance(wanted, str) and not _is_number(wanted)
    unique = word and (bool(given) or (len(wanted) > 3 and bool(re.search(r"[\d@]", wanted))))
    for name, places in entry.objects.items() if ours else ():
        if not name.lower().endswith("id") or (stem(name) not in ("", ours) and not unique):
            continue
        for place in places:
            if comparable(place.fields[name]) != wanted or key in place.fields:
                continue
            kind = _kind(entry, place)
            same_kind = bool(kind) and ours.endswith(kind)
            fetched = ours in given and not place.listed and not place.under
            if stem(name) == "":
                if unique or same_kind or fetched:
                    yield place
            elif stem(name) == kind or (stem(name) == ours and (same_kind or fetched)):
                yield place


def _of_one_kind(
    found: list[tuple[Entry, Place]], tool: str, wanted: Any
) -> list[tuple[Entry, Place]]:
    """An argument that is named `id` does not say what it is the id of, but its tool's name may."""
    if isinstance(wanted, str) and not _is_number(wanted):
        return found
    kinds = [_kind(entry, place) for entry, place in found]
    named = [kind for kind in kinds if kind in map(_singular, name_parts(tool))]
    ours = next(filter(None, (*named, *kinds)), "")
    return [each for each, kind in zip(found, kinds, strict=True) if kind in (ours, "")]


def _kind(entry: Entry, place: Place) -> str:
    """What an object is, going by the key above it or else by its tool's name. It may be ''."""
    return _noun(place.under) if place.under else _noun(_name(entry), after_verb=True)


@lru_cache(maxsize=4096)
def _noun(name: str, after_verb: bool = False) -> str:
    """`order`, for `list_customer_orders` and for `get_order_details_by_email`."""
    words = name_parts(name)
    cut = next((n for n, word in enumerate(words) if word in ("by", "for", "of", "from")), None)
    nouns = [w for w in words[:cut] if w not in _VAGUE and _singular(w) not in _VAGUE]
    return _singular(nouns[-1]) if nouns and len(words) > after_verb else ""


def _singular(word: str) -> str:
    return re.sub(r"(?<=ss)es$|(?<=[^su])s$", "", re.sub(r"ies$", "y", word))


def _name(entry: Entry) -> str:
    return entry.call["name"] if entry.call else ""


@lru_cache(maxsize=4096)
def name_parts(name: str) -> tuple[str, ...]:
    """The words of `getOrder`, `get_order` or `shop.get-order`, in lower case."""
    return tuple(part.lower() for part in _NAME_PART.findall(name))


@lru_cache(maxsize=4096)
def stem(name: str) -> str:
    """`order`, for `order`, `order_id` and `orderId`. For `id` it is ''."""
    words = name_parts(name)
    return "".join(words[:-1] if words[-1:] == ("id",) else words)


def only_reads(name: str) -> bool:
    """Going by a tool's name, or by the first word of its description."""
    return any(_singular(word) in _READING for word in name_parts(name))


# Where a value came from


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


# The calls that were about the same thing


def handled(call: ToolCall, worked: Sequence[Entry]) -> list[str]:
    """The tools that have worked on what this call is about."""
    ours = Entry({**call, "status": "ok"}).arguments
    return list(dict.fromkeys(_name(e) for e in worked if _same_subject(e.arguments, ours)))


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
