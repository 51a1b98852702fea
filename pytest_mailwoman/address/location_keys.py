"""Compute, for batches of addresses, the keys that identify the same address or the same street."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from pytest_mailwoman.address.countries import get_country_names
from pytest_mailwoman.address.normalization import (
    PLACE_TAGS,
    compute_place_keys,
    compute_street_line_keys,
    normalize_texts,
    remove_key_spaces,
    tokenize_text,
)
from pytest_mailwoman.address.spans import STREET_TAGS
from pytest_mailwoman.base.arrays import Mask, RaggedArray, to_object_array

CountryCodes = tuple[str, ...]
TaggedValues = Iterable[tuple[str, str]]

_BLOCK_TAGS = frozenset({"district", "block", "sub_block"})


class NormalizedTexts:
    """The keys of a batch of addresses that derive from their texts alone."""

    def __init__(self, texts: Sequence[str], countries: Sequence[CountryCodes]):
        """Normalize `texts`. A name or code of a text's `countries` is optional at its start or end."""
        self._texts = to_object_array(texts)
        self.normalized = normalize_texts(texts)
        name_indexes = to_object_array(map(_build_country_name_index, countries))[self.normalized.row_indices]
        variants = map(_list_country_variants, self.normalized.values.tolist(), name_indexes.tolist(), strict=True)
        self._variants = RaggedArray.from_lists(list(variants)).map_rows(self.normalized.row_indices, len(texts))

    def compute_all_keys(self) -> RaggedArray:
        return self.compute_ordered_keys() + self.compute_unordered_keys()

    def compute_ordered_keys(self) -> RaggedArray:
        """Return keys that ignore case, accents, punctuation, spaces, abbreviations and the country."""
        return self._replace_empty_keys_with_text(remove_key_spaces(self._variants))

    def compute_unordered_keys(self) -> RaggedArray:
        """Return keys that also ignore the order of words, but not of numbers: `100 E 200 S` is not `200 E 100 S`."""
        return self._sort_key_tokens(self._variants)

    def compute_shortest_keys(self) -> RaggedArray:
        """Return each text's shortest key from `compute_unordered_keys`, the first if several tie."""
        variants = self._variants
        order = np.lexsort((np.fromiter(map(len, variants.values), np.intp), variants.row_indices))
        shortest_first = RaggedArray(variants.values[order], variants.row_indices, variants.row_count)
        return self._sort_key_tokens(shortest_first.take_first())

    def _sort_key_tokens(self, variants: RaggedArray) -> RaggedArray:
        return self._replace_empty_keys_with_text(variants.replace_values(map(_sort_tokens, variants.values.tolist())))

    def _replace_empty_keys_with_text(self, keys: RaggedArray) -> RaggedArray:
        values = np.where(keys.values == "", self._texts[keys.row_indices], keys.values)
        return RaggedArray(values, keys.row_indices, keys.row_count)


class LocationComponents(NamedTuple):
    """The labelled components that locate an address."""

    street: str
    """The street, or the two streets of an intersection, or else the district and block."""
    number: str
    """The house number or, with no street, the PO box."""
    places: list[tuple[str, str]]
    """The (tag, value) pairs of the town and the postcode."""


def extract_location(values: TaggedValues) -> LocationComponents:
    """Extract the location from (tag, value) pairs, which must be in text order."""
    street, intersection, block, number, po_box = [], [], [], [], []
    places = []
    for pair in values:
        tag, value = pair
        if tag in STREET_TAGS:
            street.append(value)
        elif tag in PLACE_TAGS:
            places.append(pair)
        elif tag in ("house_number", "building_number"):
            number.append(value)
        elif tag in ("intersection_a", "intersection_b"):
            intersection.append(value)
        elif tag in _BLOCK_TAGS:
            block.append(value)
        elif tag == "po_box":
            po_box += [token for token in tokenize_text(value) if token.isdigit()]
    if street_line := " ".join(street or sorted(intersection, key=tokenize_text) or block):
        return LocationComponents(street_line, " ".join(number), places)
    return LocationComponents("", " ".join(po_box), places)


class LocationKeys:
    """The keys of a batch of addresses that derive from their labels."""

    def __init__(self, values: Iterable[TaggedValues], countries: Sequence[str]):
        locations = list(map(extract_location, values))
        streets, numbers, places = zip(*locations, strict=True) if locations else ((), (), ())
        self._numbers = numbers
        self._street_line_keys = compute_street_line_keys(streets)
        self.has_street: Mask = to_object_array(streets) != ""
        self.has_place_label: Mask = np.fromiter(map(bool, places), bool)
        """Whether an address has a town or a postcode, even one without a letter or digit."""
        self.place_keys = compute_place_keys(RaggedArray.from_lists(places), countries)
        """The keys of each address's town and postcode."""
        self.has_place_key: Mask = self.place_keys.count_per_row() > 0

    def compute_street_keys(self) -> RaggedArray:
        """Return keys shared by addresses on the same street in the same town or postcode, or both without one."""
        streets = self._street_line_keys.filter_rows(self.has_street)
        return streets.build_product_keys(self._add_empty_place_keys(~self.has_place_key))

    def compute_address_keys(self, *, include_empty_place: bool = False) -> RaggedArray:
        """Return keys shared by addresses of the same house or PO box in the same town or postcode.

        `include_empty_place` adds the key that each address would have without a town or postcode.
        """
        streets = self._street_line_keys.filter_rows(self.has_street | (to_object_array(self._numbers) != ""))
        places = self._add_empty_place_keys(~self.has_place_key | include_empty_place)
        return streets.build_product_keys(self._number_keys, places)

    @cached_property
    def _number_keys(self) -> RaggedArray:
        """At most one string per address: its normalized house number or, without a street, its PO box."""
        return compute_street_line_keys(self._numbers).take_first()

    def _add_empty_place_keys(self, row_mask: Mask) -> RaggedArray:
        return self.place_keys + RaggedArray.from_scalars([""] * self.place_keys.row_count).filter_rows(row_mask)


def _sort_tokens(text: str) -> str:
    """Put numbers and single letters first, in their original order, and then the other tokens, sorted."""
    fixed, movable = [], []
    for token in text.split():
        if len(token) == 1 or token.isdigit():
            fixed.append(token)
        else:
            movable.append(token)
    movable.sort()
    return " ".join(fixed + movable)


class _CountryNameIndex(NamedTuple):
    """Normalized country names, each with a space on the side that adjoins the rest of the address."""

    by_first_token: dict[str, set[str]]
    by_last_token: dict[str, set[str]]


def _list_country_variants(text: str, countries: _CountryNameIndex) -> list[str]:
    """Return `text` with and without a country at either end, since `DE` may mean Delaware and not Germany."""
    variants = [text]
    if names := countries.by_last_token.get(text.rpartition(" ")[2]):
        variants += [text.removesuffix(name) for name in names if text.endswith(name)]
    if names := countries.by_first_token.get(text.partition(" ")[0]):
        variants += [text.removeprefix(name) for name in names if text.startswith(name)]
    return variants


@lru_cache(maxsize=512)
def _build_country_name_index(countries: CountryCodes) -> _CountryNameIndex:
    index = _CountryNameIndex({}, {})
    raw_names = [name for code in filter(None, countries) for name in get_country_names(code)]
    names = set(normalize_texts(raw_names).values.tolist()) - {""}
    names |= {" ".join(name) for name in names if " " not in name and len(name) <= 3}  # U.S.A.
    for name in names:
        tokens = name.split()
        index.by_last_token.setdefault(tokens[-1], set()).add(f" {name}")
        if len("".join(tokens)) > 3 or not tokens[0].isascii():  # `No 5 Mill Lane` does not start with Norway
            index.by_first_token.setdefault(tokens[0], set()).add(f"{name} ")
    return index
