"""Load checkpoints, and find the best by successive elimination on growing samples of the selection set."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, takewhile

import numpy as np

from pytest_mailwoman.base import files
from pytest_mailwoman.base.arrays import factorize_codes
from pytest_mailwoman.base.concurrency import count_usable_cores, open_cancellable_thread_pool
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.evaluation.check import Check, run_check
from pytest_mailwoman.evaluation.context import Evaluation, iter_inputs
from pytest_mailwoman.gate.input_source import InputSource
from pytest_mailwoman.gate.models import resolve_model
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.parsers.bundle import BundleModel
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR
from pytest_mailwoman.stats.sequential import plan_elimination_rounds, select_active_set

_MAX_LOADED_CHECKPOINTS = 12
_INFERENCE_THREAD_COUNT = 2  # one bundle runs inference while another is loading or running Python code
_OVERALL_CHECK_IDS = ("overall::improvement", "overall::minimum")


def open_selection_set(source: InputSource) -> Collection:
    """Open the selection set, or the holdout set if the spec has none. Reject one without labelled rows."""
    collection = source.open_collection(is_selection_run=True)
    if select_slice(collection, ALL_ROWS_SELECTOR).missing_rows_blocker:
        raise source.spec.error("the spec has no labelled rows to compare the models on. Add a `selection`.")
    return collection


def open_checkpoints(spec: Spec, names: Sequence[str], baseline: Model | None) -> list[Model]:
    with ThreadPoolExecutor(count_usable_cores()) as pool:  # dominated by file reads and hashing
        return list(pool.map(partial(resolve_model, spec=spec, baseline=baseline), names))


def strip_common_directories(names: Sequence[str]) -> list[str]:
    """Return `names` without the leading directories that all of them share."""
    paths = [name.rstrip("/").split("/") for name in names]
    directories_by_depth = zip(*(path[:-1] for path in paths), strict=False)
    common_depth = len(list(takewhile(lambda directories: len(set(directories)) == 1, directories_by_depth)))
    return ["/".join(path[common_depth:]) for path in paths]


@dataclass(eq=False)
class Checkpoint:
    model: Model
    baseline: Model
    is_exact: bool = False
    """Whether its predictions equal a selection run's. If false, a bundle uses approximate inference."""
    evaluations_by_round: dict[int, Evaluation] = field(default_factory=dict)
    check_results: dict[tuple[int, str], CheckResult] = field(default_factory=dict)
    """Keyed by round index and check id."""

    @cached_property
    def approximate_model(self) -> Model:
        return self.model.copy_with_settings(approximate=True) if isinstance(self.model, BundleModel) else self.model

    @property
    def active_model(self) -> Model:
        return self.model if self.is_exact else self.approximate_model

    @property
    def last_round(self) -> int:
        return max(self.evaluations_by_round)

    def enable_exact_inference(self) -> None:
        """Switch to exact inference, and discard the results of approximate inference."""
        if isinstance(self.model, BundleModel) and isinstance(self.approximate_model, BundleModel):
            self.model.reuse_approximate_outputs(self.approximate_model)
            self.approximate_model.unload_engines()
        self.is_exact = True
        self.evaluations_by_round.clear()
        self.check_results.clear()

    def unload_engines(self) -> None:
        for model in (self.model, self.approximate_model):
            if isinstance(model, BundleModel):
                model.unload_engines()


def is_below_threshold(result: CheckResult) -> bool:
    """Return whether the point estimate is below the threshold. A selection set is often too small for intervals."""
    return result.estimate is not None and result.threshold is not None and result.estimate < result.threshold


class SuccessiveElimination:
    def __init__(self, plan: Plan, collection: Collection, predictor: Predictor, *, with_relations: bool):
        self._plan, self._predictor, self._threshold_test = plan, predictor, plan.threshold_test
        self._rounds = list(_iter_round_collections(collection))
        self.first_round_collection = self._rounds[0][0]
        self.final_round = len(self._rounds) - 1
        requirements = [
            (check, row_slice.required_data)
            for check in plan.checks
            if check.role == "requirement"
            and check.threshold is not None
            and (row_slice := check.select_slice(collection))
        ]
        self._label_checks = [check for check, data in requirements if data == "labels"]
        self._finalist_checks = [check for check, data in requirements if with_relations and data == "text"]

    def find_best_checkpoint(self, checkpoints: Sequence[Checkpoint]) -> Checkpoint:
        """Return the highest-scoring checkpoint that meets every requirement, or of all if none does."""
        remaining, finalists = list(checkpoints), []
        monitored_checks: list[Check] = []
        while best := self._find_highest_scoring(remaining, monitored_checks):
            finalists.append(best)
            if not (monitored_checks and self._find_missed_checks(best)):  # approximate inference can reject it
                best.enable_exact_inference()
                others = [checkpoint for checkpoint in remaining if checkpoint is not best]
                self._predict_round([best], self.final_round, to_evaluate=others)
            if not (missed := self._find_missed_checks(best)):
                return best
            if any(check.id in _OVERALL_CHECK_IDS for check in missed):  # every lower score would miss it too
                break
            monitored_checks += [
                check for check in missed if check in self._label_checks and check not in monitored_checks
            ]
            remaining.remove(best)
            best.unload_engines()
        return finalists[0]

    def evaluate_requirements(self, checkpoint: Checkpoint) -> list[CheckResult]:
        """Return the requirements' results on the rows of the last round that `checkpoint` reached."""
        round_index = checkpoint.last_round
        return [self._get_or_run_check(checkpoint, round_index, check) for check in self._get_round_checks(round_index)]

    def score_overall(self, checkpoint: Checkpoint, round_index: int) -> PairedOutcomes:
        return self._get_or_build_evaluation(checkpoint, round_index).score_slice(self._plan.spec.overall_selector)

    def _find_highest_scoring(self, active_set: Sequence[Checkpoint], checks: Sequence[Check]) -> Checkpoint | None:
        """Run the rounds, unloading the eliminated. Return the top scorer that no check disqualifies, or None."""
        for round_index, (_, remaining_fraction) in enumerate(self._rounds):
            self._predict_round(active_set, round_index)
            eligible = [
                checkpoint
                for checkpoint in active_set
                if not any(self._is_disqualified(checkpoint, round_index, check) for check in checks)
            ]
            retained = self._reduce_active_set(eligible, round_index, remaining_fraction) if eligible else []
            for eliminated in set(active_set).difference(retained):
                eliminated.unload_engines()
            if len(retained) < 2:
                return retained[0] if retained else None
            active_set = [checkpoint for checkpoint in active_set if checkpoint in retained]
        raise AssertionError("the final round evaluates every row, so at most one checkpoint can remain")

    def _predict_round(
        self, active_set: Sequence[Checkpoint], round_index: int, *, to_evaluate: Sequence[Checkpoint] = ()
    ) -> None:
        """Predict a round's rows with `active_set` on worker threads, while this thread evaluates `to_evaluate`."""
        inputs = list(iter_inputs(self._rounds[round_index][0].complete_rows))

        def predict(index: int, checkpoint: Checkpoint) -> Checkpoint:
            if isinstance(checkpoint.active_model, BundleModel):  # other model types may not be thread-safe
                self._predictor.predict(checkpoint.active_model, inputs)
            if index >= _MAX_LOADED_CHECKPOINTS:
                checkpoint.unload_engines()
            return checkpoint

        with open_cancellable_thread_pool(_INFERENCE_THREAD_COUNT) as pool:
            predicted = pool.map(predict, count(), active_set)
            for checkpoint in to_evaluate:
                self.evaluate_requirements(checkpoint)
            for done_count, checkpoint in enumerate(predicted, 1):
                self.score_overall(checkpoint, round_index)
                self._predictor.progress(f"round {round_index + 1}", done_count, len(active_set))

    def _reduce_active_set(
        self, active_set: Sequence[Checkpoint], round_index: int, remaining_fraction: float
    ) -> list[Checkpoint]:
        """Return the checkpoints that can still have the highest score after this round."""
        outcomes, test = self.score_overall(active_set[0], round_index), self._threshold_test
        if not len(outcomes):
            return list(active_set)
        correct_masks = {checkpoint: self.score_overall(checkpoint, round_index).candidate for checkpoint in active_set}
        return select_active_set(
            correct_masks, lambda scores: test.build_sample(outcomes, scores, -1, overall=True), remaining_fraction
        )

    def _is_disqualified(self, checkpoint: Checkpoint, round_index: int, check: Check) -> bool:
        """Return whether the estimate is below the threshold, and either the check fails or the round is final."""
        result = self._get_or_run_check(checkpoint, round_index, check)
        is_conclusive = round_index == self.final_round or result.outcome == "fail"
        return is_conclusive and is_below_threshold(result)

    def _find_missed_checks(self, checkpoint: Checkpoint) -> list[Check]:
        get_result = partial(self._get_or_run_check, checkpoint, self.final_round)
        return [check for check in self._get_round_checks(self.final_round) if is_below_threshold(get_result(check))]

    def _get_round_checks(self, round_index: int) -> list[Check]:
        """Return the label checks, plus the finalists' metamorphic checks in the final round."""
        return [*self._label_checks, *(self._finalist_checks if round_index == self.final_round else ())]

    def _get_or_run_check(self, checkpoint: Checkpoint, round_index: int, check: Check) -> CheckResult:
        if (round_index, check.id) not in checkpoint.check_results:
            evaluation = self._get_or_build_evaluation(checkpoint, round_index)
            checkpoint.check_results[round_index, check.id] = run_check(check, evaluation, self._threshold_test)
        return checkpoint.check_results[round_index, check.id]

    def _get_or_build_evaluation(self, checkpoint: Checkpoint, round_index: int) -> Evaluation:
        if round_index not in checkpoint.evaluations_by_round:
            plan, model = self._plan, checkpoint.active_model
            checkpoint.evaluations_by_round[round_index] = Evaluation(
                plan.spec, self._rounds[round_index][0], model, checkpoint.baseline, self._predictor
            )
        return checkpoint.evaluations_by_round[round_index]


def _iter_round_collections(collection: Collection) -> Iterator[tuple[Collection, float]]:
    """Yield each round's cumulative rows, with the fraction of groups that remain unevaluated."""
    rows = select_slice(collection, ALL_ROWS_SELECTOR).rows
    country_by_group = {row.group: row.country for row in rows}
    groups = sorted(country_by_group, key=lambda group: files.hash_bytes(group.encode()))
    for elimination_round in plan_elimination_rounds(factorize_codes(country_by_group[group] for group in groups))[:-1]:
        round_groups = {groups[index] for index in np.flatnonzero(elimination_round.group_mask)}
        round_rows = [row for row in rows if row.group in round_groups]
        yield replace(collection, rows=round_rows), elimination_round.remaining_fraction
    yield collection, 0.0
