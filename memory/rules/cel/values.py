"""What conditions compute with: kinds of value, equality, and the budget of one evaluation."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, NoReturn

# Every price in this package is in steps. A step is about a nanosecond on a slow core, which
# benchmarks/conditions.py checks. No clock is read, so one call always gets one verdict.
BUDGET = 36_000_000
MAX_NESTING = 64
NUMBERS = ("int", "double")


@dataclass(frozen=True)
class Unknown:
    """The result of a condition that cannot be evaluated. It is neither true nor false."""

    reason: str
    """One sentence, which names paths and types and quotes no value."""
    missing: str | None = None
    """The dotted path that was absent, up to and including its first absent key."""

    def __bool__(self) -> NoReturn:
        raise TypeError("An Unknown is neither true nor false. Test `result is True` instead.")


SPENT = Unknown("The condition needs too much work on values this large.")
ABSENT = Unknown("A key is missing.")


class Fault(Exception):
    """An operation has no result. The text finishes a sentence, and quotes no value."""


class Spent(Exception):
    """An operation costs more than is left of the budget."""


@dataclass(frozen=True)
class Type:
    """What `type(x)` gives."""

    kind: str


class Run:
    """One evaluation. `slots` holds the facts, then variables, then values kept during a loop."""

    __slots__ = ("left", "slots", "states")
    left: int
    slots: list[Any]
    states: dict[str, int]
    """For each pattern, how many of its automaton's states were paid for. Set on first use."""

    def charge(self, steps: int) -> None:
        if steps > self.left:
            raise Spent
        self.left -= steps

    @property
    def zone(self) -> tzinfo:
        """The zone of `now`, which is that of any time that names none."""
        now = self.slots[0].get("now")
        return now.tzinfo if isinstance(now, datetime) and now.tzinfo else UTC

    def instant(self, time: datetime) -> datetime:
        """In UTC, since Python's arithmetic within one zone ignores changes of the clocks."""
        if time.tzinfo is UTC:
            return time
        self.charge(2500)
        return (time if time.tzinfo else time.replace(tzinfo=self.zone)).astimezone(UTC)


KINDS: dict[type, str] = {
    type(None): "null",
    bool: "bool",
    int: "int",
    float: "double",
    str: "string",
    list: "list",
    tuple: "list",
    dict: "map",
    datetime: "timestamp",
    timedelta: "duration",
    Type: "type",
}
ALL_KINDS = tuple(dict.fromkeys(KINDS.values()))
TYPES = {"null_type" if name == "null" else name: Type(name) for name in ALL_KINDS}
FOREIGN = "value of an unsupported type"


def kind(value: Any) -> str:
    if known := KINDS.get(type(value)):
        return known
    if isinstance(value, Mapping):
        return KINDS.setdefault(type(value), "map")
    for base in (str, int, float, datetime, timedelta):
        if isinstance(value, base):
            return KINDS[base]
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray | memoryview):
        return KINDS.setdefault(type(value), "list")
    return FOREIGN


def plain(run: Run, value: Any) -> Any:
    """An enum's member or a numpy number as the built-in value that it extends."""
    if type(value) in KINDS:
        return value
    run.charge(3000 + (len(value) if isinstance(value, str) else 0))
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float.__float__(value)
    return int.__int__(value) if isinstance(value, int) else value


def size(run: Run, value: Any) -> int:
    """A lazy map may have to work out each of its values to count them."""
    length = len(value)
    if type(value) is not dict and KINDS.get(type(value)) == "map":
        run.left -= 2000 * (1 + length)
    return length


def int64(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise OverflowError
    return number


def named(name: str) -> str:
    """A kind with its article."""
    return name if name == "null" else f"{'an' if name == 'int' else 'a'} {name}"


def look_up(run: Run, entries: Mapping[Any, Any], key: Any) -> Any:
    """The entry, or ABSENT."""
    if not isinstance(key, str | int | float):
        _comparable(0, kind(key))
        return ABSENT
    run.charge((300 if type(entries) is dict else 2000) + _bulk(key))
    try:
        value = entries[key]
    except KeyError:
        return ABSENT
    if key in (0, 1):  # To Python, true and 1 are one key.
        run.charge(200 * size(run, entries))
        if not any(k == key and isinstance(k, bool) == isinstance(key, bool) for k in entries):
            return ABSENT
    return value


def equal(run: Run, left: Any, right: Any, depth: int = 0) -> bool:
    """CEL's equality: 1 equals 1.0 but not true, at any depth."""
    run.charge(1200)
    first, second = kind(left), kind(right)
    if first != second and (left is None or right is None):
        return False
    _comparable(depth, first, second)
    if first != second and not (first in NUMBERS and second in NUMBERS):
        return False
    if first in ("list", "map"):
        if size(run, left) != size(run, right):
            return False
        run.charge(900)
        if first == "list":
            return all(equal(run, a, b, depth + 1) for a, b in zip(left, right, strict=True))
        pairs = ((left[key], look_up(run, right, key)) for key in left)
        return all(b is not ABSENT and equal(run, a, b, depth + 1) for a, b in pairs)
    if first == "timestamp":
        return run.instant(left) == run.instant(right)
    if first != "string" or len(left) == len(right):
        run.charge(_bulk(left))
    return bool(plain(run, left) == plain(run, right))


def fingerprint(run: Run, value: Any, depth: int = 0) -> Hashable:
    """Equal for equal values. Numbers become bytes, whose hashes cannot be made to collide."""
    run.charge(3000 + 8 * _bulk(value))
    name, value = kind(value), plain(run, value)
    _comparable(depth, name)
    if name == "list":
        return name, *(fingerprint(run, item, depth + 1) for item in value)
    if name == "map":
        return frozenset(fingerprint(run, (key, value[key]), depth) for key in value)
    if name == "double" and not value.is_integer():
        return value.hex().encode() if value == value else object()
    if name in NUMBERS:
        return hex(int(value)).encode()
    return run.instant(value) if name == "timestamp" else value


def _comparable(depth: int, *kinds: str) -> None:
    if FOREIGN in kinds:
        raise Fault(f"it met a {FOREIGN}")
    if depth > MAX_NESTING:
        raise Fault(f"values nest over {MAX_NESTING} deep")


def _bulk(value: Any) -> int:
    """The price of comparing or hashing a string or a number."""
    if isinstance(value, str):
        return len(value) // 2
    return value.bit_length() // 4 if isinstance(value, int) else 0
