"""A tool call's arguments as the tool will receive them, which is not always as they were sent."""

import inspect
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from langchain.tools import InjectedState, InjectedStore, ToolRuntime
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, ToolException
from langchain_core.tools import Tool as SingleInput
from langchain_core.tools.base import FILTERED_ARGS
from pydantic import ValidationError, create_model, v1

from mpr.conversations.model import Tool
from mpr.conversations.schemas import Definition, Parameters, definition_of, parameters_of
from mpr.conversations.values import Uncheckable, plain, plain_default, whole
from mpr.errors import InputError
from mpr.guard.annotations import NO_DEFAULT, Field, fields_of, hints_of, schema_of, takes_extras
from mpr.records import Json
from mpr.text import one_line

AnyTool = object
"""A LangChain tool, a plain function, or a definition in OpenAI's, Anthropic's or MCP's form."""
ONLY_INPUT = "__arg1"
"""LangChain's name, to the model, for the input of a single-input tool that has no schema."""


def received(
    tool: AnyTool | None, sent: Json, runtime: ToolRuntime[Any, Any] | None = None
) -> Json:
    """As plain JSON, with types converted, defaults filled in and the tool's validators applied.

    `tool` may also be a bare JSON schema of the parameters. `runtime` supplies the injected
    arguments to validators that read them. Raises `Uncheckable` if the call must not run unchecked.
    """
    if not isinstance(sent, dict):
        raise Uncheckable("The arguments are not a JSON object. Send each under its name.")
    if isinstance(tool, dict) and ("properties" in tool or not tool.keys() & {"name", "function"}):
        return parameters_of(tool).read(sent)
    # First, so that nothing below meets a value that is past the limits.
    as_sent: Json = plain(sent)
    if not isinstance(tool, BaseTool):
        definition = None if tool is None else _definition(tool)
        return definition.parameters.read(sent) if definition else as_sent
    signature = signature_of(tool)
    own = {name: copied(value) for name, value in sent.items() if name not in signature.injected}
    try:
        values = _passed_on(tool, signature, own, runtime)
    except Exception as error:
        if runtime is None and signature.injected and _from_a_validator(error):
            raise Uncheckable(
                f"The tool's own check of its arguments failed: {one_line(str(error), 300)}"
            ) from error
        # The tool will raise the same, and the agent knows how to report that.
        return signature.parameters.read(_without(as_sent, signature.injected))
    if signature.model is None:
        return signature.parameters.read(signature.defaults | values)
    for name in values.keys() & signature.parameters.seen["properties"].keys() - sent.keys():
        if isinstance(values[name], float):
            values[name] = plain_default(values[name])
    return signature.parameters.fill(signature.defaults | values)


def as_started(tool: BaseTool, sent: Json, inputs: Json) -> Json:
    """The arguments with which a call that was `sent` has come to start. LangChain tells its
    callbacks the `inputs`, which lack some arguments and may have some that it supplied."""
    if inputs == sent:
        return sent
    hidden = {*signature_of(tool).injected, *FILTERED_ARGS, "runtime"}
    return {name: sent[name] for name in sent.keys() & hidden} | _without(inputs, hidden)


def describe(tool: AnyTool) -> Tool:
    """With a schema of what `received` gives. The schema is shared, so do not change it."""
    if definition := _definition(tool):
        return definition.tool
    raise InputError("This is not a tool's definition. Give its `name` and its `parameters`.")


def tools_of(tools: Iterable[AnyTool]) -> dict[str, Tool]:
    """By name, without the tools that a provider runs itself, out of our sight."""
    return {each.name: each.tool for each in map(_definition, tools) if each}


def _definition(tool: Any) -> Definition | None:
    if isinstance(tool, BaseTool):
        signature = signature_of(tool)
        return Definition(
            tool.name, whole(tool.description), signature.parameters, signature.returns
        )
    if not inspect.isroutine(tool):
        return definition_of(tool)
    own, extras = _parameters(tool)
    given = {
        n: f
        for n, f in own.items()
        if f.annotation is not RunnableConfig and not _injection(f.annotation)
    }
    parameters = parameters_of(schema_of(given, extras))
    return Definition(tool.__name__, whole(inspect.getdoc(tool) or ""), parameters, _returns(tool))


def _passed_on(
    tool: BaseTool, signature: "Signature", own: Json, runtime: ToolRuntime[Any, Any] | None
) -> Json:
    """The tool's own parsing says what its function gets, and a subclass may have changed it."""
    if signature.model is not None and signature.model is not tool.args_schema:
        tool = tool.model_copy(update={"args_schema": signature.model})
        if runtime is not None:
            supplied = {name: _supplied(mark, runtime) for name, mark in signature.injected.items()}
            own |= {name: value for name, value in supplied.items() if value is not None}
    unnamed, named = tool._to_args_and_kwargs(own, (runtime and runtime.tool_call_id) or "")
    names = list(signature.parameters.seen["properties"])
    if isinstance(tool, SingleInput) and len(names) != 1:
        names = list(own)
    values = _without(named, signature.overwritten | signature.injected.keys())
    return dict(zip(names, unnamed, strict=False)) | values


def _supplied(mark: Any, runtime: ToolRuntime[Any, Any]) -> Any:
    kind = mark if isinstance(mark, type) else type(mark)
    if issubclass(kind, InjectedState):
        state, field = runtime.state, getattr(mark, "field", None)
        if not field:
            return state
        return state.get(field) if isinstance(state, Mapping) else getattr(state, field, None)
    if issubclass(kind, InjectedStore):
        return runtime.store
    if issubclass(kind, InjectedToolCallId):
        return runtime.tool_call_id
    return runtime if issubclass(kind, ToolRuntime) else None


def _from_a_validator(error: Exception) -> bool:
    """Such an error may only mean that an injected argument was not there to be read."""
    if isinstance(error, ValidationError):
        return any(each["type"] in ("value_error", "assertion_error") for each in error.errors())
    if isinstance(error, v1.ValidationError):
        return any("." not in each["type"] for each in error.errors())
    return not isinstance(error, ToolException)


def _without(values: Json, names: Iterable[str]) -> Json:
    return {name: value for name, value in values.items() if name not in names}


def copied(value: Any) -> Any:
    """A validator, or other middleware, may change arguments in place."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list) else value


# What is worked out once for each LangChain tool: which arguments are whose, and their schema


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
    returns: Json | None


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
    return Signature(
        parameters, model, injected, frozenset(overwritten), defaults, _returns(function)
    )


def _returns(function: Any) -> Json | None:
    """The schema of the function's result, where its annotation names some fields."""
    field = Field(hints_of(function).get("return"), required=True)
    schema = schema_of({"result": field}, False)
    return parameters_of(schema).seen["properties"]["result"] or None if schema["$defs"] else None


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
