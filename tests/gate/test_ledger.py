"""The ledger belongs to the project, survives failed writes, and takes over the looks of earlier releases."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.api import InputError, evaluate
from pytest_mailwoman.collection.fingerprints import RowDigests
from pytest_mailwoman.gate.history import History
from tests.support.project import DEFAULT_SPEC, make_address, make_addresses, make_predictions, match_every_nth
from tests.support.real_data import REPOSITORY_ROOT

FORMATS_DIRECTORY = REPOSITORY_ROOT / "tests/formats"


@pytest.fixture
def count_next_look(project):
    """Return a function that gates a candidate that no earlier call used, and returns its look's number."""
    nths = iter(range(50, 100))

    def run_new_candidate():
        project.write_jsonl("new.jsonl", make_predictions(make_addresses(), match_every_nth(next(nths))))
        return project.run().verdict["look"]["number"]

    return run_new_candidate


def test_looks_follow_project_and_not_machine(project, count_next_look, monkeypatch, tmp_path):
    assert count_next_look() == 1
    monkeypatch.setenv("MW_HISTORY", str(tmp_path / "another.sqlite"))
    assert count_next_look() == 2
    Path("looks.jsonl").unlink()
    assert count_next_look() == 1
    assert "starts the ledger looks.jsonl" in Path("mw-report/summary.md").read_text().replace("`", "")


def test_naming_other_ledgers_loses_no_look(project, count_next_look, mw_eval):
    numbers = []
    for ledger in ("first.jsonl", "state/second.jsonl", None, "first.jsonl"):
        project.write_spec(ledger=ledger)
        numbers.append(count_next_look())
        assert Path(mw_eval("ledger", "spec.yaml").out.strip()).samefile(ledger or "looks.jsonl")
    assert numbers == [1, 2, 3, 4]


@pytest.mark.parametrize("length", [1, 7, 40, -2])
def test_truncated_line_does_not_block_later_runs(count_next_look, length):
    count_next_look()
    text = Path("looks.jsonl").read_text()
    Path("looks.jsonl").write_text(text + text.splitlines()[-1][:length])
    assert [count_next_look(), count_next_look()] == [2, 3]


@pytest.mark.parametrize("line", ['{"is":"later"}', '{"is":"att{"is":"attempt"}', "text"])
def test_unreadable_line_is_refused(project, count_next_look, line):
    count_next_look()
    Path("looks.jsonl").write_text(f"{Path('looks.jsonl').read_text()}{line}\n")
    with pytest.raises(InputError, match=r"looks.jsonl:\d+: not a line of a ledger"):
        evaluate("spec.yaml", "new.jsonl")


def test_utf16_ledger_stays_readable(count_next_look):
    count_next_look()
    Path("looks.jsonl").write_bytes(Path("looks.jsonl").read_text().encode("utf-16"))
    assert [count_next_look(), count_next_look()] == [2, 3]


def test_failed_append_leaves_ledger_unchanged(project, count_next_look, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    count_next_look()
    content = Path("looks.jsonl").read_bytes()
    project.write_jsonl("new.jsonl", make_predictions(make_addresses()))
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(InputError, match=r"the look cannot be recorded \(No space left on device\)"):
        evaluate("spec.yaml", "new.jsonl", report=None)
    assert Path("looks.jsonl").read_bytes() == content


@pytest.mark.parametrize(("name", "number"), [("stored", 3), ("unrelated", 1)])
def test_machine_ledger_of_earlier_release_is_migrated_for_same_spec_name(project, name, number):
    shutil.copytree(FORMATS_DIRECTORY / "0.2.0", project.path, dirs_exist_ok=True)
    machine_ledger = Path("looks.jsonl").rename(History().path.with_name("history-looks.jsonl"))
    project.write_spec(text=Path("spec.yaml").read_text(), name=name, selection=None)
    lines = Path("new.jsonl").read_text().splitlines()
    project.write_jsonl("new.jsonl", [json.loads(line) | {"components": {}} for line in lines])
    assert project.run().verdict["look"]["number"] == number
    machine_ledger.unlink()
    assert project.run().verdict["look"]["number"] == number


def test_spec_of_earlier_release_cannot_be_relaxed_under_its_version(project):
    shutil.copytree(FORMATS_DIRECTORY / "0.2.0", project.path, dirs_exist_ok=True)
    project.write_spec(text=Path("spec.yaml").read_text().replace("max_loss: 0.02", "max_loss: 0.5"))
    assert "loss::country::US went from -0.02 to -0.5" in " ".join(project.run().verdict["limits"])


@pytest.mark.parametrize(("name", "number"), [("stored", 3), ("demo", 2)])
def test_history_looks_on_other_addresses_count_unless_they_are_another_specs(project, name, number):
    shutil.copy(FORMATS_DIRECTORY / "1/history.sqlite", History().path)
    with closing(sqlite3.connect(History().path)) as database, database:
        database.execute("INSERT INTO readers VALUES (?, ?)", ("a" * 64, "b" * 64))
    project.write_spec(text=DEFAULT_SPEC, name=name)
    run = project.run()
    assert (run.verdict["look"]["number"], "(release 0.1.0)" in run.stdout.str()) == (number, True)


@given(st.lists(st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 2**24 - 1)), min_size=1))
def test_row_digests_survive_serialization(pairs):
    label_keys, suffixes = np.array(pairs, np.uint64).T
    digests = RowDigests(label_keys, label_keys >> 24 << 24 | suffixes)
    restored = RowDigests.from_text(digests.to_text())
    assert sorted(zip(restored.label_keys, restored.requirement_keys, strict=True)) == sorted(
        zip(digests.label_keys, digests.requirement_keys, strict=True)
    )


@pytest.mark.parametrize(
    ("selection_numbers", "is_refused"), [(None, True), (range(91, 191), True), (range(1001, 1101), False)]
)
def test_no_look_option_refuses_only_trial_on_holdout_groups(project, selection_numbers, is_refused):
    if selection_numbers:
        selection_rows = [make_address(number, country) for country in ("US", "NO") for number in selection_numbers]
        all_rows = {row["raw"]: row for row in make_addresses() + selection_rows}.values()
        project.write_jsonl("selection.jsonl", selection_rows)
        project.write_jsonl("new.jsonl", make_predictions(all_rows))
        project.write_jsonl("old.jsonl", make_predictions(all_rows, match_every_nth(5)))
        project.write_spec(selection="selection.jsonl")
    run = project.run("--mw-stage=selection", "--mw-no-look")
    assert ("--mw-no-look forbids" in run.stderr.str(), run.verdict is None) == (is_refused, is_refused)
    assert Path("looks.jsonl").exists() != is_refused
