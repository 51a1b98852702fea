from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.alignment import align_values, extract_alphanumerics


@pytest.mark.parametrize(
    ("text", "values", "spans"),
    [
        ("Portland OR", {"region": "or"}, [("region", 9, 11)]),
        ("GROSSE  STRASSE 1", {"street": "Große Straße"}, [("street", 0, 15)]),
        ("Rue de l'E\u0301glise", {"street": "l'église"}, [("street", 7, 16)]),
        ("OR97214", {"region": "OR", "postcode": "97214"}, [("region", 0, 2), ("postcode", 2, 7)]),
        ("York, New York", {"region": "New York", "locality": "York"}, [("locality", 0, 4), ("region", 6, 14)]),
        (
            "Troy, Troy Rd",
            {"street": "Troy", "street_suffix": "Rd", "locality": "Troy"},
            [("locality", 0, 4), ("street", 6, 10), ("street_suffix", 11, 13)],
        ),
    ],
)
def test_align_values_finds_expected_spans(text, values, spans):
    assert align_values(text, list(values.items())) == (tuple(spans), (), False)


def test_align_values_flags_tie_as_ambiguous():
    assert align_values("New York, New York", [("locality", "New York"), ("region", "New York")]).is_ambiguous


def test_align_values_reports_overlapping_and_absent_values():
    alignment = align_values("Mill Lane", [("locality", "Mill"), ("street", "Mill Lane"), ("unit", "5")])
    assert alignment.unaligned_values == (("locality", "Mill"), ("unit", "5"))


def test_align_values_terminates_on_repeated_word():
    assert len(align_values("a " * 1000, [("street", "a")] * 40).spans) == 40


WORDS = st.text("abAß é1,", min_size=1, max_size=4).filter(str.strip)


@given(st.lists(WORDS, max_size=6).map(" ".join), st.lists(WORDS, max_size=4))
def test_align_values_aligns_or_reports_every_value(text, values):
    spans, unaligned, _ = align_values(text, [("street", value) for value in values])
    actual = [text[start:end] for _, start, end in spans] + [value for _, value in unaligned]
    assert sorted(map(extract_alphanumerics, actual)) == sorted(map(extract_alphanumerics, values))
    assert all(span.end <= next_span.start for span, next_span in pairwise(spans))
