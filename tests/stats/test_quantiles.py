import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.stats.intervals import build_group_sample, compute_interval, estimate_quantile


def estimate_ungrouped(errors, quantile):
    return estimate_quantile(np.array(errors, float), np.arange(len(errors)), quantile, 0.05)


@pytest.mark.parametrize(
    ("row_count", "quantile", "expected"),
    [(100, 0.5, (50, 42, 59)), (100, 0.9, (90, 85, 96)), (28, 0.9, (26, 22, math.inf)), (29, 0.9, (27, 23, 29))],
)
def test_estimate_quantile_gives_binomial_order_statistics_for_independent_rows(row_count, quantile, expected):
    assert estimate_ungrouped(range(1, row_count + 1), quantile) == expected


def test_estimate_quantile_is_not_improved_by_abstaining():
    errors = [*range(1, 81), *[math.inf] * 20]
    assert estimate_ungrouped(errors, 0.5) == (50, 42, 59)
    assert estimate_ungrouped(errors, 0.9) == (math.inf,) * 3
    assert estimate_ungrouped([math.inf] * 5, 0.5) == (math.inf,) * 3


def test_estimate_quantile_is_not_narrowed_by_duplicates():
    errors, groups = np.repeat(np.arange(1.0, 101), 7), np.repeat(np.arange(100), 7)
    assert estimate_quantile(errors, groups, 0.5, 0.05) == (50, 42, 59)


def test_estimate_quantile_can_count_groups_once():
    errors, groups = np.array([1.0] * 9 + [5, 5]), np.array([0] * 9 + [1, 2])
    assert estimate_quantile(errors, groups, 0.5, 0.05).estimate == 1
    assert estimate_quantile(errors, groups, 0.5, 0.05, count_groups_once=True).estimate == 5


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 25)), min_size=12, max_size=40))
def test_quantile_upper_bound_is_smallest_error_whose_rate_passes(rows):
    errors, groups = np.array(rows).T
    result = estimate_quantile(errors.astype(float), groups, 0.5, 0.05)
    assert result.lower <= result.estimate <= result.upper
    if math.isfinite(result.upper):
        assert compute_interval(build_group_sample(errors <= result.upper, groups), 0.05).lower >= 0.5 - 1e-6
        assert compute_interval(build_group_sample(errors < result.upper, groups), 0.05).lower < 0.5
