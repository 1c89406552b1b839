"""The rules for an attempt while mining. Enforcing the same ones always would lock in mistakes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from mpr.memory.mining.habits import Habits
from mpr.memory.mining.literals import is_name, kind_in
from mpr.memory.mining.miner import NO_REPEATS, names_in
from mpr.memory.rules.game_facts import Trail
from mpr.rule import StoredRule
from mpr.text import words_of

RELAX = 0.05
"""The chance that a rule is left out of one retry."""
EXPERIMENT, IF_MENTIONED = 0.5, 0.85
"""The chance that a retry goes looking for an action that most wins did without, and that
chance if the task mentions one. Some retries stay plain, in case the experiment is what fails."""
MENTIONED_WEIGHT = 10
FEW_KINDS = 2
"""An action that was only ever offered on this few kinds of place is looked for at those."""
GUESS = 0.8
"""The chance that an attempt is guided by guesses, while there is no plan."""
GUESS_AGAIN = 0.2
"""The chance that a retry still assumes that tasks name what matters, after a round of no win."""
FIRST = 10**6


def explore(
    rules: Sequence[StoredRule],
    plans: Sequence[Trail],
    habits: Habits,
    task: str,
    goal: str,
    random: Random,
) -> list[StoredRule]:
    rules = [rule for rule in rules if random.random() >= RELAX]
    if not plans:
        retry = task in habits.met
        trusted = not retry or random.random() < GUESS_AGAIN
        return [*rules, *_guesses(habits, trusted)] if random.random() < GUESS else rules
    uses = names_in(plans)
    for name in sorted(habits.quoted - habits.lasting):
        if uses[name] < len(plans) / 2 and random.random() < EXPERIMENT:
            rules = [*(rule for rule in rules if rule.action != name), *_as_quoted(name)]
    rare = sorted(
        name
        for name, roles in habits.offered.items()
        if uses[name] < len(plans) / 2
        and (name in habits.lasting or not habits.tried.get(name))
        and all(kinds & habits.met[task] for kinds in roles.values())
    )
    weights = [MENTIONED_WEIGHT if name in words_of(goal) else 1 for name in rare]
    if not rare or random.random() >= (IF_MENTIONED if MENTIONED_WEIGHT in weights else EXPERIMENT):
        return rules
    name = random.choices(rare, weights)[0]
    return [*(rule for rule in rules if rule.action != name), *_looking_for(name, plans, habits)]


def _guesses(habits: Habits, tasks_name_things: bool) -> Iterator[StoredRule]:
    """What is worth assuming until there is a win to learn from."""
    yield NO_REPEATS
    for name in sorted(habits.tried.keys() - habits.enabling - habits.lasting - habits.revealing):
        if name in habits.quoted:
            yield from _as_quoted(name)
        else:
            text = f"skip `{name}`, which has changed nothing."
            yield _rule(f"idle-{name}", text, "forbid", name)
    for name in sorted(habits.lasting) if tasks_name_things else ():
        yield from _only_named(name, habits)


def _as_quoted(name: str) -> Iterator[StoredRule]:
    """An action may show its effect only in the verdict. The task's words are then the one lead."""
    text = f"`{name}` each thing that the task quotes."
    when = "size(action.quoted) > 0 && action.repeats == 0"
    yield _rule(f"quoted-{name}", text, "prefer", name, when=when, priority=FIRST)
    text = f"`{name}` nothing that the task does not quote."
    yield _rule(f"unquoted-{name}", text, "forbid", name, when="size(action.quoted) == 0")


def _only_named(name: str, habits: Habits) -> Iterator[StoredRule]:
    roles = list(habits.offered.get(name, ()))
    if roles and roles[0] in habits.named[name]:
        unnamed = f"!({json.dumps(roles[0])} in action.named)"
        text = f"`{name}` only what the task names."
        yield _rule(f"named-{name}", text, "forbid", name, when=unnamed)
        text = f"`{name}` at once where the task names all that it involves."
        fits = f"size(action.named) == {len(roles)} && !({json.dumps(name)} in action.handled)"
        yield _rule(f"fitting-{name}", text, "prefer", name, when=fits)


def _looking_for(name: str, plans: Sequence[Trail], habits: Habits) -> Iterator[StoredRule]:
    roles, needs = habits.offered[name], habits.needs[name]
    pending = f"!({json.dumps(name)} in done)"
    sites = {kind for kinds in roles.values() if len(kinds) <= FEW_KINDS for kind in kinds}
    # An action that is on offer almost anywhere would be spent at the first place, to no purpose.
    as_named = bool(roles) and not sites and roles.keys() <= habits.named[name]
    when = pending + f" && size(action.named) == {len(roles)}" * as_named
    text = f"try `{name}`, which most wins did without."
    yield _rule("new", text, "prefer", name, when=when, priority=FIRST)

    # A known way to finish would be taken before the new action turned up. What ends one kind of
    # task may be the way to that action in another, though, and must not wait for it.
    last = {plan.moments[-1].situation.about(plan.moments[-1].action)["name"] for plan in plans}
    for ending in sorted(last - needs - habits.searching - {name}):
        text = f"put off `{ending}`, which ends tasks, until `{name}` has been tried."
        yield _rule(f"wait-{ending}", text, "forbid", ending, when=pending)

    ready = [f"{json.dumps(each)} in done" for each in sorted(needs & habits.lasting)]
    for move, role in sorted(habits.place_role.items()):
        kinds = sorted(sites & habits.offered.get(move, defaultdict(set)).get(role, set()))
        if move in habits.searching and is_name(role) and (kinds or as_named):
            there = kind_in(role, kinds).cel if kinds else f"{json.dumps(role)} in action.named"
            when, text = " && ".join([pending, *ready, there]), f"`{move}` where `{name}` may work."
            # Looking into the place at hand comes before moving on to another.
            priority = FIRST - habits.breadth[move]
            yield _rule(f"site-{move}", text, "prefer", move, when=when, priority=priority)


def _rule(key: str, text: str, effect: Any, name: str, **more: Any) -> StoredRule:
    text = f"Exploring: {text}"
    return StoredRule(
        id=f"explore-{key}", text=text, effect=effect, action=name, source="built-in", **more
    )
