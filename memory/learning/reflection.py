"""Reflection: say why an episode was lost, and which step is to blame."""

from collections.abc import Callable
from typing import TypeVar

from mpr.conversations.episodes import conversation_of
from mpr.errors import ContextOverflow, ModelError
from mpr.memory.learning.signals import ungrounded
from mpr.memory.learning.trajectory import Background as Background
from mpr.memory.learning.trajectory import describe, render
from mpr.memory.learning.transcripts import own_step, steps_of
from mpr.models.asking import ask
from mpr.models.chat import Chat
from mpr.models.replies import read_json
from mpr.records import Episode, Json, Lesson, Message
from mpr.text import one_line

T = TypeVar("T")
STEPS_SHOWN = (60, 24, 8, 2)
SENTENCE = {"type": "string", "minLength": 10, "maxLength": 200}


def reflect(
    chat: Chat, episode: Episode, background: Background, instructions: str | None = None
) -> Lesson:
    """`instructions` replace ours, but for the lines that ask for the reply's format."""
    conversation = conversation_of(episode)
    count = len(steps_of(conversation)) if conversation else None
    step = {"type": "integer", "minimum": 1, "maximum": max(1, count or len(episode["steps"]))}
    fields = {"step": step, "cause": SENTENCE, "lesson": SENTENCE}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    retried = not conversation and reads_notes(episode["settings"])
    system = render(
        "reflector", local=chat.local, calls=bool(conversation), own=instructions, retried=retried
    )

    def prompt(steps: int) -> list[Message]:
        return [
            Message(role="system", content=system),
            Message(role="user", content=describe(episode, background, steps)),
        ]

    call = within_context(lambda steps: ask(chat, "reflector", prompt(steps), [], schema=schema))
    reflection, blamed = read_reflection(call["reply"])
    problem = ungrounded(episode, reflection, blamed, count) if reflection else "It says nothing."
    lesson = Lesson(
        reflection=reflection,
        blamed=blamed,
        ungrounded=problem,
        edits=[],
        problems=[],
        calls=[call],
    )
    note = (read_json(call["reply"]) or {}).get("retry")
    if retried and isinstance(note, str) and not ungrounded(episode, note, None):
        lesson["note"] = one_line(note, 1000)
    if conversation and blamed:
        lesson |= {"cited": blamed, "blamed": own_step(conversation, blamed, episode)}
    return lesson


def reads_notes(settings: Json) -> bool:
    """Whether, under an episode's settings, a retry is given the reflections on its task."""
    return settings["learn"] == "lessons" or bool(settings.get("notes"))


def within_context(attempt: Callable[[int], T]) -> T:
    """Show fewer and fewer of the episode's steps, until the prompt fits."""
    for steps in STEPS_SHOWN:
        try:
            return attempt(steps)
        except ContextOverflow:
            continue
    raise ModelError("The model's context is too short to learn in. Make it longer.", final=True)


def read_reflection(reply: str) -> tuple[str, int | None]:
    """The reflection and the blamed step. A reply in prose is a reflection too."""
    found = read_json(reply)
    if found is None:
        return one_line(reply.rpartition("</think>")[2], 2000), None
    parts = [found.get("cause"), found.get("lesson")]
    step = str(found.get("step", ""))
    text = one_line(" ".join(part for part in parts if isinstance(part, str)), 2000)
    return text, int(step) if step.isdecimal() and len(step) < 9 else None
