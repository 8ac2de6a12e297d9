"""Optimality measures in float64: the duality gap, and the KKT violation.

With K = X X', a `DualProblem` is the dual of

    minimize  |w|^2 / 2 + equality_rhs' b + sum_i loss_i(linear_term_i - x_i' w - b[segment of i])
    where     loss_i(r) = max over a within i's bounds of  a r - epsilon |a| - diagonal_i a^2 / 2

The multipliers b of the equality constraints are the intercepts, and loss_i's argument is the
residual. The loss gap is the sum of loss_i minus its maximand at a = beta_i. The duality gap is the
loss gap plus |w - X' beta|^2 / 2.
"""

from collections.abc import Callable
from math import inf
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from widemargin.data.features import Features
from widemargin.runtime.arrays import Vector
from widemargin.runtime.jit import jit_inline, jit_inline_no_refcount, jit_reassociate
from widemargin.runtime.parallel import ThreadPool, map_slices, slice_arguments
from widemargin.solvers.problem import LARGE_MARGIN_FRACTION, DualProblem, TerminationStatus

_SECONDS_PER_ROW = 1.5e-9
_MIN_SLICED_ROWS = 20_000  # with fewer, slicing the arrays takes as long as the loop


class LinearSolution(NamedTuple):
    beta: Vector
    w: Vector
    equality_multipliers: Vector  # the intercepts; empty without equality constraints
    error: float  # the relative duality gap or the KKT violation, whichever `tol` applies to
    iteration_count: int = 0
    status: TerminationStatus = TerminationStatus.CONVERGED


def map_rows(
    thread_pool: ThreadPool, loop: Callable[..., Any], arrays: tuple[Any, ...], *scalars: Any
) -> list[Any]:
    """Call `loop` on slices of `arrays`, which have a value for each row, and then `scalars`."""
    row_count = len(arrays[0])
    if row_count < _MIN_SLICED_ROWS:
        return [loop(*arrays, *scalars)]

    def run_slice(rows: slice) -> Any:
        return loop(*slice_arguments(arrays, rows, *scalars))

    return map_slices(thread_pool, row_count, row_count * _SECONDS_PER_ROW, run_slice)


def get_segments(problem: DualProblem) -> list[slice]:
    """Return the variables of each equality constraint."""
    offsets = problem.offsets.tolist() if problem.has_equality_constraint else []
    return list(map(slice, offsets, offsets[1:]))


def compute_residuals(
    X: Features, problem: DualProblem, w: Vector, intercepts: Vector, thread_pool: ThreadPool
) -> Vector:
    if np.count_nonzero(w):
        residuals = X.multiply(w, thread_pool)
        map_rows(thread_pool, np.subtract, (problem.linear_term, residuals, residuals))
    else:
        residuals = problem.linear_term.copy()
    add_intercepts(residuals, get_segments(problem), -intercepts, thread_pool)
    return residuals


def add_intercepts(
    scores: Vector, segments: list[slice], intercepts: Vector, thread_pool: ThreadPool
) -> None:
    for segment, intercept in zip(segments, intercepts.tolist(), strict=True):
        if intercept:
            map_rows(thread_pool, iadd, (scores[segment],), intercept)


def restore_feasibility(problem: DualProblem, beta: Vector) -> Vector:
    """Return a copy of beta that meets the equality constraints, moving free variables first."""
    beta = beta.copy()
    for segment, rhs in zip(get_segments(problem), problem.equality_rhs.tolist(), strict=False):
        bounds = problem.lower_bound[segment], problem.upper_bound[segment]
        distribute_deficit(beta[segment], *bounds, rhs - np.add.reduce(beta[segment]))
    return beta


def compute_loss_and_gap(
    problem: DualProblem, beta: Vector, residuals: Vector, thread_pool: ThreadPool
) -> tuple[float, float]:
    """Return the summed loss and the loss gap."""
    arrays = residuals, beta, problem.lower_bound, problem.upper_bound
    if problem.diagonal is None:
        parts = map_rows(thread_pool, sum_losses, arrays, None, problem.epsilon)
    else:
        parts = map_rows(thread_pool, sum_losses, (*arrays, problem.diagonal), problem.epsilon)
    losses, loss_gaps = zip(*parts, strict=True)
    return sum(losses), sum(loss_gaps)


def compute_l2_penalty(w: Vector) -> float:
    return float(np.vdot(w, w)) / 2


@jit_inline
def compute_relative_gap(gap: float, objective: float) -> float:
    """Return gap / objective, or inf if that is not a finite positive ratio."""
    if gap <= 0:
        return 0.0
    return float(gap / objective) if 0 < objective < inf and gap < inf else inf


def compute_violation(max_up: Vector, min_low: Vector, has_intercept: bool) -> tuple[float, Vector]:
    """Return LIBSVM's KKT violation m - M, and each segment's intercept (m + M) / 2."""
    if not has_intercept:
        return float(max(max_up.max(), -min_low.min(), 0.0)), np.zeros(0)
    ends = np.array([max_up, min_low])
    ends = np.where(np.isfinite(ends), ends, ends[::-1])  # I_up or I_low may be empty
    return float((max_up - min_low).max()), np.nan_to_num(ends, False, 0, 0, 0).mean(axis=0)


def compute_tol_scale(problem: DualProblem, intercepts: Vector) -> float:
    """Return the factor on `tol` that `DualProblem.compute_tolerances` applies to one problem."""
    return compute_margin_tol_scale(intercepts) if problem.scale_tol_by_margin else 1.0


@jit_inline_no_refcount
def compute_margin_tol_scale(intercepts: Vector) -> float:
    margin = max(float(intercepts[1] - intercepts[0]) / 2, 0.0)
    return min(margin, max(1.0, LARGE_MARGIN_FRACTION * margin))


@jit_inline
def soft_threshold(value: float, threshold: float) -> float:
    return value - min(max(value, -threshold), threshold)


@jit_inline
def _get_max_step(
    value: float, lower: float, upper: float, deficit: float, free_only: bool
) -> float:
    """Return how much of `deficit` one variable can absorb, as an absolute value."""
    max_step = min(upper - value if deficit > 0 else value - lower, abs(deficit))
    if free_only:
        return min(max_step, abs(value)) if lower < value < upper else 0.0
    return max_step


@jit_reassociate
def distribute_deficit(beta: Vector, lower: Vector, upper: Vector, deficit: float) -> None:
    """Add `deficit` to the sum of beta, in proportion to each variable's largest possible step."""
    magnitude = 0.0
    for i in range(len(beta)):
        magnitude += abs(beta[i])
    for free_only in (True, False):
        # A remainder at rounding level does not justify moving a variable off its bound.
        if deficit == 0 or (not free_only and abs(deficit) <= 1e-14 * magnitude):
            return
        capacity = 0.0
        for i in range(len(beta)):
            capacity += _get_max_step(beta[i], lower[i], upper[i], deficit, free_only)
        fraction = deficit / max(capacity, abs(deficit))
        for i in range(len(beta)):
            step = fraction * _get_max_step(beta[i], lower[i], upper[i], deficit, free_only)
            beta[i] = min(max(beta[i] + step, lower[i]), upper[i])
        deficit -= fraction * capacity


@jit_reassociate
def sum_losses(
    residuals: Vector,
    beta: Vector,
    lower: Vector,
    upper: Vector,
    diagonal: Vector | None,
    epsilon: float,
) -> tuple[float, float]:
    total_loss = loss_gap = 0.0
    for i in range(len(residuals)):
        low, high = lower[i], upper[i]
        excess = soft_threshold(residuals[i], epsilon)
        dual_term = beta[i] * residuals[i] - epsilon * abs(beta[i])
        if diagonal is None:
            loss = (high if excess > 0 else low if excess < 0 else 0.0) * excess
        else:
            maximizer = min(max(excess / diagonal[i], low), high)
            loss = maximizer * (excess - diagonal[i] * maximizer / 2)
            dual_term -= diagonal[i] * beta[i] * beta[i] / 2
        total_loss += loss
        loss_gap += loss - dual_term
    return total_loss, loss_gap
