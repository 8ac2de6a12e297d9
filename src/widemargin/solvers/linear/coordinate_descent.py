"""Dual coordinate descent for wide or small data, with float32 sweeps and a float64 certificate.

The method of multipliers enforces each problem's equality constraint, and its multiplier is the
intercept. Coordinate descent is slow on ill-conditioned data, so it monitors its convergence rate
and stops when Newton's method would be faster.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import ceil, inf, log, sqrt
from typing import Any

import numpy as np

from widemargin.data.features import Features
from widemargin.data.matrix_products import (
    allocate_weight_matrix,
    multiply_matrix,
    multiply_matrix_transposed,
)
from widemargin.runtime.arrays import Floats, Indices, Matrix, Vector
from widemargin.runtime.costs import SECONDS_PER_SCATTER, SECONDS_PER_VALUE
from widemargin.runtime.parallel import ThreadPool, map_slices
from widemargin.solvers.linear import coordinate_loops as loops
from widemargin.solvers.linear.augmented_lagrangian import check_limits
from widemargin.solvers.linear.optimality import (
    LinearSolution,
    compute_loss_and_gap,
    compute_relative_gap,
    restore_feasibility,
)
from widemargin.solvers.problem import DualProblem, Settings, TerminationStatus

MIN_SHARED_MAX_ITER = 200  # half of a `max_iter` this large is reserved for Newton's method
_EQUALITY_PENALTY = 0.1  # relative to a row's curvature; with less, the sum of beta drifts
_MIN_FLOAT32_GAP = 1e-7
_SECONDS_PER_ROW = 40e-9  # a random access and one step
_CALL_OVERHEAD_SECONDS = 30e-6
_MIN_CALL_SECONDS = 60e-6  # shorter sweeps are repeated within one compiled call
_MAX_CALL_SECONDS = 0.05


def estimate_sweep_seconds(X: Features, function_count: int) -> float:
    """Return the cost of one sweep over all rows."""
    vector_seconds = SECONDS_PER_VALUE if X.entries[2] is None else SECONDS_PER_SCATTER
    value_seconds = vector_seconds if function_count == 1 else 1e-9 * ceil(function_count / 16)
    return X.nnz * value_seconds + X.shape[0] * (_SECONDS_PER_ROW + 3e-9 * function_count)


class PreparedRows:
    """The float32 copy of X and its centering terms, shared by all problems on X."""

    def __init__(self, X: Features, has_intercept: bool, thread_pool: ThreadPool) -> None:
        row_count, feature_count = X.shape
        values, offsets, columns = X.entries
        self.X = X
        self.has_intercept = has_intercept
        self.mean = np.zeros(feature_count)
        if has_intercept:
            self.mean = X.multiply_transposed(np.full(row_count, 1 / row_count), thread_pool)
        self.entries = np.empty(len(values), np.float32), offsets, columns
        self.terms = np.empty((row_count, 2))

        def prepare_slice(rows: slice) -> None:
            outputs = self.entries[0], self.terms[rows]
            loops.prepare_rows(values, offsets[rows.start :], columns, self.mean, *outputs)

        overhead = feature_count * SECONDS_PER_VALUE
        map_slices(thread_pool, row_count, X.nnz * SECONDS_PER_SCATTER, prepare_slice, overhead)
        self.mean_squared_norm = float(self.terms[:, loops.SQUARED_NORM].mean())


class CoordinateDescent(ABC):
    """Sweeps in random order over the active rows, for several decision functions at once."""

    problem_count = 1  # each has a separate duality gap
    _sweep: Callable[..., None]
    _sweep_arguments: tuple[Any, ...]

    def __init__(
        self, rows: PreparedRows, beta: Matrix, settings: Settings, diagonal_shift: float = 0.0
    ) -> None:
        """Start from `beta[row, function]`. `diagonal_shift` is a squared loss's curvature."""
        self.rows = rows
        self.X = rows.X
        self.settings = settings
        self.thread_pool = settings.thread_pool
        self.beta = beta.astype(np.float32)
        self.sums = np.zeros((loops.SUM_COUNT, beta.shape[1]))
        self.W: Floats = allocate_weight_matrix(self.X.shape[1], beta.shape[1], np.float32)
        if beta.any():
            self._recompute_sums()
        curvature = rows.mean_squared_norm + diagonal_shift
        self.equality_penalty = _EQUALITY_PENALTY * curvature * rows.has_intercept
        self.is_squared = bool(diagonal_shift)
        self.sweep_seconds = estimate_sweep_seconds(self.X, beta.shape[1])
        self.sweep_count = 0.0  # a sweep over a subset of the rows counts as a fraction

    @abstractmethod
    def _certify(self) -> list[LinearSolution]:
        """Return each problem's feasible solution, with its gap computed in float64."""

    def solve(self, newton_seconds: float) -> list[LinearSolution]:
        """Return the status `STALLED` if finishing would cost over `newton_seconds` per problem."""
        tol, max_iter = self.settings.tol, self.settings.max_iter
        max_sweeps = max_iter / 2 if max_iter >= MIN_SHARED_MAX_ITER else inf
        all_rows = active = np.arange(self.X.shape[0])
        monitor = _ConvergenceMonitor(newton_seconds, self.is_squared)
        target_gap = 0.8 * max(tol, _MIN_FLOAT32_GAP)
        shrinking_threshold = full_gap = certified_gap = inf
        while not (status := check_limits(self.settings, self.sweep_count)):
            fraction = len(active) / len(all_rows)
            seconds = self.sweep_seconds * fraction
            repeats = ceil(min(_MIN_CALL_SECONDS / seconds, (max_iter - self.sweep_count) / 2))
            seed = len(monitor.history)
            active, shrinking_threshold = self._run_sweeps(
                active, repeats, seed, shrinking_threshold
            )
            if fraction == 1:
                objectives = np.maximum(self.sums[loops.OBJECTIVE], 1e-300)
            gaps = (self.sums[loops.GAP] / objectives)[: self.problem_count]
            gap = float(gaps.max())
            full_gap = gap if fraction == 1 else full_gap
            self.sweep_count += repeats * fraction
            is_exhausted = self.sweep_count >= max_sweeps
            monitor.record_gap(repeats * seconds + _CALL_OVERHEAD_SECONDS, gap)
            if self.settings.report_progress:
                self.settings.report_progress(ceil(self.sweep_count), full_gap)
            if gap <= target_gap and full_gap <= 30 * target_gap:
                solutions = self._certify()
                monitor.record_gap(self.sweep_seconds, gap)
                error = max(solution.error for solution in solutions)
                if not tol < error < certified_gap or target_gap < _MIN_FLOAT32_GAP or is_exhausted:
                    return self._set_statuses(solutions, TerminationStatus.STALLED)
                certified_gap = error
                if error > 2 * full_gap:  # float32 rounding has corrupted the running sums
                    self._recompute_sums()
                target_gap = min(target_gap, gap) / 2 if fraction == 1 else target_gap
                active = all_rows
            elif not gap < inf or is_exhausted or monitor.is_too_slow(target_gap, gaps):
                return self._set_statuses(self._certify(), TerminationStatus.STALLED)
            elif gap <= max(target_gap, 0.03 * full_gap) or not len(active):
                active = all_rows  # shrunk rows may have become violators
        return self._set_statuses(self._certify(), status)

    def _run_sweeps(
        self, active: Indices, repeats: int, seed: int, shrinking_threshold: float
    ) -> tuple[Indices, float]:
        """Sweep `repeats` times. Return the rows that stay active, and the next threshold."""
        order = loops.generate_permutations(active, repeats, seed)
        is_active = np.empty(len(active), np.bool_)
        state = self.rows.terms, self.W, self.sums, self.beta, self.equality_penalty
        chunk_size = ceil(self.X.shape[0] * _MAX_CALL_SECONDS / self.sweep_seconds)
        self.sums[loops.GAP :] = 0
        for start in range(0, len(active), chunk_size):
            self.thread_pool.raise_if_cancelled()
            chunk = order[start:][: repeats * chunk_size], is_active[start:][:chunk_size]
            self._sweep(
                *self.rows.entries, *chunk, shrinking_threshold, state, *self._sweep_arguments
            )
        self.sums[loops.GAP :] /= repeats
        step_squares, step_count = map(sum, self.sums[loops.STEP_SQUARES :].tolist())
        kept = order[-len(active) :][is_active]
        # Only a full sweep measures the full gap, so shrinking a few rows is not worthwhile.
        active = kept if len(kept) < 0.9 * self.X.shape[0] else active
        return active, sqrt(step_squares / max(step_count, 1))

    def _recompute_sums(self) -> None:
        """Recompute W and the two running sums from beta, in float64."""
        beta = self.beta.astype(np.float64)
        W = multiply_matrix_transposed(self.X, beta, self.thread_pool)
        self.W.reshape(len(W), -1)[:, : beta.shape[1]] = W
        self.sums[loops.BETA_SUM] = beta.sum(axis=0)
        self.sums[loops.CENTERING_SUM] = self.rows.terms[:, loops.CENTERING] @ beta

    def _set_statuses(
        self, solutions: list[LinearSolution], failure: TerminationStatus
    ) -> list[LinearSolution]:
        iteration_count = ceil(min(self.sweep_count, self.settings.max_iter))
        return [
            solution._replace(
                iteration_count=iteration_count,
                status=solution.status if solution.error <= self.settings.tol else failure,
            )
            for solution in solutions
        ]


class _ConvergenceMonitor:
    """Extrapolates the gap's linear convergence, in estimated seconds."""

    def __init__(self, newton_seconds: float, is_squared: bool) -> None:
        self.history = [(0.0, inf)]  # elapsed seconds, and the smallest gap until then
        self._newton_seconds = newton_seconds
        # For a nonsmooth loss, Newton's method needs fewer outer iterations from a smaller gap.
        self._gap_exponent = 0.0 if is_squared else 0.2

    def record_gap(self, seconds: float, gap: float) -> None:
        elapsed, min_gap = self.history[-1]
        self.history.append((elapsed + seconds, min(min_gap, gap)))

    def is_too_slow(self, target_gap: float, gaps: Vector) -> bool:
        """Return whether the rate over the history's last half makes Newton's method faster."""
        elapsed, gap = self.history[-1]
        previous_elapsed, previous_gap = self.history[len(self.history) // 2]
        if len(self.history) <= 8 or elapsed < 0.15 * self._newton_seconds * len(gaps):
            return False
        if elapsed > 3 * self._newton_seconds * len(gaps):
            return True
        unsolved = float((gaps[gaps > target_gap].clip(max=1) ** self._gap_exponent).sum())
        newton_seconds = unsolved * self._newton_seconds
        return gap > target_gap and (
            (elapsed - previous_elapsed) * log(gap / target_gap)
            > newton_seconds * log(previous_gap / gap)
        )


class BoxDescent(CoordinateDescent):
    """Solves problems on the same rows that differ only in their linear terms and bounds."""

    def __init__(
        self,
        rows: PreparedRows,
        problems: list[DualProblem],
        starts: list[LinearSolution | None],
        settings: Settings,
    ) -> None:
        self.problems = problems
        self.problem_count = len(problems)
        row_count = rows.X.shape[0]
        beta = np.zeros((row_count, len(problems)))
        self.boxes = np.empty((row_count, 3, len(problems)), np.float32)
        # The intercept absorbs the targets' midrange, which would cost float32 their differences.
        self.target_offsets, intercepts = np.zeros((2, len(problems)))
        for k, (problem, start) in enumerate(zip(problems, starts, strict=True)):
            targets = problem.linear_term
            self.target_offsets[k] = (targets.min() + targets.max()) / 2 * rows.has_intercept
            self.boxes[:, 0, k] = targets - self.target_offsets[k]
            self.boxes[:, 1, k], self.boxes[:, 2, k] = problem.lower_bound, problem.upper_bound
            if start:
                beta[:, k] = start.beta.clip(problem.lower_bound, problem.upper_bound)
                intercepts[k] = start.equality_multipliers.sum() + rows.mean @ start.w
            elif rows.has_intercept:
                intercepts[k] = targets.mean()
        diagonal = problems[0].diagonal
        self.diagonal = np.zeros(row_count) if diagonal is None else diagonal
        # The harmonic mean, since a row of tiny weight has a huge diagonal and hardly moves.
        diagonal_shift = 0.0 if diagonal is None else row_count / float((1 / diagonal).sum())
        super().__init__(rows, beta, settings, diagonal_shift)
        self.sums[loops.INTERCEPT] = intercepts - self.target_offsets
        self._sweep = loops.sweep_boxes
        self._sweep_arguments = self.boxes, self.diagonal, problems[0].epsilon
        if len(problems) == 1:
            self.W = self.W[:, 0].copy()

    def _certify(self) -> list[LinearSolution]:
        betas = [self._compute_feasible_beta(k) for k in range(self.problem_count)]
        if len(betas) == 1:
            W = self.X.multiply_transposed(betas[0], self.thread_pool)[:, None]
            scores = self.X.multiply(W[:, 0], self.thread_pool)[:, None]
        else:
            W = multiply_matrix_transposed(self.X, np.transpose(betas), self.thread_pool)
            scores = multiply_matrix(self.X, W, self.thread_pool)
        penalties = np.einsum("ij,ij->j", W, W) / 2
        solutions = []
        for k, (problem, beta) in enumerate(zip(self.problems, betas, strict=True)):
            residuals = problem.linear_term - scores[:, k]
            intercepts = np.zeros(int(self.rows.has_intercept))
            if self.rows.has_intercept:
                intercepts[0] = self._estimate_intercept(k, beta, residuals, W[:, k])
                residuals -= intercepts[0]
            loss, loss_gap = compute_loss_and_gap(problem, beta, residuals, self.thread_pool)
            gap = compute_relative_gap(loss_gap, loss + penalties[k])
            solutions.append(LinearSolution(beta, W[:, k], intercepts, gap))
        return solutions

    def _estimate_intercept(self, k: int, beta: Vector, residuals: Vector, w: Vector) -> float:
        """Average the free variables' negative gradients, which is steadier than the multiplier."""
        problem = self.problems[k]
        is_free = (beta > problem.lower_bound) & (beta < problem.upper_bound) & (beta != 0)
        if not len(free := is_free.nonzero()[0]):
            multiplier = self.target_offsets[k] + np.nan_to_num(self.sums[loops.INTERCEPT, k])
            return float(multiplier - self.rows.mean @ w)
        beta, diagonal = beta[free], self.diagonal[free]
        negative_gradient = residuals[free] - diagonal * beta - problem.epsilon * np.sign(beta)
        weights = 1 / diagonal if self.is_squared else np.ones(len(free))
        return float(negative_gradient @ weights / weights.sum())

    def _compute_feasible_beta(self, k: int) -> Vector:
        problem = self.problems[k]
        beta = self.beta[:, k].astype(np.float64)
        beta[~np.isfinite(beta)] = 0
        # Undo the rounding of the bounds to float32.
        np.copyto(beta, problem.lower_bound, where=beta == self.boxes[:, 1, k])
        np.copyto(beta, problem.upper_bound, where=beta == self.boxes[:, 2, k])
        return restore_feasibility(problem, beta)
