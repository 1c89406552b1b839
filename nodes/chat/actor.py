"""The `actor` node: recall rules, and let the model answer or call tools."""

from collections.abc import Sequence
from typing import cast
from uuid import uuid4

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langgraph.runtime import get_runtime

from mpr.background import offload
from mpr.conversations.holds import REFUSED
from mpr.integrations.model_calls import ModelStep
from mpr.models.chat import Prompts
from mpr.models.replies import incomplete
from mpr.nodes.chat.state import ChatContext, ChatState
from mpr.text import untagged

OUT_OF_STEPS = "I stopped before this request was complete, because it took too many steps."
MALFORMED = f"{REFUSED} The arguments are not one JSON object. Make the call again."
UNANSWERED = "This call has no result, since its turn was broken off. It may not have run."
MAX_REASON_CHARS = 8000

render = Prompts(__file__)


def actor(state: ChatState, context: ChatContext) -> ChatState:
    if returned := _returned(state, context):
        return returned
    step = _step(state, context)
    try:
        while step.reply is None:
            with step.streaming():
                reply = context.model.invoke(_prompt(step))
            step.take(reply)
    except BaseException as error:
        step.broke_off(error)
        raise
    return _update(state, context, step)


async def aactor(state: ChatState, context: ChatContext) -> ChatState:
    if returned := _returned(state, context):
        return returned
    step = await offload(_step, state, context)
    try:
        while step.reply is None:
            with step.streaming():
                reply = await context.model.ainvoke(_prompt(step))
            await offload(step.take, reply)
    except BaseException as error:
        await offload(step.broke_off, error)
        raise
    return _update(state, context, step)


def _step(state: ChatState, context: ChatContext) -> ModelStep:
    messages = _with_all_results(_with_failed_attempts(state))
    prompt = context.system, messages, context.tools.tools_by_name.values()
    step = ModelStep(context.guard, state, get_runtime(), *prompt, context.model_name)
    if step.reply is None and state["mpr_steps"] >= context.max_steps:
        step.reply, step.turn.state["stop"] = AIMessage(OUT_OF_STEPS), "too many steps"
    return step


def _prompt(step: ModelStep) -> list[AnyMessage]:
    return [step.system, *step.messages] if step.system else step.messages


def _update(state: ChatState, context: ChatContext, step: ModelStep) -> ChatState:
    assert step.reply is not None
    reply = step.reply
    reply.name = context.name or reply.name
    if why := incomplete(reply):
        reply.content = f"{reply.text}\n\n[This answer is not whole: {why}.]"
    ids: set[str | None] = {None, ""}
    for made in reply.tool_calls:
        # Some servers give no ids, or the same to all. A person's answer is for one call.
        made["id"] = uuid4().hex[:9] if made["id"] in ids else made["id"]
        ids.add(made["id"])
    broken = [
        ToolMessage(MALFORMED, tool_call_id=call["id"], name=call["name"], status="error")
        for call in reply.invalid_tool_calls
        if call["id"]
    ]
    return cast(ChatState, step.update()) | ChatState(
        messages=[reply, *broken],
        mpr_recalled=[rule.text for rule in step.rules],
        mpr_steps=state["mpr_steps"] + 1,
        mpr_clearances={},
        mpr_fresh=[],
    )


def _returned(state: ChatState, context: ChatContext) -> ChatState | None:
    """The turn's end, if all the calls just made were to `return_direct` tools, and worked."""
    for message in reversed(state["messages"] if state["mpr_steps"] else ()):
        if isinstance(message, AIMessage) and message.tool_calls:
            update = ChatState(mpr_returned=True)
            for call in message.tool_calls:
                if (tool := context.tool(call["name"])) is None or not tool.return_direct:
                    return None
            for call in message.tool_calls:
                if parse := context.parsers.get(call["name"]):
                    update["structured_response"] = parse(call["args"])
            return update
        if not isinstance(message, ToolMessage) or message.status == "error":
            break
    return None


def _with_failed_attempts(state: ChatState) -> list[AnyMessage]:
    """Earlier attempts follow the request in the prompt, and never in the thread."""
    messages, failed = state["messages"], state["mpr_setbacks"]
    if not failed:
        return messages
    ids = [message.id for message in messages]
    start = state["mpr_start"]["message"]
    place = ids.index(start) + 1 if start in ids else 0
    told: list[AnyMessage] = []
    for each in failed:
        reason, reflection = (
            untagged(each["reason"][:MAX_REASON_CHARS]),
            untagged(each["reflection"]),
        )
        text = render("retry", reason=reason, reflection=reflection, rules=each["rules"])
        told += [AIMessage(each["answer"] or "(no answer)"), HumanMessage(text)]
    return [*messages[:place], *told, *messages[place:]]


def _with_all_results(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Servers refuse a call with no result, which is what a user leaves who writes at a stop."""
    whole: list[AnyMessage] = []
    waiting: list[str | None] = []
    for message in messages:
        if not isinstance(message, ToolMessage):
            whole += _unanswered(waiting)
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            waiting = [call["id"] for call in calls]
        elif message.tool_call_id in waiting:
            waiting.remove(message.tool_call_id)
        whole.append(message)
    return whole + _unanswered(waiting)


def _unanswered(ids: Sequence[str | None]) -> list[AnyMessage]:
    return [ToolMessage(UNANSWERED, tool_call_id=id_ or "") for id_ in ids]
