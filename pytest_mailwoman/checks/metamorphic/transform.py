"""Define text transforms, and the built-in ones. A transform is a list of edits, so every offset maps exactly."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Literal, NamedTuple

import msgspec

from pytest_mailwoman.address.normalization import STREET_ABBREVIATIONS, STREET_SUFFIX_ABBREVIATIONS
from pytest_mailwoman.address.spans import STREET_TAGS, TAGS, Parse, Span
from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError, build_user_code_error
from pytest_mailwoman.base.text import strip_accents
from pytest_mailwoman.collection.features import classify_separators
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.evaluation.check import NO_HOOKS, Hooks

REPEAT_RELATION = "repeat"
"""The one relation that has no transform: the same text, inferred twice."""
TRANSFORMS_HOOK = "pytest_mailwoman_transforms"

_WORD_PATTERN = re.compile(r"[^\W\d_]+")
_ABBREVIATIONS_BY_COUNTRY = {
    country: {long.lower(): short for long, short in table.items()} for country, table in STREET_ABBREVIATIONS.items()
}
_STREET_TAGS = STREET_TAGS | {"intersection_a", "intersection_b"}
_COMBINING_MARKS = "\u0300-\u036f"
_SEPARATOR_CHARACTERS = ",;\n\r\t "
_SEPARATOR_BY_STYLE = {"commas": ", ", "lines": "\n", "none": " "}
_NEXT_DIGIT = str.maketrans("0123456789", "1234567891")
_UNIT_BEFORE_STREET = {"GB": "Flat 4", "IE": "Flat 4", "AU": "Unit 4", "NZ": "Unit 4", "FR": "Appartement 4"}
_UNIT_AFTER_STREET = {"US": "Apt 4", "CA": "Apt 4", "DE": "Wohnung 4", "ES": "piso 4", "IT": "interno 4"}
_COUNTRY_NAMES = {
    "AT": "Österreich",
    "AU": "Australia",
    "BE": "Belgium",
    "BR": "Brasil",
    "CA": "Canada",
    "CH": "Switzerland",
    "DE": "Deutschland",
    "ES": "España",
    "FR": "France",
    "GB": "United Kingdom",
    "IE": "Ireland",
    "IN": "India",
    "IT": "Italia",
    "LU": "Luxembourg",
    "NL": "Nederland",
    "NO": "Norge",
    "NZ": "New Zealand",
    "PL": "Polska",
    "PT": "Portugal",
    "US": "USA",
}


class Edit(NamedTuple):
    """A replacement of `row.raw[start:end]` with `text`."""

    start: int
    end: int
    text: str
    tag: str = ""
    """Set if the edit removes, adds or replaces one whole component, which a parser must then find."""


EditFunction = Callable[[Row], Iterable[Edit]]


class RowVariant(msgspec.Struct, frozen=True, gc=False):
    """A row with its transformed text."""

    row: Row
    text: str
    edits: Sequence[Edit]
    """In text order."""

    @property
    def component_edits(self) -> list[Edit]:
        """The edits that remove, add or replace a component."""
        return [edit for edit in self.edits if edit.tag]

    def map_parse(self, parse: Parse) -> Parse:
        """Return the expected parse of the transformed text, given a `parse` of the original text."""
        text, edits = self.text, self.edits
        spans = []
        for tag, start, end in parse.spans:
            start, end = _map_offset(start, edits, is_end=False), _map_offset(end, edits, is_end=True)
            while start < end and text[start].isspace():
                start += 1
            while start < end and text[end - 1].isspace():
                end -= 1
            if start < end:
                spans.append(Span(tag, start, end))
        shift = 0
        for start, end, replacement, tag in edits:
            if tag and start == end:
                spans.append(Span(tag, start + shift, start + shift + len(replacement)))
                spans.sort(key=lambda span: span.start)
            shift += len(replacement) - (end - start)
        return Parse(tuple(spans), by_value=parse.by_value, unplaced=parse.unplaced)

    def to_row(self) -> Row:
        """Return the transformed text and its labels as a row, to which another transform can be applied."""
        return msgspec.structs.replace(self.row, raw=self.text, gold=self.map_parse(self.row.gold))


def _map_offset(offset: int, edits: Sequence[Edit], is_end: bool) -> int:
    """Map a span boundary through `edits`. A span excludes insertions at its edge, and covers replacements it cuts."""
    shift = 0
    for start, end, text, _ in edits:
        if offset < start or (offset == start and (is_end or start < end)):
            break
        if offset < end and len(text) != end - start:
            return start + shift + (len(text) if is_end else 0)
        shift += len(text) - (end - start)
    return offset + shift


@dataclass(frozen=True)
class Transform:
    """A named change to an address. `edits` takes a row and returns its edits, or none if it does not apply.

    Under an `inv` (invariant) transform the parse must not change. Under a `dir` (directional) one, the parse must
    lose, gain or update the components that the tagged edits name, and keep all others.
    """

    name: str
    edits: EditFunction
    _: KW_ONLY
    kind: Literal["inv", "dir"] = "inv"

    def apply(self, row: Row) -> RowVariant | None:
        """Return the variant of `row`, or None if the text would be unchanged, blank or over the length limit."""
        try:
            edits = sorted(self.edits(row) or (), key=_get_edit_range)
            if not edits:
                return None
            variant = apply_edits(row, edits)
            if self.kind == "dir" and not variant.component_edits:
                raise ValueError("a `dir` transform needs an edit with a `tag`")
        except Exception as error:
            raise build_user_code_error(f"the transform {self.name} failed on {row.raw!r}", error) from None
        text = variant.text
        return variant if text != row.raw and text.strip() and len(text) <= limits.MAX_ADDRESS_CHARACTERS else None


def _get_edit_range(edit: Edit) -> tuple[int, int]:
    """Return (start, end) as a sort key. Raise `TypeError` if a transform returned something other than an `Edit`."""
    if not isinstance(edit, Edit):
        raise TypeError("it must return a list of `Edit`s")
    return edit[:2]


def apply_edits(row: Row, edits: Sequence[Edit]) -> RowVariant:
    """Apply `edits`, which must be sorted and disjoint, to the text of `row`."""
    raw, pieces, offset = row.raw, [], 0
    for start, end, text, tag in edits:
        if not offset <= start <= end <= len(raw):
            raise ValueError(f"the edit from {start} to {end} overlaps another or is outside the text")
        if tag and tag not in TAGS:
            raise ValueError(f"{tag} is not a tag")
        pieces += [raw[offset:start], text]
        offset = end
    return RowVariant(row, "".join([*pieces, raw[offset:]]), edits)


def substitute(pattern: str, replacement: str | Callable[[str], str]) -> EditFunction:
    """Return an edit function that replaces each match of `pattern` with literal text, or a function of the match."""
    iter_matches = re.compile(pattern).finditer

    def build_edits(row: Row) -> list[Edit]:
        return [
            Edit(*match.span(), replacement if isinstance(replacement, str) else replacement(match[0]))
            for match in iter_matches(row.raw)
        ]

    return build_edits


def generate_variants(
    apply: Callable[[Row], RowVariant | None], rows: Sequence[Row], sample_size: int | None = None
) -> dict[int, RowVariant]:
    """Apply a transform to every row, or to the first `sample_size` groups that it changes.

    The variants are keyed by position in `rows`. Groups are ordered by the hash of their name, so the
    sample does not depend on the order of the rows.
    """
    if sample_size is None:
        return {position: variant for position, row in enumerate(rows) if (variant := apply(row))}
    positions_by_group: dict[str, list[int]] = {}
    for position, row in enumerate(rows):
        positions_by_group.setdefault(row.group, []).append(position)
    variants_by_group = (
        {position: variant for position in positions_by_group[group] if (variant := apply(rows[position]))}
        for group in sorted(positions_by_group, key=_hash_group)
    )
    sampled = islice(filter(None, variants_by_group), sample_size)
    return {position: variant for variants in sampled for position, variant in variants.items()}


@lru_cache(maxsize=1 << 16)
def _hash_group(group: str) -> bytes:
    return hashlib.sha256(group.encode()).digest()


def _make_case_edit_function(convert_case: Callable[[str], str]) -> EditFunction:
    edit_characters = substitute(r"\S", convert_case)

    def build_edits(row: Row) -> list[Edit]:
        text = convert_case(row.raw)  # the length can change, as when `ß` becomes `SS`
        return [Edit(0, len(text), text)] if len(text) == len(row.raw) else list(edit_characters(row))

    return build_edits


def _build_append_edit(row: Row, text: str) -> Edit:
    end = len(row.raw.rstrip())
    return Edit(end, end, text)


def _add_trailing_dot(row: Row) -> list[Edit]:
    """Append a dot, except after a street, where it may correctly be parsed as part of `St.`."""
    text = row.raw.rstrip()
    ends_with_street = any(tag in _STREET_TAGS and end == len(text) for tag, _, end in row.gold.spans)
    return [_build_append_edit(row, ".")] if text[-1:].isalnum() and not ends_with_street else []


def _abbreviate_street_word(row: Row) -> list[Edit]:
    """Abbreviate the last street word that has a short form, skipping labelled names such as North Dakota."""
    name_spans = [
        span for span in row.gold.spans if span.tag not in _STREET_TAGS or (span.tag == "street" and not row.folded)
    ]
    for word in reversed(list(_WORD_PATTERN.finditer(row.raw))):
        abbreviation = _find_street_abbreviation(word[0].lower(), row.country)
        if abbreviation and not any(start <= word.start() < end for _, start, end in name_spans):
            length, short = abbreviation
            long = word[0][-length:]
            short = short.upper() if long.isupper() else short.lower() if long.islower() else short
            return [Edit(word.end() - length, word.end(), short)]
    return []


def _find_street_abbreviation(word: str, country: str) -> tuple[int, str] | None:
    """Return the length of the suffix of `word` to replace and its abbreviation, or None."""
    if short := _ABBREVIATIONS_BY_COUNTRY.get(country, {}).get(word):
        return len(word), short
    suffixes = STREET_SUFFIX_ABBREVIATIONS.get(country, {}).items()
    return next(((len(long), short) for long, short in suffixes if word.endswith(long)), None)


def _insert_typo(row: Row) -> list[Edit]:
    """Replace the middle letter of the longest word, if that letter is Latin and the word has five or more."""
    word = max(_WORD_PATTERN.finditer(row.raw), key=lambda match: len(match[0]), default=None)
    if word is None or len(word[0]) < 5:
        return []
    offset = word.start() + len(word[0]) // 2
    letter = row.raw[offset]
    typo = "z" if letter in "xX" else "x"
    is_latin = strip_accents(letter).isascii()
    return [Edit(offset, offset + 1, typo.upper() if letter.isupper() else typo)] if is_latin else []


INVARIANT_TRANSFORMS = (
    Transform("lowercase", _make_case_edit_function(str.lower)),
    Transform("uppercase", _make_case_edit_function(str.upper)),
    Transform("double_spaces", substitute(" ", "  ")),
    Transform("tight_commas", substitute("(?<=,) +", "")),
    Transform("drop_commas", substitute(", *", " ")),
    Transform("line_breaks", substitute(r",\s*", "\n")),
    Transform("trailing_dot", _add_trailing_dot),
    Transform("quotes", lambda row: [Edit(0, 0, '"'), _build_append_edit(row, '"')]),
    Transform("aside", lambda row: [_build_append_edit(row, " (main entrance)")]),
    Transform("abbreviate", _abbreviate_street_word),
    Transform(
        "nfc", substitute(f".[{_COMBINING_MARKS}\u1160-\u11ff\u3099\u309a]+", partial(unicodedata.normalize, "NFC"))
    ),
    Transform("nfd", substitute(r"[^\x00-\x7f]", partial(unicodedata.normalize, "NFD"))),
    Transform(
        "drop_accents", substitute(f"[\u00c0-\u024f\u1e00-\u1eff]|(?<=[A-Za-z])[{_COMBINING_MARKS}]+", strip_accents)
    ),
    Transform("typo", _insert_typo),
)
"""Changes of spelling and layout, under which a parse must not change."""


def build_removal_edits(text: str, span: Span) -> list[Edit]:
    """Delete `span` and one adjacent separator. Between two components, the stronger separator is kept."""
    tag, start, end = span
    gap_before = Edit(len(text[:start].rstrip(_SEPARATOR_CHARACTERS)), start, "")
    gap_after = Edit(end, len(text) - len(text[end:].lstrip(_SEPARATOR_CHARACTERS)), "")
    keeps_gap_before = text[gap_before.start : start].strip(" ") or not text[end : gap_after.end]
    if gap_before.start == 0 or (gap_after.end < len(text) and keeps_gap_before):
        return [Edit(start, end, "", tag), gap_after]
    return [gap_before, Edit(start, end, "", tag)]


def _find_unique_span(row: Row, tag: str) -> Span | None:
    spans = [span for span in row.gold.spans if span.tag == tag]
    return spans[0] if len(spans) == 1 else None


def _is_labelled_without(row: Row, *tags: str) -> bool:
    """Return whether the labels prove that `row` has none of `tags`. Partial labels cannot."""
    return not row.partial and not any(tag in tags for tag, _ in row.gold.values(row.raw))


def _build_insertion_edits(row: Row, offset: int, tag: str, value: str, *, prepend: bool = False) -> list[Edit]:
    """Insert a component at `offset`, in the row's letter case and separator style. `prepend` puts it first."""
    value = value.upper() if row.raw.isupper() else value.lower() if row.raw.islower() else value
    component = Edit(offset, offset, value, tag)
    separator = Edit(offset, offset, _SEPARATOR_BY_STYLE[classify_separators(row.raw, ())])
    return [component, separator] if prepend else [separator, component]


def _drop_postcode(row: Row) -> list[Edit]:
    """Remove the postcode, except from a row with a CEDEX, which is meaningless without it."""
    span = _find_unique_span(row, "postcode")
    return build_removal_edits(row.raw, span) if span and not _find_unique_span(row, "cedex") else []


def _add_unit(row: Row) -> list[Edit]:
    """Insert a unit where the country puts it, if the row has one street and house number, and no unit or PO box."""
    has_street_line = _find_unique_span(row, "house_number") and _find_unique_span(row, "street")
    if not (has_street_line and _is_labelled_without(row, "unit", "po_box")):
        return []
    street_spans = [span for span in row.gold.spans if span.tag in STREET_TAGS or span.tag == "house_number"]
    if unit := _UNIT_BEFORE_STREET.get(row.country):
        return _build_insertion_edits(row, street_spans[0].start, "unit", unit, prepend=True)
    unit = _UNIT_AFTER_STREET.get(row.country)
    return _build_insertion_edits(row, street_spans[-1].end, "unit", unit) if unit else []


def _add_country(row: Row) -> list[Edit]:
    """Append the country's name, if `_COUNTRY_NAMES` has it and the labels prove that the row has none."""
    name = _COUNTRY_NAMES.get(row.country)
    end = len(row.raw.rstrip(_SEPARATOR_CHARACTERS))
    return _build_insertion_edits(row, end, "country", name) if name and _is_labelled_without(row, "country") else []


def _change_house_number(row: Row) -> list[Edit]:
    """Increment each digit of the first number in the row's only house number. 9 becomes 1."""
    if (span := _find_unique_span(row, "house_number")) is None:
        return []
    number = row.raw[span.start : span.end]
    replacement = re.sub("[0-9]+", lambda digits: digits[0].translate(_NEXT_DIGIT), number, count=1)
    return [Edit(span.start, span.end, replacement, span.tag)]


DIRECTIONAL_TRANSFORMS = (
    Transform("drop_postcode", _drop_postcode, kind="dir"),
    Transform("add_unit", _add_unit, kind="dir"),
    Transform("add_country", _add_country, kind="dir"),
    Transform("change_house_number", _change_house_number, kind="dir"),
)
"""Changes to one component, which is located by its label and never guessed from its text."""


def load_transforms(hooks: Hooks = NO_HOOKS, required_names: Iterable[str] = ()) -> dict[str, Transform]:
    """Return the built-in and user-defined transforms by name. A name cannot be redefined.

    Hooks that are not loaded yet are skipped if all of `required_names` are built in.
    """
    transforms = {transform.name: transform for transform in (*INVARIANT_TRANSFORMS, *DIRECTIONAL_TRANSFORMS)}
    if not hooks.are_loaded and {name.lower() for name in required_names} <= {REPEAT_RELATION, *transforms}:
        return transforms
    for transform in hooks.call_hook(TRANSFORMS_HOOK):
        if not isinstance(transform, Transform):
            raise InputError(f"pytest_mailwoman_transforms returned {transform!r:.60}. Return `Transform`s.")
        if not re.fullmatch("[a-z][a-z0-9_]*", name := str(transform.name)):
            raise InputError(f"a transform cannot be named {name!r}. Use lowercase letters, digits and `_`.")
        if name in transforms or name == REPEAT_RELATION:
            raise InputError(f"two transforms are named {name}. Rename yours.")
        if transform.kind not in ("inv", "dir"):
            raise InputError(f"the transform {name} has the kind {transform.kind!r}. Use 'inv' or 'dir'.")
        transforms[name] = transform
    return transforms


def is_user_defined_relation(name: str) -> bool:
    return name.lower() not in (REPEAT_RELATION, *load_transforms())
