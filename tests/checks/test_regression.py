import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.labels import parse_spans
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.checks.regression import RegressionExample, read_regression_examples
from tests.support import real_data
from tests.support.project import load_spec
from tests.support.relations import configure_relations_project, format_model_reference, run_relation_checks
from tests.support.wordparser import make_lane_rows

EXAMPLES = """format: 1
examples:
  - {id: holds, raw: 3 Mill Lane, country: GB, expect: {street: mill  lane}, absent: postcode}
  - {id: lower, raw: 3 mill lane, country: GB, expect: {street: mill lane}, reason: Typed in a hurry.}
  - {id: bare, raw: 3 Mill Lane Érith, country: GB, expect: {locality: Érith}, status: known_fail}
  - {id: never, raw: 3 Mill Lane, country: GB, absent: [house_number], status: improvement_target}
  - {id: renamed, raw: Åbo, country: FI, expect: {locality: Turku}}
"""
CASE = {"id": "a", "input": "3 Mill Lane", "country": "GB", "status": "pass", "source": "x", "addedAt": "y"}


def write_examples(project, text, name="examples.yaml"):
    (project.path / name).write_text(text, encoding="utf-8")
    configure_relations_project(project, f"regressions: {name}")


def test_findings_report_change_and_never_block_approval(project):
    write_examples(project, EXAMPLES)
    baseline = format_model_reference("parse_comma_dependent")
    rows = [*make_lane_rows(), make_lane_rows(61)[-1] | {"raw": make_lane_rows(61)[-1]["raw"].replace(",", "")}]
    configure_relations_project(project, "regressions: examples.yaml", rows, baseline=baseline)
    run = project.run("-v", candidate=format_model_reference("parse_case_sensitive"))
    assert (run.ret, run.verdict["approved"]) == (0, True)
    assert {
        id.removeprefix("regression::"): (check["outcome"], check["details"]["change"])
        for id, check in run.checks.items()
        if id.startswith("regression::")
    } == {
        "holds": ("pass", "holds"),
        "lower": ("finding", "newly_broken"),
        "bare": ("pass", "newly_fixed"),
        "never": ("finding", "still_broken"),
        "renamed": ("insufficient_evidence", "unchecked"),
    }
    assert run.checks["regression::bare"]["reason"].startswith("Newly fixed. Its status is known_fail")
    assert run.junit_outcomes["test_regression[never]"].startswith("skipped: FINDING regression::never. Still broken.")
    assert "locality 'Turku' (not in the text)" in run.junit_outcomes["test_regression[renamed]"]
    run.stdout.re_match_lines(
        [
            "FINDING regression::lower. Newly broken.",
            " +'3 mill lane'",
            " +expected +baseline +candidate",
            " +! +street +mill lane +mill lane +-",
            r" +house_number +\(any\) +3 +3",
            " +Typed in a hurry.",
        ],
        consecutive=True,
    )


@pytest.mark.parametrize(
    ("assertions", "missed"),
    [
        ({"expect": {"street": ["N Mill Ln"]}}, []),
        ({"expect": {"street": ["Mill"]}}, ["street"]),
        ({"expect": {"street": ["Mill"], "street_suffix": ["Ln"]}}, []),
        ({"expect": {"street": ["N Mill Ln"]}, "absent": ["street_prefix", "unit"]}, ["street_prefix"]),
        ({"expect": {"locality": ["Ely"]}}, ["locality"]),
        ({"expect": {"locality": ["Rye", "Ely"]}}, []),
        ({"expect": {}, "includes": {"locality": ["Rye"], "street": ["Ely"]}}, ["street"]),
    ],
)
def test_find_mismatched_tags_applies_each_assertion_type(assertions, missed):
    raw = "N Mill Ln, Ely, Rye"
    spans = [("street_prefix", 0, 1), ("street", 2, 6), ("street_suffix", 7, 9)]
    parse = parse_spans(raw, [*spans, ("locality", 11, 14), ("locality", 16, 19)])
    assert RegressionExample("a", raw, "US", **assertions).find_mismatched_tags(parse) == missed


def test_case_file_reports_unchecked_assertions(project):
    geocoder_assertions = {"expectLat": 52.4, "expectLon": 0.26, "expectTier": "street"}
    cases = [
        CASE | geocoder_assertions | {"expectComponents": {"street": "Mill Lane", "unit": ""}},
        CASE | geocoder_assertions | {"id": "b"},
        CASE | {"id": "c", "expectComponents": {"house_number": ""}},
    ]
    project.write_jsonl("cases/gb/all.jsonl", cases)
    configure_relations_project(project, "regressions: cases")
    results = run_relation_checks(project, "parse_correctly")
    assert [results[f"regression::{id}"].outcome for id in "abc"] == ["pass", "insufficient_evidence", "finding"]
    assert results["regression::a"].reason == "A parse cannot check the coordinate, the resolution tier."


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("e.yaml", EXAMPLES.replace("absent: postcode", "absnt: postcode"), "e.yaml:3: .*'absent'"),
        ("e.yaml", EXAMPLES.replace("locality: Turku", "localty: Turku"), "e.yaml:7: .*'locality'"),
        ("e.yaml", EXAMPLES.replace("id: bare", "id: lower"), "e.yaml:5: .*e.yaml:4 has the id lower"),
        ("e.yaml", EXAMPLES.replace("absent: postcode", "absent: street"), "both expected and absent"),
        ("e.yaml", EXAMPLES.replace("absent: [house_number],", ""), "e.yaml:6: never asserts nothing"),
        ("e.yaml", "format: 1", "contains no example"),
        ("e.jsonl", "\n" + json.dumps(CASE | {"expectComponent": {}}), "e.jsonl:2: .*'expectComponents'"),
        ("e.jsonl", "\n" + json.dumps(CASE | {"status": "broken"}), "e.jsonl:2: status"),
    ],
)
def test_invalid_example_error_includes_line_number(project, name, text, message):
    write_examples(project, text, name)
    with pytest.raises(InputError, match=message):
        run_relation_checks(project, "parse_correctly")


def test_to_yaml_lines_round_trips_any_text(project):
    write_examples(project, "")
    spec = load_spec("spec.yaml")

    @given(st.text(st.characters(codec="utf-8"), max_size=20))
    def assert_round_trip(text):
        example = RegressionExample("a", f"x{text}x", "NO", {"street": (f"x{text}x",)}, ["unit"], reason=text)
        lines = ["format: 1", "examples:", *example.to_yaml_lines()]
        (project.path / "examples.yaml").write_text("\n".join(lines), encoding="utf-8")
        assert read_regression_examples(spec) == [RegressionExample(**vars(example) | {"unchecked": []})]

    assert_round_trip()


@pytest.mark.real
def test_read_regression_examples_reads_every_upstream_case(project):
    configure_relations_project(project, regressions=real_data.require_data("mailwoman-gauntlet"))
    examples = read_regression_examples(load_spec("spec.yaml"))
    assert Counter(example.status for example in examples) == {"pass": 662, "improvement_target": 207, "known_fail": 1}
    assert sum("the coordinate" in example.unchecked for example in examples) == 593
