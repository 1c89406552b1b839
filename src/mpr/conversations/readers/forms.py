"""One message, in any SDK's form and as a dict or an object: who wrote it, its text, the calls
that it makes and the results that it brings."""

import json
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from mpr.conversations.results import fields_of
from mpr.conversations.values import parse, whole
from mpr.errors import InputError
from mpr.text import one_line

NOTE = "mpr"
"""The key, in a message's `response_metadata`, of what the guard knows about its call."""

Fields = Mapping[Any, Any]
Role = Literal["system", "user", "agent", "tool", "other"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "request"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "agent", "chatbot", "response"), "agent"),
    **dict.fromkeys(("tool", "function", "ipython"), "tool"),
}
_LISTS = (list, tuple)
_TEXTS = ("text", "input_text", "output_text", "refusal")
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call")
_ACTIONS = ("computer_call", "shell_call", "local_shell_call", "apply_patch_call")
"""The Responses API's own tools that the host runs. They have no name but their type."""
_RESULTS = (
    *("tool_result", "tool_call_response", "tool_return", "retry_prompt", "function_response"),
    *(f"{kind}_output" for kind in ("function_call", "custom_tool_call", *_ACTIONS)),
)
_IGNORED = {
    *("thinking", "redacted_thinking", "reasoning", "reasoning_content", "thought_signature"),
    *("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file"),
    *("document", "inline_data", "file_data", "blob", "uri", "binary", "media", "container_upload"),
    *("cache_point", "step_start", "item_reference", "compaction", "compaction_trigger", "remove"),
    *("tool_call_chunk", "mcp_list_tools", "tool_search_output", "retry_feedback"),
    *("instruction", "instruction_digest", "instruction_baseline"),
}
"""Parts that hold neither words nor calls."""
_NOT_DONE = ("error", "failed", "denied", "retried", "interrupted", "skipped")
_KEYED = {
    "toolUse": "tool_use",
    "toolResult": "tool_result",
    "functionCall": "function_call",
    "function_call": "function_call",
    "functionResponse": "function_response",
    "function_response": "function_response",
}
"""Bedrock and Gemini give a part no `type`. Its one key says what it is."""


class Asked(NamedTuple):
    """A call as the model wrote it."""

    id: str
    name: str
    arguments: Any


class Answer(NamedTuple):
    id: str
    name: str
    returned: Any
    """For `settle`."""
    error: bool = False


@dataclass
class Message:
    role: Role
    id: str = ""
    text: str = ""
    calls: list[Asked] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    system: str = ""
    """Pydantic AI sends the system prompt with a request."""
    note: Fields = field(default_factory=dict)
    source: str = ""
    """The middleware that wrote it in a user's or a tool's name."""
    is_item: bool = False
    """The Responses API lists each call of one reply as an item of its own."""
    unread: list[str] = field(default_factory=list)
    """The kinds of its parts that are not understood."""
    hosted: list[str] = field(default_factory=list)
    """The kinds of its parts that tell of a tool which the provider ran. No guard sees those."""


def message_of(given: Any, tools: Container[str] = ()) -> Message:
    """Raises `InputError` for what is no message. A role that is among `tools` is that tool's."""
    if isinstance(given, Message):
        return given
    found = _opened(given)
    role = found.get("role") or found.get("type") or found.get("kind")
    if role is None and found.get("parts"):
        role = "user"  # Gemini's default.
    if not isinstance(role, str):
        raise InputError("A message has no `role`. Give it one: system, user, assistant or tool.")
    known = _ROLES.get(role) or _ROLES.get(role.strip().removesuffix("MessageChunk").lower())
    if known is None and not found.get("role"):
        return _item(found, role)
    if known is None and role in tools:
        known, found = "tool", {**found, "name": role}  # Langfuse's handler for LangChain.js.
    if known is None:
        raise InputError(
            f"A message has the role {one_line(role, 30)!r}. Use system, user, assistant or tool."
        )
    message = Message(known, label(found.get("id")))
    message.note = table(found, "response_metadata", NOTE)
    message.source = label(table(found, "additional_kwargs").get("lc_source"))
    message.system = label(found.get("instructions"))
    content = first(found, "content", "parts", "contents")
    if known == "tool" and not any(_kind(part)[0] in _RESULTS for part in listed(content)):
        message.answers.append(_tool_message(found, content))
        return message
    _add_content(message, content)
    if known == "agent":
        message.text = message.text or label(found.get("refusal"))
        message.calls = _listed_calls(found) or message.calls
    else:
        message.calls = []
    if found.get("type") in ("human", "HumanMessageChunk") or known == "system":
        # Anthropic's form has results in user messages. LangChain's holds only the user's own.
        message.answers = []
    return message


def table(holder: Any, *keys: str) -> Fields:
    """The object under those keys, or an empty one."""
    for key in keys:
        if (holder := fields_of(holder).get(key)) is None:
            return {}
    return fields_of(holder)


def first(found: Fields, *names: str) -> Any:
    """Each SDK has its own name for a field, and an object has None in those that are not set."""
    for name in names:
        if (value := found.get(name)) is not None:
            return value
    return None


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, _LISTS) else []


def label(value: Any) -> str:
    """An id or a name as text. A data frame turns 7 into 7.0, and nothing into NaN."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole(str(value)).strip()


def decoded(value: Any) -> Any:
    """Exports hold JSON inside a text, and sometimes that inside another."""
    with suppress(ValueError):
        for _ in range(3):
            if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
                value = parse(value)
    return value


def moment_of(value: Any) -> datetime | None:
    """From ISO 8601, or from the seconds since 1970, or thousandths of them down to billionths."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str) and not (value.isdecimal() and len(value) > 8):
            return datetime.fromisoformat(value.strip())
        # A smaller number is likelier a duration, or a spreadsheet's count of days.
        if isinstance(value, int | float | str) and 1e8 < (seconds := float(value)) < 1e20:
            while seconds > 1e11:
                seconds /= 1000
            return datetime.fromtimestamp(seconds, UTC)
    return value if isinstance(value, datetime) else None


def prompt_of(request: Any) -> tuple[Any, list[Any], list[Any]]:
    """The system prompt, the messages and the tools of a request to any provider."""
    found = table(request)
    if "role" in found or "lc" in found:
        return None, [request], []
    found = {**table(found, "kwargs"), **table(found, "config"), **found}
    system = first(found, "system", "instructions", "system_instruction", "systemInstruction")
    tools = found.get("tools") or found.get("functions") or table(found, "toolConfig").get("tools")
    names = ("messages", "contents", "input", "prompts", "prompt", "question", "query")
    given = next((found[name] for name in names if found.get(name)), None) if found else request
    messages = listed(decoded(given)) or ([given] if given else [])
    if messages and (batch := listed(messages[0])) and not isinstance(batch[0], str):
        messages = batch  # LangChain sends a batch of one.
    if "messages" not in found:
        messages = [("user", each) if isinstance(each, str) else each for each in messages]
    return table(system).get("parts") or system, messages, [tools] if tools else []


def _opened(given: Any) -> Fields:
    """Its fields, without any envelope."""
    if isinstance(given, _LISTS) and len(given) == 2 and isinstance(given[0], str):
        return {"role": given[0], "content": given[1]}
    if not (found := fields_of(given)) and not isinstance(given, Mapping):
        raise InputError(
            f"A message is of type {type(given).__name__}. Write it as an object with a `role` and "
            "a `content`."
        )
    if found.get("role"):
        return found
    if "lc" in found and (inner := table(found, "kwargs")):
        name = label((listed(found.get("id")) or [""])[-1]).removesuffix("Chunk")
        return {**inner, "type": name.removesuffix("Message").lower()}
    if (inner := table(found, "data")) and "content" in inner:
        return {**inner, "type": found.get("type")}
    if (inner := table(found, "message")).get("role"):
        return inner
    if "raw_item" in found:  # The OpenAI Agents SDK's.
        return fields_of(found["raw_item"])
    return found


def _item(found: Fields, kind: str) -> Message:
    message = Message("other", label(found.get("id")), is_item=True)
    _add_content(message, [found])
    if message.calls:
        message.role = "agent"
    elif message.answers:
        message.role = "tool"
    elif message.text:
        raise InputError(f"A message of type {one_line(kind, 30)!r} has no `role`. Give it one.")
    return message


def _kind(part: Any) -> tuple[str, Fields]:
    found = fields_of(part)
    if isinstance(kind := first(found, "type", "part_kind"), str):
        inner = table(found, "value") if kind == "non_standard" else None
        return _kind(inner) if inner else (kind.replace("-", "_"), found)
    keys = [str(key) for key, value in found.items() if value is not None]
    for key in keys:
        if key in _KEYED:
            return _KEYED[key], table(found, key)
    if "text" in keys:
        return "thinking" if found.get("thought") else "text", found
    snake = "".join(f"_{c.lower()}" if c.isupper() else c for c in keys[0][:40]) if keys else ""
    return snake, found


def _add_content(message: Message, content: Any) -> None:
    if isinstance(content, str):
        message.text += whole(content)
        return
    if not isinstance(content, _LISTS):
        if content is None:
            return
        if _kind(content)[0] not in (*_TEXTS, *_CALLS, *_RESULTS):
            message.text += whole(json.dumps(content, ensure_ascii=False, default=str))
            return
        content = [content]
    for part in content:
        kind, found = ("text", {"text": part}) if isinstance(part, str) else _kind(part)
        text = first(found, "text", "content", "refusal", "value")
        if kind in _TEXTS and isinstance(text, str | None):
            _add_text(message, text or "")
        elif kind == "user_prompt":
            _add_content(message, text)
        elif kind == "system_prompt":
            message.system += label(text)
        elif kind in _CALLS:
            message.calls.append(_asked(found))
        elif kind in _ACTIONS:
            action = first(found, "action", "operation") or {"actions": found.get("actions")}
            name = kind.removesuffix("_call")
            message.calls.append(Asked(label(found.get("call_id")), name, dict(fields_of(action))))
        elif kind == "retry_prompt" and not found.get("tool_name"):
            continue  # It is about the reply, and no call.
        elif kind in _RESULTS:
            message.answers.append(_answer(kind, found))
        elif kind in _IGNORED or kind.endswith("_delta") or not (kind or found or part):
            continue
        elif kind.startswith(("mcp_", "server_", "builtin_", "program", "executable_")) or (
            kind.endswith(("_call", "_call_output", "_tool_result", "_execution_result"))
        ):
            message.hosted.append(kind)
        else:
            message.unread.append(kind or type(part).__name__)


def _add_text(message: Message, text: str) -> None:
    """Streams and citations split a sentence into parts. Two words must not become one."""
    joins_words = message.text[-1:].isalnum() and text[:1].isalnum()
    message.text += "\n" + whole(text) if joins_words else whole(text)


def _listed_calls(found: Fields) -> list[Asked]:
    """LangChain keeps a provider's form of the calls beside its own, so only one place is read."""
    calls = found.get("tool_calls") or found.get("toolCalls")
    broken = [each for each in listed(found.get("invalid_tool_calls")) if table(each).get("name")]
    if not calls and not broken:
        extra = table(found, "additional_kwargs")
        legacy = found.get("function_call") or extra.get("function_call")
        calls = extra.get("tool_calls") or ([legacy] if legacy else [])
    if not isinstance(calls or [], _LISTS):
        raise InputError("A message's `tool_calls` is not a list. Write it as one.")
    return [_asked(fields_of(call)) for call in [*(calls or []), *broken]]


def _asked(call: Fields) -> Asked:
    inner = table(call, "function") or table(call, "custom") or call
    name = first(inner, "name", "toolName", "tool_name")
    if not isinstance(name, str):
        raise InputError("A tool call has no `name`. Give it its tool's name.")
    arguments = first(inner, "arguments", "args", "input")
    if isinstance(arguments, str) and (
        call.get("custom") or call.get("type") == "custom_tool_call"
    ):
        arguments = {"input": arguments}  # A tool that takes free text.
    return Asked(_call_id(call), whole(name), arguments)


def _call_id(found: Fields) -> str:
    names = ("tool_call_id", "call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
    return label(first(found, *names))


def _tool_message(found: Fields, content: Any) -> Answer:
    if content is None:
        content = first(found, "output", "result")
    id_ = _call_id({**found, "id": None})
    error = found.get("status") == "error" or True in (found.get("is_error"), found.get("isError"))
    returned = {"tool_call_id": id_, "content": content, "artifact": found.get("artifact")}
    return Answer(id_, label(first(found, "name", "tool_name")), returned, error)


def _answer(kind: str, found: Fields) -> Answer:
    returned = first(found, "content", "output", "response", "result")
    error = (
        kind == "retry_prompt"
        or first(found, "status", "outcome") in _NOT_DONE
        or True in (found.get("is_error"), found.get("isError"))
    )
    inner = fields_of(returned)
    if "toolCallId" in found and inner.keys() == {"type", "value"}:  # The AI SDK's.
        returned, error = inner["value"], error or str(inner["type"]).startswith("error")
    elif kind == "function_response" and inner.keys() in ({"result"}, {"output"}):
        (returned,) = inner.values()  # Gemini takes only an object.
    elif "toolUseId" in found:
        returned = [{**fields_of(block), "type": _kind(block)[0]} for block in listed(returned)]
        returned = [block for block in returned if block["type"] not in _IGNORED]
    name = label(first(found, "name", "toolName", "tool_name"))
    return Answer(_call_id(found), name, "" if returned is None else returned, error)
