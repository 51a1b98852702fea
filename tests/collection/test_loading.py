import json

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.formats import ReadOptions
from pytest_mailwoman.collection.importing import write_collection
from pytest_mailwoman.collection.loading import load_collection
from tests.support.project import make_address, make_addresses, write_jsonl

SPLIT_STREET_RECORD = {"raw": "Mill Ln", "country": "US", "components": {"street": "Mill", "street_suffix": "Ln"}}


@pytest.fixture
def collection_directory(load_file, tmp_path):
    rows = load_file([SPLIT_STREET_RECORD, make_address(1, "NO", tasks=["a"], lat=60, lon=5, note="kept")]).rows
    write_collection(tmp_path / "v1", rows, name="example", version="v1", sources={})
    return tmp_path / "v1"


def test_write_collection_round_trips(collection_directory):
    collection = load_collection(collection_directory / "manifest.json")
    norway, us = collection.rows
    assert (collection.name, collection.version, collection.notes) == ("example", "v1", ())
    assert (norway.tasks, norway.point, norway.extra) == (("a",), (60, 5), {"note": "kept"})
    assert (norway.folded, us.folded) == (True, False)


def test_load_collection_rejects_unlisted_file(collection_directory):
    write_jsonl(collection_directory / "more.jsonl", make_addresses(3))
    with pytest.raises(InputError, match=r"more\.jsonl: the manifest does not list"):
        load_collection(collection_directory)


def test_load_collection_rejects_changed_file(collection_directory):
    write_jsonl(collection_directory / "no.jsonl", [make_address(2, "NO")])
    with pytest.raises(InputError, match=r"no\.jsonl: the file has changed since version v1"):
        load_collection(collection_directory)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("no.jsonl", "../rows.jsonl", "not in the manifest's directory"), ("grouping", "x", "not a manifest")],
)
def test_load_collection_rejects_invalid_manifest(collection_directory, old, new, message):
    manifest = collection_directory / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_collection(collection_directory)


def test_load_collection_folds_split_streets_but_never_splits(collection_directory):
    collection = load_collection(collection_directory, ReadOptions(street_convention={"*": "folded", "NO": "split"}))
    assert [row.folded for row in collection.rows] == [True, True]
    assert collection.notes == ("split streets in US are scored as folded",)


def test_load_collection_reads_convention_from_upstream_manifest(tmp_path):
    (tmp_path / "MANIFEST.json").write_text(json.dumps({"convention": {"street_convention": {"US": "split"}}}))
    assert not load_collection(write_jsonl(tmp_path / "dev" / "us.jsonl", [make_address(1)])).rows[0].folded


def test_load_collection_notes_exclusions_and_assumptions(load_file):
    irregular_records = [
        make_address(1),
        make_address(31, partial=True),
        make_address(32, raw="32"),
        make_address(33, raw="33 Milldd Lane, Stowe 05672 USA"),
    ]
    collection = load_file(make_addresses(30, ["US"]) + irregular_records)
    assert (len(collection.rows), len(collection.complete_rows)) == (33, 30)
    assert [note.partition(" (")[0] for note in collection.notes] == [
        "no street convention is declared; the labels are folded",
        "1 row with a value that is not in the text left out of exact parse",
        "1 row with partial labels left out of exact parse",
        "1 row with unlabelled words left out of exact parse",
        "1 exact duplicate counted once",
    ]


def test_load_collection_rejects_empty_file(load_file):
    with pytest.raises(InputError, match="has no rows"):
        load_file([])
