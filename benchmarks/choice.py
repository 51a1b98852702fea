"""`mw-eval select` on twelve perturbed checkpoints, against the reference loop over every row of each.

As in `inference`, the minimum times are compared. Checkpoints with closer scores need more elimination rounds.
"""

import multiprocessing
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MW_EVAL_COMMAND, REPOSITORY_ROOT, BenchmarkRatio, get_published_model, measure_process
from benchmarks.inference import REPEAT_COUNT, measure_reference_seconds
from pytest_mailwoman.collection.loading import load_collection
from tests.support.bundles import copy_bundle_with_noise
from tests.support.elimination import simulate_eliminations

SPEC_NAME = "spec-v1.yaml"
NOISE_LEVELS_BY_SCENARIO = {
    "spread": [0.05 + 0.04 * step for step in range(12)],
    "close": [0.05 + 0.03 * step for step in range(12)],
}
SIMULATION_COUNT = 1_000


def measure_ratios() -> Iterator[BenchmarkRatio]:
    for scenario, noise_levels in NOISE_LEVELS_BY_SCENARIO.items():
        yield from measure_selection(f"`select` among {len(noise_levels)} {scenario} checkpoints", noise_levels)
    near_best_rate, mean_cost = simulate_eliminations(SIMULATION_COUNT)
    name = "Simulated winners within 0.25 point of the best / all"
    yield BenchmarkRatio(name, near_best_rate * SIMULATION_COUNT, SIMULATION_COUNT, "races", 0.95)
    yield BenchmarkRatio("Simulated races: the rows read / all rows of all 12", mean_cost, 12, "evaluations")


def measure_selection(name: str, noise_levels: list[float]) -> list[BenchmarkRatio]:
    """Time `mw-eval select` on one noisy copy of the published model per level in `noise_levels`."""
    texts = sorted({row.raw for row in load_collection(REPOSITORY_ROOT / "golden/v1/selection").complete_rows})
    with tempfile.TemporaryDirectory() as temp_directory, multiprocessing.get_context("spawn").Pool(1) as pool:
        # Memory-intensive work runs in `pool`, because a child process inherits its parent's peak memory.
        directory = Path(temp_directory)
        model = get_published_model()
        copy_arguments = [(model, directory / f"step-{seed}", noise, seed) for seed, noise in enumerate(noise_levels)]
        checkpoints = pool.starmap(copy_bundle_with_noise, copy_arguments)
        command = [*MW_EVAL_COMMAND, "select", *checkpoints, "--spec", SPEC_NAME]
        (cached_directory := directory / "planned").mkdir()
        measure_process(*MW_EVAL_COMMAND, "plan", SPEC_NAME, cwd=cached_directory)  # caches the baseline's predictions
        reference_times, first_runs = [], []
        for attempt in range(REPEAT_COUNT):
            reference_times.append(pool.apply(measure_reference_seconds, (texts,)))
            run_directory = Path(shutil.copytree(cached_directory, directory / f"attempt-{attempt}"))
            first_runs.append(measure_process(*command, cwd=run_directory))
        repeat_run = measure_process(*command, cwd=run_directory)
    reference_seconds = min(reference_times) * len(noise_levels)
    times = [usage.seconds for usage in first_runs]
    peak_mb = max(usage.peak_mb for usage in first_runs)
    return [
        BenchmarkRatio(f"The plain loop over every row of each / {name}", reference_seconds, min(times), "s", 15),
        BenchmarkRatio(f"{name}: the slowest of {REPEAT_COUNT} runs / the fastest", max(times), min(times), "s"),
        BenchmarkRatio(f"{name}: a repeat / the first", repeat_run.seconds, min(times), "s"),
        BenchmarkRatio(f"{name}: peak memory / 2 GB", peak_mb, 2048, "MB", max_ratio=1),
    ]
