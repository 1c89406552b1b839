"""Reflection on a lost episode: the signs of failure that code finds, the episode as a model
reads it, and the check of what the model then says against what really happened."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from typing_extensions import TypedDict

from mpr.conversations.episodes import conversation_of
from mpr.errors import ContextOverflow, ModelError
from mpr.memory.learning.calls import reflect as on_calls
from mpr.memory.learning.calls.reflect import instructions_in
from mpr.memory.learning.calls.transcripts import describe_conversation
from mpr.memory.rules.game_facts import Trail, goal_of
from mpr.models.chat import Chat, Prompts, ask
from mpr.models.replies import read_json
from mpr.records import Episode, Json, Lesson, Message, Signal, Step, Try
from mpr.text import one_line, quoted

REPEATS = 3
LONGEST_CYCLE = 4
HINTS = ("no_effect", "loop")
"""The signals that a reflector is told of. It reads rejections in their place, and `ignored`
is as common in wins as in losses. The debugger shows them all."""

_STEP = re.compile(r"\bsteps? #?(\d{1,6})\b")
_NUMBERED = re.compile(r"\b([a-z]+) (\d+)\b")
# "the door 2" names a thing; "the last 5 steps" and "with only 3 left" count something.
_NAMED_THING = re.compile(
    r"\b(?:the|an?|go to|from|with) ([a-z]{3,}) (\d)\b(?![-\u2013]| [a-z]+s\b)"
)
_COUNTING = {"step", "steps", "first", "last", "next", "final", "other", "same", "remaining",
             "only", "about", "just", "all", "task", "rule", "attempt", "priority"}  # fmt: skip


def cycle_length(steps: Sequence[Step]) -> int | None:
    """The length of a cycle of actions and observations that the episode ends in, if it does."""
    tail = [(s["action"], s["result"]["text"]) for s in steps[-REPEATS * LONGEST_CYCLE :]]
    for length in range(1, LONGEST_CYCLE + 1):
        if len(tail) >= REPEATS * length and tail[-REPEATS * length :] == tail[-length:] * REPEATS:
            return length
    return None


def signals_of(episode: Episode) -> list[Signal]:
    signals = [*_from_steps(episode)]
    if episode["outcome"] == "lost" and "actions" in episode["start"]:
        signals += _ignored(Trail.of(episode))
    return sorted(signals, key=lambda signal: signal["step"])


def _from_steps(episode: Episode) -> Iterator[Signal]:
    steps = episode["steps"]
    times: dict[tuple[str, str], int] = {}
    for number, step in enumerate(steps, 1):
        if step["result"].get("no_effect"):
            yield Signal(kind="no_effect", step=number, detail=f"`{step['action']}` had no effect")
        pair = (step["action"], step["result"]["text"])
        times[pair] = times.get(pair, 0) + 1
        if times[pair] == REPEATS:
            detail = f"`{step['action']}` gave the same result for the third time"
            yield Signal(kind="loop", step=number, detail=detail)
    for number, tries in enumerate([*(step["tries"] for step in steps), episode["unfinished"]], 1):
        for each in tries:
            if each["rejection"] and each["rejection"]["layer"] == "reply":
                yield Signal(kind="unreadable", step=number, detail="the reply held no action")
            elif each["rejection"]:
                detail = f"`{each['action']}` was rejected: {each['rejection']['reason']}"
                yield Signal(kind="rejected", step=number, detail=detail)


def _ignored(trail: Trail) -> Iterator[Signal]:
    """Actions on things that the task names, which were on offer and never taken."""
    covered = set()
    for moment in trail.moments:
        about = moment.situation.about(moment.action)
        covered.add((about["name"], *about["kinds"].values()))
    for number, moment in enumerate(trail.moments, 1):
        for action in moment.situation.offered or ():
            about = moment.situation.about(action)
            if about["named"] and (key := (about["name"], *about["kinds"].values())) not in covered:
                covered.add(key)
                detail = f"`{action}` was on offer, involves what the task names, and was not taken"
                yield Signal(kind="ignored", step=number, detail=detail)


def ungrounded(episode: Episode, reflection: str, blamed: int | None) -> str | None:
    """What the reflection cites that is not in the trajectory, or None if it is all there."""
    text = reflection.lower()
    last = len(episode["steps"]) + bool(episode["unfinished"])
    cited = [int(number) for number in _STEP.findall(text)] + ([] if blamed is None else [blamed])
    for number in cited:
        if not 1 <= number <= last:
            return f"It cites step {number}, and the episode has {last}."
    # Only a game has numbered things. Elsewhere, "a limit of 500" is prose.
    if "actions" not in episode["start"] and not episode["start"].get("syntax"):
        return None
    seen = [episode["start"], *(step["result"] for step in episode["steps"])]
    parts = [part for each in seen for part in (each["text"], *each.get("actions", ()))]
    parts += [step["action"] for step in episode["steps"]] + [episode["start"].get("task", "")]
    parts += [signal["detail"] for signal in episode["signals"]] + [episode["stop"]]
    tries = [each for step in episode["steps"] for each in step["tries"]] + episode["unfinished"]
    parts += [each["thought"] for each in tries] + [r["text"] for r in episode["rules"].values()]
    things = set(_NUMBERED.findall("\n".join(parts).lower()))
    kinds = {kind for kind, _ in things}
    mentioned = [pair for pair in _NUMBERED.findall(text) if pair[0] in kinds]
    for kind, number in mentioned + _NAMED_THING.findall(text):
        # In a world without numbered things, a word before a number is only prose.
        if things and kind not in _COUNTING and (kind, number) not in things:
            return f"It cites `{kind} {number}`, which is not in the trajectory."
    return None


CHARS_A_STEP = 2500
HINTS_OF_A_KIND = 3

render = Prompts(__file__)


class Background(TypedDict, total=False):
    """What the agent met on other tasks, for the reflector and the distiller to generalise from."""

    goals: list[str]
    wins: list[tuple[str, list[str]]]


def describe(episode: Episode, background: Background, limit: int, plain: bool = False) -> str:
    """Without its middle if it has over `limit` steps. `plain` adds nothing to what happened."""
    if conversation := conversation_of(episode):
        # The paper's loop reads an episode of tool calls here too.
        room = limit * CHARS_A_STEP
        instructions = quoted(instructions_in(conversation), room // 2)
        return f"Instructions: {instructions}\n{describe_conversation(conversation, room)}"
    steps = episode["steps"]
    # A few long observations get the room that many short ones would have had.
    width = max(240, 10 * limit, 100 * limit // max(1, len(steps)))
    lines = [_step(number, step, width, plain) for number, step in enumerate(steps, 1)]
    if len(lines) > limit:
        lines[limit // 2 : -limit // 2] = [f"({len(lines) - limit} steps left out)"]
    if episode["unfinished"]:
        lines.append(_numbered(len(steps) + 1, [*_tries(episode["unfinished"], width)]))
    hinted = not plain and episode["outcome"] == "lost"
    by_kind = ([s for s in episode["signals"] if s["kind"] == kind] for kind in HINTS if hinted)
    hints = [signal for signals in by_kind for signal in signals[:HINTS_OF_A_KIND]]
    return render(
        "episode",
        goal=goal_of(episode["start"]),
        start=episode["start"]["text"],
        steps=lines,
        outcome=_outcome(episode),
        rules=[] if plain else _rules_met(episode)[:limit],
        signals=sorted(hints, key=lambda signal: signal["step"]),
        wins=background.get("wins", []),
    )


def _step(number: int, step: Step, width: int, plain: bool) -> str:
    line = f"{quoted(step['action'], 400)} -> {quoted(step['result']['text'], width)}"
    if step["by"] in ("fallback", "user"):
        line += f" [not its own choice: {step['by']}]"
    if step["fired"] and not plain:
        line += f" [choices: {step['choices']}; last rule applied: {step['fired'][-1]}]"
    if step["shadow"] and not plain:
        line += f" [went against: {', '.join(step['shadow'][:3])}]"
    return _numbered(number, [*_tries(step["tries"], width), line])


def _numbered(number: int, lines: Sequence[str]) -> str:
    return f"{number}. " + "\n   ".join(lines)


def _tries(tries: Sequence[Try], width: int) -> Iterator[str]:
    for each in tries:
        if each["thought"]:
            yield f"Thought: {quoted(each['thought'], width // 2)}"
        if rejection := each["rejection"]:
            what = f"`{quoted(each['action'], 200)}`" if each["action"] else "Its reply"
            yield f"{what} was not executed: {quoted(rejection['reason'], 200)}"


def _outcome(episode: Episode) -> str:
    outcome, stop, steps = episode["outcome"], episode["stop"], len(episode["steps"])
    why = "" if stop == outcome else f" ({stop})"
    return f"{outcome}{why}, after {steps} of at most {episode['settings']['max_steps']} steps"


def _rules_met(episode: Episode) -> list[str]:
    """Those in its prompt, and then those that the steps name."""
    steps, met = episode["steps"], dict[str, str]()
    for number, step in enumerate(steps, 1):
        for hit in step["recall"]["injected"] if step["recall"] else ():
            met[hit["id"]] = f"in its prompt from step {number}"
    for step in steps:
        for id_ in (*step["fired"][-1:], *step["shadow"][:3]):
            met.setdefault(id_, "not in its prompt")
    rules = episode["rules"]
    known = ((id_, where) for id_, where in met.items() if id_ in rules)
    return [f"{id_} ({where}): {quoted(rules[id_]['text'], 300)}" for id_, where in known]


T = TypeVar("T")
STEPS_SHOWN = (60, 24, 8, 2)
SENTENCE = {"type": "string", "minLength": 10, "maxLength": 200}


def reflect(chat: Chat, episode: Episode, background: Background) -> Lesson:
    if conversation := conversation_of(episode):
        lesson = on_calls.reflect(chat, conversation)
        # The last step that it may blame is the agent's answer, which is no step of the episode.
        is_step = (lesson["blamed"] or 0) <= len(episode["steps"])
        return lesson if is_step else lesson | {"blamed": None}
    step = {"type": "integer", "minimum": 1, "maximum": max(1, len(episode["steps"]))}
    fields = {"step": step, "cause": SENTENCE, "lesson": SENTENCE}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    retried = reads_notes(episode["settings"])
    system = render("reflector", local=chat.local, retried=retried)

    def prompt(steps: int) -> list[Message]:
        return [
            Message(role="system", content=system),
            Message(role="user", content=describe(episode, background, steps)),
        ]

    call = within_context(lambda steps: ask(chat, "reflector", prompt(steps), [], schema=schema))
    reflection, blamed = read_reflection(call["reply"])
    problem = ungrounded(episode, reflection, blamed) if reflection else "It says nothing."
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
