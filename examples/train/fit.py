"""The training loop, and its log with the same columns as Mailwoman's `train_log.csv`."""

import csv
import time
from collections import Counter
from pathlib import Path

import numpy as np

from examples.train.batches import Array, TrainingBatch, encode_examples
from examples.train.config import TrainingConfig
from examples.train.corpus import TrainingExample
from examples.train.network import Weights, compute_gradients, compute_loss, initialize_weights, run_forward_pass
from examples.train.vocabulary import VOCABULARY_SIZE
from pytest_mailwoman.base.errors import InputError, format_suggestion

LOG_FILENAME = "train_log.csv"

_LOG_COLUMNS = ["step", "wall_seconds", "train_loss", "lr", "val_loss", "val_macro_f1"]
_LOG_LINE_COUNT, _VALIDATION_COUNT = 30, 6
_TOKEN_NOISE_RATE = 0.05  # tokens are replaced at random, so that the model learns to use context


class AdamOptimizer:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.first_moments = {name: np.zeros_like(array) for name, array in weights.items()}
        self.second_moments = {name: np.zeros_like(array) for name, array in weights.items()}

    def update_weights(self, gradients: Weights, step: int, learning_rate: float) -> None:
        step_size = learning_rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        for name, gradient in gradients.items():
            self.first_moments[name] += 0.1 * (gradient - self.first_moments[name])
            self.second_moments[name] += 0.01 * (gradient**2 - self.second_moments[name])
            self.weights[name] -= step_size * self.first_moments[name] / (np.sqrt(self.second_moments[name]) + 1e-8)


def fit_weights(
    config: TrainingConfig,
    training_set: list[TrainingExample],
    validation_set: list[TrainingExample],
    bundle_directory: Path,
) -> Weights:
    """Train with the tokenizer and lexicons in `bundle_directory`, write the log there, and return the weights."""
    train, rng = config.train, np.random.default_rng(config.train.seed)
    unique_indices, sample_indices = np.unique(_sample_example_indices(config, training_set, rng), return_inverse=True)
    examples = [training_set[index] for index in unique_indices]
    encoded = encode_examples(bundle_directory, examples)
    validation_batch = encode_examples(bundle_directory, validation_set).select_rows(np.arange(len(validation_set)))
    optimizer = AdamOptimizer(initialize_weights(rng))
    row_counts = Counter({f"rows.{source}": 0 for source in config.data.source_weights})
    losses, start_time = [], time.perf_counter()
    with (bundle_directory / LOG_FILENAME).open("w", newline="", encoding="utf-8") as stream:
        log = csv.DictWriter(stream, [*_LOG_COLUMNS, *row_counts], lineterminator="\n")
        log.writeheader()
        for step, batch_indices in enumerate(sample_indices.reshape(train.max_steps, -1), 1):
            batch = _add_token_noise(encoded.select_rows(batch_indices), rng)
            result = run_forward_pass(optimizer.weights, batch)
            losses.append(compute_loss(result.logits, batch))
            learning_rate = train.compute_learning_rate(step)
            optimizer.update_weights(compute_gradients(optimizer.weights, batch, result), step, learning_rate)
            row_counts.update(f"rows.{examples[index].source}" for index in batch_indices)
            progress = {"step": step, "wall_seconds": f"{time.perf_counter() - start_time:.1f}"}
            if _is_scheduled_step(step, train.max_steps, _LOG_LINE_COUNT):
                metrics = {"train_loss": f"{np.mean(losses):.6f}", "lr": f"{learning_rate:.8f}"}
                log.writerow({**progress, **metrics, **row_counts})
                losses.clear()
            if _is_scheduled_step(step, train.max_steps, _VALIDATION_COUNT):
                log.writerow({**progress, **_compute_validation_metrics(optimizer.weights, validation_batch)})
    return optimizer.weights


def _sample_example_indices(config: TrainingConfig, examples: list[TrainingExample], rng: np.random.Generator) -> Array:
    """Sample the index of every example of the run, in order. A step's accumulated batches run as one batch."""
    weights, source_sizes = config.data.source_weights, Counter(example.source for example in examples)
    for source in sorted(weights.keys() - source_sizes.keys()):
        raise InputError(f"the corpus has no source {source!r}. {format_suggestion(source, source_sizes)}")
    probabilities = np.array([weights.get(example.source, 0) / source_sizes[example.source] for example in examples])
    sample_size = config.train.max_steps * config.train.batch_size * config.train.grad_accum_steps
    return rng.choice(len(examples), sample_size, p=probabilities / probabilities.sum())


def _add_token_noise(batch: TrainingBatch, rng: np.random.Generator) -> TrainingBatch:
    is_replaced = rng.random(batch.ids.shape) < _TOKEN_NOISE_RATE
    return batch._replace(ids=np.where(is_replaced, rng.integers(VOCABULARY_SIZE, size=is_replaced.shape), batch.ids))


def _is_scheduled_step(step: int, max_steps: int, event_count: int) -> bool:
    """Return whether `step` is one of `event_count` evenly spaced steps."""
    return step * event_count // max_steps > (step - 1) * event_count // max_steps


def _compute_validation_metrics(weights: Weights, batch: TrainingBatch) -> dict[str, str]:
    """Return the loss and the token-level macro F1 over tags, as log columns."""
    logits = run_forward_pass(weights, batch).logits
    is_token = batch.mask[..., 0] > 0
    gold, predicted = (batch.labels[is_token] + 1) // 2, (logits.argmax(axis=2)[is_token] + 1) // 2
    scores = [
        2 * np.sum((gold == tag) & (predicted == tag)) / (np.sum(gold == tag) + np.sum(predicted == tag))
        for tag in np.unique(gold[gold > 0])
    ]
    return {"val_loss": f"{compute_loss(logits, batch):.6f}", "val_macro_f1": f"{np.mean(scores):.6f}"}
