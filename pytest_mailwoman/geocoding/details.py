"""The details that geocoding checks store in the verdict. The terminal and HTML views use nothing else."""

import msgspec

from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.geocoding.grading import GeocodingMetrics
from pytest_mailwoman.geocoding.oracle import OracleTrace


class MapMiss(msgspec.Struct, frozen=True):
    raw: str
    truth: Point
    answer: Point | None
    """The resolved point, or None if the address is unresolved."""
    place: str
    km: float | None
    rows: int = 1
    """The number of missed rows that resolved to this point."""


class MissMap(msgspec.Struct, frozen=True):
    """The data of an error map. Longitudes of its bounds and outlines may exceed 180, to span the antimeridian."""

    misses: list[MapMiss]
    west: float
    south: float
    east: float
    north: float
    outlines: list[str]
    """Borders of the gazetteer's regions, each as `lon,lat lon,lat ...`."""


class GeocodingDetails(msgspec.Struct, kw_only=True):
    resolvers: dict[str, str]
    """By model role, the hash of the resolver's files or module, or a service's URL without credentials."""


class DistanceDetails(GeocodingDetails, kw_only=True):
    within_km: float


class ClaimDetails(DistanceDetails, kw_only=True):
    slice: str


class ClaimMetricsDetails(ClaimDetails, kw_only=True):
    candidate: GeocodingMetrics
    baseline: GeocodingMetrics | None
    map: MissMap | None
    notes: list[str]


class PointDisplacement(msgspec.Struct):
    raw: str
    text: str
    km: float | None
    """None if either text is unresolved."""


class CoordinateRelationDetails(DistanceDetails, kw_only=True):
    worst: list[PointDisplacement]


class PresetResult(msgspec.Struct):
    raw: str
    candidate: tuple[str, str]
    baseline: tuple[str, str]
    """Like `candidate`, the outcome and a description of the result."""


class PresetDetails(GeocodingDetails, kw_only=True):
    presets: list[PresetResult]


class OracleDetails(GeocodingDetails, kw_only=True):
    oracle: OracleTrace
