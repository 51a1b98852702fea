"""Audit the bundled collection against 5 million corpus rows: memory must stay constant and time linear."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import MW_EVAL_COMMAND, REPOSITORY_ROOT, BenchmarkRatio, ResourceUsage, measure_process

COLLECTION_DIRECTORY = REPOSITORY_ROOT / "golden" / "v1"
SHARD_COUNT, ROWS_PER_SHARD = 5, 1_000_000
MAX_MB = 500
PARQUET_CONVERSION_SCRIPT = """
import sys
from pyarrow import json, parquet
for name in sys.argv[1:]:
    parquet.write_table(json.read_json(name), name.replace(".jsonl", ".parquet"))
"""


def write_shard(path: Path, start_index: int, leaked_address: str) -> Path:
    """Write a corpus shard of distinct rows whose last row is `leaked_address`, and return `path`."""
    with path.open("w", encoding="utf-8") as shard:
        for index in range(start_index, start_index + ROWS_PER_SHARD - 1):
            raw = f"{index % 9_973} Elm{index // 9_973} Avenue, Town{index % 1_009}, VT {index % 99_991:05}"
            shard.write(
                f'{{"raw":"{raw}","country":"US","source":"s{index % 20}","source_id":"r{index}",'
                f'"synth_base_id":"b{index // 3}"}}\n'
            )
        shard.write(json.dumps({"raw": leaked_address.upper()}) + "\n")
    return path


def measure_audit(shards: list[Path], directory: Path) -> ResourceUsage:
    usage = measure_process(*MW_EVAL_COMMAND, "collection", "audit", COLLECTION_DIRECTORY, *shards, cwd=directory)
    audit = json.loads((directory / "audit.json").read_text(encoding="utf-8"))
    assert (audit["corpus"]["rows"], len(audit["overlap"])) == (len(shards) * ROWS_PER_SHARD, 1)
    return usage


def measure_ratios() -> list[BenchmarkRatio]:
    first_line = (COLLECTION_DIRECTORY / "us.jsonl").read_text(encoding="utf-8").partition("\n")[0]
    leaked_address = json.loads(first_line)["raw"]
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        shards = [
            write_shard(directory / f"{index}.jsonl", index * ROWS_PER_SHARD, leaked_address)
            for index in range(SHARD_COUNT)
        ]
        measure_process(sys.executable, "-c", PARQUET_CONVERSION_SCRIPT, *shards, cwd=directory)
        small, large = measure_audit(shards[:1], directory), measure_audit(shards, directory)
        parquet = measure_audit([shard.with_suffix(".parquet") for shard in shards], directory)
    return [
        BenchmarkRatio("Audit of 5M JSONL rows: peak memory / limit", large.peak_mb, MAX_MB, "MB", max_ratio=1),
        BenchmarkRatio("Audit of 5M Parquet rows: peak memory / limit", parquet.peak_mb, MAX_MB, "MB", max_ratio=1),
        BenchmarkRatio("Audit memory: 5M rows / 1M rows", large.peak_mb, small.peak_mb, "MB", max_ratio=1.1),
        BenchmarkRatio("Audit time: 5M rows / 1M rows", large.seconds, small.seconds, "s", max_ratio=6),
    ]
