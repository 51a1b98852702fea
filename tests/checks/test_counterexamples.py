import textwrap

import pytest

from tests.support import real_data
from tests.support.relations import (
    WORSE_BASELINE,
    configure_relations_project,
    format_model_reference,
    run_relation_checks,
)
from tests.support.wordparser import make_lane_rows


def run_search(project, candidate, baseline=None):
    return run_relation_checks(project, candidate, baseline)["search::smallest"]


@pytest.mark.parametrize(
    ("candidate", "relation", "expected_texts"),
    [
        ("parse_case_sensitive", "lowercase", {"millb lane"}),
        ("parse_comma_dependent", "drop_commas", {"Millb Lane Érith"}),
        ("parse_house_number_as_postcode", "drop_postcode", {"10003"}),
    ],
)
def test_search_shrinks_violation_to_valid_regression_example(project, candidate, relation, expected_texts):
    configure_relations_project(project, f"metamorphic: {{{relation}: }}")
    search_result = run_search(project, candidate)
    (example,) = search_result.details["examples"]
    assert example["text"] in expected_texts

    example_yaml = textwrap.indent("\n".join(search_result.lines), "    ")
    (project.path / "examples.yaml").write_text(f"format: 1\nexamples:\n{example_yaml}", encoding="utf-8")
    configure_relations_project(project, "regressions: examples.yaml")
    (regression,) = (
        result for result in run_relation_checks(project, candidate).values() if "regression::" in result.id
    )
    assert (regression.details["change"], regression.details["raw"]) == ("newly_broken", example["text"])


def test_search_shrinks_shared_violation_only_if_requested(project):
    configure_relations_project(project, "metamorphic: {lowercase: }")
    assert run_search(project, "parse_case_sensitive", "parse_case_sensitive").outcome == "pass"
    configure_relations_project(project, "metamorphic: {lowercase: {search: true}}")
    (example,) = run_search(project, "parse_case_sensitive", "parse_case_sensitive").details["examples"]
    assert "status: known_fail" in example["yaml"]


def test_search_finds_transforms_that_fail_only_in_combination(project):
    names = ("lowercase", "drop_commas", "quotes", "typo")
    configure_relations_project(project, "metamorphic:\n" + "".join(f"  {name}: {{search: true}}\n" for name in names))
    results = run_relation_checks(project, "parse_requiring_case_or_commas")
    (example,) = results.pop("search::smallest").details["examples"]
    assert sorted(example["transforms"]) == ["drop_commas", "lowercase"]
    assert len(example["expected"]) == 2
    assert {result.outcome for result in results.values() if not result.decides} == {"pass"}


def test_parser_error_during_search_does_not_change_verdict(project):
    configure_relations_project(project, "metamorphic: {lowercase: }", baseline=WORSE_BASELINE)
    run = project.run(candidate=format_model_reference("parse_rejecting_short_input"))
    assert (run.ret, run.verdict["approved"]) == (0, True)
    assert "The search stopped" in run.checks["search::smallest"]["reason"]


def test_search_is_independent_of_workers_and_cache_and_leaves_no_directory(project):
    models = real_data.REPOSITORY_ROOT / "examples/models"
    rows = (real_data.REPOSITORY_ROOT / "golden/v1/gb.jsonl").read_text(encoding="utf-8").splitlines()[::16]
    sections = "metamorphic: {aside: {search: true}, trailing_dot: {search: true}, add_unit: {max_loss: 0.9}}"
    regressions = real_data.REPOSITORY_ROOT / "golden/regressions.yaml"
    configure_relations_project(
        project, sections, make_lane_rows(1), baseline=models / "older", regressions=regressions
    )
    (project.path / "rows.jsonl").write_text("\n".join(rows), encoding="utf-8")

    parallel = project.run("-n", "2", candidate=models / "newer", subprocess=True)
    parallel_outcomes = parallel.junit_outcomes
    assert not (project.path / ".hypothesis").exists()
    serial = project.run(candidate=models / "newer")
    assert (parallel.ret, parallel.checks, parallel_outcomes) == (0, serial.checks, serial.junit_outcomes)
    assert serial.checks["search::smallest"]["outcome"] == "finding"
    assert serial.verdict["run"]["inferred"] == 0
