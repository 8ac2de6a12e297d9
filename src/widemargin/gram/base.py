"""The interface through which the kernel solvers and prediction access the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from widemargin.runtime.arrays import Floats, Indices, Matrix, Precision, Vector, compute_sizes
from widemargin.runtime.parallel import ThreadPool

# A block's row length is padded to a multiple of this, the largest lane count of a SIMD register.
PADDING = 16

type ColumnWriter = Callable[[Indices, Floats, ThreadPool], None]


def round_up_to_padding(count: int) -> int:
    return -(-count // PADDING) * PADDING


class RaggedIndices(NamedTuple):
    """Concatenated groups of indices: group g is `indices[offsets[g] : offsets[g + 1]]`.

    One call carries a group for each problem of a batch, which amortises Python's overhead.
    """

    indices: Indices
    offsets: Indices

    @classmethod
    def from_array(cls, indices: Indices) -> Self:
        """Create a single group."""
        return cls(indices, np.array([0, len(indices)]))

    @property
    def sizes(self) -> Indices:
        return compute_sizes(self.offsets)

    def take(self, positions: Indices) -> "RaggedIndices":
        """Select the entries at ascending `positions`, keeping each in its group."""
        return RaggedIndices(self.indices[positions], positions.searchsorted(self.offsets))

    def iter_slices(self) -> Iterator[slice]:
        return (slice(start, stop) for start, stop in pairwise(self.offsets.tolist()))


class Gram(ABC):
    """The matrix K[i, j] = k(row i, column j), which need not exist in memory.

    In training, the rows and the columns are the same samples. In prediction, the rows are new.
    """

    #: The estimated cost of one float32 value on one thread. It selects algorithms only.
    seconds_per_value: float
    thread_safe = True
    exploits_symmetry = False  # whether a float64 product costs half when `rows is columns`
    prefers_inverted_index = False  # whether the rows are sparse and have few features in common
    supports_float32 = False  # whether float32 is faster, and accurate enough to optimise with

    @abstractmethod
    def multiply(
        self,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Matrix,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> Matrix:
        """Return `weights[:, group] @ K[rows, columns].T` for each group, stacked horizontally.

        `weights` has a column for each entry of `columns`, and the result one for each of `rows`.
        """

    @abstractmethod
    def compute_block(
        self, rows: RaggedIndices, columns: RaggedIndices, out: Floats, thread_pool: ThreadPool
    ) -> None:
        """Write each group's `K[rows, columns].T` to `out`, in its dtype, stacked vertically.

        `out` is contiguous, and has at least `round_up_to_padding(rows.sizes.max())` columns.
        """

    @abstractmethod
    def compute_diagonal(self) -> Vector:
        """Return k(x, x) for every row."""

    def estimate_roundoff(self, precision: Precision) -> Vector | None:
        """Return, for each row, an error bound on one term of a product, or None if unknown."""
        return None

    def bound_roundoff(self, precision: Precision) -> Vector | None:
        """Like `estimate_roundoff`, but without assuming that the errors in a value are random."""
        return self.estimate_roundoff(precision)

    def quantize(self, max_roundoff: float, thread_pool: ThreadPool) -> "Gram":
        """Return this matrix with faster and coarser float32 values, or else this matrix itself.

        The mean of the result's `estimate_roundoff` is at most about `max_roundoff`.
        """
        return self

    def create_column_writer(self, row_indices: Indices, precision: Precision) -> ColumnWriter:
        """Return `write(column_indices, out, thread_pool)`: `compute_block` for fixed rows."""
        rows = RaggedIndices.from_array(row_indices)
        return lambda column_indices, out, thread_pool: self.compute_block(
            rows, RaggedIndices.from_array(column_indices), out, thread_pool
        )

    def with_rows(self, X: Any) -> "Gram":
        """Return the matrix between the rows of `X` and this matrix's columns."""
        raise NotImplementedError(f"{type(self).__name__} cannot evaluate its kernel on new rows.")

    def with_columns(self, Z: Any) -> "Gram":
        """Return the matrix between this matrix's rows and the rows of `Z`."""
        raise NotImplementedError(f"{type(self).__name__} cannot evaluate its kernel on new rows.")
