"""Calling the user's evaluator, sync or async, out of sight of the host's stream."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import AnyMessage
from langchain_core.runnables.config import var_child_runnable_config

from mpr.errors import InputError
from mpr.live.episodes import Verdict
from mpr.live.learner import logged
from mpr.text import with_article

Judgement = bool | Verdict | None
Evaluator = Callable[[list[AnyMessage]], Judgement | Awaitable[Judgement]]


@contextmanager
def detached() -> Iterator[None]:
    """Model calls made in here do not inherit the host's callbacks, so none is streamed."""
    token = var_child_runnable_config.set(None)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def evaluate(evaluator: Evaluator | None, messages: list[AnyMessage]) -> Verdict | None:
    with logged("evaluate the run"), detached():
        answer = evaluator(messages) if evaluator else None
        return _read(asyncio.run(_awaited(answer)) if inspect.isawaitable(answer) else answer)
    return None


async def aevaluate(evaluator: Evaluator | None, messages: list[AnyMessage]) -> Verdict | None:
    with logged("evaluate the run"), detached():
        answer = await asyncio.to_thread(evaluator, messages) if evaluator else None
        return _read(await answer if inspect.isawaitable(answer) else answer)
    return None


async def _awaited(answer: Awaitable[Judgement]) -> Judgement:
    return await answer


def _read(answer: Any) -> Verdict | None:
    match answer:
        case None:
            return None
        case bool():
            return answer, ""
        case (bool() as passed, str() as comment):
            return passed, comment
    raise InputError(
        f"The evaluator returned {with_article(type(answer).__name__)}. Return True, False, "
        '(False, "what went wrong"), or None for no verdict.'
    )
