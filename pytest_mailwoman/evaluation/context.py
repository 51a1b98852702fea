"""Provide the spec, collection, models and predictions that a check reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import Slice, select_slice
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model, ParserInput
from pytest_mailwoman.scoring.exact_match import is_exact_match_on_tags
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes, PairedOutcomes, score_parses
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.spec.selector import Selector


class PairedPredictions(NamedTuple):
    candidate: list[Parse]
    baseline: list[Parse]


def iter_inputs(rows: Iterable[Row]) -> Iterable[ParserInput]:
    return (ParserInput(row.raw, row.country) for row in rows)


@dataclass(frozen=True)
class Evaluation:
    """Two models on one collection: everything that a check may read in `measure`."""

    spec: Spec
    collection: Collection
    candidate: Model
    baseline: Model
    predictor: Predictor

    @property
    def descriptive_test(self) -> ThresholdTest:
        """The test for intervals that only describe. It is not adjusted for looks or for other checks."""
        return ThresholdTest(self.spec.alpha, 1, self.spec.count_groups_once)

    @property
    def has_recorded_model(self) -> bool:
        """Whether either model is recorded predictions, which cover only the recorded inputs."""
        return "recorded" in (self.candidate.kind, self.baseline.kind)

    def predict(self, inputs: Sequence[ParserInput], *, bypass_cache: bool = False) -> PairedPredictions:
        baseline = self.predictor.predict(self.baseline, inputs, bypass_cache=bypass_cache)
        return PairedPredictions(self.predictor.predict(self.candidate, inputs, bypass_cache=bypass_cache), baseline)

    @cached_property
    def outcomes(self) -> ExactMatchOutcomes:
        """Both models' parses and exact-match outcomes on the completely labelled rows."""
        rows = self.collection.complete_rows
        row_indices = np.flatnonzero([not row.partial for row in self.collection.rows])
        return score_parses(rows, *self.predict(list(iter_inputs(rows))), row_indices)

    def score_slice(self, selector: Selector, tags: Sequence[str] = ()) -> PairedOutcomes:
        """Return the exact-match outcomes of the holdout rows that `selector` matches, on `tags` or all tags."""
        outcomes = self.outcomes
        positions = outcomes.find_positions(select_slice(self.collection, selector).row_indices)
        paired = outcomes.exact.take_rows(positions)
        if not tags:
            return paired
        candidate, baseline = (
            [is_exact_match_on_tags(tags, outcomes.rows[index], parses[index]) for index in positions.tolist()]
            for parses in (outcomes.candidate, outcomes.baseline)
        )
        return paired.replace_outcomes(candidate, baseline)

    def find_nonempty_parses(self, row_slice: Slice) -> PairedOutcomes:
        """Return whether each model's parse of each row of `row_slice` is non-empty."""
        if row_slice.required_data == "labels":
            return self._nonempty_parses.take_rows(self.outcomes.find_positions(row_slice.row_indices))
        return self.find_nonempty_parses_for_rows(row_slice.rows)

    def find_nonempty_parses_for_rows(self, rows: Sequence[Row]) -> PairedOutcomes:
        return PairedOutcomes.from_rows(rows, *map(_iter_nonempty_flags, self.predict(list(iter_inputs(rows)))))

    @cached_property
    def _nonempty_parses(self) -> PairedOutcomes:
        outcomes = self.outcomes
        return outcomes.exact.replace_outcomes(*map(_iter_nonempty_flags, (outcomes.candidate, outcomes.baseline)))


def _iter_nonempty_flags(parses: Sequence[Parse]) -> Iterable[bool]:
    return (not parse.is_empty for parse in parses)
