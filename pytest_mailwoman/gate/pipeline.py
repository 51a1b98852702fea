"""Take a run from its loaded inputs to its check results.

Each stage only reads the results of earlier ones. `execute_run` composes them, and
`gate.verdict` and `gate.reports` continue from what it returns.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property

from pytest_mailwoman.analysis.causes import CauseAnalyzer
from pytest_mailwoman.base.arrays import Mask
from pytest_mailwoman.base.errors import InputError, wrap_user_errors
from pytest_mailwoman.checks.overflow import measure_overflow
from pytest_mailwoman.evaluation.check import Check, MeasuredCheck, decide_check, find_baseline_blocker, measure_check
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.evaluation.street_conventions import iter_street_convention_blockers
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.gate.digests import Attempt, PairedDigests, compute_digests, hash_model_source, identify_model
from pytest_mailwoman.gate.input_source import find_selection_leak
from pytest_mailwoman.gate.inputs import RunInputs, hash_selection_and_audit
from pytest_mailwoman.gate.ledger import Ledger, ModelRecord
from pytest_mailwoman.gate.looks import LookCount, LookCounter, is_holdout_set, record_look
from pytest_mailwoman.gate.models import compute_model_hash, validate_pin
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.gate.row_changes import revert_partial_reviews
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.rows import ScoredRow, iter_scored_rows
from pytest_mailwoman.results.verdict import Look
from pytest_mailwoman.scoring.outcomes import MISSING_INDEX

_IDENTICAL_MODELS_REASON = "The baseline is the candidate, so the comparison shows nothing. Check `baseline`."
_PARTIAL_REVIEW_REASON = "This is on the labels from before the last review."
_PARTIAL_REVIEW_ALERT = (
    "Labels were corrected after a look, in a review that skipped rows on which the two models disagreed. Until one "
    "covers them all, each requirement counts at the worse of the old and the new labels."
)


@dataclass(frozen=True)
class Preconditions:
    """What is known about a run before any check is measured."""

    candidate_hash: str
    baseline_hash: str
    collection_hashes: Mapping[str, str]
    """Of the selection set and the audit."""
    input_blockers: tuple[str, ...]
    """Approval blockers for inputs that the spec does not register."""
    selection_leak: str | None
    look_counter: LookCounter
    has_configured_baseline: bool
    expected_look: LookCount | None
    """The look that the run would be, not yet recorded. None unless it reads the holdout set."""


@dataclass(frozen=True)
class Measurements:
    """The measured checks, which no threshold has been applied to yet."""

    evaluation: Evaluation
    checks: Sequence[MeasuredCheck]
    checks_on_original_labels: Mapping[str, MeasuredCheck]
    """By id, the requirements on the labels that looks saw before a partial review."""
    digests: PairedDigests

    @property
    def has_identical_models(self) -> bool:
        """Whether nothing tells the candidate from the baseline. Two bundles also differ if their files do."""
        candidate, baseline = self.evaluation.candidate, self.evaluation.baseline
        are_other_bundles = candidate.kind == baseline.kind == "bundle" and candidate.sha256 != baseline.sha256
        return not are_other_bundles and self.digests.baseline.items() <= self.digests.candidate.items()


@dataclass(frozen=True)
class StoppedRun:
    """A run that ended before it recorded a look. It has no scores, and cannot approve."""

    plan: Plan
    inputs: RunInputs
    predictor: Predictor
    preconditions: Preconditions | None = None
    """None if the run never started."""
    results: Mapping[str, CheckResult] = field(default_factory=dict)

    @property
    def evaluation(self) -> Evaluation:
        return build_evaluation(self.plan, self.inputs, self.predictor)

    @property
    def look_count(self) -> LookCount | None:
        """The look that the run would have been."""
        return self.preconditions.expected_look if self.preconditions else None

    def iter_scored_rows(self) -> Iterator[ScoredRow]:
        return iter(())


@dataclass(frozen=True)
class RunResult:
    """A run whose checks were measured and decided."""

    plan: Plan
    inputs: RunInputs
    preconditions: Preconditions
    measurements: Measurements
    look_count: LookCount | None
    """As recorded. None only on the selection set, if the local ledger could not be written."""
    results: Mapping[str, CheckResult]
    runtime_findings: tuple[CheckResult, ...] = ()
    """Findings that are not part of the plan, because only some machines can measure them."""

    @property
    def evaluation(self) -> Evaluation:
        return self.measurements.evaluation

    @property
    def predictor(self) -> Predictor:
        return self.evaluation.predictor

    @property
    def look(self) -> Look | None:
        """The recorded look at the holdout set. None for a run on the selection set."""
        return self.look_count.look if self.look_count and self.look_count.is_holdout else None

    @cached_property
    def cause_analyzer(self) -> CauseAnalyzer:
        return CauseAnalyzer(self.evaluation, self.measurements.checks)

    def iter_scored_rows(self) -> Iterator[ScoredRow]:
        return iter_scored_rows(self.evaluation.outcomes)


def execute_run(
    plan: Plan, inputs: RunInputs, predictor: Predictor, check_ids: Container[str] | None = None
) -> RunResult | StoppedRun:
    """Run the checks in `check_ids`, by default all. No score is returned unless the look is recorded."""
    checks = [check for check in plan.checks if check_ids is None or check.id in check_ids]
    if not checks:
        return StoppedRun(plan, inputs, predictor)
    preconditions = check_preconditions(plan, inputs, predictor)
    if isinstance(preconditions, StoppedRun):
        return preconditions
    measurements = measure_checks(plan, inputs, predictor, checks)
    input_blockers = (*preconditions.input_blockers, *iter_street_convention_blockers(measurements.evaluation))
    preconditions = replace(preconditions, input_blockers=input_blockers)
    attempts = _build_attempts(preconditions, measurements)
    if preconditions.expected_look:  # only the predictions tell whether the look is new, or the baseline changed
        preconditions = replace(preconditions, expected_look=preconditions.look_counter.count_look(attempts[0]))
    outages = [measured for measured in measurements.checks if measured.stops_run]
    comparisons = [check for check in checks if check.is_difference and check.decides]
    baseline_blocker = find_baseline_blocker(measurements.evaluation) if comparisons else None
    if _should_stop(plan, preconditions, has_unmet_precondition=bool(outages or baseline_blocker)):
        results = _decide_checks(plan, outages, preconditions.expected_look)
        if baseline_blocker:
            for check in comparisons:
                results[check.id] = check.build_result("insufficient_evidence", baseline_blocker, stops_run=True)
        return _stop_run(plan, inputs, predictor, preconditions, results)
    look_counts = record_look(preconditions.look_counter, attempts, predictor)
    look_count = look_counts[0] if look_counts else None
    results = apply_thresholds(plan, measurements, look_count)
    is_complete = plan.is_confirmation_run and len(checks) == len(plan.checks)
    overflow = measure_overflow(measurements.evaluation) if is_complete else None
    findings = (overflow,) if overflow else ()
    return RunResult(plan, inputs, preconditions, measurements, look_count, results, findings)


def check_preconditions(plan: Plan, inputs: RunInputs, predictor: Predictor) -> Preconditions | StoppedRun:
    """Hash the models, validate the pins and count the look. Stop a run that would waste a new look."""
    spec, source, config, collection = plan.spec, plan.project.source, inputs.config, inputs.collection
    evaluation = build_evaluation(plan, inputs, predictor)
    baseline_hash = compute_model_hash(inputs.baseline, collection, predictor)
    candidate_hash = compute_model_hash(inputs.candidate, collection, predictor)
    is_other_collection = config.collection or (plan.is_selection_run and spec.selection)
    if spec.baseline and not config.baseline and not is_other_collection:  # a callable's pin is of the holdout set
        validate_pin(spec, "baseline", spec.baseline.sha256, baseline_hash)
    collection_hashes, selection_leak, input_blockers = {}, None, []
    if not plan.is_selection_run:
        selection = source.open_disjoint_selection()
        collection_hashes = hash_selection_and_audit(collection, selection)
        selection_leak = find_selection_leak(collection, selection)
        input_blockers = list(_iter_input_blockers(plan, inputs, evaluation, baseline_hash))
    is_override = bool(config.collection) and source.accepts_collection_override
    is_exempt = source.is_exempt_baseline(evaluation, baseline_hash, is_override=bool(config.baseline))
    is_holdout = is_override or is_holdout_set(source, collection, predictor, is_selection_run=plan.is_selection_run)
    if is_holdout and not config.allows_look:
        raise InputError(
            "this run would be a look at the deciding rows, which --mw-no-look forbids. Pass --mw-stage selection, "
            "and give the spec `selection` rows that share no group with them."
        )
    look_counter = LookCounter(plan, collection, baseline_hash if is_exempt else "", is_holdout=is_holdout)
    attempt = Attempt.from_hash(candidate_hash)
    if spec.evidence.max_candidates and is_holdout:  # the same predictions in another file are no new candidate
        attempt = Attempt(identify_model(inputs.candidate, collection, predictor))
    look = look_counter.count_look(attempt) if is_holdout else None
    hashes = candidate_hash, baseline_hash, collection_hashes
    preconditions = Preconditions(*hashes, tuple(input_blockers), selection_leak, look_counter, is_exempt, look)
    if look and plan.is_confirmation_run:
        measured = [measure_check(check, evaluation) for check in plan.checks if check.is_precondition]
        results = _decide_checks(plan, measured, look)
        is_unmet = bool(selection_leak) or any(result.outcome != "pass" for result in results.values())
        if _should_stop(plan, preconditions, has_unmet_precondition=is_unmet):
            return _stop_run(plan, inputs, predictor, preconditions, results)
    return preconditions


def measure_checks(plan: Plan, inputs: RunInputs, predictor: Predictor, checks: Sequence[Check]) -> Measurements:
    """Predict with both models and measure `checks`. Start again if a fast path is invalidated midway."""
    while True:
        invalidated_count = predictor.count_invalidated_keys()
        evaluation = build_evaluation(plan, inputs, predictor)
        if any(model.kind != "recorded" for model in (inputs.candidate, inputs.baseline)):
            evaluation.predict(list(plan.iter_inputs(inputs.collection, checks)))
        measured = []
        for check in checks:
            measured.append(measure_check(check, evaluation))
            predictor.progress("running checks", len(measured), len(checks))
        on_original_labels = {}
        if original := revert_partial_reviews(inputs.collection, Ledger.of(plan.spec)):
            original_evaluation = replace(evaluation, collection=original)
            label_checks = (check for check in checks if check.depends_on_labels(inputs.collection))
            on_original_labels = {check.id: measure_check(check, original_evaluation) for check in label_checks}
        digests = compute_digests(evaluation, measured)
        if predictor.count_invalidated_keys() == invalidated_count:
            return Measurements(evaluation, measured, on_original_labels, digests)


def _build_attempts(preconditions: Preconditions, measurements: Measurements) -> list[Attempt]:
    """Return the candidate's attempt and, since its scores are shown too, that of a baseline override."""
    candidate_digests, baseline_digests = measurements.digests
    candidate = ModelRecord.from_hashes(preconditions.candidate_hash, candidate_digests)
    baseline = ModelRecord.from_hashes(preconditions.baseline_hash, baseline_digests)
    if preconditions.has_configured_baseline:
        baseline = replace(baseline, source=hash_model_source(measurements.evaluation.baseline))
        return [Attempt(candidate, baseline, measurements.evaluation)]
    return [Attempt(candidate), Attempt(baseline)] if preconditions.look_counter.is_holdout else [Attempt(candidate)]


def apply_thresholds(plan: Plan, measurements: Measurements, look_count: LookCount | None) -> dict[str, CheckResult]:
    """Decide each check at the alpha of the look, so that nothing done after an earlier look helps the candidate."""
    results = _decide_checks(plan, measurements.checks, look_count)
    for check_id, original in _decide_checks(plan, measurements.checks_on_original_labels.values(), look_count).items():
        if _get_result_rank(original) < _get_result_rank(results[check_id]):
            reason = original.reason and f"{original.reason} {_PARTIAL_REVIEW_REASON}"
            results[check_id] = replace(original, reason=reason, alert=_PARTIAL_REVIEW_ALERT)
    for check_id, result in results.items() if measurements.has_identical_models else ():
        if result.decides and result.is_difference and result.outcome == "pass":
            results[check_id] = replace(result, outcome="insufficient_evidence", reason=_IDENTICAL_MODELS_REASON)
    return results


def _get_result_rank(result: CheckResult) -> tuple[bool, bool, float]:
    """Return a sort key that is lower for a worse outcome or, for the same outcome, a lower bound."""
    return result.outcome == "pass", result.outcome != "fail", result.lower or 0


def _penalize_rows(measured: MeasuredCheck, penalized_rows: Mask) -> MeasuredCheck:
    """Count the rows in the collection's mask `penalized_rows` as the candidate's errors, if the check decides."""
    if not (measured.check.decides and (outcomes := measured.outcomes)):
        return measured
    is_penalized = penalized_rows[outcomes.row_indices] & (outcomes.row_indices != MISSING_INDEX)
    return measured.replace_outcomes(outcomes.candidate & ~is_penalized, outcomes.baseline)


def _decide_checks(
    plan: Plan, measured_checks: Iterable[MeasuredCheck], look_count: LookCount | None
) -> dict[str, CheckResult]:
    """Decide each measured check at the alpha of the look, and add its check type's terminal lines."""
    threshold_test = _build_threshold_test(plan, look_count)
    check_types = {check.id: section.check_type for section in plan.sections for check in section.checks}
    if look_count and look_count.penalized_rows.any():
        measured_checks = (_penalize_rows(measured, look_count.penalized_rows) for measured in measured_checks)
    results = {}
    for measured in measured_checks:
        result, check_type = decide_check(measured, threshold_test), check_types[measured.check.id]
        if check_type.terminal and not result.lines:
            with wrap_user_errors(f"the check type {check_type.key} could not format {result.id}"):
                result = replace(result, lines=tuple(map(str, check_type.terminal(result))))
        results[measured.check.id] = result
    return results


def build_evaluation(plan: Plan, inputs: RunInputs, predictor: Predictor) -> Evaluation:
    return Evaluation(plan.spec, inputs.collection, inputs.candidate, inputs.baseline, predictor)


def _build_threshold_test(plan: Plan, look_count: LookCount | None) -> ThresholdTest:
    """Return the plan's test, adjusted for the look's number if it is a look at the holdout set."""
    if look_count is None or not look_count.is_holdout:
        return plan.threshold_test
    look = look_count.look
    candidate_count = None if look_count.evaluated_candidate_count is None else look.candidates
    return replace(plan.threshold_test, look_number=max(look.number, 1), candidate_count=candidate_count)


def _should_stop(plan: Plan, preconditions: Preconditions, *, has_unmet_precondition: bool) -> bool:
    """Return whether a run that is meant to approve needs a new version of the spec, or would waste a new look."""
    look = preconditions.expected_look
    if look is None or not plan.is_confirmation_run:
        return False
    return bool(look.blockers) or (look.is_new and has_unmet_precondition)


def _stop_run(
    plan: Plan, inputs: RunInputs, predictor: Predictor, preconditions: Preconditions, results: dict[str, CheckResult]
) -> StoppedRun:
    """Build a `StoppedRun` in which every check that is missing from `results` is marked as not run."""
    reason = "It was not judged, since the run stopped first."
    all_results = {
        check.id: results.get(check.id) or check.build_result("insufficient_evidence", reason, ran=False)
        for check in plan.checks
    }
    return StoppedRun(plan, inputs, predictor, preconditions, all_results)


def _iter_input_blockers(plan: Plan, inputs: RunInputs, evaluation: Evaluation, baseline_hash: str) -> Iterator[str]:
    """Yield an approval blocker for each input that is not the one that the user registered."""
    config, source = inputs.config, plan.project.source
    for model in (inputs.candidate, inputs.baseline):
        yield from model.approval_blockers
    if plan.project.is_packaged:
        yield f"{config.spec} is a packaged spec, not yours. Start your own with `mw-eval init`."
    if config.baseline and not source.is_configured_baseline(baseline_hash, inputs.collection, evaluation.predictor):
        yield "--mw-baseline is not the spec's own. To register it, edit `baseline` in the spec."
    yield from source.find_blockers(evaluation, has_collection_override=bool(config.collection))
