"""Rank the rows whose label both models contradict by a label-noise score.

Agreement between the models is weak evidence, because related checkpoints share errors. The score is high if
the other rows of the country are labelled differently, and if the models are usually correct on the tag.
"""

import re
from collections import Counter
from collections.abc import Sequence
from math import log
from typing import NamedTuple

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.collection.rows import Row, partition_by_country
from pytest_mailwoman.scoring.outcomes import ExactMatchOutcomes
from pytest_mailwoman.scoring.span_errors import fold_parse_for_row

_MAX_REFERENCE_ROWS = 2_000  # per country; more rows cost time and add little information
_PSEUDOCOUNT = 0.5
_ORDER_WEIGHT = 0.5  # a rare tag order is often just a rare address
_MIN_SIGNIFICANT_LOG_ODDS = log(5)
_WORD_PATTERN = re.compile(r"\w+")
_DIGIT_PATTERN = re.compile(r"\d")
_UNLABELLED_TAG = "unlabelled"


class LabelNoiseScore(NamedTuple):
    score: float
    reason: str
    """Empty unless the other rows clearly support the prediction."""


class _TagDisagreement(NamedTuple):
    word: str
    labelled_tag: str
    predicted_tag: str


def rank_by_label_noise(outcomes: ExactMatchOutcomes, indices: Sequence[int]) -> dict[int, str]:
    """Map each of the row `indices` to its `LabelNoiseScore.reason`, in descending order of score."""
    rows_by_country = partition_by_country(outcomes.rows)
    countries = {outcomes.rows[index].country for index in indices}
    statistics = {country: _LabelStatistics(rows_by_country[country]) for country in countries}
    disputed = []
    for index in indices:
        row = outcomes.rows[index]
        parse = fold_parse_for_row(row, outcomes.candidate[index])
        words = _find_tag_disagreements(row, parse)
        statistics[row.country].confusion_counts.update({(word.labelled_tag, word.predicted_tag) for word in words})
        disputed.append((index, row, parse, words))
    scores = {index: statistics[row.country].score_label(row, parse, words) for index, row, parse, words in disputed}
    return {index: noise.reason for index, noise in sorted(scores.items(), key=lambda item: -item[1].score)}


class _LabelStatistics:
    """The number of groups in one country that have each (word, tag) pair and each tag order."""

    def __init__(self, rows: list[Row]):
        self._group_features: set[tuple[str, object]] = set()
        for row in rows[:: 1 + len(rows) // _MAX_REFERENCE_ROWS]:
            features = _format_tag_order(row.gold), *_list_tagged_words(row.raw, row.gold)
            self._group_features.update((row.group, feature) for feature in features)
        self._group_counts = Counter(feature for _, feature in self._group_features)
        self._tag_counts = Counter(span.tag for row in rows for span in row.gold.spans)
        self.confusion_counts: Counter[tuple[str, str]] = Counter()
        """The number of rows with each (labelled tag, predicted tag) disagreement."""

    def score_label(self, row: Row, parse: Parse, disagreements: list[_TagDisagreement]) -> LabelNoiseScore:
        """Score how strongly the other groups' words and tag orders support `parse` over the labels of `row`."""

        def count_other_groups(feature: object) -> int:
            return self._group_counts[feature] - ((row.group, feature) in self._group_features)

        order_counts = count_other_groups(_format_tag_order(parse)), count_other_groups(_format_tag_order(row.gold))
        score = _ORDER_WEIGHT * _compute_log_odds(*order_counts)
        if not disagreements:
            return LabelNoiseScore(score, "")
        counts = {
            item: [count_other_groups((item.word, tag)) for tag in (item.predicted_tag, item.labelled_tag)]
            for item in disagreements
        }
        log_odds = {item: _compute_log_odds(*pair) for item, pair in counts.items()}
        mean_log_odds = sum(log_odds.values()) / len(log_odds)
        score += mean_log_odds - log(max(map(self._compute_confusion_rate, disagreements)))
        if mean_log_odds < _MIN_SIGNIFICANT_LOG_ODDS:
            return LabelNoiseScore(score, "")
        word, labelled_tag, predicted_tag = strongest = max(log_odds, key=log_odds.__getitem__)
        predicted_count, labelled_count = counts[strongest]
        subject = f"a word shaped like {word!r}" if "9" in word else f"the word {word!r}"
        evidence = f"{predicted_tag} in {predicted_count:,} other groups, and {labelled_tag} in {labelled_count:,}"
        return LabelNoiseScore(score, f"{subject} is {evidence}")

    def _compute_confusion_rate(self, disagreement: _TagDisagreement) -> float:
        """Return the rate at which the models predict `predicted_tag` for labels with `labelled_tag`."""
        row_count = self.confusion_counts[disagreement.labelled_tag, disagreement.predicted_tag]
        return row_count / max(row_count, self._tag_counts[disagreement.labelled_tag])


def _compute_log_odds(predicted_count: int, labelled_count: int) -> float:
    return log((predicted_count + _PSEUDOCOUNT) / (labelled_count + _PSEUDOCOUNT))


def _format_tag_order(parse: Parse) -> str:
    return " ".join([tag for tag, _, _ in parse.spans])


def _list_tagged_words(text: str, parse: Parse) -> list[tuple[str, str]]:
    """Return (word, tag) for each word of `text`, lower-cased and with every digit replaced by 9."""
    tags = [_UNLABELLED_TAG] * len(text)
    for tag, start, end in parse.spans:
        tags[start:end] = [tag] * (end - start)
    return [(word[0].lower(), tags[word.start()]) for word in _WORD_PATTERN.finditer(_DIGIT_PATTERN.sub("9", text))]


def _find_tag_disagreements(row: Row, parse: Parse) -> list[_TagDisagreement]:
    pairs = zip(_list_tagged_words(row.raw, row.gold), _list_tagged_words(row.raw, parse), strict=True)
    return [
        _TagDisagreement(word, labelled, predicted)
        for (word, labelled), (_, predicted) in pairs
        if labelled != predicted
    ]
