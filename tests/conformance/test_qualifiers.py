"""Every output shows all of a verdict's qualifiers, and all commands agree on whether its approval is valid."""

import html

import pytest

from tests.support.project import make_address, make_addresses, make_predictions, match_every_nth

VERIFY_ARGUMENTS = ("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml")


def test_every_output_shows_every_qualifier(project, mw_eval):
    rows = [
        *make_addresses(),
        make_address(1, "SE"),
        make_address(201, partial=True),
        make_address(202, adversarial=True),
    ]
    project.rows(rows)
    project.write_jsonl(
        "old.jsonl",
        [*({"raw": row["raw"], "spans": []} for row in rows[:20]), *make_predictions(rows[20:], match_every_nth(5))],
    )
    run = project.run()
    outputs = [run.stdout.str(), mw_eval(*VERIFY_ARGUMENTS).out]
    outputs += [
        html.unescape((project.path / "mw-report" / name).read_text()) for name in ("summary.md", "report.html")
    ]
    expected_phrases = [
        "unaudited",
        "1 row with partial labels",
        "1 adversarial row",
        "covers the rows of SE",
        "no answer on 20 of",
    ]
    assert run.ret == 0
    assert [[phrase for phrase in expected_phrases if phrase not in output] for output in outputs] == [[]] * 4


@pytest.mark.parametrize("change", ["audit", "selection"])
def test_runs_and_verify_agree_after_input_changes(project, mw_eval, change):
    def run_audit(corpus_row):
        project.write_jsonl("corpus.jsonl", [corpus_row])
        assert mw_eval("collection", "audit", "rows.jsonl", "corpus.jsonl").ret == 0

    def get_approvals():
        runs_output = mw_eval("runs", "new.jsonl", "old.jsonl", "--spec=spec.yaml").out
        return mw_eval(*VERIFY_ARGUMENTS).ret == 0, "new.jsonl: ELIGIBLE" in runs_output

    selection_rows = [make_address(number) for number in (301, 302)]
    project.rows([*make_addresses(), *selection_rows])
    project.write_jsonl("rows.jsonl", make_addresses())
    project.write_jsonl("selection.jsonl", selection_rows)
    project.write_spec(collection="{path: rows.jsonl, audit: audit.json}", selection="selection.jsonl")
    run_audit({"raw": make_address(1)["raw"]})
    assert (project.run().ret, get_approvals()) == (0, (True, True))
    if change == "audit":
        run_audit({"raw": make_address(2)["raw"]})  # excludes the same number of rows, but different ones
    else:
        project.write_jsonl("selection.jsonl", [make_address(1), make_address(5)])
    assert get_approvals() == (False, False)
