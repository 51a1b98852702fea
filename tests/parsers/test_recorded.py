import pytest

from pytest_mailwoman.address.labels import BUILTIN_LABEL_MAPS, parse_predicted_components
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.recorded import RecordedParser, build_prediction_record
from tests.support.project import write_jsonl

RAW = "7 Mill Ln"
SPANS = [{"tag": "house_number", "start": 0, "end": 1}, {"tag": "street", "start": 2, "end": 9}]
VALUES = {"house_number": "7", "street": "Mill Ln"}
OTHER_VALUES = {"locality": RAW}


@pytest.fixture
def parse_records(tmp_path):
    def write_and_parse(*records):
        write_jsonl(tmp_path / "new.jsonl", [{"raw": RAW} | record for record in records])
        return RecordedParser(tmp_path / "new.jsonl", {}).parse([RAW])[0]

    return write_and_parse


@pytest.mark.parametrize(
    "record",
    [
        {"spans": SPANS, "components": OTHER_VALUES},
        {"spans": SPANS, "components": {}},
        {"spans": SPANS, "components": {"street": "Mill Ln"}},
        {"spans": SPANS, "Components": OTHER_VALUES},
        {"components": VALUES, "spans": SPANS[:1]},
        {"components": VALUES, "prediction": OTHER_VALUES},
        {"components": VALUES, "parsed": [["7 mill ln", "road"]]},
        {"spans": SPANS, "output": {"spans": SPANS[:1]}},
    ],
)
def test_record_with_two_different_parses_is_rejected(record, parse_records):
    with pytest.raises(InputError, match=r"new.jsonl:1: .* are different parses"):
        parse_records(record)


def test_labels_do_not_replace_null_prediction(parse_records):
    with pytest.raises(InputError, match=r"new.jsonl:2: .* leave one null"):
        parse_records({"spans": SPANS, "components": VALUES}, {"raw": "8 Mill Ln", "spans": SPANS, "components": None})


@pytest.mark.parametrize(
    "record",
    [
        {"spans": SPANS, "components": {"house_number": 7, "street": "mill ln", "unit": None}},
        {"spans": None, "components": VALUES},
        {"components": VALUES, "gold": OTHER_VALUES, "expected": OTHER_VALUES, "span_tags": ["locality"]},
        {"components": VALUES, "tasks": ["street"], "meta": {"country": "US", "ms": 3}},
    ],
)
def test_unrelated_and_consistent_fields_are_accepted(record, parse_records):
    assert parse_records(record).components(RAW) == VALUES


def test_libpostal_prediction_round_trips(parse_records):
    parse = parse_predicted_components(RAW, {"house_number": "7", "road": "mill ln"}, BUILTIN_LABEL_MAPS["libpostal"])
    assert parse_records(build_prediction_record(RAW, parse)) == parse
