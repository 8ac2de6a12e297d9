"""The loop over tiles, which computes kernel values without leaving the L1 cache.

Each tile is multiplied, passed through the elementwise function, and then at once summed or stored,
so a product needs no large intermediate matrix. Chunks claim panels as they go.
"""

from typing import NamedTuple

import numpy as np

from widemargin.gram.base import RaggedIndices
from widemargin.gram.elementwise import apply_elementwise
from widemargin.gram.microkernels import (
    TILE_COLUMNS,
    ComposedKernel,
    Panel,
    Registers,
    Scratch,
    Term,
    TileColumns,
    clear_panel,
    compute_composed_tile,
    compute_tile,
    pack_panel,
)
from widemargin.gram.preprocessing import PreprocessedRows
from widemargin.runtime import simd
from widemargin.runtime.arrays import Floats, Indices, Matrix
from widemargin.runtime.jit import jit_inline, jit_no_refcount
from widemargin.runtime.simd import REGISTER_BYTES, get_itemsize, load_registers, store

STRIP_REGISTERS = 8  # of consecutive rows in one chunk, which avoids false sharing


class Schedule(NamedTuple):
    """A chunk takes the strips of panels `start + step * k`, drawing each k from `counter`.

    Chunks that share a counter finish together, however late or slow their threads are.
    """

    counter: Indices
    start: int
    step: int
    max_strip_count: int  # in one chunk


@jit_no_refcount
def run_tiles(
    left: PreprocessedRows,
    right: PreprocessedRows,
    term: Term,
    kernel_type: int,
    degree: int,
    composed_kernel: ComposedKernel | None,
    registers: Registers,
    scratch: Scratch,
    rows: RaggedIndices,
    columns: RaggedIndices,
    is_symmetric: bool,
    schedule: Schedule,
    weights: Floats,
    sums: Matrix,
    block: Floats,
) -> None:
    """Add one chunk of `Gram.multiply` to `sums`, or write one of `Gram.compute_block` to `block`.

    The unused arguments are empty, so that one compiled function serves both. With `is_symmetric`,
    one triangle is computed and also used transposed, so each chunk needs separate `sums`.
    """
    metric_count = 1 if composed_kernel is None else len(composed_kernel.bytecode.metric_types)
    tile = scratch.tile
    lane_count = len(registers) * REGISTER_BYTES // get_itemsize(tile)
    panel_index = claimed_strip = -1
    strip_count = 0
    for group in range(len(rows.offsets) - 1):
        row_start, row_stop = rows.offsets[group], rows.offsets[group + 1]
        column_start, column_stop = columns.offsets[group], columns.offsets[group + 1]
        for panel_start in range(row_start, row_stop, lane_count):
            panel_index += 1
            strip = panel_index * len(registers) // STRIP_REGISTERS
            if strip > claimed_strip and strip_count < schedule.max_strip_count:
                k = simd.fetch_and_increment(schedule.counter)
                claimed_strip = schedule.start + schedule.step * k
                strip_count += 1
            if strip != claimed_strip or column_start == column_stop:
                continue
            row_count = min(lane_count, row_stop - panel_start)
            offset = panel_start - row_start  # of the panel in each row of `block`
            panel = Panel(rows.indices, panel_start, row_count, lane_count, metric_count)
            used_count = pack_panel(left, left.columns, panel, scratch)
            for start in range(column_start + offset * is_symmetric, column_stop, TILE_COLUMNS):
                size = min(TILE_COLUMNS, column_stop - start)
                tile_columns = TileColumns(columns.indices, start, size, 0, 0, 0)
                for k in range(start, start + size if len(block) else 0):
                    for lane in range(0, row_count, simd.CACHE_LINE_BYTES // get_itemsize(tile)):
                        simd.prefetch(block, k * block.shape[1] + offset + lane)
                if composed_kernel is None:
                    compute_tile(right, right.columns, term, tile_columns, registers, scratch)
                    apply_elementwise(kernel_type, degree, tile, 0, size * lane_count)
                else:
                    compute_composed_tile(
                        composed_kernel, right, term, panel, tile_columns, registers, scratch
                    )
                # The tile's columns from this one on lie outside the panel's diagonal block.
                first_transposed = (
                    max(panel_start + lane_count - start, 0) if is_symmetric else size
                )
                if len(block):
                    _store_tile(block, panel, tile_columns, offset, first_transposed, scratch)
                _add_tile(sums, weights, panel, tile_columns, first_transposed, registers, tile)
            clear_panel(left.columns, used_count, lane_count, scratch)


@jit_inline
def _store_tile(
    block: Floats,
    panel: Panel,
    columns: TileColumns,
    offset: int,
    first_transposed: int,
    scratch: Scratch,
) -> None:
    """Copy the tile to `block`, and its columns from `first_transposed` on across the diagonal."""
    tile, transpose_rows = scratch.tile, scratch.transpose_rows
    lane_count = panel.lane_count
    stride = block.shape[1]
    register_lanes = REGISTER_BYTES // get_itemsize(tile)
    for k in range(columns.size):
        for lane in range(0, panel.row_count, register_lanes):
            values = simd.load(tile, k * lane_count + lane)
            store(block, (columns.start + k) * stride + offset + lane, values)
    for k in range(first_transposed, columns.size, register_lanes):
        for i in range(register_lanes):  # the last column is repeated into the padding
            transpose_rows[i] = min(k + i, columns.size - 1)
        for lane in range(0, lane_count, register_lanes):
            index = (panel.start + lane) * stride + offset + columns.start + k - panel.start
            simd.transpose(tile, lane, lane_count, transpose_rows, block, index, stride)


@jit_inline
def _are_weights_zero(weights: Floats, output: int, start: int) -> bool:
    """Test the weights of a whole tile. In one-vs-one, most outputs have none in most tiles."""
    if weights[output, np.uintp(start)] != 0:
        return False
    index = output * weights.shape[1] + start
    total = simd.absolute(simd.load(weights, index))
    for k in range(0, TILE_COLUMNS, REGISTER_BYTES // get_itemsize(weights)):
        total += simd.absolute(simd.load(weights, index + k))
    return simd.reduce_add(total) == 0


@jit_inline
def _add_tile(
    sums: Matrix,
    weights: Floats,
    panel: Panel,
    columns: TileColumns,
    first_transposed: int,
    registers: Registers,
    tile: Floats,
) -> None:
    """Add `weights @ tile` to `sums`. Sum within a tile in its dtype, and across in float64."""
    lanes = panel.lane_count
    start, size = columns.start, columns.size
    # A narrow panel uses three accumulators, to hide the FMA latency.
    unrolled_size = size - size % 3 if len(registers) <= 4 else 0
    for output in range(len(weights)):
        if first_transposed == TILE_COLUMNS == size and _are_weights_zero(weights, output, start):
            continue
        a = b = c = simd.broadcast(load_registers(tile, 0, registers), 0)
        for k in range(0, unrolled_size, 3):
            j, i = start + k, k * lanes
            a += weights[output, np.uintp(j)] * load_registers(tile, i, registers)
            b += weights[output, np.uintp(j + 1)] * load_registers(tile, i + lanes, registers)
            c += weights[output, np.uintp(j + 2)] * load_registers(tile, i + 2 * lanes, registers)
        for k in range(unrolled_size, size):
            a += weights[output, np.uintp(start + k)] * load_registers(tile, k * lanes, registers)
        spare_row = np.uintp(TILE_COLUMNS * lanes)
        store(tile, spare_row, a + b + c)
        for lane in range(np.uintp(panel.row_count)):
            sums[output, np.uintp(panel.start) + lane] += tile[spare_row + lane]
        for k in range(first_transposed, size):
            terms = load_registers(weights, output * weights.shape[1] + panel.start, registers)
            terms = terms * load_registers(tile, k * lanes, registers)
            sums[output, np.uintp(start + k)] += simd.reduce_add(terms)
