"""Escaping of user-supplied text in spreadsheets, Markdown and HTML."""

import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.report import markdown
from pytest_mailwoman.report.html import highlight_spans
from pytest_mailwoman.report.markdown import MarkdownListItem, escape_markdown
from pytest_mailwoman.report.review import escape_cell, write_spreadsheet_csv
from pytest_mailwoman.results.rows import AnnotatedParse


@pytest.mark.parametrize("cell", ["=A1", "+47 555", "-1", "@SUM(A1)", " =A1", "＝A1", "05672", "1/2", "'x"])
def test_escape_cell_prefixes_formulas_numbers_and_dates(cell):
    assert escape_cell(cell) == f"'{cell}"


@given(st.text("=+-@'\";\t\n a1", max_size=8))
def test_escape_cell_covers_every_delimiter_and_is_reversible(cell):
    assert not any(part.lstrip(' "').startswith(tuple("=+-@")) for part in re.split("[;\t\n]", escape_cell(cell)))
    assert re.sub("(^|[;\t\n])'", r"\1", escape_cell(cell)) == cell


def test_write_spreadsheet_csv_round_trips_without_escaping_numbers(tmp_path):
    write_spreadsheet_csv(tmp_path / "a.csv", ["raw", "change"], [['7 "Å" Lane,\nEly', -1]])
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as stream:
        assert list(csv.reader(stream)) == [["raw", "change"], ['7 "Å" Lane,\nEly', "-1"]]


@given(
    st.lists(
        st.lists(st.text(',"\r\n =aÅ\ud800', max_size=4) | st.integers() | st.booleans(), min_size=2, max_size=3),
        max_size=3,
    )
)
def test_write_spreadsheet_csv_matches_csv_module(tmp_path_factory, rows):
    write_spreadsheet_csv(path := tmp_path_factory.getbasetemp() / "any.csv", ["raw", "change"], rows)
    csv.writer(expected := io.StringIO()).writerows(
        [["raw", "change"], *([escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)]
    )
    assert path.read_bytes() == expected.getvalue().encode("utf-8-sig", "backslashreplace")


@given(st.lists(st.sampled_from([*"`*_[]()<>&~\\!#@:;a ", "amp", "::", "www."]), max_size=12).map("".join))
def test_escape_markdown_renders_any_text_literally(content):
    content = f"a {content} z"
    (line,) = MarkdownIt().enable("strikethrough").parseInline(escape_markdown(content))
    assert {part.type for part in line.children} <= {"text", "code_inline"}
    assert "".join(part.content for part in line.children) == content


def test_escape_markdown_disables_mentions_and_autolinks():
    assert escape_markdown("ask @ann at www.example.org, #7") == "ask `@ann` at `www.example.org`, `#7`"


def test_highlight_spans_appends_overlapping_and_unaligned_values():
    parse = Parse((Span("street", 0, 4), Span("venue", 2, 6)), unplaced=(("unit", "<7>"),))
    assert (
        highlight_spans(AnnotatedParse.from_parse("labels", "Mill\u202eL", parse)).striptags()
        == "Mill\\u202eL + <7> + ll\\u202eL"
    )


def test_markdown_section_renders_whole_ids_and_keys_as_code():
    items = ["pattern::order=house_number street: -1 pt", "Lower `min_rows`. `<b>`"]
    assert list(markdown._render_section("Losses", list(map(MarkdownListItem, items)), str))[1].splitlines() == [
        "- `pattern::order=house_number street`: -1 pt",
        "- Lower `min_rows`. ``` `<b>` ```",
    ]
