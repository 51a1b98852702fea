import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.formats import is_rows_file
from pytest_mailwoman.diff.traffic import read_traffic

RAW = "7 Mill Ln, Stowe"
LABELS = {"house_number": "7", "street": "Mill Ln", "locality": "Stowe"}
RECORD = {"raw": RAW, "components": LABELS}
STREET_XML = "<AddressNumber>7</AddressNumber> <StreetName>Mill</StreetName> <StreetName>Ln</StreetName>"
XML = f"<a><AddressString>{STREET_XML}, <PlaceName>Stowe</PlaceName></AddressString></a>"
FILES = {
    "lines.jsonl": json.dumps(RECORD),
    "lines.json": json.dumps(RECORD),
    "array.json": json.dumps([RECORD]),
    "indented.JSON": json.dumps([RECORD], indent=2),
    "rows.csv": f'raw,house_number,street,locality\n"{RAW}",7,Mill Ln,Stowe',
    "rows.tsv": f"raw\thouse_number\tstreet\tlocality\n{RAW}\t7\tMill Ln\tStowe",
    "rows.xml": XML,
}


@pytest.mark.parametrize("gzip_suffix", ["", ".gz", ".GZ"])
@pytest.mark.parametrize("name", FILES)
def test_load_collection_reads_same_row_from_every_format(name, gzip_suffix, load_file):
    data = gzip.compress(FILES[name].encode()) if gzip_suffix else FILES[name].encode()
    collection = load_file(data, name + gzip_suffix, country="US")
    (row,) = collection.rows
    assert (row.raw, row.gold.components(RAW), row.folded) == (RAW, LABELS, True)
    assert collection.sha256 == files.hash_bytes(data)
    assert is_rows_file(Path(name + gzip_suffix))


@pytest.mark.parametrize("name", ["notes.md", "rows.gz", "rows.tar.gz"])
def test_is_rows_file_rejects_other_suffixes(name):
    assert not is_rows_file(Path(name))


@pytest.mark.parametrize("separator", [",", ",\n"])
def test_json_array_may_exceed_line_limit(separator, load_file):
    items = [json.dumps(RECORD | {"raw": f"{RAW} {index}", "note": "]," * 500}) for index in range(5_000)]
    rows = load_file(f"[{separator.join(items)}]", "rows.json", country="US").rows
    assert (len(rows), max(row.line for row in rows)) == (5_000, 5_000 if "\n" in separator else 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.json", f"[\n{json.dumps(RECORD)},\n{{", "rows.json:3: the array's item is not JSON"),
        ("rows.json", f"[\n{json.dumps(RECORD)},\n7]", "rows.json:3: not a JSON object"),
        ("rows.json", FILES["array.json"] * 2, "more text after the array"),
        ("rows.json", json.dumps({"rows": [RECORD]}, indent=1), "one JSON object over several lines"),
        ("rows.csv.gz", gzip.compress(FILES["rows.csv"].encode())[:-9], "Check that the file is whole"),
    ],
)
def test_load_collection_reports_cause_of_malformed_file(name, content, message, load_file):
    with pytest.raises(InputError, match=message):
        load_file(content, name, country="US")


@pytest.mark.parametrize("name", ["array.json", "rows.csv"])
def test_read_traffic_accepts_gzip(name, tmp_path):
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILES[name].encode()))
    assert read_traffic(tmp_path / f"{name}.gz").texts == [RAW]


def test_expect_field_is_alias_of_expected(load_file):
    (row,) = load_file([{"input": RAW, "expect": {"street": ["Mill Ln"]}}], country="US").rows
    assert (row.gold.components(RAW), row.partial) == ({"street": "Mill Ln"}, True)


@pytest.mark.parametrize(
    ("elements", "raw"),
    [
        ("<ZipCode>05672</ZipCode>-<ZipPlus4>1234</ZipPlus4>", "05672-1234"),
        ("\n <PlaceName>Stowe</PlaceName>\n #<OccupancyIdentifier>5</OccupancyIdentifier>\n", "Stowe #5"),
        ("<PlaceName>Stowe</PlaceName><Null>,</Null><StateName>VT</StateName>", "Stowe, VT"),
    ],
)
def test_xml_reader_preserves_punctuation_spacing(elements, raw, load_file):
    assert load_file(f"<AddressString>{elements}</AddressString>", "rows.xml").rows[0].raw == raw


@pytest.mark.parametrize(
    ("name", "prefix", "filler", "mebibytes"),
    [
        ("line.csv.gz", b"raw,street\n", b"a", 1_500),
        ("rows.csv.gz", b"raw,street\n", b"a,a\n", 1_500),
        ("line.jsonl.gz", b'{"raw": "', b"a", 1_500),
        ("item.json.gz", b'[{"raw": "', b"a", 800),
        ("word.xml.gz", b"<AddressString><StreetName>", b"a", 800),
    ],
)
def test_oversized_file_is_rejected_within_memory_limit(name, prefix, filler, mebibytes, tmp_path):
    resource = pytest.importorskip("resource")
    memory_limit = 700 * limits.MIB
    block = gzip.compress(filler * (limits.MIB // len(filler)))
    (tmp_path / name).write_bytes(gzip.compress(prefix) + block * mebibytes)
    result = subprocess.run(
        [sys.executable, "-m", "pytest_mailwoman", "collection", "split", name, "--out", "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit)),
        cwd=tmp_path,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 4
    assert "the limit of" in result.stderr and "memory" not in result.stderr


def test_wrap_memory_errors_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="Take a sample"), files.wrap_memory_errors(tmp_path):
        bytes(sys.maxsize // 2)
