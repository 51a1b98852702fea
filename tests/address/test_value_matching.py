"""A value with the correct words is correct, however a spreadsheet or a parser has reformatted it."""

import pytest

from pytest_mailwoman.address.labels import (
    BUILTIN_LABEL_MAPS,
    parse_components,
    parse_predicted_components,
    parse_spans,
)
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.scoring.exact_match import is_exact_match
from pytest_mailwoman.scoring.span_errors import find_span_errors


def build_row(raw, **components):
    return parse_row_record({"raw": raw, "components": components}, country="US")


def is_correct(row, parse):
    assert is_exact_match(row, parse) == (not find_span_errors(row, parse))
    return is_exact_match(row, parse)


@pytest.mark.parametrize(
    ("raw", "components", "expected"),
    [
        ("Aldby 94109", {"postcode": "94109.0"}, {"postcode": "94109"}),
        ("Aldby 02142", {"postcode": 2142.0}, {"postcode": "02142"}),
        ("Aldby 02142", {"postcode": "2142,00"}, {"postcode": "02142"}),
        ("Route 9, km 12.0", {"house_number": "12.0"}, {"house_number": "12.0"}),
        ("0155, 155", {"postcode": 155, "house_number": 155}, {"postcode": "0155", "house_number": "155"}),
        ("155, 0155", {"postcode": 155, "house_number": 155}, {"postcode": "0155", "house_number": "155"}),
        ("0155, Vei 155", {"postcode": 155, "street": "Vei 155"}, {"postcode": "0155", "street": "Vei 155"}),
    ],
)
def test_gold_numbers_are_restored_from_address_text(raw, components, expected):
    gold = build_row(raw, **components).gold
    assert (gold.components(raw), gold.unplaced) == (expected, ())


def test_prediction_without_leading_zero_is_incorrect():
    assert not is_correct(
        build_row("02142", postcode="02142"), parse_predicted_components("02142", {"postcode": "2142"})
    )


@pytest.mark.parametrize("character", ["\u200f", "\u200b", "\u202b", "\ufeff", "\u00ad"])
def test_invisible_characters_are_ignored(character):
    raw = f"{character}Al{character}mar{character} 1"
    by_value = build_row(raw, street=f"{character}Almar{character}", house_number="1", unit=character)
    by_span = parse_row_record({"raw": raw, "spans": [("street", 0, 8), ("house_number", 9, 10)]}, country="IL")
    for row in (by_value, by_span):
        assert is_correct(row, parse_components(raw, {"street": "Almar", "house_number": "1"}))
        assert is_correct(row, parse_spans(raw, [("street", 1, 7), ("house_number", 9, 10)]))


@pytest.mark.parametrize(
    ("text", "prediction"),
    [
        ("2º, B", {"unit": "2º b"}),
        ("2º, B", {"level": "2º", "unit": "b"}),
        ("Tea &amp; Coffee", {"unit": "tea & coffee"}),
        ("12\u201314", {"unit": "12-14"}),
        ("O\u2019Hare Wing", {"unit": "o'hare wing"}),
        ("Flat 2 (Rear)", {"unit": "flat 2 rear"}),
        ("3 Fl.", {"unit": "3 fl"}),
        ("#5", {"unit": "# 5"}),
        ("323号室", {"unit": "323 号 室"}),
    ],
)
def test_libpostal_normalized_values_are_correct(text, prediction):
    row = build_row(f"{text}, Soria", unit=text, locality="Soria")
    parse = parse_predicted_components(row.raw, prediction | {"city": "soria"}, BUILTIN_LABEL_MAPS["libpostal"])
    assert is_correct(row, parse)


@pytest.mark.parametrize(
    ("text", "value"), [("8/47", "847"), ("3/12", "12 3"), ("2º, B", "2º"), ("Église", "eglise"), ("A, Bis", "a b")]
)
def test_libpostal_values_with_different_words_are_incorrect(text, value):
    parse = parse_predicted_components(text, {"unit": value}, BUILTIN_LABEL_MAPS["libpostal"])
    assert not is_correct(build_row(text, unit=text), parse)


def test_edge_punctuation_is_significant_for_non_normalizing_parser():
    row = build_row("Elm St.", street="Elm St.")
    assert not is_correct(row, parse_predicted_components("Elm St.", {"street": "Elm St"}))
    assert not is_correct(build_row("5", unit="5"), parse_predicted_components("5", {"unit": "#5"}))


def test_libpostal_two_roads_are_an_intersection():
    row = build_row("Elm St & Oak St", intersection_a="Elm St", intersection_b="Oak St")
    parse = parse_predicted_components(row.raw, {"road": ["elm st", "oak st"]}, BUILTIN_LABEL_MAPS["libpostal"])
    assert is_correct(row, parse)
