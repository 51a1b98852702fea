"""Each country's address conventions, from `countries.yaml`."""

import re
from collections.abc import Mapping
from pathlib import Path
from random import Random

import msgspec

ChoiceWeights = dict[str, float]

_PLACEHOLDER_ALPHABETS = {"#": "0123456789", "%": "123456789", "?": "ABCD", "@": "ABDEGHJLNPRTWXZ"}


class CountryConventions(msgspec.Struct, forbid_unknown_fields=True):
    names: list[str]
    numbers: ChoiceWeights
    lines: ChoiceWeights
    places: ChoiceWeights
    boxes: ChoiceWeights
    venues: list[str]
    postcode: str = "{}"
    unit_lines: ChoiceWeights = {}
    units: ChoiceWeights = {}
    street_types: ChoiceWeights = {}
    abbreviations: dict[str, str] = {}
    abbreviated: float = 0.25
    dots: float = 1.0


CONVENTIONS_BY_COUNTRY = msgspec.yaml.decode(
    Path(__file__).with_name("countries.yaml").read_bytes(), type=dict[str, CountryConventions]
)


def choose_weighted(weights: Mapping[str, float], rng: Random) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]


def fill_pattern(pattern: str, rng: Random) -> str:
    """Replace each placeholder in `pattern` with a random character: `Apt %?` may become `Apt 4B`."""
    return re.sub("[#%?@]", lambda match: rng.choice(_PLACEHOLDER_ALPHABETS[match[0]]), pattern)
