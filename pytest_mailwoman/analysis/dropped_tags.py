"""Find the tags that the baseline emits and the candidate has largely stopped emitting.

Parses are compared before streets are folded, and on partly labelled rows too, so this finds losses that no score does.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base.arrays import IndexArray, Mask, build_mask, factorize
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.evaluation.check import MeasuredCheck
from pytest_mailwoman.evaluation.context import Evaluation, PairedPredictions, iter_inputs
from pytest_mailwoman.results.rows import DroppedTagRows
from pytest_mailwoman.results.verdict import DroppedTag
from pytest_mailwoman.scoring.exact_match import get_compared_tags
from pytest_mailwoman.scoring.span_errors import find_overlapping_spans
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR

_MIN_BASELINE_ROWS = 5
_MAX_RETAINED_RATE = 0.5
"""A tag is dropped if the candidate's row count is below this fraction of the baseline's."""


def find_dropped_tags(evaluation: Evaluation, checks: Iterable[MeasuredCheck]) -> DroppedTagRows:
    """Find each tag that is dropped on the whole holdout set or, failing that, in single countries."""
    outcomes, collection = evaluation.outcomes, evaluation.collection
    partial_rows, predictions = _find_parsed_partial_rows(evaluation, checks)
    rows = outcomes.rows + partial_rows
    candidate, baseline = outcomes.candidate + predictions.candidate, outcomes.baseline + predictions.baseline
    is_holdout = build_mask(outcomes.find_positions(outcomes.holdout.row_indices), len(rows))
    is_holdout[len(outcomes.rows) :] = True
    is_baseline_exact = build_mask(np.flatnonzero(outcomes.exact.baseline), len(rows))
    countries = collection.index.list_values("country")
    row_countries = np.append(outcomes.exact.countries, np.array([row.country for row in partial_rows], "U2"))
    country_codes = np.searchsorted(countries, row_countries)

    def count_rows(mask: Mask) -> IndexArray:
        """Count the rows of each country, and then of all."""
        return np.append(np.bincount(country_codes[mask], minlength=len(countries)), np.count_nonzero(mask))

    reasons = {id.lower(): reason for id, reason in evaluation.spec.accepted_losses.items()}
    positions_by_loss = {}
    for tag, tag_masks in _iter_tag_masks(candidate, baseline):
        in_candidate, in_baseline = tag_masks & is_holdout
        candidate_counts = count_rows(in_candidate)
        if not len(_find_dropped_indices(candidate_counts, count_rows(in_baseline))):  # labels can only lower a count
            continue
        for position in np.flatnonzero(in_baseline & ~is_baseline_exact).tolist():
            in_baseline[position] = not _is_refuted_by_labels(tag, rows[position], baseline[position])
        baseline_counts, lost = count_rows(in_baseline), np.flatnonzero(in_baseline & ~in_candidate)
        indices = _find_dropped_indices(candidate_counts, baseline_counts).tolist()
        is_overall = len(countries) in indices
        for index in indices[-1:] if is_overall else indices:
            id = f"tag::{tag}" if is_overall else f"tag::{tag}::{countries[index]}"
            loss = DroppedTag(id, int(candidate_counts[index]), int(baseline_counts[index]), reasons.get(id.lower()))
            positions_by_loss[loss] = lost if is_overall else lost[country_codes[lost] == index]
    return DroppedTagRows(positions_by_loss, rows, candidate, baseline)


def _find_dropped_indices(candidate_counts: IndexArray, baseline_counts: IndexArray) -> IndexArray:
    is_dropped = (baseline_counts >= _MIN_BASELINE_ROWS) & (candidate_counts < _MAX_RETAINED_RATE * baseline_counts)
    return np.flatnonzero(is_dropped)


def _iter_tag_masks(candidate: Sequence[Parse], baseline: Sequence[Parse]) -> Iterator[tuple[str, Mask]]:
    """Yield each tag in sorted order, with a mask of the parses that have it, of shape (model, row)."""
    layouts, codes = factorize(parse.spans + parse.unplaced for parse in chain(candidate, baseline))
    tag_sets, tag_set_codes = factorize(frozenset(item[0] for item in layout) for layout in layouts)
    codes = tag_set_codes[codes].reshape(2, len(baseline))
    for tag in sorted(frozenset[str]().union(*tag_sets)):
        yield tag, np.array([tag in tags for tags in tag_sets])[codes]


def _is_refuted_by_labels(tag: str, row: Row, parse: Parse) -> bool:
    """Return whether the labels give the words of `tag` another tag or, if they are complete, lack `tag`."""
    spans = [span for span in parse.spans if span.tag == tag]
    label_tags = [label.tag for span in spans for label in find_overlapping_spans(span, row.gold.spans)]
    if not label_tags and row.partial:
        return False
    compared_tags = get_compared_tags([tag], folded=row.folded)
    return not any(label_tag in compared_tags for label_tag in label_tags or (span.tag for span in row.gold.spans))


def _find_parsed_partial_rows(
    evaluation: Evaluation, checks: Iterable[MeasuredCheck]
) -> tuple[list[Row], PairedPredictions]:
    """Return the partly labelled holdout rows that both models have already parsed, and those parses."""
    collection = evaluation.collection
    if len(collection.complete_rows) == len(collection.rows):
        return [], PairedPredictions([], [])
    rows = [row for row in select_slice(collection, ALL_ROWS_SELECTOR, "text").rows if row.partial]
    inputs = list(iter_inputs(rows))
    if {evaluation.candidate.kind, evaluation.baseline.kind} <= {"recorded", "command"}:  # a command parses every row
        with suppress(InputError):  # a recording need only hold the inputs of the checks
            return rows, evaluation.predict(inputs)
    unparsed = set(inputs).difference(*(item.check.iter_inputs(collection) for item in checks if item.outcomes))
    rows = [row for row, parser_input in zip(rows, inputs, strict=True) if parser_input not in unparsed]
    return rows, evaluation.predict(list(iter_inputs(rows)))
