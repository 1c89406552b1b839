"""Where a model's replies come from: the LangChain model behind a name or a user's object, and
how a request's options are set on it."""

import base64
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import openai
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables.retry import RunnableRetry
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from mpr.errors import InputError
from mpr.models import faults
from mpr.models.spec import ModelConfig, key_variable, provider_of, public_url
from mpr.models.wrapped import (
    ChatModel,
    has_tool_calling,
    layers,
    model_name,
    models_in,
    rebuilt,
    with_tools,
)
from mpr.records import Json
from mpr.text import one_line

TIMEOUT = 120.0
# Servers differ on these, and a reply is still of use without them.
OPTIONAL = ("temperature", "seed", "grammar", "structured_outputs")
_LIMITS = ("max_tokens", "max_output_tokens", "num_predict")


@dataclass(frozen=True)
class Request:
    """All that shapes a reply, apart from the model and the messages."""

    temperature: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    choices: Sequence[str] = ()
    schema: Json | None = None
    tools: Sequence[Json] = ()
    keywords: Json = field(default_factory=dict)
    """For LangChain's `bind_tools` or `bind`, such as `tool_choice` and `stop`."""
    stream: bool = False


class Endpoint:
    """A LangChain model, and what has been learned of the server behind it."""

    local = False

    def __init__(self, config: ModelConfig, model: ChatModel | None = None) -> None:
        """`model` is a user's own object. Without one, the model is built from `config`."""
        self.config = config
        address = f" at {public_url(config.base_url)}" if config.base_url else ""
        self.where = config.model + address
        self.refused: set[str] = set()
        """The optional parameters, and `tools`, that the server does not take."""
        self.answered = False
        self._users_own = model is not None
        self._model = model if model is not None or self.local else _named_client(config)
        self.secrets = secrets_of(config) + [
            value.get_secret_value()
            for bare in (models_in(self._model) if self._model else ())
            for _, value in bare
            if isinstance(value, SecretStr)
        ]

    @classmethod
    def around(cls, model: ChatModel) -> "Endpoint":
        """A user's object. If it retries by itself, it gets no second layer of retries."""
        retries = any(
            isinstance(layer, RunnableRetry)
            or getattr(getattr(layer, "root_client", layer), "max_retries", 0)
            for layer in layers(model)
        )
        config = ModelConfig.model_construct(model=model_name(model), retries=0 if retries else 4)
        return cls(config, rebuilt(model, _keeping_reasoning))

    def model(self) -> ChatModel:
        assert self._model is not None
        return self._model

    def calls_tools(self) -> bool:
        return "tools" not in self.refused and has_tool_calling(self.model())

    def identity(self) -> Any:
        """What decides a reply, apart from the request."""
        if not self._users_own:
            return [self.where, self.config.extra_body]
        return [_identity(layer) for layer in layers(self.model())]

    def options(self, request: Request) -> Json:
        """The request as fields of a LangChain model. Each model takes those that it declares."""
        options: Json = {
            "temperature": request.temperature,
            # Servers read a seed as 32 bits, signed or with all ones for "random".
            "seed": request.seed and request.seed % 2**31,
            **dict.fromkeys(_LIMITS, request.max_tokens),
        }
        if self._users_own:
            # It keeps its own temperature, unless the request asks for sampling.
            return self._accepted(options | {"temperature": request.temperature or None})
        # A graph that streams messages would otherwise switch every call to streaming.
        options |= {"disable_streaming": not request.stream, "require_finish_signal": True}
        if _speaks_openai(self.config):
            body = self.constraints(request)
            if provider_of(self.config.model) != "openai":
                # The client would rename it to max_completion_tokens, which Ollama ignores.
                body["max_tokens"] = options.pop("max_tokens")
            options["extra_body"] = self._accepted(body) | self.config.extra_body
        return self._accepted(options)

    def constraints(self, request: Request) -> Json:
        """Constrained decoding, as llama.cpp and vLLM spell it."""
        if not (request.choices and self.config.base_url):
            return {}
        choices = list(request.choices)
        return {"grammar": choice_grammar(choices), "structured_outputs": {"choice": choices}}

    def runnable(self, request: Request, options: Json) -> ChatModel:
        """The model with these options and the request's tools, inside its own wrappers."""

        def with_options(bare: BaseChatModel) -> BaseChatModel:
            own_limit = self._users_own and any(getattr(bare, name, None) for name in _LIMITS)
            names = type(bare).model_fields.keys() - (_LIMITS if own_limit else ())
            fields = {name: value for name, value in options.items() if name in names}
            return bare.model_copy(update=fields) if fields else bare

        model = rebuilt(self.model(), with_options, unbind=options.keys() - _LIMITS)
        if request.tools:
            return with_tools(model, request.tools, **request.keywords)
        return with_tools(model, ()).bind(**request.keywords)

    def drop_refused(self, error: Exception, options: Json) -> bool:
        """Stop sending the optional parameters that an error names. True if there were any."""
        status = faults.status_of(error)
        # Some packages refuse a parameter themselves, before anything is sent.
        unsent = type(error) in (ValueError, TypeError) and status is None
        if self.local or not (unsent or status in (400, 422)):
            return False
        sent = {*options, *options.get("extra_body", ())} - self.config.extra_body.keys()
        named = {name for name in OPTIONAL if name in sent and name in str(error)}
        self.refused |= named
        return bool(named)

    def _accepted(self, options: Json) -> Json:
        return {k: v for k, v in options.items() if v is not None and k not in self.refused}


def choice_grammar(choices: Iterable[str]) -> str:
    """A llama.cpp grammar that admits exactly these strings.

    Choices share their first word, so that the sampler tracks a few branches and not all.
    """

    def literal(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    endings = defaultdict(list)
    for choice in sorted(set(choices)):
        first, space, rest = choice.partition(" ")
        endings[first + space].append(literal(rest))
    branches = (f"{literal(first)} ({' | '.join(rest)})" for first, rest in endings.items())
    return "root ::= " + " | ".join(branches)


def read_key(config: ModelConfig) -> str | None:
    variable = key_variable(config)
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key and (config.api_key_env or not config.base_url):
        raise InputError(
            f"{config.model} needs a key. Set the variable {variable}, or try --model local."
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds characters that no key has. Copy the key again.")
    return key or None


def secrets_of(config: ModelConfig) -> list[str]:
    """Everything about this model that must stay out of messages."""
    password = urlsplit(config.base_url or "").password or ""
    return [read_key(config) or "", password, unquote(password), _basic_auth(config.base_url)]


class BoundedClient(openai.DefaultHttpxClient):
    """Stops reading a response that is too large, or that trickles in for too long."""

    def send(self, request: Any, **options: Any) -> Any:
        deadline = time.monotonic() + (self.timeout.read or TIMEOUT)
        response = super().send(request, **{**options, "stream": True})
        arriving = _until(deadline, response.iter_bytes())
        if options.get("stream") and response.is_success:
            # Events are mostly framing, so their reader counts the text instead.
            response.iter_bytes = lambda *_: arriving  # type: ignore[method-assign]
            return response
        body = bytearray()
        try:
            for chunk in arriving:
                body += chunk
                if len(body) > faults.MAX_RESPONSE_BYTES:
                    raise faults.too_large()
        finally:
            response.close()
        response.headers.pop("content-encoding", None)
        whole = type(response)(
            response.status_code, headers=response.headers, content=bytes(body), request=request
        )
        whole.elapsed = response.elapsed
        return whole


class ReasoningChat(ChatOpenAI):
    """Keeps the reasoning field, which may hold the answer. There is no public hook for that."""

    def _create_chat_result(
        self, response: Any, generation_info: dict[str, Any] | None = None
    ) -> ChatResult:
        result = super()._create_chat_result(response, generation_info)
        choices = getattr(response, "choices", [])
        for generation, choice in zip(result.generations, choices, strict=False):
            extra = choice.message.model_extra or {}
            if reasoning := extra.get("reasoning_content") or extra.get("reasoning"):
                generation.message.additional_kwargs["reasoning_content"] = reasoning
        return result

    def _convert_chunk_to_generation_chunk(
        self, chunk: dict[str, Any], *others: Any, **options: Any
    ) -> ChatGenerationChunk | None:
        converted = super()._convert_chunk_to_generation_chunk(chunk, *others, **options)
        delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
        if converted and (reasoning := delta.get("reasoning_content") or delta.get("reasoning")):
            converted.message.additional_kwargs["reasoning_content"] = reasoning
        return converted


def openai_client(
    name: str, base_url: str | None, key: str | None, timeout: float, *, proxies: bool = True
) -> BaseChatModel:
    basic = _basic_auth(base_url)
    return ReasoningChat(
        model=name,
        base_url=base_url and public_url(base_url),
        # Without a stand-in the client would send OPENAI_API_KEY to someone else's server.
        api_key=SecretStr(key or "no-key"),
        default_headers={"Authorization": f"Basic {basic}"} if basic else None,
        timeout=timeout,
        max_retries=0,
        use_responses_api=False if base_url else None,
        stream_usage=True,
        http_client=BoundedClient(timeout=timeout, trust_env=proxies),
        http_socket_options=(),
    )


def _speaks_openai(config: ModelConfig) -> bool:
    provider = provider_of(config.model)
    return provider in ("openai", "local") or (provider == "" and config.base_url is not None)


def _named_client(config: ModelConfig) -> ChatModel:
    if not _speaks_openai(config):
        return _provider_client(config)
    name = config.model.removeprefix("openai:")
    return openai_client(name, config.base_url, read_key(config), config.timeout or TIMEOUT)


def _provider_client(config: ModelConfig) -> ChatModel:
    """It makes one attempt a call, so that every retry is ours and counts against the budget."""
    from langchain.chat_models import init_chat_model

    provider = provider_of(config.model)
    if not provider:
        raise InputError(
            f"Which server has the model {one_line(config.model, 80)!r}? Add --base-url for an "
            "OpenAI-compatible one, write provider:name (openai:gpt-4.1), or use local or lexical."
        )
    given = {"base_url": config.base_url, "api_key": read_key(config)}
    options: Json = {name: value for name, value in given.items() if value}
    options |= {"timeout": config.timeout or TIMEOUT, "max_retries": 0}
    try:
        client: Any = init_chat_model(
            config.model, **_spelled(provider, options, config.extra_body)
        )
    except Exception as error:
        said = faults.quote(error, secrets_of(config))
        raise InputError(f"Cannot set up {config.model}: {said}") from None
    if provider == "openrouter":
        # With max_retries=0 this is left unset, and its SDK then retries for an hour.
        client.client.sdk_configuration.retry_config = None
    assert isinstance(client, BaseChatModel)
    if provider == "google_genai" and config.extra_body:
        return client.bind(http_options={"extra_body": config.extra_body})
    return client


def _spelled(provider: str, options: Json, body: Json) -> Json:
    match provider:
        case "openrouter":
            return options | {"timeout": round(options["timeout"] * 1000), **_openrouter(body)}
        case "ollama":
            key = options.pop("api_key", None)
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            http = {"timeout": options.pop("timeout"), "headers": headers}
            return options | {"client_kwargs": http, **_ollama(body)}
        case "anthropic" if body:
            return options | {"model_kwargs": {"extra_body": body}}
        case "google_genai":
            return options
    return options | ({"extra_body": body} if body else {})


def _openrouter(body: Json) -> Json:
    from langchain_openrouter import ChatOpenRouter

    fields = {key: value for key, value in body.items() if key in ChatOpenRouter.model_fields}
    return fields | {"model_kwargs": {k: v for k, v in body.items() if k not in fields}}


def _ollama(body: Json) -> Json:
    """Its package has a field for each part of a request, and drops any other in silence."""
    from langchain_ollama import ChatOllama

    fields = {"reasoning" if key == "think" else key: value for key, value in body.items()}
    fields |= fields.pop("options", {})
    if unknown := sorted(fields.keys() - ChatOllama.model_fields.keys()):
        raise InputError(
            f"its package cannot send {', '.join(unknown)}. Take that out of extra_body, or use "
            "the bare name with --base-url http://localhost:11434/v1."
        )
    return fields


def _keeping_reasoning(bare: BaseChatModel) -> BaseChatModel:
    """A user's plain ChatOpenAI as a `ReasoningChat` with the same clients and settings."""
    if type(bare) is not ChatOpenAI:
        return bare
    copy = ReasoningChat.model_construct()
    copy.__setstate__(bare.model_copy().__getstate__())
    return copy


def _identity(layer: ChatModel) -> Any:
    if not isinstance(layer, BaseChatModel):
        return vars(layer).get("kwargs")
    url = getattr(layer, "openai_api_base", None) or getattr(layer, "base_url", None)
    return [type(layer).__name__, model_name(layer), url, layer.asdict()]


def _basic_auth(url: str | None) -> str:
    parts = urlsplit(url or "")
    if parts.username is None:
        return ""
    return base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()


def _until(deadline: float, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if time.monotonic() > deadline:
            raise TimeoutError
        yield chunk
