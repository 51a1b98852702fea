"""Stream text files (optionally gzipped), JSON Lines, CSV and Excel workbooks as records with line numbers."""

import csv
import gzip
import hashlib
import io
import json
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache, partial
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TextIO, cast

import msgspec

from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError

Record = dict[str, Any]
NumberedRows = Iterator[tuple[int, list[str]]]
RowErrorHandler = Callable[[str, Path, int], None]
"""Called with the message, path and line number of an unreadable row. If it returns, reading continues."""

GZIP_SIGNATURE = b"\x1f\x8b"

_BLOCK_BYTES = 2 * limits.MIB
_BUFFER_BYTES = 1 << 16  # fits in a core's cache
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # the second is .xls or encrypted: both are rejected
_WORKBOOK_ESCAPE_PATTERN = re.compile("_x(00[01][0-9A-F])_")  # a control character, such as a carriage return
_ZERO_PADDING_PATTERN = re.compile("0+")
_DELIMITERS = "\t,;|"
_MAX_HEADER_SEARCH_LINES = 30
_MAX_COLUMNS_SHOWN = 20
_MAX_HEADER_CHARACTERS = 100_000
_LINE_PATTERN = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")  # not splitlines: U+2028 is legal inside a string
_JSON_ARRAY_START_PATTERN = re.compile(r"\s*\[\s*(\{|\]\s*\Z)")
_MULTILINE_OBJECT_START_PATTERN = re.compile(r"\s*\{[ \t]*[\r\n]")
_ARRAY_SEPARATOR_PATTERN = re.compile(r"\s*([,\]])\s*")
_scan_json = json.JSONDecoder().raw_decode
_decode_record = msgspec.json.Decoder(Record).decode
_encode_json = msgspec.json.Encoder().encode


def normalize_filename(path: Path) -> Path:
    """Return the lowercase filename without `.gz`, which indicates the format: `Rows.CSV.gz` gives `rows.csv`."""
    return Path(path.name.lower().removesuffix(".gz"))


def check_row_count(row_count: int, path: Path) -> None:
    if row_count > limits.MAX_ROWS:
        raise InputError(f"the file is over the limit of {limits.MAX_ROWS:,} rows. Take a sample.", path)


def check_line_length(line: str, path: Path, line_number: int) -> None:
    if len(line) > limits.MAX_LINE_BYTES:
        raise InputError(f"the line is over the limit of {limits.MAX_LINE_BYTES:,} characters.", path, line_number)


def check_line_limits(blocks: Iterable[str], path: Path, header_line_count: int = 0) -> bool:
    """Stream `blocks`, raising `InputError` for too many lines or a far too long one. Return whether any has a CR."""
    lf_count = cr_count = 0
    partial_line = ""
    for block in blocks:
        partial_line = "" if "\n" in block or "\r" in block else partial_line + block
        check_line_length(partial_line, path, max(lf_count, cr_count) + 1)
        lf_count += block.count("\n")
        if "\r" in block:
            cr_count += block.count("\r")
        check_row_count(max(lf_count, cr_count) - header_line_count, path)
    return cr_count > 0


def decompress_stream(stream: io.BufferedReader[Any]) -> io.BufferedReader:
    """Return `stream`, or its decompressed content if it starts with the gzip signature."""
    is_gzipped = stream.peek(2).startswith(GZIP_SIGNATURE)
    return cast(io.BufferedReader, gzip.GzipFile(fileobj=stream)) if is_gzipped else stream


def decode_stream(stream: io.BufferedReader, encoding: str | None, newline: str) -> io.TextIOWrapper:
    """Decode `stream` as `encoding`, or by default as the Unicode encoding that its first bytes indicate."""
    return io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)[:4]), newline=newline)


class TextFile:
    """A streamed, optionally gzipped text file. After a complete read, `sha256` is the hash of the bytes read."""

    def __init__(self, path: Path, encoding: str | None = None, *, data: bytes | None = None):
        """Read from `path`, or from `data` if the file's content is already in memory."""
        self.path, self._encoding = path, encoding
        if data is None and not path.is_file():
            data = files.read_file_bytes(path)  # a pipe can be read only once
        self._content = data
        self.sha256 = ""

    def read_signature(self) -> bytes:
        """Return the first 8 decompressed bytes, which identify a binary format."""
        with self._open_stream() as stream:
            return bytes(stream.peek(8)[:8])

    def read_head(self) -> str:
        """Return the first block of text, whatever the file's size."""
        with self._open_text("\n", update_hash=False) as text:
            return text.read(_BLOCK_BYTES).removeprefix("\ufeff")

    def read_bytes(self) -> bytes:
        """Return the decompressed content without decoding it."""
        content = io.BytesIO()
        with self._open_stream() as stream:
            for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
                files.check_file_size(content.tell() + len(block), self.path)
                content.write(block)
        return content.getvalue()

    def iter_blocks(self, block_size: int = _BLOCK_BYTES, *, update_hash: bool = True) -> Iterator[str]:
        """Yield the text in blocks. A file over the size limit, compressed or not, is an `InputError`."""
        with self._open_text("\n", update_hash=update_hash) as text:
            if self._content is None:
                files.check_file_size(self.path.stat().st_size, self.path)
            for index, block in enumerate(iter(partial(text.read, block_size), "")):
                if isinstance(text.buffer, gzip.GzipFile):
                    files.check_file_size(text.buffer.tell(), self.path)
                yield block if index else block.removeprefix("\ufeff")

    def count_substring(self, substring: str) -> int:
        """Estimate how often lowercase `substring` occurs in any case, stopping at the first block without it."""
        return sum(takewhile(bool, (block.lower().count(substring) for block in self.iter_blocks())))

    def iter_lines(self, header_line_count: int = 0) -> Iterator[str]:
        """Check the whole file against the limits, then yield each line with its line ending."""
        has_cr = check_line_limits(self.iter_blocks(_BUFFER_BYTES, update_hash=False), self.path, header_line_count)
        newline = "" if has_cr else "\n"  # a fixed line ending is four times as fast as universal newlines
        return chain.from_iterable(self._iter_line_batches(newline, lambda text: text.readlines(_BUFFER_BYTES)))

    def iter_lines_without_row_limit(self) -> Iterator[str]:
        """Yield any number of lines. A line over the length limit is rejected before it is fully read."""
        return chain.from_iterable(self._iter_line_batches("", _read_bounded_line))

    def _iter_line_batches(self, newline: str, read_batch: Callable[[TextIO], list[str]]) -> Iterator[list[str]]:
        with self._open_text(newline) as text:
            line_count = 0
            while lines := read_batch(text):
                if len(longest := max(lines, key=len)) > limits.MAX_LINE_BYTES:
                    check_line_length(longest, self.path, line_count + 1 + lines.index(longest))
                if not line_count:
                    lines[0] = lines[0].removeprefix("\ufeff")
                line_count += len(lines)
                yield lines

    @contextmanager
    def _open_text(self, newline: str, *, update_hash: bool = True) -> Iterator[TextIO]:
        with self._open_stream(update_hash=update_hash) as stream:
            try:
                with decode_stream(stream, self._encoding, newline) as text:
                    yield text
            except (LookupError, UnicodeError) as error:
                raise self._build_decode_error(error) from None

    @contextmanager
    def _open_stream(self, *, update_hash: bool = True) -> Iterator[Any]:
        """Open the decompressed content. With `update_hash`, set `sha256` from the bytes read on exit."""
        try:
            with self.path.open("rb") if self._content is None else io.BytesIO(self._content) as file:
                digest = hashlib.sha256()
                stream = io.BufferedReader(_CallbackReader(file, digest.update if update_hash else len), _BUFFER_BYTES)
                yield decompress_stream(stream)
                if update_hash:
                    self.sha256 = digest.hexdigest()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"cannot be read ({error}). Check that the file is whole.", self.path) from None
        except OSError as error:
            raise files.build_read_error(error, self.path) from None

    def _build_decode_error(self, error: Exception) -> InputError:
        if self._encoding or not isinstance(error, UnicodeDecodeError):
            return InputError(f"cannot be read as {self._encoding} ({error}). Check `--encoding`.", self.path)
        line = 1
        with self._open_stream(update_hash=False) as stream, decode_stream(stream, None, "\n") as text:
            try:  # read line by line, so that the chunk which fails starts on `line`
                while chunk := text.readline(_BUFFER_BYTES):
                    line += chunk.endswith("\n")
            except UnicodeDecodeError as chunk_error:
                error = chunk_error
        return InputError(
            f"{files.build_decode_error(error, self.path, line)} `mw-eval collection import` and `mw-eval diff` "
            "also take `--encoding`, such as cp1252."
        )


def _read_bounded_line(text: TextIO) -> list[str]:
    line = text.readline(limits.MAX_LINE_BYTES + 1)
    return [line] if line else []


class _CallbackReader(io.RawIOBase):
    """A binary stream that passes each chunk that it reads from `file` to `on_read`."""

    def __init__(self, file: io.BufferedIOBase, on_read: Callable[[memoryview], object]):
        self._file, self._on_read = file, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(buffer)
        self._on_read(memoryview(buffer)[:size])
        return size


def is_workbook(signature: bytes) -> bool:
    return signature.startswith(_WORKBOOK_SIGNATURES)


def read_worksheets(data: bytes, path: Path) -> dict[str, NumberedRows]:
    """Return a lazy iterator of numbered rows for each visible worksheet, by title."""
    import openpyxl

    with _wrap_workbook_errors(path):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files.check_file_size(sum(member.file_size for member in archive.infolist()), path)
        workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
        visible = (worksheet for worksheet in workbook.worksheets if worksheet.sheet_state == "visible")
        return {worksheet.title: _iter_worksheet_rows(worksheet, path) for worksheet in visible}


def _iter_worksheet_rows(worksheet: Any, path: Path) -> NumberedRows:
    worksheet.reset_dimensions()  # some programs declare too small a size, which would hide rows
    rows = worksheet.iter_rows()
    for row_number in count(1):
        with _wrap_workbook_errors(path):
            if (cells := next(rows, None)) is None:
                return
            texts = [_format_cell(cell) for cell in cells]
        if row_number > limits.MAX_WORKBOOK_ROWS:
            raise InputError(f"the worksheet is over the limit of {limits.MAX_WORKBOOK_ROWS:,} rows.", path)
        yield row_number, texts


def _format_cell(cell: Any) -> str:
    """Return the text that `cell` displays, except that a number is never rounded."""
    value = cell.value
    if value is None or cell.data_type == "e":  # a formula's error, such as #N/A
        return ""
    if isinstance(value, str):
        return _WORKBOOK_ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) is int or (type(value) is float and value.is_integer()):
        width = len(cell.number_format) if _ZERO_PADDING_PATTERN.fullmatch(cell.number_format) else 0
        return str(int(value)).zfill(width)
    return str(value)


@contextmanager
def _wrap_workbook_errors(path: Path) -> Iterator[None]:
    try:
        with files.wrap_memory_errors(path), warnings.catch_warnings(action="ignore"):  # mostly about styles
            yield
    except InputError:
        raise
    except Exception as error:  # openpyxl has no specific exception for a corrupt file
        raise InputError(
            f"it is not an .xlsx workbook that can be read ({error}). Save the sheet as CSV UTF-8, or as "
            ".xlsx without a password.",
            path,
        ) from None


def raise_row_error(message: str, path: Path, line: int) -> None:
    raise InputError(message, path, line) from None


def read_json_lines(
    text: str, path: Path, on_row_error: RowErrorHandler = raise_row_error
) -> Iterator[tuple[int, Record]]:
    """Yield each JSON object in `text` with its line number. Skip blank lines and comments (`#`, `//`)."""
    return decode_json_lines(_iter_lines_within_limits(text, path), path, on_row_error)


class JsonLinesFile:
    """A file of JSON Lines, or of one JSON array of objects. After a complete read, `sha256` is its hash."""

    def __init__(
        self,
        path: Path,
        on_row_error: RowErrorHandler = raise_row_error,
        encoding: str | None = None,
        *,
        has_row_limit: bool = True,
    ):
        """Without `has_row_limit`, JSON Lines may have any size. An array is always subject to the limits."""
        self._path, self._on_row_error, self._encoding = path, on_row_error, encoding
        self._has_row_limit = has_row_limit
        self._file: TextFile | None = None

    @property
    def sha256(self) -> str:
        return self._file.sha256 if self._file else ""

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        return _decode_records(self._iter_item_texts(), self._path, self._on_row_error)

    def iter_with_fast_path[T](self, parse: Callable[[str], T | None], marker: str) -> Iterator[tuple[int, T | Record]]:
        """Yield `parse(text)` for each item that contains `marker`, and a `Record` if that fails or does not apply."""
        for line, text in self._iter_item_texts():
            try:
                parsed = parse(text) if marker in text else None
            except ValueError, RecursionError:
                parsed = None
            if parsed is not None:
                yield line, parsed
            elif (record := _parse_record(text, self._path, line, self._on_row_error)) is not None:
                yield line, record

    def _iter_item_texts(self) -> Iterator[tuple[int, str]]:
        """Open the file, and iterate over its numbered lines or array items. Reject a single multi-line object."""
        path = self._path
        file = self._file = TextFile(path, self._encoding)
        head = next(file.iter_blocks(), "") if self._has_row_limit else file.read_head()
        if _MULTILINE_OBJECT_START_PATTERN.match(head):
            cause = "the file is one JSON object over several lines, not rows."
            raise InputError(f"{cause} Write one object per line or one array of them, or move it.", path, 1)
        if _JSON_ARRAY_START_PATTERN.match(head):
            if file.count_substring("{") > limits.MAX_ROWS:
                check_row_count(sum(1 for _ in islice(_iter_array_items(file), limits.MAX_ROWS + 1)), path)
            return _iter_array_items(file)
        return enumerate(file.iter_lines() if self._has_row_limit else file.iter_lines_without_row_limit(), 1)


def is_json_document(path: Path) -> bool:
    """Return whether a JSON file is a single value, such as metadata, rather than an array or lines of records."""
    try:
        head = TextFile(path).read_head().strip()
    except InputError:
        return False  # its reader may be given an encoding, and otherwise reports the error
    if head.startswith("["):
        return not _JSON_ARRAY_START_PATTERN.match(head)
    return bool(_MULTILINE_OBJECT_START_PATTERN.match(head)) or not ("\n" in head or '"raw"' in head)


def decode_json_lines(
    lines: Iterable[str], path: Path, on_row_error: RowErrorHandler = raise_row_error
) -> Iterator[tuple[int, Record]]:
    """Yield each JSON object in `lines` with its line number. Skip blank lines and comments (`#`, `//`)."""
    return _decode_records(enumerate(lines, 1), path, on_row_error)


def _decode_records(
    items: Iterable[tuple[int, str]], path: Path, on_row_error: RowErrorHandler
) -> Iterator[tuple[int, Record]]:
    for line, text in items:
        if (record := _parse_record(text, path, line, on_row_error)) is not None:
            yield line, record


def _parse_record(text: str, path: Path, line: int, on_row_error: RowErrorHandler) -> Record | None:
    """Decode one JSON object. Return None for a blank line, a comment, or an error that `on_row_error` accepts."""
    item = text.strip().lstrip("\ufeff")  # concatenated files keep their byte order marks
    if not item or item.startswith(("#", "//")):
        return None
    try:
        return _decode_record(item)
    except (ValueError, RecursionError) as error:
        on_row_error(f"not a JSON object ({error}). Write one object per line.", path, line)
        return None


def _iter_array_items(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yield the starting line number and the text of each item of a JSON array."""
    blocks = file.iter_blocks()
    text = next(blocks)
    offset = len(text) - len(text.lstrip()[1:].lstrip())
    line = 1 + text.count("\n", 0, offset)
    is_closed = text.startswith("]", offset)
    if is_closed:
        offset += 1
    while not is_closed:
        while len(text) - offset <= limits.MAX_LINE_BYTES and (block := next(blocks, None)) is not None:
            text, offset = text[offset:] + block, 0
        try:
            end = _scan_json(text, offset)[1]
            if not (separator := _ARRAY_SEPARATOR_PATTERN.match(text, end)):
                raise ValueError("Expecting ',' or ']' after it")
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"the array's item is not JSON, or is over the limit of {limits.MAX_LINE_BYTES:,} characters "
                f"({getattr(error, 'msg', error)}). Correct it.",
                file.path,
                line,
            ) from None
        check_line_length(item := text[offset:end], file.path, line)
        yield line, item
        line += text.count("\n", offset, separator.end())
        offset, is_closed = separator.end(), separator[1] == "]"
    if any(rest.strip() for rest in chain([text[offset:]], blocks)):
        raise InputError("there is more text after the array. Write one array per file.", file.path, line)


def _iter_lines_within_limits(source: str | TextFile, path: Path, header_line_count: int = 0) -> Iterator[str]:
    if isinstance(source, TextFile):
        yield from source.iter_lines(header_line_count)
        return
    check_line_limits([source], path, header_line_count)
    for line_number, match in enumerate(_LINE_PATTERN.finditer(source), 1):
        check_line_length(line := match[0], path, line_number)
        yield line


def encode_json_lines(records: Iterable[object]) -> Iterator[bytes]:
    return (_encode_json(record) + b"\n" for record in records)


@lru_cache(maxsize=1024)
def normalize_column_name(cell: str) -> str:
    """Convert a header cell to snake case: `House Number` and `house-number` both give `house_number`."""
    return "_".join(cell.replace("-", " ").replace("\ufeff", "").lower().split())


class RawTable(NamedTuple):
    """A table with its header and cells as written."""

    header_line: int
    header: list[str]
    rows: NumberedRows
    delimiter: str
    """Empty for a workbook."""


def read_table(
    source: str | TextFile,
    path: Path,
    is_header: Callable[[list[str]], bool],
    header_description: str,
    on_row_error: RowErrorHandler = raise_row_error,
    *,
    is_repeatable_column: Callable[[str], bool] = lambda name: False,
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and unmodified cells of each row of a CSV, TSV or .xlsx file, by normalized column name.

    The header is the first row that `is_header` accepts with some delimiter. If there is none, the error quotes
    `header_description`. If a name repeats and `is_repeatable_column` allows it, its last column is used.
    """
    header_line, raw_header, rows, delimiter = read_raw_table(source, path, is_header, header_description)
    header = _normalize_column_names(raw_header)
    duplicates = (name for name, occurrences in Counter(header).items() if name and occurrences > 1)
    if repeated := [name for name in duplicates if not is_repeatable_column(name)]:
        raise InputError(f"two columns are named {repeated[0]!r}. Rename one.", path, header_line)
    for line, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        if normalize_column_name(cells[0]) == header[0] and _normalize_column_names(cells) == header:
            continue  # concatenated files repeat their header
        if delimiter and any(cell.strip() for cell in cells[len(header) :]):
            hint = f"Put quotes around values that contain {delimiter!r}."
            on_row_error(f"the row has {len(cells)} cells and the header {len(header)}. {hint}", path, line)
            continue
        cells += [""] * (len(header) - len(cells))
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def read_raw_table(
    source: str | TextFile, path: Path, is_header: Callable[[list[str]], bool], header_description: str
) -> RawTable:
    """Find the header as `read_table` does, and return every cell, whatever its column's name."""
    tested_rows: list[list[str]] = []

    def is_header_row(cells: list[str]) -> bool:
        names = _normalize_column_names(cells)
        tested_rows.append([name for name in names if name])
        return is_header(names)

    if isinstance(source, TextFile) and is_workbook(source.read_signature()):
        table = _find_workbook_table(source, is_header_row)
    else:
        table = _find_csv_table(_iter_lines_within_limits(source, path, header_line_count=1), path, is_header_row)
    if table is None:
        candidates = (row for row in tested_rows if not any(name[0].isdigit() for name in row))
        likeliest_header = max(candidates, key=len, default=[])
        quoted_names = ", ".join(repr(name[:40]) for name in likeliest_header[:_MAX_COLUMNS_SHOWN])
        hint = f" Its columns seem to be {quoted_names}." if likeliest_header else ""
        raise InputError(f"no header row found. The file needs {header_description}.{hint}", path, 1)
    return table


def open_spreadsheet(data: bytes, path: Path) -> str | TextFile:
    """Open a spreadsheet that this package wrote and a person annotated, as a source for `read_table`.

    Excel saves CSV in an undeclared legacy encoding, so the caller must verify the cells against what it wrote.
    """
    if is_workbook(data):
        return TextFile(path, data=data)
    try:
        return files.decode_text(data, path)
    except InputError:
        return data.decode("cp1252", "replace")


def _normalize_column_names(cells: list[str]) -> list[str]:
    return [normalize_column_name(cell) for cell in cells]


def _find_workbook_table(file: TextFile, is_header: Callable[[list[str]], bool]) -> RawTable | None:
    """Return the table of the visible worksheet that has a header, or None. Raise `InputError` if several do."""
    tables = {}
    for title, rows in read_worksheets(file.read_bytes(), file.path).items():
        for line, cells in islice(rows, _MAX_HEADER_SEARCH_LINES):
            if is_header(cells):
                tables[title] = RawTable(line, cells, rows, "")
                break
    if len(tables) > 1:
        cause = f"the worksheets {' and '.join(map(repr, tables))} each contain a table with a matching header."
        raise InputError(f"{cause} Join them, save each as a file, or hide all but one.", file.path)
    return next(iter(tables.values()), None)


def _find_csv_table(lines: Iterator[str], path: Path, is_header: Callable[[list[str]], bool]) -> RawTable | None:
    """Search the first `lines` for a header, trying the delimiter that gives the most columns first."""
    for line_number, raw_line in enumerate(islice(lines, _MAX_HEADER_SEARCH_LINES), 1):
        line = raw_line[:_MAX_HEADER_CHARACTERS].replace("\0", "")
        cells_by_delimiter = {
            delimiter: cells
            for delimiter in _DELIMITERS
            for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        }
        # A single column gets the tab as its delimiter, so that the commas of an address need no quotes.
        for delimiter, cells in sorted(cells_by_delimiter.items(), key=lambda item: -len(item[1])):
            if is_header(cells):
                return RawTable(line_number, cells, _iter_csv_rows(lines, path, delimiter, line_number), delimiter)
    return None


def _iter_csv_rows(lines: Iterator[str], path: Path, delimiter: str, line_offset: int) -> NumberedRows:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = line_offset + 1
    try:
        for cells in reader:
            yield line, cells
            line = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"the row cannot be read ({error}). Check its quotes.", path, line) from None
