"""An approval covers the project's own code: its source is hashed, and what runs is what is on disk."""

import importlib
import json
import os
import py_compile
import sys
from pathlib import Path

import pytest

from pytest_mailwoman.api import InputError, evaluate, load_model
from pytest_mailwoman.base.imports import ImportScope
from tests.support.project import make_addresses, make_predictions, match_every_nth

IMPORTS = "import functools, yaml\nfrom pytest_mailwoman.api import *\n"
CHECKS_HOOK = """
def pytest_mailwoman_checks():
    return [Kind("mine", lambda section, context: share_checks("mine::all", section, accept), Requirement)]
"""
CHECK_SECTION = "mine: {minimum: 0.5}"
ADAPTER = """
import functools, json

@functools.cache
def load_weights():
    with open("weights.json") as stream:
        return json.load(stream)

def parse(text):
    return load_weights()[text]
"""


@pytest.fixture
def verify(mw_eval):
    def run_verify(candidate="new.jsonl"):
        with ImportScope().activate():  # as in a new process
            return mw_eval("verify", "mw-report", f"--candidate={candidate}", "--spec=spec.yaml")

    return run_verify


def write_files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def replace_behind_bytecode(name, old, new):
    """Edit the module `name` so that its `.pyc` file, which knows only its size and time, still seems valid."""
    path = Path(name)
    stat = path.stat()
    py_compile.compile(name, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size


def write_weights(is_incorrect=lambda row: False, rows=None):
    predictions = make_predictions(rows or make_addresses(), is_incorrect)
    Path("weights.json").write_text(json.dumps({item["raw"]: item["components"] for item in predictions}))


HOOKS = {
    "mine": ("pytest_mailwoman_checks", "Kind('mine', CALLABLE, Requirement)", "share_checks('mine::all', first, lambda *_: True)", CHECK_SECTION),
    "metamorphic": ("pytest_mailwoman_transforms", "Transform('mine', CALLABLE)", "[Edit(0, 0, ' ')]", "metamorphic: {mine: {minimum: 0.5}}"),
}  # fmt: skip
LAYOUTS = {
    "partial": ("functools.partial(run)", {"conftest.py": "RUN\nHOOK"}),
    "object": ("Runner()", {"conftest.py": "RUN\nclass Runner: __call__ = staticmethod(run)\nHOOK"}),
    "decorated hook": ("run", {"conftest.py": "RUN\nfrom wrap import wrap\n@wrap\nHOOK", "wrap.py": "def wrap(function): return lambda: function()"}),
    "late import": ("lambda *arguments: load()(*arguments)", {"conftest.py": "def load():\n    from rules import run\n    return run\nHOOK", "rules.py": "RUN"}),
    "package": ("run", {"conftest.py": "from rules.a import run\nHOOK", "rules/__init__.py": "", "rules/a.py": "from .b import run", "rules/b.py": "RUN"}),
    "conftest in package": ("run", {"tests/__init__.py": "RUN", "tests/conftest.py": "from . import run\nHOOK"}),
    "pythonpath": ("run", {"pytest.ini": "[pytest]\npythonpath = src", "conftest.py": "from rules import run\nHOOK", "src/rules.py": "RUN"}),
    "plugin": ("run", {"conftest.py": "RUN\nclass Plugin:\n    @staticmethod\n    HOOK\ndef pytest_addhooks(pluginmanager): pluginmanager.register(Plugin())"}),
}  # fmt: skip


@pytest.mark.parametrize(
    ("key", "layout"),
    [*(("mine", layout) for layout in LAYOUTS), ("metamorphic", "partial"), ("metamorphic", "package")],
)
def test_source_is_hashed_however_callable_is_written(project, verify, key, layout):
    (hook, item, result, section), (expression, texts) = HOOKS[key], LAYOUTS[layout]
    hook_source = f"def {hook}(): return [{item.replace('CALLABLE', expression)}]"
    run_source = f"def run(first, *_): return {result}"
    for name, text in texts.items():
        text = text.replace("HOOK", hook_source).replace("RUN", run_source)
        write_files({name: IMPORTS + text if name.endswith(".py") else text})
    write_files({"unrelated.py": ""})
    rows = make_addresses(20)
    project.rows([*rows, *(row | {"raw": f" {row['raw']}"} for row in rows)], is_baseline_incorrect=match_every_nth(2))
    project.write_jsonl("rows.jsonl", rows)
    project.write_spec(section)
    assert evaluate("spec.yaml", "new.jsonl").approved
    expected = {f"{key}: {Path(name).name}" for name in texts if name.endswith(".py")}
    assert json.loads(Path("mw-report/verdict.json").read_text())["files"].keys() == expected
    path = Path(list(texts)[-1])
    path.write_text(path.read_text() + "\n")
    assert f"since the run: {key}: {path.name}." in verify().out


def test_predicate_that_returns_no_bool_is_rejected(project):
    write_files({"conftest.py": f"{IMPORTS}accept = lambda row, parse: (False, 'Oslo'){CHECKS_HOOK}"})
    project.write_spec(CHECK_SECTION)
    with pytest.raises(InputError, match=r"rows.jsonl:\d+: the predicate of mine::all returned a tuple"):
        evaluate("spec.yaml", "new.jsonl")


@pytest.mark.parametrize("front_end", ["api", "pytest"])
def test_edited_import_of_conftest_runs_despite_bytecode(project, front_end):
    write_files({"conftest.py": f"{IMPORTS}from rules import accept{CHECKS_HOOK}"})
    write_files({"rules.py": "def accept(row, parse): return 1 == 1"})
    outcomes = []
    for version in ("v1", "v2"):
        project.write_spec(CHECK_SECTION, version=version)
        is_api = front_end == "api"
        outcomes.append(evaluate("spec.yaml", "new.jsonl").verdict if is_api else project.run().verdict["verdict"])
        replace_behind_bytecode("rules.py", "==", "!=")
    assert outcomes == ["pass", "fail"]


@pytest.mark.parametrize("directory", [".", "src", "site-packages"])
def test_retrained_weights_are_reloaded(project, monkeypatch, directory):
    write_files({f"{directory}/adapter.py": ADAPTER})
    write_weights()
    monkeypatch.syspath_prepend(project.path / directory)
    user_module, text = importlib.import_module("adapter"), make_addresses()[1]["raw"]
    user_module.parse(text)
    old_model = load_model("python:adapter:parse")
    assert "postcode" in old_model.parse(text).components
    assert evaluate("spec.yaml", "python:adapter:parse").checks["country::NO"].estimate == 1
    write_weights(match_every_nth(2))
    assert evaluate("spec.yaml", "python:adapter:parse").checks["country::NO"].estimate == 0.5
    assert "postcode" not in load_model("python:adapter:parse").parse(text).components
    assert sys.modules["adapter"] is user_module


def test_edited_resolver_runs_despite_bytecode(project):
    project.rows([row | {"lat": 44, "lon": -72} for row in make_addresses()])
    write_files({"geo.py": "def find(*_): return {'lat': 44, 'lon': -72}"})
    project.write_spec(
        "geocoding: {resolver: 'python:geo:find', min_rows: 9, claims: {all: {within_km: 1, minimum: 0.5}}}"
    )
    assert evaluate("spec.yaml", "new.jsonl").checks["geocode::all"].estimate == 1
    replace_behind_bytecode("geo.py", "44", "55")
    assert evaluate("spec.yaml", "new.jsonl").checks["geocode::all"].estimate == 0


def test_verify_refuses_changed_predictions_on_transformed_texts(project, verify):
    rows = make_addresses()
    rows += [row | {"raw": row["raw"].lower()} for row in rows]
    project.write_jsonl("old.jsonl", make_predictions(rows, match_every_nth(5)))
    project.write_spec("metamorphic: {lowercase: {minimum: 0.9}}")
    write_files({"adapter.py": ADAPTER})
    write_weights(rows=rows)
    assert evaluate("spec.yaml", "python:adapter:parse").approved
    assert verify("python:adapter:parse").ret == 0
    write_weights(lambda row: row["raw"].islower(), rows)
    assert "predictions for inv::lowercase are not those that were judged" in verify("python:adapter:parse").out


def test_pinned_callable_baseline_is_accepted_in_selection_run(project):
    rows = make_addresses(150)
    selection = [row for row in rows if int(row["components"]["house_number"]) > 100]
    project.write_jsonl("selection.jsonl", selection)
    project.write_jsonl("new.jsonl", make_predictions(rows))
    write_files({"adapter.py": ADAPTER})
    write_weights(match_every_nth(3), rows)
    project.write_spec(baseline="python:adapter:parse")
    evaluate("spec.yaml", "new.jsonl")
    pin = json.loads(Path("mw-report/verdict.json").read_text())["baseline"]["sha256"]
    project.write_spec(baseline=f"{{model: 'python:adapter:parse', sha256: '{pin}'}}", selection="selection.jsonl")
    assert evaluate("spec.yaml", "new.jsonl", stage="selection").verdict == "pass"
    write_weights(match_every_nth(4), rows)
    with pytest.raises(InputError, match="not the one that the spec pins"):
        evaluate("spec.yaml", "new.jsonl")


def test_every_command_resolves_bare_onnx_model_in_any_form(bundles, mw_eval, verify):
    Path("checkpoint").mkdir()
    for name in ("checkpoint/model.onnx", "checkpoint/weights.bin"):
        Path(name).write_bytes(Path("new/model.onnx").read_bytes())
    assert evaluate("spec.yaml", "checkpoint").approved
    for model in ("checkpoint", "checkpoint/model.onnx", "checkpoint/weights.bin"):
        assert verify(model).ret == mw_eval("explain", model, "Alder Lane", "--spec=spec.yaml").ret == 0
        assert load_model(model, spec="spec.yaml").parse("Alder Lane").components == {"street": "Alder Lane"}
