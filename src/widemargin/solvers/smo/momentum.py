"""Nesterov extrapolation between epochs of SMO, which accelerates ill-conditioned problems.

With a large C, SMO approaches the optimum along directions of low curvature, in which each epoch
moves much as the previous one did. After epoch k, the free variables therefore move on by
k / (k + 3) of their last change. The gradient is affine in `beta`, so it is extrapolated too, and
only the variables that deviate from the extrapolation cost kernel values. As in O'Donoghue and
Candes (2015), k restarts from zero when the momentum stops descending.
"""

from typing import NamedTuple, Self

import numpy as np

from widemargin.runtime.arrays import Indices, Mask, Vector
from widemargin.runtime.jit import jit_no_refcount
from widemargin.solvers.smo.working_set import Variables

# With more variables that reached a bound per free one, the deviations cost more than they save.
MAX_BOUNDED_RATIO = 0.15


class Momentum(NamedTuple):
    """The point at the end of the previous epoch."""

    beta: Vector
    negative_gradient: Vector
    epoch_counts: Indices  # for each problem, since its last restart

    @classmethod
    def from_variables(cls, variables: Variables, problem_count: int) -> Self:
        epoch_counts = np.zeros(problem_count, np.intp)
        return cls(variables.beta.copy(), variables.negative_gradient.copy(), epoch_counts)

    def extrapolate(self, variables: Variables, multipliers: Vector, unsolved: Mask) -> Vector:
        """End an epoch, and extrapolate the `variables` of the `unsolved` problems in place.

        Returns each variable's deviation from the extrapolation, which keeps the point feasible.
        The caller must subtract `K @ deviations` from the negative gradient.
        """
        deviations = np.zeros(len(self.beta))
        _extrapolate(variables, self, multipliers, unsolved, deviations)
        return deviations


@jit_no_refcount
def _extrapolate(
    variables: Variables,
    momentum: Momentum,
    multipliers: Vector,
    unsolved: Mask,
    deviations: Vector,
) -> None:
    offsets, lower_bound, upper_bound, beta, gradient, epsilon = variables
    previous_beta, previous_gradient, epoch_counts = momentum
    constraint_count = len(multipliers) // len(unsolved)
    for problem in range(len(unsolved)):
        segments = range(problem * constraint_count, (problem + 1) * constraint_count)
        descent = 0.0  # of the objective, over the epoch
        slope = 0.0  # its rate of descent along the free variables' change
        free_count = bounded_count = 0
        for segment in segments:
            for t in range(offsets[segment], offsets[segment + 1]):
                change = beta[t] - previous_beta[t]
                mean_gradient = (gradient[t] + previous_gradient[t]) / 2 - multipliers[segment]
                descent += change * mean_gradient - epsilon * (abs(beta[t]) - abs(previous_beta[t]))
                if lower_bound[t] < beta[t] < upper_bound[t] and beta[t] != 0:
                    penalty_slope = epsilon if beta[t] > 0 else -epsilon
                    slope += change * (gradient[t] - multipliers[segment] - penalty_slope)
                    free_count += 1
                else:
                    bounded_count += change != 0
        is_descending = unsolved[problem] and descent > 0 and slope > 0
        is_cheap = bounded_count < MAX_BOUNDED_RATIO * free_count
        epoch_counts[problem] = epoch_counts[problem] + 1 if is_descending and is_cheap else 0

        factor = epoch_counts[problem] / (epoch_counts[problem] + 3)
        for segment in segments:
            residual = 0.0  # of the equality constraint
            for t in range(offsets[segment], offsets[segment + 1]):
                extrapolated = beta[t] + factor * (beta[t] - previous_beta[t])
                gradient_change = gradient[t] - previous_gradient[t]
                previous_beta[t], previous_gradient[t] = beta[t], gradient[t]
                gradient[t] += factor * gradient_change
                if lower_bound[t] < beta[t] < 0:
                    beta[t] = min(max(extrapolated, lower_bound[t]), 0.0)
                elif 0 < beta[t] < upper_bound[t]:
                    beta[t] = min(max(extrapolated, 0.0), upper_bound[t])
                deviations[t] = beta[t] - extrapolated
                residual += previous_beta[t] - beta[t]
            # Moving variables back toward the feasible `previous_beta` removes the residual.
            for t in range(offsets[segment], offsets[segment + 1]):
                step = previous_beta[t] - beta[t]
                if step * residual > 0:
                    is_partial = abs(residual) < abs(step)
                    step = residual if is_partial else step
                    beta[t] = beta[t] + step if is_partial else previous_beta[t]
                    deviations[t] += step
                    residual -= step
