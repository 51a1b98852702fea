import json
import random

import pytest
import xmlschema
from scipy.special import betaincinv

from tests.support import real_data
from tests.support.project import (
    DEFAULT_SPEC,
    make_address,
    make_addresses,
    make_predictions,
    match_every_nth,
)


def test_better_candidate_is_approved(project):
    run = project.run("-v")
    assert (run.ret, run.verdict["verdict"], run.verdict["approved"]) == (0, "pass", True)
    run.stdout.fnmatch_lines(
        [
            "mailwoman spec: *spec.yaml (demo v1, *)",
            "mailwoman::test_country[[]NO[]] PASSED*",
            "mailwoman::test_overall[[]improvement[]] PASSED*",
            "mailwoman::test_verdict PASSED*",
            "PASS  country::US * 100.00%  [[]97.05%, 100.00%[]] * 80.00% * 80.00% * 100 * 100",
            "*= measured losses =*",
        ]
    )
    assert run.stdout.lines[-1].startswith("PASS: approved (3 of 3 deciding checks passed")
    report_directory = project.path / "mw-report"
    outcomes = [json.loads(line) for line in (report_directory / "outcomes.jsonl").read_text().splitlines()]
    assert len(outcomes) == 200
    assert (sum(row["candidate"] for row in outcomes), sum(row["baseline"] for row in outcomes)) == (200, 160)
    assert (report_directory / ".gitignore").read_text() == "*\n"


def test_missed_minimum_fails_despite_higher_average(project):
    project.rows(
        make_addresses(300),
        is_candidate_incorrect=match_every_nth(3, "NO"),
        is_baseline_incorrect=lambda row: row["country"] == "US",
    )
    run = project.run()
    outcomes = {check_id: check["outcome"] for check_id, check in run.checks.items()}
    assert outcomes == {"country::US": "pass", "country::NO": "fail", "overall::improvement": "pass"}
    assert (run.ret, run.verdict["verdict"], run.verdict["approved"]) == (1, "fail", False)
    run.stdout.fnmatch_lines(
        ["country::NO  -33.33 pt * 100 lost and 0 won of 300 rows; unexplained", "FAIL: not approved*"]
    )


def test_overall_weights_only_configured_countries_equally(project):
    rows = make_addresses(400, ["US"]) + make_addresses(100, ["NO"]) + make_addresses(100, ["FR"])
    project.rows(rows, is_candidate_incorrect=match_every_nth(1, "FR"), is_baseline_incorrect=match_every_nth(2, "NO"))
    run = project.run()
    overall = run.checks["overall::improvement"]
    assert (overall["estimate"], overall["baseline"], overall["rows"]) == (0.25, 0.75, 500)
    assert run.verdict["approved"]
    run.stdout.fnmatch_lines(["country::FR * -100.00 pt*"])


def test_twenty_correct_rows_are_insufficient_for_95_percent(project):
    project.rows(make_addresses(20))
    project.write_spec(text=DEFAULT_SPEC.replace("0.8", "0.95"))
    run = project.run()
    assert (run.ret, run.verdict["verdict"]) == (1, "insufficient_evidence")
    assert run.checks["country::US"]["more_groups"] == 39
    assert "About 170 new ones" in run.junit_outcomes["test_country[US]"]


def test_duplicate_and_reworded_rows_add_no_groups(project):
    originals = make_addresses(10)
    reworded = [row | {"raw": row["raw"].upper().replace(",", "")} for row in originals]
    project.rows(
        [
            row | {"id": f"{copy_index}-{row_index}", "source": f"s{copy_index}", "tasks": [f"t{copy_index}"]}
            for copy_index in range(30)
            for row_index, row in enumerate(originals + reworded)
        ]
    )
    run = project.run()
    assert (run.checks["country::US"]["rows"], run.checks["country::US"]["groups"]) == (20, 10)
    assert run.verdict["verdict"] == "insufficient_evidence"
    run.stdout.fnmatch_lines(["*1,160 exact duplicates counted once*"])


def test_largest_group_is_named_and_can_be_counted_once(project):
    project.rows(make_addresses() + [make_address(number, group="tower") for number in range(200, 300)])
    assert "One group of 100 rows blocks a pass: tower" in project.run().checks["country::US"]["reason"]
    project.write_spec(count_groups_once="true", version="v2")
    assert project.run().verdict["approved"]


def test_required_country_without_rows_is_insufficient(project):
    project.rows(make_addresses(countries=["US"]))
    run = project.run()
    assert (run.ret, run.verdict["verdict"]) == (1, "insufficient_evidence")
    assert run.checks["country::NO"]["estimate"] is run.checks["overall::improvement"]["estimate"] is None
    assert "no rows for NO" in run.checks["overall::improvement"]["reason"]


def test_adversarial_rows_are_reported_separately_and_do_not_affect_verdict(project):
    adversarial_rows = [make_address(number, adversarial=True) for number in range(200, 400)]
    project.rows(make_addresses() + adversarial_rows, is_candidate_incorrect=lambda row: "adversarial" in row)
    run = project.run()
    assert (run.verdict["approved"], run.checks["country::US"]["rows"]) == (True, 100)
    run.stdout.fnmatch_lines(["adversarial (decides nothing): 0.00%, baseline 80.00%, 200 rows"])


def test_tasks_and_losses_are_separate_checks(project):
    rows = [row | {"tasks": ["even"] if match_every_nth(2)(row) else []} for row in make_addresses(300)]
    project.rows(
        rows, is_candidate_incorrect=match_every_nth(10), is_baseline_incorrect=lambda row: not match_every_nth(2)(row)
    )
    project.write_spec(
        """
        tasks:
          even: {minimum: 0.7, max_loss: 0.05}
          north: {select: {country: NO, has: postcode}, max_loss: 0}
        accepted_losses: {"task::even": a known trade}
        """
    )
    run = project.run()
    check_ids = ("task::even", "loss::task::even", "loss::task::north")
    assert [run.checks[check_id]["outcome"] for check_id in check_ids] == ["pass", "fail", "pass"]
    assert (run.checks["loss::task::even"]["estimate"], run.checks["loss::task::even"]["threshold"]) == (-0.2, -0.05)
    assert run.verdict["verdict"] == "fail", "`accepted_losses` must not waive a requirement"
    run.stdout.fnmatch_lines(["task::even  -20.00 pt*accepted: a known trade"])


def test_upper_bound_is_adjusted_for_all_checks_in_partial_run(project):
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(7))
    full_run, partial_run = project.run(), project.run("mailwoman::test_country[US]")
    assert full_run.checks["country::US"] == partial_run.checks["country::US"]
    assert partial_run.checks["country::US"]["upper"] == pytest.approx(betaincinv(87, 14, 1 - 0.05 / 3))


def test_model_identical_to_baseline_is_no_improvement(project):
    project.write_spec(baseline="new.jsonl")
    run = project.run()
    assert (run.ret, run.verdict["identical"], run.verdict["approved"]) == (1, True, False)
    run.stdout.fnmatch_lines(["*are identical*"])
    project.write_spec(baseline="new.jsonl", overall="{improvement: -0.02}")
    assert "The baseline is the candidate" in project.run().checks["overall::improvement"]["reason"]


@pytest.mark.parametrize(
    "change",
    [{"confidence": None}, {"overall": "{countries: [US]}"}, {"tasks": "{all: {select: {country: US}}}"}],
    ids=["confidence", "improvement", "task"],
)
def test_unregistered_threshold_shows_scores_and_prevents_pass(project, change):
    project.write_spec(**change)
    run = project.run()
    assert (run.ret, run.verdict["verdict"], run.checks["country::US"]["estimate"]) == (1, "insufficient_evidence", 1)


def test_spec_without_requirements_is_insufficient(project):
    project.write_spec(text="format: 1")
    run = project.run()
    assert (run.ret, run.verdict["verdict"], run.verdict["identical"]) == (1, "insufficient_evidence", False)


def test_row_order_does_not_change_results(project):
    rows = make_addresses() + [make_address(number, group=f"g{number % 7}") for number in range(200, 230)]
    project.rows(rows, is_candidate_incorrect=match_every_nth(9))
    first = project.run().verdict
    project.rows(random.Random(0).sample(rows, len(rows)), is_candidate_incorrect=match_every_nth(9))
    project.write_spec(history="another.sqlite")  # a file of predictions with other bytes is another look
    second = project.run().verdict
    assert (first["checks"], first["scores"]) == (second["checks"], second["scores"])


def test_missing_prediction_is_usage_error(project):
    assert project.run().verdict["approved"]
    project.write_jsonl("new.jsonl", make_predictions(make_addresses())[1:])
    run = project.run()
    assert (run.ret, run.verdict) == (4, None)
    run.stderr.fnmatch_lines(["ERROR: *new.jsonl: no prediction for 1 input, such as '1 Millb Lane, Stowe 05672'*"])
    assert run.junit_outcomes["test_verdict"].startswith("failure: ERROR")


@pytest.mark.real
@pytest.mark.parametrize("workers", ["0", "2"])
def test_junit_is_valid_xunit2_with_every_outcome(project, workers):
    project.rows(make_addresses(300), is_candidate_incorrect=match_every_nth(3, "NO"))
    project.write_spec("tasks: {thin: {minimum: 0.5}}\nregressions: examples.yaml")
    (project.path / "examples.yaml").write_text(
        'format: 1\nexamples:\n- {id: a, raw: "3 Milld Lane, Bergen 5003", country: NO, expect: {postcode: "5003"}, reason: "<b>&\\e"}'
    )
    run = project.run("-n", workers)
    xmlschema.validate(run.junit_path, real_data.require_data("junit-10.xsd"))
    assert {name: outcome.split()[:2] for name, outcome in run.junit_outcomes.items()} == {
        "test_country[US]": ["passed"],
        "test_country[NO]": ["failure:", "FAIL"],
        "test_task[thin]": ["failure:", "INSUFFICIENT"],
        "test_overall[improvement]": ["failure:", "INSUFFICIENT"],
        "test_regression[a]": ["skipped:", "FINDING"],
        "test_verdict": ["failure:", "FAIL:"],
    }
    assert 'tests="6"' in run.junit_path.read_text()


@pytest.mark.parametrize("has_group", [True, False])
@pytest.mark.parametrize("is_truncated", [True, False])
def test_variant_without_group_joins_group_of_original(project, has_group, is_truncated):
    originals = [make_address(number, group=f"g{number}" if has_group else None) for number in range(1, 16)]
    reworded = [make_address(number, group=None) for number in range(1, 16)]
    for row in reworded:
        row["raw"] = row["raw"].replace("Lane", "Ln").partition("," if is_truncated else "@")[0]
        components = {tag: value.replace("Lane", "Ln") for tag, value in row["components"].items()}
        row["components"] = {tag: value for tag, value in components.items() if value in row["raw"]}
    project.rows(originals + reworded)
    check = project.run().checks["country::US"]
    assert (check["rows"], check["groups"]) == (30, 15)


def test_duplicate_row_keeps_its_source_and_tasks(project):
    project.rows(make_addresses() + [row | {"source": "b", "tasks": ["t"]} for row in make_addresses(30)])
    project.write_spec("tasks: {t: {minimum: 0.5}, b: {select: {source: b}, minimum: 0.5}}")
    assert [project.run().checks[check_id]["rows"] for check_id in ("task::t", "task::b", "country::US")] == [
        60,
        60,
        100,
    ]


def test_task_cannot_pass_if_country_has_no_rows(project):
    project.write_spec("tasks: {t: {select: {country: [US, UK]}, minimum: 0.5}}")
    assert "no rows for GB" in project.run().checks["task::t"]["reason"]


def test_empty_spans_neither_hide_components_nor_count_as_labels(project):
    project.write_jsonl(
        "rows.jsonl", [row | {"spans": []} for row in make_addresses()] + [{"raw": "x", "country": "US", "spans": []}]
    )
    run = project.run()
    assert (run.verdict["approved"], run.checks["country::US"]["rows"]) == (True, 100)
    project.write_jsonl("old.jsonl", [row | {"spans": []} for row in make_addresses()])
    project.run().stderr.fnmatch_lines(["*old.jsonl:1: `spans` is empty, but `components` is not*"])
