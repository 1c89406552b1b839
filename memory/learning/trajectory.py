"""An episode as the reflector and the distiller read it."""

from collections.abc import Iterator, Sequence

from typing_extensions import TypedDict

from mpr.conversations.episodes import conversation_of
from mpr.memory.learning.signals import HINTS
from mpr.memory.learning.transcripts import describe_conversation
from mpr.memory.rules.facts import goal_of
from mpr.models.asking import Prompts
from mpr.records import Episode, Step, Try
from mpr.text import quoted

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
        return describe_conversation(conversation, limit * CHARS_A_STEP)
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
