"""Define the per-row results of a run: `outcomes.jsonl` and the data that the reports render."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.base.arrays import IndexArray
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import JsonLinesFile
from pytest_mailwoman.base.text import escape_control_characters
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.results.diagnosis import Diagnosis
from pytest_mailwoman.results.verdict import DroppedTag, Verdict
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes

COMPARED_SLICE_SUFFIX = " as compared"
"""Appended to the id of a slice whose score uses different rows from the check with the same id."""
HighlightStyle = Literal["wrong", "differs"]


class StoredParse(msgspec.Struct, omit_defaults=True, gc=False):
    spans: tuple[Span, ...]
    unplaced: tuple[tuple[str, str], ...] = ()
    by_value: bool = False
    normalised: bool = False

    def to_parse(self) -> Parse:
        return Parse(self.spans, by_value=self.by_value, unplaced=self.unplaced, normalised=self.normalised)


class ScoredRow(msgspec.Struct, omit_defaults=True, gc=False):
    """One line of `outcomes.jsonl`: a row with its labels and both parses."""

    id: str | None
    raw: str
    country: str
    group: str
    decides: bool
    candidate: bool
    baseline: bool
    """Whether each model's parse was exact."""
    source: str = ""
    tasks: tuple[str, ...] = ()
    labels: StoredParse | None = None
    """Release 0.1.0 wrote neither labels nor parses."""
    candidate_parse: StoredParse | None = None
    baseline_parse: StoredParse | None = None
    """Each parse is omitted if it equals the labels."""
    split: bool = False
    """Whether the street's parts were compared separately."""
    offsets_given: bool = False
    """Whether the labels had offsets, as opposed to values that were aligned with the text."""

    def to_row(self) -> Row:
        gold = Parse(self.labels.spans if self.labels else (), by_value=not self.offsets_given)
        return Row(
            self.raw,
            self.country,
            gold,
            id=self.id or "",
            group=self.group,
            source=self.source,
            tasks=self.tasks,
            street_convention="split" if self.split else "folded",
        )


def iter_scored_rows(outcomes: ExactMatchOutcomes) -> Iterator[ScoredRow]:
    exact = outcomes.exact
    columns = outcomes.candidate, outcomes.baseline, exact.candidate.tolist(), exact.baseline.tolist()
    for row, candidate, baseline, is_candidate_exact, is_baseline_exact in zip(outcomes.rows, *columns, strict=True):
        yield ScoredRow(
            row.id or None,
            row.raw,
            row.country,
            row.group,
            row.decides,
            is_candidate_exact,
            is_baseline_exact,
            row.source,
            row.tasks,
            StoredParse(row.gold.spans),
            _to_stored_parse(candidate, row.gold),
            _to_stored_parse(baseline, row.gold),
            not row.folded,
            not row.gold.by_value,
        )


def read_scored_rows(path: Path) -> Iterator[ScoredRow]:
    for line_number, record in JsonLinesFile(path):
        try:
            yield msgspec.convert(record, ScoredRow)
        except msgspec.ValidationError as error:
            raise InputError(f"invalid outcome record ({error}). Run the gate again.", path, line_number) from None


def _to_stored_parse(parse: Parse, gold: Parse) -> StoredParse | None:
    """Convert `parse` for `outcomes.jsonl`, or return None if it equals `gold`."""
    if parse.spans == gold.spans and not parse.unplaced:
        return None
    return StoredParse(parse.spans, parse.unplaced, parse.by_value, parse.normalised)


class MissedRow(NamedTuple):
    """A row on which either model fails a check's criterion, such as a relation or a distance."""

    row: Row
    row_index: int
    """The row's index in the collection."""
    candidate: bool
    baseline: bool
    """Whether each model met the criterion."""
    caption: str
    lines: tuple[AnnotatedParse, ...]


class DroppedTagRows(NamedTuple):
    """The dropped tags and their rows. The lists are parallel: the rows of `outcomes.jsonl`, then the partial ones."""

    positions_by_loss: Mapping[DroppedTag, IndexArray] = {}
    """The ascending positions of the rows on which only the baseline emits the tag."""
    rows: Sequence[Row] = ()
    candidate: Sequence[Parse] = ()
    baseline: Sequence[Parse] = ()


class PageSection(NamedTuple):
    """One check type's section of `report.html`."""

    title: str
    html: str | None
    check_ids: frozenset[str]
    """The ids of the checks that `html` covers."""
    missed_rows: Mapping[str, Sequence[MissedRow]] = {}
    """Keyed by check id, for the checks whose criterion is not exact match."""

    @property
    def anchor(self) -> str:
        return "-".join(self.title.lower().split())


@dataclass(frozen=True)
class ReportData:
    """A finished run, as the input of the report files."""

    verdict: Verdict
    diagnosis: Diagnosis
    collection: Collection
    outcomes: ExactMatchOutcomes | None
    """None if the run ended before its checks."""
    sections: Sequence[PageSection]
    texts_by_check: Mapping[str, Sequence[str]]
    """For every check, the addresses that it supplies itself, such as an example or presets."""
    row_indices_by_id: Mapping[str, IndexArray] = field(default_factory=dict)
    """The indices in `outcomes` of the rows of each check, slice and pattern that no check type lists."""
    dropped_tag_rows: DroppedTagRows = field(default_factory=DroppedTagRows)


class AnnotatedParse(NamedTuple):
    """A parse prepared for display: the text with its tagged and highlighted spans."""

    name: str
    text: str
    spans: tuple[Span, ...]
    unaligned_values: tuple[tuple[str, str], ...]
    """The tag and value of each component that has no offsets or overlaps an earlier span."""
    highlighted_indices: tuple[int, ...]
    """Indices in `(*spans, *unaligned_values)`."""
    style: HighlightStyle
    """The CSS class of the highlighted spans."""
    note: str

    @classmethod
    def from_parse(
        cls,
        name: str,
        text: str,
        parse: Parse,
        highlighted: Container[Span | tuple[str, str]] = (),
        style: HighlightStyle = "differs",
        note: str = "",
    ) -> AnnotatedParse:
        """Prepare `parse` for display. A span that overlaps an earlier one becomes an unaligned value."""
        spans: list[Span] = []
        unaligned_values = list(parse.unplaced)
        for span in parse.spans:
            if spans and span.start < spans[-1].end:
                unaligned_values.append((span.tag, text[span.start : span.end]))
            else:
                spans.append(span)
        indices = [index for index, item in enumerate((*spans, *unaligned_values)) if item in highlighted]
        return cls(name, text, tuple(spans), tuple(unaligned_values), tuple(indices), style, note)

    def escape_control_characters(self) -> AnnotatedParse:
        """Return a copy with control characters escaped, so that no text can reorder the text around it."""
        text = self.text
        if not self.unaligned_values and text.isprintable() and self.note.isprintable():
            return self
        return self._replace(
            text=escape_control_characters(text),
            spans=tuple(
                Span(tag, len(escape_control_characters(text[:start])), len(escape_control_characters(text[:end])))
                for tag, start, end in self.spans
            ),
            unaligned_values=tuple((tag, escape_control_characters(value)) for tag, value in self.unaligned_values),
            note=escape_control_characters(self.note),
        )


def subtract_parse(parse: Parse, other: Parse) -> set[Span | tuple[str, str]]:
    """Return the spans and unaligned values of `parse` that `other`, a parse of the same text, lacks."""
    return (set(parse.spans) - set(other.spans)) | (set(parse.unplaced) - set(other.unplaced))
