"""The gazetteer, callable and recorded resolvers, and the registry that opens those named in a spec."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

from pytest_mailwoman.address.labels import validate_address_text
from pytest_mailwoman.address.normalization import canonicalize_region, normalize_postcode
from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import Record, read_json_lines
from pytest_mailwoman.base.redaction import redact_text
from pytest_mailwoman.base.urls import is_service_url
from pytest_mailwoman.geocoding.gazetteer import Gazetteer
from pytest_mailwoman.geocoding.geometry import estimate_distance_km
from pytest_mailwoman.geocoding.places import (
    GeocodingQuery,
    Place,
    Resolver,
    ResolverFailure,
    ResolverResult,
    SearchOptions,
    read_place_with_properties,
    select_top_place,
)
from pytest_mailwoman.geocoding.spec import GEOCODING_KEY, GeocodingSection, RankingStrategy, ResolverSource
from pytest_mailwoman.parsers.function import find_callable_source_files, import_callable
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.parsers.recorded import RecordedParser
from pytest_mailwoman.spec.model import Spec

ResolverRole = Literal["candidate", "baseline"]
RESOLVER_ROLES: tuple[ResolverRole, ResolverRole] = ("candidate", "baseline")

BUNDLED_SOURCE = "bundled"
_PREDICTED_POINT_SOURCE = "recorded"
_OPTIONS_BY_SOURCE_TYPE = {
    "gazetteer": {"ranking", "polygons", "postcodes"},
    "service": {"send", "concurrency", "timeout", "attempts", "rate"},
}
_SPECIFICITY_RANKS = {"locality": 0, "postcode": 1, "region": 2}
_POSTCODE_RADIUS_KM = 50


class EmbeddedResolver(Resolver):
    """Retrieves the places that a parse names from a gazetteer, then ranks them."""

    def __init__(self, name: str, gazetteer: Gazetteer, ranking: RankingStrategy = "region"):
        super().__init__(name)
        self.gazetteer = gazetteer
        self._ranking = ranking

    def find_ranked_places(self, queries: Sequence[GeocodingQuery]) -> list[list[Place]]:
        """Return all retrieved places for each query, best first."""
        searches = [(query.country, tuple(self._iter_search_terms(query))) for query in queries]
        unique_searches = set(searches)
        places_by_name = self.gazetteer.find_places_by_name(name for _, terms in unique_searches for _, name in terms)
        places_by_search = {}
        for country, terms in unique_searches:
            places = [
                place
                for kind, name in terms
                for place in places_by_name[name]
                if place.kind == kind and country in ("", place.country)
            ]
            places_by_search[country, terms] = _rank_places(places, dict(terms))
        return [places_by_search[search] for search in searches]

    def _resolve_uncached(self, queries: list[GeocodingQuery]) -> list[ResolverResult]:
        return list(map(select_top_place, self.find_ranked_places(queries), queries, strict=True))

    def _iter_search_terms(self, query: GeocodingQuery) -> Iterator[tuple[str, str]]:
        """Yield (kind, name) for the locality and, with `region` ranking, for the postcode and the region."""
        components = query.components
        if locality := components.get("locality") or components.get("dependent_locality"):
            yield "locality", locality
        if self._ranking == "region":
            if postcode := components.get("postcode"):
                yield "postcode", normalize_postcode(postcode, query.country)
            if region := components.get("region"):
                yield "region", canonicalize_region(region, query.country)


def _rank_places(places: list[Place], terms: dict[str, str]) -> list[Place]:
    """Sort by region match (by default, the postcode's), specificity, proximity to the postcode, and population."""
    postcodes = [place for place in places if place.kind == "postcode"]

    def is_in_region(place: Place) -> bool:
        if "region" in terms:
            is_region_unknown = place.kind == "postcode" and not place.regions
            return is_region_unknown or place.matches_region(terms["region"], place.country)
        return any(place.regions & postcode.regions or _is_near(place, postcode) for postcode in postcodes)

    def get_sort_key(place: Place) -> tuple[int, ...]:
        is_near = any(_is_near(place, postcode) for postcode in postcodes)
        return not is_in_region(place), _SPECIFICITY_RANKS[place.kind], not is_near, -place.population, place.id

    return sorted(places, key=get_sort_key)


def _is_near(place: Place, other: Place) -> bool:
    return estimate_distance_km(place.point, other.point) < _POSTCODE_RADIUS_KM


class FunctionResolver(Resolver):
    """Calls a user-defined Python function with the components and the country."""

    def __init__(self, source: str, relative_to: Path):
        super().__init__(source)
        self._function = import_callable(source.removeprefix("python:"), relative_to)

    def _resolve_uncached(self, queries: list[GeocodingQuery]) -> Iterator[ResolverResult]:
        for query in queries:
            try:
                result = self._function(query.components, query.country)
            except (Exception, SystemExit) as error:
                raise InputError(
                    f"{self.name} raised {error!r} on {query.text!r}. It is called with the components and "
                    "the country, and must return None for an address that it cannot geocode."
                ) from None
            try:
                if not isinstance(result, Mapping | None):  # a tuple could be (lat, lon) or (lon, lat)
                    raise ValueError(f"it returned {result!r:.60}. Return a dict with `lat` and `lon`, or None.")
                yield read_place_with_properties(result, query) if result else None
            except ValueError as error:
                raise InputError(f"{self.name} on {query.text!r}: {error}") from None


class PredictedPointResolver(Resolver):
    """Returns the `lat` and `lon` of a model's recorded predictions."""

    accepts_tags = False

    def _resolve_uncached(self, queries: list[GeocodingQuery]) -> list[ResolverResult]:
        return [Place(query.parse.point) if query.parse.point else None for query in queries]


class RecordedResolver(Resolver):
    """Replays a geocoder's results from JSON Lines: `raw` with `lat` and `lon`, or with `error`."""

    uses_parse = accepts_tags = False

    def __init__(self, name: str, path: Path):
        super().__init__(name)
        self._path = path
        self._records: dict[str, Record] = {}
        for line, record in read_json_lines(files.read_file_text(path), path):
            record = {key.lower(): value for key, value in record.items()}
            try:
                raw = validate_address_text(record.get("raw", record.get("input")))
                result = _read_recorded_result(record, query := GeocodingQuery(raw, "", Parse()))
            except ValueError as error:
                raise InputError(str(error), path, line) from None
            if _read_recorded_result(self._records.setdefault(raw, record), query) != result:
                raise InputError(f"{raw!r} has a different result on an earlier line. Keep one of them.", path, line)

    def _resolve_uncached(self, queries: list[GeocodingQuery]) -> list[ResolverResult]:
        try:
            return [_read_recorded_result(self._records[query.text], query) for query in queries]
        except KeyError as error:
            raise InputError(
                f"no result for {error.args[0]!r}. `mw-eval inputs SPEC` lists every text to record.", self._path
            ) from None


def _read_recorded_result(record: Record, query: GeocodingQuery) -> ResolverResult:
    if record.get("error"):
        return ResolverFailure(f"the recording holds the error {record['error']!r:.80}")
    return read_place_with_properties(record, query)


class ResolverRegistry:
    """Opens the candidate's and the baseline's resolvers. A source that they share is opened once."""

    def __init__(self, spec: Spec):
        section: GeocodingSection = spec.get_section(GEOCODING_KEY)
        self._spec = spec
        candidate, baseline = section.resolver, section.baseline_resolver
        self.has_configured_resolver = candidate is not None
        self.has_baseline_resolver = baseline is not None
        self._configured_sources = {"candidate": candidate, "baseline": baseline or candidate}
        bundled = ResolverSource(source=BUNDLED_SOURCE)
        self._sources = {role: self._configured_sources[role] or bundled for role in RESOLVER_ROLES}
        self._spec_keys = {"candidate": "resolver", "baseline": "baseline_resolver" if baseline else "resolver"}
        self._resolvers_by_source: dict[ResolverSource, Resolver] = {}
        for role, source in self._sources.items():
            supported = {"source", *_OPTIONS_BY_SOURCE_TYPE.get(self._classify_source(source), ())}
            for option in sorted(source.model_fields_set - supported):
                raise self._build_spec_error(f"`{option}` does not apply to this resolver type. Remove it.", role)

    def get_resolver(self, role: ResolverRole, model: Model) -> Resolver:
        """Open or reuse the resolver for `role`. If none is configured, `model`'s recorded points are preferred."""
        source = self._sources[role]
        has_points = isinstance(model.parser, RecordedParser) and model.parser.has_points
        if has_points and self._configured_sources[role] is None:
            source = ResolverSource(source=_PREDICTED_POINT_SOURCE)
        if self._classify_source(source) == _PREDICTED_POINT_SOURCE and not has_points:
            raise self._build_spec_error(f"{model.name} records no `lat` and `lon`. Name another resolver.", role)
        if source not in self._resolvers_by_source:
            self._resolvers_by_source[source] = self._open_resolver(source, role)
        return self._resolvers_by_source[source]

    @property
    def needs_parses(self) -> bool:
        sources = self._sources.values()
        return any(self._classify_source(source) != "service" or source.send == "parse" for source in sources)

    @property
    def has_unhashed_resolver(self) -> bool:
        """Whether a resolver is a service or a callable, whose results no file determines."""
        return any(self._classify_source(source) in ("service", "callable") for source in self._sources.values())

    def find_skip_reason(self, options: SearchOptions) -> str:
        """Return why a test case with these `options` cannot run on both resolvers, or an empty string if it can."""
        for source in self._sources.values():
            protocol = source.protocol if self._classify_source(source) == "service" else ""
            if options.needs_pelias and (protocol != "pelias" or source.send == "parse"):
                return "only Pelias takes this request, and only as it is written"
            if options.focus_point and protocol in ("", "mailwoman"):
                return "it needs a search bias, which this kind of resolver cannot be given"
        return ""

    @cached_property
    def identities(self) -> dict[str, str]:
        """By model role, the hash of the resolver's files or module, or a service's redacted URL."""
        identities = {source: self._compute_identity(source) for source in set(self._sources.values())}
        return {role: identities[source] for role, source in self._sources.items()}

    @property
    def files(self) -> list[Path]:
        return [path for source in self._sources.values() for path in self._list_files(source)]

    def _list_files(self, source: ResolverSource) -> list[Path]:
        match self._classify_source(source):
            case "gazetteer" | "results":
                return [path for path in (self._resolve_path(source), source.polygons, *source.postcodes) if path]
            case "callable":
                return find_callable_source_files(source.source, self._spec.path.parent)
        return []

    def _resolve_path(self, source: ResolverSource) -> Path:
        if source.source == BUNDLED_SOURCE:
            return files.get_packaged_directory() / "golden" / "gazetteer" / "us.sqlite"
        return self._spec.path.parent / files.expand_user(source.source)

    def _open_resolver(self, source: ResolverSource, role: ResolverRole) -> Resolver:
        match self._classify_source(source):
            case "recorded":
                return PredictedPointResolver("the model's recorded coordinates")
            case "callable":
                return FunctionResolver(source.source, self._spec.path.parent)
            case "results":
                return RecordedResolver(source.source, self._resolve_path(source))
            case "service":
                from pytest_mailwoman.geocoding.services import ServiceResolver

                try:
                    return ServiceResolver(source, self._spec.input_mode)
                except ValueError as error:
                    raise self._build_spec_error(str(error), role) from None
        name = "the bundled example gazetteer" if source.source == BUNDLED_SOURCE else source.source
        if source.ranking == "population":
            name += ", by name and population alone"
        gazetteer = Gazetteer(self._resolve_path(source), source.polygons, source.postcodes)
        return EmbeddedResolver(name, gazetteer, source.ranking)

    def _compute_identity(self, source: ResolverSource) -> str:
        hashes = "+".join(map(files.hash_file, self._list_files(source)))
        if self._classify_source(source) in ("gazetteer", "results"):
            return hashes
        if self._classify_source(source) == "service":
            return redact_text(source.source)
        return f"{source.source} {hashes}".strip()

    def _build_spec_error(self, message: str, role: ResolverRole) -> InputError:
        return self._spec.error(message, GEOCODING_KEY, self._spec_keys[role])

    def _classify_source(self, source: ResolverSource) -> str:
        """Return the source's type: `recorded`, `callable`, `service`, `results` (a file) or `gazetteer`."""
        text = source.source
        if text == _PREDICTED_POINT_SOURCE:
            return _PREDICTED_POINT_SOURCE
        if text.startswith("python:"):
            return "callable"
        if is_service_url(text, self._spec.path.parent):
            return "service"
        return "results" if text.lower().endswith((".jsonl", ".ndjson", ".json")) else "gazetteer"
