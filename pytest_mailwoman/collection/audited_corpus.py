"""Record where an audited corpus is and what it contains, and compare that record with the files later."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.corpus import CorpusOptions
from pytest_mailwoman.collection.corpus_shards import find_corpus_shards, hash_shards


class CorpusSummary(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    rows: int
    files: dict[str, str]
    """The SHA-256 of each shard, by path."""
    sources: dict[str, int]
    countries: dict[str, int]
    paths: list[str] = []
    """The files and directories that were named. Like `files`, they are relative to the audit's directory.

    Releases up to 0.2.0 stored none, and their `files` are relative to an unrecorded working directory.
    """
    audit_directory: str = ""
    """The directory in which the audit was written, to find a corpus that did not move with it."""
    options: CorpusOptions = CorpusOptions()
    unreadable_labels: int = 0
    """The number of rows with labels that could not be read."""
    first_label_error: str = ""


class AuditedCorpus:
    """The corpus that an audit recorded, as far as it can be reached now."""

    def __init__(self, summary: CorpusSummary, audit_path: Path):
        self._summary = summary
        directory = audit_path.resolve().parent
        self._base_directories = [directory, *([] if summary.paths else directory.parents[:2])]
        self._base_directories += [Path(summary.audit_directory)] if summary.audit_directory else []
        recorded_paths = summary.paths or list(summary.files)
        self._location_by_path = self._locate_paths(recorded_paths)
        self.unreachable_paths = [path for path in recorded_paths if path not in self._location_by_path]

    def find_shards(self) -> list[Path]:
        """Return the shards that the reachable paths contain now."""
        return find_corpus_shards([location for location in self._location_by_path.values() if location.exists()])

    def describe_change(self) -> str | None:
        """Describe a shard that was edited, added or removed, if any. Only content is compared, not names."""
        recorded = self._summary.files
        try:
            current = hash_shards(self.find_shards())
        except InputError as error:
            return str(error).removesuffix(".")
        recorded_hashes, current_hashes = set(recorded.values()), set(current.values())
        for shard, sha256 in current.items():
            if sha256 not in recorded_hashes:
                return f"{shard} was edited or added"
        for name, sha256 in recorded.items():
            if sha256 not in current_hashes and (
                not self.unreachable_paths or any(map(Path(name).is_relative_to, self._location_by_path))
            ):
                return f"{name} was removed"
        return None

    def _locate_paths(self, paths: Sequence[str]) -> dict[str, Path]:
        """Map each reachable path to its location. Paths in one directory are reachable if any of them has data."""
        paths_by_parent: dict[Path, list[str]] = defaultdict(list)
        for path in paths:
            paths_by_parent[Path(path).parent].append(path)
        location_by_path: dict[str, Path] = {}
        for siblings in paths_by_parent.values():
            for base_directory in self._base_directories:
                locations = {path: Path(os.path.normpath(base_directory / path)) for path in siblings}
                if any(self._has_data(location, base_directory) for location in locations.values()):
                    location_by_path |= locations
                    break
        return location_by_path

    def _has_data(self, location: Path, base_directory: Path) -> bool:
        """Return whether `location` has any shard. An empty mount point or a manifest without its shards has none."""
        try:
            return bool(find_corpus_shards([location]))
        except InputError:
            if not location.is_dir():
                return False
            shards = (Path(os.path.normpath(base_directory / name)) for name in self._summary.files)
            return any(shard.is_relative_to(location) and shard.is_file() for shard in shards)
