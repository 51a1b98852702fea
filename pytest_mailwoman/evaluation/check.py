"""Define checks and check types, and apply the rules of evidence to every check.

Built-in and user-defined check types use the same interface, `Kind`.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import replace
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base.arrays import Mask
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import RequiredRowData, Slice, select_slice
from pytest_mailwoman.evaluation.context import Evaluation, iter_inputs
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.parsers.protocol import ParserInput
from pytest_mailwoman.results.check import CheckOutcome, CheckResult, CheckRole
from pytest_mailwoman.results.rows import MissedRow
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.model import Requirement, Spec
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR, Selector

NO_SECTION = None
"""The `Kind.section` of a built-in check type that reads only the spec's core fields, and is always planned."""

_MIN_EMPTY_PARSE_COUNT = 5
_MIN_ZERO_SCORE_ROW_COUNT = 20
"""On fewer rows, a working model may well be exact on none."""


@dataclass(frozen=True)
class Measurement:
    """What `Check.measure` observed for `Check.decide`. It depends on neither alpha nor the look."""

    outcomes: PairedOutcomes | None
    """None for a check that is decided on the look alone."""
    details: msgspec.Struct | None = None
    alert: str = ""
    has_baseline_score: bool = True


@dataclass(frozen=True, kw_only=True)
class Check:
    """One check that a check type plans. It becomes one pytest test."""

    id: str
    """`KIND::NAME`, which pytest shows as `mailwoman::test_KIND[NAME]`."""
    role: CheckRole = "requirement"
    threshold: float | None = None
    is_difference: bool = False
    """Whether `threshold` applies to the candidate's score minus the baseline's."""
    overall: bool = False
    """Whether the score is the unweighted mean over countries."""
    tags: tuple[str, ...] = ()
    """If not empty, exact match is scored on these tags only."""
    purpose: str = ""
    """The spec's `reason` for the threshold."""

    is_precondition: ClassVar[bool] = False
    """Whether the check needs no predictions, and must pass before the run records a look."""
    is_empty_result_valid: ClassVar[bool] = False
    """Whether an empty result is an ordinary miss, as for a geocoder, rather than a sign of a broken model."""

    @property
    def decides(self) -> bool:
        return self.role != "report"

    @property
    def has_unhashed_inputs(self) -> bool:
        """Whether its outcomes can change although the models, the rows and every file are the same."""
        return False

    def select_slice(self, collection: Collection) -> Slice | None:
        """Return the rows that the check is evaluated on, or None if it uses no rows of `collection`."""
        return None

    def depends_on_labels(self, collection: Collection) -> bool:
        """Return whether the check is a requirement whose rows must be completely labelled."""
        row_slice = self.select_slice(collection) if self.role == "requirement" else None
        return row_slice is not None and row_slice.required_data == "labels"

    def uses_only_labelled_rows(self, collection: Collection) -> bool:
        """Return whether the models parse nothing for it but the completely labelled rows of `collection`."""
        return self.depends_on_labels(collection) and next(iter(self.iter_inputs(collection)), None) is None

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        """Return why the check cannot be measured, whatever the models predict, or None if it can."""
        row_slice = self.select_slice(collection)
        return row_slice.blocker if row_slice and row_slice.missing_rows_blocker else None

    def iter_inputs(self, collection: Collection) -> Iterable[ParserInput]:
        """Return the inputs that both models must parse. All are inferred before any check runs."""
        row_slice = self.select_slice(collection)
        if row_slice is None or row_slice.required_data == "labels":  # every run infers the labelled rows
            return ()
        return iter_inputs(row_slice.rows)

    def find_nonempty_parses(self, evaluation: Evaluation) -> PairedOutcomes:
        """Return whether each model's parse of each row is non-empty. Called for every difference check."""
        row_slice = self.select_slice(evaluation.collection)
        assert row_slice, "a difference check without a slice must override `find_nonempty_parses`"
        return evaluation.find_nonempty_parses(row_slice)

    def measure(self, evaluation: Evaluation) -> Measurement | CheckResult:
        """Score both models. Return a final result instead if the outcome needs no interval.

        Call it through `measure_check`, which applies the rules of evidence.
        """
        raise NotImplementedError

    def decide(self, measurement: Measurement, threshold_test: ThresholdTest) -> CheckResult:
        """Test the measured outcomes against the threshold. Call it through `decide_check`."""
        assert measurement.outcomes is not None, "a check without outcomes must override `decide`"
        evaluate = threshold_test.evaluate_difference if self.is_difference else threshold_test.evaluate_rate
        result = evaluate(self.id, measurement.outcomes, self.threshold, role=self.role, overall=self.overall)
        baseline = result.baseline if measurement.has_baseline_score else None
        result = replace(result, alert=measurement.alert, baseline=baseline)
        return result.with_details(measurement.details) if measurement.details else result

    def find_missed_rows(self, evaluation: Evaluation) -> Iterable[MissedRow] | None:
        """Return the rows that either model misses, for the HTML report. None if their scored parses suffice."""
        return None

    def build_result(self, outcome: CheckOutcome, reason: str = "", **fields: Any) -> CheckResult:
        """Return a result that has the check's threshold but no interval. `fields` override the defaults."""
        defaults: dict[str, Any] = {"threshold": self.threshold, "is_difference": self.is_difference}
        return CheckResult(id=self.id, outcome=outcome, role=self.role, reason=reason, **defaults | fields)


@dataclass(frozen=True, kw_only=True)
class RateCheck(Check):
    """A check on the rate of rows for which `succeeds` accepts the parse."""

    succeeds: Callable[[Row, Parse], bool]
    selector: Selector
    needs: RequiredRowData

    @property
    def has_unhashed_inputs(self) -> bool:
        return True  # `succeeds` is user code, which may read a file that the spec does not name

    def select_slice(self, collection: Collection) -> Slice:
        return select_slice(collection, self.selector, self.needs)

    def measure(self, evaluation: Evaluation) -> Measurement:
        row_slice = self.select_slice(evaluation.collection)
        rows = row_slice.rows
        predictions = evaluation.predict(list(iter_inputs(rows)))
        candidate, baseline = (map(self._call_predicate, rows, parses, strict=True) for parses in predictions)
        return Measurement(PairedOutcomes.from_slice(row_slice, candidate, baseline))

    def _call_predicate(self, row: Row, parse: Parse) -> bool:
        """Call `succeeds`. Any result but a `bool` is an `InputError`, since a tuple would count as true."""
        result = self.succeeds(row, parse)
        if not isinstance(result, bool | np.bool_):
            raise InputError(
                f"the predicate of {self.id} returned a {type(result).__name__}, not a bool. Return True or False.",
                row.file,
                row.line,
            )
        return result


def share_checks(
    id: str,
    requirement: Requirement,
    succeeds: Callable[[Row, Parse], bool],
    *,
    select: Selector | None = None,
    needs: RequiredRowData = "labels",
) -> Iterator[Check]:
    """Build the checks that test a success rate against a requirement's `minimum` and `max_loss`.

    They use the same intervals and the same rules of evidence as the built-in checks.

    Args:
        id: `KIND::NAME`. The check of a `max_loss` is named `loss::KIND::NAME`.
        requirement: The part of the spec that holds the thresholds.
        succeeds: Takes a row and one model's parse of it, and returns a `bool`: whether the parse is acceptable.
        select: The rows to evaluate. By default, the whole holdout set.
        needs: What a row must have to be evaluated: complete `labels`, a `point`, or only its `text`.

    Returns:
        One check for each threshold, for a `Kind`'s `plan` to return.

    Example:
        >>> from pytest_mailwoman.api import Requirement, share_checks
        >>> section = Requirement(minimum=0.99, max_loss=0.01)
        >>> [check.id for check in share_checks("town::found", section, lambda row, parse: bool(parse.spans))]
        ['town::found', 'loss::town::found']
    """
    for threshold_fields in requirement.thresholds(id):
        yield RateCheck(**threshold_fields, succeeds=succeeds, selector=select or ALL_ROWS_SELECTOR, needs=needs)


@dataclass(frozen=True)
class MeasuredCheck:
    """A check with its measurement, and what the rules of evidence found."""

    check: Check
    measurement: Measurement | CheckResult
    excluded_counts: dict[str, int] | None = None
    """By reason, the selected rows that do not count. None if the check selects no rows."""
    evidence_blocker: str | None = None
    """Why the estimate cannot be trusted, whatever its value."""
    has_error: bool = False
    """Whether `measure` raised an exception, which `measurement` reports."""
    is_baseline_empty: Mask | None = None
    """For a comparison, the rows of `outcomes` on which the baseline gave no parse."""

    @property
    def outcomes(self) -> PairedOutcomes | None:
        return self.measurement.outcomes if isinstance(self.measurement, Measurement) else None

    def replace_outcomes(self, candidate: Mask, baseline: Mask) -> MeasuredCheck:
        """Return a copy with other per-row outcomes. The check must have some."""
        assert isinstance(self.measurement, Measurement) and self.measurement.outcomes is not None
        outcomes = replace(self.measurement.outcomes, candidate=candidate, baseline=baseline)
        return replace(self, measurement=replace(self.measurement, outcomes=outcomes))

    @property
    def stops_run(self) -> bool:
        return isinstance(self.measurement, CheckResult) and self.measurement.stops_run


def measure_check(check: Check, evaluation: Evaluation) -> MeasuredCheck:
    """Measure `check` under the rules of evidence. An unexpected exception becomes insufficient evidence."""
    try:
        row_slice = check.select_slice(evaluation.collection)
        measurement: Measurement | CheckResult
        if reason := check.find_unmet_precondition(evaluation.collection):
            row_count = len(row_slice.row_indices) if row_slice else 0
            measurement = check.build_result("insufficient_evidence", reason, rows=row_count)
        else:
            measurement = check.measure(evaluation)
        blocker, is_baseline_empty = None, None
        if _has_estimate(measurement):
            blocker, is_baseline_empty = _apply_evidence_rules(check, row_slice, evaluation)
    except InputError:
        raise
    except Exception as error:
        return MeasuredCheck(check, _build_error_result(check, error), has_error=True)
    excluded_counts = row_slice.excluded_counts if row_slice else None
    return MeasuredCheck(check, measurement, excluded_counts, blocker, is_baseline_empty=is_baseline_empty)


def decide_check(measured: MeasuredCheck, threshold_test: ThresholdTest) -> CheckResult:
    """Decide a measured check. An evidence blocker overrides the outcome, but the metrics are kept."""
    check, result = measured.check, measured.measurement
    if isinstance(result, Measurement):
        try:
            result = check.decide(result, threshold_test)
            if result.outcome == "pass" and (reason := _find_empty_gain_blocker(measured, threshold_test)):
                result = replace(result, outcome="insufficient_evidence", reason=reason)
        except InputError:
            raise
        except Exception as error:
            return _build_error_result(check, error)
    if measured.has_error:
        return result
    if measured.excluded_counts is not None:
        result = replace(result, set_apart=measured.excluded_counts)
    if measured.evidence_blocker:
        result = replace(result, outcome="insufficient_evidence", reason=measured.evidence_blocker, more_groups=None)
    return replace(result, purpose=check.purpose)


def run_check(check: Check, evaluation: Evaluation, threshold_test: ThresholdTest) -> CheckResult:
    """Measure and decide `check` in one step, for callers that record no look in between."""
    return decide_check(measure_check(check, evaluation), threshold_test)


def _build_error_result(check: Check, error: Exception) -> CheckResult:
    """Return a result that reports `error` and blocks approval, whatever the check's role."""
    return CheckResult(
        id=check.id,
        outcome="insufficient_evidence",
        role="requirement" if check.role == "requirement" else "condition",
        reason=f"The check raised {error!r}.",
        lines=tuple("".join(traceback.format_exception(error)).splitlines()),
    )


def _has_estimate(measurement: Measurement | CheckResult) -> bool:
    return bool(measurement.outcomes) if isinstance(measurement, Measurement) else measurement.estimate is not None


def _apply_evidence_rules(
    check: Check, row_slice: Slice | None, evaluation: Evaluation
) -> tuple[str | None, Mask | None]:
    """Return why the estimate cannot be trusted, if so, and for a comparison the baseline's empty parses."""
    if row_slice and row_slice.exclusion_blocker:
        return row_slice.exclusion_blocker, None
    if not check.is_difference:
        return None, None
    nonempty = check.find_nonempty_parses(evaluation)
    blocker = _find_empty_parse_blocker(nonempty, evaluation, row_slice.countries if row_slice else ())
    return blocker or find_baseline_blocker(evaluation), None if check.is_empty_result_valid else ~nonempty.baseline


def find_baseline_blocker(evaluation: Evaluation) -> str | None:
    """Return a blocker if the baseline is exact on none of the labelled rows, which a working model never is."""
    is_exact = evaluation.outcomes.holdout.baseline
    if len(is_exact) < _MIN_ZERO_SCORE_ROW_COUNT or is_exact.any():
        return None
    return (
        f"The baseline, {evaluation.baseline.name}, is exact on none of the {len(is_exact):,} rows, so any model would "
        "beat it. Check how it was run or recorded: its labels, and that each `end` is exclusive."
    )


def _find_empty_gain_blocker(measured: MeasuredCheck, threshold_test: ThresholdTest) -> str | None:
    """Return a blocker if a comparison would not pass without its wins on rows that the baseline did not parse."""
    check, outcomes, is_empty = measured.check, measured.outcomes, measured.is_baseline_empty
    if not check.decides or outcomes is None or is_empty is None or not (is_empty & outcomes.candidate).any():
        return None
    tied = measured.replace_outcomes(outcomes.candidate, outcomes.baseline | (is_empty & outcomes.candidate))
    assert isinstance(tied.measurement, Measurement)
    if check.decide(tied.measurement, threshold_test).outcome == "pass":
        return None
    return (
        f"It passes only because the baseline gave no answer on {int(is_empty.sum()):,} of its "
        f"{format_count(len(outcomes), 'row')}. Check how the baseline was run or recorded."
    )


def _find_empty_parse_blocker(
    nonempty: PairedOutcomes, evaluation: Evaluation, named_countries: tuple[str, ...]
) -> str | None:
    """Return a blocker if, in any country, most of the baseline's parses or all of the candidate's are empty.

    Any candidate beats an empty baseline. Fewer than `_MIN_EMPTY_PARSE_COUNT` empty parses are ignored, unless
    the country is in `named_countries` or the model parsed no row at all.
    """
    models = (
        ("baseline", evaluation.baseline, nonempty.baseline, 0.5),
        ("candidate", evaluation.candidate, nonempty.candidate, 1 / len(nonempty) / 2),
    )
    for role, model, is_parsed, min_rate in models:
        for country in np.unique(nonempty.countries[~is_parsed]).tolist():
            country_flags = is_parsed[nonempty.countries == country]
            empty_count = len(country_flags) - int(country_flags.sum())
            is_relevant = empty_count >= _MIN_EMPTY_PARSE_COUNT or country in named_countries or not is_parsed.any()
            if is_relevant and country_flags.mean() < min_rate:
                return (
                    f"The {role}, {model.name}, gave no answer on {empty_count:,} of its "
                    f"{format_count(len(country_flags), 'row')} in {country}, so the two cannot be compared. Check how "
                    "it was run or recorded."
                )
    return None


class Hooks:
    """The project's implementations of the plugin's hooks. This base class has none; the subclass calls pytest."""

    are_loaded = True
    """If False, the first call is slow, so callers should avoid it when the built-ins suffice."""

    def call_hook(self, name: str) -> Sequence[Any]:
        """Return the results of all implementations of the hook `name`, as one list."""
        return ()

    def list_source_files(self, name: str) -> Sequence[Path]:
        """Return the project files that implement the hook `name`, and those that they import."""
        return ()


NO_HOOKS = Hooks()


@dataclass(frozen=True)
class Context:
    """What a check type may read, besides its own section, when it plans its checks.

    Attributes:
        spec: The whole spec. `spec.error(message, key)` makes an error that names its file and line.
        trial: Whether this is a selection run, which reads the selection set and cannot approve.
        planned: The checks of the check types that were planned before this one.
    """

    spec: Spec
    trial: bool = False
    planned: Sequence[Check] = ()
    focus: str | None = None
    hooks: Hooks = NO_HOOKS


class HashedDependency(NamedTuple):
    """A dependency whose meaning depends on more than its bytes, with a hash that covers all of it."""

    path: Path
    sha256: str


class ExemptDependency(NamedTuple):
    """A dependency that may change within a version of the spec, since it is an input of one look or only reports."""

    path: Path


Dependency = Path | HashedDependency | ExemptDependency


@dataclass(frozen=True)
class Kind:
    """A check type, for the `pytest_mailwoman_checks` hook to return.

    Attributes:
        key: The key of its section in the spec. A spec without that section has no such checks.
        plan: Takes the section and a `Context`, and returns the checks. Most can use `share_checks`.
        section: The type of the section: a subclass of `Section` or `Requirement`, or a `dict` of them.
        files: Takes what `plan` takes, and returns more files that the checks depend on. Every `SpecPath` in
            the section, the file of the hook and the project's modules that it imports are included
            automatically. An approval becomes invalid when any of them changes.
        terminal: Takes one check's result, and returns lines to show below it.
        page: Takes the results of all its checks, and returns its section of `report.html`. Plain text is
            escaped; `html_table` makes a table.
        title: The heading of that section. By default, the key.

    Example:
        >>> from pytest_mailwoman.api import Kind, Requirement, share_checks
        >>> def plan(section, context):
        ...     return share_checks("answered::all", section, lambda row, parse: bool(parse.spans))
        >>> def pytest_mailwoman_checks():
        ...     return [Kind("answered", plan, Requirement)]
        >>> pytest_mailwoman_checks()[0].key
        'answered'
    """

    key: str
    plan: Callable[[Any, Context], Iterable[Check]]
    section: Any
    _: KW_ONLY
    files: Callable[[Any, Context], Iterable[Dependency]] | None = None
    terminal: Callable[[CheckResult], Iterable[str]] | None = None
    page: Callable[[Sequence[CheckResult]], str | None] | None = None
    title: str = ""
