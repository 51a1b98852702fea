import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.formats import ReadOptions
from pytest_mailwoman.collection.formats.records import ROW_RECORD_FIELDS
from pytest_mailwoman.collection.loading import load_collection

RAW = "7 Mill Ln, Stowe 05672"
LABELS = {"house_number": "7", "street": "Mill Ln", "locality": "Stowe", "postcode": "05672"}
HEADER = "raw,house_number,street,locality,postcode"
CELLS = f'"{RAW}",7,Mill Ln,Stowe,05672'
XML_TEMPLATE = "<AddressCollection>\n<AddressString>{}</AddressString>\n</AddressCollection>"


def get_labels(collection):
    (row,) = collection.rows
    return row.gold.all_values(row.raw)


def build_xml(text):
    tokens = (word.split("=") for word in text.split())
    return XML_TEMPLATE.format(" ".join(f"<{label}>{word}</{label}>" for label, word in tokens))


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER},country\n{CELLS},US",
        f'Address,House Number,Street,City,ZIP,Country Code\n"{RAW}",7,MILL LN,stowe,5672,us',
        f"full_address,house_number,road,city,postcode,house,country,country_code\n{CELLS},,,us",
        f"{HEADER},country,notes,category\n{CELLS},US,Stowe,7".encode("utf-16"),
    ],
)
def test_table_reader_needs_no_options(text, load_file):
    collection = load_file(text, "rows.csv")
    assert (get_labels(collection), collection.complete_rows[0].country) == (LABELS, "US")


@pytest.mark.parametrize(
    ("raw", "cell", "label"),
    [("Wilmington, DE", "US", None), ("Wilmington, DE, US", "US", "US"), ("Wilmington, DE, USA", "USA", "USA")],
)
def test_country_column_is_label_only_if_in_text(raw, cell, label, load_file):
    collection = load_file(f"raw;locality;region;country\n{raw};Wilmington;DE;{cell}", "rows.csv", country="US")
    assert get_labels(collection).get("country") == label


def test_country_code_does_not_match_street_word(load_file):
    collection = load_file("raw;street;country\nPlatz de Gaulle;Platz de Gaulle;DE", "rows.csv")
    assert get_labels(collection) == {"street": "Platz de Gaulle"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER},country\n{CELLS},America", "rows.csv:2: 'America' is a country's name"),
        (f"{HEADER}\n{CELLS}", "rows.csv:2: the row has no `country`"),
        (f"{HEADER[:-1]},country\n{CELLS},US", "'postcod' is nearly 'postcode'"),
        (f"{HEADER},country,groups\n{CELLS},US,a", "'groups' is nearly 'group'"),
        (f"{HEADER.replace('postcode', 'PLZ')},country\n{CELLS},US", "'plz' contains part of the address"),
        (f"{HEADER},country,city\n{CELLS},US,Stowe", "'city' has the same meaning as 'locality'"),
        (f"{HEADER},country,id,record_id\n{CELLS},US,1,2", "'record_id' has the same meaning as 'id'"),
        ("raw,country\nStowe,US", "no column is named after a tag"),
        ("raw,locality,country\nTromsø,Tromsø,NO".encode("cp1252"), "rows.csv:2: the encoding is not UTF-8"),
    ],
)
def test_ambiguous_table_is_rejected_with_cause(text, message, load_file):
    with pytest.raises(InputError, match=message):
        load_file(text, "rows.csv")


def test_columns_mapped_to_one_tag_form_one_component(load_file):
    label_map = {"unit type": "unit", "no": "unit", "county": "ignore"}
    collection = load_file("raw,Unit Type,No,county\nApt 5,Apt,5,Kent", "rows.csv", country="US", label_map=label_map)
    assert get_labels(collection) == {"unit": "Apt 5"}


@pytest.mark.parametrize(("raw", "postcode"), [("Oslo 0155", "0155"), ("N-00155", "00155"), ("10155", "155")])
def test_numeric_postcode_regains_only_leading_zeros(raw, postcode, load_file):
    assert get_labels(load_file([{"raw": raw, "components": {"postcode": 155}}], country="NO")) == {
        "postcode": postcode
    }


def test_utf16_offsets_are_converted_to_code_points(load_file):
    row = {"raw": "𠮷田 12", "span_tags": ["street", "house_number"], "span_starts": [0, 4], "span_ends": [3, 6]}
    assert get_labels(load_file([row], country="JP")) == {"street": "𠮷田", "house_number": "12"}
    with pytest.raises(InputError, match="UTF-16 offsets"):
        load_file([row | {"span_ends": [1, 6]}], country="JP")


def test_expected_field_marks_partial_and_locale_sets_country(load_file):
    (row,) = load_file([{"input": RAW, "locale": "en-GB", "expected": {"locality": ["Stowe"]}}]).rows
    assert (row.partial, row.country) == (True, "GB")


def test_usaddress_tokens_merge_into_components(load_file):
    tokens = "AddressNumber=7 StreetName=Old StreetName=Mill StreetNamePostType=Ln, OccupancyType=Apt "
    collection = load_file(build_xml(tokens + "OccupancyIdentifier=5, PlaceName=Stowe"), "rows.xml")
    (row,) = collection.rows
    assert (row.raw, row.country, row.folded, row.line) == ("7 Old Mill Ln, Apt 5, Stowe", "US", False, 2)
    assert list(get_labels(collection).values()) == ["7", "Old Mill", "Ln", "Apt 5", "Stowe"]


def test_usaddress_intersection_has_two_streets(load_file):
    tokens = "StreetName=Elm StreetNamePostType=St IntersectionSeparator=&amp; StreetName=Broadway"
    assert get_labels(load_file(build_xml(tokens), "rows.xml")) == {
        "intersection_a": "Elm St",
        "intersection_b": "Broadway",
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("rows.xml", build_xml("Stret=Elm"), "rows.xml:2: unknown tag 'Stret'"),
        ("rows.xml", XML_TEMPLATE.format("<a>"), "rows.xml:2: not XML"),
        ("rows.xml", "<osm/>", "no <AddressString>"),
        ("rows.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "entities"),
        ("rows.xlsx", "PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_invalid_xml_or_workbook_is_rejected_with_cause(name, text, message, load_file):
    with pytest.raises(InputError, match=message):
        load_file(text, name)


KEYS = st.sampled_from([*sorted(ROW_RECORD_FIELDS), "expected", "tag", "start", "end", "street", "Raw", "locale"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2.5, 10**30, "", "US", "street", "a 01", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
JSON_LINES = st.dictionaries(KEYS, VALUES, max_size=3).map(
    lambda fields: json.dumps({"raw": "a 01", "components": {"street": "a"}} | fields)
)


def build_text_strategy(*fragments):
    return st.lists(st.sampled_from(fragments), max_size=14).map("".join)


TABLES = build_text_strategy(
    "raw", ",", ",", ";", "\n", "\r", '"', "street", "country", "lat", "road", "US", "0", "\0", " "
)
MARKUP = build_text_strategy(
    "<AddressString>", "</AddressString>", "<ZipCode>1</ZipCode>", "<Null>,</Null>", "a", "&", "\0"
)
FILES = {
    "jsonl": JSON_LINES,
    "csv": TABLES | TABLES.map("raw,street,country\n".__add__),
    "xml": MARKUP | MARKUP.map(XML_TEMPLATE.format),
}


@pytest.mark.parametrize("suffix", FILES)
@given(data=st.data())
def test_fuzzed_file_gives_valid_rows_or_input_error(suffix, data, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / f"fuzz.{suffix}"
    path.write_bytes(data.draw(FILES[suffix].map(str.encode) | st.binary(max_size=20)))
    with suppress(InputError):
        for row in load_collection(path, ReadOptions("US")).rows:
            assert row.group and all(0 <= start < end <= len(row.raw) for _, start, end in row.gold.spans)
