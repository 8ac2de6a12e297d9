"""The Gram matrix of a kernel function, `kernel(A, B)`, which takes two sets of rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from widemargin.gram.base import Gram, RaggedIndices, round_up_to_padding
from widemargin.kernels.inputs import (
    KernelFunction,
    check_not_pointwise_function,
    count_rows,
    match_row_format,
    take_rows,
)
from widemargin.runtime.arrays import Floats, Indices, Matrix, Precision, Vector, to_dense
from widemargin.runtime.parallel import ThreadPool

MAX_VALUES_PER_CALL = 2**20  # the function's temporaries may be several times its result
DIAGONAL_BLOCK_ROWS = 64  # the function gives a diagonal only as part of a square block


class FunctionGram(Gram):
    """Calls the function from one thread only, because it need not be thread-safe."""

    seconds_per_value = 20e-9  # unknown, so assumed to be worth caching
    thread_safe = False

    def __init__(self, function: KernelFunction, left: Any, right: Any) -> None:
        self._function = function
        self._left, self._right = left, right

    def with_rows(self, X: Any) -> "FunctionGram":
        return FunctionGram(self._function, match_row_format(X, self._right), self._right)

    def with_columns(self, Z: Any) -> "FunctionGram":
        return FunctionGram(self._function, self._left, Z)

    def multiply(
        self,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Matrix,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> Matrix:
        out = np.zeros((len(weights), len(rows.indices)))
        for row_slice, column_slice, block in self._iter_blocks(rows, columns, thread_pool):
            out[:, row_slice] += weights[:, column_slice] @ block.T
        return out

    def compute_block(
        self, rows: RaggedIndices, columns: RaggedIndices, out: Floats, thread_pool: ThreadPool
    ) -> None:
        for _, column_slice, block in self._iter_blocks(rows, columns, thread_pool):
            out[column_slice, : len(block)] = block.T
            out[column_slice, len(block) : round_up_to_padding(len(block))] = 0

    def compute_diagonal(self) -> Vector:
        row_count = count_rows(self._left)
        batches = np.array_split(np.arange(row_count), -(-row_count // DIAGONAL_BLOCK_ROWS))
        square = self.with_columns(self._left)
        return np.concatenate([square._call_function(batch, batch).diagonal() for batch in batches])

    def _iter_blocks(
        self, rows: RaggedIndices, columns: RaggedIndices, thread_pool: ThreadPool
    ) -> Iterator[tuple[slice, slice, Matrix]]:
        """Yield a slice of `rows`, a slice of `columns`, and the kernel values between them."""
        for row_slice, group in zip(rows.iter_slices(), columns.iter_slices(), strict=True):
            if len(row_indices := rows.indices[row_slice]):
                step = max(1, MAX_VALUES_PER_CALL // len(row_indices))
                for start in range(group.start, group.stop, step):
                    thread_pool.raise_if_cancelled()
                    column_slice = slice(start, min(start + step, group.stop))
                    block = self._call_function(row_indices, columns.indices[column_slice])
                    yield row_slice, column_slice, block

    def _call_function(self, row_indices: Indices, column_indices: Indices) -> Matrix:
        A, B = take_rows(self._left, row_indices), take_rows(self._right, column_indices)
        try:
            block = to_dense(self._function(A, B))
        except (ValueError, TypeError, AttributeError, LookupError):
            check_not_pointwise_function(self._function, A)
            raise
        if block.ndim < 2:
            check_not_pointwise_function(self._function, A)
        if block.shape != (len(row_indices), len(column_indices)):
            raise ValueError(
                f"The kernel function returned shape {block.shape} for {len(row_indices)} rows "
                f"against {len(column_indices)}. kernel(A, B) must return a matrix of shape "
                "(len(A), len(B))."
            )
        if not np.isfinite(block).all():
            raise ValueError(
                "The kernel function returned NaN or infinity. Check X for missing values, and the "
                "function for division by zero or overflow."
            )
        return block
