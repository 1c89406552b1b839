"""The rules for a retry while mining. Enforcing them all, always, would lock in early mistakes."""

import json
from collections import Counter
from collections.abc import Sequence
from random import Random

from mpr.memory.mining.miner import Habits, names_in
from mpr.memory.rules.facts import Trail
from mpr.memory.rules.words import words_of
from mpr.rule import StoredRule

RELAX = 0.15
"""The chance that a rule is left out of one retry."""
EXPERIMENT = 0.7
"""The chance that a retry goes looking for an action that most wins did without."""
MENTIONED_WEIGHT = 10


def explore(
    rules: Sequence[StoredRule], plans: Sequence[Trail], habits: Habits, goal: str, random: Random
) -> list[StoredRule]:
    uses = names_in(plans)
    # A plan hides the search behind it, so an action that only reveals things is easily missed.
    unused = sorted(habits.revealing - uses.keys()) if plans else []
    rules = [*rules, *(_look_further(name) for name in unused)]
    rare = sorted(
        name
        for name in habits.offered
        if uses[name] < len(plans) / 2 and (name in habits.lasting or not habits.tried.get(name))
    )
    if not rare or random.random() >= EXPERIMENT:
        return [rule for rule in rules if random.random() >= RELAX]
    weights = [MENTIONED_WEIGHT if name in words_of(goal) else 1 for name in rare]
    name = random.choices(rare, weights)[0]
    # Without this, the known way to finish would be taken before the new action turned up.
    last = Counter(p.moments[-1].situation.about(p.moments[-1].action)["name"] for p in plans)
    finishing = max(sorted(last), key=last.__getitem__)
    pending = f"!({json.dumps(name)} in done)"
    return [
        *(rule for rule in rules if rule.action != name and random.random() >= RELAX / 3),
        StoredRule(
            id="explore-new",
            text=f"Exploring: try `{name}`, which most wins did without.",
            effect="prefer",
            action=name,
            when=pending,
            priority=10**6,
            source="mined",
        ),
        StoredRule(
            id="explore-wait",
            text=f"Exploring: put off what usually ends a task until `{name}` has been tried.",
            effect="forbid",
            action=finishing,
            when=pending if finishing != name else "false",
            source="mined",
        ),
    ]


def _look_further(name: str) -> StoredRule:
    return StoredRule(
        id=f"explore-{name}",
        text=f"Exploring: try `{name}`, which has revealed things and which no win has used.",
        effect="prefer",
        action=name,
        when="action.repeats == 0",
        priority=10**5,
        source="mined",
    )
