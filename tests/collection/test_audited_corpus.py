"""An audit applies only while the corpus that it read is unchanged, or cannot be reached."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection import corpus_shards
from pytest_mailwoman.collection.contamination import apply_audit
from pytest_mailwoman.collection.loading import load_collection
from tests.support.project import make_address, write_jsonl

CHANGES = {
    "b.jsonl was edited or added": lambda corpus: write_jsonl(corpus / "b.jsonl", [{"raw": "c"}]),
    "c.jsonl was edited or added": lambda corpus: write_jsonl(corpus / "more/c.jsonl", [{"raw": "c"}]),
    "b.jsonl was removed": lambda corpus: (corpus / "b.jsonl").unlink(),
    "Convert it": lambda corpus: (corpus / "c.jsonl.zst").touch(),
}


def write_corpus(directory):
    for name in "ab":
        write_jsonl(Path(directory, f"{name}.jsonl"), [{"raw": name}])
    return Path(directory).absolute()


def get_notes(directory="project"):
    return " ".join(
        apply_audit(load_collection(Path(directory, "rows.jsonl")), Path(directory, "data/audit.json")).notes
    )


@pytest.fixture
def run_audit(working_directory, mw_eval, monkeypatch):
    """Return a function that audits from inside the directory `project`, and then leaves it."""

    def run_audit(*paths):
        write_jsonl(Path("project/rows.jsonl"), [make_address(1)])
        with monkeypatch.context() as patch:
            patch.chdir("project")
            assert mw_eval("collection", "audit", "rows.jsonl", *paths, "--out=data/audit.json").ret == 0

    return run_audit


@pytest.mark.parametrize("message", CHANGES)
@pytest.mark.parametrize(("before", "after"), [("project/corpus", "deep/moved/corpus"), ("external", "external")])
def test_apply_audit_rejects_changed_corpus_after_project_moves(message, before, after, run_audit):
    run_audit(write_corpus(before))
    Path("deep").mkdir()
    shutil.move("project", "deep/moved")
    assert "not compared" not in get_notes("deep/moved")
    CHANGES[message](Path(after))
    with pytest.raises(InputError, match=f"stale.*{message}.*collection audit` again"):
        get_notes("deep/moved")


def test_apply_audit_rejects_removed_named_shard_in_copy_of_project(run_audit):
    run_audit(*write_corpus("project/corpus").iterdir())
    shutil.copytree("project", "copy", ignore=shutil.ignore_patterns("b.jsonl"))
    with pytest.raises(InputError, match=r"b\.jsonl was removed"):
        get_notes("copy")


@pytest.mark.parametrize("keeps_directory", [False, True])
def test_apply_audit_notes_unreachable_path_and_compares_others(keeps_directory, run_audit):
    write_jsonl(Path("project/local.jsonl"), [{"raw": "local"}])
    run_audit(write_corpus("external"), "local.jsonl")
    shutil.rmtree("external")
    if keeps_directory:
        Path("external").mkdir()
    assert "cannot be reached at ../../external, so it was not compared" in get_notes()
    write_jsonl(Path("project/local.jsonl"), [{"raw": "edited"}])
    with pytest.raises(InputError, match="stale"):
        get_notes()


def test_apply_audit_compares_shards_of_earlier_release(run_audit):
    run_audit(corpus := write_corpus("project/corpus"))
    audit = json.loads(Path("project/data/audit.json").read_text())
    hashes = {name.removeprefix("../"): sha256 for name, sha256 in audit["corpus"]["files"].items()}
    audit["corpus"] = {"rows": 2, "files": hashes, "sources": {}, "countries": {}}
    Path("project/data/audit.json").write_text(json.dumps(audit))
    assert "a shard added to the corpus is not detected" in get_notes()
    write_jsonl(corpus / "a.jsonl", [{"raw": "c"}])
    with pytest.raises(InputError, match="stale"):
        get_notes()


def test_apply_audit_hashes_only_changed_shards(run_audit, monkeypatch):
    monkeypatch.setattr(corpus_shards, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    run_audit(corpus := write_corpus("project/corpus"))
    hashed_paths = []
    monkeypatch.setattr(files, "hash_file", lambda path: hashed_paths.append(path) or "other")
    get_notes()
    write_jsonl(corpus / "a.jsonl", [{"raw": "edited"}])
    with pytest.raises(InputError, match="stale"):
        get_notes()
    assert hashed_paths == [corpus / "a.jsonl"]


def test_run_plan_and_verify_reject_stale_audit(project, mw_eval):
    mw_eval("collection", "audit", "rows.jsonl", corpus := write_corpus("corpus"))
    project.write_spec("evidence: {require_audit: true}", collection="{path: rows.jsonl, audit: audit.json}")
    assert project.run().verdict["approved"]
    write_jsonl(corpus / "c.jsonl", [make_address(1)])
    for arguments in (("plan", "spec.yaml"), ("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml")):
        result = mw_eval(*arguments)
        assert result.ret and "the audit is stale" in result.out + result.err
    assert project.run().ret == 4
