"""Plan the exact-match requirements for each country, each task and the overall score."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.collection.slicing import Slice, select_slice
from pytest_mailwoman.evaluation.check import NO_SECTION, Check, Context, Kind, Measurement
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.spec.selector import Selector


@dataclass(frozen=True, kw_only=True)
class ExactMatchCheck(Check):
    selector: Selector

    def select_slice(self, collection: Collection) -> Slice:
        return select_slice(collection, self.selector)

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        if self.overall and not self.selector.country:
            return "The spec names no country for the overall score. Add `overall.countries`."
        return super().find_unmet_precondition(collection)

    def measure(self, evaluation: Evaluation) -> Measurement | CheckResult:
        return Measurement(evaluation.score_slice(self.selector, self.tags))


def plan_checks(_: None, context: Context) -> Iterator[ExactMatchCheck]:
    spec = context.spec
    for code, country in spec.countries.items():
        for threshold_fields in country.thresholds(f"country::{code}"):
            yield ExactMatchCheck(**threshold_fields, selector=spec.build_country_selector(code))
    for name, task in spec.tasks.items():
        for threshold_fields in task.thresholds(f"task::{name}"):
            yield ExactMatchCheck(**threshold_fields, selector=spec.build_task_selector(name), tags=task.tags)
    overall = spec.overall
    build_overall_check = partial(ExactMatchCheck, overall=True, selector=spec.overall_selector, purpose=overall.reason)
    yield build_overall_check(id="overall::improvement", threshold=overall.improvement, is_difference=True)
    if overall.minimum is not None:
        yield build_overall_check(id="overall::minimum", threshold=overall.minimum)


def pytest_mailwoman_checks() -> list[Kind]:
    return [Kind("exact", plan_checks, NO_SECTION)]
