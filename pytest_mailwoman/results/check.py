"""The result of one check. This module has no heavy imports, so an idle xdist worker uses little memory."""

from copy import replace
from typing import Any, Literal

import msgspec

CheckOutcome = Literal["pass", "fail", "insufficient_evidence", "finding"]

CheckRole = Literal["requirement", "condition", "report"]
"""A requirement is decided on an interval, a condition is a boolean, and a report does not affect the verdict."""


class CheckResult(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    outcome: CheckOutcome
    role: CheckRole
    estimate: float | None = None
    lower: float | None = None
    upper: float | None = None
    threshold: float | None = None
    is_difference: bool = False
    """Whether the four values above are the candidate's score minus the baseline's."""
    candidate: float | None = None
    baseline: float | None = None
    """Each model's score on the check's rows."""
    rows: int = 0
    groups: int = 0
    effective_groups: int | None = None
    """The effective sample size of `plain` if the outcomes are correlated within towns, and otherwise None."""
    more_groups: int | None = None
    """An estimate of the additional groups that give a 50% probability of deciding the check."""
    reason: str = ""
    """Why the check did not pass, and the remedy."""
    purpose: str = ""
    """The spec's `reason` for the threshold."""
    lines: tuple[str, ...] = ()
    """Additional human-readable lines, displayed in a fixed-width font."""
    details: dict[str, Any] = {}
    """A serialized struct that only the check's type reads. See `with_details`."""
    set_apart: dict[str, int] = {}
    """The number of selected rows that are excluded, by reason."""
    ran: bool = True
    stops_run: bool = False
    """Whether something other than the models is broken, so the run shows no results and records no look."""
    plain: tuple[float, float] | None = None
    """The unadjusted interval at the spec's confidence. `lower` and `upper` decide the outcome, and may be wider."""
    alert: str = ""
    """A message that is displayed before all other results of the run."""
    brief: str = ""
    """A short status of a result that is not new. The reports collapse checks that have the same `brief`."""
    newly_broken: bool = False
    """Whether this is a curated example that only the baseline parses correctly. The reports list it first."""

    def with_details(self, details: object) -> CheckResult:
        return replace(self, details=msgspec.json.decode(msgspec.json.encode(details)))

    def details_as[T](self, form: type[T]) -> T | None:
        """Convert `details` to `form`. Return None if the check ended before it had details of that type."""
        try:
            return msgspec.convert(self.details, form) if self.details else None
        except msgspec.ValidationError:
            return None

    @property
    def decides(self) -> bool:
        return self.role != "report"
