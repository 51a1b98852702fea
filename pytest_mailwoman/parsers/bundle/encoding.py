"""Encode texts into a bundle's tokens and channels for a training script, which has no `model.onnx` yet."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_mailwoman.parsers.bundle.contents import (
    DEFAULT_INFERENCE_SETTINGS,
    InferenceSettings,
    build_base_bundle,
    prefix_input_errors,
)
from pytest_mailwoman.parsers.bundle.sources import read_bundle_directory

if TYPE_CHECKING:
    from pytest_mailwoman.parsers.bundle.features import InputTensors


class Encoded(NamedTuple):
    """The model inputs for one text, truncated to 128 tokens."""

    text: str
    """After case normalization, which preserves every offset."""
    pieces: list[str]
    offsets: list[tuple[int, int]]
    inputs: InputTensors
    """All twelve ONNX inputs by name, with no batch axis and no padding."""


def encode_texts(
    folder: Path, texts: Iterable[str], settings: InferenceSettings = DEFAULT_INFERENCE_SETTINGS
) -> list[Encoded]:
    """Encode `texts` with the tokenizer, card and lexicons in `folder`. A channel without a file is all zeros."""
    from pytest_mailwoman.parsers.bundle.features import FeatureExtractor

    encoded = []
    with prefix_input_errors(str(folder)):
        extractor = FeatureExtractor(build_base_bundle(str(folder), read_bundle_directory(folder)), settings)
        for tokens in map(extractor.tokenize, texts):
            inputs = {name: tensor[0] for name, tensor in extractor.build_token_inputs([tokens]).items()}
            truncated = tokens.truncate_to_max_length()
            offsets = list(zip(truncated.starts, truncated.ends, strict=True))
            encoded.append(Encoded(truncated.text, [piece.text for piece in truncated.pieces], offsets, inputs))
    return encoded
