"""The augmented Lagrangian semismooth Newton method, for one `DualProblem` with K = X X'.

Newton's method is insensitive to the columns' scales, so it also solves the problems on which SMO
and coordinate descent stall. `augmented_lagrangian` defines the proximal center and the proximal
parameter tau, and `smoothed_loss` the per-row state.
"""

from dataclasses import replace
from math import ceil, inf, sqrt
from typing import Self

import numpy as np

from widemargin.data.features import Features, sample_evenly
from widemargin.runtime.arrays import Indices, Vector, compute_sizes
from widemargin.runtime.parallel import single_threaded_blas
from widemargin.solvers.linear.augmented_lagrangian import (
    COLD_PROXIMAL_FRACTION,
    MAX_INNER_ITERATIONS,
    TALL_ROWS_PER_COLUMN,
    WARM_PROXIMAL_FRACTION,
    AugmentedLagrangian,
    StepStatistics,
    compute_min_proximal_parameter,
    select_proximal_parameters,
)
from widemargin.solvers.linear.newton_loop import (
    MAX_COMPILED_COLUMNS,
    MAX_STEPS_PER_CALL,
    allocate_workspace,
    run_newton_steps,
    suits_compiled_loop,
)
from widemargin.solvers.linear.optimality import (
    LinearSolution,
    compute_l2_penalty,
    compute_relative_gap,
    compute_tol_scale,
    compute_violation,
    get_segments,
    restore_feasibility,
)
from widemargin.solvers.linear.separable_loss import LocalSeparableLoss, SeparableLoss
from widemargin.solvers.problem import DualProblem, Settings, TerminationStatus

_MAX_SUBSAMPLE_RATIO = 16
_MIN_SUBSAMPLED_ROWS = 2000  # with fewer, setting up the subsample costs more than it saves


def solve(
    X: Features,
    problem: DualProblem,
    settings: Settings,
    start: Vector | LinearSolution | None = None,
    *,
    use_gap: bool = False,
) -> LinearSolution:
    """Solve until the KKT violation, or with `use_gap` the relative duality gap, is at most `tol`.

    `start` is a beta, or the solution of a similar problem on the same rows. `use_gap` requires a
    zero `equality_rhs`. If rounding stops the solver, w and the intercepts are still accurate.
    """
    is_present = np.logical_or(problem.lower_bound, problem.upper_bound)
    if np.count_nonzero(is_present) < len(is_present):
        indices = is_present.nonzero()[0]
        if isinstance(start, LinearSolution):
            start = start._replace(beta=start.beta[indices])
        elif start is not None:
            start = start[indices]
        solution = solve(X, problem.take(indices), settings, start, use_gap=use_gap)
        beta = np.zeros(len(is_present))
        beta[indices] = solution.beta
        return solution._replace(beta=beta)
    rows = problem.row_indices
    if len(rows) != X.shape[0] or np.count_nonzero(rows[1:] <= rows[:-1]):
        X = X.take(rows)
    X, center = X.center_columns() if problem.has_equality_constraint else (X, np.zeros(X.shape[1]))
    if isinstance(start, LinearSolution):
        start = _shift_origin(start, center)
    with single_threaded_blas(), np.errstate(over="ignore", invalid="ignore"):
        solution = _create_solver(X, center, problem, settings, use_gap, start).solve()
    return _shift_origin(solution, -center)


def is_faster_than_smo(row_counts: Indices, feature_count: int) -> bool:
    """Return whether Newton's method suits a batch of problems with the linear kernel."""
    if feature_count <= MAX_COMPILED_COLUMNS:  # then only each problem's setup is in Python
        return bool(row_counts.mean() > max(1000, 10 * feature_count))
    return bool(row_counts.min() > max(5000, 30 * feature_count))


def starts_from_subsample(row_count: int, feature_count: int) -> bool:
    return row_count > max(3 * TALL_ROWS_PER_COLUMN * feature_count, _MIN_SUBSAMPLED_ROWS)


def solve_subsample(
    X: Features,
    problem: DualProblem,
    weight: float,
    center: Vector,
    settings: Settings,
    use_gap: bool,
) -> tuple[Vector, Vector]:
    """Return a rough w and intercepts for a subsample whose rows each count `weight` times."""
    problem = problem._replace(
        lower_bound=problem.lower_bound * weight,
        upper_bound=problem.upper_bound * weight,
        equality_rhs=problem.equality_rhs * weight,
        diagonal=None if problem.diagonal is None else problem.diagonal / weight,
    )
    settings = replace(settings, max_iter=MAX_INNER_ITERATIONS, report_progress=None)
    solver = _create_solver(X, center, problem, settings, use_gap, None)
    solver.iterate(loose_tol=0.1 if solver.loss.squared else 3e-3)
    return solver.w, solver.equality_multipliers


def estimate_proximal_fraction(row_count: int, feature_count: int) -> float:
    """Return the relative first tau after a subsample start: a few times its sampling error."""
    return min(WARM_PROXIMAL_FRACTION, 3 * sqrt(feature_count / row_count))


def _shift_origin(solution: LinearSolution, origin: Vector) -> LinearSolution:
    """Return the same decision function for the rows X - origin."""
    shift = origin.dot(solution.w)
    intercepts = solution.equality_multipliers
    return solution._replace(equality_multipliers=intercepts + shift) if shift else solution


def _create_solver(
    X: Features,
    center: Vector,
    problem: DualProblem,
    settings: Settings,
    use_gap: bool,
    start: Vector | LinearSolution | None,
) -> "NewtonSolver":
    """Choose the initial w, intercepts, proximal center and proximal parameter."""
    loss = LocalSeparableLoss(X, problem, settings)
    solver_class = CompiledNewtonSolver if suits_compiled_loop(X) else NewtonSolver
    solver = solver_class(loss, center, problem, settings, use_gap)
    if start is None and (subsample := _draw_subsample(loss)):
        w, intercepts = solve_subsample(*subsample, center, settings, use_gap)
        residual_scale = loss.set_proximal_center(w, intercepts)
        fraction = estimate_proximal_fraction(*X.shape)
    elif isinstance(start, LinearSolution):
        w, intercepts = start.w, start.equality_multipliers
        residual_scale = loss.set_proximal_center(w, intercepts, _project(problem, start.beta))
        fraction = WARM_PROXIMAL_FRACTION
    else:
        beta, w = np.zeros(X.shape[0]), np.zeros(X.shape[1])
        if start is not None or np.count_nonzero(problem.equality_rhs):
            beta = _project(problem, beta if start is None else start)
            w = solver.center_weights + X.multiply_transposed(beta, settings.thread_pool)
        intercepts = np.zeros(len(loss.segments))
        residual_scale = loss.set_proximal_center(w, intercepts, beta, fit_intercepts=True)
        fraction = COLD_PROXIMAL_FRACTION
    min_proximal_parameter = compute_min_proximal_parameter(X, loss.loss.row_scale)
    return solver.initialize(w, intercepts, residual_scale, fraction, min_proximal_parameter)


def _project(problem: DualProblem, beta: Vector) -> Vector:
    """Clip beta to its bounds, and restore any nonzero equality constraints."""
    beta = beta.clip(problem.lower_bound, problem.upper_bound)
    return restore_feasibility(problem, beta) if problem.equality_rhs.any() else beta


def _draw_subsample(loss: LocalSeparableLoss) -> tuple[Features, DualProblem, float] | None:
    """Return a subsample's rows, its problem and the subsample ratio, or None unless X is tall."""
    row_count, feature_count = loss.X.shape
    if not starts_from_subsample(row_count, feature_count):
        return None
    ratio = min(_MAX_SUBSAMPLE_RATIO, row_count // (TALL_ROWS_PER_COLUMN * feature_count))
    indices = sample_evenly(row_count, row_count // ratio)
    problem = loss.problem.take(indices)
    if not compute_sizes(problem.offsets).all():
        return None
    row_scale = loss.loss.row_scale
    fractions = [
        row_scale[indices[sampled]].sum() / row_scale[segment].sum()
        for segment, sampled in zip(loss.segments, get_segments(problem), strict=True)
    ]
    equality_rhs = problem.equality_rhs[: len(fractions)] * fractions
    return loss.X.take(indices), problem._replace(equality_rhs=equality_rhs), ratio


class NewtonSolver(AugmentedLagrangian):
    """Holds w and the intercepts. `loss` holds the rows, from which `center` has been subtracted.

    The per-variable arrays of `problem` are not read, so the rows may be on other machines.
    """

    def __init__(
        self,
        loss: SeparableLoss,
        center: Vector,
        problem: DualProblem,
        settings: Settings,
        use_gap: bool,
    ) -> None:
        super().__init__(settings)
        self.loss = loss
        self.problem = problem
        self.use_gap = use_gap
        self.equality_rhs = problem.equality_rhs[: None if problem.has_equality_constraint else 0]
        self.center_weights = center * sum(
            self.equality_rhs.tolist()
        )  # the center's term in X' beta

    def initialize(
        self,
        w: Vector,
        intercepts: Vector,
        residual_scale: float,
        fraction: float,
        min_proximal_parameter: float,
    ) -> Self:
        """Start from w and `intercepts`, with a tau of `fraction * residual_scale`."""
        self.w = w
        self.equality_multipliers = intercepts
        self._residual_scale = residual_scale or 1.0
        self.proximal_parameter, self._min_proximal_parameter = select_proximal_parameters(
            residual_scale, fraction, min_proximal_parameter, self.loss.squared
        )
        self.loss.initialize(self.proximal_parameter)
        self.statistics = self.loss.statistics
        return self

    def _take_newton_step(self) -> tuple[bool, float]:
        gradient = self.w - self.center_weights - self.loss.compute_dual_weights()
        intercept_gradient = self.equality_rhs - self.loss.compute_segment_sums()
        w_direction, intercept_direction = self.loss.compute_direction(gradient, intercept_gradient)
        decrement = -float(gradient.dot(w_direction) + intercept_gradient.dot(intercept_direction))
        if not 0 < decrement < inf:
            return True, 0.0
        step = self.loss.run_line_search(decrement, float(w_direction.dot(w_direction)))
        self.w = self.w + step * w_direction
        self.equality_multipliers = self.equality_multipliers + step * intercept_direction
        self.statistics = self.loss.statistics
        return not self.statistics.active_set_changes, decrement

    def _update_proximal_center(self, reduction: float) -> None:
        self.proximal_parameter *= reduction
        self.loss.update_proximal_center(self.proximal_parameter, self.w, self.equality_multipliers)
        self.statistics = self.loss.statistics

    def _refresh(self, include_residuals: bool) -> None:
        self.loss.recompute_state(self.w, self.equality_multipliers, include_residuals)
        self.statistics = self.loss.statistics

    def _compute_objective(self) -> float:
        """With a nonzero `equality_rhs`, this gives only the objective's order of magnitude."""
        return self.statistics.loss + compute_l2_penalty(self.w - self.center_weights)

    def _estimate_error(self) -> float:
        if not self.use_gap:
            return self.statistics.proximal_residual
        penalty_gap = compute_l2_penalty(self.w - self.loss.compute_dual_weights())
        gap = self.statistics.loss_gap + penalty_gap
        return compute_relative_gap(gap, self._compute_objective())

    def _compute_tol(self) -> float:
        return self.settings.tol * compute_tol_scale(self.problem, self.equality_multipliers)

    def _diagnose_failure(self) -> TerminationStatus:
        if self.problem.scale_tol_by_margin:
            margin = self.problem.compute_margins(self.equality_multipliers)[0]
            if margin < 1e-6 * self._residual_scale:
                return TerminationStatus.NO_MARGIN
        return super()._diagnose_failure()

    def _certify(self) -> LinearSolution:
        w, intercepts = self.w, self.equality_multipliers
        beta, dual_weights = self.loss.project_feasible(self.equality_rhs)
        if dual_weights is None:
            return LinearSolution(beta, w, intercepts, inf)
        dual_weights = self.center_weights + dual_weights
        if self.use_gap:
            loss, loss_gap = self.loss.compute_losses(w, intercepts)
            gap = loss_gap + compute_l2_penalty(w - dual_weights)
            error = compute_relative_gap(gap, loss + compute_l2_penalty(w))
        else:
            extremes = self.loss.compute_gradient_extremes(dual_weights)
            violation, midpoints = compute_violation(
                *extremes, self.problem.has_equality_constraint
            )
            tol_scale = compute_tol_scale(self.problem, midpoints)
            error = violation / tol_scale if tol_scale else inf
            if error <= self.settings.tol:
                w, intercepts = dual_weights, midpoints
        return LinearSolution(beta, w, intercepts, error if error < inf else inf)  # NaN becomes inf


class CompiledNewtonSolver(NewtonSolver):
    """Takes its steps in `run_newton_steps`, which updates the arrays of `loss` in place."""

    loss: LocalSeparableLoss

    def _run_steps(self, loose_tol: float) -> int:
        loss, system, problem = self.loss, self.loss.newton_system, self.problem
        row_count, feature_count = loss.X.shape
        point = np.concatenate((self.w, self.equality_multipliers))
        constant_term = np.concatenate((self.center_weights, -self.equality_rhs))
        remaining = self.settings.max_iter - self.iteration_count
        action, self.proximal_parameter, statistics = run_newton_steps(
            *loss.X.entries,
            loss.loss.get_arrays(np.empty(row_count)),
            (system.offsets, system.intercept_damping, system.normal_state),
            (constant_term, loss.compute_dual_weights()),
            allocate_workspace(row_count, len(point)),
            point,
            self._counters,
            tuple(self.statistics),
            (float(problem.epsilon), loss.loss.squared, problem.scale_tol_by_margin),
            (float(self.proximal_parameter), float(self._min_proximal_parameter)),
            (float(self.settings.tol), loose_tol, self.use_gap),
            ceil(min(remaining, MAX_STEPS_PER_CALL)),
        )
        self.w, self.equality_multipliers = point[:feature_count], point[feature_count:]
        loss.proximal_parameter = loss.loss.proximal_parameter = self.proximal_parameter
        self.statistics = loss.statistics = StepStatistics(*statistics)
        return action
