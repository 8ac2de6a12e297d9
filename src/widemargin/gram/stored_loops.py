"""Memory-bound loops over a stored Gram matrix. Products read whole cache lines."""

from typing import NamedTuple, Self

import numpy as np

from widemargin.gram.base import PADDING, RaggedIndices
from widemargin.gram.microkernels import TILE_COLUMNS
from widemargin.runtime.arrays import Floats, Indices, Matrix
from widemargin.runtime.jit import jit_inline, jit_no_refcount
from widemargin.runtime.simd import (
    CACHE_LINE_BYTES,
    get_itemsize,
    load_line,
    prefetch,
    store,
)

STRIP_LINES = 128  # cache lines of sums that stay in the L1 cache while every column is added
BATCH_COLUMNS = 4 * TILE_COLUMNS  # added four at a time, so with no more roundoff than a tile


class CacheLines(NamedTuple):
    """The cache lines of a stored column that contain each group's rows."""

    starts: RaggedIndices  # the first row of each line
    value_count: int  # in all the lines
    row_positions: Indices  # of each requested row among those values

    @classmethod
    def from_rows(cls, rows: RaggedIndices, matrix: Floats) -> Self:
        length = matrix.shape[1]
        line_size = CACHE_LINE_BYTES // matrix.itemsize
        starts = RaggedIndices(np.empty_like(rows.indices), np.zeros_like(rows.offsets))
        positions = np.empty_like(rows.indices)
        slots = np.zeros(length // line_size + 1, np.intp)
        _find_cache_lines(rows, length, line_size.bit_length() - 1, slots, starts, positions)
        return cls(starts, int(starts.offsets[-1]) * line_size, positions)


@jit_no_refcount
def _find_cache_lines(
    rows: RaggedIndices,
    length: int,
    line_bits: int,
    slots: Indices,
    starts: RaggedIndices,
    positions: Indices,
) -> None:
    """Fill `starts` and `positions`. Lines are in ascending order, for hardware prefetching."""
    line_size = 1 << line_bits
    line_count = 0
    for group in range(len(rows.offsets) - 1):
        entries = range(rows.offsets[group], rows.offsets[group + 1])
        marker = -1 - group
        for k in entries:
            slots[rows.indices[k] >> line_bits] = marker
        for line in range(len(slots)):
            if slots[line] == marker:
                slots[line] = line_count
                starts.indices[line_count] = min(line * line_size, length - line_size)
                line_count += 1
        for k in entries:
            slot = slots[rows.indices[k] >> line_bits]
            positions[k] = slot * line_size + rows.indices[k] - starts.indices[slot]
        starts.offsets[group + 1] = line_count


@jit_no_refcount
def sum_columns(
    matrix: Floats,
    line_starts: RaggedIndices,
    columns: RaggedIndices,
    chunk_index: int,
    chunk_count: int,
    weights: Floats,
    strip: Floats,
    sums: Matrix,
) -> None:
    """Add one chunk of `Gram.multiply` to `sums`, for every row in the cache lines."""
    line_size = CACHE_LINE_BYTES // get_itemsize(matrix)
    group_count = len(line_starts.offsets) - 1
    strip_index = -1
    for group in range(group_count):
        first_line = line_starts.offsets[group]
        line_count = line_starts.offsets[group + 1] - first_line
        stop = columns.offsets[group + 1]
        strip_count = -(-line_count // STRIP_LINES)
        if group_count < chunk_count:  # gives every chunk the same number of strips
            strip_count += -strip_count % chunk_count
        for s in range(strip_count):
            strip_index += 1
            if strip_index % chunk_count != chunk_index:
                continue
            first = first_line + line_count * s // strip_count
            starts = line_starts.indices[first : first_line + line_count * (s + 1) // strip_count]
            for start in range(columns.offsets[group], stop, BATCH_COLUMNS):
                for i in range(np.uintp(len(starts) * len(weights) * line_size)):
                    strip[i] = 0
                for k in range(start, min(start + BATCH_COLUMNS, stop), 4):
                    _add_four_columns(matrix, starts, columns.indices, k, stop - 1, weights, strip)
                for output in range(len(weights)):
                    for line in range(len(starts)):
                        source = (line * len(weights) + output) * line_size
                        target = (first + line) * line_size
                        for lane in range(line_size):
                            sums[output, np.uintp(target + lane)] += strip[np.uintp(source + lane)]


@jit_inline
def _add_four_columns(
    matrix: Floats,
    line_starts: Indices,
    columns: Indices,
    k: int,
    last: int,
    weights: Floats,
    strip: Floats,
) -> None:
    """Add the weighted `columns[k : k + 4]` to each output's strip, and prefetch the next four."""
    length = matrix.shape[1]
    line_size = CACHE_LINE_BYTES // get_itemsize(matrix)
    a, b, c, d = _clamp_four(k, last)
    ja, jb, jc, jd = columns[a], columns[b], columns[c], columns[d]
    e, f, g, h = _clamp_four(k + 4, last)
    next_starts = columns[e] * length, columns[f] * length, columns[g] * length, columns[h] * length
    for line, row in enumerate(line_starts):
        for next_start in next_starts:
            prefetch(matrix, next_start + row)
        # A column that clamping repeated is multiplied by zero.
        va = load_line(matrix, ja * length + row)
        vb = load_line(matrix, jb * length + row) * (b - a)
        vc = load_line(matrix, jc * length + row) * (c - b)
        vd = load_line(matrix, jd * length + row) * (d - c)
        for output in range(len(weights)):
            i = (line * len(weights) + output) * line_size
            terms = weights[output, a] * va + weights[output, b] * vb + weights[output, c] * vc
            terms += weights[output, d] * vd
            store(strip, i, load_line(strip, i) + terms)


@jit_inline
def _clamp_four(k: int, last: int) -> tuple[np.uintp, ...]:
    """Return k, k + 1, k + 2 and k + 3, each at most `last`."""
    a, b, c, d = min(k, last), min(k + 1, last), min(k + 2, last), min(k + 3, last)
    return np.uintp(a), np.uintp(b), np.uintp(c), np.uintp(d)


@jit_no_refcount
def copy_runs(
    matrix: Floats,
    rows: RaggedIndices,
    run_starts: RaggedIndices,
    columns: RaggedIndices,
    out: Floats,
    chunk_index: int,
    chunk_count: int,
) -> None:
    """As `copy_columns`, for runs of consecutive rows. The last run start is the end of `rows`."""
    for group in range(len(rows.offsets) - 1):
        start, stop = rows.offsets[group], rows.offsets[group + 1]
        for j in range(
            columns.offsets[group] + chunk_index, columns.offsets[group + 1], chunk_count
        ):
            column = np.uintp(columns.indices[j])
            for run in range(run_starts.offsets[group], run_starts.offsets[group + 1]):
                k = run_starts.indices[run]
                row = rows.indices[k]
                for i in range(run_starts.indices[run + 1] - k):
                    out[j, np.uintp(k - start + i)] = matrix[column, np.uintp(row + i)]
            for i in range(stop - start, -((start - stop) // PADDING) * PADDING):
                out[j, i] = 0


@jit_no_refcount
def copy_columns(
    matrix: Floats,
    rows: RaggedIndices,
    positions: Indices,
    columns: RaggedIndices,
    out: Floats,
    chunk_index: int,
    chunk_count: int,
) -> None:
    """Write one chunk of `Gram.compute_block`. Entry k of `rows` goes to `out[:, positions[k]]`."""
    for group in range(len(rows.offsets) - 1):
        start, stop = rows.offsets[group], rows.offsets[group + 1]
        for j in range(
            columns.offsets[group] + chunk_index, columns.offsets[group + 1], chunk_count
        ):
            column = np.uintp(columns.indices[j])
            next_column = columns.indices[min(j + chunk_count, len(columns.indices) - 1)]
            for k in range(np.uintp(start), np.uintp(stop)):
                row, position = rows.indices[k], positions[k]
                prefetch(matrix, next_column * matrix.shape[1] + row)
                prefetch(out, (j + chunk_count) * out.shape[1] + position)
                out[j, np.uintp(position)] = matrix[column, np.uintp(row)]
            for i in range(stop - start, -((start - stop) // PADDING) * PADDING):
                out[j, i] = 0
