"""Exact parse, component F1 and every interval on 100,000 paired rows, against seqeval and SciPy."""

import numpy as np
from scipy.stats import bootstrap
from seqeval.metrics import classification_report
from seqeval.scheme import IOB2

from benchmarks.harness import BenchmarkRatio, measure_seconds
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.scoring.components import ComponentMetrics, SpanCountTable
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes, score_parses
from tests.support.synthetic import make_noisy_outcomes, make_synthetic_rows, to_bio_labels

ROW_COUNT = 100_000


def score_with_package(inputs: ExactMatchOutcomes) -> list[ComponentMetrics]:
    """Score `inputs`, with an interval for each country, the overall difference, and each tag's three metrics."""
    outcomes = score_parses(inputs.rows, inputs.candidate, inputs.baseline)
    threshold_test = ThresholdTest(0.05, 3)
    paired = outcomes.holdout
    for country in np.unique(paired.countries):
        threshold_test.evaluate_rate(country, paired[paired.countries == country], 0.5)
    threshold_test.evaluate_difference("overall", paired, -0.1, overall=True)
    return SpanCountTable(outcomes).compute_component_metrics(np.ones(ROW_COUNT, bool), threshold_test.alpha)


def measure_ratios() -> list[BenchmarkRatio]:
    outcomes = make_noisy_outcomes(make_synthetic_rows(ROW_COUNT, rows_per_group=2), lambda row: 0.2, lambda row: 0.15)
    gold = [to_bio_labels(row, row.gold) for row in outcomes.rows]
    predicted_labels = [
        list(map(to_bio_labels, outcomes.rows, parses, strict=True))
        for parses in (outcomes.candidate, outcomes.baseline)
    ]
    reports = []

    def score_with_libraries() -> None:
        """Score with seqeval and SciPy, from precomputed labels and with only one interval."""
        for labels in predicted_labels:
            reports.append(classification_report(gold, labels, mode="strict", scheme=IOB2, output_dict=True))
        triples = zip(gold, *predicted_labels, strict=True)
        difference = np.array([(new == expected) - (old == expected) for expected, new, old in triples])
        bootstrap((difference,), np.mean, n_resamples=10_000, method="percentile", batch=100)

    library_seconds = measure_seconds(score_with_libraries)
    package_seconds = measure_seconds(lambda: score_with_package(outcomes), repeats=3)
    micro_f1 = score_with_package(outcomes)[-2].f1
    assert np.allclose([micro_f1.candidate, micro_f1.baseline], [report["micro avg"]["f1-score"] for report in reports])
    name = "seqeval and scipy.stats.bootstrap against scoring, 100,000 rows"
    return [BenchmarkRatio(name, library_seconds, package_seconds, "s", min_ratio=5)]
