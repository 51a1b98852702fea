"""The design effect of groups that are correlated within clusters, and their effective sample size.

The effective size is Korn and Graubard's (Survey Methodology, 1998), but applies only if a test finds a correlation:
applied always, it would cost independent groups too much power. `docs/explanation/statistics.md` has the method.
"""

from copy import replace
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pytest_mailwoman.base.arrays import IndexArray, find_unique_values
from pytest_mailwoman.stats.intervals import FloatArray, GroupSample

NO_CLUSTER = -1
"""The cluster code of a group that is independent of all others."""

_MIN_Z_SCORE = 2.0
"""The evidence of correlation that an adjustment needs. At 1.8, independent groups lose over 3 points of power."""
_MAX_SAMPLED_SHARE = 0.55
"""A cluster with more of its stratum's weight is the population itself, as a stratum's only cluster is."""


@dataclass(frozen=True)
class DesignEffect:
    """The ratio of a score's variance to its variance if the groups were independent."""

    ratio: float
    max_ratio: float
    """The group count of the largest cluster. No correlation gives a higher ratio."""
    degrees_of_freedom: float
    cluster_count: int


def compute_effective_sample(sample: GroupSample, effect: DesignEffect | None, alpha: float) -> GroupSample:
    """Scale the counts of `sample` down to its effective size for a one-sided bound at `alpha`."""
    if effect is None:
        return sample
    from scipy.special import stdtrit

    quantile_ratio = float(stdtrit(effect.degrees_of_freedom, alpha)) / NormalDist().inv_cdf(alpha)
    return replace(sample, counts=sample.counts / min(effect.ratio * quantile_ratio**2, effect.max_ratio))


def estimate_design_effect(
    values: FloatArray, weights: FloatArray, clusters: IndexArray, strata: IndexArray
) -> DesignEffect | None:
    """Estimate the design effect of a weighted mean, or return None if `values` show no correlation within clusters.

    Each array has one element per group. A cluster lies in one stratum, and strata may differ in their means.
    """
    has_cluster = clusters != NO_CLUSTER
    codes = clusters[has_cluster]
    if len(codes) < codes.max(initial=0) / 8:  # a few groups of a large collection
        codes = np.unique(codes, return_inverse=True)[1]
    shares = np.bincount(codes, (weights / np.bincount(strata, weights)[strata])[has_cluster])
    cluster_count = int(np.count_nonzero(shares))
    is_sampled = shares[codes] <= _MAX_SAMPLED_SHARE
    has_cluster[np.flatnonzero(has_cluster)[~is_sampled]], codes = False, codes[is_sampled]
    strata = 2 * strata + has_cluster  # the groups without a cluster may have another mean too

    def sum_stratum(terms: FloatArray) -> FloatArray:
        return np.asarray(np.bincount(strata, terms)[strata], np.float64)

    stratum_weights = sum_stratum(weights)
    sizes, leverages = np.bincount(codes), np.bincount(codes, (weights / stratum_weights)[has_cluster])
    # Only a cluster with a pair of groups, and with another cluster in its stratum, can show a correlation.
    is_informative = (sizes > 1) & (leverages < 1 - 1e-9)
    if not is_informative.any():
        return None

    def sum_clusters(terms: FloatArray) -> FloatArray:
        return np.asarray(np.bincount(codes, terms[has_cluster])[is_informative], np.float64)

    def sum_pair_products(terms: FloatArray) -> FloatArray:
        return sum_clusters(terms) ** 2 - sum_clusters(terms**2)

    residuals = weights * np.round(values - sum_stratum(weights * values) / stratum_weights, 12)
    squares, cluster_weights = residuals**2, sum_clusters(weights)
    # Unscaled, the largest clusters dominate, as they do the score. Scaled, the small ones are evidence too.
    scales = np.stack([np.ones(len(cluster_weights)), 1 / cluster_weights])
    # The sign-flip variance is near 0 if errors are rare, so the variance under pooled squares is its minimum.
    pooled_squares = weights**2 * sum_stratum(squares) / sum_stratum(weights**2)
    null_variances = np.maximum(*(2 * scales**2 @ sum_pair_products(terms) for terms in (squares, pooled_squares)))
    if (scales @ sum_pair_products(residuals) <= _MIN_Z_SCORE * np.sqrt(null_variances)).all():
        return None
    squared_sums = sum_clusters(residuals) ** 2 / (1 - leverages[is_informative])  # undoes the bias from centring
    pair_weights = sum_pair_products(weights)
    covariance = (scales @ (squared_sums - sum_clusters(squares)) / (scales @ pair_weights)).max()
    variance_terms = squared_sums / cluster_weights
    satterthwaite_degrees = 2 * variance_terms.sum() ** 2 / (variance_terms**2).sum()
    sampled_count = int(np.count_nonzero(sizes))
    return DesignEffect(
        ratio=float(1 + covariance * pair_weights.sum() / squares.sum()),
        max_ratio=float(sizes[is_informative].max()),
        degrees_of_freedom=min(satterthwaite_degrees, sampled_count - len(find_unique_values(strata[has_cluster]))),
        cluster_count=cluster_count,
    )
