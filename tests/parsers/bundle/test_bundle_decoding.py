"""The decoder's steps, each on a model whose logits are too weak to override it."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pytest_mailwoman.parsers.bundle import InferenceSettings, load_bundle
from pytest_mailwoman.parsers.bundle.decoder import ViterbiSearch
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from pytest_mailwoman.parsers.bundle.tokenizer import find_postcode_matches, normalize_case_2026_08
from tests.support.bundles import encode_pair_index_file, make_bundle, make_parser, set_weights

LABELS = ["O", "B-a", "I-a", "B-b", "I-b"]
SCORES = st.integers(1, 4).flatmap(
    lambda length: arrays(np.float64, (length, 5), elements=st.integers(0, 4), fill=st.nothing())
)


def make_weak_logits(text, **labels):
    """Return word logits that barely favor `O` for each word of `text`."""
    return {word: {"O": 0.1} for word in text.replace(",", "").split()} | labels


def compute_path_scores(scores):
    """Return the total score of every allowed label sequence, by brute force."""

    def is_allowed(path):
        pairs = itertools.pairwise(["O", *(LABELS[column] for column in path)])
        return all(label[0] != "I" or previous[2:] == label[2:] for previous, label in pairs)

    paths = filter(is_allowed, itertools.product(range(len(LABELS)), repeat=len(scores)))
    return {path: scores[range(len(scores)), path].sum() for path in paths}


@given(SCORES)
def test_viterbi_finds_best_path_and_breaks_ties_from_last_token(scores):
    path_scores = compute_path_scores(scores)
    expected = min(path_scores, key=lambda path: (-path_scores[path], path[::-1]))
    assert tuple(ViterbiSearch(LABELS).find_best_paths(scores[None])[0]) == expected


@given(SCORES)
def test_find_alternative_paths_returns_exactly_paths_within_margin(scores):
    viterbi, path_scores = ViterbiSearch(LABELS), compute_path_scores(scores)
    paths = viterbi.find_best_paths(scores[None])
    best = tuple(paths[0])
    expected = [
        path
        for path in path_scores
        if path_scores[best] - path_scores[path] <= 0.5 + 0.75 * np.not_equal(path, best).sum()
    ]
    [alternatives] = viterbi.find_alternative_paths(scores[None], paths, 0.5, 0.75)
    assert sorted([best, *map(tuple, alternatives)]) == expected


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("12 o'neil st nw", "12 O'Neil ST NW"),
        ("350 5TH AVE", "350 5TH Ave"),
        *((unchanged, unchanged) for unchanged in ["rue de l'église", "12 main St", "ny 1"]),
    ],
)
def test_normalize_case_2026_08(raw, text):
    assert normalize_case_2026_08(raw) == text


def test_find_postcode_matches_prefers_longest_match():
    assert find_postcode_matches("x12345 12345-6789 CB7 4BS") == [(7, 17, False), (18, 25, True)]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("Apt 4b", [("unit", "Apt 4b")]),
        ("the North Wing", [("unit", "North Wing")]),
        ("Grand North Wing", []),
        ("P.O. Box 12", [("po_box", "P.O. Box 12")]),
        ("Elm (see Box 12 please)", []),
        ("Elm 12 1/2", [("house_number", "12 1/2")]),
        ("at 12-14 Elm", [("house_number", "12-14")]),
        ("Elm 12345", [("postcode", "12345")]),
        ("Elm CB7 4BS", [("postcode", "CB7 4BS")]),
        ("Saint Paul, MN", [("locality", "Saint Paul")]),
    ],
)
def test_phrase_and_format_biases_change_spans(tmp_path, text, values):
    assert make_parser(tmp_path, make_weak_logits(text)).parse([text])[0].values(text) == values


@pytest.mark.parametrize("text", ["Park Slope, Brooklyn", "Elm Park Slope Brooklyn"])
@pytest.mark.parametrize(("country", "tags"), [("us", ["dependent_locality", "locality"]), ("gb", [])])
def test_pair_bias_applies_only_to_index_country(tmp_path, text, country, tags):
    make_bundle(tmp_path, make_weak_logits(text))
    (tmp_path / "pair-index-us.bin").write_bytes(encode_pair_index_file([("park slope", "brooklyn")], country))
    [parse] = BundleParser(load_bundle(".", relative_to=tmp_path)).parse([text])
    assert [span.tag for span in parse.spans] == tags


@pytest.mark.parametrize(("french_logit", "system", "tag"), [(3.4, None, "street_suffix"), (3.5, "fr", "street")])
def test_french_conventions_mask_street_suffix(tmp_path, french_logit, system, tag):
    parser = make_parser(
        tmp_path,
        {"Ln": {"B-street_suffix": 9, "B-street": 5}},
        card={"requires": {"conventions": {"required": True}}},
        edit=lambda model: set_weights(model, locale=np.float32([[0, french_logit, *[0] * 7]])),
    )
    trace = parser.trace_parse("Ln")
    assert (trace.system, trace.spans[0].tag) == (system, tag)


def test_word_vote_gives_tokens_one_tag(tmp_path):
    parser = make_parser(tmp_path, {"Mill": {"B-street": 6}, "Elm": "street"})
    assert [token.label for token in parser.trace_parse("Millx Elm").tokens] == ["O", "O", "B-street"]


@pytest.mark.parametrize(("decoder", "postcode"), [("release", "05672-1234"), ("affix", None)])
def test_only_release_decoder_repairs_every_postcode(tmp_path, decoder, postcode):
    text = "05672-1234"
    [parse] = make_parser(tmp_path, settings=InferenceSettings(decoder=decoder)).parse([text])
    assert parse.components(text) == {"postcode": postcode or "05672"}
