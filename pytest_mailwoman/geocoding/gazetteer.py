"""Read a SQLite gazetteer. One that this package builds has Mailwoman's admin schema, plus a `name_keys` index."""

import json
import sqlite3
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from pytest_mailwoman.address.normalization import compute_name_keys, compute_region_keys, list_name_variants
from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.geocoding.places import Place

if TYPE_CHECKING:
    from shapely import Geometry

TAG_BY_PLACETYPE = {
    **dict.fromkeys(("locality", "borough", "localadmin"), "locality"),
    **dict.fromkeys(("region", "macroregion"), "region"),
    "postalcode": "postcode",
}
"""The address tag for each Who's On First place type."""

_REQUIRED_TABLES = {"spr", "names", "ancestors", "place_population"}
_SQL_IS_POSTCODE = "placetype = 'postalcode'"
_SQL_LIST_PARAMETER = "(SELECT value FROM json_each(?))"
_SQL_IS_CURRENT = "is_current != 0 AND is_deprecated = 0 AND (latitude != 0 OR longitude != 0)"


class _GazetteerDatabase:
    def __init__(self, path: Path):
        self.path = path
        if not path.is_file():
            raise InputError("there is no such gazetteer. Paths are relative to the spec.", path)
        # Immutable, so that SQLite ignores journal files, which the file's hash does not cover.
        self._connection = sqlite3.connect(
            f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True, check_same_thread=False
        )
        weakref.finalize(self, self._connection.close)
        self.tables = {name for (name,) in self.fetch_rows("SELECT name FROM sqlite_master")}

    def fetch_rows(self, query: str, *values: object) -> list[Any]:
        """Run `query` and return its rows. A list in `values` binds to a `_SQL_LIST_PARAMETER`."""
        parameters = [json.dumps(value) if isinstance(value, list) else value for value in values]
        try:
            return self._connection.execute(query, parameters).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite quotes a damaged schema in its message
            raise InputError(
                f"cannot be read as a gazetteer ({error}). Make one with `mw-eval gazetteer build`.", self.path
            ) from None

    def find_postcode_ids(self, names: Iterable[str]) -> list[int]:
        name_key = "lower(replace(replace(name, ' ', ''), '-', ''))"
        keys = [key for name in names for key in compute_name_keys(name)]
        query = f"SELECT id FROM spr WHERE {_SQL_IS_POSTCODE} AND {name_key} IN {_SQL_LIST_PARAMETER}"
        return [id for (id,) in self.fetch_rows(query, keys)]

    def fetch_optional_rows(self, table: str, query: str, ids: list[int]) -> list[Any]:
        """Run `query` for `ids`, or return no rows if `table` is absent, as it may be from a postcode database."""
        return self.fetch_rows(query, ids) if table in self.tables else []

    @contextmanager
    def wrap_corruption_errors(self) -> Iterator[None]:
        """Convert an error that a cell of an unexpected type or value causes into an `InputError`."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"a place record is corrupt ({error}). Build it again.", self.path) from None

    def fetch_names(self, ids: list[int]) -> dict[int, list[str]]:
        """Return, by place id, the primary name followed by the aliases."""
        query = f"SELECT id, name FROM {{}} WHERE id IN {_SQL_LIST_PARAMETER} AND name != ''"
        return _group_by_key(
            row for table in ("spr", "names") for row in self.fetch_optional_rows(table, query.format(table), ids)
        )

    def validate_point(self, name: str, lat: Any, lon: Any) -> Point:
        if isinstance(lat, float | int) and isinstance(lon, float | int) and abs(lat) <= 90 and abs(lon) <= 180:
            return Point(lat, lon)
        raise InputError(
            f"{name!r} is at latitude {lat}, longitude {lon}, which is not on Earth. Are the two swapped?", self.path
        )


class Gazetteer:
    def __init__(self, path: Path, polygons_path: Path | None = None, postcode_paths: Sequence[Path] = ()):
        self._place_database = _GazetteerDatabase(path)
        self._polygon_database = _GazetteerDatabase(polygons_path) if polygons_path else self._place_database
        tables = self._place_database.tables
        if not tables >= _REQUIRED_TABLES or not tables & {"name_keys", "place_search"}:
            raise InputError(
                "not a gazetteer built by mw-eval, nor Mailwoman's admin database (which has `spr` and "
                "`place_search` tables). Make one with `mw-eval gazetteer build`.",
                path,
            )
        if polygons_path and "polygons" not in self._polygon_database.tables:
            raise InputError("the database has no `polygons` table. Check the path.", polygons_path)
        self._postcode_databases = list(map(_GazetteerDatabase, postcode_paths))
        postcode_query = f"SELECT 1 FROM spr WHERE {_SQL_IS_POSTCODE} LIMIT 1"
        for database in self._postcode_databases:
            if "spr" not in database.tables or not database.fetch_rows(postcode_query):
                raise InputError("the database has no `spr` table with postcodes. Check the path.", database.path)
        self._places_by_name: dict[str, list[Place]] = {}
        self._polygons_by_id: dict[int, Geometry | None] = {}

    def find_places_by_name(self, names: Iterable[str]) -> dict[str, list[Place]]:
        """Return a mapping from name to the places of any kind with that name. It may have more keys than `names`."""
        if uncached_names := set(names).difference(self._places_by_name):
            with self._place_database.wrap_corruption_errors():
                places = self.load_places(self._search_place_ids(uncached_names))
            for index, database in enumerate(self._postcode_databases):
                with database.wrap_corruption_errors():
                    # Ids can collide across databases, so remap these to unique ids below -1, which means no place.
                    places += [
                        msgspec.structs.replace(place, id=-2 - index - abs(place.id) * len(self._postcode_databases))
                        for place in self._read_places(database, database.find_postcode_ids(uncached_names))
                    ]
            places_by_key = _group_by_key((key, place) for place in places for key in place.names)
            for name in uncached_names:
                places_by_id = {place.id: place for key in compute_name_keys(name) for place in places_by_key[key]}
                self._places_by_name[name] = list(places_by_id.values())
        return self._places_by_name

    def load_places(self, ids: list[int]) -> list[Place]:
        """Return the places with these `ids`, omitting deprecated and non-current ones."""
        return self._read_places(self._place_database, ids)

    def _read_places(self, database: _GazetteerDatabase, ids: list[int]) -> list[Place]:
        """Read the places `ids` from `database`. Their regions' names always come from the main database."""
        records = database.fetch_rows(
            f"SELECT id, name, placetype, country, latitude, longitude FROM spr WHERE id IN {_SQL_LIST_PARAMETER} "
            f"AND placetype IN {_SQL_LIST_PARAMETER} AND {_SQL_IS_CURRENT} ORDER BY id",
            ids,
            list(TAG_BY_PLACETYPE),
        )
        population_query = f"SELECT id, population FROM place_population WHERE id IN {_SQL_LIST_PARAMETER}"
        populations = dict(database.fetch_optional_rows("place_population", population_query, ids))
        ancestor_query = (
            f"SELECT id, ancestor_id FROM ancestors WHERE id IN {_SQL_LIST_PARAMETER} "
            "AND ancestor_placetype IN ('region', 'macroregion') ORDER BY ancestor_placetype DESC, ancestor_id"
        )
        ancestors_by_id = _group_by_key(database.fetch_optional_rows("ancestors", ancestor_query, ids))
        names = database.fetch_names(ids)
        ancestor_ids = {region_id for ancestors in ancestors_by_id.values() for region_id in ancestors}
        region_names = self._place_database.fetch_names(
            [*ancestor_ids, *(id for id, _, placetype, *_ in records if TAG_BY_PLACETYPE[placetype] == "region")]
        )
        region_keys_cache: dict[tuple[str, tuple[int, ...]], frozenset[str]] = {}
        places = []
        for id, name, placetype, country, lat, lon in records:
            kind = TAG_BY_PLACETYPE[placetype]
            region_ids = tuple(region_id for region_id in ancestors_by_id[id] if region_names[region_id])
            if kind == "region":
                region_ids = (id, *region_ids)
            if (country, region_ids) not in region_keys_cache:
                aliases = (alias for region_id in region_ids for alias in region_names[region_id])
                keys = (key for alias in aliases for key in compute_region_keys(alias, country))
                region_keys_cache[country, region_ids] = frozenset(keys)
            places.append(
                Place(
                    point=database.validate_point(name, lat, lon),
                    address=({"region": region_names[region_ids[0]][0]} if region_ids else {}) | {kind: name},
                    names=frozenset(key for alias in names[id] for key in compute_name_keys(alias)),
                    regions=region_keys_cache[country, region_ids],
                    country=country,
                    id=id,
                    kind=kind,
                    population=int(populations.get(id) or 0),
                )
            )
        return places

    def load_points(self, kind: str, country: str) -> dict[int, Point]:
        """Return, by place id, the point of each place of type `kind` in `country`."""
        records = self._place_database.fetch_rows(
            "SELECT id, name, latitude, longitude FROM spr "
            f"WHERE country = ? AND placetype IN {_SQL_LIST_PARAMETER} AND {_SQL_IS_CURRENT}",
            country,
            [placetype for placetype, tag in TAG_BY_PLACETYPE.items() if tag == kind],
        )
        return {id: self._place_database.validate_point(name, lat, lon) for id, name, lat, lon in records}

    def load_polygons(self, ids: list[int]) -> dict[int, Geometry]:
        """Return, by place id, the polygons of those `ids` that have one."""
        uncached_ids = [id for id in ids if id not in self._polygons_by_id]
        if uncached_ids and "polygons" in self._polygon_database.tables:
            query = f"SELECT id, geom FROM polygons WHERE id IN {_SQL_LIST_PARAMETER}"
            geojson_by_id = dict(self._polygon_database.fetch_rows(query, uncached_ids))
            self._polygons_by_id |= {
                id: self._parse_polygon(id, geojson_by_id[id]) if geojson_by_id.get(id) else None for id in uncached_ids
            }
        return {id: polygon for id in ids if (polygon := self._polygons_by_id.get(id)) is not None}

    def _search_place_ids(self, names: set[str]) -> list[int]:
        """Return the ids of the main database's places that may have one of `names`. Expect false positives."""
        fetch_rows = self._place_database.fetch_rows
        if "name_keys" in self._place_database.tables:
            keys = [key for name in names for key in compute_name_keys(name)]
            matches = fetch_rows(f"SELECT id FROM name_keys WHERE key IN {_SQL_LIST_PARAMETER}", keys)
            matches += [(id,) for key in keys for id in self._legacy_name_index.get(key, ())]
        else:
            query = "SELECT wof_id FROM place_search WHERE place_search MATCH ?"
            matches = []
            for name in names:
                phrases = (variant.replace('"', " ").replace("\0", " ") for variant in list_name_variants(name))
                matches += fetch_rows(query, " OR ".join(f'"{phrase}"' for phrase in phrases))
        return list({int(id) for (id,) in matches})

    @cached_property
    def _legacy_name_index(self) -> dict[str, list[int]]:
        """Place ids by current name key, for names such as Tromsø that release 0.1.0 indexed under other keys."""
        if self._place_database.fetch_rows("PRAGMA user_version") != [(0,)]:
            return {}
        query = "SELECT id, name FROM {} WHERE name GLOB '*[^ -~]*' OR name GLOB '*[0-9]*[A-Za-z]*'"
        records = (row for table in ("spr", "names") for row in self._place_database.fetch_rows(query.format(table)))
        return _group_by_key((key, id) for id, name in records for key in compute_name_keys(name))

    def _parse_polygon(self, id: int, geojson: str) -> Geometry | None:
        import shapely

        from pytest_mailwoman.geocoding.polygons import repair_polygon

        try:
            return repair_polygon(shapely.from_geojson(geojson))
        except (shapely.GEOSException, TypeError, ValueError) as error:
            raise InputError(f"the polygon of place {id} is unusable: {error}", self._polygon_database.path) from None


def _group_by_key(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def is_gazetteer(path: Path) -> bool:
    """Return whether `build_gazetteer` wrote `path`. Mailwoman's databases have no `name_keys` table."""
    try:
        return _GazetteerDatabase(path).tables >= {"spr", "name_keys"}
    except InputError:
        return False
