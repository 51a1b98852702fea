"""Encode training examples as the network's input arrays, with the same code that a release check uses."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from examples.train.corpus import TrainingExample
from pytest_mailwoman.parsers.bundle import Encoded, encode_texts
from pytest_mailwoman.parsers.bundle.card import CHANNELS
from pytest_mailwoman.parsers.bundle.features import LOCALE_COUNTRIES, compute_country_distribution

Array = NDArray[Any]

TAGS = (
    *("country", "region", "locality", "dependent_locality", "postcode", "subregion", "cedex", "venue"),
    *("street", "house_number", "street_prefix", "street_suffix", "unit", "po_box"),
    *("intersection_a", "intersection_b"),
)
LABELS = ("O", *(f"{prefix}-{tag}" for tag in TAGS for prefix in "BI"))
CHANNEL_INPUTS = tuple(f"{channel}_{part}" for channel in CHANNELS for part in ("features", "confidence"))


class TrainingBatch(NamedTuple):
    """Rows padded on the right with zeros."""

    ids: Array
    mask: Array
    channels: Array
    """`CHANNEL_INPUTS`, concatenated along the last axis."""
    labels: Array
    locale_targets: Array
    """Each row's target for `locale_logits`: uniform if its country has no column."""

    def select_rows(self, indices: Array) -> TrainingBatch:
        """Return the rows at `indices`, trimmed to the length of the longest."""
        length = int(self.mask[indices].sum(axis=1).max())
        ids, mask, channels, labels = (array[indices, :length] for array in self[:4])
        return TrainingBatch(ids, mask, channels.astype(np.float32), labels, self.locale_targets[indices])


def encode_examples(bundle_directory: Path, examples: list[TrainingExample]) -> TrainingBatch:
    """Encode `examples` with the tokenizer and lexicons in `bundle_directory`."""
    rows = encode_texts(bundle_directory, [example.raw for example in examples])
    length = max(len(row.pieces) for row in rows)

    def pad_arrays(arrays: list[Array], dtype: type) -> Array:
        table: Array = np.zeros((len(arrays), length, *arrays[0].shape[1:]), dtype)
        for index, array in enumerate(arrays):
            table[index, : len(array)] = array
        return table

    locale_targets = np.array([compute_country_distribution([example.country]) for example in examples], np.float32)
    locale_targets[~locale_targets.any(axis=1)] = 1 / len(LOCALE_COUNTRIES)
    return TrainingBatch(
        pad_arrays([row.inputs["input_ids"] for row in rows], np.int32),
        pad_arrays([row.inputs["attention_mask"][:, None] for row in rows], np.float32),
        pad_arrays([np.column_stack([row.inputs[name] for name in CHANNEL_INPUTS]) for row in rows], np.float16),
        pad_arrays(list(map(_build_label_ids, rows, examples, strict=True)), np.int32),
        locale_targets,
    )


def _build_label_ids(row: Encoded, example: TrainingExample) -> Array:
    """Return the index in `LABELS` of each token's BIO label."""
    labels = np.zeros(len(row.offsets), np.int32)
    for tag, start, end in example.spans:
        token_indices = [index for index, offsets in enumerate(row.offsets) if offsets[0] < end and start < offsets[1]]
        labels[token_indices] = LABELS.index(f"I-{tag}")
        labels[token_indices[:1]] = LABELS.index(f"B-{tag}")
    return labels
