"""No command overwrites a file that it did not generate, or discards a user's edits to a generated file."""

import csv
import io
import shutil

import pytest

from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from tests.support.geography import (
    configure_geocoding_project,
    make_gazetteer_entries,
    make_locality,
    make_town_predictions,
    match_locality,
)
from tests.support.project import make_addresses, match_every_nth

REPORT_FILENAMES = ["verdict.json", "outcomes.jsonl", "report.html", "summary.md", "review.csv", "diagnosis.json"]
GEONAMES_LINE = "\t".join(["1", "A", "A", "", "30", "100", "P", "PPL", "CN", "", "01", "", "", "", "5", *[""] * 4])


@pytest.mark.parametrize("name", REPORT_FILENAMES)
def test_run_rejects_report_directory_with_user_file(project, name):
    directory = project.pytester.mkdir("notes")
    (directory / name).write_text("my own work")
    (directory / ".gitignore").write_text("*\n")
    for _ in range(2):
        project.run("--mw-report=notes").stderr.fnmatch_lines([f"*{name}: *would be lost*--mw-report."])
    assert {path.name for path in directory.iterdir()} == {name, ".gitignore"}
    assert (directory / name).read_text() == "my own work"


def test_run_reuses_user_directory_until_report_file_is_replaced(project):
    directory = project.pytester.mkdir("mw-report")
    (directory / "notes.txt").write_text("mine")
    assert project.run().verdict["approved"]
    assert project.run().verdict["approved"]
    (directory / "summary.md").write_text("mine")
    assert project.run().verdict is None
    assert (directory / "summary.md").read_text() == (directory / "notes.txt").read_text() == "mine"


def test_run_accepts_report_directory_from_first_release(project, request):
    directory = project.pytester.mkdir("mw-report")
    shutil.copy(request.path.parents[1] / "formats" / "1" / "verdict.json", directory)
    (directory / ".gitignore").write_text("*\n")
    (directory / "summary.md").write_text("## In that release's words")
    assert project.run().verdict["approved"]


def read_spreadsheet(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig"), newline="")))


def write_spreadsheet(path, rows, encoding="utf-8", delimiter=","):
    with path.open("w", encoding=encoding, newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("cp1252", ";"), ("utf-16", "\t")])
def test_review_annotations_persist_by_address_across_runs(project, encoding, delimiter):
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(10))
    project.run()
    spreadsheet = project.path / "mw-report" / "review.csv"
    rows = read_spreadsheet(spreadsheet)[::-1]
    annotations = {row["raw"]: f"-{index} på tvers" for index, row in enumerate(rows) if index % 2}
    write_spreadsheet(
        spreadsheet, [row | {"Mark": annotations.get(row["raw"], "")} for row in rows], encoding, delimiter
    )
    project.run(candidate="typo.jsonl")
    for is_incorrect in (match_every_nth(20), lambda row: False, match_every_nth(10)):
        project.rows(make_addresses(), is_candidate_incorrect=is_incorrect, is_baseline_incorrect=is_incorrect)
        project.run()
        assert {
            row["raw"]: row["Mark"].removeprefix("'") for row in read_spreadsheet(spreadsheet) if row["Mark"]
        } == annotations
    assert len(list(spreadsheet.parent.glob("review-kept-*.csv"))) == 1


def test_edited_review_is_backed_up(project):
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(10))
    project.run()
    project.run()
    spreadsheet = project.path / "mw-report" / "review.csv"
    assert list(spreadsheet.parent.glob("review*")) == [spreadsheet]
    write_spreadsheet(spreadsheet, [row | {"expected": "street: Mill"} for row in read_spreadsheet(spreadsheet)])
    edited = spreadsheet.read_bytes()
    run = project.run()
    [backup] = spreadsheet.parent.glob("review-kept-*.csv")
    assert backup.read_bytes() == edited
    run.stdout.fnmatch_lines([f"*kept as *{backup.name}."])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("gazetteer build CN.txt --out places.sqlite", "places.sqlite"),
        ("diff old.jsonl new.jsonl rows.jsonl --out .", "diff.html"),
        ("smoke log.csv --plot plot.html", "plot.html"),
    ],
)
def test_command_overwrites_only_generated_output(project, mw_eval, command, name):
    (project.path / "CN.txt").write_text(GEONAMES_LINE + "\n")
    (project.path / "log.csv").write_text("step,train_loss,lr\n1,2.0,0.001\n2,1.0,0.001\n")
    assert [mw_eval(*command.split()).err for _ in range(2)] == ["", ""]
    (project.path / name).write_text("mine")
    result = mw_eval(*command.split())
    assert (result.ret, (project.path / name).read_text()) == (4, "mine")
    assert "would be lost" in result.err


def test_oracle_does_not_overwrite_collection(project, mw_eval):
    original = (project.path / "rows.jsonl").read_bytes()
    assert "would be lost" in mw_eval("oracle", "new.jsonl", "--spec=spec.yaml", "--rows=rows.jsonl").err
    assert (project.path / "rows.jsonl").read_bytes() == original


def test_oracle_overwrites_generated_rows_file(project, mw_eval):
    project.write_jsonl(
        "new.jsonl", make_town_predictions(configure_geocoding_project(project), match_locality("Alderton"))
    )
    homonym = make_locality("Alderton", (40, -80), region="PA", population=10**6)
    build_gazetteer([*make_gazetteer_entries(), homonym], project.path / "places.sqlite")
    for _ in range(2):
        assert mw_eval("oracle", "new.jsonl", "--spec=spec.yaml", "--rows=missed.jsonl").ret == 0
        assert "Alderton" in (project.path / "missed.jsonl").read_text()
