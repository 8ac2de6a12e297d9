"""The solver's `State` for variables that are all in this process."""

from typing import Any

import numpy as np

from widemargin.gram.base import RaggedIndices
from widemargin.runtime.arrays import Floats, Indices, Mask, Vector
from widemargin.solvers.problem import Point
from widemargin.solvers.smo.iterate import Iterate, find_in_any_fold, repeat_for_folds
from widemargin.solvers.smo.momentum import Momentum
from widemargin.solvers.smo.state import State
from widemargin.solvers.smo.subproblem import SubproblemResult
from widemargin.solvers.smo.working_set import (
    Variables,
    ViolationScan,
    find_active_variables,
    scan_violations,
)

ITERATION_SECONDS = 200e-6  # the interpreter's and the thread pool's overhead
SCAN_SECONDS_PER_VARIABLE = 2e-9
MAX_KEPT_FRACTION = 0.8  # shrinking that keeps more of the active variables is not worth its copy


class LocalState(State):
    """Works on a compact copy of the active variables.

    A shrunk variable's gradient is updated once, from the net change of `beta` since it was shrunk.
    """

    has_momentum = True

    def __init__(self, iterate: Iterate) -> None:
        super().__init__(iterate.problem, iterate.precision, iterate.thread_pool)
        self._iterate = iterate
        self.seconds_per_value = iterate.gram.seconds_per_value
        scan_seconds = SCAN_SECONDS_PER_VARIABLE * len(iterate.beta)
        self.seconds_per_iteration = ITERATION_SECONDS + scan_seconds
        self._working_rows = self.working_set  # those of the last kernel block
        self._activate_all()

    def _activate_all(self) -> None:
        self.variables = self._iterate.variables
        self.active_rows = self._iterate.rows
        self.active_counts = self.active_rows.sizes
        self.active_indices = np.arange(len(self.active_rows.indices))  # into the iterate
        self._shrunk: list[tuple[Indices, Any]] = []  # indices, and a snapshot of beta
        self._momentum: Momentum | None = None

    def scan_violations(self, bucket_count: int) -> ViolationScan:
        return scan_violations(self.variables, bucket_count)

    def shrink(self, up_threshold: Vector, low_threshold: Vector) -> bool:
        active_count = len(self.active_indices)
        fold_count = self.problem.fold_count
        mask = find_active_variables(self.variables, up_threshold, low_threshold)
        kept = find_in_any_fold(mask, fold_count)
        if len(kept) >= MAX_KEPT_FRACTION * active_count:
            return False
        self._write_back()
        new_indices = np.full(active_count, -1)
        new_indices[kept] = np.arange(len(kept))
        self._shrunk.append((self.active_indices[new_indices < 0], self._iterate.take_snapshot()))
        selection = repeat_for_folds(kept, active_count, fold_count)
        offsets, *arrays, epsilon = self.variables
        lower, upper, beta, gradient = (array[selection] for array in arrays)
        offsets = selection.searchsorted(offsets)
        self.variables = Variables(offsets, lower, upper, beta, gradient, epsilon)
        self.active_indices = self.active_indices[kept]
        self.active_rows = self.active_rows.take(kept)
        self.active_counts = self.active_rows.sizes
        renumbered = self.working_set._replace(indices=new_indices[self.working_set.indices])
        self.working_set = renumbered.take(np.flatnonzero(renumbered.indices >= 0))
        self._momentum = None
        return True

    def extrapolate(self, scan: ViolationScan, unsolved: Mask) -> bool:
        iterate, variables, rows = self._iterate, self.variables, self.active_rows
        if not (momentum := self._momentum):
            self._momentum = Momentum.from_variables(variables, len(unsolved))
            return False
        deviations = momentum.extrapolate(variables, scan.equality_multipliers, unsolved)
        if not momentum.epoch_counts.any():
            return False
        variables.negative_gradient[:] -= iterate.multiply(iterate.gram, rows, rows, deviations)
        steps = abs(variables.beta - momentum.beta) + abs(deviations)
        if self.precision is np.float64:  # the gradient misses the rounding of beta, k times over
            steps += abs(variables.beta) * momentum.epoch_counts.max()
        iterate.cumulative_step[iterate.repeat_for_folds(self.active_indices)] += steps
        return True

    def _compute_kernel_block(self, out: Floats) -> None:
        row_indices = self.active_rows.indices[self.working_set.indices]
        rows = RaggedIndices(row_indices, self.working_set_offsets)
        if not all(map(np.array_equal, rows, self._working_rows)):  # else `out` still holds it
            self._iterate.gram.compute_block(rows, rows, out, self.thread_pool)
            self._working_rows = rows

    def update_gradient(self, result: SubproblemResult) -> None:
        iterate, indices = self._iterate, self.working_set.indices
        updated = iterate.repeat_for_folds(self.active_indices[indices])
        iterate.cumulative_step[updated] += abs(result.delta_beta)
        gradient = self.variables.negative_gradient
        if len(result.gradient_delta):  # the working sets are full
            selection = repeat_for_folds(indices, len(self.active_indices), self.problem.fold_count)
            gradient[selection] -= result.gradient_delta
        else:
            gradient -= iterate.multiply(
                iterate.gram, self.active_rows, self._working_rows, result.delta_beta
            )
        self.working_set = self.working_set.take(result.is_retained.nonzero()[0])

    def reconstruct_gradient(self, scan: ViolationScan) -> ViolationScan:
        self._clear_working_set()
        if not self._shrunk:
            return scan
        self._write_back()
        iterate = self._iterate
        for indices, snapshot in self._shrunk:
            gradient_delta = iterate.compute_gradient_delta(snapshot, indices)
            iterate.negative_gradient[iterate.repeat_for_folds(indices)] -= gradient_delta
        self._activate_all()
        return scan_violations(self.variables)

    def _write_back(self) -> None:
        if self._shrunk:
            selection = self._iterate.repeat_for_folds(self.active_indices)
            self._iterate.beta[selection] = self.variables.beta
            self._iterate.negative_gradient[selection] = self.variables.negative_gradient

    def verify(self, scan: ViolationScan, tol: Vector) -> ViolationScan:
        return self._iterate.verify(scan, tol)

    def get_point(self) -> Point:
        return self._iterate.get_point()
