"""Compute an address's surface features (tag order, case, script, words, shapes) for selectors and slice discovery."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from operator import itemgetter

from pytest_mailwoman.address.normalization import tokenize_text
from pytest_mailwoman.address.spans import STREET_TAGS, Span
from pytest_mailwoman.base.arrays import IndexArray, factorize

Spans = tuple[Span, ...]

_NON_WORD_PATTERN = re.compile(r"[^\w\s]")
_get_span_tag = itemgetter(0)
_tokenize_cached = lru_cache(maxsize=1)(tokenize_text)  # a row's features are computed consecutively


@lru_cache(maxsize=4096)
def _format_tag_order(tags: tuple[str, ...]) -> str:
    return " ".join(tag for tag, _ in groupby("street" if tag in STREET_TAGS else tag for tag in tags))


def compute_tag_order(text: str, spans: Spans) -> str:
    """Return the tags in text order, with street parts merged: `house_number street locality`."""
    return _format_tag_order(tuple(map(_get_span_tag, spans)))


def get_first_tag(text: str, spans: Spans) -> str:
    return compute_tag_order(text, spans[:1])


def classify_case(text: str, spans: Spans) -> str:
    letters = text.encode() if text.isascii() else text  # the bytes methods are much faster
    return "upper" if letters.isupper() else "lower" if letters.islower() else "mixed"


def classify_separators(text: str, spans: Spans) -> str:
    """Return `lines` if `text` has a line break, else `commas` if it has a comma, else `none`."""
    return "lines" if "\n" in text else "commas" if "," in text else "none"


@lru_cache(maxsize=8192)
def _get_letter_script(letter: str) -> str:
    return unicodedata.name(letter, "other").split()[0].partition("-")[0].lower()


def detect_script(text: str, spans: Spans) -> str:
    """Return `ascii`, `latin` (with accents), or the Unicode name of the first other script: `cyrillic`, `cjk`."""
    if text.isascii():
        return "ascii"
    scripts = (_get_letter_script(letter) for letter in text if letter.isalpha() and letter not in "ªº")
    return next((script for script in scripts if script != "latin"), "latin")


def classify_length(text: str, spans: Spans) -> str:
    """Return `short` for up to 4 words, `long` for 10 or more, and otherwise `medium`."""
    word_count = len(text.split())
    return "short" if word_count <= 4 else "medium" if word_count < 10 else "long"


SINGLE_VALUED_FEATURES: dict[str, Callable[[str, Spans], str]] = {
    "order": compute_tag_order,
    "first": get_first_tag,
    "case": classify_case,
    "separators": classify_separators,
    "script": detect_script,
    "length": classify_length,
}
"""By name, the features that have exactly one value per row."""


def factorize_features(texts: Sequence[str], spans: Sequence[Spans]) -> Iterator[tuple[str, list[str], IndexArray]]:
    """Yield the name, the distinct values and the per-row value indices of each single-valued feature."""
    layouts, layout_codes = factorize(spans)
    for name, feature in SINGLE_VALUED_FEATURES.items():
        # These ignore the text, so they are computed once per distinct span layout.
        if feature in (compute_tag_order, get_first_tag):
            values, codes = factorize(feature("", layout) for layout in layouts)
            yield name, values, codes[layout_codes]
        else:
            yield name, *factorize(map(feature, texts, spans, strict=True))


def extract_punctuation(text: str, spans: Spans) -> Iterable[str]:
    """Return each character that is not a letter, a combining mark, a digit or a space."""
    return [character for character in _NON_WORD_PATTERN.findall(text) if unicodedata.category(character)[0] != "M"]


def extract_tag_bigrams(text: str, spans: Spans) -> Iterable[str]:
    """Return each pair of adjacent tags: `locality country`."""
    return map(" ".join, pairwise(compute_tag_order(text, spans).split()))


def extract_word_shapes(text: str, spans: Spans) -> Iterable[str]:
    """Return the tag and the shape of each labelled word: `house_number 9/9`, `postcode 9999`."""
    classes = text.translate(_CHARACTER_CLASSES)
    return [shape for tag, start, end in spans for shape in _format_word_shapes(tag, classes[start:end])]


@lru_cache(maxsize=1 << 14)
def _format_word_shapes(tag: str, classes: str) -> list[str]:
    return [f"{tag} {compute_word_shape(word)}" for word in classes.replace(",", " ").split()]


def compute_word_shape(word: str) -> str:
    """Map letters to `A` or `a`, at most three per run, and digits to `9`. Under four digits collapse to one."""
    letters = re.sub(r"([Aa]{3})[Aa]+", r"\1", word.translate(_CHARACTER_CLASSES))
    return re.sub(r"(?<!9)9{2,3}(?!9)", "9", letters)


class _CharacterClassTable(dict[int, str]):
    """A lazy `str.translate` table that maps letters to `A` or `a`, and digits to `9`."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        category = unicodedata.category(character)
        if category[0] in "LM":
            self[code_point] = "A" if category == "Lu" else "a"
        else:
            self[code_point] = "9" if category == "Nd" else character
        return self[code_point]


_CHARACTER_CLASSES = _CharacterClassTable()

MULTI_VALUED_FEATURES: dict[str, Callable[[str, Spans], Iterable[str]]] = {
    "last_word": lambda text, spans: _tokenize_cached(text)[-1:],
    "first_word": lambda text, spans: _tokenize_cached(text)[:1],
    "word": lambda text, spans: _tokenize_cached(text),
    "mark": extract_punctuation,
    "last": lambda text, spans: compute_tag_order(text, spans[-1:]).split(),
    "neighbours": extract_tag_bigrams,
    "one_word": lambda text, spans: [tag for tag, start, end in spans if " " not in text[start:end]],
    "several_words": lambda text, spans: [tag for tag, start, end in spans if " " in text[start:end]],
    "shape": extract_word_shapes,
}
"""By name, the features that have any number of values per row."""
