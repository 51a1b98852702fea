"""Determine whether a spec can pass on its collection, and which true scores it needs."""

from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.rows import Collection, Row, count_rows_and_groups, partition_by_country
from pytest_mailwoman.collection.slicing import Slice, select_slice
from pytest_mailwoman.evaluation.check import Check, find_baseline_blocker, run_check
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.gate.digests import Attempt, hash_model_source, identify_model
from pytest_mailwoman.gate.input_source import find_selection_leak
from pytest_mailwoman.gate.looks import NEW_ATTEMPT, LookCounter
from pytest_mailwoman.gate.models import open_configured_baseline, resolve_baseline, validate_pin
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.gate.power_analysis import BaselineDryRun
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.verdict import Look
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.stats.intervals import GroupSample, compute_lower_bound, estimate_additional_groups
from pytest_mailwoman.stats.power import compute_required_difference, compute_required_rate, double_group_counts

DEFAULT_MINIMUM = 0.9


@dataclass(frozen=True)
class RequirementFeasibility:
    """What one requirement needs in order to pass."""

    id: str
    threshold: float | None
    is_difference: bool
    group_count: int = 0
    best_lower_bound: float | None = None
    """The lower bound that a perfect result would have."""
    required_score: float | None = None
    required_score_if_doubled: float | None = None
    blocker: str | None = None
    """Why it can never pass."""
    smallest_country: str | None = None
    """For an overall score, the country with the fewest groups."""


class Feasibility(NamedTuple):
    requirements: list[RequirementFeasibility]
    blockers: list[str]
    """Everything that rules out a pass."""


def compute_feasibility(plan: Plan, collection: Collection, alpha: float | None = None) -> Feasibility:
    """Determine, without a model, which requirements can pass at `alpha` (by default, that of a first look)."""
    threshold_test = replace(plan.threshold_test, alpha=alpha or plan.spec.alpha)
    requirements = [
        _compute_requirement_feasibility(check, collection, threshold_test)
        for check in plan.checks
        if check.role == "requirement"
    ]
    blockers = [f"The spec sets no `{key}`. Add it." for key in plan.project.source.list_missing_inputs()]
    for check in plan.checks:
        if check.role == "condition" and (blocker := _find_blocker(check, collection)):
            blockers.append(f"{check.id}: {blocker}")
    blockers += [f"{requirement.id}: {requirement.blocker}" for requirement in requirements if requirement.blocker]
    return Feasibility(requirements, blockers)


def build_best_case_sample(
    rows: list[Row], threshold_test: ThresholdTest, *, floor: float = 0, overall: bool = False
) -> GroupSample:
    """Return the sample of a candidate that is correct on all unpenalized `rows`, and a baseline that never is."""
    outcomes = PairedOutcomes.from_rows(rows, (not row.penalized for row in rows), np.zeros(len(rows), bool))
    return threshold_test.build_sample(outcomes, outcomes.candidate, floor, overall)


def _find_blocker(check: Check, collection: Collection) -> str | None:
    """Return why the check cannot pass on this collection, worded as a run would."""
    row_slice = check.select_slice(collection)
    return check.find_unmet_precondition(collection) or (row_slice.exclusion_blocker if row_slice else None)


def _compute_requirement_feasibility(
    check: Check, collection: Collection, threshold_test: ThresholdTest
) -> RequirementFeasibility:
    """Compute the best possible bound and the true scores that `check` needs, or why it can never pass."""
    threshold, is_difference = check.threshold, check.is_difference
    row_slice = check.select_slice(collection)
    rows = row_slice.rows if row_slice else []
    if (blocker := _find_blocker(check, collection)) or not rows:
        group_count = count_rows_and_groups(rows).groups
        return RequirementFeasibility(check.id, threshold, is_difference, group_count, blocker=blocker)
    countries = partition_by_country(rows) if check.overall else {}
    best_sample = build_best_case_sample(rows, threshold_test, floor=-1 if is_difference else 0, overall=check.overall)
    best_bound = compute_lower_bound(best_sample, threshold_test.alpha)
    fields = check.id, threshold, is_difference, best_sample.group_count, best_bound
    if threshold is None:
        return RequirementFeasibility(*fields, blocker="The spec registers no threshold for it. Add one.")
    if best_bound < threshold:
        extra_groups = estimate_additional_groups(best_sample, threshold, threshold_test.alpha)
        remedy = f"Add at least {format_count(extra_groups, 'group')}, or lower it." if extra_groups else "Lower it."
        if penalized_count := sum(row.penalized for row in rows):
            remedy = f"Replace the {format_count(penalized_count, 'row')} that an export or an audit made errors."
        return RequirementFeasibility(*fields, blocker=f"Even a perfect result would not reach the threshold. {remedy}")
    compute_required = compute_required_difference if is_difference else compute_required_rate
    return RequirementFeasibility(
        *fields,
        required_score=compute_required(best_sample, threshold, threshold_test.alpha),
        required_score_if_doubled=compute_required(double_group_counts(best_sample), threshold, threshold_test.alpha),
        smallest_country=min(countries, key=lambda code: count_rows_and_groups(countries[code]).groups, default=None),
    )


class CountryCoverage(NamedTuple):
    country: str
    is_required: bool
    is_in_overall: bool
    row_slice: Slice
    best_lower_bound: float | None
    """The lower bound of a model that parses every row exactly."""
    minimum: float
    """The spec's minimum for the country, or else `DEFAULT_MINIMUM`."""

    @property
    def is_insufficient(self) -> bool:
        """Whether even a perfect model could not establish `minimum`, or the excluded rows block a pass."""
        bound = self.best_lower_bound
        return bound is None or bound < self.minimum or bool(self.row_slice.exclusion_blocker)

    @property
    def role(self) -> str:
        roles = {"required": self.is_required, "overall": self.is_in_overall}
        return ", ".join(role for role, applies in roles.items() if applies) or "measured"


def compute_coverage(spec: Spec, collection: Collection) -> list[CountryCoverage]:
    """Summarize the evidence for every country that the spec names or the collection contains."""
    threshold_test = ThresholdTest(spec.alpha, 1, spec.count_groups_once)
    countries = collection.index.list_values("country")
    coverage = []
    for country in sorted({*countries, *spec.countries, *spec.overall_countries}):
        row_slice = select_slice(collection, spec.build_country_selector(country))
        rows = row_slice.rows
        bound = compute_lower_bound(build_best_case_sample(rows, threshold_test), spec.alpha) if rows else None
        minimum = spec.countries[country].minimum if country in spec.countries else None
        minimum = DEFAULT_MINIMUM if minimum is None else minimum
        is_required, is_in_overall = country in spec.countries, country in spec.overall_countries
        coverage.append(CountryCoverage(country, is_required, is_in_overall, row_slice, bound, minimum))
    return coverage


@dataclass(frozen=True)
class PreflightResult:
    look: Look
    """The look that the candidate, or else the next new one, would be."""
    candidate: Model | None
    blockers: list[str]
    baseline: Model | None
    dry_run: BaselineDryRun | None
    dry_run_error: str
    """Why `dry_run` is None."""
    collection: Collection
    """The holdout set, in which the exported rows are `penalized` too."""


def run_preflight(
    plan: Plan, collection: Collection, predictor: Predictor, baseline_override: str | None, candidate: Model | None
) -> PreflightResult:
    """Count the look of `candidate` or of a new one, and dry-run the baseline on the selection set or `collection`."""
    spec, source = plan.spec, plan.project.source
    baseline, dry_run, dry_run_error = None, None, ""
    try:
        baseline = resolve_baseline(spec, baseline_override) if baseline_override else open_configured_baseline(spec)
    except InputError as error:
        dry_run_error = str(error)
    baseline_hash = baseline.sha256 if baseline else None
    if baseline_hash and spec.baseline and not baseline_override:
        validate_pin(spec, "baseline", spec.baseline.sha256, baseline_hash)
    attempt = Attempt.from_hash(candidate.sha256) if candidate and candidate.sha256 else NEW_ATTEMPT
    if candidate and spec.evidence.max_candidates:  # the limit needs the identity of a model that no file determines
        attempt = Attempt(identify_model(candidate, collection, predictor))
    if baseline and baseline_hash and not baseline_override:
        with suppress(InputError):  # a recording may cover only the selection set so far
            record = replace(identify_model(baseline, collection, predictor), source=hash_model_source(baseline))
            attempt = Attempt(attempt.candidate, record, Evaluation(spec, collection, baseline, baseline, predictor))
    look_count = LookCounter(plan, collection, baseline_hash or "").count_look(attempt)
    selection = source.open_disjoint_selection()
    dry_run_collection = selection or collection
    if baseline_override:  # its scores on the holdout set would be a look
        if not spec.selection:
            raise spec.error("--baseline is measured on the selection rows, and the spec has none. Add some.")
        dry_run_collection = selection or source.open_collection(is_selection_run=True)
    blockers = list(filter(None, (*look_count.blockers, find_selection_leak(collection, selection))))
    if baseline:
        evaluation = Evaluation(spec, collection, baseline, baseline, predictor)
        threshold_test = replace(plan.threshold_test, candidate_count=look_count.look.candidates)
        for check in plan.checks:
            is_measurable = check.is_precondition and not check.find_unmet_precondition(collection)
            if is_measurable and (reason := run_check(check, evaluation, threshold_test).reason):
                blockers.append(f"{check.id}: {reason}")
        try:
            dry_run = BaselineDryRun.from_plan(plan, baseline, dry_run_collection, predictor)
            blockers += [f"{result.id}: {result.reason}" for result in dry_run.results.values() if result.stops_run]
            blockers += filter(None, [find_baseline_blocker(dry_run.evaluation)])
        except InputError as error:
            dry_run_error = str(error)
    if look_count.penalized_rows.any():
        flags = zip(collection.rows, look_count.penalized_rows.tolist(), strict=True)
        collection = replace(collection, rows=[replace(row, penalized=flag) for row, flag in flags])
    return PreflightResult(look_count.look, candidate, blockers, baseline, dry_run, dry_run_error, collection)
