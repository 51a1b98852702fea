"""Tags, spans and parses: the core types that every other package shares."""

from itertools import accumulate
from typing import NamedTuple

import msgspec

STREET_TAGS = frozenset({"street_prefix", "street_prefix_particle", "street", "street_suffix"})
TAGS = STREET_TAGS | {
    *("country", "region", "subregion", "locality", "dependent_locality", "postcode", "cedex"),
    *("house_number", "unit", "po_box", "intersection_a", "intersection_b", "venue", "attention"),
    *("prefecture", "municipality", "district", "block", "sub_block", "building_number", "building_name"),
    "locality_unit",
}


class Span(NamedTuple):
    """A tagged, half-open range of a text, in code points."""

    tag: str
    start: int
    end: int


class Point(NamedTuple):
    lat: float
    lon: float


class Parse(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One parser's prediction for one text."""

    spans: tuple[Span, ...] = ()
    """The spans, in text order."""
    confidences: tuple[float, ...] = ()
    """For each span, the mean probability of its tokens' labels; empty if the parser gives none."""
    undecoded: tuple[Span, ...] | None = None
    """The spans that a bundle's bare token labels give, where decoding changed them."""
    by_value: bool = False
    """Whether the parser gave values without offsets, so that `spans` comes from `align_values`."""
    unplaced: tuple[tuple[str, str], ...] = ()
    """The (tag, value) pairs that could not be aligned with the text."""
    point: Point | None = None
    """A recorded coordinate."""
    normalised: bool = False
    """Whether the parser rewrites its values, as libpostal does, so that their punctuation is not significant."""

    @property
    def is_empty(self) -> bool:
        return not (self.spans or self.unplaced)

    def values(self, text: str) -> list[tuple[str, str]]:
        """Return every (tag, value) pair in text order, followed by the unaligned pairs."""
        pairs = [(tag, text[start:end]) for tag, start, end in self.spans]
        pairs += self.unplaced
        return pairs

    def components(self, text: str) -> dict[str, str]:
        """Return each tag's leftmost value."""
        value_by_tag: dict[str, str] = {}
        for tag, value in self.values(text):
            value_by_tag.setdefault(tag, value)
        return value_by_tag

    def all_values(self, text: str) -> dict[str, str | list[str]]:
        """Return each tag's value, or a list of its values if the tag occurs more than once."""
        values_by_tag: dict[str, list[str]] = {}
        for tag, value in self.values(text):
            values_by_tag.setdefault(tag, []).append(value)
        return {tag: values if len(values) > 1 else values[0] for tag, values in values_by_tag.items()}


def map_utf16_to_code_point_offsets(text: str) -> dict[int, int]:
    """Map the UTF-16 offset of each character boundary in `text` to its offset in code points."""
    utf16_offsets = accumulate((2 if character > "\uffff" else 1 for character in text), initial=0)
    return {utf16_offset: offset for offset, utf16_offset in enumerate(utf16_offsets)}
