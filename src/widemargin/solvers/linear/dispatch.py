"""The choice between coordinate descent and Newton's method, for l2-penalized problems.

Costs are estimated from shape and sparsity and never read from a clock, so a fit is reproducible.
The thread count changes the solution, within `tol`, only by how it groups coordinate descent's
problems.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from math import ceil

from widemargin.data.features import Features
from widemargin.runtime.costs import SECONDS_PER_VALUE
from widemargin.runtime.parallel import single_threaded_blas
from widemargin.solvers.linalg import MAX_NARROW_COLUMNS, estimate_cholesky_seconds
from widemargin.solvers.linear import newton
from widemargin.solvers.linear.coordinate_descent import (
    BoxDescent,
    PreparedRows,
    estimate_sweep_seconds,
)
from widemargin.solvers.linear.direct import solve_directly, suits_direct_solve
from widemargin.solvers.linear.newton_loop import suits_compiled_loop
from widemargin.solvers.linear.optimality import LinearSolution
from widemargin.solvers.problem import DualProblem, Settings, TerminationStatus

MIN_THREADED_NNZ = 200_000  # with fewer values, threads mostly wait for the GIL
_MIN_THREADED_COMPILED_NNZ = 30_000  # the compiled loop releases the GIL for longer
_MIN_SWEEPS = 20  # that coordinate descent needs, even on easy data
_MAX_WARM_START_GAP = 0.95  # a solution with a larger gap is no better than a cold start
_MAX_GROUP_SIZE = 16  # problems that share a sweep, one in each SIMD lane
_GROUP_BYTES_PER_COLUMN = 256  # a group's padded weights, in float32 and in its certificate
_STEP_OVERHEAD_SECONDS = 100e-6  # of Python, in a Newton step


def solve_problems(
    X: Features,
    build_problem: Callable[[int], DualProblem],
    warm_starts: list[LinearSolution | None],
    settings: Settings,
    *,
    squared: bool,
    has_intercept: bool,
) -> list[LinearSolution]:
    """Solve each `build_problem(k)` from `warm_starts[k]`, to a relative gap of `tol`.

    The caller must center X if `has_intercept`, and hold `single_threaded_blas`.
    """
    indices = range(len(warm_starts))
    threaded = X.nnz > MIN_THREADED_NNZ
    # Fewer problems in a sweep leave fewer rows active, so each thread gets a group.
    max_groups = max(int(settings.cache_bytes / (_GROUP_BYTES_PER_COLUMN * X.shape[1])), 2)
    concurrency = min(settings.thread_pool.thread_count, max_groups) if threaded else 1
    group_count = min(
        concurrency * ceil(len(warm_starts) / _MAX_GROUP_SIZE / concurrency), len(warm_starts)
    )
    edges = [len(warm_starts) * k // group_count for k in range(group_count + 1)]
    group_size = edges[-1] - edges[-2]
    newton_seconds = _estimate_newton_seconds(X, squared)

    def run_descent(group: slice, settings: Settings) -> list[LinearSolution]:
        problems = [build_problem(k) for k in indices[group]]
        return BoxDescent(rows, problems, warm_starts[group], settings).solve(newton_seconds)

    def run_newton(k: int, settings: Settings) -> LinearSolution:
        def solve(settings: Settings, start: LinearSolution | None) -> LinearSolution:
            return newton.solve(X, build_problem(k), settings, start, use_gap=True)

        if attempts:
            return continue_with_newton(attempts[k], solve, settings)
        if is_direct and not warm_starts[k]:
            with single_threaded_blas() if threaded else nullcontext():  # it may be thread-local
                if solution := solve_directly(X, build_problem(k), settings):
                    return solution
        return solve(settings, warm_starts[k])

    attempts: list[LinearSolution] = []
    may_be_faster = group_size * newton_seconds > _MIN_SWEEPS * estimate_sweep_seconds(
        X, group_size
    )
    # Sweeps beat the compiled Newton loop only where several problems share them.
    is_compiled = suits_compiled_loop(X)
    is_direct = suits_direct_solve(X, settings)
    may_be_faster &= len(warm_starts) > 1 or not is_compiled
    if may_be_faster and X.shape[1] > MAX_NARROW_COLUMNS:
        rows = PreparedRows(X, has_intercept, settings.thread_pool)
        groups = list(map(slice, edges, edges[1:]))
        for solutions in settings.map_parallel(run_descent, groups, threaded):
            attempts += solutions
    threaded |= is_compiled and X.nnz > _MIN_THREADED_COMPILED_NNZ
    return settings.map_parallel(run_newton, indices, threaded)


def continue_with_newton(
    attempt: LinearSolution,
    run_newton: Callable[[Settings, LinearSolution | None], LinearSolution],
    settings: Settings,
) -> LinearSolution:
    """Finish a problem on which coordinate descent stalled, with the remaining iterations."""
    if attempt.status != TerminationStatus.STALLED:
        return attempt
    settings = replace(settings, max_iter=settings.max_iter - attempt.iteration_count)
    solution = run_newton(settings, attempt if attempt.error < _MAX_WARM_START_GAP else None)
    best = solution if solution.error <= attempt.error or not solution.status else attempt
    iteration_count = attempt.iteration_count + solution.iteration_count
    return best._replace(iteration_count=iteration_count, status=solution.status)


def _estimate_newton_seconds(X: Features, squared: bool) -> float:
    """Return the cost of one problem, with a typical step count and a third of the rows free."""
    steps = 5 if squared else 40
    free_count = X.shape[0] // 3
    product = X.nnz * SECONDS_PER_VALUE + _STEP_OVERHEAD_SECONDS / 4
    primal = free_count * X.normal_seconds_per_row
    primal += steps * estimate_cholesky_seconds(X.shape[1], X.nnz)
    woodbury = free_count**2 * X.gram_seconds_per_value
    woodbury += steps * estimate_cholesky_seconds(free_count, X.nnz)
    conjugate_gradients = steps * 20 * (product + 20 * X.shape[1] * SECONDS_PER_VALUE)
    return steps * (2 * product + _STEP_OVERHEAD_SECONDS) + min(
        primal, woodbury, conjugate_gradients
    )
