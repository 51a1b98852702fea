"""Audit a collection for overlap with a training corpus, and write, read and apply the audit file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import replace
from itertools import chain
from pathlib import Path
from typing import Literal

import msgspec

from pytest_mailwoman.address.countries import NO_COUNTRY
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import format_columns, format_count
from pytest_mailwoman.collection.audited_corpus import AuditedCorpus, CorpusSummary
from pytest_mailwoman.collection.corpus import Corpus, CorpusOptions
from pytest_mailwoman.collection.corpus_shards import find_corpus_shards, hash_shards, normalize_corpus_path
from pytest_mailwoman.collection.grouping import list_group_aliases
from pytest_mailwoman.collection.overlap import Overlap, find_overlap
from pytest_mailwoman.collection.rows import Collection, Row, partition_by_country

_RERUN_AUDIT_ADVICE = "Run `mw-eval collection audit` again."
_MAX_DISTINCT_VALUES = 1_000  # bounds memory if a field is unique on every row
_MAX_VALUES_SHOWN = 12


class AuditedCollection(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    version: str
    sha256: str


class ContaminationAudit(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1]
    collection: AuditedCollection
    corpus: CorpusSummary
    overlap: Overlap


def write_audit(audit: ContaminationAudit, path: Path) -> None:
    files.write_atomic(path, msgspec.json.format(msgspec.json.encode(audit)) + b"\n")


def read_audit(path: Path) -> ContaminationAudit:
    return files.read_json(path, ContaminationAudit, "not an audit: {}. `mw-eval collection audit` writes one.")


def apply_audit(collection: Collection, audit_path: Path) -> Collection:
    """Return a copy with overlapping groups out of the holdout set. Reject an audit that does not apply."""
    audit = read_audit(audit_path)
    if (audited := audit.collection).sha256 != collection.sha256:
        raise InputError(
            f"the audit is of another collection ({audited.name} {audited.version}, {audited.sha256[:12]}), "
            f"not of {collection.name} {collection.version} ({collection.sha256[:12]}). {_RERUN_AUDIT_ADVICE}",
            audit_path,
        )
    if not audit.corpus.rows:
        raise InputError(f"the audit read no corpus rows. {_RERUN_AUDIT_ADVICE}", audit_path)
    corpus = AuditedCorpus(audit.corpus, audit_path)
    if change := corpus.describe_change():
        raise InputError(
            f"the audit is stale, since the corpus has changed: {change}. {_RERUN_AUDIT_ADVICE}", audit_path
        )
    groups = set(audit.overlap)
    if groups:
        group_by_alias = {alias: row.group for row in collection.rows for alias in list_group_aliases(row)}
        if unknown := groups - group_by_alias.keys():
            cause = f"the collection has no group {min(unknown)!r}, so it was read with other options."
            raise InputError(f"{cause} {_RERUN_AUDIT_ADVICE}", audit_path)
        groups = {group_by_alias[alias] for alias in groups}
    rows = [msgspec.structs.replace(row, overlap=True) if row.group in groups else row for row in collection.rows]
    row_count = sum(row.overlap for row in rows)
    summary = f"{format_count(row_count, 'row')} in {format_count(len(groups), 'group')} seen in training and left out"
    note = f"audited against {format_count(audit.corpus.rows, 'corpus row')}: {summary if groups else 'no overlap'}"
    notes = (*collection.notes, note, *_iter_corpus_notes(audit.corpus, corpus))
    return replace(collection, rows=rows, is_audited=True, notes=notes)


def _iter_corpus_notes(summary: CorpusSummary, corpus: AuditedCorpus) -> Iterator[str]:
    """Yield a note for each limitation of the audit, or of its comparison with the corpus."""
    if corpus.unreachable_paths:
        yield f"the audited corpus cannot be reached at {corpus.unreachable_paths[0]}, so it was not compared"
    elif not summary.paths:
        yield "the audit is of an earlier release, so a shard added to the corpus is not detected; audit again"
    if summary.unreadable_labels:
        yield f"{format_count(summary.unreadable_labels, 'corpus row')} with unreadable labels matched by text alone"


def audit_collection(
    collection: Collection, paths: Sequence[Path], audit_path: Path, options: CorpusOptions
) -> ContaminationAudit:
    """Stream the corpus at `paths`, and return the audit to write to `audit_path`."""
    shards = find_corpus_shards(paths)
    hashes = hash_shards(shards)  # before reading, so that a concurrent edit makes the audit stale
    counts = _CorpusCounts()
    overlap = find_overlap(collection.rows, map(counts.count_row, Corpus(shards, options).iter_rows()))
    if not counts.has_text:
        raise InputError("the corpus has no addresses, so nothing was audited. Check the path.", paths[0])
    directory = audit_path.resolve().parent
    summary = CorpusSummary(
        rows=counts.sources.total(),
        files={files.format_relative_path(shard, directory): sha256 for shard, sha256 in hashes.items()},
        sources=dict(counts.sources.most_common()),
        countries=dict(counts.countries.most_common()),
        paths=[files.format_relative_path(normalize_corpus_path(path), directory) for path in paths],
        audit_directory=directory.as_posix(),
        options=options,
        unreadable_labels=counts.unreadable_label_count,
        first_label_error=counts.first_label_error,
    )
    audited = AuditedCollection(collection.name, collection.version, collection.sha256)
    return ContaminationAudit(format=1, collection=audited, corpus=summary, overlap=overlap)


class _CorpusCounts:
    def __init__(self) -> None:
        self.sources: Counter[str] = Counter()
        self.countries: Counter[str] = Counter()
        self.has_text = False
        self.unreadable_label_count = 0
        self.first_label_error = ""

    def count_row(self, row: Row) -> Row:
        """Add `row` to the counts, and return it."""
        _count_value(self.sources, row.source or "(none)")
        self.countries["(none)" if row.country == NO_COUNTRY else row.country] += 1
        self.has_text = self.has_text or bool(row.raw.strip())
        if row.label_fault:
            self.unreadable_label_count += 1
            self.first_label_error = self.first_label_error or f"{row.where}: {row.label_fault}"
        return row


def _count_value(counter: Counter[str], value: str) -> None:
    """Increment `value`, or `(others)` if it is new and `counter` already has `_MAX_DISTINCT_VALUES` keys."""
    counter[value if value in counter or len(counter) < _MAX_DISTINCT_VALUES else "(others)"] += 1


def format_audit_summary(audit: ContaminationAudit, collection: Collection) -> list[str]:
    """Return terminal lines with the corpus's sources and countries, then the overlap by country."""
    corpus, overlap = audit.corpus, audit.overlap
    lines = [f"The corpus has {format_count(corpus.rows, 'row')} in {format_count(len(corpus.files), 'file')}.", ""]
    for heading, counts in (("source", corpus.sources), ("country", corpus.countries)):
        table = [[name, f"{count:,}", f"{count / corpus.rows:.1%}"] for name, count in counts.items()]
        footer = [f"and {len(table) - _MAX_VALUES_SHOWN:,} more"] if len(table) > _MAX_VALUES_SHOWN else []
        lines += format_columns([[heading, "rows", "share"], *table[:_MAX_VALUES_SHOWN]], left_aligned_count=1)
        lines += [*footer, ""]
    if corpus.unreadable_labels:
        lines += [
            f"The labels of {format_count(corpus.unreadable_labels, 'row')} could not be read, so their texts were "
            "searched for the collection's streets. `--corpus-labels` takes a label map.",
            f"The first is {corpus.first_label_error}",
            "",
        ]
    if not overlap:
        return [*lines, f"None of the collection's {format_count(len(collection.rows), 'row')} is in the corpus."]
    table = [
        [country, f"{count:,}", f"{len(rows):,}"]
        for country, rows in partition_by_country(collection.rows).items()
        if (count := sum(row.group in overlap for row in rows))
    ]
    type_counts = Counter(chain.from_iterable(overlap.values()))
    by_type = ", ".join(f"{count:,} by {match_type}" for match_type, count in type_counts.items())
    total = format_count(sum(row.group in overlap for row in collection.rows), "row")
    return [
        *lines,
        *format_columns([["collection", "overlapping rows", "of"], *table], left_aligned_count=1),
        "",
        f"Overlap: {format_count(len(overlap), 'group')} ({by_type}), or {total}, now left out.",
    ]
