"""Find the predictions that an upgrade changes, and estimate its gain from an annotated spreadsheet of them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from pytest_mailwoman.address.normalization import tokenize_text
from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.arrays import IndexArray, Mask, build_mask
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import open_spreadsheet, read_table
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.features import factorize_features
from pytest_mailwoman.collection.grouping import compute_group_ids
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.diff.traffic import Traffic
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model, ParserInput
from pytest_mailwoman.report.review import format_parse_cell
from pytest_mailwoman.scoring.exact_match import build_comparison_keys, is_same_parse
from pytest_mailwoman.stats.intervals import (
    FloatArray,
    GroupSample,
    IntegerArray,
    build_group_sample,
    build_partially_annotated_sample,
    compute_interval,
)

DIFF_ALPHA = 0.05
MAX_PATTERN_VALUES = 12  # per feature: `order` has hundreds
DIFF_SPREADSHEET_COLUMNS = ("number", "right", "address", "old", "new", "differs", "times", "key")
GAIN_BY_ANNOTATION = {"new": 1, "old": -1, "both": 0, "neither": 0}
_NO_PARSE_LABEL = "no parse"
_ROW_KEY_PATTERN = re.compile(r"m(\w{8})-i(\w{8})-([1-9][0-9]{0,8})")  # never auto-converted to a number or a date

DiffAnnotations = dict[int, str]
"""Annotations keyed by the spreadsheet's `number` column, which starts at 1."""


class IntervalEstimate(NamedTuple):
    value: float
    lower: float
    upper: float

    @classmethod
    def from_sample(cls, sample: GroupSample) -> IntervalEstimate:
        return cls(sample.estimate + 0.0, *compute_interval(sample, DIFF_ALPHA))


class PredictionChange(NamedTuple):
    address_index: int
    """The address's index in `Traffic.texts`."""
    text: str
    old: Parse
    new: Parse
    differing_tags: tuple[str, ...]


class PatternChangeRate(NamedTuple):
    feature: str
    value: str
    address_count: int
    changed_count: int
    change_rate: IntervalEstimate


class ComparisonFingerprint(NamedTuple):
    """Short hashes that identify the comparison that a spreadsheet was written from."""

    models_hash: str
    inputs_hash: str


@dataclass(frozen=True)
class PredictionDiff:
    traffic: Traffic
    old: Model
    new: Model
    old_parses: list[Parse]
    group_ids: IntegerArray
    """The addresses, grouped as in a collection with `old_parses` as the labels."""
    changed_mask: Mask
    changes: list[PredictionChange]
    """Shuffled with `fingerprint` as the seed, so that any prefix is a random sample."""
    fingerprint: ComparisonFingerprint
    folded: bool
    """Whether the street components are compared as one span."""

    @property
    def weightings(self) -> dict[str, FloatArray]:
        """Address weights: uniform and, if any address repeats, also by occurrence count.

        A repeat adds weight but no sample size: under either weighting, a group is one sampling unit.
        """
        counts = np.array(self.traffic.occurrence_counts, dtype=np.float64)
        return {"addresses": np.ones(len(counts))} | ({"traffic": counts} if counts.max() > 1 else {})

    def estimate_change_rates(self) -> dict[str, IntervalEstimate]:
        """Estimate the rate of changed predictions under each of `weightings`."""
        return {
            name: IntervalEstimate.from_sample(build_group_sample(self.changed_mask, self.group_ids, weights=weights))
            for name, weights in self.weightings.items()
        }

    @cached_property
    def features(self) -> list[tuple[str, list[str], IndexArray]]:
        """Each feature's name, values and per-address value codes, computed from the old parses."""
        features = factorize_features(self.traffic.texts, [parse.spans for parse in self.old_parses])
        return [(name, [value or _NO_PARSE_LABEL for value in values], codes) for name, values, codes in features]

    def iter_pattern_change_rates(self) -> Iterator[PatternChangeRate]:
        """Yield, for each feature with several values, the change rates of the values with the most changes."""
        for feature, values, codes in self.features:
            sizes = np.bincount(codes, minlength=len(values)).tolist()
            change_counts = np.bincount(codes[self.changed_mask], minlength=len(values)).tolist()
            ranked_codes = sorted(
                range(len(values)),
                key=lambda code: (-change_counts[code], -sizes[code], values[code] != _NO_PARSE_LABEL, values[code]),
            )
            for code in ranked_codes[:MAX_PATTERN_VALUES] if len(values) > 1 else ():
                mask = codes == code
                rate = IntervalEstimate.from_sample(build_group_sample(self.changed_mask[mask], self.group_ids[mask]))
                yield PatternChangeRate(feature, values[code], sizes[code], change_counts[code], rate)

    def count_street_split_changes(self) -> int:
        """Count the changes that vanish when street components are folded. Both parses of those may be correct."""
        return sum(is_same_parse(change.text, change.old, change.new, folded=True) for change in self.changes)


def diff_predictions(traffic: Traffic, old: Model, new: Model, predictor: Predictor, *, folded: bool) -> PredictionDiff:
    """Find the predictions that differ under exact match. `folded` compares the street components as one span."""
    inputs = [ParserInput(text) for text in traffic.texts]
    old_parses, new_parses = predictor.predict(old, inputs), predictor.predict(new, inputs)
    changes = [
        PredictionChange(index, text, old_parse, new_parse, _find_differing_tags(text, old_parse, new_parse, folded))
        for index, (text, old_parse, new_parse) in enumerate(zip(traffic.texts, old_parses, new_parses, strict=True))
        if not is_same_parse(text, old_parse, new_parse, folded=folded)
    ]
    values = [(change.text, change.old.values(change.text), change.new.values(change.text)) for change in changes]
    fingerprint = ComparisonFingerprint(
        _compute_short_hash(old.sha256, new.sha256, values),
        _compute_short_hash(traffic.texts, traffic.occurrence_counts),
    )
    changes.sort(key=lambda change: files.hash_bytes("".join((*fingerprint, change.text)).encode()))
    changed_mask = build_mask(np.array([change.address_index for change in changes], np.intp), len(inputs))
    group_ids = compute_group_ids([Row(text, "", parse) for text, parse in zip(traffic.texts, old_parses, strict=True)])
    return PredictionDiff(traffic, old, new, old_parses, group_ids, changed_mask, changes, fingerprint, folded)


def _find_differing_tags(text: str, old: Parse, new: Parse, folded: bool) -> tuple[str, ...]:
    by_value = old.by_value or new.by_value
    old_keys, new_keys = (build_comparison_keys(text, parse, folded=folded, by_value=by_value) for parse in (old, new))
    return tuple(sorted({str(key[0]) for key in (*old_keys, *new_keys) if old_keys.count(key) != new_keys.count(key)}))


def _compute_short_hash(*content: object) -> str:
    return files.hash_bytes(msgspec.json.encode(content))[:8]


@dataclass(frozen=True)
class UpgradeEstimate:
    annotations: DiffAnnotations
    gains: dict[str, IntervalEstimate]
    """The new model's accuracy minus the old model's, for each of `PredictionDiff.weightings`."""
    is_declared_random: bool
    """Whether the annotated rows are not a prefix of the spreadsheet, but the user declared them a random sample."""


def iter_spreadsheet_rows(comparison: PredictionDiff) -> Iterator[tuple[object, ...]]:
    """Yield the cells of `DIFF_SPREADSHEET_COLUMNS` for each change."""
    fingerprint, occurrence_counts = comparison.fingerprint, comparison.traffic.occurrence_counts
    for number, (address_index, text, old, new, tags) in enumerate(comparison.changes, 1):
        key = f"m{fingerprint.models_hash}-i{fingerprint.inputs_hash}-{number}"
        old_cell, new_cell = (format_parse_cell(text, parse) or _NO_PARSE_LABEL for parse in (old, new))
        yield number, "", text, old_cell, new_cell, " ".join(tags), occurrence_counts[address_index], key


def estimate_upgrade_gain(comparison: PredictionDiff, path: Path, *, random_sample: bool = False) -> UpgradeEstimate:
    """Estimate the gain from the annotated spreadsheet at `path`.

    The annotated rows must be its first rows, unless `random_sample` declares that they were drawn at random.
    """
    annotations = _read_annotations(comparison, path)
    first_gap = next((number for number in range(1, len(annotations) + 1) if number not in annotations), None)
    if first_gap and not random_sample:
        raise InputError(
            f"number {first_gap:,} has no annotation, but number {max(annotations):,} has. Only the spreadsheet's "
            "first rows are known to be a random sample, and hand-picked rows bias the estimate. Annotate every row "
            "up to the last, or add --random-sample if you drew these at random.",
            path,
        )
    scores = np.where(comparison.changed_mask, np.nan, 0.0)
    for number, annotation in annotations.items():
        scores[comparison.changes[number - 1].address_index] = GAIN_BY_ANNOTATION[annotation]
    gains = {
        name: IntervalEstimate.from_sample(
            build_partially_annotated_sample(scores, comparison.changed_mask, comparison.group_ids, weights)
        )
        for name, weights in comparison.weightings.items()
    }
    return UpgradeEstimate(annotations, gains, is_declared_random=bool(first_gap))


def _read_annotations(comparison: PredictionDiff, path: Path) -> DiffAnnotations:
    """Read the ASCII `key` and `right` columns, in any encoding. Raise `InputError` for invalid or no annotations."""
    text = open_spreadsheet(files.read_file_bytes(path), path)
    change_by_text = {change.text: change for change in comparison.changes}
    annotations: DiffAnnotations = {}
    for line, cells in read_table(text, path, {"right", "key"}.issubset, "the columns `right` and `key`"):
        if not (annotation := cells["right"].strip().lower()):
            continue
        try:
            if annotation not in GAIN_BY_ANNOTATION:
                raise ValueError(f"{cells['right']!r} is not a valid annotation. Write old, new, both or neither.")
            number = _parse_row_key(cells["key"], comparison)
            change = change_by_text.get(cells.get("address", ""))
            if change and tokenize_text(change.text) != tokenize_text(comparison.changes[number - 1].text):
                raise ValueError("the key belongs to another address. Undo the sort that omitted some columns.")
            previous = annotations.setdefault(number, annotation)
            if previous != annotation:
                raise ValueError(f"number {number:,} is annotated both {previous} and {annotation}. Keep one.")
        except ValueError as error:
            raise InputError(str(error), path, line) from None
    if not annotations:
        raise InputError("no row is annotated. Write old, new, both or neither under `right`.", path)
    return annotations


def _parse_row_key(key: str, comparison: PredictionDiff) -> int:
    """Return the row number in `key`. Raise `ValueError` unless the key belongs to `comparison`."""
    if not (match := _ROW_KEY_PATTERN.fullmatch(key.strip().lower())):
        raise ValueError(f"{key!r} is not a key that `diff` wrote. Restore the cell.")
    if match[2] != comparison.fingerprint.inputs_hash:
        raise ValueError("the spreadsheet was made from other addresses. Give the same file and --column again.")
    if match[1] != comparison.fingerprint.models_hash:
        raise ValueError(
            "the spreadsheet was made from other models or predictions. Give the same OLD and NEW, in that order and "
            "with the same options."
        )
    if int(match[3]) > len(comparison.changes):
        row_count = format_count(len(comparison.changes), "row")
        raise ValueError(f"{key!r} is beyond the spreadsheet's {row_count}. Restore the cell.")
    return int(match[3])
