"""Compare a run's spec, rows and baseline with those of earlier attempts.

Within a version of the spec a change blocks the run. Across versions it is listed in the verdict.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import msgspec
import numpy as np

from pytest_mailwoman.base import files
from pytest_mailwoman.base.arrays import Mask
from pytest_mailwoman.collection.fingerprints import RowDigests
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.gate.digests import PREDICTIONS_KEY, Attempt, hash_predictions
from pytest_mailwoman.gate.ledger import ID_LENGTH, AttemptEntry, Ledger, LedgerContents, LegacySpecEntry, VersionEntry
from pytest_mailwoman.gate.migration import iter_legacy_spec_changes
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.gate.row_changes import (
    compute_row_digests,
    is_wholly_replaced,
    iter_legacy_row_changes,
    iter_row_changes,
)
from pytest_mailwoman.gate.spec_settings import build_version_entry, describe_setting_changes
from pytest_mailwoman.report.formatting import format_truncated_list

_MAX_CHANGES_SHOWN = 8


class ChangeDetector:
    def __init__(self, confirmation_plan: Plan, collection: Collection, rows_id: str, ledger: Ledger):
        self._plan, self._collection, self._rows_id, self._ledger = confirmation_plan, collection, rows_id, ledger
        self.version = build_version_entry(confirmation_plan)
        self.row_digests_id = files.hash_bytes(f"{rows_id} {self.version.id}".encode())[:ID_LENGTH]

    @cached_property
    def row_digests(self) -> RowDigests:
        return compute_row_digests(self._collection, self._plan.checks)

    def has_current_version(self, attempt: AttemptEntry, contents: LedgerContents) -> bool:
        """Return whether `attempt` was made under the spec's current name and version."""
        spec = contents.specs.get(attempt.spec)
        return spec is not None and (spec.name, spec.version) == (self.version.name, self.version.version)

    def has_equivalent_rows(self, attempt: AttemptEntry, contents: LedgerContents) -> bool:
        """Return whether `attempt` had this spec, and rows with the same texts, labels, groups and requirements."""
        if attempt.rows == self._rows_id:
            return True
        entry = contents.row_digests.get(attempt.labels) if attempt.spec == self.version.id else None
        return entry is not None and self.row_digests.has_same_rows(self._ledger.unpack_row_digests(entry))

    def find_blockers(
        self, attempt: Attempt, open_misses: Sequence[AttemptEntry], contents: LedgerContents
    ) -> tuple[str, ...]:
        """Compare the spec with its version's first look, and the inputs with the version's `open_misses`."""
        spec_ids = dict.fromkeys(other.spec for other in contents.attempts if self.has_current_version(other, contents))
        specs = [contents.specs[id] for id in spec_ids]
        first_id = next((spec.id for spec in specs if isinstance(spec, VersionEntry)), None)
        approving_ids = {other.spec for other in contents.attempts if other.approved}
        spec_changes = [
            change
            for spec in specs
            if spec.id == first_id or isinstance(spec, LegacySpecEntry)
            for change in self._list_spec_changes(spec, has_missed=spec.id not in approving_ids)
        ]
        misses = _deduplicate_inputs(miss for miss in open_misses if miss.spec in spec_ids)
        input_changes = [change for miss in misses for change in self._iter_input_changes(attempt, miss, contents)]
        version, blockers = f"{self.version.name} {self.version.version}", []
        if spec_changes:
            blockers.append(
                f"The spec differs from the first look under its version: {_format_changes(spec_changes)}. "
                f"Restore {version}, or give it a new `version`."
            )
        if input_changes:
            blockers.append(
                f"The evidence changed after a miss: {_format_changes(input_changes)}. Under {version}, rows may "
                "only be added or wholly replaced. Undo the change, or give the spec a new `version`."
            )
        return tuple(blockers)

    def list_changes_since(
        self, attempt: Attempt, misses: Iterable[AttemptEntry], contents: LedgerContents
    ) -> tuple[str, ...]:
        """Describe what differs from each of `misses`, which are under other versions."""
        descriptions: dict[str, None] = {}
        for miss in _deduplicate_inputs(misses):
            if spec := contents.specs.get(miss.spec):
                changes = self._list_spec_changes(spec, has_missed=True)
                changes += self._iter_input_changes(attempt, miss, contents)
                descriptions |= dict.fromkeys(f"{change} since {spec.name} {spec.version}" for change in changes)
        return tuple(descriptions)

    def _list_spec_changes(self, earlier: VersionEntry | LegacySpecEntry, *, has_missed: bool) -> list[str]:
        if isinstance(earlier, LegacySpecEntry):
            return list(iter_legacy_spec_changes(earlier.terms, self._plan, has_missed=has_missed))
        return describe_setting_changes(earlier.settings, self.version.settings)

    def _iter_input_changes(self, attempt: Attempt, miss: AttemptEntry, contents: LedgerContents) -> Iterator[str]:
        """Describe how the rows and the baseline differ from those of `miss`. Added or replaced rows are no change."""
        kept_rows = None
        if entry := contents.row_digests.get(miss.labels):
            earlier, current = self._ledger.unpack_row_digests(entry), self.row_digests
            if not is_wholly_replaced(earlier, current, self._collection, self._plan.checks):
                is_same_spec = miss.spec == self.version.id
                changes = list(iter_row_changes(earlier, current, self._collection, has_same_requirements=is_same_spec))
                yield from changes
                kept_rows = None if changes else np.isin(current.texts, earlier.texts[earlier.is_holdout])
        elif miss.rows != self._rows_id and (rows_entry := contents.rows.get(miss.rows)):
            yield from iter_legacy_row_changes(self._ledger.unpack_fingerprints(rows_entry), self._collection)
        if self._has_other_baseline(attempt, miss, kept_rows):
            yield "`baseline` was changed"

    def _has_other_baseline(self, attempt: Attempt, miss: AttemptEntry, kept_rows: Mask | None) -> bool:
        """Compare the baselines by their predictions on the rows of `miss`, or else by their hashes or sources."""
        current, earlier, evaluation = attempt.baseline, miss.baseline, attempt.evaluation
        if not (current and earlier and evaluation):
            return False
        has_other_hash = current.id != earlier.id
        if miss.rows == self._rows_id and earlier.digests and current.digests:
            conflicts = current.find_conflicts(earlier)
            if PREDICTIONS_KEY in conflicts:  # with the same hash, it is a bundle on another CPU
                return has_other_hash
            return bool(conflicts) and miss.spec == self.version.id
        if has_other_hash and kept_rows is not None:
            outcomes = evaluation.outcomes
            digest = hash_predictions(self._collection, outcomes.baseline, kept_rows[outcomes.exact.row_indices])
            return digest[:ID_LENGTH] != earlier.digests.get(PREDICTIONS_KEY)
        if evaluation.baseline.kind == "bundle" or miss.rows == self._rows_id:
            return has_other_hash
        # The hash of any other kind of model follows the rows that it was run on.
        return bool(earlier.digests) and has_other_hash and current.source != earlier.source


def _deduplicate_inputs(attempts: Iterable[AttemptEntry]) -> list[AttemptEntry]:
    """Return one of `attempts` for each distinct spec, rows and baseline."""
    return list({msgspec.json.encode((item.spec, item.rows, item.baseline)): item for item in attempts}.values())


def _format_changes(changes: Iterable[str]) -> str:
    return format_truncated_list(list(dict.fromkeys(changes)), _MAX_CHANGES_SHOWN, separator="; ")
