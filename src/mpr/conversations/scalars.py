"""The conversions that servers apply to a value of the wrong type. Most of them use pydantic."""

from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cache
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, TypeAdapter

from mpr.conversations.values import plain

_FORMATS = {
    "date": date,
    "date-time": datetime,
    "duration": timedelta,
    "path": PurePosixPath,
    "time": time,
    "uri": AnyUrl,
    "uuid": UUID,
    "uuid4": UUID,
}


def converted(value: Any, kind: str, format: str | None = None) -> Any:
    """A text, a number or a boolean as the JSON type `kind`, or None if nothing reads it so."""
    if kind == "boolean":
        return _read(bool, value.strip() if isinstance(value, str) else value)
    if kind == "string":
        if format in _FORMATS and (found := _read(_FORMATS[format], value)) is not None:
            return plain(found)
        return value if isinstance(value, str) else str(_narrowed(value)).lower()
    if kind not in ("integer", "number") or (number := _number(value)) is None:
        return None
    if kind == "integer":
        return _narrowed(number)
    # A long id keeps its digits, which a float would round.
    return float(number) if abs(number) <= 2**53 else number


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value + 0
    found = _read(int, value) if len(value) < 100 else None
    # Python also reads other scripts' digits, and JavaScript reads 0x10.
    for read in (float, lambda text: int(text[:100], 0)):
        if found is None:
            with suppress(ValueError):
                found = read(value)
    return plain(found)


def _narrowed(value: Any) -> Any:
    return plain(int(value)) if isinstance(value, float) and value.is_integer() else value


def _read(kind: type, value: Any) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except (ValueError, TypeError, OverflowError):
        return None


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
