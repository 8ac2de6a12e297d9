"""The solvers for one ill-conditioned problem, on which SMO has stalled."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from math import inf, sqrt

import numpy as np

from widemargin.data.features import Features, create_features
from widemargin.gram.base import Gram
from widemargin.gram.pivoted_cholesky import compute_pivoted_cholesky
from widemargin.runtime.arrays import Matrix, Vector, find_max
from widemargin.runtime.parallel import ThreadPool, single_threaded_blas
from widemargin.solvers.linear import newton
from widemargin.solvers.linear.optimality import LinearSolution, compute_tol_scale
from widemargin.solvers.linear.refinement import refine_beta
from widemargin.solvers.problem import DualProblem, Point, Settings, Solution, TerminationStatus
from widemargin.solvers.smo.decomposition import run_smo

MACHINE_EPSILON = float(np.finfo(np.float64).eps)
MAX_ITERATIONS_PER_VARIABLE = 100  # SMO steps; a well-conditioned problem takes under ten
MAX_ROUNDOFF_LIMITED_RUNS = 3  # of SMO, on a problem whose tolerance float64 cannot verify
MAX_SCORE_ROUNDOFF = 0.002  # as a fraction of the linear term's range
# The time that Newton's method may take for each SMO step so far, and its cost per rows * rank^2.
NEWTON_SECONDS_PER_STEP, NEWTON_SECONDS_PER_TERM = 1e-6, 0.4e-9
MIN_HULL_DISTANCE = 1e-8  # relative to the features; kernel values resolve no shorter distance
HARD_MARGIN_C = 1e15  # represents infinity, for a column of unit variance


def solve_with_fallback(
    gram: Gram,
    features: Features | None,
    problem: DualProblem,
    settings: Settings,
    start: Point,
    iteration_count: int,
) -> Solution:
    """Continue from `start`. `features` is the feature matrix, if the kernel is linear."""
    if features:
        solution = _solve_with_newton(features, problem, settings, start, iteration_count)
        tol = settings.tol * compute_tol_scale(problem, solution.equality_multipliers)
        refine_beta(features, problem, solution.point.beta, solution.primal_weights[0], tol)
        return solution
    solution = restart_while_improving(
        _iter_restarts(gram, problem, settings, start, iteration_count)
    )
    flag_roundoff_limited(gram, problem, solution, settings.tol)
    if solution.statuses[0] >= TerminationStatus.ROUNDING:
        return _solve_scaled_problem(gram, problem, settings, solution)
    return solution


def restart_while_improving(restarts: Iterator[tuple[Solution, float]]) -> Solution:
    """Take solutions and their objectives from `restarts` until no problem has STALLED, or until
    a restart lowers neither the KKT violation by 10% nor the objective by a relative 1e-6."""
    min_violation = min_objective = inf
    for solution, objective in restarts:
        stalled = solution.statuses == TerminationStatus.STALLED
        violation = solution.violations[stalled].max(initial=0)
        has_descended = min_objective - objective > 1e-6 * abs(objective)
        if not stalled.any() or not (violation < 0.9 * min_violation or has_descended):
            break
        min_violation = min(min_violation, violation)
        min_objective = min(min_objective, objective)
    return solution


def _iter_restarts(
    gram: Gram, problem: DualProblem, settings: Settings, start: Point, iteration_count: int
) -> Iterator[tuple[Solution, float]]:
    """Run SMO in float64, doubling the iteration limit at each restart.

    Once a Cholesky factor of K costs less than those iterations, Newton's method runs on it. SMO
    then only corrects for the factor's error, and checks the solution against K itself.
    """
    factor = None
    for run_count in count(1):
        limit = max(iteration_count, MAX_ITERATIONS_PER_VARIABLE * len(problem.row_indices))
        if factor is None and (factor := _factorize(gram, problem, settings, limit)) is not None:
            row_indices = np.unique(problem.row_indices, return_inverse=True)[1]
            factored = problem._replace(row_indices=row_indices)
            solution = _solve_with_newton(
                create_features(factor), factored, settings, start, iteration_count
            )
            status = solution.statuses[0]
            iteration_count = int(solution.iteration_counts[0])
            if status in (TerminationStatus.ROUNDING, TerminationStatus.NO_MARGIN):
                limit = 0  # SMO would do no better
            if status != TerminationStatus.NO_MARGIN:
                start = solution.point
            elif problem.has_inactive_bounds:
                pool = settings.thread_pool
                start = Point(find_nearest_hull_points(factor, factored, start.beta, pool))
        limits = np.array([limit])
        solution = run_smo(gram, problem, settings, start, np.float64, limits, iteration_count)
        if solution.statuses[0] == TerminationStatus.STALLED and not limit:
            solution.statuses[0] = TerminationStatus.ROUNDING
        if run_count >= MAX_ROUNDOFF_LIMITED_RUNS:
            flag_roundoff_limited(gram, problem, solution, settings.tol)
        yield solution, problem.compute_objective(solution.point)
        start = Point(solution.point.beta)
        iteration_count = int(solution.iteration_counts[0])


def _factorize(gram: Gram, problem: DualProblem, settings: Settings, limit: int) -> Matrix | None:
    """Return a Cholesky factor of K, unless Newton's method on it costs more than `limit` steps."""
    rows = np.unique(problem.row_indices)
    rank_in_time = sqrt(limit * NEWTON_SECONDS_PER_STEP / (NEWTON_SECONDS_PER_TERM * len(rows)))
    rank_in_memory = settings.cache_bytes / (3 * 8 * len(rows))  # Newton's method makes two copies
    max_rank = max(int(min(rank_in_time, rank_in_memory)), 32)
    bound = max(problem.upper_bound.max(), -problem.lower_bound.min())
    error = 0.0 if problem.scale_tol_by_margin else 0.01 * settings.tol / (bound * sqrt(len(rows)))
    return compute_pivoted_cholesky(gram, rows, error, max_rank, settings.thread_pool)


def _solve_with_newton(
    features: Features, problem: DualProblem, settings: Settings, start: Point, iteration_count: int
) -> Solution:
    settings = replace(settings, max_iter=settings.max_iter - iteration_count)
    solution = newton.solve(features, problem, settings, start.beta if start.beta.any() else None)
    return convert_linear_solution(problem, solution, iteration_count)


def convert_linear_solution(
    problem: DualProblem, solution: LinearSolution, prior_iterations: int
) -> Solution:
    """Return a linear solver's result as the `Solution` of a batch of one."""
    tol_scale = compute_tol_scale(problem, solution.equality_multipliers)
    violation = solution.error * max(tol_scale, np.finfo(float).tiny)
    return Solution(
        Point(solution.beta),
        solution.equality_multipliers,
        violations=np.array([violation]),
        iteration_counts=np.array([prior_iterations + solution.iteration_count]),
        statuses=np.array([int(solution.status)]),
        primal_weights={0: solution.w},
    )


def _solve_scaled_problem(
    gram: Gram, problem: DualProblem, settings: Settings, failed: Solution
) -> Solution:
    """If rounding dominates the scores, solve with bounds so small that it does not.

    Such a kernel is so large that the penalty on w is negligible at the smaller bounds too, so the
    decision function is nearly the same. The status remains ROUNDING.
    """
    norms = np.sqrt(abs(gram.compute_diagonal()))[problem.row_indices]
    widths = problem.upper_bound - problem.lower_bound
    roundoff = MACHINE_EPSILON * norms.max() * np.linalg.norm(widths * norms)
    max_roundoff = MAX_SCORE_ROUNDOFF * np.ptp(problem.linear_term)
    if not 0 < max_roundoff < min(roundoff, failed.violations[0] / 10):
        return failed
    scale = max_roundoff / roundoff
    scaled_problem = problem._replace(
        lower_bound=scale * problem.lower_bound,
        upper_bound=scale * problem.upper_bound,
        equality_rhs=scale * problem.equality_rhs,
    )
    settings = replace(settings, tol=max_roundoff)
    start = Point(np.zeros(len(widths)))
    restarts = _iter_restarts(
        gram, scaled_problem, settings, start, int(failed.iteration_counts[0])
    )
    return restart_while_improving(islice(restarts, MAX_ROUNDOFF_LIMITED_RUNS))._replace(
        violations=failed.violations, statuses=np.array([TerminationStatus.ROUNDING])
    )


def flag_roundoff_limited(gram: Gram, problem: DualProblem, solution: Solution, tol: float) -> None:
    """Set the status ROUNDING where the gradient's float64 rounding error can exceed `tol`."""
    diagonal = abs(gram.compute_diagonal())
    beta = solution.point.beta
    max_roundoff = MACHINE_EPSILON * find_max(diagonal) * sqrt(np.add.reduce(beta * beta))
    if max_roundoff < tol and not problem.scale_tol_by_margin:
        return
    diagonal = diagonal[problem.row_indices]
    squares = np.add.reduceat(beta * beta * diagonal, problem.problem_offsets)
    max_diagonal = np.maximum.reduceat(diagonal * (beta != 0), problem.problem_offsets)
    roundoff = MACHINE_EPSILON * np.sqrt(squares) * np.sqrt(max_diagonal)
    multipliers, violations, _, statuses = solution[1:5]
    tolerances, _ = problem.compute_tolerances(tol, multipliers, violations)
    is_limited = (roundoff > tolerances) & (
        (statuses == TerminationStatus.CONVERGED) | (statuses == TerminationStatus.STALLED)
    )
    statuses[is_limited] = TerminationStatus.ROUNDING
    violations[is_limited] = np.maximum(violations, roundoff)[is_limited]


def flag_zero_margin(problem: DualProblem, solution: Solution) -> None:
    """Set the status NO_MARGIN where a nu-SVC margin is no larger than its KKT violation."""
    if problem.scale_tol_by_margin:
        statuses = solution.statuses
        margins = problem.compute_margins(solution.equality_multipliers)
        is_zero = margins <= np.maximum(solution.violations, 0)
        is_zero &= (statuses != TerminationStatus.MAX_ITER) & (
            statuses != TerminationStatus.MAX_TIME
        )
        statuses[is_zero] = TerminationStatus.NO_MARGIN


def find_nearest_hull_points(
    features: Matrix, problem: DualProblem, start: Vector, thread_pool: ThreadPool
) -> Vector:
    """Return the beta of the nearest points of the two classes' convex hulls.

    This is non-negative least squares, with an extra equation for each class's sum. Each iteration
    solves it on the support and the rows of steepest descent, for as long as the distance falls.
    """
    from scipy.optimize import nnls  # slow to import, and seldom needed

    signs = np.sign(problem.lower_bound + problem.upper_bound)
    rows = features[problem.row_indices]
    rows -= rows.mean(axis=0)
    rows *= signs[:, None] / (abs(rows).max() or 1.0)
    equations = np.column_stack([rows, signs > 0, signs < 0])
    rhs = np.append(np.zeros(rows.shape[1]), [1, 1])
    beta = start
    alpha = abs(start) / problem.equality_rhs[0]
    min_distance = inf
    with single_threaded_blas():
        while True:
            thread_pool.raise_if_cancelled()
            priorities = np.where(alpha > 0, inf, equations @ (rhs - alpha @ equations))
            selected = np.argsort(-priorities, kind="stable")[: np.count_nonzero(alpha) + len(rhs)]
            try:
                values, distance = nnls(equations[selected].T, rhs, maxiter=30 * len(selected))
            except RuntimeError:  # maxiter was reached
                return beta
            alpha = np.zeros(len(start))
            alpha[selected] = values
            class_sums = np.where(signs > 0, alpha[signs > 0].sum(), -alpha[signs < 0].sum())
            beta = problem.equality_rhs[0] * alpha / class_sums
            if not MIN_HULL_DISTANCE < distance < 0.99 * min_distance:
                return beta
            min_distance = distance


def solve_hard_margin_primal(
    features: Features, problem: DualProblem, settings: Settings
) -> Solution | None:
    """Solve a linear hard-margin problem in the primal, or return None if it is not separable.

    If the columns' scales differ widely, rounding the large ones can hide a real gap between the
    hulls. Newton's method finds w and the intercept accurately whatever the scales.
    """
    signs = np.sign(problem.lower_bound + problem.upper_bound)
    centered, _ = features.take(problem.row_indices).center_columns()
    variances = centered.compute_column_squares(abs(signs) / abs(signs).sum())
    bounds = signs * HARD_MARGIN_C / variances[variances > 0].min(initial=1.0)
    soft_margin_problem = DualProblem(
        problem.row_indices,
        linear_term=signs,
        lower_bound=np.minimum(bounds, 0),
        upper_bound=np.maximum(bounds, 0),
        offsets=problem.offsets[::2].copy(),
        equality_rhs=np.zeros(1),
    )
    solution = newton.solve(features, soft_margin_problem, settings)
    intercept = solution.equality_multipliers[0]
    scores = features.multiply(solution.w, settings.thread_pool)[problem.row_indices] + intercept
    if not (signs * scores)[signs != 0].min() > 0.99:
        return None
    margin = 2 * problem.equality_rhs[0] / abs(solution.beta).sum()
    rescaled = solution._replace(
        beta=margin * solution.beta,
        w=margin * solution.w,
        equality_multipliers=margin * (intercept + np.array([-1, 1])),
        error=margin * solution.error,
    )
    return convert_linear_solution(soft_margin_problem, rescaled, 0)
