"""Translate Mailwoman's release requirements into a spec and its input source."""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.yaml import YamlDocument
from pytest_mailwoman.collection.grouping import assign_groups
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import NO_SECTION, Check, Context, ExemptDependency, Kind
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.gate.input_source import InputSource
from pytest_mailwoman.gate.ledger import Ledger
from pytest_mailwoman.gate.row_changes import restore_read_groups
from pytest_mailwoman.mailwoman.checks import (
    ARMS,
    LOCALE_BY_COUNTRY,
    Arm,
    GeocodeRecording,
    UpstreamCheck,
    UpstreamGeocodeCheck,
    VocabularyLimitCheck,
    compute_tail_probability,
    format_geocodes_filename,
    format_terminal_lines,
    get_artifact_hash,
    get_models_by_arm,
    render_html_section,
)
from pytest_mailwoman.mailwoman.collections import (
    FrozenCollection,
    ProvenanceSelector,
    find_files_recursively,
    find_pinned_collections,
    read_frozen_collections,
)
from pytest_mailwoman.mailwoman.exports import UpstreamExporter
from pytest_mailwoman.mailwoman.requirements import (
    UpstreamRequirement,
    UpstreamRequirements,
    UpstreamSelect,
    read_upstream_requirements,
)
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.verdict import Verdict
from pytest_mailwoman.spec.model import CollectionSource, CountryRequirement, OverallRequirement, Spec, TaskRequirement
from pytest_mailwoman.spec.selector import Selector

_OBJECTIVE_ID = "objective"


def build_spec_fields(upstream: UpstreamRequirements) -> dict[str, Any]:
    """Return the fields of the equivalent `Spec`. They are not validated again."""
    countries, tasks = {}, {}
    for requirement in upstream.requirements:
        fields: dict[str, Any] = {key: getattr(requirement, key) for key in ("minimum", "max_loss", "reason")}
        fields["select"] = _build_requirement_selector(requirement, upstream)
        prefix, _, name = _build_check_id(requirement, upstream).partition("::")
        if prefix == "country":
            countries[name] = CountryRequirement.model_construct(**fields)
        elif prefix == "task":
            tasks[name] = TaskRequirement.model_construct(**fields)
    objective = upstream.objective
    return {
        "format": 1,
        "name": "release-requirements",
        "version": upstream.spec_version,
        "confidence": upstream.statistics.confidence_level,
        "decoder": "2026-11",
        "selection": tuple(CollectionSource(path=Path(id)) for id in upstream.evaluations.development.ids) or None,
        "countries": countries,
        "tasks": tasks,
        "overall": OverallRequirement.model_construct(
            countries=objective.countries,
            select=_build_selector(objective.select, objective.countries, upstream),
            improvement=objective.minimum_improvement,
        ),
    }


def plan_upstream_checks(
    upstream: UpstreamRequirements, recordings: Mapping[str, Path], *, is_selection_run: bool = False
) -> Iterator[Check]:
    """Yield the checks of `upstream`. A selection run may evaluate any models, so it ignores the model pins."""
    has_confidence = upstream.statistics.confidence_level is not None
    pins = {} if is_selection_run else get_model_pins(upstream)
    read_recording = cache(GeocodeRecording)
    for requirement in upstream.requirements:
        id, selector = _build_check_id(requirement, upstream), _build_requirement_selector(requirement, upstream)
        fields: dict[str, Any] = {"requirement_id": requirement.id, "has_confidence": has_confidence}
        if requirement.has_key("minimum"):
            yield UpstreamCheck(id=id, threshold=requirement.minimum, selector=selector, **fields)
        threshold = None if requirement.max_loss is None else 0.0 - requirement.max_loss
        fields |= {"id": f"loss::{id}", "threshold": threshold, "is_difference": True}
        if requirement.kind == "geocode":
            if pins.get("candidate") and pins["candidate"] == pins["published"]:
                selector = selector.model_copy(update={"comparative": requirement.same_model_admitted})
            yield UpstreamGeocodeCheck(
                selector=selector.for_comparison(),
                overall=True,
                model_pins=pins,
                recording_paths=recordings,
                read_recording=read_recording,
                **fields,
            )
        elif requirement.has_key("max_loss"):
            yield UpstreamCheck(selector=selector.for_comparison(), **fields)
    objective = upstream.objective
    yield UpstreamCheck(
        id="overall::improvement",
        threshold=objective.minimum_improvement,
        is_difference=True,
        overall=True,
        selector=_build_selector(objective.select, objective.countries, upstream).for_comparison(),
        requirement_id=_OBJECTIVE_ID,
        has_confidence=has_confidence,
    )
    if upstream.vocabulary:
        yield VocabularyLimitCheck(id="evidence::vocabulary", role="condition")


def get_model_pins(upstream: UpstreamRequirements) -> dict[Arm, str | None]:
    return {arm: getattr(upstream.identities, arm).sha256 for arm in ARMS}


def _build_check_id(requirement: UpstreamRequirement, upstream: UpstreamRequirements) -> str:
    """Return the check id. A `Spec` has one entry per country, so a second requirement on one becomes a task."""
    if requirement.kind == "geocode":
        return f"geocode::{requirement.id}"
    first = next(other for other in upstream.requirements if other.country == requirement.country)
    if requirement.kind == "country" and first is requirement:
        return f"country::{requirement.country}"
    return f"task::{requirement.id}"


def _build_requirement_selector(requirement: UpstreamRequirement, upstream: UpstreamRequirements) -> ProvenanceSelector:
    """Return the selector for the requirement's countries. Only a capability includes the probe sources."""
    select = requirement.select
    if requirement.kind == "capability":
        return _build_selector(select, select.countries, upstream).model_copy(update={"not_": ()})
    return _build_selector(select, (requirement.country,) if requirement.country else requirement.countries, upstream)


def _build_selector(
    select: UpstreamSelect, countries: tuple[str, ...], upstream: UpstreamRequirements
) -> ProvenanceSelector:
    """Translate `select` into a selector that excludes the probes: the sources that any capability names."""
    capabilities = (requirement for requirement in upstream.requirements if requirement.kind == "capability")
    probe_sources = tuple(source for requirement in capabilities for source in requirement.select.sources)
    return ProvenanceSelector.model_construct(
        country=countries,
        source=select.sources,
        lacks=select.without_tags,
        not_=(Selector.model_construct(source=probe_sources),) if probe_sources else (),
        kinds=select.kinds,
        known_sources=tuple(source for requirement in upstream.requirements for source in requirement.select.sources),
        admitted=upstream.provenance.admitted.minimum,
        comparative=upstream.provenance.admitted.comparative,
    )


def load_input_source(document: YamlDocument, collection_directory: Path | None) -> UpstreamInputSource:
    """Translate Mailwoman's release requirements, whose collections are in `collection_directory`."""
    upstream = read_upstream_requirements(document)
    spec = UpstreamSpec.model_construct(**build_spec_fields(upstream), upstream=upstream)
    spec._document = document
    return UpstreamInputSource(spec, collection_directory)


class UpstreamSpec(Spec):
    """Mailwoman's release requirements as a `Spec`. It has hashes, but no paths and no sections."""

    upstream: UpstreamRequirements

    def get_section(self, key: str) -> Any:
        return None

    @property
    def alpha(self) -> float:
        """The registered tail probability, which is the same for all checks."""
        if self.confidence is None:
            return super().alpha
        check_count = sum(check.role == "requirement" for check in plan_upstream_checks(self.upstream, {}))
        return compute_tail_probability(self.confidence, check_count, self.upstream.statistics.multiple_comparison)

    @property
    def per_model_overlays(self) -> dict[str, str]:
        if self.upstream.identities.inference.options.weights_locale is None:
            return {}
        return {country: f"@mailwoman/neural-weights-{locale}" for country, locale in LOCALE_BY_COUNTRY.items()}


class UpstreamInputSource(InputSource):
    """Finds the inputs of an `UpstreamSpec` by their hashes. Options only set the search path."""

    allows_selection_overlap = True

    def __init__(self, spec: UpstreamSpec, collection_directory: Path | None):
        super().__init__(spec, collection_directory)
        self.upstream = spec.upstream
        self._get_collections = cache(self._find_collections)

    def list_check_types(self) -> list[Kind]:
        return [
            Kind(
                "mailwoman",
                self._plan_checks,
                NO_SECTION,
                files=self._list_dependencies,
                terminal=format_terminal_lines,
                page=render_html_section,
                title="Both intervals",
            )
        ]

    @property
    def settings_model(self) -> UpstreamRequirements:
        return self.upstream

    def is_configured_baseline(self, sha256: str, collection: Collection, predictor: Predictor) -> bool:
        """Return True, since `find_blockers` validates both models against their pins."""
        return True

    def is_exempt_baseline(self, evaluation: Evaluation, sha256: str, *, is_override: bool) -> bool:
        """Return whether the run's baseline is the pinned `published` model."""
        pinned = self.upstream.identities.published.sha256
        return pinned is not None and pinned == get_artifact_hash(evaluation.baseline)

    def open_disjoint_selection(self) -> None:
        return None

    def read_unpinned_collections(self) -> dict[str, list[Collection]]:
        """Raise `InputError`, since an upstream spec has no paths."""
        raise InputError(
            "this spec has pins and no paths, so there is nothing to hash. Run it instead.", self.spec.path
        )

    def describe_candidate_pin(self, candidate: Model) -> str | None:
        if self.upstream.identities.candidate.sha256 == get_artifact_hash(candidate):
            return None
        return f"First pin it: set `identities.candidate.sha256` to {get_artifact_hash(candidate)}."

    def open_collection(self, *, is_selection_run: bool = False, override: Path | None = None) -> Collection:
        collection = read_frozen_collections(self._get_collections(is_selection_run), self.upstream)
        assign_groups(collection.rows)
        return collection if is_selection_run else restore_read_groups(collection, Ledger.of(self.spec))

    def open_legacy_collection(self) -> Collection:
        return read_frozen_collections(self._get_collections(False), self.upstream)

    def find_blockers(self, evaluation: Evaluation, *, has_collection_override: bool) -> Iterator[str]:
        """Yield a blocker for each missing pin. A model that contradicts its pin is an `InputError`."""
        upstream, pins = self.upstream, get_model_pins(self.upstream)
        for arm, model in get_models_by_arm(evaluation).items():
            if pins[arm] is None:
                yield f"The spec pins no {arm} model. Put the hash of its model.onnx in `identities`."
            elif pins[arm] == get_artifact_hash(model):
                continue
            elif model.onnx_sha256:
                raise self.spec.error(
                    f"{model.name} is not the {arm} model that the spec pins: its model.onnx has the hash "
                    f"{get_artifact_hash(model)}. Name that model, or pin this one in a new version of the spec.",
                    *("identities", arm, "sha256"),
                )
            else:
                yield f"{model.name} has no model.onnx, so it is not known to be the pinned {arm} model."
        if not upstream.evaluations.confirmation.ids:
            yield (
                "The spec registers no confirmation collection. Pin one, or to measure on one, give its "
                "manifest in --mw-collection."
            )
        elif unpinned := [id for id, sha256 in upstream.pinned_row_hashes.items() if sha256 is None]:
            yield f"The spec pins no rows for {', '.join(unpinned)}. Add them to `identities.dataset`."
        for role, admitted in upstream.provenance.admitted:
            if not admitted:
                yield f"The spec admits no provenance class for a {role} check. Add one."

    def build_exports(
        self, verdict: Verdict, evaluation: Evaluation | None, output_directory: Path
    ) -> Mapping[str, bytes]:
        planned = plan_upstream_checks(self.upstream, self._recording_paths, is_selection_run=verdict.trial)
        checks = [check for check in planned if isinstance(check, UpstreamCheck)]
        collections = self._get_collections(verdict.trial)
        exporter = UpstreamExporter(
            self.spec, self.upstream, collections, checks, verdict, evaluation, output_directory
        )
        return exporter.build_files()

    def _plan_checks(self, _: None, context: Context) -> Iterator[Check]:
        return plan_upstream_checks(self.upstream, self._recording_paths, is_selection_run=context.trial)

    def _list_dependencies(self, _: None, context: Context) -> list[ExemptDependency]:
        """Return the audits, and the geocoder recordings of the pinned models."""
        pins = get_model_pins(self.upstream)
        names = [format_geocodes_filename(arm, sha256) for arm, sha256 in pins.items()]
        audits = [path for frozen in self._get_collections(context.trial) for path in frozen.audit_paths]
        recordings = [self._recording_paths[name] for name in names if name in self._recording_paths]
        return list(map(ExemptDependency, (*audits, *recordings)))

    def _find_collections(self, is_selection_run: bool) -> list[FrozenCollection]:
        """Find the pinned confirmation collections or, in a selection run, the development ones if there are any."""
        pins, development = self.upstream.pinned_row_hashes, self.upstream.evaluations.development.ids
        if is_selection_run and development:
            pins = dict.fromkeys(development)
        if self.collection_directory:
            return find_pinned_collections(pins, self.collection_directory)
        if pins:
            raise self.spec.error(
                "the spec pins its collections, and does not say where they are. Give their directory in "
                "--mw-collection or, for `mw-eval`, in the variable MW_COLLECTION.",
                "evaluations",
            )
        return []

    @cached_property
    def _recording_paths(self) -> dict[str, Path]:
        """The `geocode.*.jsonl` files under the collection directory, by filename. A duplicate is an `InputError`."""
        if self.collection_directory is None:
            return {}
        root = self.collection_directory
        paths_by_name: dict[str, Path] = {}
        for path in find_files_recursively(root.parent if root.is_file() else root, "geocode.*.jsonl"):
            if paths_by_name.setdefault(path.name, path) != path:
                raise InputError(f"{paths_by_name[path.name]} has the same filename. Keep one of them.", path)
        return paths_by_name
