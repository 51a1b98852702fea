import pytest

from pytest_mailwoman.base.errors import InputError
from tests.support.relations import configure_relations_project, format_model_reference, run_relation_checks
from tests.support.wordparser import make_lane_rows

EXAMPLES = """format: 1
examples:
  - {id: lower, raw: "3 mill lane, erith", country: GB, expect: {street: mill lane}, absent: unit}
  - id: whole
    raw: 3 Milld Lane, Erith 05672
    country: GB
    expect: {house_number: 3, street: Milld Lane, locality: Erith, postcode: 05672}
  - {id: backwards, raw: "Erith, Mill Lane", country: GB, expect: {locality: Erith, street: Mill Lane}}
"""
ROWS = [row | {"raw": row["raw"].lower()} if index < 40 else row for index, row in enumerate(make_lane_rows(100))]


@pytest.fixture(autouse=True)
def examples(project):
    (project.path / "examples.yaml").write_text(EXAMPLES)
    configure_relations_project(project, "regressions: examples.yaml", ROWS)


def test_focus_measures_pattern_and_prints_valid_task(project):
    run = project.run("--mw-focus=lower", candidate=format_model_reference("parse_case_sensitive"))
    result = run.checks["focus::difference"]
    assert (run.ret, run.verdict["approved"]) == (1, False)
    assert (result["outcome"], result["estimate"], result["rows"]) == ("finding", -1, 40)
    run.stdout.re_match_lines([r" +select: \{country: GB, has: street, lacks: unit, case: lower\}"])

    configure_relations_project(project, result["details"]["yaml"], ROWS, version="v2")
    tasks = [run_relation_checks(project, name)["task::lower"] for name in ("parse_case_sensitive", "parse_correctly")]
    assert [(task.outcome, task.rows) for task in tasks] == [("fail", 40), ("pass", 40)]


@pytest.mark.parametrize(
    ("focus", "keys", "row_count"),
    [
        ("whole", ["country", "has", "order"], 100),
        ("backwards", ["country", "has"], 100),
        ("regression::lower", ["country", "has", "lacks", "case"], 40),
        ("mailwoman::test_regression[lower]", ["country", "has", "lacks", "case"], 40),
        ("pattern::case=lower", ["case"], 40),
        ("pattern::order=house_number street locality postcode", ["order"], 100),
        ("country::GB", ["country"], 100),
        ("{case: mixed}", ["case"], 60),
        ("case: mixed, has: [street]", ["has", "case"], 60),
    ],
)
def test_focus_resolves_to_selector(project, focus, keys, row_count):
    result = run_relation_checks(project, "parse_correctly", focus=focus)["focus::difference"]
    assert (list(result.details["select"]), result.rows, result.outcome) == (keys, row_count, "pass")


def test_focus_without_matching_rows_is_insufficient_evidence(project):
    result = run_relation_checks(project, "parse_correctly", focus="{country: NO}")["focus::rate"]
    assert result.outcome == "insufficient_evidence"
    assert result.reason.startswith("No row matches {country: NO}.")


@pytest.mark.parametrize(
    ("focus", "message"),
    [("lowr", "Did you mean 'lower'"), ("zzz", "or a selector"), ("{cas: x}", "'case'"), ("{case: [", "not YAML")],
)
def test_focus_rejects_invalid_value(project, focus, message):
    with pytest.raises(InputError, match=message):
        run_relation_checks(project, "parse_correctly", focus=focus)
