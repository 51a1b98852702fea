"""Render `summary.md`: the release note for a pull request or a CI job's summary."""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from typing import NamedTuple

from pytest_mailwoman.base.text import escape_control_characters, format_count
from pytest_mailwoman.report.causes import (
    MAX_CAUSES_SHOWN,
    MetricChange,
    format_cause_summary,
    format_cause_title,
    format_check_purpose,
    list_diagnosis_warnings,
    list_gains,
    list_losses,
)
from pytest_mailwoman.report.formatting import (
    format_check_cells,
    format_check_summary,
    format_group_count,
    format_headline,
    list_verdict_notes,
    list_verdict_warnings,
    truncate_text,
)
from pytest_mailwoman.report.redaction import AddressRedactor, redact_cause, redact_check
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.diagnosis import Diagnosis, ErrorCause
from pytest_mailwoman.results.rows import ReportData
from pytest_mailwoman.results.verdict import Verdict

TextRedactor = Callable[[str], str]

_MAX_CHECKS, _MAX_ITEMS, _MAX_EXPLAINED_ITEMS, _MAX_LINE_LENGTH = 60, 15, 5, 400

_WORD_PATTERN = re.compile(r"pattern::order=[\w ]+[:,](?!\S)|\S+")  # an id is one token, so it can be copied
_KEY_OR_WORD_PATTERN = re.compile(rf"(?P<key>`[\w-][\w.: -]*\w`[.,:;]?(?!\S))|{_WORD_PATTERN.pattern}")
_AUTOLINK_PATTERN = re.compile(r"[@#`]|::|://|www\.|:\w+:", re.IGNORECASE)  # mentions, links and emoji ignore escapes
_MARKUP_PATTERN = re.compile(r"[\\*\[\]<&~$]|\b_|_\b|^>")


class MarkdownListItem(NamedTuple):
    statement: str
    notes: Sequence[str] = ()
    causes: Sequence[ErrorCause] = ()


def render_markdown_summary(report: ReportData) -> str:
    redactor = AddressRedactor(report.collection.rows, report.texts_by_check)
    paragraphs = _iter_summary_paragraphs(report.verdict, report.diagnosis, redactor.redact_text)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _iter_summary_paragraphs(verdict: Verdict, diagnosis: Diagnosis, redact: TextRedactor) -> Iterator[str]:
    """Yield the blocks of the summary. All text that the run supplies must go through `redact`."""
    yield f"## {format_headline(verdict)}"
    warnings, notes = map(redact, list_verdict_warnings(verdict)), map(redact, list_verdict_notes(verdict))
    yield from (f"> {escape_markdown(warning, _KEY_OR_WORD_PATTERN)}" for warning in warnings)
    yield "\n".join(f"- {escape_markdown(note, _KEY_OR_WORD_PATTERN)}" for note in notes)
    spec, collection = verdict.spec, verdict.collection
    yield escape_markdown(
        f"Candidate {redact(verdict.candidate.name)} ({verdict.candidate.sha256[:12]}) against "
        f"{redact(verdict.baseline.name)} ({verdict.baseline.sha256[:12]})."
    )
    yield escape_markdown(
        f"Spec {redact(f'{spec.name} {spec.version}')}; collection {redact(f'{collection.name} {collection.version}')} "
        f"({format_count(collection.rows, 'row')}, {format_count(collection.groups, 'group')})."
    )
    decisive = sorted(
        (redact_check(check) for check in verdict.checks if check.decides),
        key=lambda check: ["fail", "insufficient_evidence", "finding", "pass"].index(check.outcome),
    )
    findings = [check for check in verdict.checks if check.outcome == "finding"]
    findings.sort(key=lambda check: (not check.newly_broken, bool(check.brief)))
    losses = list_losses(verdict, diagnosis)
    sections = {
        "Not passed": [_build_check_item(check, diagnosis) for check in decisive if check.outcome != "pass"],
        "What improved": [_build_gain_item(gain) for gain in list_gains(verdict, diagnosis)],
        "What was lost, and is unexplained": [_build_loss_item(loss) for loss in losses if loss.accepted is None],
        "What was lost, and is accepted": [_build_loss_item(loss) for loss in losses if loss.accepted is not None],
        "To look at": list(map(MarkdownListItem, list_diagnosis_warnings(diagnosis))),
        "Findings": [_build_finding_item(redact_check(check)) for check in findings],
    }
    for title, items in sections.items():
        yield from _render_section(title, items, redact)
    yield "### Checks"
    rows = [["Outcome", "Check", "Estimate", "Interval", "Threshold", "Baseline", "Groups"], ["---"] * 2 + ["--:"] * 5]
    for check in decisive[:_MAX_CHECKS]:
        cells = [*format_check_cells(replace(check, id=redact(check.id))), format_group_count(check)]
        rows.append([escape_markdown(cell).replace("|", r"\|") for cell in cells])
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    yield _format_omitted_count(len(decisive) - _MAX_CHECKS)
    yield "This summary omits addresses, and each check's explanation. `report.html` has them."


def _build_check_item(check: CheckResult, diagnosis: Diagnosis) -> MarkdownListItem:
    explanation = diagnosis.find_explanation(check.id, "check")
    causes = explanation.causes[:MAX_CAUSES_SHOWN] if explanation else ()
    statement = format_check_summary(check) + ("" if check.ran else " It did not run.")
    return MarkdownListItem(statement, format_check_purpose(check), causes)


def _build_finding_item(check: CheckResult) -> MarkdownListItem:
    return MarkdownListItem(format_check_summary(check) + (" Newly broken." if check.newly_broken else ""))


def _build_gain_item(gain: MetricChange) -> MarkdownListItem:
    return MarkdownListItem(f"{gain.id}: {gain.metrics_text}", (), gain.causes[:1])


def _build_loss_item(loss: MetricChange) -> MarkdownListItem:
    notes = [] if loss.accepted is None else [f"Accepted: {loss.accepted}"]
    return MarkdownListItem(f"{loss.id}: {loss.metrics_text}", notes, loss.causes[:1])


def _render_section(title: str, items: Sequence[MarkdownListItem], redact: TextRedactor) -> Iterator[str]:
    """Yield a section's blocks. Only the first items list their causes, to fit a comment's size limit."""
    lines = []
    for index, item in enumerate(items[:_MAX_ITEMS]):
        lines.append(f"- {escape_markdown(redact(item.statement), _KEY_OR_WORD_PATTERN)}")
        lines += [f"  - {escape_markdown(redact(note))}" for note in item.notes]
        for cause in map(redact_cause, item.causes):
            cause_title = escape_markdown(format_cause_title(cause))
            if cause.is_gain:
                lines.append(f"  - Fixed in {format_count(len(cause.rows), 'row')}. {cause_title}")
            elif index < _MAX_EXPLAINED_ITEMS:
                lines += [f"  - {cause_title}", f"    - {escape_markdown(format_cause_summary(cause))}"]
    if lines:
        yield f"### {title}"
        yield "\n".join(lines)
        yield _format_omitted_count(len(items) - _MAX_ITEMS)


def _format_omitted_count(omitted_count: int) -> str:
    return f"And {omitted_count:,} more, in `report.html`." if omitted_count > 0 else ""


def escape_markdown(content: str, token_pattern: re.Pattern[str] = _WORD_PATTERN) -> str:
    """Escape `content` so that it renders literally on one line, and truncate it to fit a comment's size limit.

    With `_KEY_OR_WORD_PATTERN`, the keys that messages put in backticks render as code, which is equally inert.
    """
    text = escape_control_characters(truncate_text(content, _MAX_LINE_LENGTH))
    return token_pattern.sub(lambda match: match[0] if match.lastgroup else _escape_word(match[0]), text)


def _escape_word(word: str) -> str:
    """Backslash-escape the markup in `word`, or render it as code if it could become a link, mention or emoji."""
    if not _AUTOLINK_PATTERN.search(word):
        return _MARKUP_PATTERN.sub(r"\\\g<0>", word)
    stem = word[:-1] if word[-1] in ":,." else word
    if "`" not in stem:
        return f"`{stem}`{word[len(stem) :]}"
    fence = "`" * (stem.count("`") + 1)
    return f"{fence} {word} {fence}"
