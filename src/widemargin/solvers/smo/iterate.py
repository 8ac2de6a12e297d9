"""The current point of a batch in this process, and the float64 check of its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from widemargin.gram.base import Gram, RaggedIndices
from widemargin.runtime.arrays import Indices, Mask, Precision, Vector
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.problem import DualProblem, Point
from widemargin.solvers.smo.working_set import (
    Variables,
    ViolationScan,
    find_active_variables,
    scan_violations,
)

# The rounding errors of a gradient's terms are modelled as independent, so their sum is within this
# many times the root of their squared bounds. Measured errors are under a tenth of that.
ERROR_DEVIATIONS = 4.0
NEGLIGIBLE_ERROR = 0.005  # as a fraction of the tolerance
MIN_SYMMETRY_SAVING_SECONDS = 300e-6


def find_in_any_fold(mask: Mask, fold_count: int) -> Indices:
    """Return the indices, within one fold, at which `mask` is true in any fold."""
    return np.flatnonzero(mask if fold_count == 1 else mask.reshape(fold_count, -1).any(axis=0))


def repeat_for_folds(indices: Indices, fold_size: int, fold_count: int) -> Indices:
    """Return `indices` into the first fold, followed by their equivalents in the other folds."""
    if fold_count == 1:
        return indices
    return (indices + fold_size * np.arange(fold_count)[:, None]).ravel()


def merge_repeated_indices(groups: RaggedIndices) -> tuple[RaggedIndices, Indices]:
    """Return each group's unique indices, and the position of each original entry among them."""
    stride = groups.indices.max(initial=0) + 1
    key_offsets = stride * np.arange(len(groups.offsets))
    keys = groups.indices + key_offsets[:-1].repeat(groups.sizes)
    is_present = np.bincount(keys) > 0  # unlike `np.unique`, it takes linear time
    unique_keys = is_present.nonzero()[0]
    merged = RaggedIndices(unique_keys % stride, unique_keys.searchsorted(key_offsets))
    return merged, is_present.cumsum()[keys] - 1


def is_within_error_bound(estimate: Any, exact: Any, error_bound: Any) -> bool:
    """Test the error model on recomputed gradients, which may be arrays or tensors."""
    return bool((abs(exact - estimate) <= error_bound / 2 + 1e-9 * (abs(exact) + 1)).all())


class Iterate:
    """`beta` and the negative gradient, which are stored in float64 and updated in `precision`."""

    def __init__(
        self,
        gram: Gram,
        problem: DualProblem,
        start: Point | None,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> None:
        self.gram = gram
        self.problem = problem
        self.precision = precision
        self.thread_pool = thread_pool
        self.rows = problem.problem_rows
        self.beta = find_feasible_point(problem, start)
        self.negative_gradient = problem.linear_term.copy()
        self.variables = Variables(
            problem.offsets,
            problem.lower_bound,
            problem.upper_bound,
            self.beta,
            self.negative_gradient,
            problem.epsilon,
        )
        self._error_bound = np.zeros(len(self.beta))  # of each gradient, as of the last `verify`
        delta_beta = self.beta
        if start and start.kernel_product is not None:
            delta_beta = self.beta - start.beta
            self._error_bound = start.error_bound.copy()
            self.negative_gradient -= start.kernel_product
        self.cumulative_step = abs(delta_beta)  # since the last `verify`
        if delta_beta.any():
            self.negative_gradient -= self.multiply(gram, self.rows, self.rows, delta_beta)
        if start and start.kernel_product is not None:
            unknown = find_in_any_fold(np.isnan(start.kernel_product), problem.fold_count)
            if len(unknown):
                self._recompute_gradient(unknown)

    def get_point(self) -> Point:
        return Point(
            self.beta, self.problem.linear_term - self.negative_gradient, self._error_bound
        )

    def repeat_for_folds(self, indices: Indices) -> Indices:
        return repeat_for_folds(indices, len(self.rows.indices), self.problem.fold_count)

    def take_snapshot(self) -> Any:
        """Return the current `beta`, in the form that `compute_gradient_delta` takes."""
        return self.beta.copy()

    def compute_gradient_delta(self, snapshot: Any, indices: Indices) -> Vector:
        """Return `K @ (beta - snapshot)` at the ascending `indices` of every fold."""
        return self.multiply(self.gram, self.rows.take(indices), self.rows, self.beta - snapshot)

    def multiply(
        self,
        gram: Gram,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Vector,
        precision: Precision | None = None,
    ) -> Vector:
        """Return each fold's `K[rows, columns] @ weights`, from one pass over the kernel values."""
        fold_count = self.problem.fold_count
        weights = weights.reshape(fold_count, -1)
        row_positions: Indices | slice = slice(None)
        if self.problem.has_repeated_rows:
            rows, row_positions = merge_repeated_indices(rows)
            columns, column_positions = merge_repeated_indices(columns)
            weights = np.array([np.bincount(column_positions, row) for row in weights], float)
        nonzero = find_in_any_fold(weights != 0, fold_count)
        columns, weights = columns.take(nonzero), weights.take(nonzero, axis=1)
        precision = precision or self.precision
        product = gram.multiply(rows, columns, weights, precision, self.thread_pool)
        return product[:, row_positions].ravel()

    def verify(self, scan: ViolationScan, tol: Vector) -> ViolationScan:
        """Return the scan of the float64 gradient.

        Only variables that are within their error bound of the maximal violating pair are
        recomputed, unless they show that the bound does not hold.
        """
        problem = self.problem
        if (roundoff := self._estimate_roundoff()) is not None:
            error_scale = ERROR_DEVIATIONS * np.sqrt(self._pop_squared_steps())
            self._error_bound += roundoff[problem.row_indices] * error_scale.repeat(problem.sizes)
            slack = tol - scan.compute_violations(problem.constraint_count)
            max_errors = np.maximum.reduceat(self._error_bound, problem.problem_offsets)
            if (max_errors <= np.minimum(slack / 2, NEGLIGIBLE_ERROR * tol)).all():
                return scan
            mask = find_possible_extremes(self.variables, self._error_bound)
            indices = find_in_any_fold(mask, problem.fold_count)
        if roundoff is None or not self._recompute_gradient(indices):
            self._recompute_gradient(np.arange(len(self.rows.indices)))
        return scan_violations(self.variables)

    def _estimate_roundoff(self) -> Vector | None:
        """Bound each row's error in one term of a product, or of a working set's block."""
        if (roundoff := self.gram.estimate_roundoff(self.precision)) is None:
            return None
        norms = np.sqrt(abs(self.gram.compute_diagonal()))
        return np.maximum(roundoff, np.finfo(self.precision).eps * norms.max() * norms)

    def _pop_squared_steps(self) -> Vector:
        """Return each problem's sum of squares of `cumulative_step`, and reset it to zero."""
        squares = np.add.reduceat(np.square(self.cumulative_step), self.problem.problem_offsets)
        self.cumulative_step[:] = 0
        return squares

    def _recompute_gradient(self, indices: Indices) -> bool:
        """Recompute `indices` in float64, and return whether their error bounds held."""
        selection = self.repeat_for_folds(indices)
        exact = self.problem.linear_term[selection] - self._compute_exact_product(indices)
        estimate = self.negative_gradient[selection]
        is_bounded = is_within_error_bound(estimate, exact, self._error_bound[selection])
        self.negative_gradient[selection] = exact
        self._error_bound[selection] = 0
        return is_bounded

    def _compute_exact_product(self, indices: Indices) -> Vector:
        """Return `K[indices] @ beta` in float64.

        `K[indices, indices]` is symmetric, which saves time if most of them are support vectors.
        """
        gram, fold_count = self.gram, self.problem.fold_count
        selection = self.repeat_for_folds(indices)
        rows = self.rows.take(indices)
        inner_beta = self.beta[selection]
        support_count = len(find_in_any_fold(inner_beta != 0, fold_count))
        saved_values = (support_count - len(indices) / 2) * len(indices) / len(rows.sizes)
        saved_seconds = saved_values * gram.seconds_per_value * gram.exploits_symmetry
        if saved_seconds < MIN_SYMMETRY_SAVING_SECONDS:
            return self.multiply(gram, rows, self.rows, self.beta, np.float64)
        outer_beta = self.beta.copy()
        outer_beta[selection] = 0
        weights = inner_beta.reshape(fold_count, -1)
        inner = gram.multiply(rows, rows, weights, np.float64, self.thread_pool).ravel()
        return inner + self.multiply(gram, rows, self.rows, outer_beta, np.float64)


def find_possible_extremes(
    variables: Variables,
    error_bound: Any,
    scan: Callable[[Variables], ViolationScan] = scan_violations,
    find_active: Callable[[Variables, Vector, Vector], Any] = find_active_variables,
) -> Any:
    """Return a mask of the variables that `error_bound` allows in a maximal violating pair.

    The GPU back end passes tensors, and its versions of the two functions.
    """
    low = variables._replace(negative_gradient=variables.negative_gradient - error_bound)
    high = variables._replace(negative_gradient=variables.negative_gradient + error_bound)
    infinity = np.full(len(variables.offsets) - 1, np.inf)
    near_max_up = find_active(high, scan(low).max_up, -infinity)
    return near_max_up | find_active(low, infinity, scan(high).min_low)


def find_feasible_point(problem: DualProblem, start: Point | None) -> Vector:
    """Clip `start` (or zero) to the bounds, and satisfy each equality constraint by moving the
    first variables of its segment to their bounds."""
    lower, upper, offsets = problem.lower_bound, problem.upper_bound, problem.offsets
    if start is None and not np.count_nonzero(problem.equality_rhs):
        return np.zeros(len(lower))
    beta = np.zeros(len(lower)) if start is None else start.beta.clip(lower, upper)
    residuals = problem.equality_rhs - np.add.reduceat(beta, offsets[:-1])
    magnitudes = np.maximum(abs(problem.equality_rhs), np.add.reduceat(abs(beta), offsets[:-1]))
    sum_tolerances = 1e-13 * magnitudes
    for segment in np.flatnonzero(abs(residuals) > sum_tolerances):
        residual, sum_tolerance = residuals[segment], sum_tolerances[segment]
        segment_slice = slice(offsets[segment], offsets[segment + 1])
        values = beta[segment_slice]
        bounds = (upper if residual > 0 else lower)[segment_slice]
        max_steps = abs(bounds - values)
        count = int(max_steps.cumsum().searchsorted(abs(residual) + sum_tolerance, "right"))
        values[:count] = bounds[:count]
        remainder = abs(residual) - max_steps[:count].sum()
        if count < len(values) and remainder > sum_tolerance:
            values[count] += np.copysign(remainder, residual)
    return beta
