"""The subproblem of the l1 solver:

minimize over v   gradient' (v - w) + (v - w)' H (v - w) / 2 + |v|_1
where             H = F' diag(weights) F - mean mean' + diag(damping)
"""

from typing import Any, NamedTuple

import numpy as np

from widemargin.data.feature_loops import Columns
from widemargin.data.features import Features
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.runtime.costs import SECONDS_PER_SCATTER
from widemargin.runtime.jit import jit, jit_inline, jit_reassociate
from widemargin.solvers.linalg import compute_cholesky, estimate_cholesky_seconds, solve_cholesky
from widemargin.solvers.linear.coordinate_loops import generate_permutations
from widemargin.solvers.linear.optimality import soft_threshold
from widemargin.solvers.problem import Settings

_MAX_SWEEPS = 500
_MAX_FACTORIZATIONS = 8  # for one subproblem, unless the direct solver is preferred
_MAX_DIRECT_SECONDS = 0.2  # for one subproblem, if it is


class LassoProblem(NamedTuple):
    F: Features  # the free rows, in the working columns
    weights: Vector
    mean: Vector  # eliminates the intercept
    damping: Vector
    gradient: Vector
    w: Vector

    def solve(self, tol: float, data_nnz: int, prefer_direct: bool, settings: Settings) -> Vector:
        """Return a v whose KKT violation is at most `tol`, if that is affordable.

        Coordinate descent runs for as long as forming and factoring H would take. An active-set
        method, which is insensitive to conditioning, then finishes.
        """
        F = self.F
        v = self.w.copy()
        direct_seconds = F.shape[0] * F.normal_seconds_per_row
        direct_seconds += 4 * estimate_cholesky_seconds(F.shape[1], data_nnz)
        sweeps = min(direct_seconds / (2 * F.nnz * SECONDS_PER_SCATTER + 5e-6), _MAX_SWEEPS)
        factorizations = _MAX_FACTORIZATIONS
        if prefer_direct and direct_seconds < _MAX_DIRECT_SECONDS / _MAX_FACTORIZATIONS:
            factorizations = int(min(_MAX_DIRECT_SECONDS / direct_seconds, 4 * len(v)))
        elif sweeps > 15 and self._run_coordinate_descent(v, tol, int(sweeps), settings):
            return v
        if direct_seconds == np.inf:
            return v
        return self._run_active_set(v, min(tol, 0.03), factorizations, settings)

    def _run_coordinate_descent(
        self, v: Vector, tol: float, sweeps: int, settings: Settings
    ) -> bool:
        """Update v in place, and return False if the sweeps run out."""
        columns = self.F.transpose()
        variances = self.F.compute_column_squares(self.weights) - self.mean**2
        curvatures = np.maximum(variances, 0) + self.damping
        arrays: Any = *self[1:], curvatures, v, np.zeros(self.F.shape[0] + 1)
        all_columns = np.arange(len(v))
        for sweep in range(sweeps):
            order = generate_permutations(all_columns, 1, sweep)
            if (
                _sweep_columns(*columns.entries, order, arrays) <= tol
                or settings.is_past_deadline()
            ):
                return True
        return False

    def _run_active_set(self, v: Vector, tol: float, iterations: int, settings: Settings) -> Vector:
        """Alternate sweeps over H, which find the signs, with Cholesky solves on the support."""
        F, weights, mean, damping, gradient, w = self
        H = F.compute_normal_matrix(np.arange(F.shape[0]), weights, settings.thread_pool)[:-1, :-1]
        H = H - np.outer(mean, mean)
        np.fill_diagonal(H, np.maximum(H.diagonal(), 0) + damping)

        def compute_objective(v: Vector) -> float:
            return float((gradient + H @ (v - w) / 2) @ (v - w) + (abs(v) - abs(w)).sum())

        is_support_solved = True
        for _ in range(iterations):
            slopes = gradient + H @ (v - w)
            if settings.is_past_deadline():
                break
            if is_support_solved and _sweep_matrix(H, slopes, v, tol) <= tol:
                break
            if not len(support := v.nonzero()[0]):
                is_support_solved = True
                continue
            values = v[support]
            factor = compute_cholesky(H[np.ix_(support, support)], settings.thread_pool)[0]
            step = -solve_cholesky(factor, slopes[support] + np.sign(values))
            changes_sign = (values + step) * values < 0
            projected = v.copy()
            projected[support] = np.where(changes_sign, 0.0, values + step)
            if is_support_solved := not changes_sign.any():
                v = projected
                continue
            ratios = np.where(changes_sign, -values / np.where(changes_sign, step, 1.0), np.inf)
            v[support] = np.where(ratios == ratios.min(), 0.0, values + ratios.min() * step)
            v = min(projected, v, key=compute_objective)
        return v


@jit_inline
def _minimize_coordinate(value: float, slope: float, curvature: float) -> float:
    return soft_threshold(value * curvature - slope, 1.0) / curvature if curvature > 0 else 0.0


@jit_reassociate
def _sweep_columns(
    values: Vector, offsets: Indices, rows: Columns | None, order: Indices, arrays: Any
) -> float:
    """Run one sweep over F's columns, and return the largest step times its curvature.

    `scores` holds weights * F (v - w), followed by mean' (v - w).
    """
    weights, mean, damping, gradient, w, curvatures, v, scores = arrays
    max_scaled_step = 0.0
    for j in order:
        start = np.uintp(offsets[j])
        nnz = np.uintp(offsets[j + 1] - offsets[j])
        slope = gradient[j] + damping[j] * (v[j] - w[j]) - mean[j] * scores[-1]
        for k in range(nnz):
            row = k if rows is None else rows[start + k]
            slope += values[start + k] * scores[row]
        new_value = _minimize_coordinate(v[j], slope, curvatures[j])
        step = new_value - v[j]
        v[j] = new_value
        if step != 0:
            max_scaled_step = max(max_scaled_step, abs(step) * curvatures[j])
            scores[-1] += step * mean[j]
            for k in range(nnz):
                row = k if rows is None else rows[start + k]
                scores[row] += step * weights[row] * values[start + k]
    return max_scaled_step


@jit
def _sweep_matrix(H: Matrix, slopes: Vector, v: Vector, tol: float) -> float:
    """Run up to 10 sweeps, and return the KKT violation after the last.

    It is measured after the sweep, because a step in a small column can undo one in a large column.
    """
    violation = 0.0
    for _ in range(10):
        for j in range(len(v)):
            new_value = _minimize_coordinate(v[j], slopes[j], H[j, j])
            step = new_value - v[j]
            v[j] = new_value
            if step != 0:
                for k in range(len(v)):
                    slopes[k] += step * H[j, k]
        violation = 0.0
        for j in range(len(v)):
            violation = max(
                violation, abs(slopes[j] + np.sign(v[j])) if v[j] else abs(slopes[j]) - 1
            )
        if violation <= tol:
            break
    return violation
