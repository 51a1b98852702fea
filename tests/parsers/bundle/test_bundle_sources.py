import json
import os
import shutil
import subprocess
import sys

import msgspec
import pytest

from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle import CHANNELS, InferenceSettings, load_bundle
from pytest_mailwoman.parsers.bundle.contents import Bundle
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from pytest_mailwoman.parsers.bundle.sources import load_overlay
from tests.support.bundles import DEFAULT_WORD_TAGS, LABELS, make_bundle, make_overlay, make_tarball

PACKAGE = "npm:@mailwoman/neural-weights-en-us@1.0.0"
FAKE_NPM = """#!{python}
import pathlib, shutil, sys
*options, destination, package = sys.argv[1:]
assert options[:2] == ["pack", "--ignore-scripts"]
tarball = pathlib.Path({registry!r}, package.rpartition("/")[2] + ".tgz")
shutil.copy(tarball, destination) if tarball.exists() else sys.exit("npm error code E404")
"""


@pytest.fixture
def directory(tmp_path):
    return make_bundle(tmp_path / "en-us", channels=CHANNELS)


@pytest.fixture
def load(tmp_path):
    return lambda source, **options: load_bundle(str(source), relative_to=tmp_path, **options)


@pytest.fixture
def registry(tmp_path, directory, monkeypatch):
    """Return a directory of tarballs, served by a fake `npm`."""
    registry = tmp_path / "registry"
    registry.mkdir()
    make_tarball(directory, registry / "neural-weights-en-us@1.0.0.tgz")
    (registry / "npm").write_text(FAKE_NPM.format(python=sys.executable, registry=str(registry)))
    (registry / "npm").chmod(0o755)
    monkeypatch.setenv("PATH", str(registry))
    return registry


def test_every_source_form_has_same_hash(directory, load, tmp_path, registry):
    (directory / "train.log").write_text("not the bundle's")
    shutil.copy(directory / "model.onnx", directory / "step-900.weights")
    forms = ["en-us", "en-us/model.onnx", "en-us/step-900.weights", make_tarball(directory, tmp_path / "w"), PACKAGE]
    bundles = [load(form) for form in forms]
    assert len({bundle.sha256 for bundle in bundles}) == 1
    assert all(bundle.digests == bundles[0].digests and not bundle.notes for bundle in bundles)


@pytest.mark.parametrize("name", ["fst-en-us.bin", "calibration.json", "pair-index-us.bin", "postcode-us.bin"])
def test_hash_covers_every_data_file(tmp_path, load, name):
    directory = make_bundle(tmp_path / "b")
    before = load(directory).sha256
    (directory / name).write_bytes(b"new")
    assert load(directory).sha256 != before


def test_hash_covers_locale_but_not_metadata_files(directory, load):
    before = load(directory)
    (directory / "README.md").write_text("new")
    assert load(directory).sha256 == before.sha256
    assert load(directory).digests.keys() - before.digests.keys() == {"README.md"}
    (directory / "package.json").write_text('{"name": "@mailwoman/neural-weights-es-us"}')
    assert load(directory).sha256 != before.sha256


def test_serialized_bundle_runs_without_its_directory(directory, load):
    (directory / "fst-en-us.bin").write_bytes(b"never read")
    serialized = msgspec.msgpack.encode(load(directory))
    shutil.rmtree(directory)
    assert b"never read" not in serialized
    [parse] = BundleParser(msgspec.msgpack.decode(serialized, type=Bundle)).parse(["Stowe"])
    assert parse.spans == (("locality", 0, 5),)


def test_missing_manifest_file_adds_note(directory, load):
    (directory / "package.json").write_text('{"files": ["pair-index-us.bin", "postcode-us.bin", "*.ts"]}')
    assert load("en-us").notes == ("en-us: runs without pair-index-us.bin, which package.json lists",)


def test_read_calibration_returns_sorted_table(directory, load):
    assert load(directory).read_calibration() is None
    table = [{"center": 0.75, "calibrated": 0.9}, {"center": 0.25, "calibrated": 0.1}]
    (directory / "calibration.json").write_text(json.dumps({"table": table}))
    assert load(directory).read_calibration() == ((0.25, 0.1), (0.75, 0.9))


def test_bare_onnx_file_uses_baseline_files(directory, load, tmp_path):
    other = make_bundle(tmp_path / "other", DEFAULT_WORD_TAGS | {"Stowe": "region"}, channels=CHANNELS)
    shutil.copy(other / "model.onnx", tmp_path / "new.onnx")
    bare = load("new.onnx", baseline=load(directory))
    assert "baseline's tokenizer" in bare.notes[0]
    assert BundleParser(bare).parse(["Stowe"])[0].spans == (("region", 0, 5),)
    shutil.copy(other / "model.onnx", directory)
    assert bare.sha256 == load(directory).sha256
    assert "new checkpoint" in load(directory).notes[0]
    with pytest.raises(InputError, match="no baseline bundle"):
        load("new.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.model", "model-card.json", "postcode-us.bin"])
def test_incomplete_bundle_is_rejected_despite_baseline(directory, load, name):
    baseline = load(directory)
    (directory / name).unlink()
    with pytest.raises(InputError, match=f"incomplete: it lacks {name}"):
        load(directory, baseline=baseline)


@pytest.mark.parametrize("name", ["tokenizer.model", "street-type-lexicon-v3.json"])
def test_checksum_mismatch_is_rejected(directory, load, name):
    (directory / name).write_bytes((directory / name).read_bytes() + b" ")
    with pytest.raises(InputError, match=f"{name} fails the card's checksum"):
        load(directory)


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ({"requires": {"anchor": {"required": True}}}, "postcode-us.bin is missing"),
        ({"requires": {"bridge": {"required": True}}}, "requires 'bridge'"),
        ({"requires": {"elevation": {"required": True}}}, "requires 'elevation'"),
        ({"requires": {"anchor": {"span_mode": "fuzzy"}}}, "fuzzy"),
        ({"labels": []}, "needs `labels`"),
        ({"labels": ["O", "I-street"]}, "I-street"),
        ({"labels": ["O", "O"]}, "twice"),
    ],
)
def test_unsupported_or_invalid_card_is_rejected(tmp_path, load, card, message):
    with pytest.raises(InputError, match=message):
        load(make_bundle(tmp_path / "b", card=card))


def test_other_lexicon_version_is_rejected(directory, load):
    shutil.copy(directory / "street-type-lexicon-v3.json", directory / "street-type-lexicon-v2.json")
    with pytest.raises(InputError, match=r"requires street-type-lexicon-v3\.json, but"):
        load(directory)


@pytest.mark.parametrize(
    ("source", "message"), [("nowhere", "no such file"), ("x" * 300, "no such file"), (".", "contains no bundle files")]
)
def test_invalid_path_is_rejected(load, source, message):
    with pytest.raises(InputError, match=message):
        load(source)


def test_directory_over_size_limit_is_rejected(directory, load):
    os.truncate(directory / "postcode-us.bin", limits.MAX_BUNDLE_BYTES)
    with pytest.raises(InputError, match="over the limit"):
        load(directory)


def test_overlay_inherits_no_data_files(tmp_path, load):
    base = load(make_bundle(tmp_path / "en-us", channel_tags={"anchor": "cedex"}))
    make_overlay(tmp_path / "fr-fr", channels=["anchor"])
    french = load_overlay(base, "fr-fr", relative_to=tmp_path)
    has_anchor = [[bool(parse.spans) for parse in BundleParser(bundle).parse(["75001"])] for bundle in (base, french)]
    assert has_anchor == [[False], [True]]
    assert "postcode-us.bin" not in french.digests
    assert load("fr-fr").sha256 == french.sha256 != base.sha256
    (tmp_path / "fr-fr" / "postcode-fr.bin").unlink()
    with pytest.raises(InputError, match=r"postcode-fr\.bin is missing"):
        load("fr-fr")


def test_overlay_finds_base_in_node_modules(tmp_path, load):
    make_overlay(tmp_path / "a" / "overlay", card={"labels": []})
    with pytest.raises(InputError, match="neither in a sibling directory nor in node_modules"):
        load("a/overlay")
    make_bundle(tmp_path / "node_modules" / "@mailwoman" / "neural-weights-en-us")
    assert load("a/overlay").labels == LABELS


def test_load_overlay_rejects_incompatible_source(directory, load, tmp_path):
    make_overlay(tmp_path / "fr-fr", card={"labels": LABELS[::-1]})
    messages = {"en-us": "complete bundle", "fr-fr": "labels differ from those", ".": "contains no overlay files"}
    for source, message in messages.items():
        with pytest.raises(InputError, match=message):
            load_overlay(load(directory), source, relative_to=tmp_path)


def test_npm_package_is_cached_and_refetched_if_modified(registry, load):
    first = load(PACKAGE)
    next(files.get_cache_directory().rglob("model.onnx")).write_bytes(b"edited")
    assert load(PACKAGE) == first
    (registry / "npm").unlink()
    assert load(PACKAGE) == first
    with pytest.raises(InputError, match="needs npm"):
        load(PACKAGE.replace("1.0.0", "2.0.0"))


def test_npm_overlay_fetches_base_from_npm(registry, load, tmp_path):
    make_tarball(make_overlay(tmp_path / "o"), registry / "neural-weights-fr-fr@1.0.0.tgz")
    french = load(PACKAGE.replace("en-us", "fr-fr"))
    assert (french.locale, french.digests["model.onnx"]) == ("fr-fr", load(PACKAGE).digests["model.onnx"])


def test_npm_error_is_reported(registry, load):
    with pytest.raises(InputError, match="E404"):
        load("npm:absent@1.0.0")


@pytest.mark.parametrize("package", ["a", "a@latest", "a@^1.0.0", "--help@1.0.0", "../a@1.0.0", "a@1.0.0; ls"])
def test_npm_source_requires_name_and_exact_version(registry, load, package):
    with pytest.raises(InputError, match="exact version"):
        load(f"npm:{package}")


def test_cache_key_depends_on_settings_but_not_threads(directory, load):
    bundle = load(directory)
    settings = [
        InferenceSettings(),
        InferenceSettings("formatted"),
        InferenceSettings(reference=True),
        InferenceSettings(decoder="affix"),
    ]
    settings += [InferenceSettings(ablated_channels=frozenset({channel})) for channel in CHANNELS]
    assert len({BundleParser(bundle, variant).cache_key for variant in settings}) == len(settings)
    assert BundleParser(bundle, threads=1).cache_key == BundleParser(bundle, threads=3).cache_key


def test_cache_key_imports_no_numerical_library(directory):
    script = (
        "import pathlib, sys; from pytest_mailwoman.parsers.bundle.model import *;"
        "parser = BundleParser(load_bundle(sys.argv[1], relative_to=pathlib.Path())); parser.cache_key;"
        "parser.parse([]); print({'numpy', 'onnx', 'onnxruntime', 'sentencepiece'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, directory], text=True) == "set()\n"


def test_checksum_mismatch_is_rejected_after_earlier_match(tmp_path):
    directory = make_bundle(tmp_path)
    assert not load_bundle(".", relative_to=directory).notes
    for name in ("model.onnx", "tokenizer.model"):
        with (directory / name).open("ab") as file:
            file.write(b" ")
        if name == "model.onnx":
            assert "names another model.onnx" in load_bundle(".", relative_to=directory).notes[0]
    with pytest.raises(InputError, match=r"tokenizer\.model fails the card's checksum"):
        load_bundle(".", relative_to=directory)
