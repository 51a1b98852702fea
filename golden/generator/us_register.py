"""Real US addresses, split into Mailwoman's tags by rule."""

import re
from collections import Counter
from random import Random

from golden.generator.address import DataSplit, StructuredAddress, assign_split
from golden.generator.package_data import Record, load_us_register
from pytest_mailwoman.address.spans import Point

MAX_ADDRESSES_PER_TOWN = 45

_DIRECTION_PATTERN = "(?:North|South)(?:east|west)?|East|West"
_STREET_TYPE_PATTERN = (
    "Street|Drive|Avenue|Road|Lane|Court|Circle|Way|Place|Boulevard|Parkway|Trail|Terrace|Highway|Loop|Crossing|"
    "Pike|Square|Ridge|Commons?|Plaza|Park|Point|Turnpike|Cove|Trace|Meadows|Grove|Alley|Glen|Hill|Pass|Walk|Run|Bend"
)
_SPLIT_STREET_PATTERN = re.compile(
    rf"(?:(?P<street_prefix>{_DIRECTION_PATTERN}) )?(?P<street>.+?) "
    rf"(?P<street_suffix>(?:{_STREET_TYPE_PATTERN})(?: (?:{_DIRECTION_PATTERN}))?)"
)
_UNSPLIT_STREET_PATTERN = re.compile(r"Broadway|((Vermont|Vt|US|U\.S\.|State) )?(Route|Highway) \d+[A-Z]?")
_UNIT_PATTERN = re.compile(r"#\d{1,4}[A-Z]?|(APT|STE|UNIT|BLDG) ([1-9]\d*[A-Z]?|[A-Z])")


def split_street(street: str) -> dict[str, str] | None:
    """Split a US street into values by tag, or return None if the split is ambiguous."""
    if _UNSPLIT_STREET_PATTERN.fullmatch(street):
        return {"street": street}
    match = _SPLIT_STREET_PATTERN.fullmatch(street)
    return {tag: value for tag, value in match.groupdict().items() if value} if match else None


def sample_register_addresses(split: DataSplit, rng: Random) -> list[StructuredAddress]:
    """Sample the register's addresses in `split`: one per street and town, with a limit per town."""
    addresses = [address for record in load_us_register() if (address := _parse_register_record(record))]
    rng.shuffle(addresses)
    vermont_streets = {address.components["street"] for address in addresses if address.region == "VT"}
    address_by_street = {
        (address.components["street"], address.components["locality"]): address for address in addresses
    }
    max_per_town = MAX_ADDRESSES_PER_TOWN // 2 if split == "selection" else MAX_ADDRESSES_PER_TOWN
    sample = []
    town_counts: Counter[str] = Counter()
    for (street, town), address in address_by_street.items():
        assigned_split = assign_split(street)
        # Vermont has too few streets to use any for training, and Mailwoman holds it out.
        if assigned_split == "training" and street in vermont_streets:
            assigned_split = "deciding"
        if assigned_split == split and town_counts[town] < max_per_town:
            town_counts[town] += 1
            sample.append(address)
    return sample


def _parse_register_record(record: Record) -> StructuredAddress | None:
    line = re.fullmatch(r"(\d+[A-Z]?) (.+)", record["address1"])
    street = line and split_street(line[2])
    if not (line and street and record.get("city")):
        return None
    components = {"house_number": line[1], **street, "locality": record["city"]}
    components |= {"region": record["state"], "postcode": record["postal_code"]}
    if _UNIT_PATTERN.fullmatch(record["address2"]):
        components["unit"] = re.sub("[A-Z]{3,}", lambda word: word[0].title(), record["address2"])
    point = Point(round(record["coordinates"]["lat"], 6), round(record["coordinates"]["lng"], 6))
    return StructuredAddress("US", components, "us-register", record["state"], point=point)
