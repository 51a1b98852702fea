"""Estimate the probability that a model passes, from the baseline's scores and a discordance rate."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_mailwoman.base.arrays import Mask
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import Check, run_check
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR
from pytest_mailwoman.stats.intervals import FloatArray
from pytest_mailwoman.stats.power import (
    DEFAULT_DISCORDANCE_RATE,
    TARGET_POWER,
    PowerSimulation,
    SimulatedRequirement,
    simulate_requirement,
)

_MIN_SOURCE_GROUPS, _MIN_SOURCE_GAP = 30, 0.25
_NEAR_CERTAIN_POWER = 0.99
_SIGNIFICANT_Z, _MIN_GAIN_STDDEV = 2, 0.01
_GROWTH_FACTORS, _GROWTH_TOLERANCE, _FAST_DRAW_COUNT = (2.0, 8.0, 64.0), 1.05, 600


class OutlierSource(NamedTuple):
    """A source on which the baseline scores far below the rest of its country."""

    country: str
    source: str
    rate: float
    other_sources_rate: float


@dataclass(frozen=True)
class BaselineDryRun:
    """The results of evaluating the baseline against itself, which is not a look."""

    evaluation: Evaluation
    results: dict[str, CheckResult]

    @classmethod
    def from_plan(
        cls,
        plan: Plan,
        baseline: Model,
        collection: Collection,
        predictor: Predictor,
        *,
        label_checks_only: bool = False,
    ) -> BaselineDryRun:
        """Run the plan's requirements, except losses on transformed texts: those are costly, and always 0 here."""
        evaluation = Evaluation(plan.spec, collection, baseline, baseline, predictor)
        threshold_test = plan.threshold_test
        checks = [
            check
            for check in plan.checks
            if check.role == "requirement"
            and (check.depends_on_labels(collection) if label_checks_only else _is_informative(check, collection))
        ]
        evaluation.predict(list(plan.iter_inputs(collection, checks)))
        return cls(evaluation, {check.id: run_check(check, evaluation, threshold_test) for check in checks})

    def get_rate(self, check_id: str) -> float | None:
        """Return the baseline's score on the check's rows, or None if it was not measured."""
        return self.results[check_id].candidate if check_id in self.results else None

    def find_missed_minimums(self) -> list[CheckResult]:
        """Return the results whose minimum is above the baseline's score."""
        return [
            result
            for result in self.results.values()
            if not result.is_difference and result.estimate is not None and result.estimate < (result.threshold or 0)
        ]

    def find_outlier_sources(self) -> Iterator[OutlierSource]:
        outcomes = self.evaluation.score_slice(ALL_ROWS_SELECTOR)
        sources = np.array([row.source for row in outcomes.rows.tolist()], dtype=object)
        for country, source in sorted(set(zip(outcomes.countries.tolist(), sources.tolist(), strict=True))):
            in_country = outcomes.countries == country
            source_outcomes = outcomes[in_country & (sources == source)]
            other_outcomes = outcomes[in_country & (sources != source)]
            if min(len(np.unique(part.groups)) for part in (source_outcomes, other_outcomes)) >= _MIN_SOURCE_GROUPS:
                rate, other_rate = float(source_outcomes.baseline.mean()), float(other_outcomes.baseline.mean())
                if other_rate - rate >= _MIN_SOURCE_GAP:
                    yield OutlierSource(country, source or "(none)", rate, other_rate)


class Discordance(NamedTuple):
    """The rate of rows on which exactly one of the two models is correct."""

    rate: float
    measured_candidate: str | None
    """The candidate in whose selection run the rate was measured. None if it is the default."""


def estimate_discordance(spec: Spec, baseline: Model | None, gain: float) -> Discordance:
    """Return the rate of the latest selection run against this baseline or, without one, the default."""
    discordance = Discordance(DEFAULT_DISCORDANCE_RATE + abs(gain), None)
    with suppress(InputError):
        for verdict in History(spec.history).iter_verdicts(lambda _: None):
            has_same_baseline = baseline and (verdict.baseline.sha256 == baseline.sha256 or not baseline.sha256)
            is_comparable = has_same_baseline and verdict.spec.name == spec.name and not verdict.identical
            scores = [score for score in verdict.scores if score.country]
            if verdict.trial and is_comparable and scores:
                rate = sum(score.wins + score.losses for score in scores) / sum(score.rows for score in scores)
                discordance = Discordance(max(rate, abs(gain)), verdict.candidate.name)
    return discordance


class PowerEstimate(NamedTuple):
    joint_power: float
    power_by_check: dict[str, float]
    unmeasured_check_ids: list[str]
    """The requirements that are omitted, because they have no rows or no baseline score."""
    additional_groups: dict[str, int] | None
    """By country, the groups that would raise `joint_power` to `TARGET_POWER`. None if no number would."""

    @property
    def bottleneck(self) -> str:
        """The id of the requirement with the lowest power."""
        return min(self.power_by_check, key=self.power_by_check.__getitem__)


class PowerAnalysis:
    """Simulates a plan's requirements on one collection at one alpha, for a model with a given true gain."""

    def __init__(self, plan: Plan, collection: Collection, alpha: float, dry_run: BaselineDryRun | None):
        self._alpha = alpha
        self._groups = collection.group_ids
        self._countries, strata = np.unique([row.country for row in collection.rows], return_inverse=True)
        self._strata = np.zeros(self._groups.max() + 1, np.intp)
        self._strata[self._groups] = strata
        self._requirements: dict[str, SimulatedRequirement] = {}
        self._unmeasured_check_ids: list[str] = []
        for check in plan.checks:
            if check.role != "requirement" or check.threshold is None:
                continue
            row_slice = check.select_slice(collection)
            rate = dry_run.get_rate(check.id) if dry_run else None
            if row_slice is None or not len(row_slice.row_indices) or (rate is None and not check.is_difference):
                self._unmeasured_check_ids.append(check.id)
                continue
            weights = np.bincount(self._groups[row_slice.row_indices], minlength=len(self._strata)).astype(float)
            if plan.spec.count_groups_once:
                weights = weights.clip(max=1)
            is_independent = row_slice.required_data != "labels"
            self._requirements[check.id] = SimulatedRequirement(
                weights, check.threshold, check.is_difference, check.overall, rate, is_independent
            )
        self._dry_run_results = dry_run.results if dry_run else {}
        self._country_baselines = list(self._iter_country_baselines(dry_run)) if dry_run else []

    def estimate_pass_probability(
        self, overall: CheckResult, results: Sequence[CheckResult], discordance_rate: float
    ) -> float:
        """Estimate the probability of passing all requirements, given a model's `results` on the selection set.

        The true gains are sampled around the noisy results. Each requirement's deviation from the `overall` gain
        is shrunk towards 0, by how far the requirements differ beyond their sampling variance.
        """
        results = [result for result in results if result.id in self._requirements]
        rng, gain = np.random.default_rng(0), overall.estimate or 0.0
        overall_stddev = math.sqrt(max(discordance_rate, 1 / overall.groups) / overall.groups)
        overall_gains = rng.normal(gain, overall_stddev, _FAST_DRAW_COUNT)
        deviations = [(result.candidate or 0) - (result.baseline or 0) - gain for result in results]
        variances = [
            max(discordance_rate, abs(gain + deviation)) / max(result.groups, 1)
            for result, deviation in zip(results, deviations, strict=True)
        ]
        # Take the maximum, so that one real regression is not averaged away by many unaffected countries.
        excess_variances = (
            deviation**2 - _SIGNIFICANT_Z**2 * variance
            for deviation, variance in zip(deviations, variances, strict=True)
        )
        between_variance = max([_MIN_GAIN_STDDEV**2, *excess_variances])
        passes = np.ones(_FAST_DRAW_COUNT, bool)
        for result, deviation, variance in zip(results, deviations, variances, strict=True):
            requirement = self._requirements[result.id]
            shrinkage_weight = 0.0 if requirement.is_stratified else between_variance / (between_variance + variance)
            offsets = rng.normal(shrinkage_weight * deviation, math.sqrt(shrinkage_weight * variance), _FAST_DRAW_COUNT)
            gains = (overall_gains + offsets).clip(-1, 1)
            if requirement.is_difference:
                change_rates = np.maximum(discordance_rate, np.abs(gains))
                outcome_rates = [(change_rates - gains) / 2, 1 - change_rates, (change_rates + gains) / 2]
            else:
                rates = self._sample_true_rates(result, gains, rng)
                outcome_rates = [1 - rates, rates]
            passes &= simulate_requirement(requirement, self._strata, np.stack(outcome_rates, axis=1), self._alpha, rng)
        return float(passes.mean())

    def _sample_true_rates(self, result: CheckResult, gains: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Sample true rates from the model's score or, if that varies less, from the baseline's plus `gains`."""

        def sample_posterior(rate: float, group_count: int) -> FloatArray:
            return rng.beta(rate * group_count + 0.5, (1 - rate) * group_count + 0.5, len(gains))

        estimates = [sample_posterior(result.candidate or 0, result.groups)]
        if (baseline_rate := self._requirements[result.id].baseline_rate) is not None:
            estimates.append(sample_posterior(baseline_rate, max(self._dry_run_results[result.id].groups, 1)) + gains)
        return min(estimates, key=lambda rates: float(rates.var())).clip(0, 1)

    def estimate_power(self, gain: float, discordance_rate: float) -> PowerEstimate:
        """Estimate each requirement's power and the joint power for a true `gain`, and the groups still needed."""
        requirements = [*self._requirements.values(), *self._country_baselines]
        simulation = PowerSimulation(requirements, self._strata, gain, discordance_rate, self._alpha)
        joint_power, powers = simulation.estimate_power()
        power_by_check = dict(zip(self._requirements, powers, strict=False))
        additional_groups = (
            {} if joint_power >= TARGET_POWER else self._estimate_additional_groups(simulation, power_by_check)
        )
        return PowerEstimate(joint_power, power_by_check, self._unmeasured_check_ids, additional_groups)

    def _iter_country_baselines(self, dry_run: BaselineDryRun) -> Iterator[SimulatedRequirement]:
        """Yield requirements that always pass, and only give the simulation each country's baseline rate."""
        outcomes = dry_run.evaluation.score_slice(ALL_ROWS_SELECTOR)
        for stratum, country in enumerate(self._countries.tolist()):
            if len(rates := outcomes.baseline[outcomes.countries == country]):
                weights = np.bincount(self._groups, minlength=len(self._strata)) * (self._strata == stratum)
                yield SimulatedRequirement(weights.astype(float), -1, False, False, float(rates.mean()), False)

    def _estimate_additional_groups(
        self, simulation: PowerSimulation, power_by_check: dict[str, float]
    ) -> dict[str, int] | None:
        """Return the fewest groups by country that reach `TARGET_POWER`, or None if no growth factor does.

        It tries growing the countries of the weakest requirement, then those of the uncertain single-country
        requirements, and then those of all uncertain ones.
        """
        weakest_first = sorted(power_by_check, key=power_by_check.__getitem__)
        uncertain = [check_id for check_id in weakest_first if power_by_check[check_id] < _NEAR_CERTAIN_POWER]
        single_country = [check_id for check_id in uncertain if self._mask_countries([check_id]).sum() == 1]
        weakest = uncertain[:1]
        if math.prod(power_by_check[check_id] for check_id in uncertain[1:]) < TARGET_POWER**2:
            single_country, weakest = single_country or uncertain, uncertain  # the others alone limit the power
        is_group_used = sum(requirement.weights for requirement in self._requirements.values()) > 0
        group_counts = np.bincount(self._strata[is_group_used], minlength=len(self._countries))
        masks = {mask.tobytes(): mask for mask in map(self._mask_countries, (weakest, single_country, uncertain))}
        best: dict[str, int] | None = None
        for country_mask in masks.values():
            if country_mask.any() and (factor := _find_min_growth_factor(simulation, country_mask)):
                additional = {
                    str(self._countries[stratum]): math.ceil(group_counts[stratum] * (factor - 1))
                    for stratum in np.flatnonzero(country_mask)
                }
                if best is None or sum(additional.values()) < sum(best.values()):
                    best = additional
        return best

    def _mask_countries(self, check_ids: Sequence[str]) -> Mask:
        """Mask the countries that have rows in any of these requirements."""
        mask = np.zeros(len(self._countries), bool)
        for check_id in check_ids:
            mask[self._strata[self._requirements[check_id].weights > 0]] = True
        return mask


def _find_min_growth_factor(simulation: PowerSimulation, country_mask: Mask) -> float | None:
    """Bisect for the smallest factor on the masked countries' sizes that reaches `TARGET_POWER`, or return None."""

    def reaches_target_power(factor: float) -> bool:
        estimate = simulation.estimate_power(np.where(country_mask, factor, 1.0), _FAST_DRAW_COUNT)
        return estimate.joint_power >= TARGET_POWER

    low = 1.0
    for high in _GROWTH_FACTORS:
        if reaches_target_power(high):
            break
        low = high
    else:
        return None
    while high / low > _GROWTH_TOLERANCE:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if reaches_target_power(middle) else (middle, high)
    return high


def _is_informative(check: Check, collection: Collection) -> bool:
    """Return whether the check's result says anything when the baseline is compared with itself."""
    row_slice = check.select_slice(collection)
    return not check.is_difference or row_slice is None or row_slice.required_data != "text"
