"""Paired outcomes: whether the candidate and the baseline are correct on each row."""

from collections.abc import Callable, Iterable, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base.arrays import IndexArray, Mask, factorize_codes, find_unique_values
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.collection.slicing import Slice
from pytest_mailwoman.collection.towns import compute_town_codes
from pytest_mailwoman.scoring.exact_match import is_exact_match, is_same_parse
from pytest_mailwoman.scoring.span_errors import RowErrorSummaries, summarize_parse_errors

ChangeKind = Literal["lost", "won", "both wrong", "agree against label"]
MISSING_INDEX = -1


@dataclass(frozen=True)
class PairedOutcomes:
    """Whether each model succeeded on each row, by any criterion: exact match, a relation or a distance."""

    rows: NDArray[np.object_]
    row_indices: IndexArray
    """Each row's index in its `Collection`, or `MISSING_INDEX` if it is not from one."""
    candidate: Mask
    baseline: Mask
    groups: NDArray[np.intp]
    countries: NDArray[np.str_]
    towns: IndexArray
    """Each row's code from `compute_town_codes`."""

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Row],
        candidate: Iterable[bool],
        baseline: Iterable[bool],
        *,
        row_indices: IndexArray | None = None,
    ) -> PairedOutcomes:
        return cls(
            np.fromiter(rows, object, len(rows)),
            np.full(len(rows), MISSING_INDEX) if row_indices is None else row_indices,
            np.fromiter(candidate, bool, len(rows)),
            np.fromiter(baseline, bool, len(rows)),
            factorize_codes([row.group for row in rows]),
            np.array([row.country for row in rows], dtype="U2"),
            compute_town_codes(rows),
        )

    @classmethod
    def from_slice(cls, row_slice: Slice, candidate: Iterable[bool], baseline: Iterable[bool]) -> PairedOutcomes:
        return cls.from_rows(row_slice.rows, candidate, baseline, row_indices=row_slice.row_indices)

    def replace_outcomes(self, candidate: Iterable[bool], baseline: Iterable[bool]) -> PairedOutcomes:
        """Return the same rows with the outcomes of another criterion."""
        masks = np.fromiter(candidate, bool, len(self)), np.fromiter(baseline, bool, len(self))
        return PairedOutcomes(self.rows, self.row_indices, *masks, self.groups, self.countries, self.towns)

    def swap_models(self) -> PairedOutcomes:
        return replace(self, candidate=self.baseline, baseline=self.candidate)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, mask: Mask) -> PairedOutcomes:
        return self.take_rows(np.flatnonzero(mask))

    def take_rows(self, positions: NDArray[np.intp]) -> PairedOutcomes:
        return PairedOutcomes(
            self.rows[positions],
            self.row_indices[positions],
            self.candidate[positions],
            self.baseline[positions],
            self.groups[positions],
            self.countries[positions],
            self.towns[positions],
        )

    def filter_rows(self, predicate: Callable[[Row], bool]) -> PairedOutcomes:
        return self[np.fromiter(map(predicate, self.rows), bool, len(self))]

    @property
    def strata(self) -> IndexArray:
        """A small integer for each row's country."""
        country_codes = self.countries.astype("U2").view(np.int64)
        return np.searchsorted(find_unique_values(country_codes), country_codes)

    @property
    def difference(self) -> NDArray[np.int8]:
        """1 for a win, -1 for a loss and 0 for a tie."""
        return self.candidate.astype(np.int8) - self.baseline.astype(np.int8)


@dataclass(frozen=True)
class ExactMatchOutcomes:
    """Exact-match outcomes on the collection's completely labelled rows. The lists are parallel."""

    rows: list[Row]
    candidate: list[Parse]
    baseline: list[Parse]
    exact: PairedOutcomes
    holdout: PairedOutcomes
    """`exact` without the adversarial rows and those seen in training."""

    @cached_property
    def error_summaries(self) -> tuple[RowErrorSummaries, RowErrorSummaries]:
        """The error summaries of the candidate's parses and of the baseline's."""
        return (
            summarize_parse_errors(self.rows, self.candidate, np.flatnonzero(~self.exact.candidate)),
            summarize_parse_errors(self.rows, self.baseline, np.flatnonzero(~self.exact.baseline)),
        )

    @cached_property
    def indices_by_change(self) -> dict[ChangeKind, list[int]]:
        """The indices of the rows on which either model is incorrect, by kind of change."""
        exact = self.exact
        indices: dict[ChangeKind, list[int]] = {kind: [] for kind in get_args(ChangeKind)}
        indices["lost"] = np.flatnonzero(exact.difference < 0).tolist()
        indices["won"] = np.flatnonzero(exact.difference > 0).tolist()
        for index in np.flatnonzero(~(exact.candidate | exact.baseline)).tolist():
            row, candidate, baseline = self.rows[index], self.candidate[index], self.baseline[index]
            is_same = is_same_parse(row.raw, candidate, baseline, folded=row.folded)
            indices["agree against label" if is_same else "both wrong"].append(index)
        return indices

    def find_positions(self, row_indices: IndexArray) -> IndexArray:
        """Map collection indices to positions in `rows`. A row without complete labels gets `MISSING_INDEX`."""
        return self._positions_by_row_index[row_indices.clip(max=len(self._positions_by_row_index) - 1)]

    @cached_property
    def _positions_by_row_index(self) -> IndexArray:
        """A lookup table. Its last element, `MISSING_INDEX`, serves the index -1 and every index past the last row."""
        scored_indices = self.exact.row_indices
        positions = np.full(scored_indices.max(initial=MISSING_INDEX) + 2, MISSING_INDEX)
        positions[scored_indices] = np.arange(len(scored_indices))
        return positions


def classify_change(is_candidate_correct: bool, is_baseline_correct: bool) -> ChangeKind:
    """Classify a row on which at least one model is incorrect."""
    return "lost" if is_baseline_correct else "won" if is_candidate_correct else "both wrong"


def score_parses(
    rows: list[Row], candidate: list[Parse], baseline: list[Parse], row_indices: IndexArray | None = None
) -> ExactMatchOutcomes:
    """Compare both models' parses with the labels. `row_indices` defaults to the positions in `rows`."""
    exact = PairedOutcomes.from_rows(
        rows,
        map(is_exact_match, rows, candidate, strict=True),
        map(is_exact_match, rows, baseline, strict=True),
        row_indices=np.arange(len(rows)) if row_indices is None else row_indices,
    )
    is_holdout = np.array([row.decides for row in rows], bool)
    return ExactMatchOutcomes(rows, candidate, baseline, exact, exact if is_holdout.all() else exact[is_holdout])
