"""`mw-eval collection relabel`: from an annotated `review.csv` to a new version of the collection."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.annotation.relabelling import relabel_collection
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.formats import ReadOptions
from pytest_mailwoman.collection.formats.records import serialize_row
from pytest_mailwoman.collection.loading import load_collection
from tests.support.project import make_address, make_addresses, make_predictions, match_every_nth, write_jsonl
from tests.support.spreadsheets import read_csv_rows, save_workbook, write_csv_rows

REVIEW_PATH = Path("mw-report/review.csv")


def mislabel_row(row):
    components = row["components"]
    return row | {"components": components | {"street": components["locality"], "locality": components["street"]}}


def write_annotations(annotations, path=REVIEW_PATH):
    """Write `annotations`, keyed by the house number of a US row, into the review spreadsheet at `path`."""
    rows = read_csv_rows(REVIEW_PATH)
    for row in rows:
        if row["country"] == "US":
            row["right"] = annotations.get(int(row["raw"].split()[0]), row["right"])
    if path.suffix == ".xlsx":
        return save_workbook(path, [["Checked by Ann"], list(rows[0]), *(row.values() for row in rows)])
    return write_csv_rows(path, rows, encoding="cp1252")


@pytest.fixture
def reviewed_project(project, mw_eval):
    """Run the gate on `v1`, whose US rows 1 to 3 are mislabelled. The baseline fails every fifth row."""
    rows = make_addresses()
    project.write_jsonl("rows.jsonl", [*map(mislabel_row, rows[:3]), *rows[3:]])
    mw_eval("collection", "import", "rows.jsonl", "--out=v1")
    project.write_spec(collection="v1")
    project.run()
    return project


@pytest.mark.parametrize("spreadsheet", [REVIEW_PATH, REVIEW_PATH.with_suffix(".xlsx")])
def test_relabel_applies_annotations_and_records_revision_with_scores(reviewed_project, mw_eval, spreadsheet):
    parse_cell = "House number: 2 | street: millc lane | locality: Stowe | postcode: 5672"
    write_annotations({1: "Candidate ", 2: parse_cell, 5: "baseline", 10: "label", 15: "drop"}, spreadsheet)
    arguments = "collection", "relabel", "v1", spreadsheet, "--out=v2", "--labelled-by=Ann"
    rejected = mw_eval(*arguments)
    assert (rejected.ret, Path("v2").exists()) == (4, False)
    assert "leaves '05672' unlabelled" in rejected.err
    with_ignore_tag = "house_number: 5 | street: Millf Lane | locality: Stowe | ignore: 05672"
    write_annotations({1: "Candidate ", 2: parse_cell, 5: with_ignore_tag, 10: "label", 15: "drop"}, spreadsheet)
    pytest.LineMatcher(mw_eval(*arguments).out.splitlines()).fnmatch_lines(
        [
            "Read 5 marked rows:",
            "* 1  dropped",
            "* 1  stay as they are",
            "  US        before   100    77.00%     97.00%   +20.00 pt",
            "            after     99    80.81%     97.98%   +17.17 pt",
            "Wrote rows v2 to v2: 199 rows in 197 groups.*",
        ]
    )
    [revision] = load_collection(Path("v2")).revisions
    assert (revision.version, revision.sha256, revision.by) == ("v1", load_collection(Path("v1")).sha256, "Ann")
    changes = {int(change.raw.split()[0]): change for change in revision.changes}
    assert {number: change.mark for number, change in changes.items()} == {1: "candidate", 2: "candidate", 5: "baseline", 15: "drop"}  # fmt: skip
    assert (changes[1].before["street"], changes[1].after["street"]) == ("Stowe", "Millb Lane")
    reviewed_project.write_spec(collection="v2")
    assert (revision.baseline.after, revision.candidate.after, revision.reviewed_all) == (160 / 199, 197 / 199, False)
    (score,) = (score for score in reviewed_project.run().verdict["scores"] if score["id"] == "country::US")
    assert (score["baseline"], score["candidate"]) == pytest.approx((80 / 99, 97 / 99))


def test_relabel_reuses_spreadsheet_across_versions(reviewed_project, mw_eval):
    write_annotations({1: "candidate", 15: "drop"})
    mw_eval("collection", "relabel", "v1", REVIEW_PATH, "--out=v2")
    reviewed_project.write_spec(collection="v2")
    reviewed_project.run()
    assert "no new version" in mw_eval("collection", "relabel", "v2", REVIEW_PATH, "--out=v3").out
    write_annotations({2: "candidate"})
    mw_eval("collection", "relabel", "v2", REVIEW_PATH, "--out=v3")
    mw_eval("collection", "import", "v3", "--out=imported")
    mw_eval("collection", "split", "imported", "--out=split")
    assert [(revision.version, len(revision.changes)) for revision in load_collection(Path("split")).revisions] == [("v1", 2), ("v2", 1)]  # fmt: skip


def test_drop_keeps_other_label_of_same_text(project, mw_eval):
    project.write_jsonl("rows.jsonl", [*make_addresses(), mislabel_row(make_address(5))])
    project.run()
    rows = [row | {"right": "drop" if "street: Stowe" in row["expected"] else ""} for row in read_csv_rows(REVIEW_PATH)]
    write_csv_rows(REVIEW_PATH, rows)
    assert "200 rows" in mw_eval("collection", "relabel", "rows.jsonl", REVIEW_PATH, "--out=v2").out
    project.write_spec(collection="v2")
    project.run()
    assert "no new version" in mw_eval("collection", "relabel", "v2", REVIEW_PATH, "--out=v3").out


def test_annotation_keeps_its_parse_when_candidate_changes(reviewed_project):
    write_annotations({1: "candidate", 2: "candidate"})
    reviewed_project.write_jsonl("new.jsonl", make_predictions(make_addresses(), match_every_nth(2)))
    reviewed_project.run()
    annotations = {row["raw"].split()[0]: row["right"] for row in read_csv_rows(REVIEW_PATH) if row["right"]}
    assert annotations == {"1": "candidate", "2": "house_number: 2 | street: Millc Lane | locality: Stowe | postcode: 05672"}  # fmt: skip


def test_review_spreadsheet_folds_streets_and_sorts_by_label_noise(project):
    rows = make_addresses()
    predictions = make_predictions(rows, match_every_nth(4))
    for prediction in predictions:
        prediction["components"] |= {"street": prediction["raw"].split()[1], "street_suffix": "Lane"}
    project.write_jsonl("rows.jsonl", [mislabel_row(row) if row == make_address(77) else row for row in rows])
    for name in ("old.jsonl", "new.jsonl"):
        project.write_jsonl(name, predictions)
    project.run()
    first, *others = read_csv_rows(REVIEW_PATH)
    assert first["candidate"] == "house_number: 77 | street: Millhh Lane | locality: Stowe | postcode: 05672"
    assert first["doubt"] == "the word 'lane' is street in 99 other groups, and locality in 0"
    assert [row["doubt"] for row in others] == [""] * 50


def apply_annotations(directory, source, *lines):
    """Relabel `source` from a hand-written spreadsheet of `lines`, and return the new version."""
    spreadsheet = write_csv_rows(directory / "review.csv", [{"country": "US", "expected": "", "candidate": ""} | line for line in lines])  # fmt: skip
    relabel_collection(
        source, spreadsheet, directory / "v2", ReadOptions(), report_directory=directory, version=None, labelled_by=None
    )
    return load_collection(directory / "v2")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([{"right": ""}], "no row is annotated"),
        ([{"right": "ok"}], "review.csv:2: 'ok' is not a valid annotation"),
        ([{"right": "candidate"}], "the candidate has no parse"),
        ([{"right": "stret: Mill Lane"}], "unknown tag 'stret'"),
        ([{"right": "street: Mill Road"}], "'Mill Road' is not in"),
        ([{"right": "drop", "raw": "1 M?ll Lane"}], "the collection has no row"),
        ([{"right": "", "expected": "street: Mill"}], "If it is your correction, move it to `right`"),
        ([{"right": "drop", "expected": "street: Mill"}], "give the version that the run read"),
        ([{"right": "label"}, {"right": "drop"}], "review.csv:3: line 2 annotates the same row"),
        ([{"right": "drop"}], "every row of rows.jsonl is annotated `drop`"),
    ],
)
def test_invalid_annotation_writes_nothing(tmp_path, lines, message):
    source = write_jsonl(tmp_path / "rows.jsonl", [make_address(1)])
    with pytest.raises(InputError, match=message):
        apply_annotations(tmp_path, source, *({"raw": make_address(1)["raw"]} | line for line in lines))
    assert {path.name for path in tmp_path.iterdir()} == {"rows.jsonl", "review.csv"}


def test_component_order_disambiguates_repeated_value(tmp_path):
    row = {"raw": "New York, New York", "country": "US", "spans": [["locality", 0, 8], ["region", 10, 18]]}
    line = {"raw": row["raw"], "right": "venue: New York | locality: New York"}
    [new] = apply_annotations(tmp_path, write_jsonl(tmp_path / "rows.jsonl", [row]), line).rows
    assert (new.gold.spans, new.gold.by_value) == ((("venue", 0, 8), ("locality", 10, 18)), False)


@pytest.mark.parametrize("subdirectory", [".", "selection"])
def test_relabel_keeps_split_and_hash_of_unedited_set(tmp_path, mw_eval, subdirectory):
    old, new = tmp_path / "v1", tmp_path / "v2"
    mw_eval("collection", "split", write_jsonl(tmp_path / "rows.jsonl", make_addresses(10, ["US"])), "--out", old)
    (old / "LICENCE").write_text("Licence text")
    first, *rest = load_collection(old / subdirectory).rows
    apply_annotations(tmp_path, old, {"raw": first.raw, "right": "drop"})
    other = "selection" if subdirectory == "." else "."
    assert [row.raw for row in load_collection(new / subdirectory).rows] == [row.raw for row in rest]
    assert load_collection(new / other).sha256 == load_collection(old / other).sha256
    assert "revisions" not in json.loads((old / "manifest.json").read_text())
    assert (new / "LICENCE").read_text() == "Licence text"


def compute_partition(collection, texts):
    rows = [row for row in collection.rows if row.raw in texts]
    return {frozenset(other.raw for other in rows if other.group == row.group) for row in rows}


ADDRESS_STRATEGY = st.tuples(
    st.sampled_from(["Mill Lane", "Elm Road"]), st.sampled_from(["Stowe", "Derby"]), st.booleans()
)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(ADDRESS_STRATEGY, st.sampled_from(["", "flip", "drop"])), min_size=2, max_size=8))
def test_relabel_splits_no_group_and_merges_only_by_new_labels(tmp_path_factory, cases):
    directory, rows, lines = tmp_path_factory.mktemp("groups"), [], []
    for number, ((street, town, is_mislabelled), action) in enumerate(cases):
        components = {"house_number": str(number + 1), "street": street, "locality": town}
        correct = {"raw": f"{number + 1} {street}, {town}", "country": "US", "components": components}
        row, flipped = (mislabel_row(correct), correct) if is_mislabelled else (correct, mislabel_row(correct))
        rows.append(row)
        parse_cell = " | ".join(f"{tag}: {value}" for tag, value in flipped["components"].items())
        if action or number == 0:
            lines.append({"raw": row["raw"], "right": "drop" if action == "drop" and number else parse_cell})
    source = write_jsonl(directory / "rows.jsonl", rows)
    new = apply_annotations(directory, source, *lines)
    texts = {row.raw for row in new.rows}
    old_groups = {row.raw: f"old-{row.group}" for row in load_collection(source).rows}
    records = [serialize_row(row) | {"group": old_groups[row.raw]} for row in new.rows]
    expected = load_collection(write_jsonl(directory / "expected.jsonl", records))
    assert compute_partition(new, texts) == compute_partition(expected, texts)


@pytest.fixture
def biased_project(project):
    """Miss with a candidate that tags the house number as a unit on every third US row. It also wins every fifth row."""
    rows = make_addresses()
    for row in filter(match_every_nth(3, "US"), rows):
        row["components"]["unit"] = row["components"].pop("house_number")
    project.write_jsonl("new.jsonl", make_predictions(rows))
    assert not project.run().verdict["approved"]
    return project


def annotate_remaining_rows():
    write_csv_rows(REVIEW_PATH, [row | {"right": row["right"] or "label"} for row in read_csv_rows(REVIEW_PATH)])


def test_complete_review_is_new_look_with_verdict_note(biased_project, mw_eval):
    write_annotations(dict.fromkeys(range(3, 99, 3), "candidate") | {99: "drop"})
    annotate_remaining_rows()
    assert "covers every row" in mw_eval("collection", "relabel", "rows.jsonl", REVIEW_PATH, "--out=v2").out
    biased_project.write_spec(collection="v2")
    assert "after a miss: 1 row dropped." in biased_project.run().verdict["limits"][0]
    biased_project.write_spec(collection="v2", version="v2")
    run = biased_project.run()
    assert (run.verdict["approved"], run.verdict["look"]["number"]) == (True, 2)
    expected_notes = [
        "relabelled after a look, with 32 labels changed and 1 row dropped since *; of the changed rows, the candidate now wins 32 and loses 0",
        "* was relabelled beside this candidate's own parses, which moved it from +3.50 pt to +33.17 pt against old.jsonl",
        "Changed after a miss: 1 row dropped since demo v1",
    ]
    verification = mw_eval("verify", "mw-report/verdict.json", "--candidate=new.jsonl", "--spec=spec.yaml")
    for output in (run.stdout.str(), Path("mw-report/summary.md").read_text(), verification.out):
        for note in expected_notes:
            pytest.LineMatcher(output.replace("\\", "").splitlines()).fnmatch_lines([f"*{note}*"])


def test_partial_review_counts_at_worse_labels_until_it_is_completed(biased_project, mw_eval):
    write_annotations(dict.fromkeys(range(3, 100, 3), "candidate"))
    assert "skips 34 rows" in mw_eval("collection", "relabel", "rows.jsonl", REVIEW_PATH, "--out=v2").out
    biased_project.write_spec(collection="v2", version="v2")
    run = biased_project.run()
    assert (run.verdict["verdict"], run.checks["country::US"]["estimate"]) == ("fail", 0.67)
    assert "worse of the old and the new labels" in run.stdout.str()

    annotate_remaining_rows()
    assert "covers every row" in mw_eval("collection", "relabel", "v2", REVIEW_PATH, "--out=v3").out
    biased_project.write_spec(collection="v3", version="v2")
    run = biased_project.run()
    assert (run.verdict["approved"], run.checks["country::US"]["estimate"]) == (True, 1)


def test_original_labels_keep_groups_that_partial_review_joins(project, mw_eval):
    rows = [mislabel_row(row) if match_every_nth(3, "US")(row) else row for row in make_addresses()]
    project.write_jsonl("new.jsonl", make_predictions(rows))
    project.run()
    write_annotations(dict.fromkeys(range(3, 100, 3), "candidate"))
    assert "in 168 groups" in mw_eval("collection", "relabel", "rows.jsonl", REVIEW_PATH, "--out=v2").out
    project.write_spec(collection="v2", version="v2")
    check = project.run().checks["country::US"]
    assert (check["outcome"], check["estimate"], check["groups"]) == ("fail", 0.67, 100)


def test_review_of_one_collection_does_not_cover_another(project, mw_eval):
    rows = make_addresses()
    project.write_jsonl("us.jsonl", rows[:100])
    project.write_jsonl("no.jsonl", rows[100:])
    project.write_spec(collection="[us.jsonl, no.jsonl]")
    project.run()
    write_annotations(dict.fromkeys(range(5, 101, 5), "label") | {5: "drop"})
    assert "skips 20 rows" in mw_eval("collection", "relabel", "us.jsonl", REVIEW_PATH, "--out=partial").out
    annotate_remaining_rows()
    output = mw_eval("collection", "relabel", "us.jsonl", REVIEW_PATH, "--out=complete").out
    assert "20  more are of another collection" in output and "covers every row" in output


def test_verdict_notes_relabelling_of_collection_in_list(reviewed_project, mw_eval):
    write_annotations({1: "candidate"})
    mw_eval("collection", "relabel", "v1", REVIEW_PATH, "--out=v2")
    reviewed_project.write_jsonl("more.jsonl", make_addresses(3))
    reviewed_project.write_spec(collection="[v2, more.jsonl]")
    assert [note for note in reviewed_project.run().verdict["collection"]["notes"] if "1 label changed" in note]
