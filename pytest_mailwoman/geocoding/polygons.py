"""Repair polygons from any source for containment tests."""

import numpy as np
import shapely
from shapely import Geometry, affinity

from pytest_mailwoman.address.spans import Point


def repair_polygon(geometry: Geometry) -> Geometry | None:
    """Return a valid polygon split at the antimeridian, or None if it has no area. Raise `ValueError` if off Earth."""
    parts = [part for part in shapely.get_parts(geometry) if shapely.get_dimensions(part) == 2]
    pieces = [piece for part in parts for piece in _split_at_antimeridian(shapely.force_2d(part))]
    area = pieces[0] if len(pieces) == 1 else shapely.union_all(pieces)
    return None if shapely.is_empty(area) else area


def find_interior_point(area: Geometry) -> Point:
    """Return the centroid of the largest part or, if the part does not contain it, another interior point."""
    largest = max(shapely.get_parts(area), key=shapely.area)
    point = largest.centroid if largest.contains(largest.centroid) else largest.representative_point()
    return Point(point.y, point.x)


def _split_at_antimeridian(polygon: Geometry) -> list[Geometry]:
    """Return valid pieces of `polygon` within ±180°. Raise `ValueError` if a coordinate is out of range."""
    vertices = shapely.get_coordinates(polygon)
    if not (np.abs(vertices) <= (360, 90)).all():
        raise ValueError("the polygon is not on Earth. Coordinates must be degrees, as [longitude, latitude].")
    lon_deltas = np.abs(np.diff(vertices[:, 0]))
    if ((lon_deltas > 180) & (lon_deltas < 360)).any():  # such an edge crosses the antimeridian
        polygon = shapely.transform(polygon, lambda xy: xy + np.outer(xy[:, 0] < 0, (360, 0)))
    if not shapely.is_valid(polygon):
        polygon = shapely.make_valid(polygon, method="structure", keep_collapsed=False)
    west, _, east, _ = shapely.bounds(polygon)
    if west >= -180 and east <= 180:
        return [polygon]
    world = shapely.box(-180, -90, 180, 90)
    pieces = [world.intersection(affinity.translate(polygon, shift)) for shift in (-360, 0, 360)]
    return [part for part in shapely.get_parts(pieces) if part.area]
