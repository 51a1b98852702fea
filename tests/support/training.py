"""The log and configs of a passing smoke run, for tests to break one property at a time."""

import math

import yaml

LEARNING_RATE, WARMUP_STEPS, MAX_STEPS, LOG_INTERVAL = 0.001, 50, 400, 10


def compute_converging_loss(step):
    return 0.2 + 3 * math.exp(-step / 40)


def compute_constant_schedule_rate(step):
    return LEARNING_RATE * min(step / WARMUP_STEPS, 1)


def make_log_lines(
    loss=compute_converging_loss,
    rate=compute_constant_schedule_rate,
    steps=range(LOG_INTERVAL, MAX_STEPS + 1, LOG_INTERVAL),
    per_step=(24, 8),
):
    lines = ["step,wall_seconds,train_loss,lr,val_loss,val_macro_f1,rows.plain,rows.po-box"]
    for step in steps:
        lines.append(f"{step},1.0,{loss(step)},{rate(step)},,,{per_step[0] * step},{per_step[1] * step}")
        if step % 100 == 0:
            lines.append(f"{step},1.1,,,{step / 100},0.5,,")  # a rising validation loss must not fail the check
    return lines


def make_training_config(weights=None, **overrides):
    """Return a training config. A keyword overrides a key of `train`, and None removes it."""
    train = {"batch_size": 32, "learning_rate": LEARNING_RATE, "warmup_steps": WARMUP_STEPS, "max_steps": MAX_STEPS}
    train |= {"lr_schedule": "constant", "seed": 1} | overrides
    return {
        "model": {"hidden_size": 256},
        "train": {key: value for key, value in train.items() if value is not None},
        "data": {"source_weights": {"plain": 3, "po-box": 1, "off": 0} if weights is None else weights},
    }


def write_smoke_files(directory, lines=None, smoke=None, full=None):
    """Write the log, the smoke run's config and the full run's config, and return their paths."""
    paths = directory / "train_log.csv", directory / "smoke.yaml", directory / "full.yaml"
    full = full or make_training_config(lr_schedule="cosine", max_steps=50_000)
    texts = (
        "\n".join(lines or make_log_lines()) + "\n",
        yaml.safe_dump(smoke or make_training_config()),
        yaml.safe_dump(full),
    )
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, encoding="utf-8")
    return paths
