"""What is decided between rounds of training: mined rules are admitted, and all that wait for
a trial get one. A trial plays the same tasks and seeds with one set of rules and with another.

Rules help in sets, and one alone often changes no outcome. So a proposal is tried as a set, and
then pruned.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import sqrt

from mpr.memory.learning.backtest import disagreement
from mpr.memory.learning.gate import Gate
from mpr.memory.learning.outcomes import promote
from mpr.memory.rules.game_facts import Trail
from mpr.rule import Evidence, Rule, StoredRule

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
            for group in _stand_ins(best.rules):
                best = _without(best, group, play, winnable) or best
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


def _stand_ins(rules: Sequence[StoredRule]) -> list[list[StoredRule]]:
    """Groups in which one rule may do another's harm once that is gone, so that no trial of a
    single rule shows it: the bans on one action, and one preference at several priorities."""
    groups: dict[object, list[StoredRule]] = {}
    for rule in filter(_prunable, rules):
        key = (rule.effect, rule.action, rule.when if rule.effect == "prefer" else None)
        groups.setdefault(key, []).append(rule)
    return [group for group in groups.values() if len(group) > 1]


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


@dataclass(frozen=True)
class Study:
    gate: Gate
    """For mined rules. Its ledger takes every decision."""
    tasks: Sequence[str]
    play: Play
    review: bool = False

    @property
    def plans(self) -> Sequence[Trail]:
        return [win for win in self.gate.wins if isinstance(win, Trail)]

    def admit(self, mined: Sequence[StoredRule]) -> list[StoredRule]:
        """Pass mined rules through the gate. A known one keeps its record, at its new priority."""
        admitted = []
        for rule in mined:
            known = self.gate.ledger.rules.get(rule.id)
            if known is None or known.status == "retired":
                plain = Rule.model_validate(rule.model_dump(include=set(Rule.model_fields)))
                known = replace(self.gate, source=rule.source).admit(plain)
            elif known.from_miner and known.source != rule.source and not known.approved:
                reason = f"The miner now has it as {rule.source}."
                known = self.gate.ledger.revise(known, "revised", reason, source=rule.source)
            if known is not None and known.active and known.from_miner:
                admitted.append(known.model_copy(update={"priority": rule.priority}))
        return list({rule.id: rule for rule in admitted}.values())

    def try_rules(self, mined: Sequence[StoredRule] | None) -> None:
        """Play the enforced rules against them plus the advisory ones. A new list of mined rules
        stands in for the old one, since its order only makes sense as a whole."""
        learned = [
            rule for rule in self.gate.ledger.executable if rule.active and not rule.constraint
        ]
        holders = [rule for rule in learned if rule.status == "enforced"]
        replaced = {rule.replaces for rule in learned}
        proposal = [
            rule
            for rule in learned
            if (rule.status == "enforced" if rule.approved else rule.id not in replaced)
            and (mined is None or not rule.from_miner or rule.approved)
        ]
        proposal += [rule for rule in mined or () if not rule.approved]
        if not proposal:
            return
        with suppress(OutOfTrials):
            challenger = contend(proposal, self.tasks, self.play, self.plans)
            holder = defend(holders, challenger, self.play)
            # Mined anew from more plans, a list takes over unless it is clearly worse.
            margin = -1 if mined is not None and holders else 1
            adopted = -lead(holder.results, challenger.results) >= margin
            self._settle(holder, challenger, adopted, remined=mined is not None)

    def _settle(
        self, holder: Contender, challenger: Contender, adopted: bool, remined: bool
    ) -> None:
        ledger, actor = self.gate.ledger, self.gate.actor
        winner = challenger if adopted else holder
        episodes = tuple(result.episode for result in challenger.results.values())[:20]
        score = (
            f"Trial with {actor}: {challenger.wins} of {len(self.tasks)} tasks won with the "
            f"proposed set, {holder.wins} of {len(holder.results)} with the set before it."
        )
        for result in winner.results.values():
            ledger.commit.evidence += result.evidence.items()
        for rule in winner.rules if adopted else ():
            self._uphold(rule, winner, score)
        kept = {rule.id for rule in winner.rules}
        for rule in ledger.executable:
            if rule.approved or rule.id in kept:
                continue
            changes = {"episodes": episodes, "actor": actor}
            if rule.id in challenger.dropped and (adopted or rule.status != "enforced"):
                reason = challenger.dropped[rule.id]
                ledger.revise(rule, "retired", reason, status="retired", **changes)
            elif rule.from_miner and remined:
                reason = f"The set that was kept does without it. {score}"
                ledger.revise(rule, "retired", reason, status="retired", **changes)
            elif rule.status == "enforced":
                reason = f"Its revision stood in for it. {score}"
                ledger.revise(rule, "demoted", reason, status="advisory", **changes)

    def _uphold(self, rule: StoredRule, winner: Contender, score: str) -> None:
        ledger = self.gate.ledger
        if rule.approved or ledger.rules[rule.id].status == "retired":
            return
        if ledger.rules[rule.id].priority != rule.priority:
            ledger.revise(rule, "revised", f"Reordered. {score}", priority=rule.priority)
        wins = [r.episode for r in winner.results.values() if r.won and rule.id in r.evidence]
        if wins and (rule.status != "enforced" or rule.actor != self.gate.actor):
            reason = f"{score} It fired in {len(wins)} of those wins."
            promote(ledger, rule, reason, wins, self.gate.actor, self.review)
