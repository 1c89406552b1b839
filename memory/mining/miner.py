"""Rules from evidence alone: no model, and no knowledge of the domain."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from mpr.memory.mining.habits import Habits
from mpr.memory.mining.literals import NO_REPEAT, UNTRIED, Literal, action_literals
from mpr.memory.mining.ranking import Table, learn_preferences
from mpr.memory.mining.search import search_order
from mpr.memory.rules.game_facts import Trail
from mpr.rule import MAX_TEXT, Rule, Source, StoredRule, rule_id
from mpr.syntax import Syntax

TASKS_TO_FORBID = 5
"""A `forbid` needs this many tasks in which the actor did what it forbids."""
CHANCE_USES = 3.0
"""...and plans that would have done it about this often, were its condition irrelevant."""
STRAYS = 0.1
"""If at most this share of plans repeat an action, they hold a mistake and its repair."""


def _proposal(source: Source, **fields: object) -> StoredRule:
    rule = Rule.model_validate(fields)
    return StoredRule(id=rule_id(rule), source=source, **dict(rule))


NO_REPEATS = _proposal(
    "built-in",
    text="Do not repeat an action until you have made some progress.",
    effect="forbid",
    when="action.recent",
    priority=-1,
)


def mine(plans: Sequence[Trail], habits: Habits) -> list[StoredRule]:
    """Forbid what no plan needs, prefer what the plans do, and otherwise search."""
    plans = [plan for plan in plans if plan.moments[0].situation.offered is not None]
    if not plans:
        return []
    syntax = plans[0].moments[0].situation.syntax
    used = set(names_in(plans))
    idle = sorted(
        name
        for name, tasks in habits.tried.items()
        if len(tasks) >= TASKS_TO_FORBID and name not in used | habits.lasting | habits.revealing
    )
    unneeded = "Do not use {}: no win needed it."
    rules = [
        _proposal("mined", text=unneeded.format(_form(syntax, name)), effect="forbid", action=name)
        for name in idle
    ]
    for name in sorted(used & habits.lasting):
        if len(habits.tried[name]) >= TASKS_TO_FORBID:
            nevers = _never(name, plans, habits.searching)
            rules += [_rule(syntax, "forbid", name, [never], 0) for never in nevers]
    rules.append(NO_REPEATS)
    hints = search_order(habits)
    direct = [plan for plan in plans if not _repeats(plan)]
    strays = 0 < len(plans) - len(direct) <= STRAYS * len(plans)
    learned = learn_preferences(Table(direct if strays else plans, habits, idle, hints))
    listed = [*((each.name, each.literals, False) for each in learned), *hints]
    for position, (name, literals, built_in) in enumerate(listed):
        source: Source = "built-in" if built_in else "mined"
        # The list is fitted as if nothing were repeated, and the gate will not forbid what a plan
        # did. Without this test, two preferences could send the actor back and forth for ever.
        if strays and UNTRIED not in literals:
            literals = (*literals, NO_REPEAT)
        rules.append(_rule(syntax, "prefer", name, literals, len(listed) - position, source))
    # Of two rules with one condition, only the stronger could ever decide.
    return [rule for rule in rules if rule is next(r for r in rules if r.id == rule.id)]


def names_in(plans: Sequence[Trail]) -> Counter[str]:
    """For each action name, how many of the plans use it."""
    return Counter(
        name
        for plan in plans
        for name in {moment.situation.syntax.parse(moment.action).name for moment in plan.moments}
    )


def _repeats(plan: Trail) -> bool:
    return any(moment.action in moment.situation.recent for moment in plan.moments)


def _never(name: str, plans: Sequence[Trail], searching: Collection[str]) -> Iterator[Literal]:
    """Tests that hold for many of the actions on offer, and for none that a plan took."""
    moments = [moment for plan in plans for moment in plan.moments]
    offered = [m.situation.about(a) for m in moments for a in m.situation.by_name.get(name, ())]
    taken = [about for m in moments if (about := m.situation.about(m.action))["name"] == name]
    tasks = len({plan.task for plan in plans if name in names_in([plan])})
    for literal in action_literals(name, plans, searching, with_kinds=False):
        share = sum(bool(literal.test(about)) for about in offered) / len(offered)
        never = tasks * share >= CHANCE_USES and not any(map(literal.test, taken))
        # That the task names a thing is no reason to avoid it, whatever a few plans suggest.
        if never and not literal.naming:
            yield literal


def _rule(
    syntax: Syntax,
    effect: str,
    name: str,
    literals: Sequence[Literal],
    rank: int,
    source: Source = "mined",
) -> StoredRule:
    clauses = [literal.words for literal in literals]
    when = ", ".join(clauses[:-1]) + " and " + clauses[-1] if clauses[1:] else "".join(clauses)
    verb = "Prefer" if effect == "prefer" else "Do not"
    text = f"{verb} {_form(syntax, name)}" + (f" when {when}." if when else ".")
    cel = " && ".join(sorted(literal.cel for literal in literals))
    return _proposal(
        source, text=text[:MAX_TEXT], effect=effect, action=name, when=cel, priority=rank
    )


def _form(syntax: Syntax, name: str) -> str:
    form = syntax.templates.get(name, [name])[0]
    return "`" + re.sub(r"\{(\w+)\}", lambda role: role[1].upper(), form) + "`"
