"""An address before rendering, and the data split that it belongs to."""

import re
import zlib
from dataclasses import dataclass
from typing import Literal

from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.base.text import strip_accents

DataSplit = Literal["deciding", "selection", "training"]


@dataclass
class StructuredAddress:
    country: str
    components: dict[str, str]
    """Values by tag."""
    source: str = "composed"
    region: str = ""
    """The region's code, whether or not the text shows it."""
    has_place_named_street: bool = False
    is_adversarial: bool = False
    point: Point | None = None


def assign_split(name: str) -> DataSplit:
    """Return the only split that may use the street name or PO box number `name`, so splits share no address."""
    # Not `normalize_text`: the pinned splits depend on this exact key.
    key = " ".join(re.findall(r"[^\W_]+", strip_accents(name).casefold())) or name
    bucket = zlib.crc32(key.encode()) % 100
    return "deciding" if bucket < 46 else "selection" if bucket < 66 else "training"
