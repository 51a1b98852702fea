"""Each labelling tool's export loads as the same row as the native format."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.address.spans import Span
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.formats.tokens import parse_conll_record

TEXT = "5 Elm Road, Aldby"
SPANS = [Span("house_number", 0, 1), Span("street", 2, 10), Span("locality", 12, 17)]
CONLL = "5 B-house_number\nElm B-street\nRoad I-street\n, O\nAldby B-locality\n"


def make_annotation(text=TEXT, spans=SPANS, shift=0, **fields):
    values = [
        {"start": start + shift, "end": end + shift, "text": text[start:end], "labels": [tag]}
        for tag, start, end in spans
    ]
    result = [*({"type": "labels", "value": value} for value in values), {"type": "relation"}]
    return {"result": result} | fields


def make_studio_task(*annotations, text=TEXT):
    return {
        "id": 7,
        "data": {"text": text},
        "annotations": annotations,
        "predictions": [make_annotation(spans=SPANS[:1])],
    }


def make_prodigy_record(**fields):
    spans = [{"start": start, "end": end, "token_start": 0, "label": tag.upper()} for tag, start, end in SPANS]
    return {"text": TEXT, "spans": spans, "tokens": [], "answer": "accept"} | fields


FILES = {
    "studio.json": json.dumps([make_studio_task(make_annotation(), make_annotation(), make_annotation(spans=[], was_cancelled=True))], indent=1),
    "studio-min.json": json.dumps([{"text": TEXT, "label": [result["value"] for result in make_annotation()["result"][:3]]}]),
    "doccano.jsonl": [{"id": 1, "text": TEXT, "label": [[start, end, tag] for tag, start, end in SPANS], "Comments": []}],
    "relations.jsonl": [{"text": TEXT, "entities": [{"start_offset": start, "end_offset": end, "label": tag} for tag, start, end in SPANS]}],
    "prodigy.jsonl": [make_prodigy_record()],
    "rows.conll": "-DOCSTART- -X- -X- O\n\n# sent_id = 1\n" + CONLL.replace(" ", " -X- _ "),
    "train.txt": CONLL.replace(" ", "\t").replace("\n", "\r\n") + "\r\n\r\n",
    "bilou.iob": "5 U-house_number\nElm B-street\nRoad, L-street\nAldby U-locality",
    "libpostal.tsv": "en\tgb\t5/house_number Elm/road Road/road |/FSEP Aldby/city\n",
    "deepparse.csv": f"Address\tTags\n{TEXT}\t['StreetNumber', 'StreetName', 'StreetName', 'Municipality']\n",
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_load_collection_reads_same_row_from_every_export(load_file, name):
    [row] = load_file(FILES[name], name, country="GB").complete_rows
    assert (row.raw, row.country, list(row.gold.spans), row.gold.by_value) == (TEXT, "GB", SPANS, False)


def test_export_metadata_is_kept(load_file):
    [row] = load_file([make_prodigy_record(meta={"Country": "ie", "group": "elm"})]).rows
    assert (row.country, row.group) == ("IE", "elm")


def test_native_file_is_not_detected_as_export(load_file):
    [row] = load_file([{"Raw": TEXT, "spans": SPANS, "text": "a remark", "data": {}}], country="GB").rows
    assert (row.raw, row.extra) == (TEXT, {"data": {}, "text": "a remark"})
    [row] = load_file("unit\tcountry_code\traw\n3\tAU\t3/12\n", "a.tsv").rows
    assert row.raw == "3/12"


@pytest.mark.parametrize("shift", [0, 1])
def test_export_offsets_may_be_utf16(load_file, shift):
    text, spans = f"🏠 {TEXT}", [Span(tag, start + 2, end + 2) for tag, start, end in SPANS]
    [row] = load_file([make_studio_task(make_annotation(text, spans, shift), text=text)], country="GB").rows
    assert list(row.gold.spans) == spans


def test_hash_sign_and_slash_are_tokens(load_file):
    [row] = load_file("#\tB-unit\n4\tI-unit\n", "a.conll", country="US").rows
    assert row.gold.values(row.raw) == [("unit", "# 4")]
    [row] = load_file("en\tau\t3/12/house_number Elm/road |/FSEP Oak/road\n", "a.tsv").rows
    assert row.gold.values(row.raw) == [("house_number", "3/12"), ("street", "Elm"), ("street", "Oak")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            [make_prodigy_record(), make_prodigy_record(answer="reject")],
            "a.jsonl:2: the row's `answer` is 'reject'",
        ),
        ("a.jsonl", [make_studio_task()], "the task has no annotation"),
        ("a.jsonl", [make_studio_task(make_annotation(), make_annotation(spans=SPANS[:2]))], "annotations disagree"),
        ("a.jsonl", [make_studio_task(make_annotation(shift=-1))], "Label it again"),
        ("a.jsonl", [make_studio_task("x")], "not as Label Studio writes it"),
        ("a.jsonl", [{"text": TEXT, "label": ["spam"]}], "a span needs a start"),
        ("a.conll", CONLL + "\n5 B-LOC\n", "a.conll:7: unknown tag 'LOC'"),
        ("a.conll", CONLL + "Kent\n", "'Kent' has no tag"),
        ("a.tsv", FILES["libpostal.tsv"] + "en\tgb\tElm\n", "a.tsv:2: 'Elm' has no tag"),
        ("a.tsv", "Address\tTags\n5 Elm\t['StreetNumber']\n", "a.tsv:2: the address has 2 words and 1 tags"),
    ],
)
def test_invalid_annotation_is_rejected(load_file, name, content, message):
    with pytest.raises(InputError, match=message):
        load_file(content, name, country="GB")


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["street", "unit"]), st.lists(st.text("aé東#/1", min_size=1), min_size=1)), min_size=1))  # fmt: skip
def test_components_round_trip_through_conll(components):
    lines = [f"{word}\t{'I' if index else 'B'}-{tag}" for tag, words in components for index, word in enumerate(words)]
    row = parse_conll_record({"lines": lines}, country="GB", label_map={})
    assert row.gold.values(row.raw) == [(tag, " ".join(words)) for tag, words in components]
