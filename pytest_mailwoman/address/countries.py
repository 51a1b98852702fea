"""Countries and their regions, from ISO 3166. `normalization` decides whether two names match."""

import gettext
import re
from functools import cache, lru_cache
from pathlib import Path

import pycountry

NO_COUNTRY = "ZZ"
"""Mailwoman's country code for a row without a country."""

_COUNTRY_CODE_ALIASES = {"UK": "GB", "EL": "GR"}
_NON_ISO_COUNTRIES = {"XK": "Kosovo"}
_COUNTRY_NAME_ALIASES = {
    "GB": ("UK", "Great Britain", "England", "Scotland", "Wales", "Northern Ireland"),
    "NL": ("Holland", "The Netherlands"),
    "KR": ("Korea",),
    "RU": ("Russia", "Россия"),
    "TR": ("Turkey",),
}
_REGION_NAME_ALIASES = {
    "DE-HE": ("Hesse",),
    "DE-NI": ("Lower Saxony",),
    "DE-NW": ("North Rhine-Westphalia", "NRW"),
    "DE-RP": ("Rhineland-Palatinate",),
    "DE-SN": ("Saxony",),
    "DE-ST": ("Saxony-Anhalt",),
    "DE-TH": ("Thuringia",),
}
# The Census Bureau's files identify a state by its FIPS code: its 1-based index in this list.
_STATES_IN_FIPS_ORDER = (
    "AL AK - AZ AR CA - CO CT DE DC FL GA - HI ID IL IN IA KS KY LA ME MD MA MI MN MS MO MT NE NV NH NJ NM "
    "NY NC ND OH OK OR PA - RI SC SD TN TX UT VT VA - WA WV WI WY"
)
_FIPS_CODES = {f"US-{state}": f"{number:02}" for number, state in enumerate(_STATES_IN_FIPS_ORDER.split(), 1)}
_FIPS_CODES["US-PR"] = "72"


@lru_cache(maxsize=1024)
def parse_country_code(code: str | None) -> str:
    """Return the two-letter ISO code for `code`, or raise `ValueError`. `UK` gives `GB`, and `EL` gives `GR`."""
    if not code:
        raise ValueError(
            "the row has no `country`. Add one, or give one for the whole file (`--country`, or "
            "`collection.country` in the spec)."
        )
    alpha_2 = code.strip().upper()
    alpha_2 = _COUNTRY_CODE_ALIASES.get(alpha_2, alpha_2)
    if alpha_2 in _NON_ISO_COUNTRIES or pycountry.countries.get(alpha_2=alpha_2):
        return alpha_2
    try:
        country = pycountry.countries.lookup(alpha_2)
    except LookupError:
        raise ValueError(f"{code!r} is not a country code. Use two letters, such as US or NO.") from None
    raise ValueError(f"{code!r} is not a country code. For {country.name}, write {country.alpha_2}.")


@cache
def get_country_names(code: str) -> frozenset[str]:
    """Return the codes of the country `code`, and its names in every language."""
    country = pycountry.countries.get(alpha_2=code)
    if country is None:
        return frozenset({code, _NON_ISO_COUNTRIES.get(code, code)})
    english = {getattr(country, field, country.name) for field in ("name", "common_name", "official_name")}
    translated = {language.gettext(name) for language in _load_country_translations() for name in english}
    return frozenset({code, country.alpha_3, *english, *translated, *_COUNTRY_NAME_ALIASES.get(code, ())})


@cache
def list_region_names(country: str) -> list[list[str]]:
    """Return a list for each region of `country`: its primary name, followed by its aliases and codes."""
    english = gettext.translation("iso3166-2", pycountry.LOCALES_DIR, ["en"], fallback=True)
    regions = []
    subdivisions = pycountry.subdivisions.get(country_code=country)  # type: ignore[no-untyped-call]
    for region in sorted(subdivisions or (), key=lambda subdivision: subdivision.code):
        name, *aliases = filter(None, re.split(r"\s*[\[\]]\s*", region.name))  # as in `Girona [Gerona]`
        short_name, _, title = name.partition(", ")  # as in `Madrid, Comunidad de`
        names = [short_name, f"{title} {short_name}".strip(), *aliases, english.gettext(region.name), region.code]
        if (letters := region.code.partition("-")[2]).isalpha():  # a bare number is ambiguous
            names.append(letters)
        if region.code in _FIPS_CODES:
            names.append(_FIPS_CODES[region.code])
        regions.append([*names, *_REGION_NAME_ALIASES.get(region.code, ())])
    return regions


@cache
def _load_country_translations() -> list[gettext.NullTranslations]:
    languages = [path.name for path in Path(pycountry.LOCALES_DIR).iterdir()]
    return [gettext.translation("iso3166-1", pycountry.LOCALES_DIR, [name], fallback=True) for name in languages]
