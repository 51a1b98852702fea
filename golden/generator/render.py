"""Render an address as text in a realistic layout, with the span of every component."""

import re
from random import Random
from string import Formatter

from golden.generator.address import StructuredAddress
from golden.generator.conventions import CONVENTIONS_BY_COUNTRY, choose_weighted
from golden.generator.package_data import load_us_states
from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.collection.rows import Row

TOWN_FIRST_PROBABILITY = 0.06

_STYLE_WEIGHTS = {"as is": 70.0, "upper": 8.0, "lower": 8.0, "no commas": 10.0, "lines": 4.0}
_INTERSECTION_LAYOUT_WEIGHTS = {
    "{intersection_a} & {intersection_b}": 5.0,
    "{intersection_a} and {intersection_b}": 4.0,
    "{intersection_a} at {intersection_b}": 1.0,
    "{intersection_a} / {intersection_b}": 1.0,
    "corner of {intersection_a} and {intersection_b}": 1.0,
}
_TASK_BY_TAG = {"po_box": "po_box", "unit": "unit", "intersection_a": "intersection"}


def render_address(address: StructuredAddress, rng: Random) -> Row:
    """Return one random rendering of `address`. It always includes the street or the PO box."""
    style = choose_weighted(_STYLE_WEIGHTS, rng)
    is_town_first = rng.random() < TOWN_FIRST_PROBABILITY
    lines = _choose_layout_lines(address, is_town_first, rng)
    layout = ("\n" if style == "lines" else ", ").join(lines)
    components = _choose_spellings(address, rng)
    if style == "no commas":
        layout = layout.replace(",", "")
    elif style in ("upper", "lower"):
        convert_case = str.upper if style == "upper" else str.lower
        layout = re.sub(r"{\w+}", lambda match: match[0].lower(), convert_case(layout))
        components = {tag: convert_case(value) for tag, value in components.items()}
    raw, spans = _fill_layout(layout, components)
    tasks = [task for tag, task in _TASK_BY_TAG.items() if tag in components]
    tasks += ["place_named_street"] * address.has_place_named_street + ["town_first"] * is_town_first
    expected = {tag: address.components[tag] for tag in ("locality", "region", "postcode")}
    return Row(
        raw,
        address.country,
        Parse(spans),
        source=address.source,
        tasks=tuple(tasks),
        street_convention="split" if address.country == "US" else "folded",
        adversarial=address.is_adversarial,
        point=address.point,
        region=address.region,
        extra={"expected": expected} if address.point else None,
    )


def _choose_layout_lines(address: StructuredAddress, is_town_first: bool, rng: Random) -> list[str]:
    conventions, components = CONVENTIONS_BY_COUNTRY[address.country], address.components
    if "po_box" in components:
        delivery_line = "{po_box}"
    elif "intersection_a" in components:
        delivery_line = choose_weighted(_INTERSECTION_LAYOUT_WEIGHTS, rng)
    else:
        delivery_line = choose_weighted(conventions.unit_lines if "unit" in components else conventions.lines, rng)
        street = [f"{{{tag}}}" for tag in ("street_prefix", "street", "street_suffix") if tag in components]
        delivery_line = delivery_line.replace("{street}", " ".join(street))
    locality_line = choose_weighted(conventions.places, rng)
    if "intersection_a" in components and rng.random() < 0.7:
        locality_line = "{locality}, {region}"
    if address.country == "ES" and components["region"] == components["locality"] and rng.random() < 0.8:
        locality_line = "{postcode} {locality}"  # a provincial capital seldom repeats its name
    venue = ["{venue}"] if "venue" in components else []
    if is_town_first:
        return [*venue, locality_line, delivery_line]
    return [*venue, delivery_line, locality_line] + ["{country}"] * (rng.random() < 0.1)


def _choose_spellings(address: StructuredAddress, rng: Random) -> dict[str, str]:
    conventions = CONVENTIONS_BY_COUNTRY[address.country]
    components = address.components | {"country": rng.choice(conventions.names)}
    if address.country == "US" and rng.random() < 0.1:
        components["region"] = load_us_states()[components["region"]]
    if rng.random() < conventions.abbreviated:
        has_dots = rng.random() < conventions.dots
        us_street_tags = ("street_prefix", "street_suffix", "intersection_a", "intersection_b")
        for tag in components.keys() & (us_street_tags if address.country == "US" else ("street",)):
            for pattern, abbreviation in conventions.abbreviations.items():
                replacement = abbreviation if has_dots else abbreviation.rstrip(".")
                components[tag] = re.sub(pattern, replacement, components[tag])
    return components


def _fill_layout(layout: str, components: dict[str, str]) -> tuple[str, tuple[Span, ...]]:
    """Substitute `components` into `layout`, and return the text and its spans."""
    text, spans = "", []
    for literal, tag, _, _ in Formatter().parse(layout):
        text += literal
        if tag:
            start = len(text) + components[tag].startswith(("#", "'"))  # Mailwoman trims these from a span
            text += components[tag]
            spans.append(Span(tag, start, len(text)))
    return text, tuple(spans)
