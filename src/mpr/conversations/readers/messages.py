"""A list of messages as a conversation's events."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mpr.conversations.model import Event, FailureTest, ToolCall, Transcript, begins_with_error
from mpr.conversations.readers.forms import (
    Asked,
    blocks,
    calls_of,
    opened,
    result_of,
    table,
    text_of,
    users_text,
)
from mpr.conversations.schemas import Parameters
from mpr.conversations.values import Uncheckable, parse, plain, whole
from mpr.errors import InputError
from mpr.records import Json
from mpr.text import one_line

Report = Callable[[str, str], None]
"""Takes what is wrong, and the fix."""


def events_of(
    messages: Iterable[Any],
    failed: FailureTest = begins_with_error,
    parameters: Mapping[str, Parameters] | None = None,
    report: Report = lambda what, fix: None,
) -> list[Event]:
    """From dicts or message objects. Raises `InputError` for one that is not a message.

    `parameters` converts each tool's arguments. `report` hears of what was read only in part.
    """
    reader = _Reader(failed, parameters or {}, report)
    for number, message in enumerate(messages, 1):
        try:
            reader.read(number, *opened(message))
        except InputError as error:
            raise InputError(f"Message {number}: {error}") from error
    return [event for event in reader.transcript.events if id(event) not in reader.malformed]


class _Reader:
    def __init__(
        self, failed: FailureTest, parameters: Mapping[str, Parameters], report: Report
    ) -> None:
        self.transcript = Transcript(failed)
        self.malformed: set[int] = set()
        self._parameters, self._report = parameters, report
        self._batch: list[ToolCall] = []
        self._reply: str | None = None
        self._names: set[str] = set()

    def read(self, number: int, role: str, message: Json) -> None:
        if role == "other":
            return
        content = message.get("content")
        name = message.get("id")
        name = whole(name) if isinstance(name, str) and name not in self._names else f"m{number}"
        self._names.add(name)
        if role == "agent":
            # The Responses API lists each call of one reply as an item of its own.
            if self._reply is None or message.get("type") != "function_call":
                self._reply, self._batch = name, []
            self.transcript.say("agent", text_of(content), self._reply)
            for asked in calls_of(message):
                self._call(asked, f"call-{number}-{len(self._batch) + 1}")
            return
        self._reply = None
        if role == "tool":
            self._answer(message, message.get("output") if content is None else content)
        elif role == "system":
            self.transcript.say("system", text_of(content), name)
        else:
            # Anthropic's form has results in user messages. LangChain's holds only the user's own.
            if isinstance(content, list) and message.get("type") in (None, "message"):
                for block in blocks(content, "tool_result"):
                    self._answer(block, block.get("content"))
            self.transcript.say("user", users_text(message), name)

    def _call(self, asked: Asked, spare_id: str) -> None:
        arguments = self._arguments(asked)
        id_ = spare_id if asked.id in (None, "") else whole(str(asked.id))
        call = self.transcript.call(id_, asked.name, arguments or {}, self._reply)
        self._batch.append(call)
        if arguments is None:
            # It never reached a guard. It stays until the end, to take the answer that is its own.
            self.malformed.add(id(call))

    def _arguments(self, asked: Asked) -> Json | None:
        sent = asked.arguments
        try:
            if sent is None or isinstance(sent, str):
                sent = parse(sent or "{}")
            if not isinstance(sent, dict):
                return None
            known = self._parameters.get(asked.name)
            return known.read(sent) if known else dict(plain(sent))
        except Uncheckable as error:
            what = f"A call of {one_line(asked.name, 60)} is read without its arguments."
            self._report(what, str(error))
            return {}
        except ValueError:
            return None

    def _answer(self, message: Json, content: Any) -> None:
        id_ = message.get("tool_call_id") or message.get("call_id") or message.get("tool_use_id")
        if not id_:
            name = message.get("name")
            waiting = (call for call in self._batch if call["status"] == "unanswered")
            id_ = next((call["id"] for call in waiting if name in (None, call["name"])), "")
        # LangChain's list holds blocks and nothing else, even when it is empty.
        text = text_of(content) if message.get("type") == "tool" else result_of(content)
        error = message.get("status") == "error" or message.get("is_error") is True
        call = self.transcript.answer(whole(str(id_)), text, error)
        if call is None:
            self._report(
                "A tool's result answers no call, and is left out.",
                "Give it the `tool_call_id` of a call before it.",
            )
            return
        marked = table(message, "response_metadata", "mpr").get("status")
        if marked in ("refused", "challenged", "postponed"):
            call["status"] = marked


def texts_of(messages: Iterable[Any]) -> Iterator[str]:
    """What a search reads: all but the system's messages, with nothing parsed."""
    for each in messages:
        # As in `outline_of`, most can be read at a glance.
        role, content = (each.get("role"), each.get("content")) if type(each) is dict else ("", 0)
        plain_text = role in ("user", "tool") or (role == "assistant" and len(each) == 2)
        if plain_text and type(content) is str:
            yield content
            continue
        role, message = opened(each)
        content = message.get("content") or message.get("output")
        if content and role not in ("system", "other"):
            yield result_of(content) if role == "tool" else text_of(content)
            yield from (result_of(block.get("content")) for block in blocks(content, "tool_result"))
        if role == "agent":
            yield from (f"{asked.name} {asked.arguments}" for asked in calls_of(message))


def outline_of(messages: Iterable[Any]) -> tuple[str, list[str]]:
    """The first request and each call's tool, with no argument or result read."""
    request, tools = "", []
    for each in messages:
        # Most messages can be passed over at a glance, and a long log has millions.
        role = each.get("role") if type(each) is dict else None
        if role == "tool" or (role == "user" and request):
            continue
        if role == "assistant" and len(each) == 2 and type(each.get("content")) is str:
            continue
        role, message = opened(each)
        if role == "agent":
            tools += [asked.name for asked in calls_of(message)]
        elif role == "user" and not request:
            request = users_text(message)
    return request, tools
