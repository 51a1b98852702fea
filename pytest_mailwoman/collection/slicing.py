"""Select the rows of every check, `plan`, `coverage` and report, and count the excluded rows by reason."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from pytest_mailwoman.base.arrays import IndexArray, Mask, build_mask
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.rows import (
    REASON_NO_LABELS,
    REASON_PLACEHOLDER_COORDINATE,
    REASON_UNLABELLED_WORDS,
    REASON_VALUE_NOT_IN_TEXT,
    Collection,
    FacetIndex,
    Row,
    find_first_row,
)

RequiredRowData = Literal["labels", "point", "text"]
"""What a row needs in order to be evaluated: complete labels, a coordinate, or only its text."""

MAX_EXCLUDED_RATE = 0.05
"""The fraction of a country's rows that may be excluded for undeclared reasons."""

_ADVICE_BY_UNDECLARED_REASON = {
    REASON_VALUE_NOT_IN_TEXT: "Correct the labels, or mark the rows `partial`.",
    REASON_UNLABELLED_WORDS: "Label the words, mark the rows `partial`, or say that they are meant to be "
    "(`complete: true` under `collection`, or `--complete` on import).",
    REASON_NO_LABELS: "Label the rows, or mark them `partial`.",
    REASON_PLACEHOLDER_COORDINATE: "Correct the coordinates, or remove them.",
}
"""The remedy for each exclusion reason that was detected rather than declared by the user."""


class RowSelector(Protocol):
    """The interface of `spec.selector.Selector`, which is in a higher layer."""

    @property
    def country(self) -> tuple[str, ...]: ...
    @property
    def has(self) -> tuple[str, ...]: ...
    def given(self) -> dict[str, Any]: ...
    def mask(self, index: FacetIndex) -> Mask: ...
    def apart(self, index: FacetIndex) -> dict[str, Mask]: ...
    def named(self, index: FacetIndex) -> Iterator[tuple[str, Mask]]: ...
    def named_to_leave_out(self, index: FacetIndex) -> Iterator[tuple[str, Mask]]: ...


@dataclass(frozen=True, eq=False)
class Slice:
    index: FacetIndex
    selector: RowSelector
    row_indices: IndexArray
    """The indices of the included rows in the collection."""
    required_data: RequiredRowData
    countries: tuple[str, ...]
    """The countries that the selector names."""
    excluded_counts: dict[str, int]
    """By reason, the number of rows that match the selector but are excluded."""
    missing_rows_blocker: str | None
    """Set if there can be no score, because the slice or a value that the selector names has no rows."""
    exclusion_blocker: str | None
    """Set if the score is unreliable, because a country's undeclared exclusions exceed `MAX_EXCLUDED_RATE`."""

    @property
    def rows(self) -> list[Row]:
        return self.index.get_rows(self.row_indices)

    @property
    def blocker(self) -> str | None:
        return self.exclusion_blocker or self.missing_rows_blocker


def select_slice(
    collection: Collection,
    selector: RowSelector,
    required_data: RequiredRowData = "labels",
    filter_indices: Callable[[IndexArray], IndexArray] | None = None,
) -> Slice:
    """Return the rows that match `selector` and have `required_data`. Cached, unless `filter_indices` narrows them."""
    row_slice: Slice | None = None if filter_indices else collection.slice_cache.get((selector, required_data))
    if row_slice:
        return row_slice
    index = collection.index
    included = selector.mask(index)
    excluded: dict[str, Mask] = {}
    missing_data = {} if required_data == "text" else index.build_masks_by_value(f"lacking {required_data}")
    for reason, mask in (selector.apart(index) | missing_data).items():  # a row counts under its first reason
        if (matches := included & mask).any():
            excluded[reason] = matches
            included = included & ~mask
    exclusion_blocker = _find_exclusion_blocker(collection, included, excluded)
    if filter_indices:
        included = build_mask(filter_indices(np.flatnonzero(included)), len(included))
    row_slice = Slice(
        index=index,
        selector=selector,
        required_data=required_data,
        countries=selector.country,
        row_indices=np.flatnonzero(included),
        excluded_counts={reason: int(mask.sum()) for reason, mask in excluded.items()},
        missing_rows_blocker=_find_missing_rows_blocker(collection, selector, included),
        exclusion_blocker=exclusion_blocker,
    )
    if not filter_indices:
        collection.slice_cache[selector, required_data] = row_slice
    return row_slice


def _find_missing_rows_blocker(collection: Collection, selector: RowSelector, included: Mask) -> str | None:
    """Return a blocker if the slice is empty or lacks a value that `selector` names, which would change the metric."""
    missing = [name for name, mask in selector.named(collection.index) if not (included & mask).any()]
    if missing:
        return f"The collection has no rows for {', '.join(sorted(missing))} that count towards it. Add some."
    unknown = [name for name, mask in selector.named_to_leave_out(collection.index) if not mask.any()]
    if unknown:  # a misspelt name would leave its rows in the score
        return f"`not` names {', '.join(sorted(unknown))}, of which there are no rows. Correct or remove it."
    return None if included.any() else "No row of the collection counts towards it. Add some."


def _find_exclusion_blocker(collection: Collection, included: Mask, excluded: dict[str, Mask]) -> str | None:
    """Return a blocker for the first country whose undeclared exclusions exceed `MAX_EXCLUDED_RATE`, or None."""
    undeclared = {reason: mask for reason, mask in excluded.items() if reason in _ADVICE_BY_UNDECLARED_REASON}
    if not undeclared:
        return None
    index = collection.index
    is_excluded = np.logical_or.reduce(list(undeclared.values()))
    for country, count in sorted(Counter(row.country for row in index.get_rows(is_excluded)).items()):
        in_country = index.build_mask("country", [country])
        total = count + int((included & in_country).sum())
        if count > MAX_EXCLUDED_RATE * total:
            reason = max(undeclared, key=lambda reason: int((undeclared[reason] & in_country).sum()))
            first_row = find_first_row(index.get_rows(undeclared[reason] & in_country))
            advice = _ADVICE_BY_UNDECLARED_REASON[reason]
            return (
                f"{count:,} of its {format_count(total, 'row')} in {country} were left out, which is over "
                f"{MAX_EXCLUDED_RATE:.0%}. Most have {reason} (first at {first_row.where}). {advice}"
            )
    return None
