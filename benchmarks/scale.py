"""A verdict from a million recorded predictions, against one from 100,000."""

import multiprocessing
import tempfile
from pathlib import Path

from benchmarks.harness import PYTEST_COMMAND, BenchmarkRatio, ResourceUsage, measure_process
from benchmarks.reports import write_synthetic_project


def measure_gate_run(row_count: int) -> ResourceUsage:
    with tempfile.TemporaryDirectory() as temp_directory:
        # Written in a subprocess, because a child process inherits its parent's peak memory.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_synthetic_project, (Path(temp_directory), row_count))
        options = ["--mw-candidate=new.jsonl", "--mw-spec=spec.yaml"]
        return measure_process(*PYTEST_COMMAND, *options, cwd=Path(temp_directory), expected_exit_codes=(1,))


def measure_ratios() -> list[BenchmarkRatio]:
    small, large = measure_gate_run(100_000), measure_gate_run(1_000_000)
    return [
        BenchmarkRatio("a million recorded predictions / 100,000", large.seconds, small.seconds, "s", max_ratio=12),
        BenchmarkRatio("a million recorded predictions: peak memory / 2 GB", large.peak_mb, 2048, "MB", max_ratio=1),
    ]
