"""The one scanner over a condition's text, and the limits on how much text there may be."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mpr.errors import InputError

MAX_LENGTH = 1000
MAX_DEPTH = 12
MAX_OPERATORS = 100
MAX_NESTED_LOOPS = 2

LOOPS = ("exists", "exists_one", "all", "filter", "map")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "in")
_OPERATORS = {*COMPARISONS, "&&", "||", *"-+*/%!?.["}

_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*)
    |(?P<string>[rR](?:'{3}.*?'{3}|"{3}.*?"{3}|'[^'\n]*'|"[^"\n]*")
        |'{3}(?:\\.|[^\\])*?'{3}|"{3}(?:\\.|[^\\])*?"{3}
        |'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")
    |(?P<unclosed>['"].*)
    |(?P<double>\d*\.\d+(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)
    |(?P<int>(?:0[xX][0-9a-fA-F]+|\d+)[uU]?)
    |(?P<name>[A-Za-z_]\w*)
    |(?P<mark>&&|\|\||[=!<>]=|\S)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPE = re.compile(
    r"\\([xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.)", re.DOTALL
)
_ESCAPED = dict(zip("abfnrtv\\'\"`?", "\a\b\f\n\r\t\v\\'\"`?", strict=True))


class Token(NamedTuple):
    kind: str
    text: str
    start: int


def scan(source: str) -> list[Token]:
    found = (Token(m.lastgroup or "", m[0], m.start()) for m in _TOKEN.finditer(source))
    return [token for token in found if token.kind != "comment"]


def tokens(source: str) -> tuple[str, ...]:
    """Any text's tokens. Two conditions that differ only in spaces and comments have the same."""
    return tuple(token.text for token in scan(source))


def scan_within_limits(source: str) -> list[Token]:
    if len(source) > MAX_LENGTH:
        raise InputError(f"The condition is over {MAX_LENGTH} characters. Split the rule.")
    found = scan(source)
    texts = [token.text for token in found]
    if sum(text in _OPERATORS for text in texts) > MAX_OPERATORS:
        raise InputError(f"The condition has over {MAX_OPERATORS} operators. Split the rule.")
    _check_nesting(texts)
    return found


def _check_nesting(texts: Sequence[str]) -> None:
    open_loops: list[bool] = []
    for before, text in zip(["", *texts], texts, strict=False):
        if text in (")", "]", "}"):
            del open_loops[-1:]
        elif text in ("(", "[", "{"):
            open_loops.append(text == "(" and before in LOOPS)
        if len(open_loops) > MAX_DEPTH or sum(open_loops) > MAX_NESTED_LOOPS:
            raise InputError(
                f"The condition nests over {MAX_DEPTH} brackets or {MAX_NESTED_LOOPS} loops. "
                "Simplify it, or split the rule."
            )


def invalid(token: Token, fix: str) -> InputError:
    place = f"character {token.start + 1}, {token.text[:20]!r}" if token.text else "its end"
    return InputError(f"The condition is not valid CEL (at {place}). {fix}")


def literal(token: Token) -> str | int | float:
    """The value of a string, int or double token."""
    if token.kind == "double":
        return float(token.text)
    if token.kind == "int":
        return int(token.text.rstrip("uU"), 16 if "x" in token.text.lower() else 10)
    quoted = token.text.lstrip("rR")
    width = 3 if quoted[:3] in ("'''", '"""') else 1
    body = quoted[width:-width]
    return _ESCAPE.sub(lambda m: _unescape(m[1], token), body) if quoted == token.text else body


def _unescape(code: str, token: Token) -> str:
    if code in _ESCAPED:
        return _ESCAPED[code]
    if len(code) > 1:
        point = int(code, 8) if code[0].isdigit() else int(code[1:], 16)
        if point < 0xD800 or 0xDFFF < point <= 0x10FFFF:
            return chr(point)
    raise invalid(token, r"It has an unknown escape. Double the backslash, or write r'\d+'.")
