"""A failed check is reported consistently in the terminal, JUnit, `summary.md` and `mw-eval errors`."""

import json
from xml.etree import ElementTree

import pytest
import yaml

from pytest_mailwoman.report.formatting import format_selector
from pytest_mailwoman.spec.selector import Selector
from tests.support.project import DEFAULT_SPEC, make_addresses, match_every_nth
from tests.support.real_data import REPOSITORY_ROOT

CAUSE_TITLE = "Where the address is in lower case: postcode gets no tag"
CAUSE_SUMMARY = "40 rows, 32 new; the score would be 100.00% if fixed."


@pytest.fixture
def failing_rows(project):
    """Rows on which the candidate drops the postcode of 40 lower-case US rows, and fixes 20 NO rows."""
    rows = make_addresses()
    for row in rows[:40]:
        row["raw"] = row["raw"].lower()
    project.rows(
        rows, is_candidate_incorrect=lambda row: row["raw"].islower(), is_baseline_incorrect=match_every_nth(5)
    )
    text = DEFAULT_SPEC.replace("US: {minimum: 0.8}", "US: {minimum: 0.8, reason: Most <mail> goes there.}")
    project.write_spec(text=text.replace("NO: {minimum: 0.8}", "NO: {minimum: 0.8, max_loss: 0.05}"))
    return rows


@pytest.mark.parametrize("options", [(), ("-n", "2")])
def test_failure_is_reported_once_with_reason_and_causes(project, failing_rows, options):
    run = project.run(*options, subprocess=bool(options))
    expected_lines = [
        "FAIL country::US: 60.00% *",
        "The spec's reason: Most <mail> goes there.",
        f"1. {CAUSE_TITLE}",
        f"   {CAUSE_SUMMARY} Of the right rows, under 1% are like these.",
        "   e.g. '* mill* lane, stowe 05672': postcode '05672' -> nothing",
        "   select: {country: US, case: lower, has: postcode}",
        "Every row: mw-eval errors *mw-report --check country::US",
    ]
    run.stdout.fnmatch_lines(expected_lines, consecutive=True)
    assert run.stdout.str().count("FAIL country::US") == 1
    assert [line for line in run.stdout.lines if "[100%]" in line and not line.endswith("[100%]")] == []
    run.stdout.fnmatch_lines(["PASS * loss::country::NO (a gain) * +20.00 pt *"])

    cases = {case.get("name"): case for case in ElementTree.parse(run.junit_path).iter("testcase")}
    pytest.LineMatcher(cases["test_country[US]"].findtext("failure").splitlines()).fnmatch_lines(expected_lines)
    assert cases["test_country[NO]"].findtext("system-out").startswith("PASS country::NO: 100.00% [")


def test_summary_lists_failures_gains_and_losses_and_is_overwritable(project, failing_rows):
    spec = project.path / "spec.yaml"
    spec.write_text(spec.read_text() + "accepted_losses: {pattern::case=lower: looked up later}\n")
    project.run()
    summary = project.path / "mw-report" / "summary.md"
    pytest.LineMatcher(summary.read_text(encoding="utf-8").splitlines()).fnmatch_lines(
        [
            "### Not passed",
            "- FAIL `country::US`: *",
            "  - The spec's reason: Most \\<mail> goes there.",
            f"  - {CAUSE_TITLE}",
            f"    - {CAUSE_SUMMARY}*",
            "### What improved",
            "- `country::NO`: +20.00 pt *",
            "  - Fixed in 20 rows. postcode gets no tag",
            "### What was lost, and is unexplained",
            "- `country::US`: -20.00 pt *",
            "### What was lost, and is accepted",
            "- `pattern::case=lower`: *",
            "  - Accepted: looked up later",
        ]
    )
    (summary.parent / ".gitignore").unlink()
    assert project.run().verdict["verdict"] == "fail"


def test_errors_command_lists_causes_and_exports_rows(project, failing_rows, mw_eval):
    project.run()
    models = {name: (project.path / name).read_bytes() for name in ("new.jsonl", "old.jsonl")}
    for name in models:
        (project.path / name).unlink()
    assert f"country::US: 40 rows missed\n    40 rows: {CAUSE_TITLE}" in mw_eval("errors").out
    assert "of 32 rows" in mw_eval("errors", "--check", "country::US", "--rows", "lost").out
    assert "faults of the baseline" in mw_eval("errors", "mw-report", "--check", "country::NO").out

    result = mw_eval("errors", "--check", "COUNTRY::us", "--cause", "1", "--limit", "2", "--out", "train.jsonl")
    pytest.LineMatcher(result.out.splitlines()).fnmatch_lines(
        [
            f"1. {CAUSE_TITLE}",
            "!  postcode * 05672 * -",
            "Shown: 2 of 40 rows*",
            "The rows are unaudited*",
            "The ledger records them*",
        ]
    )
    exported = [json.loads(line) for line in (project.path / "train.jsonl").read_text().splitlines()]
    assert {row["raw"] for row in exported} == {row["raw"] for row in failing_rows[:40]}
    assert "40  kept with complete labels" in mw_eval("collection", "import", "train.jsonl", "--out", "v1").out

    assert mw_eval("errors", "--check", "country::US", "--out", "examples.yaml").ret == 0
    for name, content in models.items():
        (project.path / name).write_bytes(content)
    project.write_spec("regressions: examples.yaml", version="v2")
    changes = [check["details"].get("change") for check in project.run().checks.values()]
    assert (changes.count("newly_broken"), changes.count("still_broken")) == (32, 8)


def test_errors_command_rejects_invalid_input(project, failing_rows, mw_eval):
    assert mw_eval("errors").ret == 4
    project.run()
    original = (project.path / "rows.jsonl").read_bytes()
    for arguments, message in [
        (("--check", "country::UZ"), "Did you mean 'country::US'?"),
        (("--check", "loss::country::NO"), "has no missed rows"),
        (("--check", "country::US", "--cause", "2"), "has 1 cause."),
        (("--check", "country::US", "--rows", "lots"), "Did you mean 'lost'?"),
        (("--check", "country::US", "--out", "rows.jsonl"), "already exists"),
        (("--check", "country::US", "--out", "rows.txt"), "suffix must be .jsonl"),
        (("--out", "more.jsonl"), "need a --check"),
    ]:
        result = mw_eval("errors", *arguments)
        assert (result.ret, message in result.err) == (4, True), result
    assert (project.path / "rows.jsonl").read_bytes() == original
    for name in ("outcomes.jsonl", "diagnosis.json"):
        (project.path / "mw-report" / name).write_text("")
        assert "Run the gate again" in mw_eval("errors", "--check", "country::US").err


def test_errors_command_rejects_run_from_first_release(mw_eval):
    result = mw_eval("errors", str(next((REPOSITORY_ROOT / "tests/formats/1").rglob("verdict.json"))), "--check", "x")
    assert (result.ret, "Run the gate again" in result.err) == (4, True)


@pytest.mark.parametrize(
    "select",
    [
        {"country": ["NO"], "word": ["no", "null", "東"]},
        {"mark": ["#", "'", '"', ",", "\\", "{", ":"]},
        {"shape": ["house_number 9/9", "street Aa."], "neighbours": ["locality country"]},
    ],
)
def test_format_selector_round_trips(select):
    assert Selector.model_validate(yaml.load(format_selector(select), yaml.BaseLoader)).given() == select


@pytest.mark.parametrize("select", [{"word": "a b"}, {"mark": "a"}, {"shape": "99"}, {"neighbours": "unit"}])
def test_selector_rejects_unmatchable_value(select):
    with pytest.raises(ValueError, match="is not"):
        Selector.model_validate(select)
