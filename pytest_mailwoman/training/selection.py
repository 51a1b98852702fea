"""Select the best checkpoint, and compute each checkpoint's metrics against it and the baseline."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.redaction import redact_text
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.evaluation.context import iter_inputs
from pytest_mailwoman.gate.digests import Attempt
from pytest_mailwoman.gate.input_source import InputSource, find_selection_leak
from pytest_mailwoman.gate.looks import NEW_ATTEMPT, LookCounter, record_look
from pytest_mailwoman.gate.models import compute_model_hash, resolve_baseline
from pytest_mailwoman.gate.plan import Plan, Project, compile_plan
from pytest_mailwoman.gate.power_analysis import BaselineDryRun, PowerAnalysis
from pytest_mailwoman.parsers.bundle import align_decoder_versions
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import Look
from pytest_mailwoman.training.elimination import (
    Checkpoint,
    SuccessiveElimination,
    is_below_threshold,
    open_checkpoints,
    open_selection_set,
)


class ScoreDifference(NamedTuple):
    """A difference in the overall score, with its paired interval at the spec's confidence."""

    estimate: float
    lower: float
    upper: float

    @classmethod
    def from_check_result(cls, result: CheckResult) -> ScoreDifference:
        assert result.estimate is not None and result.lower is not None and result.upper is not None
        return cls(result.estimate, result.lower, result.upper)


@dataclass(frozen=True)
class CheckpointMetrics:
    """One checkpoint's metrics. Its differences are computed on the rows that it was evaluated on."""

    name: str
    sha256: str | None
    group_count: int
    is_finalist: bool
    """Whether it was evaluated on every row."""
    score: float
    """The best checkpoint's score on all rows, plus the difference from it on their common rows."""
    is_estimate: bool
    """Whether it was evaluated on a subset of the rows, or with approximate inference."""
    over_baseline: ScoreDifference
    over_best: ScoreDifference | None
    requirements: list[CheckResult]
    pass_probability: float | None
    """The probability of passing a confirmation run. None if no row's outcome differs from the baseline's."""

    @property
    def worst_requirement(self) -> CheckResult | None:
        return min(self.requirements, key=compute_threshold_margin, default=None)

    @property
    def missed_check_ids(self) -> list[str]:
        return [result.id for result in self.requirements if is_below_threshold(result)]

    @property
    def is_tied_with_best(self) -> bool:
        """Whether the interval of its difference from the best checkpoint contains zero. False for the best."""
        return self.over_best is not None and not (self.over_best.lower > 0 or self.over_best.upper < 0)


@dataclass(frozen=True)
class CheckpointSelection:
    collection: Collection
    baseline_name: str
    pin_instructions: str | None
    pytest_options: list[str]
    """The options that the confirmation run needs besides the candidate and the spec."""
    baseline_score: float
    ranking: list[CheckpointMetrics]
    """The best checkpoint, and then the others by descending difference from it."""
    unevaluated_check_ids: list[str]
    """The requirements that the selection did not evaluate."""
    look: Look | None
    """The look that a confirmation run of the best checkpoint would be."""
    notes: list[str]

    @property
    def best(self) -> CheckpointMetrics:
        return self.ranking[0]


def compute_threshold_margin(result: CheckResult) -> float:
    return (result.estimate or 0) - (result.threshold or 0)


def select_checkpoint(
    project: Project, names: Sequence[str], baseline_override: str | None, predictor: Predictor, *, with_relations: bool
) -> CheckpointSelection:
    """Rank `names` on the selection set, recording looks. `with_relations` adds the finalists' metamorphic checks."""
    spec, plan, confirmation_plan = project.spec, compile_plan(project, is_selection_run=True), compile_plan(project)
    collection, holdout_set, has_shared_groups = _open_collections(project.source, predictor)
    baseline = resolve_baseline(spec, baseline_override)
    if baseline is None:
        raise spec.error("the spec names no `baseline` to compare with. Add the published model, or give --baseline.")
    elimination = SuccessiveElimination(plan, collection, predictor, with_relations=with_relations)
    models = _deduplicate_models(names, open_checkpoints(spec, names, baseline), predictor)
    checkpoints = [Checkpoint(*align_decoder_versions(model, baseline)) for model in models]
    look_counter = LookCounter(confirmation_plan, collection, baseline.sha256 or "", is_holdout=has_shared_groups)
    first_round = elimination.first_round_collection
    hashes = [compute_model_hash(checkpoint.model, first_round, predictor) for checkpoint in checkpoints]
    record_look(look_counter, list(map(Attempt.from_hash, hashes)), predictor)
    for aligned_baseline in {checkpoint.baseline for checkpoint in checkpoints}:
        predictor.predict(aligned_baseline, iter_inputs(collection.complete_rows))
    best = elimination.find_best_checkpoint(checkpoints)
    look, power_analysis = None, None
    if holdout_set:
        holdout_counter = LookCounter(confirmation_plan, holdout_set, baseline.sha256 or "")
        look = holdout_counter.count_look(
            Attempt.from_hash(best.model.sha256) if best.model.sha256 else NEW_ATTEMPT
        ).look
        dry_run = BaselineDryRun.from_plan(plan, best.baseline, collection, predictor, label_checks_only=True)
        power_analysis = PowerAnalysis(confirmation_plan, holdout_set, look.level, dry_run)
    best_metrics = _compute_checkpoint_metrics(best, best, elimination, plan, power_analysis)
    others = (checkpoint for checkpoint in checkpoints if checkpoint is not best)
    other_metrics = [_compute_checkpoint_metrics(other, best, elimination, plan, power_analysis) for other in others]
    other_metrics.sort(key=lambda metrics: -metrics.over_best.estimate if metrics.over_best else 0)
    evaluated_ids = {result.id for result in best_metrics.requirements}
    options = {"baseline": baseline_override, "collection": project.source.collection_directory}
    return CheckpointSelection(
        collection=collection,
        baseline_name=baseline.name,
        pin_instructions=project.source.describe_candidate_pin(best.model),
        pytest_options=[f"--mw-{name}={redact_text(str(value))}" for name, value in options.items() if value],
        baseline_score=best_metrics.score - best_metrics.over_baseline.estimate,
        ranking=[best_metrics, *other_metrics],
        unevaluated_check_ids=[
            check.id for check in confirmation_plan.checks if check.role != "report" and check.id not in evaluated_ids
        ],
        look=look,
        notes=predictor.notes,
    )


class _SelectionCollections(NamedTuple):
    selection: Collection
    holdout: Collection | None = None
    has_shared_groups: bool = False
    """An upstream spec may allow shared groups. Evaluating on the selection set is then a look."""


def _open_collections(source: InputSource, predictor: Predictor) -> _SelectionCollections:
    """Open the selection set, and the holdout set only to count its groups and find a leak, never to predict."""
    spec = source.spec
    if spec.selection is None:
        raise spec.error(
            "the spec has no `selection`, and selecting on the holdout set would exhaust it. Make one "
            "with `mw-eval collection split`."
        )
    collection = open_selection_set(source)
    if not spec.overall_countries:
        raise spec.error("the spec names no country for the overall score. Add `overall.countries`.")
    if blocker := select_slice(collection, spec.overall_selector).blocker:
        raise spec.error(f"the selection set gives no overall score. {blocker}", "selection")
    try:
        holdout_set = source.open_collection()
    except InputError as error:
        predictor.add_note(f"No chance of passing is given, since the deciding rows cannot be counted: {error}")
        return _SelectionCollections(collection)
    leak = find_selection_leak(holdout_set, collection)
    if leak and not source.allows_selection_overlap:
        raise spec.error(leak, "selection")
    return _SelectionCollections(collection, holdout_set if holdout_set.rows else None, has_shared_groups=bool(leak))


def _deduplicate_models(names: Sequence[str], models: Sequence[Model], predictor: Predictor) -> list[Model]:
    """Drop repeated models, with a note. A training run's `best` is often a copy of a numbered checkpoint."""
    unique: dict[str, Model] = {}
    for name, model in zip(names, models, strict=True):
        if (key := model.sha256 or name) in unique:  # `model.name` is redacted, so two models may share it
            predictor.add_note(f"{model.name} is the same model as {unique[key].name}, and is ranked once.")
        unique.setdefault(key, model)
    return list(unique.values())


def _extrapolate_result(result: CheckResult, baseline_score: float | None) -> CheckResult:
    """Estimate the score on all rows as `baseline_score` plus the gain, which varies less between samples."""
    if result.is_difference or baseline_score is None or result.baseline in (None, baseline_score):
        return result
    gain = (result.candidate or 0) - (result.baseline or 0)
    return replace(result, estimate=_add_clamped_gain(baseline_score, gain))


def _add_clamped_gain(score: float, gain: float) -> float:
    """Return `score + gain` clamped to [0, 1], since `gain` was measured on other rows."""
    return min(max(score + gain, 0.0), 1.0)


def _compute_checkpoint_metrics(
    checkpoint: Checkpoint,
    best: Checkpoint,
    elimination: SuccessiveElimination,
    plan: Plan,
    power_analysis: PowerAnalysis | None,
) -> CheckpointMetrics:
    round_index = checkpoint.last_round
    against_baseline = elimination.score_overall(checkpoint, round_index)
    best_outcomes = elimination.score_overall(best, elimination.final_round)
    best_correct_mask = elimination.score_overall(best, round_index).candidate
    against_best = against_baseline.replace_outcomes(against_baseline.candidate, best_correct_mask)
    over_baseline, over_best = (
        plan.threshold_test.evaluate_difference("overall", outcomes, None, role="report", overall=True)
        for outcomes in (against_baseline, against_best)
    )
    requirements = [result for result in elimination.evaluate_requirements(checkpoint) if result.estimate is not None]
    baseline_scores = {result.id: result.baseline for result in elimination.evaluate_requirements(best)}
    discordance_rate = float((against_baseline.difference != 0).mean())
    return CheckpointMetrics(
        name=checkpoint.model.name,
        sha256=checkpoint.model.sha256,
        group_count=over_baseline.groups,
        is_finalist=round_index == elimination.final_round,
        score=_add_clamped_gain(
            plan.threshold_test.build_sample(best_outcomes, best_outcomes.candidate, 0, overall=True).estimate,
            ScoreDifference.from_check_result(over_best).estimate,
        ),
        is_estimate=round_index < elimination.final_round or checkpoint.active_model is not checkpoint.model,
        over_baseline=ScoreDifference.from_check_result(over_baseline),
        over_best=None if checkpoint is best else ScoreDifference.from_check_result(over_best),
        requirements=[_extrapolate_result(result, baseline_scores.get(result.id)) for result in requirements],
        pass_probability=power_analysis.estimate_pass_probability(over_baseline, requirements, discordance_rate)
        if power_analysis and discordance_rate
        else None,
    )
