import json
import shutil

import pytest

from pytest_mailwoman.base.files import hash_mapping
from tests.support.bundles import make_bundle, make_tarball
from tests.support.project import make_addresses, match_every_nth
from tests.support.real_data import REPOSITORY_ROOT


@pytest.fixture
def verify(mw_eval):
    return lambda candidate="new.jsonl": mw_eval(
        "verify", "mw-report/verdict.json", "--candidate", candidate, "--spec", "spec.yaml"
    )


def test_verify_accepts_every_bundle_format_and_rejects_any_changed_byte(bundles, verify):
    words = {"Mill": "street", "Alder": "street", "Lane": "street", "Stowe": "locality"}
    directory = make_bundle(bundles.path / "new", words, channels=["anchor", "gazetteer", "street_type"])
    (directory / "package.json").write_text('{"name": "new", "files": ["novel.dat"]}')
    for name in ("README.md", "fst-en-us.bin", "novel.dat"):
        (directory / name).write_text("text ")
    assert bundles.run().verdict["approved"]
    for model_reference in ("new", "new/model.onnx", make_tarball(directory, bundles.path / "new.tgz")):
        assert verify(model_reference).out.endswith(f"\nAPPROVED: {model_reference} under demo v1\n")
    assert verify("old").ret == 1
    for path in directory.iterdir():
        original = path.read_bytes()
        offset = original.rindex(b" ") if path.suffix == ".json" else len(original) - 1
        path.write_bytes(original[:offset] + b"\t" + original[offset + 1 :])
        assert verify("new").ret == 1, path.name
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("arguments", "reason"), [(["--mw-stage=selection"], "was a trial"), (["-k", "US"], "was partial")]
)
def test_verify_rejects_selection_and_partial_runs(project, verify, arguments, reason):
    project.run(*arguments)
    result = verify()
    assert result.ret == 1 and reason in result.out


@pytest.mark.parametrize(
    ("filename", "reason"),
    [
        ("spec.yaml", "not the spec"),
        ("rows.jsonl", "collection is not"),
        ("old.jsonl", "baseline is not"),
        ("new.jsonl", "not the model"),
    ],
)
def test_verify_rejects_changed_input_file(project, verify, filename, reason):
    project.run()
    assert verify().ret == 0
    with (project.path / filename).open("a") as stream:
        stream.write("\n")
    result = verify()
    assert result.ret == 1 and reason in result.out


def test_verify_rejects_other_spec_version(project, verify):
    project.run()
    project.write_spec(version="v2")
    assert "version v1 then, v2 now" in verify().out


@pytest.mark.parametrize("recompute_checksum", [False, True])
def test_verify_rejects_edited_verdict(project, verify, recompute_checksum):
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(2))
    verdict = project.run().verdict | {"verdict": "pass", "approved": True}
    if recompute_checksum:
        del verdict["checksum"]
        verdict["checksum"] = hash_mapping(verdict)
    (project.path / "mw-report" / "verdict.json").write_text(json.dumps(verdict))
    result = verify()
    assert result.ret == 1
    assert ("does not follow" if recompute_checksum else "was changed") in result.out


@pytest.mark.parametrize(
    "content", [None, "", '{"approved": true}', "[" * 100_000], ids=["absent", "empty", "bare", "deep"]
)
def test_verify_exits_with_error_on_invalid_verdict_file(project, verify, content):
    if content is not None:
        (project.pytester.mkdir("mw-report") / "verdict.json").write_text(content)
    result = verify()
    assert result.ret == 4 and "verdict.json" in result.err


def test_verify_recomputes_predictions_of_callable(project, verify, monkeypatch):
    project.pytester.makepyfile(
        user_parser="""
        import os
        def parse(text):
            number, *street, town, postcode = text.replace(",", "").split()
            tag = os.environ.get("TAG", "postcode")
            return {"house_number": number, "street": " ".join(street), "locality": town, tag: postcode}
        """
    )
    assert project.run(candidate="python:user_parser:parse").verdict["approved"]
    assert verify("python:user_parser:parse").ret == 0
    monkeypatch.setenv("TAG", "unit")
    assert verify("python:user_parser:parse").ret == 1


def test_verify_rejects_changed_smoke_log_and_audit(project, verify, mw_eval):
    for name in ("smoke/train_log.csv", "configs/smoke-healthy.yaml", "configs/newer.yaml"):
        shutil.copy(REPOSITORY_ROOT / "examples" / name, project.path)
    project.write_jsonl("corpus.jsonl", [{"raw": "elsewhere"}])
    mw_eval("collection", "audit", "rows.jsonl", "corpus.jsonl")
    project.write_spec(
        collection="{path: rows.jsonl, audit: audit.json}",
        evidence="{require_audit: true, smoke: {log: train_log.csv, config: smoke-healthy.yaml, full_config: newer.yaml}}",
    )
    project.run()
    assert verify().ret == 0
    project.write_jsonl("corpus.jsonl", make_addresses(3))
    (project.path / "audit.json").unlink()
    mw_eval("collection", "audit", "rows.jsonl", "corpus.jsonl")
    with (project.path / "train_log.csv").open("a") as log:
        log.write("\n")
    result = verify()
    assert "audit is not the one" in result.out and "evidence.smoke: " in result.out


def test_verify_rejects_changed_label_map(project, verify):
    (project.path / "map.yaml").write_text("town: locality")
    project.write_spec(collection="{path: rows.jsonl, labels: map.yaml}")
    project.run()
    assert verify().ret == 0
    (project.path / "map.yaml").write_text("locality: region")
    assert verify().ret == 1


def test_verify_rejects_changed_python_resolver(project, verify):
    project.rows([row | {"lat": 44, "lon": -72} for row in make_addresses()])
    project.pytester.makepyfile(geo="def find(*_): return {'lat': 44, 'lon': -72}")
    project.write_spec(
        "geocoding: {resolver: 'python:geo:find', min_rows: 9, claims: {all: {within_km: 1, minimum: 0.5}}}"
    )
    project.run()
    assert verify().ret == 0
    project.pytester.makepyfile(geo="def find(*_): return None")
    assert "geocoding: geo.py" in verify().out
