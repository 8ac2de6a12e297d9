"""Coordinate descent and Newton's method for Crammer and Singer's problem.

They are the methods for two classes, with a simplex in place of each variable's box.
"""

from functools import partial
from math import inf
from typing import Any

import numpy as np

from widemargin.data.features import Features
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.runtime.jit import jit
from widemargin.runtime.parallel import map_slices, slice_arguments
from widemargin.solvers.linalg import MAX_NARROW_COLUMNS
from widemargin.solvers.linear import coordinate_loops as loops
from widemargin.solvers.linear.augmented_lagrangian import (
    COLD_PROXIMAL_FRACTION,
    WARM_PROXIMAL_FRACTION,
    AugmentedLagrangian,
    StepStatistics,
    compute_min_proximal_parameter,
    search_line,
)
from widemargin.solvers.linear.coordinate_descent import (
    MIN_SHARED_MAX_ITER,
    CoordinateDescent,
    PreparedRows,
    estimate_sweep_seconds,
)
from widemargin.solvers.linear.crammer_singer.newton_system import (
    NewtonSystem,
    estimate_primal_seconds,
)
from widemargin.solvers.linear.crammer_singer.problem import CrammerSingerProblem
from widemargin.solvers.linear.dispatch import continue_with_newton
from widemargin.solvers.linear.optimality import (
    LinearSolution,
    compute_l2_penalty,
    compute_relative_gap,
)
from widemargin.solvers.problem import Settings

_TYPICAL_NEWTON_STEPS = 50
_MAX_SMALL_NNZ = 125_000  # a product then costs half of a Newton step's Python overhead
_MIN_FLOAT32_TOL = 1e-6  # float32 sweeps seldom reach a smaller gap
_PROJECTION_SECONDS_PER_VALUE = 4e-9


def solve_crammer_singer(
    problem: CrammerSingerProblem, settings: Settings, start: LinearSolution | None
) -> LinearSolution:
    """Solve to a relative duality gap. The solution's w is `[feature, class]`."""

    def run_newton(settings: Settings, start: LinearSolution | None) -> LinearSolution:
        return _SimplexNewton(problem, settings, start).solve()

    if not _should_use_coordinate_descent(problem.X, settings):
        return run_newton(settings, start)
    sweep_seconds = estimate_sweep_seconds(problem.X, problem.class_count)
    step_seconds = sweep_seconds + min(estimate_primal_seconds(problem), 10 * sweep_seconds)
    attempts = _SimplexDescent(problem, settings, start).solve(_TYPICAL_NEWTON_STEPS * step_seconds)
    return continue_with_newton(attempts[0], run_newton, settings)


def _should_use_coordinate_descent(X: Features, settings: Settings) -> bool:
    """On narrow X Newton's method is faster, unless Python overhead dominates its steps."""
    can_finish = settings.tol >= _MIN_FLOAT32_TOL and settings.max_iter >= MIN_SHARED_MAX_ITER
    return X.shape[1] > MAX_NARROW_COLUMNS or (X.nnz < _MAX_SMALL_NNZ and can_finish)


class _SimplexDescent(CoordinateDescent):
    def __init__(
        self, problem: CrammerSingerProblem, settings: Settings, start: LinearSolution | None
    ) -> None:
        self.problem = problem
        beta = np.zeros((len(problem.labels), problem.class_count))
        if start:
            beta = problem.convert_to_beta(problem.convert_to_simplex(start.beta))
        rows = PreparedRows(problem.X, problem.has_intercept, settings.thread_pool)
        super().__init__(rows, beta, settings)
        if start:
            self.sums[loops.INTERCEPT] = start.equality_multipliers + rows.mean @ start.w
        self._sweep = loops.sweep_simplices
        self._sweep_arguments = problem.labels, problem.costs

    def _certify(self) -> list[LinearSolution]:
        simplex_weights = self.problem.convert_to_simplex(np.nan_to_num(self.beta, True, 0, 0, 0))
        V = self.problem.multiply_transposed(self.problem.convert_to_beta(simplex_weights))
        V[:-1] -= np.outer(self.rows.mean, V[-1])
        V[-1] = np.nan_to_num(self.sums[loops.INTERCEPT]) - self.rows.mean @ V[:-1]
        return [self.problem.certify(simplex_weights, V)]


class _SimplexNewton(AugmentedLagrangian):
    """The simplex weights are the projection of `shifted / tau`, or `center + margins / tau`."""

    def __init__(
        self, problem: CrammerSingerProblem, settings: Settings, start: LinearSolution | None
    ) -> None:
        super().__init__(settings)
        self.problem = problem
        self.V = np.zeros((problem.X.shape[1] + 1, problem.class_count))
        beta = np.zeros((len(problem.labels), problem.class_count))
        if start:
            self.V[:-1], self.V[-1], beta = start.w, start.equality_multipliers, start.beta
        self.simplex_weights = problem.convert_to_simplex(beta)
        proximal_parameter = WARM_PROXIMAL_FRACTION if start else COLD_PROXIMAL_FRACTION
        self.proximal_parameter = max(
            proximal_parameter, compute_min_proximal_parameter(problem.X, problem.costs)
        )
        self._update_proximal_center(1.0)

    def _update_proximal_center(self, reduction: float) -> None:
        self.proximal_parameter *= reduction
        self.center = self.simplex_weights.copy()
        self._refresh(include_residuals=True)

    def _refresh(self, include_residuals: bool) -> None:
        if include_residuals:
            self.shifted = self.problem.compute_margins(self.V)
            max_margins = self.shifted.max(axis=1, keepdims=True)
            self.shifted += self.proximal_parameter * self.center - max_margins
            self._take_step(self.center, 0.0)

    def _project(self, scores: Matrix, step: float, commit: bool = False) -> Any:
        """Return the line search's two derivatives, or with `commit` the step's four statistics."""
        arrays = self.shifted, scores, self.simplex_weights, self.center, *self.problem[1:3]

        def project_slice(rows: slice) -> Vector:
            arguments = slice_arguments(arrays, rows, step, self.proximal_parameter, commit)
            return _project_rows(*arguments)

        seconds = scores.size * _PROJECTION_SECONDS_PER_VALUE
        sums = np.sum(map_slices(self.thread_pool, len(scores), seconds, project_slice), axis=0)
        return (sums[2:] if commit else sums[:2]).tolist()

    def _take_step(self, scores: Matrix, step: float) -> None:
        changes, proximal_term, loss, loss_gap = self._project(scores, step, commit=True)
        self.statistics = StepStatistics(changes, proximal_term, inf, loss, loss_gap)
        beta = self.problem.convert_to_beta(self.simplex_weights)
        self.gradient = -self.problem.multiply_transposed(beta)
        self.gradient[:-1] += self.V[:-1]

    def _take_newton_step(self) -> tuple[bool, float]:
        support = self.simplex_weights > 0
        system = NewtonSystem(self.problem, support, self.proximal_parameter, self.settings)
        direction = system.solve(self.gradient)
        if not 0 < (decrement := -float(np.vdot(self.gradient, direction))) < inf:
            return True, 0.0
        scores = self.problem.compute_scores(direction)
        penalty_curvature = 2 * compute_l2_penalty(direction[:-1])
        step = search_line(partial(self._project, scores), decrement, penalty_curvature)
        self.V = self.V + step * direction
        self._take_step(scores, step)
        return not self.statistics.active_set_changes, decrement

    def _compute_objective(self) -> float:
        return self.statistics.loss + compute_l2_penalty(self.V[:-1])

    def _estimate_error(self) -> float:
        gap = self.statistics.loss_gap + compute_l2_penalty(self.gradient[:-1])
        return compute_relative_gap(gap, self._compute_objective())

    def _certify(self) -> LinearSolution:
        return self.problem.certify(self.simplex_weights, self.V)


@jit
def _project_rows(
    shifted: Matrix,
    scores: Matrix,
    simplex_weights: Matrix,
    center: Matrix,
    labels: Indices,
    costs: Vector,
    step: float,
    tau: float,
    commit: bool,
) -> Any:
    """Project each row on the simplex after `step`, and with `commit` store the result."""
    slope_change = curvature = changes = proximal_term = loss = loss_gap = 0.0
    point = np.empty(shifted.shape[1])
    for row in range(len(shifted)):
        label, cost = labels[row], costs[row]
        for k in range(len(point)):
            point[k] = shifted[row, k] + step * (scores[row, k] - scores[row, label])
        threshold = loops.find_simplex_threshold(point, tau)
        support_size = score_sum = score_squares = mean_margin = 0.0
        max_margin = -inf
        for k in range(len(point)):
            new = max(point[k] - threshold, 0.0) / tau
            old = simplex_weights[row, k]
            if commit:
                shifted[row, k] = point[k] - threshold
                simplex_weights[row, k] = new
                margin = shifted[row, k] - tau * center[row, k]
                max_margin = max(max_margin, margin)
                mean_margin += new * margin
                changes += (new > 0) != (old > 0)
                proximal_term += cost * tau * (new - center[row, k]) ** 2
            elif new > 0 or old > 0:
                slope_change += cost * (new - old) * scores[row, k]
                support_size += new > 0
                score_sum += (new > 0) * scores[row, k]
                score_squares += (new > 0) * scores[row, k] ** 2
        if commit:
            loss += cost * (max_margin - shifted[row, label] + tau * center[row, label])
            loss_gap += cost * (max_margin - mean_margin)
        elif support_size > 1:
            curvature += cost / tau * (score_squares - score_sum**2 / support_size)
    return slope_change, curvature, changes, proximal_term, loss, loss_gap
