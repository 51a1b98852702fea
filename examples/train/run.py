"""One training run, from a config to a bundle with its log."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from examples.train.batches import LABELS
from examples.train.calibrate import fit_calibration
from examples.train.config import TrainingConfig
from examples.train.corpus import read_corpus
from examples.train.export import export_onnx
from examples.train.fit import LOG_FILENAME, fit_weights
from examples.train.vocabulary import LOCALITY_LEXICON_FILENAME, STREET_TYPE_LEXICON_FILENAME, build_vocabulary_files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.files import write_atomic
from pytest_mailwoman.parsers.bundle.contents import (
    CALIBRATION_FILENAME,
    CARD_FILENAME,
    MANIFEST_FILENAME,
    MODEL_FILENAME,
)

_CARD_REQUIREMENTS = {
    "anchor": {"required": True, "span_mode": "shaped"},
    "gazetteer": {"required": True},
    "country": {"required": True},
    "street_type": {"required": True, "lexicon": STREET_TYPE_LEXICON_FILENAME},
    "locality_surface": {"required": True, "lexicon": LOCALITY_LEXICON_FILENAME},
    "conventions": {"required": True, "mode": "auto"},
}


def train_bundle(config: TrainingConfig, name: str, directory: Path) -> None:
    corpus = read_corpus()
    training_set = [example for example in corpus if not example.is_validation]
    validation_set = [example for example in corpus if example.is_validation]
    contents = build_vocabulary_files(training_set)
    write_atomic(directory / "config.yaml", msgspec.yaml.encode(config))
    # A failed run must not leave an earlier model next to its log.
    for filename in (MODEL_FILENAME, CALIBRATION_FILENAME):
        (directory / filename).unlink(missing_ok=True)
    _write_bundle(directory, name, contents)
    with threadpool_limits(1), np.errstate(all="ignore"):  # deterministic sums; the log shows any overflow
        weights = fit_weights(config, training_set, validation_set, directory)
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise InputError("training diverged, so there is no model. Lower the learning rate.", directory / LOG_FILENAME)
    _write_bundle(directory, name, contents | {MODEL_FILENAME: export_onnx(weights)})
    write_atomic(directory / CALIBRATION_FILENAME, _encode_json(fit_calibration(directory, validation_set)))


def _write_bundle(directory: Path, name: str, files: Mapping[str, bytes]) -> None:
    card = {
        "name": name,
        "notes": "A toy for trying out pytest-mailwoman. It owes nothing to Mailwoman's weights or data.",
        "license": "MIT",
        "locale": "en-us",
        "labels": LABELS,
        "requires": _CARD_REQUIREMENTS,
        "files_md5": {file: hashlib.md5(files[file], usedforsecurity=False).hexdigest() for file in sorted(files)},
    }
    package = {
        "name": f"pytest-mailwoman-example-{name}",
        "version": "1.0.0",
        "private": True,
        "license": "MIT",
        "files": sorted({*files, CARD_FILENAME, MODEL_FILENAME, CALIBRATION_FILENAME, "config.yaml", "train_log.csv"}),
    }
    for file, content in {**files, CARD_FILENAME: _encode_json(card), MANIFEST_FILENAME: _encode_json(package)}.items():
        write_atomic(directory / file, content)


def _encode_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
