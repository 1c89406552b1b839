"""Signs of failure, found by code, and the check of a reflection against what really happened."""

import re
from collections.abc import Iterator, Sequence

from mpr.memory.rules.facts import Trail
from mpr.records import Episode, Signal, Step

REPEATS = 3
LONGEST_CYCLE = 4
HINTS = ("no_effect", "loop")
"""The signals that a reflector is told of. It reads rejections in their place, and benchmarks/
hints.py finds `ignored` in every win too. The debugger shows them all."""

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


def ungrounded(
    episode: Episode, reflection: str, blamed: int | None, steps: int | None = None
) -> str | None:
    """What the reflection cites that is not in the trajectory, or None if it is all there.
    `steps` is how many the model was shown, if those were more than the episode's own."""
    text = reflection.lower()
    last = steps or len(episode["steps"]) + bool(episode["unfinished"])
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
