"""Every table reader gets the same cells from a workbook as from the equivalent CSV."""

import csv
import datetime
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import TextFile, read_table
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.diff.traffic import read_traffic
from pytest_mailwoman.geocoding.suites import read_cases
from pytest_mailwoman.training.smoke_inputs import read_training_log
from tests.support.spreadsheets import save_workbook


def read_rows(path):
    return list(read_table(TextFile(path), path, lambda names: "raw" in names, "a column `raw`"))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.text('aé東 ,;"\n07', max_size=6).map(str.strip)] * 2), max_size=5))
def test_workbook_and_csv_give_same_cells(tmp_path_factory, rows):
    directory, rows = tmp_path_factory.mktemp("tables"), [("Raw", "Post Code"), *rows]
    with (directory / "a.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(rows)
    workbook_rows = read_rows(save_workbook(directory / "a.xlsx", rows))
    assert [cells for _, cells in workbook_rows] == [cells for _, cells in read_rows(directory / "a.csv")]


def test_workbook_cells_are_read_as_displayed_with_row_numbers(tmp_path):
    cells = ["a_x000D_\nb", 5672, 12.0, 0.00012345678, datetime.date(2026, 3, 5), None, "beside the table"]
    rows = [["Our addresses"], [], ["raw", "zip", "n", "lr", "day", "none"], [], cells]
    path = save_workbook(tmp_path / "a.xlsx", [["Read me first"]], Data=rows)
    workbook = openpyxl.load_workbook(path)
    workbook["Data"]["B5"].number_format = "00000"
    workbook.save(path)
    expected = {"raw": "a\r\nb", "zip": "05672", "n": "12", "lr": "0.00012345678", "day": "2026-03-05", "none": ""}
    assert read_rows(path) == [(5, expected)]


def test_workbook_with_second_table_is_rejected_unless_hidden(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", [["raw"], ["a"]], Norway=[["raw"], ["b"]])
    with pytest.raises(InputError, match="'Sheet' and 'Norway' each contain a table"):
        read_rows(path)
    workbook = openpyxl.load_workbook(path)
    workbook["Norway"].sheet_state = "hidden"
    workbook.save(path)
    assert read_rows(path) == [(2, {"raw": "a"})]


@pytest.mark.parametrize(
    ("old", "new", "message"), [(b'ref="A1:A3"', b'ref="A1:A1"', None), (b"</sheetData>", b"", "not an .xlsx workbook")]
)
def test_corrupt_worksheet_is_read_completely_or_rejected(tmp_path, old, new, message):
    original, path = save_workbook(tmp_path / "a.xlsx", [["raw"], ["a"], ["b"]]), tmp_path / "b.xlsx"
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as target:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    if message:
        with pytest.raises(InputError, match=message):
            read_rows(path)
    else:
        assert read_rows(path) == read_rows(original)


def test_xls_and_oversized_workbooks_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "a.xls").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    with pytest.raises(InputError, match="Save the sheet as CSV UTF-8"):
        load_collection(tmp_path / "a.xls")
    monkeypatch.setattr(limits, "MAX_DATA_FILE_BYTES", 20_000)
    with pytest.raises(InputError, match="over the limit"):
        read_rows(save_workbook(tmp_path / "a.xlsx", [["raw"], ["a" * 30_000]]))


def test_every_table_reader_accepts_workbook(tmp_path):
    rows = [["Address", "City", "ZIP", "Country code"], ["Stowe 05672", "Stowe", 5672, "US"]]
    path = save_workbook(tmp_path / "rows.xlsx", rows)
    collection = load_collection(path)
    [row] = collection.complete_rows
    assert row.gold.components(row.raw) == {"locality": "Stowe", "postcode": "05672"}
    assert collection.sha256 == files.hash_file(path)
    assert read_traffic(path).texts == ["Stowe 05672"]
    path = save_workbook(tmp_path / "log.xlsx", [["step", "train_loss", "lr"], [100, 2.5, 1e-5]])
    log = read_training_log(path)
    assert (log.training, log.sha256) == ([(100, 2.5, 1e-5, 0)], files.hash_file(path))
    [case] = read_cases(save_workbook(tmp_path / "cases.xlsx", [["query", "expected_city"], ["Lyon", "Lyon"]]))
    assert (case.raw, case.expected[0].values) == ("Lyon", {"city": "Lyon"})
