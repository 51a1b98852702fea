"""A tag that the candidate has largely stopped emitting is a measured loss, whether or not the labels grade it."""

import json
from pathlib import Path

import pytest

from pytest_mailwoman.gate.inputs import RunConfig
from tests.support.browser import extract_listed_addresses
from tests.support.pipeline import GateRunner
from tests.support.project import make_predictions

PARSER_SOURCE = """
def parse_old(text):
    return {"venue": text.split(",")[0]} if "Inn" in text else {"house_number": text.split()[0]}

def parse_new(text):
    return {"house_number": text.split(", ")[-2].split()[0]}
"""


def make_rows(country, row_count=40):
    """Return rows whose labels have whole streets, each on its own street."""
    streets = [f"{country}{chr(97 + number // 26)}{chr(97 + number % 26)} Rd" for number in range(row_count)]
    labels = [{"house_number": "7", "street": street, "locality": "St Ives", "postcode": "1000"} for street in streets]
    return [{"raw": f"7 {label['street']}, St Ives 1000", "country": country, "components": label} for label in labels]


def relabel_rows(rows, **components):
    return [{"raw": row["raw"], "components": row["components"] | components} for row in rows]


def split_streets(rows):
    return [relabel_rows([row], street=row["components"]["street"][:-3], street_suffix="Rd")[0] for row in rows]


def make_partial_rows(rows):
    """Return `rows` with an unlabelled venue."""
    return [row | {"raw": f"Swan Inn, {row['raw']}", "partial": True} for row in rows]


def find_dropped_tags(project, rows, baseline, candidate):
    """Return each model's row count by id. A row that is not in `baseline` or `candidate` is predicted as labelled."""
    project.write_jsonl("rows.jsonl", rows)
    for name, predictions in (("old.jsonl", baseline), ("new.jsonl", candidate)):
        project.write_jsonl(name, {item["raw"]: item for item in [*make_predictions(rows), *predictions]}.values())
    return run_gate(project)


def run_gate(project, candidate="new.jsonl"):
    verdict = GateRunner(RunConfig("spec.yaml", candidate, cwd=project.path)).build_verdict()
    return {loss.id: (loss.baseline_rows, loss.candidate_rows) for loss in verdict.dropped_tags}


US_ROWS, NO_ROWS = make_rows("US"), make_rows("NO")
ROWS = US_ROWS + NO_ROWS


@pytest.mark.parametrize(
    ("baseline_rows", "candidate_rows", "expected"),
    [
        (ROWS, [], {"tag::street_suffix": (80, 0)}),
        (ROWS, ROWS[::10], {"tag::street_suffix": (80, 8)}),
        (ROWS, ROWS[::2], {}),
        (ROWS, US_ROWS + NO_ROWS[:19], {"tag::street_suffix::NO": (40, 19)}),
        (ROWS[:5], [], {"tag::street_suffix": (5, 0)}),
        (ROWS[:4], [], {}),
        ([], ROWS, {}),
    ],
)
def test_folded_suffix_is_dropped_below_half_of_baseline(project, baseline_rows, candidate_rows, expected):
    assert find_dropped_tags(project, ROWS, split_streets(baseline_rows), split_streets(candidate_rows)) == expected


def test_labelled_tag_is_dropped(project):
    candidate = make_predictions(ROWS, lambda row: True)
    assert find_dropped_tags(project, ROWS, [], candidate) == {"tag::postcode": (80, 0)}


@pytest.mark.parametrize("convention", ["folded", "split"])
@pytest.mark.parametrize("components", [{"street_prefix": "St", "locality": "Ives"}, {"venue": "not in the text"}])
def test_tag_that_labels_refute_is_no_loss(project, convention, components):
    rows = [row | {"street_convention": convention} for row in ROWS]
    assert find_dropped_tags(project, rows, relabel_rows(rows, **components), []) == {}


def test_suffix_is_no_loss_where_split_labels_have_none(project):
    rows = [row | {"street_convention": "split"} for row in US_ROWS] + NO_ROWS
    assert find_dropped_tags(project, rows, split_streets(rows), []) == {"tag::street_suffix": (40, 0)}


def test_adversarial_rows_are_ignored(project):
    rows = ROWS + [row | {"adversarial": True} for row in make_rows("SE")]
    assert find_dropped_tags(project, rows, split_streets(rows[80:]), []) == {}


@pytest.mark.parametrize(("venue", "expected"), [("Swan Inn", {"tag::venue": (40, 0)}), ("St Ives", {})])
def test_partial_rows_count_unless_their_labels_refute_tag(project, venue, expected):
    partial_rows = make_partial_rows(make_rows("SE"))
    baseline = [{"raw": row["raw"], "components": row["components"] | {"venue": venue}} for row in partial_rows]
    for prediction in baseline if venue == "St Ives" else ():
        del prediction["components"]["locality"]
    assert find_dropped_tags(project, ROWS + partial_rows, baseline, []) == expected


def test_partial_rows_need_no_recorded_prediction(project):
    project.rows(ROWS, is_baseline_incorrect=lambda row: False)
    project.write_jsonl("rows.jsonl", ROWS + make_partial_rows(make_rows("SE")))
    assert run_gate(project) == {}


@pytest.mark.parametrize(("section", "is_dropped"), [("", False), ("answered: {minimum: 0.5}", True)])
def test_function_parses_partial_rows_only_for_check(project, section, is_dropped):
    project.pytester.makeconftest("""
        from pytest_mailwoman.api import Kind, Requirement, share_checks
        def pytest_mailwoman_checks():
            plan = lambda section, _: share_checks("answered::all", section, lambda row, parse: True, needs="text")
            return [Kind("answered", plan, Requirement)]
    """)
    project.pytester.makepyfile(venue_parsers=PARSER_SOURCE)
    project.write_jsonl("rows.jsonl", ROWS + make_partial_rows(make_rows("SE")))
    project.write_spec(section, baseline="python:venue_parsers:parse_old")
    verdict = project.run(candidate="python:venue_parsers:parse_new").verdict
    assert [loss["id"] for loss in verdict["dropped_tags"]] == ["tag::venue"] * is_dropped
    assert verdict["run"]["inferred"] == 2 * (80 + 40 * is_dropped)


def test_every_output_shows_dropped_tag_until_and_after_acceptance(project, mw_eval):
    partial_rows = make_partial_rows(make_rows("SE", 6))
    baseline = [*split_streets(US_ROWS + partial_rows), *make_predictions(NO_ROWS[:20], lambda row: True)]
    find_dropped_tags(project, ROWS + partial_rows, baseline, [])
    run = project.run()
    description = "emitted on 0 rows, down from 46"
    run.stdout.fnmatch_lines([f"tag::street_suffix  {description}; unexplained", "PASS: approved *, 1 dropped tag)"])
    assert f"is unexplained\n\n- `tag::street_suffix`: {description}" in Path("mw-report/summary.md").read_text()
    page = Path("mw-report/report.html").read_text(encoding="utf-8")
    assert 'href="#dropped-tags-rows?check=tag::street_suffix&amp;outcome=lost">46 lost' in page
    assert {row["raw"] for row in US_ROWS + partial_rows} <= set(extract_listed_addresses(page))
    assert json.loads(Path("mw-report/diagnosis.json").read_text())["dropped_tags"] == run.verdict["dropped_tags"]
    assert f"tag::street_suffix: {description}" in mw_eval("errors").out
    errors = pytest.LineMatcher(mw_eval("errors", "--check", "tag::street_suffix").out.splitlines())
    errors.fnmatch_lines(["'7 US* Rd, St Ives 1000' (US)", "* street_suffix * - * Rd * -", "Shown: 10 of 40 rows*"])
    verification = mw_eval("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml")
    assert (verification.ret, "stopped emitting tag::street_suffix." in verification.out) == (0, True)

    project.write_spec("accepted_losses: {'TAG::street_suffix': No client reads it}")
    run = project.run()
    run.stdout.fnmatch_lines(["tag::street_suffix *; accepted: No client reads it", "*tag::street_suffix (accepted)."])
    run.stdout.no_fnmatch_line("*no such loss*")
