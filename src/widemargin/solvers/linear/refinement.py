"""Iterative refinement of beta, so that the dual coefficients reproduce the primal weights.

Newton's method centers X, and rounds X' beta and the sum of beta to float64. In the scores
x' X' beta of the uncentered rows, those errors are multiplied by up to |x|^2.
"""

from math import fsum

import numpy as np

from widemargin.data import feature_loops
from widemargin.data.features import Features
from widemargin.runtime.arrays import Vector, to_dense
from widemargin.solvers.linear.optimality import get_segments
from widemargin.solvers.problem import DualProblem

_MAX_SYSTEM_VALUES = 2**20  # free variables times columns, for one dense least-squares solve


def refine_beta(X: Features, problem: DualProblem, beta: Vector, w: Vector, tol: float) -> None:
    """Adjust the free variables in place to meet X' beta = w and the equality constraints.

    The residuals are computed in extended precision. Nothing changes if they are already too small
    to move a score by a tenth of `tol`, or if the adjustment would not reduce them.
    """
    support = beta.nonzero()[0]
    values = beta[support]
    lower, upper = problem.lower_bound[support], problem.upper_bound[support]
    free = ((lower < values) & (values < upper)).nonzero()[0]
    if not 0 < len(free) * X.shape[1] <= _MAX_SYSTEM_VALUES:
        return
    rows = X.take(problem.row_indices[support])
    magnitudes = np.sqrt(rows.compute_column_squares(np.full(len(support), 1 / len(support))))
    max_roundoff = np.finfo(float).eps * abs(values).sum() * (magnitudes @ magnitudes)
    if not 0.1 * tol < max_roundoff < np.inf:
        return
    indicators = np.array(
        [(s.start <= support) & (support < s.stop) for s in get_segments(problem)]
    )
    column_scales = np.where(magnitudes > 0, magnitudes, 1.0)
    equations = np.vstack(
        [(to_dense(rows.take(free).matrix) / column_scales).T, indicators[:, free]]
    )

    def compute_errors(values: Vector) -> tuple[Vector, Vector]:
        """Return w - X' beta, and each equality constraint's residual."""
        product = np.zeros((2, len(w)))
        feature_loops.add_rows_compensated(*rows.entries, values, product)
        constraints = zip(problem.equality_rhs, indicators, strict=True)
        sum_errors = [fsum([rhs, *-values[segment]]) for rhs, segment in constraints]
        return w - product[0] - product[1], np.array(sum_errors)

    w_error, sum_errors = compute_errors(values)
    if not np.isfinite(w_error).all():  # X or beta exceeds the range of float32
        return
    # Weight each equation by its effect on the scores, as far as the conditioning allows.
    priorities = np.append(magnitudes**2, [magnitudes.max() ** 2] * len(indicators))
    priorities = np.maximum(priorities / priorities.max(), 1e-6)
    rhs = np.append(w_error / column_scales, sum_errors)
    values[free] += np.linalg.lstsq(equations * priorities[:, None], rhs * priorities)[0]
    # The smallest free variable has the finest spacing, so it can absorb the sum's last error.
    for segment, error in zip(indicators[:, free], compute_errors(values)[1], strict=True):
        if len(candidates := free[segment]):
            values[candidates[abs(values[candidates]).argmin()]] += error
    values = values.clip(lower, upper)
    if abs(compute_errors(values)[0]) @ magnitudes < abs(w_error) @ magnitudes:
        beta[support] = values
