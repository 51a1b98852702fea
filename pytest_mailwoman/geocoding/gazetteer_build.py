"""Merge entries from several sources into a SQLite gazetteer, independently of their order."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from copy import replace
from pathlib import Path
from typing import NamedTuple

import shapely

from pytest_mailwoman.address.normalization import canonicalize_region, compute_name_keys, compute_region_keys
from pytest_mailwoman.base import files
from pytest_mailwoman.geocoding.geometry import estimate_distance_km
from pytest_mailwoman.geocoding.sources import GazetteerEntry, is_region_reference

_SAME_PLACE_KM = 20
_SAME_POSTAL_TOWN_KM = 75
_PLACETYPE_BY_TAG = {"locality": "locality", "region": "region", "postcode": "postalcode"}
_SCHEMA = """
PRAGMA user_version = 1;
CREATE TABLE spr (
    id INTEGER PRIMARY KEY, name TEXT, placetype TEXT, country TEXT, latitude REAL, longitude REAL,
    is_current INTEGER DEFAULT 1, is_deprecated INTEGER DEFAULT 0
);
CREATE TABLE names (id INTEGER, name TEXT, PRIMARY KEY (id, name)) WITHOUT ROWID;
CREATE TABLE name_keys (key TEXT, id INTEGER, PRIMARY KEY (key, id)) WITHOUT ROWID;
CREATE TABLE place_population (id INTEGER PRIMARY KEY, population INTEGER);
CREATE TABLE ancestors (
    id INTEGER, ancestor_id INTEGER, ancestor_placetype TEXT, PRIMARY KEY (id, ancestor_id)
) WITHOUT ROWID;
CREATE TABLE polygons (id INTEGER PRIMARY KEY, geom TEXT);
"""


class GazetteerCounts(NamedTuple):
    localities: int
    regions: int
    postcodes: int
    polygons: int
    repaired: int
    without_region: int


def build_gazetteer(entries: Iterable[GazetteerEntry], path: Path) -> GazetteerCounts:
    """Merge duplicate `entries`, link them to their regions, and write the database to `path` atomically."""
    sorted_entries = sorted(map(replace, entries), key=_get_precedence_key)
    regions = _RegionIndex(sorted_entries)
    parents = {entry: regions.find_ancestors(entry) for entry in sorted_entries if entry.kind != "region"}
    places = sorted(_merge_duplicates(parents), key=_get_id_order_key)
    parents |= {region: regions.find_referenced_regions(region) for region in regions.entries}
    macroregions = {ancestor for region in regions.entries for ancestor in parents[region]}
    # A place's label uses its first region, which should be the smallest, so macroregions sort last.
    merged_entries = [*sorted(regions.entries, key=macroregions.__contains__), *places]
    files.write_atomic(path, _serialize_database(merged_entries, parents))
    return GazetteerCounts(
        localities=sum(place.kind == "locality" for place in places),
        regions=len(regions.entries),
        postcodes=sum(place.kind == "postcode" for place in places),
        polygons=sum(entry.area is not None for entry in merged_entries),
        repaired=sum(entry.was_invalid for entry in merged_entries),
        without_region=sum(not parents[place] for place in places),
    )


def _get_precedence_key(entry: GazetteerEntry) -> tuple[object, ...]:
    """Return a sort key that orders the entries for a place from most to least informative."""
    missing = (entry.area is None, entry.point is None)
    quality = (*missing, entry.postcode_count > 0, -entry.population, -entry.postcode_count)
    return (*quality, entry.country, entry.name, entry.point or (), sorted(entry.regions), sorted(entry.aliases))


def _get_id_order_key(place: GazetteerEntry) -> tuple[object, ...]:
    """Return the sort key for assigning ids, which break ties in population. It must ignore polygons."""
    return -place.postcode_count, place.name.casefold(), place.point


class _RegionIndex:
    """One entry per region, indexed by every name and reference that any source has for it."""

    def __init__(self, sorted_entries: Sequence[GazetteerEntry]):
        self.entries: list[GazetteerEntry] = []
        self._regions_by_key: dict[tuple[str, str], GazetteerEntry] = {}
        for entry in sorted_entries:
            if entry.kind == "region":
                self._add_region(entry)
        for country, name in sorted({(entry.country, name) for entry in sorted_entries for name in entry.regions}):
            if is_region_reference(name):
                continue
            if self._regions_by_key.keys().isdisjoint(_build_region_keys(country, [name])):
                self._add_region(GazetteerEntry("region", canonicalize_region(name, country), country, None))
        self._tree = shapely.STRtree([region.area or shapely.Polygon() for region in self.entries])

    def find_ancestors(self, entry: GazetteerEntry) -> set[GazetteerEntry]:
        """Return the regions that `entry` references or else lies in, and the macroregions that those reference."""
        regions = self.find_referenced_regions(entry)
        if not regions and entry.point:
            indices = self._tree.query(shapely.Point(entry.point.lon, entry.point.lat), predicate="intersects")
            regions = {region for index in indices if (region := self.entries[index]).country == entry.country}
        return regions.union(*map(self.find_referenced_regions, regions))

    def find_referenced_regions(self, entry: GazetteerEntry) -> set[GazetteerEntry]:
        keys = _build_region_keys(entry.country, entry.regions)
        return {self._regions_by_key[key] for key in keys if key in self._regions_by_key} - {entry}

    def _add_region(self, entry: GazetteerEntry) -> None:
        """Add `entry`, merging it into a region with the same code or primary name. Shared translations are ignored."""
        country = entry.country
        codes = sorted(name for name in entry.aliases if is_region_reference(name) or name.isupper())
        keys = _build_region_keys(country, [entry.name, *codes])
        if not (region := next((self._regions_by_key[key] for key in keys if key in self._regions_by_key), None)):
            self.entries.append(region := entry)
        region.aliases |= {entry.name, canonicalize_region(entry.name, country), *entry.aliases}
        region.regions |= entry.regions
        for key in keys:
            self._regions_by_key.setdefault(key, region)


def _build_region_keys(country: str, regions: Iterable[str]) -> list[tuple[str, str]]:
    return [(country, key) for name in regions for key in compute_region_keys(name, country)]


def _merge_duplicates(parents: dict[GazetteerEntry, set[GazetteerEntry]]) -> list[GazetteerEntry]:
    """Return one entry per place. Its duplicates' aliases, population and `parents` are merged into it in place."""
    places_by_key: dict[tuple[str, str, str], list[GazetteerEntry]] = defaultdict(list)
    places = []
    for entry, regions in parents.items():
        buckets = [places_by_key[entry.kind, entry.country, key] for key in compute_name_keys(entry.name)]
        duplicates = (
            other
            for bucket in buckets
            for other in bucket
            if (regions & parents[other] or not regions or not parents[other]) and _is_same_location(entry, other)
        )
        if place := next(duplicates, None):
            place.aliases |= entry.aliases
            place.population = max(place.population, entry.population)
            place.postcode_count = max(place.postcode_count, entry.postcode_count)
            parents[place] |= regions
        else:
            for bucket in buckets:
                bucket.append(entry)
            places.append(entry)
    return places


def _is_same_location(entry: GazetteerEntry, other: GazetteerEntry) -> bool:
    """Return whether two entries of the same name are near enough to be one place.

    Two polygons with different points are two places, like a city and its surrounding town. A postal town has a
    larger tolerance, because postcode points are often estimates that are off by tens of kilometres.
    """
    assert entry.point and other.point
    if entry.area is not None:
        return entry.point == other.point
    tolerance_km = _SAME_POSTAL_TOWN_KM if entry.postcode_count else _SAME_PLACE_KM
    return estimate_distance_km(entry.point, other.point) < tolerance_km


def _serialize_database(entries: list[GazetteerEntry], parents: dict[GazetteerEntry, set[GazetteerEntry]]) -> bytes:
    ids = {entry: id for id, entry in enumerate(entries, 1)}
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        for entry, id in ids.items():
            for table, values in _iter_table_rows(entry, id, sorted(ids[region] for region in parents.get(entry, ()))):
                database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values)
        database.commit()
        database.execute("VACUUM")
        return database.serialize()


def _iter_table_rows(entry: GazetteerEntry, id: int, region_ids: list[int]) -> Iterator[tuple[str, tuple[object, ...]]]:
    """Yield (table, values) for each database row of `entry`. A missing point is stored as the placeholder (0, 0)."""
    aliases = {name for name in entry.aliases if not is_region_reference(name)} - {entry.name}
    yield ("spr", (id, entry.name, _PLACETYPE_BY_TAG[entry.kind], entry.country, *(entry.point or (0, 0)), 1, 0))
    yield from (("names", (id, name)) for name in sorted(aliases))
    keys = {key for name in (entry.name, *aliases) for key in compute_name_keys(name) if key}
    yield from (("name_keys", (key, id)) for key in sorted(keys))
    yield from (("ancestors", (id, region_id, "region")) for region_id in region_ids)
    if entry.population:
        yield "place_population", (id, entry.population)
    if entry.area is not None:
        yield "polygons", (id, shapely.to_geojson(entry.area))
