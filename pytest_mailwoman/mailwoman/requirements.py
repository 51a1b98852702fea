"""Read `release-requirements.vN.json`, migrating any of its four schemas to the newest."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.yaml import YamlDocument
from pytest_mailwoman.spec.fields import (
    EXEMPT,
    CheckName,
    ConfidenceLevel,
    CountryCode,
    DifferenceThreshold,
    LossThreshold,
    Prose,
    Rate,
    Sha256,
    TagName,
)

ProvenanceClass = Literal["verified_unseen", "unseen_by_candidate", "known_overlap", "unknown"]
RowKind = Literal["address", "gazetteer"]
StreetJoiningRule = Literal["none", "outside the US", "unless split in the US"]
"""Which rows have their street parts joined."""

_SCHEMA_VERSIONS = ("1", "2", "3", "4")
_JOINING_RULE_BY_REVISION: dict[str, StreetJoiningRule] = {
    "02fec0af5": "none",
    "69fbaf01c": "outside the US",
    "24d48aec5c": "unless split in the US",
}
_KEYS_BY_KIND = {
    "country": ({"country", "minimum"}, {"select"}),
    "capability": ({"metric", "select"}, {"task", "minimum", "max_loss", "max_loss_reason"}),
    "geocode": ({"metric", "countries", "max_loss", "same_model_admitted"}, {"task", "select", "max_loss_reason"}),
}
"""The required and the optional keys of each kind of requirement."""
_METRIC_BY_KIND = {"country": None, "capability": "exact_parse", "geocode": "geocode_outcome"}


def _validate_collection_id(id: str) -> str:
    if not re.fullmatch(r".+@[0-9a-f]{16}", id):
        raise ValueError(f"{id!r} pins no version. Write the manifest's `datasetID`, `@` and its `version`.")
    return id


def _resolve_scorer_revision(revision: str) -> str:
    """Return the supported revision that has the same first seven characters as `revision`."""
    for supported in _JOINING_RULE_BY_REVISION:
        if revision[:7] == supported[:7]:
            return supported
    raise ValueError(
        f"the rules of revision {revision} are unknown to this release, which has those of "
        f"{', '.join(_JOINING_RULE_BY_REVISION)}. Name the one whose rules it shares, or upgrade pytest-mailwoman."
    )


def _validate_unique(values: tuple[str, ...]) -> tuple[str, ...]:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice. Keep one.")
    return values


CollectionId = Annotated[str, AfterValidator(_validate_collection_id)]
UniqueCountries = Annotated[tuple[CountryCode, ...], AfterValidator(_validate_unique)]


class _UpstreamSection(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        """Reject any unknown key, since it could be a requirement that would go unenforced."""
        valid_keys = [to_camel(name) for name in cls.model_fields]
        for key in value if isinstance(value, dict) else ():
            if key not in valid_keys:
                problem = f"unknown key {key!r}. {format_suggestion(key, valid_keys)}"
                raise PydanticCustomError("key", "{problem}", {"key": key, "problem": problem})
        return value


class UpstreamSelect(_UpstreamSection):
    kinds: Annotated[tuple[RowKind, ...], Field(min_length=1)] = ()
    sources: Annotated[tuple[str, ...], Field(min_length=1)] = ()
    without_tags: tuple[TagName, ...] = ()


class UpstreamCapabilitySelect(UpstreamSelect):
    countries: Annotated[UniqueCountries, Field(min_length=1)] = ()


class UpstreamRequirement(_UpstreamSection):
    id: CheckName
    kind: Literal["country", "capability", "geocode"]
    reason: Prose = ""
    task: Prose = ""
    metric: str | None = None
    country: CountryCode = ""
    countries: UniqueCountries = ()
    select: UpstreamCapabilitySelect = Field(default_factory=UpstreamCapabilitySelect)
    minimum: Rate | None = None
    max_loss: LossThreshold | None = None
    max_loss_reason: Annotated[str | None, EXEMPT] = None
    same_model_admitted: tuple[ProvenanceClass, ...] = ()

    def has_key(self, key: str) -> bool:
        """Return whether the file sets `key`, even to null. A null threshold makes a check that cannot pass."""
        return key in self.model_fields_set

    @model_validator(mode="after")
    def _validate_keys_for_kind(self) -> Self:
        required, optional = _KEYS_BY_KIND[self.kind]
        if self.kind == "capability" and self.max_loss is None:
            required = required | {"minimum"}
        if missing := required - self.model_fields_set:
            raise ValueError(f"`{to_camel(min(missing))}` is missing. Add it.")
        if unexpected := self.model_fields_set - required - optional - {"id", "kind", "reason"}:
            raise ValueError(f"a {self.kind} requirement has no `{to_camel(min(unexpected))}`. Remove it.")
        if self.metric != _METRIC_BY_KIND[self.kind]:
            raise ValueError(f"the metric {self.metric!r} is unknown here. Write {_METRIC_BY_KIND[self.kind]!r}.")
        if self.select.countries and self.kind != "capability":
            raise ValueError("only a capability may select `countries`. Remove them from `select`.")
        return self


class UpstreamObjective(_UpstreamSection):
    countries: UniqueCountries
    select: UpstreamSelect = Field(default_factory=UpstreamSelect)
    minimum_improvement: DifferenceThreshold | None


class DatasetPin(_UpstreamSection):
    id: CollectionId | None
    sha256: Sha256 | None


class ScorerPin(_UpstreamSection):
    id: Prose = ""
    revision: Annotated[str, AfterValidator(_resolve_scorer_revision)]

    @property
    def street_joining_rule(self) -> StreetJoiningRule:
        return _JOINING_RULE_BY_REVISION[self.revision]


class UpstreamInferenceOptions(_UpstreamSection):
    postcode_repair: Literal["true"]
    locale_hint: Literal["row.country"]
    weights_locale: Literal["served-locale-package"] | None = None


class UpstreamInference(_UpstreamSection):
    description: Prose = ""
    options: UpstreamInferenceOptions


class ArtifactPin(_UpstreamSection):
    description: Prose = ""
    sha256: Sha256 | None


class UpstreamIdentities(_UpstreamSection):
    dataset: Annotated[tuple[DatasetPin, ...], EXEMPT]
    scorer: ScorerPin
    inference: UpstreamInference
    published: Annotated[ArtifactPin, EXEMPT]
    candidate: Annotated[ArtifactPin, EXEMPT]


class UpstreamStatistics(_UpstreamSection):
    confidence_level: ConfidenceLevel | None
    multiple_comparison: Literal["bonferroni", "sidak"]
    sampling_unit: Literal["group"]
    rows_independent: bool
    grouping_assumption: Prose = ""
    required_precision: float | None = None


class AdmittedProvenance(_UpstreamSection):
    minimum: tuple[ProvenanceClass, ...]
    comparative: tuple[Literal["verified_unseen"], ...]

    @model_validator(mode="after")
    def _validate_comparative_subset(self) -> Self:
        if not set(self.comparative) <= set(self.minimum):
            raise ValueError("`comparative` admits a class that `minimum` does not. Add it to `minimum`.")
        return self


class ProvenancePolicy(_UpstreamSection):
    admitted: AdmittedProvenance


class EvaluationRole(_UpstreamSection):
    ids: Annotated[tuple[CollectionId, ...], AfterValidator(_validate_unique)]
    description: Prose = ""


class UpstreamEvaluations(_UpstreamSection):
    development: EvaluationRole
    confirmation: EvaluationRole


class VocabularyLimit(_UpstreamSection):
    maximum_unreachable_edges: int | None
    reason: Prose = ""


class UpstreamRequirements(_UpstreamSection):
    schema_version: Annotated[int, EXEMPT]
    spec_version: Annotated[str, EXEMPT]
    rationale: Prose = ""
    requirements: tuple[UpstreamRequirement, ...]
    objective: UpstreamObjective
    identities: UpstreamIdentities
    statistics: UpstreamStatistics
    provenance: ProvenancePolicy
    evaluations: Annotated[UpstreamEvaluations, EXEMPT]
    vocabulary: VocabularyLimit | None = None

    @property
    def pinned_row_hashes(self) -> dict[str, str | None]:
        """The hash of each confirmation collection's rows, by collection id. None if it is not pinned."""
        pinned = {pin.id: pin.sha256 for pin in self.identities.dataset if pin.id}
        return dict.fromkeys(self.evaluations.confirmation.ids) | pinned

    @model_validator(mode="after")
    def _validate_ids(self) -> Self:
        """Reject duplicate ids, and a pinned collection that is not for confirmation alone."""
        _validate_unique((*(requirement.id for requirement in self.requirements), "objective"))
        _validate_unique(tuple(pin.id for pin in self.identities.dataset if pin.id))
        confirmation = self.evaluations.confirmation.ids
        if confirmation and (unlisted := self.pinned_row_hashes.keys() - confirmation):
            raise ValueError(f"{min(unlisted)} is pinned, but is not in `evaluations.confirmation`. Add it.")
        if shared := self.pinned_row_hashes.keys() & self.evaluations.development.ids:
            raise ValueError(f"{min(shared)} is for both development and confirmation. Keep it in one role.")
        return self


def read_upstream_requirements(document: YamlDocument) -> UpstreamRequirements:
    """Migrate `document.value` in place to the newest schema, and validate it. Reject an unknown schema."""
    schema = document.value["schemaVersion"]
    if schema not in _SCHEMA_VERSIONS:
        raise InputError(
            f"this release reads schemas 1 to {_SCHEMA_VERSIONS[-1]}, not {schema!r}. Upgrade pytest-mailwoman.",
            document.path,
            document.get_line_number("schemaVersion"),
        )
    _migrate_schema(document.value, int(schema))
    return document.validate_as(UpstreamRequirements)


def _migrate_schema(spec: dict[str, Any], schema: int) -> None:
    """Upgrade `spec` in place to schema 4. Malformed values are left for validation to report by name."""

    def get_mapping(parent: dict[str, Any], key: str) -> dict[str, Any]:
        return value if isinstance(value := parent.get(key), dict) else {}

    if schema < 2:
        statistics = get_mapping(spec, "statistics")
        statistics.pop("resamples", None)
        statistics.pop("seed", None)
        statistics.setdefault("rowsIndependent", False)
    if schema < 3 and isinstance(admitted := get_mapping(spec, "provenance").get("admitted"), list):
        comparative = [name for name in admitted if name == "verified_unseen"]
        spec["provenance"]["admitted"] = {"minimum": admitted, "comparative": comparative}
    if schema < 4:
        if dataset := get_mapping(get_mapping(spec, "identities"), "dataset"):
            spec["identities"]["dataset"] = [dataset]
        for name in UpstreamEvaluations.model_fields:
            role = get_mapping(get_mapping(spec, "evaluations"), name)
            id = role.pop("id", None)
            role.setdefault("ids", [] if id is None else [id])
