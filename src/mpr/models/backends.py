"""What differs between a LangChain object, an OpenAI-compatible server and the local model."""

from functools import lru_cache
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from pydantic import SecretStr, ValidationError

from mpr.errors import InputError
from mpr.models import clients, local
from mpr.models.faults import status_of
from mpr.models.grammar import choice_grammar
from mpr.models.spec import ModelConfig, provider_of, public_url
from mpr.records import Json, Message

LOCAL_TIMEOUT = 1800.0
LOCAL_REPLY_TOKENS = 512

# Servers differ on these, and a reply is still of use without them.
_OPTIONAL = ("temperature", "seed", "grammar", "structured_outputs")
# Keeps our calls out of the message stream of a host's graph.
_HIDDEN = RunnableConfig(tags=["nostream"])
_KEPT_MESSAGES, _KEPT_LENGTH = 4096, 2000


class Request(NamedTuple):
    choices: list[str]
    schema: Json | None
    temperature: float | None
    seed: int | None
    max_tokens: int | None


class Backend:
    """Any LangChain chat model. Options are set through the fields that it declares."""

    local = False

    def __init__(self, config: ModelConfig, client: BaseChatModel | None) -> None:
        self.config = config
        self.where = config.model + (
            f" at {public_url(config.base_url)}" if config.base_url else ""
        )
        self.secrets = clients.secrets_of(config)
        self.secrets += [v.get_secret_value() for _, v in client or () if isinstance(v, SecretStr)]
        self._client = client
        self._refused: set[str] = set()

    def client(self) -> BaseChatModel:
        assert self._client is not None
        return self._client

    def identity(self) -> Any:
        """What decides a reply, apart from the request."""
        return [self.where, self.config.extra_body]

    def options(self, request: Request) -> Json:
        limits = dict.fromkeys(
            ("max_tokens", "max_output_tokens", "num_predict"), request.max_tokens
        )
        wanted = {"temperature": request.temperature, "seed": request.seed, **limits}
        fields = type(self.client()).model_fields
        return self._accepted({name: value for name, value in wanted.items() if name in fields})

    def invoke(self, client: BaseChatModel, messages: list[Message], options: Json) -> AIMessage:
        client = client.model_copy(update=options) if options else client
        return client.invoke([_message(**each) for each in messages], _HIDDEN)

    def drop_refused(self, error: Exception, options: Json) -> bool:
        """Stop sending the optional parameters that an error names. True if there were any."""
        if self.local or status_of(error) not in (400, 422):
            return False
        sent = {*options, *options.get("extra_body", ())} - self.config.extra_body.keys()
        named = {name for name in _OPTIONAL if name in sent and name in str(error)}
        self._refused |= named
        return bool(named)

    def scrub(self, text: str) -> str:
        """A reply goes to logs and the cache. Short keys are stand-ins, such as `ollama`."""
        for secret in self.secrets:
            text = text.replace(secret, "***") if len(secret) >= 12 else text
        return text

    def _accepted(self, options: Json) -> Json:
        return {k: v for k, v in options.items() if v is not None and k not in self._refused}


class ObjectBackend(Backend):
    """The user's own object. It keeps its temperature unless a call asks for sampling."""

    def __init__(self, client: BaseChatModel) -> None:
        names = (getattr(client, field, None) for field in ("model_name", "model", "model_id"))
        name = next((n for n in names if n and isinstance(n, str)), type(client).__name__)
        # A client that retries by itself gets no second layer on top.
        retries = 0 if getattr(getattr(client, "root_client", client), "max_retries", 0) else 4
        super().__init__(ModelConfig.model_construct(model=name, retries=retries), client)

    def identity(self) -> Any:
        client = self.client()
        url = getattr(client, "openai_api_base", None) or getattr(client, "base_url", None)
        return [type(client).__name__, self.where, url, client._identifying_params]

    def options(self, request: Request) -> Json:
        own_limit = getattr(self.client(), "max_tokens", None)
        return super().options(
            request._replace(
                temperature=request.temperature or None, max_tokens=own_limit or request.max_tokens
            )
        )


class OpenAIBackend(Backend):
    """OpenAI itself, or a server that speaks its protocol."""

    def options(self, request: Request) -> Json:
        # llama.cpp and vLLM read a seed as 32 bits, in which all ones means "random".
        seed = None if request.seed is None else request.seed % 2**31
        options: Json = {"temperature": request.temperature, "seed": seed}
        body = self._constraints(request)
        # The client renames its own max_tokens to max_completion_tokens, which Ollama ignores.
        (options if provider_of(self.config.model) == "openai" else body).update(
            max_tokens=request.max_tokens
        )
        return self._accepted(options) | {
            "extra_body": self._accepted(body) | self.config.extra_body
        }

    def invoke(self, client: BaseChatModel, messages: list[Message], options: Json) -> AIMessage:
        # Our own client changes no message, so a growing prompt can reuse its earlier ones.
        turns = [
            (_kept_message if len(each["content"]) <= _KEPT_LENGTH else _message)(**each)
            for each in messages
        ]
        return client.invoke(turns, _HIDDEN, **options)

    def _constraints(self, request: Request) -> Json:
        if not (request.choices and self.config.base_url):
            return {}
        return {
            "grammar": choice_grammar(request.choices),
            "structured_outputs": {"choice": request.choices},
        }


class LocalBackend(OpenAIBackend):
    local = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, None)
        self._source = local.source_of(config.model)
        self._server: local.Server | None = None

    def client(self) -> BaseChatModel:
        server = local.server_for(self._source)
        if server is not self._server:
            timeout = self.config.timeout or LOCAL_TIMEOUT
            self._client = clients.openai_client(
                "local", server.url, server.key, timeout, proxies=False
            )
            self._server = server
        return super().client()

    def identity(self) -> Any:
        return [local.fingerprint(self._source), self.config.extra_body]

    def options(self, request: Request) -> Json:
        # A token is at least a byte, so a choice is never cut short.
        longest = max((len(choice.encode()) + 1 for choice in request.choices), default=0)
        limit = longest or request.max_tokens or LOCAL_REPLY_TOKENS
        return super().options(request._replace(max_tokens=limit))

    def _constraints(self, request: Request) -> Json:
        if request.choices:
            return {"grammar": choice_grammar(request.choices)}
        return {"grammar": local.schema_grammar(request.schema)} if request.schema else {}


def open_backend(model: str | ModelConfig | BaseChatModel) -> Backend:
    if isinstance(model, BaseChatModel):
        return ObjectBackend(model)
    try:
        config = model if isinstance(model, ModelConfig) else ModelConfig(model=model)
    except ValidationError:
        raise InputError("Name a model, such as local, or pass a LangChain chat model.") from None
    if provider_of(config.model) == "local":
        return LocalBackend(config)
    kind = OpenAIBackend if clients.speaks_openai(config) else Backend
    return kind(config, clients.remote_client(config))


def _message(role: str, content: str) -> BaseMessage:
    # A lone surrogate, which JSON from a tool can hold, cannot be sent as UTF-8.
    return convert_to_messages([(role, content.encode(errors="replace").decode())])[0]


_kept_message = lru_cache(maxsize=_KEPT_MESSAGES)(_message)
