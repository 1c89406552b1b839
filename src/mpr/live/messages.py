"""Between LangChain's messages and a conversation's events."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.messages import ToolCall as SentCall
from langgraph.types import Command

from mpr.conversations.model import Event, FailureTest, Tool, ToolCall, Transcript
from mpr.conversations.values import Uncheckable
from mpr.live.arguments import received
from mpr.records import Json, Rejection
from mpr.syntax import syntax_of

NOTE = "mpr"
"""The key, in a tool message's `response_metadata`, of what the guard made of its call. It serves
hosts that keep the messages and not our state."""


def events_in(
    messages: Sequence[AnyMessage], failed: FailureTest, tools: Mapping[str, Tool] = {}
) -> list[Event]:
    transcript = Transcript(failed)
    for number, message in enumerate(messages):
        if isinstance(message, AIMessage):
            id = message.id or f"message-{number}"
            transcript.say("agent", str(message.text), id)
            for call in message.tool_calls:
                transcript.call(call["id"] or "", call["name"], _arguments(call, tools), id)
        elif isinstance(message, ToolMessage):
            error = message.status == "error"
            if answered := transcript.answer(message.tool_call_id, str(message.text), error):
                _apply_note(answered, message)
        elif isinstance(message, SystemMessage):
            transcript.say("system", str(message.text), message.id)
        # Summaries and the like are sent in the user's name, and no user wrote them.
        elif isinstance(message, HumanMessage) and "lc_source" not in message.additional_kwargs:
            transcript.say("user", str(message.text), message.id)
    return transcript.events


def messages_of(events: Sequence[Event]) -> Iterator[AnyMessage]:
    """Messages that were trimmed away, made again."""
    for id, group in groupby(events, key=lambda event: event.get("message")):
        members = list(group)
        said = [event for event in members if event["type"] == "said"]
        calls = [event for event in members if event["type"] == "call"]
        yield from (HumanMessage(each["text"], id=id) for each in said if each["by"] == "user")
        text = "".join(each["text"] for each in said if each["by"] == "agent")
        if text or calls:
            sent = [SentCall(id=c["id"], name=c["name"], args=c["args"]) for c in calls]
            yield AIMessage(text, tool_calls=sent, id=id)
        yield from map(answer_to, calls)


def note_on(call: ToolCall) -> Json:
    """Without the facts that a rule read, since a host may pass its messages on to a browser."""
    if rejection := call.get("rejection"):
        return {"status": call["status"], "rule": rejection["rule"]}
    return {"status": call["status"], "name": call["name"], "args": call["args"]}


def answer_to(call: ToolCall) -> ToolMessage:
    return ToolMessage(
        call["result"] or "",
        name=call["name"],
        tool_call_id=call["id"],
        status="success" if call["status"] == "ok" else "error",
        response_metadata={NOTE: note_on(call)},
    )


def answer_in(result: Any, id: str) -> ToolMessage | None:
    """The message that answers a call, in whatever its tool returned."""
    if isinstance(result, Command):
        update = result.update
        return answer_in(update.get("messages") if isinstance(update, dict) else update, id)
    if isinstance(result, list):
        return next(filter(None, (answer_in(each, id) for each in result)), None)
    return result if isinstance(result, ToolMessage) and result.tool_call_id == id else None


def pending(messages: Sequence[AnyMessage]) -> tuple[AIMessage, list[SentCall]]:
    """The model's last message, and those of its calls that are about to run side by side."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif isinstance(message, AIMessage):
            return message, [call for call in message.tool_calls if call["id"] not in answered]
    return AIMessage(""), []


def _arguments(call: SentCall, tools: Mapping[str, Tool]) -> Json:
    try:
        tool = tools.get(call["name"])
        return received(tool["parameters"] if tool else None, call["args"])
    except Uncheckable:
        return {}


def _apply_note(call: ToolCall, message: ToolMessage) -> None:
    """An answer that other middleware wrote, or that a client sent back, has no note."""
    note = message.response_metadata.get(NOTE)
    if not isinstance(note, dict):
        return
    if "action" in note:  # As release 0.1 wrote it.
        call["args"] = dict(syntax_of({}).parse(note["action"]).args)
    call["name"], call["args"] = note.get("name", call["name"]), note.get("args", call["args"])
    call["status"] = note.get("status", call["status"])
    if call["status"] in ("refused", "challenged"):
        reason = str(message.text)
        known = Rejection(layer="rule", rule=note.get("rule"), reason=reason, facts={})
        call["rejection"] = note.get("rejection", known)
