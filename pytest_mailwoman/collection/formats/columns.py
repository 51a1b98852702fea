"""Read a table with one column per label. An unmapped label column is an error, since it would distort scores."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import msgspec

from pytest_mailwoman.address.labels import BUILTIN_LABEL_MAPS, IGNORE_TAG, LabelMap, merge_adjacent_spans
from pytest_mailwoman.address.normalization import tokenize_text
from pytest_mailwoman.address.spans import TAGS
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import Record, RowErrorHandler, TextFile, normalize_column_name, read_table
from pytest_mailwoman.collection.formats.records import ROW_RECORD_FIELDS, parse_row_record
from pytest_mailwoman.collection.formats.tokens import parse_deepparse_spans
from pytest_mailwoman.collection.rows import Row, find_unlabelled_words

_ADDRESS_COLUMNS = ("raw", "input", "full_address", "address", "text")
_NATIVE_FIELD_COLUMNS = ("id", "group", "source", "tasks", "adversarial", "partial", "street_convention", "lat", "lon")
_FIELD_BY_COLUMN = {name: name for name in _NATIVE_FIELD_COLUMNS} | {
    "country_code": "country",
    "region_code": "region",
    "record_id": "id",
    "group_id": "group",
    "task": "tasks",
    "latitude": "lat",
    "longitude": "lon",
    "lng": "lon",
}
_TAG_BY_COLUMN_ALIAS = {
    **dict.fromkeys(("city", "town"), "locality"),
    **dict.fromkeys(("state", "province"), "region"),
    **dict.fromkeys(("zip", "zip_code", "zipcode", "postal_code", "post_code"), "postcode"),
}
_LABEL_MAP_BY_SIGNATURE_COLUMN = {"road": "libpostal", "addressnumber": "usaddress"}
_TOKEN_TAGS_COLUMN = "tags"
_TYPO_SIMILARITY_CUTOFF = 0.85
_LABEL_MAP_ADVICE = "Rename it, or give it a tag or `ignore` in a label map."


@dataclass(frozen=True)
class _ColumnSchema:
    column_by_field: dict[str, str]
    tag_by_column: dict[str, str]
    unmapped_columns: list[str]
    has_multicolumn_components: bool
    """Whether several columns form one component, as usaddress's `OccupancyType` and `OccupancyIdentifier` do."""
    has_token_tags: bool = False
    """Whether one column lists a tag for each word, as in deepparse's format."""


class LabelTableReader:
    def __init__(self, path: Path, country: str | None, label_map: LabelMap):
        self._path, self._country = path, country
        self._label_map = {normalize_column_name(label): tag for label, tag in label_map.items()}
        self._schema: _ColumnSchema | None = None

    def iter_records(self, file: TextFile, on_row_error: RowErrorHandler) -> Iterator[tuple[int, Record]]:
        columns = {*TAGS, *_FIELD_BY_COLUMN, *_TAG_BY_COLUMN_ALIAS, *_LABEL_MAP_BY_SIGNATURE_COLUMN, _TOKEN_TAGS_COLUMN}
        columns.update(self._label_map)
        return read_table(
            file,
            self._path,
            lambda names: any(name in _ADDRESS_COLUMNS for name in names) and not columns.isdisjoint(names),
            "a column of addresses, named `raw` or `address`, and a column for each label",
            on_row_error,
        )

    def parse_record(self, cells: Record) -> Row:
        """Convert one table row to a `Row`. The first call infers the schema from the column names."""
        schema = self._schema = self._schema or self._infer_schema(cells)
        record = {field: cells[name] for field, name in schema.column_by_field.items()}
        values = [(tag, cells[name]) for name, tag in schema.tag_by_column.items() if cells[name]]
        code = "" if "country" in record else cells.get("country", "").strip()
        if schema.has_token_tags:
            spans = parse_deepparse_spans(record["raw"], cells[_TOKEN_TAGS_COLUMN], self._label_map)
            row = parse_row_record(record | {"spans": spans}, country=code or self._country)
        elif re.fullmatch("[A-Za-z]{2}", code):
            row = self._parse_with_country_code(record, values, code)
        elif code and not self._country:
            raise ValueError(
                f"{code!r} is a country's name, not its code. Add a `country_code` column, or give the "
                "country for the whole file."
            )
        else:
            row = parse_row_record(record | {"components": values}, country=self._country)
        if schema.has_multicolumn_components:
            row.gold = msgspec.structs.replace(row.gold, spans=merge_adjacent_spans(row.raw, row.gold.spans))
        row.extra = {name: cells[name] for name in schema.unmapped_columns if cells[name]} or None
        return row

    def reject_unmapped_label_columns(self, rows: list[Row]) -> None:
        """Raise `InputError` for an unmapped column in which most cells contain only unlabelled address words."""
        filled_counts: Counter[str] = Counter()
        label_counts: Counter[str] = Counter()
        for row in rows:
            if row.extra:
                filled_counts.update(row.extra.keys())
                if words := set(find_unlabelled_words(row)):
                    label_counts.update(name for name, cell in row.extra.items() if _has_only_words(cell, words))
        for name, count in label_counts.items():
            if 2 * count > filled_counts[name]:
                cause = f"the column {name!r} contains part of the address, but is not named after a tag."
                raise InputError(f"{cause} {_LABEL_MAP_ADVICE}", self._path)

    def _parse_with_country_code(self, record: Record, values: list[tuple[str, str]], code: str) -> Row:
        """Parse a record whose `country` cell is a code. The code is a label only if it occurs in the text."""
        other_values = [pair for pair in values if pair[0] != "country"]
        row = parse_row_record(record | {"components": other_values}, country=code)
        if code.lower() in find_unlabelled_words(row):
            return parse_row_record(record | {"components": values}, country=code)
        return row

    def _infer_schema(self, first_record: Record) -> _ColumnSchema:
        """Map each column to a field or a tag. Raise `InputError` for conflicting or misspelled names, or no labels."""
        names = list(first_record)
        fields = {"raw": next(name for name in _ADDRESS_COLUMNS if name in names)}
        map_names = (map_name for name, map_name in _LABEL_MAP_BY_SIGNATURE_COLUMN.items() if name in names)
        builtin_map = next((BUILTIN_LABEL_MAPS[map_name] for map_name in map_names), {})
        tag_by_name = {tag: tag for tag in TAGS} | _TAG_BY_COLUMN_ALIAS | dict(builtin_map) | self._label_map
        tags = {name: tag_by_name[name] for name in names if name in tag_by_name and name != fields["raw"]}
        for name in names:
            field = _FIELD_BY_COLUMN.get(name)
            if field and name not in tags and fields.setdefault(field, name) != name:
                raise self._build_conflict_error(fields[field], name)
        self._reject_conflicting_columns(tags, builtin_map.keys() - _TAG_BY_COLUMN_ALIAS.keys() - {"road"})
        unmapped = [name for name in names if name not in tags and name not in fields.values()]
        for name in unmapped:
            if matches := get_close_matches(name, {*TAGS, *_FIELD_BY_COLUMN}, n=1, cutoff=_TYPO_SIMILARITY_CUTOFF):
                raise InputError(f"the column {name!r} is nearly {matches[0]!r}. {_LABEL_MAP_ADVICE}", self._path)
        has_labels = bool(tags.keys() - {"country"})
        has_token_tags = not has_labels and _TOKEN_TAGS_COLUMN in unmapped
        if has_token_tags and "lat" in fields:  # unlabelled places may have an unrelated `tags` column
            has_token_tags = first_record[_TOKEN_TAGS_COLUMN].startswith("[")
        if has_token_tags:
            unmapped.remove(_TOKEN_TAGS_COLUMN)
        elif not has_labels and "lat" not in fields:
            raise InputError("no column is named after a tag. Rename them, or give a label map.", self._path)
        libpostal_map = BUILTIN_LABEL_MAPS["libpostal"]
        is_libpostal = builtin_map is libpostal_map or self._label_map == libpostal_map
        return _ColumnSchema(
            fields,
            {name: tag for name, tag in tags.items() if tag != IGNORE_TAG},
            [name for name in unmapped if name not in ROW_RECORD_FIELDS | {"expected", "expect"}],
            has_multicolumn_components=not is_libpostal and len(set(tags.values())) < len(tags),
            has_token_tags=has_token_tags,
        )

    def _reject_conflicting_columns(self, tags: dict[str, str], subcomponent_columns: set[str]) -> None:
        """Raise `InputError` if two columns, such as `locality` and `city`, have one tag without a label map."""
        columns: dict[str, str] = {}
        for name, tag in tags.items():
            is_exempt = name in subcomponent_columns or name in self._label_map
            if not is_exempt and columns.setdefault(tag, name) != name:
                raise self._build_conflict_error(columns[tag], name)

    def _build_conflict_error(self, first_name: str, name: str) -> InputError:
        cause = f"the column {name!r} has the same meaning as {first_name!r}."
        return InputError(f"{cause} {_LABEL_MAP_ADVICE}", self._path)


def _has_only_words(cell: str, words: set[str]) -> bool:
    tokens = tokenize_text(cell)
    return bool(tokens) and words.issuperset(tokens)
