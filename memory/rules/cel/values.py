"""What conditions compute with: kinds of value, values that are known only in part, equality, and
the budget of one evaluation."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, NoReturn

BUDGET = 1_000_000
"""In steps. A step is one operator in one pass of a loop, one item of a list, or `STEP_CHARS`
characters of a string. No clock is read, so one call always gets one verdict."""
STEP_CHARS = 32
MAX_NESTING = 64
NUMBERS = ("int", "double")
UNRECORDED = "unrecorded"
"""For `Unknown.unseen`: it was cut, masked, lost or unreadable. Where that is so in a record, the
live guard may still have seen it."""


@dataclass(frozen=True)
class Unknown:
    """The result of a condition that cannot be evaluated. It is neither true nor false."""

    reason: str
    """One sentence, which names paths and types and quotes no value."""
    missing: str | None = None
    """The dotted path that was absent, up to and including its first absent key."""
    unseen: str | None = None
    """Set where a value may well exist, but was not seen. It says what kept it from view."""
    least: int | None = None
    """For the size of something that is known in part: the size of that part."""

    def __bool__(self) -> NoReturn:
        raise TypeError("An Unknown is neither true nor false. Test `result is True` instead.")


SPENT = Unknown("The condition needs too much work on values this large.")
ABSENT = Unknown("A key is missing.")


class Fault(Exception):
    """An operation has no result. The text finishes a sentence, and quotes no value."""


class Spent(Exception):
    """An operation costs more than is left of the budget."""


class Unseen(KeyError):
    """A map cannot tell whether it has a key. To a condition that is unknown, and not absent."""

    def __init__(self, gap: Unknown) -> None:
        self.gap = gap


class Part:
    """A value of which only this much is known. `gap` is the answer to what needs the rest."""

    gap: Unknown


class PartText(Part, str):
    pass


class PartList(Part, list[Any]):
    pass


class PartMap(Part, dict[str, Any]):
    unseen: Collection[str] | None = None
    """The keys that it may lack. None stands for any."""

    def __missing__(self, key: str) -> NoReturn:
        raise Unseen(self.gap) if self.unseen is None or key in self.unseen else KeyError(key)


def in_part(known: Any, gap: Unknown | None, unseen: Collection[str] | None = None) -> Any:
    """A text, a list or a map, marked as incomplete if there is a gap."""
    if gap is None:
        return known
    part: Any = {"string": PartText, "list": PartList, "map": PartMap}[kind(known)](known)
    part.gap, part.unseen = gap, unseen
    return part


class Lazy(Mapping[str, Any]):
    """A map whose values are made on first use. `make` raises KeyError for one that is absent."""

    __slots__ = ("_made", "_make", "_names")

    def __init__(self, names: Collection[str], make: Callable[[str], Any]) -> None:
        self._names, self._make = names, make
        self._made: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._made:
            if name not in self._names and isinstance(self._names, PartMap):
                self._names.__missing__(name)
            if name not in self._names:
                raise KeyError(name)
            self._made[name] = self._make(name)
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def made(self) -> Any:
        """All of it, as far as it can be known."""
        found, gap = {}, getattr(self._names, "gap", None)
        for name in self._names:
            try:
                found[name] = self[name]
            except Unseen as error:
                gap = error.gap
            except KeyError:
                continue
        return in_part(found, gap)


@dataclass(frozen=True)
class Type:
    """What `type(x)` gives."""

    kind: str


class Run:
    """One evaluation. `slots` holds the facts, then variables, then values kept during a loop."""

    __slots__ = ("left", "slots")

    def __init__(self, slots: list[Any]) -> None:
        self.left, self.slots = BUDGET, slots

    def charge(self, steps: int) -> None:
        if steps > self.left:
            self.left -= 10_000  # Or a loop would go on trying it.
            raise Spent
        self.left -= steps

    @property
    def zone(self) -> tzinfo:
        """The zone of `now`, which is that of any time that names none."""
        now = self.slots[0].get("now")
        return now.tzinfo if isinstance(now, datetime) and now.tzinfo else UTC

    def instant(self, time: datetime) -> datetime:
        """In UTC, since Python's arithmetic within one zone ignores changes of the clocks."""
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
    if type(value) is Lazy or isinstance(value, Mapping):
        return "map"
    for base in (str, int, float, datetime, timedelta):
        if isinstance(value, base):
            return KINDS[base]
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray | memoryview):
        return "list"
    return FOREIGN


def plain(value: Any) -> Any:
    """An enum's member, a numpy number or a lazy map as the built-in value that it stands for."""
    if type(value) in KINDS or isinstance(value, Part):
        return value
    if type(value) is Lazy:
        return value.made()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float.__float__(value)
    return int.__int__(value) if isinstance(value, int) else value


def whole(value: Any) -> Any:
    """As `plain`, for an operation that needs all of the value."""
    if isinstance(value := plain(value), Part):
        raise Unseen(value.gap)
    return value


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
    try:
        value = entries[whole(key)]
    except Unseen:
        raise
    except KeyError:
        return ABSENT
    if key in (0, 1):  # To Python, true and 1 are one key.
        run.charge(len(entries))
        if not any(k == key and isinstance(k, bool) == isinstance(key, bool) for k in entries):
            return ABSENT
    return value


def equal(run: Run, left: Any, right: Any, depth: int = 0) -> bool:
    """CEL's equality: 1 equals 1.0 but not true, at any depth."""
    first, second = kind(left), kind(right)
    run.charge(
        10 + (min(len(left), len(right)) // STEP_CHARS if first == second == "string" else 0)
    )
    if first != second and (left is None or right is None):
        return False
    _comparable(depth, first, second)
    if first != second and not (first in NUMBERS and second in NUMBERS):
        return False
    if first == "list" and isinstance(left, Part) != isinstance(right, Part):
        longer = left if len(left) > len(right) else right
        if isinstance(longer, Part) and len(left) != len(right):
            return False
    left, right = whole(left), whole(right)
    if first in ("list", "map") and len(left) != len(right):
        return False
    if first == "list":
        return all(equal(run, a, b, depth + 1) for a, b in zip(left, right, strict=True))
    if first == "map":
        pairs = ((left[key], look_up(run, right, key)) for key in left)
        return all(b is not ABSENT and equal(run, a, b, depth + 1) for a, b in pairs)
    if first == "timestamp":
        return run.instant(left) == run.instant(right)
    return bool(left == right)


def fingerprint(run: Run, value: Any, depth: int = 0) -> Hashable:
    """Equal for equal values. Numbers become bytes, whose hashes cannot be made to collide."""
    name, value = kind(value), whole(value)
    run.charge(20 + (len(value) // STEP_CHARS if name == "string" else 0))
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
