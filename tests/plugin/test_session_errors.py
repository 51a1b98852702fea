"""An error outside the checks blocks approval and removes the previous verdict."""

import json

import pytest

BROKEN_USER_TESTS = {
    "fails": "def test_office():\n    assert 1 == 2",
    "error in setup": "def test_office(missing):\n    pass",
    "error in teardown": "def teardown_module():\n    1 / 0\ndef test_office():\n    pass",
    "cannot be collected": "import no_such_module",
}


@pytest.mark.parametrize("workers", [(), ("-n", "2")], ids=["serial", "xdist"])
@pytest.mark.parametrize("failure", BROKEN_USER_TESTS)
def test_broken_user_test_blocks_approval(project, mw_eval, failure, workers):
    project.pytester.makepyfile(test_user=BROKEN_USER_TESTS[failure])
    run = project.run("test_user.py", "--continue-on-collection-errors", *workers)
    assert not run.verdict["approved"]
    assert "A test of your own failed in the same run: test_user.py" in run.verdict["limits"][0]
    assert not json.loads(mw_eval("history", "--json").out)["approved"]


def test_passed_skipped_and_xfailed_user_tests_allow_approval(project):
    project.pytester.makepyfile(
        test_user="""
        import pytest
        def test_passes(): pass
        def test_skips(): pytest.skip()
        @pytest.mark.xfail
        def test_xfails(): assert False
        """
    )
    assert project.run("test_user.py").verdict["approved"]


@pytest.mark.parametrize(
    "invalid_option",
    ["--mw-candidate=", "--mw-candidate", "--mw-spec=", "--mw-stage=selecton", "--mw-shard=9/2", "--mw-sepc=x"],
)
def test_invalid_option_removes_previous_verdict(project, invalid_option):
    assert project.run().verdict["approved"]
    run = project.run(invalid_option)
    assert (run.ret, run.verdict) == (pytest.ExitCode.USAGE_ERROR, None)


def test_broken_conftest_removes_previous_verdict(project):
    assert project.run().verdict["approved"]
    project.pytester.makeconftest("import no_such_module")
    assert project.run().verdict is None


@pytest.mark.parametrize("option", ["--collect-only", "--help"])
def test_listing_option_keeps_previous_verdict(project, option):
    project.run()
    assert project.run(option).verdict["approved"]


def test_inputs_command_keeps_previous_verdict(project, mw_eval):
    project.run()
    project.write_spec("metamorphic: {lowercase: {max_loss: 0.03}}")
    project.pytester.makeini("[pytest]\naddopts = --mw-spec=spec.yaml")
    assert mw_eval("inputs", "spec.yaml").ret == 0
    assert (project.path / "mw-report" / "verdict.json").exists()
