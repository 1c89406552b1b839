"""Where to look next, when no rule about the task applies.

Plans cannot teach this, since shortening drops the search. It comes from all that was seen on the
way, in wins and losses, whether or not that task asked for it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import floor, log2
from typing import NamedTuple

from mpr.memory.mining.habits import Habits
from mpr.memory.mining.literals import (
    LEADS,
    MIN_TASKS,
    UNTRIED,
    Literal,
    asks_for,
    is_name,
    kind_in,
)
from mpr.text import words_of

LIKELY = 0.2
"""Finds for each step, from which a kind of place is singled out for a kind of thing."""
RARE = 1 / 64
"""Below this many finds for each step, all kinds of place are alike."""
DOUBT = 2
"""Fruitless steps added to each count, so that one lucky look does not decide."""
MAX_THINGS = 20


class Hint(NamedTuple):
    name: str
    literals: tuple[Literal, ...]
    built_in: bool


def search_order(habits: Habits) -> list[Hint]:
    """Preferences, strongest first. The searching action with the most choices moves between
    places, and the others look further into the place at hand."""
    names = sorted(habits.searching, key=lambda name: (habits.breadth[name], name))
    if not names:
        return []
    *further, move = names
    role = habits.place_role.get(move, "")
    rated = sorted(_rated(habits, role), key=lambda each: -each[0]) if is_name(role) else []
    return [
        *(Hint(name, (UNTRIED,), True) for name in further),
        *([Hint(move, (LEADS,), True)] if role else []),
        *(Hint(move, (*literals, UNTRIED), False) for _, literals in rated),
        Hint(move, (UNTRIED,), True),
    ]


def _rated(habits: Habits, role: str) -> Iterator[tuple[float, tuple[Literal, ...]]]:
    """Tests of a place, each with how often a step spent there finds the thing that is sought."""
    things: defaultdict[str, set[str]] = defaultdict(set)
    for (task, _), look in habits.looks.items():
        things[task] |= look.found
    spent: defaultdict[str, Counter[str]] = defaultdict(Counter)
    finds: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (task, _), look in habits.looks.items():
        # A place that lacks a thing counts against it only in tasks that have the thing at all.
        spent[look.kind].update(dict.fromkeys(things[task], look.steps))
        finds[look.kind].update(look.found)
    tiers: defaultdict[int, list[str]] = defaultdict(list)
    for kind, steps in sorted(spent.items()):
        usual = finds[kind].total() / (steps.total() + DOUBT)
        if usual >= RARE:
            tiers[floor(log2(usual))].append(kind)
        rates = {
            thing: rate
            for thing, count in sorted(finds[kind].items())
            if count >= MIN_TASKS
            and words_of(thing) == (thing.lower(),)
            and (rate := count / (steps[thing] + DOUBT)) >= max(LIKELY, 2 * usual)
        }
        if best := sorted(rates, key=lambda thing: -rates[thing])[:MAX_THINGS]:
            mean = sum(rates[thing] for thing in best) / len(best)
            yield mean, (kind_in(role, [kind]), asks_for(sorted(map(str.lower, best))))
    for tier, kinds in tiers.items():
        yield 2 ** (tier + 0.5), (kind_in(role, kinds[:MAX_THINGS]),)
