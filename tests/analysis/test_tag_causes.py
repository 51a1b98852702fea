import json

import pytest

from tests.support.project import make_addresses, make_predictions, match_every_nth


def test_task_with_tags_is_explained_only_by_errors_on_those_tags(project):
    predictions = make_predictions(rows := make_addresses(), match_every_nth(2))
    for row, prediction in zip(rows, predictions, strict=True):
        if match_every_nth(4)(row):
            del prediction["components"]["street"]
    project.write_jsonl("new.jsonl", predictions)
    project.write_spec("tasks: {streets: {select: {has: street}, tags: [street], minimum: 0.9}}")
    assert project.run().checks["task::streets"]["estimate"] == pytest.approx(0.75)
    explanations = json.loads((project.path / "mw-report/diagnosis.json").read_bytes())["explanations"]
    for explanation in (item for item in explanations if item["id"] == "task::streets"):
        [cause] = explanation["causes"]
        assert (cause["faults"], cause["score_if_fixed"]) == ([[["missed", "street", ""], 50]], 1)
    assert [item["of"] for item in explanations if item["id"] == "task::streets"] == ["check", "loss"]


def test_component_loss_excludes_labels_that_baseline_also_missed(project):
    rows = make_addresses()
    project.rows(rows, is_candidate_incorrect=lambda row: match_every_nth(5)(row) or match_every_nth(99)(row))
    predictions = make_predictions(rows, match_every_nth(99))
    for row, prediction in zip(rows, predictions, strict=True):
        if match_every_nth(5)(row):
            prediction["components"]["region"] = prediction["components"].pop("postcode")
    project.write_jsonl("new.jsonl", predictions)
    project.run()
    explanations = json.loads((project.path / "mw-report/diagnosis.json").read_bytes())["explanations"]
    [postcode] = [item for item in explanations if item["id"] == "component::postcode"]
    assert len(postcode["rows"]) == 2
