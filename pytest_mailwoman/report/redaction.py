"""Decide what `summary.md` may show. CI publishes it, so it must contain no address.

Of a check and a cause, only the fields that are listed here are shown, so a new field is omitted by default. The
text that must be shown (ids, notes, approval blockers and the spec's reasons) goes through `AddressRedactor`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from itertools import chain

import numpy as np

from pytest_mailwoman.base.arrays import IndexArray
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.diagnosis import ErrorCause
from pytest_mailwoman.results.verdict import redact_check_id
from pytest_mailwoman.scoring.exact_match import fold_streets

PLACEHOLDER = "(omitted)"

_PUBLIC_CHECK_FIELDS = (
    *("id", "outcome", "role", "estimate", "lower", "upper", "plain", "threshold", "is_difference"),
    *("candidate", "baseline", "rows", "groups", "effective_groups", "ran", "newly_broken", "purpose"),
)
_PUBLIC_PREDICATE_KEYS = frozenset(
    {"country", "has", "lacks", "order", "first", "last", "neighbours", "one_word", "several_words"}
    | {"case", "separators", "script", "length", "mark", "shape"}
)
"""The selector keys whose values are tags, codes or classes, and never words of a row."""

_QUOTED_VALUE_PATTERN = re.compile(r"""(?<![\w`])(['"])(?:\\.|(?!\1(?!\w)).)*(?:\1|$)|(?<=\w)\[.*\]""", re.DOTALL)
"""A quoted string, even if it is truncated, or the parameters in the id of a pytest test."""
_WORD_PATTERN = re.compile(r"[^\W_]+")
_MIN_PHRASE_BYTES, _MAX_PHRASE_WORDS = 6, 24
"""A shorter street name is more likely an ordinary word."""


def redact_check(check: CheckResult) -> CheckResult:
    """Return the check's figures, id and purpose, without the text that its check type wrote."""
    return CheckResult(**{name: getattr(check, name) for name in _PUBLIC_CHECK_FIELDS})


def redact_cause(cause: ErrorCause) -> ErrorCause:
    """Return the cause without its example, its selector, or any word of a row in its predicate."""
    trait = {key: values if key in _PUBLIC_PREDICATE_KEYS else [PLACEHOLDER] for key, values in cause.trait.items()}
    return replace(cause, trait=trait, select={}, shown="")


class AddressRedactor:
    """Removes quoted values from a text, and the addresses and streets of a run even if they are not quoted."""

    def __init__(self, rows: Sequence[Row], texts_by_check: Mapping[str, Sequence[str]]):
        """`texts_by_check` has every check's id, with the addresses that the check supplies itself."""
        streets = (
            row.raw[start:end]
            for row in rows
            for tag, start, end in fold_streets(row.raw, row.gold.spans)
            if tag == "street"
        )
        texts = chain(streets, (row.raw for row in rows), *texts_by_check.values())
        self._hashes = np.sort(np.fromiter(map(hash, map(_normalize_phrase, texts)), np.int64))
        public_ids = {id: _redact_id(id, texts_by_check[id]) for id in sorted(texts_by_check, key=len, reverse=True)}
        self._public_ids = {id: public_id for id, public_id in public_ids.items() if public_id != id}

    def redact_text(self, text: str) -> str:
        for id, public_id in self._public_ids.items():
            text = text.replace(id, public_id)
        text = _QUOTED_VALUE_PATTERN.sub(PLACEHOLDER, text)
        return _replace_phrases(text, self._hashes)


def _redact_id(check_id: str, texts: Sequence[str]) -> str:
    """Hash an id that is not a plain name. From that of a single example, remove the phrases of its address."""
    if (public_id := redact_check_id(check_id)) != check_id or len(texts) != 1:
        return public_id
    kind, separator, name = check_id.partition("::")
    hashes = np.sort([hash(phrase) for _, _, phrase in _iter_phrases(texts[0])])
    return kind + separator + _replace_phrases(name, hashes)


def _normalize_phrase(text: str) -> str:
    """Ignore case, and the separators of an id. It runs twice for each row, so it is cheaper than `normalize_text`."""
    return text.casefold().replace("-", " ").replace("_", " ").strip(" .,")


def _iter_phrases(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the offsets and the normalized form of each run of words that could be a street or an address."""
    words = list(_WORD_PATTERN.finditer(text))
    for index, first in enumerate(words):
        for last in words[index : index + _MAX_PHRASE_WORDS]:
            phrase = _normalize_phrase(text[first.start() : last.end()])
            if len(phrase.encode(errors="replace")) >= _MIN_PHRASE_BYTES and any(map(str.isalpha, phrase)):
                yield first.start(), last.end(), phrase


def _replace_phrases(text: str, sorted_hashes: IndexArray) -> str:
    """Replace each phrase of `text` whose hash is in `sorted_hashes`. Overlapping phrases share one placeholder."""
    parts, offset = [], 0
    for start, end, phrase in _iter_phrases(text) if len(sorted_hashes) else ():
        if sorted_hashes.take(sorted_hashes.searchsorted(hash(phrase)), mode="clip") == hash(phrase):
            if start >= offset:
                parts += [text[offset:start], PLACEHOLDER]
            offset = max(offset, end)
    return "".join(parts) + text[offset:]
