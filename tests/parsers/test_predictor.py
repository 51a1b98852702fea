import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.parsers.bundle import BundleOptions, InferenceSettings
from pytest_mailwoman.parsers.bundle import parser as bundle_parser
from pytest_mailwoman.parsers.bundle.contents import FastPathMismatchError
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import ParserInput
from tests.support.bundles import DEFAULT_WORD_TAGS, make_bundle, make_overlay

INPUTS = [ParserInput(f"7 Mill Ln, Stowe {number}") for number in range(600)]


@pytest.fixture
def model(tmp_path):
    return open_model(str(make_bundle(tmp_path / "model")))


def run_predictor(model, inputs=INPUTS, **options):
    predictor = Predictor(**options)
    return predictor.predict(model, inputs), predictor


def get_cache_file():
    (path,) = Path(os.environ["MW_CACHE_DIR"]).rglob("*.sqlite")
    return path


def test_predict_infers_each_text_once(model):
    first, predictor = run_predictor(model, INPUTS + INPUTS[:5])
    assert (predictor.inferred_count, first[-5:]) == (600, first[:5])
    second, predictor = run_predictor(model)
    assert (second, predictor.inferred_count, predictor.cache_hit_count) == (first[:600], 0, 600)
    assert b"Stowe" not in get_cache_file().read_bytes()


def test_use_cache_false_and_bypass_cache_skip_cache(model):
    run_predictor(model, use_cache=False)
    assert not Path(os.environ["MW_CACHE_DIR"]).exists()
    _, predictor = run_predictor(model)
    predictor.predict(model, INPUTS[:3], bypass_cache=True)
    assert predictor.inferred_count == 603
    assert run_predictor(model, use_cache=False)[1].inferred_count == 600


@pytest.mark.parametrize("library", ["numpy", "onnx", "onnxruntime", "regex", "sentencepiece"])
def test_upgraded_library_misses_cache(model, monkeypatch, library):
    run_predictor(model, INPUTS[:3])
    get_version = bundle_parser._get_library_version
    monkeypatch.setattr(bundle_parser, "_get_library_version", lambda name: get_version(name) + "+" * (name == library))
    assert run_predictor(open_model(model.name), INPUTS[:3])[1].cache_hit_count == 0


def test_changed_model_or_settings_miss_cache(model, tmp_path):
    original, _ = run_predictor(model)
    for settings in (InferenceSettings(input_mode="formatted"), InferenceSettings(reference=True)):
        assert run_predictor(open_model(model.name, bundle_options=BundleOptions(settings)))[1].cache_hit_count == 0
    make_bundle(tmp_path / "model", DEFAULT_WORD_TAGS | {"Stowe": "region"})
    assert run_predictor(open_model(model.name))[0][0] != original[0]


@pytest.mark.parametrize(
    "corruption",
    [
        "UPDATE answers SET answer = x'90'",
        "UPDATE answers SET answer = 'text'",
        "UPDATE answers SET (answer, checksum) = (SELECT answer, checksum FROM answers LIMIT 1)",
        lambda data: data[: len(data) // 2],
        lambda data: b"not a database" * 100,
        lambda data: data[:5000] + bytes(byte ^ 0x55 for byte in data[5000:30000]) + data[30000:],
    ],
    ids=["emptied", "retyped", "swapped", "truncated", "overwritten", "scrambled"],
)
def test_corrupt_predictions_are_inferred_again_and_cache_is_repaired(model, corruption):
    expected, _ = run_predictor(model)
    if callable(corruption):
        get_cache_file().write_bytes(corruption(get_cache_file().read_bytes()))
    else:
        with sqlite3.connect(get_cache_file()) as database:
            database.execute(corruption)
        database.close()
    predictions, predictor = run_predictor(model)
    assert predictions == expected and predictor.inferred_count > 0
    run_predictor(model)
    assert run_predictor(model)[1].inferred_count == 0


def test_unwritable_cache_only_adds_note(model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MW_CACHE_DIR", str(tmp_path / "file"))
    predictions, predictor = run_predictor(model)
    assert predictions == run_predictor(model, use_cache=False)[0]
    assert "could not be used" in predictor.notes[0]


def test_concurrent_runs_share_cache(model):
    with ThreadPoolExecutor(3) as executor:
        runs = list(executor.map(lambda _: run_predictor(open_model(model.name)), range(3)))
    assert all(predictions == runs[0][0] and not predictor.notes for predictions, predictor in runs)
    assert run_predictor(model)[1].inferred_count == 0


def test_interrupted_run_resumes_from_cache(model):
    def raise_interrupt(description, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_predictor(model, progress=raise_interrupt)
    _, predictor = run_predictor(model)
    assert 0 < predictor.inferred_count == 600 - predictor.cache_hit_count < 600


def test_fast_path_mismatch_permanently_invalidates_predictions(model, monkeypatch):
    expected, _ = run_predictor(model, use_cache=False)
    original_run_inference = BundleParser._run_inference

    def run_faulty_inference(parser, texts, hints):
        if parser.settings.reference:
            return original_run_inference(parser, texts, hints)
        if len(texts) < 512:
            raise FastPathMismatchError
        return [Parse()] * len(texts)

    monkeypatch.setattr(BundleParser, "_run_inference", run_faulty_inference)
    monkeypatch.setattr("pytest_mailwoman.parsers.predictor._CHUNK_SIZE", 128)  # four are parsed at once
    predictions, predictor = run_predictor(model)
    assert predictions == expected and "shipped shape" in predictor.notes[0]
    assert run_predictor(model, INPUTS[:512])[0] == expected[:512]


def test_predict_routes_country_to_overlay(tmp_path):
    base = make_bundle(tmp_path / "base", channel_tags={"anchor": "cedex"})
    overlay = make_overlay(tmp_path / "overlay", channels=["anchor"])
    model = open_model(str(base), bundle_options=BundleOptions(overlays={"FR": str(overlay)}))
    predictions, _ = run_predictor(
        model, [ParserInput("75001", "US"), ParserInput("75001", "FR"), ParserInput("75001", "US")]
    )
    assert [[span.tag for span in parse.spans] for parse in predictions] == [[], ["cedex"], []]
    assert model.sha256 != open_model(str(base)).sha256
