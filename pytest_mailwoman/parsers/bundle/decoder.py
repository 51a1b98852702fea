"""Decode logits into parses: Viterbi search, word voting, postcode repair and span trimming."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.parsers.bundle.contents import Bundle, InferenceSettings
from pytest_mailwoman.parsers.bundle.features import LOCALE_COUNTRIES
from pytest_mailwoman.parsers.bundle.logit_biases import LogitBias, iter_format_biases, iter_phrase_biases
from pytest_mailwoman.parsers.bundle.pair_biases import parse_pair_index
from pytest_mailwoman.parsers.bundle.tokenizer import (
    APOSTROPHES,
    BMP_ALPHANUMERIC_CLASS,
    PostcodeFormat,
    TokenizedText,
    is_blank,
)

_OPENING_DELIMITERS = {")": "(", "]": "[", '"': '"', "”": "“", "»": "«"}
_WORD_CHARACTER_CLASS = r"[[\p{L}\p{N}\p{M}]--[\U00010000-\U0010ffff]]"
_WORD_CHARACTER_PATTERN = regex.compile(_WORD_CHARACTER_CLASS, regex.VERSION1)
_TRIM_PATTERN_2026_08 = re.compile(rf"\.?{BMP_ALPHANUMERIC_CLASS}(?:.*{BMP_ALPHANUMERIC_CLASS})?\.?", re.DOTALL)
_TRIM_PATTERN_2026_11 = regex.compile(
    rf"\.?{_WORD_CHARACTER_CLASS}(?:.*{_WORD_CHARACTER_CLASS})?\.?", regex.VERSION1 | regex.DOTALL
)
_POSTCODE_OVERRIDABLE_TAGS = {"", "locality", "dependent_locality", "region", "subregion", "country"}

DETECTABLE_SYSTEMS = tuple(country.lower() for country in LOCALE_COUNTRIES[:6])
MIN_SYSTEM_PROBABILITY = 0.8
_MASKED_LOGIT = -1e9

ScoreArray = NDArray[np.float64]
SparseBiases = list[tuple[tuple[int, int], float]]
"""A list of ((token index, label column), bias)."""


class ViterbiSearch:
    """Finds the best label sequence in which `I-T` only follows `B-T` or `I-T`. Scores are [row, token, label]."""

    def __init__(self, labels: Sequence[str]):
        self._is_inside_label = np.array([label.startswith("I-") for label in labels])
        self._begin_label_indices = np.array([labels.index(label.replace("I-", "B-", 1)) for label in labels])
        is_allowed = np.eye(len(labels), dtype=bool) | ~self._is_inside_label[:, None]
        is_allowed[np.arange(len(labels)), self._begin_label_indices] = True
        self._transition_mask = np.where(is_allowed, 0.0, -np.inf)
        """Indexed by [label, previous label]: 0 if the transition is allowed, otherwise minus infinity."""

    def _compute_forward_scores(self, scores: ScoreArray) -> ScoreArray:
        """Return, for each row, token and label, the highest total score of a sequence that ends there."""
        forward = scores.copy()
        forward[:, 0, self._is_inside_label] = -np.inf
        for index in range(1, scores.shape[1]):
            previous = forward[:, index - 1]
            continued = np.maximum(previous, previous[:, self._begin_label_indices])
            forward[:, index] += np.where(self._is_inside_label, continued, previous.max(axis=1, keepdims=True))
        return forward

    def find_best_paths(self, scores: ScoreArray) -> NDArray[np.intp]:
        """Return the label indices of each row's best sequence. Ties go to the lowest index."""
        forward = self._compute_forward_scores(scores)
        paths = np.empty(scores.shape[:2], np.intp)
        paths[:, -1] = forward[:, -1].argmax(axis=1)
        for index in range(scores.shape[1] - 2, -1, -1):
            paths[:, index] = (forward[:, index] + self._transition_mask[paths[:, index + 1]]).argmax(axis=1)
        return paths

    def find_alternative_paths(
        self, scores: ScoreArray, paths: NDArray[np.intp], sequence_margin: float, token_margin: float
    ) -> list[Iterator[list[int]]]:
        """Return, for each row, an iterator over the other sequences that score within a margin of its path.

        The margin is `sequence_margin`, plus `token_margin` for each token at which the two sequences differ.
        """
        is_on_path = paths[:, :, None] == np.arange(scores.shape[2])
        boosted = np.where(is_on_path, scores, scores + token_margin)
        forward = self._compute_forward_scores(boosted)
        thresholds = scores[is_on_path].reshape(paths.shape).cumsum(axis=1) - sequence_margin
        rejoin_scores = np.where(is_on_path, -np.inf, forward)
        rejoin_scores[:, :-1] += self._transition_mask[paths[:, 1:]]
        last_differences = rejoin_scores >= thresholds[:, :, None]
        return [
            self._backtrack_alternative_paths(*row)
            for row in zip(boosted, forward, thresholds, paths, last_differences, strict=True)
        ]

    def _backtrack_alternative_paths(
        self,
        scores: ScoreArray,
        forward: ScoreArray,
        thresholds: ScoreArray,
        path: NDArray[np.intp],
        last_differences: NDArray[np.bool_],
    ) -> Iterator[list[int]]:
        """Extend each alternative backwards from its last difference. `forward` prunes branches below the threshold."""
        pending = [
            ([label, *path[index + 1 :].tolist()], thresholds[index])
            for index, label in np.argwhere(last_differences).tolist()
        ]
        while pending:
            suffix, threshold = pending.pop()
            index = len(path) - len(suffix)
            if index == 0:
                yield suffix
                continue
            threshold -= scores[index, suffix[0]]
            [labels] = (forward[index - 1] + self._transition_mask[suffix[0]] >= threshold).nonzero()
            pending += [([label, *suffix], threshold) for label in labels.tolist()]


def get_label_tag(label: str) -> str:
    """Return the tag of a BIO label, or an empty string for `O`."""
    return label[2:]


def relabel_tokens(labels: list[str], tokens: range, tag: str) -> None:
    """Label `tokens` in place as one span of `tag`, or as `O` if `tag` is empty."""
    for token in tokens:
        labels[token] = f"{'B' if token == tokens.start else 'I'}-{tag}" if tag else "O"


def iter_mixed_tag_words(tokens: TokenizedText, labels: Sequence[str]) -> Iterator[range]:
    """Yield the token range of each word with mixed tags, which needs a vote. Words with a byte piece are skipped."""
    start, count = 0, len(labels)
    pieces = tokens.pieces
    while start < count:
        stop, is_mixed = start + 1, False
        if pieces[start].has_alphanumeric:
            tag = labels[start][2:]
            while stop < count and pieces[stop].has_alphanumeric and not pieces[stop].starts_word:
                is_mixed = is_mixed or labels[stop][2:] != tag
                stop += 1
        if is_mixed and not any(piece.is_byte for piece in pieces[start:stop]):
            yield range(start, stop)
        start = stop


def repair_postcodes(tokens: TokenizedText, labels: list[str]) -> None:
    """Align each postcode span in `labels`, in place, with the postcode pattern match that it overlaps."""
    for start, end, postcode_format in tokens.postcode_matches:
        matched = tokens.find_overlapping_tokens(start, end)
        tags = {get_label_tag(labels[token]) for token in matched}
        overrides_labels = postcode_format is PostcodeFormat.PREFIXED or (
            postcode_format is PostcodeFormat.ALPHANUMERIC and tags <= _POSTCODE_OVERRIDABLE_TAGS
        )
        if not ("postcode" in tags or (tags and overrides_labels)):
            continue
        first, stop = matched.start, matched.stop
        while first and get_label_tag(labels[first - 1]) == "postcode":
            first -= 1
        while stop < len(labels) and get_label_tag(labels[stop]) == "postcode":
            stop += 1
        relabel_tokens(labels, range(first, stop), "")
        relabel_tokens(labels, matched, "postcode")
        if matched.stop < stop < len(labels) and get_label_tag(labels[stop]) == "locality":
            relabel_tokens(labels, range(matched.stop, stop + 1), "locality")


def build_spans_from_labels(tokens: TokenizedText, labels: Sequence[str]) -> dict[Span, list[int]]:
    """Map each trimmed span, in text order, to its token indices. Same-tag runs merge across whitespace."""
    text, starts, ends = tokens.text, tokens.starts, tokens.ends
    runs: list[tuple[str, list[int]]] = []
    current_tag, token_indices = "", [0]
    for index, label in enumerate(labels):
        tag = label[2:]
        if not tag:
            if not is_blank(text[starts[index] : ends[index]]):
                current_tag = ""
        elif tag == current_tag and (label[0] == "I" or is_blank(text[ends[token_indices[-1]] : starts[index]])):
            token_indices.append(index)
        else:
            current_tag, token_indices = tag, [index]
            runs.append((tag, token_indices))
    trim_span = trim_span_2026_11 if tokens.uses_decoder_2026_11 else trim_span_2026_08
    return {
        Span(tag, *trimmed): token_indices
        for tag, token_indices in runs
        if (trimmed := trim_span(text, starts[token_indices[0]], ends[token_indices[-1]]))
    }


def trim_span_2026_08(text: str, start: int, end: int) -> tuple[int, int] | None:
    """Return `(start, end)` trimmed to its alphanumerics and an adjacent period, or None if it has none."""
    match = _TRIM_PATTERN_2026_08.search(text, start, end)
    return match.span() if match else None


def trim_span_2026_11(text: str, start: int, end: int) -> tuple[int, int] | None:
    """Trim like `trim_span_2026_08`, but keep combining marks, a possessive apostrophe and a closing delimiter.

    A closing bracket or quote is kept only if the span contains its opening one.
    """
    match = _TRIM_PATTERN_2026_11.search(text, start, end)
    if match is None:
        return None
    start = match.start()
    for offset in reversed(range(match.end(), end)):
        character = text[offset]
        is_closing = character in _OPENING_DELIMITERS and _OPENING_DELIMITERS[character] in text[start:offset]
        is_possessive = (
            character in APOSTROPHES
            and _WORD_CHARACTER_PATTERN.match(text[offset - 1])
            and not text.endswith(character, 0, start)
        )
        if is_closing or is_possessive:
            return start, offset + 1
    return start, match.end()


class OutputTensors(NamedTuple):
    """The model's outputs for a batch of rows, without padding."""

    logits: NDArray[np.float32]
    locale_logits: NDArray[np.float32]

    @classmethod
    def concatenate_rows(cls, rows: Sequence[OutputTensors]) -> OutputTensors:
        return cls(*map(np.concatenate, zip(*rows, strict=True)))

    def slice_row(self, index: int) -> OutputTensors:
        return OutputTensors(self.logits[index : index + 1], self.locale_logits[index : index + 1])


class TextBiases(NamedTuple):
    """The biases for one text. They do not depend on the logits."""

    logit_biases: SparseBiases
    search_biases: SparseBiases
    """Added only to the scores of the Viterbi search, so they do not affect the probabilities."""


class DecodedRow(NamedTuple):
    """One row's parse, with the intermediate results of decoding."""

    tokens: TokenizedText
    system: str | None
    logits: NDArray[np.float32]
    search_scores: ScoreArray
    probabilities: ScoreArray
    path: NDArray[np.intp]
    argmax_labels: list[str]
    labels: list[str]
    label_probabilities: list[float]
    parse: Parse


def compute_softmax(scores: ScoreArray) -> ScoreArray:
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    probabilities: ScoreArray = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities


class LogitDecoder:
    """Decodes batches of rows with equal token counts, for both the fast path and reference mode."""

    def __init__(self, bundle: Bundle, settings: InferenceSettings):
        self.labels = bundle.labels
        self.viterbi = ViterbiSearch(self.labels)
        conventions = bundle.card.requires.conventions
        self.detects_system = bool(conventions.required) and conventions.mode == "auto"
        self._fixed_system = conventions.mode if conventions.required else None
        self._column_by_label = {label: column for column, label in enumerate(self.labels)}
        column_tags = list(map(get_label_tag, self.labels))
        self._tags = list(dict.fromkeys(column_tags))
        self._tag_index_by_column = np.array([self._tags.index(tag) for tag in column_tags])
        self._suffix_columns = [column for column, tag in enumerate(column_tags) if tag == "street_suffix"]
        self._is_release_decoder = settings.decoder == "release"
        name = f"pair-index-{bundle.country}.bin"
        self._pair_index = parse_pair_index(name, bundle.files[name], bundle.country) if name in bundle.files else None

    def decode_rows(self, rows: Sequence[TokenizedText], outputs: OutputTensors) -> list[DecodedRow]:
        return self.decode_with_systems(rows, outputs.logits, self._detect_systems(outputs.locale_logits))

    def decode_with_systems(
        self, rows: Sequence[TokenizedText], logits: NDArray[np.float32], systems: Sequence[str | None]
    ) -> list[DecodedRow]:
        """Decode each row under the conventions of its entry in `systems`, a lowercase country code or None."""
        scores, search_biases = logits.astype(np.float64), np.zeros(logits.shape)
        for index, row in enumerate(rows):
            for target, cells in zip((scores[index], search_biases[index]), self._compute_biases(row), strict=True):
                for cell, bias in cells:
                    target[cell] += bias
            if systems[index] == "fr":
                scores[index][:, self._suffix_columns] = _MASKED_LOGIT
        search_scores, probabilities = scores + search_biases, compute_softmax(scores)
        paths = self.viterbi.find_best_paths(search_scores)
        row_values = zip(rows, systems, logits, search_scores, probabilities, paths, strict=True)
        return [self._build_decoded_row(*values) for values in row_values]

    def finalize_labels(
        self, tokens: TokenizedText, path: list[int], probabilities: ScoreArray, system: str | None
    ) -> list[str]:
        """Return the labels of `path` after word voting and postcode repair."""
        labels = [self.labels[column] for column in path]
        for word in list(iter_mixed_tag_words(tokens, labels)):
            votes = self.compute_tag_probabilities(probabilities, word).sum(axis=0)
            relabel_tokens(labels, word, self._tags[votes.argmax()])
        if self._is_release_decoder or system in ("fr", "gb"):
            repair_postcodes(tokens, labels)
        return labels

    def compute_tag_probabilities(self, probabilities: ScoreArray, word: range) -> ScoreArray:
        """Return the probability of each tag for each token of `word`."""
        return np.array([np.bincount(self._tag_index_by_column, probabilities[token]) for token in word])

    def _detect_systems(self, locale_logits: NDArray[np.float32]) -> list[str | None]:
        """Return each row's system: the card's fixed one, or the country with `MIN_SYSTEM_PROBABILITY`, or None."""
        if not self.detects_system:
            return [self._fixed_system] * len(locale_logits)
        probabilities = compute_softmax(locale_logits.astype(np.float64))[:, : len(DETECTABLE_SYSTEMS)]
        return [
            DETECTABLE_SYSTEMS[row.argmax()] if row.max() >= MIN_SYSTEM_PROBABILITY else None for row in probabilities
        ]

    def _compute_biases(self, tokens: TokenizedText) -> TextBiases:
        pair_biases, search_biases = self._pair_index.compute_biases(tokens) if self._pair_index else ((), ())
        uses_formats = self._is_release_decoder and not tokens.uses_decoder_2026_11
        sources = iter_phrase_biases(tokens), pair_biases, iter_format_biases(tokens) if uses_formats else ()
        logit_biases = [cell for source in sources for cell in self._merge_biases(source)]
        return TextBiases(logit_biases, self._merge_biases(search_biases))

    def _merge_biases(self, biases: Iterable[LogitBias]) -> SparseBiases:
        """Return the largest positive bias for each (token, known label) cell. `biases` must come from one source."""
        max_biases: dict[tuple[int, int], float] = {}
        for token, label, bias in biases:
            if (column := self._column_by_label.get(label)) is not None and bias > max_biases.get((token, column), 0):
                max_biases[token, column] = bias
        return list(max_biases.items())

    def _build_decoded_row(
        self,
        tokens: TokenizedText,
        system: str | None,
        logits: NDArray[np.float32],
        search_scores: ScoreArray,
        probabilities: ScoreArray,
        path: NDArray[np.intp],
    ) -> DecodedRow:
        labels = self.finalize_labels(tokens, path.tolist(), probabilities, system)
        columns = enumerate(map(self._column_by_label.get, labels))  # postcode repair can add an unknown label
        label_probs = [0.0 if column is None else probabilities.item(index, column) for index, column in columns]
        tokens_by_span = build_spans_from_labels(tokens, labels)
        spans = tuple(tokens_by_span)
        confidences = tuple(
            round(sum([label_probs[index] for index in run]) / len(run), 4) for run in tokens_by_span.values()
        )
        argmax_labels = [self.labels[column] for column in logits.argmax(axis=1).tolist()]
        undecoded = spans if argmax_labels == labels else tuple(build_spans_from_labels(tokens, argmax_labels))
        parse = Parse(spans, confidences, None if undecoded == spans else undecoded)
        return DecodedRow(
            tokens, system, logits, search_scores, probabilities, path, argmax_labels, labels, label_probs, parse
        )
