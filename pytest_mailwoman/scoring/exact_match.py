"""Exact match: every tag and boundary equals the labels, with no missing or extra span.

`docs/reference/scoring.md` gives the normalisation rules.
"""

from collections.abc import Collection, Hashable, Sequence

import msgspec

from pytest_mailwoman.address.alignment import extract_alphanumerics, fold_for_comparison, is_blank
from pytest_mailwoman.address.spans import STREET_TAGS, Parse, Span
from pytest_mailwoman.collection.rows import Row


def is_exact_match(row: Row, parse: Parse) -> bool:
    return parse is row.gold or is_same_parse(row.raw, row.gold, parse, folded=row.folded)


def get_compared_tags(tags: Collection[str], *, folded: bool) -> Collection[str]:
    """Return `tags`, plus every street tag if streets are `folded` and `tags` contains one."""
    return {*tags, *STREET_TAGS} if folded and not STREET_TAGS.isdisjoint(tags) else tags


def is_exact_match_on_tags(tags: Collection[str], row: Row, parse: Parse) -> bool:
    """Return whether `parse` is an exact match when all tags other than `tags` are ignored."""
    tags = get_compared_tags(tags, folded=row.folded)

    def filter_tags(full_parse: Parse) -> Parse:
        spans = tuple(span for span in full_parse.spans if span.tag in tags)
        unaligned_values = tuple(pair for pair in full_parse.unplaced if pair[0] in tags)
        return msgspec.structs.replace(full_parse, spans=spans, unplaced=unaligned_values)

    return is_same_parse(row.raw, filter_tags(row.gold), filter_tags(parse), folded=row.folded)


def is_same_parse(text: str, first: Parse, second: Parse, *, folded: bool) -> bool:
    """Return whether two parses of `text` are equal: by value if either lacks offsets, and otherwise by offsets."""
    if first.spans == second.spans and first.unplaced == second.unplaced:
        return True
    by_value, normalised = first.by_value or second.by_value, first.normalised or second.normalised
    first_keys = build_comparison_keys(text, first, folded=folded, by_value=by_value, normalised=normalised)
    return first_keys == build_comparison_keys(text, second, folded=folded, by_value=by_value, normalised=normalised)


def build_comparison_keys(
    text: str, parse: Parse, *, folded: bool, by_value: bool, normalised: bool = False
) -> Sequence[tuple[Hashable, ...]]:
    """Return the sorted keys on which parses are compared: (tag, value) if `by_value`, and otherwise spans."""
    spans: Sequence[Span] = fold_streets(text, parse.spans) if folded else parse.spans
    if not by_value:
        return spans
    if normalised:
        spans = fold_units(text, spans)
    pairs = [(tag, text[start:end]) for tag, start, end in spans]
    return sorted([(tag, normalize_component_value(value, normalised)) for tag, value in (*pairs, *parse.unplaced)])


def normalize_component_value(value: str, normalised: bool) -> str:
    """Fold `value` for comparison. If the parser's values are `normalised`, remove punctuation too."""
    if normalised and (alphanumerics := extract_alphanumerics(value)):
        return alphanumerics
    return fold_for_comparison(value)


def fold_units(text: str, spans: Sequence[Span]) -> list[Span]:
    """Merge adjacent units. libpostal returns a floor, a staircase and a door as separate spans."""
    merged: list[Span] = []
    for span in spans:
        follows_unit = merged and merged[-1].tag == span.tag == "unit"
        if follows_unit and not extract_alphanumerics(text[merged[-1].end : span.start]):
            merged[-1] = merged[-1]._replace(end=span.end)
        else:
            merged.append(span)
    return merged


def fold_streets(text: str, spans: tuple[Span, ...]) -> tuple[Span, ...]:
    """Merge street parts that only whitespace separates into one `street`."""
    if not can_fold_streets(spans):
        return spans
    merged: list[Span] = []
    for span in spans:
        if span.tag not in STREET_TAGS:
            merged.append(span)
            continue
        follows_street = merged and merged[-1].tag == "street" and merged[-1].end <= span.start
        if follows_street and is_blank(text[merged[-1].end : span.start]):
            merged[-1] = Span("street", merged[-1].start, span.end)
        else:
            merged.append(Span("street", span.start, span.end))
    return tuple(merged)


def can_fold_streets(spans: Sequence[Span]) -> bool:
    """Return whether `fold_streets` would change `spans` for any text."""
    previous_tag = ""
    for span in spans:
        tag = span[0]
        if tag in STREET_TAGS and (tag != "street" or previous_tag == "street"):
            return True
        previous_tag = tag
    return False
