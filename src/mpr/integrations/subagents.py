"""Guarding the calls of an agent that a guarded tool starts, and which knows nothing of the guard.

LangChain tells its callbacks when a tool starts, and lets them stop it. Ours reach a sub-agent by
two ways: the context, and the config that the tool may pass on.
"""

import asyncio
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolCall as SentCall
from langchain_core.runnables.config import RunnableConfig, merge_configs
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.prebuilt.tool_node import ToolInvocationError

from mpr.background import host_loop
from mpr.conversations.holds import REFUSED
from mpr.conversations.model import ToolCall
from mpr.errors import MprError
from mpr.guard.turn import Turn
from mpr.records import Json
from mpr.rule import digest

UNSEEN = f"{REFUSED} The guard cannot tell which tool this is."


class GaveUp(MprError, RuntimeError):
    """Ends a sub-agent that keeps being refused. Its parent's model gets the text."""


class _Refused(ToolInvocationError):
    """Of this kind, since a `ToolNode` gives its message to the model and goes on."""

    def __init__(self, message: str) -> None:
        ToolException.__init__(self, message)
        self.message = message

    def __repr__(self) -> str:
        """LangChain logs this, and the message may hold a customer's values."""
        return f"{REFUSED} A rule forbids this call."


class _Asking(GraphInterrupt):
    def __repr__(self) -> str:
        return "The call waits for a person."


class _Start(NamedTuple):
    tool: BaseTool
    loop: asyncio.AbstractEventLoop | None
    """The one that waits for the check, if the tool was started from a coroutine."""


_start: ContextVar[_Start | None] = ContextVar("start", default=None)


@contextmanager
def _checking(start: _Start) -> Iterator[None]:
    token = host_loop.set(start.loop)
    try:
        yield
    except GraphInterrupt as asking:
        raise _Asking(*asking.args) from None
    finally:
        host_loop.reset(token)


class Watched(Protocol):
    """The guarded call, inside which other tools may run."""

    @property
    def call(self) -> ToolCall: ...

    def starts(self, tool: BaseTool, inputs: Json) -> None: ...

    def ends(self, outcome: Any) -> None: ...

    def check_inner(self, sent: SentCall, tool: BaseTool, message: str) -> ToolCall: ...


class _ToolsOnly(BaseCallbackHandler):
    ignore_llm = ignore_chain = ignore_chat_model = ignore_retriever = True
    ignore_retry = ignore_custom_event = True


class _Finder(_ToolsOnly):
    """A callback is told only a tool's name, and rules need its schema and defaults too. This one
    runs on the tool's own stack, where it finds the tool. The check runs off the event loop."""

    run_inline = True

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **_: Any) -> None:
        frame = inspect.currentframe()
        while frame and not (
            frame.f_code.co_name in ("run", "arun")
            and isinstance(frame.f_locals.get("self"), BaseTool)
        ):
            frame = frame.f_back
        loop = asyncio.get_running_loop() if frame and frame.f_code.co_name == "arun" else None
        _start.set(frame and _Start(frame.f_locals["self"], loop))


class SubAgents(_ToolsOnly):
    """Watches the tools that run inside one guarded call."""

    raise_error = True

    def __init__(self, turn: Turn, own: Watched) -> None:
        self.turn, self._own = turn, own
        self._own_run: UUID | None = None
        self._names: dict[UUID | None, str] = {}
        self._calls: dict[UUID, ToolCall] = {}
        self._refused_at: set[object] = set()

    @contextmanager
    def watching(self, config: RunnableConfig) -> Iterator[None]:
        before = config.get("callbacks")
        config["callbacks"] = merge_configs(config, {"callbacks": [_FINDER, self]})["callbacks"]
        tokens = _finder.set(_FINDER), watcher.set(self)
        try:
            yield
        finally:
            config["callbacks"] = before
            _finder.reset(tokens[0])
            watcher.reset(tokens[1])

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        metadata: dict[str, Any] | None = None,
        inputs: dict[str, Any] | None = None,
        **more: Any,
    ) -> None:
        name, id, metadata = serialized["name"], more.get("tool_call_id"), metadata or {}
        self._names[run_id] = name
        is_own = self._is_own(name, id)
        # A tool that only wraps another of the same name is one call.
        if not is_own and id is None and self._names.get(parent_run_id) == name:
            return
        if (start := _start.get()) is None or start.tool.name != name:
            raise _Refused(UNSEEN)
        args = {next(iter(start.tool.args), "input"): input_str} if inputs is None else inputs
        if is_own:
            with _checking(start):
                self._own.starts(start.tool, args)
            self._own_run = run_id
            return
        sent = SentCall(id=id or run_id.hex, name=name, args=args)
        # A task's namespace is the same when it runs again after an interrupt.
        message = digest([metadata.get("langgraph_checkpoint_ns"), id] if id else run_id)[:16]
        with _checking(start):
            call = self._own.check_inner(sent, start.tool, message)
        if call["status"] == "unanswered":
            self._calls[run_id] = call
            return
        self._refused_at.add(metadata.get("langgraph_step", run_id))
        if len(self._refused_at) > self.turn.guard.max_refusals + 1:
            raise GaveUp(f"The sub-agent was stopped, since its calls of {name} are not allowed.")
        raise _Refused(call["result"] or REFUSED)

    def _is_own(self, name: str, id: str | None) -> bool:
        """Whether this is the guarded call itself. Middleware may run it again, but a call that
        starts while it runs is another, whatever its id."""
        call = self._own.call
        return self._own_run is None and (name, id or "") == (call["name"], call["id"])

    def _ended(self, run_id: UUID, outcome: Any) -> ToolCall | None:
        if run_id == self._own_run:
            self._own_run = None
            self._own.ends(outcome)
        return self._calls.pop(run_id, None)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if call := self._ended(run_id, output):
            self.turn.finish_call(call, output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        call = self._ended(run_id, error)
        if call and isinstance(error, GraphBubbleUp):
            call["status"] = "postponed"
            self.turn.publish(call)
        elif call and isinstance(error, Exception):
            self.turn.finish_call(call, error)


_FINDER = _Finder()
_finder: ContextVar[_Finder | None] = ContextVar("finder", default=None)
watcher: ContextVar[SubAgents | None] = ContextVar("watcher", default=None)
"""Set while a guarded tool runs."""
register_configure_hook(_finder, inheritable=True)
register_configure_hook(watcher, inheritable=True)
