"""Diagnose a finished run, write its report files, and add it to the history."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pytest_mailwoman.analysis.diagnosis import collect_metric_rows, diagnose_run
from pytest_mailwoman.analysis.dropped_tags import find_dropped_tags
from pytest_mailwoman.base.concurrency import parallel_map
from pytest_mailwoman.base.errors import InputError, wrap_user_errors
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.gate.looks import record_approval
from pytest_mailwoman.gate.pipeline import RunResult, StoppedRun
from pytest_mailwoman.gate.plan import PlanSection
from pytest_mailwoman.report.writer import write_row_files, write_summary_files, write_verdict_files
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.diagnosis import Diagnosis
from pytest_mailwoman.results.rows import DroppedTagRows, MissedRow, PageSection, ReportData
from pytest_mailwoman.results.verdict import Verdict


class WrittenReports(NamedTuple):
    diagnosis: Diagnosis
    warnings: list[str]


def write_reports(run: RunResult | StoppedRun, verdict: Verdict, output_directory: Path) -> WrittenReports:
    """Write every report file. `verdict.json` comes last, so it exists only next to complete reports."""

    def write_summaries() -> tuple[Diagnosis, Mapping[str, bytes]]:
        report = build_report_data(run, verdict)
        evaluation = run.evaluation if isinstance(run, RunResult) else None
        exports = run.plan.project.source.build_exports(verdict, evaluation, output_directory)
        write_summary_files(output_directory, report)
        return report.diagnosis, exports

    tasks: list[Callable[[], Any]] = [write_summaries]
    row_count = 0
    if isinstance(run, RunResult):  # the row files need no diagnosis, so another core can write them
        tasks.append(partial(write_row_files, output_directory, run.evaluation.outcomes))
        row_count = len(run.evaluation.outcomes.rows)
    (diagnosis, exports), *review_backups = parallel_map(operator.call, tasks, row_count=row_count)
    write_verdict_files(output_directory, verdict, exports)
    warning = "The last review.csv may hold your changes, so it is kept as {}."
    return WrittenReports(diagnosis, [warning.format(path) for path in review_backups if path])


def record_run(run: RunResult | StoppedRun, verdict: Verdict) -> list[str]:
    """Add the verdict to the history, and an approval to the ledger. Return a warning if that fails."""
    try:
        if verdict.approved and run.look_count:
            record_approval(run.plan.spec, run.look_count)
        run.inputs.history.add_run(verdict)
    except InputError as error:
        return [f"this run is not on record: {error}"]
    return []


def build_report_data(run: RunResult | StoppedRun, verdict: Verdict) -> ReportData:
    """Compute everything that the report files show."""
    plan, collection = run.plan, run.inputs.collection
    results = {result.id: result for result in verdict.checks}
    sections = [_build_page_section(run.evaluation, plan_section, results) for plan_section in plan.sections]
    texts_by_check: dict[str, list[str]] = {check.id: [] for check in plan.checks}
    for check in plan.checks:
        if results[check.id].ran and check.select_slice(collection) is None:
            texts_by_check[check.id] = [text for text, _ in check.iter_inputs(collection)]
    if isinstance(run, StoppedRun):
        return ReportData(verdict, Diagnosis(), collection, None, sections, texts_by_check)
    dropped = find_dropped_tags(run.evaluation, run.measurements.checks) if verdict.dropped_tags else DroppedTagRows()
    label_results = [results[check.id] for check in plan.checks if check.depends_on_labels(collection)]
    diagnosis = diagnose_run(run.evaluation, verdict, label_results, run.cause_analyzer, dropped)
    listed_ids = {check_id for section in sections for check_id in section.missed_rows}
    unlisted_checks = [
        measured
        for measured in run.measurements.checks
        if measured.check.id not in listed_ids and results[measured.check.id].estimate is not None
    ]
    row_indices, missed_rows = collect_metric_rows(run.evaluation, unlisted_checks, diagnosis)
    sections.insert(0, PageSection("Other standards", None, frozenset(), missed_rows))
    return ReportData(
        verdict, diagnosis, collection, run.evaluation.outcomes, sections, texts_by_check, row_indices, dropped
    )


def _build_page_section(
    evaluation: Evaluation, plan_section: PlanSection, results: Mapping[str, CheckResult]
) -> PageSection:
    """Render one check type's section of `report.html`, and list the rows that its checks missed."""
    check_type, checks = plan_section.check_type, plan_section.checks
    section_results = [results[check.id] for check in checks if results[check.id].ran]
    missed_rows: dict[str, list[MissedRow]] = {}
    with wrap_user_errors(f"the check type {check_type.key} could not render its section of the page"):
        html = check_type.page(section_results) if check_type.page and section_results else None
        for check in checks:
            if (rows := check.find_missed_rows(evaluation)) is not None:
                missed_rows[check.id] = [] if results[check.id].estimate is None else list(rows)
    title = check_type.title or check_type.key.replace("_", " ").capitalize()
    rendered_ids = frozenset(result.id for result in section_results if check_type.page)
    return PageSection(title, html, rendered_ids, missed_rows)
