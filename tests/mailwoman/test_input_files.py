"""Test the reading and validation of upstream specs, manifests and audits."""

import json
import shutil

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.loading import load_collection
from tests.support.upstream import (
    UPSTREAM_SPEC_FILENAME,
    make_capability_requirement,
    make_upstream_row,
    make_upstream_rows,
    write_frozen_collection,
)


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schemaVersion": 4', '"schemaVersion": 5', "schemas 1 to 4"),
        ('"minimum": 0.8', '"minimun": 0.8', "Did you mean 'minimum'"),
        ('"minimum": 0.8', '"minimum": 80', "less than or equal to 1"),
        ('"kinds"', '"regions"', "unknown key 'regions'"),
        ("24d48aec5c", "abcdef0123", "rules of revision abcdef0123"),
        ('"postcodeRepair": true', '"postcodeRepair": false', "postcodeRepair"),
        ('"rowsIndependent": false', '"seed": 1', "unknown key 'seed'"),
        ('"id": "confirm@', '"id": "confirm@pending', "pins no version"),
    ],
)
def test_spec_error_includes_line_number(release, mw_eval, old, new, message):
    release.write_spec()
    replace_in_file(path := release.project.path / UPSTREAM_SPEC_FILENAME, old, new)
    line = path.read_text().partition(new)[0].count("\n") + 1
    error = mw_eval("plan", UPSTREAM_SPEC_FILENAME).err
    assert f"{UPSTREAM_SPEC_FILENAME}:{line}: " in error and message in error


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        (make_capability_requirement("a", {}, maxLoss=None), "`minimum` is missing"),
        (make_capability_requirement("a", {}, minimum=0.5, country="US"), "has no `country`"),
        (make_capability_requirement("a", {}, minimum=0.5, metric="f1"), "metric 'f1'"),
        (make_capability_requirement("country-US", {}, minimum=0.5), "listed twice"),
    ],
)
def test_unenforceable_requirement_is_rejected(release, requirement, message):
    release.spec["requirements"].append(requirement)
    with pytest.raises(InputError, match=message):
        release.build_gate()


@pytest.mark.parametrize("schema", [1, 2, 3])
def test_older_schemas_give_same_results(release, schema):
    spec, expected = release.spec, release.run_checks()
    spec |= {"schemaVersion": schema, "specVersion": "8"}
    (spec["identities"]["dataset"],) = spec["identities"]["dataset"]
    spec["evaluations"] = {"development": {"id": None}, "confirmation": {"id": spec["identities"]["dataset"]["id"]}}
    if schema < 3:
        spec["provenance"]["admitted"] = ["verified_unseen"]
    if schema < 2:
        del spec["statistics"]["rowsIndependent"]
        spec["statistics"] |= {"resamples": 2000, "seed": 1}
    assert release.run_checks() == expected


def test_collections_are_found_by_pin_in_subdirectories(release):
    pins = [
        write_frozen_collection(release.collection_directory / code, code, make_upstream_rows(countries=[code]))
        for code in ("US", "FR")
    ]
    write_frozen_collection(release.collection_directory / "earlier", "US", make_upstream_rows(9))
    (release.collection_directory / "notes.json").write_text("[not JSON")
    name, version = pins[0]["id"].split("@")
    (release.collection_directory / "A.lineage.json").write_text(json.dumps({"datasetID": name, "version": version}))
    release.pin_collections(*pins)
    verdict = release.build_verdict()
    assert (verdict.approved, verdict.collection.rows) == (True, 400)


def test_row_in_two_collections_is_rejected(release):
    release.pin_collections(
        *(write_frozen_collection(release.collection_directory, name, make_upstream_rows(3)) for name in ("one", "two"))
    )
    with pytest.raises(InputError, match=r"two.rows.jsonl:1: the row 'register:US1' is also at .*one.rows.jsonl:1"):
        release.run_checks()


CORRUPTIONS = [
    ("confirm.rows.jsonl", "Mill", "Hill", "has changed since confirm.json"),
    ("confirm.json", "every-row", "other", "hashes to version"),
    ("confirm.json", '"group": "US1"', '"group": "US2"', "rows.jsonl:1: confirm.json lists"),
    ("confirm.json", '"sources"', '"collectionKind": "reserve", "sources"', "must never be scored"),
    ("confirm.json", '"sources"', "sources", "not one of Mailwoman's manifests"),
]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        *CORRUPTIONS,
        ("confirm.provenance.json", '"confirm"', '"other"', "has changed since `auditSHA256`"),
        ("confirm.provenance.json", "verified_unseen", "unseen", "not one of Mailwoman's audits"),
        ("confirm.provenance.json", "by id", "", "evidence"),
    ],
)
def test_corrupt_file_is_rejected(release, name, old, new, message):
    replace_in_file(release.collection_directory / name, old, new)
    with pytest.raises(InputError, match=message):
        release.run_checks()


def test_rows_that_differ_from_pin_are_rejected(release):
    release.spec["identities"]["dataset"][0]["sha256"] = "1" * 64
    with pytest.raises(InputError, match="not the one that the spec pins"):
        release.run_checks()
    write_frozen_collection(release.collection_directory, "confirm", make_upstream_rows(9))
    with pytest.raises(InputError, match="but the spec pins confirm@"):
        release.run_checks()


def test_mismatched_or_conflicting_audit_is_rejected(release):
    write_frozen_collection(release.collection_directory, "other", make_upstream_rows(9))
    shutil.copy(
        release.collection_directory / "other.provenance.json",
        second_audit := release.collection_directory / "confirm.provenance-b.json",
    )
    with pytest.raises(InputError, match="the audit is of other@"):
        release.run_checks()
    second_audit.write_text(json.dumps({"rows": {"register:US1": {"provenance": "known_overlap", "evidence": "text"}}}))
    with pytest.raises(InputError, match="verified_unseen here, and known_overlap in"):
        release.run_checks()


@pytest.mark.parametrize("relative_path", [".", "confirm.json", "confirm.rows.jsonl"])
def test_load_collection_reads_frozen_collection(tmp_path, relative_path):
    write_frozen_collection(
        tmp_path,
        "confirm",
        [
            make_upstream_row(1, group="g"),
            make_upstream_row(2, "FR", group="g"),
            make_upstream_row(3) | {"country": None},
        ],
    )
    groups = [(row.country, row.group) for row in load_collection(tmp_path / relative_path).rows]
    assert groups == [("US", "US:g"), ("FR", "FR:g"), ("ZZ", "US3")]


@pytest.mark.parametrize(("name", "old", "new", "message"), CORRUPTIONS)
def test_load_collection_and_check_command_validate_frozen_manifest(tmp_path, mw_eval, name, old, new, message):
    write_frozen_collection(tmp_path, "confirm", make_upstream_rows(2))
    replace_in_file(tmp_path / name, old, new)
    with pytest.raises(InputError, match=message):
        load_collection(tmp_path / "confirm.rows.jsonl")
    assert message in "".join(mw_eval("collection", "check", tmp_path)[1:])
