"""Store redacted verdicts in an append-only SQLite file that supports concurrent writers."""

import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import platformdirs

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.redaction import redact_text
from pytest_mailwoman.results.verdict import Verdict, parse_verdict, redact_check_id

_FORMAT = 1
_APPEND_ONLY = "".join(
    f"CREATE TRIGGER IF NOT EXISTS no_{change}_of_{table} BEFORE {change} ON {table} "
    "BEGIN SELECT RAISE(ABORT, 'the history is append-only'); END;"
    for table in ("readers", "runs")
    for change in ("update", "delete")
)
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS readers (collection TEXT, candidate TEXT, PRIMARY KEY (collection, candidate));
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, verdict TEXT NOT NULL);
{_APPEND_ONLY}
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_LEGACY_RUNS_QUERY = """
SELECT DISTINCT json_extract(verdict, '$.candidate.sha256'), json_extract(verdict, '$.spec.name'),
    json_extract(verdict, '$.trial')
FROM runs WHERE json_valid(verdict) AND json_extract(verdict, '$.files') IS NULL
"""


class LegacyLook(NamedTuple):
    addresses_sha256: str
    candidate_sha256: str
    runs: set[tuple[str, bool]]
    """The spec's name for each of that release's runs of the candidate, and whether the run was a trial."""


class History:
    def __init__(self, path: Path | None = None):
        default = platformdirs.user_data_path("pytest-mailwoman") / "history.sqlite"
        self.path = path or Path(os.environ.get("MW_HISTORY") or default)

    def read_legacy_looks(self) -> list[LegacyLook]:
        """Return the looks of release 0.1.0, which had no ledger, oldest first."""
        if not self.path.is_file():
            return []
        with self._connect() as database:
            readers = database.execute("SELECT collection, candidate FROM readers ORDER BY rowid").fetchall()
            runs = database.execute(_LEGACY_RUNS_QUERY).fetchall() if readers else []
        return [
            LegacyLook(addresses, candidate, {(name, bool(trial)) for model, name, trial in runs if model == candidate})
            for addresses, candidate in readers
        ]

    def iter_verdicts_containing(self, text: str) -> Iterator[Verdict]:
        """Yield the stored verdicts whose JSON contains `text`, such as a model's hash."""
        if self.path.is_file():
            with self._connect() as database:
                records = database.execute("SELECT verdict FROM runs WHERE instr(verdict, ?)", (text,)).fetchall()
            yield from (parse_verdict(record, self.path) for (record,) in records)

    def add_run(self, verdict: Verdict) -> None:
        """Append `verdict` without its free text. See `redact_verdict`."""
        record = redact_verdict(verdict).to_json().decode()
        with self._connect() as database:
            database.execute("INSERT INTO runs (verdict) VALUES (?)", (record,))

    def iter_run_records(self) -> Iterator[str]:
        """Yield each verdict's JSON, oldest first, one in memory at a time. No lock is held, so writers never wait."""
        if not self.path.exists():
            return
        with self._connect() as database:
            for (run_id,) in database.execute("SELECT id FROM runs ORDER BY id").fetchall():
                [(text,)] = database.execute("SELECT verdict FROM runs WHERE id = ?", (run_id,)).fetchall()
                yield text

    def iter_verdicts(self, on_error: Callable[[InputError], None]) -> Iterator[Verdict]:
        """Yield each stored verdict, oldest first. The error of an unreadable one goes to `on_error`."""
        for text in self.iter_run_records():
            try:
                yield parse_verdict(text, self.path)
            except InputError as error:
                on_error(error)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Open the database in a transaction, creating it if needed. Any failure becomes an `InputError`."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > _FORMAT:
                    raise InputError("a later release wrote this history. Upgrade pytest-mailwoman.", self.path)
                tables = {name for (name,) in database.execute("SELECT tbl_name FROM sqlite_master")}
                if tables and not tables >= {"readers", "runs"}:
                    raise sqlite3.DatabaseError("it is another program's database")
                if not version:
                    database.executescript(_SCHEMA)
                yield database
        except (OSError, sqlite3.Error) as error:
            remedy = "Restore it, or name another file in MW_HISTORY or the spec's `history`."
            raise InputError(f"the history cannot be used ({error}). {remedy}", self.path) from None


_UNREDACTED_KEYS = {
    *("verdict", "files", "checks.outcome", "checks.role", "scores.id", "dropped_tags.id"),
    *("run.finished", "run.runtime"),
    *(f"{side}.{key}" for side in ("candidate", "baseline") for key in ("name", "kind", "files", "notes")),
    *("spec.name", "spec.version", "spec.path", "collection.name", "collection.version", "collection.notes"),
}
_SHA256 = re.compile(r"[0-9a-f]{64}")


def redact_model_names(verdict: Verdict) -> Verdict:
    """Redact the models' names throughout a stored `verdict`. Earlier releases kept a URL's path and a command."""
    names = sorted({verdict.candidate.name, verdict.baseline.name}, key=len, reverse=True)
    for name in names:
        if (redacted := redact_text(name)) != name:
            old, new = (msgspec.json.encode(text)[1:-1] for text in (name, redacted))
            verdict = msgspec.json.decode(msgspec.json.encode(verdict).replace(old, new), type=Verdict)
    return verdict


def redact_verdict(verdict: Verdict) -> Verdict:
    """Remove a verdict's free text, keeping its decision, models and files.

    The history is immutable and often cached, so it must contain no address. Numbers and hashes are kept, and
    text only under `_UNREDACTED_KEYS`, so a new field is redacted by default. A blocker keeps its first clause.
    """
    checks = tuple(replace(check, details={}) for check in verdict.checks)
    record = _redact_value(msgspec.json.decode(msgspec.json.encode(replace(verdict, checks=checks))), "")
    record["limits"] = [re.split(r"[:,.](?!\S)|['\"](?!s )", limit)[0] + "." for limit in verdict.limits]
    for redacted, check in zip(record["checks"], checks, strict=True):
        redacted["id"] = redact_check_id(check.id)
    return msgspec.convert(record, Verdict)


def _redact_value(value: Any, key_path: str) -> Any:
    """Blank every string that is neither a SHA-256 nor under `_UNREDACTED_KEYS`. Lists drop blank items."""
    if key_path in _UNREDACTED_KEYS:
        return value
    if isinstance(value, dict):
        return {key: _redact_value(item, f"{key_path}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted for item in value if (redacted := _redact_value(item, key_path)) != ""]
    if isinstance(value, str) and not _SHA256.fullmatch(value):
        return ""
    return value
