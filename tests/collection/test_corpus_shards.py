import json
from pathlib import Path

import pytest

from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.corpus import Corpus, CorpusOptions
from pytest_mailwoman.collection.corpus_shards import find_corpus_shards

BASE_SHARD, OVERLAY_SHARD, TEST_SHARD = "base/train/a.jsonl", "overlay/val/b.jsonl", "overlay/test/c.jsonl"


@pytest.fixture(autouse=True)
def shards(working_directory):
    for name in (BASE_SHARD, OVERLAY_SHARD, TEST_SHARD, "overlay/train/unlisted.jsonl"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text('{"raw": "7 Mill Ln"}\n')


def write_manifest(directory, *paths, **versions):
    entries = [{"split": Path(path).parent.name, "path": str(path), "rows": 1} for path in paths]
    Path(directory, "MANIFEST.json").write_text(json.dumps({"shards": entries} | versions))


def list_shards(*paths):
    shard_paths = find_corpus_shards([Path(path) for path in paths])
    return sorted(path.resolve().relative_to(Path.cwd()).as_posix() for path in shard_paths)


@pytest.mark.parametrize("paths", [["overlay"], ["overlay/MANIFEST.json"], ["overlay", "base"]])
def test_find_corpus_shards_returns_listed_non_test_shards(paths, working_directory):
    shard_paths = (working_directory / BASE_SHARD, f"/moved/{OVERLAY_SHARD}", "test/c.jsonl")
    write_manifest("overlay", *shard_paths, base_corpus_version="1")
    assert list_shards(*paths) == [BASE_SHARD, OVERLAY_SHARD]


def test_find_corpus_shards_requires_unlisted_base_among_siblings():
    write_manifest("overlay", OVERLAY_SHARD, base_corpus_version="1")
    with pytest.raises(InputError, match="overlay on version 1"):
        list_shards("overlay")
    write_manifest("base", BASE_SHARD, corpus_version="1")
    assert list_shards("overlay") == [BASE_SHARD, OVERLAY_SHARD]


@pytest.mark.parametrize("missing_path", ["/moved/base/train/z.jsonl", "/moved/base/val/b.jsonl"])
def test_find_corpus_shards_rejects_missing_shard_despite_same_filename(missing_path):
    write_manifest("overlay", missing_path, f"/moved/{OVERLAY_SHARD}")
    with pytest.raises(InputError, match=f"MANIFEST.json: .*{missing_path}"):
        list_shards("overlay")


def test_find_corpus_shards_skips_test_split_without_manifest():
    assert list_shards("overlay") == ["overlay/train/unlisted.jsonl", OVERLAY_SHARD]
    assert list_shards("overlay/test") == [TEST_SHARD]


@pytest.mark.parametrize("row_count", [1, 100])
def test_corpus_rejects_oversized_parquet_row(row_count):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"raw": ["a" * 2 * limits.MAX_LINE_BYTES] * row_count}), "big.parquet")
    with pytest.raises(InputError, match="a row is over the limit"):
        list(Corpus([Path("big.parquet")], CorpusOptions()).iter_rows())
