from pathlib import Path

import pytest

from pytest_mailwoman.parsers.bundle import engine, graph, load_bundle
from pytest_mailwoman.parsers.bundle.contents import InferenceSettings
from pytest_mailwoman.parsers.bundle.fast_path import PROBE_ADDRESSES, is_bit_identical
from pytest_mailwoman.parsers.bundle.parser import BundleParser, can_cpu_overflow_int8
from tests.support.real_data import require_weights

NEWER_MODEL = Path(__file__).parents[3] / "examples/models/newer"


def assert_pruned_graph_is_bit_identical(source):
    inference_engine = BundleParser(load_bundle(str(source), relative_to=Path()))._engine
    assert inference_engine._pruned_runner
    for word_count in (1, 2, 7, 8, 9, 16, 17, 40, 127, 200):
        inputs = inference_engine.build_row_inputs(
            inference_engine.feature_extractor.tokenize(" ".join(["7"] * word_count)), ""
        )
        assert is_bit_identical(inference_engine._pruned_runner(inputs), inference_engine._graph.run_reference(inputs))


@pytest.mark.real
def test_pruned_graph_of_published_model_is_bit_identical():
    assert_pruned_graph_is_bit_identical(require_weights())


def test_pruned_graph_mismatch_on_spot_check_disables_fast_path(monkeypatch):
    parser = BundleParser(load_bundle(str(NEWER_MODEL), relative_to=Path()))
    run_reference = parser._engine._graph.run_reference
    monkeypatch.setattr(engine, "_MIN_TEXTS_FOR_PRUNED_GRAPH", 0)
    parser._engine._pruned_runner = lambda row: (outputs := run_reference(row))._replace(logits=outputs.logits + 1e-4)
    reference = BundleParser(parser.bundle, InferenceSettings(reference=True))
    assert parser.parse(PROBE_ADDRESSES) == reference.parse(PROBE_ADDRESSES)
    assert not parser.uses_fast_path


def test_int8_overflow_is_not_detected_on_cpu_with_vnni():
    assert can_cpu_overflow_int8() or not graph._detect_int8_overflow()
