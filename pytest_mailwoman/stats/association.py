"""Measure whether a feature is more frequent in one set (`hits` of `size`) than in another."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammaln, xlogy


def compute_log_likelihood_ratio(
    hits: ArrayLike, size: int, other_hits: ArrayLike, other_size: int
) -> NDArray[np.float64]:
    """Return the log-likelihood ratio of separate rates to a pooled rate, or 0 unless the first rate is higher."""
    counts, other_counts = np.asarray(hits, float), np.asarray(other_hits, float)
    log_ratio = (
        _compute_binomial_log_likelihood(counts, size)
        + _compute_binomial_log_likelihood(other_counts, other_size)
        - _compute_binomial_log_likelihood(counts + other_counts, size + other_size)
    )
    return np.where(counts * other_size > other_counts * size, log_ratio, 0.0)


def _compute_binomial_log_likelihood(hits: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    return np.asarray(xlogy(hits, hits) + xlogy(size - hits, size - hits) - xlogy(size, size))


def compute_fisher_p_value(hits: int, size: int, other_hits: int, other_size: int) -> float:
    """Return the one-sided p-value of Fisher's exact test: the probability of at least `hits` in the first set."""
    total = hits + other_hits
    tail_hits = np.arange(hits, min(size, total) + 1)
    log_counts = _compute_log_binomial_coefficient(size, tail_hits)
    log_counts += _compute_log_binomial_coefficient(other_size, total - tail_hits)
    return float(np.exp(log_counts - _compute_log_binomial_coefficient(size + other_size, np.array(total))).sum())


def _compute_log_binomial_coefficient(size: int, chosen: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray(gammaln(size + 1) - gammaln(chosen + 1) - gammaln(size - chosen + 1))


def compute_odds_ratio(hits: int, size: int, other_hits: int, other_size: int) -> float:
    """Return the odds ratio, with 0.5 added to each cell so that it is always finite."""
    return (hits + 0.5) * (other_size - other_hits + 0.5) / ((size - hits + 0.5) * (other_hits + 0.5))
