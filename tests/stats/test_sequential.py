from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.stats.sequential import plan_elimination_rounds
from tests.support.elimination import simulate_eliminations


@given(st.lists(st.integers(1, 900), min_size=1, max_size=6))
def test_elimination_rounds_are_nested_and_end_with_all_groups(sizes):
    strata = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    rounds = plan_elimination_rounds(strata)
    assert rounds[-1].group_mask.all() and rounds[-1].remaining_fraction == 0
    for earlier, later in pairwise(rounds):
        assert (later.group_mask >= earlier.group_mask).all() and later.remaining_fraction < earlier.remaining_fraction
        group_counts = np.bincount(strata[earlier.group_mask], minlength=len(sizes))
        assert (group_counts == np.minimum(sizes, group_counts.max())).all()


def test_elimination_selects_near_best_model_with_few_evaluations():
    near_best_rate, evaluations = simulate_eliminations(100)
    assert near_best_rate >= 0.95
    assert evaluations < 6
