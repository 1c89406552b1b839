"""Tools that are known by a JSON schema: what their arguments become, and what rules then see.

LangChain passes such arguments on unchecked. The server behind the tool may convert them or refuse
them, and only a converted value can do harm, so rules see the converted one.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from mpr.conversations.model import Tool
from mpr.conversations.scalars import converted
from mpr.conversations.shapes import Form, Shape, type_of
from mpr.conversations.values import Uncheckable, parse, plain, whole
from mpr.errors import InputError
from mpr.records import Json

MAX_PARTS = 2_000
"""Of a schema as rules see it. Parts past this many, or past `MAX_LEVELS`, may be of any type."""
MAX_LEVELS = 12
_NULL = {"type": "null"}
_SCALARS = ("integer", "number", "boolean", "string")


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

    @property
    def tool(self) -> Tool:
        return Tool(description=self.description, parameters=self.parameters.seen)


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
    if not isinstance(tool, dict):
        raise InputError(f"A tool is a {type(tool).__name__}. Give its name and its parameters.")
    inner = tool["function"] if isinstance(tool.get("function"), dict) else tool
    keys = ("parameters", "input_schema", "inputSchema")
    schema = next((inner[key] for key in keys if isinstance(inner.get(key), dict)), None)
    name = inner.get("name")
    if name is None and "title" in tool and "properties" in tool:
        name, schema = tool["title"], tool
    if not isinstance(name, str) or (schema is None and tool.get("type", "function") != "function"):
        return None
    description = whole(str(inner.get("description") or ""))
    return Definition(whole(name), description, parameters_of(schema or {"properties": {}}))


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
    notes = {key: found.pop(key) for key in ("description", "default") if key in found}
    if not required and notes.get("default") is None:
        found = _either([found, _NULL])
    return found | notes


def _either(options: list[Json]) -> Json:
    flat = [each for option in options for each in option.get("anyOf", [option])]
    if not flat or any("type" not in each for each in flat):
        return {}
    distinct = list({json.dumps(each): each for each in flat}.values())
    return dict(distinct[0]) if len(distinct) == 1 else {"anyOf": distinct}
