import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from upswing.analysis import statistics
from upswing.analysis.records import trailing_mean


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


@pytest.mark.parametrize("sizes", [(2, 2), (3, 8), (20, 5)])
def test_means_and_differences_are_scipys(sizes):
    rng = np.random.default_rng(0)
    first, second = rng.normal(3, 2, sizes[0]), rng.normal(1, 0.5, sizes[1])
    interval = stats.t.interval(0.95, len(first) - 1, first.mean(), stats.sem(first))
    assert statistics.mean_interval(first) == pytest.approx(interval)
    mean, half = statistics.mean_band(first[:, None])
    assert (*(mean - half), *(mean + half)) == pytest.approx(interval)
    welch, (estimate, p_value) = (
        stats.ttest_ind(first, second, equal_var=False),
        statistics.difference([first], [second]),
    )
    assert p_value == pytest.approx(welch.pvalue)
    assert estimate[1:] == pytest.approx(welch.confidence_interval())


def test_a_mean_over_tasks_weighs_each_task_equally():
    # Means 2 and 20; the variance of their mean is (2/2 + 100/3)/4, with Satterthwaite's 2.118 degrees of freedom.
    estimate = statistics.mean_of_means([np.array([1.0, 3]), np.array([10.0, 20, 30])])
    freedom = (1 + 100 / 3) ** 2 / (1 + (100 / 3) ** 2 / 2)
    assert estimate == pytest.approx((11, *stats.t.interval(0.95, freedom, 11, math.sqrt(103 / 12))))


def test_one_seed_has_no_interval_and_equal_scores_no_difference():
    assert math.isnan(statistics.mean_of_means([np.array([1.0])]).low)
    assert math.isnan(statistics.difference([np.array([1.0])], [np.array([2.0, 3])])[1])
    assert statistics.difference([np.full(3, 0.1)], [np.full(7, 0.1)]) == ((0, 0, 0), 1)


def test_holm_by_hand():
    assert statistics.holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(*[st.lists(st.integers(-5, 5), min_size=1, max_size=13)] * 2)
def test_rank_statistics_are_scipys(first, second):
    first, second = np.array(first, float), np.array(second, float)
    middle = statistics.interquartile_mean([first, second]).value
    assert middle == pytest.approx(stats.trim_mean(np.r_[first, second], 0.25))
    chance = statistics.probability_of_improvement([first], [second])
    assert chance.value == pytest.approx(stats.mannwhitneyu(first, second).statistic / (len(first) * len(second)))
    assert 0 <= chance.low < chance.high <= 1


def test_a_clean_sweep_has_wilsons_interval():
    chance = statistics.probability_of_improvement([np.arange(5.0) + 9], [np.arange(5.0)])
    assert chance[1:] == pytest.approx(stats.binomtest(5, 5).proportion_ci(method="wilson"))


@pytest.mark.parametrize("tasks", [1, 3])
def test_intervals_cover_at_five_seeds(tasks):
    rng, spreads = np.random.default_rng(0), np.array([1, 0.2, 3])[:tasks, None]
    draws = [rng.normal(0, spreads, (2, tasks, 5)) for _ in range(2000)]
    assert np.mean([covers(statistics.mean_of_means(list(a)), 0) for a, _ in draws]) >= 0.92
    assert np.mean([covers(statistics.interquartile_mean(list(a)), 0) for a, _ in draws[:1000]]) >= 0.92
    assert np.mean([covers(statistics.probability_of_improvement(list(a), list(b)), 0.5) for a, b in draws]) >= 0.92


def test_the_trailing_mean_counts_episodes_and_not_rows():
    # The last three episodes: (1, 1), then (1, 1, 4), then (4, 7, 7), then three of five 0s.
    smooth = trailing_mean(np.array([1.0, 4, 7, 0]), np.array([2, 1, 2, 5]), 3)
    assert smooth == pytest.approx([1, 2, 6, 0])
