import json
import shutil

import numpy as np
import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.evaluation.check import run_check
from pytest_mailwoman.gate.inputs import RunConfig
from tests.support.bundles import DEFAULT_WORD_TAGS, make_bundle, set_weights
from tests.support.pipeline import GateRunner
from tests.support.project import make_address, make_addresses, make_predictions, match_every_nth
from tests.support.real_data import REPOSITORY_ROOT, require_data, require_weights

INSUFFICIENT = "insufficient_evidence"
GATE_CONTENT = {"label": "v1", "$comment": "text", "floors": {"$why": "text", "postcodes": 90}}
POSTCODE_SECTION = "gate: gate.json, metrics: {postcodes: {data: rows.jsonl, tag: postcode}}"


@pytest.fixture
def make_runner(project):
    def build_runner(section, candidate="new.jsonl", content=GATE_CONTENT, **overrides):
        text = content if isinstance(content, str) else json.dumps(content)
        (project.path / "gate.json").write_text(text)
        project.write_spec(f"earlier_checks: {{{section}}}", **overrides)
        return GateRunner(RunConfig("spec.yaml", candidate, cwd=project.path))

    return build_runner


def run_legacy_checks(runner):
    results = runner.run_checks([check.id for check in runner.plan.checks if check.id.startswith("earlier::")])
    return {id.removeprefix("earlier::"): result for id, result in results.items()}


def compute_verdict(runner):
    return runner.build_verdict().verdict


def make_gate_content(**thresholds):
    return {"floors": thresholds}


def test_missed_floor_fails_release_that_meets_every_requirement(project, make_runner):
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(50))
    assert compute_verdict(make_runner(POSTCODE_SECTION)) == "pass"
    make_runner(POSTCODE_SECTION, content=make_gate_content(postcodes=99))
    assert "`earlier_checks.gate` was changed" in project.run().verdict["limits"][0]
    project.write_spec(text=(project.path / "spec.yaml").read_text(), version="v2")
    run = project.run()
    check = run.checks["earlier::postcodes"]
    assert (run.verdict["verdict"], check["role"], check["threshold"]) == ("fail", "condition", 0.99)
    assert (check["estimate"], check["baseline"]) == pytest.approx((2 * 196 / 396, 2 * 160 / 360))
    assert check["details"]["status"] == "retained"
    assert check["details"]["data"][0]["sha256"] == run.verdict["collection"]["sha256"]
    assert run.junit_outcomes["test_earlier[postcodes]"].startswith("failure: FAIL earlier::postcodes")


def test_legacy_dataset_scores_rows_unchanged(project, make_runner):
    """Duplicates and unaligned labels count. An incorrect value is a false positive and a false negative."""
    unaligned_row = {"raw": "Åbo", "country": "FI", "components": {"locality": "Turku"}}
    project.write_jsonl("old-set.jsonl", [make_address(1)] * 3 + [unaligned_row])
    prediction = {"raw": "Åbo", "components": {"locality": "Åbo"}}
    for name in ("new.jsonl", "old.jsonl"):
        project.write_jsonl(name, [*make_predictions(make_addresses()), prediction])
    metrics = {"equal": ("locality", 0.75), "all": ("micro", 0.93), "lowest": ("[postcode, locality]", 0.76)}
    section = ", ".join(
        f"{name}: {{data: old-set.jsonl, tag: {tag}, floor: {floor}}}" for name, (tag, floor) in metrics.items()
    )
    runner = make_runner(f"metrics: {{{section}}}")
    outcomes = {name: (result.estimate, result.outcome) for name, result in run_legacy_checks(runner).items()}
    assert outcomes == {"equal": (0.75, "pass"), "all": (24 / 26, "fail"), "lowest": (0.75, "fail")}
    assert "Åbo" in {parser_input.text for parser_input in runner.plan.iter_inputs(runner.evaluation.collection)}


@pytest.mark.parametrize(("convention", "f1"), [("folded", 1), ("split", 0)])
def test_legacy_dataset_joins_streets_only_if_folded(project, make_runner, convention, f1):
    project.rows([make_address(1)])
    project.write_jsonl(
        "new.jsonl", [{"raw": make_address(1)["raw"], "components": {"street": "MILLB", "street_suffix": "Lane"}}]
    )
    source = f"{{path: rows.jsonl, street_convention: {convention}}}"
    assert (
        run_legacy_checks(make_runner(f"metrics: {{s: {{data: {source}, tag: street, floor: 0.5}}}}"))["s"].estimate
        == f1
    )


@pytest.mark.parametrize(("floor", "threshold"), [("95%", 0.95), (0.5, 0.9)])
def test_spec_can_raise_floor_but_not_lower_it(make_runner, floor, threshold):
    section = POSTCODE_SECTION.replace("tag:", f"floor: {floor}, tag:")
    assert run_legacy_checks(make_runner(section))["postcodes"].threshold == threshold


@pytest.mark.parametrize(
    ("section", "expected_reason"),
    [
        ("gate: gate.json", "the spec maps no data to postcodes"),
        (POSTCODE_SECTION.replace("rows.jsonl", "gone.jsonl"), "there are no rows at"),
        (POSTCODE_SECTION.replace("tag: postcode", "tag: [postcode, cedex]"), "is labelled for cedex"),
    ],
)
def test_unmeasurable_retained_check_is_insufficient_evidence(make_runner, section, expected_reason):
    runner = make_runner(section)
    reason = run_legacy_checks(runner)["postcodes"].reason
    assert "not measurable" in reason
    assert expected_reason in reason
    assert compute_verdict(runner) == INSUFFICIENT


@pytest.mark.parametrize(
    ("record", "details"),
    [
        ("status: replaced, replaced_by: 'country::US'", ("replaced", ["country::US"], "")),
        ("status: Retired, reason: no data", ("retired", [], "no data")),
    ],
)
@pytest.mark.parametrize(("section", "outcome"), [(POSTCODE_SECTION, "finding"), ("gate: gate.json", INSUFFICIENT)])
def test_replaced_or_retired_check_is_only_reported(project, make_runner, record, details, section, outcome):
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(50))
    runner = make_runner(f"{section}, migration: {{postcodes: {{{record}}}}}", content=make_gate_content(postcodes=100))
    result = run_legacy_checks(runner)["postcodes"]
    assert (result.role, result.outcome) == ("report", outcome)
    assert tuple(result.details[key] for key in ("status", "replaced_by", "reason")) == details
    assert compute_verdict(runner) == "pass"


@pytest.mark.parametrize("id", ["overall::improvement", "inv::lowercase"])
def test_check_is_retained_until_replacement_has_threshold(make_runner, id):
    section = (
        f"{POSTCODE_SECTION}, migration: {{postcodes: {{status: replaced, replaced_by: ['country::US', '{id}']}}}}"
    )
    runner = make_runner(section, overall="{countries: US}", metamorphic="{lowercase: {}}")
    [check] = [check for check in runner.plan.checks if check.id == "earlier::postcodes"]
    assert (check.role, check.migration.status) == ("condition", "retained")
    assert id in check.migration.reason


@pytest.mark.parametrize(("max_loss", "outcome"), [("25%", "pass"), ("24.9%", "fail")])
@pytest.mark.parametrize("source", ["", "data: rows.jsonl"])
def test_tag_drop_fails_above_max_loss(project, make_runner, max_loss, outcome, source):
    project.rows(make_addresses(), lambda row: int(row["components"]["house_number"]) <= 40, lambda row: False)
    result = run_legacy_checks(make_runner(f"tag_drop: {{max_loss: {max_loss}, {source}}}"))["tag_drop"]
    assert (result.outcome, result.estimate, result.details["worst"]) == (outcome, -0.25, "postcode")


class TestInt8Gap:
    SECTION = "gate: gate.json, metrics: {towns: {data: rows.jsonl, tag: locality}}"
    GATE_WITH_MAX_GAP = make_gate_content(towns=10) | {"int8_vs_fp32_max_delta_pp": 1.5}

    @pytest.fixture(autouse=True)
    def exports(self, project):
        def quantize_weights(model):
            set_weights(model, packed=np.zeros((2, 2), np.int8))

        make_bundle(project.path / "int8", edit=quantize_weights)
        shutil.copy(make_bundle(project.path / "fp32") / "model.onnx", project.path / "bare.onnx")
        make_bundle(project.path / "better", DEFAULT_WORD_TAGS | {"Bergen": "locality"})

    @pytest.mark.parametrize(
        ("candidate", "extra_keys", "outcome", "expected_reason"),
        [
            ("int8", "fp32: fp32", "pass", ""),
            ("int8", "fp32: bare.onnx", "pass", ""),
            ("int8", "fp32: better", "fail", "differ by over 1.5 points on towns"),
            ("int8", "fp32: better, max_int8_gap: 1", "fail", "over 1.5 points"),
            ("int8", "", INSUFFICIENT, "names no fp32 export"),
            ("int8", "fp32: gone.onnx", INSUFFICIENT, "no such file"),
            ("int8", "fp32: int8", INSUFFICIENT, "int8 is not an fp32 graph"),
            ("fp32", "fp32: fp32", INSUFFICIENT, "the candidate is not an int8 graph"),
            ("new.jsonl", "fp32: fp32", INSUFFICIENT, "the candidate is not an int8 graph"),
        ],
    )
    def test_int8_gap_reads_precision_from_both_graphs(
        self, make_runner, candidate, extra_keys, outcome, expected_reason
    ):
        result = run_legacy_checks(make_runner(f"{self.SECTION}, {extra_keys}", candidate, self.GATE_WITH_MAX_GAP))[
            "int8_gap"
        ]
        assert result.outcome == outcome
        assert expected_reason in result.reason

    @pytest.mark.parametrize(
        ("record", "outcome"), [("retained", INSUFFICIENT), ("{status: retired, reason: x}", "pass")]
    )
    def test_int8_gap_requires_every_retained_floor(self, make_runner, record, outcome):
        section = f"{self.SECTION}, fp32: fp32, migration: {{arena: {record}}}"
        assert (
            run_legacy_checks(
                make_runner(section, "int8", self.GATE_WITH_MAX_GAP | make_gate_content(towns=10, arena=50))
            )["int8_gap"].outcome
            == outcome
        )


@pytest.mark.parametrize(
    ("section", "content", "message"),
    [
        ("", GATE_CONTENT, "defines no check"),
        (POSTCODE_SECTION.replace("postcodes", "postcode"), GATE_CONTENT, "has no floor.*Did you mean 'postcodes'"),
        (f"{POSTCODE_SECTION}, fp32: model.onnx", GATE_CONTENT, "`fp32` is set without a maximum gap"),
        (
            f"{POSTCODE_SECTION}, migration: {{postcode: retained}}",
            GATE_CONTENT,
            r"spec.yaml:\d+: no legacy check is named",
        ),
        (f"{POSTCODE_SECTION}, migration: {{postcodes: retired}}", GATE_CONTENT, "needs a `reason`"),
        (f"{POSTCODE_SECTION}, migration: {{postcodes: replaced}}", GATE_CONTENT, "require each other"),
        (
            f"{POSTCODE_SECTION}, migration: {{postcodes: {{status: replaced, replaced_by: 'country::FR'}}}}",
            GATE_CONTENT,
            "no requirement 'country::FR'",
        ),
        (POSTCODE_SECTION, make_gate_content(postcodes=0.9), "floors are in percent"),
        (POSTCODE_SECTION, make_gate_content(), "gate.json: floors: .*at least 1 item"),
        (POSTCODE_SECTION, make_gate_content(postcodes=None), "floors.postcodes: should be a valid number"),
        (POSTCODE_SECTION, GATE_CONTENT | {"max_latency": 5}, "unknown key 'max_latency'"),
        (POSTCODE_SECTION, '{"floors": {"postcodes": 99, "postcodes": 9}}', "duplicate key 'postcodes'"),
        (POSTCODE_SECTION, "floors: 1", "gate file is not valid JSON"),
    ],
)
def test_plan_checks_rejects_invalid_section_or_gate_file(make_runner, section, content, message):
    with pytest.raises(InputError, match=message):
        make_runner(section, content=content)


PUBLISHED_F1 = {
    "us.micro": 88.1, "us.postcode": 97.2, "us.locality": 88.4, "us.region": 92.9, "us.street": 75.1,
    "fr.postcode": 99.8, "fr.house_number": 98.8, "fr.region": 82.6, "fr.cedex_real": 98.8,
    "us.street_prefix": 98.0, "us.street_suffix": 100, "us.unit_real": 97.0, "us.po_box_real": 97.3,
    "us.intersection_real": 100, "us.country_homograph_f1": 83.3,
}  # fmt: skip


@pytest.mark.real
def test_published_model_reproduces_published_gate_metrics(tmp_path):
    data_names = {
        "v9.0.0-base.json": "mailwoman-gate/v9.0.0-base.json",
        "data/eval/golden/v0.1.3": "mailwoman-golden",
        "data/eval/external": "mailwoman-external",
    }
    for relative_path, name in data_names.items():
        (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / relative_path).symlink_to(require_data(name))
    shutil.copy(REPOSITORY_ROOT / "examples" / "earlier-checks.yaml", tmp_path)
    runner = GateRunner(RunConfig("earlier-checks.yaml", str(require_weights()), str(require_weights()), cwd=tmp_path))
    checks = [check for check in runner.plan.checks if check.id.startswith("earlier::")]
    results = {
        check.id.removeprefix("earlier::"): run_check(check, runner.evaluation, runner.plan.threshold_test)
        for check in checks
    }
    passed = {name: 100 * result.estimate for name, result in results.items() if result.outcome == "pass"}
    assert passed == pytest.approx(PUBLISHED_F1, abs=0.3)
    assert {name for name, result in results.items() if "not measurable" in result.reason} == {
        *("de.native_locality", "arena.perturb", "fr.bare_street_intact", "int8_gap")
    }
