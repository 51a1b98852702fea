"""Detect the format of a rows file, and read its rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pytest_mailwoman.address.labels import LabelMap
from pytest_mailwoman.address.spans import STREET_TAGS
from pytest_mailwoman.base import files
from pytest_mailwoman.base.readers import (
    JsonLinesFile,
    Record,
    RowErrorHandler,
    TextFile,
    is_workbook,
    normalize_filename,
    raise_row_error,
)
from pytest_mailwoman.collection.formats.columns import LabelTableReader
from pytest_mailwoman.collection.formats.frozen import find_frozen_manifest, read_frozen_manifest, read_frozen_rows
from pytest_mailwoman.collection.formats.records import parse_json_record, try_decode_row
from pytest_mailwoman.collection.formats.tokens import (
    is_conll_file,
    is_libpostal_file,
    iter_conll_records,
    iter_libpostal_records,
    iter_usaddress_records,
    parse_conll_record,
    parse_libpostal_record,
    parse_usaddress_record,
)
from pytest_mailwoman.collection.grouping import rename_cross_country_groups
from pytest_mailwoman.collection.manifest import StreetConvention, resolve_street_convention
from pytest_mailwoman.collection.rows import Row

_CONLL_SUFFIXES = (".conll", ".iob", ".bio")
ROWS_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".xlsx", ".xml", *_CONLL_SUFFIXES)
"""Each may be followed by `.gz`."""

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
"""The last three are listed only so that they are rejected as unsupported workbooks."""
_MIN_SPLIT_STREET_RATE = 0.25


@dataclass(frozen=True)
class ReadOptions:
    """Settings that a rows file does not declare itself."""

    country: str | None = None
    label_map: LabelMap = field(default_factory=dict)
    street_convention: Mapping[str, StreetConvention] = field(default_factory=dict)
    """The convention by `source:NAME` and by country, with `*` as the default."""
    encoding: str | None = None
    """The encoding of a file that is not Unicode."""


def is_rows_file(path: Path) -> bool:
    """Return whether the suffix of `path` is in `ROWS_FILE_SUFFIXES`. The file is not opened."""
    return normalize_filename(path).suffix in ROWS_FILE_SUFFIXES


def read_rows_file(
    path: Path, options: ReadOptions, on_row_error: RowErrorHandler = raise_row_error
) -> tuple[list[Row], str]:
    """Return a file's rows in order, with only their declared groups, and the hash of the bytes that were read."""
    suffix = normalize_filename(path).suffix

    def parse_records(records: Iterable[tuple[int, Row | Record]], parse_record: Callable[..., Row]) -> list[Row]:
        convert = partial(parse_record, country=options.country, label_map=options.label_map)
        return _convert_records(records, convert, path, options, on_row_error)

    with files.wrap_memory_errors(path):
        if manifest_path := find_frozen_manifest(path):
            manifest = read_frozen_manifest(manifest_path)
            rows = read_frozen_rows(manifest, manifest_path, options.country)
            rename_cross_country_groups(rows)
            for row in rows:
                _fill_missing_convention(row, options)
            return rows, manifest.rows_file.sha256
        if suffix not in (*_TABLE_SUFFIXES, *_CONLL_SUFFIXES, ".xml"):
            records = JsonLinesFile(path, on_row_error, options.encoding)
            items = records if options.label_map else records.iter_with_fast_path(try_decode_row, '"spans"')
            return parse_records(items, parse_json_record), records.sha256
        file = TextFile(path, options.encoding)
        may_be_token_file = suffix in _TABLE_SUFFIXES and not is_workbook(file.read_signature())
        if suffix == ".xml":
            rows = parse_records(iter_usaddress_records(file), parse_usaddress_record)
        elif suffix in _CONLL_SUFFIXES or (may_be_token_file and is_conll_file(file)):
            rows = parse_records(iter_conll_records(file), parse_conll_record)
        elif may_be_token_file and is_libpostal_file(file):
            rows = parse_records(iter_libpostal_records(file), parse_libpostal_record)
        else:
            table = LabelTableReader(path, options.country, options.label_map)
            table_records = table.iter_records(file, on_row_error)
            rows = _convert_records(table_records, table.parse_record, path, options, on_row_error)
            table.reject_unmapped_label_columns(rows)
        return rows, file.sha256


def infer_street_conventions(rows: list[Row]) -> dict[str, StreetConvention]:
    """Infer each country's convention: `split` if at least `_MIN_SPLIT_STREET_RATE` of its streets have parts."""
    totals: Counter[str] = Counter()
    split_counts: Counter[str] = Counter()
    for (country, spans), count in Counter([(row.country, row.gold.spans) for row in rows]).items():
        if street_tags := STREET_TAGS.intersection([span.tag for span in spans]):
            totals[country] += count
            split_counts[country] += count * (street_tags != {"street"})
    return {
        country: "split" if split_counts[country] >= _MIN_SPLIT_STREET_RATE * total else "folded"
        for country, total in totals.items()
    }


def _convert_records(
    records: Iterable[tuple[int, Row | Record]],
    convert: Callable[[Record], Row],
    path: Path,
    options: ReadOptions,
    on_row_error: RowErrorHandler,
) -> list[Row]:
    """Convert records to rows with their file, line and convention. All of `adversarial.*` is adversarial."""
    rows = []
    filename = str(path)
    is_adversarial = normalize_filename(path).stem == "adversarial"
    for line, record in records:
        try:
            row = record if isinstance(record, Row) else convert(record)
        except ValueError as error:
            on_row_error(str(error), path, line)
            continue
        row.file, row.line = filename, line
        row.adversarial |= is_adversarial
        if options.street_convention:
            _fill_missing_convention(row, options)
        rows.append(row)
    return rows


def _fill_missing_convention(row: Row, options: ReadOptions) -> None:
    if row.street_convention is None:
        row.street_convention = resolve_street_convention(options.street_convention, row.source, row.country)
