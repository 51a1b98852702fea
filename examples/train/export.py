"""Export the network as an ONNX graph with Mailwoman's twelve inputs and two outputs, for any batch size and length."""

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from examples.train.batches import CHANNEL_INPUTS, LABELS
from examples.train.network import DILATIONS, Weights
from pytest_mailwoman.parsers.bundle.card import CHANNEL_WIDTHS
from pytest_mailwoman.parsers.bundle.features import LOCALE_COUNTRIES


class _GraphBuilder:
    def __init__(self, weights: Weights) -> None:
        self.nodes: list[NodeProto] = []
        self.constants = dict(weights)

    def add_node(self, op_type: str, *inputs: str, name: str = "", **attributes: int) -> str:
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], None, None, None, None, **attributes))
        return name

    def add_int64_constant(self, *values: int) -> str:
        self.constants[str(values)] = np.array(values, np.int64)
        return str(values)

    def add_dense_layer(self, weight: str, values: str, name: str = "") -> str:
        return self.add_node("Add", self.add_node("MatMul", values, weight), f"{weight}_bias", name=name)

    def add_token_shift(self, values: str, offset: int) -> str:
        padded = self.add_node("Pad", values, self.add_int64_constant(0, max(offset, 0), 0, 0, max(-offset, 0), 0))
        start, end = (0, -offset) if offset > 0 else (-offset, np.iinfo(np.int64).max)
        return self.add_node(
            "Slice", padded, self.add_int64_constant(start), self.add_int64_constant(end), self.add_int64_constant(1)
        )


def export_onnx(weights: Weights) -> bytes:
    graph = _GraphBuilder(weights)
    op, token_axis, feature_axis = graph.add_node, graph.add_int64_constant(1), graph.add_int64_constant(2)
    mask = op("Unsqueeze", op("Cast", "attention_mask", to=TensorProto.FLOAT), feature_axis)
    columns = [name if name.endswith("features") else op("Unsqueeze", name, feature_axis) for name in CHANNEL_INPUTS]
    channels = graph.add_dense_layer("channels", op("Concat", *columns, axis=2))
    hidden = op("Mul", op("Add", op("Gather", "pieces", "input_ids"), channels), mask)
    for layer, dilation in enumerate(DILATIONS):
        left, right = graph.add_token_shift(hidden, dilation), graph.add_token_shift(hidden, -dilation)
        window = op("Concat", left, hidden, right, axis=2)
        hidden = op("Add", hidden, op("Mul", op("Relu", graph.add_dense_layer(f"layer{layer}", window)), mask))
    graph.add_dense_layer("labels", hidden, "logits")
    mean = op("Div", op("ReduceSum", hidden, token_axis, keepdims=0), op("ReduceSum", mask, token_axis, keepdims=0))
    graph.add_dense_layer("locales", mean, "locale_logits")

    outputs = [
        _make_per_token_value_info("logits", TensorProto.FLOAT, len(LABELS)),
        helper.make_tensor_value_info("locale_logits", TensorProto.FLOAT, ["batch", len(LOCALE_COUNTRIES)]),
    ]
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    proto = helper.make_graph(graph.nodes, "example", _build_input_infos(), outputs, constants)
    model = helper.make_model(proto, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())


def _build_input_infos() -> list[ValueInfoProto]:
    inputs = [_make_per_token_value_info(name, TensorProto.INT64) for name in ("input_ids", "attention_mask")]
    for channel, width in CHANNEL_WIDTHS.items():
        inputs.append(_make_per_token_value_info(f"{channel}_features", TensorProto.FLOAT, width))
        inputs.append(_make_per_token_value_info(f"{channel}_confidence", TensorProto.FLOAT))
    return inputs


def _make_per_token_value_info(name: str, element_type: int, *width: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, ["batch", "sequence", *width])
