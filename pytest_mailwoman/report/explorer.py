"""Build the pages' filterable row lists, and links from metrics to rows. `templates/explorer.js` renders them."""

import base64
import gzip
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import urlencode
from zlib import crc32

import msgspec
import numpy as np
from markupsafe import Markup

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base.arrays import IndexArray, explode, factorize, find_unique_values, group_rows_by_value
from pytest_mailwoman.base.text import escape_control_characters
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.report.causes import format_cause_title, format_error_type
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.diagnosis import ErrorCause, ErrorExplanation
from pytest_mailwoman.results.rows import (
    COMPARED_SLICE_SUFFIX,
    AnnotatedParse,
    DroppedTagRows,
    HighlightStyle,
    MissedRow,
    PageSection,
    ReportData,
    subtract_parse,
)
from pytest_mailwoman.scoring.outcomes import ChangeKind, ExactMatchOutcomes, classify_change, score_parses
from pytest_mailwoman.scoring.span_errors import (
    ErrorType,
    SpanError,
    TagError,
    apply_street_convention,
    find_span_errors,
    summarize_span_errors,
)

MAX_EXPLORER_ROWS = 50_000
INCORRECT_OUTCOME = "wrong"
"""The aggregate outcome of the rows on which the candidate is incorrect: every outcome except `won`."""

_NO_ROWS = np.empty(0, np.intp)
_CSS_CLASS_BY_CHANGE: dict[ChangeKind, str] = {
    "lost": "fail",
    "won": "pass",
    "both wrong": "",
    "agree against label": "",
}


class ExplorerRow(NamedTuple):
    """One address in the list. A search matches its `text`, its `id` and the texts of its `lines`."""

    text: str
    id: str
    caption: str
    lines: Sequence[AnnotatedParse]


class ExplorerFacet(NamedTuple):
    """One filter. A row may have any number of its values."""

    title: str
    rows_by_value: Mapping[str, IndexArray]
    """The ascending indices of the rows that have each value."""
    labels: Mapping[str, str] = {}
    """Display labels, for the values that are not self-explanatory."""


class ExplorerOutcome(NamedTuple):
    name: str
    css_class: str
    row_indices: IndexArray


class ExplorerLink(NamedTuple):
    row_count: int
    """The number of rows that match the link's filters."""
    href: str


@dataclass(frozen=True)
class RowExplorer:
    """A filterable list of rows, indexed from 0. The filters count every row, even those omitted from the page."""

    id: str
    """The id of the list in the page. A filtered view's URL ends in `#id?filter=value`."""
    outcomes: Sequence[ExplorerOutcome]
    """Each row has exactly one outcome. Earlier outcomes have priority within `MAX_EXPLORER_ROWS`."""
    facets: Mapping[str, ExplorerFacet]
    get_row: Callable[[int], ExplorerRow]
    omitted_rows_note: str = ""
    """A sentence that says where to find the omitted rows."""
    aggregate_outcomes: Sequence[ExplorerOutcome] = ()
    """Additional values of the outcome filter, each the union of several outcomes."""

    @property
    def row_count(self) -> int:
        return sum(len(outcome.row_indices) for outcome in self.outcomes)

    @cached_property
    def filters(self) -> dict[str, ExplorerFacet]:
        outcomes = {outcome.name: outcome.row_indices for outcome in (*self.outcomes, *self.aggregate_outcomes)}
        return {"outcome": ExplorerFacet("Outcome", outcomes), **self.facets}

    @cached_property
    def embedded_rows(self) -> dict[str, list[int]]:
        """The rows that fit in the page, by outcome. They are evenly spaced, so that no country is omitted entirely."""
        rows_by_outcome, capacity = {}, MAX_EXPLORER_ROWS
        for name, _, rows in self.outcomes:
            size = min(capacity, len(rows))
            rows_by_outcome[name] = rows[np.arange(size) * len(rows) // max(size, 1)].tolist()
            capacity -= size
        return rows_by_outcome

    @property
    def omitted_counts(self) -> dict[str, int]:
        sizes = {name: len(rows) - len(self.embedded_rows[name]) for name, _, rows in self.outcomes}
        return {name: size for name, size in sizes.items() if size}

    def build_link(self, **filters: str) -> ExplorerLink:
        """Return a link to the view with `filters` applied, and the number of rows that match all of them."""
        matches, *other_row_sets = sorted(
            (self.filters[key].rows_by_value.get(value, _NO_ROWS) for key, value in filters.items()), key=len
        )
        for rows in other_row_sets:
            matches = matches[rows.take(rows.searchsorted(matches), mode="clip") == matches]
        return ExplorerLink(len(matches), build_explorer_href(self.id, **filters))

    def count_facet_values(self, key: str) -> list[tuple[str, int]]:
        """Return (value, row count) for each value of the filter `key`, most frequent first."""
        return Counter({value: len(rows) for value, rows in self.filters[key].rows_by_value.items()}).most_common()

    def encode_payload(self) -> Markup:
        """Return the data as gzipped JSON in base64, which is a tenth of the size and has no markup characters."""
        embedded = ((index, outcome) for outcome, indices in self.embedded_rows.items() for index in indices)
        content = {
            "size": self.row_count,
            "tones": {name: css_class for name, css_class, _ in self.outcomes},
            "facets": {key: _encode_facet(facet) for key, facet in self.filters.items()},
            "cases": [(index, outcome, *_escape_row(self.get_row(index))) for index, outcome in embedded],
        }
        return Markup(base64.b64encode(gzip.compress(msgspec.json.encode(content), 3, mtime=0)).decode())


def build_explorer_href(id: str, /, **filters: str) -> str:
    """Return the URL fragment that applies `filters` to the explorer `id`."""
    return f"#{id}?{urlencode({key: escape_control_characters(value) for key, value in filters.items()}, safe=':')}"


def build_facet(title: str, values_by_row: Iterable[tuple[str, ...]]) -> ExplorerFacet:
    """Build a facet from the values of each row, in row order."""
    value_lists, list_indices = factorize(values_by_row)
    return build_factorized_facet(title, list_indices, value_lists)


def build_factorized_facet(title: str, list_indices: IndexArray, value_lists: Iterable[Iterable[str]]) -> ExplorerFacet:
    """Build a facet in which row `i` has the values `value_lists[list_indices[i]]`."""
    rows = group_rows_by_value(*explode(list_indices, [list(set(values) - {""}) for values in value_lists]))
    return ExplorerFacet(title, {value: rows[value] for value in sorted(rows)})


def group_rows_by_outcome(row_outcomes: Iterable[str], css_classes: Iterable[tuple[str, str]]) -> list[ExplorerOutcome]:
    """Return the outcomes that have rows, in the order of the (outcome, CSS class) pairs in `css_classes`."""
    rows = build_facet("", zip(row_outcomes)).rows_by_value
    return [ExplorerOutcome(name, css_class, rows[name]) for name, css_class in css_classes if name in rows]


def _encode_facet(facet: ExplorerFacet) -> list[tuple[str, str, list[int]]]:
    """Return (value, label, row indices) for each value. The indices are delta-encoded, to compress well."""
    entries = []
    for value, rows in facet.rows_by_value.items():
        label = escape_control_characters(facet.labels.get(value, value))
        entries.append((escape_control_characters(value), label, np.diff(rows, prepend=0).tolist()))
    return entries


def _escape_row(row: ExplorerRow) -> ExplorerRow:
    """Escape control characters, and blank the text of each line that repeats `row.text`."""
    text = escape_control_characters(row.text)
    lines = [line.escape_control_characters() for line in row.lines]
    lines = [AnnotatedParse(line[0], "", *line[2:]) if line.text == text else line for line in lines]
    return ExplorerRow(text, escape_control_characters(row.id), escape_control_characters(row.caption), lines)


def build_address_explorer(report: ReportData) -> RowExplorer:
    """Build the list of the rows on which either model's parse is not an exact match."""
    outcomes = report.outcomes or score_parses([], [], [])
    by_change = {change: np.array(outcomes.indices_by_change[change], np.intp) for change in _CSS_CLASS_BY_CHANGE}
    # A collection is sorted by text. Shuffling makes the first rows of any view a representative sample.
    hashes = {change: [crc32(index.to_bytes(4)) for index in indices.tolist()] for change, indices in by_change.items()}
    positions = np.concatenate([indices[np.argsort(hashes[change])] for change, indices in by_change.items()])
    changes = [change for change, indices in by_change.items() for _ in range(len(indices))]
    rows: list[Row] = outcomes.exact.rows[positions].tolist()
    index_by_position = np.full(len(outcomes.rows), -1)
    index_by_position[positions] = np.arange(len(positions))

    def to_list_indices(row_positions: Sequence[int] | IndexArray) -> IndexArray:
        indices: IndexArray = index_by_position[np.asarray(row_positions, np.intp)]
        return np.sort(indices[indices >= 0])

    def get_row(index: int) -> ExplorerRow:
        position, is_won = int(positions[index]), changes[index] == "won"
        errors = find_span_errors(rows[index], outcomes.baseline[position] if is_won else outcomes.candidate[position])
        captions = list(_format_distinct_error_types(summarize_span_errors(errors).error_types))
        if is_won:
            captions[0] = f"no longer: {captions[0]}"
        return _build_explorer_row(rows[index], captions, list(_iter_annotated_parses(outcomes, position, errors)))

    (candidate_summaries, candidate_codes), (baseline_summaries, baseline_codes) = outcomes.error_summaries
    codes = candidate_codes[positions]
    # A won row has the tags of the baseline's errors.
    tag_codes = np.where(codes > 0, codes, len(candidate_summaries) + baseline_codes[positions])
    tags = [[error.tag for error in summary.tag_errors] for summary in (*candidate_summaries, *baseline_summaries)]
    unseen_codes = codes * np.array([not row.overlap for row in rows], bool)
    error_keys = [_list_error_keys(summary.tag_errors) for summary in candidate_summaries]
    checks = {id: to_list_indices(row_positions) for id, row_positions in report.row_indices_by_id.items()}
    tasks = {id.removeprefix("task::"): checks[id] for id in checks if id.startswith("task::")}
    section_ids = {id for section in report.sections for id in section.missed_rows}
    explanations = [explanation for explanation in report.diagnosis.explanations if explanation.id not in section_ids]
    facets = {
        "check": ExplorerFacet("Check or slice", checks),
        "cause": _build_cause_facet(explanations, lambda _, cause: to_list_indices(cause.rows)),
        **_build_country_and_source_facets(rows),
        "task": ExplorerFacet("Task", dict(sorted(tasks.items()))),
        "tag": build_factorized_facet("Tag", tag_codes, tags),
        "decides": build_facet("Decides", (("yes" if row.decides else "no",) for row in rows)),
        "mistake": build_factorized_facet("Mistake", unseen_codes, error_keys),
    }
    return _build_explorer("addresses", changes, facets, get_row, "outcomes.jsonl has every row.")


def build_section_explorer(section: PageSection, report: ReportData) -> RowExplorer:
    """Build the list of the rows that a section's checks missed. Identical misses are listed once."""
    distinct: dict[object, tuple[MissedRow, list[str]]] = {}
    for check_id, check_misses in section.missed_rows.items():
        for miss in check_misses:
            distinct.setdefault((miss.row.country, miss.row.raw, *miss[2:]), (miss, []))[1].append(check_id)
    misses = [miss for miss, _ in distinct.values()]
    checks = build_facet("Check", (tuple(check_ids) for _, check_ids in distinct.values()))

    def find_cause_rows(explanation: ErrorExplanation, cause: ErrorCause) -> IndexArray:
        assert report.outcomes
        cause_rows = set(report.outcomes.exact.row_indices[cause.rows].tolist())
        indices = checks.rows_by_value.get(explanation.id, ())
        return np.array([index for index in indices if misses[index].row_index in cause_rows], np.intp)

    def get_row(index: int) -> ExplorerRow:
        return _build_explorer_row(misses[index].row, [misses[index].caption], misses[index].lines)

    explanations = [item for item in report.diagnosis.explanations if item.id in section.missed_rows]
    facets = {
        "check": checks,
        "cause": _build_cause_facet(explanations, find_cause_rows),
        **_build_country_and_source_facets([miss.row for miss in misses]),
    }
    changes = [classify_change(miss.candidate, miss.baseline) for miss in misses]
    return _build_explorer(f"{section.anchor}-rows", changes, facets, get_row)


def build_dropped_tag_explorer(dropped: DroppedTagRows) -> RowExplorer:
    """Build the list of the rows on which only the baseline emits a dropped tag. Streets are not folded."""
    positions = find_unique_values(np.concatenate([_NO_ROWS, *dropped.positions_by_loss.values()]))

    def get_row(index: int) -> ExplorerRow:
        position = int(positions[index])
        row, candidate, baseline = dropped.rows[position], dropped.candidate[position], dropped.baseline[position]
        lines = [
            AnnotatedParse.from_parse("baseline", row.raw, baseline, subtract_parse(baseline, candidate)),
            AnnotatedParse.from_parse("candidate", row.raw, candidate),
        ]
        return _build_explorer_row(row, ["partly labelled" if row.partial else ""], lines)

    losses = {loss.id: positions.searchsorted(lost) for loss, lost in dropped.positions_by_loss.items()}
    facets = {
        "check": ExplorerFacet("Loss", losses),
        **_build_country_and_source_facets([dropped.rows[position] for position in positions.tolist()]),
    }
    outcome = ExplorerOutcome("lost", _CSS_CLASS_BY_CHANGE["lost"], np.arange(len(positions)))
    return RowExplorer("dropped-tags-rows", [outcome], facets, get_row)


def annotate_span_errors(
    name: str, row: Row, parse: Parse, errors: Sequence[SpanError], style: HighlightStyle
) -> AnnotatedParse:
    """Return `parse` under the row's street convention, with the spans of `errors` highlighted."""
    spans = [error.span for error in errors]
    unaligned = [pair for pair in parse.unplaced if any(tag == pair[0] and start < 0 for tag, start, _ in spans)]
    folded = Parse(apply_street_convention(row, parse.spans), unplaced=parse.unplaced)
    return AnnotatedParse.from_parse(name, row.raw, folded, [*spans, *unaligned], style)


def format_cause_key(explanation: ErrorExplanation, rank: int) -> str:
    return f"{explanation.of}:{explanation.id}:{rank}"


def format_bucket_key(tag: str, is_false_negative: bool, bucket: str) -> str:
    return f"{tag} {'missed' if is_false_negative else 'extra'}: {bucket}"


def format_confusion_key(tag: str, other_tag: str) -> str:
    return f"{tag} confused with {other_tag}"


def format_decoder_error_key(tag: str) -> str:
    return f"{tag} right until decoding"


def _iter_annotated_parses(
    outcomes: ExactMatchOutcomes, index: int, errors: Sequence[SpanError]
) -> Iterator[AnnotatedParse]:
    """Yield the labels, then each incorrect parse. `errors` are the candidate's or, if it has none, the baseline's."""
    row, candidate, baseline = outcomes.rows[index], outcomes.candidate[index], outcomes.baseline[index]
    if outcomes.exact.candidate[index]:
        gold_name, incorrect = "labels and candidate", [("baseline", baseline, errors)]
    elif outcomes.exact.baseline[index]:
        gold_name, incorrect = "labels and baseline", [("candidate", candidate, errors)]
    elif (candidate.spans, candidate.unplaced) == (baseline.spans, baseline.unplaced):
        gold_name, incorrect = "labels", [("both models", candidate, errors)]
    else:
        gold_name = "labels"
        incorrect = [("baseline", baseline, find_span_errors(row, baseline)), ("candidate", candidate, errors)]
    false_negatives = [error for error in errors if error.is_false_negative]
    yield annotate_span_errors(gold_name, row, row.gold, false_negatives, "differs")
    for name, parse, parse_errors in incorrect:
        false_positives = [error for error in parse_errors if not error.is_false_negative]
        yield annotate_span_errors(name, row, parse, false_positives, "wrong")


@lru_cache(maxsize=1 << 12)
def _format_distinct_error_types(error_types: tuple[tuple[ErrorType, bool], ...]) -> list[str]:
    return list(dict.fromkeys(format_error_type(error_type) for error_type, _ in error_types))


def _list_error_keys(errors: Iterable[TagError]) -> Sequence[str]:
    """Return the keys of the cells in the Buckets tables that count `errors`."""
    keys = []
    for tag, is_false_negative, bucket, other_tag, is_decoder_error in errors:
        keys.append(format_bucket_key(tag, is_false_negative, bucket))
        if is_false_negative and other_tag:
            keys.append(format_confusion_key(tag, other_tag))
        if is_false_negative and is_decoder_error:
            keys.append(format_decoder_error_key(tag))
    return keys


def _build_cause_facet(
    explanations: Iterable[ErrorExplanation], find_rows: Callable[[ErrorExplanation, ErrorCause], IndexArray]
) -> ExplorerFacet:
    rows, labels = {}, {}
    for explanation in explanations:
        subject = explanation.id if explanation.of == "check" else f"{explanation.of} on {explanation.id}"
        for rank, cause in enumerate(explanation.causes, 1):
            rows[key := format_cause_key(explanation, rank)] = find_rows(explanation, cause)
            labels[key] = f"{subject}, {rank}. {format_cause_title(cause)}"
    return ExplorerFacet("Cause", rows, labels)


def _build_explorer(
    id: str,
    changes: Sequence[ChangeKind],
    facets: Mapping[str, ExplorerFacet],
    get_row: Callable[[int], ExplorerRow],
    omitted_rows_note: str = "",
) -> RowExplorer:
    outcomes = group_rows_by_outcome(changes, _CSS_CLASS_BY_CHANGE.items())
    incorrect = ExplorerOutcome(INCORRECT_OUTCOME, "", np.flatnonzero([change != "won" for change in changes]))
    return RowExplorer(id, outcomes, facets, get_row, omitted_rows_note, [incorrect])


def _build_country_and_source_facets(rows: Sequence[Row]) -> dict[str, ExplorerFacet]:
    origins, codes = factorize(map(attrgetter("country", "source", "other_sources"), rows))
    return {
        "country": build_factorized_facet("Country", codes, [[country] for country, _, _ in origins]),
        "source": build_factorized_facet("Source", codes, [[source, *others] for _, source, others in origins]),
    }


def _build_explorer_row(row: Row, captions: Iterable[str], lines: Sequence[AnnotatedParse]) -> ExplorerRow:
    parts = [row.country, "" if row.decides else "decides nothing", *captions]
    return ExplorerRow(row.raw, row.id, " · ".join(filter(None, parts)), lines)


class ReportExplorers:
    """The row lists of `report.html`. It links each metric to its rows in the list that contains them."""

    def __init__(self, report: ReportData):
        self._report = report
        self.address_explorer = build_address_explorer(report)
        self.dropped_tag_explorer = build_dropped_tag_explorer(report.dropped_tag_rows)
        self.section_explorers = [(section, build_section_explorer(section, report)) for section in report.sections]

    def build_check_link(self, check: CheckResult) -> ExplorerLink:
        """Link to the lost rows if `check` compares the models, and otherwise to all of its incorrect rows."""
        outcome = "lost" if check.is_difference else INCORRECT_OUTCOME
        return self._find_explorer(check.id).build_link(check=check.id, outcome=outcome)

    def build_slice_link(self, id: str, outcome: str) -> ExplorerLink:
        """Link to the rows of the slice `id` that have `outcome`, using its compared rows if those differ."""
        if id + COMPARED_SLICE_SUFFIX in self._report.row_indices_by_id:
            id += COMPARED_SLICE_SUFFIX
        return self._find_explorer(id).build_link(check=id, outcome=outcome)

    def build_cause_link(self, explanation: ErrorExplanation, rank: int) -> ExplorerLink:
        return self._find_explorer(explanation.id).build_link(cause=format_cause_key(explanation, rank))

    def get_cause_example(self, explanation: ErrorExplanation, rank: int) -> Sequence[AnnotatedParse]:
        """Return the annotated labels and parses of the example row of the cause at `rank`, which starts at 1."""
        outcomes, index = self._report.outcomes, explanation.causes[rank - 1].example
        assert outcomes
        for section in self._report.sections:
            for miss in section.missed_rows.get(explanation.id, ()):
                if miss.row_index == outcomes.exact.row_indices[index]:
                    return miss.lines
        parses = outcomes.baseline if outcomes.exact.candidate[index] else outcomes.candidate
        return list(_iter_annotated_parses(outcomes, index, find_span_errors(outcomes.rows[index], parses[index])))

    def _find_explorer(self, id: str) -> RowExplorer:
        """Return the explorer of the dropped tag or the section that has `id`, or else the address explorer."""
        if id in self.dropped_tag_explorer.facets["check"].rows_by_value:
            return self.dropped_tag_explorer
        matches = (explorer for section, explorer in self.section_explorers if id in section.missed_rows)
        return next(matches, self.address_explorer)
