import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from pytest_mailwoman.parsers.bundle.engine import InferenceEngine
from tests.support.bundles import make_bundle, set_weights
from tests.support.project import DEFAULT_SPEC, make_address, make_addresses, make_predictions, match_every_nth

ROOT = Path(__file__).parents[2]
SELECTION_ROWS = [make_address(number, country) for country in ("US", "NO") for number in range(1001, 2001)]


@pytest.fixture
def write_checkpoints(project):
    """Return a function that records checkpoints on the selection set only. The baseline has a 20% error rate."""
    project.write_jsonl("selection.jsonl", SELECTION_ROWS)
    project.write_spec(selection="selection.jsonl")
    project.write_jsonl("old.jsonl", make_predictions(make_addresses() + SELECTION_ROWS, match_every_nth(5)))

    def write(**error_predicates):
        return [
            str(project.write_jsonl(f"{name}.jsonl", make_predictions(SELECTION_ROWS, is_incorrect)).name)
            for name, is_incorrect in error_predicates.items()
        ]

    return write


@pytest.fixture
def run_select(mw_eval):
    return lambda *arguments: json.loads(mw_eval("select", *arguments, "--spec", "spec.yaml", "--json").out)


def index_checkpoints(result):
    return {Path(checkpoint["name"]).stem: checkpoint for checkpoint in result["checkpoints"]}


def test_select_picks_best_and_eliminates_worse_checkpoints_early(write_checkpoints, run_select):
    result = run_select(*write_checkpoints(poor=match_every_nth(2), best=match_every_nth(20), fair=match_every_nth(10)))
    checkpoints = index_checkpoints(result)
    assert (result["winner"], list(checkpoints)) == ("best.jsonl", ["best", "fair", "poor"])
    assert (checkpoints["best"]["score"], result["baseline"]["score"]) == pytest.approx((0.95, 0.8))
    assert (checkpoints["best"]["groups"], checkpoints["poor"]["groups"]) == (2000, 300)
    assert checkpoints["poor"]["score"] == pytest.approx(0.5, abs=0.06)
    assert checkpoints["poor"]["missed"] and not checkpoints["poor"]["ties_with_winner"]
    assert checkpoints["best"]["chance"] > 0.9 > checkpoints["fair"]["chance"] > checkpoints["poor"]["chance"] == 0


def test_select_prefers_meeting_requirements_to_higher_score(write_checkpoints, run_select, mw_eval):
    names = write_checkpoints(
        unbalanced=match_every_nth(4, "NO"), unbalanced_us=match_every_nth(3, "US"), balanced=match_every_nth(7)
    )
    result = run_select(*names)
    unbalanced = index_checkpoints(result)["unbalanced"]
    assert result["winner"] == "balanced.jsonl"
    assert unbalanced["score"] == pytest.approx(0.875)
    assert unbalanced["worst"] == {"id": "country::NO", "margin": pytest.approx(-0.05)}
    assert unbalanced["chance"] < 0.02
    assert (
        "unbalanced.jsonl scores higher, but misses country::NO" in mw_eval("select", *names, "--spec", "spec.yaml").out
    )


def test_select_reports_when_no_checkpoint_meets_requirements(write_checkpoints, mw_eval):
    output = mw_eval(
        "select", *write_checkpoints(a=match_every_nth(3), b=match_every_nth(4)), "--spec", "spec.yaml"
    ).out
    assert "No checkpoint meets every requirement. b.jsonl has the highest score" in output


def test_select_reports_ties_and_deduplicates_checkpoints(write_checkpoints, run_select):
    def is_incorrect(row):
        return match_every_nth(20)(row) or row["components"]["house_number"] == "1001"

    result = run_select(*write_checkpoints(a=is_incorrect, b=match_every_nth(20), copy=match_every_nth(20)))
    assert len(result["checkpoints"]) == 2 and result["checkpoints"][1]["ties_with_winner"]
    assert result["notes"] == ["copy.jsonl is the same model as b.jsonl, and is ranked once."]


def test_select_prints_confirmation_command_and_records_no_holdout_look(project, write_checkpoints, mw_eval):
    project.write_jsonl("my best.jsonl", make_predictions(make_addresses() + SELECTION_ROWS))
    output = mw_eval(
        "select",
        *write_checkpoints(a=match_every_nth(4)),
        "my best.jsonl",
        "--spec",
        "spec.yaml",
        "--plot",
        "plot.html",
    )
    assert "my best.jsonl" in (project.path / "plot.html").read_text(encoding="utf-8")
    assert not list(project.path.glob("*.looks.jsonl")) and not (project.path / "mw-report").exists()
    program, *arguments = shlex.split(output.out.splitlines()[-1])
    assert (program, arguments) == ("pytest", ["--mw-candidate=my best.jsonl", "--mw-spec=spec.yaml"])
    verdict = project.run(candidate="my best.jsonl").verdict
    assert (verdict["approved"], verdict["look"]["number"]) == (True, 1)


@pytest.mark.parametrize(("selection", "message"), [(None, "has no `selection`"), ("rows.jsonl", "selection")])
def test_select_rejects_holdout_set_as_selection_set(project, mw_eval, selection, message):
    project.write_spec(selection=selection)
    output = mw_eval("select", "new.jsonl", "--spec", "spec.yaml")
    assert output.ret == 4 and message in output.err and not output.out


def test_best_checkpoint_metrics_match_selection_run_without_approximate_predictions(project, run_select, monkeypatch):
    for name in ("older", "newer"):
        shutil.copytree(ROOT / "examples/models" / name, project.path / name)
    project.write_spec(
        baseline="older",
        collection=ROOT / "golden/v1",
        selection=ROOT / "golden/v1/selection",
        metamorphic="{lowercase: {max_loss: 0.5, sample: 50}}",
    )
    predict_approximate = InferenceEngine._predict_approximate

    def predict_corrupted(engine, tuning, jobs):
        """Empty every tenth approximate parse, so that any metric computed from them changes."""
        return [
            prediction._replace(parse=type(prediction.parse)()) if index % 10 == 9 else prediction
            for index, prediction in enumerate(predict_approximate(engine, tuning, jobs))
        ]

    monkeypatch.setattr(InferenceEngine, "_predict_approximate", predict_corrupted)
    result = run_select("older", "newer", "--relations")
    selection_run = project.run("--mw-stage=selection", candidate="newer")
    assert (result["winner"], result["unjudged"]) == ("newer", [])
    assert selection_run.verdict["run"]["inferred"] < 100 < selection_run.verdict["run"]["from_store"]
    assert result["checkpoints"][0]["score"] == pytest.approx(selection_run.checks["overall::improvement"]["candidate"])
    assert result["checkpoints"][0]["chance"] > 0.8
    assert [checkpoint["score_is_estimate"] for checkpoint in result["checkpoints"]] == [False, True]


def test_pass_probability_is_none_for_copy_of_baseline(write_checkpoints, run_select):
    assert run_select(*write_checkpoints(same=match_every_nth(5)))["checkpoints"][0]["chance"] is None


def test_eliminated_checkpoint_misses_no_requirement_through_sampling_noise(project, write_checkpoints, run_select):
    project.write_spec(selection="selection.jsonl", text=DEFAULT_SPEC.replace("0.8", "0.799"))
    baseline = index_checkpoints(run_select(*write_checkpoints(best=match_every_nth(50), same=match_every_nth(5))))[
        "same"
    ]
    assert (baseline["groups"], baseline["missed"]) == (300, [])


def test_select_names_checkpoint_that_fails_during_concurrent_inference(project, write_checkpoints, mw_eval):
    def set_nan_weights(model):
        set_weights(model, locale=np.full((1, 9), np.nan, np.float32))

    for name, edit in (("a", None), ("b", set_nan_weights), ("c", None)):
        make_bundle(project.path / name, {name: "street"}, edit=edit)
    output = mw_eval("select", "a", "b", "c", "--spec", "spec.yaml")
    assert output.ret == 4 and "ERROR: b: model.onnx outputs NaN" in output.err and not output.out


def test_select_calls_callable_only_on_main_thread(project, write_checkpoints, run_select):
    (project.path / "main_thread_only.py").write_text(
        "import threading\n\n"
        "def parse(text):\n"
        "    assert threading.current_thread() is threading.main_thread()\n"
        "    return {}\n"
    )
    make_bundle(project.path / "bundle")
    result = run_select("python:main_thread_only:parse", "bundle", *write_checkpoints(best=match_every_nth(20)))
    assert (result["winner"], len(result["checkpoints"])) == ("best.jsonl", 3)


def test_estimated_score_is_clamped_to_zero(write_checkpoints, run_select):
    scores = [
        index_checkpoints(run_select(*write_checkpoints(best=match_every_nth(step), worst=match_every_nth(1))))[
            "worst"
        ]["score"]
        for step in (7, 9, 11)
    ]
    assert min(scores) == 0 and max(scores) < 0.05
