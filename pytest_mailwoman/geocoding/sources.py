"""Read gazetteer entries from GeoNames, GeoJSON, TopoJSON and shapefile sources."""

import io
import re
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyproj
import shapefile
import shapely
from shapely import Geometry

from pytest_mailwoman.address.countries import parse_country_code
from pytest_mailwoman.address.labels import parse_point
from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.readers import Record
from pytest_mailwoman.geocoding.gazetteer import TAG_BY_PLACETYPE
from pytest_mailwoman.geocoding.geometry import estimate_distance_km
from pytest_mailwoman.geocoding.polygons import find_interior_point, repair_polygon

PlaceKind = Literal["locality", "region", "postcode"]

_JSON_SUFFIXES = (".geojson", ".topojson", ".json")
_GEONAMES_SUFFIXES = (".txt", ".tsv")
_SHAPEFILE_SIDECAR_SUFFIXES = (".shx", ".dbf", ".prj", ".cpg")
_DBF_CODE_PAGES = {
    0x01: 437, 0x02: 850, 0x03: 1252, 0x08: 865, 0x13: 932, 0x1F: 852, 0x26: 866, 0x4D: 936, 0x4E: 949,
    0x4F: 950, 0x50: 874, 0x57: 1252, 0x58: 1252, 0x59: 1252, 0x64: 852, 0x65: 866, 0x66: 865, 0x67: 861,
    0x6A: 737, 0x6B: 857, 0x78: 950, 0x79: 949, 0x7A: 936, 0x7B: 932, 0x7C: 874, 0x7D: 1255, 0x7E: 1256,
    0xC8: 1250, 0xC9: 1251, 0xCA: 1254, 0xCB: 1253, 0xCC: 1257,
}  # fmt: skip
"""The code page for each language driver id in a .dbf header."""
_NAME_FIELDS = ("wof:name", "name", "nom", "town", "city", "locality")
_REGION_CODE_FIELDS = ("wof:abbreviation", "wof:shortcode", "stusps", "code")
_MALFORMED_FEATURE_ERRORS = (AttributeError, LookupError, TypeError, shapely.errors.ShapelyError)
_DEFUNCT_FEATURE_CODES = {"PPLH", "PPLQ", "PPLW", "PPLCH"}
_MAX_MEDOID_POINTS = 200


@dataclass(eq=False, slots=True)
class GazetteerEntry:
    kind: PlaceKind
    name: str
    country: str
    point: Point | None
    """None only for a region."""
    aliases: frozenset[str] = frozenset()
    regions: frozenset[str] = frozenset()
    """The parent regions, as names or as references such as `wof:85688763` that match a region's alias."""
    population: int = 0
    area: Geometry | None = None
    postcode_count: int = 0
    """For a locality derived from a postcode list, its number of postcodes."""
    was_invalid: bool = False


class FeatureDefaults(NamedTuple):
    """User-supplied values for properties that a feature lacks."""

    kind: PlaceKind = "locality"
    country: str = ""
    region: str = ""
    name_field: str = ""


def is_region_reference(name: str) -> bool:
    return name.startswith(("wof:", "geonames:"))


def iter_topojson_features(topology: Record, layer: str) -> Iterator[Record]:
    """Yield GeoJSON points and polygons for the object `layer`, or for all objects if it is empty."""
    objects = topology["objects"]
    if layer and layer not in objects:
        raise ValueError(f"the topology has no object {layer!r}. {format_suggestion(layer, objects)}")
    transform = topology.get("transform")

    def to_degrees(positions: Any) -> Any:
        return positions * transform["scale"] + transform["translate"] if transform else positions

    # Shapes are lists of shared arcs, which are delta-encoded integers if there is a `transform`.
    raw_arcs = [np.array([position[:2] for position in arc], float) for arc in topology["arcs"]]
    arcs = [to_degrees(arc.cumsum(axis=0) if transform else arc) for arc in raw_arcs]

    def build_ring(arc_indices: list[int]) -> Any:
        joined = np.concatenate([arcs[index] if index >= 0 else arcs[~index][::-1] for index in arc_indices])
        return np.pad(joined, ((0, max(0, 4 - len(joined))), (0, 0)), mode="edge").tolist()

    for topology_object in [objects[layer]] if layer else objects.values():
        for shape in topology_object.get("geometries", [topology_object]):
            match shape["type"]:
                case "Point":
                    coordinates = to_degrees(np.array(shape["coordinates"][:2], float)).tolist()
                case "Polygon":
                    coordinates = list(map(build_ring, shape["arcs"]))
                case "MultiPolygon":
                    coordinates = [list(map(build_ring, polygon)) for polygon in shape["arcs"]]
                case _:
                    continue
            geometry = {"type": shape["type"], "coordinates": coordinates}
            yield {"geometry": geometry, "properties": shape.get("properties")}


def parse_json_features(text: str, path: Path, layer: str) -> list[Record]:
    try:
        document = msgspec.json.decode(text, type=Record)
        if document.get("type") == "Topology":
            return list(iter_topojson_features(document, layer))
        return list([document] if document.get("type") == "Feature" else document["features"])
    except (msgspec.DecodeError, RecursionError, *_MALFORMED_FEATURE_ERRORS) as error:
        raise InputError(f"not GeoJSON features or TopoJSON ({error!r}). Export it again.", path) from None
    except ValueError as error:
        raise InputError(str(error), path) from None


def iter_feature_entries(features: Iterable[Record], path: Path, defaults: FeatureDefaults) -> Iterator[GazetteerEntry]:
    """Convert GeoJSON features to entries, recognizing Who's On First and US Census Bureau properties.

    Unnamed features, such as a layer of lakes, are skipped. It is an `InputError` if all are unnamed.
    """
    property_names: set[str] = set()
    has_named_feature = False
    for number, feature in enumerate(features, 1):
        try:
            fields = {key.lower(): value for key, value in (feature.get("properties") or {}).items()}
            if name := _find_nonblank_value(fields, (defaults.name_field.lower(), *_NAME_FIELDS)):
                has_named_feature = True
                yield from _convert_feature(name, fields, feature.get("geometry"), defaults)
            else:
                property_names |= fields.keys() or {"none"}
        except ValueError as error:
            raise InputError(f"feature {number}: {error}", path) from None
        except _MALFORMED_FEATURE_ERRORS as error:
            raise InputError(f"feature {number} is malformed ({error!r}). Export it again.", path) from None
    if property_names and not has_named_feature:
        listing = ", ".join(sorted(property_names))
        raise InputError(f"no feature has a name. Give --name-field; the properties are: {listing:.300}.", path)


def _convert_feature(
    name: str, fields: Record, geometry: Record | None, defaults: FeatureDefaults
) -> Iterator[GazetteerEntry]:
    """Yield the feature's entry, or nothing if it is defunct, of another place type or without a location."""
    kind = TAG_BY_PLACETYPE.get(fields["wof:placetype"]) if "wof:placetype" in fields else defaults.kind
    is_defunct = fields.get("mz:is_current") == 0 or fields.get("edtf:deprecated") not in (None, "", "uuuu")
    if kind is None or is_defunct or not geometry:
        return
    shape = shapely.geometry.shape(geometry)
    area = repair_polygon(shape)
    if not (point := _read_feature_point(fields, shape) or (find_interior_point(area) if area else None)):
        return
    default_country = "US" if "statefp" in fields else defaults.country
    country = _find_nonblank_value(fields, ("wof:country", "iso:country")) or default_country
    if not country:
        raise ValueError(f"{name!r} names no country. Give --country.")
    aliases = {alias for key, names in fields.items() if key.startswith("name:") for alias in _list_names(names)}
    region_name = _find_nonblank_value(fields, ("region", "state", "statefp")) or defaults.region
    if kind == "region":
        region_name = ""
        aliases |= {str(fields[key]) for key in _REGION_CODE_FIELDS if fields.get(key)}
        aliases |= {f"wof:{fields['wof:id']}"} if "wof:id" in fields else set()
    population = _find_nonblank_value(fields, ("wof:population", "gn:population", "population"))
    yield GazetteerEntry(
        kind=kind,  # type: ignore[arg-type]
        name=name,
        country=parse_country_code(country),
        point=point,
        aliases=frozenset(aliases),
        regions=_read_ancestor_references(fields) | ({region_name} - {""}),
        population=_parse_population(population),
        area=area,
        was_invalid=not shape.is_valid,
    )


def _read_feature_point(fields: Record, shape: shapely.Geometry) -> Point | None:
    """Return the label position, or else the feature's point geometry. (0, 0) is a placeholder for none."""
    point = parse_point({"lat": fields.get("lbl:latitude"), "lon": fields.get("lbl:longitude")})
    if point in (None, (0, 0)) and isinstance(shape, shapely.Point) and not shape.is_empty:
        point = parse_point({"lat": shape.y, "lon": shape.x})
    return None if point == (0, 0) else point


def _read_ancestor_references(fields: Record) -> frozenset[str]:
    """Return references to the parent regions and macroregions (the top-level regions of Spain, France and Italy)."""
    levels = fields.get("wof:hierarchy") or ()
    ids = (level.get(key, -1) for level in levels for key in ("region_id", "macroregion_id"))
    return frozenset(f"wof:{id}" for id in ids if id > 0)


def _parse_population(text: str) -> int:
    digits = text.removesuffix(".0") or "0"
    if not digits.isdecimal() or len(digits) > 10:
        raise ValueError(f"the population {text!r} is not a whole number. Write it with digits alone.")
    return int(digits)


def _find_nonblank_value(fields: Record, keys: Iterable[str]) -> str:
    return next((text for key in keys if (text := str(fields.get(key) or "").strip())), "")


def _list_names(names: object) -> list[str]:
    return [name for name in (names if isinstance(names, list) else [names]) if isinstance(name, str) and name]


def iter_geonames_entries(text: str, path: Path) -> Iterator[GazetteerEntry]:
    """Yield entries from a headerless GeoNames place, postcode or admin1 file, identified by its column count."""
    points_by_town: dict[tuple[str, str, frozenset[str]], list[Point]] = defaultdict(list)
    for number, line in enumerate(text.split("\n" if "\n" in text else "\r"), 1):
        if not line.strip() or line.startswith("#"):
            continue
        cells = [cell.strip() for cell in line.split("\t")]
        try:
            if len(cells) == 19:
                yield from _parse_geonames_place(cells)
            elif len(cells) == 4:
                yield _parse_geonames_region(cells)
            elif len(cells) not in (11, 12):  # an editor may have trimmed the last column, which is often empty
                raise ValueError(
                    f"the line has {len(cells)} tab-separated columns. GeoNames' places have 19, its "
                    "postcodes 12 and admin1CodesASCII.txt 4. Use the file as it was downloaded."
                )
            elif (postcode := _parse_geonames_postcode(cells)).point:
                yield postcode
                points_by_town[cells[2], postcode.country, postcode.regions].append(postcode.point)
        except ValueError as error:
            raise InputError(str(error), path, number) from None
    for (name, country, regions), points in points_by_town.items():
        if name:
            point = _find_medoid(points)
            yield GazetteerEntry("locality", name, country, point, regions=regions, postcode_count=len(points))


def _parse_geonames_place(cells: list[str]) -> Iterator[GazetteerEntry]:
    """Yield the entry if the row is a first-level region or a current populated place, and otherwise nothing."""
    _, name, ascii_name, alternate_names, lat, lon, feature_class, code, country, _, admin, *_ = cells
    if code == "ADM1" or (feature_class == "P" and code not in _DEFUNCT_FEATURE_CODES):
        if not (point := parse_point({"lat": lat, "lon": lon})) or not (cells[14] or "0").isdecimal():
            raise ValueError("the place needs a latitude, a longitude and a whole number for its population.")
        aliases, region = frozenset({ascii_name, *alternate_names.split(",")} - {""}), _parse_admin_code(admin)
        country, population = parse_country_code(country), int(cells[14] or 0)
        if code == "ADM1":
            yield GazetteerEntry("region", name, country, point, aliases | region, frozenset(), population)
        else:
            yield GazetteerEntry("locality", name, country, point, aliases, region, population)


def _parse_geonames_region(cells: list[str]) -> GazetteerEntry:
    country, _, code = cells[0].partition(".")
    return GazetteerEntry("region", cells[1], parse_country_code(country), None, _parse_admin_code(code) | {cells[2]})


def _parse_geonames_postcode(cells: list[str]) -> GazetteerEntry:
    country, postcode, _, region, code, *_ = cells
    point = parse_point({"lat": cells[9], "lon": cells[10]})
    regions = frozenset({region}) if region else _parse_admin_code(code)
    return GazetteerEntry("postcode", postcode, parse_country_code(country), point, regions=regions)


def _parse_admin_code(code: str) -> frozenset[str]:
    """Return the region name or reference for `code`. Codes with digits are internal to GeoNames."""
    return frozenset({code if code.isalpha() else f"geonames:{code}"} if code else ())


def _find_medoid(points: list[Point]) -> Point:
    """Return the most central of `points`. The mean of two towns with the same name would lie in neither."""
    sample = sorted(points)[:: len(points) // _MAX_MEDOID_POINTS + 1]
    return min(sample, key=lambda point: sum(estimate_distance_km(point, other) for other in sample))


def iter_shapefile_features(members: Mapping[str, bytes], stem: str, path: Path) -> Iterator[Record]:
    """Yield the shapefile `stem` in `members` as GeoJSON features, reprojected to longitude and latitude."""
    if f"{stem}.dbf" not in members:
        raise InputError("the shapefile's .dbf, which holds the names, is missing. Put it next to the .shp.", path)
    parts = {part: io.BytesIO(members[name]) for part in ("shp", "shx", "dbf") if (name := f"{stem}.{part}") in members}
    try:
        encoding = _parse_cpg_encoding(members.get(f"{stem}.cpg", b"")) or _detect_dbf_encoding(members[f"{stem}.dbf"])
        crs = members.get(f"{stem}.prj", b"").decode().strip() or "OGC:CRS84"
        pyproj.network.set_network_enabled(False)  # type: ignore[attr-defined]
        to_degrees = pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True).transform
        for shape_record in shapefile.Reader(**parts, encoding=encoding).iterShapeRecords():
            if shape_record.shape.shapeType != shapefile.NULL:
                shape = shapely.transform(shapely.geometry.shape(shape_record.shape), to_degrees, interleaved=False)  # type: ignore[arg-type]
                yield {"geometry": shape.__geo_interface__, "properties": shape_record.record.as_dict()}
    except (shapefile.ShapefileException, pyproj.exceptions.ProjError, struct.error, LookupError, ValueError) as error:
        raise InputError(f"the shapefile cannot be read ({error}). Export it again, as UTF-8.", path) from None


def _parse_cpg_encoding(cpg: bytes) -> str:
    """Return the codec for a .cpg value such as `UTF-8`, `65001`, `ANSI 1252` or `88591`. Empty if unspecified."""
    name = cpg.decode("utf-8-sig").strip().lower()
    if part := re.fullmatch(r"(?:iso)?[ _-]?8859[ _-]?([0-9]+)", name):
        return f"iso8859-{part[1]}"
    if code_page := re.fullmatch(r"(?:ansi|oem|cp|windows)?[ _-]?([0-9]+)", name):
        return f"cp{code_page[1]}"
    return "" if name in ("system", "ansi", "oem") else name


def _detect_dbf_encoding(dbf: bytes) -> str:
    """Return the codec from the header. Many programs declare Windows-1252 but write UTF-8, so test for that."""
    code_page = _DBF_CODE_PAGES.get(dbf[29])
    records = dbf[int.from_bytes(dbf[8:10], "little") :]
    if code_page is None or (code_page == 1252 and records.decode(errors="ignore").encode() == records):
        return "utf-8"
    return f"cp{code_page}"


def read_gazetteer_source(source: str, defaults: FeatureDefaults) -> list[GazetteerEntry]:
    """Read a file, a zip archive or a directory of Who's On First records. `FILE#NAME` selects a TopoJSON object."""
    name, _, layer = (source, "", "") if Path(source).exists() else source.partition("#")
    path = Path(name)
    if path.is_dir():
        entries: list[GazetteerEntry] = []
        for record_path in sorted(path.rglob("*.geojson")):
            if "-alt-" not in record_path.name:
                entries += _iter_member_entries(_read_file_with_sidecars(record_path), record_path, "", defaults)
    else:
        members = _read_zip_members(path) if path.suffix.lower() == ".zip" else _read_file_with_sidecars(path)
        entries = list(_iter_member_entries(members, path, layer, defaults))
    if not entries:
        raise InputError(
            "the source contains no locality, region or postcode. A source is a GeoNames .txt, GeoJSON, TopoJSON, "
            "a shapefile, or a .zip of them.",
            path,
        )
    return entries


def _iter_member_entries(
    members: dict[str, bytes], path: Path, layer: str, defaults: FeatureDefaults
) -> Iterator[GazetteerEntry]:
    for name, data in members.items():
        if name.endswith(_JSON_SUFFIXES):
            json_features = parse_json_features(files.decode_text(data, path), path, layer)
            yield from iter_feature_entries(json_features, path, defaults)
        elif name.endswith(".shp"):
            shapefile_features = iter_shapefile_features(members, name.removesuffix(".shp"), path)
            yield from iter_feature_entries(shapefile_features, path, defaults)
        elif name.endswith(_GEONAMES_SUFFIXES) and Path(name).stem not in ("readme", "license", "licence"):
            yield from iter_geonames_entries(files.decode_text(data, path), path)


def _read_file_with_sidecars(path: Path) -> dict[str, bytes]:
    """Return the contents of `path` and, for a shapefile, its sidecar files, by lowercase file name."""
    members = {path.name.lower(): files.read_file_bytes(path)}
    if path.suffix.lower() == ".shp":
        for sibling in path.parent.iterdir():
            if sibling.stem == path.stem and sibling.suffix.lower() in _SHAPEFILE_SIDECAR_SUFFIXES:
                members[sibling.name.lower()] = files.read_file_bytes(sibling)
    return members


def _read_zip_members(path: Path) -> dict[str, bytes]:
    """Return the contents by lowercase name. Raise `InputError` if the archive is corrupt or over the size limit."""
    try:
        with zipfile.ZipFile(io.BytesIO(files.read_file_bytes(path))) as archive:
            members = [member for member in archive.infolist() if not member.filename.startswith("__MACOSX/")]
            if sum(member.file_size for member in members) > limits.MAX_DATA_FILE_BYTES:
                limit = limits.MAX_DATA_FILE_BYTES // limits.MIB
                raise InputError(f"the uncompressed archive is over the limit of {limit:,} MiB.", path)
            return {member.filename.lower(): archive.read(member) for member in members}
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(f"cannot be unzipped ({error}). Unpack it, and name its files.", path) from None
