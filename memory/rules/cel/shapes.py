"""What a value may be, as far as a JSON Schema tells.

A Shape is a list of alternatives. Each is a schema with one `type` and no `anyOf`, or `{}`, which
may be anything. Nested schemas are left as they are until a condition reaches into them.
"""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

from mpr.errors import InputError
from mpr.memory.rules.cel.values import ALL_KINDS, kind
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


def require(name: str, known: Collection[str], what: str) -> None:
    """Raise InputError, with the nearest known name, unless `name` is known."""
    if name not in known:
        close = get_close_matches(name, list(known), n=1)
        hint = f"Did you mean `{close[0]}`? " if close else ""
        text = f"Unknown {what} `{name}`. {hint}Known: {', '.join(known) or 'none'}."
        raise InputError("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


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
