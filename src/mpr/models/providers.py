"""Building a provider's own LangChain model, so that it obeys the same settings as the others."""

from typing import Any

from langchain_core.language_models import BaseChatModel

from mpr.errors import InputError
from mpr.models.clients import TIMEOUT, read_key, secrets_of
from mpr.models.faults import quote
from mpr.models.spec import ModelConfig, provider_of
from mpr.records import Json
from mpr.text import one_line


def provider_client(config: ModelConfig) -> BaseChatModel:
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
        said = quote(error, secrets_of(config))
        raise InputError(f"Cannot set up {config.model}: {said}") from None
    if provider == "openrouter":
        # With max_retries=0 this is left unset, and its SDK then retries for an hour.
        client.client.sdk_configuration.retry_config = None
    assert isinstance(client, BaseChatModel)
    return client


def call_options(config: ModelConfig) -> Json:
    """What a provider's package takes only with each call."""
    if config.extra_body and provider_of(config.model) == "google_genai":
        return {"http_options": {"extra_body": config.extra_body}}
    return {}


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
