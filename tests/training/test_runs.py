import json
import sqlite3
import statistics
from contextlib import closing

import pytest

from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.gate.looks import NEW_ATTEMPT, LookCounter
from pytest_mailwoman.gate.plan import compile_plan, load_project
from tests.support.project import make_address, make_addresses, make_predictions, match_every_nth

SELECTION_ROWS = [make_address(number, country) for country in ("US", "NO") for number in range(201, 221)]


@pytest.fixture
def seed_project(project):
    """Record three models. Selection-set errors: none for new.jsonl, 2 in the US for b.jsonl, 4 per country for c.jsonl."""
    project.write_jsonl("selection.jsonl", SELECTION_ROWS)
    project.write_spec(selection="selection.jsonl")
    rows = make_addresses() + SELECTION_ROWS
    project.write_jsonl("new.jsonl", make_predictions(rows))
    project.write_jsonl("old.jsonl", make_predictions(rows, match_every_nth(5)))
    project.write_jsonl("b.jsonl", make_predictions(rows, match_every_nth(10, "US")))
    project.write_jsonl("c.jsonl", make_predictions(rows[::-1], match_every_nth(5)))
    return project


@pytest.fixture
def run_runs_command(mw_eval):
    return lambda *arguments: mw_eval("runs", "--spec", "spec.yaml", "new.jsonl", "b.jsonl", *arguments)


def get_eligibility(output):
    return [run["eligible"] for run in json.loads(output.out)["runs"]]


def count_evaluated_candidates(project, filename):
    """Return how many candidates the ledger has for the rows in `filename`, without the probe that queries it."""
    counter = LookCounter(compile_plan(load_project("spec.yaml")), load_collection(project.path / filename))
    return counter.count_look(NEW_ATTEMPT).evaluated_candidate_count - 1


def test_runs_computes_spreads_and_flips_on_selection_set(seed_project, run_runs_command):
    comparison = json.loads(run_runs_command("c.jsonl", "--json").out)
    scores = {score["id"]: score for score in comparison["scores"]}
    assert scores["country::US"]["scores"] == pytest.approx([1, 0.9, 0.8])
    assert scores["overall"]["scores"] == pytest.approx([1, 0.95, 0.8])
    assert [scores["overall"][key] for key in ("mean", "deviation", "range")] == pytest.approx(
        [2.75 / 3, statistics.stdev([1, 0.95, 0.8]), 0.2]
    )
    flips = {flip["raw"]: flip["right"] for flip in comparison["flips"]}
    assert len(flips) == 8
    assert flips[make_address(210)["raw"]] == [True, False, False]
    assert (
        count_evaluated_candidates(seed_project, "selection.jsonl"),
        count_evaluated_candidates(seed_project, "rows.jsonl"),
    ) == (3, 0)


def test_runs_never_approves_or_writes_verdict(seed_project, run_runs_command):
    output = run_runs_command()
    assert output.out.count("NOT GRADED") == 2
    assert output.out.splitlines()[-1].startswith("Eligible: 0 of 2. An average never approves")
    assert (list(History().iter_run_records()), list(seed_project.path.rglob("verdict.json"))) == ([], [])


def test_eligibility_follows_each_verdict_and_ignores_findings(seed_project, run_runs_command):
    seed_project.write_jsonl("floor.jsonl", make_addresses())
    seed_project.write_spec(
        """
        earlier_checks:
          metrics: {postcodes: {data: floor.jsonl, tag: postcode, floor: 1}}
          migration: {postcodes: {status: retired, reason: too strict}}
        """,
        selection="selection.jsonl",
    )
    assert seed_project.run(candidate="b.jsonl").verdict["approved"]
    seed_project.run(candidate="c.jsonl")
    assert get_eligibility(run_runs_command("c.jsonl", "--json")) == [None, True, False]
    text = run_runs_command("c.jsonl").out
    assert "b.jsonl: ELIGIBLE" in text
    assert "findings, which veto nothing: earlier::postcodes" in text
    assert "unmet: country::US" in text
    seed_project.write_jsonl("floor.jsonl", make_addresses(99))
    assert get_eligibility(run_runs_command("--json")) == [None, None]


@pytest.mark.parametrize(
    ("arguments", "modify_project", "expected_reason"),
    [
        (["--mw-stage=selection"], None, "It was a trial"),
        (["-k", "not NO"], None, "The run was partial"),
        (["--mw-baseline=c.jsonl"], None, "--mw-baseline is not the spec's own"),
        ([], lambda project: project.write_spec("# edited", selection="selection.jsonl"), "not the spec that was run"),
        ([], lambda project: project.write_jsonl("rows.jsonl", make_addresses(99)), "collection is not the one"),
        (
            [],
            lambda project: project.write_jsonl("old.jsonl", make_predictions(make_addresses())),
            "baseline is not the one",
        ),
        ([], lambda project: project.write_jsonl("new.jsonl", make_predictions(SELECTION_ROWS)), "There is no verdict"),
    ],
)
def test_eligibility_ignores_inapplicable_verdict(
    seed_project, run_runs_command, arguments, modify_project, expected_reason
):
    seed_project.run(*arguments)
    if modify_project:
        modify_project(seed_project)
    [line] = [line for line in run_runs_command().out.splitlines() if line.startswith("new.jsonl:")]
    assert line.startswith("new.jsonl: NOT GRADED")
    assert expected_reason in line


def test_eligibility_ignores_later_selection_run(seed_project, run_runs_command):
    seed_project.run()
    seed_project.run("--mw-stage=selection")
    assert get_eligibility(run_runs_command("--json")) == [True, None]


def test_verdict_file_replaces_history_unless_edited(seed_project, run_runs_command, monkeypatch):
    seed_project.run()
    monkeypatch.setenv("MW_HISTORY", str(seed_project.path / "elsewhere.sqlite"))
    assert get_eligibility(run_runs_command("--json")) == [None, None]
    assert get_eligibility(run_runs_command("--json", "--verdict", "mw-report")) == [True, None]
    path = seed_project.path / "mw-report" / "verdict.json"
    path.write_text(path.read_text().replace('"demo"', '"other"'))
    assert "changed after it was written" in run_runs_command("--verdict", path).err
    seed_project.run("--mw-report=elsewhere", candidate="old.jsonl")
    with closing(sqlite3.connect(History().path)) as database, database:
        database.execute("INSERT INTO runs (verdict) VALUES (?)", (path.read_text(),))
    assert "A stored verdict was left out" in run_runs_command().out


def test_callable_is_identified_by_holdout_predictions(seed_project, run_runs_command):
    seed_project.pytester.makepyfile(
        seed="""
        def parse(text):
            number, name, _, town, postcode = text.split()
            return {"house_number": number, "street": f"{name} Lane", "locality": town, "postcode": postcode}
        """
    )
    seed_project.write_jsonl("new.jsonl", make_predictions(SELECTION_ROWS, match_every_nth(7)))
    assert seed_project.run(candidate="python:seed:parse").verdict["approved"]
    assert get_eligibility(run_runs_command("python:seed:parse", "--json")) == [None, None, True]


def test_runs_records_holdout_looks_without_selection_set(seed_project, run_runs_command):
    seed_project.write_spec()
    assert "deciding rows, which 3 different candidates have now read" in run_runs_command("c.jsonl").out
    assert count_evaluated_candidates(seed_project, "rows.jsonl") == 3


def test_runs_rejects_single_or_duplicate_model(seed_project, run_runs_command, mw_eval):
    assert "Give two or more" in mw_eval("runs", "--spec", "spec.yaml", "new.jsonl").err
    output = run_runs_command("./b.jsonl")
    assert (output.ret, "b.jsonl and ./b.jsonl are the same model" in output.err) == (4, True)
