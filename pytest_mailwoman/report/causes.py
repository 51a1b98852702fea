"""Format the diagnosis as text that all reports share: losses, gains and their causes."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_mailwoman.base.text import escape_control_characters, format_count
from pytest_mailwoman.report.formatting import (
    format_check_summary,
    format_interval,
    format_percent,
    format_points,
    format_score_change,
    format_selector,
    truncate_text,
)
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.diagnosis import ComponentLoss, Diagnosis, ErrorCause, ErrorExplanation, PatternLoss
from pytest_mailwoman.results.verdict import DroppedTag, Verdict
from pytest_mailwoman.scoring.span_errors import ErrorKind, ErrorType, attribute_errors

MAX_CAUSES_SHOWN = 3

_MAX_WARNINGS, _MAX_ERROR_TYPES, _MAX_EXAMPLE_LENGTH = 8, 3, 300


_ERROR_KIND_TEMPLATES: dict[ErrorKind, str] = {
    "missed": "gets no tag",
    "became": "is taken for {other}",
    "merged": "is merged into {other}",
    "cut_start": "loses its start",
    "cut_end": "loses its end",
    "split": "is split up",
    "overran": "runs on into unlabelled text",
    "rewritten": "is given other text",
    "spurious": "is given to unlabelled text",
    "other": "the check is missed",
}
_ATTRIBUTION_TEMPLATES = {
    "decoder": "The model's own labels were right in {}, so the decoder is at fault.",
    "model": "The model's own labels were already wrong in {}, so it needs training data.",
}
_PREDICATE_TEMPLATES = {
    "case": "is in {} case",
    "separators": "has {} for separators",
    "script": "is in {} script",
    "has": "has the label {}",
    "first": "starts with its {}",
    "last": "ends with its {}",
    "first_word": "starts with {}",
    "last_word": "ends in {}",
    "word": "has the word {}",
    "mark": "contains {}",
    "neighbours": "has its {}",
    "lacks": "has no {}",
    "one_word": "has one word for its {}",
    "several_words": "has several words in its {}",
    "shape": "has a {}",
    "order": "is laid out as {}",
    "length": "is {}",
    "country": "is in {}",
    "task": "is in the task {}",
    "source": "is from the source {}",
}
_PREDICATE_TEXT_OVERRIDES: dict[tuple[str, ...], str] = {
    ("separators", "none"): "has no commas",
    ("separators", "commas"): "has commas",
    ("separators", "lines"): "has line breaks",
    ("script", "latin"): "has accents or other letters beyond ASCII",
    ("script", "ascii"): "is plain ASCII",
}


def format_error_type(error_type: ErrorType) -> str:
    return f"{error_type.tag} {_format_error_kind(error_type)}".lstrip()


def format_cause_title(cause: ErrorCause) -> str:
    """Format the cause's most frequent error types, preceded by its slice predicate."""
    phrases, previous_tag = [], None
    for error_type, row_count in cause.faults[:_MAX_ERROR_TYPES]:
        phrase = _format_error_kind(error_type) if error_type.tag == previous_tag else format_error_type(error_type)
        phrases.append(f"{phrase} ({row_count:,})" if len(cause.faults) > 1 else phrase)
        previous_tag = error_type.tag
    if (omitted_count := len(cause.faults) - _MAX_ERROR_TYPES) > 0:
        phrases.append(f"and {format_count(omitted_count, 'rarer fault')}")
    title = ", ".join(phrases)
    implied_term = ("has", [cause.faults[0][0].tag])
    if terms := [_format_predicate_term(*term) for term in cause.trait.items() if term != implied_term]:
        title = f"Where the address {' and '.join(terms)}: {title}"
    return escape_control_characters(title)


def format_cause_summary(cause: ErrorCause) -> str:
    """Format the cause's row count, the score if it were fixed, and its attribution to the model or the decoder."""
    row_count, score = len(cause.rows), format_percent(cause.score_if_fixed)
    size = format_count(row_count, "row")
    if cause.is_gain:
        return f"{size} won; that alone takes the baseline to {score}."
    sentences = [f"{size}, {_format_subset_count(cause.new, row_count)} new; the score would be {score} if fixed."]
    if cause.trait:
        rate = "under 1%" if cause.among_right < 0.01 else f"about {cause.among_right:.0%}"
        sentences.append(f"Of the right rows, {rate} are like these.")
    if cause.in_decoding is not None:
        stage, stage_count = attribute_errors(cause.in_decoding, row_count)
        sentences.append(_ATTRIBUTION_TEMPLATES[stage].format(_format_subset_count(stage_count, row_count)))
    return " ".join(sentences)


def format_causes(explanation: ErrorExplanation, max_causes: int | None = None) -> Iterator[str]:
    """Yield the lines of the first `max_causes` causes, numbered as `mw-eval errors --cause` expects."""
    causes = explanation.causes[:max_causes]
    for number, cause in enumerate(causes, 1):
        yield f"{number}. {format_cause_title(cause)}"
        yield from (f"   {line}" for line in format_cause_details(cause))
    if causes and (unexplained_count := explanation.count_unexplained_rows(causes)):
        yield f"None of these: {unexplained_count:,} of the {format_count(len(explanation.rows), 'row')}."


def format_cause_details(cause: ErrorCause) -> list[str]:
    """Return the lines below a cause's title: its summary, an example, and its `select:` if it has one."""
    example = escape_control_characters(f"e.g. {truncate_text(cause.shown, _MAX_EXAMPLE_LENGTH)}")
    details = [format_cause_summary(cause), example]
    return [*details, format_select_line(cause.select)] if cause.select else details


def format_select_line(select: Mapping[str, object]) -> str:
    """Format a `select:` line that can be pasted into a task."""
    return f"select: {format_selector(select)}"


def format_check_purpose(check: CheckResult) -> list[str]:
    """Return one line with the spec's reason for `check`, or no lines if it gives none."""
    return [escape_control_characters(f"The spec's reason: {check.purpose}")] if check.purpose else []


def format_check_message(check: CheckResult, explanation: ErrorExplanation | None, output_directory: str) -> list[str]:
    """Return the lines of a check's test message, for the terminal and JUnit."""
    lines = [format_check_summary(check)]
    if check.outcome == "pass":
        return lines
    lines += [*format_check_purpose(check), *map(escape_control_characters, check.lines)]
    if explanation and explanation.causes:
        command = shlex.join(["mw-eval", "errors", output_directory, "--check", check.id])
        lines += [*format_causes(explanation, MAX_CAUSES_SHOWN), escape_control_characters(f"Every row: {command}")]
    return lines


def _format_error_kind(error_type: ErrorType) -> str:
    template = _ERROR_KIND_TEMPLATES[error_type.kind]
    if "{other}" not in template and error_type.other_tag:
        template += " to {other}"
    return template.format(other="its neighbour" if error_type.other_tag == error_type.tag else error_type.other_tag)


def _format_predicate_term(key: str, values: Sequence[str]) -> str:
    if key == "neighbours":
        values = [value.replace(" ", " just before its ") for value in values]
    elif key == "shape":
        values = ['{} word shaped "{}"'.format(*value.split()) for value in values]
    elif key in ("word", "first_word", "last_word", "mark", "order"):
        values = [f'"{value}"' for value in values]
    return _PREDICATE_TEXT_OVERRIDES.get((key, *values)) or _PREDICATE_TEMPLATES[key].format(" or ".join(values))


def _format_subset_count(count: int, total: int) -> str:
    """Return "none" for 0, "all" for `total`, and otherwise `count`."""
    return "none" if not count else "all" if count == total else f"{count:,}"


def format_component_loss(loss: ComponentLoss) -> str:
    """Format a component's loss as one line, without its id."""
    f1 = loss.f1
    return (
        f"F1 {format_points(f1.difference)} {format_interval(f1.lower, f1.upper)}, {format_percent(f1.baseline)} to "
        f"{format_percent(f1.candidate)}{'' if loss.is_significant else ', within chance'}"
    )


def format_dropped_tag(loss: DroppedTag) -> str:
    """Format a dropped tag as one line, without its id."""
    return f"emitted on {format_count(loss.candidate_rows, 'row')}, down from {loss.baseline_rows:,}"


def format_pattern_breakdown(pattern: PatternLoss) -> str:
    """Format the three tags and the three countries that contribute most to a pattern's loss."""
    tags = ", ".join(f"{tag} (+{increase:,})" for tag, increase in list(pattern.more_missed.items())[:3])
    countries = ", ".join(f"{code} ({row_count:,})" for code, row_count in list(pattern.countries.items())[:3])
    country_text = f"Most rows lost in: {countries}."
    return f"Most missed: {tags}. {country_text}" if tags else country_text


def list_diagnosis_warnings(diagnosis: Diagnosis) -> list[str]:
    """Return the warnings that apply regardless of the verdict, truncated to `_MAX_WARNINGS`."""
    unmatched = [
        f"The spec accepts a loss on {id}, but no such loss was measured. Correct the id, or remove it."
        for id in diagnosis.unmatched_acceptances
    ]
    warnings = [*unmatched, *diagnosis.notes, *(f"Borderline: {message}" for message in diagnosis.borderline)]
    if (omitted_count := len(warnings) - _MAX_WARNINGS) > 0:
        return [*warnings[:_MAX_WARNINGS], f"And {format_count(omitted_count, 'more flag')}, in diagnosis.json."]
    return warnings


class MetricChange(NamedTuple):
    """A measured loss or gain."""

    id: str
    metrics_text: str
    accepted: str | None
    explanation: ErrorExplanation | None

    @property
    def causes(self) -> Sequence[ErrorCause]:
        return self.explanation.causes if self.explanation else ()


def list_losses(verdict: Verdict, diagnosis: Diagnosis) -> list[MetricChange]:
    """Return the exact-match losses, largest net loss of rows first, then the dropped tags and the F1 losses."""
    scores = [*verdict.losses, *(pattern.score for pattern in diagnosis.patterns)]
    scores.sort(key=lambda score: score.wins - score.losses)
    entries = [(score.id, format_score_change(score), score.accepted) for score in scores]
    entries += [(loss.id, format_dropped_tag(loss), loss.accepted) for loss in verdict.dropped_tags]
    entries += [(loss.id, format_component_loss(loss), loss.accepted) for loss in diagnosis.component_losses]
    return [MetricChange(*entry, diagnosis.find_explanation(entry[0], "loss")) for entry in entries]


def list_gains(verdict: Verdict, diagnosis: Diagnosis) -> list[MetricChange]:
    """Return the exact-match gains, largest net gain of rows first."""
    scores = [score for score in verdict.scores if score.difference > 0 and not score.is_excluded]
    scores.sort(key=lambda score: score.losses - score.wins)
    return [
        MetricChange(score.id, format_score_change(score), None, diagnosis.find_explanation(score.id, "gain"))
        for score in scores
    ]
