"""Compute the five feature channels from the postcode table and the lexicons, and build the ONNX input tensors."""

import re
import string
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.parsers.bundle.card import CHANNEL_WIDTHS, CHANNELS, build_corrupt_file_error, decode_bundle_json
from pytest_mailwoman.parsers.bundle.contents import TOKENIZER_FILENAME, Bundle, InferenceSettings, OracleHints
from pytest_mailwoman.parsers.bundle.tokenizer import (
    BMP_ALPHANUMERIC_CLASS,
    MAX_SEQUENCE_LENGTH,
    UK_POSTCODE_REGEX,
    WORD_PATTERN,
    TokenizedText,
    Tokenizer,
    find_postcode_matches,
    is_latin_script,
)

LOCALE_COUNTRIES = ("US", "FR", "DE", "CA", "GB", "JP", "ES", "IT", "NL")
"""The order of the anchor features, and of the model's `locale_logits`."""

_ASCII_UPPERCASE_TABLE = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)
_ALPHANUMERIC_RUN_PATTERN = re.compile("[A-Z0-9]+")
_UK_POSTCODE_PATTERN = re.compile(UK_POSTCODE_REGEX)
_COORDINATE_SCALE = 32767

_STRIPPED_WORD_PATTERN = re.compile(f"{BMP_ALPHANUMERIC_CLASS}(?:.*{BMP_ALPHANUMERIC_CLASS})?", re.DOTALL)
_DIGIT_PATTERN = re.compile(r"\d")

InputTensors = dict[str, NDArray[Any]]
FeatureSpan = tuple[str, int, int, Sequence[float]]
"""(channel, start offset, end offset, the features followed by the confidence)."""

_CHANNEL_OFFSETS = [0, *accumulate(width + 1 for width in CHANNEL_WIDTHS.values())]
_CHANNEL_COLUMNS = {channel: slice(*_CHANNEL_OFFSETS[index : index + 2]) for index, channel in enumerate(CHANNELS)}
_CONFIDENCE_COLUMNS = {channel: columns.stop - 1 for channel, columns in _CHANNEL_COLUMNS.items()}
_NO_HINT = -1
_GAZETTEER_SLOTS = ("country", "region", "po_box", "cedex", "homograph")


def compute_country_distribution(countries: Iterable[str]) -> list[float]:
    """Return a uniform distribution over those `countries` that are in `LOCALE_COUNTRIES`, in that order."""
    supported = set(countries).intersection(LOCALE_COUNTRIES)
    return [1 / len(supported) if country in supported else 0.0 for country in LOCALE_COUNTRIES]


class PostcodeTable:
    """A `postcode-<cc>.bin` file: postcodes with their countries and coordinates, for the anchor channel."""

    def __init__(self, name: str, data: bytes):
        try:
            self._parse_records(data)
        except (struct.error, ValueError, IndexError) as error:
            raise build_corrupt_file_error(name, error) from None

    def _parse_records(self, data: bytes) -> None:
        magic, record_count, country_count = struct.unpack_from("<4sIB", data)
        if magic != b"PCB1":
            raise ValueError("it does not start with PCB1")
        width_offset = 9 + 2 * country_count
        self._countries = [data[offset : offset + 2].decode("ascii") for offset in range(9, width_offset, 2)]
        dtype = np.dtype([("key", f"S{data[width_offset]}"), ("country", "u1"), ("lat", "<i2"), ("lon", "<i2")])
        if len(data) != width_offset + 1 + record_count * dtype.itemsize:
            raise ValueError(f"its size does not match its {record_count:,} records")
        self._records = np.frombuffer(data, dtype, record_count, width_offset + 1)
        self._keys: list[bytes] = self._records["key"].tolist()
        if self._keys != sorted(self._keys) or (self._records["country"] >= country_count).any():
            raise ValueError("its records are unsorted, or have a country index that is out of range")

    def lookup_features(self, postcode: str) -> list[float] | None:
        """Return the country distribution and coordinates of `postcode` or of its UK outward code, or else None."""
        key = postcode.translate(_ASCII_UPPERCASE_TABLE).replace(" ", "")
        records = self._find_records(key) or (_UK_POSTCODE_PATTERN.fullmatch(key) and self._find_records(key[:-3]))
        return self._compute_distribution_and_centroid(records) if records else None

    def iter_anchors(
        self, text: str, *, match_postcode_formats: bool, uses_decoder_2026_11: bool
    ) -> Iterator[tuple[int, int, list[float]]]:
        """Yield (start, end, features) for each postcode of the table that occurs anywhere in `text`."""
        uppercase = text.translate(_ASCII_UPPERCASE_TABLE)
        if match_postcode_formats:
            for start, end, _ in find_postcode_matches(uppercase, uses_decoder_2026_11=uses_decoder_2026_11):
                if features := self.lookup_features(uppercase[start:end]):
                    yield start, end, features
        else:
            for run in _ALPHANUMERIC_RUN_PATTERN.finditer(uppercase):
                if records := self._find_records(run[0]):
                    yield *run.span(), self._compute_distribution_and_centroid(records)

    def _find_records(self, key: str) -> range:
        encoded_key = key.encode()
        return range(bisect_left(self._keys, encoded_key), bisect_right(self._keys, encoded_key))

    def _compute_distribution_and_centroid(self, indices: range) -> list[float]:
        records = self._records[indices.start : indices.stop].tolist()
        points = [(lat, lon) for _, _, lat, lon in records if lat or lon] or [(0, 0)]
        centroid = [sum(axis) / len(points) / _COORDINATE_SCALE for axis in zip(*points, strict=True)]
        return compute_country_distribution(self._countries[record[1]] for record in records) + centroid


class WordNgrams:
    """A text's words, stripped of surrounding punctuation, and its n-grams. They are computed once for all lexicons."""

    def __init__(self, text: str, max_ngram: int):
        matches = [_STRIPPED_WORD_PATTERN.search(text, *word.span()) for word in WORD_PATTERN.finditer(text)]
        lowered = [match[0].lower() if match else "" for match in matches]
        self.word_matches = [match for match in matches if match]
        self.ngrams = [
            list(accumulate(takewhile(bool, lowered[first : first + max_ngram]), "{} {}".format))
            for first, word in enumerate(lowered)
            if word
        ]
        """The n-grams that start at each of `word_matches`, shortest first. None spans a punctuation-only word."""

    def has_digit_in_or_adjacent(self, first: int, stop: int) -> bool:
        return any(_DIGIT_PATTERN.search(match[0]) for match in self.word_matches[max(first - 1, 0) : stop + 1])


class _LexiconRules(msgspec.Struct, frozen=True):
    digit_guard: bool = False


class ChannelLexicon(msgspec.Struct, frozen=True):
    """The lexicon of one of the four non-anchor channels. It maps n-grams to bit masks of `slots`."""

    slots: list[str]
    bits: dict[str, int]
    max_ngram: Annotated[int, msgspec.Meta(ge=1)]
    entries: dict[str, int]
    code_entries: dict[str, int] = {}
    rules: _LexiconRules = _LexiconRules()

    def iter_matches(self, words: WordNgrams) -> Iterator[tuple[int, int, int]]:
        """Yield the character offsets and mask of each longest entry. `digit_guard` skips those next to a digit."""
        get_mask, next_index = self.entries.get, 0
        for first, ngrams in enumerate(words.ngrams):
            if first < next_index:
                continue
            masks = list(map(get_mask, ngrams[: self.max_ngram]))
            masks[0] = (masks[0] or 0) | self.code_entries.get(words.word_matches[first][0], 0)
            if not any(masks):
                continue
            while not (mask := masks[-1]):
                masks.pop()
            next_index = first + len(masks)
            if not (self.rules.digit_guard and words.has_digit_in_or_adjacent(first, next_index)):
                yield words.word_matches[first].start(), words.word_matches[next_index - 1].end(), mask


@lru_cache(maxsize=8)
def parse_lexicon(name: str, data: bytes, width: int) -> ChannelLexicon:
    """Parse a lexicon with `width` slots. Results are cached, as candidate, baseline and overlays share lexicons."""
    lexicon = decode_bundle_json(data, name, ChannelLexicon)
    if len(lexicon.slots) != width or not lexicon.bits.keys() >= set(lexicon.slots):
        raise build_corrupt_file_error(name, f"it must list {width} `slots`, each with its entry in `bits`")
    return lexicon


class FeatureExtractor:
    def __init__(self, bundle: Bundle, settings: InferenceSettings):
        card = bundle.card
        filenames = card.get_channel_filenames(bundle.country)
        names = {channel: name for channel, name in filenames.items() if name in bundle.files}
        uses_decoder_2026_11 = settings.uses_decoder_2026_11(bundle)
        tokenizer = Tokenizer(bundle.files[TOKENIZER_FILENAME], uses_decoder_2026_11=uses_decoder_2026_11)
        self.tokenize: Callable[[str], TokenizedText] = tokenizer
        self.vocabulary_size = tokenizer.vocabulary_size
        self._address_systems = bundle.address_systems
        self.available_channels = frozenset(names)
        anchor_name = names.pop("anchor", None)
        self._postcode_table = PostcodeTable(anchor_name, bundle.files[anchor_name]) if anchor_name else None
        self._lexicons = {
            channel: parse_lexicon(name, bundle.files[name], CHANNEL_WIDTHS[channel]) for channel, name in names.items()
        }
        self._max_ngram = max((lexicon.max_ngram for lexicon in self._lexicons.values()), default=1)
        self._requirements = card.requires
        mode_zeroed = {"street_type", "locality_surface"} if settings.input_mode == "formatted" else set()
        self._zeroed_channels = settings.ablated_channels | mode_zeroed

    def build_token_inputs(
        self, rows: Sequence[TokenizedText], hints: Sequence[OracleHints | None] = ()
    ) -> InputTensors:
        """Return the per-token ONNX inputs, without padding. The rows must have equal token counts."""
        table = np.zeros((len(rows), len(rows[0].ids), _CHANNEL_OFFSETS[-1]), np.float32)
        for index, row in enumerate(rows):
            for channel, start, end, values in self._iter_feature_spans(row, hints[index] if hints else None):
                table[index, row.find_tokens_starting_in(start, end), _CHANNEL_COLUMNS[channel]] = values
        table[np.equal([row.starts for row in rows], [row.ends for row in rows])] = 0
        self._suppress_channels(table)
        table = table[:, :MAX_SEQUENCE_LENGTH]
        ids = np.array([row.ids[:MAX_SEQUENCE_LENGTH] for row in rows], np.int64)
        inputs: InputTensors = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        for channel, columns in _CHANNEL_COLUMNS.items():
            inputs[f"{channel}_features"] = table[:, :, columns.start : columns.stop - 1].copy()
            inputs[f"{channel}_confidence"] = table[:, :, columns.stop - 1].copy()
        return inputs

    def build_hint_inputs(self, rows: Sequence[TokenizedText], countries: Sequence[str]) -> InputTensors:
        """Return the per-row ONNX inputs. A graph receives only those that it declares."""
        no_hints = np.full(len(rows), _NO_HINT, np.int64)
        if self._address_systems is None:
            return {"locale_hint": no_hints, "outcome_hint": no_hints}
        systems = [
            self._address_systems.get_locale_hint(country, is_latin=is_latin_script(row.text))
            for row, country in zip(rows, countries, strict=True)
        ]
        return {"locale_hint": np.array(systems, np.int64), "outcome_hint": no_hints}

    def _iter_feature_spans(self, row: TokenizedText, hints: OracleHints | None) -> Iterator[FeatureSpan]:
        text = row.text
        if hints:
            yield from self._iter_oracle_feature_spans(text, hints)
        elif self._postcode_table:
            is_shaped = self._requirements.anchor.span_mode == "shaped"
            for start, end, features in self._postcode_table.iter_anchors(
                text, match_postcode_formats=is_shaped, uses_decoder_2026_11=row.uses_decoder_2026_11
            ):
                yield "anchor", start, end, [*features, 1]
        words = WordNgrams(text, self._max_ngram)
        for channel, lexicon in self._lexicons.items():
            if not (hints and channel == "gazetteer"):
                for start, end, mask in lexicon.iter_matches(words):
                    slot_flags = [bool(mask & lexicon.bits[slot]) for slot in lexicon.slots]
                    yield channel, start, end, [*slot_flags, mask & 1 if channel == "country" else 1]

    def _iter_oracle_feature_spans(self, text: str, hints: OracleHints) -> Iterator[FeatureSpan]:
        """Yield features for the gold spans. A postcode has coordinates only if the table has it in that country."""
        for tag, start, end in hints.gold_spans:
            if tag == "postcode":
                features = self._postcode_table.lookup_features(text[start:end]) if self._postcode_table else None
                distribution = compute_country_distribution([hints.country.upper()])
                position = features[-2:] if features and np.dot(features[:-2], distribution) else [0, 0]
                yield "anchor", start, end, [*distribution, *position, 1]
            elif tag in _GAZETTEER_SLOTS:
                yield "gazetteer", start, end, [*(slot == tag for slot in _GAZETTEER_SLOTS), 1]

    def _suppress_channels(self, table: NDArray[np.float32]) -> None:
        """Zero in place: gazetteer next to an anchor, locality in rows without a street type, and disabled channels."""
        if self._requirements.suppress_gazetteer_near_postcode:
            is_anchored = table[:, :, _CONFIDENCE_COLUMNS["anchor"]] > 0
            table[:, 1:, _CHANNEL_COLUMNS["gazetteer"]][is_anchored[:, :-1]] = 0
            table[:, :-1, _CHANNEL_COLUMNS["gazetteer"]][is_anchored[:, 1:]] = 0
        if "street_type" in self._lexicons:
            has_street_type = table[:, :, _CONFIDENCE_COLUMNS["street_type"]].any(axis=1)
            table[~has_street_type, :, _CHANNEL_COLUMNS["locality_surface"]] = 0
        for channel in self._zeroed_channels:
            table[:, :, _CHANNEL_COLUMNS[channel]] = 0


def slice_input_row(inputs: InputTensors, index: int) -> InputTensors:
    return {name: tensor[index : index + 1] for name, tensor in inputs.items()}


def pad_to_max_length(row: InputTensors) -> InputTensors:
    """Zero-pad one row's per-token tensors to `MAX_SEQUENCE_LENGTH`, as reference mode requires."""
    padded = dict(row)
    for name, tensor in row.items():
        if tensor.ndim > 1:
            padded[name] = np.zeros((1, MAX_SEQUENCE_LENGTH, *tensor.shape[2:]), tensor.dtype)
            padded[name][:, : tensor.shape[1]] = tensor
    return padded
