from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.scoring.outcomes import score_parses

CORRECT, INCORRECT = Parse((Span("locality", 0, 3),)), Parse()
ROWS = [
    Row("Lom", "NO", CORRECT, group="a", adversarial=True),
    Row("Ely", "GB", CORRECT, group="b"),
    Row("Ayr", "GB", CORRECT, group="b", overlap=True),
    Row("Pau", "FR", CORRECT, group="c"),
]


def make_outcomes():
    return score_parses(ROWS, [CORRECT, CORRECT, INCORRECT, INCORRECT], [CORRECT, INCORRECT, INCORRECT, CORRECT])


def test_difference_is_win_loss_or_tie():
    exact = make_outcomes().exact
    assert exact.difference.tolist() == [0, 1, 0, -1]
    assert exact.groups.tolist() == [0, 1, 1, 2]


def test_holdout_arrays_stay_aligned_without_excluded_rows():
    holdout = make_outcomes().holdout
    assert [row.raw for row in holdout.rows] == ["Ely", "Pau"]
    assert (holdout.candidate.tolist(), holdout.baseline.tolist()) == ([True, False], [False, True])
    assert (holdout.groups.tolist(), holdout.countries.tolist()) == ([1, 2], ["GB", "FR"])


def test_outcomes_keep_parses_of_each_model():
    assert (make_outcomes().candidate[1], make_outcomes().baseline[1]) == (CORRECT, INCORRECT)
