"""Implement `--mw-focus`: measure both models on one slice, such as the rows that resemble an example."""

import math
import re
from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
import yaml

from pytest_mailwoman.address.normalization import tokenize_text
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.yaml import YamlDocument
from pytest_mailwoman.checks.regression import RegressionExample, read_regression_examples
from pytest_mailwoman.collection.features import SINGLE_VALUED_FEATURES, compute_tag_order
from pytest_mailwoman.collection.rows import Collection, count_rows_and_groups
from pytest_mailwoman.collection.slicing import Slice, select_slice
from pytest_mailwoman.evaluation.check import NO_SECTION, Check, Context, Kind, Measurement
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.report.formatting import format_selector
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.spec.selector import Selector

_FOCUS_OPTION = Path("--mw-focus")
_MIN_SLICE_GROUPS = 30
_MAX_LOSSES_SHOWN = 5


class FocusDetails(msgspec.Struct):
    select: dict[str, list[Any]]
    wins: int
    losses: int
    lost: list[str]
    yaml: str


@dataclass(frozen=True, kw_only=True)
class FocusCheck(Check):
    task_name: str
    selectors: Sequence[Selector]
    """Narrowest first. The choice among them never depends on the predictions."""

    def select_slice(self, collection: Collection) -> Slice:
        return select_slice(collection, self._choose_selector(collection))

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        if len(self.select_slice(collection).row_indices):
            return super().find_unmet_precondition(collection)
        selector = format_selector(self._choose_selector(collection).given())
        return f"No row matches {selector}. Add some, or give a wider selector."

    def measure(self, evaluation: Evaluation) -> Measurement:
        selector = self._choose_selector(evaluation.collection)
        outcomes = evaluation.score_slice(selector, self.tags)
        if not self.is_difference:
            return Measurement(outcomes)
        lost_rows = outcomes[outcomes.difference < 0].rows
        details = FocusDetails(
            select=selector.given(),
            wins=int((outcomes.difference > 0).sum()),
            losses=len(lost_rows),
            lost=[row.raw for row in lost_rows[:_MAX_LOSSES_SHOWN]],
            yaml="\n".join(_format_task_yaml(self.task_name, selector, outcomes, evaluation)),
        )
        return Measurement(outcomes, details)

    def decide(self, measurement: Measurement, threshold_test: ThresholdTest) -> CheckResult:
        """Apply `threshold_test`, then make a net loss a finding. A comparison's reason counts losses and wins."""
        result = super().decide(measurement, threshold_test)
        outcomes, details = measurement.outcomes, measurement.details
        if outcomes and outcomes.difference.sum() < 0:
            result = replace(result, outcome="finding")
        if isinstance(details, FocusDetails):
            result = replace(result, reason=f"{details.losses:,} lost and {details.wins:,} won.")
        return result

    def _choose_selector(self, collection: Collection) -> Selector:
        """Return the first selector that matches at least `_MIN_SLICE_GROUPS` groups, or else the last."""
        for selector in self.selectors:
            if count_rows_and_groups(select_slice(collection, selector).rows).groups >= _MIN_SLICE_GROUPS:
                return selector
        return self.selectors[-1]


def format_terminal_lines(result: CheckResult) -> Iterator[str]:
    """Yield the first lost rows, and a `tasks:` entry that would make the slice a requirement."""
    if details := result.details_as(FocusDetails):
        yield from (f"lost: {raw!r}" for raw in details.lost)
        yield "To make this pattern a requirement, add to the next version of the spec:"
        yield from details.yaml.split("\n")


def pytest_mailwoman_checks() -> list[Kind]:
    return [Kind("focus", plan_checks, NO_SECTION, terminal=format_terminal_lines)]


def plan_checks(_: None, context: Context) -> Iterator[FocusCheck]:
    """Yield the reports for `context.focus`: an example id (bare or as pytest prints it), slice id or selector."""
    spec, focus = context.spec, context.focus or ""
    id = re.sub(r"^regression::|^.*test_regression\[|\]$", "", focus.strip())
    if selector := _resolve_slice_id(spec, id):
        name, selectors = "focus", [selector]
    elif ":" in id or id.startswith("{"):
        name, selectors = "focus", [_parse_yaml_selector(focus)]
    else:
        name, selectors = id, _derive_selectors(_read_example_or_raise(spec, id))
    task = spec.tasks.get(id.removeprefix("loss::").removeprefix("task::")) if selector else None
    tags = task.tags if task else ()
    rate_check = FocusCheck(id="focus::rate", role="report", task_name=name, selectors=selectors, tags=tags)
    yield rate_check
    yield replace(rate_check, id="focus::difference", is_difference=True)


def _resolve_slice_id(spec: Spec, id: str) -> Selector | None:
    """Return the selector for an id like `pattern::first=postcode`, `task::NAME` or `country::FR`, or None."""
    prefix, _, name = id.removeprefix("loss::").partition("::")
    if prefix == "task" and name in spec.tasks:
        return spec.build_task_selector(name)
    if prefix == "country" and name in spec.countries:
        return spec.build_country_selector(name)
    if not name or prefix not in ("pattern", "task", "country"):
        return None
    key, _, value = name.partition("=") if prefix == "pattern" else (prefix, "", name)
    return YamlDocument(_FOCUS_OPTION, "", {key: value}, {}).validate_as(Selector)


def _parse_yaml_selector(text: str) -> Selector:
    try:
        value = yaml.load(text if text.lstrip().startswith("{") else f"{{{text}}}", yaml.BaseLoader)
    except yaml.YAMLError, RecursionError:
        raise InputError(f"{text!r} is not YAML. Write it like '{{country: FR, has: unit}}'.", _FOCUS_OPTION) from None
    return YamlDocument(_FOCUS_OPTION, "", value, {}).validate_as(Selector)


def _read_example_or_raise(spec: Spec, id: str) -> RegressionExample:
    examples = {example.id: example for example in read_regression_examples(spec)}
    if id not in examples:
        hint = "Give an id, or a selector such as '{country: FR, has: unit}'."
        if close_matches := get_close_matches(id, examples, n=1):
            hint = format_suggestion(id, close_matches)
        raise InputError(f"no regression example of the spec is named {id!r}. {hint}", _FOCUS_OPTION)
    return examples[id]


def _derive_selectors(example: RegressionExample) -> list[Selector]:
    """Return selectors for the example's country, tags and uncommon features: with its tag order, then without."""
    text, expected = example.raw, example.expected_parse
    pattern: dict[str, Any] = {
        "country": example.country,
        "has": list(expected.components(text)),
        "lacks": example.absent,
    }
    common_values = {"case": ("mixed",), "separators": ("commas",), "script": ("ascii", "latin")}
    for name, values in common_values.items():
        if (value := SINGLE_VALUED_FEATURES[name](text, expected.spans)) not in values:
            pattern[name] = value
    pattern = {key: value for key, value in pattern.items() if value}
    unordered = Selector(**pattern)
    is_fully_labelled = tokenize_text(" ".join(value for _, value in expected.values(text))) == tokenize_text(text)
    if not is_fully_labelled:
        return [unordered]
    return [Selector(**pattern, order=(compute_tag_order(text, expected.spans),)), unordered]


def _format_task_yaml(name: str, selector: Selector, paired: PairedOutcomes, evaluation: Evaluation) -> list[str]:
    """Return a `tasks:` entry. Its minimum comes from the baseline alone, so the candidate cannot influence it."""
    baseline_only = replace(paired, candidate=paired.baseline)
    lower = evaluation.descriptive_test.evaluate_rate(name, baseline_only, None, role="report").lower
    minimum = math.floor((lower or 0) * 100) / 100
    return [
        "tasks:",
        f"  {name}:",
        f"    select: {format_selector(selector.given())}",
        f"    minimum: {minimum:.2f}  # the baseline's lower bound here; choose your own",
    ]
