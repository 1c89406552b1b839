"""Closures for reading fields and applying functions, and the reasons that they give for failing.

An error is a value here, an Unknown, since a loop over calls meets absent fields all the time and
raising is slow. The commonest cases are answered here, and the rest by the table of functions.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from mpr.memory.rules.cel.functions import FUNCTIONS, ORDERS, Overload
from mpr.memory.rules.cel.patterns import read_pattern
from mpr.memory.rules.cel.tree import Node
from mpr.memory.rules.cel.values import (
    ABSENT,
    KINDS,
    NUMBERS,
    SPENT,
    Fault,
    Run,
    Spent,
    Unknown,
    kind,
    look_up,
    named,
    plain,
)

Code = Callable[[Run], Any]
_FAILURE_PRICE, _LAZY_PRICE, _ABSENT_PRICE = 5000, 220, 900
_SHORT = 128
_ARGUMENT = re.compile(r"(action|history\[\])\.args\.")


def describe(label: str | None, name: str) -> str:
    return f"`{label}` ({named(name)})" if label else named(name)


@lru_cache(maxsize=1024)
def misused(label: str | None, name: str, wanted: str) -> Unknown:
    return Unknown(f"{f'`{label}`' if label else 'A value'} is {named(name)}, not {wanted}.")


def failure(run: Run, what: str, error: Exception) -> Unknown:
    run.left -= _FAILURE_PRICE
    if isinstance(error, Spent):
        return SPENT
    if isinstance(error, OverflowError):
        return Unknown(f"{what} failed: a value is out of range.")
    # The text of a host's own error may quote a value.
    why = error if isinstance(error, Fault) else f"it raised {type(error).__name__}"
    return Unknown(f"{what} failed: {why}.")


def _absent(node: Node) -> Unknown:
    if node.label:
        return Unknown(f"`{node.label}` is missing.", node.label)
    return Unknown(f"A computed map has no field `{node.value}`.")


def fields(start: int | Code, selections: Sequence[Node]) -> Code:
    """Read `a.b.c`, starting from a slot or from a computed value."""
    steps = [(node.value, _absent(node), node) for node in selections]
    slot = start if isinstance(start, int) else 0
    compute = None if isinstance(start, int) else start

    def read(run: Run) -> Any:
        value = run.slots[slot] if compute is None else compute(run)
        for key, absent, node in steps:
            if type(value) is dict:
                value = value.get(key, absent)
            elif type(value) is Unknown:
                break
            elif KINDS.get(type(value)) == "map" or kind(value) == "map":
                run.left -= _LAZY_PRICE
                try:
                    value = value[key]
                except Exception as error:
                    return _unread(run, node, absent, error)
            else:
                run.left -= 1400
                return misused(node.args[0].label, kind(value), "a map")
        return value

    (first, no_first, head), (last, no_last, _) = steps[0], steps[-1]
    single = len(steps) == 1

    def read_short(run: Run) -> Any:
        """The same, unrolled for `h.name` and `h.args.id`, where nested loops spend their time."""
        value = run.slots[slot]
        if type(value) is dict:
            value = value.get(first, no_first)
        elif KINDS.get(type(value)) == "map" or kind(value) == "map":
            run.left -= _LAZY_PRICE
            try:
                value = value[first]
            except Exception as error:
                return _unread(run, head, no_first, error)
        else:
            return read(run)
        if single or value is no_first:
            return value
        return value.get(last, no_last) if type(value) is dict else read(run)

    # Below the facts' root a second lazy map is usual, and the first would be read twice.
    return read_short if not compute and len(steps) <= (2 if slot else 1) else read


def _unread(run: Run, node: Node, absent: Unknown, error: Exception) -> Unknown:
    run.left -= _ABSENT_PRICE
    if isinstance(error, KeyError):
        return absent
    return failure(run, f"Reading `{node.label or node.value}`", error)


def presence(node: Node, base: Code) -> Code:
    # An optional argument that was left out reaches its tool as null, and was not given.
    unset = None if _ARGUMENT.match(node.label or "") else ABSENT

    def has(run: Run) -> Any:
        value = base(run)
        if type(value) is dict:
            return value.get(node.value, unset) is not unset
        if type(value) is Unknown:
            return value
        run.left -= _LAZY_PRICE + _ABSENT_PRICE
        if kind(value) != "map":
            return misused(node.args[0].label, kind(value), "a map")
        try:
            return value[node.value] is not unset
        except KeyError:
            return False
        except Exception as error:
            return failure(run, f"Reading `{node.label or node.value}`", error)

    return has


def indexing(node: Node, base: Code, position: Code) -> Code:
    label = node.args[0].label
    what = f"`{label}`" if label else "A computed value"
    absent = Unknown(f"{what} has no item at that index or key.", label and f"{label}[]")

    def index(run: Run) -> Any:
        value, key = base(run), position(run)
        if type(value) is Unknown or type(key) is Unknown:
            return value if type(value) is Unknown else key
        try:
            if kind(value) == "map":
                found = look_up(run, value, plain(run, key))
                return absent if found is ABSENT else found
            if kind(value) != "list":
                return misused(label, kind(value), "a list or a map")
            if kind(key) not in NUMBERS:
                return misused(node.args[1].label, kind(key), "an int")
            return value[int(key)] if 0 <= key < len(value) and key == int(key) else absent
        except Exception as error:
            return failure(run, f"Indexing `{label}`" if label else "Indexing", error)

    return index


def _overloads(node: Node) -> Mapping[Any, Overload]:
    """The function's table, with a pattern that is written out compiled now."""
    overloads, takes = FUNCTIONS[node.value], ("string", "string")
    last = node.args[-1] if node.args else node
    if node.value == "matches" and last.op == "literal" and isinstance(last.value, str):
        with suppress(Fault):  # The checker reports it.
            search = read_pattern(last.value).search
            return {takes: overloads[takes]._replace(apply=lambda run, text, _: search(run, text))}
    return overloads


def _applier(node: Node) -> Callable[..., Any]:
    """Apply a call's function to operands of any kinds."""
    overloads, labels = _overloads(node), [arg.label for arg in node.args]
    read = " and ".join(f"`{label}`" for label in labels if label)
    what = f"`{node.value}` on {read}" if read else f"`{node.value}`"

    def apply(run: Run, kinds: tuple[str | None, ...], *values: Any) -> Any:
        try:
            overload = overloads.get(kinds)
            if overload is None:
                for value in values:
                    if type(value) is Unknown:
                        run.left -= 400
                        return value
                found = tuple(map(kind, values))
                if (overload := overloads.get(found)) is None:
                    run.left -= _FAILURE_PRICE
                    operands = " and ".join(map(describe, labels, found)) or "nothing"
                    return Unknown(f"`{node.value}` cannot be applied to {operands}.")
                values = tuple(plain(run, value) for value in values)
            run.left -= overload.price
            return overload.apply(run, *values)
        except Exception as error:
            return failure(run, what, error)

    return apply


def call(node: Node, operands: Sequence[Code]) -> Code:
    apply = _applier(node)
    if len(operands) == 2:
        return _binary(node, apply, *operands)
    if len(operands) == 1:
        return _unary(node, apply, *operands)

    def general(run: Run) -> Any:
        values = [operand(run) for operand in operands]
        return apply(run, tuple(KINDS.get(type(value)) for value in values), *values)

    return general


def _unary(node: Node, apply: Callable[..., Any], operand: Code) -> Code:
    negates = node.value == "!"

    def unary(run: Run) -> Any:
        value = operand(run)
        if negates and type(value) is bool:
            return not value
        return apply(run, (KINDS.get(type(value)),), value)

    return unary


def _binary(node: Node, apply: Callable[..., Any], left: Code, right: Code) -> Code:
    same, order, kind_of = node.value == "==", ORDERS.get(node.value), KINDS.get

    def binary(run: Run) -> Any:
        a, b = left(run), right(run)
        return apply(run, (kind_of(type(a)), kind_of(type(b))), a, b)

    def equality(run: Run) -> Any:
        a, b = left(run), right(run)
        if type(a) is type(b) and (
            (type(a) is str and len(a) < _SHORT)
            or (type(a) is int and a.bit_length() < _SHORT)
            or type(a) is float
            or type(a) is bool
        ):
            return (a == b) is same
        if type(a) is Unknown or type(b) is Unknown:
            return a if type(a) is Unknown else b
        if a is None or b is None:
            return (a is b) is same
        return apply(run, (kind_of(type(a)), kind_of(type(b))), a, b)

    def ordering(run: Run) -> Any:
        a, b = left(run), right(run)
        if (
            ((type(a) is int and a.bit_length() < _SHORT) or (type(a) is float and a == a))
            and (type(b) is int or (type(b) is float and b == b))
            and order
        ):
            return order(a, b)
        if type(a) is Unknown or type(b) is Unknown:
            return a if type(a) is Unknown else b
        return apply(run, (kind_of(type(a)), kind_of(type(b))), a, b)

    def membership(run: Run) -> Any:
        a, b = left(run), right(run)
        if type(a) is str and (type(b) is tuple or type(b) is list):
            price = 80 + len(b) * (40 + len(a) // 4)
            if price <= run.left:
                run.left -= price
                try:
                    return a in b
                except Exception as error:
                    return failure(run, "`in`", error)
        return apply(run, (kind_of(type(a)), kind_of(type(b))), a, b)

    special = {"==": equality, "!=": equality, "in": membership}
    return ordering if order else special.get(node.value, binary)
