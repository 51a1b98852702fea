import re

import pytest

from pytest_mailwoman.collection.loading import load_collection
from tests.support.project import make_address, make_addresses, write_jsonl
from tests.support.real_data import require_data, require_weights

INTERSECTION_RECORD = {
    "raw": "corner of Elm St and Oak St",
    "country": "US",
    "components": {"intersection_a": "Elm St", "intersection_b": "Oak St"},
}
UNLABELLED_WORDS_RECORD = {"raw": "Rue de la Paix", "country": "FR", "components": {"street": "Paix"}}


def parse_summary(stdout):
    return {
        status: int(count.replace(",", "")) for count, status in re.findall(r"(?m)^ +([\d,]+)  (.+?)(?:  |$)", stdout)
    }


def test_import_summary_accounts_for_every_row(working_directory, mw_eval):
    cross_country_group = [make_address(5, group="g"), make_address(5, "NO", group="g")]
    rows = [
        make_address(1),
        make_address(1),
        INTERSECTION_RECORD,
        UNLABELLED_WORDS_RECORD,
        make_address(2, raw="2"),
        make_address(3, partial=True),
        [],
        *cross_country_group,
    ]
    write_jsonl(working_directory / "rows.jsonl", rows)
    result = mw_eval("collection", "import", "rows.jsonl", "--out", "v1")
    assert (result.ret, result.out.splitlines()[0]) == (0, "Read 9 rows from 1 file:")
    assert parse_summary(result.out) == {
        "kept with complete labels": 2,
        "marked partial: words are left unlabelled": 1,
        "marked partial: a value is not in the text": 1,
        "marked partial: the file gives only some labels": 1,
        "copies, counted once": 1,
        "rejected": 3,
    }
    assert (working_directory / "v1/rejected.txt").read_text().startswith("rows.jsonl:7: not a JSON object")
    collection = load_collection(working_directory / "v1")
    assert (len(collection.rows), len(collection.complete_rows)) == (5, 2)


@pytest.mark.parametrize(("option", "complete_count"), [("--complete", 2), ("--partial", 0)])
def test_import_applies_complete_and_partial_options(option, complete_count, working_directory, mw_eval):
    write_jsonl(
        working_directory / "rows.jsonl",
        [make_address(1), UNLABELLED_WORDS_RECORD, make_address(2, raw="2"), make_address(3, components={})],
    )
    mw_eval("collection", "import", "rows.jsonl", "--out", "v1", option)
    assert len(load_collection(working_directory / "v1").complete_rows) == complete_count


def test_import_options_reach_rows_and_manifest(working_directory, mw_eval):
    (working_directory / "rows.csv").write_bytes("raw;sted\nTromsø;Tromsø".encode("cp1252"))
    (working_directory / "map.yaml").write_text("sted: locality")
    options = "--name example --version v2 --source post --licence CC0 --labelled-by clerks --country no --task Town"
    more_options = "--labels map.yaml --encoding cp1252 --street-convention NO=split --adversarial"
    mw_eval("collection", "import", "rows.csv", "--out", "a", *options.split(), *more_options.split())
    mw_eval("collection", "import", "a", "--out", "b", "--name", "example", "--version", "v2")
    first, second = load_collection(working_directory / "a"), load_collection(working_directory / "b")
    (row,), source = first.complete_rows, first.manifest.sources["post"]
    assert (row.raw, row.country, row.tasks, row.adversarial, row.folded) == ("Tromsø", "NO", ("town",), True, False)
    assert (first.name, first.version, source.licence, source.labelled_by) == ("example", "v2", "CC0", "clerks")
    assert second.sha256 == first.sha256


def test_import_hash_ignores_row_order(working_directory, mw_eval):
    for output_directory, rows in {"a": make_addresses(5), "b": make_addresses(5)[::-1]}.items():
        mw_eval("collection", "import", write_jsonl(working_directory / "rows.jsonl", rows), "--out", output_directory)
    assert load_collection(working_directory / "a").sha256 == load_collection(working_directory / "b").sha256


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rows.jsonl --out .", "already exists"),
        ("absent.csv --out v1", "no such file"),
        ("rows.jsonl bad.csv --out v1", "bad.csv:1: no header row"),
        ("bad.jsonl --out v1", "None of the 1 row can be read"),
        ("rows.jsonl --out v1 --country USA", "not a country code"),
        ("rows.jsonl --out v1 --encoding nonesuch", "Check `--encoding`"),
        ("rows.jsonl --out v1 --street-convention US=both", "split or folded"),
    ],
)
def test_import_writes_nothing_on_input_error(arguments, message, working_directory, mw_eval):
    write_jsonl(working_directory / "rows.jsonl", [make_address(1)])
    for name in ("bad.csv", "bad.jsonl"):
        (working_directory / name).write_text("what")
    result = mw_eval("collection", "import", *arguments.split())
    assert (result.ret, len(list(working_directory.iterdir()))) == (4, 3)
    assert message in result.err


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "options", "row_count", "complete_count"),
    [
        ("senzing/test_data.csv", (), 12_868, 12_760),
        ("mailwoman-golden", (), 4_561, 4_193),
        ("mailwoman-external/cedex-real.jsonl", (), 15, 5),
        ("mailwoman-external/intersection-real.jsonl", ("--country", "US"), 36, 36),
        ("mailwoman-external/libpostal-cases.jsonl", (), 69, 0),
    ],
)
def test_import_counts_rows_of_real_data(name, options, row_count, complete_count, working_directory, mw_eval):
    counts = parse_summary(mw_eval("collection", "import", require_data(name), "--out", "v1", *options).out)
    assert (sum(counts.values()), counts["rejected"]) == (row_count, 0)
    assert counts["kept with complete labels"] == complete_count


@pytest.mark.real
def test_imported_collection_gates_published_model(project, mw_eval):
    mw_eval("collection", "import", require_data("mailwoman-external/po-box-real.jsonl"), "--out", "boxes")
    project.write_spec(baseline=require_weights(), collection="boxes")
    check = project.run(candidate=require_weights()).checks["country::US"]
    assert check["rows"] > 10 and check["estimate"] > 0.5


def test_import_summary_names_files_of_directory(project, mw_eval):
    project.write_jsonl("many/a.jsonl", make_addresses()[:5])
    project.write_jsonl("many/b.json", make_addresses()[5:9])
    assert "9 rows from 2 files (a.jsonl, b.json)" in mw_eval("collection", "import", "many", "--out", "v1").out
