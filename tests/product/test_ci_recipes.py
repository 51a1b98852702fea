"""The CI recipes, played in local clones: a look reaches the remote, or the job fails."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from pytest_mailwoman.api import evaluate
from tests.support.project import make_addresses, make_predictions, match_every_nth
from tests.support.real_data import REPOSITORY_ROOT

RECIPE_DIRECTORY = REPOSITORY_ROOT / "examples/ci"
UNRECORDED_MESSAGE = "The look is not in the remote ledger"
APPEND_LOOK = "echo look >> looks.jsonl"
PROTECT_BRANCH = "printf '#!/bin/sh\\nexit 1' > ../origin.git/hooks/pre-receive; chmod +x ../origin.git/hooks/*"
PUSH_OTHER_LOOK = "(cd ../other && git pull -q && echo other >> looks.jsonl && git commit -qam other && git push -q)"


def run_shell(script, directory):
    return subprocess.run(["bash", "-ec", script], cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_executable(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


class Job:
    """One run of a recipe's confirmation in a clone, with a new history and no git identity."""

    def __init__(self, directory, **variables):
        self.directory, self.has_failed, self.output = directory, False, ""
        self.env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "MW_HISTORY": f"{directory}-state/history.sqlite"}
        self.env |= {"SPEC": "spec.yaml", "CANDIDATE": "good.jsonl"} | variables

    def run_step(self, shell, script, **variables):
        """Run `script` in its own process group, and return whether it failed."""
        if "pip install" in script:
            return False
        options = {"cwd": self.directory, "env": self.env | variables, "start_new_session": True}
        process = subprocess.run([*shell.split(), "-c", script], capture_output=True, text=True, **options)
        self.output += process.stdout + process.stderr
        return process.returncode != 0

    def play_github(self):
        """After a failure, run only the steps marked `always()`."""
        for step in yaml.safe_load((RECIPE_DIRECTORY / "github.yml").read_text())["jobs"]["confirm"]["steps"]:
            if "run" in step and (not self.has_failed or step.get("if") == "always()"):
                self.has_failed |= self.run_step("bash -e", step["run"], GITHUB_STEP_SUMMARY=os.devnull)

    def play_gitlab(self):
        """Run `script` in one shell on a detached HEAD, then `after_script` in another, whose status is ignored."""
        job = yaml.safe_load((RECIPE_DIRECTORY / "gitlab.yml").read_text())["confirm"]
        run_shell("git checkout -q --detach", self.directory)
        self.has_failed = self.run_step("bash -eo pipefail", "\n".join(job["script"]), CI_COMMIT_BRANCH="main")
        self.run_step("bash -eo pipefail", "\n".join(job["after_script"]), CI_COMMIT_BRANCH="main")

    def play_jenkins(self):
        """Run each `sh` on a detached HEAD. After a failure, run only the `finally` of a `try` that was entered."""
        stage = (RECIPE_DIRECTORY / "Jenkinsfile").read_text().partition("stage('Confirm')")[2]
        run_shell("git checkout -q --detach", self.directory)
        is_try_entered = False
        for block, _, script in re.findall(r"(?:(try|finally) \{\s+)?\bsh ('''|')(.*?)\2", stage, re.DOTALL):
            if not self.has_failed or (block == "finally" and is_try_entered):
                is_try_entered |= block == "try"
                self.has_failed |= self.run_step("sh -e", script, BRANCH_NAME="main")


@pytest.fixture
def clone(project, tmp_path, monkeypatch):
    """Return a function that makes a shallow clone. Its first call publishes the project as the remote."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (tmp_path / "gitconfig").write_text("[user]\nname = test\nemail = test@example.invalid\n")
    for name, nth in (("bad", 2), ("good", 98), ("fine", 99)):
        project.write_jsonl(f"{name}.jsonl", make_predictions(make_addresses(), match_every_nth(nth)))
    origin = tmp_path / "origin.git"

    def clone_repository(name):
        if not origin.exists():
            script = f"git init -qb main && git add . && git commit -qm start && git clone -q --bare . {origin}"
            run_shell(script, project.path)
        run_shell(f"git clone -q --depth 1 {origin.as_uri()} {name}", tmp_path)
        return tmp_path / name

    return clone_repository


def test_each_recipe_counts_looks_that_earlier_jobs_pushed(project, clone):
    project.write_spec(ledger="state/my looks.jsonl")
    Path(".gitignore").write_text("state/\nlooks.jsonl\n")
    results = []
    for play, candidate in ((Job.play_gitlab, "bad"), (Job.play_jenkins, "good"), (Job.play_github, "fine")):
        job = Job(clone(candidate), CANDIDATE=f"{candidate}.jsonl")
        play(job)
        verdict = json.loads((job.directory / "mw-report/verdict.json").read_text())
        results.append((job.has_failed, verdict["look"]["number"]))
    assert results == [(True, 1), (False, 2), (False, 3)]
    tracked_paths = run_shell("git ls-files '*looks*' '*.git*' '*ledger*'", clone("last")).splitlines()
    assert tracked_paths == [".gitignore", "looks.jsonl", "state/.gitattributes", "state/my looks.jsonl"]


def test_ledger_command_lists_symlink_target(project, mw_eval):
    Path("looks.jsonl").symlink_to("state/real.jsonl")
    expected = [str(project.path.resolve() / name) for name in ("state/real.jsonl", ".gitattributes")]
    assert mw_eval("ledger", "spec.yaml", "--all").out.splitlines() == expected


@pytest.mark.parametrize("play", [Job.play_github, Job.play_gitlab, Job.play_jenkins], ids=lambda play: play.__name__)
class TestRecipeWithStubs:
    @pytest.fixture
    def run_job(self, play, clone, tmp_path):
        """Return a function that plays the recipe, with the shell script `gate` as `pytest`. `verify` always passes."""
        Path("looks.jsonl").write_text("earlier\n")
        Path(".gitattributes").write_text("looks.jsonl merge=union\n")
        run_shell("git config user.name other && git config user.email other@example.invalid", clone("other"))

        def run_recipe(gate, setup="", ledger="looks.jsonl"):
            write_executable(tmp_path / "bin/pytest", f"touch ../gate-ran\n{gate}")
            write_executable(tmp_path / "bin/mw-eval", f'test "$1" != ledger || echo "$PWD/{ledger}"')
            job = Job(clone("job"), PATH=f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
            run_shell(setup, job.directory)
            play(job)
            return job

        return run_recipe

    def read_remote_file(self, job, name="looks.jsonl"):
        return run_shell(f"git show main:{name}", job.directory.with_name("origin.git"))

    @pytest.mark.parametrize(
        ("gate_suffix", "should_fail"),
        [("exit 1", True), ("kill -TERM 0", True), ("echo edit >> spec.yaml; git add spec.yaml", False)],
        ids=["failed gate", "interrupted gate", "modified tracked file"],
    )
    def test_look_is_pushed_alone(self, run_job, gate_suffix, should_fail):
        job = run_job(f"{APPEND_LOOK}; {gate_suffix}")
        assert (job.has_failed, self.read_remote_file(job)) == (should_fail, "earlier\nlook\n"), job.output
        assert self.read_remote_file(job, "spec.yaml") == Path("spec.yaml").read_text()

    def test_push_that_loses_race_is_retried(self, run_job, tmp_path):
        write_executable(tmp_path / "pre-push", f'rm "$0"; unset GIT_DIR; {PUSH_OTHER_LOOK}')
        job = run_job(f"{APPEND_LOOK}; cp ../pre-push .git/hooks")
        assert (job.has_failed, self.read_remote_file(job)) == (False, "earlier\nother\nlook\n"), job.output

    @pytest.mark.parametrize(
        ("setup", "ledger"),
        [(PROTECT_BRANCH, "looks.jsonl"), ("", "../looks.jsonl")],
        ids=["protected branch", "ledger outside the repository"],
    )
    def test_job_stops_before_look_that_cannot_be_pushed(self, run_job, tmp_path, setup, ledger):
        job = run_job(APPEND_LOOK, setup, ledger)
        assert job.has_failed and not (tmp_path / "gate-ran").exists()
        assert UNRECORDED_MESSAGE not in job.output

    def test_gate_that_stops_before_look_is_not_reported_as_unrecorded(self, run_job):
        job = run_job("rm -rf ../origin.git; exit 1")
        assert job.has_failed and UNRECORDED_MESSAGE not in job.output

    def test_rejected_look_fails_job_and_leaves_patch(self, run_job, tmp_path):
        job = run_job(f"{APPEND_LOOK}; {PUSH_OTHER_LOOK}; {PROTECT_BRANCH}")
        assert job.has_failed and job.output.count(UNRECORDED_MESSAGE) == 1
        run_shell("git am -q --3way ../job/mw-report/*.patch", tmp_path / "other")
        assert (tmp_path / "other/looks.jsonl").read_text() == "earlier\nother\nlook\n"


def test_merge_keeps_all_looks_and_invalidates_undercounted_approval(clone, monkeypatch, mw_eval):
    first, second = clone("first"), clone("second")
    for directory, candidate in ((first, "bad.jsonl"), (second, "good.jsonl")):
        monkeypatch.chdir(directory)
        monkeypatch.setenv("MW_HISTORY", f"{directory}-state/history.sqlite")
        evaluate("spec.yaml", candidate)
        run_shell("git add . && git commit -qm look && git pull -q --no-rebase --no-edit && git push -q", directory)
    assert "now makes it look 2" in mw_eval("verify", "mw-report", "--candidate=good.jsonl", "--spec=spec.yaml").out
    assert "Look 3 " in evaluate("spec.yaml", "fine.jsonl").qualifiers[0] and Path("looks.jsonl").exists()
