"""Rules from evidence alone: no model, and no knowledge of the domain."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from mpr.memory.mining.literals import Literal, action_literals
from mpr.memory.mining.ranking import Table, learn_preferences
from mpr.memory.rules.facts import Trail
from mpr.rule import MAX_TEXT, Rule
from mpr.syntax import Syntax

TASKS_TO_FORBID = 5
"""A `forbid` needs this many tasks in which the actor did what it forbids."""
CHANCE_USES = 3.0
"""...and plans that would have done it about this often, were its condition irrelevant."""


@dataclass
class Habits:
    """What the actor has been seen to do, in wins and losses alike."""

    tried: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Action name -> the tasks in which it was taken."""
    offered: set[str] = field(default_factory=set)
    lasting: set[str] = field(default_factory=set)
    """Names of actions that have made progress, or ended an episode as a loss."""
    uses: Counter[str] = field(default_factory=Counter)
    reveals: Counter[str] = field(default_factory=Counter)
    """Uses that showed what is at a place for the first time."""
    looped: set[str] = field(default_factory=set)
    """Tasks in which an action was repeated with no progress in between."""

    @property
    def revealing(self) -> set[str]:
        return {name for name, count in self.reveals.items() if count >= self.uses[name] / 4}

    def note(self, trail: Trail) -> None:
        for moment in trail.moments:
            situation = moment.situation
            name = situation.syntax.parse(moment.action).name
            self.tried[name].add(trail.task)
            self.uses[name] += 1
            self.offered.update(situation.by_name)
            fatal = moment.result.get("done") and not moment.result.get("won")
            if fatal or moment.result.get("progress"):
                self.lasting.add(name)
            if moment.result.get("sightings", {}).keys() - situation.sightings.keys():
                self.reveals[name] += 1
            if moment.action in situation.recent:
                self.looped.add(trail.task)


def mine(plans: Sequence[Trail], habits: Habits) -> list[Rule]:
    """Forbid what no plan needs, and prefer what the plans do, from shortened wins."""
    plans = [plan for plan in plans if plan.moments[0].situation.offered is not None]
    if not plans:
        return []
    syntax = plans[0].moments[0].situation.syntax
    used, searching = set(names_in(plans)), habits.revealing - habits.lasting
    idle = sorted(
        name
        for name, tasks in habits.tried.items()
        if len(tasks) >= TASKS_TO_FORBID and name not in used | habits.lasting | habits.revealing
    )
    rules = [
        Rule(
            text=f"Do not use {_form(syntax, name)}: no win needed it.",
            effect="forbid",
            action=name,
        )
        for name in idle
    ]
    for name in sorted(used & habits.lasting):
        if len(habits.tried[name]) >= TASKS_TO_FORBID:
            nevers = _never(name, plans, searching)
            rules += [_rule(syntax, "forbid", name, [never], 0) for never in nevers]
    if len(habits.looped) >= TASKS_TO_FORBID:
        text = "Do not repeat an action until you have made some progress."
        rules.append(Rule(text=text, effect="forbid", when="action.recent", priority=-1))
    preferences = learn_preferences(Table(plans, habits.lasting, searching, idle))
    for position, each in enumerate(preferences):
        rules.append(_rule(syntax, "prefer", each.name, each.literals, len(preferences) - position))
    return rules


def names_in(plans: Sequence[Trail]) -> Counter[str]:
    """For each action name, how many of the plans use it."""
    return Counter(
        name
        for plan in plans
        for name in {moment.situation.syntax.parse(moment.action).name for moment in plan.moments}
    )


def _never(name: str, plans: Sequence[Trail], searching: Collection[str]) -> Iterator[Literal]:
    """Tests that hold for many of the actions on offer, and for none that a plan took."""
    moments = [moment for plan in plans for moment in plan.moments]
    offered = [m.situation.about(a) for m in moments for a in m.situation.by_name.get(name, ())]
    taken = [about for m in moments if (about := m.situation.about(m.action))["name"] == name]
    tasks = len({plan.task for plan in plans if name in names_in([plan])})
    for literal in action_literals(name, plans, searching, with_kinds=False):
        share = sum(bool(literal.test(about)) for about in offered) / len(offered)
        if tasks * share >= CHANCE_USES and not any(literal.test(about) for about in taken):
            yield literal


def _rule(syntax: Syntax, effect: str, name: str, literals: Sequence[Literal], rank: int) -> Rule:
    clauses = [literal.words for literal in literals]
    when = ", ".join(clauses[:-1]) + " and " + clauses[-1] if clauses[1:] else "".join(clauses)
    verb = "Prefer" if effect == "prefer" else "Do not"
    text = f"{verb} {_form(syntax, name)}" + (f" when {when}." if when else ".")
    return Rule.model_validate(
        {
            "text": text[:MAX_TEXT],
            "effect": effect,
            "action": name,
            "when": " && ".join(sorted(literal.cel for literal in literals)),
            "priority": rank,
        }
    )


def _form(syntax: Syntax, name: str) -> str:
    form = syntax.templates.get(name, [name])[0]
    return "`" + re.sub(r"\{(\w+)\}", lambda role: role[1].upper(), form) + "`"
