"""The rules of decoder 2026-11, and the selection of a decoder version."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle import BundleOptions, InferenceSettings, load_bundle
from pytest_mailwoman.parsers.bundle.decoder import trim_span_2026_11
from pytest_mailwoman.parsers.bundle.logit_biases import iter_phrase_biases
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from pytest_mailwoman.parsers.bundle.tokenizer import (
    PostcodeFormat,
    Tokenizer,
    find_postcode_matches,
    normalize_case_2026_11,
)
from pytest_mailwoman.parsers.models import open_model
from tests.support.bundles import ADDRESS_SYSTEMS, encode_postcode_file, make_bundle, make_parser

SETTINGS_2026_08, SETTINGS_2026_11 = (
    InferenceSettings(decoder_version="2026-08"),
    InferenceSettings(decoder_version="2026-11"),
)
UNVERIFIED_NOTE = "has not been compared with Mailwoman's own answers"


def parse_with_both_decoders(directory, text, words, **options):
    parsers = (
        make_parser(directory, words, settings=settings, **options) for settings in (SETTINGS_2026_08, SETTINGS_2026_11)
    )
    return [parser.parse([text])[0].values(text) for parser in parsers]


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("12 RUE DE L'ÉGLISE, ÉVRY", "12 Rue DE L'Église, Évry"),
        ("st john's rd", "ST John's RD"),
        ("ST JOHN’S RD", "ST John’s RD"),
        ("MAIN_ST 4", "Main ST 4"),
        ("4 İNÖNÜ CADDESİ", "4 İnönü CADDESİ"),
        ("東京都 GINZA", "東京都 Ginza"),
        ("2º IZQ", "2º Izq"),
        *(
            (unchanged, unchanged)
            for unchanged in ["5 GROßE STRAßE", "8 rue de l'église", "УЛ MIRA", "NY_1", "Main_St"]
        ),
    ],
)
def test_normalize_case_2026_11(raw, text):
    assert normalize_case_2026_11(raw) == text


@given(st.text("aAzZİıßŉǅéÉº_' 東Я1\u0301") | st.text().map(str.upper))
def test_normalize_case_2026_11_preserves_offsets(raw):
    assert len(normalize_case_2026_11(raw)) == len(raw)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("〒104-0061", [(1, 9, PostcodeFormat.PREFIXED)]),
        ("〒 104-0061", [(2, 10, PostcodeFormat.PREFIXED)]),
        ("〒  104-0061", [(3, 11, PostcodeFormat.NUMERIC)]),
        ("〒104-00612", [(5, 10, PostcodeFormat.NUMERIC)]),
        ("Road S(123456)", [(7, 13, PostcodeFormat.PREFIXED)]),
        ("RoadS(123456)", []),
    ],
)
def test_find_postcode_matches_finds_prefixed_postcodes(text, expected):
    assert find_postcode_matches(text, uses_decoder_2026_11=True) == expected
    assert PostcodeFormat.PREFIXED not in [postcode_format for *_, postcode_format in find_postcode_matches(text)]


def test_prefixed_postcode_overrides_any_label(tmp_path):
    text = "9 Kim Road S(123456)"
    make_bundle(tmp_path, {}, channel_tags={"anchor": "house_number"}, card={"files_md5": {}})
    (tmp_path / "postcode-us.bin").write_bytes(encode_postcode_file([("123456", "US", 1, 1)]))
    bundle = load_bundle(".", relative_to=tmp_path)
    parses = [BundleParser(bundle, settings).parse([text])[0] for settings in (SETTINGS_2026_08, SETTINGS_2026_11)]
    assert [parse.values(text) for parse in parses] == [[("house_number", "123456")], [("postcode", "123456")]]


def test_prefixed_postcode_is_anchor(tmp_path):
    card = {"files_md5": {}, "requires": {"anchor": {"required": True, "span_mode": "shaped"}}}
    make_bundle(tmp_path, channels=["anchor"], card=card)
    (tmp_path / "postcode-us.bin").write_bytes(encode_postcode_file([("123456", "US", 1, 1)]))
    bundle = load_bundle(".", relative_to=tmp_path)
    traces = [
        BundleParser(bundle, settings).trace_parse("Road S(123456)")
        for settings in (SETTINGS_2026_08, SETTINGS_2026_11)
    ]
    assert [sum("anchor" in token.features for token in trace.tokens) for trace in traces] == [0, 6]


@pytest.fixture(scope="module")
def get_biases(tmp_path_factory):
    """Return a function that collects the phrase biases of a text for one label, under decoders 2026-08 and 2026-11."""
    model = (make_bundle(tmp_path_factory.mktemp("bundle")) / "tokenizer.model").read_bytes()

    def collect_biases(uses_decoder_2026_11, text, label):
        biases = iter_phrase_biases(Tokenizer(model, uses_decoder_2026_11=uses_decoder_2026_11)(text))
        return {bias for _, bias_label, bias in biases if bias_label == label}

    return lambda text, label: (collect_biases(False, text, label), collect_biases(True, text, label))


@pytest.mark.parametrize("text", ["Olavs Gate 9", "Olavs, gate 9", "Oslo Lufthavn gate 9", "olavs gate 9"])
def test_gate_keeps_unit_bias_unless_street_suffix(get_biases, text):
    assert get_biases(text, "B-unit") == ({5.1}, {5.1})


def test_gate_after_name_gets_no_unit_bias(get_biases):
    assert get_biases("Olavs gate 9", "B-unit") == ({5.1}, set())
    assert get_biases("Olavs gate 9/2", "B-unit") == ({4.25}, {4.25})


def test_leading_bracket_disables_biases_for_its_bracket_type(get_biases):
    assert get_biases("(rear) 4 Elm St (blue door)", "O") == ({10.8}, set())
    assert get_biases("(rear) 4 Elm St [blue door]", "O") == ({10.8}, {10.8})


def test_format_biases_are_not_applied(tmp_path):
    words = {"12345": {"O": 0.1}}
    assert parse_with_both_decoders(tmp_path, "Elm 12345", words) == [[("postcode", "12345")], []]


@pytest.mark.parametrize(
    ("span", "value"),
    [
        ("Halle (Saale),", "Halle (Saale)"),
        ("(rear door)", "rear door"),
        ("Dubliners',", "Dubliners'"),
        ("'Rose Cottage'", "Rose Cottage"),
        ('Villa "Rosa".', 'Villa "Rosa"'),
        ("Le «Clos»;", "Le «Clos»"),
        ("St.',", "St."),
        ("Cafe\u0301,", "Cafe\u0301"),
        ("Elm ☕\ufe0f", "Elm ☕\ufe0f"),
        ("Elm𠮷", "Elm"),
        ("(,)", None),
    ],
)
def test_trim_span_2026_11(span, value):
    text = f"4 {span} x)"
    trimmed = trim_span_2026_11(text, 2, 2 + len(span))
    assert (trimmed and text[slice(*trimmed)]) == value


def test_span_trimming_follows_decoder_version(tmp_path):
    words = {"Halle": "locality", "(Saale)": "locality"}
    assert parse_with_both_decoders(tmp_path, "Halle (Saale)", words) == [
        [("locality", "Halle (Saale")],
        [("locality", "Halle (Saale)")],
    ]


def test_configured_decoder_version_changes_model_hash_and_adds_note(tmp_path):
    name = str(make_bundle(tmp_path))
    default, model_2026_08, model_2026_11 = (
        open_model(name, bundle_options=BundleOptions(settings))
        for settings in (InferenceSettings(), SETTINGS_2026_08, SETTINGS_2026_11)
    )
    assert default.sha256 == model_2026_08.sha256 != model_2026_11.sha256
    assert default.parser.cache_key != model_2026_11.parser.cache_key
    assert not default.notes and UNVERIFIED_NOTE in model_2026_11.notes[0]


def test_decoder_2026_08_is_rejected_for_card_with_address_systems(tmp_path):
    name = str(make_bundle(tmp_path, card={"address_systems": ADDRESS_SYSTEMS}))
    with pytest.raises(InputError, match="needs `decoder: 2026-11`"):
        open_model(name, bundle_options=BundleOptions(SETTINGS_2026_08))


@pytest.mark.parametrize("required_by", [None, "spec", "new", "old"])
def test_both_models_use_same_decoder_version_and_approval_verifies(project, mw_eval, required_by):
    labels = {"venue": "Mill", "locality": "Halle (Saale)"}
    rows = [
        {
            "raw": f"Mill, Halle (Saale) {number}",
            "country": "US",
            "complete": True,
            "components": labels,
        }
        for number in map(str, range(60))
    ]
    project.write_jsonl("rows.jsonl", rows)
    for name in ("old", "new"):
        card = {"name": name} | ({"address_systems": ADDRESS_SYSTEMS} if required_by == name else {})
        make_bundle(project.path / name, {"Mill": "venue", "Halle": "locality", "(Saale)": "locality"}, card=card)
    project.write_spec(
        text="format: 1\nconfidence: 0.95\nbaseline: old\ncollection: rows.jsonl\ncountries: {US: {minimum: 0.5}}",
        overall="{improvement: -0.2}",
        decoder="2026-11" if required_by == "spec" else None,
    )
    run = project.run(candidate="new")
    score, uses_2026_11 = run.checks["country::US"], required_by is not None
    assert (score["candidate"], score["baseline"]) == ((1, 1) if uses_2026_11 else (None, None))
    assert ("is exact on none" in run.stdout.str()) != uses_2026_11
    assert (UNVERIFIED_NOTE in run.stdout.str()) == uses_2026_11
    assert (mw_eval("verify", "mw-report", "--candidate", "new", "--spec", "spec.yaml").ret == 0) == uses_2026_11


def test_parse_command_accepts_decoder_version(project, mw_eval):
    make_bundle(project.path / "new", {"Dubliners'": "venue"})
    project.write_jsonl("texts.jsonl", [{"raw": "Dubliners'"}])
    stdout = mw_eval("parse", "new", "texts.jsonl", "--decoder", "2026-11").out
    assert json.loads(stdout)["components"] == {"venue": "Dubliners'"}
