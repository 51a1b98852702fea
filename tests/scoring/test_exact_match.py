import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.labels import parse_components, parse_spans
from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.scoring.exact_match import is_exact_match

TEXT = "41 N Alder Rd, Stowe"
SPLIT = [
    ("house_number", 0, 2),
    ("street_prefix", 3, 4),
    ("street", 5, 10),
    ("street_suffix", 11, 13),
    ("locality", 15, 20),
]
FOLDED = [SPLIT[0], ("street", 3, 13), SPLIT[-1]]


def is_exact(gold, predicted, text=TEXT, convention="split"):
    label_key = "components" if isinstance(gold, dict) else "spans"
    row = parse_row_record({"raw": text, "country": "US", label_key: gold, "street_convention": convention})
    return is_exact_match(row, (parse_components if isinstance(predicted, dict) else parse_spans)(text, predicted))


@pytest.mark.parametrize(
    ("predicted", "expected"),
    [
        pytest.param(SPLIT[::-1], True, id="any order"),
        pytest.param([*SPLIT[:-1], ("locality", 14, 20)], True, id="edge whitespace"),
        pytest.param([*SPLIT[:-1], ("locality", 13, 20)], False, id="edge punctuation"),
        pytest.param([*SPLIT[:-1], ("locality", 15, 19)], False, id="boundary"),
        pytest.param([*SPLIT[:-1], ("region", 15, 20)], False, id="label"),
        pytest.param(SPLIT[:-1], False, id="missing"),
        pytest.param([*SPLIT, ("unit", 13, 14)], False, id="extra"),
        pytest.param([*SPLIT, SPLIT[0]], False, id="twice"),
        pytest.param(FOLDED, False, id="folded against split"),
        pytest.param([], False, id="empty"),
    ],
)
@pytest.mark.parametrize(
    "gold", [SPLIT, {tag: TEXT[start:end].upper() for tag, start, end in SPLIT}], ids=["offsets", "values"]
)
def test_exact_match_requires_equal_tags_and_boundaries(gold, predicted, expected):
    assert is_exact(gold, predicted) == expected


@pytest.mark.parametrize(("gold", "predicted"), [(SPLIT, FOLDED), (FOLDED, SPLIT)])
def test_folded_convention_applies_to_labels_and_prediction(gold, predicted):
    assert is_exact(gold, predicted, convention="folded")


def test_folding_does_not_merge_across_gap_or_overlap():
    assert not is_exact(FOLDED, [*SPLIT[:2], *SPLIT[3:]], convention="folded")
    assert not is_exact(FOLDED, [*FOLDED, SPLIT[3]], convention="folded")
    assert not is_exact(FOLDED[:2], [("street", 0, 2), ("street", 3, 13)], convention="folded")


def test_folding_merges_street_parts_without_whitespace():
    parts = [("street", 0, 5), ("street_suffix", 5, 8)]
    assert is_exact([("street", 0, 8)], parts, "Birkeweg", convention="folded")


def test_only_offsets_distinguish_equal_values():
    text = "Lom 4, Lom"
    correct = [("street", 0, 3), ("house_number", 4, 5), ("locality", 7, 10)]
    swapped = [("locality", 0, 3), ("house_number", 4, 5), ("street", 7, 10)]
    values = {"street": "Lom", "house_number": "4", "locality": "Lom"}
    assert not is_exact(correct, swapped, text)
    assert is_exact(values, correct, text) and is_exact(values, swapped, text) and is_exact(correct, values, text)


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("Le  Tréport", "LE TRÉPORT", True),
        (unicodedata.normalize("NFD", "Tréport"), "tréport", True),
        ("Hauptstraße", "HAUPTSTRASSE", True),
        ("İzmir", "izmir", True),
        ("Tréport", "Treport", False),
    ],
)
def test_value_comparison_ignores_case_unicode_form_and_spacing_but_not_accents(text, value, expected):
    assert is_exact([("locality", 0, len(text))], {"locality": value}, text) == expected


def test_exact_match_fails_for_extra_unaligned_value():
    assert not is_exact([("locality", 0, 5)], {"locality": "Stowe", "country": "USA"}, "Stowe")


@given(st.integers(0, 4), st.sampled_from([(1, 0), (0, -1), (0, 1)]), st.sampled_from(["split", "folded"]))
def test_exact_match_fails_for_shifted_outer_boundary(index, shift, convention):
    text = "41x,Nxx,Alder,Rd,Stowe."
    gold = [
        Span("house_number", 0, 3),
        Span("unit", 4, 7),
        Span("street", 8, 13),
        Span("region", 14, 16),
        Span("locality", 17, 22),
    ]
    row = parse_row_record({"raw": text, "country": "US", "spans": gold, "street_convention": convention})
    tag, start, end = gold[index]
    gold[index] = Span(tag, start + shift[0], end + shift[1])
    assert not is_exact_match(row, Parse(tuple(gold)))
