"""One way to ask any chat model, with retries, a budget and an optional cache of replies."""

import json
import random
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from langchain_core.messages import AIMessage
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from mpr.errors import ModelError
from mpr.models import faults
from mpr.models.backends import Backend, Request, open_backend
from mpr.models.budget import Budget
from mpr.models.cache import Answer, ReplyCache
from mpr.models.wrapped import Model
from mpr.records import Json, Message, NativeCall, Usage, add_usage
from mpr.rule import digest
from mpr.text import estimate_tokens

FIRST_WAIT = 0.5

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    text: str
    usage: Usage
    """Every attempt that the server answered. All zero for a reply from the cache."""
    seconds: float
    cached: bool
    cut_off: bool
    """The reply ran into its token limit."""
    tool_calls: tuple[NativeCall, ...] = ()
    """A call whose arguments are not a JSON object is not here, but at the end of `text`."""


class Chat:
    """A model, ready to be asked from any thread. Make one with `open_chat`."""

    def __init__(self, backend: Backend, budget: Budget, cache: ReplyCache | None) -> None:
        self._backend = backend
        self._config = config = backend.config
        self._budget = budget
        self._cache = cache
        self.name = config.model
        self.local = backend.local
        self._prices = (0.0, 0.0) if self.local else None
        if config.input_price is not None and config.output_price is not None:
            self._prices = (config.input_price, config.output_price)
        budget.admit(self.name, self._prices)

    def __repr__(self) -> str:
        return f"Chat({self.name!r})"

    @property
    def calls_tools(self) -> bool:
        """Whether `ask` takes tools. It turns False once the server has refused them."""
        return self._backend.calls_tools()

    def warm(self) -> None:
        """Fetch and start a local model now, so that the first call does not."""
        self._backend.client()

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
        if tools and not self.calls_tools:
            raise faults.NoToolCalling(self._backend.where)
        started = time.monotonic()
        if temperature is None or self._config.temperature is None:
            temperature = self._config.temperature
        limit = self._config.max_reply_tokens or max_tokens
        request = Request(list(choices or ()), schema, temperature, seed, limit, tools)
        # Sampling without a seed asks for a fresh reply each time.
        cache = self._cache if not temperature or seed is not None else None
        asked = request if tools else request[:-1]  # Keys stay those of caches already on disk.
        key = digest([self._backend.identity(), messages, asked]) if cache else ""
        spent: list[Usage] = []
        answer = hit = cache.get(key) if cache else None
        if answer is None:
            answer = retried(lambda: self._attempt(messages, request, spent), self._config.retries)
            if cache:
                cache.put(key, answer)
        seconds = time.monotonic() - started
        return Reply(
            answer.text, add_usage(*spent), seconds, bool(hit), answer.cut_off, answer.tool_calls
        )

    def _attempt(self, messages: list[Message], request: Request, spent: list[Usage]) -> Answer:
        self._budget.check()
        answer = self._backend.ask(messages, request)
        calls = [
            NativeCall(id=call["id"] or uuid.uuid4().hex[:9], name=call["name"], args=call["args"])
            for call in answer.tool_calls
        ]
        broken = [f"\n{call['name']} {call['args']}" for call in answer.invalid_tool_calls]
        text = str(answer.text) + "".join(broken)
        cut_off = faults.is_cut_off(answer.response_metadata)
        if cut_off:
            calls = calls[:-1]  # Some packages complete the half-written arguments of the last.
        if not (text.strip() or calls or cut_off):
            text = str(answer.additional_kwargs.get("reasoning_content") or "")
        called = json.dumps(calls) if calls else ""
        spent.append(self._charge(messages, answer, text + called))
        faults.check_finished(answer.response_metadata)
        if len(text) + len(called) > faults.MAX_REPLY_CHARS:
            raise faults.too_large()
        # From the local model, silence is the true answer, and asking again would repeat it.
        if text.strip() or calls or self.local:
            calls = json.loads(self._backend.scrub(called)) if calls else []
            return Answer(self._backend.scrub(text), cut_off, tuple(calls))
        if cut_off:
            raise ModelError(
                f"{self._backend.where} used up its reply limit before answering. Raise "
                "max_reply_tokens in mpr.toml, or switch its thinking off with extra_body."
            )
        raise faults.Passing(
            f"{self._backend.where} sent an empty reply, or put it in a reasoning field that its "
            "package drops. Check the server's log."
        )

    def _charge(self, messages: list[Message], answer: AIMessage, text: str) -> Usage:
        counts = answer.usage_metadata
        if counts and counts["input_tokens"]:
            usage = self._usage(counts["input_tokens"], counts["output_tokens"])
            self._budget.spend(usage)
            return usage
        read = sum(estimate_tokens(message["content"]) for message in messages)
        self._budget.spend(self._usage(read, estimate_tokens(text)))
        return Usage(calls=1, input_tokens=None, output_tokens=None, cost=None)

    def _usage(self, read: int, written: int) -> Usage:
        prices = self._prices
        cost = (read * prices[0] + written * prices[1]) / 1e6 if prices else None
        return Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)


def open_chat(
    model: Model,
    *,
    budget: Budget | None = None,
    cache: Path | None = None,
) -> Chat:
    """Check a model's settings and key. Nothing is sent, fetched or started yet."""
    return Chat(open_backend(model), budget or Budget(), ReplyCache(cache) if cache else None)


def retried(attempt: Callable[[], T], retries: int) -> T:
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
