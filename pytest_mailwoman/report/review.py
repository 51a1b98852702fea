"""Read and write `review.csv`, preserving its annotations and escaping cells that a spreadsheet would interpret."""

import codecs
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.analysis.label_noise import rank_by_label_noise
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import normalize_column_name, open_spreadsheet, read_raw_table
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes
from pytest_mailwoman.scoring.span_errors import fold_parse_for_row

ReviewCells = dict[str, str]
REVIEW_COLUMNS = ("change", "id", "country", "raw", "expected", "baseline", "candidate", "decides", "doubt")
ANNOTATION_COLUMN = "right"
"""The column that a reviewer fills in for `mw-eval collection relabel`."""
DROP_ANNOTATION = "drop"
PARSE_COLUMN_BY_ANNOTATION = {
    "label": "expected",
    "expected": "expected",
    "baseline": "baseline",
    "candidate": "candidate",
}
"""Maps each annotation that declares a parse correct to the column that holds that parse."""
UNLISTED_ROW_CHANGE = "marked earlier"

# A spreadsheet configured with another delimiter also starts a cell after that delimiter.
_CELL_START_REGEX = r"(^|[;\t\r\n])"
_INTERPRETED_PREFIX_REGEX = r"""(?=[ "]*[-=+@'＝＋－＠]|\d[-\d .,/:eE]*\Z)"""
_NEEDS_ESCAPE_PATTERN = re.compile(_CELL_START_REGEX + _INTERPRETED_PREFIX_REGEX)
_ESCAPE_PREFIX_PATTERN = re.compile(_CELL_START_REGEX + "'" + _INTERPRETED_PREFIX_REGEX)
_TAG_PREFIX_PATTERN = re.compile(r"(?:^|\|)\s*([A-Za-z_ -]+):")
_ROW_IDENTITY_COLUMNS = ("id", "country", "raw", "expected")


def write_spreadsheet_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 with a byte order mark, without which Excel garbles accents. Only `str` cells are escaped."""
    with files.open_atomic_writer(path) as stream:
        stream.write(codecs.BOM_UTF8 + _encode_csv_line(header))
        for row in rows:
            stream.write(_encode_csv_line([escape_cell(cell) if isinstance(cell, str) else str(cell) for cell in row]))


def _encode_csv_line(cells: Iterable[str]) -> bytes:
    """Encode one line as `csv.writer` does, in a third of the time."""
    quoted = [
        '"' + cell.replace('"', '""') + '"' if "," in cell or '"' in cell or "\n" in cell or "\r" in cell else cell
        for cell in cells
    ]
    return (",".join(quoted) + "\r\n").encode("utf-8", "backslashreplace")


def escape_cell(cell: str) -> str:
    """Insert an apostrophe before any text that a spreadsheet would convert to a formula, a number or a date."""
    if (not cell or cell[0].isalpha()) and ";" not in cell and cell.isprintable():  # the common, fast path
        return cell
    return _NEEDS_ESCAPE_PATTERN.sub(r"\1'", cell)


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`."""
    return _ESCAPE_PREFIX_PATTERN.sub(r"\1", cell)


class ReviewSpreadsheet(NamedTuple):
    annotation_columns: list[str]
    """The columns that a reviewer fills in: those not in `REVIEW_COLUMNS`."""
    rows: list[tuple[int, ReviewCells]]
    """Each row with its line number."""


def _iter_review_rows(outcomes: ExactMatchOutcomes) -> Iterator[Sequence[object]]:
    """Yield `REVIEW_COLUMNS` for each row that either model missed. Disputed labels are ranked by label noise."""
    for change, indices in outcomes.indices_by_change.items():
        is_disputed = change == "agree against label"
        reasons = rank_by_label_noise(outcomes, indices) if is_disputed else dict.fromkeys(indices, "")
        for index, reason in reasons.items():
            row = outcomes.rows[index]
            expected = format_parse_cell(row.raw, fold_parse_for_row(row, row.gold))
            baseline, candidate = [
                expected if parse == row.gold else format_parse_cell(row.raw, fold_parse_for_row(row, parse))
                for parse in (outcomes.baseline[index], outcomes.candidate[index])
            ]
            yield change, row.id, row.country, row.raw, expected, baseline, candidate, row.decides, reason


def format_parse_cell(text: str, parse: Parse) -> str:
    return " | ".join([f"{tag}: {value}" for tag, value in parse.values(text)])


def parse_components_cell(text: str, cell: str) -> list[tuple[str, str]]:
    """Parse `street: Mill Lane | locality: Stowe` into (tag, value) pairs. Any other format gives an empty list."""
    matches = [match for match in _TAG_PREFIX_PATTERN.finditer(cell) if not match.start() or match[0] not in text]
    if not matches or cell[: matches[0].start()].strip():
        return []
    ends = [*(match.start() for match in matches[1:]), len(cell.rstrip("| "))]
    return [
        (normalize_column_name(match[1]), cell[match.end() : end].strip())
        for match, end in zip(matches, ends, strict=True)
    ]


def build_address_key(country: str, raw: str) -> tuple[str, str]:
    """Return a lookup key that is stable when a spreadsheet trims the text or changes its line breaks."""
    return country.strip().upper(), " ".join(unicodedata.normalize("NFC", raw).split())


def read_review_spreadsheet(path: Path, data: bytes) -> ReviewSpreadsheet:
    """Parse `data` in any format that a spreadsheet saves. A column without a unique name is named by its number."""
    expected_columns = "the columns `raw` and `country`, as the review.csv of a run has them"
    table = read_raw_table(open_spreadsheet(data, path), path, {"raw", "country"}.issubset, expected_columns)
    raw_rows = list(table.rows)
    width = max((len(cells) for _, cells in raw_rows), default=0)
    names: list[str] = []
    for number, cell in enumerate(table.header + [""] * (width - len(table.header)), 1):
        normalized = normalize_column_name(cell)
        name = normalized if normalized in (*REVIEW_COLUMNS, ANNOTATION_COLUMN) else cell.strip()
        names.append(name if name and name not in names else f"column {number}")
    rows = [(line, dict(zip(names, map(unescape_cell, cells), strict=False))) for line, cells in raw_rows]
    defaults = dict.fromkeys(names, "")
    annotation_columns = [name for name in names if name not in REVIEW_COLUMNS]
    return ReviewSpreadsheet(annotation_columns, [(line, defaults | row) for line, row in rows])


def remove_unannotated_review(path: Path) -> None:
    """Delete `path` and its checksum file, unless it was edited or has annotations."""
    if (
        path.is_file()
        and _matches_stored_checksum(path, data := path.read_bytes())
        and not _read_annotated_rows(path, data).rows
    ):
        path.unlink(missing_ok=True)
        _get_checksum_path(path).unlink(missing_ok=True)


def write_review(path: Path, outcomes: ExactMatchOutcomes) -> Path | None:
    """Write the rows to review, keeping the previous file's annotations. Return its backup, if it was edited."""
    data = files.read_file_bytes(path) if path.is_file() else b""
    backup = None
    if data and not _matches_stored_checksum(path, data):
        backup = path.with_stem(f"{path.stem}-kept-{files.hash_bytes(data)[:8]}")
        while backup.exists() and files.read_file_bytes(backup) != data:
            backup = backup.with_stem(f"{backup.stem}-again")
        files.write_atomic(backup, data)
    annotated = _read_annotated_rows(path, data)
    columns = list(dict.fromkeys([ANNOTATION_COLUMN, *annotated.annotation_columns]))
    merged_rows = _merge_annotations(_iter_review_rows(outcomes), columns, [cells for _, cells in annotated.rows])
    write_spreadsheet_csv(path, [*REVIEW_COLUMNS, *columns], merged_rows)
    files.write_atomic(_get_checksum_path(path), files.hash_file(path))
    return backup


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _matches_stored_checksum(path: Path, data: bytes) -> bool:
    checksum_path = _get_checksum_path(path)
    return checksum_path.is_file() and files.read_file_bytes(checksum_path) == files.hash_bytes(data).encode()


def _read_annotated_rows(path: Path, data: bytes) -> ReviewSpreadsheet:
    """Return the annotated columns and rows. An unreadable file has none, and survives only as a backup."""
    try:
        columns, rows = read_review_spreadsheet(path, data)
    except InputError:
        return ReviewSpreadsheet([], [])
    rows = [(line, cells) for line, cells in rows if any(cells[name].strip() for name in columns)]
    return ReviewSpreadsheet([name for name in columns if any(cells[name].strip() for _, cells in rows)], rows)


def _merge_annotations(
    rows: Iterable[Sequence[object]], columns: Sequence[str], annotated: Sequence[ReviewCells]
) -> Iterator[Sequence[object]]:
    """Append annotations to `rows`, matched by address. Annotated rows that are no longer listed come last."""
    if not annotated:
        yield from ((*row, "") for row in rows)
        return
    unmatched: dict[tuple[str, str], list[ReviewCells]] = {}
    for old_row in annotated:
        unmatched.setdefault(build_address_key(old_row["country"], old_row["raw"]), []).append(old_row)
    for row in rows:
        new_row = dict(zip(REVIEW_COLUMNS, map(str, row), strict=True))
        old_rows = unmatched.get(build_address_key(new_row["country"], new_row["raw"]), [])
        if old_row := _find_matching_row(old_rows, new_row):
            old_rows.remove(old_row)
        yield [*row, *_migrate_annotations(old_row, new_row, columns)]
    for old_rows in unmatched.values():
        for old_row in old_rows:
            identity = {name: old_row.get(name, "") for name in _ROW_IDENTITY_COLUMNS}
            new_row = dict.fromkeys(REVIEW_COLUMNS, "") | identity | {"change": UNLISTED_ROW_CHANGE}
            yield [*new_row.values(), *_migrate_annotations(old_row, new_row, columns)]


def _find_matching_row(old_rows: list[ReviewCells], new_row: ReviewCells) -> ReviewCells:
    """Return the best match for `new_row`, or {}. Rows can share an address, so a `drop` requires equal labels."""
    same_label = [row for row in old_rows if row.get("expected", "").split() == new_row["expected"].split()]
    matches = same_label or [
        row for row in old_rows if row.get(ANNOTATION_COLUMN, "").strip().lower() != DROP_ANNOTATION
    ]
    same_id = [row for row in matches if row.get("id") == new_row["id"]]
    return next(iter(same_id or matches), {})


def _migrate_annotations(old_row: ReviewCells, new_row: ReviewCells, columns: Sequence[str]) -> list[str]:
    """Return the annotation cells. A reference to a parse that has since changed is replaced by the old parse."""
    column = PARSE_COLUMN_BY_ANNOTATION.get(old_row.get(ANNOTATION_COLUMN, "").strip().lower())
    if column and old_row.get(column, "").split() != new_row[column].split():
        old_row = old_row | {ANNOTATION_COLUMN: old_row.get(column, "")}
    return [old_row.get(name, "") for name in columns]
