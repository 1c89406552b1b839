"""The statistics, against values from tables and closed formulas."""

import pytest

from mpr.environment import Task
from mpr.experiments.results import clustered, holm, interval, paired_p


def singles(values):
    return {str(index): [value] for index, value in enumerate(values)}


def test_independent_tasks_get_the_binomial_quantiles():
    found = interval(singles([1] * 50 + [0] * 50))
    assert (found.value, found.low, found.high) == pytest.approx((0.5, 0.40, 0.60), abs=0.011)


def test_none_and_all_get_wilsons_bounds():
    none, every = interval(singles([0] * 10)), interval(singles([1] * 10))
    assert (none.low, none.high) == pytest.approx((0, 0.2775), abs=1e-4)
    assert (every.low, every.high) == pytest.approx((0.7225, 1), abs=1e-4)


def test_one_loss_does_not_raise_the_lower_bound():
    twins = {str(index): [1, 1, 1] for index in range(50)}
    assert interval(twins | {"0": [1, 1, 0]}).low < interval(twins).low


def test_twins_count_once():
    values = [1] * 10 + [0] * 10
    twins = {str(index): [value] * 5 for index, value in enumerate(values)}
    assert interval(twins) == interval(singles(values))
    assert interval(twins).low < interval(singles(values * 5)).low - 0.08


def test_one_cluster_says_almost_nothing():
    found = interval({"only": [1, 0]})
    assert found.low < 0.11 and found.high > 0.89


def test_seeds_are_averaged_and_never_pooled():
    first, twin, other = Task(id="a", cluster="x"), Task(id="b", cluster="x"), Task(id="c")
    outcomes = {(0, first): 1, (1, first): 0, (0, twin): 1, (1, twin): 1, (1, other): 0}
    assert clustered(outcomes) == {"x": [0.5, 1], "c": [0]}


@pytest.mark.parametrize(
    ("better", "worse", "exact_mcnemar"),
    [(6, 0, 2 / 64), (9, 1, 22 / 1024), (2, 8, 112 / 1024), (4, 4, 1), (1, 0, 1), (0, 0, 1)],
)
def test_single_tasks_give_the_exact_mcnemar_test(better, worse, exact_mcnemar):
    assert paired_p(singles([1] * better + [-1] * worse + [0] * 30)) == pytest.approx(exact_mcnemar)


def test_many_clusters_come_close_to_the_exact_value():
    assert paired_p(singles([1] * 15 + [-1] * 5)) == pytest.approx(0.0414, abs=0.008)


def test_wins_in_two_clusters_are_weak_evidence():
    assert paired_p({"a": [1] * 20, "b": [1] * 20, "c": [0]}) == 0.5


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.9, 0.8]) == [1, 1]
    assert holm([]) == []
