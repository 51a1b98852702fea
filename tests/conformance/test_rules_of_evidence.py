"""Every rule of evidence, applied to every registered check type.

The tests are generic: they query each planned check for its rows and dependencies. A new check type needs only an
entry in `SECTIONS`, and the first test fails until it has one.
"""

import json
import shutil
from pathlib import Path

import pytest

from pytest_mailwoman.evaluation.check import NO_HOOKS, NO_SECTION
from pytest_mailwoman.gate.inputs import RunConfig
from pytest_mailwoman.gate.plan import load_check_types, load_project
from pytest_mailwoman.gate.verification import ApprovalVerifier
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.planning.feasibility import compute_feasibility
from pytest_mailwoman.plugin.hooks import ProjectHooks
from tests.support.custom_check_type import write_custom_check_type
from tests.support.geography import make_baseline_predictions, make_gazetteer_entries, make_town_rows
from tests.support.pipeline import GateRunner
from tests.support.real_data import REPOSITORY_ROOT

THRESHOLDS = "select: SELECT, minimum: 0.7, max_loss: 0.2"
SECTIONS = {
    "exact": f"tasks: {{all: {{{THRESHOLDS}}}}}",
    "evidence": "evidence: {max_candidates: 9}",
    "evidence.smoke": "evidence: {smoke: {log: train_log.csv, config: smoke.yaml, full_config: full.yaml}}",
    "metamorphic": f"metamorphic: {{lowercase: {{{THRESHOLDS}}}}}",
    "geocoding": f"geocoding: {{resolver: places.sqlite, min_rows: 20, claims: {{all: {{within_km: 10, {THRESHOLDS}}}}}, relations: {{lowercase: {{{THRESHOLDS}}}}}}}",
    "earlier_checks": "earlier_checks: {metrics: {towns: {data: towns.jsonl, tag: locality, floor: 0.5}}, tag_drop: {max_loss: 0.5}}",
    "regressions": "regressions: examples.yaml",
    "known_towns": f"known_towns: {{list: towns.txt, {THRESHOLDS}}}",
}
BASE_SPEC = "format: 1\nconfidence: 0.95\nbaseline: old.jsonl\ncollection: rows.jsonl\noverall: {countries: [US], improvement: -0.5}\n"


class Release:
    """A project with a perfect candidate, a baseline with one error, and the spec section of the check type `key`."""

    def __init__(self, project, key):
        self.project, self.key, self.rows = project, key, make_town_rows()
        write_custom_check_type(project)
        build_gazetteer(make_gazetteer_entries(), project.path / "places.sqlite")
        project.write_jsonl("towns.jsonl", self.rows)
        example = {"id": "one", "raw": self.rows[0]["raw"], "country": "US", "expect": {"locality": "Alderton"}}
        (project.path / "examples.yaml").write_text(json.dumps({"format": 1, "examples": [example]}))
        shutil.copy(REPOSITORY_ROOT / "examples/smoke/train_log.csv", project.path)
        shutil.copy(REPOSITORY_ROOT / "examples/configs/smoke-healthy.yaml", project.path / "smoke.yaml")
        shutil.copy(REPOSITORY_ROOT / "examples/configs/newer.yaml", project.path / "full.yaml")
        self.hooks = ProjectHooks(project.pytester.parseconfig())

    def build_gate(self, select="{country: US}", rows=None, empty_model=None):
        self.project.write_spec(text=BASE_SPEC + SECTIONS[self.key].replace("SELECT", select))
        self.project.write_jsonl("rows.jsonl", rows or self.rows)
        for name in ("new.jsonl", "old.jsonl"):
            predictions = [
                {"raw": text, "components": {} if name == empty_model else row["components"]}
                for row in self.rows
                for text in (row["raw"], row["raw"].lower())
            ]
            if name == "old.jsonl" != empty_model:
                predictions[-2:] = [make_baseline_predictions([prediction])[0] for prediction in predictions[-2:]]
            self.project.write_jsonl(name, predictions)
        return GateRunner(RunConfig("spec.yaml", "new.jsonl", cwd=self.project.path), self.hooks)

    def run_gating_checks(self, gate):
        """Return (check, result, slice) for each check of this type that affects the verdict."""
        results, collection = gate.run_checks(), gate.evaluation.collection
        (section,) = (section for section in gate.plan.sections if section.check_type.key == self.key)
        return [
            (check, results[check.id], check.select_slice(collection))
            for check in section.checks
            if check.role != "report"
        ]


@pytest.fixture(params=SECTIONS)
def release(request, project):
    return Release(project, request.param)


def skip_if_empty(results, description):
    if not results:
        pytest.skip(f"the check type has no check {description}")
    return results


def assert_plan_agrees(gate):
    """Assert that `plan` predicts exactly the checks that do not pass, with the same reasons."""
    predicted_blockers = compute_feasibility(gate.plan, gate.evaluation.collection).blockers
    results = gate.run_checks().values()
    assert sorted(predicted_blockers) == sorted(
        f"{result.id}: {result.reason}" for result in results if result.decides and result.outcome != "pass"
    )


def test_sections_cover_every_builtin_check_type():
    assert {check_type.key for check_type in load_check_types(NO_HOOKS)} | {"known_towns"} == SECTIONS.keys()


def test_valid_evidence_passes_with_planned_group_counts(release):
    gate = release.build_gate()
    assert gate.build_verdict().approved
    assert_plan_agrees(gate)
    results = gate.run_checks()
    requirements = compute_feasibility(gate.plan, gate.evaluation.collection).requirements
    planned_counts = [requirement.group_count for requirement in requirements]
    assert planned_counts == [results[requirement.id].groups for requirement in requirements]


def test_selected_country_without_rows_is_insufficient(release):
    gate = release.build_gate("{country: [US, FR]}")
    results = [
        result for _, result, row_slice in release.run_gating_checks(gate) if row_slice and "FR" in row_slice.countries
    ]
    for result in skip_if_empty(results, "that selects by country"):
        assert (result.outcome, "no rows for FR" in result.reason) == ("insufficient_evidence", True)
    assert_plan_agrees(gate)


@pytest.mark.parametrize(("invalid_count", "outcome"), [(5, "pass"), (6, "insufficient_evidence")])
def test_implicit_exclusion_of_over_five_percent_is_insufficient(release, invalid_count, outcome):
    rows = list(release.rows)
    for index, row in enumerate(rows[:invalid_count]):
        rows[index] = row | {"components": row["components"] | {"unit": "Flat 9"}, "lat": 0, "lon": 0}
    gate = release.build_gate(rows=rows)
    results = [
        result
        for _, result, row_slice in release.run_gating_checks(gate)
        if row_slice and row_slice.required_data != "text"
    ]
    for result in skip_if_empty(results, "that needs labels or coordinates"):
        assert result.outcome == outcome
        assert (result.rows, sum(result.set_apart.values())) == (100 - invalid_count, invalid_count)
    assert_plan_agrees(gate)


def test_adversarial_rows_are_counted_as_excluded_and_check_passes(release):
    gate = release.build_gate(rows=[row | {"adversarial": index < 30} for index, row in enumerate(release.rows)])
    results = [result for _, result, row_slice in release.run_gating_checks(gate) if row_slice]
    for result in skip_if_empty(results, "on the collection"):
        assert (result.outcome, result.rows, result.set_apart) == ("pass", 70, {"adversarial": 30})


def test_rows_on_one_street_form_one_group(release):
    rows = [
        row
        | {"raw": row["raw"].replace(row["components"]["street"], "Mill Lane"), "group": str(index)}
        | {"components": row["components"] | {"street": "Mill Lane"}}
        for index, row in enumerate(release.rows)
    ]
    release.rows += rows
    gate = release.build_gate(rows=rows)
    results = [result for check, result, _ in release.run_gating_checks(gate) if check.role == "requirement"]
    assert {result.groups for result in skip_if_empty(results, "on an interval")} == {4}


@pytest.mark.parametrize("empty_model", ["old.jsonl", "new.jsonl"])
def test_comparison_with_empty_predictions_is_insufficient(release, empty_model):
    gate = release.build_gate(empty_model=empty_model)
    results = [result for check, result, _ in release.run_gating_checks(gate) if check.is_difference]
    assert {result.outcome for result in skip_if_empty(results, "that compares")} == {"insufficient_evidence"}


def test_verify_rejects_any_changed_dependency(release):
    gate = release.build_gate()
    verdict = gate.build_verdict()

    def find_blockers():
        project = load_project("spec.yaml", release.project.path, release.hooks)
        return ApprovalVerifier(project, Predictor()).find_blockers(verdict, gate.inputs.candidate)

    assert find_blockers() == []
    dependencies = [path for path in Path().iterdir() if path.name in SECTIONS[release.key]]
    (check_type,) = (check_type for check_type in gate.plan.project.check_types if check_type.key == release.key)
    assert not dependencies or check_type.section is not NO_SECTION
    for path in skip_if_empty(dependencies, "with a file dependency"):
        original = path.read_bytes()
        path.write_bytes(original + b"\n")
        assert [blocker for blocker in find_blockers() if path.name in blocker]
        path.write_bytes(original)
