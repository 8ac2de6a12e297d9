"""A cold start on small X, as calls of the compiled Newton loop and its certificate.

It takes the steps of `CompiledNewtonSolver` without building its objects, which exist for restarts,
threads and clusters, and cost more than the steps on a few hundred rows.
"""

from math import inf

import numpy as np

from widemargin.data.feature_loops import add_rows, multiply_rows
from widemargin.data.features import Features
from widemargin.runtime.arrays import Vector, find_max, find_min
from widemargin.solvers.linear.augmented_lagrangian import (
    CERTIFY,
    COLD_PROXIMAL_FRACTION,
    CONTINUE,
    ITERATIONS,
    compute_min_proximal_parameter,
    select_proximal_parameters,
)
from widemargin.solvers.linear.newton import starts_from_subsample
from widemargin.solvers.linear.newton_loop import (
    MAX_STEPS_PER_CALL,
    allocate_workspace,
    run_newton_steps,
    suits_compiled_loop,
)
from widemargin.solvers.linear.newton_system import INTERCEPT_DAMPING
from widemargin.solvers.linear.optimality import (
    LinearSolution,
    compute_l2_penalty,
    compute_relative_gap,
    distribute_deficit,
    sum_losses,
)
from widemargin.solvers.linear.separable_loss import estimate_intercept, estimate_residual_scale
from widemargin.solvers.linear.smoothed_loss import update_beta
from widemargin.solvers.problem import DualProblem, Settings

_MAX_FAILED_CHECKS = 1  # after more, the general solver also recomputes the residuals


def suits_direct_solve(X: Features, settings: Settings) -> bool:
    has_no_limit = settings.max_iter == settings.deadline == inf and not settings.report_progress
    return has_no_limit and suits_compiled_loop(X) and not starts_from_subsample(*X.shape)


@np.errstate(over="ignore", invalid="ignore")
def solve_directly(X: Features, problem: DualProblem, settings: Settings) -> LinearSolution | None:
    """Solve to a relative duality gap of `tol`, or return None if that needs `newton.solve`.

    Variable i belongs to row i of the centered X, and any equality constraint is sum(beta) = 0.
    """
    row_count, feature_count = X.shape
    lower, upper, diagonal = problem.lower_bound, problem.upper_bound, problem.diagonal
    epsilon, squared = float(problem.epsilon), float(diagonal is not None)
    row_scale = np.maximum(upper, -lower) if diagonal is None else 1.0 / diagonal
    if not 0 < find_min(row_scale) <= find_max(row_scale) < inf:
        return None

    intercept_count = int(problem.has_equality_constraint)
    point = np.zeros(feature_count + intercept_count)
    intercept = estimate_intercept(problem.linear_term, epsilon) if intercept_count else 0.0
    point[feature_count:] = intercept
    residuals = problem.linear_term - intercept
    tau, min_tau = select_proximal_parameters(
        estimate_residual_scale(residuals),
        COLD_PROXIMAL_FRACTION,
        compute_min_proximal_parameter(X, row_scale),
        squared,
    )
    scores, beta, center, delta_beta = map(np.zeros, [row_count] * 4)
    free, is_summed = np.zeros(row_count, np.bool_), np.zeros(row_count, np.bool_)
    arrays = residuals, scores, lower, upper, row_scale, beta, center, delta_beta, free
    statistics: tuple[float, ...]
    statistics = update_beta(*arrays, 0.0, epsilon, 1 / (tau + squared), tau, squared, False)
    dual_weights = np.zeros(feature_count)
    add_rows(*X.entries, beta, dual_weights)

    normal_matrices = np.zeros((1, feature_count + 1, feature_count + 1))
    normal_state = normal_matrices, is_summed, np.zeros(1, np.intp)
    counters = np.zeros(3, np.intp)
    workspace = allocate_workspace(row_count, len(point))
    w, intercepts = point[:feature_count], point[feature_count:]
    failed_checks = 0
    while failed_checks <= _MAX_FAILED_CHECKS:
        settings.thread_pool.raise_if_cancelled()
        action, tau, statistics = run_newton_steps(
            *X.entries,
            arrays,
            (problem.offsets, INTERCEPT_DAMPING * row_scale[:intercept_count], normal_state),
            (np.zeros(len(point)), dual_weights),
            workspace,
            point,
            counters,
            statistics,
            (epsilon, squared, False),
            (tau, min_tau),
            (float(settings.tol), 0.0, True),
            MAX_STEPS_PER_CALL,
        )
        if action == CONTINUE:
            continue
        feasible_beta = beta.copy()
        if (gap := _compute_gap(X, problem, feasible_beta, w, intercepts)) <= settings.tol:
            return LinearSolution(feasible_beta, w, intercepts, gap, counters.item(ITERATIONS))
        if action != CERTIFY:  # the subproblem is solved, so discard rounding errors
            failed_checks += 1
            dual_weights[:] = 0.0
            add_rows(*X.entries, beta, dual_weights)
    return None


def _compute_gap(
    X: Features, problem: DualProblem, beta: Vector, w: Vector, intercepts: Vector
) -> float:
    """Make beta feasible in place, and recompute the relative duality gap from X."""
    bounds = problem.lower_bound, problem.upper_bound
    scores = np.empty(len(beta))
    dual_weights = np.zeros(len(w))
    multiply_rows(*X.entries, w, scores)
    residuals = problem.linear_term - scores
    if len(intercepts):
        residuals -= intercepts.item()
        distribute_deficit(beta, *bounds, -np.add.reduce(beta))
    add_rows(*X.entries, beta, dual_weights)
    loss, loss_gap = sum_losses(residuals, beta, *bounds, problem.diagonal, float(problem.epsilon))
    gap = loss_gap + compute_l2_penalty(w - dual_weights)
    return compute_relative_gap(gap, loss + compute_l2_penalty(w))
