"""Power analysis: the true score that a requirement needs, and the simulated probability of passing several.

A group's rows are assumed to succeed or fail together, which is the least informative case. A `design` is a
`GroupSample` whose values are ignored.
"""

from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, expit, logit, ndtri

from pytest_mailwoman.stats.intervals import FloatArray, GroupSample, IntegerArray, compute_bootstrap_cdf

TARGET_POWER = 0.8
"""The probability of passing at a required score."""
DEFAULT_DISCORDANCE_RATE = 0.10
"""The fraction of groups on which two equally good models differ, half in each direction."""
SIMULATION_DRAW_COUNT = 2_000

_BISECTION_STEPS = 20
_MAX_BATCH_ELEMENTS = 2_000_000  # cells times draws
_FIT_ITERATIONS = 8


def _build_sample_from_rates(design: GroupSample, rate_by_value: dict[float, float]) -> GroupSample:
    """Return `design` with each value assigned to its rate of the groups of every weight."""
    values = [value for value, rate in rate_by_value.items() if rate > 0]
    return GroupSample(
        np.tile(design.weights, len(values)),
        np.repeat(np.array(values, dtype=np.float64), len(design.weights)),
        np.concatenate([design.counts * rate_by_value[value] for value in values]),
        design.min_value,
    )


def double_group_counts(design: GroupSample) -> GroupSample:
    return replace(design, counts=2 * design.counts)


def compute_required_rate(design: GroupSample, minimum: float, alpha: float) -> float | None:
    """Return the true rate that passes with `TARGET_POWER`, or None if none does. It is exact for equal groups."""

    def is_passing(rate: float) -> bool:
        return compute_bootstrap_cdf(_build_sample_from_rates(design, {1: rate, 0: 1 - rate}), minimum) <= alpha

    if (observed := _find_min_by_bisection(is_passing, 0, 1)) is None:
        return None
    size = _compute_effective_sample_size(design)
    failures = np.floor(size * (1 - observed))
    return float(betaincinv(size - failures, failures + 1, TARGET_POWER)) if failures < size else 0.0


def compute_required_difference(design: GroupSample, minimum: float, alpha: float) -> float | None:
    """Approximate the true difference that passes with `TARGET_POWER`. Return None if none does."""
    discordance = DEFAULT_DISCORDANCE_RATE

    def is_passing(gain: float) -> bool:
        wins, losses = discordance / 2 + max(gain, 0), discordance / 2 + max(-gain, 0)
        sample = _build_sample_from_rates(design, {1: wins, -1: losses, 0: 1 - wins - losses})
        return compute_bootstrap_cdf(sample, minimum) <= alpha

    if (observed := _find_min_by_bisection(is_passing, discordance - 1, 1 - discordance)) is None:
        return None
    size = _compute_effective_sample_size(design)

    def has_target_power(gain: float) -> bool:
        standard_error = np.sqrt((discordance + abs(gain) - gain**2) / size)
        return bool(gain - ndtri(TARGET_POWER) * standard_error - 0.5 / size >= observed)  # continuity correction

    return _find_min_by_bisection(has_target_power, observed, 1 - discordance)


def _compute_effective_sample_size(design: GroupSample) -> float:
    return float((design.counts @ design.weights) ** 2 / (design.counts @ design.weights**2))


def _find_min_by_bisection(predicate: Callable[[float], bool], low: float, high: float) -> float | None:
    """Return the least value in [`low`, `high`] that satisfies a monotonic `predicate`, or None if `high` does not."""
    if not predicate(high):
        return None
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return high


@dataclass(frozen=True)
class SimulatedRequirement:
    """The parameters of one requirement in a simulation."""

    weights: FloatArray
    """Each group's number of rows in the requirement, which may be 0."""
    threshold: float
    is_difference: bool
    is_stratified: bool
    """Whether each stratum has the same total weight."""
    baseline_rate: float | None
    """The baseline's true rate, where it is known."""
    has_independent_outcomes: bool
    """Whether its outcomes differ from those of the other requirements, and so are drawn separately."""


class SimulatedPower(NamedTuple):
    joint_power: float
    power_by_requirement: list[float]


class PowerSimulation:
    """Estimates the probability that a candidate passes several requirements together.

    Groups with the same weight in every requirement form a cell, and only each cell's outcome counts are drawn.
    `discordance_rate` is the fraction of groups that the candidate either loses or wins.
    """

    def __init__(
        self,
        requirements: Sequence[SimulatedRequirement],
        strata: IntegerArray,
        gain: float,
        discordance_rate: float,
        alpha: float,
    ):
        self._requirements, self._gain, self._alpha = requirements, gain, alpha
        self._discordance_rate = discordance_rate
        cell_codes = np.unique(strata, return_inverse=True)[1]
        for requirement in requirements:
            codes = np.unique(requirement.weights, return_inverse=True)[1]
            cell_codes = np.unique(cell_codes * (codes.max() + 1) + codes, return_inverse=True)[1]
        _, first_indices, self._cell_sizes = np.unique(cell_codes, return_index=True, return_counts=True)
        self._strata = strata[first_indices]
        self._weights = [requirement.weights[first_indices] for requirement in requirements]
        self._baseline_rates = self._fit_baseline_rates()

    def estimate_power(self, growth: FloatArray | None = None, draws: int = SIMULATION_DRAW_COUNT) -> SimulatedPower:
        """Simulate `draws` runs, with each stratum's number of groups multiplied by its `growth`."""
        sizes = self._cell_sizes
        if growth is not None:
            sizes = np.rint(sizes * growth[self._strata]).astype(np.int64)
        rng, batch_size = np.random.default_rng(0), max(_MAX_BATCH_ELEMENTS // len(sizes), 1)
        draw_counts = [min(batch_size, draws - start) for start in range(0, draws, batch_size)]
        passes = np.concatenate([self._simulate_batch(sizes, draw_count, rng) for draw_count in draw_counts])
        return SimulatedPower(float(passes.all(axis=1).mean()), passes.mean(axis=0).tolist())

    def _simulate_batch(self, sizes: IntegerArray, draw_count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
        """Return whether each requirement (column) passes in each draw (row)."""
        shared_outcomes = self._draw_outcome_counts(sizes, self._baseline_rates, draw_count, rng)
        passes = np.empty((draw_count, len(self._requirements)), bool)
        for index, (requirement, cell_weights) in enumerate(zip(self._requirements, self._weights, strict=True)):
            cells = np.flatnonzero(cell_weights)
            weights, codes, totals = _group_cells_by_weight(
                requirement, cell_weights[cells], sizes[cells], self._strata[cells]
            )
            if requirement.has_independent_outcomes:
                rates = np.full(len(totals), 0.5 if requirement.baseline_rate is None else requirement.baseline_rate)
                lost, won, correct = self._draw_outcome_counts(totals, rates, draw_count, rng)
            else:
                lost, won, correct = (outcome[:, cells] @ np.eye(len(weights))[codes] for outcome in shared_outcomes)
            counts = [lost, totals - lost - won, won] if requirement.is_difference else [totals - correct, correct]
            passes[:, index] = _compare_lower_bounds(np.hstack(counts), weights, requirement, self._alpha)
        return passes

    def _draw_outcome_counts(
        self, sizes: IntegerArray, rates: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Draw the numbers of lost, won and correct groups. The candidate wins only groups that the baseline fails."""
        gain = self._gain
        gains = np.clip(gain, -rates, 1 - rates)
        swap_rates = np.minimum(
            max(self._discordance_rate - abs(gain), 0) / 2,
            np.minimum(1 - rates - gains.clip(0), rates + gains.clip(max=0)),
        )
        losses, wins = swap_rates - gains.clip(max=0), swap_rates + gains.clip(0)
        probabilities = np.stack([losses, wins, rates - losses, 1 - rates - wins], axis=1).clip(0)
        counts = rng.multinomial(sizes, probabilities, (draw_count, len(sizes)))
        lost, won, kept, _ = counts.astype(float).transpose(2, 0, 1)
        return lost, won, won + kept

    def _fit_baseline_rates(self) -> FloatArray:
        """Fit a baseline rate for each cell, so that every requirement's `baseline_rate` is approximately matched."""
        log_odds = np.zeros(len(self._cell_sizes))
        targets = [
            (weights * self._cell_sizes, requirement.baseline_rate)
            for requirement, weights in zip(self._requirements, self._weights, strict=True)
            if requirement.baseline_rate is not None
            and not (requirement.has_independent_outcomes or requirement.is_stratified)
        ]
        for _ in range(_FIT_ITERATIONS):
            for mass, rate in targets:
                fitted = mass @ expit(log_odds) / mass.sum()
                log_odds[mass > 0] += logit(np.clip(rate, 1e-6, 1 - 1e-6)) - logit(np.clip(fitted, 1e-9, 1 - 1e-9))
        return np.asarray(expit(log_odds))


def simulate_requirement(
    requirement: SimulatedRequirement, strata: IntegerArray, rates: FloatArray, alpha: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Draw one sample for each row of `rates`, and return whether `requirement` passes on it.

    A row has the true rates of incorrect and correct groups or, for a difference, of lost, tied and won groups.
    """
    groups = np.flatnonzero(requirement.weights)
    sizes = np.ones(len(groups), int)
    weights, _, totals = _group_cells_by_weight(requirement, requirement.weights[groups], sizes, strata[groups])
    counts = rng.multinomial(totals, rates[:, None, :]).transpose(0, 2, 1).reshape(len(rates), -1)
    return _compare_lower_bounds(counts.astype(float), weights, requirement, alpha)


def _group_cells_by_weight(
    requirement: SimulatedRequirement, weights: FloatArray, sizes: IntegerArray, strata: IntegerArray
) -> tuple[FloatArray, IntegerArray, IntegerArray]:
    """Return the cells' distinct weights in `requirement`, each cell's index into them, and the groups per weight."""
    if requirement.is_stratified:
        weights = weights / np.bincount(strata, weights * sizes)[strata]
    unique_weights, codes = np.unique(weights, return_inverse=True)
    return unique_weights, codes, np.bincount(codes, sizes).astype(np.int64)


def _compare_lower_bounds(
    counts: FloatArray, weights: FloatArray, requirement: SimulatedRequirement, alpha: float
) -> NDArray[np.bool_]:
    """Return, for each draw, whether the lower bound reaches the threshold of `requirement`.

    `counts` has a column for each value, from the minimum to 1, and each weight. A skewed normal approximation
    decides all but the borderline draws, which use `compute_bootstrap_cdf` as a real run does.
    """
    min_value, threshold = -1 if requirement.is_difference else 0, requirement.threshold
    values = np.repeat(np.arange(min_value, 2.0), len(weights))
    weights = np.tile(weights, 2 - min_value)
    terms, pseudo_term = weights * (values - threshold), weights.max() * (min_value - threshold)
    first, second, third, fourth = (counts @ terms**power + pseudo_term**power for power in (1, 2, 3, 4))
    second = second.clip(1e-300)
    z = ndtri(alpha)  # the standard normal quantile
    margin = first / np.sqrt(second) + z + (z**2 - 1) * third / second**1.5 / 3
    passes = np.asarray(margin >= 0)
    borderline = np.flatnonzero(np.abs(margin) <= np.minimum(z**2 * fourth / second**2, 1))
    unique_counts, inverse = np.unique(counts[borderline], axis=0, return_inverse=True)
    samples = (GroupSample(weights, values, draw, min_value) for draw in unique_counts)
    exact = [compute_bootstrap_cdf(sample, threshold) <= alpha for sample in samples]
    passes[borderline] = np.array(exact, bool)[inverse.ravel()]
    return passes
