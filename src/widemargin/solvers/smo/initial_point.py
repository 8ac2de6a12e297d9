"""An initial point from a subsample, for the formulations in which zero is not feasible.

In nu-SVC and the one-class SVM, a fraction nu of the variables must start at a nonzero bound. Each
costs a column of K, and another if it has to leave that bound. So they are chosen by the gradient
of a subsample's solution, which predicts most of the bounded support vectors.
"""

from dataclasses import replace

import numpy as np

from widemargin.gram.base import Gram
from widemargin.runtime.arrays import Precision, Vector, compute_sizes
from widemargin.solvers.problem import DualProblem, Point, Settings
from widemargin.solvers.smo.decomposition import run_smo
from widemargin.solvers.smo.iterate import Iterate, find_feasible_point, repeat_for_folds

SUBSAMPLE_STRIDE = 16
SUBSAMPLE_TOL_FACTOR = 200  # the sampling error is larger still
MIN_INITIAL_GRADIENT_SECONDS = 5e-3  # below it, the subsample's overhead exceeds the saving


def estimate_initial_point(
    gram: Gram, problem: DualProblem, settings: Settings, precision: Precision
) -> Point | None:
    """Return a feasible point near the optimum, or None if the default one costs little."""
    if not problem.equality_rhs.all() or problem.has_repeated_rows:  # nu-SVR starts at K beta = 0
        return None
    fold_size = len(problem.row_indices) // problem.fold_count
    seconds_per_column = problem.sizes.mean() * gram.seconds_per_value
    if fold_size * seconds_per_column < MIN_INITIAL_GRADIENT_SECONDS:
        return None
    column_count = np.count_nonzero(find_feasible_point(problem, None)) / problem.fold_count
    if column_count * seconds_per_column < MIN_INITIAL_GRADIENT_SECONDS:
        return None
    if (subsample := _draw_subsample(problem, fold_size)) is None:
        return None
    settings = replace(settings, tol=SUBSAMPLE_TOL_FACTOR * settings.tol, report_progress=None)
    beta = run_smo(gram, subsample, settings, None, precision, subsample.sizes).point.beta
    origin = problem._replace(equality_rhs=np.zeros_like(problem.equality_rhs))
    iterate = Iterate(gram, origin, None, precision, settings.thread_pool)
    product = iterate.multiply(gram, iterate.rows, subsample.problem_rows, beta)
    return Point(_fill_in_order(problem, problem.linear_term - product))


def _draw_subsample(problem: DualProblem, fold_size: int) -> DualProblem | None:
    """Return evenly spaced variables, with bounds scaled to keep each segment's capacity."""
    indices = np.arange(0, fold_size, SUBSAMPLE_STRIDE)
    subsample = problem.take(repeat_for_folds(indices, fold_size, problem.fold_count))
    if not (sizes := compute_sizes(subsample.offsets)).all():
        return None
    capacities, sampled_capacities = (
        np.add.reduceat(each.upper_bound - each.lower_bound, each.offsets[:-1])
        for each in (problem, subsample)
    )
    if not (sampled_capacities.all() and np.isfinite(capacities).all()):
        return None
    factors = (capacities / sampled_capacities).repeat(sizes)
    return subsample._replace(
        lower_bound=factors * subsample.lower_bound, upper_bound=factors * subsample.upper_bound
    )


def _fill_in_order(problem: DualProblem, negative_gradient: Vector) -> Vector:
    """Satisfy each equality constraint with the variables that lower the objective the most."""
    sizes = compute_sizes(problem.offsets)
    slopes = -negative_gradient * np.sign(problem.equality_rhs).repeat(sizes)
    order = np.lexsort((slopes, np.arange(len(sizes)).repeat(sizes)))
    ordered = problem._replace(
        lower_bound=problem.lower_bound[order], upper_bound=problem.upper_bound[order]
    )
    beta = np.empty(len(order))
    beta[order] = find_feasible_point(ordered, None)
    return beta
