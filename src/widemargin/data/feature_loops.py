"""Compiled loops for `features`.

Row i is `values[offsets[i] : offsets[i + 1]]`, as in CSR. For dense rows `columns` is None, and
Numba removes the branch that does not apply. Indices are unsigned, which avoids wraparound checks.
"""

from math import sqrt

import numpy as np
from numpy.typing import NDArray

from widemargin.data.blas import LOWER, NO_TRANSPOSE, TRANSPOSE, dgemv, dsyrk
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.runtime.jit import jit, jit_no_refcount

Columns = NDArray[np.uint32]
SparseEntries = tuple[Vector, Indices, Columns]
_ONE = np.uintp(1)
_BLOCK_ROWS = 256


@jit_no_refcount
def multiply_rows(
    values: Vector, offsets: Indices, columns: Columns | None, w: Vector, out: Vector
) -> None:
    """Compute out = X @ w, for a contiguous w."""
    if columns is None:
        for i in range(len(out)):
            out[i] = 0.0
        rows = values[offsets[0] :]
        dgemv(TRANSPOSE, len(w), len(out), 1.0, rows, len(w) or 1, w, 1, 1.0, out, 1)
        return
    for i in range(len(out)):
        even = odd = 0.0  # two scalar sums are faster than SIMD gathers
        k, end = np.uintp(offsets[i]), np.uintp(offsets[i + 1])
        while k + _ONE < end:
            even += values[k] * w[columns[k]]
            odd += values[k + _ONE] * w[columns[k + _ONE]]
            k += _ONE + _ONE
        out[i] = even + odd + (values[k] * w[columns[k]] if k < end else 0.0)


@jit
def copy_rows(entries: SparseEntries, rows: Indices, out: Vector, out_columns: Columns) -> None:
    """Write the values and column indices of X[rows]."""
    values, offsets, columns = entries
    position = np.uintp(0)
    for row in rows:
        for k in range(np.uintp(offsets[row]), np.uintp(offsets[row + 1])):
            out[position] = values[k]
            out_columns[position] = columns[k]
            position += _ONE


@jit
def add_rows(
    values: Vector, offsets: Indices, columns: Columns | None, v: Vector, total: Vector
) -> None:
    """Compute total += X' v for a contiguous v, skipping the rows where it is zero."""
    nonzero_rows = np.empty(_BLOCK_ROWS, np.uintp)
    for block in range(0, len(v), _BLOCK_ROWS):
        nonzero_count = np.uintp(0)
        for i in range(np.uintp(block), np.uintp(min(block + _BLOCK_ROWS, len(v)))):
            nonzero_rows[nonzero_count] = i  # branch-free, because v's pattern is unpredictable
            nonzero_count += np.uintp(v[i] != 0)
        row_count = min(_BLOCK_ROWS, len(v) - block)
        size = len(total)
        if columns is None and size and 2 * np.intp(nonzero_count) > row_count:
            rows = values[offsets[block] :]
            dgemv(NO_TRANSPOSE, size, row_count, 1.0, rows, size, v[block:], 1, 1.0, total, 1)
            continue
        for position in range(nonzero_count):
            row = nonzero_rows[position]
            start = np.uintp(offsets[row])
            factor = v[row]
            for k in range(np.uintp(offsets[row + _ONE]) - start):
                column = k if columns is None else columns[start + k]
                total[column] += factor * values[start + k]


@jit
def add_rows_compensated(
    values: Vector, offsets: Indices, columns: Columns | None, v: Vector, total: Matrix
) -> None:
    """Add X' v to total[0] + total[1], with about 24 more bits than float64 has.

    The product of two float32 leading parts is exact, and Knuth's two-sum recovers the rounding
    error of adding it. `total[1]` collects that error and the products of the trailing parts.
    """
    for i in v.nonzero()[0]:
        factor_high = np.float64(np.float32(v[i]))
        for k in range(offsets[i], offsets[i + 1]):
            column = k - offsets[i] if columns is None else np.intp(columns[k])
            value_high = np.float64(np.float32(values[k]))
            term = factor_high * value_high
            previous = total[0, column]
            total[0, column] += term
            added = total[0, column] - previous
            error = (previous - (total[0, column] - added)) + (term - added)
            error += factor_high * (values[k] - value_high) + (v[i] - factor_high) * values[k]
            total[1, column] += error


@jit
def add_squares(
    values: Vector, offsets: Indices, columns: Columns | None, v: Vector, total: Vector
) -> None:
    """Compute total += (X ** 2)' v."""
    for i in range(len(v)):
        factor = v[i]
        if factor != 0:
            start = np.uintp(offsets[i])
            for k in range(np.uintp(offsets[i + 1] - offsets[i])):
                column = k if columns is None else columns[start + k]
                total[column] += factor * values[start + k] ** 2


@jit
def add_outer_products(
    values: Vector,
    offsets: Indices,
    columns: Columns | None,
    rows: Indices,
    weights: Vector,
    out: Matrix,
) -> None:
    """Add Z' diag(weights) Z to the upper triangle of `out`, for Z = [X[rows], 1]."""
    size = len(out)
    if columns is None:
        block_rows = max(2**15 // size, 2 * min(size, 512))  # fits the cache, and suits BLAS
        scaled = np.empty(min(block_rows, len(rows)) * size)
        for block in range(0, len(rows), block_rows):
            count = min(block_rows, len(rows) - block)
            added = subtracted = 0  # the rows of negative weight fill `scaled` from its end
            for i in range(block, block + count):
                is_added = weights[i] >= 0
                position = np.uintp((added if is_added else count - 1 - subtracted) * size)
                added += is_added
                subtracted += not is_added
                start = np.uintp(offsets[rows[i]])
                root = sqrt(abs(weights[i]))
                for j in range(np.uintp(size - 1)):
                    scaled[position + j] = root * values[start + j]
                scaled[position + np.uintp(size - 1)] = root
            remainder = scaled[added * size :]
            dsyrk(LOWER, NO_TRANSPOSE, size, added, 1.0, scaled, size, 1.0, out, size)
            dsyrk(LOWER, NO_TRANSPOSE, size, subtracted, -1.0, remainder, size, 1.0, out, size)
        return
    last = np.uintp(size - 1)
    for i in range(len(rows)):
        row = np.uintp(rows[i])
        weight = weights[i]
        k, end = np.uintp(offsets[row]), np.uintp(offsets[row + _ONE])
        while k < end:  # unrolled by two, which halves the reads of the later entries
            first_column = columns[k]
            first_value = weight * values[k]
            out[first_column, first_column] += first_value * values[k]
            out[first_column, last] += first_value
            k += _ONE
            if k < end:
                second_column = columns[k]
                second_value = weight * values[k]
                out[second_column, last] += second_value
                for later in range(k, end):
                    column, value = columns[later], values[later]
                    out[first_column, column] += first_value * value
                    out[second_column, column] += second_value * value
                k += _ONE
        out[last, last] += weight


@jit_no_refcount
def mirror_upper_triangle(matrix: Matrix) -> None:
    for row in range(len(matrix)):
        for column in range(row):
            matrix[row, column] = matrix[column, row]


@jit
def multiply_sparse_pair(left: SparseEntries, right: SparseEntries, out: Matrix) -> None:
    """Compute the dense product out = left @ right."""
    values, offsets, columns = left
    right_values, right_offsets, right_columns = right
    for row in range(len(out)):
        out[row] = 0
        for k in range(np.uintp(offsets[row]), np.uintp(offsets[row + 1])):
            inner = columns[k]
            for j in range(np.uintp(right_offsets[inner]), np.uintp(right_offsets[inner + _ONE])):
                out[row, right_columns[j]] += values[k] * right_values[j]


@jit
def transpose(entries: SparseEntries, out: SparseEntries) -> None:
    """Write X' to `out`, whose offsets must be zeros."""
    values, offsets, columns = entries
    out_values, out_offsets, out_columns = out
    for k in range(offsets[-1]):
        out_offsets[columns[k]] += 1
    for column in range(1, len(out_offsets)):
        out_offsets[column] += out_offsets[column - 1]
    for row in range(len(offsets) - 2, -1, -1):  # each output row is filled from its end
        for k in range(np.uintp(offsets[row]), np.uintp(offsets[row + 1])):
            out_offsets[columns[k]] -= 1
            position = np.uintp(out_offsets[columns[k]])
            out_values[position] = values[k]
            out_columns[position] = row


@jit
def remap_columns(entries: SparseEntries, new_indices: Indices, out: SparseEntries) -> None:
    """Move column j to `new_indices[j]`, and drop it if that is negative."""
    values, offsets, columns = entries
    out_values, out_offsets, out_columns = out
    position = np.uintp(0)
    for row in range(len(offsets) - 1):
        for k in range(np.uintp(offsets[row]), np.uintp(offsets[row + 1])):
            new_index = new_indices[columns[k]]
            out_values[position] = values[k]
            out_columns[position] = new_index
            position += np.uintp(new_index >= 0)  # branch-free
        out_offsets[row + 1] = position


@jit
def count_nonzeros(X: Matrix, counts: Indices) -> None:
    """Write the number of nonzeros in each row of dense X."""
    for row in range(len(X)):
        nnz = 0
        for column in range(X.shape[1]):
            nnz += X[row, column] != 0
        counts[row] = nnz


@jit
def pack_nonzeros(X: Matrix, offsets: Indices, values: Vector, columns: Columns) -> None:
    """Write the CSR values and column indices of dense X, whose row offsets are given."""
    nonzero_columns = np.empty(X.shape[1] + 1, np.uint32)
    for row in range(len(X)):
        nnz = np.uintp(0)
        for column in range(X.shape[1]):
            nonzero_columns[nnz] = column  # branch-free
            nnz += np.uintp(X[row, column] != 0)
        start = np.uintp(offsets[row])
        for k in range(nnz):
            values[start + k] = X[row, nonzero_columns[k]]
            columns[start + k] = nonzero_columns[k]
