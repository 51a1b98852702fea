"""Test Mailwoman's real specs, and reproduce the results that it published for one of them."""

import csv
import json
import os
from statistics import NormalDist

import pytest

from pytest_mailwoman.collection.formats.frozen import read_frozen_manifest
from pytest_mailwoman.gate.plan import compile_plan, load_project
from tests.support import real_data
from tests.support.bundles import copy_bundle_with_noise
from tests.support.upstream import (
    compute_sha256,
    make_geocoder_response,
    make_labelled_row,
    make_upstream_row,
    write_frozen_collection,
)

pytestmark = pytest.mark.real

Z_SCORE = NormalDist().inv_cdf(1 - 0.05 / 32)


def get_spec_path(version):
    return real_data.require_data(f"mailwoman-release/release-requirements.v{version}.json")


@pytest.mark.parametrize(("version", "check_count"), [(1, 1), (4, 14), (19, 16)])
def test_published_spec_loads(version, check_count):
    project = load_project(get_spec_path(version))
    planned = [check for check in compile_plan(project).checks if check.role == "requirement"]
    assert (project.spec.version, len(planned)) == (str(version), check_count)


def test_read_frozen_manifest_recomputes_published_version():
    manifest = read_frozen_manifest(real_data.require_data("mailwoman-release/osm-suite-unit.manifest.EXCERPT.json"))
    assert manifest.id == "osm-suite-unit@12ed0e10155e9300"


def test_spec_1_is_insufficient_evidence(release):
    release.spec = json.loads(get_spec_path(1).read_text(encoding="utf-8"))
    assert (release.run_pytest().ret, release.read_report_json()["outcome"]) == (1, "insufficient_evidence")


def make_outcomes(row_count, published_rate, gain, swap_count=0):
    """Return (candidate correct, published correct) for each row, with `swap_count` extra wins and as many losses."""
    net_wins = round(gain * row_count)
    wins, losses = max(net_wins, 0) + swap_count, max(-net_wins, 0) + swap_count
    both_correct = round(published_rate * row_count) - losses
    pairs = [(True, False)] * wins + [(False, True)] * losses + [(True, True)] * both_correct
    return pairs + [(False, False)] * (row_count - len(pairs))


def infer_variance(result):
    return ((float(result["upper"]) - float(result["lower"])) / 2 / Z_SCORE) ** 2


def reconstruct_outcomes(spec, results):
    """Return rows with parse outcomes, and geocode outcomes. Discordant counts are inferred from interval widths."""
    parsed, geocoded = [], []
    requirements = spec["requirements"]
    countries = {entry["country"]: results[entry["id"], "minimum"] for entry in requirements if "country" in entry}
    gains = {code: float(result["estimate"]) - float(result["published"]) for code, result in countries.items()}
    sizes = {code: int(result["rows"]) for code, result in countries.items()}
    explained = sum(abs(gains[code]) / sizes[code] or 6.4 / sizes[code] ** 2 for code in countries)
    swap_count = round((81 * infer_variance(results["objective", "objective"]) - explained) * sizes["IN"] ** 2 / 2)
    geocode = results["geocode", "max_loss"]
    for code, size in sizes.items():
        pairs = make_outcomes(size, float(countries[code]["published"]), gains[code], swap_count if code == "IN" else 0)
        parsed += [(make_upstream_row(index, code), *pair) for index, pair in enumerate(pairs)]
        geocode_swap_count = round(9 * infer_variance(geocode) * size**2 / 2)
        geocoded += make_outcomes(size, float(geocode["published"]), float(geocode["estimate"]), geocode_swap_count)
    for capability in (entry for entry in requirements if entry["kind"] == "capability"):
        loss = results.get((capability["id"], "max_loss"))
        result = loss or results[capability["id"], "minimum"]
        size, gain = int(result["rows"]), float(loss["estimate"]) if loss else 0
        swap_count = round((infer_variance(loss) * size - abs(gain) + gain**2) * size / 2) if loss else 0
        pairs = make_outcomes(size, float(result["published"]), gain, swap_count)
        source = capability["select"]["sources"][0]
        parsed += [(make_upstream_row(index, "GB", source), *pair) for index, pair in enumerate(pairs)]
    return parsed, geocoded


def test_spec_19_reproduces_published_outcomes_on_reconstructed_rows(release):
    release.spec = json.loads(get_spec_path(19).read_text(encoding="utf-8"))
    with real_data.require_data("mailwoman-release/confirmation-results.csv").open() as file:
        results = {
            (record["check"], record["kind"]): record for record in csv.DictReader(file) if record["spec"] == "19"
        }
    parsed, geocoded = reconstruct_outcomes(release.spec, results)
    is_correct = {row["raw"]: pair for row, *pair in parsed}
    rows = [row for row, *_ in parsed]
    release.write_rows(rows, lambda row: not is_correct[row["raw"]][0], lambda row: not is_correct[row["raw"]][1])
    for index, arm in enumerate(("candidate", "published")):
        row_outcomes = zip(rows, geocoded, strict=False)
        release.write_geocodes(arm, [make_geocoder_response(row, is_correct=pair[index]) for row, pair in row_outcomes])
    assert release.run_pytest().ret == 1
    actual = {(check["id"], check["check"]): check for check in release.read_report_json()["checks"]}
    assert {key: (check["outcome"], check["rows"]) for key, check in actual.items()} == {
        key: (result["outcome"], int(result["rows"])) for key, result in results.items()
    }
    for key, result in results.items():
        for metric in ("estimate", "lower", "upper"):
            if result[metric]:
                assert actual[key][metric] == pytest.approx(float(result[metric]), abs=0.0008), (key, metric)


@pytest.mark.skipif("MW_TEST_SLOW" not in os.environ, reason="it takes a minute; set MW_TEST_SLOW")
def test_spec_19_runs_on_nine_packages_serially_and_in_parallel(release):
    spec = release.spec = json.loads(get_spec_path(19).read_text(encoding="utf-8"))
    directory = release.project.path
    bases = {
        "published": real_data.require_weights(),
        "candidate": copy_bundle_with_noise(real_data.require_weights(), directory / "perturbed", 0.8),
    }
    for arm, base in bases.items():
        real_data.install_published_bundles(directory / arm, base)
        spec["identities"][arm]["sha256"] = compute_sha256((base / "model.onnx").read_bytes())
    sources = [source for entry in spec["requirements"] for source in entry["select"].get("sources", ())]
    slices = [(code, "register") for code in spec["objective"]["countries"]] + [("GB", name) for name in sources]
    street = [("street", "High Street"), (None, ","), ("locality", "Oxford")]
    rows = [
        make_labelled_row([("house_number", str(10 * index + house)), *street], code, source, f"{code}{house}")
        for index, (code, source) in enumerate(slices)
        for house in (1, 2)
    ]
    release.pin_collections(
        write_frozen_collection(release.collection_directory, "countries", rows[:18]),
        write_frozen_collection(release.collection_directory, "probes", rows[18:]),
    )
    reports = []
    for options in ([], ["-n", "2"]):
        run = release.run_pytest("--mw-no-cache", *options, candidate="candidate", baseline="published")
        assert (run.ret, release.read_report_json()["reasons"]) == (1, [])
        reports.append((release.read_report_json()["checks"], release.read_report_json("paired-outcomes.json")))
    assert reports[0] == reports[1]
    assert sum(check["estimate"] is not None for check in reports[0][0]) == 15
    assert set(release.read_report_json()["inference"]["rowsByWeightsLocale"]) == set(real_data.PUBLISHED_LOCALES)
    assert run.verdict["candidate"]["files"]["model.onnx"] == release.read_report_json()["artifacts"]["candidate"]
