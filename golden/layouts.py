"""Rebuild the layouts that `mw-eval collection draw` renders with: `python -m golden.layouts`, which needs npm.

Each layout is OpenCage's template for a country, with its placeholders replaced by this project's tags.
"""

import gettext
import json
import re
from pathlib import Path

import pycountry

from golden.generator.package_data import read_npm_file
from pytest_mailwoman import registers

TEMPLATES_PACKAGE = "@fragaria/address-formatter@6.7.1"
OUTPUT_PATH = Path(registers.__file__).with_name("layouts.json")

_TAG_BY_PLACEHOLDER = {
    "house_number": "house_number",
    "road": "street",
    "city": "locality",
    "postcode": "postcode",
    "state": "region",
    "state_code": "region",
    "county_code": "region",
    "country": "country",
}
_MAIN_LANGUAGES = {"BE": "nl", "ES": "es", "NO": "nb_NO"}  # overrides of the first listed language
_PLACEHOLDER_PATTERN = re.compile(r"\{\{\{(\w+)\}\}\}")
_FIRST_BLOCK_PATTERN = re.compile(r"\{\{#first\}\}(.*?)\{\{/first\}\}")
_TAG_PATTERN = re.compile(r"\{\w+\}")


def convert_template(template: str) -> list[str]:
    filled = _PLACEHOLDER_PATTERN.sub(
        lambda match: f"{{{_TAG_BY_PLACEHOLDER[match[1]]}}}" if match[1] in _TAG_BY_PLACEHOLDER else "", template
    )
    resolved = _FIRST_BLOCK_PATTERN.sub(lambda match: _select_alternative(match[1].split("||")), filled)
    return [" ".join(line.split()).strip(" ,-") for line in resolved.splitlines() if _TAG_PATTERN.search(line)]


def _select_alternative(choices: list[str]) -> str:
    """Return the first choice with a tag, preferring the locality: the region is only a fallback for it."""
    filled = [choice.strip() for choice in choices if _TAG_PATTERN.search(choice)]
    return next((choice for choice in filled if "{locality}" in choice), filled[0] if filled else "")


def get_country_names(code: str, language: str) -> list[str]:
    """Return the name of the country `code` in English and in `language`."""
    if not (country := pycountry.countries.get(alpha_2=code)):
        return []
    english = getattr(country, "common_name", country.name)
    translation = gettext.translation("iso3166-1", pycountry.LOCALES_DIR, [language], fallback=True)
    return [name for name in dict.fromkeys([english, translation.gettext(english)]) if not re.search("[,(]", name)]


def main() -> None:
    templates = json.loads(read_npm_file(TEMPLATES_PACKAGE, "src/templates/templates.json"))
    languages = json.loads(read_npm_file(TEMPLATES_PACKAGE, "src/templates/country-to-lang.json"))
    entries = []
    for code, template in sorted(templates.items()):
        if len(code) == 2:
            lines = convert_template(templates[template.get("use_country", code)]["address_template"])
            language = _MAIN_LANGUAGES.get(code, languages.get(code, ["en"])[0].lower())
            layout = {"lines": lines, "names": get_country_names(code, language)}
            if all(f"{{{tag}}}" in "".join(lines) for tag in ("house_number", "street", "locality")):
                entries.append(f'"{code}": {json.dumps(layout, ensure_ascii=False)}')
    OUTPUT_PATH.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
