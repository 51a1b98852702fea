"""The schema of `diagnosis.json`: the losses of a run and their causes."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from pytest_mailwoman.results.verdict import DroppedTag, SliceScore
from pytest_mailwoman.scoring.calibration import Calibration
from pytest_mailwoman.scoring.components import BucketCounts, ComponentMetrics, PairedMetric
from pytest_mailwoman.scoring.span_errors import ErrorType


class ComponentLoss(msgspec.Struct, frozen=True):
    id: str
    tag: str
    f1: PairedMetric
    accepted: str | None

    @property
    def is_significant(self) -> bool:
        return self.f1.upper < 0


class PatternLoss(msgspec.Struct, frozen=True):
    select: dict[str, str]
    """The pattern in the syntax of a task's `select:`."""
    score: SliceScore
    more_missed: dict[str, int]
    """The candidate's additional false negatives on these rows, by tag."""
    countries: dict[str, int]
    """The number of lost rows, by country."""


class ErrorCause(msgspec.Struct, frozen=True, kw_only=True):
    """A cluster of incorrect rows that share an error type or a slice predicate."""

    faults: Sequence[tuple[ErrorType, int]]
    """Each error type with its row count, most frequent first."""
    trait: dict[str, list[str]]
    """The slice predicate that separates these rows from most correct rows, as `select` keys. May be empty."""
    select: dict[str, Any]
    """A task's `select:` that matches all of these rows, and similar correct rows."""
    among_right: float
    """The rate of correct rows that `select` also matches, estimated from a sample."""
    rows: Sequence[int]
    """Zero-based indices in `outcomes.jsonl`. A row with two error types can belong to two causes."""
    new: int
    """The number of `rows` on which the baseline is correct."""
    in_decoding: int | None
    """The number of `rows` whose undecoded token labels are correct. None if the parser exposes no token labels."""
    score_if_fixed: float
    """The candidate's score without these errors. For a gain, the baseline's."""
    is_gain: bool
    """Whether these are the baseline's errors, on rows where the candidate is correct."""
    example: int
    shown: str
    """The text of the `example` row, with its error."""


class ErrorExplanation(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    """A check and a measured loss or gain can have the same id. `of` distinguishes them."""
    of: Literal["check", "loss", "gain"]
    rows: Sequence[int]
    """All rows to explain: the incorrect, lost or won rows."""
    causes: Sequence[ErrorCause]
    """The largest causes, in descending order of size."""

    def count_unexplained_rows(self, causes: Sequence[ErrorCause]) -> int:
        """Count the `rows` that belong to none of `causes`."""
        return len(set(self.rows).difference(*(cause.rows for cause in causes)))


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    components: Sequence[ComponentMetrics] = ()
    """Metrics on the holdout set."""
    with_adversarial: Sequence[ComponentMetrics] = ()
    """Metrics on the holdout set plus the adversarial rows. Empty if there are no adversarial rows."""
    component_losses: Sequence[ComponentLoss] = ()
    """Significant losses first, and then in descending order of size."""
    dropped_tags: Sequence[DroppedTag] = ()
    buckets: Sequence[BucketCounts] = ()
    patterns: Sequence[PatternLoss] = ()
    patterns_tried: int = 0
    borderline: Sequence[str] = ()
    unmatched_acceptances: Sequence[str] = ()
    """The ids in the spec's `accepted_losses` that match no measured loss."""
    calibration: dict[str, Calibration] = {}
    """Keyed by `candidate` and `baseline`, for each model that reports confidences."""
    notes: Sequence[str] = ()
    explanations: Sequence[ErrorExplanation] = ()

    def find_explanation(self, id: str, of: str) -> ErrorExplanation | None:
        return next((item for item in self.explanations if (item.id, item.of) == (id, of)), None)
