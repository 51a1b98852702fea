from pathlib import Path

import pytest

from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import JsonLinesFile, raise_row_error, read_json_lines, read_table

PATH = Path("file")


def read_rows(text, on_row_error=raise_row_error):
    return list(read_table(text, PATH, lambda names: "raw" in names, "a `raw` column", on_row_error))


@pytest.mark.parametrize(
    "text",
    [
        'raw,house_number\n"7 Mill Ln, Stowe",7\n',
        "RAW;House Number\r\n7 Mill Ln, Stowe;7\r\n",
        "raw\thouse-number\r7 Mill Ln, Stowe\t7",
        "sep=|\nraw|house_number\n7 Mill Ln, Stowe|7\n",
        'Our addresses,,\n,,\nraw, house_number,\n,,\n"7 Mill Ln, Stowe", 7,\n\n',
        'raw,house_number\n"7 Mill Ln, Stowe",7\n\ufeffraw,house_number\n',
    ],
)
def test_read_table_accepts_csv_dialects(text):
    assert [cells for _, cells in read_rows(text)] == [{"raw": "7 Mill Ln, Stowe", "house_number": "7"}]


def test_read_table_line_numbers_count_titles_and_multiline_cells():
    assert [line for line, _ in read_rows('Title\nraw,id\n"two\nlines",1\n\nlast,2\n')] == [3, 6]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,id\na,1\n", "file:1: no header row found. The file needs a `raw` column"),
        ("raw,id,ID\n", "file:1: two columns are named 'id'"),
        ("raw,id\n7 Mill Ln, Stowe,1\n", "file:2: the row has 3 cells and the header 2"),
        ('raw,id\na,1\n"open,2\nb,3\n', "file:3: the row cannot be read"),
    ],
)
def test_read_table_error_names_line_and_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_rows(text)


def test_readers_continue_after_row_error_handler_returns():
    lines = []
    assert [line for line, _ in read_rows("raw,id\na,b,c\nd,1\n", lambda *args: lines.append(args[2]))] == [3]
    assert list(read_json_lines('[]\n{"a": 1}', PATH, lambda *args: lines.append(args[2]))) == [(2, {"a": 1})]
    assert lines == [2, 1]


def test_read_json_lines_skips_comments_and_keeps_unicode_line_separators():
    text = '// note\r\n\r\n{"raw": "a\u2028b"}\r\n# note\r\n\ufeff{}'
    assert list(read_json_lines(text, PATH)) == [(3, {"raw": "a\u2028b"}), (5, {})]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_json_lines_file_yields_records_and_hash(encoding, line_end, tmp_path):
    data = (('{"raw": "ø\u2028"}' + line_end) * 2_000).encode(encoding)
    (tmp_path / "file").write_bytes(data)
    stream = JsonLinesFile(tmp_path / "file")
    assert list(stream) == [(line, {"raw": "ø\u2028"}) for line in range(1, 2_001)]
    assert stream.sha256 == files.hash_bytes(data)


def test_json_lines_file_reports_missing_file_and_invalid_encoding(tmp_path):
    with pytest.raises(InputError, match="Check the path"):
        list(JsonLinesFile(tmp_path / "file"))
    (tmp_path / "file").write_bytes(b'{}\n{"raw": "\xf8"}')
    with pytest.raises(InputError, match="file:2: the encoding is not UTF-8"):
        list(JsonLinesFile(tmp_path / "file"))


def test_read_json_lines_enforces_row_and_line_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 5)
    with pytest.raises(InputError, match="limit of 2 rows"):
        list(read_json_lines("{}\n" * 3, PATH))
    with pytest.raises(InputError, match="limit of 5 characters"):
        list(read_json_lines('{"a": 1}', PATH))
