import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import betaincinv

from pytest_mailwoman.stats.intervals import (
    build_group_sample,
    compute_bootstrap_cdf,
    compute_interval,
    compute_lower_bound,
    estimate_additional_groups,
    is_blocked_by_heaviest_group,
)


def build_rate(*groups, count_groups_once=False):
    """Build the sample of a rate. Each argument is (group count, correct rows per group, rows per group)."""
    members = [
        [1] * correct + [0] * (size - correct) for group_count, correct, size in groups for _ in range(group_count)
    ]
    codes = np.repeat(np.arange(len(members)), [len(group) for group in members])
    return build_group_sample(np.concatenate(members), codes, count_groups_once=count_groups_once)


def build_difference(*countries):
    """Build the sample of a paired difference. Each argument is one country's (wins, losses, ties)."""
    scores = np.concatenate([np.repeat([1, -1, 0], country) for country in countries])
    strata = np.repeat(np.arange(len(countries)), [sum(country) for country in countries])
    return build_group_sample(scores, np.arange(len(scores)), min_value=-1, strata=strata)


@pytest.mark.parametrize(
    ("sample", "threshold", "requirement_count", "lower", "upper", "verdict", "additional_groups"),
    [
        pytest.param(build_rate((58, 1, 1)), 0.95, 1, 0.949661, 1, "insufficient", 1, id="1-58"),
        pytest.param(build_rate((59, 1, 1)), 0.95, 1, 0.950492, 1, "pass", None, id="1-59"),
        pytest.param(build_rate((10, 100, 100)), 0.95, 1, 0.741134, 1, "insufficient", 49, id="2"),
        pytest.param(build_rate((94, 1, 1), (6, 0, 1)), 0.9, 1, 0.885015, 0.973550, "insufficient", 65, id="3"),
        pytest.param(build_rate((84, 1, 1), (16, 0, 1)), 0.9, 1, 0.767184, 0.896989, "fail", None, id="4"),
        pytest.param(build_rate((84, 1, 1), (16, 0, 1)), 0.9, 20, 0.767184, 0.926715, "insufficient", None, id="4-m20"),
        pytest.param(
            build_rate((30, 1, 1), (2, 0, 1), (15, 4, 4), (3, 2, 4)), 0.75, 1, 0.806642, 0.970131, "pass", None, id="5"
        ),
        pytest.param(build_rate((1, 100, 100), (100, 1, 1)), 0.9, 1, 0.340495, 1, "insufficient", None, id="6"),
        pytest.param(build_difference((0, 0, 300)), 0, 1, -0.009936, 0.009936, "insufficient", None, id="7"),
        pytest.param(build_difference((0, 0, 300)), -0.01, 1, -0.009936, 0.009936, "pass", None, id="7-margin"),
        pytest.param(build_difference((5, 0, 95)), 0, 1, 0.004713, 0.102253, "pass", None, id="8-five"),
        pytest.param(build_difference((4, 0, 96)), 0, 1, -0.002229, 0.089196, "insufficient", 9, id="8-four"),
        pytest.param(build_difference((60, 10, 930), (0, 2, 18)), 0, 1, -0.122106, 0.064071, "insufficient", None, id="9"),
        pytest.param(build_difference(*[(2, 1, 47)] * 80), 0.01, 1, 0.013425, 0.026643, "pass", None, id="10"),
    ],
)  # fmt: skip
def test_compute_interval_matches_worked_examples(
    sample, threshold, requirement_count, lower, upper, verdict, additional_groups
):
    bounds = compute_interval(sample, 0.05, requirement_count)
    assert bounds == pytest.approx((lower, upper), abs=1e-5)
    assert (bounds.lower >= threshold, bounds.upper < threshold) == (verdict == "pass", verdict == "fail")
    if additional_groups:
        assert estimate_additional_groups(sample, threshold, 0.05) == additional_groups


@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from([0.2, 0.05, 0.001]))
def test_compute_interval_equals_clopper_pearson_for_single_row_groups(correct, incorrect, alpha):
    expected = betaincinv(correct, incorrect + 1, alpha), betaincinv(correct + 1, incorrect, 1 - alpha)
    assert compute_interval(build_rate((correct, 1, 1), (incorrect, 0, 1)), alpha) == pytest.approx(expected, abs=1e-5)


def test_compute_lower_bound_matches_monte_carlo_resampling():
    rng = np.random.default_rng(1)
    sizes = rng.integers(1, 9, 60)
    correct = rng.binomial(sizes, 0.8)
    draws = rng.exponential(size=(100_000, 61))
    resampled = draws[:, 1:] @ correct / (draws[:, 1:] @ sizes + draws[:, 0] * sizes.max())
    sample = build_rate(*((1, count, size) for count, size in zip(correct, sizes, strict=True)))
    assert compute_lower_bound(sample, 0.05) == pytest.approx(np.quantile(resampled, 0.05), abs=1e-3)


@pytest.mark.parametrize(
    ("group_count", "true_rate", "correlation"), [(20, 0.9, 0.8), (150, 0.9, 0.3), (600, 0.8, 0.5)]
)
def test_false_pass_rate_is_nominal_with_correlated_groups(group_count, true_rate, correlation):
    rng, trial_count = np.random.default_rng(group_count), 1_500
    concentration = (1 - correlation) / correlation
    passes = naive_passes = 0
    for _ in range(trial_count):
        codes = np.repeat(np.arange(group_count), rng.integers(1, 9, group_count))
        scores = (
            rng.random(len(codes))
            < rng.beta(true_rate * concentration, (1 - true_rate) * concentration, group_count)[codes]
        )
        passes += compute_bootstrap_cdf(build_group_sample(scores, codes), true_rate) <= 0.05
        naive_passes += betaincinv(scores.sum(), (~scores).sum() + 1, 0.05) >= true_rate
    assert passes / trial_count < 0.06  # 5%, and two standard errors of the simulation
    assert naive_passes / trial_count > 0.1, "the correlation must be strong enough to invalidate a row-level bound"


ROWS = st.lists(st.tuples(st.integers(-1, 1), st.integers(0, 30)), min_size=8, max_size=80)


@given(ROWS, st.randoms())
def test_compute_lower_bound_ignores_row_order_and_group_codes(rows, rng):
    def compute_bound(rows):
        scores, groups = np.array(rows).T
        return compute_lower_bound(build_group_sample(scores, groups, min_value=-1, strata=groups % 2), 0.05)

    renamed = [(score, 40 - group) for score, group in rng.sample(rows, len(rows))]
    assert compute_bound(renamed) == compute_bound(rows)


@given(ROWS)
def test_interval_contains_estimate_and_has_width(rows):
    scores, groups = np.array(rows).T
    sample = build_group_sample(scores, groups, min_value=-1)
    lower, upper = compute_interval(sample, 0.05)
    assert sample.estimate == pytest.approx(scores.mean())
    assert -1 <= lower <= sample.estimate <= upper <= 1
    assert upper - lower > 0.05


def test_count_groups_once_weights_groups_equally():
    groups = (1, 0, 100), (100, 1, 1)
    assert build_rate(*groups).estimate == 0.5
    assert build_rate(*groups, count_groups_once=True).estimate == pytest.approx(100 / 101)


def test_build_group_sample_rejects_group_in_two_strata():
    with pytest.raises(ValueError, match="two strata"):
        build_group_sample(np.ones(2), np.array([0, 0]), strata=np.array([0, 1]))


def test_estimate_additional_groups_targets_fail_below_threshold():
    total = 100 + estimate_additional_groups(build_rate((84, 1, 1), (16, 0, 1)), 0.9, 0.05, 20)
    before, after = (betaincinv(0.84 * size + 1, 0.16 * size, 1 - 0.05 / 20) for size in (total - 1, total))
    assert after < 0.9 <= before


def test_estimate_additional_groups_is_unadjusted_by_default():
    sample = build_rate((85, 1, 1), (15, 0, 1))
    assert estimate_additional_groups(sample, 0.9, 0.05) == estimate_additional_groups(sample, 0.9, 0.1, 2)


def test_estimate_additional_groups_returns_none_at_threshold():
    assert estimate_additional_groups(build_rate((90, 1, 1), (10, 0, 1)), 0.9, 0.05) is None


def test_is_blocked_by_heaviest_group_requires_outlier_that_prevents_pass():
    assert is_blocked_by_heaviest_group(build_rate((1, 100, 100), (100, 1, 1)), 0.9, 0.05)
    assert not is_blocked_by_heaviest_group(build_rate((1, 0, 100), (100, 1, 1)), 0.9, 0.05)
    assert not is_blocked_by_heaviest_group(build_rate((1, 2, 2), (50, 1, 1)), 0.94, 0.05)
    assert not is_blocked_by_heaviest_group(build_rate((1, 10, 10), (50, 4, 4)), 0.94, 0.05)


def test_build_group_sample_treats_weights_as_multiplicities():
    scores, groups, weights = np.array([1, 0, 1]), np.array([0, 0, 1]), np.array([3, 1, 2])
    sample = build_group_sample(scores, groups, weights=weights.astype(float))
    assert sample.estimate == pytest.approx(5 / 6)
    assert (sample.weights.tolist(), sample.values.tolist()) == ([2, 4], [1, 0.75])


def test_build_group_sample_ignores_empty_groups():
    sample = build_group_sample(np.array([1, 1, 0]), np.array([2, 2, 7]))
    assert (sample.group_count, sample.estimate) == (2, pytest.approx(2 / 3))


def test_build_group_sample_weights_strata_equally():
    sample = build_group_sample(np.array([1, 1, 1, 0]), np.array([0, 0, 0, 1]), strata=np.array([0, 0, 0, 1]))
    assert sample.estimate == 0.5


@pytest.mark.parametrize(("threshold", "expected"), [(0, 0), (0.5, 0), (0.99, 1), (1, 1)])
def test_bootstrap_cdf_is_zero_or_one_far_from_estimate(threshold, expected):
    assert compute_bootstrap_cdf(build_rate((9_000, 1, 1), (1_000, 0, 1)), threshold) == pytest.approx(
        expected, abs=1e-9
    )


@pytest.mark.parametrize("group_count", [1, 3])
def test_compute_lower_bound_is_exact_for_very_few_groups(group_count):
    assert compute_lower_bound(build_rate((group_count, 1, 1)), 0.05) == pytest.approx(
        0.05 ** (1 / group_count), abs=1e-5
    )


def test_bootstrap_cdf_is_one_at_zero_when_all_rows_are_incorrect():
    assert compute_bootstrap_cdf(build_rate((20, 0, 1)), 0) == 1


@given(st.lists(st.sampled_from([-1, 0, 0, 1, 1]), min_size=1, max_size=300), st.sampled_from([1e-6, 0.003, 0.05, 0.4]))
def test_lower_bound_is_largest_score_with_cdf_within_alpha(scores, alpha):
    sample = build_group_sample(np.array(scores), np.arange(len(scores)) // 2, min_value=-1)
    bound = compute_lower_bound(sample, alpha)
    assert bound == -1 or compute_bootstrap_cdf(sample, bound) <= alpha + 1e-9
    assert bound + 1e-6 > sample.estimate or compute_bootstrap_cdf(sample, bound + 1e-6) > alpha - 1e-9
