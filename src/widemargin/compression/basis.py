"""Greedy selection of basis vectors, and the coefficients that reproduce given scores.

A partial Cholesky factor of the kernel matrix gives each row's coordinates in an orthonormal basis
of the selected vectors' span. Each pivot is the candidate that most reduces the feature-space
distance to the original functions: |residual score|^2 / residual diagonal.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import solve_triangular

from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.runtime.memory import check_memory
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.linalg import compute_cholesky, solve_cholesky

MAX_BLOCK_SIZE = 128  # pivots per step, so that the work is in matrix products
CANDIDATES_PER_PIVOT = 4
MIN_CANDIDATES = 256
MIN_RESIDUAL = 1e-10  # relative to k(x, x); a smaller pivot would amplify rounding errors

# Maps row indices and vector indices to the kernel values `[vector, row]`.
type KernelBlock = Callable[[Indices, Indices], Matrix]


class GreedyBasis:
    """A growing basis, whose candidates are the first `len(diagonal)` of the rows.

    `scores[function, row]` excludes the intercepts, and `diagonal` is k(x, x). Only the rows in
    `fit_rows` affect the selection and the coefficients, so the others can validate them.
    """

    def __init__(
        self,
        compute_block: KernelBlock,
        scores: Matrix,
        diagonal: Vector,
        fit_rows: Indices,
        max_size: int,
        thread_pool: ThreadPool,
    ) -> None:
        row_count = scores.shape[1]
        check_memory(
            8 * max_size * (row_count + 2 * max_size),
            f"A basis of {max_size:,} vectors",
            "Reduce max_vectors.",
        )
        self.pivots = np.zeros(0, np.intp)
        self.residual_diagonal = diagonal.copy()
        self._compute_block = compute_block
        self._thread_pool = thread_pool
        self._fit_rows = fit_rows
        self._candidates = fit_rows[fit_rows < len(diagonal)]
        self._min_pivots = MIN_RESIDUAL * abs(diagonal)
        self._factor = np.empty((max_size, row_count))
        self._normal_matrix = np.zeros((max_size, max_size))  # of the factor's fit rows
        self._projection = np.empty((max_size, len(scores)))  # the functions' coordinates
        self._residuals = scores.copy()  # the scores minus those of the projection
        self._rng = np.random.default_rng(0)

    def grow(self, size: int) -> None:
        """Add vectors until there are `size`, or until they span all the candidates."""
        while (count := min(size - len(self.pivots), MAX_BLOCK_SIZE)) > 0:
            if not len(pivots := self._select_pivots(count)):
                return
            self._append(pivots)

    def solve(self) -> tuple[Matrix, Matrix]:
        """Return the coefficients `[function, pivot]` and the score errors `[function, row]`.

        They minimise the squared score errors on the fit rows, plus a penalty on the feature-space
        distance from the original functions, which keeps the scores right far from those rows.
        """
        size = len(self.pivots)
        factor = self._factor[:size]
        penalty = abs(self.residual_diagonal).mean()
        matrix = self._normal_matrix[:size, :size] + penalty * np.eye(size)
        upper, _ = compute_cholesky(matrix, self._thread_pool)
        correction = solve_cholesky(upper, factor @ self._mask_fit_rows(self._residuals).T)
        coordinates = self._projection[:size] + correction
        coefficients = solve_triangular(factor[:, self.pivots], coordinates)
        return coefficients.T, self._residuals - correction.T @ factor

    def _mask_fit_rows(self, values: Matrix) -> Matrix:
        masked = np.zeros(values.shape)
        masked[:, self._fit_rows] = values[:, self._fit_rows]
        return masked

    def _select_pivots(self, count: int) -> Indices:
        """Return up to `count` pivots, chosen one by one from a sample of the candidates."""
        indices = self._candidates
        indices = indices[self.residual_diagonal[indices] > self._min_pivots[indices]]
        gains = _compute_gains(self._residuals[:, indices], self.residual_diagonal[indices])
        # The largest gains are close together, so the sample is drawn in proportion to the gain.
        order = np.argsort(-gains / self._rng.exponential(size=len(gains)))
        if not len(indices := indices[order[: max(CANDIDATES_PER_PIVOT * count, MIN_CANDIDATES)]]):
            return indices
        coordinates = self._factor[: len(self.pivots), indices]
        schur = self._compute_block(indices, indices) - coordinates.T @ coordinates
        residuals = self._residuals[:, indices]
        diagonal = self.residual_diagonal[indices]
        factor = np.empty((count, len(indices)))
        pivots = []
        for rank in range(count):
            if not len(usable := np.flatnonzero(diagonal > self._min_pivots[indices])):
                break
            pivot = usable[_compute_gains(residuals[:, usable], diagonal[usable]).argmax()]
            scale = np.sqrt(diagonal[pivot])
            factor[rank] = (schur[pivot] - factor[:rank, pivot] @ factor[:rank]) / scale
            residuals -= np.outer(residuals[:, pivot] / scale, factor[rank])
            diagonal -= factor[rank] ** 2
            diagonal[pivot] = 0
            pivots.append(pivot)
        return indices[pivots]

    def _append(self, pivots: Indices) -> None:
        start = len(self.pivots)
        stop = start + len(pivots)
        block = self._compute_block(np.arange(self._factor.shape[1]), pivots)
        block -= self._factor[:start, pivots].T @ self._factor[:start]
        upper, _ = compute_cholesky(block.take(pivots, axis=1), self._thread_pool)
        inverse = solve_triangular(upper, np.eye(len(pivots))).T
        rows = np.matmul(inverse, block, out=self._factor[start:stop])
        self._projection[start:stop] = inverse @ self._residuals[:, pivots].T
        self._residuals -= self._projection[start:stop].T @ rows
        products = self._mask_fit_rows(rows) @ self._factor[:stop].T
        self._normal_matrix[start:stop, :stop] = products
        self._normal_matrix[:stop, start:stop] = products.T
        self.residual_diagonal -= (rows[:, : len(self.residual_diagonal)] ** 2).sum(axis=0)
        self.residual_diagonal[pivots] = 0
        self.pivots = np.concatenate([self.pivots, pivots])


def _compute_gains(residuals: Matrix, diagonal: Vector) -> Vector:
    """Return the decrease in squared feature-space distance from adding each candidate alone."""
    return np.einsum("ij,ij->j", residuals, residuals) / diagonal
