from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.address.normalization import tokenize_text
from pytest_mailwoman.collection.rows import find_unlabelled_words
from pytest_mailwoman.registers.cleaning import UnusableRecordError, clean_record
from pytest_mailwoman.registers.records import REGISTER_FIELDS, RegisterRecord
from pytest_mailwoman.registers.rendering import load_address_layouts, render_address


def make_address(code, **fields):
    return clean_record(RegisterRecord(**dict.fromkeys(REGISTER_FIELDS, "") | {"locality": "Town"} | fields), code)


@pytest.mark.parametrize(
    ("country", "fields", "text"),
    [
        ("US", {"line": "12 Mill Ln Ste 4", "region": "Vermont", "postcode": "5672"}, "12 Mill Ln Ste 4, Town, VT 05672"),
        ("US", {"line": "12 POOR FARM Road", "unit": "PO Box 7", "region": "Lamoille"}, "12 POOR FARM ROAD, PO Box 7, Town"),
        ("GB", {"line": "12 Mill Lane", "unit": "Flat 2", "region": "Kent", "postcode": "ME1 1AA"}, "Flat 2, 12 Mill Lane, Town, ME1 1AA"),
        ("DE", {"line": "Berliner Str. 5a", "region": "Bayern", "postcode": "80331"}, "Berliner Str. 5a, 80331 Town"),
        ("DE", {"line": "Fu\u0308rther\u00a0Weg ５", "postcode": "１０１１７"}, "Fürther Weg 5, 10117 Town"),
        ("ES", {"line": "Calle Real, 7", "postcode": "8002"}, "Calle Real, 7, 08002 Town"),
        ("IT", {"line": "Via Roma 3", "region": "Milano", "postcode": "20100"}, "Via Roma 3, 20100 Town MI"),
        ("FR", {"line": "8 bis, rue Haute", "locality": "Lyon Cedex 07", "postcode": "69364"}, "8 bis rue Haute, 69364 Lyon Cedex 07"),
        *(("FR", {"street": "Rue Haute", "house_number": number}, "1082 Rue Haute, Town") for number in ("1,082", "1.082", "1 082", "1082.0")),
        ("NL", {"street": "Postbus", "house_number": "53", "postcode": "4310 AB"}, "Postbus 53, 4310 AB Town"),
        ("HU", {"street": "Fő utca", "house_number": "3", "postcode": "1011"}, "1011 Town, Fő utca 3."),
    ],
)  # fmt: skip
def test_render_address_follows_country_layout(country, fields, text):
    assert render_address(make_address(country, **fields)).raw == text


@pytest.mark.parametrize(
    ("country", "line", "number", "street"),
    [
        ("US", "150 W 2nd St", "150", "W 2nd St"),
        ("US", "4 Vermont Route 100", "4", "Vermont Route 100"),
        ("US", "9 Ontario Road Northwest", "9", "Ontario Road Northwest"),
        ("AT", "Landstraße 101-103", "101-103", "Landstraße"),
        ("DK", "Markvej 95 A", "95 A", "Markvej"),
    ],
)
def test_clean_record_splits_unambiguous_line(country, line, number, street):
    address = make_address(country, line=line)
    assert (address.house_number, address.street) == (number, street)


@pytest.mark.parametrize(
    ("country", "line"),
    [
        ("US", "Main Street 5"), ("US", "12 B Mill Lane"), ("US", "12 1/2 Mill Lane"), ("US", "Route 100"),
        ("GB", "68 Holly House Mill Row"), ("GB", "114 Science Drive Milton Park"), ("AU", "4/27 Beach Road"),
        ("DE", "Straße 48"), ("DE", "An der B 27"), ("DE", "Bundesstraße 5"), ("DE", "Am Markt Haus 3"),
        ("ES", "Carretera de Soria km 4"), ("IT", "Via Roma 92100"), ("PL", "Długa 5/3"), ("BE", "12 Rue Haute"),
    ],
)  # fmt: skip
def test_clean_record_rejects_ambiguous_line(country, line):
    with pytest.raises(UnusableRecordError, match="cannot be split"):
        make_address(country, line=line)


NAMES = st.text("abßİıÉø'. -", min_size=1, max_size=12)


@settings(max_examples=300, derandomize=True)
@given(
    st.sampled_from(sorted(load_address_layouts())),
    NAMES,
    NAMES,
    st.sampled_from(["", "4B", "#2", "Apt 3"]),
    st.integers(),
)
def test_rendered_spans_match_fields(country, street, locality, unit, seed):
    try:
        address = make_address(
            country, house_number="12", street=street, locality=locality, unit=unit, postcode="12345"
        )
    except UnusableRecordError:
        return
    row = render_address(address, Random(seed))
    components = row.gold.components(row.raw)
    assert [tokenize_text(components[tag]) for tag in ("house_number", "street", "locality")] == [
        ["12"],
        tokenize_text(street),
        tokenize_text(locality),
    ]
    assert ("unit" in components, row.stated("postcode")) == (bool(unit), "12345")
    assert not find_unlabelled_words(row)
    assert all(value == value.strip() and value[0] not in "#'" for value in components.values())
    assert row.raw == row.raw.strip(" ,") and "  " not in row.raw


def test_render_address_samples_every_variant():
    address = make_address("DE", line="Am Markt 3", locality="Fürth", postcode="90762")
    texts = {render_address(address, Random(seed)).raw for seed in range(300)}
    assert texts >= {
        *("Am Markt 3, 90762 Fürth", "AM MARKT 3, 90762 FÜRTH", "am markt 3, 90762 fürth", "Am Markt 3 90762 Fürth"),
        *("Am Markt 3\n90762 Fürth", "Am Markt 3, Fürth"),
        *(f"Am Markt 3, 90762 Fürth, {name}" for name in ("Germany", "Deutschland", "DE")),
    }
