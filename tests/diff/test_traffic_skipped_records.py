"""`read_traffic` skips an export's footers and invalid rows, and reports them in notes."""

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.diff.traffic import read_traffic

EXPORT_TEXT = 'address,orders\n"1 Mill Lane, Stowe",2\n"Total Wine, 2 Mill Lane",1\n'


def read_export(tmp_path, text):
    (tmp_path / "export.csv").write_text(text)
    return read_traffic(tmp_path / "export.csv")


@pytest.mark.parametrize(
    ("extra_lines", "note"),
    [
        ("Total,3\n", "line 4 is left out as a footer: 'Total'"),
        ("\n(2 rows affected)\n", "line 5 is left out as a footer"),
        ("Exported on 4 May 2026\n", "line 4 is left out as a footer"),
        ("Confidential, internal, do not share\n", "line 4 is left out: the row has 3 cells"),
        ("x" * 2_001 + ",1\n", "line 4 is left out: the address is over the limit"),
        ("x" * 200_000 + ",1\n", "line 4 is left out: the address is over the limit"),
    ],
    ids=range(6),
)
def test_read_traffic_notes_skipped_footer_or_invalid_row(tmp_path, extra_lines, note):
    traffic = read_export(tmp_path, EXPORT_TEXT + extra_lines)
    assert (traffic.texts, traffic.blank_count) == (read_export(tmp_path, EXPORT_TEXT).texts, 0)
    assert len(traffic.texts) == 2
    assert traffic.notes[-1].startswith(note)


def test_read_traffic_keeps_footer_text_before_last_row(tmp_path):
    assert read_export(tmp_path, "address\nTotal\nStowe\n").texts == ["Stowe", "Total"]


def test_read_traffic_rejects_too_many_invalid_rows(tmp_path):
    with pytest.raises(InputError, match=r"export.csv:4: .*Put quotes.* 4 of 6 rows cannot be read"):
        read_export(tmp_path, EXPORT_TEXT + "3 Mill Lane, Stowe,1\n" * 4)
