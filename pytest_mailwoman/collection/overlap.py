"""Match a stream of corpus rows with a collection's groups, in time linear in the sizes of both."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, pairwise, product
from typing import Literal

import msgspec

from pytest_mailwoman.address.countries import NO_COUNTRY
from pytest_mailwoman.address.location_keys import NormalizedTexts, extract_location
from pytest_mailwoman.address.normalization import (
    PLACE_TAGS,
    STREET_ABBREVIATIONS,
    StringTuple,
    normalize_tokens,
    tokenize_text,
)
from pytest_mailwoman.collection.corpus import GROUP_FIELDS, ID_FIELDS
from pytest_mailwoman.collection.grouping import build_row_texts, compute_label_keys
from pytest_mailwoman.collection.rows import Row

OverlapMatchType = Literal["id", "group", "text"]
Overlap = dict[str, dict[OverlapMatchType, str]]
"""By group and match type, the `path:line` of the first matching corpus row."""

_IDENTIFIER_FIELDS = ID_FIELDS + GROUP_FIELDS
_MATCH_BATCH_SIZE = 1_000  # corpus rows
_MIN_TYPO_WORD_LENGTH = 4


def find_overlap(rows: Sequence[Row], corpus_rows: Iterable[Row]) -> Overlap:
    """Return the groups of `rows` that `corpus_rows` contain."""
    overlap_index = _OverlapIndex(rows)
    overlap: Overlap = {}
    for batch in batched(corpus_rows, _MATCH_BATCH_SIZE, strict=False):
        for index, group, match_type in sorted(overlap_index.pop_matches(batch)):
            overlap.setdefault(group, {}).setdefault(match_type, batch[index].where)
    return {group: dict(sorted(matches.items())) for group, matches in sorted(overlap.items())}


class _OverlapIndex:
    """An index of groups by every key that a corpus row could share with them.

    Each index removes a key at its first match, so a key that many rows share on both sides is expanded only once.
    """

    def __init__(self, rows: Sequence[Row]):
        self._countries = tuple(sorted({row.country for row in rows}))
        self._groups_by_text_key: dict[str, set[str]] = defaultdict(set)
        self._groups_by_label_key: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._delivery_lines, self._streets = _PhraseIndex(), _PhraseIndex()
        for index, key in build_row_texts(rows).compute_all_keys().iter_items():
            self._groups_by_text_key[key].add(rows[index].group)
        for index, key in compute_label_keys(rows).iter_items():
            self._groups_by_label_key[key][rows[index].country].add(rows[index].group)
        locations = []
        for row in rows:
            values = row.gold.values(row.raw)
            street, number, _ = extract_location(values)
            locations.append((street or row.raw, number))
            lines = [f"{number} {street}", f"{street} {number}"] if street and number else []
            lines += [value for tag, value in values if tag == "po_box" and not street]
            places = _list_place_phrases(values, row.country)
            self._delivery_lines.add_group(row.group, lines, places)
            self._streets.add_group(row.group, [street], places)
        self._identifiers = _IdentifierIndex(rows, locations)

    def pop_matches(self, corpus_rows: Sequence[Row]) -> Iterator[tuple[int, str, OverlapMatchType]]:
        """Yield the corpus row's index, the group and the match type for each key that has not matched before."""
        texts = NormalizedTexts([row.raw for row in corpus_rows], [self._countries] * len(corpus_rows))
        for index, key in texts.compute_all_keys().iter_items():
            for group in self._groups_by_text_key.pop(key, ()):
                yield index, group, "text"
        for index, group in self._pop_label_matches(corpus_rows):
            yield index, group, "text"
        for index, spelling in texts.normalized.iter_items():
            row, tokens = corpus_rows[index], tuple(spelling.split())
            groups = self._delivery_lines.pop_groups(tokens)
            if row.label_fault:  # its labels might have named the street, so search its text for it
                groups += self._streets.pop_groups(tokens)
            for group in groups:
                yield index, group, "text"
            for group, match_type in self._identifiers.pop_groups(row, tokens):
                yield index, group, match_type

    def _pop_label_matches(self, corpus_rows: Sequence[Row]) -> Iterator[tuple[int, str]]:
        """Yield (index, group) for shared label keys. A corpus row without a country matches in any country."""
        indices = [index for index, row in enumerate(corpus_rows) if not row.gold.is_empty]
        rows = [corpus_rows[index] for index in indices]
        # Only the keys of US rows depend on the country: a ZIP+4 code is its ZIP code.
        keyed_rows = [msgspec.structs.replace(row, country="US") if row.country == NO_COUNTRY else row for row in rows]
        for index, key in compute_label_keys(keyed_rows).iter_items():
            if groups_by_country := self._groups_by_label_key.get(key):
                country = rows[index].country
                for code in list(groups_by_country) if country == NO_COUNTRY else (country, NO_COUNTRY):
                    yield from ((indices[index], group) for group in groups_by_country.pop(code, ()))


class _PhraseIndex:
    """An index of groups by a phrase, such as a number and street, and a town or postcode, to search texts for."""

    def __init__(self) -> None:
        self._groups_by_phrase_and_place: dict[StringTuple, dict[StringTuple, set[str]]] = {}
        self._lengths: set[int] = set()
        self._first_bigrams: set[StringTuple] = set()
        self._single_tokens: set[str] = set()

    def add_group(self, group: str, texts: Iterable[str], places: Sequence[StringTuple]) -> None:
        for phrase in filter(None, chain.from_iterable(map(normalize_tokens, texts))):
            if len(phrase) > 1:
                self._first_bigrams.add(phrase[:2])
            else:
                self._single_tokens.add(phrase[0])
            self._lengths.update(map(len, (phrase, *places)))
            groups_by_place = self._groups_by_phrase_and_place.setdefault(phrase, {})
            for place in places or [()]:
                groups_by_place.setdefault(place, set()).add(group)

    def pop_groups(self, tokens: StringTuple) -> list[str]:
        """Return the groups whose phrase equals `tokens`, or whose phrase and place both occur in them."""
        if self._first_bigrams.isdisjoint(pairwise(tokens)) and self._single_tokens.isdisjoint(tokens):
            return []
        ngrams = {tokens[start : start + length] for length in self._lengths for start in range(len(tokens))}
        groups: list[str] = []
        for phrase in self._groups_by_phrase_and_place.keys() & ngrams:
            groups_by_place = self._groups_by_phrase_and_place[phrase]
            for place in list(groups_by_place) if phrase == tokens else groups_by_place.keys() & ngrams:
                groups += groups_by_place.pop(place)
        return groups


def _list_place_phrases(values: Iterable[tuple[str, str]], country: str) -> list[StringTuple]:
    return [
        phrase[:1] if tag == "postcode" and country == "US" else phrase  # a ZIP+4 code is its ZIP code
        for tag, value in values
        if tag in PLACE_TAGS
        for phrase in normalize_tokens(value)
        if phrase
    ]


class _IdentifierIndex:
    """An index of groups by an id or group name, together with a keyword that the corpus row's text must contain.

    Unrelated files reuse identifiers such as `row-1`. A row's keyword is the rarest word of its street's name. Beside
    the row's house number it may have one typo, as in an augmented copy of the row.
    """

    def __init__(self, rows: Sequence[Row], locations: Sequence[tuple[str, str]]):
        """Index `rows`. Each of `locations` is a row's street, or else its text, and its house number."""
        self._names: set[str] = set()
        self._matches_by_key: dict[StringTuple, set[tuple[str, OverlapMatchType]]] = defaultdict(set)
        self._keywords_by_variant: dict[str, set[str]] = defaultdict(set)
        keyword_by_street = _select_keywords(street for street, _ in locations)
        for row, (street, number) in zip(rows, locations, strict=True):
            keyword = keyword_by_street[street]
            for match_type, name in _list_identifiers(row, row.given_groups):
                self._names.add(name)
                for key in ((name, keyword), (name, keyword, *tokenize_text(number)[:1])):
                    self._matches_by_key[key].add((row.group, match_type))
        for keyword in {key[1] for key in self._matches_by_key}:
            for variant in _list_typo_variants(keyword):
                self._keywords_by_variant[variant].add(keyword)

    def pop_groups(self, corpus_row: Row, tokens: StringTuple) -> Iterator[tuple[str, OverlapMatchType]]:
        """Yield the group and match type of each row with an identifier of `corpus_row` and a keyword in `tokens`."""
        for corpus_type, name in _list_identifiers(corpus_row, (corpus_row.group,)) if self._names else ():
            if name not in self._names:
                continue
            variants = chain.from_iterable(map(_list_typo_variants, tokens))
            similar_keywords = set(
                chain.from_iterable(self._keywords_by_variant.get(variant, ()) for variant in variants)
            )
            for key in chain(product([name], tokens), product([name], similar_keywords, tokens)):
                for group, match_type in self._matches_by_key.pop(key, ()):
                    yield group, match_type if corpus_type == "id" else "group"


def _select_keywords(texts: Iterable[str]) -> dict[str, str]:
    """Map each text to its token that the fewest other texts have, avoiding street types and preferring long tokens."""
    tokens_by_text = {text: normalize_tokens(text)[0] for text in set(texts)}
    counts = Counter(chain.from_iterable(map(set, tokens_by_text.values())))
    street_types = set(normalize_tokens(" ".join(chain.from_iterable(STREET_ABBREVIATIONS.values())))[0])
    return {
        text: min(tokens, key=lambda token: (token in street_types, counts[token], -len(token)), default="")
        for text, tokens in tokens_by_text.items()
    }


def _list_typo_variants(token: str) -> list[str]:
    """Return `token` and its single-letter deletions. Two words that differ by one typo share a variant."""
    has_variants = len(token) >= _MIN_TYPO_WORD_LENGTH and not token.isdigit()
    return [token, *(token[:index] + token[index + 1 :] for index in range(len(token) * has_variants))]


def _list_identifiers(row: Row, group_names: Iterable[str]) -> list[tuple[OverlapMatchType, str]]:
    """Return the row's ids and group names, without any `+variant` suffix. A number is valid only with its source."""
    values: list[tuple[str, object]] = [("id", row.id), *[("group", name) for name in group_names]]
    if extra := row.extra:
        values += [(field, extra[field]) for field in _IDENTIFIER_FIELDS if field in extra]
    identifiers: list[tuple[OverlapMatchType, str]] = []
    for field, value in values:
        if value not in (None, "") and (name := str(value).lower().partition("+")[0].strip()):
            match_type: OverlapMatchType = "id" if field in ID_FIELDS else "group"
            if row.source:
                identifiers.append((match_type, f"{row.source.lower()}:{name}"))
            if not name.isdigit():
                identifiers.append((match_type, name))
    return identifiers
