"""Read a corpus with the readers of a collection. JSON Lines and Parquet are streamed, and may be unlabelled."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from pytest_mailwoman.address.countries import NO_COUNTRY, parse_country_code
from pytest_mailwoman.address.spans import STREET_TAGS, Parse
from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import JsonLinesFile, Record, normalize_filename
from pytest_mailwoman.collection.formats import ReadOptions, read_rows_file
from pytest_mailwoman.collection.formats.records import ROW_RECORD_FIELDS, parse_json_record
from pytest_mailwoman.collection.rows import Row

ID_FIELDS = ("id", "source_id")
GROUP_FIELDS = ("group", "synth_base_id", "seed_source_id")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LABEL_FIELDS = frozenset({
    "spans", "components", "gold", "span_tags", "expected", "expect", "entities", "label", "labels", "annotations",
    "completions", "tags", "ner_tags", "road", *STREET_TAGS,
})  # fmt: skip
"""The fields that may contain labels, including those that no reader supports, so that they are reported."""
_PARQUET_COLUMNS = ROW_RECORD_FIELDS | _LABEL_FIELDS | {*ID_FIELDS, *GROUP_FIELDS, "text", "data", "meta", "answer"}
_PARQUET_BATCH_SIZE = 256
_NO_LABELS = Parse(())


class CorpusOptions(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """Settings that the shards do not declare themselves. An audit stores them."""

    text_field: str = "raw"
    label_map: dict[str, str] = {}
    encoding: str | None = None


class Corpus(NamedTuple):
    shards: Sequence[Path]
    options: CorpusOptions

    def iter_rows(self) -> Iterator[Row]:
        """Yield every row, ungrouped. `label_fault` is the cause if its labels could not be read."""
        for shard in self.shards:
            for row in _iter_shard_rows(shard, self.options):
                if row.gold is not _NO_LABELS:
                    row.label_fault = ""  # labels that are incomplete were still read
                yield row


def _iter_shard_rows(path: Path, options: CorpusOptions) -> Iterator[Row]:
    suffix, filename = normalize_filename(path).suffix, str(path)
    if suffix == ".parquet":
        records: Iterator[tuple[int, Record]] = enumerate(_iter_parquet_records(path, options.text_field), 1)
    elif suffix in _JSON_SUFFIXES:
        records = iter(JsonLinesFile(path, encoding=options.encoding, has_row_limit=False))
    else:
        yield from read_rows_file(path, ReadOptions(NO_COUNTRY, options.label_map, encoding=options.encoding))[0]
        return
    for line, record in records:
        try:
            row = _parse_corpus_record(record, options)
        except ValueError as error:
            raise InputError(str(error), path, line) from None
        row.file, row.line = filename, line
        yield row


def _parse_corpus_record(record: Record, options: CorpusOptions) -> Row:
    """Parse a record as an import does. If it has no readable labels, keep its text and identifiers."""
    text = record.get(options.text_field)
    has_labels, has_canonical_names = _inspect_field_names(tuple(record))
    if not has_canonical_names:
        record = {name.strip().lower(): value for name, value in record.items()}
    if text is None and options.text_field == "raw":
        text = record.get("raw", record.get("input"))
    country = _parse_optional_country(str(record.get("country") or ""))
    label_fault = ""
    if has_labels:
        overrides: Record = {"country": country} if "country" in record else {}
        is_export = options.text_field == "text" and record.keys().isdisjoint(
            ("raw", "components", "gold", "span_tags")
        )
        if text is not None and not is_export:
            overrides["raw"] = text
        try:
            return parse_json_record(record | overrides, country=NO_COUNTRY, label_map=options.label_map)
        except ValueError as error:
            label_fault = str(error)
            if (text := record.get("text") if text is None else text) is None and "data" in record:
                raise
    if not isinstance(text, str):
        cause = f"the row has no text in `{options.text_field}`."
        raise ValueError(f"{cause} Name the address's field with `--text-field`.")
    return Row(text, country, _NO_LABELS, source=str(record.get("source") or ""), extra=record, label_fault=label_fault)


@lru_cache(maxsize=1024)
def _inspect_field_names(names: tuple[str, ...]) -> tuple[bool, bool]:
    """Return whether any of `names` is a label field, and whether all are trimmed and lowercase."""
    canonical_names = tuple(name.strip().lower() for name in names)
    return not _LABEL_FIELDS.isdisjoint(canonical_names), canonical_names == names


@lru_cache(maxsize=1024)
def _parse_optional_country(code: str) -> str:
    """Return the country's code, or else `NO_COUNTRY`, with which a row can match one of any country."""
    try:
        return parse_country_code(code)
    except ValueError:
        return NO_COUNTRY


def _iter_parquet_records(path: Path, text_field: str) -> Iterator[Record]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError("Parquet needs pyarrow. Run: pip install pyarrow", path) from None
    try:
        with (
            files.wrap_memory_errors(path),
            parquet.ParquetFile(path, buffer_size=limits.MIB, pre_buffer=False) as shard,
        ):
            names = shard.schema_arrow.names
            columns = [
                name for name in names if name == text_field or name.strip().lower() in _PARQUET_COLUMNS
            ] or names
            for row_group in map(shard.metadata.row_group, range(shard.num_row_groups)):
                for column in map(row_group.column, range(row_group.num_columns)):
                    if column.path_in_schema in columns:
                        _validate_row_size(column.total_uncompressed_size, row_group.num_rows, path)
            for batch in shard.iter_batches(_PARQUET_BATCH_SIZE, columns=columns, use_threads=False):
                _validate_row_size(batch.nbytes, batch.num_rows, path)
                records = batch.to_pylist()
                if any(column.null_count for column in batch.columns):  # a null is a field that the row lacks
                    records = [
                        {name: value for name, value in record.items() if value is not None} for record in records
                    ]
                yield from records
    except (ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"not Parquet ({error}). Check that the file is not truncated.", path) from None


def _validate_row_size(byte_count: int, row_count: int, path: Path) -> None:
    if byte_count > max(row_count, 1) * limits.MAX_LINE_BYTES:
        raise InputError(f"a row is over the limit of {limits.MAX_LINE_BYTES:,} bytes. Remove it.", path)
