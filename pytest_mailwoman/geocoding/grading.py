"""Compare a resolver's results with the true coordinates, and compute the metrics of a slice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.address.normalization import normalize_postcode
from pytest_mailwoman.address.spans import Parse, Point
from pytest_mailwoman.base.arrays import IndexArray, Mask, factorize_codes
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import Slice, select_slice
from pytest_mailwoman.geocoding.gazetteer import Gazetteer
from pytest_mailwoman.geocoding.geometry import (
    MISSING_POINT,
    NO_POLYGON,
    compute_containment,
    compute_distances_km,
    to_coordinate_array,
)
from pytest_mailwoman.geocoding.places import GeocodingQuery, Place, Resolver, ResolverFailure, ResolverResult
from pytest_mailwoman.geocoding.resolvers import EmbeddedResolver
from pytest_mailwoman.geocoding.spec import GeocodingSection, GeocodingSlice
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.stats.intervals import FloatArray, estimate_quantile

CURVE_DISTANCES_KM = tuple(10 ** (step / 8) for step in range(-16, 36))
"""Logarithmically spaced, from 10 m to beyond the antipodal distance."""
METRIC_LABELS = {
    "resolved": "resolved",
    "p50": "error p50",
    "p90": "error p90",
    "region_match": "region match",
    "inside": "point in polygon",
    "polygon_coverage": "polygon coverage",
    "name_match": "name match (never required)",
}
_SWAP_DETECTION_KM = 50
_MAX_UNDETERMINED_RATE = 0.05


class GeocodingScope(NamedTuple):
    """The rows that a claim or held-out slice covers."""

    name: str
    slice_spec: GeocodingSlice
    min_rows: int

    @classmethod
    def from_section(cls, section: GeocodingSection, name: str) -> GeocodingScope:
        return cls(name, section.slices[name], section.slices[name].min_rows or section.min_rows)

    @property
    def within_km(self) -> float:
        return self.slice_spec.within_km

    def select_slice(self, collection: Collection) -> Slice:
        """Select the matching holdout rows that have a coordinate. Their labels may be partial."""
        row_filter = partial(self._filter_by_postcode, collection) if self.slice_spec.postcodes else None
        return select_slice(collection, self.slice_spec.select, "point", row_filter)

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        """Return why the slice cannot be scored, such as having fewer than `min_rows` rows, or None if it can."""
        row_slice = self.select_slice(collection)
        if (row_count := len(row_slice.row_indices)) >= self.min_rows:
            return row_slice.blocker if row_slice.missing_rows_blocker else None
        return row_slice.exclusion_blocker or (
            f"UNTRUSTED: it has {format_count(row_count, 'row')} with `lat` and `lon`, and gets no score under "
            f"{self.min_rows:,}. Add rows, or lower `min_rows`."
        )

    def _filter_by_postcode(self, collection: Collection, row_indices: IndexArray) -> IndexArray:
        prefixes = tuple(normalize_postcode(prefix, "") for prefix in self.slice_spec.postcodes)
        postcodes = (normalize_postcode(row.stated("postcode"), "") for row in collection.index.get_rows(row_indices))
        return row_indices[np.fromiter((postcode.startswith(prefixes) for postcode in postcodes), bool)]


def get_true_points(rows: Sequence[Row]) -> list[Point]:
    return [row.point or MISSING_POINT for row in rows]


def build_queries(rows: Sequence[Row], parses: Sequence[Parse]) -> list[GeocodingQuery]:
    return [GeocodingQuery(row.raw, row.country, parse) for row, parse in zip(rows, parses, strict=True)]


def get_result_coordinates(results: Sequence[ResolverResult]) -> FloatArray:
    """Return one (lat, lon) row per result, with `MISSING_POINT` for a failure or None."""
    return to_coordinate_array([result.point if type(result) is Place else MISSING_POINT for result in results])


@dataclass(frozen=True)
class GradedResults:
    """One resolver's results, aligned by index with the true points."""

    true_points: Sequence[Point]
    results: Sequence[ResolverResult]
    resolver: Resolver

    @classmethod
    def from_parses(cls, rows: Sequence[Row], parses: Sequence[Parse], resolver: Resolver) -> GradedResults:
        """Geocode each row's parse with `resolver`."""
        return cls(get_true_points(rows), resolver.resolve(build_queries(rows, parses)), resolver)

    @property
    def gazetteer(self) -> Gazetteer | None:
        return self.resolver.gazetteer if isinstance(self.resolver, EmbeddedResolver) else None

    @cached_property
    def failure_message(self) -> str | None:
        """Why the results cannot be scored, or None if none of them is a `ResolverFailure`."""
        if not (failures := [result for result in self.results if isinstance(result, ResolverFailure)]):
            return None
        cause = min(failures, key=lambda failure: (failure.was_skipped, failure.reason))
        return (
            f"{self.resolver.name} gave no usable reply for {len(failures):,} of {len(self.results):,} addresses: "
            f"{cause.reason}. That is not a wrong answer, and so no score is given. Mend the service and run again."
        )

    @cached_property
    def errors_km(self) -> FloatArray:
        """The distance from each result to its true point. It is infinite for an unresolved row."""
        results, codes = self._factorized_results
        return compute_distances_km(self.true_coordinates, get_result_coordinates(results).take(codes, axis=0))

    def is_within(self, km: float) -> Mask:
        return self.errors_km <= km

    def has_swapped_coordinates(self) -> bool:
        """Return whether most results are far off, but would be near with latitude and longitude swapped."""
        is_far = np.isfinite(self.errors_km) & (self.errors_km > _SWAP_DETECTION_KM)
        half_count = np.isfinite(self.errors_km).sum() / 2
        if is_far.sum() <= half_count:
            return False
        far_points = get_result_coordinates(self.results)[is_far]
        swapped_errors = compute_distances_km(self.true_coordinates[is_far, ::-1], far_points)
        return bool((swapped_errors <= _SWAP_DETECTION_KM).sum() > half_count)

    @cached_property
    def containment(self) -> NDArray[np.int8]:
        """Per row, 1 if the true point is in the resolved locality's polygon, 0 if not, or `NO_POLYGON`."""
        results, codes = self._factorized_results
        # Regions are too coarse to count.
        ids = [result.id if type(result) is Place and result.kind == "locality" else -1 for result in results]
        polygons = self.gazetteer.load_polygons(ids) if self.gazetteer else {}
        return compute_containment(self.true_coordinates, [polygons.get(id) for id in ids], codes)

    @cached_property
    def _factorized_results(self) -> tuple[list[ResolverResult], NDArray[np.intp]]:
        """The distinct results, and each row's index into them. A gazetteer's results are highly repetitive."""
        results = self.results
        if not self.gazetteer:
            return list(results), np.arange(len(results))
        ids = np.fromiter([result.id if type(result) is Place else -1 for result in results], np.int64, len(results))
        unique_ids, codes = np.unique(ids, return_inverse=True)
        representatives = np.empty(len(unique_ids), np.intp)
        representatives[codes] = np.arange(len(results))
        return [results[index] for index in representatives.tolist()], codes

    @cached_property
    def true_coordinates(self) -> FloatArray:
        return to_coordinate_array(self.true_points)


class RowProportion(msgspec.Struct, frozen=True):
    """A count with its denominator."""

    count: int
    of: int

    def __str__(self) -> str:
        return f"{self.count / self.of:.1%} of {self.of:,}" if self.of else "-"


class ErrorQuantile(msgspec.Struct, frozen=True):
    """A quantile of the error in kilometres, with its bounds. None is the infinite error of an unresolved row."""

    estimate: float | None
    lower: float | None
    upper: float | None

    def __str__(self) -> str:
        if self.estimate is None:
            return "no answer"
        return f"{format_km(self.estimate)} km [{format_km(self.lower)}, {format_km(self.upper)}]"


class GeocodingMetrics(msgspec.Struct, frozen=True):
    """One model's metrics on one slice, as stored in the verdict."""

    resolver: str
    within: RowProportion
    resolved: RowProportion
    p50: ErrorQuantile
    p90: ErrorQuantile
    region_match: RowProportion
    inside: RowProportion
    """The point-in-polygon rate among rows whose result has a polygon."""
    polygon_coverage: RowProportion
    name_match: RowProportion
    curve: list[int]
    """The number of rows within each of `CURVE_DISTANCES_KM`."""


def format_km(value: float | None) -> str:
    """Format a distance to about three significant digits, without its unit."""
    if value is None:
        return "inf"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def round_finite_km(value: float) -> float | None:
    """Round kilometres to the metre. Return None for a non-finite value, which JSON cannot represent."""
    return round(float(value), 3) if math.isfinite(value) else None


def compute_geocoding_metrics(
    rows: Sequence[Row], grades: GradedResults, within_km: float, spec: Spec
) -> GeocodingMetrics:
    group_ids = factorize_codes(row.group for row in rows)
    estimates = (
        estimate_quantile(grades.errors_km, group_ids, quantile, spec.alpha, count_groups_once=spec.count_groups_once)
        for quantile in (0.5, 0.9)
    )
    p50, p90 = (ErrorQuantile(*map(round_finite_km, estimate)) for estimate in estimates)
    polygon_count = int((grades.containment != NO_POLYGON).sum())
    return GeocodingMetrics(
        resolver=grades.resolver.name,
        within=RowProportion(int(grades.is_within(within_km).sum()), len(rows)),
        resolved=RowProportion(int(np.isfinite(grades.errors_km).sum()), len(rows)),
        p50=p50,
        p90=p90,
        region_match=_compute_match_rate(rows, grades, "region"),
        inside=RowProportion(int((grades.containment == 1).sum()), polygon_count),
        polygon_coverage=RowProportion(polygon_count, len(rows)),
        name_match=_compute_match_rate(rows, grades, "locality"),
        curve=np.searchsorted(np.sort(grades.errors_km), CURVE_DISTANCES_KM, side="right").tolist(),
    )


def _compute_match_rate(rows: Sequence[Row], grades: GradedResults, tag: str) -> RowProportion:
    """Return the match rate for `tag` over the rows that state it. An unresolved row is a mismatch.

    Undetermined matches are excluded. The proportion is empty if no result has the tag, or if more than
    `_MAX_UNDETERMINED_RATE` of the matches are undetermined.
    """
    if not any(isinstance(result, Place) and tag in result.address for result in grades.results):
        return RowProportion(0, 0)
    matches = [
        isinstance(result, Place) and result.matches_component(tag, expected, row.country)
        for row, result in zip(rows, grades.results, strict=True)
        if (expected := row.stated(tag))
    ]
    if (undetermined_count := matches.count(None)) > _MAX_UNDETERMINED_RATE * len(matches):
        return RowProportion(0, 0)
    return RowProportion(matches.count(True), len(matches) - undetermined_count)
