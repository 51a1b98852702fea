"""The check that reruns a sample with overflowing int8 multiplication. The CPU and its overflow are simulated."""

import pytest
from onnx import helper

from pytest_mailwoman.parsers.bundle import parser
from pytest_mailwoman.parsers.bundle.decoder import OutputTensors
from pytest_mailwoman.parsers.bundle.graph import OnnxSession, load_graph
from tests.support.bundles import make_bundle

WORDS = {"Mill": "street", "Lane": "street", "Stowe": "locality"}
NOTE = "*overflows, and changes {} of the candidate's and {} of the baseline's parses in a sample of 500 rows*"


def make_quantize_edit(name):
    return lambda model: model.graph.node.append(
        helper.make_node("DynamicQuantizeLinear", ["table"], [name, "scale", "zero"])
    )


@pytest.fixture
def run_with_overflow(bundles, monkeypatch):
    """Return a function that runs the gate on a fake CPU where int8 overflow zeroes the named models' logits."""
    original_init = OnnxSession.__init__

    def initialize_session(session, model, weights, *, exact_matmul):
        original_init(session, model, weights, exact_matmul=exact_matmul)
        if not exact_matmul and b"overflows" in model:
            original_run = session.run
            session.run = lambda inputs: OutputTensors(*(0 * tensor for tensor in original_run(inputs)))

    def run_gate(*overflowing, cpu="x86_64 avx2"):
        monkeypatch.setattr(parser, "_describe_cpu", lambda: cpu)
        for name, words in (("old", WORDS), ("new", WORDS | {"Alder": "street"})):
            edit = make_quantize_edit("overflows" if name in overflowing else "exact")
            make_bundle(bundles.path / name, words, vocabulary=["Alder"], edit=edit)
        return bundles.run()

    monkeypatch.setattr(OnnxSession, "__init__", initialize_session)
    monkeypatch.setattr("pytest_mailwoman.parsers.bundle.engine.load_graph", load_graph.__wrapped__)
    return run_gate


def test_candidate_with_more_overflow_is_finding_and_approval_verifies(run_with_overflow, mw_eval):
    run = run_with_overflow("new")
    assert (run.ret, run.checks["runtime::overflow"]["outcome"]) == (0, "finding")
    run.stdout.fnmatch_lines(["*runtime::overflow*keeps clearly fewer of its parses*", NOTE.format(500, 0)])
    assert "runtime::overflow" in (run.junit_path.parent / "mw-report" / "report.html").read_text(encoding="utf-8")
    assert mw_eval("verify", "mw-report", "--candidate", "new", "--spec", "spec.yaml").ret == 0


def test_equal_overflow_only_adds_note(run_with_overflow):
    run = run_with_overflow("new", "old")
    assert "runtime::overflow" not in run.checks
    run.stdout.fnmatch_lines([NOTE.format(500, 500)])


@pytest.mark.parametrize("cpu", ["x86_64 avx2 avx_vnni", "aarch64 asimddp"])
def test_overflow_check_is_skipped_on_cpu_without_overflow(run_with_overflow, cpu):
    assert all("ledger" in note for note in run_with_overflow("new", cpu=cpu).verdict["run"]["notes"])
