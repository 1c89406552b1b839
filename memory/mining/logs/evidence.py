"""How much better the verdicts are explained with a rule than without it, as a log of odds.

Without the rule, the runs that call a tool fail at a rate of their task's own, which lies around
the tool's rate. With it, the runs that it blocks nearly always fail, and the others as before. So
a rule that only picks out a hard task gains little, however often that task was run, and one
that tells a task's failed runs from its passed ones gains much.
"""

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Indexes = NDArray[np.intp]

PRECISIONS = np.array([0.98, 0.93, 0.85])
"""How often the runs that a true rule blocks may fail. Verdicts are noisy, so never always."""
TASK_WEIGHT = 4.0
"""A task's rate is drawn to the tool's as if by this many runs."""
TOOL_WEIGHT = 4.0
"""Likewise, a tool's rate is drawn to that of all the runs."""
_RATES = np.linspace(0.025, 0.975, 20)


class Verdicts:
    """Those of the runs that call one tool, by task. `overall` is how often any run fails."""

    def __init__(self, failed: Flags, tasks: Indexes, overall: float) -> None:
        self.failed = failed
        self._starts = np.flatnonzero(np.diff(tasks, prepend=-1))
        self._fails, self._passes = self._by_task(failed[None]), self._by_task(~failed[None])
        longest = int((self._fails + self._passes).max())
        self._up = _rising(TASK_WEIGHT * _RATES, longest)
        self._down = _rising(TASK_WEIGHT * (1 - _RATES), longest)
        self._all = _rising(np.array([TASK_WEIGHT]), longest)
        prior = TOOL_WEIGHT * (overall * np.log(_RATES) + (1 - overall) * np.log(1 - _RATES))
        self._prior = prior[:, None]
        self._without = self._likelihood(self._fails, self._passes)

    def counts(self, blocked: Flags) -> tuple[Indexes, Indexes]:
        """The failed and the passed runs in each row."""
        return (blocked & self.failed).sum(axis=1), (blocked & ~self.failed).sum(axis=1)

    def gain(self, blocked: Flags) -> Numbers:
        """For each row, which marks the runs that one rule blocks."""
        fails, passes = self._by_task(blocked & self.failed), self._by_task(blocked & ~self.failed)
        rest = self._likelihood(self._fails - fails, self._passes - passes)
        return _blocked(fails.sum(axis=1), passes.sum(axis=1)) + rest - self._without

    def rough_gain(self, fails: Indexes, passes: Indexes) -> Numbers:
        """As if all tasks were alike. It is quick, and picks the rules that are worth weighing."""
        all_fails, all_passes = self._fails.sum(), self._passes.sum()
        rest = _fit(all_fails - fails, all_passes - passes)
        return _blocked(fails, passes) + rest - _fit(all_fails, all_passes)

    def _by_task(self, runs: Flags) -> Indexes:
        return np.add.reduceat(runs, self._starts, axis=1, dtype=np.intp)

    def _likelihood(self, fails: Indexes, passes: Indexes) -> Numbers:
        """Beta-binomial in each task, summed over the rates that the tool may have."""
        each = self._up[:, fails] + self._down[:, passes] - self._all[:, fails + passes]
        return np.asarray(np.logaddexp.reduce(each.sum(axis=2) + self._prior, axis=0))


def _blocked(fails: Indexes, passes: Indexes) -> Numbers:
    each = np.outer(np.log(PRECISIONS), fails) + np.outer(np.log(1 - PRECISIONS), passes)
    return np.asarray(np.logaddexp.reduce(each, axis=0) - np.log(len(PRECISIONS)))


def _fit(fails: Indexes, passes: Indexes) -> Numbers:
    rate = (fails + 1) / (fails + passes + 2)
    return np.asarray(fails * np.log(rate) + passes * np.log(1 - rate))


def _rising(starts: Numbers, longest: int) -> Numbers:
    """The logs of x, x(x+1), x(x+1)(x+2) and so on, after a 0 for the empty product."""
    logs = np.log(starts[:, None] + np.arange(longest))
    return np.pad(logs.cumsum(axis=1), ((0, 0), (1, 0)))
