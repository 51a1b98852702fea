"""Importing, loading, auditing and grouping agree with each other, and no file or row is dropped silently."""

import gzip
import json
import random
from copy import replace

import numpy as np
import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.collection.loading import load_collection, prepare_rows
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR, Selector
from tests.support.project import make_address, make_addresses, make_street_name, write_jsonl

IRREGULAR_RECORDS = [
    *make_addresses(20, ["US"]),
    *(make_address(number, street="Mill Lane", group=None) for number in (31, 32)),
    make_address(41, raw="41 Milleb Lane, Stowe 05672, Vermont"),
    make_address(42, raw="42 Millec Lane, Stowe"),
    make_address(43, components={}),
    make_address(44, partial=True),
    make_address(45, lat=0, lon=0),
]


@pytest.mark.parametrize("assume_complete", [False, True])
def test_import_preserves_groups_and_exclusions(working_directory, mw_eval, assume_complete):
    def summarize_collection(path):
        collection = load_collection(path, assume_complete=assume_complete)
        groups = {row.group for row in collection.rows}
        slices = [select_slice(collection, ALL_ROWS_SELECTOR, required_data) for required_data in ("labels", "point")]
        return len(groups), [
            (len(row_slice.row_indices), row_slice.excluded_counts, bool(row_slice.exclusion_blocker))
            for row_slice in slices
        ]

    write_jsonl(working_directory / "rows.jsonl", IRREGULAR_RECORDS)
    assert mw_eval("collection", "import", "rows.jsonl", "--out=v1").ret == 0
    assert mw_eval("collection", "import", "v1", "--out=v2").ret == 0
    original, v1, v2 = (summarize_collection(working_directory / name) for name in ("rows.jsonl", "v1", "v2"))
    assert original == v1 == v2
    excluded_counts = v1[1][0][1]
    assert ("unlabelled words" in excluded_counts) == (not assume_complete)
    assert len(excluded_counts) == (3 if assume_complete else 4)


def test_load_collection_reads_every_rows_file_in_directory(working_directory):
    first, second, third = make_addresses(3, ["US"])
    write_jsonl(working_directory / "rows" / "a.JSONL", [first])
    (working_directory / "rows" / "b.json").write_text(json.dumps([second]))
    (working_directory / "rows" / "c.jsonl.gz").write_bytes(gzip.compress(json.dumps(third).encode()))
    (working_directory / "rows" / "README.md").write_text("About the rows")
    assert len(load_collection(working_directory / "rows").rows) == 3


@pytest.mark.parametrize("name", ["hard.parquet", "hard.txt", "hard.jsonl.bak", "hard", "more/hard.jsonl"])
def test_unsupported_file_in_directory_is_rejected_by_name(working_directory, mw_eval, name):
    write_jsonl(working_directory / "rows" / "a.jsonl", make_addresses(3))
    write_jsonl(working_directory / "rows" / name, [make_address(9)])
    with pytest.raises(InputError, match=name):
        load_collection(working_directory / "rows")
    assert name in mw_eval("collection", "import", "rows", "--out=v1").err


def test_region_selector_matches_any_spelling(load_file):
    records = [make_address(1, region="VT"), make_address(2, region="Vermont"), make_address(3, region="NH")]
    collection = load_file(records)
    assert {len(select_slice(collection, Selector(region=name)).rows) for name in ("vt", "VERMONT")} == {2}
    assert "the region ME" in select_slice(collection, Selector(region=["VT", "ME"])).missing_rows_blocker


@pytest.mark.parametrize(
    "corpus_record",
    [
        {"raw": "7 Mill Ln, Stowe, VT 05672, United States"},
        {"raw": "Apt 2, 7 MILL LANE 05672-1234"},
        {"raw": "9 Mill Lane, Stowe", "components": {"house_number": "9", "street": "Mill Lane", "locality": "Stowe"}},
    ],
)
def test_audit_matches_same_variants_as_grouping(working_directory, mw_eval, corpus_record):
    write_jsonl(working_directory / "rows.jsonl", [make_address(7, street="Mill Lane"), make_address(7, group=None)])
    write_jsonl(working_directory / "corpus.jsonl", [corpus_record])
    assert "Overlap: 1 group" in mw_eval("collection", "audit", "rows.jsonl", "corpus.jsonl").out


def test_street_correlated_errors_keep_false_pass_rate_within_alpha():
    """The true rate equals the minimum, so every pass is a false positive. Grouping by house is the control."""
    size_rng = random.Random(0)
    records = [
        {
            "raw": f"{house_number} {street}, Stowe",
            "components": {"house_number": house_number, "street": street, "locality": "Stowe"},
        }
        for street in map(make_street_name, range(120))
        for house_number in range(1, size_rng.randint(2, 20))
    ]
    rows = prepare_rows([parse_row_record(record, country="US") for record in records])[0]
    streets = PairedOutcomes.from_rows(rows, [True] * len(rows), [True] * len(rows))
    houses = replace(streets, groups=np.arange(len(rows)))
    rng, threshold_test, pass_counts = np.random.default_rng(0), ThresholdTest(0.05, 1), np.zeros(2)
    for _ in range(400):
        is_correct = (rng.random(120) < 0.85)[streets.groups]
        samples = (outcomes.replace_outcomes(is_correct, is_correct) for outcomes in (streets, houses))
        pass_counts += [threshold_test.evaluate_rate("rate", paired, 0.85).outcome == "pass" for paired in samples]
    by_street, by_house = pass_counts / 400
    assert by_street <= 0.05 and by_house > 0.25
