"""The kernel solver's entry point: SMO on a whole batch, then a fallback for each problem left."""

from dataclasses import replace
from functools import singledispatch
from itertools import pairwise
from math import inf, sqrt

import numpy as np

from widemargin.data.features import Features
from widemargin.gram.base import Gram
from widemargin.gram.stored import StoredFloat32Gram
from widemargin.runtime.arrays import Indices, Precision, find_max, find_min
from widemargin.solvers.linear import newton
from widemargin.solvers.problem import DualProblem, Point, Settings, Solution, TerminationStatus
from widemargin.solvers.smo.decomposition import (
    MIN_WORKING_SET,
    get_single_working_set_size,
    is_worth_caching,
    run_smo,
)
from widemargin.solvers.smo.direct import solve_directly, suits_direct_solve
from widemargin.solvers.smo.fallback import (
    MAX_ITERATIONS_PER_VARIABLE,
    flag_roundoff_limited,
    flag_zero_margin,
    solve_hard_margin_primal,
    solve_with_fallback,
)
from widemargin.solvers.smo.initial_point import estimate_initial_point

# A tiny problem takes microseconds to solve to the digits that a reader can check by hand.
MAX_TINY_SIZE, TINY_TOL = 128, 1e-11
MAX_FLOAT64_SIZE = 256  # up to this many variables, checking float32 costs more than it saves
# A nearly constant kernel scales `tol` below this, and in float32 SMO would then follow the
# rounding errors of its values. It is smaller in proportion for a linear term under 1.
MIN_FLOAT32_TOL = 5e-7
MAX_LINEAR_ITERATIONS_PER_VARIABLE = 20  # Newton's method needs no factor of a linear kernel
MAX_DIRECT_STEPS = 4  # for each variable, after which momentum and float32 repay the outer loop
MIN_ITERATION_LIMIT = 10_000  # SMO steps that cost as much as starting Newton's method
# Limits a gradient's estimated error, in units of `tol`. The estimate is over 20 times too high.
MAX_QUANTIZATION_ERROR = 300

MIN_VALUES_PER_VARIABLE = 450  # kernel values that SMO computes, even with few support vectors
STORED_VALUE_SECONDS = 0.6e-9  # to write a value to new memory, or to read it in a pair's block

BATCH_VARIABLES = 16000  # their state stays in the L2 cache
BATCH_BLOCK_VALUES = 2**21  # and most of their blocks
MAX_UNSPLIT_VARIABLES = 1024  # with so few, estimating the loads takes longer than a split saves
MIN_BATCH_COUNT = 2.5  # with less work, threads lose more to the GIL than they gain


def solve(
    gram: Gram,
    problem: DualProblem,
    settings: Settings,
    start: Point | None = None,
    features: Features | None = None,
) -> Solution:
    """Solve each problem of the batch to `settings.tol` in float64, or report why it stopped.

    `features` is the feature matrix, if the kernel is linear.
    """
    sizes = problem.sizes
    prior_iterations = np.zeros(problem.problem_count, np.intp)
    is_tiny = len(problem.row_indices) <= 4 * MAX_TINY_SIZE and find_max(sizes) <= MAX_TINY_SIZE
    is_direct = start is None and suits_direct_solve(gram, problem, settings)
    if (is_tiny or is_direct) and settings.max_iter == inf:
        tol = min(settings.tol, TINY_TOL) if is_tiny else settings.tol
        limits = sizes * (MAX_LINEAR_ITERATIONS_PER_VARIABLE if is_tiny else MAX_DIRECT_STEPS)
        if is_direct:
            solution = solve_directly(gram, problem, tol, limits, settings.thread_pool)
        else:
            solution = run_smo(gram, problem, replace(settings, tol=tol), start, np.float64, limits)
        flag_roundoff_limited(gram, problem, solution, settings.tol)
        if not np.count_nonzero(solution.statuses):
            flag_zero_margin(problem, solution)
            return solution
        start = solution.point
        prior_iterations = solution.iteration_counts

    if features and newton.is_faster_than_smo(sizes, features.shape[1]):
        solution = Solution.create_unsolved(problem, start)
    else:
        factor = MAX_LINEAR_ITERATIONS_PER_VARIABLE if features else MAX_ITERATIONS_PER_VARIABLE
        limits = np.maximum(sizes * factor, MIN_ITERATION_LIMIT)
        precision = select_precision(gram, problem, settings.tol)
        smo_gram = _quantize(gram, problem, settings) if precision is np.float32 else gram
        start = start or estimate_initial_point(smo_gram, problem, settings, precision)
        solution = run_smo(smo_gram, problem, settings, start, precision, limits, prior_iterations)
        flag_roundoff_limited(gram, problem, solution, settings.tol)
    if np.count_nonzero(solution.statuses) or problem.scale_tol_by_margin:
        _finish_unsolved(gram, features, problem, settings, solution)
    return solution


def _finish_unsolved(
    gram: Gram,
    features: Features | None,
    problem: DualProblem,
    settings: Settings,
    solution: Solution,
) -> None:
    """Update `solution` with the fallback's result for each problem that SMO did not solve."""

    def finish_problem(index: int, settings: Settings) -> None:
        single, indices = problem.select_problem(index)
        start = Point(solution.point.beta[indices])
        iteration_count = int(solution.iteration_counts[index])
        result = solve_with_fallback(gram, features, single, settings, start, iteration_count)
        solution.set_problem(index, indices, result)

    unsolved = np.flatnonzero(solution.statuses >= TerminationStatus.ROUNDING).tolist()
    settings.map_parallel(finish_problem, unsolved, gram.thread_safe)
    flag_zero_margin(problem, solution)
    if features and problem.scale_tol_by_margin and problem.has_inactive_bounds:
        for index in np.flatnonzero(solution.statuses == TerminationStatus.NO_MARGIN).tolist():
            single, indices = problem.select_problem(index)
            if result := solve_hard_margin_primal(features, single, settings):
                solution.set_problem(index, indices, result)


def select_precision(gram: Gram, problem: DualProblem, tol: float) -> Precision:
    """Return float32 if it is faster, and its range holds the bounds and the linear term."""
    if len(problem.row_indices) <= MAX_FLOAT64_SIZE or not gram.supports_float32:
        return np.float64
    max_bound = max(find_max(problem.upper_bound), -find_min(problem.lower_bound))
    max_linear_term = find_max(abs(problem.linear_term)) or 1.0
    if tol < MIN_FLOAT32_TOL * min(max_linear_term, 1):
        return np.float64
    return np.float32 if 1e-12 < max_bound < 1e12 and 1e-12 < max_linear_term < 1e12 else np.float64


def _quantize(gram: Gram, problem: DualProblem, settings: Settings) -> Gram:
    """Return `gram` with coarser values, if a few steps after the float64 check correct them."""
    max_bound = max(find_max(problem.upper_bound), -find_min(problem.lower_bound))
    max_beta_norm = max_bound * sqrt(find_max(problem.sizes))
    max_roundoff = MAX_QUANTIZATION_ERROR * settings.tol / max_beta_norm
    return gram.quantize(max_roundoff, settings.thread_pool)


def store_shared_values(
    gram: Gram, problem: DualProblem, sizes: Indices, row_count: int, settings: Settings
) -> Gram:
    """Return `gram` stored in float32, if problems of these `sizes` would compute more than that.

    They are overlapping subsets of its `row_count` rows, and `problem` is a typical one.
    """
    if (
        4 * row_count**2 > settings.cache_bytes
        or select_precision(gram, problem, settings.tol) is np.float64
    ):
        return gram
    value_count = sizes @ np.minimum(sizes, MIN_VALUES_PER_VARIABLE * sqrt(problem.fold_count))
    if value_count < row_count**2 / 2:
        return gram
    source = _quantize(gram, problem, settings)
    saved_seconds = value_count * (source.seconds_per_value - STORED_VALUE_SECONDS)
    if saved_seconds < row_count**2 * (source.seconds_per_value / 2 + STORED_VALUE_SECONDS):
        return gram
    return StoredFloat32Gram(source, row_count, settings.thread_pool)


@singledispatch
def split_into_batches(gram: Gram, sizes: Indices, fold_count: int) -> list[slice]:
    """Split the problems of these `sizes` into consecutive batches.

    A batch amortises the interpreter's overhead, and is one thread's task. A problem whose columns
    are cached is a batch of one. `widemargin.gpu` registers an overload for its Gram type.
    """
    if len(sizes) == 1 or len(sizes) * find_max(sizes) * fold_count <= MAX_UNSPLIT_VARIABLES:
        return [slice(0, len(sizes))]
    block_sizes = np.where(sizes <= get_single_working_set_size(fold_count), sizes, MIN_WORKING_SET)
    loads = np.maximum(
        sizes * sqrt(fold_count) / BATCH_VARIABLES, block_sizes**2 / BATCH_BLOCK_VALUES
    )
    loads = np.minimum(loads, 1.0)
    if is_worth_caching(gram, int(sizes.max())):
        loads[[is_worth_caching(gram, size) for size in sizes.tolist()]] = 1.0
    elif loads.sum() < MIN_BATCH_COUNT:
        return [slice(0, len(sizes))]
    return split_by_load(loads, 2 * np.ceil(loads.sum() / 2))  # an even count balances two threads


def split_by_load(loads: np.ndarray, batch_count: float) -> list[slice]:
    """Split consecutive problems into at most `batch_count` batches of about equal summed load."""
    batch_indices = ((loads.cumsum() - loads / 2) * (batch_count / loads.sum())).astype(np.intp)
    edges = [0, *(np.flatnonzero(np.diff(batch_indices)) + 1).tolist(), len(loads)]
    return [slice(*edge) for edge in pairwise(edges)]
