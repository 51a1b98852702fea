"""The documentation's commands succeed and print the documented output, and its specs load."""

import json
import re
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path

import jsonschema
import pytest
import yaml

from pytest_mailwoman.base.yaml import read_yaml
from pytest_mailwoman.cli.project import build_json_schema
from pytest_mailwoman.evaluation.check import NO_HOOKS
from pytest_mailwoman.gate.plan import build_spec_model, load_check_types
from tests.support.project import load_spec
from tests.support.real_data import REPOSITORY_ROOT

Spec = build_spec_model(load_check_types(NO_HOOKS))
NUMBER_PATTERN = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.\d+)?")
OPTION_PATTERN = re.compile(r"--[a-z][a-z-]*")
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def read_console_steps(page):
    """Return each command in the page's `console` blocks, with its documented lines of output."""
    steps = []
    for block in read_code_blocks(page, "console"):
        for line in block.replace("\\\n", "").splitlines():
            if line.startswith("$ "):
                steps.append((line[2:], []))
            else:
                steps[-1][1].append(line)
    return steps


def read_commands(page):
    return [command for command, _ in read_console_steps(page)]


def is_same_line(expected, actual):
    """Compare two lines. A score may differ by 1 or by 3%, because another CPU parses a few rows differently."""
    words = [NUMBER_PATTERN.sub("#", line).split() for line in (expected, actual)]
    numbers = [
        [float(number.replace(",", "")) for number in NUMBER_PATTERN.findall(line)] for line in (expected, actual)
    ]
    if words[0] != words[1]:
        return False
    tolerance = {"abs": 1, "rel": 0.03} if re.search("%|rows:|findings", expected) else {"abs": 0.011}
    return numbers[0] == pytest.approx(numbers[1], **tolerance)


def find_missing_lines(expected, output):
    """Return the `expected` lines that `output` lacks, in that order. `...` marks omitted lines."""
    remaining = iter(output.splitlines())
    return [line for line in expected if line != "..." and not any(is_same_line(line, actual) for actual in remaining)]


@pytest.fixture
def run_command(pytester, mw_eval, cache_directory, monkeypatch):
    """Return a function that runs a command in a new project, asserts success and returns the output."""
    monkeypatch.setenv("MW_CACHE_DIR", str(cache_directory))
    assert mw_eval("init").ret == 0

    def execute_command(command):
        program, *arguments = shlex.split(command)
        if program == "pytest":
            result = pytester.runpytest_inprocess(*arguments)
            assert result.ret == 0, command
            return result.stdout.str()
        if program == "mw-eval" and not {">", "|"} & set(arguments):
            result = mw_eval(*arguments)
            assert result.ret == 0, (command, result)
            return result.out
        return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout

    return execute_command


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("page", [page for page in PAGES if read_commands(page)], ids=lambda page: page.stem)
def test_console_commands_succeed_and_print_documented_output(page, run_command):
    saved_files = re.findall(r"Save it as `(.+?)`:\n\n```yaml\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for name, text in saved_files:
        Path(name).write_text(text, encoding="utf-8")
    for command, expected in read_console_steps(page):
        output = run_command(command)
        assert find_missing_lines(expected, output) == [], output


def test_readme_shows_output_of_first_command(run_command):
    readme = REPOSITORY_ROOT / "README.md"
    output = run_command(read_code_blocks(readme, "sh")[0].partition("/uv run ")[2])
    assert find_missing_lines(read_code_blocks(readme, "text")[0].splitlines(), output) == [], output


@pytest.mark.parametrize(
    ("actual", "missing"),
    [
        ("a 1,000\nother\nPASS   94.31%", []),
        ("a 1,000\nFAIL 94.20%", ["PASS 94.20%"]),
        ("a 1,000\nPASS 84.20%", ["PASS 94.20%"]),
        ("PASS 94.20%\na 1,000", ["PASS 94.20%"]),
        ("a 1,001", ["a 1,000", "PASS 94.20%"]),
    ],
)
def test_find_missing_lines_tolerates_only_small_score_differences(actual, missing):
    assert find_missing_lines(["a 1,000", "...", "PASS 94.20%"], actual) == missing


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page, "yaml")], ids=lambda page: page.stem)
def test_documented_specs_load(page, tmp_path):
    for block in read_code_blocks(page, "yaml"):
        keys = set(yaml.load(block, yaml.BaseLoader))
        if keys <= set(Spec.model_fields) or ("format" in keys and "examples" not in keys):
            (tmp_path / "spec.yaml").write_text("format: 1\n" * ("format" not in keys) + block, encoding="utf-8")
            assert load_spec(tmp_path / "spec.yaml").model_fields_set >= keys


def test_documented_shell_options_exist(pytester, mw_eval):
    lines = [
        line
        for page in PAGES
        for block in read_code_blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]
    options_by_command = defaultdict(set)
    for line in lines:
        if command := re.match(r"mw-eval ((?:collection |gazetteer )?\w+)|pytest ", line):
            options_by_command[command[1]].update(OPTION_PATTERN.findall(line))
    assert len(options_by_command) > 10
    for command, options in options_by_command.items():
        if command:
            text = mw_eval(*command.split(), "--help").out
        else:
            text = pytester.runpytest_inprocess("--help").stdout.str()
        assert options - set(OPTION_PATTERN.findall(text)) == set(), command


def test_reference_lists_every_option_key_and_command(pytester, mw_eval):
    options = (REPOSITORY_ROOT / "docs/reference/options.md").read_text(encoding="utf-8")
    flags = set(re.findall(r"--mw-[a-z-]*[a-z]", pytester.runpytest_inprocess("--help").stdout.str()))
    names = re.findall(r"^  (\w+) ", mw_eval("--help").out.partition("Commands:")[2], re.MULTILINE)
    assert len(flags) > 5 and len(names) > 5
    assert [name for name in (*flags, *names) if f"`{name}" not in options] == []
    spec = (REPOSITORY_ROOT / "docs/reference/spec.md").read_text(encoding="utf-8")
    assert [key for key in Spec.model_fields if f"`{key}`" not in spec] == []


@pytest.mark.parametrize("recipe", sorted((REPOSITORY_ROOT / "examples/ci").iterdir()), ids=lambda path: path.name)
def test_ci_page_names_recipes_and_matches_their_commands(recipe):
    page = REPOSITORY_ROOT / "docs/how-to/run-in-ci.md"
    text = recipe.read_text(encoding="utf-8")
    assert f"examples/ci/{recipe.name}" in page.read_text(encoding="utf-8")
    substituted = text.replace('"$CANDIDATE"', "examples/models/newer").replace('"$SPEC"', "example.yaml")
    assert all(command in substituted for command in read_commands(page))


def test_packaged_schema_is_current_and_accepts_packaged_specs():
    schema = json.loads((REPOSITORY_ROOT / "release_specs/spec.schema.json").read_text(encoding="utf-8"))
    assert schema["properties"].keys() == build_json_schema("spec")["properties"].keys()
    assert {name: set(definition.get("properties", ())) for name, definition in schema["$defs"].items()} == {
        name: set(definition.get("properties", ())) for name, definition in build_json_schema("spec")["$defs"].items()
    }

    def coerce_yaml_scalars(value):
        if isinstance(value, dict):
            return {key: coerce_yaml_scalars(item) for key, item in value.items()}
        if isinstance(value, list):
            return [coerce_yaml_scalars(item) for item in value]
        return json.loads(value) if re.fullmatch(r"true|false|-?\d{1,4}(\.\d+)?", str(value)) else value

    for path in (REPOSITORY_ROOT / "release_specs").glob("*.yaml"):
        jsonschema.validate(coerce_yaml_scalars(read_yaml(path).value), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"format": 1, "countries": {"US": {"minumum": 0.8}}}, schema)


def test_verdict_and_manifest_match_schemas(project):
    jsonschema.validate(project.run().verdict, build_json_schema("verdict"))
    jsonschema.validate(
        json.loads((REPOSITORY_ROOT / "golden/v1/manifest.json").read_bytes()), build_json_schema("manifest")
    )
