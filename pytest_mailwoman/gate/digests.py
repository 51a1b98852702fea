"""Hash what each model predicted. These digests identify a look, whatever files the models came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import msgspec

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.arrays import Mask
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import MeasuredCheck
from pytest_mailwoman.evaluation.context import Evaluation, iter_inputs
from pytest_mailwoman.gate.ledger import ID_LENGTH, ModelRecord
from pytest_mailwoman.gate.models import compute_model_hash
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import redact_check_id

PREDICTIONS_KEY = "predictions"
"""The key of the predictions on the labelled holdout rows. Every other key is a check's id."""


@dataclass(frozen=True)
class Attempt:
    """A model that is about to be scored, with as much as is known of its predictions."""

    candidate: ModelRecord
    baseline: ModelRecord | None = None
    """None unless the configured baseline is evaluated too."""
    evaluation: Evaluation | None = None
    """Supplies the baseline's predictions. Without it, the baseline is not compared with that of earlier misses."""

    @classmethod
    def from_hash(cls, model_hash: str) -> Attempt:
        return cls(ModelRecord.from_hashes(model_hash))


class PairedDigests(NamedTuple):
    candidate: dict[str, str]
    baseline: dict[str, str]
    """Of the checks, only those that compare the models."""


def compute_digests(evaluation: Evaluation, measured_checks: Iterable[MeasuredCheck]) -> PairedDigests:
    """Hash both models' predictions on the holdout rows, and their outcomes on each deciding check."""
    outcomes, collection = evaluation.outcomes, evaluation.collection
    candidate, baseline = compute_check_digests(evaluation, measured_checks)
    return PairedDigests(
        {PREDICTIONS_KEY: hash_predictions(collection, outcomes.candidate), **candidate},
        {PREDICTIONS_KEY: hash_predictions(collection, outcomes.baseline), **baseline},
    )


def compute_check_digests(evaluation: Evaluation, measured_checks: Iterable[MeasuredCheck]) -> PairedDigests:
    """Hash the per-row outcomes of each deciding check, which also cover a resolver's results.

    For a model that no file determines, the hash includes its predictions on the check's own inputs.
    """
    digests = PairedDigests({}, {})
    for measured in measured_checks:
        check, result, outcomes = measured.check, measured.measurement, measured.outcomes
        if not check.decides or check.is_precondition:
            continue
        key = redact_check_id(check.id)
        if outcomes:
            digests.candidate[key] = _hash_outcomes(evaluation, measured, evaluation.candidate, outcomes.candidate)
            if check.is_difference:
                digests.baseline[key] = _hash_outcomes(evaluation, measured, evaluation.baseline, outcomes.baseline)
        elif isinstance(result, CheckResult) and result.outcome in ("pass", "fail"):
            digests.candidate[key] = _hash_value((result.outcome, result.estimate))
    return digests


def hash_predictions(collection: Collection, parses: Sequence[Parse], row_mask: Mask | None = None) -> str:
    """Hash those `parses` of `collection.complete_rows` that are on holdout rows and, if given, in `row_mask`."""
    is_included = [row.decides for row in collection.complete_rows]
    if row_mask is not None:
        is_included = (row_mask & is_included).tolist()
    return _hash_parses(compress(parses, is_included))


def identify_model(model: Model, collection: Collection, predictor: Predictor) -> ModelRecord:
    """Return the record of a model before any check is measured. A bundle is not run, since its hash suffices."""
    model_hash = compute_model_hash(model, collection, predictor)
    if model.kind == "bundle":
        return ModelRecord.from_hashes(model_hash)
    parses = predictor.predict(model, iter_inputs(collection.complete_rows))
    return ModelRecord.from_hashes(model_hash, {PREDICTIONS_KEY: hash_predictions(collection, parses)})


def hash_model_source(model: Model) -> str:
    """Hash the name and the source files of a model, whatever it is run on. A bundle needs no such hash."""
    return "" if model.kind == "bundle" else files.hash_mapping({"name": model.name, **model.digests})[:ID_LENGTH]


def _hash_outcomes(evaluation: Evaluation, measured: MeasuredCheck, model: Model, is_success: Mask) -> str:
    inputs = () if model.sha256 else measured.check.iter_inputs(evaluation.collection)
    parses = evaluation.predictor.predict(model, inputs) if inputs else []
    return _hash_value((is_success.tobytes(), _hash_parses(parses)))


def _hash_parses(parses: Iterable[Parse]) -> str:
    return _hash_value([(parse.spans, parse.unplaced) for parse in parses])


def _hash_value(value: object) -> str:
    return files.hash_bytes(msgspec.msgpack.encode(value))
