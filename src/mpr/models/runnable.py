"""Any model as a LangChain Runnable with tools, for an actor that works on LangChain's messages."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables.config import run_in_executor
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

from mpr.errors import ModelError
from mpr.models import faults
from mpr.models.backends import Backend, Request, open_backend
from mpr.models.chat import retried
from mpr.models.spec import ModelConfig
from mpr.models.wrapped import ChatModel, Model, has_tool_calling, model_name, with_tools
from mpr.records import Json

T = TypeVar("T")


def bind_model(model: Model, tools: Sequence[Any] = (), **options: Any) -> ChatModel:
    """The model with these tools bound and its wrappers kept. Nothing is sent or started yet.

    `options`, such as `tool_choice`, go to `bind_tools`.
    """
    if isinstance(model, str | ModelConfig):
        model = NamedModel(backend=open_backend(model), model_name=model_name(model))
    if not has_tool_calling(model) and tools:
        raise faults.NoToolCalling(model_name(model))
    return with_tools(model, tools, **options)


class NamedModel(BaseChatModel):
    """A model that was given by name, with the settings, retries and errors of `Chat`."""

    backend: Backend = Field(exclude=True, repr=False)
    model_name: str

    @property
    def _llm_type(self) -> str:
        return "mpr"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> ChatModel:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **options)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **given: Any
    ) -> ChatResult:
        def generate(client: BaseChatModel, options: Json) -> ChatResult:
            result = client._generate(messages, stop, **options)
            first = result.generations[0]
            _check(first, bool(getattr(first.message, "tool_calls", ())))
            return result

        return self._send(generate, given)

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **given: Any
    ) -> Iterator[ChatGenerationChunk]:
        # Only the start is retried: a chunk that the caller has seen cannot be taken back.
        def start(client: BaseChatModel, options: Json) -> Iterator[ChatGenerationChunk]:
            chunks = client._stream(messages, stop, **options)
            return chain([next(chunks)], chunks)

        chunks, size, calling = self._send(start, given), 0, False
        try:
            for chunk in chunks:
                calling = calling or bool(getattr(chunk.message, "tool_call_chunks", ()))
                _check(chunk, calling)
                size += max(len(chunk.text), 1)
                if size > faults.MAX_REPLY_CHARS:
                    raise faults.too_large()
                yield chunk
        except Exception as error:
            fault = self.backend.explain(error)
        else:
            return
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

    def _send(self, send: Callable[[BaseChatModel, Json], T], given: Json) -> T:
        backend, config = self.backend, self.backend.config
        tools = given.pop("tools", [])
        if tools and not backend.calls_tools():
            raise faults.NoToolCalling(backend.where)
        request = Request([], None, config.temperature, None, config.max_reply_tokens, tools)

        def attempt(client: BaseChatModel, options: Json) -> T:
            client, options = backend.prepare(client, options)
            bound = client.bind_tools(tools, **given) if tools else client.bind(**given)
            return send(client, options | getattr(bound, "kwargs", {}))

        return retried(lambda: backend.send(request, attempt), config.retries)


def _check(generation: ChatGeneration, calling: bool) -> None:
    metadata = {**generation.message.response_metadata, **(generation.generation_info or {})}
    faults.check_finished(metadata)
    # LangChain would complete the half-written arguments, and the call would run.
    if calling and faults.is_cut_off(metadata):
        raise ModelError("The reply limit cut a tool call short. Raise max_reply_tokens.")


@contextmanager
def _own_thread() -> Iterator[ThreadPoolExecutor]:
    """A slow reply must not hold one of the host's few threads, nor tie a client to one loop."""
    thread = ThreadPoolExecutor(1, "mpr-model")
    try:
        yield thread
    finally:
        thread.shutdown(wait=False)
