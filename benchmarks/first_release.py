"""Large workloads on recorded predictions, against the same workloads under release 0.1.0, extracted from git."""

import json
import multiprocessing
import random
import shutil
import subprocess
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import (
    DATA_DIRECTORY,
    MW_EVAL_COMMAND,
    PYTEST_COMMAND,
    REPOSITORY_ROOT,
    BenchmarkRatio,
    measure_process,
)
from benchmarks.reports import write_project_from_outcomes, write_synthetic_project
from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.collection.rows import Row
from tests.support.project import DEFAULT_SPEC, write_jsonl
from tests.support.spreadsheets import read_csv_rows
from tests.support.synthetic import make_noisy_outcomes

FIRST_RELEASE_COMMIT = "9aaec39"
GATE_COMMAND = [*PYTEST_COMMAND, "--mw-candidate=new.jsonl", "--mw-spec=spec.yaml"]
DIFF_COMMAND = [*MW_EVAL_COMMAND, "diff", "old.jsonl", "new.jsonl", "addresses.jsonl"]
METRIC_KEYS = ("outcome", "estimate", "lower", "upper", "rows", "groups")


def write_million_synthetic_rows(directory: Path) -> None:
    write_synthetic_project(directory, 1_000_000)


def write_million_real_rows(directory: Path) -> None:
    """Write a project from Senzing's addresses of 88 countries, with values resampled within each country.

    House numbers are random.
    """
    rng = random.Random(0)
    real_rows = load_collection(DATA_DIRECTORY / "senzing" / "test_data.csv").complete_rows
    value_pool = defaultdict(list)
    for row in real_rows:
        for tag, value in row.gold.values(row.raw):
            value_pool[row.country, tag].append(value)
    rows: dict[str, Row] = {}
    while len(rows) < 1_000_000:
        template, raw, spans, offset = rng.choice(real_rows), "", [], 0
        for tag, start, end in template.gold.spans:
            raw, offset = raw + template.raw[offset:start], end
            if tag == "house_number":
                value = str(rng.randrange(1, 3000))
            else:
                value = rng.choice(value_pool[template.country, tag])
            spans.append(Span(tag, len(raw), len(raw) + len(value)))
            raw += value
        rows.setdefault(raw, Row(raw, template.country, Parse(tuple(spans)), group=f"g{len(rows)}"))
    write_project_from_outcomes(directory, make_noisy_outcomes(list(rows.values())))
    (directory / "spec.yaml").write_text(DEFAULT_SPEC.replace("NO", "DE"))


def write_many_tasks(directory: Path) -> None:
    """Write a project of 50,000 rows and 500 tasks, each with a `minimum` and a `max_loss`."""
    write_synthetic_project(directory, 50_000)
    rng, rows = random.Random(0), read_jsonl(directory / "rows.jsonl")
    rows_with_tasks = (row | {"tasks": [f"t{index}" for index in rng.sample(range(500), 3)]} for row in rows)
    write_jsonl(directory / "rows.jsonl", rows_with_tasks)
    tasks = "".join(f"  t{index}: {{minimum: 0.6, max_loss: 0.25}}\n" for index in range(500))
    (directory / "spec.yaml").write_text(f"{(directory / 'spec.yaml').read_text()}tasks:\n{tasks}")


def write_traffic(directory: Path) -> None:
    write_synthetic_project(directory, 200_000)
    write_jsonl(directory / "addresses.jsonl", ({"raw": row["raw"]} for row in read_jsonl(directory / "rows.jsonl")))


def read_jsonl(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_verdict_metrics(directory: Path, keys: Sequence[str] = METRIC_KEYS) -> object:
    checks = json.loads((directory / "mw-report" / "verdict.json").read_text(encoding="utf-8"))["checks"]
    return {
        check["id"]: [round(check[key], 6) if isinstance(check[key], float) else check[key] for key in keys]
        for check in checks
        if check["role"] == "requirement"
    }


def read_verdict_estimates(directory: Path) -> object:
    """Return the metrics that do not depend on grouping.

    Release 0.1.0 normalizes fewer spellings, so it finds more groups among real addresses.
    """
    return read_verdict_metrics(directory, ("outcome", "estimate", "rows"))


def read_diff_changes(directory: Path) -> object:
    """Return every changed address with its old and new parse."""
    (spreadsheet_path,) = directory.glob("mw-diff/*.csv")
    return sorted((row["address"], row["old"], row["new"], row["differs"]) for row in read_csv_rows(spreadsheet_path))


class Workload(NamedTuple):
    name: str
    prepare: Callable[[Path], None]
    command: list[str]
    read_results: Callable[[Path], object]
    min_ratio: float = 2


WORKLOADS = [
    Workload("a million recorded rows", write_million_synthetic_rows, GATE_COMMAND, read_verdict_metrics),
    Workload("500 tasks", write_many_tasks, GATE_COMMAND, read_verdict_metrics),
    Workload("`diff` on 200,000 addresses", write_traffic, DIFF_COMMAND, read_diff_changes),
    Workload("a million rows made of real addresses", write_million_real_rows, GATE_COMMAND, read_verdict_estimates, 1),
]


def measure_ratios() -> Iterator[BenchmarkRatio]:
    git_command = ["git", "archive", FIRST_RELEASE_COMMIT, "pytest_mailwoman"]
    archive = subprocess.run(git_command, cwd=REPOSITORY_ROOT, capture_output=True, check=True)
    with tempfile.TemporaryDirectory() as release_directory, tarfile.open(fileobj=BytesIO(archive.stdout)) as members:
        members.extractall(release_directory, filter="data")
        for name, prepare, command, read_results, min_ratio in WORKLOADS:
            with tempfile.TemporaryDirectory() as temp_directory:
                directory = Path(temp_directory)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    pool.apply(prepare, (directory,))
                release_env = {"PYTHONPATH": release_directory, "MW_HISTORY": str(directory / "first.sqlite")}
                old_usage = measure_process(*command, cwd=directory, env=release_env, expected_exit_codes=(0, 1))
                expected = read_results(directory)
                for output_name in ("mw-report", "mw-diff"):  # both runs start without output directories
                    shutil.rmtree(directory / output_name, ignore_errors=True)
                new_usage = measure_process(*command, cwd=directory, expected_exit_codes=(0, 1))
                assert read_results(directory) == expected, f"the results of {name} differ from release 0.1.0"
            label = f"Release 0.1.0 / today: {name}"
            yield BenchmarkRatio(label, old_usage.seconds, new_usage.seconds, "s", min_ratio=min_ratio)
