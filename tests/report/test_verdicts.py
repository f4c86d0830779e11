"""Simulated tables, in which the truth is known."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from report.arms import Arm
from report.results import LOSS, Comparison

TABLES = 600


class Simulated:
    finished, step = True, 1

    def __init__(self, seed, loss, accuracy):
        self.recipe = SimpleNamespace(seeds=[seed])
        accuracies = {} if accuracy is None else {"val_exact_match": float(accuracy)}
        self.evaluations = {1: {"val_loss": float(loss)} | accuracies}


def comparison(losses, accuracies=None):
    """From (arms, swept values, seeds)."""
    arms = []
    for a, v in np.ndindex(losses.shape[:2]):
        shares = [None] * losses.shape[2] if accuracies is None else accuracies[a, v]
        runs = [Simulated(i, *both) for i, both in enumerate(zip(losses[a, v], shares))]
        arms.append(Arm(f"{a} {v}", runs, str(a), v))
    return Comparison(arms, "key")


def claims(table):
    return {key for key, v in table.verdicts.items() if v.verdict in ("better", "worse")}


def assert_at_most_five_percent(false_tables):
    assert stats.binomtest(false_tables, TABLES, 0.05, alternative="greater").pvalue > 0.02


@pytest.mark.parametrize(
    "shape", [(2, 1, 3), (4, 1, 3), (12, 1, 2), (1, 6, 10), (2, 4, 3), (2, 4, 10)], ids=str
)
def test_equal_arms_are_told_apart_in_at_most_five_percent_of_tables(shape):
    rng, false_tables = np.random.default_rng(0), 0
    spreads = np.geomspace(0.01, 0.2, shape[0])[:, None, None]
    for _ in range(TABLES):
        losses = rng.normal(size=shape[2]) + spreads * rng.normal(size=shape)
        false_tables += bool(claims(comparison(losses)))
    assert_at_most_five_percent(false_tables)
    assert false_tables > 0


@pytest.mark.parametrize("examples", [3, 1000])
def test_an_accuracy_shares_the_five_percent_with_the_loss(examples):
    rng, shape = np.random.default_rng(1), (3, 1, 3)
    tables = (
        comparison(rng.normal(size=shape), rng.binomial(examples, 0.5, shape) / examples)
        for _ in range(TABLES)
    )
    assert_at_most_five_percent(sum(bool(claims(table)) for table in tables))


def test_real_differences_are_found_with_three_seeds_and_bring_no_false_ones():
    rng, found, false_tables = np.random.default_rng(2), 0, 0
    for _ in range(TABLES):
        table = comparison(rng.normal([[[0]], [[0.2]], [[0]], [[0]]], 0.012, (4, 1, 3)))
        found += table.verdicts[table.arms[1], LOSS].verdict == "worse"
        false_tables += bool(claims(table) - {(table.arms[1], LOSS)})
    assert_at_most_five_percent(false_tables)
    assert found > 0.99 * TABLES


def test_verdicts_are_holms_and_intervals_agree_with_them():
    rng, beyond_bonferroni = np.random.default_rng(3), 0
    for _ in range(40):
        losses = rng.normal(rng.normal(0, 8, (4, 1, 1)), 1, (4, 1, 3))
        table, tests = comparison(losses), [stats.ttest_rel(x[0], losses[0, 0]) for x in losses[1:]]
        p = np.array([test.pvalue for test in tests])
        adjusted = np.maximum.accumulate(np.sort(p) * [3, 2, 1])[p.argsort().argsort()]
        beyond_bonferroni += ((adjusted < 0.05) & (3 * p > 0.05)).sum()
        for arm, test, rejected in zip(table.arms[1:], tests, adjusted < 0.05):
            got, (low, high) = table.verdicts[arm, LOSS], test.confidence_interval()
            sign = "worse" if test.statistic > 0 else "better"
            assert got.verdict == (sign if rejected else "within noise")
            assert (abs(got.difference) > got.ci95) == rejected
            assert got.difference == pytest.approx((low + high) / 2)
            assert got.ci95 >= (high - low) / 2 - 1e-9
    assert beyond_bonferroni


def test_a_difference_in_rounding_is_no_claim():
    assert not claims(comparison(np.array([[[1.0, 2, 3]], [[1.0, 2, 3]]]) + [[[0]], [[3e-7]]]))
