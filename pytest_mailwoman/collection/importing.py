"""Write versioned collections: import rows files, or split a collection into holdout and selection sets."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from pytest_mailwoman.address.countries import parse_country_code
from pytest_mailwoman.address.labels import OTHER_TAG
from pytest_mailwoman.address.normalization import compute_region_keys
from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.readers import encode_json_lines
from pytest_mailwoman.base.text import escape_control_characters, format_columns, format_count
from pytest_mailwoman.collection.formats import ROWS_FILE_SUFFIXES, ReadOptions, read_rows_file
from pytest_mailwoman.collection.formats.records import serialize_row
from pytest_mailwoman.collection.grouping import (
    GROUPING_DESCRIPTION,
    assign_groups,
    compute_stored_group_names,
    iter_cross_country_group_errors,
    partition_linked_rows,
)
from pytest_mailwoman.collection.loading import (
    REJECTED_FILENAME,
    SELECTION_DIRECTORY_NAME,
    assign_default_conventions,
    deduplicate_rows,
    list_rows_files,
    mark_manifest_rows,
)
from pytest_mailwoman.collection.manifest import (
    MANIFEST_FILENAME,
    NOT_RECORDED,
    CollectionManifest,
    LabelRevision,
    ManifestFileEntry,
    SourceMetadata,
    StreetConvention,
    read_manifest,
    read_upstream_conventions,
)
from pytest_mailwoman.collection.rows import (
    REASON_NO_LABELS,
    REASON_UNLABELLED_WORDS,
    REASON_VALUE_NOT_IN_TEXT,
    Collection,
    Row,
    count_rows_and_groups,
    find_first_row,
    find_unlabelled_words,
    mark_incomplete_rows,
    partition_by_country,
)

_MAX_ITEMS_SHOWN = 10
_UNRECORDED_SOURCE = SourceMetadata(NOT_RECORDED, NOT_RECORDED)
_PARTIAL_REASON_MESSAGES = {
    REASON_VALUE_NOT_IN_TEXT: "a value is not in the text",
    REASON_UNLABELLED_WORDS: "words are left unlabelled",
    REASON_NO_LABELS: "it has no labels",
}


class RejectedRow(NamedTuple):
    file: str
    line: int
    cause: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.cause}"


@dataclass
class ReadResult:
    """The rows of some files, with the errors that were collected instead of raised."""

    rows: list[Row] = field(default_factory=list)
    rejected_rows: list[RejectedRow] = field(default_factory=list)
    file_errors: list[InputError] = field(default_factory=list)
    """Errors that affect an entire file, so that its rows cannot be counted."""
    file_hashes: dict[Path, str] = field(default_factory=dict)
    manifests: dict[Path, CollectionManifest] = field(default_factory=dict)
    """The manifest of each directory that has one."""

    def reject_row(self, cause: str, path: Path | str, line: int) -> None:
        self.rejected_rows.append(RejectedRow(str(path), line, cause))


def read_paths(paths: list[Path], options: ReadOptions) -> ReadResult:
    """Read the rows files at `paths`, collecting errors. A path with none raises. Manifest hashes are not verified."""
    result = ReadResult()
    for input_path in paths:
        path = input_path.parent if input_path.name == MANIFEST_FILENAME else input_path
        if not path.exists():
            raise InputError("there is no such file or directory. Check the path.", path)
        file_paths = list_rows_files(path) if path.is_dir() else [path]
        if not file_paths:
            raise InputError(f"the directory has no rows file ({', '.join(ROWS_FILE_SUFFIXES)}). Check the path.", path)
        if manifest := read_manifest(path)[0]:
            result.manifests[path] = manifest
        conventions = manifest.street_convention if manifest else read_upstream_conventions(path)
        start = len(result.rows)
        file_options = replace(options, street_convention=options.street_convention or conventions)
        for file_path in file_paths:
            try:
                rows, result.file_hashes[file_path] = read_rows_file(file_path, file_options, result.reject_row)
                result.rows += rows
            except InputError as error:
                result.file_errors.append(error)
        if manifest:
            listed_files = {str(path / name) for name in manifest.files}
            mark_manifest_rows([row for row in result.rows[start:] if row.file in listed_files], manifest)
    invalid_groups = set()
    for row, cause in iter_cross_country_group_errors(result.rows):
        result.reject_row(cause, row.file, row.line)
        invalid_groups.add(row.group)
    result.rows = [row for row in result.rows if row.group not in invalid_groups]
    result.rejected_rows.sort()
    return result


@contextmanager
def create_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `output_directory` on success. Existing content is an error."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError("the path already exists, and a version is immutable. Choose a new `--out`.", output_directory)
    with files.stage_replacement(output_directory.resolve()) as staging_directory:
        yield staging_directory


def write_collection(
    directory: Path,
    rows: list[Row],
    *,
    name: str,
    version: str,
    sources: Mapping[str, SourceMetadata],
    grouping: str = GROUPING_DESCRIPTION,
    revisions: Sequence[LabelRevision] = (),
) -> CollectionManifest:
    """Write rows that have been through `prepare_rows`: one file per country, then the manifest."""
    by_country = partition_by_country(rows)
    conventions: dict[str, StreetConvention] = {}
    entries = {}
    for country, country_rows in by_country.items():
        majority = Counter(row.street_convention or "folded" for row in country_rows).most_common(1)[0][0]
        conventions[country] = majority
        records = [serialize_row(row) for row in country_rows]
        for record, group in zip(records, compute_stored_group_names(country_rows), strict=True):
            record["group"] = group
            if record.get("street_convention") == majority:
                del record["street_convention"]
        data = b"".join(encode_json_lines(records))
        files.write_atomic(directory / f"{country.lower()}.jsonl", data)
        entries[f"{country.lower()}.jsonl"] = ManifestFileEntry(files.hash_bytes(data), len(country_rows))
    manifest = CollectionManifest(
        format=1,
        name=name,
        version=version,
        sources=dict(sources),
        street_convention={code: value for code, value in conventions.items() if value == "split"} | {"*": "folded"},
        grouping=grouping,
        countries={country: count_rows_and_groups(country_rows) for country, country_rows in by_country.items()},
        files=entries,
        revisions=list(revisions),
    )
    files.write_atomic(directory / MANIFEST_FILENAME, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    return manifest


@dataclass(frozen=True)
class ImportOptions:
    """The metadata that the user declares for imported rows."""

    name: str
    version: str = "v1"
    source: str | None = None
    """The source of rows that name none. By default, the collection's name."""
    licence: str | None = None
    labelled_by: str | None = None
    is_complete: bool | None = None
    """If None, a row is complete if every word except connectors is labelled."""
    is_adversarial: bool = False
    tasks: tuple[str, ...] = ()


def import_collection(
    paths: list[Path], output_directory: Path, read_options: ReadOptions, options: ImportOptions
) -> list[str]:
    """Import the files at `paths` as a versioned collection. Return summary lines that account for every row."""
    with create_directory_atomically(output_directory) as directory:
        result = read_paths(paths, read_options)
        _validate_read_result(result, paths)
        for row in result.rows:
            _apply_import_options(options, row)
        notes = assign_default_conventions(result.rows)
        assign_groups(result.rows)
        rows, duplicates = deduplicate_rows(result.rows)
        sources = _build_source_metadata(rows, result, options)
        revisions = [revision for manifest in result.manifests.values() for revision in manifest.revisions]
        write_collection(
            directory, rows, name=options.name, version=options.version, sources=sources, revisions=revisions
        )
        if result.rejected_rows:
            lines = (f"{escape_control_characters(str(rejected))}\n" for rejected in result.rejected_rows)
            files.write_atomic(directory / REJECTED_FILENAME, "".join(lines))
    rows_by_status: dict[str, list[Row]] = {"kept with complete labels": []}
    for row in rows:
        declared_reason = _find_declared_partial_reason(row, options.is_complete)
        reason = declared_reason or _PARTIAL_REASON_MESSAGES.get(row.label_fault)
        status = f"marked partial: {reason}" if reason else "kept with complete labels"
        rows_by_status.setdefault(status, []).append(row)
    rows_by_status["copies, counted once"] = duplicates
    size = f"{format_count(len(rows), 'row')} in {format_count(count_rows_and_groups(rows).groups, 'group')}"
    countries = list(partition_by_country(rows))
    country_summary = ", ".join(countries) if len(countries) <= _MAX_ITEMS_SHOWN else f"{len(countries)} countries"
    return [
        *_format_import_summary(result, rows_by_status, output_directory / REJECTED_FILENAME),
        *(f"Note: {note}." for note in [*notes, *_format_import_notes(rows, sources)]),
        f"Wrote {options.name} {options.version} to {output_directory}: {size} ({country_summary}).",
    ]


def _validate_read_result(result: ReadResult, paths: list[Path]) -> None:
    """Raise `InputError` for a file error, no rows or over `MAX_ROWS`. Some rejected rows are allowed."""
    if result.file_errors:
        raise InputError("\n".join(map(str, result.file_errors)))
    if (rejected := result.rejected_rows) and not result.rows:
        raise InputError(f"{rejected[0]}\nNone of the {format_count(len(rejected), 'row')} can be read.")
    if not result.rows:
        raise InputError("there are no rows to import. Check the path.", paths[0])
    if len(result.rows) > limits.MAX_ROWS:
        raise InputError(f"the files are over the limit of {limits.MAX_ROWS:,} rows. Take a sample.")


def _apply_import_options(options: ImportOptions, row: Row) -> None:
    """Set the row's completeness, source, tasks and adversarial flag in place."""
    if _find_declared_partial_reason(row, options.is_complete):
        row.partial, row.label_fault = True, ""
    else:
        row.partial = False
        mark_incomplete_rows([row], assume_complete=bool(options.is_complete))
    row.source = row.source or options.source or options.name
    row.adversarial |= options.is_adversarial
    row.tasks = tuple(sorted({*row.tasks, *(task.lower() for task in options.tasks)}))


def _find_declared_partial_reason(row: Row, is_complete: bool | None) -> str | None:
    if is_complete is False:
        return "--partial was given"
    if any(span.tag == OTHER_TAG for span in row.gold.spans):
        return "a label has no Mailwoman tag"
    if row.partial and not row.label_fault and not (is_complete and row.gold.spans):
        return "the file gives only some labels"
    return None


def _build_source_metadata(rows: list[Row], result: ReadResult, options: ImportOptions) -> dict[str, SourceMetadata]:
    """Return each source's metadata from an imported manifest, or else from `options`."""
    existing = {name: metadata for manifest in result.manifests.values() for name, metadata in manifest.sources.items()}
    declared = SourceMetadata(options.licence or NOT_RECORDED, options.labelled_by or NOT_RECORDED)
    return {
        name: declared if existing.get(name, _UNRECORDED_SOURCE) == _UNRECORDED_SOURCE else existing[name]
        for name in sorted({row.source for row in rows})
    }


def _format_import_summary(result: ReadResult, rows_by_status: dict[str, list[Row]], rejected_path: Path) -> list[str]:
    table = [
        [f"{len(rows):>9,}", status, f"first at {find_first_row(rows).where}" if rows and index else ""]
        for index, (status, rows) in enumerate(rows_by_status.items())
    ]
    rejected = result.rejected_rows
    table.append([f"{len(rejected):>9,}", "rejected", f"all listed in {rejected_path}" if rejected else ""])
    file_summary = format_count(len(result.file_hashes), "file")
    if len(result.file_hashes) > 1:
        file_summary += f" ({', '.join(path.name for path in result.file_hashes)})"
    return [
        f"Read {format_count(len(result.rows) + len(rejected), 'row')} from {file_summary}:",
        *format_columns(table),
        *(f"{'':13}{row}" for row in rejected[:_MAX_ITEMS_SHOWN]),
    ]


def _format_import_notes(rows: list[Row], sources: dict[str, SourceMetadata]) -> list[str]:
    notes = []
    if extra_fields := {name for row in rows for name in row.extra or ()}:
        notes.append(f"other fields are kept as they came: {', '.join(sorted(extra_fields)[:_MAX_ITEMS_SHOWN])}")
    if accepted := [row for row in rows if not row.partial and find_unlabelled_words(row)]:
        notes.append(f"--complete let in {format_count(len(accepted), 'row')} with unlabelled words")
    if any(NOT_RECORDED in (source.licence, source.labelled_by) for source in sources.values()):
        notes.append("the licence or the labeller is not recorded; `--licence` and `--labelled-by` do that")
    return notes


def split_holdout_and_selection(
    rows: list[Row], fraction: float, holdout_regions: Sequence[str], seed: int
) -> tuple[list[Row], list[Row]]:
    """Split `rows` into holdout and selection sets with no shared group. The latter gets `fraction` per country.

    A group with a row in `holdout_regions` (`US:VT`) is always in the holdout set, and `fraction` does not count it.
    """
    if not 0 <= fraction <= 1:
        hint = f" For {fraction:g}%, write {fraction / 100:g}." if 1 < fraction < 100 else ""
        raise InputError(f"`--selection` must be a fraction from 0 to 1.{hint}")
    holdout_keys = {key for region in holdout_regions for key in _parse_holdout_region(region, rows)}
    selection_groups: set[str] = set()
    for country_rows in partition_by_country(rows).values():
        components = ([country_rows[index] for index in indices] for indices in partition_linked_rows(country_rows))
        eligible = [
            component
            for component in components
            if not holdout_keys or all(holdout_keys.isdisjoint(_get_region_keys(row)) for row in component)
        ]
        eligible.sort(key=lambda component: files.hash_bytes(f"{seed} {min(row.group for row in component)}".encode()))
        selected = eligible[: round(fraction * len(eligible))]
        selection_groups.update(row.group for component in selected for row in component)
    holdout = [row for row in rows if row.group not in selection_groups]
    selection = [row for row in rows if row.group in selection_groups]
    if not holdout or not selection:
        empty_set = "selection" if holdout else "holdout"
        raise InputError(f"the {empty_set} set would be empty. Add groups, or change `--selection`.")
    return holdout, selection


def write_split(
    collection: Collection, holdout: list[Row], selection: list[Row], output_directory: Path, version: str | None
) -> None:
    """Write `holdout` to `output_directory`, and `selection` to its `selection` subdirectory."""
    manifest = collection.manifest
    metadata = manifest.sources if manifest else {}
    with create_directory_atomically(output_directory) as directory:
        for target, rows, name in (
            (directory, holdout, collection.name),
            (directory / SELECTION_DIRECTORY_NAME, selection, f"{collection.name}-{SELECTION_DIRECTORY_NAME}"),
        ):
            sources = sorted({row.source for row in rows})
            write_collection(
                target,
                rows,
                name=name,
                version=version or (manifest.version if manifest else "v1"),
                sources={source: metadata.get(source, _UNRECORDED_SOURCE) for source in sources},
                grouping=manifest.grouping if manifest else GROUPING_DESCRIPTION,
                revisions=collection.revisions if rows is holdout else (),
            )


def _get_region_keys(row: Row) -> list[tuple[str, str]]:
    return [(row.country, key) for key in compute_region_keys(row.stated("region"), row.country)]


def _parse_holdout_region(text: str, rows: list[Row]) -> set[tuple[str, str]]:
    """Return the region keys of `COUNTRY:REGION`. Raise `InputError` if no row is in that region."""
    code, _, region = text.partition(":")
    keys: set[tuple[str, str]] = set()
    with suppress(ValueError):
        country = parse_country_code(code)
        keys = {(country, key) for key in compute_region_keys(region, country)}
    if not region or all(keys.isdisjoint(_get_region_keys(row)) for row in rows):
        regions = sorted({f"{row.country}:{name}" for row in rows if (name := row.stated("region"))})
        hint = format_suggestion(text, regions[:1000]) if regions else "The rows have no `region`."
        raise InputError(f"no row is in the region {text!r}. Write it as COUNTRY:REGION. {hint}")
    return keys
