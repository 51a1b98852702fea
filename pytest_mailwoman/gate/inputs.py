"""Load a run's models and collection, with the hashes of the other files on which its verdict depends."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pytest_mailwoman.base import files
from pytest_mailwoman.base.concurrency import parallel_map
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import NO_HOOKS, Hooks
from pytest_mailwoman.gate.dependencies import hash_dependencies
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.gate.migration import restore_approved_groups
from pytest_mailwoman.gate.models import compute_model_hash, resolve_baseline, resolve_model
from pytest_mailwoman.gate.plan import Plan, compile_plan, load_project
from pytest_mailwoman.parsers.bundle import align_decoder_versions
from pytest_mailwoman.parsers.models import estimate_recorded_row_count
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.spec.model import Spec

_STAGES = ("selection", "confirmation")


@dataclass(frozen=True)
class RunConfig:
    """The options of one run, from pytest's command line or from `api.evaluate`."""

    spec: str
    candidate: str
    baseline: str | None = None
    """Overrides the spec's baseline."""
    collection: str | None = None
    """Overrides the spec's collection."""
    is_selection_run: bool = False
    allows_look: bool = True
    """If False, a run that would read the holdout set is an error."""
    focus: str | None = None
    use_cache: bool = True
    reference: bool = False
    cwd: Path = Path()
    """The directory to which the paths above are relative."""


class ModelPair(NamedTuple):
    candidate: Model
    baseline: Model | None


@dataclass(frozen=True)
class RunInputs:
    """The loaded inputs of one run. Loading them makes no prediction, except to recognize a legacy approval."""

    config: RunConfig
    collection: Collection
    models: ModelPair
    dependency_hashes: Mapping[str, str]
    history: History
    """Located before the user's tests run, since they may change `MW_HISTORY`."""

    @property
    def candidate(self) -> Model:
        return self.models.candidate

    @property
    def baseline(self) -> Model:
        """The baseline or, for a spec with neither a baseline nor rows, the candidate."""
        return self.models.baseline or self.models.candidate


def is_selection_stage(stage: str, option_name: str) -> bool:
    """Validate the value `stage` of the option `option_name`, and return whether it is `selection`."""
    if stage.lower() not in _STAGES:
        raise InputError(f"{option_name} cannot be {stage!r}. {format_suggestion(stage, _STAGES)}")
    return stage.lower() == "selection"


def load_plan(config: RunConfig, hooks: Hooks = NO_HOOKS) -> Plan:
    """Load the spec that `config` names, and compile it for the configured stage and focus."""
    project = load_project(config.spec, config.cwd.absolute(), hooks, collection_directory=config.collection)
    return compile_plan(project, is_selection_run=config.is_selection_run, focus=config.focus)


def load_inputs(plan: Plan, config: RunConfig) -> RunInputs:
    """Load the collection and both models, large recorded ones in parallel. Rows without a baseline are an error."""
    spec, dependency_hashes = plan.spec, hash_dependencies(plan)
    override = config.cwd / config.collection if config.collection else None
    open_rows = partial(plan.project.source.open_collection, is_selection_run=plan.is_selection_run, override=override)
    loaders: dict[str, Callable[[], Any]] = {"collection": open_rows}
    if baseline_row_count := _estimate_recorded_baseline_rows(spec, config):
        loaders["baseline"] = partial(_open_baseline, spec, config)
    if candidate_row_count := estimate_recorded_row_count(config.candidate, config.cwd):
        loaders["candidate"] = partial(_open_candidate, spec, config, None)
    row_count = max(baseline_row_count, candidate_row_count)
    loaded = dict(zip(loaders, parallel_map(operator.call, [*loaders.values()], row_count=row_count), strict=True))
    collection = loaded.pop("collection")
    models = open_models(spec, config, **loaded)
    if models.baseline is None and collection.rows:
        raise spec.error("the spec names no `baseline`. Add the published model, or give --mw-baseline.")
    hash_models = cache(partial(_hash_models, models, collection, config))
    collection = restore_approved_groups(plan.project.source, collection, hash_models)
    return RunInputs(config, collection, models, dependency_hashes, History(spec.history))


def open_models(
    spec: Spec, config: RunConfig, *, candidate: Model | None = None, baseline: Model | None = None
) -> ModelPair:
    """Open whichever of `candidate` and `baseline` is not given, and put both on one decoder version."""
    baseline = baseline or _open_baseline(spec, config)
    candidate = candidate or _open_candidate(spec, config, baseline)
    return ModelPair(*align_decoder_versions(candidate, baseline)) if baseline else ModelPair(candidate, None)


def _hash_models(models: ModelPair, collection: Collection, config: RunConfig) -> tuple[str, str]:
    hash_model = partial(compute_model_hash, collection=collection, predictor=Predictor(use_cache=config.use_cache))
    return hash_model(models.candidate), hash_model(models.baseline or models.candidate)


def _open_baseline(spec: Spec, config: RunConfig) -> Model | None:
    return resolve_baseline(spec, config.baseline, cwd=config.cwd, reference=config.reference)


def _open_candidate(spec: Spec, config: RunConfig, baseline: Model | None) -> Model:
    return resolve_model(config.candidate, spec, baseline=baseline, cwd=config.cwd, reference=config.reference)


def _estimate_recorded_baseline_rows(spec: Spec, config: RunConfig) -> int:
    if config.baseline:
        return estimate_recorded_row_count(config.baseline, config.cwd)
    return estimate_recorded_row_count(spec.baseline.model, spec.path.parent) if spec.baseline else 0


def hash_selection_and_audit(holdout: Collection, selection: Collection | None) -> dict[str, str]:
    """Hash the selection set, and the holdout rows that an audit excludes, under their `files` keys."""
    hashes = {"selection": selection.sha256} if selection else {}
    excluded_texts = sorted(row.raw for row in holdout.rows if row.overlap)
    if holdout.is_audited or excluded_texts:
        hashes["collection: audit"] = files.hash_bytes(msgspec.json.encode(excluded_texts))
    return hashes
