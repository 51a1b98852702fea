"""Merge a ledger's attempts into looks, and find the misses that no approval has closed."""

from collections.abc import Container
from functools import cached_property

from pytest_mailwoman.gate.digests import PREDICTIONS_KEY
from pytest_mailwoman.gate.ledger import AttemptEntry, LedgerContents, ModelRecord


class RecordedLook:
    """The attempts that are one look: a partial and a full run, or the same predictions under two versions."""

    def __init__(self, first: AttemptEntry):
        self.first, self.attempts = first, [first]

    def matches_attempt(self, attempt: AttemptEntry) -> bool:
        """Return whether `attempt` has the same rows and model or predictions, and contradicts no digest."""
        if (attempt.rows, attempt.selection) != (self.first.rows, self.first.selection):
            return False
        candidate, baseline = attempt.candidate, attempt.baseline
        for other in self.attempts:
            if candidate.find_conflicts(other.candidate) or (baseline and baseline.find_conflicts(other.baseline)):
                return False
        return any(is_same_model(candidate, other.candidate) for other in self.attempts)

    @property
    def summary(self) -> AttemptEntry:
        """The first approval if there is one, or else the first attempt."""
        return next((attempt for attempt in self.attempts if attempt.approved), self.first)

    def find_approval(self, attempt: AttemptEntry) -> AttemptEntry | None:
        """Return the approval under the spec, the look's number and the penalties of `attempt`, if there is one."""
        terms = attempt.spec, attempt.number, attempt.penalized_groups
        approvals = (other for other in self.attempts if other.approved)
        return next((other for other in approvals if (other.spec, other.number, other.penalized_groups) == terms), None)

    def list_misses(self) -> list[AttemptEntry]:
        """Return the attempts under a spec that have no approval."""
        return [attempt for attempt in self.attempts if attempt.spec and not self.find_approval(attempt)]


class Timeline:
    """A ledger's looks before `end_time`, by default all, as they bear on the spec with this name and path."""

    def __init__(self, contents: LedgerContents, spec_name: str, spec_path: str, end_time: str | None = None):
        self._contents, self._spec_name, self._spec_path = contents, spec_name, spec_path
        self._attempts = [attempt for attempt in contents.attempts if end_time is None or attempt.time < end_time]
        self.rows_ids = {attempt.rows for attempt in self._attempts}
        self.looks: list[RecordedLook] = []
        """Ordered by their first attempts."""
        for attempt in self._attempts:
            if look := self.find_look(attempt):
                look.attempts.append(attempt)
            else:
                self.looks.append(RecordedLook(attempt))

    def truncate_at(self, end_time: str) -> Timeline:
        return Timeline(self._contents, self._spec_name, self._spec_path, end_time)

    def find_look(self, attempt: AttemptEntry) -> RecordedLook | None:
        return next((look for look in self.looks if look.matches_attempt(attempt)), None)

    @cached_property
    def open_misses(self) -> list[AttemptEntry]:
        """The spec's misses that no approval has closed. A merge can add some that are older than an approval."""
        approvals = [attempt for attempt in self._attempts if attempt.approved and self._is_for_spec(attempt)]
        closed_ids = {id for approval in approvals for id in approval.closes or ()}
        closed_time = max((approval.time for approval in approvals if approval.closes is None), default="")
        misses = (miss for look in self.looks for miss in look.list_misses() if self._is_for_spec(miss))
        return [miss for miss in misses if miss.time > closed_time and miss.id not in closed_ids]

    def list_counted_looks(self, overlapping_rows_ids: Container[str]) -> list[RecordedLook]:
        """Return the looks at `overlapping_rows_ids`, and those that have an open miss."""
        miss_ids = {miss.id for miss in self.open_misses}
        return [
            look
            for look in self.looks
            if look.first.rows in overlapping_rows_ids or any(attempt.id in miss_ids for attempt in look.attempts)
        ]

    def list_candidate_misses(self, candidate_id: str) -> list[AttemptEntry]:
        """Return all misses of one candidate, under any spec."""
        return [miss for look in self.looks if look.first.candidate.id == candidate_id for miss in look.list_misses()]

    def list_approved_candidates(self, baseline: ModelRecord | None, own_ids: Container[str]) -> tuple[str, ...]:
        """Return the ids of the candidates, other than `own_ids`, that were approved against `baseline`."""
        approvals = (item for item in self._attempts if item.approved and is_same_model(item.baseline, baseline))
        return tuple(dict.fromkeys(item.candidate.id for item in approvals if item.candidate.id not in own_ids))

    def _is_for_spec(self, attempt: AttemptEntry) -> bool:
        spec = self._contents.specs.get(attempt.spec)
        return attempt.file == self._spec_path or (spec is not None and spec.name == self._spec_name)


def is_same_model(first: ModelRecord | None, second: ModelRecord | None) -> bool:
    """Return whether both records exist, and have the same hash or the same predictions."""
    if not (first and second):
        return False
    return first.id == second.id or first.digests.get(PREDICTIONS_KEY, "") == second.digests.get(PREDICTIONS_KEY)
