"""Running one tool call under the guard, as a `ToolNode`'s `wrap_tool_call`."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from mpr.background import run_coroutine
from mpr.errors import InputError
from mpr.live.host_facts import Wait
from mpr.live.messages import answer_to
from mpr.live.offload import offload, on_this_loop
from mpr.live.recorder import Ending
from mpr.live.state import Checked, State
from mpr.live.supervisor import Supervisor
from mpr.verdicts import Verdict

ToolResult = ToolMessage | Command[Any]


def run_guarded(
    supervisor: Supervisor,
    request: ToolCallRequest,
    run: Callable[[ToolCallRequest], ToolResult],
    earlier: Checked | None = None,
    stale: bool = False,
) -> ToolResult:
    """`earlier` is a check that was made already. It stands, unless it allowed and is `stale`."""
    call = _Call(supervisor, request, earlier, stale)
    try:
        result: Any = run(call.admit(request))
    except Exception as error:
        result = error
    return call.settle(result)


async def arun_guarded(
    supervisor: Supervisor,
    request: ToolCallRequest,
    run: Callable[[ToolCallRequest], Awaitable[ToolResult]],
    earlier: Checked | None = None,
    stale: bool = False,
) -> ToolResult:
    call = _Call(supervisor, request, earlier, stale)
    try:
        result: Any = await run(await offload(call.admit, request, on_this_loop()))
    except Exception as error:
        result = error
    ends_turn = isinstance(result, Exception | Command)
    return await offload(call.settle, result) if ends_turn else call.settle(result)


def ending_of(runtime: Any, verdict: Verdict | None = None, stop: str | None = None) -> Ending:
    info = getattr(runtime, "execution_info", None)
    ids = (getattr(info, name, None) for name in ("run_id", "thread_id"))
    return Ending(verdict, stop, *(None if id is None else str(id) for id in ids))


class _Held(GraphBubbleUp):
    """Carries a refusal out through other middleware, which lets this kind pass."""


@dataclass(init=False)
class _Watched(ToolCallRequest):
    """Middleware that comes after ours may change the call, as a reviewer's edit does."""

    def override(self, **overrides: Any) -> ToolCallRequest:
        changed = super().override(**overrides)
        call: _Call = self.__dict__["_call"]
        if (changed.tool_call, changed.tool) != (self.tool_call, self.tool):
            return call.admit(changed)
        return call.watched(changed)


@dataclass
class _Call:
    supervisor: Supervisor
    request: ToolCallRequest
    earlier: Checked | None
    stale: bool
    checked: Checked | None = field(default=None, init=False)

    def admit(self, request: ToolCallRequest, wait: Wait = run_coroutine) -> ToolCallRequest:
        """The request to run. If the call may not, this raises."""
        self.checked = None
        state, sent = _state_of(request), request.tool_call
        checked = self.earlier
        if checked is None or (self.stale and checked["call"]["status"] == "unanswered"):
            checked = self.supervisor.check(
                state, request.runtime, sent, request.tool, wait, checked
            )
        self.checked = checked
        if checked["call"]["status"] != "unanswered":
            raise _Held
        if "edited" in checked:
            request = ToolCallRequest.override(
                request, tool_call={**sent, "args": checked["edited"]}
            )
        return self.watched(request)

    def watched(self, request: ToolCallRequest) -> ToolCallRequest:
        watched = _Watched.__new__(_Watched)
        values = {each.name: getattr(request, each.name) for each in fields(request)}
        watched.__dict__.update(values, _call=self)
        return watched

    def settle(self, result: Any) -> ToolResult:
        """`result` is what the tool returned or raised."""
        checked, runtime = self.checked, self.request.runtime
        handoff = isinstance(result, ParentCommand) or (
            isinstance(result, Command) and result.graph == Command.PARENT
        )
        if isinstance(result, _Held) and checked is not None:
            result = answer_to(checked["call"])
        elif checked is None or (isinstance(result, GraphBubbleUp) and not handoff):
            raise result
        else:
            outcome = result.args[0] if isinstance(result, ParentCommand) else result
            checked = self.supervisor.answered(checked, outcome)
        state = _state_of(self.request)
        if state.get("mpr_turn"):
            # Written beside the node's own result, which other middleware may rewrite or trim.
            runtime.config["configurable"]["__pregel_send"]([("mpr_calls", [checked])])
            if handoff or isinstance(result, Exception):
                stop = "handed off" if handoff else f"a tool raised {type(result).__name__}"
                ending = ending_of(runtime, stop=stop)
                self.supervisor.broke_off(state, runtime.context, ending, [checked])
        if isinstance(result, Exception):
            raise result
        return result  # type: ignore[no-any-return]


def _state_of(request: ToolCallRequest) -> State:
    """A hand-built graph's state may be a list of messages, or an object."""
    state: State = request.state
    if not isinstance(state, Mapping):
        state = {"messages": state if isinstance(state, list) else getattr(state, "messages", None)}
    if not isinstance(state.get("messages"), list):
        raise InputError(
            "The rules cannot see the conversation, so no tool may run. Keep the graph's "
            "messages under the state key `messages`."
        )
    return state if state.get("mpr_turn") else {**state, "messages": _named(state["messages"])}


def _named(messages: list[Any]) -> list[BaseMessage]:
    """A reducer other than `add_messages` leaves tuples and dicts as they are, and gives no ids."""
    return [
        message if message.id else message.model_copy(update={"id": f"message-{number}"})
        for number, message in enumerate(convert_to_messages(messages))
    ]
