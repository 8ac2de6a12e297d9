"""Brute-force nearest-neighbour search, by distance in a kernel's feature space."""

from functools import partial
from typing import Any

import numpy as np

from widemargin.gram.base import RaggedIndices, round_up_to_padding
from widemargin.gram.composed import ComposedGram
from widemargin.gram.factory import create_gram
from widemargin.gram.prediction import map_row_chunks
from widemargin.kernels.base import Kernel
from widemargin.kernels.inputs import KernelFunction, count_rows
from widemargin.kernels.ranking import build_ranking_distance
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.runtime.jit import jit
from widemargin.runtime.parallel import ThreadPool
from widemargin.runtime.simd import REGISTER_BYTES, load, reduce_max

BLOCK_QUERY_ROWS = 128
BLOCK_VALUES = 768 * BLOCK_QUERY_ROWS  # a block of this size stays in the L2 cache
MAX_CHUNK_ROWS = 1024  # query rows that one thread preprocesses together


class NearestRows:
    """Ranks the training rows j by `scale * gram[query, j] + shifts[j]`. Ties go to the first."""

    def __init__(self, kernel: Kernel | KernelFunction, X: Any) -> None:
        self._ranking = None
        if isinstance(kernel, Kernel):
            self._ranking = build_ranking_distance(kernel.expression())
        if self._ranking is None:
            self._gram = create_gram(X, kernel)
            self._scale, self._shifts = -2.0, np.array(self._gram.compute_diagonal())
        else:
            self._gram = ComposedGram.from_rows(X, self._ranking.expression, exact_distances=True)
            self._scale = 1.0
            self._shifts = np.zeros(count_rows(X))

    def find_neighbors(
        self, X: Any, neighbor_count: int, n_jobs: int | None
    ) -> tuple[Matrix, Indices]:
        """Return the distances and indices of each query row's neighbours, nearest first."""
        task = partial(self._search_chunk, neighbor_count)
        chunks = map_row_chunks(task, X, self._gram, len(self._shifts), MAX_CHUNK_ROWS, n_jobs)
        squared_distances, indices = map(np.concatenate, zip(*chunks, strict=True))
        return np.sqrt(np.maximum(squared_distances, 0)), indices

    def _search_chunk(
        self, neighbor_count: int, X: Any, thread_pool: ThreadPool
    ) -> tuple[Matrix, Indices]:
        gram = self._gram.with_rows(X)
        query_count = count_rows(X)
        training_count = len(self._shifts)
        keys = np.full((query_count, neighbor_count), np.inf)
        indices = np.zeros(keys.shape, np.intp)
        for query_start in range(0, query_count, BLOCK_QUERY_ROWS):
            queries = slice(query_start, query_start + BLOCK_QUERY_ROWS)
            rows = RaggedIndices.from_array(np.arange(query_count)[queries])
            padded_count = round_up_to_padding(len(rows.indices))
            buffer = np.empty((min(BLOCK_VALUES // padded_count, training_count), padded_count))
            for start in range(0, training_count, len(buffer)):
                thread_pool.raise_if_cancelled()
                block = buffer[: training_count - start]
                columns = RaggedIndices.from_array(np.arange(start, start + len(block)))
                gram.compute_block(rows, columns, block, thread_pool)
                _merge_block(
                    block, start, self._scale, self._shifts, keys[queries], indices[queries]
                )
        if self._ranking is None:
            return keys + gram.compute_diagonal()[:, None], indices
        return self._ranking.to_squared_distances(keys), indices


@jit
def _merge_block(
    block: Matrix, start: int, scale: float, shifts: Vector, keys: Matrix, indices: Indices
) -> None:
    """Insert the training rows of `block`, from index `start`, into each query's sorted `keys`."""
    lane_count = REGISTER_BYTES // 8
    stride = block.shape[1]
    max_keys = np.full(stride, -np.inf)
    for query in range(len(keys)):
        max_keys[query] = keys[query, -1]
    for j in range(len(block)):
        shift = shifts[start + j]
        for first in range(0, len(keys), lane_count):
            new_keys = scale * load(block, j * stride + first) + shift
            if reduce_max(load(max_keys, first) - new_keys) > 0:
                for query in range(first, min(first + lane_count, len(keys))):
                    key = scale * block[j, query] + shift
                    if key < max_keys[query]:
                        rank = keys.shape[1] - 1
                        while rank and key < keys[query, rank - 1]:
                            keys[query, rank] = keys[query, rank - 1]
                            indices[query, rank] = indices[query, rank - 1]
                            rank -= 1
                        keys[query, rank] = key
                        indices[query, rank] = start + j
                        max_keys[query] = keys[query, -1]
