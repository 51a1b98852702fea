"""Score every slice, build the `Diagnosis`, and index the rows behind each metric."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import chain, compress
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.analysis.causes import CauseAnalyzer
from pytest_mailwoman.analysis.slice_discovery import AddressPattern, find_loss_patterns
from pytest_mailwoman.base.arrays import IndexArray, Mask, build_mask
from pytest_mailwoman.base.concurrency import parallel_map
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.manifest import RowCounts
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.evaluation.check import MeasuredCheck
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.diagnosis import ComponentLoss, Diagnosis, ErrorExplanation, PatternLoss
from pytest_mailwoman.results.rows import (
    COMPARED_SLICE_SUFFIX,
    AnnotatedParse,
    DroppedTagRows,
    MissedRow,
    subtract_parse,
)
from pytest_mailwoman.results.verdict import SliceScore, Verdict
from pytest_mailwoman.scoring.calibration import Calibration, compute_calibration
from pytest_mailwoman.scoring.components import (
    MACRO_AVERAGE,
    MICRO_AVERAGE,
    ComponentMetrics,
    SpanCountTable,
    count_error_buckets,
    iter_false_positive_confidences,
)
from pytest_mailwoman.scoring.outcomes import MISSING_INDEX, ExactMatchOutcomes, PairedOutcomes
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR, Selector

_BORDERLINE_MACRO_F1_RANGE = (0.005, 0.015)
_MAX_EXPLAINED_PASSES = _MAX_SEARCHED_SLICES = 50


def compute_slice_scores(evaluation: Evaluation) -> list[SliceScore]:
    """Score both models on each non-empty slice, required or not: countries, tasks and excluded rows."""
    return [compute_slice_score(id, paired, evaluation) for id, paired in iter_slice_outcomes(evaluation) if paired]


def compute_slice_score(id: str, paired: PairedOutcomes, evaluation: Evaluation) -> SliceScore:
    """Score a slice at the unadjusted alpha, so that the same rows have the same interval under every spec."""
    result = evaluation.descriptive_test.evaluate_difference(id, paired, None, role="report")
    assert result.candidate is not None and result.baseline is not None
    assert result.lower is not None and result.upper is not None
    reasons = {name.lower(): reason for name, reason in evaluation.spec.accepted_losses.items()}
    return SliceScore(
        id=id,
        candidate=result.candidate,
        baseline=result.baseline,
        lower=result.lower,
        upper=result.upper,
        wins=int((paired.difference > 0).sum()),
        losses=int((paired.difference < 0).sum()),
        rows=result.rows,
        groups=result.groups,
        accepted=reasons.get(id.lower()),
        effective_groups=result.effective_groups,
    )


def iter_slice_selectors(evaluation: Evaluation) -> Iterator[tuple[str, Selector, tuple[str, ...]]]:
    """Yield the id, selector and compared tags (empty for all tags) of each country and task."""
    outcomes, spec = evaluation.outcomes, evaluation.spec
    for country in np.unique(outcomes.holdout.countries).tolist():
        yield f"country::{country}", spec.build_country_selector(country).for_comparison(), ()
    for name, task in spec.tasks.items():
        yield f"task::{name}", spec.build_task_selector(name).for_comparison(), task.tags
    declared = {name.lower() for name in spec.tasks}
    for name in sorted({task_name for row in outcomes.rows for task_name in row.tasks} - declared):
        yield f"task::{name}", Selector(task=(name,)), ()


def iter_slice_outcomes(evaluation: Evaluation) -> Iterator[tuple[str, PairedOutcomes]]:
    """Yield the id and outcomes of each country and task, then of each `apart::` slice if any row is excluded."""
    outcomes = evaluation.outcomes
    for id, selector, tags in iter_slice_selectors(evaluation):
        yield id, evaluation.score_slice(selector, tags)
    if len(outcomes.holdout) < len(outcomes.exact):
        yield "apart::adversarial", outcomes.exact.filter_rows(lambda row: row.adversarial)
        yield "apart::seen_in_training", outcomes.exact.filter_rows(lambda row: row.seen_in_training)
        unverified = outcomes.exact.filter_rows(lambda row: row.overlap and not row.seen_in_training)
        yield "apart::not_shown_to_be_unseen", unverified


def iter_country_counts(collection: Collection) -> Iterator[tuple[str, RowCounts, dict[str, int]]]:
    """Yield each country with its scored row and group counts, and its excluded row counts by reason."""
    for country in collection.index.list_values("country"):
        row_slice = select_slice(collection, Selector.of_country(country))
        yield country, collection.compute_size(row_slice.row_indices), row_slice.excluded_counts


def diagnose_run(
    evaluation: Evaluation,
    verdict: Verdict,
    label_results: Sequence[CheckResult],
    analyzer: CauseAnalyzer,
    dropped_tag_rows: DroppedTagRows,
) -> Diagnosis:
    """Find the run's losses and their causes. `label_results` are those of the checks that depend on labels."""
    outcomes, spec = evaluation.outcomes, evaluation.spec
    positions = outcomes.find_positions(select_slice(evaluation.collection, ALL_ROWS_SELECTOR).row_indices)
    is_holdout = build_mask(positions, len(outcomes.rows))
    table = SpanCountTable(outcomes)
    is_unseen = table.unseen_mask
    components = table.compute_component_metrics(is_holdout, spec.alpha)
    component_losses = _find_component_losses(components, spec.accepted_losses)
    patterns, tested_count = find_loss_patterns(outcomes.holdout, spec.alpha)
    scored_patterns = (_build_pattern_loss(pattern, evaluation, table, is_holdout) for pattern in patterns)
    pattern_losses = [loss for loss in scored_patterns if loss.score.difference < 0]
    loss_scores = [*verdict.losses, *(loss.score for loss in pattern_losses)]
    loss_ids = {score.id.lower() for score in loss_scores} | {loss.id.lower() for loss in component_losses}
    loss_ids |= {loss.id.lower() for loss in verdict.dropped_tags}
    notes: list[str] = []
    calibrations = {
        role: _compute_model_calibration(model, outcomes.rows, parses, is_holdout, is_holdout & ~is_exact, notes)
        for role, model, parses, is_exact in (
            ("candidate", evaluation.candidate, outcomes.candidate, outcomes.exact.candidate),
            ("baseline", evaluation.baseline, outcomes.baseline, outcomes.exact.baseline),
        )
    }
    check_explanations = analyzer.explain_checks(_select_checks_to_explain(verdict.checks)).values()
    loss_explanations = []
    for loss in pattern_losses:
        selector = Selector.model_construct(None, **{key: (value,) for key, value in loss.select.items()})
        loss_explanations.append(analyzer.explain_score_change(loss.score, selector))
    loss_explanations += [analyzer.explain_component_loss(loss.id, loss.tag) for loss in component_losses]
    for dropped_tag, lost in dropped_tag_rows.positions_by_loss.items():
        scored_rows = lost[lost < len(outcomes.rows)].tolist()
        loss_explanations.append(ErrorExplanation(id=dropped_tag.id, of="loss", rows=scored_rows, causes=()))
    has_adversarial = (is_unseen != is_holdout).any()
    label_warnings = _iter_label_error_warnings(label_results, spec.label_error_rate)
    return Diagnosis(
        components=components,
        with_adversarial=table.compute_component_metrics(is_unseen, spec.alpha) if has_adversarial else (),
        component_losses=component_losses,
        dropped_tags=verdict.dropped_tags,
        buckets=count_error_buckets(table),
        patterns=pattern_losses,
        patterns_tried=tested_count,
        borderline=[*_iter_macro_f1_warnings(components), *label_warnings],
        unmatched_acceptances=[id for id in spec.accepted_losses if id.lower() not in loss_ids],
        calibration={role: calibration for role, calibration in calibrations.items() if calibration},
        notes=notes,
        explanations=[*check_explanations, *_explain_score_changes(analyzer, evaluation, verdict), *loss_explanations],
    )


def _select_checks_to_explain(checks: Sequence[CheckResult]) -> list[CheckResult]:
    """Return every check that did not pass, and the `_MAX_EXPLAINED_PASSES` passed checks with the most rows."""
    passes = sorted((check for check in checks if check.outcome == "pass"), key=lambda check: -check.rows)
    skipped_ids = {check.id for check in passes[_MAX_EXPLAINED_PASSES:]}
    return [check for check in checks if check.id not in skipped_ids]


def _explain_score_changes(analyzer: CauseAnalyzer, evaluation: Evaluation, verdict: Verdict) -> list[ErrorExplanation]:
    """Explain each country or task that changed. Only the `_MAX_SEARCHED_SLICES` largest get a predicate search."""
    slices = {id: (selector, tags) for id, selector, tags in iter_slice_selectors(evaluation)}
    changed = [score for score in verdict.scores if score.id in slices and score.difference]
    largest = nlargest(_MAX_SEARCHED_SLICES, changed, lambda score: abs(score.wins - score.losses))
    searched_ids = {score.id for score in largest}

    def explain_score(score: SliceScore) -> ErrorExplanation:
        return analyzer.explain_score_change(score, *slices[score.id], search_predicates=score.id in searched_ids)

    should_fork = len(changed) > _MAX_SEARCHED_SLICES  # for fewer slices, forking costs more than it saves
    return parallel_map(explain_score, changed, row_count=len(evaluation.outcomes.rows) if should_fork else 0)


def _find_component_losses(components: list[ComponentMetrics], accepted: dict[str, str]) -> list[ComponentLoss]:
    """Return every tag whose F1 decreased, significant ones first, and then by the size of the decrease."""
    reasons = {id.lower(): reason for id, reason in accepted.items()}
    losses = [
        ComponentLoss(id := f"component::{metrics.tag}", metrics.tag, metrics.f1, reasons.get(id))
        for metrics in components
        if metrics.f1.difference < 0 and metrics.tag not in (MICRO_AVERAGE, MACRO_AVERAGE)
    ]
    return sorted(losses, key=lambda loss: (not loss.is_significant, loss.f1.difference))


def _build_pattern_loss(
    pattern: AddressPattern, evaluation: Evaluation, table: SpanCountTable, is_holdout: Mask
) -> PatternLoss:
    paired = evaluation.outcomes.holdout[pattern.row_mask]
    row_mask = is_holdout.copy()
    row_mask[is_holdout] = pattern.row_mask
    return PatternLoss(
        select={pattern.feature: pattern.value},
        score=compute_slice_score(f"pattern::{pattern.feature}={pattern.value}", paired, evaluation),
        more_missed=table.count_added_false_negatives(row_mask),
        countries=dict(Counter(sorted(paired.countries[paired.difference < 0].tolist())).most_common()),
    )


def _compute_model_calibration(
    model: Model, rows: list[Row], parses: list[Parse], is_holdout: Mask, is_incorrect: Mask, notes: list[str]
) -> Calibration | None:
    """Compute calibration on the holdout rows. If the model's table is unreadable, append a message to `notes`."""
    row_confidences = compress(map(attrgetter("confidences"), parses), is_holdout.tolist())
    confidences = np.fromiter(chain.from_iterable(row_confidences), float)
    row_flags = is_incorrect.tolist() if len(confidences) else []
    incorrect_confidences = iter_false_positive_confidences(compress(rows, row_flags), compress(parses, row_flags))
    try:
        table = model.get_calibration_table()
    except InputError as error:  # no prediction depends on the table, so this does not block the verdict
        table = None
        notes.append(f"Only raw confidence is measured: {error}")
    return compute_calibration(confidences, np.fromiter(incorrect_confidences, float), table)


def _iter_macro_f1_warnings(components: list[ComponentMetrics]) -> Iterator[str]:
    """Yield a warning if the absolute change in macro F1 is within `_BORDERLINE_MACRO_F1_RANGE`."""
    min_change, max_change = _BORDERLINE_MACRO_F1_RANGE
    for metrics in components:
        if metrics.tag == MACRO_AVERAGE and min_change <= round(abs(metrics.f1.difference), 6) <= max_change:
            yield (
                f"Macro F1 moved by {metrics.f1.difference * 100:+.2f} pt, as a few spans of a rare tag "
                "can make it do. Compare each tag's change with its support."
            )


def _iter_label_error_warnings(checks: Sequence[CheckResult], rate: float | None) -> Iterator[str]:
    """Warn of checks that label errors could flip. They can shift a score by `rate`, and a difference by twice that."""
    if not rate:
        return
    for check in checks:
        if check.threshold is None or check.lower is None or check.upper is None:
            continue
        max_shift = 2 * rate if check.is_difference else rate
        margin = max(check.lower - check.threshold, check.threshold - check.upper)
        if not check.is_difference and check.threshold > 1 - rate:
            yield f"{check.id} asks for more than a perfect parser scores with {rate:.2%} of labels wrong."
        elif check.outcome in ("pass", "fail") and margin < max_shift:
            yield (
                f"{check.id} {check.outcome}ed by {margin * 100:.2f} pt, and wrong labels could move it by "
                f"{max_shift * 100:.2f} pt. Check the labels in review.csv."
            )


class MetricRows(NamedTuple):
    """The rows behind each metric, keyed by the id of a check, a scored slice or a pattern loss."""

    row_indices: dict[str, IndexArray]
    """Positions in the `ExactMatchOutcomes`."""
    missed_rows: dict[str, list[MissedRow]]
    """Only for the metrics whose outcomes differ from exact match."""


def collect_metric_rows(evaluation: Evaluation, checks: Iterable[MeasuredCheck], diagnosis: Diagnosis) -> MetricRows:
    """Index the rows behind each metric, so that the page can link from a metric to its rows."""
    outcomes, metric_rows = evaluation.outcomes, MetricRows({}, {})
    for id, paired in _iter_outcomes_by_id(evaluation, checks, diagnosis):
        positions = outcomes.find_positions(paired.row_indices)
        labelled_positions = positions[positions != MISSING_INDEX]
        if id in metric_rows.row_indices:
            if np.array_equal(metric_rows.row_indices[id], labelled_positions):
                continue
            id += COMPARED_SLICE_SUFFIX
        metric_rows.row_indices[id] = labelled_positions
        is_candidate_equal = np.array_equal(paired.candidate, outcomes.exact.candidate[labelled_positions])
        if not (is_candidate_equal and np.array_equal(paired.baseline, outcomes.exact.baseline[labelled_positions])):
            metric_rows.missed_rows[id] = list(_iter_missed_rows(id, paired, positions.tolist(), outcomes))
    return metric_rows


def _iter_outcomes_by_id(
    evaluation: Evaluation, checks: Iterable[MeasuredCheck], diagnosis: Diagnosis
) -> Iterator[tuple[str, PairedOutcomes]]:
    for measured in checks:
        check = measured.check
        if measured.outcomes is not None:
            yield check.id, measured.outcomes
        elif (row_slice := check.select_slice(evaluation.collection)) and row_slice.required_data == "labels":
            positions = evaluation.outcomes.find_positions(row_slice.row_indices)
            yield check.id, evaluation.outcomes.exact.take_rows(positions)
    yield from iter_slice_outcomes(evaluation)
    for pattern in diagnosis.patterns:
        yield pattern.score.id, evaluation.score_slice(Selector.model_validate(pattern.select))


def _iter_missed_rows(
    id: str, paired: PairedOutcomes, positions: list[int], outcomes: ExactMatchOutcomes
) -> Iterator[MissedRow]:
    """Yield each row of `paired` that either model missed, with the differences between the parses highlighted."""
    for index in np.flatnonzero(~(paired.candidate & paired.baseline)).tolist():
        row, position = paired.rows[index], positions[index]
        lines = [AnnotatedParse.from_parse("labels", row.raw, row.gold)]
        if position != MISSING_INDEX:  # the outcomes hold the parses of completely labelled rows only
            candidate, baseline = outcomes.candidate[position], outcomes.baseline[position]
            for role, parse, other in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
                lines.append(AnnotatedParse.from_parse(role, row.raw, parse, subtract_parse(parse, other)))
        successes = bool(paired.candidate[index]), bool(paired.baseline[index])
        yield MissedRow(row, int(paired.row_indices[index]), *successes, id.removeprefix("loss::"), tuple(lines))
