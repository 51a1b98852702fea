import csv
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.geocoding.suites import read_cases
from tests.support import real_data
from tests.support.fake_services import make_pelias_handler, make_photon_handler
from tests.support.geography import (
    configure_geocoding_project,
    make_geojson_feature,
    make_town_predictions,
    make_town_rows,
    run_geocoding_checks,
)
from tests.support.server import serve_http

FEATURES = [
    make_geojson_feature("Point", [9.2, 48.8], name="Ringweg 3", city="Aldburg", country="Deutschland", osm_id=7),
    make_geojson_feature(
        "Point", [9.3, 48.8], name="Ring 3rd Street", city="Aldburg", addendum={"osm": {"a": 1, "b": 2}}
    ),
]


def run_suite(project, name, content, protocol="photon", search=lambda _: FEATURES):
    """Run a suite against a stub service. Return the candidate's outcomes by query, the result and the requests."""
    (project.path / name).write_text(content, encoding="utf-8")
    make_handler = {"photon": make_photon_handler, "pelias": make_pelias_handler}[protocol]
    with serve_http(make_handler(search)) as (url, requests):
        configure_geocoding_project(project, f"cases: {name}", resolver=f"{protocol}+{url}", rows=make_town_rows(1))
        result = run_geocoding_checks(project)["geocode::presets"]
    return {preset["raw"]: preset["candidate"][0] for preset in result.details["presets"]}, result, requests


def assert_outcomes_match_queries(outcomes, case_count):
    """Assert that there are `case_count` outcomes, and that each is the first word of its query."""
    assert outcomes == {raw: raw.split()[0] for raw in outcomes}
    assert len(outcomes) == case_count


def test_csv_cases_follow_geocoder_tester_semantics(project):
    outcomes, _, requests = run_suite(
        project,
        "cases.csv",
        "query;lang;limit;lat;lon;max_matches;skip;expected_name;expected_country;expected_city;expected_osm_id;lang\n"
        "met name;;;;;;;Ringweg 3;Deutschland;;7;\n"
        "met near;fr;;48;9;;;;;Aldburg;;DE\n"
        "met second;;2;;;;;Ring 3rd Street;;;;\n"
        "missed second;;;;;;;Ring 3rd Street;;;;\n"
        "missed mixed;;2;;;;;Ring 3rd Street;Deutschland;;;\n"
        "missed spelling;;;;;;;;;aldburg;;\n"
        "missed twice;;2;;;1;;;;Aldburg;;\n"
        "unchecked skipped;;;;;;closed;;;;;\n",
    )
    assert_outcomes_match_queries(outcomes, 8)
    queries = [request.query for request in requests]
    assert {"q": "met near", "limit": "1", "lang": "de", "lat": "48.0", "lon": "9.0"} in queries


def test_yaml_cases_follow_geocoder_tester_semantics(project):
    outcomes, _, _ = run_suite(
        project,
        "cases.yml",
        """
met town: {expected: {city: Aldburg, coordinate: "48.8,9.2,1"}, mark: [a, b], skip: false}
met Town: {limit: 2, expected: [{name: Ringweg 3}, {name: Ring 3rd Street}]}
a title: {query: missed one, expected: [{name: Ringweg 3}, {name: Ring 3rd Street}]}
missed far: {expected: {coordinate: "48.8,9.3,7000"}}
""",
    )
    assert_outcomes_match_queries(outcomes, 4)


def make_pelias_test(text, *properties, expectation=None, **fields):
    return {"in": {"text": text}, "expected": {"properties": properties, **(expectation or {})}, **fields}


FIRST, SECOND = {"name": "Ringweg 3"}, {"name": "Ring 3rd Street"}
PELIAS_TESTS = [
    make_pelias_test("met first", FIRST),
    make_pelias_test("met named", "ringweg"),
    make_pelias_test("met both", FIRST, SECOND, expectation={"priorityThresh": 2}),
    make_pelias_test("met nested", {"addendum": {"osm": {"a": 1}}}, expectation={"priorityThresh": 2}),
    make_pelias_test("met near", FIRST, expectation={"coordinates": [9.201, 48.8]}),
    make_pelias_test("met wide", expectation={"coordinates": [[9.3, 48.8]], "distanceThresh": 8000}),
    make_pelias_test(
        "met normalised",
        {"name": "ring 3 st"},
        expectation={"priorityThresh": 2},
        normalizers={"name": ["removeOrdinals", "abbreviateStreetSuffixes", "toLowerCase"]},
    ),
    make_pelias_test("met absent", FIRST, unexpected={"properties": [{"name": "Ring"}]}),
    make_pelias_test("missed second", SECOND),
    make_pelias_test("missed type", {"osm_id": "7"}),
    make_pelias_test("missed far", FIRST, expectation={"coordinates": [9.21, 48.8]}),
    make_pelias_test("missed present", FIRST, unexpected={"properties": [SECOND]}),
    make_pelias_test("known failure", SECOND, status="fail"),
    make_pelias_test("unchecked location", "nowhere"),
    {"in": {"text": "unchecked placeholder"}, "expected": {"properties": None}},
]


@pytest.mark.parametrize("protocol", ["pelias", "photon"])
def test_acceptance_cases_follow_pelias_semantics(project, protocol):
    (project.path / "locations.json").write_text(json.dumps({"ringweg": FIRST}), encoding="utf-8")
    outcomes, result, _ = run_suite(project, "cases.json", json.dumps({"tests": PELIAS_TESTS}), protocol)
    assert_outcomes_match_queries(outcomes, len(PELIAS_TESTS))
    assert result.reason == "Of 15 presets, 4 missed, 2 unchecked and 1 known to fail."


@pytest.mark.parametrize(("protocol", "outcome"), [("pelias", "met"), ("photon", "unchecked")])
def test_pelias_parameters_are_sent_only_to_pelias(project, protocol, outcome):
    tests = [
        make_pelias_test("", FIRST, endpoint="reverse") | {"in": {"point.lat": 48.8, "point.lon": 9.2}},
        make_pelias_test("", FIRST) | {"in": {"text": "ring", "layers": "street"}},
    ]
    outcomes, _, requests = run_suite(project, "cases.json", json.dumps({"tests": tests}), protocol)
    assert list(outcomes.values()) == [outcome] * 2
    assert {request.path: request.query for request in requests} == (
        {"/v1/reverse": {"point.lat": "48.8", "point.lon": "9.2"}, "/v1/search": tests[1]["in"]}
        if protocol == "pelias"
        else {}
    )


def test_gazetteer_meets_cases_and_verdict_hashes_locations_file(project):
    rows = configure_geocoding_project(project, "cases: [cases.csv, suites/cases.json]")
    (project.path / "cases.csv").write_text(
        "query,limit,expected_name,expected_country,expected_state\nAlderton,2,ALDERTON,USA,VT\n", encoding="utf-8"
    )
    (project.path / "suites").mkdir()
    (project.path / "suites/cases.json").write_text(
        json.dumps({"tests": [make_pelias_test("Alderton", "it")]}), encoding="utf-8"
    )
    (project.path / "locations.json").write_text('{"it": {"region": "New Jersey"}}', encoding="utf-8")
    for name in ("new.jsonl", "old.jsonl"):
        project.write_jsonl(
            name, make_town_predictions([*rows, {"raw": "Alderton", "components": {"locality": "Alderton"}}])
        )
    run = project.run()
    assert run.checks["geocode::presets"]["outcome"] == "pass"
    assert "geocoding: locations.json" in run.verdict["files"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "query,expected_city,expected_city\na,b,c\n", "two columns are named 'expected_city'"),
        ("a.csv", "query,limit,expected_city\na,few,c\n", "csv:2: `limit` must be a whole number"),
        ("a.yml", "- a\n", "a `QUERY:` line"),
        ("a.yml", "a: {expected: {city: b}}\nb: {expected: c}\n", "yml:2: expected `key: value`"),
        ("a.yml", "a: {limit: 2}\n", "expects nothing"),
        ("a.yml", "a: {skip: x}\na: {skip: x}\n", "repeats line 1"),
        ("a.json", "[]", "not in the format of Pelias's"),
        ("a.json", json.dumps({"endpoint": "../x", "tests": []}), "endpoint"),
        (
            "a.json",
            json.dumps({"tests": [make_pelias_test("a", FIRST, expectation={"coordinates": [1]})]}),
            r"test 1: .*\[longitude",
        ),
        (
            "a.json",
            json.dumps({"tests": [make_pelias_test("a", FIRST, normalizers={"name": "toLower"})]}),
            "toLowerCase",
        ),
    ],
)
def test_read_cases_rejects_invalid_suite(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_cases(tmp_path / name)


KEYS = st.sampled_from(["in", "text", "size", "expected", "unexpected", "properties", "coordinates", "coordinate", "query", "limit", "lat", "skip", "normalizers"])  # fmt: skip
JSON_VALUES = st.recursive(
    st.none() | st.integers(-1, 200) | st.sampled_from(["", "a", "1,2,3", "²"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


def read_single_case(path, fields):
    """Write a Pelias or geocoder-tester suite whose only case has `fields`, and read that case."""
    suite = {"tests": [{"in": {}} | fields]} if path.suffix == ".json" else {"a": fields}
    path.write_text(json.dumps(suite), encoding="utf-8")
    [case] = read_cases(path)
    return case


VALID_FIELDS = {
    "fuzzed.json": {"in": {"text": "a"}, "expected": {"properties": [FIRST]}},
    "fuzzed.yml": {"expected": FIRST},
}


@settings(max_examples=60)
@given(st.dictionaries(KEYS, JSON_VALUES, max_size=3))
def test_fuzzed_case_is_read_or_raises_input_error(tmp_path_factory, fuzzed_fields):
    for name, valid_fields in VALID_FIELDS.items():
        path = tmp_path_factory.getbasetemp() / name
        control = read_single_case(path, valid_fields)  # without this, rejecting every case would pass
        assert (control.raw, [place.values for place in control.expected], control.skip_reason) == ("a", [FIRST], "")
        for fields in (fuzzed_fields, valid_fields | fuzzed_fields):
            with suppress(InputError):
                case = read_single_case(path, fields)
                assert case.skip_reason or case.expected or case.unexpected


@pytest.mark.real
def test_perfect_geocoder_meets_all_geocoder_tester_cases(project):
    paths = sorted(real_data.require_data("geocoder-tester").rglob("*.csv"))
    rows = [row for path in paths for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines())]
    properties_by_query = {}
    for row in rows:
        fields = {name.removeprefix("expected_"): cell for name, cell in row.items() if "expected_" in name and cell}
        properties_by_query.setdefault((row["query"].strip(), float(row["lat"] or 0)), {}).update(fields)

    def search(parameters):
        return [
            make_geojson_feature(
                "Point", [2, 44], **properties_by_query[parameters["q"], float(parameters.get("lat", 0))]
            )
        ]

    with serve_http(make_photon_handler(search)) as (url, _):
        configure_geocoding_project(
            project, f"cases: {json.dumps(list(map(str, paths)))}", resolver=f"photon+{url}", rows=make_town_rows(1)
        )
        result = run_geocoding_checks(project)["geocode::presets"]
    assert (result.outcome, result.rows) == ("pass", len(rows)), result.lines
    assert len(rows) > 800
