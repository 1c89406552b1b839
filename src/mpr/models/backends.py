"""What differs between a LangChain object, an OpenAI-compatible server and the local model."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.retry import RunnableRetry
from pydantic import SecretStr, ValidationError

from mpr.errors import InputError, ModelError
from mpr.models import clients, faults, local, providers, wrapped
from mpr.models.grammar import choice_grammar
from mpr.models.spec import ModelConfig, provider_of, public_url
from mpr.models.tagged_calls import TaggedChat
from mpr.models.wrapped import ChatModel, Model
from mpr.records import Json, Message, NativeCall

T = TypeVar("T")

LOCAL_TIMEOUT = 1800.0
LOCAL_REPLY_TOKENS = 512
# Leaves room for thinking, which counts against the limit.
REMOTE_REPLY_TOKENS = 16_384

# Servers differ on these, and a reply is still of use without them.
_OPTIONAL = ("temperature", "seed", "grammar", "structured_outputs")
# Keeps our calls out of the message stream of a host's graph.
_HIDDEN = RunnableConfig(tags=["nostream"])
_LIMITS = ("max_tokens", "max_output_tokens", "num_predict")
_KEPT_MESSAGES, _KEPT_LENGTH = 4096, 2000


class Request(NamedTuple):
    choices: list[str]
    schema: Json | None
    temperature: float | None
    seed: int | None
    max_tokens: int | None
    tools: Sequence[Json] = ()


class Backend:
    """Any LangChain chat model. Options are set through the fields that it declares."""

    local = False

    def __init__(self, config: ModelConfig, client: BaseChatModel | None) -> None:
        self.config = config
        self.where = config.model + (
            f" at {public_url(config.base_url)}" if config.base_url else ""
        )
        self.secrets = clients.secrets_of(config) + (_secrets_in(client) if client else [])
        self._client = client
        self._refused: set[str] = set()
        self._answered = False

    def client(self) -> BaseChatModel:
        assert self._client is not None
        return self._client

    def identity(self) -> Any:
        """What decides a reply, apart from the request."""
        return [self.where, self.config.extra_body]

    def calls_tools(self) -> bool:
        return "tools" not in self._refused and wrapped.has_tool_calling(self.client())

    def options(self, request: Request) -> Json:
        limits = dict.fromkeys(_LIMITS, request.max_tokens)
        wanted = {"temperature": request.temperature, "seed": request.seed, **limits}
        return self._accepted(wanted)

    def prepare(self, client: BaseChatModel, options: Json) -> tuple[BaseChatModel, Json]:
        """The client to call, and the keywords to call it with."""
        fields = {k: v for k, v in options.items() if k in type(client).model_fields}
        client = client.model_copy(update=fields) if fields else client
        return client, providers.call_options(self.config)

    def ask(self, messages: list[Message], request: Request) -> AIMessage:
        def invoke(client: BaseChatModel, options: Json) -> AIMessage:
            client, options = self.prepare(client, options)
            model = wrapped.with_tools(client, request.tools)
            return model.invoke([self._turn(each) for each in messages], _HIDDEN, **options)

        return self.send(request, invoke)

    def send(self, request: Request, call: Callable[[BaseChatModel, Json], T]) -> T:
        """One attempt, repeated at once without any optional parameter that is refused."""
        by_default = not (request.max_tokens or self.local)
        request = request._replace(
            max_tokens=REMOTE_REPLY_TOKENS if by_default else request.max_tokens,
            # Servers read a seed as 32 bits, signed or with all ones for "random".
            seed=request.seed and request.seed % 2**31,
        )
        while True:
            client, options = self.client(), self.options(request)
            try:
                result = call(client, options)
            except Exception as error:
                if self._drop_refused(error, options):
                    continue
                if by_default and request.max_tokens and faults.refuses_limit(error):
                    request = request._replace(max_tokens=None)  # The server's own is lower.
                    continue
                fault = self.explain(error)
                if request.tools and faults.refuses_tools(error):
                    self._refused.add("tools")
                    fault = faults.NoToolCalling(self.where, faults.quote(error, self.secrets))
            else:
                self._answered = True
                return result
            # Raised out here, so that the original, which may quote a key, is not attached.
            raise fault from None

    def explain(self, error: Exception) -> ModelError:
        return faults.classify(error, self.where, self.secrets, self._answered)

    def _turn(self, message: Message) -> BaseMessage:
        return _message(**message)

    def _drop_refused(self, error: Exception, options: Json) -> bool:
        """Stop sending the optional parameters that an error names. True if there were any."""
        # Some packages refuse a parameter themselves, before anything is sent.
        unsent = type(error) is ValueError and faults.status_of(error) is None
        if self.local or not (unsent or faults.status_of(error) in (400, 422)):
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

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        bare = wrapped.models_in(model)
        # A model that retries by itself gets no second layer on top.
        own_retries = any(
            isinstance(layer, RunnableRetry)
            or getattr(getattr(layer, "root_client", layer), "max_retries", 0)
            for layer in wrapped.layers(model)
        )
        name = wrapped.model_name(model)
        config = ModelConfig.model_construct(model=name, retries=0 if own_retries else 4)
        super().__init__(config, bare[0])
        self.secrets += [secret for fallback in bare[1:] for secret in _secrets_in(fallback)]

    def identity(self) -> Any:
        def one(layer: ChatModel) -> Any:
            if not isinstance(layer, BaseChatModel):
                return vars(layer).get("kwargs")
            url = getattr(layer, "openai_api_base", None) or getattr(layer, "base_url", None)
            return [type(layer).__name__, wrapped.model_name(layer), url, layer._identifying_params]

        found = [one(layer) for layer in wrapped.layers(self._model)]
        return found if len(found) > 1 else found[0]

    def calls_tools(self) -> bool:
        return super().calls_tools() and wrapped.has_tool_calling(self._model)

    def options(self, request: Request) -> Json:
        return super().options(request._replace(temperature=request.temperature or None))

    def ask(self, messages: list[Message], request: Request) -> AIMessage:
        def invoke(_: BaseChatModel, options: Json) -> AIMessage:
            def tuned(client: BaseChatModel) -> BaseChatModel:
                own_limit = any(getattr(client, name, None) for name in _LIMITS)
                wanted = {k: v for k, v in options.items() if not (own_limit and k in _LIMITS)}
                return self.prepare(clients.keeping_reasoning(client), wanted)[0]

            model = wrapped.rebuilt(self._model, tuned, options.keys() - _LIMITS)
            turns = [self._turn(each) for each in messages]
            return wrapped.with_tools(model, request.tools).invoke(turns, _HIDDEN)

        return self.send(request, invoke)


class OpenAIBackend(Backend):
    """OpenAI itself, or a server that speaks its protocol."""

    def options(self, request: Request) -> Json:
        options: Json = {"temperature": request.temperature, "seed": request.seed}
        body = self._constraints(request)
        # The client renames its own max_tokens to max_completion_tokens, which Ollama ignores.
        (options if provider_of(self.config.model) == "openai" else body).update(
            max_tokens=request.max_tokens
        )
        return self._accepted(options) | {
            "extra_body": self._accepted(body) | self.config.extra_body
        }

    def prepare(self, client: BaseChatModel, options: Json) -> tuple[BaseChatModel, Json]:
        return client, options

    def _turn(self, message: Message) -> BaseMessage:
        # Our own client changes no message, so a growing prompt can reuse its earlier ones.
        if "tool_calls" in message or len(message["content"]) > _KEPT_LENGTH:
            return _message(**message)
        return _kept_message(
            message["role"], message["content"], (), message.get("tool_call_id", "")
        )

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
            kind = TaggedChat if server.leaves_calls_as_text else clients.CompatibleChat
            self._client = clients.openai_client(
                "local", server.url, server.key, timeout, proxies=False, kind=kind
            )
            self._server = server
        return super().client()

    def calls_tools(self) -> bool:
        # Known without starting it, so that `local` with tools is refused before any download.
        if self._source == local.DEFAULT_MODEL:
            return False
        return local.server_for(self._source).takes_tools and super().calls_tools()

    def identity(self) -> Any:
        return [local.fingerprint(self._source), self.config.extra_body]

    def options(self, request: Request) -> Json:
        # A token is at least a byte, so a choice is never cut short.
        longest = max((len(choice.encode()) + 1 for choice in request.choices), default=0)
        limit = longest or request.max_tokens or LOCAL_REPLY_TOKENS
        options = super().options(request._replace(max_tokens=limit))
        if self._server and self._server.thinks:
            switches = options["extra_body"].get("chat_template_kwargs", {})
            options["extra_body"]["chat_template_kwargs"] = {"enable_thinking": False, **switches}
        return options

    def _constraints(self, request: Request) -> Json:
        if request.choices:
            return {"grammar": choice_grammar(request.choices)}
        return {"grammar": local.schema_grammar(request.schema)} if request.schema else {}


def open_backend(model: Model) -> Backend:
    if not isinstance(model, str | ModelConfig):
        return ObjectBackend(model)
    try:
        config = model if isinstance(model, ModelConfig) else ModelConfig(model=model)
    except ValidationError:
        raise InputError("Name a model, such as local, or pass a LangChain chat model.") from None
    if provider_of(config.model) == "local":
        return LocalBackend(config)
    if not clients.speaks_openai(config):
        return Backend(config, providers.provider_client(config))
    name, timeout = config.model.removeprefix("openai:"), config.timeout or clients.TIMEOUT
    client = clients.openai_client(name, config.base_url, clients.read_key(config), timeout)
    return OpenAIBackend(config, client)


def _secrets_in(client: BaseChatModel) -> list[str]:
    return [value.get_secret_value() for _, value in client if isinstance(value, SecretStr)]


def _message(
    role: str, content: str, tool_calls: Sequence[NativeCall] = (), tool_call_id: str = ""
) -> BaseMessage:
    # A lone surrogate, which JSON from a tool can hold, cannot be sent as UTF-8.
    content = content.encode(errors="replace").decode()
    if tool_calls:
        return AIMessage(content, tool_calls=list(tool_calls))
    if role == "tool":
        return ToolMessage(content, tool_call_id=tool_call_id)
    return convert_to_messages([(role, content)])[0]


_kept_message = lru_cache(maxsize=_KEPT_MESSAGES)(_message)
