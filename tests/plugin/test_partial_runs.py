"""The project passes in a complete run. No partial run may approve it."""

import pytest

from tests.support.project import make_addresses, match_every_nth


def assert_not_approved(run, verdict="insufficient_evidence", exit_code=1):
    assert (run.ret, run.verdict["verdict"], run.verdict["approved"]) == (exit_code, verdict, False)
    assert run.junit_outcomes["test_verdict"].startswith("failure")
    assert "not approved" in "".join(run.stdout.lines[-2:])


@pytest.mark.parametrize(
    "arguments",
    [
        ["-k", "US"],
        ["-k", "nothing_at_all"],
        ["-m", "slow"],
        ["--deselect", "mailwoman::test_country[NO]"],
        ["mailwoman::test_country[US]"],
        ["../mailwoman::test_country"],
        ["--setup-only"],
        ["--setup-plan"],
        ["-k", "US", "-n", "2"],
    ],
    ids=" ".join,
)
def test_deselecting_checks_blocks_approval(project, arguments):
    assert_not_approved(project.run(*arguments))


@pytest.mark.parametrize(
    ("conftest", "arguments", "exit_code"),
    [
        ("def pytest_collection_modifyitems(items): items[0].add_marker(pytest.mark.skip)", [], 1),
        ("def pytest_collection_modifyitems(items): del items[0]", [], 1),
        ("def pytest_pyfunc_call(): return True", [], 1),
        ("def pytest_runtestloop(): return True", [], 1),
        ("def pytest_runtest_call(item): 'NO' in item.name and pytest.exit('bye', returncode=0)", [], 1),
        ("def pytest_runtest_teardown(item): 'overall' in item.name and pytest.exit('bye', returncode=0)", [], 1),
        ("def pytest_collection_modifyitems(): pytest.exit('bye', returncode=0)", [], 1),
        ("@pytest.fixture(autouse=True)\ndef broken():\n    yield\n    raise OSError", [], 1),
        ("def pytest_runtest_call(item): 'NO' in item.name and os._exit(1)", ["-n", "2"], 1),
        ("def pytest_runtest_call(item): 'NO' in item.name and os._exit(1)", ["-n", "2", "--max-worker-restart=0"], 1),
        ("attempts = iter([0])\n@pytest.fixture(autouse=True)\ndef flaky(): 1 / next(attempts, 1)", ["--reruns", "2"], 1),
    ],
    ids=["skip", "removed", "not-called", "no-loop", "exit", "late-exit", "early-exit", "teardown", "crash", "crash-no-restart", "rerun"],
)  # fmt: skip
def test_interfering_hook_blocks_approval(project, conftest, arguments, exit_code):
    project.pytester.makeconftest(f"import os, pytest\n{conftest}")
    assert_not_approved(project.run(*arguments), exit_code=exit_code)


@pytest.mark.parametrize("phase", ["test", "inference"])
def test_keyboard_interrupt_blocks_approval(project, phase):
    project.pytester.makepyfile(slow="def parse(text): raise KeyboardInterrupt")
    project.pytester.makeconftest("def pytest_runtest_call(item):\n    if 'NO' in item.name: raise KeyboardInterrupt")
    run = project.run(candidate="python:slow:parse" if phase == "inference" else None, subprocess=True)
    assert_not_approved(run, exit_code=2)


@pytest.fixture
def failing_project(project):
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(2, "US"))
    return project


@pytest.mark.parametrize("arguments", [["-x"], ["--reruns", "2"]], ids=" ".join)
def test_exitfirst_and_reruns_keep_failure(failing_project, arguments):
    assert_not_approved(failing_project.run(*arguments), "fail")


def test_xfail_cannot_hide_failure(failing_project):
    failing_project.pytester.makeconftest("def pytest_itemcollected(item): item.add_marker('xfail')")
    assert_not_approved(failing_project.run(), "fail")


def test_last_failed_subset_blocks_approval(failing_project):
    failing_project.run()
    failing_project.rows(make_addresses())
    run = failing_project.run("--lf")
    assert_not_approved(run)
    assert "test_country[US]" in run.junit_outcomes and "test_country[NO]" not in run.junit_outcomes
    assert failing_project.run("--lf").verdict["approved"]


def test_check_exception_blocks_approval(project, monkeypatch):
    monkeypatch.setattr("pytest_mailwoman.checks.exact_match.ExactMatchCheck.measure", lambda *_: 1 / 0)
    run = project.run()
    assert_not_approved(run)
    assert "ZeroDivisionError" in run.checks["country::US"]["reason"]


def test_killed_run_removes_previous_verdict(project):
    assert project.run().verdict["approved"]
    project.pytester.makeconftest("import os\ndef pytest_runtest_call(): os._exit(0)")
    assert project.run(subprocess=True).verdict is None


def test_collect_only_keeps_verdict_and_opens_no_model(project):
    previous_verdict = project.run().verdict
    run = project.run("--collect-only", "-q", candidate="not-there.onnx")
    assert (run.ret, run.verdict) == (0, previous_verdict)
    run.stdout.fnmatch_lines(["mailwoman::test_country[[]US[]]", "3 tests collected*"])


@pytest.mark.parametrize("first_failing_write", [1, 2])
def test_full_disk_leaves_no_verdict_or_partial_file(project, monkeypatch, first_failing_write):
    assert project.run().verdict["approved"]
    write_numbers = iter(range(1, 99))

    def raise_when_full(descriptor):
        if next(write_numbers) >= first_failing_write:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_when_full)
    run = project.run()
    assert (run.ret, run.verdict) == (4, None)
    run.stderr.fnmatch_lines(["ERROR: *No space left on device*"])
    assert not list(project.path.glob("mw-report/*.partial"))


def test_concurrent_run_cannot_share_output_directory(project):
    from pytest_mailwoman.report.directory import ReportDirectory

    locked_directory = ReportDirectory(project.path / "mw-report")
    locked_directory.acquire()
    run = project.run(subprocess=True)
    locked_directory.release()
    assert (run.ret, run.verdict) == (4, None)
    run.stderr.fnmatch_lines(["*another run is using this directory*"])


@pytest.mark.parametrize("file", ["outcomes.jsonl", "report.html", "verdict.json"])
def test_kill_during_write_leaves_no_verdict_and_next_run_succeeds(project, file):
    assert project.run().verdict["approved"]
    conftest = project.pytester.makeconftest(f"""
        import os, pathlib
        original_replace = pathlib.Path.replace
        pathlib.Path.replace = lambda path, target: os._exit(9) if target.name == {file!r} else original_replace(path, target)
    """)
    run = project.run(subprocess=True)
    assert (run.ret, run.verdict) == (9, None)
    conftest.unlink()
    assert project.run().verdict["approved"]
