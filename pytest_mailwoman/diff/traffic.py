"""Read an application's addresses from a table, JSON Lines or plain text file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pytest_mailwoman.address.labels import validate_address_text
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.readers import (
    JsonLinesFile,
    Record,
    RowErrorHandler,
    TextFile,
    normalize_column_name,
    normalize_filename,
    read_table,
)
from pytest_mailwoman.base.text import format_count

_ADDRESS_COLUMN_NAMES = (
    *("address", "full_address", "fulladdress", "formatted_address", "address_text", "addr"),
    *("raw", "raw_address", "input", "query", "text"),
)
_COMPONENT_COLUMN_PATTERN = re.compile(
    "street|house_number|unit|city|town|locality|state|region|province|zip.*|post.*code"
)
_FOOTER_PATTERN = re.compile(
    r"(grand )?(totals?|sum|count)( (rows|records|addresses))?:? *[\d,. ]*(rows|records|addresses)?"
    r"|\(?[\d,. ]+ (rows?|records?)( affected| selected| returned| exported)?\)?\.?"
    r"|(report )?(exported|generated|printed|created)(:| on | by | at | from | \d).*"
    r"|completion time:.*|\W*end of (report|file|export)\W*",
    re.IGNORECASE,
)
_TOLERATED_REJECTION_COUNT = 3
_MAX_REJECTION_RATE = 0.01
_TABLE_DETECTION_LENGTH = 2_000  # leading characters of a .txt file that `_is_tabular` inspects

NumberedRecords = Iterator[tuple[int, Record]]


@dataclass(frozen=True)
class Traffic:
    name: str
    texts: list[str]
    """The distinct addresses, sorted."""
    occurrence_counts: list[int]
    """The number of occurrences of each of `texts`."""
    blank_count: int
    notes: tuple[str, ...]
    """Notes on the columns that were read and the records that were skipped."""


def read_traffic(path: Path, columns: Sequence[str] = (), encoding: str | None = None) -> Traffic:
    """Read the addresses in `path`, joining `columns` with commas. By default the address column is detected."""
    requested = [normalize_column_name(column) for column in columns]
    skipped = _SkippedRecords(path)
    records = skipped.strip_footer(_read_records(path, requested, encoding, skipped.record_rejection))
    if (first := next(records, None)) is None:
        skipped.enforce_rejection_limit(0)
        raise InputError("the file contains no addresses. Check the export.", path)
    first_line, first_record = first
    names = _select_address_columns(first_record, requested, path, first_line)
    counts: Counter[str] = Counter()
    with files.wrap_memory_errors(path):
        for line, record in chain([first], records):
            text = _extract_address(record, names, path, line)
            try:
                counts[validate_address_text(text)] += 1
            except ValueError as error:
                skipped.record_rejection(str(error), path, line)
    skipped.enforce_rejection_limit(counts.total())
    blank_count = counts.pop("", 0)
    if not counts:
        raise InputError(f"every address in {names[0]!r} is blank. Name another with --column.", path)
    notes = [f"read from {', '.join(names)}" if names != [""] else "read as one address per line"]
    if not requested and (unused := [name for name in first_record if _COMPONENT_COLUMN_PATTERN.fullmatch(name)]):
        notes.append(f"not read: {', '.join(unused)}; repeat --column to join several columns")
    texts = sorted(counts)
    return Traffic(path.name, texts, [counts[text] for text in texts], blank_count, (*notes, *skipped.format_notes()))


class _SkippedRecords:
    """The footers and invalid rows of an export. A few invalid rows are reported, and many are an error."""

    def __init__(self, path: Path):
        self._path = path
        self._rejected: list[tuple[int, str]] = []
        self._footer: list[tuple[int, Record]] = []

    def record_rejection(self, cause: str, path: Path, line: int) -> None:
        self._rejected.append((line, cause))

    def strip_footer(self, records: NumberedRecords) -> NumberedRecords:
        """Yield `records` except the trailing ones that match `_FOOTER_PATTERN`, which are kept for `format_notes`."""
        for line, record in records:
            if _FOOTER_PATTERN.fullmatch(_get_first_nonempty_cell(record)):
                self._footer.append((line, record))
                continue
            if self._footer:  # more rows follow, so these were not a footer
                yield from self._footer
                self._footer.clear()
            yield line, record

    def enforce_rejection_limit(self, read_count: int) -> None:
        """Raise `InputError` if too many rows were rejected: they are not a random sample, so rates would be biased."""
        max_rejections = max(_TOLERATED_REJECTION_COUNT, _MAX_REJECTION_RATE * read_count) if read_count else 0
        if len(self._rejected) > max_rejections:
            line, cause = min(self._rejected)
            summary = f"{len(self._rejected):,} of {format_count(len(self._rejected) + read_count, 'row')}"
            raise InputError(f"{cause} In all, {summary} cannot be read.", self._path, line)

    def format_notes(self) -> Iterator[str]:
        for line, record in self._footer:
            yield f"line {line} is left out as a footer: {_get_first_nonempty_cell(record)[:60]!r}"
        for line, cause in sorted(self._rejected)[:_TOLERATED_REJECTION_COUNT]:
            yield f"line {line} is left out: {cause.removesuffix('.')}"
        if len(self._rejected) > _TOLERATED_REJECTION_COUNT:
            yield f"in all, {format_count(len(self._rejected), 'row')} could not be read"


def _get_first_nonempty_cell(record: Record) -> str:
    return str(next(filter(None, record.values()), ""))


def _read_records(path: Path, requested: list[str], encoding: str | None, reject: RowErrorHandler) -> NumberedRecords:
    """Return (line number, record) pairs from JSON Lines, a table or plain text, as the file's suffix selects."""
    suffix = normalize_filename(path).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        return (
            (line, {normalize_column_name(key): value for key, value in record.items()})
            for line, record in JsonLinesFile(path, encoding=encoding)
        )
    file = TextFile(path, encoding)
    if suffix == ".txt" and not requested and not _is_tabular(next(file.iter_blocks(), "")[:_TABLE_DETECTION_LENGTH]):
        return _iter_line_records(file)
    header_hint = f"a column named {requested[0]!r}" if requested else "a column named `address`, or --column NAME"
    if suffix == ".txt" and not requested:
        header_hint += ", since a .txt file with tabs is read as a table"
    address_columns = set(requested or _ADDRESS_COLUMN_NAMES)
    rows = read_table(file, path, lambda names: not address_columns.isdisjoint(names), header_hint, reject)
    return ((line, {name: cell.strip().replace("\r\n", "\n") for name, cell in row.items()}) for line, row in rows)


def _iter_line_records(file: TextFile) -> NumberedRecords:
    """Yield one record per line. Blank lines count as blank addresses, except at the end of the file."""
    last_number = 0
    for number, line in enumerate(file.iter_lines(), 1):
        if address := line.strip():
            yield from ((blank_number, {"": ""}) for blank_number in range(last_number + 1, number))
            yield number, {"": address}
            last_number = number


def _is_tabular(head: str) -> bool:
    """Return whether `head` contains a tab, or a cell that is a usual name of an address column."""
    return "\t" in head or any(
        normalize_column_name(cell) in _ADDRESS_COLUMN_NAMES for cell in re.split(r'[\r\n,;|"]', head)
    )


def _select_address_columns(record: Record, requested: list[str], path: Path, line: int) -> list[str]:
    """Return `requested`, or else the one address column. Raise `InputError` if it is missing or ambiguous."""
    if requested:
        for name in requested:
            if name not in record:
                raise InputError(f"there is no column {name!r}. {format_suggestion(name, record)}", path, line)
        return requested
    matches = [name for name in record if name in (*_ADDRESS_COLUMN_NAMES, "")]
    if not matches:
        raise InputError(f"which of {_format_column_names(record)} is the address? Name it with --column.", path, line)
    if len(matches) > 1:
        raise InputError(f"each of {_format_column_names(matches)} could be the address. Name one with --column.", path)
    return matches


def _format_column_names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _extract_address(record: Record, names: list[str], path: Path, line: int) -> str:
    """Join the non-blank cells `names` with commas. Raise `InputError` if all are absent or one has a bad type."""
    if len(names) == 1 and type(text := record.get(names[0])) is str:
        return text if text.strip() else ""
    parts = [record.get(name) for name in names]
    if any(type(part) not in (str, int, type(None)) for part in parts) or record.keys().isdisjoint(names):
        cause = f"{_format_column_names(names)} is missing, or is not text."
        raise InputError(f"{cause} Correct or remove the line.", path, line)
    return ", ".join(str(part) for part in parts if part is not None and str(part).strip())
