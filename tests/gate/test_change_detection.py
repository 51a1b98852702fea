"""Which misses stay open, and which changes of the rows and the baseline they forbid."""

import pytest

from tests.support.project import DEFAULT_SPEC, make_addresses, make_predictions, match_every_nth

ADAPTER_SOURCE = """
import json

PREDICTIONS = {record["raw"]: record["components"] for record in map(json.loads, open("old.jsonl"))}

def parse(text):
    return PREDICTIONS[text]

def parse_worse(text):
    return {} if text.startswith("11") else PREDICTIONS[text]
"""


@pytest.mark.parametrize(("function", "is_approved"), [("parse", True), ("parse_worse", False)])
def test_callable_baseline_is_compared_by_source_on_replaced_rows(project, function, is_approved):
    rows = make_addresses(120)
    project.write_jsonl("new.jsonl", make_predictions(rows))
    project.write_jsonl("old.jsonl", make_predictions(rows, match_every_nth(5)))
    (project.path / "adapter.py").write_text(ADAPTER_SOURCE)
    project.write_jsonl("rows.jsonl", make_addresses(10))
    project.write_spec(baseline="python:adapter:parse")
    assert not project.run().verdict["approved"]
    project.write_jsonl("rows.jsonl", [row for row in rows if row not in make_addresses(10)])
    project.write_spec(baseline=f"python:adapter:{function}")
    verdict = project.run().verdict
    assert (verdict["approved"], "`baseline` was changed" in str(verdict["limits"])) == (is_approved, not is_approved)


STRICT_SPEC = DEFAULT_SPEC.replace("0.8", "0.95")


@pytest.fixture
def borderline(project):
    """Return a project whose candidate scores 90%, and has predictions for 300 more rows a country."""
    project.rows(make_addresses(400), match_every_nth(10), match_every_nth(2))
    project.write_jsonl("rows.jsonl", make_addresses())
    return project


def drop_errors(project, rows):
    project.write_jsonl("rows.jsonl", [row for row in rows if not match_every_nth(10)(row)])
    verdict = project.run().verdict
    return verdict["approved"], "dropped" in str(verdict["limits"])


def test_miss_of_look_that_another_version_approved_still_counts(borderline):
    assert borderline.run().verdict["approved"]
    borderline.write_spec(text=STRICT_SPEC, version="v2")
    assert not borderline.run().verdict["approved"]
    assert drop_errors(borderline, make_addresses()) == (False, True)
    borderline.write_jsonl("rows.jsonl", [row for row in make_addresses(200) if row not in make_addresses()])
    assert borderline.run().verdict["look"]["number"] == 2


def test_partial_run_after_approval_is_no_miss(borderline):
    assert borderline.run().verdict["approved"]
    borderline.run("-k", "US")
    assert drop_errors(borderline, make_addresses()) == (True, False)


def test_approval_closes_earlier_trials_of_other_candidates(borderline):
    borderline.write_jsonl("other.jsonl", make_predictions(make_addresses(), match_every_nth(9)))
    for candidate in ("new.jsonl", "other.jsonl"):
        borderline.run("--mw-stage=selection", candidate=candidate)
    assert borderline.run().verdict["approved"]
    borderline.write_jsonl("third.jsonl", make_predictions(make_addresses()))
    borderline.write_spec(baseline="new.jsonl")
    assert borderline.run(candidate="third.jsonl").verdict["approved"]


def test_approval_does_not_close_miss_that_is_merged_later(borderline):
    ledger = borderline.path / "looks.jsonl"
    borderline.write_jsonl("other.jsonl", make_predictions(make_addresses(), match_every_nth(3)))
    borderline.run(candidate="other.jsonl")
    other_branch = ledger.rename("other-branch").read_text()
    assert borderline.run().verdict["approved"]
    ledger.write_text(ledger.read_text() + other_branch)
    assert drop_errors(borderline, make_addresses()) == (False, True)


def test_approval_after_merge_closes_miss_that_it_counted(project):
    ledger = project.path / "looks.jsonl"
    project.write_jsonl("other.jsonl", make_predictions(make_addresses(), match_every_nth(3)))
    project.run(candidate="other.jsonl")
    other_branch = ledger.rename("other-branch").read_text()
    project.run()
    ledger.write_text(ledger.read_text() + other_branch)
    verdict = project.run().verdict
    assert (verdict["approved"], verdict["look"]["number"]) == (True, 2)
    project.write_jsonl("old.jsonl", make_predictions(make_addresses(), match_every_nth(4)))
    assert project.run().verdict["approved"]


def test_returning_to_rows_of_earlier_trial_after_miss_requires_new_version(project):
    project.rows(make_addresses(200), lambda row: int(row["components"]["house_number"]) > 120, match_every_nth(2))
    project.write_jsonl("rows.jsonl", make_addresses())
    assert project.run("--mw-stage=selection").verdict["verdict"] == "pass"
    project.write_jsonl("rows.jsonl", make_addresses(200))
    assert project.run().verdict["verdict"] == "fail"
    project.write_jsonl("rows.jsonl", make_addresses())
    assert "200 rows dropped" in project.run().verdict["limits"][0]


def test_replacing_large_country_does_not_excuse_dropping_rows_of_small_one(borderline):
    small_country = make_addresses(10, ["NO"])
    borderline.write_jsonl("rows.jsonl", [*make_addresses(100, ["US"]), *small_country])
    borderline.run()
    assert drop_errors(borderline, [*make_addresses(400, ["US"])[100:], *small_country]) == (False, True)


def test_specs_with_one_filename_keep_their_own_misses_in_shared_ledger(borderline):
    def run_spec(name, text, rows):
        borderline.write_jsonl(f"{name}/rows.jsonl", rows)
        borderline.write_spec(text=text, name=name, baseline="../old.jsonl", ledger="../shared.jsonl")
        (borderline.path / "spec.yaml").replace(f"{name}/spec.yaml")
        return borderline.run(spec=f"{name}/spec.yaml").verdict

    assert not run_spec("first", STRICT_SPEC, make_addresses())["approved"]
    verdict = run_spec("second", DEFAULT_SPEC, [row for row in make_addresses(200) if row not in make_addresses()])
    assert (verdict["approved"], verdict["look"]["number"]) == (True, 1)
    assert "dropped" in run_spec("first", STRICT_SPEC, make_addresses(99))["limits"][0]


def test_importing_same_rows_is_same_look(project, mw_eval):
    first = project.run().verdict["look"]
    mw_eval("collection", "import", "rows.jsonl", "--out=imported")
    project.write_spec(collection="imported")
    assert project.run().verdict["look"] == first
    assert mw_eval("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml").ret == 0


def test_plan_reports_baseline_that_changed_after_miss(borderline, mw_eval):
    borderline.write_spec(text=STRICT_SPEC)
    borderline.run()
    assert mw_eval("plan", "spec.yaml").ret == 0
    borderline.write_jsonl("old.jsonl", make_predictions(make_addresses(), match_every_nth(3)))
    assert "`baseline` was changed" in mw_eval("plan", "spec.yaml").out


def test_baseline_that_is_exact_on_no_row_spends_no_look(project):
    project.rows(make_addresses(), is_baseline_incorrect=lambda row: True)
    assert project.run().verdict["look"] is None
    project.rows(make_addresses())
    assert project.run().verdict["approved"]


def test_rows_of_miss_that_earlier_release_recorded_cannot_be_dropped(borderline):
    borderline.write_spec(text=STRICT_SPEC)
    borderline.run()
    ledger = borderline.path / "looks.jsonl"
    ledger.write_text("".join(line for line in ledger.read_text().splitlines(True) if '"is":"labels"' not in line))
    assert drop_errors(borderline, make_addresses()) == (False, True)
