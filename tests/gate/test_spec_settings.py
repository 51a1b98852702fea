"""A version of a spec covers every key of the schema, except a short list of exempt ones."""

import json
from pathlib import Path

import pytest

from pytest_mailwoman.api import InputError, evaluate
from pytest_mailwoman.gate.plan import compile_plan, load_project
from pytest_mailwoman.gate.spec_settings import build_version_entry
from tests.support.custom_check_type import write_custom_check_type
from tests.support.project import DEFAULT_SPEC
from tests.support.spec_edits import apply_edit, list_schema_edits

FULL_SPEC = {
    "format": 1,
    "confidence": 0.95,
    "baseline": {"model": "old.jsonl"},
    "collection": {"path": "rows.jsonl"},
    "overall": {"improvement": 0},
    "countries": {"US": {"minimum": 0.9}},
    "tasks": {"name": {"minimum": 0.9}},
    "metamorphic": {"lowercase": {"minimum": 0.9}},
    "geocoding": {
        "claims": {"name": {"within_km": 1, "minimum": 0.9}},
        "held_out": {"other": {}},
        "relations": {"lowercase": {"minimum": 0.9}},
        "presets": [{"raw": "Oslo", "country": "NO", "lat": 60, "lon": 11, "required": True}],
    },
    "earlier_checks": {"metrics": {"name": {"data": {"path": "rows.jsonl"}, "tag": "locality", "floor": 0.9}}},
    "evidence": {"smoke": {"log": "log.csv"}},
}
EXEMPT_KEYS = {
    *("name", "version", "reason", "accepted_losses"),
    *("regressions", "label_error_rate", "held_out", "oracle", "cases"),
    *("history", "ledger"),
    *("baseline", "overlay", "fp32", "resolver", "baseline_resolver", "collection", "selection", "smoke"),
}


def load_settings(spec):
    """Return the validated spec and its settings."""
    Path("spec.yaml").write_text(json.dumps(spec))
    project = load_project("spec.yaml")
    return project.spec.model_dump(), build_version_entry(compile_plan(project)).settings


def test_every_key_of_schema_changes_settings_unless_it_is_exempt(project):
    original_spec, original_settings = load_settings(FULL_SPEC)
    covered_paths, ignored_paths = set(), set()
    for key_path, value in list_schema_edits():
        try:
            spec, settings = load_settings(apply_edit(FULL_SPEC, key_path, value))
        except InputError:
            continue
        if spec != original_spec:
            (ignored_paths if settings == original_settings else covered_paths).add(key_path)
    assert {path for path in ignored_paths if EXEMPT_KEYS.isdisjoint({path[0]} | set(path) - {"name"})} == set()
    assert {path for path in covered_paths if path[0] in EXEMPT_KEYS or "reason" in path[:3]} == set()
    assert len(covered_paths) > 80 and len(ignored_paths) > 30


@pytest.mark.parametrize(
    "section",
    [
        "metamorphic: {lowercase: }",
        "regressions: examples.yaml",
        "accepted_losses: {'country::NO': Known}",
        "input_mode: fragmented",
        "ledger: elsewhere/looks.jsonl",
    ],
)
def test_exempt_edit_keeps_look_and_approves(project, section):
    for name in ("new.jsonl", "old.jsonl"):
        lines = Path(name).read_text()
        Path(name).write_text(lines + lines.lower())
    example = {"id": "one", "raw": json.loads(lines.splitlines()[0])["raw"], "country": "US", "absent": ["unit"]}
    Path("examples.yaml").write_text(json.dumps({"format": 1, "examples": [example]}))
    first = project.run().verdict
    project.write_spec(section, text=DEFAULT_SPEC.replace("US: {minimum: 0.8}", "US: {minimum: 80%, reason: Agreed}"))
    second = project.run().verdict
    assert (second["approved"], second["look"]) == (True, first["look"])


def test_stricter_spec_stops_and_restored_spec_approves(project, mw_eval):
    project.run()
    project.write_spec(text=DEFAULT_SPEC.replace("US: {minimum: 0.8}", "US: {minimum: 0.85}"))
    run = evaluate("spec.yaml", "new.jsonl", report=None)
    assert "`countries.US.minimum` went from 0.8 to 0.85. Restore demo v1" in " ".join(run.qualifiers)
    assert {check.estimate for check in run.checks} == {None}
    project.write_spec()
    assert mw_eval("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml").ret == 0


def test_file_is_covered_by_content_and_not_by_path(project):
    write_custom_check_type(project, towns=["Stowe", "Bergen"])
    project.write_spec("known_towns: {list: towns.txt, minimum: 0.9}")
    assert project.run().verdict["approved"]
    Path("towns.txt").rename("moved.txt")
    project.write_spec("known_towns: {list: moved.txt, minimum: 0.9}")
    assert project.run().verdict["approved"]
    Path("conftest.py").write_text(Path("conftest.py").read_text() + "# edited\n")
    assert "`known_towns: conftest.py` was changed" in project.run().verdict["limits"][0]
