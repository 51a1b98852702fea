"""Clean a register record into address components, or raise `UnusableRecordError` if its labels are uncertain."""

import re
import unicodedata
from functools import cache, lru_cache

import pycountry
import regex

from pytest_mailwoman.address.countries import get_country_names, parse_country_code
from pytest_mailwoman.address.normalization import normalize_text, tokenize_text
from pytest_mailwoman.registers.records import NULL_VALUES, RegisterAddress, RegisterRecord
from pytest_mailwoman.registers.rendering import load_address_layouts

_CACHE_SIZE = 1 << 15
_MAX_FIELD_LENGTH = 100
_NORMALIZATION_TABLE = str.maketrans("０１２３４５６７８９", "0123456789", "\u00ad\u200b\u200e\u200f\ufeff")

_NUMBER_SUFFIX_PATTERN = r"(?: ?(?:bis|ter|quater)| ?[^\W\d_])"
_HOUSE_NUMBER_PATTERN = re.compile(
    r"[A-Z]?\d{1,6}(?:[ /-]{0,3}(?:\d{1,4}|bis|ter|quater|[^\W\d_](?![^\W\d_]))){0,3}", re.I
)
_NUMBER_LAST_PATTERN = re.compile(
    rf"(?P<street>[^\d,]+?),? (?P<number>\d{{1,4}}{_NUMBER_SUFFIX_PATTERN}?(?:-\d{{1,4}})?)", re.I
)
_NUMBER_FIRST_PATTERN = re.compile(
    r"(?P<number>\d{1,5}[a-z]?(?:-\d{1,5})?(?: (?:bis|ter))?),? (?P<street>(?:[^\d,]|\d+(?:st|nd|rd|th)\b)+"
    r"|(?:[a-z.]+ ){0,2}(?:route|rte|rt|highway|hwy|county (?:road|rd)) \d+[a-z]?(?: [nsew])?)",
    re.I,
)
_TRAILING_UNIT_PATTERN = re.compile(
    r"(.+?),? ((?:(?:apt|apartment|ste|suite|unit)\.? #?|# ?)(?:[a-z]?-?\d[\w-]*|[a-z]))", re.I
)
_PO_BOX_PATTERN = re.compile(
    r"(?:p\.? ?o\.? ?box|box|post office box|locked bag|postbus|postfach|postboks|pósthólf|b\.?p\.?|"
    r"boîte postale|apartado(?: de correos)?|casella postale|caixa postal)\.? ?\d[\d ]*",
    re.I,
)
# A line with one of these words contains more than a street and a number, or its number is not a house number.
_NON_STREET_WORDS = frozenset(
    tokenize_text(
        "km nr no n num numero snc sn lot lote parcela piso planta local nave bloque edificio poligono "
        "campus building bldg batiment bat gebäude haus floor level etage suite ste unit apt shop box bp cs "
        "postfach postbus apartado cedex corner cnr esquina esq ecke"
    )
)
_NUMBERED_ROAD_WORDS = frozenset(
    tokenize_text("route ruta rn rp ss sp sr statale provinciale nacional bundesstraße highway")
)
_NUMBERED_STREET_WORDS = frozenset(tokenize_text("straße str weg calle avenida carrera rua via"))  # as in `Straße 48`
_TEXT_AFTER_STREET_PATTERN = re.compile(
    r" (?:street|road|rd|drive|avenue|ave|lane|house) (?!(?:north|south)?(?:east|west)?$|[nsew]{1,2}$|\d)"
)
_INVALID_PUNCTUATION_PATTERN = re.compile(r"[,;:|()\[\]{}<>\"&@#=?\ufffd]|\s[-–/]|/\s|^[^\w']|[-/]$")
_PARTIAL_UPPERCASE_PATTERN = re.compile(r"[A-Z]{4}.* [A-Z][a-z]+$")  # as in `POOR FARM Road`, which nobody types
_REDUNDANT_NUMBER_SIGN_PATTERN = re.compile(r"^#(?=[A-Za-z]{2,} )")  # as in `#STE 8`
_UNSPACED_SCRIPT_PATTERN = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")
_CEDEX_PATTERN = re.compile(r"(.+?) (c[eé]dex(?: \d{1,2})?)", re.I)
_ARRONDISSEMENT_PATTERN = re.compile(r"(?<=\w) \d{1,2}(?:er|e) arrondissement$", re.I)
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"(?<=\d)(?:[,.](?=\d{3}$)| (?=0\d\d$))")  # as a spreadsheet writes 1082
_PLACEHOLDER_HOUSE_NUMBERS = frozenset({"0", "99999"})
_POSTCODE_DIGITS = dict.fromkeys(("US", "FR", "DE", "IT", "ES", "FI", "EE", "MX"), 5) | {"NO": 4, "AU": 4}
_POSTCODE_PATTERN = re.compile(r"(?=.*\d)[A-Z\d]{1,8}(?:[ -][A-Z\d]{1,5})?", re.I)


class UnusableRecordError(Exception):
    """A record cannot be labelled. The message completes a summary line: "120 records with <message>"."""


def clean_record(record: RegisterRecord, country: str) -> RegisterAddress:
    """Return the record's cleaned components. Raise `UnusableRecordError` if any label would be uncertain."""
    if country not in load_address_layouts():
        raise UnusableRecordError("a country whose layout is not known")
    number, street, unit, po_box = _parse_delivery_fields(record, country)
    locality, cedex = _clean_locality(record.locality)
    region, postcode = _clean_field(record.region), _clean_postcode(record.postcode, country)
    return RegisterAddress(
        country, number, street, unit, po_box, locality, cedex, region, postcode, record.lat, record.lon
    )


@lru_cache(maxsize=1024)
def resolve_country_code(value: str) -> str:
    """Return the code for a country code or name, empty if `value` is blank. Raise `UnusableRecordError` if unknown."""
    if not (name := _clean_field(value)):
        return ""
    try:
        return parse_country_code(name)
    except ValueError:
        if code := _build_country_lookup().get(normalize_text(name)):
            return code
    raise UnusableRecordError("a country that is not known")


@cache
def _build_country_lookup() -> dict[str, str]:
    """Map each normalized country name that is unambiguous to its code."""
    codes_by_name: dict[str, set[str]] = {}
    for country in pycountry.countries:
        for name in get_country_names(country.alpha_2):
            codes_by_name.setdefault(normalize_text(name), set()).add(country.alpha_2)
    return {name: matches.pop() for name, matches in codes_by_name.items() if len(matches) == 1}


def _parse_delivery_fields(record: RegisterRecord, country: str) -> tuple[str, str, str, str]:
    """Return the house number, the street, the unit and the PO box."""
    unit, po_box = _clean_unit_and_po_box(record.unit, record.po_box)
    if record.street:
        number, street = _clean_field(record.house_number), _clean_field(record.street)
        if _is_po_box_prefix(street):
            return "", "", "", f"{street} {number}".strip()
        if street:
            return _clean_house_number(number), _clean_street(street), unit, po_box
    if not (line := _clean_field(record.line)):
        if po_box:
            return "", "", "", po_box
        raise UnusableRecordError("no street")
    if _PO_BOX_PATTERN.fullmatch(line):
        return "", "", "", line
    if not unit and (match := _TRAILING_UNIT_PATTERN.fullmatch(line)):
        line, unit = match.groups()
    return *split_street_line(line, country), unit, po_box


def split_street_line(line: str, country: str) -> tuple[str, str]:
    """Return the house number and the street. Raise `UnusableRecordError` unless `line` is exactly those two."""
    is_number_first = load_address_layouts()[country].is_number_first
    if match := (_NUMBER_FIRST_PATTERN if is_number_first else _NUMBER_LAST_PATTERN).fullmatch(line):
        if _is_bare_street_name(match["street"], is_number_first):
            return _clean_house_number(match["number"]), _clean_street(match["street"])
    elif not any(map(str.isdigit, line)):
        raise UnusableRecordError("no house number")
    raise UnusableRecordError("a line that cannot be split with certainty")


@lru_cache(maxsize=_CACHE_SIZE)
def _is_bare_street_name(street: str, is_number_first: bool) -> bool:
    """Return whether `street` is only a street name, so that the adjacent number must be a house number."""
    tokens = tokenize_text(street)
    if not 0 < len(tokens) <= 6 or not _NON_STREET_WORDS.isdisjoint(tokens):
        return False
    if not is_number_first:
        is_numbered = tokens[-1] in _NUMBERED_ROAD_WORDS or " ".join(tokens) in _NUMBERED_STREET_WORDS
        return len(tokens[-1]) > 2 and not is_numbered
    if len(tokens[0]) == 1 and tokens[0].isalpha() and tokens[0] not in "nsew":
        return False  # in `12 B Mill Lane`, the letter may belong to the house number
    return not _TEXT_AFTER_STREET_PATTERN.search(" ".join(tokens))


@lru_cache(maxsize=_CACHE_SIZE)
def _clean_field(value: str) -> str:
    """Normalize Unicode and whitespace, and blank a null marker. Reject an overlong or unprintable `value`."""
    if not value.isascii():
        value = unicodedata.normalize("NFC", value).translate(_NORMALIZATION_TABLE)
    cleaned = " ".join(value.split())
    if len(cleaned) > _MAX_FIELD_LENGTH or not cleaned.isprintable():
        raise UnusableRecordError("a field that is too long, or is not text")
    return "" if cleaned.lower() in NULL_VALUES else cleaned


@lru_cache(maxsize=_CACHE_SIZE)
def _clean_house_number(value: str) -> str:
    number = _THOUSANDS_SEPARATOR_PATTERN.sub("", value.removesuffix(".0"))
    if not number or number in _PLACEHOLDER_HOUSE_NUMBERS:
        raise UnusableRecordError("no house number")
    if not _HOUSE_NUMBER_PATTERN.fullmatch(number):
        raise UnusableRecordError("a house number that is not one")
    return number


@lru_cache(maxsize=_CACHE_SIZE)
def _is_po_box_prefix(street: str) -> bool:
    return bool(_PO_BOX_PATTERN.fullmatch(f"{street} 1"))


@lru_cache(maxsize=_CACHE_SIZE)
def _clean_street(street: str) -> str:
    if _INVALID_PUNCTUATION_PATTERN.search(street) or not any(map(str.isalpha, street)):
        raise UnusableRecordError("more or less than a street in the street's field")
    if _UNSPACED_SCRIPT_PATTERN.search(street):
        raise UnusableRecordError("a script that is written without spaces")
    return street.upper() if _PARTIAL_UPPERCASE_PATTERN.search(street) else street


@lru_cache(maxsize=_CACHE_SIZE)
def _clean_unit_and_po_box(raw_unit: str, raw_po_box: str) -> tuple[str, str]:
    unit, po_box = _REDUNDANT_NUMBER_SIGN_PATTERN.sub("", _clean_field(raw_unit)), _clean_field(raw_po_box)
    if not po_box and _PO_BOX_PATTERN.fullmatch(unit):
        return "", unit
    if po_box and not _PO_BOX_PATTERN.fullmatch(po_box):
        raise UnusableRecordError("a box without the words that say so")
    tokens = tokenize_text(unit)
    has_unit_id = len(tokens) <= 4 and any(word.isdigit() or len(word) == 1 for word in tokens)
    is_street_line = len(tokens) > 2 and tokens[0].isdigit() and len(tokens[1]) > 2
    has_invalid_punctuation = _INVALID_PUNCTUATION_PATTERN.search(unit.replace("#", "").strip())
    if unit and (not has_unit_id or is_street_line or has_invalid_punctuation):
        raise UnusableRecordError("a second line that is no unit")
    return unit, po_box


@lru_cache(maxsize=_CACHE_SIZE)
def _clean_locality(value: str) -> tuple[str, str]:
    """Return the locality and its CEDEX. A code is rejected as a locality."""
    locality, cedex = _ARRONDISSEMENT_PATTERN.sub("", _clean_field(value)), ""
    if match := _CEDEX_PATTERN.fullmatch(locality):
        locality, cedex = match.groups()
    if not any(map(str.isalpha, locality)):
        raise UnusableRecordError("no town")
    if _INVALID_PUNCTUATION_PATTERN.search(locality) or any(map(str.isdigit, locality)):
        raise UnusableRecordError("more than a town in the town's field")
    return locality, cedex


@lru_cache(maxsize=_CACHE_SIZE)
def _clean_postcode(value: str, country: str) -> str:
    """Return the postcode, restoring leading zeros that a spreadsheet dropped and removing a `.0` that it added."""
    postcode = _clean_field(value).removesuffix(".0")
    if not postcode.strip("0"):
        return ""
    if not _POSTCODE_PATTERN.fullmatch(postcode):
        raise UnusableRecordError("a postcode that is not one")
    return postcode.zfill(_POSTCODE_DIGITS.get(country, 0)) if postcode.isdigit() else postcode
