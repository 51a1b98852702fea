"""Fit `calibration.json`: the accuracy of spans by confidence, on the validation set."""

from pathlib import Path

import numpy as np
from scipy.optimize import isotonic_regression

from examples.train.corpus import TrainingExample
from pytest_mailwoman.parsers.bundle import load_bundle
from pytest_mailwoman.parsers.bundle.parser import BundleParser

_BIN_COUNT = 20


def fit_calibration(bundle_directory: Path, validation_set: list[TrainingExample]) -> dict[str, object]:
    parser = BundleParser(load_bundle(str(bundle_directory), relative_to=Path()))
    parses = parser.parse([example.raw for example in validation_set])
    confidences = np.array([confidence for parse in parses for confidence in parse.confidences])
    is_correct = [
        span in example.spans for example, parse in zip(validation_set, parses, strict=True) for span in parse.spans
    ]
    span_counts, edges = np.histogram(confidences, _BIN_COUNT, (0, 1))
    correct_counts, _ = np.histogram(confidences, edges, weights=np.array(is_correct, float))
    centres = (edges[:-1] + edges[1:]) / 2
    # One pseudo-observation per bin, whose accuracy is the bin's centre, gives the empty bins a value.
    fitted = isotonic_regression((correct_counts + centres) / (span_counts + 1), weights=span_counts + 1.0).x
    table = np.column_stack([edges[:-1], edges[1:], centres, fitted]).round(4).tolist()
    return {
        "method": "isotonic regression over bins of span confidence; a span is right if it is exact",
        "n_fit": len(is_correct),
        "bins": _BIN_COUNT,
        "table": [dict(zip(("lo", "hi", "center", "calibrated"), row, strict=True)) for row in table],
    }
