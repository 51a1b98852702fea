"""The overhead of the reports in a full run on 100,000 recorded predictions, and the speed of `report.html`."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import BenchmarkRatio, measure_process
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.parsers.recorded import build_prediction_record
from pytest_mailwoman.report.explorer import MAX_EXPLORER_ROWS
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes
from tests.support.browser import BrowserTab, launch_chromium
from tests.support.project import DEFAULT_SPEC, write_jsonl
from tests.support.synthetic import make_noisy_outcomes, make_synthetic_rows

ROW_COUNT = 100_000
REPEAT_COUNT = 3

_PYTEST_SCRIPT = "import sys, pytest; sys.exit(pytest.main(['--mw-candidate=new.jsonl', '--mw-spec=spec.yaml']))"
_DISABLE_REPORTS_SCRIPT = (
    "import pytest_mailwoman.gate.reports as reports; "
    "reports.write_summary_files = reports.write_row_files = reports.write_verdict_files = lambda *_: None; "
)
_VIEWS = [
    *("outcome=lost", "outcome=wrong&country=NO&tag=street", "check=country::US&outcome=wrong"),
    *("q=stre", "q=loca* *n1*&country=US", "q=n49999", ""),
]


def _get_default_error_rate(row: Row) -> float:
    return 0.4 if row.raw.islower() else 0.2


def write_synthetic_project(
    directory: Path, row_count: int, error_rate: Callable[[Row], float] = _get_default_error_rate
) -> None:
    """Write a project whose baseline errs on 15% of the rows, and whose candidate errs at `error_rate(row)`.

    The default averages 25%.
    """
    rows = make_synthetic_rows(row_count, rows_per_group=2)
    write_project_from_outcomes(directory, make_noisy_outcomes(rows, error_rate, lambda row: 0.15))


def write_project_from_outcomes(directory: Path, outcomes: ExactMatchOutcomes) -> None:
    rows = outcomes.rows
    records = (
        build_prediction_record(row.raw, row.gold) | {"country": row.country, "group": row.group} for row in rows
    )
    span_records = ({key: value for key, value in record.items() if key != "components"} for record in records)
    write_jsonl(directory / "rows.jsonl", span_records)
    for name, parses in (("new.jsonl", outcomes.candidate), ("old.jsonl", outcomes.baseline)):
        write_jsonl(directory / name, map(build_prediction_record, (row.raw for row in rows), parses, strict=True))
    (directory / "spec.yaml").write_text(DEFAULT_SPEC)


def _measure_render_ms(tab: BrowserTab, view: str) -> float:
    """Return the CPU time of the page's thread from navigating to `view` until it is rendered."""

    def get_thread_seconds() -> float:
        metrics = tab.send_command("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

    start = get_thread_seconds()
    tab.evaluate_js(f"""new Promise((done) => {{
        addEventListener("hashchange", () => requestAnimationFrame(() => setTimeout(done)), {{ once: true }});
        location.hash = "addresses?{view}";
    }})""")
    return 1000 * (get_thread_seconds() - start)


def measure_html_report() -> list[BenchmarkRatio]:
    """Measure the size and filter latency of `report.html` with the maximum number of incorrect rows."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory:
        directory = Path(temp_directory)
        write_synthetic_project(directory, MAX_EXPLORER_ROWS, lambda row: 1)
        measure_process(sys.executable, "-c", _PYTEST_SCRIPT, cwd=directory, expected_exit_codes=(1,))
        page_path = directory / "mw-report" / "report.html"
        megabytes = page_path.stat().st_size / 1e6
        with launch_chromium(shutil.which("chromium") or "chromium", directory / "profile") as tab:
            tab.open_page(page_path)
            tab.send_command("Performance.enable", timeDomain="threadTicks")
            max_render_ms = max(_measure_render_ms(tab, view) for view in _VIEWS)
    return [
        BenchmarkRatio("report.html against its limit, 50,000 wrong rows", megabytes, 10, "MB", max_ratio=1),
        BenchmarkRatio(
            "the page's slowest filter against its limit, 50,000 wrong rows", max_render_ms, 200, "ms", max_ratio=1
        ),
    ]


def measure_run_with_and_without(disable_script: str) -> tuple[float, float]:
    """Return the seconds of a full run, and of one after `disable_script`, for the pair with the median ratio."""
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        write_synthetic_project(directory, ROW_COUNT)
        pairs = [
            [
                measure_process(sys.executable, "-c", code, cwd=directory, expected_exit_codes=(1,)).seconds
                for code in (disable_script + _PYTEST_SCRIPT, _PYTEST_SCRIPT)
            ]
            for _ in range(REPEAT_COUNT)
        ]
    disabled_seconds, full_seconds = sorted(pairs, key=lambda pair: pair[1] / pair[0])[REPEAT_COUNT // 2]
    return full_seconds, disabled_seconds


def measure_ratios() -> list[BenchmarkRatio]:
    seconds = measure_run_with_and_without(_DISABLE_REPORTS_SCRIPT)
    return [
        BenchmarkRatio("a run with its reports against one without, 100,000 rows", *seconds, "s", max_ratio=2),
        *measure_html_report(),
    ]
