import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.countries import parse_country_code
from pytest_mailwoman.address.location_keys import NormalizedTexts
from pytest_mailwoman.address.normalization import is_same_component_value


def is_same_address(first, second, country):
    first_keys, second_keys = NormalizedTexts([first, second], [(country,)] * 2).compute_all_keys().to_lists()
    return not set(first_keys).isdisjoint(second_keys)


@pytest.mark.parametrize(
    ("first", "second", "country"),
    [
        ("Storgata 1, Tromsø", "Storgata 1, Tromso", "NO"),
        ("Storgata 1, Tromsø", "Storgata 1, Tromsoe", "NO"),
        ("Długa 1, Łódź", "Dluga 1, Lodz", "PL"),
        ("Amselweg 1, München", "Amselweg 1, Muenchen", "DE"),
        ("Amselweg 1, München", "Amselweg 1, Munchen", "DE"),
        ("Gül Sokak 1, Aydın", "GÜL SK. 1, AYDIN", "TR"),
        ("Lindenstraße 4, Kiel", "Lindenstr. 4, Kiel", "DE"),
        ("12A Mill Lane", "12 A Mill Ln", "GB"),
        ("Dorpsweg 2, 1187LM", "Dorpsweg 2, 1187 LM", "NL"),
        ("東京都港区芝公園4-2-8", "東京都 港区 芝公園 ４－２－８", "JP"),
        ("Storgata 1, Oslo", "Storgata 1, Oslo, Norge", "NO"),
        ("7 Mill Ln, Stowe", "7 Mill Ln, Stowe, U.S.A.", "US"),
    ],
)
def test_spelling_variants_share_a_key(first, second, country):
    assert is_same_address(first, second, country)


@pytest.mark.parametrize(
    ("first", "second", "country"),
    [
        ("100 E 200 S, Provo", "200 E 100 S, Provo", "US"),
        ("3/12 Mill Lane", "12/3 Mill Lane", "AU"),
        ("8/47 Mill Lane", "847 Mill Lane", "AU"),
        ("5 कमल मार्ग", "5 कमाल मार्ग", "IN"),
        ("5 ถนนสีลม", "5 ถนนสาลม", "TH"),
        ("5 ถนนสีลม", "5 ถนนสุลม", "TH"),
    ],
)
def test_different_addresses_share_no_key(first, second, country):
    assert not is_same_address(first, second, country)


@pytest.mark.parametrize(
    ("tag", "first", "second", "country", "expected"),
    [
        ("locality", "St. Albans", "SAINT ALBANS", "US", True),
        ("locality", "Mc Lean", "McLean", "US", True),
        ("locality", "Ft Myers", "Fort-Myers", "US", True),
        ("locality", "Barre City", "Barre", "US", False),
        ("region", "MT", "Montana", "US", True),
        ("region", "MT", "Mount", "US", False),
        ("region", "US-VT", "vt.", "US", True),
        ("region", "Bavaria", "BY", "DE", True),
        ("region", "NSW", "New South Wales", "AU", True),
        ("postcode", "05672-1234", "05672", "US", True),
    ],
)
def test_is_same_component_value_matches_names_and_codes(tag, first, second, country, expected):
    assert is_same_component_value(tag, first, second, country) == expected


@given(st.text("abcdeøüßŁı 12,-", min_size=1, max_size=30).filter(lambda text: text.strip(" ,-")))
def test_keys_ignore_case_spacing_and_country(text):
    assert is_same_address(text, f"{text.upper().replace(' ', '  ')}, Germany", "DE")


def test_parse_country_code_normalizes_aliases_and_rejects_other_codes():
    assert [parse_country_code(code) for code in ("uk", "EL", "XK", " no ")] == ["GB", "GR", "XK", "NO"]
    for code in ("ZZ", "EU", "USA"):
        with pytest.raises(ValueError, match="is not a country code"):
            parse_country_code(code)
