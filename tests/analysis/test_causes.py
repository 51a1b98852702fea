"""Cause analysis of errors injected into a model that also makes random errors, on the bundled rows."""

import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.analysis.causes import CauseAnalyzer
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.report.causes import format_cause_summary, format_cause_title
from pytest_mailwoman.scoring.exact_match import is_exact_match
from pytest_mailwoman.scoring.outcomes import score_parses
from pytest_mailwoman.scoring.span_errors import (
    ErrorType,
    apply_street_convention,
    find_span_errors,
    format_error_example,
    summarize_span_errors,
)
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR, Selector
from tests.support.synthetic import make_synthetic_rows

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "golden" / "v1"


@pytest.fixture(scope="module")
def rows():
    holdout_rows = [row for row in load_collection(GOLDEN_DIRECTORY).complete_rows if row.decides]
    return random.Random(0).sample(holdout_rows, 2000)


def get_error_types(row, parse):
    return dict(summarize_span_errors(find_span_errors(row, parse)).error_types)


def explain_loss(rows, parses, kind="recorded"):
    """Explain the loss of `parses` against a perfect baseline."""
    model = SimpleNamespace(kind=kind)
    evaluation = Evaluation(Spec(format=1, confidence=0.95), Collection("rows", "", rows), model, model, None)
    vars(evaluation)["outcomes"] = score_parses(rows, parses, [row.gold for row in rows])
    return CauseAnalyzer(evaluation, ()).explain_score_change(
        SimpleNamespace(id="all", difference=-1), ALL_ROWS_SELECTOR
    )


def select_cause_rows(rows, cause):
    row_slice = select_slice(Collection("rows", "", rows), Selector.model_validate(cause.select))
    return set(row_slice.row_indices.tolist())


def drop_span(row, spans, index):
    return []


def relabel_as(tag):
    return lambda row, spans, index: [spans[index]._replace(tag=tag)]


def cut_end(row, spans, index):
    return [spans[index]._replace(end=spans[index].end - 1)]


def cut_start(row, spans, index):
    return [spans[index]._replace(start=spans[index].start + 1)]


def split_span(row, spans, index):
    span = spans[index]
    return [span._replace(end=span.start + 1), span._replace(start=span.start + 2)]


def merge_into_previous(row, spans, index):
    """Extend the previous span over this span's words."""
    spans[index - 1] = spans[index - 1]._replace(end=spans[index].end)
    return []


def mutate_span(row, index, mutate):
    spans = list(apply_street_convention(row, row.gold.spans))
    spans[index : index + 1] = mutate(row, spans, index)
    return Parse(tuple(spans))


def mutate_randomly(row, rng):
    spans = apply_street_convention(row, row.gold.spans)
    index = rng.randrange(len(spans))
    mutations = [drop_span, relabel_as("attention"), relabel_as("subregion")]
    if index:
        mutations.append(merge_into_previous)
    if spans[index].end - spans[index].start > 2:
        mutations += [cut_end, cut_start]
    return mutate_span(row, index, rng.choice(mutations))


def list_tags(row):
    return [span.tag for span in apply_street_convention(row, row.gold.spans)]


def get_value(row, tag):
    return row.gold.components(row.raw).get(tag, "")


def has_adjacent_tags(row, first, second):
    return f" {first} {second} " in f" {' '.join(list_tags(row))} "


INJECTED_ERRORS = {
    "lower case": ("postcode", drop_span, lambda row: row.raw.islower()),
    "upper case": ("locality", relabel_as("venue"), lambda row: row.raw.isupper()),
    "no commas": ("locality", cut_start, lambda row: not re.search("[,\n]", row.raw)),
    "no postcode": ("locality", relabel_as("street"), lambda row: "postcode" not in list_tags(row)),
    "accents": ("locality", drop_span, lambda row: not row.raw.isascii()),
    "a trailing country": ("country", merge_into_previous, lambda row: list_tags(row)[-1] == "country"),
    "a word": ("street", cut_start, lambda row: re.search(r"\b(via|rue)\b", row.raw.lower())),
    "a hyphen": ("postcode", cut_end, lambda row: "-" in row.raw),
    "a full stop": ("street", split_span, lambda row: "." in row.raw),
    "four digits": ("postcode", relabel_as("unit"), lambda row: re.fullmatch(r"\d{4}", get_value(row, "postcode"))),
    "a spaced postcode": ("postcode", split_span, lambda row: " " in get_value(row, "postcode")),
    "a long town": ("locality", cut_end, lambda row: " " in get_value(row, "locality")),
    "number after street": (
        "house_number",
        merge_into_previous,
        lambda row: has_adjacent_tags(row, "street", "house_number"),
    ),
    "number first": ("street", relabel_as("venue"), lambda row: list_tags(row)[0] == "house_number"),
    "postcode last": ("locality", relabel_as("region"), lambda row: list_tags(row)[-1] == "postcode"),
    "one country": ("street", drop_span, lambda row: row.country == "FR"),
    "short addresses": ("locality", split_span, lambda row: len(row.raw.split()) <= 4),
    "every region": ("region", drop_span, lambda row: True),
    "two things at once": ("locality", drop_span, lambda row: row.country == "US" and "," in row.raw),
    "anything in lower case": (None, None, lambda row: row.raw.islower()),
}


@pytest.mark.parametrize("name", INJECTED_ERRORS)
def test_first_cause_matches_injected_error_rows(rows, name):
    tag, mutate, is_affected = INJECTED_ERRORS[name]
    rng = random.Random(name)
    injected = {index for index, row in enumerate(rows) if (not tag or tag in list_tags(row)) and is_affected(row)}
    parses = [mutate_randomly(row, rng) if rng.random() < 0.1 else row.gold for row in rows]
    for index in sorted(injected):
        row = rows[index]
        parses[index] = mutate_span(row, list_tags(row).index(tag), mutate) if tag else mutate_randomly(row, rng)
    assert len(injected) >= 0.05 * len(rows)

    explanation = explain_loss(rows, parses)
    top_cause = explanation.causes[0]
    for indices in (set(top_cause.rows), select_cause_rows(rows, top_cause)):
        assert len(indices & injected) >= 0.9 * max(len(indices), len(injected)), format_cause_title(top_cause)
    for cause in explanation.causes:
        assert set(cause.rows) <= select_cause_rows(rows, cause)
        assert cause.example in cause.rows


@pytest.mark.parametrize("rate", [0.03, 0.15, 0.5])
def test_causes_have_no_predicate_for_random_errors(rows, rate):
    for seed in range(3):
        rng = random.Random(seed)
        parses = [mutate_randomly(row, rng) if rng.random() < rate else row.gold for row in rows]
        assert [cause.trait for cause in explain_loss(rows, parses).causes] == [{}] * 5


def test_cause_has_no_predicate_for_errors_in_one_group():
    rows = make_synthetic_rows(1000, rows_per_group=50)
    parses = [mutate_span(row, 0, drop_span) if row.group == "g3" else row.gold for row in rows]
    (cause,) = explain_loss(rows, parses).causes
    assert (len(cause.rows), cause.trait) == (50, {})


def test_score_if_fixed_excludes_rows_with_other_errors():
    rows = make_synthetic_rows(100)
    parses = [row.gold for row in rows]
    for index in range(30):
        dropped_tags = {"locality", "house_number"} if index < 10 else {"locality"}
        parses[index] = Parse(tuple(span for span in rows[index].gold.spans if span.tag not in dropped_tags))
    causes = [(cause.faults, cause.new, cause.score_if_fixed) for cause in explain_loss(rows, parses).causes]
    assert causes == [
        ([(ErrorType("missed", "locality"), 30)], 30, pytest.approx(0.9)),
        ([(ErrorType("missed", "house_number"), 10)], 10, pytest.approx(0.7)),
    ]


@pytest.mark.parametrize(
    ("kind", "decoder_error_count", "expected_suffix"),
    [
        ("bundle", 1, "The model's own labels were already wrong in 64, so it needs training data."),
        ("bundle", 60, "The model's own labels were right in 60, so the decoder is at fault."),
        ("recorded", 0, "if fixed."),
    ],
)
def test_cause_summary_attributes_errors_by_undecoded_labels(kind, decoder_error_count, expected_suffix):
    rows = make_synthetic_rows(200)
    parses = [row.gold for row in rows]
    for index, row in enumerate(rows[:65]):
        spans = mutate_span(row, list_tags(row).index("street"), cut_end).spans
        parses[index] = Parse(spans, undecoded=row.gold.spans if index < decoder_error_count else None)
    assert format_cause_summary(explain_loss(rows, parses, kind).causes[0]).endswith(expected_suffix)


TEXT = "12 Mill Lane Stowe x"
LABELS = (Span("house_number", 0, 2), Span("street", 3, 12), Span("locality", 13, 18))
ROW = Row(TEXT, "US", Parse(LABELS))


@pytest.mark.parametrize(
    ("spans", "error_type", "expected_suffix"),
    [
        ([("street", 3, 12)], ("missed", "locality"), "locality 'Stowe' -> nothing"),
        ([("street", 3, 12), ("region", 13, 18)], ("became", "locality", "region"), "-> region 'Stowe'"),
        ([("street", 3, 18)], ("merged", "locality", "street"), "-> street 'Mill Lane Stowe'"),
        ([("street", 3, 7), ("locality", 8, 18)], ("cut_end", "street", "locality"), "locality 'Lane Stowe'"),
        ([("street", 8, 12), LABELS[2]], ("cut_start", "street"), "-> street 'Lane'"),
        ([LABELS[1], ("locality", 13, 15), ("locality", 16, 18)], ("split", "locality"), "locality 'we'"),
        ([LABELS[1], ("locality", 13, 20)], ("overran", "locality"), "-> locality 'Stowe x'"),
        ([*LABELS[1:], ("unit", 19, 20)], ("spurious", "unit"), "no label -> unit 'x'"),
    ],
)
def test_each_error_kind_yields_one_error_type(spans, error_type, expected_suffix):
    parse = Parse((LABELS[0], *(Span(*span) for span in spans)))
    assert list(get_error_types(ROW, parse)) == [ErrorType(*error_type)]
    assert format_error_example(ROW, parse, ErrorType(*error_type)).endswith(expected_suffix)


def test_split_street_has_no_error_against_folded_label():
    parts = Parse((LABELS[0], Span("street", 3, 7), Span("street_suffix", 8, 12), LABELS[2]))
    assert not get_error_types(ROW, parts)


_TAGS = st.sampled_from(["house_number", "street", "street_suffix", "locality"])


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.integers(0, 20), unique=True, max_size=8), st.data(), st.booleans())
def test_parse_has_error_type_iff_not_exact_match(offsets, data, by_value):
    offsets = sorted(offsets)
    spans = tuple(Span(data.draw(_TAGS), *pair) for pair in zip(offsets[::2], offsets[1::2], strict=False))
    unplaced = data.draw(st.lists(st.tuples(_TAGS, st.sampled_from(["stow", "9"])), max_size=int(by_value)))
    parse = Parse(spans, by_value=by_value, unplaced=tuple(unplaced))
    error_types = get_error_types(ROW, parse)
    assert bool(error_types) != is_exact_match(ROW, parse)
    for error_type in error_types:
        assert " -> " in format_error_example(ROW, parse, error_type)
