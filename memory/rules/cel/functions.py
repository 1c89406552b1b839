"""Every operator and function, by the kinds that it takes. The checker reads the same table."""

import math
import operator
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from mpr.memory.rules.cel import strings, times
from mpr.memory.rules.cel.patterns import read_pattern
from mpr.memory.rules.cel.values import (
    ABSENT,
    ALL_KINDS,
    FOREIGN,
    NUMBERS,
    Fault,
    Run,
    Type,
    equal,
    fingerprint,
    int64,
    kind,
    look_up,
    plain,
    size,
)


class Overload(NamedTuple):
    result: str
    """A kind, or `item` for one of the operand's items, or `items` for a list of them."""
    price: int
    """In steps. What depends on the operands' sizes is charged by `apply`, before the work."""
    apply: Callable[..., Any]
    """Takes the Run, then the operands."""


FUNCTIONS: dict[str, dict[tuple[str, ...], Overload]] = {}
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_GROUPS = {"number": NUMBERS, "any": (*ALL_KINDS, FOREIGN)}
_ORDERED = ("number", "string", "bool", "timestamp", "duration")


def _define(name: str, takes: str, result: str, apply: Callable[..., Any], price: int = 0) -> None:
    for kinds in product(*(_GROUPS.get(word, [word]) for word in takes.split())):
        FUNCTIONS.setdefault(name, {}).setdefault(kinds, Overload(result, 550 + price, apply))


def _quotient(left: int, right: int) -> int:
    if not right:
        raise Fault("it divides by zero")
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _remainder(left: int, right: int) -> int:
    return left - right * _quotient(left, right)


def _ratio(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _fraction_left(left: float, right: float) -> float:
    return math.fmod(left, right) if right and math.isfinite(left) else math.nan


def _on_ints(op: Callable[[int, int], int], run: Run, left: int, right: int) -> int:
    return int64(op(int64(left), int64(right)))


def _on_values(op: Callable[..., Any], run: Run, *operands: Any) -> Any:
    return op(*[run.instant(x) if isinstance(x, datetime) else x for x in operands])


def _order(op: Callable[[Any, Any], bool], run: Run, left: Any, right: Any) -> bool:
    if isinstance(left, str):
        run.charge(2 * min(len(left), len(right)))
    elif isinstance(left, datetime):
        left, right = run.instant(left), run.instant(right)
    elif isinstance(left, int) and isinstance(right, int):
        run.charge(min(left.bit_length(), right.bit_length()) // 8)
    elif left != left or right != right:
        raise Fault("NaN is neither above nor below a number")
    return op(left, right)


def _among(run: Run, wanted: Any, items: Sequence[Any]) -> bool:
    if isinstance(wanted, str):
        run.charge(len(items) * (40 + len(wanted) // 4))
        return wanted in items
    return any(equal(run, wanted, item) for item in items)


def _join_strings(run: Run, left: str, right: str) -> str:
    run.charge(3 * (len(left) + len(right)))
    return left + right


def _join_lists(run: Run, left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
    run.charge(30 * (len(left) + len(right)))
    return [*left, *right]


def _truncate(run: Run, number: float) -> int:
    if number != number:
        raise Fault("NaN is not a number")
    return int64(int(number))


def _type(run: Run, value: Any) -> Type:
    if kind(value) == FOREIGN:
        raise Fault("conditions have no such type")
    return Type(kind(value))


def _combine(run: Run, name: str, left: Any, right: Any) -> Any:
    overload = FUNCTIONS[name].get((kind(left), kind(right)))
    if overload is None or (name == "+" and overload.result not in (*NUMBERS, "duration")):
        raise Fault(f"its items are not all {'numbers' if name == '+' else 'of one ordered type'}")
    run.charge(400 + overload.price)
    return overload.apply(run, plain(run, left), plain(run, right))


def _sum(run: Run, items: Sequence[Any]) -> Any:
    total = timedelta() if items and isinstance(items[0], timedelta) else 0
    for item in items:
        total = _combine(run, "+", total, item)
    return total


def _extreme(beats: str, run: Run, items: Sequence[Any]) -> Any:
    if not items:
        raise Fault("the list is empty")
    best = items[0]
    for item in items:
        best = item if _combine(run, beats, item, best) else best
    return best


def _distinct(run: Run, items: Sequence[Any]) -> list[Any]:
    firsts: dict[object, Any] = {}
    for item in items:
        firsts.setdefault(fingerprint(run, item), item)
    return list(firsts.values())


def _flatten(run: Run, items: Sequence[Any]) -> list[Any]:
    run.charge(400 * len(items))
    parts = [item if kind(item) == "list" else (item,) for item in items]
    run.charge(50 * sum(map(len, parts)))
    return [item for part in parts for item in part]


def _time_part(part: Callable[[datetime], int], run: Run, time: datetime, *zone: str) -> int:
    return part(run.instant(time).astimezone(times.read_zone(run, *zone) if zone else run.zone))


for _name, _whole, _real in (
    ("+", operator.add, operator.add),
    ("-", operator.sub, operator.sub),
    ("*", operator.mul, operator.mul),
    ("/", _quotient, _ratio),
    ("%", _remainder, _fraction_left),
):
    _define(_name, "int int", "int", partial(_on_ints, _whole), 600)
    _define(_name, "number number", "double", partial(_on_values, _real), 900)
for _name, _takes, _result in (
    ("+", "timestamp duration", "timestamp"),
    ("+", "duration timestamp", "timestamp"),
    ("+", "duration duration", "duration"),
    ("-", "timestamp duration", "timestamp"),
    ("-", "timestamp timestamp", "duration"),
    ("-", "duration duration", "duration"),
):
    _op = operator.add if _name == "+" else operator.sub
    _define(_name, _takes, _result, partial(_on_values, _op), 1000)
for _name, _kind in product(ORDERS, _ORDERED):
    _define(_name, f"{_kind} {_kind}", "bool", partial(_order, ORDERS[_name]), 600)
for _name, _part in times.TIME_PARTS.items():
    _define(_name, "timestamp", "int", partial(_time_part, _part), 3000)
    # A zone's file may have to be read.
    _define(_name, "timestamp string", "int", partial(_time_part, _part), 100_000)
for _name, _span_part in times.DURATION_PARTS.items():
    _define(_name, "duration", "int", partial(_on_values, _span_part), 2500)
for _kind in ("string", "list", "map"):
    _define("size", _kind, "int", size, 150)
for _kind in ("string", "int", "duration"):
    _define(_kind, _kind, _kind, lambda run, value: value)

_define("!", "bool", "bool", lambda run, value: not value)
_define("-", "int", "int", lambda run, value: int64(-int64(value)), 300)
_define("-", "double", "double", lambda run, value: -value)
_define("-", "duration", "duration", lambda run, value: -value)
_define("+", "string string", "string", _join_strings, 300)
_define("+", "list list", "items", _join_lists, 300)
_define("==", "any any", "bool", equal)
_define("!=", "any any", "bool", lambda run, left, right: not equal(run, left, right))
_define("in", "any list", "bool", _among, 400)
_define("in", "any map", "bool", lambda run, key, to: look_up(run, to, key) is not ABSENT, 900)
_define("contains", "string string", "bool", lambda *args: strings.find(*args) >= 0, 1200)
_define("indexOf", "string string", "int", strings.find, 1200)
_define("indexOf", "string string int", "int", strings.find, 2000)
_define("startsWith", "string string", "bool", partial(strings.at_edge, str.startswith), 1000)
_define("endsWith", "string string", "bool", partial(strings.at_edge, str.endswith), 1000)
_define("matches", "string string", "bool", lambda run, s, p: read_pattern(p, run).search(run, s))
_define("lowerAscii", "string", "string", partial(strings.recase, strings.LOWER), 1100)
_define("upperAscii", "string", "string", partial(strings.recase, strings.UPPER), 1100)
_define("trim", "string", "string", strings.trim, 400)
_define("split", "string string", "list", strings.split, 2200)
_define("substring", "string int", "string", strings.substring, 800)
_define("substring", "string int int", "string", strings.substring, 1200)
_define("sum", "list", "item", _sum, 300)
_define("min", "list", "item", partial(_extreme, "<"), 300)
_define("max", "list", "item", partial(_extreme, ">"), 300)
_define("distinct", "list", "items", _distinct, 500)
_define("flatten", "list", "list", _flatten, 1200)
_define("int", "double", "int", _truncate, 300)
_define("int", "string", "int", partial(strings.read_number, strings.INT), 1000)
_define("int", "timestamp", "int", lambda run, t: math.floor(run.instant(t).timestamp()), 1000)
_define("double", "number", "double", lambda run, number: float(number))
_define("double", "string", "double", partial(strings.read_number, strings.DOUBLE), 1000)
_define("string", "bool", "string", lambda run, value: "true" if value else "false")
_define("string", "int", "string", strings.write_int, 500)
_define("string", "double", "string", strings.write_double, 4000)
_define("string", "timestamp", "string", times.write_time, 4000)
_define(
    "string",
    "duration",
    "string",
    lambda r, d: strings.write_double(r, d.total_seconds()) + "s",
    4000,
)
_define("timestamp", "timestamp", "timestamp", Run.instant)
_define("timestamp", "string", "timestamp", times.read_time, 4000)
_define("timestamp", "number", "timestamp", times.from_epoch, 2000)
_define("duration", "string", "duration", times.read_duration, 2000)
_define("type", "any", "type", _type, 1000)
