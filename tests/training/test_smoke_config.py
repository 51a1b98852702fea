import pytest

from pytest_mailwoman.training.smoke import evaluate_smoke
from tests.support.training import (
    LEARNING_RATE,
    MAX_STEPS,
    compute_constant_schedule_rate,
    make_log_lines,
    make_training_config,
    write_smoke_files,
)

HIGH_RATE = 100 * LEARNING_RATE
FROZEN_ENCODER = {"trainable_only_prefixes": ["classifier."], "classifier_learning_rate": HIGH_RATE}
HIGH_RATE_LOG = make_log_lines(rate=lambda step: 100 * compute_constant_schedule_rate(step))


def make_full_config(**changes):
    return make_training_config(lr_schedule="cosine", max_steps=50_000, **changes)


CASES = {
    "lower classifier rate": (
        None,
        make_training_config(),
        make_full_config(classifier_learning_rate=HIGH_RATE),
        ["rate"],
    ),
    "lower span-head rate": (
        None,
        make_training_config(span_head_learning_rate=LEARNING_RATE),
        make_full_config(span_head_learning_rate=HIGH_RATE),
        ["rate"],
    ),
    "head rate below the base rate": (
        None,
        make_training_config(classifier_learning_rate=LEARNING_RATE / 100),
        make_full_config(),
        ["rate"],
    ),
    "same head rates": (
        None,
        make_training_config(classifier_learning_rate=HIGH_RATE),
        make_full_config(classifier_learning_rate=HIGH_RATE),
        [],
    ),
    "both frozen": (HIGH_RATE_LOG, make_training_config(**FROZEN_ENCODER), make_full_config(**FROZEN_ENCODER), []),
    "frozen, with another run's log": (
        None,
        make_training_config(**FROZEN_ENCODER),
        make_full_config(**FROZEN_ENCODER),
        ["agreement"],
    ),
    "only the smoke frozen": (
        HIGH_RATE_LOG,
        make_training_config(**FROZEN_ENCODER),
        make_full_config(classifier_learning_rate=HIGH_RATE),
        ["rate"],
    ),
    "unchanged config": (None, make_full_config(), make_full_config(), []),
    "unchanged config, decaying": (
        make_log_lines(rate=lambda step: compute_constant_schedule_rate(step) * (1 - step / 500)),
        make_full_config(),
        make_full_config(),
        ["schedule", "agreement"],
    ),
    "unchanged config, lower rate in the log": (
        make_log_lines(rate=lambda step: compute_constant_schedule_rate(step) / 10),
        make_full_config(),
        make_full_config(),
        ["agreement"],
    ),
}


@pytest.mark.parametrize(("lines", "config", "full_config", "expected_rules"), CASES.values(), ids=CASES)
def test_evaluate_smoke_compares_effective_config_with_full_run(lines, config, full_config, expected_rules, tmp_path):
    smoke = evaluate_smoke(*write_smoke_files(tmp_path, lines, config, full_config), max_steps=MAX_STEPS)
    assert list(smoke.blocking_results) == expected_rules
