"""Grading 100,000 coordinates, containment included, against a loop over pyproj and shapely."""

import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shapely
from pyproj import Geod

from benchmarks.harness import DATA_DIRECTORY, BenchmarkRatio
from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.geocoding.gazetteer import Gazetteer
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.geocoding.grading import GradedResults
from pytest_mailwoman.geocoding.resolvers import EmbeddedResolver
from pytest_mailwoman.geocoding.sources import FeatureDefaults, read_gazetteer_source

ROW_COUNT = 100_000
SCATTER_DEGREES = 0.03


def measure_min_ms(function: Callable[[], object], repeats: int, clock: Callable[[], float]) -> float:
    """Return the minimum time of `repeats` calls, which is the least affected by other load on the machine."""
    return min(timeit.repeat(function, timer=clock, repeat=repeats, number=1)) * 1000


def measure_ratios() -> list[BenchmarkRatio]:
    """Grade points scattered around Vermont's towns. Both methods start from Python objects and loaded polygons."""
    with tempfile.TemporaryDirectory() as temp_directory:
        towns = read_gazetteer_source(
            str(DATA_DIRECTORY / "vermont-towns" / "vermont.json"), FeatureDefaults(country="US")
        )
        build_gazetteer(towns, path := Path(temp_directory, "vermont.sqlite"))
        gazetteer = Gazetteer(path)
        places = gazetteer.load_places(ids := list(gazetteer.load_points("locality", "US")))
        polygons = {id: shapely.from_wkb(area.wkb) for id, area in gazetteer.load_polygons(ids).items()}
        resolver = EmbeddedResolver("vermont", gazetteer)
        rng, geod = np.random.default_rng(0), Geod(ellps="WGS84")
        resolved_places = [places[index] for index in rng.integers(len(places), size=ROW_COUNT)]
        coordinates = rng.normal([place.point for place in resolved_places], SCATTER_DEGREES)
        expected_points = [Point(*point) for point in coordinates.tolist()]

        def grade_vectorized() -> tuple[np.ndarray, np.ndarray]:
            grades = GradedResults(expected_points, resolved_places, resolver)
            return grades.errors_km, grades.containment

        def grade_per_row() -> list[tuple[float, bool]]:
            return [
                (
                    geod.inv(lon, lat, place.point.lon, place.point.lat)[2] / 1000,
                    polygons[place.id].covers(shapely.Point(lon, lat)),
                )
                for (lat, lon), place in zip(expected_points, resolved_places, strict=True)
            ]

        assert np.array_equal(np.array(grade_per_row()).T, grade_vectorized())
        wall_ms, cpu_ms = (
            (measure_min_ms(grade_per_row, 3, clock), measure_min_ms(grade_vectorized, 9, clock))
            for clock in (time.perf_counter, time.process_time)
        )
        return [
            BenchmarkRatio("Grading 100,000 coordinates: a per-row loop / ours", *wall_ms, "ms", min_ratio=10),
            BenchmarkRatio("The same in processor time", *cpu_ms, "ms"),
        ]
