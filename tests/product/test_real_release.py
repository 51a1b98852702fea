"""The published model and a degraded copy of it, on register addresses from five countries."""

import json

import pytest

from pytest_mailwoman.parsers.models import open_model
from tests.support import real_data
from tests.support.bundles import copy_bundle_with_noise
from tests.support.project import load_spec

pytestmark = pytest.mark.real

FILENAMES_BY_COUNTRY = {
    "DE": "openaddresses-de-golden",
    "NL": "openaddresses-nl-golden",
    "FR": "oa-fr-coord-150",
    "NO": "oa-no-coord-1k",
    "PL": "oa-pl-coord-1k",
}


def test_published_model_against_degraded_copy_and_itself(project):
    published = real_data.require_weights()
    degraded = copy_bundle_with_noise(published, project.path / "degraded", 0.8)
    lines_by_file = [
        real_data.require_data(f"mailwoman-external/{name}.jsonl").read_text(encoding="utf-8").splitlines()
        for name in FILENAMES_BY_COUNTRY.values()
    ]
    project.write_jsonl(
        "rows.jsonl", [json.loads(line) for lines in lines_by_file for line in lines[:: len(lines) // 75]]
    )

    def run_gate(candidate, baseline):
        countries = ", ".join(f"{code}: {{minimum: 0.5}}" for code in FILENAMES_BY_COUNTRY)
        text = f"format: 1\nconfidence: 0.95\ncollection: rows.jsonl\noverall: {{improvement: 0}}\ncountries: {{{countries}}}"
        project.write_spec(text=text, baseline=baseline)
        run = project.run(candidate=candidate)
        return run.ret, run.verdict["verdict"], run.verdict["identical"], run.verdict["run"]["inferred"] > 0

    assert run_gate(published / "model.onnx", degraded) == (0, "pass", False, True)
    assert run_gate(degraded / "model.onnx", published) == (1, "fail", False, False)
    assert run_gate(published, published) == (1, "insufficient_evidence", True, False)


def test_spec_v1_pins_published_model():
    assert (
        load_spec(real_data.REPOSITORY_ROOT / "release_specs/spec-v1.yaml").baseline.sha256
        == open_model(str(real_data.require_weights())).sha256
    )
