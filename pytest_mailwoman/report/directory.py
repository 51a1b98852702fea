"""Lock and clean the report directory, and refuse to overwrite files that this package did not write.

A generated file is recognized by its content, so the files in a copied directory are recognized too.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.report.review import remove_unannotated_review

FileMatcher = Callable[[Path], bool]
VERDICT_FILENAME = "verdict.json"
OUTCOMES_FILENAME = "outcomes.jsonl"
REVIEW_FILENAME = "review.csv"
RELEASE_VERDICT_FILENAME = "release-verdict.json"
PAIRED_OUTCOMES_FILENAME = "paired-outcomes.json"
DIAGNOSIS_FILENAME = "diagnosis.json"
_LOCK_FILENAME = ".mw-lock"
_GITIGNORE_CONTENT = "*\n"
_HEADER_BYTE_COUNT = 256 * 1024


def build_header_matcher(pattern: str) -> FileMatcher:
    """Return a test of whether a file's start matches `pattern`. Byte order marks and UTF-16 make no difference."""

    def matches_header(path: Path) -> bool:
        with path.open("rb") as stream:
            header = stream.read(_HEADER_BYTE_COUNT).decode("ascii", "ignore").replace("\0", "")
        return re.match(pattern, header, re.DOTALL) is not None

    return matches_header


is_generated_page = build_header_matcher(
    r"<!DOCTYPE html>\s*<html lang=\"en-GB\">.{,200}default-src \S+ style-src \S+sha256-"
)
_MATCHER_BY_FILENAME = {
    VERDICT_FILENAME: build_header_matcher(r'\s*\{\s*"format":\s*\d+,\s*"verdict":\s*"\w+",\s*"approved":'),
    OUTCOMES_FILENAME: build_header_matcher(r'\{"id":[^\n]*"decides":[^\n]*"candidate":[^\n]*"baseline":'),
    "report.html": is_generated_page,
    "summary.md": build_header_matcher(r"## .*\nCandidate [^\n]* against .*\nSpec [^\n]*; collection "),
    REVIEW_FILENAME: build_header_matcher(r"[^\n]*change\W[^\n]*raw\W[^\n]*baseline\W[^\n]*candidate\W[^\n]*decides"),
    DIAGNOSIS_FILENAME: build_header_matcher(r'\{\s*"format":\s*\d+,\s*"components":'),
    **dict.fromkeys(
        (RELEASE_VERDICT_FILENAME, PAIRED_OUTCOMES_FILENAME),
        build_header_matcher(r'\{.{,200}"writtenBy":\s*"pytest-mailwoman"'),
    ),
}


def can_overwrite_file(path: Path, is_generated: FileMatcher) -> bool:
    """Return whether `path` is missing, empty or generated. Raise `InputError` if it cannot be read."""
    try:
        if not path.exists():
            return True
        return path.is_file() and (path.stat().st_size == 0 or is_generated(path))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}. Check the path.", path) from None


def ensure_overwritable(path: Path, is_generated: FileMatcher, option: str) -> None:
    """Raise an `InputError` that names `option` unless `path` is missing, empty or matched by `is_generated`."""
    if not can_overwrite_file(path, is_generated):
        raise InputError(
            f"this command did not write this file, which would be lost. Move it, or give another {option}.", path
        )


class ReportDirectory:
    """The output directory. It holds either the files of one run or no verdict."""

    def __init__(self, path: Path):
        self.path = path
        self._lock = FileLock(path / _LOCK_FILENAME, timeout=0)

    def acquire(self, *, exclusive: bool = True, stale_paths: Iterable[Path] = ()) -> None:
        """Remove the previous run's files and `stale_paths`, so that a crashed run leaves no stale approval.

        Raise an `InputError` if a run would replace a user's file. An edited `review.csv` is kept. If `exclusive`
        is true, the directory is locked until `release`.
        """
        try:
            if not self.path.exists():
                files.write_atomic(self.path / ".gitignore", _GITIGNORE_CONTENT)
            elif not self._is_generated_directory():
                self._ensure_files_overwritable(stale_paths)
            if exclusive:
                self._lock.acquire()
            names = [name for name in _MATCHER_BY_FILENAME if name != REVIEW_FILENAME]
            _remove_existing_files([*(self.path / name for name in names), *stale_paths])
            remove_unannotated_review(self.path / REVIEW_FILENAME)
            files.remove_abandoned_staging_paths(self.path)
        except Timeout:
            raise InputError("another run is using this directory. Give each its own --mw-report.", self.path) from None
        except OSError as error:
            raise InputError(f"cannot be written: {error.strerror}. Give another --mw-report.", self.path) from None

    def release(self) -> None:
        self._lock.release()

    def _is_generated_directory(self) -> bool:
        """Return whether the directory has the generated `.gitignore`, and a lock file or a generated verdict."""
        gitignore = self.path / ".gitignore"
        if not gitignore.is_file() or gitignore.read_bytes() != _GITIGNORE_CONTENT.encode():
            return False
        if (self.path / _LOCK_FILENAME).exists():
            return True
        verdict_path = self.path / VERDICT_FILENAME
        return verdict_path.is_file() and can_overwrite_file(verdict_path, _MATCHER_BY_FILENAME[VERDICT_FILENAME])

    def _ensure_files_overwritable(self, stale_paths: Iterable[Path]) -> None:
        """Raise an `InputError` for a user's file, after removing generated verdicts and `stale_paths`."""
        try:
            for name, is_generated in _MATCHER_BY_FILENAME.items():
                ensure_overwritable(self.path / name, is_generated, "--mw-report")
        except InputError:
            for name in (VERDICT_FILENAME, RELEASE_VERDICT_FILENAME):
                if can_overwrite_file(self.path / name, _MATCHER_BY_FILENAME[name]):
                    _remove_existing_files([self.path / name])
            _remove_existing_files(stale_paths)
            raise


def _remove_existing_files(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_file():
            path.unlink(missing_ok=True)
