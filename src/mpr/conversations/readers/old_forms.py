"""One message in OpenAI's, LangChain's or Anthropic's form: who wrote it, its text, its calls."""

import json
from typing import Any, NamedTuple

from mpr.conversations.values import whole
from mpr.errors import InputError
from mpr.records import Json
from mpr.text import one_line

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "function_call", "custom_tool_call"), "agent"),
    **dict.fromkeys(("tool", "function", "function_call_output"), "tool"),
    "custom_tool_call_output": "tool",
    **dict.fromkeys(("reasoning", "item_reference", "compaction", "remove"), "other"),
}
_TEXTS = ("text", "input_text", "output_text")
_BLOCKS = (*_TEXTS, "image", "image_url", "input_image", "file", "input_file", "document", "audio")


class Asked(NamedTuple):
    """A call as the model wrote it."""

    id: Any
    name: str
    arguments: Any


def opened(message: Any) -> tuple[str, Json]:
    """Its role (system, user, agent, tool or other), and its fields without any envelope."""
    if not isinstance(message, dict):
        message = _as_dict(message)
    role = message.get("role")
    if role is None:
        role = message.get("type")
        if isinstance(inner := message.get("kwargs"), dict) and "lc" in message:
            path = message.get("id")
            name = str(path[-1]).removesuffix("Chunk") if isinstance(path, list) and path else ""
            role = name.removesuffix("Message").lower()
            message = {**inner, "type": role}
        elif isinstance(inner := message.get("data"), dict):
            message = {**inner, "type": role}
        role = message.get("role") or role
    if not isinstance(role, str):
        raise InputError("A message has no `role`. Give it one: system, user, assistant or tool.")
    return _ROLES.get(role) or _rare_role(role), message


def _as_dict(message: Any) -> Json:
    if isinstance(message, list | tuple) and len(message) == 2 and isinstance(message[0], str):
        return {"role": message[0], "content": message[1]}
    if hasattr(message, "model_dump"):
        return dict(message.model_dump())
    raise InputError(
        f"A message is of type {type(message).__name__}. Write it as an object with a `role` and "
        "a `content`."
    )


def _rare_role(role: str) -> str:
    name = role.strip().removesuffix("MessageChunk").lower()
    if name in _ROLES:
        return _ROLES[name]
    # The provider runs these tools itself, so no guard ever sees them.
    if name.endswith(("_call", "_call_output")) or name.startswith("mcp_"):
        return "other"
    raise InputError(
        f"A message has the role {one_line(role, 30)!r}. Use system, user, assistant or tool."
    )


def table(holder: Any, *keys: str) -> Json:
    """The object under those keys, or an empty one."""
    for key in keys:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder if isinstance(holder, dict) else {}


def blocks(content: Any, *kinds: str) -> list[Json]:
    if not isinstance(content, list):
        return []
    return [each for each in content if isinstance(each, dict) and each.get("type") in kinds]


def text_of(content: Any) -> str:
    """Its text blocks joined, without images, thinking, calls or results."""
    if isinstance(content, str):
        return whole(content)
    if not isinstance(content, list):
        return "" if content is None else _as_json(content)
    texts = (
        each.get("text") if isinstance(each, dict) and each.get("type", "text") in _TEXTS else each
        for each in content
    )
    return whole("".join(text for text in texts if isinstance(text, str)))


def result_of(content: Any) -> str:
    """A log may hold a tool's JSON already parsed, and a list of rows is not a list of blocks."""
    if isinstance(content, list) and not blocks(content, *_BLOCKS):
        return _as_json(content)
    return text_of(content)


def _as_json(value: Any) -> str:
    return whole(json.dumps(value, ensure_ascii=False, default=str))


def users_text(message: Json) -> str:
    """LangChain puts its own summaries into user messages, and marks them."""
    if "additional_kwargs" in message and table(message, "additional_kwargs").get("lc_source"):
        return ""
    return text_of(message.get("content"))


def calls_of(message: Json) -> list[Asked]:
    """LangChain keeps a provider's form of the calls beside its own, so only one place is read."""
    found = message.get("tool_calls")
    if not found:
        if message.get("type") in ("function_call", "custom_tool_call"):
            return [_asked(message)]
        extra = table(message, "additional_kwargs")
        legacy = message.get("function_call") or extra.get("function_call")
        found = (
            blocks(message.get("content"), "tool_use", "tool_call", "function_call")
            or extra.get("tool_calls")
            or ([legacy] if legacy else [])
        )
    if not isinstance(found, list):
        raise InputError("A message's `tool_calls` is not a list. Write it as one.")
    return [_asked(call) for call in found]


def _asked(call: Any) -> Asked:
    inner = (call.get("function") or call.get("custom") or call) if isinstance(call, dict) else None
    if not isinstance(inner, dict) or not isinstance(inner.get("name"), str):
        raise InputError("A tool call has no `name`. Give it its tool's name.")
    for key in ("arguments", "args", "input"):
        if key in inner:
            arguments = inner[key]
            break
    else:
        arguments = None
    return Asked(call.get("call_id") or call.get("id"), whole(inner["name"]), arguments)


def texts_of(messages: list[Any]) -> Any:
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


def outline_of(messages: list[Any]) -> tuple[str, list[str]]:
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
