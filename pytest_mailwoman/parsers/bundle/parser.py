"""The `Parser` implementation for a bundle, and its cache key. Numerical libraries are imported on first use."""

import platform
import re
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from unicodedata import unidata_version

import msgspec

from pytest_mailwoman.address import spans
from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.base import files
from pytest_mailwoman.base.concurrency import count_usable_cores
from pytest_mailwoman.parsers.bundle.card import CHANNELS
from pytest_mailwoman.parsers.bundle.contents import (
    DEFAULT_INFERENCE_SETTINGS,
    MODEL_FILENAME,
    Bundle,
    FastPathMismatchError,
    InferenceSettings,
    OracleHints,
    prefix_input_errors,
)
from pytest_mailwoman.parsers.protocol import ParserInput, build_parser_inputs

if TYPE_CHECKING:
    from pytest_mailwoman.parsers.bundle.decoder import OutputTensors
    from pytest_mailwoman.parsers.bundle.engine import InferenceEngine

_KERNEL_FLAG_PATTERN = re.compile(r"avx\w*|amx\w*|fma|sse4_1|asimddp|i8mm|sve2?|sme2?")


def get_runtime_info() -> dict[str, str]:
    """Return the versions of onnxruntime and sentencepiece, without importing them, and a CPU description."""
    return {
        "onnxruntime": _get_library_version("onnxruntime"),
        "sentencepiece": _get_library_version("sentencepiece"),
        "cpu": _describe_cpu(),
    }


def can_cpu_overflow_int8() -> bool:
    """Return whether this is an x86 CPU not known to have VNNI, where the default int8 multiplication overflows."""
    cpu = get_runtime_info()["cpu"].lower()
    return cpu.startswith(("x86", "amd64")) and "vnni" not in cpu


@cache
def hash_inference_code() -> str:
    """Hash the source files that determine a prediction: every module of this package, and `address/spans.py`."""
    sources = [*Path(__file__).parent.glob("*.py"), Path(spans.__file__)]
    return files.hash_mapping({path.name: files.hash_bytes(path.read_bytes()) for path in sources})


@cache
def _get_library_version(module: str) -> str:
    try:
        return version(module)
    except PackageNotFoundError:  # a build under another name, such as onnxruntime-gpu
        return version(packages_distributions()[module][0])


@cache
def _describe_cpu() -> str:
    """Return the architecture and the instruction set flags by which ONNX Runtime selects its kernels."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return f"{platform.machine()} {platform.processor()}"
    flags = set(filter(_KERNEL_FLAG_PATTERN.fullmatch, cpuinfo.read_text().partition("\n\n")[0].split()))
    return " ".join([platform.machine(), *sorted(flags)])


class TokenTrace(msgspec.Struct, frozen=True):
    piece: str
    id: int
    start: int
    end: int
    features: dict[str, tuple[float, ...]]
    """The features of each channel that is not all zeros."""
    argmax_label: str
    """The label with the largest logit."""
    label: str
    """The label after decoding."""
    probability: float
    """The probability of `label`, including logit biases."""


class ParseTrace(msgspec.Struct, frozen=True):
    text: str
    """The model's input text, after case normalization."""
    tokens: tuple[TokenTrace, ...] = ()
    system: str | None = None
    """The country whose conventions were applied, in lower case."""
    spans: tuple[Span, ...] = ()


class InferenceCounts(msgspec.Struct):
    """Numbers of texts over a parser's lifetime."""

    inferred: int = 0
    rerun: int = 0
    """Rerun in reference mode because a decision was within the guard's margin."""
    sampled: int = 0
    """Rerun in reference mode to spot-check the fast path."""


class BundleParser:
    def __init__(
        self, bundle: Bundle, settings: InferenceSettings = DEFAULT_INFERENCE_SETTINGS, *, threads: int | None = None
    ):
        self.bundle = bundle
        self.settings = settings
        self.counts = InferenceCounts()
        self._thread_count = threads or count_usable_cores()
        self._reusable_outputs: dict[ParserInput, OutputTensors] = {}

    @property
    def cache_key(self) -> str:
        settings = msgspec.to_builtins(self.settings, order="sorted")
        versions = {name: _get_library_version(name) for name in ("numpy", "onnx", "regex")}
        environment = get_runtime_info() | versions | {"unicode": unidata_version}
        return files.hash_mapping(
            {"bundle": self.bundle.sha256, "settings": settings, "code": hash_inference_code(), **environment}
        )

    @property
    def uses_country(self) -> bool:
        return self.bundle.address_systems is not None

    @property
    def uses_fast_path(self) -> bool:
        return not self.settings.reference

    def disable_fast_path(self) -> None:
        self.settings = msgspec.structs.replace(self.settings, reference=True)
        self.unload_engine()

    def unload_engine(self) -> None:
        """Free the inference engine's memory. The engine is reloaded on the next inference."""
        self.__dict__.pop("_engine", None)
        self._reusable_outputs.clear()

    def reuse_approximate_outputs(self, approximate_parser: BundleParser) -> None:
        """Reuse, under the usual guard and spot checks, the logits of a parser that differs only in `approximate`."""
        expected_settings = msgspec.structs.replace(self.settings, approximate=True)
        is_equivalent = approximate_parser.bundle is self.bundle and approximate_parser.settings == expected_settings
        if is_equivalent and "_engine" in vars(approximate_parser):
            self._reusable_outputs.update(approximate_parser._engine.retained_outputs)

    @property
    def content_key(self) -> str:
        return self.bundle.sha256

    def serialize_content(self) -> bytes:
        return msgspec.msgpack.encode(self.bundle)

    def serialize_settings(self) -> bytes:
        return msgspec.json.encode(self.settings)

    def parse(self, texts: Sequence[str], countries: Sequence[str] = ()) -> list[Parse]:
        return self._parse_with_fallback(build_parser_inputs(texts, countries), [None] * len(texts))

    def parse_with_hints(
        self, texts: Sequence[str], gold: Sequence[Sequence[Span]], countries: Sequence[str]
    ) -> list[Parse]:
        """Return oracle predictions, for which the anchor and gazetteer channels mark exactly the `gold` spans."""
        hints = [OracleHints(spans, country) for spans, country in zip(gold, countries, strict=True)]
        return self._parse_with_fallback(build_parser_inputs(texts, countries), hints)

    def compute_fingerprint(self) -> str:
        """Hash the reference-mode logits of fixed probes, to test whether two machines give the same predictions."""
        with prefix_input_errors(self.bundle.source):
            return self._engine.compute_fingerprint()

    def trace_parse(self, text: str, country: str = "") -> ParseTrace:
        """Parse `text` in reference mode, and return the features, labels and probability of each token."""
        with prefix_input_errors(self.bundle.source):
            tokens = self._engine.feature_extractor.tokenize(text)
            if not tokens.ids:
                return ParseTrace(tokens.text)
            inputs = self._engine.build_row_inputs(tokens, country)
            decoded = self._engine.decode_reference_row(tokens, inputs)
        channels = {channel: inputs[f"{channel}_features"][0].tolist() for channel in CHANNELS}
        token_traces = tuple(
            TokenTrace(
                piece=tokens.pieces[index].text,
                id=tokens.ids[index],
                start=tokens.starts[index],
                end=tokens.ends[index],
                features={channel: tuple(rows[index]) for channel, rows in channels.items() if any(rows[index])},
                argmax_label=decoded.argmax_labels[index],
                label=label,
                probability=decoded.label_probabilities[index],
            )
            for index, label in enumerate(decoded.labels)
        )
        return ParseTrace(tokens.text, token_traces, decoded.system, decoded.parse.spans)

    @cached_property
    def _engine(self) -> InferenceEngine:
        from pytest_mailwoman.parsers.bundle.engine import InferenceEngine

        return InferenceEngine(self.bundle, self.settings, self._thread_count, self._reusable_outputs)

    def _parse_with_fallback(self, inputs: Sequence[ParserInput], hints: Sequence[OracleHints | None]) -> list[Parse]:
        """Parse `inputs`. If the fast path fails a check, disable it for good and parse them in reference mode."""
        try:
            return self._run_inference(inputs, hints)
        except FastPathMismatchError:
            self.disable_fast_path()
            return self._run_inference(inputs, hints)

    def _run_inference(self, inputs: Sequence[ParserInput], hints: Sequence[OracleHints | None]) -> list[Parse]:
        if not inputs:
            return []
        with prefix_input_errors(self.bundle.source):
            predictions = self._engine.predict(inputs, hints)
        self.counts.inferred += len(predictions)
        self.counts.rerun += sum(prediction.was_rerun for prediction in predictions)
        self.counts.sampled += sum(prediction.was_spot_checked for prediction in predictions)
        return [prediction.parse for prediction in predictions]


def detect_bundle_precision(bundle: Bundle) -> Literal["int8", "fp32"]:
    """Return the precision of the graph's weights, regardless of what the card states."""
    from pytest_mailwoman.parsers.bundle.graph import detect_weight_precision, parse_onnx_model

    with prefix_input_errors(bundle.source):
        return detect_weight_precision(parse_onnx_model(bundle.files[MODEL_FILENAME]))
