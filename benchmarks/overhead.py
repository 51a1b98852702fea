"""The overhead of the installed plugin in a pytest run that does not use it."""

import tempfile
from pathlib import Path

from benchmarks.harness import PYTEST_COMMAND, BenchmarkRatio, measure_process

_TEST_MODULE_SOURCE = "import pytest\n@pytest.mark.parametrize('n', range(100))\ndef test_it(n): assert n >= 0\n"
_ROUND_COUNT = 30


def measure_ratios() -> list[BenchmarkRatio]:
    """Compare the minimum times of many interleaved rounds: the noise of one round far exceeds the effect."""
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        (directory / "test_unrelated.py").write_text(_TEST_MODULE_SOURCE)
        option_sets = [], ["-p", "no:mailwoman"]
        rounds = [
            [measure_process(*PYTEST_COMMAND, *options, cwd=directory).seconds for options in option_sets]
            for _ in range(_ROUND_COUNT)
        ]
    with_plugin, without_plugin = (1000 * min(times) for times in zip(*rounds, strict=True))
    name = "100 unrelated tests, with the plugin / without"
    return [BenchmarkRatio(name, with_plugin, without_plugin, "ms", max_ratio=1.02)]
