"""Intervals and tests. Near twins are not independent, so the unit is the cluster of tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy import stats

RESAMPLES = 9999
_BATCH = 500

Clusters = Mapping[str, Sequence[float]]
"""Each cluster's tasks, with one value a task: its mean over the seeds."""


class Interval(BaseModel):
    """A mean over tasks, with its 95% interval."""

    value: float
    low: float
    high: float


def interval(clusters: Clusters, floor: float = 0) -> Interval:
    """A percentile bootstrap over clusters, of values that lie between `floor` and 1."""
    sums, sizes = _totals(clusters)
    value = float(sums.sum() / sizes.sum())
    # The bootstrap cannot draw what it never saw, and collapses at 0% and 100%. So leave room for
    # the share of clusters that could be at either extreme unseen: Wilson's bound for none of n.
    unseen = stats.binomtest(0, len(sums)).proportion_ci(method="wilson").high
    low, high = value - unseen * (value - floor), value + unseen * (1 - value)
    if np.ptp(sums / sizes) > 1e-12:
        drawn = stats.bootstrap(
            (sums, sizes),
            lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
            paired=True,
            method="percentile",
            n_resamples=RESAMPLES,
            batch=_BATCH,
            rng=np.random.default_rng(0),
        ).confidence_interval
        low, high = min(low, drawn.low), max(high, drawn.high)
    return Interval(value=value, low=float(low), high=float(high))


def paired_p(differences: Clusters) -> float:
    """Two-sided, from flipping the sign of whole clusters. Exact for up to 13 that differ."""
    sums, _ = _totals(differences)
    differing = sums[np.abs(sums) > 1e-12]
    if len(differing) < 2:
        return 1.0
    result = stats.permutation_test(
        (differing,),
        np.sum,
        permutation_type="samples",
        n_resamples=RESAMPLES,
        batch=_BATCH,
        rng=np.random.default_rng(0),
    )
    return float(result.pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    """Each p-value, corrected for the number of tests."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return [float(p) for p in np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)]]


def _totals(clusters: Clusters) -> tuple[Any, Any]:
    ordered = [values for _, values in sorted(clusters.items())]
    return np.array([sum(v) for v in ordered], float), np.array([len(v) for v in ordered], float)
