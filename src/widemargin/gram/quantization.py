"""Rows rounded to int16, whose products take half the time of those in float32.

Each row is `step * q`, for an integer vector q whose norm is so small that, by Cauchy-Schwarz, no
dot product overflows int32. So the products are exact, and give the kernel on rows that have moved
by about `6e-6 * sqrt(nnz)` of their norm. That matrix is still positive semidefinite.
"""

from math import sqrt
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from widemargin.gram.preprocessing import SECONDS_PER_PREPROCESSED_VALUE, Operand, PreprocessedRows
from widemargin.runtime.arrays import Floats, Indices, Vector, compute_offsets
from widemargin.runtime.jit import jit_no_refcount, jit_reassociate
from widemargin.runtime.parallel import ThreadPool, map_slices
from widemargin.runtime.simd import HAS_FAST_PAIR_PRODUCTS

INTEGER_NORM = 46_000  # below sqrt(2 ** 31) by the most that rounding MAX_FEATURES entries adds
MAX_INT16 = 32_767
# Four standard deviations of a row's relative error in any one direction, if it is random.
RANDOM_ERROR = 4 / sqrt(12) / INTEGER_NORM
MIN_FEATURES, MAX_FEATURES = 128, 2**18  # with fewer, the products are a small part of the time
MIN_DENSITY = 0.125  # a sparse float32 term costs as much as eight int16 terms, or more
MAX_SPARSE_PAIR_DENSITY = 0.4  # a sparse pair costs about as much as two dense ones


def is_worth_quantizing(rows: PreprocessedRows, feature_count: int) -> bool:
    is_dense = len(rows.values) > MIN_DENSITY * feature_count * len(rows.norm_terms)
    return HAS_FAST_PAIR_PRODUCTS and is_dense and MIN_FEATURES <= feature_count <= MAX_FEATURES


class QuantizedRows(NamedTuple):
    """Float32 rows whose items hold the bits of two int16 each, and last the row's step.

    Rows such as images, in which most pairs of adjacent features are zero, are stored as CSR.
    """

    rows: PreprocessedRows
    relative_error: float  # the largest |x - step * q| / |x|

    @classmethod
    def from_operand(
        cls,
        operand: Operand,
        feature_count: int,
        is_distance: bool,
        thread_pool: ThreadPool,
        is_sparse: bool | None = None,
    ) -> Self:
        """`is_sparse` selects the layout, which by default depends on the density."""
        values, offsets, columns, norm_terms = operand.rows
        squared_norms = operand.squared_norms
        out = np.zeros((len(norm_terms), (feature_count + 1) // 2 + 1), np.float32)
        steps = np.zeros(len(out))
        squared_cosines = np.ones(len(out))
        pair_counts = np.empty(len(out), np.intp)

        def write_chunk(chunk: slice) -> None:
            outputs = out[chunk].view(np.int16), steps[chunk], squared_cosines[chunk]
            _round_rows(values, offsets[chunk.start :], columns, squared_norms[chunk], *outputs)
            pair_counts[chunk] = (out[chunk].view(np.int32) != 0).sum(axis=1, dtype=np.int32)

        map_slices(thread_pool, len(out), len(values) * SECONDS_PER_PREPROCESSED_VALUE, write_chunk)
        if is_distance:  # the rounded rows' norms make the error proportional to the distance
            norm_terms = norm_terms * squared_cosines
        with np.errstate(over="ignore"):  # the error bound then rules out float32
            out[:, -1] = steps
            norm_terms = norm_terms.astype(np.float32)
        if is_sparse is None:
            is_sparse = bool(pair_counts.sum() < MAX_SPARSE_PAIR_DENSITY * out.size)
        if is_sparse:
            entries = _convert_to_csr(out, compute_offsets(pair_counts + 1), thread_pool)
        else:
            entries = out.ravel(), np.arange(0, out.size + 1, out.shape[1]), None
        squared_sine = 1 - squared_cosines.min(initial=1) + feature_count * 2.0**-51
        return cls(PreprocessedRows(*entries, norm_terms), sqrt(squared_sine))


def _convert_to_csr(
    rows: Floats, offsets: Indices, thread_pool: ThreadPool
) -> tuple[Floats, Indices, Any]:
    """Keep each row's nonzero pairs and its step. `offsets` are those of the result."""
    values, columns = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.uint32)

    def write_chunk(chunk: slice) -> None:
        start = offsets[chunk.start]
        _copy_nonzeros(rows[chunk].view(np.int32), values[start:], columns[start:])

    map_slices(thread_pool, len(rows), rows.size * SECONDS_PER_PREPROCESSED_VALUE, write_chunk)
    return values.view(np.float32), offsets, columns


@jit_no_refcount
def _copy_nonzeros(
    rows: NDArray[np.int32], values: NDArray[np.int32], columns: NDArray[np.uint32]
) -> None:
    """Copy the nonzeros and each row's last item. The next item overwrites a copied zero."""
    position = np.uintp(0)
    for i in range(len(rows)):
        for column in range(rows.shape[1]):
            values[position] = rows[i, column]
            columns[position] = column
            position += np.uintp((rows[i, column] != 0) | (column == rows.shape[1] - 1))


@jit_reassociate
def _round_rows(
    values: Vector,
    offsets: Indices,
    columns: Any,
    squared_norms: Vector,
    out: NDArray[np.int16],
    steps: Vector,
    squared_cosines: Vector,
) -> None:
    """Write each row's q, the step that minimises |x - step * q|, and cos(x, q) ** 2."""
    for i in range(len(out)):
        if squared_norms[i] < 1e-200:  # the row is zero in float32
            continue
        start, size = np.uintp(offsets[i]), np.uintp(offsets[i + 1] - offsets[i])
        large_count = 0  # of entries that would overflow int16
        for k in range(size):
            large_count += 2 * values[start + k] * values[start + k] > squared_norms[i]
        norm = MAX_INT16 if large_count else INTEGER_NORM
        scale = norm / sqrt(squared_norms[i])
        for k in range(size):
            column = k if columns is None else np.uintp(columns[start + k])
            out[i, column] = np.rint(scale * values[start + k])
        dot = integer_norm = 0.0
        for k in range(size):
            integer = np.rint(scale * values[start + k])
            dot += integer * values[start + k]
            integer_norm += integer * integer
        steps[i] = dot / integer_norm
        squared_cosines[i] = steps[i] * dot / squared_norms[i]
