"""The Nominatim client against a real server. MW_TEST_NOMINATIM opts in, by naming the `nominatim` program.

The test starts its own PostgreSQL and Nominatim on loopback, imports an invented village, and stops them.
It needs nominatim-db, nominatim-api, falcon and uvicorn, and PostgreSQL, PostGIS and osm2pgsql.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_mailwoman.geocoding.services import ServiceResolver
from pytest_mailwoman.geocoding.spec import ResolverSource
from tests.support.geography import configure_geocoding_project, make_query, make_town_rows, run_geocoding_checks
from tests.support.server import find_free_port, run_server_process

NOMINATIM = os.environ.get("MW_TEST_NOMINATIM")
pytestmark = pytest.mark.skipif(not NOMINATIM, reason="MW_TEST_NOMINATIM does not name the nominatim program")

ROWS = make_town_rows(rows_per_town=60)[:60]


def format_osm_node(id, lat, lon, tags):
    tag_elements = "".join(f'<tag k="{key}" v="{value}"/>' for key, value in tags.items())
    return f'<node id="{id}" version="1" lat="{lat}" lon="{lon}">{tag_elements}</node>'


def build_village_osm():
    """Return OSM XML for Alderton, Vermont, with the houses of `ROWS` and their streets."""
    houses = [
        format_osm_node(
            id,
            row["lat"],
            row["lon"],
            {"addr:housenumber": row["components"]["house_number"], "addr:street": row["components"]["street"]},
        )
        for id, row in enumerate(ROWS, 100)
    ]
    streets = [
        f'<way id="{id}" version="1"><nd ref="2"/><nd ref="3"/>'
        f'<tag k="highway" v="residential"/><tag k="name" v="{row["components"]["street"]}"/></way>'
        for id, row in enumerate(ROWS, 100)
    ]
    corners = [(43, -73), (43, -71), (45, -71), (45, -73)]
    state_tags = {"boundary": "administrative", "admin_level": 4, "name": "Vermont", "ref": "VT", "type": "boundary"}
    return "\n".join([
        '<osm version="0.6">',
        format_osm_node(1, 44.01, -72.001, {"place": "town", "name": "Alderton"}),
        format_osm_node(2, 44, -72.0002, {}),
        format_osm_node(3, 44.03, -72.0002, {}),
        *(format_osm_node(id, lat, lon, {}) for id, (lat, lon) in enumerate(corners, 10)),
        *houses,
        '<way id="2" version="1">', *(f'<nd ref="{id}"/>' for id in (10, 11, 12, 13, 10)), "</way>",
        *streets,
        '<relation id="1" version="1"><member type="way" ref="2" role="outer"/>',
        *(f'<tag k="{key}" v="{value}"/>' for key, value in state_tags.items()),
        "</relation></osm>",
    ])  # fmt: skip


@contextmanager
def run_postgres():
    """Start a temporary cluster and yield its port. PostgreSQL refuses to run as root, so root uses `nobody`."""
    bin_directory = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
    user, port = "nobody" if os.geteuid() == 0 else None, find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        options = {"user": user, "cwd": directory}
        initdb = [bin_directory / "initdb", "--username=test", "--auth=trust", "--encoding=UTF8", "--no-sync", "data"]
        subprocess.run(initdb, check=True, **options)
        settings = ["--listen_addresses=127.0.0.1", f"--port={port}", "--unix_socket_directories=", "--fsync=off"]
        with run_server_process([bin_directory / "postgres", "-D", "data", *settings], port, **options):
            yield port


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("nominatim"), find_free_port()
    (directory / "village.osm").write_text(build_village_osm(), encoding="utf-8")
    with run_postgres() as database_port:
        env = os.environ | {
            "NOMINATIM_DATABASE_DSN": f"pgsql:dbname=nominatim;host=127.0.0.1;port={database_port};user=test",
            "NOMINATIM_DATABASE_WEBUSER": "test",
        }
        import_arguments = ["import", "--osm-file=village.osm", "--offline", "--no-partitions", "--threads=1"]
        subprocess.run([NOMINATIM, *import_arguments], cwd=directory, env=env, check=True)
        with run_server_process([NOMINATIM, "serve", f"--server=127.0.0.1:{port}"], port, cwd=directory, env=env):
            yield f"nominatim+http://127.0.0.1:{port}"


@pytest.mark.parametrize("send", ["text", "parse"])
def test_nominatim_claim_passes_within_ten_metres(project, url, send):
    claim = "claims: {houses: {within_km: 0.01, minimum: 0.9}}"
    configure_geocoding_project(project, claim, resolver=f"{{source: '{url}', send: {send}}}", rows=ROWS)
    result = run_geocoding_checks(project)["geocode::houses"]
    assert (result.outcome, result.estimate) == ("pass", 1), result.reason
    metrics = result.details["candidate"]
    assert metrics["name_match"] == metrics["region_match"] == {"count": 60, "of": 60}


def test_nominatim_returns_none_for_unknown_place(url):
    assert ServiceResolver(ResolverSource(source=url)).resolve([make_query(locality="Zzyzx")]) == [None]


def test_nominatim_runs_geocoder_tester_cases(project, url):
    configure_geocoding_project(project, "cases: cases.csv", resolver=url, rows=ROWS)
    (project.path / "cases.csv").write_text(
        "query,lat,lon,limit,lang,expected_name,expected_housenumber,expected_street,expected_country\n"
        "Alderton,,,,de,Alderton,,,\n"
        "7 Millh Lane,44,-72,3,en,,7,Millh Lane,United States\n"
        "Millh Lane Alderton,,,,,Millh Lane,,Millh Lane,\n"
        "8 Milli Lane Alderton,,,,,,9,,\n",
        encoding="utf-8",
    )
    result = run_geocoding_checks(project)["geocode::presets"]
    assert (result.reason, result.lines[0].rpartition(": ")[2]) == (
        "Of 4 presets, 1 missed.",
        "the house_number is 8, not 9",
    )
