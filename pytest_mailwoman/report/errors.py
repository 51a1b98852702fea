"""Read the rows behind one id of a finished run, format them, and export them as labelled rows or examples."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import msgspec

from pytest_mailwoman.address.spans import TAGS, Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.readers import encode_json_lines
from pytest_mailwoman.base.text import escape_control_characters, format_count
from pytest_mailwoman.collection.formats.records import serialize_row
from pytest_mailwoman.report.causes import (
    format_cause_title,
    format_causes,
    format_check_purpose,
    format_dropped_tag,
    list_gains,
    list_losses,
)
from pytest_mailwoman.report.directory import DIAGNOSIS_FILENAME, OUTCOMES_FILENAME
from pytest_mailwoman.report.formatting import format_check_summary
from pytest_mailwoman.report.parses import collect_values_by_tag, format_parse_comparison
from pytest_mailwoman.results.diagnosis import Diagnosis, ErrorExplanation
from pytest_mailwoman.results.rows import ScoredRow, StoredParse, read_scored_rows
from pytest_mailwoman.results.verdict import Verdict
from pytest_mailwoman.scoring.span_errors import apply_street_convention

_ROW_LABEL_BY_KIND = {"check": "missed", "loss": "lost", "gain": "won"}


def format_regression_example(
    id: str,
    raw: str,
    country: str,
    expect: Mapping[str, Sequence[str]],
    absent: Sequence[str],
    status: str,
    reason: str,
) -> list[str]:
    """Return the YAML lines of one item of a regressions file's `examples` list."""
    items = (f"{tag}: {_quote_yaml_value(values if len(values) > 1 else values[0])}" for tag, values in expect.items())
    return [
        f"- id: {id}",
        f"  raw: {_quote_yaml_value(raw)}",
        f"  country: {country}",
        f"  expect: {{{', '.join(items)}}}",
        *([f"  absent: [{', '.join(absent)}]"] if absent else []),
        f"  status: {status}",
        f"  reason: {_quote_yaml_value(reason)}",
    ]


def _quote_yaml_value(value: object) -> str:
    return escape_control_characters(json.dumps(value, ensure_ascii=False))  # YAML reads both kinds of escape


def read_diagnosis(output_directory: Path) -> Diagnosis:
    path = output_directory / DIAGNOSIS_FILENAME
    if not path.is_file():
        message = f"{DIAGNOSIS_FILENAME} is missing, as after a run that ended before its checks. Run the gate again."
        raise InputError(message, output_directory)
    try:
        return msgspec.json.decode(files.read_file_text(path), type=Diagnosis)
    except msgspec.DecodeError as error:
        raise InputError(f"invalid diagnosis ({error}). Run the gate again.", path) from None


def read_scored_rows_by_index(output_directory: Path, indices: Sequence[int]) -> list[ScoredRow]:
    """Read the rows of `outcomes.jsonl` at `indices`, in that order. Raise `InputError` if the file is too short."""
    path, index_set = output_directory / OUTCOMES_FILENAME, set(indices)
    rows = islice(read_scored_rows(path), max(indices, default=-1) + 1)
    rows_by_index = {index: row for index, row in enumerate(rows) if index in index_set}
    if len(rows_by_index) < len(index_set):
        raise InputError("the file has fewer rows than the run scored. Run the gate again.", path)
    return [rows_by_index[index] for index in indices]


def resolve_explanation(id: str, row_label: str | None, verdict: Verdict, diagnosis: Diagnosis) -> ErrorExplanation:
    """Return the first explanation of `id` (a check's, if any) that matches `row_label`, or raise `InputError`."""
    if row_label and row_label.lower() not in _ROW_LABEL_BY_KIND.values():
        raise InputError(f"--rows cannot be {row_label!r}. {format_suggestion(row_label, _ROW_LABEL_BY_KIND.values())}")
    matches = [explanation for explanation in diagnosis.explanations if explanation.id.lower() == id.lower()]
    for explanation in matches:
        if not row_label or row_label.lower() == _ROW_LABEL_BY_KIND[explanation.of]:
            return explanation
    if not diagnosis.explanations:
        raise InputError(
            "the run has no causes: no row was missed, or an earlier release wrote it. Run the gate again."
        )
    if matches or any(check.id.lower() == id.lower() for check in verdict.checks):
        raise InputError(f"the run has no {row_label or 'missed'} rows for {id}. Omit --check to list the ids.")
    ids = [explanation.id for explanation in diagnosis.explanations]
    raise InputError(f"the run has no check, loss or gain named {id!r}. {format_suggestion(id, ids)}")


def format_explanation_overview(diagnosis: Diagnosis) -> Iterator[str]:
    """Yield each explained id with its row count and its largest cause."""
    dropped_tags = {loss.id: format_dropped_tag(loss) for loss in diagnosis.dropped_tags}
    for explanation in diagnosis.explanations:
        size = f"{format_count(len(explanation.rows), 'row')} {_ROW_LABEL_BY_KIND[explanation.of]}"
        yield escape_control_characters(f"{explanation.id}: {dropped_tags.get(explanation.id, size)}")
        for cause in explanation.causes[:1]:
            yield f"    {format_count(len(cause.rows), 'row')}: {format_cause_title(cause)}"


def format_explanation_heading(explanation: ErrorExplanation, verdict: Verdict, diagnosis: Diagnosis) -> Iterator[str]:
    """Yield the summary of the explained check, loss or gain, followed by all of its causes."""
    if explanation.of == "check":
        check = next(check for check in verdict.checks if check.id == explanation.id)
        yield format_check_summary(check)
        yield from format_check_purpose(check)
    else:
        for change in (*list_losses(verdict, diagnosis), *list_gains(verdict, diagnosis)):
            if change.id == explanation.id:
                yield escape_control_characters(f"{change.id}: {change.metrics_text}")
    if explanation.of == "gain":
        yield "These are faults of the baseline that the candidate does not have."
    if any(loss.id == explanation.id for loss in diagnosis.dropped_tags):
        yield "These are its completely labelled rows. report.html also lists any that are partly labelled."
    yield from format_causes(explanation)


def format_scored_row(row: ScoredRow) -> Iterator[str]:
    """Yield the address and a table of its labels and both parses, with the candidate's incorrect tags marked."""
    parses = {"expected": None, "baseline": row.baseline_parse, "candidate": row.candidate_parse}
    values = {name: _get_compared_values(row, parse) for name, parse in parses.items()}
    expected, predicted = collect_values_by_tag(values["expected"]), collect_values_by_tag(values["candidate"])
    incorrect_tags = [tag for tag in expected | predicted if expected.get(tag) != predicted.get(tag)]
    baseline, candidate = (
        stored.to_parse() if stored else row.to_row().gold for stored in (row.baseline_parse, row.candidate_parse)
    )
    shown_tags = {*dict(values["baseline"]), *candidate.components(row.raw)}
    values["baseline"] += [pair for pair in baseline.values(row.raw) if pair[0] not in shown_tags]  # dropped affixes
    yield escape_control_characters(f"{row.raw!r} ({row.country})")
    yield from format_parse_comparison(values, [] if row.candidate else incorrect_tags)


def encode_exported_rows(output_path: Path, rows: Sequence[ScoredRow], id: str) -> bytes:
    """Return `rows` as the content of the new file `output_path`: labelled rows (.jsonl) or examples (.yaml)."""
    if output_path.exists():
        raise InputError("the file already exists. Choose a new --out.", output_path)
    if output_path.suffix.lower() == ".jsonl":
        return b"".join(encode_json_lines(serialize_row(row.to_row()) for row in rows))
    if output_path.suffix.lower() in (".yaml", ".yml"):
        lines = [f"  {line}" for row in rows for line in _format_row_as_example(row, id)]
        return "\n".join(["format: 1", "examples:", *lines, ""]).encode()
    raise InputError("the suffix must be .jsonl for labelled rows, or .yaml for regression examples.", output_path)


def _format_row_as_example(row: ScoredRow, id: str) -> list[str]:
    expect = collect_values_by_tag(_get_compared_values(row, None))
    predicted = [*_get_compared_values(row, row.candidate_parse), *_get_compared_values(row, row.baseline_parse)]
    return format_regression_example(
        id=f"{row.country.lower()}-{files.hash_bytes(row.raw.encode())[:10]}",
        raw=row.raw,
        country=row.country,
        expect=expect,
        absent=[tag for tag in dict(predicted) if tag in TAGS and tag not in expect],
        status="pass" if row.candidate or row.baseline else "improvement_target",
        reason=f"From the rows of {id}.",
    )


def _get_compared_values(scored_row: ScoredRow, stored_parse: StoredParse | None) -> list[tuple[str, str]]:
    """Return the (tag, value) pairs of `stored_parse`, or of the labels if it is None, as they were scored."""
    row = scored_row.to_row()
    parse = stored_parse.to_parse() if stored_parse else row.gold
    return Parse(tuple(apply_street_convention(row, parse.spans)), unplaced=parse.unplaced).values(row.raw)
