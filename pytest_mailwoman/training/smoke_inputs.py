"""Read the inputs of a smoke test: the `train_log.csv` that Mailwoman's trainer writes, and its YAML config."""

import math
import re
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import TextFile, normalize_column_name, read_table
from pytest_mailwoman.base.yaml import Section, read_yaml

_ROW_COUNT_COLUMN_PREFIX = "rows."
_DIGIT_GROUPING_PATTERN = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")


class LossRecord(NamedTuple):
    step: int
    loss: float
    learning_rate: float | None = None
    sampled_row_count: int = 0
    """The sum of the record's `rows.<source>` cells."""


@dataclass(frozen=True)
class TrainingLog:
    path: Path
    sha256: str
    training: list[LossRecord]
    """In chronological order. A step that decreases indicates a run resumed from a checkpoint."""
    validation: list[LossRecord]
    blank_loss_steps: list[int]
    """The steps of training rows without a loss, which is how some CSV writers encode NaN."""
    is_sampled_by_source: dict[str, bool]
    """For each `rows.<source>` column, whether it ever counts a row."""

    @property
    def loss_curve(self) -> list[LossRecord]:
        """The records that led to the final weights: a resumed run replaces the steps that it repeats."""
        curve: list[LossRecord] = []
        for record in self.training:
            while curve and curve[-1].step >= record.step:
                curve.pop()
            curve.append(record)
        return curve


def read_training_log(path: Path) -> TrainingLog:
    """Read `train_log.csv`. A negative or non-finite `lr` becomes None, and a malformed cell is an `InputError`."""
    file = TextFile(path)
    training, validation, blank_steps = [], [], []
    is_sampled: dict[str, bool] = {}
    for line, cells in read_table(file, path, {"step", "train_loss"}.issubset, "the columns `step` and `train_loss`"):
        try:
            step = _parse_integer_cell(cells["step"], "step")
            loss, rate, validation_loss = (
                _parse_float_cell(cells.get(name, ""), name) for name in ("train_loss", "lr", "val_loss")
            )
            row_counts = {
                name.removeprefix(_ROW_COUNT_COLUMN_PREFIX): _parse_integer_cell(cell.strip() or "0", name)
                for name, cell in cells.items()
                if name.startswith(_ROW_COUNT_COLUMN_PREFIX)
            }
        except ValueError as error:
            raise InputError(str(error), path, line) from None
        for source, row_count in row_counts.items():
            is_sampled[source] = is_sampled.get(source, False) or row_count > 0
        if loss is not None:
            is_valid_rate = rate is not None and 0 <= rate < math.inf
            training.append(LossRecord(step, loss, rate if is_valid_rate else None, sum(row_counts.values())))
        if validation_loss is not None:
            validation.append(LossRecord(step, validation_loss))
        if loss is None and validation_loss is None and rate is not None:
            blank_steps.append(step)
    training = _sort_chronologically(training)
    return TrainingLog(path, file.sha256, training, sorted(validation), sorted(blank_steps), is_sampled)


def _sort_chronologically(records: list[LossRecord]) -> list[LossRecord]:
    """Restore the order in which `records` were logged, if the file was reversed or stably sorted by step."""
    steps = [record.step for record in records]
    ascent_count = sum(earlier < later for earlier, later in pairwise(steps))
    descent_count = sum(earlier > later for earlier, later in pairwise(steps))
    if ascent_count and descent_count and len(set(steps)) < len(steps):  # resumed, and not sorted by step
        return records if ascent_count >= descent_count else records[::-1]
    # Sorting interleaves the runs that repeat a range of steps. Transposing that range separates them.
    get_step = attrgetter("step")
    records_by_step = (list(group) for _, group in groupby(sorted(records, key=get_step), get_step))
    runs = (run for _, step_range in groupby(records_by_step, len) for run in zip(*step_range, strict=True))
    return list(chain.from_iterable(runs))


def _parse_integer_cell(cell: str, column: str) -> int:
    """Parse a non-negative integer, allowing digit grouping (`1,000`) and a zero fraction (`5.0`)."""
    text = cell.strip()
    digits = re.sub(r"\D", "", text) if _DIGIT_GROUPING_PATTERN.fullmatch(text) else re.sub(r"[.,]0+$", "", text)
    if not re.fullmatch(r"\d{1,15}", digits):
        raise ValueError(f"`{column}` must be an integer, not {cell!r:.40}. Correct or remove the row.")
    return int(digits)


def _parse_float_cell(cell: str, column: str) -> float | None:
    """Return None for a blank cell. A comma is a decimal separator, since no loss or rate reaches 1,000."""
    try:
        return float(cell.replace(",", ".")) if cell.strip() else None
    except ValueError:
        raise ValueError(f"`{column}` must be a number, not {cell!r:.40}. Use the log as it was written.") from None


class _TrainerSection(Section):
    """A section of the trainer's config. Undeclared keys and null values are ignored."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None and key.lower() in cls.model_fields}


class TrainSection(_TrainerSection):
    batch_size: PositiveInt | None = None
    grad_accum_steps: PositiveInt = 1
    learning_rate: PositiveFloat | None = None
    classifier_learning_rate: PositiveFloat | None = None
    span_head_learning_rate: PositiveFloat | None = None
    trainable_only_prefixes: list[str] = []
    warmup_steps: NonNegativeInt | None = None
    max_steps: PositiveInt | None = None
    lr_schedule: Annotated[str, AfterValidator(str.lower)] | None = None

    @property
    def learning_rates(self) -> dict[str, float]:
        """The rates, keyed by their names in messages. A head without a rate takes the base rate."""
        if self.learning_rate is None:
            return {}
        return {
            "learning rate": self.learning_rate,
            "classifier learning rate": self.classifier_learning_rate or self.learning_rate,
            "span-head learning rate": self.span_head_learning_rate or self.learning_rate,
        }

    @property
    def logged_learning_rate(self) -> float | None:
        """The log's `lr`. With the encoder frozen, it is the classifier's."""
        if self.trainable_only_prefixes and self.classifier_learning_rate:
            return self.classifier_learning_rate
        return self.learning_rate

    def is_trainable(self, prefix: str) -> bool:
        return not self.trainable_only_prefixes or prefix.startswith(tuple(self.trainable_only_prefixes))

    @property
    def effective_batch_size(self) -> int | None:
        return self.batch_size and self.batch_size * self.grad_accum_steps


class _DataSection(_TrainerSection):
    source_weights: dict[str, NonNegativeFloat] = {}


class _TrainerConfigFile(_TrainerSection):
    train: TrainSection
    data: _DataSection = _DataSection.model_construct()


@dataclass(frozen=True)
class TrainingConfig:
    sha256: str
    train: TrainSection
    weighted_sources: frozenset[str]
    """The sources with a positive weight, normalized like the log's column names."""


def read_training_config(path: Path) -> TrainingConfig:
    document = read_yaml(path)
    content = document.validate_as(_TrainerConfigFile)
    sources = (normalize_column_name(source) for source, weight in content.data.source_weights.items() if weight)
    return TrainingConfig(document.sha256, content.train, frozenset(sources))
