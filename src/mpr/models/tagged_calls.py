"""Tool calls for a model that writes them as `<tool_call>` blocks, which llama.cpp leaves as text.

Its chat template also drops the calls of earlier turns, so they are written back the same way.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall, ToolMessage
from langchain_core.messages.tool import tool_call, tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult

from mpr.models.clients import CompatibleChat

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_START = re.compile(rf"{OPEN}\s*")
_END = re.compile(rf"\s*({CLOSE}|(?={OPEN})|\Z)")
_TAG = re.compile(r"<(?=/?tool_(call|response)>|\|\w+\|>)")


def read_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The remaining text, and the calls. A block that is not one whole call stays text."""
    kept, calls, done = [], [], 0
    for start in _START.finditer(text):
        if start.start() >= done and (found := _call_at(text, start.end())):
            kept.append(text[done : start.start()])
            calls.append(found[0])
            done = found[1]
    rest = "".join(kept) + text[done:]
    return rest.strip() if calls else rest, calls


def read_streamed(chunks: Iterable[ChatGenerationChunk]) -> Iterator[ChatGenerationChunk]:
    """Text passes as it comes. From the first tag on it is held, and read when the reply ends."""
    held, begun = "", False
    for chunk in chunks:
        held += chunk.text if begun else chunk.text.lstrip()
        begun = begun or bool(held)
        cut = held.find(OPEN)
        if cut < 0:
            cut = len(held) - max(n for n in range(len(OPEN)) if held.endswith(OPEN[:n]))
        message = chunk.message.model_copy(update={"content": held[:cut]})
        held = held[cut:]
        yield ChatGenerationChunk(message=message, generation_info=chunk.generation_info)
    text, calls = read_calls(held)
    parts = [
        tool_call_chunk(name=call["name"], args=json.dumps(call["args"]), id=call["id"], index=n)
        for n, call in enumerate(calls)
    ]
    if held:
        yield ChatGenerationChunk(message=AIMessageChunk(content=text, tool_call_chunks=parts))


def written(message: BaseMessage) -> BaseMessage:
    """A call or a result, as the model knows them from training."""
    if isinstance(message, ToolMessage):
        result = _TAG.sub("&lt;", message.text)  # A result must not pose as a turn or a call.
        content = f"<tool_response>\n{result}\n</tool_response>"
        return ToolMessage(content, tool_call_id=message.tool_call_id)
    if isinstance(message, AIMessage) and message.tool_calls:
        calls = ({"name": call["name"], "arguments": call["args"]} for call in message.tool_calls)
        blocks = (f"{OPEN}\n{json.dumps(call, ensure_ascii=False)}\n{CLOSE}" for call in calls)
        return AIMessage("\n".join([message.text, *blocks]).strip())
    return message


class TaggedChat(CompatibleChat):
    def _get_request_payload(self, input_: Any, **options: Any) -> dict[str, Any]:
        messages = self._convert_input(input_).to_messages()
        return super()._get_request_payload([written(each) for each in messages], **options)

    def _generate(self, *arguments: Any, **options: Any) -> ChatResult:
        result = super()._generate(*arguments, **options)
        generation = result.generations[0]
        if options.get("tools"):
            generation.text, calls = read_calls(generation.text)
            update = {"content": generation.text, "tool_calls": calls}
            generation.message = generation.message.model_copy(update=update)
        return result

    def _stream(self, *arguments: Any, **options: Any) -> Iterator[ChatGenerationChunk]:
        chunks = super()._stream(*arguments, **options)
        return read_streamed(chunks) if options.get("tools") else chunks


def _call_at(text: str, start: int) -> tuple[ToolCall, int] | None:
    try:
        # Not strict, since a model often leaves a real line break inside a string.
        value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    closed = _END.match(text, end)
    match value:
        case {"name": str(name), "arguments": dict(args)} if closed:
            pass
        case {"name": str(name), **others} if closed and not others:
            args = {}
        case _:
            return None
    return tool_call(name=name, args=args, id=f"call_{uuid.uuid4().hex[:16]}"), closed.end()
