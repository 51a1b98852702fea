"""The rules of evidence, applied to every check of Mailwoman's upstream spec."""

import pytest

from pytest_mailwoman.gate.plan import load_project
from pytest_mailwoman.gate.verification import verify_approval
from pytest_mailwoman.planning.feasibility import compute_feasibility
from tests.support.upstream import (
    UPSTREAM_SPEC_FILENAME,
    UpstreamRelease,
    make_capability_requirement,
    make_geocode_requirement,
    make_geocoder_response,
    make_upstream_rows,
)

FILENAME_BY_ARM = {"published": "old.jsonl", "candidate": "new.jsonl"}


@pytest.fixture
def release(project):
    release = UpstreamRelease(project)
    release.spec["requirements"] += [
        make_capability_requirement("all", {"countries": ["US", "FR"]}, minimum=0.8, maxLoss=0.1),
        make_geocode_requirement(),
    ]
    for arm in FILENAME_BY_ARM:
        release.write_geocodes(arm, map(make_geocoder_response, make_upstream_rows()))
    return release


def find_unmet_checks(gate):
    """Return the reasons of the checks that do not pass, by id, and assert that `plan` predicts the same ones."""
    reasons = {id: result.reason for id, result in gate.run_checks().items() if result.outcome != "pass"}
    predicted_blockers = compute_feasibility(gate.plan, gate.evaluation.collection).blockers
    assert sorted(predicted_blockers) == sorted(f"{id}: {reason}" for id, reason in reasons.items())
    return reasons


def test_valid_evidence_passes(release):
    assert (find_unmet_checks(release.build_gate()), release.build_verdict().approved) == ({}, True)


def test_required_country_without_admitted_rows_is_insufficient(release):
    release.write_rows(
        make_upstream_rows(), provenance=lambda row: "verified_unseen" if row["country"] == "US" else "known_overlap"
    )
    reasons = find_unmet_checks(release.build_gate())
    assert (len(reasons), all("no rows for FR" in reason for reason in reasons.values())) == (5, True)


@pytest.mark.parametrize("empty_arm", FILENAME_BY_ARM)
def test_comparison_with_empty_predictions_is_insufficient(release, empty_arm):
    release.record_predictions(
        empty_arm, FILENAME_BY_ARM[empty_arm], [{"raw": row["raw"], "spans": []} for row in make_upstream_rows()]
    )
    release.write_geocodes(
        empty_arm, [{"raw": row["raw"], "components": {}, "hierarchy": []} for row in make_upstream_rows()]
    )
    comparisons = [result for result in release.run_checks().values() if result.is_difference]
    expected_reason = "is exact on none" if empty_arm == "published" else "gave no answer"
    outcomes = [(result.outcome, expected_reason in result.reason) for result in comparisons]
    assert outcomes == [("insufficient_evidence", True)] * 3


def test_verify_rejects_any_changed_dependency(release):
    gate, report_directory = release.build_gate(), release.project.path / "mw-report"
    gate.publish_verdict(report_directory)
    assert verify_approval(report_directory, "new.jsonl", load_project(UPSTREAM_SPEC_FILENAME))[1] == []
    dependencies = [path for path in release.collection_directory.iterdir() if path.name != "confirm.json"]
    assert len(dependencies) == 4
    for path in dependencies:
        original = path.read_bytes()
        path.write_bytes(original + b"\n")
        blockers = verify_approval(report_directory, "new.jsonl", load_project(UPSTREAM_SPEC_FILENAME))[1]
        assert any(path.name in blocker for blocker in blockers)
        path.write_bytes(original)
