"""A training run's YAML config, with the same keys as Mailwoman's configs."""

import math
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]


class Hyperparameters(msgspec.Struct, forbid_unknown_fields=True):
    seed: Annotated[int, msgspec.Meta(ge=0)]
    batch_size: PositiveInt
    grad_accum_steps: PositiveInt
    learning_rate: PositiveFloat
    warmup_steps: PositiveInt
    max_steps: PositiveInt
    lr_schedule: Literal["constant", "cosine"] = "cosine"

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`, counted from 1. The cosine spans the whole run, warm-up included."""
        rate = self.learning_rate * min(step / self.warmup_steps, 1)
        if self.lr_schedule == "cosine":
            rate *= (1 + math.cos(math.pi * (step - 1) / self.max_steps)) / 2
        return rate


class DataConfig(msgspec.Struct, forbid_unknown_fields=True):
    source_weights: Annotated[dict[str, PositiveFloat], msgspec.Meta(min_length=1)]


class TrainingConfig(msgspec.Struct, forbid_unknown_fields=True):
    train: Hyperparameters
    data: DataConfig


def read_config(path: Path) -> TrainingConfig:
    try:
        return msgspec.yaml.decode(files.read_file_text(path), type=TrainingConfig, strict=False)
    except msgspec.MsgspecError as error:
        raise InputError(f"{error}. Compare it with examples/configs/newer.yaml.", path) from None
