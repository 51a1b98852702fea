"""Simulate successive elimination among checkpoints whose scores on all rows are known."""

import numpy as np

from pytest_mailwoman.stats.intervals import build_group_sample
from pytest_mailwoman.stats.sequential import plan_elimination_rounds, select_active_set

STRATA = np.repeat(np.arange(10), 400)


def simulate_checkpoints(rng, count=12):
    """Return the row outcomes of `count` checkpoints. Each flips 1-6% of one base model's, mostly to incorrect."""
    is_base_correct = rng.random(len(STRATA)) < 0.815
    loss_rates, win_rates = rng.uniform(0.005, 0.05, (count, 1)), rng.uniform(0.03, 0.09, (count, 1))
    draws = rng.random((count, len(STRATA)))
    return np.where(is_base_correct, draws >= loss_rates, draws < win_rates)


def run_elimination(is_correct):
    """Return the index of the best checkpoint, and the total number of rows evaluated."""
    active_set, rows_read = list(range(len(is_correct))), np.zeros(len(is_correct))
    for group_mask, unread in plan_elimination_rounds(STRATA):
        rows_read[active_set], indices = group_mask.sum(), np.flatnonzero(group_mask)
        active_set = select_active_set(
            {checkpoint: is_correct[checkpoint, indices] for checkpoint in active_set},
            lambda scores, indices=indices: build_group_sample(scores, indices, min_value=-1, strata=STRATA[indices]),
            unread,
        )
        if len(active_set) == 1:
            break
    rows_read[active_set] = len(STRATA)
    return active_set[0], rows_read.sum()


def simulate_eliminations(count):
    """Return the rate of winners within 0.25 point of the best, and the mean cost in full evaluations."""
    rng, is_near_best, costs = np.random.default_rng(0), [], []
    for _ in range(count):
        is_correct = simulate_checkpoints(rng)
        (winner, row_count), scores = run_elimination(is_correct), is_correct.mean(axis=1)
        is_near_best.append(scores.max() - scores[winner] <= 0.0025 + 1e-12)
        costs.append(row_count / len(STRATA))
    return float(np.mean(is_near_best)), float(np.mean(costs))
