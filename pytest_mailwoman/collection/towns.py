"""Assign rows to towns, the clusters within which outcomes may be correlated."""

from collections.abc import Sequence

import numpy as np

from pytest_mailwoman.address.normalization import compute_place_keys
from pytest_mailwoman.base.arrays import IndexArray, RaggedArray, factorize
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.stats.design_effect import NO_CLUSTER


def compute_town_codes(rows: Sequence[Row]) -> IndexArray:
    """Return a code for each row's locality or else postcode, or `NO_CLUSTER` if it has neither or was drawn.

    Codes are independent of the row order, and a locality's is higher than any postcode's.
    """
    places, place_indices = factorize(map(_get_place, rows))
    countries = [country for country, _, _ in places]
    keys = compute_place_keys(RaggedArray.from_scalars([place[1:] for place in places]), countries).to_lists()
    # A name with an umlaut has a second, transliterated key, which is the only key of `Muenchen`.
    first_key_by_variant = dict(sorted((variant, variants[0]) for variants in keys for variant in variants[1:]))
    towns = [
        (tag == "locality", country, first_key_by_variant.get(variants[0], variants[0])) if variants else None
        for (country, tag, _), variants in zip(places, keys, strict=True)
    ]
    code_by_town = {town: code for code, town in enumerate(sorted(set(filter(None, towns))))}
    return np.array([code_by_town[town] if town else NO_CLUSTER for town in towns], np.intp)[place_indices]


def _get_place(row: Row) -> tuple[str, str, str]:
    """Return the country, tag and value that name the row's town. The value is empty for a drawn row."""
    if row.drawn:
        return row.country, "locality", ""
    if locality := row.stated("locality"):
        return row.country, "locality", locality
    return row.country, "postcode", row.stated("postcode")
