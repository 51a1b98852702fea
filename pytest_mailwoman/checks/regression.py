"""Check curated examples, one check each. They are not a random sample, so a miss is only a finding.

Examples are read from this plugin's YAML files and from Mailwoman's JSON Lines case files.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field

from pytest_mailwoman.address.labels import parse_components, validate_address_text
from pytest_mailwoman.address.spans import STREET_TAGS, Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.readers import read_json_lines
from pytest_mailwoman.base.text import fold_value
from pytest_mailwoman.base.yaml import Section, YamlDocument, read_yaml
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import Check, Context, Kind
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.parsers.protocol import ParserInput
from pytest_mailwoman.report.errors import format_regression_example
from pytest_mailwoman.report.formatting import truncate_text
from pytest_mailwoman.report.html import render_template
from pytest_mailwoman.report.parses import (
    SerializedParse,
    collect_values_by_tag,
    deserialize_parse,
    format_parse_comparison,
    serialize_parse,
)
from pytest_mailwoman.results.check import CheckOutcome, CheckResult
from pytest_mailwoman.scoring.exact_match import fold_streets, normalize_component_value
from pytest_mailwoman.spec.fields import CheckName, CountryCode, OneOrMore, SpecPath, TagName, to_lowercase
from pytest_mailwoman.spec.model import Spec

ExampleStatus = Literal["pass", "known_fail", "improvement_target"]

REGRESSIONS_KEY = "regressions"
_YAML_SUFFIXES, _CASE_FILE_SUFFIXES = (".yaml", ".yml"), (".jsonl", ".ndjson")
_FIELD_BY_CASE_KEY = {
    "id": "id",
    "input": "raw",
    "country": "country",
    "status": "status",
    "note": "reason",
    "expectComponents": "expect",
    "expectComponentRenderings": "includes",
}
_GEOCODER_ASSERTIONS = {
    **dict.fromkeys(("expectLat", "expectLon", "expectToleranceM"), "the coordinate"),
    "expectTier": "the resolution tier",
    "expectAbstain": "that no coordinate is given",
    "expectPlaceID": "the resolved place's id",
    "expectPlaceName": "the resolved place's name",
    "ablationExpect": "the result of ablation",
}
_METADATA_KEYS = ("source", "addressKind", "addedAt", "bugRef", "defaultCountry", "locale")
_CASE_KEYS = (*_FIELD_BY_CASE_KEY, *_GEOCODER_ASSERTIONS, *_METADATA_KEYS)
_CHANGE_BY_FAILURES = {
    (True, False): "newly_broken",
    (True, True): "still_broken",
    (False, True): "newly_fixed",
    (False, False): "holds",
}
"""Keyed by whether the candidate and the baseline fail the example."""
_MAX_REASON_LENGTH = 300


@dataclass(frozen=True)
class RegressionExample:
    """One curated address, with assertions on its parse."""

    id: str
    raw: str
    country: str
    expect: Mapping[str, Sequence[str]]
    """The complete list of values for each asserted tag. Other tags are unconstrained."""
    absent: Sequence[str] = ()
    status: ExampleStatus = "pass"
    reason: str = ""
    includes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Substrings that must occur in each tag's values."""
    unchecked: Sequence[str] = ()
    """The assertions that cannot be checked against a parse."""

    @property
    def is_checkable(self) -> bool:
        return bool(self.expect or self.absent or self.includes)

    @property
    def expected_parse(self) -> Parse:
        values = {**self.includes, **self.expect}
        return parse_components(self.raw, [(tag, value) for tag in values for value in values[tag]])

    def normalize_parse(self, parse: Parse) -> Parse:
        """Return `parse` with its street parts joined into `street`, unless the example expects separate parts."""
        if STREET_TAGS.intersection(self.expect) <= {"street"}:
            return replace(parse, spans=fold_streets(self.raw, parse.spans))
        return parse

    def extract_normalized_values(self, parse: Parse) -> list[tuple[str, str]]:
        """Return the verbatim (tag, value) pairs, with the street's parts joined unless the example splits them."""
        return self.normalize_parse(parse).values(self.raw)

    def find_mismatched_tags(self, parse: Parse) -> list[str]:
        """Return the tags for which `parse` violates `expect`, `includes` or `absent`."""
        normalize = partial(normalize_component_value, normalised=parse.normalised)
        actual = collect_values_by_tag((tag, normalize(value)) for tag, value in self.extract_normalized_values(parse))
        present_tags = {*actual, *parse.components(self.raw)}
        tags = [
            tag for tag, values in self.expect.items() if sorted(map(normalize, values)) != sorted(actual.get(tag, ()))
        ]
        for tag, values in self.includes.items():
            if not all(normalize(value) in " ".join(actual.get(tag, ())) for value in values):
                tags.append(tag)
        return tags + [tag for tag in self.absent if tag in present_tags]

    def to_yaml_lines(self) -> list[str]:
        """Return the example as an item for the `examples` list of a regressions file."""
        return format_regression_example(
            self.id, self.raw, self.country, self.expect, self.absent, self.status, self.reason
        )


class _ExampleEntry(Section):
    id: CheckName
    raw: Annotated[str, AfterValidator(validate_address_text)]
    country: CountryCode
    expect: dict[TagName, OneOrMore[str]] = {}
    absent: OneOrMore[TagName] = ()
    status: Annotated[ExampleStatus, BeforeValidator(to_lowercase)] = "pass"
    reason: str = ""


class _ExampleFile(Section):
    format: Literal["1"]
    examples: list[_ExampleEntry] = []


class _CaseEntry(_ExampleEntry):
    includes: dict[TagName, OneOrMore[str]] = {}


def read_regression_examples(spec: Spec) -> list[RegressionExample]:
    """Return the examples in all the files and directories that the spec names, sorted by id."""
    examples: dict[str, RegressionExample] = {}
    locations: dict[str, str] = {}
    for source in spec.get_section(REGRESSIONS_KEY) or ():
        if not source.exists():
            raise spec.error(f"{source} does not exist. Paths are relative to the spec.", REGRESSIONS_KEY)
        previous_count = len(examples)
        for path in _find_example_files(source):
            read_file = _read_case_file if path.suffix.lower() in _CASE_FILE_SUFFIXES else _read_yaml_examples
            for line, example in read_file(path):
                if example.id in examples:
                    raise InputError(f"{locations[example.id]} has the id {example.id} too. Rename one.", path, line)
                examples[example.id] = _normalize_assertions(example, path, line)
                locations[example.id] = f"{path}:{line}"
        if len(examples) == previous_count:
            raise spec.error(f"{source} contains no example. Add one, or remove the path.", REGRESSIONS_KEY)
    return [examples[id] for id in sorted(examples)]


def _find_example_files(source: Path) -> list[Path]:
    """Return `[source]` for a file, or the sorted, non-hidden YAML and JSON Lines files under a directory."""
    if not source.is_dir():
        return [source]
    paths = (path for path in source.rglob("[!.]*") if path.suffix.lower() in (*_YAML_SUFFIXES, *_CASE_FILE_SUFFIXES))
    return sorted(paths)


def _read_yaml_examples(path: Path) -> Iterator[tuple[int, RegressionExample]]:
    document = read_yaml(path)
    for index, entry in enumerate(document.validate_as(_ExampleFile).examples):
        yield document.get_line_number("examples", index), RegressionExample(**dict(entry))


def _read_case_file(path: Path) -> Iterator[tuple[int, RegressionExample]]:
    """Yield (line, example) for each of Mailwoman's cases. Geocoder assertions go to `unchecked`."""
    for line, record in read_json_lines(files.read_file_text(path), path):
        if unknown := [key for key in record if key not in _CASE_KEYS]:
            raise InputError(f"unknown key {unknown[0]!r}. {format_suggestion(unknown[0], _CASE_KEYS)}", path, line)
        non_null = {key: value for key, value in record.items() if value is not None}
        fields = {name: non_null[key] for key, name in _FIELD_BY_CASE_KEY.items() if key in non_null}
        case = YamlDocument(path, "", fields, {(): line}).validate_as(_CaseEntry)
        expect = {tag: values for tag, values in case.expect.items() if tag not in case.includes}
        unchecked = dict.fromkeys(assertion for key, assertion in _GEOCODER_ASSERTIONS.items() if key in non_null)
        yield line, replace(RegressionExample(**dict(case)), expect=expect, unchecked=list(unchecked))


def _normalize_assertions(example: RegressionExample, path: Path, line: int) -> RegressionExample:
    """Move empty values to `absent`, and those not in the text to `unchecked`. Reject conflicting or no assertions."""
    absent = [*example.absent, *(tag for tag, values in example.expect.items() if not "".join(values).strip())]
    expect: Mapping[str, Sequence[str]] = {
        tag: values for tag, values in example.expect.items() if "".join(values).strip()
    }
    if conflicts := [tag for tag in absent if tag in expect]:
        raise InputError(f"{example.id} has {conflicts[0]} both expected and absent. Keep one.", path, line)
    if not (example.is_checkable or example.unchecked):
        raise InputError(f"{example.id} asserts nothing. Say which components are expected.", path, line)
    text = fold_value(example.raw)
    unaligned = {tag: value for tag in expect for value in expect[tag] if fold_value(value) not in text}
    return replace(
        example,
        expect={tag: values for tag, values in expect.items() if tag not in unaligned},
        absent=list(dict.fromkeys(absent)),
        unchecked=[*example.unchecked, *(f"{tag} {value!r} (not in the text)" for tag, value in unaligned.items())],
    )


class RegressionDetails(msgspec.Struct):
    change: str
    status: str
    unchecked: list[str]


class RegressionFailureDetails(RegressionDetails):
    """The details of an example that either model misses."""

    raw: str
    country: str
    why: str
    expected: SerializedParse
    absent: list[str]
    baseline: SerializedParse
    candidate: SerializedParse
    missed: list[str]


@dataclass(frozen=True, kw_only=True)
class RegressionCheck(Check):
    example: RegressionExample

    def iter_inputs(self, collection: Collection) -> Iterable[ParserInput]:
        return [ParserInput(self.example.raw, self.example.country)] if self.example.is_checkable else []

    def measure(self, evaluation: Evaluation) -> CheckResult:
        """Return a finding if the candidate fails the example, or insufficient evidence if nothing is checkable."""
        example = self.example
        if not example.is_checkable:
            return self._build_example_result(
                "insufficient_evidence", RegressionDetails("unchecked", example.status, [*example.unchecked])
            )
        (candidate,), (baseline,) = evaluation.predict(list(self.iter_inputs(evaluation.collection)))
        missed = example.find_mismatched_tags(candidate)
        change = _CHANGE_BY_FAILURES[bool(missed), bool(example.find_mismatched_tags(baseline))]
        if change == "holds":
            return self._build_example_result("pass", RegressionDetails(change, example.status, [*example.unchecked]))
        details = RegressionFailureDetails(
            change,
            example.status,
            [*example.unchecked],
            raw=example.raw,
            country=example.country,
            why=truncate_text(example.reason, _MAX_REASON_LENGTH),
            expected=serialize_parse(example.raw, example.expected_parse),
            absent=list(example.absent),
            baseline=serialize_parse(example.raw, baseline),
            candidate=serialize_parse(example.raw, candidate),
            missed=missed,
        )
        return self._build_example_result("finding" if missed else "pass", details)

    def _build_example_result(self, outcome: CheckOutcome, details: RegressionDetails) -> CheckResult:
        """Return a result whose reason describes the change, the example's status and its unchecked assertions."""
        example, change = self.example, details.change
        brief, sentences = change.replace("_", " "), []
        if change not in ("holds", "unchecked"):
            sentences.append(f"{brief.capitalize()}.")
        if example.status != "pass" and change == "newly_broken":
            sentences.append(f"The baseline gets it right, although it is marked {example.status}.")
        elif example.status != "pass" and outcome == "finding":
            sentences.append(f"Its status is {example.status}.")
        elif example.status != "pass" and outcome == "pass" and not example.unchecked:
            sentences.append(f"Its status is {example.status}; make it pass once the candidate is released.")
        if example.unchecked:
            sentences.append(f"A parse cannot check {', '.join(example.unchecked)}.")
        if change == "holds":
            brief = "passed with assertions unchecked" if example.unchecked else "marked as failing now pass"
        is_collapsed = bool(sentences) and change != "newly_broken"
        result = self.build_result(
            outcome, " ".join(sentences), brief=brief if is_collapsed else "", newly_broken=change == "newly_broken"
        )
        return result.with_details(details)


def plan_checks(paths: Sequence[Path], context: Context) -> Iterator[RegressionCheck]:
    for example in read_regression_examples(context.spec):
        yield RegressionCheck(id=f"regression::{example.id}", role="report", example=example)


def format_terminal_lines(result: CheckResult) -> Iterator[str]:
    """Yield a table of the parses. A street part that must be absent is shown separately too."""
    if not (details := result.details_as(RegressionFailureDetails)):
        return
    raw, expected = details.raw, deserialize_parse(details.expected).values(details.raw)
    example = RegressionExample(result.id, raw, details.country, {tag: [value] for tag, value in expected})

    def list_values(serialized: SerializedParse) -> list[tuple[str, str]]:
        values = example.extract_normalized_values(parse := deserialize_parse(serialized))
        forbidden = [pair for pair in parse.values(raw) if pair[0] in details.absent]
        return values + [(tag, value) for tag, value in forbidden if tag not in dict(values)]

    expected += [(tag, "(absent)") for tag in details.absent]
    parses = {"baseline": list_values(details.baseline), "candidate": list_values(details.candidate)}
    unasserted = dict.fromkeys(tag for pairs in parses.values() for tag, _ in pairs if tag not in dict(expected))
    yield repr(raw)
    yield from format_parse_comparison(
        {"expected": [*expected, *((tag, "(any)") for tag in unasserted)], **parses}, details.missed
    )
    if details.why:
        yield details.why


def render_html_section(results: Sequence[CheckResult]) -> str | None:
    """Render the results that have a reason, grouped by `brief`. Return None if there are none."""
    examples_by_brief: dict[str, list[tuple[CheckResult, RegressionFailureDetails | None]]] = {}
    for result in sorted(results, key=lambda result: result.brief):
        if result.reason:
            examples_by_brief.setdefault(result.brief, []).append((result, result.details_as(RegressionFailureDetails)))
    return render_template("checks/regression.html", groups=examples_by_brief) if examples_by_brief else None


def pytest_mailwoman_checks() -> list[Kind]:
    field_info = Field(description="Files or directories of curated examples. A miss is a finding, never a veto.")
    section = Annotated[OneOrMore[SpecPath], field_info]
    return [
        Kind(
            REGRESSIONS_KEY,
            plan_checks,
            section,
            terminal=format_terminal_lines,
            page=render_html_section,
            title="Examples",
        )
    ]
