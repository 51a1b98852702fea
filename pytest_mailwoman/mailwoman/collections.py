"""Find, read and slice the frozen collections that an upstream spec pins, with their provenance audits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from glob import escape
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from pytest_mailwoman.address.spans import STREET_TAGS
from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.arrays import Mask
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.collection.formats.frozen import (
    FrozenCollectionId,
    FrozenManifest,
    compute_canonical_hash,
    find_frozen_manifest,
    read_frozen_manifest,
    read_frozen_rows,
)
from pytest_mailwoman.collection.grouping import format_qualified_group_name
from pytest_mailwoman.collection.rows import Collection, FacetIndex, Row
from pytest_mailwoman.mailwoman.requirements import ProvenanceClass, RowKind, StreetJoiningRule, UpstreamRequirements
from pytest_mailwoman.spec.selector import Selector

_REPEAT_AUDIT_HINT = "Audit the collection again, or move the file out."
_STREET_AFFIX_TAGS = STREET_TAGS - {"street"}
_MISSPELLING_SIMILARITY_CUTOFF = 0.85
_GAZETTEER_SOURCES = ("geonames-features", "wikidata-vital-places")


class _RowProvenance(msgspec.Struct, gc=False):
    provenance: ProvenanceClass
    evidence: Annotated[str, msgspec.Meta(min_length=1)]


class _AuditedDataset(FrozenCollectionId):
    rows_sha256: str = msgspec.field(name="rowsSHA256")


class _AuditSummary(msgspec.Struct, rename="camel"):
    dataset: _AuditedDataset | None = None
    verified_unseen_admitted: bool = True


class _AuditFile(msgspec.Struct, rename={"sha256": "auditSHA256"}):
    """`NAME.provenance*.json`, which records for each row whether the two models' training data contained it."""

    rows: dict[str, _RowProvenance]
    audit: dict[str, Any] = {}
    sha256: str | None = None


class FrozenCollection(NamedTuple):
    manifest: FrozenManifest
    path: Path
    """The manifest's path."""

    @property
    def audit_paths(self) -> list[Path]:
        return find_audit_files(self.path)


def find_audit_files(manifest_path: Path) -> list[Path]:
    """Return the sorted `NAME.provenance*.json` files beside the manifest."""
    name = manifest_path.stem.removesuffix(".manifest")
    return sorted(manifest_path.parent.glob(f"{escape(name)}.provenance*.json"))


def read_row_provenance(collections: Iterable[FrozenCollection]) -> dict[str, ProvenanceClass]:
    """Return each row id's provenance class from the audits beside `collections`, which must agree."""
    first_seen: dict[str, tuple[ProvenanceClass, Path]] = {}
    for collection in collections:
        for path in collection.audit_paths:
            for id, entry in _read_audit_file(path, collection.manifest).items():
                earlier, earlier_path = first_seen.setdefault(id, (entry.provenance, path))
                if earlier != entry.provenance:
                    raise InputError(
                        f"the row {id!r} is {entry.provenance} here, and {earlier} in {earlier_path.name}. Keep "
                        "only the audit of this pair of models in the directory.",
                        path,
                    )
    return {id: provenance for id, (provenance, _) in first_seen.items()}


def _read_audit_file(path: Path, manifest: FrozenManifest) -> dict[str, _RowProvenance]:
    """Return the audit's entries by row id, after validating its hash and that it is an audit of `manifest`."""
    try:
        audit = msgspec.json.decode(files.read_file_text(path), type=_AuditFile)
        summary = msgspec.convert(audit.audit, _AuditSummary)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"not one of Mailwoman's audits: {error}. {_REPEAT_AUDIT_HINT}", path) from None
    if audit.sha256 not in (None, compute_canonical_hash(audit.audit)):
        raise InputError(f"`audit` has changed since `auditSHA256` was taken. {_REPEAT_AUDIT_HINT}", path)
    dataset = summary.dataset
    if dataset and (dataset.id, dataset.rows_sha256) != (manifest.id, manifest.rows_file.sha256):
        raise InputError(
            f"the audit is of {dataset.id} (rows {dataset.rows_sha256[:12]}), not of {manifest.id} "
            f"(rows {manifest.rows_file.sha256[:12]}). {_REPEAT_AUDIT_HINT}",
            path,
        )
    classes = {entry.provenance for entry in audit.rows.values()}
    if "verified_unseen" in classes and not summary.verified_unseen_admitted:
        raise InputError(f"it has verified_unseen rows, but says that it cannot verify any. {_REPEAT_AUDIT_HINT}", path)
    return audit.rows


class _ManifestHeader(FrozenCollectionId, rename="camel"):
    rows_file: msgspec.Raw


def find_pinned_collections(pins: Mapping[str, str | None], search_path: Path) -> list[FrozenCollection]:
    """Return the collections under `search_path` that match `pins`, which maps ids to hashes of rows.

    Without pins, return the collection whose manifest is `search_path`, or else the only one under it.
    """
    if not search_path.exists():
        raise InputError("no such directory. Name the one that contains the manifests.", search_path)
    paths = _find_manifests(search_path)
    if not pins:
        return [FrozenCollection(read_frozen_manifest(path), path) for path in paths.values() if len(paths) == 1]
    collections = []
    for id, sha256 in pins.items():
        if id not in paths:
            raise _build_not_found_error(id, paths, search_path)
        manifest = read_frozen_manifest(paths[id])
        if sha256 not in (None, manifest.rows_file.sha256):
            raise InputError(
                f"its rows have the hash {manifest.rows_file.sha256}, not the one that the spec pins. "
                "Restore them, or pin the new hash in a new version of the spec.",
                paths[id],
            )
        collections.append(FrozenCollection(manifest, paths[id]))
    return collections


def _find_manifests(root: Path) -> dict[str, Path]:
    """Return the manifest paths by collection id. Of two duplicates, one with an audit beside it is preferred."""
    paths = find_files_recursively(root, "*.json") if root.is_dir() else [find_frozen_manifest(root) or root]
    paths_by_id: dict[str, Path] = {}
    for path in paths:
        with suppress(InputError, msgspec.DecodeError, RecursionError):  # the directory may contain unrelated JSON
            id = msgspec.json.decode(files.read_file_text(path), type=_ManifestHeader).id
            if id not in paths_by_id or not find_audit_files(paths_by_id[id]):
                paths_by_id[id] = path
    return paths_by_id


def find_files_recursively(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted files under `directory` that match `pattern`, except those in `node_modules`."""
    paths = (path for path in directory.rglob(pattern) if "node_modules" not in path.relative_to(directory).parts)
    return sorted(filter(Path.is_file, paths))


def _build_not_found_error(id: str, paths: Mapping[str, Path], root: Path) -> InputError:
    """Return the error for a missing `id`, naming another version if there is one. Raise if a manifest is invalid."""
    name = id.rpartition("@")[0]
    for other_id, path in paths.items():
        if other_id.rpartition("@")[0] == name:
            return InputError(f"this is {other_id}, but the spec pins {id}. Restore that version.", path)
    if root.is_dir():
        for path in find_files_recursively(root, "*.rows.jsonl"):
            if (manifest := find_frozen_manifest(path)) and manifest not in paths.values():
                read_frozen_manifest(manifest)  # raises a more specific error if the manifest is invalid
    return InputError(
        f"no manifest has the pinned id {id}. Name a directory that contains all the spec's collections.", root
    )


def read_frozen_collections(collections: Sequence[FrozenCollection], upstream: UpstreamRequirements) -> Collection:
    """Merge `collections` into one as upstream does, with groups, duplicates and labels unchanged."""
    rows = [row for frozen in collections for row in read_frozen_rows(frozen.manifest, frozen.path)]
    if len(rows) > limits.MAX_ROWS:
        raise InputError(f"together, the collections are over the limit of {limits.MAX_ROWS:,} rows. Pin fewer.")
    classes, joining_rule = read_row_provenance(collections), upstream.identities.scorer.street_joining_rule
    rows_by_id: dict[str, Row] = {}
    for row in rows:
        if (other := rows_by_id.setdefault(row.id, row)) is not row:
            message = f"the row {row.id!r} is also at {other.where}. Score only one of the two."
            raise InputError(message, row.file, row.line)
        row.group = format_qualified_group_name(row)
        row.given_groups = (row.group,)
        row.complete, row.partial, row.label_fault, row.adversarial = True, False, "", False
        row.street_convention = "folded" if _is_street_joined(row, joining_rule) else "split"
        row.provenance = classes.get(row.id, "unknown")
        row.overlap = row.provenance not in upstream.provenance.admitted.minimum
    names = [frozen.manifest.name for frozen in collections] or ["none"]
    return Collection(
        name=names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more",
        sha256=files.hash_mapping({frozen.manifest.id: frozen.manifest.rows_file.sha256 for frozen in collections}),
        rows=rows,
        notes=tuple(_iter_collection_notes(collections, rows, upstream)) if rows else (),
        is_audited=bool(collections) and all(frozen.audit_paths for frozen in collections),
    )


def get_registered_group(row: Row) -> str:
    """Return the group that the frozen collection gives `row`, as `COUNTRY:NAME`. `row.group` may span several."""
    return row.given_groups[0]


def _is_street_joined(row: Row, rule: StreetJoiningRule) -> bool:
    if rule == "none":
        return False
    if row.country != "US":
        return True
    return rule == "unless split in the US" and not any(span.tag in _STREET_AFFIX_TAGS for span in row.gold.spans)


def _iter_collection_notes(
    collections: Sequence[FrozenCollection], rows: list[Row], upstream: UpstreamRequirements
) -> Iterator[str]:
    """Yield the row counts by provenance, the unaudited collections, and the selected sources without rows."""
    counts = Counter(row.provenance for row in rows)
    yield "by provenance, " + ", ".join(f"{format_count(count, 'row')} {name}" for name, count in counts.most_common())
    for frozen in collections:
        if not frozen.audit_paths:
            yield f"there is no {frozen.path.stem}.provenance.json beside {frozen.path.name}, so it is unaudited"
    selected = {source for requirement in upstream.requirements for source in requirement.select.sources}
    if absent := selected - {row.source for row in rows}:
        yield f"the spec selects {', '.join(sorted(absent))}, of which there are no rows"


def classify_source(source: str) -> RowKind:
    return "gazetteer" if source.startswith("wof-") or source in _GAZETTEER_SOURCES else "address"


class ProvenanceSelector(Selector):
    """Upstream's `select`, with the provenance classes that a check admits."""

    kinds: tuple[RowKind, ...] = ()
    known_sources: tuple[str, ...] = ()
    """All the sources that the spec names."""
    admitted: tuple[ProvenanceClass, ...] = ()
    comparative: tuple[ProvenanceClass, ...] = ()
    """Replaces `admitted` for a check that compares the models."""

    def for_comparison(self) -> Self:
        return self.model_copy(update={"admitted": self.comparative})

    def mask(self, index: FacetIndex) -> Mask:
        sources = [
            name for name in index.list_values("source") if not self.kinds or classify_source(name) in self.kinds
        ]
        return super().mask(index) & index.build_mask("source", sources)

    def apart(self, index: FacetIndex) -> dict[str, Mask]:
        """Mask the rows to exclude for each provenance class that is not admitted. Penalized rows stay."""
        return {
            f"provenance {name}": rows & ~index.build_mask("penalized provenance", [name])
            for name, rows in index.build_masks_by_value("provenance").items()
            if name not in self.admitted
        }

    def named(self, index: FacetIndex) -> Iterator[tuple[str, Mask]]:
        """Yield the values that must have rows. As upstream, a source may have none, unless it looks misspelled."""
        yield from Selector.of_country(*self.country).named(index)
        unnamed = set(index.list_values("source")).difference(source.lower() for source in self.known_sources)
        for source in self.source:
            if get_close_matches(source.lower(), unnamed, cutoff=_MISSPELLING_SIMILARITY_CUTOFF):
                yield from Selector.model_construct(source=(source,)).named(index)

    def named_to_leave_out(self, index: FacetIndex) -> Iterator[tuple[str, Mask]]:
        return iter(())
