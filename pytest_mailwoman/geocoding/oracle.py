"""Attribute geocoding errors to a pipeline stage by substituting gold data for one stage at a time.

No real system has the gold data, so each gain is an upper bound on what fixing that stage would give.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

import msgspec
import numpy as np

from pytest_mailwoman.address.normalization import compute_name_keys
from pytest_mailwoman.address.spans import Parse, Point
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.evaluation.context import iter_inputs
from pytest_mailwoman.gate.digests import Attempt
from pytest_mailwoman.gate.ledger import ModelRecord
from pytest_mailwoman.gate.looks import build_look_counter, record_look
from pytest_mailwoman.gate.models import compute_model_hash, resolve_model
from pytest_mailwoman.gate.plan import Project
from pytest_mailwoman.geocoding.gazetteer import Gazetteer
from pytest_mailwoman.geocoding.geometry import (
    KM_PER_DEGREE,
    MISSING_POINT,
    compute_containment,
    compute_distances_km,
    to_coordinate_array,
)
from pytest_mailwoman.geocoding.grading import GeocodingScope, GradedResults, build_queries, round_finite_km
from pytest_mailwoman.geocoding.places import Place, Resolver
from pytest_mailwoman.geocoding.resolvers import EmbeddedResolver, ResolverRegistry
from pytest_mailwoman.parsers.bundle import CHANNELS, BundleModel
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.stats.intervals import FloatArray

GeocodingStage = Literal["parser", "retrieval", "ranking", "coverage", "resolver"]
STAGE_DESCRIPTIONS: dict[GeocodingStage, str] = {
    "parser": "the gold tags would have found it",
    "retrieval": "the gazetteer has the place, but not under that name",
    "ranking": "the place was retrieved, and another was put first",
    "coverage": "the gazetteer lacks the place, or its point is too far",
    "resolver": "it misses even with the gold tags",
}
_MIN_NAME_SIMILARITY = 0.8


class OracleArm(msgspec.Struct, frozen=True):
    """The number of rows within the distance under one substitution or ablation."""

    name: str
    within: int
    changed: int | None = None
    """For an ablation, the number of rows whose parse changes."""


class AttributedMiss(msgspec.Struct, frozen=True):
    stage: GeocodingStage
    raw: str
    answer: str
    km: float | None


class OracleTrace(msgspec.Struct, frozen=True):
    rows: int
    within_km: float
    substitutions: list[OracleArm]
    ablations: list[OracleArm]
    stages: dict[GeocodingStage, int]
    faults: list[AttributedMiss]
    """Sorted by stage, then by descending error."""


class UntraceableError(Exception):
    """The resolver's misses cannot be attributed to a stage. The message says why."""


def trace_misses(
    scope: GeocodingScope, collection: Collection, model: Model, resolver: Resolver, predictor: Predictor
) -> OracleTrace:
    """Attribute each of the slice's misses to a stage. Raise `UntraceableError` if that is not possible."""
    rows = scope.select_slice(collection).rows
    if reason := scope.find_unmet_precondition(collection):
        raise UntraceableError(reason)
    if not resolver.accepts_tags:
        raise UntraceableError(
            f"No tags reach {resolver.name}, so none can be substituted. Use a gazetteer, a callable, or a "
            "service with `send: parse`."
        )
    if unlabelled := [row for row in rows if not (row.gold.spans or row.gold.unplaced)]:
        raise UntraceableError(
            f"There are no gold tags for {format_count(len(unlabelled), 'row')}, such as {unlabelled[0].where}. "
            "Give them `components` or `expected`."
        )
    return _Oracle(rows, scope.within_km, model, resolver, predictor).build_trace()


@dataclass(frozen=True)
class _Oracle:
    rows: Sequence[Row]
    within_km: float
    model: Model
    resolver: Resolver
    predictor: Predictor

    def build_trace(self) -> OracleTrace:
        parses = self._predict_parses(self.model)
        current = self._grade_parses(parses)
        gold_parses = self._substitute_gold_tags(parses)
        gold = self._grade_parses(gold_parses)
        arms = {"current": current, "gold tags": gold}
        model, ablations = self.model, []
        if isinstance(model, BundleModel):
            hinted_parses = model.parse_with_hints(list(iter_inputs(self.rows)), [row.gold.spans for row in self.rows])
            ablations = [self._run_ablation(model, channel, parses) for channel in CHANNELS]
            arms["perfect hints"] = self._grade_parses(hinted_parses)
            arms["both"] = self._grade_parses(self._substitute_gold_tags(hinted_parses))
        resolver_stages = self._find_resolver_stages(gold, gold_parses)
        substitutions = [self._build_arm(name, grades) for name, grades in arms.items()]
        misses = self._attribute_misses(current, resolver_stages)
        miss_stages = [miss.stage for miss in misses]
        stages: list[GeocodingStage] = ["parser", "resolver"]
        if current.gazetteer:
            stages = ["parser", "retrieval", "ranking", "coverage"]
            substitutions.append(OracleArm("gold place", len(self.rows) - miss_stages.count("coverage")))
        counts = {stage: miss_stages.count(stage) for stage in stages}
        return OracleTrace(len(self.rows), self.within_km, substitutions, ablations, counts, misses)

    def _predict_parses(self, model: Model) -> list[Parse]:
        return self.predictor.predict(model, list(iter_inputs(self.rows)))

    def _grade_parses(self, parses: Sequence[Parse]) -> GradedResults:
        """Geocode `parses`. Raise `UntraceableError` if the resolver fails on any."""
        grades = GradedResults.from_parses(self.rows, parses, self.resolver)
        if grades.failure_message:
            raise UntraceableError(grades.failure_message)
        return grades

    def _build_arm(self, name: str, grades: GradedResults, changed_count: int | None = None) -> OracleArm:
        return OracleArm(name, int(grades.is_within(self.within_km).sum()), changed_count)

    def _substitute_gold_tags(self, parses: Sequence[Parse]) -> list[Parse]:
        return list(map(_merge_gold_spans, self.rows, parses, strict=True))

    def _run_ablation(self, model: BundleModel, channel: str, original_parses: Sequence[Parse]) -> OracleArm:
        parses = self._predict_parses(model.copy_with_settings(ablated_channels=frozenset({channel})))
        changed_count = sum(new.spans != old.spans for new, old in zip(parses, original_parses, strict=True))
        return self._build_arm(channel, self._grade_parses(parses), changed_count)

    def _attribute_misses(self, current: GradedResults, stages: dict[int, GeocodingStage]) -> list[AttributedMiss]:
        """Return the misses by stage, then farthest first. A row index that is not in `stages` is a parser miss."""
        misses = []
        for index in np.argsort(-current.errors_km, kind="stable").tolist():
            if (error := current.errors_km[index]) > self.within_km:
                result = current.results[index]
                label = result.label if isinstance(result, Place) else "no answer"
                stage = stages.get(index, "parser")
                misses.append(AttributedMiss(stage, self.rows[index].raw, label, round_finite_km(error)))
        return sorted(misses, key=lambda miss: list(STAGE_DESCRIPTIONS).index(miss.stage))

    def _find_resolver_stages(self, gold: GradedResults, gold_parses: Sequence[Parse]) -> dict[int, GeocodingStage]:
        """Return, by row index, the responsible stage for each row that is missed even with gold tags."""
        missed_indices = np.flatnonzero(~gold.is_within(self.within_km)).tolist()
        if not isinstance(self.resolver, EmbeddedResolver):
            return dict.fromkeys(missed_indices, "resolver")
        rows = [self.rows[index] for index in missed_indices]
        classifier = StageClassifier(self.resolver.gazetteer, self.within_km)
        queries = build_queries(rows, [gold_parses[index] for index in missed_indices])
        retrieved = self.resolver.find_ranked_places(queries)
        return dict(zip(missed_indices, map(classifier.classify_miss, rows, retrieved, strict=True), strict=True))


def _merge_gold_spans(row: Row, parse: Parse) -> Parse:
    """Return the row's gold spans, plus, for a partially labelled row, the non-conflicting spans of `parse`."""
    gold_tags = {tag for tag, _ in row.gold.values(row.raw)}
    predicted_spans = [
        span
        for span in (parse.spans if row.partial else ())
        if span.tag not in gold_tags
        and not any(span.start < end and start < span.end for _, start, end in row.gold.spans)
    ]
    return Parse(tuple(sorted([*row.gold.spans, *predicted_spans], key=lambda span: span.start)))


class StageClassifier:
    """Attributes a miss to a stage by searching the gazetteer around the row's true point."""

    def __init__(self, gazetteer: Gazetteer, within_km: float):
        self._gazetteer, self._within_km = gazetteer, within_km
        self._localities_by_country: dict[str, tuple[list[int], FloatArray]] = {}

    def classify_miss(self, row: Row, retrieved: list[Place]) -> GeocodingStage:
        """Return `ranking` if a retrieved place is near, `retrieval` if a matching one exists, or else `coverage`."""
        true_point, locality = row.point or MISSING_POINT, row.stated("locality")
        kind = "locality" if locality else "postcode"
        retrieved_points = to_coordinate_array([place.point for place in retrieved if place.kind == kind])
        if len(self._find_nearby_indices(true_point, retrieved_points)):
            return "ranking"
        if row.country not in self._localities_by_country:
            points = self._gazetteer.load_points("locality", row.country)
            self._localities_by_country[row.country] = list(points), to_coordinate_array(points.values())
        ids, coordinates = self._localities_by_country[row.country]
        nearby_ids = [ids[index] for index in self._find_nearby_indices(true_point, coordinates)]
        polygons = list(self._gazetteer.load_polygons(nearby_ids).values())
        true_points = np.broadcast_to(true_point, (len(polygons), 2))
        if compute_containment(true_points, polygons, np.arange(len(polygons))).any():
            return "retrieval"
        names = {name for place in self._gazetteer.load_places(nearby_ids) for name in place.names}
        has_similar_name = any(_is_similar_name(key, name) for key in compute_name_keys(locality) for name in names)
        return "retrieval" if has_similar_name else "coverage"

    def _find_nearby_indices(self, true_point: Point, points: FloatArray) -> list[int]:
        band_indices = np.flatnonzero(np.abs(points[:, 0] - true_point.lat) * KM_PER_DEGREE <= self._within_km)
        errors = compute_distances_km(np.broadcast_to(true_point, (len(band_indices), 2)), points[band_indices])
        return list(band_indices[errors <= self._within_km].tolist())


def _is_similar_name(expected: str, name: str) -> bool:
    """Return whether two name keys match: `Barre Town`/`Barre`, `Enosburgh`/`Enosburg`, not `Barre`/`East Barre`."""
    return bool(name) and (
        expected.startswith(name) or SequenceMatcher(None, expected, name).ratio() >= _MIN_NAME_SIMILARITY
    )


def run_oracle(
    candidate: str, project: Project, names: Sequence[str] | None, predictor: Predictor, *, is_selection_run: bool
) -> dict[str, OracleTrace | str]:
    """Return each claim's or slice's trace, or why it has none. This records a look, but writes no verdict."""
    spec = project.spec
    if not (section := spec.get_section("geocoding")) or not section.slices:
        raise spec.error("the spec has no `geocoding.claims` to trace. Add one.", "geocoding")
    for name in names or ():
        if name not in section.slices:
            raise InputError(f"the spec has no claim or slice {name!r}. {format_suggestion(name, section.slices)}")
    collection = project.source.open_collection(is_selection_run=is_selection_run)
    model = resolve_model(candidate, spec)
    resolvers = ResolverRegistry(spec)
    resolver = resolvers.get_resolver("candidate", model)
    digests = {"resolver": files.hash_bytes(resolvers.identities["candidate"].encode())}  # another one is a new look
    attempt = Attempt(ModelRecord.from_hashes(compute_model_hash(model, collection, predictor), digests))
    look_counter = build_look_counter(project, collection, predictor, is_selection_run=is_selection_run)
    record_look(look_counter, [attempt], predictor)
    traces: dict[str, OracleTrace | str] = {}
    for name in names or section.slices:
        scope = GeocodingScope.from_section(section, name)
        try:
            traces[name] = trace_misses(scope, collection, model, resolver, predictor)
        except UntraceableError as error:
            traces[name] = str(error)
    return traces
