"""Real addresses against real boundaries: a matching town name in the incorrect state must fail."""

import json

import pytest

from pytest_mailwoman.cli import main
from tests.support import real_data
from tests.support.geography import make_resolver, resolve_components, run_geocoding_checks

pytestmark = pytest.mark.real

SPEC = """
format: 1
confidence: 0.95
baseline: gold.jsonl
collection: {{path: rows.jsonl, country: US}}
geocoding:
  resolver: {{source: "{gazetteer}", ranking: {ranking}}}
  claims:
    vermont: {{select: {{country: US, region: VT}}, within_km: 10, minimum: 0.85}}
  held_out:
    wyoming: {{select: {{country: US, region: WY}}}}
"""


def run_build(output_path, *arguments):
    assert main(["gazetteer", "build", "--out", str(output_path), *map(str, arguments)]) == 0
    return output_path


@pytest.fixture(scope="module")
def gazetteer(tmp_path_factory):
    sources = (real_data.require_data("vermont-towns/vermont.json"), real_data.require_data("us-census-places/US.zip"))
    return run_build(tmp_path_factory.mktemp("vermont") / "us.sqlite", *sources, "--country=US", "--region=VT")


@pytest.fixture
def run_checks(project, gazetteer):
    def load_state_rows(name, state):
        lines = real_data.require_data(f"mailwoman-external/{name}.jsonl").read_text(encoding="utf-8").splitlines()
        return [json.loads(line) for line in lines if f'"state":"{state}"' in line]

    rows = load_state_rows("openaddresses-us-sample", "VT") + load_state_rows("overture-us-nad-holdout", "WY")
    project.write_jsonl("rows.jsonl", rows)
    project.write_jsonl("gold.jsonl", [{"raw": row["input"], "components": row["expected"]} for row in rows])

    def run_checks(ranking, candidate):
        project.write_spec(text=SPEC.format(gazetteer=gazetteer, ranking=ranking))
        return run_geocoding_checks(project, candidate)

    return run_checks


@pytest.mark.parametrize("model", ["gold names", "published"])
def test_vermont_claim_passes_only_with_region_ranking(run_checks, model):
    candidate = str(real_data.require_weights()) if model == "published" else "gold.jsonl"
    population_result, results = (
        run_checks("population", candidate)["geocode::vermont"],
        run_checks("region", candidate),
    )
    metrics = population_result.details["candidate"]
    assert (population_result.outcome, population_result.rows) == ("fail", 1428)
    assert metrics["name_match"]["count"] > 0.9 * 1428
    assert metrics["p50"]["lower"] > 250

    metrics = results["geocode::vermont"].details["candidate"]
    assert results["geocode::vermont"].outcome == "pass"
    assert metrics["p50"]["upper"] < 4
    assert metrics["inside"] == pytest.approx({"count": 1289, "of": 1290}, abs=0 if model == "gold names" else 15)

    wyoming = results["geocode::held_out::wyoming"]
    assert (wyoming.rows, wyoming.estimate, wyoming.reason[:9]) == (150, None, "UNTRUSTED")


def test_build_reads_census_shapefile_and_french_communes(tmp_path):
    wyoming = make_resolver(
        run_build(tmp_path / "wy.sqlite", real_data.require_data("us-census-places/cb_2015_56_place_500k.zip"))
    )
    assert resolve_components(wyoming, locality="Laramie", region="WY").point == pytest.approx(
        (41.31, -105.6), abs=0.05
    )

    lozere = real_data.require_data("france-geojson/48-lozere")
    sources = [lozere / "communes-48-lozere.geojson", "--regions", lozere / "departement-48-lozere.geojson"]
    mende = resolve_components(
        make_resolver(run_build(tmp_path / "fr.sqlite", *sources, "--country=FR")), "FR", locality="Mende"
    )
    assert (mende.label, mende.matches_region("48", "FR")) == ("Mende, Lozère", True)
