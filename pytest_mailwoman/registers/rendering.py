"""Render an address as a labelled row in its country's layout. The layouts are OpenCage's; see `layouts.LICENSE`."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from random import Random
from string import Formatter

import msgspec

from pytest_mailwoman.address.countries import list_region_names
from pytest_mailwoman.address.labels import parse_point
from pytest_mailwoman.address.normalization import canonicalize_region
from pytest_mailwoman.address.spans import Parse, Point, Span
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.registers.records import RegisterAddress

_STYLE_WEIGHTS = {"as is": 66, "upper": 8, "lower": 8, "no commas": 10, "lines": 8}
_OMIT_POSTCODE_PROBABILITY = 0.1
_OMIT_REGION_PROBABILITY = 0.1
_FULL_REGION_PROBABILITY = 0.1
_COUNTRY_NAME_PROBABILITY = 0.12
_COUNTRY_CODE_PROBABILITY = 0.04

_REGION_CODE_COUNTRIES = frozenset({"US", "CA", "AU", "BR", "IT"})
_COUNTRY_CODE_ALIASES = {"GB": "UK", "US": "USA"}
_UNIT_FIRST_COUNTRIES = frozenset({"GB", "IE", "AU", "NZ", "FR"})
_BARE_UNIT_PATTERN = re.compile(r"[A-Za-z]|[A-Za-z]?-?\d[\w-]*")
_UNIT_PREFIXES = {
    "US": ("Apt ", "Unit ", "#"),
    "FR": ("Appt ",),
    **dict.fromkeys(("GB", "IE"), ("Flat ",)),
    **dict.fromkeys(("CA", "AU", "NZ"), ("Unit ",)),
}

LineSegments = list[tuple[str, str]]
"""A line as (tag, text) pairs. The tag of a separator is empty."""


class AddressLayout(msgspec.Struct, dict=True):
    lines: list[str]
    """Line templates, such as `{postcode} {locality}`."""
    names: list[str]
    """The country's English and local names."""

    @cached_property
    def is_number_first(self) -> bool:
        template = "".join(self.lines)
        return template.index("{house_number}") < template.index("{street}")


@cache
def load_address_layouts() -> dict[str, AddressLayout]:
    data = files(__package__).joinpath("layouts.json").read_bytes()
    return msgspec.json.decode(data, type=dict[str, AddressLayout])


def fill_line_template(template: str, components: Mapping[str, str]) -> LineSegments:
    """Substitute `components` into `template`. A missing component is omitted with its preceding separator."""
    segments: LineSegments = []
    for separator, tag, _, _ in Formatter().parse(template):
        if segments and (not tag or components.get(tag)):
            segments.append(("", separator))
        if tag and components.get(tag):
            segments.append((tag, components[tag]))
    return segments


def render_address(address: RegisterAddress, rng: Random | None = None) -> Row:
    """Render the full address or, with `rng`, a random variant that keeps the street or PO box and the locality."""
    region = _get_region_code(address.region, address.country)
    components = msgspec.structs.asdict(address) | {"country": "", "region": region}
    style = "as is"
    if rng:
        style = rng.choices(list(_STYLE_WEIGHTS), list(_STYLE_WEIGHTS.values()))[0]
        components |= _sample_component_variants(address, rng)
    lines = [line for template in _build_line_templates(address) if (line := fill_line_template(template, components))]
    raw, spans = _join_lines(lines, style)
    is_postcode_omitted = address.postcode and not any(span.tag == "postcode" for span in spans)
    return Row(
        raw,
        address.country,
        Parse(spans),
        tasks=tuple(tag for tag in ("po_box", "unit") if components[tag]),
        street_convention="folded",
        point=_parse_point_or_none(address),
        region=region or address.region,
        extra={"expected": {"postcode": address.postcode}} if is_postcode_omitted else None,
    )


def _build_line_templates(address: RegisterAddress) -> list[str]:
    """Return the country's line templates with a unit, a PO box and a CEDEX added, which OpenCage's lack."""
    lines = []
    for line in load_address_layouts()[address.country].lines:
        if "{street}" not in line:
            lines.append(line.replace("{locality}", "{locality} {cedex}"))
        elif address.country in _UNIT_FIRST_COUNTRIES:
            lines += ["{unit}", line, "{po_box}"]
        elif address.country in ("US", "CA"):
            lines += [f"{line} {{unit}}", "{po_box}"]
        else:
            lines += [line, "{unit}", "{po_box}"]
    return lines


def _sample_component_variants(address: RegisterAddress, rng: Random) -> dict[str, str]:
    """Return random component overrides: omissions, additions and alternative spellings."""
    country, components = address.country, {}
    if not address.cedex and rng.random() < _OMIT_POSTCODE_PROBABILITY:
        components["postcode"] = ""
    elif rng.random() < _OMIT_REGION_PROBABILITY:
        components["region"] = ""
    elif country != "IT" and _get_region_code(address.region, country) and rng.random() < _FULL_REGION_PROBABILITY:
        components["region"] = canonicalize_region(address.region, country)
    if (names := load_address_layouts()[country].names) and rng.random() < _COUNTRY_NAME_PROBABILITY:
        components["country"] = rng.choice(names)
    elif rng.random() < _COUNTRY_CODE_PROBABILITY:
        components["country"] = _COUNTRY_CODE_ALIASES.get(country, country)
    if _BARE_UNIT_PATTERN.fullmatch(address.unit):
        components["unit"] = rng.choice(_UNIT_PREFIXES.get(country, ("",))) + address.unit
    return components


@lru_cache(maxsize=1 << 12)
def _get_region_code(region: str, country: str) -> str:
    """Return `region`, or in `_REGION_CODE_COUNTRIES` its code, such as `VT`. It is empty if there is no code."""
    if country not in _REGION_CODE_COUNTRIES:
        return region
    name = canonicalize_region(region, country)
    names = next((names for names in list_region_names(country) if names[0] == name), [])
    code = next((alias.partition("-")[2] for alias in names if alias.startswith(f"{country}-")), "")
    return code if code.isalpha() else ""


def _join_lines(lines: list[LineSegments], style: str) -> tuple[str, tuple[Span, ...]]:
    text, spans = "", []
    line_separator = "\n" if style == "lines" else ", "
    for line in lines:
        for tag, value in [("", line_separator), *line] if text else line:
            segment = _apply_style(value, style)
            if tag:
                # Mailwoman's spans exclude these leading characters.
                start = len(text) + len(segment) - len(segment.lstrip("#' "))
                spans.append(Span(tag, start, len(text) + len(segment)))
            text += segment
    return text, tuple(spans)


def _apply_style(segment: str, style: str) -> str:
    match style:
        case "upper":
            return segment.upper()
        case "lower":
            return segment.replace("İ", "i").lower()
        case "no commas":
            return segment.replace(",", "")
    return segment


def _parse_point_or_none(address: RegisterAddress) -> Point | None:
    with suppress(ValueError):
        lat, lon = (unicodedata.normalize("NFKC", degrees).strip() for degrees in (address.lat, address.lon))
        point = parse_point({"lat": lat, "lon": lon})
        if point and any(point):
            return Point(round(point.lat, 6), round(point.lon, 6))
    return None
