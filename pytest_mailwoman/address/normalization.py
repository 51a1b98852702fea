"""Normalize text, street names, place names and regions into keys. Two values match if they share a key.

A value can have several keys: `München` is both `Munchen` and `Muenchen`. Grouping, audits, leak detection,
selectors and the gazetteer depend on these rules. Scoring does not, since it needs a far closer match.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache

import numpy as np
import regex
from anyascii import anyascii

from pytest_mailwoman.address.countries import list_region_names
from pytest_mailwoman.base.arrays import RaggedArray, to_object_array

StringTuple = tuple[str, ...]

_ENGLISH_ABBREVIATIONS = {
    "Avenue": "Ave",
    "Boulevard": "Blvd",
    "Court": "Ct",
    "Drive": "Dr",
    "Highway": "Hwy",
    "Lane": "Ln",
    "Parkway": "Pkwy",
    "Place": "Pl",
    "Road": "Rd",
    "Square": "Sq",
    "Street": "St",
    "Terrace": "Ter",
}
_DIRECTIONAL_ABBREVIATIONS = {
    "North": "N",
    "South": "S",
    "East": "E",
    "West": "W",
    "Northeast": "NE",
    "Northwest": "NW",
    "Southeast": "SE",
    "Southwest": "SW",
}
_FRENCH_ABBREVIATIONS = {
    "Avenue": "Av",
    "Boulevard": "Bd",
    "Chemin": "Chem",
    "Impasse": "Imp",
    "Place": "Pl",
    "Route": "Rte",
}
_GERMAN_ABBREVIATIONS = {"Straße": "Str", "Strasse": "Str", "Platz": "Pl"}
_PORTUGUESE_ABBREVIATIONS = {"Avenida": "Av", "Travessa": "Tv"}

STREET_ABBREVIATIONS: dict[str, dict[str, str]] = {
    **dict.fromkeys(("US", "CA"), _ENGLISH_ABBREVIATIONS | _DIRECTIONAL_ABBREVIATIONS),
    **dict.fromkeys(("GB", "IE", "AU", "NZ"), _ENGLISH_ABBREVIATIONS),
    **dict.fromkeys(("FR", "BE", "LU"), _FRENCH_ABBREVIATIONS),
    **dict.fromkeys(("DE", "AT", "CH"), _GERMAN_ABBREVIATIONS),
    "ES": {"Avenida": "Avda", "Carretera": "Ctra", "Plaza": "Pza"},
    "IT": {"Corso": "C.so", "Piazza": "P.za", "Viale": "V.le"},
    "PL": {"ulica": "ul", "aleja": "al", "plac": "pl"},
    **dict.fromkeys(("PT", "BR"), _PORTUGUESE_ABBREVIATIONS),
}

STREET_SUFFIX_ABBREVIATIONS: dict[str, dict[str, str]] = {
    **{country: {"straße": "str.", "strasse": "str."} for country in ("DE", "AT", "CH")},
    "NL": {"straat": "str."},
    "NO": {"veien": "vn.", "vegen": "vn.", "gata": "gt.", "gaten": "gt."},
}
"""For languages that append the street type to the name."""

TOKEN_SYNONYMS = (
    *("saint st", "sainte ste", "mount mt", "fort ft", "avenue av ave aven avda", "boulevard boul blv"),
    *("crescent cres cr", "circle cir", "close cl", "trail trl", "way wy", "alley aly", "grove gr"),
    *("gardens gdns", "parade pde", "terrace tce terr", "rue r", "allee all", "chemin ch", "quai qu"),
    *("calle c", "piazza pza", "via v", "ulitsa ul", "улица ул"),
    *("sokak sokagi sok sk", "caddesi cadde cad cd"),
)
"""Further sets of equivalent tokens. They are used to match addresses, and no transform generates them."""

SUFFIX_SYNONYMS = {"vei": "vn", "veg": "vn", "gate": "gt", "gatan": "gt", "gade": "gt", "platz": "pl"}


_ASCII_TOKEN_PATTERN = re.compile("[a-z]+|[0-9]+")
# These scripts are written with or without spaces, so each of their characters is a token.
_UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_TOKEN_PATTERN = regex.compile(
    rf"[0-9]+|{_UNSPACED_SCRIPTS}\p{{M}}*|[[\p{{L}}\p{{M}}]--{_UNSPACED_SCRIPTS}--[ー]]+", regex.VERSION1
)
# Accents, the optional vowel points of Hebrew and Arabic, and invisible marks. Other vowel signs stay.
_OPTIONAL_MARK_PATTERN = regex.compile(r"[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c2\u0640\u064b-\u0652\p{Cf}]")
_NON_ASCII_LATIN_OR_DIGIT_PATTERN = regex.compile(r"[[\p{Latin}\p{Nd}]--[\x00-\x7f]]", regex.VERSION1)
_SPACE_BETWEEN_DIGITS_PATTERN = re.compile(r" (?=\d)(?<=\d )")  # a leading literal is faster to search for
_LETTER_TRANSLITERATIONS = {"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"}
_PLACE_NAME_EXPANSIONS = {"st": "saint", "ste": "sainte", "mt": "mount", "ft": "fort"}
_PLACE_ABBREVIATION_PATTERN = re.compile(f" ({'|'.join(_PLACE_NAME_EXPANSIONS)})(?= )")
_TOWN_TAGS = frozenset({"locality", "municipality"})
PLACE_TAGS = _TOWN_TAGS | {"postcode"}

_ASCII_CHARACTERS = bytes(range(128)).decode()
# Tables for `bytes.translate`. 0xff never occurs in UTF-8, so it can separate texts.
_BYTE_FOLDING_TABLE = re.sub("[^a-z0-9]", " ", _ASCII_CHARACTERS.lower()).encode() + bytes(range(128, 255)) + b"|"
_BYTE_CLASS_TABLE = bytes(1 if char.isalpha() else 2 if char.isdigit() else 0 for char in _ASCII_CHARACTERS)
_BYTE_CLASS_TABLE += bytes(128)


def tokenize_text(text: str) -> list[str]:
    """Split `text` into words and numbers, without case, accents or punctuation. `12A` gives `12` and `a`."""
    if text.isascii():
        return _ASCII_TOKEN_PATTERN.findall(text.lower())
    unaccented = _OPTIONAL_MARK_PATTERN.sub("", unicodedata.normalize("NFKD", text).casefold())
    composed = unicodedata.normalize("NFC", unaccented)
    folded = _NON_ASCII_LATIN_OR_DIGIT_PATTERN.sub(lambda match: anyascii(match[0]).lower(), composed)
    return _TOKEN_PATTERN.findall(folded)


def normalize_text(text: str) -> str:
    """Join the tokens of `text` with spaces. A text without tokens is returned unchanged."""
    return " ".join(tokenize_text(text)) or text


def tokenize_variants(text: str) -> list[list[str]]:
    """Return the tokens of `text` and, if it has a letter such as `ü`, also those of its transliteration (`ue`)."""
    if text.isascii() or not (transliterated := _transliterate_letters(text)):
        return [tokenize_text(text)]
    return [tokenize_text(text), tokenize_text(transliterated)]


def normalize_tokens(text: str) -> list[StringTuple]:
    """Return `tokenize_variants` with street words abbreviated, so that `Lindenstraße` equals `Lindenstr.`."""
    return [tuple(map(_abbreviate_token, tokens)) for tokens in tokenize_variants(text)]


def _transliterate_letters(text: str) -> str | None:
    """Return lowercase `text` with `_LETTER_TRANSLITERATIONS` applied, or None if none applies."""
    composed = transliterated = unicodedata.normalize("NFC", text).lower()
    for letter, digraph in _LETTER_TRANSLITERATIONS.items():
        transliterated = transliterated.replace(letter, digraph)
    return None if transliterated == composed else transliterated


def _remove_token_spaces(text: str) -> str:
    """Remove the spaces between tokens. Numbers stay separated by `/`, since `8/47` is not `847`."""
    return _SPACE_BETWEEN_DIGITS_PATTERN.sub("/", text).replace(" ", "")


# Place names


@lru_cache(maxsize=1 << 16)
def compute_name_keys(name: str) -> StringTuple:
    """Return the keys of a town or region name, the untransliterated one first. St, Ste, Mt and Ft are expanded."""
    return tuple([_compute_name_key(" ".join(["", *tokens])) for tokens in tokenize_variants(name)])


def _compute_name_key(text: str) -> str:
    """Expand abbreviations and remove spaces. Every token in `text` must be preceded by a space."""
    return _PLACE_ABBREVIATION_PATTERN.sub(lambda match: _PLACE_NAME_EXPANSIONS[match[1]], text).replace(" ", "")


def list_name_variants(name: str) -> set[str]:
    """Return the spellings under which an external full-text index may store `name`."""
    abbreviations = {long: short for short, long in _PLACE_NAME_EXPANSIONS.items()}
    return {name} | {
        " ".join(replacements.get(token, token) for token in tokens)
        for tokens in tokenize_variants(name)
        for replacements in (_PLACE_NAME_EXPANSIONS, abbreviations)
    }


def canonicalize_region(name: str, country: str) -> str:
    """Return the region's ISO 3166 name (`Vermont` for `VT`, `vt.` or `US-VT`), or `name` if it is unknown."""
    name_by_key = _build_region_index(country)
    return next((name_by_key[key] for key in compute_name_keys(name) if key in name_by_key), name)


@lru_cache(maxsize=1 << 14)
def compute_region_keys(name: str, country: str) -> StringTuple:
    return compute_name_keys(canonicalize_region(name, country))


def normalize_postcode(postcode: str, country: str) -> str:
    """Return a postcode's key: `1187 LM` gives `1187lm`, and a ZIP+4 code gives its ZIP code."""
    return _truncate_zip_plus_four("".join(tokenize_text(postcode)), country)


def _truncate_zip_plus_four(key: str, country: str) -> str:
    return key[:5] if country == "US" and len(key) == 9 else key


def compute_component_keys(tag: str, value: str, country: str) -> StringTuple:
    """Return the keys of `value`, using the normalization for `tag`."""
    if tag == "postcode":
        return (normalize_postcode(value, country),)
    if tag == "region":
        return compute_region_keys(value, country)
    if tag in _TOWN_TAGS:
        return compute_name_keys(value)
    return tuple([_remove_token_spaces(" ".join(tokens)) for tokens in normalize_tokens(value)])


def is_same_component_value(tag: str, value: str, other: str, country: str = "") -> bool:
    """Return whether `value` and `other` share a key from `compute_component_keys`."""
    return not set(compute_component_keys(tag, value, country)).isdisjoint(compute_component_keys(tag, other, country))


# Batch operations


def normalize_texts(texts: Sequence[str], *, abbreviate: bool = True) -> RaggedArray:
    """Return `normalize_tokens` for each text if `abbreviate`, else `tokenize_variants`, joined by spaces."""
    transliterations = {
        index: transliterated
        for index, text in enumerate(texts)
        if not text.isascii() and (transliterated := _transliterate_letters(text))
    }
    joined = _join_pretokenized_texts([*texts, *transliterations.values()])
    fragments = joined.split()
    suffixes = tuple(suffix for suffix in _UNABBREVIATED_SUFFIXES if abbreviate and suffix in joined)
    replacements = dict(_CANONICAL_TOKENS if abbreviate else {})
    for fragment in set(fragments) if suffixes or not joined.isascii() else ():
        if fragment.endswith(suffixes) or not fragment.isascii():
            replacements[fragment] = _normalize_fragment(fragment, abbreviate)
    normalized = " ".join(filter(None, map(replacements.get, fragments, fragments, strict=True)))
    lines = to_object_array(map(str.strip, normalized.split("|")[:-1]))
    variants = RaggedArray(lines[len(texts) :], np.array(list(transliterations), np.intp), len(texts))
    return RaggedArray.from_scalars(lines[: len(texts)].tolist()) + variants


def remove_key_spaces(keys: RaggedArray) -> RaggedArray:
    return _apply_to_joined_values(_remove_token_spaces, keys)


def compute_street_line_keys(lines: Sequence[str]) -> RaggedArray:
    """Return `compute_component_keys` for each street or house number in `lines`."""
    return remove_key_spaces(normalize_texts(lines))


def compute_place_keys(places: RaggedArray, countries: Sequence[str]) -> RaggedArray:
    """Return the nonempty `compute_component_keys` of each address's towns and postcodes, given as (tag, value)."""
    pairs = places.values.tolist()
    is_postcode = np.array([tag == "postcode" for tag, _ in pairs], bool)
    normalized = normalize_texts([value for _, value in pairs], abbreviate=False)
    towns = _apply_to_joined_values(_compute_name_key, normalized.filter_rows(~is_postcode))
    postcodes = normalized.filter_rows(is_postcode).take_first()
    postcodes = _apply_to_joined_values(lambda text: text.replace(" ", ""), postcodes)
    postcode_countries = to_object_array(countries)[places.row_indices[postcodes.row_indices]]
    truncated = map(_truncate_zip_plus_four, postcodes.values, postcode_countries, strict=True)
    keys = (towns + postcodes.replace_values(truncated)).map_rows(places.row_indices, places.row_count)
    return keys[keys.values != ""]


def _apply_to_joined_values(function: Callable[[str], str], texts: RaggedArray) -> RaggedArray:
    """Apply `function` to all `texts` in one call, by joining them as lines that each start with a space."""
    lines = function("\n ".join(["", *texts.values.tolist()]))
    return texts.replace_values(lines.split("\n")[1:])


def _join_pretokenized_texts(texts: Sequence[str]) -> str:
    """Join `texts` with a `|` after each, and a space at every token boundary that ASCII characters determine.

    An all-ASCII fragment of the result is a token of `tokenize_text`.
    """
    joined = b" \xff ".join([*[text.encode("utf-8", "replace") for text in texts], b""]).translate(_BYTE_FOLDING_TABLE)
    classes = np.frombuffer(joined.translate(_BYTE_CLASS_TABLE), np.uint8)
    boundaries = np.flatnonzero(classes[1:] + classes[:-1] == 3) + 1  # between a letter (1) and a digit (2)
    return np.insert(np.frombuffer(joined, np.uint8), boundaries, ord(" ")).tobytes().decode()


@lru_cache(maxsize=1 << 16)
def _normalize_fragment(fragment: str, abbreviate: bool) -> str:
    return " ".join(map(_abbreviate_token, tokenize_text(fragment)) if abbreviate else tokenize_text(fragment))


@cache
def _build_region_index(country: str) -> dict[str, str]:
    """Map each key to its region's name. A primary name takes precedence over another region's code or alias."""
    regions = list_region_names(country)
    name_by_alias_key = {key: names[0] for names in regions for name in names for key in compute_name_keys(name)}
    return name_by_alias_key | {key: names[0] for names in regions for key in compute_name_keys(names[0])}


@lru_cache(maxsize=1 << 16)
def _abbreviate_token(token: str) -> str:
    """Return the canonical short form of `token`. It ignores the country, since a corpus row may have none."""
    for suffix, abbreviation in _SUFFIX_REPLACEMENTS if token.endswith(_UNABBREVIATED_SUFFIXES) else ():
        if token.endswith(suffix):
            token = token.removesuffix(suffix) + abbreviation
            break
    return _CANONICAL_TOKENS.get(token, token)


def _build_canonical_token_map(synonym_sets: Iterable[Sequence[str]]) -> dict[str, str]:
    """Map each token to its shortest synonym, merging the `synonym_sets` that overlap."""
    synonyms_by_token: dict[str, set[str]] = {}
    for synonyms in synonym_sets:
        tokens = ["".join(tokenize_text(token)) for token in synonyms]
        merged = {form for token in tokens for form in synonyms_by_token.get(token, {token})}
        synonyms_by_token |= dict.fromkeys(merged, merged)
    return {token: min(merged, key=lambda form: (len(form), form)) for token, merged in synonyms_by_token.items()}


_CANONICAL_TOKENS = _build_canonical_token_map(
    [*(pair for table in STREET_ABBREVIATIONS.values() for pair in table.items()), *map(str.split, TOKEN_SYNONYMS)]
)
_SUFFIX_REPLACEMENTS = sorted(
    {
        (tokenize_text(long)[0], tokenize_text(short)[0])
        for table in (*STREET_SUFFIX_ABBREVIATIONS.values(), SUFFIX_SYNONYMS)
        for long, short in table.items()
    }
)
_UNABBREVIATED_SUFFIXES = tuple(long for long, _ in _SUFFIX_REPLACEMENTS)
