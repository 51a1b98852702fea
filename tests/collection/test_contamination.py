import cProfile
import gzip
import json
from pathlib import Path

import pytest

from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.contamination import apply_audit, audit_collection, read_audit
from pytest_mailwoman.collection.corpus import CorpusOptions
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.collection.loading import prepare_rows
from pytest_mailwoman.collection.overlap import find_overlap
from tests.support.project import make_address, make_addresses, write_jsonl

UNRELATED_RECORD = {"raw": "99 Far Road", "source": "tiger", "country": "us"}
RELATED_TEXT = {"raw": "Mill Ln"}
"""Too short to match by text alone."""


def make_house(number, street="Mill Lane", **fields):
    components = {"house_number": str(number), "street": street, "locality": "Stowe", "postcode": "05672"}
    return {"raw": f"{number} {street}, Stowe 05672", "country": "US", "components": components} | fields


def run_audit(collection, *paths, **options):
    return audit_collection(collection, paths, paths[0].with_name("audit.json"), CorpusOptions(**options))


@pytest.mark.parametrize(
    ("row_fields", "corpus_fields", "match_type"),
    [
        ({}, {"raw": "1 MILL LANE STÖWE, 05672."}, "text"),
        ({}, {"raw": "05672 Stowe, Mill Ln 1"}, "text"),
        ({"raw": "1 Mill Lane, Stowe 05672 Avenue"}, {"raw": "1 Mill Lane, Stowe 05672 Ave"}, "text"),
        ({}, make_house(9, group="a"), "text"),
        ({}, make_house(9, synth_base_id="a", country="United States"), "text"),
        ({}, make_house(9, country="CA"), None),
        ({"id": "Ab-1"}, RELATED_TEXT | {"id": "aB-1"}, "id"),
        ({"source": "TIGER", "source_id": 7}, RELATED_TEXT | {"source_id": "7"}, "id"),
        ({"id": "tiger:7"}, RELATED_TEXT | {"source_id": 7}, "id"),
        ({"group": "r1"}, RELATED_TEXT | {"synth_base_id": "r1"}, "group"),
        ({"seed_source_id": "r1+upper"}, RELATED_TEXT | {"source_id": "r1+no-commas"}, "group"),
        ({"id": "row-1"}, {"id": "row-1+typo", "raw": "1 Mlil Lane"}, "id"),
        ({"id": "row-1"}, {"id": "row-1", "raw": "8 Hill Lane, Stowe 05672"}, None),
        ({"id": "row-1"}, {"id": "row-1", "raw": "1 Oak Lane, Stowe 05672"}, None),
        ({"group": "row-1"}, {"group": "row-1"}, None),
        ({"id": 7, "source": "osm"}, RELATED_TEXT | {"source_id": 7}, None),
        ({}, {"raw": "11 Mill Lane, Stowe 05672"}, None),
    ],
)
def test_audit_reports_match_type(row_fields, corpus_fields, match_type, load_file, tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [UNRELATED_RECORD, UNRELATED_RECORD | corpus_fields])
    audit = run_audit(load_file([make_house(1, **row_fields), make_house(2, "Mill Pond Road")]), corpus)
    assert list(audit.overlap.values()) == ([{match_type: f"{corpus}:2"}] if match_type else [])


LIBPOSTAL_RECORD = {"raw": "9 Mill Lane, Stowe", "components": {"road": "Mill Lane", "city": "Stowe"}}
EXPORTED_SPANS = [[2, 11, "road"], [13, 18, "city"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps(LIBPOSTAL_RECORD)),
        ("a.jsonl", json.dumps({"Input": "9 Mill Lane, Stowe", "Components": LIBPOSTAL_RECORD["components"]})),
        ("a.jsonl", json.dumps({"text": "9 Mill Lane, Stowe", "label": EXPORTED_SPANS})),
        ("a.json", json.dumps([LIBPOSTAL_RECORD], indent=2)),
        ("a.csv", "address;road;city\n9 Mill Lane, Stowe;Mill Lane;Stowe"),
        ("a.conll", "9 O\nMill B-road\nLane I-road\nStowe B-city"),
        ("a.tsv", "en\tus\t9/house_number Mill/road Lane/road Stowe/city"),
    ],
)
def test_audit_reads_labels_of_each_rows_format(name, content, working_directory, mw_eval):
    write_jsonl(Path("rows.jsonl"), [make_house(1), make_house(2, "Oak Road")])
    write_jsonl(Path("corpus/stats.json"), [{"rows": 1}])
    Path("corpus", name).write_text(content)
    assert mw_eval("collection", "audit", "rows.jsonl", "corpus", "--corpus-labels=libpostal").ret == 0
    audit = read_audit(Path("audit.json"))
    assert (len(audit.overlap), audit.corpus.rows, audit.corpus.unreadable_labels) == (1, 1, 0)


def test_audit_reads_imported_collection_as_corpus(working_directory, mw_eval):
    write_jsonl(Path("rows.jsonl"), [make_house(1), make_house(2, "Oak Road")])
    mw_eval("collection", "import", write_jsonl(Path("train.jsonl"), [make_house(9), {"raw": 1}]), "--out=v1")
    assert Path("v1/rejected.txt").exists()
    assert "Overlap: 1 group" in mw_eval("collection", "audit", "rows.jsonl", "v1/manifest.json").out


@pytest.mark.parametrize("record", [LIBPOSTAL_RECORD, {"raw": "9 Mill Lane, Stowe", "labels": ["O", "B-street"]}])
def test_audit_finds_street_and_reports_unreadable_labels(record, working_directory, load_file, mw_eval):
    collection = load_file([make_house(1), make_house(2, "Oak Road")])
    output = mw_eval("collection", "audit", "rows.jsonl", write_jsonl(Path("corpus.jsonl"), [record])).out
    assert "Overlap: 1 group" in output and "The first is corpus.jsonl:1: " in output
    assert "1 corpus row with unreadable labels" in apply_audit(collection, Path("audit.json")).notes[-1]


def test_audit_streams_json_lines_beyond_limits(load_file, tmp_path, monkeypatch):
    collection = load_file([make_house(1)])
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    monkeypatch.setattr(limits, "MAX_DATA_FILE_BYTES", 10)
    assert run_audit(collection, write_jsonl(tmp_path / "corpus.jsonl", [make_house(9)] * 5)).corpus.rows == 5


@pytest.mark.parametrize(
    "make_record",
    [
        lambda index: make_house(1, f"Rue de {index}e Avenue"),
        lambda index: make_house(1, raw=f"Flat {index}, 1 Mill Lane, Stowe 05672", group=f"flat-{index}"),
        lambda index: make_house(1, f"Rue {index}e", group="train"),
    ],
    ids=["common street prefix", "flats", "one group name"],
)
def test_find_overlap_call_count_is_linear(make_record):
    def count_calls(row_count):
        rows = prepare_rows([parse_row_record(make_record(index)) for index in range(row_count)])[0]
        corpus_rows = [parse_row_record(make_record(row_count + index)) for index in range(row_count)]
        with cProfile.Profile() as profile:
            find_overlap(rows, corpus_rows)
        return sum(entry.callcount for entry in profile.getstats())

    count_calls(1)  # fills the caches
    assert count_calls(500) < 12 * count_calls(50)


def test_audit_reads_all_shard_formats_recursively(load_file, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    corpus = tmp_path / "corpus"
    write_jsonl(corpus / "deep/a.jsonl", [make_address(1), UNRELATED_RECORD])
    (corpus / "b.jsonl.gz").write_bytes(gzip.compress(json.dumps(make_address(2)).encode("utf-8-sig")))
    parquet.write_table(pyarrow.Table.from_pylist([make_address(3, "NO")]), corpus / "c.parquet")
    (corpus / "MANIFEST.json").write_text("{}")
    audit = run_audit(load_file(make_addresses(5)), corpus)
    assert (len(audit.overlap), len(audit.corpus.files), audit.corpus.rows) == (3, 3, 4)
    assert (audit.corpus.sources, audit.corpus.countries) == ({"(none)": 3, "tiger": 1}, {"US": 3, "NO": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "has no addresses"),
        ("a.jsonl", b'{"raw": " "}', "has no addresses"),
        ("a.jsonl", b'{"raw": "a"}\n{"text": "b"}', "a.jsonl:2: the row has no text in `raw`"),
        ("a.jsonl", b'{"raw": "a"}\n{"raw"', "a.jsonl:2: not a JSON object"),
        ("a.jsonl", b'{"raw": "\xe9"}', "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"raw": "a"}\n' * 99)[:-9], "Check that the file is whole"),
        ("a.conll", b"Mill B-gate", "a.conll:1: unknown tag 'gate'"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.jsonl.zst", b"", "Convert it"),
        ("README.md", b"", "no corpus file"),
    ],
)
def test_audit_fails_on_unreadable_corpus(name, content, message, project, mw_eval):
    Path("corpus").mkdir()
    Path("corpus", name).write_bytes(content)
    result = mw_eval("collection", "audit", "rows.jsonl", "corpus")
    assert (result.ret, Path("audit.json").exists()) == (4, False)
    assert message in result.err


def test_audit_refuses_to_overwrite_non_audit_file(project, mw_eval):
    assert "not an audit" in mw_eval("collection", "audit", "rows.jsonl", "new.jsonl", "--out", "old.jsonl").err


def test_apply_audit_marks_whole_groups_and_rejects_other_collection(working_directory, load_file, mw_eval):
    collection = load_file([make_address(1, group="a"), make_address(2, group="a"), make_address(3)])
    write_jsonl(working_directory / "corpus.jsonl", [{"text": make_address(1)["raw"]}])
    result = mw_eval("collection", "audit", "rows.jsonl", "corpus.jsonl", "--text-field", "text")
    assert "Overlap: 1 group (1 by text), or 2 rows" in result.out
    assert read_audit(working_directory / "audit.json").collection.sha256 == collection.sha256
    audited = apply_audit(collection, working_directory / "audit.json")
    assert ([row.decides for row in audited.rows], audited.is_audited) == ([False, False, True], True)
    assert audited.notes[-1] == "audited against 1 corpus row: 2 rows in 1 group seen in training and left out"
    with pytest.raises(InputError, match="the audit is of another collection"):
        apply_audit(load_file([make_address(1)]), working_directory / "audit.json")


def test_apply_audit_rejects_audit_with_other_read_options(working_directory, load_file, mw_eval):
    collection = load_file([make_address(1) | {"country": None, "group": None}], country="CA")
    mw_eval("collection", "audit", "rows.jsonl", "rows.jsonl", "--country", "US")
    with pytest.raises(InputError, match="read with other options"):
        apply_audit(collection, working_directory / "audit.json")


def test_gate_excludes_overlapping_rows(project, mw_eval):
    mw_eval("collection", "audit", "rows.jsonl", project.write_jsonl("corpus.jsonl", make_addresses(10, ["US"])))
    project.write_spec("evidence: {require_audit: true}", collection="{path: rows.jsonl, audit: audit.json}")
    run = project.run()
    assert (run.verdict["approved"], run.checks["country::US"]["rows"]) == (True, 90)
