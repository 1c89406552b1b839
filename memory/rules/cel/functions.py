"""Every operator and function, by the kinds that it takes. The checker reads the same table."""

import math
import operator
import re
import string
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic_core import SchemaError, SchemaValidator, core_schema

from mpr.memory.rules.cel.values import (
    ABSENT,
    ALL_KINDS,
    FOREIGN,
    NUMBERS,
    Fault,
    Run,
    Type,
    Unseen,
    equal,
    fingerprint,
    int64,
    kind,
    look_up,
    whole,
)


class Overload(NamedTuple):
    result: str
    """A kind, or `item` for one of the operand's items, or `items` for a list of them."""
    apply: Callable[..., Any]
    """Takes the Run, then the operands."""


FUNCTIONS: dict[str, dict[tuple[str, ...], Overload]] = {}
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_GROUPS = {"number": NUMBERS, "any": (*ALL_KINDS, FOREIGN)}
_ORDERED = ("number", "string", "bool", "timestamp", "duration")

# Numbers

_INT = re.compile(r"[-+]?[0-9]+")
_DOUBLE = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|inf(inity)?|nan)", re.I | re.A)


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


def _on_ints(op: Callable[[int, int], int], left: int, right: int) -> int:
    return int64(op(int64(left), int64(right)))


def _order(op: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    if left != left or right != right:
        raise Fault("NaN is neither above nor below a number")
    return op(left, right)


def _truncate(number: float) -> int:
    if number != number:
        raise Fault("NaN is not a number")
    return int64(int(number))


def _read_number(form: re.Pattern[str], text: str) -> int | float:
    if len(text) > 400 or not form.fullmatch(text):
        raise Fault(f"the text is not {'a whole' if form is _INT else 'a'} number")
    return int64(int(text)) if form is _INT else float(text)


def _write_double(number: float) -> str:
    if not math.isfinite(number):
        return str(number).replace("nan", "NaN")
    return format(Decimal(repr(number)), "f").removesuffix(".0")


def _write_int(number: int) -> str:
    if number.bit_length() > 256:
        raise OverflowError
    return str(number)


# Strings and patterns

_MAX_PATTERN = 1000
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_UPPER = bytes.maketrans(string.ascii_lowercase.encode(), string.ascii_uppercase.encode())
_REPEAT = re.compile(r"\{(?:\d+,)?(\d+),?\}")
_PIECE = re.compile(
    r"\\Q(?P<quoted>.*?)(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\.|\{\d+(?:,\d*)?\}|\{"
    r"|\[(?P<members>\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+)\]",
    re.DOTALL,
)
_MEMBER = re.compile(r"\[:\^?\w+:\]|\\[wWdDsS]-|\\p\{\^|\\.|[\[&~]", re.DOTALL)


def _find(run: Run, text: str, part: str, start: int = 0) -> int:
    if not 0 <= start <= len(text):
        raise Fault("the position is outside the string")
    # Python's search is linear in a long text, but may compare `part` at each place of a short one.
    run.charge(min(len(text), 30_000) * min(len(part), 1000) // 1000)
    return text.find(part, start)


def _recase(table: bytes, text: str) -> str:
    return text.encode(errors="surrogatepass").translate(table).decode(errors="surrogatepass")


def _split(run: Run, text: str, mark: str) -> list[str]:
    run.charge(2 * text.count(mark))
    return text.split(mark) if mark else list(text)


def _replace(run: Run, text: str, old: str, new: str) -> str:
    # Paid for first, since the result may be far longer than its operands.
    run.charge((2 + len(new)) * text.count(old))
    return text.replace(old, new)


def _substring(text: str, start: int, end: int | None = None) -> str:
    end = len(text) if end is None else end
    if not 0 <= start <= end <= len(text):
        raise Fault("the range is outside the string")
    return text[start:end]


class Pattern(NamedTuple):
    validator: SchemaValidator
    repeats: int
    """About how many places its counted repeats stand for. A search may try each at each letter."""

    def search(self, run: Run, text: str) -> bool:
        run.charge(len(text) * (1 + self.repeats) // 16)
        encodable = text if text.isascii() else text.encode(errors="replace").decode()
        return self.validator.isinstance_python(encodable)


@lru_cache(maxsize=512)
def read_pattern(text: str) -> Pattern:
    """Rust's engine, which pydantic holds, runs in linear time and knows every script."""
    if len(text) > _MAX_PATTERN:
        raise Fault(f"the pattern is over {_MAX_PATTERN} characters")
    try:
        validator = SchemaValidator(core_schema.str_schema(pattern=_PIECE.sub(_from_re2, text)))
    except (SchemaError, UnicodeError):
        raise Fault(
            "the pattern is not valid RE2, which has no look-around and no back-references, "
            "or it is too large"
        ) from None
    counts = [int(count) for count in _REPEAT.findall(text)]
    return Pattern(validator, math.prod(counts) if "){" in text else sum(counts))


def _from_re2(piece: re.Match[str]) -> str:
    """CEL's patterns are RE2's. These are the few spellings that Rust's engine reads otherwise."""
    found = piece.groupdict()
    if found.get("quoted") is not None:
        return "".join(f"\\x{{{ord(letter):x}}}" for letter in found["quoted"])
    if found.get("members") is not None:
        return f"[{_MEMBER.sub(_from_re2, found['members'])}]"
    text = piece[0]
    if text in ("{", "[", "&", "~"):
        return "\\" + text
    if text in (r"\<", r"\>"):
        return text[1]
    if len(text) == 3 and text.endswith("-"):
        return text[:2] + r"\-"
    return text.replace(r"\p{^", r"\P{")


def _matches(run: Run, text: str, pattern: str) -> bool:
    """For a pattern that is computed, and so may have to be compiled each time."""
    compiled = read_pattern(pattern)
    run.charge(4000 * (1 + compiled.repeats))
    return compiled.search(run, text)


# Lists


def _among(run: Run, wanted: Any, items: Sequence[Any]) -> bool:
    if type(wanted) is str and set(map(type, items)) <= {str}:
        return wanted in items
    unseen = None
    for item in items:
        try:
            if equal(run, wanted, item):
                return True
        except Unseen as error:
            unseen = error
    if unseen:
        raise unseen
    return False


def _combine(run: Run, name: str, left: Any, right: Any) -> Any:
    overload = FUNCTIONS[name].get((kind(left), kind(right)))
    if overload is None or (name == "+" and overload.result not in (*NUMBERS, "duration")):
        raise Fault(f"its items are not all {'numbers' if name == '+' else 'of one ordered type'}")
    run.charge(10)
    return overload.apply(run, whole(left), whole(right))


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
    parts = [whole(item) if kind(item) == "list" else (item,) for item in items]
    run.charge(sum(map(len, parts)))
    return [item for part in parts for item in part]


# Times

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_TEXT = 64
# As seconds this is the year 5138, and as milliseconds 1973.
_MILLISECONDS_FROM = 10**11

_OFFSET = r"[-+]\d\d(?::?[0-5]\d)?"
_ISO = re.compile(
    r"(?P<date>\d{4}[-/]\d\d[-/]\d\d|\d{8})"
    r"(?:[T ](?P<time>(?:[01]\d|2[0-3])(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\d\d(?:\d\d(?:\.\d+)?)?))"
    rf" ?(?:(?P<utc>Z|UTC|GMT)|(?:UTC|GMT)?(?P<offset>{_OFFSET})(?: [A-Z]{{3,4}})?)?)?",
    re.ASCII,
)
# Python's reader of these skips what it does not know, such as PM, so the shape is checked first.
_MAIL = re.compile(
    r"(?:[A-Z]{3}, )?\d\d? [A-Z]{3} [1-9]\d{3} \d\d:\d\d(?::\d\d)?"
    r"(?: (?:[-+]\d{4}|UTC?|GMT|Z|[ECMP][SD]T))?(?: \(\w+\))?",
    re.ASCII,
)
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_IN_WORDS = re.compile(r"(\d\d?) ([A-Z]{3,9}),? (\d{4})|([A-Z]{3,9}) (\d\d?),? (\d{4})", re.ASCII)
_EPOCH_TEXT = re.compile(r"\d{10}(?:\.\d+)?|\d{13}", re.ASCII)

_NANOSECONDS = {"h": 3600 * 10**9, "ms": 10**6, "m": 60 * 10**9, "s": 10**9, "us": 1000, "ns": 1}
_AMOUNT = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_NANOSECONDS)})", re.ASCII)
_DURATION = re.compile(rf"[-+]?(?:0|(?:{_AMOUNT.pattern})+)", re.ASCII)

TIME_PARTS: dict[str, Callable[[datetime], int]] = {
    "getFullYear": lambda time: time.year,
    "getMonth": lambda time: time.month - 1,
    "getDate": lambda time: time.day,
    "getDayOfMonth": lambda time: time.day - 1,
    "getDayOfWeek": lambda time: time.isoweekday() % 7,
    "getDayOfYear": lambda time: time.timetuple().tm_yday - 1,
    "getHours": lambda time: time.hour,
    "getMinutes": lambda time: time.minute,
    "getSeconds": lambda time: time.second,
    "getMilliseconds": lambda time: time.microsecond // 1000,
}
DURATION_PARTS: dict[str, Callable[[timedelta], int]] = {
    "getHours": lambda span: int(span / timedelta(hours=1)),
    "getMinutes": lambda span: int(span / timedelta(minutes=1)),
    "getSeconds": lambda span: int(span / timedelta(seconds=1)),
    "getMilliseconds": lambda span: int(span / timedelta(milliseconds=1)),
}


def from_epoch(number: float) -> datetime:
    if not -(10**15) < number < 10**15:
        raise Fault("the number is no time in seconds or milliseconds")
    if abs(number) < _MILLISECONDS_FROM:
        return EPOCH + timedelta(seconds=number)
    return EPOCH + timedelta(milliseconds=number)


def read_time(run: Run, text: str) -> datetime:
    text = text.strip().upper() if len(text) <= _MAX_TEXT else ""
    try:
        if iso := _ISO.fullmatch(text):
            date, zone = iso["date"].replace("/", "-"), "Z" if iso["utc"] else iso["offset"] or ""
            return run.instant(datetime.fromisoformat(f"{date}T{iso['time'] or '00'}{zone}"))
        if _EPOCH_TEXT.fullmatch(text):
            return from_epoch(float(text))
        if date := _IN_WORDS.fullmatch(text):
            day, name, year = date.group(1, 2, 3) if date[1] else date.group(5, 4, 6)
            month = [each.startswith(name) for each in _MONTHS.split()].index(True) + 1
            return run.instant(datetime(int(year), month, int(day)))
        if _MAIL.fullmatch(text):
            return run.instant(parsedate_to_datetime(text.replace("-0000", "+0000")))
    except ValueError:
        raise Fault("there is no such date or time") from None
    raise Fault("the text is not a clear time, such as 2024-05-15T15:00:00Z")


def read_duration(text: str) -> timedelta:
    if len(text) > _MAX_TEXT or not _DURATION.fullmatch(text):
        raise Fault("the text is not a duration in h, m, s or ms, such as 48h or 1h30m")
    total = 0
    for amount, unit in _AMOUNT.findall(text):
        whole, _, fraction = amount.partition(".")
        total += int(whole + fraction) * _NANOSECONDS[unit] // 10 ** len(fraction)
    return timedelta(microseconds=total // 1000 * (-1 if text[0] == "-" else 1))


def read_zone(name: str) -> tzinfo:
    try:
        if len(name) <= _MAX_TEXT:
            if re.fullmatch(r"[-+]?\d\d:[0-5]\d", name):
                return datetime.strptime(name.rjust(6, "+"), "%z").tzinfo or UTC
            return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        pass
    raise Fault("the zone is neither a name such as Europe/Paris nor an offset such as -05:00")


def write_time(run: Run, time: datetime) -> str:
    text = run.instant(time).replace(tzinfo=None).isoformat(timespec="microseconds")
    return text.rstrip("0").rstrip(".") + "Z"


def _time_part(part: Callable[[datetime], int], run: Run, time: datetime, *zone: str) -> int:
    # A zone's file may have to be read.
    run.charge(1000 * len(zone))
    return part(run.instant(time).astimezone(read_zone(*zone) if zone else run.zone))


# The table


def _type(value: Any) -> Type:
    if kind(value) == FOREIGN:
        raise Fault("conditions have no such type")
    return Type(kind(value))


def _with_run(name: str, takes: str, result: str, apply: Callable[..., Any]) -> None:
    for kinds in product(*(_GROUPS.get(word, [word]) for word in takes.split())):
        FUNCTIONS.setdefault(name, {}).setdefault(kinds, Overload(result, apply))


def _define(name: str, takes: str, result: str, op: Callable[..., Any]) -> None:
    """For a function of its operands alone. It gets timestamps in UTC."""

    def in_utc(run: Run, *operands: Any) -> Any:
        return op(*[run.instant(x) if isinstance(x, datetime) else x for x in operands])

    _with_run(name, takes, result, in_utc if "timestamp" in takes else lambda run, *xs: op(*xs))


for _name, _whole, _real in (
    ("+", operator.add, operator.add),
    ("-", operator.sub, operator.sub),
    ("*", operator.mul, operator.mul),
    ("/", _quotient, _ratio),
    ("%", _remainder, _fraction_left),
):
    _define(_name, "int int", "int", partial(_on_ints, _whole))
    _define(_name, "number number", "double", _real)
for _name, _kind in product(ORDERS, _ORDERED):
    _define(_name, f"{_kind} {_kind}", "bool", partial(_order, ORDERS[_name]))
for _name, _part in TIME_PARTS.items():
    _with_run(_name, "timestamp", "int", partial(_time_part, _part))
    _with_run(_name, "timestamp string", "int", partial(_time_part, _part))
for _name, _span_part in DURATION_PARTS.items():
    _define(_name, "duration", "int", _span_part)
for _kind in ("string", "list", "map"):
    _define("size", _kind, "int", len)
for _kind in ("string", "int", "duration", "timestamp"):
    _define(_kind, _kind, _kind, lambda value: value)

_define("!", "bool", "bool", operator.not_)
_define("-", "int", "int", lambda value: int64(-int64(value)))
_define("-", "double", "double", operator.neg)
_define("-", "duration", "duration", operator.neg)
_define("-", "timestamp duration", "timestamp", operator.sub)
_define("-", "timestamp timestamp", "duration", operator.sub)
_define("-", "duration duration", "duration", operator.sub)
_define("+", "timestamp duration", "timestamp", operator.add)
_define("+", "duration timestamp", "timestamp", operator.add)
_define("+", "duration duration", "duration", operator.add)
_define("+", "string string", "string", operator.add)
_define("+", "list list", "items", lambda left, right: [*left, *right])
_with_run("==", "any any", "bool", equal)
_with_run("!=", "any any", "bool", lambda run, left, right: not equal(run, left, right))
_with_run("in", "any list", "bool", _among)
_with_run("in", "any map", "bool", lambda run, key, to: look_up(run, to, key) is not ABSENT)
_with_run("contains", "string string", "bool", lambda *args: _find(*args) >= 0)
_with_run("indexOf", "string string", "int", _find)
_with_run("indexOf", "string string int", "int", _find)
_define("startsWith", "string string", "bool", str.startswith)
_define("endsWith", "string string", "bool", str.endswith)
_with_run("matches", "string string", "bool", _matches)
_define("lowerAscii", "string", "string", partial(_recase, _LOWER))
_define("upperAscii", "string", "string", partial(_recase, _UPPER))
_define("trim", "string", "string", str.strip)
_with_run("split", "string string", "list", _split)
_with_run("replace", "string string string", "string", _replace)
_define("substring", "string int", "string", _substring)
_define("substring", "string int int", "string", _substring)
_with_run("sum", "list", "item", _sum)
_with_run("min", "list", "item", partial(_extreme, "<"))
_with_run("max", "list", "item", partial(_extreme, ">"))
_with_run("distinct", "list", "items", _distinct)
_with_run("flatten", "list", "list", _flatten)
_define("int", "double", "int", _truncate)
_define("int", "string", "int", partial(_read_number, _INT))
_define("int", "timestamp", "int", lambda time: math.floor(time.timestamp()))
_define("double", "number", "double", float)
_define("double", "string", "double", partial(_read_number, _DOUBLE))
_define("string", "bool", "string", lambda value: "true" if value else "false")
_define("string", "int", "string", _write_int)
_define("string", "double", "string", _write_double)
_with_run("string", "timestamp", "string", write_time)
_define("string", "duration", "string", lambda span: _write_double(span.total_seconds()) + "s")
_with_run("timestamp", "string", "timestamp", read_time)
_define("timestamp", "number", "timestamp", from_epoch)
_define("duration", "string", "duration", read_duration)
_define("type", "any", "type", _type)
