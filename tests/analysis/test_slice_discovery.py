import pytest

from pytest_mailwoman.analysis.slice_discovery import find_loss_patterns
from tests.support.synthetic import make_noisy_outcomes, make_synthetic_rows

ROWS = make_synthetic_rows(2000, rows_per_group=2)


def find_patterns(rows=ROWS, **rates):
    patterns, _ = find_loss_patterns(make_noisy_outcomes(rows, **rates).holdout, 0.05)
    return [(pattern.feature, pattern.value) for pattern in patterns]


@pytest.mark.parametrize(
    ("pattern", "is_affected"),
    [
        (("case", "lower"), lambda row: row.raw.islower()),
        (("separators", "none"), lambda row: "," not in row.raw),
        (("order", "postcode locality house_number street"), lambda row: row.gold.spans[0].tag == "postcode"),
    ],
)
def test_find_loss_patterns_returns_only_injected_pattern(pattern, is_affected):
    assert find_patterns(candidate=lambda row: 0.4 if is_affected(row) else 0.1) == [pattern]


def test_find_loss_patterns_returns_largest_loss_first():
    patterns = find_patterns(candidate=lambda row: 0.9 if row.raw.isupper() else 0.4 if "," not in row.raw else 0.1)
    assert patterns == [("case", "upper"), ("separators", "none")]


def test_find_loss_patterns_is_empty_for_equal_models_with_grouped_errors():
    rows = make_synthetic_rows(1200, rows_per_group=20)
    assert [seed for seed in range(30) if find_patterns(rows, seed=seed)] == []


def test_find_loss_patterns_is_empty_for_uniform_loss():
    assert [seed for seed in range(5) if find_patterns(candidate=lambda row: 0.3, seed=seed)] == []


def test_find_loss_patterns_corrects_for_multiple_comparisons():
    def find_patterns_for_groups(group_count):
        rows = make_synthetic_rows(2000)
        rows = [row for row in rows if not row.raw.isupper()] + [row for row in rows if row.raw.isupper()][:group_count]
        return find_patterns(rows, candidate=lambda row: row.raw.isupper(), baseline=lambda row: 0)

    assert find_patterns_for_groups(6) == []  # p = 1/64, but more than a dozen patterns were tested
    assert find_patterns_for_groups(12) == [("case", "upper")]
