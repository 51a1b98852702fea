"""Load a collection from a directory or a file, then group, sort and deduplicate its rows."""

import re
from collections.abc import Iterator, Sequence
from copy import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import msgspec

from pytest_mailwoman.address.labels import BUILTIN_LABEL_MAPS
from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.formats import ReadOptions, infer_street_conventions, is_rows_file, read_rows_file
from pytest_mailwoman.collection.formats.frozen import is_frozen_sidecar
from pytest_mailwoman.collection.grouping import assign_groups, rename_cross_country_groups
from pytest_mailwoman.collection.manifest import (
    DRAWN_SOURCE_PREFIX,
    MANIFEST_FILENAME,
    CollectionManifest,
    format_changed_file_error,
    is_upstream_directory,
    read_manifest,
    read_upstream_conventions,
    resolve_street_convention,
)
from pytest_mailwoman.collection.rows import Collection, Row, find_first_row, mark_incomplete_rows

REJECTED_FILENAME = "rejected.txt"
SELECTION_DIRECTORY_NAME = "selection"
IGNORED_FILENAME_PATTERN = re.compile(
    r"[.~].*|__pycache__|thumbs\.db|desktop\.ini|rejected\.txt|.*looks\.jsonl|requirements\.txt"
    r"|(readme|licen[cs]e|copying|notice|changelog|makefile)([-_.].*)?"
    r"|.*(manifest|audit|schema).*\.json"
    r"|.*\.(md|rst|pdf|html|png|svg|ya?ml|toml|ini|py|sh|js|ts|ipynb|sha256|sqlite|log)",
    re.IGNORECASE,
)
_DRAWN_ROW_ID_PATTERN = re.compile(r"[a-z]{2}-[0-9a-f]{16}")
_get_raw_text = attrgetter("raw")


def list_rows_files(directory: Path) -> list[Path]:
    """Return the rows files in `directory`. Any other file that may contain rows is an error, never skipped."""
    paths = []
    for path in sorted(directory.iterdir()):
        if IGNORED_FILENAME_PATTERN.fullmatch(path.name) or is_frozen_sidecar(path):
            continue
        if path.is_dir():
            _reject_nested_rows_files(path)
        elif is_rows_file(path):
            paths.append(path)
        else:
            raise InputError(
                "the file is in the collection's directory, but is not in a format that can be read there. "
                "Save it as JSON Lines or CSV, or move it out.",
                path,
            )
    return paths


def _reject_nested_rows_files(subdirectory: Path) -> None:
    """Raise `InputError` for rows in `subdirectory`, unless it is a collection or a Mailwoman `dev`/`test` copy."""
    if (
        subdirectory.name == SELECTION_DIRECTORY_NAME
        or (subdirectory / MANIFEST_FILENAME).exists()
        or is_upstream_directory(subdirectory.parent)
    ):
        return
    for path in sorted(subdirectory.rglob("*")):
        if is_rows_file(path) and not IGNORED_FILENAME_PATTERN.fullmatch(path.name):
            cause = "rows in a subdirectory are not read."
            raise InputError(f"{cause} Move the file to the top of the collection's directory, or out of it.", path)


def load_collection(path: Path, options: ReadOptions | None = None, *, assume_complete: bool = False) -> Collection:
    """Load a directory, with or without a manifest, or one rows file. `assume_complete` accepts unlabelled words."""
    options = options or ReadOptions()
    path = path.parent if path.name == MANIFEST_FILENAME else path
    manifest, sha256 = read_manifest(path)
    if manifest:
        rows = _read_manifest_files(path, manifest, options)
    else:
        sha256, rows = read_unversioned_rows(path, options)
    if not rows:
        raise InputError("the collection has no rows. Check the path.", path)
    if len(rows) > limits.MAX_ROWS:
        raise InputError(f"the collection is over the limit of {limits.MAX_ROWS:,} rows. Take a sample.", path)
    if options.label_map and options.label_map not in BUILTIN_LABEL_MAPS.values():  # no other hash covers the map
        sha256 = files.hash_mapping({"rows": sha256, "labels": dict(options.label_map)})
    folding_notes = _apply_folded_convention(rows, options)
    rows, notes = prepare_rows(rows, assume_complete=assume_complete)
    notes += folding_notes
    if manifest:
        return Collection(manifest.name, sha256, rows, manifest, (*notes, *_iter_import_notes(path)))
    return Collection(path.resolve().name, sha256, rows, None, notes)


def combine_collections(collections: Sequence[Collection]) -> Collection:
    """Merge `collections` into one, regrouping and deduplicating their rows in place. One is returned as it is."""
    if len(collections) == 1:
        return collections[0]
    collections = sorted(collections, key=lambda member: member.sha256)
    rows = [row for member in collections for row in member.rows]
    if len(rows) > limits.MAX_ROWS:
        raise InputError(f"together, the collections are over the limit of {limits.MAX_ROWS:,} rows. Take a sample.")
    rename_cross_country_groups(rows)
    assign_groups(rows)
    overlapping_groups = {row.group for row in rows if row.overlap}
    for row in rows:
        row.overlap = row.group in overlapping_groups
    rows, duplicates = deduplicate_rows(rows)
    notes = [f"in {member.name}, {note}" for member in collections for note in member.notes]
    if duplicates:
        notes.append(f"{format_count(len(duplicates), 'row')} in more than one collection counted once")
    return Collection(
        name=" + ".join(sorted(member.name for member in collections)),
        sha256=files.hash_mapping({"collections": [member.sha256 for member in collections]}),
        rows=rows,
        notes=tuple(notes),
        is_audited=all(member.is_audited for member in collections),
        member_manifests=tuple(member.manifest for member in collections if member.manifest),
    )


def read_unversioned_rows(path: Path, options: ReadOptions) -> tuple[str, list[Row]]:
    """Return the hash and the unprepared rows of a file, or of a directory without a `manifest.json`."""
    conventions = read_upstream_conventions(path)
    options = replace(options, street_convention=options.street_convention or conventions)
    if path.is_dir():
        contents = {file.name: read_rows_file(file, options) for file in list_rows_files(path)}
        sha256 = files.hash_mapping({name: sha256 for name, (_, sha256) in contents.items()})
        rows = [row for file_rows, _ in contents.values() for row in file_rows]
    else:
        rows, sha256 = read_rows_file(path, options)
    if conventions:  # they change the scores, so the hash must cover them
        sha256 = files.hash_mapping({"rows": sha256, "street_convention": conventions})
    return sha256, rows


def prepare_rows(rows: list[Row], *, assume_complete: bool = False) -> tuple[list[Row], tuple[str, ...]]:
    """Set completeness, street conventions and groups in place. Return sorted, deduplicated copies, and notes."""
    mark_incomplete_rows(rows, assume_complete=assume_complete)
    notes = [*assign_default_conventions(rows), *_format_exclusion_notes(rows)]
    assign_groups(rows)
    unique_rows, duplicates = deduplicate_rows(rows)
    if duplicates:
        location = find_first_row(duplicates).where
        notes.append(f"{format_count(len(duplicates), 'exact duplicate')} counted once (first at {location})")
    # Copying allocates the rows in sorted order, which makes each later pass about three times faster.
    return list(map(msgspec.structs.replace, unique_rows)), tuple(notes)


def deduplicate_rows(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Return the unique rows in canonical order, and the duplicates. A kept row gains its duplicates' metadata."""
    unique_rows: list[Row] = []
    duplicates: list[Row] = []
    for _, matches in groupby(sorted(rows, key=_get_raw_text), key=_get_raw_text):
        same_text = list(matches)
        if len(same_text) == 1:
            unique_rows += same_text
            continue
        same_text.sort(key=lambda row: (_build_duplicate_key(row), row.source, row.id, repr(row.extra)))
        for _, equal_rows in groupby(same_text, key=_build_duplicate_key):
            first, *other_rows = equal_rows
            _merge_duplicates(first, other_rows)
            unique_rows.append(first)
            duplicates += other_rows
    return unique_rows, duplicates


def _build_duplicate_key(row: Row) -> str:
    """Return the key that distinguishes rows with the same text. It covers the labels, but not the source."""
    return repr((row.country, row.gold.spans, row.gold.unplaced, row.street_convention, row.partial, row.point))


def _merge_duplicates(row: Row, duplicates: list[Row]) -> None:
    """Merge metadata into `row`, so that it matches every selector that one of `duplicates` would match."""
    members = (row, *duplicates)
    row.given_groups = tuple(sorted({name for member in members for name in member.given_groups}))
    row.tasks = tuple(sorted({task for member in members for task in member.tasks}))
    sources = {source for member in members for source in (member.source, *member.other_sources)}
    row.other_sources = tuple(sorted(sources - {row.source}))
    row.adversarial = any(member.adversarial for member in members)
    row.drawn = any(member.drawn for member in members)
    row.region = max(member.region for member in members)


def _read_manifest_files(directory: Path, manifest: CollectionManifest, options: ReadOptions) -> list[Row]:
    """Read the rows files that `manifest` lists. Raise `InputError` for an unlisted or changed file."""
    options = replace(options, street_convention=manifest.street_convention)
    for path in list_rows_files(directory):
        if path.name not in manifest.files:
            advice = "Make a new version that includes it with `mw-eval collection import`, or move it out."
            raise InputError(f"the manifest does not list the file, so its rows would not count. {advice}", path)
    rows: list[Row] = []
    for name, entry in manifest.files.items():
        file_rows, sha256 = read_rows_file(directory / name, options)
        if sha256 != entry.sha256:
            raise InputError(format_changed_file_error(manifest), directory / name)
        rows += file_rows
    mark_manifest_rows(rows, manifest)
    return rows


def mark_manifest_rows(rows: list[Row], manifest: CollectionManifest) -> None:
    """Set `complete`, since the labels were checked when `manifest` was written, and `drawn`.

    A drawn row has a drawn source, and an id that tells it from other rows that were imported under that source.
    """
    sources = {name for name, source in manifest.sources.items() if source.description.startswith(DRAWN_SOURCE_PREFIX)}
    for row in rows:
        row.complete |= not row.partial
        row.drawn = row.source in sources and bool(_DRAWN_ROW_ID_PATTERN.fullmatch(row.id))


def _apply_folded_convention(rows: list[Row], options: ReadOptions) -> tuple[str, ...]:
    """Fold split rows where `options` says so, for a parser that never splits, and return a note. None can be split."""
    requested = options.street_convention
    countries = set()
    for row in rows if "folded" in requested.values() else ():
        if not row.folded and resolve_street_convention(requested, row.source, row.country) == "folded":
            row.street_convention = "folded"
            countries.add(row.country)
    return (f"split streets in {', '.join(sorted(countries))} are scored as folded",) if countries else ()


def _iter_import_notes(directory: Path) -> Iterator[str]:
    """Yield a note if the import rejected rows."""
    if (path := directory / REJECTED_FILENAME).is_file():
        row_count = files.read_file_bytes(path).count(b"\n")
        yield f"{format_count(row_count, 'row')} could not be read on import, as {path} lists"


def assign_default_conventions(rows: list[Row]) -> list[str]:
    """Infer missing street conventions per file, source and country, in place. Return a note if any was missing."""
    undeclared: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row.street_convention is None:
            undeclared.setdefault((row.file, row.source), []).append(row)
    split, folded = set(), set()
    for (_, source), batch in undeclared.items():
        inferred = infer_street_conventions(batch)
        split |= {country for country, convention in inferred.items() if convention == "split"}
        folded |= {(country, source) for country, convention in inferred.items() if convention == "folded"}
        for row in batch:
            row.street_convention = inferred.get(row.country, "folded")
    summary = f"split in {', '.join(sorted(split))}" if split else "folded"
    if folded_sources := sorted({source for country, source in folded if source and country in split}):
        summary += f" (but not those from {', '.join(folded_sources[:5])}{' and others' if folded_sources[5:] else ''})"
    if split:
        summary += ", otherwise folded"
    return [f"no street convention is declared; the labels are {summary}"] if undeclared else []


def _format_exclusion_notes(rows: list[Row]) -> list[str]:
    rows_by_reason: dict[str, list[Row]] = {}
    for row in rows:
        if row.partial:
            rows_by_reason.setdefault(row.label_fault or "partial labels", []).append(row)
    adversarial_count = sum(row.adversarial for row in rows)
    notes = [f"{format_count(adversarial_count, 'adversarial row')} scored separately"] if adversarial_count else []
    return notes + [
        f"{format_count(len(excluded), 'row')} with {reason} left out of exact parse "
        f"(first at {find_first_row(excluded).where})"
        for reason, excluded in sorted(rows_by_reason.items())
    ]
