"""Logit biases for known formats and phrases: postcodes, PO boxes, units, bracketed text and compound numbers."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from pytest_mailwoman.parsers.bundle.tokenizer import (
    UK_POSTCODE_REGEX,
    WHITESPACE_CLASS,
    WORD_PATTERN,
    TokenizedText,
    is_blank,
)

LogitBias = tuple[int, str, float]
"""(token index, label, the value that is added to that label's logit)."""

_CHUNK_DELIMITERS = re.escape(' \t\n\r\xa0`|!"#%&()*+,./:;<=>?@[\\]^{}~¡¿“”–—、。')
_CHUNK_JOINERS = r"\-'_‘’"
_LATIN_RANGES = "A-Za-z0-9\xc0-\u024f\u1e00-\u1eff"
_NON_LATIN_SCRIPT_RANGES = (
    "\u3040-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\ua000-\ua4cf\uac00-\ud7af\uf900-\ufaff\uff00-\uffef"
    "\U00020000-\U0002a6df",
    "\u0400-\u052f\u2de0-\u2dff\ua640-\ua69f",
    "\u0600-\u06ff\u0750-\u077f\u08a0-\u08ff\ufb50-\ufdff\ufe70-\ufeff",
)
_DELIMITERS_AND_NON_LATIN_RANGES = _CHUNK_DELIMITERS + "".join(_NON_LATIN_SCRIPT_RANGES)
_CHUNK_PATTERN = re.compile(
    "|".join(f"[{letters}][{letters}{_CHUNK_JOINERS}]*" for letters in (_LATIN_RANGES, *_NON_LATIN_SCRIPT_RANGES))
    + f"|[^{_DELIMITERS_AND_NON_LATIN_RANGES}{_CHUNK_JOINERS}][^{_DELIMITERS_AND_NON_LATIN_RANGES}]*"
)
_ASCII_IGNORECASE = re.ASCII | re.IGNORECASE
_POSTCODE_PATTERN = re.compile(
    rf"(?P<certain>\d{{5}}-\d{{4}}|\d{{3}}-\d{{4}}|(?:[A-Z]\d){{3}})"
    rf"|(?P<likely>{UK_POSTCODE_REGEX}|\d{{4}}[A-Z]{{2}})|(?P<possible>\d{{5}})",
    _ASCII_IGNORECASE,
)
_POSTCODE_BIASES = {"certain": 0.95, "likely": 0.9, "possible": 0.6}
_TWO_PART_POSTCODE_PATTERN = re.compile(
    r"[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d|\d{4} [A-Z]{2}", _ASCII_IGNORECASE
)
_PO_BOX_WORDS = {"po", "box", "bp", "casilla", "apartado"}
_PO_BOX_NUMBER_PATTERN = re.compile(
    f"(?![{''.join(_NON_LATIN_SCRIPT_RANGES)}])(?:.*[0-9].*|[^{_LATIN_RANGES}]*)", re.DOTALL
)
_DIGIT_PATTERN = re.compile("[0-9]")
_SEPARATOR_PATTERN = re.compile("[,;\t\n]")


def _map_words_to_bias(words: str, bias: float) -> dict[str, float]:
    return dict.fromkeys(words.split(), bias)


_STRONG_DESIGNATOR_BIASES = _map_words_to_bias(
    "apartment apmt aprt apt basement bsmt department dept fl floor flr hangar hngr lbby lobby lot ofc "
    "office penthouse ph pier rm room slip space spc ste suit suite trailer trlr unit",
    4.25,
) | _map_words_to_bias("arcade campus concourse enclosure gate installation terminal wing", 5.1)
_DESIGNATOR_BIASES = (
    _STRONG_DESIGNATOR_BIASES
    | _map_words_to_bias("bld bldg frnt front key lower lowr rear side stop upper uppr", 2.5)
    | {"building": 3.0}
)
_WING_MODIFIERS = {
    *("north", "south", "east", "west", "upper", "lower"),
    *("main", "central", "inner", "outer", "front", "rear"),
}
_WING_WORDS = {"wing", "concourse", "terminal", "arcade", "campus"}
_AIRPORT_WORDS = {"airport", "terminal", "aeroporto", "aeropuerto", "aéroport", "flughafen", "flygplats", "lufthavn"}
_ROUTE_WORDS = {"hwy", "highway", "route", "rte", "sr", "cr", "interstate", "loop"}
_PUNCTUATION = ",;:.()[]\"'«»„“”"

_UNIT_ID_PATTERN = re.compile("#?[0-9]{1,6}[A-Za-z]{0,2}|[A-Za-z][0-9]{0,4}")
_HOUSE_NUMBER_PATTERN = re.compile("[0-9]{1,6}[A-Za-z]?")
_SLASHED_NUMBER_PATTERN = re.compile("[0-9]{1,4}[A-Za-z]?/[0-9]{1,5}[A-Za-z]?")
_HYPHENATED_NUMBER_PATTERN = re.compile("[0-9]{1,4}-[0-9]{1,5}")
_ORDINAL_PATTERN = re.compile("[0-9]{1,4}(st|nd|rd|th)", _ASCII_IGNORECASE)

_PO_BOX_PREFIXES = (
    "private mail bag service|general post office box|locked mail bag service|roadside mail service|"
    "roadside delivery|roadside mail bag|roadside mail box|post office box|response bag|firm caller|"
    "private bag|locked bag|lockbox|GPO box|PO box|caller|drawer|box|RSD|RMB|RMS|CMB"
)
_DOTTED_PO_BOX_PREFIXES = re.sub(
    "[A-Z]+",
    lambda initials: f"{WHITESPACE_CLASS}*".join(rf"{letter}\.?" for letter in initials[0]),
    _PO_BOX_PREFIXES.replace(" ", "_"),
)
_PO_BOX_PATTERN = re.compile(
    rf"\b(?:{_DOTTED_PO_BOX_PREFIXES.replace('_', WHITESPACE_CLASS + '+')})"
    rf"{WHITESPACE_CLASS}*+#?{WHITESPACE_CLASS}*+[a-z]?\d[a-z\d-]*\b",
    _ASCII_IGNORECASE,
)


def iter_span_biases(token_indices: Iterable[int], tag: str, bias: float) -> Iterator[LogitBias]:
    """Yield the biases that favor labeling `token_indices` as one span of `tag`."""
    for position, token in enumerate(token_indices):
        yield token, f"{'I' if position else 'B'}-{tag}", bias


def iter_format_biases(tokens: TokenizedText) -> Iterator[LogitBias]:
    """Yield biases for formats in the raw text: postcodes, PO boxes, and a locality before a state code."""
    chunks = list(_CHUNK_PATTERN.finditer(tokens.raw))
    for label, start, end, bias in (*_iter_postcode_biases(chunks), *_iter_first_po_box_bias(chunks)):
        for token in tokens.find_overlapping_tokens(start, end):
            yield token, label, bias
    if not _DIGIT_PATTERN.search(tokens.raw):
        yield from _iter_locality_before_state_biases(tokens, chunks)


def _iter_postcode_biases(chunks: list[re.Match[str]]) -> Iterator[tuple[str, int, int, float]]:
    for chunk in chunks:
        if match := _POSTCODE_PATTERN.fullmatch(chunk[0]):
            yield "B-postcode", *chunk.span(), _POSTCODE_BIASES[str(match.lastgroup)]
    for first, second in pairwise(chunks):
        if len(second[0]) <= 3 and _TWO_PART_POSTCODE_PATTERN.fullmatch(f"{first[0]} {second[0]}"):
            yield "B-postcode", first.start(), second.end(), 0.9


def _iter_first_po_box_bias(chunks: list[re.Match[str]]) -> Iterator[tuple[str, int, int, float]]:
    prefix_count = 0
    for index, chunk in enumerate(chunks):
        if prefix_count and _PO_BOX_NUMBER_PATTERN.fullmatch(chunk[0]):
            yield "B-po_box", chunks[index - min(prefix_count, 3)].start(), chunk.end(), 0.85
            return
        prefix_count = prefix_count + 1 if chunk[0].lower() in _PO_BOX_WORDS else 0


def _iter_locality_before_state_biases(tokens: TokenizedText, chunks: list[re.Match[str]]) -> Iterator[LogitBias]:
    if sum(not is_blank(part) for part in _SEPARATOR_PATTERN.split(tokens.raw)) < 2:
        return
    for chunk in chunks:
        if re.fullmatch("[A-Z]{2}", chunk[0]) and tokens.starts[-1] <= chunk.end():
            separators = _SEPARATOR_PATTERN.findall(tokens.raw, 0, chunk.start())
            preceding_count = bisect_right(tokens.ends, chunk.start())
            if separators and separators[-1] in ",;" and preceding_count <= 4:
                yield from iter_span_biases(range(preceding_count), "locality", 2.0)


class _StrippedWord(NamedTuple):
    text: str
    start: int
    end: int
    had_punctuation: bool = False


class _PhraseBias(NamedTuple):
    tag: str
    start: int
    end: int
    bias: float


_EMPTY_WORD = _StrippedWord("", 0, 0)


def iter_phrase_biases(tokens: TokenizedText) -> Iterator[LogitBias]:
    """Yield biases for bracketed text (towards `O`), and for units, PO boxes and compound numbers outside it."""
    text = tokens.text
    # Decoder 2026-11 treats a bracket type as unbalanced if the text starts with it.
    brackets = [pair for pair in ("()", "[]") if not (tokens.uses_decoder_2026_11 and text.startswith(pair[0]))]
    bracketed = [phrase for pair in brackets for phrase in _iter_bracketed_phrases(text, pair[0], pair[1])]
    for phrase in bracketed:
        for token in tokens.find_overlapping_tokens(phrase.start, phrase.end):
            yield token, "O", phrase.bias
    words = [_strip_punctuation(word) for word in WORD_PATTERN.finditer(text)]
    boxes = (_PhraseBias("po_box", *box.span(), 4.5) for box in _PO_BOX_PATTERN.finditer(text))
    units = _iter_unit_phrases(words, tokens.uses_decoder_2026_11)
    for tag, start, end, bias in chain(units, boxes, _iter_compound_number_phrases(words)):
        if not any(phrase.start <= start and end <= phrase.end for phrase in bracketed):
            yield from iter_span_biases(tokens.find_overlapping_tokens(start, end), tag, bias)


def _strip_punctuation(word: re.Match[str]) -> _StrippedWord:
    left_stripped = word[0].lstrip(_PUNCTUATION)
    start, text = word.end() - len(left_stripped), left_stripped.rstrip(_PUNCTUATION)
    return _StrippedWord(text, start, start + len(text), text != word[0])


def _is_capitalized(word: str) -> bool:
    return bool(word) and unicodedata.category(word[0]) == "Lu"


def _find_bracket_pairs(text: str, opening: str, closing: str) -> list[tuple[int, int]]:
    """Return the (start, end) of each bracket pair, or an empty list if this bracket type is unbalanced anywhere."""
    open_offsets, pairs = [], []
    for offset, character in enumerate(text if opening in text else ""):
        if character == opening:
            open_offsets.append(offset)
        elif character == closing:
            if not open_offsets:
                return []
            pairs.append((open_offsets.pop(), offset + 1))
    return [] if open_offsets else pairs


def _iter_bracketed_phrases(text: str, opening: str, closing: str) -> Iterator[_PhraseBias]:
    """Yield an `O` bias for each bracketed phrase, except a unit or a short, capitalized phrase that ends `text`."""
    for start, end in _find_bracket_pairs(text, opening, closing):
        parts = WORD_PATTERN.findall(text, start + 1, end - 1)
        is_unit = (
            len(parts) == 2
            and parts[0].lower().removesuffix(".") in _STRONG_DESIGNATOR_BIASES
            and _UNIT_ID_PATTERN.fullmatch(parts[1])
        )
        if not parts or is_unit:
            continue
        if "0" <= parts[0][0] <= "9" or unicodedata.category(parts[0][0]) == "Ll":
            yield _PhraseBias("O", start, end, 10.8)
        elif len(parts) > 3 or not is_blank(text[end:]):
            yield _PhraseBias("O", start, end, 9.0)


def _is_street_name_suffix(previous: _StrippedWord, word: _StrippedWord, words: list[_StrippedWord]) -> bool:
    """Return whether `word` is the Norwegian `gate` (street), as in `Olavs gate 9`, and not an airport gate."""
    follows_name = word.text == "gate" and _is_capitalized(previous.text) and not previous.had_punctuation
    return follows_name and _AIRPORT_WORDS.isdisjoint(other.text.lower() for other in words)


def _iter_unit_phrases(words: list[_StrippedWord], uses_decoder_2026_11: bool) -> Iterator[_PhraseBias]:
    for previous, word, following in zip([_EMPTY_WORD, *words], words, words[1:], strict=False):
        lowered = word.text.lower()
        is_unit = lowered in _DESIGNATOR_BIASES and _UNIT_ID_PATTERN.fullmatch(following.text)
        if is_unit and not (uses_decoder_2026_11 and _is_street_name_suffix(previous, word, words)):
            yield _PhraseBias("unit", word.start, following.end, _DESIGNATOR_BIASES[lowered])
        is_wing = lowered in _WING_MODIFIERS and following.text.lower() in _WING_WORDS
        if is_wing and not (_HOUSE_NUMBER_PATTERN.fullmatch(previous.text) or _is_capitalized(previous.text)):
            yield _PhraseBias("unit", word.start, following.end, 3.6)


def _iter_compound_number_phrases(words: list[_StrippedWord]) -> Iterator[_PhraseBias]:
    for index, word in enumerate(words):
        if "/" in word.text and _SLASHED_NUMBER_PATTERN.fullmatch(word.text):
            yield from _build_slashed_number_phrases(words, index)
        elif "-" in word.text and _HYPHENATED_NUMBER_PATTERN.fullmatch(word.text):
            yield from _build_hyphenated_number_phrases(words, index)


def _build_slashed_number_phrases(words: list[_StrippedWord], index: int) -> list[_PhraseBias]:
    """Return biases for `words[index]` as a fraction (`12 1/2`), a unit and number (`2/14`) or one house number."""
    word, previous = words[index], words[index - 1] if index else _EMPTY_WORD
    if len(word.text) == 3 and re.fullmatch("[0-9]{1,5}", previous.text):
        return [_PhraseBias("house_number", previous.start, word.end, 4.25)]
    if previous.text.lower() in _DESIGNATOR_BIASES:
        return _build_unit_and_number_phrases(previous.start, word, "/", split_bias=4.25, unsplit_bias=1.5)
    follows_name = _is_capitalized(previous.text) and previous.text.isalpha()
    if index == 1 and follows_name and 2 <= len(previous.text) <= 8 and previous.text.lower() not in _ROUTE_WORDS:
        return _build_unit_and_number_phrases(previous.start, word, "/", split_bias=3.5, unsplit_bias=1.5)
    if index == 0 and len(words) > 1:
        return _build_unit_and_number_phrases(word.start, word, "/", split_bias=3.75, unsplit_bias=2.25)
    if follows_name and len(previous.text) >= 4:
        return [_PhraseBias("house_number", word.start, word.end, 2.75)]
    return []


def _build_hyphenated_number_phrases(words: list[_StrippedWord], index: int) -> list[_PhraseBias]:
    word, previous = words[index], words[index - 1] if index else _EMPTY_WORD
    following = words[index + 1].text if index + 1 < len(words) else ""
    if previous.text.lower() in _DESIGNATOR_BIASES:
        return _build_unit_and_number_phrases(previous.start, word, "-", split_bias=2.25, unsplit_bias=3.0)
    if _is_capitalized(following) or _ORDINAL_PATTERN.fullmatch(following):
        return [_PhraseBias("house_number", word.start, word.end, 2.75)]
    return []


def _build_unit_and_number_phrases(
    start: int, word: _StrippedWord, separator: str, *, split_bias: float, unsplit_bias: float
) -> list[_PhraseBias]:
    """Return biases for both interpretations of `2/14`: a unit and a house number, or one house number."""
    separator_offset = word.start + word.text.index(separator)
    return [
        _PhraseBias("unit", start, separator_offset, split_bias),
        _PhraseBias("house_number", separator_offset + 1, word.end, split_bias),
        _PhraseBias("house_number", word.start, word.end, unsplit_bias),
    ]
