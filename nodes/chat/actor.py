"""The `actor` node: recall rules, and let the model answer or call tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast
from uuid import uuid4

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import get_runtime

from mpr.conversations.holds import REFUSED
from mpr.live.messages import role_of
from mpr.live.offload import offload
from mpr.live.supervisor import GIVING_UP
from mpr.live.tool_calls import ending_of
from mpr.models.asking import Prompts
from mpr.nodes.chat.context import ChatContext
from mpr.nodes.chat.state import ChatState
from mpr.text import untagged

OUT_OF_STEPS = "I stopped before this request was complete, because it took too many steps."
MALFORMED = f"{REFUSED} The arguments are not one JSON object. Make the call again."
UNANSWERED = "This call has no result, since its turn was broken off. It may not have run."
MAX_REASON_CHARS = 8000

render = Prompts(__file__)


def actor(state: ChatState, context: ChatContext) -> ChatState:
    step = _prepare(state, context)
    if step.prompt is None:
        return step.update
    try:
        return step.with_reply(context.model.invoke(step.prompt))
    except Exception as error:
        step.broke_off(error)
        raise


async def aactor(state: ChatState, context: ChatContext) -> ChatState:
    step = await offload(_prepare, state, context)
    if step.prompt is None:
        return step.update
    try:
        return step.with_reply(await context.model.ainvoke(step.prompt))
    except Exception as error:
        await offload(step.broke_off, error)
        raise


@dataclass(frozen=True)
class _Step:
    state: ChatState
    context: ChatContext
    update: ChatState
    prompt: list[AnyMessage] | None = None
    """None: the turn ends without the model."""

    def with_reply(self, reply: AIMessage) -> ChatState:
        reply.name = self.context.name or reply.name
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
        return self.update | {"messages": [reply, *broken]}

    def broke_off(self, error: Exception) -> None:
        if not isinstance(error, GraphBubbleUp):
            runtime = get_runtime()
            ending = ending_of(runtime, stop=f"the model raised {type(error).__name__}")
            self.context.supervisor.broke_off(self.state | self.update, runtime.context, ending)


def _prepare(state: ChatState, context: ChatContext) -> _Step:
    if returned := _returned(state, context):
        return _Step(state, context, returned)
    tools = context.tools.tools_by_name.values()
    guidance = context.supervisor.guide(
        state, get_runtime().context, context.system, tools, context.model_name
    )
    turn, steps = guidance.update["mpr_turn"], state["mpr_steps"] + 1
    recalled = [rule["text"] for rule in turn["rules"].values()] if turn else []
    update = cast(ChatState, guidance.update) | ChatState(
        mpr_recalled=recalled, mpr_steps=steps, mpr_clearances={}, mpr_fresh=[]
    )
    if guidance.gives_up or steps > context.max_steps:
        last = AIMessage(GIVING_UP if guidance.gives_up else OUT_OF_STEPS, name=context.name)
        return _Step(state, context, update | {"messages": [last]})
    messages = _with_setbacks(state)
    count, last_id = state.get("mpr_whole", (0, None))
    known = count if last_id and [m.id for m in messages[count - 1 : count]] == [last_id] else 0
    prompt = messages[:known] + _whole(messages[known:])
    if messages and len(prompt) == len(messages):
        update["mpr_whole"] = len(messages), messages[-1].id
    return _Step(state, context, update, [guidance.system, *prompt] if guidance.system else prompt)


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


def _with_setbacks(state: ChatState) -> list[AnyMessage]:
    """Earlier attempts follow the request in the prompt, and never in the thread."""
    messages, setbacks = state["messages"], state["mpr_setbacks"]
    if not setbacks:
        return messages
    ids = [message.id for message in messages]
    start = state["mpr_start"]["message"]
    place = ids.index(start) + 1 if start in ids else 0
    told: list[AnyMessage] = []
    for each in setbacks:
        reason, reflection = (
            untagged(each["reason"][:MAX_REASON_CHARS]),
            untagged(each["reflection"]),
        )
        text = render("retry", reason=reason, reflection=reflection, rules=each["rules"])
        told += [AIMessage(each["answer"] or "(no answer)"), HumanMessage(text)]
    return [*messages[:place], *told, *messages[place:]]


def _whole(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Servers refuse a call with no result, which is what a user leaves who writes at a stop."""
    whole: list[AnyMessage] = []
    waiting: list[str | None] = []
    for message in messages:
        role = role_of(message)
        if role != "tool":
            if waiting:
                whole += _unanswered(waiting)
            calls = cast(AIMessage, message).tool_calls if role == "ai" else None
            waiting = [call["id"] for call in calls] if calls else []
        elif (answered := cast(ToolMessage, message).tool_call_id) in waiting:
            waiting.remove(answered)
        whole.append(message)
    return whole + _unanswered(waiting)


def _unanswered(ids: Sequence[str | None]) -> list[AnyMessage]:
    return [ToolMessage(UNANSWERED, tool_call_id=id_ or "") for id_ in ids]
