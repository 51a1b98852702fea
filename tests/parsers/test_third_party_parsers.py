"""The examples in examples/parsers, and the fairness of a comparison with another parser."""

import json
import shlex

import pytest
import yaml

from pytest_mailwoman.api import load_model
from tests.support import real_data
from tests.support.project import make_addresses

EXAMPLES_DIRECTORY = real_data.REPOSITORY_ROOT / "examples" / "parsers"


def split_streets(project):
    """Split the streets in the labels and the candidate's predictions, but not in the baseline's."""
    rows = make_addresses()
    for row in rows:
        row["components"] |= {"street": row["raw"].split()[1], "street_suffix": "Lane"}
    project.write_jsonl("rows.jsonl", rows)
    project.write_jsonl("new.jsonl", rows)


def test_baseline_with_other_street_convention_blocks_approval(project):
    split_streets(project)
    run = project.run()
    assert (run.ret, run.verdict["verdict"], run.verdict["look"]) == (1, "insufficient_evidence", None)
    run.stdout.fnmatch_lines(["*old.jsonl never splits a street, so it is bound to miss the 200 rows*"])


def test_folded_street_convention_makes_comparison_fair(project):
    split_streets(project)
    project.write_spec(collection="{path: rows.jsonl, street_convention: folded}")
    run = project.run()
    assert (run.ret, run.checks["overall::improvement"]["estimate"]) == (0, 0.2)


def write_example_spec(project, name):
    """Write the example spec `name`, with every 28th of its rows and the local published model as baseline."""
    spec = yaml.safe_load((EXAMPLES_DIRECTORY / name).read_text(encoding="utf-8"))
    lines = (EXAMPLES_DIRECTORY / spec["collection"]["path"]).read_text(encoding="utf-8").splitlines()
    project.write_jsonl("rows.jsonl", map(json.loads, lines[::28]))
    spec["collection"]["path"], spec["baseline"] = "rows.jsonl", str(real_data.require_weights())
    project.write_spec(text=yaml.safe_dump(spec))


@pytest.mark.real
def test_usaddress_is_gated_against_published_model(project):
    write_example_spec(project, "usaddress.yaml")
    run = project.run(candidate="python:pytest_mailwoman.parsers.usaddress:parse")
    assert (run.ret, run.verdict["candidate"]["kind"]) == (0, "callable")
    assert run.checks["task::real_addresses"]["estimate"] > 0.9


@pytest.mark.real
def test_pelias_parser_is_gated_as_command(project, monkeypatch):
    write_example_spec(project, "pelias.yaml")
    node_modules = real_data.require_weights().parent / "node_modules"
    if not (node_modules / "pelias-parser").is_dir():
        real_data.skip_unavailable("pelias-parser is not in node_modules, in the directory that MW_TEST_WEIGHTS names")
    monkeypatch.setenv("NODE_PATH", str(node_modules))
    command = "command:" + shlex.join([real_data.require_program("node"), str(EXAMPLES_DIRECTORY / "record-pelias.js")])
    assert load_model(command).parse("🏠, 12 Main St").components == {"house_number": "12", "street": "Main St"}
    run = project.run(candidate=command)
    assert (run.verdict["candidate"]["kind"], run.verdict["limits"]) == ("command", [])
    assert run.checks["task::real_addresses"]["estimate"] > 0.6
