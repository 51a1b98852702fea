"""Render the result of `mw-eval diff` as terminal output, an HTML page and a spreadsheet to annotate."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from pytest_mailwoman.base import files
from pytest_mailwoman.base.arrays import IndexArray
from pytest_mailwoman.base.concurrency import parallel_map
from pytest_mailwoman.base.text import escape_control_characters, format_columns, format_count
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.diff.comparison import (
    DIFF_SPREADSHEET_COLUMNS,
    GAIN_BY_ANNOTATION,
    MAX_PATTERN_VALUES,
    DiffAnnotations,
    IntervalEstimate,
    PatternChangeRate,
    PredictionDiff,
    UpgradeEstimate,
    iter_spreadsheet_rows,
)
from pytest_mailwoman.report.directory import ensure_overwritable, is_generated_page
from pytest_mailwoman.report.explorer import (
    ExplorerFacet,
    ExplorerRow,
    RowExplorer,
    annotate_span_errors,
    build_facet,
    build_factorized_facet,
    group_rows_by_outcome,
)
from pytest_mailwoman.report.formatting import format_interval, format_percent, format_points
from pytest_mailwoman.report.html import render_template
from pytest_mailwoman.report.review import write_spreadsheet_csv
from pytest_mailwoman.scoring.span_errors import ErrorType, find_span_errors, summarize_span_errors

_PAGE_FILENAME = "diff.html"
_MAX_LINES_PER_LIST = 4
_WEIGHTING_LABELS = {"addresses": "each address once", "traffic": "weighted by traffic"}
_OUTCOME_BY_ANNOTATION = {
    "old": ("worse", "fail"),
    "new": ("better", "pass"),
    "both": ("both right", ""),
    "neither": ("neither right", ""),
    "": ("not marked", ""),
}
_CHANGE_LABEL_TEMPLATES = {
    "missed": "{tag} dropped",
    "became": "{tag} → {other}",
    "merged": "{tag} merged into {other}",
    "cut_start": "{tag} starts later",
    "cut_end": "{tag} ends earlier",
    "split": "{tag} split",
    "overran": "{tag} longer",
    "rewritten": "{tag} rewritten",
    "spurious": "{tag} added",
}
"""Neutral wording for each error type of the new parse, with the old parse as the reference."""


def build_change_explorer(comparison: PredictionDiff, annotations: DiffAnnotations) -> RowExplorer:
    """Build the page's filterable list of changed predictions."""
    changes, folded = comparison.changes, comparison.folded
    rows = [Row(change.text, "", change.old, street_convention="folded" if folded else "split") for change in changes]
    span_errors = [find_span_errors(row, change.new) for row, change in zip(rows, changes, strict=True)]
    labels = [_format_change_labels(summarize_span_errors(errors).error_types) for errors in span_errors]

    def build_row(index: int) -> ExplorerRow:
        row, change, errors = rows[index], changes[index], span_errors[index]
        removed = [error for error in errors if error.is_false_negative]
        added = [error for error in errors if not error.is_false_negative]
        old = annotate_span_errors("old", row, change.old, removed, "differs")
        new = annotate_span_errors("new", row, change.new, added, "differs")
        count = comparison.traffic.occurrence_counts[change.address_index]
        caption = (*labels[index], f"seen {count:,} times") if count > 1 else labels[index]
        return ExplorerRow(change.text, f"#{index + 1}", " · ".join(caption), [old, new])

    outcome_names = (_OUTCOME_BY_ANNOTATION[annotations.get(index + 1, "")][0] for index in range(len(changes)))
    outcomes = group_rows_by_outcome(outcome_names, _OUTCOME_BY_ANNOTATION.values())
    facets = {
        "change": build_facet("Change, from old to new", labels),
        "tag": build_facet("Tag that differs", (change.differing_tags for change in changes)),
        "pattern": _build_pattern_facet(comparison),
    }
    return RowExplorer("changes", outcomes, facets, build_row, "The sheet has every change.")


def _build_pattern_facet(comparison: PredictionDiff) -> ExplorerFacet:
    changed_indices = np.array([change.address_index for change in comparison.changes], np.intp)
    rows_by_pattern: dict[str, IndexArray] = {}
    for feature, values, codes in comparison.features:
        patterns = [[f"{feature}={value}"] for value in values]
        rows_by_pattern |= build_factorized_facet("", codes[changed_indices], patterns).rows_by_value
    return ExplorerFacet("Pattern", dict(sorted(rows_by_pattern.items())))


@lru_cache(maxsize=1 << 12)
def _format_change_labels(error_types: tuple[tuple[ErrorType, bool], ...]) -> tuple[str, ...]:
    """Return the distinct labels of `error_types`, in order, such as "street dropped"."""
    labels = []
    for (kind, tag, other_tag), _ in error_types:
        template = _CHANGE_LABEL_TEMPLATES[kind]
        if other_tag and "{other}" not in template:
            template += ", leaving words to {other}"
        labels.append(template.format(tag=tag, other=other_tag))
    return tuple(dict.fromkeys(labels))


@dataclass(frozen=True)
class DiffReport:
    comparison: PredictionDiff
    upgrade: UpgradeEstimate | None
    output_directory: Path

    @property
    def spreadsheet_path(self) -> Path:
        """A path that is unique to the comparison, so that no annotated spreadsheet is overwritten."""
        fingerprint = self.comparison.fingerprint
        return self.output_directory / f"sheet-{fingerprint.models_hash[:6]}{fingerprint.inputs_hash[:6]}.csv"

    @property
    def headline(self) -> str:
        change_count, address_count = len(self.comparison.changes), len(self.comparison.traffic.texts)
        if self.upgrade is None:
            return f"The upgrade changes {change_count:,} of {format_count(address_count, 'answer')}"
        unweighted, *weighted = map(_describe_gain_direction, self.upgrade.gains.values())
        suffix = f"; weighted by traffic, it is {weighted[0]}" if weighted and weighted != [unweighted] else ""
        return f"The new model is {unweighted} on these addresses{suffix}"

    @cached_property
    def summary_fields(self) -> list[tuple[str, str]]:
        comparison, traffic = self.comparison, self.comparison.traffic
        row_count = format_count(sum(traffic.occurrence_counts) + traffic.blank_count, "row")
        group_count = format_count(int(comparison.group_ids.max()) + 1, "group")
        sizes = f"{row_count}, {traffic.blank_count:,} blank, {len(traffic.texts):,} distinct, in {group_count}"
        fields = [("old", comparison.old.name), ("new", comparison.new.name), ("addresses", f"{traffic.name}: {sizes}")]
        notes = [*traffic.notes, *comparison.old.notes, *comparison.new.notes]
        if split_count := comparison.count_street_split_changes():
            notes.append(
                f"only the street's split differs in {format_count(split_count, 'change')}; if you use streets whole, "
                "add --whole-streets"
            )
        if self.upgrade:
            annotation_counts = Counter(self.upgrade.annotations.values())
            counts = ", ".join(f"{annotation_counts[name]:,} {name}" for name in GAIN_BY_ANNOTATION)
            fields += [("marked", f"{len(self.upgrade.annotations):,} of {len(comparison.changes):,}: {counts}")]
            if self.upgrade.is_declared_random:
                notes.append("the marked rows are a random sample on your word alone")
        return fields + [("note", note) for note in dict.fromkeys(notes)]

    @cached_property
    def metric_rows(self) -> list[tuple[str, str, str]]:
        """The formatted name, estimate and interval of each metric."""
        rows = [
            (f"changed, {_WEIGHTING_LABELS[name]}", format_percent(rate.value), _format_rate_interval(rate))
            for name, rate in self.comparison.estimate_change_rates().items()
        ]
        for name, (gain, lower, upper) in self.upgrade.gains.items() if self.upgrade else ():
            rows.append((f"gain, {_WEIGHTING_LABELS[name]}", format_points(gain), format_interval(lower, upper)))
        return rows

    @cached_property
    def patterns(self) -> dict[str, list[PatternChangeRate]]:
        rates = self.comparison.iter_pattern_change_rates() if self.comparison.changes else iter(())
        return {feature: list(feature_rates) for feature, feature_rates in groupby(rates, lambda rate: rate.feature)}

    @cached_property
    def tag_set_counts(self) -> list[tuple[str, int]]:
        """The number of changes for each set of differing tags, in descending order."""
        return Counter(" ".join(change.differing_tags) for change in self.comparison.changes).most_common()

    def write_files(self) -> None:
        """Write the page and any new spreadsheet. Raise `InputError` rather than overwrite a user's `diff.html`."""
        ensure_overwritable(self.output_directory / _PAGE_FILENAME, is_generated_page, "--out")
        if not self.output_directory.exists():
            files.write_atomic(self.output_directory / ".gitignore", "*\n")  # the directory contains personal addresses
        tasks: list[Callable[[], Any]] = [self._render_page, self._write_spreadsheet]
        page, _ = parallel_map(operator.call, tasks, row_count=len(self.comparison.changes))
        files.write_atomic(self.output_directory / _PAGE_FILENAME, page)

    def _render_page(self) -> str:
        explorer = build_change_explorer(self.comparison, self.upgrade.annotations if self.upgrade else {})
        return render_template(
            "diff/diff.html",
            report=self,
            explorer=explorer,
            format_rate_interval=_format_rate_interval,
            max_pattern_values=MAX_PATTERN_VALUES,
        )

    def _write_spreadsheet(self) -> None:
        """Write the spreadsheet, unless it exists, nothing changed, or annotations were given."""
        if self.comparison.changes and not self.upgrade and not self.spreadsheet_path.exists():
            rows = iter_spreadsheet_rows(self.comparison)
            write_spreadsheet_csv(self.spreadsheet_path, DIFF_SPREADSHEET_COLUMNS, rows)

    def format_lines(self) -> Iterator[str]:
        yield from format_columns(self.summary_fields)
        if self.patterns:
            pattern_rows = [("pattern", "addresses", "changed", "share", "interval")]
            for patterns in self.patterns.values():
                for feature, value, count, changes, rate in patterns[:_MAX_LINES_PER_LIST]:
                    rate_cells = format_percent(rate.value), _format_rate_interval(rate)
                    pattern_rows.append((f"{feature}: {value}", f"{count:,}", f"{changes:,}", *rate_cells))
            yield from ("", *format_columns(pattern_rows, 1))
        if self.tag_set_counts:
            tag_rows = [(tags, f"{count:,}") for tags, count in self.tag_set_counts[:_MAX_LINES_PER_LIST]]
            yield from ("", *format_columns([("tags that differ", "changes"), *tag_rows], 1))
            yield f"Each list stops after its {_MAX_LINES_PER_LIST} largest. The report has every change."
        yield from ("", *format_columns([("", "estimate", "interval"), *self.metric_rows], 1), "")
        yield escape_control_characters(f"report: {self.output_directory / _PAGE_FILENAME}")
        if self.comparison.changes and not self.upgrade:
            yield escape_control_characters(f"sheet:  {self.spreadsheet_path}")
            yield "Mark rows from the top, skipping none: under `right`, write old, new, both or neither."
            yield "Then run this again with --marked and the sheet's path."
        yield f"{self.headline}."


def _format_rate_interval(rate: IntervalEstimate) -> str:
    """Format the bounds of `rate` in percent, without its estimate."""
    return format_interval(rate.lower, rate.upper, is_difference=False)


def _describe_gain_direction(gain: IntervalEstimate) -> str:
    return "better" if gain.lower > 0 else "worse" if gain.upper < 0 else "not shown to be better or worse"
