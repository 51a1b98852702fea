"""The history stores no address, and is read one run at a time."""

import os
import sqlite3
import tracemalloc
from contextlib import closing, redirect_stdout
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.cli import main
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import decide_verdict, parse_verdict

ADDRESS = "12 Mill Lane, Stowe"


@pytest.fixture
def verdict():
    path = Path(__file__).parents[1] / "formats" / "1" / "verdict.json"
    return parse_verdict(path.read_text(encoding="utf-8"), path)


def test_add_run_strips_addresses_from_unknown_check_type(verdict):
    check = CheckResult(
        id=f"novel::{ADDRESS}",
        outcome="pass",
        role="requirement",
        estimate=0.5,
        reason=ADDRESS,
        lines=(ADDRESS,),
        details={"worst": [ADDRESS], ADDRESS: 3, "resolvers": {"candidate": "abc"}},
    )
    with_addresses = replace(
        verdict,
        checks=(check, replace(check, id=f"regression::{ADDRESS}")),
        limits=(f"Look at {ADDRESS!r}.",),
        run=replace(verdict.run, notes=(ADDRESS,)),
    )
    History().add_run(with_addresses)
    assert b"Mill" not in History().path.read_bytes()
    [stored] = History().iter_verdicts(pytest.fail)
    assert decide_verdict(stored.checks, stored.limits) == "insufficient_evidence"
    assert (stored.checks[0].estimate, stored.checks[0].details) == (0.5, {})
    assert (stored.candidate, stored.spec, stored.scores) == (verdict.candidate, verdict.spec, verdict.scores)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_history_command_loads_one_verdict_at_a_time(verdict, options):
    text = replace(verdict, limits=(ADDRESS * 10_000,)).to_json().decode()
    History().add_run(verdict)
    with closing(sqlite3.connect(History().path)) as database, database:
        database.executemany("INSERT INTO runs (verdict) VALUES (?)", [(text,)] * 100)
    with Path(os.devnull).open("w") as null_stream, redirect_stdout(null_stream):
        main(["history", *options])
        tracemalloc.start()
        exit_code = main(["history", *options])
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert exit_code == 0
    assert peak_bytes < 20 * len(text)


def test_open_reader_does_not_block_writer(verdict):
    for _ in range(2):
        History().add_run(verdict)
    records = History().iter_run_records()
    next(records)
    History().add_run(verdict)
    assert len(list(records)) == 1


def test_unrelated_database_is_rejected_and_unchanged(tmp_path):
    path = tmp_path / "mine.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE customers (name)")
    original = path.read_bytes()
    with pytest.raises(InputError, match="another program's database"):
        History(path).read_legacy_looks()
    assert path.read_bytes() == original
