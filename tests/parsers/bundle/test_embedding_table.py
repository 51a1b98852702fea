import numpy as np
import pytest
from onnx import TensorProto, helper

from pytest_mailwoman.parsers.bundle import InferenceSettings, graph
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from tests.support.bundles import make_parser

TEXT = "7 Mill Ln, Stowe"


def quantize_table(model):
    floats = model.graph.initializer[0]
    quantized = np.frombuffer(floats.raw_data, np.float32).astype(np.int8)
    floats.data_type, floats.raw_data = TensorProto.INT8, quantized.tobytes()
    model.graph.node[0].output[0] = "levels"
    model.graph.node.insert(1, helper.make_node("Cast", ["levels"], ["looked_up"], to=TensorProto.FLOAT))


def declare_table_as_input(model):
    quantize_table(model)
    model.graph.input.append(helper.make_tensor_value_info("table", TensorProto.INT8, [None, None]))


def store_table_as_int32_data(model):
    quantize_table(model)
    tensor = model.graph.initializer[0]
    tensor.int32_data.extend(np.frombuffer(tensor.raw_data, np.int8).tolist())
    tensor.ClearField("raw_data")


def insert_decoy_with_table_prefix(model):
    quantize_table(model)
    decoy = model.graph.initializer[0].raw_data[:200] + bytes([99] * 100_000)
    model.graph.initializer.insert(0, helper.make_tensor("decoy", TensorProto.INT8, [len(decoy)], decoy, True))


@pytest.mark.parametrize(
    ("edit", "is_extracted"),
    [
        (quantize_table, True),
        (declare_table_as_input, True),
        (None, False),
        (store_table_as_int32_data, False),
        (insert_decoy_with_table_prefix, False),
    ],
)
def test_embedding_table_extraction_does_not_change_predictions(tmp_path, monkeypatch, edit, is_extracted):
    monkeypatch.setattr(graph, "_SEARCH_PREFIX_BYTES", 100)
    approximate = make_parser(tmp_path, edit=edit, settings=InferenceSettings(approximate=True))
    assert bool(approximate._engine._graph._graph_with_weights.weights) == is_extracted
    [parse] = approximate.parse([TEXT])
    assert [span.tag for span in parse.spans] == ["house_number", "street", "street_suffix", "locality"]
    assert [parse] == BundleParser(approximate.bundle, InferenceSettings(reference=True)).parse([TEXT])
