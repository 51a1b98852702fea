import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.redaction import redact_output, redact_text
from pytest_mailwoman.parsers.models import open_model

MISTYPED_URLS = [
    "libpostal+localhost:4400/?key=SEKRET",
    "libpostal+http:/me:SEKRET@localhost:4400",
    "libpostal+http//me:SEKRET@localhost",
    "libpostal+http;//SEKRET@localhost",
    "libpostal http://me:SEKRET@localhost",
    "libpostl+htp://localhost/parse&key=SEKRET",
    "htp://me:a SEKRET@localhost",
    "htp://me:12#SEKRET@localhost",
    "://me:SEKRET@localhost",
    "me:SEKRET@localhost/model.json",
    "SEKRET@localhost:4400",
    "localhost:4400/parse?api_key=SEKRET",
    "localhost:4400/parse?SEKRET",
    "localhost:4400/v2/SEKRET",
    "libpostal+http:/localhost/SEKRET",
]


@pytest.mark.parametrize("url", MISTYPED_URLS)
def test_mistyped_url_is_redacted(project, mw_eval, url):
    assert "SEKRET" not in redact_text(url) + redact_text(f"cannot open {url!r}")
    result = mw_eval("parse", url, "rows.jsonl")
    assert result.ret == 4
    assert "SEKRET" not in result.out + result.err


@pytest.mark.parametrize(
    "text",
    [
        "models/v2@best/model.onnx",
        "runs/lr=0.1/new.jsonl#labels=libpostal",
        "runs/2026-01-02T10:30/step@5",
        "npm:@mailwoman/neural-weights-en-us@4.0.0",
        "python:adapter:parse",
        "C:/models/new",
        "libpostal+http://localhost:4400/parse",
        'command:sh "runs/parse.py" --beam 4 --fast#copies=2',
        "command:uv run sh -m my.parser --weights=new/model.onnx",
    ],
)
def test_redact_text_keeps_text_without_credentials(text):
    assert redact_text(text) == text


SOURCE_TEMPLATES = [
    "libpostal+https://example.test/v2/{}/parse#rate=5",
    "nominatim+https://example.test/a;session={}",
    "libpostal+https://example.test/a@{}",
    "libpostal+https://example.test?model={}",
    "command:parser {}",
    "command:parser -k {}#copies=2",
    "command:parser#copies=2 -p{}",
    "command:parser --license={}",
    "command:parser --url https://example.test/{} --fast",
    "command:parser -H 'Authorization: Bearer {}'",
    "command:env LICENSE={} parser",
    "command:sh -c 'TOKEN={} parser'",
    "command:parser '{}",
]
CREDENTIAL_TEMPLATES = [
    "libpostal+https://me:{}@example.test",
    "libpostal+https://example.test?model=a&api_key={}",
    "command:parser --api-key {} --fast",
    "command:parser --password={}",
    "command:TOKEN={} parser",
]
KEYS = st.from_regex(r"[0-9A-Z][0-9A-Za-z_-]{11,40}", fullmatch=True)


@settings(deadline=None)
@given(st.sampled_from(SOURCE_TEMPLATES + CREDENTIAL_TEMPLATES), KEYS)
def test_redact_text_hides_key_and_only_credentials_share_a_name(template, key):
    name = redact_text(template.format(key))
    assert key not in name
    assert redact_text(name) == name
    assert (redact_text(template.format(key + "x")) == name) == (template in CREDENTIAL_TEMPLATES)


def test_redact_text_keeps_existing_path(tmp_path):
    (tmp_path / "step 9").mkdir()
    assert redact_text("command:parser 'step 9' --token -x", tmp_path) == "command:parser 'step 9' --token REDACTED"


@pytest.mark.parametrize("template", [text for text in SOURCE_TEMPLATES + CREDENTIAL_TEMPLATES if "command:" in text])
def test_redact_output_hides_key_of_command(template, tmp_path):
    output = redact_output("key 'SEKRET' is invalid", template.format("SEKRET"), tmp_path)
    assert output == "key 'REDACTED' is invalid"


def test_redact_output_hides_urls_and_keys_of_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PARSER_TOKEN", "SEKRET-1")
    output = redact_output("at file:///parse.js:3 https://example.test/SEKRET-2 SEKRET-1", "command:parser", tmp_path)
    assert output.startswith("at file:///parse.js:3 https://example.test/REDACTED")
    assert "SEKRET" not in output


@pytest.mark.parametrize("source", ["command:parser --variant large", "libpostal+http://localhost/large"])
def test_redacted_name_cannot_be_opened(source):
    with pytest.raises(InputError, match="is a redacted name"):
        open_model(redact_text(source))


@pytest.mark.parametrize("value", ["['photon+http://localhost/SEKRET']", "{'photon+http://localhost/SEKRET': 1}"])
def test_spec_error_redacts_url(project, mw_eval, value):
    project.write_spec(f"geocoding: {{resolver: {value}}}")
    result = mw_eval("inputs", "spec.yaml")
    assert (result.ret, "photon+http://localhost/" in result.err, "SEKRET" in result.err) == (4, True, False)
