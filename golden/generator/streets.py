"""Street names by country, cleaned to follow that country's conventions."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

from golden.generator.package_data import (
    load_cities,
    load_communes,
    load_personal_names,
    load_street_names,
    load_us_states,
)
from golden.generator.towns import load_towns
from pytest_mailwoman.base.text import strip_accents

LOCALE_BY_COUNTRY = {"US": "en", "GB": "en-gb", "AU": "en-au"}

_ENGLISH_STREET_PATTERN = (
    r"(?!Bally|Drum|Derry|Kil)[A-Z][a-z]+"
    r"(ton|wood|field|ley|ford|hill|dale|brook|view|ham|bury|side|mount|land|well)"
)
_GERMAN_STREET_PATTERN = r"(?!Kolonie|Straße)\D*(?i:straße|weg|allee|platz|damm|ring|ufer|gasse)|(Am|An der|Im) \w+"
_SPANISH_STREET_PATTERN = (
    r"(Calle|Plaza|Camino|Carretera|Avenida|Travesía|Paseo) (?!Falangista|General)[^\W\d]+( [^\W\d]+){0,3}"
)
_NORWEGIAN_STREET_PATTERN = r"\w+(veien|gata|bakken|stien|svingen|lia|faret|kroken|åsen)|\w+ (terrasse|allé|vei|gate)"


class StreetName(NamedTuple):
    name: str
    needs_street_type: bool = True


@cache
def load_streets(country: str) -> list[StreetName]:
    return _STREET_LOADERS[country]()


def get_locale(country: str) -> str:
    return LOCALE_BY_COUNTRY.get(country, country.lower())


def list_place_named_streets(country: str) -> list[StreetName]:
    """Return streets named after a place, uninflected. Countries whose language inflects the name have none."""
    names = {town.name for town in load_towns(country) if " " not in town.name}
    if country in ("US", "GB", "AU"):
        names |= {place["name"] for place in load_cities("GB") if place["name"].isalpha()}
    if country == "US":
        names |= {state for state in load_us_states().values() if not re.match("North|South|West|Dis", state)}
    elif country == "FR":
        names = {f"d'{name}" if name[0] in "AEÉIOU" else f"de {name}" for name in names}
    elif country == "ES":
        names = {f"de {name}" for name in names}
    return [StreetName(name) for name in sorted(names)] if country in ("US", "GB", "AU", "FR", "ES", "IT") else []


def _find_matching_streets(locale: str, pattern: str, needs_street_type: bool = True) -> list[StreetName]:
    return [StreetName(name, needs_street_type) for name in load_street_names(locale) if re.fullmatch(pattern, name)]


def _load_north_american_streets() -> list[StreetName]:
    pattern = r"(?!Mc|North|South|East|West|The )[A-Z][a-z]{2,}( (?!Way|Lane|Park|Street|Ave)[A-Z][a-z]{3,})?"
    return sorted({*_find_matching_streets("en", pattern), *_find_matching_streets("en-ca", pattern)})


def _load_british_streets() -> list[StreetName]:
    """Return English-style names from three locales, because mimesis's `en-gb` streets are mostly Northern Irish."""
    surnames = set(load_personal_names("en"))
    names = {*load_street_names("en-gb"), *load_street_names("en-ca"), *load_street_names("en")}
    english = {name for name in names if re.fullmatch(_ENGLISH_STREET_PATTERN, name) or name in surnames}
    return [StreetName(name) for name in sorted(english) if not name.startswith("Mc")]


def _load_french_streets() -> list[StreetName]:
    """Fix the particles in mimesis's names (`De L Eglise`), and restore accents from commune and first names."""
    reference_names = [commune["nom"] for commune in load_communes()] + load_personal_names("fr", "names")
    word_counts = Counter(re.findall(r"\w{3,}", " ".join(reference_names)))
    accented = {strip_accents(word): word for word, _ in reversed(word_counts.most_common())}
    names = set()
    pattern = r"(?!(Rue|Res|Le|La|Les|Lot|Zone|Impasse|Route|Chem|Chemin|Communal) )[A-Za-z ]{4,26}"
    for name, _ in _find_matching_streets("fr", pattern):
        name = re.sub(r"\b(De|Du|Des|La|Le|Les|Et|Aux?) ", lambda particle: particle[0].lower(), name)
        name = re.sub(r"\b([DL]) ", lambda elided: f"{elided[1].lower()}'", name)
        name = re.sub(r"\w+", lambda word: accented.get(word[0], word[0]), name)
        names.add(re.sub(r"\b(Sainte?) ", r"\1-", name))
    return [StreetName(name) for name in sorted(names)]


def _load_spanish_streets() -> list[StreetName]:
    """Return mimesis's streets, which are too few, plus streets named after synthetic people."""
    first_names = [name for name in load_personal_names("es", "names") if name.isalpha() and name.istitle()]
    pairs = list(product(first_names, load_personal_names("es")))
    people = [StreetName(" ".join(pair)) for pair in pairs[:: len(pairs) // 700]]
    return _find_matching_streets("es", _SPANISH_STREET_PATTERN, needs_street_type=False) + people


def _load_italian_streets() -> list[StreetName]:
    names = _find_matching_streets("it", r"[^\W\d]{4,}( [^\W\d]{2,}){0,2}")
    return [StreetName(re.sub(r" (Da|Di|Del|Della|Dei)\b", lambda match: match[0].lower(), name)) for name, _ in names]


_STREET_LOADERS: dict[str, Callable[[], list[StreetName]]] = {
    "US": _load_north_american_streets,
    "FR": _load_french_streets,
    "DE": lambda: _find_matching_streets("de", _GERMAN_STREET_PATTERN, needs_street_type=False),
    "GB": _load_british_streets,
    "NL": lambda: _find_matching_streets("nl", r"[^\W\d]{4,}([ -][^\W\d]+){0,3}", needs_street_type=False),
    "ES": _load_spanish_streets,
    "IT": _load_italian_streets,
    "NO": lambda: (
        _find_matching_streets("no", _NORWEGIAN_STREET_PATTERN, needs_street_type=False)
        + _find_matching_streets("no", r"(\w{2,} ){0,2}\w+s(?<!ås)(?<!ass)")
    ),
    "AU": _load_british_streets,
    "PL": lambda: _find_matching_streets("pl", r"\w+(a|ego|ów)"),
}
