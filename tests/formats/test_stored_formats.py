"""What users have stored opens in every later release. No folder here may ever be edited."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def stored(request, project, monkeypatch):
    shutil.copytree(request.param, project.path, dirs_exist_ok=True)
    monkeypatch.setenv("MW_HISTORY", str(project.path / "history.sqlite"))
    return json.loads((project.path / "verdict.json").read_text(encoding="utf-8"))


def test_an_old_approval_still_verifies_and_is_on_record(stored, mw_eval):
    assert mw_eval("verify", "verdict.json", "--candidate=new.jsonl", "--spec=spec.yaml").ret == 0
    assert json.loads(mw_eval("history", "--json").out) == stored


def test_an_old_project_gives_the_same_checks(stored, project):
    def figures(verdict):
        return [
            [check[key] for key in ("id", "outcome", "estimate", "rows", "groups")]
            for check in verdict["checks"]
        ]

    again = project.run().verdict
    assert figures(again) == figures(stored)
    assert again["collection"]["sha256"] == stored["collection"]["sha256"]


def test_an_old_look_still_counts(stored, mw_eval):
    earlier = stored.get("look", {"number": 1})["number"]
    assert f"A new candidate would be look {earlier + 1}," in mw_eval("plan", "spec.yaml").out
