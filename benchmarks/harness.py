"""Shared benchmark utilities: timing, peak memory, and the reported ratio."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = Path(os.environ.get("MW_TEST_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))
PYTEST_COMMAND = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
MW_EVAL_COMMAND = [sys.executable, "-m", "pytest_mailwoman"]


class BenchmarkRatio(NamedTuple):
    """The ratio `value / reference`, both measured in this run, and its target bounds."""

    name: str
    value: float
    reference: float
    unit: str
    min_ratio: float | None = None
    max_ratio: float | None = None


class ResourceUsage(NamedTuple):
    seconds: float
    peak_mb: float


def get_published_model(locale: str = "en-us") -> str:
    """Return the model reference of the published bundle for `locale`."""
    if weights_directory := os.environ.get("MW_TEST_WEIGHTS"):
        return str(Path(weights_directory, locale))
    return f"npm:@mailwoman/neural-weights-{locale}@10.0.0"


def copy_packaged_spec(name: str, directory: Path) -> Path:
    """Copy a spec into `directory`, so that it has a ledger of its own, and return the copy's path."""
    for linked in ("golden", "examples"):
        if not (directory / linked).exists():
            (directory / linked).symlink_to(REPOSITORY_ROOT / linked)
    (directory / "release_specs").mkdir(exist_ok=True)
    return (REPOSITORY_ROOT / "release_specs" / name).copy_into(directory / "release_specs")


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the median wall time of `repeats` calls to `function`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_process(
    *command: object, cwd: Path, env: Mapping[str, str] | None = None, expected_exit_codes: tuple[int, ...] = (0,)
) -> ResourceUsage:
    """Return the wall time and peak memory of `command`. Its cache, history, `stdout` and `stderr` go in `cwd`."""
    isolated_env = {"MW_CACHE_DIR": str(cwd / "cache"), "MW_HISTORY": str(cwd / "history.sqlite")}
    isolated_env["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has compiled bytecode
    with (cwd / "stdout").open("wb") as stdout, (cwd / "stderr").open("wb") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            env={**os.environ, **isolated_env, **(env or {})},
            stdout=stdout,
            stderr=stderr,
        )
        _, status, usage = os.wait4(process.pid, 0)
        elapsed = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in expected_exit_codes:
        output = (cwd / "stdout").read_text()[-2000:] + (cwd / "stderr").read_text()[-2000:]
        raise RuntimeError(f"{command} exited with {process.returncode}:\n{output}")
    return ResourceUsage(elapsed, usage.ru_maxrss / 1024)
