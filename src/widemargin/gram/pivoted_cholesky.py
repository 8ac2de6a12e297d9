"""A low-rank factor L of the Gram matrix, with L L' = K, by blocked Cholesky with pivoting."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from widemargin.gram.base import Gram, RaggedIndices, round_up_to_padding
from widemargin.runtime.arrays import Indices, Matrix
from widemargin.runtime.parallel import ThreadPool, single_threaded_blas

BLOCK_SIZE = 96  # candidate pivots per step, so that the work is in matrix products
MIN_PIVOT_RATIO = 1e-3  # to the largest candidate; a smaller pivot would amplify rounding errors
# Limits on the residual diagonal, relative to k(x, x).
ROUNDOFF = 16 * np.finfo(np.float64).eps
MIN_RESIDUAL = -1e-6  # a smaller one shows that K is indefinite


def compute_pivoted_cholesky(
    gram: Gram, row_indices: Indices, tolerance: float, max_rank: int, thread_pool: ThreadPool
) -> Matrix | None:
    """Return L, for which L L' equals K on `row_indices` to within `tolerance` or roundoff.

    Returns None if that needs more than `max_rank` columns, or K is not positive semidefinite.
    """
    diagonal = gram.compute_diagonal()[row_indices]
    if diagonal.min() < 0:
        return None
    # Scaling K to a unit diagonal keeps the small rows as accurate as the large ones.
    scales = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    residuals = (diagonal > 0).astype(float)
    max_residuals = np.maximum(ROUNDOFF, tolerance / (scales * scales.max()))
    row_count = len(row_indices)
    factor = np.empty((min(max_rank, row_count) + BLOCK_SIZE, row_count))  # transposed
    rank = 0
    rows = RaggedIndices.from_array(row_indices)
    with single_threaded_blas():
        while len(remaining := (residuals > max_residuals).nonzero()[0]):
            thread_pool.raise_if_cancelled()
            if rank >= max_rank or residuals.min() < MIN_RESIDUAL:
                return None
            candidates = remaining[np.argsort(-residuals[remaining], kind="stable")[:BLOCK_SIZE]]
            block = np.empty((len(candidates), round_up_to_padding(row_count)))
            columns = RaggedIndices.from_array(row_indices[candidates])
            gram.compute_block(rows, columns, block, thread_pool)
            block = block[:, :row_count] / scales / scales[candidates, None]
            block -= factor[:rank, candidates].T @ factor[:rank]
            residuals[candidates] = block[:, candidates].diagonal()
            if (max_pivot := residuals[candidates].max()) <= ROUNDOFF:
                continue
            min_pivot = max(MIN_PIVOT_RATIO * max_pivot, ROUNDOFF)
            lower, order, count, _ = lapack.dpstrf(block[:, candidates], min_pivot, lower=True)
            pivots = order[:count] - 1
            new_rows = solve_triangular(lower[:count, :count], block[pivots], lower=True)
            factor[rank : rank + count] = new_rows
            rank += count
            residuals -= np.einsum("ij,ij->j", new_rows, new_rows)
            residuals[candidates[pivots]] = 0
    if residuals.min() < MIN_RESIDUAL or not rank:
        return None
    return np.multiply(factor[:rank].T, scales[:, None], order="C")
