"""Define the checks of an upstream spec, geocode checks included.

They are decided on upstream's registered interval, whose bounds each use the same tail probability. A pass also
needs the plugin's native interval to pass. The former uses upstream's groups, and the latter also groups by text
and street.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.address.spans import STREET_TAGS
from pytest_mailwoman.base.arrays import factorize_codes
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import JsonLinesFile
from pytest_mailwoman.checks.exact_match import ExactMatchCheck
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.evaluation.check import Check, Measurement
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.mailwoman.collections import get_registered_group
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.report.formatting import (
    format_check_metrics,
    format_exclusions,
    format_interval,
    format_outcome_label,
)
from pytest_mailwoman.report.html import html_table
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import ModelIdentity
from pytest_mailwoman.scoring.outcomes import PairedOutcomes

Arm = Literal["published", "candidate"]
_TagValuePair = tuple[str, str]

ARMS: tuple[Arm, Arm] = ("published", "candidate")
BASE_LOCALE = "en-us"
LOCALE_BY_COUNTRY = {
    locale[-2:].upper(): locale for locale in ("fr-fr", "en-gb", "de-de", "en-in", "es-es", "it-it", "en-au", "en-nz")
}
"""The locale of the weights package that serves each country. Other countries use `BASE_LOCALE`."""
_PLACE_TAGS = ("locality", "dependent_locality", "subregion", "region", "country")


def get_models_by_arm(evaluation: Evaluation) -> dict[Arm, Model]:
    return {"published": evaluation.baseline, "candidate": evaluation.candidate}


def get_artifact_hash(model: Model | ModelIdentity) -> str | None:
    """Return the hash of `model.onnx`, by which upstream identifies a model, or else that of the recording."""
    digests = model.digests if isinstance(model, Model) else model.files
    return digests.get("model.onnx") or model.sha256


class StratumClusters(NamedTuple):
    """One stratum: for each of its groups, the number of rows and the sum of their scores."""

    sizes: NDArray[np.float64]
    totals: NDArray[np.float64]

    @classmethod
    def from_scores(cls, scores: NDArray[Any], groups: NDArray[np.intp]) -> StratumClusters:
        sizes = np.bincount(groups)
        return cls(sizes[sizes > 0].astype(float), np.bincount(groups, scores).astype(float)[sizes > 0])

    @property
    def group_count(self) -> int:
        return len(self.sizes)

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / self.sizes.sum())

    @property
    def variance(self) -> float:
        """The variance of the mean. Residuals are scaled to integers, so that rounding cannot make one non-zero."""
        row_count = self.sizes.sum()
        residuals = self.totals * row_count - self.totals.sum() * self.sizes
        return float(self.group_count / (self.group_count - 1) * (residuals @ residuals) / row_count**4)


class RegisteredInterval(NamedTuple):
    lower: float
    upper: float
    effective_rows: float | None = None
    degrees_of_freedom: float | None = None
    degenerate_strata: int = 0


def compute_tail_probability(confidence: float, check_count: int, correction: Literal["bonferroni", "sidak"]) -> float:
    """Return the tail probability of one bound, corrected for `check_count` two-sided intervals."""
    alpha = (1 - confidence) / check_count if correction == "bonferroni" else 1 - confidence ** (1 / check_count)
    return round(float(alpha) / 2, 15)


def compute_registered_rate_interval(clusters: StratumClusters, tail: float) -> RegisteredInterval:
    """Return the Clopper-Pearson interval at the effective sample size. `clusters` needs at least two groups."""
    from scipy.special import betaincinv

    rate, row_count, variance = clusters.mean, float(clusters.sizes.sum()), clusters.variance
    if rate in (0, 1):
        effective_rows = float(clusters.group_count)
    elif variance:
        effective_rows = min(max(rate * (1 - rate) / variance, clusters.group_count), row_count)
    else:
        effective_rows = row_count
    successes, failures = rate * effective_rows, (1 - rate) * effective_rows
    lower = float(betaincinv(successes, failures + 1, tail)) if successes else 0.0
    upper = float(betaincinv(successes + 1, failures, 1 - tail)) if failures else 1.0
    return RegisteredInterval(lower, upper, effective_rows=effective_rows)


def compute_registered_difference_interval(strata: Sequence[StratumClusters], tail: float) -> RegisteredInterval:
    """Return a cluster-robust t interval for the unweighted mean over `strata`. Each needs at least two groups."""
    from scipy.special import stdtrit

    group_counts = np.array([stratum.group_count for stratum in strata])
    variances = np.array([stratum.variance for stratum in strata])
    terms = np.where(variances > 0, variances, (1 - tail ** (1 / group_counts)) / group_counts) / len(strata) ** 2
    degrees_of_freedom = max(1.0, float(terms.sum() ** 2 / (terms**2 / (group_counts - 1)).sum()))
    mean = sum(stratum.mean for stratum in strata) / len(strata)
    margin = float(stdtrit(degrees_of_freedom, 1 - tail) * np.sqrt(terms.sum()))
    lower, upper = max(mean - margin, -1.0), min(mean + margin, 1.0)
    return RegisteredInterval(lower, upper, None, degrees_of_freedom, int((variances == 0).sum()))


class _TaggedValue(msgspec.Struct, gc=False):
    tag: str
    value: str


class _GeocoderResponse(msgspec.Struct, gc=False):
    raw: str
    components: dict[str, str | list[str] | None]
    hierarchy: list[_TaggedValue]
    dropped_components: list[_TaggedValue] = []
    country: str | None = None
    """The row's country, for a text that occurs in the collections of two countries."""


class UpstreamGeocodeGrade(msgspec.Struct, rename="camel", gc=False):
    exact: bool
    components_exact: bool
    places_exact: bool
    missing: int
    additional: int
    unplaced: int


class GeocodeRecording:
    """The recorded responses of upstream's geocoder for one arm."""

    def __init__(self, path: Path):
        self._path = path
        self._responses: dict[tuple[str, str | None], _GeocoderResponse] = {}
        for line, record in JsonLinesFile(path):
            try:
                response = msgspec.convert(record, _GeocoderResponse)
            except msgspec.ValidationError as error:
                raise InputError(f"invalid geocoder response: {error}. Record it again.", path, line) from None
            if self._responses.setdefault((response.raw, response.country), response) != response:
                raise InputError(f"{response.raw!r} already has a different response. Keep one.", path, line)

    def build_nonempty_mask(self, rows: Sequence[Row]) -> list[bool]:
        return [bool(_list_returned_components(self._get_response(row))) for row in rows]

    def grade_rows(self, rows: Sequence[Row]) -> list[UpstreamGeocodeGrade]:
        return [_grade_response(row, self._get_response(row)) for row in rows]

    def _get_response(self, row: Row) -> _GeocoderResponse:
        """Return the response for the row's text and country, or for its text alone. Raise `InputError` if none."""
        response = self._responses.get((row.raw, row.country)) or self._responses.get((row.raw, None))
        if response is None:
            message = f"no response for {row.raw!r}. `mw-eval inputs SPEC` lists every text to record."
            raise InputError(message, self._path)
        return response


def _grade_response(row: Row, response: _GeocoderResponse) -> UpstreamGeocodeGrade:
    """Compute upstream's geocode outcome: the components match the labels, and every labelled place is resolved."""
    labels = row.gold.values(row.raw)
    expected = _count_components(labels, row.country)
    actual = _count_components(_list_returned_components(response), row.country)
    resolved = {(place.tag, _normalize_value(place.value)) for place in response.hierarchy}
    unresolved = sum(tag in _PLACE_TAGS and (tag, _normalize_value(value)) not in resolved for tag, value in labels)
    return UpstreamGeocodeGrade(
        exact=expected == actual and not unresolved,
        components_exact=expected == actual,
        places_exact=not unresolved,
        missing=(expected - actual).total(),
        additional=(actual - expected).total(),
        unplaced=unresolved,
    )


def _list_returned_components(response: _GeocoderResponse) -> list[_TagValuePair]:
    """Return the response's non-blank (tag, value) pairs, dropped components included."""
    pairs = [(component.tag, component.value) for component in response.dropped_components]
    for tag, values in response.components.items():
        pairs += [(tag, value) for value in ([values] if isinstance(values, str) else values or ())]
    return [(tag, value) for tag, value in pairs if value.strip()]


def _count_components(pairs: Iterable[_TagValuePair], country: str) -> Counter[_TagValuePair]:
    """Count normalized (tag, value) pairs. Outside the US, street parts are pooled into one sorted word list."""
    counts: Counter[_TagValuePair] = Counter()
    street_words: list[str] = []
    for tag, value in pairs:
        if tag in STREET_TAGS and country != "US":
            street_words += _normalize_value(value).split()
        else:
            counts[tag, _normalize_value(value)] += 1
    if street_words:
        counts["street", " ".join(sorted(street_words))] += 1
    return counts


def _normalize_value(value: str) -> str:
    """Lowercase `value`, and collapse its whitespace."""
    return " ".join(value.lower().split())


class UpstreamCheckDetails(msgspec.Struct):
    registered: RegisteredInterval
    our_lower: float
    our_upper: float


@dataclass(frozen=True, kw_only=True)
class UpstreamCheck(ExactMatchCheck):
    requirement_id: str
    """The id of the requirement in the upstream spec."""
    has_confidence: bool

    @property
    def threshold_name(self) -> Literal["minimum", "max_loss", "objective"]:
        if self.requirement_id == "objective":
            return "objective"
        return "max_loss" if self.is_difference else "minimum"

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        if self.overall and not self.selector.country:
            return "The spec lists no `countries` for it. Add them."
        reason = super().find_unmet_precondition(collection)
        excluded_counts = self.select_slice(collection).excluded_counts
        if reason and excluded_counts:
            return (
                f"{reason} The spec does not admit these: {format_exclusions(excluded_counts)}. A row's "
                "provenance comes from the audit beside its manifest."
            )
        return reason

    def decide(self, measurement: Measurement, threshold_test: ThresholdTest) -> CheckResult:
        """Decide on both intervals. The spec's `alpha` is the registered tail, so they are at the same level."""
        native, paired = super().decide(measurement, threshold_test), measurement.outcomes
        assert paired and native.lower is not None and native.upper is not None
        result = replace(native, outcome="insufficient_evidence", lower=None, upper=None, plain=None, more_groups=None)
        if not self.has_confidence:
            return replace(result, reason="The spec registers no `confidenceLevel`. Add one.")
        paired = replace(paired, groups=factorize_codes(map(get_registered_group, paired.rows)))
        countries = np.unique(paired.countries)
        subsets = [paired[paired.countries == code] for code in countries] if self.overall else [paired]
        strata = [
            StratumClusters.from_scores(subset.difference if self.is_difference else subset.candidate, subset.groups)
            for subset in subsets
        ]
        if min(stratum.group_count for stratum in strata) < 2:
            return replace(result, reason="Its interval needs two groups in each stratum. Add some.")
        tail = threshold_test.alpha
        registered = (
            compute_registered_difference_interval(strata, tail)
            if self.is_difference
            else compute_registered_rate_interval(strata[0], tail)
        )
        result = replace(result, lower=registered.lower, upper=registered.upper)
        details = UpstreamCheckDetails(registered, native.lower, native.upper)
        return _decide_outcome(result, registered, native).with_details(details)


def _decide_outcome(result: CheckResult, registered: RegisteredInterval, native: CheckResult) -> CheckResult:
    """Set the outcome of `result`: `registered` alone can fail it, but a pass needs `native` to pass too."""
    if result.threshold is None:
        return replace(result, reason=native.reason)
    if registered.upper < result.threshold:
        return replace(result, outcome="fail", reason="The whole interval is below the threshold.")
    if registered.lower >= result.threshold and native.outcome == "pass":
        return replace(result, outcome="pass")
    reason = "The registered interval holds the threshold."
    if registered.lower >= result.threshold:
        reason = "The registered interval clears the threshold, but ours does not, and a pass needs both."
    if native.outcome == "insufficient_evidence":
        return replace(result, reason=f"{reason} {native.reason}", more_groups=native.more_groups)
    return replace(result, reason=reason)


def format_geocodes_filename(arm: Arm, sha256: str | None) -> str:
    """Return a recording's filename. It includes the model hash, so another model's responses cannot be used."""
    return f"geocode.{arm}.{(sha256 or 'unknown')[:16]}.jsonl"


@dataclass(frozen=True, kw_only=True)
class UpstreamGeocodeCheck(UpstreamCheck):
    model_pins: Mapping[Arm, str | None]
    recording_paths: Mapping[str, Path]
    """All the recordings in the collection directory, by filename."""
    read_recording: Callable[[Path], GeocodeRecording]

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        pinned = [format_geocodes_filename(arm, sha256) for arm, sha256 in self.model_pins.items() if sha256]
        return super().find_unmet_precondition(collection) or self._describe_missing_recordings(pinned)

    def measure(self, evaluation: Evaluation) -> Measurement | CheckResult:
        if reason := self._describe_missing_recordings(self._list_recording_filenames(evaluation)):
            return self.build_result("insufficient_evidence", reason)
        row_slice = self.select_slice(evaluation.collection)
        rows = row_slice.rows
        recordings = self.load_recordings(evaluation)
        published, candidate = ([grade.exact for grade in recording.grade_rows(rows)] for recording in recordings)
        return Measurement(PairedOutcomes.from_slice(row_slice, candidate, published))

    def find_nonempty_parses(self, evaluation: Evaluation) -> PairedOutcomes:
        rows = self.select_slice(evaluation.collection).rows
        recordings = self.load_recordings(evaluation)
        published, candidate = (recording.build_nonempty_mask(rows) for recording in recordings)
        return PairedOutcomes.from_rows(rows, candidate, published)

    def load_recordings(self, evaluation: Evaluation) -> list[GeocodeRecording]:
        """Return the published model's recording, then the candidate's."""
        return [self.read_recording(self.recording_paths[name]) for name in self._list_recording_filenames(evaluation)]

    def _list_recording_filenames(self, evaluation: Evaluation) -> list[str]:
        models = get_models_by_arm(evaluation)
        return [
            format_geocodes_filename(arm, self.model_pins.get(arm) or get_artifact_hash(models[arm])) for arm in ARMS
        ]

    def _describe_missing_recordings(self, names: Sequence[str]) -> str | None:
        if missing := [name for name in names if name not in self.recording_paths]:
            return f"It needs the geocoder's answers. Record {' and '.join(missing)} beside the collections."
        return None


class VocabularyLimitCheck(Check):
    def find_unmet_precondition(self, collection: Collection) -> str:
        return (
            "The spec caps the labelled edges that fall inside a token, which this release cannot count. "
            "Decide this spec with Mailwoman's own evaluator."
        )


def _format_intervals(result: CheckResult) -> tuple[str, str] | None:
    """Return the registered and the native interval as text, or None if `result` has none."""
    if not (details := result.details_as(UpstreamCheckDetails)):
        return None
    return (
        format_interval(result.lower, result.upper, is_difference=result.is_difference),
        format_interval(details.our_lower, details.our_upper, is_difference=result.is_difference),
    )


def format_terminal_lines(result: CheckResult) -> Iterator[str]:
    if intervals := _format_intervals(result):
        yield "registered interval {}, ours {}".format(*intervals)


def render_html_section(results: Sequence[CheckResult]) -> str | None:
    rows = [
        [format_outcome_label(result), result.id, format_check_metrics(result)[2], *intervals]
        for result in results
        if (intervals := _format_intervals(result))
    ]
    return html_table(["outcome", "check", "threshold", "registered", "ours"], rows) if rows else None
