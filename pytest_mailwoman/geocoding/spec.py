"""The spec's `geocoding:` section: claims about coordinates, and the resolvers that geocode parses."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from pytest_mailwoman.base.errors import format_suggestion
from pytest_mailwoman.base.yaml import Section
from pytest_mailwoman.checks.metamorphic.relation import RelationSpec
from pytest_mailwoman.spec.fields import (
    EXEMPT,
    CheckName,
    CountryCode,
    OneOrMore,
    OptionalCheck,
    SpecPath,
    StringShorthand,
    to_lowercase,
)
from pytest_mailwoman.spec.model import Requirement
from pytest_mailwoman.spec.selector import Selector

GEOCODING_KEY = "geocoding"
Kilometres = Annotated[float, Field(gt=0, le=5_000)]
RankingStrategy = Literal["region", "population"]


class ResolverSource(Section):
    source: str
    """A gazetteer, a file of recorded results, `recorded`, `python:module:function` or `PROTOCOL+URL`."""
    ranking: Annotated[RankingStrategy, BeforeValidator(to_lowercase)] = "region"
    """For a gazetteer. `population` matches the name alone, and picks the most populous place."""
    polygons: SpecPath | None = None
    """For a gazetteer that keeps its polygons in a second SQLite file."""
    postcodes: OneOrMore[SpecPath] = ()
    """For a gazetteer that keeps its postcodes in other SQLite files, as Mailwoman's does."""
    send: Annotated[Literal["text", "parse"], BeforeValidator(to_lowercase)] = "text"
    """What is sent to a service: the address as written, or the model's parse of it."""
    concurrency: Annotated[int, Field(ge=1, le=32)] = 4
    timeout: Annotated[PositiveFloat, Field(le=300)] = 20
    """The timeout of one attempt, in seconds."""
    attempts: Annotated[int, Field(ge=1, le=6)] = 3
    rate: Annotated[float, Field(ge=0.01)] | None = None
    """The maximum number of requests per second. By default there is no limit, but 1 for the public Nominatim."""

    @property
    def protocol(self) -> str:
        return self.source.partition("+")[0].lower()

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class GeocodingSlice(Section):
    select: Selector = Field(default_factory=Selector)
    """Of these rows, the ones with `lat` and `lon` count."""
    postcodes: OneOrMore[str] = ()
    """Only rows whose postcode starts with one of these, such as 48 for Lozère."""
    within_km: Kilometres = 10
    min_rows: PositiveInt | None = None
    """Overrides the section's value."""


class GeocodingClaim(GeocodingSlice, Requirement):
    within_km: Kilometres
    """A result farther than this from the row's coordinate is a miss, and so is no result."""


class GeocodingPreset(Section, OptionalCheck):
    raw: Annotated[str, Field(min_length=1)]
    country: CountryCode
    lat: Annotated[float, Field(ge=-90, le=90)] | None = None
    lon: Annotated[float, Field(ge=-180, le=180)] | None = None
    within_km: Kilometres = 25
    locality: str | None = None
    region: str | None = None
    required: bool = False
    """A miss fails the release. Otherwise it is a finding."""

    @property
    def decides(self) -> bool:
        return self.required

    @model_validator(mode="after")
    def _validate_expected_place(self) -> Self:
        if (self.lat is None) != (self.lon is None):
            raise ValueError("give both `lat` and `lon`.")
        if self.lat is None and self.required:
            raise ValueError("a required preset needs `lat` and `lon`, since several places can have the same name.")
        if self.lat is None and not (self.locality or self.region):
            raise ValueError("the preset expects nothing. Give it `lat` and `lon`.")
        return self


class CoordinateRelation(RelationSpec):
    within_km: Kilometres | None = None
    """How far the point may move. By default 1 m for an invariance, and 5 km for a directional relation."""


_OptionalResolver = Annotated[Annotated[ResolverSource, StringShorthand] | None, EXEMPT]


class GeocodingSection(Section):
    resolver: _OptionalResolver = None
    """By default, a model's own recorded coordinates, or else the small bundled gazetteer."""
    baseline_resolver: _OptionalResolver = None
    """For a release that changes the resolver. By default, `resolver`."""
    min_rows: PositiveInt = 1_000
    """A claim or slice with fewer rows is UNTRUSTED, and gets no score."""
    claims: dict[CheckName, GeocodingClaim] = {}
    held_out: Annotated[dict[CheckName, GeocodingSlice], EXEMPT] = {}
    """Geography that training never saw. It is measured, and decides nothing."""
    presets: tuple[GeocodingPreset, ...] = ()
    """Well-known addresses, with their coordinates."""
    cases: Annotated[OneOrMore[SpecPath], EXEMPT] = ()
    """More presets, from geocoder-tester's CSV or YAML files, or Pelias's JSON acceptance tests."""
    relations: dict[CheckName, CoordinateRelation] = {}
    """Metamorphic relations under which the point must not move."""
    oracle: Annotated[OneOrMore[CheckName], EXEMPT] = ()
    """The claims and slices whose misses the report traces to a stage."""

    @property
    def slices(self) -> dict[str, GeocodingSlice]:
        return {**self.claims, **self.held_out}

    @model_validator(mode="after")
    def _validate_slice_names(self) -> Self:
        if duplicates := sorted(self.claims.keys() & self.held_out.keys()):
            raise ValueError(f"{duplicates[0]!r} is both a claim and a held-out slice. Rename one.")
        if not (self.slices or self.presets or self.cases or self.relations):
            raise ValueError("the section checks nothing. Add `claims`, or remove it.")
        for name in self.oracle:
            if name not in self.slices:
                raise ValueError(f"`oracle` names no claim or slice {name!r}. {format_suggestion(name, self.slices)}")
        return self
