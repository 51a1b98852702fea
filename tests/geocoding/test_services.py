import json

import pytest

from pytest_mailwoman.geocoding.places import ResolverFailure
from pytest_mailwoman.geocoding.services import ServiceResolver
from pytest_mailwoman.geocoding.spec import ResolverSource
from tests.support.geography import TOWNS, configure_geocoding_project, make_query, run_geocoding_checks
from tests.support.server import StubResponse, serve_http

MINIMUM_AND_LOSS_CLAIM = "claims: {vermont: {within_km: 10, minimum: 0.9, max_loss: 0.05}}"
QUERY = make_query(house_number="7", street="Mill Lane", locality="Alderton", region="VT")


def make_nominatim_response(lat, lon):
    address = {"village": "Alderton", "state": "Vermont"}
    return [{"lat": lat and str(lat), "lon": str(lon), "osm_id": 1, "address": address}]


def make_geojson_response(lat, lon, **properties):
    geometry = {"type": "Point", "coordinates": [lon, lat]}
    return {"features": [{"geometry": geometry, "properties": {"name": "Alderton", **properties}}]}


def make_mailwoman_response(lat, lon):
    levels = [
        {"tag": "locality", "value": "aldertn", "name": "Alderton"},
        {"tag": "region", "name": "Vermont", "in_winner_lineage": True},
    ]
    return {"lat": lat, "lon": lon, "components": {"locality": "aldertn"}, "hierarchy": levels}


PROTOCOLS = {
    "nominatim": ("/search", make_nominatim_response, []),
    "photon": ("/api", lambda *point: make_geojson_response(*point, type="city", state="Vermont"), {"features": []}),
    "pelias": (
        "/v1/search",
        lambda *point: make_geojson_response(*point, locality="Alderton", region="Vermont"),
        {"features": []},
    ),
    "mailwoman": ("/v1/geocode", make_mailwoman_response, {"lat": None, "lon": None}),
}


def resolve_with_stub(protocol, response, path="", **options):
    with serve_http(lambda request: response) as (url, requests):
        resolver = ServiceResolver(ResolverSource(source=f"{protocol}+{url}{path}", **{"attempts": 1} | options))
        return resolver.resolve([QUERY, QUERY])[0], requests


def handle_town_request(request):
    town = next(name for name in TOWNS if name in str(request.query))
    return make_nominatim_response(*TOWNS[town])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol_reads_latitude_and_longitude_in_order(protocol):
    path, make_response, empty_response = PROTOCOLS[protocol]
    place, [request] = resolve_with_stub(protocol, make_response(44, -72), "/base?key=1")
    assert (place.point, place.label, place.matches_region("VT", "US")) == ((44, -72), "Alderton, Vermont", True)
    assert (request.path, request.query["key"]) == (f"/base{path}", "1")
    assert QUERY.text in [*request.query.values(), *(request.body or {}).values()]
    assert resolve_with_stub(protocol, empty_response)[0] is None


@pytest.mark.filterwarnings("ignore:Latitude normalization")
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_unusable_response_is_resolver_failure(protocol):
    make_response = PROTOCOLS[protocol][1]
    invalid_points = [make_response(-122, 44), make_response(44, 200), make_response(None, -72)]
    for response in (
        *invalid_points,
        {"error": "no engine"},
        {},
        None,
        "text",
        StubResponse(200, b"<html>"),
        StubResponse(404),
    ):
        assert isinstance(resolve_with_stub(protocol, response)[0], ResolverFailure), response


def test_send_parse_replaces_text():
    _, [request] = resolve_with_stub("nominatim", [], "/search", send="parse")
    assert request.path == "/search" and "q" not in request.query
    assert [request.query[key] for key in ("street", "city", "state")] == ["7 Mill Lane", "Alderton", "VT"]
    assert resolve_with_stub("photon", {"features": []}, send="parse")[1][0].query["q"] == "7 Mill Lane, Alderton, VT"


def test_retries_are_bounded():
    failure, requests = resolve_with_stub("nominatim", StubResponse(503), attempts=2)
    assert (failure.reason, len(requests)) == ("it answered HTTP 503 Service Unavailable", 2)


def test_single_failed_request_gives_insufficient_evidence(project):
    def handle_flaky_request(request):
        return StubResponse(500) if request.query["q"] == "7 Millh Lane, Birchby, VT" else handle_town_request(request)

    with serve_http(handle_flaky_request) as (url, _):
        configure_geocoding_project(
            project,
            "baseline_resolver: places.sqlite",
            MINIMUM_AND_LOSS_CLAIM,
            resolver=f"{{source: 'nominatim+{url}', attempts: 1}}",
            has_same_models=True,
        )
        results = run_geocoding_checks(project).values()
    assert {(result.outcome, result.estimate) for result in results} == {("insufficient_evidence", None)}
    assert all("1 of 100 addresses: it answered HTTP 500" in result.reason for result in results)


def test_baseline_outage_blocks_loss_check_and_redacts_credentials(project):
    with serve_http(lambda request: StubResponse(503)) as (url, requests):
        url_with_credentials = url.replace("//", "//user:hunter2@") + "?key=hunter2"
        configure_geocoding_project(
            project,
            f"baseline_resolver: {{source: 'nominatim+{url_with_credentials}', attempts: 1}}",
            MINIMUM_AND_LOSS_CLAIM,
            has_same_models=True,
        )
        run = project.run()
    rate, loss = run.checks["geocode::vermont"], run.checks["loss::geocode::vermont"]
    assert (rate["outcome"], rate["baseline"], rate["details"]["baseline"]) == ("pass", None, None)
    assert (loss["outcome"], run.verdict["approved"]) == ("insufficient_evidence", False)
    assert loss["details"]["resolvers"]["baseline"] == f"nominatim+{url}"
    assert len(requests) < 20
    report_texts = [path.read_text(encoding="utf-8") for path in (project.path / "mw-report").iterdir()]
    assert "hunter2" not in json.dumps([*report_texts, run.stdout.lines, run.junit_outcomes])


@pytest.mark.parametrize(("send", "outcome"), [("text", "insufficient_evidence"), ("parse", "pass")])
def test_shared_service_loss_check_requires_send_parse(project, send, outcome):
    with serve_http(handle_town_request) as (url, requests):
        configure_geocoding_project(
            project, MINIMUM_AND_LOSS_CLAIM, resolver=f"{{source: 'nominatim+{url}', send: {send}}}"
        )
        results = run_geocoding_checks(project)
    assert (results["geocode::vermont"].outcome, results["loss::geocode::vermont"].outcome) == ("pass", outcome)
    assert len(requests) == 100 + (send == "parse")  # the baseline parses one row differently
