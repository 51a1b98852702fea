"""Stream records from address register files of any size, and map each file's columns to record fields."""

import gzip
import io
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import IO, Any, NamedTuple

import msgspec

from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.readers import (
    RowErrorHandler,
    TextFile,
    check_line_length,
    decode_json_lines,
    decode_stream,
    decompress_stream,
    normalize_column_name,
    normalize_filename,
    read_table,
)

ReadProgressCallback = Callable[[str, int, int], None]

NULL_VALUES = frozenset({"", "-", ".", "n/a", "null", "none", "nan", "unknown", "not stated", "s/d"})
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".psv")
_JSON_SUFFIXES = (".geojson", ".geojsonl", ".geojsonseq", ".json", ".jsonl", ".ndjson")
_DIRECTORY_SUFFIXES = (*_TABLE_SUFFIXES, *_JSON_SUFFIXES, ".xlsx", ".parquet", ".pbf", ".osm", ".zip")
_OSM_SUFFIXES = (".pbf", ".osm", ".xml", ".bz2")
_IGNORED_PATH_PATTERN = re.compile(r"(.*/)?(\.|__macosx/|summary/|readme|licen[cs]e|attribution).*", re.IGNORECASE)
_OPENADDRESSES_PATH_PATTERN = re.compile(r"([a-z]{2})/(?:([a-z]{2,3})/)?[^/]+")
_JSON_DOCUMENT_PATTERN = re.compile(r'\s*(\[|\{\s*$|\{.*?"features"\s*:)')
_EXPECTED_COLUMNS_MESSAGE = (
    "a street or an address line. Name that column with `--column street=NAME` or `--column line=NAME`"
)
_PROGRESS_INTERVAL = 1 << 14
_MAX_CACHED_FACTORIES = 1 << 14


class RegisterRecord(msgspec.Struct, gc=False):
    """A register's raw fields. A missing field is an empty string."""

    house_number: str
    street: str
    line: str
    """The house number and the street in one field."""
    unit: str
    po_box: str
    locality: str
    region: str
    postcode: str
    country: str
    lat: str
    lon: str


class RegisterAddress(msgspec.Struct, gc=False):
    """A record's cleaned address components, with its coordinates as text."""

    country: str
    house_number: str
    street: str
    unit: str
    po_box: str
    locality: str
    cedex: str
    region: str
    postcode: str
    lat: str
    lon: str

    @property
    def identity_key(self) -> str:
        """All fields except the coordinates, joined."""
        return "|".join(msgspec.structs.astuple(self)[:-2])


REGISTER_FIELDS = RegisterRecord.__struct_fields__

ColumnMap = Mapping[str, str]
"""For each field, its space-separated source columns in order of preference. `a+b` joins two columns."""

_DEFAULT_COLUMNS: ColumnMap = {
    "house_number": "house_number housenumber number street_number street_no",
    "street": "street street_name road",
    "line": "address1 address_1 address_line_1 street_address",
    "unit": "unit address2 address_2 address_line_2",
    "po_box": "po_box",
    "locality": "postal_city locality city town",
    "region": "region state province state_province",
    "postcode": "postcode postal_code post_code zip zip_code zipcode",
    "country": "country_code country",
    "lat": "lat latitude",
    "lon": "lon lng long longitude",
}


class RegisterFormat(NamedTuple):
    name: str = ""
    signature_columns: str = ""
    """The columns that identify the format."""
    columns: ColumnMap = {}
    """Overrides of `_DEFAULT_COLUMNS`."""
    country: str = ""
    licence: str = ""
    credit: str = ""


OPENADDRESSES_FORMAT = RegisterFormat("openaddresses", "number street unit city district region postcode")
OPENSTREETMAP_FORMAT = RegisterFormat(
    "openstreetmap",
    "addr:housenumber addr:street",
    {
        "house_number": "addr:housenumber",
        "street": "addr:street",
        "unit": "addr:unit",
        "locality": "addr:city",
        "region": "addr:state addr:province",
        "postcode": "addr:postcode",
        "country": "addr:country",
    },
    licence="ODbL 1.0",
    credit="© OpenStreetMap contributors",
)
REGISTER_FORMATS = (
    OPENADDRESSES_FORMAT,
    RegisterFormat("overture", "street number address_levels"),
    RegisterFormat(
        "ban",
        "numero nom_voie nom_commune",
        {"house_number": "numero+rep", "street": "nom_voie", "locality": "nom_commune", "postcode": "code_postal"},
        country="FR",
        licence="Licence Ouverte 2.0",
        credit="Base Adresse Nationale",
    ),
    RegisterFormat(
        "bal",
        "numero voie_nom commune_nom",
        {"house_number": "numero+suffixe", "street": "voie_nom", "locality": "commune_nom"},
        country="FR",
    ),
    RegisterFormat(
        "nad",
        "addno_full stnam_full",
        {"house_number": "addno_full", "street": "stnam_full", "locality": "post_city inc_muni uninc_comm"},
        country="US",
        licence="Public domain",
        credit="National Address Database, US Department of Transportation",
    ),
    OPENSTREETMAP_FORMAT,
)
_OSM_TAGS = " ".join(OPENSTREETMAP_FORMAT.columns.values()).split()


def parse_column_map(options: Iterable[str]) -> dict[str, str]:
    """Parse `--column FIELD=NAME` options. An empty `NAME` means that no column provides the field."""
    column_map = {}
    for option in options:
        field, equals, names = option.partition("=")
        if not equals or (field := normalize_column_name(field)) not in REGISTER_FIELDS:
            suggestion = format_suggestion(field, REGISTER_FIELDS)
            raise InputError(f"write `--column FIELD=NAME`, not {option!r}. {suggestion}")
        column_map[field] = "+".join(map(normalize_column_name, names.split("+")))
    return column_map


def detect_register_format(names: Collection[str]) -> RegisterFormat:
    """Return the first format whose signature columns are all in `names`, or else the default format."""
    for register_format in REGISTER_FORMATS:
        if all(name in names for name in register_format.signature_columns.split()):
            return register_format
    return RegisterFormat()


def resolve_field_columns(names: Collection[str], overrides: ColumnMap) -> dict[str, list[list[str]]]:
    """Return each field's alternatives in `names`, as lists of columns to join."""
    # A column that `overrides` assigns to a field is used for no other field.
    reserved = {name for expression in overrides.values() for name in expression.split("+")}
    column_map = {**_DEFAULT_COLUMNS, **detect_register_format(names).columns, **overrides}
    resolved = {
        field: [
            [name for name in columns if name in names]
            for columns in (expression.split("+") for expression in column_map[field].split())
            if columns[0] in names and (field in overrides or columns[0] not in reserved)
        ]
        for field in REGISTER_FIELDS
    }
    if overrides.get("line") and "street" not in overrides:
        resolved["street"] = []
    if resolved["street"] and not resolved["house_number"]:
        resolved["line"] = resolved["line"] if overrides.get("line") else resolved["street"]
        resolved["street"] = []
    return resolved


def has_address_columns(names: Collection[str], overrides: ColumnMap) -> bool:
    resolved = resolve_field_columns(names, overrides)
    return bool(resolved["street"] or resolved["line"] or resolved["po_box"])


def build_record_factory(names: Sequence[str], overrides: ColumnMap) -> Callable[[list[str]], RegisterRecord]:
    """Return a function that builds a record from one cell per name. It runs per row, so indices are precomputed."""
    blank_index = len(names)
    field_indices, composite_fields = [], []
    for column_lists in resolve_field_columns(names, overrides).values():
        alternatives = [[names.index(name) for name in columns] for columns in column_lists]
        if sum(map(len, alternatives)) > 1:
            composite_fields.append(alternatives)
            field_indices.append(blank_index + len(composite_fields))
        else:
            field_indices.append(alternatives[0][0] if alternatives else blank_index)
    get_fields = itemgetter(*field_indices)

    def build_record(cells: list[str]) -> RegisterRecord:
        cells.append("")
        for alternatives in composite_fields:
            for indices in alternatives:
                value = " ".join([cells[index] for index in indices]).strip()
                if value.lower() not in NULL_VALUES:
                    break
            cells.append(value)
        return RegisterRecord(*get_fields(cells))

    return build_record


class RecordOrigin(NamedTuple):
    """A file and its format, with the default country and region of its records."""

    path: Path
    format: RegisterFormat
    country: str = ""
    region: str = ""


RecordIterator = Iterator[tuple[RecordOrigin, int, RegisterRecord]]


class _StreamedTextFile(TextFile):
    """A `TextFile` over an open stream, such as an archive member, with no limit on the line count."""

    def __init__(self, path: Path, lines: Iterator[str]):
        self.path, self._lines = path, lines

    def read_signature(self) -> bytes:
        return b""

    def iter_lines(self, header_line_count: int = 0) -> Iterator[str]:
        return self._lines


@dataclass
class RegisterReader:
    columns: ColumnMap
    encoding: str | None
    reject: RowErrorHandler
    progress: ReadProgressCallback
    skipped_files: list[Path] = field(default_factory=list)
    """The files of a directory or an archive that are not register files."""

    def read_records(self, path: Path) -> RecordIterator:
        """Yield (origin, line or ordinal, record) from a file, a zip archive or a directory tree."""
        suffix = normalize_filename(path).suffix
        if path.is_dir():
            return self._read_directory(path)
        if suffix == ".xlsx":
            return self._read_table(TextFile(path), "")
        if suffix == ".parquet":
            return self._convert_objects(_iter_parquet_objects(path, self.progress), path)
        if suffix in _OSM_SUFFIXES:
            return self._convert_objects(_iter_osm_objects(path), path)
        return self._read_text_or_zip(path)

    def _read_directory(self, directory: Path) -> RecordIterator:
        for path in sorted(filter(Path.is_file, directory.rglob("*"))):
            if _is_register_file(path.relative_to(directory).as_posix(), _DIRECTORY_SUFFIXES):
                yield from self.read_records(path)
            else:
                self.skipped_files.append(path)

    def _read_text_or_zip(self, path: Path) -> RecordIterator:
        with _wrap_read_errors(path), path.open("rb") as file:
            size = path.stat().st_size

            def report_progress() -> None:
                if size:
                    self.progress(f"Reading {path.name} (MB)", file.tell() // limits.MIB, size // limits.MIB + 1)

            if path.suffix.lower() != ".zip":
                yield from self._read_stream(file, path, "", report_progress)
                return
            archive = zipfile.ZipFile(file)
            for member in archive.infolist():
                if _is_register_file(member.filename, (*_TABLE_SUFFIXES, *_JSON_SUFFIXES)):
                    stream: Any = archive.open(member)
                    yield from self._read_stream(stream, path / member.filename, member.filename, report_progress)
                elif not member.is_dir():
                    self.skipped_files.append(path / member.filename)

    def _read_stream(
        self, stream: io.BufferedReader, path: Path, member: str, report_progress: Callable[[], None]
    ) -> RecordIterator:
        encoding = self.encoding
        try:
            text = decode_stream(decompress_stream(stream), encoding, "")
            encoding = text.encoding
            if normalize_filename(path).suffix in _JSON_SUFFIXES:
                yield from self._convert_objects(self._iter_json_objects(text, path, report_progress), path, member)
            else:
                yield from self._read_table(_StreamedTextFile(path, _iter_lines(text, path, report_progress)), member)
        except UnicodeError, LookupError:
            raise InputError(f"the file is not {encoding} text. Give `--encoding`, such as cp1252.", path) from None

    def _read_table(self, file: TextFile, member: str) -> RecordIterator:
        path = file.path

        def is_header(names: list[str]) -> bool:
            return len(names) > 1 and has_address_columns(names, self.columns)

        build_record = None
        for line, row in read_table(file, path, is_header, _EXPECTED_COLUMNS_MESSAGE, self.reject):
            if build_record is None:
                self._require_overridden_columns(header := list(row), path)
                origin, build_record = _build_origin(path, member, header), build_record_factory(header, self.columns)
            yield origin, line, build_record(list(row.values()))

    def _iter_json_objects(
        self, text: IO[str], path: Path, report_progress: Callable[[], None]
    ) -> Iterator[tuple[int, Any]]:
        """Yield each object of a FeatureCollection or an array with its ordinal, or of JSON Lines with its line."""
        import ijson

        head = ""
        while not head.strip() and (line := text.readline(limits.MAX_LINE_BYTES + 1)):
            head += line
        if not _JSON_DOCUMENT_PATTERN.match(head):
            lines = chain(io.StringIO(head, newline=""), _iter_lines(text, path, report_progress))
            yield from decode_json_lines(lines, path, self.reject)
            return

        def iter_blocks() -> Iterator[bytes]:
            for block in chain([head], iter(partial(text.read, 1 << 16), "")):
                report_progress()
                yield block.encode()

        prefix = "item" if head.lstrip().startswith("[") else "features.item"
        try:
            yield from enumerate(ijson.items(ijson.from_iter(iter_blocks()), prefix, use_float=True), 1)
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"the file is not JSON ({cause}). Check that the file is whole.", path) from None

    def _convert_objects(self, objects: Iterable[tuple[int, Any]], path: Path, member: str = "") -> RecordIterator:
        """Convert objects to records. An object may omit any key, so each key sequence is a separate header."""
        factories: dict[tuple[str, ...], tuple[RecordOrigin, Callable[[list[str]], RegisterRecord]]] = {}
        seen_columns: dict[str, None] = {}
        for number, item in objects:
            fields = _flatten_object(item) if isinstance(item, dict) else {}
            if (keys := tuple(fields)) not in factories:
                if len(factories) > _MAX_CACHED_FACTORIES:
                    factories.clear()
                names = [normalize_column_name(key) for key in keys]
                seen_columns |= dict.fromkeys(names)
                factories[keys] = _build_origin(path, member, names), build_record_factory(names, self.columns)
            origin, build_record = factories[keys]
            yield origin, number, build_record(list(fields.values()))
        if seen_columns:
            self._require_overridden_columns(list(seen_columns), path)
            if not has_address_columns(seen_columns, self.columns):
                header = ", ".join(list(seen_columns)[:20])
                raise InputError(f"the file needs {_EXPECTED_COLUMNS_MESSAGE}. It has {header}.", path)

    def _require_overridden_columns(self, names: list[str], path: Path) -> None:
        for expression in filter(None, self.columns.values()):
            for name in expression.split("+"):
                if name not in names:
                    suggestion = format_suggestion(name, names)
                    raise InputError(f"`--column` names {name!r}, which the file lacks. {suggestion}", path)


def _is_register_file(name: str, suffixes: tuple[str, ...]) -> bool:
    return normalize_filename(Path(name)).suffix in suffixes and not _IGNORED_PATH_PATTERN.fullmatch(name)


def _build_origin(path: Path, member: str, names: list[str]) -> RecordOrigin:
    """Detect the format. OpenAddresses has the country and the region only in the archive path, `member`."""
    register_format = detect_register_format(names)
    if register_format is OPENADDRESSES_FORMAT and (match := _OPENADDRESSES_PATH_PATTERN.fullmatch(member)):
        return RecordOrigin(path, register_format, match[1], (match[2] or "").upper())
    return RecordOrigin(path, register_format, register_format.country)


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise InputError(f"cannot be read ({error}). Check that the file is whole.", path) from None
    except RuntimeError as error:  # an encrypted archive, or an unsupported compression method
        raise InputError(f"cannot be unpacked ({error}). Unpack it, and name its files.", path) from None
    except OSError as error:
        raise files.build_read_error(error, path) from None


def _iter_lines(text: IO[str], path: Path, report_progress: Callable[[], None]) -> Iterator[str]:
    """Yield the lines of `text` while reporting progress. Raise `InputError` for a line over the length limit."""
    for number, line in enumerate(iter(partial(text.readline, limits.MAX_LINE_BYTES + 1), ""), 1):
        check_line_length(line, path, number)
        if not number % _PROGRESS_INTERVAL:
            report_progress()
        yield line


def _flatten_object(item: dict[str, Any]) -> dict[str, str]:
    """Return the scalar values of a nested object by their innermost keys. On a collision, the outermost wins."""
    fields: dict[str, str] = {}
    nested_fields: dict[str, str] = {}
    for key, value in item.items():
        if key == "geometry":
            match value:
                case {"type": "Point", "coordinates": [lon, lat, *_]}:
                    nested_fields |= {"lat": str(lat), "lon": str(lon)}
        elif key == "address_levels":
            nested_fields |= _extract_address_levels(value)
        elif isinstance(value, dict):
            nested_fields = _flatten_object(value) | nested_fields
        elif not isinstance(value, list):
            fields[key] = "" if value is None else str(value)
    return nested_fields | fields


def _extract_address_levels(levels: object) -> dict[str, str]:
    """Convert Overture's `levels`, largest first, and add the signature keys that Overture omits when empty."""
    entries = levels if isinstance(levels, list) else []
    names = [entry.get("value") or "" for entry in entries if isinstance(entry, dict)]
    fields = {"region": names[0] if len(names) > 1 else "", "locality": names[-1] if names else ""}
    return {"address_levels": "", "number": "", "street": ""} | {key: str(name) for key, name in fields.items()}


def _iter_parquet_objects(path: Path, progress: ReadProgressCallback) -> Iterator[tuple[int, Any]]:
    import shapely

    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError("Parquet needs pyarrow. Run: pip install pyarrow", path) from None
    number = 0
    try:
        with _wrap_read_errors(path), path.open("rb") as file:
            table = parquet.ParquetFile(file, buffer_size=limits.MIB, pre_buffer=False)
            names = [name for name in table.schema_arrow.names if name not in ("sources", "bbox")]
            for batch in table.iter_batches(1 << 12, columns=names, use_threads=False):
                for item in batch.to_pylist():
                    if isinstance(item.get("geometry"), bytes):
                        shape = shapely.from_wkb(item["geometry"], on_invalid="ignore")
                        item["geometry"] = shape and shape.__geo_interface__
                    number += 1
                    yield number, item
                progress(f"Reading {path.name}", number, table.metadata.num_rows)
    except ArrowException as error:
        raise InputError(f"cannot be read as Parquet ({error}). Check that the file is whole.", path) from None


def _iter_osm_objects(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each element that has a house number, with its id. A way's coordinates are the mean of its nodes'."""
    try:
        import osmium
    except ImportError:
        raise InputError("OpenStreetMap files need osmium. Run: pip install osmium", path) from None
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            suffix = "".join(path.suffixes[-2:] if path.suffix.lower() in (".gz", ".bz2") else [path.suffix])
            # The path is resolved, since osmium would download a relative name such as `http:x`.
            file = osmium.io.File(path.resolve(), suffix[1:].lower())
            objects = osmium.FileProcessor(file)
            objects.with_locations(f"sparse_file_array,{Path(temporary_directory, 'nodes')}")
            element: Any
            for element in objects.with_filter(osmium.filter.KeyFilter("addr:housenumber")):
                record = {key: element.tags.get(key, "") for key in _OSM_TAGS}
                nodes = [element] if element.is_node() else element.nodes if element.is_way() else []
                if corners := {(node.lat, node.lon) for node in nodes if node.location.valid()}:
                    record["lat"], record["lon"] = map(fmean, zip(*corners, strict=True))
                yield element.id, record
        except (RuntimeError, ValueError) as error:
            raise InputError(f"cannot be read as OpenStreetMap data ({error}). Check the file.", path) from None
