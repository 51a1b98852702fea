import shutil

import pytest

from pytest_mailwoman.parsers.bundle.contents import FastPathMismatchError
from pytest_mailwoman.parsers.bundle.parser import BundleParser


def record_shards(project, *shards, directory="shards", **options):
    for shard in shards:
        run = project.run(f"--mw-shard={shard}", f"--mw-report={directory}", "--mw-no-cache", **options)
        assert (run.ret, run.stdout.lines[-1][:10]) == (0, "NO VERDICT")
    assert not (project.path / directory / "verdict.json").exists()


def test_four_shards_match_serial_run_without_inference(bundles):
    record_shards(bundles, "1/4", "2/4", "3/4", "4/4")
    verdict = bundles.run("--mw-shards=shards", "--mw-no-cache").verdict
    assert (verdict["approved"], verdict["run"]["inferred"]) == (True, 0)
    assert verdict["checks"] == bundles.run().verdict["checks"]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda project, shard: shard.unlink(), "shard 2/2 is missing"),
        (lambda project, shard: shutil.rmtree(shard.parent), "no .mwshard file"),
        (lambda project, shard: shutil.copy(shard, shard.with_name("again.mwshard")), "shard 2/2 repeats"),
        (lambda project, shard: record_shards(project, "2/2", candidate="old"), "from a run with another"),
        (lambda project, shard: project.write_spec("# edited", baseline="old"), "from a run with another"),
        (lambda project, shard: record_shards(project, "3/3"), "one of 3, and others are of 2"),
        (lambda project, shard: truncate_file(shard), "damaged"),
    ],
    ids=["missing", "none", "repeated", "other model", "other spec", "other count", "damaged"],
)
def test_incomplete_or_inconsistent_shards_are_rejected(bundles, corrupt, message):
    record_shards(bundles, "1/2", "2/2")
    corrupt(bundles, bundles.path / "shards" / "2-of-2.mwshard")
    run = bundles.run("--mw-shards=shards")
    assert (run.ret, run.verdict) == (4, None)
    assert message in run.stderr.str()


@pytest.mark.parametrize("has_same_logits", [True, False])
def test_shard_from_other_machine_requires_same_fingerprint(bundles, monkeypatch, has_same_logits):
    with monkeypatch.context() as patch:
        patch.setattr("pytest_mailwoman.parsers.bundle.parser.get_runtime_info", lambda: {"cpu": "other"})
        if not has_same_logits:
            patch.setattr(BundleParser, "compute_fingerprint", lambda parser: "other logits")
        record_shards(bundles, "1/1")
    assert bundles.run("--mw-shards=shards").ret == (0 if has_same_logits else 4)


def test_fast_path_mismatch_in_one_shard_discards_all_fast_path_predictions(bundles, monkeypatch):
    record_shards(bundles, "1/2")
    run_inference = BundleParser._run_inference

    def fail_on_fast_path(parser, texts, hints):
        if not parser.settings.reference:
            raise FastPathMismatchError
        return run_inference(parser, texts, hints)

    monkeypatch.setattr(BundleParser, "_run_inference", fail_on_fast_path)
    record_shards(bundles, "2/2")
    verdict = bundles.run("--mw-shards=shards").verdict
    assert verdict["approved"] and 800 < verdict["run"]["inferred"] < 1200
