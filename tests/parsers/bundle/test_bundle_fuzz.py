"""A corrupt bundle must produce a valid parse or an `InputError`.

Each test first asserts that its unmodified input parses correctly, so rejecting every input does not pass.
"""

import gzip
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle import CHANNELS, InferenceSettings
from pytest_mailwoman.parsers.bundle.contents import build_base_bundle
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from pytest_mailwoman.parsers.bundle.sources import read_bundle_directory, read_tarball
from tests.support.bundles import encode_pair_index_file, make_bundle, make_tarball

TEXT = "7 Mill Ln, Moscow, Stowe, VT 05672 é"
EXPECTED_VALUES = [
    ("house_number", "7"),
    ("street", "Mill"),
    ("street_suffix", "Ln"),
    ("locality", "Stowe"),
    ("region", "VT"),
    ("postcode", "05672"),
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "O", "B-x", "gb", "a.json"]),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(["required", "a"]), children),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = make_bundle(tmp_path_factory.mktemp("bundle"), channels=CHANNELS, card={"files_md5": {}})
    (directory / "pair-index-us.bin").write_bytes(encode_pair_index_file([("moscow", "stowe")]))
    return directory


def corrupt_bytes(draw, content):
    """Truncate, insert into or overwrite `content` near its start or end, where the headers are."""
    offset = draw(st.integers(0, min(len(content), 1_500)))
    offset = len(content) - offset if draw(st.booleans()) else offset
    patch = draw(st.binary(max_size=4))
    return content[:offset] + patch + draw(st.sampled_from([b"", content[offset:], content[offset + len(patch) :]]))


def replace_json_value(draw, value):
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 4)) == 0:
        return draw(JSON)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = replace_json_value(draw, value[key])
    return value


def parse_text(contents):
    """Load the bundle whose files are `contents`, and parse `TEXT` with it."""
    parser = BundleParser(build_base_bundle("fuzzed", contents), InferenceSettings(reference=True), threads=1)
    [parse] = parser.parse([TEXT])
    return parse


def assert_parsed_or_rejected(contents):
    with suppress(InputError):
        assert all(0 <= span.start < span.end <= len(TEXT) for span in parse_text(contents).spans)


@pytest.mark.parametrize(
    "name", ["model.onnx", "tokenizer.model", "postcode-us.bin", "pair-index-us.bin", "model-card.json"]
)
@given(data=st.data())
def test_corrupt_file_is_parsed_or_rejected(directory, name, data):
    contents = read_bundle_directory(directory)
    assert parse_text(contents).values(TEXT) == EXPECTED_VALUES
    assert_parsed_or_rejected(contents | {name: corrupt_bytes(data.draw, contents[name])})


@pytest.mark.parametrize("name", ["model-card.json", "package.json", "anchor-lexicon-v1.json"])
@given(data=st.data())
def test_invalid_json_value_is_parsed_or_rejected(directory, name, data):
    contents = read_bundle_directory(directory)
    document = json.loads(contents[name])
    assert parse_text(contents | {name: json.dumps(document).encode()}).values(TEXT) == EXPECTED_VALUES
    assert_parsed_or_rejected(contents | {name: json.dumps(replace_json_value(data.draw, document)).encode()})


@given(data=st.data())
def test_corrupt_archive_is_read_or_rejected(directory, data):
    expected = read_bundle_directory(directory)
    compressed = make_tarball(directory, directory.with_suffix(".tgz")).read_bytes()
    archive = data.draw(st.sampled_from([compressed, gzip.decompress(compressed)]))
    contents = read_tarball(archive)
    assert contents == expected
    assert parse_text(contents).values(TEXT) == EXPECTED_VALUES
    with suppress(InputError):
        assert read_tarball(corrupt_bytes(data.draw, archive)).keys() <= expected.keys()
