"""A JSON schema with its references followed and its `allOf`, `anyOf` and `oneOf` multiplied out.

Parts are worked out when they are first needed, so a schema may refer to itself.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from mpr.conversations.values import MAX_DEPTH, Uncheckable, plain_default
from mpr.records import Json

MAX_FORMS = 2_000
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_KNOWN = frozenset(_TYPES.values())


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


class Shape:
    """The values that meet all of some schemas. Each has one of the shape's forms."""

    def __init__(self, schemas: list[Json], root: Json, known: dict[Any, "Shape"]) -> None:
        self._schemas, self._root, self._known = schemas, root, known

    def part(self, schemas: Iterable[Any]) -> "Shape":
        found = {id(each): each for each in schemas if isinstance(each, dict)}
        key = tuple(found)
        if key not in self._known:
            self._known[key] = Shape(list(found.values()), self._root, self._known)
        return self._known[key]

    @cached_property
    def forms(self) -> list["Form"]:
        steps = iter(range(MAX_FORMS * 10))

        def expand(schema: Any, within: tuple[int, ...]) -> list[list[Json]]:
            if not isinstance(schema, dict) or id(schema) in within:
                return [[]]
            within = (*within, id(schema))
            ways = [[schema]]
            needed = [[each] for each in (self._target(schema), *_listed(schema, "allOf")) if each]
            for choice in filter(
                None, [*needed, *(_listed(schema, k) for k in ("anyOf", "oneOf"))]
            ):
                if len(within) > MAX_DEPTH or next(steps, None) is None:
                    raise _too_intricate()
                options = [way for each in choice for way in expand(each, within)]
                if len(ways) * len(options) > MAX_FORMS:
                    raise _too_intricate()
                ways = [[*way, *option] for way in ways for option in options]
            return [way for way in ways if len(way) <= MAX_FORMS] or [[]]

        nullable = [[{"type": "null"}]] if any(s.get("nullable") for s in self._schemas) else []
        ways = expand({"allOf": self._schemas}, ())
        return [Form(way, self) for way in (*ways, *nullable)]

    @cached_property
    def notes(self) -> Json:
        """Its description and its default, wherever they are written."""
        parts = [*self._schemas, *(part for form in self.forms for part in form.parts)]
        return {
            key: plain_default(part[key])
            for part in reversed(parts)
            for key in ("description", "default")
            if key in part
        }

    def _target(self, schema: Json) -> Any:
        """Nothing is fetched: a reference that leads out of the schema allows any value."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        found: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = {str(n): item for n, item in enumerate(found)}
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
        return found


class Form:
    """One alternative of a shape: schemas that all hold, with no choice left among them."""

    def __init__(self, parts: list[Json], shape: Shape) -> None:
        self.parts, self._shape = parts, shape
        self.format = next((p["format"] for p in parts if isinstance(p.get("format"), str)), None)
        self.required = {n for p in parts for n in _listed(p, "required") if isinstance(n, str)}
        allowed = ([p["const"]] if "const" in p else _listed(p, "enum") for p in parts)
        self.values: list[Any] = plain_default(next(filter(None, allowed), [])) or []

    @cached_property
    def types(self) -> frozenset[str]:
        """Empty if any type will do."""
        stated = []
        for part in self.parts:
            names = _listed(part, "type") or [part.get("type")]
            if known := _KNOWN & {name.lower() for name in names if isinstance(name, str)}:
                stated.append(known)
        if stated:
            return stated[0].intersection(*stated) or min(stated, key=sorted)
        implied = {"properties": "object", "items": "array", "prefixItems": "array"}
        return frozenset(map(type_of, self.values)) or frozenset(
            kind for key, kind in implied.items() if self._all(key)
        )

    @cached_property
    def properties(self) -> dict[str, Shape]:
        tables = [table for table in self._all("properties") if isinstance(table, dict)]
        names = dict.fromkeys(name for table in tables for name in table)
        return {name: self._shape.part(table.get(name) for table in tables) for name in names}

    @cached_property
    def others(self) -> Shape:
        """Of the values under names that it does not list."""
        tables = [table for table in self._all("patternProperties") if isinstance(table, dict)]
        # No pattern is run on a model's text, so the value may have the shape of any of them.
        patterned = [each for table in tables for each in table.values()]
        stated = [each for each in self._all("additionalProperties") if each is not False]
        return self._shape.part([{"anyOf": [*patterned, *stated]}] if patterned else stated)

    @cached_property
    def open(self) -> bool:
        """Whether it invites names that it does not list."""
        stated = [*self._all("additionalProperties"), *self._all("unevaluatedProperties")]
        if self._all("patternProperties") or any(each is not False for each in stated):
            return True
        return not stated and not self._all("properties")

    @cached_property
    def first_items(self) -> list[Shape]:
        lists = [*self._all("prefixItems"), *self._all("items")]
        found = next((each for each in lists if isinstance(each, list)), [])
        return [self._shape.part([each]) for each in found]

    @cached_property
    def items(self) -> Shape:
        return self._shape.part([*self._all("items"), *self._all("additionalItems")])

    def inside(self, key: str | int) -> Shape:
        if isinstance(key, str):
            return self.properties.get(key, self.others)
        return self.first_items[key] if key < len(self.first_items) else self.items

    def takes(self, value: Any) -> bool:
        """As it is, and without a look inside it."""
        kind = type_of(value)
        if self.types and not (
            kind in self.types or (kind == "integer" and "number" in self.types)
        ):
            return False
        return not self.values or value in self.values

    def _all(self, key: str) -> list[Any]:
        return [part[key] for part in self.parts if key in part]


def _listed(schema: Json, key: str) -> list[Any]:
    found = schema.get(key)
    return list(found) if isinstance(found, list | tuple) else []


def _too_intricate() -> Uncheckable:
    return Uncheckable("This tool's schema has too many alternatives to check. Use another tool.")
