import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_mailwoman.gate.history import History
from pytest_mailwoman.results.verdict import parse_verdict
from tests.support.project import make_addresses, make_predictions, match_every_nth


def test_history_lists_collection_versions_separately_from_stored_verdicts(project, mw_eval):
    first_verdict = project.run().verdict
    project.run(candidate="old.jsonl")
    project.rows(make_addresses(50), is_candidate_incorrect=match_every_nth(10))
    project.run("--mw-stage=selection")
    for file in project.path.glob("*.jsonl"):
        file.unlink()
    pytest.LineMatcher(mw_eval("history").out.splitlines()).fnmatch_lines(
        [
            "rows.jsonl *, read by 2 candidates",
            "finished * overall  baseline * NO * US",
            "* new.jsonl * demo v1 * approved * 100.00% * 80.00%  100.00%  100.00%",
            "* old.jsonl * insufficient evidence * 80.00% * 80.00% * 80.00% * 80.00%",
            "",
            "rows.jsonl *, read by 2 candidates",
            "finished *",
            "* new.jsonl * (trial) * 90.00% *",
        ],
        consecutive=True,
    )
    record = json.loads(mw_eval("history", "--json").out.splitlines()[0])
    assert {key for key in first_verdict if record[key] != first_verdict[key]} == {"run", "checksum"}
    assert record["run"] == first_verdict["run"] | {"notes": []}


def test_max_candidates_counts_partial_runs(project):
    project.write_spec(evidence="{max_candidates: 2}")
    for nth in (98, 99):
        project.write_jsonl(f"{nth}.jsonl", make_predictions(make_addresses(), match_every_nth(nth)))
    project.run("-k", "US", candidate="98.jsonl")
    for _ in range(2):
        run = project.run()
        assert (run.verdict["approved"], run.verdict["collection"]["readers"]) == (True, 2)
    project.write_jsonl("rows.jsonl", make_addresses()[::-1])
    run = project.run(candidate="99.jsonl")
    assert run.verdict["verdict"] == "insufficient_evidence"
    assert "3 different candidates" in run.checks["evidence::candidates"]["reason"]


def test_corrupt_history_is_preserved_and_fails_max_candidates(project):
    path = Path(os.environ["MW_HISTORY"])
    path.write_text("not a database" * 20)
    run = project.run()
    assert run.verdict["approved"]
    run.stdout.fnmatch_lines(["this run is not on record*"])
    project.write_spec(evidence="{max_candidates: 9}")
    assert not project.run().verdict["approved"]
    assert path.read_text() == "not a database" * 20


def test_require_audit_rejects_unaudited_collection(project):
    project.write_spec(evidence="{require_audit: true}")
    assert "unaudited" in project.run().checks["evidence::audit"]["reason"]


def test_history_is_append_only_and_keeps_concurrent_writes():
    path = Path(__file__).parents[1] / "formats" / "1" / "verdict.json"
    verdict = parse_verdict(path.read_text(encoding="utf-8"), path)

    def add_run(number):
        History().add_run(replace(verdict, run=replace(verdict.run, inferred=number)))

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(add_run, range(30)))
    numbers = sorted(stored.run.inferred for stored in History().iter_verdicts(pytest.fail))
    assert numbers == list(range(30))
    with closing(sqlite3.connect(History().path)) as database, pytest.raises(sqlite3.Error, match="append-only"):
        database.execute("DELETE FROM runs")


def test_run_is_recorded_where_its_look_is_despite_user_test_changing_environment(project):
    project.pytester.makepyfile(test_user="import os\ndef test_move():\n    os.environ['MW_HISTORY'] = 'moved.sqlite'")
    history = History()
    assert project.run("test_user.py").verdict["look"]["number"] == 1
    assert (len(list(history.iter_run_records())), (project.path / "moved.sqlite").exists()) == (1, False)
