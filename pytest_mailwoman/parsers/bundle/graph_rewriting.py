"""Rewrite Mailwoman's int8 export in memory: into a pruned graph (bit-identical) or a batched graph (approximate)."""

from collections import defaultdict
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper
from onnx.helper import make_tensor_value_info

_CONTRIB_DOMAIN = "com.microsoft"

_SIMD_LANE_COUNT = 8
"""The key count is rounded up to a multiple of this, so that the softmax sums in the same order as the original."""

QuantizationRanges = dict[str, tuple[int, int]]

_QUANTIZATION_RANGES = {"Concat": (128, 255), "LayerNormalization": (128, 255), "FastGelu": (16, 255)}
"""The (zero point, maximum quantized value) of a multiplication's input, by the operator that produces it."""
_QUANTIZATION_RANGES_WITHOUT_VNNI = {"LayerNormalization": (96, 191), "FastGelu": (16, 255)}
"""Without VNNI, x86's fastest int8 multiplication overflows when two adjacent quantized values are both high.

A slightly reduced range makes that too rare to add to the drift. GELU's output is seldom high.
"""
_MIN_GELU_OUTPUT = -0.17


class GraphEditor:
    """An ONNX graph as a map from each value name to its producer node. Adding a node replaces that producer."""

    def __init__(self, model: onnx.ModelProto):
        self._model = model
        self._graph = graph = model.graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._consumers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._consumers[name].append(node)
        self.producers = {name: node for node in graph.node for name in node.output}

    def find_nodes(self, operator: str) -> list[NodeProto]:
        return [node for node in self._graph.node if node.op_type == operator]

    def find_upstream_node(self, node: NodeProto, operator: str) -> NodeProto:
        """Return the nearest node of type `operator` before `node`, following first inputs."""
        while (node := self.producers[node.input[0]]).op_type != operator:
            pass
        return node

    def find_downstream_node(self, node: NodeProto, operator: str) -> NodeProto:
        """Return the nearest node of type `operator` after `node`, following first consumers."""
        while True:
            consumers = self._consumers[node.output[0]]
            node = next((consumer for consumer in consumers if consumer.op_type == operator), consumers[0])
            if node.op_type == operator:
                return node

    def get_initializer(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._weights[name])

    def add_constant(self, value: Any) -> str:
        name = f"edited/constant{len(self._weights)}"
        self._weights[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def add_node(self, operator: str, *inputs: str, output_names: list[str] | None = None, **attributes: Any) -> str:
        """Add a node, replacing any producer of `output_names`, and return the name of its first output."""
        outputs = output_names or [f"edited/value{len(self.producers)}"]
        self.producers |= dict.fromkeys(outputs, helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def add_int64_constant(self, *values: int) -> str:
        return self.add_constant(np.array(values, np.int64))

    def serialize_model(self, outputs: list[str], *, keep_shapes: bool = False) -> bytes:
        """Serialize the subgraph that `outputs` depend on. `keep_shapes` affects which operators ONNX Runtime fuses."""
        dependencies: dict[str, list[str]] = {}
        pending = list(outputs)
        while pending:
            if (name := pending.pop()) not in dependencies:
                dependencies[name] = list(self.producers[name].input) if name in self.producers else []
                pending += dependencies[name]
        order = list(TopologicalSorter(dependencies).static_order())
        nodes = {self.producers[name].output[0]: self.producers[name] for name in order if name in self.producers}
        inputs = list(self._graph.input)
        shapes = [value for value in self._graph.value_info if value.name in dependencies] if keep_shapes else []
        if not keep_shapes:
            inputs = [make_tensor_value_info(value.name, value.type.tensor_type.elem_type, None) for value in inputs]
        results = [make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(list(nodes.values()), "edited", inputs, results, value_info=shapes)
        versions = {entry.domain: entry.version for entry in self._model.opset_import} | {_CONTRIB_DOMAIN: 1}
        opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
        edited = helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)
        for name in order:  # the weights come last, so that they are copied only once
            if name in self._weights:
                edited.graph.initializer.add().CopyFrom(self._weights[name])
        return bytes(edited.SerializeToString())


class AttentionBlock(NamedTuple):
    """The nodes of one attention block in Mailwoman's int8 export."""

    softmax: NodeProto
    scaled_queries: NodeProto
    qkv_projection: NodeProto
    """The single matrix multiplication that computes queries, keys and values."""
    qkv_bias: NDArray[Any]
    output_projection: NodeProto
    """The matrix multiplication that combines the heads."""
    head_count: int

    @classmethod
    def from_softmax(cls, softmax: NodeProto, editor: GraphEditor) -> AttentionBlock:
        scaled_queries = editor.find_upstream_node(editor.find_upstream_node(softmax, "MatMul"), "Mul")
        bias_node = editor.find_upstream_node(scaled_queries, "Add")
        qkv_projection = editor.find_upstream_node(bias_node, "MatMulInteger")
        output_projection = editor.find_downstream_node(softmax, "MatMulInteger")
        # Queries and keys are each scaled by head_width ** -0.25.
        scale = editor.get_initializer(scaled_queries.input[1]).item()
        head_count = round(len(editor.get_initializer(qkv_projection.input[1])) * scale**4)
        qkv_bias = editor.get_initializer(bias_node.input[1])
        return cls(softmax, scaled_queries, qkv_projection, qkv_bias, output_projection, head_count)


def build_pruned_graph(model: onnx.ModelProto, outputs: list[str]) -> bytes | None:
    """Return a graph with reference mode's exact logits at less cost, or None if `model` is not Mailwoman's export.

    No token attends to the padding, so padding affects the logits only through each tensor's minimum and maximum,
    which determine its quantization scale. The padding therefore still needs queries, but no keys or values.
    Callers may use the result only while it is bit-identical to the original.
    """
    editor = GraphEditor(model)
    if not (editor.find_nodes("Softmax") and editor.find_nodes("MatMulInteger")):
        return None
    try:
        token_count = editor.add_node("ReduceSum", "attention_mask", editor.add_int64_constant(1), keepdims=0)
        rounded_up = editor.add_node("Add", token_count, editor.add_int64_constant(_SIMD_LANE_COUNT - 1))
        vector_count = editor.add_node("Div", rounded_up, editor.add_int64_constant(_SIMD_LANE_COUNT))
        key_count = editor.add_node("Mul", vector_count, editor.add_int64_constant(_SIMD_LANE_COUNT))
        for softmax in editor.find_nodes("Softmax"):
            _prune_padding_keys(editor, AttentionBlock.from_softmax(softmax, editor), key_count)
        return editor.serialize_model(outputs, keep_shapes=True)
    except LookupError, ValueError:
        return None


def _prune_padding_keys(editor: GraphEditor, block: AttentionBlock, key_count: str) -> None:
    """Replace `block` with attention over only the first `key_count` keys and values."""
    quantized, weights, zero_point, weight_zero_point = block.qkv_projection.input
    scales = editor.producers[editor.find_downstream_node(block.qkv_projection, "Mul").input[1]].input
    qkv_weights, biases = np.split(editor.get_initializer(weights), 3, axis=1), np.split(block.qkv_bias, 3)
    head_shape = editor.add_int64_constant(1, -1, block.head_count, len(biases[0]) // block.head_count)

    def slice_keys(tensor: str, axis: int) -> str:
        return editor.add_node(
            "Slice", tensor, editor.add_int64_constant(0), key_count, editor.add_int64_constant(axis)
        )

    def add_projection(rows: str, qkv_index: int, permutation: list[int]) -> str:
        # ONNX Runtime converts a zero point together with its weights, so each projection needs a copy.
        zero_point_copy = editor.add_constant(editor.get_initializer(weight_zero_point))
        operands = rows, editor.add_constant(qkv_weights[qkv_index]), *scales, zero_point, zero_point_copy
        biased = editor.add_node(
            "MatMulIntegerToFloat", *operands, editor.add_constant(biases[qkv_index]), domain=_CONTRIB_DOMAIN
        )
        return editor.add_node("Transpose", editor.add_node("Reshape", biased, head_shape), perm=permutation)

    masked = editor.find_upstream_node(block.softmax, "Add")
    attended = editor.find_downstream_node(block.softmax, "MatMul")
    scale, unpadded = block.scaled_queries.input[1], slice_keys(quantized, 0)
    queries = editor.add_node("Mul", add_projection(quantized, 0, [0, 2, 1, 3]), scale)
    keys = editor.add_node("Mul", add_projection(unpadded, 1, [0, 2, 3, 1]), scale)
    scores = editor.add_node("Add", editor.add_node("MatMul", queries, keys), slice_keys(masked.input[1], -1))
    attention_weights = editor.add_node("Softmax", scores, axis=-1)
    values = add_projection(unpadded, 2, [0, 2, 1, 3])
    editor.add_node("MatMul", attention_weights, values, output_names=list(attended.output))


def build_batched_graph(model: onnx.ModelProto, outputs: list[str], *, cpu_overflows_int8: bool) -> bytes | None:
    """Return a graph that accepts many addresses per call, or None if `model` is not Mailwoman's export.

    The export hard-codes a batch size of 1 in its attention blocks, and quantizes each tensor with one scale, so in
    a batch an address's logits would depend on the other addresses. This rewrite batches attention and quantizes per
    token. It matches patterns loosely, so callers must compare the result with the original before they use it.
    """
    editor = GraphEditor(model)
    if not (editor.find_nodes("Softmax") and editor.find_nodes("MatMulInteger")):
        return None
    ranges = _QUANTIZATION_RANGES_WITHOUT_VNNI if cpu_overflows_int8 else _QUANTIZATION_RANGES
    try:
        blocks = [AttentionBlock.from_softmax(softmax, editor) for softmax in editor.find_nodes("Softmax")]
        for block in blocks:
            _batch_attention(editor, block, ranges["LayerNormalization"])
        for erf in editor.find_nodes("Erf"):
            gelu = editor.find_downstream_node(editor.find_downstream_node(erf, "Mul"), "Mul")
            gelu_input = editor.find_upstream_node(erf, "Div").input[0]
            editor.add_node("FastGelu", gelu_input, output_names=[gelu.output[0]], domain=_CONTRIB_DOMAIN)
        fused = {matmul.output[0] for block in blocks for matmul in (block.qkv_projection, block.output_projection)}
        for matmul in editor.find_nodes("MatMulInteger"):
            if matmul.output[0] not in fused:
                rescale = editor.find_downstream_node(matmul, "Mul")
                editor.add_node("Identity", _rewrite_matmul(editor, matmul, ranges), output_names=list(rescale.output))
        for sum_node in editor.find_nodes("ReduceSum"):
            _cast_sum_to_float64(editor, sum_node)
        return editor.serialize_model(outputs)
    except LookupError, ValueError:
        return None


def _batch_attention(editor: GraphEditor, block: AttentionBlock, value_range: tuple[int, int]) -> None:
    """Replace `block` with batched attention, which has no padding and so needs no mask.

    Tensors are token-major, so that the multiplications read each head without a copy.
    """
    source = editor.find_upstream_node(block.qkv_projection, "Transpose").input[0]
    quantized, token_scales, zero_point = _quantize_per_token(editor, source, *value_range)
    quantized = editor.add_node("Transpose", quantized, perm=[1, 0, 2])
    token_scales = editor.add_node("Transpose", token_scales, perm=[1, 0, 2])
    qkv_weights = np.split(editor.get_initializer(block.qkv_projection.input[1]), 3, axis=1)
    biases = np.split(block.qkv_bias, 3)
    head_width = len(biases[0]) // block.head_count

    def add_projection(qkv_index: int, *, has_bias: bool = True) -> str:
        weights = editor.add_constant(qkv_weights[qkv_index])
        result = _add_integer_matmul(editor, block.qkv_projection, weights, quantized, token_scales, zero_point)
        if has_bias:
            result = editor.add_node("Add", result, editor.add_constant(biases[qkv_index]))
        return editor.add_node("Reshape", result, editor.add_int64_constant(0, -1, head_width))

    # The bias of the keys adds a constant to all of a query's scores, which the softmax ignores.
    queries, keys, values = add_projection(0), add_projection(1, has_bias=False), add_projection(2)
    scale = head_width**-0.5
    scores = editor.add_node(
        "FusedMatMul", queries, keys, alpha=scale, transBatchA=1, transBatchB=1, transB=1, domain=_CONTRIB_DOMAIN
    )
    attention_weights = editor.add_node("Softmax", scores, axis=-1)
    heads = editor.add_node("FusedMatMul", attention_weights, values, transBatchB=1, domain=_CONTRIB_DOMAIN)
    batch_shape = editor.add_node(
        "Concat", editor.add_int64_constant(-1, block.head_count), editor.add_node("Shape", heads, start=1), axis=0
    )
    token_major = editor.add_node("Transpose", editor.add_node("Reshape", heads, batch_shape), perm=[0, 2, 1, 3])
    attended = editor.add_node("Reshape", token_major, editor.add_int64_constant(0, 0, -1))
    operands = _quantize_per_token(editor, attended, *value_range)
    projected = _add_integer_matmul(editor, block.output_projection, block.output_projection.input[1], *operands)
    bias = editor.find_downstream_node(block.output_projection, "Add").input[1]
    batch_first = editor.find_downstream_node(block.output_projection, "Transpose")
    editor.add_node("Add", projected, bias, output_names=list(batch_first.output))


def _cast_sum_to_float64(editor: GraphEditor, sum_node: NodeProto) -> None:
    """Sum in float64, since the summation order depends on the batch size and would change a float32's last bit."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in sum_node.attribute}
    doubles = editor.add_node("Cast", sum_node.input[0], to=onnx.TensorProto.DOUBLE)
    summed = editor.add_node("ReduceSum", doubles, *sum_node.input[1:], **attributes)
    editor.add_node("Cast", summed, output_names=[sum_node.output[0]], to=onnx.TensorProto.FLOAT)


def _rewrite_matmul(editor: GraphEditor, matmul: NodeProto, ranges: QuantizationRanges) -> str:
    """Add a replacement for `matmul`, and return its output name.

    The encoder's large multiplications stay in integers. The small ones around it are more accurate in floats.
    """
    quantized, weights, _, weight_zero_point = matmul.input
    source = editor.producers[quantized].input[0]
    producer = editor.producers.get(source)
    if producer is not None and producer.op_type in ranges:
        operands = _quantize_per_token(editor, source, *ranges[producer.op_type])
        return _add_integer_matmul(editor, matmul, weights, *operands)
    centered_weights = editor.get_initializer(weights).astype(np.float32) - editor.get_initializer(weight_zero_point)
    weight_scale = editor.get_initializer(_find_weight_scale(editor, matmul))
    return editor.add_node("MatMul", source, editor.add_constant(centered_weights * weight_scale))


def _add_integer_matmul(
    editor: GraphEditor, matmul: NodeProto, weights: str, quantized: str, token_scales: str, zero_point: str
) -> str:
    tensor_scales = editor.add_constant(np.float32(1)), _find_weight_scale(editor, matmul)
    sums = editor.add_node(
        "MatMulIntegerToFloat", quantized, weights, *tensor_scales, zero_point, matmul.input[3], domain=_CONTRIB_DOMAIN
    )
    return editor.add_node("Mul", sums, token_scales)


def _find_weight_scale(editor: GraphEditor, matmul: NodeProto) -> str:
    return str(editor.producers[editor.find_downstream_node(matmul, "Mul").input[1]].input[1])


def _quantize_per_token(editor: GraphEditor, source: str, zero_point: int, max_value: int) -> tuple[str, str, str]:
    """Add nodes that quantize `source`, and return the names of the values, the scales and the zero point.

    Each token gets the smallest scale at which its values fit between 0 and `max_value`.
    """
    maximum, minimum = (editor.add_node(operator, source, axes=[-1]) for operator in ("ReduceMax", "ReduceMin"))
    if editor.producers[source].op_type == "FastGelu":
        minimum = editor.add_constant(np.float32(_MIN_GELU_OUTPUT))
    token_scales = editor.add_node(
        "Max",
        editor.add_node("Mul", maximum, editor.add_constant(np.float32(1 / (max_value - zero_point)))),
        editor.add_node("Mul", minimum, editor.add_constant(np.float32(-1 / zero_point))),
        editor.add_constant(np.float32(1e-12)),
    )
    zero_point_name = editor.add_constant(np.uint8(zero_point))
    flat_scales = editor.add_node("Reshape", token_scales, editor.add_int64_constant(-1))
    zero_points = editor.add_node("Expand", zero_point_name, editor.add_node("Shape", flat_scales))
    flat_source = editor.add_node("Flatten", source, axis=-1)
    quantized = editor.add_node("QuantizeLinear", flat_source, flat_scales, zero_points, axis=0)
    return editor.add_node("Reshape", quantized, editor.add_node("Shape", source)), token_scales, zero_point_name
