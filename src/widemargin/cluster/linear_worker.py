"""The worker side of Newton's method for linear SVMs: the loss terms of one partition's rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from widemargin.cluster.partitioning import Partition
from widemargin.data.features import Features, compress_if_sparse, create_features
from widemargin.runtime.arrays import Indices, Vector, compute_sizes
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.linear.augmented_lagrangian import (
    StepStatistics,
    compute_min_proximal_parameter,
)
from widemargin.solvers.linear.newton import solve_subsample
from widemargin.solvers.linear.separable_loss import LocalSeparableLoss
from widemargin.solvers.problem import DualProblem, Settings
from widemargin.training.linear import LinearObjective, append_constant_column


class ShardMetadata(NamedTuple):
    """The properties of a `LossShard` that are constant during a solve."""

    segment_sizes: Indices
    total_row_scale: float
    min_proximal_parameter: float
    intercept_damping: Vector


class ShardSums(NamedTuple):
    """Sums over a shard's rows, after an update of beta."""

    statistics: StepStatistics
    dual_weights: Vector  # X.T @ beta
    segment_sums: Vector  # of beta
    free_counts: Vector  # of variables, per segment
    hessian_terms: Any  # the free rows' normal matrix, or the terms of the CG preconditioner


class LossShard(LocalSeparableLoss):
    """The loss of one worker's rows, with its methods grouped to need few round trips."""

    def __init__(self, X: Features, problem: DualProblem, thread_pool: ThreadPool) -> None:
        super().__init__(X, problem, Settings(thread_pool=thread_pool))
        self.feasible_points: list[tuple[Indices, Vector]] = []  # each one's nonzero entries

    def get_metadata(self) -> ShardMetadata:
        row_scale = self.loss.row_scale
        return ShardMetadata(
            compute_sizes(self.problem.offsets),
            row_scale.sum(),
            compute_min_proximal_parameter(self.X, row_scale),
            self.newton_system.intercept_damping,
        )

    def solve_as_subsample(
        self, row_weight: float, center: Vector, tol: float, use_gap: bool
    ) -> tuple[Vector, Vector]:
        """Return an approximate w and multipliers, counting each row `row_weight` times."""
        settings = Settings(tol, thread_pool=self._thread_pool)
        return solve_subsample(self.X, self.problem, row_weight, center, settings, use_gap)

    def apply_update(
        self,
        use_cholesky: bool,
        reset_normal_matrix: bool,
        update: Callable[..., None],
        *arguments: Any,
    ) -> ShardSums:
        """Call the method `update`, which changes beta, and return the next Newton step's sums."""
        update(self, *arguments)
        free = self.loss.free
        if reset_normal_matrix:
            self.newton_system.reset_normal_matrix()
        if use_cholesky:
            hessian_terms: Any = self.newton_system.compute_normal_matrix(free)
        else:
            self._free_rows = self.newton_system.get_free_rows(
                free.nonzero()[0], self.loss.penalty_parameter
            )
            hessian_terms = self._free_rows.compute_preconditioner_terms()
        free_counts = np.array([np.count_nonzero(free[s]) for s in self.segments], np.float64)
        return ShardSums(
            self.statistics,
            self.compute_dual_weights(),
            self.compute_segment_sums(),
            free_counts,
            hessian_terms,
        )

    def multiply_hessian(self, w: Vector, multipliers: Vector) -> Vector:
        return self._free_rows.multiply_hessian(w, multipliers)

    def compute_slope_change(
        self, step: float, direction: tuple[Vector, Vector] | None
    ) -> tuple[float, float]:
        """Evaluate a line-search trial along `direction`, or along the previous one if None."""
        if direction:
            self.direction = self.newton_system.create_direction(*direction)
        return self.loss.compute_slope_change(self.direction.scores, step)

    def project_onto_sums(self, equality_rhs: Vector, store: bool) -> tuple[Vector, Vector, Any]:
        """Project beta toward the segment sums `equality_rhs`, as far as the bounds allow.

        Return the segment sums of beta and of |beta|, and X.T @ beta. If `store`, append beta to
        `feasible_points`.
        """
        beta, dual_weights = self.project_feasible(equality_rhs)
        if store:
            self.feasible_points.append((indices := beta.nonzero()[0], beta[indices]))
        sums, abs_sums = (np.array([v[s].sum() for s in self.segments]) for v in (beta, abs(beta)))
        return sums, abs_sums, dual_weights


class LinearWorkerProblem:
    """An actor's state in a `LinearSVC` or `LinearSVR` fit: its rows, minus `center`."""

    def __init__(self, partition: Partition, objective: LinearObjective, center: Vector) -> None:
        X, self._y, self._weights, *_ = partition.samples
        X = append_constant_column(X, objective.intercept) if objective.intercept else X
        self._thread_pool = partition.thread_pool
        self._features = compress_if_sparse(
            create_features(X).subtract_center(center), self._thread_pool
        )
        self._objective = objective

    def build_loss_shard(self, function_index: int, C: float) -> ShardMetadata:
        """Set `loss_shard` to this worker's terms of one decision function's problem."""
        problem = self._objective.build_problem(function_index, self._y, self._weights, C)
        self.loss_shard = LossShard(self._features, problem, self._thread_pool)
        return self.loss_shard.get_metadata()


def call_loss_shard(state: Any, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a `LossShard` method on the `loss_shard` of an actor's state."""
    with np.errstate(over="ignore", invalid="ignore"):
        return method(state.loss_shard, *arguments)


def find_partition_center(partition: Partition) -> tuple[int, Vector]:
    """Return the row count, and the column offsets that would center these rows."""
    return len(partition.samples.y), create_features(partition.samples.X).find_column_offsets()
