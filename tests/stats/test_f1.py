import numpy as np
import pytest

from pytest_mailwoman.stats.f1 import compare_f1_metrics


def simulate_counts(rng, group_count, class_rates, max_spans=1, error_rates=(0.12, 0.08)):
    """Return span counts by type, class and group. A group's spans fail together, and often for both models."""
    has_class = rng.random((len(class_rates), group_count)) < np.array(class_rates)[:, None]
    gold = has_class * rng.integers(1, max_spans + 1, group_count)
    is_hard = rng.random(gold.shape) < 0.05
    counts = [gold]
    for rate in error_rates:
        false_negatives = gold * (is_hard | (rng.random(gold.shape) < rate))
        counts += [false_negatives, false_negatives * (rng.random(gold.shape) < 0.5)]
    return np.array(counts)


def resample_bounds(counts, draw_count=20_000):
    """Return F1's bounds by class, micro and macro, from a bootstrap with a draw for every group."""
    rng = np.random.default_rng(1)
    counts = np.concatenate([counts, counts.sum(axis=1, keepdims=True)], axis=1)
    gold, *errors = counts @ rng.standard_exponential((counts.shape[2], draw_count))
    pseudo_group = 2 * counts[0].max(axis=1)[:, None] * rng.standard_exponential(draw_count)

    def compute_f1(fn, fp, is_pseudo_correct):  # false negatives, false positives
        scores = (2 * (gold - fn) + pseudo_group * is_pseudo_correct) / (2 * gold - fn + fp + pseudo_group)
        return np.vstack([scores, scores[:-1].mean(axis=0)])

    return (
        np.quantile(compute_f1(*errors[:2], False) - compute_f1(*errors[2:], True), 0.05, axis=1),
        np.quantile(compute_f1(*errors[:2], True) - compute_f1(*errors[2:], False), 0.95, axis=1),
    )


@pytest.mark.parametrize(("group_count", "max_spans"), [(30, 1), (60, 4), (400, 1), (400, 8)])
def test_f1_bounds_approximate_per_group_bootstrap(group_count, max_spans):
    counts = simulate_counts(np.random.default_rng(group_count), group_count, [1, 0.5, 0.2], max_spans)
    metrics, (lower, upper) = compare_f1_metrics([counts], 3, 0.05), resample_bounds(counts)
    assert (abs(metrics.lower[2] - lower) < 0.04 * (upper - lower)).all()
    assert (abs(metrics.upper[2] - upper) < 0.04 * (upper - lower)).all()


def test_f1_bounds_rarely_exclude_zero_for_equal_models():
    rng = np.random.default_rng(0)
    trials = [compare_f1_metrics([simulate_counts(rng, 200, [1, 0.1], 3, (0.1, 0.1))], 2, 0.05) for _ in range(200)]
    assert np.mean([trial.upper < 0 for trial in trials], axis=0).max() <= 0.07
    assert np.mean([trial.lower > 0 for trial in trials], axis=0).max() <= 0.07


def test_f1_interval_of_perfect_sample_is_not_narrowed_by_duplicates():
    counts = np.zeros((5, 1, 20), int)
    counts[0] = 1
    metrics = compare_f1_metrics([counts], 1, 0.05)
    assert metrics.lower[2, 0] == pytest.approx(0.05 ** (1 / 20) - 1, abs=0.005)
    assert compare_f1_metrics([counts * 50], 1, 0.05).lower == pytest.approx(metrics.lower, abs=1e-5)


def test_f1_metrics_are_independent_of_block_split():
    counts = simulate_counts(np.random.default_rng(0), 100, [1, 0.3])
    unsplit = compare_f1_metrics([counts], 2, 0.05)
    split = compare_f1_metrics([counts[..., 40:], counts[..., :40]], 2, 0.05)
    assert all(map(np.array_equal, unsplit, split, strict=True))
