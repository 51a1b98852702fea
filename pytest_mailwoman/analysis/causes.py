"""Explain a check's errors, a loss or a gain by clustering the incorrect rows."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.analysis.slice_discovery import (
    MAX_CAUSES,
    MAX_CORRECT_SAMPLE_SIZE,
    ErrorCluster,
    ErrorClusterer,
    SliceFinder,
    SlicePredicate,
)
from pytest_mailwoman.base.arrays import IndexArray, Mask, build_mask, explode, find_unique_values, group_rows_by_value
from pytest_mailwoman.collection.slicing import RowSelector
from pytest_mailwoman.evaluation.check import MeasuredCheck
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.diagnosis import ErrorCause, ErrorExplanation
from pytest_mailwoman.results.verdict import SliceScore
from pytest_mailwoman.scoring.exact_match import get_compared_tags
from pytest_mailwoman.scoring.outcomes import MISSING_INDEX, ExactMatchOutcomes, PairedOutcomes
from pytest_mailwoman.scoring.span_errors import OTHER_ERROR_TYPE, ErrorType, format_error_example
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR, Selector
from pytest_mailwoman.stats.intervals import GroupWeights

_REFINABLE_SELECTOR_KEYS = ("country", "has")


@dataclass(frozen=True)
class ErrorTable:
    """One model's errors as parallel arrays, with an entry for each error type of each row, sorted by row."""

    outcomes: ExactMatchOutcomes
    parses: list[Parse]
    has_token_labels: bool
    error_types: list[ErrorType]
    """The error types of both models, sorted."""
    row_indices: IndexArray
    error_type_indices: IndexArray
    """Indices in `error_types`."""
    decoder_error_mask: Mask

    @classmethod
    def build_pair(cls, evaluation: Evaluation) -> list[ErrorTable]:
        """Return the candidate's table and the baseline's."""
        outcomes, tables = evaluation.outcomes, []
        summaries = [summary for unique_summaries, _ in outcomes.error_summaries for summary in unique_summaries]
        error_types = sorted({error_type for summary in summaries for error_type, _ in summary.error_types})
        models = (evaluation.candidate, outcomes.candidate), (evaluation.baseline, outcomes.baseline)
        for (model, parses), (summaries, summary_indices) in zip(models, outcomes.error_summaries, strict=True):
            errors, rows, error_indices = explode(summary_indices, [summary.error_types for summary in summaries])
            type_indices = np.array([bisect_left(error_types, error) for error, _ in errors], np.intp)[error_indices]
            decoder_mask = np.array([is_decoder_error for _, is_decoder_error in errors], bool)[error_indices]
            tables.append(cls(outcomes, parses, model.kind == "bundle", error_types, rows, type_indices, decoder_mask))
        return tables

    def filter_by_mask(self, mask: Mask) -> ErrorTable:
        return replace(
            self,
            row_indices=self.row_indices[mask],
            error_type_indices=self.error_type_indices[mask],
            decoder_error_mask=self.decoder_error_mask[mask],
        )

    def match_error_types(self, predicate: Callable[[ErrorType], bool]) -> Mask:
        """Return, for each entry of the table, whether its error type satisfies `predicate`."""
        return np.fromiter(map(predicate, self.error_types), bool, len(self.error_types))[self.error_type_indices]

    def filter_by_rows(self, positions: IndexArray) -> ErrorTable:
        return self.filter_by_mask(build_mask(positions, len(self.parses))[self.row_indices])

    def filter_by_tags(self, tags: Sequence[str]) -> ErrorTable:
        """Return the errors that involve one of `tags`, or all errors if `tags` is empty."""
        if not tags:
            return self
        is_row_folded = [self.outcomes.rows[index].folded for index in self.row_indices.tolist()]
        folded_tags = get_compared_tags(tags, folded=True)
        folded_mask = self.match_error_types(lambda error: error.tag in folded_tags or error.other_tag in folded_tags)
        split_mask = self.match_error_types(lambda error: error.tag in tags or error.other_tag in tags)
        return self.filter_by_mask(np.where(is_row_folded, folded_mask, split_mask))

    def index_rows_by_error_type(self) -> dict[ErrorType, IndexArray]:
        return group_rows_by_value(self.error_types, self.row_indices, self.error_type_indices)

    def count_errors_per_row(self, positions: IndexArray) -> IndexArray:
        """Return the number of error types of each row at `positions`."""
        return np.searchsorted(self.row_indices, positions, "right") - np.searchsorted(self.row_indices, positions)

    @property
    def row_error_keys(self) -> IndexArray:
        """A unique integer for each (row, error type) entry."""
        return self.row_indices * len(self.error_types) + self.error_type_indices


class _CauseQuery(NamedTuple):
    """The rows on which one model's errors are to be explained."""

    error_table: ErrorTable
    selector: RowSelector
    paired: PairedOutcomes
    """The outcomes, with that model in the candidate's role."""
    row_indices: IndexArray
    """The positions of the rows of `paired` in the `ExactMatchOutcomes`."""
    rows_by_error_type: Mapping[ErrorType, IndexArray]
    is_overall: bool = False
    search_predicates: bool = True


class CauseAnalyzer:
    def __init__(self, evaluation: Evaluation, checks: Iterable[MeasuredCheck]):
        self._checks = {measured.check.id: measured for measured in checks}
        self._evaluation, outcomes = evaluation, evaluation.outcomes
        self._slice_finder = SliceFinder(outcomes)
        self._candidate_errors, self._baseline_errors = ErrorTable.build_pair(evaluation)
        self._explanations_by_check: dict[str, ErrorExplanation | None] = {}

    def explain_checks(self, results: Iterable[CheckResult]) -> dict[str, ErrorExplanation]:
        """Return a cached explanation by id for each check that has per-row outcomes and missed a labelled row."""
        explanations = {}
        for result in results:
            if result.estimate is None or result.id not in self._checks:  # a run can add unplanned findings
                continue
            if result.id not in self._explanations_by_check:
                self._explanations_by_check[result.id] = self._explain_check(self._checks[result.id], result)
            if explanation := self._explanations_by_check[result.id]:
                explanations[result.id] = explanation
        return explanations

    def explain_score_change(
        self, score: SliceScore, selector: Selector, tags: Sequence[str] = (), *, search_predicates: bool = True
    ) -> ErrorExplanation:
        """Explain the slice's lost rows or, if the candidate scored higher, its won rows."""
        paired = self._evaluation.score_slice(selector, tags)
        positions, table = self._evaluation.outcomes.find_positions(paired.row_indices), self._candidate_errors
        if score.difference > 0:
            paired, table = paired.swap_models(), self._baseline_errors
        table = table.filter_by_rows(positions[paired.difference < 0]).filter_by_tags(tags)
        rows_by_error_type = table.index_rows_by_error_type()
        query = _CauseQuery(table, selector, paired, positions, rows_by_error_type, search_predicates=search_predicates)
        return self._build_explanation(score.id, "gain" if score.difference > 0 else "loss", query)

    def explain_component_loss(self, id: str, tag: str) -> ErrorExplanation:
        """Explain the candidate's errors that involve `tag`, on the rows where the baseline has no such error."""
        query, new_errors = self._new_errors
        baseline = self._baseline_errors
        rows_by_error_type: dict[ErrorType, IndexArray] = {}
        # It is not a new loss if the baseline also missed the label, or also predicted the tag incorrectly.
        for matches in (lambda error: error.tag == tag, lambda error: error.other_tag == tag and error.tag != tag):
            in_baseline = build_mask(baseline.row_indices[baseline.match_error_types(matches)], len(new_errors.parses))
            is_new = new_errors.match_error_types(matches) & ~in_baseline[new_errors.row_indices]
            rows_by_error_type |= new_errors.filter_by_mask(is_new).index_rows_by_error_type()
        return self._build_explanation(id, "loss", query._replace(rows_by_error_type=rows_by_error_type))

    def _explain_check(self, measured: MeasuredCheck, result: CheckResult) -> ErrorExplanation | None:
        """Explain the check's missed rows, or its lost rows after a loss. Return None if it has nothing to explain."""
        evaluation = self._evaluation
        check = measured.check
        paired, row_slice = measured.outcomes, check.select_slice(evaluation.collection)
        if paired is None or row_slice is None or not evaluation.outcomes.rows:
            return None
        positions = evaluation.outcomes.find_positions(paired.row_indices)
        has_lost = check.is_difference and (result.estimate or 0) < 0
        is_missed = paired.difference < 0 if has_lost else ~paired.candidate
        incorrect = find_unique_values(positions[is_missed & (positions != MISSING_INDEX)])
        if not len(incorrect):
            return None
        is_exact = evaluation.outcomes.exact.candidate[positions]
        table = self._candidate_errors.filter_by_rows(incorrect).filter_by_tags(check.tags)
        if check.tags or (row_slice.required_data == "labels" and np.array_equal(paired.candidate, is_exact)):
            rows_by_error_type = table.index_rows_by_error_type()
        elif result.outcome != "pass":
            rows_by_error_type = {OTHER_ERROR_TYPE: incorrect}
        else:
            return None
        query = _CauseQuery(table, row_slice.selector, paired, positions, rows_by_error_type, check.overall)
        return self._build_explanation(check.id, "check", query)

    def _build_explanation(self, id: str, of: Literal["check", "loss", "gain"], query: _CauseQuery) -> ErrorExplanation:
        """Cluster the query's errors against a sample of its correct rows, and describe the `MAX_CAUSES` largest."""
        positions, finder = query.row_indices, self._slice_finder
        correct = positions[query.paired.candidate & (positions != MISSING_INDEX)]
        sample = finder.sample_one_per_group(finder.shuffle_indices(correct), MAX_CORRECT_SAMPLE_SIZE)
        if not query.search_predicates:  # without correct rows to compare, clusters have error types only
            sample = sample[:0]
        excluded_keys = query.selector.given().keys() - set(_REFINABLE_SELECTOR_KEYS)
        clusters = ErrorClusterer(query.rows_by_error_type, sample, len(correct), finder, excluded_keys).find_clusters()
        clusters = [
            cluster for cluster in clusters if cluster.predicate or OTHER_ERROR_TYPE not in cluster.rows_by_error_type
        ]
        weights = self._evaluation.descriptive_test.compute_weights(query.paired, query.is_overall)
        rows = find_unique_values(np.concatenate([positions[:0], *query.rows_by_error_type.values()])).tolist()
        causes = [self._build_cause(cluster, query, weights, sample, of == "gain") for cluster in clusters[:MAX_CAUSES]]
        return ErrorExplanation(id=id, of=of, rows=rows, causes=causes)

    def _build_cause(
        self, cluster: ErrorCluster, query: _CauseQuery, weights: GroupWeights, sample: IndexArray, is_gain: bool
    ) -> ErrorCause:
        """Describe `cluster`: its error types, selector, example and score if fixed. `sample` holds correct rows."""
        table, paired, rows, finder = query.error_table, query.paired, cluster.row_indices, self._slice_finder
        ranked_types = sorted(cluster.rows_by_error_type.items(), key=lambda item: (-len(item[1]), item[0]))
        top_type, top_rows = ranked_types[0]
        is_span_error = top_type != OTHER_ERROR_TYPE
        error_counts = np.bincount(np.concatenate(list(cluster.rows_by_error_type.values())))[rows]
        has_no_other = table.count_errors_per_row(rows) == error_counts if is_span_error else np.ones(len(rows), bool)
        size = len(table.parses) + 1  # the last element is for `MISSING_INDEX`
        is_fixed = build_mask(rows[has_no_other], size)[query.row_indices]
        is_new = build_mask(query.row_indices[paired.baseline], size)[rows]
        example = int(top_rows[np.argmin(table.count_errors_per_row(top_rows[:50]))])
        tag_predicate = {"has": [top_type.tag]}  # the affected tag narrows the selector, if every row has it
        if top_type.kind == "spurious" or not finder.match_predicate(tag_predicate, rows).all():
            tag_predicate = {}
        is_selected = finder.match_predicate(cluster.predicate, sample) & finder.match_predicate(tag_predicate, sample)
        return ErrorCause(
            faults=[(error_type, len(indices)) for error_type, indices in ranked_types],
            trait=cluster.predicate,
            select=_refine_selector(query.selector, cluster.predicate, tag_predicate),
            among_right=round(float(is_selected.mean()), 4) if len(sample) else 0,
            rows=rows.tolist(),
            new=0 if is_gain else int(is_new.sum()),
            in_decoding=_count_decoder_only_rows(cluster, table) if table.has_token_labels and is_span_error else None,
            score_if_fixed=weights.estimate_mean(paired.candidate | is_fixed),
            is_gain=is_gain,
            example=example,
            shown=format_error_example(table.outcomes.rows[example], table.parses[example], top_type),
        )

    @cached_property
    def _new_errors(self) -> tuple[_CauseQuery, ErrorTable]:
        """A query on the holdout set, and the candidate's errors there that the baseline does not make."""
        outcomes = self._evaluation.outcomes
        positions = outcomes.find_positions(outcomes.holdout.row_indices)
        table = self._candidate_errors.filter_by_rows(positions)
        is_new = ~np.isin(table.row_error_keys, self._baseline_errors.row_error_keys, assume_unique=True)
        return _CauseQuery(table, ALL_ROWS_SELECTOR, outcomes.holdout, positions, {}), table.filter_by_mask(is_new)


def _count_decoder_only_rows(cluster: ErrorCluster, table: ErrorTable) -> int:
    """Count the cluster's rows whose undecoded token labels have none of the cluster's errors."""
    model_rows = table.filter_by_mask(~table.decoder_error_mask).index_rows_by_error_type()
    shared_rows = [
        np.intersect1d(rows, model_rows.get(error_type, rows[:0]))
        for error_type, rows in cluster.rows_by_error_type.items()
    ]
    return len(cluster.row_indices) - len(find_unique_values(np.concatenate(shared_rows)))


def _refine_selector(selector: RowSelector, predicate: SlicePredicate, tag_predicate: SlicePredicate) -> dict[str, Any]:
    """Return the fields of `selector`, narrowed by both predicates."""
    fields = selector.given() | predicate
    if tags := sorted({*selector.has, *predicate.get("has", ()), *tag_predicate.get("has", ())}):
        fields["has"] = tags
    return fields
