"""Serialize parses for check details, and format them for the terminal: side by side, or as a table of tokens."""

from collections.abc import Container, Iterable, Iterator, Mapping

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.base.text import escape_control_characters, format_columns
from pytest_mailwoman.parsers.bundle import ParseTrace

TagValuePairs = Iterable[tuple[str, str]]
SerializedParse = list[tuple[str, str, int | None, int | None]]


def serialize_parse(text: str, parse: Parse) -> SerializedParse:
    """Return (tag, value, start, end) for each component. An unaligned value has None for both offsets."""
    aligned: SerializedParse = [(tag, text[start:end], start, end) for tag, start, end in parse.spans]
    return aligned + [(tag, value, None, None) for tag, value in parse.unplaced]


def deserialize_parse(items: SerializedParse) -> Parse:
    spans = tuple(Span(tag, start, end) for tag, _, start, end in items if start is not None and end is not None)
    return Parse(spans, unplaced=tuple((tag, value) for tag, value, start, _ in items if start is None))


def get_tag_values(items: SerializedParse) -> list[tuple[str, str]]:
    return [(tag, value) for tag, value, _, _ in items]


def collect_values_by_tag(values: TagValuePairs) -> dict[str, list[str]]:
    values_by_tag: dict[str, list[str]] = {}
    for tag, value in values:
        values_by_tag.setdefault(tag, []).append(value)
    return values_by_tag


def format_parse_comparison(parses: Mapping[str, TagValuePairs], marked_tags: Container[str] = ()) -> list[str]:
    """Format a table with a column for each parse and a line for each tag, with `!` before `marked_tags`."""
    columns = [collect_values_by_tag(values) for values in parses.values()]
    lines = [
        ["!" if tag in marked_tags else " ", tag, *(" | ".join(column.get(tag, "-")) for column in columns)]
        for tag in dict.fromkeys(tag for column in columns for tag in column)
    ]
    return format_columns([[" ", "", *parses], *lines])


def format_token_table(text: str, trace: ParseTrace) -> Iterator[str]:
    if trace.text != text:
        yield escape_control_characters(f"read as: {trace.text}")
    if trace.system:
        yield f"conventions applied: {trace.system.upper()}"
    rows = [["token", "id", "at", "bare label", "label", "probability", "channels"]]
    for token in trace.tokens:
        label = token.label if token.label == token.argmax_label else f"{token.label} *"
        channels = [f"{name}[{' '.join(f'{value:.2g}' for value in data)}]" for name, data in token.features.items()]
        cells = [token.piece, str(token.id), f"{token.start}-{token.end}", token.argmax_label, label]
        rows.append([*cells, f"{token.probability:.3f}", " ".join(channels)])
    yield from format_columns(rows)
    if any(token.argmax_label != token.label for token in trace.tokens):
        yield "* decoding changed the model's own label"
    yield ""


def format_span_table(text: str, parse: Parse) -> list[str]:
    confidences = [f"{confidence:.3f}" for confidence in parse.confidences] or ["-"] * len(parse.spans)
    rows = [
        [tag, text[start:end], f"{start}-{end}", confidence]
        for (tag, start, end), confidence in zip(parse.spans, confidences, strict=True)
    ]
    rows += [[tag, value, "-", "-"] for tag, value in parse.unplaced]
    return format_columns([["span", "value", "at", "confidence"], *rows]) if rows else ["no spans"]
