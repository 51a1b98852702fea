"""Align component values with spans of a text, tolerating differences in case, Unicode form and punctuation."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from operator import itemgetter
from typing import NamedTuple

from pytest_mailwoman.address.spans import STREET_TAGS, Span
from pytest_mailwoman.base.text import fold_value

_INVISIBLE_CHARACTER_PATTERN = re.compile(
    "[\u00ad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]"
)
_ENTITY_OR_CHARACTER_PATTERN = re.compile(r"&#?\w{1,30};|.", re.DOTALL)
_ASCII_PUNCTUATION_TABLE = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-")
    | dict.fromkeys("\u2018\u2019\u201a\u201b\u2032\u02bc`", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"')
    | {"\u2044": "/"}
)
_ASCII_RUN_OR_CHARACTER_PATTERN = re.compile(r"[!-~]+(?: [!-~]+)*|.", re.DOTALL)  # folding ASCII keeps its offsets
_BRACKET_PAIRS = {"(": ")", "[": "]"}
_MAX_CANDIDATE_ALIGNMENTS = 200
_MAX_SEARCH_STEPS = 50_000
_get_span_start = itemgetter(1)
get_interned_span = lru_cache(maxsize=1 << 16)(Span)  # a million rows have only some thousands of distinct spans


class SpanAlignment(NamedTuple):
    spans: tuple[Span, ...]
    unaligned_values: tuple[tuple[str, str], ...]
    is_ambiguous: bool
    """Whether another alignment scores equally well, which makes the offsets uncertain."""


def strip_invisible_characters(text: str) -> str:
    """Remove direction marks, soft hyphens and other zero-width characters."""
    return text if text.isascii() else _INVISIBLE_CHARACTER_PATTERN.sub("", text)


def is_blank(text: str) -> bool:
    """Return whether `text` has only whitespace and invisible characters."""
    return not strip_invisible_characters(text).strip()


def fold_for_comparison(value: str) -> str:
    """Normalize the case, Unicode form and whitespace of `value`, and remove its invisible characters."""
    return fold_value(strip_invisible_characters(value))


_fold_for_comparison_cached = lru_cache(maxsize=1 << 15)(fold_for_comparison)  # letters, towns and streets recur


def extract_alphanumerics(value: str) -> str:
    """Return the folded letters and digits, with a space between numbers. No normalizing parser changes these."""
    return _extract_alphanumerics_with_offsets(value)[0]


def iter_normalized_matches(text: str, value: str) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) ranges of `text` of which `value` is a normalized form.

    A parser may drop or simplify punctuation, move spaces and decode HTML entities. It may not add
    punctuation, change a letter or concatenate two numbers.
    """
    haystack, offsets = _extract_alphanumerics_with_offsets(text)
    needle, value_offsets = _extract_alphanumerics_with_offsets(value)
    if not needle:
        return
    prefix = _extract_punctuation(value[: value_offsets[0][0]])
    suffix = _extract_punctuation(value[value_offsets[-1][1] :])
    for match in re.finditer(f"(?={re.escape(needle)})", haystack):
        first, last = match.start(), match.start() + len(needle) - 1
        (start, _), (_, end) = offsets[first], offsets[last]
        min_start = offsets[first - 1][1] if first else 0
        max_end = offsets[last + 1][0] if last + 1 < len(offsets) else len(text)
        starts_inside_word = first and _is_inside_word(text, min_start, start)
        if starts_inside_word or (max_end < len(text) and _is_inside_word(text, end, max_end)):
            continue
        while start > min_start and not _extract_punctuation(text[start : offsets[first][0]]).endswith(prefix):
            start -= 1
        while end < max_end and not _extract_punctuation(text[offsets[last][1] : end]).startswith(suffix):
            end += 1
        for opening, closing in _BRACKET_PAIRS.items():
            unclosed_count = text.count(opening, start, end) - text.count(closing, start, end)
            if unclosed_count > 0 and text.startswith(closing, end):
                end += 1
            elif unclosed_count < 0 and text.endswith(opening, 0, start):
                start -= 1
        punctuation = iter(_extract_punctuation(text[start:end]))
        if all(character in punctuation for character in _extract_punctuation(value)):
            yield start, end


def _is_inside_word(text: str, end: int, start: int) -> bool:
    """Return whether the characters before `end` and from `start` are in one word. Wide scripts split anywhere."""
    if start != end:
        return start < end
    pair = text[end - 1 : end + 1]
    if pair[0].isdigit() != pair[1].isdigit():
        return False
    return all(unicodedata.east_asian_width(character) != "W" for character in pair)


@lru_cache(maxsize=1 << 12)
def _normalize_character(character_or_entity: str) -> str:
    decomposed = unicodedata.normalize("NFKD", html.unescape(character_or_entity))
    return fold_for_comparison(decomposed).translate(_ASCII_PUNCTUATION_TABLE)


def _is_alphanumeric(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _extract_punctuation(text: str) -> str:
    normalized = "".join(map(_normalize_character, _ENTITY_OR_CHARACTER_PATTERN.findall(text)))
    return "".join(character for character in normalized if not _is_alphanumeric(character) and character != " ")


@lru_cache(maxsize=1 << 8)
def _extract_alphanumerics_with_offsets(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Return `extract_alphanumerics(text)`, and the (start, end) in `text` of each of its characters."""
    alphanumerics, is_separated = "", False
    offsets: list[tuple[int, int]] = []
    for match in _ENTITY_OR_CHARACTER_PATTERN.finditer(text):
        for character in _normalize_character(match[0]) or strip_invisible_characters(html.unescape(match[0])):
            if not _is_alphanumeric(character):
                is_separated = True
                continue
            if is_separated and character.isdigit() and alphanumerics[-1:].isdigit():
                alphanumerics += " "
                offsets.append((match.start(), offsets[-1][1]))  # reversed, so either neighbour sees the gap
            alphanumerics += character
            offsets.append(match.span())
            is_separated = False
    return alphanumerics, offsets


def align_values(text: str, values: Sequence[tuple[str, str]]) -> SpanAlignment:
    """Align (tag, value) pairs with disjoint spans of `text`, ignoring case, Unicode form and whitespace.

    Whole words are preferred to parts of words, and adjacent street components to separated ones. If a value
    remains unaligned, values may also match text that has more punctuation than they do.
    """
    folded, offsets = _fold_with_offsets(text)
    occurrences = [_find_occurrences(folded, offsets, tag, value) for tag, value in values]
    literal = _select_best_alignment(text, values, occurrences)
    if not literal.unaligned_values:
        return literal
    extended = [
        spans + _find_normalized_occurrences(text, tag, value, spans)
        for (tag, value), spans in zip(values, occurrences, strict=True)
    ]
    if extended == occurrences:
        return literal
    tolerant = _select_best_alignment(text, values, extended)
    return tolerant if len(tolerant.unaligned_values) < len(literal.unaligned_values) else literal


def _find_normalized_occurrences(text: str, tag: str, value: str, excluded: Sequence[Span]) -> list[Span]:
    """Return the spans of `iter_normalized_matches` that overlap none of `excluded`."""
    spans = (get_interned_span(tag, start, end) for start, end in iter_normalized_matches(text, value))
    return [span for span in spans if _is_disjoint(span, excluded)]


def _select_best_alignment(
    text: str, values: Sequence[tuple[str, str]], occurrences: Sequence[list[Span]]
) -> SpanAlignment:
    """Choose one span from each value's `occurrences`, so that none overlap and `_score_alignment` is highest."""
    options = [_filter_whole_word_spans(text, spans) or spans if len(spans) > 1 else spans for spans in occurrences]
    unique_spans = [spans[0] for spans in options if len(spans) == 1]
    if len(unique_spans) == len(options):
        unique_spans.sort(key=_get_span_start)
        if all(span.end <= next_span.start for span, next_span in pairwise(unique_spans)):
            return SpanAlignment(tuple(unique_spans), (), False)
    for choices in (options, occurrences):
        if alignments := list(islice(_iter_candidate_alignments(choices), _MAX_CANDIDATE_ALIGNMENTS)):
            scores = [_score_alignment(text, alignment) for alignment in alignments]
            best_score = max(scores)
            best = [alignment for alignment, score in zip(alignments, scores, strict=True) if score == best_score]
            return SpanAlignment(best[0], (), len(set(best)) > 1)
    return _align_longest_first(values, options)


def _fold_with_offsets(text: str) -> tuple[str, Sequence[int]]:
    """Return the folded text, and the offset in `text` of each of its characters."""
    if text.isascii() and text.isprintable() and "  " not in text:
        return text.lower(), range(len(text))
    folded = ""
    offsets: list[int] = []
    for match in _ASCII_RUN_OR_CHARACTER_PATTERN.finditer(text):
        start, end = match.span()
        if end - start > 1:
            folded += match[0].lower()
            offsets += range(start, end)
            continue
        folded_character = _fold_for_comparison_cached(match[0])
        if not folded_character and strip_invisible_characters(match[0]) and not folded.endswith(" "):
            folded_character = " "
        folded += folded_character
        offsets += [start] * len(folded_character)
    return folded, offsets


def _find_occurrences(folded: str, offsets: Sequence[int], tag: str, value: str) -> list[Span]:
    """Return the spans of whole characters where `value` occurs, given the result of `_fold_with_offsets`."""
    needle = _fold_for_comparison_cached(value)
    spans = []
    start = folded.find(needle) if needle else -1
    while start >= 0:
        end = start + len(needle)
        starts_inside = start > 0 and offsets[start] == offsets[start - 1]
        ends_inside = end < len(offsets) and offsets[end] == offsets[end - 1]
        if not (starts_inside or ends_inside):
            spans.append(get_interned_span(tag, offsets[start], offsets[end - 1] + 1))
        start = folded.find(needle, start + 1)
    return spans


def _filter_whole_word_spans(text: str, spans: Sequence[Span]) -> list[Span]:
    padded = f" {text} "  # so the two characters around offset i are padded[i : i + 2]
    return [
        span
        for span in spans
        if not (padded[span.start : span.start + 2].isalnum() or padded[span.end : span.end + 2].isalnum())
    ]


def _is_disjoint(span: Span, others: Sequence[Span]) -> bool:
    return all(span.end <= start or end <= span.start for _, start, end in others)


def _iter_candidate_alignments(options: Sequence[Sequence[Span]]) -> Iterator[tuple[Span, ...]]:
    """Yield disjoint choices of one span per value, leftmost first. The search is bounded, since words can repeat."""
    options = sorted(options, key=len)
    pending: list[tuple[Span, ...]] = [()]
    step_count = 0
    while pending and step_count < _MAX_SEARCH_STEPS:
        chosen = pending.pop()
        if len(chosen) == len(options):
            yield tuple(sorted(chosen, key=_get_span_start))
        else:
            pending += [(*chosen, span) for span in reversed(options[len(chosen)]) if _is_disjoint(span, chosen)]
            step_count += len(options[len(chosen)]) * (1 + len(chosen))


def _score_alignment(text: str, spans: Sequence[Span]) -> tuple[int, int]:
    """Return the number of whole-word spans, and the number of adjacent pairs of street components."""
    adjacent_count = sum(
        span.tag in STREET_TAGS and next_span.tag in STREET_TAGS and not text[span.end : next_span.start].strip()
        for span, next_span in pairwise(spans)
    )
    return len(_filter_whole_word_spans(text, spans)), adjacent_count


def _align_longest_first(values: Sequence[tuple[str, str]], options: Sequence[Sequence[Span]]) -> SpanAlignment:
    """Greedily give each value, longest first, its first span that is still free."""
    chosen: list[Span] = []
    unaligned = []
    for pair, spans in sorted(zip(values, options, strict=True), key=lambda item: -len(item[0][1])):
        if free_span := next((span for span in spans if _is_disjoint(span, chosen)), None):
            chosen.append(free_span)
        else:
            unaligned.append(pair)
    return SpanAlignment(tuple(sorted(chosen, key=_get_span_start)), tuple(sorted(unaligned)), False)
