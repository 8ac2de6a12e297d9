"""The interface between the decomposition method and its local, Dask and GPU back ends."""

from abc import ABC, abstractmethod

import numpy as np

from widemargin.gram.base import RaggedIndices, round_up_to_padding
from widemargin.runtime.arrays import Floats, Indices, Mask, Precision, Vector, compute_sizes
from widemargin.runtime.memory import Workspace
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.problem import DualProblem, Point
from widemargin.solvers.smo.subproblem import StoppingRule, SubproblemResult, solve_subproblems
from widemargin.solvers.smo.working_set import Variables, ViolationScan, select_working_set


class State(ABC):
    """A batch's variables and gradient, wherever they are stored.

    An outer iteration calls `scan_violations`, `select_working_set`, `solve_subproblem` and
    `update_gradient`. All folds share one active set and one working set.
    """

    seconds_per_value: float  # the cost of one kernel value of a working set
    seconds_per_iteration: float  # the cost of an outer iteration, without its kernel values
    active_counts: Indices  # for each problem of one fold
    variables: Variables  # those in this process, which include the last scan's candidates
    has_momentum = False  # whether it implements `extrapolate`

    def __init__(self, problem: DualProblem, precision: Precision, thread_pool: ThreadPool) -> None:
        self.problem = problem  # its per-variable fields may be empty
        self.precision = precision
        self.thread_pool = thread_pool
        self._workspace = Workspace(precision)
        self._clear_working_set()

    def _clear_working_set(self) -> None:
        segment_count = len(self.problem.equality_rhs) // self.problem.fold_count
        #: Indices into the first fold of the active variables, grouped by segment.
        self.working_set = RaggedIndices(np.zeros(0, np.intp), np.zeros(segment_count + 1, np.intp))

    @property
    def working_set_offsets(self) -> Indices:
        """The offset of each problem in `working_set`."""
        return self.working_set.offsets[:: self.problem.constraint_count].copy()

    @abstractmethod
    def scan_violations(self, bucket_count: int) -> ViolationScan:
        """Scan the active variables."""

    @abstractmethod
    def shrink(self, up_threshold: Vector, low_threshold: Vector) -> bool:
        """Keep only the variables that `find_active_variables` marks, if that removes enough.

        Returns whether the variables were renumbered, which invalidates the last scan.
        """

    def extrapolate(self, scan: ViolationScan, unsolved: Mask) -> bool:
        """End an epoch of `Momentum`, and return whether a variable moved."""
        return False

    def select_working_set(
        self, scan: ViolationScan, unsolved: Mask, size: int, max_full_size: int
    ) -> None:
        """Replace `working_set`. The function of this name describes the parameters."""
        self.working_set = select_working_set(
            self.variables.offsets, scan, unsolved, size, max_full_size, self.working_set
        )

    def solve_subproblem(self, multipliers: Vector, rule: StoppingRule) -> SubproblemResult:
        """Run SMO on the working set. `multipliers` are the last scan's equality multipliers."""
        offsets = self.working_set_offsets
        sizes = compute_sizes(offsets)
        block = self._workspace.get_matrix(int(offsets[-1]), round_up_to_padding(int(sizes.max())))
        self._compute_kernel_block(block)
        is_full = not np.count_nonzero(sizes * (self.active_counts - sizes))
        return solve_subproblems(
            block,
            self.variables,
            self.working_set,
            multipliers,
            rule,
            self.thread_pool,
            is_full,
        )

    def _compute_kernel_block(self, out: Floats) -> None:
        """Write the working set's kernel matrices. The default `solve_subproblem` calls this."""
        raise NotImplementedError

    @abstractmethod
    def update_gradient(self, result: SubproblemResult) -> None:
        """Subtract `K @ result.delta_beta` from the active variables' negative gradient, and
        restrict `working_set` to `result.is_retained`."""

    @abstractmethod
    def reconstruct_gradient(self, scan: ViolationScan) -> ViolationScan:
        """Make all variables active, and return their scan. `scan` is of the active ones."""

    @abstractmethod
    def verify(self, scan: ViolationScan, tol: Vector) -> ViolationScan:
        """Return the scan in float64, which is `scan` itself if its rounding is negligible."""

    @abstractmethod
    def get_point(self) -> Point:
        """Return the current point. Its error bound is complete right after `verify`."""
