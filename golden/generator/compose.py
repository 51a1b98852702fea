"""Compose synthetic addresses from real street names and unrelated real towns."""

from collections.abc import Iterator
from itertools import cycle
from random import Random

from golden.generator.address import DataSplit, StructuredAddress, assign_split
from golden.generator.conventions import CONVENTIONS_BY_COUNTRY, choose_weighted, fill_pattern
from golden.generator.package_data import load_personal_names
from golden.generator.streets import StreetName, get_locale, list_place_named_streets, load_streets
from golden.generator.towns import PostalTown, find_non_latin_names, list_homograph_towns, list_weighted_towns
from golden.generator.us_register import split_street


class AddressComposer:
    """A generator of one country's addresses, from the street names and PO boxes of one split."""

    def __init__(self, country: str, split: DataSplit, rng: Random) -> None:
        self.country, self.split, self.rng = country, split, rng
        self.conventions = CONVENTIONS_BY_COUNTRY[country]
        self.streets = self._build_street_cycle(load_streets(country))
        self.place_named_streets = self._build_street_cycle(list_place_named_streets(country))

    def compose_address(self, category: str) -> StructuredAddress:
        rng = self.rng
        town = self._sample_town(category)
        address = StructuredAddress(
            self.country,
            self._generate_place_components(town) | self._generate_line_components(category),
            region=town.region,
        )
        if self.country == "ES":
            address.region = ""  # towns.yaml has province names, not codes
        if category == "other_script":
            address.components["locality"] = rng.choice(find_non_latin_names(self.country, town.name))
        if category in ("plain", "po_box") and rng.random() < 0.05:
            surname = rng.choice(load_personal_names(get_locale(self.country)))
            address.components["venue"] = rng.choice(self.conventions.venues).format(surname)
        address.has_place_named_street = category == "place_named_street"
        address.is_adversarial = category in ("other_script", "homograph")
        return address

    def _build_street_cycle(self, streets: list[StreetName]) -> Iterator[StreetName]:
        """Cycle through the `streets` of this split in random order, so that all are used before any repeats."""
        split_streets = [street for street in streets if assign_split(street.name) == self.split]
        self.rng.shuffle(split_streets)
        return cycle(split_streets)

    def _sample_town(self, category: str) -> PostalTown:
        while True:
            town = self.rng.choice(
                list_homograph_towns() if category == "homograph" else list_weighted_towns(self.country)
            )
            if category != "other_script" or find_non_latin_names(self.country, town.name):
                return town

    def _generate_place_components(self, town: PostalTown) -> dict[str, str]:
        rng = self.rng
        postcode = fill_pattern(self.conventions.postcode.format(rng.choice(town.postcodes)), rng)
        if self.country == "NL" and rng.random() < 0.25:
            postcode = postcode.replace(" ", "")
        if self.country == "US" and rng.random() < 0.08:
            postcode += fill_pattern("-%###", rng)
        components = {"locality": town.name, "postcode": postcode, "region": town.region or town.name}
        if self.country == "FR":
            components["cedex"] = fill_pattern(rng.choice(["Cedex", "CEDEX", "Cedex %", "CEDEX 0%"]), rng)
        return components

    def _generate_line_components(self, category: str) -> dict[str, str]:
        if category == "po_box":
            return {"po_box": self._generate_po_box()}
        if category == "intersection":
            return {
                "intersection_a": self._generate_street(self.streets),
                "intersection_b": self._generate_street(self.streets),
            }
        street = self._generate_street(self.place_named_streets if category == "place_named_street" else self.streets)
        components = (split_street(street) if self.country == "US" else None) or {"street": street}
        components["house_number"] = fill_pattern(choose_weighted(self.conventions.numbers, self.rng), self.rng)
        if category == "unit":
            components["unit"] = fill_pattern(choose_weighted(self.conventions.units, self.rng), self.rng)
        return components

    def _generate_street(self, streets: Iterator[StreetName]) -> str:
        name, needs_street_type = next(streets)
        street = choose_weighted(self.conventions.street_types, self.rng).format(name) if needs_street_type else name
        if self.country == "US" and self.rng.random() < 0.2:
            return f"{self.rng.choice(['North', 'South', 'East', 'West'])} {street}"
        return street

    def _generate_po_box(self) -> str:
        patterns = ["%###", "%# ## ##", "1#####"] if self.country == "DE" else ["%#", "%##", "%##", "%###"]
        while True:
            number = fill_pattern(self.rng.choice(patterns), self.rng)
            if assign_split(number) == self.split:
                return f"{choose_weighted(self.conventions.boxes, self.rng)} {number}"
