"""Draw from 10 million records, and gate the published model on real addresses of 18 countries."""

import json
import sys
import tempfile
from pathlib import Path
from random import Random

from benchmarks.harness import (
    DATA_DIRECTORY,
    MW_EVAL_COMMAND,
    PYTEST_COMMAND,
    BenchmarkRatio,
    get_published_model,
    measure_process,
    measure_seconds,
)
from tests.support.registers import DRAW_OPTIONS_BY_REGISTER, REGISTER_COUNTRIES

RECORD_COUNT = 10_000_000
HOUSES_PER_STREET = 12
MAX_PEAK_MB = 500
MIN_RECORDS_PER_SECOND = 100_000
GROUPS_PER_COUNTRY = 500


def write_register(path: Path, record_count: int = RECORD_COUNT) -> Path:
    """Write a register in OpenAddresses' columns, ordered by street as most registers are, and return `path`."""
    rng = Random(0)
    with path.open("w", encoding="utf-8") as file:
        file.write("LON,LAT,NUMBER,STREET,UNIT,CITY,DISTRICT,REGION,POSTCODE,ID,HASH\n")
        for index in range(record_count):
            street, town = index // HOUSES_PER_STREET, index // (HOUSES_PER_STREET * 100)
            name = "".join(chr(97 + int(digit)) for digit in str(town)).title()
            file.write(
                f"{rng.uniform(6, 14):.7f},{rng.uniform(48, 54):.7f},{rng.randrange(1, 200)},"
                f"Am {street}. Graben,,{name}dorf,,,{10_000 + town},,{rng.getrandbits(64):016x}\n"
            )
    return path


def measure_large_draw(directory: Path) -> list[BenchmarkRatio]:
    register = write_register(directory / "register.csv")
    usage = measure_process(
        *MW_EVAL_COMMAND, "collection", "draw", register, "--country", "DE", "--out", "large", cwd=directory
    )
    assert f"Read {RECORD_COUNT:,} records" in (directory / "stdout").read_text()
    read_script = "import csv, sys\nfor _ in csv.DictReader(open(sys.argv[1], newline='')): pass"
    read_seconds = measure_seconds(lambda: measure_process(sys.executable, "-c", read_script, register, cwd=directory))
    throughput = RECORD_COUNT / usage.seconds
    return [
        BenchmarkRatio("Draw from 10M records: peak memory / limit", usage.peak_mb, MAX_PEAK_MB, "MB", max_ratio=1),
        BenchmarkRatio("Draw: records / target", throughput, MIN_RECORDS_PER_SECOND, "a second", min_ratio=1),
        BenchmarkRatio("Draw / csv.DictReader alone", usage.seconds, read_seconds, "s"),
    ]


def measure_published_model_scores(directory: Path) -> list[BenchmarkRatio]:
    """Draw a collection from the real registers, and return the published model's exact-match rate by country."""
    collection_names = []
    for index, (name, options) in enumerate(DRAW_OPTIONS_BY_REGISTER.items()):
        collection_names.append(f"part{index}")
        source = [DATA_DIRECTORY / "addresses" / name, *options.split(), "--source", name]
        measure_process(*MW_EVAL_COMMAND, "collection", "draw", *source, "--out", collection_names[-1], cwd=directory)
    size_options = ["--country", ",".join(REGISTER_COUNTRIES), "--per-country", GROUPS_PER_COUNTRY]
    measure_process(
        *MW_EVAL_COMMAND, "collection", "draw", *collection_names, *size_options, "--out", "real", cwd=directory
    )
    measure_process(*MW_EVAL_COMMAND, "collection", "check", "real", cwd=directory)
    spec = {"format": 1, "confidence": 0.95, "collection": "real", "baseline": get_published_model()}
    spec["countries"] = {country: {"minimum": 0.5} for country in REGISTER_COUNTRIES}
    (directory / "spec.yaml").write_text(json.dumps(spec))
    options = ["--mw-candidate", get_published_model(), "--mw-spec", "spec.yaml"]
    measure_process(*PYTEST_COMMAND, *options, cwd=directory, expected_exit_codes=(0, 1))
    checks = {check["id"]: check for check in json.loads((directory / "mw-report/verdict.json").read_bytes())["checks"]}
    ratios = []
    for country in REGISTER_COUNTRIES:
        check = checks[f"country::{country}"]
        assert check["groups"] == GROUPS_PER_COUNTRY
        correct_count = round(check["estimate"] * GROUPS_PER_COUNTRY)
        name = f"The published model in {country}: exact / drawn"
        ratios.append(BenchmarkRatio(name, correct_count, GROUPS_PER_COUNTRY, "groups"))
    return ratios


def measure_ratios() -> list[BenchmarkRatio]:
    with tempfile.TemporaryDirectory() as temp_directory:
        ratios = measure_large_draw(Path(temp_directory))
        if (DATA_DIRECTORY / "addresses").is_dir():
            ratios += measure_published_model_scores(Path(temp_directory))
        return ratios
