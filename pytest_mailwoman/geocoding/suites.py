"""Geocoding test cases: their evaluation, and readers for the geocoder-tester and Pelias formats."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlencode

import msgspec

from pytest_mailwoman.address.countries import get_country_names
from pytest_mailwoman.address.labels import parse_point, validate_address_text
from pytest_mailwoman.address.spans import Point
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.readers import Record, TextFile, read_table
from pytest_mailwoman.base.yaml import read_yaml
from pytest_mailwoman.geocoding.geometry import compute_distance_km
from pytest_mailwoman.geocoding.grading import format_km
from pytest_mailwoman.geocoding.places import Place, ResolverFailure, ResolverResult, SearchOptions
from pytest_mailwoman.geocoding.spec import GeocodingPreset

_TAG_BY_FIELD = {"housenumber": "house_number", "city": "locality", "state": "region", "postalcode": "postcode"}
_COUNTRY_FIELDS = ("country", "countrycode", "country_code", "country_a")
_OUTCOME_ORDER = ("met", "unchecked", "missed")
_EXPECTED_COLUMN_PREFIX = "expected_"
_UNIQUE_COLUMNS = ("query", "limit", "lat", "lon", "skip", "max_matches")
_PELIAS_SUFFIX = ".json"
_PELIAS_FOCUS_PARAMETERS = {"lat": "focus.point.lat", "lon": "focus.point.lon"}
_PORTABLE_PARAMETERS = {"text", "size", "lang", *_PELIAS_FOCUS_PARAMETERS.values()}

_PeliasEndpoint = Annotated[str, msgspec.Meta(pattern=r"^[a-z]+(/[a-z]+)?\Z")]
_PeliasRank = Annotated[int, msgspec.Meta(ge=1)]
_Metres = Annotated[float, msgspec.Meta(ge=0)]
_PeliasNormalizerNames = dict[str, str | list[str]]


class GeocodingCaseResult(NamedTuple):
    outcome: Literal["met", "missed", "unchecked", "known"]
    """`known` is a miss that the suite marks as an expected failure."""
    description: str
    error_km: float | None = None


class ExpectedPlace(NamedTuple):
    """The field values and location that one result must have."""

    values: Mapping[str, Any]
    point: Point | None = None
    within_km: float = 0


@dataclass(frozen=True)
class GeocodingCase:
    """A search with its expected results. An imported case keeps the pass criteria of its original test runner."""

    raw: str
    expected: Sequence[ExpectedPlace] = ()
    """Places that must all be among the first `top_k` results."""
    country: str = ""
    search_options: SearchOptions = field(default_factory=SearchOptions)
    top_k: int = 1
    max_matches: int | None = None
    unexpected: Sequence[ExpectedPlace] = ()
    """Places that must not be among the results."""
    field_normalizer: Callable[[str, Any], Any] | None = lambda _, value: str(value)
    """Applied to both values of a field before comparison. With None, or a gazetteer, any spelling matches."""
    is_required: bool = False
    is_expected_failure: bool = False
    skip_reason: str = ""
    """Why the case cannot be run. Empty if it can."""

    @classmethod
    def from_preset(cls, preset: GeocodingPreset) -> GeocodingCase:
        point = None if preset.lat is None or preset.lon is None else Point(preset.lat, preset.lon)
        names = {"locality": preset.locality, "region": preset.region}
        expected = ExpectedPlace({tag: name for tag, name in names.items() if name}, point, preset.within_km)
        return cls(preset.raw, [expected], preset.country, field_normalizer=None, is_required=preset.required)

    @property
    def max_tolerance_km(self) -> float:
        return max((place.within_km for place in self.expected), default=0)

    def evaluate_result(self, result: ResolverResult) -> GeocodingCaseResult:
        """Return the worst outcome among the expectations. It is `met` only if all of them could be checked."""
        if isinstance(result, ResolverFailure):
            return GeocodingCaseResult("unchecked", result.reason)
        case_result = GeocodingCaseResult("missed", "no answer")
        if result:
            places = [result, *result.alternatives]
            case_results = [self._check_present(expected, places[: self.top_k]) for expected in self.expected]
            case_results += [self._check_absent(unexpected, places) for unexpected in self.unexpected]
            case_result = max(case_results, key=_get_outcome_rank)
        if case_result.outcome == "missed" and self.is_expected_failure:
            return case_result._replace(outcome="known")
        return case_result

    def _check_present(self, expected: ExpectedPlace, places: Sequence[Place]) -> GeocodingCaseResult:
        """Return the best match of `expected` among `places`, or a miss if more than `max_matches` match."""
        case_results = [self._compare_place(expected, place) for place in places]
        match_count = sum(case_result.outcome == "met" for case_result in case_results)
        if self.max_matches is not None and match_count > self.max_matches:
            return GeocodingCaseResult("missed", f"{match_count} answers match, and at most {self.max_matches} may")
        return min(case_results, key=_get_outcome_rank)

    def _check_absent(self, unexpected: ExpectedPlace, places: Sequence[Place]) -> GeocodingCaseResult:
        best = min((self._compare_place(unexpected, place) for place in places), key=_get_outcome_rank)
        if best.outcome == "missed":
            return GeocodingCaseResult("met", "nothing unexpected")
        if best.outcome == "met":
            return GeocodingCaseResult("missed", f"{best.description}, which must not be among the answers")
        return best

    def _compare_place(self, expected: ExpectedPlace, place: Place) -> GeocodingCaseResult:
        error_km = compute_distance_km(expected.point, place.point) if expected.point else None
        description = place.label if error_km is None else f"{place.label}, {format_km(error_km)} km off"
        if error_km is not None and error_km > expected.within_km:
            return GeocodingCaseResult("missed", description, error_km)
        undetermined_tags = []
        for name, value in expected.values.items():
            tag = _TAG_BY_FIELD.get(name, name)
            actual, is_match = self._compare_field(place, name, value)
            if is_match is None:
                undetermined_tags.append(tag)
            elif not is_match:
                mismatch = f"is not {value}" if actual is None else f"is {actual}, not {value}"
                return GeocodingCaseResult("missed", f"{description}: the {tag} {mismatch}", error_km)
        if undetermined_tags:
            description += f": the resolver gives no {', '.join(undetermined_tags)}"
            return GeocodingCaseResult("unchecked", description, error_km)
        return GeocodingCaseResult("met", description, error_km)

    def _compare_field(self, place: Place, name: str, value: Any) -> tuple[Any, bool | None]:
        """Return the place's value for the field `name`, and whether it matches `value` (None if undetermined)."""
        tag = _TAG_BY_FIELD.get(name, name)
        if not place.kind and (normalize := self.field_normalizer):
            actual = place.properties.get(name, place.address.get(tag))
            if actual is not None:
                return actual, _matches_expected_value(normalize(name, actual), normalize(name, value))
            if place.has_complete_properties:
                return None, False
        if place.kind and tag in _COUNTRY_FIELDS:
            return place.country, str(value) in get_country_names(place.country)
        if place.kind and tag == "name":
            tag = place.kind
        if tag not in place.address and tag not in place.non_containing_places:
            return None, None
        return place.address.get(tag), place.matches_component(tag, str(value), self.country)


def _matches_expected_value(actual: Any, expected: Any) -> bool:
    """Return whether `actual` equals `expected`. A dict may have additional keys."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return all(key in actual and _matches_expected_value(actual[key], value) for key, value in expected.items())
    return bool(actual == expected)


def _get_outcome_rank(case_result: GeocodingCaseResult) -> int:
    return _OUTCOME_ORDER.index(case_result.outcome)


def _read_tester_csv_cases(path: Path) -> Iterator[GeocodingCase]:
    rows = read_table(
        TextFile(path),
        path,
        lambda names: "query" in names,
        "a `query` column, and others such as `expected_city` or `expected_coordinate`",
        is_repeatable_column=lambda name: name not in _UNIQUE_COLUMNS and not name.startswith(_EXPECTED_COLUMN_PREFIX),
    )
    for line, cells in rows:
        expected = {
            name.removeprefix(_EXPECTED_COLUMN_PREFIX): cell
            for name, cell in cells.items()
            if name.startswith(_EXPECTED_COLUMN_PREFIX)
        }
        try:
            yield _build_tester_case(_normalize_tester_fields(cells), [expected])
        except ValueError as error:
            raise InputError(str(error), path, line) from None


def _read_tester_yaml_cases(path: Path) -> Iterator[GeocodingCase]:
    document = read_yaml(path, case_sensitive_keys=True)
    if not isinstance(document.value, dict | None):
        raise InputError("expected a `QUERY:` line for each case, with `expected:` below it.", path, 1)
    for name, definition in (document.value or {}).items():
        try:
            fields = {key.lower(): value for key, value in _require_mapping(definition).items()}
            expected = fields.pop("expected", None) or {}
            fields.pop("mark", None)
            if str(fields.get("skip")).lower() in ("false", "no"):
                del fields["skip"]
            case_fields = {"query": name} | _normalize_tester_fields(fields)
            yield _build_tester_case(case_fields, list(map(_require_mapping, _ensure_list(expected))))
        except ValueError as error:
            raise InputError(str(error), path, document.get_line_number(name)) from None


def _require_mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected `key: value` lines, not {value!r:.60}.")
    return value


def _normalize_tester_fields(fields: Mapping[str, Any]) -> dict[str, str]:
    """Lowercase the names, strip the values and omit blank ones. Raise `ValueError` for a value that is not text."""
    normalized = {}
    for name, value in fields.items():
        if not isinstance(value, str | None):
            raise ValueError(f"`{name}` must be text or a number, not {value!r:.60}.")
        if value and value.strip():
            normalized[name.lower()] = value.strip()
    return normalized


def _build_tester_case(fields: dict[str, str], expected: list[dict[str, Any]]) -> GeocodingCase:
    """Build a geocoder-tester case: one of the first `limit` results must have each expected value exactly."""
    raw = validate_address_text(fields.get("query"))
    if "skip" in fields:
        return GeocodingCase(raw, skip_reason="the file skips it")
    limit = _parse_optional_count(fields, "limit") or 1
    return GeocodingCase(
        raw,
        [_parse_expected_place(_normalize_tester_fields(values)) for values in expected],
        # `lat` and `lon` are the search bias, not the expected point.
        search_options=SearchOptions(limit, parse_point(fields), fields.get("lang", "").lower()),
        top_k=limit,
        max_matches=_parse_optional_count(fields, "max_matches"),
    )


def _parse_optional_count(fields: dict[str, str], name: str) -> int | None:
    if name not in fields:
        return None
    digits = fields[name].removesuffix(".0")
    if not digits.isdecimal() or not 1 <= int(digits) <= 1000:
        raise ValueError(f"`{name}` must be a whole number from 1 to 1000, not {fields[name]!r:.60}.")
    return int(digits)


def _parse_expected_place(values: dict[str, str]) -> ExpectedPlace:
    if not values:
        raise ValueError("the case expects nothing. Give it an expected value, such as a city.")
    if not (cell := values.pop("coordinate", "")):
        return ExpectedPlace(values)
    try:
        lat, lon, metres = map(float, cell.split(","))
    except ValueError:
        raise ValueError(f"the expected coordinate must be latitude,longitude,metres, not {cell!r}.") from None
    if not 0 <= metres < 1e8:
        raise ValueError(f"{metres:g} m cannot be a tolerance. Correct the expected coordinate.")
    # geocoder-tester rounds a distance down to the metre.
    return ExpectedPlace(values, parse_point({"lat": lat, "lon": lon}), (int(metres) + 0.999) / 1000)


class _PeliasExpectation(msgspec.Struct, rename="camel"):
    properties: list[Record | str] | Record | str | None = None
    coordinates: list[Any] | None = None
    priority_thresh: _PeliasRank | None = None
    distance_thresh: _Metres | None = None


class _PeliasTest(msgspec.Struct):
    parameters: Record = msgspec.field(name="in")
    status: Literal["pass", "fail"] = "pass"
    endpoint: _PeliasEndpoint | None = None
    expected: _PeliasExpectation | None = None
    unexpected: _PeliasExpectation | None = None
    normalizers: _PeliasNormalizerNames = {}


class _PeliasSuite(msgspec.Struct, rename="camel"):
    tests: list[_PeliasTest]
    endpoint: _PeliasEndpoint = "search"
    priority_thresh: _PeliasRank = 1
    distance_thresh: _Metres = 500
    normalizers: _PeliasNormalizerNames = {}


def _read_pelias_cases(path: Path) -> Iterator[GeocodingCase]:
    """Yield the cases of a Pelias acceptance test suite, with the semantics of Pelias's fuzzy tester."""
    suite = _decode_pelias_file(path, _PeliasSuite)
    locations_path = find_locations_file(path)
    locations = _decode_pelias_file(locations_path, dict[str, Record | None]) if locations_path else {}
    for number, test in enumerate(suite.tests, 1):
        try:
            yield _build_pelias_case(test, suite, locations)
        except ValueError as error:
            raise InputError(f"test {number}: {error}", path) from None


def find_locations_file(path: Path) -> Path | None:
    """Find the `locations.json` that defines a Pelias suite's named places, in its directory or the parent."""
    if path.suffix.lower() != _PELIAS_SUFFIX:
        return None
    candidates = (directory / "locations.json" for directory in path.resolve().parents[:2])
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _decode_pelias_file[T](path: Path, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(files.read_file_text(path), type=schema, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"not in the format of Pelias's acceptance tests ({error}). Correct it.", path) from None


def _build_pelias_case(test: _PeliasTest, suite: _PeliasSuite, locations: Mapping[str, Record | None]) -> GeocodingCase:
    """Build the case, with a `skip_reason` if `test` is a placeholder or names an unknown location."""
    parameters = {name: _format_query_parameter(value) for name, value in test.parameters.items()}
    endpoint = test.endpoint or suite.endpoint
    raw = validate_address_text(parameters.get("text") or f"{endpoint}?{urlencode(parameters)}")
    expectation = test.expected or _PeliasExpectation()
    entries = _ensure_list(expectation.properties)
    records = [locations.get(entry) if isinstance(entry, str) else entry for entry in entries]
    expected_records = [record for record in records if record is not None]
    # The tester rounds a distance down to the metre, and requires it to be below the threshold.
    within_km = ((expectation.distance_thresh or suite.distance_thresh) - 0.001) / 1000
    points = _parse_pelias_coordinates(expectation.coordinates or [])
    pairs = zip_longest(expected_records, points[: len(expected_records) or None])
    expected = [ExpectedPlace(values or {}, point, within_km) for values, point in pairs]
    unexpected_records = _ensure_list(test.unexpected.properties if test.unexpected else None)
    if not all(isinstance(record, dict) for record in unexpected_records):
        raise ValueError("`unexpected` cannot name a location. Write out its properties.")
    if len(expected_records) < len(entries):
        return GeocodingCase(raw, skip_reason="it names a place that is not in locations.json")
    if not (expected or unexpected_records) or (test.expected and expectation.properties is None):
        return GeocodingCase(raw, skip_reason="it is a placeholder")
    return GeocodingCase(
        raw,
        expected,
        search_options=_build_search_options(endpoint, parameters),
        top_k=expectation.priority_thresh or suite.priority_thresh,
        unexpected=[ExpectedPlace(record) for record in unexpected_records],
        field_normalizer=_build_field_normalizer(suite.normalizers | test.normalizers),
        is_expected_failure=test.status == "fail",
    )


def _build_search_options(endpoint: str, parameters: dict[str, str]) -> SearchOptions:
    """Keep `parameters` verbatim for Pelias, even if invalid, and translate them for other geocoders."""
    size = parameters.get("size", "")
    try:
        focus_point = parse_point({key: parameters.get(name) for key, name in _PELIAS_FOCUS_PARAMETERS.items()})
    except ValueError:
        focus_point = None
    return SearchOptions(
        limit=int(size) if size.isdecimal() and int(size) else 10,
        focus_point=focus_point,
        language=parameters.get("lang", ""),
        endpoint=endpoint,
        parameters=tuple(parameters.items()),
        needs_pelias=not (endpoint == "search" and parameters.get("text") and set(parameters) <= _PORTABLE_PARAMETERS),
    )


def _format_query_parameter(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_format_query_parameter, value))
    return value if isinstance(value, str) else msgspec.json.encode(value).decode().removesuffix(".0")


def _ensure_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _parse_pelias_coordinates(coordinates: list[Any]) -> list[Point]:
    points = []
    for pair in coordinates if all(isinstance(element, list) for element in coordinates) else [coordinates]:
        if len(pair) != 2 or not (point := parse_point({"lon": pair[0], "lat": pair[1]})):
            raise ValueError(f"`coordinates` must be [longitude, latitude], not {pair!r:.60}.")
        points.append(point)
    return points


def _build_field_normalizer(normalizers: _PeliasNormalizerNames) -> Callable[[str, Any], Any]:
    for name in (name for names in normalizers.values() for name in _ensure_list(names)):
        if name not in _PELIAS_NORMALIZERS:
            raise ValueError(f"there is no normalizer {name!r}. {format_suggestion(name, _PELIAS_NORMALIZERS)}")

    def normalize_field(field: str, value: Any) -> Any:
        if isinstance(value, str):
            for name in _ensure_list(normalizers.get(field)):
                value = _PELIAS_NORMALIZERS[name](value)
        return value

    return normalize_field


def _build_abbreviator(pairs: str) -> Callable[[str], str]:
    abbreviations = dict(pair.split("=") for pair in pairs.split())
    pattern = re.compile(rf"\b({'|'.join(abbreviations)})\b", re.ASCII | re.IGNORECASE)
    return partial(pattern.sub, lambda match: abbreviations[match[0].lower()])


_PELIAS_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "identity": str,
    "toLowerCase": str.lower,
    "toUpperCase": str.upper,
    "stripPunctuation": lambda text: re.sub(r"[^A-Za-z0-9_\s]", "", text),
    "removeNumbers": lambda text: re.sub("[0-9]", "", text).strip(),
    "removeOrdinals": lambda text: re.sub("(?i)(?<=[0-9])(st|nd|rd|th)", "", text),
    "abbreviateDirectionals": _build_abbreviator(
        "north=N south=S east=E west=W northeast=NE northwest=NW southeast=SE southwest=SW"
    ),
    "abbreviateStreetSuffixes": _build_abbreviator("street=ST avenue=AVE boulevard=BLVD road=RD drive=DR"),
    "abbreviateMountSaintFort": _build_abbreviator("mount=Mt saint=St fort=Ft"),
}


def read_cases(path: Path) -> list[GeocodingCase]:
    """Read a Pelias suite or a geocoder-tester file, by suffix. Raise `InputError` if it is invalid or empty."""
    if path.suffix.lower() == _PELIAS_SUFFIX:
        cases = list(_read_pelias_cases(path))
    elif path.suffix.lower() in (".yml", ".yaml"):
        cases = list(_read_tester_yaml_cases(path))
    else:
        cases = list(_read_tester_csv_cases(path))
    if not cases:
        raise InputError("the file contains no test cases. Add at least one.", path)
    return cases
