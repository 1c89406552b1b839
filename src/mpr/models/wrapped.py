"""Chat models inside `with_retry`, `with_fallbacks`, `bind` and `with_config`: reaching them,
giving them tools, and listing the settings that shape their replies."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase

from mpr.errors import InputError
from mpr.models.faults import redact
from mpr.models.spec import ModelConfig
from mpr.rule import digest

# An object's other fields are its connection, or state that changes as it is used.
_SHAPING = re.compile(
    r"temperature|top_[pka]|min_p|seed|stop|stop_sequences|max_\w*tokens|num_predict|num_ctx"
    r"|\w*penalty|repeat_last_n|mirostat\w*|tfs_z|logit_bias|reasoning\w*|thinking\w*|effort"
    r"|verbosity|output_config|format|response_(format|schema|mime_type)|safety_settings|betas"
    r"|openrouter_provider|plugins|route|extra_body|model_kwargs"
)
_SECRET_NAME = re.compile(
    r"(key|token|secret|password|passwd|auth|authorization|credential|cookie|signature|header)s?$",
    re.IGNORECASE,
)
_OPAQUE = re.compile(r"[A-Za-z0-9+=]{16,}")
_QUERY = re.compile(r"(https?://[^\s?]{1,2000})\?\S+")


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


def reply_settings(model: Model) -> list[str]:
    """One `name = value` a setting. A server's address is not one, so that a server may move."""
    if isinstance(model, str):
        model = ModelConfig(model=model)
    if isinstance(model, ModelConfig):
        shaping = {"temperature", "max_reply_tokens", "extra_body"}
        return sorted(_lines(model.model_dump(include=shaping)))
    lines = []
    for layer in layers(model):
        if isinstance(layer, BaseChatModel):
            own = {name: value for name, value in layer if _SHAPING.fullmatch(name)}
            lines += [*_lines({"model": model_name(layer)}), *sorted(_lines(own))]
        else:
            lines += sorted(_lines({"bind": vars(layer).get("kwargs")}))
    return lines


def _lines(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if value is None and not prefix:
            continue
        # Among the names that end like a secret's, `max_tokens` and its kin are counts.
        is_count = name.endswith("tokens") and isinstance(value, int)
        if _SECRET_NAME.search(name) and not (is_count or isinstance(value, bool)):
            yield f"{name} = ***"
        elif isinstance(value, Mapping):
            yield from _lines(value, f"{name}.")
        elif isinstance(value, list | tuple):
            yield from _lines(dict(enumerate(value)), f"{name}.")
        else:
            text = json.dumps(value, ensure_ascii=False, default=lambda it: type(it).__name__)
            yield f"{name} = {_OPAQUE.sub(_hashed, _QUERY.sub(_cut, redact(text, [])))}"


def _cut(url: re.Match[str]) -> str:
    return f"{url[1]}?***"


def _hashed(word: re.Match[str]) -> str:
    """What looks random may be a key under any name. Its hash still shows a change."""
    mixed = re.search(r"\d", word[0]) and re.search("[A-Za-z]", word[0])
    return f"***{digest(word[0])[:6]}" if mixed else word[0]
