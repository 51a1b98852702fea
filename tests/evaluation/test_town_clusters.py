"""Outcomes that are correlated within towns get their effective sample size."""

from copy import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mailwoman.address.labels import parse_gold_components
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.collection.towns import compute_town_codes
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.report.formatting import format_check_cells, format_check_summary
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.stats.design_effect import NO_CLUSTER

THRESHOLD_TEST = ThresholdTest(0.05, requirement_count=1)
TWENTY_TOWNS = [50] * 20
CAPITAL_AND_TOWNS = [500] + [26] * 19


def make_row(group, country="US", **components):
    raw = ", ".join(["Mill Lane", *components.values()])
    return Row(raw, country, parse_gold_components(raw, {"street": "Mill Lane"} | components), group=group)


def make_town_rows(town_sizes, country="US", tag="locality"):
    return [
        make_row(f"{country}-{town}-{index}", country, **{tag: f"T{town}"})
        for town, size in enumerate(town_sizes)
        for index in range(size)
    ]


def evaluate_rate(rows, is_correct, minimum=0.8, threshold_test=THRESHOLD_TEST, **options):
    return threshold_test.evaluate_rate(
        "rate", PairedOutcomes.from_rows(rows, is_correct, is_correct), minimum, **options
    )


def simulate_pass_rates(town_sizes, correlation, *, is_difference, gain=0.0, rate=0.9, country_count=1, runs=600):
    """Return the pass rates with and without towns, for a candidate that is `gain` above the threshold.

    Each model's rate in each town is beta-distributed, with an intra-town correlation of `correlation`.
    """
    rng = np.random.default_rng(0)
    rows = [row for index in range(country_count) for row in make_town_rows(town_sizes, f"A{chr(65 + index)}")]
    paired = PairedOutcomes.from_rows(rows, [True] * len(rows), [True] * len(rows))

    def draw_outcomes(mean):
        if not correlation:
            return rng.random(len(rows)) < mean
        concentration = 1 / correlation - 1
        town_rates = rng.beta(mean * concentration, (1 - mean) * concentration, paired.towns.max() + 1)
        return rng.random(len(rows)) < town_rates[paired.towns]

    def is_pass(outcomes):
        evaluate = THRESHOLD_TEST.evaluate_difference if is_difference else THRESHOLD_TEST.evaluate_rate
        return evaluate("id", outcomes, None, role="report", overall=True).lower >= (0 if is_difference else rate)

    pass_counts = np.zeros(2)
    for _ in range(runs):
        outcomes = replace(paired, candidate=draw_outcomes(rate + gain), baseline=draw_outcomes(rate))
        if is_pass(replace(outcomes, towns=np.full(len(rows), NO_CLUSTER))):  # towns never narrow an interval
            pass_counts += is_pass(outcomes), 1
    return pass_counts / runs


@pytest.mark.parametrize("is_difference", [False, True])
@pytest.mark.parametrize(
    ("town_sizes", "country_count", "runs"),
    [(TWENTY_TOWNS, 1, 600), (CAPITAL_AND_TOWNS, 1, 100), ([50] * 4, 5, 600)],
    ids=["equal", "capital", "five countries"],
)
def test_false_pass_rate_is_at_most_8_percent_with_20_correlated_towns(town_sizes, country_count, runs, is_difference):
    adjusted, unadjusted = simulate_pass_rates(
        town_sizes, 0.1, is_difference=is_difference, country_count=country_count, runs=runs
    )
    assert adjusted <= 0.08
    assert unadjusted > 0.2


@pytest.mark.parametrize("is_difference", [False, True])
@pytest.mark.parametrize("town_sizes", [TWENTY_TOWNS, CAPITAL_AND_TOWNS], ids=["equal", "capital"])
def test_independent_groups_lose_under_3_points_of_power(town_sizes, is_difference):
    adjusted, unadjusted = simulate_pass_rates(town_sizes, 0, is_difference=is_difference, gain=0.025)
    assert 0.5 < unadjusted < 0.9
    assert unadjusted - adjusted < 0.03


@pytest.mark.parametrize("tag", ["locality", "postcode"])
@pytest.mark.parametrize("look_number", [1, 3])
def test_perfectly_correlated_towns_have_the_bounds_of_one_group_per_town(tag, look_number):
    threshold_test = ThresholdTest(0.05, requirement_count=4, look_number=look_number)
    result = evaluate_rate(make_town_rows([50] * 12, tag=tag), np.arange(600) >= 50, 0.8, threshold_test)
    expected = evaluate_rate(make_town_rows([1] * 12), np.arange(12) >= 1, 0.8, threshold_test)
    assert (result.outcome, result.groups, result.effective_groups) == ("insufficient_evidence", 600, 12)
    assert (result.lower, result.upper, *result.plain) == pytest.approx(
        (expected.lower, expected.upper, *expected.plain)
    )
    assert result.more_groups == 50 * expected.more_groups
    assert expected.effective_groups is None


def test_few_errors_outside_dominant_town_do_not_widen_interval():
    result = evaluate_rate(make_town_rows([3, 197]), np.arange(200) >= 3)
    assert (result.outcome, result.effective_groups) == ("pass", None)


def test_failing_suburb_of_dominant_town_is_counted_among_all_towns():
    result = evaluate_rate(make_town_rows([360, 360, 2280]), np.arange(3000) >= 120, 0.95)
    assert "3,000 groups in 3 towns count as" in result.reason


def test_insufficient_result_shows_effective_size_and_advises_more_towns():
    result = evaluate_rate(make_town_rows([50] * 12), np.arange(600) >= 50)
    assert "600 groups in 12 towns count as 12. A narrower interval needs more towns" in result.reason
    assert "About 120 new towns, or a random draw, would probably settle it" in result.reason
    assert format_check_cells(result)[3] == "[66.13%, 99.57%]"
    assert "groups (12 effective)" in format_check_summary(result)


@pytest.mark.parametrize(
    "rows",
    [
        make_town_rows([600]),
        [make_row(str(index)) for index in range(600)],
        [make_row(str(index)) for index in range(50)] + make_town_rows([550]),
        make_town_rows([50], "NO") + make_town_rows([50] * 11),
        make_town_rows([25] * 2, "NO") + make_town_rows([50] * 11),
        [replace(row, drawn=True) for row in make_town_rows([50] * 12)],
    ],
    ids=["one town", "no town", "errors without a town", "country of one town", "errors by country", "drawn"],
)
@pytest.mark.parametrize("overall", [False, True])
def test_no_adjustment_without_a_difference_between_towns_of_one_country(rows, overall):
    assert evaluate_rate(rows, np.arange(600) >= 50, overall=overall).effective_groups is None


@pytest.mark.parametrize(
    "other_rows",
    [
        [replace(row, drawn=True, group=f"drawn-{row.group}") for row in make_town_rows([5000])],
        [make_row(str(index), locality=f"Village{index}") for index in range(5000)],
        make_town_rows([5000], "NO"),
    ],
    ids=["drawn", "towns of one row", "country of one town"],
)
def test_independent_rows_do_not_hide_correlated_towns(other_rows):
    result = evaluate_rate(make_town_rows([50] * 12) + other_rows, np.arange(5600) >= 100, minimum=0.975)
    assert (result.outcome, result.effective_groups) == ("insufficient_evidence", 5600 / 50)


@pytest.mark.parametrize("error_count", [1, 2, 3])
def test_few_errors_outside_the_capital_are_no_correlation(error_count):
    is_correct = np.ones(sum(CAPITAL_AND_TOWNS), bool)
    is_correct[500 + 26 * np.arange(error_count)] = False
    assert evaluate_rate(make_town_rows(CAPITAL_AND_TOWNS), is_correct, minimum=0.99).outcome == "pass"


def test_group_takes_its_locality_from_any_of_its_rows():
    rows = make_town_rows([50] * 12)
    rows += [make_row(row.group, postcode=str(index)) for index, row in enumerate(rows)]
    assert evaluate_rate(rows, np.arange(1200) % 600 >= 50).effective_groups == 12


def test_compute_town_codes_compares_normalized_names_within_a_country():
    spellings = [["St. Albans", "SAINT ALBANS"], ["München", "Muenchen", "munchen"], ["Stowe"]]
    rows = [make_row("", locality=name) for names in spellings for name in names]
    rows += [make_row("", "GB", locality="Stowe"), make_row("", postcode="05672-1234"), make_row("", postcode="05672")]
    assert compute_town_codes([*rows, make_row("")]).tolist() == [3, 3, 2, 2, 2, 4, 1, 0, 0, NO_CLUSTER]


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 30), st.integers(1, 20), st.booleans()), min_size=1, max_size=8
    )
)
def test_towns_only_widen_the_interval_whatever_the_row_order(blocks):
    cases = [
        (make_row(f"{group}-{index}", locality=f"T{town}"), is_correct)
        for town, group, size, is_correct in blocks
        for index in range(size)
    ]
    rows, is_correct = zip(*cases, strict=True)
    result = evaluate_rate(rows, is_correct)
    independent = evaluate_rate([replace(row, drawn=True) for row in rows], is_correct)
    assert (result.estimate, result.groups) == (independent.estimate, independent.groups)
    assert result.lower <= independent.lower + 1e-6 and result.upper >= independent.upper - 1e-6
    assert evaluate_rate(rows[::-1], is_correct[::-1]).plain == pytest.approx(result.plain, abs=1e-6)
