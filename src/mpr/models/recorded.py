"""The settings that shape a model's replies, as a run records them: readable, with no secret."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.language_models import BaseChatModel

from mpr.models.faults import redact
from mpr.models.spec import ModelConfig
from mpr.models.wrapped import Model, layers, model_name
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
