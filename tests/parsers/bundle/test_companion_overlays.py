"""Companion overlays, which are installed in a model's `node_modules`."""

import shutil

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle import BundleOptions, InferenceSettings
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import ParserInput
from tests.support import real_data
from tests.support.bundles import encode_postcode_file, make_bundle, make_overlay, make_tarball

BASE, FRENCH = (f"node_modules/@mailwoman/neural-weights-{locale}" for locale in ("en-us", "fr-fr"))
OPTIONS = BundleOptions(
    companion_overlays={"US": "@mailwoman/neural-weights-en-us", "FR": "@mailwoman/neural-weights-fr-fr"}
)


@pytest.fixture
def directory(tmp_path):
    make_bundle(tmp_path / "new" / BASE, channel_tags={"anchor": "cedex"})
    make_overlay(tmp_path / "new" / FRENCH, channels=["anchor"])
    return tmp_path / "new"


def predict_has_anchor(model):
    inputs = [ParserInput("75001", country) for country in ("FR", "US", "DE")]
    return [bool(parse.spans) for parse in Predictor().predict(model, inputs)]


def test_directory_base_package_and_onnx_file_have_same_hash(directory):
    models = [open_model(str(directory / part), bundle_options=OPTIONS) for part in ("", BASE, f"{BASE}/model.onnx")]
    assert len({model.sha256 for model in models}) == 1
    assert predict_has_anchor(models[0]) == [True, False, False]
    assert models[0].notes == ("FR rows use its own overlays",)


def test_model_hash_covers_companion_overlays(directory, tmp_path):
    other = shutil.copytree(directory, tmp_path / "other")
    (other / FRENCH / "postcode-fr.bin").write_bytes(encode_postcode_file([("69003", "FR", 1, 1)]))
    first, second = (open_model(str(path), bundle_options=OPTIONS) for path in (directory, other))
    assert first.sha256 != second.sha256
    assert (predict_has_anchor(first)[0], predict_has_anchor(second)[0]) == (True, False)


def test_missing_overlay_is_not_loaded_from_parent_directory(directory, tmp_path):
    (tmp_path / FRENCH).parent.mkdir(parents=True)
    (directory / FRENCH).rename(tmp_path / FRENCH)
    with pytest.raises(InputError, match="requires the overlay @mailwoman/neural-weights-fr-fr"):
        open_model(str(directory), bundle_options=OPTIONS)
    with pytest.raises(InputError, match="an archive cannot include the overlay"):
        open_model(str(make_tarball(directory / BASE, tmp_path / "new.tgz")), bundle_options=OPTIONS)


def test_overlay_may_contain_only_base_model(directory):
    before = open_model(str(directory), bundle_options=OPTIONS).sha256
    shutil.copy(directory / BASE / "model.onnx", directory / FRENCH)
    assert open_model(str(directory), bundle_options=OPTIONS).sha256 == before
    (directory / FRENCH / "model.onnx").write_bytes(b"another")
    with pytest.raises(InputError, match=r"complete bundle that contains model\.onnx"):
        open_model(str(directory), bundle_options=OPTIONS)


def test_bare_onnx_file_uses_baseline_overlays(directory, tmp_path):
    baseline = open_model(str(directory), bundle_options=OPTIONS)
    bare = open_model(
        shutil.copy(directory / BASE / "model.onnx", str(tmp_path)), bundle_options=OPTIONS, baseline=baseline
    )
    assert (bare.sha256, predict_has_anchor(bare)) == (baseline.sha256, [True, False, False])


def test_postcode_table_is_optional_only_if_card_omits_it(directory):
    for listed in ({"model_card": "model-card.json"}, {"postcode_anchor": "postcode-fr.bin"}):
        make_overlay(directory / FRENCH, channels=["anchor"], card={"files": listed})
        (directory / FRENCH / "postcode-fr.bin").unlink()
        if "postcode_anchor" not in listed:
            assert predict_has_anchor(open_model(str(directory), bundle_options=OPTIONS)) == [False, False, False]
    with pytest.raises(InputError, match=r"postcode-fr\.bin is missing"):
        open_model(str(directory), bundle_options=OPTIONS)


@pytest.mark.real
def test_all_nine_published_packages_parse_address_of_their_country(tmp_path):
    addresses = {
        "US": ("7 Mill Ln, Stowe, VT 05672", "Stowe"),
        "FR": ("14 rue des Lilas, 69003 Lyon", "Lyon"),
        "GB": ("18 Station Road, Ely CB7 4BS", "Ely"),
        "DE": ("Lindenstraße 27, 10969 Berlin", "Berlin"),
        "IN": ("12 MG Road, Pune, Maharashtra 411001", "Pune"),
        "ES": ("Calle del Olmo 9, 28012 Madrid", "Madrid"),
        "IT": ("Via Roma 12, 40121 Bologna", "Bologna"),
        "AU": ("14 Wattle Street, Bondi NSW 2026", "Bondi"),
        "NZ": ("5 Queen Street, Auckland 1010", "Auckland"),
    }
    packages = {locale[-2:].upper(): f"@mailwoman/neural-weights-{locale}" for locale in real_data.PUBLISHED_LOCALES}
    options = BundleOptions(InferenceSettings(reference=True), companion_overlays=packages)
    model = open_model(str(real_data.install_published_bundles(tmp_path)), bundle_options=options)
    assert [model.get_parser(country).bundle.locale for country in packages] == list(real_data.PUBLISHED_LOCALES)
    parses = Predictor().predict(model, [ParserInput(text, country) for country, (text, _) in addresses.items()])
    for (text, locality), parse in zip(addresses.values(), parses, strict=True):
        assert parse.components(text)["locality"] == locality
