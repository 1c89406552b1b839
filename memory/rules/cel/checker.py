"""Find, before a condition runs, the names that do not exist and the types that cannot fit.

What a value may be is a Shape: a list of alternatives. Each is a JSON schema with one `type` and no
`anyOf`, or `{}`, which may be anything. Nested schemas are opened when a condition reaches them.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from mpr.errors import InputError
from mpr.memory.rules.cel.functions import FUNCTIONS, TIME_PARTS, read_pattern, read_zone
from mpr.memory.rules.cel.syntax import LOOPS, Node, require
from mpr.memory.rules.cel.values import ALL_KINDS, FOREIGN, NUMBERS, Fault, Run, kind, named
from mpr.records import Json

Shape = list[Json]
ANYTHING: Shape = [{}]
_MAX_ALTERNATIVES = 2000
_KINDS = {
    **{name: (name,) for name in ALL_KINDS},
    "boolean": ("bool",),
    "integer": ("int",),
    "number": ("int", "double"),
    "array": ("list",),
    "object": ("map",),
}
_IMPLIED = {"properties": "map", "additionalProperties": "map", "items": "list"}
_COMBINERS = ("anyOf", "oneOf", "allOf")
_BOOL: Shape = [{"type": "bool"}]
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
    if node.op in ("about", "found"):
        return [{"type": "map"}] if node.op == "about" else _BOOL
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
    last, run = node.args[-1], Run([{}])
    if last.op != "literal":
        return
    try:
        if node.value == "matches":
            read_pattern(last.value)
        elif node.value in TIME_PARTS:
            read_zone(last.value)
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


def of_kinds(names: Iterable[str]) -> Shape:
    return [{"type": name} for name in dict.fromkeys(names)]


def list_of(items: Shape) -> Shape:
    return [{"type": "list", "items": {"anyOf": items}}]


def kinds(shape: Shape) -> list[str]:
    if any("type" not in one for one in shape):
        return list(ALL_KINDS)
    return list(dict.fromkeys(one["type"] for one in shape))


def union(shapes: Iterable[Shape]) -> Shape:
    found = {id(one): one for shape in shapes for one in shape}
    return list(found.values()) if 0 < len(found) <= _MAX_ALTERNATIVES else ANYTHING


def shape_of(schema: Any) -> Shape:
    if not isinstance(schema, dict):
        return ANYTHING
    if not any(word in schema for word in _COMBINERS):
        return _by_type(schema)
    shape = _by_type({word: value for word, value in schema.items() if word not in _COMBINERS})
    demands = [union(map(shape_of, schema[word])) for word in ("anyOf", "oneOf") if word in schema]
    for demand in (*demands, *map(shape_of, schema.get("allOf", ()))):
        shape = union(_both(one, other) for one in shape for other in demand)
    return shape


def _by_type(schema: Json) -> Shape:
    if "const" in schema:
        schema = {"enum": [schema["const"]], **schema}
    declared = schema.get("type")
    if declared in ALL_KINDS:
        return [schema]
    if declared is None:
        names = [kind(value) for value in schema.get("enum", ())]
        names = names or [name for word, name in _IMPLIED.items() if word in schema]
    else:
        names = declared if isinstance(declared, list) else [declared]
    if not names or not all(isinstance(name, str) and name in _KINDS for name in names):
        return ANYTHING
    return [schema | one for one in of_kinds(k for name in names for k in _KINDS[name])]


def _both(one: Json, other: Json) -> Shape:
    if not one or not other:
        return [one or other]
    if one["type"] != other["type"]:
        return []
    merged = one | other
    if "properties" in one and "properties" in other:
        first, second = one["properties"], other["properties"]
        shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
        merged["properties"] = first | second | shared
    if "items" in one and "items" in other:
        merged["items"] = {"allOf": [one["items"], other["items"]]}
    if "enum" in one and "enum" in other:
        merged["enum"] = [value for value in one["enum"] if value in other["enum"]]
    return [merged]


def entries(one: Json, key: str | None = None) -> list[Shape]:
    """What a map may hold under `key`, or under any key. Nothing, if it is closed to that key."""
    listed = one.get("properties", {})
    if key in listed:
        return [shape_of(listed[key])]
    others = one.get("additionalProperties", "properties" not in one)
    found = [] if others is False else [shape_of(others)]
    found += map(shape_of, one.get("patternProperties", {}).values())
    return found if key is not None else [*found, *map(shape_of, listed.values())]


def items(shape: Shape) -> Shape:
    """The items of those alternatives that are lists."""
    lists = (one for one in shape if one.get("type", "list") == "list")
    return union(ANYTHING if "prefixItems" in one else shape_of(one.get("items")) for one in lists)


def members(shape: Shape) -> Shape:
    """What a loop or `in` finds in a value: a list's items, or a map's keys."""
    return union(
        shape_of(one.get("x-key-shape", {"type": "string"}))
        if one.get("type") == "map"
        else items([one])
        for one in shape
        if one.get("type", "list") in ("list", "map")
    )
