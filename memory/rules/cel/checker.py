"""Find, before a condition runs, the names that do not exist and the types that cannot fit."""

from collections.abc import Sequence
from itertools import product

from mpr.errors import InputError
from mpr.memory.rules.cel import times
from mpr.memory.rules.cel.functions import FUNCTIONS
from mpr.memory.rules.cel.patterns import read_pattern
from mpr.memory.rules.cel.scanner import LOOPS
from mpr.memory.rules.cel.shapes import (
    Shape,
    entries,
    items,
    kinds,
    list_of,
    members,
    of_kinds,
    require,
    shape_of,
    union,
)
from mpr.memory.rules.cel.tree import Node
from mpr.memory.rules.cel.values import BUDGET, FOREIGN, NUMBERS, Fault, Run, kind, named
from mpr.records import Json

_BOOL = of_kinds(["bool"])
_ITEMS_NEEDED = {
    "sum": (*NUMBERS, "duration"),
    **dict.fromkeys(("min", "max"), (*NUMBERS, "string", "bool", "timestamp", "duration")),
}
# The fix for a function that is given these kinds, among others.
_FIXES = (
    ("contains", {"list"}, "Write `item in list`."),
    ("contains", {"map"}, "Write `key in map`."),
    ("in", {"string"}, "To search a string, write `text.contains(part)`."),
    (None, {"timestamp", "string"}, "Read the string with timestamp() or duration()."),
    (None, {"duration", "int"}, "Write a duration as in duration('24h')."),
    (None, {"timestamp", "int"}, "Write a duration as in duration('24h')."),
    (None, {"type", "string"}, "Write a type without quotes, as in type(x) == string."),
    (None, {"string", "int"}, "Mend the quotes, or convert with int(), double() or string()."),
    (None, {"string", "double"}, "Mend the quotes, or convert with double() or string()."),
    (None, {"string", "bool"}, "Write true and false without quotes, and text within them."),
    ("==", {"list"}, "To look for an item, write `item in list`."),
)


def check_tree(tree: Node, schema: Json) -> None:
    _truth(tree, {0: shape_of(schema)}, "The condition")


def _refuse(text: str) -> InputError:
    return InputError(" ".join(text.split()))


def _describe(node: Node, shape: Shape) -> str:
    found = kinds(shape)
    if "double" in found and "int" in found:
        found = ["number", *(name for name in found if name not in NUMBERS)]
    what = " or ".join(map(named, found)) if all(shape) else "any value"
    return f"`{node.label}` ({what})" if node.label and node.op != "has" else what


def _fix(name: str, shapes: Sequence[Shape]) -> str | None:
    present = {found for shape in shapes if all(shape) for found in kinds(shape)}
    return next((fix for of, met, fix in _FIXES if of in (None, name) and met <= present), None)


def _truth(node: Node, scope: dict[int, Shape], what: str) -> None:
    shape = _shape(node, scope)
    if "bool" not in kinds(shape):
        raise _refuse(
            f"{what} must be true or false, but is {_describe(node, shape)}. "
            "Compare it with something, as in x > 0 or x != ''."
        )


def _shape(node: Node, scope: dict[int, Shape]) -> Shape:
    if node.op == "literal":
        return [{"type": kind(node.value), "x-literal": node.value}]
    if node.op == "variable":
        return scope[node.value]
    if node.op in ("&&", "||"):
        for arg in node.args:
            _truth(arg, scope, f"Each side of {node.op}")
        return _BOOL
    if node.op == "?":
        _truth(node.args[0], scope, "What comes before ?")
        # A literal here is a fallback, which may well lie outside an enum.
        either = union([_shape(arg, scope) for arg in node.args[1:]])
        return [{"type": one["type"]} if "x-literal" in one else one for one in either]
    if node.op == "bind":
        return _shape(node.args[1], scope | {node.value: _shape(node.args[0], scope)})
    if node.op in LOOPS:
        return _loop(node, scope)
    shapes = [_shape(arg, scope) for arg in node.args]
    if node.op in ("field", "has"):
        found = _field(node.args[0], shapes[0], node.value)
        return found if node.op == "field" else _BOOL
    if node.op == "list":
        return list_of(union(shapes))
    if node.op == "dict":
        keys, values = {"anyOf": union(shapes[::2])}, {"anyOf": union(shapes[1::2])}
        return [{"type": "map", "x-key-shape": keys, "additionalProperties": values}]
    return _index(node, *shapes) if node.op == "index" else _call(node, shapes)


def _loop(node: Node, scope: dict[int, Shape]) -> Shape:
    over = _shape(node.args[0], scope)
    if not {"list", "map"} & set(kinds(over)):
        raise _refuse(
            f"`{node.op}` goes through a list or a map, not {_describe(node.args[0], over)}. "
            "To search a string, use contains() or split()."
        )
    inner = scope | {node.value: members(over)}
    if node.op == "map":
        return list_of(_shape(node.args[1], inner))
    _truth(node.args[1], inner, f"The test of `{node.op}`")
    return list_of(members(over)) if node.op == "filter" else _BOOL


def _field(base: Node, shape: Shape, key: str) -> Shape:
    maps = [one for one in shape if one.get("type", "map") == "map"]
    if not maps:
        fix = "Use size(), an index or a loop." if "list" in kinds(shape) else "Use it as it is."
        what = f"`{base.label}`" if base.label else "A value"
        raise _refuse(f"{what} has no field `{key}`. It is {_describe(Node(''), shape)}. {fix}")
    found = [entry for one in maps for entry in entries(one, key)]
    if not found:
        known = dict.fromkeys(name for one in maps for name in one.get("properties", ()))
        words = {one.get("x-keys", "field") for one in maps}
        require(key, known, words.pop() if len(words) == 1 else "field")
    return union(found)


def _index(node: Node, base: Shape, key: Shape) -> Shape:
    found = [union(entries(one)) for one in base if one.get("type", "map") == "map"]
    if "list" in kinds(base) and set(NUMBERS) & set(kinds(key)):
        found.append(items(base))
    negative = node.args[1].op == "literal" and kinds(key) == ["int"] and node.args[1].value < 0
    if not found or (negative and kinds(base) == ["list"]):
        raise _refuse(
            f"That index does not fit {_describe(node.args[0], base)}. A map takes a key, and a "
            "list an int from 0: its last item is x[size(x) - 1]."
        )
    return union(found)


def _call(node: Node, shapes: list[Shape]) -> Shape:
    name, overloads = node.value, FUNCTIONS[node.value]
    possible = [kinds(shape) for shape in shapes]
    results = [
        overload.result
        for takes, overload in overloads.items()
        if len(takes) == len(possible) and all(map(list.__contains__, possible, takes))
    ]
    if not results:
        given = " and ".join(map(_describe, node.args, shapes)) or "nothing"
        forms = (", ".join(takes).replace(FOREIGN, "any") for takes in overloads)
        usage = "It looks in a list or a map." if name == "in" else None
        usage = usage or f"It takes ({') or ('.join(forms)})."
        fix = _fix(name, shapes[1:] if name == "in" else shapes) or usage
        raise _refuse(f"`{name}` cannot be applied to {given}. {fix}")
    _check_literal(node)
    if name in ("==", "!="):
        _compare(node.args[0], shapes[0], node.args[1], shapes[1])
    elif name == "in":
        _membership(node, *shapes)
    elif name in _ITEMS_NEEDED:
        if not (usable := [k for k in kinds(items(shapes[0])) if k in _ITEMS_NEEDED[name]]):
            held = _describe(Node(""), items(shapes[0]))
            raise _refuse(f"`{name}` cannot use an item that is {held}. Pick numbers with map().")
        return of_kinds(usable)
    elif name == "split":
        return list_of(of_kinds(["string"]))
    elif name == "flatten":
        inner = items(shapes[0])
        return list_of(union(items([one]) if one.get("type") == "list" else [one] for one in inner))
    lists = list_of(union(map(items, shapes))) if "items" in results else []
    return of_kinds(result for result in results if result != "items") + lists


def _check_literal(node: Node) -> None:
    """Read a pattern, time, duration, zone, number or divisor now, if it is written out."""
    last, run = node.args[-1], Run()
    run.left, run.slots = BUDGET, [{}]
    if last.op != "literal":
        return
    try:
        if node.value == "matches":
            read_pattern(last.value)
        elif node.value in times.TIME_PARTS:
            times.read_zone(run, last.value)
        elif node.value in ("/", "%") and type(last.value) is int:
            FUNCTIONS["/"]["int", "int"].apply(run, 0, bool(last.value))
        elif len(node.args) == 1:
            FUNCTIONS[node.value][(kind(last.value),)].apply(run, last.value)
    except (Fault, OverflowError) as error:
        why = error if isinstance(error, Fault) else "it is out of range"
        raise _refuse(f"`{node.value}` cannot use {last.value!r}: {why}.") from None


def _membership(node: Node, wanted: Shape, container: Shape) -> None:
    left, right = node.args
    if left.op == "literal" and type(left.value) is str and kinds(container) == ["map"]:
        _field(right, container, left.value)
    _compare(left, wanted, Node("", label=right.label and f"{right.label}[]"), members(container))


def _compare(left: Node, first: Shape, right: Node, second: Shape, depth: int = 0) -> None:
    """Refuse a comparison whose sides can never be equal."""
    sides = [
        {"int" if name in NUMBERS else name for name in kinds(shape)} - {"null"}
        for shape in (first, second)
    ]
    if not all(sides):
        return
    if not sides[0] & sides[1]:
        fix = _fix("==", [first, second]) or "Compare values of one type."
        raise _refuse(
            f"The condition compares {_describe(left, first)} with {_describe(right, second)}, "
            f"which are never equal. {fix}"
        )
    if sides[0] == sides[1] == {"list"} and not depth:
        inner = [Node("", label=node.label and f"{node.label}[]") for node in (left, right)]
        _compare(inner[0], items(first), inner[1], items(second), depth + 1)
    _check_enum(left, first, second)
    _check_enum(right, second, first)


def _check_enum(node: Node, shape: Shape, other: Shape) -> None:
    literals = [one for one in other if one.get("x-literal") is not None]
    for written, group in product(literals, (NUMBERS, ("string",))):
        alike = [one for one in shape if one.get("type", group[0]) in group]
        if written["type"] in group and alike and all("enum" in one for one in alike):
            allowed = [value for one in alike for value in one["enum"] if kind(value) in group]
            if written["x-literal"] not in allowed:
                what = alike[0].get("x-values", f"value of {node.label or 'that field'}")
                require(str(written["x-literal"]), dict.fromkeys(map(str, allowed)), what)
