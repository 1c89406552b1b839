"""The host's own facts: what its `facts=` function says of a call."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from mpr.background import run_coroutine
from mpr.conversations.model import ToolCall
from mpr.conversations.values import plain
from mpr.errors import InputError
from mpr.live.reporting import logged

Facts = Callable[..., Any]
Wait = Callable[[Any], Any]


class HostFacts:
    """The function may take the run's context, then the call as `{"name", "args"}`."""

    def __init__(self, function: Facts | None) -> None:
        self._function, self._count = function, 0
        if function is None:
            return
        if not callable(function):
            raise InputError("`facts` must be a function, such as lambda context: {...}.")
        signature = inspect.signature(function)
        for self._count in (2, 1, 0):
            try:
                signature.bind(*range(self._count))
                return
            except TypeError:
                continue
        raise InputError("`facts` may take the run's context and the call, and nothing more.")

    def added(self, call: ToolCall, context: Any, wait: Wait = run_coroutine) -> ToolCall:
        """If the function fails, the call has no `context`, so the rules that read it refuse."""
        call = call.copy()
        call.pop("context", None)
        if self._function is None:
            return call
        with logged("get the application's facts"):
            about = {"name": call["name"], "args": plain(call["args"])}
            facts = self._function(*(context, about)[: self._count])
            facts = wait(facts) if inspect.isawaitable(facts) else facts
            if not isinstance(facts, Mapping):
                raise InputError(f"`facts` returned {type(facts).__name__}. Return a dict.")
            call["context"] = plain(facts)
        return call
