"""Find the shards of a training corpus, and hash them. A file that may contain rows is never skipped."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import is_json_document, normalize_filename
from pytest_mailwoman.collection.formats import ROWS_FILE_SUFFIXES
from pytest_mailwoman.collection.formats.frozen import find_frozen_manifest, read_frozen_manifest
from pytest_mailwoman.collection.loading import IGNORED_FILENAME_PATTERN
from pytest_mailwoman.collection.manifest import MANIFEST_FILENAME

_CORPUS_MANIFEST_FILENAME = "MANIFEST.json"
_SHARD_SUFFIXES = (*ROWS_FILE_SUFFIXES, ".parquet")
_SIDECAR_SUFFIXES = ("", ".crc", ".md5", ".pyc")
_LEDGER_FILENAME = "looks.jsonl"
_TEST_SPLIT_NAME = "test"
_TIMESTAMP_RESOLUTION_SECONDS = 0.05


class _CorpusShard(msgspec.Struct):
    path: str
    split: str = ""

    def partition_path(self) -> tuple[Path, Path]:
        """Split the path before its `SPLIT/` component, into the corpus root and the relative path."""
        parts = PurePosixPath(self.path.replace("\\", "/")).parts
        index = max((index for index, part in enumerate(parts[:-1]) if part == self.split), default=0)
        return Path(*parts[:index]), Path(*parts[index:])


class _CorpusManifest(msgspec.Struct):
    shards: list[_CorpusShard] | None = None
    corpus_version: str | float | None = None
    base_corpus_version: str | float | None = None


def find_corpus_shards(paths: Sequence[Path]) -> list[Path]:
    """Return the training shards at `paths`: those that a corpus manifest lists, or else those in the directories."""
    paths = list(map(normalize_corpus_path, paths))
    shards: dict[Path, Path] = {}
    for path in paths:
        if not (path.is_file() or path.is_dir()):
            raise InputError("there is no such file or directory. Check the path.", path)
        shard_paths = list(_iter_directory_shards(path, paths, set())) if path.is_dir() else [path]
        if not shard_paths:
            raise InputError(f"the directory has no corpus file ({', '.join(_SHARD_SUFFIXES)}). Check the path.", path)
        for shard in shard_paths:
            shards.setdefault(shard.resolve(), shard)
    return list(shards.values())


def normalize_corpus_path(path: Path) -> Path:
    """Replace the path of a manifest with that of the directory or the rows file that it describes."""
    if not path.is_file():
        return path
    if path.name in (_CORPUS_MANIFEST_FILENAME, MANIFEST_FILENAME):
        return path.parent
    return path.parent / read_frozen_manifest(path).rows_file.path if find_frozen_manifest(path) == path else path


def _iter_directory_shards(directory: Path, corpus_paths: Sequence[Path], visited: set[Path]) -> Iterator[Path]:
    """Yield the shards of the corpus in `directory` and of its base corpus, except the test split."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    manifest = _read_corpus_manifest(directory)
    if manifest.shards is None:
        try:
            children = sorted(child for child in directory.iterdir() if not child.name.startswith("."))
        except OSError as error:
            raise files.build_read_error(error, directory) from None
        for child in children:
            if not child.is_dir():
                if _is_shard(child):
                    yield child
            elif child.name != _TEST_SPLIT_NAME or not (directory / "train").is_dir():
                yield from _iter_directory_shards(child, corpus_paths, visited)
        has_base_shards = False
    else:
        shards = _locate_shards(manifest.shards, directory)
        yield from (path for path, shard in shards.items() if shard.split.lower() != _TEST_SPLIT_NAME)
        roots = {shard.partition_path()[0] for shard in manifest.shards}
        resolved = directory.resolve()
        has_base_shards = len(roots) > 1 or any(not path.resolve().is_relative_to(resolved) for path in shards)
    if manifest.base_corpus_version and not has_base_shards:
        base_directory = _find_base_corpus(directory, str(manifest.base_corpus_version), corpus_paths)
        yield from _iter_directory_shards(base_directory, corpus_paths, visited)


def _is_shard(path: Path) -> bool:
    """Return whether a file in a corpus directory contains rows. Raise `InputError` if its format is unknown."""
    suffix = normalize_filename(path).suffix
    if suffix in _SHARD_SUFFIXES:
        return not (path.name == _LEDGER_FILENAME or (suffix == ".json" and is_json_document(path)))
    if path.suffix in _SIDECAR_SUFFIXES or IGNORED_FILENAME_PATTERN.fullmatch(path.name):
        return False
    raise InputError(f"a corpus file is one of {', '.join(_SHARD_SUFFIXES)}. Convert it, or move it.", path)


def _read_corpus_manifest(directory: Path) -> _CorpusManifest:
    if not (path := directory / _CORPUS_MANIFEST_FILENAME).is_file():
        return _CorpusManifest()
    return files.read_json(path, _CorpusManifest, "not a corpus manifest: {}. Correct it.")


def _locate_shards(shards: list[_CorpusShard], directory: Path) -> dict[Path, _CorpusShard]:
    """Map each shard's file to its entry. A moved shard is looked up in `directory` by its `SPLIT/` suffix."""
    shard_by_path: dict[Path, _CorpusShard] = {}
    for shard in shards:
        candidates = (directory / shard.path, Path(shard.path), directory / shard.partition_path()[1])
        if not (path := next(filter(os.path.isfile, candidates), None)):
            cause = f"the shard {shard.path!r} is listed, but exists neither at that path nor at {candidates[-1]}."
            raise InputError(f"{cause} Fetch it, or correct its path.", directory / _CORPUS_MANIFEST_FILENAME)
        existing = shard_by_path.setdefault(path.resolve(), shard)
        if existing.partition_path() != shard.partition_path():
            cause = f"the shards {existing.path!r} and {shard.path!r} both resolve to {path}, so one is missing."
            raise InputError(f"{cause} Fetch it, or correct its path.", directory / _CORPUS_MANIFEST_FILENAME)
    return {_restore_directory_prefix(path, directory): shard for path, shard in shard_by_path.items()}


def _restore_directory_prefix(path: Path, directory: Path) -> Path:
    """Rewrite the resolved `path` to start with `directory` as the user wrote it, if it is inside."""
    resolved = directory.resolve()
    return directory / path.relative_to(resolved) if path.is_relative_to(resolved) else path


def _find_base_corpus(overlay: Path, version: str, corpus_paths: Sequence[Path]) -> Path:
    """Return the directory of the corpus `version`, among `corpus_paths` and the siblings of `overlay`."""
    resolved = overlay.resolve()
    for directory in (*corpus_paths, *sorted(resolved.parent.glob("*/"))):
        with suppress(InputError, OSError):  # an unrelated directory may have an unreadable manifest
            name = _read_corpus_manifest(directory).corpus_version or directory.resolve().name
            if directory.is_dir() and directory.resolve() != resolved and str(name).lstrip("v") == version.lstrip("v"):
                return directory
    raise InputError(
        f"the corpus is an overlay on version {version}, but lists none of that corpus's shards. "
        "List them, or name the base corpus's directory as well.",
        overlay / _CORPUS_MANIFEST_FILENAME,
    )


def hash_shards(shards: Sequence[Path]) -> dict[Path, str]:
    """Return each shard's SHA-256, from the cache directory if its inode, size and timestamps are unchanged."""
    cache_key = files.hash_mapping({"shards": [str(shard.resolve()) for shard in shards]})
    cache_path = files.get_cache_directory() / "corpus-hashes" / f"{cache_key}.json"
    cached: dict[str, str] = {}
    with suppress(InputError):
        cached = files.read_json(cache_path, dict[str, str], "{}")
    hash_by_shard, hash_by_signature = {}, {}
    for index, shard in enumerate(shards):
        try:
            stat = shard.stat()
        except OSError as error:
            raise files.build_read_error(error, shard) from None
        signature = f"{index} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        # A second write within the timestamps' resolution would leave the signature unchanged.
        is_cacheable = time.time() - stat.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS
        hash_by_shard[shard] = cached.get(signature) or files.hash_file(shard)
        if is_cacheable:
            hash_by_signature[signature] = hash_by_shard[shard]
    if hash_by_signature != cached:
        with suppress(InputError):  # the cache directory may be read-only
            files.write_atomic(cache_path, msgspec.json.encode(hash_by_signature))
    return hash_by_shard
