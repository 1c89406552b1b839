"""What a rule would have done in past episodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import log

from mpr.memory.rules.conditions import applies, condition, matching
from mpr.memory.rules.facts import Moment, Trail
from mpr.memory.rules.guard import Guard
from mpr.memory.rules.power import Policy, in_order
from mpr.rule import Rule, StoredRule

# With fewer tasks than this, two different rules often agree by chance.
TASKS_TO_CALL_ALIKE = 10


def matches_at(rule: Rule, moment: Moment) -> list[str]:
    """The actions that the rule matches: among those on offer, or else the one that was taken."""
    if moment.situation.offered is not None:
        return matching(rule, moment.situation)
    return [moment.action] if applies(rule, moment.situation, moment.action) else []


def fires_in(rule: Rule, trails: Iterable[Trail]) -> bool:
    return any(matches_at(rule, moment) for trail in trails for moment in trail.moments)


def blocked_win(rule: Rule, wins: Iterable[Trail]) -> tuple[str, str] | None:
    """For a `forbid` that blocks a step of a known win: that episode, and the reason in words."""
    for trail in wins if rule.effect == "forbid" else ():
        for moment in trail.moments:
            if not moment.result.get("no_effect") and applies(
                rule, moment.situation, moment.action
            ):
                reason = (
                    f"Back-test: it blocks `{moment.action}`, which the win {trail.episode} needed."
                )
                return trail.episode, reason
    return None


def disagreement(rules: Iterable[StoredRule], wins: Iterable[Trail]) -> dict[str, float]:
    """For each `prefer`: how much likelier, in nats, the wins' steps are without it, to an actor
    that picks at random under the rules."""
    ordered, gains = in_order(rules), defaultdict[str, float](float)
    for moment in (moment for trail in wins for moment in trail.moments):
        guard = Guard(Policy(enforced=ordered), moment.situation)
        # Only the one that decided a step can change it.
        if rule := guard.preferred:
            others = Policy(enforced=[other for other in ordered if other is not rule])
            without = _likelihood(Guard(others, moment.situation), moment.action)
            gains[rule.id] += without - _likelihood(guard, moment.action)
    return gains


def _likelihood(guard: Guard, action: str) -> float:
    allowed, parse = guard.allowed or [action], guard.situation.syntax.parse
    # A plan hides the search that found it, so the same action elsewhere is partly right.
    similar = sum(parse(other).name == parse(action).name for other in allowed)
    return log(((action in allowed) + 0.1 * similar) / len(allowed) + 0.002)


def behaviour(rule: Rule, trails: Sequence[Trail]) -> Iterator[tuple[str, str, int, list[str]]]:
    for trail in trails:
        for index, moment in enumerate(trail.moments):
            if matches := matches_at(rule, moment):
                yield trail.task, trail.episode, index, matches


def alike(a: Rule, b: Rule, trails: Sequence[Trail]) -> bool:
    """Whether two executable rules do the same wherever they have been seen."""
    if (a.effect, a.action) != (b.effect, b.action):
        return False
    if a.effect == "prefer" and a.priority != b.priority:
        return False
    if a.when == b.when:
        return True
    seen = list(behaviour(a, trails))
    if not seen or seen != list(behaviour(b, trails)):
        return False
    return _terms(a) == _terms(b) or len({task for task, *_ in seen}) >= TASKS_TO_CALL_ALIKE


def _terms(rule: Rule) -> object:
    return rule.when and (condition(rule.when).paths, condition(rule.when).constants)
