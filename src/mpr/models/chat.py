"""One way to ask any chat model, with retries, a budget and an optional cache of replies."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from mpr.errors import ModelError
from mpr.models import faults
from mpr.models.backends import Backend, Request, open_backend
from mpr.models.budget import Budget
from mpr.models.cache import ReplyCache
from mpr.models.spec import ModelConfig
from mpr.records import Json, Message, Usage, add_usage
from mpr.rule import digest
from mpr.text import estimate_tokens

FIRST_WAIT = 0.5


@dataclass(frozen=True)
class Reply:
    text: str
    usage: Usage
    """Every attempt that the server answered. All zero for a reply from the cache."""
    seconds: float
    cached: bool
    cut_off: bool
    """The reply ran into its token limit."""


class Chat:
    """A model, ready to be asked from any thread. Make one with `open_chat`."""

    def __init__(self, backend: Backend, budget: Budget, cache: ReplyCache | None) -> None:
        self._backend = backend
        self._config = config = backend.config
        self._budget = budget
        self._cache = cache
        self._answered = False
        self.name = config.model
        self.local = backend.local
        self._prices = (0.0, 0.0) if self.local else None
        if config.input_price is not None and config.output_price is not None:
            self._prices = (config.input_price, config.output_price)
        budget.admit(self.name, self._prices)

    def __repr__(self) -> str:
        return f"Chat({self.name!r})"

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
    ) -> Reply:
        """`choices` and `schema` constrain decoding where the server can; check the reply anyway.

        `temperature` overrides the configured one. A configured `max_reply_tokens` overrides
        `max_tokens`, since only the user knows how long their model thinks.
        """
        started = time.monotonic()
        if temperature is None or self._config.temperature is None:
            temperature = self._config.temperature
        limit = self._config.max_reply_tokens or max_tokens
        request = Request(list(choices or ()), schema, temperature, seed, limit)
        # Sampling without a seed asks for a fresh reply each time.
        cache = self._cache if not temperature or seed is not None else None
        key = digest([self._backend.identity(), messages, request]) if cache else ""
        if cache and (hit := cache.get(key)):
            return Reply(hit[0], add_usage(), time.monotonic() - started, True, hit[1])
        spent: list[Usage] = []
        text, cut_off = self._retrying(messages, request, spent)
        if cache:
            cache.put(key, text, cut_off)
        return Reply(text, add_usage(*spent), time.monotonic() - started, False, cut_off)

    def _retrying(
        self, messages: list[Message], request: Request, spent: list[Usage]
    ) -> tuple[str, bool]:
        attempts = self._config.retries + 1
        retrying = Retrying(
            retry=retry_if_exception_type(faults.Passing),
            stop=stop_after_attempt(attempts),
            wait=_wait,
            reraise=True,
        )
        try:
            return retrying(self._attempt, messages, request, spent)
        except faults.Passing as fault:
            raise ModelError(f"{fault} Attempts: {attempts}.", fault.final) from None

    def _attempt(
        self, messages: list[Message], request: Request, spent: list[Usage]
    ) -> tuple[str, bool]:
        self._budget.check()
        answer = self._invoke(messages, request)
        self._answered = True
        text, cut_off = str(answer.text), _is_cut_off(answer)
        if not text.strip() and not cut_off:
            text = str(answer.additional_kwargs.get("reasoning_content") or "")
        spent.append(self._charge(messages, answer, text))
        if len(text) > faults.MAX_REPLY_CHARS:
            raise faults.too_large()
        # From the local model, silence is the true answer, and asking again would repeat it.
        if text.strip() or self.local:
            return self._backend.scrub(text), cut_off
        if cut_off:
            raise ModelError(
                f"{self._backend.where} used up its reply limit before answering. Raise "
                "max_reply_tokens in mpr.toml, or switch its thinking off with extra_body."
            )
        raise faults.Passing(f"{self._backend.where} sent an empty reply. Check the server's log.")

    def _invoke(self, messages: list[Message], request: Request) -> AIMessage:
        backend = self._backend
        while True:
            client = backend.client()
            options = backend.options(request)
            try:
                return backend.invoke(client, messages, options)
            except Exception as error:
                if backend.drop_refused(error, options):
                    continue
                fault = faults.classify(error, backend.where, backend.secrets, self._answered)
            # Raised out here, so that the original, which may quote a key, is not attached.
            raise fault from None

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
    model: str | ModelConfig | BaseChatModel,
    *,
    budget: Budget | None = None,
    cache: Path | None = None,
) -> Chat:
    """Check a model's settings and key. Nothing is sent, fetched or started yet."""
    return Chat(open_backend(model), budget or Budget(), ReplyCache(cache) if cache else None)


def _wait(state: RetryCallState) -> float:
    """What the server asked for, else doubling waits. Jitter keeps workers out of step."""
    fault: Any = state.outcome and state.outcome.exception()
    backoff = min(FIRST_WAIT * 2.0 ** (state.attempt_number - 1), 30)
    return float(backoff if fault.wait is None else fault.wait) * random.uniform(1, 1.25)


def _is_cut_off(answer: AIMessage) -> bool:
    names = ("finish_reason", "stop_reason", "done_reason", "status")
    reasons = {str(answer.response_metadata.get(name)).lower() for name in names}
    return bool(reasons & {"length", "max_tokens", "incomplete"})
