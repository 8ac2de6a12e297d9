"""Crammer and Singer's problem, and its duality gap.

    minimize  |W|^2 / 2 + sum_i cost_i max_k (score_ik + [k != label_i] - score_i,label_i)

In the dual each row has simplex weights, a distribution over the classes, and beta_i is cost_i
times the indicator of its label minus those weights. Then W = X' beta, and unpenalized intercepts
make each class's beta sum to zero. V denotes W with the intercepts as a last row.
"""

from typing import NamedTuple

import numpy as np

from widemargin.data.features import Features
from widemargin.data.matrix_products import multiply_matrix, multiply_matrix_transposed
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.linear.optimality import (
    LinearSolution,
    compute_l2_penalty,
    compute_relative_gap,
)


class CrammerSingerProblem(NamedTuple):
    X: Features
    labels: Indices
    costs: Vector
    class_count: int
    has_intercept: bool
    thread_pool: ThreadPool

    @property
    def label_cells(self) -> tuple[Indices, Indices]:
        """The index of each row's label in a `[row, class]` matrix."""
        return np.arange(len(self.labels)), self.labels

    def convert_to_beta(self, simplex_weights: Matrix) -> Matrix:
        beta = simplex_weights * -self.costs[:, None]
        beta[self.label_cells] = 0
        beta[self.label_cells] = -beta.sum(axis=1)
        return beta

    def convert_to_simplex(self, beta: Matrix) -> Matrix:
        weights = np.maximum(beta / -self.costs[:, None], 0)
        weights[self.label_cells] = np.maximum(1 - weights.sum(axis=1), 0)
        return weights / weights.sum(axis=1, keepdims=True)

    def compute_scores(self, V: Matrix) -> Matrix:
        return multiply_matrix(self.X, V[:-1], self.thread_pool) + V[-1]

    def multiply_transposed(self, beta: Matrix) -> Matrix:
        """Apply the adjoint of `compute_scores`: X' beta, with beta's column sums as a last row."""
        W = multiply_matrix_transposed(self.X, beta, self.thread_pool)
        return np.vstack([W, beta.sum(axis=0) * self.has_intercept])

    def compute_margins(self, V: Matrix) -> Matrix:
        """Return the arguments of the loss's max."""
        margins = self.compute_scores(V)
        margins += 1 - margins[self.label_cells][:, None]
        margins[self.label_cells] = 0
        return margins

    def certify(self, simplex_weights: Matrix, V: Matrix) -> LinearSolution:
        beta = self._restore_feasibility(simplex_weights.copy())
        W, intercepts = V[:-1], V[-1]
        margins = self.compute_margins(V)
        loss = float(self.costs @ margins.max(axis=1))
        dual_weights = multiply_matrix_transposed(self.X, beta, self.thread_pool)
        gap = loss + np.vdot(beta, margins) + compute_l2_penalty(W - dual_weights)
        error = compute_relative_gap(gap, loss + compute_l2_penalty(W))
        return LinearSolution(beta, W, intercepts - intercepts.mean(), error)

    def _restore_feasibility(self, simplex_weights: Matrix) -> Matrix:
        """Tilt the free rows' weights exponentially until each class's beta sums to zero."""
        free = (simplex_weights.max(axis=1) < 1).nonzero()[0]
        for _ in range(8):
            beta = self.convert_to_beta(simplex_weights)
            excess = beta.sum(axis=0)
            if not self.has_intercept or abs(excess).sum() <= 1e-12 * beta[self.label_cells].sum():
                return beta
            weights = simplex_weights[free]
            coupling = (weights.T * self.costs[free]) @ weights
            jacobian = np.diag(coupling.sum(axis=1)) - coupling
            weights *= np.exp(np.linalg.lstsq(jacobian, excess, rcond=1e-12)[0].clip(-3, 3))
            simplex_weights[free] = weights / weights.sum(axis=1, keepdims=True)
        return np.zeros(simplex_weights.shape)
