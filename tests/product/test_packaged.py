"""The packaged specs, `mw-eval init`, and the wheel."""

import os
import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from pytest_mailwoman.gate.input_source import SpecInputSource
from tests.support.project import load_spec
from tests.support.real_data import REPOSITORY_ROOT


def test_spec_v1_pins_bundled_collection_and_gives_reasons():
    spec = load_spec(REPOSITORY_ROOT / "release_specs/spec-v1.yaml")
    assert SpecInputSource(spec).open_collection().sha256 == spec.collection[0].sha256
    assert SpecInputSource(spec).open_collection(is_selection_run=True).sha256 == spec.selection[0].sha256
    required_relations = [relation for relation in spec.metamorphic.values() if relation.decides]
    assert all(
        requirement.reason
        for requirement in (spec.overall, *spec.countries.values(), *spec.tasks.values(), *required_relations)
    )


def test_unregistered_spec_shows_scores_and_is_insufficient(project):
    run = project.run(candidate=REPOSITORY_ROOT / "examples/models/newer", spec="unregistered.yaml")
    assert (run.ret, run.verdict["verdict"]) == (1, "insufficient_evidence")
    assert run.checks["country::FR"]["estimate"] > 0.9


def test_init_overwrites_nothing(tmp_path, mw_eval):
    assert mw_eval("init", tmp_path).ret == mw_eval("init", tmp_path).ret == 0
    (tmp_path / "release_specs/example.yaml").write_text("mine")
    (tmp_path / ".github/workflows/release-gate.yml").unlink()
    assert mw_eval("init", tmp_path).ret == 4
    assert (tmp_path / "release_specs/example.yaml").read_text() == "mine"
    assert not (tmp_path / ".github/workflows/release-gate.yml").exists()


@pytest.fixture
def installed_wheel(tmp_path):
    (wheel_path,) = WheelBuilder(str(REPOSITORY_ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel_path) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


def test_wheel_runs_example_in_empty_directory(installed_wheel, pytester):
    def run_python(*arguments):
        env = os.environ | {"PYTHONPATH": str(installed_wheel), "PATH": ""}
        return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, check=True).stdout

    assert not list(installed_wheel.rglob("*.pyc"))
    assert str(installed_wheel) in run_python(
        "-c", "from pytest_mailwoman.base.files import get_packaged_directory; print(get_packaged_directory())"
    )
    run_python("-m", "pytest_mailwoman", "init")
    output = run_python("-m", "pytest", "--mw-candidate", "examples/models/newer", "--mw-spec", "example.yaml")
    pytest.LineMatcher(output.splitlines()).fnmatch_lines(["task::town_first * -*unexplained", "PASS: approved*"])
