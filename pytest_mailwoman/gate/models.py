"""Open models with a spec's settings, validate them against its pins, and compute their hashes."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from pytest_mailwoman.base import files
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.context import iter_inputs
from pytest_mailwoman.parsers.bundle import BundleOptions, InferenceSettings
from pytest_mailwoman.parsers.bundle.sources import MissingBaselineError
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model, hash_content_and_settings
from pytest_mailwoman.spec.model import Spec

_PIN_REMEDY = "Restore it, or pin the new hash."


def resolve_model(
    name: str,
    spec: Spec,
    *,
    baseline: Model | Literal["configured"] | None = "configured",
    cwd: Path = Path(),
    reference: bool = False,
) -> Model:
    """Open the MODEL argument `name`, relative to `cwd`, with the spec's inference settings.

    A bare ONNX file takes its tokenizer and lexicons from `baseline`, by default the configured one.
    `reference` selects reference mode instead of the fast path.
    """
    if baseline == "configured":
        with suppress(MissingBaselineError):  # the baseline is opened only for a model that needs its files
            return _open_with_spec_settings(name, spec, cwd, reference=reference)
        baseline = open_configured_baseline(spec, reference=reference)
    return _open_with_spec_settings(name, spec, cwd, reference=reference, baseline=baseline)


def resolve_baseline(
    spec: Spec, override: str | None = None, *, cwd: Path = Path(), reference: bool = False
) -> Model | None:
    """Open `override` if given, or else the configured baseline, validated against the spec's pins.

    A callable, command or service has no hash until it has made predictions, so the caller must pass that
    hash to `validate_pin`.
    """
    if override:
        return _open_with_spec_settings(override, spec, cwd, reference=reference)
    baseline = open_configured_baseline(spec, reference=reference)
    if baseline and baseline.sha256 and spec.baseline:
        validate_pin(spec, "baseline", spec.baseline.sha256, baseline.sha256)
    return baseline


def open_configured_baseline(spec: Spec, *, reference: bool = False) -> Model | None:
    """Open the spec's `baseline`, if any. Its `onnx_sha256` pin is validated, but not its `sha256` pin."""
    if spec.baseline is None:
        return None
    baseline = _open_with_spec_settings(spec.baseline.model, spec, spec.path.parent, reference=reference)
    if spec.baseline.onnx_sha256 not in (None, baseline.onnx_sha256):
        actual = f"its hash is {baseline.onnx_sha256}" if baseline.onnx_sha256 else "it has none"
        message = f"the baseline's model.onnx is not the one that the spec pins: {actual}. {_PIN_REMEDY}"
        raise spec.error(message, "baseline", "onnx_sha256")
    return baseline


def validate_pin(spec: Spec, key: str, pinned: str | None, actual: str, list_index: int = 0) -> None:
    """Raise an `InputError` at the spec's `key` if it pins a hash other than `actual`."""
    if pinned not in (None, actual):
        message = f"the {key} is not the one that the spec pins: its hash is {actual}. {_PIN_REMEDY}"
        raise spec.error(message, key, list_index, "sha256")


def compute_model_hash(model: Model, collection: Collection, predictor: Predictor) -> str:
    """Return the model's file hash or, if files do not determine it, a hash of its predictions."""
    if model.sha256:
        return model.sha256
    rows = collection.rows if model.kind == "command" else collection.complete_rows or collection.rows
    predictions = [(parse.spans, parse.unplaced) for parse in predictor.predict(model, iter_inputs(rows))]
    sha256 = files.hash_bytes(msgspec.json.encode([[row.raw for row in rows], predictions]))
    return hash_content_and_settings(sha256, files=model.digests) if model.kind == "command" else sha256


def _open_with_spec_settings(
    name: str, spec: Spec, directory: Path, *, reference: bool, baseline: Model | None = None
) -> Model:
    settings = InferenceSettings(input_mode=spec.input_mode, reference=reference, decoder_version=spec.decoder)
    options = BundleOptions(settings, spec.shared_overlays, spec.path.parent, spec.per_model_overlays)
    return open_model(name, relative_to=directory, bundle_options=options, baseline=baseline)
