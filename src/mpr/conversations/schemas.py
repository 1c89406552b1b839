"""Tools that are known by a JSON schema: what their arguments become, and what rules then see.

LangChain passes such arguments on unchecked. The server behind the tool may convert them or refuse
them, and only a converted value can do harm, so rules see the converted one.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cache, cached_property, lru_cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import UUID

from pydantic import AnyUrl, TypeAdapter

from mpr.conversations.model import Tool
from mpr.conversations.values import MAX_DEPTH, Uncheckable, parse, plain, plain_default, whole
from mpr.errors import InputError
from mpr.records import Json

MAX_PARTS = 2_000
"""Of a schema as rules see it. Parts past this many, or past `MAX_LEVELS`, may be of any type."""
MAX_LEVELS = 12
_PARAMETERS = ("parameters", "input_schema", "inputSchema", "params_json_schema")
_RETURNS = ("returns", "output_schema", "outputSchema")
_NULL = {"type": "null"}
_SCALARS = ("integer", "number", "boolean", "string")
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
_FORMATS = {
    "date": date,
    "date-time": datetime,
    "duration": timedelta,
    "path": PurePosixPath,
    "time": time,
    "uri": AnyUrl,
    "uuid": UUID,
    "uuid4": UUID,
}


class Parameters:
    def __init__(self, schema: Json) -> None:
        self._shape = Shape([schema], schema, {})

    def read(self, sent: Json) -> Json:
        """With values converted, defaults filled in, and null for what is optional and absent."""
        return self._whole(_read(plain(sent), self._shape, convert=True))

    def fill(self, values: Json) -> Json:
        """As `read`, for values that the tool has converted itself."""
        return self._whole(_read(plain(values), self._shape, convert=False))

    @cached_property
    def seen(self) -> Json:
        """A schema of what `read` gives, with no references."""
        found = _seen(self._shape, (), iter(range(MAX_PARTS)))
        forms = [each for each in found.get("anyOf", [found]) if "properties" in each]
        if len(forms) == 1:
            return {key: value for key, value in forms[0].items() if key != "description"}
        names = dict.fromkeys(name for form in forms for name in form["properties"])
        return {
            "type": "object",
            "properties": {
                name: _either([f["properties"][name] for f in forms if name in f["properties"]])
                for name in names
            },
            "additionalProperties": not forms or any(f["additionalProperties"] for f in forms),
        }

    def _whole(self, values: Json) -> Json:
        """In the schema's order, since the first argument is a call's subject."""
        ordered = {name: values[name] for name in self.seen["properties"] if name in values}
        # JSON that came inside a text, and defaults, count towards the limits too.
        return dict(plain(ordered | values))


class Definition(NamedTuple):
    name: str
    description: str
    parameters: Parameters
    returns: Json | None = None

    @property
    def tool(self) -> Tool:
        tool = Tool(description=self.description, parameters=self.parameters.seen)
        return tool | {"returns": self.returns} if self.returns else tool


def parameters_of(schema: Json) -> Parameters:
    """Equal schemas share what was worked out from them."""
    try:
        return _parameters(json.dumps(schema, default=str))
    except (ValueError, TypeError, RecursionError) as error:
        raise Uncheckable("This tool's schema is not JSON. Use another tool.") from error


@lru_cache(maxsize=512)
def _parameters(text: str) -> Parameters:
    return Parameters(json.loads(text))


def definition_of(tool: Any) -> Definition | None:
    """From OpenAI's, Anthropic's or MCP's form. None for a tool that the provider runs itself."""
    if "name" in getattr(tool, "__dict__", ()):  # An SDK's own object for a tool.
        tool = {name: value for name, value in vars(tool).items() if value is not None}
    if not isinstance(tool, dict):
        raise InputError(f"A tool is a {type(tool).__name__}. Give its name and its parameters.")
    inner = tool["function"] if isinstance(tool.get("function"), dict) else tool
    schema, returns = (
        next((inner[key] for key in keys if isinstance(inner.get(key), dict)), None)
        for keys in (_PARAMETERS, _RETURNS)
    )
    name = inner.get("name")
    if name is None and "title" in tool and "properties" in tool:
        name, schema = tool["title"], tool
    if not isinstance(name, str) or (schema is None and tool.get("type", "function") != "function"):
        return None
    description = whole(str(inner.get("description") or ""))
    parameters = parameters_of(schema or {"properties": {}})
    return Definition(whole(name), description, parameters, plain_default(returns))


# A schema with its references followed, and its `allOf`, `anyOf` and `oneOf` multiplied out.
# Parts are worked out when they are first needed, so a schema may refer to itself.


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


# Reading a value as a server would. Most servers convert with pydantic.


def _read(value: Any, shape: Shape, convert: bool, defaults: int = 0) -> Any:
    if convert and not isinstance(value, dict | list):
        value = _scalar(value, shape)
    if not isinstance(value, dict | list):
        return value
    kind = type_of(value)
    forms = [form for form in shape.forms if kind in form.types]
    if not forms:
        return value
    form = forms[0] if len(forms) == 1 else max(forms, key=lambda each: _fit(value, each))
    if isinstance(value, list):
        return [_read(item, form.inside(n), convert, defaults) for n, item in enumerate(value)]
    found = {key: _read(item, form.inside(key), convert, defaults) for key, item in value.items()}
    for name, part in form.properties.items():
        if name not in found and ("default" in part.notes or name not in form.required):
            default = part.notes.get("default")
            # A default may hold an object that has the same default, without end.
            deeper = isinstance(default, dict | list) and defaults < 3
            found[name] = _read(default, part, convert, defaults + 1) if deeper else default
    return found


def _scalar(value: Any, shape: Shape) -> Any:
    forms = shape.forms
    taking = [form for form in forms if form.takes(value)]
    if value is None:
        # A server that does not refuse the null takes it for a value that was left out.
        return None if taking else shape.notes.get("default")
    kinds = {kind for form in forms for kind in form.types}
    if isinstance(value, str):
        opened = {"[": "array", "{": "object", "n": "null"}.get(value.lstrip()[:1])
        if opened in kinds:
            return _from_text(value)
        # A number or a text is how a decimal is published.
        if "number" in kinds and "string" in kinds:
            taking = []
    for form in taking:
        if not form.types or type_of(value) in form.types:
            return converted(value, "string", form.format) if isinstance(value, str) else value
    readings = [
        (form, reading)
        for kind in _SCALARS
        for form in forms
        if kind in form.types and (reading := converted(value, kind, form.format)) is not None
    ]
    fitting = (reading for form, reading in readings if form.takes(reading))
    return next(fitting, readings[0][1] if readings else value)


def _from_text(text: str) -> Any:
    try:
        return plain(parse(text))
    except Uncheckable:
        raise
    except ValueError:
        return text


def _fit(value: Json | list[Any], form: Form) -> tuple[int, ...]:
    """How well a value suits one alternative. It looks one level down, so the cost stays linear."""
    wrong = exact = named = 0
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        part = form.inside(key)
        named += key in form.properties
        if any(each.takes(item) for each in part.forms):
            exact += 1
        elif isinstance(item, dict | list):
            wrong += 1
        else:
            reading = _scalar(item, part)
            wrong += not any(each.takes(reading) for each in part.forms)
    missing = len(form.required - value.keys()) if isinstance(value, dict) else 0
    return -wrong - missing, named, exact


def converted(value: Any, kind: str, format: str | None = None) -> Any:
    """A text, a number or a boolean as the JSON type `kind`, or None if nothing reads it so."""
    if kind == "boolean":
        return _validated(bool, value.strip() if isinstance(value, str) else value)
    if kind == "string":
        if format in _FORMATS and (found := _validated(_FORMATS[format], value)) is not None:
            return plain(found)
        return value if isinstance(value, str) else str(_narrowed(value)).lower()
    if kind not in ("integer", "number") or (number := _number(value)) is None:
        return None
    if kind == "integer":
        return _narrowed(number)
    # A long id keeps its digits, which a float would round.
    return float(number) if abs(number) <= 2**53 else number


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value + 0
    found = _validated(int, value) if len(value) < 100 else None
    # Python also reads other scripts' digits, and JavaScript reads 0x10.
    for read in (float, lambda text: int(text[:100], 0)):
        if found is None:
            with suppress(ValueError):
                found = read(value)
    return plain(found)


def _narrowed(value: Any) -> Any:
    return plain(int(value)) if isinstance(value, float) and value.is_integer() else value


def _validated(kind: type, value: Any) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except (ValueError, TypeError, OverflowError):
        return None


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


# The schema of what rules see


def _seen(shape: Shape, within: tuple[Form, ...], budget: Iterator[int]) -> Json:
    if len(within) < MAX_LEVELS and next(budget, None) is not None:
        with suppress(Uncheckable):
            return _either([_form(form, within, budget) for form in shape.forms]) | shape.notes
    return {}


def _form(form: Form, within: tuple[Form, ...], budget: Iterator[int]) -> Json:
    tables = {id(part["properties"]) for part in form.parts if "properties" in part}
    again = tables and any(
        tables == {id(part["properties"]) for part in outer.parts if "properties" in part}
        for outer in within
    )
    if again or form in within or (within and next(budget, None) is None):
        return {}
    within = (*within, form)
    options = []
    for kind in sorted(form.types):
        option: Json = {"type": kind}
        if kind == "object":
            option["properties"] = {
                name: _property(part, name in form.required, within, budget)
                for name, part in form.properties.items()
            }
            option["required"] = [name for name in form.properties if name in form.required]
            option["additionalProperties"] = form.open and (
                _seen(form.others, within, budget) or True
            )
        elif kind == "array":
            parts = form.first_items or [form.items]
            option["items"] = _either([_seen(part, within, budget) for part in parts])
        elif kind != "null":
            if values := [value for value in form.values if value is not None]:
                option["enum"] = values
            if form.format:
                option["format"] = form.format
        options.append(option)
    return _either(options)


def _property(
    shape: Shape, required: bool, within: tuple[Form, ...], budget: Iterator[int]
) -> Json:
    found = _seen(shape, within, budget)
    notes: Json = {key: found.pop(key) for key in ("description", "default") if key in found}
    if not required and notes.get("default") is None:
        found = _either([found, _NULL])
    with suppress(Uncheckable):
        if any(form.format == "password" for form in shape.forms):
            notes["format"] = "password"
    return found | notes


def _either(options: list[Json]) -> Json:
    flat = [each for option in options for each in option.get("anyOf", [option])]
    if not flat or any("type" not in each for each in flat):
        return {}
    distinct = list({json.dumps(each): each for each in flat}.values())
    return dict(distinct[0]) if len(distinct) == 1 else {"anyOf": distinct}
