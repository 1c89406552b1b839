"""The `tools` node: run one call. LangGraph runs it side by side for the calls of one message."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest

from mpr.background import run_coroutine
from mpr.environments.tools import is_only_async
from mpr.live import checks
from mpr.live.messages import pending
from mpr.live.state import Checked
from mpr.live.supervisor import Supervisor
from mpr.live.tool_calls import ToolResult, arun_guarded, run_guarded
from mpr.nodes.chat.context import ChatContext
from mpr.nodes.chat.state import ChatState, Errand, key_of

CHANGED = "This call was edited after it had been sent to run. Make it again as it now stands."


def tools(errand: Errand, context: ChatContext) -> Any:
    tool = context.tool(errand["call"]["name"])
    if tool is not None and is_only_async(tool):
        return run_coroutine(atools(errand, context))
    return context.tools.invoke([errand["call"] | {"type": "tool_call"}])


async def atools(errand: Errand, context: ChatContext) -> Any:
    return await context.tools.ainvoke([errand["call"] | {"type": "tool_call"}])


def guarded_tools(given: Sequence[BaseTool], supervisor: Supervisor) -> ToolNode:
    """No call runs unchecked, however it got here."""

    def wrap(request: ToolCallRequest, run: Callable[[ToolCallRequest], ToolResult]) -> ToolResult:
        return run_guarded(supervisor, request, run, _earlier_check(request), _is_stale(request))

    async def awrap(
        request: ToolCallRequest, run: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        earlier, stale = _earlier_check(request), _is_stale(request)
        return await arun_guarded(supervisor, request, run, earlier, stale)

    return ToolNode(given, wrap_tool_call=wrap, awrap_tool_call=awrap)


def _earlier_check(request: ToolCallRequest) -> Checked | None:
    state, key = cast(ChatState, request.state), key_of(request.tool_call)
    found = state["mpr_clearances"].get(key)
    if found is not None and key not in map(key_of, pending(state["messages"])[1]):
        return found | {"call": checks.refused(found["call"], CHANGED)}
    return found


def _is_stale(request: ToolCallRequest) -> bool:
    """While the run stood still, the rules, the time and the host's facts may have changed."""
    return key_of(request.tool_call) not in (request.state.get("mpr_fresh") or ())
