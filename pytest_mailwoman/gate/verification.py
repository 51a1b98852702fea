"""Verify that a stored verdict still approves a model under the current spec, data and ledger."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

import msgspec

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.checks.overflow import OVERFLOW_CHECK_ID
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import measure_check
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.gate.dependencies import find_changed_dependencies, hash_dependencies, hash_section_dependencies
from pytest_mailwoman.gate.digests import Attempt, compute_check_digests
from pytest_mailwoman.gate.inputs import RunConfig, hash_selection_and_audit, open_models
from pytest_mailwoman.gate.ledger import ModelRecord
from pytest_mailwoman.gate.looks import LookCounter
from pytest_mailwoman.gate.migration import restore_approved_groups
from pytest_mailwoman.gate.models import compute_model_hash, resolve_model
from pytest_mailwoman.gate.plan import Plan, Project, compile_plan, load_project
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.report.directory import RELEASE_VERDICT_FILENAME, VERDICT_FILENAME
from pytest_mailwoman.results.verdict import EditedVerdictError, Verdict, decide_verdict, parse_verdict, redact_check_id


def find_verdict_blockers(verdict: Verdict) -> Iterator[str]:
    """Yield the approval blockers that the verdict itself contains, without reading the project."""
    yield from verdict.limits
    if verdict.trial:
        yield "The run was a trial (--mw-stage selection), which never approves."
    if verdict.verdict != "pass":
        yield f"The verdict is {verdict.verdict.replace('_', ' ')}."
    elif decide_verdict(verdict.checks, verdict.limits) != "pass" or verdict.approved == verdict.trial:
        yield "The verdict does not follow from its checks."


class ApprovalVerifier:
    """Compares verdicts with the current state of a project, which it loads only once."""

    def __init__(self, project: Project, predictor: Predictor):
        self._project, self._spec, self._predictor = project, project.spec, predictor

    def find_blockers(self, verdict: Verdict, candidate: Model) -> list[str]:
        """Return every reason not to publish `candidate` on `verdict`. An empty list is an approval."""
        return [*find_verdict_blockers(verdict), *self.find_changes(verdict, candidate)]

    def find_changes(self, verdict: Verdict, candidate: Model) -> list[str]:
        """Describe each input that differs from the recorded one. For a selection run, only the spec is compared."""
        spec = self._spec
        if verdict.spec.sha256 != spec.sha256:
            versions = f"version {verdict.spec.version} then, {spec.version} now"
            return [f"{spec.path} is not the spec that was run ({versions}, by hash)."]
        if verdict.trial:
            return []
        try:
            hashes = verdict.candidate.sha256, verdict.baseline.sha256
            collection = restore_approved_groups(self._project.source, self.collection, lambda: hashes, verdict)
            changes = [*self._iter_evidence_changes(verdict, collection), *self._iter_model_changes(verdict, candidate)]
            return changes or [
                *self._iter_outcome_changes(verdict, collection, candidate),
                *self._iter_look_changes(verdict, collection),
            ]
        except InputError as error:
            return [str(error)]

    @cached_property
    def collection(self) -> Collection:
        return self._project.source.open_collection()

    @cached_property
    def _plan(self) -> Plan:
        return compile_plan(self._project)

    @cached_property
    def _selection(self) -> Collection | None:
        return self._project.source.open_disjoint_selection()

    @cached_property
    def _dependency_hashes(self) -> dict[str, str]:
        return hash_dependencies(self._plan)

    def _iter_evidence_changes(self, verdict: Verdict, collection: Collection) -> Iterator[str]:
        """Describe changes since `verdict` to the collection, its audit and groups, the dependencies and the checks."""
        if collection.sha256 != verdict.collection.sha256:
            yield "The spec's collection is not the one that was run."
            return
        if sum(row.overlap for row in collection.rows) != verdict.collection.seen_in_training:
            yield "The collection's audit is not the one that was run."
        if (group_count := collection.size.groups) != verdict.collection.groups:
            yield f"The rows were judged as {verdict.collection.groups:,} groups, and are now {group_count:,}."
        if verdict.files is None:
            yield from self._iter_legacy_verdict_changes(verdict, collection)
        elif names := find_changed_dependencies(
            verdict.files, hash_selection_and_audit(collection, self._selection) | self._dependency_hashes
        ):
            yield f"What the verdict rests on has changed since the run: {', '.join(names)}."
        elif [redact_check_id(check.id) for check in verdict.checks if check.id != OVERFLOW_CHECK_ID] != [
            redact_check_id(check.id) for check in self._plan.checks
        ]:
            yield "The spec now makes other checks than those that were run."

    def _iter_legacy_verdict_changes(self, verdict: Verdict, collection: Collection) -> Iterator[str]:
        """Compare a verdict of release 0.1.0, which kept hashes in check details and selected rows less strictly."""
        results = {result.id: result for result in verdict.checks}
        recorded = msgspec.json.encode([result.details for result in verdict.checks]).decode()
        for plan_section in self._plan.sections:
            deciding_checks = [check for check in plan_section.checks if check.decides]
            for name, sha256 in hash_section_dependencies(plan_section).items() if deciding_checks else ():
                if sha256 not in recorded:
                    yield f"The verdict does not hold the present hash of {name}."
            for check in deciding_checks:
                row_slice, result = check.select_slice(collection), results.get(check.id)
                if not result or (row_slice and (row_slice.blocker or len(row_slice.row_indices) != result.rows)):
                    yield f"{check.id} was not judged on the rows that count now."

    def _iter_outcome_changes(self, verdict: Verdict, collection: Collection, candidate: Model) -> Iterator[str]:
        """Measure again each deciding check whose outcomes neither the files nor the models' hashes determine."""
        are_models_hashed = {verdict.candidate.kind, verdict.baseline.kind} <= {"bundle", "recorded"}
        checks = [
            check
            for check in self._plan.checks
            if redact_check_id(check.id) in verdict.candidate.digests
            and (check.has_unhashed_inputs or not (are_models_hashed or check.uses_only_labelled_rows(collection)))
        ]
        if not checks:
            return
        models = open_models(self._spec, RunConfig(str(self._spec.path), candidate.name), candidate=candidate)
        baseline = models.baseline or models.candidate
        evaluation = Evaluation(self._spec, collection, models.candidate, baseline, self._predictor)
        digests = compute_check_digests(evaluation, [measure_check(check, evaluation) for check in checks])
        for role, recorded, current in zip(
            digests._fields, (verdict.candidate, verdict.baseline), digests, strict=True
        ):
            for key in (redact_check_id(check.id) for check in checks):
                if recorded.digests.get(key) != current.get(key):
                    yield f"The {role}'s predictions for {key} are not those that were judged."

    def _iter_look_changes(self, verdict: Verdict, collection: Collection) -> Iterator[str]:
        """Recount the verdict's look, since a git merge can add earlier looks from another branch."""
        if verdict.look and (recorded_number := verdict.look.number):
            finished = datetime.fromisoformat(verdict.run.finished) + timedelta(seconds=1)
            counter = LookCounter(self._plan, collection, verdict.baseline.sha256)
            records = [
                ModelRecord.from_hashes(item.sha256, item.digests) for item in (verdict.candidate, verdict.baseline)
            ]
            look_count = counter.count_look(Attempt(records[0], records[1]), latest_time=finished)
            if (current_number := look_count.look.number) > recorded_number:
                yield f"It was judged as look {recorded_number}, but the ledger now makes it look {current_number}."
            if look_count.look.penalized_groups > verdict.look.penalized_groups:
                yield "The ledger now shows that some of its rows were exported or audited before it was judged."
            yield from look_count.blockers

    def _iter_model_changes(self, verdict: Verdict, candidate: Model) -> Iterator[str]:
        """Describe how the configured baseline and `candidate` differ from the models that `verdict` recorded."""
        if not self._project.source.is_configured_baseline(verdict.baseline.sha256, self.collection, self._predictor):
            yield "The spec's baseline is not the one that was run."
        recorded, current = verdict.candidate.files, candidate.digests
        # Release 0.1.0 recorded no file hashes for a callable.
        names = find_changed_dependencies(recorded, current) if recorded else []
        if compute_model_hash(candidate, self.collection, self._predictor) != verdict.candidate.sha256 or names:
            suffix = f" (changed: {', '.join(names)})" if names and current else ""
            yield f"{candidate.name} is not the model that was judged{suffix}."


def verify_approval(path: Path, candidate: str, project: Project) -> tuple[Verdict | None, list[str]]:
    """Return the verdict at `path` (None if it was edited), and every blocker against publishing `candidate`."""
    try:
        verdict = load_verdict(path)
    except EditedVerdictError as error:
        return None, [str(error)]
    if verdict.collection.folder and project.source.collection_directory is None:
        project = load_project(project.spec.path, hooks=project.hooks, collection_directory=verdict.collection.folder)
    try:
        model = resolve_model(candidate, project.spec)
    except InputError as error:
        return verdict, [*find_verdict_blockers(verdict), str(error)]
    return verdict, ApprovalVerifier(project, Predictor(use_cache=False)).find_blockers(verdict, model)


def load_verdict(path: Path) -> Verdict:
    """Read and validate `verdict.json`, given its path or its report directory."""
    path = path / VERDICT_FILENAME if path.is_dir() else path
    if path.name == RELEASE_VERDICT_FILENAME:
        raise InputError(f"this is the copy for Mailwoman's own tools. Name the {VERDICT_FILENAME} beside it.", path)
    return parse_verdict(files.read_file_text(path), path)
