"""Read, hash and write files, and report failures as `InputError`."""

import hashlib
import io
import json
import os
import re
import shutil
import traceback
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec
import platformdirs

from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError

_MIN_CACHED_HASH_BYTES = 32 * limits.MIB
_STAGING_NAME_PATTERN = re.compile(r"(\..+\.[0-9a-f]{32}\.partial)(\.lock)?")


def expand_user(path: str | Path) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, which raises, treat `~draft.jsonl` as a filename."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_file_size(size: int, path: Path, limit: int | None = None) -> None:
    """Raise `InputError` if `size` is over `limit` bytes, by default `MAX_DATA_FILE_BYTES`."""
    if size > (limit := limit or limits.MAX_DATA_FILE_BYTES):
        raise InputError(f"the file is over the limit of {limit // limits.MIB:,} MiB.", path)


def build_read_error(error: OSError, path: Path) -> InputError:
    return InputError(f"cannot be read: {error.strerror}. Check the path.", path)


def build_decode_error(error: UnicodeDecodeError, path: Path | str, first_line: int = 1) -> InputError:
    """Return the error for invalid UTF-8. `first_line` is the line on which `error.object` starts."""
    return InputError(
        f"the encoding is not UTF-8 (byte 0x{error.object[error.start]:02x}). Save the file as UTF-8.",
        path,
        first_line + error.object.count(b"\n", 0, error.start),
    )


@contextmanager
def wrap_memory_errors(path: Path | str) -> Iterator[None]:
    """Convert `MemoryError` to `InputError`: a file within the size limit may still exceed the available memory."""
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # frees the data read so far, so that the message fits
        raise InputError(
            "the file is over the limit of this process's memory. Take a sample, or allow more memory.", path
        ) from None


def read_file_bytes(path: Path, limit: int = limits.MAX_DATA_FILE_BYTES) -> bytes:
    """Read a file of at most `limit` bytes. Hash and parse the result, since the file may change between reads."""
    try:
        check_file_size(path.stat().st_size, path, limit)
        with wrap_memory_errors(path), path.open("rb") as stream:
            if path.is_file():
                return stream.read()
            content = io.BytesIO()
            while block := stream.read(limits.MIB):
                check_file_size(content.tell() + len(block), path, limit)
                content.write(block)
            return content.getvalue()
    except OSError as error:
        raise build_read_error(error, path) from None


def decode_text(data: bytes, path: Path | str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. Legacy encodings cannot be detected reliably, so they are rejected."""
    try:
        with wrap_memory_errors(path):
            return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise build_decode_error(error, path) from None


def read_file_text(path: Path, limit: int = limits.MAX_DATA_FILE_BYTES) -> str:
    return decode_text(read_file_bytes(path, limit), path)


def read_json[T](path: Path, schema: type[T], error_template: str) -> T:
    """Read the JSON file at `path` as `schema`, or raise `InputError` with the cause at `{}` in `error_template`."""
    try:
        return msgspec.json.decode(read_file_text(path), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(error_template.format(error), path) from None


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    """Stream a file, which may exceed memory, and return its SHA-256. A large one's is cached until it changes."""
    try:
        stat = path.stat()
        if stat.st_size < _MIN_CACHED_HASH_BYTES:
            return _hash_file_cached.__wrapped__(path, ())
        return _hash_file_cached(path.resolve(), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    except OSError as error:
        raise build_read_error(error, path) from None


@cache
def _hash_file_cached(path: Path, cache_key: tuple[int, ...]) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def index_hashes_by_filename(hashes: Mapping[Path, str]) -> dict[str, str]:
    """Key `hashes` by filename, so that they stay valid when a project is moved. A repeated name gets a number."""
    hash_by_name: dict[str, str] = {}
    for path, sha256 in hashes.items():
        hash_by_name[f"{path.name} ({len(hash_by_name) + 1})" if path.name in hash_by_name else path.name] = sha256
    return hash_by_name


def format_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, without resolving its symbolic links."""
    try:
        return Path(os.path.relpath(path, directory)).as_posix()
    except ValueError:  # on another drive
        return path.absolute().as_posix()


def hash_mapping(mapping: Mapping[str, object]) -> str:
    """Return the SHA-256 of `mapping` as JSON, independent of key order."""
    return hash_bytes(json.dumps(mapping, sort_keys=True).encode())


@contextmanager
def stage_replacement(path: Path) -> Iterator[Path]:
    """Yield a path for a file or directory that replaces `path` only if the block succeeds. Create missing parents.

    A lock marks the staging path as in use. The system releases it if the process is killed.
    """
    from filelock import FileLock

    staging_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_staging_paths(path.parent)
        with FileLock(f"{staging_path}.lock"):
            yield staging_path
            staging_path.replace(path)
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}. Check the disk and directory.", path) from None
    finally:
        _remove_staging_path(staging_path)


def remove_abandoned_staging_paths(directory: Path) -> None:
    """Remove what killed processes staged in `directory`. A running writer holds its lock, and is skipped."""
    from filelock import FileLock

    for path in directory.glob(".*.partial*"):
        if match := _STAGING_NAME_PATTERN.fullmatch(path.name):
            with suppress(OSError), FileLock(directory / f"{match[1]}.lock", timeout=0):  # `Timeout` is an `OSError`
                _remove_staging_path(directory / match[1])


def _remove_staging_path(path: Path) -> None:
    """Remove the file or directory at `path`, if any, and then its lock file."""
    shutil.rmtree(path, ignore_errors=True)
    for file_path in (path, Path(f"{path}.lock")):
        with suppress(OSError):
            file_path.unlink()


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only if the block succeeds. Create missing directories."""
    with stage_replacement(path) as staging_path, staging_path.open("wb", buffering=limits.MIB) as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def write_atomic(path: Path, content: str | bytes) -> None:
    with open_atomic_writer(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def get_cache_directory() -> Path:
    """Return the directory of downloaded packages and cached predictions. It is safe to delete."""
    return Path(os.environ.get("MW_CACHE_DIR") or platformdirs.user_cache_path("pytest-mailwoman"))


def get_packaged_directory() -> Path:
    """Return the parent of `release_specs/`, `golden/` and `examples/`, in the wheel or in the checkout."""
    package = Path(__file__).parents[1]
    return package / "packaged" if (package / "packaged").is_dir() else package.parent
