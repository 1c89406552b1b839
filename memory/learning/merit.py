"""Whether a history of conversations speaks for a rule. docs/learning.md gives the reasoning."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from math import exp, floor, lgamma, sqrt

from mpr.memory.learning.backtest import CallTrail
from mpr.memory.learning.history import Backtest, Judged, record_of
from mpr.memory.learning.particulars import Particulars
from mpr.memory.rules.odds import SURE, chance_above
from mpr.memory.store.snapshot import Snapshot
from mpr.rule import Record, Rule, StoredRule, rule_id

MAX_FALSE_BLOCKS = 0.05
MARGIN = 2
"""Catches must weigh this many times as much as false blocks."""
LUCKY_RULES = 0.25
"""Of all the rules tried, fewer than this many may be expected to do as well by chance."""
LUCKY_BATCH = 0.02
FEW = 5
"""With fewer runs than this, no test can tell much."""
_SHUFFLES = 1000


class History:
    """Judged conversations, loaded when first needed, and each rule's back-test on them.

    A `growing` history is a live agent's. It starts small, so it always spares one false block.
    """

    def __init__(
        self,
        load: Callable[[], Sequence[CallTrail]],
        snapshot: Snapshot,
        max_false_blocks: float = MAX_FALSE_BLOCKS,
        growing: bool = False,
    ) -> None:
        self._load, self._snapshot, self._growing = load, snapshot, growing
        self.max_false_blocks = max_false_blocks
        self._tests: dict[tuple[str | None, str | None], Backtest] = {}

    @cached_property
    def trails(self) -> dict[str, CallTrail]:
        return {trail.episode: trail for trail in self._load() if trail.passed is not None}

    @cached_property
    def runs(self) -> dict[str, Judged]:
        return {id: Judged(trail.task, trail.passed) for id, trail in self.trails.items()}

    @cached_property
    def allowed(self) -> int:
        """How many passed runs all the rules together may stop."""
        passed = sum(bool(run.passed) for run in self.runs.values())
        return max(floor(self.max_false_blocks * passed + 1e-9), self._growing)

    def test(self, rule: Rule) -> Backtest:
        """Its one rule has the id ""."""
        if (key := (rule.action, rule.when)) not in self._tests:
            # Marks belong to the stored rule, whose id outlasts an edit of its condition.
            twins = (old for old in self._snapshot.executable if (old.action, old.when) == key)
            id = next((old.id for old in twins), rule_id(rule))
            stopping = {"": rule.model_copy(update={"effect": "forbid"})}
            tested = self._tests[key] = Backtest(stopping, lambda _: self._snapshot.marks(id))
            for trail in self.trails.values():
                tested.add_trail(trail)
        return self._tests[key]

    def stopped(self, rules: Iterable[Rule]) -> set[str]:
        return {run for rule in rules for run in self.test(rule).stopped("")}

    def record(self, rule: Rule) -> Record:
        return self.test(rule).record("")

    def gain(self, rule: Rule, others: Iterable[Rule]) -> Record:
        """The rule's record on the runs that the others let through."""
        taken = self.stopped(others)
        left = {id: run for id, run in self.runs.items() if id not in taken}
        return record_of(left, self.stopped([rule]) - taken)

    def objection(self, rule: Rule, others: Sequence[Rule], tried: int | None) -> str | None:
        """Why the rule may not join the others, if it may not. It was the pick of `tried` rules;
        None means that its source is trusted, so that chance need not be ruled out."""
        if field := self._particulars.memorised(rule):
            return f"It memorises an id or a name, in `{field}`, so it would not hold for others."
        own, gain = self.record(rule), self.gain(rule, others)
        if not outweighs(own):
            return f"Back-test: {summary(own)}, so its catches do not outweigh its false blocks."
        if (
            own.passed_stopped
            and own.passed_stopped * own.failed >= own.failed_stopped * own.passed
        ):
            return f"Back-test: {summary(own)}, so it is no likelier to stop a failed one."
        using = sum(bool(t.passed) and _uses(t, rule.action) for t in self.trails.values())
        if own.passed_stopped > max(1, using / 2):
            return f"Back-test: {summary(own)}, and only {using} passed runs use its tool at all."
        if not outweighs(gain):
            return f"Back-test: beyond the other rules, {summary(gain)}, which is not worth it."
        if tried is not None and chance(gain) * tried > LUCKY_RULES:
            beyond = "beyond the other rules, " * (gain.failed_stopped != own.failed_stopped)
            return f"Back-test: {beyond}{summary(gain)}, which could be chance."
        total = own.passed - gain.passed + gain.passed_stopped
        if gain.passed_stopped and total > self.allowed:
            return (
                f"Back-test: with it the rules would stop {total} of {own.passed} passed runs, "
                f"which is over the limit of {100 * self.max_false_blocks:g}%."
            )
        return None

    def refutation(self, rule: StoredRule) -> str | None:
        """Why a rule that was admitted must go. Conversations expire, and the logs that it came
        from may not be here, so what it was once seen to catch still counts."""
        now, then = self.record(rule).model_dump(), (rule.record or Record()).model_dump()
        both = Record(**{name: max(count, then[name]) for name, count in now.items()})
        false, spared = both.passed_stopped, both.passed - both.passed_stopped
        if not outweighs(both):
            return f"Back-test: {summary(both)}, so its catches do not outweigh its false blocks."
        if false > 1 and chance_above(self.max_false_blocks, false, spared) >= SURE:
            limit = f"{100 * self.max_false_blocks:g}%"
            return f"Back-test: {summary(both)}, which is well over the limit of {limit}."
        return None

    def bears_out(self, rules: Sequence[Rule], seen: Collection[str]) -> bool:
        """Whether the rules' blocks, taken together, go with failure in the runs that their author
        has not `seen`. Each may stop too few runs to tell it from chance on its own."""
        runs = {id: run for id, run in self.runs.items() if id not in seen}
        if _fewest(runs.values()) < 2 * FEW:
            runs = self.runs
        if _fewest(runs.values()) < FEW:
            return True
        weights = dict.fromkeys(runs, 0.0)
        for rule in rules:
            stopped = self.stopped([rule]) & runs.keys()
            for id in stopped:
                weights[id] += 1 / sqrt(len(stopped))
        hit = {id: weight for id, weight in weights.items() if weight}
        found = sum(weight for id, weight in hit.items() if not runs[id].passed)
        failed, draw = [not run.passed for run in runs.values()], random.Random(0).sample
        luck = (
            sum(w for w, fails in zip(hit.values(), draw(failed, len(hit)), strict=True) if fails)
            for _ in range(_SHUFFLES)
        )
        return sum(each >= found - 1e-9 for each in luck) <= LUCKY_BATCH * _SHUFFLES

    @cached_property
    def _particulars(self) -> Particulars:
        return Particulars(self.trails.values())


def weight(runs: int, tasks: int) -> float:
    """Runs of one task are much alike, so four of them weigh as much as two of different tasks."""
    return sqrt(runs * tasks)


def outweighs(record: Record) -> bool:
    caught, false = record.failed_stopped, record.passed_stopped
    if weight(caught, record.failed_tasks) >= MARGIN * weight(false, record.passed_tasks):
        return True
    # Where failures are rare, even a good rule stops more passed runs than failed ones.
    far_likelier = caught * record.passed >= 10 * false * record.failed
    return far_likelier and record.failed_tasks >= FEW


def chance(record: Record) -> float:
    """How often as many runs, picked at random, would hold as many failures: Fisher's test."""
    picked = record.failed_stopped + record.passed_stopped
    ways = _log_choose(record.failed + record.passed, picked)
    return sum(
        exp(_log_choose(record.failed, k) + _log_choose(record.passed, picked - k) - ways)
        for k in range(record.failed_stopped, min(picked, record.failed) + 1)
    )


def summary(record: Record) -> str:
    return (
        f"it stops {record.failed_stopped} of {record.failed} failed runs and "
        f"{record.passed_stopped} of {record.passed} passed runs"
    )


def _log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _uses(trail: CallTrail, tool: str | None) -> bool:
    return any(tool in (None, s.name) and s.call["status"] == "ok" for s in trail.scenes)


def _fewest(runs: Iterable[Judged]) -> int:
    verdicts = Counter(run.passed for run in runs)
    return min(verdicts[True], verdicts[False])
