"""Timestamps and durations: read as tools write them, and taken apart in a zone."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from email.utils import parsedate_to_datetime
from zoneinfo import ZoneInfo

from mpr.memory.rules.cel.values import Fault, Run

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


def from_epoch(run: Run, number: float) -> datetime:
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
            return from_epoch(run, float(text))
        if _MAIL.fullmatch(text):
            run.charge(15_000)
            return run.instant(parsedate_to_datetime(text.replace("-0000", "+0000")))
    except ValueError:
        raise Fault("there is no such date or time") from None
    raise Fault("the text is not a clear time, such as 2024-05-15T15:00:00Z")


def read_duration(run: Run, text: str) -> timedelta:
    if len(text) > _MAX_TEXT or not _DURATION.fullmatch(text):
        raise Fault("the text is not a duration in h, m, s or ms, such as 48h or 1h30m")
    run.charge(1000 * len(text))
    total = 0
    for amount, unit in _AMOUNT.findall(text):
        whole, _, fraction = amount.partition(".")
        total += int(whole + fraction) * _NANOSECONDS[unit] // 10 ** len(fraction)
    return timedelta(microseconds=total // 1000 * (-1 if text[0] == "-" else 1))


def read_zone(run: Run, name: str) -> tzinfo:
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
