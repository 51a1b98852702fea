"""The geocoding checks for claims, held-out slices, coordinate relations and the oracle."""

from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice

import numpy as np
from msgspec.structs import asdict

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base.arrays import Mask
from pytest_mailwoman.base.errors import format_suggestion
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.checks.metamorphic.relation import VariantGenerator
from pytest_mailwoman.checks.metamorphic.transform import RowVariant, is_user_defined_relation, load_transforms
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import Slice
from pytest_mailwoman.evaluation.check import Check, Context, Measurement
from pytest_mailwoman.evaluation.context import Evaluation, iter_inputs
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.geocoding.details import (
    ClaimDetails,
    ClaimMetricsDetails,
    CoordinateRelationDetails,
    OracleDetails,
    PointDisplacement,
)
from pytest_mailwoman.geocoding.geometry import compute_distances_km
from pytest_mailwoman.geocoding.grading import (
    GeocodingScope,
    GradedResults,
    compute_geocoding_metrics,
    get_result_coordinates,
    get_true_points,
    round_finite_km,
)
from pytest_mailwoman.geocoding.html import build_displacement_lines, build_miss_map, iter_missed_claim_rows
from pytest_mailwoman.geocoding.oracle import UntraceableError, trace_misses
from pytest_mailwoman.geocoding.places import GeocodingQuery, Place, Resolver
from pytest_mailwoman.geocoding.resolvers import PredictedPointResolver, ResolverRegistry
from pytest_mailwoman.geocoding.spec import GEOCODING_KEY, GeocodingSection
from pytest_mailwoman.parsers.protocol import ParserInput
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.rows import MissedRow
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.stats.intervals import FloatArray

_MIN_COPIED_POINT_RATE = 0.9
_MAX_STORED_MISSES_PER_STAGE = 10
_MAX_RELATION_EXAMPLES = 3
_DEFAULT_TOLERANCES_KM = {"inv": 0.001, "dir": 5.0}
_CORRECT_WITHIN_KM = 10
_SWAPPED_COORDINATES_ALERT = (
    "Latitude and longitude look swapped in {!r}: most answers would be near if they were exchanged. "
    "Check the rows' `lat` and `lon`, and then the resolver's."
)


@dataclass(frozen=True, kw_only=True)
class GeocodingCheck(Check):
    resolvers: ResolverRegistry

    is_empty_result_valid = True

    @property
    def has_unhashed_inputs(self) -> bool:
        return self.resolvers.has_unhashed_resolver

    def geocode_rows(
        self, evaluation: Evaluation, rows: Sequence[Row], inputs: Sequence[ParserInput] | None = None
    ) -> tuple[GradedResults, GradedResults]:
        """Parse and geocode `rows` with the candidate, then the baseline. `inputs` replace the rows' own texts."""
        inputs = inputs or list(iter_inputs(rows))
        true_points = get_true_points(rows)

        def geocode_parses(resolver: Resolver, parses: Sequence[Parse]) -> GradedResults:
            pairs = zip(inputs, parses, strict=True)
            queries = [GeocodingQuery(text, country, parse) for (text, country), parse in pairs]
            return GradedResults(true_points, resolver.resolve(queries), resolver)

        candidate_resolver = self.resolvers.get_resolver("candidate", evaluation.candidate)
        baseline_resolver = self.resolvers.get_resolver("baseline", evaluation.baseline)
        parses = evaluation.predict(inputs)
        return geocode_parses(candidate_resolver, parses.candidate), geocode_parses(baseline_resolver, parses.baseline)

    def find_resolver_failure(self, outputs: Sequence[GradedResults], row_count: int) -> CheckResult | None:
        """Return an insufficient-evidence result if the outputs cannot be scored. Only a loss needs the baseline."""
        candidate, baseline = outputs
        reason = candidate.failure_message
        if not reason and self.is_difference:
            reason = self._find_comparison_blocker(candidate, baseline)
        if not reason:
            return None
        is_outage = bool(candidate.failure_message or baseline.failure_message) and self.role != "report"
        return self.build_result("insufficient_evidence", reason, rows=row_count, stops_run=is_outage)

    def detect_copied_coordinates(self, rows: Sequence[Row], candidate: GradedResults) -> str | None:
        """Return a reason not to score if the recorded predictions' coordinates were copied from `rows`."""
        if self.resolvers.has_configured_resolver or not isinstance(candidate.resolver, PredictedPointResolver):
            return None
        pairs = zip(rows, candidate.results, strict=True)
        copy_count = sum(isinstance(result, Place) and result.point == row.point for row, result in pairs)
        if copy_count < _MIN_COPIED_POINT_RATE * len(rows):
            return None
        return (
            f"{copy_count:,} of the candidate's recorded coordinates are the rows' own, to the last digit. "
            "Remove `lat` and `lon` from the predictions or, if the model did find them, set "
            "`resolver: recorded`."
        )

    def _find_comparison_blocker(self, candidate: GradedResults, baseline: GradedResults) -> str | None:
        """Return why the comparison could not detect a loss of any size, or None if it could."""
        if reason := baseline.failure_message:
            return f"For the baseline, {reason}"
        if candidate.resolver is not baseline.resolver and not self.resolvers.has_baseline_resolver:
            return (
                f"The candidate is placed by {candidate.resolver.name} and the baseline by "
                f"{baseline.resolver.name}, which the spec did not ask for. Name a `resolver`."
            )
        if candidate.resolver is baseline.resolver and not candidate.resolver.uses_parse:
            return (
                f"Both sides ask {candidate.resolver.name} the same text, so no loss could show. "
                "Name a `baseline_resolver`, or give a service `send: parse`."
            )
        if baseline.results and not any(baseline.results):
            return (
                f"With {baseline.resolver.name} the baseline places none of these rows, so no loss could "
                "show. Name a resolver that covers them."
            )
        return None


@dataclass(frozen=True, kw_only=True)
class GeocodingSliceCheck(GeocodingCheck):
    scope: GeocodingScope

    def select_slice(self, collection: Collection) -> Slice:
        return self.scope.select_slice(collection)

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        return self.scope.find_unmet_precondition(collection)

    def iter_inputs(self, collection: Collection) -> Iterable[ParserInput]:
        return () if self.find_unmet_precondition(collection) else super().iter_inputs(collection)


@dataclass(frozen=True, kw_only=True)
class ClaimCheck(GeocodingSliceCheck):
    """Measures the rate of a claim's or held-out slice's rows that are geocoded within its distance."""

    reports_metrics: bool = True
    """Only the first of a claim's two checks (`minimum` and `max_loss`) stores the metrics."""

    def find_nonempty_parses(self, evaluation: Evaluation) -> PairedOutcomes:
        """Return whether each model's resolver returned any result for each row."""
        rows = self.select_slice(evaluation.collection).rows
        outputs = self.geocode_rows(evaluation, rows)
        is_resolved = ([result is not None for result in output.results] for output in outputs)
        return PairedOutcomes.from_rows(rows, *is_resolved)

    def measure(self, evaluation: Evaluation) -> Measurement | CheckResult:
        """Score each row as within the claim's distance or not, unless a resolver failed or copied the points."""
        row_slice = self.select_slice(evaluation.collection)
        rows, within_km = row_slice.rows, self.scope.within_km
        details = ClaimDetails(resolvers=self.resolvers.identities, slice=self.scope.name, within_km=within_km)
        candidate, baseline = outputs = self.geocode_rows(evaluation, rows)
        if reason := self.detect_copied_coordinates(rows, candidate):
            return self.build_result("insufficient_evidence", reason, rows=len(rows)).with_details(details)
        has_baseline_score, alert = not baseline.failure_message, ""
        if self.reports_metrics and not candidate.failure_message:
            if candidate.has_swapped_coordinates():
                alert = _SWAPPED_COORDINATES_ALERT.format(self.scope.name)
            compute_metrics = partial(compute_geocoding_metrics, rows, within_km=within_km, spec=evaluation.spec)
            details = ClaimMetricsDetails(
                **asdict(details),
                candidate=compute_metrics(candidate),
                baseline=compute_metrics(baseline) if has_baseline_score else None,
                map=build_miss_map(rows, candidate, within_km),
                notes=list(_iter_resolver_notes(candidate, baseline)),
            )
        if failure := self.find_resolver_failure(outputs, len(rows)):
            return replace(failure, alert=alert).with_details(details)
        outcomes = PairedOutcomes.from_slice(row_slice, *(output.is_within(within_km).tolist() for output in outputs))
        return Measurement(outcomes, details, alert, has_baseline_score)

    def find_missed_rows(self, evaluation: Evaluation) -> Iterator[MissedRow]:
        row_slice = self.select_slice(evaluation.collection)
        inputs = list(iter_inputs(row_slice.rows))
        grades = self.geocode_rows(evaluation, row_slice.rows, inputs)
        yield from iter_missed_claim_rows(self.scope, row_slice, evaluation.predict(inputs), grades)


class OracleCheck(GeocodingSliceCheck):
    """Reports the oracle's trace. It does not affect the verdict."""

    def measure(self, evaluation: Evaluation) -> CheckResult:
        model = evaluation.candidate
        resolver = self.resolvers.get_resolver("candidate", model)
        try:
            trace = trace_misses(self.scope, evaluation.collection, model, resolver, evaluation.predictor)
        except UntraceableError as error:
            return self.build_result("insufficient_evidence", str(error))
        by_stage = groupby(trace.faults, lambda miss: miss.stage)
        stored_misses = [miss for _, misses in by_stage for miss in islice(misses, _MAX_STORED_MISSES_PER_STAGE)]
        details = OracleDetails(resolvers=self.resolvers.identities, oracle=replace(trace, faults=stored_misses))
        return self.build_result("pass", rows=trace.rows).with_details(details)


def plan_claim_checks(section: GeocodingSection, resolvers: ResolverRegistry) -> Iterator[ClaimCheck]:
    """Yield a check for each threshold of each claim, then a report for each held-out slice."""
    for name, claim in section.claims.items():
        scope = GeocodingScope.from_section(section, name)
        for index, threshold in enumerate(claim.thresholds(f"geocode::{name}")):
            yield ClaimCheck(**threshold, resolvers=resolvers, scope=scope, reports_metrics=index == 0)
    for name in section.held_out:
        scope = GeocodingScope.from_section(section, name)
        yield ClaimCheck(id=f"geocode::held_out::{name}", role="report", resolvers=resolvers, scope=scope)


def plan_oracle_checks(section: GeocodingSection, resolvers: ResolverRegistry) -> Iterator[OracleCheck]:
    for name in dict.fromkeys(section.oracle):
        scope = GeocodingScope.from_section(section, name)
        yield OracleCheck(id=f"geocode::oracle::{name}", role="report", resolvers=resolvers, scope=scope)


def _iter_resolver_notes(candidate: GradedResults, baseline: GradedResults) -> Iterator[str]:
    if baseline.resolver is candidate.resolver:
        yield f"Resolved by {candidate.resolver.name}."
    else:
        yield f"Resolved by {candidate.resolver.name} (baseline: {baseline.resolver.name})."
    if not candidate.resolver.uses_parse:
        yield "It goes by the text alone, so the candidate's parses play no part in these figures."
    if reason := baseline.failure_message:
        yield f"For the baseline, {reason}"


@dataclass(frozen=True, kw_only=True)
class CoordinateRelationCheck(GeocodingCheck):
    """A metamorphic relation: transforming the text must not move the point by more than `within_km`.

    An unresolved text is a violation. Otherwise a resolver that returns nothing would satisfy every relation.
    """

    generator: VariantGenerator
    within_km: float

    @property
    def has_unhashed_inputs(self) -> bool:
        transform = self.generator.transform
        return self.resolvers.has_unhashed_resolver or bool(transform and is_user_defined_relation(transform.name))

    def select_slice(self, collection: Collection) -> Slice:
        return self.generator.select_slice(collection)

    def iter_inputs(self, collection: Collection) -> Iterable[ParserInput]:
        return _build_variant_inputs(self.generator.get_variants(collection))

    def find_nonempty_parses(self, evaluation: Evaluation) -> PairedOutcomes:
        variants = self.generator.get_variants(evaluation.collection)
        outputs = self._geocode_variants(evaluation, variants)
        is_resolved = (np.isfinite(_compute_displacements_km(output)) for output in outputs)
        return PairedOutcomes.from_rows([variant.row for variant in variants], *is_resolved)

    def measure(self, evaluation: Evaluation) -> Measurement | CheckResult:
        variants = self.generator.get_variants(evaluation.collection)
        rows = [variant.row for variant in variants]
        candidate, baseline = outputs = self._geocode_variants(evaluation, variants)
        details = CoordinateRelationDetails(resolvers=self.resolvers.identities, within_km=self.within_km, worst=[])
        if failure := self.find_resolver_failure(outputs, len(rows)):
            return failure.with_details(details)
        row_indices = self.generator.get_row_indices(evaluation.collection)
        outcomes = PairedOutcomes.from_rows(rows, *map(self._mask_passing_variants, outputs), row_indices=row_indices)
        displacements = _compute_displacements_km(candidate)
        violations = np.flatnonzero(~outcomes.candidate).tolist()
        violations.sort(key=lambda index: (not outcomes.baseline[index], -displacements[index]))
        worst = [
            PointDisplacement(rows[index].raw, variants[index].text, round_finite_km(displacements[index]))
            for index in violations[:_MAX_RELATION_EXAMPLES]
        ]
        return Measurement(outcomes, replace(details, worst=worst), has_baseline_score=not baseline.failure_message)

    def decide(self, measurement: Measurement, threshold_test: ThresholdTest) -> CheckResult:
        """Test the threshold. For a report, any violation makes the outcome a finding."""
        result = super().decide(measurement, threshold_test)
        violation_count = int((~measurement.outcomes.candidate).sum()) if measurement.outcomes else 0
        if not violation_count or self.role != "report":
            return result
        row_count = format_count(violation_count, "row")
        reason = f"On {row_count} the point moves over {self.within_km:g} km, or there is none."
        return replace(result, outcome="finding", reason=reason)

    def find_missed_rows(self, evaluation: Evaluation) -> Iterator[MissedRow]:
        variants = self.generator.get_variants(evaluation.collection)
        outputs = self._geocode_variants(evaluation, variants)
        parses = evaluation.predict(_build_variant_inputs(variants))
        candidate_passes, baseline_passes = map(self._mask_passing_variants, outputs)
        displacements = [_compute_displacements_km(output) for output in outputs]
        row_indices = self.generator.get_row_indices(evaluation.collection).tolist()
        for index in np.flatnonzero(~(candidate_passes & baseline_passes)).tolist():
            passes = bool(candidate_passes[index]), bool(baseline_passes[index])
            role_index = int(passes[0])  # show the candidate (0) unless it passes, and then the baseline (1)
            pair = slice(2 * index, 2 * index + 2)
            results, displacement = outputs[role_index].results[pair], displacements[role_index][index]
            lines = build_displacement_lines(variants[index], parses[role_index][pair], results, displacement)
            caption = f"{self.id.removeprefix('loss::')} · the {parses._fields[role_index]}'s answers"
            yield MissedRow(variants[index].row, row_indices[index], *passes, caption, lines)

    def _geocode_variants(self, evaluation: Evaluation, variants: Sequence[RowVariant]) -> Sequence[GradedResults]:
        """Return the candidate's and the baseline's results, which alternate between original and variant."""
        rows = [variant.row for variant in variants for _ in ("original", "variant")]
        return self.geocode_rows(evaluation, rows, _build_variant_inputs(variants))

    def _mask_passing_variants(self, output: GradedResults) -> Mask:
        """Mask the variants that move the point by at most `within_km`, or from an incorrect to a correct location."""
        errors_km = compute_distances_km(get_result_coordinates(output.results), output.true_coordinates)
        is_corrected = (errors_km[::2] > _CORRECT_WITHIN_KM) & (errors_km[1::2] <= _CORRECT_WITHIN_KM)
        return (_compute_displacements_km(output) <= self.within_km) | is_corrected


def plan_coordinate_relation_checks(
    section: GeocodingSection, context: Context, resolvers: ResolverRegistry
) -> Iterator[CoordinateRelationCheck]:
    transforms = load_transforms(context.hooks, section.relations) if section.relations else {}
    for name, relation in section.relations.items():
        if (transform := transforms.get(name.lower())) is None:
            message = f"no transform is named {name!r}. {format_suggestion(name, transforms)}"
            raise context.spec.error(message, GEOCODING_KEY, "relations", name)
        generator = VariantGenerator(transform, relation, needs="text" if relation.select else "point")
        within_km = relation.within_km or _DEFAULT_TOLERANCES_KM[transform.kind]
        for threshold in relation.thresholds(f"geocode::{transform.kind}::{transform.name}"):
            yield CoordinateRelationCheck(
                **threshold, role=relation.role, resolvers=resolvers, generator=generator, within_km=within_km
            )


def _build_variant_inputs(variants: Sequence[RowVariant]) -> list[ParserInput]:
    """Return two inputs per variant: the original text, then the transformed text."""
    return [ParserInput(text, variant.row.country) for variant in variants for text in (variant.row.raw, variant.text)]


def _compute_displacements_km(output: GradedResults) -> FloatArray:
    """Return the distance between the results for each original text and its variant, infinite if one is missing."""
    points = get_result_coordinates(output.results)
    return compute_distances_km(points[::2], points[1::2])
