import json
import math
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.training.smoke import check_loss_curve, evaluate_smoke
from pytest_mailwoman.training.smoke_inputs import LossRecord, TrainingLog
from tests.support.real_data import REPOSITORY_ROOT, require_data
from tests.support.training import (
    LEARNING_RATE,
    compute_constant_schedule_rate,
    compute_converging_loss,
    make_log_lines,
    make_training_config,
    write_smoke_files,
)

FAIL, INSUFFICIENT = "fail", "insufficient_evidence"
REAL_LOG = "mailwoman-training/stage1-coarse-train_log.csv"


def make_log_with_loss(step, loss):
    return make_log_lines(lambda log_step: loss if log_step == step else compute_converging_loss(log_step))


def make_scaled_log(factor):
    return make_log_lines(lambda step: compute_converging_loss(step) * factor(step))


def compute_decaying_rate(step):
    return compute_constant_schedule_rate(step) * (1 - max(step - 300, 0) / 2000)


def get_unmet_rules(smoke):
    return {name: result.outcome for name, result in smoke.rule_results.items() if result.outcome != "pass"}


def get_curve_outcomes(losses):
    records = [LossRecord(step, loss) for step, loss in enumerate(losses, 1)]
    return {result.outcome for result in check_loss_curve(TrainingLog(Path(), "", records, [], [], {})).values()}


CASES = {
    "healthy": ({}, {}),
    "flat": ({"lines": make_log_lines(lambda step: 1.0)}, {}),
    "accumulated to the same batch": ({"smoke": make_training_config(batch_size=8, grad_accum_steps=4)}, {}),
    "weights left empty": ({"smoke": make_training_config() | {"data": None}, "full": make_training_config({})}, {}),
    "resumed": ({"lines": make_log_lines(steps=[*range(10, 301, 10), *range(110, 401, 10)])}, {}),
    "started over": ({"lines": make_log_lines(steps=[*range(10, 301, 10), *range(10, 401, 10)])}, {}),
    "nan": ({"lines": make_log_with_loss(200, "nan")}, {"finite": FAIL}),
    "inf": ({"lines": make_log_with_loss(400, "Infinity")}, {"finite": FAIL}),
    "nan in validation": ({"lines": [*make_log_lines(), "400,1.1,,,NaN,0,,"]}, {"finite": FAIL}),
    "nan written as a blank": ({"lines": make_log_with_loss(200, "")}, {"finite": INSUFFICIENT}),
    "nan, then run again": ({"lines": make_log_with_loss(200, "nan") + make_log_lines()[10:]}, {"finite": FAIL}),
    "spike": ({"lines": make_log_with_loss(250, 0.6)}, {"spike": FAIL}),
    "spike, then run again": ({"lines": make_log_with_loss(250, 0.6) + make_log_lines()[10:]}, {"spike": FAIL}),
    "slow climb": ({"lines": make_scaled_log(lambda step: 1 + max(step - 200, 0) / 400)}, {"climb": FAIL}),
    "transient climb": (
        {"lines": make_scaled_log(lambda step: 1 + max(90 - abs(step - 290), 0) / 90)},
        {"climb": FAIL},
    ),
    "never falls": ({"lines": make_log_lines(lambda step: 1 + step / 400)}, {"climb": FAIL}),
    "ends on a rise": ({"lines": make_log_with_loss(400, 0.3)}, {"climb": INSUFFICIENT}),
    "zero loss": ({"lines": make_log_with_loss(400, 0)}, {"spike": INSUFFICIENT, "climb": INSUFFICIENT}),
    "cosine in the config": ({"smoke": make_training_config(lr_schedule="Cosine")}, {"schedule": INSUFFICIENT}),
    "cosine by default": ({"smoke": make_training_config(lr_schedule=None)}, {"schedule": INSUFFICIENT}),
    "decay in the log": (
        {"lines": make_log_lines(rate=compute_decaying_rate)},
        {"schedule": INSUFFICIENT, "agreement": INSUFFICIENT},
    ),
    "no rates": (
        {"lines": make_log_lines(rate=lambda step: "")},
        {"schedule": INSUFFICIENT, "agreement": INSUFFICIENT, "length": INSUFFICIENT},
    ),
    "other batch": ({"full": make_training_config(grad_accum_steps=4)}, {"batch": INSUFFICIENT}),
    "no batch": (
        {"smoke": make_training_config(batch_size=None), "full": make_training_config(batch_size=None)},
        {"batch": INSUFFICIENT},
    ),
    "lower rate": ({"full": make_training_config(learning_rate=2 * LEARNING_RATE)}, {"rate": INSUFFICIENT}),
    "higher rate": ({"full": make_training_config(learning_rate=LEARNING_RATE / 2)}, {}),
    "log of another rate": (
        {"smoke": make_training_config(learning_rate=2 * LEARNING_RATE)},
        {"agreement": INSUFFICIENT},
    ),
    "log of another warm-up": ({"smoke": make_training_config(warmup_steps=10)}, {"agreement": INSUFFICIENT}),
    "log of another batch": ({"lines": make_log_lines(per_step=(6, 2))}, {"agreement": INSUFFICIENT}),
    "log of a longer run": ({"smoke": make_training_config(max_steps=300)}, {"agreement": INSUFFICIENT}),
    "truncated log": ({"lines": make_log_lines()[:30]}, {"agreement": INSUFFICIENT}),
    "last record missing": ({"lines": make_log_lines(steps=range(10, 391, 10))}, {"agreement": INSUFFICIENT}),
    "last step between records": ({"smoke": make_training_config(max_steps=409)}, {}),
    "steps counted from zero": ({"lines": make_log_lines(steps=range(0, 400, 10))}, {}),
    "crashed after a resume": (
        {"lines": make_log_lines(steps=[*range(10, 401, 10), *range(110, 301, 10)])},
        {"agreement": INSUFFICIENT},
    ),
    "few records": ({"lines": make_log_lines(steps=range(50, 401, 50))}, {"length": INSUFFICIENT}),
    "few steps": (
        {"lines": make_log_lines(steps=range(1, 100)), "smoke": make_training_config(max_steps=99)},
        {"length": INSUFFICIENT},
    ),
    "source never sampled": ({"lines": make_log_lines(per_step=(32, 0))}, {"sources": FAIL}),
    "source with no column": ({"smoke": make_training_config({"plain": 1, "po-box": 1, "typo": 1})}, {"sources": FAIL}),
    "source omitted from the smoke": ({"smoke": make_training_config({"plain": 1})}, {"sources": INSUFFICIENT}),
    "no counts": ({"lines": [line.rsplit(",", 2)[0] for line in make_log_lines()]}, {}),
    "no counts and no weights": (
        {
            "lines": [line.rsplit(",", 2)[0] for line in make_log_lines()],
            "smoke": make_training_config({}),
            "full": make_training_config({}),
        },
        {},
    ),
}


@pytest.mark.parametrize(("overrides", "expected"), CASES.values(), ids=CASES)
def test_evaluate_smoke_attributes_each_defect_to_its_rule(tmp_path, overrides, expected):
    smoke = evaluate_smoke(*write_smoke_files(tmp_path, **overrides))
    assert get_unmet_rules(smoke) == expected
    assert smoke.outcome == next(iter(expected.values()), "pass")


def test_failure_outranks_insufficient_evidence(tmp_path):
    paths = write_smoke_files(tmp_path, make_log_with_loss(200, "nan"), make_training_config(lr_schedule="cosine"))
    assert evaluate_smoke(*paths).outcome == FAIL


def test_rules_without_their_config_are_insufficient_evidence(tmp_path):
    log, config, _ = write_smoke_files(tmp_path)
    assert get_unmet_rules(evaluate_smoke(log, config, None)) == dict.fromkeys(["rate", "batch"], INSUFFICIENT)
    assert get_unmet_rules(evaluate_smoke(log, None, None)) == dict.fromkeys(
        ["rate", "batch", "agreement", "sources"], INSUFFICIENT
    )


def test_empty_log_passes_no_loss_rule(tmp_path):
    smoke = evaluate_smoke(*write_smoke_files(tmp_path, make_log_lines()[:1]))
    assert {"length", "finite", "spike", "climb"} <= set(get_unmet_rules(smoke))


def test_noise_neither_fails_healthy_run_nor_passes_diverging_run():
    sample_noise = random.Random(0).lognormvariate
    for deviation in (0.02, 0.1, 0.3) * 20:
        losses = [compute_converging_loss(step) * sample_noise(0, deviation) for step in range(10, 401, 10)]
        assert FAIL not in get_curve_outcomes(losses)
        assert get_curve_outcomes([loss * (1 + max(index - 20, 0) / 6) for index, loss in enumerate(losses)]) != {
            "pass"
        }


@settings(max_examples=50)
@given(st.lists(st.floats(1e-6, 1e3), min_size=3, max_size=60), st.data())
def test_loss_curve_passes_when_decreasing_but_never_with_spike(losses, data):
    losses.sort(reverse=True)
    assert get_curve_outcomes(losses) == {"pass"}
    losses[data.draw(st.integers(1, len(losses) - 1))] = 2 * losses[0]
    assert get_curve_outcomes(losses) != {"pass"}


@pytest.mark.parametrize(
    "reformat",
    [
        lambda lines: [line.replace(",", ";").replace(".", ",").replace("rows,", "rows.") for line in lines],
        lambda lines: ["Run 7", "", lines[0].upper().replace("_", " "), *lines[1:], ",,,"],
        lambda lines: [lines[0], *reversed(lines[1:])],
    ],
    ids=["decimal commas", "title and capitals", "newest first"],
)
def test_log_reformatted_by_spreadsheet_gives_same_results(tmp_path, reformat):
    expected = evaluate_smoke(*write_smoke_files(tmp_path, make_log_with_loss(250, 0.6))).rule_results
    assert evaluate_smoke(*write_smoke_files(tmp_path, reformat(make_log_with_loss(250, 0.6)))).rule_results == expected


def sort_lines_by_step(lines, reverse=False):
    return sorted(lines, key=lambda line: int(line.partition(",")[0]), reverse=reverse)


@pytest.mark.parametrize(
    "reorder",
    [reversed, sort_lines_by_step, lambda lines: sort_lines_by_step(lines, reverse=True)],
    ids=["newest first", "ascending step", "descending step"],
)
@pytest.mark.parametrize(
    ("first_slope", "resumed_slope", "expected"),
    [(0, 0, {}), (0.01, 0, {"climb": FAIL}), (0, 0.01, {"climb": FAIL})],
    ids=["healthy", "climbs before the resume", "climbs after the resume"],
)
def test_reordered_resumed_log_gives_same_results(tmp_path, reorder, first_slope, resumed_slope, expected):
    def make_run_lines(slope, steps):
        return make_log_lines(
            lambda step: compute_converging_loss(step) * (1 + slope * max(step - 200, 0)), steps=steps
        )

    header, *lines = make_run_lines(first_slope, range(10, 351, 10))
    lines += make_run_lines(resumed_slope, range(110, 401, 10))[1:]
    original = evaluate_smoke(*write_smoke_files(tmp_path, [header, *lines]))
    assert get_unmet_rules(original) == expected
    reordered = evaluate_smoke(*write_smoke_files(tmp_path, [header, *reorder(lines)]))
    assert reordered.rule_results == original.rule_results


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lines": ["epoch,loss", "1,2"]}, "needs the columns `step` and `train_loss`"),
        ({"lines": make_log_with_loss(20, "#NUM!")}, r"train_log.csv:3: `train_loss` must be a number, not '#NUM!'"),
        ({"lines": [*make_log_lines(), "Total,,1"]}, "`step` must be an integer, not 'Total'"),
        ({"smoke": {"batch_size": 32}}, "smoke.yaml:1: `train` is missing"),
        (
            {"full": make_training_config(batch_size="big")},
            r"full.yaml:\d+: train.batch_size: should be a valid integer",
        ),
    ],
)
def test_invalid_input_error_names_file_and_line(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        evaluate_smoke(*write_smoke_files(tmp_path, **overrides))


def test_smoke_command_prints_headline_and_exits_0_only_on_pass(tmp_path, mw_eval):
    log, config, full_config = write_smoke_files(tmp_path)
    passed = mw_eval("smoke", log, "--config", config, "--full-config", full_config)
    assert (passed.ret, passed.out.splitlines()[-1]) == (0, "PASS: the smoke justifies the full run")
    without_configs = mw_eval("smoke", log, "--json")
    assert (without_configs.ret, json.loads(without_configs.out)["outcome"]) == (1, INSUFFICIENT)
    assert mw_eval("smoke", tmp_path / "missing.csv").ret == 4


def test_smoke_command_needs_max_steps_for_shortened_run(tmp_path, mw_eval):
    log, _, full_config = write_smoke_files(tmp_path)
    command = ("smoke", log, "--config", full_config, "--full-config", full_config)
    unstated = mw_eval(*command)
    assert unstated.ret == 1 and "ends at step 400, not 50,000" in unstated.out and "`--max-steps`" in unstated.out
    assert [mw_eval(*command, f"--max-steps={step}").ret for step in (400, 2000, 300, 0)] == [0, 1, 1, 4]


def test_plot_flags_spike_and_escapes_html(tmp_path, mw_eval):
    log, config, _ = write_smoke_files(tmp_path, make_log_with_loss(250, 0.6), make_training_config({"<script>": 1}))
    mw_eval("smoke", log, "--config", config, "--plot", tmp_path / "plot.html")
    page = (tmp_path / "plot.html").read_text(encoding="utf-8")
    assert "Loss against learning rate" in page
    assert (page.count("<polyline"), page.count('<circle class="fail"')) == (3, 3)
    assert "never sampled: &lt;script&gt;" in page


@pytest.mark.parametrize("loss", [math.nan, 1e300, 0, 1])
def test_plot_handles_degenerate_loss(tmp_path, mw_eval, loss):
    log, *_ = write_smoke_files(tmp_path, make_log_lines(lambda step: loss, lambda step: 0, steps=[0]))
    assert mw_eval("smoke", log, "--plot", tmp_path / "plot.html").ret == 1
    assert (tmp_path / "plot.html").exists()


@pytest.mark.real
def test_mailwoman_log_passes_loss_rules_but_not_schedule():
    smoke = evaluate_smoke(require_data(REAL_LOG), None, None)
    assert smoke.outcome == INSUFFICIENT
    assert "decays from 0.0005 to 0.00046 by step 10,000" in smoke.rule_results["schedule"].reason
    assert {"length", "finite", "spike", "climb"}.isdisjoint(get_unmet_rules(smoke))
    assert [record.step for record in smoke.log.loss_curve] == list(range(100, 10_001, 100))


@pytest.mark.parametrize(
    ("config_name", "outcome", "rule"),
    [("healthy", "pass", None), ("diverging", FAIL, "climb"), ("decaying", INSUFFICIENT, "schedule")],
)
def test_evaluate_smoke_on_example_trainer_runs(tmp_path, config_name, outcome, rule):
    from examples.train.__main__ import train_from_config_file

    configs = REPOSITORY_ROOT / "examples" / "configs"
    train_from_config_file(configs / f"smoke-{config_name}.yaml", tmp_path)
    smoke = evaluate_smoke(tmp_path / "train_log.csv", configs / f"smoke-{config_name}.yaml", configs / "newer.yaml")
    assert smoke.outcome == outcome
    assert rule is None or rule in smoke.blocking_results
