"""Sequential elimination: evaluate models on doubling batches of groups, and drop those clearly behind the best."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.stats.intervals import GroupSample, IntegerArray, compute_standard_error

FIRST_ROUND_GROUP_COUNT = 300
"""Each later round doubles the number of groups."""
MIN_SCORE_MARGIN = 0.0025
_ELIMINATION_Z_SCORE = 2
_FINAL_ROUND_FRACTION = 0.8


class EliminationRound(NamedTuple):
    group_mask: NDArray[np.bool_]
    """The groups that have been evaluated by the end of the round."""
    remaining_fraction: float
    """The mean fraction of a stratum that is not yet evaluated."""


def plan_elimination_rounds(strata: IntegerArray) -> list[EliminationRound]:
    """Plan rounds that take groups in order, equally many from each stratum. The last round takes all groups."""
    sizes = np.bincount(strata)
    ranks = np.empty(len(strata), np.intp)
    ranks[np.argsort(strata, kind="stable")] = np.concatenate([np.arange(size) for size in sizes])
    sizes = sizes[sizes > 0]
    rounds, quota = [], max(FIRST_ROUND_GROUP_COUNT // len(sizes), 1)
    while (ranks < quota).mean() < _FINAL_ROUND_FRACTION:
        rounds.append(EliminationRound(ranks < quota, float((1 - quota / sizes).clip(0).mean())))
        quota *= 2
    return [*rounds, EliminationRound(np.ones(len(strata), bool), 0.0)]


def select_active_set[ModelT](
    is_correct_by_model: Mapping[ModelT, NDArray[np.bool_]],
    build_sample: Callable[[NDArray[np.int8]], GroupSample],
    remaining_fraction: float,
) -> list[ModelT]:
    """Return the best model, then those that could still finish `MIN_SCORE_MARGIN` ahead of it.

    The masks cover the rows evaluated so far, which `build_sample` aggregates by group. The earlier model wins a tie.
    """
    scores = {model: is_correct.astype(np.int8) for model, is_correct in is_correct_by_model.items()}
    best = max(scores, key=lambda model: build_sample(scores[model]).estimate)
    differences = {model: build_sample(scores[model] - scores[best]) for model in scores if model != best}
    z_score = _ELIMINATION_Z_SCORE * np.sqrt(remaining_fraction)
    bounds = {
        model: sample.estimate + z_score * compute_standard_error(sample) for model, sample in differences.items()
    }
    return [best, *(model for model, upper_bound in bounds.items() if upper_bound >= MIN_SCORE_MARGIN)]
