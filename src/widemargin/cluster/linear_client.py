"""The client side of Newton's method for linear SVMs.

The local `NewtonSolver` runs on the client, over a loss whose sums come from the workers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import itemgetter
from typing import Any

import numpy as np

from widemargin.cluster.linear_worker import (
    LinearWorkerProblem,
    LossShard,
    ShardMetadata,
    ShardSums,
    call_loss_shard,
    find_partition_center,
)
from widemargin.cluster.partitioning import PartitionedData
from widemargin.cluster.workers import WorkerGroup
from widemargin.runtime.arrays import Matrix, Vector
from widemargin.runtime.parallel import single_threaded_blas
from widemargin.solvers.linalg import MAX_CG_ITERATIONS
from widemargin.solvers.linear.augmented_lagrangian import StepStatistics, search_line
from widemargin.solvers.linear.newton import NewtonSolver, estimate_proximal_fraction
from widemargin.solvers.linear.newton_system import solve_cg, solve_primal_system
from widemargin.solvers.linear.optimality import LinearSolution
from widemargin.solvers.problem import DualProblem, Settings
from widemargin.training.linear import LinearFit, LinearObjective, stack_coefficients

MAX_CHOLESKY_FEATURES = 1024  # at which each worker sends an 8 MB matrix per Newton step
SUM_TOLERANCE = 1e-13  # the rounding error of a sum, relative to the sum of its absolute terms


@dataclass
class NewtonCheckpoint:
    """The state from which one problem's solve resumes after a worker is lost."""

    iterate: tuple[Vector, Vector] | None = None  # w and the equality multipliers
    iteration_count: int = 0
    solution: LinearSolution | None = None


def train_linear(
    data: PartitionedData,
    objective: LinearObjective,
    C: float,
    settings: Settings,
    checkpoints: dict[int, NewtonCheckpoint],
) -> LinearFit:
    """Train each decision function in turn, resuming from `checkpoints` and updating them."""
    workers = data.workers
    feature_count = data.shape[1] + bool(objective.intercept)
    center = find_center(workers) if objective.intercept is None else np.zeros(feature_count)
    workers.replace_state(LinearWorkerProblem, objective, center)
    empty_problem = objective.build_problem(0, np.zeros(0), np.zeros(0), C)
    solutions = []
    for function_index in range(objective.function_count):
        checkpoint = checkpoints.setdefault(function_index, NewtonCheckpoint())
        if checkpoint.solution is None:
            shards = workers.call_all(LinearWorkerProblem.build_loss_shard, function_index, C)
            checkpoint.solution = solve_newton(
                workers, shards, empty_problem, center, settings, checkpoint, use_gap=True
            )
        solutions.append(checkpoint.solution)
    W, intercepts = stack_coefficients(solutions, center, objective.intercept, settings.thread_pool)
    return LinearFit.from_solutions(W, intercepts, solutions, _raise_no_multipliers)


def _raise_no_multipliers() -> Matrix:
    raise ValueError("A fit on a Dask cluster does not return the dual coefficients.")


def find_center(workers: WorkerGroup) -> Vector:
    """Return the largest partition's center. Subtracting it from all rows avoids cancellation."""
    return max(workers.call_all(find_partition_center), key=itemgetter(0))[1]


def solve_newton(
    workers: WorkerGroup,
    shards: Sequence[ShardMetadata | None],
    problem: DualProblem,
    center: Vector,
    settings: Settings,
    checkpoint: NewtonCheckpoint,
    use_gap: bool,
) -> LinearSolution:
    """Solve the problem whose variables are in the actors' `loss_shard` attributes.

    `problem` has the constraints and no variables. `shards` describes each actor's shard, and has
    None for one with no rows. `use_gap` stops on the duality gap instead of the KKT violation.
    Without it, the solution's `beta` holds one index into each shard's `feasible_points`.
    """

    def save_checkpoint(iteration_count: int, error: float) -> None:
        checkpoint.iterate = solver.w, solver.equality_multipliers
        checkpoint.iteration_count = prior_iterations + iteration_count
        if settings.report_progress:
            settings.report_progress(checkpoint.iteration_count, error)

    prior_iterations = checkpoint.iteration_count
    nonempty = {i: shard for i, shard in zip(workers.indices, shards, strict=True) if shard}
    loss = DistributedLoss(workers, nonempty, problem, center, settings, use_gap)
    resumed_settings = replace(
        settings, max_iter=settings.max_iter - prior_iterations, report_progress=save_checkpoint
    )
    solver = NewtonSolver(loss, center, problem, resumed_settings, use_gap)
    w, multipliers = checkpoint.iterate or loss.solve_subsample()
    residual_scale = max(loss.call_shards(LossShard.set_proximal_center, w, multipliers))
    sample_size = max(int(shard.segment_sizes.sum()) for shard in nonempty.values())
    proximal_fraction = estimate_proximal_fraction(sample_size, len(center))
    min_proximal_parameter = max(shard.min_proximal_parameter for shard in nonempty.values())
    with single_threaded_blas(), np.errstate(over="ignore", invalid="ignore"):
        solution = solver.initialize(
            w, multipliers, residual_scale, proximal_fraction, min_proximal_parameter
        ).solve()
    return solution._replace(iteration_count=prior_iterations + solution.iteration_count)


def _sum_arrays(arrays: Any) -> Any:
    return reduce(np.add, arrays)


class DistributedLoss:
    """The `SeparableLoss` of the rows on all the workers. `shards` is keyed by actor index.

    A Newton step takes one round trip for each line-search trial, and one for the update.
    """

    def __init__(
        self,
        workers: WorkerGroup,
        shards: dict[int, ShardMetadata],
        problem: DualProblem,
        center: Vector,
        settings: Settings,
        use_gap: bool,
    ) -> None:
        self._workers, self._shards, self._center = workers, shards, center
        self._settings, self._use_gap = settings, use_gap
        self.squared = problem.diagonal is not None
        self.proximal_parameter = 0.0
        self._intercept_damping: Any = np.max(
            [s.intercept_damping for s in shards.values()], axis=0
        )
        self._use_cholesky = len(center) <= MAX_CHOLESKY_FEATURES
        self._was_regularized = False  # whether the last factorization needed a diagonal shift
        self._projection_count = 0

    def call_shards(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self._workers.call_all(call_loss_shard, method, *arguments, indices=self._shards)

    def solve_subsample(self) -> tuple[Vector, Vector]:
        """Return an initial w and multipliers from one shard, which is a uniform sample."""
        index, shard = max(self._shards.items(), key=lambda item: item[1].segment_sizes.min())
        if not shard.segment_sizes.all():
            return np.zeros(len(self._center)), np.zeros(len(self._intercept_damping))
        row_weight = sum(s.total_row_scale for s in self._shards.values()) / shard.total_row_scale
        request = (
            LossShard.solve_as_subsample,
            row_weight,
            self._center,
            self._settings.tol,
            self._use_gap,
        )
        return self._workers.call_each(call_loss_shard, {index: request})[0]

    def _update_shards(self, update: Callable[..., None], *arguments: Any) -> None:
        self._sums: list[ShardSums] = self.call_shards(
            LossShard.apply_update, self._use_cholesky, self._was_regularized, update, *arguments
        )
        self.statistics = StepStatistics.combine([sums.statistics for sums in self._sums])
        self._was_regularized = False

    def initialize(self, proximal_parameter: float) -> None:
        self.proximal_parameter = proximal_parameter
        self._update_shards(LossShard.initialize, proximal_parameter)

    def compute_dual_weights(self) -> Vector:
        return _sum_arrays(sums.dual_weights for sums in self._sums)

    def compute_segment_sums(self) -> Vector:
        return _sum_arrays(sums.segment_sums for sums in self._sums)

    def compute_direction(
        self, gradient: Vector, intercept_gradient: Vector
    ) -> tuple[Vector, Vector]:
        def multiply_hessian(w: Vector, multipliers: Vector) -> Vector:
            return _sum_arrays(self.call_shards(LossShard.multiply_hessian, w, multipliers))

        terms: Any = [
            _sum_arrays(term) for term in zip(*(s.hessian_terms for s in self._sums), strict=True)
        ]
        penalty_parameter = 1 / (self.proximal_parameter + self.squared)
        if self._use_cholesky:
            w, multipliers, shift = solve_primal_system(
                np.array(terms),
                self._intercept_damping,
                penalty_parameter,
                gradient,
                intercept_gradient,
                self._settings.thread_pool,
            )
            self._was_regularized = bool(shift)
        else:
            damping = penalty_parameter * self._intercept_damping
            w, multipliers, _ = solve_cg(
                terms,
                multiply_hessian,
                damping,
                gradient,
                intercept_gradient,
                MAX_CG_ITERATIONS,
                self._settings,
            )
        self._unsent_directions = [(w, multipliers)]  # sent with the first line-search trial
        return w, multipliers

    def run_line_search(self, newton_decrement_squared: float, curvature: float) -> float:
        def compute_slope_change(step: float) -> tuple[float, float]:
            direction = self._unsent_directions.pop() if self._unsent_directions else None
            return tuple(
                _sum_arrays(self.call_shards(LossShard.compute_slope_change, step, direction))
            )

        step = search_line(compute_slope_change, newton_decrement_squared, curvature)
        self._update_shards(LossShard.take_step, step)
        return step

    def update_proximal_center(
        self, proximal_parameter: float, w: Vector, multipliers: Vector
    ) -> None:
        self.proximal_parameter = proximal_parameter
        self._update_shards(LossShard.update_proximal_center, proximal_parameter, w, multipliers)

    def recompute_state(self, w: Vector, multipliers: Vector, recompute_residuals: bool) -> None:
        self._update_shards(LossShard.recompute_state, w, multipliers, recompute_residuals)

    def project_feasible(self, equality_rhs: Vector) -> tuple[Vector, Vector | None]:
        """Divide the constraints' residual among the shards in proportion to their free variables.

        If the bounds prevent that, each shard in turn absorbs what it can of the remainder.
        """
        free_counts = np.array([sums.free_counts for sums in self._sums])
        segment_sums = np.array([sums.segment_sums for sums in self._sums])
        proportional = free_counts / np.maximum(free_counts.sum(axis=0), 1)
        for fractions in (proportional, *np.eye(len(self._shards))[:, :, None]):
            shard_rhs = segment_sums + fractions * (equality_rhs - segment_sums.sum(axis=0))
            requests = {
                index: (LossShard.project_onto_sums, rhs, not self._use_gap)
                for index, rhs in zip(self._shards, shard_rhs, strict=True)
            }
            responses = self._workers.call_each(call_loss_shard, requests)
            segment_sums, abs_sums, dual_weights = map(np.array, zip(*responses, strict=True))
            point_index = np.array([self._projection_count])
            self._projection_count += 1
            residual = equality_rhs - segment_sums.sum(axis=0)
            if (abs(residual) <= SUM_TOLERANCE * abs_sums.sum(axis=0)).all():
                return point_index, dual_weights.sum(axis=0)
        return point_index, None

    def compute_losses(self, w: Vector, multipliers: Vector) -> tuple[float, float]:
        return tuple(_sum_arrays(self.call_shards(LossShard.compute_losses, w, multipliers)))

    def compute_gradient_extremes(self, w: Vector) -> tuple[Vector, Vector]:
        max_up, min_low = zip(
            *self.call_shards(LossShard.compute_gradient_extremes, w), strict=True
        )
        return np.max(max_up, axis=0), np.min(min_low, axis=0)
