import random

import numpy as np
import pytest
from seqeval.metrics import classification_report
from seqeval.scheme import IOB2

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.scoring.components import SpanCountTable, count_error_buckets, iter_false_positive_confidences
from pytest_mailwoman.scoring.outcomes import score_parses
from tests.support.synthetic import make_noisy_outcomes, make_synthetic_rows, to_bio_labels


def compute_metrics_by_tag(outcomes):
    metrics = SpanCountTable(outcomes).compute_component_metrics(np.ones(len(outcomes.rows), bool), 0.05)
    return {component.tag: component for component in metrics}


@pytest.fixture(scope="module")
def outcomes():
    return make_noisy_outcomes(make_synthetic_rows(600, rows_per_group=2), candidate=lambda row: 0.4)


@pytest.mark.parametrize("role", ["candidate", "baseline"])
def test_metrics_match_seqeval_in_strict_mode(outcomes, role):
    expected = classification_report(
        [to_bio_labels(row, row.gold) for row in outcomes.rows],
        list(map(to_bio_labels, outcomes.rows, getattr(outcomes, role), strict=True)),
        mode="strict",
        scheme=IOB2,
        output_dict=True,
    )
    metrics = compute_metrics_by_tag(outcomes)
    assert len(metrics) == len(expected) - 1  # all but its weighted average
    for tag, component in metrics.items():
        values = [getattr(metric, role) for metric in (component.precision, component.recall, component.f1)]
        reference = expected.get(tag) or expected[f"{tag} avg"]
        assert [*values, component.support] == pytest.approx(list(reference.values()), abs=1e-7)


def test_each_false_negative_is_in_one_bucket(outcomes):
    buckets, micro = count_error_buckets(SpanCountTable(outcomes)), compute_metrics_by_tag(outcomes)["micro"]
    false_negative_count = sum(bucket.candidate for bucket in buckets if bucket.missed)
    assert false_negative_count == round(micro.support * (1 - micro.recall.candidate)) > 0


def test_metrics_are_independent_of_row_order():
    outcomes = make_noisy_outcomes(make_synthetic_rows(9000, rows_per_group=2))  # more groups than one block holds
    shuffled = list(zip(outcomes.rows, outcomes.candidate, outcomes.baseline, strict=True))
    random.Random(0).shuffle(shuffled)
    metrics = compute_metrics_by_tag(outcomes)
    assert compute_metrics_by_tag(score_parses(*map(list, zip(*shuffled, strict=True)))) == metrics
    assert metrics["micro"].support == sum(len(row.gold.spans) for row in outcomes.rows)


def test_unlabelled_tag_counts_in_micro_but_not_macro_average():
    locality = Span("locality", 5, 9)
    row = Row("near Oslo", "NO", Parse((locality,)), group="a")
    metrics = compute_metrics_by_tag(score_parses([row], [Parse((Span("its_own_tag", 0, 4), locality))], [row.gold]))
    assert (metrics["its_own_tag"].support, metrics["macro"].f1.candidate) == (0, 1)
    assert metrics["micro"].precision.candidate == 0.5


def test_folded_street_counts_as_one_span_with_confidences_of_all_parts():
    row = Row("Rue Haute 7", "FR", Parse((Span("street", 0, 9), Span("house_number", 10, 11))), group="a")
    correct = Parse((Span("street_prefix", 0, 3), Span("street", 4, 9), row.gold.spans[1]), (0.9, 0.8, 0.7))
    incorrect = Parse((Span("street_prefix", 0, 3), Span("street", 4, 11)), (0.6, 0.5))
    outcomes = score_parses([row], [incorrect], [correct])
    street = compute_metrics_by_tag(outcomes)["street"]
    assert (street.support, street.f1.baseline, street.f1.candidate) == (1, 1, 0)
    confidences = [list(iter_false_positive_confidences([row], [parse])) for parse in (incorrect, correct)]
    assert confidences == [[0.6, 0.5], []]
