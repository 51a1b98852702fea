"""Run the legacy checks in `earlier_checks:`. As upstream, each compares a point estimate with a threshold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import msgspec

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.text import format_columns
from pytest_mailwoman.checks.legacy.spec import (
    LegacyChecksSection,
    LegacyDatasetSpec,
    MigrationRecord,
    PromotionGateFile,
    read_gate_file,
)
from pytest_mailwoman.collection.formats import ReadOptions, infer_street_conventions
from pytest_mailwoman.collection.loading import read_unversioned_rows
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import Slice, select_slice
from pytest_mailwoman.evaluation.check import Check, Context, Dependency, ExemptDependency, HashedDependency, Kind
from pytest_mailwoman.evaluation.context import Evaluation, iter_inputs
from pytest_mailwoman.parsers.bundle import BundleModel, BundleOptions
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model, ParserInput
from pytest_mailwoman.report.formatting import format_percent, format_points
from pytest_mailwoman.report.html import render_template
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.scoring.components import MICRO_AVERAGE, ComponentValueCounts, count_component_values
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR

_SECTION_KEY = "earlier_checks"


class NotMeasurableError(Exception):
    """A legacy metric cannot be computed. The message completes "It is not measurable: ..."."""


class LegacyDataset:
    """The rows of a legacy check, with none merged or excluded. Checks share it, so it is read and scored once."""

    def __init__(self, source: LegacyDatasetSpec):
        self.source = source
        self._counts_by_model: dict[Model, tuple[list[Parse], ComponentValueCounts]] = {}

    @property
    def rows(self) -> list[Row]:
        return self._hash_and_rows[1]

    @property
    def metadata(self) -> dict[str, str]:
        return {"file": self.source.path.name, "sha256": self._hash_and_rows[0], "decoder": self.source.decoder}

    def compute_value_counts(self, model: Model, predictor: Predictor) -> ComponentValueCounts:
        """Predict the rows with the dataset's decoder, and return cached counts. No rows is a `NotMeasurableError`."""
        if not self.rows:
            raise NotMeasurableError(f"there are no rows at {self.source.path}. Check the path.")
        configured_model = model
        if isinstance(model, BundleModel) and self.source.decoder != "release":
            configured_model = model.copy_with_settings(decoder=self.source.decoder)
        parses = predictor.predict(configured_model, iter_inputs(self.rows))
        # A predictor fallback can change the parses between calls.
        if model not in self._counts_by_model or self._counts_by_model[model][0] != parses:
            self._counts_by_model[model] = parses, count_component_values(self.rows, parses)
        return self._counts_by_model[model][1]

    @cached_property
    def _hash_and_rows(self) -> tuple[str, list[Row]]:
        """The file's SHA-256 and rows, with missing street conventions inferred. `("", [])` if it does not exist."""
        source = self.source
        if not source.path.exists():
            return "", []
        declared = {"*": source.street_convention} if source.street_convention else {}
        sha256, rows = read_unversioned_rows(source.path, ReadOptions(source.country, street_convention=declared))
        if undeclared := [row for row in rows if row.street_convention is None]:
            inferred = infer_street_conventions(undeclared)
            for row in undeclared:
                row.street_convention = inferred.get(row.country, "split")
        return sha256, rows


class RegressedTag(msgspec.Struct):
    tag: str
    baseline: float
    candidate: float
    labels: int


class QuantizationGap(msgspec.Struct):
    metric: str
    int8: float
    fp32: float


class LegacyCheckDetails(msgspec.Struct, omit_defaults=True):
    status: str
    replaced_by: list[str]
    reason: str
    gate: dict[str, str] | None
    """The gate file's label and hash."""
    data: list[dict[str, str]]
    tags: list[str] = []
    """Set by an F1 floor."""
    worst: str = ""
    changes: dict[str, float] = {}
    fallen: list[RegressedTag] = []
    """`worst`, `changes` and `fallen` are set by `tag_drop`."""
    cap: float | None = None
    gaps: dict[str, float] = {}
    fp32: dict[str, str | None] = {}
    too_wide: list[QuantizationGap] = []
    """`cap`, `gaps`, `fp32` and `too_wide` are set by `int8_gap`."""


def format_terminal_lines(result: CheckResult) -> list[str]:
    """Return a table of the tags whose F1 fell too far, or of the int8 gaps over the limit, or no lines."""
    details = result.details_as(LegacyCheckDetails)
    if details and details.fallen:
        rows = [
            [drop.tag, format_percent(drop.baseline), format_percent(drop.candidate), f"{drop.labels:,}"]
            for drop in details.fallen
        ]
        return format_columns([["tag", "baseline", "candidate", "labels"], *rows], 1)
    if details and details.too_wide:
        rows = [
            [gap.metric, format_percent(gap.int8), format_percent(gap.fp32), format_points(gap.int8 - gap.fp32)]
            for gap in details.too_wide
        ]
        return format_columns([["metric", "int8", "fp32", "gap"], *rows], 1)
    return []


def render_html_section(results: Sequence[CheckResult]) -> str:
    checks = [(result, result.details_as(LegacyCheckDetails)) for result in results]
    return render_template("checks/legacy/section.html", checks=checks)


class LegacyMeasurement(NamedTuple):
    failure_reason: str | None
    result_fields: dict[str, Any]
    """Fields for the `CheckResult`. A metric's `measure` writes its other values into its `details` argument."""


@dataclass(frozen=True)
class F1FloorMetric:
    name: str
    threshold: float
    datasets: Sequence[LegacyDataset]
    """One dataset, or none if the spec maps no data to the floor."""
    tags: Sequence[str]

    def measure(self, evaluation: Evaluation, details: LegacyCheckDetails) -> LegacyMeasurement:
        """Fail if the candidate's lowest F1 is below `threshold`. Write `tags` to `details`."""
        candidate = self.compute_lowest_f1(evaluation.candidate, evaluation.predictor)
        baseline = self.compute_lowest_f1(evaluation.baseline, evaluation.predictor)
        details.tags = list(self.tags)
        return LegacyMeasurement(
            None if _is_at_least(candidate, self.threshold) else "The F1 is below its floor.",
            {"estimate": candidate, "candidate": candidate, "baseline": baseline, "rows": len(self.datasets[0].rows)},
        )

    def compute_lowest_f1(self, model: Model, predictor: Predictor) -> float:
        """Return the model's lowest F1 over `tags`, or raise `NotMeasurableError`."""
        if not self.datasets:
            raise NotMeasurableError(
                f"the spec maps no data to {self.name}. Add it to `earlier_checks.metrics`, or replace or "
                "retire it in `earlier_checks.migration`."
            )
        counts = self.datasets[0].compute_value_counts(model, predictor)
        for tag in self.tags:
            if not (counts.labelled if tag == MICRO_AVERAGE else counts.labelled[tag]):
                raise NotMeasurableError(
                    f"no row of {self.datasets[0].source.path.name} is labelled for {tag}. Check the tag, "
                    "and `street_convention` if it is part of a street."
                )
        return min(map(counts.compute_f1, self.tags))


@dataclass(frozen=True)
class TagDropMetric:
    threshold: float
    datasets: Sequence[LegacyDataset]
    """One dataset, or none to use the spec's collection."""
    name: str = "tag_drop"

    def measure(self, evaluation: Evaluation, details: LegacyCheckDetails) -> LegacyMeasurement:
        """Fail if any tag's F1 change from the baseline is below `threshold`. Write the changes to `details`."""
        if self.datasets:
            rows = self.datasets[0].rows
            candidate = self.datasets[0].compute_value_counts(evaluation.candidate, evaluation.predictor)
            baseline = self.datasets[0].compute_value_counts(evaluation.baseline, evaluation.predictor)
        else:
            rows = select_slice(evaluation.collection, ALL_ROWS_SELECTOR).rows
            predictions = evaluation.predict(list(iter_inputs(rows)))
            candidate, baseline = (count_component_values(rows, parses) for parses in predictions)
        if evaluation.baseline is evaluation.candidate or not candidate.labelled:
            raise NotMeasurableError("it takes a baseline, and rows with labels.")
        changes = {tag: candidate.compute_f1(tag) - baseline.compute_f1(tag) for tag in sorted(candidate.labelled)}
        worst_tag = min(changes, key=changes.__getitem__)
        regressed_tags = [tag for tag in changes if not _is_at_least(changes[tag], self.threshold)]
        details.worst, details.changes = worst_tag, changes
        details.fallen = [
            RegressedTag(tag, baseline.compute_f1(tag), candidate.compute_f1(tag), candidate.labelled[tag])
            for tag in regressed_tags
        ]
        scores = {"candidate": candidate.compute_f1(worst_tag), "baseline": baseline.compute_f1(worst_tag)}
        reason = f"F1 falls too far for {', '.join(regressed_tags)}." if regressed_tags else None
        return LegacyMeasurement(reason, {"estimate": changes[worst_tag], "rows": len(rows), **scores})


@dataclass(frozen=True)
class Int8GapMetric:
    max_gap: float
    fp32_model: str | None
    floors: Sequence[F1FloorMetric]
    retained_floor_names: frozenset[str]
    """The floors that must be measurable for the check to pass."""
    name: str = "int8_gap"
    threshold: None = None

    @property
    def datasets(self) -> Sequence[LegacyDataset]:
        return list(dict.fromkeys(dataset for floor in self.floors for dataset in floor.datasets))

    def measure(self, evaluation: Evaluation, details: LegacyCheckDetails) -> LegacyMeasurement:
        """Fail if any floor's int8 and fp32 F1 differ by more than `max_gap`. Write the gaps to `details`."""
        exports = evaluation.candidate, self._open_fp32_model(evaluation)
        scores, unmeasured = {}, []
        for floor in self.floors:
            try:
                scores[floor.name] = [floor.compute_lowest_f1(export, evaluation.predictor) for export in exports]
            except NotMeasurableError:
                if floor.name in self.retained_floor_names:
                    unmeasured.append(floor.name)
        gaps = {name: int8 - fp32 for name, (int8, fp32) in scores.items()}
        exceeded = [name for name, gap in gaps.items() if not _is_at_least(self.max_gap, abs(gap))]
        if not exceeded and (unmeasured or not gaps):
            raise NotMeasurableError(f"there is no figure to compare for {', '.join(unmeasured) or 'any floor'}.")
        details.cap, details.gaps = self.max_gap, gaps
        details.fp32 = {"name": self.fp32_model, "sha256": exports[1].sha256}
        details.too_wide = [QuantizationGap(name, *scores[name]) for name in exceeded]
        reason = f"The exports differ by over {self.max_gap * 100:g} points on {', '.join(exceeded)}."
        return LegacyMeasurement(reason if exceeded else None, {})

    def _open_fp32_model(self, evaluation: Evaluation) -> Model:
        """Open the fp32 export with the candidate's settings. A bare ONNX file uses the candidate's bundle."""
        candidate, spec = evaluation.candidate, evaluation.spec
        if self.fp32_model is None:
            raise NotMeasurableError("the spec names no fp32 export. Add `earlier_checks.fp32`.")
        if not isinstance(candidate, BundleModel) or candidate.precision != "int8":
            raise NotMeasurableError("the candidate is not an int8 graph. Grade the int8 file that ships.")
        directory = spec.path.parent
        options = BundleOptions(candidate.parser.settings, spec.shared_overlays, directory, spec.per_model_overlays)
        try:
            export = open_model(self.fp32_model, relative_to=directory, bundle_options=options, baseline=candidate)
        except InputError as error:
            raise NotMeasurableError(str(error)) from None
        if not isinstance(export, BundleModel) or export.precision != "fp32":
            raise NotMeasurableError(f"{self.fp32_model} is not an fp32 graph. Name the export before quantisation.")
        return export


LegacyMetric = F1FloorMetric | TagDropMetric | Int8GapMetric


def _is_at_least(value: float, threshold: float) -> bool:
    """Return whether `value` >= `threshold`, ignoring floating-point error beyond 12 decimal places."""
    return round(value - threshold, 12) >= 0


@dataclass(frozen=True, kw_only=True)
class LegacyCheck(Check):
    metric: LegacyMetric
    migration: MigrationRecord
    gate_metadata: dict[str, str] | None
    """The gate file's label and hash."""

    def select_slice(self, collection: Collection) -> Slice | None:
        uses_collection = isinstance(self.metric, TagDropMetric) and not self.metric.datasets
        return select_slice(collection, ALL_ROWS_SELECTOR) if uses_collection else None

    def iter_inputs(self, collection: Collection) -> Iterable[ParserInput]:
        return iter_inputs(row for dataset in self.metric.datasets for row in dataset.rows)

    def find_nonempty_parses(self, evaluation: Evaluation) -> PairedOutcomes:
        if not self.metric.datasets:
            return super().find_nonempty_parses(evaluation)
        return evaluation.find_nonempty_parses_for_rows(self.metric.datasets[0].rows)

    def measure(self, evaluation: Evaluation) -> CheckResult:
        """Measure the metric. A replaced or retired check is measured too, but its failure is only a finding."""
        record = self.migration
        metadata = [dataset.metadata for dataset in self.metric.datasets if dataset.rows]
        replaced_by = list(record.replaced_by)
        details = LegacyCheckDetails(record.status, replaced_by, record.reason, self.gate_metadata, metadata)
        try:
            failure_reason, fields = self.metric.measure(evaluation, details)
            result = self.build_result("fail" if failure_reason else "pass", failure_reason or "", **fields)
        except NotMeasurableError as error:
            reason = f"It is not measurable: {error}" if self.role == "condition" else ""
            result = self.build_result("insufficient_evidence", reason)
        if self.role == "report" and result.outcome != "pass":
            status = f"Replaced by {', '.join(replaced_by)}." if replaced_by else "Retired."
            outcome = "finding" if result.outcome == "fail" else result.outcome
            result = replace(result, outcome=outcome, reason=f"{result.reason} {status} {record.reason}".strip())
        return result.with_details(details)


def plan_checks(section: LegacyChecksSection, context: Context) -> Iterator[LegacyCheck]:
    """Yield one check for each legacy metric. Every `replaced_by` id must be in `context.planned`."""
    spec = context.spec
    gate, gate_metadata = PromotionGateFile.model_construct(floors={}), None
    if section.gate:
        gate, sha256 = read_gate_file(section.gate)
        gate_metadata = {"label": gate.label, "sha256": sha256}
    records = {
        name: _resolve_migration(spec, name, record, context.planned) for name, record in section.migration.items()
    }
    metrics = list(_build_metrics(spec, section, gate, records))
    names = [metric.name for metric in metrics]
    if not names:
        raise spec.error("`earlier_checks` defines no check. Add `gate`, `metrics` or `tag_drop`.", _SECTION_KEY)
    if unknown := sorted(records.keys() - names):
        message = f"no legacy check is named {unknown[0]!r}. {format_suggestion(unknown[0], names)}"
        raise spec.error(message, _SECTION_KEY, "migration", unknown[0])
    for metric in metrics:
        record = records.get(metric.name, MigrationRecord())
        yield LegacyCheck(
            id=f"earlier::{metric.name}",
            role="condition" if record.status == "retained" else "report",
            threshold=metric.threshold,
            is_difference=isinstance(metric, TagDropMetric),
            metric=metric,
            migration=record,
            gate_metadata=gate_metadata,
        )


def _iter_dependencies(section: LegacyChecksSection, context: Context) -> Iterator[Dependency]:
    """Yield the datasets and the fp32 export. A dataset's hash covers its manifest's street convention."""
    sources = [metric.data for metric in section.metrics.values()]
    if section.tag_drop and section.tag_drop.data:
        sources.append(section.tag_drop.data)
    for source in dict.fromkeys(sources):
        yield HashedDependency(source.path, LegacyDataset(source).metadata["sha256"])
    if section.fp32 and (export := context.spec.path.parent / files.expand_user(section.fp32)).exists():
        yield ExemptDependency(export)


def pytest_mailwoman_checks() -> list[Kind]:
    return [
        Kind(
            _SECTION_KEY,
            plan_checks,
            LegacyChecksSection,
            files=_iter_dependencies,
            terminal=format_terminal_lines,
            page=render_html_section,
        )
    ]


def _resolve_migration(spec: Spec, name: str, record: MigrationRecord, planned: Sequence[Check]) -> MigrationRecord:
    """Return `record`, or a `retained` record if any replacement is not yet a requirement with a threshold."""
    checks = {check.id: check for check in planned}
    for id in record.replaced_by:
        if id not in checks:
            message = f"the spec has no requirement {id!r} to replace {name}. {format_suggestion(id, checks)}"
            raise spec.error(message, _SECTION_KEY, "migration", name, "replaced_by")
    if pending := [id for id in record.replaced_by if checks[id].role != "requirement" or checks[id].threshold is None]:
        return MigrationRecord(reason=f"Retained until the spec registers a threshold for {', '.join(pending)}.")
    return record


def _build_metrics(
    spec: Spec, section: LegacyChecksSection, gate: PromotionGateFile, records: Mapping[str, MigrationRecord]
) -> Iterator[LegacyMetric]:
    """Yield the metrics. Where both the section and the gate file set a threshold, the stricter one applies."""
    get_dataset = cache(LegacyDataset)
    floors = {name: F1FloorMetric(name, floor, (), ()) for name, floor in gate.floors.items()}
    for name, metric in section.metrics.items():
        if not (thresholds := [floor for floor in (metric.floor, gate.floors.get(name)) if floor is not None]):
            hint = f"Add `floor`, or use a name from the gate file. {format_suggestion(name, gate.floors)}"
            message = f"{name} has no floor. {hint if gate.floors else 'Add `floor`.'}"
            raise spec.error(message, _SECTION_KEY, "metrics", name)
        floors[name] = F1FloorMetric(name, max(thresholds), [get_dataset(metric.data)], metric.tag)
    yield from floors.values()
    if drop := section.tag_drop:
        yield TagDropMetric(0.0 - drop.max_loss, [get_dataset(drop.data)] if drop.data else ())
    if max_gaps := [gap for gap in (section.max_int8_gap, gate.int8_vs_fp32_max_delta_pp) if gap is not None]:
        retained = frozenset(name for name in floors if records.get(name, MigrationRecord()).status == "retained")
        yield Int8GapMetric(min(max_gaps), section.fp32, list(floors.values()), retained)
    elif section.fp32:
        raise spec.error("`fp32` is set without a maximum gap. Add `max_int8_gap`.", _SECTION_KEY, "fp32")
