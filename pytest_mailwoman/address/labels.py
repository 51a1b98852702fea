"""Parse spans, values and other parsers' labels. Invalid ones raise `ValueError`; the caller adds the file and line."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from pytest_mailwoman.address.alignment import align_values, get_interned_span, is_blank, strip_invisible_characters
from pytest_mailwoman.address.spans import STREET_TAGS, TAGS, Parse, Point, Span
from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.yaml import read_yaml

LabelMap = Mapping[str, str]
"""Maps a lowercase label to a tag, `OTHER_TAG` or `IGNORE_TAG`. Labels that are tags need no entry."""

OTHER_TAG = "other"
"""A real component that has no tag. It makes a row's labels partial, and a prediction incorrect."""
IGNORE_TAG = "ignore"
"""Text that Mailwoman leaves unlabelled, such as the "and" of an intersection."""

EMPTY_LABEL_MAP: LabelMap = {}

_USADDRESS_TRIM_CHARACTERS = " \t\r\n,;#()"  # in usaddress's tokens, but never at the edge of a Mailwoman span
_DIGITS_PATTERN = re.compile("[0-9]+")
_LEADING_ZERO_PATTERN = re.compile("0(?<![0-9]0)")
_INTEGER_PATTERN = re.compile("([0-9]+)(?:[.,]0+)?")
_get_interned_parse = lru_cache(maxsize=1 << 16)(Parse)  # many addresses have identical spans


def _build_label_map(**labels_by_tag: str) -> dict[str, str]:
    return {label.lower(): tag for tag, labels in labels_by_tag.items() for label in labels.split()}


BUILTIN_LABEL_MAPS: dict[str, LabelMap] = {
    "libpostal": _build_label_map(
        street="road",
        locality="city",
        region="state",
        subregion="state_district",
        dependent_locality="suburb city_district",
        venue="house",
        unit="level staircase entrance",
        other="category near world_region country_region island",
    ),
    "usaddress": _build_label_map(
        house_number="AddressNumber AddressNumberPrefix AddressNumberSuffix",
        street_prefix="StreetNamePreDirectional",
        street="StreetName StreetNamePreModifier StreetNamePreType StreetNamePostModifier",
        street_suffix="StreetNamePostType StreetNamePostDirectional",
        unit="OccupancyType OccupancyIdentifier SubaddressType SubaddressIdentifier",
        po_box="USPSBoxType USPSBoxID USPSBoxGroupType USPSBoxGroupID",
        venue="BuildingName LandmarkName Recipient",
        locality="PlaceName",
        region="StateName",
        postcode="ZipCode ZipPlus4",
        country="CountryName",
        ignore="IntersectionSeparator CornerOf NotAddress Null",
    ),
}


def load_label_map(name: str | None, relative_to: Path) -> LabelMap:
    """Return the built-in label map `name`, or read `name` as a YAML file of `label: tag` lines."""
    if name is None or name.lower() in BUILTIN_LABEL_MAPS:
        return BUILTIN_LABEL_MAPS[name.lower()] if name else EMPTY_LABEL_MAP
    path = relative_to / name
    if not path.is_file():
        hint = format_suggestion(name, BUILTIN_LABEL_MAPS)
        raise InputError(f"{name!r} is neither a file nor a built-in label map. {hint}")
    document = read_yaml(path)
    if not isinstance(document.value, dict):
        raise InputError("a label map is a list of `label: tag` lines.", path, 1)
    valid_tags = sorted(TAGS | {OTHER_TAG, IGNORE_TAG})
    for label, tag in document.value.items():
        line = document.get_line_number(label)
        if not tag:
            raise InputError(f"{label!r} has no tag. Give it one, or `{IGNORE_TAG}`.", path, line)
        if str(tag).lower() not in valid_tags:
            raise InputError(f"unknown tag {tag!r}. {format_suggestion(str(tag), valid_tags)}", path, line)
    return {label.lower(): tag.lower() for label, tag in document.value.items()}


def validate_address_text(text: object) -> str:
    """Return `text` unchanged, or raise `ValueError` unless it is a string within `MAX_ADDRESS_CHARACTERS`."""
    if not isinstance(text, str):
        raise ValueError("the address is missing, or is not text. Put it in `raw`.")
    if len(text) > limits.MAX_ADDRESS_CHARACTERS:
        raise ValueError(f"the address is over the limit of {limits.MAX_ADDRESS_CHARACTERS:,} characters.")
    return text


def parse_tag(label: object, label_map: LabelMap = EMPTY_LABEL_MAP) -> str:
    """Map `label`, in any case, to a tag, `OTHER_TAG` or `IGNORE_TAG`. Raise `ValueError` if it is unknown."""
    name = str(label).strip().lower()
    tag = label_map.get(name, name)
    if tag not in TAGS and tag not in (OTHER_TAG, IGNORE_TAG):
        hint = format_suggestion(name, sorted(TAGS | set(label_map)))
        raise ValueError(f"unknown tag {label!r}. {hint} Another parser's labels need a label map.")
    return tag


def parse_spans(text: str, items: object, label_map: LabelMap = EMPTY_LABEL_MAP) -> Parse:
    """Parse `{tag, start, end}` dicts or tuples into sorted spans, trimmed of blanks. Drop ignored ones."""
    if not label_map and (canonical := _try_parse_canonical_spans(text, items)):
        return canonical
    if not isinstance(items, list | tuple):
        raise ValueError("`spans` must be a list of {tag, start, end}.")
    entries = []
    for item in items:
        try:
            tag, start, end = (item["tag"], item["start"], item["end"]) if type(item) is dict else item
        except KeyError, TypeError, ValueError:
            raise ValueError(f"a span needs `tag`, `start` and `end`, but this is {item!r}.") from None
        if type(start) is not int or type(end) is not int:
            raise ValueError(
                f"the {tag} span's offsets must be integers, not {start!r} and {end!r}. "
                "Write them without quotes or a decimal point."
            )
        if not 0 <= start < end <= len(text):
            raise ValueError(
                f"the {tag} span {start!r} to {end!r} is empty or outside the {len(text)} characters of "
                "the address. Offsets count code points, and `end` is exclusive."
            )
        if label_map or type(tag) is not str or tag not in TAGS:
            tag = parse_tag(tag, label_map)
        while start < end and is_blank(text[start]):
            start += 1
        while start < end and is_blank(text[end - 1]):
            end -= 1
        if start < end and tag != IGNORE_TAG:
            entries.append((start, end, tag, item.get("confidence") if type(item) is dict else None))
    entries.sort(key=lambda entry: entry[:3])
    spans = tuple([get_interned_span(tag, start, end) for start, end, tag, _ in entries])
    if any(entry[3] is not None for entry in entries):
        return Parse(spans, tuple(_validate_confidence(entry[3]) for entry in entries))
    return Parse(spans)


class SerializedSpan(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    tag: Literal[tuple(TAGS)]  # type: ignore[valid-type]
    start: int
    end: int


def parse_canonical_spans(text: str, items: list[SerializedSpan]) -> tuple[Parse, dict[str, str]] | None:
    """Return the parse and its `components`, or None unless `items` are sorted and trimmed. This is a fast path."""
    length = len(text)
    if length > limits.MAX_ADDRESS_CHARACTERS or not (text.isascii() or strip_invisible_characters(text) == text):
        return None
    spans, previous_end = [], 0
    components: dict[str, str] = {}
    for item in items:
        tag, start, end = item.tag, item.start, item.end
        value = text[start:end]
        if not previous_end <= start < end <= length or value.strip() != value:
            return None
        spans.append(get_interned_span(tag, start, end))
        if tag not in components:
            components[tag] = value
        previous_end = end
    return _get_interned_parse(tuple(spans)), components


class _SerializedSpanList(msgspec.Struct, array_like=True, gc=False):
    spans: list[SerializedSpan]


def _try_parse_canonical_spans(text: str, items: object) -> Parse | None:
    if type(items) is not list or not items or type(items[0]) is not dict or len(items[0]) > 3:
        return None
    try:
        result = parse_canonical_spans(text, msgspec.convert([items], _SerializedSpanList).spans)
    except msgspec.ValidationError:
        return None
    return result[0] if result else None


def parse_components(text: str, components: object, label_map: LabelMap = EMPTY_LABEL_MAP) -> Parse:
    """Parse `{tag: value}`, `{tag: [values]}` or `[(tag, value), ...]`, and align the values with `text`."""
    return _build_aligned_parse(text, _map_labels_to_tags(_flatten_components(components), label_map))


def parse_gold_components(text: str, components: object, label_map: LabelMap = EMPTY_LABEL_MAP) -> Parse:
    """Parse a row's labels like `parse_components`, restoring numbers that a spreadsheet has altered."""
    pairs = _map_labels_to_tags(_flatten_components(components), label_map)
    return _build_aligned_parse(text, _restore_spreadsheet_numbers(text, pairs))


def parse_predicted_components(text: str, components: object, label_map: LabelMap = EMPTY_LABEL_MAP) -> Parse:
    """Parse a prediction like `parse_components`, allowing for libpostal's conventions.

    libpostal normalizes its values, and reports an intersection as two roads without a house number.
    """
    pairs = _flatten_components(components)
    if label_map.get("road") != "street":
        return _build_aligned_parse(text, _map_labels_to_tags(pairs, label_map))
    labels = [label for label, _ in pairs]
    if labels.count("road") == 2 and "house_number" not in labels:
        tags = iter(("intersection_a", "intersection_b"))
        pairs = [(next(tags) if label == "road" else label, value) for label, value in pairs]
    return msgspec.structs.replace(_build_aligned_parse(text, _map_labels_to_tags(pairs, label_map)), normalised=True)


def _flatten_components(components: object) -> list[tuple[str, str]]:
    """Return a (label, value) pair for each nonblank value in a mapping or a list of pairs."""
    items: Iterable[tuple[str, object]]
    if type(components) is dict or isinstance(components, Mapping):
        items = components.items()
    elif isinstance(components, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in components
    ):
        items = components
    else:
        raise ValueError("`components` must map each tag to its value.")
    return [(label, value) for label, raw_value in items for value in _coerce_component_values(label, raw_value)]


def _map_labels_to_tags(pairs: Iterable[tuple[str, str]], label_map: LabelMap) -> list[tuple[str, str]]:
    """Replace each label with its tag, and drop the pairs that get `IGNORE_TAG`."""
    return [
        (tag, value)
        for label, value in pairs
        if (tag := label if not label_map and label in TAGS else parse_tag(label, label_map)) != IGNORE_TAG
    ]


def _build_aligned_parse(text: str, pairs: Iterable[tuple[str, str]]) -> Parse:
    spans, unaligned, _ = align_values(text, sorted(pairs))
    return Parse(spans, by_value=True, unplaced=unaligned)


def _restore_spreadsheet_numbers(text: str, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Restore numeric values to their form in `text`: a spreadsheet turns the postcode 05672 into 5672 or 5672.0.

    Each number in `text` is used for one value. Postcodes are matched last, since they are the likeliest to have
    lost a leading zero.
    """
    if not _LEADING_ZERO_PATTERN.search(text) and not any(_has_zero_fraction(value) for _, value in pairs):
        return pairs
    unused_counts = Counter(_DIGITS_PATTERN.findall(text))
    restored, numbers = [], []
    for tag, value in pairs:
        match = _INTEGER_PATTERN.fullmatch(value)
        if match and (value == match[1] or not re.search(rf"(?<!\d){re.escape(value)}(?!\d)", text)):
            numbers.append((tag, match[1]))
        else:
            restored.append((tag, value))
            unused_counts.subtract(_DIGITS_PATTERN.findall(value))
    for tag, digits in sorted(numbers, key=lambda pair: pair[0] == "postcode"):
        padded = (run for run, count in unused_counts.items() if count > 0 and run == digits.zfill(len(run)))
        original = min(padded, key=len, default=digits)
        unused_counts[original] -= 1
        restored.append((tag, original))
    return restored


def _has_zero_fraction(value: str) -> bool:
    return value.endswith("0") and value.rstrip("0").endswith((".", ","))


def merge_adjacent_spans(text: str, spans: Iterable[Span]) -> tuple[Span, ...]:
    """Merge spans of the same tag that only whitespace separates: `Suite` and `5` become one unit."""
    merged: list[Span] = []
    for span in spans:
        if merged and merged[-1].tag == span.tag and not text[merged[-1].end : span.start].strip():
            merged[-1] = merged[-1]._replace(end=span.end)
        else:
            merged.append(span)
    return tuple(merged)


def convert_usaddress_tokens(text: str, tokens: Sequence[Span], label_map: LabelMap = EMPTY_LABEL_MAP) -> list[Span]:
    """Merge usaddress's per-token labels into component spans, and tag the two streets of an intersection."""
    merged_map = {**BUILTIN_LABEL_MAPS["usaddress"], **label_map}
    tagged = [token._replace(tag=parse_tag(token.tag, merged_map)) for token in tokens]
    street_starts = [token.start for token in tagged if token.tag in STREET_TAGS]
    separators = (token.start for token in tokens if token.tag.lower() == "intersectionseparator")
    inner_separators = (offset for offset in separators if street_starts[0] < offset < street_starts[-1])
    if street_starts and (boundary := next(inner_separators, None)):
        tagged = [
            token._replace(tag="intersection_a" if token.start < boundary else "intersection_b")
            if token.tag in STREET_TAGS
            else token
            for token in tagged
        ]
    return trim_spans(text, merge_adjacent_spans(text, tagged), _USADDRESS_TRIM_CHARACTERS)


def trim_spans(text: str, spans: Iterable[Span], characters: str) -> list[Span]:
    """Strip `characters` from both ends of each span. Drop the spans that become empty or have `IGNORE_TAG`."""
    trimmed = []
    for tag, start, end in spans:
        if tag != IGNORE_TAG and (value := text[start:end].strip(characters)):
            start = text.index(value, start)
            trimmed.append(Span(tag, start, start + len(value)))
    return trimmed


def parse_point(record: Mapping[str, Any]) -> Point | None:
    """Parse `lat` and `lon`, allowing decimal commas. Return None if both are empty; reject values out of range."""
    lat, lon = record.get("lat"), record.get("lon")
    if lat in (None, "") and lon in (None, ""):
        return None
    try:
        point = Point(*(float(str(degrees).replace(",", ".")) for degrees in (lat, lon)))
    except ValueError:
        raise ValueError(f"`lat` and `lon` must both be numbers, not {lat!r} and {lon!r}.") from None
    if not (abs(point.lat) <= 90 and abs(point.lon) <= 180):
        raise ValueError(f"latitude {lat}, longitude {lon} is not on Earth. Are the two swapped?")
    return point


def _validate_confidence(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"give every span a `confidence` from 0 to 1, or none; this one has {value!r}.")
    return float(value)


def _coerce_component_values(label: str, raw_value: object) -> list[str]:
    if type(raw_value) is str:
        return [] if is_blank(raw_value) else [raw_value.strip()]
    values = raw_value if isinstance(raw_value, list) else [raw_value]
    values = [int(value) if type(value) is float and value.is_integer() else value for value in values]
    if any(value is not None and type(value) not in (str, int) for value in values):
        raise ValueError(f"the value of {label!r} must be text, not {raw_value!r}.")
    return [str(value).strip() for value in values if value is not None and not is_blank(str(value))]
