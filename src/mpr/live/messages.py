"""Between LangChain's messages and a conversation's events."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, cast

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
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
_ROLES = {"ai": AIMessage, "tool": ToolMessage, "system": SystemMessage, "human": HumanMessage}
_UNREAD: Json = {}
"""Stands for a call's arguments until it is clear that no note gives them."""


def events_in(
    messages: Sequence[AnyMessage], failed: FailureTest, tools: Mapping[str, Tool] = {}
) -> list[Event]:
    transcript = Transcript(failed)
    made: list[tuple[ToolCall, SentCall]] = []
    for number, message in enumerate(messages):
        role = role_of(message)
        if role == "ai":
            id = message.id or f"message-{number}"
            transcript.say("agent", text_of(message), id)
            for sent in cast(AIMessage, message).tool_calls:
                made.append((transcript.call(sent["id"] or "", sent["name"], _UNREAD, id), sent))
        elif role == "tool":
            answer = cast(ToolMessage, message)
            error = answer.status == "error"
            if answered := transcript.answer(answer.tool_call_id, text_of(answer), error):
                _apply_note(answered, answer)
        elif role == "system":
            transcript.say("system", text_of(message), message.id)
        # Summaries and the like are sent in the user's name, and no user wrote them.
        elif role == "human" and "lc_source" not in message.additional_kwargs:
            transcript.say("user", text_of(message), message.id)
    for call, sent in made:
        if call["args"] is _UNREAD:
            call["args"] = _arguments(sent, tools)
    return transcript.events


def role_of(message: object) -> str | None:
    """The `type` of the standard message that it is, or is a chunk of. `isinstance` is too slow
    on pydantic's classes to ask of each message of a long thread."""
    kind: type = type(message)
    return _role(kind)


@lru_cache(maxsize=256)
def _role(kind: type) -> str | None:
    return next((role for role, base in _ROLES.items() if issubclass(kind, base)), None)


def text_of(message: BaseMessage) -> str:
    return message.content if type(message.content) is str else str(message.text)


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
        if (role := role_of(message)) == "tool":
            answered.add(cast(ToolMessage, message).tool_call_id)
        elif role == "ai":
            last = cast(AIMessage, message)
            return last, [call for call in last.tool_calls if call["id"] not in answered]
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
