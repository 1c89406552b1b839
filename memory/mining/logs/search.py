"""Choosing rules one at a time, each for the failures that those before it leave unexplained."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mpr.conversations.model import Conversation
from mpr.errors import InputError
from mpr.memory.mining.logs.evidence import Flags, Indexes, Verdicts
from mpr.memory.mining.logs.table import Table, rule_of, tables_of
from mpr.rule import Rule

MIN_SCORE = 1.5
"""What a rule's evidence must come to, as a log of odds, once its clauses are paid for."""
MIN_FAILURES = 4
NARROWING = 1.0
"""The price of a second clause, beyond its own."""
RESERVE = 0.8
"""The share of the allowance that is spent, since rules block a little more on new runs."""
MAX_RULES = 40
BEAM = 12
WEIGHED = 24


@dataclass(frozen=True)
class Found:
    table: Table
    clauses: tuple[int, ...]
    score: float

    @property
    def runs(self) -> Indexes:
        hits = self.table.hits[list(self.clauses)].all(axis=0)
        return self.table.runs[self.table.blocked(hits[None])[0]]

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
    allowance = math.floor(RESERVE * max_false_blocks * (~failed).sum() + 1e-9)
    unexplained = np.ones(len(judged), dtype=np.bool_)
    chosen: list[Found] = []
    while len(chosen) < MAX_RULES:
        room = allowance - int((~failed & ~unexplained).sum())
        each = (_best(table, failed, tasks, unexplained, room) for table in tables)
        best = max(filter(None, each), key=lambda found: found.score, default=None)
        if best is None or best.score < MIN_SCORE:
            break
        chosen.append(best)
        unexplained[best.runs] = False
    return [found.rule for found in chosen]


def _best(
    table: Table, failed: Flags, tasks: Indexes, unexplained: Flags, room: int
) -> Found | None:
    """The tool's best rule of one or two clauses that blocks at most `room` more passed runs."""
    left = unexplained[table.runs]
    runs = table.runs[left]
    if failed[runs].sum() < MIN_FAILURES:
        return None
    verdicts = Verdicts(failed[runs], tasks[runs], float(failed[unexplained].mean()))

    def counts(blocked: Flags) -> tuple[Indexes, Indexes]:
        return (blocked & verdicts.failed).sum(axis=1), (blocked & ~verdicts.failed).sum(axis=1)

    alone = table.blocked(table.hits)[:, left]
    leads = [index for index, clause in enumerate(table.clauses) if clause.advice]
    fails, passes = counts(alone)
    # A clause is worth narrowing if it would be good once most of its false blocks were gone.
    promise = verdicts.rough_gain(fails, passes // 3) - table.prices
    options: list[tuple[int, ...]] = [(lead,) for lead in leads]
    rows, prices = [alone[leads]], [table.prices[leads]]
    for lead in sorted(leads, key=lambda index: -promise[index])[:BEAM]:
        options += [(lead, other) for other in range(len(table.clauses))]
        rows.append(table.blocked(table.hits & table.hits[lead])[:, left])
        prices.append(table.prices + table.prices[lead] + NARROWING)
    blocked, price = np.concatenate(rows), np.concatenate(prices)
    fails, passes = counts(blocked)
    riskier = fails > verdicts.failed.mean() * (fails + passes)
    fit = np.flatnonzero((fails >= MIN_FAILURES) & (passes <= room) & riskier)
    if not len(fit):
        return None
    rough = verdicts.rough_gain(fails[fit], passes[fit]) - price[fit]
    weighed = np.union1d(fit[fit < len(leads)], fit[np.argsort(-rough, kind="stable")[:WEIGHED]])
    scores = verdicts.gain(blocked[weighed]) - price[weighed]
    return Found(table, options[weighed[scores.argmax()]], float(scores.max()))
