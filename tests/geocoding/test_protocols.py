"""Protocol-specific behaviour of the geocoding service clients."""

import pytest

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.geocoding.places import GeocodingQuery
from pytest_mailwoman.geocoding.services import ServiceResolver
from pytest_mailwoman.geocoding.spec import ResolverSource
from tests.support.fake_services import make_mailwoman_api_handler, make_photon_handler
from tests.support.geography import (
    TOWNS,
    configure_geocoding_project,
    make_geojson_feature,
    make_query,
    make_town_rows,
    run_geocoding_checks,
)
from tests.support.server import serve_http

PARIS_FEATURES = [
    make_geojson_feature("Point", [2.35, 48.85], name="Paris", type="city", countrycode="FR"),
    make_geojson_feature("Point", [-95.5, 33.66], name="Paris", type="city", countrycode="US", state="Texas"),
]


def make_service_resolver(source, **options):
    return ServiceResolver(ResolverSource(source=source, **options))


@pytest.mark.parametrize("path", ["", "/api", "/api/"])
@pytest.mark.parametrize(("supports_country_filter", "request_count"), [(True, 3), (False, 4)])
def test_photon_filters_by_row_country(path, supports_country_filter, request_count):
    with serve_http(make_photon_handler(lambda _: PARIS_FEATURES, supports_country_filter=supports_country_filter)) as (
        url,
        requests,
    ):
        queries = [make_query(country, locality="Paris") for country in ("US", "FR", "DE")]
        texas, france, germany = make_service_resolver(f"photon+{url}{path}", concurrency=1).resolve(queries)
    assert (texas.label, france.label, germany, len(requests)) == ("Paris, Texas", "Paris", None, request_count)


@pytest.mark.parametrize(
    ("fields", "address"),
    [
        ({"type": "street", "city": "Aldburg"}, {"street": "N", "locality": "Aldburg"}),
        ({"type": "house", "street": "Ring"}, {"street": "Ring"}),
        ({"type": "state"}, {"region": "N"}),
        ({"type": "other", "osm_value": "postcode"}, {"postcode": "N"}),
    ],
)
def test_photon_name_is_tagged_by_place_type(fields, address):
    feature = make_geojson_feature("Point", [9, 48], name="N", countrycode="US", **fields)
    with serve_http(make_photon_handler(lambda _: [feature])) as (url, _):
        assert make_service_resolver(f"photon+{url}").resolve([make_query(locality="x")])[0].address == address


def find_town(text):
    return next((name, point) for name, point in TOWNS.items() if name in text)


def measure_match_counts(project, protocol, handler):
    with serve_http(handler) as (url, _):
        configure_geocoding_project(project, resolver=f"{protocol}+{url}", rows=make_town_rows(15))
        metrics = run_geocoding_checks(project)["geocode::vermont"].details["candidate"]
    return [tuple(metrics[name].values()) for name in ("region_match", "name_match")]


@pytest.mark.parametrize(
    ("lineage", "region_match"),
    [
        (lambda town: {"in_winner_lineage": True}, (60, 60)),
        (lambda town: {"in_winner_lineage": town != "Birchby"}, (45, 60)),
        (lambda town: {} if town == "Birchby" else {"in_winner_lineage": True}, (0, 0)),
        (lambda town: {}, (0, 0)),
    ],
    ids=["inside", "some outside", "some undetermined", "undetermined"],
)
def test_mailwoman_region_matches_only_if_it_contains_point(project, lineage, region_match):
    def geocode(text):
        town, (lat, lon) = find_town(text)
        levels = [{"tag": "locality", "name": town}, {"tag": "region", "name": "Vermont", **lineage(town)}]
        return {"lat": lat, "lon": lon, "region": "VT", "hierarchy": levels}

    assert measure_match_counts(project, "mailwoman", make_mailwoman_api_handler(geocode)) == [region_match, (60, 60)]


def test_nominatim_echoed_address_is_not_scored(project):
    def search(request):
        town, (lat, lon) = find_town(request.query["q"])
        return [{"place_id": "1", "lat": str(lat), "lon": str(lon), "address": {"city": town, "state": "VT"}}]

    assert measure_match_counts(project, "nominatim", search) == [(0, 0), (0, 0)]


def test_mailwoman_request_has_spec_input_mode(project):
    with serve_http(make_mailwoman_api_handler(lambda _: {"lat": 44, "lon": -72})) as (url, requests):
        configure_geocoding_project(
            project, "presets: [{raw: a, country: US, lat: 44, lon: -72}]", resolver=f"mailwoman+{url}"
        )
        spec = project.path / "spec.yaml"
        spec.write_text(spec.read_text(encoding="utf-8") + "input_mode: formatted\n", encoding="utf-8")
        assert run_geocoding_checks(project)["geocode::presets"].outcome == "pass"
        assert make_service_resolver(f"mailwoman+{url}").resolve([GeocodingQuery("a" * 1025, "US", Parse())]) == [None]
    assert [request.body for request in requests] == [{"address": "a", "input_mode": "formatted"}]


@pytest.mark.parametrize(
    ("host", "options", "expected"),
    [
        ("nominatim.openstreetmap.org/search", {}, (1, 1)),
        ("Nominatim.OpenStreetMap.org.:443?email=me@example.test", {}, (1, 1)),
        ("nominatim.openstreetmap.org", {"rate": 0.2}, (0.2, 1)),
        ("nominatim.example.test", {}, (None, 4)),
        ("nominatim.example.test", {"rate": 5}, (5, 4)),
    ],
)
def test_public_nominatim_defaults_to_one_request_per_second(host, options, expected):
    policy = make_service_resolver(f"nominatim+https://{host}", **options).policy  # nothing is sent
    assert (policy.requests_per_second, policy.concurrency) == expected


@pytest.mark.parametrize("is_swapped", [True, False])
def test_claim_alerts_on_swapped_coordinates(project, is_swapped):
    rows = [row | {"lat": row["lon"], "lon": row["lat"] if is_swapped else 0} for row in make_town_rows(15)]
    configure_geocoding_project(project, rows=rows)
    result = run_geocoding_checks(project)["geocode::vermont"]
    assert (result.outcome, "look swapped in 'vermont'" in result.alert) == ("fail", is_swapped)
