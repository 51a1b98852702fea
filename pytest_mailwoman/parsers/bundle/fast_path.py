"""Select the fastest way to run a graph, and find the rows whose spans could differ from reference mode."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle.decoder import (
    DETECTABLE_SYSTEMS,
    MIN_SYSTEM_PROBABILITY,
    DecodedRow,
    LogitDecoder,
    OutputTensors,
    ScoreArray,
    build_spans_from_labels,
    compute_softmax,
    iter_mixed_tag_words,
)
from pytest_mailwoman.parsers.bundle.features import InputTensors
from pytest_mailwoman.parsers.bundle.graph import InferenceFunction, ModelGraph

_MAX_ALTERNATIVE_PATHS = 24
_MIN_DRIFT = 1e-4
_MAX_DRIFT = 0.25
"""In logits. Above it, so many rows need a rerun that reference mode is faster."""
_MAX_BATCHED_DRIFT_RATIO = 1.5
"""The limit on the batched graph's drift, relative to that of the original graph run unpadded."""
_PROBE_BATCH_SIZE = 8
_LOCALE_TOLERANCE = 1e-5

_MapFunction = Callable[[InferenceFunction, Iterable[InputTensors]], Iterator[OutputTensors]]

PROBE_ADDRESSES = (
    "7 Mill Ln, Stowe, VT 05672",
    "Apt 4B, 1200 N Harbor Blvd, Fullerton CA 92832-1234, USA",
    "14 bis rue des Lilas, 69003 Lyon Cedex 03",
    "Flat 2, Rose Court, 18 Station Road, Ely CB7 4BS",
    "Lindenstraße 27a, 10969 Berlin, Deutschland",
    "po box 118 minot nd 58702",
    "Storgata 5, 0155 Oslo",
    "Blue Heron Cafe (rear entrance) Main St & 3rd Ave",
    "Via Roma 12/3, 40121 Bologna BO",
    "ул. Ленина 15, кв. 8, Казань",
    "東京都港区芝公園4丁目2-8",
    "Springfield",
    "2/14 WATTLE GROVE NORTH BONDI NSW 2026",
    "Calle del Olmo 9, 2º izq, 28012 Madrid, España",
    "Acme Tools Ltd Unit 9 Riverside Park Dock Lane Hull",
    "ul. Długa 44 m. 7 31-146 Kraków",
    "Rua das Flores 210 Centro Curitiba PR 80020-250 Brasil",
    "Kerkstraat 3 hs 1017 GA Amsterdam",
    "Level 3 Tower B Jalan Ampang Kuala Lumpur 50450",
    "88 King St W Suite 600, Toronto ON M5H 1A1",
    "Old Post Road",
    "Le Bourg Saint Martin 23",
    "Green Valley School, near bus stand, Sector 12, Pune",
    "county road 9 box 41 wells",
)


class LogitDrift(NamedTuple):
    """The root mean square of the difference between fast-path and reference-mode outputs, at least `_MIN_DRIFT`."""

    logits: float
    locale_logits: float

    @classmethod
    def from_outputs(
        cls, fast_outputs: Sequence[OutputTensors], reference_outputs: Sequence[OutputTensors]
    ) -> LogitDrift:
        def compute_rms(output_index: int) -> float:
            differences = [
                (fast[output_index] - reference[output_index]).ravel()
                for fast, reference in zip(fast_outputs, reference_outputs, strict=True)
            ]
            return max(float(np.sqrt(np.mean(np.concatenate(differences).astype(np.float64) ** 2))), _MIN_DRIFT)

        return cls(compute_rms(0), compute_rms(1))


class MarginGuard:
    """Detects the rows whose spans could be changed by the fast path's logit drift."""

    def __init__(self, decoder: LogitDecoder, drift: LogitDrift):
        self._decoder = decoder
        # The score difference of two sequences has a standard deviation of about (0.7 + 1.3 k) * drift.logits,
        # where k is the number of tokens at which they differ. The margin is about four times that.
        self._sequence_margin = 2 * drift.logits
        self._token_margin = 6 * drift.logits
        self._max_logit_difference = 40 * drift.logits
        self._locale_margin = 20 * drift.locale_logits

    def flag_low_margin_rows(self, rows: Sequence[DecodedRow], outputs: OutputTensors) -> list[bool]:
        """Return whether each row must be rerun in reference mode. The rows must have equal token counts.

        Three decisions depend on the logits: the label sequence, the word vote, and the country whose conventions
        apply. A row is flagged if one of them is within its margin and could change the row's spans.
        """
        needs_rerun = self._flag_ambiguous_rows(rows)
        for index, system in self._find_alternative_systems(outputs) if self._decoder.detects_system else ():
            [alternative] = self._decoder.decode_with_systems(
                [rows[index].tokens], outputs.logits[index : index + 1], [system]
            )
            if not needs_rerun[index]:
                changes_spans = alternative.parse.spans != rows[index].parse.spans
                needs_rerun[index] = changes_spans or self._flag_ambiguous_rows([alternative])[0]
        return needs_rerun

    def has_excessive_drift(self, fast_row: DecodedRow, reference_row: DecodedRow) -> bool:
        """Return whether a row drifted so much more than the probes that the margins derived from them are invalid."""
        return bool(np.abs(fast_row.logits - reference_row.logits).max() > self._max_logit_difference)

    def _find_alternative_systems(self, outputs: OutputTensors) -> list[tuple[int, str | None]]:
        """Return (row index, system if the threshold were crossed) for each country probability near the threshold."""
        probabilities = compute_softmax(outputs.locale_logits.astype(np.float64))[:, : len(DETECTABLE_SYSTEMS)]
        low, high = (_scale_odds(MIN_SYSTEM_PROBABILITY, np.exp(sign * self._locale_margin)) for sign in (-1, 1))
        near_threshold = np.argwhere((low <= probabilities) & (probabilities <= high)).tolist()
        return [
            (index, None if probabilities[index, column] >= MIN_SYSTEM_PROBABILITY else DETECTABLE_SYSTEMS[column])
            for index, column in near_threshold
        ]

    def _flag_ambiguous_rows(self, rows: Sequence[DecodedRow]) -> list[bool]:
        scores, paths = np.array([row.search_scores for row in rows]), np.array([row.path for row in rows])
        alternatives = self._decoder.viterbi.find_alternative_paths(
            scores, paths, self._sequence_margin, self._token_margin
        )
        return [
            self._is_row_ambiguous(row, list(islice(row_alternatives, _MAX_ALTERNATIVE_PATHS)))
            for row, row_alternatives in zip(rows, alternatives, strict=True)
        ]

    def _is_row_ambiguous(self, row: DecodedRow, alternatives: list[list[int]]) -> bool:
        """Return whether `alternatives` was truncated, a word vote is close, or an alternative changes the spans.

        Many alternatives differ only on a comma or between `B-` and `I-`, and produce the same spans.
        """
        if len(alternatives) == _MAX_ALTERNATIVE_PATHS:
            return True
        for path in (row.path.tolist(), *alternatives):
            words = iter_mixed_tag_words(row.tokens, [self._decoder.labels[column] for column in path])
            if any(self._is_vote_within_margin(row.probabilities, word) for word in words):
                return True
        label_sequences = (
            self._decoder.finalize_labels(row.tokens, path, row.probabilities, row.system) for path in alternatives
        )
        return any(tuple(build_spans_from_labels(row.tokens, labels)) != row.parse.spans for labels in label_sequences)

    def _is_vote_within_margin(self, probabilities: ScoreArray, word: range) -> bool:
        """Return whether the winning tag would lose if every token of `word` drifted towards any one other tag."""
        tag_probabilities = self._decoder.compute_tag_probabilities(probabilities, word)
        winner = tag_probabilities.sum(axis=0).argmax()
        factor = np.exp((self._sequence_margin + self._token_margin) / 2)
        losing, winning = np.delete(tag_probabilities, winner, axis=1), tag_probabilities[:, winner, None]
        margins = (winning / factor - losing * factor) / (1 + winning * (1 / factor - 1) + losing * (factor - 1))
        return not (margins.sum(axis=0) > 0).all()


def _scale_odds(probability: float, factor: float) -> float:
    return probability * factor / (probability * factor + 1 - probability)


class FastPath(NamedTuple):
    run: InferenceFunction
    drift: LogitDrift
    is_batched: bool = False


def select_fast_path(
    graph: ModelGraph, probes: Sequence[InputTensors], references: Sequence[OutputTensors], map_function: _MapFunction
) -> FastPath | None:
    """Return the fastest runner whose outputs on `probes` are near their reference-mode `references`, or None."""

    def measure_drift(run: InferenceFunction) -> FastPath | None:
        try:
            drift = LogitDrift.from_outputs(list(map_function(run, probes)), references)
        except InputError, ValueError:
            return None
        return FastPath(run, drift) if all(rms <= _MAX_DRIFT for rms in drift) else None

    unpadded = measure_drift(graph.run_unpadded)
    if unpadded is None or graph.batched_runner is None:
        return unpadded
    batched = measure_drift(graph.batched_runner)
    if batched is None or batched.drift.logits > _MAX_BATCHED_DRIFT_RATIO * unpadded.drift.logits:
        return unpadded
    return batched._replace(is_batched=True) if _is_batch_invariant(graph.batched_runner, probes) else unpadded


def verify_pruned_runner(
    graph: ModelGraph, probes: Sequence[InputTensors], references: Sequence[OutputTensors], map_function: _MapFunction
) -> InferenceFunction | None:
    """Return the pruned graph's runner if it is bit-identical to `references` on every probe, otherwise None."""
    with suppress(InputError):
        run = graph.pruned_runner
        if run and all(map(is_bit_identical, map_function(run, probes), references, strict=True)):
            return run
    return None


def is_bit_identical(first: OutputTensors, second: OutputTensors) -> bool:
    return all(map(np.array_equal, first, second, strict=True))


def _is_batch_invariant(run: InferenceFunction, probes: Sequence[InputTensors]) -> bool:
    """Return whether a row's logits are bit-identical alone and in a batch of probes resized to its length."""
    probe, rows = probes[1], probes[:_PROBE_BATCH_SIZE]
    batch = {name: np.concatenate([np.resize(row[name], probe[name].shape) for row in rows]) for name in probe}
    try:
        single, batched = run(probe), run(batch)
    except InputError:
        return False
    # Locale logits are only compared with a threshold, where the guard's margin far exceeds rounding error.
    is_locale_equal = np.allclose(single.locale_logits[0], batched.locale_logits[1], rtol=0, atol=_LOCALE_TOLERANCE)
    return is_locale_equal and np.array_equal(single.logits[0], batched.logits[1])
