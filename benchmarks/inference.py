"""`mw-eval parse` as a full process, against the reference loop, on Senzing's 12,868 addresses.

The reference loop is ONNX Runtime alone on two threads: one address per call, padded to 128 tokens, with no
feature extraction or decoding. Every call costs the same, so a sample is timed and scaled. On a virtual machine
the loop can take twice as long for a minute at a time, while `mw-eval` slows far less, so the minimum of many
timings is used.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.equality import read_senzing_addresses
from benchmarks.harness import (
    MW_EVAL_COMMAND,
    REPOSITORY_ROOT,
    BenchmarkRatio,
    get_published_model,
    measure_process,
    measure_seconds,
)
from pytest_mailwoman.parsers.bundle import load_bundle
from pytest_mailwoman.parsers.bundle.contents import DEFAULT_INFERENCE_SETTINGS
from pytest_mailwoman.parsers.bundle.features import FeatureExtractor, pad_to_max_length
from pytest_mailwoman.parsers.bundle.graph import onnxruntime

REPEAT_COUNT = 3
SAMPLE_SIZE, TIMING_COUNT = 100, 20


def build_reference_loop(texts: list[str]) -> Callable[[], object]:
    bundle = load_bundle(get_published_model(), relative_to=REPOSITORY_ROOT)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(bundle.files["model.onnx"], options, ["CPUExecutionProvider"])
    extractor = FeatureExtractor(bundle, DEFAULT_INFERENCE_SETTINGS)
    feeds = [pad_to_max_length(extractor.build_token_inputs([extractor.tokenize(text)])) for text in texts]
    session.run(None, feeds[0])
    return lambda: [session.run(None, feed) for feed in feeds]


def measure_reference_seconds(texts: list[str]) -> float:
    """Estimate the time of the reference loop on all `texts` from a sample."""
    run_loop = build_reference_loop(texts[:: len(texts) // SAMPLE_SIZE][:SAMPLE_SIZE])
    return min(measure_seconds(run_loop) for _ in range(TIMING_COUNT)) * len(texts) / SAMPLE_SIZE


def measure_ratios() -> list[BenchmarkRatio]:
    texts = read_senzing_addresses()
    reference_times, usages = [], []
    with tempfile.TemporaryDirectory() as temp_directory:
        input_path = Path(temp_directory, "inputs.jsonl")
        input_path.write_text("".join(json.dumps({"raw": text}) + "\n" for text in texts))
        command = [*MW_EVAL_COMMAND, "parse", get_published_model(), input_path, "--no-cache"]
        for _ in range(REPEAT_COUNT):
            reference_times.append(measure_reference_seconds(texts))
            usages.append(measure_process(*command, cwd=Path(temp_directory)))
    times = min(reference_times), min(usage.seconds for usage in usages)
    peak_mb = max(usage.peak_mb for usage in usages)
    name = f"Plain loop (scaled from {SAMPLE_SIZE}) over `mw-eval parse`, {len(texts):,} addresses"
    return [
        BenchmarkRatio(name, *times, "s", 7),
        BenchmarkRatio("Peak memory of `mw-eval parse` over 1 GB", peak_mb, 1024, "MB", max_ratio=1),
    ]
