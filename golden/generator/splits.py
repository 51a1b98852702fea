"""The number of addresses of each category in a split, and the rows generated from them."""

from collections.abc import Hashable, Iterator
from random import Random

from golden.generator.address import DataSplit, StructuredAddress
from golden.generator.compose import AddressComposer
from golden.generator.conventions import CONVENTIONS_BY_COUNTRY
from golden.generator.render import render_address
from golden.generator.streets import list_place_named_streets
from golden.generator.us_register import sample_register_addresses
from pytest_mailwoman.collection.grouping import build_row_locations, build_row_texts
from pytest_mailwoman.collection.rows import Row

SEED = 1

_SCALE_BY_SPLIT: dict[DataSplit, float] = {"deciding": 1, "selection": 0.43, "training": 2}
_US_ADDRESS_COUNTS = {
    "po_box": 130,
    "unit": 110,
    "intersection": 320,
    "place_named_street": 140,
    "homograph": 80,
    "other_script": 20,
}
_GROUPS_PER_COUNTRY = 725
_RENDERING_COUNT_WEIGHTS = {1: 78, 2: 16, 3: 6}


def generate_split_rows(split: DataSplit) -> list[Row]:
    """Generate the rows of `split` deterministically, with ids and groups."""
    rows: list[Row] = []
    for country in CONVENTIONS_BY_COUNTRY:
        rng = Random(f"{SEED} {split} {country}")
        seen_keys: set[Hashable] = set()
        for number, address in enumerate(_generate_addresses(country, split, rng), 1):
            rendering_count = rng.choices(list(_RENDERING_COUNT_WEIGHTS), list(_RENDERING_COUNT_WEIGHTS.values()))[0]
            renderings = (render_address(address, rng) for _ in range(rendering_count))
            group = list({row.raw: row for row in renderings}.values())
            keys = _compute_duplicate_keys(group)
            if keys.isdisjoint(seen_keys):  # otherwise the same address was composed twice
                seen_keys |= keys
                for index, row in enumerate(group, 1):
                    row.group = f"{country.lower()}-{split[0]}{number:04}"
                    row.id = f"{row.group}-{index}"
                rows += group
    return rows


def _compute_duplicate_keys(rows: list[Row]) -> set[Hashable]:
    """Return the text and location keys that `rows` share with any other rendering of the same address."""
    return {*build_row_texts(rows).compute_all_keys().values, *build_row_locations(rows).compute_address_keys().values}


def _generate_addresses(country: str, split: DataSplit, rng: Random) -> Iterator[StructuredAddress]:
    if country == "US":
        yield from sample_register_addresses(split, rng)
    composer = AddressComposer(country, split, rng)
    for category, count in _get_address_counts(country, split).items():
        for _ in range(round(count * _SCALE_BY_SPLIT[split])):
            yield composer.compose_address(category)


def _get_address_counts(country: str, split: DataSplit) -> dict[str, int]:
    """Return the address count of each category, at the holdout split's scale."""
    if country == "US":
        return _US_ADDRESS_COUNTS | {"plain": 400 if split == "training" else 60}
    counts = {
        "po_box": 25,
        "unit": 35 if CONVENTIONS_BY_COUNTRY[country].units else 0,
        "place_named_street": 40 if list_place_named_streets(country) else 0,
    }
    return counts | {"plain": _GROUPS_PER_COUNTRY - sum(counts.values()), "other_script": 15}
