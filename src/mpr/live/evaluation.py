"""Calling the user's evaluator, sync or async, out of sight of the host's stream."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from langchain_core.messages import AnyMessage
from langchain_core.runnables.config import var_child_runnable_config

from mpr.background import run_coroutine
from mpr.live.host_facts import Wait
from mpr.live.reporting import logged
from mpr.verdicts import Verdict, read_verdict

Judgement = bool | tuple[bool, str] | None
Evaluator = Callable[[list[AnyMessage]], Judgement | Awaitable[Judgement]]


@contextmanager
def detached() -> Iterator[None]:
    """Model calls made in here do not inherit the host's callbacks, so none is streamed."""
    token = var_child_runnable_config.set(None)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def evaluate(
    evaluator: Evaluator, messages: list[AnyMessage], wait: Wait = run_coroutine
) -> Verdict | None:
    with logged("evaluate the run"), detached():
        answer = evaluator(messages)
        return read_verdict(
            wait(answer) if inspect.isawaitable(answer) else answer, "The evaluator"
        )
    return None
