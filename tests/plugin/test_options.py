import subprocess
import sys

import pytest

from tests.support.project import DEFAULT_SPEC, make_address, make_addresses, make_predictions, match_every_nth


def test_plugin_imports_no_dependencies_without_candidate(pytester):
    pytester.makepyfile("""
        import sys
        def test_modules():
            assert not {"numpy", "onnxruntime", "yaml", "pydantic", "msgspec"} & set(sys.modules)
            assert len([name for name in sys.modules if name.startswith("pytest_mailwoman")]) == 3
    """)
    pytester.runpytest_subprocess("-p", "no:faker").assert_outcomes(passed=1)
    assert not (pytester.path / "mw-report").exists()


def test_help_imports_no_numpy():
    script = "import sys; from pytest_mailwoman.cli import main; main(['--help']); sys.exit('numpy' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "verify" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mw-spec=spec.yaml", "--mw-spec needs a candidate model*"),
        ("--mw-candidate=new.jsonl", "--mw-candidate needs a release spec*"),
        ("--mw-candidate= --mw-spec=spec.yaml", "--mw-candidate is empty*"),
        ("--mw-candidate=nwe.jsonl --mw-spec=spec.yaml", "*nwe.jsonl: cannot be read*"),
        ("--mw-candidate=new.jsonl --mw-spec=sepc.yaml", "*Did you mean 'spec.yaml'?"),
        ("--mw-candidate=new.jsonl --mw-spec=spec.yaml --mw-stage=selction", "*Did you mean 'selection'?"),
        ("--mw-candidate=new.jsonl --mw-spec=spec.yaml --mw-shard=0/4", "*counting from 1*"),
        ("--mw-candidate=new.jsonl --mw-spec=spec.yaml --mw-report=rows.jsonl", "*cannot be written*"),
        ("--mw-candidate=new.jsonl --mw-spec=spec.yaml mailwoman::test_country[UK]", "*Did you mean*"),
    ],
)
def test_usage_errors(project, arguments, message):
    result = project.pytester.runpytest(*arguments.split())
    assert result.ret == 4
    result.stderr.fnmatch_lines([f"ERROR: {message}"])


def test_empty_collection_is_usage_error(project):
    project.write_jsonl("rows.jsonl", [])
    run = project.run()
    assert (run.ret, run.verdict) == (4, None)
    run.stderr.fnmatch_lines(["*rows.jsonl: the collection has no rows*"])


@pytest.mark.parametrize("workers", ["0", "2"])
def test_options_accept_separate_values_and_paths_outside_project(project, monkeypatch, workers):
    monkeypatch.chdir(project.pytester.mkdir("elsewhere"))
    result = project.pytester.runpytest(
        "--mw-candidate", "../new.jsonl", "--mw-spec", "../spec.yaml", "-n", workers, "-pno:rerunfailures"
    )
    result.assert_outcomes(passed=4)
    assert (project.path / "elsewhere" / "mw-report" / "verdict.json").exists()


def test_ini_paths_are_relative_to_ini_file(project, monkeypatch):
    project.pytester.makeini("[pytest]\nmw_spec = spec.yaml\nmw_report = out\nmw_stage = selection")
    monkeypatch.chdir(project.pytester.mkdir("sub"))
    assert project.pytester.runpytest().ret == 5
    result = project.pytester.runpytest("--mw-candidate=../new.jsonl")
    assert "a trial, not approved" in result.stdout.lines[-1]
    assert (project.path / "out" / "verdict.json").exists()


def test_user_tests_run_only_with_path_argument(project):
    project.pytester.makeini("[pytest]\ntestpaths = tests\npython_functions = check_*\nfilterwarnings = error")
    project.pytester.makepyfile(**{"tests/test_user": "def check_user(): assert False"})
    assert project.run().ret == 0
    run = project.run("tests")
    assert (run.ret, run.verdict["approved"], run.junit_outcomes["check_user"][:7]) == (1, False, "failure")


@pytest.mark.parametrize(
    ("option", "configured_file"), [("--mw-baseline", "old.jsonl"), ("--mw-collection", "rows.jsonl")]
)
def test_override_approves_only_if_identical_to_configured_file(project, option, configured_file):
    content = (project.path / configured_file).read_text()
    (project.path / "copy.jsonl").write_text(content)
    assert project.run(f"{option}=copy.jsonl").verdict["approved"]
    (project.path / "copy.jsonl").write_text(content + "\n")
    run = project.run(f"{option}=copy.jsonl")
    assert (run.ret, run.verdict["verdict"]) == (1, "insufficient_evidence")
    assert {check["outcome"] for check in run.checks.values()} == {"pass"}
    run.stdout.fnmatch_lines([f"{option} is not the spec's own. To register it*"])
    selection_run = project.run(f"{option}=copy.jsonl", "--mw-stage=selection")
    assert (selection_run.ret, selection_run.verdict["verdict"], selection_run.verdict["approved"]) == (
        0,
        "pass",
        False,
    )
    assert "a trial, not approved" in selection_run.stdout.lines[-1]


def test_overrides_cannot_approve_if_spec_configures_none(project):
    project.write_spec(baseline=None, collection=None)
    run = project.run("--mw-baseline=old.jsonl", "--mw-collection=rows.jsonl")
    assert (run.verdict["verdict"], len(run.verdict["limits"])) == ("insufficient_evidence", 2)
    assert project.run("--mw-collection=rows.jsonl").ret == 4


def test_packaged_spec_cannot_approve(project, monkeypatch):
    packaged_directory = project.pytester.mkdir("packaged")
    (packaged_directory / "release_specs").mkdir()
    (packaged_directory / "release_specs" / "packaged.yaml").write_text(
        DEFAULT_SPEC.replace(": old", ": ../../old").replace(": rows", ": ../../rows")
    )
    monkeypatch.setattr("pytest_mailwoman.base.files.get_packaged_directory", lambda: packaged_directory)
    run = project.run(spec="packaged.yaml")
    assert (run.ret, run.verdict["verdict"]) == (1, "insufficient_evidence")
    run.stdout.fnmatch_lines(["*packaged spec*mw-eval init*"])


@pytest.mark.parametrize(("key", "file"), [("baseline", "old.jsonl"), ("collection", "rows.jsonl")])
def test_changed_pinned_file_is_usage_error(project, mw_eval, key, file):
    hashes = dict(line.replace("sha256:", "").split() for line in mw_eval("hash", "spec.yaml").out.splitlines())
    project.write_spec(**{key: f"{{{'model' if key == 'baseline' else 'path'}: {file}, sha256: {hashes[key]}}}"})
    assert project.run().verdict[key]["sha256"] == hashes[key]
    with (project.path / file).open("a") as stream:
        stream.write("\n")
    run = project.run()
    assert (run.ret, run.verdict) == (4, None)
    run.stderr.fnmatch_lines([f"*spec.yaml:*: the {key} is not the one that the spec pins*"])


def test_selection_run_reads_selection_set_and_shared_group_blocks_approval(project):
    selection_rows = [make_address(number, country) for country in ("US", "NO") for number in range(201, 261)]
    project.rows(make_addresses() + selection_rows)
    project.write_jsonl("rows.jsonl", make_addresses())
    project.write_jsonl("selection.jsonl", selection_rows)
    project.write_spec(selection="selection.jsonl")
    selection_run = project.run("--mw-stage=selection")
    assert (selection_run.ret, selection_run.checks["country::US"]["rows"], selection_run.verdict["approved"]) == (
        0,
        60,
        False,
    )
    assert project.run().verdict["approved"]
    project.write_jsonl("selection.jsonl", [*selection_rows, make_address(7) | {"raw": "STOWE 05672, 7 MILL LANE"}])
    run = project.run()
    assert run.verdict["verdict"] == "insufficient_evidence"
    run.stdout.fnmatch_lines(["*share 1 group, such as that of '7 Millh Lane, Stowe 05672'*"])


def test_file_changed_during_run_is_evaluated_as_hashed(project, mw_eval):
    project.write_jsonl("bad.jsonl", make_predictions(make_addresses(), match_every_nth(1)))
    project.pytester.makeconftest(
        "import shutil\ndef pytest_collection_finish(): shutil.copy('bad.jsonl', 'new.jsonl')"
    )
    assert project.run().verdict["approved"]
    assert mw_eval("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml").ret == 1


def test_bare_onnx_file_uses_baseline_files(bundles):
    (bundles.path / "new" / "model.onnx").rename(bundles.path / "model.onnx")
    run = bundles.run(candidate="model.onnx")
    assert run.verdict["approved"]
    run.stdout.fnmatch_lines(["candidate: model.onnx (bundle, *", "  *baseline*"])


def test_repeated_run_uses_cache_and_gives_same_checks(bundles):
    first, second = bundles.run().verdict, bundles.run().verdict
    assert (first["run"]["inferred"], second["run"]["inferred"], second["run"]["from_store"]) == (1998, 0, 1998)
    assert "onnxruntime" in first["run"]["runtime"]
    for option in ("--mw-no-cache", "--mw-reference"):
        uncached = bundles.run(option).verdict
        assert (uncached["run"]["inferred"], uncached["checks"]) == (1998, first["checks"])
    assert second["checks"] == first["checks"]


def test_slow_inference_shows_progress(bundles, monkeypatch):
    monkeypatch.setattr("pytest_mailwoman.report.progress._INITIAL_DELAY_SECONDS", 0)
    bundles.run().stdout.fnmatch_lines(["parsing with old: 512 of 999"])


def test_collection_override_with_other_convention_cannot_approve(project):
    project.write_jsonl("override/rows.jsonl", make_addresses())
    assert project.run("--mw-collection=override/rows.jsonl").verdict["approved"]
    (project.path / "override/MANIFEST.json").write_text('{"convention": {"street_convention": {"*": "folded"}}}')
    assert not project.run("--mw-collection=override/rows.jsonl").verdict["approved"]


@pytest.mark.parametrize("option", ["--fixtures", "--markers"])
def test_listing_option_keeps_verdict(project, option):
    previous_verdict = project.run().verdict
    assert project.run(option).verdict == previous_verdict


def test_usage_error_removes_stale_junit_file(project):
    assert project.run().junit_path.exists()
    run = project.run(candidate="~draft.jsonl")
    assert (run.ret, run.junit_path.exists()) == (4, False)
