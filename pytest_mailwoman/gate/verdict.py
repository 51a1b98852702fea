"""Build the verdict of a run, with its approval blockers and notes."""

from collections.abc import Container, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

import numpy as np

from pytest_mailwoman import __version__
from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.analysis.diagnosis import compute_slice_scores
from pytest_mailwoman.analysis.dropped_tags import find_dropped_tags
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.gate.dependencies import find_changed_dependencies, hash_dependencies
from pytest_mailwoman.gate.pipeline import RunResult, StoppedRun
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.parsers.bundle import get_runtime_info
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.report.formatting import format_points
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.verdict import (
    CollectionIdentity,
    ModelIdentity,
    RunMetadata,
    SpecIdentity,
    Verdict,
    decide_verdict,
)

_MAX_EMPTY_PARSE_RATE = 0.05


def build_verdict(
    run: RunResult | StoppedRun, session_blockers: Sequence[str] = (), reported_check_ids: Container[str] | None = None
) -> Verdict:
    """Decide the run against its whole plan. Only a run with a recorded look can be approved.

    Args:
        run: What `execute_run` returned.
        session_blockers: Approval blockers from the front end, such as a failed test of the user's.
        reported_check_ids: The checks whose tests ran, by default all. Any other counts as not run.
    """
    plan, inputs, preconditions, predictor = run.plan, run.inputs, run.preconditions, run.predictor
    spec, config = plan.spec, inputs.config
    checks = tuple(
        run.results[check.id]
        if check.id in run.results and (reported_check_ids is None or check.id in reported_check_ids)
        else check.build_result("insufficient_evidence", "It did not run.", ran=False)
        for check in plan.checks
    )
    blockers = tuple(_iter_blockers(run, checks, session_blockers))
    decision = decide_verdict(checks, blockers)
    completed = run if isinstance(run, RunResult) else None
    look = completed.look if completed else None
    dropped = find_dropped_tags(completed.evaluation, completed.measurements.checks) if completed else None
    return Verdict(
        verdict=decision,
        approved=decision == "pass" and look is not None and not plan.is_selection_run,
        trial=plan.is_selection_run,
        limits=blockers,
        identical=completed is not None and _has_identical_models(completed),
        candidate=_build_model_identity(run, "candidate"),
        baseline=_build_model_identity(run, "baseline"),
        spec=SpecIdentity(spec.name, spec.version, spec.sha256, config.spec, spec.confidence),
        collection=_build_collection_identity(run),
        checks=(*checks, *(completed.runtime_findings if completed else ())),
        scores=tuple(compute_slice_scores(completed.evaluation)) if completed else (),
        run=RunMetadata(
            finished=datetime.now(UTC).isoformat(timespec="seconds"),
            inferred=predictor.inferred_count,
            from_store=predictor.cache_hit_count,
            reference=config.reference,
            runtime={"pytest-mailwoman": __version__, **get_runtime_info()},
            notes=tuple(predictor.notes),
        ),
        files={**(preconditions.collection_hashes if preconditions else {}), **inputs.dependency_hashes},
        look=look,
        dropped_tags=tuple(dropped.positions_by_loss) if dropped else (),
    )


def _iter_blockers(
    run: RunResult | StoppedRun, checks: Sequence[CheckResult], session_blockers: Sequence[str]
) -> Iterator[str]:
    """Yield every approval blocker. The history stores the first clause of each, so it has no address."""
    preconditions = run.preconditions
    stopped_early = isinstance(run, StoppedRun) and preconditions is not None
    if not stopped_early and (missing_ids := [check.id for check in checks if not check.ran]):
        counts = f"{len(missing_ids)} of {len(checks)}"
        yield f"The run was partial: {counts} checks did not run, such as {missing_ids[0]}. Run them all."
    yield from session_blockers
    if preconditions:
        yield from preconditions.input_blockers
        if preconditions.selection_leak:
            yield preconditions.selection_leak
    if run.look_count and not run.plan.is_selection_run:
        yield from run.look_count.blockers
    if stopped_early:
        yield "The run stopped before it showed any score, so no look was spent."
    if isinstance(run, RunResult):
        if names := find_changed_dependencies(run.inputs.dependency_hashes, hash_dependencies(run.plan)):
            yield f"A dependency of the checks changed during the run: {', '.join(names)}. Run again."
        if run.look and not run.look.number and all(check.outcome == "pass" for check in checks if check.decides):
            yield "The candidate is the spec's own baseline, so there is nothing to approve."
    if run.plan.focus is not None:
        yield "A focused run only measures. Add its task to the spec, and run that."


def _has_identical_models(run: RunResult) -> bool:
    """Return whether both models have the same hash, or the same prediction on every scored row."""
    if not run.inputs.collection.rows:
        return False
    outcomes = run.evaluation.outcomes
    has_same_predictions = bool(outcomes.rows) and all(
        (candidate.spans, candidate.unplaced, candidate.point) == (baseline.spans, baseline.unplaced, baseline.point)
        for candidate, baseline in zip(outcomes.candidate, outcomes.baseline, strict=True)
    )
    return has_same_predictions or run.preconditions.candidate_hash == run.preconditions.baseline_hash


def _build_model_identity(run: RunResult | StoppedRun, role: Literal["candidate", "baseline"]) -> ModelIdentity:
    """Describe one model for the verdict, with a note if over `_MAX_EMPTY_PARSE_RATE` of its parses are empty."""
    model: Model = getattr(run.inputs, role)
    model_hash = model.sha256 or getattr(run.preconditions, f"{role}_hash", "")
    parses: Sequence[Parse] = getattr(run.evaluation.outcomes, role) if isinstance(run, RunResult) else ()
    digests = getattr(run.measurements.digests, role) if isinstance(run, RunResult) else {}
    notes = model.notes
    if (empty_count := sum(parse.is_empty for parse in parses)) > _MAX_EMPTY_PARSE_RATE * len(parses):
        notes = (*notes, f"it gave no answer on {empty_count:,} of {format_count(len(parses), 'row')}")
    return ModelIdentity(model.name, model.kind, model_hash, dict(model.digests), notes, digests)


def _build_collection_identity(run: RunResult | StoppedRun) -> CollectionIdentity:
    plan, collection = run.plan, run.inputs.collection
    size, notes = collection.size, list(collection.notes)
    if isinstance(run, RunResult):
        notes += _iter_relabelling_notes(run)
        if plan.focus is None and (countries := _find_uncovered_countries(plan, collection)):
            notes.append(f"no requirement covers the rows of {', '.join(countries)}, so they decide nothing")
    return CollectionIdentity(
        name=collection.name,
        version=collection.version,
        sha256=collection.sha256,
        rows=size.rows,
        groups=size.groups,
        audited=collection.is_audited,
        seen_in_training=sum(row.overlap for row in collection.rows),
        readers=run.look_count.evaluated_candidate_count if run.look_count else None,
        notes=tuple(notes),
        folder=str(plan.project.source.collection_directory or ""),
    )


def _find_uncovered_countries(plan: Plan, collection: Collection) -> list[str]:
    """Return the countries of which no deciding check selects a row."""
    is_covered = np.zeros(len(collection.rows), bool)
    for check in plan.checks:
        if check.decides and (row_slice := check.select_slice(collection)):
            is_covered[row_slice.row_indices] = True
    masks_by_country = collection.index.build_masks_by_value("country")
    return [country for country, mask in masks_by_country.items() if not is_covered[mask].any()]


def _iter_relabelling_notes(run: RunResult) -> Iterator[str]:
    """Describe changed labels, since labels corrected next to a model's parses tend to favour that model."""
    revisions, look = run.inputs.collection.revisions, run.look
    changes = [change for revision in revisions for change in revision.changes]
    if not changes:
        return
    dropped = {(change.country, change.raw) for change in changes if change.after is None}
    corrected = {(change.country, change.raw) for change in changes if change.after is not None}
    is_after_look = any(revision.candidate for revision in revisions) or (look and look.unread_groups < look.groups)
    note = (
        f"relabelled{' after a look' if is_after_look else ''}, with {format_count(len(corrected), 'label')} "
        f"changed and {format_count(len(dropped), 'row')} dropped since {revisions[0].version}"
    )
    if corrected:
        holdout = run.evaluation.outcomes.holdout
        difference = holdout.filter_rows(lambda row: (row.country, row.raw) in corrected).difference
        win_count, loss_count = (difference > 0).sum(), (difference < 0).sum()
        note += f"; of the changed rows, the candidate now wins {win_count:,} and loses {loss_count:,}"
    yield note
    for revision in revisions:
        candidate, baseline = revision.candidate, revision.baseline
        if candidate and baseline and candidate.sha256 == run.preconditions.candidate_hash:
            yield (
                f"{revision.version} was relabelled beside this candidate's own parses, which moved it from "
                f"{format_points(candidate.before - baseline.before)} to "
                f"{format_points(candidate.after - baseline.after)} against {baseline.name}"
            )
