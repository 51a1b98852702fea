"""Define the schemas of `earlier_checks:` (the promotion checks that predate the spec) and of Mailwoman's gate file."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pytest_mailwoman.address.labels import parse_tag
from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.yaml import Section, YamlDocument
from pytest_mailwoman.collection.manifest import StreetConvention
from pytest_mailwoman.spec.fields import (
    EXEMPT,
    CheckName,
    CountryCode,
    LossThreshold,
    OneOrMore,
    Prose,
    Rate,
    SpecPath,
    StringShorthand,
    to_lowercase,
)

_LowercaseValidator = BeforeValidator(to_lowercase)
_TagOrMicro = Annotated[str, _LowercaseValidator, AfterValidator(lambda tag: tag if tag == "micro" else parse_tag(tag))]
_Percent = Annotated[float, Field(ge=0, le=100, strict=True), AfterValidator(lambda value: round(value / 100, 12))]


class LegacyDatasetSpec(Section):
    path: SpecPath
    """A file of labelled rows, or a directory of them."""
    country: CountryCode | None = None
    """The country of rows that have none."""
    street_convention: Annotated[StreetConvention, _LowercaseValidator] | None = None
    """`split` never joins a street's parts. By default, what Mailwoman's manifest or else the labels say."""
    decoder: Annotated[Literal["release", "affix"], _LowercaseValidator] = "release"
    """`affix` is the decoder that Mailwoman's gate uses on its small task files."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class LegacyMetricSpec(Section):
    data: Annotated[LegacyDatasetSpec, StringShorthand]
    tag: Annotated[OneOrMore[_TagOrMicro], Field(min_length=1)]
    """A tag, `micro` for all tags pooled, or several tags of which the lowest F1 counts."""
    floor: Rate | None = None
    """The minimum F1, from 0 to 1. If the gate file has one too, the higher holds."""


class TagDropSpec(Section):
    max_loss: LossThreshold
    """How far any tag's F1 may fall below the baseline's, from 0 to 1."""
    data: Annotated[LegacyDatasetSpec, StringShorthand] | None = None
    """By default, the spec's collection."""


class MigrationRecord(Section):
    status: Annotated[Literal["retained", "replaced", "retired"], _LowercaseValidator] = "retained"
    replaced_by: OneOrMore[str] = ()
    """The ids of the requirements that replace it, such as `country::US`."""
    reason: Prose = ""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"status": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_status(self) -> Self:
        if (self.status == "replaced") != bool(self.replaced_by):
            raise ValueError("`status: replaced` and `replaced_by` require each other. Set both, or neither.")
        if self.status == "retired" and not self.reason.strip():
            raise ValueError("a retired check needs a `reason`. Add one.")
        return self


class LegacyChecksSection(Section):
    gate: SpecPath | None = None
    """Mailwoman's promotion gate file. Each of its floors is a check."""
    metrics: dict[CheckName, LegacyMetricSpec] = {}
    """What each floor is measured on, by its name."""
    tag_drop: TagDropSpec | None = None
    fp32: Annotated[str | None, EXEMPT] = None
    """The fp32 export of the candidate, which must itself be the int8 one."""
    max_int8_gap: Rate | None = None
    """How far the two exports may differ, from 0 to 1. If the gate file has a cap too, the lower holds."""
    migration: dict[CheckName, Annotated[MigrationRecord, StringShorthand]] = {}
    """Each legacy check's status, by its name. One that is not listed is retained."""


class PromotionGateFile(Section):
    """A gate file such as `v9.0.0-base.json`, with its percentages converted to rates from 0 to 1.

    Unknown keys are rejected, since one could be a check that would go unenforced.
    """

    label: str = ""
    golden_dir: str = ""
    floors: Annotated[dict[CheckName, _Percent], Field(min_length=1)]
    int8_vs_fp32_max_delta_pp: _Percent | None = None


def read_gate_file(path: Path) -> tuple[PromotionGateFile, str]:
    """Return the gate file and its SHA-256. Reject it if no floor is above 1, since floors are in percent."""
    data = files.read_file_bytes(path, limits.MAX_YAML_BYTES)
    try:
        content = json.loads(files.decode_text(data, path), object_pairs_hook=_strip_comment_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the gate file is not valid JSON: {error}. Correct it.", path) from None
    document = YamlDocument(path, files.hash_bytes(data), content, {(): 0})
    gate = document.validate_as(PromotionGateFile)
    if max(gate.floors.values()) <= 0.01:
        raise InputError("no floor is above 1, but floors are in percent. Write 93.7, not 0.937.", path)
    return gate, document.sha256


def _strip_comment_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object without its `$` comment keys. A duplicate key is a `ValueError`."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"duplicate key {key!r}")
        if not key.startswith("$"):
            content[key] = value
    return content
