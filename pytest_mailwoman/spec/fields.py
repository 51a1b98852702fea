"""Define the annotated field types of a spec, with their validators."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, GetJsonSchemaHandler, ValidationInfo

from pytest_mailwoman.address.countries import parse_country_code
from pytest_mailwoman.address.labels import parse_tag
from pytest_mailwoman.base import files

_T = TypeVar("_T")

EXEMPT = object()
"""Annotates a field that may change within a version of the spec: prose, a location, or an input of one look."""


class OptionalCheck:
    """A part of the spec that may only report. If it does, it may change within a version of the spec."""

    @property
    def decides(self) -> bool:
        raise NotImplementedError


def _resolve_spec_path(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.normpath(Path(info.context or "") / files.expand_user(path)))


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise ValueError(f"{name!r} cannot name a test. Use letters, digits and `_ . + -`.")
    return name


def _parse_sha256(digest: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise ValueError("a SHA-256 hash has 64 hexadecimal digits. `mw-eval hash` prints the hash.")
    return digest.lower()


def _parse_percentage(value: Any) -> Any:
    """Convert a string such as `5%` to 0.05. Return any other value unchanged."""
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)? ?%", value):
        return round(float(value[:-1]) / 100, 12)
    return value


def _reject_full_difference(difference: float) -> float:
    if abs(difference) == 1:
        raise ValueError("1 means 100 percentage points. For one point, write 0.01 or 1%.")
    return difference


def to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class StringShorthand:
    """A JSON schema annotation that also allows a string in place of the list or mapping."""

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [handler(schema), {"type": "string"}]}


class _SingleItemShorthand:
    """A JSON schema annotation that also allows a single item in place of the list."""

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        list_schema = handler(schema)
        return {"anyOf": [list_schema["items"], list_schema]}


Rate = Annotated[float, Field(ge=0, le=1), BeforeValidator(_parse_percentage)]
LossThreshold = Annotated[Rate, AfterValidator(_reject_full_difference)]
DifferenceThreshold = Annotated[
    float, Field(ge=-1, le=1), BeforeValidator(_parse_percentage), AfterValidator(_reject_full_difference)
]
ConfidenceLevel = Annotated[float, Field(ge=0.8, le=0.9999), BeforeValidator(_parse_percentage)]
CountryCode = Annotated[str, AfterValidator(parse_country_code)]
TagName = Annotated[str, AfterValidator(lambda label: parse_tag(label))]
CheckName = Annotated[str, AfterValidator(_validate_name)]
Sha256 = Annotated[str, AfterValidator(_parse_sha256)]
Prose = Annotated[str, EXEMPT]
SpecPath = Annotated[Path, AfterValidator(_resolve_spec_path)]
OneOrMore = Annotated[
    tuple[_T, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), StringShorthand
]
OneOrMoreSections = Annotated[
    tuple[_T, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    _SingleItemShorthand,
]
"""Like `OneOrMore`, but the items are sections."""
