"""A tool call's arguments as the tool will receive them, which is not always as they were sent."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, create_model
from pydantic_core import to_jsonable_python

from mpr.conversations.model import Tool
from mpr.errors import InputError
from mpr.records import Json


def received(tool: BaseTool | Json | None, sent: Json) -> Json:
    """With types converted, defaults filled in and the tool's own validators applied."""
    if isinstance(tool, dict):
        return dict(_by_json_schema(sent, tool))
    schema = tool.args_schema if tool else None
    if isinstance(schema, dict):
        return dict(_by_json_schema(sent, schema))
    if tool is None or not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        return sent
    # LangChain also hides a field that has a `validation_alias`, though a model can still set it.
    hidden = schema.model_fields.keys() - _visible_fields(tool)
    injected = frozenset(n for n in hidden if schema.model_fields[n].validation_alias is None)
    own = {name: value for name, value in sent.items() if name not in injected}
    try:
        # A copy, since a validator may change its input in place.
        parsed = _without(schema, injected).model_validate(_plain(own))
    except Exception:  # The tool will raise the same, and the agent knows how to report that.
        return sent
    return {name: _plain(value) for name, value in parsed if name not in injected}


def roles_of(tools: Iterable[BaseTool | Json]) -> dict[str, list[str]]:
    """Each tool's argument names. A dict is a provider's tool, which runs out of our sight."""
    return {tool.name: _visible_fields(tool) for tool in tools if isinstance(tool, BaseTool)}


def _visible_fields(tool: BaseTool) -> list[str]:
    schema = tool.tool_call_schema
    if isinstance(schema, dict):
        return list(schema.get("properties", ()))
    return list(schema.model_fields if issubclass(schema, BaseModel) else tool.args)


@lru_cache(maxsize=512)
def _without(schema: type[BaseModel], injected: frozenset[str]) -> type[BaseModel]:
    """`tool_call_schema` also leaves out injected arguments, but it loses the validators."""
    optional: dict[str, Any] = dict.fromkeys(injected, (Any, None))
    return create_model(schema.__name__, __base__=schema, **optional) if injected else schema


def _by_json_schema(value: Any, schema: Any) -> Any:
    """LangChain passes these on unchecked, and the server behind them may well convert them."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_by_json_schema(item, schema.get("items")) for item in value]
    if isinstance(value, dict):
        fields = {k: v for k, v in schema.get("properties", {}).items() if isinstance(v, dict)}
        defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
        return defaults | {k: _by_json_schema(item, fields.get(k)) for k, item in value.items()}
    if isinstance(value, str) and schema.get("type") in ("number", "integer", "boolean"):
        with suppress(ValueError):
            return json.loads(value.lower())
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, Decimal):
        return float(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return to_jsonable_python(value, fallback=str)


class Uncheckable(InputError):
    """The arguments cannot be checked, so the call must not run. The message is for the model."""


def describe(tool: BaseTool | Json) -> Tool:
    spec = convert_to_openai_tool(tool)["function"]
    return Tool(description=spec.get("description", ""), parameters=spec.get("parameters", {}))


def tools_of(tools: Iterable[BaseTool | Json]) -> dict[str, Tool]:
    return {tool.name: describe(tool) for tool in tools if isinstance(tool, BaseTool)}
