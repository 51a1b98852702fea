"""Measure how each model is affected by the int8 product overflow that production has on x86 without VNNI.

Only such a CPU can reproduce it, so it is not a planned check and never affects the verdict.
"""

import heapq
import zlib
from copy import replace

from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.evaluation.context import Evaluation, iter_inputs
from pytest_mailwoman.parsers.bundle import BundleModel, can_cpu_overflow_int8
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.scoring.outcomes import PairedOutcomes

OVERFLOW_CHECK_ID = "runtime::overflow"
_SAMPLE_SIZE = 500


def measure_overflow(evaluation: Evaluation) -> CheckResult | None:
    """Add a note on how many sampled parses change. Return a finding if significantly more of the candidate's do."""
    models = evaluation.candidate, evaluation.baseline
    if not can_cpu_overflow_int8() or not any(map(_is_int8_bundle, models)):
        return None
    rows = heapq.nsmallest(
        _SAMPLE_SIZE, evaluation.collection.complete_rows, key=lambda row: zlib.crc32(row.raw.encode())
    )
    candidate, baseline = (_find_unchanged_parses(model, rows, evaluation.predictor) for model in models)
    if all(candidate) and all(baseline):  # as on a CPU whose VNNI support the OS does not report
        return None
    changes = [
        f"{unchanged.count(False):,} of the {role}'s"
        for role, model, unchanged in zip(("candidate", "baseline"), models, (candidate, baseline), strict=True)
        if _is_int8_bundle(model)
    ]
    evaluation.predictor.add_note(
        "the 8-bit product that production uses on x86 without VNNI overflows, and changes "
        f"{' and '.join(changes)} parses in a sample of {format_count(len(rows), 'row')}; the exact one was graded"
    )
    if not all(isinstance(model, BundleModel) for model in models):
        return None
    result = evaluation.descriptive_test.evaluate_difference(
        OVERFLOW_CHECK_ID, PairedOutcomes.from_rows(rows, candidate, baseline), 0, role="report"
    )
    if result.outcome != "fail":
        return None
    reason = (
        "On x86 without VNNI the candidate keeps clearly fewer of its parses than the baseline does. "
        "Quantise it with `reduce_range`, or set `session.x64quantprecision` in production."
    )
    return replace(result, outcome="finding", reason=reason)


def _is_int8_bundle(model: Model) -> bool:
    return isinstance(model, BundleModel) and model.has_quantized_operators


def _find_unchanged_parses(model: Model, rows: list[Row], predictor: Predictor) -> list[bool]:
    """Return, for each row, whether the model's spans are the same with and without overflow."""
    if not (isinstance(model, BundleModel) and _is_int8_bundle(model)):
        return [True] * len(rows)
    local_predictor = Predictor(use_cache=predictor.use_cache, progress=predictor.progress)  # workers' CPUs may differ
    inputs = list(iter_inputs(rows))
    overflowed = local_predictor.predict(model.copy_with_settings(reference=True, allow_int8_overflow=True), inputs)
    exact = predictor.predict(model, inputs)
    return [expected.spans == actual.spans for expected, actual in zip(exact, overflowed, strict=True)]
