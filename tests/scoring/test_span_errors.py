import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pytest_mailwoman.address.labels import parse_components
from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.scoring.exact_match import is_exact_match
from pytest_mailwoman.scoring.span_errors import find_span_errors

TREPORT = "LE TRÉPORT, 76470", {"locality": "LE TRÉPORT", "postcode": "76470"}
LIVRADE = (
    "47110 Sainte-Livrade-sur-Lot, 22 Rue Jasmin",
    {"postcode": "47110", "locality": "Sainte-Livrade-sur-Lot", "house_number": "22", "street": "Rue Jasmin"},
)
PARIS = "Paris 75008", {"locality": "Paris", "postcode": "75008"}


def build_span_parse(raw, components):
    spans = [Span(tag, raw.index(value), raw.index(value) + len(value)) for tag, value in components.items()]
    return Parse(tuple(sorted(spans, key=lambda span: span.start)))


@pytest.fixture(params=[build_span_parse, parse_components])
def find_buckets(request):
    """Return a function that buckets the errors of a prediction that differs from the labels by `changes`.

    The fixture runs once with spans and once with values.
    """

    def find(case, adversarial=False, **changes):
        raw, labels = case
        row = Row(raw, "FR", request.param(raw, labels), adversarial=adversarial)
        prediction = request.param(raw, {tag: value for tag, value in (labels | changes).items() if value})
        return {
            ("missed" if is_false_negative else "extra", span.tag): f"{bucket} {other_tag}".strip()
            for span, is_false_negative, bucket, other_tag, _ in find_span_errors(row, prediction)
        }

    return find


def test_bucket_is_slip_for_shifted_postcode_in_accented_address(find_buckets):
    buckets = find_buckets(TREPORT, postcode=", 7647")
    assert buckets == {("missed", "postcode"): "slip", ("extra", "postcode"): "slip"}


@pytest.mark.parametrize("house_number", ["22", None])
def test_bucket_is_confusion_for_house_number_tagged_as_postcode(find_buckets, house_number):
    buckets = find_buckets(LIVRADE, postcode="22", house_number=house_number)
    assert buckets["missed", "postcode"] == buckets["extra", "postcode"] == "confusion house_number"


def test_bucket_is_empty_for_missing_postcode(find_buckets):
    assert find_buckets(PARIS, postcode=None) == {("missed", "postcode"): "empty"}


def test_bucket_is_adversarial_for_every_error_on_adversarial_row(find_buckets):
    case = "東京都千代田区, Japan", {"locality": "東京都千代田区", "country": "Japan"}
    assert set(find_buckets(case, adversarial=True, country="Jap").values()) == {"adversarial"}
    assert set(find_buckets(case, country="Jap").values()) == {"slip"}


def test_buckets_are_slip_and_confusion_for_merged_spans(find_buckets):
    assert find_buckets(PARIS, postcode=None, locality="Paris 75008") == {
        ("missed", "locality"): "slip",
        ("missed", "postcode"): "confusion locality",
        ("extra", "locality"): "slip",
    }


def test_bucket_is_spurious_for_tag_on_unlabelled_words(find_buckets):
    case = "near Paris", {"locality": "Paris"}
    assert find_buckets(case, venue="near") == {("extra", "venue"): "spurious"}
    assert find_buckets(case, locality="near")["missed", "locality"] == "confusion unlabelled text"


def test_decoder_error_requires_correct_undecoded_labels():
    raw, labels = PARIS
    row = Row(raw, "FR", build_span_parse(raw, labels))
    prediction = build_span_parse(raw, {"street": "Paris", "postcode": "7500"})
    undecoded = build_span_parse(raw, {"venue": "Paris", "postcode": "75008"})
    errors = find_span_errors(row, replace(prediction, undecoded=undecoded.spans))
    is_decoder_error_by_tag = {error.span.tag: error.is_decoder_error for error in errors}
    assert is_decoder_error_by_tag == {"locality": False, "street": False, "postcode": True}


TAGS = st.sampled_from(["street", "street_suffix", "locality"])
SPANS = st.builds(lambda tag, word: Span(tag, 2 * word, 2 * word + 1), TAGS, st.integers(0, 2))
PARSES = st.builds(
    lambda spans, unplaced: Parse(
        tuple(sorted(spans, key=lambda span: (span.start, span.tag))),
        by_value=unplaced is not None,
        unplaced=tuple(unplaced or ()),
    ),
    st.lists(SPANS, max_size=2),
    st.none() | st.lists(st.tuples(TAGS, st.sampled_from("Ab")), max_size=1),
)


@given(PARSES, PARSES, st.sampled_from(["split", "folded"]))
def test_parse_has_no_span_errors_iff_exact_match(gold, parse, convention):
    row = Row("a b a", "US", gold, street_convention=convention)
    assert (not find_span_errors(row, parse)) == is_exact_match(row, parse)
