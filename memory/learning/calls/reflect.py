"""Reflection on failed conversations: which call was wrong, why, and what would have prevented it.

A live agent's learner asks about one conversation, and `mpr learn` about several at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from typing_extensions import TypedDict

from mpr.conversations.model import Conversation
from mpr.memory.learning.calls.corpus import Corpus, texts_by
from mpr.memory.learning.calls.prompting import ROOMS, Case, Prompt, fill, render, within_context
from mpr.memory.learning.calls.transcripts import (
    describe_conversation,
    describe_tool,
    outline_conversation,
    steps_of,
)
from mpr.models.chat import Chat, ask
from mpr.models.replies import read_json
from mpr.records import Json, Lesson, Message
from mpr.text import one_line, quoted

MAX_BATCH = 12
"""More conversations than this in one prompt are read with less care."""
_SENTENCE = {"type": "string", "minLength": 10, "maxLength": 200}


class Finding(TypedDict):
    """A model's view of one failed conversation."""

    events: list[int]
    """The calls that should not have been made. Empty if the fault is in what the agent said or
    left undone."""
    cause: str
    lesson: str
    """Empty if nothing that holds for other users would have prevented it."""


@dataclass(frozen=True)
class Reflector:
    corpus: Corpus
    policy: str
    acting: Sequence[str] = ()
    """The tools that change something."""

    def batches(self, ids: Iterable[str], count: int) -> list[list[str]]:
        return in_batches(ids, lambda id: self._case(id, ROOMS[0])[1], self.policy, count)

    def prompt(self, ids: Sequence[str], room: int) -> Prompt:
        cases = (self._case(id, room) for id in ids)
        return fill("reflector", cases, room, self.policy, one=False, own=None, tools=[])

    def read(self, ids: Sequence[str], reply: str, shown: Sequence[str]) -> dict[str, Finding]:
        conversations = self.corpus.conversations
        return {id: finding_of(item, conversations[id]) for id, item in numbered(reply, shown)}

    def _case(self, id: str, room: int) -> Case:
        corpus, chars = self.corpus, chars_for_one(room)
        parts = [describe_conversation(corpus.masked(id), chars, self.acting)]
        if other := corpus.counterpart(corpus.trails[id]):
            outline = outline_conversation(corpus.masked(other.episode), 2000, self.acting)
            parts += ["The passed conversation that is most like it:", outline]
        return id, "\n".join(parts)


def reflect(chat: Chat, conversation: Conversation, instructions: str | None = None) -> Lesson:
    """On one conversation. `instructions` replace ours, but for the format of the reply."""
    count = len(steps_of(conversation))
    step = {"type": "integer", "minimum": 1, "maximum": max(1, count)}
    fields = {"step": step, "cause": _SENTENCE, "lesson": _SENTENCE}
    schema = {"type": "object", "properties": fields, "required": list(fields)}

    def prompt(room: int) -> list[Message]:
        described = conversation.get("tools", {}).items()
        width = max(150, room // (8 * max(1, len(described))))
        tools = [quoted(f"{name}: {tool['description']}", width) for name, tool in described]
        cases = [(conversation["id"], describe_conversation(conversation, room))]
        values = {"one": True, "own": instructions, "local": chat.local, "tools": tools}
        return fill("reflector", cases, room, instructions_in(conversation), **values).messages

    call = within_context(lambda room: ask(chat, "reflector", prompt(room), [], schema=schema))
    # A reply in prose is a reflection too.
    found = read_json(call["reply"]) or {"cause": call["reply"].rpartition("</think>")[2]}
    reflection = one_line(f"{text_of(found, 'cause', 2000)} {text_of(found, 'lesson', 2000)}", 2000)
    cited = next(iter(_steps(found)), None)
    ungrounded = None if reflection else "It says nothing."
    if cited is not None and not 1 <= cited <= count:
        ungrounded = f"It cites step {cited}, and the conversation has {count}."
    return Lesson(
        reflection=reflection,
        blamed=cited,
        cited=cited,
        ungrounded=ungrounded,
        edits=[],
        problems=[],
        calls=[call],
    )


def survey_prompt(corpus: Corpus, room: int) -> Prompt:
    """Asks which tools change something. Only their calls are suspected, and given rules."""
    width = min(300, room // (4 * len(corpus.tools)))
    tools = [
        describe_tool(name, tool, corpus.worked.get(name, []), corpus.results[name], width)
        for name, tool in corpus.tools.items()
    ]
    return Prompt([Message(role="user", content=render("survey", tools=tools))], [])


def read_survey(corpus: Corpus, reply: str, shown: Sequence[str]) -> list[str]:
    """A reply that names no list leaves all tools in."""
    named = (read_json(reply) or {}).get("tools")
    return [name for name in corpus.tools if not isinstance(named, list) or name in named]


def instructions_in(conversation: Conversation) -> str:
    """The latest system prompt, which may have come in two parts."""
    return "\n".join(list(dict.fromkeys(texts_by("system", conversation)))[-2:])


def chars_for_one(room: int) -> int:
    """Of a prompt about several conversations."""
    return max(room // 6, 2500)


def in_batches(
    ids: Iterable[str], text_for: Callable[[str], str], policy: str, count: int
) -> list[list[str]]:
    """The first conversations, in at most `count` lists that each fit one prompt."""
    room = max(ROOMS[0] - len(policy) - 5000, ROOMS[0] // 2)
    batches: list[list[str]] = []
    left = 0
    for id in ids:
        size = len(text_for(id))
        if size > left or len(batches[-1]) == MAX_BATCH:
            if len(batches) >= count:
                break
            batches.append([])
            left = room
        batches[-1].append(id)
        left -= size
    return batches


def numbered(reply: str, shown: Sequence[str]) -> Iterator[tuple[str, Json]]:
    """Each conversation that a reply speaks of, with what it says."""
    found = read_json(reply) or {}
    items = found.get("conversations", [{"number": 1, **found}] if len(shown) == 1 else [])
    for item in items if found and isinstance(items, list) else ():
        number = _whole(item.get("number")) if isinstance(item, dict) else None
        if number is not None and 1 <= number <= len(shown):
            yield shown[number - 1], item


def finding_of(item: Json, conversation: Conversation) -> Finding:
    steps = steps_of(conversation)
    cited = [steps[step - 1] for step in _steps(item) if 1 <= step <= len(steps)]
    calls = [index for index in cited if conversation["events"][index]["type"] == "call"]
    return Finding(events=calls, cause=text_of(item, "cause"), lesson=text_of(item, "lesson"))


def text_of(item: Json, name: str, limit: int = 500) -> str:
    return one_line(item[name], limit) if isinstance(item.get(name), str) else ""


def _steps(item: Json) -> list[int]:
    given = item.get("steps", item.get("step"))
    numbers = map(_whole, given if isinstance(given, list) else [given])
    return [number for number in numbers if number is not None]


def _whole(value: Any) -> int | None:
    return int(text) if (text := str(value)).isdecimal() and len(text) < 9 else None
