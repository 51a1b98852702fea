"""Clients for geocoding services: Nominatim, Photon, Pelias and Mailwoman."""

import re
from collections.abc import Callable, Iterable
from copy import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from pytest_mailwoman.address.spans import STREET_TAGS
from pytest_mailwoman.base.http import JsonHttpClient, RequestError, RequestPolicy, RequestSkippedError, send_requests
from pytest_mailwoman.base.readers import Record
from pytest_mailwoman.base.redaction import redact_text
from pytest_mailwoman.geocoding.places import (
    ADDRESS_TAGS,
    GeocodingQuery,
    Place,
    Resolver,
    ResolverFailure,
    ResolverResult,
    SearchOptions,
    read_place,
    select_top_place,
)
from pytest_mailwoman.geocoding.spec import ResolverSource
from pytest_mailwoman.parsers.service import is_within_mailwoman_length_limit

_ENDPOINT_PATTERN = re.compile(r"(?<!/)(/v1)?/(search(\.php)?|geocode)/?(?=[?#]|$)")
_PHOTON_ENDPOINT_PATTERN = re.compile(r"(?<!/)/api/?(?=[?#]|$)")
_PUBLIC_NOMINATIM_HOSTS = ("nominatim.openstreetmap.org", "nominatim.osm.org")
_NOMINATIM_FIELDS = {"locality": "city", "region": "state", "postcode": "postalcode"}
_TAG_BY_PHOTON_TYPE = {"street": "street", "city": "locality", "state": "region"}
_VIEWBOX_OFFSETS_DEGREES = (-0.25, 0.25)
_PHOTON_FALLBACK_LIMIT = 20


class ServiceResolver(Resolver):
    def __init__(self, source: ResolverSource, input_mode: str = "fragmented"):
        """Raise `ValueError` if `source` names an unknown protocol."""
        super().__init__(redact_text(source.source))
        protocols: dict[str, Callable[[JsonHttpClient, str, GeocodingQuery], list[Place]]] = {
            "nominatim": _search_nominatim,
            "photon": self._search_photon,
            "pelias": _search_pelias,
            "mailwoman": self._search_mailwoman,
        }
        url = source.source.partition("+")[2]
        if source.protocol not in protocols or not url.lower().startswith(("http://", "https://")):
            raise ValueError(
                f"{self.name} names no known protocol. Write it as nominatim+http://HOST:PORT, with one of "
                f"{', '.join(protocols)}."
            )
        self.uses_parse = self.accepts_tags = source.send == "parse"
        self._search_function = protocols[source.protocol]
        endpoint_pattern = _PHOTON_ENDPOINT_PATTERN if source.protocol == "photon" else _ENDPOINT_PATTERN
        self._url = endpoint_pattern.sub("", url, count=1)
        self._input_mode = input_mode
        self._supports_country_filter = True
        self.policy = _build_request_policy(source, url)

    def _resolve_uncached(self, queries: list[GeocodingQuery]) -> list[ResolverResult]:
        try:
            with JsonHttpClient(self._url, self.policy) as client:
                resolve_query = partial(self._resolve_query, client)
                results = send_requests(resolve_query, queries, self.policy, success_count=len(self._cache))
        except RequestError as error:
            results = [error] * len(queries)
        return [
            ResolverFailure(str(result), was_skipped=isinstance(result, RequestSkippedError))
            if isinstance(result, RequestError)
            else result
            for result in results
        ]

    def _resolve_query(self, client: JsonHttpClient, query: GeocodingQuery) -> ResolverResult:
        """Return the top result, sending no request for an empty text. Raise `RequestError` for an unusable reply."""
        text = ", ".join(_build_structured_fields(query).values()) if self.uses_parse else query.text
        try:
            return select_top_place(self._search_function(client, text, query), query) if text else None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RequestError(f"its reply cannot be used ({error!r:.120})") from None

    def _search_photon(self, client: JsonHttpClient, text: str, query: GeocodingQuery) -> list[Place]:
        """Return Photon's results, omitting those outside the query's country."""
        options = query.search_options or SearchOptions()
        parameters = {"q": text, "limit": str(options.limit)}
        if options.language:
            parameters["lang"] = options.language
        if options.focus_point:
            parameters |= {"lat": str(options.focus_point.lat), "lon": str(options.focus_point.lon)}
        places = []
        response = self._fetch_photon_response(client, parameters, query.country)
        for feature in _require_result_list(response["features"]):
            fields = feature["properties"]
            if query.country in ("", (fields.get("countrycode") or query.country).upper()):
                places.append(_read_feature_place(feature, _read_photon_address(fields), query))
        return places

    def _fetch_photon_response(self, client: JsonHttpClient, parameters: dict[str, str], country: str) -> Any:
        """Request `/api`. Photon before 1.1.0 rejects `countrycode`, so then fetch enough results to filter locally."""
        if not country:
            return client.request_json("/api", query=parameters)
        if self._supports_country_filter:
            try:
                return client.request_json("/api", query=parameters | {"countrycode": country})
            except RequestError as error:
                if error.status_code != 400:
                    raise
        limit = max(int(parameters["limit"]), _PHOTON_FALLBACK_LIMIT)
        response = client.request_json("/api", query=parameters | {"limit": str(limit)})
        self._supports_country_filter = False
        return response

    def _search_mailwoman(self, client: JsonHttpClient, text: str, query: GeocodingQuery) -> list[Place]:
        """Request `/v1/geocode` unless `text` is too long. Its `hierarchy` may name places far from the point."""
        if not is_within_mailwoman_length_limit(text):
            return []
        response = client.request_json("/v1/geocode", body={"address": text, "input_mode": self._input_mode})
        point = {"lat": response["lat"], "lon": response["lon"]}
        names: Record = {}
        non_containing: Record = {}
        for level in response.get("hierarchy") or ():
            contains_point = level.get("in_winner_lineage")
            if contains_point is False:
                non_containing[level["tag"]] = level.get("name") or level["value"]
            elif contains_point or level["tag"] != "region" or point.items() <= level.items():
                names.setdefault(level["tag"], level.get("name"))
        if not (place := read_place(names | point, query.country)):
            return []
        return [replace(place, unreported_tags=frozenset(ADDRESS_TAGS), non_containing_places=non_containing)]


def _build_request_policy(source: ResolverSource, url: str) -> RequestPolicy:
    """Return the request policy. The public Nominatim defaults to its terms: one thread, one request a second."""
    concurrency, rate = source.concurrency, source.rate
    host = urlsplit(redact_text(url)).hostname or ""
    if host.rstrip(".") in _PUBLIC_NOMINATIM_HOSTS:
        rate = rate or 1
        if "concurrency" not in source.model_fields_set:
            concurrency = 1
    return RequestPolicy(concurrency, source.timeout, source.attempts, requests_per_second=rate)


def _build_structured_fields(query: GeocodingQuery) -> dict[str, str]:
    """Return the query's parse as structured search fields. They are empty with `send: text`."""
    values = query.parse.values(query.text)
    street = " ".join(value for tag, value in values if tag in STREET_TAGS or tag == "house_number")
    components = query.components
    fields = {"street": street} | {field: components.get(tag, "") for tag, field in _NOMINATIM_FIELDS.items()}
    return {field: value for field, value in fields.items() if value}


def _extract_address(fields: Record, **names: str) -> Record:
    """Map each address tag to the first non-empty field among its space-separated `names` (default: the tag)."""
    return {tag: next(filter(None, map(fields.get, names.get(tag, tag).split())), None) for tag in ADDRESS_TAGS}


def _require_result_list(results: Any) -> Iterable[Record]:
    """Raise `ValueError` unless `results` is a list, so that a malformed response is not read as no match."""
    if not isinstance(results, list):
        raise ValueError("it holds no list of results")
    return results


def _build_place(lat: Any, lon: Any, address: Record, properties: Record, query: GeocodingQuery) -> Place:
    place = read_place(address | {"lat": float(lat), "lon": float(lon)}, query.country)
    assert place
    return replace(place, properties=properties, has_complete_properties=True) if query.search_options else place


def _read_feature_place(feature: Record, address: Record, query: GeocodingQuery) -> Place:
    lon, lat, *_ = feature["geometry"]["coordinates"]
    return _build_place(lat, lon, address, feature["properties"], query)


def _read_photon_address(fields: Record) -> Record:
    """Return the address by tag. Photon has the place's name in `name`, and its ancestors in the other fields."""
    address = _extract_address(fields, house_number="housenumber", locality="city", region="state")
    is_postcode = fields.get("osm_value") == "postcode"
    name_tag = "postcode" if is_postcode else _TAG_BY_PHOTON_TYPE.get(fields.get("type", ""))
    if name_tag and fields.get("name"):
        address[name_tag] = fields["name"]
    return address


def _search_nominatim(client: JsonHttpClient, text: str, query: GeocodingQuery) -> list[Place]:
    options = query.search_options or SearchOptions()
    parameters = _build_structured_fields(query) or {"q": text}
    parameters |= {"format": "json", "limit": str(options.limit), "addressdetails": "1"}
    if query.country:
        parameters["countrycodes"] = query.country.lower()
    if options.language:
        parameters["accept-language"] = options.language
    if focus := options.focus_point:
        corners = [(focus.lon + offset, focus.lat + offset) for offset in _VIEWBOX_OFFSETS_DEGREES]
        parameters["viewbox"] = ",".join(f"{degrees:.5f}" for corner in corners for degrees in corner)
    records = _require_result_list(client.request_json("/search", query=parameters))
    return [_read_nominatim_place(record, query) for record in records]


def _read_nominatim_place(record: Record, query: GeocodingQuery) -> Place:
    fields = record.get("address", {})
    if not record.get("osm_id"):  # possibly Mailwoman's Nominatim emulation, whose `address` echoes the query
        place = _build_place(record["lat"], record["lon"], {}, {}, query)
        return replace(place, has_complete_properties=False, unreported_tags=frozenset(ADDRESS_TAGS))
    address = _extract_address(fields, street="road", locality="city town village hamlet municipality", region="state")
    osm_names = {"name": "name", "osm_id": "osm_id", "osm_type": "osm_type", "osm_key": "class", "osm_value": "type"}
    osm = {key: record.get(name) or None for key, name in osm_names.items()}
    return _build_place(record["lat"], record["lon"], address, fields | osm, query)


def _search_pelias(client: JsonHttpClient, text: str, query: GeocodingQuery) -> list[Place]:
    """Query Pelias. `size` is never lowered below its default of 10, because it deduplicates after limiting."""
    options, parameters = query.search_options or SearchOptions(), {}
    if query.country:
        parameters["boundary.country"] = query.country
    if options.language:
        parameters["lang"] = options.language
    if options.focus_point:
        parameters |= {"focus.point.lat": str(options.focus_point.lat), "focus.point.lon": str(options.focus_point.lon)}
    if options.limit > 10:
        parameters["size"] = str(options.limit)
    parameters |= options.parameters
    if not options.needs_pelias:
        parameters["text"] = text
    names = {"house_number": "housenumber", "locality": "locality localadmin", "postcode": "postalcode"}
    features = _require_result_list(client.request_json(f"/v1/{options.endpoint}", query=parameters)["features"])
    return [_read_feature_place(item, _extract_address(item["properties"], **names), query) for item in features]
