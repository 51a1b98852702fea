import json
import re

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.gate.plan import compile_plan, load_project
from tests.support import real_data
from tests.support.relations import (
    WORSE_BASELINE,
    configure_relations_project,
    format_all_relations,
    format_model_reference,
    run_relation_checks,
)
from tests.support.wordparser import make_lane_rows


def filter_relation_results(results):
    return {id: result for id, result in results.items() if id.startswith(("inv::", "dir::"))}


@pytest.mark.parametrize(
    ("candidate", "violated_ids"),
    [
        ("parse_correctly", set()),
        ("parse_to_values", set()),
        ("parse_case_sensitive", {"inv::lowercase", "inv::uppercase"}),
        ("parse_comma_dependent", {"inv::drop_commas", "inv::line_breaks"}),
        ("parse_house_number_as_postcode", {"dir::drop_postcode"}),
        (
            "parse_without_numbers",
            {"dir::drop_postcode", "dir::add_unit", "dir::add_country", "dir::change_house_number"},
        ),
    ],
)
def test_injected_fault_violates_only_its_relation(project, candidate, violated_ids):
    configure_relations_project(project, format_all_relations())
    results = filter_relation_results(run_relation_checks(project, candidate))
    assert {id: (result.outcome, result.estimate < 1) for id, result in results.items()} == {
        id: ("finding", True) if id in violated_ids else ("pass", False) for id in results
    }
    assert len(results) == 18


def test_relation_fails_if_both_parses_are_empty(project):
    configure_relations_project(project, format_all_relations("{minimum: 0.5}"))
    results = filter_relation_results(run_relation_checks(project, "parse_to_empty", "parse_correctly")).values()
    assert {(result.outcome, result.estimate) for result in results} == {("fail", 0)}


@pytest.mark.parametrize(
    ("candidate", "baseline", "change", "outcomes"),
    [
        ("parse_house_number_as_postcode", "parse_correctly", "new", ["fail", "fail"]),
        (
            "parse_house_number_as_postcode",
            "parse_house_number_as_postcode",
            "shared",
            ["fail", "insufficient_evidence"],
        ),
        ("parse_correctly", "parse_house_number_as_postcode", "fixed", ["pass", "pass"]),
    ],
)
def test_violations_are_classified_as_new_shared_or_fixed(project, candidate, baseline, change, outcomes):
    configure_relations_project(project, "metamorphic: {drop_postcode: {minimum: 0.9, max_loss: 0.1}}")
    results = run_relation_checks(project, candidate, baseline)
    rate, loss = results["dir::drop_postcode"], results["loss::dir::drop_postcode"]
    assert [rate.outcome, loss.outcome] == outcomes
    assert (rate.rows, loss.is_difference, loss.threshold) == (60, True, -0.1)
    assert {key: rate.details[key] for key in ("new", "shared", "fixed") if rate.details[key]} == {change: 20}
    assert {example["change"] for example in rate.details["examples"]} == {change}


def test_violation_output_shows_mismatched_tags(project):
    configure_relations_project(project, "metamorphic: {drop_postcode: {max_loss: 0.01}}")
    result = run_relation_checks(project, "parse_house_number_as_postcode")["dir::drop_postcode"]
    assert [line.split() for line in result.lines[:5]] == [
        ["Violations:", "20", "new,", "0", "shared,", "0", "fixed."],
        ["'10003", "Milld", "Lane,", "Érith", "05672'", "->", "'10003", "Milld", "Lane,", "Érith'"],
        ["candidate", "before", "candidate", "after", "baseline", "after"],
        ["house_number", "10003", "-", "10003"],
        ["postcode", "05672", "10003", "-"],
    ]


def test_relation_without_applicable_rows_is_insufficient_evidence(project):
    configure_relations_project(project, "metamorphic: {lowercase: {minimum: 0, select: {country: FR}}}")
    result = run_relation_checks(project, "parse_correctly")["inv::lowercase"]
    assert (result.outcome, result.role) == ("insufficient_evidence", "requirement")
    assert "applies to no row" in result.reason


def test_relation_samples_reports_by_default_and_excludes_adversarial_rows(project):
    rows = [row | {"adversarial": index < 20} for index, row in enumerate(make_lane_rows(100))]
    configure_relations_project(
        project, "metamorphic: {lowercase: {minimum: 0.5}, uppercase: , typo: {minimum: 0.5, sample: 7}}", rows
    )
    collection = load_collection(project.path / "rows.jsonl")
    _overall, *checks, _search = compile_plan(load_project("spec.yaml")).checks
    assert [len(check.select_slice(collection).rows) for check in checks] == [80, 50, 7]
    assert not any(row.adversarial for check in checks for row in check.select_slice(collection).rows)


def test_repeat_relation_detects_nondeterminism(project):
    configure_relations_project(project, "metamorphic: {repeat: {minimum: 0.9}}")
    assert run_relation_checks(project, "parse_correctly")["inv::repeat"].outcome == "pass"
    assert run_relation_checks(project, "parse_nondeterministically")["inv::repeat"].outcome == "fail"


def test_repeat_relation_on_recorded_predictions_is_insufficient_evidence(project):
    project.write_spec("metamorphic: {repeat: {minimum: 0.5}}")
    assert run_relation_checks(project, "new.jsonl")["inv::repeat"].outcome == "insufficient_evidence"


def test_unknown_relation_error_suggests_closest_name(project):
    project.write_spec("metamorphic:\n  lowercse: {}")
    with pytest.raises(InputError, match=r"spec.yaml:12: .*Did you mean 'lowercase'"):
        run_relation_checks(project, "new.jsonl")


def test_documented_transforms_run_on_recorded_predictions(project, mw_eval):
    page = (real_data.REPOSITORY_ROOT / "docs/how-to/add-a-transform.md").read_text(encoding="utf-8")
    project.pytester.makeconftest("print('noise')\n" + re.findall(r"```python\n(.*?)```", page, re.S)[0])
    (project.path / "examples.yaml").write_text(
        "format: 1\nexamples: [{id: one, raw: Mill Lane, country: GB, expect: {street: Mill Lane}}]"
    )
    sections = "metamorphic: {semicolons: {minimum: 0.9}, add_attention: , typo: }\nregressions: examples.yaml"
    rows = [*make_lane_rows(), make_lane_rows(61)[-1] | {"partial": True}]
    configure_relations_project(project, sections, rows, baseline=WORSE_BASELINE)
    listing = mw_eval("inputs", "spec.yaml")
    lines = listing.out.splitlines()
    assert (listing.ret, len(set(lines))) == (0, len(lines))
    assert {"raw": "1 Millb Lane; Érith 05672", "country": "GB"} in map(json.loads, lines)

    (project.path / "inputs.jsonl").write_text(listing.out, encoding="utf-8")
    recorded = mw_eval("parse", format_model_reference("parse_correctly"), "inputs.jsonl").out
    (project.path / "new.jsonl").write_text(recorded, encoding="utf-8")
    run = project.run()
    assert run.ret == 0
    assert (run.checks["inv::semicolons"]["outcome"], run.checks["inv::semicolons"]["rows"]) == ("pass", 61)
    assert run.checks["dir::add_attention"]["estimate"] == 0
    assert run.junit_outcomes["test_search[smallest]"].startswith("skipped: UNCHECKED")


def test_inputs_command_lists_selection_set_in_selection_stage(project, mw_eval):
    project.write_jsonl("trial.jsonl", make_lane_rows(2))
    project.write_spec("selection: trial.jsonl")
    assert len(mw_eval("inputs", "spec.yaml", "--stage", "selection").out.splitlines()) == 2


@pytest.mark.parametrize(
    ("conftest", "message"),
    [("def pytest_mailwoman_transforms(): return 1", "must return a list"), ("import nowhere", "could not load")],
)
def test_inputs_command_fails_on_broken_conftest(project, mw_eval, conftest, message):
    project.pytester.makeconftest(conftest)
    project.write_spec("metamorphic: {our_own: }")
    listing = mw_eval("inputs", "spec.yaml")
    assert (listing.ret, listing.out) == (4, "")
    assert message in listing.err


@pytest.mark.real
def test_published_model_runs_every_relation(project):
    golden = real_data.REPOSITORY_ROOT / "golden/v1/de.jsonl"
    rows = [json.loads(line) for line in golden.read_text(encoding="utf-8").splitlines()[::25]]
    configure_relations_project(
        project,
        format_all_relations("{sample: 4}") + "  repeat: {sample: 4}",
        rows,
        baseline=real_data.require_weights(),
    )
    results = filter_relation_results(run_relation_checks(project, str(real_data.require_weights())))
    assert {id for id, result in results.items() if result.outcome != "pass"} == {"inv::nfc"}
    assert results["inv::repeat"].estimate == 1
