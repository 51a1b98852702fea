"""Compute short hashes that identify a row in another collection, whatever its file format or spelling."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Sequence
from copy import replace
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.base.arrays import Mask, RaggedArray, find_unique_values, to_object_array
from pytest_mailwoman.base.concurrency import map_batches
from pytest_mailwoman.collection.grouping import build_row_locations, build_row_texts, compute_label_keys
from pytest_mailwoman.collection.rows import Row

HashArray = NDArray[np.uint64]
_DIGEST_BYTES = 5
_SUFFIX_BYTES = 8 - _DIGEST_BYTES
_SUFFIX_MASK = np.uint64(256**_SUFFIX_BYTES - 1)
_encode_msgpack = msgspec.msgpack.Encoder().encode
_create_hasher = hashlib.blake2b(digest_size=_DIGEST_BYTES).copy


class Fingerprints:
    """The key hashes of a set of rows. They contain no address text."""

    def __init__(self, hashes: HashArray):
        self._hashes = find_unique_values(hashes)

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> Fingerprints:
        return cls(np.concatenate(map_batches(lambda batch: _compute_stored_keys(batch).values, rows)))

    @classmethod
    def from_union(cls, sets: Iterable[Fingerprints]) -> Fingerprints:
        return cls(np.concatenate([np.empty(0, np.uint64), *(fingerprints._hashes for fingerprints in sets)]))

    def packed(self) -> str:
        """Serialize as base64. The sorted hashes are delta-encoded, to compress well."""
        return _pack_integers(np.diff(self._hashes, prepend=np.uint64(0)), _DIGEST_BYTES)

    @classmethod
    def unpacked(cls, text: str) -> Fingerprints:
        """Deserialize the output of `packed`. Raise `ValueError` if `text` is invalid."""
        return cls(np.cumsum(_unpack_integers(text, _DIGEST_BYTES), dtype=np.uint64))

    def __len__(self) -> int:
        return len(self._hashes)

    def count_shared(self, other: Fingerprints) -> int:
        return int(self.contains_hashes(other._hashes).sum())

    def contains_hashes(self, hashes: HashArray) -> Mask:
        if not len(self._hashes):
            return np.zeros(len(hashes), bool)
        indices = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return np.asarray(self._hashes[indices] == hashes)


class FingerprintQuery:
    """The precomputed key hashes of some rows, for lookup in many `Fingerprints`."""

    def __init__(self, rows: Sequence[Row]):
        self._keys = RaggedArray.concatenate_rows(map_batches(_compute_query_keys, rows))

    def match_rows(self, fingerprints: Fingerprints) -> Mask:
        """Mask the rows whose address or street is in `fingerprints`."""
        return self._keys.reduce_any(fingerprints.contains_hashes(self._keys.values))


@dataclass(frozen=True)
class RowDigests:
    """For each row, the hash of its exact text, followed by that of its labels or of its requirements."""

    label_keys: HashArray
    requirement_keys: HashArray
    """The suffix is 0 outside the holdout set, 1 for a holdout row that no requirement selects, or else a hash."""

    @classmethod
    def from_rows(cls, rows: Sequence[Row], requirement_hashes: HashArray | None = None) -> RowDigests:
        """`requirement_hashes` has any hash of each row's requirements, or 0 if it has none."""
        label_keys = np.concatenate(map_batches(_compute_label_digests, rows))
        suffixes = np.fromiter((row.decides for row in rows), np.uint64, len(rows))
        if requirement_hashes is not None:
            suffixes = np.where(requirement_hashes, requirement_hashes % (_SUFFIX_MASK - 1) + 2, suffixes)
        return cls(label_keys, label_keys & ~_SUFFIX_MASK | suffixes)

    @classmethod
    def from_text(cls, text: str) -> RowDigests:
        """Deserialize the output of `to_text`. Raise `ValueError` if `text` is invalid."""
        deltas, _, suffixes = text.partition(" ")
        label_keys = np.cumsum(_unpack_integers(deltas, 8), dtype=np.uint64)
        return cls(label_keys, label_keys & ~_SUFFIX_MASK | _unpack_integers(suffixes, _SUFFIX_BYTES))

    def to_text(self) -> str:
        """Serialize as base64, in the order of the keys and not of the rows."""
        order = np.argsort(self.label_keys)
        deltas = np.diff(self.label_keys[order], prepend=np.uint64(0))
        return f"{_pack_integers(deltas, 8)} {_pack_integers(self.requirement_keys[order], _SUFFIX_BYTES)}"

    def has_same_rows(self, other: RowDigests) -> bool:
        """Return whether both have the same keys, in any order."""
        pairs = (self.label_keys, other.label_keys), (self.requirement_keys, other.requirement_keys)
        return all(np.array_equal(np.sort(first), np.sort(second)) for first, second in pairs)

    @property
    def texts(self) -> HashArray:
        """The same as `hash_row_texts`."""
        return self.label_keys >> 8 * _SUFFIX_BYTES

    @property
    def is_holdout(self) -> Mask:
        return np.asarray(self.requirement_keys & _SUFFIX_MASK > 0)

    @property
    def is_required(self) -> Mask:
        return np.asarray(self.requirement_keys & _SUFFIX_MASK > 1)


def hash_row_texts(rows: Sequence[Row]) -> HashArray:
    """Hash each row's country and exact text."""
    return _hash_keys(RaggedArray.from_scalars([row.raw for row in rows]), rows).values


def _compute_label_digests(rows: Sequence[Row]) -> HashArray:
    """Append to each text's hash that of everything else in the row that its outcome or its group depends on."""
    labels = (zlib.crc32(_encode_msgpack((row.gold.spans, row.point, row.folded, row.given_groups))) for row in rows)
    suffixes = np.fromiter(labels, np.uint64, len(rows)) & _SUFFIX_MASK
    return np.asarray(hash_row_texts(rows) << 8 * _SUFFIX_BYTES | suffixes)


def _pack_integers(values: HashArray, byte_count: int) -> str:
    """Return the low `byte_count` bytes of `values` as base64. They are split into byte planes, to compress well."""
    byte_planes = values.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :byte_count].T
    return base64.b64encode(zlib.compress(byte_planes.tobytes(), 1)).decode()


def _unpack_integers(text: str, byte_count: int) -> HashArray:
    try:
        byte_planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(byte_count, -1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    return _convert_bytes_to_hashes(byte_planes.T)


def _compute_stored_keys(rows: Sequence[Row]) -> RaggedArray:
    """Hash one spelling of each row's text, address, and street by town and postcode. A query tries them all."""
    locations = build_row_locations(rows)
    streets = locations.compute_street_keys().take_first(np.maximum(locations.place_keys.count_per_row(), 1))
    addresses = locations.compute_address_keys().take_first()
    return _hash_keys(build_row_texts(rows).compute_shortest_keys() + addresses + streets, rows)


def _compute_query_keys(rows: Sequence[Row]) -> RaggedArray:
    return _hash_keys(build_row_texts(rows).compute_unordered_keys() + compute_label_keys(rows), rows)


def _hash_keys(keys: RaggedArray, rows: Sequence[Row]) -> RaggedArray:
    digests = bytearray()
    countries = to_object_array(row.country for row in rows)[keys.row_indices]
    for country, key in zip(countries.tolist(), keys.values.tolist(), strict=True):
        digest = _create_hasher()
        digest.update((country + key).encode("utf-8", "replace"))
        digests += digest.digest()
    return replace(keys, values=_convert_bytes_to_hashes(np.frombuffer(digests, np.uint8).reshape(-1, _DIGEST_BYTES)))


def _convert_bytes_to_hashes(digests: NDArray[np.uint8]) -> HashArray:
    padded = np.zeros((len(digests), 8), np.uint8)
    padded[:, : digests.shape[1]] = digests
    return padded.view("<u8").ravel()
