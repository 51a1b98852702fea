import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.labels import BUILTIN_LABEL_MAPS, parse_components, parse_point, parse_spans

TEXT = "7 Mill Ln"


def test_parse_spans_sorts_trims_and_maps_labels():
    parse = parse_spans(TEXT, [("ROAD", 1, 9), ("house_number", 0, 1)], BUILTIN_LABEL_MAPS["libpostal"])
    assert parse.spans == (("house_number", 0, 1), ("street", 2, 9))


def test_parse_spans_sorts_confidences_with_spans():
    items = [{"tag": "street", "start": start, "end": start + 1, "confidence": start / 10} for start in (2, 0)]
    assert parse_spans(TEXT, items).confidences == (0, 0.2)


OFFSETS = st.integers(-1, 10) | st.sampled_from([True, 1.0, "1", None])


@given(st.lists(st.tuples(st.sampled_from(["street", "Unit", "ignore", "x"]), OFFSETS, OFFSETS), max_size=3))
def test_parse_spans_treats_objects_and_triples_equally(triples):
    def try_parse(items):
        try:
            return parse_spans(TEXT, items)
        except ValueError as error:
            return str(error)

    objects = [dict(zip(("tag", "start", "end"), triple, strict=True)) for triple in triples]
    assert try_parse(objects) == try_parse(triples)


@pytest.mark.parametrize(
    "components",
    [{"house_number": 7, "Street": "mill ln", "unit": None}, [["street", ["Mill Ln"]], ["house_number", " 7"]]],
)
def test_parse_components_aligns_values(components):
    assert parse_components(TEXT, components).values(TEXT) == [("house_number", "7"), ("street", "Mill Ln")]


def test_parse_point_accepts_decimal_comma():
    assert parse_point({"lat": "44,5", "lon": -72}) == (44.5, -72)


@pytest.mark.parametrize(
    ("parse", "message"),
    [
        (lambda: parse_spans(TEXT, [("street", 2, 10)]), "outside the 9 characters"),
        (lambda: parse_spans(TEXT, [{"tag": "street"}]), "a span needs"),
        (lambda: parse_components(TEXT, {"stret": "Mill"}), "Did you mean 'street'"),
        (lambda: parse_components(TEXT, {"postcode": 1.5}), "must be text"),
        (lambda: parse_point({"lat": 144, "lon": 37}), "swapped"),
        (lambda: parse_point({"lat": 44}), "both be numbers"),
    ],
)
def test_invalid_label_error_names_cause(parse, message):
    with pytest.raises(ValueError, match=message):
        parse()


@pytest.mark.parametrize(
    ("override", "message"),
    [({"start": 0.0}, "integers"), ({"start": "0"}, "integers"), ({"confidence": None}, "every span")],
)
def test_parse_spans_rejects_single_invalid_span(override, message):
    first, second = ({"tag": "street", "start": start, "end": start + 1, "confidence": 1} for start in (0, 2))
    with pytest.raises(ValueError, match=message):
        parse_spans(TEXT, [first | override, second])
