"""The per-row state of Newton's method, behind an interface that a cluster can also implement."""

from functools import partial
from math import inf, sqrt
from typing import Protocol

import numpy as np

from widemargin.data.features import Features
from widemargin.runtime.arrays import Mask, Vector, find_max, find_min
from widemargin.solvers.linear.augmented_lagrangian import StepStatistics, search_line
from widemargin.solvers.linear.newton_system import Direction, NewtonSystem
from widemargin.solvers.linear.optimality import (
    compute_loss_and_gap,
    compute_residuals,
    get_segments,
    map_rows,
    restore_feasibility,
)
from widemargin.solvers.linear.smoothed_loss import SmoothedLoss, suits_predictor
from widemargin.solvers.problem import DualProblem, Settings
from widemargin.solvers.smo.working_set import Variables, scan_violations


class SeparableLoss(Protocol):
    """The operations that Newton's method needs. Each result is a reduction over the rows."""

    squared: bool
    proximal_parameter: float
    statistics: StepStatistics

    def initialize(self, proximal_parameter: float) -> None:
        """Smooth the loss with this proximal parameter, about the initial proximal center."""

    def compute_dual_weights(self) -> Vector:
        """Return X' beta."""

    def compute_segment_sums(self) -> Vector:
        """Return the sum of beta over each segment."""

    def compute_direction(
        self, gradient: Vector, intercept_gradient: Vector
    ) -> tuple[Vector, Vector]:
        """Return the Newton direction in w and in the intercepts."""

    def run_line_search(self, decrement: float, penalty_curvature: float) -> float:
        """Take the step along that direction that `search_line` selects, and return it."""

    def update_proximal_center(
        self, proximal_parameter: float, w: Vector, intercepts: Vector
    ) -> None:
        """Move the proximal center to beta, and set the proximal parameter."""

    def recompute_state(self, w: Vector, intercepts: Vector, include_residuals: bool) -> None:
        """Recompute X' beta, and optionally the residuals, to discard rounding errors."""

    def project_feasible(self, equality_rhs: Vector) -> tuple[Vector, Vector | None]:
        """Return a feasible copy of beta and its X' beta, which is None if there is none."""

    def compute_losses(self, w: Vector, intercepts: Vector) -> tuple[float, float]:
        """Return the loss, and the loss gap of the feasible beta."""

    def compute_gradient_extremes(self, w: Vector) -> tuple[Vector, Vector]:
        """Return each segment's `max_up` and `min_low` at the feasible beta, where w = X' beta."""


class LocalSeparableLoss:
    """The `SeparableLoss` of rows in this process. Variable i belongs to row i."""

    statistics: StepStatistics

    def __init__(self, X: Features, problem: DualProblem, settings: Settings) -> None:
        self.X = X
        self.problem = problem
        self._thread_pool = settings.thread_pool
        self.segments = get_segments(problem)
        self.loss = SmoothedLoss(problem, settings.thread_pool)
        self.squared = bool(self.loss.squared)
        self.proximal_parameter = 0.0
        self.newton_system = NewtonSystem(X, self.segments, self.loss.row_scale, settings)
        self._dual_weights: Vector | None = None
        self._has_exact_residuals = True
        self._prediction: tuple[Mask, Vector] | None = None  # a free set, and its unclipped beta

    def set_proximal_center(
        self,
        w: Vector,
        intercepts: Vector,
        beta: Vector | None = None,
        fit_intercepts: bool = False,
    ) -> float:
        """Set the initial center to `beta`, or choose one. Return the residuals' root mean square.

        With `fit_intercepts`, the intercepts are first adjusted in place to suit w.
        """
        residuals = self._compute_residuals(w, intercepts)
        for index, segment in enumerate(self.segments if fit_intercepts else []):
            correction = estimate_intercept(residuals[segment], self.problem.epsilon)
            intercepts[index] += correction
            residuals[segment] -= correction
        if beta is None:
            beta = residuals if self.squared else self._find_unbiased_center(residuals)
        self._initial_state = beta, residuals
        return estimate_residual_scale(residuals)

    def initialize(self, proximal_parameter: float) -> None:
        self.proximal_parameter = proximal_parameter
        self.statistics = self.loss.set_proximal_term(proximal_parameter, *self._initial_state)
        del self._initial_state

    def compute_dual_weights(self) -> Vector:
        if self._dual_weights is None:
            self._dual_weights = self.X.multiply_transposed(self.loss.beta, self._thread_pool)
        return self._dual_weights

    def compute_segment_sums(self) -> Vector:
        return self._sum_segments(self.loss.beta)

    def compute_direction(
        self, gradient: Vector, intercept_gradient: Vector
    ) -> tuple[Vector, Vector]:
        self.direction = self._compute_predictor_direction(
            gradient, intercept_gradient
        ) or self._solve_system(self.loss.free, gradient, intercept_gradient)
        return self.direction.w, self.direction.intercepts

    def run_line_search(self, decrement: float, penalty_curvature: float) -> float:
        # On a squared loss, a full step gains at least 3/8 decrement - end slope / 2.
        accept_positive_slope = self.squared and not self.proximal_parameter
        derivatives = partial(self.loss.compute_slope_change, self.direction.scores)
        step = search_line(derivatives, decrement, penalty_curvature, inf, accept_positive_slope)
        self.take_step(step)
        return step

    def take_step(self, step: float) -> None:
        self._has_exact_residuals &= self.direction.has_exact_scores
        # A squared loss leaves most rows free, so X' delta_beta would read nearly all of X.
        product = self.direction.hessian_product if self.squared else None
        if product is not None:
            self._dual_weights = self.compute_dual_weights() - step * product
        self._record_step(self.loss.take_step(self.direction.scores, step, product is not None))

    def update_proximal_center(
        self, proximal_parameter: float, w: Vector, intercepts: Vector
    ) -> None:
        free_count = int(np.count_nonzero(self.loss.free))
        if not self.squared and suits_predictor(free_count, len(w) + len(intercepts)):
            self._prediction = (
                self.loss.free.copy(),
                self.loss.predict_unclipped_beta(proximal_parameter),
            )
        self.proximal_parameter = proximal_parameter
        residuals = None if self._has_exact_residuals else self._compute_residuals(w, intercepts)
        self._record_step(
            self.loss.set_proximal_term(proximal_parameter, self.loss.beta, residuals)
        )

    def recompute_state(self, w: Vector, intercepts: Vector, include_residuals: bool) -> None:
        self._dual_weights = None
        if include_residuals:
            self.statistics = self.loss.set_residuals(self._compute_residuals(w, intercepts))

    def project_feasible(self, equality_rhs: Vector) -> tuple[Vector, Vector | None]:
        problem = self.problem._replace(equality_rhs=equality_rhs)
        self._feasible_beta = beta = restore_feasibility(problem, self.loss.beta)
        return beta, self.X.multiply_transposed(beta, self._thread_pool)

    def compute_losses(self, w: Vector, intercepts: Vector) -> tuple[float, float]:
        residuals = compute_residuals(self.X, self.problem, w, intercepts, self._thread_pool)
        return compute_loss_and_gap(self.problem, self._feasible_beta, residuals, self._thread_pool)

    def compute_gradient_extremes(self, w: Vector) -> tuple[Vector, Vector]:
        problem, beta = self.problem, self._feasible_beta
        negative_gradient = problem.linear_term - self.X.multiply(w, self._thread_pool)
        if problem.diagonal is not None:
            negative_gradient -= problem.diagonal * beta
        bounds = problem.lower_bound, problem.upper_bound
        variables = Variables(problem.offsets, *bounds, beta, negative_gradient, problem.epsilon)
        return scan_violations(variables)[:2]

    def _compute_predictor_direction(self, *gradients: Vector) -> Direction | None:
        """Return an outer iteration's first direction, assuming that the free set is unchanged."""
        if self._prediction is None:
            return None
        free, unclipped_beta = self._prediction
        self._prediction = None
        gradient, intercept_gradient = gradients
        excess = unclipped_beta - self.loss.beta
        predicted = gradient - self.X.multiply_transposed(excess, self._thread_pool)
        direction = self._solve_system(
            free, predicted, intercept_gradient - self._sum_segments(excess)
        )
        slope = gradient @ direction.w + intercept_gradient @ direction.intercepts
        return direction if slope < 0 else None

    def _solve_system(self, free: Mask, *gradients: Vector) -> Direction:
        return self.newton_system.solve(free, self.loss.penalty_parameter, *gradients)

    def _sum_segments(self, values: Vector) -> Vector:
        pool = self._thread_pool
        return np.array([sum(map_rows(pool, np.add.reduce, (values[s],))) for s in self.segments])

    def _compute_residuals(self, w: Vector, intercepts: Vector) -> Vector:
        self._has_exact_residuals = True
        return compute_residuals(self.X, self.problem, w, intercepts, self._thread_pool)

    def _record_step(self, statistics: StepStatistics) -> None:
        """Store the statistics, and update X' beta from `delta_beta`, which is mostly zeros."""
        self.statistics = statistics
        if self._dual_weights is not None:
            self._dual_weights += self.X.multiply_transposed(
                self.loss.delta_beta, self._thread_pool
            )

    def _find_unbiased_center(self, residuals: Vector) -> Vector:
        """Return the center that smooths each row's nearest breakpoint symmetrically."""
        lower, upper = self.problem.lower_bound, self.problem.upper_bound
        row_scale = self.loss.row_scale
        if self.problem.epsilon:
            return np.copysign(row_scale / 2, residuals).clip(lower, upper)
        return (np.maximum(lower, -row_scale) + np.minimum(upper, row_scale)) / 2


def estimate_residual_scale(residuals: Vector) -> float:
    """Return the root mean square of a sample of the residuals."""
    sample = residuals[:: len(residuals) // 1000 + 1]
    return sqrt(sample.dot(sample) / len(sample))


def estimate_intercept(residuals: Vector, epsilon: float) -> float:
    """Return the mean residual, or the midrange if that makes the loss exactly zero."""
    if not len(residuals):
        return 0.0
    low, high = find_min(residuals), find_max(residuals)
    if high - low <= 2 * epsilon:
        return (low + high) / 2
    return float(np.add.reduce(residuals)) / len(residuals)
