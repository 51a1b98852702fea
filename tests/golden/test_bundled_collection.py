"""The properties that docs/reference/bundled-collection.md documents."""

import zlib
from collections import Counter
from itertools import pairwise

import pytest
import yaml

from examples.train.corpus import read_corpus
from pytest_mailwoman.address.normalization import normalize_text, tokenize_text
from pytest_mailwoman.address.spans import TAGS, Parse
from pytest_mailwoman.base.files import get_packaged_directory
from pytest_mailwoman.collection.grouping import find_shared_groups
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.collection.rows import Row, count_rows_and_groups, partition_by_country

GOLDEN_DIRECTORY = get_packaged_directory() / "golden"


@pytest.fixture(scope="module")
def holdout_rows():
    return load_collection(GOLDEN_DIRECTORY / "v1").rows


@pytest.fixture(scope="module")
def selection_rows():
    return load_collection(GOLDEN_DIRECTORY / "v1" / "selection").rows


@pytest.fixture(scope="module")
def rows(holdout_rows, selection_rows):
    return holdout_rows + selection_rows


def get_tag_values(row, tag):
    return [value for span_tag, value in row.gold.values(row.raw) if span_tag == tag]


def test_ten_countries_have_1000_non_adversarial_groups(rows):
    countries = partition_by_country([row for row in rows if row.decides])
    assert len(countries) == 10
    assert min(count_rows_and_groups(country_rows).groups for country_rows in countries.values()) >= 1000


@pytest.mark.parametrize("task", ["po_box", "unit", "intersection", "place_named_street", "town_first"])
def test_every_task_has_300_holdout_groups(holdout_rows, task):
    assert count_rows_and_groups([row for row in holdout_rows if row.decides and task in row.tasks]).groups >= 300


def test_loading_merges_two_pairs_of_groups_and_addresses_have_at_most_three_rows(rows):
    assert all(row.given_groups == (row.id.rpartition("-")[0],) for row in rows)
    assert {row.id for row in rows if row.given_groups != (row.group,)} == {"es-d0708-1", "es-d0729-1"}
    assert len({row.id for row in rows}) == len(rows)
    assert set(Counter(row.given_groups for row in rows).values()) == {1, 2, 3}


def test_splits_share_no_group_or_text(holdout_rows, selection_rows):
    assert find_shared_groups(holdout_rows, selection_rows) == []
    assert not {normalize_text(row.raw) for row in holdout_rows} & {normalize_text(row.raw) for row in selection_rows}


def test_corpus_shares_no_id_group_or_text_with_either_split(rows):
    corpus = [
        Row(example.raw, example.country, Parse(tuple(example.spans)), example.source_id, example.synth_base_id)
        for example in read_corpus()
    ]
    assert find_shared_groups(rows, corpus) == []
    assert not {row.id for row in rows} & {row.id for row in corpus}
    assert not {normalize_text(row.raw) for row in rows} & {normalize_text(row.raw) for row in corpus}


def test_only_register_rows_have_coordinates(holdout_rows):
    real_rows = [row for row in holdout_rows if row.source == "us-register"]
    assert real_rows == [row for row in holdout_rows if row.point]
    assert count_rows_and_groups(real_rows).groups >= 1000
    for row in real_rows:
        assert 24 < row.point.lat < 72 and -170 < row.point.lon < -66
        assert row.extra["expected"]["region"] == row.region
        assert tokenize_text(row.extra["expected"]["locality"]) == tokenize_text(get_tag_values(row, "locality")[0])


def test_spans_are_decodable_and_cover_every_word(rows):
    for row in rows:
        spans = row.gold.spans
        assert not row.gold.by_value and not row.partial
        assert all(span.end < next_span.start for span, next_span in pairwise(spans)), row.id
        for _, value in row.gold.values(row.raw):
            assert value[0].isalnum() and value.removesuffix(".")[-1].isalnum(), row.id
        offsets = [0, *(offset for span in spans for offset in span[1:]), len(row.raw)]
        unlabelled = " ".join(row.raw[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True))
        connectors = {"and", "at", "corner", "of"} if "intersection" in row.tasks else set()
        assert set(tokenize_text(unlabelled)) <= connectors, row.id


def test_only_us_streets_use_split_convention(rows):
    assert {row.country for row in rows if get_tag_values(row, "street_suffix")} == {"US"}
    assert {row.country for row in rows if not row.folded} == {"US"}


def test_no_town_has_five_percent_of_country_groups(holdout_rows):
    for country_rows in partition_by_country(holdout_rows).values():
        towns = Counter(
            {row.group: normalize_text(get_tag_values(row, "locality")[0]) for row in country_rows}.values()
        )
        assert max(towns.values()) < towns.total() / 20


def test_adversarial_slice_has_non_latin_scripts_and_homographs(holdout_rows):
    towns = {get_tag_values(row, "locality")[0] for row in holdout_rows if row.adversarial}
    assert sum(max(town) >= "\u0370" for town in towns) >= 100
    assert {"Lebanon", "Washington"} <= towns


def test_collection_size_is_within_limits(holdout_rows):
    assert 11_000 <= len(holdout_rows) <= 12_000
    assert sum(len(zlib.compress(path.read_bytes())) for path in GOLDEN_DIRECTORY.glob("v1/**/*.json*")) < 1_000_000


def test_regression_examples_are_satisfiable_and_have_distinct_reasons():
    examples = yaml.safe_load((GOLDEN_DIRECTORY / "regressions.yaml").read_bytes())["examples"]
    assert len({example["id"] for example in examples}) == len(examples) >= 60
    assert len({example["reason"] for example in examples}) == len(examples)
    for example in examples:
        expected, absent = example["expect"], set(example.get("absent", ()))
        assert example["country"].isupper()
        assert expected.keys() | absent <= TAGS and not expected.keys() & absent
        assert all(value in example["raw"] for value in expected.values())
