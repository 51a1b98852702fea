"""Towns with their postcodes and regions."""

import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import zipcodes
from faker.providers.address.it_IT import Provider as Italy

from golden.generator.package_data import load_cities, load_communes, load_country_names, load_us_states

_NON_LATIN_NAME_PATTERN = re.compile("[Α-ΩА-Я][ά-ώа-я -]+|[ァ-ヶー・]+|[一-鿿]+|[가-힣]+|[ء-ي ]+")


class PostalTown(NamedTuple):
    name: str
    region: str
    postcodes: tuple[str, ...]
    """Patterns for `fill_pattern`."""


@cache
def load_towns(country: str) -> list[PostalTown]:
    if country == "US":
        large_cities = {(place["name"], place["admin1code"]) for place in load_cities("US")}
        return [town for town in _load_us_towns() if (town.name, town.region) in large_cities]
    if country == "FR":
        return [
            PostalTown(commune["nom"], commune["departement"], tuple(commune["codesPostaux"]))
            for commune in load_communes()
            if commune.get("population", 0) >= 8000
        ]
    return _load_italian_towns() if country == "IT" else _load_yaml_towns(country)


@cache
def list_weighted_towns(country: str) -> list[PostalTown]:
    """Repeat each town once per postcode, up to 1/40 of the town count, so that cities are sampled more often."""
    towns = load_towns(country)
    return [town for town in towns for _ in town.postcodes[: len(towns) // 40]]


@cache
def list_homograph_towns() -> list[PostalTown]:
    """Return the US towns with the name of a country or a state, such as Peru, Indiana."""
    names = load_country_names() | set(load_us_states().values())
    return [town for town in _load_us_towns() if town.name in names]


@cache
def find_non_latin_names(country: str, name: str) -> list[str]:
    for place in load_cities(country):
        if name == place["name"] or name in place["alternatenames"]:
            return [alias for alias in place["alternatenames"] if _NON_LATIN_NAME_PATTERN.fullmatch(alias)]
    return []


def _group_postcodes_by_town(entries: list[tuple[str, str, str]]) -> list[PostalTown]:
    postcodes = defaultdict(list)
    for name, region, postcode in sorted(entries):
        postcodes[name, region].append(postcode)
    return [PostalTown(name, region, tuple(codes)) for (name, region), codes in postcodes.items()]


@cache
def _load_us_towns() -> list[PostalTown]:
    records = zipcodes.filter_by(active=True, zip_code_type="STANDARD")  # type: ignore[no-untyped-call]
    entries = [(record["city"], record["state"], record["zip_code"]) for record in records]
    return _group_postcodes_by_town([entry for entry in entries if entry[1] in load_us_states()])


def _load_italian_towns() -> list[PostalTown]:
    """Return the towns in Faker's list of all hamlets that are in GeoNames and in only one province."""
    large_cities = {place["name"] for place in load_cities("IT")}
    # GeoNames lists these under their English names.
    large_cities |= {"Roma", "Milano", "Napoli", "Torino", "Genova", "Firenze", "Venezia", "Padova"}
    codes = Italy.cap_city_province
    towns = _group_postcodes_by_town(
        [(name, region, code) for code in codes for name, region in codes[code] if name in large_cities]
    )
    province_counts = Counter(town.name for town in towns)
    return [town for town in towns if province_counts[town.name] == 1]


def _load_yaml_towns(country: str) -> list[PostalTown]:
    entries_by_country = msgspec.yaml.decode(Path(__file__).with_name("towns.yaml").read_bytes(), type=dict[str, str])
    towns = []
    for entry in entries_by_country[country].split("; "):
        place, postcodes = entry.split(": ")
        name, _, region = place.partition("/")
        towns.append(PostalTown(name, region, tuple(postcodes.split())))
    return towns
