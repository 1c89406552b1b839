"""A tool call's arguments as the tool will receive them, which is not always as they were sent."""

from collections.abc import Iterable, Mapping
from typing import Any

from langchain.tools import InjectedState, InjectedStore, ToolRuntime
from langchain_core.tools import BaseTool, InjectedToolCallId, ToolException
from langchain_core.tools import Tool as SingleInput
from pydantic import ValidationError, v1

from mpr.conversations.model import Tool
from mpr.conversations.schemas import definition_of, parameters_of
from mpr.conversations.values import Uncheckable, plain, plain_default, whole
from mpr.errors import InputError
from mpr.live.signatures import Signature, signature_of
from mpr.records import Json
from mpr.text import one_line

__all__ = ["Uncheckable", "describe", "received", "tools_of"]


def received(
    tool: BaseTool | Json | None, sent: Json, runtime: ToolRuntime[Any, Any] | None = None
) -> Json:
    """As plain JSON, with types converted, defaults filled in and the tool's validators applied.

    A dict for `tool` is a JSON schema of the parameters. `runtime` supplies the injected arguments
    to validators that read them. Raises `Uncheckable` if the call must not run unchecked.
    """
    if not isinstance(sent, dict):
        raise Uncheckable("The arguments are not a JSON object. Send each under its name.")
    if isinstance(tool, dict):
        return parameters_of(tool).read(sent)
    # First, so that nothing below meets a value that is past the limits.
    as_sent: Json = plain(sent)
    if tool is None:
        return as_sent
    signature = signature_of(tool)
    if (unchanged := _needing_no_validation(signature, as_sent, sent)) is not None:
        return unchanged
    own = {name: _copy(value) for name, value in sent.items() if name not in signature.injected}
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


def describe(tool: BaseTool | Json) -> Tool:
    """With a schema of what `received` gives. The schema is shared, so do not change it."""
    if isinstance(tool, BaseTool):
        parameters = signature_of(tool).parameters.seen
        return Tool(description=whole(tool.description), parameters=parameters)
    if definition := definition_of(tool):
        return definition.tool
    raise InputError("This is not a tool's definition. Give its `name` and its `parameters`.")


def tools_of(tools: Iterable[BaseTool | Json]) -> dict[str, Tool]:
    """By name, without the tools that a provider runs itself, out of our sight."""
    found = {}
    for tool in tools:
        if isinstance(tool, BaseTool):
            found[tool.name] = describe(tool)
        elif definition := definition_of(tool):
            found[definition.name] = definition.tool
    return found


def _needing_no_validation(signature: Signature, as_sent: Json, sent: Json) -> Json | None:
    """Most calls send plain values of the declared types, which spares the tool's slow parsing."""
    if signature.scalars is None or as_sent != sent or not sent.keys() <= signature.scalars.keys():
        return None
    values = {}
    for name, (kind, default) in signature.scalars.items():
        value = sent.get(name, default)
        if kind is float and type(value) is int and name in sent:
            value = float(value)
        if type(value) is not kind or (name not in sent and plain_default(value) != value):
            return None
        values[name] = value
    return values


def _passed_on(
    tool: BaseTool, signature: Signature, own: Json, runtime: ToolRuntime[Any, Any] | None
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


def _copy(value: Any) -> Any:
    """A validator may change its input in place."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value
