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
# Like `id`, these make a key of the noun before them: an `invoice_number` names an invoice.
_KEYS = {"number", "no", "nr", "num", "code", "key", "ref", "reference", "uuid", "name"}


Place = tuple[Json, str, bool]
"""An object within a result; the nearest key above it that says what it is, or '' for what the
tool itself answered; and whether it is in a list."""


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
                place = value, under, listed
                for name, item in value.items():
                    found.setdefault(name, []).append(place)
                    if type(item) is dict or type(item) is list:
                        wraps = not _noun(name) and (name != "items" or _lists(_name(self)))
                        queue.append((item, under if wraps else name, listed))
            elif isinstance(value, list):
                queue.extend((item, under, True) for item in reversed(value))
        return found

    @cached_property
    def id_fields(self) -> list[str]:
        return [name for name in self.objects if name_parts(name)[-1:] == ("id",)]

    @cached_property
    def phrase(self) -> str:
        if self.call is None or isinstance(self.value, str):
            return _phrase(self.value if self.call else self.text or "")
        return _phrase("\n".join(map(str, _leaves(self.value, keys=True))))

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(self.phrase.split())


# The record of a thing


def record_of(
    key: str, value: Any, results: Sequence[Entry], tool: str, linked: bool = False
) -> Json | None:
    """All that these results say of the thing whose `key` has this value. Each field comes from
    the newest result that has it. `tool` is the one that is about to be called.

    An order that names its customer is no record of that customer. Its fields are used only while
    the customer has not been looked up, and never if the value was `linked` from such a record.
    """
    wanted = comparable(value)
    # JSON may spell other characters than these with escapes.
    hint = wanted.casefold() if isinstance(wanted, str) and _PLAIN.fullmatch(wanted.lower()) else ""
    found: list[_Found] = []
    for entry in reversed(results) if value is not None else ():
        naming = list(_objects_with(entry, key, wanted)) if hint in entry.folded else []
        found += (
            naming if any(each.asked for each in naming) else _answer(entry, key, wanted) + naming
        )
    if len(found) < 2 and not linked:
        return found[0].fields if found else None
    if not stem(key):
        found = _of_one_kind(found, tool, wanted)
    looked_up = {each.kind for each in found if each.asked and only_reads(_name(each.entry))}
    has_id = any(comparable(each.fields.get("id")) == wanted for each in found)
    own: dict[Entry, Json] = {}
    others = []
    for each in found:
        if _is_the_thing(each, key, wanted, looked_up, has_id, linked):
            own.setdefault(each.entry, each.fields)
        else:
            others.append(each.fields)
    stand_in = others and not linked and not any(only_reads(_name(entry)) for entry in own)
    record = dict(others[0]) if stand_in else {}
    for fields in reversed(own.values()):
        record |= fields
    return record or None


def unread_repeat(key: str, value: Any, results: Sequence[Entry]) -> int | None:
    """The place of the newest look-up that gave a record of the thing once, and now gave something
    else, such as prose. The thing may have changed, in a way that rules cannot read."""
    wanted, place = comparable(value), None
    gave: list[tuple[str, Json]] = []
    for number, entry in enumerate(results):
        if only_reads(_name(entry)) and wanted in entry.arguments.values():
            asked = _name(entry), entry.arguments
            if _answer(entry, key, wanted) or any(_objects_with(entry, key, wanted)):
                gave.append(asked)
            elif entry.value and isinstance(entry.value, str) and asked in gave:
                place = number
    return place


class _Found(NamedTuple):
    """An object that has the value."""

    entry: Entry
    fields: Json
    kind: str
    """What it is, going by the key above it or else by its tool's name. It may be ''."""
    asked: bool
    """It is the answer to a call that was given the value."""


def _objects_with(entry: Entry, key: str, wanted: Any) -> Iterator[_Found]:
    """Those that have the value under `key`, then those that have it under a key of their own,
    such as `id`. There a number counts only where something says that it is the same kind of
    thing."""
    ours, tool = stem(key), _noun(_name(entry), after_verb=True)
    given = [name for name, value in entry.arguments.items() if value == wanted]

    def having(name: str) -> Iterator[_Found]:
        for fields, under, listed in entry.objects.get(name, ()):
            if comparable(fields[name]) == wanted:
                kind = _noun(under) if under else tool
                answer = not listed and (not under or kind in (tool, ours))
                yield _Found(entry, fields, kind, bool(given) and answer)

    yield from having(key)
    word = isinstance(wanted, str) and not _is_number(wanted)
    unique = word and len(wanted) > 3 and bool(re.search(r"[\d@]", wanted))
    read_by = given[:1] if word and only_reads(_name(entry)) else ()
    echoes = [name for name in entry.objects if stem(name) in read_by] if read_by else []
    for name in dict.fromkeys(entry.id_fields + echoes) if ours else ():
        theirs = stem(name)
        for each in having(name) if name != key else ():
            if theirs in ("", ours):
                same_kind = bool(each.kind) and ours.endswith(each.kind)
                fits = unique or same_kind or (each.asked and (word or ours in given))
            else:
                fits = (unique and theirs == each.kind) or (each.asked and theirs in read_by)
            if fits:
                yield each


def _answer(entry: Entry, key: str, wanted: Any) -> list[_Found]:
    """What a look-up by this very argument gave, though it does not repeat the key."""
    ours, tool = stem(key), _name(entry)
    if next(iter(entry.arguments.items()), None) != (ours, wanted) or not only_reads(tool):
        return []
    fields, kind = entry.value, _noun(tool, after_verb=True)
    if isinstance(fields, dict) and len(fields) == 1:
        [(name, inner)] = fields.items()
        fields = inner if isinstance(inner, dict) and _noun(name) in ("", kind, ours) else fields
    if isinstance(fields, dict) and list(fields) == [wanted]:
        fields = fields[wanted]
    if not isinstance(fields, dict) or not fields or key in fields:
        return []
    another = kind and not ours.endswith(kind) and any(stem(name) in ("", kind) for name in fields)
    return [] if another else [_Found(entry, fields, kind, asked=True)]


def _is_the_thing(
    found: _Found, key: str, wanted: Any, looked_up: set[str], has_id: bool, linked: bool
) -> bool:
    """False for an object that only refers to it. `looked_up` are the kinds of object that came
    back when the value itself was looked up. `has_id`: some object has the value as its `id`."""
    _, fields, kind, asked = found
    ours, is_id = stem(key), name_parts(key)[-1:] == ("id",)
    if not ours or comparable(fields.get(key)) != wanted:
        return True
    *named, last = name_parts(key)
    if kind and (ours.endswith(kind) or (last in _KEYS and "".join(named).endswith(kind))):
        return True
    if is_id and "id" in fields:
        return bool(comparable(fields["id"]) == wanted)
    # A receipt has an id of its own, but answers a call about our thing.
    if asked or (kind and kind in looked_up):
        return True
    # A charge names its card, but the charge's amount is not the card's.
    if kind and has_id:
        return False
    has_own_key = bool(kind) and any(stem(name) in ("", kind) for name in fields)
    if linked:
        return not has_own_key and next(iter(fields)) == key
    return not (has_own_key and (is_id or bool(looked_up - {""})))


def _of_one_kind(found: list[_Found], tool: str, wanted: Any) -> list[_Found]:
    """An argument that is named `id` does not say what it is the id of, but its tool's name may."""
    if isinstance(wanted, str) and not _is_number(wanted):
        return found
    kinds = [each.kind for each in found]
    named = [kind for kind in kinds if kind in map(_singular, name_parts(tool))]
    ours = next(filter(None, (*named, *kinds)), "")
    return [each for each in found if each.kind in (ours, "")]


@lru_cache(maxsize=4096)
def _noun(name: str, after_verb: bool = False) -> str:
    """`order`, for `list_customer_orders` and for `get_order_details_by_email`."""
    words = name_parts(name)
    cut = next((n for n, word in enumerate(words) if word in ("by", "for", "of", "from")), None)
    nouns = [w for w in words[:cut] if w not in _VAGUE and _singular(w) not in _VAGUE]
    return _singular(nouns[-1]) if nouns and len(words) > after_verb else ""


def _lists(tool: str) -> bool:
    """Whether the `items` of its result are what it was asked for, and not parts of one thing."""
    return any(
        word in ("list", "search") or word != _singular(word)
        for word in name_parts(tool)
        if word in _READING or _noun(word)
    )


@lru_cache(maxsize=4096)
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
    phrases = {_phrase(str(leaf)): f'"{leaf}"' for leaf in _leaves(value)}
    if len(phrases) > MAX_PHRASES:
        words = {by: frozenset[str]().union(*(e.words for e in texts[by])) for by in texts}
        each = [{by for by in texts if words[by] >= set(p.split())} for p in phrases if p.strip()]
    else:
        each = [
            {by for by in texts if _appears(p, phrases[p], texts[by])} for p in phrases if p.strip()
        ]
    return [by for by in texts if any(by in found for found in each)] if all(each) else []


def _appears(phrase: str, quoted: str, entries: Sequence[Entry]) -> bool:
    # Most values are copied from JSON, which then need not be taken apart.
    if any(quoted in (entry.text or "") for entry in entries):
        return True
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
    values = list(ours.values())
    likely = (e for e in worked if any(map(values.__contains__, e.arguments.values())))
    return list(dict.fromkeys(_name(e) for e in likely if _same_subject(e.arguments, ours)))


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
