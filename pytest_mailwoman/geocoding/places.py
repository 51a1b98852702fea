"""The resolver interface: queries, places and failures."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from pytest_mailwoman.address.labels import parse_point
from pytest_mailwoman.address.normalization import compute_name_keys, compute_region_keys, is_same_component_value
from pytest_mailwoman.address.spans import Parse, Point

ADDRESS_TAGS = ("house_number", "street", "locality", "region", "postcode")


class SearchOptions(NamedTuple):
    """The search options of a test case."""

    limit: int = 1
    focus_point: Point | None = None
    language: str = ""
    endpoint: str = "search"
    parameters: tuple[tuple[str, str], ...] = ()
    """The query parameters for `endpoint`, verbatim from a Pelias acceptance test."""
    needs_pelias: bool = False


class GeocodingQuery(NamedTuple):
    text: str
    country: str
    """The country to search in. Empty for no restriction."""
    parse: Parse
    search_options: SearchOptions | None = None
    """Set for a test case, which inspects more than the top result's address."""

    @property
    def components(self) -> dict[str, str]:
        return self.parse.components(self.text)


class Place(msgspec.Struct, frozen=True, gc=False):
    """A geocoding result. Only a gazetteer's places have `id`, `kind` and `population`."""

    point: Point
    address: Mapping[str, str] = {}
    """The resolver's address components for the place, by tag."""
    names: frozenset[str] = frozenset()
    """The keys of all names of the place or its locality."""
    regions: frozenset[str] = frozenset()
    country: str = ""
    id: int = -1
    kind: str = ""
    population: int = 0
    unreported_tags: frozenset[str] = frozenset()
    """The tags whose absence from `address` says nothing about the point."""
    non_containing_places: Mapping[str, str] = {}
    """By tag, a place that the point is known to lie outside."""
    properties: Mapping[str, Any] = {}
    """For a test case, the result's fields under the geocoder's field names."""
    has_complete_properties: bool = False
    """Whether a field that is absent from `properties` is a mismatch, rather than undetermined."""
    alternatives: tuple[Place, ...] = ()
    """For a test case, the lower-ranked results."""

    @property
    def label(self) -> str:
        """The town and region for display, or the coordinates if the place has neither."""
        if self.kind == "region":
            return f"the middle of {self.address['region']}"
        town = self.address.get("locality") or self.address.get("postcode")
        name = ", ".join(filter(None, (town, self.address.get("region"))))
        return name or f"{self.point.lat:.4f}, {self.point.lon:.4f}"

    def matches_region(self, region: str, country: str) -> bool:
        return not self.regions.isdisjoint(compute_region_keys(region, self.country or country))

    def matches_component(self, tag: str, value: str, country: str) -> bool | None:
        """Return whether the place's `tag` is `value` in any spelling, or None if that cannot be determined."""
        if tag in self.unreported_tags and tag not in self.address:
            excluded = self.non_containing_places
            if tag in excluded and is_same_component_value(tag, excluded[tag], value, country):
                return False
            return None
        if tag == "region":
            return self.matches_region(value, country)
        if tag == "locality":
            return tag in self.address and not self.names.isdisjoint(compute_name_keys(value))
        return is_same_component_value(tag, self.address.get(tag, ""), value, self.country or country)


class ResolverFailure(NamedTuple):
    """A request that got no usable response. It is scored as neither correct nor incorrect."""

    reason: str
    was_skipped: bool = False
    """Whether the request was never sent, because earlier ones had failed."""


ResolverResult = Place | ResolverFailure | None


class Resolver:
    """Geocodes queries, and caches the result of each."""

    uses_parse = True
    """False if only the text is used, so that results do not depend on the model."""
    accepts_tags = True
    """Whether results depend on the parse's tags, so that the oracle can substitute gold tags."""

    def __init__(self, name: str):
        self.name = name
        self._cache: dict[GeocodingQuery, ResolverResult] = {}

    def resolve(self, queries: Sequence[GeocodingQuery]) -> list[ResolverResult]:
        """Return one result per query, or None where no place matches. Failures are cached too."""
        if not self.uses_parse:
            queries = [query._replace(parse=Parse()) for query in queries]
        if uncached := [query for query in dict.fromkeys(queries) if query not in self._cache]:
            self._cache.update(zip(uncached, self._resolve_uncached(uncached), strict=True))
        return [self._cache[query] for query in queries]

    def _resolve_uncached(self, queries: list[GeocodingQuery]) -> Iterable[ResolverResult]:
        raise NotImplementedError


def select_top_place(places: Sequence[Place], query: GeocodingQuery) -> Place | None:
    """Return the first of `places`. For a test case, attach the others up to its limit as `alternatives`."""
    if not places:
        return None
    if query.search_options:
        return msgspec.structs.replace(places[0], alternatives=tuple(places[1 : query.search_options.limit]))
    return places[0]


def read_place_with_properties(record: Mapping[str, Any], query: GeocodingQuery) -> Place | None:
    """Return `read_place(record)`. For a test case, attach the record's non-null fields as `properties`."""
    place = read_place(record, query.country)
    if place and query.search_options:
        properties = {key: value for key, value in record.items() if value is not None}
        return msgspec.structs.replace(place, properties=properties)
    return place


def read_place(record: Mapping[str, Any], country: str) -> Place | None:
    """Build a place from `record`, or None if `lat` and `lon` are null. Raise `ValueError` if they are invalid."""
    if not record.keys() >= {"lat", "lon"}:
        raise ValueError("the result needs `lat` and `lon`. Set both to null for an unresolved address.")
    if (point := parse_point(record)) is None:
        return None
    address = {tag: str(record[tag]) for tag in ADDRESS_TAGS if record.get(tag)}
    names = compute_name_keys(address["locality"]) if "locality" in address else ()
    regions = compute_region_keys(address["region"], country) if "region" in address else ()
    return Place(point, address, frozenset(names), frozenset(regions))
