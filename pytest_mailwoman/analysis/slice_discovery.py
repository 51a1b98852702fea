"""Find slice predicates that separate incorrect rows from correct ones, error clusters, and patterns with a loss.

The predicate search samples one row per group. That bounds its cost, and makes a street with a thousand houses
one observation. `docs/reference/reports.md` gives the rules.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple, cast

import numpy as np

from pytest_mailwoman.base.arrays import IndexArray, Mask, find_unique_values
from pytest_mailwoman.collection.features import factorize_features
from pytest_mailwoman.collection.rows import FACETS, Row
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes, PairedOutcomes
from pytest_mailwoman.scoring.span_errors import ErrorType
from pytest_mailwoman.stats.association import compute_fisher_p_value, compute_log_likelihood_ratio, compute_odds_ratio
from pytest_mailwoman.stats.intervals import (
    GroupSample,
    IntegerArray,
    build_group_sample,
    compute_bootstrap_cdf,
    compute_lower_bound,
)

SlicePredicate = dict[str, list[str]]
"""Keys of a `select:`. A row matches if it has one of the values of every key."""

MIN_SLICE_GROUPS = 4
MAX_CAUSES = 5
MAX_PATTERNS = 5
MAX_INCORRECT_SAMPLE_SIZE, MAX_CORRECT_SAMPLE_SIZE = 100, 300

_PREDICATE_KEYS = (
    *("case", "separators", "script", "last_word", "first_word", "word", "mark", "has", "first", "last"),
    *("neighbours", "lacks", "several_words", "shape", "one_word", "order", "length"),
    *("country", "task", "source"),
)
"""Simplest first. Of two keys that separate the rows about equally well, the search chooses the earlier."""
_PREDICATE_KEY_RANKS = {key: rank for rank, key in enumerate(_PREDICATE_KEYS)}
_COMMON_TAGS = frozenset({"house_number", "street", "locality", "region", "postcode", "country"})
_NEAR_TIE_RATIO = 0.95
_SEARCH_ALPHA = 0.01
_MIN_ODDS_RATIO, _MIN_COVERAGE_RATE = 4, 0.1
_MAX_SEARCH_STEPS, _MAX_PREDICATE_KEYS = 5, 3
_MAX_SEARCHES = 10
_CLUSTER_ALPHA = 0.001
_MIN_OVERLAP_RATE = 0.7
_MIN_FAILURE_ODDS_RATIO = 1.5
_MAX_PATTERN_CANDIDATES = 3


class ContingencyTable(NamedTuple):
    """The number of incorrect rows and of correct rows that match a predicate, with the totals."""

    incorrect_matches: int
    incorrect_count: int
    correct_matches: int
    correct_count: int

    @classmethod
    def from_masks(cls, incorrect: Mask, correct: Mask) -> ContingencyTable:
        return cls(int(incorrect.sum()), len(incorrect), int(correct.sum()), len(correct))

    def is_significant(self, alpha: float, min_odds_ratio: float = _MIN_ODDS_RATIO) -> bool:
        """Return whether the odds ratio reaches `min_odds_ratio`, and Fisher's p-value is at most `alpha`."""
        return compute_odds_ratio(*self) >= min_odds_ratio and compute_fisher_p_value(*self) <= alpha


class SliceFinder:
    """Searches and evaluates slice predicates on a run's rows. Each row's features are computed lazily."""

    def __init__(self, outcomes: ExactMatchOutcomes):
        self._rows, self._groups = outcomes.rows, outcomes.exact.groups
        self._shuffle_ranks = np.random.default_rng(0).permutation(len(self._rows)).astype(np.int32)
        self._indices_by_rank = np.empty(len(self._rows), np.intp)
        self._indices_by_rank[self._shuffle_ranks] = np.arange(len(self._rows))
        self._feature_codes: dict[tuple[str, str], int] = defaultdict(count().__next__)
        self._features: list[tuple[str, str]] = []
        self._feature_codes_by_row: dict[int, IndexArray] = {}
        self._match_cache: dict[Hashable, Mask] = defaultdict(lambda: np.zeros((2, len(outcomes.rows)), bool))

    def shuffle_indices(self, indices: IndexArray) -> IndexArray:
        """Deduplicate `indices` and order them by a fixed permutation, so that samples of similar sets overlap."""
        return self._indices_by_rank[find_unique_values(self._shuffle_ranks[indices])]

    def sample_one_per_group(self, shuffled: IndexArray, max_size: int) -> IndexArray:
        """Return the first row of each of the first `max_size` groups in `shuffled`."""
        for prefix in (shuffled[: 2 * max_size], shuffled):
            first_positions = np.unique(self._groups[prefix], return_index=True)[1]
            if len(first_positions) >= max_size:
                break
        return prefix[np.sort(first_positions)[:max_size]]

    def match_predicate(self, predicate: SlicePredicate, indices: IndexArray) -> Mask:
        """Return whether each row at `indices` satisfies `predicate`. Results are cached by key, values and row."""
        mask = np.ones(len(indices), bool)
        for key, values in predicate.items():
            is_cached, is_match = self._match_cache[key, tuple(values)]
            rows, value_set, extract = indices[mask], frozenset(values), _get_feature_extractor(key)
            uncached = rows[~is_cached[rows]]
            is_match[uncached] = [not value_set.isdisjoint(extract(self._rows[index])) for index in uncached.tolist()]
            is_cached[uncached] = True
            mask[mask] = is_match[rows]
        return mask

    def build_contingency_table(
        self, predicate: SlicePredicate, incorrect: IndexArray, correct: IndexArray
    ) -> ContingencyTable:
        return ContingencyTable.from_masks(
            self.match_predicate(predicate, incorrect), self.match_predicate(predicate, correct)
        )

    def find_predicate(
        self, incorrect: IndexArray, correct: IndexArray, excluded_keys: Container[str]
    ) -> SlicePredicate:
        """Return the predicate that best separates the two samples, or an empty one if none is significant."""
        if len(incorrect) < MIN_SLICE_GROUPS or len(correct) < MIN_SLICE_GROUPS:
            return {}
        features, matrix, tested_count = self._build_feature_matrix(incorrect, correct, excluded_keys)
        if not features:
            return {}
        search = _PredicateSearch(features, matrix, len(incorrect), _SEARCH_ALPHA / tested_count)
        for _ in range(_MAX_SEARCH_STEPS):
            if not search.extend_predicate():
                break
        return dict(sorted(search.predicate.items()))

    def _build_feature_matrix(
        self, incorrect: IndexArray, correct: IndexArray, excluded_keys: Container[str]
    ) -> tuple[list[tuple[str, str]], Mask, int]:
        """Return the features of enough incorrect rows, their (row, feature) matrix, and the number of tests."""
        codes_by_row = [self._compute_feature_codes(index) for index in [*incorrect.tolist(), *correct.tolist()]]
        new_feature_count = len(self._feature_codes) - len(self._features)
        self._features += reversed(list(islice(reversed(self._feature_codes), new_feature_count)))
        codes = np.concatenate(codes_by_row)
        rows = np.repeat(np.arange(len(codes_by_row)), [len(row_codes) for row_codes in codes_by_row])
        frequent_codes = np.flatnonzero(np.bincount(codes[rows < len(incorrect)]) >= MIN_SLICE_GROUPS).tolist()
        usable_codes = [code for code in frequent_codes if self._features[code][0] not in excluded_keys]
        usable_codes.sort(key=lambda code: (_PREDICATE_KEY_RANKS[self._features[code][0]], self._features[code]))
        columns = np.full(len(self._features), len(usable_codes), np.int32)
        columns[usable_codes] = np.arange(len(usable_codes))
        matrix = np.zeros((len(codes_by_row), len(usable_codes) + 1), bool)
        matrix[rows, columns[codes]] = True
        tested_count = np.count_nonzero(np.bincount(codes) >= MIN_SLICE_GROUPS)
        return [self._features[code] for code in usable_codes], matrix[:, :-1], int(tested_count)

    def _compute_feature_codes(self, index: int) -> IndexArray:
        if index not in self._feature_codes_by_row:
            row, codes = self._rows[index], self._feature_codes
            row_codes = {codes[key, value] for key, extract in _FEATURE_EXTRACTORS for value in extract(row) if value}
            self._feature_codes_by_row[index] = np.fromiter(row_codes, np.intp, len(row_codes))
        return self._feature_codes_by_row[index]


def _get_feature_extractor(key: str) -> Callable[[Row], Iterable[str]]:
    if key == "lacks":
        return lambda row: _COMMON_TAGS.difference([span.tag for span in row.gold.spans])
    return cast("Callable[[Row], Iterable[str]]", FACETS["tag" if key == "has" else key])


_FEATURE_EXTRACTORS = [(key, _get_feature_extractor(key)) for key in _PREDICATE_KEYS]


class _PredicateSearch:
    """A greedy search that extends a predicate: an added key narrows it, and an added value widens it."""

    def __init__(self, features: list[tuple[str, str]], matrix: Mask, incorrect_count: int, alpha: float):
        self._features, self._feature_matrix, self._alpha = features, matrix, alpha
        self._keys = np.array([key for key, _ in features])
        self._incorrect_mask = np.arange(len(matrix)) < incorrect_count
        self._masks_by_key: dict[str, Mask] = {}
        self._log_likelihood_ratio = 0.0
        self.predicate: SlicePredicate = {}

    def extend_predicate(self) -> bool:
        """Add the best feature to `predicate` if it is a significant improvement. Return whether it was added."""
        is_match = self._match_rows()
        extended = self._feature_matrix & is_match[:, None]  # the rows that match if a column's feature is added
        if len(self.predicate) == _MAX_PREDICATE_KEYS:
            extended[:] = False
        for key in self.predicate:
            columns = self._keys == key
            widened = (self._feature_matrix[:, columns] & self._match_rows(key)[:, None]) | is_match[:, None]
            extended[:, columns] = False if key in ("has", "lacks") else widened  # their lists mean "all of"
        incorrect, correct = extended[self._incorrect_mask], extended[~self._incorrect_mask]
        match_counts = incorrect.sum(axis=0)
        ratios = compute_log_likelihood_ratio(match_counts, len(incorrect), correct.sum(axis=0), len(correct))
        ratios[match_counts < _MIN_COVERAGE_RATE * len(incorrect)] = 0
        best = int(np.argmax(ratios >= _NEAR_TIE_RATIO * ratios.max()))
        if ratios[best] * _NEAR_TIE_RATIO <= self._log_likelihood_ratio:
            return False
        key, value = self._features[best]
        can_change = ~is_match if key in self.predicate else is_match
        table = ContingencyTable.from_masks(
            extended[can_change & self._incorrect_mask, best], extended[can_change & ~self._incorrect_mask, best]
        )
        if not table.is_significant(self._alpha):
            return False
        self.predicate[key] = sorted([*self.predicate.get(key, ()), value])
        self._masks_by_key[key] = self._masks_by_key.get(key, False) | self._feature_matrix[:, best]
        self._log_likelihood_ratio = ratios[best]
        return True

    def _match_rows(self, excluded_key: str = "") -> Mask:
        """Return a mask of the sample rows that match the current predicate, ignoring `excluded_key`."""
        mask = np.ones(len(self._feature_matrix), bool)
        for key, key_mask in self._masks_by_key.items():
            if key != excluded_key:
                mask &= key_mask
        return mask


@dataclass
class ErrorCluster:
    predicate: SlicePredicate
    rows_by_error_type: dict[ErrorType, IndexArray] = field(default_factory=dict)

    @property
    def row_indices(self) -> IndexArray:
        return _merge_indices(*self.rows_by_error_type.values())

    def add_rows(self, error_type: ErrorType, rows: IndexArray) -> None:
        if len(rows):
            existing_rows = self.rows_by_error_type.get(error_type, rows[:0])
            self.rows_by_error_type[error_type] = _merge_indices(existing_rows, rows)


class ErrorClusterer:
    """Puts each (row, error type) in at most one cluster. `correct_sample` is drawn from `correct_count` rows."""

    def __init__(
        self,
        rows_by_error_type: Mapping[ErrorType, IndexArray],
        correct_sample: IndexArray,
        correct_count: int,
        finder: SliceFinder,
        excluded_keys: Container[str],
    ):
        self._slice_finder, self._excluded_keys = finder, excluded_keys
        self._remaining_rows = {
            key: finder.shuffle_indices(rows_by_error_type[key]) for key in sorted(rows_by_error_type)
        }
        self._correct_sample = correct_sample
        self._correct_count = correct_count
        incorrect = _merge_indices(np.empty(0, np.intp), *rows_by_error_type.values())
        self._unexplained_rows = finder.shuffle_indices(incorrect)
        self._clusters: list[ErrorCluster] = []

    def find_clusters(self) -> list[ErrorCluster]:
        """Cluster the incorrect rows by error type and then by predicate. Return the largest ones, largest first."""
        self._cluster_by_error_type()
        self._cluster_mixed_errors()
        self._cluster_remaining_errors()
        return sorted(self._clusters, key=lambda cluster: -len(cluster.row_indices))

    def _cluster_by_error_type(self) -> None:
        """Repeatedly search for a predicate for the remaining error type that has the most rows."""
        searched: set[ErrorType] = set()
        for _ in range(_MAX_SEARCHES):
            unsearched = (key for key in self._remaining_rows if key not in searched)
            error_type = max(unsearched, key=lambda key: len(self._remaining_rows[key]), default=None)
            if error_type is None or len(self._remaining_rows[error_type]) < MIN_SLICE_GROUPS:
                return
            sizes = [len(self._remaining_rows.get(other, ())) for other in searched]
            sizes += [len(cluster.row_indices) for cluster in self._clusters]
            if sum(size >= len(self._remaining_rows[error_type]) for size in sizes) >= MAX_CAUSES:
                return
            if predicate := self._find_predicate(error_type):
                cluster = self._get_or_create_cluster(predicate)
                self._move_matching_rows(error_type, cluster)
                for other in list(self._remaining_rows):
                    if self._is_related_error(other, error_type, cluster):
                        self._move_matching_rows(other, cluster)
            else:
                searched.add(error_type)

    def _cluster_mixed_errors(self) -> None:
        """Search for one predicate across all error types, for formats that cause many individually rare errors."""
        incorrect = self._slice_finder.sample_one_per_group(self._unexplained_rows, MAX_INCORRECT_SAMPLE_SIZE)
        predicate = self._slice_finder.find_predicate(incorrect, self._correct_sample, self._excluded_keys)
        if not predicate:
            return
        table = self._slice_finder.build_contingency_table(predicate, incorrect, self._correct_sample)
        estimated_matches = len(self._unexplained_rows) * table.incorrect_matches / table.incorrect_count
        if estimated_matches > self._correct_count * table.correct_matches / table.correct_count:
            cluster = self._get_or_create_cluster(predicate)
            for error_type in list(self._remaining_rows):
                self._move_matching_rows(error_type, cluster)

    def _cluster_remaining_errors(self) -> None:
        """Cluster the largest remaining error types without a predicate, merging those that share most rows."""
        for error_type in sorted(self._remaining_rows, key=lambda key: -len(self._remaining_rows[key]))[:_MAX_SEARCHES]:
            if error_type not in self._remaining_rows:
                continue
            cluster, rows = ErrorCluster({}), self._remaining_rows.pop(error_type)
            cluster.add_rows(error_type, rows)
            for other in list(self._remaining_rows) if len(rows) >= MIN_SLICE_GROUPS else ():
                if _has_high_overlap(self._remaining_rows[other], rows):
                    cluster.add_rows(other, self._remaining_rows.pop(other))
            self._clusters.append(cluster)

    def _find_predicate(self, error_type: ErrorType) -> SlicePredicate:
        """Return a predicate for `error_type`, if its rows also fail more often overall, or else an empty one.

        Only a locality before a country can merge with it, but that precondition alone is not a cause.
        """
        finder, rows = self._slice_finder, self._remaining_rows[error_type]
        sample = finder.sample_one_per_group(rows, MAX_INCORRECT_SAMPLE_SIZE)
        predicate = finder.find_predicate(sample, self._correct_sample, self._excluded_keys)
        if not predicate:
            return {}
        all_incorrect = finder.shuffle_indices(_merge_indices(self._unexplained_rows, rows))
        sample = finder.sample_one_per_group(all_incorrect, MAX_CORRECT_SAMPLE_SIZE)
        table = finder.build_contingency_table(predicate, sample, self._correct_sample)
        return predicate if table.is_significant(_CLUSTER_ALPHA, _MIN_FAILURE_ODDS_RATIO) else {}

    def _is_related_error(self, other: ErrorType, error_type: ErrorType, cluster: ErrorCluster) -> bool:
        """Return whether `other` has the tag of `error_type` and the cluster's predicate, or else co-occurs with it."""
        rows = self._remaining_rows[other]
        if other.tag != error_type.tag:
            return _has_high_overlap(rows, cluster.rows_by_error_type[error_type])
        sample = self._slice_finder.sample_one_per_group(rows, MAX_INCORRECT_SAMPLE_SIZE)
        table = self._slice_finder.build_contingency_table(cluster.predicate, sample, self._correct_sample)
        is_covered = table.incorrect_matches >= _MIN_OVERLAP_RATE * table.incorrect_count
        return is_covered and table.is_significant(_CLUSTER_ALPHA)

    def _get_or_create_cluster(self, predicate: SlicePredicate) -> ErrorCluster:
        if not any(cluster.predicate == predicate for cluster in self._clusters):
            self._clusters.append(ErrorCluster(predicate))
        return next(cluster for cluster in self._clusters if cluster.predicate == predicate)

    def _move_matching_rows(self, error_type: ErrorType, cluster: ErrorCluster) -> None:
        """Move the remaining rows of `error_type` that match the cluster's predicate into `cluster`."""
        rows = self._remaining_rows.pop(error_type)
        is_match = self._slice_finder.match_predicate(cluster.predicate, rows)
        cluster.add_rows(error_type, rows[is_match])
        self._unexplained_rows = self._unexplained_rows[~np.isin(self._unexplained_rows, rows[is_match], kind="table")]
        if not is_match.all():
            self._remaining_rows[error_type] = rows[~is_match]


def _merge_indices(*arrays: IndexArray) -> IndexArray:
    """Return the sorted union of `arrays`."""
    return find_unique_values(np.concatenate(arrays))


def _has_high_overlap(rows: IndexArray, other_rows: IndexArray) -> bool:
    """Return whether `rows` is at least half the size of `other_rows`, and mostly contained in it."""
    if 2 * len(rows) < len(other_rows):
        return False
    return len(np.intersect1d(other_rows, rows, assume_unique=True)) >= _MIN_OVERLAP_RATE * len(rows)


class AddressPattern(NamedTuple):
    feature: str
    value: str
    row_mask: Mask


def find_loss_patterns(paired: PairedOutcomes, alpha: float) -> tuple[list[AddressPattern], int]:
    """Return the address patterns that best explain the lost rows, best first, and the number of patterns tested.

    A pattern must have a loss, and a larger one than the other rows. Its bound counts groups, at `alpha` divided
    by the number tested. Its rows are then excluded, so that no other pattern is reported for sharing them.
    """
    difference = paired.difference
    if not (difference < 0).any():
        return [], 0
    rows = paired.rows.tolist()
    features = list(factorize_features([row.raw for row in rows], [row.gold.spans for row in rows]))
    tested_count = sum(len(values) for _, values, _ in features)
    patterns: list[AddressPattern] = []
    is_remaining = np.ones(len(paired), bool)

    def build_sample(row_mask: Mask) -> GroupSample:
        return build_group_sample(difference[row_mask], paired.groups[row_mask], min_value=-1)

    def is_significant(pattern: AddressPattern) -> bool:
        loss = build_sample(is_remaining & pattern.row_mask).invert_values()
        return compute_bootstrap_cdf(loss, 0) <= alpha / tested_count and (
            compute_bootstrap_cdf(loss, -compute_lower_bound(build_sample(is_remaining & ~pattern.row_mask), alpha))
            <= alpha / tested_count
        )

    while len(patterns) < MAX_PATTERNS and (
        pattern := next(filter(is_significant, _iter_pattern_candidates(features, difference, is_remaining)), None)
    ):
        patterns.append(pattern)
        is_remaining &= ~pattern.row_mask
    return patterns, tested_count


def _iter_pattern_candidates(
    features: list[tuple[str, list[str], IndexArray]], difference: IntegerArray, is_remaining: Mask
) -> Iterator[AddressPattern]:
    """Yield the patterns with a loss that best split the remaining rows, by a regression tree's criterion."""
    differences = difference[is_remaining]
    ranked = []
    for index, (_, values, codes) in enumerate(features):
        row_counts = np.bincount(codes[is_remaining])
        net_wins = np.bincount(codes[is_remaining], differences)
        excess = net_wins - row_counts * differences.mean()
        split_scores = excess / np.sqrt(np.maximum(row_counts * (len(differences) - row_counts), 1))
        ranked += [
            (round(split_scores[code], 12), index, values[code], code)
            for code in np.flatnonzero((net_wins < 0) & (excess < 0) & (row_counts < len(differences)))
            if values[code]  # a row with no labels has no order to select it by
        ]
    for _, index, value, code in sorted(ranked)[:_MAX_PATTERN_CANDIDATES]:
        name, _, codes = features[index]
        yield AddressPattern(name, value, codes == code)
