"""Load a bundle's ONNX graph, validate it against the bundle, and run it in ONNX Runtime."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import onnxruntime

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle.card import CHANNEL_WIDTHS, build_corrupt_file_error, build_unsupported_model_error
from pytest_mailwoman.parsers.bundle.contents import MODEL_FILENAME, TOKENIZER_FILENAME, Bundle
from pytest_mailwoman.parsers.bundle.decoder import OutputTensors
from pytest_mailwoman.parsers.bundle.features import LOCALE_COUNTRIES, InputTensors, pad_to_max_length, slice_input_row
from pytest_mailwoman.parsers.bundle.graph_rewriting import build_batched_graph, build_pruned_graph

_EIGHT_BIT_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
_SEARCH_PREFIX_BYTES = 65_536

InferenceFunction = Callable[[InputTensors], OutputTensors]

_SUPPORTED_INPUTS = {"input_ids", "attention_mask", "locale_hint", "outcome_hint"} | {
    f"{channel}_{suffix}" for channel in CHANNEL_WIDTHS for suffix in ("features", "confidence")
}
_CPU_PROVIDERS = ["CPUExecutionProvider"]


class GraphWithWeights(NamedTuple):
    graph: bytes
    weights: InputTensors
    """The weights that the graph takes as inputs instead of initializers."""


def find_embedding_table(graph: onnx.GraphProto) -> onnx.TensorProto | None:
    """Return the initializer that a `Gather` node indexes with `input_ids`, or None if there is none."""
    tensors = {tensor.name: tensor for tensor in graph.initializer if tensor.dims}
    names = (node.input[0] for node in graph.node if node.op_type == "Gather" and node.input[1:] == ["input_ids"])
    return next((tensors[name] for name in names if name in tensors), None)


def extract_embedding_table(model: onnx.ModelProto, data: bytes) -> GraphWithWeights:
    """Turn the 8-bit embedding table of `model`, parsed from `data`, into a graph input. This modifies `model`.

    The table is most of a model's size, and as an initializer it is copied several times on its way into ONNX
    Runtime. As an input it is a zero-copy view of `data`. A model without such a table is returned unchanged.
    """
    graph, table = model.graph, find_embedding_table(model.graph)
    if table is None or table.data_type not in _EIGHT_BIT_TYPES:
        return GraphWithWeights(data, {})
    name, data_type, shape, raw_data = table.name, table.data_type, list(table.dims), table.raw_data
    start = data.find(raw_data[:_SEARCH_PREFIX_BYTES])
    if len(raw_data) != np.prod(shape) or not data.startswith(raw_data, start):
        return GraphWithWeights(data, {})
    del graph.initializer[[tensor.name for tensor in graph.initializer].index(name)]
    if all(value.name != name for value in graph.input):
        graph.input.append(onnx.helper.make_tensor_value_info(name, data_type, shape))
    values = np.frombuffer(data, onnx.helper.tensor_dtype_to_np_dtype(data_type), len(raw_data), start)
    return GraphWithWeights(model.SerializeToString(), {name: values.reshape(shape)})


def parse_onnx_model(data: bytes) -> onnx.ModelProto:
    """Parse `data`. Raise `InputError` if it is not ONNX, or stores weights in external files."""
    try:
        model = onnx.load_model_from_string(data)
    except Exception:  # protobuf's errors share no base class across its backends
        raise build_corrupt_file_error(MODEL_FILENAME, "it is not an ONNX model") from None
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in _iter_tensors(model)):
        raise InputError(f"{MODEL_FILENAME} stores weights in external files, which are not hashed. Export one file.")
    return model


def _iter_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield every tensor in a protobuf `message`, including those of constants, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    yield from _iter_tensors(child)


def detect_weight_precision(model: onnx.ModelProto) -> Literal["int8", "fp32"]:
    weights = (tensor for tensor in _iter_tensors(model) if len(tensor.dims) > 1)
    return "int8" if any(tensor.data_type in _EIGHT_BIT_TYPES for tensor in weights) else "fp32"


@cache
def _detect_int8_overflow() -> bool:
    """Return whether this CPU needs ONNX Runtime's exact int8 multiplication, which takes nearly twice as long."""
    helper, size = onnx.helper, 64
    weights = onnx.numpy_helper.from_array(np.full((size, size), 127, np.int8), "weights")
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["levels", "weights"], ["sums"])],
        "largest product",
        [helper.make_tensor_value_info("levels", onnx.TensorProto.UINT8, [None, size])],
        [helper.make_tensor_value_info("sums", onnx.TensorProto.INT32, [None, size])],
        [weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), _build_single_thread_options(), providers=_CPU_PROVIDERS
    )
    results = (session.run(None, {"levels": np.full((row_count, size), 255, np.uint8)})[0] for row_count in (1, size))
    return any((result != 255 * 127 * size).any() for result in results)


def _build_single_thread_options() -> onnxruntime.SessionOptions:
    """Return session options with one intra-op thread, which log only fatal errors."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


@cache
def _register_shared_allocator() -> None:
    """Register one memory arena for all sessions. Otherwise each session would retain its peak memory."""
    memory_info = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # the host program has already registered one, which works equally well
        onnxruntime.create_and_register_allocator(memory_info, onnxruntime.OrtArenaCfg({}))


class OnnxSession:
    """A single-threaded ONNX Runtime session. Callers parallelize by calling `run` from several threads."""

    def __init__(self, model: bytes, weights: InputTensors, *, exact_matmul: bool):
        """`weights` are passed as graph inputs on every run."""
        self._weights = weights
        options = _build_single_thread_options()
        options.enable_mem_pattern = False  # it plans memory for each shape, and shapes rarely repeat
        _register_shared_allocator()
        options.add_session_config_entry("session.use_env_allocators", "1")
        # Without VNNI, int8 multiplication on x86 overflows, so predictions would differ from those of other CPUs.
        if exact_matmul and _detect_int8_overflow():
            options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=_CPU_PROVIDERS)
            self._session.disable_fallback()
            vars(self._session)["_model_bytes"] = None  # a copy that only the fallback would use
            self.input_names = [tensor.name for tensor in self._session.get_inputs() if tensor.name not in weights]
            self.output_shapes = {tensor.name: tensor.shape for tensor in self._session.get_outputs()}
        except Exception as error:  # onnxruntime's errors share no base class
            raise build_corrupt_file_error(MODEL_FILENAME, f"ONNX Runtime cannot load it ({error})") from None
        self.output_names = [name for name in OutputTensors._fields if name in self.output_shapes]

    def run(self, inputs: InputTensors) -> OutputTensors:
        """Run the graph, raising `InputError` on a failure or a wrong shape. Absent locale logits are zeros."""
        row_count, length = inputs["input_ids"].shape
        feed = {name: inputs[name] for name in self.input_names} | self._weights
        try:
            logits, *locale_outputs = self._session.run(self.output_names, feed)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise InputError(
                f"{MODEL_FILENAME} does not run on the bundle's inputs: {cause} Check the export."
            ) from None
        locale_shape = row_count, len(LOCALE_COUNTRIES)
        locale_logits = locale_outputs[0] if locale_outputs else np.zeros(locale_shape, np.float32)
        if np.shape(logits)[:-1] != (row_count, length) or np.shape(locale_logits) != locale_shape:
            raise InputError(
                f"{MODEL_FILENAME} must output logits of shape [1, tokens, labels] and locale_logits of shape "
                f"[1, {len(LOCALE_COUNTRIES)}], not {np.shape(logits)} and {np.shape(locale_logits)}. "
                "Check the export."
            )
        return OutputTensors(np.asarray(logits, np.float32), np.asarray(locale_logits, np.float32))


class ModelGraph:
    def __init__(self, data: bytes, exact_matmul: bool, *, approximate: bool):
        """Load the ONNX file `data`. Reference mode runs it unmodified, unless `approximate` is set."""
        model = parse_onnx_model(data)
        table = find_embedding_table(model.graph)
        self._vocabulary_size = table.dims[0] if table else None
        self._graph_with_weights, self._exact_matmul = extract_embedding_table(model, data), exact_matmul
        original = self._graph_with_weights if approximate else GraphWithWeights(data, {})
        self._session = OnnxSession(*original, exact_matmul=exact_matmul)

    def validate_against_bundle(
        self, bundle: Bundle, available_channels: frozenset[str], vocabulary_size: int, *, detects_system: bool
    ) -> None:
        """Raise `InputError` if the graph would run with `bundle`, but not as it was trained."""
        card, inputs = bundle.card, set(self._session.input_names)
        if unknown := sorted(inputs - _SUPPORTED_INPUTS):
            raise build_unsupported_model_error(f"{MODEL_FILENAME} takes an unknown input, {unknown[0]!r}")
        systems, shape = bundle.address_systems, self._session.output_shapes.get("address_system_logits")
        if systems and shape and isinstance(shape[-1], int) and shape[-1] != systems.count:
            raise InputError(
                f"{MODEL_FILENAME} has {shape[-1]} address systems, but the card's `count` is {systems.count}. "
                "Use the card that was exported with the model."
            )
        required_names = ["input_ids", "logits", *(["locale_logits"] if detects_system else [])]
        required_names += [f"{channel}_features" for channel in CHANNEL_WIDTHS if card.is_channel_required(channel)]
        for name in required_names:
            if name not in inputs and name not in self._session.output_names:
                raise InputError(f"the card requires {name!r}, which {MODEL_FILENAME} lacks. Use the matching card.")
        for channel in CHANNEL_WIDTHS:
            channel_inputs = inputs & {f"{channel}_features", f"{channel}_confidence"}
            if channel_inputs and channel not in available_channels and card.is_channel_required(channel) is None:
                raise InputError(f"{MODEL_FILENAME} takes the {channel} channel, but its data file is missing. Add it.")
        if self._vocabulary_size not in (None, vocabulary_size):
            raise InputError(
                f"{MODEL_FILENAME} has a vocabulary of {self._vocabulary_size:,} pieces, but {TOKENIZER_FILENAME} has "
                f"{vocabulary_size:,}. Use the tokenizer that the model was trained with."
            )

    def run_reference(self, row: InputTensors) -> OutputTensors:
        """Run one address padded to 128 tokens, as Mailwoman does in production."""
        return _run_padded(self._session, row)

    @cached_property
    def pruned_runner(self) -> InferenceFunction | None:
        """A faster `run_reference` that skips work on the padding. Callers must verify it against the original."""
        rewritten = build_pruned_graph(parse_onnx_model(self._graph_with_weights.graph), self._session.output_names)
        session = self._try_create_session(rewritten, exact_matmul=self._exact_matmul)
        return partial(_run_padded, session) if session else None

    def run_unpadded(self, inputs: InputTensors) -> OutputTensors:
        """Run the original graph without padding, one address per call."""
        indices = range(len(inputs["input_ids"]))
        return OutputTensors.concatenate_rows([self._session.run(slice_input_row(inputs, index)) for index in indices])

    @cached_property
    def batched_runner(self) -> InferenceFunction | None:
        """A runner that may accept many addresses per call. Callers must verify it against reference mode."""
        model = parse_onnx_model(self._graph_with_weights.graph)
        if not self._graph_with_weights.weights and detect_weight_precision(model) == "fp32":
            return self._session.run  # rows share no quantization scale, so no rewrite is needed
        rewritten = build_batched_graph(model, self._session.output_names, cpu_overflows_int8=_detect_int8_overflow())
        session = self._try_create_session(rewritten, exact_matmul=False)
        return session.run if session else None

    def _try_create_session(self, rewritten: bytes | None, *, exact_matmul: bool) -> OnnxSession | None:
        with suppress(InputError):
            if rewritten is not None:
                return OnnxSession(rewritten, self._graph_with_weights.weights, exact_matmul=exact_matmul)
        return None


def _run_padded(session: OnnxSession, row: InputTensors) -> OutputTensors:
    logits, locale_logits = session.run(pad_to_max_length(row))
    return OutputTensors(logits[:, : row["input_ids"].shape[1]], locale_logits)


@lru_cache(maxsize=2)
def load_graph(data: bytes, exact_matmul: bool, *, approximate: bool) -> ModelGraph:
    """Load and cache a graph. `exact_matmul` prevents int8 overflow; `approximate` extracts the embedding table."""
    return ModelGraph(data, exact_matmul, approximate=approximate)
