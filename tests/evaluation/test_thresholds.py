import pytest
from scipy.special import betaincinv

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.scoring.outcomes import PairedOutcomes

THRESHOLD_TEST = ThresholdTest(0.05, requirement_count=1)


def make_rows(country="US", *, both=0, wins=0, losses=0, neither=0, group=None):
    """Return (row, candidate correct, baseline correct) triples. Each row is its own group, unless `group` is set."""
    pairs = [(1, 1)] * both + [(1, 0)] * wins + [(0, 1)] * losses + [(0, 0)] * neither
    return [
        (Row(f"{number} Mill Lane", country, Parse(), group=group or f"{country}{number}"), *pair)
        for number, pair in enumerate(pairs)
    ]


def make_outcomes(*row_lists):
    return PairedOutcomes.from_rows(*zip(*(row for rows in row_lists for row in rows), strict=True))


@pytest.mark.parametrize(
    ("minimum", "outcome"),
    [(0.76, "pass"), (0.77, "insufficient_evidence"), (0.89, "insufficient_evidence"), (0.9, "fail")],
)
def test_evaluate_rate_decides_on_bounds_not_estimate(minimum, outcome):
    result = THRESHOLD_TEST.evaluate_rate(
        "country::US", make_outcomes(make_rows(both=70, wins=14, losses=6, neither=10)), minimum
    )
    assert (result.id, result.role, result.outcome) == ("country::US", "requirement", outcome)
    assert (result.estimate, result.candidate, result.baseline) == (0.84, 0.84, 0.76)
    assert (result.lower, result.upper) == pytest.approx((0.767184, 0.896989), abs=1e-5)
    assert (result.threshold, result.is_difference) == (minimum, False)
    assert bool(result.reason) == (outcome != "pass")


@pytest.mark.parametrize(
    ("minimum", "outcome"), [(-0.01, "pass"), (0, "pass"), (0.01, "insufficient_evidence"), (0.11, "fail")]
)
def test_evaluate_difference_is_candidate_minus_baseline(minimum, outcome):
    result = THRESHOLD_TEST.evaluate_difference("gain", make_outcomes(make_rows(both=80, wins=5, neither=15)), minimum)
    assert (result.role, result.outcome) == ("requirement", outcome)
    assert (result.estimate, result.candidate, result.baseline) == (0.05, 0.85, 0.8)
    assert (result.lower, result.upper) == pytest.approx((0.004713, 0.102253), abs=1e-5)
    assert (result.threshold, result.is_difference) == (minimum, True)


@pytest.mark.parametrize("evaluate", [THRESHOLD_TEST.evaluate_rate, THRESHOLD_TEST.evaluate_difference])
def test_empty_outcomes_do_not_meet_zero_threshold(evaluate):
    result = evaluate("empty", PairedOutcomes.from_rows([], [], []), 0)
    assert (result.outcome, result.estimate) == ("insufficient_evidence", None)
    assert "No row" in result.reason


@pytest.mark.parametrize("evaluate", [THRESHOLD_TEST.evaluate_rate, THRESHOLD_TEST.evaluate_difference])
def test_only_report_passes_without_threshold(evaluate):
    perfect = make_outcomes(make_rows(wins=50))
    required, reported = evaluate("a", perfect, None), evaluate("a", perfect, None, role="report")
    assert (required.outcome, reported.outcome, reported.role) == ("insufficient_evidence", "pass", "report")
    assert required.estimate == reported.estimate == 1
    assert "no threshold" in required.reason


@pytest.mark.parametrize(
    ("requirement_count", "role", "alpha"), [(20, "requirement", 0.0025), (20, "report", 0.05), (0, "requirement", 0.05)]
)  # fmt: skip
def test_requirement_count_widens_only_upper_bound_of_requirement(requirement_count, role, alpha):
    result = ThresholdTest(0.05, requirement_count).evaluate_rate(
        "a", make_outcomes(make_rows(both=84, neither=16)), 0.8, role=role
    )
    expected = betaincinv(84, 17, 0.05), betaincinv(85, 16, 1 - alpha)
    assert (result.lower, result.upper) == pytest.approx(expected, abs=1e-5)


def test_overall_score_weights_countries_equally():
    outcomes = make_outcomes(make_rows("US", both=72, wins=18), make_rows("NO", losses=5, neither=5))
    pooled = THRESHOLD_TEST.evaluate_difference("a", outcomes, 0)
    overall = THRESHOLD_TEST.evaluate_difference("a", outcomes, 0, overall=True)
    assert (pooled.estimate, pooled.candidate, pooled.baseline) == (0.13, 0.9, 0.77)
    assert (overall.estimate, overall.candidate, overall.baseline) == (-0.15, 0.5, 0.65)
    assert THRESHOLD_TEST.evaluate_rate("a", outcomes, 0).estimate == 0.9
    assert THRESHOLD_TEST.evaluate_rate("a", outcomes, 0, overall=True).estimate == 0.5


def test_dominant_group_blocks_pass_and_is_named():
    outcomes = make_outcomes(make_rows(both=100), make_rows(both=120, group="mill"))
    result = THRESHOLD_TEST.evaluate_rate("a", outcomes, 0.9)
    assert (result.outcome, result.rows, result.groups) == ("insufficient_evidence", 220, 101)
    assert "One group of 120 rows blocks a pass: mill ('0 Mill Lane')" in result.reason
    assert ThresholdTest(0.05, 1, count_groups_once=True).evaluate_rate("a", outcomes, 0.9).outcome == "pass"


def test_inconclusive_result_estimates_additional_groups():
    result = THRESHOLD_TEST.evaluate_rate("a", make_outcomes(make_rows(both=94, neither=6)), 0.9)
    assert result.more_groups == 65
    assert result.reason.startswith("Too few addresses to tell. About 560 new ones")


@pytest.mark.parametrize(("requirement_count", "correct_count", "extra_groups"), [(20, 84, 140), (0, 85, 24)])
def test_estimate_below_threshold_counts_groups_to_corrected_fail(requirement_count, correct_count, extra_groups):
    result = ThresholdTest(0.05, requirement_count).evaluate_rate(
        "a", make_outcomes(make_rows(both=correct_count, neither=100 - correct_count)), 0.9
    )
    assert result.more_groups == extra_groups
    assert result.reason == "The estimate is below the threshold, so more data is unlikely to bring a pass."


def test_bound_equal_to_threshold_does_not_fail():
    assert THRESHOLD_TEST.evaluate_rate("a", make_outcomes(make_rows(neither=50)), 0).outcome == "pass"
    perfect = THRESHOLD_TEST.evaluate_rate("a", make_outcomes(make_rows(both=50)), 1)
    assert (perfect.outcome, perfect.more_groups) == ("insufficient_evidence", None)
    assert "unlikely to settle" in perfect.reason


def test_inconclusive_overall_score_names_country_of_heaviest_group():
    france = make_rows("FR", both=100) + make_rows("FR", both=12, group="quay")
    norway = make_rows("NO", both=38, wins=2) + make_rows("NO", both=9, group="mill")
    result = THRESHOLD_TEST.evaluate_difference("a", make_outcomes(france, norway, make_rows(both=30)), 0, overall=True)
    assert result.reason.endswith("count most in NO.")


def test_result_never_contains_negative_zero():
    tie = make_outcomes(make_rows("FR", wins=1, both=8), make_rows("NO", losses=5, both=40))
    result = THRESHOLD_TEST.evaluate_difference("a", tie, -0.0, overall=True)
    assert (str(result.estimate), str(result.threshold)) == ("0.0", "0.0")
