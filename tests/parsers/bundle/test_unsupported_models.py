"""Unsupported card requirements and graph inputs, and the spec's `onnx_sha256` and `overlay: own:` options."""

import hashlib
import json

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle.card import parse_model_card
from pytest_mailwoman.parsers.models import open_model
from tests.support import real_data
from tests.support.bundles import add_locale_hint, make_bundle, make_hint_table, make_overlay


@pytest.mark.parametrize(
    ("requires", "name"),
    [
        ({"query_shape": "postal"}, "'query_shape' as 'postal'"),
        ({"anchor": {"required": True, "span_mode": "postal"}}, "'anchor.span_mode' as 'postal'"),
        ({"anchor": {"window": 3}}, "'anchor.window'"),
        ({"country": {"feature_dim": 3}}, "'country.feature_dim'"),
        ({"gazetteer": {"lexicon": "anchor-lexicon-v2.json"}}, "'gazetteer.lexicon'"),
        ({"conventions": {"mode": "hinted"}}, "'conventions.mode'"),
        ({"unit_repair": {"mode": "strict"}}, "'unit_repair'"),
        ({"beam": 4, "code_unit": True}, "'beam' and 'code_unit'"),
    ],
)
def test_unsupported_requirement_is_rejected_by_name(requires, name):
    with pytest.raises(InputError, match=f"requires {name}.*command:PROGRAM"):
        parse_model_card(json.dumps({"requires": requires}).encode())


def test_comments_defaults_and_disabled_steps_are_accepted():
    requires = {"$why": "x", "query_shape": "legacy", "beam": False, "bridge": {"required": False, "gap": 2}}
    card = {"requires": requires | {"anchor": {"$why": "x", "required": True}}}
    assert parse_model_card(json.dumps(card).encode()).is_channel_required("anchor")


def test_character_model_is_rejected(tmp_path):
    (make_bundle(tmp_path, card={"encoder": "char"}) / "tokenizer.model").unlink()
    with pytest.raises(InputError, match=r"character model.*command:PROGRAM"):
        open_model(str(tmp_path))


def test_graph_with_unknown_channel_is_rejected(tmp_path):
    make_bundle(tmp_path, edit=lambda model: add_locale_hint(model, make_hint_table({}), name="code_unit_features"))
    with pytest.raises(InputError, match=r"'code_unit_features'.*command:PROGRAM"):
        open_model(str(tmp_path)).parser.parse(["Mill"])


@pytest.mark.real
def test_card_of_model_10_8_is_accepted():
    card = parse_model_card(
        real_data.require_data("mailwoman-release/en-us-10.8.0.model-card.EXCERPT.json").read_bytes()
    )
    assert [card.address_systems.get_locale_hint("JP", is_latin=is_latin) for is_latin in (True, False)] == [26, 25]


def test_baseline_can_be_pinned_by_onnx_hash(bundles, mw_eval):
    onnx_sha256 = hashlib.sha256((bundles.path / "old" / "model.onnx").read_bytes()).hexdigest()
    bundles.write_spec(baseline=f"{{model: old, onnx_sha256: {onnx_sha256}}}")
    (bundles.path / "old" / "fst-en-us.bin").write_bytes(b"no part of the pin")
    assert bundles.run().verdict["approved"]
    (bundles.path / "old" / "model.onnx").write_bytes((bundles.path / "new" / "model.onnx").read_bytes())
    assert mw_eval("verify", "mw-report", "--candidate", "new", "--spec", "spec.yaml").ret == 1
    bundles.run().stderr.fnmatch_lines(["*spec.yaml:*the baseline's model.onnx is not the one that the spec pins*"])
    bundles.write_spec(baseline=f"{{model: old.jsonl, onnx_sha256: {onnx_sha256}}}")
    bundles.run().stderr.fnmatch_lines(["*pins: it has none*"])


def test_spec_can_require_companion_overlay(bundles, mw_eval):
    package = "@mailwoman/neural-weights-nb-no"
    text = (bundles.path / "spec.yaml").read_text().replace("NO: {", f"NO: {{overlay: 'own:{package}', ")
    bundles.write_spec(text=text)
    for name in ("old", "new"):
        make_overlay(bundles.path / name / "node_modules" / package, locale="nb-no")
    assert bundles.run().verdict["candidate"]["notes"] == ["NO rows use its own overlays"]
    assert mw_eval("verify", "mw-report", "--candidate", "new", "--spec", "spec.yaml").ret == 0
    (bundles.path / "new" / "node_modules" / package / "fst-nb-no.bin").write_bytes(b"added")
    assert mw_eval("verify", "mw-report", "--candidate", "new", "--spec", "spec.yaml").ret == 1
