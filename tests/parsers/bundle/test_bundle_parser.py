import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle import CHANNELS, InferenceSettings, encode_texts, get_runtime_info
from pytest_mailwoman.parsers.bundle.parser import detect_bundle_precision
from tests.support.bundles import DEFAULT_WORD_TAGS, LABELS, make_bundle, make_parser, set_weights

ADDRESS = "7 Mill Ln, Stowe, VT 05672"
TEXTS = st.lists(st.sampled_from([*DEFAULT_WORD_TAGS, ",", "(", ")", "2/4"]) | st.text(max_size=3)).map(" ".join)


def get_marked_text(parser, text):
    """Return, by channel, the text of the tokens that have nonzero features."""
    tokens = parser.trace_parse(text).tokens
    pieces_by_channel = {
        channel: [token.piece for token in tokens if channel in token.features] for channel in CHANNELS
    }
    return {
        channel: "".join(pieces).replace("▁", " ").strip() for channel, pieces in pieces_by_channel.items() if pieces
    }


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    return make_parser(tmp_path_factory.mktemp("bundle"), channels=CHANNELS)


def test_parse_returns_spans_and_confidences(parser):
    [parse] = parser.parse([ADDRESS])
    tags = ["house_number", "street", "street_suffix", "locality", "region", "postcode"]
    assert parse.values(ADDRESS) == list(zip(tags, ["7", "Mill", "Ln", "Stowe", "VT", "05672"], strict=True))
    assert (parse.confidences, parse.undecoded) == ((1.0,) * 6, None)


def test_parse_returns_no_spans_for_text_without_tokens(parser):
    assert parser.parse(["", " "]) == [Parse(), Parse()]
    assert parser.trace_parse("").tokens == ()


def test_parse_labels_only_first_128_tokens(parser):
    [parse] = parser.parse(["Stowe " * 200])
    assert parse.spans == (("locality", 0, 128 * 6 - 1),)


@pytest.mark.parametrize(
    ("text", "message"), [("a" * (limits.MAX_ADDRESS_CHARACTERS + 1), "limit"), ("\ud800", "encode")]
)
def test_parse_rejects_too_long_or_unencodable_text(parser, text, message):
    with pytest.raises(InputError, match=message):
        parser.parse([text])


@given(st.lists(TEXTS, max_size=4))
def test_spans_are_ordered_and_independent_of_batch(parser, texts):
    parses = parser.parse(texts)
    assert parses == [parser.parse([text])[0] for text in texts]
    for text, parse in zip(texts, parses, strict=True):
        offsets = [0, *(offset for span in parse.spans for offset in span[1:]), len(text)]
        assert offsets == sorted(offsets)


def test_parse_reports_confidences_and_undecoded_spans(tmp_path):
    words = {"Mill": {"B-venue": 10, "B-street": 9}, "Ln": {"I-street": 20}}
    [parse] = make_parser(tmp_path, words).parse(["Mill Ln"])
    assert parse.spans == (("street", 0, 7),)
    assert parse.confidences == (round((np.e**9 / (np.e**9 + np.e**10 + 31) + 1) / 2, 4),)
    assert parse.undecoded == (("venue", 0, 4), ("street", 5, 7))


def test_channels_mark_their_lexicon_entries(parser):
    expected = {"anchor": "05672", "gazetteer": "VT", "street_type": "Ln", "locality_surface": "Stowe"}
    assert get_marked_text(parser, ADDRESS) == expected
    assert get_marked_text(parser, "Stowe, united states") == {"country": "united states"}  # no street, so no locality


def test_settings_zero_channels(tmp_path):
    settings = InferenceSettings(input_mode="formatted", ablated_channels=frozenset({"anchor"}))
    assert get_marked_text(make_parser(tmp_path, channels=CHANNELS, settings=settings), ADDRESS) == {"gazetteer": "VT"}
    with pytest.raises(InputError, match="Did you mean 'anchor'"):
        InferenceSettings(ablated_channels=frozenset({"anchors"}))


def test_oracle_hints_replace_anchor_and_gazetteer_channels(tmp_path):
    parser = make_parser(tmp_path, {}, channel_tags={"anchor": "postcode", "gazetteer": "region"})
    text = "VT 05672, Zug 6300"
    [parse] = parser.parse_with_hints([text], [[Span("region", 10, 13), Span("postcode", 14, 18)]], ["CH"])
    assert parse.values(text) == [("region", "Zug"), ("postcode", "6300")]
    assert parser.parse([text])[0].values(text) == [("region", "VT"), ("postcode", "05672")]


def test_encode_texts_needs_no_onnx_model(tmp_path):
    (make_bundle(tmp_path, channels=["anchor"]) / "model.onnx").unlink()
    [encoded] = encode_texts(tmp_path, ["stowe 05672"])
    assert encoded[:3] == ("Stowe 05672", ["▁Stowe", "▁05672"], [(0, 5), (6, 11)])
    assert encoded.inputs["anchor_confidence"].tolist() == [0, 1]
    assert encoded.inputs["gazetteer_features"].shape == (2, 5)


def test_fingerprint_depends_on_logits(tmp_path):
    words = [DEFAULT_WORD_TAGS, DEFAULT_WORD_TAGS, DEFAULT_WORD_TAGS | {"Mill": "venue"}]
    first, same, other = (
        make_parser(tmp_path / str(index), word_tags).compute_fingerprint() for index, word_tags in enumerate(words)
    )
    assert first == same != other


def test_precision_and_runtime_info(parser):
    assert detect_bundle_precision(parser.bundle) == "fp32"
    assert get_runtime_info().keys() == {"onnxruntime", "sentencepiece", "cpu"}


def make_input_edit(name, *shape):
    value = helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "sequence", *shape])
    return lambda model: model.graph.input.append(value)


def make_table_edit(transform):
    return lambda model: set_weights(model, table=transform(numpy_helper.to_array(model.graph.initializer[0])))


def mark_weights_external(model):
    model.graph.initializer[0].data_location = TensorProto.EXTERNAL


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": make_input_edit("elevation")}, "unknown input, 'elevation'"),
        ({"edit": make_input_edit("anchor_features", 11)}, "its data file is missing"),
        ({"edit": make_input_edit("anchor_confidence")}, "its data file is missing"),
        ({"channels": ["anchor"], "edit": lambda model: model.graph.input.pop(2)}, "'anchor_features'"),
        ({"edit": make_table_edit(lambda table: table[:-1])}, "vocabulary of"),
        ({"edit": make_table_edit(lambda table: table * np.nan)}, "NaN or infinite"),
        ({"edit": make_table_edit(lambda table: table + np.inf)}, "NaN or infinite"),
        ({"edit": lambda model: set_weights(model, locale=np.zeros((1, 4), np.float32))}, "must output"),
        ({"edit": mark_weights_external}, "weights in external files"),
        ({"card": {"labels": LABELS[:-2]}}, "scores 33 labels, but the card lists 31"),
    ],
)
def test_incompatible_graph_is_rejected_with_source_name(tmp_path, options, message, reference):
    with pytest.raises(InputError, match=f"^{tmp_path}: .*{message}"):
        make_parser(tmp_path, settings=InferenceSettings(reference=reference), **options).parse([ADDRESS])
