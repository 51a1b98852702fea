"""The project's tests that use the plugin's fixtures run with the gate, without being named."""

from pathlib import Path

import pytest

from pytest_mailwoman.api import evaluate
from pytest_mailwoman.plugin.discovery import find_fixture_tests
from tests.support.real_data import REPOSITORY_ROOT

FAILING_TEST = "def test_office(mw_candidate): assert 0\n"
PASSING_TESTS = "def test_office(mw_candidate): pass\ndef test_unrelated(): assert 0\n"
UNIMPORTABLE_TEST = "from no_such_module import parser\ndef test_other(parser): 'def test_office(mw_candidate)'\n"
PARSER_FIXTURE = "@pytest.fixture\ndef parser(mw_candidate): pass\n"
LAYOUTS = {
    "parameter": {"deep/er/test_a.py": FAILING_TEST},
    "module mark": {"test_a.py": "pytestmark = pytest.mark.usefixtures('mw_baseline')\ndef test_office(): assert 0"},
    "dynamic request": {"test_a.py": "@pytest.mark.parametrize('name', ['mw_baseline'])\ndef test_office(request, name): assert not request.getfixturevalue(name)"},
    "fixture chain": {
        "conftest.py": "@pytest.fixture(name='outcome')\ndef make_outcome(mw_run): pass",
        "release/conftest.py": "@pytest.fixture\ndef parser(outcome): pass",
        "release/test_a.py": "def test_office(parser): assert 0",
        "unit/test_b.py": UNIMPORTABLE_TEST,
    },
    "fixture in plugin": {"pytest.ini": "[pytest]\ntestpaths = tests\npythonpath = src\naddopts = -p shared", "src/shared.py": PARSER_FIXTURE, "tests/test_a.py": "def test_office(parser): assert 0"},
    "autouse": {"release/conftest.py": "@pytest.fixture(autouse=True)\ndef model(mw_candidate): pass", "release/test_a.py": "def test_office(): assert 0"},
    "base class": {"base.py": "class Base:\n    def test_office(self, mw_candidate): assert 0", "test_a.py": "import base\nclass TestA(base.Base): pass"},
    "python_files": {"pytest.ini": "[pytest]\npython_files = check_*.py", "check_a.py": FAILING_TEST},
}  # fmt: skip


def write_files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"import pytest\n{text}" if name.endswith(".py") else text)


def list_user_tests(run):
    prefixes = ("test_country", "test_overall", "test_verdict")
    return [name.partition("[")[0] for name in run.junit_outcomes if not name.startswith(prefixes)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_failing_test_is_found_and_blocks_approval(project, layout):
    write_files(LAYOUTS[layout])
    run = project.run()
    assert (run.ret, run.verdict["approved"], list_user_tests(run)) == (1, False, ["test_office"])
    assert "A test of your own failed" in run.verdict["limits"][0]


@pytest.mark.parametrize("arguments", [(), ("-n", "2"), ("mailwoman::test_verdict",), ("empty",)], ids=" ".join)
def test_unrelated_tests_are_neither_imported_nor_run(project, arguments):
    write_files({"tests/test_a.py": PASSING_TESTS, "tests/test_b.py": UNIMPORTABLE_TEST, "empty/notes.txt": ""})
    write_files({"build/test_c.py": FAILING_TEST, "env/test_d.py": FAILING_TEST, "env/pyvenv.cfg": ""})
    run = project.run(*arguments)
    assert (run.ret, run.verdict["approved"], list_user_tests(run)) == (0, True, ["test_office"])


def test_files_that_project_configuration_ignores_are_not_required(project):
    write_files({"vendor/test_a.py": FAILING_TEST, "conftest.py": "collect_ignore = ['vendor']"})
    write_files({"old/test_b.py": FAILING_TEST, "pytest.ini": "[pytest]\naddopts = --ignore=old"})
    assert project.run().verdict["approved"]


@pytest.mark.parametrize("argument", ["tests", "tests/test_a.py::test_unrelated"])
def test_named_tests_run_once_with_discovered_ones(project, argument):
    write_files({"tests/test_a.py": PASSING_TESTS})
    run = project.run(argument)
    assert sorted(list_user_tests(run)) == ["test_office", "test_unrelated"]
    run.stdout.fnmatch_lines(["*2 failed, 4 passed*"])


@pytest.mark.parametrize(
    "arguments",
    [("-k", "not office"), ("--deselect=tests/test_a.py", "-n", "2"), ("--ignore=tests",)],
    ids=" ".join,
)
def test_deselected_test_blocks_approval(project, arguments):
    write_files({"tests/test_a.py": FAILING_TEST})
    run = project.run(*arguments)
    (blocker,) = run.verdict["limits"]
    assert (run.ret, blocker.startswith("A test of your own did not run: tests/test_a.py")) == (1, True)


def test_evaluate_leaves_approval_to_pytest_at_same_look(project):
    write_files({"tests/test_a.py": PASSING_TESTS})
    assert evaluate("spec.yaml", "new.jsonl", stage="selection").verdict == "pass"
    run = evaluate("spec.yaml", "new.jsonl")
    assert (run.approved, "did not run: test_a.py" in " ".join(run.qualifiers)) == (False, True)
    verdict = project.run().verdict
    assert (verdict["approved"], verdict["look"]["number"]) == (True, 1)


def test_no_test_of_this_repository_is_discovered(pytestconfig):
    assert (pytestconfig.rootpath, find_fixture_tests(pytestconfig)) == (REPOSITORY_ROOT, {})
