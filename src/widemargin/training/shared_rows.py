"""Solving a batch of problems that have the same rows and different targets.

At first nearly every variable changes in every problem, so one kernel value serves them all. Near
the optimum each problem changes only its free variables, and the batch works on their union. That
still pays if kernel values are cached or the union is small. Otherwise each finishes separately.
"""

from dataclasses import replace

from widemargin.data.features import Features
from widemargin.gram.base import Gram
from widemargin.runtime.arrays import Vector
from widemargin.runtime.costs import SECONDS_PER_TRANSPOSED_SUM
from widemargin.solvers.problem import DualProblem, Point, Settings, Solution
from widemargin.solvers.smo.decomposition import CACHING_THRESHOLD_SECONDS
from widemargin.solvers.smo.solver import solve

MAX_SINGLE_BLOCK_ROWS = 2500  # one working set usually holds this many, and solves the whole batch
SHARED_TOL_FACTOR = 100  # the shared stage stops at this multiple of `tol`


def solve_shared_rows(
    gram: Gram,
    problem: DualProblem,
    settings: Settings,
    start: Point | None,
    features: Features | None,
) -> Solution:
    """As `solve`, for a batch whose folds differ in their targets."""
    is_cheap = gram.thread_safe and gram.seconds_per_value < CACHING_THRESHOLD_SECONDS
    if features or not is_cheap or problem.sizes[0] <= MAX_SINGLE_BLOCK_ROWS:
        return solve(gram, problem, settings, start, features)
    solution = solve(gram, problem, replace(settings, tol=SHARED_TOL_FACTOR * settings.tol), start)
    if _is_cheaper_together(gram, problem, solution.point.beta):
        prior_counts = solution.iteration_counts
        remaining = replace(settings, max_iter=settings.max_iter - prior_counts.max())
        solution = solve(gram, problem, remaining, solution.point)
        return solution._replace(iteration_counts=solution.iteration_counts + prior_counts)

    def finish_problem(index: int, settings: Settings) -> None:
        single, indices = problem.select_problem(index)
        point = Point(*(field[indices] for field in solution.point))
        prior_count = solution.iteration_counts[index]
        remaining = replace(settings, max_iter=settings.max_iter - prior_count)
        solution.set_problem(index, indices, solve(gram, single, remaining, point))
        solution.iteration_counts[index] += prior_count

    settings.map_parallel(finish_problem, range(problem.problem_count))
    return solution


def _is_cheaper_together(gram: Gram, problem: DualProblem, beta: Vector) -> bool:
    """Compare one kernel product on the union of the free variables with one for each problem."""
    is_free = (problem.lower_bound < beta) & (beta < problem.upper_bound) & (beta != 0)
    is_free = is_free.reshape(problem.fold_count, -1)
    shared_value_seconds = gram.seconds_per_value + problem.fold_count * SECONDS_PER_TRANSPOSED_SUM
    separate_seconds = (is_free.sum(axis=1) ** 2).sum() * gram.seconds_per_value
    return bool(is_free.any(axis=0).sum() ** 2 * shared_value_seconds < separate_seconds)
