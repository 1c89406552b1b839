"""The one path of every model call, with retries, a budget and an optional cache of replies.

`Prompts` renders our own prompts, and `ask` makes a call that is recorded.
"""

import json
import random
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import jinja2
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables.config import run_in_executor
from langchain_core.utils.function_calling import convert_to_openai_tool
from langsmith import tracing_context
from pydantic import Field, TypeAdapter, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from mpr.errors import InputError, ModelError, MprError, StorageError
from mpr.files import write_whole
from mpr.models import faults
from mpr.models.budget import Budget
from mpr.models.local import LocalEndpoint
from mpr.models.providers import Endpoint, Request
from mpr.models.replies import CUT_SHORT, incomplete
from mpr.models.spec import ModelConfig, provider_of
from mpr.models.wrapped import ChatModel, Model, has_tool_calling, model_name, with_tools
from mpr.records import Call, Json, Message, NativeCall, Role, Usage, add_usage, prompts_of
from mpr.rule import digest
from mpr.text import estimate_tokens, quoted

FIRST_WAIT = 0.5
# Leaves room for thinking, which counts against the limit.
REMOTE_REPLY_TOKENS = 16_384

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    text: str
    """Empty if the reply was cut off, so that no caller can take a part for the whole."""
    usage: Usage
    """Every attempt that the server answered. All zero for a reply from the cache."""
    seconds: float
    cached: bool
    cut_off: bool
    """The reply ran into its token limit."""
    tool_calls: tuple[NativeCall, ...] = ()
    """A call whose arguments are not a JSON object is not here, but at the end of `text`."""
    partial: str = ""
    """What had been written when the reply was cut off."""


class _Completion(NamedTuple):
    text: str
    cut_off: bool
    tool_calls: tuple[NativeCall, ...] = ()


_COMPLETION = TypeAdapter(_Completion)


class ReplyCache:
    """Replies on disk, one file each, under a hash of their request: never a prompt, URL or key.

    A rename publishes a file, so no lock is needed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot use {folder} as the reply cache: {error.strerror}. Name another folder."
            ) from error

    def get(self, key: str) -> _Completion | None:
        """A damaged entry is a miss."""
        try:
            return _COMPLETION.validate_python(json.loads(self._path(key).read_bytes()))
        except (OSError, ValueError):
            return None

    def put(self, key: str, answer: _Completion) -> None:
        try:
            write_whole(self._path(key), json.dumps(answer._asdict()).encode(), parents=True)
        except OSError as error:
            raise StorageError(
                f"Cannot write to the reply cache {self.folder}: {error.strerror}. "
                "Free some space or name another folder, and repeat the command."
            ) from error

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key[2:]}.json"


class Chat(BaseChatModel):
    """A model, ready to be called from any thread. Make one with `open_chat`.

    `ask` is for our own prompts. As a LangChain model, it is the actor of an agent with tools.
    """

    name: str
    endpoint: Endpoint = Field(exclude=True)
    budget: Budget = Field(exclude=True)
    reply_cache: ReplyCache | None = Field(None, exclude=True)

    def __repr__(self) -> str:
        return f"Chat({self.name!r})"

    @property
    def model_name(self) -> str:
        return self.name

    @property
    def local(self) -> bool:
        return self.endpoint.local

    @property
    def calls_tools(self) -> bool:
        """Whether it takes tools. This turns False once the server has refused them."""
        return self.endpoint.calls_tools()

    @property
    def prices(self) -> tuple[float, float] | None:
        """Per million tokens read and written."""
        config = self.endpoint.config
        if config.input_price is not None and config.output_price is not None:
            return config.input_price, config.output_price
        return (0.0, 0.0) if self.local else None

    def warm(self) -> None:
        """Fetch and start a local model now, so that the first call does not."""
        self.endpoint.model()

    def ask(
        self,
        messages: list[Message],
        *,
        choices: Sequence[str] | None = None,
        schema: Json | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        max_tokens: int | None = None,
        tools: Sequence[Json] = (),
    ) -> Reply:
        """`choices` and `schema` constrain decoding where the server can; check the reply anyway.

        `temperature` overrides the configured one. A configured `max_reply_tokens` overrides
        `max_tokens`, since only the user knows how long their model thinks. `tools` are in
        OpenAI's form, and raise `NoToolCalling` where the model or its server takes none.
        """
        started, config = time.monotonic(), self.endpoint.config
        if temperature is None or config.temperature is None:
            temperature = config.temperature
        limit = config.max_reply_tokens or max_tokens
        request = Request(temperature, limit, seed, list(choices or ()), schema, list(tools))
        # Sampling without a seed asks for a fresh reply each time.
        cache = self.reply_cache if not temperature or seed is not None else None
        key = digest([self.endpoint.identity(), messages, asdict(request)]) if cache else ""
        prompt = [_langchain_message(**each) for each in messages]
        spent: list[Usage] = []

        def call(model: ChatModel) -> _Completion:
            # The tag keeps our calls out of the message stream of a host's graph.
            message = model.invoke(prompt, {"tags": ["nostream"]})
            spent.append(self._charge(prompt, message))
            _check(message)
            return self._answer(message)

        answer = hit = cache.get(key) if cache else None
        if answer is None:
            answer = self._send(request, call)
            if cache:
                cache.put(key, answer)
        reply = Reply("", add_usage(*spent), time.monotonic() - started, bool(hit), answer.cut_off)
        if answer.cut_off:
            return replace(reply, partial=answer.text)
        return replace(reply, text=answer.text, tool_calls=answer.tool_calls)

    def _send(self, request: Request, call: Callable[[ChatModel], T]) -> T:
        """Give `call` the model, set up for the request, until it returns or the retries end."""
        if request.tools and not self.calls_tools:
            raise faults.NoToolCalling(self.endpoint.where)
        return _retried(lambda: self._attempt(request, call), self.endpoint.config.retries)

    def _attempt(self, request: Request, call: Callable[[ChatModel], T]) -> T:
        """One attempt, repeated at once without any optional parameter that is refused."""
        self.budget.check()
        endpoint = self.endpoint
        default_limit = not (request.max_tokens or self.local)
        if default_limit:
            request = replace(request, max_tokens=REMOTE_REPLY_TOKENS)
        while True:
            options = endpoint.options(request)
            try:
                result = call(endpoint.runnable(request, options))
            except Exception as error:
                if endpoint.drop_refused(error, options):
                    continue
                if default_limit and request.max_tokens and faults.refuses_limit(error):
                    request = replace(request, max_tokens=None)  # The server's own is lower.
                    continue
                fault = self._explain(error)
                if request.tools and faults.refuses_tools(error):
                    endpoint.refused.add("tools")
                    said = faults.quote(error, endpoint.secrets)
                    fault = faults.NoToolCalling(endpoint.where, said)
            else:
                endpoint.answered = True
                return result
            # Raised out here, so that the original, which may quote a key, is not attached.
            raise fault from None

    def _explain(self, error: Exception) -> MprError:
        endpoint = self.endpoint
        return faults.classify(error, endpoint.where, endpoint.secrets, endpoint.answered)

    def _answer(self, message: AIMessage) -> _Completion:
        where, cut_off = self.endpoint.where, incomplete(message) == CUT_SHORT
        calls = [
            NativeCall(id=call["id"] or uuid.uuid4().hex[:9], name=call["name"], args=call["args"])
            for call in message.tool_calls
        ]
        broken = [f"\n{call['name']} {call['args']}" for call in message.invalid_tool_calls]
        text = str(message.text) + "".join(broken)
        if not (text.strip() or calls or cut_off):
            text = str(message.additional_kwargs.get("reasoning_content") or "")
        called = json.dumps(calls)
        if max(len(text), len(called)) > faults.MAX_REPLY_CHARS:
            raise faults.too_large()
        # From the local model, silence is the true answer, and asking again would repeat it.
        if text.strip() or calls or self.local:
            return _Completion(self._scrub(text), cut_off, tuple(json.loads(self._scrub(called))))
        if cut_off:
            raise ModelError(
                f"{where} used up its reply limit before answering. Raise max_reply_tokens in "
                "mpr.toml, or switch its thinking off with extra_body."
            )
        raise faults.Passing(
            f"{where} sent an empty reply, or put it in a reasoning field that its package "
            "drops. Check the server's log."
        )

    def _scrub(self, text: str) -> str:
        """A reply goes to logs and the cache. Short keys are stand-ins, such as `ollama`."""
        for secret in self.endpoint.secrets:
            text = text.replace(secret, "***") if len(secret) >= 12 else text
        return text

    def _charge(self, prompt: Sequence[BaseMessage], message: AIMessage) -> Usage:
        """Where the server counted nothing, the budget is charged an estimate."""
        counts = message.usage_metadata
        if counts and counts["input_tokens"]:
            usage = self._usage(counts["input_tokens"], counts["output_tokens"])
            self.budget.spend(usage)
            return usage
        self.budget.spend(self._usage(sum(map(_tokens_in, prompt)), _tokens_in(message)))
        return Usage(calls=1, input_tokens=None, output_tokens=None, cost=None)

    def _usage(self, read: int, written: int) -> Usage:
        prices = self.prices
        cost = (read * prices[0] + written * prices[1]) / 1e6 if prices else None
        return Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)

    # The rest is what LangChain asks of a chat model.

    @property
    def _llm_type(self) -> str:
        return "mpr"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> ChatModel:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **options)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **given: Any
    ) -> ChatResult:
        def call(model: ChatModel) -> AIMessage:
            message = _untraced(lambda: model.invoke(messages))
            self._charge(messages, message)
            _check(message)
            _check_calls(message, bool(message.tool_calls or message.invalid_tool_calls))
            return message

        message = self._send(self._request(stop, given), call)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **given: Any
    ) -> Iterator[ChatGenerationChunk]:
        # Only the start is retried: a chunk that the caller has seen cannot be taken back.
        def start(model: ChatModel) -> Iterator[AIMessageChunk]:
            chunks = cast(Iterator[AIMessageChunk], model.stream(messages))
            return chain([_untraced(lambda: next(chunks))], chunks)

        chunks = self._send(replace(self._request(stop, given), stream=True), start)
        seen: list[AIMessageChunk] = []
        size, calling = 0, False
        try:
            for chunk in chunks:
                seen.append(chunk)
                calling = calling or bool(chunk.tool_call_chunks)
                size += max(len(chunk.text), 1)
                if size > faults.MAX_REPLY_CHARS:
                    raise faults.too_large()
                _check(chunk)
                _check_calls(chunk, calling)
                yield ChatGenerationChunk(message=chunk)
        except Exception as error:
            fault = self._explain(error)
        else:
            return
        finally:
            self._charge(messages, add_ai_message_chunks(*seen))
        raise fault from None

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **given: Any
    ) -> ChatResult:
        with _own_thread() as thread:
            return await run_in_executor(thread, self._generate, messages, stop, **given)

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **given: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        chunks = self._stream(messages, stop, **given)
        with _own_thread() as thread:
            while chunk := await run_in_executor(thread, lambda: next(chunks, None)):
                yield chunk

    def _request(self, stop: Any, given: Json) -> Request:
        config, tools = self.endpoint.config, given.pop("tools", [])
        keywords = given | {"stop": stop} if stop else given
        return Request(config.temperature, config.max_reply_tokens, tools=tools, keywords=keywords)


def open_chat(model: Model, *, budget: Budget | None = None, cache: Path | None = None) -> Chat:
    """Check a model's settings and key. Nothing is sent, fetched or started yet.

    A `Chat` keeps its own budget and cache, unless others are given.
    """
    if isinstance(model, Chat):
        endpoint, budget, replies = model.endpoint, budget or model.budget, model.reply_cache
    else:
        endpoint, budget, replies = _endpoint(model), budget or Budget(), None
    replies = ReplyCache(cache) if cache else replies
    chat = Chat(name=endpoint.config.model, endpoint=endpoint, budget=budget, reply_cache=replies)
    budget.admit(chat.name, chat.prices)
    return chat


def bind_model(model: Model, tools: Sequence[Any] = (), **options: Any) -> ChatModel:
    """The model with these tools bound and its wrappers kept. Nothing is sent or started yet.

    `options`, such as `tool_choice`, go to `bind_tools`.
    """
    if isinstance(model, str | ModelConfig):
        model = open_chat(model)
    if not has_tool_calling(model) and tools:
        raise faults.NoToolCalling(model_name(model))
    return with_tools(model, tools, **options)


def _endpoint(model: Model) -> Endpoint:
    if not isinstance(model, str | ModelConfig):
        return Endpoint.around(model)
    try:
        config = model if isinstance(model, ModelConfig) else ModelConfig(model=model)
    except ValidationError:
        raise InputError("Name a model, such as local, or pass a LangChain chat model.") from None
    return LocalEndpoint(config) if provider_of(config.model) == "local" else Endpoint(config)


def _check(message: AIMessage) -> None:
    """A server reports a failed or filtered reply inside a 200, beside the text written so far."""
    if (why := incomplete(message)) not in (None, CUT_SHORT):
        raise faults.Passing(f"The model gave no whole answer: {why}.")


def _check_calls(message: AIMessage, calling: bool) -> None:
    """LangChain completes half-written arguments, and the call would then run."""
    if calling and incomplete(message):
        raise ModelError("The reply limit cut a tool call short. Raise max_reply_tokens.")


def _untraced(call: Callable[[], T]) -> T:
    """Callbacks and tracers see the `Chat`, so the model inside must not report to them again."""

    def quietly() -> T:
        with tracing_context(enabled=False):
            return call()

    return Context().run(quietly)


def _tokens_in(message: BaseMessage) -> int:
    return estimate_tokens(message.text + str(getattr(message, "tool_calls", None) or ""))


def _langchain_message(
    role: str, content: str, tool_calls: Sequence[NativeCall] = (), tool_call_id: str = ""
) -> BaseMessage:
    # A lone surrogate, which JSON from a tool can hold, cannot be sent as UTF-8.
    content = content.encode(errors="replace").decode()
    if tool_calls:
        return AIMessage(content, tool_calls=list(tool_calls))
    if role == "tool":
        return ToolMessage(content, tool_call_id=tool_call_id)
    return convert_to_messages([(role, content)])[0]


@contextmanager
def _own_thread() -> Iterator[ThreadPoolExecutor]:
    """A slow reply must not hold one of the host's few threads, nor tie a client to one loop."""
    thread = ThreadPoolExecutor(1, "mpr-model")
    try:
        yield thread
    finally:
        thread.shutdown(wait=False)


def _retried(attempt: Callable[[], T], retries: int) -> T:
    retrying = Retrying(
        retry=retry_if_exception_type(faults.Passing),
        stop=stop_after_attempt(retries + 1),
        wait=_wait,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except faults.Passing as fault:
        raise ModelError(f"{fault} Attempts: {retries + 1}.", fault.final) from None


def _wait(state: RetryCallState) -> float:
    """What the server asked for, else doubling waits. Jitter keeps workers out of step."""
    fault: Any = state.outcome and state.outcome.exception()
    backoff = min(FIRST_WAIT * 2.0 ** (state.attempt_number - 1), 30)
    return float(backoff if fault.wait is None else fault.wait) * random.uniform(1, 1.25)


class Prompts:
    """The templates in the `prompts` folder beside a module."""

    def __init__(self, module_file: str) -> None:
        self._folder = Path(module_file).with_name("prompts")

    def __call__(self, name: str, **values: Any) -> str:
        return _templates(self._folder).get_template(f"{name}.jinja").render(**values).strip()


def ask(
    chat: Chat, role: Role, prompt: list[Message], earlier: Sequence[Call], **options: Any
) -> Call:
    """Call the model. The record holds only what the prompt adds to the role's earlier one."""
    reply = chat.ask(prompt, **options)
    previous = prompts_of([call for call in earlier if call["role"] == role])
    keep = 0
    for old, new in zip(previous[-1] if previous else [], prompt, strict=False):
        if old != new:
            break
        keep += 1
    record = Call(
        role=role,
        model=chat.name,
        keep=keep,
        sent=prompt[keep:],
        reply=reply.text,
        usage=reply.usage,
        seconds=round(reply.seconds, 3),
        cached=reply.cached,
    )
    if reply.cut_off:
        record["partial"] = reply.partial
    return record | {"tool_calls": list(reply.tool_calls)} if reply.tool_calls else record


@cache
def _templates(folder: Path) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters["quoted"] = quoted
    return templates
