"""Test runs under an upstream spec, from the input files to the exports that upstream's grader reads."""

import pytest

from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from tests.support.bundles import make_bundle, make_overlay
from tests.support.real_data import PUBLISHED_LOCALES
from tests.support.upstream import (
    UPSTREAM_SPEC_FILENAME,
    compute_sha256,
    get_house_number,
    make_capability_requirement,
    make_country_requirement,
    make_geocode_requirement,
    make_geocoder_response,
    make_labelled_row,
    make_upstream_row,
    make_upstream_rows,
    write_frozen_collection,
)

INSUFFICIENT = "insufficient_evidence"


def test_pass_is_exported_and_verifies(release, mw_eval, monkeypatch):
    run = release.run_pytest()
    exported, paired = release.read_report_json(), release.read_report_json("paired-outcomes.json")
    assert (run.ret, exported["specVersion"], exported["outcome"], exported["reasons"]) == (0, "7", "pass", [])
    assert exported["artifacts"]["candidate"] == release.spec["identities"]["candidate"]["sha256"]
    assert (exported["role"], exported["statistics"]["percentile"]) == ("confirmation", pytest.approx(0.05 / 6))
    assert [(check["id"], check["check"], check["estimate"]) for check in exported["checks"]] == [
        ("country-US", "minimum", 1),
        ("country-FR", "minimum", 1),
        ("objective", "objective", 0.2),
    ]
    assert (exported["provenance"][0]["qPublished"], exported["provenance"][0]["qCandidate"]) == (0.8, 1)
    assert [sum(row["exact"] for row in arm["rows"]) for arm in paired["outcomes"]] == [320, 400]
    first_row = paired["outcomes"][0]["rows"][0]
    assert (first_row["rowID"], first_row["group"], first_row["weightsLocale"]) == ("register:US1", "US1", "en-us")
    run.stdout.fnmatch_lines(["*registered interval [[]97.63%, 100.00%], ours [[]97.63%, 100.00%]*"])
    run.stdout.fnmatch_lines(["PASS  overall::improvement* +20.00 pt *[[]+15.18, +24.82] *"])
    verify_arguments = "verify", "mw-report", "--candidate=new.jsonl", f"--spec={UPSTREAM_SPEC_FILENAME}"
    assert mw_eval(*verify_arguments).ret == 0
    assert "MW_COLLECTION" in mw_eval("plan", UPSTREAM_SPEC_FILENAME).err
    monkeypatch.setenv("MW_COLLECTION", "heldout")
    assert mw_eval("plan", UPSTREAM_SPEC_FILENAME).ret == 0
    assert len(mw_eval("inputs", UPSTREAM_SPEC_FILENAME).out.splitlines()) == 400


def test_export_is_never_pass_without_approval(release):
    release.spec["evaluations"]["development"]["ids"] = [
        write_frozen_collection(release.collection_directory, "dev", make_upstream_rows(150))["id"]
    ]
    assert release.run_pytest("--mw-stage=selection").verdict["verdict"] == "pass"
    assert (release.read_report_json()["outcome"], release.read_report_json()["role"]) == (INSUFFICIENT, "development")
    release.run_pytest("-k", "US")
    assert release.read_report_json()["outcome"] == INSUFFICIENT
    assert release.run_pytest().ret == 0
    assert release.run_pytest(candidate="missing.jsonl").ret == 4
    assert not list((release.project.path / "mw-report").glob("*.json"))


def test_gain_significant_only_at_default_alpha_is_insufficient_evidence(release):
    release.write_rows(
        make_upstream_rows(),
        is_baseline_incorrect=lambda row: get_house_number(row) <= {"US": 3, "FR": 2}[row["country"]],
    )
    check = release.run_checks()["overall::improvement"]
    assert (check.outcome, check.estimate, check.lower < 0) == (INSUFFICIENT, 0.0125, True)
    outcomes = release.build_gate().evaluation.outcomes.exact
    assert ThresholdTest(0.05, 3).evaluate_difference("usual", outcomes, 0, overall=True).outcome == "pass"


def test_pass_requires_native_interval_too(release):
    """One large group that both models parse correctly could hide any loss, which upstream's variance misses."""
    large_group = [make_upstream_row(number, group="crowd") for number in range(1001, 1401)]
    release.spec["requirements"] = [make_capability_requirement("all", {}, maxLoss=0.05)]
    release.write_rows(
        [*make_upstream_rows(), *large_group], is_baseline_incorrect=lambda row: get_house_number(row) == 1
    )
    check = release.run_checks()["loss::task::all"]
    assert (check.outcome, check.lower > -0.05, "ours does not" in check.reason) == (INSUFFICIENT, True, True)


def test_one_street_is_one_group_for_native_interval_only(release):
    release.write_rows(make_upstream_rows())
    separate = release.run_checks()["country::US"]
    release.write_rows(
        [make_upstream_row(number, code, street="Mill Lane") for code in ("US", "FR") for number in range(1, 201)]
    )
    check = release.run_pytest().checks["country::US"]
    assert (separate.outcome, check["outcome"], check["groups"], check["lower"]) == (
        "pass",
        INSUFFICIENT,
        1,
        separate.lower,
    )
    assert release.read_report_json()["checks"][0]["groups"] == 200
    assert len({row["group"] for row in release.read_report_json("paired-outcomes.json")["outcomes"][0]["rows"]}) == 400


def test_interval_below_threshold_fails(release):
    release.write_rows(
        make_upstream_rows(),
        is_candidate_incorrect=lambda row: row["country"] == "FR" and get_house_number(row) % 2 == 0,
    )
    assert (release.run_checks()["country::FR"].outcome, release.build_verdict().verdict) == ("fail", "fail")


def test_each_check_reads_only_admitted_provenance_classes(release):
    classes = ["verified_unseen", "unseen_by_candidate", "known_overlap", None]
    release.write_rows(make_upstream_rows(), provenance=lambda row: classes[get_house_number(row) % 4])
    checks = release.run_checks()
    assert (checks["country::US"].rows, checks["overall::improvement"].rows) == (100, 100)
    assert checks["country::US"].set_apart == {"provenance known_overlap": 50, "provenance unknown": 50}


def test_checks_have_no_rows_without_audit(release):
    (release.collection_directory / "confirm.provenance.json").unlink()
    run = release.run_pytest()
    assert {(check["outcome"], check["rows"]) for check in release.read_report_json()["checks"]} == {(INSUFFICIENT, 0)}
    run.stdout.fnmatch_lines(["*there is no confirm.provenance.json*"])


def test_country_checks_exclude_probes_and_gazetteers(release):
    venues = [
        make_labelled_row([("unit", str(number)), ("venue", "Mill")], "US", "probe", f"v{number}")
        for number in range(9)
    ]
    release.write_rows(
        [
            *make_upstream_rows(),
            *make_upstream_rows(30, source="probe"),
            *venues,
            *make_upstream_rows(7, source="wof-admin"),
        ]
    )
    release.spec["requirements"] += [
        make_capability_requirement(
            "units", {"sources": ["probe", "other"], "withoutTags": ["venue"]}, minimum=0.5, maxLoss=None
        ),
        make_country_requirement("US") | {"id": "places", "select": {"kinds": ["gazetteer"]}},
    ]
    checks = release.run_checks()
    row_counts = {id: checks[id].rows for id in ("country::US", "overall::improvement", "task::units", "task::places")}
    assert list(row_counts.values()) == [200, 400, 60, 7]
    assert (checks["task::units"].outcome, checks["loss::task::units"].outcome) == ("pass", INSUFFICIENT)


def test_duplicates_are_kept_and_share_only_our_group(release):
    edge_case_rows = [
        make_upstream_row(1, "US", source_id="copy", group="copy"),
        make_upstream_row(901, "US", group="twice"),
        make_upstream_row(902, "US", group="twice"),
        make_upstream_row(903, "FR", group="twice"),
        make_labelled_row(
            [("unit", "3"), (None, "near"), ("locality_unit", "三组")], "FR", "register", None, group="g"
        ),
        make_upstream_row(904) | {"country": None},
    ]
    release.write_rows([*make_upstream_rows(), *edge_case_rows])
    gate = release.build_gate()
    checks = {check.id: check for check in gate.publish_verdict(release.project.path / "mw-report").checks}
    assert [(checks[id].rows, checks[id].groups) for id in ("country::US", "country::FR")] == [(203, 201), (202, 202)]
    assert [check["groups"] for check in release.read_report_json()["checks"][:2]] == [202, 202]
    assert gate.evaluation.collection.rows[-1].country == "ZZ"


@pytest.mark.parametrize(
    ("revision", "scores"), [("02fec0af5", [0.25, 0]), ("69fbaf01c", [0.25, 1]), ("24d48aec5c", [0.75, 1])]
)
def test_street_joining_follows_scorer_revision(release, revision, scores):
    """The model splits every street but the last, whose labels are split."""
    whole, split = [("street", "Mill Lane")], [("street", "Mill"), ("street_suffix", "Lane")]
    cases = [("US", whole, split), ("US", whole, split), ("US", split, split), ("US", split, whole)]
    cases += [("FR", whole, split)] * 2
    labels, parses = (
        [
            make_labelled_row([("house_number", str(index)), *case[column]], case[0], "mixed", str(index))
            for index, case in enumerate(cases)
        ]
        for column in (1, 2)
    )
    release.write_rows(labels)
    release.write_predictions(parses, lambda row: False, lambda row: False)
    release.spec["identities"]["scorer"]["revision"] = revision
    checks = release.run_checks()
    assert [checks[id].estimate for id in ("country::US", "country::FR")] == scores


@pytest.mark.parametrize(
    ("parent_keys", "key", "value", "reason"),
    [
        (("identities", "candidate"), "sha256", None, "pins no candidate"),
        (("identities", "published"), "sha256", "1" * 64, "not known to be the pinned published"),
        (("identities",), "dataset", [], "pins no rows"),
        (("evaluations", "confirmation"), "ids", [], "no confirmation collection"),
        (("statistics",), "confidenceLevel", None, "confidence"),
        (("provenance", "admitted"), "comparative", [], "admits no provenance"),
        ((), "vocabulary", {"maximumUnreachableEdges": 9}, "cannot count"),
    ],
)
def test_unregistered_or_unsupported_setting_prevents_pass(release, parent_keys, key, value, reason):
    section = release.spec
    for parent_key in parent_keys:
        section = section[parent_key]
    section[key] = value
    gate = release.build_gate()
    gate.publish_verdict(release.project.path / "mw-report")
    exported = release.read_report_json()
    assert exported["outcome"] == INSUFFICIENT
    assert reason in " ".join(exported["reasons"])


def test_graph_that_contradicts_pin_is_error(release):
    graph = make_bundle(release.project.path / "new") / "model.onnx"
    run = release.run_pytest(candidate="new")
    assert (run.ret, compute_sha256(graph.read_bytes()) in run.stderr.str()) == (4, True)


def test_each_arm_uses_its_nine_packages_with_or_without_workers(release):
    release.spec["identities"]["inference"]["options"]["weightsLocale"] = "served-locale-package"
    for arm, words in (("published", {"Mill": "venue"}), ("candidate", {"Mill": "venue", "Stowe": "locality"})):
        scope = release.project.path / arm / "node_modules/@mailwoman"
        base = make_bundle(scope / "neural-weights-en-us", words, vocabulary=["Stowe"])
        for locale in PUBLISHED_LOCALES[1:]:
            make_overlay(scope / f"neural-weights-{locale}", locale=locale)
        release.spec["identities"][arm]["sha256"] = compute_sha256((base / "model.onnx").read_bytes())
    parts = [("locality", "Stowe"), (None, ","), ("venue", "Mill")]
    rows = [
        make_labelled_row([*(parts if index else parts[2:]), (None, str(index))], code, "register", f"{code}{index}")
        for code in ("US", "FR", "NO")
        for index in range(40)
    ]
    release.pin_collections(write_frozen_collection(release.collection_directory, "confirm", rows))
    reports = []
    for options in ([], ["-n", "2"]):
        assert release.run_pytest("--mw-no-cache", *options, candidate="candidate", baseline="published").ret == 0
        reports.append((release.read_report_json(), release.read_report_json("paired-outcomes.json")))
    assert reports[0] == reports[1]
    assert release.read_report_json()["inference"]["rowsByWeightsLocale"] == {"en-us": 80, "fr-fr": 40}


def test_geocode_outcome_is_graded_from_recorded_responses(release):
    release.spec["requirements"].append(make_geocode_requirement())
    assert "Record geocode.published." in release.run_checks()["loss::geocode::placed"].reason
    release.write_geocodes("published", map(make_geocoder_response, make_upstream_rows()))
    release.write_geocodes(
        "candidate",
        [
            make_geocoder_response(row, is_correct=row["country"] == "US" or get_house_number(row) > 120)
            for row in make_upstream_rows()
        ],
    )
    check = release.run_pytest().checks["loss::geocode::placed"]
    assert (check["outcome"], check["estimate"]) == ("fail", -0.3)
    assert release.read_report_json("paired-outcomes.json")["outcomes"][1]["rows"][200]["geocode"] == {
        "exact": False, "componentsExact": True, "placesExact": False, "missing": 0, "additional": 0, "unplaced": 1,
    }  # fmt: skip


@pytest.mark.parametrize(("code", "score"), [("US", 0), ("FR", 1)])
def test_geocode_grading_normalizes_values_and_pools_streets_outside_us(release, code, score):
    release.spec["requirements"].append(make_geocode_requirement([code]))
    for arm in ("published", "candidate"):
        parts = {"street_prefix": "lane", "unit": None, "locality": f" register-{code} "}
        responses = (
            make_geocoder_response(row)
            | {
                "components": parts | {"street": row["raw"].split()[1].upper()},
                "dropped_components": [{"tag": "house_number", "value": str(get_house_number(row))}],
            }
            for row in make_upstream_rows(countries=[code])
        )
        release.write_geocodes(arm, responses)
    assert release.run_checks()["loss::geocode::placed"].candidate == score


@pytest.mark.parametrize(("is_same_model", "row_count"), [(False, 200), (True, 400)])
def test_geocode_check_admits_seen_rows_if_both_arms_are_same_model(release, is_same_model, row_count):
    release.spec["requirements"].append(make_geocode_requirement())
    overrides = {"is_baseline_incorrect": lambda row: False} if is_same_model else {}
    release.write_rows(
        make_upstream_rows(),
        provenance=lambda row: ["verified_unseen", "known_overlap"][get_house_number(row) % 2],
        **overrides,
    )
    for arm in ("published", "candidate"):
        release.write_geocodes(arm, map(make_geocoder_response, make_upstream_rows()))
    assert release.run_checks()["loss::geocode::placed"].rows == row_count


def test_looks_are_counted_only_on_holdout_set(release):
    development = [make_upstream_row(number, code, source="dev") for code in ("US", "FR") for number in range(501, 551)]
    release.spec["evaluations"]["development"]["ids"] = [
        write_frozen_collection(release.collection_directory, "dev", development)["id"]
    ]
    looks = []
    for missed_number in (1, 2):
        release.write_predictions(
            [*make_upstream_rows(), *development],
            lambda row, missed_number=missed_number: get_house_number(row) == missed_number,
            lambda row: get_house_number(row) % 2 == 0,
        )
        looks += [release.build_verdict(is_selection_run=True).look, release.build_verdict().look.number]
    assert looks == [None, 1, None, 2]


def test_candidate_used_as_baseline_still_counts_as_look(release):
    assert release.build_verdict(is_selection_run=True, baseline="new.jsonl").look.number == 1


def test_rows_that_audit_finds_after_look_count_as_errors(release):
    def is_incorrect(row):
        return get_house_number(row) <= 40

    release.write_rows(make_upstream_rows(), is_candidate_incorrect=is_incorrect)
    assert not release.build_verdict().approved
    release.write_rows(
        make_upstream_rows(),
        provenance=lambda row: "known_overlap" if get_house_number(row) <= 50 else "verified_unseen",
        is_candidate_incorrect=is_incorrect,
    )
    result = release.run_checks()["country::US"]
    assert (result.rows, result.estimate) == (200, 0.75)


def test_admitting_more_provenance_after_miss_requires_new_version(release):
    release.write_rows(
        make_upstream_rows(),
        provenance=lambda row: "verified_unseen" if get_house_number(row) <= 10 else "known_overlap",
    )
    assert release.run_checks()["country::US"].outcome == INSUFFICIENT
    release.spec["provenance"]["admitted"]["minimum"].append("known_overlap")
    assert "`provenance.admitted.minimum` was changed" in " ".join(release.build_verdict().limits)


def test_capability_with_misspelled_source_is_insufficient_evidence(release):
    release.write_rows(
        make_upstream_rows() + make_upstream_rows(100, ["US"], "probe-a") + make_upstream_rows(20, ["US"], "probe-b")
    )
    release.spec["requirements"].append(
        make_capability_requirement("p", {"sources": ["probe-a", "probe_b"]}, minimum=0.5)
    )
    check = release.run_checks()["task::p"]
    assert check.outcome == INSUFFICIENT and "the source probe_b" in check.reason


def test_ledger_beside_spec_counts_looks_across_machines(release, monkeypatch, tmp_path):
    (release.project.path / "looks.jsonl").touch()
    for look in (1, 2):
        monkeypatch.setenv("MW_HISTORY", str(tmp_path / f"{look}.sqlite"))
        release.write_predictions(
            make_upstream_rows(),
            lambda row, look=look: get_house_number(row) == look,
            lambda row: get_house_number(row) % 5 == 0,
        )
        assert release.build_verdict().look.number == look


def test_select_command_uses_development_rows_and_prints_pin(release, mw_eval, monkeypatch):
    development = make_upstream_rows(150)
    release.spec["evaluations"]["development"]["ids"] = [
        write_frozen_collection(release.collection_directory, "dev", development)["id"]
    ]
    release.spec["requirements"].append(make_geocode_requirement())
    release.spec["identities"]["candidate"]["sha256"] = None
    release.write_spec()
    monkeypatch.setenv("MW_COLLECTION", "heldout")
    *_, pin, _, command = mw_eval(
        "select", "new.jsonl", "--baseline=old.jsonl", "--spec", UPSTREAM_SPEC_FILENAME
    ).out.splitlines()
    assert pin.startswith("First pin it: set `identities.candidate.sha256`")
    assert "--mw-baseline=old.jsonl --mw-collection=" in command
