"""Centring and scaling of rows, so that each metric is a sum over features plus two norm terms.

For a distance, a row's norm term is minus its distance from the centre, so a feature that is zero
in both rows contributes nothing. Minus half the squared distance is then
`x.z + norm_term(x) + norm_term(z)`.
"""

from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from threading import Lock
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from widemargin.data.rows import Entries
from widemargin.kernels.expressions import MetricType
from widemargin.kernels.inputs import expand_row_indices, make_overflow_error, select_sparse_columns
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Floats,
    Indices,
    Matrix,
    Precision,
    Vector,
    compute_offsets,
    compute_sizes,
    concatenate_ranges,
    find_max,
)
from widemargin.runtime.jit import jit_no_refcount, jit_reassociate
from widemargin.runtime.parallel import ThreadPool, map_slices

SAMPLE_ROW_COUNT = 31  # enough to estimate the medians and the density
MAX_SPARSE_DENSITY = 0.25  # a sparse entry costs three to five dense ones
MIN_SPARSE_FEATURES = 32  # with fewer, the elementwise function costs more than the products
MAX_FILL_IN_FRACTION = 0.125  # of a sparse column; one with more zeros has no large offset
MAX_MAGNITUDE = 1e300  # of a squared norm or a kernel value, so that their sums cannot overflow
SECONDS_PER_PREPROCESSED_VALUE = 1e-9

CENTERED_METRICS = (MetricType.SQUARED_DISTANCE, MetricType.MANHATTAN)
L1_NORM_METRICS = (MetricType.MANHATTAN, MetricType.CHI_SQUARED)


class PreprocessedRows(NamedTuple):
    """Rows in CSR layout, with a norm term each. Dense rows have no `columns`."""

    values: Floats
    offsets: Indices
    columns: Any  # uint32, or None
    norm_terms: Floats


@dataclass
class Operand:
    """The rows or the columns of a Gram matrix. A float32 copy is made on demand."""

    rows: PreprocessedRows  # in float64
    squared_norms: Vector
    max_squared_norm: float
    _float32_rows: PreprocessedRows | None = field(default=None, init=False)
    _lock: Lock = field(default_factory=Lock, init=False)

    def get_rows(self, precision: Precision) -> PreprocessedRows:
        if precision is np.float64:
            return self.rows
        with self._lock:  # otherwise each thread would make a copy
            if self._float32_rows is None:
                with np.errstate(over="ignore"):  # `estimate_roundoff` then rules out float32
                    self._float32_rows = self.rows._replace(
                        values=self.rows.values.astype(precision),
                        norm_terms=self.rows.norm_terms.astype(precision),
                    )
        return self._float32_rows

    @cached_property
    def max_row_nnz(self) -> int:
        sizes = compute_sizes(self.rows.offsets)
        return int(find_max(sizes)) if len(sizes) else 0


@dataclass(frozen=True)
class RowPreprocessor:
    """The transform `scale * (x - center)` for one metric, and the layout of its output.

    Distances are invariant to `center`, and subtracting it prevents cancellation on columns with a
    large offset. It is the column's median, or zero where that would fill in a sparse column.
    """

    metric_type: MetricType
    scale: float
    shift: float  # a constant added to each dot product
    center: Vector
    used_columns: Indices | None  # set if most columns of a sparse matrix are empty
    mean_row_nnz: float  # of the output
    is_sparse: bool

    @classmethod
    def fit(
        cls,
        X: FeatureMatrix,
        row_indices: Indices,
        metric_type: MetricType,
        scale: float = 1.0,
        shift: float = 0.0,
    ) -> Self:
        """Estimate the centre and the density from a sample of `X[row_indices]`."""
        sample_indices = row_indices[:: len(row_indices) // SAMPLE_ROW_COUNT + 1]
        used_columns = None
        if isinstance(X, np.ndarray):
            sample = X.take(sample_indices, axis=0)
            dense_columns = slice(None)
            other_nnz = 0
        else:
            if X.shape[1] > max(X.nnz, MIN_SPARSE_FEATURES):
                used_columns = np.unique(X.indices)
                X = _compress_columns(X, used_columns, metric_type)
            sample, dense_columns, other_nnz = _sample_dense_columns(X, sample_indices)
        center = np.zeros(X.shape[1])
        sample_count = max(len(sample), 1)
        if metric_type in CENTERED_METRICS and len(sample):
            sample.sort(axis=0)
            center[dense_columns] = sample[sample_count // 2]
        is_nonzero = sample != center[dense_columns]
        mean_row_nnz = (np.count_nonzero(is_nonzero) + other_nnz) / sample_count
        # A median of nonzeros has filled in at most half of its column.
        if is_sparse := prefers_sparse_layout(mean_row_nnz / 2, len(center)):
            fill_in = is_nonzero.sum(axis=0) - (sample != 0).sum(axis=0)
            is_uncentered = fill_in > MAX_FILL_IN_FRACTION * sample_count
            sparse_nnz = mean_row_nnz - fill_in @ is_uncentered / sample_count
            if is_sparse := prefers_sparse_layout(sparse_nnz, len(center)):
                center[dense_columns] *= ~is_uncentered
                mean_row_nnz = sparse_nnz
        return cls(metric_type, scale, shift, center, used_columns, mean_row_nnz, is_sparse)

    def select_columns(self, X: FeatureMatrix) -> FeatureMatrix:
        """Return X with the columns that `center` has."""
        if self.used_columns is None:
            return X
        return _compress_columns(sp.csr_array(X), self.used_columns, self.metric_type)

    def transform(
        self,
        X: FeatureMatrix,
        row_indices: Indices | None = None,
        thread_pool: ThreadPool | None = None,
    ) -> Operand:
        """Preprocess `X[row_indices]`, which defaults to all of `X`."""
        X = self.select_columns(X)
        row_indices = np.arange(X.shape[0]) if row_indices is None else row_indices
        row_count, feature_count = len(row_indices), len(self.center)
        entries = Entries.from_matrix(X)
        squared_norms, l1_norms = np.empty(row_count), np.empty(row_count)
        if self.is_sparse:
            centered_columns = self.center.nonzero()[0]
            sizes = entries.offsets[row_indices + 1] - entries.offsets[row_indices]
        else:
            dense: Matrix = np.empty((row_count, feature_count))
        csr_chunks = {}

        def write_chunk(chunk: slice) -> float:
            arguments = *entries, row_indices[chunk], self.center, self.scale
            norms = squared_norms[chunk], l1_norms[chunk]
            if not self.is_sparse:
                return _write_dense_rows(*arguments, dense[chunk], *norms)
            # The worst-case capacity is free: pages that are never written are never mapped.
            capacity = (sizes[chunk] + len(centered_columns)).sum() + 1
            offsets = np.zeros(len(sizes[chunk]) + 1, np.intp)
            values, columns = np.empty(capacity), np.empty(capacity, np.uint32)
            max_norm = _write_sparse_rows(
                *arguments, centered_columns, values, offsets, columns, *norms
            )
            csr_chunks[chunk.start] = values[: offsets[-1]], offsets, columns[: offsets[-1]]
            return max_norm

        if thread_pool and thread_pool.thread_count > 1:
            seconds = len(entries.values) * SECONDS_PER_PREPROCESSED_VALUE
            max_squared_norm = max(map_slices(thread_pool, row_count, seconds, write_chunk))
        else:
            max_squared_norm = write_chunk(slice(0, row_count))
        if self.is_sparse:
            values, offsets, columns = stack_rows([csr_chunks[k] for k in sorted(csr_chunks)])
        else:
            values = dense.reshape(-1)
            columns = None
            offsets = np.arange(0, dense.size + 1, feature_count)
        if max_squared_norm > MAX_MAGNITUDE:
            raise make_overflow_error()
        if self.metric_type == MetricType.DOT:
            norm_terms = np.full(row_count, self.shift / 2)
        elif self.metric_type in L1_NORM_METRICS:
            norm_terms = -l1_norms
        else:
            norm_terms = squared_norms * -0.5
        rows = PreprocessedRows(values, offsets, columns, norm_terms)
        return Operand(rows, squared_norms, max_squared_norm)


def stack_rows(parts: list[tuple[Floats, Indices, Any]]) -> tuple[Floats, Indices, Any]:
    """Stack matrices vertically. Each is the values, offsets and columns of `PreprocessedRows`."""
    if len(parts) == 1:
        return parts[0]
    values, offsets, columns = zip(*parts, strict=True)
    return (
        np.concatenate(values),
        compute_offsets(np.concatenate(list(map(compute_sizes, offsets)))),
        None if columns[0] is None else np.concatenate(columns),
    )


def prefers_sparse_layout(mean_row_nnz: float, feature_count: int) -> bool:
    return bool(
        feature_count >= MIN_SPARSE_FEATURES and mean_row_nnz < MAX_SPARSE_DENSITY * feature_count
    )


def _sample_dense_columns(X: FeatureMatrix, sample_indices: Indices) -> tuple[Matrix, Any, int]:
    """Find the columns that are stored in half of the sampled rows, so may have a nonzero median.

    Returns the sample on those columns, their indices, and the sample's nnz in the other columns.
    """
    starts = X.indptr[sample_indices]
    sizes = X.indptr[sample_indices + 1] - starts
    positions = concatenate_ranges(starts, sizes)
    columns = X.indices[positions]
    is_dense = 2 * np.bincount(columns) >= max(len(sample_indices), 1)
    dense_columns, is_kept = is_dense.nonzero()[0], is_dense[columns]
    sample = np.zeros((len(sample_indices), len(dense_columns)))
    rows = np.arange(len(sample)).repeat(sizes)
    sample[rows[is_kept], dense_columns.searchsorted(columns[is_kept])] = X.data[positions[is_kept]]
    return sample, dense_columns, len(is_kept) - int(np.count_nonzero(is_kept))


def _compress_columns(X: FeatureMatrix, columns: Indices, metric_type: MetricType) -> FeatureMatrix:
    """Return `X[:, columns]`, plus a last column with the norm of each row's other entries."""
    is_dropped = ~np.isin(X.indices, columns)
    power = 1 if metric_type in L1_NORM_METRICS else 2
    rows = expand_row_indices(X.indptr)[is_dropped]
    with np.errstate(over="ignore"):
        norms = np.bincount(rows, abs(X.data[is_dropped]) ** power, X.shape[0]) ** (1 / power)
    return sp.hstack([select_sparse_columns(X, columns), sp.csr_array(norms[:, None])], "csr")


@jit_reassociate
def _write_dense_rows(
    values: Vector,
    offsets: Indices,
    columns: Indices | None,
    row_indices: Indices,
    center: Vector,
    scale: float,
    out: Matrix,
    squared_norms: Vector,
    l1_norms: Vector,
) -> float:
    """Write `scale * (x - center)` and its norms for each row. Return the largest squared norm."""
    max_norm = 0.0
    for i in range(len(row_indices)):
        start, stop = offsets[row_indices[i]], offsets[row_indices[i] + 1]
        if columns is not None:
            for column in range(len(center)):
                out[i, column] = 0.0
            for k in range(start, stop):
                out[i, columns[k]] = values[k]
        for column in range(len(center)):
            value = values[start + column] if columns is None else out[i, column]
            out[i, column] = scale * (value - center[column])
        norm = l1_norm = 0.0
        for column in range(len(center)):
            norm += out[i, column] * out[i, column]
            l1_norm += abs(out[i, column])
        squared_norms[i], l1_norms[i] = norm, l1_norm
        max_norm = max(max_norm, norm if norm == norm else inf)
    return max_norm


@jit_no_refcount
def _write_sparse_rows(
    values: Vector,
    offsets: Indices,
    columns: Indices | None,
    row_indices: Indices,
    center: Vector,
    scale: float,
    centered_columns: Indices,
    out_values: Vector,
    out_offsets: Indices,
    out_columns: Any,
    squared_norms: Vector,
    l1_norms: Vector,
) -> float:
    """Like `_write_dense_rows`, as CSR: merge each row's entries with the centre's nonzeros."""
    # Unsigned indices skip Numba's check for a negative index.
    feature_count, centered_count = np.uintp(len(center)), np.uintp(len(centered_columns))
    nnz = np.uintp(0)
    max_norm = 0.0
    for i in range(len(row_indices)):
        start, stop = np.uintp(offsets[row_indices[i]]), np.uintp(offsets[row_indices[i] + 1])
        if columns is None:
            for feature in range(feature_count):
                value = scale * (values[start + feature] - center[feature])
                out_values[nnz], out_columns[nnz] = value, feature
                nnz += np.uintp(value != 0)
        else:
            k = start
            c = np.uintp(0)
            while k < stop or c < centered_count:
                stored = np.uintp(columns[k]) if k < stop else feature_count
                centered = np.uintp(centered_columns[c]) if c < centered_count else feature_count
                column = min(stored, centered)
                value = scale * ((values[k] if stored == column else 0.0) - center[column])
                out_values[nnz], out_columns[nnz] = value, column
                nnz += np.uintp(value != 0)
                k += np.uintp(stored == column)
                c += np.uintp(centered == column)
        out_offsets[i + 1] = nnz
        norm = l1_norm = 0.0
        for position in range(np.uintp(out_offsets[i]), nnz):
            norm += out_values[position] * out_values[position]
            l1_norm += abs(out_values[position])
        squared_norms[i], l1_norms[i] = norm, l1_norm
        max_norm = max(max_norm, norm if norm == norm else inf)
    return max_norm
