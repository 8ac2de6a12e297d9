"""Products of X with several weight vectors at once, one in each SIMD lane.

A weight matrix is `[feature, vector]`, padded to whole registers, so one pass over a row of X
serves every class. The row functions also accept a single weight vector.
"""

from functools import reduce
from typing import Any

import numpy as np

from widemargin.data.feature_loops import Columns
from widemargin.data.features import Features
from widemargin.runtime.arrays import Floats, Indices, Matrix, Precision, Vector, allocate_aligned
from widemargin.runtime.costs import SECONDS_PER_SCATTER
from widemargin.runtime.jit import jit, jit_inline, jit_inline_no_refcount, jit_reassociate
from widemargin.runtime.parallel import ThreadPool, map_slices
from widemargin.runtime.simd import REGISTER_BYTES, broadcast, get_itemsize, load, prefetch, store

_MAX_CACHED_VALUES = 2**18  # a weight matrix up to this size needs no prefetching


def allocate_weight_matrix(row_count: int, vector_count: int, precision: Precision) -> Floats:
    """Return zeros whose rows are padded to whole registers and aligned to cache lines."""
    lane_count = REGISTER_BYTES // np.dtype(precision).itemsize
    padded_count = -(-vector_count // lane_count) * lane_count
    values = allocate_aligned(row_count * padded_count, precision, np.zeros)
    return values.reshape(row_count, padded_count)


def multiply_matrix(X: Features, W: Matrix, thread_pool: ThreadPool) -> Matrix:
    """Return X @ W."""
    values, offsets, columns = X.entries
    padded = _pad_columns(W)
    out = np.empty((X.shape[0], padded.shape[1]))

    def compute_slice(rows: slice) -> None:
        _score_rows(values, offsets[rows.start :], columns, padded, out[rows])

    map_slices(thread_pool, len(out), _estimate_seconds(X, padded), compute_slice)
    return out[:, : W.shape[1]]


def multiply_matrix_transposed(X: Features, V: Matrix, thread_pool: ThreadPool) -> Matrix:
    """Return X' V. Rows of X where V is all zero are not read."""
    values, offsets, columns = X.entries
    padded = _pad_columns(V)

    def sum_slice(rows: slice) -> Matrix:
        total = allocate_weight_matrix(X.shape[1], V.shape[1], np.float64)
        _add_rows(values, offsets[rows.start :], columns, padded[rows], total)
        return total

    overhead = 4 * X.shape[1] * padded.shape[1] * SECONDS_PER_SCATTER
    sums = map_slices(thread_pool, len(V), _estimate_seconds(X, padded), sum_slice, overhead)
    return reduce(np.add, sums)[:, : V.shape[1]]


def _pad_columns(vectors: Matrix) -> Matrix:
    padded = allocate_weight_matrix(len(vectors), vectors.shape[1], np.float64)
    padded[:, : vectors.shape[1]] = vectors
    return padded


def _estimate_seconds(X: Features, padded: Matrix) -> float:
    return X.nnz * SECONDS_PER_SCATTER * (padded.shape[1] * padded.itemsize // REGISTER_BYTES)


@jit_inline
def _get_column(columns: Any, start: np.uintp, k: Any) -> np.uintp:
    if columns is None:
        return k
    return np.uintp(columns[start + k])


@jit_reassociate
def _compute_dot(values: Vector, start: np.uintp, nnz: np.uintp, columns: Any, w: Floats) -> float:
    total = w.dtype.type(0)
    for k in range(nnz):
        total += values[start + k] * w[_get_column(columns, start, k)]
    return total


@jit_inline_no_refcount
def prefetch_row(values: Floats, offsets: Indices, columns: Columns | None, row: int) -> None:
    """Prefetch the start of X[row]. The hardware prefetcher then follows the rest."""
    for position in range(offsets[row], min(offsets[row + 1], offsets[row] + 512), 16):
        prefetch(values, position)
        if columns is not None:
            prefetch(columns, position)


@jit_inline_no_refcount
def prefetch_weights(offsets: Indices, columns: Columns | None, row: int, W: Floats) -> None:
    """Prefetch the rows of W that sparse X[row] multiplies."""
    if columns is not None and W.ndim == 2 and W.size > _MAX_CACHED_VALUES:
        for position in range(np.uintp(offsets[row]), np.uintp(offsets[row + 1])):
            start = np.intp(columns[position]) * W.shape[1]
            prefetch(W, start)
            if get_itemsize(W) == 8:
                prefetch(W, start + 8)


@jit_inline_no_refcount
def score_row(
    values: Vector, offsets: Indices, columns: Columns | None, row: int, W: Floats, out: Floats
) -> None:
    """Compute out = X[row] @ W."""
    start = np.uintp(offsets[row])
    nnz = np.uintp(offsets[row + 1] - offsets[row])
    if W.ndim == 1:
        out[0] = _compute_dot(values, start, nnz, columns, W)
        return
    stride = W.shape[1]
    one, two = np.uintp(1), np.uintp(2)
    for lane in range(0, stride, REGISTER_BYTES // get_itemsize(W)):
        even = odd = broadcast(load(out, lane), 0.0)  # two accumulators hide the FMA latency
        for pair in range(nnz // two):
            j, k = two * pair, two * pair + one
            even += values[start + j] * load(W, _get_offset(columns, start, j, stride) + lane)
            odd += values[start + k] * load(W, _get_offset(columns, start, k, stride) + lane)
        if nnz % two:
            k = nnz - one
            even += values[start + k] * load(W, _get_offset(columns, start, k, stride) + lane)
        store(out, lane, even + odd)


@jit_inline_no_refcount
def _get_offset(columns: Any, start: np.uintp, k: Any, stride: int) -> Any:
    """Return the flat index in W of the row that entry `start + k` of X multiplies."""
    return np.intp(_get_column(columns, start, k)) * stride


@jit_inline_no_refcount
def add_row(
    values: Vector, offsets: Indices, columns: Columns | None, row: int, factors: Floats, W: Floats
) -> None:
    """Compute W += outer(X[row], factors)."""
    start = np.uintp(offsets[row])
    nnz = np.uintp(offsets[row + 1] - offsets[row])
    if W.ndim == 1:
        factor = factors[0]
        for k in range(nnz):
            W[_get_column(columns, start, k)] += factor * values[start + k]
        return
    stride = W.shape[1]
    for lane in range(0, stride, REGISTER_BYTES // get_itemsize(W)):
        lane_factors = load(factors, lane)
        for k in range(nnz):
            position = _get_offset(columns, start, k, stride) + lane
            store(W, position, load(W, position) + values[start + k] * lane_factors)


@jit
def _score_rows(
    values: Vector, offsets: Indices, columns: Columns | None, W: Matrix, out: Matrix
) -> None:
    for row in range(len(out)):
        prefetch_weights(offsets, columns, min(row + 1, len(out) - 1), W)
        score_row(values, offsets, columns, row, W, out[row])


@jit
def _add_rows(
    values: Vector, offsets: Indices, columns: Columns | None, V: Matrix, total: Matrix
) -> None:
    for row in range(len(V)):
        has_nonzero = False
        for lane in range(V.shape[1]):
            has_nonzero |= V[row, lane] != 0
        if has_nonzero:
            prefetch_weights(offsets, columns, min(row + 1, len(V) - 1), total)
            add_row(values, offsets, columns, row, V[row], total)
