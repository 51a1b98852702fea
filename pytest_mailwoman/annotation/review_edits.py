"""Convert the annotations in a `review.csv` into edits of a collection's rows."""

from collections import Counter
from collections.abc import Container, Sequence
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_mailwoman.address.alignment import align_values
from pytest_mailwoman.address.labels import IGNORE_TAG, OTHER_TAG, parse_gold_components
from pytest_mailwoman.address.normalization import tokenize_text
from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import fold_value
from pytest_mailwoman.collection.manifest import CorrectionAnnotation, LabelCorrection
from pytest_mailwoman.collection.rows import Collection, Row, find_unlabelled_words
from pytest_mailwoman.report.review import (
    ANNOTATION_COLUMN,
    DROP_ANNOTATION,
    PARSE_COLUMN_BY_ANNOTATION,
    UNLISTED_ROW_CHANGE,
    ReviewCells,
    build_address_key,
    format_parse_cell,
    parse_components_cell,
    read_review_spreadsheet,
)
from pytest_mailwoman.scoring.span_errors import fold_parse_for_row

_ANNOTATION_SYNTAX_HINT = (
    "Write label, baseline, candidate, drop, or a parse such as `street: Mill Lane | locality: Stowe`."
)
_MAX_ERRORS_SHOWN = 20


class RowLocation(NamedTuple):
    collection_index: int
    row_index: int


class RowEdit(NamedTuple):
    old: Row
    new: Row | None
    """None if the row is dropped."""
    annotation: CorrectionAnnotation

    @property
    def correction(self) -> LabelCorrection:
        old, after = self.old, self.new.gold.all_values(self.old.raw) if self.new else None
        return LabelCorrection(old.country, old.raw, old.id, self.annotation, old.gold.all_values(old.raw), after)


@dataclass
class ReviewEdits:
    edits: dict[RowLocation, RowEdit] = field(default_factory=dict)
    unchanged_count: int = 0
    """The number of annotations that the labels already match."""
    other_collection_count: int = 0
    """The number of annotations of rows that the run read from another collection."""
    annotated_addresses: set[tuple[str, str]] = field(default_factory=set)
    """The `build_address_key` of each annotated row, whether or not its label changes."""


def read_review_edits(
    path: Path, collections: Sequence[Collection], run_addresses: Container[tuple[str, str]]
) -> ReviewEdits:
    """Convert every annotation at `path` into edits, or raise one `InputError` that lists the invalid ones.

    An annotation of a row that `collections` lack is only counted, if its address key is in `run_addresses`.
    """
    spreadsheet = read_review_spreadsheet(path, files.read_file_bytes(path))
    rows_by_address: dict[tuple[str, str], dict[RowLocation, Row]] = {}
    for collection_index, collection in enumerate(collections):
        for row_index, row in enumerate(collection.rows):
            address = build_address_key(row.country, row.raw)
            rows_by_address.setdefault(address, {})[RowLocation(collection_index, row_index)] = row
    dropped = {
        build_address_key(change.country, change.raw)
        for collection in collections
        for revision in collection.revisions
        for change in revision.changes
        if change.after is None
    }
    result, errors = ReviewEdits(), []
    first_edits: dict[RowLocation, tuple[int, Row | None]] = {}
    for line, cells in spreadsheet.rows:
        address = build_address_key(cells["country"], cells["raw"])
        annotation = cells.get(ANNOTATION_COLUMN, "").strip()
        is_drop = annotation.lower() == DROP_ANNOTATION
        if address == ("COUNTRY", "raw"):
            continue  # concatenated spreadsheets repeat their header
        if annotation:
            result.annotated_addresses.add(address)
        rows_by_location = rows_by_address.get(address, {})
        rows = list(rows_by_location.values())
        rows = [row for row in rows if row.raw == cells["raw"]] or rows
        try:
            if not annotation:
                if rows and address not in dropped and cells.get("change") != UNLISTED_ROW_CHANGE:
                    _require_expected_label(rows, cells)
            elif not rows and address in run_addresses and address not in dropped:
                result.other_collection_count += 1
            elif is_drop and address in dropped and not _filter_by_expected_label(rows, cells):
                result.unchanged_count += 1
            else:
                for edit in _build_row_edits(rows, cells, annotation):
                    location = next(key for key, row in rows_by_location.items() if row == edit.old)
                    first_line, new_row = first_edits.setdefault(location, (line, edit.new))
                    if new_row != edit.new:
                        raise ValueError(f"line {first_line} annotates the same row differently. Keep one.")
                    if edit.new is not edit.old:
                        result.edits[location] = edit
                    elif first_line == line:
                        result.unchanged_count += 1
        except ValueError as error:
            errors.append(str(InputError(str(error), path, line)))
    if len(errors) > _MAX_ERRORS_SHOWN:
        errors[_MAX_ERRORS_SHOWN:] = [f"and {len(errors) - _MAX_ERRORS_SHOWN:,} more."]
    if errors:
        raise InputError("\n".join(errors))
    if not result.edits and not result.unchanged_count:
        raise InputError(f"no row is annotated under `{ANNOTATION_COLUMN}`. {_ANNOTATION_SYNTAX_HINT}", path)
    return result


def _build_row_edits(rows: list[Row], cells: ReviewCells, annotation: str) -> list[RowEdit]:
    """Apply one annotation to the `rows` that have its address. An edit whose `new` is its `old` changes nothing."""
    if not rows:
        raise ValueError(
            f"the collection has no row {cells['raw']!r} in {cells['country']!r}. Give the collection that "
            "the run read. If the text was changed or garbled, restore it, and save as CSV UTF-8 or .xlsx."
        )
    if annotation.lower() == DROP_ANNOTATION:
        return [RowEdit(row, None, "drop") for row in _require_expected_label(rows, cells)]
    column = PARSE_COLUMN_BY_ANNOTATION.get(annotation.lower())
    cell = cells.get(column, "") if column else annotation
    if column == "expected":
        return [RowEdit(row, row, "written") for row in _require_expected_label(rows, cells)]
    if column and not cell.strip():
        raise ValueError(f"the {column} has no parse here. Write out the correct parse, or drop the row.")
    if not _filter_by_expected_label(rows, cells):
        applied_edits = [RowEdit(row, row, "written") for row in rows if _matches_label(row, cell)]
        if applied_edits:  # an earlier version applied this annotation
            return applied_edits
    relabelled = [(row, _relabel_row(row, cell)) for row in _require_expected_label(rows, cells)]
    return [RowEdit(row, new_row, _identify_parse_origin(new_row, cells, column)) for row, new_row in relabelled]


def _identify_parse_origin(new_row: Row, cells: ReviewCells, column: str | None) -> CorrectionAnnotation:
    """Return the model whose parse the new label is, even if it was typed by hand, or else `written`."""
    if column == "baseline":
        return "baseline"
    if column == "candidate" or _matches_label(new_row, cells.get("candidate", "")):
        return "candidate"
    return "baseline" if _matches_label(new_row, cells.get("baseline", "")) else "written"


def _filter_by_expected_label(rows: list[Row], cells: ReviewCells) -> list[Row]:
    """Return the `rows` whose label matches the `expected` cell: all, if it is blank, as in a line added by hand."""
    expected = cells.get("expected", "").strip()
    return [row for row in rows if not expected or _matches_label(row, expected)]


def _require_expected_label(rows: list[Row], cells: ReviewCells) -> list[Row]:
    """Return the `rows` that match the `expected` cell. Raise a `ValueError` if there are none."""
    if matches := _filter_by_expected_label(rows, cells):
        return matches
    raise ValueError(
        f"`expected` is not the row's label, which is `{format_parse_cell(rows[0].raw, rows[0].gold)}`. If it "
        f"is your correction, move it to `{ANNOTATION_COLUMN}`. Otherwise give the version that the run read, "
        "with the spec's `--labels` and `--street-convention`."
    )


def _matches_label(row: Row, cell: str) -> bool:
    """Return whether `cell` is the row's label, either as scored or as stored, which release 0.1.0 displayed."""
    label_cells = (format_parse_cell(row.raw, parse) for parse in (row.gold, fold_parse_for_row(row, row.gold)))
    labels = [_parse_normalized_values(row.raw, label_cell) for label_cell in label_cells]
    return _parse_normalized_values(row.raw, cell) in labels


def _parse_normalized_values(text: str, cell: str) -> list[tuple[str, str]]:
    return [(tag, fold_value(value)) for tag, value in parse_components_cell(text, cell)]


def _relabel_row(row: Row, cell: str) -> Row:
    """Return `row` with the label in `cell`: itself if unchanged. An invalid label is a `ValueError`."""
    pairs = parse_components_cell(row.raw, cell)
    if not pairs:
        raise ValueError(f"{cell!r} is not a valid annotation. {_ANNOTATION_SYNTAX_HINT}")
    gold = parse_gold_components(row.raw, pairs)
    if gold.unplaced:
        tag, value = gold.unplaced[0]
        problem = f"the {tag} {value!r} is not in {row.raw!r}, or overlaps another component."
        raise ValueError(f"{problem} Copy it from the text.")
    if not gold.spans or any(span.tag == OTHER_TAG for span in gold.spans):
        raise ValueError("the parse cannot be scored. Give each component a tag, or drop the row.")
    gold = fold_parse_for_row(row, _preserve_offsets(row, gold, pairs))
    if gold.spans == row.gold.spans and not row.partial:
        return row
    new_row = replace(row, gold=gold, partial=False, label_fault="", complete=True)
    allowed_words = Counter(word for tag, value in pairs if tag == IGNORE_TAG for word in tokenize_text(value))
    if not row.partial:
        allowed_words.update(find_unlabelled_words(row))
    if unlabelled := " ".join((Counter(find_unlabelled_words(new_row)) - allowed_words).elements()):
        raise ValueError(
            f"the parse leaves {unlabelled!r} unlabelled. Write it out with a tag for that, or with "
            f"`| {IGNORE_TAG}: {unlabelled}` if it should have none."
        )
    return new_row


def _preserve_offsets(row: Row, gold: Parse, pairs: list[tuple[str, str]]) -> Parse:
    """Return `gold` with offsets if `row` has them. The order of `pairs` disambiguates a value that occurs twice."""
    values = gold.values(row.raw)
    if not align_values(row.raw, sorted(values)).is_ambiguous:
        return replace(gold, by_value=row.gold.by_value)
    written_pairs = [(tag, value) for tag, value in pairs if tag != IGNORE_TAG]
    if [fold_value(value) for _, value in written_pairs] != [fold_value(value) for _, value in values]:
        return gold
    spans = (span._replace(tag=tag) for span, (tag, _) in zip(gold.spans, written_pairs, strict=True))
    return Parse(tuple(spans))
