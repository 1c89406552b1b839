"""Reflection: say why an episode was lost, and which step is to blame."""

from collections.abc import Callable
from typing import TypeVar

from typing_extensions import TypedDict

from mpr.conversations.episodes import conversation_of
from mpr.errors import ContextOverflow, ModelError
from mpr.memory.learning.signals import ungrounded
from mpr.memory.learning.transcripts import describe_conversation, own_step, steps_of
from mpr.memory.rules.facts import goal_of
from mpr.models.asking import Prompts, ask
from mpr.models.chat import Chat
from mpr.models.replies import read_json
from mpr.records import Episode, Lesson, Message, Step
from mpr.text import one_line, quoted

T = TypeVar("T")
STEPS_SHOWN = (60, 24, 8, 2)
CHARS_A_STEP = 2500
SIGNALS_SHOWN = 8
_SENTENCE = {"type": "string", "minLength": 10, "maxLength": 200}


render = Prompts(__file__)


class Background(TypedDict, total=False):
    """What the agent met on other tasks, for the reflector and the distiller to generalise from."""

    goals: list[str]
    wins: list[tuple[str, list[str]]]


def reflect(
    chat: Chat, episode: Episode, background: Background, instructions: str | None = None
) -> Lesson:
    """`instructions` replace ours, but for the lines that ask for the reply's format."""
    conversation = conversation_of(episode)
    count = len(steps_of(conversation)) if conversation else None
    step = {"type": "integer", "minimum": 1, "maximum": max(1, count or len(episode["steps"]))}
    fields = {"step": step, "cause": _SENTENCE, "lesson": _SENTENCE}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    system = render("reflector", local=chat.local, calls=bool(conversation), own=instructions)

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
    if conversation and blamed:
        lesson |= {"cited": blamed, "blamed": own_step(conversation, blamed, episode)}
    return lesson


def within_context(attempt: Callable[[int], T]) -> T:
    """Show fewer and fewer of the episode's steps, until the prompt fits."""
    for steps in STEPS_SHOWN:
        try:
            return attempt(steps)
        except ContextOverflow:
            continue
    raise ModelError("The model's context is too short to learn in. Make it longer.", final=True)


def describe(episode: Episode, background: Background, limit: int) -> str:
    """The episode for a model to read, without its middle if it has over `limit` steps."""
    if conversation := conversation_of(episode):
        return describe_conversation(conversation, limit * CHARS_A_STEP)
    steps = episode["steps"]
    # A few long observations get the room that many short ones would have had.
    width = max(240, 100 * limit // max(1, len(steps)))
    lines = [_line(number, step, width) for number, step in enumerate(steps, 1)]
    if len(lines) > limit:
        lines[limit // 2 : -limit // 2] = [f"({len(lines) - limit} steps left out)"]
    # One signal of each kind first, so that a flood of one kind hides no other.
    first = {signal["kind"]: signal for signal in reversed(episode["signals"])}
    signals = [*first.values(), *(s for s in episode["signals"] if s is not first[s["kind"]])]
    return render(
        "episode",
        goal=goal_of(episode["start"]),
        start=episode["start"]["text"],
        steps=lines,
        stop=episode["stop"],
        signals=sorted(signals[:SIGNALS_SHOWN], key=lambda signal: signal["step"]),
        background=background,
    )


def _line(number: int, step: Step, width: int) -> str:
    line = f"{number}. {quoted(step['action'], 400)} -> {quoted(step['result']['text'], width)}"
    if step["fired"]:
        line += f" [choices: {step['choices']}; last rule applied: {step['fired'][-1]}]"
    return line


def read_reflection(reply: str) -> tuple[str, int | None]:
    """The reflection and the blamed step. A reply in prose is a reflection too."""
    found = read_json(reply)
    if found is None:
        return one_line(reply.rpartition("</think>")[2], 2000), None
    parts = [found.get("cause"), found.get("lesson")]
    step = str(found.get("step", ""))
    text = one_line(" ".join(part for part in parts if isinstance(part, str)), 2000)
    return text, int(step) if step.isdecimal() and len(step) < 9 else None
