import pytest

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.checks.exact_match import plan_checks
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.evaluation.check import Context, run_check
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.scoring.outcomes import score_parses
from pytest_mailwoman.spec.model import Spec

CORRECT, INCORRECT = Parse((Span("locality", 0, 3),)), Parse((Span("street", 0, 3),))


def run_exact_checks(**sections):
    """Run the checks. The candidate is correct on 30 US rows but not 10 NO rows; the baseline on alternate rows."""
    rows = [
        Row("Lom", "US" if number < 30 else "NO", CORRECT, group=str(number), tasks=("rural",) * (number >= 20))
        for number in range(40)
    ]
    spec = Spec.model_validate({"format": 1, **sections})
    evaluation = Evaluation(spec, Collection("rows", "", rows), None, None, None)
    vars(evaluation)["outcomes"] = score_parses(rows, [CORRECT] * 30 + [INCORRECT] * 10, [CORRECT, INCORRECT] * 20)
    return {
        check.id: run_check(check, evaluation, ThresholdTest(0.05, 1)) for check in plan_checks(None, Context(spec))
    }


def test_each_threshold_is_tested_on_its_own_slice():
    results = run_exact_checks(
        countries={"US": {"minimum": 0.8}, "NO": {"minimum": 0.7, "max_loss": 0.02}},
        tasks={"rural": {"max_loss": 0.1}},
        overall={"improvement": 0.01, "minimum": 0.75},
    )
    assert {id: (result.rows, result.estimate, result.threshold, result.outcome) for id, result in results.items()} == {
        "country::US": (30, 1, 0.8, "pass"),
        "country::NO": (10, 0, 0.7, "fail"),
        "loss::country::NO": (10, -0.5, -0.02, "fail"),
        "loss::task::rural": (20, 0, -0.1, "insufficient_evidence"),
        "overall::improvement": (40, 0, 0.01, "insufficient_evidence"),
        "overall::minimum": (40, 0.5, 0.75, "fail"),
    }


def test_check_without_threshold_is_planned_and_cannot_pass():
    results = run_exact_checks(countries={"US": {}}, tasks={"rural": {}})
    assert list(results) == ["country::US", "task::rural", "overall::improvement"]
    assert {result.outcome for result in results.values()} == {"insufficient_evidence"}


@pytest.mark.parametrize(
    ("overall", "reason"), [({"countries": ["US", "SE", "FR"]}, "no rows for FR, SE that"), ({}, "names no country")]
)  # fmt: skip
def test_overall_score_requires_rows_for_all_countries(overall, reason):
    result = run_exact_checks(overall={"improvement": 0, **overall})["overall::improvement"]
    assert (result.outcome, result.estimate) == ("insufficient_evidence", None)
    assert reason in result.reason


def test_plan_checks_yields_only_requirements():
    spec = Spec.model_validate({"format": 1, "countries": {"US": {"minimum": 0.8, "max_loss": 0}}})
    assert [check.role for check in plan_checks(None, Context(spec))] == ["requirement"] * 3
