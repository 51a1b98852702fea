"""A small release project on disk, and a runner that invokes pytest on it as a user would."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_mailwoman.gate.plan import load_project

DEFAULT_SPEC = """
format: 1
name: demo
version: v1
confidence: 0.95
baseline: old.jsonl
collection: rows.jsonl
overall: {countries: [US, NO], improvement: 0}
countries:
  US: {minimum: 0.8}
  NO: {minimum: 0.8}
"""


def make_street_name(number):
    """Return a street name that no other `number` gives, such as `Millbc Lane` for 12."""
    return f"Mill{str(number).translate(str.maketrans('0123456789', 'abcdefghij'))} Lane"


def make_address(number, country="US", *, street=None, **fields):
    """Return a labelled row. Each `number` gives a separate group, on a street of its own unless `street` is given."""
    town, postcode = {"US": ("Stowe", "05672"), "NO": ("Bergen", "5003")}.get(country, (f"Ville{country}", "1000"))
    street = street or make_street_name(number)
    components = {"house_number": str(number), "street": street, "locality": town, "postcode": postcode}
    return {
        "raw": f"{number} {street}, {town} {postcode}",
        "country": country,
        "components": components,
        "group": f"{country}-house-{number}",
    } | fields


def make_addresses(rows_per_country=100, countries=("US", "NO")):
    return [make_address(number, country) for country in countries for number in range(1, rows_per_country + 1)]


def make_predictions(rows, is_incorrect=lambda row: False):
    """Return the labels as recorded predictions, without the postcode where `is_incorrect(row)`."""
    return [
        {
            "raw": row["raw"],
            "components": {
                tag: value for tag, value in row["components"].items() if tag != "postcode" or not is_incorrect(row)
            },
        }
        for row in rows
    ]


def match_every_nth(nth, country=None):
    """Return a predicate for rows whose house number is a multiple of `nth`, optionally only in `country`."""
    return lambda row: int(row["components"]["house_number"]) % nth == 0 and country in (None, row["country"])


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


@dataclass
class PytestRun:
    ret: int
    stdout: pytest.LineMatcher
    stderr: pytest.LineMatcher
    verdict: dict | None
    junit_path: Path

    @property
    def checks(self):
        return {check["id"]: check for check in self.verdict["checks"]}

    @property
    def junit_outcomes(self):
        """By test name: `passed`, or the tag and message of the JUnit result element."""
        return {
            case.get("name"): next(
                (f"{child.tag}: {child.get('message')}" for child in case if child.tag != "system-out"), "passed"
            )
            for case in ElementTree.parse(self.junit_path).iter("testcase")
        }


class ReleaseProject:
    """A project with rows.jsonl, a perfect new.jsonl, a worse old.jsonl, and a spec.yaml that new.jsonl passes."""

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path
        self.candidate = "new.jsonl"
        self.rows(make_addresses())
        self.write_spec()

    def rows(self, rows, is_candidate_incorrect=lambda row: False, is_baseline_incorrect=match_every_nth(5)):  # noqa: B008
        """Write `rows` and both models' predictions, which are incorrect where their predicates are true."""
        self.write_jsonl("rows.jsonl", rows)
        self.write_jsonl("new.jsonl", make_predictions(rows, is_candidate_incorrect))
        self.write_jsonl("old.jsonl", make_predictions(rows, is_baseline_incorrect))

    def write_jsonl(self, name, records):
        return write_jsonl(self.path / name, records)

    def write_spec(self, extra_yaml="", *, text=DEFAULT_SPEC, **overrides):
        """Write `text` and `extra_yaml` to spec.yaml. A keyword overrides a one-line key, and None removes it."""
        lines = [line for line in textwrap.dedent(text).splitlines() if line.partition(":")[0] not in overrides]
        lines += [f"{key}: {value}" for key, value in overrides.items() if value is not None]
        lines.append(textwrap.dedent(extra_yaml))
        (self.path / "spec.yaml").write_text("\n".join(lines).lstrip(), encoding="utf-8")

    def run(self, *arguments, candidate=None, spec="spec.yaml", subprocess=False):
        junit_path = self.path / "junit.xml"
        runner = self.pytester.runpytest_subprocess if subprocess else self.pytester.runpytest_inprocess
        options = [f"--mw-candidate={candidate or self.candidate}", f"--mw-spec={spec}", f"--junitxml={junit_path}"]
        # Old releases of rerunfailures leave a busy thread after an xdist run.
        disabled_plugins = ["hypothesispytest", *["rerunfailures"] * ("--reruns" not in arguments)]
        result = runner(*options, *(f"-pno:{plugin}" for plugin in disabled_plugins), *map(str, arguments))
        verdict_path = self.path / "mw-report" / "verdict.json"
        verdict = json.loads(verdict_path.read_text(encoding="utf-8")) if verdict_path.exists() else None
        return PytestRun(result.ret, result.stdout, result.stderr, verdict, junit_path)


def load_spec(name):
    return load_project(name).spec
