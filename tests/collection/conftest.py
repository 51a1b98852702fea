import pytest

from pytest_mailwoman.collection.formats import ReadOptions
from pytest_mailwoman.collection.loading import load_collection
from tests.support.project import write_jsonl


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def load_file(tmp_path):
    """Return a function that writes records, text or bytes to a file and loads it as a collection."""

    def load_file(content, name="rows.jsonl", **options):
        path = tmp_path / name
        if isinstance(content, list):
            write_jsonl(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_collection(path, ReadOptions(**options))

    return load_file
