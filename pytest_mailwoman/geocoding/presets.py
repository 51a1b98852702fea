"""Check individual well-known addresses, because an aggregate rate can improve while one of them regresses."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.geocoding.checks import ClaimCheck, GeocodingCheck
from pytest_mailwoman.geocoding.details import PresetDetails, PresetResult
from pytest_mailwoman.geocoding.geometry import compute_distance_km
from pytest_mailwoman.geocoding.grading import format_km
from pytest_mailwoman.geocoding.places import GeocodingQuery, Place, ResolverResult
from pytest_mailwoman.geocoding.resolvers import RESOLVER_ROLES, ResolverRegistry
from pytest_mailwoman.geocoding.spec import GeocodingSection
from pytest_mailwoman.geocoding.suites import GeocodingCase, GeocodingCaseResult, read_cases
from pytest_mailwoman.parsers.protocol import ParserInput
from pytest_mailwoman.results.check import CheckOutcome, CheckResult

_MAX_STORED_PRESETS = 50
_UNMET_OUTCOME_LABELS = {"missed": "missed", "unchecked": "unchecked", "known": "known to fail"}


class _CaseComparison(NamedTuple):
    case: GeocodingCase
    candidate: GeocodingCaseResult
    baseline: GeocodingCaseResult
    displacement_km: float | None = None

    @property
    def change_sign(self) -> int:
        """-1 if the candidate's result is worse than the baseline's, 1 if it is better, and otherwise 0."""
        return _is_worse(self.case, self.baseline, self.candidate) - _is_worse(self.case, self.candidate, self.baseline)


@dataclass(frozen=True, kw_only=True)
class PresetsCheck(GeocodingCheck):
    cases: Sequence[GeocodingCase]
    claim_checks: Sequence[ClaimCheck]

    def iter_inputs(self, collection: Collection) -> Iterable[ParserInput]:
        """Yield the cases' inputs and the claims', which the aggregate rates need when this check runs alone."""
        yield from self._list_inputs_to_parse()
        for check in self.claim_checks:
            yield from check.iter_inputs(collection)

    def measure(self, evaluation: Evaluation) -> CheckResult:
        """Compare each case with its expectation. A miss fails a required check, and is otherwise a finding."""
        comparisons = sorted(self._compare_cases(evaluation), key=_get_severity_key)
        counts: Counter[str] = Counter(comparison.candidate.outcome for comparison in comparisons)
        outcome: CheckOutcome = "insufficient_evidence" if counts["unchecked"] else "pass"
        if counts["missed"]:
            outcome = "finding" if self.role == "report" else "fail"
        clauses = [f"{counts[kind]:,} {label}" for kind, label in _UNMET_OUTCOME_LABELS.items() if counts[kind]]
        summary = " and ".join(", ".join(clauses).rsplit(", ", 1))
        reason = f"Of {format_count(len(comparisons), 'preset')}, {summary}." if summary else ""
        alert = self._describe_disagreement(evaluation, comparisons) or ""
        result = self.build_result(outcome, reason, rows=len(comparisons), alert=alert)
        presets = [
            PresetResult(comparison.case.raw, comparison.candidate[:2], comparison.baseline[:2])
            for comparison in comparisons[:_MAX_STORED_PRESETS]
        ]
        return result.with_details(PresetDetails(resolvers=self.resolvers.identities, presets=presets))

    def _list_inputs_to_parse(self) -> list[ParserInput]:
        cases = self.cases if self.resolvers.needs_parses else ()
        return [ParserInput(case.raw, case.country) for case in cases if not case.skip_reason]

    def _resolve_cases(self, evaluation: Evaluation) -> Iterator[list[ResolverResult]]:
        """Yield the candidate's results for the cases that are not skipped, then the baseline's."""
        cases = [case for case in self.cases if not case.skip_reason]
        models = evaluation.candidate, evaluation.baseline
        predictions = evaluation.predict(self._list_inputs_to_parse())
        for role, model, parses in zip(RESOLVER_ROLES, models, predictions, strict=True):
            pairs = zip(cases, parses or [Parse()] * len(cases), strict=True)
            queries = [GeocodingQuery(case.raw, case.country, parse, case.search_options) for case, parse in pairs]
            yield self.resolvers.get_resolver(role, model).resolve(queries)

    def _compare_cases(self, evaluation: Evaluation) -> Iterator[_CaseComparison]:
        result_pairs = zip(*self._resolve_cases(evaluation), strict=True)
        for case in self.cases:
            if case.skip_reason:
                unchecked = GeocodingCaseResult("unchecked", case.skip_reason)
                yield _CaseComparison(case, unchecked, unchecked)
            else:
                candidate, baseline = next(result_pairs)
                distance = None
                if isinstance(candidate, Place) and isinstance(baseline, Place):
                    distance = compute_distance_km(candidate.point, baseline.point)
                yield _CaseComparison(case, case.evaluate_result(candidate), case.evaluate_result(baseline), distance)

    def _describe_disagreement(self, evaluation: Evaluation, comparisons: Sequence[_CaseComparison]) -> str | None:
        """Return an alert if a case changes in the opposite direction to the aggregate rate."""
        has_changes = any(comparison.change_sign for comparison in comparisons)
        if not has_changes or (rates := self._compute_aggregate_rates(evaluation)) is None:
            return None
        candidate_rate, baseline_rate = rates
        opposite_sign = 1 if candidate_rate < baseline_rate else -1
        disagreeing = [comparison for comparison in comparisons if comparison.change_sign == opposite_sign]
        if not disagreeing:
            return None
        trend = "falls" if candidate_rate < baseline_rate else "improves" if candidate_rate > baseline_rate else "holds"
        change = "better" if candidate_rate < baseline_rate else "worse"
        first = disagreeing[0]
        movement = f" moves {format_km(first.displacement_km)} km and" if first.displacement_km else ""
        suffix = f", like {format_count(len(disagreeing) - 1, 'other')}" if len(disagreeing) > 1 else ""
        return (
            f"The presets disagree with the aggregate: it {trend} ({baseline_rate:.1%} to {candidate_rate:.1%}), "
            f"while {first.case.raw!r}{movement} gets {change}{suffix}."
        )

    def _compute_aggregate_rates(self, evaluation: Evaluation) -> tuple[float, float] | None:
        """Return both models' hit rates over the claims, or else the held-out slices. None if they cannot be scored."""
        collection = evaluation.collection
        scorable = [
            (check, check.select_slice(collection).rows)
            for check in self.claim_checks
            if not check.find_unmet_precondition(collection)
        ]
        hit_counts, row_count = [0, 0], 0
        for check, rows in [(check, rows) for check, rows in scorable if check.role == "requirement"] or scorable:
            outputs = self.geocode_rows(evaluation, rows)
            if any(output.failure_message for output in outputs):
                return None
            row_count += len(rows)
            for index, output in enumerate(outputs):
                hit_counts[index] += int(output.is_within(check.scope.within_km).sum())
        return (hit_counts[0] / row_count, hit_counts[1] / row_count) if row_count else None


def plan_preset_checks(
    section: GeocodingSection, resolvers: ResolverRegistry, claim_checks: Sequence[ClaimCheck]
) -> Iterator[PresetsCheck]:
    """Yield one check for the required cases and one report for the others, if there are any."""
    cases = [GeocodingCase.from_preset(preset) for preset in section.presets]
    cases += [case for path in section.cases for case in read_cases(path)]
    cases = [
        replace(case, skip_reason=case.skip_reason or resolvers.find_skip_reason(case.search_options)) for case in cases
    ]
    claim_checks = [check for check in claim_checks if check.reports_metrics]
    build_check = partial(PresetsCheck, resolvers=resolvers, claim_checks=claim_checks)
    if required := [case for case in cases if case.is_required]:
        yield build_check(id="geocode::presets::required", role="condition", cases=required)
    if optional := [case for case in cases if not case.is_required]:
        yield build_check(id="geocode::presets", role="report", cases=optional)


def _is_worse(case: GeocodingCase, result: GeocodingCaseResult, other: GeocodingCaseResult) -> bool:
    """Return whether `result` is a miss and `other` is either met or nearer by more than the case's tolerance."""
    if result.outcome != "missed":
        return False
    if result.error_km is None or other.error_km is None:
        return other.outcome == "met"
    return other.outcome == "met" or result.error_km > other.error_km + case.max_tolerance_km


def _get_severity_key(comparison: _CaseComparison) -> tuple[object, ...]:
    """Return a sort key: misses first, then regressions, then the largest displacements."""
    case, candidate, _, displacement_km = comparison
    rank = [*_UNMET_OUTCOME_LABELS, "met"].index(candidate.outcome)
    return rank, comparison.change_sign, -(displacement_km or 0), case.raw, candidate.description
