"""Choosing rules one at a time, each for the failures that those before it leave unexplained."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpr.conversations.model import Conversation
from mpr.errors import InputError
from mpr.memory.mining.logs.clauses import FREE
from mpr.memory.mining.logs.evidence import Flags, Indexes, Verdicts
from mpr.memory.mining.logs.survey import MIN_TASKS
from mpr.memory.mining.logs.table import Table, rule_of, tables_of
from mpr.rule import Rule

MIN_SCORE = 1.5
"""What a rule's evidence must come to, as a log of odds, once its clauses are paid for."""
MIN_BEST_SCORE = 4.0
"""Among so many tools and clauses, chance alone lifts one over MIN_SCORE now and then. So no rule
is returned unless one comes to this, which shows that the verdicts follow the calls at all."""
MIN_FAILURES = 4
NARROWING = 1.0
"""The price of a second clause, beyond its own."""
PLAINNESS = 3.0
"""Rules are ranked by their evidence over their price plus this. Less favours plainer rules."""
PRECEDENT = 0.5
"""A clause costs this share of its price once a rule for another tool has had the same test."""
RESERVE = 0.8
"""The share of the allowance that is spent, since rules block a little more on new runs."""
MAX_RULES = 40
BEAM = 12
WEIGHED = 40


@dataclass(frozen=True)
class Found:
    table: Table
    clauses: tuple[int, ...]
    gain: float
    price: float

    @property
    def rank(self) -> float:
        return self.gain / (self.price + PLAINNESS)

    @property
    def hits(self) -> Flags:
        return np.asarray(self.table.hits[list(self.clauses)].all(axis=0))

    @property
    def rule(self) -> Rule:
        return rule_of(self.table.tool, [self.table.clauses[index] for index in self.clauses])


def mine_logs(
    conversations: Sequence[Conversation], tools: Collection[str] | None, max_false_blocks: float
) -> list[Rule]:
    """`forbid` rules that explain the failed conversations, best first; none if nothing holds.

    `tools` names the tools that may get rules. With None, any may that does not look like a
    look-up. Together, the rules block at most `max_false_blocks` of the passed conversations.
    """
    if not 0 <= max_false_blocks <= 1:
        raise InputError(f"max_false_blocks is a share from 0 to 1, not {max_false_blocks}.")
    judged = [each for each in conversations if "passed" in each and not each.get("partial")]
    judged.sort(key=lambda each: (each.get("task", each["id"]), each["id"]))
    failed = np.array([not each["passed"] for each in judged], dtype=np.bool_)
    if failed.all() or not failed.any():
        return []
    tasks = np.unique([each.get("task", each["id"]) for each in judged], return_inverse=True)[1]
    tables = [table for table in tables_of(judged, tools) if table.clauses]
    cover = Cover(failed, tasks, math.floor(RESERVE * max_false_blocks * (~failed).sum()))
    while len(cover.chosen) < MAX_RULES:
        options = [found for table in tables for found in cover.options(table)]
        if not options:
            break
        cover.add(max(options, key=lambda found: found.rank))
    convincing = any(found.gain - found.price >= MIN_BEST_SCORE for found in cover.chosen)
    return [found.rule for found in cover.chosen] if convincing else []


class Cover:
    """The rules so far. Runs are ordered by task, and `allowance` passed ones may be blocked."""

    def __init__(self, failed: Flags, tasks: Indexes, allowance: int) -> None:
        self.chosen: list[Found] = []
        self._failed, self._tasks, self._allowance = failed, tasks, allowance
        self._explained = np.zeros_like(failed)
        self._wronged = np.zeros_like(failed)
        self._precedents: set[str] = set()

    def add(self, found: Found) -> None:
        table = found.table
        self.chosen.append(found)
        self._explained[table.runs] |= table.blocked(found.hits & table.acted)
        self._wronged[table.runs] |= table.blocked(found.hits) & ~self._failed[table.runs]
        self._precedents.add(table.clauses[found.clauses[0]].tests[-1])

    def options(self, table: Table) -> Iterator[Found]:
        """The tool's rules of one or two clauses that hold, and that the allowance has room for."""
        left = ~self._explained[table.runs] & table.blocked(table.acted)
        failed, tasks = self._failed[table.runs[left]], self._tasks[table.runs[left]]
        if failed.sum() < MIN_FAILURES:
            return
        verdicts = Verdicts(failed, tasks, float(self._failed[~self._explained].mean()))
        known = [clause.tests[-1] in self._precedents for clause in table.clauses]
        prices = table.prices * np.where(known, PRECEDENT, 1)
        hits = table.hits & table.acted
        alone = table.blocked(hits)[:, left]
        leads = [index for index, clause in enumerate(table.clauses) if clause.advice]
        fails, passes = verdicts.counts(alone)
        # A clause is worth narrowing if it would be good once most of its false blocks were gone.
        promise = verdicts.rough_gain(fails, passes // 3) - prices
        rules: list[tuple[int, ...]] = [(lead,) for lead in leads]
        rows, costs = [alone[leads]], [prices[leads]]
        for lead in sorted(leads, key=lambda index: -promise[index])[:BEAM]:
            rules += [(lead, other) for other in range(len(table.clauses))]
            rows.append(table.blocked(hits & hits[lead])[:, left])
            costs.append(prices + prices[lead] + NARROWING)
        blocked, cost = np.concatenate(rows), np.concatenate(costs)
        fails, passes = verdicts.counts(blocked)
        riskier = fails > failed.mean() * (fails + passes)
        fit = np.flatnonzero((fails >= MIN_FAILURES) & (passes <= self._room) & riskier)
        rough = verdicts.rough_gain(fails[fit], passes[fit]) - cost[fit]
        best = fit[np.argsort(-rough, kind="stable")[:WEIGHED]]
        weighed = np.union1d(fit[fit < len(leads)], best)
        for index, gain in zip(weighed, verdicts.gain(blocked[weighed]), strict=True):
            found = Found(table, rules[index], float(gain), float(cost[index]))
            if gain - found.price >= MIN_SCORE and self._admits(
                found, tasks[blocked[index] & failed]
            ):
                yield found

    @property
    def _room(self) -> int:
        return self._allowance - int(self._wronged.sum())

    def _admits(self, found: Found, tasks: Indexes) -> bool:
        table = found.table
        free = any(table.clauses[index].kind in FREE for index in found.clauses)
        spared = ~(self._failed | self._wronged)[table.runs]
        false_blocks = (table.blocked(found.hits) & spared).sum()
        return bool(false_blocks <= self._room and (not free or len(set(tasks)) >= MIN_TASKS))
