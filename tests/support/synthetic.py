"""Generate any number of labelled rows, with noisy predictions for both models."""

import random

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.scoring.outcomes import score_parses

TAG_ORDERS = (
    ("house_number", "street", "locality", "region", "postcode"),
    ("street", "house_number", "postcode", "locality"),
    ("postcode", "locality", "house_number", "street"),
    ("venue", "house_number", "street", "unit", "locality", "country"),
)


def make_synthetic_rows(row_count, rows_per_group=1, seed=0):
    """Return labelled rows with two-word components. A group's rows share their tag order, separator and case."""
    rng = random.Random(seed)
    rows = []
    for number in range(row_count):
        if number % rows_per_group == 0:
            order, separator = rng.choice(TAG_ORDERS), rng.choice([", ", ", ", " "])
            convert_case, country = rng.choice([str, str, str.lower, str.upper]), rng.choice(["US", "NO"])
        raw, spans = "", []
        for tag in order:
            raw += separator * bool(raw)
            value = f"{tag.title()[:4]} N{number}"
            spans.append(Span(tag, len(raw), len(raw) + len(value)))
            raw += value
        group = f"g{number // rows_per_group}"
        rows.append(Row(convert_case(raw), country, Parse(tuple(spans)), group=group, street_convention="split"))
    return rows


def perturb_labels(row, rng):
    """Return the row's labels with one span dropped, retagged, or truncated to its first word."""
    spans = list(row.gold.spans)
    index = rng.randrange(len(spans))
    tag, start, end = spans[index]
    spans[index : index + 1] = rng.choice(
        [[], [Span("venue" if tag == "street" else "street", start, end)], [Span(tag, start, min(start + 4, end))]]
    )
    return Parse(tuple(spans))


def make_noisy_predictions(rows, error_rate, seed):
    """Return predictions that are incorrect on whole groups, each with probability `error_rate(row)`."""
    rng, draw_by_group = random.Random(seed), {}
    return [
        perturb_labels(row, rng) if draw_by_group.setdefault(row.group, rng.random()) < error_rate(row) else row.gold
        for row in rows
    ]


def make_noisy_outcomes(rows, candidate=lambda row: 0.1, baseline=lambda row: 0.1, seed=0):
    return score_parses(
        rows,
        make_noisy_predictions(rows, candidate, 2 * seed + 1),
        make_noisy_predictions(rows, baseline, 2 * seed + 2),
    )


def to_bio_labels(row, parse):
    """Return one BIO label per word, in seqeval's format."""
    labels, offset = [], 0
    for word in row.raw.split(" "):
        span = next((span for span in parse.spans if span.start <= offset < span.end), None)
        labels.append("O" if span is None else f"{'B' if span.start == offset else 'I'}-{span.tag}")
        offset += len(word) + 1
    return labels
