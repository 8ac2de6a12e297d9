"""Newton's method on small X, with the loop over the steps compiled too.

`NewtonSolver` calls the same step functions from Python, where threads or a cluster can share each
of them. That adds about 0.1 ms to a step, which is ten times the step's cost on 500 x 20 values.

A `point` is w followed by the intercepts.
"""

from math import inf
from typing import Any

import numpy as np

from widemargin.data.feature_loops import Columns, add_outer_products, add_rows, multiply_rows
from widemargin.data.features import Features
from widemargin.runtime.arrays import Indices, Vector
from widemargin.runtime.jit import jit, jit_inline_no_refcount, jit_reassociate
from widemargin.solvers.linalg import (
    MAX_NARROW_COLUMNS,
    allocate_padded_system,
    shift_diagonal,
    solve_small_system,
)
from widemargin.solvers.linear.augmented_lagrangian import CONTINUE, search_line, select_action
from widemargin.solvers.linear.newton_system import RECOMPUTE, assemble_hessian, select_normal_rows
from widemargin.solvers.linear.optimality import compute_margin_tol_scale, compute_relative_gap
from widemargin.solvers.linear.smoothed_loss import (
    LossArrays,
    extrapolate_beta,
    move_center,
    suits_predictor,
    sum_derivatives,
    update_beta,
)

_MAX_NNZ = 400_000  # a product with more values is worth dividing among threads
MAX_STEPS_PER_CALL = 100  # between checks of the deadline and of Ctrl-C
MAX_COMPILED_COLUMNS = 160  # a factorization then costs less than a step's Python overhead


def suits_compiled_loop(X: Features) -> bool:
    """Return whether a step is too short for threads, and primal Cholesky suits every step."""
    row_count, feature_count = X.shape
    max_columns = min(max(row_count, MAX_NARROW_COLUMNS), MAX_COMPILED_COLUMNS)
    return feature_count <= max_columns and X.nnz + 10 * row_count <= _MAX_NNZ


def allocate_workspace(row_count: int, point_size: int) -> tuple[Any, ...]:
    return (
        allocate_padded_system(point_size),
        np.empty((3, point_size)),
        np.empty(point_size, np.intp),
        np.empty((2, row_count)),
        np.empty(row_count, np.intp),
        np.empty(row_count, np.bool_),
    )


@jit
def run_newton_steps(
    values: Vector,
    offsets: Indices,
    columns: Columns | None,
    loss_arrays: LossArrays,
    system: tuple[Indices, Vector, Any],
    gradient_terms: tuple[Vector, Vector],
    workspace: tuple[Any, ...],
    point: Vector,
    counters: Indices,
    statistics: tuple[float, ...],
    problem: tuple[float, float, bool],
    proximal_parameters: tuple[float, float],
    criteria: tuple[float, float, bool],
    max_steps: int,
) -> tuple[int, float, tuple[float, ...]]:
    """Step until `select_action` ends the loop. Return the action, tau and the statistics."""
    shifted, scores, lower, upper, row_scale, beta, center, delta_beta, free = loss_arrays
    segments, intercept_damping, normal_state = system
    normal_matrices, _, update_counts = normal_state
    constant_term, dual_weights = gradient_terms  # of the negative gradient; X' beta
    matrices, vectors, unknowns, row_vectors, rows, step_free = workspace
    negative_gradient, direction, solution = vectors[0], vectors[1], vectors[2]
    weights, predicted_beta = row_vectors[0], row_vectors[1]
    epsilon, squared, scale_tol_by_margin = problem
    tau, min_tau = proximal_parameters
    tol, loose_tol, use_gap = criteria
    size = len(dual_weights)
    p = direction[:size]
    omit_linear = bool(np.bool_(False))  # a literal would compile `update_beta` a second time
    action = CONTINUE
    is_predicted = False
    while action == CONTINUE and max_steps:
        sigma = 1 / (tau + squared)
        for j in range(size):
            direction[j] = constant_term[j] + dual_weights[j] - point[j]
        for j in range(size, len(point)):
            direction[j] = constant_term[j] + _sum_segment(beta, segments, j - size)
        for j in range(len(point)):
            negative_gradient[j] = direction[j]
        if is_predicted:
            for i in range(len(beta)):
                weights[i] = predicted_beta[i] - beta[i]
            add_rows(values, offsets, columns, weights, p)
            for j in range(size, len(point)):
                direction[j] += _sum_segment(weights, segments, j - size)

        mask = step_free if is_predicted else free
        for segment in range(len(normal_matrices)):
            count = select_normal_rows(
                mask, row_scale, segments, segment, normal_state, rows, weights
            )
            add_outer_products(
                values, offsets, columns, rows[:count], weights, normal_matrices[segment]
            )
        # For a feature that is zero in every free row, the Hessian is the identity.
        unknown_count = 0
        for j in range(len(point)):
            unknowns[unknown_count] = j
            solution[unknown_count] = direction[j]
            if j >= size or normal_matrices[0, j, j] != 0 or normal_matrices[-1, j, j] != 0:
                unknown_count += 1
        features = unknowns[: unknown_count + size - len(point)]
        assemble_hessian(normal_matrices, features, intercept_damping, sigma, matrices[0])
        shift = 0.0
        while not solve_small_system(matrices[0], matrices[1], solution[:unknown_count]):
            shift = shift_diagonal(matrices[0], shift)
            for segment in range(len(update_counts)):
                update_counts[segment] = RECOMPUTE
        for k in range(unknown_count):
            direction[unknowns[k]] = solution[k]
        decrement = penalty_curvature = 0.0
        for j in range(len(point)):
            decrement += negative_gradient[j] * direction[j]
            penalty_curvature += direction[j] * direction[j] if j < size else 0.0
        was_predicted = is_predicted
        is_predicted = False
        if was_predicted and not decrement > 0:
            continue

        if 0 < decrement < inf:
            multiply_rows(values, offsets, columns, p, scores)
            for j in range(size, len(point)):
                for i in range(np.uintp(segments[j - size]), np.uintp(segments[j - size + 1])):
                    scores[i] += direction[j]
            arguments = loss_arrays, epsilon, sigma
            step = search_line(
                _compute_slope_change, decrement, penalty_curvature, inf, tau == 0, arguments
            )
            for j in range(len(point)):
                point[j] += step * direction[j]
            statistics = update_beta(*loss_arrays, step, epsilon, sigma, tau, squared, omit_linear)
            add_rows(values, offsets, columns, delta_beta, dual_weights)
            is_solved = statistics[0] == 0
        else:
            is_solved, decrement = True, 0.0

        objective, gap = statistics[3], statistics[4]
        for j in range(size):
            objective += (point[j] - constant_term[j]) ** 2 / 2
            gap += (point[j] - dual_weights[j]) ** 2 / 2
        tol_scale = compute_margin_tol_scale(point[size:]) if scale_tol_by_margin else 1.0
        action, reduction = select_action(
            counters,
            statistics,
            (is_solved, tau <= min_tau, decrement),
            (objective, compute_relative_gap(gap, objective)),
            (tol * tol_scale, loose_tol, use_gap),
        )
        max_steps -= 1

        if reduction < 1:
            free_count = 0
            for i in range(len(free)):
                step_free[i] = free[i]
                free_count += free[i]
            is_predicted = not squared and suits_predictor(free_count, len(point))
            if is_predicted:
                extrapolate_beta(beta, center, row_scale, free, 1 / reduction, predicted_beta)
            move_center(shifted, row_scale, center, beta, tau, tau * reduction)
            tau *= reduction
            sigma = 1 / (tau + squared)
            arrays = shifted, row_scale, lower, upper, row_scale, beta, center, delta_beta, free
            statistics = update_beta(*arrays, 0.0, epsilon, sigma, tau, squared, omit_linear)
            add_rows(values, offsets, columns, delta_beta, dual_weights)
    return action, tau, statistics


@jit_inline_no_refcount
def _compute_slope_change(
    step: float, loss_arrays: LossArrays, epsilon: float, sigma: float
) -> tuple[float, float]:
    shifted, scores, lower, upper, row_scale, beta, _, _, _ = loss_arrays
    return sum_derivatives(shifted, scores, lower, upper, row_scale, beta, step, epsilon, sigma)


@jit_reassociate
def _sum_segment(values: Vector, offsets: Indices, segment: int) -> float:
    total = 0.0
    for i in range(np.uintp(offsets[segment]), np.uintp(offsets[segment + 1])):
        total += values[i]
    return total
