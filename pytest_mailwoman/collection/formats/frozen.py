"""Read a frozen Mailwoman collection: `NAME.rows.jsonl` and its manifest `NAME.json`, in one directory."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from pytest_mailwoman.address.countries import NO_COUNTRY
from pytest_mailwoman.address.spans import TAGS
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.readers import JsonLinesFile, Record
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.collection.rows import Row

_ROWS_SUFFIX = ".rows.jsonl"
_SIDECAR_PATTERN = re.compile(r".*\.(provenance.*|lineage)\.json")
_RESTORE_ADVICE = "Restore it, or freeze a new version."


class _HashedEntry(msgspec.Struct):
    sha256: str


class _RowsFileEntry(_HashedEntry):
    path: str


class _RowEntry(msgspec.Struct, rename={"id": "rowID"}, gc=False):
    id: str
    group: str


class FrozenCollectionId(msgspec.Struct):
    name: str = msgspec.field(name="datasetID")
    version: str

    @property
    def id(self) -> str:
        return f"{self.name}@{self.version}"


class FrozenManifest(FrozenCollectionId, rename="camel"):
    schema_version: Literal[1, 2]
    drawn_from: _HashedEntry
    sampling: dict[str, Any]
    sources: list[str]
    rows_file: _RowsFileEntry
    rows: list[_RowEntry]
    collection_kind: Literal["evaluation", "reserve"] = "evaluation"


def compute_canonical_hash(value: object) -> str:
    return files.hash_bytes(msgspec.json.encode(value, order="sorted"))


def find_frozen_manifest(path: Path) -> Path | None:
    """Return the manifest of the frozen rows file `path`, `path` itself if it is such a manifest, or else None."""
    name = path.name.removesuffix(_ROWS_SUFFIX).removesuffix(".json").removesuffix(".manifest")
    manifests = [path.with_name(name + suffix) for suffix in (".json", ".manifest.json")] if name else []
    if path.name.endswith(_ROWS_SUFFIX):
        return next(filter(Path.is_file, manifests), None)
    return path if path in manifests and path.with_name(name + _ROWS_SUFFIX).is_file() else None


def is_frozen_sidecar(path: Path) -> bool:
    """Return whether `path` is a frozen collection's manifest, audit or lineage file, which contain no rows."""
    return bool(_SIDECAR_PATTERN.fullmatch(path.name)) or find_frozen_manifest(path) == path


def read_frozen_manifest(path: Path) -> FrozenManifest:
    """Read the manifest at `path`. Raise `InputError` unless its content hashes to its `version`."""
    manifest = files.read_json(path, FrozenManifest, "not one of Mailwoman's manifests: {}. " + _RESTORE_ADVICE)
    content = {"drawnFrom": manifest.drawn_from.sha256, "sampling": manifest.sampling, "sources": manifest.sources}
    if manifest.schema_version > 1:
        content["rows"] = manifest.rows_file.sha256
    if (version := compute_canonical_hash(content)[:16]) != manifest.version:
        raise InputError(f"the content hashes to version {version}, not {manifest.version}. {_RESTORE_ADVICE}", path)
    return manifest


def read_frozen_rows(manifest: FrozenManifest, path: Path, country: str | None = None) -> list[Row]:
    """Read and verify the rows of the manifest at `path`, with `country` as the default. Reject a reserve."""
    if manifest.collection_kind == "reserve":
        raise InputError(f"{manifest.id} is a reserve, which must never be scored. Name another.", path)
    rows_path = path.parent / manifest.rows_file.path
    records, rows = JsonLinesFile(rows_path), []
    for line, record in records:
        try:
            row = _parse_frozen_record(record, country or NO_COUNTRY)
        except ValueError as error:
            raise InputError(str(error), rows_path, line) from None
        row.file, row.line = str(rows_path), line
        rows.append(row)
    if records.sha256 != manifest.rows_file.sha256:
        raise InputError(f"the file has changed since {path.name} was made. {_RESTORE_ADVICE}", rows_path)
    if len(rows) != len(manifest.rows):
        raise InputError(f"the manifest lists {len(manifest.rows):,} rows, not {len(rows):,}. {_RESTORE_ADVICE}", path)
    for row, entry in zip(rows, manifest.rows, strict=True):
        if (row.id, row.group) != (entry.id, entry.group.strip()):
            cause = f"{path.name} lists {entry.id!r} in the group {entry.group!r} here."
            raise InputError(f"{cause} {_RESTORE_ADVICE}", rows_path, row.line)
    return rows


def _parse_frozen_record(record: Record, default_country: str) -> Row:
    """Parse a record with any two-letter country, since the file is immutable and gazetteers go beyond ISO."""
    country = record.get("country") or default_country
    if not isinstance(country, str) or not re.fullmatch("[A-Za-z]{2}", country):
        raise ValueError(f"{country!r} is not a country code. Use two letters, or null.")
    for key in ("span_tags", "source", "group"):
        if record.get(key) in (None, ""):
            raise ValueError(f"the row has no `{key}`. Add it, and freeze a new version.")
    row = parse_row_record(record | {"country": NO_COUNTRY})
    for tag in record["span_tags"]:
        if str(tag) not in TAGS:
            raise ValueError(f"unknown tag {tag!r}. {format_suggestion(str(tag), sorted(TAGS))}")
    source_id = record.get("source_id")
    row.id = f"{row.source}:{f'raw-sha256:{files.hash_bytes(row.raw.encode())}' if source_id is None else source_id}"
    row.country = country.upper()
    return row
