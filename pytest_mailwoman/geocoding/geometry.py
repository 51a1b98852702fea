"""Vectorized distance and containment computations. pyproj and shapely are imported lazily."""

import math
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.base.concurrency import count_usable_cores
from pytest_mailwoman.stats.intervals import FloatArray, IntegerArray

if TYPE_CHECKING:
    from shapely import Geometry

MISSING_POINT = Point(np.nan, np.nan)
NO_POLYGON = -1
KM_PER_DEGREE = 110.5
"""A lower bound on the length of one degree of latitude."""
_MIN_THREADED_POINTS = 20_000


def to_coordinate_array(points: Collection[Point]) -> FloatArray:
    """Return an array with one (lat, lon) row per point."""
    return np.fromiter(chain.from_iterable(points), np.float64, 2 * len(points)).reshape(-1, 2)


def compute_distances_km(starts: FloatArray, ends: FloatArray) -> FloatArray:
    """Return pairwise geodesic distances on WGS 84. A distance to or from `MISSING_POINT` is infinite."""
    if len(starts) < _MIN_THREADED_POINTS:
        return _compute_geodesics_km(starts, ends)
    with ThreadPoolExecutor(core_count := count_usable_cores()) as pool:  # pyproj releases the GIL
        batches = pool.map(_compute_geodesics_km, np.array_split(starts, core_count), np.array_split(ends, core_count))
        return np.concatenate(list(batches))


def _compute_geodesics_km(starts: FloatArray, ends: FloatArray) -> FloatArray:
    from pyproj import Geod

    # pyproj treats a one-element array as a scalar, but not a one-element list.
    lat1, lon1, lat2, lon2 = (column.tolist() if len(column) == 1 else column for column in (*starts.T, *ends.T))
    metres = np.asarray(Geod(ellps="WGS84").inv(lon1, lat1, lon2, lat2, return_back_azimuth=False)[2])
    return np.where(np.isnan(metres), np.inf, metres / 1000)


def compute_distance_km(start: Point, end: Point) -> float:
    return float(compute_distances_km(to_coordinate_array([start]), to_coordinate_array([end]))[0])


def estimate_distance_km(start: Point, end: Point) -> float:
    """Return the equirectangular approximation of the distance. Use it for proximity tests, never for scores."""
    east_degrees = math.remainder(start.lon - end.lon, 360) * math.cos(math.radians(start.lat))
    return KM_PER_DEGREE * math.hypot(east_degrees, start.lat - end.lat)


def compute_containment(
    points: FloatArray, polygons: Sequence[Geometry | None], polygon_indices: IntegerArray
) -> NDArray[np.int8]:
    """Test each point against `polygons[polygon_indices]`: 1 inside or on it, 0 outside, `NO_POLYGON` for None."""
    containment = np.full(len(points), NO_POLYGON, np.int8)
    if any(polygon is not None for polygon in polygons):
        import shapely

        lats, lons = points.T
        group_ends = np.bincount(polygon_indices, minlength=len(polygons)).cumsum()
        index_groups = np.split(np.argsort(polygon_indices), group_ends[:-1])
        for polygon, indices in zip(polygons, index_groups, strict=True):
            if polygon is not None:
                shapely.prepare(polygon)
                containment[indices] = shapely.intersects_xy(polygon, lons[indices], lats[indices])
    return containment


def unwrap_longitude(lon: float, reference_lon: float) -> float:
    """Shift `lon` by the multiple of 360 degrees that brings it nearest to `reference_lon`."""
    return reference_lon + math.remainder(lon - reference_lon, 360)
