"""Compute precision, recall and F1 by component: on spans, and on values as Mailwoman's promotion gate does."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np

from pytest_mailwoman.address.spans import STREET_TAGS, Parse, Span
from pytest_mailwoman.base.arrays import IndexArray, Mask, explode, factorize, group_rows_by_value
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.scoring.exact_match import can_fold_streets
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes
from pytest_mailwoman.scoring.span_errors import (
    ErrorBucket,
    RowErrorSummaries,
    TagError,
    apply_street_convention,
    find_span_errors,
)
from pytest_mailwoman.stats.f1 import (
    BASELINE_FALSE_NEGATIVES,
    BASELINE_FALSE_POSITIVES,
    CANDIDATE_FALSE_NEGATIVES,
    CANDIDATE_FALSE_POSITIVES,
    GOLD_SPANS,
    SPAN_COUNT_TYPES,
    compare_f1_metrics,
)
from pytest_mailwoman.stats.intervals import IntegerArray

MICRO_AVERAGE = "micro"
"""Used in place of a tag, for the pooled counts of all tags."""
MACRO_AVERAGE = "macro"

_GROUPS_PER_BLOCK = 4096  # bounds the memory of the count arrays
_UPSTREAM_STREET_TAGS = (
    "street_prefix",
    "street_prefix_particle",
    "street",
    "street_suffix",
    "intersection_a",
    "intersection_b",
)


class PairedMetric(msgspec.Struct, frozen=True):
    """One metric of both models. The bounds are those of the candidate's score minus the baseline's."""

    candidate: float
    baseline: float
    lower: float
    upper: float

    @property
    def difference(self) -> float:
        return self.candidate - self.baseline

    @property
    def is_significant(self) -> bool:
        return self.upper < 0 or self.lower > 0


class ComponentMetrics(msgspec.Struct, frozen=True):
    tag: str
    """A tag, `micro` or `macro`."""
    support: int
    precision: PairedMetric
    recall: PairedMetric
    f1: PairedMetric


class SpanCountTable:
    """Every labelled span and every span error of both models, by row. Errors on rows seen in training are ignored."""

    def __init__(self, outcomes: ExactMatchOutcomes):
        self._outcomes, self._groups = outcomes, outcomes.exact.groups
        self.unseen_mask = np.array([not row.overlap for row in outcomes.rows], bool)
        self._summaries = [
            summaries._replace(summary_indices=summaries.summary_indices * self.unseen_mask)
            for summaries in outcomes.error_summaries
        ]
        self._tag_codes: dict[str, int] = defaultdict(count().__next__)  # a bundle may define additional tags
        candidate, baseline = self._summaries
        self.candidate_error_counts, candidate_entries = self._count_errors(
            candidate, CANDIDATE_FALSE_NEGATIVES, CANDIDATE_FALSE_POSITIVES
        )
        self.baseline_error_counts, baseline_entries = self._count_errors(
            baseline, BASELINE_FALSE_NEGATIVES, BASELINE_FALSE_POSITIVES
        )
        entries = np.concatenate([candidate_entries, baseline_entries, self._index_labelled_spans()], axis=1)
        self._row_indices, self._count_types, self._span_tag_codes = entries

    def compute_component_metrics(self, row_mask: Mask, alpha: float) -> list[ComponentMetrics]:
        """Return the metrics of each tag in the masked rows' labels or parses, then the micro and macro averages."""
        is_selected = row_mask[self._row_indices]
        if not is_selected.any():
            return []
        codes = self._span_tag_codes[is_selected]
        code_counts = np.bincount(codes, minlength=len(self._tag_codes))
        tags = sorted(tag for tag, code in self._tag_codes.items() if code_counts[code])
        class_by_code = np.array([bisect_left(tags, tag) for tag in self._tag_codes], np.int32)
        cell_indices = self._count_types[is_selected] * len(tags) + class_by_code[codes]
        blocks = _iter_count_blocks(self._groups[self._row_indices[is_selected]], cell_indices, len(tags))
        *metrics, counts = compare_f1_metrics(blocks, len(tags), alpha)
        support = counts[GOLD_SPANS].tolist()
        names = [*tags, MICRO_AVERAGE, MACRO_AVERAGE]
        label_counts = [*support, sum(support), sum(support)]
        rounded_metrics = (np.array(metrics).T.round(8) + 0.0).tolist()
        return [
            ComponentMetrics(tag, label_count, *(PairedMetric(*values) for values in tag_metrics))
            for tag, label_count, tag_metrics in zip(names, label_counts, rounded_metrics, strict=True)
        ]

    def count_added_false_negatives(self, row_mask: Mask) -> dict[str, int]:
        """Return the candidate's additional false negatives on the masked rows by tag, largest first."""
        is_selected = row_mask[self._row_indices]
        codes, count_types = self._span_tag_codes[is_selected], self._count_types[is_selected]
        candidate = np.bincount(codes[count_types == CANDIDATE_FALSE_NEGATIVES], minlength=len(self._tag_codes))
        baseline = np.bincount(codes[count_types == BASELINE_FALSE_NEGATIVES], minlength=len(self._tag_codes))
        increases = Counter(dict(sorted(zip(self._tag_codes, (candidate - baseline).tolist(), strict=True))))
        return dict((+increases).most_common())

    def find_example_row(self, tag: str, is_false_negative: bool, bucket: ErrorBucket, other_tag: str) -> int | None:
        """Return the index of the row with the fewest errors on which only the candidate makes this error."""
        outcomes, key = self._outcomes, (tag, is_false_negative, bucket, other_tag)
        for index in map(int, self._example_rows_by_error.get(key, ())):
            candidate_errors = find_span_errors(outcomes.rows[index], outcomes.candidate[index])
            baseline_errors = find_span_errors(outcomes.rows[index], outcomes.baseline[index])
            if any((error.span.tag, *error[1:4]) == key and error not in baseline_errors for error in candidate_errors):
                return index
        return None

    @cached_property
    def _example_rows_by_error(self) -> dict[tuple[str, bool, ErrorBucket, str], IndexArray]:
        """The rows with each candidate error, fewest errors first, except rows with two identical predictions."""
        (summaries, summary_indices), outcomes = self._summaries[0], self._outcomes
        error_counts = sum(
            np.array([len(summary.tag_errors) for summary in unique])[indices] for unique, indices in self._summaries
        )
        incorrect = np.flatnonzero(summary_indices)
        both_incorrect = np.flatnonzero(~outcomes.exact.baseline[incorrect])
        get_prediction = attrgetter("spans", "undecoded", "unplaced", "by_value")
        is_identical = [
            get_prediction(outcomes.candidate[index]) == get_prediction(outcomes.baseline[index])
            for index in incorrect[both_incorrect].tolist()
        ]
        incorrect = np.delete(incorrect, both_incorrect[np.array(is_identical, bool)])
        incorrect = incorrect[np.argsort(np.asarray(error_counts)[incorrect], kind="stable")]
        keys_by_summary = [[error[:4] for error in summary.tag_errors] for summary in summaries]
        keys, positions, key_indices = explode(summary_indices[incorrect], keys_by_summary)
        return group_rows_by_value(keys, incorrect[positions], key_indices)

    def _count_errors(
        self, summaries: RowErrorSummaries, false_negative_type: int, false_positive_type: int
    ) -> tuple[Counter[TagError], IntegerArray]:
        """Return one model's count of each error, and the (row, count type, tag code) of every occurrence."""
        errors_by_summary = [summary.tag_errors for summary in summaries.unique_summaries]
        errors, rows, error_indices = explode(summaries.summary_indices, errors_by_summary)
        counts = Counter(dict(zip(errors, np.bincount(error_indices, minlength=len(errors)).tolist(), strict=True)))
        types = [false_negative_type if error.is_false_negative else false_positive_type for error in errors]
        codes = np.array([self._tag_codes[error.tag] for error in errors], np.intp)
        return +counts, np.stack([rows, np.array(types, np.intp)[error_indices], codes[error_indices]], dtype=np.int32)

    def _index_labelled_spans(self) -> IntegerArray:
        """Return the (row, count type, tag code) of every labelled span."""
        rows = self._outcomes.rows
        parses, list_indices = factorize([row.gold for row in rows])
        tag_lists = [_list_tags(parse.spans, parse) for parse in parses]
        depends_on_text = np.array([can_fold_streets(parse.spans) for parse in parses], bool)[list_indices]
        for index in np.flatnonzero(depends_on_text).tolist():
            if (row := rows[index]).folded:
                list_indices[index] = len(tag_lists)
                tag_lists.append(_list_tags(apply_street_convention(row, row.gold.spans), row.gold))
        tags, row_indices, tag_indices = explode(list_indices, tag_lists)
        codes = np.array([self._tag_codes[tag] for tag in tags], np.intp)
        return np.stack([row_indices, np.full_like(row_indices, GOLD_SPANS), codes[tag_indices]], dtype=np.int32)


def _list_tags(spans: Iterable[Span], parse: Parse) -> list[str]:
    return [span.tag for span in spans] + [tag for tag, _ in parse.unplaced]


def iter_false_positive_confidences(rows: Iterable[Row], parses: Iterable[Parse]) -> Iterator[float]:
    """Yield the confidence of each predicted span that is not in the labels."""
    for row, parse in zip(rows, parses, strict=True):
        for error in find_span_errors(row, parse) if parse.confidences else ():
            if not error.is_false_negative:
                yield from _get_span_confidences(error.span, parse)


def _get_span_confidences(span: Span, parse: Parse) -> list[float]:
    """Return the confidence of `span` or, for a folded street, the confidences of its parts."""
    if span.tag != "street":
        return [parse.confidences[parse.spans.index(span)]]
    return [
        confidence
        for (tag, start, end), confidence in zip(parse.spans, parse.confidences, strict=True)
        if span.start <= start and end <= span.end and tag in STREET_TAGS
    ]


def _iter_count_blocks(groups: IndexArray, cell_indices: IndexArray, class_count: int) -> Iterator[IntegerArray]:
    """Yield span counts of shape (count type, class, group). `cell_indices` index the first two axes, flattened."""
    size = len(SPAN_COUNT_TYPES) * class_count * _GROUPS_PER_BLOCK
    blocks = range(int(groups.max()) // _GROUPS_PER_BLOCK + 1)
    keys_by_block = group_rows_by_value(
        blocks, cell_indices * _GROUPS_PER_BLOCK + groups % _GROUPS_PER_BLOCK, groups // _GROUPS_PER_BLOCK
    )
    for keys in keys_by_block.values():
        counts = np.bincount(keys, minlength=size).astype(np.int32)
        yield counts.reshape(len(SPAN_COUNT_TYPES), class_count, _GROUPS_PER_BLOCK)


class PairedCounts(msgspec.Struct):
    candidate: int = 0
    baseline: int = 0

    @property
    def increase(self) -> int:
        return self.candidate - self.baseline


class BucketCounts(PairedCounts, kw_only=True):
    """Both models' error counts in one bucket of one tag."""

    tag: str
    missed: bool
    """True for false negatives, and False for false positives."""
    bucket: ErrorBucket
    confused_with: dict[str, PairedCounts] = {}
    """Counts by the other tag, largest increase first."""
    in_decoding: PairedCounts = msgspec.field(default_factory=PairedCounts)
    """The errors on which the bundle's undecoded token labels were correct."""
    example: int | None = None
    """The zero-based index in `outcomes.jsonl` of a row on which only the candidate makes this error."""


def count_error_buckets(table: SpanCountTable) -> list[BucketCounts]:
    """Return the non-empty buckets, largest increase first."""
    candidate, baseline = table.candidate_error_counts, table.baseline_error_counts
    buckets: dict[tuple[str, bool, ErrorBucket], BucketCounts] = {}
    for key in sorted(candidate.keys() | baseline.keys()):
        tag, missed, bucket, other_tag, is_decoder_error = key
        totals = buckets.setdefault(key[:3], BucketCounts(tag=tag, missed=missed, bucket=bucket))
        counters: list[PairedCounts] = [totals, totals.in_decoding] if is_decoder_error else [totals]
        if other_tag:
            counters.append(totals.confused_with.setdefault(other_tag, PairedCounts()))
        for counts in counters:
            counts.candidate += candidate[key]
            counts.baseline += baseline[key]
    for totals in buckets.values():
        totals.confused_with = dict(sorted(totals.confused_with.items(), key=lambda item: -item[1].increase))
        other_tag = next(iter(totals.confused_with), "")
        totals.example = table.find_example_row(totals.tag, totals.missed, totals.bucket, other_tag)
    return sorted(buckets.values(), key=lambda totals: (-totals.increase, not totals.missed))


def sum_decoder_false_negatives(buckets: Sequence[BucketCounts]) -> PairedCounts:
    """Return each model's number of false negatives in `buckets` whose undecoded token labels were correct."""
    counts = [bucket.in_decoding for bucket in buckets if bucket.missed]
    return PairedCounts(sum(pair.candidate for pair in counts), sum(pair.baseline for pair in counts))


def list_tag_confusions(buckets: Sequence[BucketCounts]) -> list[tuple[str, str, PairedCounts]]:
    """Return (missed tag, tag that it was confused with, counts), the candidate's most frequent first."""
    confusions = [(bucket.tag, *item) for bucket in buckets if bucket.missed for item in bucket.confused_with.items()]
    return sorted(confusions, key=lambda confusion: (-confusion[2].candidate, -confusion[2].increase))


class ComponentValueCounts(NamedTuple):
    """The number of labelled, predicted and matching values, by tag."""

    labelled: Counter[str]
    predicted: Counter[str]
    matched: Counter[str]

    def compute_f1(self, tag: str) -> float:
        """Return the F1 of `tag`, which must be a labelled tag or `MICRO_AVERAGE`."""
        labelled, predicted, matched = (counts.total() if tag == MICRO_AVERAGE else counts[tag] for counts in self)
        return 2 * matched / (labelled + predicted)


def count_component_values(rows: Sequence[Row], parses: Sequence[Parse]) -> ComponentValueCounts:
    """Count values as Mailwoman's promotion gate does, so that its thresholds keep their meaning.

    Each tag has one value, its leftmost, compared after trimming and lower-casing. An incorrect value is one
    false positive and one false negative. Every row counts, including duplicates.
    """
    labelled: list[str] = []
    predicted: list[str] = []
    matched: list[str] = []
    for row, parse in zip(rows, parses, strict=True):
        gold, prediction = _extract_upstream_values(row, row.gold), _extract_upstream_values(row, parse)
        labelled += gold
        predicted += prediction
        matched += [tag for tag, value in gold.items() if prediction.get(tag) == value]
    return ComponentValueCounts(Counter(labelled), Counter(predicted), Counter(matched))


def _extract_upstream_values(row: Row, parse: Parse) -> dict[str, str]:
    """Return one trimmed, lower-case value per tag, with the street parts joined if `row` is folded."""
    values = {tag: value.strip().lower() for tag, value in parse.components(row.raw).items()}
    if row.folded and (parts := [values.pop(tag) for tag in _UPSTREAM_STREET_TAGS if tag in values]):
        values["street"] = " ".join(parts)
    return values
