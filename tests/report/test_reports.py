"""The report files and terminal output of a run."""

import csv
import json
import random

import pytest

from tests.support.browser import extract_listed_addresses
from tests.support.bundles import make_bundle
from tests.support.project import make_address, make_addresses, make_predictions, match_every_nth
from tests.support.relations import configure_relations_project, format_model_reference

REPORT_FILENAMES = ["diagnosis.json", "outcomes.jsonl", "report.html", "review.csv", "summary.md", "verdict.json"]


def read_report_file(project, name):
    text = (project.path / "mw-report" / name).read_text(encoding="utf-8-sig")
    return json.loads(text) if name.endswith(".json") else text


def list_report_files(project):
    return sorted(path.name for path in (project.path / "mw-report").glob("[!.]*"))


@pytest.fixture
def regressed_rows(project):
    """Rows whose postcode the candidate drops (lower-case rows) or truncates (6 other rows and 4 adversarial ones)."""
    rows = make_addresses() + [make_address(number, adversarial=True) for number in range(201, 205)]
    for row in rows[:30]:
        row["raw"] = row["raw"].lower()
    project.rows(rows, is_baseline_incorrect=lambda row: False)
    predictions = make_predictions(rows, lambda row: row["raw"].islower())
    for prediction in predictions[-10:]:
        prediction["components"]["postcode"] = prediction["components"]["postcode"][:-1]
    project.write_jsonl("new.jsonl", predictions)
    return rows


def test_terminal_lists_losses_and_causes(project, regressed_rows):
    project.run().stdout.fnmatch_lines(
        [
            "country::US * -30.00 pt *, 30 lost and 0 won of 100 rows; unexplained",
            "    30 rows: Where the address is in lower case: postcode gets no tag",
            "pattern::case=lower * -100.00 pt *, 30 lost and 0 won of 30 rows; unexplained",
            "country::NO * -6.00 pt *; unexplained",
            "component::postcode * F1 -11.35 pt *, 100.00% to 88.65%; unexplained",
        ],
        consecutive=True,
    )
    assert list_report_files(project) == REPORT_FILENAMES
    diagnosis = read_report_file(project, "diagnosis.json")
    assert [metrics[-1]["support"] for metrics in (diagnosis["components"], diagnosis["with_adversarial"])] == [
        800,
        816,
    ]
    assert "in lower case: postcode gets no tag" in read_report_file(project, "summary.md")
    assert "F1 -11.35 pt [-15.20, -7.64]" in read_report_file(project, "report.html")


def test_cause_selector_selects_measured_rows(project, regressed_rows):
    select_line = next(line for line in project.run().stdout.lines if line.startswith("   select:"))
    project.write_spec(f"tasks:\n  lost:\n    minimum: 0.5\n {select_line}", version="v2")
    assert project.run().checks["task::lost"]["rows"] == 30


def test_accepted_losses_keep_verdict_and_warn_of_unmatched_ids(project, regressed_rows):
    project.write_spec("""
        accepted_losses:
          pattern::case=lower: we fold case first
          Component::Postcode: looked up later
          country::US: a trade
          component::street: long ago
    """)
    run = project.run()
    assert run.verdict["verdict"] == "fail"
    run.stdout.fnmatch_lines(["pattern::*; accepted: we fold*", "component::*; accepted: looked up later"])
    run.stdout.fnmatch_lines(["The spec accepts a loss on component::street, but no such loss was measured*"])
    assert read_report_file(project, "diagnosis.json")["unmatched_acceptances"] == ["component::street"]


def test_report_files_are_independent_of_row_order(project, regressed_rows):
    def generate_files():
        project.run()
        return [read_report_file(project, name) for name in ("diagnosis.json", "review.csv")]

    before = generate_files()
    project.write_jsonl("rows.jsonl", random.Random(0).sample(regressed_rows, len(regressed_rows)))
    assert generate_files() == before


def test_review_lists_disagreements_and_disputed_labels(project):
    rows = [*make_addresses(), make_address(300), make_address(301, complete=True)]
    rows[-1]["raw"] = "=1+1 " + rows[-1]["raw"]
    project.rows(rows, is_candidate_incorrect=lambda row: row in rows[-2:], is_baseline_incorrect=match_every_nth(100))
    project.run()
    review_rows = list(csv.DictReader(read_report_file(project, "review.csv").splitlines()))
    assert [(row["change"], row["raw"].partition(" Mill")[0]) for row in review_rows] == [
        ("lost", "'=1+1 301"),
        ("won", "100"),
        ("won", "100"),
        ("agree against label", "300"),
    ]
    assert (
        review_rows[0]["expected"] == review_rows[0]["baseline"] == f"{review_rows[0]['candidate']} | postcode: 05672"
    )


@pytest.mark.parametrize(("nth", "is_borderline"), [(50, False), (20, True), (5, False)])
def test_small_macro_f1_change_is_borderline(project, nth, is_borderline):
    project.rows(make_addresses(), is_baseline_incorrect=match_every_nth(nth))
    assert ("Borderline: Macro F1 moved by +0.64 pt" in project.run().stdout.str()) == is_borderline
    assert len(read_report_file(project, "diagnosis.json")["borderline"]) == is_borderline


def test_bound_within_label_error_rate_is_borderline(project):
    project.write_spec("tasks: {fr: {select: {country: FR}, minimum: 0.96}}", label_error_rate=0.02)
    project.rows(make_addresses(countries=("US", "NO", "FR")))
    run = project.run()
    assert run.verdict["approved"]
    assert [warning.partition(",")[0] for warning in read_report_file(project, "diagnosis.json")["borderline"]] == [
        "task::fr passed by 1.05 pt"
    ]


def test_partial_run_warning_follows_headline(project):
    project.run("-k", "US")
    page = read_report_file(project, "report.html")
    assert page.index("not approved") < page.index("The run was partial") < page.index("<nav>")
    assert read_report_file(project, "summary.md").split("\n\n")[1].startswith("> The run was partial")


def test_run_without_checks_reports_not_approved(project):
    project.run("-k", "nothing_is_called_this")
    assert list_report_files(project) == ["report.html", "summary.md", "verdict.json"]
    assert "not approved" in read_report_file(project, "report.html")


def test_reports_are_written_without_complete_rows(project):
    project.rows([row | {"partial": True} for row in make_addresses(3)])
    assert project.run().ret == 1
    assert list_report_files(project) == REPORT_FILENAMES
    assert read_report_file(project, "diagnosis.json")["components"] == []


def test_page_lists_every_incorrect_row(project):
    project.rows(make_addresses(250), is_candidate_incorrect=lambda row: True, is_baseline_incorrect=lambda row: False)
    project.run()
    page, dropped_tag_section = read_report_file(project, "report.html").split('<section id="dropped-tags">')
    for html in (page, dropped_tag_section):
        assert sorted(extract_listed_addresses(html)) == sorted(row["raw"] for row in make_addresses(250))


@pytest.mark.parametrize("table", ['{"table": [{"center": 0.5, "calibrated": 0.25}]}', "{"])
def test_bundle_calibration_is_measured_raw_and_with_table(project, table):
    (make_bundle(project.path / "bundle") / "calibration.json").write_text(table)
    run = project.run(candidate="bundle")
    (role, calibration), *others = read_report_file(project, "diagnosis.json")["calibration"].items()
    assert (role, others) == ("candidate", [])
    assert f"ECE {calibration['raw']['ece']:.4f}" in read_report_file(project, "report.html")
    if table == "{":
        run.stdout.fnmatch_lines(["Only raw confidence is measured: *calibration.json*"])
    else:
        assert [point["confidence"] for point in calibration["calibrated"]["curve"]] == [0.25]


def test_page_has_section_for_each_check_type(project):
    example = "{id: %s, raw: '%s', country: GB, expect: {street: %s}, reason: A short town}"
    examples = [example % ("new", "1 mill lane", "mill lane"), example % ("old", "Ely", "Ely")]
    (project.path / "examples.yaml").write_text(f"format: 1\nexamples: [{', '.join(examples)}]")
    legacy_checks = "tag_drop: {max_loss: 0.01}, migration: {tag_drop: {status: retired, reason: It counts rows}}"
    configure_relations_project(
        project, f"metamorphic: {{lowercase: }}\nregressions: examples.yaml\nearlier_checks: {{{legacy_checks}}}"
    )
    project.run(candidate=format_model_reference("parse_case_sensitive"))
    page = read_report_file(project, "report.html")
    expected_fragments = [
        *('<section id="metamorphic">', "50 rows on which either model misses", "- id: gb-lowercase-"),
        *('<section id="examples">', "A short town", "1 example still broken"),
        *('<section id="earlier-checks">', "It counts rows"),
    ]
    assert [text for text in expected_fragments if text not in page] == []
