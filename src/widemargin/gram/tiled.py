"""The base class of Gram matrices that are computed on demand, in SIMD tiles."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from widemargin.gram.base import Gram, RaggedIndices
from widemargin.gram.microkernels import (
    DENSE_REGISTERS,
    SPARSE_REGISTERS,
    TILE_COLUMNS,
    ComposedKernel,
    Scratch,
    Term,
)
from widemargin.gram.preprocessing import Operand, PreprocessedRows
from widemargin.gram.tile_loop import STRIP_REGISTERS, Schedule, run_tiles
from widemargin.kernels.expressions import MetricType
from widemargin.runtime import costs
from widemargin.runtime.arrays import (
    Floats,
    Indices,
    Matrix,
    Precision,
    allocate_aligned,
    compute_offsets,
    concatenate_ranges,
)
from widemargin.runtime.parallel import ThreadPool
from widemargin.runtime.simd import REGISTER_BYTES

SIMD_SLOWDOWN = 64 // REGISTER_BYTES  # relative to the 512-bit registers of the cost model
MAX_PARTIAL_SUM_VALUES = 2**23  # over all chunks of a symmetric product
SUMMATION_ULPS = TILE_COLUMNS + 8  # for a tile's sum, its weight and the elementwise function
MAX_FLOAT32_MAGNITUDE = 1e15  # of a kernel value, because the solver squares and inverts them
# Limits on the error bound, relative to the largest kernel value.
MAX_FLOAT32_ERROR = 0.1  # above it, float32 is not used
MAX_FLOAT64_ERROR = 1e-9  # above it, distances that cancel are recomputed

# Columns that are scattered over the operand miss the L1 cache, so they are first copied together
MIN_GATHER_ROWS = 1000  # if each is used with this many rows,
MAX_GATHERED_VALUES = 2**21  # and the copy is no larger than this.

TERM_COSTS = {MetricType.MANHATTAN: 1.5, MetricType.CHI_SQUARED: 4}  # relative to a product

_EMPTY = {precision: np.empty((0, 0), precision) for precision in (np.float32, np.float64)}


class TileLayout(NamedTuple):
    """The sizes that determine a kernel's scratch memory and cost."""

    feature_count: int  # summed over the metrics
    metric_count: int = 1
    tile_count: int = 1
    term_cost: float = 1.0  # of the average summed term, relative to a product


class TiledGram(Gram):
    exploits_symmetry = True

    def __init__(
        self,
        layout: TileLayout,
        left: Operand,
        right: Operand,
        kernel_arguments: tuple[Term, int, int, ComposedKernel | None],
    ) -> None:
        """`kernel_arguments` are those of `run_tiles`, from `term` to `composed_kernel`."""
        self._layout = layout
        self._left, self._right = left, right
        self._kernel_arguments = kernel_arguments
        self._is_sparse = right.rows.columns is not None
        self._mean_nnz = len(right.rows.values) / max(len(right.squared_norms), 1)
        term = costs.SECONDS_PER_SPARSE_TERM if self._is_sparse else costs.SECONDS_PER_DENSE_TERM
        metric_seconds = costs.SECONDS_PER_ELEMENTWISE + layout.term_cost * self._mean_nnz * term
        self.seconds_per_value = SIMD_SLOWDOWN * layout.metric_count * metric_seconds

    def multiply(
        self,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Matrix,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> Matrix:
        weights = np.ascontiguousarray(weights, precision)
        run_chunk, seconds = self._prepare_chunks(rows, columns, precision)
        no_block = _EMPTY[precision]
        if self._is_symmetric(rows, columns) and (count := self._count_sums(weights, seconds)):
            sums = np.zeros((count, *weights.shape))

            def sum_chunk(index: int) -> None:  # a fixed schedule fixes the order of summation
                schedule = Schedule(np.zeros(1, np.intp), index, count, len(rows.indices))
                run_chunk(True, schedule, weights, sums[index], no_block)

            thread_pool.map(sum_chunk, range(count))
            return sums.sum(axis=0)
        out = np.zeros((len(weights), len(rows.indices)))
        schedule = _share_strips(rows, precision)
        thread_pool.run_chunks(
            lambda _, count: run_chunk(False, schedule(count), weights, out, no_block), seconds
        )
        return out

    def compute_block(
        self, rows: RaggedIndices, columns: RaggedIndices, out: Floats, thread_pool: ThreadPool
    ) -> None:
        is_symmetric = self._is_symmetric(rows, columns)
        run_chunk, seconds = self._prepare_chunks(rows, columns, out.dtype.type)
        outputs = _EMPTY[out.dtype.type], _EMPTY[np.float64], out
        seconds *= 1 / (1 + is_symmetric) + costs.SECONDS_PER_WRITE / self.seconds_per_value
        schedule = _share_strips(rows, out.dtype.type)
        thread_pool.run_chunks(
            lambda _, count: run_chunk(is_symmetric, schedule(count), *outputs), seconds
        )

    @cached_property
    def supports_float32(self) -> bool:  # type: ignore[override]
        max_value = abs(self.compute_diagonal()).max()
        if not 1 / MAX_FLOAT32_MAGNITUDE < max_value < MAX_FLOAT32_MAGNITUDE:
            return False
        roundoff = self.estimate_roundoff(np.float32)
        return roundoff is not None and bool(roundoff.max() < MAX_FLOAT32_ERROR * max_value)

    def _is_symmetric(self, rows: RaggedIndices, columns: RaggedIndices) -> bool:
        return rows is columns and self._left is self._right

    def _count_sums(self, weights: Floats, seconds: float) -> int:
        """Return the number of partial sums of a symmetric product, or 0 to ignore the symmetry.

        The sums are added, so their number must not depend on the thread count.
        """
        overhead_seconds = costs.SECONDS_PER_TILE_CALL + weights.size * costs.SECONDS_PER_SCATTER
        count = costs.count_chunks(seconds / 2, overhead_seconds)
        added_seconds = len(weights) * costs.SECONDS_PER_TRANSPOSED_SUM * SIMD_SLOWDOWN
        is_cheaper = added_seconds < self.seconds_per_value
        return count if is_cheaper and count * weights.size < MAX_PARTIAL_SUM_VALUES else 0

    def _prepare_chunks(
        self, rows: RaggedIndices, columns: RaggedIndices, precision: Precision
    ) -> tuple[Callable[..., None], float]:
        """Bind `run_tiles` up to its `is_symmetric` argument, and estimate the job's seconds."""
        left, right, *kernel_arguments = self._get_operands(precision)
        value_count = int(rows.sizes.dot(columns.sizes))
        if value_count > MIN_GATHER_ROWS * len(columns.indices) and self._can_gather(columns):
            right = _gather_rows(right, columns.indices)
            columns = columns._replace(indices=np.arange(len(columns.indices)))
        is_sparse = left.columns is not None
        registers = SPARSE_REGISTERS if is_sparse else DENSE_REGISTERS
        itemsize = left.values.itemsize
        lane_count = len(registers) * REGISTER_BYTES // itemsize
        arguments = left, right, *kernel_arguments, registers

        def run_chunk(*rest: Any) -> None:
            scratch = self._allocate_scratch(lane_count, is_sparse, precision)
            chunk_arguments: Any = *arguments, scratch, rows, columns, *rest
            run_tiles(*chunk_arguments)

        return run_chunk, value_count * self.seconds_per_value * itemsize / 4

    def _can_gather(self, columns: RaggedIndices) -> bool:
        """A prediction's columns are contiguous, and a composed kernel has several operands."""
        is_small = len(columns.indices) * self._mean_nnz < MAX_GATHERED_VALUES
        return is_small and self._left is self._right and self._kernel_arguments[3] is None

    def _get_operands(self, precision: Precision) -> tuple[Any, ...]:
        """Return the arguments of `run_tiles` up to `composed_kernel`."""
        left, right = self._left.get_rows(precision), self._right.get_rows(precision)
        return left, right, *self._kernel_arguments

    def _allocate_scratch(self, lane_count: int, is_sparse: bool, precision: Precision) -> Scratch:
        feature_count, metric_count, tile_count, _ = self._layout
        panel_row_count = feature_count
        if is_sparse:
            max_nnz = lane_count * metric_count * self._left.max_row_nnz + 1  # 1 for int16's step
            panel_row_count = min(feature_count, max_nnz) + 1
        terms_start = panel_row_count * lane_count
        tile_start = terms_start + metric_count * lane_count
        size = tile_start + (tile_count * TILE_COLUMNS + 1) * lane_count
        buffer = allocate_aligned(size, precision, np.zeros)
        return Scratch(
            panel=buffer[:terms_start],
            panel_rows=np.zeros(feature_count * is_sparse, np.uint32),
            panel_features=np.empty(panel_row_count, np.uint32),
            transpose_rows=np.empty(lane_count, np.uint32),
            norm_terms=buffer[terms_start:tile_start],
            tile=buffer[tile_start:],
        )


def _share_strips(rows: RaggedIndices, precision: Precision) -> Callable[[int], Schedule]:
    """Return a function from the chunk count to a schedule that all the chunks share.

    A chunk takes at most about twice its share, so that Ctrl-C is still handled in time.
    """
    counter = np.zeros(1, np.intp)
    strip_rows = STRIP_REGISTERS * REGISTER_BYTES // precision().itemsize
    max_strip_count = len(rows.indices) // strip_rows + len(rows.offsets)
    return lambda chunk_count: Schedule(counter, 0, 1, 2 * max_strip_count // chunk_count + 1)


def _gather_rows(rows: PreprocessedRows, indices: Indices) -> PreprocessedRows:
    """Return a contiguous copy of `rows[indices]`."""
    values, offsets, columns, norm_terms = rows
    if columns is None:
        values = values.reshape(len(norm_terms), -1).take(indices, axis=0)
        offsets = np.arange(len(indices) + 1) * values.shape[1]
        return PreprocessedRows(values.ravel(), offsets, None, norm_terms[indices])
    sizes = offsets[indices + 1] - offsets[indices]
    entries = concatenate_ranges(offsets[indices], sizes)
    return PreprocessedRows(
        values[entries], compute_offsets(sizes), columns[entries], norm_terms[indices]
    )
