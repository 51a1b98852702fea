import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.traffic import compare_gain_estimates, simulate_miss_rate
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.stats.intervals import build_group_sample, build_partially_annotated_sample, compute_interval
from tests.support import real_data
from tests.support.bundles import copy_bundle_with_noise


@given(st.lists(st.tuples(st.sampled_from([None, -1, 0, 1]), st.integers(0, 9)), max_size=40))
def test_full_annotation_equals_paired_sample(rows):
    gains, groups = zip((1, 0), *rows, strict=True)
    scores, groups = np.array([gain or 0.0 for gain in gains]), np.array(groups)
    changed_mask = np.array([gain is not None for gain in gains])
    actual = build_partially_annotated_sample(scores, changed_mask, groups, np.ones(len(gains)))
    expected = build_group_sample(scores, groups, min_value=-1)
    for field in ("weights", "values", "counts"):
        assert getattr(actual, field).tolist() == getattr(expected, field).tolist()


def test_partial_annotation_keeps_estimate_and_widens_interval():
    changed_mask = np.arange(2000) < 400
    full_scores = np.where(np.arange(2000) % 4, 1.0, -1.0) * changed_mask
    partial_scores = np.where(changed_mask & (np.arange(2000) >= 40), np.nan, full_scores)
    wide, narrow = (
        build_partially_annotated_sample(scores, changed_mask, np.arange(2000), np.ones(2000))
        for scores in (partial_scores, full_scores)
    )
    assert wide.estimate == narrow.estimate == 0.1
    assert compute_interval(wide, 0.05).lower < compute_interval(narrow, 0.05).lower - 0.02


def test_unannotated_frequent_address_prevents_significant_gain():
    changed_mask, weights = np.arange(1000) < 100, np.ones(1000)
    scores = np.where(changed_mask, 1.0, 0.0)
    scores[0], weights[0] = np.nan, 500
    assert (
        compute_interval(build_partially_annotated_sample(scores, changed_mask, np.arange(1000), weights), 0.05).lower
        < 0
    )


@pytest.mark.parametrize(
    "setting",
    [
        ("single", "once", 0.6, 0.4, 0.4, 100),
        ("single", "once", 0.05, 0.9, 0.05, 10),
        ("grouped", "once", 0.05, 0.4, 0.4, 100),
        ("grouped", "repeated", 0.6, 0.9, 0.05, 30),
    ],
)
def test_partial_annotation_keeps_interval_coverage(setting):
    assert simulate_miss_rate(*setting, trials=400) <= 0.065  # alpha, plus the sampling error of 400 trials


@pytest.mark.real
def test_annotated_gain_matches_labelled_run_on_senzing(tmp_path):
    rows = load_collection(real_data.require_data("senzing/test_data.csv")).complete_rows[::110]
    copy_bundle_with_noise(real_data.require_weights(), tmp_path / "degraded", 0.5)
    labelled, annotated, change_count = compare_gain_estimates(
        rows, str(tmp_path / "degraded"), str(real_data.require_weights()), tmp_path
    )
    assert annotated.value == labelled.value != 0
    assert annotated == pytest.approx(labelled, abs=0.005)
    assert change_count < len(rows) / 2
