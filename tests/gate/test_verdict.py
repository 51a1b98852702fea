import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import (
    CollectionIdentity,
    EditedVerdictError,
    ModelIdentity,
    RunMetadata,
    SliceScore,
    SpecIdentity,
    Verdict,
    decide_verdict,
    parse_verdict,
)

INSUFFICIENT = "insufficient_evidence"
PASSED = ("requirement", "pass")
VERDICT_PATH = Path("verdict.json")


def make_checks(*pairs):
    return tuple(CheckResult(id="a::b", role=role, outcome=outcome) for role, outcome in pairs)


def make_verdict(**scores):
    """Return a failing verdict. Each keyword is the candidate's score on a slice where the baseline scores 0.5."""
    model = ModelIdentity("model", "bundle", "0" * 64, {}, ())
    return Verdict(
        verdict="fail",
        approved=False,
        trial=False,
        limits=(),
        identical=False,
        candidate=model,
        baseline=model,
        spec=SpecIdentity("spec", "1", "1" * 64, "spec.yaml", 0.95),
        collection=CollectionIdentity("rows", "1", "2" * 64, 8, 8, True, 0, 1, ()),
        checks=make_checks(("requirement", "fail")),
        scores=tuple(
            SliceScore(f"{prefix}::a", score, 0.5, -1.0, 1.0, 0, 0, 8, 8, None) for prefix, score in scores.items()
        ),
        run=RunMetadata("2026-01-01T00:00:00Z", 8, 0, False, {}, ()),
    )


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([PASSED], "pass"),
        ([PASSED, ("condition", "pass")], "pass"),
        ([PASSED, ("report", "fail"), ("report", "finding"), ("report", INSUFFICIENT)], "pass"),
        ([PASSED, ("requirement", "fail")], "fail"),
        ([("requirement", INSUFFICIENT), ("condition", "fail")], "fail"),
        ([PASSED, ("requirement", INSUFFICIENT)], INSUFFICIENT),
        ([PASSED, ("condition", INSUFFICIENT)], INSUFFICIENT),
        ([PASSED, ("condition", "finding")], INSUFFICIENT),
        ([("condition", "pass"), ("report", "pass")], INSUFFICIENT),
        ([], INSUFFICIENT),
    ],
)
def test_decide_verdict_passes_only_with_requirement_and_all_gating_checks(pairs, expected):
    assert decide_verdict(make_checks(*pairs), ()) == expected


def test_approval_blocker_overrides_pass_but_not_fail():
    assert decide_verdict(make_checks(PASSED), ["Some checks did not run."]) == INSUFFICIENT
    assert decide_verdict(make_checks(("requirement", "fail")), ["Some checks did not run."]) == "fail"


def test_losses_are_sorted_worst_first_without_ties_or_excluded_rows():
    losses = make_verdict(slight=0.375, tie=0.5, gain=0.75, apart=0.0, worst=0.25).losses
    assert [(loss.id, loss.difference) for loss in losses] == [("worst::a", -0.25), ("slight::a", -0.125)]


@pytest.mark.parametrize("decision", ["pass", "fail", INSUFFICIENT])
def test_verdict_round_trips_through_json(decision):
    written = replace(make_verdict(country=0.25), verdict=decision)
    assert parse_verdict(written.to_json().decode(), VERDICT_PATH) == written


@pytest.mark.parametrize("edit", [{"approved": True}, {"checks": []}, {"checksum": None}, {"note": "fine"}])
def test_parse_verdict_rejects_edited_verdict(edit):
    with pytest.raises(EditedVerdictError, match="changed after"):
        parse_verdict(json.dumps(json.loads(make_verdict().to_json()) | edit), VERDICT_PATH)


@pytest.mark.parametrize("text", ["", "[]", '{"approved": true}'])
def test_parse_verdict_rejects_other_text(text):
    with pytest.raises(InputError, match="not a verdict"):
        parse_verdict(text, VERDICT_PATH)
