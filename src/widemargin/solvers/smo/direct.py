"""A small batch as a single subproblem, for which the outer loop would cost more than SMO."""

import numpy as np

from widemargin.gram.base import Gram, RaggedIndices, round_up_to_padding
from widemargin.gram.stored import StoredGram
from widemargin.gram.tiled import TiledGram
from widemargin.runtime.arrays import Indices, allocate_aligned, find_max
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.problem import DualProblem, Point, Settings, Solution, TerminationStatus
from widemargin.solvers.smo.decomposition import TOL_SAFETY_FACTOR
from widemargin.solvers.smo.iterate import find_feasible_point
from widemargin.solvers.smo.subproblem import StoppingRule, solve_subproblems
from widemargin.solvers.smo.working_set import Variables, scan_violations

MAX_BLOCK_VALUES = 2**18  # in all folds; with more, float32 saves more than its check costs
MAX_RUNS = 3  # of SMO, for a tolerance that depends on the margin


def suits_direct_solve(gram: Gram, problem: DualProblem, settings: Settings) -> bool:
    """Return whether the batch is small, and needs no report of its progress."""
    return (
        len(problem.row_indices) * find_max(problem.sizes) <= MAX_BLOCK_VALUES
        and isinstance(gram, (TiledGram, StoredGram))
        and not (settings.report_progress or settings.is_past_deadline())
    )


def solve_directly(
    gram: Gram, problem: DualProblem, tol: float, max_iterations: Indices, thread_pool: ThreadPool
) -> Solution:
    """Run SMO from a cold start on the full kernel matrices. An unsolved problem has STALLED.

    The gradient is then recomputed from float64 products, so it needs no separate check.
    """
    rows = problem.problem_rows
    row_count = len(rows.indices)
    size = row_count * round_up_to_padding(find_max(rows.sizes))
    block = allocate_aligned(size, np.float64).reshape(row_count, -1)
    gram.compute_block(rows, rows, block, thread_pool)
    beta = find_feasible_point(problem, None)
    kernel_product = np.zeros(len(beta))
    if np.count_nonzero(problem.equality_rhs):
        weights = beta.reshape(problem.fold_count, -1)
        kernel_product = gram.multiply(rows, rows, weights, np.float64, thread_pool).ravel()
    negative_gradient = problem.linear_term - kernel_product
    bounds = problem.lower_bound, problem.upper_bound
    variables = Variables(problem.offsets, *bounds, beta, negative_gradient, problem.epsilon)

    segment_count = len(problem.equality_rhs) // problem.fold_count
    working_set = RaggedIndices(np.arange(row_count), problem.offsets[: segment_count + 1])
    multipliers = scan_violations(variables).equality_multipliers
    targets = np.array([tol] * problem.problem_count)
    iteration_counts = np.zeros(problem.problem_count, np.intp)
    for _ in range(MAX_RUNS if problem.scale_tol_by_margin else 1):
        rule = StoppingRule(TOL_SAFETY_FACTOR**2 * targets, max_iterations - iteration_counts)
        result = solve_subproblems(
            block, variables, working_set, multipliers, rule, thread_pool, True
        )
        negative_gradient -= result.gradient_delta
        kernel_product += result.gradient_delta
        iteration_counts += result.iteration_counts
        scan = scan_violations(variables)
        multipliers = scan.equality_multipliers
        violations = scan.compute_violations(problem.constraint_count)
        tolerances, targets = problem.compute_tolerances(tol, multipliers, violations)
        if all(is_solved := (violations <= tolerances).tolist()):
            break
    statuses = np.array([0 if solved else TerminationStatus.STALLED for solved in is_solved])
    point = Point(beta, kernel_product, np.zeros(len(beta)))
    return Solution(point, multipliers, violations, iteration_counts, statuses, {})
