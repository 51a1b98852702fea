"""Find the span errors of a parse, classify them into error types, and summarize them by row.

A parse has no span errors if and only if it is an exact match. `docs/reference/reports.md` gives the rules.
"""

from collections.abc import Iterable, Sequence
from copy import replace
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from pytest_mailwoman.address.normalization import normalize_text
from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.base.arrays import IndexArray, factorize
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.scoring.exact_match import fold_streets, fold_units, normalize_component_value

ErrorBucket = Literal["empty", "spurious", "confusion", "slip", "adversarial"]

UNLABELLED_TEXT = "unlabelled text"
ErrorKind = Literal[
    "missed", "became", "merged", "cut_start", "cut_end", "split", "overran", "rewritten", "spurious", "other"
]


class SpanError(NamedTuple):
    """A false negative or a false positive, in exactly one bucket."""

    span: Span
    """The offsets are negative for an unaligned value."""
    is_false_negative: bool
    """True for a label that the parse lacks, and False for a predicted span that the labels lack."""
    bucket: ErrorBucket
    other_tag: str = ""
    """The other tag of a confusion."""
    is_decoder_error: bool = False
    """Whether the bundle's undecoded token labels were correct on these words."""


def apply_street_convention(row: Row, spans: tuple[Span, ...]) -> tuple[Span, ...]:
    """Return `spans` with the street parts merged, if the row's street convention is folded."""
    return fold_streets(row.raw, spans) if row.folded else spans


def fold_parse_for_row(row: Row, parse: Parse) -> Parse:
    """Return `parse` with its street parts merged, if the row's labels do not distinguish them."""
    spans = apply_street_convention(row, parse.spans)
    return parse if spans is parse.spans else replace(parse, spans=spans)


def find_span_errors(row: Row, parse: Parse) -> tuple[SpanError, ...]:
    """Return the false negatives in text order, followed by the false positives."""
    gold, predicted = apply_street_convention(row, row.gold.spans), apply_street_convention(row, parse.spans)
    if row.gold.by_value or parse.by_value:
        values: dict[Span, str] = {}
        gold_spans = _add_unaligned_spans(row, gold, row.gold, values, parse.normalised)
        predicted_spans = _add_unaligned_spans(row, predicted, parse, values, parse.normalised)
        errors = _compare_spans(gold_spans, predicted_spans, values, row.adversarial)
    else:
        values, errors = {}, _compare_by_offsets(gold, predicted, row.adversarial)
    return errors if parse.undecoded is None else _mark_decoder_errors(row, parse.undecoded, errors, values)


@lru_cache(maxsize=1 << 14)
def _compare_by_offsets(
    gold: tuple[Span, ...], predicted: tuple[Span, ...], is_adversarial: bool
) -> tuple[SpanError, ...]:
    return _compare_spans(gold, predicted, {}, is_adversarial)


def _compare_spans(
    gold: Sequence[Span], predicted: Sequence[Span], values: dict[Span, str], is_adversarial: bool
) -> tuple[SpanError, ...]:
    """Return the unmatched spans as bucketed errors, false negatives first. Spans also match by equal `values`."""
    missed, extra = _find_unmatched_spans(gold, predicted, values)
    if is_adversarial:
        spans = missed + extra
        return tuple([SpanError(span, index < len(missed), "adversarial") for index, span in enumerate(spans)])
    return (
        *[SpanError(span, True, *_classify_false_negative(span, extra, gold, values)) for span in missed],
        *[SpanError(span, False, *_classify_false_positive(span, missed, gold, values)) for span in extra],
    )


def _mark_decoder_errors(
    row: Row, undecoded: tuple[Span, ...], errors: Sequence[SpanError], values: dict[Span, str]
) -> tuple[SpanError, ...]:
    """Set `is_decoder_error` on each error that the `undecoded` spans do not have."""
    undecoded_spans = apply_street_convention(row, undecoded)
    lost_spans = [error.span for error in errors if error.is_false_negative and error.span in undecoded_spans]

    def is_decoder_error(error: SpanError) -> bool:
        if error.is_false_negative:
            return error.span in lost_spans
        if _find_max_overlap_span(error.span, lost_spans, values):
            return True
        # Neither the labels nor the undecoded spans cover these words.
        return error.span.start >= 0 and not _find_max_overlap_span(error.span, (*undecoded, *row.gold.spans), {})

    return tuple([error._replace(is_decoder_error=is_decoder_error(error)) for error in errors])


def attribute_errors(decoder_row_count: int, row_count: int) -> tuple[Literal["decoder", "model"], int]:
    """Return the stage that caused the errors in most of `row_count` rows (the model, on a tie), and its count."""
    model_row_count = row_count - decoder_row_count
    return ("decoder", decoder_row_count) if decoder_row_count > model_row_count else ("model", model_row_count)


def _add_unaligned_spans(
    row: Row, spans: Sequence[Span], parse: Parse, values: dict[Span, str], normalised: bool
) -> list[Span]:
    """Return `spans` plus an empty span at a unique negative offset for each unaligned value, and fill `values`."""
    spans = fold_units(row.raw, spans) if normalised else list(spans)
    values.update({span: normalize_component_value(row.raw[span.start : span.end], normalised) for span in spans})
    for tag, value in parse.unplaced:
        spans.append(Span(tag, ~len(values), ~len(values)))
        values[spans[-1]] = normalize_component_value(value, normalised)
    return spans


def _find_unmatched_spans(
    gold: Sequence[Span], predicted: Sequence[Span], values: dict[Span, str]
) -> tuple[list[Span], list[Span]]:
    """Return the false negatives and false positives, after pairing equal spans and then equal `values`, if any."""
    false_negatives, false_positives = [], list(predicted)
    for span in gold:
        if span in false_positives:
            false_positives.remove(span)
        else:
            false_negatives.append(span)
    for span in tuple(false_negatives) if values else ():
        if matches := [other for other in false_positives if other.tag == span.tag and values[other] == values[span]]:
            false_negatives.remove(span)
            false_positives.remove(matches[0])
    return false_negatives, false_positives


def _classify_false_negative(
    span: Span, false_positives: list[Span], gold: Sequence[Span], values: dict[Span, str]
) -> tuple[ErrorBucket, str]:
    """Return the bucket of the labelled `span`, and the tag that it was confused with."""
    same_tag = [other for other in false_positives if other.tag == span.tag]
    if same_tag and _find_max_overlap_span(span, same_tag, values):
        return "slip", ""
    overlapping = _find_max_overlap_span(span, false_positives, values)
    if overlapping and (overlapping[1:] == span[1:] or not same_tag):
        return "confusion", overlapping.tag
    if not same_tag:
        return "empty", ""
    # The tag was predicted for other words.
    confused = _find_max_overlap_span(same_tag[0], gold, values, excluded_tag=span.tag) or overlapping
    return "confusion", confused.tag if confused else UNLABELLED_TEXT


def _classify_false_positive(
    span: Span, false_negatives: list[Span], gold: Sequence[Span], values: dict[Span, str]
) -> tuple[ErrorBucket, str]:
    """Return the bucket of the predicted `span`, and the tag that it was confused with."""
    same_tag = [other for other in false_negatives if other.tag == span.tag]
    if same_tag and _find_max_overlap_span(span, same_tag, values):
        return "slip", ""
    overlapping = _find_max_overlap_span(span, gold, values, excluded_tag=span.tag)
    return ("confusion", overlapping.tag) if overlapping else ("spurious", "")


def _find_max_overlap_span(
    span: Span, others: Iterable[Span], values: dict[Span, str], excluded_tag: str = ""
) -> Span | None:
    """Return the span in `others` that overlaps `span` most, or None if none overlaps it."""
    best, max_overlap = None, 0
    _, start, end = span
    for other in others:
        tag, other_start, other_end = other
        if start < 0 or other_start < 0:
            overlap = _measure_value_overlap(values[span], values[other])
        elif other_start < end and start < other_end:
            overlap = min(end, other_end) - max(start, other_start)
        else:
            continue
        if overlap > max_overlap and tag != excluded_tag:
            best, max_overlap = other, overlap
    return best


def _measure_value_overlap(first: str, second: str) -> int:
    """Return the length of the shorter normalized value if the longer one contains it, and otherwise 0."""
    shorter, longer = sorted((normalize_text(first), normalize_text(second)), key=len)
    return len(shorter) if shorter in longer else 0


class ErrorType(NamedTuple):
    """What happened to a label. One boundary error between two spans is four `SpanError`s, but one `ErrorType`."""

    kind: ErrorKind
    tag: str = ""
    """The affected label's tag. For `spurious`, the predicted tag."""
    other_tag: str = ""
    """The tag that was predicted for the label's words, if any."""


OTHER_ERROR_TYPE = ErrorType("other")
"""The error type of a row that failed a criterion other than exact match."""


def format_error_example(row: Row, parse: Parse, error_type: ErrorType) -> str:
    """Format the address, the label that has `error_type`, and the spans predicted for that label's words."""

    def format_span(span: Span) -> str:
        return span.tag if span.start < 0 else f"{span.tag} {row.raw[span.start : span.end]!r}"

    errors = find_span_errors(row, parse)
    example = next((error for other_type, error in classify_span_errors(errors) if other_type == error_type), None)
    if example is None:
        return repr(row.raw)
    if not example.is_false_negative:
        return f"{row.raw!r}: no label -> {format_span(example.span)}"
    false_positives = [error.span for error in errors if not error.is_false_negative]
    predicted = [format_span(span) for span in find_overlapping_spans(example.span, false_positives)]
    predicted = predicted or [f"{tag} {value!r}" for tag, value in parse.unplaced if tag in error_type[1:]]
    return f"{row.raw!r}: {format_span(example.span)} -> {', '.join(predicted) or error_type.other_tag or 'nothing'}"


def classify_span_errors(errors: Sequence[SpanError]) -> list[tuple[ErrorType, SpanError]]:
    """Return the error types of one parse's `errors`, each with the span error that represents it."""
    false_negatives = [error.span for error in errors if error.is_false_negative]
    false_positives = [error.span for error in errors if not error.is_false_negative]
    classified = []
    for error in errors:
        if error.is_false_negative:
            if error_type := _classify_label_error(error, false_negatives, false_positives):
                classified.append((error_type, error))
        elif error.bucket == "spurious":
            classified.append((ErrorType("spurious", error.span.tag), error))
    if errors and not classified:  # mutually overlapping spans, or unaligned values
        return [(ErrorType("overran" if errors[0].is_false_negative else "spurious", errors[0].span.tag), errors[0])]
    return classified


def find_overlapping_spans(span: Span, others: Sequence[Span]) -> list[Span]:
    _, start, end = span
    return [other for other in others if other[1] < end and start < other[2]]


def _classify_label_error(
    error: SpanError, false_negatives: list[Span], false_positives: list[Span]
) -> ErrorType | None:
    """Classify a false negative. Return None if it only absorbed words of a neighbour, which gets the error type."""
    span, tag = error.span, error.span.tag
    overlapping = find_overlapping_spans(span, false_positives)
    if not overlapping:
        return _classify_unaligned_error(error, false_positives)
    same_tag = [other for other in overlapping if other.tag == tag]
    if not same_tag:
        dominant = max(overlapping, key=lambda other: min(other.end, span.end) - max(other.start, span.start))
        is_merged = any(other.tag == dominant.tag for other in find_overlapping_spans(dominant, false_negatives))
        return ErrorType("merged" if is_merged else "became", tag, dominant.tag)
    if len(same_tag) > 1:
        return ErrorType("split", tag)
    if same_tag[0].start > span.start:
        return ErrorType("cut_start", tag, overlapping[0].tag if overlapping[0].tag != tag else "")
    if same_tag[0].end < span.end:
        return ErrorType("cut_end", tag, overlapping[-1].tag if overlapping[-1].tag != tag else "")
    absorbed = [other for other in find_overlapping_spans(same_tag[0], false_negatives) if other != span]
    if any(other.tag == tag for other in absorbed):
        return ErrorType("merged", tag, tag)
    return None if absorbed else ErrorType("overran", tag)


def _classify_unaligned_error(error: SpanError, false_positives: list[Span]) -> ErrorType:
    """Classify a false negative that no span overlaps. For an unaligned value, only its bucket is informative."""
    tag = error.span.tag
    unaligned = [span for span in false_positives if span.start < 0 or error.span.start < 0]
    if any(span.tag == tag for span in unaligned):
        return ErrorType("rewritten", tag)
    if unaligned and error.other_tag not in ("", UNLABELLED_TEXT):
        return ErrorType("became", tag, error.other_tag)
    return ErrorType("missed", tag)


class TagError(NamedTuple):
    """A `SpanError` with the span replaced by its tag."""

    tag: str
    is_false_negative: bool
    bucket: ErrorBucket
    other_tag: str
    is_decoder_error: bool


class ErrorSummary(NamedTuple):
    """The errors of a parse without their offsets, so a million parses have only thousands of distinct summaries."""

    tag_errors: tuple[TagError, ...] = ()
    error_types: tuple[tuple[ErrorType, bool], ...] = ()
    """Each distinct error type, with whether the bundle's undecoded token labels were free of it."""


class RowErrorSummaries(NamedTuple):
    unique_summaries: list[ErrorSummary]
    """The first is the empty summary of an exact match."""
    summary_indices: IndexArray
    """Each row's index in `unique_summaries`."""


def summarize_parse_errors(rows: Sequence[Row], parses: Sequence[Parse], incorrect: IndexArray) -> RowErrorSummaries:
    """Summarize the errors of one model's `parses`. `incorrect` holds the indices of those that are not exact."""
    summaries = (summarize_span_errors(find_span_errors(rows[index], parses[index])) for index in incorrect.tolist())
    unique_summaries, codes = factorize(chain([ErrorSummary()], summaries))
    summary_indices = np.zeros(len(rows), np.intp)
    summary_indices[incorrect] = codes[1:]
    return RowErrorSummaries(unique_summaries, summary_indices)


@lru_cache(maxsize=1 << 14)
def summarize_span_errors(errors: tuple[SpanError, ...]) -> ErrorSummary:
    """Drop the offsets of `errors`, and list their error types, each with whether only the decoder caused it."""
    error_types: dict[ErrorType, bool] = {}
    for error_type, error in classify_span_errors(errors):
        error_types[error_type] = error_types.get(error_type, True) and error.is_decoder_error
    return ErrorSummary(tuple([TagError(error.span.tag, *error[1:]) for error in errors]), tuple(error_types.items()))
