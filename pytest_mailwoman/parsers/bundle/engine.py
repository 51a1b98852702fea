"""Run batches of texts through tokenization, feature extraction, the graph and the decoder, on a thread pool."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import batched, cycle
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.concurrency import open_cancellable_thread_pool, raise_if_cancelled
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle.contents import (
    CALIBRATION_FILENAME,
    CARD_FILENAME,
    MODEL_FILENAME,
    Bundle,
    FastPathMismatchError,
    InferenceSettings,
    OracleHints,
)
from pytest_mailwoman.parsers.bundle.decoder import DecodedRow, LogitDecoder, OutputTensors, TextBiases
from pytest_mailwoman.parsers.bundle.fast_path import (
    PROBE_ADDRESSES,
    FastPath,
    MarginGuard,
    is_bit_identical,
    select_fast_path,
    verify_pruned_runner,
)
from pytest_mailwoman.parsers.bundle.features import FeatureExtractor, InputTensors, slice_input_row
from pytest_mailwoman.parsers.bundle.graph import InferenceFunction, ModelGraph, load_graph
from pytest_mailwoman.parsers.bundle.tokenizer import TokenizedText
from pytest_mailwoman.parsers.protocol import ParserInput

_MAX_CACHED_TEXTS, _MAX_CACHED_BATCHES = 20_000, 2_000

_BATCH_TOKENS = 384
_SMALL_GRAPH_BYTES, _SMALL_GRAPH_BATCH_TOKENS = 4_000_000, 2_048
"""For a small graph, Python overhead exceeds inference time, and larger batches amortize it."""
_SPOT_CHECK_INTERVAL, _SPOT_CHECK_WINDOW = 256, 512
_FINGERPRINT_PROBE_COUNT = 8
_APPROXIMATE_PROBE_COUNT = 4
_MIN_TEXTS_FOR_PRUNED_GRAPH = 1_000
_MAX_RETAINED_OUTPUTS = 10_000


@dataclass(frozen=True)
class _PipelineStages:
    feature_extractor: FeatureExtractor
    decoder: LogitDecoder


_shared_stages: WeakValueDictionary[object, _PipelineStages] = WeakValueDictionary()


def _get_pipeline_stages(bundle: Bundle, settings: InferenceSettings) -> _PipelineStages:
    """Return the stages before and after the graph.

    In approximate mode, bundles with the same settings and data files share caching stages, so that a text is
    tokenized and its features and biases are computed once for all checkpoints.
    """
    if not settings.approximate:
        return _PipelineStages(FeatureExtractor(bundle, settings), LogitDecoder(bundle, settings))
    # The card's checksums and the calibration differ between checkpoints, and no stage reads them.
    names = sorted(bundle.files.keys() - {MODEL_FILENAME, CARD_FILENAME, CALIBRATION_FILENAME})
    digests = {name: bundle.digests[name] for name in names}
    card = msgspec.structs.replace(bundle.card, files_md5={})
    key = repr((digests, card, bundle.locale, bundle.labels, bundle.address_systems)), settings
    return _shared_stages.get(key) or _shared_stages.setdefault(
        key, _PipelineStages(_CachingFeatureExtractor(bundle, settings), _CachingLogitDecoder(bundle, settings))
    )


class _CachingFeatureExtractor(FeatureExtractor):
    def __init__(self, bundle: Bundle, settings: InferenceSettings):
        super().__init__(bundle, settings)
        self._inputs_cache: dict[tuple[str, ...], InputTensors] = {}
        self.tokenize = lru_cache(_MAX_CACHED_TEXTS)(self.tokenize)

    def build_token_inputs(
        self, rows: Sequence[TokenizedText], hints: Sequence[OracleHints | None] = ()
    ) -> InputTensors:
        key = tuple(row.raw for row in rows)
        if any(hints) or (key not in self._inputs_cache and len(self._inputs_cache) >= _MAX_CACHED_BATCHES):
            return super().build_token_inputs(rows, hints)
        if key not in self._inputs_cache:
            self._inputs_cache[key] = super().build_token_inputs(rows)
        return self._inputs_cache[key]


class _CachingLogitDecoder(LogitDecoder):
    def __init__(self, bundle: Bundle, settings: InferenceSettings):
        super().__init__(bundle, settings)
        self._biases_cache: dict[str, TextBiases] = {}

    def _compute_biases(self, tokens: TokenizedText) -> TextBiases:
        biases = self._biases_cache.get(tokens.raw) or super()._compute_biases(tokens)
        if len(self._biases_cache) < _MAX_CACHED_TEXTS:
            self._biases_cache[tokens.raw] = biases
        return biases


class EnginePrediction(NamedTuple):
    parse: Parse
    was_rerun: bool = False
    was_spot_checked: bool = False


class _InferenceJob(NamedTuple):
    tokens: TokenizedText
    country: str
    hints: OracleHints | None = None
    is_spot_check: bool = False
    reused_outputs: OutputTensors | None = None


class InferenceEngine:
    """Runs each batch through every stage on one thread. The graph, the most expensive stage, releases the GIL."""

    def __init__(
        self,
        bundle: Bundle,
        settings: InferenceSettings,
        thread_count: int,
        reusable_outputs: dict[ParserInput, OutputTensors],
    ):
        """`reusable_outputs` is an approximate engine's `retained_outputs`. An entry is removed when it is used."""
        self.retained_outputs: dict[ParserInput, OutputTensors] = {}
        """The batched graph's outputs, retained in approximate mode."""
        self._reusable_outputs = reusable_outputs
        self._bundle, self._source = bundle, bundle.source
        self._settings = settings
        self._thread_count = thread_count
        self._text_count = 0
        self._stages = _get_pipeline_stages(bundle, settings)  # this reference keeps the weak cache entry alive
        self.feature_extractor, self._decoder = self._stages.feature_extractor, self._stages.decoder
        is_small = len(bundle.files[MODEL_FILENAME]) < _SMALL_GRAPH_BYTES
        self._batch_tokens = _SMALL_GRAPH_BATCH_TOKENS if is_small else _BATCH_TOKENS
        channels = self.feature_extractor.available_channels
        vocabulary_size = self.feature_extractor.vocabulary_size
        self._graph.validate_against_bundle(
            bundle, channels, vocabulary_size, detects_system=self._decoder.detects_system
        )

    def predict(self, inputs: Sequence[ParserInput], hints: Sequence[OracleHints | None]) -> list[EnginePrediction]:
        """Return a prediction per input, in order. Raise `FastPathMismatchError` if the fast path fails a check."""
        rows = [self.feature_extractor.tokenize(parser_input.text) for parser_input in inputs]
        countries = [parser_input.country for parser_input in inputs]
        reused = map(self._pop_reusable_outputs, inputs, hints, strict=True)
        jobs = list(map(_InferenceJob, rows, countries, hints, _iter_spot_check_flags(rows), reused, strict=True))
        batches = list(_batch_by_length(jobs, self._batch_tokens))
        batches.sort(key=lambda batch: -len(batch) * len(rows[batch[0]].ids))  # largest first: threads end together
        self._text_count += len(inputs)
        predict_batch = self._select_batch_predictor()
        predictions_by_index: dict[int, EnginePrediction] = {}
        with open_cancellable_thread_pool(self._thread_count) as pool:
            results = pool.map(predict_batch, ([jobs[index] for index in batch] for batch in batches))
            for batch, predictions in zip(batches, results, strict=True):
                raise_if_cancelled()
                predictions_by_index.update(zip(batch, predictions, strict=True))
        return [predictions_by_index.get(index) or EnginePrediction(Parse()) for index in range(len(rows))]

    def build_row_inputs(self, tokens: TokenizedText, country: str) -> InputTensors:
        return self._build_batch_inputs([_InferenceJob(tokens, country)])

    def decode_reference_row(self, tokens: TokenizedText, inputs: InputTensors) -> DecodedRow:
        return self._decoder.decode_rows([tokens.truncate_to_max_length()], self._compute_reference_outputs(inputs))[0]

    def compute_fingerprint(self) -> str:
        outputs = map(self._compute_reference_outputs, self._build_probe_inputs()[:_FINGERPRINT_PROBE_COUNT])
        return files.hash_bytes(b"".join(tensor.tobytes() for output in outputs for tensor in output))

    def _pop_reusable_outputs(self, parser_input: ParserInput, hints: OracleHints | None) -> OutputTensors | None:
        can_reuse = not hints and self._fast_path and self._fast_path.is_batched
        return self._reusable_outputs.pop(parser_input, None) if can_reuse else None

    def _select_batch_predictor(self) -> Callable[[list[_InferenceJob]], list[EnginePrediction]]:
        """Return the batch function for this engine's mode. Approximate mode also releases the original graph."""
        if self._fast_path is None:
            return self._predict_reference
        if self._settings.approximate:
            self.__dict__.pop("_graph", None)  # many models are loaded at once, and need only the fast path
            return partial(self._predict_approximate, self._fast_path)
        run_pruned = self._pruned_runner if self._text_count >= _MIN_TEXTS_FOR_PRUNED_GRAPH else None
        return partial(self._predict_fast_path, self._fast_path, run_pruned)

    @cached_property
    def _graph(self) -> ModelGraph:
        exact_matmul = not self._settings.allow_int8_overflow
        return load_graph(self._bundle.files[MODEL_FILENAME], exact_matmul, approximate=self._settings.approximate)

    @cached_property
    def _probe_inputs_and_outputs(self) -> tuple[list[InputTensors], list[OutputTensors]]:
        probes = self._build_probe_inputs()[: _APPROXIMATE_PROBE_COUNT if self._settings.approximate else None]
        with ThreadPoolExecutor(self._thread_count) as pool:
            return probes, list(pool.map(self._compute_reference_outputs, probes))

    @cached_property
    def _fast_path(self) -> FastPath | None:
        if self._settings.reference:
            return None
        with ThreadPoolExecutor(self._thread_count) as pool:
            return select_fast_path(self._graph, *self._probe_inputs_and_outputs, pool.map)

    @cached_property
    def _pruned_runner(self) -> InferenceFunction | None:
        with ThreadPoolExecutor(self._thread_count) as pool:
            return verify_pruned_runner(self._graph, *self._probe_inputs_and_outputs, pool.map)

    def _build_probe_inputs(self) -> list[InputTensors]:
        """Encode `PROBE_ADDRESSES` with varying locale hints, to detect a graph that applies one hint to a batch."""
        members = self._bundle.address_systems.members if self._bundle.address_systems else {}
        countries = {system: key.partition("/")[0] for key, system in members.items() if key.endswith("/local")}
        rows = map(self.feature_extractor.tokenize, PROBE_ADDRESSES)
        return list(map(self.build_row_inputs, rows, cycle([*countries.values(), ""])))

    def _build_batch_inputs(self, jobs: list[_InferenceJob]) -> InputTensors:
        rows = [job.tokens for job in jobs]
        token_inputs = self.feature_extractor.build_token_inputs(rows, [job.hints for job in jobs])
        return token_inputs | self.feature_extractor.build_hint_inputs(rows, [job.country for job in jobs])

    def _predict_reference(self, jobs: list[_InferenceJob]) -> list[EnginePrediction]:
        inputs = self._build_batch_inputs(jobs)
        rows = [self._compute_reference_outputs(slice_input_row(inputs, index)) for index in range(len(jobs))]
        return [EnginePrediction(row.parse) for row in self._decode_jobs(jobs, OutputTensors.concatenate_rows(rows))]

    def _predict_approximate(self, fast_path: FastPath, jobs: list[_InferenceJob]) -> list[EnginePrediction]:
        """Predict a batch without reruns, and add batched outputs to `retained_outputs`."""
        outputs = self._validate_outputs(fast_path.run(self._build_batch_inputs(jobs)))
        for index, job in enumerate(jobs):
            if fast_path.is_batched and not job.hints and len(self.retained_outputs) < _MAX_RETAINED_OUTPUTS:
                self.retained_outputs[ParserInput(job.tokens.raw, job.country)] = outputs.slice_row(index)
        return [EnginePrediction(row.parse) for row in self._decode_jobs(jobs, outputs)]

    def _run_reference_check(
        self, job: _InferenceJob, inputs: InputTensors, run_pruned: InferenceFunction | None
    ) -> DecodedRow:
        """Rerun one row in reference mode. A spot check always runs the original graph, to verify `run_pruned` too."""
        if run_pruned is None:
            return self.decode_reference_row(job.tokens, inputs)
        outputs = self._validate_outputs(run_pruned(inputs))
        if job.is_spot_check and not is_bit_identical(outputs, self._compute_reference_outputs(inputs)):
            raise FastPathMismatchError(f"{self._source}: the pruned graph's logits differ on {job.tokens.raw!r}")
        return self._decode_jobs([job], outputs)[0]

    def _predict_fast_path(
        self, fast_path: FastPath, run_pruned: InferenceFunction | None, jobs: list[_InferenceJob]
    ) -> list[EnginePrediction]:
        """Predict a batch, rerunning low-margin rows and spot checks. Raise `FastPathMismatchError` on a mismatch."""
        inputs = self._build_batch_inputs(jobs)
        reused = [job.reused_outputs for job in jobs if job.reused_outputs]
        outputs = self._validate_outputs(OutputTensors.concatenate_rows(reused) if reused else fast_path.run(inputs))
        rows = self._decode_jobs(jobs, outputs)
        guard = MarginGuard(self._decoder, fast_path.drift)
        rerun_flags = guard.flag_low_margin_rows(rows, outputs)
        predictions = []
        for index, (job, row, needs_rerun) in enumerate(zip(jobs, rows, rerun_flags, strict=True)):
            reference = row
            if needs_rerun or job.is_spot_check:
                reference = self._run_reference_check(job, slice_input_row(inputs, index), run_pruned)
            is_unflagged_change = not needs_rerun and reference.parse.spans != row.parse.spans
            if is_unflagged_change or guard.has_excessive_drift(row, reference):
                raise FastPathMismatchError(f"{self._source}: reference mode disagrees on {row.tokens.raw!r}")
            parse = reference.parse if needs_rerun else row.parse
            predictions.append(EnginePrediction(parse, was_rerun=needs_rerun, was_spot_checked=job.is_spot_check))
        return predictions

    def _decode_jobs(self, jobs: list[_InferenceJob], outputs: OutputTensors) -> list[DecodedRow]:
        return self._decoder.decode_rows([job.tokens.truncate_to_max_length() for job in jobs], outputs)

    def _compute_reference_outputs(self, inputs: InputTensors) -> OutputTensors:
        return self._validate_outputs(self._graph.run_reference(inputs))

    def _validate_outputs(self, outputs: OutputTensors) -> OutputTensors:
        """Return `outputs`. Raise `InputError` if the label count is not the card's, or a logit is not finite."""
        if (label_count := outputs.logits.shape[2]) != len(self._decoder.labels):
            raise InputError(
                f"{MODEL_FILENAME} scores {label_count} labels, but the card lists {len(self._decoder.labels)}. "
                "Use the card that was exported with the model."
            )
        if not all(np.isfinite(tensor).all() for tensor in outputs):
            raise InputError(
                f"{MODEL_FILENAME} outputs NaN or infinite logits. Check that its training did not diverge."
            )
        return outputs


def _iter_spot_check_flags(rows: Sequence[TokenizedText]) -> Iterator[bool]:
    """Yield whether to spot-check each row: a fixed fraction chosen by text hash, and at least one per window."""
    for window in batched(rows, _SPOT_CHECK_WINDOW, strict=False):
        hashes = [zlib.crc32(row.raw.encode()) if row.ids else 2**32 for row in window]
        max_hash = max(2**32 // _SPOT_CHECK_INTERVAL, min(hashes))
        yield from (value <= max_hash for value in hashes)


def _batch_by_length(jobs: Sequence[_InferenceJob], batch_tokens: int) -> Iterator[tuple[int, ...]]:
    """Yield the indices of the jobs that have tokens, batched by token count (so no padding) and by output reuse."""
    indices_by_key = defaultdict(list)
    for index, job in enumerate(jobs):
        if job.tokens.ids:
            indices_by_key[len(job.tokens.ids), job.reused_outputs is None].append(index)
    for (length, _), indices in indices_by_key.items():
        yield from batched(indices, max(batch_tokens // length, 1), strict=False)
