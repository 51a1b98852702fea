"""Export a finished run in the formats of Mailwoman's evaluator: the verdict and the paired outcomes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import msgspec
import numpy as np

from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.gate.verification import find_verdict_blockers
from pytest_mailwoman.mailwoman.checks import (
    ARMS,
    BASE_LOCALE,
    LOCALE_BY_COUNTRY,
    Arm,
    UpstreamCheck,
    UpstreamCheckDetails,
    UpstreamGeocodeCheck,
    UpstreamGeocodeGrade,
    get_artifact_hash,
    get_models_by_arm,
)
from pytest_mailwoman.mailwoman.collections import FrozenCollection, classify_source, get_registered_group
from pytest_mailwoman.mailwoman.requirements import ProvenanceClass, UpstreamRequirements
from pytest_mailwoman.report.directory import PAIRED_OUTCOMES_FILENAME, RELEASE_VERDICT_FILENAME
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import Verdict
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.model import Spec

_JsonObject = dict[str, Any]


@dataclass(frozen=True)
class UpstreamExporter:
    spec: Spec
    upstream: UpstreamRequirements
    collections: Sequence[FrozenCollection]
    checks: Sequence[UpstreamCheck]
    verdict: Verdict
    evaluation: Evaluation | None
    output_directory: Path

    def build_files(self) -> dict[str, bytes]:
        """Return the contents of the export files by filename."""
        contents = {}
        if self.evaluation:
            outcomes = self._build_paired_outcomes(self.evaluation)
            contents[PAIRED_OUTCOMES_FILENAME] = msgspec.json.encode(outcomes) + b"\n"
        contents[RELEASE_VERDICT_FILENAME] = msgspec.json.format(msgspec.json.encode(self._build_verdict())) + b"\n"
        return contents

    def _build_verdict(self) -> _JsonObject:
        """Build the verdict. Upstream's grader treats any pass as an approval, so only an approval is a pass."""
        verdict, statistics = self.verdict, self.upstream.statistics
        ids = {frozen.manifest.id for frozen in self.collections}
        role = next((name for name, entry in self.upstream.evaluations if ids and ids == set(entry.ids)), None)
        results = {result.id: result for result in verdict.checks}
        conditions = [result for result in verdict.checks if result.role == "condition"]
        reasons = [*verdict.limits, *(result.reason for result in conditions if result.outcome != "pass")]
        if verdict.trial:
            reasons.append("The run was a trial, which never approves.")
        is_withheld = verdict.verdict == "pass" and any(find_verdict_blockers(verdict))
        rows = self.evaluation.collection.rows if self.evaluation else []
        return {
            "specVersion": self.upstream.spec_version,
            "outcome": "insufficient_evidence" if is_withheld else verdict.verdict,
            "writtenBy": "pytest-mailwoman",
            "reasons": reasons,
            "spec": str(self.spec.path),
            "report": str(self.output_directory / PAIRED_OUTCOMES_FILENAME) if self.evaluation else None,
            "role": role,
            "collections": [
                _serialize_dataset(frozen) | {"rowsSHA256": frozen.manifest.rows_file.sha256, "pinnedAs": role}
                for frozen in self.collections
            ],
            "checks": [
                _serialize_check(check, results[check.id], self._count_registered_groups(check))
                for check in self.checks
                if check.id in results
            ],
            "provenance": list(self._summarize_provenance(self.evaluation)) if self.evaluation else [],
            "inference": {
                "rule": self._get_weights_locale_rule(),
                "rowsByWeightsLocale": Counter(map(self._get_weights_locale, rows)),
            },
            "statistics": {
                "confidenceLevel": statistics.confidence_level,
                "method": statistics.multiple_comparison,
                "simultaneousChecks": len(self.checks),
                "percentile": self.spec.alpha if statistics.confidence_level else None,
                "rowsIndependent": statistics.rows_independent,
                "grouping": "metadata",
                "groupingAssumption": statistics.grouping_assumption,
            },
            "artifacts": {
                "published": get_artifact_hash(verdict.baseline),
                "candidate": get_artifact_hash(verdict.candidate),
            },
        }

    def _count_registered_groups(self, check: UpstreamCheck) -> int:
        rows = check.select_slice(self.evaluation.collection).rows if self.evaluation else []
        return len(set(map(get_registered_group, rows)))

    def _get_weights_locale_rule(self) -> str:
        return self.upstream.identities.inference.options.weights_locale or BASE_LOCALE

    def _get_weights_locale(self, row: Row) -> str:
        return LOCALE_BY_COUNTRY[row.country] if row.country in self.spec.per_model_overlays else BASE_LOCALE

    def _summarize_provenance(self, evaluation: Evaluation) -> Iterator[_JsonObject]:
        """Yield each provenance class's exact-match scores, by country and averaged over the objective's countries."""
        for name in get_args(ProvenanceClass):
            paired = evaluation.outcomes.exact[evaluation.collection.index.build_mask("provenance", [name])]
            countries = {code: _compute_country_scores(paired, code) for code in np.unique(paired.countries).tolist()}
            objective = [countries[code] for code in self.upstream.objective.countries if code in countries]
            yield {
                "provenance": name,
                "admitted": {role: name in classes for role, classes in self.upstream.provenance.admitted},
                "rows": len(paired),
                "countries": list(countries.values()),
                "qPublished": fmean(scores["published"] for scores in objective) if objective else None,
                "qCandidate": fmean(scores["candidate"] for scores in objective) if objective else None,
            }

    def _build_paired_outcomes(self, evaluation: Evaluation) -> _JsonObject:
        outcomes, models = evaluation.outcomes, get_models_by_arm(evaluation)
        grades = self._collect_geocode_grades(evaluation)
        exact = {"published": outcomes.exact.baseline.tolist(), "candidate": outcomes.exact.candidate.tolist()}
        common_rows = [self._serialize_row(row) for row in outcomes.rows]

        def iter_arm_rows(arm: Arm) -> Iterator[_JsonObject]:
            for row, is_exact in zip(common_rows, exact[arm], strict=True):
                grade = grades.get((arm, row["rowID"]))
                yield row | {"exact": is_exact} | ({"geocode": grade} if grade else {})

        return {
            "writtenBy": "pytest-mailwoman",
            "dataset": [_serialize_dataset(frozen) for frozen in self.collections] or None,
            "inference": {
                "rule": self._get_weights_locale_rule(),
                "packages": sorted({row["weightsLocale"] for row in common_rows}),
                "localeHint": self.upstream.identities.inference.options.locale_hint,
            },
            "outcomes": [{"arm": models[arm].name, "rows": list(iter_arm_rows(arm))} for arm in ARMS],
        }

    def _serialize_row(self, row: Row) -> _JsonObject:
        return {
            "rowID": row.id,
            "country": row.country,
            "source": row.source,
            "kind": classify_source(row.source),
            "provenance": row.provenance,
            "group": get_registered_group(row).partition(":")[2],
            "weightsLocale": self._get_weights_locale(row),
            "tags": sorted({span.tag for span in row.gold.spans}),
            "streetConvention": "whole" if row.folded else "split",
        }

    def _collect_geocode_grades(self, evaluation: Evaluation) -> dict[tuple[Arm, str], UpstreamGeocodeGrade]:
        """Return the grades by arm and row id, for the geocode checks that have an estimate."""
        measured_ids = {result.id for result in self.verdict.checks if result.estimate is not None}
        grades: dict[tuple[Arm, str], UpstreamGeocodeGrade] = {}
        for check in self.checks:
            if isinstance(check, UpstreamGeocodeCheck) and check.id in measured_ids:
                rows = check.select_slice(evaluation.collection).rows
                for arm, recording in zip(ARMS, check.load_recordings(evaluation), strict=True):
                    row_grades = zip(rows, recording.grade_rows(rows), strict=True)
                    grades |= {(arm, row.id): grade for row, grade in row_grades}
        return grades


def _serialize_dataset(collection: FrozenCollection) -> _JsonObject:
    manifest = collection.manifest
    return {"path": str(collection.path), "datasetID": manifest.name, "version": manifest.version}


def _compute_country_scores(paired: PairedOutcomes, country: str) -> _JsonObject:
    outcomes = paired[paired.countries == country]
    published, candidate = float(outcomes.baseline.mean()), float(outcomes.candidate.mean())
    return {"country": country, "rows": len(outcomes), "published": published, "candidate": candidate}


def _serialize_check(check: UpstreamCheck, result: CheckResult, group_count: int) -> _JsonObject:
    details = result.details_as(UpstreamCheckDetails)
    bounds = details.registered if details else None
    return {
        "id": check.requirement_id,
        "check": check.threshold_name,
        "method": "cluster_robust_t" if check.is_difference else "clopper_pearson_design_effect",
        "threshold": result.threshold,
        "rows": result.rows,
        "groups": result.groups and group_count,
        "estimate": result.estimate,
        "publishedEstimate": result.baseline,
        "lower": result.lower,
        "upper": result.upper,
        "effectiveRows": bounds.effective_rows if bounds else None,
        "degreesOfFreedom": bounds.degrees_of_freedom if bounds else None,
        "degenerateStrata": bounds.degenerate_strata if bounds else 0,
        "outcome": result.outcome,
        "reasons": [result.reason] if result.reason else [],
    }
