"""Distribute a run's inference over the jobs of a CI matrix."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from pytest_mailwoman import __version__
from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.gate.inputs import RunInputs
from pytest_mailwoman.gate.plan import Plan
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.parsers.protocol import Model, ParserInput, PortableParser, strip_unused_countries

SHARD_SUFFIX = ".mwshard"


class _ParserPredictions(msgspec.Struct):
    """One parser's part of a shard."""

    store_key: str | None
    fingerprint: str
    reference: bool
    answers: list[tuple[ParserInput, Parse]]


class _Shard(msgspec.Struct):
    format: Literal[1]
    run: str
    index: int
    count: int
    shares: list[_ParserPredictions]


def record_shard(
    plan: Plan, run_inputs: RunInputs, predictor: Predictor, index: int, shard_count: int, directory: Path
) -> Path:
    """Predict the inputs of the 1-based shard `index` with each bundle, and return the file written."""
    inputs = plan.iter_inputs(run_inputs.collection)
    shard_inputs = sorted({item for item in inputs if zlib.crc32(item.text.encode()) % shard_count == index - 1})
    parts = []
    for model, parser in _iter_bundle_parsers(run_inputs):
        parser_inputs = [item for item in shard_inputs if model.get_parser(item.country) is parser]
        parses = predictor.predict(model, parser_inputs)
        predictions = list(zip(strip_unused_countries(parser, parser_inputs), parses, strict=True))
        cache_key, fingerprint = parser.cache_key, parser.compute_fingerprint()
        parts.append(_ParserPredictions(cache_key, fingerprint, not parser.uses_fast_path, predictions))
    body = msgspec.msgpack.encode(_Shard(1, _compute_run_id(plan, run_inputs), index, shard_count, parts))
    path = directory / f"{index}-of-{shard_count}{SHARD_SUFFIX}"
    files.write_atomic(path, files.hash_bytes(body).encode() + body)
    return path


def load_shards(plan: Plan, run_inputs: RunInputs, predictor: Predictor, directory: Path) -> None:
    """Add the predictions of the shards under `directory` to `predictor`. They must be this run's complete set."""
    run_id = _compute_run_id(plan, run_inputs)
    shards = {path: _read_shard(path, run_id) for path in sorted(directory.rglob(f"*{SHARD_SUFFIX}"))}
    _validate_shard_set(shards, directory)
    for position, (_, parser) in enumerate(_iter_bundle_parsers(run_inputs)):
        parts = {path: shard.shares[position] for path, shard in shards.items()}
        for path, part in parts.items():
            if part.store_key != parser.cache_key and part.fingerprint != parser.compute_fingerprint():
                raise InputError(
                    "the shard was recorded with a runtime or CPU that gives other predictions than this one. "
                    "Run every job on one kind of machine.",
                    path,
                )
        predictor.resolve_cache_key(parser)
        if any(part.reference for part in parts.values()):
            parser.disable_fast_path()
        for part in parts.values():
            if part.reference or parser.uses_fast_path:
                predictor.add_predictions(parser, dict(part.answers))


def _iter_bundle_parsers(run_inputs: RunInputs) -> Iterator[tuple[Model, PortableParser]]:
    for model in (run_inputs.baseline, run_inputs.candidate):
        yield from ((model, parser) for parser in model.parsers if isinstance(parser, PortableParser))


def _compute_run_id(plan: Plan, run_inputs: RunInputs) -> str:
    return files.hash_mapping(
        {
            "version": __version__,
            "spec": plan.spec.sha256,
            "collection": run_inputs.collection.sha256,
            "models": [run_inputs.baseline.sha256, run_inputs.candidate.sha256],
            "reference": run_inputs.config.reference,
        }
    )


def _read_shard(path: Path, run_id: str) -> _Shard:
    """Read a shard, validating its leading SHA-256 and its run id."""
    data = files.read_file_bytes(path)
    if files.hash_bytes(data[64:]).encode() != data[:64]:
        raise InputError("the shard is damaged. Record it again.", path)
    try:
        shard = msgspec.msgpack.decode(data[64:], type=_Shard)
    except msgspec.DecodeError:
        shard = None
    if shard is None or shard.run != run_id:
        raise InputError("the shard is from a run with another spec, collection, model or release. Remove it.", path)
    return shard


def _validate_shard_set(shards: dict[Path, _Shard], directory: Path) -> None:
    """Raise an `InputError` unless `shards` has each index from 1 to one common count exactly once."""
    if not shards:
        raise InputError(f"no {SHARD_SUFFIX} file is here. Record them with --mw-shard I/N.", directory)
    shard_count = next(iter(shards.values())).count
    paths_by_index: dict[int, Path] = {}
    for path, shard in shards.items():
        if shard.count != shard_count:
            raise InputError(f"the shard is one of {shard.count}, and others are of {shard_count}. Keep one set.", path)
        if (first_path := paths_by_index.setdefault(shard.index, path)) != path:
            raise InputError(f"shard {shard.index}/{shard_count} repeats {first_path}. Remove one.", path)
    if missing := [f"{index}/{shard_count}" for index in range(1, shard_count + 1) if index not in paths_by_index]:
        raise InputError(f"shard {', '.join(missing)} is missing. Record it with --mw-shard.", directory)
