"""`mw-eval collection check`: report every problem in each collection, and the groups that collections share."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations, groupby
from pathlib import Path
from typing import NamedTuple

from pytest_mailwoman.address.alignment import align_values
from pytest_mailwoman.address.normalization import STREET_ABBREVIATIONS, compute_name_keys, tokenize_text
from pytest_mailwoman.address.spans import STREET_TAGS
from pytest_mailwoman.base.text import fold_value, format_count
from pytest_mailwoman.collection.formats import ReadOptions, infer_street_conventions
from pytest_mailwoman.collection.grouping import assign_groups, find_shared_groups
from pytest_mailwoman.collection.importing import ReadResult, read_paths
from pytest_mailwoman.collection.loading import deduplicate_rows
from pytest_mailwoman.collection.manifest import format_changed_file_error
from pytest_mailwoman.collection.rows import (
    Row,
    count_rows_and_groups,
    find_first_row,
    find_unlabelled_words,
    partition_by_country,
)

_MIN_DOMINANT_ROWS = 20
_DOMINANT_TOWN_RATE = 0.25
_DOMINANT_GROUP_RATE = 0.05
_MIN_CONVENTION_ROWS = 5
_MAX_CASES_SHOWN = 5
_STREET_TYPE_WORDS = {word.lower() for pair in STREET_ABBREVIATIONS["GB"].items() for word in pair}  # no compass points


def _skip_partial_rows(rows: list[Row]) -> Iterator[Row]:
    return (row for row in rows if not row.partial)


def _format_row_issue(row: Row, description: str) -> str:
    return f"{row.where}: {description} in {row.raw!r}"


def _find_unaligned_values(rows: list[Row], *, is_in_text: bool) -> Iterator[str]:
    """Yield a case per row with unaligned values that do, or do not, occur in its text, per `is_in_text`."""
    for row in _skip_partial_rows(rows):
        unaligned = [pair for pair in row.gold.unplaced if bool(align_values(row.raw, [pair]).spans) == is_in_text]
        if unaligned:
            yield _format_row_issue(row, ", ".join(f"{tag} {value!r}" for tag, value in unaligned))


def _find_ambiguous_alignments(rows: list[Row]) -> Iterator[str]:
    for row in _skip_partial_rows(rows):
        if row.gold.by_value and align_values(row.raw, sorted(row.gold.values(row.raw))).is_ambiguous:
            yield f"{row.where}: {row.raw!r}"


def _find_rows_with_unlabelled_words(rows: list[Row]) -> Iterator[str]:
    for row in _skip_partial_rows(rows):
        if not (row.gold.unplaced or row.complete) and (words := find_unlabelled_words(row)):
            yield _format_row_issue(row, repr(" ".join(words)))


def _build_label_signature(row: Row) -> tuple[object, ...]:
    """Return the row's labels with street parts joined, so that two street conventions compare equal."""
    values = [(tag, fold_value(value)) for tag, value in row.gold.values(row.raw)]
    street = " ".join(value for tag, value in values if tag in STREET_TAGS)
    return street, *sorted(pair for pair in values if pair[0] not in STREET_TAGS)


def _find_conflicting_labels(rows: list[Row]) -> Iterator[str]:
    first_by_text: dict[tuple[str, str], Row] = {}
    for row in _skip_partial_rows(rows):
        first = first_by_text.setdefault((row.country, fold_value(row.raw)), row)
        if first is not row and _build_label_signature(first) != _build_label_signature(row):
            yield f"{row.where}: {row.raw!r} has other labels at {first.where}"


def _iter_convention_batches(rows: list[Row]) -> Iterator[tuple[Row, list[Row]]]:
    """Batch the rows that have a street by file, source, country and convention. Yield (first row, batch)."""

    def get_key(row: Row) -> tuple[str, str, str, str]:
        return row.file, row.source, row.country, row.street_convention or ""

    street_rows = (row for row in _skip_partial_rows(rows) if any(span.tag in STREET_TAGS for span in row.gold.spans))
    for _, members in groupby(sorted(street_rows, key=get_key), key=get_key):
        batch = list(members)
        yield batch[0], batch


def _has_unsplit_street_type(row: Row) -> bool:
    components = row.gold.components(row.raw)
    street = tokenize_text(components.get("street", ""))
    return "street_suffix" not in components and len(street) > 1 and street[-1] in _STREET_TYPE_WORDS


def _find_contradicted_conventions(rows: list[Row]) -> Iterator[str]:
    """Yield a case per batch whose labels contradict its convention, and per unsplit street in a split US batch."""
    for first, batch in _iter_convention_batches(rows):
        declared = first.street_convention
        inferred = infer_street_conventions(batch)[first.country]
        if declared not in (None, inferred) and len(batch) >= _MIN_CONVENTION_ROWS:
            yield f"{first.file}: {first.country} streets are {inferred}, but declared {declared}"
        elif (declared or inferred) == "split" and first.country == "US":
            for row in filter(_has_unsplit_street_type, batch):
                yield _format_row_issue(row, "the street is not split")


def _find_undeclared_us_conventions(rows: list[Row]) -> Iterator[str]:
    undeclared = [row for row in rows if row.country == "US" and not row.street_convention]
    for first, batch in _iter_convention_batches(undeclared):
        if infer_street_conventions(batch)["US"] == "folded" and (count := sum(map(_has_unsplit_street_type, batch))):
            yield (
                f"{first.file}: US streets are folded, and nothing declares it "
                f"({count:,} of {len(batch):,} hold their type, such as Ave, in `street`)"
            )


def _get_locality(row: Row) -> str:
    return row.gold.components(row.raw).get("locality", "")


def _find_dominant_towns_and_groups(rows: list[Row]) -> Iterator[str]:
    for country, members in partition_by_country(rows).items():
        towns = Counter(compute_name_keys(_get_locality(row))[0] for row in members)
        if all(row.drawn for row in members):  # its towns have their shares in the register
            towns.clear()
        groups = Counter(row.group for row in members)
        for town, count in _filter_dominant_counts(towns, _DOMINANT_TOWN_RATE):
            spellings = Counter(name for row in members if compute_name_keys(name := _get_locality(row))[0] == town)
            yield f"{country}: the town {spellings.most_common(1)[0][0]} holds {_format_row_proportion(count, members)}"
        for group, count in _filter_dominant_counts(groups, _DOMINANT_GROUP_RATE):
            first = find_first_row([row for row in members if row.group == group])
            proportion = _format_row_proportion(count, members)
            yield f"{country}: the group {group} (first at {first.where}) holds {proportion}"


def _filter_dominant_counts(counts: Counter[str], min_rate: float) -> list[tuple[str, int]]:
    """Return the nonempty names with at least `min_rate` of the total and `_MIN_DOMINANT_ROWS`, largest first."""
    min_count = max(_MIN_DOMINANT_ROWS, min_rate * counts.total())
    return [(name, count) for name, count in counts.most_common() if name and count >= min_count]


def _format_row_proportion(count: int, rows: list[Row]) -> str:
    return f"{count:,} of {format_count(len(rows), 'row')} ({count / len(rows):.0%})"


class ValidationIssue(NamedTuple):
    title: str
    advice: str
    cases: list[str]
    is_error: bool = True
    """Whether a case can make a metric incorrect or misleading."""

    def format_lines(self, show_all: bool) -> list[str]:
        shown = self.cases if show_all else self.cases[:_MAX_CASES_SHOWN]
        if hidden_count := len(self.cases) - len(shown):
            shown = [*shown, f"and {hidden_count:,} more; --all lists them"]
        return [
            f"{'PROBLEM' if self.is_error else 'NOTE'} {self.title} ({len(self.cases):,}). {self.advice}",
            *(f"  {case}" for case in shown),
        ]


class ValidationSection(NamedTuple):
    heading: str
    issues: list[ValidationIssue]


def validate_collections(paths: list[Path], options: ReadOptions) -> list[ValidationSection]:
    """Return a section for each path, then one for the groups that the paths share."""
    results = {path: read_paths([path], options) for path in paths}
    sections = [_validate_collection(path, result) for path, result in results.items()]
    if len(results) > 1:
        pairs = combinations([(path, result.rows) for path, result in results.items()], 2)
        sorted_pairs = (sorted(pair, key=lambda item: len(item[1])) for pair in pairs)
        cases = [case for smaller, larger in sorted_pairs for case in _describe_shared_groups(smaller, larger)]
        advice = "Neither can confirm a choice made on the other. `mw-eval collection split` separates them."
        issues = [ValidationIssue("shared groups", advice, cases)] if cases else []
        sections.append(ValidationSection("Between them", issues))
    return sections


def _validate_collection(path: Path, result: ReadResult) -> ValidationSection:
    """Group and deduplicate the rows in place, and return their counts with every issue that has cases."""
    rows = result.rows
    assign_groups(rows)
    unreadable = [*map(str, result.file_errors), *map(str, result.rejected_rows)]
    if not rows and not unreadable:
        unreadable = [f"{path}: there are no rows."]
    duplicates = [f"{row.where}: {row.raw!r}" for row in deduplicate_rows(rows)[1]]
    mismatches = list(_find_manifest_mismatches(result))
    issues = [
        ValidationIssue("files that differ from the manifest", "A version never changes.", mismatches),
        ValidationIssue("unreadable rows or files", "A gate refuses them, and import rejects them.", unreadable),
        *_apply_row_rules(rows),
        ValidationIssue("exact duplicates", "Each counts once.", duplicates, is_error=False),
    ]
    counts = count_rows_and_groups(rows)
    size = f"{format_count(counts.rows, 'row')} in {format_count(counts.groups, 'group')}"
    heading = f"{path}: {size}, {sum(row.partial for row in rows):,} marked partial"
    return ValidationSection(heading, [issue for issue in issues if issue.cases])


def _apply_row_rules(rows: list[Row]) -> Iterator[ValidationIssue]:
    """Yield an issue for every rule on labels and row distribution, with no cases if `rows` satisfy it."""
    yield ValidationIssue(
        "values that are not in the text",
        "Correct them; until then these rows are left out of exact parse.",
        list(_find_unaligned_values(rows, is_in_text=False)),
    )
    yield ValidationIssue(
        "overlapping values",
        "Two labels claim the same words. Correct one; until then these rows are left out of exact parse.",
        list(_find_unaligned_values(rows, is_in_text=True)),
    )
    yield ValidationIssue(
        "unlabelled words",
        "Label them, or mark the rows `partial` or `complete`; until then they are left out of exact parse.",
        list(_find_rows_with_unlabelled_words(rows)),
    )
    yield ValidationIssue(
        "duplicates with conflicting labels",
        "No model can match both. Correct one.",
        list(_find_conflicting_labels(rows)),
    )
    yield ValidationIssue(
        "a street convention that the rows contradict",
        "Correct the labels, or import the rows with the right `--street-convention`.",
        list(_find_contradicted_conventions(rows)),
    )
    yield ValidationIssue(
        "one town or group dominating a country",
        "The country's score says little about the rest of it. Thin these rows, or add others.",
        list(_find_dominant_towns_and_groups(rows)),
    )
    yield ValidationIssue(
        "an undeclared street convention",
        "Mailwoman splits US streets, so the parts are joined to score. `--street-convention` declares it.",
        list(_find_undeclared_us_conventions(rows)),
        is_error=False,
    )
    yield ValidationIssue(
        "values with ambiguous spans",
        "They are scored by value, so the wrong occurrence would pass. `spans` would settle it.",
        list(_find_ambiguous_alignments(rows)),
        is_error=False,
    )


def _find_manifest_mismatches(result: ReadResult) -> Iterator[str]:
    for directory, manifest in result.manifests.items():
        for name, entry in manifest.files.items():
            if result.file_hashes.get(directory / name) != entry.sha256:
                yield f"{directory / name}: {format_changed_file_error(manifest)}"
        for path in result.file_hashes:
            if path.name not in manifest.files:
                yield f"{path}: the manifest does not list the file, so a gate refuses the folder."


def _describe_shared_groups(smaller: tuple[Path, list[Row]], larger: tuple[Path, list[Row]]) -> Iterator[str]:
    (path, rows), (other_path, other_rows) = smaller, larger
    if not (shared := find_shared_groups(rows, other_rows)):
        return
    groups = {row.group for row in shared}
    names = {(row.country, name) for row in other_rows for name in row.given_groups}
    total = sum(row.group in groups for row in rows)
    named_count = sum(any((row.country, name) in names for name in row.given_groups) for row in rows)
    breakdown = f": {named_count:,} by the group's name, and {total - named_count:,} more by their address"
    yield (
        f"{total:,} of the {format_count(len(rows), 'row')} in {path} share a group with {other_path}"
        f"{breakdown if named_count else ''}; for example, {shared[0].raw!r}"
    )
