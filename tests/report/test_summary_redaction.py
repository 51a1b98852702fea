"""`summary.md` is published by CI, so it holds no address."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.labels import parse_components
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.evaluation.check import NO_HOOKS, NO_SECTION
from pytest_mailwoman.gate.plan import load_check_types
from pytest_mailwoman.geocoding.gazetteer_build import build_gazetteer
from pytest_mailwoman.report.redaction import AddressRedactor
from tests.support.geography import TOWNS, make_gazetteer_entries
from tests.support.real_data import REPOSITORY_ROOT

STREET_MARKER = "zq"
"""In the name of every street, group and source, and in no word of a report."""
EXAMPLE_TEXT, PRESET_TEXT = "3 Zqexample Close, Alderton, VT", "4 Zqpreset Close, Alderton, VT"
SPEC = f"""
format: 1
confidence: 0.95
baseline: old.jsonl
collection: rows.jsonl
overall: {{countries: [US], improvement: 0}}
countries: {{US: {{minimum: 0.95, reason: 'Mail to 1 Zqaaab Lane, Alderton, VT was lost.'}}}}
tasks: {{heavy: {{select: {{task: heavy}}, minimum: 0.9}}}}
accepted_losses: {{'country::US': Only ZQAAAC LANE matters}}
metamorphic: {{lowercase: {{minimum: 0.99}}}}
geocoding:
  resolver: places.sqlite
  min_rows: 20
  claims: {{all: {{within_km: 10, minimum: 0.99, max_loss: 0.01}}}}
  relations: {{lowercase: {{minimum: 0.99}}}}
  presets: [{{raw: '{PRESET_TEXT}', country: US, lat: 44, lon: -72}}]
earlier_checks: {{metrics: {{regions: {{data: rows.jsonl, tag: region, floor: 0.99}}}}}}
regressions: examples.yaml
custom: {{minimum: 0.9}}
"""
CONFTEST = """
from pytest_mailwoman.api import Kind, Requirement, share_checks

def raise_error(row, parse):
    raise ValueError(row.raw)

def plan(section, context):
    yield from share_checks("custom::9 Zqcustom Way", section, lambda row, parse: False)
    yield from share_checks("custom::error", section, raise_error)

def pytest_mailwoman_checks():
    return [Kind("custom", plan, Requirement, terminal=lambda result: ["9 Zqcustom Way"])]
"""


def make_row(number, name, town, **fields):
    components = {"house_number": str(number), "street": f"{name} Lane", "locality": town, "region": "VT"}
    lat, lon = TOWNS[town]
    row = {"raw": f"{number} {name} Lane, {town}, VT", "country": "US", "components": components}
    return row | {"lat": lat, "lon": lon, "group": f"{name} group"} | fields


def make_prediction(text, *, has_region=True):
    number, street, town, region = re.fullmatch(r"(\d+) (.*), (.*), (.*)", text).groups()
    components = {"house_number": number, "street": street, "locality": town}
    return {"raw": text, "components": components | ({"region": region} if has_region else {})}


@pytest.fixture
def rows(project):
    """Write a project whose candidate omits the region after the word `Zqword`, and in lower case."""
    names = [f"Zqaa{chr(97 + index // 26)}{chr(97 + index % 26)}" for index in range(100)]
    rows = [make_row(1, name, "Alderton") for name in names[:60]]
    rows += [make_row(1, f"Zqword {name}", "Alderton", source="Zqword Zqaaci Lane") for name in names[60:]]
    rows += [make_row(1, f"Zqheavy {name}", "Birchby", tasks=["heavy"]) for name in names[:40]]
    rows += [make_row(number, "Zqheavy", "Birchby", tasks=["heavy"]) for number in range(1, 41)]
    project.write_jsonl("rows.jsonl", rows)
    texts = [*(row["raw"] for row in rows), EXAMPLE_TEXT, PRESET_TEXT]
    texts += map(str.lower, texts[:-2])
    is_missed = re.compile("zq|Zqword|Zqexample").search
    project.write_jsonl("new.jsonl", [make_prediction(text, has_region=not is_missed(text)) for text in texts])
    project.write_jsonl("old.jsonl", [make_prediction(text, has_region=text != PRESET_TEXT) for text in texts])
    example = {"id": "us-zqexample-close", "raw": EXAMPLE_TEXT, "country": "US", "reason": EXAMPLE_TEXT}
    example["expect"] = {"region": "VT", "street": "Zqabsent Close"}
    Path("examples.yaml").write_text(json.dumps({"format": 1, "examples": [example]}))
    build_gazetteer(make_gazetteer_entries(), project.path / "places.sqlite")
    project.pytester.makeconftest(CONFTEST)
    project.write_spec(text=SPEC)
    return rows


def read_summary_without_addresses():
    summary = Path("mw-report/summary.md").read_text(encoding="utf-8")
    assert [line for line in summary.splitlines() if re.search(f"{STREET_MARKER}|alderton", line.lower())] == []
    return summary.replace("`", "").replace("\\", "")


def test_summary_has_no_address_when_every_check_type_fails(project, rows):
    project.pytester.makepyfile(
        test_own="import pytest\n@pytest.mark.parametrize('text', ['5 Zqtest [A] Way'])\ndef test_own(text): assert 0"
    )
    run = project.run("test_own.py")
    keys = {check_type.key for check_type in load_check_types(NO_HOOKS) if check_type.section is not NO_SECTION}
    assert keys <= {line.partition(":")[0] for line in SPEC.splitlines()} | {"evidence.smoke"}
    not_passed = {id: check for id, check in run.checks.items() if check["outcome"] != "pass"}
    kinds = {"country", "task", "overall", "loss", "inv", "geocode", "earlier", "regression", "custom"}
    assert {id.partition("::")[0] for id in not_passed} >= kinds
    for id in ("task::heavy", "custom::error", "regression::us-zqexample-close"):
        assert "Zq" in not_passed[id]["reason"]
    pytest.LineMatcher(read_summary_without_addresses().splitlines()).fnmatch_lines(
        [
            "> The presets disagree with the aggregate: it falls *, while (omitted) moves 555 km and gets better.",
            "> A test of your own failed in the same run: test_own.py::test_own(omitted). Fix that, and run again.",
            "- Look 1 at the deciding rows*",
            "- FAIL country::US: 77.78% *, needs 95.00%, baseline 100.00%, 180 rows, 141 groups.",
            "  - The spec's reason: Mail to (omitted) was lost.",
            '  - Where the address has the word "(omitted)": region gets no tag',
            "    - 40 rows, all new; the score would be 100.00% if fixed.*",
            "- INSUFFICIENT custom::error.",
            "  - Accepted: Only (omitted) matters",
            "- FINDING regression::us-(omitted). Newly broken.",
        ]
    )


def test_summary_of_stopped_run_has_blockers_without_addresses(project, rows):
    project.write_jsonl("selection.jsonl", [make_row(2, "Zqaaab", "Alderton")])
    shutil.copy(REPOSITORY_ROOT / "examples/configs/smoke-healthy.yaml", "smoke.yaml")
    smoke = "{log: Zqlog.csv, config: smoke.yaml, full_config: smoke.yaml}"
    project.write_spec(f"evidence: {{require_audit: true, smoke: {smoke}}}", text=SPEC, selection="selection.jsonl")
    assert "Zqaaab" in project.run().verdict["limits"][0]
    pytest.LineMatcher(read_summary_without_addresses().splitlines()).fnmatch_lines(
        [
            "> The deciding and selection collections share 1 group, such as that of (omitted). Separate them *",
            "> The run stopped before it showed any score*",
            "- INSUFFICIENT country::US. It did not run.",
            "| INSUFFICIENT | evidence::audit | *",
        ]
    )


@given(st.text("'\"\\\n a,.é[]"))
def test_redact_text_omits_any_quoted_value(value):
    text = f"The spec's rows' `key`'s value {value!r} isn't known."
    assert AddressRedactor([], {}).redact_text(text) == "The spec's rows' `key`'s value (omitted) isn't known."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at /data/old_mill_ln.jsonl:3", "at /data/(omitted).jsonl:3"),
        ("see 12 OLD MILL LN., STOWE, or Old Mill Ln", "see (omitted), or (omitted)"),
        ("see 中山路 and PO Box 77, Ely", "see (omitted) and (omitted)"),
        ("cut at 'Unknown Stree", "cut at (omitted)"),
        ("Run 12 rows [1.00, 2.00] of the old mill", "Run 12 rows [1.00, 2.00] of the old mill"),
    ],
)
def test_redact_text_omits_known_streets_and_addresses(text, expected):
    labels = {
        "12 Old Mill Ln., Stowe": [("street", "Old Mill"), ("street_suffix", "Ln.")],
        "中山路 5": [("street", "中山路")],
        "5 Run": [("street", "Run")],
        "PO Box 77, Ely": [],
    }
    rows = [Row(raw, "US", parse_components(raw, components)) for raw, components in labels.items()]
    assert AddressRedactor(rows, {}).redact_text(text) == expected
