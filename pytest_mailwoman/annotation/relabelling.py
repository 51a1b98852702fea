"""Write a relabelled version of a collection, and score both models before and after its edits."""

import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import replace
from dataclasses import dataclass
from pathlib import Path

from pytest_mailwoman.annotation.review_edits import ReviewEdits, RowEdit, read_review_edits
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import format_columns, format_count
from pytest_mailwoman.collection.formats import ReadOptions
from pytest_mailwoman.collection.grouping import GROUPING_DESCRIPTION, compute_group_ids
from pytest_mailwoman.collection.importing import create_directory_atomically, write_collection
from pytest_mailwoman.collection.loading import SELECTION_DIRECTORY_NAME, load_collection
from pytest_mailwoman.collection.manifest import (
    MANIFEST_FILENAME,
    NOT_RECORDED,
    LabelRevision,
    RescoredModel,
    SourceMetadata,
    list_partial_reviews,
)
from pytest_mailwoman.collection.rows import Collection, Row, count_rows_and_groups
from pytest_mailwoman.report.directory import OUTCOMES_FILENAME, VERDICT_FILENAME
from pytest_mailwoman.report.formatting import format_percent, format_points
from pytest_mailwoman.report.review import build_address_key
from pytest_mailwoman.results.rows import ScoredRow, read_scored_rows
from pytest_mailwoman.results.verdict import Verdict, parse_verdict
from pytest_mailwoman.scoring.exact_match import is_exact_match, is_same_parse

_ALL_ROWS_SLICE = "all rows"
_ANNOTATION_DESCRIPTIONS = {
    "candidate": "took the candidate's parse",
    "baseline": "took the baseline's parse",
    "written": "took another parse",
    "drop": "dropped",
}


@dataclass
class _CorrectCounts:
    row_count: int = 0
    baseline_correct: int = 0
    candidate_correct: int = 0

    def add_row(self, is_baseline_correct: bool, is_candidate_correct: bool) -> None:
        self.row_count += 1
        self.baseline_correct += is_baseline_correct
        self.candidate_correct += is_candidate_correct

    def compute_rates(self) -> tuple[float, float]:
        """Return the exact-match rates of the baseline and the candidate, in that order."""
        return self.baseline_correct / self.row_count, self.candidate_correct / self.row_count

    def format_cells(self) -> list[str]:
        if not self.row_count:
            return ["0", "-", "-", "-"]
        baseline, candidate = self.compute_rates()
        difference = format_points(candidate - baseline)
        return [f"{self.row_count:,}", format_percent(baseline), format_percent(candidate), difference]


@dataclass
class RelabellingScores:
    verdict: Verdict
    slices: dict[str, tuple[_CorrectCounts, _CorrectCounts]]
    """The counts before and after the edits, for the whole holdout set and for each country with an edit."""

    def add_to_revision(self, revision: LabelRevision) -> LabelRevision:
        """Return a copy of `revision` with both models' scores on all rows, before and after the edits."""
        before, after = (counts.compute_rates() for counts in self.slices[_ALL_ROWS_SLICE])
        baseline, candidate = (
            RescoredModel(model.name, model.sha256, before[index], after[index])
            for index, model in enumerate((self.verdict.baseline, self.verdict.candidate))
        )
        return replace(revision, candidate=candidate, baseline=baseline)

    def format_lines(self) -> list[str]:
        table = [["", "", "rows", "baseline", "candidate", "difference"]]
        for name, (before, after) in self.slices.items():
            table += [[name, "before", *before.format_cells()], ["", "after", *after.format_cells()]]
        heading = f"Exact parse of {self.verdict.candidate.name} against {self.verdict.baseline.name}:"
        return [heading, *(f"  {line}" for line in format_columns(table, left_aligned_count=2))]


def rescore_models(report_directory: Path, edits: Iterable[RowEdit]) -> RelabellingScores | None:
    """Rescore the run's stored parses. Return None unless the run scored the edited rows under their old labels."""
    verdict_path, outcomes_path = report_directory / VERDICT_FILENAME, report_directory / OUTCOMES_FILENAME
    if not verdict_path.is_file() or not outcomes_path.is_file():
        return None
    edit_by_key = {(edit.old.country, edit.old.raw, edit.old.gold.spans): edit for edit in edits}
    unseen_keys = {key for key, edit in edit_by_key.items() if not edit.old.partial}
    slice_names = [_ALL_ROWS_SLICE, *sorted({country for country, _, _ in edit_by_key})]
    verdict = parse_verdict(files.read_file_text(verdict_path), verdict_path)
    scores = RelabellingScores(verdict, {name: (_CorrectCounts(), _CorrectCounts()) for name in slice_names})
    for row in read_scored_rows(outcomes_path):
        key = row.country, row.raw, row.labels.spans if row.labels else ()
        unseen_keys.discard(key)
        if not row.decides:
            continue
        edit = edit_by_key.get(key)
        for name in scores.slices.keys() & {_ALL_ROWS_SLICE, row.country}:
            before, after = scores.slices[name]
            before.add_row(row.baseline, row.candidate)
            if edit is None:
                after.add_row(row.baseline, row.candidate)
            elif edit.new:
                stored_parses = row.baseline_parse, row.candidate_parse
                parses = (parse.to_parse() if parse else edit.old.gold for parse in stored_parses)
                after.add_row(*(is_exact_match(edit.new, parse) for parse in parses))
    return scores if not unseen_keys and scores.slices[_ALL_ROWS_SLICE][1].row_count else None


def read_run_disagreements(report_directory: Path) -> dict[tuple[str, str], bool]:
    """Return, by the address key of each row of the run, if there is one, whether its two models disagree."""
    disagreements: dict[tuple[str, str], bool] = {}
    if (outcomes_path := report_directory / OUTCOMES_FILENAME).is_file():
        for row in read_scored_rows(outcomes_path):
            address = build_address_key(row.country, row.raw)
            disagreements[address] = disagreements.get(address, False) or _has_disagreement(row)
    return disagreements


def _read_model_hashes(report_directory: Path) -> tuple[str, ...]:
    """Return the hashes of the run's candidate and baseline, or nothing if `report_directory` has no verdict."""
    if not (verdict_path := report_directory / VERDICT_FILENAME).is_file():
        return ()
    verdict = parse_verdict(files.read_file_text(verdict_path), verdict_path)
    return verdict.candidate.sha256, verdict.baseline.sha256


def count_unreviewed_rows(
    disagreements: Mapping[tuple[str, str], bool], collection: Collection, review: ReviewEdits
) -> int | None:
    """Count the run's `disagreements` without an annotation. None if it has none, or did not read `collection`."""
    addresses = {address for address, is_disagreement in disagreements.items() if is_disagreement}
    if addresses and any(build_address_key(row.country, row.raw) in disagreements for row in collection.rows):
        return len(addresses - review.annotated_addresses)
    return None


def _has_disagreement(row: ScoredRow) -> bool:
    """Return whether `row` is a holdout row that the two models parse differently."""
    if not row.decides or row.candidate or row.baseline or not (row.candidate_parse and row.baseline_parse):
        return row.decides and row.candidate != row.baseline
    parses = row.candidate_parse.to_parse(), row.baseline_parse.to_parse()
    return not is_same_parse(row.raw, *parses, folded=not row.split)


def _format_review_coverage(unreviewed_count: int | None) -> str:
    if unreviewed_count == 0:
        return "The review covers every row on which the two models disagree, so the new labels count."
    skipped = "may skip rows" if unreviewed_count is None else f"skips {format_count(unreviewed_count, 'row')}"
    return (
        f"The review {skipped} on which the two models disagree. Until one covers them all, a requirement on rows "
        "that a look has read must also pass on the old labels. Write `label` where the label is right."
    )


def relabel_collection(
    path: Path,
    spreadsheet_path: Path,
    output_directory: Path,
    options: ReadOptions,
    *,
    report_directory: Path,
    version: str | None,
    labelled_by: str | None,
) -> list[str]:
    """Write a new version of the collection and its selection set, and return the summary lines.

    `report_directory` contains the run that wrote the spreadsheet.
    """
    path = path.parent if path.name == MANIFEST_FILENAME else path
    collections = {Path(): load_collection(path, options)}
    if (path / SELECTION_DIRECTORY_NAME).is_dir():
        collections[Path(SELECTION_DIRECTORY_NAME)] = load_collection(path / SELECTION_DIRECTORY_NAME, options)
    disagreements = read_run_disagreements(report_directory)
    review = read_review_edits(spreadsheet_path, list(collections.values()), disagreements)
    lines = _format_edit_summary(review)
    unreviewed_counts = [count_unreviewed_rows(disagreements, member, review) for member in collections.values()]
    models = _read_model_hashes(report_directory)
    completes_review = [
        count == 0 and any(other.reviewed_models in ((), models) for other in list_partial_reviews(member.revisions))
        for member, count in zip(collections.values(), unreviewed_counts, strict=True)
    ]
    if not review.edits and not any(completes_review):
        return [*lines, "No label changes, so no new version was written."]
    sorted_edits = sorted(review.edits.items())
    with create_directory_atomically(output_directory) as staging_directory:
        for collection_index, (subdirectory, collection) in enumerate(collections.items()):
            edits = {row_index: edit for (index, row_index), edit in sorted_edits if index == collection_index}
            is_revised = bool(edits) or completes_review[collection_index]
            unreviewed_count = unreviewed_counts[collection_index]
            staging_path, output_path = staging_directory / subdirectory, output_directory / subdirectory
            _copy_collection_files(path / subdirectory, staging_path, collection, include_rows=not is_revised)
            if not is_revised and collection.manifest:
                lines += ["", f"Copied {collection.name} {collection.version} to {output_path}, unchanged."]
                continue
            scores = rescore_models(report_directory, edits.values()) if edits else None
            corrections = [edit.correction for edit in edits.values()]
            revision = LabelRevision(collection.version, collection.sha256, labelled_by or NOT_RECORDED, corrections)
            revision.reviewed_all, revision.reviewed_models = unreviewed_count == 0, models
            if scores:
                revision = scores.add_to_revision(revision)
                lines += ["", *scores.format_lines()]
            elif edits:
                lines += ["", f"No scores: {report_directory} holds no run on these labels. `--report` names one."]
            lines += ["", _format_review_coverage(unreviewed_count)] if is_revised else []
            new_version = _resolve_new_version(collection, version)
            revised = _write_revised_collection(staging_path, collection, edits, revision, new_version)
            size = count_rows_and_groups(revised.rows)
            lines += [
                "",
                f"Wrote {revised.name} {revised.version} to {output_path}: {format_count(size.rows, 'row')} in "
                f"{format_count(size.groups, 'group')}. Its manifest records each change.",
                f"sha256: {revised.sha256}",
            ]
    return [*lines, "", "Name it in the spec, and make any audit again. Verdicts on it will say what changed."]


def _format_edit_summary(review: ReviewEdits) -> list[str]:
    counts = Counter[str](edit.annotation for edit in review.edits.values())
    table = [[f"{counts[annotation]:>9,}", description] for annotation, description in _ANNOTATION_DESCRIPTIONS.items()]
    table.append([f"{review.unchanged_count:>9,}", "stay as they are"])
    if review.other_collection_count:
        table.append([f"{review.other_collection_count:>9,}", "more are of another collection. Relabel that one too"])
    return [f"Read {format_count(len(review.edits) + review.unchanged_count, 'marked row')}:", *format_columns(table)]


def _resolve_new_version(collection: Collection, requested: str | None) -> str:
    """Return `requested` if it is unused, or by default the next version: `v2` after `v1`, `x-r2` after `x`."""
    old_version = collection.manifest.version if collection.manifest else "v1"
    if requested in (collection.version, *(revision.version for revision in collection.revisions)):
        raise InputError(f"version {requested} already exists, and versions are immutable. Give another `--version`.")
    if requested:
        return requested
    match = re.fullmatch(r"(v|.*-r)([0-9]{1,9})", old_version)
    return f"{match[1]}{int(match[2]) + 1}" if match else f"{old_version}-r2"


def _copy_collection_files(source: Path, target: Path, collection: Collection, *, include_rows: bool) -> None:
    """Copy the collection's other files, such as its licence, credits and rejected rows, and optionally its rows."""
    if collection.manifest:
        target.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            if path.is_file() and (include_rows or path.name not in collection.manifest.files):
                shutil.copyfile(path, target / path.name)


def _write_revised_collection(
    directory: Path, collection: Collection, edits: dict[int, RowEdit], revision: LabelRevision, version: str
) -> Collection:
    """Write `collection` with `edits`, keyed by row index, and reload it. Dropping every row is an `InputError`."""
    edited = (edits[index].new if index in edits else row for index, row in enumerate(collection.rows))
    rows = [row for row in edited if row]
    if not rows:
        raise InputError(f"every row of {collection.name} is annotated `drop`. Keep at least one.")
    manifest = collection.manifest
    metadata = manifest.sources if manifest else {}
    source_names = sorted({row.source for row in rows})
    write_collection(
        directory,
        list(_preserve_groups(rows, {edit.old.group for edit in edits.values()})),
        name=collection.name,
        version=version,
        sources={name: metadata.get(name, SourceMetadata(NOT_RECORDED, NOT_RECORDED)) for name in source_names},
        grouping=manifest.grouping if manifest else GROUPING_DESCRIPTION,
        revisions=[*collection.revisions, revision] if edits or collection.revisions else [],
    )
    return load_collection(directory)


def _preserve_groups(rows: list[Row], edited_groups: set[str]) -> Iterator[Row]:
    """Yield `rows`, with an explicit group wherever the edits would otherwise split one."""
    split_counts = Counter(
        old for old, _ in set(zip((row.group for row in rows), compute_group_ids(rows), strict=True))
    )
    split_groups = {group for group in edited_groups if split_counts[group] > 1}
    explicit_groups = {row.group for row in rows if row.given_groups}
    for row in rows:
        if row.group in split_groups:
            name = row.group
            if name not in explicit_groups:
                name = f"{row.country}-kept-{files.hash_bytes(name.encode())[:16]}"
            yield replace(row, group=name, given_groups=(name,))
        else:
            yield row
