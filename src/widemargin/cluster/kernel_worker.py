"""The worker side of the kernel solver: one partition's variables, and their gradient.

A worker builds its part of each dual problem, and extracts its part of the model, with the same
formulations as a local fit. A *partition* is the worker's rows, and a *shard* is the solver's
state for their variables in one batch of problems.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from widemargin.cluster.linear_worker import LossShard, ShardMetadata
from widemargin.cluster.partitioning import Partition
from widemargin.cluster.update_log import (
    UpdateLog,
    VariableUpdates,
    decode_keys,
    encode_keys,
    group_by_segment,
)
from widemargin.data.features import create_features
from widemargin.gram.base import RaggedIndices
from widemargin.gram.factory import create_gram
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Indices,
    Mask,
    Matrix,
    Precision,
    Vector,
    compute_offsets,
)
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.problem import DualProblem, Point, Solution
from widemargin.solvers.smo.iterate import Iterate, find_feasible_point
from widemargin.solvers.smo.local_state import LocalState
from widemargin.solvers.smo.solver import select_precision
from widemargin.solvers.smo.working_set import ViolationScan
from widemargin.training.formulations import Formulation, SampleBatch, estimate_kernel_spread
from widemargin.training.multiclass import MulticlassStrategy
from widemargin.training.training_set import TrainingSet


class TrainingConfig(NamedTuple):
    kernel: Any
    formulation: Formulation
    create_strategy: Callable[[TrainingSet], MulticlassStrategy]
    class_count: int  # 0 for regression and outlier detection


class ProblemMetadata(NamedTuple):
    """What the client needs to know about one worker's part of a batch of problems."""

    problem: DualProblem  # with the whole cluster's equality constraints, and no variables
    tol_scale: float
    variable_counts: Indices  # for each problem
    precision: Precision
    seconds_per_value: float  # of the kernel


class SupportVectors(NamedTuple):
    row_indices: Indices  # in the whole collection
    y: Vector
    coef: Matrix  # [vector, output]
    X: FeatureMatrix


class Candidates(NamedTuple):
    """Variables for the next working set, with their rows."""

    keys: Indices
    lower_bound: Vector
    upper_bound: Vector
    beta: Vector
    negative_gradient: Vector
    X: FeatureMatrix


class ShardRequest(NamedTuple):
    """What the client has done since a shard's last response."""

    working_set: Indices  # keys
    updates: VariableUpdates | None = None
    shrinking_thresholds: tuple[Vector, Vector] | None = None


class ShardResponse(NamedTuple):
    candidates: Candidates
    free_counts: Indices  # for each segment
    active_counts: Indices  # for each problem


def summarize_partition(
    partition: Partition, class_count: int
) -> tuple[Vector, float, float, float]:
    """Return each class's total weight, the minimum and maximum of y, and the nonzeros per row."""
    X, y, weights, *_ = partition.samples
    return _sum_class_weights(y, weights, class_count), y.min(), y.max(), X.size / len(y)


def _sum_class_weights(y: Vector, weights: Vector, class_count: int) -> Any:
    return (
        np.bincount(y.astype(np.intp), weights, class_count)
        if class_count
        else np.array([weights.sum()])
    )


class WorkerProblem:
    """An actor's state in a kernel fit: its part of each batch of problems, one batch at a time.

    Each class gets a *placeholder* sample, with the total weight that the class has on the other
    workers. A formulation's sums over samples are then those of the whole cluster, and no class is
    missing. Once the problem is built, the placeholders' bounds are set to zero.
    """

    def __init__(
        self, partition: Partition, config: TrainingConfig, total_weights: Vector, y_range: Vector
    ) -> None:
        """`total_weights` (for each class) and `y_range` describe the whole training set."""
        X, y, weights, *_ = partition.samples
        self._partition = partition
        self._formulation = config.formulation
        self._data = data = TrainingSet.from_arrays(X, y, weights, True, config.class_count > 0)
        self._unique_rows = data.duplicates.unique_rows
        self._gram = create_gram(X, config.kernel, self._unique_rows)
        self._kernel_spread = estimate_kernel_spread(self._gram, np.arange(len(data.y)))
        remote_weights = np.maximum(
            total_weights - _sum_class_weights(y, weights, config.class_count), 0
        )
        if config.class_count:
            placeholder_y: Any = np.arange(config.class_count)
            positions = data.y.searchsorted(placeholder_y)
        else:  # two placeholders, which give every worker the same range of y
            placeholder_y = y_range
            positions = np.zeros(2, np.intp)
            remote_weights = np.append(remote_weights, 0)
        self._row_indices = np.insert(np.arange(len(data.y)), positions, -1)
        self._weights = np.insert(data.weights, positions, remote_weights)
        self._strategy = config.create_strategy(
            replace(data, y=np.insert(data.y, positions, placeholder_y))
        )
        self._coef, self._costs = np.zeros((2, self._strategy.output_count, len(data.y)))

    def get_sample_counts(self) -> Indices:
        """Return the number of this worker's samples in each problem."""
        return self._strategy.sizes

    def build_batch(self, problems: slice, sample_count: int, tol: float) -> ProblemMetadata:
        """Make `problems`, which have `sample_count` samples on all workers, the current batch.

        This worker's fraction of each equality constraint is its fraction of the bounds' widths,
        so that a feasible point needs no coordination.
        """
        indices, y, self._outputs = self._strategy.gather_samples(problems)
        weights = self._weights[indices]
        offsets = compute_offsets(self._strategy.sizes[problems])
        self._samples = SampleBatch(
            self._row_indices[indices], y, weights, offsets, self._kernel_spread
        )
        problem = self._formulation.build_problem(self._samples, self._gram)
        is_local = problem.row_indices >= 0
        widths = problem.upper_bound - problem.lower_bound
        local_widths, total_widths = np.add.reduceat(
            [widths * is_local, widths], problem.offsets[:-1], axis=1
        )
        self._problem = problem._replace(
            row_indices=problem.row_indices * is_local,
            lower_bound=problem.lower_bound * is_local,
            upper_bound=problem.upper_bound * is_local,
            equality_rhs=problem.equality_rhs * (local_widths / total_widths),
        )
        # The tolerance depends on the mean weight, which the placeholders would inflate.
        rescaled_samples = self._samples._replace(weights=weights * (len(y) / sample_count))
        tol_scale = self._formulation.compute_tol_scale(rescaled_samples)
        return ProblemMetadata(
            problem.take(indices[:0]),
            tol_scale,
            problem.sizes,
            select_precision(self._gram, self._problem, tol * tol_scale),
            self._gram.seconds_per_value,
        )

    def start_smo(
        self, precision: Precision, checkpoint: VariableUpdates | None
    ) -> VariableUpdates:
        """Create `shard` at beta = 0. Return the update to `checkpoint`, or to a feasible point."""
        iterate = DistributedIterate(
            self._gram, self._problem, precision, self._partition.thread_pool
        )
        self.shard = KernelShard(self._partition, self._unique_rows, iterate)
        beta = (
            self._extract_beta(checkpoint)
            if checkpoint
            else find_feasible_point(self._problem, None)
        )
        indices = beta.nonzero()[0]
        X = self._get_rows(indices)
        return VariableUpdates(self._encode_keys(indices), beta[indices], beta[indices], X)

    def start_newton(self, center: Vector) -> ShardMetadata | None:
        """Create `loss_shard` for a batch of one linear problem, or None if it has no rows here."""
        self._loss_indices = np.flatnonzero(self._problem.upper_bound > self._problem.lower_bound)
        self.loss_shard = None
        if len(self._loss_indices):
            X = create_features(self._get_rows(self._loss_indices)).subtract_center(center)
            self.loss_shard = LossShard(
                X, self._problem.take(self._loss_indices), self._partition.thread_pool
            )
        return self.loss_shard.get_metadata() if self.loss_shard else None

    def get_newton_point(self, point_index: int) -> VariableUpdates:
        """Return the nonzero variables of `loss_shard.feasible_points[point_index]`."""
        empty_point = self._loss_indices, np.zeros(0)
        indices, beta = (
            self.loss_shard.feasible_points[point_index] if self.loss_shard else empty_point
        )
        keys = self._encode_keys(self._loss_indices[indices])
        return VariableUpdates(keys, beta, beta, np.empty((len(beta), 0)))

    def finish_batch(
        self, solution: Solution, variables: VariableUpdates | None
    ) -> tuple[Vector, Vector]:
        """Store the batch's coefficients, and return each problem's intercept and coef / beta."""
        solution = solution._replace(point=Point(self._extract_beta(variables)))
        model = self._formulation.extract_model(self._samples, solution)
        coef, intercepts, costs, scales, cost_factors = model
        support = coef.nonzero()[0]
        entries = self._outputs[support], self._samples.row_indices[support]
        self._coef[entries] = coef[support]
        self._costs[entries] = (self._samples.repeat_per_sample(costs) * cost_factors)[support]
        return intercepts, np.ones(len(intercepts)) if scales is None else scales

    def get_support_vectors(self) -> SupportVectors:
        support = np.flatnonzero(self._coef.any(axis=0))
        coef, costs = self._coef.take(support, axis=1), self._costs.take(support, axis=1)
        indices, coef = self._data.distribute_coefficients(support, coef, costs)
        X, y, *_, row_indices = self._partition.samples
        return SupportVectors(row_indices[indices], y[indices], coef.T, X[indices])

    def _get_rows(self, variable_indices: Indices) -> FeatureMatrix:
        return self._partition.samples.X[
            self._unique_rows[self._problem.row_indices[variable_indices]]
        ]

    def _encode_keys(self, variable_indices: Indices) -> Indices:
        segments = self._problem.offsets.searchsorted(variable_indices, "right") - 1
        return encode_keys(segments, self._partition.index, variable_indices)

    def _extract_beta(self, variables: VariableUpdates | None) -> Vector:
        """Return this worker's beta, given the nonzero `variables` of the whole cluster."""
        beta = np.zeros(len(self._problem.row_indices))
        if variables:
            is_local, indices = decode_keys(variables.keys, self._partition.index)
            beta[indices] = variables.beta[is_local]
        return beta


def call_kernel_shard(state: WorkerProblem, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a `KernelShard` method on the `shard` of an actor's state."""
    return method(state.shard, *arguments)


class DistributedIterate(Iterate):
    """One worker's variables. Their gradient depends on every worker's, which `log` holds."""

    def __init__(
        self, gram: Any, problem: DualProblem, precision: Precision, thread_pool: ThreadPool
    ) -> None:
        # With a zero right-hand side it starts at beta = 0. The first update makes it feasible.
        problem = problem._replace(equality_rhs=0 * problem.equality_rhs)
        super().__init__(gram, problem, None, precision, thread_pool)
        self.log = UpdateLog()
        self._log_gram_cache: tuple[Any, Any] = None, None  # the log's rows, and their Gram matrix

    def group_by_problem(self, keys: Indices) -> RaggedIndices:
        return group_by_segment(keys, len(self.problem.equality_rhs), self.problem.constraint_count)

    def take_snapshot(self) -> tuple[Indices, Vector]:
        return self.log.compact()[:2] if self.log else (np.zeros(0, np.intp), np.zeros(0))

    def compute_gradient_delta(self, snapshot: tuple[Indices, Vector], indices: Indices) -> Vector:
        keys, beta = self.take_snapshot()
        delta_beta = beta.copy()
        delta_beta[keys.searchsorted(snapshot[0])] -= snapshot[1]
        return self._multiply_log(indices, delta_beta, self.precision)

    def _compute_exact_product(self, indices: Indices) -> Vector:
        return self._multiply_log(indices, self.take_snapshot()[1], np.float64)

    def _multiply_log(self, indices: Indices, weights: Vector, precision: Precision) -> Vector:
        """Return `K[indices, the variables in the log] @ weights`."""
        if not self.log:
            return np.zeros(len(indices))
        columns = self.group_by_problem(self.log.compact().keys)
        return self.multiply(
            self._get_log_gram(), self.rows.take(indices), columns, weights, precision
        )

    def _get_log_gram(self) -> Any:
        if (X := self.log.compact().X) is not self._log_gram_cache[0]:
            self._log_gram_cache = X, self.gram.with_columns(X)
        return self._log_gram_cache[1]

    def _estimate_roundoff(self) -> Vector | None:
        return self._get_log_gram().estimate_roundoff(self.precision) if self.log else None

    def _pop_squared_steps(self) -> Vector:
        keys, _, cumulative_step, _ = self.log.compact()
        problem_steps = np.split(cumulative_step, self.group_by_problem(keys).offsets[1:-1])
        squares = np.array([steps @ steps for steps in problem_steps])
        cumulative_step[:] = 0
        return squares


class KernelShard(LocalState):
    """One worker's active variables. Each `respond_*` method serves one round trip.

    Row r of the Gram matrix is row `unique_rows[r]` of the partition.
    """

    _iterate: DistributedIterate

    def __init__(
        self, partition: Partition, unique_rows: Indices, iterate: DistributedIterate
    ) -> None:
        super().__init__(iterate)
        self._partition, self._unique_rows = partition, unique_rows

    def respond_to_scan(self, request: ShardRequest, bucket_count: int) -> ShardResponse:
        """Update the gradient, shrink, and return the candidates of a new scan."""
        _, indices = self._find_active_indices(request.working_set)
        segments = self.variables.offsets.searchsorted(indices, "right") - 1
        self.working_set = RaggedIndices(
            indices, segments.searchsorted(np.arange(len(self.variables.offsets)))
        )
        if updates := request.updates:
            iterate = self._iterate
            is_local, indices = self._find_active_indices(updates.keys)
            self.variables.beta[indices] = updates.beta[is_local]
            gram = iterate.gram.with_columns(updates.X)
            columns = iterate.group_by_problem(updates.keys)
            self.variables.negative_gradient[:] -= iterate.multiply(
                gram, self.active_rows, columns, updates.delta_beta
            )
            iterate.log.append(updates)
        if request.shrinking_thresholds:
            # The thresholds predate the update, so relax them to this shard's current extremes.
            up_threshold, low_threshold = request.shrinking_thresholds
            scan = self.scan_violations(1)
            self.shrink(
                np.where(up_threshold < np.inf, np.minimum(up_threshold, scan.min_low), np.inf),
                np.where(low_threshold > -np.inf, np.maximum(low_threshold, scan.max_up), -np.inf),
            )
        return self._build_response(self.scan_violations(bucket_count))

    def respond_to_reconstruct(self) -> ShardResponse:
        return self._build_response(self.reconstruct_gradient(self.scan_violations(1)))

    def respond_to_verify(self) -> ShardResponse:
        """A tolerance of zero makes each shard's extremes exact, and so those of the cluster."""
        tol = np.zeros(self.problem.problem_count)
        return self._build_response(self.verify(self.scan_violations(1), tol))

    def compute_objective(self) -> float:
        return self.problem.compute_objective(self.get_point())

    def _find_active_indices(self, keys: Indices) -> tuple[Mask, Indices]:
        is_local, indices = decode_keys(keys, self._partition.index)
        return is_local, self.active_indices.searchsorted(indices)

    def _build_response(self, scan: ViolationScan) -> ShardResponse:
        """Return every bucket's candidates: which of them violate depends on the other shards."""
        offsets, lower, upper, beta, negative_gradient, _ = self.variables
        infinity = np.full(len(scan.max_up), np.inf)
        self.select_working_set(
            scan._replace(max_up=infinity, min_low=-infinity),
            unsolved=np.ones(len(self.active_counts), np.bool_),
            size=2 * len(beta) + 2,
            max_full_size=3 * scan.candidate_gradients.shape[2] * self.problem.constraint_count,
        )
        indices = self.working_set.indices
        segments = np.arange(len(offsets) - 1).repeat(self.working_set.sizes)
        keys = encode_keys(segments, self._partition.index, self.active_indices[indices])
        X = self._partition.samples.X[self._unique_rows[self.active_rows.indices[indices]]]
        candidates = Candidates(
            keys, lower[indices], upper[indices], beta[indices], negative_gradient[indices], X
        )
        return ShardResponse(candidates, scan.free_counts, self.active_counts)
