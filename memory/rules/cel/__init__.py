"""The language of conditions: CEL, parsed once, checked against a schema and run within a budget.

A `Condition` is the way in. docs/conditions.md describes the language, and says why no library
runs it.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

from mpr.memory.rules.cel.checker import check_tree
from mpr.memory.rules.cel.evaluator import compile_tree, levels
from mpr.memory.rules.cel.syntax import Node, UnknownName, literal, parse, require, scan, tokens
from mpr.memory.rules.cel.values import UNRECORDED, Lazy, Unknown, Unseen, in_part, kind
from mpr.records import Json

__all__ = [
    "UNRECORDED",
    "Cause",
    "Condition",
    "Lazy",
    "Node",
    "Unknown",
    "UnknownName",
    "Unseen",
    "condition",
    "in_part",
    "require",
    "tokens",
]

Path = tuple[str, ...]
Scalar = str | int | float | bool
_SHOWN = 400
_MATCHERS = ("==", "!=", "in", "contains", "startsWith", "endsWith", "matches")
_SPELLINGS = ("lowerAscii", "upperAscii", "trim", "string", "int", "double")


class Cause(NamedTuple):
    """One of the tests that kept a condition from being false."""

    test: Node
    sense: bool
    """The answer that counts towards true. It is False for a test under `!`."""
    result: bool | Unknown
    value_of: Callable[[Node], Any]
    """The value of a part of the test, or an Unknown."""
    decisive: bool = True
    """The other answer to this test alone would make the condition false."""

    def read(self) -> Iterator[tuple[Node, Any]]:
        """The fields that it reads outside its loops, each with its value."""
        pending = [self.test]
        while pending:
            node = pending.pop()
            node = Node("field", node.args, node.value, node.label) if node.op == "has" else node
            if node.op in ("field", "about") and node.label and levels(node) <= {0}:
                yield node, self.value_of(node)
            else:
                pending += reversed(node.args)


class Condition:
    """A compiled condition. It holds no results and no facts, so threads may share it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._tree = parse(source)
        self.evaluate: Callable[[Mapping[str, Any]], bool | Unknown] = compile_tree(self._tree)
        """Facts -> True, False or an Unknown. It never raises."""
        self.paths: list[Path] = sorted(set(_paths(self._tree)))
        """The dotted paths that it reads, from the root of the facts."""
        self.labels = frozenset(node.label for node in self._tree.walk() if node.label)
        """The same through loops, and with each step on the way, as in `history[].result.plan`."""
        self.constants = frozenset(
            str(literal(token)) if token.kind == "string" else token.text
            for token in scan(source)
            if token.kind in ("string", "int", "double")
        )
        """Its strings, and its numbers as they are written, without a sign."""
        self.never_true = _never_true(self._tree)
        """Whether it plainly contradicts itself."""
        self.literals_compared = tuple(_literals_compared(self._tree))
        """(field, literal) for each test of equality, membership or text, but no threshold."""

    @cached_property
    def value(self) -> Callable[[Mapping[str, Any]], Any]:
        """As `evaluate`, for an expression of any type."""
        return compile_tree(self._tree, truth=False)

    def check(self, schema: Json) -> None:
        """Raise InputError unless its names exist and its types fit, by the facts' JSON Schema."""
        check_tree(self._tree, schema)

    def values(self, facts: Mapping[str, Any]) -> Json:
        """What it reads, by dotted path and abridged: the explanation of its result."""
        found = {}
        for path in self.paths:
            with suppress(Exception):  # It is absent, or `evaluate` says why it cannot be read.
                value, depth = facts, 0
                while depth < len(path) and kind(value) == "map":
                    value, depth = value[path[depth]], depth + 1
                found[".".join(path[:depth])] = _Abridger().show(value)
        found.pop("about", None)
        for node in self._tree.walk():
            if node.op == "field" and node.args[0].op == "about" and levels(node) == {0}:
                value = compile_tree(node, truth=False)(facts)
                found |= (
                    {} if type(value) is Unknown else {str(node.label): _Abridger().show(value)}
                )
        return found

    def causes(self, facts: Mapping[str, Any]) -> list[Cause]:
        """All the tests that make it true or unknown, with no short cut."""
        return list(_causes(self._tree, True, facts, ()))


@lru_cache(maxsize=4096)
def condition(source: str) -> Condition:
    """Compile a condition. Bad syntax, an unknown function or a passed limit is an InputError."""
    return Condition(source)


def _paths(node: Node) -> Iterator[Path]:
    base, selections = (Node("field", node.args, node.value) if node.op == "has" else node).chain()
    if (base.op, base.value) == ("variable", 0):
        yield tuple(selection.value for selection in selections)
    for arg in base.args:
        yield from _paths(arg)


def _causes(
    node: Node, sense: bool, facts: Mapping[str, Any], binds: tuple[Node, ...]
) -> Iterator[Cause]:
    def value_of(part: Node) -> Any:
        for bind in reversed(binds):
            part = Node("bind", (bind.args[0], part), bind.value)
        return compile_tree(part, truth=False)(facts)

    if (result := value_of(node)) is (not sense):
        return
    if node.op in ("&&", "||"):
        parts = [list(_causes(arg, sense, facts, binds)) for arg in node.args]
        shared = (node.op == "||") == sense and sum(map(bool, parts)) > 1
        for cause in chain(*parts):
            yield cause._replace(decisive=False) if shared else cause
    elif (node.op, node.value) == ("call", "!"):
        yield from _causes(node.args[0], not sense, facts, binds)
    elif node.op == "bind":
        yield from _causes(node.args[1], sense, facts, (*binds, node))
    else:
        yield Cause(node, sense, result, value_of)


def _never_true(node: Node) -> bool:
    if node.op == "||":
        return all(map(_never_true, node.args))
    if node.op != "&&":
        return node.op == "literal" and node.value is False
    # By their text, since to Python the literals 1 and true are equal.
    denied = {repr(part.args[0]) for part in node.args if (part.op, part.value) == ("call", "!")}
    return any(_never_true(part) or repr(part) in denied for part in node.args)


def _literals_compared(tree: Node) -> Iterator[tuple[str | None, Scalar]]:
    for node in tree.walk():
        if node.op != "call" or node.value not in _MATCHERS or len(node.args) != 2:
            continue
        for subject, other in (node.args, node.args[::-1]):
            while subject.op == "call" and subject.value in _SPELLINGS and subject.args:
                subject = subject.args[0]
            name = subject.label and subject.label.rpartition(".")[2].replace("[]", "")
            written = {"list": other.args, "dict": other.args[::2]}.get(other.op, (other,))
            for item in written:
                if item.op == "literal" and isinstance(item.value, Scalar):
                    yield name, item.value


class _Abridger:
    """Makes a value safe for JSON, and stops reading it after a few hundred characters."""

    def __init__(self) -> None:
        self._room = _SHOWN

    def show(self, value: Any) -> Any:
        name = kind(value)
        self._room -= 8 if name in ("list", "map") else 3
        if name == "list":
            shown = [self.show(item) for item in self._while_room(value)]
            return [*shown, f"… {more} more"] if (more := len(value) - len(shown)) else shown
        if name == "map":
            kept = {str(self.show(key)): self.show(value[key]) for key in self._while_room(value)}
            return kept | {"…": f"{more} more"} if (more := len(value) - len(kept)) else kept
        if name == "string":
            room = max(self._room, 40)
            text = value[:room].encode(errors="replace").decode()
            self._room -= len(text)
            return text + "…" if len(value) > room else text
        if name == "int":
            self._room -= value.bit_length() // 3
            return int(value) if value.bit_length() <= 256 else "a huge number"
        if name == "double":
            self._room -= 8
            return float(value) if math.isfinite(value) else str(value)
        if name in ("null", "bool"):
            return value
        if isinstance(value, datetime):
            return self.show(value.isoformat())
        return self.show(str(value) if name == "duration" else f"a {type(value).__name__}")

    def _while_room(self, items: Any) -> Iterator[Any]:
        for item in items:
            if self._room <= 0:
                return
            yield item
