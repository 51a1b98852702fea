"""Check the conditions on the evidence: a registered confidence level, an audit and a limit on candidates."""

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import NO_SECTION, Check, Context, Kind, Measurement
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.results.check import CheckResult


class MissingConfidenceCheck(Check):
    def find_unmet_precondition(self, collection: Collection) -> str:
        return "The spec sets no `confidence` (in Mailwoman's, `confidenceLevel`). Add it; 0.95 is usual."


class AuditCheck(Check):
    is_precondition = True

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        if collection.is_audited:
            return None
        return (
            "The spec requires an audit, and the rows are unaudited. Run `mw-eval collection audit`, and "
            "name its output in `collection.audit`."
        )

    def measure(self, evaluation: Evaluation) -> CheckResult:
        return self.build_result("pass")


@dataclass(frozen=True, kw_only=True)
class CandidateLimitCheck(Check):
    is_precondition = True
    max_candidates: int

    def measure(self, evaluation: Evaluation) -> Measurement:
        """Return an empty measurement, since `decide` needs only the look's candidate count."""
        return Measurement(None)

    def decide(self, measurement: Measurement, threshold_test: ThresholdTest) -> CheckResult:
        if threshold_test.candidate_count is None:
            reason = "The history cannot be used, so the candidates that read this collection cannot be counted."
        elif threshold_test.candidate_count > self.max_candidates:
            reason = (
                f"{threshold_test.candidate_count} different candidates would have read these rows, and the spec "
                f"allows {self.max_candidates}. "
                "Confirm on new rows, and choose among candidates with `--mw-stage selection`."
            )
        else:
            return self.build_result("pass")
        return self.build_result("insufficient_evidence", reason)


def plan_checks(_: None, context: Context) -> Iterator[Check]:
    """Yield the conditions that apply. A selection run skips the audit and the candidate limit."""
    evidence = context.spec.evidence
    if context.spec.confidence is None:
        yield MissingConfidenceCheck(id="evidence::confidence", role="condition")
    if evidence.require_audit and not context.trial:
        yield AuditCheck(id="evidence::audit", role="condition")
    if evidence.max_candidates and not context.trial:
        yield CandidateLimitCheck(id="evidence::candidates", role="condition", max_candidates=evidence.max_candidates)


def pytest_mailwoman_checks() -> list[Kind]:
    return [Kind("evidence", plan_checks, NO_SECTION)]
