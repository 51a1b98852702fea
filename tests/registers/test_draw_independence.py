"""Rows that were drawn from a register are exempt from the design effect of towns, wherever they are copied."""

import json
from pathlib import Path

import pytest

from pytest_mailwoman.collection.loading import combine_collections, load_collection
from tests.support.project import write_jsonl
from tests.support.spreadsheets import read_csv_rows, write_csv_rows

STREETS = [f"{first}{second}ley Road" for first in "BCDFG" for second in "aeio"]
TOWNS = [f"{letter}arton" for letter in "BCDFGHKLMN"]


def make_record(street, town, **fields):
    components = {"house_number": "7", "street": street, "locality": town}
    return {"raw": f"7 {street}, {town}", "country": "US", "components": components} | fields


def write_predictions(project, rows):
    """Write recordings that are correct in all towns but the first."""
    predictions = [
        {"raw": row.raw, "components": row.gold.components(row.raw)}
        if row.stated("locality").title() != TOWNS[0]
        else {"raw": row.raw, "components": {"street": row.raw}}
        for row in rows
    ]
    project.write_jsonl("new.jsonl", predictions)
    project.write_jsonl("old.jsonl", predictions[::-1])


@pytest.fixture
def drawn(run_draw, write_register):
    records = [(7, street, town, "VT", 10_000 + index) for index, town in enumerate(TOWNS) for street in STREETS]
    return run_draw(write_register(records), "--country", "US")


@pytest.mark.parametrize(
    ("has_manifest", "outcome", "effective_groups"), [(True, "pass", None), (False, "insufficient_evidence", 10)]
)
def test_gate_exempts_only_rows_that_a_manifest_shows_to_be_drawn(
    project, drawn, has_manifest, outcome, effective_groups
):
    write_predictions(project, drawn.rows)
    if not has_manifest:
        (drawn.directory / "manifest.json").unlink()
    text = "format: 1\nconfidence: 0.95\nbaseline: old.jsonl\ncountries: {US: {minimum: 0.8}}"
    project.write_spec(text=text, collection=drawn.directory, overall="{improvement: -0.5}")
    check = project.run().checks["country::US"]
    assert (check["outcome"], check["groups"], check["effective_groups"]) == (outcome, 200, effective_groups)


def test_drawn_rows_stay_drawn_after_import_split_draw_and_relabel(project, drawn, run_draw, mw_eval):
    mw_eval("collection", "import", drawn.directory, "--out=imported")
    mw_eval("collection", "split", "imported", "--out=split")
    write_predictions(project, drawn.rows)
    project.write_spec(collection="split")
    project.run()
    review_path = Path("mw-report/review.csv")
    first, *others = read_csv_rows(review_path)
    write_csv_rows(review_path, [first | {"right": "candidate"}, *others])
    mw_eval("collection", "relabel", "split", review_path, "--out=relabelled")
    assert load_collection(Path("relabelled")).revisions
    for path in ("imported", "split", "split/selection", "relabelled", run_draw("imported").directory):
        assert {row.drawn for row in load_collection(Path(path)).rows} == {True}


def test_other_rows_do_not_become_drawn_beside_a_draw(drawn, mw_eval, tmp_path):
    record = make_record("Mill Lane", "Stowe", source=drawn.rows[0].source)
    path = write_jsonl(tmp_path / "other.jsonl", [record])
    mw_eval("collection", "import", drawn.directory, path, "--out", tmp_path / "imported")
    combined = combine_collections([load_collection(drawn.directory), load_collection(path)])
    for collection in (combined, load_collection(tmp_path / "imported")):
        assert [row.raw for row in collection.rows if not row.drawn] == [record["raw"]]


def test_draw_from_a_collection_does_not_make_its_rows_independent(run_draw, mw_eval, tmp_path):
    records = [make_record(street, town) for town in TOWNS for street in STREETS]
    mw_eval("collection", "import", write_jsonl(tmp_path / "rows.jsonl", records), "--out", tmp_path / "imported")
    assert {row.drawn for row in run_draw(tmp_path / "imported").rows} == {False}


def test_manifest_of_an_earlier_release_marks_its_rows_as_drawn(drawn):
    path = drawn.directory / "manifest.json"
    manifest = json.loads(path.read_text(encoding="utf-8"))
    for source in manifest["sources"].values():
        source["description"] = "Real addresses, drawn with seed 0 and written in OpenCage's layouts."
    path.write_text(json.dumps(manifest), encoding="utf-8")
    assert {row.drawn for row in drawn.rows} == {True}
