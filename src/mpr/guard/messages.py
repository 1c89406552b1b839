"""Events as LangChain's messages, with the guard's note on each answer to a call."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.messages import ToolCall as SentCall

from mpr.conversations.model import REPLY, Event, ToolCall
from mpr.conversations.readers.forms import NOTE
from mpr.records import Json


def messages_of(events: Sequence[Event]) -> Iterator[AnyMessage]:
    """What the user, the agent and its own tools said."""
    own = (event for event in events if "parent" not in event and event.get("name") != REPLY)
    for id, group in groupby(own, key=lambda event: event.get("message")):
        members = list(group)
        said = [event for event in members if event["type"] == "said"]
        calls = [event for event in members if event["type"] == "call"]
        yield from (HumanMessage(each["text"], id=id) for each in said if each["by"] == "user")
        text = "".join(each["text"] for each in said if each["by"] == "agent")
        if text or calls:
            sent = [SentCall(id=c["id"], name=c["name"], args=c["args"]) for c in calls]
            yield AIMessage(text, tool_calls=sent, id=id)
        yield from map(answer_to, calls)


def answer_to(call: ToolCall) -> ToolMessage:
    return ToolMessage(
        call["result"] or "",
        name=call["name"],
        tool_call_id=call["id"],
        status="success" if call["status"] == "ok" else "error",
        response_metadata={NOTE: note_on(call)},
    )


def note_on(call: ToolCall, inner: Sequence[ToolCall] = ()) -> Json:
    """For hosts that keep the messages and not our state. They may pass them on to a browser, so
    it has neither the facts that a rule read nor the results of a sub-agent's `inner` calls."""
    note: Json = {"status": call["status"]}
    if rejection := call.get("rejection"):
        note["rule"] = rejection["rule"]
    else:
        note |= {name: value for name, value in call.items() if name in ("name", "args", "time")}
    fields = ("id", "name", "args", "status", "message", "parent")
    ran = [each for each in inner if each["status"] == "ok"]
    calls = [{name: value for name, value in each.items() if name in fields} for each in ran]
    return note | {"calls": calls} if calls else note
