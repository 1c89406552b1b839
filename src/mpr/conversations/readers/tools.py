"""Tools' definitions, as a log or a file of schemas has them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mpr.conversations.model import Tool
from mpr.conversations.readers.forms import decoded, first, listed, table
from mpr.conversations.readers.messages import Report
from mpr.conversations.schemas import Parameters, definition_of
from mpr.conversations.values import parse, plain
from mpr.errors import InputError
from mpr.records import Json
from mpr.text import one_line, read_user_file

MAX_SCHEMAS = 20_000_000
_FORMS = "List the tools' definitions in OpenAI's, Anthropic's or MCP's form."
_SCHEMA = (
    *("parameters", "input_schema", "inputSchema"),
    *("parameters_json_schema", "parametersJsonSchema"),
)
_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN")

Schemas = str | os.PathLike[str] | Iterable[Any]


class Definitions:
    """By name. The first definition of a tool stands."""

    def __init__(self, earlier: "Definitions | None" = None) -> None:
        self.tools: dict[str, Tool] = dict(earlier.tools) if earlier else {}
        self.parameters: dict[str, Parameters] = dict(earlier.parameters) if earlier else {}

    def add(self, given: Any, report: Report) -> None:
        for found in _flattened(given):
            name = found.get("name")
            if isinstance(name, str) and name in self.tools:
                continue
            try:
                self._add(found)
            except InputError as error:
                report(f"The definition of {one_line(str(name), 60)} is not read.", str(error))

    def _add(self, found: Json) -> None:
        if (definition := definition_of(found)) is None:
            # A tool that the provider runs itself has a type of its own.
            if found.get("type", "function") == "function":
                raise InputError("Give each tool a `name`.")
            return
        tool = self.tools[definition.name] = definition.tool
        if "example" in found:
            tool["example"] = plain(found["example"])
        self.parameters[definition.name] = definition.parameters


def read_schemas(source: Schemas) -> dict[str, Tool]:
    """From a JSON file or a list, in OpenAI's, Anthropic's, MCP's, Bedrock's or Gemini's form.
    A tool may have an output schema, and an `example` of its result."""
    return definitions_in(source).tools


def definitions_in(source: Schemas) -> Definitions:
    """The schemas are a person's own, so any fault in them stops the reading."""
    where, given = "The schemas", source
    if isinstance(source, str | os.PathLike):
        where = str(source)
        if Path(source).suffix == ".py":
            raise InputError(
                f"{where} is Python, and is not run. {_FORMS} Or pass the functions themselves, as "
                "in mpr.learn(..., schemas=[refund])."
            )
        text = read_user_file(Path(source).expanduser(), MAX_SCHEMAS, "file of schemas")
        try:
            given = parse(text)
        except ValueError as error:
            near = one_line(text[getattr(error, "pos", 0) :][:200], 20)
            raise InputError(
                f"{where} is not valid JSON: {error}, at {near!r}. JSON has no comments, code "
                f"fences or trailing commas. {_FORMS}"
            ) from error

    def refuse(what: str, fix: str) -> None:
        raise InputError(f"{where}: {what} {fix}")

    found = Definitions()
    found.add(list(given) if isinstance(given, Iterator) else given, refuse)
    if not found.tools:
        raise InputError(f"{where}: no tool is defined. {_FORMS}")
    return found


def _flattened(given: Any) -> Iterator[Json]:
    """Each definition, out of whatever holds it, with its schema under `parameters`."""
    given = decoded(given)
    found = dict(table(given))
    group = first(found, "tools", "function_declarations", "functionDeclarations")
    if isinstance(given, list | tuple) or group is not None:
        for each in listed(given) or listed(group):
            yield from _flattened(each)
    elif "tools" in table(found, "result"):
        yield from _flattened(found["result"])
    elif found.keys() & {"name", "type", "function", "toolSpec", "title", *_SCHEMA}:
        found |= table(first(found, "function", "toolSpec"))
        schema = table(decoded(first(found, *_SCHEMA)))
        schema = table(schema, "json") or schema
        if schema:
            lowered = _lowered(plain(schema)) if schema.get("type") in _TYPES else dict(schema)
            found["parameters"] = lowered
        found.pop("function", None)
        yield found
    else:
        # By name, as a conversation holds them. A bare name says nothing of the arguments.
        described = {name: tool for name, tool in found.items() if "parameters" in table(tool)}
        yield from ({**table(tool), "name": name} for name, tool in described.items())


def _lowered(schema: Any) -> Any:
    """Gemini writes types in capitals, and None for each keyword that is not set."""
    if not isinstance(schema, dict):
        return [_lowered(each) for each in schema] if isinstance(schema, list) else schema
    return {
        key: value.lower() if key == "type" and value in _TYPES else _lowered(value)
        for key, value in schema.items()
        if value is not None
    }
