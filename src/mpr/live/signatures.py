"""What is worked out once for each LangChain tool: which arguments are whose, and their schema."""

import inspect
import weakref
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from langchain.tools import ToolRuntime
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg
from langchain_core.tools import Tool as SingleInput
from pydantic import create_model, v1

from mpr.conversations.schemas import Parameters, parameters_of
from mpr.conversations.values import plain_default
from mpr.live.annotations import NO_DEFAULT, Field, fields_of, hints_of, schema_of, takes_extras
from mpr.records import Json

ONLY_INPUT = "__arg1"
"""LangChain's name, to the model, for the input of a single-input tool that has no schema."""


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
    return Signature(parameters, model, injected, frozenset(overwritten), defaults)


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
