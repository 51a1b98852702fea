"""Approximate inference: the stages that checkpoints share, and the reuse of their outputs for exact inference."""

import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.spans import Span
from pytest_mailwoman.base.concurrency import open_cancellable_thread_pool
from pytest_mailwoman.parsers.bundle import InferenceSettings, load_bundle
from pytest_mailwoman.parsers.bundle.contents import replace_onnx_model
from pytest_mailwoman.parsers.bundle.fast_path import PROBE_ADDRESSES
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from tests.support.bundles import DEFAULT_WORD_TAGS, copy_bundle_with_noise, make_parser
from tests.support.real_data import require_weights

MODELS = Path(__file__).parents[3] / "examples/models"
APPROXIMATE = InferenceSettings(approximate=True)


@pytest.fixture(scope="module")
def bundle():
    return load_bundle("newer", relative_to=MODELS)


def make_parser_with_reused_outputs(bundle, texts, settings=APPROXIMATE):
    approximate, exact = BundleParser(bundle, settings), BundleParser(bundle)
    approximate.parse(texts)
    exact.reuse_approximate_outputs(approximate)
    return exact


def record_batch_sizes(parser):
    """Return a list to which the size of each fast-path batch of `parser` is appended."""
    sizes, fast_path = [], parser._engine._fast_path
    parser._engine._fast_path = fast_path._replace(
        run=lambda inputs: sizes.append(len(inputs["input_ids"])) or fast_path.run(inputs)
    )
    return sizes


@given(reused_texts=st.lists(st.sampled_from(PROBE_ADDRESSES), unique=True))
def test_reused_outputs_give_same_predictions_and_skip_inference(bundle, reused_texts):
    exact = make_parser_with_reused_outputs(bundle, reused_texts)
    sizes = record_batch_sizes(exact)
    assert exact.parse(PROBE_ADDRESSES) == BundleParser(bundle).parse(PROBE_ADDRESSES)
    assert sum(sizes) == len(PROBE_ADDRESSES) - len(reused_texts)


@pytest.mark.real
def test_low_margin_rows_are_rerun_with_reused_int8_outputs(tmp_path):
    bundle = load_bundle(".", relative_to=copy_bundle_with_noise(require_weights(), tmp_path, 0.7))
    texts = sorted({*PROBE_ADDRESSES, *(text.replace(",", "").lower() for text in PROBE_ADDRESSES)})
    exact, fresh = make_parser_with_reused_outputs(bundle, texts), BundleParser(bundle)
    sizes = record_batch_sizes(exact)
    assert (exact.parse(texts), sizes) == (fresh.parse(texts), [])
    assert exact.counts == fresh.counts and fresh.counts.rerun > 0


def test_reused_output_is_used_only_once(bundle):
    exact = make_parser_with_reused_outputs(bundle, PROBE_ADDRESSES)
    sizes = record_batch_sizes(exact)
    assert exact.parse(PROBE_ADDRESSES) == exact.parse(PROBE_ADDRESSES)
    assert sum(sizes) == len(PROBE_ADDRESSES)


def test_cancelled_parse_stops_between_batches(bundle):
    parser, started = BundleParser(bundle, APPROXIMATE, threads=1), threading.Event()
    fast_path, batches = parser._engine._fast_path, []

    def run(inputs):
        batches.append(inputs)
        started.set()
        time.sleep(0.05)
        return fast_path.run(inputs)

    parser._engine._fast_path = fast_path._replace(run=run)
    with open_cancellable_thread_pool(1) as pool:
        future = pool.submit(parser.parse, [" ".join("7" * word_count) for word_count in range(1, 60)])
        started.wait()
    assert isinstance(future.exception(), CancelledError) and len(batches) < 59


def test_reused_outputs_are_spot_checked(bundle):
    exact = make_parser_with_reused_outputs(bundle, PROBE_ADDRESSES)
    for outputs in exact._reusable_outputs.values():
        outputs.logits[:] = np.roll(outputs.logits, 2, axis=-1)
    reference = BundleParser(bundle, InferenceSettings(reference=True))
    assert exact.parse(PROBE_ADDRESSES) == reference.parse(PROBE_ADDRESSES)
    assert not exact.uses_fast_path


def test_outputs_of_other_settings_hints_or_model_are_not_reused(bundle):
    formatted = make_parser_with_reused_outputs(
        bundle, PROBE_ADDRESSES, InferenceSettings(approximate=True, input_mode="formatted")
    )
    hinted = make_parser_with_reused_outputs(bundle, PROBE_ADDRESSES)
    other, approximate = BundleParser(load_bundle("older", relative_to=MODELS)), BundleParser(bundle, APPROXIMATE)
    approximate.parse(PROBE_ADDRESSES)
    other.reuse_approximate_outputs(approximate)
    sizes = [record_batch_sizes(parser) for parser in (formatted, hinted, other)]
    formatted.parse(PROBE_ADDRESSES)
    hinted.parse_with_hints(
        PROBE_ADDRESSES, [[Span("postcode", 0, 1)]] * len(PROBE_ADDRESSES), [""] * len(PROBE_ADDRESSES)
    )
    other.parse(PROBE_ADDRESSES)
    assert [sum(batch_sizes) for batch_sizes in sizes] == [len(PROBE_ADDRESSES)] * 3


def test_shared_stages_do_not_change_predictions(bundle):
    older_model = load_bundle("older", relative_to=MODELS).files["model.onnx"]
    bundles = bundle, replace_onnx_model(bundle, "older", older_model)
    parsers = [BundleParser(model_bundle, APPROXIMATE) for model_bundle in bundles]
    assert parsers[0]._engine._stages is parsers[1]._engine._stages
    predictions = [parser.parse(PROBE_ADDRESSES) for parser in parsers]
    assert predictions[0] != predictions[1]
    for model_bundle, parses in zip(bundles, predictions, strict=True):
        assert [parse.spans for parse in parses] == [
            parse.spans for parse in BundleParser(model_bundle).parse(PROBE_ADDRESSES)
        ]


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        ({"words": DEFAULT_WORD_TAGS | {"Mill": "venue"}, "card": {"version": "2"}}, True),
        ({"vocabulary": ["Zebra"]}, False),
        ({"channels": ["gazetteer"]}, False),
        ({"card": {"requires": {"conventions": {"required": True}}}}, False),
        ({"locale": "fr-fr"}, False),
    ],
)
def test_stages_are_shared_only_if_their_inputs_are_equal(tmp_path, change, is_shared):
    first, second = (
        make_parser(tmp_path / "a", settings=APPROXIMATE),
        make_parser(tmp_path / "b", settings=APPROXIMATE, **change),
    )
    assert (first._engine._stages is second._engine._stages) == is_shared
