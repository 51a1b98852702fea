"""Keep a change that is made to the rows after a look from helping the candidate.

A group that was read and then exported, or excluded by an audit, counts as the candidate's error. A requirement must
also hold under the original labels of a partial review. Any other change after a miss needs a new version of the spec.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from copy import replace

import msgspec
import numpy as np

from pytest_mailwoman.address.labels import parse_gold_components
from pytest_mailwoman.base.arrays import IndexArray, Mask
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.fingerprints import Fingerprints, RowDigests, hash_row_texts
from pytest_mailwoman.collection.grouping import assign_groups
from pytest_mailwoman.collection.manifest import LabelCorrection, LabelRevision, list_partial_reviews
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.evaluation.check import Check
from pytest_mailwoman.gate.ledger import ExportEntry, Ledger

MAX_SHARED_RATE = 1 / 20
"""Two sets of rows that share no more than this fraction count as different evidence."""


def record_export(ledger: Ledger, rows: Sequence[Row]) -> None:
    """Record that `rows` left the collection as training data or examples."""
    fingerprints = Fingerprints.from_rows(rows).packed()
    with ledger.lock():
        ledger.append([ExportEntry(ledger.read().get_next_timestamp(), fingerprints)])


def restore_read_groups(collection: Collection, ledger: Ledger) -> Collection:
    """Return the groups that an audit excludes to the holdout set, as `penalized` rows, if a look has read them."""
    excluded_rows = [row for row in collection.rows if row.overlap]
    if not excluded_rows:
        return collection
    texts, groups = hash_row_texts(excluded_rows), set[str]()
    for digests in map(ledger.unpack_row_digests, ledger.read().row_digests.values()):
        is_read = np.isin(texts, digests.texts[digests.is_holdout])
        groups.update(excluded_rows[index].group for index in np.flatnonzero(is_read))
    if not groups:
        return collection
    rows = [
        msgspec.structs.replace(row, penalized=True) if row.overlap and row.group in groups else row
        for row in collection.rows
    ]
    note = f"but a look had read {format_count(len(groups), 'group')} of those, which count as errors instead"
    return replace(collection, rows=rows, notes=(*collection.notes, note))


def revert_partial_reviews(collection: Collection, ledger: Ledger) -> Collection | None:
    """Return `collection` with the labels that looks saw before a partial review corrected them, or None if none did.

    A review is partial unless it covered every row on which the two models of its run disagreed.
    """
    original_labels: dict[tuple[str, str], tuple[LabelCorrection, LabelRevision]] = {}
    for manifest in collection.manifests:
        for revision in reversed(list_partial_reviews(manifest.revisions)):
            corrections = (change for change in revision.changes if change.after is not None)
            original_labels |= {(change.country, change.raw): (change, revision) for change in corrections}
    if not original_labels:
        return None
    indices = [index for index, row in enumerate(collection.rows) if (row.country, row.raw) in original_labels]
    current = RowDigests.from_rows([collection.rows[index] for index in indices])
    was_read = np.zeros(len(indices), bool)
    for digests in map(ledger.unpack_row_digests, ledger.read().row_digests.values()):
        was_read |= np.isin(current.texts, digests.texts) & ~np.isin(current.label_keys, digests.label_keys)
    rows, has_reverted = list(collection.rows), False
    for index, is_read in zip(indices, was_read.tolist(), strict=True):
        row = rows[index]
        correction, revision = original_labels[row.country, row.raw]
        if is_read or _follows_comparison(revision):
            rows[index] = msgspec.structs.replace(row, gold=parse_gold_components(row.raw, correction.before))
            has_reverted = True
    if not has_reverted:
        return None
    rows = [msgspec.structs.replace(row, group="") for row in rows]
    assign_groups(rows)  # the new labels may have joined groups
    return replace(collection, rows=rows)


def _follows_comparison(revision: LabelRevision) -> bool:
    """Return whether the review is known to be partial, and was made from a run of two different models."""
    candidate, baseline = revision.candidate, revision.baseline
    return revision.reviewed_all is False and bool(candidate and baseline and candidate.sha256 != baseline.sha256)


def compute_row_digests(collection: Collection, checks: Iterable[Check]) -> RowDigests:
    """Hash each row's text, its labels, and the set of requirements that select it, before any sampling."""
    requirement_hashes = np.zeros(len(collection.rows), np.uint64)
    for check_id, row_indices in _iter_required_rows(collection, checks):
        requirement_hashes[row_indices] += np.uint64(zlib.crc32(check_id.encode()))
    return RowDigests.from_rows(collection.rows, requirement_hashes)


def is_wholly_replaced(
    earlier: RowDigests, current: RowDigests, collection: Collection, checks: Iterable[Check]
) -> bool:
    """Return whether no requirement has over `MAX_SHARED_RATE` of its rows from the `earlier` holdout set."""
    is_kept = np.isin(current.texts, earlier.texts[earlier.is_holdout])
    kept_flags = (is_kept[row_indices] for _, row_indices in _iter_required_rows(collection, checks))
    return all(flags.sum() <= MAX_SHARED_RATE * len(flags) for flags in kept_flags)


def _iter_required_rows(collection: Collection, checks: Iterable[Check]) -> Iterator[tuple[str, IndexArray]]:
    """Yield the id of each requirement, with the indices of the rows that it selects before any sampling."""
    for check in checks:
        if check.role == "requirement" and (row_slice := check.select_slice(collection)):
            yield check.id, select_slice(collection, row_slice.selector, row_slice.required_data).row_indices


def iter_row_changes(
    earlier: RowDigests, current: RowDigests, collection: Collection, *, has_same_requirements: bool
) -> Iterator[str]:
    """Describe the `earlier` rows that `collection` lacks or has changed, other than by `collection relabel`."""
    corrected = {(change.country, change.raw) for revision in collection.revisions for change in revision.changes}
    groups = {row.group for row in collection.rows if (row.country, row.raw) in corrected}  # `relabel` may name them
    is_corrected: Mask = np.array([row.group in groups for row in collection.rows], bool)
    is_present = np.isin(earlier.texts, current.texts)
    is_changed = earlier.is_required & ~np.isin(earlier.label_keys, current.label_keys)
    if has_same_requirements:
        is_changed |= ~np.isin(earlier.requirement_keys, current.requirement_keys)
    else:
        is_changed |= earlier.is_required & ~np.isin(earlier.texts, current.texts[current.is_holdout])
    is_changed &= is_present & ~np.isin(earlier.texts, current.texts[is_corrected])
    if dropped_count := int((earlier.is_required & ~is_present).sum()):
        yield f"{format_count(dropped_count, 'row')} dropped"
    if changed_count := int(is_changed.sum()):
        yield f"{format_count(changed_count, 'row')} relabelled, regrouped, or moved into or out of a requirement"


def iter_legacy_row_changes(earlier: Fingerprints, collection: Collection) -> Iterator[str]:
    """Describe how `collection` differs from other rows, of which release 0.2.0 stored only the fingerprints."""
    current = Fingerprints.from_rows(collection.rows)
    shared_count = earlier.count_shared(current)
    if shared_count > MAX_SHARED_RATE * len(current):
        if shared_count < len(earlier):
            yield "rows dropped"
        elif shared_count == len(current):
            yield "rows relabelled, regrouped or excluded"
