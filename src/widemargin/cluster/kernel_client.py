"""The client side of the kernel solver.

The local decomposition method runs on the client, over the candidates that the workers return.
"""

from dataclasses import replace
from functools import partial
from itertools import count
from math import ceil
from typing import Any

import numpy as np

from widemargin.cluster import linear_client
from widemargin.cluster.kernel_worker import (
    Candidates,
    KernelShard,
    ProblemMetadata,
    ShardRequest,
    ShardResponse,
    SupportVectors,
    TrainingConfig,
    WorkerProblem,
    call_kernel_shard,
    summarize_partition,
)
from widemargin.cluster.partitioning import PartitionedData, concatenate_fields, take_rows
from widemargin.cluster.update_log import UpdateLog, VariableUpdates, group_by_segment, merge_by_key
from widemargin.cluster.workers import WorkerGroup
from widemargin.gram.base import RaggedIndices
from widemargin.gram.factory import create_gram
from widemargin.kernels import Linear
from widemargin.runtime.arrays import Floats, Indices, Precision, Vector
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.problem import DualProblem, Point, Settings, Solution, TerminationStatus
from widemargin.solvers.smo.decomposition import run_decomposition
from widemargin.solvers.smo.fallback import (
    MAX_ITERATIONS_PER_VARIABLE,
    convert_linear_solution,
    flag_zero_margin,
    restart_while_improving,
)
from widemargin.solvers.smo.local_state import SCAN_SECONDS_PER_VARIABLE
from widemargin.solvers.smo.state import State
from widemargin.solvers.smo.subproblem import SubproblemResult
from widemargin.solvers.smo.working_set import Variables, ViolationScan, scan_violations
from widemargin.training.trainer import FitResult

# A batch's problems share round trips, but the workers store each one's support vectors separately.
MAX_BATCH_PROBLEMS = 64
MAX_BATCH_VARIABLES_PER_WORKER = 2**20
MAX_CLIENT_ROWS_PER_PROBLEM = 2**14  # candidate rows, including temporary copies
ROUND_TRIP_SECONDS = 3e-3
CANDIDATE_OVERSAMPLING = 1.5  # candidates from all shards, per candidate that the client uses
NO_KEYS = np.zeros(0, np.intp)


class Checkpoint:
    """The state from which one batch's solve resumes after a worker is lost."""

    def __init__(self, problem_count: int) -> None:
        self._log = UpdateLog()
        self.iteration_counts = np.zeros(problem_count, np.intp)
        self.newton = linear_client.NewtonCheckpoint()
        self.solution: Solution | None = None

    def record_updates(self, updates: VariableUpdates) -> None:
        """Log `updates` without their rows, which the workers have."""
        if len(updates.keys):
            self._log.append(updates._replace(X=np.empty((len(updates.keys), 0))))

    def get_variables(self) -> VariableUpdates | None:
        return self._log.compact() if self._log else None


def train_kernel(
    data: PartitionedData,
    config: TrainingConfig,
    settings: Settings,
    checkpoints: dict[int, Checkpoint],
) -> tuple[SupportVectors, FitResult]:
    """Train each batch of problems in turn, resuming from `checkpoints` and updating them.

    Return the support vectors, sorted by class and then by row, and the model that indexes them.
    """
    workers = data.workers
    summaries = workers.call_all(summarize_partition, config.class_count)
    class_weights, y_minima, y_maxima, row_nnz = zip(*summaries, strict=True)
    use_newton = (
        isinstance(config.kernel, Linear) and data.shape[1] <= linear_client.MAX_CHOLESKY_FEATURES
    )
    center = linear_client.find_center(workers) if use_newton else None
    y_range = np.array([min(y_minima), max(y_maxima)])
    workers.replace_state(WorkerProblem, config, np.sum(class_weights, axis=0), y_range)
    sizes = np.sum(workers.call_all(WorkerProblem.get_sample_counts), axis=0)
    worker_limit = MAX_BATCH_VARIABLES_PER_WORKER * len(workers.indices) / sizes.max()
    client_limit = settings.cache_bytes / (MAX_CLIENT_ROWS_PER_PROBLEM * 8 * (max(row_nnz) + 1))
    batch_size = (
        1 if use_newton else max(int(min(worker_limit, client_limit, MAX_BATCH_PROBLEMS)), 1)
    )
    statistics, primal_weights, tol_scales = [], [], []
    for start in range(0, len(sizes), batch_size):
        batch = slice(start, start + batch_size)
        metadata = workers.call_all(
            WorkerProblem.build_batch, batch, sizes[batch].sum(), settings.tol
        )
        problem = metadata[0].problem
        tol_scales.append(min(shard.tol_scale for shard in metadata))
        checkpoint = checkpoints.setdefault(start, Checkpoint(problem.problem_count))
        if (solution := checkpoint.solution) is None:
            batch_settings = replace(settings, tol=settings.tol * tol_scales[-1])
            if center is None:
                solution = _solve_with_smo(
                    workers, config.kernel, metadata, batch_settings, checkpoint
                )
            else:
                solution = _solve_with_newton(workers, problem, center, batch_settings, checkpoint)
            flag_zero_margin(problem, solution)
            checkpoint.solution = solution
        intercepts, scales = workers.call_all(
            WorkerProblem.finish_batch, solution, checkpoint.get_variables()
        )[0]
        violations = solution.violations * (scales if problem.scale_tol_by_margin else 1)
        statistics.append((intercepts, violations, solution.iteration_counts, solution.statuses))
        primal_weights += [scales[index] * w for index, w in solution.primal_weights.items()]
    vectors = concatenate_fields(workers.call_all(WorkerProblem.get_support_vectors))
    class_indices = vectors.y * (config.class_count > 0)
    vectors = take_rows(vectors, np.lexsort((vectors.row_indices, class_indices)))
    intercepts, violations, iteration_counts, statuses = map(
        np.concatenate, zip(*statistics, strict=True)
    )
    return vectors, FitResult(
        support=np.arange(len(vectors.y)),
        coef=vectors.coef.T,
        costs=np.zeros((0, 0)),  # only needed to unmerge duplicate rows, which the workers did
        intercepts=intercepts,
        violations=violations,
        iteration_counts=iteration_counts,
        statuses=statuses,
        w=np.array(primal_weights) if use_newton else None,
        tol_scale=max(tol_scales),
    )


def _solve_with_newton(
    workers: WorkerGroup,
    problem: DualProblem,
    center: Vector,
    settings: Settings,
    checkpoint: Checkpoint,
) -> Solution:
    """Solve a batch of one problem with the linear kernel."""
    shards = workers.call_all(WorkerProblem.start_newton, center)
    solution = linear_client.solve_newton(
        workers, shards, problem, center, settings, checkpoint.newton, use_gap=False
    )
    points = workers.call_all(WorkerProblem.get_newton_point, int(solution.beta[0]))
    checkpoint.record_updates(merge_by_key(points))
    multipliers = solution.equality_multipliers - center @ solution.w
    return convert_linear_solution(problem, solution._replace(equality_multipliers=multipliers), 0)


def _solve_with_smo(
    workers: WorkerGroup,
    kernel: Any,
    metadata: list[ProblemMetadata],
    settings: Settings,
    checkpoint: Checkpoint,
) -> Solution:
    """Run SMO in float32 if possible, then in float64, doubling its limit at each restart."""

    def run_smo(precision: Precision) -> Solution:
        state = DistributedState(
            workers, kernel, metadata, precision, checkpoint, settings.thread_pool
        )
        prior_iterations = checkpoint.iteration_counts.copy()
        limits = np.maximum(prior_iterations, MAX_ITERATIONS_PER_VARIABLE * state.active_counts)
        return run_decomposition(state, settings, limits, prior_iterations)

    def compute_objective() -> float:
        return sum(workers.call_all(call_kernel_shard, KernelShard.compute_objective))

    allows_float32 = all(shard.precision is np.float32 for shard in metadata)
    if (
        allows_float32
        and (solution := run_smo(np.float32)).statuses.max() < TerminationStatus.ROUNDING
    ):
        return solution
    return restart_while_improving((run_smo(np.float64), compute_objective()) for _ in count())


class DistributedState(State):
    """The solver's `State` for variables on the workers. `variables` holds only the candidates.

    The candidates include each shard's extremes, so their maximal violating pair is that of the
    whole problem. An outer iteration is one round trip: `update_gradient` and `shrink` only add to
    the request that `scan_violations` sends.
    """

    def __init__(
        self,
        workers: WorkerGroup,
        kernel: Any,
        metadata: list[ProblemMetadata],
        precision: Precision,
        checkpoint: Checkpoint,
        thread_pool: ThreadPool,
    ) -> None:
        """Start the shards from `checkpoint`, or from a feasible point if it is empty."""
        super().__init__(metadata[0].problem, precision, thread_pool)
        self._call_shards = partial(workers.call_all, call_kernel_shard)
        self._kernel, self._checkpoint = kernel, checkpoint
        self._bucket_fraction = min(CANDIDATE_OVERSAMPLING / len(metadata), 1)
        self.active_counts = np.sum([shard.variable_counts for shard in metadata], axis=0)
        self.seconds_per_value = metadata[0].seconds_per_value
        scan_seconds = SCAN_SECONDS_PER_VARIABLE * int(metadata[0].variable_counts.sum())
        self.seconds_per_iteration = ROUND_TRIP_SECONDS + scan_seconds
        start = merge_by_key(
            workers.call_all(WorkerProblem.start_smo, precision, checkpoint.get_variables())
        )
        self._request = ShardRequest(NO_KEYS)
        self._queue_updates(NO_KEYS, start)

    def scan_violations(self, bucket_count: int) -> ViolationScan:
        shard_bucket_count = ceil(bucket_count * self._bucket_fraction)
        responses = self._call_shards(
            KernelShard.respond_to_scan, self._request, shard_bucket_count
        )
        return self._merge_responses(responses, self._request.working_set, bucket_count)

    def shrink(self, up_threshold: Vector, low_threshold: Vector) -> bool:
        self._request = self._request._replace(shrinking_thresholds=(up_threshold, low_threshold))
        return False

    def _compute_kernel_block(self, out: Floats) -> None:
        gram = create_gram(self._candidates.X, self._kernel, self.working_set.indices)
        rows = RaggedIndices(np.arange(len(out)), self.working_set_offsets)
        if out.dtype == np.float64 or gram.supports_float32:
            gram.compute_block(rows, rows, out, self.thread_pool)
        else:  # these rows may be farther from their center than a whole shard's are
            gram.compute_block(rows, rows, exact := np.zeros(out.shape), self.thread_pool)
            out[:] = exact

    def update_gradient(self, result: SubproblemResult) -> None:
        keys, _, _, beta, _, X = self._candidates
        is_updated = result.delta_beta != 0
        indices = self.working_set.indices[is_updated]
        updates = VariableUpdates(
            keys[indices], beta[indices], result.delta_beta[is_updated], X[indices]
        )
        self._queue_updates(keys[self.working_set.indices[result.is_retained]], updates)
        self._checkpoint.iteration_counts += result.iteration_counts

    def reconstruct_gradient(self, scan: ViolationScan) -> ViolationScan:
        return self._merge_responses(self._call_shards(KernelShard.respond_to_reconstruct))

    def verify(self, scan: ViolationScan, tol: Vector) -> ViolationScan:
        return self._merge_responses(self._call_shards(KernelShard.respond_to_verify))

    def get_point(self) -> Point:
        """Return an empty point: the checkpoint has the nonzero variables."""
        return Point(np.zeros(0))

    def _queue_updates(self, working_set: Indices, updates: VariableUpdates) -> None:
        self._checkpoint.record_updates(updates)
        self._request = self._request._replace(
            working_set=working_set, updates=updates if len(updates.keys) else None
        )

    def _merge_responses(
        self, responses: list[ShardResponse], working_set: Indices = NO_KEYS, bucket_count: int = 1
    ) -> ViolationScan:
        """Make the shards' candidates the `variables`, and return their scan.

        `working_set` holds the keys of the previous working set.
        """
        candidates, free_counts, active_counts = zip(*responses, strict=True)
        self._candidates: Candidates = merge_by_key(list(candidates))
        keys, lower, upper, beta, negative_gradient, _ = self._candidates
        segment_count = len(self.problem.equality_rhs)
        offsets = group_by_segment(keys, segment_count).offsets
        self.variables = Variables(
            offsets, lower, upper, beta, negative_gradient, self.problem.epsilon
        )
        working_set = working_set[np.isin(working_set, keys, assume_unique=True)]
        self.working_set = group_by_segment(working_set, segment_count)._replace(
            indices=keys.searchsorted(working_set)
        )
        self.active_counts = np.sum(active_counts, axis=0)
        self._request = ShardRequest(working_set)
        scan = scan_violations(self.variables, bucket_count)
        return scan._replace(free_counts=np.sum(free_counts, axis=0))
