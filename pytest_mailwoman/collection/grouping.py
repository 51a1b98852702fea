"""Assign rows to groups, so that duplicates and variants of an address count as one independent observation."""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from functools import partial
from itertools import compress

import numpy as np

from pytest_mailwoman.address.location_keys import LocationKeys, NormalizedTexts
from pytest_mailwoman.base import files
from pytest_mailwoman.base.arrays import IndexArray, RaggedArray, factorize
from pytest_mailwoman.base.concurrency import map_batches
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.rows import Row

GROUPING_DESCRIPTION = (
    "Rows share a group when they name the same group, when their texts are spellings of one another, or "
    "when they are one address or on one street in one town or postcode."
)

_GENERATED_NAME_PATTERN = re.compile(r"[A-Z]{2}-address-[0-9a-f]{16}")


def assign_groups(rows: list[Row], *, legacy: bool = False) -> None:
    """Set every row's `group` in place, whatever the row order. Raise `InputError` for a group in two countries.

    `legacy` selects the rule of release 0.2.0, which linked two named groups only if they shared a text.
    """
    if error := next(iter_cross_country_group_errors(rows), None):
        row, cause = error
        raise InputError(cause, row.file, row.line)
    for row in rows:
        if row.group and not row.given_groups and not _GENERATED_NAME_PATTERN.fullmatch(row.group):
            row.given_groups = (row.group,)
    for row, name in zip(rows, _compute_group_names(rows, _compute_component_ids(rows, legacy=legacy)), strict=True):
        row.group = name


def compute_group_ids(rows: list[Row]) -> IndexArray:
    """Return a zero-based group id for each row, without changing it."""
    return np.unique(_compute_component_ids(rows), return_inverse=True)[1]


def compute_stored_group_names(rows: list[Row]) -> list[str]:
    """Return the `group` to write to a file for each of one country's rows.

    A row keeps the name that it gave, unless a duplicate joined that name to a smaller one. Any other row gets a
    name generated from its address alone, which is ignored when it is read again.
    """
    named_rows = [row for row in rows if row.given_groups]
    unnamed_rows = [row for row in rows if not row.given_groups]
    given_names = iter(_compute_group_names(named_rows, _find_connected_components(_hash_group_names(named_rows))))
    address_names = iter(_compute_group_names(unnamed_rows, _compute_component_ids(unnamed_rows, by_street=False)))
    return [next(given_names if row.given_groups else address_names) for row in rows]


def list_group_aliases(row: Row) -> tuple[str, ...]:
    """Return each name that any release may have given to a group represented by `row`. Audits contain such names."""
    first_release_name = f"{row.country}-{files.hash_bytes(row.raw.encode())[:16]}"
    return row.group, *row.given_groups, _generate_group_name(row.country, row.raw), first_release_name


def build_row_texts(rows: Sequence[Row]) -> NormalizedTexts:
    return NormalizedTexts([row.raw for row in rows], [(row.country,) for row in rows])


def build_row_locations(rows: Sequence[Row]) -> LocationKeys:
    return LocationKeys((row.gold.values(row.raw) for row in rows), [row.country for row in rows])


def compute_label_keys(rows: Sequence[Row]) -> RaggedArray:
    """Return the label keys that link rows across collections: the address and the street."""
    locations = build_row_locations(rows)
    return locations.compute_address_keys() + locations.compute_street_keys()


def find_shared_groups(rows: list[Row], other_rows: list[Row]) -> list[Row]:
    """Return one row for each group of `rows` that also occurs in `other_rows`."""
    keys = _compute_cross_collection_keys(rows)
    shared = compress(rows, keys.reduce_any(np.isin(keys.values, _compute_cross_collection_keys(other_rows).values)))
    return list({row.group: row for row in shared}.values())


def partition_linked_rows(rows: list[Row]) -> list[list[int]]:
    """Partition the indices of one country's `rows` into the smallest sets that a split must keep together."""
    indices_by_component: dict[int, list[int]] = {}
    groups = _build_key_hasher(rows)("name", RaggedArray.from_scalars([row.group for row in rows]))
    for index, component in enumerate(_find_connected_components(groups + _compute_cross_collection_keys(rows))):
        indices_by_component.setdefault(component, []).append(index)
    return list(indices_by_component.values())


def iter_cross_country_group_errors(rows: list[Row]) -> Iterator[tuple[Row, str]]:
    """Yield each row whose named group occurs in several countries, with an error message."""
    countries_by_group: dict[str, set[str]] = {}
    first_country: dict[str, str] = {}
    for row in rows:
        if row.group and first_country.setdefault(row.group, row.country) != row.country:
            countries_by_group.setdefault(row.group, {first_country[row.group]}).add(row.country)
    for row in rows if countries_by_group else ():
        if row.group in countries_by_group:
            countries = " and ".join(sorted(countries_by_group[row.group]))
            yield row, f"group {row.group!r} is in {countries}. A group must be in one country; rename one."


def rename_cross_country_groups(rows: list[Row]) -> None:
    """Prefix the country to each group name that occurs in several, for data in which such groups are unrelated."""
    for row, _ in list(iter_cross_country_group_errors(rows)):
        row.group = format_qualified_group_name(row)
        row.given_groups = (row.group, *row.given_groups)


def format_qualified_group_name(row: Row) -> str:
    return f"{row.country}:{row.group}"


def _build_key_hasher(rows: Sequence[Row]) -> Callable[[str, RaggedArray], RaggedArray]:
    """Return a function that hashes the keys of `rows` to save memory, salted by namespace and country."""
    countries, country_indices = factorize([row.country for row in rows])

    def hash_keys(namespace: str, keys: RaggedArray) -> RaggedArray:
        hashes = np.fromiter(map(hash, keys.values.tolist()), np.int64, len(keys.values))
        salts = np.array([hash((namespace, country)) for country in countries], np.int64)
        return replace(keys, values=hashes ^ salts[country_indices[keys.row_indices]])

    return hash_keys


def _hash_group_names(rows: Sequence[Row]) -> RaggedArray:
    return _build_key_hasher(rows)("name", RaggedArray.from_lists([row.given_groups for row in rows]))


def _compute_cross_collection_keys(rows: Sequence[Row]) -> RaggedArray:
    """Hash each row's group names, text and labels."""

    def compute_batch_keys(batch: Sequence[Row]) -> RaggedArray:
        hash_keys = _build_key_hasher(batch)
        texts = hash_keys("text", build_row_texts(batch).compute_all_keys())
        return _hash_group_names(batch) + texts + hash_keys("labels", compute_label_keys(batch))

    return RaggedArray.concatenate_rows(map_batches(compute_batch_keys, rows))


def _generate_group_name(country: str, text: str) -> str:
    return f"{country}-address-{files.hash_bytes(text.encode())[:16]}"


def _compute_group_names(rows: list[Row], component_ids: list[int]) -> list[str]:
    """Name each row's component by its smallest declared group, or else by a hash of its smallest text."""
    min_names: dict[int, tuple[bool, str]] = {}
    for row, component in zip(rows, component_ids, strict=True):
        name = (False, row.given_groups[0]) if row.given_groups else (True, row.raw)
        if name < min_names.setdefault(component, name):
            min_names[component] = name
    names = {
        component: _generate_group_name(rows[component].country, name) if is_unnamed else name
        for component, (is_unnamed, name) in min_names.items()
    }
    return list(map(names.__getitem__, component_ids))


def _compute_component_ids(rows: list[Row], *, by_street: bool = True, legacy: bool = False) -> list[int]:
    """Return each row's connected component within one collection."""
    batch_keys = map_batches(partial(_compute_grouping_keys, by_street=by_street, legacy=legacy), rows)
    direct_keys, query_keys, target_keys = map(RaggedArray.concatenate_rows, zip(*batch_keys, strict=True))
    join_keys = target_keys[np.isin(target_keys.values, query_keys.values)]
    join_keys = replace(join_keys, values=~join_keys.values)  # keeps join keys distinct from all other keys
    return _find_connected_components(direct_keys + join_keys)


def _compute_grouping_keys(
    rows: Sequence[Row], by_street: bool, legacy: bool
) -> tuple[RaggedArray, RaggedArray, RaggedArray]:
    """Return the rows' direct keys, query keys and target keys.

    Rows are linked by equal direct keys, and by equal target keys that are also some row's query key. That is how
    an address without a town or postcode joins the same address in any town.
    """
    texts, locations, hash_keys = build_row_texts(rows), build_row_locations(rows), _build_key_hasher(rows)
    identity_keys = _hash_group_names(rows) + hash_keys("text", texts.compute_ordered_keys())
    unordered_keys = hash_keys("text", texts.compute_unordered_keys())
    address_targets = hash_keys("labels", locations.compute_address_keys(include_empty_place=True))
    location_keys = address_keys = hash_keys("labels", locations.compute_address_keys())
    if by_street:
        lacks_street_key = ~(locations.has_street & locations.has_place_key)
        street_keys = hash_keys("labels", locations.compute_street_keys())
        location_keys = street_keys + address_keys.filter_rows(lacks_street_key)
    if legacy:
        is_unnamed = np.array([not row.given_groups for row in rows], bool)
        query_keys = (unordered_keys + address_keys).filter_rows(is_unnamed)
        return identity_keys + location_keys.filter_rows(is_unnamed), query_keys, unordered_keys + address_targets
    query_keys = address_keys.filter_rows(~locations.has_place_label)
    return identity_keys + unordered_keys + location_keys, query_keys, address_targets


def _find_connected_components(keys: RaggedArray) -> list[int]:
    """Return each row's component id: the smallest row index that is reachable through shared keys."""
    order = np.argsort(keys.values)
    hashes, row_indices = keys.values[order], keys.row_indices[order]
    is_edge = hashes[1:] == hashes[:-1]
    sources, targets = row_indices[1:][is_edge], row_indices[:-1][is_edge]
    parents = np.arange(keys.row_count)
    while (is_unmerged := sources != targets).any():
        sources, targets = sources[is_unmerged], targets[is_unmerged]
        np.minimum.at(parents, np.maximum(sources, targets), np.minimum(sources, targets))
        while not np.array_equal(grandparents := parents[parents], parents):
            parents = grandparents
        sources, targets = parents[sources], parents[targets]
    return list(parents.tolist())
