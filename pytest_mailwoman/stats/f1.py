"""Precision, recall and F1 for two models on the same groups, with bounds on the differences.

The bounds are those of the Dirichlet cluster bootstrap, with a pseudo-group that is entirely incorrect for one
model and correct for the other. A ratio of sums has no closed form, and a draw for every group would take longer
than the rest of a run. So the sums themselves are drawn, with their correlation, each from the gamma distribution
that has its mean and variance under the bootstrap. These bounds are informational, and decide no check.

`tp`, `fn` and `fp` are counts of true positive, false negative and false positive spans.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from pytest_mailwoman.stats.intervals import FloatArray, IntegerArray

BOOTSTRAP_DRAW_COUNT = 10_000
SPAN_COUNT_TYPES = (
    GOLD_SPANS,
    CANDIDATE_FALSE_NEGATIVES,
    CANDIDATE_FALSE_POSITIVES,
    BASELINE_FALSE_NEGATIVES,
    BASELINE_FALSE_POSITIVES,
) = range(5)

_CELL_COUNT = 7
_AnyFloatArray = NDArray[np.floating[Any]]


class PairedF1Metrics(NamedTuple):
    """Rows are precision, recall and F1. Columns are the classes, then micro, then macro."""

    candidate: FloatArray
    baseline: FloatArray
    lower: FloatArray
    upper: FloatArray
    counts: IntegerArray
    """The total span counts, by `SPAN_COUNT_TYPES` and class."""


def compare_f1_metrics(blocks: Iterable[IntegerArray], class_count: int, alpha: float) -> PairedF1Metrics:
    """Compute both models' metrics, and one-sided bounds at `alpha` on their differences.

    Each block has the span counts of some groups, indexed by `SPAN_COUNT_TYPES`, class and group. The macro average
    is over the classes that have labels, so it covers the same classes for both models.
    """
    with threadpool_limits(1):  # on a busy machine, threads make these small products 30 times slower
        counts, sums, products, max_counts = _accumulate_totals(blocks, class_count)
        normal, exponential = _generate_noise(len(sums))
        drawn_candidate, drawn_baseline = _compute_confusion_counts(_draw_cell_sums(sums, products, normal))
    has_labels = counts[GOLD_SPANS] > 0
    candidate, baseline = (
        _compute_precision_recall_f1(confusion, has_labels)[..., 0].astype(np.float64)
        for confusion in _compute_confusion_counts(sums[:, None])
    )
    pseudo_group = max_counts.astype(np.float32)[:, None] * exponential
    lower = _compute_difference_lower_bound(drawn_candidate, drawn_baseline, pseudo_group, has_labels, alpha)
    upper = -_compute_difference_lower_bound(drawn_baseline, drawn_candidate, pseudo_group, has_labels, alpha)
    difference = candidate - baseline
    return PairedF1Metrics(candidate, baseline, np.minimum(lower, difference), np.maximum(upper, difference), counts)


def _accumulate_totals(
    blocks: Iterable[IntegerArray], class_count: int
) -> tuple[IntegerArray, FloatArray, FloatArray, FloatArray]:
    """Return the total counts, the cells' bootstrap means and covariances, and the largest group's span counts."""
    counts = np.zeros((len(SPAN_COUNT_TYPES), class_count), np.int64)
    sums, products = np.zeros(_CELL_COUNT * class_count), np.zeros((_CELL_COUNT * class_count,) * 2)
    max_counts = np.zeros(class_count + 1)  # by class, and then in total
    for block in blocks:
        cells = _partition_into_cells(block).reshape(len(sums), -1).astype(np.float64)
        counts += block.sum(axis=2)
        sums += cells.sum(axis=1)
        products += cells @ cells.T  # integers, so the result is independent of the group order
        gold, fn, fp, baseline_fn, baseline_fp = block
        spans = np.stack([gold, gold - fn + fp, gold - baseline_fn + baseline_fp])  # labelled, and predicted by each
        max_counts = np.maximum(max_counts, np.append(spans.max(axis=(0, 2)), spans.sum(axis=1).max()))
    return counts, sums, products, max_counts


def _partition_into_cells(block: IntegerArray) -> IntegerArray:
    """Assign each span to one cell, so that outcomes that both models share are drawn once and cancel."""
    gold, fn, fp, baseline_fn, baseline_fp = block
    shared_fn, shared_fp = np.minimum(fn, baseline_fn), np.minimum(fp, baseline_fp)
    return np.stack(
        [
            gold - np.maximum(fn, baseline_fn),
            *(shared_fn, fn - shared_fn, baseline_fn - shared_fn),
            *(shared_fp, fp - shared_fp, baseline_fp - shared_fp),
        ]
    )


def _compute_confusion_counts(cells: _AnyFloatArray) -> tuple[list[_AnyFloatArray], list[_AnyFloatArray]]:
    """Return [tp, fn, fp] for the candidate and for the baseline, by class and then in total."""
    by_class = cells.reshape(_CELL_COUNT, -1, cells.shape[1])
    shared_tp, shared_fn, fn, baseline_fn, shared_fp, fp, baseline_fp = np.concatenate(
        [by_class, by_class.sum(axis=1, keepdims=True)], axis=1
    )
    return (
        [shared_tp + baseline_fn, shared_fn + fn, shared_fp + fp],
        [shared_tp + fn, shared_fn + baseline_fn, shared_fp + baseline_fp],
    )


@lru_cache(maxsize=1)
def _generate_noise(size: int) -> tuple[_AnyFloatArray, _AnyFloatArray]:
    """Return `size` rows of standard normal draws and one row of exponential draws, from a fixed seed."""
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((size, BOOTSTRAP_DRAW_COUNT), np.float32)
    return normal, rng.standard_exponential(BOOTSTRAP_DRAW_COUNT, np.float32)


def _draw_cell_sums(sums: FloatArray, products: FloatArray, normal: _AnyFloatArray) -> _AnyFloatArray:
    """Convert `normal` draws to correlated gamma draws of the cell sums, by the Wilson-Hilferty transformation."""
    is_nonzero = sums > 0
    stddevs = np.sqrt(products.diagonal()[is_nonzero])
    eigenvalues, eigenvectors = np.linalg.eigh(products[np.ix_(is_nonzero, is_nonzero)] / np.outer(stddevs, stddevs))
    root = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T  # symmetric, so the signs cancel
    step = (stddevs / sums[is_nonzero] / 3)[:, None]
    base = ((root * step).astype(np.float32) @ normal[is_nonzero] + (1 - step**2).astype(np.float32)).clip(0)
    draws = np.zeros_like(normal)
    draws[is_nonzero] = base * base * base * sums[is_nonzero, None].astype(np.float32)
    return draws


def _compute_difference_lower_bound(
    confusion: list[_AnyFloatArray],
    other_confusion: list[_AnyFloatArray],
    pseudo_group: _AnyFloatArray,
    has_labels: NDArray[np.bool_],
    alpha: float,
) -> FloatArray:
    """Return the `alpha` quantile of the first model's metrics minus the other's, with a worst-case pseudo-group."""
    (tp, fn, fp), (other_tp, other_fn, other_fp) = confusion, other_confusion
    differences = _compute_precision_recall_f1([tp, fn + pseudo_group, fp + pseudo_group], has_labels)
    differences -= _compute_precision_recall_f1([other_tp + pseudo_group, other_fn, other_fp], has_labels)
    rank = int(alpha * BOOTSTRAP_DRAW_COUNT)
    differences.partition(rank)
    return differences[..., rank].astype(np.float64)


def _compute_precision_recall_f1(confusion: list[_AnyFloatArray], has_labels: NDArray[np.bool_]) -> _AnyFloatArray:
    """Return the metrics of [tp, fn, fp], in the layout of `PairedF1Metrics`. A zero denominator gives 0."""
    tp, fn, fp = confusion
    scores = np.empty((3, len(tp) + 1, tp.shape[1]), tp.dtype)
    for score, errors in zip(scores, (fp, fn, (fp + fn) / 2), strict=True):
        np.divide(tp, tp + errors + 1e-30, out=score[:-1])
        score[-1] = score[:-2][has_labels].sum(axis=0) / max(int(has_labels.sum()), 1)
    return scores
