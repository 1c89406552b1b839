"""Functions on strings, each charged by the length of what it touches."""

import math
import re
import string
from collections.abc import Callable
from decimal import Decimal

from mpr.memory.rules.cel.values import Fault, Run, int64

INT = re.compile(r"[-+]?[0-9]+")
DOUBLE = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|inf|infinity|nan)", re.I | re.A)
LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
UPPER = bytes.maketrans(string.ascii_lowercase.encode(), string.ascii_uppercase.encode())


def find(run: Run, text: str, part: str, start: int = 0) -> int:
    if not 0 <= start <= len(text):
        raise Fault("the position is outside the string")
    # Python's search is linear in a long text, but may compare `part` at each place of a short one.
    places = max(0, len(text) - len(part) + 1)
    run.charge(places and 6 * len(text) + min(places, 30_000) * min(len(part), 1000) // 2)
    return text.find(part, start)


def at_edge(test: Callable[[str, str], bool], run: Run, text: str, part: str) -> bool:
    run.charge(2 * min(len(text), len(part)))
    return test(text, part)


def recase(table: bytes, run: Run, text: str) -> str:
    run.charge(len(text) * (4 if text.isascii() else 20))
    return text.encode(errors="surrogatepass").translate(table).decode(errors="surrogatepass")


def trim(run: Run, text: str) -> str:
    run.charge(5 * len(text))
    return text.strip()


def split(run: Run, text: str, mark: str) -> list[str]:
    find(run, text, mark)
    run.charge(12 * len(text))
    run.charge(100 * text.count(mark))
    return text.split(mark) if mark else list(text)


def substring(run: Run, text: str, start: int, end: int | None = None) -> str:
    end = len(text) if end is None else end
    if not 0 <= start <= end <= len(text):
        raise Fault("the range is outside the string")
    run.charge(2 * (end - start))
    return text[start:end]


def read_number(form: re.Pattern[str], run: Run, text: str) -> int | float:
    if len(text) > 400 or not form.fullmatch(text):
        raise Fault(f"the text is not {'a whole' if form is INT else 'a'} number")
    run.charge(50 * len(text))
    return int64(int(text)) if form is INT else float(text)


def write_double(run: Run, number: float) -> str:
    if not math.isfinite(number):
        return str(number).replace("nan", "NaN")
    return format(Decimal(repr(number)), "f").removesuffix(".0")


def write_int(run: Run, number: int) -> str:
    if number.bit_length() > 256:
        raise OverflowError
    return str(number)
