"""`mw-eval diff` end to end. Of 200 addresses, the upgrade fixes 40 and breaks 10."""

import re
from pathlib import Path

import pytest
from scipy.special import betaincinv

from tests.support.browser import extract_listed_addresses
from tests.support.bundles import DEFAULT_WORD_TAGS, make_bundle
from tests.support.project import make_addresses, make_predictions
from tests.support.spreadsheets import read_csv_rows, write_csv_rows

ROWS = make_addresses(200, ["US"])


def get_house_number(text):
    return int(text.split()[0])


def annotate_correctly(cells):
    return cells | {"right": "new" if get_house_number(cells["address"]) % 5 == 0 else "old"}


def read_annotated_rows(path):
    return list(map(annotate_correctly, read_csv_rows(path)))


def find_line(output, prefix):
    return " ".join(next(line for line in output.out.splitlines() if line.startswith(prefix)).split())


@pytest.fixture
def run_diff(project, mw_eval):
    project.rows(ROWS, is_candidate_incorrect=lambda row: get_house_number(row["raw"]) % 20 == 1)
    project.write_jsonl("traffic.jsonl", ROWS)
    return lambda *options, models=("old.jsonl", "new.jsonl"): mw_eval("diff", *models, "traffic.jsonl", *options)


@pytest.fixture
def spreadsheet(run_diff):
    return Path(find_line(run_diff(), "sheet:").split()[1])


def test_diff_reports_change_rate_and_writes_only_changes(run_diff, spreadsheet):
    output = run_diff()
    assert output.ret == 0
    lower, upper = betaincinv(50, 151, 0.05), betaincinv(51, 150, 0.95)  # Clopper-Pearson
    assert find_line(output, "changed,") == f"changed, each address once 25.00% [{lower:.2%}, {upper:.2%}]"
    assert find_line(output, "order:").startswith("order: house_number street locality 40 40 100.00%")
    assert output.out.endswith("The upgrade changes 50 of 200 answers.\n")
    addresses = [cells["address"] for cells in read_csv_rows(spreadsheet)]
    assert sorted(map(get_house_number, addresses)) == [
        number for number in range(1, 201) if number % 5 == 0 or number % 20 == 1
    ]
    assert addresses != sorted(addresses)
    assert Path("mw-diff/.gitignore").read_text() == "*\n"


def test_diff_is_independent_of_row_order(project, run_diff, spreadsheet):
    before = run_diff().out, spreadsheet.read_bytes()
    spreadsheet.unlink()
    project.write_jsonl("traffic.jsonl", ROWS[::-1])
    assert (run_diff().out, spreadsheet.read_bytes()) == before


def test_repeated_addresses_do_not_narrow_interval(project, run_diff):
    unweighted = find_line(run_diff(), "changed,").removeprefix("changed, each address once")
    project.write_jsonl("traffic.jsonl", [*ROWS * 10, {"raw": " "}])
    output = run_diff()
    assert "2,001 rows, 1 blank, 200 distinct" in output.out
    assert find_line(output, "changed, each").endswith(unweighted) and find_line(output, "changed, weighted").endswith(
        unweighted
    )


def test_full_annotation_matches_gate_estimate(project, run_diff, spreadsheet):
    write_csv_rows(spreadsheet, read_annotated_rows(spreadsheet))
    output = run_diff("--marked", spreadsheet)
    project.write_spec(text="format: 1\nbaseline: old.jsonl\ncollection: rows.jsonl\noverall: {countries: [US]}")
    check = project.run().checks["overall::improvement"]
    metrics = re.findall(r"[-+][\d.]+", find_line(output, "gain,"))
    assert metrics == [f"{check[name] * 100:+.2f}" for name in ("estimate", "lower", "upper")]
    assert output.out.endswith("The new model is better on these addresses.\n")


def test_weighted_gain_shows_regression_on_frequent_address(project, run_diff):
    project.write_jsonl("traffic.jsonl", ROWS + ROWS[:1] * 100)
    spreadsheet = Path(find_line(run_diff(), "sheet:").split()[1])
    output = run_diff("--marked", write_csv_rows(spreadsheet, read_annotated_rows(spreadsheet)))
    assert find_line(output, "gain, weighted").startswith("gain, weighted by traffic -23.33 pt")
    assert "better on these addresses; weighted by traffic, it is not shown to be" in output.out


@pytest.mark.parametrize("annotation", ["both", "neither"])
def test_tie_annotations_give_zero_gain(run_diff, spreadsheet, annotation):
    write_csv_rows(spreadsheet, [cells | {"right": annotation} for cells in read_csv_rows(spreadsheet)])
    assert " +0.00 pt " in find_line(run_diff("--marked", spreadsheet), "gain,")


def test_annotated_prefix_is_read_from_reformatted_spreadsheet(run_diff, spreadsheet):
    rows = read_csv_rows(spreadsheet)
    rows[:20] = map(annotate_correctly, rows[:20])
    expected = run_diff("--marked", write_csv_rows(spreadsheet, rows))
    reformatted = [
        {"KEY": cells["key"].upper(), " Right": f" {cells['right'].title()}", "Address": "1-Jan", "note": "é"}
        for cells in sorted(rows, key=lambda cells: cells["address"])
    ]
    assert find_line(expected, "marked").startswith("marked 20 of 50:")
    for csv_options in ({"encoding": "cp1252", "delimiter": ";"}, {"encoding": "utf-16", "delimiter": "\t"}):
        assert run_diff("--marked", write_csv_rows(spreadsheet, reformatted, **csv_options)) == expected


def test_annotation_gaps_require_random_sample_option(run_diff, spreadsheet):
    write_csv_rows(
        spreadsheet, [cells for cells in map(annotate_correctly, read_csv_rows(spreadsheet)) if cells["right"] == "new"]
    )
    rejected = run_diff("--marked", spreadsheet)
    assert rejected.ret == 4 and "has no annotation" in rejected.err
    assert "on your word alone" in run_diff("--marked", spreadsheet, "--random-sample").out


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: [rows[0] | {"right": ""}], "no row is annotated"),
        (lambda rows: [rows[0] | {"right": "yes"}], ":2: 'yes' is not a valid annotation"),
        (lambda rows: [rows[0] | {"key": ""}], "is not a key"),
        (lambda rows: [rows[0] | {"key": rows[0]["key"] + "99"}], "beyond the spreadsheet's 50 rows"),
        (lambda rows: [rows[0], rows[0] | {"right": "both"}], "is annotated both"),
        (lambda rows: [rows[0] | {"address": rows[1]["address"]}], "the key belongs to another address"),
        (lambda rows: [{"right": "new"}], "needs the columns `right` and `key`"),
    ],
)
def test_invalid_spreadsheet_is_rejected(run_diff, spreadsheet, edit, message):
    output = run_diff("--marked", write_csv_rows(spreadsheet, edit(read_annotated_rows(spreadsheet))))
    assert output.ret == 4 and message in output.err


def test_spreadsheet_from_other_models_or_addresses_is_rejected(project, run_diff, spreadsheet):
    write_csv_rows(spreadsheet, read_annotated_rows(spreadsheet))
    assert "other models" in run_diff("--marked", spreadsheet, models=("new.jsonl", "old.jsonl")).err
    project.write_jsonl("traffic.jsonl", ROWS[:-2] + ROWS[-1:])
    assert "other addresses" in run_diff("--marked", spreadsheet).err


def test_diff_never_overwrites_annotations(run_diff, spreadsheet):
    annotated = write_csv_rows(spreadsheet, read_annotated_rows(spreadsheet)).read_bytes()
    assert [run_diff().ret, run_diff(models=("new.jsonl", "old.jsonl")).ret, run_diff("--marked", spreadsheet).ret] == [
        0,
        0,
        0,
    ]
    assert spreadsheet.read_bytes() == annotated


def test_whole_streets_option_ignores_street_split_changes(project, run_diff):
    def split_street(components):
        return components | {"street": components["street"].removesuffix(" Lane"), "street_suffix": "Lane"}

    project.write_jsonl("old.jsonl", make_predictions(ROWS))
    project.write_jsonl("new.jsonl", [row | {"components": split_street(row["components"])} for row in ROWS])
    assert "changes 0 of 200" in run_diff("--whole-streets").out
    assert not list(Path("mw-diff").glob("*.csv"))
    assert "only the street's split differs in 200 changes" in run_diff().out


def test_diff_escapes_addresses_in_every_output(project, mw_eval):
    raw = "=1+1 <b>\x1b[2J Stowe"
    project.write_jsonl("a.jsonl", [{"raw": raw, "spans": []}])
    project.write_jsonl("b.jsonl", [{"raw": raw, "components": {"venue": raw}}])
    output = mw_eval("diff", "a.jsonl", "b.jsonl", "a.jsonl")
    page = Path("mw-diff/diff.html").read_text(encoding="utf-8")
    assert extract_listed_addresses(page) == ["=1+1 <b>\\x1b[2J Stowe"] and "\x1b" not in page + output.out
    assert read_csv_rows(next(Path("mw-diff").glob("*.csv")))[0]["address"] == f"'{raw}"


def test_diff_compares_bundles(project, mw_eval):
    make_bundle("old", DEFAULT_WORD_TAGS | {"Barre": "venue"})
    make_bundle("new")
    Path("a.txt").write_text("7 Mill Ln, Stowe\n12 Main St, Barre\n")
    assert find_line(mw_eval("diff", "old", "new", "a.txt"), "locality venue") == "locality venue 1"
