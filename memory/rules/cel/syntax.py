"""From a condition's text to its tree, within limits on how much text there may be."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

from mpr.errors import InputError
from mpr.memory.rules.cel.functions import FUNCTIONS
from mpr.memory.rules.cel.values import TYPES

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
_BINARY = (COMPARISONS, ("+", "-"), ("*", "/", "%"))
_CONSTANTS = {"true": True, "false": False, "null": None}
_CALLABLE = (
    "has",
    *LOOPS,
    *filter(str.isidentifier, FUNCTIONS.keys() - {"in"}),
    "cel.bind",
    "about",
)
_USUAL_FIX = "Use &&, ||, !, == and 'quotes'."


class UnknownName(InputError):
    """A condition names something that does not exist."""

    name: str
    what: str
    known: list[str]


def require(name: str, known: Collection[str], what: str) -> None:
    """Raise UnknownName, with the nearest known name, unless `name` is known."""
    if name not in known:
        nearest = next(iter(get_close_matches(name, list(known), n=1)), None)
        hint = f"Did you mean `{nearest}`? " if nearest else ""
        text = f"Unknown {what} `{name}`. {hint}Known: {', '.join(filter(None, known)) or 'none'}."
        error = UnknownName("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))
        error.name, error.what, error.known = name, what, list(known)
        raise error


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


@dataclass(frozen=True)
class Node:
    """One operation.

    | op | args | value |
    | literal | | the value |
    | variable | | its level: 0 is the facts, and each enclosing loop or bind adds one |
    | field, has | the map | the key |
    | call | the operands, a receiver first | the function or operator |
    | index | the list or map, the key | |
    | about | the fact `about`, a value | the name of the key that has that value |
    | found | an `about`, under `has()` | |
    | list, dict | the items; keys and values in turn | |
    | &&, ||, ? | the operands | |
    | bind, or one of LOOPS | the value or range, the body | the level of its variable |
    """

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None
    label: str | None = field(default=None, repr=False)
    """Where in the facts its value lies, such as `history[].result`. None if it is computed."""

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(node.args)

    @property
    def binds(self) -> bool:
        return self.op == "bind" or self.op in LOOPS

    def chain(self) -> tuple["Node", list["Node"]]:
        """`a.b.c` as `a` and the selections of `b` and `c`."""
        node, fields = self, []
        while node.op == "field":
            fields.append(node)
            node = node.args[0]
        return node, fields[::-1]


_FACTS = Node("variable", value=0, label="")


def parse(source: str) -> Node:
    parser = _Parser([*scan_within_limits(source), Token("end", "", len(source))])
    tree = parser.expression()
    parser.expect("")
    return tree


def _select(base: Node, key: str) -> Node:
    label = None if base.label is None else f"{base.label}.{key}".removeprefix(".")
    return Node("field", (base,), key, label)


def _item_label(node: Node) -> str | None:
    if node.op == "filter" or (node.op, node.value) == ("call", "distinct"):
        return _item_label(node.args[0])
    if node.op == "map":
        return node.args[1].label
    return node.label and f"{node.label}[]"


def _about(token: Token, args: Sequence[Node]) -> Node:
    """`about(x.owner_id)` finds a record by `owner_id`, and `about(x.owner, 'id')` by `id`."""
    key = None
    if len(args) == 1 and args[0].op == "field":
        key = args[0].value
    elif len(args) == 2 and args[1].op == "literal":
        key = args[1].value
    if not isinstance(key, str):
        raise invalid(token, "Write it as in about(x.owner_id), or about(x.owner, 'user_id').")
    return Node("about", (_select(_FACTS, "about"), args[0]), key, f"about({key})")


class _Parser:
    def __init__(self, found: list[Token]) -> None:
        self._rest = found[::-1]
        self._scope: list[tuple[str, Node]] = []

    def expect(self, text: str) -> None:
        if not self._take(text):
            closes = text in (")", "]", "}") and self._rest[-1].kind == "end"
            raise self._unexpected(f"Add the missing `{text}`." if closes else _USUAL_FIX)

    def expression(self) -> Node:
        test = self._logic("||")
        if not self._take("?"):
            return test
        then = self._logic("||")
        self.expect(":")
        return Node("?", (test, then, self.expression()))

    def _take(self, *texts: str) -> Token | None:
        return self._rest.pop() if self._rest[-1].text in texts else None

    def _unexpected(self, fix: str) -> Exception:
        token = self._rest[-1]
        return invalid(token, "Close the quote on its line." if token.kind == "unclosed" else fix)

    def _name(self, fix: str = _USUAL_FIX) -> Token:
        if self._rest[-1].kind != "name" or self._rest[-1].text in (*_CONSTANTS, "in"):
            raise self._unexpected(fix)
        return self._rest.pop()

    def _logic(self, op: str) -> Node:
        parts: list[Node] = []
        while not parts or self._take(op):
            part = self._logic("&&") if op == "||" else self._binary(0)
            parts += part.args if part.op == op else [part]
        return Node(op, tuple(parts)) if parts[1:] else parts[0]

    def _binary(self, level: int) -> Node:
        if level == len(_BINARY):
            return self._unary()
        node = self._binary(level + 1)
        while token := self._take(*_BINARY[level]):
            node = Node("call", (node, self._binary(level + 1)), token.text)
        return node

    def _unary(self) -> Node:
        if not (token := self._take("!", "-")):
            return self._member()
        operand = self._unary()
        if token.text == "-" and operand.op == "literal" and type(operand.value) in (int, float):
            return Node("literal", value=-operand.value)
        return Node("call", (operand,), token.text)

    def _member(self) -> Node:
        node = self._primary()
        while token := self._take(".", "["):
            if token.text == ".":
                name = self._name("Put a field's name after the dot, or write x['any key'].")
                node = self._call(name, node) if self._take("(") else _select(node, name.text)
                continue
            key = self.expression()
            self.expect("]")
            if key.op == "literal" and isinstance(key.value, str):
                node = _select(node, key.value)
            else:
                node = Node("index", (node, key), label=_item_label(node))
        return node

    def _primary(self) -> Node:
        if self._rest[-1].kind in ("string", "int", "double"):
            return Node("literal", value=literal(self._rest.pop()))
        if token := self._take(*_CONSTANTS):
            return Node("literal", value=_CONSTANTS[token.text])
        if self._take("("):
            node = self.expression()
            self.expect(")")
            return node
        if self._take("["):
            return Node("list", self._items("]"))
        if self._take("{"):
            return Node("dict", self._items("}"))
        name = self._name()
        if self._take("("):
            return self._call(name)
        if name.text in (scope := dict(self._scope)):
            return scope[name.text]
        if name.text in TYPES:
            return Node("literal", value=TYPES[name.text])
        return _select(_FACTS, name.text)

    def _items(self, closer: str) -> tuple[Node, ...]:
        items = []
        while not self._take(closer):
            items.append(self.expression())
            if closer == "}":
                self.expect(":")
                items.append(self.expression())
            if not self._take(","):
                self.expect(closer)
                break
        return tuple(items)

    def _call(self, name: Token, *receiver: Node) -> Node:
        if name.text == "bind" and receiver and receiver[0].label == "cel":
            return self._bind()
        require(name.text, sorted(_CALLABLE), "function")
        if name.text in LOOPS:
            usage = f"Write it as in list.{name.text}(x, x > 0)."
            if not receiver:
                raise invalid(name, usage)
            return self._loop(name.text, receiver[0], self._variable(usage))
        args = (*receiver, *self._items(")"))
        if name.text == "about":
            return _about(name, args)
        if name.text != "has":
            return Node("call", args, name.text)
        if not receiver and len(args) == 1 and args[0].op == "about":
            return Node("found", args, label=args[0].label)
        if receiver or len(args) != 1 or args[0].op != "field" or args[0].args[0] is _FACTS:
            raise invalid(name, "Give it one field, as in has(action.args.note).")
        return Node("has", args[0].args, args[0].value, args[0].label)

    def _variable(self, usage: str) -> str:
        name = self._name(usage).text
        if not self._take(","):
            raise self._unexpected(usage)
        return name

    def _within(self, name: str, meaning: Node) -> Node:
        self._scope.append((name, meaning))
        body = self.expression()
        self._scope.pop()
        return body

    def _loop(self, op: str, over: Node, name: str) -> Node:
        level = len(self._scope) + 1
        item = Node("variable", value=level, label=_item_label(over))
        body = self._within(name, item)
        if op == "map" and self._take(","):
            over, body = Node("filter", (over, body), level), self._within(name, item)
        self.expect(")")
        return Node(op, (over, body), level)

    def _bind(self) -> Node:
        name = self._variable("Write it as in cel.bind(x, action.args, x.amount > 0).")
        value, level = self.expression(), len(self._scope) + 1
        self.expect(",")
        variable = Node("variable", value=level, label=value.label)
        # A name for a path is that path, so it is read only if needed, and explained in full.
        alias = value.op == "literal" or value.chain()[0].op in ("variable", "about")
        body = self._within(name, value if alias else variable)
        self.expect(")")
        return body if alias else Node("bind", (value, body), level)
