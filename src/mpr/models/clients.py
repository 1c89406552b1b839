"""Building the LangChain chat model that a `ModelConfig` names."""

import base64
import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import openai
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from mpr.errors import InputError
from mpr.models.faults import MAX_RESPONSE_BYTES, too_large
from mpr.models.spec import ModelConfig, key_variable, provider_of, public_url

TIMEOUT = 120.0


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
                if len(body) > MAX_RESPONSE_BYTES:
                    raise too_large()
        finally:
            response.close()
        response.headers.pop("content-encoding", None)
        whole = type(response)(
            response.status_code, headers=response.headers, content=bytes(body), request=request
        )
        whole.elapsed = response.elapsed
        return whole


class ReasoningChat(ChatOpenAI):
    """Keeps the reasoning field, which may hold the answer."""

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


class CompatibleChat(ReasoningChat):
    """Sends a request with less work."""

    def _get_request_payload(self, input_: Any, **options: Any) -> dict[str, Any]:
        payload = super()._get_request_payload(input_, **options)
        # The SDK checks each message against its types at each call, which costs more than the
        # rest of a step. It passes `extra_body` on as it is, and the same request is sent.
        if "messages" in payload:
            body = {"messages": payload["messages"], **(payload.get("extra_body") or {})}
            payload |= {"messages": [], "extra_body": body}
        else:
            payload.pop("seed", None)  # The Responses API, which some models need, has none.
        return payload


def keeping_reasoning(client: BaseChatModel) -> BaseChatModel:
    """A copy of a user's plain ChatOpenAI that keeps the reasoning field. Others are as given."""
    if type(client) is not ChatOpenAI:
        return client
    copy = client.model_copy()
    object.__setattr__(copy, "__class__", ReasoningChat)
    return copy


def speaks_openai(config: ModelConfig) -> bool:
    provider = provider_of(config.model)
    return provider in ("openai", "local") or (provider == "" and config.base_url is not None)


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


def openai_client(
    name: str,
    base_url: str | None,
    key: str | None,
    timeout: float,
    *,
    proxies: bool = True,
    kind: type[CompatibleChat] = CompatibleChat,
) -> BaseChatModel:
    basic = _basic_auth(base_url)
    return kind(
        model=name,
        base_url=base_url and public_url(base_url),
        # Without a stand-in the client would send OPENAI_API_KEY to someone else's server.
        api_key=SecretStr(key or "no-key"),
        default_headers={"Authorization": f"Basic {basic}"} if basic else None,
        timeout=timeout,
        max_retries=0,
        use_responses_api=False if base_url else None,
        # A graph that streams messages would otherwise switch this call to streaming.
        disable_streaming=True,
        stream_usage=True,
        http_client=BoundedClient(timeout=timeout, trust_env=proxies),
        http_socket_options=(),
    )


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
