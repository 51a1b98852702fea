import gc
import sys
import time
from typing import NamedTuple

import pytest

from pytest_mailwoman.base import concurrency
from pytest_mailwoman.cli import main
from tests.support.bundles import make_bundle
from tests.support.project import ReleaseProject


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    """Give each test a separate prediction cache and history, isolated from the user's."""
    state_directory = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("MW_CACHE_DIR", str(state_directory / "cache"))
    monkeypatch.setenv("MW_HISTORY", str(state_directory / "history.sqlite"))


@pytest.fixture(scope="session", autouse=True)
def keep_libraries_loaded(tmp_path_factory):
    """Make pytester unload only modules in temporary directories: C extensions cannot be imported twice."""
    temp_directory = str(tmp_path_factory.getbasetemp())

    def restore_modules(snapshot):
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(temp_directory):
                del sys.modules[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("_pytest.pytester.SysModulesSnapshot.restore", restore_modules)
        yield


@pytest.fixture
def project(pytester):
    """Create a release project in the current directory."""
    return ReleaseProject(pytester)


class Output(NamedTuple):
    ret: int
    out: str
    err: str


@pytest.fixture
def mw_eval(capsys):
    """Run `mw-eval` in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        return Output(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run_command


@pytest.fixture
def bundles(project):
    """Give the project two real bundles, `new` and `old`, and enough rows to fill several chunks."""
    street_word_by_bit = str.maketrans({"0": " Mill", "1": " Lane"})  # a street for each row, from a small vocabulary
    rows = [
        {"raw": f"{street} Lane, Stowe {number}", "country": country}
        | {"components": {"street": f"{street} Lane", "locality": "Stowe"}, "complete": True}
        for country, numbers in (("US", range(1, 901)), ("NO", range(901, 1000)))
        for number in numbers
        for street in [("Mill" if number % 5 else "Alder") + f"{number:b}".translate(street_word_by_bit)]
    ]
    project.write_jsonl("rows.jsonl", rows)
    words = {"Mill": "street", "Lane": "street", "Stowe": "locality"}
    make_bundle(project.path / "old", words, vocabulary=["Alder"])
    make_bundle(project.path / "new", words | {"Alder": "street"})
    project.write_spec(baseline="old")
    project.candidate = "new"
    return project


@pytest.fixture
def forking(monkeypatch):
    """Make even a few rows use several worker processes."""
    if sys.platform != "linux":
        pytest.skip("worker processes are forked only on Linux")
    # An earlier test's `command:` model keeps threads until it is collected, and those prevent forking.
    gc.collect()
    deadline = time.monotonic() + 10
    while concurrency._has_other_thread_in_package():
        assert time.monotonic() < deadline, "an earlier test left a thread running"
        time.sleep(0.01)
    monkeypatch.setattr(concurrency, "MIN_PARALLEL_ROWS", 1)
    monkeypatch.setattr(concurrency, "BATCH_SIZE", 7)
    monkeypatch.setattr(concurrency, "count_usable_cores", lambda: 3)
