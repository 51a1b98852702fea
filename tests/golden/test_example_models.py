"""The two committed bundles, and the trainer that produced them."""

import csv
import sys

import numpy as np
import pytest
from onnxruntime import InferenceSession

from examples.train.__main__ import EXAMPLES_DIRECTORY, main, train_from_config_file
from examples.train.batches import CHANNEL_INPUTS, encode_examples
from examples.train.corpus import read_corpus
from examples.train.export import export_onnx
from examples.train.network import compute_gradients, compute_loss, initialize_weights, run_forward_pass
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.parsers.bundle import InferenceSettings, encode_texts, load_bundle
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from pytest_mailwoman.scoring.exact_match import is_exact_match

MODELS_DIRECTORY = EXAMPLES_DIRECTORY / "models"


@pytest.fixture(scope="module")
def examples():
    return read_corpus()[::3000]


@pytest.fixture
def batch(examples):
    return encode_examples(MODELS_DIRECTORY / "newer", examples).select_rows(np.arange(len(examples)))


@pytest.mark.parametrize("name", ["older", "newer"])
def test_bundle_is_small_complete_and_calibrated(name):
    bundle = load_bundle(name, relative_to=MODELS_DIRECTORY)
    assert sum(path.stat().st_size for path in (MODELS_DIRECTORY / name).iterdir()) < 1_500_000
    assert bundle.notes == ()
    assert (len(InferenceSession(bundle.files["model.onnx"]).get_inputs()), len(bundle.labels)) == (12, 33)
    calibrated = [value for _, value in bundle.read_calibration()]
    assert calibrated == sorted(calibrated)


def test_newer_model_is_better_overall_and_worse_on_town_first():
    rows = load_collection(EXAMPLES_DIRECTORY.parent / "golden" / "v1" / "selection").rows[::2]
    is_town_first = np.array(["town_first" in row.tasks for row in rows])

    def score_model(name):
        parses = BundleParser(load_bundle(name, relative_to=MODELS_DIRECTORY)).parse([row.raw for row in rows])
        return np.array(list(map(is_exact_match, rows, parses, strict=True)), float)

    gain = score_model("newer") - score_model("older")
    assert gain.mean() > 0.04
    assert gain[is_town_first].mean() < -0.1


def test_onnx_graph_matches_network_and_ignores_padding(examples, batch):
    weights = initialize_weights(np.random.default_rng(0))
    expected = run_forward_pass(weights, batch)
    session = InferenceSession(export_onnx(weights))
    for index, row in enumerate(encode_texts(MODELS_DIRECTORY / "newer", [example.raw for example in examples])):
        length = len(row.pieces)
        for padding in (0, 50):
            inputs = {}
            for name in ("input_ids", "attention_mask", *CHANNEL_INPUTS):
                tensor = row.inputs[name]
                filler = np.full((padding, *tensor.shape[1:]), name != "attention_mask", tensor.dtype)
                inputs[name] = np.stack([np.concatenate([tensor, filler])] * 2)
            logits, locale_logits = session.run(None, inputs)
            np.testing.assert_allclose(logits[1, :length], expected.logits[index, :length], atol=1e-4)
            np.testing.assert_allclose(locale_logits[1], expected.locale_logits[index], atol=1e-4)


def test_gradients_match_finite_differences(batch):
    rng = np.random.default_rng(0)
    weights = {name: array.astype(float) for name, array in initialize_weights(rng).items()}

    def compute_objective(weights):
        result = run_forward_pass(weights, batch)
        locales = result.locale_logits - np.log(np.exp(result.locale_logits).sum(axis=1, keepdims=True))
        return compute_loss(result.logits, batch) - 0.1 * (locales * batch.locale_targets).sum(axis=1).mean()

    gradients = compute_gradients(weights, batch, run_forward_pass(weights, batch))
    for name, array in weights.items():
        perturbation = rng.normal(0, 1e-8, array.shape)
        change = compute_objective(weights | {name: array + perturbation}) - compute_objective(
            weights | {name: array - perturbation}
        )
        assert change == pytest.approx(2 * (gradients[name] * perturbation).sum(), rel=1e-3, abs=1e-14), name


def test_smoke_config_trains_bundle_and_logs_row_counts(tmp_path):
    train_from_config_file(EXAMPLES_DIRECTORY / "configs" / "smoke-healthy.yaml", tmp_path)
    with (tmp_path / "train_log.csv").open() as stream:
        steps = [row for row in csv.DictReader(stream) if row["train_loss"]]
    row_counts = [int(value) for column, value in steps[-1].items() if column.startswith("rows.")]
    assert min(row_counts) > 0 and sum(row_counts) == 270 * 32
    assert float(steps[-1]["train_loss"]) < float(steps[0]["train_loss"]) / 10
    parse = BundleParser(load_bundle(".", relative_to=tmp_path)).parse(["Lindenweg 4, 24103 Kiel"])[0]
    assert [span.tag for span in parse.spans] == ["street", "house_number", "postcode", "locality"]


def test_unknown_config_key_is_reported_without_traceback(tmp_path, monkeypatch, capsys):
    config = tmp_path / "run.yaml"
    config.write_text((EXAMPLES_DIRECTORY / "configs" / "newer.yaml").read_text().replace("max_steps", "steps"))
    monkeypatch.setattr(sys, "argv", ["train", str(config), "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="4"):
        main()
    assert "unknown field `steps`" in capsys.readouterr().err


def test_float_graph_is_batched_and_matches_reference_mode():
    bundle = load_bundle("models/newer", relative_to=EXAMPLES_DIRECTORY)
    fast_parser, reference_parser = BundleParser(bundle), BundleParser(bundle, InferenceSettings(reference=True))
    texts = [f"{number} Mill Lane, Stowe, VT 05672" for number in range(100, 160)]
    assert [parse.spans for parse in fast_parser.parse(texts)] == [
        parse.spans for parse in reference_parser.parse(texts)
    ]
    assert fast_parser._engine._fast_path.run == fast_parser._engine._graph.batched_runner
