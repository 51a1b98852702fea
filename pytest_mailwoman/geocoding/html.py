"""Render the HTML report's geocoding section: error curves, error maps that need no tiles, and the missed rows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytest_mailwoman.address.spans import Parse, Point
from pytest_mailwoman.checks.metamorphic.transform import RowVariant
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.collection.slicing import Slice
from pytest_mailwoman.evaluation.context import PairedPredictions
from pytest_mailwoman.geocoding.details import (
    ClaimMetricsDetails,
    CoordinateRelationDetails,
    DistanceDetails,
    MapMiss,
    MissMap,
    OracleDetails,
    PresetDetails,
)
from pytest_mailwoman.geocoding.gazetteer import Gazetteer
from pytest_mailwoman.geocoding.geometry import unwrap_longitude
from pytest_mailwoman.geocoding.grading import (
    CURVE_DISTANCES_KM,
    METRIC_LABELS,
    GeocodingScope,
    GradedResults,
    format_km,
    round_finite_km,
)
from pytest_mailwoman.geocoding.oracle import STAGE_DESCRIPTIONS
from pytest_mailwoman.geocoding.places import Place, ResolverFailure, ResolverResult
from pytest_mailwoman.geocoding.terminal import format_arm_cells
from pytest_mailwoman.report.html import PlotAxis, render_template
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.rows import AnnotatedParse, MissedRow, subtract_parse

_MAX_MAP_MISSES = 12
_MAX_OUTLINE_VERTICES = 2_000
_MAP_ASPECT_RATIO = 2.2
_MAP_WIDTH = 900
_PLOT_WIDTH, _PLOT_HEIGHT = 420, 220
_Bounds = tuple[float, float, float, float]


def build_miss_map(rows: Sequence[Row], grades: GradedResults, within_km: float) -> MissMap | None:
    """Map the worst misses, unresolved rows first. Return None if there are no misses.

    Only the farthest row is kept for each incorrect point, since one bad place would otherwise fill the list.
    """
    order = np.argsort(-grades.errors_km, kind="stable")
    missed_indices = order[~grades.is_within(within_km)[order]].tolist()
    places = [result if isinstance(result := grades.results[index], Place) else None for index in missed_indices]
    row_counts = Counter(place and place.point for place in places)
    misses: dict[Point | None, MapMiss] = {}
    countries = set()
    for index, place in zip(missed_indices, places, strict=True):
        if len(misses) == _MAX_MAP_MISSES:
            break
        point, label = (place.point, place.label) if place else (None, "no answer")
        if point not in misses:
            row, error_km = rows[index], round_finite_km(grades.errors_km[index])
            misses[point] = MapMiss(row.raw, grades.true_points[index], point, label, error_km, row_counts[point])
            countries.add(row.country)
    if not misses:
        return None
    bounds = _compute_bounding_box([point for miss in misses.values() for point in (miss.truth, miss.answer) if point])
    outlines = _build_region_outlines(grades.gazetteer, countries, bounds) if grades.gazetteer else []
    return MissMap(list(misses.values()), *bounds, outlines)


def _compute_bounding_box(points: list[Point]) -> _Bounds:
    """Return padded (west, south, east, north) bounds of `points` that exclude the widest longitude gap."""
    lons, lats = sorted(point.lon for point in points), [point.lat for point in points]
    gap, west = max((lons[index] - lons[index - 1] + 360 * (index == 0), lons[index]) for index in range(len(lons)))
    lon, lat = west + (360 - gap) / 2, (min(lats) + max(lats)) / 2
    lon_scale = max(math.cos(math.radians(lat)), 0.2)
    half_height = max(max(lats) - min(lats), (360 - gap) * lon_scale / _MAP_ASPECT_RATIO, 0.2) * 0.6
    half_width = min(half_height * _MAP_ASPECT_RATIO / lon_scale, 180)
    south, north = round(lat - half_height, 3), round(lat + half_height, 3)
    return round(lon - half_width, 3), max(south, -90), round(lon + half_width, 3), min(north, 90)


def _build_region_outlines(gazetteer: Gazetteer, countries: set[str], bounds: _Bounds) -> list[str]:
    """Return the longest simplified region borders within `bounds`, up to `_MAX_OUTLINE_VERTICES` in total."""
    region_ids = sorted(id for country in countries for id in gazetteer.load_points("region", country))
    if not (polygons := gazetteer.load_polygons(region_ids)):
        return []
    import shapely

    borders = shapely.simplify(shapely.boundary(list(polygons.values())), (bounds[3] - bounds[1]) / 250)
    shifted = [shapely.transform(borders, lambda xy, offset=(shift, 0): xy + offset) for shift in (-360, 0, 360)]  # type: ignore[misc]
    lines = shapely.get_parts(shapely.clip_by_rect(np.concatenate(shifted), *bounds))
    lines = lines[np.argsort(-shapely.length(lines), kind="stable")]
    longest_lines = lines[np.cumsum(shapely.get_num_coordinates(lines)) <= _MAX_OUTLINE_VERTICES]
    return [" ".join(f"{x:.2f},{y:.2f}" for x, y in shapely.get_coordinates(line).tolist()) for line in longest_lines]


def iter_missed_claim_rows(
    scope: GeocodingScope, row_slice: Slice, parses: PairedPredictions, grades: tuple[GradedResults, GradedResults]
) -> Iterator[MissedRow]:
    """Yield the rows that either model misses, by descending error of the candidate, unresolved rows first."""
    rows = row_slice.rows
    candidate, baseline = grades
    candidate_hits, baseline_hits = candidate.is_within(scope.within_km), baseline.is_within(scope.within_km)
    caption = f"slice {scope.name}, held to {scope.within_km:g} km"
    order = np.argsort(-candidate.errors_km, kind="stable")
    for index in order[~(candidate_hits & baseline_hits)[order]].tolist():
        row, new_parse, old_parse = rows[index], parses.candidate[index], parses.baseline[index]
        old_note = _describe_result(baseline.results[index], baseline.errors_km[index], "off")
        new_note = _describe_result(candidate.results[index], candidate.errors_km[index], "off")
        old_only, new_only = subtract_parse(old_parse, new_parse), subtract_parse(new_parse, old_parse)
        lines = (
            AnnotatedParse.from_parse("baseline", row.raw, old_parse, old_only, note=old_note),
            AnnotatedParse.from_parse("candidate", row.raw, new_parse, new_only, note=new_note),
        )
        hits = bool(candidate_hits[index]), bool(baseline_hits[index])
        yield MissedRow(row, int(row_slice.row_indices[index]), *hits, caption, lines)


def build_displacement_lines(
    variant: RowVariant, parses: Sequence[Parse], results: Sequence[ResolverResult], distance: float
) -> tuple[AnnotatedParse, AnnotatedParse]:
    """Annotate one model's two `parses` with their `results`: the original text's, then the variant's."""
    original_parse, variant_parse = parses
    difference = subtract_parse(variant_parse, variant.map_parse(original_parse))
    variant_note = _describe_result(results[1], distance, "away")
    return (
        AnnotatedParse.from_parse("original", variant.row.raw, original_parse, note=_describe_result(results[0])),
        AnnotatedParse.from_parse("rewritten", variant.text, variant_parse, difference, note=variant_note),
    )


def _describe_result(result: ResolverResult, distance: float = np.inf, suffix: str = "") -> str:
    if result is None:
        return "→ no answer"
    if isinstance(result, ResolverFailure):
        return "→ no usable reply"
    if round_finite_km(distance) is None:
        return f"→ {result.label}"
    return f"→ {result.label}, {format_km(distance)} km {suffix}"


class _ErrorCurvePlot(NamedTuple):
    """The cumulative rate of rows within each distance, on a logarithmic axis."""

    width: int
    height: int
    curves: dict[str, str]
    ticks: list[tuple[float, str]]
    tolerance_x: float


class _MapProjection(NamedTuple):
    """An equirectangular projection that is true to scale at the map's centre."""

    map: MissMap
    width: int = _MAP_WIDTH

    @property
    def height(self) -> float:
        return self._project_latitude(self.map.south)

    @property
    def outlines(self) -> Iterator[str]:
        for line in self.map.outlines:
            vertices = (map(float, vertex.split(",")) for vertex in line.split())
            yield " ".join(f"{self._project_longitude(lon)},{self._project_latitude(lat)}" for lon, lat in vertices)

    @property
    def graticule(self) -> tuple[list[tuple[float, str]], list[tuple[float, str]]]:
        """The meridians and the parallels, each with its label."""
        lons = _compute_graticule_ticks(self.map.west, self.map.east)
        lats = _compute_graticule_ticks(self.map.south, self.map.north)
        meridians = [(self._project_longitude(lon), _format_degrees(unwrap_longitude(lon, 0), "WE")) for lon in lons]
        parallels = [(self._project_latitude(lat), _format_degrees(lat, "SN")) for lat in lats]
        return meridians, parallels

    def project_point(self, point: Point) -> tuple[float, float]:
        lon = unwrap_longitude(point.lon, (self.map.west + self.map.east) / 2)
        return self._project_longitude(lon), self._project_latitude(point.lat)

    def _project_longitude(self, lon: float) -> float:
        return round((lon - self.map.west) * self.width / (self.map.east - self.map.west), 1)

    def _project_latitude(self, lat: float) -> float:
        lon_scale = max(math.cos(math.radians((self.map.south + self.map.north) / 2)), 0.2)
        return round((self.map.north - lat) * self.width / (self.map.east - self.map.west) / lon_scale, 1)


def render_geocoding_section(results: Sequence[CheckResult]) -> str:
    traces = {result.id: details.oracle for result in results if (details := result.details_as(OracleDetails))}
    preset_lists = [presets.presets for result in results if (presets := result.details_as(PresetDetails))]
    relations = [result for result in results if result.details_as(CoordinateRelationDetails) is not None]
    return render_template(
        "geocoding/section.html",
        checks=[(result, result.details_as(DistanceDetails)) for result in results if result.id not in traces],
        claims=[claim for result in results if (claim := result.details_as(ClaimMetricsDetails))],
        presets=[preset for preset_list in preset_lists for preset in preset_list],
        violated_relations=[result for result in relations if result.lines],
        traces={id.rpartition("::")[2]: trace for id, trace in traces.items()},
        metric_labels=METRIC_LABELS,
        stage_descriptions=STAGE_DESCRIPTIONS,
        format_km=format_km,
        format_arm_cells=format_arm_cells,
        build_error_curve_plot=_build_error_curve_plot,
        build_projection=_MapProjection,
    )


def _build_error_curve_plot(claim: ClaimMetricsDetails) -> _ErrorCurvePlot:
    axis = PlotAxis(CURVE_DISTANCES_KM[0], CURVE_DISTANCES_KM[-1], _PLOT_WIDTH, is_logarithmic=True)
    curves = {
        role: " ".join(
            f"{axis.to_position(distance)},{-row_count / metrics.within.of * _PLOT_HEIGHT:.1f}"
            for distance, row_count in zip(CURVE_DISTANCES_KM, metrics.curve, strict=True)
        )
        for role, metrics in (("baseline", claim.baseline), ("candidate", claim.candidate))
        if metrics
    }
    tolerance_x = axis.to_position(max(claim.within_km, axis.low))
    return _ErrorCurvePlot(_PLOT_WIDTH, _PLOT_HEIGHT, curves, axis.ticks, tolerance_x)


def _compute_graticule_ticks(low: float, high: float) -> list[float]:
    step = next(step for step in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60) if (high - low) / step <= 6.01)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _format_degrees(value: float, hemispheres: str) -> str:
    return f"{abs(round(value, 1)):g}°{hemispheres[value > 0]}"
