"""The pydantic model of a release spec: its sources, its requirements and the sections that check types add."""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    PrivateAttr,
    WithJsonSchema,
    create_model,
    field_validator,
)

from pytest_mailwoman.address.countries import parse_country_code
from pytest_mailwoman.address.spans import STREET_TAGS
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.yaml import Section, YamlDocument
from pytest_mailwoman.collection.manifest import SOURCE_KEY_PREFIX, StreetConvention
from pytest_mailwoman.spec.fields import (
    EXEMPT,
    CheckName,
    ConfidenceLevel,
    CountryCode,
    DifferenceThreshold,
    LossThreshold,
    OneOrMore,
    OneOrMoreSections,
    Prose,
    Rate,
    Sha256,
    SpecPath,
    StringShorthand,
    TagName,
    to_lowercase,
)
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR, Selector

DEFAULT_CONFIDENCE = 0.95
PER_MODEL_OVERLAY_PREFIX = "own:"


class BaselineSource(Section):
    model: str
    sha256: Sha256 | None = None
    onnx_sha256: Sha256 | None = None
    """The expected SHA-256 of the bundle's `model.onnx` alone."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value


class CollectionSource(Section):
    path: SpecPath
    sha256: Sha256 | None = None
    country: CountryCode | None = None
    """The country of rows that name none."""
    labels: str | None = None
    """A label map: `libpostal`, `usaddress` or a YAML file."""
    street_convention: Annotated[
        dict[str, Annotated[StreetConvention, BeforeValidator(to_lowercase)]], StringShorthand
    ] = {}
    """`split` or `folded`, or a mapping to them from `source:NAME` or a country, with `*` as the default."""
    complete: bool = False
    """Whether unlabelled words are intentional. If false, rows that have any are excluded."""
    audit: SpecPath | None = None
    """The output of `mw-eval collection audit`. Rows found in the training corpus are excluded from the holdout set."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @field_validator("street_convention", mode="before")
    @classmethod
    def _normalize_street_convention(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {_parse_convention_scope(scope): convention for scope, convention in value.items()}
        return {"*": value}


def _parse_convention_scope(key: str) -> str:
    """Normalize a key of `street_convention`: `*`, `source:NAME` or a country code."""
    return key.lower() if key == "*" or key.lower().startswith(SOURCE_KEY_PREFIX) else parse_country_code(key)


def _reject_country_key(selector: Selector) -> Selector:
    if selector.country:
        raise ValueError("the countries are already given here. Remove `country` from this `select`.")
    return selector


_SelectorWithoutCountry = Annotated[Selector, AfterValidator(_reject_country_key)]


class CheckThreshold(TypedDict):
    """The keyword arguments of `Check` that define its threshold."""

    id: str
    threshold: float | None
    is_difference: bool
    purpose: str


class Requirement(Section):
    model_config = ConfigDict(json_schema_extra={"type": ["object", "null"]})  # a key may have no value

    minimum: Rate | None = None
    """The minimum success rate, from 0 to 1."""
    max_loss: LossThreshold | None = None
    """The maximum drop in success rate from the baseline to the candidate, from 0 to 1."""
    reason: Prose = ""
    """The rationale for the thresholds."""

    def thresholds(self, id: str) -> Iterator[CheckThreshold]:
        """Yield each check's threshold. If none is set, yield one entry, for a check that only reports the score."""
        if self.minimum is not None or self.max_loss is None:
            yield CheckThreshold(id=id, threshold=self.minimum, is_difference=False, purpose=self.reason)
        if self.max_loss is not None:
            loss_id = self._format_loss_id(id)
            yield CheckThreshold(id=loss_id, threshold=0.0 - self.max_loss, is_difference=True, purpose=self.reason)

    def _format_loss_id(self, id: str) -> str:
        return f"loss::{id}"


class CountryRequirement(Requirement):
    overlay: Annotated[str | None, EXEMPT] = None
    """An overlay bundle that both models use for this country's rows, or `own:PACKAGE` for a per-model overlay."""
    select: _SelectorWithoutCountry | None = None
    """The country's rows to evaluate. By default, all."""


class TaskRequirement(Requirement):
    select: Selector | None = None
    """The task's rows. By default, those that list its name in `tasks`."""
    tags: Annotated[OneOrMore[TagName], Field(min_length=1)] = ()
    """The tags to compare. By default, all."""


class OverallRequirement(Section):
    countries: OneOrMore[CountryCode] = ()
    """The countries whose unweighted mean is the overall score. By default, the required countries."""
    select: _SelectorWithoutCountry | None = None
    """The rows of those countries to evaluate. By default all, regardless of each country's `select`."""
    improvement: DifferenceThreshold | None = None
    """The minimum gain over the baseline. A negative value is a non-inferiority margin."""
    minimum: Rate | None = None
    reason: Prose = ""

    @field_validator("countries")
    @classmethod
    def _validate_unique_countries(cls, countries: tuple[str, ...]) -> tuple[str, ...]:
        if duplicates := [code for code in countries if countries.count(code) > 1]:
            raise ValueError(f"{duplicates[0]} is listed twice. Each country counts once.")
        return countries


class EvidenceRequirement(Section):
    """Requirements on how the result was obtained."""

    require_audit: bool = False
    """Whether the holdout set must have been audited against the training corpus."""
    max_candidates: PositiveInt | None = None
    """The maximum number of distinct candidates that may be evaluated on the holdout set."""


_CollectionSources = Annotated[OneOrMoreSections[Annotated[CollectionSource, StringShorthand]], Field(min_length=1)]


def _validate_format_version(value: Any) -> int:
    if str(value) != "1":
        raise ValueError(f"this release reads format 1, not {value!r}. Upgrade pytest-mailwoman.")
    return 1


class _FormatHeader(BaseModel):
    format: Annotated[int, BeforeValidator(_validate_format_version)] = 1


class Spec(Section):
    """A release spec for pytest-mailwoman."""

    format: Annotated[Literal[1], BeforeValidator(_validate_format_version)]
    name: Prose = "unnamed"
    version: Annotated[str, WithJsonSchema({"type": ["string", "number"]}), EXEMPT] = "unversioned"
    confidence: ConfidenceLevel | None = None
    """The one-sided confidence level of each lower bound."""
    baseline: Annotated[Annotated[BaselineSource, StringShorthand] | None, EXEMPT] = None
    """The published model that the candidate would replace."""
    collection: Annotated[_CollectionSources | None, EXEMPT] = None
    """The holdout set: one collection, or a list of them."""
    selection: Annotated[_CollectionSources | None, EXEMPT] = None
    """The selection (validation) set, for selection runs. It must share no group with `collection`."""
    input_mode: Annotated[Literal["fragmented", "formatted"], BeforeValidator(to_lowercase)] = "fragmented"
    decoder: Literal["2026-08", "2026-11"] | None = None
    """The Mailwoman decoder version for both bundles. By default the older, unless a model card needs the newer."""
    count_groups_once: bool = False
    """Whether every group has equal weight, regardless of its row count."""
    label_error_rate: Annotated[Rate | None, EXEMPT] = None
    """The estimated rate of incorrect labels. A bound that exceeds its threshold by less is flagged."""
    overall: OverallRequirement = Field(default_factory=OverallRequirement)
    countries: dict[CountryCode, CountryRequirement] = {}
    tasks: dict[CheckName, TaskRequirement] = {}
    evidence: EvidenceRequirement = Field(default_factory=EvidenceRequirement)
    accepted_losses: Annotated[dict[str, str], EXEMPT] = {}
    """The reason for accepting each loss, keyed by its id in the report. It waives no requirement."""
    history: Annotated[SpecPath | None, EXEMPT] = None
    """The path of the run history. By default, one file in the user's data directory."""
    ledger: Annotated[SpecPath | None, EXEMPT] = None
    """The path of the ledger of looks, to commit to git. By default, `looks.jsonl` beside the spec."""

    _document: YamlDocument = PrivateAttr()

    @classmethod
    def from_document(cls, document: YamlDocument) -> Spec:
        if isinstance(document.value, dict):  # report a newer format before its keys are rejected as unknown
            document.validate_as(_FormatHeader)
        spec = document.validate_as(cls)
        spec._document = document
        return spec

    @property
    def path(self) -> Path:
        return self._document.path

    @property
    def sha256(self) -> str:
        return self._document.sha256

    @property
    def alpha(self) -> float:
        return round(1 - (self.confidence or DEFAULT_CONFIDENCE), 12)

    @property
    def overall_countries(self) -> tuple[str, ...]:
        return self.overall.countries or tuple(self.countries)

    @property
    def shared_overlays(self) -> dict[str, str]:
        """By country, the overlay bundle that both models use."""
        overlays = {code: country.overlay for code, country in self.countries.items() if country.overlay}
        return {code: overlay for code, overlay in overlays.items() if not overlay.startswith(PER_MODEL_OVERLAY_PREFIX)}

    @property
    def per_model_overlays(self) -> dict[str, str]:
        """By country, the npm package of the overlay that each model provides for itself."""
        return {
            code: country.overlay.removeprefix(PER_MODEL_OVERLAY_PREFIX)
            for code, country in self.countries.items()
            if country.overlay and country.overlay.startswith(PER_MODEL_OVERLAY_PREFIX)
        }

    @property
    def overall_selector(self) -> Selector:
        return (self.overall.select or ALL_ROWS_SELECTOR).within(*self.overall_countries)

    def build_country_selector(self, code: str) -> Selector:
        """Return the selector of the country's rows, narrowed by its `select` if the spec has one."""
        selector = self.countries[code].select if code in self.countries else None
        return (selector or ALL_ROWS_SELECTOR).within(code)

    def get_section(self, key: str) -> Any:
        """Return a check type's section. A dotted `key` addresses a nested section."""
        return reduce(getattr, key.split("."), self)

    def build_task_selector(self, name: str) -> Selector:
        """Return the task's selector, excluding rows with none of its `tags`, which every model would pass."""
        task = self.tasks[name]
        selector = task.select or Selector(task=(name,))
        if not task.tags:
            return selector
        tags = sorted({*task.tags, *(() if STREET_TAGS.isdisjoint(task.tags) else STREET_TAGS)})
        return selector.model_copy(update={"not_": (*selector.not_, Selector(lacks=tuple(tags)))})

    def error(self, message: str, *location: object) -> InputError:
        """Build an `InputError` for the line of the key path `location`, such as `("tasks", "po_box")`."""
        return InputError(message, self.path, self._document.get_line_number(*location))


def extend_model[ModelT: BaseModel](base: type[ModelT], sections: dict[str, Any]) -> type[ModelT]:
    """Return a subclass of `base` with an optional field for each key and type. A dotted key extends a nested model."""
    fields: dict[str, Any] = {}
    for key, annotation in sections.items():
        outer_key, _, inner_key = key.partition(".")
        if inner_key:
            nested_model: Any = fields[outer_key][0] if outer_key in fields else base.model_fields[outer_key].annotation
            nested_model = extend_model(nested_model, {inner_key: annotation})
            fields[outer_key] = nested_model, Field(default_factory=nested_model)
        else:
            fields[key] = annotation, {} if get_origin(annotation) is dict else None
    return create_model(base.__name__, __base__=base, __doc__=base.__doc__, **fields)
