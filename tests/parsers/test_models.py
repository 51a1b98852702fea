import json

import pytest

from pytest_mailwoman.address.spans import Point, Span
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.models import open_model
from tests.support.bundles import make_bundle
from tests.support.project import write_jsonl

SPANS = [{"tag": "locality", "start": 0, "end": 5}, {"tag": "locality", "start": 7, "end": 12}]


def open_recorded(tmp_path, *records, labels=""):
    return open_model(f"{write_jsonl(tmp_path / 'p.jsonl', records)}{labels}")


def test_recorded_spans_take_precedence_over_components(tmp_path):
    record = {"raw": "Stowe, Barre", "spans": SPANS, "components": {"locality": "Stowe"}, "lat": 1, "lon": 2}
    (parse,) = open_recorded(tmp_path, record, record).parser.parse(["Stowe, Barre"])
    assert (parse.spans, parse.point) == ((Span("locality", 0, 5), Span("locality", 7, 12)), Point(1, 2))


@pytest.mark.parametrize(
    ("second_record", "message"),
    [
        ({"raw": "Stowe", "components": {}}, "different prediction"),
        ({"raw": "Barre"}, "neither `spans` nor `components`"),
        ({"raw": "Barre", "spans": None, "error": "timeout"}, "neither"),
        ({"raw": "Barre", "spans": SPANS}, "outside the 5 characters"),
        ({"raw": "Barre", "components": {"city": "Barre"}}, "unknown tag 'city'"),
        ({"text": "Barre", "spans": []}, "address is missing"),
        ({"raw": "x" * 3000, "spans": []}, "over the limit"),
    ],
)
def test_invalid_record_error_names_line(tmp_path, second_record, message):
    with pytest.raises(InputError, match=rf"p\.jsonl:2: .*{message}"):
        open_recorded(tmp_path, {"raw": "Stowe", "spans": SPANS[:1]}, second_record)


def test_label_map_changes_model_hash(tmp_path):
    record = {"raw": "Barre", "components": {"locality": "Barre"}}
    assert open_recorded(tmp_path, record).sha256 != open_recorded(tmp_path, record, labels="#labels=libpostal").sha256


@pytest.fixture
def open_callable(pytester):
    def write_and_open(body):
        pytester.makepyfile(adapter=f"def parse(text):\n    {body}")
        return open_model("python:adapter:parse", relative_to=pytester.path)

    return write_and_open


@pytest.mark.parametrize("body", ["return {'locality': 'STOWE'}", "return [('locality', 0, 5)]", f"return {SPANS[:1]}"])
def test_callable_returns_components_or_spans_and_is_not_cached(open_callable, body):
    model = open_callable(body)
    assert model.parser.parse(["Stowe"])[0].spans == (Span("locality", 0, 5),)
    assert model.parser.cache_key is None


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "raised ZeroDivisionError"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("pass", "returned None"),
    ],
)
def test_callable_failure_raises_input_error(open_callable, body, message):
    with pytest.raises(InputError, match=message):
        open_callable(body).parser.parse(["Stowe"])


@pytest.mark.parametrize("name", ["python:no_such_module:parse", "python:json", "python:"])
def test_open_model_rejects_non_callable(name):
    with pytest.raises(InputError, match=r"python:package\.module:function"):
        open_model(name)


def test_parse_command_output_keeps_order_and_round_trips(tmp_path, mw_eval):
    bundle = make_bundle(tmp_path / "bundle")
    texts = ["7 Mill Ln, Stowe", "", "Stowe, Barre", "7 Mill Ln, Stowe"]
    result = mw_eval(
        "parse", "--confidence", bundle, write_jsonl(tmp_path / "in.jsonl", [{"raw": text} for text in texts])
    )
    records = [json.loads(line) for line in result.out.splitlines()]
    assert [record["raw"] for record in records] == texts
    assert (records[2]["components"], len(records[2]["spans"])) == ({"locality": "Stowe"}, 2)
    replayed = open_recorded(tmp_path, *records).parser.parse(texts)
    expected = open_model(str(bundle)).parser.parse(texts)
    assert [(parse.spans, parse.confidences) for parse in replayed] == [
        (parse.spans, parse.confidences) for parse in expected
    ]
    assert "confidence" not in mw_eval("parse", bundle, tmp_path / "in.jsonl").out
