"""The fast path, on tiny models whose logits drift with the padding as an int8 model's do."""

import zlib

import numpy as np
import pytest
from onnx import helper

from pytest_mailwoman.parsers.bundle import InferenceSettings
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from tests.support.bundles import LABELS, make_parser, set_weights

CONVENTIONS = {"requires": {"conventions": {"required": True}}}


def make_padding_drift_edit(output, shift, word_id=None):
    """Return an edit that adds `shift` to `output` for padded inputs; with `word_id`, only those that contain it."""

    def edit(model):
        next(node for node in model.graph.node if node.output == [output]).output[0] = "unshifted"
        set_weights(model, shift=np.float32(shift), word=np.int64(word_id or 0), pad=np.int64(0))
        for name in ("pad", "word"):
            model.graph.node.extend(
                [
                    helper.make_node("Equal", ["input_ids", name], [f"is_{name}"]),
                    helper.make_node("Cast", [f"is_{name}"], [f"ones_{name}"], to=1),
                    helper.make_node("ReduceMax", [f"ones_{name}"], [f"has_{name}"], keepdims=0),
                ]
            )
        model.graph.node.extend(
            [
                helper.make_node("Min", ["has_pad", "has_word"], ["padded"]),
                helper.make_node("Mul", ["padded", "shift"], ["drift"]),
                helper.make_node("Add", ["unshifted", "drift"], [output]),
            ]
        )

    return edit


def make_label_shift(label, shift):
    return shift * (np.array(LABELS) == label)


def parse_tags(parser, text):
    """Return the fast path's tags, after asserting that its spans equal those of reference mode."""
    [parse] = parser.parse([text])
    assert parse.spans == BundleParser(parser.bundle, InferenceSettings(reference=True)).parse([text])[0].spans
    return [span.tag for span in parse.spans]


@pytest.mark.parametrize("drift", [0.01, 0.5])
def test_low_margin_label_is_rerun_with_margin_scaled_to_drift(tmp_path, drift):
    words = {"Elm": {"B-street": 9, "B-venue": 9 - drift / 2}, "Oak": {"B-street": 9, "B-venue": 9 - drift * 4}}
    parser = make_parser(tmp_path, words, edit=make_padding_drift_edit("logits", make_label_shift("B-venue", drift)))
    assert (parse_tags(parser, "Elm"), parser.counts.rerun) == (["venue"], 1)
    assert (parse_tags(parser, "Oak"), parser.counts.rerun) == (["street"], 1)


def test_low_margin_label_that_changes_no_span_is_not_rerun(tmp_path):
    words = {"Elm": "street", "Oak": {"B-street": 9, "I-street": 8.99}}
    parser = make_parser(tmp_path, words, edit=make_padding_drift_edit("logits", make_label_shift("I-street", 0.1)))
    assert (parse_tags(parser, "Elm Oak"), parser.counts.rerun) == (["street"], 0)


def test_low_margin_word_vote_is_rerun(tmp_path):
    def edit(model):
        table = np.frombuffer(model.graph.initializer[0].raw_data, np.float32).reshape(-1, len(LABELS))
        set_weights(model, table=np.where(table[:, :1] > 0, make_label_shift("O", 4), table).astype(np.float32))
        make_padding_drift_edit("logits", make_label_shift("B-venue", 0.2))(model)

    parser = make_parser(tmp_path, {"Elm": {"B-venue": 3.9}}, edit=edit)
    assert (parse_tags(parser, "Elmx"), parser.counts.rerun) == (["venue"], 1)


def test_locale_near_threshold_is_rerun(tmp_path):
    def edit(model):
        set_weights(model, locale=np.float32([[0, 3.44, *[0] * 7]]))
        make_padding_drift_edit("locale_logits", [0, 0.05, *[0] * 7])(model)

    words = {"Ln": {"B-street_suffix": 9, "B-street": 5}, "Elm": "street"}
    parser = make_parser(tmp_path, words, card=CONVENTIONS, edit=edit)
    assert (parse_tags(parser, "Ln"), parser.counts.rerun) == (["street"], 1)
    assert (parse_tags(parser, "Elm"), parser.counts.rerun) == (["street"], 1)


def test_model_with_excessive_drift_runs_in_reference_mode(tmp_path):
    parser = make_parser(tmp_path, edit=make_padding_drift_edit("logits", make_label_shift("B-venue", 50)))
    assert (parse_tags(parser, "Mill"), parser.counts.sampled) == (["venue"], 0)


def test_fixed_length_graph_runs_in_reference_mode(tmp_path):
    def edit(model):
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 128

    assert parse_tags(make_parser(tmp_path, edit=edit), "Mill") == ["street"]


@pytest.mark.parametrize(
    "logits", [{"B-street": 20}, {"B-street": 20, "B-unit": 20}], ids=["high_margin", "low_margin"]
)
def test_drift_missed_by_probes_disables_fast_path(tmp_path, logits):
    words = {"Zebra": logits}
    word_id = make_parser(tmp_path / "unshifted", words).trace_parse("Zebra").tokens[0].id
    parser = make_parser(
        tmp_path, words, edit=make_padding_drift_edit("logits", make_label_shift("B-venue", 50), word_id)
    )
    assert (parse_tags(parser, "Zebra"), parser.uses_fast_path) == (["venue"], False)


def test_spot_check_sample_is_small_and_never_empty(tmp_path):
    parser = make_parser(tmp_path)
    parser.parse(["", "Mill"])
    assert (parser.counts.inferred, parser.counts.sampled) == (2, 1)
    parser.parse([f"Mill {number}" for number in range(1_000)])
    assert 1 < parser.counts.sampled < 12


def test_spot_check_covers_every_window(tmp_path):
    texts = (f"Mill {number}" for number in range(1_100))
    high_hash_texts = [text for text in texts if zlib.crc32(text.encode()) > 2**32 // 256]
    parser = make_parser(tmp_path)
    parser.parse(high_hash_texts)
    assert parser.counts.sampled == 3
