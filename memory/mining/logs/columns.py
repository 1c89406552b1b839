"""A tool's logged calls as a flat table: a column for each value that a condition could read.

Columns are found in the logs themselves: the arguments, the host's context, the records that the
arguments point to, the records that those point to, and the newest result of each other tool.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpr.errors import InputError
from mpr.memory.rules.call_facts import CallFacts
from mpr.memory.rules.cel import Unknown, condition
from mpr.memory.rules.lookups import name_parts

Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Indexes = NDArray[np.intp]

MIN_CALLS = 4
MIN_TASKS = 3
"""A value or a word that fewer tasks share may be one task's own, so no rule quotes it."""
MAX_CHOICES = 12
MAX_FIELDS = 40
MAX_COLUMNS = 150
MAX_DEPTH = 5
MAX_LINKS = 2
SAMPLE = 40

_PLAIN_NAME = re.compile(r"(?!(in|true|false|null)$)[A-Za-z_]\w*", re.ASCII)
_CHOICE = re.compile(r"(?!.*\d\d)[^\W\d_][\w ./-]{0,39}")
_IDENTIFYING = re.compile(
    r"(^| )(id|uuid|no|user|login|owner|author|sender|recipient|by|(first|last|full|user) ?name)s?$"
)
_TIME_DIGITS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d|[12]\d{9}(\d{3})?")
_YEAR_LAST = re.compile(r"(\d\d)([./-])(\d\d)\2(?:19|20)\d\d\b")
_NUMERAL = re.compile(
    r"([$€£¥]|[A-Z]{3} )?-?(?:0|[1-9]\d{0,8}|[1-9]\d{0,2}(,\d{3})+)(?:\.\d+)?( ?%| [^\W\d]{1,8})?"
)
_LABEL = re.compile(r"(?:^|(?<=\n)|(?<=[,;|] ))(?:- )?([^\W\d][\w ]{0,30})(: |=)(?=\S)")
_ENVELOPES = {"attributes", "body", "data", "fields", "properties", "response", "result", "results"}
_GETTING = {"get", "fetch", "read", "show", "view", "look", "lookup", "up", "details", "info"}


@dataclass(frozen=True)
class Call:
    facts: CallFacts
    run: int
    task: str


@dataclass(frozen=True)
class Loop:
    """How the items of a list belong to calls. `test` and `says` have a {} for an item's own."""

    over: "Column"
    test: str
    says: str
    calls: Indexes


@dataclass(frozen=True)
class Column:
    path: str
    """In CEL."""
    name: str
    """In words."""
    field: str
    guards: tuple[str, ...]
    """The tests that it is there, outermost first."""
    values: Sequence[Any]
    """One for each call, or for each item of `loop`. None where it is not there."""
    tasks: Sequence[str]
    price: float = 0.0
    """How far-fetched it is, as a log of odds."""
    loop: Loop | None = None
    own_guards: int = 0
    """How many of the last guards test for itself, and not for what holds it."""
    is_argument: bool = False
    """It is a whole argument, and no part of one."""

    @cached_property
    def present(self) -> Flags:
        return np.array([value is not None for value in self.values], dtype=np.bool_)

    @property
    def calls(self) -> Indexes:
        """The call that each value belongs to."""
        return self.loop.calls if self.loop else np.arange(len(self.values))

    def mostly(self, test: Callable[[Any], object]) -> bool:
        values = [value for value in self.values if value is not None]
        found = [bool(test(value)) for value in values[:: len(values) // (5 * SAMPLE) + 1]]
        return sum(found) >= 0.8 * len(found)

    @cached_property
    def kind(self) -> str:
        if self.mostly(lambda value: isinstance(value, Mapping)):
            return "map"
        if self.mostly(lambda value: isinstance(value, list | tuple)):
            return "list"
        if _IDENTIFYING.search(" ".join(name_parts(self.field))):
            return "id"
        if self.reading:
            return "time" if self.reading.startswith("timestamp") else "number"
        return "choice" if self.choices else "text"

    @cached_property
    def reading(self) -> str | None:
        """How a condition reads it as a time or a number, with a {} for its path."""
        if self.mostly(_is_time):
            return "timestamp({})"
        if self.mostly(lambda value: type(value) in (int, float)):
            return "{}"
        if self.mostly(lambda value: isinstance(value, str)):
            texts = [value for value in self.values if isinstance(value, str)]
            return _date_reading(texts) or _number_reading(texts)
        return None

    @cached_property
    def choices(self) -> list[str | bool]:
        """Its values, if it takes one of a few plain words, as a status does."""
        plain = (v if isinstance(v, bool) or _is_choice(v) else None for v in self.values)
        return self.shared(list(plain))

    def shared(self, values: Sequence[Any]) -> list[Any]:
        """Of values that stand for its own: those that several tasks share, if they are few and
        cover most of it."""
        tasks = defaultdict(set)
        for value, task in zip(values, self.tasks, strict=True):
            tasks[value].add(task)
        common = {value for value in tasks if value is not None and len(tasks[value]) >= MIN_TASKS}
        covered = sum(value in common for value in values) >= 0.8 * self.present.sum()
        return sorted(common, key=str) if covered and len(common) <= MAX_CHOICES else []

    @property
    def in_arguments(self) -> bool:
        return self.path.startswith("action.args")


class Columns:
    """All that can be read at these calls. Replies have no `arguments`, but a `trigger`: the tool
    that they come after."""

    def __init__(
        self, calls: Sequence[Call], arguments: Collection[str] = (), trigger: str | None = None
    ) -> None:
        self.calls = calls
        self.tasks = [call.task for call in calls]
        self.all: list[Column] = []
        self._values: dict[str, list[Any]] = {}
        self._records: list[Column] = []
        done = (name for call in calls for name in dict.fromkeys(call.facts.facts["done"]))
        self.earlier_tools = _commonest(done)
        if trigger:
            self._add_arguments_of(trigger)
        else:
            self._add_arguments(arguments)
        if (context := self.read("context", "the context")).present.all():
            self._add(context)
        for tool in self.earlier_tools:
            path = select("results", tool)
            result = self.read(path, _result_name(tool), (has("results", tool),), 0.7)
            self._add(replace(result, field=tool))

    def read(
        self, path: str, name: str, guards: tuple[str, ...] = (), price: float = 0.0
    ) -> Column:
        """The column of any expression. One that is too long for a condition has no values."""
        if path not in self._values:
            self._values[path] = [None] * len(self.calls)
            with suppress(InputError):
                found = map(condition(path).value, (call.facts.facts for call in self.calls))
                self._values[path] = [None if isinstance(v, Unknown) else v for v in found]
        return Column(path, name, "", guards, self._values[path], self.tasks, price)

    def apply(self, column: Column, expression: str, step: int = 1) -> list[Any]:
        """An expression in `x` for each of the column's values, or for each `step`th. It gives None
        for no value, and an Unknown for one that does not fit."""
        value_of = condition(expression).value
        return [
            None if value is None else value_of({"x": value, **self._scopes[call]})
            for value, call in zip(column.values[::step], column.calls[::step], strict=True)
        ]

    @cached_property
    def _scopes(self) -> list[dict[str, Any]]:
        return [
            {"about": call.facts.record} | ({"now": now} if now else {})
            for call, now in zip(self.calls, self.read("now", "").values, strict=True)
        ]

    def dated(self, column: Column) -> Column:
        """Its values at the calls whose time was logged. The others say nothing of an age."""
        pairs = zip(column.values, column.calls, strict=True)
        values = [value if "now" in self._scopes[call] else None for value, call in pairs]
        return replace(column, values=values)

    def _add_arguments(self, names: Collection[str]) -> None:
        for field in _fields(self.read("action.args", "")):
            if field.field in names:
                self._add(replace(field, is_argument=True), 1)
        self._follow_links(MAX_LINKS + 1)

    def _add_arguments_of(self, tool: str) -> None:
        made = f"history.filter(h, h.name == {quoted(tool)}).map(h, h.args)"
        test = f"history.exists(h, h.name == {quoted(tool)} && {{}})"
        self._add(_items(self.read(made, ""), "h.args", test, "{}"), 1)
        self._follow_links(MAX_LINKS)

    def _follow_links(self, steps: int) -> None:
        """Add the records that the columns point to, then those that these point to."""
        start = 0
        for step in range(steps):
            pointers, start = list(filter(_may_point, self.all[start:])), len(self.all)
            for record in filter(None, map(self._record, pointers)):
                self._add(replace(record, price=record.price + 0.3 * bool(step)))

    def _record(self, pointer: Column) -> Column | None:
        """What it points to. The record may have that value under another name."""
        step = int(pointer.present.sum()) // SAMPLE + 1
        tried = sum(value is not None for value in pointer.values[::step])

        def found(key: str) -> int:
            records = self.apply(pointer, f"about(x, {quoted(key)})", step)
            return sum(isinstance(each, Mapping) for each in records)

        counts = {key: found(key) for key in self._keys(pointer, step)}
        key = max(counts, key=counts.__getitem__, default="")
        # An amount may equal that of some record by chance, where an id seldom fails to.
        enough = counts.get(key, 0) > tried * (0.1 if pointer.kind == "id" else 0.5)
        name, field = _noun(pointer), pointer.field
        if pointer.is_argument:
            guards = (*pointer.guards, has("action.about", field))
            own = self.read(select("action.about", field), name, guards)
            there = own.present[::step].sum()
            if there >= counts.get(key, 0) and there > tried * (pointer.kind != "id") / 2:
                return own
        if not enough:
            return None
        plain = pointer.path.endswith(f".{key}")
        path = f"about({pointer.path})" if plain else f"about({pointer.path}, {quoted(key)})"
        records = self.apply(pointer, f"about(x, {quoted(key)})")
        values = [each if isinstance(each, Mapping) else None for each in records]
        return _part(pointer, path, name, "", values, (f"has({path})",))

    def _keys(self, pointer: Column, step: int) -> list[str]:
        """The names that it may have in its record: its own, and that of a look-up's argument."""
        names = Counter(
            name
            for value, call in zip(pointer.values[::step], pointer.calls[::step], strict=True)
            for earlier in self.calls[call].facts.past.worked
            for name, given in (earlier.call["args"] if earlier.call else {}).items()
            if value is not None and given == value
        )
        own = [] if pointer.kind in ("number", "choice") and not names else [pointer.field]
        if pointer.path == "i":
            own = [pointer.field.removesuffix("s"), "id"]
        # The argument's name goes first, since a refusal can then name the tool that takes it.
        keys = dict.fromkeys([*(name for name, _ in names.most_common(1)), *own])
        return sorted(keys, key=lambda key: key == "id")

    def _add(self, column: Column, depth: int = 0) -> None:
        """Add it, or else its fields."""
        if column.present.sum() < MIN_CALLS or len(self.all) >= MAX_COLUMNS:
            return
        if column.kind == "map":
            if depth < MAX_DEPTH and not self._is_known(column):
                self._records += [] if column.loop else [column]
                for field in _fields(column):
                    self._add(field, depth + 1)
        elif not any(_repeats(column, other) for other in self.all):
            self.all.append(column)
            if column.kind == "list" and not column.loop:
                self._add_items(column)
            elif column.kind == "text" and not column.loop and not column.in_arguments:
                self._add_labelled(column)

    def _is_known(self, column: Column) -> bool:
        """Whether it is a record that has been reached another way, or a list with one in it."""
        if column.loop:
            return False
        known = 0
        for place, value in enumerate(column.values):
            records = [each.values[place] for each in self._records if not each.in_arguments]
            items = value if isinstance(value, list | tuple) else [value]
            known += any(_is_part(item, record) for item in items for record in records)
        return bool(known >= (0.9 if column.kind == "map" else 0.5) * column.present.sum())

    def _add_items(self, many: Column) -> None:
        # Of a search's results, only the one that the agent picked bears on its call.
        if self._is_known(many):
            return
        start, says = len(self.all), f"{{}} for some item of {many.name}"
        items = _items(many, "i", f"{many.path}.exists(i, {{}})", says)
        self._add(replace(items, price=many.price + (0.5 if many.in_arguments else 1.5)), 1)
        for each in self.all[start:]:
            if each.kind == "number" and each.reading and each.present.all():
                path = f"{many.path}.map(i, {each.reading.format(each.path)}).sum()"
                name = " ".join(filter(None, ("the total", each.name, "of", many.name)))
                self._add(self.read(path, name, many.guards, many.price + 1))

    def _add_labelled(self, text: Column) -> None:
        """The fields of a text such as "state: open, value: 7"."""
        texts = [value for value in text.values if isinstance(value, str)]
        for label in _commonest(m[1] + m[2] for each in texts for m in _LABEL.finditer(each)):
            ends = (re.search(r"\n|[,;|] ", each.partition(label)[2]) for each in texts)
            end = next(iter(_commonest(found[0] for found in ends if found)), "\n")
            path = f"{text.path}.split({quoted(label)})[1].split({quoted(end)})[0]"
            field, there = label.rstrip(":= "), f"{text.path}.contains({quoted(label)})"
            values = self.read(path, "").values
            self._add(_part(text, path, _field_name(text, field), field, values, (there,)))


def _part(
    whole: Column, path: str, name: str, field: str, values: Sequence[Any], there: tuple[str, ...]
) -> Column:
    """A column that is reached through another, wherever the tests `there` hold."""
    column = replace(whole, path=path, name=name, field=field, values=values, is_argument=False)
    if whole.loop is None:
        # Guards that the logs never need would only take a deep rule past the limit of its length.
        needed = whole.path == "action.args" or column.present.sum() < whole.present.sum()
        there = there if needed else ()
        return replace(column, guards=whole.guards + there, own_guards=len(there))
    if column.present.all():
        return column
    test = whole.loop.test.replace("{}", " && ".join([*there, "{}"]))
    return replace(column, loop=replace(whole.loop, test=test))


def _items(many: Column, path: str, test: str, says: str) -> Column:
    lists = [value if isinstance(value, list | tuple) else () for value in many.values]
    calls = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
    values = [item for each in lists for item in each]
    tasks = [many.tasks[n] for n in calls.tolist()]
    loop = Loop(many, test, says, calls)
    return Column(path, "", many.field, many.guards, values, tasks, many.price, loop)


def _fields(record: Column) -> Iterator[Column]:
    maps = [value if isinstance(value, Mapping) else {} for value in record.values]
    for field in _commonest(name for each in maps for name in each):
        # A map whose keys are ids or dates has no fields to speak of.
        if not isinstance(field, str) or len(field) > 60 or re.search(r"\d{3}|[@{}`]", field):
            continue
        path, values = select(record.path, field), [each.get(field) for each in maps]
        own: tuple[str, ...] = (has(record.path, field),)
        nulls = any(field in each and each[field] is None for each in maps)
        if nulls and record.path != "action.args":
            own += (f"{path} != null",)
        yield _part(record, path, _field_name(record, field), field, values, own)


def _field_name(record: Column, field: str) -> str:
    """Such as "the order's `total`", whatever envelopes lie between the two."""
    name = re.sub(r"`(\w+)`$", lambda m: "" if m[1].lower() in _ENVELOPES else m[0], record.name)
    if name.endswith("`"):
        return f"{name[:-1]}.{field}`"
    if not name or name.endswith(" "):
        return f"{name}`{field}`"
    return f"{name.removesuffix(' result')} `{field}`" if "`" in name else f"{name}'s `{field}`"


def _result_name(tool: str) -> str:
    """Such as "the ledger" for `get_ledger`."""
    verb, *words = name_parts(re.split(r"[.:/]|__", tool)[-1]) or ("",)
    nouns = [word for word in words if word not in _GETTING]
    if verb in _GETTING and 0 < len(nouns) < 3 and not nouns[-1].endswith("s"):
        return f"the {' '.join(nouns)}"
    return f"`{tool}`'s result"


def _is_part(part: Any, record: Any) -> bool:
    both = isinstance(part, Mapping) and isinstance(record, Mapping)
    return both and len(part) > 1 and all(record.get(name) == part[name] for name in part)


def _repeats(column: Column, other: Column) -> bool:
    """Whether an earlier column has the same field of the same record, reached another way."""
    if not column.field or column.field != other.field or column.loop or other.loop:
        return False
    same = sum(a is not None and a == b for a, b in zip(column.values, other.values, strict=True))
    share = 1.0 if other.in_arguments or column.kind == "choice" else 0.9
    return bool(same >= share * column.present.sum())


def _may_point(column: Column) -> bool:
    whole = column.kind == "number" and column.mostly(lambda value: str(value).isdigit())
    named = column.kind == "choice" and not isinstance(column.choices[0], bool)
    return bool(column.field) and (whole or named or column.kind in ("id", "text"))


def _noun(pointer: Column) -> str:
    """What an id stands for: "the order" for `order_id`."""
    words = " ".join(name_parts(pointer.field))
    return "the " + (re.sub(r"(^| )(id|uuid|no|number|ref|code|name)s?$", "", words) or "record")


def _commonest(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).most_common(MAX_FIELDS) if count >= MIN_CALLS]


def _is_time(value: Any) -> bool:
    if type(value) in (int, float):
        # Epoch seconds or milliseconds, from 2001 to 2065.
        return bool(1e9 < value < 3e9 or 1e12 < value < 3e12)
    if not isinstance(value, str) or (value.isdigit() and not _TIME_DIGITS.fullmatch(value)):
        return False
    return 8 <= len(value) < 60 and isinstance(
        condition("timestamp(x)").value({"x": value}), datetime
    )


def _date_reading(texts: Sequence[str]) -> str | None:
    """For dates such as 03/06/2025. Only the values can show whether the day comes first."""
    found = [match for text in texts if (match := _YEAR_LAST.match(text))]
    first, second = (any(int(match[group]) > 12 for match in found) for group in (1, 3))
    if len(found) < 0.8 * len(texts) or first == second:
        return None
    spans = ("6, 10", "3, 5", "0, 2") if first else ("6, 10", "0, 2", "3, 5")
    parts = " + ".join(f"d.substring({span})" for span in spans)
    return f"timestamp(cel.bind(d, {{}}, {parts}))"


def _number_reading(texts: Sequence[str]) -> str | None:
    """For numbers as text, such as "$1,200.50" or "80%", if nearly all have the same unit."""
    found = [match for text in texts if (match := _NUMERAL.fullmatch(text))]
    units = Counter(match.group(1, 3) for match in found).most_common(1)
    if not units or units[0][1] < 0.8 * len(texts):
        return None
    marks = [*units[0][0], "," if any(match[2] for match in found) else None]
    return "double({}" + "".join(f".replace({quoted(m)}, '')" for m in marks if m) + ")"


def _is_choice(value: Any) -> bool:
    return isinstance(value, str) and bool(_CHOICE.fullmatch(value))


def select(path: str, field: str) -> str:
    return f"{path}.{field}" if _PLAIN_NAME.fullmatch(field) else f"{path}[{quoted(field)}]"


def has(path: str, field: str) -> str:
    return f"has({path}.{field})" if _PLAIN_NAME.fullmatch(field) else f"{quoted(field)} in {path}"


def quoted(value: str | bool) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return f"'{text[1:-1]}'" if isinstance(value, str) and "'" not in value else text
