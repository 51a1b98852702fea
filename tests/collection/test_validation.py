import pytest

from tests.support.project import make_address, write_jsonl
from tests.support.real_data import require_data


def make_record(raw, **components):
    return {"raw": raw, "country": "US", "components": components}


def test_check_passes_valid_rows(working_directory, mw_eval):
    result = mw_eval("collection", "check", write_jsonl(working_directory / "rows.jsonl", [make_address(1, "NO")]))
    assert (result.ret, result.out.splitlines()[-1]) == (0, "No problems.")


def test_check_lists_all_problems_in_one_run(working_directory, mw_eval):
    rows = [
        make_record("Stowe", locality="Barre"),
        make_record("Mill Lane", street="Mill Lane", locality="Mill"),
        make_record("Derby, USA", locality="Derby"),
        make_record("Elm", stret="Elm"),
        make_record("Jay", locality="Jay"),
        make_record("JAY", venue="JAY"),
        make_record("New York, New York", locality="New York", region="New York"),
        {"raw": "Ely", "country": "US", "spans": [["street", 0, 2], ["unit", 1, 3]]},
        *[make_address(number, group="big", street_convention="split") for number in range(20)],
    ]
    write_jsonl(working_directory / "rows.jsonl", rows)
    result = mw_eval("collection", "check", "rows.jsonl")
    assert result.ret == 1
    for expected in (
        "rows.jsonl:1: locality 'Barre' in 'Stowe'",
        "overlapping values (1)",
        "rows.jsonl:3: 'usa' in",
        "rows.jsonl:4: unknown tag 'stret'",
        "rows.jsonl:6: 'JAY' has other labels at rows.jsonl:5",
        "NOTE values with ambiguous spans (1)",
        "rows.jsonl:8: the street and unit spans overlap",
        "US streets are folded, but declared split",
        "the town Stowe holds 20 of 26 rows",
        "the group big (first at rows.jsonl:9) holds 20",
    ):
        assert expected in result.out


def test_check_reports_unsplit_street_among_split_streets(working_directory, mw_eval):
    write_jsonl(
        working_directory / "rows.jsonl", [make_record("Elm St", street="Elm", street_suffix="St"), make_address(1)]
    )
    assert "rows.jsonl:2: the street is not split" in mw_eval("collection", "check", "rows.jsonl").out


def test_check_truncates_cases_without_all_option(working_directory, mw_eval):
    write_jsonl(working_directory / "rows.jsonl", [[]] * 8)
    assert "and 3 more" in mw_eval("collection", "check", "rows.jsonl").out
    assert "rows.jsonl:8:" in mw_eval("collection", "check", "rows.jsonl", "--all").out


def test_check_reports_manifest_mismatches(working_directory, mw_eval):
    mw_eval("collection", "import", write_jsonl(working_directory / "rows.jsonl", [make_address(1)]), "--out", "v1")
    for name in ("us", "more"):
        write_jsonl(working_directory / f"v1/{name}.jsonl", [make_address(2)])
    stdout = mw_eval("collection", "check", "v1").out
    assert "us.jsonl: the file has changed" in stdout
    assert "more.jsonl: the manifest does not list" in stdout


def test_check_counts_groups_shared_between_paths(working_directory, mw_eval):
    write_jsonl(working_directory / "dev.jsonl", [make_address(1, group="a"), *map(make_address, (2, 3, 4))])
    write_jsonl(
        working_directory / "test.jsonl", [make_address(9, group="a"), make_address(2, group="b"), make_address(8)]
    )
    stdout = mw_eval("collection", "check", "dev.jsonl", "test.jsonl").out
    assert "2 of the 3 rows in test.jsonl share a group with dev.jsonl: 1 by the group's name" in stdout


@pytest.mark.real
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["mailwoman-golden/dev", "mailwoman-golden/test"], "395 by the group's name"),
        (["mailwoman-golden/fr.jsonl"], "the town Sainte-Livrade-sur-Lot holds 658 of"),
        (["mailwoman-external/po-box-cedex-val.jsonl"], "US streets are folded"),
    ],
)
def test_check_reports_known_defects_in_real_data(names, expected, mw_eval):
    assert expected in mw_eval("collection", "check", *map(require_data, names)).out
