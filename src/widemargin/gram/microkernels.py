"""Packing and register-blocked multiplication, as in a BLAS matrix product.

A *panel* is a few SIMD registers' worth of rows, transposed so that each lane holds one row and
each *panel row* holds one feature. A *tile* is one metric between a panel and up to `TILE_COLUMNS`
columns of K. For a composed kernel, `PreprocessedRows` holds all the rows once for each metric.

`registers` is a tuple with one item for each register of a panel. `sparse_columns` repeats the
`columns` field of the rows: Numba removes an unused branch only if it tests an argument for None,
or the length of an argument that is a tuple.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widemargin.gram.elementwise import Bytecode, run_bytecode
from widemargin.gram.preprocessing import PreprocessedRows
from widemargin.kernels.expressions import MetricType
from widemargin.kernels.pairwise import CANCELLATION_THRESHOLD
from widemargin.runtime import simd
from widemargin.runtime.arrays import Floats, Indices
from widemargin.runtime.jit import jit_inline
from widemargin.runtime.simd import REGISTER_BYTES, get_itemsize, load_registers, store, transpose

type Registers = tuple[int, ...]

# The accumulators of six columns must leave enough registers to load a panel row.
DENSE_REGISTERS: Registers = (0,) * (4 if REGISTER_BYTES == 64 else 2)
# Enough independent accumulators to hide the FMA latency, in a panel that stays in the L2 cache.
SPARSE_REGISTERS: Registers = (0,) * (4 if REGISTER_BYTES == 64 else 8)
TILE_COLUMNS = 48  # a multiple of the six columns multiplied together, and of any lane count

_DOT, _SQUARED_DISTANCE, _MANHATTAN, _CHI_SQUARED, _DICE = map(int, MetricType)
# What a tile sums over the features. It is encoded in a tuple's length, so that each is compiled
# separately and only if it is used. The items are 1.0.
type Term = tuple[float, ...]
_PRODUCT, _PAIR_PRODUCT, _ABSOLUTE_DIFFERENCE, _CHI_SQUARED_RATIO = range(4)
PRODUCT_TERM, PAIR_PRODUCT_TERM, MANHATTAN_TERM, CHI_SQUARED_TERM = ((1.0,) * k for k in range(4))


class Scratch(NamedTuple):
    """One thread's buffers. Between panels, a sparse `panel` and `panel_rows` are all zeros."""

    panel: Floats  # a sparse panel has rows only for the features that it uses
    panel_rows: NDArray[np.uint32]  # of each feature in a sparse panel, whose row 0 is all zeros
    panel_features: NDArray[np.uint32]  # the inverse of `panel_rows`
    transpose_rows: NDArray[np.uint32]  # the rows that `transpose` reads
    norm_terms: Floats  # of each metric and lane
    tile: Floats


class Panel(NamedTuple):
    """The rows `row_indices[start : start + row_count]`, in `lane_count` lanes."""

    row_indices: Indices
    start: int
    row_count: int
    lane_count: int
    metric_count: int


class TileColumns(NamedTuple):
    """The columns `indices[start : start + size]` of K, for one metric."""

    indices: Indices
    start: int
    size: int
    metric: int
    first_row: int  # of this metric in `PreprocessedRows`
    first_panel_row: int  # of this metric in a dense panel


class ComposedKernel(NamedTuple):
    """What a composed kernel passes in place of a standard kernel's type and degree."""

    bytecode: Bytecode
    recomputes_distances: bool  # whether distances that cancel are recomputed from the rows below
    raw_left: PreprocessedRows  # in float64 and not centred, so that differences are exact
    raw_right: PreprocessedRows


@jit_inline
def pack_panel(left: PreprocessedRows, sparse_columns: Any, panel: Panel, scratch: Scratch) -> int:
    """Transpose the panel's rows and norm terms into `scratch`. Return the panel rows used.

    The last row is repeated to the end of its register, so that a block's padding is finite.
    """
    row_indices, start, row_count, lane_count, metric_count = panel
    values, offsets, _, norm_terms = left
    out, panel_rows, transpose_rows = scratch.panel, scratch.panel_rows, scratch.transpose_rows
    register_lanes = REGISTER_BYTES // get_itemsize(out)
    used_count = 0
    for metric in range(metric_count):
        first_row = metric * (len(norm_terms) // metric_count)
        origin = offsets[first_row]
        length = offsets[first_row + 1] - origin  # of every row, if they are dense
        for lane in range(-(-row_count // register_lanes) * register_lanes):
            row = first_row + row_indices[start + min(lane, row_count - 1)]
            scratch.norm_terms[metric * lane_count + lane] = norm_terms[row]
            if sparse_columns is not None:  # branchless, because new features are unpredictable
                for k in range(np.uintp(offsets[row]), np.uintp(offsets[row + 1])):
                    feature = sparse_columns[k]
                    existing_row = np.intp(panel_rows[feature])
                    used_count += existing_row == 0
                    panel_row = existing_row + used_count * (existing_row == 0)
                    panel_rows[feature] = panel_row
                    scratch.panel_features[np.uintp(panel_row)] = feature
                    out[np.uintp(panel_row * lane_count + lane)] = values[k]
            elif length < register_lanes:
                row_start = offsets[row]
                for k in range(length):
                    value = values[np.uintp(row_start + k)]
                    out[np.uintp((used_count + k) * lane_count + lane)] = value
            else:
                transpose_rows[lane % register_lanes] = row - first_row
                if (lane + 1) % register_lanes == 0:
                    # The hardware does not prefetch this many short streams, so do it here.
                    next_stop = min(start + lane + 1 + register_lanes, len(row_indices))
                    for block_start in range(0, length, register_lanes):
                        k = min(block_start, length - register_lanes)  # the last blocks overlap
                        index = (used_count + k) * lane_count + lane + 1 - register_lanes
                        for position in range(start + lane + 1, next_stop):
                            next_row = np.uintp(first_row + row_indices[np.uintp(position)])
                            simd.prefetch(values, offsets[next_row] + k)
                        transpose(
                            values, origin + k, length, transpose_rows, out, index, lane_count
                        )
        used_count += length if sparse_columns is None else 0
    return used_count


@jit_inline
def clear_panel(sparse_columns: Any, used_count: int, lane_count: int, scratch: Scratch) -> None:
    """Reset a sparse panel to zeros, after `pack_panel` used `used_count` of its rows."""
    if sparse_columns is not None:
        for index in range(np.uintp((used_count + 1) * lane_count)):
            scratch.panel[index] = 0
        for panel_row in range(1, used_count + 1):
            scratch.panel_rows[scratch.panel_features[panel_row]] = 0


@jit_inline
def _add_term(term: Term, total: Any, z: Any, x: Any) -> Any:
    """Add one feature's term for the scalar `z` and the vector `x`. Distances are negated."""
    if len(term) == _PRODUCT:
        return total + z * x
    if len(term) == _PAIR_PRODUCT:
        return simd.add_pair_products(total, z, x)
    difference = x - z
    if len(term) == _ABSOLUTE_DIFFERENCE:
        return total - term[0] * simd.absolute(difference)  # an FMA, since the adders are busy
    return total - difference * (difference / (x + (z + simd.get_tiny(x))))


@jit_inline
def _compute_sparse_tile(
    right: PreprocessedRows,
    term: Term,
    columns: TileColumns,
    registers: Registers,
    scratch: Scratch,
) -> None:
    values, offsets, features, norm_terms = right
    indices, start, size, metric, first_row, _ = columns
    lane_count = len(registers) * REGISTER_BYTES // get_itemsize(values)
    panel_terms = load_registers(scratch.norm_terms, metric * lane_count, registers)
    for k in range(size):
        j = first_row + indices[start + k]
        total = panel_terms + norm_terms[j] if len(term) == _PRODUCT else panel_terms
        stop = np.uintp(offsets[j + 1] - (len(term) == _PAIR_PRODUCT))  # without the step size
        if len(term) == _PAIR_PRODUCT:
            total = simd.broadcast(total, 0)
        for entry in range(np.uintp(offsets[j]), stop):
            panel_row = scratch.panel_rows[features[entry]]
            x = load_registers(scratch.panel, panel_row * lane_count, registers)
            total = _add_term(term, total, values[entry], x)
            if len(term) > _PAIR_PRODUCT:  # the norm term counted this feature as if z were zero
                total += simd.absolute(x)
        if len(term) == _PAIR_PRODUCT:
            step_index = scratch.panel_rows[features[stop]] * lane_count
            dot = simd.convert_int32_bits(total) * values[stop]
            dot = dot * load_registers(scratch.panel, step_index, registers)
            total = dot + (panel_terms + norm_terms[j])
        store(scratch.tile, (metric * TILE_COLUMNS + k) * lane_count, total)


@jit_inline
def _get_three_indices(indices: Indices, k: np.uintp, last: np.uintp) -> tuple[np.uintp, ...]:
    """Return `indices[k : k + 3]`, with each position clamped to `last`."""
    a, b, c = min(k, last), min(k + np.uintp(1), last), min(k + np.uintp(2), last)
    return np.uintp(indices[a]), np.uintp(indices[b]), np.uintp(indices[c])


@jit_inline
def compute_tile(
    right: PreprocessedRows,
    sparse_columns: Any,
    term: Term,
    columns: TileColumns,
    registers: Registers,
    scratch: Scratch,
) -> None:
    """Fill one metric's tile with `x.z + norm_term(x) + norm_term(z)`, or a negated distance."""
    if sparse_columns is not None:
        _compute_sparse_tile(right, term, columns, registers, scratch)
        return
    values, offsets, _, norm_terms = right
    indices, start, size, metric, first_row, first_panel_row = columns
    panel, tile = scratch.panel, scratch.tile
    lane_count = len(registers) * REGISTER_BYTES // get_itemsize(values)
    panel_terms = load_registers(scratch.norm_terms, metric * lane_count, registers)
    # With few features, most of the work is addressing. Unsigned indices need no sign check.
    last, base = np.uintp(start + size - 1), np.uintp(first_row)
    origin, length = np.uintp(offsets[base]), np.uintp(offsets[first_row + 1] - offsets[base])
    feature_count = length - np.uintp(len(term) == _PAIR_PRODUCT)  # without the step size
    for k in range(start, start + size, 6):
        j0, j1, j2 = _get_three_indices(indices, np.uintp(k), last)
        j3, j4, j5 = _get_three_indices(indices, np.uintp(k + 3), last)
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = simd.broadcast(panel_terms, 0)
        if len(term) == _PRODUCT:
            sum0, sum1 = panel_terms + norm_terms[base + j0], panel_terms + norm_terms[base + j1]
            sum2, sum3 = panel_terms + norm_terms[base + j2], panel_terms + norm_terms[base + j3]
            sum4, sum5 = panel_terms + norm_terms[base + j4], panel_terms + norm_terms[base + j5]
        for feature in range(feature_count):
            x = load_registers(panel, (first_panel_row + np.intp(feature)) * lane_count, registers)
            entry = origin + feature
            sum0 = _add_term(term, sum0, values[entry + j0 * length], x)
            sum1 = _add_term(term, sum1, values[entry + j1 * length], x)
            sum2 = _add_term(term, sum2, values[entry + j2 * length], x)
            sum3 = _add_term(term, sum3, values[entry + j3 * length], x)
            sum4 = _add_term(term, sum4, values[entry + j4 * length], x)
            sum5 = _add_term(term, sum5, values[entry + j5 * length], x)
        index = (metric * TILE_COLUMNS + k - start) * lane_count
        store(tile, index, sum0)
        store(tile, index + lane_count, sum1)
        store(tile, index + 2 * lane_count, sum2)
        store(tile, index + 3 * lane_count, sum3)
        store(tile, index + 4 * lane_count, sum4)
        store(tile, index + 5 * lane_count, sum5)
    if len(term) == _PAIR_PRODUCT:
        panel_steps = load_registers(panel, np.intp(feature_count) * lane_count, registers)
        for k in range(size):
            j = np.uintp(indices[start + k])
            dot = simd.convert_int32_bits(load_registers(tile, k * lane_count, registers))
            dot = dot * panel_steps * values[j * length + feature_count]
            store(tile, k * lane_count, dot + (panel_terms + norm_terms[j]))


@jit_inline
def compute_composed_tile(
    kernel: ComposedKernel,
    right: PreprocessedRows,
    term: Term,
    panel: Panel,
    columns: TileColumns,
    registers: Registers,
    scratch: Scratch,
) -> None:
    """Compute each metric's tile, and then the kernel values from them, in tile 0.

    With `term=PRODUCT_TERM`, the code for other terms and for recomputing distances is omitted.
    With `MANHATTAN_TERM`, everything is compiled.
    """
    indices, start, size = columns[:3]
    first_panel_row = 0
    for metric in range(panel.metric_count):
        metric_type = kernel.bytecode.metric_types[metric]
        first_row = metric * (len(right.norm_terms) // panel.metric_count)
        columns = TileColumns(indices, start, size, metric, first_row, first_panel_row)
        if len(term) != _PRODUCT and metric_type == _MANHATTAN:
            compute_tile(right, right.columns, term, columns, registers, scratch)
        elif len(term) != _PRODUCT and metric_type == _CHI_SQUARED:
            compute_tile(right, right.columns, CHI_SQUARED_TERM, columns, registers, scratch)
        else:
            compute_tile(right, right.columns, PRODUCT_TERM, columns, registers, scratch)
        if metric_type != _DOT:
            _correct_distances(kernel, right, term, panel, columns, registers, scratch)
        first_panel_row += right.offsets[first_row + 1] - right.offsets[first_row]
    lane_count = panel.lane_count
    run_bytecode(kernel.bytecode, scratch.tile, TILE_COLUMNS * lane_count, size * lane_count)


@jit_inline
def _correct_distances(
    kernel: ComposedKernel,
    right: PreprocessedRows,
    term: Term,
    panel: Panel,
    columns: TileColumns,
    registers: Registers,
    scratch: Scratch,
) -> None:
    """Clip a tile's negated distances at zero, and recompute those that lost digits."""
    bytecode, recomputes_distances, raw_left, raw_right = kernel
    tile, metric = scratch.tile, columns.metric
    metric_type = bytecode.metric_types[metric]
    terms_start = metric * panel.lane_count
    first_row = metric * (len(raw_left.norm_terms) // panel.metric_count)
    for k in range(columns.size):
        j = columns.first_row + columns.indices[columns.start + k]
        index = (metric * TILE_COLUMNS + k) * panel.lane_count
        value = simd.minimum(load_registers(tile, index, registers), 0)
        term_sums = load_registers(scratch.norm_terms, terms_start, registers) + right.norm_terms[j]
        if metric_type == _DICE:  # which is 1 - |x - z|^2 / (x.x + z.z)
            store(tile, index, 1 - value / (term_sums - simd.get_tiny(value)))
            continue
        store(tile, index, value)
        if len(term) == _PRODUCT:
            continue
        if recomputes_distances and simd.reduce_max(value - CANCELLATION_THRESHOLD * term_sums) > 0:
            for lane in range(panel.row_count):
                term_sum = scratch.norm_terms[terms_start + lane] + right.norm_terms[j]
                if tile[index + lane] > CANCELLATION_THRESHOLD * term_sum:
                    i = first_row + panel.row_indices[panel.start + lane]
                    tile[index + lane] = -_recompute_distance(
                        metric_type, raw_left, i, raw_right, j, raw_left.columns
                    )


@jit_inline
def _recompute_distance(
    metric_type: int,
    left: PreprocessedRows,
    i: int,
    right: PreprocessedRows,
    j: int,
    sparse_columns: Any,
) -> float:
    """Return the distance between rows i and j from differences. A squared one is halved."""
    p, q = left.offsets[i], right.offsets[j]
    total = 0.0
    while p < left.offsets[i + 1] or q < right.offsets[j + 1]:
        in_left, in_right = p < left.offsets[i + 1], q < right.offsets[j + 1]
        if sparse_columns is not None and in_left and in_right:
            in_left = sparse_columns[p] <= right.columns[q]
            in_right = right.columns[q] <= sparse_columns[p]
        x = left.values[np.uintp(p)] if in_left else 0.0
        z = right.values[np.uintp(q)] if in_right else 0.0
        p, q = p + in_left, q + in_right
        difference = abs(x - z)
        if metric_type == _SQUARED_DISTANCE:
            total += difference * difference / 2
        elif difference:
            total += (
                difference if metric_type == _MANHATTAN else difference * (difference / (x + z))
            )
    return total
