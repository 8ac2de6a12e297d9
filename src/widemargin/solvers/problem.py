"""The dual problem that every formulation builds, its solution, and the solvers' settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import inf
from time import monotonic
from typing import Any, NamedTuple, Self

import numpy as np

from widemargin.gram.base import RaggedIndices
from widemargin.runtime.arrays import Indices, Vector, compute_sizes
from widemargin.runtime.parallel import ThreadPool

# A margin over 1 loosens the tolerance only by this fraction of it: never less exact than LIBSVM on
# ordinary data, and still attainable if the kernel's values are huge.
LARGE_MARGIN_FRACTION = 1e-4


class DualProblem(NamedTuple):
    """A batch of quadratic programs in the signed variables beta_i = y_i alpha_i:

        minimise    beta' (K + diagonal) beta / 2 - linear_term' beta + epsilon |beta|_1
        subject to  lower_bound <= beta <= upper_bound
                    sum(beta[offsets[s] : offsets[s + 1]]) = equality_rhs[s] for each segment s

    The variables of all problems are concatenated, and `row_indices` gives each one's row of K.
    A *segment* is the range of variables in one equality constraint. A problem has
    `constraint_count` consecutive segments: two in the nu formulations, and otherwise one.

    The batch holds `fold_count` consecutive copies of the same problems, which differ only in their
    bounds and `equality_rhs` and so share every kernel value. A fold excludes a row by setting
    both of its bounds to zero.

    The negative gradient is `linear_term - K @ beta`, LIBSVM's -y_i G_i. I_up and I_low are the
    variables that can increase and decrease. A problem's KKT violation is m - M of Fan, Chen and
    Lin (2005): the maximum negative gradient over I_up, minus the minimum over I_low.
    """

    row_indices: Indices
    linear_term: Vector
    lower_bound: Vector
    upper_bound: Vector
    offsets: Indices
    equality_rhs: Vector
    constraint_count: int = 1
    epsilon: float = 0.0
    scale_tol_by_margin: bool = False  # for nu-SVC, whose solution is divided by its margin
    fold_count: int = 1
    has_repeated_rows: bool = False  # for nu-SVR, in which two variables share each row of K
    # Only the linear solvers support these two.
    diagonal: Vector | None = None  # from a squared loss
    has_equality_constraint: bool = True  # False for a model with no intercept

    @property
    def problem_rows(self) -> RaggedIndices:
        """The row indices of each problem of the first fold."""
        segment_count = len(self.equality_rhs) // self.fold_count
        offsets = self.offsets[: segment_count + 1 : self.constraint_count]
        return RaggedIndices(self.row_indices[: offsets[-1]], offsets.copy())

    @property
    def problem_offsets(self) -> Indices:
        """The index of each problem's first variable."""
        return self.offsets[: -1 : self.constraint_count]

    @property
    def sizes(self) -> Indices:
        """Each problem's number of variables."""
        return compute_sizes(self.offsets[:: self.constraint_count])

    @property
    def problem_count(self) -> int:
        """The number of problems, over all folds."""
        return len(self.equality_rhs) // self.constraint_count

    @property
    def has_inactive_bounds(self) -> bool:
        """Whether `equality_rhs` is too small for any variable to reach its nonzero bound."""
        widths = self.upper_bound - self.lower_bound
        return bool(
            self.equality_rhs.all() and widths[widths > 0].min() >= abs(self.equality_rhs).max()
        )

    def compute_margins(self, equality_multipliers: Vector) -> Vector:
        """Return half the difference between each problem's two equality multipliers."""
        return (equality_multipliers[1::2] - equality_multipliers[::2]) / 2

    def compute_objective(self, point: "Point") -> float:
        """Return the batch's summed objective at a point whose `kernel_product` is known."""
        slopes = point.kernel_product / 2 - self.linear_term + self.epsilon * np.sign(point.beta)
        return float((slopes * point.beta).sum())

    def compute_tolerances(
        self, tol: float, equality_multipliers: Vector, violations: Vector
    ) -> tuple[Vector, Vector]:
        """Return each problem's tolerance, and the violation that the solver should reach next."""
        if not self.scale_tol_by_margin:
            return (np.full(len(violations), tol),) * 2
        # A margin that is smaller than the violation is not reliable yet.
        margins = self.compute_margins(equality_multipliers).clip(0)
        margins = np.minimum(margins, np.maximum(1, LARGE_MARGIN_FRACTION * margins))
        tol = min(tol, 0.5)
        return tol * margins, tol * np.maximum(margins, violations.clip(0, 1))

    def take(self, indices: Indices) -> "DualProblem":
        """Return the batch restricted to the variables at the ascending `indices`."""
        return self._replace(
            row_indices=self.row_indices[indices],
            linear_term=self.linear_term[indices],
            lower_bound=self.lower_bound[indices],
            upper_bound=self.upper_bound[indices],
            offsets=indices.searchsorted(self.offsets),
            diagonal=None if self.diagonal is None else self.diagonal[indices],
        )

    def select_problem(self, index: int) -> tuple["DualProblem", Indices]:
        """Return problem `index` as a batch of one, and its variables' indices in this batch."""
        start = index * self.constraint_count
        stop = start + self.constraint_count
        offsets = self.offsets[start : stop + 1]
        indices = np.arange(offsets[0], offsets[-1])
        equality_rhs = self.equality_rhs[start:stop].copy()
        single = self._replace(offsets=offsets, equality_rhs=equality_rhs, fold_count=1)
        return single.take(indices), indices


class TerminationStatus(IntEnum):
    """Why a solver stopped."""

    CONVERGED = 0
    MAX_ITER = 1
    MAX_TIME = 2
    ROUNDING = 3  # float64 cannot resolve the tolerance
    STALLED = 4  # the iterations stopped making progress
    NO_MARGIN = 5  # the margin that scales the tolerance is zero


class Point(NamedTuple):
    """A value for each variable. Any point can be a solver's starting point."""

    beta: Vector
    kernel_product: Any = None  # K @ beta, with NaN where it is unknown; or None
    error_bound: Any = None  # of the rounding in each entry of `kernel_product`


class Solution(NamedTuple):
    """The result of solving a `DualProblem`."""

    point: Point
    equality_multipliers: Vector  # for each segment; for C-SVC, the intercept
    violations: Vector  # for each problem, as are the next two; computed in float64
    iteration_counts: Indices
    statuses: Indices
    # By problem index: w from a primal solver, which is more accurate than X.T @ beta.
    primal_weights: dict[int, Vector]

    @classmethod
    def create_unsolved(cls, problem: DualProblem, start: Point | None) -> Self:
        """Return a solution at `start` (or zero) in which every problem has STALLED."""
        variable_count = len(problem.row_indices)
        beta = np.zeros(variable_count) if start is None else start.beta.copy()
        return cls(
            Point(beta, np.empty(variable_count), np.zeros(variable_count)),
            equality_multipliers=np.zeros(len(problem.equality_rhs)),
            violations=np.full(problem.problem_count, inf),
            iteration_counts=np.zeros(problem.problem_count, np.intp),
            statuses=np.full(problem.problem_count, TerminationStatus.STALLED),
            primal_weights={},
        )

    def set_problem(self, index: int, variable_indices: Indices, single: "Solution") -> None:
        """Overwrite problem `index` with `single`, the solution of a batch of one."""
        self.point.beta[variable_indices] = single.point.beta
        self.point.kernel_product[variable_indices] = np.nan
        multipliers = self.equality_multipliers.reshape(len(self.statuses), -1)
        multipliers[index] = single.equality_multipliers
        self.violations[index] = single.violations[0]
        self.iteration_counts[index] = single.iteration_counts[0]
        self.statuses[index] = single.statuses[0]
        if single.primal_weights:
            self.primal_weights[index] = single.primal_weights[0]


@dataclass(frozen=True)
class Settings:
    """A solver's tolerance, limits and resources."""

    tol: float = 1e-3
    max_iter: float = inf
    deadline: float = inf  # in seconds of `time.monotonic`
    shrinking: bool = True
    cache_bytes: float = 2.0**30  # for kernel values
    thread_pool: ThreadPool = field(default_factory=ThreadPool)
    # Called with the iteration count and the violation.
    report_progress: Callable[[int, float], None] | None = None

    def reset_deadline(self, seconds: float | None) -> "Settings":
        """Return a copy whose deadline is `seconds` from now. None keeps the deadline."""
        return self if seconds is None else replace(self, deadline=monotonic() + seconds)

    def is_past_deadline(self) -> bool:
        """Check the deadline. This is also a cancellation point."""
        self.thread_pool.raise_if_cancelled()
        return monotonic() > self.deadline

    def map_parallel[Item, Result](
        self,
        task: Callable[[Item, "Settings"], Result],
        items: Sequence[Item],
        threaded: bool = True,
    ) -> list[Result]:
        """Return `task(item, settings)` for each item. Threads with no item help the others.

        Concurrent tasks divide `cache_bytes`. Where that is small, the thread count changes what
        is cached and the working-set size, and so the solution, within `tol`.
        """
        concurrency = min(len(items), self.thread_pool.thread_count)
        if concurrency < 2 or not threaded:
            return [task(item, self) for item in items]
        settings = replace(self, cache_bytes=self.cache_bytes / concurrency)
        return self.thread_pool.map(lambda item: task(item, settings), items)
