"""`mw-eval plan` with the baseline's scores: warnings, power, and suggested thresholds."""

import re

import numpy as np
import pytest

from pytest_mailwoman.gate.input_source import SpecInputSource
from pytest_mailwoman.gate.plan import compile_plan, load_project
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.stats.intervals import compute_bootstrap_cdf
from tests.support.project import make_address, make_addresses, match_every_nth


def parse_power(output):
    return int(re.search(r"together with a chance of (\d+)%", output)[1]) / 100


def simulate_power(gain, loss_rate, baseline_rate, run_count=600):
    """Return the rate at which the gate's threshold test passes a candidate with independently sampled groups."""
    plan = compile_plan(load_project("spec.yaml"))
    collection = SpecInputSource(plan.spec).open_collection()
    rng, threshold_test = np.random.default_rng(1), plan.threshold_test
    all_correct = PairedOutcomes.from_rows(collection.rows, *[[True] * len(collection.rows)] * 2)
    pass_count = 0
    for _ in range(run_count):
        draws = rng.random(all_correct.groups.max() + 1)[all_correct.groups]
        outcomes = all_correct.replace_outcomes(
            (draws >= loss_rate) & (draws < baseline_rate + loss_rate + gain), draws < baseline_rate
        )

        def is_passing(check, outcomes=outcomes):
            slice_outcomes = outcomes.take_rows(check.select_slice(collection).row_indices)
            scores, min_value = (
                (slice_outcomes.difference, -1) if check.is_difference else (slice_outcomes.candidate, 0)
            )
            sample = threshold_test.build_sample(slice_outcomes, scores, min_value, check.overall)
            return compute_bootstrap_cdf(sample, check.threshold) <= threshold_test.alpha

        pass_count += all(map(is_passing, plan.checks))
    return pass_count / run_count


@pytest.mark.parametrize(
    ("row_count", "rows_per_group", "gain", "requirements"),
    [
        (60, 1, 10, "countries: {US: {minimum: 0.75}, NO: {minimum: 0.75}}"),
        (600, 1, 2, "countries: {US: {minimum: 0.78, max_loss: 0.01}, NO: {minimum: 0.77, max_loss: 0.02}}"),
        (900, 3, 3, "countries: {US: {max_loss: 0.02}}\ntasks: {odd: {minimum: 0.76, max_loss: 0.03}}"),
    ],
)
def test_reported_power_matches_simulation(project, mw_eval, row_count, rows_per_group, gain, requirements):
    rows = [
        make_address(number, country, group=f"{country}{number // rows_per_group}", tasks=["odd"] * (number % 2))
        for country, country_row_count in (("US", row_count), ("NO", row_count * 2 // 3))
        for number in range(1, country_row_count + 1)
    ]
    project.rows(rows)
    project.write_spec(
        requirements,
        text="format: 1\nconfidence: 0.95\nbaseline: old.jsonl\ncollection: rows.jsonl\noverall: {countries: [US, NO], improvement: 0}",
    )
    reported_power = parse_power(mw_eval("plan", "spec.yaml", "--gain", gain).out)
    assert 0.1 < reported_power < 0.9 and reported_power == pytest.approx(
        simulate_power(gain / 100, 0.05, 0.8), abs=0.05
    )


def test_suggested_group_count_gives_target_power(project, mw_eval):
    project.write_spec(
        text="format: 1\nconfidence: 0.95\nbaseline: old.jsonl\ncollection: rows.jsonl\noverall: {countries: [US], improvement: -0.2}\ncountries: {NO: {max_loss: 0.03}}"
    )
    output = mw_eval("plan", "spec.yaml", "--gain=1").out
    assert "The bottleneck is loss::country::NO" in output
    project.rows(
        [*make_addresses(100, ["US"]), *make_addresses(100 + int(re.search(r": (\d+) in NO\.", output)[1]), ["NO"])]
    )
    assert parse_power(mw_eval("plan", "spec.yaml", "--gain=1").out) == pytest.approx(0.8, abs=0.05)
    assert "More groups would not" in mw_eval("plan", "spec.yaml", "--gain=-4").out


def test_plan_uses_discordance_rate_of_selection_run_and_records_no_look(project, mw_eval):
    selection_rows = [make_address(number, country) for country in ("US", "NO") for number in range(101, 201)]
    project.rows([*make_addresses(), *selection_rows], is_candidate_incorrect=match_every_nth(10))
    project.write_jsonl("rows.jsonl", make_addresses())
    project.write_jsonl("selection.jsonl", selection_rows)
    project.write_spec(selection="selection.jsonl")
    assert "which is assumed" in mw_eval("plan", "spec.yaml", "--gain=5").out
    project.run("--mw-stage=selection")
    assert "10.0% of the groups, as in the trial of new.jsonl" in mw_eval("plan", "spec.yaml", "--gain=5").out
    assert project.run().verdict["look"]["number"] == 1
    assert "would be look 2" in mw_eval("plan", "spec.yaml").out


def test_plan_reports_baseline_misses_and_outlier_source(project, mw_eval):
    rows = [row | {"source": "post" if index < 40 else "register"} for index, row in enumerate(make_addresses())]
    project.rows(rows, is_baseline_incorrect=lambda row: row["source"] == "post")
    output = mw_eval("plan", "spec.yaml").out
    assert "would miss country::US: it scores 60.00% against 80.00%" in output and "miss country::NO" not in output
    assert "scores 0.00% on the source post and 100.00% on the rest" in output


def test_plan_reports_unmet_preconditions(project, mw_eval):
    assert mw_eval("plan", "spec.yaml", "--candidate=absent.onnx").ret == 4
    project.write_spec(evidence="{max_candidates: 1}")
    project.run()
    assert "the spec allows 1" in mw_eval("plan", "spec.yaml").out
    project.write_spec(baseline=f"{{model: old.jsonl, sha256: {'0' * 64}}}")
    assert "not the one that the spec pins" in mw_eval("plan", "spec.yaml").err


def test_suggested_spec_loads_and_passes_model_equal_to_baseline(project, mw_eval):
    project.rows(make_addresses(400))
    project.write_spec(
        "tasks: {all: {select: {has: postcode}}}\nmetamorphic: {lowercase: }", overall="{improvement: -0.1}"
    )
    (project.path / "next.yaml").write_text(mw_eval("plan", "spec.yaml", "--suggest").out)
    spec = load_project("next.yaml").spec
    assert (spec.version, list(spec.metamorphic), spec.tasks["all"].select.has) == ("v2", ["lowercase"], ("postcode",))
    assert 0.65 < spec.countries["NO"].minimum < 0.8 and "scores 80.0%" in spec.countries["NO"].reason
    assert parse_power(mw_eval("plan", "next.yaml", "--gain=0").out) >= 0.95
