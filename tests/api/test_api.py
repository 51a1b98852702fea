"""The Python API, the fixtures, and user-defined check types in `conftest.py`."""

import doctest
import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from pytest_mailwoman import api
from pytest_mailwoman.api import InputError, evaluate, load_model, load_run
from tests.support.custom_check_type import HOW_TO_CODE_BLOCKS, write_custom_check_type
from tests.support.project import make_address, make_addresses
from tests.support.real_data import REPOSITORY_ROOT

SERIAL_AND_XDIST = pytest.mark.parametrize("workers", [(), ("-n", "2")], ids=["serial", "xdist"])
VERIFY_ARGUMENTS = ("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml")


def test_evaluate_matches_pytest_run(project, mw_eval):
    pytest_verdict = project.run().verdict
    run = evaluate(project.path / "spec.yaml", "new.jsonl")
    assert (run.verdict, run.approved, run.checks["country::NO"].rows) == ("pass", True, 100)
    assert json.loads((project.path / "mw-report/verdict.json").read_text())["checks"] == pytest_verdict["checks"]
    assert (mw_eval(*VERIFY_ARGUMENTS).ret, "2 on record" in mw_eval("history").out) == (0, True)
    assert load_run("mw-report").rows() == run.rows()


def test_rows_convert_to_data_frame(project):
    frame = pd.DataFrame(evaluate("spec.yaml", "new.jsonl", report=None).rows())
    incorrect_row = frame[~frame.baseline_exact].iloc[0]
    assert (len(frame), frame.baseline_exact.mean(), (project.path / "mw-report").exists()) == (200, 0.8, False)
    assert (
        incorrect_row.labels
        == incorrect_row.candidate
        == incorrect_row.baseline | {"postcode": incorrect_row.labels["postcode"]}
    )


def test_selection_run_and_override_cannot_approve(project):
    project.write_jsonl("other.jsonl", make_addresses(90))
    assert not evaluate("spec.yaml", "new.jsonl", stage="selection").approved
    assert evaluate("spec.yaml", "new.jsonl", collection="other.jsonl").verdict == "insufficient_evidence"


def test_invalid_argument_raises_input_error_and_removes_verdict(project):
    evaluate("spec.yaml", "new.jsonl")
    with pytest.raises(InputError, match="Did you mean 'selection'"):
        evaluate("spec.yaml", "new.jsonl", stage="selecton")
    with pytest.raises(InputError, match="cannot be read"):
        load_run("mw-report")


def test_loaded_model_parses_one_address(project):
    parsed = load_model("new.jsonl").parse(make_address(7)["raw"], "us")
    assert (parsed.components, parsed.spans[0]) == (make_address(7)["components"], ("house_number", 0, 1))


def test_docstring_examples_pass(pytester, mw_eval):
    assert mw_eval("init").ret == 0
    runner, names = doctest.DocTestRunner(), sorted(api.__all__, key=lambda name: name != "evaluate")
    for name in names:
        for example in doctest.DocTestFinder().find(getattr(api, name), name, module=False, globs={}):
            runner.run(example)
    assert (runner.failures, runner.tries > 20) == (0, True)


USER_TESTS = """
def test_models(mw_candidate, mw_baseline):
    text = "5 Millf Lane, Stowe 05672"
    assert "postcode" in mw_candidate.parse(text).components.keys() - mw_baseline.parse(text, "US").components

def test_run(mw_run):
    assert mw_run.checks["country::US"].outcome == mw_run.verdict == "pass"
    assert sum(row["baseline_exact"] for row in mw_run.rows()) == 160
"""


@SERIAL_AND_XDIST
def test_fixtures_provide_models_and_run(project, workers):
    project.pytester.makepyfile(test_user=USER_TESTS)
    run = project.run("test_user.py", *workers)
    assert (run.ret, run.junit_outcomes["test_models"], run.junit_outcomes["test_run"]) == (0, "passed", "passed")
    partial_run = project.run("test_user.py", "-k", "test_run", *workers)
    assert (partial_run.junit_outcomes["test_run"], partial_run.verdict["approved"]) == ("passed", False)


def test_fixtures_skip_without_candidate(pytester):
    pytester.makepyfile(test_user=USER_TESTS)
    pytester.runpytest_inprocess().assert_outcomes(skipped=2)


@SERIAL_AND_XDIST
def test_documented_custom_check_type_runs_and_is_verified(project, mw_eval, workers):
    write_custom_check_type(project, towns=["Stowe", "Bergen"])
    project.write_spec(HOW_TO_CODE_BLOCKS["yaml"])
    run = project.run(*workers)
    assert (run.ret, run.junit_outcomes["test_towns[known]"]) == (0, "passed")
    assert '<section id="known-towns">' in (project.path / "mw-report/report.html").read_text()
    assert mw_eval(*VERIFY_ARGUMENTS).ret == mw_eval("plan", "spec.yaml").ret == 0
    for name in ("towns.txt", "conftest.py"):
        with (project.path / name).open("a") as file:
            file.write("\n# more\n")
        assert f"known_towns: {name}" in mw_eval(*VERIFY_ARGUMENTS).out
    (project.path / "towns.txt").write_text("Stowe")
    assert "`known_towns.list` was changed" in " ".join(evaluate("spec.yaml", "new.jsonl").qualifiers)
    project.write_spec(HOW_TO_CODE_BLOCKS["yaml"], version="v2")
    assert evaluate("spec.yaml", "new.jsonl").checks["towns::known"].outcome == "fail"


@pytest.mark.parametrize(
    ("check_type", "message"),
    [
        ("'towns'", "Return a list of `Kind`s"),
        ("Kind('tasks', print, Requirement)", "reserves the key tasks"),
        (
            "Kind('mine', lambda section, context: 1 / 0, Requirement)",
            "conftest.py:3: the check type mine could not plan",
        ),
        ("Kind('mine', lambda section, context: [], Requirement)", "spec.yaml:11: `mine` defines no check"),
        ("Kind('mine', lambda section, context: [1], Requirement)", "Return checks from `share_checks`"),
    ],
)
def test_invalid_check_type_is_reported(project, check_type, message):
    project.pytester.makeconftest(
        f"from pytest_mailwoman.api import *\ndef pytest_mailwoman_checks():\n    return [{check_type}]"
    )
    project.write_spec("mine: {minimum: 0.5}")
    run = project.run()
    assert (run.ret, message in run.stderr.str()) == (4, True)


def test_package_works_without_geocoding(project, tmp_path, monkeypatch):
    package = shutil.copytree(REPOSITORY_ROOT / "pytest_mailwoman", tmp_path / "copy/pytest_mailwoman")
    shutil.rmtree(package / "geocoding")
    plan_module = package / "gate/plan.py"
    plan_module.write_text(plan_module.read_text().replace('    "geocoding.check_type",\n', ""))
    (package / "cli/geocoding.py").unlink()
    cli_module = package / "cli/__init__.py"
    cli_module.write_text(cli_module.read_text().replace(" geocoding,", ""))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    assert project.run(subprocess=True).ret == 0
    help_result = subprocess.run([sys.executable, "-m", "pytest_mailwoman", "--help"], capture_output=True, text=True)
    assert ("verify" in help_result.stdout, "gazetteer" in help_result.stdout) == (True, False)
