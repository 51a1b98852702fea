"""Logit biases for a place that is adjacent to its known parent, such as Park Slope and Brooklyn."""

import re
import struct
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, product
from typing import Annotated, NamedTuple

import msgspec

from pytest_mailwoman.parsers.bundle.card import build_corrupt_file_error, decode_bundle_json
from pytest_mailwoman.parsers.bundle.logit_biases import LogitBias, iter_span_biases
from pytest_mailwoman.parsers.bundle.tokenizer import UK_POSTCODE_REGEX, WORD_START_MARKER, TokenizedText

_POSTCODE_FIRST_COUNTRIES = ("fr", "de", "es", "it")
_POSTCODE_REGEXES = dict.fromkeys(_POSTCODE_FIRST_COUNTRIES, "[0-9]{5}") | {"nz": "[0-9]{4}", "gb": UK_POSTCODE_REGEX}
_EXCLUDED_PARENT_PATTERN = re.compile("house|road|street|flat|court|[0-9]+[a-z]?")
_SEGMENT_END_PATTERN = re.compile("[,\n]")

_BiasValue = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class _PairIndexHeader(msgspec.Struct, rename="camel"):
    country: str
    schema_version: Annotated[int, msgspec.Meta(ge=3, le=3)]
    tag_table: list[str]
    delta: _BiasValue
    parent_delta: _BiasValue = 0
    transition_beta: _BiasValue = 0


class _NormalizedWord(NamedTuple):
    key: str
    token_indices: list[int]


class _PairMatch(NamedTuple):
    child: list[_NormalizedWord]
    parent: list[_NormalizedWord]
    child_tag: str
    parent_tag: str


class PlacePairIndex:
    """A `pair-index-<cc>.bin` file. As in Mailwoman, one that was built for another country is ignored."""

    def __init__(self, name: str, data: bytes, country: str):
        self._parents_by_child: dict[str, dict[str, tuple[str, str]]] = {}
        try:
            self._parse_records(name, data)
        except (struct.error, ValueError, IndexError) as error:
            raise build_corrupt_file_error(name, error) from None
        if self._header.country != country:
            self._parents_by_child = {}
        self._postcode_pattern = re.compile(_POSTCODE_REGEXES.get(country, "(?!)"), re.ASCII | re.IGNORECASE)
        self._is_postcode_first = country in _POSTCODE_FIRST_COUNTRIES

    def _parse_records(self, name: str, data: bytes) -> None:
        magic, header_size = struct.unpack_from("<4sI", data)
        if magic != b"PIX1":
            raise ValueError("it does not start with PIX1")
        self._header = decode_bundle_json(data[8 : 8 + header_size], name, _PairIndexHeader)
        table = self._header.tag_table[:256]
        tags = [[(child, parent) for parent in table] for child in table]
        offset = 12 + header_size
        for _ in range(struct.unpack_from("<I", data, 8 + header_size)[0]):
            parent_offset = offset + 2 + data[offset] + 256 * data[offset + 1]
            tags_offset = parent_offset + 2 + data[parent_offset] + 256 * data[parent_offset + 1]
            parents = self._parents_by_child.setdefault(data[offset + 2 : parent_offset].decode(), {})
            parents.setdefault(
                data[parent_offset + 2 : tags_offset].decode(), tags[data[tags_offset]][data[tags_offset + 1]]
            )
            offset = tags_offset + 2
        if offset != len(data):
            raise ValueError("it has trailing bytes after its last record")

    def compute_biases(self, tokens: TokenizedText) -> tuple[list[LogitBias], list[LogitBias]]:
        """Return the logit biases, and the first-token biases that apply only to the Viterbi search."""
        words = _group_tokens_into_words(tokens)
        ends = [end.start() for end in _SEGMENT_END_PATTERN.finditer(tokens.text)]
        groups = groupby(words, lambda word: bisect_left(ends, tokens.starts[word.token_indices[0]]))
        segments = [list(group) for _, group in groups]
        logit_biases: list[LogitBias] = []
        search_biases: list[LogitBias] = []
        is_segmented = len(segments) > 1
        matches = self._match_across_segments(segments) if is_segmented else self._match_within_segment(words, tokens)
        for child, parent, child_tag, parent_tag in matches:
            logit_biases += iter_span_biases(_list_token_indices(child), child_tag, self._header.delta)
            logit_biases += iter_span_biases(_list_token_indices(parent), parent_tag, self._header.parent_delta)
            index = words.index(child[0])
            if not index or words[index - 1].key not in ("at", "of"):
                search_biases += iter_span_biases(child[0].token_indices[:1], child_tag, self._header.transition_beta)
        return logit_biases, search_biases

    def _lookup_tags(self, child: tuple[str, str], parent: tuple[str, str]) -> tuple[str, str] | None:
        for child_key, parent_key in product(child, parent):
            if tags := self._parents_by_child.get(child_key, {}).get(parent_key):
                return tags
        return None

    def _match_across_segments(self, segments: list[list[_NormalizedWord]]) -> Iterator[_PairMatch]:
        """Yield each segment that is a known child, with the first other segment that is one of its parents."""
        places = [self._strip_postcode(segment) for segment in segments]
        lookup_keys = [_build_lookup_keys(place) for place in places]
        for index, child in enumerate(lookup_keys):
            if self._parents_by_child.keys().isdisjoint(child):
                continue
            is_repeated = index > 0 and not set(child).isdisjoint(lookup_keys[index - 1])
            for parent_index, parent in enumerate(lookup_keys):
                is_skipped = parent_index == index or (is_repeated and not set(child).isdisjoint(parent))
                if not is_skipped and (tags := self._lookup_tags(child, parent)):
                    yield _PairMatch(segments[index], places[parent_index], *tags)
                    break

    def _strip_postcode(self, words: list[_NormalizedWord]) -> list[_NormalizedWord]:
        for count in (2, 1):
            if len(words) > count and self._is_postcode(words[-count:]):
                words = words[:-count]
                break
        for count in (2, 1) if self._is_postcode_first else ():
            if len(words) > count and self._is_postcode(words[:count]):
                return words[count:]
        return words

    def _is_postcode(self, words: list[_NormalizedWord]) -> bool:
        return bool(self._postcode_pattern.fullmatch("".join([word.key for word in words])))

    def _match_within_segment(self, words: list[_NormalizedWord], tokens: TokenizedText) -> Iterator[_PairMatch]:
        """Yield at most one adjacent child and parent, which end at the last postcode or at the end of the text."""
        matches = tokens.postcode_matches
        postcode_tokens = set(tokens.find_overlapping_tokens(*max(matches)[:2]) if matches else ())
        postcode_words = (index for index, word in enumerate(words) if postcode_tokens.intersection(word.token_indices))
        stop = next(postcode_words, len(words))
        for split in range(max(stop - 3, 1), stop):
            if _EXCLUDED_PARENT_PATTERN.fullmatch(words[split].key):
                continue
            for first in range(max(split - 4, 0), split):
                child, parent = words[first:split], words[split:stop]
                if tags := self._lookup_tags(_build_lookup_keys(child), _build_lookup_keys(parent)):
                    yield _PairMatch(child, parent, *tags)
                    return


@lru_cache(maxsize=4)
def parse_pair_index(name: str, data: bytes, country: str) -> PlacePairIndex:
    """Parse a pair index. Results are cached, since a candidate and its baseline usually share one."""
    return PlacePairIndex(name, data, country)


def _build_lookup_keys(words: list[_NormalizedWord]) -> tuple[str, str]:
    """Return the words' keys joined with spaces, and joined without."""
    keys = [word.key for word in words]
    return " ".join(keys), "".join(keys)


def _list_token_indices(words: list[_NormalizedWord]) -> list[int]:
    return [token for word in words for token in word.token_indices]


def _group_tokens_into_words(tokens: TokenizedText) -> list[_NormalizedWord]:
    spellings: list[str] = []
    indices_by_word: list[list[int]] = []
    is_in_word = False
    for index, piece in enumerate(tokens.pieces):
        is_in_word = is_in_word and not piece.starts_word
        is_alphanumeric = piece.has_alphanumeric and not piece.is_byte
        if is_in_word:
            indices_by_word[-1].append(index)
            spellings[-1] += piece.text if is_alphanumeric else ""
        elif is_alphanumeric:
            indices_by_word.append([index])
            spellings.append(piece.text)
            is_in_word = True
    keys = map(_normalize_word, spellings)
    return [_NormalizedWord(key, indices) for key, indices in zip(keys, indices_by_word, strict=True) if key]


def _normalize_word(spelling: str) -> str:
    folded = unicodedata.normalize("NFKC", spelling.replace(WORD_START_MARKER, "")).lower()
    if folded.isalnum():
        return folded
    return "".join(character for character in folded if unicodedata.category(character)[0] not in "PS")
