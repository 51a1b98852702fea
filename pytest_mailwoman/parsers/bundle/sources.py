"""Load a `Bundle` from an ONNX file, a directory, a tarball or an npm package."""

import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import IO, cast

from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import GZIP_SIGNATURE, decompress_stream
from pytest_mailwoman.parsers.bundle.card import PackageManifest, decode_bundle_json
from pytest_mailwoman.parsers.bundle.contents import (
    CARD_FILENAME,
    MANIFEST_FILENAME,
    MODEL_FILENAME,
    Bundle,
    apply_overlay,
    build_base_bundle,
    is_data_file,
    parse_package_manifest,
    prefix_input_errors,
    replace_onnx_model,
    require_bundle_files,
    select_bundle_filenames,
)

_NPM_NAME_SEGMENT = r"[a-z0-9][a-z0-9._-]*"
_NPM_PACKAGE_PATTERN = re.compile(rf"(@{_NPM_NAME_SEGMENT}/)?{_NPM_NAME_SEGMENT}")
_PINNED_PACKAGE_PATTERN = re.compile(rf"{_NPM_PACKAGE_PATTERN.pattern}@\d+\.\d+\.\d+(-[0-9A-Za-z.-]+)?", re.ASCII)
_CACHE_INDEX_FILENAME = "index.json"
_NPM_TIMEOUT_SECONDS = 600

_NPM_PREFIX = "npm:"
_TARBALL_SUFFIXES = (".tgz", ".tar", ".tar.gz")
_NODE_MODULES = "node_modules"
_BASE_PACKAGE = "@mailwoman/neural-weights-en-us"


class MissingBaselineError(InputError):
    """The source is a bare ONNX model, and no baseline bundle was given to supply its other files."""


def _validate_bundle_size(size: int) -> None:
    if size > limits.MAX_BUNDLE_BYTES:
        raise InputError(f"the bundle is over the limit of {limits.MAX_BUNDLE_BYTES // limits.MIB:,} MiB.")


class _SizeLimitedStream:
    """A decompressing stream that limits each read, since `tarfile` reads an extended header of any size at once."""

    def __init__(self, data: bytes):
        self._stream = decompress_stream(io.BufferedReader(io.BytesIO(data)))
        self.seek, self.tell = self._stream.seek, self._stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= limits.MIB:
            raise tarfile.ReadError("a header is too long")
        _validate_bundle_size(self.tell())
        return self._stream.read(size)


def read_tarball(data: bytes) -> dict[str, bytes]:
    """Return the bundle's files by name, from the one directory that has any. No member is written to disk."""
    try:
        files_by_directory = _read_files_by_directory(_SizeLimitedStream(data))
    except (tarfile.TarError, OSError, EOFError, zlib.error, ValueError, IndexError, RecursionError) as error:
        raise InputError(f"is not a valid .tgz or .tar archive ({error}). Fetch or pack it again.") from None
    bundle_directories = [
        directory for directory, contents in files_by_directory.items() if any(map(is_data_file, contents))
    ]
    if len(bundle_directories) > 1:
        raise InputError(
            f"has a bundle's files in both {bundle_directories[0]}/ and {bundle_directories[1]}/. Pack one bundle."
        )
    contents = files_by_directory[bundle_directories[0]] if bundle_directories else {}
    return {name: contents[name] for name in select_bundle_filenames(contents, contents.get(MANIFEST_FILENAME))}


def _read_files_by_directory(stream: _SizeLimitedStream) -> dict[PurePosixPath, dict[str, bytes]]:
    files_by_directory: dict[PurePosixPath, dict[str, bytes]] = defaultdict(dict)
    with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            if count > limits.MAX_ARCHIVE_MEMBERS:
                raise InputError(f"the archive is over the limit of {limits.MAX_ARCHIVE_MEMBERS:,} members.")
            path = _validate_member(member)
            if member.isfile():
                if path.name in files_by_directory[path.parent]:
                    raise InputError(f"the archive contains {member.name!r} twice. Pack it again.")
                files_by_directory[path.parent][path.name] = _read_member(stream, member)
    while stream.read(limits.MIB):  # gzip checks its CRC only at the end
        pass
    return files_by_directory


def _validate_member(member: tarfile.TarInfo) -> PurePosixPath:
    """Return the member's path. Reject one outside the archive, a link or special file, or an oversized bundle."""
    path = PurePosixPath(member.name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise InputError(
            f"the archive's member {member.name!r} has a path outside the archive. Do not use this archive."
        )
    if member.issparse() or member.size < 0 or not (member.isfile() or member.isdir()):
        raise InputError(f"the archive's member {member.name!r} is a link or special file. Pack plain files.")
    _validate_bundle_size(member.offset_data + member.size)
    return path


def _read_member(stream: _SizeLimitedStream, member: tarfile.TarInfo) -> bytes:
    stream.seek(member.offset_data)
    content = io.BytesIO()
    while remaining := member.size - content.tell():
        if not content.write(stream.read(min(remaining, limits.MIB))):
            raise EOFError(f"{member.name} is truncated")
    return content.getvalue()


def read_npm_package(package: str) -> dict[str, bytes]:
    """Return the bundle files of `package` (NAME@VERSION). It is fetched once with the user's npm, then cached."""
    if not _PINNED_PACKAGE_PATTERN.fullmatch(package):
        raise InputError(
            "specify a package and its exact version, as in npm:@mailwoman/neural-weights-en-us@10.0.0. "
            "A range or a tag could resolve to a different model later."
        )
    directory = files.get_cache_directory() / "npm" / package.replace("/", "+")
    if contents := _read_cached_package(directory):
        return contents
    contents = read_tarball(fetch_npm_tarball(package))
    for name, content in contents.items():
        files.write_atomic(directory / name, content)
    index = {name: files.hash_bytes(content) for name, content in contents.items()}
    files.write_atomic(directory / _CACHE_INDEX_FILENAME, json.dumps(index))
    return contents


def _read_cached_package(directory: Path) -> dict[str, bytes] | None:
    """Return the cached files, or None if they were modified or are incomplete (the index is written last)."""
    try:
        data = files.read_file_bytes(directory / _CACHE_INDEX_FILENAME)
        index = decode_bundle_json(data, _CACHE_INDEX_FILENAME, dict[str, str])
        contents = {name: files.read_file_bytes(directory / name, limits.MAX_BUNDLE_BYTES) for name in index}
    except InputError:
        return None
    return contents if all(files.hash_bytes(contents[name]) == index[name] for name in index) else None


def fetch_npm_tarball(package: str) -> bytes:
    """Download the tarball of `package` (any NAME@VERSION) with `npm pack`."""
    npm = shutil.which("npm")
    if npm is None:
        raise InputError("fetching it needs npm. Install Node.js, or specify the bundle's directory or tarball.")
    with tempfile.TemporaryDirectory() as directory:
        command = [npm, "pack", "--ignore-scripts", "--loglevel=error", "--pack-destination", directory, package]
        try:
            process = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_NPM_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(f"npm did not finish: {error}. Check npm and the network.") from None
        tarballs = list(Path(directory).glob("*.tgz"))
        if process.returncode or len(tarballs) != 1:
            stderr = " ".join(process.stderr.decode(errors="replace").splitlines()[:2])
            raise InputError(f"npm could not fetch it ({stderr}). Check the name, version and network.")
        return files.read_file_bytes(tarballs[0], limits.MAX_BUNDLE_BYTES)


def load_bundle(source: str, *, relative_to: Path, baseline: Bundle | None = None) -> Bundle:
    """Load an ONNX file, a directory, a tarball or `npm:NAME@VERSION`. A bare ONNX file uses `baseline`'s files.

    A directory without bundle files resolves to the `en-us` package in its `node_modules`.
    """
    with prefix_input_errors(source):
        contents = _read_source_files(source, relative_to)
        installed_base = _resolve_source_path(source, relative_to) / _NODE_MODULES / _BASE_PACKAGE
        if not any(map(is_data_file, contents)) and installed_base.is_dir():
            contents = read_bundle_directory(installed_base)
        if not any(map(is_data_file, contents)):
            raise InputError("contains no bundle files, such as model.onnx. Check the path.")
        if not any(map(is_data_file, contents.keys() - {MODEL_FILENAME})):
            if baseline is None:
                raise MissingBaselineError(
                    "has no tokenizer.model or model-card.json in its directory, and there is no baseline bundle to "
                    "take them from. Put the model in its bundle's directory, or pass a spec.",
                    source,
                )
            return replace_onnx_model(baseline, source, contents[MODEL_FILENAME])
        if MODEL_FILENAME not in contents and (manifest := parse_package_manifest(contents)).mailwoman.base_weights:
            return apply_overlay(_load_overlay_base(source, relative_to, manifest), source, contents)
        return _build_runnable_bundle(source, contents)


def load_overlay(base: Bundle, source: str, *, relative_to: Path) -> Bundle:
    """Return the model and tokenizer of `base` combined with the data files of the overlay at `source`."""
    with prefix_input_errors(source):
        return apply_overlay(base, source, _read_source_files(source, relative_to))


def load_companion_overlay(base: Bundle, package: str, *, relative_to: Path) -> Bundle:
    """Apply the overlay `package` that was installed with `base`. Return `base` if `package` has the same locale."""
    if not _NPM_PACKAGE_PATTERN.fullmatch(package):
        raise InputError(f"{package!r} is not the name of a package, such as {_BASE_PACKAGE}.")
    if PackageManifest(package).locale == base.locale:
        return base
    with prefix_input_errors(base.source):
        source = _resolve_companion_package(base.source, package, relative_to)
    with prefix_input_errors(source):
        contents = _read_source_files(source, Path())
        # In a development checkout, an overlay has a link to the base's model.
        if contents.get(MODEL_FILENAME) == base.files[MODEL_FILENAME]:
            del contents[MODEL_FILENAME]
        return apply_overlay(base, source, contents)


def _resolve_companion_package(model_source: str, package: str, relative_to: Path) -> str:
    """Return the source of `package`. Ancestor directories are not searched: they could belong to another model."""
    if model_source.startswith(_NPM_PREFIX):
        return f"{_NPM_PREFIX}{package}@{model_source.rpartition('@')[2]}"
    path = Path(os.path.normpath(_resolve_source_path(model_source, relative_to).absolute()))
    directory = path if path.is_dir() else path.parent
    if not (path.is_dir() or (directory / CARD_FILENAME).exists()):
        raise InputError(f"an archive cannot include the overlay {package}. Install both in one directory with npm.")
    grandparent = directory.parent.parent
    node_modules = grandparent if grandparent.name == _NODE_MODULES else directory / _NODE_MODULES
    if not (node_modules / package).is_dir():
        raise InputError(f"it requires the overlay {package}, which is not in {node_modules}. Install it there.")
    return str(node_modules / package)


def hash_bundle_files(path: Path) -> dict[str, str]:
    """Return the hashes of the ONNX file or the bundles at `path`, if any, even if they cannot be run."""
    if path.is_file():
        if path.name.lower().endswith(".onnx"):
            return _hash_bundle_directory(path.parent) | {MODEL_FILENAME: files.hash_file(path)}
        return {path.name: files.hash_file(path)} if path.name.lower().endswith(_TARBALL_SUFFIXES) else {}
    if not path.is_dir():
        return {}
    base = path / _NODE_MODULES / _BASE_PACKAGE
    digests = _hash_bundle_directory(path) or _hash_bundle_directory(base)
    for package in sorted(base.parent.glob("neural-weights-*")):
        if package != base:
            digests |= {f"{package.name}/{name}": digest for name, digest in _hash_bundle_directory(package).items()}
    return digests


def _hash_bundle_directory(directory: Path) -> dict[str, str]:
    if not any(is_data_file(path.name) for path in directory.glob("*")):
        return {}
    return {name: files.hash_bytes(content) for name, content in read_bundle_directory(directory).items()}


def read_bundle_directory(directory: Path, model: bytes | None = None) -> dict[str, bytes]:
    """Return the bundle's files in `directory` by name. `model`, if given, replaces its `model.onnx`."""
    overrides = {} if model is None else {MODEL_FILENAME: model}
    try:
        names = {path.name for path in directory.iterdir()} - overrides.keys()
        manifest = None
        if MANIFEST_FILENAME in names:
            manifest = files.read_file_bytes(directory / MANIFEST_FILENAME, limits.MAX_YAML_BYTES)
        paths = [directory / name for name in sorted(select_bundle_filenames(names, manifest))]
        paths = [path for path in paths if path.is_file() or not path.exists()]  # a broken link raises an error
        _validate_bundle_size(sum(path.stat().st_size for path in paths))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Check the path.") from None
    return {path.name: files.read_file_bytes(path, limits.MAX_BUNDLE_BYTES) for path in paths} | overrides


def _resolve_source_path(source: str, relative_to: Path) -> Path:
    return relative_to / files.expand_user(source)


def _read_source_files(source: str, relative_to: Path) -> dict[str, bytes]:
    """Return the bundle files of `source` by name. An ONNX file is returned with those in its directory."""
    if source.startswith(_NPM_PREFIX):
        return read_npm_package(source.removeprefix(_NPM_PREFIX))
    path = _resolve_source_path(source, relative_to)
    if path.is_dir():
        return read_bundle_directory(path)
    if not path.is_file():
        raise InputError(f"there is no such file or directory ({path}). Check the path.")
    data = files.read_file_bytes(path, limits.MAX_BUNDLE_BYTES)
    if data.startswith(GZIP_SIGNATURE) or data[257:262] == b"ustar" or path.name.lower().endswith(_TARBALL_SUFFIXES):
        return read_tarball(data)
    if data.startswith(b"PK"):
        raise InputError("is a zip file, as PyTorch checkpoints are. Unpack it, or export the model to ONNX.")
    return read_bundle_directory(path.parent, model=data)


def _build_runnable_bundle(source: str, contents: dict[str, bytes]) -> Bundle:
    require_bundle_files(contents, MODEL_FILENAME)
    return build_base_bundle(source, contents)


def _load_overlay_base(source: str, relative_to: Path, manifest: PackageManifest) -> Bundle:
    """Load an overlay's base: from npm if the overlay is from npm, otherwise only from the local file system."""
    name = manifest.mailwoman.base_weights or ""
    if not _NPM_PACKAGE_PATTERN.fullmatch(name):
        raise InputError(f"`mailwoman.baseWeights` in package.json is not a package's name: {name!r}.")
    if source.startswith(_NPM_PREFIX):
        base = f"{_NPM_PREFIX}{name}@{manifest.dependencies.get(name, manifest.version)}"
    else:
        base = str(_find_installed_base(name, _resolve_source_path(source, relative_to).resolve()))
    with prefix_input_errors(base):
        return _build_runnable_bundle(base, _read_source_files(base, relative_to))


def _find_installed_base(name: str, overlay_path: Path) -> Path:
    """Return the directory of the base package `name`, in a `node_modules` or as a sibling of the overlay."""
    unscoped_name = name.rpartition("/")[2]
    candidates = [
        overlay_path / _NODE_MODULES / name,
        overlay_path.parent / unscoped_name,
        overlay_path.parent / unscoped_name.removeprefix("neural-weights-"),
        *(directory / _NODE_MODULES / name for directory in overlay_path.parents),
    ]
    for candidate in candidates:
        if (candidate / MODEL_FILENAME).is_file():
            return candidate
    raise InputError(
        f"is an overlay, and its base {name} is neither in a sibling directory nor in node_modules. "
        f"Unpack the base in {candidates[1]}."
    )
