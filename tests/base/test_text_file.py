import gzip

import pytest

from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import TextFile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-32"])
def test_size_limit_counts_decompressed_bytes(tmp_path, monkeypatch, encoding):
    text = "東京都千代田区\n" * 1000
    content, path = text.encode(encoding), tmp_path / "addresses.txt.gz"
    path.write_bytes(gzip.compress(content))
    monkeypatch.setattr(limits, "MAX_DATA_FILE_BYTES", len(content))
    assert "".join(TextFile(path).iter_lines()) == text
    monkeypatch.setattr(limits, "MAX_DATA_FILE_BYTES", len(content) - 1)
    with pytest.raises(InputError, match="over the limit"):
        TextFile(path).iter_lines()
