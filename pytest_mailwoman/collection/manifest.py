"""The schema of `manifest.json`: a collection's files and hashes, sources, street conventions and revisions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError

StreetConvention = Literal["split", "folded"]
CorrectionAnnotation = Literal["baseline", "candidate", "written", "drop"]

MANIFEST_FILENAME = "manifest.json"
NOT_RECORDED = "not recorded"
SOURCE_KEY_PREFIX = "source:"
DRAWN_SOURCE_PREFIX = "Real addresses, drawn with seed "
"""The start of the `description` of a source that was drawn from a register. Stored manifests depend on it."""
_UPSTREAM_MANIFEST_FILENAME = "MANIFEST.json"


class LabelCorrection(msgspec.Struct, forbid_unknown_fields=True):
    country: str
    raw: str
    id: str
    mark: CorrectionAnnotation
    """The origin of the new label. A written label that equals a model's parse counts as that model's."""
    before: dict[str, str | list[str]]
    after: dict[str, str | list[str]] | None
    """None for a row that was dropped."""


class RescoredModel(msgspec.Struct, forbid_unknown_fields=True):
    """A model's exact-parse rate on a run's holdout set, before and after relabelling."""

    name: str
    sha256: str
    before: float
    after: float


class LabelRevision(msgspec.Struct, forbid_unknown_fields=True):
    version: str
    sha256: str
    """The hash of the collection that was relabelled."""
    by: str
    changes: list[LabelCorrection]
    candidate: RescoredModel | None = None
    baseline: RescoredModel | None = None
    reviewed_all: bool | None = None
    """Whether the review covered every row on which the two models disagreed. None if it was not recorded."""
    reviewed_models: tuple[str, ...] = ()
    """The hashes of that run's candidate and baseline, if it is known."""


def list_partial_reviews(revisions: Sequence[LabelRevision]) -> list[LabelRevision]:
    """Return the partial reviews among `revisions` that no later review of the same two models has completed."""
    partial: list[LabelRevision] = []
    for revision in revisions:
        if revision.reviewed_all:
            partial = [other for other in partial if other.reviewed_models not in ((), revision.reviewed_models)]
        else:
            partial.append(revision)
    return partial


def resolve_street_convention(
    declared: Mapping[str, StreetConvention], source: str, country: str
) -> StreetConvention | None:
    """Return the convention declared for `source`, or else for `country`, or else for `*`."""
    if not declared:
        return None
    return declared.get(SOURCE_KEY_PREFIX + source.lower()) or declared.get(country) or declared.get("*")


class SourceMetadata(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    licence: str
    labelled_by: str
    description: str = ""
    credit: str = ""


class ManifestFileEntry(msgspec.Struct, forbid_unknown_fields=True):
    sha256: str
    rows: int


class RowCounts(msgspec.Struct, forbid_unknown_fields=True):
    rows: int
    groups: int


class CollectionManifest(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: Literal[1]
    name: str
    version: str
    sources: dict[str, SourceMetadata]
    """Metadata for each value of the rows' `source`."""
    street_convention: dict[str, StreetConvention]
    """The convention by country, with `*` as the default. A row's `street_convention` overrides it."""
    grouping: str
    """A description of which rows share a group."""
    countries: dict[str, RowCounts]
    files: dict[str, ManifestFileEntry]
    """The collection's files, by name. No other file belongs to it."""
    revisions: list[LabelRevision] = []
    """Each relabelling that led to this version, oldest first."""


def read_manifest(directory: Path) -> tuple[CollectionManifest | None, str]:
    """Return the directory's manifest and its hash, which is the collection's, or `(None, "")` if it has none."""
    if not _has_exact_filename(directory, MANIFEST_FILENAME):
        return None, ""
    path = directory / MANIFEST_FILENAME
    data = files.read_file_bytes(path)
    try:
        manifest = msgspec.json.decode(files.decode_text(data, path), type=CollectionManifest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"not a manifest: {error}. `mw-eval collection import` writes one.", path) from None
    for name in manifest.files:
        if Path(name).name != name or not name.isprintable():
            raise InputError(f"{name!r} is not in the manifest's directory. Move it there.", path)
    return manifest, files.hash_bytes(data)


def format_changed_file_error(manifest: CollectionManifest) -> str:
    return (
        f"the file has changed since version {manifest.version} was made. Restore it, or make a new "
        "version with `mw-eval collection import`."
    )


class _UpstreamConvention(msgspec.Struct):
    street_convention: dict[str, StreetConvention] = {}


class _UpstreamManifest(msgspec.Struct):
    convention: _UpstreamConvention = msgspec.field(default_factory=_UpstreamConvention)


def read_upstream_conventions(path: Path) -> dict[str, StreetConvention]:
    """Read the street conventions from a Mailwoman golden set's manifest, in the data's directory or its parent."""
    data_directory = (path if path.is_dir() else path.parent).resolve()
    for directory in (data_directory, data_directory.parent):
        if is_upstream_directory(directory):
            manifest_path = directory / _UPSTREAM_MANIFEST_FILENAME
            manifest = files.read_json(manifest_path, _UpstreamManifest, "no street convention can be read: {}.")
            return manifest.convention.street_convention
    return {}


def _has_exact_filename(directory: Path, name: str) -> bool:
    """Return whether the file exists with this exact case, which alone distinguishes the two manifest names."""
    return (directory / name).is_file() and any(child.name == name for child in directory.iterdir())


def is_upstream_directory(directory: Path) -> bool:
    """Return whether `directory` has Mailwoman's uppercase `MANIFEST.json`."""
    return _has_exact_filename(directory, _UPSTREAM_MANIFEST_FILENAME)
