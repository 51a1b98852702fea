from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.geocoding.sources import GazetteerEntry
from tests.support.geography import (
    TOWNS,
    configure_geocoding_project,
    make_gazetteer_entries,
    make_town_predictions,
    make_town_rows,
    run_geocoding_checks,
)
from tests.support.project import match_every_nth


def lowercase_rows(rows):
    return [row | {"raw": row["raw"].lower()} for row in rows]


def test_lowercase_relation_fails_if_point_moves(project):
    rows = configure_geocoding_project(project, "relations: {lowercase: {minimum: 0.9, max_loss: 0.05}}")
    project.write_jsonl("old.jsonl", make_town_predictions(rows + lowercase_rows(rows)))
    project.write_jsonl(
        "new.jsonl",
        make_town_predictions(rows) + make_town_predictions(lowercase_rows(rows), match_every_nth(5)),
    )
    results = run_geocoding_checks(project)
    rate, loss = results["geocode::inv::lowercase"], results["loss::geocode::inv::lowercase"]
    assert (rate.outcome, rate.estimate, loss.outcome, loss.estimate) == ("fail", 0.8, "fail", -0.2)
    assert rate.lines[0].endswith(", vt': moves 555 km")


def test_unresolved_rows_violate_relation(project):
    rows = configure_geocoding_project(project, "relations: {lowercase: {sample: 20}}")
    project.write_jsonl("old.jsonl", make_town_predictions(rows + lowercase_rows(rows)))
    project.write_jsonl("new.jsonl", [{"raw": row["raw"], "spans": []} for row in rows + lowercase_rows(rows)])
    result = run_geocoding_checks(project)["geocode::inv::lowercase"]
    assert (result.outcome, result.estimate, result.baseline, result.rows) == ("finding", 0, 1, 20)


def test_drop_postcode_relation_uses_directional_tolerance(project):
    rows_without_postcode = make_town_rows()
    rows = [
        row | {"raw": f"{row['raw']} 05999", "components": row["components"] | {"postcode": "05999"}}
        for row in rows_without_postcode
    ]
    configure_geocoding_project(project, "relations: {drop_postcode: {minimum: 0.8}}", rows=rows)
    postcode = GazetteerEntry("postcode", "05999", "US", TOWNS["Alderton"], regions=frozenset({"VT"}))
    build_gazetteer([*make_gazetteer_entries(), postcode], project.path / "places.sqlite")
    project.write_jsonl("old.jsonl", make_town_predictions(rows + rows_without_postcode, lambda row: True))
    project.write_jsonl("new.jsonl", make_town_predictions(rows + rows_without_postcode))
    result = run_geocoding_checks(project)["geocode::dir::drop_postcode"]
    assert (result.outcome, result.candidate, result.baseline) == ("pass", 1, 0)
    assert result.details["within_km"] == 5
