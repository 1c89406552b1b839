"""A list of messages as a conversation's events. It reads a thing, or says that it could not."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast, get_args

from mpr.conversations.holds import REMINDER, held_by_text
from mpr.conversations.model import (
    REPLY,
    UNKNOWN_TOOL,
    CallStatus,
    Event,
    FailureTest,
    Said,
    Speaker,
    ToolCall,
    calls_in,
)
from mpr.conversations.readers.forms import Answer, Asked, Fields, Message, listed, message_of
from mpr.conversations.results import fields_of, result_value, settle
from mpr.conversations.schemas import Parameters
from mpr.conversations.values import Uncheckable, parse, plain
from mpr.errors import InputError
from mpr.records import Json, Rejection
from mpr.syntax import syntax_of
from mpr.text import one_line

Report = Callable[[str, str], None]
"""Takes what is wrong, and the fix."""

_NOTED = {
    **dict.fromkeys(("name", "time"), str),
    **dict.fromkeys(("args", "context", "rejection"), dict),
    **dict.fromkeys(("cut_args", "running", "shadow"), list),
}
"""The fields of a call that the guard's note may give, besides its outcome."""
_REVIEWED = "hitl_interrupt_decision"
_REJECTED = "User rejected the tool call for `"
_EDITED = re.compile(
    r"Note: a human reviewer replaced this tool call before it ran\.[^\n]*? Executed instead: "
    r"(\S+) with arguments (\{[^\n]*\})\.(?:\n\nTool response:\n?|$)"
)
"""What LangChain's `HumanInTheLoopMiddleware` writes."""
_WRITTEN = re.compile(r"<tool_call>|```(?:json|tool_call)?|\[TOOL_CALLS\]|^", re.IGNORECASE)
_REACT = re.compile(r"^Action: *([\w.-]+)\s*\nAction Input: *(.*)", re.MULTILINE | re.DOTALL)


def events_of(
    messages: Iterable[Any],
    failed: FailureTest | None = None,
    parameters: Mapping[str, Parameters] | None = None,
    report: Report = lambda what, fix: None,
) -> list[Event]:
    """From dicts or any SDK's objects. Raises `InputError` for one that is not a message.

    `parameters` converts each tool's arguments. What was read only in part has `cut` or
    `cut_args`, and `report` hears of it. A message with no id of its own is `m` and its number.
    """
    reader = MessageReader(failed, parameters or {}, report)
    for number, message in enumerate(messages, 1):
        try:
            reader.read(message)
        except InputError as error:
            raise InputError(f"Message {number}: {error}") from error
    events = reader.finish()
    report_cuts(events, report)
    return events


def report_cuts(events: list[Event], report: Report) -> None:
    for call in calls_in(events):
        name = one_line(call["name"], 60)
        if "cut_args" in call and "message" not in call:
            report(
                f"A result of {name} answers no call, so that call's arguments are not known.",
                "Log the call too, and give its result the call's id.",
            )
        elif call.get("cut") and call["status"] == "ok":
            report(f"A result of {name} is missing, cut short or unreadable.", "Log it as JSON.")


class MessageReader:
    """Calls stay in the order in which they were made, whichever answer comes first."""

    def __init__(
        self, failed: FailureTest | None, parameters: Mapping[str, Parameters], report: Report
    ) -> None:
        self._failed, self._parameters, self._report = failed, parameters, report
        self._events: list[Event] = []
        self._number = 0
        self._names: set[str] = set()
        self._reply: str | None = None
        self._batch: list[ToolCall] = []
        """The calls of the latest reply that have no answer yet."""
        self._waiting: dict[str, list[ToolCall]] = {}
        self._answered: dict[str, ToolCall] = {}
        self._malformed: set[int] = set()
        self._inner: dict[int, list[ToolCall]] = {}
        self._last_text = self._system = ""

    def read(self, given: Any) -> None:
        message = message_of(given, [call["name"] for call in self._batch])
        self._number += 1
        name = message.id if message.id and message.id not in self._names else f"m{self._number}"
        self._names.add(name)
        for kind in message.unread:
            what = f"A message has a part of the kind {one_line(kind, 40)!r}, which is not known."
            self._report(what, "Log it as text, as a tool call or as a tool's result.")
        for kind in message.hosted:
            what = f"A part of the kind {one_line(kind, 40)!r} is left out."
            self._report(what, "The provider ran that tool itself, so no rule can guard it.")
        if (note := message.note or self._lost_note(message)).get("name") == REPLY:
            self._held_reply(message, note, name)
        elif message.role == "agent":
            self._agent(message, name)
        elif message.role == "other":
            self._say("agent", message, name)
        else:
            self._reply = None
            if message.system not in ("", self._system):
                self._system = message.system
                self._say("system", Message("system", text=message.system), name)
            for answer in message.answers:
                self._answer(answer, message)
            if message.role == "system":
                self._say("system", message, name)
            elif message.role == "user" and not message.source:
                self._say("user", message, name)

    def finish(self) -> list[Event]:
        events: list[Event] = []
        for event in self._events:
            # A call whose arguments are no object does not reach its tool.
            if id(event) not in self._malformed:
                events += [event, *self._inner.get(id(event), ())]
        return events

    def _say(self, by: Speaker, message: Message, name: str) -> None:
        if message.text or message.unread:
            said = Said(type="said", by=by, text=message.text, message=name)
            self._events.append(said | {"cut": True} if message.unread else said)

    def _agent(self, message: Message, name: str) -> None:
        if self._reply is None or not message.is_item:
            self._reply, self._batch = name, []
        self._say("agent", message, self._reply)
        self._last_text = "" if message.calls else message.text
        for asked in message.calls:
            self._call(asked, self._reply)
        for answer in message.answers:
            self._answer(answer, message)

    def _call(self, asked: Asked, message: str | None) -> ToolCall:
        id_ = asked.id or f"call-{self._number}-{len(self._batch) + 1}"
        call = ToolCall(
            type="call", id=id_, name=asked.name, args={}, status="unanswered", result=None
        )
        if message:
            call["message"] = message
        if not asked.name.strip():
            self._report("A tool call has an empty `name`.", "Give it its tool's name.")
        self._set_arguments(call, asked.arguments)
        # Some models number their calls anew in each message.
        waiting = [each for each in self._waiting.get(id_, ()) if each.get("message") == message]
        self._waiting[id_] = [*waiting, call]
        self._batch.append(call)
        self._events.append(call)
        return call

    def _set_arguments(self, call: ToolCall, sent: Any) -> None:
        try:
            call["args"] = arguments_of(sent, self._parameters.get(call["name"]))
            return
        except Uncheckable as error:
            fix = str(error)
        except ValueError:
            fix = "Log them as one JSON object."
            self._malformed.add(id(call))
        call["args"], call["cut_args"] = {}, ["*"]
        self._report(f"The arguments of a call of {one_line(call['name'], 60)} are not read.", fix)

    def _answer(self, answer: Answer, message: Message) -> None:
        call = self._waiting_for(answer) or self._written(answer)
        if call is None and (answer.id in self._answered or not (answer.id or answer.name)):
            self._stray(answer)
            return
        if call is None:
            call = self._call(Asked(answer.id, answer.name or UNKNOWN_TOOL, {}), None)
            self._waiting_for(answer._replace(id=call["id"]))
            call["cut_args"] = ["*"]
        self._answered[call["id"]] = call
        settle(call, self._tools_own(call, answer.returned), self._failed)
        text = call["result"] or ""
        if answer.error:
            call["status"] = "failed"
        call["status"] = held_by_text(text) or call["status"]
        if answer.error and (message.source == _REVIEWED or text.startswith(_REJECTED)):
            call["status"] = "refused"
        elif message.source == _REVIEWED:
            # A reviewer answered in the tool's place.
            call["status"], call["result"] = "unanswered", None
            call.pop("cut", None)
        self._apply(call, message.note)

    def _waiting_for(self, answer: Answer) -> ToolCall | None:
        named = (call["id"] for call in self._batch if answer.name in ("", call["name"]))
        if not (waiting := self._waiting.get(answer.id or next(named, ""))):
            return None
        call = waiting.pop(0)
        self._batch = [each for each in self._batch if each is not call]
        return call

    def _written(self, answer: Answer) -> ToolCall | None:
        """A call that the model wrote as text counts once a tool has answered it."""
        text, self._last_text = self._last_text, ""
        written = calls_in_text(text)
        message = self._events[-1].get("message") if written else None
        for asked in written:
            self._call(asked, message)
        unnamed = self._batch and self._batch[0]["id"].startswith("call-")
        return self._waiting_for(answer._replace(id="")) if unnamed else None

    def _stray(self, answer: Answer) -> None:
        """A second result for one call, or a result with nothing to tell whose it is."""
        stray = ToolCall(
            type="call", id="", name=UNKNOWN_TOOL, args={}, status="unanswered", result=None
        )
        settle(stray, answer.returned, self._failed)
        if (earlier := self._answered.get(answer.id)) and earlier["result"] == stray["result"]:
            return
        if earlier:
            earlier["cut"] = True
            if stray["status"] == "ok" and not (
                answer.error or held_by_text(stray["result"] or "")
            ):
                earlier["status"] = "ok"
        else:
            self._events.append(stray | {"id": f"call-{self._number}", "cut_args": ["*"]})

    def _tools_own(self, call: ToolCall, returned: Any) -> Any:
        """The result without what the guard and a reviewer added to it for the model."""
        found = fields_of(returned)
        if "tool_call_id" in found and "content" in found:
            return {**found, "content": self._tools_own(call, found["content"])}
        if isinstance(returned, str):
            returned = returned.partition(f"\n\n{REMINDER}")[0]
        elif (blocks := listed(returned)) and _text_in(blocks[-1]).startswith(REMINDER):
            returned = blocks[:-1]
        text = _text_in(next(iter(listed(returned)), returned))
        if not (notice := _EDITED.match(text)):
            return returned
        if notice[1] == call["name"]:
            self._set_arguments(call, notice[2])
        else:
            # A tool's own text may begin so too, and must not pass for another tool's result.
            call["name"], call["args"], call["cut_args"] = UNKNOWN_TOOL, {}, ["*"]
            what = f"A reviewer seems to have run {one_line(notice[1], 60)} in place of a call."
            self._report(what, "Its tool and its arguments count as unknown.")
        return text[notice.end() :] if isinstance(returned, str) else listed(returned)[1:]

    def _apply(self, call: ToolCall, note: Fields) -> None:
        """What the guard saw outranks the message, which other middleware may have rewritten."""
        if not note:
            return
        shown = call["result"] or ""
        if isinstance(note.get("action"), str):  # As release 0.1 wrote it.
            note = {**note, "args": dict(syntax_of({}).parse(note["action"]).args)}
        if isinstance(note.get("args"), dict):
            call.pop("cut_args", None)
            self._malformed.discard(id(call))
        given = {name: note[name] for name, kind in _NOTED.items() if type(note.get(name)) is kind}
        cast(Json, call).update(given)
        if note.get("status") in get_args(CallStatus):
            call["status"] = note["status"]
        if "result" in note and isinstance(note["result"], str | None):
            call["result"] = note["result"]
            call.pop("cut", None)
        if note.get("cut"):
            call["cut"] = True
        if call["status"] in ("refused", "challenged") and "rejection" not in call:
            rule = note.get("rule")
            call["rejection"] = Rejection(layer="rule", rule=rule, reason=shown, facts={})
        self._inner[id(call)] = [_inner_call(each, call) for each in listed(note.get("calls"))]

    def _lost_note(self, message: Message) -> Fields:
        """Most logs keep only a message's text, and the guard's words are not the user's."""
        follows_reply = self._last_text and self._reply and message.role in ("user", "system")
        if not follows_reply or not (status := held_by_text(message.text)):
            return {}
        return {"name": REPLY, "status": status, "args": {"text": self._last_text}}

    def _held_reply(self, message: Message, note: Fields, name: str) -> None:
        call = ToolCall(
            type="call", id=name, name=REPLY, args={}, status="refused", result=message.text
        )
        call["message"] = name
        for answer in message.answers:
            settle(call, answer.returned)
            call["status"] = "refused"
        self._apply(call, note)
        last = self._events[-1] if self._events else None
        # The user never saw that reply, so the agent has not said it.
        held = ("agent", call["args"].get("text"))
        if last and last["type"] == "said" and (last["by"], last["text"]) == held:
            self._events.pop()
        self._events.append(call)
        self._reply, self._last_text = None, ""


def arguments_of(sent: Any, parameters: Parameters | None = None) -> Json:
    """Raises `Uncheckable` if they are past a limit, and `ValueError` if they are no object."""
    if sent is None or isinstance(sent, str):
        text = (sent or "").strip() or "{}"
        try:
            sent = parse(text)
        except json.JSONDecodeError:
            # Tracers record Python's text for a dict, and some tools take free text.
            sent = result_value(text) if text.startswith(("{", "[")) else {"input": text}
    if not isinstance(sent, Mapping):
        raise ValueError("The arguments are not an object.")
    return parameters.read(dict(sent)) if parameters else dict(plain(sent))


def calls_in_text(text: str) -> list[Asked]:
    """The calls that a model wrote into its reply: in tags, as bare JSON, or in ReAct's lines."""
    if match := _REACT.search(text):
        given = result_value(match[2].partition("\nObservation")[0].strip())
        return [Asked("", match[1], given if isinstance(given, dict) else {"input": given})]
    calls = []
    for piece in _WRITTEN.split(text.replace("</tool_call>", "<tool_call>")):
        value = result_value(piece.strip())
        for found in map(fields_of, value if isinstance(value, list) else [value]):
            arguments = found.get("arguments", found.get("parameters", found.get("args")))
            if isinstance(found.get("name"), str) and arguments is not None:
                calls.append(Asked("", found["name"], arguments))
    return calls


def _text_in(block: Any) -> str:
    text = block if isinstance(block, str) else fields_of(block).get("text")
    return text if isinstance(text, str) else ""


def _inner_call(given: Any, parent: ToolCall) -> ToolCall:
    found = fields_of(given)
    kinds = {"id": str, "name": str, "args": dict}
    if found.get("status") not in get_args(CallStatus) or not all(
        isinstance(found.get(name), kind) for name, kind in kinds.items()
    ):
        raise InputError("The guard's note on it is damaged. Send it back as it was, or remove it.")
    return cast(ToolCall, {"type": "call", "result": None, "parent": parent["id"], **found})
