"""Write the report files of a run."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from pytest_mailwoman.analysis.diagnosis import iter_country_counts
from pytest_mailwoman.base import files
from pytest_mailwoman.base.readers import encode_json_lines
from pytest_mailwoman.report import causes, explorer, html
from pytest_mailwoman.report.causes import list_gains, list_losses
from pytest_mailwoman.report.directory import DIAGNOSIS_FILENAME, OUTCOMES_FILENAME, REVIEW_FILENAME, VERDICT_FILENAME
from pytest_mailwoman.report.explorer import ReportExplorers
from pytest_mailwoman.report.html import compute_threshold_margins, render_template
from pytest_mailwoman.report.markdown import render_markdown_summary
from pytest_mailwoman.report.review import write_review
from pytest_mailwoman.results.rows import ReportData, iter_scored_rows
from pytest_mailwoman.results.verdict import Verdict
from pytest_mailwoman.scoring.components import list_tag_confusions, sum_decoder_false_negatives
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes


def render_release_page(report: ReportData) -> str:
    """Select the content of `report.html`, and render its templates."""
    verdict, diagnosis, explorers = report.verdict, report.diagnosis, ReportExplorers(report)
    checks = sorted(  # most severe first
        verdict.checks,
        key=lambda check: (check.outcome == "pass", not check.decides, check.outcome != "fail", not check.ran),
    )
    plotted_checks = [check for check in verdict.checks if check.decides or compute_threshold_margins(check)]
    section_ids = frozenset[str]().union(*(section.check_ids for section in report.sections))
    # A decisive check without lines is no finding: its reason is in the check table.
    findings = [check for check in checks if check.lines or not (check.decides or check.outcome == "pass")]
    explanations = {item.id: item for item in diagnosis.explanations if item.of == "check" and item.causes}
    return render_template(
        "report.html",
        verdict=verdict,
        diagnosis=diagnosis,
        causes=causes,
        explorer=explorer,
        html=html,
        explorers=explorers,
        blocking_checks=[check for check in checks if check.decides and check.outcome != "pass"],
        plotted_checks=sorted(plotted_checks, key=lambda check: not check.decides),
        explained_checks=[(check, explanations[check.id]) for check in checks if check.id in explanations],
        losses=list_losses(verdict, diagnosis),
        gains=list_gains(verdict, diagnosis),
        tag_confusions=list_tag_confusions(diagnosis.buckets),
        sum_decoder_false_negatives=sum_decoder_false_negatives,
        sections=[(section, rows) for section, rows in explorers.section_explorers if section.html or rows.row_count],
        findings=[check for check in findings if check.ran and check.id not in section_ids],
        manifest=report.collection.manifest,
        country_counts=list(iter_country_counts(report.collection)),
    )


def write_summary_files(output_directory: Path, report: ReportData) -> None:
    """Write `summary.md`, `report.html` and, if the run has outcomes, `diagnosis.json`."""
    if report.outcomes:
        diagnosis = msgspec.json.format(msgspec.json.encode(report.diagnosis))
        files.write_atomic(output_directory / DIAGNOSIS_FILENAME, diagnosis + b"\n")
    files.write_atomic(output_directory / "summary.md", render_markdown_summary(report))
    files.write_atomic(output_directory / "report.html", render_release_page(report))


def write_row_files(output_directory: Path, outcomes: ExactMatchOutcomes) -> Path | None:
    """Write `outcomes.jsonl` and `review.csv`. Return the backup of an edited `review.csv`, if one was made."""
    with files.open_atomic_writer(output_directory / OUTCOMES_FILENAME) as stream:
        stream.writelines(encode_json_lines(iter_scored_rows(outcomes)))
    return write_review(output_directory / REVIEW_FILENAME, outcomes)


def write_verdict_files(output_directory: Path, verdict: Verdict, exports: Mapping[str, bytes]) -> None:
    """Write `verdict.json`, and then the `exports` that are derived from it."""
    files.write_atomic(output_directory / VERDICT_FILENAME, verdict.to_json())
    for name, content in exports.items():
        files.write_atomic(output_directory / name, content)
