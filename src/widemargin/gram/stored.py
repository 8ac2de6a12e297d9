"""Gram matrices that are read from memory: a full matrix, or a cache of columns."""

from functools import cached_property, partial

import numpy as np

from widemargin.gram.base import PADDING, Gram, RaggedIndices, round_up_to_padding
from widemargin.gram.stored_loops import (
    STRIP_LINES,
    CacheLines,
    copy_columns,
    copy_runs,
    sum_columns,
)
from widemargin.runtime.arrays import (
    Floats,
    Indices,
    Matrix,
    Precision,
    Vector,
    allocate_aligned,
    make_read_only,
)
from widemargin.runtime.costs import SECONDS_PER_READ
from widemargin.runtime.parallel import ThreadPool
from widemargin.runtime.simd import CACHE_LINE_BYTES

GATHER_COST_TERMS = 24  # copying one value costs as much as this many terms of a product
MAX_GATHERED_VALUES = 2**22
# Whole classes are runs of consecutive rows, which are copied in SIMD.
MIN_MEAN_RUN_SIZE, MIN_RUN_COPY_SECONDS = 32, 100e-6


class StoredGram(Gram):
    """`matrix[j, i]` is K[i, j], so each column of K is contiguous. Products use its dtype."""

    seconds_per_value = SECONDS_PER_READ

    def __init__(self, matrix: Floats) -> None:
        padding = max(PADDING - matrix.shape[1], 0)  # a column must fill at least one cache line
        self._matrix = make_read_only(np.pad(matrix, [(0, 0), (0, padding)]) if padding else matrix)

    @cached_property
    def supports_float32(self) -> bool:  # type: ignore[override]
        return bool(1e-15 < abs(self._matrix.diagonal()).max() < 1e15)

    @cached_property
    def _roundoff(self) -> Vector:
        norms = np.sqrt(abs(self.compute_diagonal()))  # |K[i, j]| <= norms[i] * norms[j]
        return 64 * np.finfo(np.float64).eps * norms.max() * norms

    def estimate_roundoff(self, precision: Precision) -> Vector:
        """Assumes a float64 matrix. The creator of a float32 one accounts for its rounding."""
        return self._roundoff

    def multiply(
        self,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Matrix,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> Matrix:
        matrix = self._matrix
        lines = CacheLines.from_rows(rows, matrix)
        if _is_cheaper_to_gather(rows, columns, lines, len(weights)):
            length = round_up_to_padding(int(rows.sizes.max()))
            matrix = allocate_aligned(len(columns.indices) * length, matrix.dtype.type)
            matrix = make_read_only(block := matrix.reshape(-1, length))
            self.compute_block(rows, columns, block, thread_pool)
            positions = np.arange(len(rows.indices)) - rows.offsets[:-1].repeat(rows.sizes)
            lines = CacheLines.from_rows(rows._replace(indices=positions), matrix)
            columns = columns._replace(indices=np.arange(len(matrix)))
        sums = np.zeros((len(weights), lines.value_count))
        weights = np.ascontiguousarray(weights, matrix.dtype)
        strip_size = len(weights) * STRIP_LINES * CACHE_LINE_BYTES // matrix.itemsize

        def sum_chunk(chunk_index: int, chunk_count: int) -> None:
            strip = allocate_aligned(strip_size, matrix.dtype.type)
            sum_columns(
                matrix, lines.starts, columns, chunk_index, chunk_count, weights, strip, sums
            )

        read_seconds = int(rows.sizes @ columns.sizes) * SECONDS_PER_READ
        thread_pool.run_chunks(sum_chunk, (1 + len(weights) / 5) * read_seconds)
        return sums.take(lines.row_positions, axis=1)

    def compute_block(
        self, rows: RaggedIndices, columns: RaggedIndices, out: Floats, thread_pool: ThreadPool
    ) -> None:
        seconds = int(rows.sizes @ columns.sizes) * SECONDS_PER_READ
        if seconds > MIN_RUN_COPY_SECONDS:
            breaks = np.flatnonzero(np.diff(rows.indices) != 1) + 1
            if MIN_MEAN_RUN_SIZE * len(breaks) < len(rows.indices):
                starts = np.union1d(breaks, rows.offsets)
                runs = RaggedIndices(starts, starts.searchsorted(rows.offsets))
                copy_chunk = partial(copy_runs, self._matrix, rows, runs, columns, out)
                thread_pool.run_chunks(copy_chunk, seconds)
                return
        # Reading each column in ascending order visits each cache line once.
        groups = np.arange(len(rows.offsets) - 1).repeat(rows.sizes)
        order = (groups * self._matrix.shape[1] + rows.indices).argsort()
        sorted_rows = RaggedIndices(rows.indices[order], rows.offsets)
        positions = order - rows.offsets[groups]
        thread_pool.run_chunks(
            partial(copy_columns, self._matrix, sorted_rows, positions, columns, out), seconds
        )

    def compute_diagonal(self) -> Vector:
        return self._matrix.diagonal().astype(np.float64)


def _is_cheaper_to_gather(
    rows: RaggedIndices, columns: RaggedIndices, lines: CacheLines, output_count: int
) -> bool:
    """Whether copying scattered rows costs less than summing the rest of their cache lines."""
    wasted_terms = (lines.value_count - len(rows.indices)) * output_count
    if wasted_terms <= GATHER_COST_TERMS * len(rows.indices):
        return False
    return len(columns.indices) * int(rows.sizes.max()) < MAX_GATHERED_VALUES


class StoredFloat32Gram(StoredGram):
    """Stores all of `source` in float32, and leaves float64 values to `source`."""

    seconds_per_value = 3 * SECONDS_PER_READ  # a block gathers from a matrix beyond the L3 cache

    def __init__(self, source: Gram, row_count: int, thread_pool: ThreadPool) -> None:
        super().__init__(compute_full_matrix(source, np.arange(row_count), thread_pool, np.float32))
        self._source = source

    def multiply(
        self,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Matrix,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> Matrix:
        multiply = super().multiply if precision is np.float32 else self._source.multiply
        return multiply(rows, columns, weights, precision, thread_pool)

    def compute_block(
        self, rows: RaggedIndices, columns: RaggedIndices, out: Floats, thread_pool: ThreadPool
    ) -> None:
        write = super().compute_block if out.dtype == np.float32 else self._source.compute_block
        write(rows, columns, out, thread_pool)

    def compute_diagonal(self) -> Vector:
        return self._source.compute_diagonal()

    def estimate_roundoff(self, precision: Precision) -> Vector | None:  # type: ignore[override]
        return self._source.estimate_roundoff(precision)


class CachedGram(Gram):
    """Caches columns of an expensive `source`, restricted to `row_indices`, up to `max_bytes`.

    Nothing is evicted: the solver cycles through its columns, which would defeat an LRU policy.
    """

    def __init__(
        self, source: Gram, row_indices: Indices, precision: Precision, max_bytes: float
    ) -> None:
        self._source = source
        self._precision = precision
        self.seconds_per_value = source.seconds_per_value
        self.exploits_symmetry = source.exploits_symmetry and precision is not np.float64
        is_cached_row = np.bincount(row_indices) > 0
        unique_rows = is_cached_row.nonzero()[0]
        length = round_up_to_padding(len(unique_rows))
        capacity = min(len(unique_rows), int(max_bytes / (length * np.dtype(precision).itemsize)))
        self._buffer = allocate_aligned(capacity * length, precision).reshape(-1, length)
        self._cache = StoredGram(self._buffer)
        self._write_columns = source.create_column_writer(unique_rows, precision)
        self._row_positions = is_cached_row.cumsum() - 1  # in a cached column
        self._slots = np.full(len(is_cached_row), -1)  # each column's row of `_buffer`, or -1
        self._used_slot_count = 0

    def multiply(
        self,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Matrix,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> Matrix:
        if precision is not self._precision:
            return self._source.multiply(rows, columns, weights, precision, thread_pool)
        slots = self._cache_columns(columns, thread_pool)
        hits, misses = (slots.indices >= 0).nonzero()[0], (slots.indices < 0).nonzero()[0]
        positions = RaggedIndices(self._row_positions[rows.indices], rows.offsets)
        cached = slots.take(hits)
        out = self._cache.multiply(positions, cached, weights[:, hits], precision, thread_pool)
        if len(misses):
            out += self._source.multiply(
                rows, columns.take(misses), weights[:, misses], precision, thread_pool
            )
        return out

    def compute_block(
        self, rows: RaggedIndices, columns: RaggedIndices, out: Floats, thread_pool: ThreadPool
    ) -> None:
        slots = self._slots[columns.indices]
        misses = (slots < 0).nonzero()[0]
        # A gather loads whole cache lines, and the source computes only half of a symmetric block.
        gathered_count = min(CACHE_LINE_BYTES // out.itemsize, self._buffer.shape[1] / out.shape[1])
        gather_seconds = (1 + gathered_count / 2) * SECONDS_PER_READ
        saved_seconds = (0.5 - len(misses) / max(len(slots), 1)) * self.seconds_per_value
        if out.dtype != self._precision or saved_seconds < gather_seconds:
            self._source.compute_block(rows, columns, out, thread_pool)
            return
        positions = RaggedIndices(self._row_positions[rows.indices], rows.offsets)
        self._cache.compute_block(
            positions, columns._replace(indices=slots.clip(0)), out, thread_pool
        )
        missing_block = np.zeros_like(out[: len(misses)])
        self._source.compute_block(rows, columns.take(misses), missing_block, thread_pool)
        out[misses] = missing_block

    def compute_diagonal(self) -> Vector:
        return self._source.compute_diagonal()

    def estimate_roundoff(self, precision: Precision) -> Vector | None:
        return self._source.estimate_roundoff(precision)

    def _cache_columns(self, columns: RaggedIndices, thread_pool: ThreadPool) -> RaggedIndices:
        """Cache as many of the `columns` as fit. Return their slots, with -1 for the others."""
        missing = columns.indices[self._slots[columns.indices] < 0]
        start = self._used_slot_count
        if len(missing) and start < len(self._buffer):
            missing = np.unique(missing)[: len(self._buffer) - start]
            stop = start + len(missing)
            self._write_columns(missing, self._buffer[start:stop], thread_pool)
            self._slots[missing] = np.arange(start, stop)
            self._used_slot_count = stop
        return RaggedIndices(self._slots[columns.indices], columns.offsets)


def compute_full_matrix(
    gram: Gram, row_indices: Indices, thread_pool: ThreadPool, precision: Precision = np.float64
) -> Floats:
    """Compute `gram` on `row_indices`, in the layout that `StoredGram` takes."""
    length = round_up_to_padding(len(row_indices))
    matrix = allocate_aligned(len(row_indices) * length, precision).reshape(-1, length)
    rows = RaggedIndices.from_array(row_indices)
    gram.compute_block(rows, rows, matrix, thread_pool)
    return matrix
