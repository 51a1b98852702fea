"""A parser that is correct on `make_lane_rows()` under every built-in transform, and variants with one defect each.

Tests copy this file into a project, and refer to its functions as `python:wordparser:parse_correctly`.
"""

import itertools
import re
import unicodedata

_TAG_BY_PREFIX = {"mi": "street", "la": "street", "ln": "street", "er": "locality", "fl": "unit"}
_TAG_BY_PREFIX |= {"un": "country", "ki": "country"}
_call_counter = itertools.count()


def parse_correctly(text):
    spans = []
    for word in re.finditer("[\\w\u0300-\u036f]+", text):
        letters = unicodedata.normalize("NFD", word[0]).encode("ascii", "ignore").decode().lower()
        previous = spans[-1] if spans else (None, 0, 0)
        if not letters.isdigit():
            tag = _TAG_BY_PREFIX.get(letters[:2])
        elif text[previous[1] : previous[2]].lower() == "flat":
            tag = "unit"
        else:
            tag = "postcode" if letters[0] == "0" else "house_number"
        if tag and tag == previous[0]:
            spans[-1] = (tag, previous[1], word.end())
        elif tag:
            spans.append((tag, *word.span()))
    return spans


def _parse_and_drop_spans(tag, text, should_drop):
    return [span for span in parse_correctly(text) if span[0] != tag or not should_drop(*span[1:])]


def parse_case_sensitive(text):
    return _parse_and_drop_spans("street", text, lambda start, end: not text[start:end].istitle())


def parse_comma_dependent(text):
    return _parse_and_drop_spans("locality", text, lambda start, _: start > 1 and "," not in text[:start])


def parse_house_number_as_postcode(text):
    spans = parse_correctly(text)
    if any(tag == "postcode" for tag, _, _ in spans):
        return spans
    return [
        ("postcode" if tag == "house_number" and end - start == 5 else tag, start, end) for tag, start, end in spans
    ]


def parse_requiring_case_or_commas(text):
    return _parse_and_drop_spans("street", text, lambda start, end: text.islower() and "," not in text and "0" in text)


def parse_without_numbers(text):
    return [span for span in parse_correctly(text) if span[0] not in ("postcode", "house_number", "unit", "country")]


def parse_nondeterministically(text):
    return parse_correctly(text)[: 1 + next(_call_counter) % 7]


def parse_to_values(text):
    return {tag: text[start:end] for tag, start, end in parse_correctly(text)}


def parse_to_empty(text):
    return []


def parse_rejecting_short_input(text):
    if len(text) < 16:
        raise ValueError("too short")
    return parse_case_sensitive(text)


def make_lane_rows(row_count=60):
    """Return labelled rows on separate streets. One in three has a five-digit house number, one in four is in NFD."""
    rows = []
    for index in range(1, row_count + 1):
        number = str(index + 10_000 * (index % 3 == 0))
        street = f"Mill{str(index).translate(str.maketrans('0123456789', 'abcdefghij'))} Lane"
        town = "Érith" if index % 4 else "E\u0301rith"
        components = {"house_number": number, "street": street, "locality": town, "postcode": "05672"}
        rows.append({"raw": f"{number} {street}, {town} 05672", "country": "GB", "components": components})
    return rows


def parse_with_one_error(text):
    """Parse correctly, except at house number 2, so that a correct candidate is another model."""
    return {"venue": text} if text.startswith("2 ") else parse_correctly(text)
