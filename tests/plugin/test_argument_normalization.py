"""`--mw-spec PATH` is equivalent to `--mw-spec=PATH`."""

import json
import shlex
import shutil

import pytest


@pytest.fixture
def external_options(project, tmp_path):
    """Move the spec and models out of the project, whose ini file sets a selection run, and return their options."""
    for name in ("spec.yaml", "rows.jsonl", "old.jsonl", "new.jsonl"):
        shutil.move(project.path / name, tmp_path)
    project.pytester.makefile(".ini", pytest="[pytest]\nmw_stage = selection\nmw_report = out\npythonpath = lib")
    project.pytester.makepyfile(**{"lib/shared": "", "conftest": "import shared"})
    return ["--mw-spec", str(tmp_path / "spec.yaml"), "--mw-candidate", str(tmp_path / "new.jsonl")]


def assert_selection_run(project, result):
    verdict = json.loads((project.path / "out" / "verdict.json").read_text())
    assert (result.ret, verdict["trial"], verdict["approved"]) == (0, True, False)


@pytest.mark.parametrize("workers", [(), ("-n", "2")], ids=["serial", "xdist"])
def test_project_ini_file_is_read(project, external_options, workers):
    assert_selection_run(project, project.pytester.runpytest_subprocess(*external_options, *workers))


def test_ini_file_next_to_spec_is_ignored(project, external_options, tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmw_stage = confirmation\naddopts = --unknown-option")
    monkeypatch.chdir(project.path / "lib")
    assert_selection_run(project, project.pytester.runpytest_subprocess(*external_options))


def test_pytest_addopts_is_normalized(project, external_options, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", shlex.join(external_options))
    assert_selection_run(project, project.pytester.runpytest_subprocess())


def test_worker_in_other_directory_needs_no_option_paths(project, tmp_path):
    options = ["--mw-spec", "spec.yaml", "--mw-candidate", "new.jsonl", "--mw-report", "out"]
    result = project.pytester.runpytest_subprocess(*options, "--dist=load", f"--tx=popen//chdir={tmp_path}")
    assert result.ret == 0
    assert json.loads((project.path / "out" / "verdict.json").read_text())["approved"]
