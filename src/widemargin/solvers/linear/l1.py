"""Proximal Newton for the l1 penalty |w|_1, whose dual has the constraint max |X' beta| <= 1.

Each step solves a lasso subproblem on a working set: the columns with a nonzero weight, and those
that violate the dual constraint most. So the cost follows the solution's size, not X's width.
"""

from functools import partial
from math import inf, sqrt

import numpy as np

from widemargin.data.features import Features
from widemargin.runtime.arrays import Indices, Vector
from widemargin.solvers.linear.augmented_lagrangian import (
    COLD_PROXIMAL_FRACTION,
    INNER_ITERATIONS,
    WARM_PROXIMAL_FRACTION,
    AugmentedLagrangian,
    StepStatistics,
    search_line,
)
from widemargin.solvers.linear.lasso import LassoProblem
from widemargin.solvers.linear.optimality import (
    LinearSolution,
    compute_loss_and_gap,
    compute_relative_gap,
    compute_residuals,
    restore_feasibility,
)
from widemargin.solvers.linear.smoothed_loss import SmoothedLoss
from widemargin.solvers.problem import DualProblem, Settings

_ROWS_PER_INITIAL_COLUMN = 40
_MIN_NEW_COLUMNS = 64  # that may enter in one step; beyond that, the working set at most doubles
_LARGE_INFEASIBILITY = 10.0  # of max |X' beta|
_MIN_DAMPING = 1e-12  # relative to the curvature if all rows were free


class ProximalNewton(AugmentedLagrangian):
    """Solves to a relative duality gap. Variable i belongs to row i, and `equality_rhs` is zero."""

    def __init__(
        self, X: Features, problem: DualProblem, settings: Settings, start: LinearSolution | None
    ) -> None:
        super().__init__(settings)
        self.X = X
        self.problem = problem
        self.loss = loss = SmoothedLoss(problem, settings.thread_pool)
        if start:
            self.w = start.w.copy()
            self.intercepts = start.equality_multipliers
        else:
            mean_target = np.average(problem.linear_term, weights=loss.row_scale)
            self.w = np.zeros(X.shape[1])
            self.intercepts = np.full(int(problem.has_equality_constraint), mean_target)
        self.column_squares = X.compute_column_squares(loss.row_scale)
        self.damping = 1e-6  # Levenberg-Marquardt's parameter
        self.zeroed_columns = np.zeros(0, np.intp)  # by the last lasso solution
        self.use_direct_solver = False  # set once an inexact lasso solution has proved useless
        proximal_parameter = (
            0.0 if loss.squared else WARM_PROXIMAL_FRACTION if start else COLD_PROXIMAL_FRACTION
        )
        center = np.zeros(X.shape[0])
        self._record_step(
            loss.set_proximal_term(proximal_parameter, center, self._compute_residuals(self.w))
        )
        column_limit = max(_MIN_NEW_COLUMNS, X.shape[0] // _ROWS_PER_INITIAL_COLUMN)
        if not start and X.shape[1] > column_limit:
            # Smooth until only `column_limit` columns can enter, as at the start of a path over C.
            excess = np.partition(abs(self.dual_weights), -column_limit)[-column_limit]
            if excess > 1:
                proximal_parameter = (proximal_parameter + loss.squared) * excess - loss.squared
                self._record_step(loss.set_proximal_term(proximal_parameter, center))

    def _compute_residuals(self, w: Vector) -> Vector:
        return compute_residuals(self.X, self.problem, w, self.intercepts, self.thread_pool)

    def _record_step(self, statistics: StepStatistics) -> None:
        self.statistics = statistics
        self.proximal_parameter = self.loss.proximal_parameter
        self.dual_weights = self.X.multiply_transposed(self.loss.beta, self.thread_pool)

    def _update_proximal_center(self, reduction: float) -> None:
        # Far from dual feasibility, a much smaller tau would only increase the damping.
        is_infeasible = abs(self.dual_weights).max() > _LARGE_INFEASIBILITY
        proximal_parameter = self.proximal_parameter * (
            0.9 if is_infeasible else max(reduction, 0.25)
        )
        self._record_step(self.loss.set_proximal_term(proximal_parameter, self.loss.beta))

    def _refresh(self, include_residuals: bool) -> None:
        if include_residuals:
            self._record_step(self.loss.set_residuals(self._compute_residuals(self.w)))

    def _select_columns(self) -> tuple[Indices, float]:
        """Return the working set, and the largest KKT violation of any column."""
        support = self.w.nonzero()[0]
        excess = abs(self.dual_weights) - 1
        excess[support] = 0
        entering = (excess > 0).nonzero()[0]
        support_violations = abs(self.dual_weights[support] - np.sign(self.w[support]))
        if len(entering) > (limit := max(_MIN_NEW_COLUMNS, len(support))):
            gains = excess[entering] ** 2 / self.column_squares[entering]
            entering = entering[gains.argpartition(-limit)[-limit:]]
        violation = float(support_violations.max(initial=excess.max()))
        return np.sort(np.concatenate([support, entering])), violation

    def _take_newton_step(self) -> tuple[bool, float]:
        X, loss = self.X, self.loss
        has_intercept = self.problem.has_equality_constraint
        columns, violation = self._select_columns()
        w = self.w[columns]
        rows = loss.free.nonzero()[0]
        F = X.take(rows).take_columns(columns)
        weights = loss.penalty_parameter * loss.row_scale[rows]
        damping = self.damping * loss.penalty_parameter

        # Eliminating the intercept centers the free rows on their weighted means.
        intercept_gradient = -loss.beta.sum() * has_intercept
        total_weight = weights.sum() + damping * loss.row_scale.sum()
        means = F.multiply_transposed(weights, self.thread_pool) * (has_intercept / total_weight)
        gradient = -self.dual_weights[columns] - intercept_gradient * means
        diagonal = damping * self.column_squares[columns]
        lasso = LassoProblem(F, weights, means * sqrt(total_weight), diagonal, gradient, w)
        inner_tol = max(0.1 * violation, 0.02 * self.settings.tol)
        prefer_direct = self.use_direct_solver or self._counters[INNER_ITERATIONS] > 15
        v = lasso.solve(inner_tol, X.nnz, prefer_direct, self.settings) if len(w) else w
        p = v - w
        e = -intercept_gradient / total_weight - means @ p

        # |w|_1 is convex, so its chord to v bounds it along the line.
        penalty_change = (abs(v) - abs(w)).sum()
        decrement = float(self.dual_weights[columns] @ p - intercept_gradient * e - penalty_change)
        if not 0 < decrement < inf:
            return True, 0.0
        direction = np.zeros(len(self.w))
        direction[columns] = p
        scores = X.multiply(direction, self.thread_pool) + e
        step = search_line(partial(loss.compute_slope_change, scores), decrement, 0.0, max_step=1.0)
        self.w[columns] = v if step == 1 else w + step * p
        self.intercepts = self.intercepts + step * e
        self.zeroed_columns = columns[v == 0]
        factor = 4.0 if step < 0.4 else 0.25 if step > 0.7 else 1.0
        self.damping = min(max(self.damping * factor, _MIN_DAMPING), 1.0)
        self._record_step(loss.take_step(scores, step))
        if self.statistics.active_set_changes:
            return step == 0, decrement
        if step == 1:  # the quadratic model was exact, so any violation is the lasso solver's
            violation = abs(self.dual_weights[columns]).max(initial=0) - 1
            self.use_direct_solver |= bool(violation > 5 * inner_tol)
        is_negligible = decrement <= 1e-6 * self.settings.tol * self._compute_objective()
        return is_negligible or step == 0, decrement

    def _compute_objective(self) -> float:
        return self.statistics.loss + float(abs(self.w).sum())

    def _estimate_error(self) -> float:
        scale = 1 / max(1.0, abs(self.dual_weights).max())
        gap = self.statistics.loss_gap + abs(self.w).sum() - scale * (self.w @ self.dual_weights)
        gap += (1 - scale) ** (1 + self.loss.squared) * self.statistics.loss
        return compute_relative_gap(float(gap), self._compute_objective())

    def _certify(self) -> LinearSolution:
        w = self.w.copy()
        w[self.zeroed_columns] = 0
        beta = restore_feasibility(self.problem, self.loss.beta)
        dual_weights = self.X.multiply_transposed(beta, self.thread_pool)
        scale = 1 / max(1.0, abs(dual_weights).max())  # makes beta dual feasible
        beta *= scale
        penalty = float(abs(w).sum())
        residuals = self._compute_residuals(w)
        loss, loss_gap = compute_loss_and_gap(self.problem, beta, residuals, self.thread_pool)
        gap = loss_gap + (penalty - scale * float(w @ dual_weights))
        return LinearSolution(beta, w, self.intercepts, compute_relative_gap(gap, loss + penalty))
