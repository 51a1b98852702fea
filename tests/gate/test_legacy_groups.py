"""Only an approval that an earlier release issued keeps its named groups on one street apart."""

import json
import shutil
from copy import replace
from pathlib import Path

import pytest

from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.gate.input_source import SpecInputSource
from pytest_mailwoman.gate.inputs import RunConfig
from tests.support.pipeline import GateRunner
from tests.support.project import load_spec, make_address, make_addresses

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.fixture
def stored(project, monkeypatch):
    """Copy the project of release 0.2.0, whose 119 named groups are on two streets."""
    shutil.copytree(FORMATS_DIRECTORY / "0.2.0", project.path, dirs_exist_ok=True)
    monkeypatch.setenv("MW_HISTORY", str(project.path / "history.sqlite"))
    return project


def count_run_groups():
    return GateRunner(RunConfig("spec.yaml", "new.jsonl")).inputs.collection.size.groups


def test_reproduced_approval_has_note_and_verifies(stored, mw_eval):
    verdict = stored.run().verdict
    assert (verdict["approved"], verdict["collection"]["groups"], verdict["look"]["number"]) == (True, 119, 2)
    assert "an earlier release approved this candidate" in " ".join(verdict["collection"]["notes"])
    assert mw_eval("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml").ret == 0


def test_legacy_verdict_verifies_without_history(stored, mw_eval):
    Path("history.sqlite").unlink()
    assert mw_eval("verify", "verdict.json", "--candidate=new.jsonl", "--spec=spec.yaml").ret == 0
    assert count_run_groups() == 2


@pytest.mark.parametrize("filename", ["new.jsonl", "old.jsonl", "no.jsonl", "spec.yaml"])
def test_changed_input_gets_current_groups(stored, filename):
    assert count_run_groups() == 119
    with Path(filename).open("a") as file:
        file.write("\n")
    assert count_run_groups() == 2


@pytest.mark.parametrize(("is_approved", "digests"), [(False, {}), (True, {"predictions": "0" * 64})])
def test_miss_or_current_approval_gets_current_groups(stored, is_approved, digests):
    [verdict] = History().iter_verdicts(pytest.fail)
    Path("history.sqlite").unlink()
    History().add_run(replace(verdict, approved=is_approved, candidate=replace(verdict.candidate, digests=digests)))
    assert count_run_groups() == 2


def test_changed_selection_is_checked_for_shared_streets(stored):
    stored.write_jsonl("selection.jsonl", [make_address(500, street="Mill Lane")])
    assert "share 59 groups" in " ".join(stored.run().verdict["limits"])


def write_audit(path, group):
    """Write audit.json, which finds `group` in the collection at `path`."""
    audit = json.loads((FORMATS_DIRECTORY / "1" / "audit.json").read_text())
    audit["collection"]["sha256"] = load_collection(Path(path)).sha256
    Path("audit.json").write_text(json.dumps(audit | {"overlap": {group: {"text": "corpus.jsonl:1"}}}))


@pytest.mark.parametrize("name", ["US-house-2", None])
def test_old_audit_excludes_whole_street_but_only_its_group_in_legacy_collection(project, name):
    houses = [make_address(1, street="Mill Lane"), make_address(2, street="Mill Lane", group=name)]
    project.write_jsonl("rows.jsonl", [*houses, make_address(3)])
    project.write_jsonl("no.jsonl", make_addresses(2, ["NO"]))
    [old_row] = load_collection(project.write_jsonl("house.jsonl", houses[1:])).rows
    write_audit("rows.jsonl", old_row.group)
    project.write_spec(collection="[{path: rows.jsonl, audit: audit.json}, {path: no.jsonl}]")
    source = SpecInputSource(load_spec("spec.yaml"))
    assert [row.raw for row in source.open_collection().rows if row.overlap] == [row["raw"] for row in houses]
    assert [row.raw for row in source.open_legacy_collection().rows if row.overlap] == [old_row.raw]
