"""The solver's `State` on a device. Only candidates and working sets cross to the host."""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widemargin.gpu.gram import DeviceGram, download_finite
from widemargin.gpu.scan import find_active_variables, scan_violations
from widemargin.gpu.tensors import DeviceIndices, download, translate_memory_errors, upload
from widemargin.gram.base import RaggedIndices, round_up_to_padding
from widemargin.runtime.arrays import Indices, Mask, Precision, Vector, compute_sizes
from widemargin.solvers.problem import DualProblem, Point, Settings
from widemargin.solvers.smo.decomposition import MIN_WORKING_SET, create_state
from widemargin.solvers.smo.iterate import (
    ERROR_DEVIATIONS,
    find_feasible_point,
    find_in_any_fold,
    find_possible_extremes,
    is_within_error_bound,
)
from widemargin.solvers.smo.local_state import MAX_KEPT_FRACTION
from widemargin.solvers.smo.solver import split_by_load, split_into_batches
from widemargin.solvers.smo.state import State
from widemargin.solvers.smo.subproblem import StoppingRule, SubproblemResult, solve_subproblems
from widemargin.solvers.smo.working_set import Variables, ViolationScan, select_working_set

# The first axis of a tensor of variables. STEP is the summed |delta beta| since the last `verify`.
LOWER, UPPER, GRADIENT, BETA, STEP = range(5)
ITERATION_SECONDS = 300e-6  # launches, transfers and the interpreter
SHRINK_PERIOD = 4  # outer iterations; each attempt costs a launch and a synchronisation
BYTES_PER_VARIABLE = 256  # with the active copy, the snapshots and temporaries


@split_into_batches.register
def _split_into_device_batches(gram: DeviceGram, sizes: Indices, fold_count: int) -> list[slice]:
    """All problems are one batch, unless their variables and blocks exceed `cache_bytes`."""
    block_bytes = 8 * np.minimum(sizes, 2 * MIN_WORKING_SET) ** 2
    loads = 2 * np.maximum(BYTES_PER_VARIABLE * fold_count * sizes, block_bytes) / gram.cache_bytes
    return split_by_load(loads, ceil(loads.sum()))


@create_state.register
def _create_device_state(
    gram: DeviceGram,
    problem: DualProblem,
    settings: Settings,
    start: Point | None,
    precision: Precision,
) -> State:
    return DeviceState(gram, problem, settings, start, precision)


class DeviceState(State):
    """`LocalState` and its `Iterate`, on tensors of shape `[field, fold, variable]`."""

    @translate_memory_errors()
    def __init__(
        self,
        gram: DeviceGram,
        problem: DualProblem,
        settings: Settings,
        start: Point | None,
        precision: Precision,
    ) -> None:
        super().__init__(problem, precision, settings.thread_pool)
        self.seconds_per_value = gram.seconds_per_value
        self.seconds_per_iteration = ITERATION_SECONDS
        self._gram = gram
        self._device = gram.device
        self._shrink_attempts = 0
        self._rows = DeviceIndices.from_host(problem.problem_rows, self._device)
        self._offsets, self._epsilon = upload(
            self._device, problem.offsets, np.array([problem.epsilon], np.float64)
        )
        beta = find_feasible_point(problem, start)
        fields = problem.lower_bound, problem.upper_bound, problem.linear_term, beta
        lower, upper, self._linear_term, beta = self._upload_fields(*fields)
        self._all = torch.stack([lower, upper, self._linear_term, beta, beta])
        self._error_bound = torch.zeros_like(beta)
        if start and start.kernel_product is not None:
            start_beta, kernel_product, self._error_bound = self._upload_fields(*start)
            self._all[GRADIENT] -= kernel_product
            self._all[STEP] -= start_beta
        self._all[GRADIENT] -= self._multiply(self._rows, self._all[STEP], precision)
        self._all[STEP].abs_()
        if start and start.kernel_product is not None:
            self._recompute_gradient(_find_in_any_fold(self._all[GRADIENT].isnan()))
        self._activate_all()

    def _upload_fields(self, *fields: Vector) -> list[Tensor]:
        return upload(
            self._device, *(field.reshape(self.problem.fold_count, -1) for field in fields)
        )

    def _activate_all(self) -> None:
        self._shrunk: list[tuple[Tensor, Tensor]] = []  # indices, and a snapshot of beta
        self._active_indices = torch.arange(len(self._rows.indices), device=self._device)
        self._set_active(self._all, self._rows, self._offsets, self.problem.offsets)

    def _set_active(
        self, fields: Tensor, rows: DeviceIndices, offsets: Tensor, host_offsets: Indices
    ) -> None:
        self._active = fields
        self._active_rows = rows
        self._active_offsets = host_offsets
        self.active_counts = compute_sizes(rows.host_offsets)
        self.variables = _as_variables(fields, offsets, self._epsilon)

    def scan_violations(self, bucket_count: int) -> ViolationScan:
        return scan_violations(self.variables, bucket_count)

    @translate_memory_errors()
    def shrink(self, up_threshold: Vector, low_threshold: Vector) -> bool:
        self._shrink_attempts += 1
        if self._shrink_attempts % SHRINK_PERIOD:
            return False
        mask = find_active_variables(self.variables, up_threshold, low_threshold)
        is_kept = mask.view(self.problem.fold_count, -1).any(0).bool()
        kept = is_kept.nonzero()[:, 0]
        if len(kept) >= MAX_KEPT_FRACTION * len(is_kept):
            return False
        self._write_back()
        self._shrunk.append((self._active_indices[~is_kept], self._all[BETA].clone()))
        self._active_indices = self._active_indices[kept]
        # The new index of a kept variable, or of a segment's start, is the number kept before it.
        old_offsets = self.variables.offsets
        folds, positions = old_offsets // len(is_kept), old_offsets % len(is_kept)
        offsets = folds * len(kept) + torch.searchsorted(kept, positions)
        (old_indices,) = upload(self._device, self.working_set.indices)
        host_offsets, new_indices, is_retained = download(
            offsets, torch.searchsorted(kept, old_indices), is_kept[old_indices]
        )
        self._set_active(
            self._active[:, :, kept], self._active_rows.take(kept), offsets, host_offsets
        )
        retained = np.flatnonzero(is_retained)
        self.working_set = self.working_set._replace(indices=new_indices).take(retained)
        return True

    def select_working_set(
        self, scan: ViolationScan, unsolved: Mask, size: int, max_full_size: int
    ) -> None:
        self.working_set = select_working_set(
            self._active_offsets,
            scan,
            unsolved,
            size,
            max_full_size,
            self.working_set,
        )

    @translate_memory_errors()
    def solve_subproblem(self, multipliers: Vector, rule: StoppingRule) -> SubproblemResult:
        """The device computes the kernel blocks, and the host runs SMO on a copy."""
        problem, working_set = self.problem, self.working_set
        indices = DeviceIndices.from_host(
            working_set._replace(offsets=self.working_set_offsets), self._device
        )
        rows = indices._replace(indices=self._active_rows.indices[indices.indices])
        width = round_up_to_padding(rows.max_size)
        block, fields = download(
            self._gram.compute_block_on_device(rows, rows, width, self.precision),
            self._active.index_select(2, indices.indices),
        )
        size = len(working_set.indices)
        fold_starts = size * np.arange(problem.fold_count)[:, None]
        offsets = np.append(fold_starts + working_set.offsets[:-1], problem.fold_count * size)
        variables = _as_variables(fields, offsets, problem.epsilon)
        positions = RaggedIndices(np.arange(size), working_set.offsets)
        result = solve_subproblems(block, variables, positions, multipliers, rule, self.thread_pool)
        self._subproblem = rows, fields
        return result

    @translate_memory_errors()
    def update_gradient(self, result: SubproblemResult) -> None:
        rows, fields = self._subproblem
        delta_beta = result.delta_beta.reshape(self.problem.fold_count, -1)
        fields[STEP] += abs(delta_beta)
        moved = find_in_any_fold(result.delta_beta != 0, self.problem.fold_count)
        host_offsets = moved.searchsorted(rows.host_offsets)
        indices, offsets, weights, new_fields = upload(
            self._device,
            self.working_set.indices[moved],
            host_offsets,
            delta_beta[:, moved],
            fields[BETA:, :, moved],
        )
        columns = DeviceIndices(self._active_rows.indices[indices], offsets, host_offsets)
        self._active[GRADIENT].sub_(
            self._gram.multiply_on_device(self._active_rows, columns, weights, self.precision)
        )
        self._active[BETA:].index_copy_(2, indices, new_fields)
        self.working_set = self.working_set.take(result.is_retained.nonzero()[0])

    @translate_memory_errors()
    def reconstruct_gradient(self, scan: ViolationScan) -> ViolationScan:
        self._clear_working_set()
        if not self._shrunk:
            return scan
        self._write_back()
        for indices, snapshot in self._shrunk:
            delta_beta = self._all[BETA] - snapshot
            self._all[GRADIENT][:, indices] -= self._multiply(
                self._rows.take(indices), delta_beta, self.precision
            )
        self._activate_all()
        return self._scan_all(self.variables)

    def _write_back(self) -> None:
        if self._shrunk:
            self._all[GRADIENT:].index_copy_(2, self._active_indices, self._active[GRADIENT:])

    def _multiply(self, rows: DeviceIndices, weights: Tensor, precision: Precision) -> Any:
        """Return `K[rows] @ weights` for each fold, skipping the columns of zero weight."""
        if not len(nonzero := _find_in_any_fold(weights != 0)):
            return 0.0
        columns = self._rows.take(nonzero)
        return self._gram.multiply_on_device(rows, columns, weights[:, nonzero], precision)

    def _scan_all(self, variables: Variables) -> ViolationScan:
        """Scan for the extremes alone, with only as many buckets as occupy the device."""
        bucket_count = min(1024 // len(self.problem.equality_rhs) + 4, len(variables.beta))
        return scan_violations(variables, bucket_count)

    @translate_memory_errors()
    def verify(self, scan: ViolationScan, tol: Vector) -> ViolationScan:
        """As `Iterate.verify`. The recomputation is too cheap here to be worth avoiding."""
        if (roundoff := self._gram.estimate_roundoff_on_device(self.precision)) is not None:
            sizes = self._rows.offsets.diff().repeat(self.problem.fold_count)
            squares = torch.segment_reduce(self._all[STEP].square().view(-1), "sum", lengths=sizes)
            norms = squares.sqrt().repeat_interleave(sizes).view_as(self._error_bound)
            error_scale = ERROR_DEVIATIONS * norms
            self._error_bound += roundoff[self._rows.indices] * error_scale
            self._all[STEP] = 0
            mask = find_possible_extremes(
                self.variables, self._error_bound.view(-1), self._scan_all, find_active_variables
            )
            indices = _find_in_any_fold(mask.view(self.problem.fold_count, -1))
        if roundoff is None or not self._recompute_gradient(indices):
            self._recompute_gradient(self._active_indices)
        return self._scan_all(self.variables)

    def _recompute_gradient(self, indices: Tensor) -> bool:
        """Recompute `indices` in float64, and return whether their error bounds held."""
        product = self._multiply(self._rows.take(indices), self._all[BETA], np.float64)
        exact = self._linear_term[:, indices] - product
        estimate = self._all[GRADIENT][:, indices]
        is_bounded = is_within_error_bound(estimate, exact, self._error_bound[:, indices])
        self._all[GRADIENT][:, indices] = exact
        self._error_bound[:, indices] = 0
        return is_bounded

    @translate_memory_errors()
    def get_point(self) -> Point:
        fields = self._all[BETA], self._linear_term - self._all[GRADIENT], self._error_bound
        return Point(*download_finite(torch.stack(fields).flatten(1)))


def _as_variables(fields: Any, offsets: Any, epsilon: Any) -> Variables:
    """View an array or a tensor of shape `[field, fold, variable]` as `Variables`."""
    lower, upper, gradient, beta, _ = fields.reshape(len(fields), -1)
    return Variables(offsets, lower, upper, beta, gradient, epsilon)


def _find_in_any_fold(mask: Tensor) -> Tensor:
    return mask.any(0).nonzero()[:, 0]
