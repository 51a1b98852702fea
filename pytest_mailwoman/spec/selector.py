"""Filter rows by `select:`. Every key must match. A list matches if any item does, except that `has` needs all."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from pytest_mailwoman.address.labels import parse_tag
from pytest_mailwoman.address.normalization import compute_region_keys, tokenize_text
from pytest_mailwoman.base.arrays import Mask
from pytest_mailwoman.base.yaml import Section
from pytest_mailwoman.collection.features import MULTI_VALUED_FEATURES, SINGLE_VALUED_FEATURES, compute_word_shape
from pytest_mailwoman.collection.rows import FacetIndex
from pytest_mailwoman.spec.fields import CountryCode, OneOrMore, OneOrMoreSections, TagName, to_lowercase

_METADATA_KEYS = ("country", "region", "source", "task")
_Lowercase = BeforeValidator(to_lowercase)
_TagSequence = Annotated[str, AfterValidator(lambda tags: " ".join(map(parse_tag, tags.split())))]


def _parse_single_token(text: str) -> str:
    if len(tokens := tokenize_text(text)) != 1:
        raise ValueError(f"{text!r} is not one word or number. Give one, or a list of them.")
    return tokens[0]


def _validate_punctuation_mark(text: str) -> str:
    if len(text) != 1 or not MULTI_VALUED_FEATURES["mark"](text, ()):
        raise ValueError(f"{text!r} is not one punctuation mark. Give one in quotes, or a list of them.")
    return text


def _validate_tag_pair(tags: str) -> str:
    if len(tags.split()) != 2:
        raise ValueError(f"{tags!r} is not two tags. Write it like `locality country`.")
    return tags


def _parse_tag_and_shape(text: str) -> str:
    if len(parts := text.split()) != 2:
        raise ValueError(f"{text!r} is not a tag and a shape. Write it like `house_number 9/9`.")
    return f"{parse_tag(parts[0])} {compute_word_shape(parts[1])}"


_Token = Annotated[str, AfterValidator(_parse_single_token)]


class Selector(Section):
    country: OneOrMore[CountryCode] = ()
    region: OneOrMore[str] = ()
    source: OneOrMore[str] = ()
    task: OneOrMore[str] = ()
    """A name in the row's `tasks`."""
    has: OneOrMore[TagName] = ()
    """Tags that must all be among the row's labels."""
    lacks: OneOrMore[TagName] = ()
    """Tags of which none may be among the row's labels."""
    order: OneOrMore[_TagSequence] = ()
    """The row's tags in text order, such as `postcode locality house_number street`."""
    first: OneOrMore[TagName] = ()
    case: OneOrMore[Annotated[Literal["upper", "lower", "mixed"], _Lowercase]] = ()
    separators: OneOrMore[Annotated[Literal["commas", "lines", "none"], _Lowercase]] = ()
    script: OneOrMore[Annotated[str, _Lowercase]] = ()
    length: OneOrMore[Annotated[Literal["short", "medium", "long"], _Lowercase]] = ()
    word: OneOrMore[_Token] = ()
    """A word of the address, ignoring case and accents."""
    first_word: OneOrMore[_Token] = ()
    last_word: OneOrMore[_Token] = ()
    mark: OneOrMore[Annotated[str, AfterValidator(_validate_punctuation_mark)]] = ()
    """A punctuation mark in the address."""
    last: OneOrMore[TagName] = ()
    neighbours: OneOrMore[Annotated[_TagSequence, AfterValidator(_validate_tag_pair)]] = ()
    """Two adjacent tags, in text order, such as `locality country`."""
    one_word: OneOrMore[TagName] = ()
    """A tag whose value is one word."""
    several_words: OneOrMore[TagName] = ()
    """A tag whose value is more than one word."""
    shape: OneOrMore[Annotated[str, AfterValidator(_parse_tag_and_shape)]] = ()
    """A tag and the shape of one word of its value, such as `house_number 9/9`."""
    not_: OneOrMoreSections["Selector"] = Field(default=(), alias="not")  # noqa: UP037 (pydantic cannot defer it)
    """A selector, or a list of selectors, whose matching rows are excluded."""

    @field_validator("*")
    @classmethod
    def _validate_not_empty(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if not values:
            raise ValueError("give at least one value, or remove the key to select every row.")
        return values

    @field_validator("not_")
    @classmethod
    def _validate_exclusions(cls, exclusions: tuple[Selector, ...]) -> tuple[Selector, ...]:
        if not all(exclusion.model_fields_set for exclusion in exclusions):
            raise ValueError("this would exclude every row. Specify the rows to exclude, as in `select`.")
        return exclusions

    @classmethod
    def of_country(cls, *codes: str) -> Selector:
        return cls.model_construct(country=codes)

    def within(self, *countries: str) -> Self:
        """Return a copy whose `country` is replaced by `countries`."""
        return self.model_copy(update={"country": countries})

    def for_comparison(self) -> Self:
        """Return the selector of the rows on which two models may be compared. A subclass may restrict them."""
        return self

    def given(self) -> dict[str, Any]:
        """Return the keys that are set, as they would be written in a spec."""
        return self.model_dump(mode="json", include=set(Selector.model_fields), by_alias=True, exclude_defaults=True)

    def mask(self, index: FacetIndex) -> Mask:
        """Mask the matching rows, including those that cannot be evaluated. Callers should use `select_slice`."""
        mask = index.build_full_mask()
        for key in (*_METADATA_KEYS, *SINGLE_VALUED_FEATURES, *MULTI_VALUED_FEATURES):
            if values := getattr(self, key):
                mask &= np.logical_or.reduce([_build_value_mask(index, key, value) for value in values])
        for tag in self.has:
            mask &= index.build_mask("tag", [tag])
        for exclusion in self.not_:
            mask &= ~exclusion.mask(index)
        return mask & ~index.build_mask("tag", self.lacks) if self.lacks else mask

    def apart(self, index: FacetIndex) -> dict[str, Mask]:
        """Return, by reason, a mask of the rows that are excluded even if they match."""
        return index.build_masks_by_value("role")

    def named(self, index: FacetIndex) -> Iterator[tuple[str, Mask]]:
        """Yield a description and a row mask for each country, region, source and task that the selector names."""
        for key in _METADATA_KEYS:
            for value in getattr(self, key):
                yield (value if key == "country" else f"the {key} {value}", _build_value_mask(index, key, value))

    def named_to_leave_out(self, index: FacetIndex) -> Iterator[tuple[str, Mask]]:
        """Yield the items of `named` for each `not` selector, recursively."""
        for exclusion in self.not_:
            yield from exclusion.named(index)
            yield from exclusion.named_to_leave_out(index)


ALL_ROWS_SELECTOR = Selector.model_construct()


def _build_value_mask(index: FacetIndex, key: str, value: str) -> Mask:
    if key == "region":
        countries = index.list_values("country")
        return index.build_mask(key, [(code, name) for code in countries for name in compute_region_keys(value, code)])
    return index.build_mask(key, [value if key == "country" else value.lower()])
