"""The Newton direction for Crammer and Singer's problem, by the cheapest of three methods.

A row is free if several classes have a positive simplex weight: its support. It adds curvature
along the differences of those classes' scores. Gradients and directions have the layout of V.
"""

import numpy as np

from widemargin.runtime.arrays import Mask, Matrix, Vector
from widemargin.runtime.costs import SECONDS_PER_SCATTER
from widemargin.solvers.linalg import (
    MAX_CG_ITERATIONS,
    MAX_NARROW_COLUMNS,
    compute_cholesky,
    estimate_cholesky_seconds,
    solve_cholesky,
    solve_inexactly,
)
from widemargin.solvers.linear.coordinate_descent import estimate_sweep_seconds
from widemargin.solvers.linear.crammer_singer.problem import CrammerSingerProblem
from widemargin.solvers.problem import Settings

_SECONDS_PER_CLASS_PAIR = 40e-6  # of Python, in assembling the Hessian
_CG_COST_IN_SWEEPS = 150  # over the free rows
_NEGLIGIBLE_SECONDS = 0.02  # an exact direction is always worth this much more than CG


def estimate_primal_seconds(problem: CrammerSingerProblem) -> float:
    """Return the cost of assembling and factoring the Hessian, without the sums over rows."""
    size = (problem.X.shape[1] + 1) * problem.class_count
    assembly_seconds = problem.class_count**2 / 2 * _SECONDS_PER_CLASS_PAIR
    return assembly_seconds + estimate_cholesky_seconds(size, problem.X.nnz)


class NewtonSystem:
    def __init__(
        self, problem: CrammerSingerProblem, support: Mask, tau: float, settings: Settings
    ) -> None:
        """`support[row, class]` marks the positive simplex weights."""
        rows = (support.sum(axis=1) > 1).nonzero()[0]
        self.problem = problem
        self.settings = settings
        self.free = problem._replace(X=problem.X.take(rows))
        self.support = support[rows]
        self.hessian_weights = problem.costs[rows] / tau
        self.penalty = np.ones((problem.X.shape[1] + 1, problem.class_count))  # its Hessian
        if problem.has_intercept:  # a common shift of the intercepts has no curvature otherwise
            self.penalty[-1] = 1e-6 * problem.costs.mean() / tau

    def solve(self, gradient: Matrix) -> Matrix:
        F = self.free.X
        rank = int(self.support.sum()) - F.shape[0]
        primal_seconds = estimate_primal_seconds(self.problem) + rank * F.normal_seconds_per_row
        woodbury_seconds = estimate_cholesky_seconds(rank, self.problem.X.nnz)
        woodbury_seconds += F.shape[0] ** 2 * F.gram_seconds_per_value
        woodbury_seconds += rank**2 * 6 * SECONDS_PER_SCATTER
        cg_seconds = _CG_COST_IN_SWEEPS * estimate_sweep_seconds(F, self.problem.class_count)
        if min(primal_seconds, woodbury_seconds) > cg_seconds + _NEGLIGIBLE_SECONDS:
            direction = self._solve_cg(gradient)
        elif rank and woodbury_seconds < primal_seconds and F.shape[1] > MAX_NARROW_COLUMNS:
            direction = self._solve_woodbury(gradient)
        else:
            direction = self._solve_primal(gradient)
        direction[-1] -= direction[-1].mean()
        return direction

    def _solve_woodbury(self, gradient: Matrix) -> Matrix:
        """There is an unknown for each class in a row's support, except the first."""
        free, support = self.free, self.support
        first_classes = support.argmax(axis=1)
        rows, classes = (support & (np.arange(free.class_count) > first_classes[:, None])).nonzero()
        identity = np.eye(free.class_count)
        differences = identity[classes] - identity[first_classes[rows]]
        all_rows = np.arange(len(support))
        row_gram = free.X.compute_row_gram(all_rows, all_rows, free.thread_pool)
        row_gram += free.has_intercept / self.penalty[-1, 0]
        system = row_gram.take(rows, axis=0).take(rows, axis=1)
        system += (rows[:, None] == rows) / self.hessian_weights[rows]
        system *= differences @ differences.T
        scaled_gradient = gradient / self.penalty
        rhs = (free.compute_scores(scaled_gradient)[rows] * differences).sum(axis=1)
        solved = solve_cholesky(compute_cholesky(system, free.thread_pool)[0], rhs)
        delta_beta = np.zeros(support.shape)
        np.add.at(delta_beta, rows, differences * solved[:, None])
        return free.multiply_transposed(delta_beta) / self.penalty - scaled_gradient

    def _solve_primal(self, gradient: Matrix) -> Matrix:
        free, support = self.free, self.support
        size, class_count = gradient.shape
        hessian = np.zeros((class_count, size, class_count, size))
        weights = self.hessian_weights / support.sum(axis=1)
        for j, k in np.argwhere(np.triu(support.T.astype(float) @ support, 1)):
            rows = (support[:, j] & support[:, k]).nonzero()[0]
            block = free.X.compute_normal_matrix(rows, weights[rows], free.thread_pool)
            if not free.has_intercept:
                block[-1] = block[:, -1] = 0
            hessian[j, :, j] += block
            hessian[k, :, k] += block
            hessian[j, :, k] = hessian[k, :, j] = -block
        matrix = hessian.reshape(gradient.size, -1)
        matrix.reshape(-1)[:: len(matrix) + 1] += self.penalty.T.ravel()
        solved = solve_cholesky(compute_cholesky(matrix, free.thread_pool)[0], gradient.T.ravel())
        return -solved.reshape(class_count, size).T

    def _solve_cg(self, gradient: Matrix) -> Matrix:
        free, support = self.free, self.support
        weights = support * self.hessian_weights[:, None]
        support_sizes = support.sum(axis=1, keepdims=True)

        def multiply(vector: Vector) -> Vector:
            V = vector.reshape(gradient.shape)
            scores = free.compute_scores(V)
            scores -= (scores * support).sum(axis=1, keepdims=True) / support_sizes
            return (self.penalty * V + free.multiply_transposed(weights * scores)).ravel()

        squares = free.X.compute_column_squares(self.hessian_weights)
        squares = np.append(squares, self.hessian_weights.sum())
        diagonal = (self.penalty + 0.01 * squares[:, None] / free.class_count).ravel()
        rhs = -gradient.ravel()
        direction, _ = solve_inexactly(multiply, rhs, diagonal, MAX_CG_ITERATIONS, self.settings)
        return direction.reshape(gradient.shape)
