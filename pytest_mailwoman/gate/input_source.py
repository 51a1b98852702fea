"""Resolve a spec's collections, pins, approval blockers and exports, whichever format the spec has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from pytest_mailwoman.address.labels import load_label_map
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.formats import ReadOptions
from pytest_mailwoman.collection.grouping import assign_groups, find_shared_groups
from pytest_mailwoman.collection.loading import combine_collections, load_collection
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import Kind
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.gate.ledger import Ledger
from pytest_mailwoman.gate.models import compute_model_hash, open_configured_baseline, validate_pin
from pytest_mailwoman.gate.row_changes import restore_read_groups
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model
from pytest_mailwoman.results.verdict import Verdict
from pytest_mailwoman.spec.model import CollectionSource, Spec


@dataclass(frozen=True)
class LegacyCollection(Collection):
    """A holdout set with the groups that it had in an approval by release 0.1.0 or 0.2.0."""

    selection_sha256: str | None = None
    """The selection set that the approval found disjoint from it. Release 0.1.0 did not record which."""


class InputSource(ABC):
    """Everything about a run that depends on the format of its spec.

    `SpecInputSource` implements it for our format, and `mailwoman.input_source` for Mailwoman's.
    """

    allows_selection_overlap: ClassVar[bool] = False
    """Whether the format lets the selection set share groups with the holdout set."""
    accepts_collection_override: ClassVar[bool] = False
    """Whether `--mw-collection` replaces the rows. Otherwise it is the `collection_directory`."""

    def __init__(self, spec: Spec, collection_directory: Path | None = None):
        self.spec = spec
        self.collection_directory = collection_directory
        """Where to find the collections of a spec that has hashes but no paths."""

    @abstractmethod
    def open_collection(self, *, is_selection_run: bool = False, override: Path | None = None) -> Collection:
        """Load the holdout set or, in a selection run, the selection set if any. Validate pins and apply audits."""

    @abstractmethod
    def open_legacy_collection(self) -> Collection:
        """Load the holdout set as release 0.2.0 grouped it, only to reproduce an approval. No pin is validated."""

    @abstractmethod
    def open_disjoint_selection(self) -> Collection | None:
        """Load the selection set, if the spec has one that must be disjoint from the holdout set."""

    @abstractmethod
    def read_unpinned_collections(self) -> dict[str, list[Collection]]:
        """Load the collections under each spec key that names any, without validating their pins."""

    @abstractmethod
    def is_configured_baseline(self, sha256: str, collection: Collection, predictor: Predictor) -> bool:
        """Return whether the model with this hash may serve as the baseline of an approval."""

    @abstractmethod
    def is_exempt_baseline(self, evaluation: Evaluation, sha256: str, *, is_override: bool) -> bool:
        """Return whether the run's baseline, whose hash is `sha256`, reads the rows without a look."""

    @abstractmethod
    def find_blockers(self, evaluation: Evaluation, *, has_collection_override: bool) -> Iterable[str]:
        """Return the approval blockers that follow from inputs that the spec does not register."""

    @property
    def settings_model(self) -> BaseModel:
        """The validated document, with the keys that its file has."""
        return self.spec

    def list_missing_inputs(self) -> list[str]:
        """Return the keys that the spec must set before it can approve."""
        return []

    def describe_candidate_pin(self, candidate: Model) -> str | None:
        """Return the edit that the spec needs before it can approve `candidate`, if any."""
        return None

    def list_check_types(self) -> Sequence[Kind]:
        """Return the check types that replace the built-in ones for this format."""
        return ()

    def build_exports(
        self, verdict: Verdict, evaluation: Evaluation | None, output_directory: Path
    ) -> Mapping[str, bytes]:
        """Return additional report files by name. `evaluation` is None if no check ran."""
        return {}


class SpecInputSource(InputSource):
    """The input source of a spec in our own format, which names its inputs by path."""

    accepts_collection_override = True

    def open_collection(self, *, is_selection_run: bool = False, override: Path | None = None) -> Collection:
        key = "selection" if is_selection_run and self.spec.selection else "collection"
        collection = self._open_sources(key, override)
        return collection if key == "selection" else restore_read_groups(collection, Ledger.of(self.spec))

    def _open_sources(self, key: str, override: Path | None) -> Collection:
        """Load and combine the collections under the spec's `key`, or else `override` with the first one's options."""
        spec = self.spec
        sources: tuple[CollectionSource, ...] = getattr(spec, key) or ()
        if override:
            collection = self._read_source(sources[0], override) if sources else load_collection(override)
            is_configured = self._matches_only_source(collection, sources)
            return _apply_source_audit(collection, sources[0]) if is_configured else collection
        collections = []
        for index, source in enumerate(sources):
            if not source.path.exists():
                raise spec.error(f"{source.path} does not exist. Paths are relative to the spec.", key, index)
            collection = self._read_source(source)
            validate_pin(spec, key, source.sha256, collection.sha256, index)
            collections.append(_apply_source_audit(collection, source))
        return combine_collections(collections) if collections else Collection("none", files.hash_bytes(b""), [])

    def open_legacy_collection(self) -> Collection:
        members = [
            _apply_source_audit(_assign_legacy_groups(self._read_source(source)), source)
            for source in self.spec.collection or ()
        ]
        overlap = {(row.country, row.raw) for member in members for row in member.rows if row.overlap}
        collection = _assign_legacy_groups(combine_collections(members))
        overlapping_groups = {row.group for row in collection.rows if (row.country, row.raw) in overlap}
        for row in collection.rows:
            row.overlap = row.group in overlapping_groups
        return restore_read_groups(collection, Ledger.of(self.spec))

    def open_disjoint_selection(self) -> Collection | None:
        return self.open_collection(is_selection_run=True) if self.spec.selection else None

    def read_unpinned_collections(self) -> dict[str, list[Collection]]:
        return {
            key: [self._read_source(source) for source in getattr(self.spec, key) or ()]
            for key in ("collection", "selection")
        }

    def is_configured_baseline(self, sha256: str, collection: Collection, predictor: Predictor) -> bool:
        if self.spec.baseline and self.spec.baseline.sha256:
            return sha256 == self.spec.baseline.sha256
        with suppress(InputError):
            if baseline := open_configured_baseline(self.spec):
                return sha256 == compute_model_hash(baseline, collection, predictor)
        return False

    def is_exempt_baseline(self, evaluation: Evaluation, sha256: str, *, is_override: bool) -> bool:
        return not is_override or self.is_configured_baseline(sha256, evaluation.collection, evaluation.predictor)

    def find_blockers(self, evaluation: Evaluation, *, has_collection_override: bool) -> Iterator[str]:
        collection = evaluation.collection
        if has_collection_override and not self._matches_only_source(collection, self.spec.collection or ()):
            yield "--mw-collection is not the spec's own. To register it, edit `collection` in the spec."
        if not collection.rows:
            yield "The spec names no `collection`. Add one, or start from `mw-eval init`."

    def list_missing_inputs(self) -> list[str]:
        return [key for key in ("baseline", "collection") if not getattr(self.spec, key)]

    def _read_source(self, source: CollectionSource, override: Path | None = None) -> Collection:
        """Load one collection with the source's read options, but without its pin or audit."""
        label_map = load_label_map(source.labels, self.spec.path.parent)
        options = ReadOptions(source.country, label_map, source.street_convention)
        return load_collection(override or source.path, options, assume_complete=source.complete)

    def _matches_only_source(self, collection: Collection, sources: Sequence[CollectionSource]) -> bool:
        """Return whether `sources` has exactly one entry, and `collection` has the same content."""
        with suppress(InputError):
            if len(sources) == 1:
                return collection.sha256 == (sources[0].sha256 or self._read_source(sources[0]).sha256)
        return False


def find_selection_leak(holdout: Collection, selection: Collection | None) -> str | None:
    """Return an approval blocker if the two collections share a group."""
    if selection and isinstance(holdout, LegacyCollection) and holdout.selection_sha256 in (None, selection.sha256):
        return None
    if selection and (shared_rows := find_shared_groups(holdout.rows, selection.rows)):
        return (
            f"The deciding and selection collections share {format_count(len(shared_rows), 'group')}, such "
            f"as that of {shared_rows[0].raw!r}. Separate them with `mw-eval collection split`."
        )
    return None


def _assign_legacy_groups(collection: Collection) -> Collection:
    for row in collection.rows:
        row.group = ""
    assign_groups(collection.rows, legacy=True)
    return collection


def _apply_source_audit(collection: Collection, source: CollectionSource) -> Collection:
    if source.audit is None:
        return collection
    from pytest_mailwoman.collection.contamination import apply_audit

    return apply_audit(collection, source.audit)
