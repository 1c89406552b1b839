"""The `guard` node: check each call that the actor made, before any of them runs."""

from langchain_core.messages import ToolCall
from langgraph.config import get_config
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import get_runtime

from mpr.live.host_facts import Wait
from mpr.live.messages import answer_to, pending
from mpr.nodes.chat.context import ChatContext
from mpr.nodes.chat.state import ChatState, key_of


def guard(state: ChatState, context: ChatContext, wait: Wait) -> ChatState:
    """A question to a person runs this node again. So it asks about its first call alone, and an
    answer can never reach another call, whatever has become of the rules in the meantime."""
    supervisor, calls = context.supervisor, pending(state["messages"])[1]
    clearances = dict(state["mpr_clearances"])
    fresh = list(state.get("mpr_fresh") or ())
    for number, call in enumerate(unchecked(state)):
        if number and supervisor.may_ask(state["mpr_start"]["namespace"], call["name"]):
            return {"mpr_clearances": clearances, "mpr_fresh": fresh}
        runtime = _tool_runtime(state, call, context)
        checked = supervisor.check(state, runtime, call, context.tool(call["name"]), wait)
        clearances[key := key_of(call)] = checked
        fresh.append(key)
    update = ChatState(mpr_clearances=clearances, mpr_fresh=fresh)
    fates = [clearances[key_of(call)] for call in calls]
    if any(each["call"]["status"] == "unanswered" for each in fates):
        return update  # `tools` answers the held calls too, so that results keep their order.
    return update | {"messages": [answer_to(each["call"]) for each in fates], "mpr_calls": fates}


def unchecked(state: ChatState) -> list[ToolCall]:
    known, calls = state["mpr_clearances"], pending(state["messages"])[1]
    return [call for call in calls if key_of(call) not in known] if known else calls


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
