import json

import pytest

from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from tests.support.bundles import make_bundle
from tests.support.geography import (
    TOWNS,
    VERMONT_CLAIM,
    configure_geocoding_project,
    make_gazetteer_entries,
    make_locality,
    make_town_predictions,
    make_town_rows,
    match_locality,
    run_geocoding_checks,
)

ZERO_STAGE_COUNTS = {"parser": 0, "retrieval": 0, "ranking": 0, "coverage": 0}
TOWNS_WITHOUT_BIRCHBY = {name: point for name, point in TOWNS.items() if name != "Birchby"}


def run_oracle_check(project, candidate="new.jsonl"):
    result = run_geocoding_checks(project, candidate)["geocode::oracle::vermont"]
    assert not result.decides
    return result.details["oracle"]


def get_hit_counts(arms):
    return {arm["name"]: arm["within"] for arm in arms}


def test_oracle_attributes_misses_to_parser(project):
    rows = configure_geocoding_project(project, VERMONT_CLAIM, "oracle: vermont")
    project.write_jsonl("new.jsonl", make_town_predictions(rows, match_locality("Birchby")))
    trace = run_oracle_check(project)
    assert trace["stages"] == ZERO_STAGE_COUNTS | {"parser": 25}
    assert get_hit_counts(trace["substitutions"]) == {"current": 75, "gold tags": 100, "gold place": 100}
    assert all("Birchby" in miss["raw"] for miss in trace["faults"])


def test_oracle_attributes_misses_to_ranking(project):
    configure_geocoding_project(
        project, VERMONT_CLAIM, "oracle: vermont", resolver="{source: places.sqlite, ranking: population}"
    )
    trace = run_oracle_check(project)
    assert trace["stages"] == ZERO_STAGE_COUNTS | {"ranking": 100}
    assert get_hit_counts(trace["substitutions"]) == {"current": 0, "gold tags": 0, "gold place": 100}


@pytest.mark.parametrize(
    ("towns", "stage"),
    [
        pytest.param(TOWNS_WITHOUT_BIRCHBY, "coverage", id="missing"),
        pytest.param(TOWNS_WITHOUT_BIRCHBY | {"Elmstead": (44.52, -72)}, "coverage", id="missing beside a neighbour"),
        pytest.param(TOWNS_WITHOUT_BIRCHBY | {"Birchby": (45.5, -72)}, "coverage", id="misplaced"),
        pytest.param(TOWNS_WITHOUT_BIRCHBY | {"Birchbye": TOWNS["Birchby"]}, "retrieval", id="misspelt"),
    ],
)
def test_oracle_attributes_misses_to_coverage_or_retrieval(project, towns, stage):
    configure_geocoding_project(project, VERMONT_CLAIM, "oracle: vermont")
    build_gazetteer(make_gazetteer_entries(towns), project.path / "places.sqlite")
    trace = run_oracle_check(project)
    assert trace["stages"] == ZERO_STAGE_COUNTS | {stage: 25}
    assert get_hit_counts(trace["substitutions"])["gold place"] == (75 if stage == "coverage" else 100)


def test_oracle_command_separates_three_stages_and_writes_no_verdict(project, mw_eval):
    rows = configure_geocoding_project(project)
    project.write_jsonl("new.jsonl", make_town_predictions(rows, match_locality("Alderton")))
    same_name_town = make_locality("Cedarham", (43, -73), population=500)
    build_gazetteer([*make_gazetteer_entries(TOWNS_WITHOUT_BIRCHBY), same_name_town], project.path / "places.sqlite")
    output = mw_eval("oracle", "new.jsonl", "--spec", "spec.yaml", "--rows", "missed.jsonl")
    assert output.ret == 0
    assert "gold tags           50.00%  +25.00 pt  upper bound" in output.out
    missed = list(map(json.loads, (project.path / "missed.jsonl").read_text(encoding="utf-8").splitlines()))
    assert len(missed) == 75
    assert {(row["raw"].split(", ")[1], row["stage"]) for row in missed} == {
        ("Alderton", "parser"),
        ("Cedarham", "ranking"),
        ("Birchby", "coverage"),
    }
    assert not (project.path / "mw-report").exists()


def test_oracle_command_does_not_score_slice_below_min_rows(project, mw_eval):
    configure_geocoding_project(project, "held_out: {few: {min_rows: 500}}")
    output = mw_eval("oracle", "new.jsonl", "--spec", "spec.yaml")
    assert (output.ret, "UNTRUSTED" in output.out, "%" in output.out) == (1, True, False)
    assert "Did you mean 'few'?" in mw_eval("oracle", "new.jsonl", "--spec", "spec.yaml", "--claim", "fe").err


def test_ablation_detects_dependence_on_gazetteer_channel(project):
    configure_geocoding_project(project, VERMONT_CLAIM, "oracle: vermont")
    words, channels = dict.fromkeys(TOWNS, "locality"), {"gazetteer": "region"}
    make_bundle(project.path / "channel-model", words, vocabulary=["VT"], channel_tags=channels)
    ablations = run_oracle_check(project, "channel-model")["ablations"]
    assert {arm["name"]: (arm["within"], arm["changed"]) for arm in ablations if arm["changed"]} == {
        "gazetteer": (0, 100)
    }


def test_perfect_hints_fix_region_missing_from_lexicon(project):
    rows = [
        row
        | {"raw": row["raw"].replace("VT", "NH"), "components": row["components"] | {"region": "NH"}, "region": "VT"}
        for row in make_town_rows()
    ]
    configure_geocoding_project(project, VERMONT_CLAIM, "oracle: vermont", rows=rows)
    towns = [make_locality(name, point, "NH") for name, point in TOWNS.items()]
    build_gazetteer([*make_gazetteer_entries({}), *towns], project.path / "places.sqlite")
    words, channels = dict.fromkeys(TOWNS, "locality"), {"gazetteer": "region"}
    make_bundle(project.path / "channel-model", words, vocabulary=["NH"], channel_tags=channels)
    assert get_hit_counts(run_oracle_check(project, "channel-model")["substitutions"]) == {
        "current": 0,
        **dict.fromkeys(["gold tags", "perfect hints", "both", "gold place"], 100),
    }
