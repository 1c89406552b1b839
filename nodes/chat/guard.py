"""The nodes `guard`, which checks each call before any runs, and `tools`, which runs one."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import get_runtime

from mpr.background import run_coroutine
from mpr.environments.tools import is_only_async
from mpr.guard.guard import Guard
from mpr.guard.messages import answer_to
from mpr.guard.turn import refuse
from mpr.integrations.approval import Answers
from mpr.integrations.state import pending
from mpr.integrations.tool_calls import Batch, GuardedCall, arun_guarded, run_guarded
from mpr.nodes.chat.state import ChatContext, ChatState, Clearance, ToolInput, key_of

CHANGED = "This call was edited after it had been sent to run. Make it again as it now stands."


def guard(state: ChatState, context: ChatContext) -> ChatState:
    """A question to a person stops the run here, and runs this node again on the answer."""
    batch = Batch(context.guard, state, get_runtime())
    clearances, fresh = dict(state["mpr_clearances"]), []
    for sent in unchecked(state):
        answers, place = Answers(), batch.place_of(sent)
        tool, runtime = context.tool(sent["name"]), _tool_runtime(state, sent, context)
        call = batch.check(sent, tool, runtime, answers, place=place, will_run=False)
        checked = Clearance(call=call, place=place, said=str(batch.message.text))
        clearances[key_of(sent)] = checked | {
            "approved": answers.approved,
            "edited": answers.edited,
        }
        fresh.append(key_of(sent))
    update = ChatState(mpr_clearances=clearances, mpr_fresh=fresh)
    fates = [clearances[key_of(sent)] for sent in batch.sent]
    if any(each["call"]["status"] == "unanswered" for each in fates):
        return update  # `tools` answers the held calls too, so that results keep their order.
    held = [
        checked
        for each in fates
        for checked in batch.checked(each["call"], each["place"]) or [each]
    ]
    return update | {"messages": [answer_to(each["call"]) for each in fates], "mpr_calls": held}


def unchecked(state: ChatState) -> list[ToolCall]:
    calls = pending(state["messages"])[1]
    return [call for call in calls if key_of(call) not in state["mpr_clearances"]]


def tools(given: ToolInput, context: ChatContext) -> Any:
    tool = context.tool(given["call"]["name"])
    if tool is not None and is_only_async(tool):
        return run_coroutine(atools(given, context))
    return context.tools.invoke([given["call"] | {"type": "tool_call"}])


async def atools(given: ToolInput, context: ChatContext) -> Any:
    return await context.tools.ainvoke([given["call"] | {"type": "tool_call"}])


def guarded_tools(given: Sequence[BaseTool], guard: Guard) -> ToolNode:
    """No call runs unchecked, however it got here."""
    guarded = partial(_guarded, guard)
    return ToolNode(
        given,
        wrap_tool_call=lambda request, run: run_guarded(guarded(request), run),
        awrap_tool_call=lambda request, run: arun_guarded(guarded(request), run),
    )


def _guarded(guard: Guard, request: ToolCallRequest) -> GuardedCall:
    state, key = cast(ChatState, request.state), key_of(request.tool_call)
    cleared = state["mpr_clearances"].get(key)
    if cleared is not None and key not in map(key_of, pending(state["messages"])[1]):
        cleared = cleared | {"call": cleared["call"].copy()}
        refuse(cleared["call"], CHANGED)
    # While the run stood still, the time and the host's facts may have changed.
    is_fresh = key in (state.get("mpr_fresh") or ())
    return GuardedCall(guard, request, cleared=cleared, is_fresh=is_fresh)


def _tool_runtime(state: ChatState, call: ToolCall, context: ChatContext) -> ToolRuntime:
    """As the tool will get it, since its validators may read what is injected."""
    runtime = get_runtime()
    return ToolRuntime(
        state=dict(state),
        tool_call_id=call["id"],
        config=get_config(),
        context=runtime.context,
        store=runtime.store,
        stream_writer=runtime.stream_writer,
        tools=list(context.tools.tools_by_name.values()),
        execution_info=runtime.execution_info,
    )
