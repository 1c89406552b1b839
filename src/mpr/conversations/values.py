"""Any Python value, or Python's text for one, as JSON that a condition can read and that every
store can hold."""

import hmac
import json
import math
import re
import secrets
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo

import orjson
from pydantic import BaseModel, RootModel
from pydantic.v1 import BaseModel as BaseModelV1
from pydantic_core import PydanticSerializationError, to_jsonable_python

from mpr.errors import InputError
from mpr.records import Json

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
TOO_DEEP = f"The arguments are nested over {MAX_DEPTH} levels deep. Send flatter ones."
_SURROGATE = re.compile("[\ud800-\udfff]")
_MASK_KEY = secrets.token_bytes(16)


class Uncheckable(InputError):
    """The arguments cannot be checked, so the call must not run. The message is for the model."""


def plain(value: Any) -> Any:
    """A copy made of JSON's types, with whole characters, finite numbers and 64-bit integers."""
    try:
        return _Copier().copy(value, 0)
    except Uncheckable:
        raise
    except Exception as error:  # A lazy value, or a class of the host's, can raise anything.
        raise Uncheckable(
            f"An argument could not be read ({type(error).__name__}). Check its type and items."
        ) from error


def plain_result(value: Any) -> Any:
    """As `plain`, for what a tool returned: a secret stays masked, and NaN is null. Raises
    `ValueError` for what cannot be read, or not without using it up."""
    try:
        return _ResultCopier().copy(value, 0)
    except Exception as error:
        raise ValueError(f"It could not be read ({type(error).__name__}).") from error


def plain_default(value: Any) -> Any:
    """A default that cannot be checked, such as NaN, means that there is no value."""
    try:
        return None if isinstance(value, Iterator) else plain(value)
    except Uncheckable:
        return None


def whole(text: str) -> str:
    """Half of a surrogate pair cannot be encoded, so it becomes the replacement character."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse(text: str | bytes) -> Any:
    """JSON as Python writes it: orjson is quick, but refuses NaN and half a surrogate pair."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            return json.loads(text, parse_int=lambda n: int(n) if len(n) < 21 else float(n))
        except RecursionError:
            raise Uncheckable(TOO_DEEP) from None


def dump(value: Any) -> bytes:
    """Compact JSON in ASCII, which `parse` reads back. It is for values that hold no NaN."""
    try:
        if (data := orjson.dumps(value)).isascii() and b"\x7f" not in data:
            return data
    except orjson.JSONEncodeError:
        pass
    return json.dumps(value, separators=(",", ":")).encode()


class _Copier:
    def __init__(self) -> None:
        self._left = MAX_VALUES

    def copy(self, value: Any, depth: int) -> Any:
        self._left -= 1
        if self._left < 0:
            raise Uncheckable(f"The arguments hold over {MAX_VALUES:,} values. Send fewer.")
        kind = type(value)
        if kind is str:
            return whole(value)
        if value is None or kind is bool:
            return value
        if kind is int and -(2**63) <= value < 2**63:
            return value
        if kind is int or kind is float:
            return _finite(value)
        if depth >= MAX_DEPTH:
            raise Uncheckable(TOO_DEEP)
        if kind is dict or isinstance(value, Mapping):
            return self._object(value, depth + 1)
        if isinstance(value, list | tuple | deque | Iterator):
            return [self.copy(item, depth + 1) for item in value]
        if isinstance(value, Set):
            items = [self.copy(item, depth + 1) for item in value]
            return sorted(items, key=lambda v: (0, v) if type(v) in (int, float) else (1, str(v)))
        return self.copy(_simpler(value), depth)

    def _object(self, value: Mapping[Any, Any], depth: int) -> Json:
        copied = {}
        for key, item in value.items():
            name = self.copy(key, depth)
            copied[name if isinstance(name, str) else json.dumps(name)] = self.copy(item, depth)
        if len(copied) < len(value):
            raise Uncheckable("Two keys of one object read the same. Give each its own name.")
        return copied


class _ResultCopier(_Copier):
    def copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, Iterator):
            raise ValueError("Its items are for the tool's caller.")
        if isinstance(value, float | Decimal) and math.isnan(value):
            return None
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = value._asdict()
        if hasattr(value, "get_secret_value"):
            # Keyed, since a short secret could be guessed from a plain digest.
            digest = hmac.new(_MASK_KEY, repr(value.get_secret_value()).encode(), "sha256")
            return f"**********{digest.hexdigest()[:12]}"
        return super().copy(value, depth)


def _finite(number: Real | Decimal | float) -> float:
    try:
        value = float(number)
    except OverflowError:
        value = -math.inf if number < 0 else math.inf
    if math.isnan(value):
        # It is neither over a limit nor under it, so it would pass every comparison.
        raise Uncheckable("An argument is NaN, which no rule can compare. Send a real number.")
    return max(-sys.float_info.max, min(value, sys.float_info.max))


def _simpler(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, RootModel):
        return value.root
    if isinstance(value, BaseModel | BaseModelV1):
        found = dict(iter(value))
        return found.get("__root__", found) if isinstance(value, BaseModelV1) else found
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if hasattr(value, "get_secret_value"):
        return value.get_secret_value()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, int):
        return int(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Real | Decimal):
        return _finite(value)
    with suppress(PydanticSerializationError):
        return to_jsonable_python(value)
    if any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return str(value)
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    public = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    return public or repr(value)


def parse_python(text: str) -> Any:
    """The value for which Python or pydantic printed this text, which is all that a framework
    keeps of a result that is not JSON. Nothing is evaluated. Raises `ValueError`."""
    try:
        return plain_result(_PythonText(text).read())
    except (TypeError, LookupError, ArithmeticError, RecursionError, OSError) as error:
        raise ValueError("This is not Python's text for a value.") from error


_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"""
_TOKEN = re.compile(
    rf"""\s*(?:
        b?(?P<text>'(?:[^'\\\n]++|{_ESCAPE})*+'|"(?:[^"\\\n]++|{_ESCAPE})*+")
        | (?P<number>-?(?:\d+\.?\d*(?:e[+-]?\d+)?|inf\b))
        | (?P<class><class\ '[\w.<>]+'>)
        | (?P<enum><\w+\.[\w|]+:)
        | (?P<field>[^\W\d]\w*)=
        | (?P<name>[^\W\d](?:[\w.]|<locals>)*)
        | (?P<mark>.|\Z)
    )""",
    re.VERBOSE,
)
_CONSTANTS = {
    **dict.fromkeys(("None", "nan", "NaT")),
    **dict.fromkeys(("True", "True_"), True),
    **dict.fromkeys(("False", "False_"), False),
    **dict.fromkeys(("utc", "UTC"), UTC),
}
_CLASSES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (datetime, date, time, timedelta, timezone, Decimal)},
    **dict.fromkeys(("set", "frozenset"), set),
    **dict.fromkeys(("OrderedDict", "Counter", "mappingproxy"), dict),
    **dict.fromkeys(("deque", "array"), lambda items, **options: items),
    "defaultdict": lambda factory, items: items,
    "Timestamp": lambda text, tz=None: datetime.fromisoformat(text),
    "TzInfo": lambda seconds: UTC if seconds is UTC else timezone(timedelta(seconds=seconds)),
    "tzutc": lambda: UTC,
    "ZoneInfo": ZoneInfo,
}


class _PythonText:
    """By recursive descent. `ast` cannot read the text of an enum or of a pydantic model."""

    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.finditer(text)
        self._kind = self._token = ""
        self._next()

    def read(self) -> Any:
        found = {}
        while self._kind == "field":
            name = self._next()
            found[name] = self._value()
        value = _model(found) if found else self._value()
        self._expect("")
        return value

    def _next(self) -> str:
        token, match = self._token, next(self._tokens, None)
        self._kind = (match and match.lastgroup) or "mark"
        self._token = match[self._kind] if match else ""
        return token

    def _takes(self, mark: str) -> bool:
        if found := (self._kind, self._token) == ("mark", mark):
            self._next()
        return found

    def _expect(self, mark: str) -> None:
        if not self._takes(mark):
            raise ValueError(f"{mark!r} was expected.")

    def _value(self) -> Any:
        kind, token = self._kind, self._next()
        if kind == "text":
            return token[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
        if kind == "number":
            return int(token) if token.lstrip("-").isdigit() else float(token)
        if kind == "class":
            return token
        if kind == "enum":
            value = self._value()
            self._expect(">")
            return value
        if kind == "name":
            name = token.rpartition(".")[2]
            return self._instance(name) if self._takes("(") else _CONSTANTS[name]
        items, named = self._items({"[": "]", "(": ")", "{": "}"}[token])
        if token == "{":
            return set(items) if items else named
        return tuple(items)

    def _items(self, end: str) -> tuple[list[Any], dict[Any, Any]]:
        items, named = [], {}
        while not self._takes(end):
            if self._kind == "field":
                name = self._next()
                named[name] = self._value()
            else:
                value = self._value()
                if self._takes(":"):
                    named[value] = self._value()
                else:
                    items.append(value)
            if self._token != end:
                self._expect(",")
        return items, named

    def _instance(self, name: str) -> Any:
        items, named = self._items(")")
        if name in _CLASSES:
            return _CLASSES[name](*items, **named)
        if not items:
            return _model(named)
        if len(items) > 1 or named:
            raise ValueError(f"The fields of {name} are not known.")
        # A class around one value, such as a UUID, a path or one of NumPy's numbers.
        return items[0]


def _model(found: Json) -> Any:
    return found["root"] if found.keys() == {"root"} else found


def maps_in(value: Any) -> Iterator[dict[str, Any]]:
    """Every object within a JSON value, at any depth."""
    queue = [value]
    for each in queue:
        if isinstance(each, dict):
            yield each
            queue.extend(each.values())
        elif isinstance(each, list):
            queue.extend(each)
