"""Measure how well span confidences predict span accuracy."""

from collections.abc import Sequence

import msgspec
import numpy as np

from pytest_mailwoman.stats.intervals import FloatArray

CALIBRATION_BIN_COUNT = 15


class CalibrationBin(msgspec.Struct, frozen=True):
    confidence: float
    """The mean confidence of the bin's spans."""
    accuracy: float
    spans: int


class ReliabilityCurve(msgspec.Struct, frozen=True):
    ece: float
    """Expected calibration error: the mean gap between confidence and accuracy, over equal-width bins."""
    spans: int
    curve: tuple[CalibrationBin, ...]


class Calibration(msgspec.Struct, frozen=True):
    raw: ReliabilityCurve
    calibrated: ReliabilityCurve | None
    """The curve after the bundle's calibration table is applied, if it has one."""


def compute_calibration(
    confidences: FloatArray, incorrect_confidences: FloatArray, table: Sequence[tuple[float, float]] | None
) -> Calibration | None:
    """Return the reliability curves, or None if there are no spans.

    `confidences` covers every span, including the incorrect ones. `table` holds ascending (centre, calibrated)
    pairs. It is interpolated linearly between the centres, and is constant beyond them.
    """
    if not len(confidences):
        return None
    raw = _compute_reliability(confidences, incorrect_confidences)
    if not table:
        return Calibration(raw, None)
    centres, targets = zip(*table, strict=True)
    calibrated = (np.interp(values, centres, targets) for values in (confidences, incorrect_confidences))
    return Calibration(raw, _compute_reliability(*calibrated))


def _compute_reliability(confidences: FloatArray, incorrect_confidences: FloatArray) -> ReliabilityCurve:
    bins, incorrect_bins = (
        (values * CALIBRATION_BIN_COUNT).astype(np.intp).clip(max=CALIBRATION_BIN_COUNT - 1)
        for values in (confidences, incorrect_confidences)
    )
    span_counts = np.bincount(bins, minlength=CALIBRATION_BIN_COUNT)
    correct_counts = span_counts - np.bincount(incorrect_bins, minlength=CALIBRATION_BIN_COUNT)
    confidence_sums = np.bincount(bins, confidences, minlength=CALIBRATION_BIN_COUNT)
    bin_totals = zip(confidence_sums.tolist(), correct_counts.tolist(), span_counts.tolist(), strict=True)
    curve = tuple(
        CalibrationBin(round(confidence_sum / span_count, 8), round(correct_count / span_count, 8), span_count)
        for confidence_sum, correct_count, span_count in bin_totals
        if span_count
    )
    ece = float(abs(confidence_sums - correct_counts).sum()) / len(bins)
    return ReliabilityCurve(round(ece, 8), len(bins), curve)
