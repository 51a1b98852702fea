"""Compare training runs across seeds, by score and by row, and format the result as text and JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from pytest_mailwoman.analysis.diagnosis import compute_slice_scores
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.redaction import redact_text
from pytest_mailwoman.base.text import escape_control_characters, format_columns, format_count
from pytest_mailwoman.checks.exact_match import ExactMatchCheck
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.evaluation.check import run_check
from pytest_mailwoman.evaluation.context import Evaluation, iter_inputs
from pytest_mailwoman.gate.digests import Attempt, identify_model
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.gate.looks import build_look_counter, record_look
from pytest_mailwoman.gate.models import compute_model_hash, resolve_baseline
from pytest_mailwoman.gate.plan import Project
from pytest_mailwoman.gate.verification import ApprovalVerifier, load_verdict
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.report.formatting import format_percent, format_points, format_truncated_list
from pytest_mailwoman.results.verdict import Verdict
from pytest_mailwoman.training.elimination import open_checkpoints, open_selection_set, strip_common_directories

_MAX_FLIPPED_ROWS_SHOWN = 15
_MAX_CHECK_IDS_SHOWN = 10


class ScoreSpread(NamedTuple):
    id: str
    rows: int
    scores: tuple[float, ...]
    """One for each run."""
    mean: float
    deviation: float
    """The sample standard deviation."""
    range: float
    baseline: float | None = None


class FlippedRow(NamedTuple):
    row: Row
    is_correct_by_run: tuple[bool, ...]


@dataclass(frozen=True)
class TrainingRun:
    name: str
    sha256: str
    verdict: Verdict | None
    """The latest complete verdict for exactly this model and spec, which alone determines eligibility."""
    eligible: bool | None
    ignored_verdict_reason: str = ""
    """Why the model's latest verdict was ignored, if all its verdicts were."""

    def find_check_ids(self, *outcomes: str, decides: bool) -> list[str]:
        checks = self.verdict.checks if self.verdict else ()
        return [check.id for check in checks if check.outcome in outcomes and check.decides == decides]

    @property
    def unmet(self) -> list[str]:
        """The ids of the requirements and conditions that failed or had insufficient evidence."""
        return self.find_check_ids("fail", "insufficient_evidence", decides=True)

    @property
    def findings(self) -> list[str]:
        return self.find_check_ids("finding", decides=False)


@dataclass(frozen=True)
class RunComparison:
    collection: Collection
    baseline_name: str | None
    runs: list[TrainingRun]
    spreads: list[ScoreSpread]
    row_count: int
    flipped_rows: list[FlippedRow]
    notes: list[str]


def compute_score_spread(slice_id: str, row_count: int, scores: Sequence[float], baseline: float | None) -> ScoreSpread:
    score_range = max(scores) - min(scores)
    return ScoreSpread(slice_id, row_count, tuple(scores), fmean(scores), stdev(scores), score_range, baseline)


def find_flipped_rows(rows: Sequence[Row], correct_masks: Sequence[Sequence[bool]]) -> list[FlippedRow]:
    """Return the rows that only some runs parse exactly, the most evenly split first. Each run has one mask."""
    all_rows = map(FlippedRow, rows, zip(*correct_masks, strict=True), strict=True)
    flips = [flip for flip in all_rows if any(flip.is_correct_by_run) and not all(flip.is_correct_by_run)]

    def compute_sort_key(flip: FlippedRow) -> tuple[int, str]:
        """Break ties by hash, so that the head of the list is a reproducible random sample."""
        imbalance = abs(2 * sum(flip.is_correct_by_run) - len(correct_masks))
        return imbalance, files.hash_bytes(ascii(flip.row.raw).encode())

    return sorted(flips, key=compute_sort_key)


def compare_runs(
    project: Project, names: Sequence[str], verdict_files: Sequence[Path], predictor: Predictor
) -> RunComparison:
    """Score the models `names` on the selection set, recording their looks, and check each one's eligibility."""
    spec = project.spec
    if len(names) < 2:
        raise InputError("a score spread cannot be computed from one model. Give two or more.")
    collection = open_selection_set(project.source)
    checker = _EligibilityChecker(project, predictor, verdict_files)
    try:
        baseline = resolve_baseline(spec)
        if baseline:
            predictor.predict(baseline, iter_inputs(collection.complete_rows))
    except InputError as error:
        predictor.add_note(f"The baseline is left out: {error}")
        baseline = None
    models = open_checkpoints(spec, names, baseline)
    hashes = [compute_model_hash(model, collection, predictor) for model in models]
    for index, sha256 in enumerate(hashes):
        if (first_index := hashes.index(sha256)) < index:
            first, second = redact_text(names[first_index]), redact_text(names[index])
            raise InputError(f"{first} and {second} are the same model. Give each run once.")
    is_holdout = collection.sha256 == checker.verifier.collection.sha256
    look_counter = build_look_counter(project, collection, predictor, is_selection_run=not is_holdout)
    attempts = [Attempt(identify_model(model, collection, predictor)) for model in models]
    look_counts = record_look(look_counter, attempts, predictor)
    if is_holdout:
        predictor.add_note(
            f"These are the deciding rows, which {look_counts[-1].evaluated_candidate_count} different "
            "candidates have now read. Give the spec a `selection` of its own to choose on."
        )
    evaluations = [Evaluation(spec, collection, model, baseline or model, predictor) for model in models]
    rows = list(evaluations[0].outcomes.holdout.rows)
    return RunComparison(
        collection=collection,
        baseline_name=baseline.name if baseline else None,
        runs=[checker.check_eligibility(model, sha256) for model, sha256 in zip(models, hashes, strict=True)],
        spreads=[spread if baseline else spread._replace(baseline=None) for spread in _iter_score_spreads(evaluations)],
        row_count=len(rows),
        flipped_rows=find_flipped_rows(rows, [run.outcomes.holdout.candidate.tolist() for run in evaluations]),
        notes=predictor.notes,
    )


def _iter_score_spreads(evaluations: Sequence[Evaluation]) -> Iterator[ScoreSpread]:
    """Yield the spread of the overall score, and then that of each slice."""
    check = ExactMatchCheck(id="overall", overall=True, selector=evaluations[0].spec.overall_selector)
    results = [run_check(check, evaluation, evaluation.descriptive_test) for evaluation in evaluations]
    if estimates := [result.estimate for result in results if result.estimate is not None]:
        yield compute_score_spread(check.id, results[0].rows, estimates, results[0].baseline)
    for slice_scores in zip(*map(compute_slice_scores, evaluations), strict=True):
        first = slice_scores[0]
        yield compute_score_spread(first.id, first.rows, [score.candidate for score in slice_scores], first.baseline)


class _EligibilityChecker:
    def __init__(self, project: Project, predictor: Predictor, verdict_files: Sequence[Path]):
        self.verifier = ApprovalVerifier(project, predictor)
        self.predictor = predictor
        self.history = History(project.spec.history)
        self._explicit_verdicts = [load_verdict(path) for path in verdict_files]

    def check_eligibility(self, model: Model, sha256: str) -> TrainingRun:
        """Return the model's eligibility according to its latest verdict that still applies."""
        if model.sha256 is None and any(verdict.candidate.kind == model.kind for verdict in self._iter_verdicts()):
            # A verdict identifies a callable or a service by its predictions on the holdout set.
            sha256 = compute_model_hash(model, self.verifier.collection, self.predictor)
        ignored_reason = ""
        verdicts = (verdict for verdict in self._iter_verdicts() if verdict.candidate.sha256 == sha256)
        for verdict in sorted(verdicts, key=lambda verdict: verdict.run.finished)[::-1]:
            if not (reason := self._find_reason_to_ignore(verdict, model)):
                return TrainingRun(model.name, sha256, verdict, not self.verifier.find_blockers(verdict, model))
            ignored_reason = ignored_reason or f"Its last verdict does not count. {reason}"
        return TrainingRun(model.name, sha256, None, None, ignored_reason)

    def _find_reason_to_ignore(self, verdict: Verdict, model: Model) -> str | None:
        """Return why `verdict` does not determine the model's current eligibility, or None if it does."""
        if verdict.trial:
            return "It was a trial."
        return next(iter((*verdict.limits, *self.verifier.find_changes(verdict, model))), None)

    def _iter_verdicts(self) -> Iterator[Verdict]:
        """Yield the history's verdicts, adding a note for each unreadable one, then those of `verdict_files`."""
        yield from self.history.iter_verdicts(
            lambda error: self.predictor.add_note(f"A stored verdict was left out. {error}")
        )
        yield from self._explicit_verdicts


def format_run_comparison(comparison: RunComparison) -> Iterator[str]:
    collection, runs = comparison.collection, comparison.runs
    run_names = strip_common_directories([run.name for run in runs])
    yield escape_control_characters(f"{len(runs)} runs on {collection.name} {collection.version}")
    yield from map(escape_control_characters, comparison.notes)
    yield from format_columns([["", run.name, run.sha256[:12]] for run in runs])
    if comparison.baseline_name:
        yield escape_control_characters(f"The baseline is {comparison.baseline_name}.")
    yield ""
    yield from _format_score_spreads(comparison.spreads, run_names)
    yield ""
    yield from _format_flipped_rows(comparison)
    yield ""
    for name, run in zip(run_names, runs, strict=True):
        yield from map(escape_control_characters, _format_eligibility(name, run))
    eligible_count = sum(bool(run.eligible) for run in runs)
    yield f"Eligible: {eligible_count} of {len(runs)}. An average never approves a model; only its verdict does."


def serialize_run_comparison(comparison: RunComparison) -> dict[str, Any]:
    return {
        "collection": {"name": comparison.collection.name, "sha256": comparison.collection.sha256},
        "baseline": comparison.baseline_name,
        "runs": [
            {key: getattr(run, key) for key in ("name", "sha256", "eligible", "unmet", "findings")}
            for run in comparison.runs
        ],
        "scores": [spread._asdict() for spread in comparison.spreads],
        "flips": [{"raw": row.raw, "country": row.country, "right": mask} for row, mask in comparison.flipped_rows],
        "notes": comparison.notes,
    }


def _format_score_spreads(spreads: Sequence[ScoreSpread], run_names: Sequence[str]) -> list[str]:
    table = [["exact parse", "rows", "baseline", *run_names, "mean", "sd", "range"]]
    for spread in spreads:
        scores = map(format_percent, (spread.baseline, *spread.scores, spread.mean))
        dispersions = [format_points(value).lstrip("+") for value in (spread.deviation, spread.range)]
        table.append([spread.id, f"{spread.rows:,}", *scores, *dispersions])
    return format_columns(table, left_aligned_count=1)


def _format_flipped_rows(comparison: RunComparison) -> Iterator[str]:
    flips = comparison.flipped_rows
    if not flips:
        yield f"No row flips: each of the {comparison.row_count:,} is right in every run or in none."
        return
    counts_by_country = Counter(flip.row.country for flip in flips)
    countries = ", ".join(f"{country} {count:,}" for country, count in counts_by_country.most_common())
    yield f"Flips: {len(flips):,} of {format_count(comparison.row_count, 'row')} ({countries}); + is right, - wrong"
    table = [
        ["", "".join("-+"[is_correct] for is_correct in is_correct_by_run), row.country, row.raw]
        for row, is_correct_by_run in flips[:_MAX_FLIPPED_ROWS_SHOWN]
    ]
    yield from format_columns(table)
    if len(flips) > _MAX_FLIPPED_ROWS_SHOWN:
        yield f"  and {len(flips) - _MAX_FLIPPED_ROWS_SHOWN:,} more, which --json lists"


def _format_eligibility(name: str, run: TrainingRun) -> Iterator[str]:
    if run.verdict is None:
        reason = run.ignored_verdict_reason or "There is no verdict for this model under this version of the spec."
        yield f"{name}: NOT GRADED. {reason} Run the gate on it."
        return
    eligibility = "ELIGIBLE" if run.eligible else "NOT ELIGIBLE"
    decision = run.verdict.verdict.replace("_", " ")
    yield f"{name}: {eligibility}. Its verdict of {run.verdict.run.finished} is: {decision}."
    for heading, check_ids in (("unmet", run.unmet), ("findings, which veto nothing", run.findings)):
        if check_ids:
            yield f"  {heading}: {format_truncated_list(check_ids, _MAX_CHECK_IDS_SHOWN)}"
