"""Changes to the rows, the spec or the code between a look and an approval."""

import sys

import pytest

from tests.support.project import DEFAULT_SPEC, make_address, make_addresses, make_predictions, match_every_nth

VERIFY_ARGUMENTS = ("verify", "mw-report", "--spec=spec.yaml")
STRICT_SPEC = DEFAULT_SPEC.replace("0.8", "0.95")
CUSTOM_CHECK_TYPE_SOURCE = """
from pytest_mailwoman.api import Kind, Requirement, Section, share_checks
from rules import has_tag

class TagSection(Section):
    requirement: Requirement
    tag: str

def plan_checks(section, context):
    return share_checks("custom::tag", section.requirement, lambda row, parse: has_tag(parse, section.tag))

def pytest_mailwoman_checks():
    return [Kind("custom", plan_checks, TagSection)]
"""


@pytest.fixture
def borderline(project):
    """Return a project whose candidate scores 90%, which meets `DEFAULT_SPEC` but not `STRICT_SPEC`."""
    project.rows(make_addresses(), match_every_nth(10), match_every_nth(2))
    return project


@pytest.fixture
def switch_machine(monkeypatch, tmp_path):
    return lambda name: monkeypatch.setenv("MW_HISTORY", str(tmp_path / f"{name}.sqlite"))


def get_approval_blockers(run):
    assert not run.verdict["approved"]
    return " ".join(run.verdict["limits"])


def test_overwriting_baseline_after_miss_requires_new_version(project):
    project.rows(make_addresses(), match_every_nth(20), lambda row: False)
    assert not project.run().verdict["approved"]
    project.write_jsonl("old.jsonl", make_predictions(make_addresses(), match_every_nth(3)))
    assert "`baseline` was changed" in get_approval_blockers(project.run())


def test_adding_country_requires_new_version(project):
    project.rows(make_addresses(), match_every_nth(30, "US"), match_every_nth(3, "NO"))
    project.write_spec(text=DEFAULT_SPEC.replace("  NO: {minimum: 0.8}\n", ""), overall="{improvement: 0}")
    assert not project.run().verdict["approved"]
    project.write_spec(overall="{improvement: 0}")
    assert "`countries.NO.minimum` was added" in get_approval_blockers(project.run())


def test_removing_rows_from_task_after_miss_requires_new_version(project):
    rows = [row | {"tasks": ["hard"]} for row in make_addresses()]
    project.rows(rows, match_every_nth(20), match_every_nth(3))
    project.write_spec("tasks: {hard: {minimum: 0.97}}")
    project.run()
    project.write_jsonl("rows.jsonl", [row | {"tasks": []} if match_every_nth(20)(row) else row for row in rows])
    assert "10 rows relabelled, regrouped, or moved" in get_approval_blockers(project.run())


def test_relaxing_spec_after_runs_command_blocks_approval(borderline, mw_eval):
    borderline.write_spec(text=STRICT_SPEC)
    borderline.write_jsonl("other.jsonl", make_predictions(make_addresses(), match_every_nth(9)))
    mw_eval("runs", "new.jsonl", "other.jsonl", "--spec=spec.yaml")
    borderline.write_spec()
    assert "went from 0.95 to 0.8" in get_approval_blockers(borderline.run())


def test_baseline_override_counts_as_look(project):
    project.write_jsonl("other.jsonl", make_predictions(make_addresses(), match_every_nth(50)))
    project.write_jsonl("third.jsonl", make_predictions(make_addresses(), match_every_nth(40)))
    project.run("--mw-baseline=other.jsonl")
    assert project.run(candidate="third.jsonl").verdict["look"]["number"] == 3


def test_selection_run_on_holdout_rows_is_recorded_in_project_ledger(project, switch_machine):
    project.write_jsonl("selection.jsonl", make_addresses()[:-1])
    project.write_jsonl("other.jsonl", make_predictions(make_addresses(), match_every_nth(50)))
    project.write_spec(selection="selection.jsonl", ledger="looks.jsonl")
    project.run("--mw-stage=selection", candidate="other.jsonl")
    project.write_spec(ledger="looks.jsonl")
    switch_machine("another")
    assert project.run().verdict["look"]["number"] == 2


@pytest.mark.parametrize(
    ("first_candidate", "expected_message"),
    [("new.jsonl", "differs from the first look"), ("other.jsonl", "makes it look 2")],
)
def test_verify_uses_ledger_entries_missing_during_run(
    borderline, switch_machine, mw_eval, first_candidate, expected_message
):
    ledger = borderline.path / "looks.jsonl"
    borderline.write_jsonl("other.jsonl", make_predictions(make_addresses(), match_every_nth(3)))
    borderline.write_spec(text=STRICT_SPEC, ledger=ledger.name)
    borderline.run(candidate=first_candidate)
    earlier_ledger = ledger.read_bytes()
    ledger.unlink()
    switch_machine("second")
    borderline.write_spec(ledger=ledger.name)
    assert borderline.run().verdict["approved"]
    ledger.write_bytes(earlier_ledger)
    switch_machine("third")
    result = mw_eval(*VERIFY_ARGUMENTS, "--candidate=new.jsonl")
    assert result.ret == 1 and expected_message in result.out + result.err


def test_custom_check_type_settings_and_imports_are_tracked(borderline, mw_eval):
    rules_path = borderline.path / "rules.py"
    rules_path.write_text("def has_tag(parse, tag): return any(span.tag == tag for span in parse.spans)\n")
    borderline.pytester.makeconftest(CUSTOM_CHECK_TYPE_SOURCE)
    borderline.write_spec("custom: {tag: postcode, requirement: {minimum: 0.95}}")
    assert not borderline.run().verdict["approved"]
    borderline.write_spec("custom: {tag: street, requirement: {minimum: 0.95}}")
    assert "`custom.tag` was changed" in get_approval_blockers(borderline.run())
    borderline.write_spec("custom: {tag: street, requirement: {minimum: 0.95}}", version="v2")
    assert borderline.run().verdict["approved"]
    rules_path.write_text("def has_tag(parse, tag): return False\n")
    result = mw_eval(*VERIFY_ARGUMENTS, "--candidate=new.jsonl")
    assert result.ret == 1 and "rules.py" in result.out + result.err


def test_verify_rejects_changed_command_script(project, mw_eval):
    script = project.path / "parse.py"
    script.write_text(
        "import json, sys\n"
        "predictions = {json.loads(line)['raw']: line for line in open('new.jsonl')}\n"
        "for line in sys.stdin: print(predictions[json.loads(line)['raw']], end='', flush=True)\n"
    )
    command = f"command:{sys.executable} parse.py"
    assert project.run(candidate=command).verdict["approved"]
    assert mw_eval(*VERIFY_ARGUMENTS, f"--candidate={command}").ret == 0
    script.write_text(script.read_text() + "# changed\n")
    assert mw_eval(*VERIFY_ARGUMENTS, f"--candidate={command}").ret == 1


def test_task_with_tags_ignores_rows_without_those_tags(project):
    unit_rows = [make_address(number) for number in range(301, 311)]
    unit_rows = [row | {"raw": f"Flat 4, {row['raw']}"} for row in unit_rows]
    project.rows(make_addresses() + unit_rows)
    labelled = [row | {"components": row["components"] | {"unit": "Flat 4"}} for row in unit_rows]
    project.write_jsonl("rows.jsonl", make_addresses() + labelled)
    project.write_spec("tasks: {units: {select: {country: US}, tags: [unit], minimum: 0.8}}")
    check = project.run().checks["task::units"]
    assert (check["outcome"], check["estimate"], check["rows"]) == ("fail", 0, 10)


def test_changing_decoder_after_miss_requires_new_version(borderline):
    borderline.write_spec(text=STRICT_SPEC)
    borderline.run()
    borderline.write_spec(text=STRICT_SPEC, decoder="2026-11")
    assert "`decoder` was added" in get_approval_blockers(borderline.run())


def edit_every_tenth_row(**fields):
    return lambda rows: [row | fields if match_every_nth(10)(row) else row for row in rows]


@pytest.mark.parametrize(
    ("edit_rows", "expected_change"),
    [
        (lambda rows: rows[1:], "1 row dropped"),
        (lambda rows: rows[100:] + make_addresses(400, ["US"])[100:], "100 rows dropped"),
        (edit_every_tenth_row(partial=True), "20 rows relabelled"),
        (edit_every_tenth_row(adversarial=True), "20 rows relabelled"),
        (edit_every_tenth_row(components={"street": "Lane"}, complete=True), "20 rows relabelled"),
        (lambda rows: [row | {"group": f"{row['country']}-all"} for row in rows], "200 rows relabelled"),
        (lambda rows: [row | {"source": "desk", "id": str(index)} for index, row in enumerate(rows[::-1])], None),
        (lambda rows: make_addresses(400), None),
        (lambda rows: [row for row in make_addresses(400) if row not in rows[5:]], None),
    ],
)
def test_rows_may_only_be_added_or_replaced_after_miss(project, edit_rows, expected_change):
    project.rows(make_addresses(400), match_every_nth(10), match_every_nth(2))
    project.write_jsonl("rows.jsonl", make_addresses())
    project.write_spec(text=STRICT_SPEC)
    project.run()
    project.write_jsonl("rows.jsonl", edit_rows(make_addresses()))
    verdict = project.run().verdict
    assert (verdict["look"] is None) == bool(expected_change)
    assert f"after a miss: {expected_change}" in verdict["limits"][0] if expected_change else not verdict["limits"]


@pytest.mark.parametrize(("nth", "is_approved"), [(5, True), (4, False)])
def test_baseline_that_is_recorded_again_for_added_rows_is_compared_on_earlier_rows(project, nth, is_approved):
    project.rows(make_addresses(10))
    assert not project.run().verdict["approved"]
    project.rows(make_addresses(), is_baseline_incorrect=match_every_nth(nth))
    verdict = project.run().verdict
    assert (verdict["approved"], "`baseline` was changed" in str(verdict["limits"])) == (is_approved, not is_approved)


def test_second_release_may_change_baseline_and_rows_under_same_version(project):
    project.rows(make_addresses(), match_every_nth(10), match_every_nth(2))
    assert project.run().verdict["approved"]
    project.rows(make_addresses()[20:], is_baseline_incorrect=match_every_nth(10))
    verdict = project.run().verdict
    assert (verdict["approved"], verdict["look"]["number"], verdict["look"]["approved_candidates"]) == (True, 2, [])


def test_exported_groups_count_as_errors_of_later_candidates_only(borderline, mw_eval):
    first = borderline.run().verdict
    assert mw_eval("errors", "--check=country::US", "--out=errors.jsonl").ret == 0
    assert mw_eval(*VERIFY_ARGUMENTS, "--candidate=new.jsonl").ret == 0
    assert borderline.run().verdict["look"] == first["look"]
    borderline.write_jsonl("new.jsonl", make_predictions(make_addresses()))
    run = borderline.run()
    assert [run.checks[id]["estimate"] for id in ("country::US", "country::NO")] == [0.9, 1]
    assert "Every requirement counts 10 groups as the candidate's errors" in run.stdout.str()


def test_plan_counts_exported_groups_as_errors(project, mw_eval):
    project.rows(make_addresses(), match_every_nth(4, "US"), match_every_nth(2))
    project.run()
    assert mw_eval("plan", "spec.yaml").ret == 0
    mw_eval("errors", "--check=country::US", "--out=errors.jsonl")
    result = mw_eval("plan", "spec.yaml")
    assert (result.ret, "Replace the 25 rows" in result.out) == (1, True)


def test_export_is_refused_unless_its_spec_is_found(borderline, mw_eval):
    borderline.run()
    (borderline.path / "spec.yaml").rename("moved.yaml")
    arguments = "errors", "--check=country::US", "--out=errors.jsonl"
    result = mw_eval(*arguments)
    assert (result.ret, "--spec" in result.err, list(borderline.path.glob("*errors*"))) == (4, True, [])
    assert mw_eval(*arguments, "--spec=moved.yaml").ret == 0


@pytest.mark.parametrize(("has_earlier_look", "expected"), [(False, (1, 90)), (True, (0.9, 100))])
def test_audit_excludes_only_groups_that_no_look_has_read(borderline, mw_eval, has_earlier_look, expected):
    if has_earlier_look:
        borderline.run()
    borderline.write_jsonl("new.jsonl", make_predictions(make_addresses()))
    borderline.write_jsonl("corpus.jsonl", filter(match_every_nth(10), make_addresses()))
    mw_eval("collection", "audit", "rows.jsonl", "corpus.jsonl")
    borderline.write_spec(collection="{path: rows.jsonl, audit: audit.json}")
    check = borderline.run().checks["country::US"]
    assert (check["estimate"], check["rows"]) == expected


def test_removing_audit_after_miss_requires_new_version(borderline, mw_eval):
    borderline.write_jsonl("corpus.jsonl", make_addresses()[:3])
    mw_eval("collection", "audit", "rows.jsonl", "corpus.jsonl")
    borderline.write_spec(text=STRICT_SPEC, collection="{path: rows.jsonl, audit: audit.json}")
    borderline.run()
    borderline.write_spec(text=STRICT_SPEC)
    assert "3 rows relabelled, regrouped, or moved" in get_approval_blockers(borderline.run())
