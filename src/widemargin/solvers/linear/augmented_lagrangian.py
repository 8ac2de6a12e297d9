"""The outer loop and the line search that the second-order solvers share.

The augmented Lagrangian method is the proximal point method on the dual. The proximal term
tau |beta - center|^2 / 2 smooths the loss around its breakpoints, and Newton steps minimize that
smoothed primal. An outer iteration then moves the center to beta and reduces the proximal parameter
tau. A squared loss is differentiable already, and is normally solved with tau = 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from widemargin.data.features import Features
from widemargin.runtime.arrays import Indices, Vector
from widemargin.runtime.jit import jit_inline, jit_inline_no_refcount
from widemargin.solvers.linear.optimality import LinearSolution
from widemargin.solvers.problem import Settings, TerminationStatus

MAX_INNER_ITERATIONS = 50  # Newton steps for one proximal center
MIN_PROXIMAL_FRACTION = 1e-15  # tau, relative to the residuals' root mean square
TALL_ROWS_PER_COLUMN = 20
# The first tau, relative to the residuals' root mean square.
COLD_PROXIMAL_FRACTION, WARM_PROXIMAL_FRACTION = 2.0, 0.2
_MAX_INITIAL_CONDITION = 1e3  # the loss's curvature over the penalty's; more needs many steps
_MAX_FAILED_CHECKS = 8  # consecutive certificates with no improvement
_MAX_TRUNCATED_SUBPROBLEMS = 16  # that reached `MAX_INNER_ITERATIONS`
_MAX_LINE_SEARCH_TRIALS = 100
# Indices into a solver's counters: its Newton steps, those for the current proximal center, and the
# subproblems that reached `MAX_INNER_ITERATIONS`.
ITERATIONS, INNER_ITERATIONS, _TRUNCATED_SUBPROBLEMS = range(3)
# The actions after a Newton step. `_CERTIFY_SOLVED` means that the subproblem is solved too.
CONTINUE, CERTIFY, _CERTIFY_SOLVED, _ABORT = range(4)


class StepStatistics(NamedTuple):
    """Reductions over the rows after a step."""

    active_set_changes: float  # the number of rows that crossed a breakpoint
    proximal_term: float  # twice its value
    proximal_residual: float  # its largest gradient, which bounds the KKT violation that it causes
    loss: float  # without smoothing
    loss_gap: float

    @classmethod
    def combine(cls, parts: Sequence[tuple[float, ...]]) -> "StepStatistics":
        """Merge the statistics of disjoint sets of rows."""
        sums = cls(*map(sum, zip(*parts, strict=True)))
        return sums._replace(proximal_residual=max(part[2] for part in parts))


class AugmentedLagrangian(ABC):
    """Decides when to update the proximal center, when to certify, and when to stop."""

    statistics: StepStatistics
    proximal_parameter: float
    use_gap = True  # whether `tol` bounds the relative duality gap, or else the KKT violation

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.thread_pool = settings.thread_pool
        self._counters = np.zeros(3, np.intp)
        self._min_proximal_parameter = MIN_PROXIMAL_FRACTION

    @abstractmethod
    def _take_newton_step(self) -> tuple[bool, float]:
        """Return whether the step solved the subproblem, and its squared Newton decrement."""

    @abstractmethod
    def _update_proximal_center(self, reduction: float) -> None:
        """Move the center to beta, and multiply tau by `reduction`."""

    @abstractmethod
    def _refresh(self, include_residuals: bool) -> None:
        """Recompute what incremental updates have left with rounding errors."""

    @abstractmethod
    def _compute_objective(self) -> float:
        """Return the primal objective."""

    @abstractmethod
    def _estimate_error(self) -> float:
        """Return the error, ignoring rounding and the equality constraints."""

    @abstractmethod
    def _certify(self) -> LinearSolution:
        """Return a feasible solution, with its error recomputed from X."""

    @property
    def iteration_count(self) -> int:
        return int(self._counters[ITERATIONS])

    def _compute_tol(self) -> float:
        """Return `tol` in the units of `_estimate_error`."""
        return self.settings.tol

    def _diagnose_failure(self) -> TerminationStatus:
        is_progressing = self._counters[INNER_ITERATIONS] < 4 * MAX_INNER_ITERATIONS
        if is_progressing and _is_smoothing_negligible(
            self.statistics, self._compute_objective(), self._compute_tol(), self.use_gap
        ):
            return TerminationStatus.ROUNDING
        return TerminationStatus.STALLED

    def solve(self) -> LinearSolution:
        """Iterate until a certificate meets `tol`, or return the best one with the cause."""
        best = None
        failed_checks = 0
        while True:
            status, subproblem_solved = self.iterate()
            solution = self._certify()
            if solution.error <= self.settings.tol:
                return solution._replace(iteration_count=self.iteration_count)
            has_improved = best and solution.error < 0.9 * best.error
            failed_checks = 0 if has_improved else failed_checks + subproblem_solved
            if best is None or solution.error <= best.error:
                best = solution
            if status or failed_checks > _MAX_FAILED_CHECKS:
                status = status or self._diagnose_failure()
                return best._replace(iteration_count=self.iteration_count, status=status)
            if subproblem_solved:
                self._refresh(include_residuals=failed_checks % 3 == 2)

    def iterate(self, loose_tol: float = 0.0) -> tuple[TerminationStatus, bool]:
        """Step until a certificate is likely to hold, or the relative gap is about `loose_tol`.

        Returns the status of any limit that was reached, and whether the subproblem is solved.
        """
        while not (status := check_limits(self.settings, self.iteration_count)):
            action = self._run_steps(loose_tol)
            if self.settings.report_progress:
                self.settings.report_progress(self.iteration_count, self._estimate_error())
            if action == _ABORT:
                return self._diagnose_failure(), True
            if action != CONTINUE:
                return status, action == _CERTIFY_SOLVED
        return status, False

    def _run_steps(self, loose_tol: float) -> int:
        """Take one Newton step, or in a subclass several, and return the next action."""
        is_solved, decrement = self._take_newton_step()
        is_tau_minimal = self.proximal_parameter <= self._min_proximal_parameter
        action, reduction = select_action(
            self._counters,
            self.statistics,
            (is_solved, is_tau_minimal, decrement),
            (self._compute_objective(), self._estimate_error()),
            (self._compute_tol(), loose_tol, self.use_gap),
        )
        if reduction < 1:
            self._update_proximal_center(reduction)
        return action


@jit_inline_no_refcount
def select_action(
    counters: Indices,
    statistics: tuple[float, ...],
    step: tuple[bool, bool, float],
    estimates: tuple[float, float],
    criteria: tuple[float, float, bool],
) -> tuple[int, float]:
    """Count a Newton step. Return the next action, and a factor on tau.

    A factor below 1 ends the subproblem, so the caller must also move the proximal center.
    """
    _, proximal_term, _, _, loss_gap = statistics
    is_solved, is_tau_minimal, decrement = step
    objective, relative_gap = estimates
    tol, loose_tol, use_gap = criteria
    counters[ITERATIONS] += 1
    counters[INNER_ITERATIONS] += 1
    steps = counters[INNER_ITERATIONS]
    if loose_tol and loss_gap + decrement <= loose_tol * objective:
        return CERTIFY, 1.0
    is_solved |= steps % MAX_INNER_ITERATIONS == 0
    if is_tau_minimal or _is_smoothing_negligible(statistics, objective, tol, use_gap):
        is_accurate = relative_gap <= tol if use_gap else decrement <= 1e-8 * proximal_term
        return _CERTIFY_SOLVED if is_solved else CERTIFY if is_accurate else CONTINUE, 1.0
    if not (is_solved or decrement <= 0.1 * proximal_term):
        return CONTINUE, 1.0
    counters[INNER_ITERATIONS] = 0
    counters[_TRUNCATED_SUBPROBLEMS] += steps >= MAX_INNER_ITERATIONS
    if counters[_TRUNCATED_SUBPROBLEMS] > _MAX_TRUNCATED_SUBPROBLEMS:
        return _ABORT, 1.0
    return CONTINUE, 1 / 16 if steps == 1 else 0.25 if steps < 12 else 0.5


@jit_inline
def _is_smoothing_negligible(
    statistics: tuple[float, ...], objective: float, tol: float, use_gap: bool
) -> bool:
    """Return whether the current subproblem's minimum would meet `tol`."""
    _, _, proximal_residual, _, loss_gap = statistics
    return loss_gap <= 0.5 * tol * objective if use_gap else proximal_residual <= 0.4 * tol


def compute_min_proximal_parameter(X: Features, row_scale: Vector) -> float:
    """Return a lower bound on the first tau.

    Unless X is tall, a smaller tau would add only one row to the free set at each Newton step.
    """
    if X.shape[0] > TALL_ROWS_PER_COLUMN * X.shape[1]:
        return 0.0
    return (
        float(np.add.reduce(X.compute_column_squares(row_scale)))
        / X.shape[0]
        / _MAX_INITIAL_CONDITION
    )


def select_proximal_parameters(
    residual_scale: float, fraction: float, min_initial: float, squared: float
) -> tuple[float, float]:
    """Return the first tau, of about `fraction * residual_scale`, and the smallest tau."""
    residual_scale = residual_scale or 1.0
    initial = max(0.0 if squared else fraction * residual_scale, min_initial - squared)
    return initial, MIN_PROXIMAL_FRACTION * residual_scale


def check_limits(settings: Settings, iteration_count: float) -> TerminationStatus:
    """Return the limit that is reached, or `CONVERGED`, which is falsy, if there is none."""
    if settings.is_past_deadline():
        return TerminationStatus.MAX_TIME
    if iteration_count >= settings.max_iter:
        return TerminationStatus.MAX_ITER
    return TerminationStatus.CONVERGED


@jit_inline_no_refcount
def search_line(
    compute_slope_change: Callable[..., tuple[float, float]],
    decrement: float,
    penalty_curvature: float,
    max_step: float = inf,
    accept_positive_slope: bool = False,
    arguments: tuple[Any, ...] = (),
) -> float:
    """Return a step just short of the minimum along a line, by safeguarded Newton iterations.

    The slope is `-decrement` at step zero. The penalty adds `step * penalty_curvature`, and
    `compute_slope_change(step, *arguments)` returns what the loss adds, and the loss's curvature.
    A step past the minimum may raise the objective. `accept_positive_slope` accepts a small slope
    at the full step.
    """
    step = 1.0
    low, high = 0.0, inf
    low_slope = -decrement
    high_slope = 0.0
    for trial in range(_MAX_LINE_SEARCH_TRIALS):
        slope_change, curvature = compute_slope_change(step, *arguments)
        slope = step * penalty_curvature + slope_change - decrement
        curvature += penalty_curvature
        max_relative_slope = 0.05 if accept_positive_slope and not trial else 1e-6 * min(step, 1.0)
        if slope <= max_relative_slope * decrement and (
            slope >= -0.05 * decrement or step >= max_step
        ):
            return step
        if slope < 0:
            low, low_slope = step, slope
        else:
            high, high_slope = step, slope
        undershoot = 0.01 * min(slope, decrement) if slope > 0 else 0.0
        step = step - (slope + undershoot) / curvature if curvature > 0 else -1.0
        if high == inf:
            step = step if step > low else 4 * low
        elif trial > 4 and trial % 2:  # geometric bisection, since the bracket may span decades
            step = sqrt(low * high) if low else high / 256
        elif not low < step < high:
            step = low + (high - low) * low_slope / (low_slope - high_slope)
    return low
