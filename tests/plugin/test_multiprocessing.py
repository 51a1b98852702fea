"""A large run uses several processes, which must not change its output."""

import os
import re

import pytest

from pytest_mailwoman.base import concurrency
from tests.support.project import make_addresses, match_every_nth

DETERMINISTIC_FILENAMES = ("outcomes.jsonl", "review.csv", "diagnosis.json")


@pytest.fixture
def forks(forking, monkeypatch):
    fork_calls, original_fork = [], os.fork
    monkeypatch.setattr(concurrency.os, "fork", lambda: (fork_calls.append(True), original_fork())[1])
    return fork_calls


@pytest.fixture
def rows(project):
    """Write rows of which every ninth has no `group`."""
    rows = [
        {key: value for key, value in row.items() if key != "group" or index % 9}
        for index, row in enumerate(make_addresses())
    ]
    project.rows(rows, match_every_nth(7), match_every_nth(5))
    return rows


def test_parallel_gate_writes_same_reports_and_ledger(project, rows, forks, monkeypatch, tmp_path):
    def run_gate(name):
        checks = project.run().verdict["checks"]
        ledger = re.sub('"time":"[^"]+"', "", (project.path / "looks.jsonl").rename(tmp_path / name).read_text())
        return (
            checks,
            ledger,
            [(project.path / "mw-report" / filename).read_bytes() for filename in DETERMINISTIC_FILENAMES],
        )

    parallel_output = run_gate("parallel")
    assert forks
    monkeypatch.setattr(concurrency, "count_usable_cores", lambda: 1)
    assert run_gate("serial") == parallel_output


def test_parallel_diff_writes_same_files(project, rows, forks, monkeypatch, mw_eval):
    def run_diff(output_directory):
        assert mw_eval("diff", "old.jsonl", "new.jsonl", "rows.jsonl", "--out", "mw-diff").ret == 0
        return {path.name: path.read_bytes() for path in (project.path / "mw-diff").rename(output_directory).iterdir()}

    parallel_output = run_diff("parallel")
    assert forks
    monkeypatch.setattr(concurrency, "count_usable_cores", lambda: 1)
    assert run_diff("serial") == parallel_output


def test_error_in_child_process_names_line(project, rows, forks):
    with (project.path / "new.jsonl").open("a") as stream:
        stream.write("{oops\n")
    assert "new.jsonl:201: not a JSON object" in project.run().stderr.str()


def test_unwritable_spreadsheet_leaves_no_verdict(project, rows, forks):
    project.run()
    (project.path / "mw-report" / "review.csv").unlink()
    (project.path / "mw-report" / "review.csv").mkdir()
    assert "review.csv: cannot be written" in project.run().stderr.str()
    assert not (project.path / "mw-report" / "verdict.json").exists()
