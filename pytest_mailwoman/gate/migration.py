"""Count the looks of releases 0.1.0 and 0.2.0, compare specs with what they stored, and reproduce their approvals."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import replace
from dataclasses import fields
from datetime import UTC, datetime, timedelta
from itertools import chain

from pydantic import BaseModel

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.gate.input_source import InputSource, LegacyCollection
from pytest_mailwoman.gate.ledger import (
    ID_LENGTH,
    AttemptEntry,
    LedgerContents,
    LedgerEntry,
    LegacySpecEntry,
    LegacySpecSnapshot,
    ModelRecord,
    format_timestamp,
    get_machine_ledger_path,
    read_ledger_entries,
)
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.results.verdict import Verdict, redact_check_id
from pytest_mailwoman.spec.model import OverallRequirement, Requirement, Spec

_HISTORY_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
_THRESHOLD_KEYS = {"minimum", "max_loss", "improvement"}
_LEGACY_GROUPS_NOTE = (
    "an earlier release approved this candidate, so the rows have the groups that they had then; for any other "
    "candidate, named groups on one street are one group"
)


def read_machine_ledger(spec: Spec) -> list[LedgerEntry]:
    """Return what release 0.2.0 recorded on this machine under the spec's name, or under none, as for a trial."""
    contents = LedgerContents(read_ledger_entries(get_machine_ledger_path(spec), legacy_attempts_only=True))
    specs = [item for item in contents.specs.values() if isinstance(item, LegacySpecEntry) and item.name == spec.name]
    spec_ids = {"", *(entry.id for entry in specs)}
    attempts = [item for item in contents.attempts if item.spec in spec_ids]
    rows = [contents.rows[rows_id] for rows_id in {attempt.rows for attempt in attempts} & contents.rows.keys()]
    return [*specs, *rows, *attempts]


def iter_history_attempts(
    spec: Spec, collection: Collection, rows_id: str, contents: LedgerContents
) -> Iterator[AttemptEntry]:
    """Yield the looks of release 0.1.0 that `contents` lacks, as looks at `collection`.

    That release kept only one hash of all the addresses, which a new import changes. So a look counts unless it
    is known to be another spec's, or a trial on other addresses.
    """
    migrated = {(attempt.carried_from, attempt.candidate.id) for attempt in contents.attempts}
    for index, look in enumerate(History(spec.history).read_legacy_looks()):
        is_for_spec = not look.runs or (spec.name, False) in look.runs
        if is_for_spec or look.addresses_sha256 == collection.addresses_sha256:
            time = format_timestamp(_HISTORY_EPOCH + timedelta(seconds=index))
            attempt = AttemptEntry(time, rows_id, ModelRecord.from_hashes(look.candidate_sha256))
            attempt = replace(attempt, carried_from=look.addresses_sha256[:ID_LENGTH])
            if (attempt.carried_from, attempt.candidate.id) not in migrated:
                yield attempt


def restore_approved_groups(
    source: InputSource,
    collection: Collection,
    hash_models: Callable[[], tuple[str, str]],
    verdict: Verdict | None = None,
) -> Collection:
    """Return `collection` with the groups that it had in an approval by an earlier release, or else as it is.

    The approval is `verdict` or one in the history, and must be of this spec, collection, candidate and baseline.
    `hash_models` returns the last two's hashes, and is called only if the rest matches, since it may run the models.
    """
    names_by_group: dict[str, tuple[str, ...]] = {}
    if all(names_by_group.setdefault(row.group, row.given_groups) == row.given_groups for row in collection.rows):
        return collection  # no named group was merged with other rows
    for approval in _iter_legacy_approvals(source.spec, collection, verdict):
        if (approval.candidate.sha256, approval.baseline.sha256) == hash_models():
            legacy = source.open_legacy_collection()
            if (legacy.sha256, legacy.size.groups) == (collection.sha256, approval.collection.groups):
                values = {field.name: getattr(legacy, field.name) for field in fields(legacy)}
                values["notes"] += (_LEGACY_GROUPS_NOTE,)
                return LegacyCollection(**values, selection_sha256=(approval.files or {}).get("selection"))
    return collection


def _iter_legacy_approvals(spec: Spec, collection: Collection, verdict: Verdict | None) -> Iterator[Verdict]:
    """Yield the approvals without digests of `spec` on `collection`: `verdict`, then those in a readable history."""
    with suppress(InputError):
        for other in chain(filter(None, [verdict]), History(spec.history).iter_verdicts_containing(collection.sha256)):
            has_same_inputs = (other.spec.sha256, other.collection.sha256) == (spec.sha256, collection.sha256)
            if has_same_inputs and other.approved and not other.candidate.digests:
                yield other


def iter_legacy_spec_changes(earlier: LegacySpecSnapshot, plan: Plan, *, has_missed: bool) -> Iterator[str]:
    """Describe what release 0.2.0 would have refused: a relaxed threshold or, after a miss, another setting."""
    spec = plan.spec
    if spec.confidence and earlier.confidence and spec.confidence < earlier.confidence:
        yield f"`confidence` went from {earlier.confidence:g} to {spec.confidence:g}"
    if (limit := spec.evidence.max_candidates) and earlier.max_candidates and limit > earlier.max_candidates:
        yield f"`evidence.max_candidates` went from {earlier.max_candidates} to {limit}"
    thresholds = {redact_check_id(check.id): check.threshold for check in plan.checks if check.decides}
    for check_id, previous in earlier.thresholds.items():
        if check_id not in thresholds:
            yield f"{check_id} no longer decides"
        elif previous is not None and (current := thresholds[check_id]) is not None and current < previous:
            yield f"the threshold of {check_id} went from {previous:g} to {current:g}"
    settings: dict[str, object] = {key: getattr(spec, key) for key in ("count_groups_once", "input_mode", "decoder")}
    settings |= {"overall.countries": sorted(spec.overall_countries), **dict(_iter_requirement_settings(spec, ""))}
    for key_path in sorted(earlier.meanings.keys() & settings.keys()) if has_missed else ():
        if earlier.meanings[key_path] != files.hash_mapping({"value": settings[key_path]})[:12]:
            yield f"`{key_path}` was changed"


def _iter_requirement_settings(value: object, key_path: str) -> Iterator[tuple[str, object]]:
    """Yield the key path and the other settings of each part of `value` that has a threshold."""
    if isinstance(value, Requirement | OverallRequirement):
        settings = value.model_dump(mode="json", exclude_defaults=True, exclude={"reason"}, warnings=False)
        if settings.keys() & _THRESHOLD_KEYS:
            yield key_path, {key: setting for key, setting in settings.items() if key not in _THRESHOLD_KEYS}
    elif isinstance(value, BaseModel | dict):
        for key, item in dict(value).items():
            yield from _iter_requirement_settings(item, f"{key_path}.{key}".lstrip("."))
