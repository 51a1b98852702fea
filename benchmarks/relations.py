"""The overhead in a first run of reporting every built-in relation, including the counterexample search."""

import tempfile
from pathlib import Path

from benchmarks.harness import PYTEST_COMMAND, REPOSITORY_ROOT, BenchmarkRatio, get_published_model, measure_process
from pytest_mailwoman.checks.metamorphic.transform import load_transforms

# The models differ, so that there are new violations to shrink.
_SPEC = f"""
format: 1
baseline: {REPOSITORY_ROOT / "examples/models/newer"}
collection: {REPOSITORY_ROOT / "golden/v1"}
"""


def _measure_first_run(spec: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "spec.yaml").write_text(spec, encoding="utf-8")
        options = ["--mw-spec=spec.yaml", f"--mw-candidate={get_published_model()}"]
        return measure_process(*PYTEST_COMMAND, *options, cwd=Path(directory), expected_exit_codes=(1,)).seconds


def measure_ratios() -> list[BenchmarkRatio]:
    relations = "metamorphic:\n" + "".join(f"  {name}:\n" for name in load_transforms())
    name = "first run with every relation reported, against none"
    seconds = _measure_first_run(_SPEC + relations), _measure_first_run(_SPEC)
    return [BenchmarkRatio(name, *seconds, "s", max_ratio=1.5)]
