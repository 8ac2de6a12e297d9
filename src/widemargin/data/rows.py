"""Row statistics, hashes and duplicates, written once for dense and sparse matrices."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from widemargin.runtime.arrays import (
    FeatureMatrix,
    Floats,
    Indices,
    Mask,
    Vector,
    compute_sizes,
    find_max,
    make_read_only,
)
from widemargin.runtime.costs import SECONDS_PER_VALUE
from widemargin.runtime.jit import jit_inline, jit_no_refcount, jit_reassociate
from widemargin.runtime.parallel import ThreadPool, map_slices

Hashes = NDArray[np.uint64]
# Multipliers must be odd to be invertible.
_SALT_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MIX_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_HALF_BITS = np.uint64(32)


class Entries(NamedTuple):
    """Row i is `values[offsets[i] : offsets[i + 1]]`, as in CSR. Dense rows have no `columns`.

    Compiled loops take the three as arguments, so that Numba drops the branch that does not apply.
    """

    values: Floats
    offsets: Indices
    columns: Indices | None

    @classmethod
    def from_matrix(cls, X: FeatureMatrix) -> Self:
        if isinstance(X, np.ndarray):
            return cls(make_read_only(X.ravel()), np.arange(0, X.size + 1, X.shape[1]), None)
        # SciPy's usual index type, so the indices are seldom copied.
        columns = np.ascontiguousarray(X.indices, np.int32 if X.shape[1] < 2**31 else np.int64)
        values = np.ascontiguousarray(X.data)
        return cls(make_read_only(values), X.indptr.astype(np.intp), make_read_only(columns))


class DuplicateGroups(NamedTuple):
    """Unique row k represents the rows `row_indices[offsets[k] : offsets[k + 1]]`."""

    row_indices: Indices
    offsets: Indices

    @classmethod
    def from_unmerged_rows(cls, rows: Indices) -> Self:
        """Put each row in a separate group."""
        return cls(rows, np.arange(len(rows) + 1))

    @property
    def unique_rows(self) -> Indices:
        is_unmerged = len(self.row_indices) == len(self.offsets) - 1
        return self.row_indices if is_unmerged else self.row_indices[self.offsets[:-1]]

    def sum_weights(self, weights: Vector) -> Vector:
        """Return each group's total weight."""
        grouped = weights[self.row_indices]
        is_unmerged = len(grouped) == len(self.offsets) - 1
        return grouped if is_unmerged else np.add.reduceat(grouped, self.offsets[:-1])

    def compute_inverse_indices(self, row_count: int) -> Indices:
        """Return each row's group index, or -1 for a row that is in no group."""
        group_sizes = compute_sizes(self.offsets)
        inverse = np.full(row_count, -1)
        inverse[self.row_indices] = np.arange(len(group_sizes)).repeat(group_sizes)
        return inverse


def compute_variance(
    X: FeatureMatrix, rows: Indices, weights: Vector, thread_pool: ThreadPool | None = None
) -> float:
    """Return the variance of all entries of `X[rows]`, zeros included, with weighted rows."""
    values, offsets, _ = Entries.from_matrix(X)
    # Moments are taken about a value from the data, so a large common offset does not cancel.
    start, stop = offsets[rows[0] :][:2].tolist()
    pivot = values.item(start) if stop - start == X.shape[1] else 0.0
    moments = map_slices(
        thread_pool or ThreadPool(),
        len(rows),
        len(values) * SECONDS_PER_VALUE,
        lambda chunk: _sum_moments(values, offsets, X.shape[1], rows[chunk], weights[chunk], pivot),
    )
    total_weight, total, squares = map(sum, zip(*moments, strict=True))
    mean = total / total_weight  # Python floats, whose products overflow without a warning
    return max(squares / total_weight - mean * mean, 0.0)


def find_duplicates(
    X: FeatureMatrix,
    y: Vector,
    rows: Indices,
    by_class: bool = False,
    thread_pool: ThreadPool | None = None,
) -> DuplicateGroups:
    """Group those of `rows` that are equal in both X and y.

    Groups are ordered by a hash of their contents. That shuffles sorted data, and gives the same
    order however the caller ordered, repeated or stored the rows. With `by_class`, y holds class
    indices, which are the primary sort key and do not affect the order within a class.
    """
    entries = Entries.from_matrix(X)
    row_bits = len(y).bit_length()
    class_bits = (int(find_max(y)).bit_length() or 1) if by_class and len(y) else 0
    # Sorting keys that embed the row index is stable, and several times faster than an argsort.
    keys = hash_rows(entries, y, rows, class_bits, row_bits, thread_pool)
    keys.sort()
    rows = keys.view(np.intp) & (2**row_bits - 1)
    hashes = keys >> np.uint64(row_bits)
    if not np.count_nonzero(hashes[1:] == hashes[:-1]):
        return DuplicateGroups.from_unmerged_rows(rows)
    starts_group = np.ones(len(rows) + 1, np.bool_)
    _mark_group_starts(*entries, y, rows, hashes, starts_group)
    return DuplicateGroups(rows, starts_group.nonzero()[0])


def match_rows(
    X: FeatureMatrix, y: Vector, other_X: FeatureMatrix, other_y: Vector, other_rows: Indices
) -> Indices:
    """For each row of (X, y), return an index into `other_rows` with an equal hash, or -1."""
    hashes = hash_rows(Entries.from_matrix(X), y, np.arange(len(y)))
    other_hashes = hash_rows(Entries.from_matrix(other_X), other_y, other_rows)
    order = other_hashes.argsort()
    indices = order[other_hashes[order].searchsorted(hashes).clip(max=len(order) - 1)]
    return np.where(other_hashes[indices] == hashes, indices, -1)


def hash_rows(
    entries: Entries,
    y: Vector,
    rows: Indices,
    class_bits: int = 0,
    row_bits: int = 0,
    thread_pool: ThreadPool | None = None,
) -> Hashes:
    """Hash each row with its y. The top `class_bits` hold y, and the low `row_bits` its index."""
    out = np.empty(len(rows), np.uint64)
    targets = y.astype(np.uint64) if class_bits else (y + 0.0).view(np.uint64)
    map_slices(
        thread_pool or ThreadPool(),
        len(rows),
        len(entries.values) * SECONDS_PER_VALUE,
        lambda chunk: _hash_rows(*entries, targets, rows[chunk], class_bits, row_bits, out[chunk]),
    )
    return out


@jit_reassociate
def _sum_moments(
    values: Vector, offsets: Indices, row_size: int, rows: Indices, weights: Vector, pivot: float
) -> tuple[float, float, float]:
    """Return the weighted sums of 1, x - pivot and (x - pivot)^2 over all entries x."""
    total_weight = total = squares = 0.0
    for i in range(len(rows)):
        start, end = offsets[rows[i]], offsets[rows[i] + 1]
        row_total = -pivot * (row_size - (end - start))
        row_squares = -pivot * row_total
        for k in range(np.uintp(start), np.uintp(end)):
            row_total += values[k] - pivot
            row_squares += (values[k] - pivot) ** 2
        total_weight += weights[i]
        total += weights[i] * row_total
        squares += weights[i] * row_squares
    return total_weight * row_size, total, squares


@jit_inline
def _mix_bits(bits: np.uint64, salt: np.uint64) -> np.uint64:
    """Hash a float's bits. 0.0 and -0.0 give zero, so stored and implicit zeros are equal."""
    bits = bits if bits << np.uint64(1) else np.uint64(0)
    bits = (bits ^ bits >> _HALF_BITS) * (salt * _SALT_MULTIPLIER | np.uint64(1))
    bits = (bits ^ bits >> _HALF_BITS) * _MIX_MULTIPLIER
    return bits ^ bits >> _HALF_BITS


@jit_no_refcount
def _hash_rows(
    values: Floats,
    offsets: Indices,
    columns: Indices | None,
    y: Hashes,
    rows: Indices,
    class_bits: int,
    row_bits: int,
    out: Hashes,
) -> None:
    for i in range(len(rows)):
        row = rows[i]
        start = offsets[row]
        key = np.uint64(0)
        for k in range(offsets[row + 1] - start):
            column = k if columns is None else columns[np.uintp(start + k)]
            bits = np.float64(values[np.uintp(start + k)]).view(np.uint64)
            key += _mix_bits(bits, np.uint64(column + 2))
        if class_bits:
            key = y[row] << (64 - class_bits) | key >> class_bits
        else:
            key += _mix_bits(y[row], np.uint64(1))
        out[i] = key >> row_bits << row_bits | np.uint64(row & ((1 << row_bits) - 1))


@jit_no_refcount
def _mark_group_starts(
    values: Vector,
    offsets: Indices,
    columns: Indices | None,
    y: Vector,
    rows: Indices,
    hashes: Hashes,
    starts_group: Mask,
) -> None:
    """Clear `starts_group` where a row equals its predecessor. Equal hashes may be a collision."""
    for i in range(1, len(rows)):
        if hashes[i] == hashes[i - 1] and y[rows[i]] == y[rows[i - 1]]:
            start, previous_start = offsets[rows[i]], offsets[rows[i - 1]]
            nnz = offsets[rows[i] + 1] - start
            if nnz == offsets[rows[i - 1] + 1] - previous_start:
                differences = 0
                for k in range(nnz):
                    differences += values[start + k] != values[previous_start + k]
                    if columns is not None:
                        differences += columns[start + k] != columns[previous_start + k]
                starts_group[i] = differences > 0
