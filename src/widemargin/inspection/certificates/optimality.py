"""The objectives and the KKT violation of a candidate solution of a `DualProblem`.

With the intercept b as the multiplier of the equality constraint, the primal is to minimise

    |w|^2 / 2 + equality_rhs * b + sum(bound * slack)

where a sample's slack is how far its residual, `linear_term - w.phi(x) - b`, exceeds epsilon on a
side where its bound is nonzero. With a `diagonal`, a sample costs slack^2 / (2 diagonal) instead.
Any w and b give an upper bound on the optimum, and any feasible beta gives a lower bound.
"""

from typing import NamedTuple

import numpy as np

from widemargin.runtime.arrays import Matrix, Vector
from widemargin.solvers.problem import DualProblem

BOUND_RTOL = 1e-9  # a coefficient within this relative distance of its bound is at the bound


class OptimalityReport(NamedTuple):
    primal: Vector  # for each problem, as are the next three
    dual: Vector
    violations: Vector
    intercept_ranges: Matrix  # [problem, 2]
    beta: Vector  # for each sample of each problem, as is the next
    signed_slack: Vector  # negative for a sample that is strictly inside its constraint


class CandidateSolution(NamedTuple):
    problem: DualProblem  # with at most one equality constraint for each problem of the batch
    beta: Vector
    residuals: Vector
    intercepts: Vector
    primal_penalties: Vector  # each problem's |w|^2 / 2
    dual_penalties: Vector  # its beta' K beta / 2, which differs if w is stored separately

    def is_feasible(self) -> bool:
        problem, beta = self.problem, self.beta
        is_in_bounds = (problem.lower_bound <= beta) & (beta <= problem.upper_bound)
        errors = abs(self._sum_per_problem(beta) - problem.equality_rhs)
        return bool(
            is_in_bounds.all() and (errors <= 1e-6 * self._sum_per_problem(abs(beta))).all()
        )

    def evaluate_optimality(self) -> OptimalityReport:
        problem, beta, epsilon = self.problem, self.beta, self.problem.epsilon
        above = np.where(problem.upper_bound > 0, self.residuals, -np.inf)
        below = np.where(problem.lower_bound < 0, -self.residuals, -np.inf)
        signed_slack = np.maximum(above, below) - epsilon
        diagonal = 0.0 if problem.diagonal is None else problem.diagonal
        dual_terms = (problem.linear_term - diagonal * beta / 2) * beta - epsilon * abs(beta)
        dual = self._sum_per_problem(dual_terms) - self.dual_penalties
        # The KKT conditions need the intercept to change by at least the largest negative gradient
        # in I_up, and by at most the smallest in I_low.
        negative_gradient = self.residuals - diagonal * beta
        up = negative_gradient - np.where(beta >= 0, epsilon, -epsilon)
        low = negative_gradient + np.where(beta <= 0, epsilon, -epsilon)
        starts = problem.offsets[:-1]
        max_up = np.maximum.reduceat(np.where(beta < problem.upper_bound, up, -np.inf), starts)
        min_low = np.minimum.reduceat(np.where(beta > problem.lower_bound, low, np.inf), starts)
        violations = max_up.clip(min=0) - min_low.clip(max=0)
        is_interval = (violations == 0) & problem.has_equality_constraint
        intercept_ranges = self.intercepts + np.where(is_interval, [max_up, min_low], 0)
        primal, dual = self._compute_objectives(signed_slack.clip(0), dual)
        return OptimalityReport(primal, dual, violations, intercept_ranges.T, beta, signed_slack)

    def _compute_objectives(self, slack: Vector, dual: Vector) -> tuple[Vector, Vector]:
        """Return the primal objective, and `dual` adjusted to the same constraints."""
        problem, penalties = self.problem, self.primal_penalties
        if problem.diagonal is not None:
            return penalties + self._sum_per_problem(slack**2 / problem.diagonal) / 2, dual
        bounds = np.maximum(problem.upper_bound, -problem.lower_bound)
        if np.isfinite(bounds).all():
            losses = self._sum_per_problem(bounds * slack)
            return penalties + problem.equality_rhs * self.intercepts + losses, dual
        # Infinite bounds allow no slack, but `tol` leaves some. A tube is widened to remove it.
        max_slack = np.maximum.reduceat(slack, problem.offsets[:-1])
        if ((problem.lower_bound < 0) & (problem.upper_bound > 0)).any():
            return penalties, dual - max_slack * self._sum_per_problem(abs(self.beta))
        # A hard margin's w and b are scaled up to remove it.
        infinite = np.full_like(max_slack, np.inf)
        return np.divide(penalties, (1 - max_slack) ** 2, infinite, where=max_slack < 1), dual

    def _sum_per_problem(self, values: Vector) -> Vector:
        return np.add.reduceat(values, self.problem.offsets[:-1])


def round_to_bounds(beta: Vector, problem: DualProblem) -> Vector:
    bounds = np.where(beta > 0, problem.upper_bound, problem.lower_bound)
    return np.where(abs(beta - bounds) <= BOUND_RTOL * abs(beta), bounds, beta)
