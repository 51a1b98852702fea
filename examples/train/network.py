"""A small tagger and its gradients: embeddings, then residual dilated convolutions.

Every layer's output is multiplied by the mask, so padding is indistinguishable from the end of the text.
`export.py` writes the same computation as ONNX.
"""

from typing import NamedTuple

import numpy as np

from examples.train.batches import LABELS, Array, TrainingBatch
from examples.train.vocabulary import VOCABULARY_SIZE
from pytest_mailwoman.parsers.bundle.card import CHANNEL_WIDTHS
from pytest_mailwoman.parsers.bundle.features import LOCALE_COUNTRIES

HIDDEN_SIZE = 40
DILATIONS = (1, 2, 4, 8, 1)
"""Each layer reads a token and the tokens at this distance on its left and right."""

Weights = dict[str, Array]


class ForwardPass(NamedTuple):
    logits: Array
    locale_logits: Array
    hidden: Array
    layers: list[tuple[Array, Array]]
    """Each layer's input window and residual output."""


def initialize_weights(rng: np.random.Generator) -> Weights:
    shapes = {
        "channels": (sum(CHANNEL_WIDTHS.values()) + len(CHANNEL_WIDTHS), HIDDEN_SIZE),
        **{f"layer{layer}": (3 * HIDDEN_SIZE, HIDDEN_SIZE) for layer in range(len(DILATIONS))},
        "labels": (HIDDEN_SIZE, len(LABELS)),
        "locales": (HIDDEN_SIZE, len(LOCALE_COUNTRIES)),
    }
    weights = {name: rng.normal(0, 0.7 / shape[0] ** 0.5, shape) for name, shape in shapes.items()}
    weights |= {f"{name}_bias": np.zeros(shape[1]) for name, shape in shapes.items()}
    weights["pieces"] = rng.normal(0, 0.2, (VOCABULARY_SIZE, HIDDEN_SIZE))
    return {name: array.astype(np.float32) for name, array in weights.items()}


def run_forward_pass(weights: Weights, batch: TrainingBatch) -> ForwardPass:
    def apply_dense(name: str, values: Array) -> Array:
        return np.asarray(_apply_matrix(values, weights[name]) + weights[f"{name}_bias"])

    hidden = (weights["pieces"][batch.ids] + apply_dense("channels", batch.channels)) * batch.mask
    layers = []
    for layer, dilation in enumerate(DILATIONS):
        window = np.concatenate([_shift_tokens(hidden, dilation), hidden, _shift_tokens(hidden, -dilation)], axis=2)
        residual = np.maximum(apply_dense(f"layer{layer}", window), 0) * batch.mask
        layers.append((window, residual))
        hidden = hidden + residual
    pooled = _compute_masked_mean(hidden, batch)
    return ForwardPass(apply_dense("labels", hidden), apply_dense("locales", pooled), hidden, layers)


def compute_loss(logits: Array, batch: TrainingBatch) -> float:
    """Return the mean cross-entropy of the labels over the non-padding tokens."""
    log_likelihoods = np.take_along_axis(_compute_log_softmax(logits), batch.labels[..., None], axis=2)
    return float(-(log_likelihoods * batch.mask).sum() / batch.mask.sum())


def compute_gradients(weights: Weights, batch: TrainingBatch, result: ForwardPass) -> Weights:
    """Return the gradients of `compute_loss` plus 0.1 times the locale's cross-entropy."""
    gradients: Weights = {}

    def backpropagate(name: str, values: Array, gradient: Array) -> Array:
        """Store the gradients of the dense layer `name`, and return the gradient of its input `values`."""
        flat_gradient = gradient.reshape(-1, gradient.shape[-1])
        gradients[name] = values.reshape(len(flat_gradient), -1).T @ flat_gradient
        gradients[f"{name}_bias"] = flat_gradient.sum(axis=0)
        return _apply_matrix(gradient, weights[name].T)

    error = np.exp(_compute_log_softmax(result.logits)) - np.eye(len(LABELS), dtype=np.float32)[batch.labels]
    gradient = backpropagate("labels", result.hidden, error * batch.mask / batch.mask.sum())
    error = np.exp(_compute_log_softmax(result.locale_logits)) - batch.locale_targets
    pooled_gradient = backpropagate("locales", _compute_masked_mean(result.hidden, batch), error * 0.1 / len(error))
    gradient += (pooled_gradient / batch.mask.sum(axis=1))[:, None]
    for layer, dilation in reversed(list(enumerate(DILATIONS))):
        window, residual = result.layers[layer]
        window_gradient = backpropagate(f"layer{layer}", window, gradient * (residual > 0))
        left, middle, right = np.split(window_gradient, 3, axis=2)
        gradient += _shift_tokens(left, -dilation) + middle + _shift_tokens(right, dilation)
    gradient *= batch.mask
    backpropagate("channels", batch.channels, gradient)
    gradients["pieces"] = np.zeros_like(weights["pieces"])
    np.add.at(gradients["pieces"], batch.ids, gradient)
    return gradients


def _apply_matrix(values: Array, matrix: Array) -> Array:
    """Return `values @ matrix` as one 2-D product, which is several times faster than NumPy's batched product."""
    product: Array = values.reshape(-1, len(matrix)) @ matrix
    return product.reshape(*values.shape[:-1], -1)


def _shift_tokens(values: Array, offset: int) -> Array:
    """Shift the tokens right by `offset` positions, filling with zeros."""
    shifted = np.zeros_like(values)
    if offset > 0:
        shifted[:, offset:] = values[:, :-offset]
    else:
        shifted[:, :offset] = values[:, -offset:]
    return shifted


def _compute_masked_mean(hidden: Array, batch: TrainingBatch) -> Array:
    return np.asarray(hidden.sum(axis=1) / batch.mask.sum(axis=1))


def _compute_log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
