"""Confidence bounds from the Dirichlet cluster bootstrap with one worst-case pseudo-group.

A score is a weighted mean over independent groups. A resample multiplies each group's weight by an Exp(1) draw,
and adds one pseudo-group, as heavy as the heaviest real one, at the worst possible value. That keeps an interval
wide where the percentile bootstrap collapses (20 of 20 resamples to [1, 1]). The distribution at infinitely many
resamples has a closed form, so there is no seed. `docs/explanation/statistics.md` has the derivation.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.base.arrays import IndexArray, find_unique_values

FloatArray = NDArray[np.float64]
IntegerArray = NDArray[np.integer[Any]]

_TAIL_CUTOFF_STDDEVS = 30.0
_SERIES_TOLERANCE = 1e-9
_MAX_SERIES_TERMS = 65_536
_GRID_SIZE = 2**30
_MAX_INTERPOLATION_STEPS = 12
_MAX_GROWTH_FACTOR = 1_000


class ConfidenceInterval(NamedTuple):
    lower: float
    upper: float


@dataclass(frozen=True, eq=False)
class GroupSample:
    """Groups, collapsed to their distinct (weight, value) patterns. Values lie in [`min_value`, 1]."""

    weights: FloatArray
    values: FloatArray
    counts: FloatArray
    min_value: float

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GroupSample) and self._to_tuple() == other._to_tuple()

    def __hash__(self) -> int:
        return hash(self._to_tuple())

    def _to_tuple(self) -> tuple[object, ...]:
        return self.min_value, *(tuple(array.tolist()) for array in (self.weights, self.values, self.counts))

    @property
    def group_count(self) -> int:
        return round(float(self.counts.sum()))

    @property
    def estimate(self) -> float:
        return _compute_weighted_mean(self.values, self.counts * self.weights)

    def invert_values(self) -> GroupSample:
        """Reflect the values within their range, so that an upper bound can be computed as a lower bound."""
        return replace(self, values=self.invert_score(self.values))

    def invert_score(self, value: Any) -> Any:
        return 1 + self.min_value - value


class GroupWeights:
    """The grouping and group weights of some rows, reusable for any scores of those rows.

    `groups` and `strata` have a small non-negative code per row. Each stratum gets the same total weight, and no
    group may be in two strata. `weights` are row multiplicities. There must be at least one row.
    """

    def __init__(
        self,
        groups: IntegerArray,
        *,
        strata: IntegerArray | None = None,
        count_groups_once: bool = False,
        weights: FloatArray | None = None,
    ):
        if len(groups) < groups.max() / 8:  # a few rows of a large collection
            groups = np.unique(groups, return_inverse=True)[1]
        sizes = np.bincount(groups, weights)
        self._group_codes, self._row_weights = groups, weights
        self._nonempty_groups = np.flatnonzero(sizes)
        self._group_sizes = sizes[self._nonempty_groups]
        group_count = len(self._group_sizes)
        self.group_weights = np.ones(group_count) if count_groups_once else self._group_sizes.astype(np.float64)
        if strata is not None:
            group_strata = np.zeros(len(sizes), dtype=np.intp)
            group_strata[groups] = strata
            if (group_strata[groups] != strata).any():
                raise ValueError("a group lies in two strata")
            group_strata = group_strata[self._nonempty_groups]
            self.group_weights /= np.bincount(group_strata, weights=self.group_weights)[group_strata]

    def build_sample(self, scores: NDArray[Any], min_value: float = 0.0) -> GroupSample:
        """Aggregate row `scores` by group: 0 or 1 for a rate, or -1, 0 or 1 (`min_value=-1`) for a difference."""
        values = self.compute_group_means(scores)
        # Sorting the weights, the values and then integers takes a fraction of the time of sorting pairs.
        unique_weights, unique_values = find_unique_values(self.group_weights), find_unique_values(values)
        offsets = unique_weights.searchsorted(self.group_weights) * len(unique_values)
        patterns, counts = np.unique(offsets + unique_values.searchsorted(values), return_counts=True)
        weight_codes, value_codes = np.divmod(patterns, len(unique_values))
        return GroupSample(unique_weights[weight_codes], unique_values[value_codes], counts.astype(float), min_value)

    def estimate_mean(self, scores: NDArray[Any]) -> float:
        return _compute_weighted_mean(self.compute_group_means(scores), self.group_weights)

    def compute_max_codes(self, codes: IndexArray) -> IndexArray:
        """Return the highest of each group's row `codes`."""
        max_codes = np.full(self._nonempty_groups[-1] + 1, codes.min())
        np.maximum.at(max_codes, self._group_codes, codes)
        return max_codes[self._nonempty_groups]

    def compute_group_means(self, scores: NDArray[Any]) -> FloatArray:
        sums = np.bincount(self._group_codes, scores if self._row_weights is None else scores * self._row_weights)
        return np.asarray(sums[self._nonempty_groups] / self._group_sizes)


def build_group_sample(
    scores: NDArray[Any],
    groups: IntegerArray,
    *,
    min_value: float = 0.0,
    strata: IntegerArray | None = None,
    count_groups_once: bool = False,
    weights: FloatArray | None = None,
) -> GroupSample:
    """Aggregate row `scores` by group. `GroupWeights` describes the parameters."""
    group_weights = GroupWeights(groups, strata=strata, count_groups_once=count_groups_once, weights=weights)
    return group_weights.build_sample(scores, min_value)


def _compute_weighted_mean(values: FloatArray, weights: FloatArray) -> float:
    return round(float((weights * values).sum() / weights.sum()), 12)  # so that a tie is 0, not -1e-17


def compute_interval(sample: GroupSample, alpha: float, requirement_count: int = 1) -> ConfidenceInterval:
    """Return one-sided bounds: the lower at `alpha`, the upper at `alpha / requirement_count`.

    A pass needs every requirement, so its bound is unadjusted. A fail needs only one, so its bound is adjusted.
    """
    upper_alpha = alpha / requirement_count
    return ConfidenceInterval(compute_lower_bound(sample, alpha), compute_upper_bound(sample, upper_alpha))


def compute_upper_bound(sample: GroupSample, alpha: float) -> float:
    return float(sample.invert_score(compute_lower_bound(sample.invert_values(), alpha)))


@lru_cache(maxsize=1 << 12)  # a slice is measured for its check, and again for its score
def compute_lower_bound(sample: GroupSample, alpha: float) -> float:
    """Return the `alpha` quantile of the resampled score, rounded down.

    It searches a fine grid by the secant method on the probit scale, where the CDF is nearly linear. Importing
    `scipy.optimize` would take longer than computing all of a run's intervals.
    """
    step, target_probit = (sample.estimate - sample.min_value) / _GRID_SIZE, _compute_probit(alpha)
    if step <= 0:
        return sample.min_value
    low, high = 0, _GRID_SIZE
    last_index, last_probit = float(_GRID_SIZE), 0.0
    guess = _GRID_SIZE + target_probit * compute_standard_error(sample) / step
    for attempt in count():
        index = int(guess) if attempt < _MAX_INTERPOLATION_STEPS and low <= guess <= high else (low + high) // 2
        index = min(max(index, low + 1), high - 1)
        probability = compute_bootstrap_cdf(sample, sample.min_value + index * step)
        low, high = (index, high) if probability <= alpha else (low, index)
        if high - low == 1:
            break
        probit = _compute_probit(probability)
        change = probit - last_probit
        guess = index + (target_probit - probit) * (index - last_index) / change if change else -1
        last_index, last_probit = index, probit
    return sample.min_value + low * step


def compute_standard_error(sample: GroupSample) -> float:
    """Return the standard error with one extra group that deviates by 1, so it is positive even if all agree."""
    squares = sample.counts @ (sample.weights * (sample.values - sample.estimate)) ** 2
    return float(np.sqrt(squares + sample.weights.max() ** 2) / (sample.counts @ sample.weights))


def _compute_probit(probability: float) -> float:
    return NormalDist().inv_cdf(min(max(probability, 1e-15), 1 - 1e-15))


def compute_bootstrap_cdf(sample: GroupSample, threshold: float, pseudo_weight: float | None = None) -> float:
    """Return P(resampled score <= `threshold`), by inverting the characteristic function of a sum of gammas."""
    counts = np.append(sample.counts, 1.0)
    weights = np.append(sample.weights, pseudo_weight or sample.weights.max())
    terms = weights * (np.append(sample.values, sample.min_value) - threshold)
    if terms.max() <= 0:
        return 1.0
    if terms.min() >= 0:
        return 0.0
    terms /= np.sqrt(counts @ terms**2)
    mean = counts @ terms
    if abs(mean) > _TAIL_CUTOFF_STDDEVS:
        return float(mean < 0)
    step = 2 * np.pi / (abs(mean) + _TAIL_CUTOFF_STDDEVS)
    total, start, size = 0.0, 0, 64
    while start < _MAX_SERIES_TERMS:
        half_integers = np.arange(start, start + size) + 0.5
        scaled = np.outer(half_integers * step, terms)
        modulus = np.exp(-0.5 * (np.log1p(scaled**2) * counts).sum(axis=1))
        total += (modulus * np.sin((np.arctan(scaled) * counts).sum(axis=1)) / half_integers).sum()
        if modulus[-1] < _SERIES_TOLERANCE:
            break
        start = size = start + size
    return float(0.5 - total / np.pi)


class QuantileEstimate(NamedTuple):
    """A quantile and its bounds. Each is an observed error, or infinite."""

    estimate: float
    lower: float
    upper: float


def estimate_quantile(
    errors: FloatArray, groups: IntegerArray, quantile: float, alpha: float, *, count_groups_once: bool = False
) -> QuantileEstimate:
    """Estimate the `quantile` of `errors`, with one-sided bounds at `alpha` from inverting the interval for a rate.

    The estimate is the smallest error that this fraction of the rows do not exceed. The upper bound is the smallest
    error whose fraction is significantly `quantile` or more, and the lower the smallest whose fraction may be. A row
    without a prediction has an infinite error, so that abstaining never improves a quantile.
    """
    observed = np.unique(errors[np.isfinite(errors)])

    def find_min_error(predicate: Callable[[GroupSample], bool]) -> float:
        def is_satisfied(error: float) -> bool:
            return predicate(build_group_sample(errors <= error, groups, count_groups_once=count_groups_once))

        index = bisect_left(observed, True, key=is_satisfied)
        return float(observed[index]) if index < len(observed) else math.inf

    return QuantileEstimate(
        find_min_error(lambda sample: sample.estimate >= quantile),
        find_min_error(lambda sample: compute_bootstrap_cdf(sample.invert_values(), 1 - quantile) >= alpha),
        find_min_error(lambda sample: compute_bootstrap_cdf(sample, quantile) <= alpha),
    )


def estimate_additional_groups(
    sample: GroupSample, threshold: float, alpha: float, requirement_count: int = 1
) -> int | None:
    """Return how many more similar groups would give a pass or, for an estimate below `threshold`, a fail.

    Returns None if `_MAX_GROWTH_FACTOR` times the data would not be enough.
    """
    if sample.estimate < threshold:
        sample, threshold = sample.invert_values(), sample.invert_score(threshold)
        alpha /= requirement_count

    def is_conclusive(extra_count: int) -> bool:
        scaled = replace(sample, counts=sample.counts * (1 + extra_count / sample.group_count))
        return compute_bootstrap_cdf(scaled, threshold) <= alpha

    extra_counts = range((_MAX_GROWTH_FACTOR - 1) * sample.group_count + 1)
    return bisect_left(extra_counts, True, key=is_conclusive) if is_conclusive(extra_counts[-1]) else None


def is_blocked_by_heaviest_group(sample: GroupSample, threshold: float, alpha: float) -> bool:
    """Return whether a group has over 3 times the mean weight, and a pseudo-group of mean weight would pass."""
    mean_weight = float(np.average(sample.weights, weights=sample.counts))
    has_outlier = float(sample.weights.max()) > 3 * mean_weight
    return has_outlier and compute_bootstrap_cdf(sample, threshold, mean_weight) <= alpha


def build_partially_annotated_sample(
    scores: FloatArray, is_changed: NDArray[np.bool_], groups: IntegerArray, weights: FloatArray
) -> GroupSample:
    """Build the sample of a paired difference when only a random subset of the changed rows is annotated.

    `scores` are 0 for an unchanged row, NaN for an unannotated changed row, and otherwise -1, 0 or 1. The annotated
    rows, of which there must be at least one, take the weight of all changed rows. Resampling heavier rows adds at
    least the variance that subsampling did. With every row annotated, this is the ordinary paired sample.
    """
    is_annotated = ~np.isnan(scores)
    scale = weights[is_changed].sum() / weights[is_changed & is_annotated].sum()
    scaled_weights = weights * np.where(is_changed, is_annotated * scale, 1)
    sample = build_group_sample(np.nan_to_num(scores), groups, min_value=-1, weights=scaled_weights)
    # The pseudo-group is as heavy as the heaviest group, which may be one that the sample missed. A pattern
    # with a count of 0 sets its weight and nothing else.
    max_weight = max(np.bincount(groups, weights).max(), weights[is_changed].max() * scale)
    if max_weight <= sample.weights.max():
        return sample
    return replace(
        sample,
        weights=np.append(sample.weights, max_weight),
        values=np.append(sample.values, sample.estimate),
        counts=np.append(sample.counts, 0),
    )
