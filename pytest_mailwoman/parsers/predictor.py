"""Compute each prediction at most once, with an on-disk cache."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import batched, chain, islice

import msgspec

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.parsers.protocol import (
    Model,
    Parser,
    ParserInput,
    PortableParser,
    parse_inputs,
    strip_unused_countries,
)
from pytest_mailwoman.parsers.recorded import RecordedParser

_SCHEMA_VERSION = 1
_QUERY_BATCH_SIZE = 500
_CHUNK_SIZE = 512  # the unit of work for a worker
_CHUNKS_PER_BATCH = 4  # on the fast path, the most work that a killed run can lose
_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_parse = msgspec.msgpack.Decoder(Parse).decode

InputChunk = Sequence[ParserInput]
InferencePool = Callable[[Parser, Sequence[InputChunk]], Iterator[tuple[InputChunk, list[Parse]]]]
"""Parses the chunks, and yields each with its predictions, in any order."""
ProgressCallback = Callable[[str, int, int], None]
"""Receives a description of the task, the completed count and the total count."""


class PredictionCache:
    """One SQLite file of predictions per `cache_key`.

    A cache failure must never affect a verdict. A checksum ties each prediction to its parser and input, and one
    that is corrupt or could not be written is inferred again.
    """

    def __init__(self, key: str):
        self._key = key.encode()
        self._path = files.get_cache_directory() / f"predictions-{_SCHEMA_VERSION}" / f"{key}.sqlite"
        self._invalidation_marker = self._path.with_suffix(".discredited")
        self.error_message: str | None = None

    def read_predictions(self, inputs: Sequence[ParserInput]) -> dict[ParserInput, Parse]:
        """Return the cached predictions of `inputs`, omitting corrupt ones. A failure only sets `error_message`."""
        predictions: dict[ParserInput, Parse] = {}
        with suppress(_CacheUnavailableError), self._open_database() as database:
            inputs_by_hash = {self._hash_input(parser_input): parser_input for parser_input in inputs}
            for batch in batched(sorted(inputs_by_hash), _QUERY_BATCH_SIZE, strict=False):
                query = f"SELECT * FROM answers WHERE address IN ({','.join('?' * len(batch))})"
                for input_hash, payload, checksum in database.execute(query, batch):
                    is_well_formed = input_hash in inputs_by_hash and isinstance(payload, bytes)
                    if is_well_formed and zlib.crc32(input_hash + payload) == checksum:
                        predictions[inputs_by_hash[input_hash]] = _decode_parse(payload)
        return predictions

    def write_predictions(self, predictions: Mapping[ParserInput, Parse]) -> None:
        rows = []
        for parser_input, parse in predictions.items():
            input_hash, payload = self._hash_input(parser_input), _encode_msgpack(parse)
            rows.append((input_hash, payload, zlib.crc32(input_hash + payload)))
        with suppress(_CacheUnavailableError), self._open_database() as database:
            database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", rows)

    @property
    def is_invalidated(self) -> bool:
        return self._invalidation_marker.exists()

    def invalidate(self) -> None:
        """Delete the predictions, and mark the key as invalid for later runs."""
        with suppress(OSError):
            self._path.unlink(missing_ok=True)
            self._invalidation_marker.touch()

    def _hash_input(self, parser_input: ParserInput) -> bytes:
        """Hash the input with the cache key. Only hashes are stored, so the cache contains no addresses."""
        return hashlib.blake2b(self._key + _encode_msgpack(parser_input), digest_size=16).digest()

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection. On failure, set `error_message`, delete a corrupt file and raise."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute(
                    "CREATE TABLE IF NOT EXISTS answers (address BLOB PRIMARY KEY, answer BLOB, checksum INT)"
                    " WITHOUT ROWID"
                )
                yield database
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            self.error_message = f"stored predictions at {self._path} could not be used ({error})"
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with suppress(OSError):
                    self._path.unlink()
            raise _CacheUnavailableError from error


class _CacheUnavailableError(Exception):
    """The database failed. `PredictionCache.error_message` has the cause."""


def parse_chunks_locally(parser: Parser, chunks: Sequence[InputChunk]) -> Iterator[tuple[InputChunk, list[Parse]]]:
    """Parse `chunks` in this process. The fast path gets several at once, which fills its batches."""
    chunks_per_batch = _CHUNKS_PER_BATCH if isinstance(parser, PortableParser) and parser.uses_fast_path else 1
    for batch in batched(chunks, chunks_per_batch, strict=False):
        parses = iter(parse_inputs(parser, list(chain(*batch))))
        for chunk in batch:
            yield chunk, list(islice(parses, len(chunk)))


class Predictor:
    def __init__(
        self,
        *,
        use_cache: bool = True,
        pool: InferencePool = parse_chunks_locally,
        progress: ProgressCallback | None = None,
    ):
        self.use_cache = use_cache
        self.pool = pool
        self.progress: ProgressCallback = progress or (lambda *_: None)
        self.inferred_count = 0
        self.cache_hit_count = 0
        self.notes: list[str] = []
        self._last_cache_keys: dict[Parser, str] = {}
        """The key of each parser's latest predictions."""
        self._invalidated_keys: set[str] = set()
        self._memory_cache: dict[object, dict[ParserInput, Parse]] = {}

    def predict(self, model: Model, inputs: Iterable[ParserInput], *, bypass_cache: bool = False) -> list[Parse]:
        """Return a prediction for each input. With `bypass_cache`, no cache is read or written."""
        if not model.overlays:
            return self._predict_with_parser(model.name, model.parser, list(inputs), bypass_cache)
        routed = [(model.get_parser(parser_input.country), parser_input) for parser_input in inputs]
        parses_by_parser = {}
        for parser in model.parsers:
            parser_inputs = [parser_input for target, parser_input in routed if target is parser]
            parses_by_parser[parser] = iter(self._predict_with_parser(model.name, parser, parser_inputs, bypass_cache))
        return [next(parses_by_parser[parser]) for parser, _ in routed]

    def resolve_cache_key(self, parser: Parser) -> str | None:
        """Return the parser's `cache_key`, after disabling its fast path if that has ever failed verification."""
        if not isinstance(parser, PortableParser) or not (key := parser.cache_key):
            return parser.cache_key
        if (last_key := self._last_cache_keys.setdefault(parser, key)) != key:
            self._invalidate_key(last_key)
        if key in self._invalidated_keys or (self.use_cache and PredictionCache(key).is_invalidated):
            parser.disable_fast_path()
            self._invalidate_key(key)
        self._last_cache_keys[parser] = key = parser.cache_key or key
        return key

    def count_invalidated_keys(self) -> int:
        """Recheck each parser's key, and count the invalidated ones. Results that depend on them must be recomputed."""
        for parser in list(self._last_cache_keys):
            self.resolve_cache_key(parser)
        return len(self._invalidated_keys)

    def _invalidate_key(self, key: str) -> None:
        """Discard the predictions of `key` in memory and on disk, and add a note that the fast path failed."""
        self._invalidated_keys.add(key)
        self._memory_cache.pop(key, None)
        self.add_note("a model's tuned path failed its check, so every row was run in the shipped shape")
        if self.use_cache:
            PredictionCache(key).invalidate()

    def add_predictions(self, parser: Parser, predictions: Mapping[ParserInput, Parse]) -> None:
        """Add predictions that were inferred elsewhere to the memory cache only."""
        self._memory_cache.setdefault(self.resolve_cache_key(parser) or parser, {}).update(predictions)

    def add_note(self, note: str | None) -> None:
        if note and note not in self.notes:
            self.notes.append(note)

    def _predict_with_parser(
        self, model_name: str, parser: Parser, inputs: list[ParserInput], bypass_cache: bool
    ) -> list[Parse]:
        """Predict from the caches or by inference, starting again if the parser's `cache_key` changes meanwhile."""
        if isinstance(parser, RecordedParser):
            return parse_inputs(parser, inputs)
        inputs = strip_unused_countries(parser, inputs)
        while True:
            key = self.resolve_cache_key(parser)
            predictions = {} if bypass_cache else self._memory_cache.setdefault(key or parser, {})
            if missing := set(inputs).difference(predictions):
                cache = PredictionCache(key) if key and self.use_cache and not bypass_cache else None
                self._fill_missing_predictions(model_name, parser, missing, predictions, cache)
            if parser.cache_key == key:
                return [predictions[parser_input] for parser_input in inputs]

    def _fill_missing_predictions(
        self,
        model_name: str,
        parser: Parser,
        missing: set[ParserInput],
        predictions: dict[ParserInput, Parse],
        cache: PredictionCache | None,
    ) -> None:
        """Add the `missing` inputs to `predictions`. Return early if the parser's `cache_key` changes."""
        if cache:
            predictions.update(cached := cache.read_predictions(list(missing)))
            self.cache_hit_count += len(cached)
        pending = sorted(
            missing.difference(predictions), key=lambda parser_input: (len(parser_input.text), parser_input)
        )
        done_count, key = 0, parser.cache_key
        for chunk, parses in self.pool(parser, [list(chunk) for chunk in batched(pending, _CHUNK_SIZE, strict=False)]):
            if parser.cache_key != key:
                return
            predictions.update(chunk_predictions := dict(zip(chunk, parses, strict=True)))
            if cache:
                cache.write_predictions(chunk_predictions)
            done_count += len(chunk)
            self.inferred_count += len(chunk)
            self.progress(f"parsing with {model_name}", done_count, len(pending))
        self.add_note(cache.error_message if cache else None)
