"""The operations that linear solvers need from a dense or sparse feature matrix X."""

from abc import ABC, abstractmethod
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from widemargin.data import feature_loops as loops
from widemargin.data.feature_loops import Columns, SparseEntries
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Indices,
    Matrix,
    Vector,
    compute_offsets,
    make_read_only,
)
from widemargin.runtime.costs import (
    MAX_SLICE_SECONDS,
    SECONDS_PER_FLOP,
    SECONDS_PER_SCATTER,
    SECONDS_PER_VALUE,
)
from widemargin.runtime.parallel import ThreadPool, map_slices

_SECONDS_PER_SPARSE_ROW = 10e-9  # a mispredicted loop exit
_OFFSET_SAMPLE_ROWS = 256
_MAX_UNSAMPLED_VALUES = 2**15  # two passes over them cost less than drawing a sample
# Converting dense X to CSR speeds up products only within these limits.
_MAX_COMPRESSED_DENSITY = 0.3
_MIN_COMPRESSED_COLUMNS = 65
_MIN_COMPRESSED_VALUES = 2**18
_MIN_DROPPED_COLUMNS = 4096  # with fewer, finding the empty columns costs more than keeping them


class Features(ABC):
    """A feature matrix. `entries` has the layout that `feature_loops` describes."""

    matrix: FeatureMatrix

    def __init__(
        self, values: Vector, offsets: Indices, columns: Columns | None, feature_count: int
    ) -> None:
        self.shape = len(offsets) - 1, feature_count
        self.nnz = int(offsets[-1])
        self.entries = make_read_only(values), offsets, columns

    @abstractmethod
    def take(self, rows: Indices) -> "Features":
        """Return X[rows]."""

    @abstractmethod
    def take_columns(self, columns: Indices) -> "Features":
        """Return X[:, columns] for ascending `columns`."""

    @abstractmethod
    def transpose(self) -> "Features":
        """Return X'."""

    @property
    @abstractmethod
    def normal_seconds_per_row(self) -> float:
        """The estimated cost of one row in `compute_normal_matrix`."""

    @property
    @abstractmethod
    def gram_seconds_per_value(self) -> float:
        """The estimated cost of one value of `compute_row_gram`."""

    @abstractmethod
    def _multiply_rows(self, right: Self, out: Matrix) -> None: ...

    @abstractmethod
    def _subtract_row(self, row: Vector) -> FeatureMatrix: ...

    def multiply(self, w: Vector, thread_pool: ThreadPool) -> Vector:
        """Return X @ w."""
        values, offsets, columns = self.entries
        w = np.ascontiguousarray(w, np.float64)
        out = np.empty(self.shape[0])

        def compute_slice(rows: slice) -> None:
            loops.multiply_rows(values, offsets[rows.start :], columns, w, out[rows])

        seconds = self.nnz * SECONDS_PER_VALUE
        seconds += 0.0 if columns is None else len(out) * _SECONDS_PER_SPARSE_ROW
        map_slices(thread_pool, len(out), seconds, compute_slice)
        return out

    def multiply_transposed(self, v: Vector, thread_pool: ThreadPool) -> Vector:
        """Return X' v. Its cost follows the number of nonzeros in v."""
        values, offsets, columns = self.entries
        v = np.ascontiguousarray(v, np.float64)

        def sum_slice(rows: slice) -> Vector:
            total = np.zeros(self.shape[1])
            loops.add_rows(values, offsets[rows.start :], columns, v[rows], total)
            return total

        seconds = self.nnz * SECONDS_PER_VALUE
        overhead = self.shape[1] * SECONDS_PER_SCATTER
        return reduce(np.add, map_slices(thread_pool, len(v), seconds, sum_slice, overhead))

    def compute_normal_matrix(
        self, rows: Indices, weights: Vector, thread_pool: ThreadPool
    ) -> Matrix:
        """Return Z' diag(weights) Z, where Z is `X[rows]` with a last column of ones."""
        seconds = len(rows) * self.normal_seconds_per_row
        half = len(rows) // 2
        if seconds > 16 * MAX_SLICE_SECONDS and half:  # limits the partial sums held in memory
            first = self.compute_normal_matrix(rows[:half], weights[:half], thread_pool)
            return first + self.compute_normal_matrix(rows[half:], weights[half:], thread_pool)

        def sum_slice(row_slice: slice) -> Matrix:
            total = np.zeros((self.shape[1] + 1,) * 2)
            loops.add_outer_products(*self.entries, rows[row_slice], weights[row_slice], total)
            return total

        overhead = self.shape[1] ** 2 * 2 * SECONDS_PER_SCATTER
        matrix = reduce(np.add, map_slices(thread_pool, len(rows), seconds, sum_slice, overhead))
        loops.mirror_upper_triangle(matrix)
        return matrix

    def compute_column_squares(self, weights: Vector) -> Vector:
        """Return the diagonal of X' diag(weights) X."""
        total = np.zeros(self.shape[1])
        loops.add_squares(*self.entries, weights, total)
        return total

    def compute_row_gram(self, rows: Indices, columns: Indices, thread_pool: ThreadPool) -> Matrix:
        """Return the block `[rows, columns]` of X X'."""
        gram = np.empty((len(rows), len(columns)))
        right = self.take(columns)

        def compute_slice(row_slice: slice) -> None:
            self.take(rows[row_slice])._multiply_rows(right, gram[row_slice])

        seconds = gram.size * self.gram_seconds_per_value
        map_slices(thread_pool, len(rows), seconds, compute_slice, right.nnz * SECONDS_PER_VALUE)
        return gram

    def center_columns(self) -> tuple["Features", Vector]:
        """Return X - center and the center, which is that of `find_column_offsets`."""
        return self._centered or (self, np.zeros(self.shape[1]))

    @cached_property
    def _centered(self) -> "tuple[Features, Vector] | None":
        """Cached for all problems on X. None for a zero center, to avoid a reference cycle."""
        center = self.find_column_offsets()
        return (self.subtract_center(center), center) if np.count_nonzero(center) else None

    def subtract_center(self, center: Vector) -> "Features":
        """Return X - center."""
        return create_features(self._subtract_row(center)) if center.any() else self

    def find_column_offsets(self) -> Vector:
        """Return each column's mean if it exceeds 10 standard deviations, and otherwise zero.

        Such a column is nearly dense already, so centering it keeps a sparse X sparse.
        """
        row_count = self.shape[0]
        is_small = row_count <= _OFFSET_SAMPLE_ROWS or self.nnz <= _MAX_UNSAMPLED_VALUES
        sample_size = row_count if is_small else _OFFSET_SAMPLE_ROWS
        sample = self if is_small else self.take(sample_evenly(row_count, sample_size))
        weights = np.full(sample_size, 1 / max(sample_size, 1))
        means = sample.multiply_transposed(weights, ThreadPool())
        return np.where(means**2 > 0.99 * sample.compute_column_squares(weights), means, 0.0)


class DenseFeatures(Features):
    def __init__(self, X: Matrix) -> None:
        self.matrix = X = np.ascontiguousarray(X)
        super().__init__(X.ravel(), np.arange(len(X) + 1) * X.shape[1], None, X.shape[1])

    def take(self, rows: Indices) -> "DenseFeatures":
        return DenseFeatures(self.matrix.take(rows, axis=0))

    def take_columns(self, columns: Indices) -> "DenseFeatures":
        takes_all = len(columns) == self.shape[1]
        return self if takes_all else DenseFeatures(self.matrix.take(columns, axis=1))

    def transpose(self) -> "DenseFeatures":
        return DenseFeatures(self.matrix.T)

    @property
    def normal_seconds_per_row(self) -> float:
        return (self.shape[1] + 8) * (self.shape[1] * SECONDS_PER_FLOP + SECONDS_PER_SCATTER)

    @property
    def gram_seconds_per_value(self) -> float:
        return 2 * self.shape[1] * SECONDS_PER_FLOP

    def _multiply_rows(self, right: Self, out: Matrix) -> None:
        np.matmul(self.matrix, right.matrix.T, out)

    def _subtract_row(self, row: Vector) -> FeatureMatrix:
        return self.matrix - row


class SparseFeatures(Features):
    """CSR storage. SciPy's indexing and transposition would slow small fits by 20 to 30%."""

    entries: SparseEntries

    def __init__(
        self, values: Vector, offsets: Indices, columns: NDArray[Any], feature_count: int
    ) -> None:
        if feature_count > 2**32:
            raise ValueError(
                f"X has {feature_count:,} columns, over the limit of 2**32. Use fewer columns."
            )
        columns = columns if columns.itemsize == 4 else columns.astype(np.uint32)
        columns = make_read_only(np.ascontiguousarray(columns).view(np.uint32))
        values = np.ascontiguousarray(values)
        super().__init__(values, offsets.astype(np.intp), columns, feature_count)

    @cached_property
    def matrix(self) -> FeatureMatrix:
        """Built lazily, because SciPy's constructor takes longer than a small product."""
        values, offsets, columns = self.entries
        indices = columns.view(np.int32) if self.shape[1] <= 2**31 else columns
        return sp.csr_array((values, indices, offsets), self.shape)

    def take(self, rows: Indices) -> "SparseFeatures":
        old_offsets = self.entries[1]
        offsets = compute_offsets(old_offsets[1:][rows] - old_offsets[rows])
        values, columns = np.empty(offsets[-1]), np.empty(offsets[-1], np.uint32)
        loops.copy_rows(self.entries, rows, values, columns)
        return SparseFeatures(values, offsets, columns, self.shape[1])

    def take_columns(self, columns: Indices) -> "SparseFeatures":
        new_indices = np.full(self.shape[1], -1)
        new_indices[columns] = np.arange(len(columns))
        values, offsets, indices = out = self._allocate_entries(self.shape[0])
        loops.remap_columns(self.entries, new_indices, out)
        return SparseFeatures(values[: offsets[-1]], offsets, indices[: offsets[-1]], len(columns))

    def transpose(self) -> "SparseFeatures":
        out = self._allocate_entries(self.shape[1])
        loops.transpose(self.entries, out)
        return SparseFeatures(*out, self.shape[0])

    @property
    def normal_seconds_per_row(self) -> float:
        return (self.nnz / max(self.shape[0], 1) + 2) ** 2 / 4 * SECONDS_PER_SCATTER

    @property
    def gram_seconds_per_value(self) -> float:
        return (10 + self.nnz / max(self.shape[0], 1) / 4) * SECONDS_PER_SCATTER

    def _allocate_entries(self, row_count: int) -> SparseEntries:
        return np.empty(self.nnz), np.zeros(row_count + 1, np.intp), np.empty(self.nnz, np.uint32)

    def _multiply_rows(self, right: Self, out: Matrix) -> None:
        loops.multiply_sparse_pair(self.entries, right.transpose().entries, out)

    def _subtract_row(self, row: Vector) -> FeatureMatrix:
        repeated = sp.csr_array(np.ones((self.shape[0], 1))) @ sp.csr_array(row[None])
        return (self.matrix - repeated).sorted_indices()


def create_features(X: FeatureMatrix) -> Features:
    if isinstance(X, np.ndarray):
        return DenseFeatures(X)
    return SparseFeatures(X.data, X.indptr, X.indices, X.shape[1])


def sample_evenly(row_count: int, sample_size: int) -> Indices:
    """Return one index from each of `sample_size` equal strata of `range(row_count)`.

    Positions within the strata follow the golden-ratio sequence, so periodic data do not alias.
    """
    positions = np.arange(sample_size) * 0.6180339887498949
    positions -= np.floor(positions)
    edges = np.arange(sample_size + 1) * row_count // sample_size
    return edges[:-1] + (positions * (edges[1:] - edges[:-1])).astype(np.intp)


def compress_if_sparse(X: Features, thread_pool: ThreadPool) -> Features:
    """Convert a dense X that is mostly zeros, such as images, to sparse storage."""
    row_count, feature_count = X.shape
    is_small = feature_count < _MIN_COMPRESSED_COLUMNS or X.nnz < _MIN_COMPRESSED_VALUES
    if isinstance(X, SparseFeatures) or is_small:
        return X
    dense = X.entries[0].reshape(X.shape)
    sample = dense[sample_evenly(row_count, min(row_count, 64))]
    if np.count_nonzero(sample) > _MAX_COMPRESSED_DENSITY * sample.size:
        return X

    def count_slice(rows: slice) -> None:
        loops.count_nonzeros(dense[rows], row_nnz[rows])

    def pack_slice(rows: slice) -> None:
        loops.pack_nonzeros(dense[rows], offsets[rows.start :], values, columns)

    row_nnz = np.empty(row_count, np.intp)
    map_slices(thread_pool, row_count, X.nnz * SECONDS_PER_SCATTER, count_slice)
    offsets = compute_offsets(row_nnz)
    values, columns = np.empty(offsets[-1]), np.empty(offsets[-1], np.uint32)
    map_slices(thread_pool, row_count, X.nnz * SECONDS_PER_SCATTER, pack_slice)
    return SparseFeatures(values, offsets, columns, feature_count)


def compact_columns(X: FeatureMatrix) -> tuple[FeatureMatrix, Indices | None]:
    """Return `X[:, used]` and the used columns, or (X, None) unless most of X's are empty.

    Memory is proportional to `X.nnz`, however many columns X has.
    """
    if isinstance(X, np.ndarray) or X.shape[1] < max(X.nnz / 4, _MIN_DROPPED_COLUMNS):
        return X, None
    if X.shape[1] > 16 * X.nnz:
        used, indices = np.unique(X.indices, return_inverse=True)
    else:  # a mask is several times faster than sorting
        is_used = np.zeros(X.shape[1], np.bool_)
        is_used[X.indices] = True
        used = is_used.nonzero()[0]
        if 2 * len(used) > X.shape[1]:
            return X, None
        new_indices = np.empty(X.shape[1], X.indices.dtype)
        new_indices[used] = np.arange(len(used))
        indices = new_indices[X.indices]
    used = used if len(used) else np.zeros(1, np.intp)  # the solvers need at least one column
    return sp.csr_array((X.data, indices, X.indptr), (X.shape[0], len(used))), used


def expand_columns(W: FeatureMatrix, used: Indices | None, feature_count: int) -> FeatureMatrix:
    """Invert `compact_columns`: move W's columns to `used`, in a CSR matrix."""
    if used is None:
        return W
    W = sp.csr_array(W)
    return sp.csr_array((W.data, used[W.indices], W.indptr), (W.shape[0], feature_count))
