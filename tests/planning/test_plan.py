import numpy as np
import pytest
from scipy.special import bdtr

from pytest_mailwoman.stats.intervals import build_group_sample, compute_bootstrap_cdf
from pytest_mailwoman.stats.power import (
    DEFAULT_DISCORDANCE_RATE,
    TARGET_POWER,
    compute_required_difference,
    compute_required_rate,
)
from tests.support.project import DEFAULT_SPEC, make_address, make_addresses

ALPHA = 0.05


def build_perfect_sample(group_sizes, min_value=0):
    """Return an all-correct sample with `group_sizes`, and its group ids."""
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    return build_group_sample(np.ones(len(groups)), groups, min_value=min_value), groups


def test_required_rate_is_exact_for_equal_groups():
    assert compute_required_rate(build_perfect_sample([1] * 58)[0], 0.95, ALPHA) is None
    assert compute_required_rate(build_perfect_sample([1] * 59)[0], 0.95, ALPHA) ** 59 == pytest.approx(TARGET_POWER)
    max_errors = 4  # 96 of 100 passes 0.90, and 95 does not
    required_rate = compute_required_rate(build_perfect_sample([3] * 100)[0], 0.9, ALPHA)
    assert bdtr(max_errors, 100, 1 - required_rate) == pytest.approx(TARGET_POWER)


@pytest.mark.parametrize(("min_value", "threshold"), [(0, 0.85), (-1, 0), (-1, -0.03)])
def test_model_with_required_score_passes_at_target_power(min_value, threshold):
    rng = np.random.default_rng(0)
    group_sizes = rng.integers(1, 5, 400)
    sample, groups = build_perfect_sample(group_sizes, min_value)
    score = (compute_required_difference if min_value else compute_required_rate)(sample, threshold, ALPHA)
    win_rate, loss_rate = (
        (DEFAULT_DISCORDANCE_RATE / 2 + max(score, 0), DEFAULT_DISCORDANCE_RATE / 2 + max(-score, 0))
        if min_value
        else (score, 0)
    )
    draws = rng.choice([1, -1, 0], (500, len(group_sizes)), p=[win_rate, loss_rate, 1 - win_rate - loss_rate])
    passes = [
        compute_bootstrap_cdf(build_group_sample(draw[groups], groups, min_value=min_value), threshold) <= ALPHA
        for draw in draws
    ]
    assert np.mean(passes) == pytest.approx(TARGET_POWER, abs=0.07)


def test_plan_reports_feasible_spec_without_loading_model(project, mw_eval):
    project.rows(make_addresses(300, ["US"]) + make_addresses(40, ["NO"]))
    project.write_spec("metamorphic: {lowercase: {max_loss: 0.05}}", baseline="absent.onnx")
    result = mw_eval("plan", "spec.yaml")
    assert (result.ret, result.out.splitlines()[-1][:8]) == (0, "CAN PASS")
    assert "start with NO" in result.out
    assert ["inv::lowercase", "340", "-5.00"] in [line.split()[:3] for line in result.out.splitlines()]


@pytest.mark.parametrize(
    ("extra_yaml", "overrides", "expected_message"),
    [
        ("", {"text": DEFAULT_SPEC.replace("0.8", "0.99")}, "would not reach the threshold. Add at least 199 groups"),
        ("tasks: {box: {select: {has: po_box}, minimum: 0.5}}", {}, "task::box: No row"),
        ("", {"overall": "{countries: [US, FR], improvement: 0}"}, "no rows for FR"),
        ("", {"overall": None}, "overall::improvement: The spec registers no threshold"),
        ("", {"confidence": None}, "sets no `confidence`"),
        ("evidence: {require_audit: true}", {}, "the rows are unaudited"),
        ("selection: rows.jsonl", {}, "share 200 groups"),
    ],
)
def test_plan_and_perfect_model_agree_on_infeasible_spec(extra_yaml, overrides, expected_message, project, mw_eval):
    project.write_spec(extra_yaml, **overrides)
    result = mw_eval("plan", "spec.yaml")
    assert expected_message in result.out
    assert (result.ret, project.run().verdict["verdict"]) == (1, "insufficient_evidence")


def test_coverage_lists_countries_with_insufficient_evidence(project, mw_eval):
    excluded_rows = [make_address(200, adversarial=True), make_address(201, partial=True)]
    project.rows(
        [*make_addresses(100, ["US"]), *excluded_rows, *make_addresses(5, ["NO"]), make_address(1, "DE", source="post")]
    )
    project.write_spec(overall="{countries: [US, FR]}")
    result = mw_eval("collection", "coverage", "spec.yaml")
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert lines[3:7] == [
        "DE measured INSUFFICIENT post 1 1 0 5.00%",
        "FR overall INSUFFICIENT - 0 0 0 -",
        "NO required INSUFFICIENT (none) 5 5 0 54.93%",
        "US required, overall enough (none) 100 100 2 97.05%",
    ]
    assert (result.ret, lines[0][-9:]) == (1, "unaudited")
    assert lines[-1].startswith("Insufficient evidence: DE, FR, NO.")


def test_plan_gives_run_reason_for_claim_with_too_few_rows(project, mw_eval):
    project.rows([row | {"lat": 44, "lon": -72} for row in make_addresses(20)])
    claim = "{select: {country: US}, within_km: 10, minimum: 0.85}"
    project.write_spec(f"geocoding: {{claims: {{us: {claim}}}}}")
    result = mw_eval("plan", "spec.yaml")
    assert "it has 20 rows with `lat` and `lon`, and gets no score under 1,000" in result.out, result.err
    assert ["geocode::us", "20"] in [line.split()[:2] for line in result.out.splitlines()]
