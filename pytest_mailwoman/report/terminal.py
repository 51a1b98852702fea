"""Format a run's summary and the run history for the terminal."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_mailwoman.base.text import escape_control_characters, format_columns, format_count
from pytest_mailwoman.report.causes import (
    MAX_CAUSES_SHOWN,
    format_cause_title,
    format_causes,
    list_diagnosis_warnings,
    list_losses,
)
from pytest_mailwoman.report.formatting import (
    format_check_cells,
    format_check_summary,
    format_decision,
    format_group_count,
    format_headline,
    format_percent,
    format_truncated_list,
    list_alerts,
    list_notes_and_warnings,
)
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.diagnosis import Diagnosis
from pytest_mailwoman.results.verdict import Verdict

OUTCOME_COLOURS = {"pass": "green", "fail": "red", "insufficient_evidence": "yellow", "finding": "purple"}
_MAX_LOSSES = 8
_MAX_FINDING_LINES = 8
_MAX_NAMES = 4


class TerminalLine(NamedTuple):
    text: str
    colour: str | None = None
    is_title: bool = False


def format_run_summary(verdict: Verdict, *, verbose: bool = False) -> Iterator[TerminalLine]:
    """Yield the alerts, the findings and the check table. Findings that need many lines are only counted."""
    yield from (TerminalLine(alert, "red") for alert in list_alerts(verdict))
    findings = list(_format_findings(verdict.checks))
    has_only_findings = not any(check.decides and check.ran for check in verdict.checks)
    should_expand = verbose or has_only_findings or len(findings) <= _MAX_FINDING_LINES
    if findings and should_expand:
        yield TerminalLine("findings", OUTCOME_COLOURS["finding"], is_title=True)
        yield from findings
    yield TerminalLine("release checks", is_title=True)
    yield from _format_check_table(verdict.checks, verbose)
    for score in verdict.scores:
        if score.is_excluded:
            yield TerminalLine(
                f"{score.id.removeprefix('apart::').replace('_', ' ')} (decides nothing): "
                f"{format_percent(score.candidate)}, baseline {format_percent(score.baseline)}, "
                f"{format_count(score.rows, 'row')}"
            )
    if not should_expand:
        yield from _format_finding_counts(verdict.checks)
    yield TerminalLine(f"{verdict.run.inferred:,} predictions inferred, {verdict.run.from_store:,} reused")


def format_run_footer(verdict: Verdict, diagnosis: Diagnosis, *, verbose: bool = False) -> Iterator[TerminalLine]:
    """Yield the losses and the verdict. They are printed last, so that a log's tail cannot be misread as a pass."""
    yield TerminalLine("measured losses", is_title=True)
    yield from map(TerminalLine, _format_losses(verdict, diagnosis, verbose))
    yield from (TerminalLine(escape_control_characters(warning)) for warning in list_diagnosis_warnings(diagnosis))
    yield TerminalLine("verdict", is_title=True)
    yield from map(TerminalLine, list_notes_and_warnings(verdict))
    yield TerminalLine(format_headline(verdict), OUTCOME_COLOURS[verdict.verdict])


def _format_losses(verdict: Verdict, diagnosis: Diagnosis, verbose: bool) -> Iterator[str]:
    """Yield `_MAX_LOSSES` losses and the first one's largest cause or, if `verbose`, all losses with their causes."""
    losses = list_losses(verdict, diagnosis)
    listed = losses if verbose else losses[:_MAX_LOSSES]
    rows = []
    for loss in listed:
        status = "unexplained" if loss.accepted is None else escape_control_characters(f"accepted: {loss.accepted}")
        rows.append([loss.id, f"{loss.metrics_text}; {status}"])
    for index, (loss, line) in enumerate(zip(listed, format_columns(rows), strict=True)):
        yield line
        if verbose and loss.explanation:
            yield from (f"    {cause_line}" for cause_line in format_causes(loss.explanation, MAX_CAUSES_SHOWN))
        elif index == 0 and loss.causes:
            yield f"    {format_count(len(loss.causes[0].rows), 'row')}: {format_cause_title(loss.causes[0])}"
    if len(losses) > len(listed):
        yield f"and {len(losses) - len(listed)} more, which -v and the report list"
    if not losses:
        yield "none by country or task" if verdict.scores else "nothing was measured"


def _format_finding_counts(checks: Sequence[CheckResult]) -> Iterator[TerminalLine]:
    """Yield the findings as counts, and name those that have no `brief`."""
    findings = [check for check in checks if check.brief or _should_show_as_finding(check)]
    if broken := [check.id.partition("::")[2] for check in findings if check.newly_broken]:
        text = f"{format_count(len(broken), 'example')} newly broken: {format_truncated_list(broken, _MAX_NAMES)}"
        yield TerminalLine(escape_control_characters(text), OUTCOME_COLOURS["finding"])
    brief_counts = Counter(check.brief for check in findings if check.brief)
    parts = [f"{format_count(count, 'example')} {brief}" for brief, count in sorted(brief_counts.items())]
    other_ids = [check.id for check in findings if not (check.brief or check.newly_broken) and check.outcome != "pass"]
    if other_ids:
        parts.insert(0, f"findings in {format_truncated_list(other_ids, _MAX_NAMES)}")
    yield TerminalLine(escape_control_characters("; ".join([*parts, "-v shows the details"])))


def _format_findings(checks: Sequence[CheckResult]) -> Iterator[TerminalLine]:
    """Yield the findings, newly broken examples first. Checks with the same `brief` are collapsed into one line."""
    names_by_brief: dict[str, list[str]] = {}
    for check in sorted(checks, key=lambda check: not check.newly_broken):
        if check.brief:
            names_by_brief.setdefault(check.brief, []).append(check.id.partition("::")[2])
        elif _should_show_as_finding(check):
            yield TerminalLine(format_check_summary(check), OUTCOME_COLOURS[check.outcome])
            yield from (TerminalLine(escape_control_characters(f"    {line}")) for line in check.lines)
    for brief, names in sorted(names_by_brief.items()):
        text = f"{format_count(len(names), 'example')} {brief}: {format_truncated_list(names, _MAX_NAMES)}"
        yield TerminalLine(escape_control_characters(text))


def _should_show_as_finding(check: CheckResult) -> bool:
    """Return whether `check` is listed as a finding. pytest itself lists the decisive checks that did not pass."""
    if check.decides:
        return check.outcome == "pass" and bool(check.lines)
    return bool(check.lines) or (check.outcome != "pass" and check.ran)


def _format_check_table(checks: Sequence[CheckResult], verbose: bool) -> Iterator[TerminalLine]:
    """Tabulate the checks that have an estimate, and decisive ones that did not pass or, if `verbose`, did."""
    rows = [["", "check", "estimate", "interval", "threshold", "baseline", "rows", "groups"]]
    colours: list[str | None] = [None]
    for check in checks:
        if check.estimate is not None or (check.decides and (verbose or check.outcome != "pass")):
            row_count = f"{check.rows:,}" if check.rows else "-"
            rows.append([*format_check_cells(check), row_count, format_group_count(check)])
            colours.append(OUTCOME_COLOURS[check.outcome])
    return map(TerminalLine, format_columns(rows, left_aligned_count=2), colours, strict=True)


class HistoryTables:
    """The run history, as one table per collection version, because scores on different rows are not comparable.

    Only the displayed cells of each verdict are kept in memory. Stored metrics are never recomputed.
    """

    def __init__(self) -> None:
        self._titles: dict[str, str] = {}
        self._candidate_counts: dict[str, int] = {}
        self._runs: dict[str, list[tuple[list[str], dict[str, float]]]] = {}  # cells, and scores by country

    def __len__(self) -> int:
        return sum(map(len, self._runs.values()))

    def add_verdict(self, verdict: Verdict) -> None:
        collection, sha256 = verdict.collection, verdict.collection.sha256
        self._titles.setdefault(sha256, f"{collection.name} {collection.version} ({sha256[:12]})")
        self._candidate_counts[sha256] = max(self._candidate_counts.get(sha256, 0), collection.readers or 0)
        scores_by_country = {sys.intern(score.country): score.candidate for score in verdict.scores if score.country}
        self._runs.setdefault(sha256, []).append((_format_history_cells(verdict), scores_by_country))

    def format_lines(self) -> Iterator[str]:
        for sha256, runs in self._runs.items():
            candidates = format_count(self._candidate_counts[sha256], "candidate")
            yield escape_control_characters(f"{self._titles[sha256]}, read by {candidates}")
            countries = sorted({code for _, scores in runs for code in scores})
            header = ["finished", "candidate", "spec", "verdict", "overall", "baseline", *countries]
            rows = [
                [*cells, *(sys.intern(format_percent(scores.get(code))) for code in countries)]
                for cells, scores in runs
            ]
            yield from format_columns([header, *rows], left_aligned_count=4)
            yield ""


def _format_history_cells(verdict: Verdict) -> list[str]:
    overall = next((check for check in verdict.checks if check.id == "overall::improvement"), None)
    return [
        verdict.run.finished[:16].replace("T", " "),
        f"{verdict.candidate.name} ({verdict.candidate.sha256[:8]})",
        f"{verdict.spec.name} {verdict.spec.version} ({verdict.spec.sha256[:8]})",
        "approved" if verdict.approved else format_decision(verdict).lower() + (" (trial)" if verdict.trial else ""),
        format_percent(overall.candidate if overall else None),
        format_percent(overall.baseline if overall else None),
    ]
