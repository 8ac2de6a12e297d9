"""The smoothed loss of each row, and its derivatives along a search direction.

Adding tau (beta - center)^2 / (2 row_scale) to the dual makes the primal differentiable, with

    beta = clip(soft_threshold(residual + tau center / row_scale, epsilon) * row_scale * sigma)

so zeros and bounds are exact. The penalty parameter sigma is 1 / tau, or 1 / (tau + 1) for a
squared loss. `row_scale` is a variable's largest absolute bound, or 1 / diagonal for a squared
loss. Either way a weight of two behaves like two rows.
"""

from math import inf

import numpy as np

from widemargin.runtime.arrays import Mask, Vector
from widemargin.runtime.jit import jit_inline, jit_no_refcount, jit_reassociate
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.linear.augmented_lagrangian import StepStatistics
from widemargin.solvers.linear.optimality import map_rows, soft_threshold
from widemargin.solvers.problem import DualProblem

LossArrays = tuple[Vector, Vector, Vector, Vector, Vector, Vector, Vector, Vector, Mask]


class SmoothedLoss:
    """Holds beta, and the mask of the free variables, for the current residuals."""

    def __init__(self, problem: DualProblem, thread_pool: ThreadPool) -> None:
        self._problem = problem
        self._thread_pool = thread_pool
        self.squared = float(problem.diagonal is not None)
        if problem.diagonal is None:
            self.row_scale = np.maximum(problem.upper_bound, -problem.lower_bound)
            if np.count_nonzero(finite := self.row_scale < inf) < len(finite):
                self.row_scale[~finite] = self.row_scale[finite].max(initial=1.0)
        else:
            self.row_scale = 1 / problem.diagonal
        self.proximal_parameter = 0.0
        # `_center` is divided by `row_scale`, and `_shifted` is the residuals + tau * `_center`.
        self.beta, self.delta_beta, self._center = map(np.zeros, [len(self.row_scale)] * 3)
        self._shifted = np.zeros(0)
        self.free = np.zeros(len(self.row_scale), np.bool_)

    @property
    def penalty_parameter(self) -> float:
        return 1 / (self.proximal_parameter + self.squared)

    def set_proximal_term(
        self, proximal_parameter: float, center: Vector, residuals: Vector | None = None
    ) -> StepStatistics:
        """Recompute beta for a new proximal term, and new `residuals`, which are overwritten."""
        previous_parameter = self.proximal_parameter if residuals is None else 0.0
        self._shifted = self._shifted if residuals is None else residuals
        self.proximal_parameter = proximal_parameter
        if proximal_parameter or previous_parameter:
            arrays = self._shifted, self.row_scale, self._center, center
            map_rows(self._thread_pool, move_center, arrays, previous_parameter, proximal_parameter)
        return self.take_step(self.row_scale, 0.0)

    def set_residuals(self, residuals: Vector) -> StepStatistics:
        center = self._center * self.row_scale
        return self.set_proximal_term(self.proximal_parameter, center, residuals)

    def predict_unclipped_beta(self, proximal_parameter: float) -> Vector:
        """Return beta for a proximal term centered on it, ignoring the free variables' bounds."""
        factor = self.proximal_parameter / proximal_parameter
        out = np.empty(len(self.beta))
        extrapolate_beta(self.beta, self._center, self.row_scale, self.free, factor, out)
        return out

    def get_arrays(self, scores: Vector) -> LossArrays:
        """Return the array arguments of `update_beta`. `sum_derivatives` takes the first six."""
        bounds = self._problem.lower_bound, self._problem.upper_bound
        state = self.beta, self._center, self.delta_beta, self.free
        return self._shifted, scores, *bounds, self.row_scale, *state

    def take_step(self, scores: Vector, step: float, omit_linear: bool = False) -> StepStatistics:
        """Subtract `step * scores` from the residuals, and store beta's change in `delta_beta`.

        With `omit_linear`, that excludes the free variables' change in proportion to their scores,
        so it is nonzero only for rows that crossed a breakpoint.
        """
        scalars = step, self._problem.epsilon, self.penalty_parameter, self.proximal_parameter
        arrays = self.get_arrays(scores)
        parts = map_rows(
            self._thread_pool, update_beta, arrays, *scalars, self.squared, omit_linear
        )
        return StepStatistics(*parts[0]) if len(parts) == 1 else StepStatistics.combine(parts)

    def compute_slope_change(self, scores: Vector, step: float) -> tuple[float, float]:
        """Return the loss's change of slope between zero and `step`, and its curvature there."""
        scalars = step, self._problem.epsilon, self.penalty_parameter
        parts = map_rows(self._thread_pool, sum_derivatives, self.get_arrays(scores)[:6], *scalars)
        return parts[0] if len(parts) == 1 else np.sum(parts, axis=0).tolist()


@jit_no_refcount
def move_center(
    shifted: Vector,
    row_scale: Vector,
    center: Vector,
    new_center: Vector,
    old_tau: float,
    tau: float,
) -> None:
    """Replace the proximal term in `shifted` and `center`. `new_center` is not scaled."""
    for i in range(len(shifted)):
        residual = shifted[i] - old_tau * center[i]
        center[i] = new_center[i] / row_scale[i]
        shifted[i] = residual + tau * center[i]


@jit_inline
def suits_predictor(free_count: int, unknown_count: int) -> bool:
    """Return whether a new subproblem's first step should assume that the free set is unchanged.

    A smaller tau sends many free variables to a bound. When there are about as many free rows as
    unknowns, plain Newton steps would bring them back one at a time.
    """
    return free_count <= 2 * unknown_count


@jit_no_refcount
def extrapolate_beta(
    beta: Vector, center: Vector, row_scale: Vector, free: Mask, factor: float, out: Vector
) -> None:
    """Write beta, plus `factor` times each free variable's displacement from the center."""
    for i in range(len(beta)):
        out[i] = beta[i] + (factor * (beta[i] - center[i] * row_scale[i]) if free[i] else 0.0)


@jit_reassociate
def sum_derivatives(
    shifted: Vector,
    scores: Vector,
    lower: Vector,
    upper: Vector,
    row_scale: Vector,
    beta: Vector,
    step: float,
    epsilon: float,
    sigma: float,
) -> tuple[float, float]:
    slope_change = curvature = 0.0
    for i in range(len(shifted)):
        score = scores[i]
        hessian_weight = sigma * row_scale[i]
        residual = shifted[i] - step * score
        unclipped = soft_threshold(residual, epsilon) * hessian_weight
        value = min(max(unclipped, lower[i]), upper[i])
        slope_change += (beta[i] - value) * score
        is_free = (value == unclipped) & (abs(residual) >= epsilon)
        curvature += hessian_weight * score * score * np.float64(is_free)
    return slope_change, curvature


@jit_reassociate
def update_beta(
    shifted: Vector,
    scores: Vector,
    lower: Vector,
    upper: Vector,
    row_scale: Vector,
    beta: Vector,
    center: Vector,
    delta_beta: Vector,
    free: Mask,
    step: float,
    epsilon: float,
    sigma: float,
    tau: float,
    squared: float,
    omit_linear: bool,
) -> tuple[float, float, float, float, float]:
    # LLVM would not vectorize one loop over this many arrays, so there are three.
    for i in range(len(shifted)):
        shifted[i] -= step * scores[i]
        unclipped = soft_threshold(shifted[i], epsilon) * (sigma * row_scale[i])
        delta_beta[i] = min(max(unclipped, lower[i]), upper[i])  # holds the new beta for now
    active_set_changes = 0.0
    for i in range(len(shifted)):
        new, old = delta_beta[i], beta[i]
        is_free = (new > lower[i]) & (new < upper[i]) & (abs(shifted[i]) >= epsilon)
        skipped_interval = (new * old < 0) & (epsilon > 0) if is_free else new != old
        crossed = (is_free != free[i]) | skipped_interval
        active_set_changes += 1.0 if crossed else 0.0
        linear_change = -step * scores[i] * sigma * row_scale[i]
        nonlinear_change = new - old - linear_change if crossed else 0.0
        delta_beta[i] = nonlinear_change if omit_linear & free[i] else new - old
        beta[i] = new
        free[i] = is_free
    proximal_term = total_loss = loss_gap = 0.0
    max_bits = np.int64(0)  # nonnegative floats order like their bits, whose maximum vectorizes
    for i in range(len(shifted)):
        low, high = lower[i], upper[i]  # a load inside a branch vectorizes only with AVX-512
        scaled_beta = beta[i] / row_scale[i]
        distance = scaled_beta - center[i]
        proximal_term += distance * distance * row_scale[i]
        max_bits = max(max_bits, np.float64(abs(distance)).view(np.int64))
        residual = shifted[i] - tau * center[i]
        excess = soft_threshold(residual, epsilon)
        bound = high if excess > 0 else low if excess < 0 else 0.0
        maximizer = min(max(excess * row_scale[i], low), high)
        loss = maximizer * excess / 2 if squared else bound * excess
        total_loss += loss
        loss_gap += loss - beta[i] * (residual - squared * scaled_beta / 2) + epsilon * abs(beta[i])
    max_distance = np.int64(max_bits).view(np.float64)
    return active_set_changes, tau * proximal_term, tau * max_distance, total_loss, loss_gap
