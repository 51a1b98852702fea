"""Test paired outcomes against a threshold. The requirements of every check type are decided here."""

from copy import replace
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.results.check import CheckResult, CheckRole
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.stats.design_effect import (
    NO_CLUSTER,
    DesignEffect,
    compute_effective_sample,
    estimate_design_effect,
)
from pytest_mailwoman.stats.intervals import (
    GroupSample,
    GroupWeights,
    compute_interval,
    compute_lower_bound,
    compute_upper_bound,
    estimate_additional_groups,
    is_blocked_by_heaviest_group,
)

_MAX_GROWTH_FACTOR, _SMALL_GROUP_COUNT = 100, 10_000
"""More data is suggested only up to this multiple of the current group count, plus this many groups."""


@dataclass(frozen=True)
class ThresholdTest:
    """A confidence-bound test. Lower bounds are adjusted for looks, and upper bounds for `requirement_count`.

    If the outcomes are correlated within towns, both bounds use the effective sample size.
    """

    alpha: float
    requirement_count: int
    """The number of requirements in the spec, including those that this run deselected."""
    count_groups_once: bool = False
    look_number: int = 1
    candidate_count: int | None = None
    """Distinct candidates evaluated on the holdout set, this one included. None if unknown."""

    def evaluate_rate(
        self,
        id: str,
        paired: PairedOutcomes,
        minimum: float | None,
        *,
        role: CheckRole = "requirement",
        overall: bool = False,
    ) -> CheckResult:
        """Test whether the candidate's success rate is at least `minimum`. `overall` weights countries equally."""
        return self._evaluate(id, paired, minimum, role, overall, is_difference=False)

    def evaluate_difference(
        self,
        id: str,
        paired: PairedOutcomes,
        minimum: float | None,
        *,
        role: CheckRole = "requirement",
        overall: bool = False,
    ) -> CheckResult:
        """Test whether the candidate's rate minus the baseline's is at least `minimum`, which may be negative."""
        threshold = None if minimum is None else minimum + 0.0  # turns -0.0 into 0.0
        return self._evaluate(id, paired, threshold, role, overall, is_difference=True)

    def build_sample(
        self, paired: PairedOutcomes, scores: NDArray[np.generic], min_value: float, overall: bool
    ) -> GroupSample:
        """Aggregate per-row `scores`, whose lowest possible value is `min_value`, by the groups of `paired`."""
        return self.compute_weights(paired, overall).build_sample(scores, min_value)

    def compute_weights(self, paired: PairedOutcomes, overall: bool) -> GroupWeights:
        """Weight the groups of `paired`. With `overall`, every country has the same total weight."""
        strata = paired.strata if overall else None
        return GroupWeights(paired.groups, strata=strata, count_groups_once=self.count_groups_once)

    def _evaluate(
        self,
        id: str,
        paired: PairedOutcomes,
        threshold: float | None,
        role: CheckRole,
        overall: bool,
        is_difference: bool,
    ) -> CheckResult:
        """Compute the bounds and the outcome. A report without a threshold passes; callers may make it a finding."""
        result = CheckResult(
            id=id, outcome="insufficient_evidence", role=role, threshold=threshold, is_difference=is_difference
        )
        if not len(paired):
            return replace(result, reason="No row of the collection counts towards it. Add some.")
        weights = self.compute_weights(paired, overall)
        scores = paired.difference if is_difference else paired.candidate
        sample = weights.build_sample(scores, -1 if is_difference else 0.0)
        effect = _estimate_town_effect(paired, weights, scores)
        test_count = 1 if role == "report" else max(self.requirement_count, 1)
        look = 1 if role == "report" else self.look_number
        lower_alpha, upper_alpha = self.alpha / look**2, self.alpha / test_count
        effective = compute_effective_sample(sample, effect, self.alpha)
        unadjusted = compute_interval(effective, self.alpha)
        lower = compute_lower_bound(compute_effective_sample(sample, effect, lower_alpha), lower_alpha)
        upper = compute_upper_bound(compute_effective_sample(sample, effect, upper_alpha), upper_alpha)
        result = replace(
            result,
            estimate=sample.estimate + 0.0,
            lower=lower,
            upper=upper,
            plain=(unadjusted.lower, unadjusted.upper),
            candidate=weights.estimate_mean(paired.candidate),
            baseline=weights.estimate_mean(paired.baseline),
            rows=len(paired),
            groups=sample.group_count,
            effective_groups=effective.group_count if effect else None,
        )
        if threshold is None:
            unregistered = replace(result, reason="The spec registers no threshold for it. Add one.")
            return replace(result, outcome="pass") if role == "report" else unregistered
        if lower >= threshold:
            return replace(result, outcome="pass")
        if upper < threshold:
            return replace(result, outcome="fail", reason="The whole interval is below the threshold.")
        extra_groups = estimate_additional_groups(effective, threshold, self.alpha, test_count)
        if extra_groups is not None:
            extra_groups = round(extra_groups * sample.group_count / effective.group_count)
        next_look_groups = None
        if sample.estimate >= threshold:
            next_look_groups = estimate_additional_groups(effective, threshold, self.alpha / (look + 1) ** 2)
        reason = _format_advice(effective, threshold, next_look_groups, effect)
        if effect:
            reason = (
                f"The outcomes go by town, so {sample.group_count:,} groups in {effect.cluster_count:,} towns count as "
                f"{effective.group_count:,}. A narrower interval needs more towns, not more streets. {reason}"
            )
        if unadjusted.lower >= threshold:
            reason = f"It would pass on a first look, but this is look {look}. {reason}"
        if overall and _can_more_groups_help(effective, threshold, next_look_groups):
            reason += f" They count most in {self._find_smallest_country(paired)}."
        elif not overall and not effect and is_blocked_by_heaviest_group(sample, threshold, self.alpha):
            reason += _describe_heaviest_group(paired)
        return replace(result, more_groups=extra_groups, reason=reason)

    def _find_smallest_country(self, paired: PairedOutcomes) -> str:
        """Return the country of the group that has the largest weight in the overall score."""

        def compute_max_weight(country: str) -> float:
            outcomes = paired[paired.countries == country]
            return float(self.build_sample(outcomes, outcomes.candidate, 0, overall=True).weights.max())

        return str(max(np.unique(paired.countries), key=compute_max_weight))


def _estimate_town_effect(
    paired: PairedOutcomes, weights: GroupWeights, scores: NDArray[np.generic]
) -> DesignEffect | None:
    """Estimate the design effect of towns. A group whose rows differ in their town takes the highest code."""
    if paired.towns.max() == NO_CLUSTER:
        return None
    towns, countries = map(weights.compute_max_codes, (paired.towns, paired.strata))
    return estimate_design_effect(weights.compute_group_means(scores), weights.group_weights, towns, countries)


def _can_more_groups_help(sample: GroupSample, threshold: float, extra_groups: int | None) -> bool:
    return (
        extra_groups is not None
        and sample.estimate >= threshold
        and extra_groups <= _MAX_GROWTH_FACTOR * sample.group_count + _SMALL_GROUP_COUNT
    )


def _format_advice(sample: GroupSample, threshold: float, extra_groups: int | None, effect: DesignEffect | None) -> str:
    """Return advice for an inconclusive result, with a sample size if more data can help.

    `extra_groups` is at the next look's level. The advice is twice the size for 50% power, which usually suffices.
    """
    if extra_groups is not None and _can_more_groups_help(sample, threshold, extra_groups):
        units_per_group = effect.cluster_count / sample.group_count if effect else 1
        suggested_count = int(float(f"{2 * (sample.group_count + extra_groups) * units_per_group:.2g}"))
        suggestion = (
            f"About {suggested_count:,} new towns, or a random draw,"
            if effect
            else f"Too few addresses to tell. About {suggested_count:,} new ones, each on a street of its own,"
        )
        return f"{suggestion} would probably settle it: `mw-eval collection draw REGISTER --exclude SPEC --out DIR`."
    if sample.estimate < threshold:
        return "The estimate is below the threshold, so more data is unlikely to bring a pass."
    return "The estimate is so near the threshold that more data is unlikely to settle it."


def _describe_heaviest_group(paired: PairedOutcomes) -> str:
    rows = paired.rows[paired.groups == np.bincount(paired.groups).argmax()]
    name_count = len({name for row in rows for name in row.given_groups})
    chain = f" Shared streets or texts join {name_count:,} named groups in it." if name_count > 1 else ""
    return (
        f" One group of {len(rows):,} rows blocks a pass: {rows[0].group} ({rows[0].raw!r}).{chain} Thin it, or "
        "set `count_groups_once` in the next version of the spec."
    )
