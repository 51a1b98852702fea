import json

import numpy as np
import pytest

from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.scoring.calibration import CalibrationBin, compute_calibration
from tests.support.real_data import require_data, require_weights


def test_ece_weights_bins_by_span_count():
    calibration = compute_calibration(np.array([1, 1, 1, 0.5]), np.array([1.0]), None)
    assert calibration.raw.curve == (CalibrationBin(0.5, 1, 1), CalibrationBin(1, pytest.approx(2 / 3), 3))
    assert (calibration.raw.ece, calibration.calibrated) == ((0.5 + 1) / 4, None)


def test_table_is_interpolated_between_centres_and_constant_beyond():
    calibration = compute_calibration(np.array([0.0, 0.5, 1.0]), np.array([]), [(0.25, 0.5), (0.75, 0.9)])
    assert [point.confidence for point in calibration.calibrated.curve] == [0.5, 0.7, 0.9]


def test_calibration_is_none_without_confidences():
    assert compute_calibration(np.array([]), np.array([]), None) is None


@pytest.mark.real
def test_ece_matches_published_value_on_upstream_confidences():
    lines = require_data("mailwoman-external/calibration/confidences-v530.jsonl").read_text().splitlines()
    held_out = np.random.default_rng(20260607).permutation(len(lines))[: len(lines) // 5]
    spans = [json.loads(lines[index]) for index in held_out]
    calibration = compute_calibration(
        np.array([span["conf"] for span in spans]),
        np.array([span["conf"] for span in spans if not span["correct"]]),
        open_model(str(require_weights())).get_calibration_table(),
    )
    assert calibration.raw.ece == pytest.approx(0.0677001, abs=1e-7)
    assert calibration.calibrated.ece < 0.01
