"""Store looks in an append-only JSON Lines file that merges in git and contains no address.

Each line is self-contained, so neither the order of the lines nor a duplicate matters.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import msgspec
from filelock import FileLock

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.fingerprints import Fingerprints, RowDigests
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.spec.model import Spec

DEFAULT_LEDGER_FILENAME = "looks.jsonl"
ID_LENGTH = 16
"""The number of hexadecimal digits that the ledger keeps of a hash."""

_HEADER = "# The looks that pytest-mailwoman has counted, in format 1. Never remove a line.\n"
_IGNORED_LINE_PREFIXES = ("#", "<<<<<<<", "=======", ">>>>>>>", "|||||||")
_ATTRIBUTES_FILENAME = ".gitattributes"
_LOCK_TIMEOUT_SECONDS = 120

_Timestamp = Annotated[str, msgspec.Meta(pattern=r"^\d{4}-[01]\d-[0-3]\dT[0-2]\d(:[0-5]\d){2}\.\d{6}\+00:00$")]


class ModelRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model's hash, and the hashes of what it predicted. See `gate.digests`."""

    id: str
    digests: dict[str, str] = {}
    source: str = ""
    """For a baseline whose `id` follows the rows that it was run on, a hash of its name and files."""

    @classmethod
    def from_hashes(cls, model_hash: str, digests: dict[str, str] | None = None) -> ModelRecord:
        """Truncate each hash to `ID_LENGTH`."""
        return cls(model_hash[:ID_LENGTH], {key: digest[:ID_LENGTH] for key, digest in (digests or {}).items()})

    def find_conflicts(self, other: ModelRecord | None) -> list[str]:
        """Return the keys for which both records have a digest, and the digests differ."""
        return [key for key, digest in self.digests.items() if other and other.digests.get(key, digest) != digest]


class _LedgerLine(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="is"):
    pass


class RowsEntry(_LedgerLine, frozen=True, tag="rows"):
    id: str
    fingerprints: str


class RowDigestsEntry(_LedgerLine, frozen=True, tag="labels"):
    id: str
    digests: str


class VersionEntry(_LedgerLine, frozen=True, tag="version"):
    """Everything in a spec that can decide a verdict. See `gate.spec_settings`."""

    id: str
    name: str
    version: str
    settings: dict[str, str]


class AttemptEntry(_LedgerLine, frozen=True, tag="attempt"):
    """One evaluation of a model. Attempts with the same predictions on the same rows are one look."""

    time: _Timestamp
    rows: str
    candidate: ModelRecord
    baseline: ModelRecord | None = None
    """None unless the configured baseline was evaluated too."""
    spec: str = ""
    labels: str = ""
    """The id of the `RowDigestsEntry`."""
    file: str = ""
    """The spec's path from the ledger, so that editing its `name` loses no miss."""
    selection: bool = False
    """Whether the rows were a selection set."""
    number: int = 0
    """The number of the look at which it was decided."""
    penalized_groups: int = 0
    approved: bool = False
    """An approval is a second entry, since the first is written before the result is known."""
    closes: tuple[str, ...] | None = None
    """For an approval, the `id` of each miss that no longer counts. One of release 0.2.0 closes all earlier ones."""
    carried_from: str = ""
    """For a look migrated from release 0.1.0, that release's hash of the addresses."""

    @property
    def id(self) -> str:
        """A hash of everything except its time, so that a repeated run adds no line."""
        return files.hash_bytes(msgspec.json.encode(replace(self, time=""), order="sorted"))[:ID_LENGTH]


class ExportEntry(_LedgerLine, frozen=True, tag="export"):
    """Rows that `mw-eval errors --out` wrote, on which a later model may have been trained."""

    time: _Timestamp
    fingerprints: str


class LinkEntry(_LedgerLine, frozen=True, tag="ledger"):
    """Another ledger that a spec in this directory has named, by its relative path."""

    path: str


class LegacySpecSnapshot(msgspec.Struct, frozen=True):
    """The parts of a spec that release 0.2.0 stored."""

    name: str
    version: str
    confidence: float | None
    max_candidates: int | None
    thresholds: dict[str, float | None]
    meanings: dict[str, str]
    baseline: str


class LegacySpecEntry(_LedgerLine, frozen=True, tag="spec"):
    id: str
    terms: LegacySpecSnapshot

    @property
    def name(self) -> str:
        return self.terms.name

    @property
    def version(self) -> str:
        return self.terms.version


class _LegacyLookEntry(_LedgerLine, frozen=True, tag="look"):
    time: _Timestamp
    candidate: str
    rows: str
    carried_from: str = ""


class _LegacyResultEntry(_LedgerLine, frozen=True, tag="judged"):
    candidate: str
    rows: str
    spec: str
    passed: bool = False


LedgerEntry = RowsEntry | RowDigestsEntry | VersionEntry | LegacySpecEntry | AttemptEntry | ExportEntry | LinkEntry


class LedgerContents:
    """Distinct entries, indexed by type."""

    def __init__(self, entries: Iterable[LedgerEntry]):
        by_key: dict[object, LedgerEntry] = {}
        for entry in sorted(entries, key=lambda entry: getattr(entry, "time", "")):  # keeps the earliest duplicate
            by_key.setdefault(_get_entry_key(entry), entry)
        self.entries = unique = list(by_key.values())
        self.rows = {entry.id: entry for entry in unique if isinstance(entry, RowsEntry)}
        self.row_digests = {entry.id: entry for entry in unique if isinstance(entry, RowDigestsEntry)}
        self.specs = {entry.id: entry for entry in unique if isinstance(entry, VersionEntry | LegacySpecEntry)}
        self.attempts = [entry for entry in unique if isinstance(entry, AttemptEntry)]
        """Oldest first."""
        self.exports = [entry for entry in unique if isinstance(entry, ExportEntry)]

    def get_next_timestamp(self) -> str:
        """Return the current time, or just after the latest entry if another machine's clock was ahead."""
        timestamps = [entry.time for entry in self.attempts[-1:]] + [entry.time for entry in self.exports[-1:]]
        times = map(datetime.fromisoformat, timestamps)
        return format_timestamp(max([datetime.now(UTC), *(time + timedelta(microseconds=1) for time in times)]))


class Ledger:
    """A project's ledger: the file that its spec names, or else `looks.jsonl` beside the spec.

    That default file links to every ledger that a spec beside it has named, and all are read. So a change of
    the spec's `ledger` loses no look.
    """

    def __init__(self, path: Path, default_path: Path):
        self.path, self._default_path = path, default_path

    @classmethod
    def of(cls, spec: Spec) -> Ledger:
        """Return the ledger that `spec` uses."""
        default_path = Path(os.path.normpath(spec.path.with_name(DEFAULT_LEDGER_FILENAME)))
        path = spec.ledger or default_path
        return cls(path, path if path == get_machine_ledger_path(spec) else default_path)

    def list_written_paths(self) -> list[Path]:
        """Return the files that `append` may write, with symbolic links resolved."""
        paths = (self.path, self.path.with_name(_ATTRIBUTES_FILENAME), self._default_path)
        return list(dict.fromkeys(path.resolve() for path in paths))

    def format_relative_path(self, path: Path) -> str:
        return files.format_relative_path(path, self.path.parent)

    def read(self) -> LedgerContents:
        entries = read_ledger_entries(self._default_path)
        linked = {self._default_path.parent / entry.path for entry in entries if isinstance(entry, LinkEntry)}
        for path in {path.resolve() for path in (self.path, *linked)} - {self._default_path.resolve()}:
            entries += read_ledger_entries(path)
        return LedgerContents(entry for entry in entries if not isinstance(entry, LinkEntry))

    def read_all_fingerprints(self) -> Fingerprints:
        """Return the fingerprints of every row that was evaluated or exported."""
        contents = self.read()
        entries: list[RowsEntry | ExportEntry] = [*contents.rows.values(), *contents.exports]
        return Fingerprints.from_union(map(self.unpack_fingerprints, entries))

    def unpack_fingerprints(self, entry: RowsEntry | ExportEntry) -> Fingerprints:
        return self._unpack_text(Fingerprints.unpacked, entry.fingerprints)

    def unpack_row_digests(self, entry: RowDigestsEntry) -> RowDigests:
        return self._unpack_text(RowDigests.from_text, entry.digests)

    def _unpack_text[T](self, unpack: Callable[[str], T], text: str) -> T:
        try:
            return unpack(text)
        except ValueError as error:
            message = f"the entry that contains {text[:20]!r} is damaged ({error}). Restore the file."
            raise InputError(message, self.path) from None

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold a file lock, so that no other run records a look."""
        with ExitStack() as stack:
            with _wrap_write_errors(self.path):
                lock_path = self.path.with_name(f".{self.path.name}.lock")
                stack.enter_context(FileLock(lock_path, timeout=_LOCK_TIMEOUT_SECONDS))
            yield

    def append(self, entries: Iterable[LedgerEntry]) -> None:
        """Add those of `entries` that the file lacks, all or none. The caller must hold the lock."""
        if not self.path.exists():
            _configure_union_merge(self.path)
        _append_entries(self.path, entries)
        if self.path.resolve() != self._default_path.resolve():
            default_ledger = Ledger(self._default_path, self._default_path)
            link = LinkEntry(default_ledger.format_relative_path(self.path))
            if link not in read_ledger_entries(self._default_path):
                # A read-only directory is the usual reason to name another ledger.
                with suppress(InputError), default_ledger.lock():
                    _append_entries(self._default_path, [link])


def get_machine_ledger_path(spec: Spec) -> Path:
    """Return the ledger beside the history. Packaged specs use it, and release 0.2.0 wrote every look to it."""
    history_path = History(spec.history).path
    return history_path.with_name(f"{history_path.stem}-looks.jsonl")


def format_timestamp(time: datetime) -> str:
    """Format a UTC time so that timestamps sort as strings."""
    return time.isoformat(timespec="microseconds")


def read_ledger_entries(path: Path, *, legacy_attempts_only: bool = False) -> list[LedgerEntry]:
    """Return the file's entries, with the looks of release 0.2.0 converted to attempts. A missing file has none."""
    entries: list[LedgerEntry] = []
    looks: list[_LegacyLookEntry] = []
    results: dict[tuple[str, str], list[_LegacyResultEntry]] = {}
    for entry in _iter_decoded_lines(path):
        if isinstance(entry, _LegacyLookEntry):
            looks.append(entry)
        elif isinstance(entry, _LegacyResultEntry):
            results.setdefault((entry.candidate, entry.rows), []).append(entry)
        elif not (legacy_attempts_only and isinstance(entry, AttemptEntry)):
            entries.append(entry)
    baseline_ids = {entry.id: entry.terms.baseline for entry in entries if isinstance(entry, LegacySpecEntry)}
    for look in looks:
        attempt = AttemptEntry(look.time, look.rows, ModelRecord(look.candidate), carried_from=look.carried_from)
        if (look.candidate, look.rows) not in results:
            entries.append(replace(attempt, selection=not look.carried_from))
        for result in results.get((look.candidate, look.rows), ()):
            baseline = ModelRecord(baseline_ids[result.spec]) if baseline_ids.get(result.spec) else None
            entries.append(replace(attempt, baseline=baseline, spec=result.spec, approved=result.passed))
    return entries


def _iter_decoded_lines(path: Path) -> Iterator[LedgerEntry | _LegacyLookEntry | _LegacyResultEntry]:
    """Skip comments, git's conflict markers and truncated entries, whose runs ended before they showed a score."""
    decode = msgspec.json.Decoder(LedgerEntry | _LegacyLookEntry | _LegacyResultEntry).decode
    for line_number, line in enumerate(_read_text_or_empty(path).split("\n"), 1):
        if line.strip() and not line.startswith(_IGNORED_LINE_PREFIXES):
            try:
                yield decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                is_truncated = '{"is":"'.startswith(line.rstrip()[:7]) and not _is_valid_json(line)
                if not is_truncated or line.count('{"is":"') > 1:
                    cause = f"not a line of a ledger of looks that this release can read ({error})."
                    raise InputError(f"{cause} Restore the file, or correct `ledger`.", path, line_number) from None


def _is_valid_json(line: str) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        return bool(msgspec.json.decode(line, type=msgspec.Raw))
    return False


def _read_text_or_empty(path: Path) -> str:
    return files.read_file_text(path) if path.is_file() else ""


def _append_entries(path: Path, entries: Iterable[LedgerEntry]) -> None:
    """Replace the file atomically by a UTF-8 copy that also has `entries`."""
    files.remove_abandoned_staging_paths(path.resolve().parent)
    existing_keys = set(map(_get_entry_key, read_ledger_entries(path)))
    new_entries = {key: entry for entry in entries if (key := _get_entry_key(entry)) not in existing_keys}
    if new_entries:
        text = _read_text_or_empty(path).removesuffix("\n") or _HEADER.removesuffix("\n")
        with _wrap_write_errors(path):
            lines = [text.encode(), *map(msgspec.json.encode, new_entries.values()), b""]
            files.write_atomic(path.resolve(), b"\n".join(lines))


def _get_entry_key(entry: LedgerEntry) -> object:
    """Return the value by which duplicates are detected, whatever their times."""
    if isinstance(entry, ExportEntry):
        return entry.fingerprints
    return entry if isinstance(entry, LinkEntry) else (type(entry), entry.id)


def _configure_union_merge(ledger_path: Path) -> None:
    """Add a `.gitattributes` rule that merges the ledger by keeping the lines of both branches."""
    attributes_path = ledger_path.with_name(_ATTRIBUTES_FILENAME)
    rule = f"{ledger_path.name.replace(' ', '?')} merge=union\n".encode()
    with _wrap_write_errors(attributes_path):
        content = attributes_path.read_bytes() if attributes_path.exists() else b""
        if rule not in content:
            with attributes_path.open("ab") as stream:
                stream.write(rule if content[-1:] in (b"", b"\n") else b"\n" + rule)


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    """Create the parent directory of `path`, and convert a failure to write into an `InputError`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, InputError) as error:
        cause = error.__context__ if isinstance(error, InputError) else error
        raise InputError(
            f"the look cannot be recorded ({getattr(cause, 'strerror', None) or cause}), so no score is shown. Free "
            "some space, or name a file that can be written in the spec's `ledger`.",
            path,
        ) from None
