import pytest

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.gate.plan import compile_plan, load_project
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from tests.support.geography import (
    TOWNS,
    VERMONT_CLAIM,
    configure_geocoding_project,
    make_gazetteer_entries,
    make_town_predictions,
    make_town_rows,
    match_locality,
    run_geocoding_checks,
)
from tests.support.project import match_every_nth

MINIMUM_AND_LOSS_CLAIM = "claims: {vermont: {within_km: 10, minimum: 0.9, max_loss: 0.05}}"


def test_claim_is_collected_as_test_and_affects_verdict(project):
    rows = configure_geocoding_project(project, MINIMUM_AND_LOSS_CLAIM)
    run = project.run()
    assert (run.ret, run.verdict["approved"]) == (0, True)
    assert run.junit_outcomes["test_geocode[vermont]"] == run.junit_outcomes["test_loss[geocode::vermont]"] == "passed"

    project.write_jsonl("new.jsonl", make_town_predictions(rows, match_every_nth(5)))
    run = project.run()
    assert (run.ret, run.verdict["verdict"]) == (1, "fail")
    assert [run.checks[id]["estimate"] for id in ("geocode::vermont", "loss::geocode::vermont")] == [0.8, -0.2]
    run.stdout.fnmatch_lines(["name match*100.0% of 100*", "* km off: '25 Millcf Lane, *New Jersey"])


def test_claim_metrics_include_denominators(project):
    rows = configure_geocoding_project(project)
    predictions = make_town_predictions(rows, match_locality("Birchby"))
    for prediction in filter(match_locality("Dunwick"), predictions):
        prediction["components"] = {}
    project.write_jsonl("new.jsonl", predictions)
    metrics = run_geocoding_checks(project)["geocode::vermont"].details["candidate"]
    proportions = {name: tuple(metrics[name].values()) for name in metrics if name not in ("resolver", "curve")}
    assert proportions | {"p50": None} == {
        "within": (50, 100),
        "resolved": (75, 100),
        "p50": None,
        "p90": (None, None, None),
        "region_match": (50, 100),
        "inside": (0, 0),
        "polygon_coverage": (0, 100),
        "name_match": (75, 100),
    }
    assert metrics["p50"]["estimate"] == pytest.approx(2.778, abs=0.001)
    assert metrics["curve"][-1] == 75


def test_loss_check_detects_resolver_change(project):
    configure_geocoding_project(
        project, "baseline_resolver: places.sqlite", MINIMUM_AND_LOSS_CLAIM, resolver="moved.sqlite"
    )
    build_gazetteer(make_gazetteer_entries(TOWNS | {"Alderton": (45, -72)}), project.path / "moved.sqlite")
    loss = run_geocoding_checks(project)["loss::geocode::vermont"]
    assert (loss.outcome, loss.candidate, loss.baseline) == ("insufficient_evidence", 0.75, 1)
    assert (loss.groups, loss.effective_groups) == (100, 4)
    hashes = [files.hash_bytes((project.path / name).read_bytes()) for name in ("moved.sqlite", "places.sqlite")]
    assert loss.details["resolvers"] == dict(zip(("candidate", "baseline"), hashes, strict=True))


def test_verify_fails_after_gazetteer_changes(project, mw_eval):
    configure_geocoding_project(project)
    assert project.run().ret == 0
    verify_arguments = ("verify", "mw-report/verdict.json", "--candidate", "new.jsonl", "--spec", "spec.yaml")
    assert mw_eval(*verify_arguments).ret == 0
    build_gazetteer(make_gazetteer_entries({}), project.path / "places.sqlite")
    output = mw_eval(*verify_arguments)
    assert (output.ret, "geocoding: places.sqlite" in output.out + output.err) == (1, True)


def test_claim_below_min_rows_is_not_scored(project):
    configure_geocoding_project(
        project, "claims: {few: {within_km: 10, minimum: 0.5, min_rows: 101}}", "held_out: {wy: {select: {region: WY}}}"
    )
    results = run_geocoding_checks(project)
    few, wyoming = results["geocode::few"], results["geocode::held_out::wy"]
    assert (few.outcome, few.estimate, few.rows, few.lines) == ("insufficient_evidence", None, 100, ())
    assert few.reason.startswith("UNTRUSTED") and "candidate" not in few.details
    assert wyoming.reason.startswith("UNTRUSTED") and not wyoming.decides
    _overall, check, _ = compile_plan(load_project("spec.yaml")).checks
    assert list(check.iter_inputs(load_collection(project.path / "rows.jsonl"))) == []


def test_slice_selects_holdout_rows_with_coordinates(project):
    rows = make_town_rows()
    for row in rows[:10]:
        row["adversarial"] = True
    for row in rows[10:15]:
        del row["lat"], row["lon"]
    for row in rows[40:]:
        row |= {"partial": True, "expected": {"postcode": "05999"}}
    configure_geocoding_project(project, VERMONT_CLAIM, "held_out: {north: {postcodes: ['059']}}", rows=rows)
    results = run_geocoding_checks(project)
    assert (results["geocode::vermont"].rows, results["geocode::held_out::north"].rows) == (85, 60)


def test_claim_without_threshold_cannot_pass(project):
    configure_geocoding_project(project, "claims: {vermont: {within_km: 10}}")
    result = run_geocoding_checks(project)["geocode::vermont"]
    assert (result.outcome, result.estimate, result.decides) == ("insufficient_evidence", 1, True)


def test_loss_check_is_insufficient_if_baseline_resolves_nothing(project):
    configure_geocoding_project(project, "claims: {vermont: {within_km: 10, max_loss: 0.05}}", resolver=None)
    for name in ("new.jsonl", "old.jsonl"):
        project.write_jsonl(name, make_town_predictions(make_town_rows(), lambda row: True))
    loss = run_geocoding_checks(project)["loss::geocode::vermont"]
    assert loss.outcome == "insufficient_evidence"
    assert "With the bundled example gazetteer the baseline places none" in loss.reason


def test_predicted_coordinates_are_graded_unless_resolver_is_configured(project):
    def run_with_predicted_points():
        displaced_rows = [row | {"lat": 10} if match_locality("Birchby")(row) else row for row in rows]
        project.write_jsonl(
            "new.jsonl", [{key: row[key] for key in ("raw", "components", "lat", "lon")} for row in displaced_rows]
        )
        return run_geocoding_checks(project)["geocode::vermont"]

    rows = configure_geocoding_project(project, resolver=None)
    result = run_with_predicted_points()
    assert (result.estimate, result.details["candidate"]["name_match"]["of"]) == (0.75, 0)
    configure_geocoding_project(project)
    assert run_with_predicted_points().estimate == 1


def test_recorded_resolver_replays_and_validates_results(project):
    rows = configure_geocoding_project(project, resolver="results.jsonl")
    records = [{key: row[key] for key in ("raw", "lat", "lon")} | {"region": "Vermont"} for row in rows]
    project.write_jsonl("results.jsonl", [records[0] | {"lat": None, "lon": None}, *records[1:]])
    result = run_geocoding_checks(project)["geocode::vermont"]
    assert (result.estimate, result.details["candidate"]["region_match"]["count"]) == (0.99, 99)
    assert "play no part" in result.lines[-1]

    project.write_jsonl("results.jsonl", [{"raw": rows[0]["raw"], "error": "timed out"}, *records[1:]])
    assert run_geocoding_checks(project)["geocode::vermont"].outcome == "insufficient_evidence"
    for invalid_records, message in [
        (records[1:], "no result for '1 Millb Lane, Alderton, VT'"),
        ([records[0] | {"lat": -122}], "results.jsonl:1: latitude -122"),
        ([{"raw": "a", "latitude": 1, "longitude": 2}], "needs `lat` and `lon`"),
        ([*records, records[0] | {"lat": 1}], "results.jsonl:101: .* different result"),
    ]:
        project.write_jsonl("results.jsonl", invalid_records)
        with pytest.raises(InputError, match=message):
            run_geocoding_checks(project)


@pytest.mark.parametrize(
    ("name", "expression", "message"),
    [
        ("pair", "(44, -72)", "Return a dict"),
        ("swapped", "{'lat': -122, 'lon': 44}", "not on Earth"),
        ("undefined", "{'lat': float('nan'), 'lon': 44}", "not on Earth"),
        ("raising", "1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_function_resolver_error_names_the_function(project, name, expression, message):
    project.pytester.makepyfile(**{name: f"def find(components, country): return {expression}"})
    configure_geocoding_project(project, resolver=f"python:{name}:find")
    with pytest.raises(InputError, match=f"python:{name}:find.*{message}"):
        run_geocoding_checks(project)


def test_function_resolver_is_scored_and_traced(project):
    project.pytester.makepyfile(
        one_town="""
        def find(components, country):
            if (components["locality"], country) == ("Alderton", "US"):
                return {"lat": 44, "lon": -72}
        """
    )
    configure_geocoding_project(project, VERMONT_CLAIM, "oracle: vermont", resolver="python:one_town:find")
    results = run_geocoding_checks(project)
    assert results["geocode::vermont"].estimate == 0.25
    assert results["geocode::vermont"].details["resolvers"]["baseline"].startswith("python:one_town:find ")
    assert results["geocode::oracle::vermont"].details["oracle"]["stages"] == {"parser": 0, "resolver": 75}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("claims: {a: {minimum: 0.9}}", "`within_km` is missing"),
        ("claims: {a: {within_km: 10, name_match: 0.9}}", "unknown key 'name_match'"),
        ("presets: [{raw: Paris, country: FR, lat: 122, lon: 2}]", "less than or equal to 90"),
        ("presets: [{raw: Paris, country: FR, locality: Paris, required: true}]", "needs `lat` and `lon`"),
        ("relations: {lower: }", "Did you mean 'lowercase'?"),
        (f"{VERMONT_CLAIM}\n  oracle: vermnt", "Did you mean 'vermont'?"),
        (f"{VERMONT_CLAIM}\n  baseline_resolver: {{source: a.sqlite, send: parse}}", "`send` does not apply"),
        (f"{VERMONT_CLAIM}\n  baseline_resolver: recorded", "old.jsonl records no `lat` and `lon`"),
        (f"{VERMONT_CLAIM}\n  baseline_resolver: http://127.0.0.1", "names no known protocol"),
        ("claims: {}", "checks nothing"),
    ],
)
def test_invalid_section_error_has_line_number(project, line, message):
    configure_geocoding_project(project, line)
    with pytest.raises(InputError, match=r"spec\.yaml:\d+") as error:
        run_geocoding_checks(project)
    assert message in str(error.value)


def test_bundled_gazetteer_covers_golden_rows_and_has_ambiguous_names(project):
    golden_path = files.get_packaged_directory() / "golden" / "v1" / "us.jsonl"
    rows = [row for row in load_collection(golden_path).rows if row.point]
    labels = [{"raw": row.raw, "spans": [span._asdict() for span in row.gold.spans]} for row in rows]
    claims = "claims: {us: {within_km: 25, minimum: 0.9}}"
    configure_geocoding_project(
        project, "baseline_resolver: {source: bundled, ranking: population}", claims, resolver=None
    )
    project.write_jsonl("old.jsonl", labels)
    project.write_jsonl(
        "rows.jsonl",
        [label | {"country": "US", **row.point._asdict()} for label, row in zip(labels, rows, strict=True)],
    )
    result = run_geocoding_checks(project, "old.jsonl")["geocode::us"]
    assert result.outcome == "pass"
    assert result.candidate > 0.97
    assert result.baseline < 0.85
