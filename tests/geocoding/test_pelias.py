"""The Pelias client against Pelias's own API server. MW_TEST_PELIAS opts in, by naming its directory.

That is `node_modules/pelias-api` after `npm install pelias-api`, which requires Node.js 22 or later. The test starts
it on loopback. The real server validates requests and builds responses, but its search index and libpostal are stubs.
"""

import json
import os
from urllib.parse import urlsplit

import pytest

from pytest_mailwoman.geocoding.services import ServiceResolver
from pytest_mailwoman.geocoding.spec import ResolverSource
from tests.support.fake_services import make_libpostal_service_handler
from tests.support.geography import configure_geocoding_project, make_query, make_town_rows, run_geocoding_checks
from tests.support.server import find_free_port, run_server_process, serve_http

PELIAS = os.environ.get("MW_TEST_PELIAS")
pytestmark = pytest.mark.skipif(not PELIAS, reason="MW_TEST_PELIAS does not name the directory of pelias-api")

ROWS = make_town_rows(rows_per_town=60)[:60]
PARENTS = {"locality": ("Alderton", None), "region": ("Vermont", "VT"), "country": ("United States", "USA")}


def build_index_document(row):
    number, street = row["components"]["house_number"], row["components"]["street"]
    source = {
        "source": "openaddresses",
        "layer": "address",
        "source_id": number,
        "name": {"default": f"{number} {street}"},
        "address_parts": {"number": number, "street": street, "zip": "05999"},
        "center_point": {"lat": row["lat"], "lon": row["lon"]},
        "parent": {
            layer + suffix: [value]
            for layer, (name, abbreviation) in PARENTS.items()
            for suffix, value in {"": name, "_a": abbreviation, "_id": "1"}.items()
        },
    }
    return {"_id": f"openaddresses:address:{number}", "_score": 1, "_source": source}


def handle_index_request(request):
    """Return the house whose number is in the query, or the first house for a reverse query."""
    body = json.dumps(request.body)
    matches = [row for row in ROWS if f'"query": "{row["components"]["house_number"]}"' in body]
    hits = list(map(build_index_document, ROWS[:1] if "geo_distance" in body else matches))
    return {"hits": {"total": {"value": len(hits)}, "hits": hits}}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    config, port = tmp_path_factory.mktemp("pelias") / "pelias.json", find_free_port()
    with (
        serve_http(handle_index_request) as (index_url, _),
        serve_http(make_libpostal_service_handler(lambda _: [])) as (libpostal_url, _),
    ):
        host = {"host": "127.0.0.1", "port": urlsplit(index_url).port, "protocol": "http"}
        settings = {
            "esclient": {"hosts": [host], "keepAlive": False},
            "api": {"targets": {"auto_discover": False}, "services": {"libpostal": {"url": libpostal_url}}},
        }
        config.write_text(json.dumps(settings), encoding="utf-8")
        env = os.environ | {"PELIAS_CONFIG": str(config), "HOST": "127.0.0.1", "PORT": str(port)}
        with run_server_process(["node", "index.js"], port, cwd=PELIAS, env=env):
            yield f"pelias+http://127.0.0.1:{port}"


@pytest.mark.parametrize("send", ["text", "parse"])
def test_pelias_claim_passes_within_ten_metres(project, url, send):
    claim = "claims: {houses: {within_km: 0.01, minimum: 0.9}}"
    configure_geocoding_project(project, claim, resolver=f"{{source: '{url}/v1/search', send: {send}}}", rows=ROWS)
    result = run_geocoding_checks(project)["geocode::houses"]
    assert (result.outcome, result.estimate) == ("pass", 1), result.reason
    metrics = result.details["candidate"]
    assert metrics["name_match"] == metrics["region_match"] == {"count": 60, "of": 60}


def test_pelias_returns_none_for_unknown_place(url):
    assert ServiceResolver(ResolverSource(source=url)).resolve([make_query(locality="Zzyzx")]) == [None]


def test_pelias_runs_csv_and_acceptance_suites(project, url):
    configure_geocoding_project(project, "cases: [cases.csv, cases.json]", resolver=url, rows=ROWS)
    (project.path / "cases.csv").write_text(
        "query,lat,lon,limit,lang,expected_housenumber,expected_city,expected_postcode\n"
        "7 Millh Lane,44,-72,15,de,7,Alderton,05999\n",
        encoding="utf-8",
    )
    label = {"label": "7 Millh Lane, Alderton, VT, USA", "country_a": "USA"}
    tests = [
        {"in": {"text": "7 Millh Lane, Alderton", "sources": "oa"}, "expected": {"properties": [label]}},
        {"in": {"point.lat": 44, "point.lon": -72}, "endpoint": "reverse", "expected": {"properties": {"name": "1 Millb Lane"}}},
        {"in": {"text": "8 Milli Lane, Alderton"}, "expected": {"properties": [label]}, "status": "fail"},
    ]  # fmt: skip
    (project.path / "cases.json").write_text(json.dumps({"tests": tests}), encoding="utf-8")
    result = run_geocoding_checks(project)["geocode::presets"]
    assert (result.outcome, result.reason) == ("pass", "Of 4 presets, 1 known to fail."), result.lines
