"""NumPy helpers for integer-encoded values, and a ragged array with a variable number of values per row."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
IndexArray = NDArray[np.intp]


def to_object_array(values: Iterable[object]) -> NDArray[np.object_]:
    return np.fromiter(values, object)


def factorize[H: Hashable](values: Iterable[H]) -> tuple[list[H], IndexArray]:
    """Return the distinct values in order of first appearance, and each value's index in that list."""
    code_by_value: dict[H, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(code_by_value.__getitem__, values), np.intp)
    return list(code_by_value), codes


def factorize_codes(values: Iterable[Hashable]) -> IndexArray:
    """Return a small integer code for each value. Equal values get the same code."""
    return factorize(values)[1]


def find_unique_values[NumberT: np.number[Any]](numbers: NDArray[NumberT]) -> NDArray[NumberT]:
    """Return the same as `np.unique(numbers)`, many times faster on a large array."""
    # For integers in so small a range, a mask is faster than a sort.
    if numbers.dtype.kind == "i" and len(numbers) > 0 and 0 <= numbers.min() <= numbers.max() < 64 * len(numbers):
        return np.flatnonzero(build_mask(numbers, int(numbers.max()) + 1)).astype(numbers.dtype, copy=False)
    numbers = np.sort(numbers)
    is_first = np.ones(len(numbers), bool)
    is_first[1:] = numbers[1:] != numbers[:-1]
    return numbers[is_first]


def build_mask(indices: NDArray[Any], size: int) -> Mask:
    """Return a mask of length `size` that is true at `indices`."""
    mask = np.zeros(size, bool)
    mask[indices] = True
    return mask


def explode[H: Hashable](codes: IndexArray, lists: Sequence[Sequence[H]]) -> tuple[list[H], IndexArray, IndexArray]:
    """Expand each row `i` into one element for each value in `lists[codes[i]]`.

    Returns the distinct values, each element's row index, and each element's index into the distinct values.
    """
    values, value_codes = factorize(chain.from_iterable(lists))
    row_indices, offsets = explode_indices(codes, np.fromiter(map(len, lists), np.intp, len(lists)))
    return values, row_indices, value_codes[offsets]


def explode_indices(codes: IndexArray, lengths: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Expand each row `i` into the elements of list `codes[i]`, where `lengths` are those of concatenated lists.

    Returns each element's row index, and its offset in the concatenation.
    """
    sizes = lengths[codes]
    shifts = np.cumsum(lengths)[codes] - np.cumsum(sizes)
    row_indices = np.repeat(np.arange(len(codes)), sizes)
    return row_indices, np.arange(len(row_indices)) + shifts[row_indices]


def group_rows_by_value[H: Hashable](values: Sequence[H], rows: IndexArray, codes: IndexArray) -> dict[H, IndexArray]:
    """Map each value to its row indices, given the result of `explode`. A value without rows is omitted."""
    narrow_codes = codes.astype(np.min_scalar_type(len(values)))  # up to 16 bits, the sort is a single pass
    sorted_rows = rows[np.argsort(narrow_codes, kind="stable")]
    ranges = pairwise([0, *np.cumsum(np.bincount(codes)).tolist()])
    return {value: sorted_rows[start:end] for value, (start, end) in zip(values, ranges, strict=False) if start < end}


@dataclass(frozen=True)
class RaggedArray:
    """Any number of values per row, stored flat for vectorized operations. A row's values are contiguous."""

    values: NDArray[Any]
    row_indices: IndexArray
    """The row index of each value."""
    row_count: int

    @classmethod
    def from_scalars(cls, values: Sequence[Hashable]) -> RaggedArray:
        return cls(to_object_array(values), np.arange(len(values)), len(values))

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[Hashable]]) -> RaggedArray:
        row_indices = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.intp, len(lists)))
        return cls(to_object_array(chain.from_iterable(lists)), row_indices, len(lists))

    @classmethod
    def concatenate_rows(cls, arrays: Sequence[RaggedArray]) -> RaggedArray:
        """Return the rows of all `arrays`, one array after another."""
        starts = np.cumsum([0, *(array.row_count for array in arrays)])
        row_indices = [array.row_indices + start for array, start in zip(arrays, starts, strict=False)]
        return cls(np.concatenate([array.values for array in arrays]), np.concatenate(row_indices), int(starts[-1]))

    def __add__(self, other: RaggedArray) -> RaggedArray:
        """Append the values of each row of `other` to the same row of this array."""
        row_indices = np.concatenate([self.row_indices, other.row_indices])
        order = np.argsort(row_indices, kind="stable")
        return RaggedArray(np.concatenate([self.values, other.values])[order], row_indices[order], self.row_count)

    def __getitem__(self, value_mask: Mask) -> RaggedArray:
        return RaggedArray(self.values[value_mask], self.row_indices[value_mask], self.row_count)

    def filter_rows(self, row_mask: Mask) -> RaggedArray:
        """Keep only the values of the rows in `row_mask`. The other rows become empty."""
        return self[row_mask[self.row_indices]]

    def replace_values(self, values: Iterable[Hashable]) -> RaggedArray:
        return RaggedArray(to_object_array(values), self.row_indices, self.row_count)

    def map_rows(self, new_indices: IndexArray, row_count: int) -> RaggedArray:
        """Move the values of each row `i` to row `new_indices[i]` of an array of `row_count` rows."""
        return RaggedArray(self.values, new_indices[self.row_indices], row_count)

    def count_per_row(self) -> IndexArray:
        return np.bincount(self.row_indices, minlength=self.row_count)

    def take_first(self, limit: IndexArray | int = 1) -> RaggedArray:
        """Keep the first `limit` values of each row. `limit` is one number, or one per row."""
        rank = np.arange(len(self.row_indices)) - np.searchsorted(self.row_indices, self.row_indices)
        return self[rank < np.broadcast_to(limit, self.row_count)[self.row_indices]]

    def build_product_keys(self, *others: RaggedArray) -> RaggedArray:
        """Return, for each row, the Cartesian product of its strings in this array and in `others`.

        Each tuple is formatted as its `repr`, because ledgers store the hashes of that form.
        """
        columns, row_indices = [self.values], self.row_indices
        for other in others:
            repeats, offsets = explode_indices(row_indices, other.count_per_row())
            columns = [*(column[repeats] for column in columns), other.values[offsets]]
            row_indices = row_indices[repeats]
        bodies = map("', '".join, zip(*(column.tolist() for column in columns), strict=True))
        return RaggedArray(to_object_array([f"('{body}')" for body in bodies]), row_indices, self.row_count)

    def iter_items(self) -> Iterator[tuple[int, Any]]:
        """Yield (row index, value) pairs."""
        return zip(self.row_indices.tolist(), self.values.tolist(), strict=True)

    def to_lists(self) -> list[list[Any]]:
        values = self.values.tolist()
        return [values[start:end] for start, end in pairwise([0, *np.cumsum(self.count_per_row()).tolist()])]

    def reduce_any(self, value_mask: Mask) -> Mask:
        """Return a mask of the rows that have at least one value in `value_mask`."""
        return self[value_mask].count_per_row() > 0
