"""Paired trials: the same tasks and seeds, played with one set of rules and with another.

Rules help in sets, and one alone often changes no outcome. So a proposal is tried as a set, and
then pruned.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt

from mpr.memory.learning.backtest import disagreement
from mpr.memory.rules.facts import Trail
from mpr.rule import Evidence, StoredRule

SPEED_BONUS = 0.3
"""A win in no steps is worth this much more than a win at the step limit."""
FIRST_LOOK = 10
"""Tasks replayed without a rule before the others are paid for."""
DISAGREEMENT = 2.0
"""A rule is suspect if known wins are this much likelier, in nats, without it."""
MAX_PASSES = 3
DECISIVE = 2.0
"""A set that leads by this many standard errors is not compared on further tasks."""


@dataclass(frozen=True)
class Result:
    episode: str
    won: bool
    steps_used: float
    """As a share of the step limit."""
    evidence: Mapping[str, Evidence]
    """By rule id, for the rules that fired."""

    @property
    def score(self) -> float:
        return self.won * (1 + SPEED_BONUS * (1 - self.steps_used))


Results = Mapping[str, Result]
Play = Callable[[Sequence[StoredRule], Sequence[str]], Results]


class OutOfTrials(Exception):
    """The cap on trial episodes is reached."""


@dataclass(frozen=True)
class Contender:
    rules: Sequence[StoredRule]
    results: Results
    dropped: Mapping[str, str] = field(default_factory=dict)
    """Rule id -> why it was pruned."""

    @property
    def wins(self) -> int:
        return sum(result.won for result in self.results.values())


def lead(a: Results, b: Results) -> float:
    """How far `a` is ahead of `b` on `a`'s tasks, in standard errors of the paired difference."""
    differences = [result.score - b[task].score for task, result in a.items()]
    spread = sqrt(sum(difference**2 for difference in differences))
    return sum(differences) / spread if spread else 0.0


def contend(
    rules: Sequence[StoredRule], tasks: Sequence[str], play: Play, wins: Sequence[Trail]
) -> Contender:
    """The best subset of `rules` that can be found within the cap. A mined list is kept whole: it
    was fitted as a whole, and what it loses is mended by more plans."""
    best = Contender(rules, play(rules, tasks))
    winnable = {trail.task for trail in wins}
    try:
        # Several harmful rules hide each other in play. Known wins expose them all at once.
        if suspects := _suspects(rules, wins):
            best = _without(best, suspects, play, winnable) or best
        # So do those that block one kind of task, of which no win is known yet.
        if len(blockers := _only_in_losses(best)) > 1:
            best = _without(best, blockers, play, winnable) or best
        for _ in range(MAX_PASSES):
            before = best
            for rule in before.rules:
                if _prunable(rule):
                    best = _without(best, [rule], play, winnable) or best
            if best is before:
                break
    except OutOfTrials:
        pass
    return best


def defend(rules: Sequence[StoredRule], challenger: Contender, play: Play) -> Contender:
    """The rules in force, on as many of the challenger's tasks as it takes to see it ahead."""
    tasks, results = list(challenger.results), dict[str, Result]()
    for start in range(0, len(tasks), FIRST_LOOK):
        results |= play(rules, tasks[start : start + FIRST_LOOK])
        if lead(results, challenger.results) <= -DECISIVE:
            break
    return Contender(rules, results)


def _prunable(rule: StoredRule) -> bool:
    return not rule.approved and not rule.from_miner


def _suspects(rules: Sequence[StoredRule], wins: Sequence[Trail]) -> list[StoredRule]:
    kept, suspects = list(rules), list[StoredRule]()
    while True:
        gains = disagreement(kept, wins)
        open_ = [r for r in kept if _prunable(r) and gains.get(r.id, 0) >= DISAGREEMENT]
        if not open_:
            return suspects
        suspects.append(max(open_, key=lambda rule: gains[rule.id]))
        kept.remove(suspects[-1])


def _only_in_losses(contender: Contender) -> list[StoredRule]:
    results = contender.results.values()
    ids = {id_ for result in results for id_ in result.evidence}
    ids -= {id_ for result in results if result.won for id_ in result.evidence}
    written = [rule for rule in contender.rules if _prunable(rule)]
    return [rule for rule in written if rule.effect == "forbid" and rule.id in ids]


def _without(
    best: Contender, removed: Sequence[StoredRule], play: Play, winnable: Collection[str]
) -> Contender | None:
    """The set without some rules, if it plays better. Only tasks where they fired can differ."""
    ids = {rule.id for rule in removed}
    rules = [rule for rule in best.rules if rule.id not in ids]
    tasks = [task for task, result in best.results.items() if ids & result.evidence.keys()]
    lost = [task for task in tasks if not best.results[task].won]
    lost.sort(key=lambda task: task not in winnable)
    first = lost[:FIRST_LOOK]
    if not first or not any(result.won for result in play(rules, first).values()):
        return None
    results: dict[str, Result] = {}
    # Replaying only losses flatters any change, so wins come next, a few at a time.
    queue = first + [task for task in tasks if task not in lost] + lost[len(first) :]
    for start in range(0, len(queue), FIRST_LOOK):
        results |= play(rules, queue[start : start + FIRST_LOOK])
        if lead(results, best.results) < 0 and start:
            return None
    if lead(results, best.results) < 1:
        return None
    better = Contender(rules, {**best.results, **results})
    reason = (
        f"Trial: {better.wins} of {len(best.results)} tasks won without it, {best.wins} with it."
    )
    return Contender(rules, better.results, {**best.dropped, **dict.fromkeys(ids, reason)})
