import math

import numpy as np
import pytest
import shapely
from geographiclib.geodesic import Geodesic
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.geocoding.geometry import NO_POLYGON, compute_distance_km, compute_distances_km
from pytest_mailwoman.geocoding.grading import GradedResults, get_true_points
from pytest_mailwoman.geocoding.html import build_miss_map
from pytest_mailwoman.geocoding.places import Place, Resolver, ResolverFailure
from pytest_mailwoman.geocoding.polygons import find_interior_point, repair_polygon
from pytest_mailwoman.geocoding.sources import GazetteerEntry
from tests.support.geography import make_locality, make_resolver, make_square_ring, resolve_components

POINTS = st.builds(Point, st.floats(-90, 90), st.floats(-180, 180))


def grade_containment(tmp_path, area, *true_points):
    resolver = make_resolver(tmp_path / "g.sqlite", [make_locality("Ring", find_interior_point(area), area=area)])
    place = resolve_components(resolver, locality="Ring")
    return GradedResults(
        [Point(*point) for point in true_points], [place] * len(true_points), resolver
    ).containment.tolist()


@given(POINTS, POINTS)
def test_distance_matches_geographiclib(start, end):
    assert compute_distance_km(start, end) == pytest.approx(
        Geodesic.WGS84.Inverse(*start, *end)["s12"] / 1000, abs=1e-6
    )


def test_threaded_distances_preserve_order():
    ends = np.column_stack([np.zeros(30_001), np.linspace(0, 30, 30_001)])
    assert np.allclose(compute_distances_km(np.zeros_like(ends), ends), ends[:, 1] * 111.31949)


def test_distance_wraps_at_antimeridian():
    assert compute_distance_km(Point(0, 179.99), Point(0, -179.99)) == pytest.approx(2.226, abs=0.001)


def test_unresolved_result_has_infinite_error():
    grades = GradedResults([Point(0, 0)] * 3, [None, ResolverFailure("down"), Place(Point(0, 0))], Resolver("any"))
    assert grades.errors_km.tolist() == [math.inf, math.inf, 0]
    assert grades.is_within(5000).tolist() == [False, False, True]


def test_containment_excludes_hole_and_includes_edge(tmp_path):
    ring = repair_polygon(shapely.Polygon(make_square_ring(10, 50, 2), [make_square_ring(10, 50, 1)]))
    assert grade_containment(tmp_path, ring, (50, 10), (51.5, 10), (52, 10), (53, 10)) == [0, 1, 1, 0]
    assert ring.contains(shapely.Point(find_interior_point(ring)[::-1]))


@pytest.mark.parametrize("east", [-179, 181])
def test_repair_polygon_splits_at_antimeridian(tmp_path, east):
    island = repair_polygon(shapely.Polygon([(178, -17), (east, -17), (east, -16), (178, -16)]))
    assert grade_containment(tmp_path, island, (-16.5, 179), (-16.5, -179.5), (-16.5, 0), (-16.5, -178)) == [1, 1, 0, 0]
    assert find_interior_point(island) == (-16.5, 179)


def test_repair_polygon_preserves_polar_polygon():
    assert repair_polygon(shapely.box(-180, -90, 180, -70)).area == 360 * 20


def test_repair_polygon_keeps_both_halves_of_self_intersection(tmp_path):
    repaired = repair_polygon(shapely.Polygon([(0, 0), (2, 2), (2, 0), (0, 2)]))
    assert grade_containment(tmp_path, repaired, (1, 0.2), (1, 1.8), (1.8, 1)) == [1, 1, 0]


def test_containment_requires_locality_with_polygon(tmp_path):
    area = shapely.box(0, 0, 2, 2)
    entries = [make_locality("Dot", (1, 1)), make_locality("Box", (1, 1), area=area)]
    resolver = make_resolver(
        tmp_path / "g.sqlite", [*entries, GazetteerEntry("region", "VT", "US", Point(1, 1), area=area)]
    )
    results = [resolve_components(resolver, locality="Dot"), resolve_components(resolver, region="VT"), None]
    grades = GradedResults([Point(1, 1)] * 4, [*results, resolve_components(resolver, locality="Box")], resolver)
    assert grades.containment.tolist() == [NO_POLYGON] * 3 + [1]


def test_vectorized_containment_matches_loop(tmp_path):
    rng = np.random.default_rng(0)
    areas = {f"Town{number}": shapely.Point(number, number).buffer(2) for number in range(1, 9)}
    entries = [make_locality(name, find_interior_point(area), area=area) for name, area in areas.items()]
    resolver = make_resolver(tmp_path / "g.sqlite", entries)
    names = rng.choice(list(areas), 300).tolist()
    true_points = [Point(lat, lon) for lat, lon in rng.uniform(0, 9, (300, 2))]
    grades = GradedResults(true_points, [resolve_components(resolver, locality=name) for name in names], resolver)
    expected = [
        areas[name].contains(shapely.Point(point.lon, point.lat))
        for name, point in zip(names, true_points, strict=True)
    ]
    assert grades.containment.tolist() == expected
    assert 0 < sum(expected) < 300


def test_row_stated_includes_values_absent_from_text():
    row = parse_row_record(
        {"input": "Mende", "expected": {"locality": "Mende", "postcode": "48000"}, "state": "FR"}, country="FR"
    )
    assert [row.stated(tag) for tag in ("locality", "postcode", "region")] == ["Mende", "48000", ""]


def test_miss_map_across_antimeridian_has_narrow_bounds():
    rows = [parse_row_record({"raw": f"{number} Quay", "lat": -17, "lon": 179.5}, country="FJ") for number in range(3)]
    results = [Place(Point(-17, -179)), Place(Point(-17, -179)), None]
    miss_map = build_miss_map(rows, GradedResults(get_true_points(rows), results, Resolver("any")), 10)
    assert [miss.raw for miss in miss_map.misses] == ["2 Quay", "0 Quay"]
    assert 178 < miss_map.west < 179.5 and 181 < miss_map.east < 183
