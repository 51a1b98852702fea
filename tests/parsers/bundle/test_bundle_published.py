"""Compare the published model's results with those recorded from Mailwoman's parser."""

import json
from collections import Counter
from functools import cache

import numpy as np
import pytest

from pytest_mailwoman.parsers.bundle import (
    InferenceSettings,
    can_cpu_overflow_int8,
    encode_texts,
    graph_rewriting,
    load_bundle,
)
from pytest_mailwoman.parsers.bundle.decoder import LogitDecoder, OutputTensors
from pytest_mailwoman.parsers.bundle.fast_path import LogitDrift
from pytest_mailwoman.parsers.bundle.features import FeatureExtractor
from pytest_mailwoman.parsers.bundle.graph import OnnxSession, load_graph, parse_onnx_model
from pytest_mailwoman.parsers.bundle.graph_rewriting import build_batched_graph
from pytest_mailwoman.parsers.bundle.parser import BundleParser, detect_bundle_precision
from tests.support.real_data import require_data, require_weights

pytestmark = pytest.mark.real
LOCALES = pytest.mark.parametrize("locale", ["en-us", "fr-fr"])
PUBLISHED_F1 = {
    "us": {"micro": 88.1, "postcode": 97.2, "region": 92.9, "locality": 88.4, "street": 75.1},
    "fr": {"postcode": 99.8, "house_number": 98.8, "region": 82.6},
}


def read_jsonl(name):
    return [json.loads(line) for line in require_data(name).read_bytes().splitlines()]


def read_parity_rows(kind, locale):
    parts = ["parity", kind, locale if locale == "fr-fr" else "" if kind else "dev"]
    return read_jsonl(f"mailwoman-parity/{'-'.join(filter(None, parts))}.jsonl")


def get_recorded_spans(row):
    return tuple((span["tag"], span["start"], span["end"]) for span in row["spans"])


@cache
def load_published_parser(locale="en-us"):
    return BundleParser(load_bundle(".", relative_to=require_weights(locale)))


@LOCALES
def test_input_tensors_equal_recorded_tensors(locale):
    extractor = FeatureExtractor(load_published_parser(locale).bundle, InferenceSettings())
    for row in read_parity_rows("tensors", locale):
        tokens = extractor.tokenize(row["raw"])
        truncated = tokens.truncate_to_max_length()
        assert (truncated.text, [piece.text for piece in truncated.pieces]) == (row["normalized"], row["pieces"])
        assert list(map(list, zip(truncated.starts, truncated.ends, strict=True))) == row["offsets"]
        for name, tensor in extractor.build_token_inputs([tokens]).items():
            assert np.array_equal(tensor[0], np.array(row["inputs"][name], tensor.dtype)), (row["raw"], name)


def test_token_ids_equal_recorded_ids():
    rows = read_parity_rows("", "en-us")[::4]
    encoded = encode_texts(require_weights(), [row["raw"] for row in rows])
    assert [encoding.inputs["input_ids"].tolist() for encoding in encoded] == [row["token_ids"] for row in rows]


@LOCALES
def test_decoding_recorded_logits_gives_recorded_parses(locale):
    bundle = load_published_parser(locale).bundle
    tokenize = FeatureExtractor(bundle, InferenceSettings()).tokenize
    decoder = LogitDecoder(bundle, InferenceSettings())
    rows_by_text = {row["raw"]: row for row in read_parity_rows("", locale)}
    for row in read_parity_rows("logits", locale):
        outputs = OutputTensors(np.float32([row["logits"]]), np.float32([row["locale_logits"]]))
        [decoded] = decoder.decode_rows([tokenize(row["raw"]).truncate_to_max_length()], outputs)
        expected = rows_by_text[row["raw"]]
        assert (decoded.argmax_labels, decoded.labels) == (expected["argmax_labels"], expected["final_labels"])
        assert (decoded.system, decoded.parse.spans) == (expected["system"], get_recorded_spans(expected))
        assert decoded.parse.components(decoded.tokens.text) == expected["components"]


@LOCALES
def test_sample_parses_agree_with_recorded_parses(locale):
    rows = read_parity_rows("", locale)
    rows = rows[:: len(rows) // 200]
    parses = load_published_parser(locale).parse([row["raw"] for row in rows])
    assert np.mean([parse.spans == get_recorded_spans(row) for parse, row in zip(parses, rows, strict=True)]) >= 0.995


def test_fast_path_equals_reference_for_any_batch_and_thread_count():
    texts = [row["raw"] for row in read_parity_rows("", "en-us")[::85]]
    parser = load_published_parser()
    parses = parser.parse(texts)
    reference = BundleParser(parser.bundle, InferenceSettings(reference=True)).parse(texts)
    assert [parse.spans for parse in parses] == [parse.spans for parse in reference]
    assert BundleParser(parser.bundle, threads=1).parse(texts[::-3]) == parses[::-3]
    assert parser._engine._fast_path.run == parser._engine._graph.batched_runner
    assert detect_bundle_precision(parser.bundle) == "int8"


@pytest.mark.parametrize("overflows", [False, True])
def test_batched_graph_has_low_drift_for_both_cpu_types(overflows):
    if can_cpu_overflow_int8() and not overflows:
        pytest.skip("this CPU may overflow on the full range")
    engine = load_published_parser()._engine
    model = parse_onnx_model(load_published_parser().bundle.files["model.onnx"])
    session = OnnxSession(
        build_batched_graph(model, ["logits", "locale_logits"], cpu_overflows_int8=overflows), {}, exact_matmul=False
    )
    probes, references = engine._probe_inputs_and_outputs
    assert LogitDrift.from_outputs(list(map(session.run, probes)), references).logits < 0.065


def test_batched_graph_with_excessive_drift_is_not_used(monkeypatch):
    for ranges in (graph_rewriting._QUANTIZATION_RANGES, graph_rewriting._QUANTIZATION_RANGES_WITHOUT_VNNI):
        monkeypatch.setitem(ranges, "LayerNormalization", (4, 7))
    monkeypatch.setattr("pytest_mailwoman.parsers.bundle.engine.load_graph", load_graph.__wrapped__)
    engine = BundleParser(load_published_parser().bundle)._engine
    assert engine._graph.batched_runner
    assert engine._fast_path.run == engine._graph.run_unpadded


def get_graded_components(text, parse, country):
    """Return the components as Mailwoman grades them: outside the US, the street parts are joined into `street`."""
    components = parse.components(text)
    if country != "US":
        order = ["street_prefix", "street_prefix_particle", "street", "street_suffix"]
        street = " ".join(components.pop(tag) for tag in order if tag in components)
        components |= {"street": street} if street else {}
    return components


@pytest.mark.parametrize("name", PUBLISHED_F1)
def test_published_f1_scores_are_reproduced(name):
    rows = read_jsonl(f"mailwoman-golden/dev/{name}.jsonl")
    match_counts, total_counts = Counter(), Counter()
    for row, parse in zip(rows, load_published_parser().parse([row["raw"] for row in rows]), strict=True):
        gold_and_predicted = row["components"], get_graded_components(row["raw"], parse, row["country"])
        gold, predicted = (
            {(tag, value.strip().lower()) for tag, value in components.items()} for components in gold_and_predicted
        )
        match_counts.update(key for tag, _ in gold & predicted for key in (tag, "micro"))
        total_counts.update(key for tag, _ in [*gold, *predicted] for key in (tag, "micro"))
    f1 = {key: 200 * match_counts[key] / total_counts[key] for key in PUBLISHED_F1[name]}
    assert f1 == pytest.approx(PUBLISHED_F1[name], abs=0.2)
