"""Learning an ordered list of preferences that wastes as few steps as it can on known plans.

The list ranks the actions on offer. Each one that it ranks above the plan's own would be tried
first, and wasted; one that ties is wasted half the time. Rules are added greedily, each at its
best position, for as long as one saves more steps than its length costs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mpr.memory.mining.habits import Habits
from mpr.memory.mining.literals import (
    MIN_TASKS,
    Literal,
    action_literals,
    cues,
    first_time,
    step_literals,
)
from mpr.memory.mining.search import Hint
from mpr.memory.rules.game_facts import Facts, Trail

RULE_COST = 2.0
LITERAL_COST = 3.0
"""In steps saved over all the plans' tasks. It keeps accidents of two or three tasks out."""
FEW_TASKS = 3
"""A rule that is reliably right in more tasks than this is unlikely an accident, and costs less."""
PROGRESS_WEIGHT = 10.0
"""A wrong action that changes something must be undone, so it wastes more than one step."""
MOSTLY = 0.8
"""Shortening can leave a mistake and its repair in a plan, so a few exceptions prove nothing."""
MAX_RULES, MAX_LITERALS, BEAM = 30, 4, 4

Rows = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Preference:
    name: str
    literals: tuple[Literal, ...]
    rows: Rows
    free: int
    """How many of the first literals come with the action's name, at no cost."""
    support: int
    """The tasks in which it matches a step of a plan."""
    precision: float
    """The share of its matches that are such steps."""

    @property
    def cued(self) -> bool:
        return any(literal.cue for literal in self.literals)

    @property
    def cost(self) -> float:
        length = RULE_COST + LITERAL_COST * (len(self.literals) - self.free)
        return length * (FEW_TASKS / max(FEW_TASKS, self.support * self.precision)) ** 2


class Table:
    """One row for each action on offer at each step of the plans."""

    def __init__(
        self, plans: Sequence[Trail], habits: Habits, skip: Collection[str], hints: Sequence[Hint]
    ) -> None:
        """The names in `skip` are forbidden. `hints` rank the actions that no rule matches."""
        lasting, searching = habits.lasting, habits.searching
        steps = [(plan.task, moment) for plan in plans for moment in plan.moments]
        rows = [
            (index, about, action == moment.action)
            for index, (_, moment) in enumerate(steps)
            for action in moment.situation.offered or ()
            if (about := moment.situation.about(action))["name"] not in skip
            and (action == moment.action or not about["recent"])
        ]
        self.steps = len(steps)
        self.step = np.array([index for index, _, _ in rows], dtype=np.intp)
        self.right = np.array([right for _, _, right in rows], dtype=bool)
        self.task = np.unique([task for task, _ in steps], return_inverse=True)[1][self.step]
        harm = [PROGRESS_WEIGHT if about["name"] in lasting else 1 for _, about, _ in rows]
        self.weight = np.array(harm) * ~self.right
        hinted = np.array(
            [_hint(hints, steps[i][1].situation.facts, about) for i, about, _ in rows]
        )
        right = np.zeros(self.steps)
        right[self.step[self.right]] = hinted[self.right]
        self.tried_unranked = (hinted < right[self.step]) + 0.5 * (hinted == right[self.step])
        """How likely each action is to be tried before the plan's, if no rule matches either."""

        cued = cues(plans)
        shared = {
            literal: np.array([bool(literal.test(m.situation.facts)) for _, m in steps])[self.step]
            for literal in step_literals(plans, cued, searching)
        }
        names = np.array([about["name"] for _, about, _ in rows])
        self.rows_of: dict[str, Rows] = {}
        self.truth: dict[str, Mapping[Literal, NDArray[np.bool_]]] = {}
        self._priors: dict[str, list[Literal]] = {}
        for name in sorted(set(map(str, names[self.right]))):
            self.rows_of[name] = own = np.flatnonzero(names == name)
            truth = {}
            for literal in action_literals(name, plans, searching):
                truth[literal] = np.zeros(len(rows), dtype=bool)
                truth[literal][own] = [bool(literal.test(rows[row][1])) for row in own]
            # A plan seldom shows a wrong action on offer. So one that only some tasks need is
            # preferred only in those, and one that lasts only as the plans took it.
            taken = [rows[row][1] for row in own[self.right[own]]]
            self._priors[name] = [cued[name]] if name in cued else []
            if name in lasting:
                self._priors[name] += [*_only_named(truth, taken), *_only_once(name, taken)]
            for literal in self._priors[name]:
                if literal.of_action and literal not in truth:
                    truth[literal] = np.array([bool(literal.test(about)) for _, about, _ in rows])
            self.truth[name] = truth | shared

    def preference(self, name: str, extra: Sequence[Literal] = ()) -> Preference:
        literals, rows = (*self._priors[name], *extra), self.rows_of[name]
        for literal in literals:
            rows = rows[self.truth[name][literal][rows]]
        return self.matching(name, literals, rows)

    def matching(self, name: str, literals: tuple[Literal, ...], rows: Rows) -> Preference:
        right = rows[self.right[rows]]
        support, free = len(set(self.task[right].tolist())), len(self._priors[name])
        return Preference(name, literals, rows, free, support, len(right) / max(1, len(rows)))


def _hint(hints: Sequence[Hint], facts: Facts, about: Facts) -> int:
    """The position of the first hint that matches an action."""
    for position, (name, literals, _) in enumerate(hints):
        if name == about["name"] and all(t.test(about if t.of_action else facts) for t in literals):
            return position
    return len(hints)


def _only_named(literals: Collection[Literal], taken: Sequence[Facts]) -> list[Literal]:
    return [each for each in literals if each.naming and all(map(each.test, taken))][:1]


def _only_once(name: str, taken: Sequence[Facts]) -> list[Literal]:
    """Plans that end on their first success never show that a rule would go on to undo it."""
    once = first_time(name)
    firsts = sum(bool(about["args"] and once.test(about)) for about in taken)
    return [once] if firsts >= MOSTLY * len(taken) else []


class Ranking:
    """A list of preferences, with what it would save to insert one more at each position."""

    def __init__(self, table: Table, rules: Sequence[Preference]) -> None:
        self.table, self.size = table, len(rules) + 1
        rank = np.full(len(table.step), len(rules))
        for position, rule in reversed(list(enumerate(rules))):
            rank[rule.rows] = position
        right = np.full(table.steps, len(rules))
        right[table.step[table.right]] = rank[table.right]
        self._right = right[table.step]
        tied = np.where(rank == len(rules), table.tried_unranked, 0.5)
        tried = (rank < self._right) + tied * (rank == self._right)
        self.rank = rank
        wasted = np.bincount(table.step, table.weight * tried, table.steps)
        self._wasted = wasted
        self.cost = float(wasted.sum()) + sum(rule.cost for rule in rules)

        by_rank = np.zeros((table.steps, self.size))
        np.add.at(by_rank, (table.step, rank), table.weight)
        ahead = np.cumsum(by_rank, axis=1) - by_rank
        self._saved = (wasted[:, None] - ahead) * (np.arange(self.size) <= right[:, None])
        self._newly_tried = table.weight * (1 - tried)
        self._tied_until = np.minimum(rank, self._right)

    def gain(self, rule: Preference) -> tuple[float, int]:
        """The most that the rule saves, net of its cost, and the first position that does."""
        table, rows = self.table, rule.rows
        lifted = np.zeros(table.steps, dtype=bool)
        lifted[table.step[rows[table.right[rows]]]] = True
        beside_right = lifted[table.step[rows]]
        tied, ahead = rows[beside_right], rows[~beside_right]
        lost = np.bincount(self._tied_until[tied], table.weight[tied] / 2, self.size)
        lost = lost + np.bincount(self._right[ahead], self._newly_tried[ahead], self.size)
        gains = np.round(self._saved[lifted].sum(axis=0) - np.cumsum(lost[::-1])[::-1], 6)
        return float(gains.max()) - rule.cost, int(gains.argmax())

    def best_addition(self) -> tuple[float, int, Preference] | None:
        """The rule that saves most, with its gain and position, if any saves more than it costs."""
        best = None
        for name in self.table.rows_of:
            best = self._search(name, best[0] if best else 0) or best
        return best

    def _search(self, name: str, to_beat: float) -> tuple[float, int, Preference] | None:
        """Beam search over conjunctions. The first two levels are searched more widely, since a
        test of the action often pays only together with a test of the step."""
        table, root = self.table, self.table.preference(name)
        if root.support < MIN_TASKS:
            return None
        found, beam = [(*self.gain(root), root)], [root]
        for depth in range(MAX_LITERALS):
            level, bar = {}, max(to_beat, *(gain for gain, _, _ in found))
            for parent in beam:
                right = parent.rows[table.right[parent.rows]]
                at_stake = self._wasted[table.step[right]]
                for literal, truth in table.truth[name].items():
                    # No narrower rule can save more than is wasted at the steps that it gets right.
                    if at_stake @ truth[right] <= bar:
                        continue
                    rows = parent.rows[truth[parent.rows]]
                    key = rows.tobytes()
                    if len(rows) == len(parent.rows) or key in level:
                        continue
                    child = table.matching(name, (*parent.literals, literal), rows)
                    if child.support >= MIN_TASKS:
                        level[key] = (*self.gain(child), child)
            ranked = sorted(level.values(), key=lambda each: -each[0])
            found += ranked[:1]
            beam = [rule for _, _, rule in ranked[: BEAM if depth else 8 * BEAM]]
        best = max(found, key=lambda each: each[0])
        return best if best[0] > to_beat else None


def learn_preferences(table: Table) -> list[Preference]:
    """Strongest first."""
    rules: list[Preference] = []
    for _ in range(MAX_RULES):
        best = Ranking(table, rules).best_addition()
        if best is None:
            break
        rules.insert(best[1], best[2])
        rules = _tidied(table, rules)
    rules = _asked_for_first(table, rules)
    rank = Ranking(table, rules).rank
    return [
        each
        for position, rule in enumerate(rules)
        for each in (*_tie_breaker(table, rule, np.flatnonzero(rank == position)), rule)
    ]


def _asked_for_first(table: Table, rules: list[Preference]) -> list[Preference]:
    """Where the plans leave the order open, what only some tasks ask for goes before what all do.
    Otherwise a chance to finish early, which few plans show, would be taken."""
    cost = Ranking(table, rules).cost
    for rule in [rule for rule in reversed(rules) if not rule.cued]:
        others = [other for other in rules if other is not rule]
        for position in reversed(range(rules.index(rule), len(others))):
            if others[position].cued:
                moved = [*others[: position + 1], rule, *others[position + 1 :]]
                if Ranking(table, moved).cost <= cost + 1e-6:
                    rules = moved
                    break
    return rules


def _tie_breaker(table: Table, rule: Preference, rows: Rows) -> list[Preference]:
    """The rule, narrowed to what an earlier action involved, if the plans mostly chose that among
    its matches. Steps saved understate this: picking the wrong one of two alike can lose a task,
    and where it does not matter, the narrower rule costs nothing."""
    right = rows[table.right[rows]]
    found = []
    for literal, truth in table.truth[rule.name].items():
        if literal.familiar:
            split = np.intersect1d(table.step[rows[truth[rows]]], table.step[rows[~truth[rows]]])
            chosen = truth[right[np.isin(table.step[right], split)]]
            if chosen.sum() > len(chosen) / 2:
                found.append(literal)
    return [table.preference(rule.name, (*rule.literals[rule.free :], each)) for each in found]


def _tidied(table: Table, rules: list[Preference]) -> list[Preference]:
    """Drop or move each rule, or change one of its tests, where that now makes the list better."""
    for rule in list(rules):
        others = [other for other in rules if other is not rule]
        ranking = Ranking(table, others)
        now = ranking.cost - Ranking(table, rules).cost
        extra = rule.literals[rule.free :]
        kept = [extra[:i] + extra[i + 1 :] for i in range(len(extra))]
        grown = [*kept, extra] if len(extra) < MAX_LITERALS else kept
        changed = [*kept, *((*base, new) for base in grown for new in table.truth[rule.name])]
        variants = (table.preference(rule.name, literals) for literals in changed)
        supported = (variant for variant in variants if variant.support >= MIN_TASKS)
        options = [(*ranking.gain(option), option) for option in (rule, *supported)]
        gain, position, best = max(options, key=lambda each: each[0])
        if gain <= 0:
            rules = others
        elif gain > now + 1e-3:
            rules = [*others[:position], best, *others[position:]]
    return rules
