"""The Newton direction, by the cheapest of primal Cholesky, Woodbury and conjugate gradients.

Let F be the free rows of X, S their Hessian weights sigma * row_scale (see `smoothed_loss`), and A
their segment indicators. The direction p in w and the direction e in the intercepts solve

    p + F' S (F p + A e) = -gradient,    A' S (F p + A e) = -intercept_gradient

An intercept whose segment has no free row gets the small curvature `intercept_damping`.
`solve_primal_system` and `solve_cg` need only sums over the rows, so they also serve a cluster.
"""

from collections.abc import Callable
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from widemargin.data.features import Features
from widemargin.runtime.arrays import Indices, Mask, Matrix, Vector
from widemargin.runtime.costs import SECONDS_PER_VALUE
from widemargin.runtime.jit import jit_no_refcount
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.linalg import (
    MAX_CG_ITERATIONS,
    MAX_NARROW_COLUMNS,
    compute_cholesky,
    estimate_cholesky_seconds,
    solve_cholesky,
    solve_inexactly,
)
from widemargin.solvers.linear.optimality import add_intercepts
from widemargin.solvers.problem import Settings

INTERCEPT_DAMPING = 1e-8  # relative to one row's curvature
_MAX_WOODBURY_CONDITION = 1e11  # the loss's curvature over the penalty's
_MIN_CG_ITERATIONS = 25
_MIN_INCREMENTAL_ROWS = 64  # a normal matrix of fewer is recomputed, which is cheap and more exact
RECOMPUTE = 2**62  # an update count that discards a normal matrix
_CALL_SECONDS = 20e-6  # Python overhead of one CG iteration


def solve_primal_system(
    normal_matrices: Matrix,
    intercept_damping: Vector,
    sigma: float,
    gradient: Vector,
    intercept_gradient: Vector,
    thread_pool: ThreadPool,
) -> tuple[Vector, Vector, float]:
    """Factor I + F' S F, bordered by the intercepts. Return p, e and Cholesky's diagonal shift."""
    rhs = -np.concatenate((gradient, intercept_gradient))
    hessian = np.zeros((len(rhs), len(rhs)))
    assemble_hessian(normal_matrices, np.arange(len(gradient)), intercept_damping, sigma, hessian)
    factor, shift = compute_cholesky(hessian, thread_pool)
    direction = solve_cholesky(factor, rhs)
    return direction[: len(gradient)], direction[len(gradient) :], shift


@jit_no_refcount
def assemble_hessian(
    normal_matrices: Matrix,
    features: Indices,
    intercept_damping: Vector,
    sigma: float,
    hessian: Matrix,
) -> None:
    """Write the upper triangle for the ascending `features`, followed by the intercepts.

    `normal_matrices` has one matrix for each segment. Segments share X's columns, and each has a
    column of ones.
    """
    size, last = np.uintp(len(features)), np.uintp(normal_matrices.shape[1] - 1)
    for segment in range(len(normal_matrices)):
        for row in range(size):
            feature = np.uintp(features[row])
            for column in range(row, size):
                value = sigma * normal_matrices[segment, feature, np.uintp(features[column])]
                hessian[row, column] = hessian[row, column] + value if segment else value
            hessian[row, row] += segment == 0
    for segment in range(len(intercept_damping)):
        index = size + np.uintp(segment)
        for row in range(index):
            value = normal_matrices[segment, features[row], last] if row < size else 0.0
            hessian[row, index] = sigma * value
        # Adding the damping instead could outweigh the penalty on w.
        curvature = max(normal_matrices[segment, last, last], intercept_damping[segment])
        hessian[index, index] = sigma * curvature


@jit_no_refcount
def select_normal_rows(
    free: Mask,
    row_scale: Vector,
    offsets: Indices,
    segment: int,
    state: tuple[Matrix, Mask, Indices],
    rows: Indices,
    weights: Vector,
) -> np.intp:
    """Write the `rows` and signed `weights` to add to a segment's normal matrix. Return the count.

    `state` is the normal matrices, the rows that they hold, and each one's updates since it was
    last recomputed. The matrix is zeroed if recomputing is cheaper, or limits the rounding error.
    """
    normal_matrices, is_summed, update_counts = state
    start, stop = np.uintp(offsets[segment]), np.uintp(offsets[segment + 1])
    free_count = changed_count = 0
    for i in range(start, stop):
        free_count += free[i]
        changed_count += free[i] != is_summed[i]
    update_counts[segment] += changed_count
    is_incremental = max(2 * changed_count, _MIN_INCREMENTAL_ROWS) < free_count
    if not (is_incremental and update_counts[segment] < 4 * free_count):
        is_incremental = False
        update_counts[segment] = 0
        normal_matrices[segment].fill(0.0)
    count = np.uintp(0)
    for i in range(start, stop):
        rows[count] = i  # branch-free
        count += np.uintp(free[i] != (is_summed[i] & is_incremental))
        is_summed[i] = free[i]
    for k in range(count):
        row = np.uintp(rows[k])
        weights[k] = row_scale[row] if free[row] else -row_scale[row]
    return np.intp(count)


class FreeRows(NamedTuple):
    F: Features
    hessian_weights: Vector  # S
    indicators: Matrix  # A'
    thread_pool: ThreadPool

    def compute_preconditioner_terms(self) -> tuple[Vector, Matrix, Vector]:
        """Return the diagonal of A' S A, the matrix A' S F, and the diagonal of F' S F."""
        F, weights, indicators, thread_pool = self
        sums = [F.multiply_transposed(row * weights, thread_pool) for row in indicators]
        squares = F.compute_column_squares(weights)
        return indicators @ weights, np.reshape(sums, (-1, F.shape[1])), squares

    def multiply_hessian(self, p: Vector, e: Vector) -> Vector:
        """Return F' S (F p + A e)."""
        scores = self.F.multiply(p, self.thread_pool) + e @ self.indicators
        return self.F.multiply_transposed(self.hessian_weights * scores, self.thread_pool)


def solve_cg(
    preconditioner_terms: tuple[Vector, Matrix, Vector],
    multiply_hessian: Callable[[Vector, Vector], Vector],
    intercept_damping: Vector,
    gradient: Vector,
    intercept_gradient: Vector,
    max_iterations: int,
    settings: Settings,
) -> tuple[Vector, Vector, int]:
    """Return p, e and the iteration count. Eliminating e centers each segment's free rows."""
    total_weights, sums, squares = preconditioner_terms
    total_weights = np.where(total_weights > 0, total_weights, intercept_damping)
    means = sums / total_weights[:, None]

    def multiply(p: Vector) -> Vector:
        return p + multiply_hessian(p, -(means @ p))

    # The full diagonal would spread the cluster of eigenvalues at 1 that wide data has.
    diagonal = 1 + 0.01 * np.maximum(squares - total_weights @ means**2, 0)
    rhs = intercept_gradient @ means - gradient
    p, iteration_count = solve_inexactly(multiply, rhs, diagonal, max_iterations, settings)
    return p, -intercept_gradient / total_weights - means @ p, iteration_count


class Direction(NamedTuple):
    w: Vector  # p
    intercepts: Vector  # e
    scores: Vector  # X p + A e, for all rows
    has_exact_scores: bool  # False if they were adjusted, and so differ from X p + A e
    hessian_product: Vector | None  # F' S (F p + A e), if the solver yields it for free


class NewtonSystem:
    """Updates F' F or F F' incrementally, since the free set changes little between steps."""

    def __init__(
        self, X: Features, segments: list[slice], row_scale: Vector, settings: Settings
    ) -> None:
        self._X = X
        self._segments = segments
        self._row_scale = row_scale
        self._settings = settings
        self._thread_pool = settings.thread_pool
        first_scales = row_scale.take([segment.start for segment in segments], mode="clip")
        self.intercept_damping = INTERCEPT_DAMPING * first_scales
        # A problem with no intercept has one normal matrix too.
        self.offsets = np.array([0, *([segment.stop for segment in segments] or X.shape[:1])])
        self._is_summed = np.zeros(X.shape[0], np.bool_)  # in the normal matrices
        self._update_counts = np.zeros(len(self.offsets) - 1, np.intp)
        self._row_gram = np.zeros((0, 0))
        self._gram_rows = np.zeros(0, np.intp)
        self._max_row_curvature = 0.0  # row_scale * |x|^2, of all rows ever in `_row_gram`
        self._expected_cg_iterations = _MIN_CG_ITERATIONS

    @cached_property
    def normal_state(self) -> tuple[Matrix, Mask, Indices]:
        """The `state` of `select_normal_rows`, which wide X never needs."""
        size = self._X.shape[1] + 1
        matrices = np.zeros((len(self._update_counts), size, size))
        return matrices, self._is_summed, self._update_counts

    def solve(self, free: Mask, sigma: float, *gradients: Vector) -> Direction:
        """`gradients` are the gradient in w and the gradient in the intercepts."""
        X = self._X
        row_count, feature_count = X.shape
        if feature_count <= MAX_NARROW_COLUMNS:
            return self._solve_primal(free, sigma, *gradients)
        rows = free.nonzero()[0]
        new_count = min(int(np.count_nonzero(free != self._is_summed)), len(rows))
        primal_seconds = estimate_cholesky_seconds(feature_count, X.nnz)
        primal_seconds += new_count * X.normal_seconds_per_row / 2
        new_count = len(rows) - int(np.count_nonzero(free[self._gram_rows]))
        woodbury_seconds = estimate_cholesky_seconds(len(rows), X.nnz)
        woodbury_seconds += new_count * len(rows) * X.gram_seconds_per_value / 2
        cg_seconds = (2 * X.nnz * len(rows) / row_count + 10 * feature_count) * SECONDS_PER_VALUE
        break_even = min(woodbury_seconds, primal_seconds) / (cg_seconds + _CALL_SECONDS)
        if break_even > self._expected_cg_iterations or break_even == inf:
            max_iterations = int(min(2 * break_even, MAX_CG_ITERATIONS))
            direction = self._solve_cg(rows, sigma, max_iterations, *gradients)
            if self._expected_cg_iterations < max_iterations or max_iterations == MAX_CG_ITERATIONS:
                return direction
        # With fewer rows than columns F' F is singular, and rounding may swamp the identity.
        use_woodbury = woodbury_seconds < (2 if len(rows) < feature_count else 1) * primal_seconds
        # But F F' loses small columns beside large ones, which matters for a large sigma.
        if sigma * self._max_row_curvature > _MAX_WOODBURY_CONDITION:
            use_woodbury &= primal_seconds >= 20 * woodbury_seconds + 100 * _CALL_SECONDS
        if use_woodbury:
            return self._solve_woodbury(rows, sigma, *gradients)
        return self._solve_primal(free, sigma, *gradients)

    def create_direction(self, p: Vector, e: Vector, product: Vector | None = None) -> Direction:
        scores = self._X.multiply(p, self._thread_pool)
        add_intercepts(scores, self._segments, e, self._thread_pool)
        return Direction(p, e, scores, True, product)

    def get_free_rows(self, rows: Indices, sigma: float) -> FreeRows:
        indicators = [(rows >= segment.start) & (rows < segment.stop) for segment in self._segments]
        matrix = np.array(indicators, np.float64).reshape(len(indicators), len(rows))
        return FreeRows(
            self._X.take(rows), sigma * self._row_scale[rows], matrix, self._thread_pool
        )

    def reset_normal_matrix(self) -> None:
        """Discard the rounding errors that adding and removing rows has accumulated."""
        self._update_counts[:] = RECOMPUTE

    def compute_normal_matrix(self, free: Mask) -> Matrix:
        """Return `Features.compute_normal_matrix` of each segment's free rows, by `row_scale`."""
        state = self.normal_state
        rows, weights = np.empty(len(free), np.intp), np.empty(len(free))
        for segment, matrix in enumerate(state[0]):
            count = select_normal_rows(
                free, self._row_scale, self.offsets, segment, state, rows, weights
            )
            matrix += self._X.compute_normal_matrix(
                rows[:count], weights[:count], self._thread_pool
            )
        return state[0]

    def _solve_primal(self, free: Mask, sigma: float, *gradients: Vector) -> Direction:
        gradient, intercept_gradient = gradients
        hessian_terms = self.compute_normal_matrix(free), self.intercept_damping, sigma
        p, e, shift = solve_primal_system(
            *hessian_terms, gradient, intercept_gradient, self._thread_pool
        )
        if shift:
            self.reset_normal_matrix()
        return self.create_direction(p, e, None if shift else -gradient - p)

    def _solve_woodbury(self, rows: Indices, sigma: float, *gradients: Vector) -> Direction:
        """Factor 1 / S + F F', and solve for z = S (F p + A e), which is minus beta's change."""
        gradient, intercept_gradient = gradients
        self._update_row_gram(rows)
        rows = self._gram_rows
        F, hessian_weights, indicators, thread_pool = self.get_free_rows(rows, sigma)
        inverse_weights = 1 / hessian_weights
        system = self._row_gram.copy()
        system.reshape(-1)[:: len(rows) + 1] += inverse_weights
        factor, shift = compute_cholesky(system, thread_pool)
        inverse_weights += shift * system.diagonal()
        rhs = np.vstack([F.multiply(gradient, thread_pool), indicators])
        solved = solve_cholesky(factor, rhs.T).T
        damping = np.diag(sigma * self.intercept_damping * ~indicators.any(axis=1))
        schur_complement = indicators @ solved[1:].T + damping
        e = np.linalg.solve(schur_complement, indicators @ solved[0] - intercept_gradient)
        z = e @ solved[1:] - solved[0]
        direction = self.create_direction(-gradient - F.multiply_transposed(z, thread_pool), e)
        # The free rows' scores suffer cancellation in X p, but z holds them to full precision.
        direction.scores[rows] = z * inverse_weights
        return direction._replace(has_exact_scores=False)

    def _update_row_gram(self, rows: Indices) -> None:
        """Make `_row_gram` hold F F' for `rows`, ordered with the new rows last."""
        is_needed = np.zeros(self._X.shape[0], np.bool_)
        is_needed[rows] = True
        kept = is_needed[self._gram_rows].nonzero()[0]
        is_needed[self._gram_rows] = False
        new_rows = rows[is_needed[rows]]
        self._gram_rows = rows = np.concatenate([self._gram_rows[kept], new_rows])
        old, new = slice(len(kept)), slice(len(kept), None)
        gram = np.empty((len(rows), len(rows)))
        gram[old, old] = self._row_gram.take(kept, axis=0).take(kept, axis=1)
        if len(new_rows):
            gram[new] = self._X.compute_row_gram(new_rows, rows, self._thread_pool)
            gram[old, new] = gram[new, old].T
        self._row_gram = gram
        curvatures = gram.diagonal() * self._row_scale[rows]
        self._max_row_curvature = curvatures.max(initial=self._max_row_curvature)

    def _solve_cg(self, rows: Indices, sigma: float, limit: int, *gradients: Vector) -> Direction:
        free_rows = self.get_free_rows(rows, sigma)
        hessian = free_rows.compute_preconditioner_terms(), free_rows.multiply_hessian
        damping = sigma * self.intercept_damping
        p, e, used = solve_cg(*hessian, damping, gradients[0], gradients[1], limit, self._settings)
        self._expected_cg_iterations = max(used, _MIN_CG_ITERATIONS) if used < limit else 2 * limit
        return self.create_direction(p, e)
