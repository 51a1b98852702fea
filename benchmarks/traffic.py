"""`mw-eval diff` against a fully labelled run, and the interval coverage of sampled spreadsheets."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness import DATA_DIRECTORY, BenchmarkRatio, get_published_model
from pytest_mailwoman.base.readers import encode_json_lines
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.diff.comparison import DIFF_ALPHA, IntervalEstimate, diff_predictions, estimate_upgrade_gain
from pytest_mailwoman.diff.report import DiffReport
from pytest_mailwoman.diff.traffic import read_traffic
from pytest_mailwoman.evaluation.context import iter_inputs
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.scoring.outcomes import score_parses
from pytest_mailwoman.stats.intervals import build_partially_annotated_sample, compute_bootstrap_cdf
from tests.support.bundles import copy_bundle_with_noise
from tests.support.spreadsheets import read_csv_rows, write_csv_rows

GroupSampler = Callable[[np.random.Generator, int], np.ndarray]
"""Samples one number per group, given the group count."""

_ANNOTATION_BY_OUTCOME = {(True, False): "new", (False, True): "old", (True, True): "both", (False, False): "neither"}
GROUP_SIZE_SAMPLERS: dict[str, GroupSampler] = {
    "single": lambda _, group_count: np.ones(group_count, dtype=int),
    "grouped": lambda rng, group_count: rng.integers(1, 9, group_count),
}
FREQUENCY_SAMPLERS: dict[str, GroupSampler] = {
    "once": lambda _, group_count: np.ones(group_count),
    "repeated": lambda rng, group_count: np.ceil(rng.lognormal(0, 1.2, group_count)),
}


def compare_gain_estimates(
    rows: list[Row], old_name: str, new_name: str, directory: Path
) -> tuple[IntervalEstimate, IntervalEstimate, int]:
    """Estimate the gain from every row's labels, and from a spreadsheet annotated with those labels.

    Return both estimates and the spreadsheet's row count.
    """
    old, new, predictor = open_model(old_name), open_model(new_name), Predictor()
    exact = score_parses(rows, *(predictor.predict(model, iter_inputs(rows)) for model in (new, old))).exact
    full = ThresholdTest(DIFF_ALPHA, 1).evaluate_difference("gain", exact, None, role="report")

    (path := directory / "addresses.jsonl").write_bytes(b"".join(encode_json_lines({"raw": row.raw} for row in rows)))
    comparison = diff_predictions(read_traffic(path), old, new, predictor, folded=False)
    (report := DiffReport(comparison, None, directory)).write_files()
    outcomes = zip(exact.candidate, exact.baseline, strict=True)
    annotations = {row.raw: _ANNOTATION_BY_OUTCOME[outcome] for row, outcome in zip(rows, outcomes, strict=True)}
    spreadsheet_rows = zip(read_csv_rows(report.spreadsheet_path), comparison.changes, strict=True)
    annotated_rows = [record | {"right": annotations[change.text]} for record, change in spreadsheet_rows]
    write_csv_rows(report.spreadsheet_path, annotated_rows)
    annotated = estimate_upgrade_gain(comparison, report.spreadsheet_path).gains["addresses"]
    return IntervalEstimate(full.estimate, full.lower, full.upper), annotated, len(comparison.changes)


def simulate_miss_rate(
    size_model: str,
    frequency_model: str,
    change_rate: float,
    win_rate: float,
    loss_rate: float,
    annotation_count: int,
    trials: int,
) -> float:
    """Return the rate at which the worse of the two bounds excludes the true gain, in traffic of 1,000 groups.

    A group's rows change and win together, which is the hardest case. Groups change at `change_rate`, and changed
    groups win or lose at `win_rate` and `loss_rate`. `annotation_count` of the changed rows are sampled.
    """
    rng, true_gain, miss_counts = np.random.default_rng(7), change_rate * (win_rate - loss_rate), np.zeros(2)
    probabilities = [win_rate, loss_rate, 1 - win_rate - loss_rate]
    for _ in range(trials):
        groups = np.repeat(np.arange(1000), GROUP_SIZE_SAMPLERS[size_model](rng, 1000))
        is_changed = (rng.random(1000) < change_rate)[groups]
        scores = rng.choice([1.0, -1.0, 0.0], 1000, p=probabilities)[groups] * is_changed
        scores[rng.permutation(np.flatnonzero(is_changed))[annotation_count:]] = np.nan
        frequencies = FREQUENCY_SAMPLERS[frequency_model](rng, 1000)[groups]
        sample = build_partially_annotated_sample(scores, is_changed, groups, frequencies)
        tail_probabilities = (
            compute_bootstrap_cdf(sample, true_gain),
            compute_bootstrap_cdf(sample.invert_values(), sample.invert_score(true_gain)),
        )
        miss_counts += np.array(tail_probabilities) <= DIFF_ALPHA
    return float(miss_counts.max() / trials)


def measure_ratios() -> list[BenchmarkRatio]:
    collection = load_collection(DATA_DIRECTORY / "senzing/test_data.csv")
    rows = list({row.raw: row for row in collection.complete_rows}.values())
    with tempfile.TemporaryDirectory() as temp_directory:
        directory, model = Path(temp_directory), get_published_model()
        copy_bundle_with_noise(Path(model), degraded := directory / "degraded", 0.5)
        full, annotated, change_count = compare_gain_estimates(rows, str(degraded), model, directory)
    miss_rates = [
        simulate_miss_rate(size_model, frequency_model, change_rate, win_rate, loss_rate, annotation_count, 1000)
        for size_model in GROUP_SIZE_SAMPLERS
        for frequency_model in FREQUENCY_SAMPLERS
        for change_rate in (0.05, 0.6)
        for win_rate, loss_rate in ((0.4, 0.4), (0.9, 0.05))
        for annotation_count in (10, 100)
    ]
    max_percent = max(miss_rates) * 100
    return [
        *(
            BenchmarkRatio(
                f"Senzing gain, {name}: marked sheet / every row labelled", actual * 100, expected * 100, "pt"
            )
            for name, actual, expected in zip(IntervalEstimate._fields, annotated, full, strict=True)
        ),
        BenchmarkRatio("Senzing rows in the sheet / all rows", change_count, len(rows), "rows"),
        BenchmarkRatio(
            f"Sampled sheets, worst of {len(miss_rates)} miss rates / nominal", max_percent, 5, "%", max_ratio=1.3
        ),
    ]
