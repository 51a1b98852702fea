"""A model whose predictions depend on the country: its locale hints, and everything that stores a prediction."""

import json

import pytest
from onnx import TensorProto, helper

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle import BundleOptions, InferenceSettings, load_bundle
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import ParserInput
from tests.support import real_data
from tests.support.bundles import (
    ADDRESS_SYSTEMS,
    add_locale_hint,
    copy_bundle_with_hint,
    make_bundle,
    make_hint_table,
    make_overlay,
    set_weights,
)

TAGS = {0: "locality", 8: "street", 14: "venue", 25: "region", 26: "subregion", 40: "unit", -1: "cedex"}
CARD = {"address_systems": ADDRESS_SYSTEMS}


def make_hinted_bundle(directory, *, card=CARD, name="locale_hint", tags=TAGS):
    """Write a bundle that labels every token with `tags[hint]`, and return its path."""
    return str(
        make_bundle(directory, card=card, edit=lambda model: add_locale_hint(model, make_hint_table(tags), name=name))
    )


def predict_hints(model, *inputs, predictor=None):
    """Return the hint that the graph received for each (text, country), as shown by the predicted tag."""
    parses = (predictor or Predictor()).predict(model, [ParserInput(*fields) for fields in inputs])
    return [next(hint for hint, tag in TAGS.items() if tag == parse.spans[0].tag) for parse in parses]


@pytest.mark.parametrize("reference", [False, True])
def test_locale_hint_depends_on_country_and_script(tmp_path, reference):
    expected = {
        ("4-1 Ginza, Tōkyō", "JP"): 26,
        ("東京都 Ginza", "JP"): 25,
        ("104-0061", "JP"): 25,
        ("Mill", "GB"): 0,
        ("Mill", " us "): 14,
        ("Mill", ""): 40,
        ("Mill", "PE"): 40,
    }
    model = open_model(
        make_hinted_bundle(tmp_path), bundle_options=BundleOptions(InferenceSettings(reference=reference))
    )
    assert predict_hints(model, *expected) == list(expected.values())


def test_latin_system_id_of_zero_is_ignored(tmp_path):
    card = {"address_systems": ADDRESS_SYSTEMS | {"members": {"JP/latin": 0, "JP/local": 25}}}
    assert predict_hints(open_model(make_hinted_bundle(tmp_path, card=card)), ("Ginza", "JP")) == [25]


@pytest.mark.parametrize("options", [{"card": {}}, {"name": "outcome_hint"}])
def test_unavailable_hint_is_minus_one(tmp_path, options):
    assert predict_hints(open_model(make_hinted_bundle(tmp_path, **options)), ("Mill", "US")) == [-1]


def test_overlay_inherits_address_systems_unless_it_defines_them(tmp_path):
    overlay_card = {"address_systems": ADDRESS_SYSTEMS | {"members": {"NO/local": 26}}}
    overlays = {"GB": make_overlay(tmp_path / "gb"), "NO": make_overlay(tmp_path / "no", card=overlay_card)}
    options = BundleOptions(overlays={country: str(directory) for country, directory in overlays.items()})
    assert predict_hints(
        open_model(make_hinted_bundle(tmp_path / "base"), bundle_options=options), ("Mill", "GB"), ("Mill", "NO")
    ) == [0, 26]
    edited = {"address_systems": ADDRESS_SYSTEMS | {"members": {"GB/local": 8}}}
    assert predict_hints(
        open_model(make_hinted_bundle(tmp_path / "base", card=edited), bundle_options=options), ("Mill", "GB")
    ) == [8]


def test_graph_with_one_hint_per_batch_is_not_batched(tmp_path):
    def edit(model):
        add_locale_hint(model, make_hint_table(TAGS))
        gather = next(node for node in model.graph.node if node.input[1:] == ["locale_hint"])
        gather.input[1] = "first_hint"
        set_weights(model, first=[0])
        model.graph.node.insert(0, helper.make_node("Gather", ["locale_hint", "first"], ["first_hint"]))
        locale = next(node for node in model.graph.node if node.output == ["locale_logits"])
        locale.CopyFrom(helper.make_node("Gather", ["locales", "locale_hint"], ["locale_logits"]))
        set_weights(model, locales=make_hint_table({})[:, :9].astype("float32"))

    model = open_model(str(make_bundle(tmp_path, card=CARD, edit=edit)))
    assert predict_hints(model, ("Mill", "GB"), ("Mill", "US"), ("Mill", "NO")) == [0, 14, 8]
    assert model.parser.uses_fast_path


def test_address_system_count_mismatch_is_rejected(tmp_path):
    def edit(model):
        model.graph.node.append(helper.make_node("Identity", ["locale"], ["address_system_logits"]))
        model.graph.output.append(helper.make_tensor_value_info("address_system_logits", TensorProto.FLOAT, [1, 9]))

    with pytest.raises(InputError, match="has 9 address systems, but the card's `count` is 40"):
        open_model(str(make_bundle(tmp_path, card=CARD, edit=edit))).parser.parse(["Mill"])


def test_cache_is_keyed_by_country_only_if_model_uses_it(tmp_path):
    model, second_predictor = open_model(make_hinted_bundle(tmp_path / "hinted")), Predictor()
    assert predict_hints(model, ("Mill", "US")) == [14]
    assert predict_hints(model, ("Mill", "GB"), ("Mill", "US"), predictor=second_predictor) == [0, 14]
    assert (second_predictor.inferred_count, second_predictor.cache_hit_count) == (1, 1)
    unhinted_predictor = Predictor()
    unhinted_predictor.predict(
        open_model(str(make_bundle(tmp_path / "plain"))), [ParserInput("Mill", "GB"), ParserInput("Mill", "US")]
    )
    assert unhinted_predictor.inferred_count == 1


@pytest.fixture
def hinted_project(project):
    """Return a project whose texts are venues in the US and streets in Norway. Only `new` distinguishes them."""
    texts = [f"Elm{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    project.write_jsonl(
        "rows.jsonl",
        (
            {"raw": text, "country": country, "group": country + text, "components": {tag: text}}
            for text in texts
            for country, tag in (("US", "venue"), ("NO", "street"))
        ),
    )
    make_hinted_bundle(project.path / "new")
    make_hinted_bundle(project.path / "old", tags={14: "venue", 8: "venue"})
    project.write_spec(baseline="old")
    project.candidate = "new"
    return project


def get_country_scores(run):
    checks = [run.checks[f"country::{country}"] for country in ("US", "NO")]
    return [(check["candidate"], check["baseline"]) for check in checks]


def test_workers_receive_country(hinted_project):
    assert get_country_scores(hinted_project.run("-n2")) == [(1, 1), (1, 0)]


def test_shards_preserve_country(hinted_project):
    for shard in ("1/2", "2/2"):
        hinted_project.run(f"--mw-shard={shard}", "--mw-report=shards", "--mw-no-cache")
    run = hinted_project.run("--mw-shards=shards", "--mw-no-cache")
    assert (get_country_scores(run), run.verdict["run"]["inferred"]) == ([(1, 1), (1, 0)], 0)


def test_recorded_predictions_are_keyed_by_country(hinted_project, mw_eval):
    (hinted_project.path / "texts.jsonl").write_text(mw_eval("inputs", "spec.yaml").out)
    records = [json.loads(line) for line in mw_eval("parse", "new", "texts.jsonl").out.splitlines()]
    hinted_project.write_jsonl("recorded.jsonl", records)
    assert get_country_scores(hinted_project.run(candidate="recorded.jsonl")) == [(1, 1), (1, 0)]
    hinted_project.write_jsonl(
        "recorded.jsonl", [record for record in records if (record["raw"], record["country"]) != ("Elma", "NO")]
    )
    hinted_project.run(candidate="recorded.jsonl").stderr.fnmatch_lines(
        ["*no prediction for 1 input, such as 'Elma' in NO*"]
    )


def test_explain_accepts_country(hinted_project, mw_eval):
    assert "B-street" in mw_eval("explain", "new", "Elm", "--country", "no").out


@pytest.mark.real
def test_published_graph_with_hint_is_batched_and_equals_reference(tmp_path):
    bundle = load_bundle(
        str(copy_bundle_with_hint(real_data.require_weights(), tmp_path / "hinted")), relative_to=tmp_path
    )
    lines = (real_data.REPOSITORY_ROOT / "golden/v1/gb.jsonl").read_text(encoding="utf-8").splitlines()[::40]
    texts = [json.loads(line)["raw"] for line in lines]
    inputs = texts * 2, ["GB"] * len(texts) + ["US"] * len(texts)
    fast, reference = BundleParser(bundle), BundleParser(bundle, InferenceSettings(reference=True))
    spans = [parse.spans for parse in fast.parse(*inputs)]
    assert spans == [parse.spans for parse in reference.parse(*inputs)]
    assert spans[: len(texts)] != spans[len(texts) :]
    assert fast._engine._fast_path.run == fast._engine._graph.batched_runner
