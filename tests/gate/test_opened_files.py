"""An approval covers every file that its run opened: changing one makes `verify` refuse, unless it is listed here."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from pytest_mailwoman.base.imports import ImportScope
from pytest_mailwoman.checks.metamorphic.check_type import RelationCheck
from pytest_mailwoman.evaluation.check import NO_HOOKS, RateCheck
from pytest_mailwoman.gate import dependencies
from pytest_mailwoman.gate.plan import compile_plan, load_check_types, load_project
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.plugin import hooks
from tests.support.geography import TOWNS, make_gazetteer_entries, make_town_predictions, make_town_rows
from tests.support.project import make_addresses
from tests.support.training import write_smoke_files

EXEMPT_FILES = {
    "mw-report/**": "The run's output. The verdict has a checksum.",
    "junit.xml": "The run's output.",
    "looks.jsonl": "It grows with every look. `verify` counts the looks in it again.",
    ".looks.jsonl.lock": "Empty. Concurrent runs lock it.",
    ".gitattributes": "Written with the ledger, and read only by git.",
    "**/__pycache__/**": "Derived from source files.",
    ".pytest_cache/**": "pytest's own. It can only deselect tests, which blocks approval.",
    "test_*.py": "A test of the project's own ran once, and could only have blocked the approval.",
}
# Outside the project, a run opens only installed code, the prediction cache and the history. `verify` reads neither
# of the last two.

MEANINGFUL_EDITS = {
    "labels.yaml": lambda text: text.replace("locality", "subregion"),
    "audit.json": lambda text: "{}",
    "unnamed_towns.txt": lambda text: text.replace("Alderton", "Oslo"),
    "unnamed_separator.txt": lambda text: "|",
}
"""For the files that are compared by their effect. Any other file gets one more line break."""

SPEC = """
format: 1
name: every-check-type
version: v1
confidence: 0.95
baseline: old.jsonl
collection: {path: rows.jsonl, labels: labels.yaml, audit: audit.json}
selection: selection.jsonl
overall: {countries: [US], improvement: -0.5}
metamorphic: {separators: {minimum: 0.5}}
geocoding: {resolver: places.sqlite, min_rows: 20, claims: {all: {within_km: 10, minimum: 0.5}}, cases: cases.csv}
earlier_checks: {metrics: {towns: {data: legacy.jsonl, tag: locality, floor: 0.5}}}
regressions: examples.yaml
evidence: {require_audit: true, smoke: {log: train_log.csv, config: smoke.yaml, full_config: full.yaml}}
known_towns: {list: towns.txt, minimum: 0.5}
"""
CONFTEST = """
from pathlib import Path
from predicates import is_known_town
from pytest_mailwoman.api import Kind, Requirement, SpecPath, Transform, share_checks, substitute

class KnownTowns(Requirement):
    list: SpecPath

def plan_checks(section, context):
    towns = set(section.list.read_text().split()) & set(Path("unnamed_towns.txt").read_text().split())
    return share_checks("towns::known", section, lambda row, parse: is_known_town(row, parse, towns))

def pytest_mailwoman_checks():
    return [Kind("known_towns", plan_checks, KnownTowns)]

def pytest_mailwoman_transforms():
    return [Transform("separators", substitute(",", Path("unnamed_separator.txt").read_text()))]
"""
TEXT_FILES = {
    "spec.yaml": SPEC,
    "conftest.py": CONFTEST,
    "predicates.py": "def is_known_town(row, parse, towns): return parse.components(row.raw).get('locality') in towns",
    "test_release.py": "def test_name(mw_candidate): assert mw_candidate.name",
    "labels.yaml": "town: locality",
    "towns.txt": "\n".join(TOWNS),
    "unnamed_towns.txt": "\n".join(TOWNS),
    "unnamed_separator.txt": ";",
    "cases.csv": "query,expected_city\nAlderton,Alderton\n",
}

_recordings: list[set[Path]] = []


@cache
def install_audit_hook():
    """Install the hook once, since it cannot be removed."""

    def record_path(event, arguments):
        if _recordings and event in ("open", "sqlite3.connect") and not isinstance(arguments[0], int):
            name = os.fsdecode(arguments[0])
            _recordings[-1].add(Path(unquote(urlsplit(name).path) if name.startswith("file:") else name).absolute())

    sys.addaudithook(record_path)


@contextmanager
def record_opened_files():
    install_audit_hook()
    _recordings.append(paths := set())
    try:
        yield paths
    finally:
        _recordings.pop()


class Release:
    """An approved release whose spec uses every check type."""

    def __init__(self, project, mw_eval):
        self._mw_eval = mw_eval
        rows = make_town_rows(10)
        texts = [row | {"raw": row["raw"].replace(",", separator)} for separator in ",;|" for row in rows]
        texts.append({"raw": "Alderton", "components": {"locality": "Alderton"}})
        project.write_jsonl("rows.jsonl", rows)
        project.write_jsonl("legacy.jsonl", rows)
        project.write_jsonl("selection.jsonl", make_addresses(3, ["NO"]))
        project.write_jsonl("corpus.jsonl", [{"raw": "1 Other Road, Elsewhere"}])
        project.write_jsonl("new.jsonl", make_town_predictions(texts, lambda row: "|" in row["raw"]))
        project.write_jsonl("old.jsonl", make_town_predictions(texts, lambda row: row["raw"].startswith("1 ")))
        example = {"id": "one", "raw": "Alderton", "country": "US", "expect": {"locality": "Alderton"}}
        for name, text in {**TEXT_FILES, "examples.yaml": json.dumps({"format": 1, "examples": [example]})}.items():
            Path(name).write_text(text)
        build_gazetteer(make_gazetteer_entries(), project.path / "places.sqlite")
        write_smoke_files(project.path)
        assert mw_eval("collection", "audit", "rows.jsonl", "corpus.jsonl", "--labels=labels.yaml").ret == 0
        with record_opened_files() as paths:
            self.run = project.run()
        assert (self.run.verdict["approved"], self.is_verified()) == (True, True)
        paths = (path.relative_to(project.path) for path in paths if path.is_relative_to(project.path))
        self.opened_paths = sorted(path for path in paths if path.is_file())

    def is_verified(self):
        with ImportScope().activate():  # as in a new process
            return self._mw_eval("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml").ret == 0

    def is_change_refused(self, path):
        original, edit = path.read_bytes(), MEANINGFUL_EDITS.get(path.name)
        path.write_bytes(edit(original.decode()).encode() if edit else original + b"\n")
        is_refused = not self.is_verified()
        path.write_bytes(original)
        return is_refused

    def iter_uncovered_files(self):
        for path in self.opened_paths:
            if not any(map(path.full_match, EXEMPT_FILES)) and not self.is_change_refused(path):
                yield str(path)


def test_verify_refuses_change_to_any_opened_file(project, mw_eval):
    release = Release(project, mw_eval)
    assert {*TEXT_FILES, "places.sqlite", "audit.json", "selection.jsonl"} <= set(map(str, release.opened_paths))
    assert list(release.iter_uncovered_files()) == []
    assert release.is_verified()
    with ImportScope().activate():
        plan = compile_plan(load_project("spec.yaml", hooks=hooks.ProjectHooks()))
    assert {item.key for item in load_check_types(NO_HOOKS)} < {section.check_type.key for section in plan.sections}


def test_verify_refuses_changed_corpus(project, mw_eval):
    release = Release(project, mw_eval)
    shutil.copy("rows.jsonl", "corpus.jsonl")
    if release.is_verified():
        pytest.fail("`verify` approved, although the corpus now holds every row")


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "uncovered_file"),
    [
        (dependencies, "_iter_paths", lambda _: (), "cases.csv"),
        (hooks, "find_source_files", lambda file: {file}, "predicates.py"),
        (RateCheck, "has_unhashed_inputs", False, "unnamed_towns.txt"),
        (RelationCheck, "has_unhashed_inputs", False, "unnamed_separator.txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_uncovered_file_is_found_when_rule_is_removed(
    project, mw_eval, monkeypatch, owner, name, replacement, uncovered_file
):
    monkeypatch.setattr(owner, name, replacement)
    release = Release(project, mw_eval)
    release.opened_paths.sort(key=lambda path: path.name != uncovered_file)  # each other file would cost a `verify`
    assert next(release.iter_uncovered_files()) == uncovered_file
