"""A tool's logged calls as a flat table: a column for each value that a condition could read.

Columns are found in the logs themselves: the arguments, the host's context, the records that the
arguments point to, the records that those point to, and the newest result of each other tool.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpr.memory.rules.call_facts import CallFacts
from mpr.memory.rules.cel import Unknown, condition

Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Indexes = NDArray[np.intp]

MIN_CALLS = 4
MIN_TASKS = 3
"""A value or a word that fewer tasks share may be one task's own, so no rule quotes it."""
MAX_CHOICES = 12
MAX_FIELDS = 40
MAX_COLUMNS = 150
MAX_DEPTH = 3
MAX_LINKS = 2

_PLAIN_NAME = re.compile(r"(?!(in|true|false|null)$)[A-Za-z_]\w*", re.ASCII)
_CHOICE = re.compile(r"(?!.*\d\d)[^\W\d_][\w ./-]{0,39}")
_IDENTIFYING = re.compile(
    r"(?i:(^|_)(id|uuid|user|login|owner|author|sender|recipient|by|(first|last|full|user)_?name))s?$"
    r"|[a-z](Id|ID|By)s?$"
)
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\w{3}, \d\d? \w{3} \d{4}")
_NUMERAL = re.compile(r"-?(0|[1-9]\d{0,8})(\.\d+)?")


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

    @cached_property
    def present(self) -> Flags:
        return np.array([value is not None for value in self.values], dtype=np.bool_)

    def mostly(self, test: Callable[[Any], object]) -> bool:
        found = [bool(test(value)) for value in self.values if value is not None]
        return sum(found) >= 0.8 * len(found)

    @cached_property
    def kind(self) -> str:
        if self.mostly(lambda value: isinstance(value, Mapping)):
            return "map"
        if self.mostly(lambda value: isinstance(value, list | tuple)):
            return "list"
        if _IDENTIFYING.search(self.field):
            return "id"
        if self.mostly(_is_time):
            return "time"
        if self.mostly(lambda value: type(value) in (int, float)):
            return "number"
        if self.mostly(lambda value: isinstance(value, str) and _NUMERAL.fullmatch(value)):
            return "numeral"
        return "choice" if self.choices else "text"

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
    def is_argument(self) -> bool:
        return self.path.startswith("action.args") and len(self.guards) == 1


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
        done = (name for call in calls for name in dict.fromkeys(call.facts.facts["done"]))
        self.earlier_tools = _commonest(done)
        if trigger:
            self._add_arguments_of(trigger)
        else:
            self._add_arguments(arguments)
        if (context := self.read("context", "the host")).present.all():
            self._add(context)
        for tool in self.earlier_tools:
            path = select("results", tool)
            result = self.read(path, f"`{tool}`'s result", (has("results", tool),), 0.7)
            self._add(replace(result, field=tool))

    def read(
        self, path: str, name: str, guards: tuple[str, ...] = (), price: float = 0.0
    ) -> Column:
        """The column of any expression."""
        if path not in self._values:
            found = map(condition(path).value, (call.facts.facts for call in self.calls))
            self._values[path] = [None if isinstance(each, Unknown) else each for each in found]
        return Column(path, name, "", guards, self._values[path], self.tasks, price)

    def apply(self, column: Column, expression: str) -> list[Any]:
        """An expression in `x` for each of the column's values. It gives None for no value, and
        an Unknown for one that does not fit."""
        value_of = condition(expression).value
        calls = column.loop.calls if column.loop else range(len(self.calls))
        return [
            None if value is None else value_of({"x": value, **self._clocks[call]})
            for value, call in zip(column.values, calls, strict=True)
        ]

    @cached_property
    def _clocks(self) -> list[dict[str, Any]]:
        return [{"now": now} if now else {} for now in self.read("now", "").values]

    @property
    def dated(self) -> bool:
        return all(self._clocks)

    def _add_arguments(self, names: Collection[str]) -> None:
        fields = _fields(self.read("action.args", ""))
        arguments = [new for each in fields if each.field in names for new in self._add(each, 1)]
        links = [
            (each, select("action.about", each.field), has("action.about", each.field))
            for each in arguments
            if each.is_argument and _may_point(each)
        ]
        for step in range(MAX_LINKS + 1):
            found = []
            for pointer, path, guard in links:
                record = self.read(path, _noun(pointer), (*pointer.guards, guard), 0.3 * step)
                # An amount may equal that of some record by chance, where an id seldom fails to.
                if pointer.kind == "id" or record.present.sum() >= pointer.present.sum() / 2:
                    found += self._add(record)
            links = [(each, path, f"has({path})") for each in found if (path := self._link(each))]

    def _link(self, pointer: Column) -> str | None:
        """The record that a field points to, if it is an id or calls are often made with it. They
        may give it another name."""
        if not _may_point(pointer) or not _PLAIN_NAME.fullmatch(pointer.field):
            return None
        names = Counter(
            name
            for arguments, value in zip(self._earlier_arguments, pointer.values, strict=True)
            for name, given in arguments
            if given == value
        )
        key = max(names, key=names.__getitem__, default="")
        often = names[key] >= pointer.present.sum() / 4
        if often and key not in (pointer.field, "id"):
            return f"about({pointer.path}, {quoted(key)})"
        return f"about({pointer.path})" if often or pointer.kind == "id" else None

    @cached_property
    def _earlier_arguments(self) -> list[list[tuple[str, Any]]]:
        histories = (call.facts.facts["history"] for call in self.calls)
        return [[pair for each in made for pair in each["args"].items()] for made in histories]

    def _add_arguments_of(self, tool: str) -> None:
        made = f"history.filter(h, h.name == {quoted(tool)}).map(h, h.args)"
        test = f"history.exists(h, h.name == {quoted(tool)} && {{}})"
        self._add_items(self.read(made, ""), "h.args", test, "{} in that call")

    def _add(self, column: Column, depth: int = 0) -> list[Column]:
        """Add it, or else its fields. Returns the new columns that have a value for each call."""
        if column.present.sum() < MIN_CALLS or len(self.all) >= MAX_COLUMNS:
            return []
        if column.kind == "map":
            fields = _fields(column) if depth < MAX_DEPTH else ()
            return [new for field in fields for new in self._add(field, depth + 1)]
        if any(_repeats(column, other) for other in self.all):
            return []
        self.all.append(column)
        if column.kind == "list" and not column.loop:
            says = f"{{}} for some item of {column.name}"
            self._add_items(column, "i", f"{column.path}.exists(i, {{}})", says)
        return [] if column.loop else [column]

    def _add_items(self, column: Column, path: str, test: str, says: str) -> None:
        lists = [value if isinstance(value, list | tuple) else () for value in column.values]
        calls = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
        values, tasks = [item for each in lists for item in each], [self.tasks[n] for n in calls]
        loop, price = Loop(column, test, says, calls), column.price + 1.5
        self._add(Column(path, "", column.field, column.guards, values, tasks, price, loop), 1)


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
        name = f"`{field}`" if not record.name else f"{record.name}'s `{field}`"
        if record.name.endswith("`"):
            name = f"{record.name[:-1]}.{field}`"
        elif record.name.endswith("'s result"):
            name = f"{record.name.removesuffix(' result')} `{field}`"
        column = replace(record, path=path, name=name, field=field, values=values)
        if record.loop is None:
            yield replace(column, guards=record.guards + own)
        elif column.present.all():
            yield column
        else:
            test = record.loop.test.replace("{}", " && ".join([*own, "{}"]))
            yield replace(column, loop=replace(record.loop, test=test))


def _repeats(column: Column, other: Column) -> bool:
    """Whether an earlier column has the same field of the same record, reached another way."""
    if column.field != other.field or column.loop or other.loop:
        return False
    same = sum(a is not None and a == b for a, b in zip(column.values, other.values, strict=True))
    share = 1.0 if other.is_argument or column.kind == "choice" else 0.9
    return bool(same >= share * column.present.sum())


def _may_point(column: Column) -> bool:
    whole = column.kind == "number" and column.mostly(lambda value: type(value) is int)
    named = column.kind == "choice" and not isinstance(column.choices[0], bool)
    return whole or named or column.kind in ("id", "text", "numeral")


def _noun(pointer: Column) -> str:
    """What an id stands for: "the order" for `order_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", pointer.field).lower()
    return "the " + (re.sub(r"(^| )(id|uuid|no|number|ref|code|name)$", "", words) or "record")


def _commonest(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).most_common(MAX_FIELDS) if count >= MIN_CALLS]


def _is_time(value: Any) -> bool:
    if type(value) in (int, float):
        # Epoch seconds or milliseconds, from 2001 to 2065.
        return bool(1e9 < value < 3e9 or 1e12 < value < 3e12)
    return isinstance(value, str) and bool(_DATE.match(value))


def _is_choice(value: Any) -> bool:
    return isinstance(value, str) and bool(_CHOICE.fullmatch(value))


def select(path: str, field: str) -> str:
    return f"{path}.{field}" if _PLAIN_NAME.fullmatch(field) else f"{path}[{quoted(field)}]"


def has(path: str, field: str) -> str:
    return f"has({path}.{field})" if _PLAIN_NAME.fullmatch(field) else f"{quoted(field)} in {path}"


def quoted(value: str | bool) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return f"'{text[1:-1]}'" if isinstance(value, str) and "'" not in value else text
