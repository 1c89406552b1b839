"""What is worked out once for each LangChain tool: which arguments are whose, and their schema."""

import inspect
import weakref
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from langchain.tools import ToolRuntime
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool
from langchain_core.tools import Tool as SingleInput
from pydantic import BaseModel, create_model, v1

from mpr.conversations.schemas import Parameters, parameters_of
from mpr.conversations.values import plain_default
from mpr.live.annotations import NO_DEFAULT, Field, fields_of, hints_of, schema_of, takes_extras
from mpr.records import Json

ONLY_INPUT = "__arg1"
"""LangChain's name, to the model, for the input of a single-input tool that has no schema."""
_KINDS = {"str": str, "int": int, "float": float, "bool": bool}


@dataclass(frozen=True)
class Signature:
    parameters: Parameters
    model: Any
    """The pydantic class that validates the arguments, with injected ones optional; or None."""
    injected: dict[str, Any]
    """The arguments that the host supplies, each with the annotation that says so."""
    overwritten: frozenset[str]
    """Names under which LangChain passes its own objects, whatever the model sent."""
    defaults: Json
    """The function's own, for the arguments that the schema names."""
    scalars: dict[str, "Scalar"] | None
    """Set if validating can only check each argument's type, convert it, or fill in a default."""


class Scalar(NamedTuple):
    kind: type
    default: Any


_known: dict[int, tuple[Any, int, Signature]] = {}


def signature_of(tool: BaseTool) -> Signature:
    """Kept by the tool's identity, since tools cannot be hashed, and dropped with the tool."""
    key, function = id(tool), id(_given_function(tool))
    kept = _known.get(key)
    if kept is None:
        weakref.finalize(tool, _known.pop, key, None)
    if kept is None or kept[0] is not tool.args_schema or kept[1] != function:
        kept = _known[key] = (tool.args_schema, function, _derive(tool))
    return kept[2]


def _derive(tool: BaseTool) -> Signature:
    function = _given_function(tool) or tool._run
    own, extras = _parameters(function)
    overwritten = {
        name
        for name, field in (*_parameters(tool._run)[0].items(), *own.items())
        if name == "run_manager" or field.annotation is RunnableConfig
    } | (own.keys() & {"callbacks"} if _given_function(tool) else set())
    schema: Any = tool.args_schema
    declared = fields_of(schema) if isinstance(schema, type) else {}
    marks = [(name, _injection(f.annotation)) for name, f in (*own.items(), *declared.items())]
    injected = {name: mark for name, mark in marks if mark is not None}
    model = None
    if isinstance(schema, type):
        model = _relaxed(schema, {name: declared[name] for name in declared.keys() & injected})
        visible = {name: field for name, field in declared.items() if name not in injected}
        schema = schema_of(visible, bool(declared) and takes_extras(schema))
    elif schema is None and isinstance(tool, SingleInput):
        schema = schema_of({ONLY_INPUT: Field(str, True)}, False)
    elif schema is None:
        hidden = overwritten | injected.keys()
        schema = schema_of({name: own[name] for name in own if name not in hidden}, extras)
    parameters = parameters_of(schema)
    defaults = {
        name: plain_default(own[name].default)
        for name in parameters.seen["properties"]
        # A function that is given nothing for None falls back on what the schema promised.
        if name in own and own[name].default is not NO_DEFAULT and own[name].default is not None
    }
    simple = type(tool) is StructuredTool and not injected and overwritten.isdisjoint(declared)
    scalars = _scalars(model) if simple else None
    return Signature(parameters, model, injected, frozenset(overwritten), defaults, scalars)


def _scalars(model: Any) -> dict[str, Scalar] | None:
    """By the schema that pydantic validates with. Any part of it not named here means None."""

    def has_only(schema: Json, *keys: str) -> bool:
        return schema.keys() <= {"type", "metadata", *keys}

    whole = getattr(model, "__dict__", {}).get("__pydantic_core_schema__")
    if not isinstance(whole, dict) or whole["type"] != "model":
        return None
    inner, config = whole["schema"], whole.get("config", {})
    own_code = model.model_validate.__func__ is not vars(BaseModel)["model_validate"].__func__
    if (
        own_code
        or model.model_dump is not BaseModel.model_dump
        or any(whole.get(key) for key in ("custom_init", "root_model", "post_init"))
        or not has_only(whole, "cls", "schema", "config", "ref", "custom_init", "root_model")
        or not has_only(config, "title", "extra_fields_behavior")
        or not has_only(inner, "fields", "model_name", "computed_fields")
        or inner["type"] != "model-fields"
        or inner.get("computed_fields")
    ):
        return None
    found = {}
    for name, field in inner["fields"].items():
        schema, default = field["schema"], NO_DEFAULT
        if schema["type"] == "default" and has_only(schema, "schema", "default"):
            schema, default = schema["schema"], schema["default"]
        if not (has_only(field, "schema") and has_only(schema) and schema["type"] in _KINDS):
            return None
        found[name] = Scalar(_KINDS[schema["type"]], default)
    # LangChain takes fields with these names for those of a variadic function.
    return found if found.keys().isdisjoint(("args", "kwargs")) else None


def _given_function(tool: BaseTool) -> Any:
    return getattr(tool, "func", None) or getattr(tool, "coroutine", None)


def _parameters(function: Any) -> tuple[dict[str, Field], bool]:
    """The named ones, and whether it takes others."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}, True
    hints = hints_of(function)
    named = {
        each.name: Field(
            hints.get(each.name, each.annotation),
            each.default is each.empty,
            NO_DEFAULT if each.default is each.empty else each.default,
        )
        for each in found
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    return named, any(each.kind is each.VAR_KEYWORD for each in found)


def _injection(annotation: Any) -> Any:
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return next((mark for each in args if (mark := _injection(each)) is not None), None)
    kind = origin if isinstance(origin, type) else type(origin)
    return origin if issubclass(kind, InjectedToolArg | ToolRuntime) else None


def _relaxed(model: Any, injected: dict[str, Field]) -> Any:
    """A subclass keeps the validators, which the tool's `tool_call_schema` loses."""
    optional: dict[str, Any] = {
        name: (Any, None if field.default is NO_DEFAULT else field.default)
        for name, field in injected.items()
    }
    create: Any = v1.create_model if issubclass(model, v1.BaseModel) else create_model
    return create(model.__name__, __base__=model, **optional) if injected else model
