import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.diff.traffic import read_traffic

BARRE, STOWE = "12 Main St, Barre", "7 Mill Ln, Stowe"


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(name, content, *columns):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_traffic(tmp_path / name, columns)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f'id,address\n1,"{STOWE}"\n2,"{BARRE}"\n3,\n4,"{STOWE}"\n'),
        ("a.csv", f"Orders\r\n\r\nID;Full Address\r\n1;{STOWE} \r\n;\r\n2;{BARRE}\r\n3; \r\n4;{STOWE}\r\n"),
        ("a.txt", f"id\tADDRESS\n1\t{STOWE}\n2\t{BARRE}\n3\t\n4\t{STOWE}\n".encode("utf-16")),
        ("a.txt", f"{STOWE}\r\n{BARRE}\r\n\r\n {STOWE}\r\n"),
        ("a.jsonl", f'{{"Raw": "{STOWE}"}}\n{{"raw": "{BARRE}"}}\n{{"raw": null}}\n{{"raw": "{STOWE}", "n": 1}}\n'),
    ],
    ids=["csv", "irregular-csv", "unicode-text", "lines", "jsonl"],
)
def test_read_traffic_gives_same_result_for_every_format(read_content, name, content):
    traffic = read_content(name, content)
    assert (traffic.texts, traffic.occurrence_counts, traffic.blank_count) == ([BARRE, STOWE], [1, 2], 1)


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_read_traffic_accepts_unquoted_single_column(read_content, name):
    assert read_content(name, f"address\n{BARRE}\n{STOWE}\n").texts == [BARRE, STOWE]


def test_read_traffic_joins_columns_in_requested_order(read_content):
    content = "Zip Code,city,address\n05672,Stowe,7 Mill Ln\n,Barre,12 Main St\n"
    assert read_content("a.csv", content, "Address", "city", "zip code").texts == [BARRE, f"{STOWE}, 05672"]


def test_read_traffic_notes_unused_component_columns(read_content):
    assert "not read: city, zip;" in read_content("a.csv", "id,address,city,zip\n1,7 Mill Ln,Stowe,05672\n").notes[1]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", "address,query\na,b\n", (), "each of 'address', 'query' could be"),
        ("a.csv", "billing,shipping\na,b\n", (), "--column NAME"),
        ("a.txt", "billing\tshipping\na\tb\n", (), "--column NAME"),
        ("a.csv", "street,city\na,b\n", ("street", "citty"), "Did you mean 'city'"),
        ("a.csv", "id,address\n1,7 Mill Ln, Stowe\n", (), r"a\.csv:2: .*Put quotes"),
        ("a.csv", "address\n", (), "contains no addresses"),
        ("a.txt", "\n", (), "contains no addresses"),
        ("a.csv", "id,address\n1,\n", (), "every address in 'address' is blank"),
        ("a.csv", f"address\n{'x' * 2001}\n", (), r"a\.csv:2: .*over the limit"),
        ("a.jsonl", '{"where": "a"}\n', (), "which of 'where' is the address"),
        ("a.jsonl", '{"raw": "a"}\n{"where": "b"}\n', (), r"a\.jsonl:2: 'raw' is missing"),
        ("a.jsonl", '{"address": {"street": "a"}}\n', (), "is not text"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_read_traffic_rejects_ambiguous_or_invalid_input(read_content, name, content, columns, message):
    with pytest.raises(InputError, match=message):
        read_content(name, content, *columns)


def test_read_traffic_requires_explicit_legacy_encoding(read_content, tmp_path):
    with pytest.raises(InputError, match=r"a.csv:2: the encoding is not UTF-8.*--encoding"):
        read_content("a.csv", "address\nTromsø".encode("cp1252"))
    assert read_traffic(tmp_path / "a.csv", encoding="cp1252").texts == ["Tromsø"]


def test_missing_address_column_error_lists_header(read_content):
    with pytest.raises(InputError, match=r"--column NAME. Its columns seem to be 'id', 'delivery_address'"):
        read_content("a.csv", f'Orders\nID,Delivery Address\n1,"{BARRE}"\n')


def test_diff_command_reports_wrong_argument_order(mw_eval):
    assert "OLD NEW ADDRESSES" in mw_eval("diff", "app.csv", "old", "new").err
