import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pytest_mailwoman.mailwoman.checks import (
    StratumClusters,
    compute_registered_difference_interval,
    compute_registered_rate_interval,
    compute_tail_probability,
)

TAIL = 0.0015625


def make_singleton_clusters(scores):
    return StratumClusters.from_scores(np.array(scores), np.arange(len(scores)))


def test_tail_probability_is_split_across_checks_and_bounds():
    assert compute_tail_probability(0.95, 16, "bonferroni") == TAIL
    assert (1 - 2 * compute_tail_probability(0.95, 16, "sidak")) ** 16 == pytest.approx(0.95)


@pytest.mark.parametrize(("correct_count", "lower"), [(13, 0.523), (14, 0.630)])
def test_rate_interval_matches_upstream_worked_examples(correct_count, lower):
    clusters = make_singleton_clusters([1] * correct_count + [0] * (14 - correct_count))
    assert round(compute_registered_rate_interval(clusters, TAIL).lower, 3) == lower


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.booleans(), min_size=2, max_size=60), st.integers(1, 4))
def test_rate_interval_is_exact_binomial_with_duplicates_in_groups(scores, group_size):
    clusters = StratumClusters.from_scores(np.repeat(scores, group_size), np.repeat(np.arange(len(scores)), group_size))
    expected = stats.binomtest(sum(scores), len(scores)).proportion_ci(1 - 2 * TAIL)
    assert compute_registered_rate_interval(clusters, TAIL)[:2] == pytest.approx(tuple(expected))


def test_effective_rows_equal_row_count_for_identical_groups():
    clusters = StratumClusters.from_scores(np.array([1, 1, 0] * 10), np.repeat(np.arange(10), 3))
    assert compute_registered_rate_interval(clusters, TAIL).effective_rows == 30


def test_difference_interval_of_two_strata_matches_welch():
    first, second = [1] * 9 + [0] * 30 + [-1] * 2, [1] * 3 + [0] * 11 + [-1] * 4
    welch = stats.ttest_ind(first, -np.array(second), equal_var=False)
    bounds = compute_registered_difference_interval(
        [make_singleton_clusters(first), make_singleton_clusters(second)], TAIL
    )
    assert bounds[:2] == pytest.approx(np.array(welch.confidence_interval(1 - 2 * TAIL)) / 2)
    assert bounds.degrees_of_freedom == pytest.approx(welch.df)


def test_difference_interval_has_width_without_variance():
    bounds = compute_registered_difference_interval([make_singleton_clusters([0] * 100)], TAIL)
    margin = stats.t.isf(TAIL, 99) * ((1 - TAIL**0.01) / 100) ** 0.5
    assert (bounds.lower, bounds.upper, bounds.degenerate_strata) == pytest.approx((-margin, margin, 1))
