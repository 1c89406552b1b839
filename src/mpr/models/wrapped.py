"""Reaching the chat models inside `with_retry`, `with_fallbacks`, `bind` and `with_config`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase

from mpr.errors import InputError
from mpr.models.spec import ModelConfig

ChatModel = Runnable[LanguageModelInput, AIMessage]
"""A LangChain chat model, bare or wrapped."""
Model = str | ModelConfig | ChatModel
"""Whatever a user may pass as a model."""

_TOOL_SETTINGS = ("tools", "tool_choice", "parallel_tool_calls")


def layers(model: ChatModel) -> Iterator[ChatModel]:
    """The model and everything that it wraps, outermost first."""
    yield model
    if isinstance(model, RunnableBindingBase):
        yield from layers(model.bound)
    elif isinstance(model, RunnableWithFallbacks):
        for each in model.runnables:
            yield from layers(each)
    elif not isinstance(model, BaseChatModel):
        raise InputError(
            f"A {type(model).__name__} is not a chat model. Name a model, such as local, or pass "
            "a LangChain chat model, which with_retry, with_fallbacks or bind may wrap."
        )


def models_in(model: ChatModel) -> list[BaseChatModel]:
    """The bare models, in the order in which they are tried."""
    return [layer for layer in layers(model) if isinstance(layer, BaseChatModel)]


def rebuilt(
    model: ChatModel, change: Callable[[BaseChatModel], ChatModel], unbind: Collection[str] = ()
) -> ChatModel:
    """The same wrappers around changed models, without the bound settings named in `unbind`."""
    if isinstance(model, RunnableBindingBase):
        kept = {name: value for name, value in model.kwargs.items() if name not in unbind}
        inner = rebuilt(model.bound, change, unbind)
        return model.model_copy(update={"bound": inner, "kwargs": kept})
    if isinstance(model, RunnableWithFallbacks):
        first, *others = (rebuilt(each, change, unbind) for each in model.runnables)
        return model.model_copy(update={"runnable": first, "fallbacks": others})
    assert isinstance(model, BaseChatModel)
    return change(model)


def with_tools(model: ChatModel, tools: Sequence[Any], **options: Any) -> ChatModel:
    """Tools that were bound before are dropped, since nothing here could run them."""
    if not tools:
        return rebuilt(model, lambda bare: bare, _TOOL_SETTINGS)
    return rebuilt(model, lambda bare: bare.bind_tools(tools, **options), ["tools", *options])


def has_tool_calling(model: ChatModel) -> bool:
    """Whether the model and each of its fallbacks can be given tools."""
    return all(
        type(bare).bind_tools is not BaseChatModel.bind_tools
        and (bare.profile or {}).get("tool_calling") is not False
        for bare in models_in(model)
    )


def model_name(model: Model) -> str:
    """The name to show and record. With fallbacks, it is that of the first choice."""
    if isinstance(model, str | ModelConfig):
        return model if isinstance(model, str) else model.model
    first = models_in(model)[0]
    names = (getattr(first, field, None) for field in ("model_name", "model", "model_id"))
    return next((name for name in names if name and isinstance(name, str)), type(first).__name__)
