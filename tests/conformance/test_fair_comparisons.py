"""Inputs that could inflate one model's score without the model being better."""

import pytest

from tests.support.geography import configure_geocoding_project, make_town_predictions, run_geocoding_checks
from tests.support.project import make_addresses, make_predictions, match_every_nth


def test_comparison_reports_baseline_with_empty_predictions_in_one_country(project):
    rows = make_addresses()
    project.write_jsonl(
        "old.jsonl", [*make_predictions(rows[:100]), *({"raw": row["raw"], "spans": []} for row in rows[100:])]
    )
    check = project.run().checks["overall::improvement"]
    assert check["outcome"] == "insufficient_evidence"
    assert "old.jsonl, gave no answer on 100 of its 100 rows in NO" in check["reason"]


def test_relation_loss_is_not_offset_by_baseline_errors_on_original_text(project):
    rows = make_addresses(300)
    lower = [row | {"raw": row["raw"].lower()} for row in rows]
    project.write_jsonl("rows.jsonl", rows)
    project.write_jsonl("old.jsonl", [*make_predictions(rows, lambda row: row in rows[:60]), *make_predictions(lower)])
    project.write_jsonl("new.jsonl", [*make_predictions(rows), *make_predictions(lower, lambda row: row in lower[:60])])
    project.write_spec("metamorphic: {lowercase: {max_loss: 0.03}}")
    check = project.run().checks["inv::lowercase"]
    assert (check["outcome"], check["estimate"]) == ("fail", -0.1)


def test_geocoding_rejects_coordinates_copied_from_rows(project):
    rows = configure_geocoding_project(project, resolver=None)
    for name in ("new.jsonl", "old.jsonl"):
        project.write_jsonl(name, rows)
    assert "the rows' own" in run_geocoding_checks(project)["geocode::vermont"].reason


def test_geocoding_does_not_compare_resolvers_missing_from_spec(project):
    rows = configure_geocoding_project(project, "claims: {all: {within_km: 10, max_loss: 0.1}}", resolver=None)
    points = ({"lat": row["lat"] + 0.01, "lon": row["lon"]} for row in rows)
    project.write_jsonl(
        "new.jsonl", [parse | point for parse, point in zip(make_town_predictions(rows), points, strict=True)]
    )
    assert "the spec did not ask for" in run_geocoding_checks(project)["loss::geocode::all"].reason


def test_prediction_with_both_labels_and_flat_fields_is_rejected(project):
    project.write_jsonl("new.jsonl", [row | {"street": "Mill", "house_number": "1"} for row in make_addresses()])
    run = project.run()
    assert (run.ret, "different parses" in run.stderr.str()) == (4, True)


def test_baseline_that_is_exact_on_no_row_blocks_run_and_plan(project, mw_eval):
    project.rows(make_addresses(), is_baseline_incorrect=lambda row: True)
    check = project.run().checks["overall::improvement"]
    assert (check["outcome"], "exact on none of the 200 rows" in check["reason"]) == ("insufficient_evidence", True)
    assert (mw_eval("plan", "spec.yaml").ret, mw_eval("plan", "spec.yaml", "--suggest").ret) == (1, 4)


@pytest.mark.parametrize(("error_nth", "outcome"), [(99, "insufficient_evidence"), (3, "pass")])
def test_comparison_must_pass_without_rows_that_baseline_left_empty(project, error_nth, outcome):
    predictions = make_predictions(make_addresses(), match_every_nth(error_nth))
    predictions[::4] = [{"raw": prediction["raw"], "spans": []} for prediction in predictions[::4]]
    project.write_jsonl("old.jsonl", predictions)
    assert project.run().checks["overall::improvement"]["outcome"] == outcome


def test_reordered_copy_of_candidate_is_no_baseline(project):
    project.write_jsonl("old.jsonl", make_predictions(make_addresses())[::-1])
    project.write_spec(overall="{improvement: -0.05}")
    assert "The baseline is the candidate" in project.run().checks["overall::improvement"]["reason"]
