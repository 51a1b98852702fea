"""Full runs of spec-v1 through pytest: first, repeated, for a new candidate, and with `-n 2`."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import (
    PYTEST_COMMAND,
    REPOSITORY_ROOT,
    BenchmarkRatio,
    ResourceUsage,
    copy_packaged_spec,
    get_published_model,
    measure_process,
)
from tests.support.bundles import copy_bundle_with_noise


def measure_gate_run(directory: Path, spec_name: str, *arguments: object) -> tuple[ResourceUsage, dict]:
    """Run pytest in `directory` on a copy of the spec, and return its resource usage and its verdict."""
    directory.mkdir(exist_ok=True)
    spec_option = f"--mw-spec={copy_packaged_spec(spec_name, directory)}"
    usage = measure_process(*PYTEST_COMMAND, spec_option, *arguments, cwd=directory, expected_exit_codes=(0, 1))
    return usage, json.loads((directory / "mw-report" / "verdict.json").read_text(encoding="utf-8"))


def measure_ratios() -> list[BenchmarkRatio]:
    with tempfile.TemporaryDirectory() as temp_directory:
        serial_directory, parallel_directory = Path(temp_directory, "serial"), Path(temp_directory, "parallel")
        model = get_published_model()
        spec_options = ["spec-v1.yaml", f"--mw-baseline={model}"]
        candidate_option, other_candidate_option = (
            f"--mw-candidate={copy_bundle_with_noise(model, Path(temp_directory, str(noise)), noise)}"
            for noise in (0.02, 0.03)
        )
        first, verdict = measure_gate_run(serial_directory, *spec_options, candidate_option)
        repeats = [measure_gate_run(serial_directory, *spec_options, candidate_option) for _ in range(3)]
        repeat_seconds = statistics.median(usage.seconds for usage, _ in repeats)
        new, _ = measure_gate_run(serial_directory, *spec_options, other_candidate_option)
        parallel_first, parallel_verdict = measure_gate_run(parallel_directory, *spec_options, candidate_option, "-n2")
        parallel_repeat, _ = measure_gate_run(parallel_directory, *spec_options, candidate_option, "-n2")
        assert verdict["checks"] == parallel_verdict["checks"] == repeats[0][1]["checks"]
        example_options = [
            "example.yaml",
            f"--mw-candidate={REPOSITORY_ROOT / 'examples/models/newer'}",
        ]
        offline, _ = measure_gate_run(Path(temp_directory, "example"), *example_options)
    inferred = repeats[0][1]["run"]["inferred"], verdict["run"]["inferred"]
    return [
        BenchmarkRatio("spec-v1: texts inferred by a repeat run / by the first", *inferred, "texts", max_ratio=0),
        BenchmarkRatio("spec-v1: a repeat run / the first", repeat_seconds, first.seconds, "s", max_ratio=0.1),
        BenchmarkRatio("spec-v1: a repeat run / 5 seconds", repeat_seconds, 5, "s", max_ratio=1),
        BenchmarkRatio(
            "spec-v1: a new candidate, baseline stored / the first run", new.seconds, first.seconds, "s", max_ratio=0.6
        ),
        BenchmarkRatio("spec-v1: first run, -n 2 / serial", parallel_first.seconds, first.seconds, "s", max_ratio=1.25),
        BenchmarkRatio("spec-v1: repeat run, -n 2 / serial", parallel_repeat.seconds, repeat_seconds, "s"),
        BenchmarkRatio("spec-v1: peak memory / 1 GB", first.peak_mb, 1024, "MB", max_ratio=1),
        BenchmarkRatio("the offline example, first run / 20 seconds", offline.seconds, 20, "s", max_ratio=1),
    ]
