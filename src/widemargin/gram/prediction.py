"""Weighted sums of kernel values between new rows and a model's support vectors."""

from collections.abc import Callable
from functools import cached_property
from math import ceil, inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widemargin.gram.base import Gram, RaggedIndices
from widemargin.gram.factory import create_gram
from widemargin.gram.standard import StandardGram
from widemargin.gram.tiled import TiledGram
from widemargin.gram.tournament import MIN_ROWS_PER_CLASS, Tournament
from widemargin.kernels.base import Kernel
from widemargin.kernels.inputs import KernelFunction, count_rows, take_rows
from widemargin.runtime.arrays import Indices, Matrix, Precision, Vector
from widemargin.runtime.costs import MIN_SLICE_SECONDS, count_chunks
from widemargin.runtime.parallel import ThreadPool, resolve_thread_count

MAX_ROWWISE_ROWS = 8  # up to this many, reading the support vectors once per row beats the tiles
PANEL_ROWS = 64  # a chunk of a multiple of this many rows fills its panels
CACHED_CHUNK_VALUES = 2**18  # a chunk's sums or rows of this size stay in the L2 cache
MAX_CHUNK_SUMS = 2**22  # limits memory, since one-vs-one has about class_count ** 2 sums per row
MAX_TOURNAMENT_VALUES = 2**22  # in a chunk's rows and scores; a large chunk fills more panels
CHUNKS_PER_THREAD = 4  # for load balancing
MIN_FLOAT32_SECONDS = 200e-6  # a shorter job cannot repay the cost of the error bounds
# Limits on the mean float32 error bound of a sum, where the margin is 1.
MIN_ERROR_BOUND = 1e-15  # below it, the weights may underflow
MAX_ERROR_BOUND = 0.3  # above it, too many rows may be evaluated again, so a sample decides
SAMPLE_PERIOD = 32  # one in this many rows is in that sample
MAX_UNCERTAIN_FRACTION = 0.3  # of the sample's labels; float32 saves about half of the time

type Postprocess = Callable[[Matrix], NDArray[Any]]
type FindCertainLabels = Callable[[Matrix, Vector], Indices]


def select_precomputed_columns(X: Matrix, support: Indices) -> Matrix:
    """The kernel function of a precomputed model, whose support vectors are column indices."""
    return X[:, support]


def map_row_chunks[Result](
    task: Callable[[Any, ThreadPool], Result],
    X: Any,
    gram: Gram,
    column_count: int,
    max_chunk_rows: int,
    n_jobs: int | None,
) -> list[Result]:
    """Return `task(rows, thread_pool)` for consecutive chunks of the rows of `X`.

    The task compares each row with `column_count` columns of `gram`, in float64.
    """
    row_count = count_rows(X)
    thread_count = resolve_thread_count(n_jobs) if gram.thread_safe else 1
    seconds = 2 * row_count * column_count * gram.seconds_per_value
    chunk_count = count_chunks(seconds, MIN_SLICE_SECONDS, CHUNKS_PER_THREAD * thread_count)
    step = min(PANEL_ROWS * ceil(row_count / (chunk_count * PANEL_ROWS)), max_chunk_rows)
    return _map_row_slices(task, X, step, thread_count)


def _map_row_slices[Result](
    task: Callable[[Any, ThreadPool], Result], X: Any, step: int, thread_count: int
) -> list[Result]:
    with ThreadPool(thread_count) as thread_pool:
        return thread_pool.map(
            lambda start: task(take_rows(X, slice(start, start + step)), thread_pool),
            range(0, count_rows(X), step),
        )


class KernelExpansion:
    """Computes `sums[output, group, row]`, the sum of `weights[output, j] * k(row, vectors[j])`
    over the support vectors j of one group. `group_offsets` delimits the groups."""

    def __init__(
        self, kernel: Kernel | KernelFunction, vectors: Any, weights: Matrix, group_offsets: Indices
    ) -> None:
        self.kernel = kernel
        self.vectors = vectors
        self.weights = np.array(weights, np.float64, order="C")
        self._columns = RaggedIndices(np.arange(weights.shape[1]), group_offsets)
        self._sums_per_row = len(weights) * (len(group_offsets) - 1)

    def _create_gram(self) -> Gram:
        return create_gram(self.vectors, self.kernel)

    @cached_property
    def _gram(self) -> Gram:
        return self._create_gram()

    @cached_property
    def _max_rowwise_rows(self) -> int:
        if not isinstance(self._gram, StandardGram):
            return -1
        return min(MAX_ROWWISE_ROWS, MAX_CHUNK_SUMS // self._sums_per_row)

    def compute_diagonal(self, X: Any) -> Vector:
        """Return k(x, x) for each row of `X`."""
        return self._gram.with_rows(X).compute_diagonal()

    def evaluate(self, X: Any, postprocess: Postprocess, n_jobs: int | None) -> NDArray[Any]:
        """Return `postprocess(sums)` for each chunk of rows, concatenated along the first axis."""
        if count_rows(X) <= self._max_rowwise_rows:
            gram: Any = self._gram
            return postprocess(gram.multiply_rowwise(X, self.weights, self._columns.offsets))
        return self._evaluate_in_tiles(X, postprocess, n_jobs)

    def classify(
        self,
        X: Any,
        postprocess: Postprocess,
        find_certain_labels: FindCertainLabels,
        n_jobs: int | None,
        pair_intercepts: Vector | None = None,
    ) -> NDArray[Any]:
        """Like `evaluate`, for class indices, but in float32 where that cannot change the result.

        `find_certain_labels(sums, error_bounds)` returns each row's class index, or -1 if an error
        within the row's bound could change it. Those rows are evaluated again in float64.
        `pair_intercepts` marks a one-vs-one model whose groups are its classes.
        """
        seconds = 2 * count_rows(X) * self.weights.shape[1] * self._gram.seconds_per_value
        if seconds < MIN_FLOAT32_SECONDS or not self._gram.supports_float32:
            return self.evaluate(X, postprocess, n_jobs)
        float32_gram = self._float32_gram or self._gram
        max_bound = MAX_ERROR_BOUND if self._float32_gram else inf

        def classify_chunk(rows: Any, thread_pool: ThreadPool) -> Indices:
            gram = float32_gram.with_rows(rows)
            if (error_bounds := self._compute_error_bounds(gram, max_bound)) is None:
                return np.full(count_rows(rows), -1)
            if tournament and pair_intercepts is not None:
                return tournament.find_winners(gram, pair_intercepts, error_bounds, thread_pool)
            sums = self._compute_sums(gram, count_rows(rows), np.float32, thread_pool)
            return find_certain_labels(sums, error_bounds)

        tournament = None if pair_intercepts is None else self._tournament
        if not self._float32_gram:  # a large bound is still useful if most scores exceed it
            sample = take_rows(X, np.arange(0, count_rows(X), SAMPLE_PERIOD))
            if count_rows(sample) < PANEL_ROWS or (
                np.mean(self._map_chunks(sample, classify_chunk, n_jobs) < 0)
                > MAX_UNCERTAIN_FRACTION
            ):
                return self.evaluate(X, postprocess, n_jobs)
        if tournament and tournament.is_worthwhile(count_rows(X)):
            labels = self._map_large_chunks(X, classify_chunk, n_jobs)
        else:
            tournament = None
            labels = self._map_chunks(X, classify_chunk, n_jobs)
        if len(uncertain := (labels < 0).nonzero()[0]):
            labels[uncertain] = self._evaluate_in_tiles(
                take_rows(X, uncertain), postprocess, n_jobs
            )
        return labels

    def _evaluate_in_tiles(self, X: Any, postprocess: Postprocess, n_jobs: int | None) -> Any:
        def evaluate_chunk(rows: Any, thread_pool: ThreadPool) -> NDArray[Any]:
            gram = self._gram.with_rows(rows)
            return postprocess(self._compute_sums(gram, count_rows(rows), np.float64, thread_pool))

        return self._map_chunks(X, evaluate_chunk, n_jobs)

    @cached_property
    def _float32_gram(self) -> Gram | None:
        """The fastest form of the Gram matrix whose float32 error bounds are useful, if any."""
        if not self._gram.supports_float32:
            return None
        grams = self._gram.quantize(inf, ThreadPool()), self._gram
        return next((gram for gram in grams if self._compute_error_bounds(gram) is not None), None)

    @cached_property
    def _tournament(self) -> Tournament | None:
        if not isinstance(self._float32_gram, TiledGram):
            return None
        return Tournament(self._float32_gram, self.weights, self._columns.offsets)

    @cached_property
    def _max_weight_norm(self) -> float:
        """The largest L1 norm of the weights of one sum."""
        groups = self._columns.iter_slices()
        return max(abs(self.weights[:, group]).sum(axis=1).max() for group in groups)

    def _compute_error_bounds(
        self, gram: Gram, max_bound: float = MAX_ERROR_BOUND
    ) -> Vector | None:
        """Bound the float32 error of each row's sums. Return None if float32 is not worthwhile."""
        if (roundoff := gram.bound_roundoff(np.float32)) is None:
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            error_bounds = roundoff * self._max_weight_norm
            return error_bounds if MIN_ERROR_BOUND < error_bounds.mean() < max_bound else None

    def _map_chunks(
        self, X: Any, task: Callable[[Any, ThreadPool], NDArray[Any]], n_jobs: int | None
    ) -> NDArray[Any]:
        """Concatenate `task(rows, thread_pool)` over chunks of the rows of `X`."""
        values_per_row = max(self._sums_per_row, getattr(X, "size", 0) // count_rows(X))
        max_rows = PANEL_ROWS * max(CACHED_CHUNK_VALUES // (values_per_row * PANEL_ROWS), 1)
        max_rows = min(max_rows, max(MAX_CHUNK_SUMS // self._sums_per_row, 1))
        chunks = map_row_chunks(task, X, self._gram, self.weights.shape[1], max_rows, n_jobs)
        return np.concatenate(chunks)

    def _map_large_chunks(
        self, X: Any, task: Callable[[Any, ThreadPool], Indices], n_jobs: int | None
    ) -> Indices:
        """As `_map_chunks`, with as few chunks as occupy the threads, for a `Tournament`."""
        row_count = count_rows(X)
        class_count = len(self.weights) + 1
        min_rows = MIN_ROWS_PER_CLASS * class_count
        thread_count = resolve_thread_count(n_jobs)
        value_count = getattr(X, "size", 0) + 4 * class_count * row_count
        chunk_count = thread_count * ceil(value_count / (thread_count * MAX_TOURNAMENT_VALUES))
        step = ceil(row_count / min(chunk_count, row_count // min_rows))
        return np.concatenate(_map_row_slices(task, X, step, thread_count))

    def _compute_sums(
        self, gram: Gram, row_count: int, precision: Precision, thread_pool: ThreadPool
    ) -> Matrix:
        size = (len(self._columns.offsets) - 1) * row_count  # every row is in every group
        rows = RaggedIndices(np.arange(size) % row_count, np.arange(0, size + 1, row_count))
        sums = gram.multiply(rows, self._columns, self.weights, precision, thread_pool)
        return sums.reshape(len(sums), -1, row_count)
