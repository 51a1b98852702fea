"""Count and record looks at the holdout set. The k-th look takes its lower bounds at alpha / k².

A look is one set of predictions evaluated on one set of rows. An earlier look counts against a run if it read more than
`MAX_SHARED_RATE` of the groups of any requirement, or if it missed under the spec's name since its last approval.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import compress
from operator import attrgetter

import msgspec
import numpy as np

from pytest_mailwoman.base.arrays import IndexArray, Mask, find_unique_values
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.fingerprints import FingerprintQuery, Fingerprints
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.gate.change_detection import ChangeDetector
from pytest_mailwoman.gate.digests import Attempt
from pytest_mailwoman.gate.input_source import InputSource, find_selection_leak
from pytest_mailwoman.gate.ledger import (
    ID_LENGTH,
    AttemptEntry,
    ExportEntry,
    Ledger,
    LedgerContents,
    LedgerEntry,
    ModelRecord,
    RowDigestsEntry,
    RowsEntry,
    format_timestamp,
)
from pytest_mailwoman.gate.migration import iter_history_attempts, read_machine_ledger
from pytest_mailwoman.gate.models import compute_model_hash, open_configured_baseline
from pytest_mailwoman.gate.plan import Plan, Project, compile_plan
from pytest_mailwoman.gate.row_changes import MAX_SHARED_RATE
from pytest_mailwoman.gate.timeline import RecordedLook, Timeline, is_same_model
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.results.verdict import EarlierLook, Look
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR

_get_tested_fields = attrgetter("country", "raw", "point", "partial", "folded", "tasks", "source", "region")
_encode_msgpack = msgspec.msgpack.Encoder().encode


NEW_ATTEMPT = Attempt(ModelRecord("a new one"))
"""Counts the look of a candidate that no ledger contains."""


@dataclass(frozen=True)
class LookCount:
    """One attempt's look, as counted from the current ledger."""

    look: Look
    is_holdout: bool
    is_new: bool
    evaluated_candidate_count: int | None
    """Distinct candidates evaluated on the rows, later ones included. None if the history is unreadable."""
    blockers: tuple[str, ...]
    """The changes since earlier looks that need a new version of the spec."""
    penalized_rows: Mask
    """The rows that count as the candidate's errors, since they were read and then exported or found by an audit."""
    entries: Sequence[LedgerEntry]
    """What the ledger needs besides `attempt_entry`, to arrive at the same count on any machine."""
    attempt_entry: AttemptEntry


class LookCounter:
    """Counts the looks at one collection against a spec's requirements. It never writes the ledger."""

    def __init__(self, plan: Plan, collection: Collection, exempt_hash: str = "", *, is_holdout: bool = True):
        """`exempt_hash` identifies the configured baseline, whose evaluation is not a look."""
        self.ledger = Ledger.of(plan.spec)
        self.is_holdout = is_holdout
        self._run_plan, self._spec, self._collection = plan, plan.spec, collection
        self._spec_path = self.ledger.format_relative_path(plan.spec.path)
        self._exempt_id = exempt_hash[:ID_LENGTH]
        self._group_ids = collection.group_ids
        self._groups_by_fingerprints: dict[str, Mask] = {}

    def is_look(self, attempt: Attempt) -> bool:
        """Return False for the configured baseline, unless its outcomes differ from its own, as by another resolver."""
        is_baseline = attempt.candidate.id == self._exempt_id and not attempt.candidate.find_conflicts(attempt.baseline)
        return bool(self._collection.rows) and not is_baseline

    def count_look(self, attempt: Attempt, latest_time: datetime | None = None) -> LookCount:
        """Return the look that `attempt` was or would be. For a new one, only looks up to `latest_time` count."""
        contents, stored_entries, is_history_readable = self._read_contents()
        entry = self._build_attempt_entry(attempt, contents)
        end_time = format_timestamp(latest_time) if latest_time else entry.time
        timeline = Timeline(contents, self._spec.name, self._spec_path)
        same_look = timeline.find_look(entry)
        first = same_look.first if same_look else replace(entry, time=end_time)
        earlier = timeline.truncate_at(first.time)
        overlapping_ids = {id for id in timeline.rows_ids if self._is_overlapping(id, contents)}
        counted = earlier.list_counted_looks(overlapping_ids)
        penalized_rows = self._mask_penalized_rows(contents, first.time)
        look = Look(0, self._spec.alpha, *self._count_holdout_groups(earlier.rows_ids, contents), candidates=0)
        blockers: tuple[str, ...] = ()
        if self.is_look(attempt) and self.is_holdout:
            penalized_groups = self._collection.compute_size(np.flatnonzero(penalized_rows)).groups
            entry = replace(entry, number=len(counted) + 1, penalized_groups=penalized_groups)
            approval = same_look.find_approval(entry) if same_look else None
            decided = timeline.truncate_at(approval.time if approval else end_time)  # an approval stays as it was
            detector, open_misses = self._change_detector, decided.open_misses
            misses = [*open_misses, *decided.list_candidate_misses(first.candidate.id)]
            other_misses = [miss for miss in misses if not detector.has_current_version(miss, contents)]
            own_ids = {other.candidate.id for other in (entry, *(same_look.attempts if same_look else ()))}
            blockers = detector.find_blockers(attempt, open_misses, contents)
            look = replace(
                look,
                number=entry.number,
                level=self._spec.alpha / entry.number**2,
                candidates=_count_candidates(first, counted, overlapping_ids),
                loosened=detector.list_changes_since(attempt, other_misses, contents),
                counted=tuple(_describe_attempt(other.summary, contents) for other in counted),
                misses=tuple(dict.fromkeys(_describe_attempt(miss, contents) for miss in other_misses)),
                approved_candidates=decided.list_approved_candidates(attempt.baseline, own_ids),
                penalized_groups=penalized_groups,
            )
        needed = [other for needed_look in (*counted, same_look) if needed_look for other in needed_look.attempts]
        needed += [other for other in contents.attempts if other.spec]
        candidate_count = _count_candidates(first, timeline.looks, overlapping_ids)
        return LookCount(
            look=look,
            is_holdout=self.is_holdout,
            is_new=look.number > 0 and same_look is None,
            evaluated_candidate_count=candidate_count if is_history_readable else None,
            blockers=blockers,
            penalized_rows=penalized_rows,
            entries=[*stored_entries, *_iter_with_references(needed, contents)],
            attempt_entry=entry,
        )

    def build_collection_entries(self) -> list[LedgerEntry]:
        """Return the entries to which an attempt refers. The rows are hashed only if the ledger lacks them."""
        contents, entries = self.ledger.read(), list[LedgerEntry]()
        if self._rows_id not in contents.rows:
            entries.append(RowsEntry(self._rows_id, Fingerprints.from_rows(self._collection.rows).packed()))
        if self.is_holdout:
            detector = self._change_detector
            if detector.row_digests_id not in contents.row_digests:
                entries.append(RowDigestsEntry(detector.row_digests_id, detector.row_digests.to_text()))
            entries.append(detector.version)
        return entries

    def _read_contents(self) -> tuple[LedgerContents, list[LedgerEntry], bool]:
        """Return the project's and the migrated entries, the project's alone, and whether the history is readable."""
        stored_entries = self.ledger.read().entries
        contents = LedgerContents([*stored_entries, *read_machine_ledger(self._spec)])
        if not self.is_holdout:
            return contents, stored_entries, True
        try:
            attempts = list(iter_history_attempts(self._spec, self._collection, self._rows_id, contents))
        except InputError:
            return contents, stored_entries, False
        attempts = [attempt for attempt in attempts if attempt.candidate.id != self._exempt_id]
        return LedgerContents([*contents.entries, *attempts]), stored_entries, True

    def _build_attempt_entry(self, attempt: Attempt, contents: LedgerContents) -> AttemptEntry:
        """Return the attempt's entry. Rows that are equivalent to those of an earlier attempt take its ids."""
        time = contents.get_next_timestamp()
        if not self.is_holdout:
            return AttemptEntry(time, self._rows_id, ModelRecord(attempt.candidate.id), selection=True)
        detector = self._change_detector
        same_model = [other for other in contents.attempts if is_same_model(other.candidate, attempt.candidate)]
        equivalent = next((other for other in same_model if detector.has_equivalent_rows(other, contents)), None)
        rows_id, digests_id = self._rows_id, detector.row_digests_id
        if equivalent and equivalent.rows != rows_id:
            rows_id, digests_id = equivalent.rows, equivalent.labels
        models = attempt.candidate, attempt.baseline
        return AttemptEntry(time, rows_id, *models, detector.version.id, digests_id, self._spec_path)

    def _count_holdout_groups(self, read_rows_ids: Iterable[str], contents: LedgerContents) -> tuple[int, int]:
        """Return the number of holdout groups, and of those that are in none of the rows `read_rows_ids`."""
        is_read = np.zeros(self._group_ids.max(initial=-1) + 1, bool)
        for rows_id in read_rows_ids:
            is_read |= self._find_read_groups(rows_id, contents)
        holdout_indices = select_slice(self._collection, ALL_ROWS_SELECTOR, "text").row_indices
        groups = find_unique_values(self._group_ids[holdout_indices])
        return len(groups), int((~is_read[groups]).sum())

    def _mask_penalized_rows(self, contents: LedgerContents, start_time: str) -> Mask:
        """Mask the holdout rows that an audit found after a look, and those of groups exported before `start_time`."""
        rows = self._collection.rows
        is_penalized = np.fromiter((row.penalized for row in rows), bool, len(rows))
        for export in contents.exports if self.is_holdout else ():
            if export.time < start_time:
                is_penalized |= self._match_groups(export)[self._group_ids]
        return is_penalized

    def _is_overlapping(self, rows_id: str, contents: LedgerContents) -> bool:
        """Return whether a look at the rows `rows_id` read enough of this collection to count against it."""
        if rows_id == self._rows_id:
            return True
        is_read = self._find_read_groups(rows_id, contents)
        return any(is_read[groups].mean() > MAX_SHARED_RATE for groups in self._required_groups)

    def _find_read_groups(self, rows_id: str, contents: LedgerContents) -> Mask:
        """Mask the groups that share a row with the rows `rows_id`: all, if the ledger has lost that entry."""
        if rows_id == self._rows_id or rows_id not in contents.rows:
            return np.bincount(self._group_ids) > 0
        return self._match_groups(contents.rows[rows_id])

    def _match_groups(self, entry: RowsEntry | ExportEntry) -> Mask:
        """Mask the groups that have a row among the fingerprints of `entry`. The result is cached."""
        if entry.fingerprints not in self._groups_by_fingerprints:
            is_match = self._fingerprint_query.match_rows(self.ledger.unpack_fingerprints(entry))
            self._groups_by_fingerprints[entry.fingerprints] = np.bincount(self._group_ids, is_match) > 0
        return self._groups_by_fingerprints[entry.fingerprints]

    @cached_property
    def _confirmation_plan(self) -> Plan:
        plan = self._run_plan
        return plan if plan.is_confirmation_run else compile_plan(plan.project)

    @cached_property
    def _required_groups(self) -> list[IndexArray]:
        """The group ids of each required country, task or claim that has rows."""
        group_sets = (find_unique_values(self._group_ids[indices]) for indices in self._iter_required_rows())
        return [groups for groups in group_sets if len(groups)]

    def _iter_required_rows(self) -> Iterator[IndexArray]:
        plan, collection = self._confirmation_plan, self._collection
        for country in plan.spec.overall_countries:
            yield select_slice(collection, plan.spec.build_country_selector(country)).row_indices
        for check in plan.checks:
            row_slice = check.select_slice(collection) if check.role == "requirement" else None
            if row_slice and row_slice.required_data != "text":
                yield row_slice.row_indices

    @cached_property
    def _rows_id(self) -> str:
        """A hash of the holdout rows with their labels, points, groups and tasks, but not their files."""
        rows = self._collection.rows
        is_holdout_row = np.array([row.decides for row in rows], bool)
        group_ids = self._group_ids[is_holdout_row].tolist()
        digest = hashlib.sha256(_encode_list_header(len(group_ids)))  # equals the hash of the encoded list
        for row, group_id in zip(compress(rows, is_holdout_row), group_ids, strict=True):
            digest.update(_encode_msgpack((_get_tested_fields(row), row.gold.spans, group_id)))
        return digest.hexdigest()[:ID_LENGTH]

    @cached_property
    def _fingerprint_query(self) -> FingerprintQuery:
        return FingerprintQuery(self._collection.rows)

    @cached_property
    def _change_detector(self) -> ChangeDetector:
        return ChangeDetector(self._confirmation_plan, self._collection, self._rows_id, self.ledger)


def record_look(counter: LookCounter, attempts: Sequence[Attempt], predictor: Predictor) -> list[LookCount]:
    """Count and record a look for each attempt. Every command calls this before it shows a score.

    Failing to record a look at the holdout set is an `InputError`. A selection set is recorded in case its rows
    later become holdout rows. If that fails, `predictor` gets a note and the result is empty.
    """
    is_new_ledger = not counter.ledger.path.exists()
    try:
        look_counts = [_append_look(counter, attempt) for attempt in attempts]
    except InputError as error:
        if counter.is_holdout:
            raise
        predictor.add_note(str(error))
        return []
    if is_new_ledger and counter.is_holdout and counter.ledger.path.exists():
        predictor.add_note(
            f"this look starts the ledger {counter.ledger.path.name}. Commit it, so that every clone counts it"
        )
    return look_counts


def _append_look(counter: LookCounter, attempt: Attempt) -> LookCount:
    """Count the attempt's look and append it under the ledger's lock. If it is not a look, only count it."""
    if not counter.is_look(attempt):
        return counter.count_look(attempt)
    collection_entries = counter.build_collection_entries()
    with counter.ledger.lock():
        look_count = counter.count_look(attempt)
        counter.ledger.append([*collection_entries, *look_count.entries, look_count.attempt_entry])
    return look_count


def record_approval(spec: Spec, look_count: LookCount) -> None:
    """Record that a look was approved, and which misses therefore stop counting against other rows."""
    ledger, entry = Ledger.of(spec), look_count.attempt_entry
    with ledger.lock():
        contents = ledger.read()
        timeline = Timeline(contents, spec.name, entry.file)
        if (look := timeline.find_look(entry)) and not look.find_approval(entry):
            # Approving an old look again, as under a new version, does not forgive the other looks since.
            closed_ids = [
                miss.id
                for miss in timeline.open_misses
                if not look.summary.approved or miss in look.attempts or miss.time < look.first.time
            ]
            ledger.append([replace(entry, time=contents.get_next_timestamp(), approved=True, closes=tuple(closed_ids))])


def is_holdout_set(
    source: InputSource, collection: Collection, predictor: Predictor, *, is_selection_run: bool
) -> bool:
    """Return whether evaluating a model on the run's `collection` is a look at the holdout set.

    A selection set that shares groups with the holdout set is one, and `predictor` gets a note that says so.
    """
    if not (is_selection_run and source.spec.selection):
        return True
    try:
        leak = find_selection_leak(source.open_collection(), collection)
    except InputError:  # those who evaluate on the selection set may have no access to the holdout set
        return False
    predictor.add_note(leak)
    return leak is not None


def build_look_counter(
    project: Project, collection: Collection, predictor: Predictor, *, is_selection_run: bool
) -> LookCounter:
    """Return the counter for a command that evaluates models on `collection` without needing a baseline."""
    exempt_hash = ""
    with suppress(InputError):  # if the baseline cannot be opened, no model is exempt
        if baseline := open_configured_baseline(project.spec):
            exempt_hash = compute_model_hash(baseline, collection, predictor)
    is_holdout = is_holdout_set(project.source, collection, predictor, is_selection_run=is_selection_run)
    return LookCounter(compile_plan(project), collection, exempt_hash, is_holdout=is_holdout)


def _count_candidates(own: AttemptEntry, looks: Iterable[RecordedLook], rows_ids: set[str]) -> int:
    """Count the distinct candidates of `own` and of those `looks` whose rows are in `rows_ids`."""
    return len({own.candidate.id, *(look.first.candidate.id for look in looks if look.first.rows in rows_ids)})


def _describe_attempt(attempt: AttemptEntry, contents: LedgerContents) -> EarlierLook:
    if spec := contents.specs.get(attempt.spec):
        return EarlierLook(attempt.candidate.id, f"{spec.name} {spec.version}", attempt.approved)
    return EarlierLook(attempt.candidate.id, "release 0.1.0" if attempt.carried_from else "a trial", None)


def _iter_with_references(attempts: Iterable[AttemptEntry], contents: LedgerContents) -> Iterator[LedgerEntry]:
    """Yield each attempt after the entries of its rows and its spec."""
    for attempt in attempts:
        yield from filter(None, (contents.rows.get(attempt.rows), contents.specs.get(attempt.spec), attempt))


def _encode_list_header(length: int) -> bytes:
    """Return the MessagePack header of a list of `length` items."""
    return _encode_msgpack([None] * length)[: -length or None]
