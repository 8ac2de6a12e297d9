"""The decomposition method: select a working set, solve its subproblem, update the gradient."""

from functools import singledispatch
from itertools import count
from math import ceil, isqrt

import numpy as np

from widemargin.gram.base import Gram
from widemargin.gram.stored import CachedGram
from widemargin.runtime.arrays import Indices, Mask, Precision, Vector, compute_sizes
from widemargin.runtime.costs import SECONDS_PER_WRITE
from widemargin.solvers.problem import DualProblem, Point, Settings, Solution, TerminationStatus
from widemargin.solvers.smo.iterate import Iterate
from widemargin.solvers.smo.local_state import LocalState
from widemargin.solvers.smo.state import State
from widemargin.solvers.smo.subproblem import STEP_SECONDS_PER_VARIABLE, StoppingRule
from widemargin.solvers.smo.working_set import ViolationScan

# Working-set sizes. The blocks of a batch together hold at most MAX_WORKING_SET ** 2 values.
MIN_WORKING_SET, MAX_WORKING_SET = 128, 4096
MAX_DOUBLED_WORKING_SET = 1200  # the L3 cache still holds its block
# A *full* working set holds all of a problem's active variables. It may exceed the usual size:
FULL_SIZE_FACTOR = 1.4
# One large subproblem saves many outer iterations once the violation has been this many times its
# target, or has exceeded it for this many iterations,
FAR_VIOLATION_FACTOR, SLOW_ITERATIONS = 8, 4
FULL_SIZE = 384  # and a full working set may then have this many variables,
FULL_SIZE_ITERATIONS = 16  # or cost as much as the overhead of this many outer iterations,
FULL_SIZE_FREE_FACTOR = 1.5  # or have this many variables for each free one.
MAX_FULL_BLOCK_BYTES = 24 * 2**20  # limits the second rule to what the L3 cache holds

# A subproblem's tolerance is this fraction of the violation, times the fraction of the active
# variables outside the working set, whose later updates would undo a more exact solution.
INNER_TOL_FRACTION = 0.25
INNER_TARGET_MARGIN = 0.4  # likewise, the fraction by which it may be below the target
MIN_INNER_TOL_FRACTION = {np.float32: 1e-5, np.float64: 2e-14}  # the limit of each precision
MAX_STEPS_PER_VARIABLE = 15  # in one subproblem, after which shrinking gets another chance
MAX_SUBPROBLEM_SECONDS = 0.2  # bounds the latency of Ctrl-C
TOL_SAFETY_FACTOR = 0.9  # so that rounding errors seldom cost another iteration
MAX_FAILED_CHECKS = 3  # in float64, after which rounding is what prevents convergence

MIN_MOMENTUM_STEPS_PER_VARIABLE = 0.3  # fewer solve most well-conditioned problems
# With momentum, a full working set's subproblem is one epoch: a step for each variable, or as many
# steps as cost this many times the overhead of an outer iteration.
EPOCH_OVERHEAD_FACTOR = 4
FINAL_EPOCHS = 4  # before the iteration limit; they have no momentum, which can raise the objective

# Kernel columns are cached if one value, and the whole matrix, cost more than these.
CACHING_THRESHOLD_SECONDS, MATRIX_CACHING_THRESHOLD_SECONDS = 2e-9, 0.05


def run_smo(
    gram: Gram,
    problem: DualProblem,
    settings: Settings,
    start: Point | None,
    precision: Precision,
    max_iterations: Indices,
    prior_iterations: int | Indices = 0,
) -> Solution:
    """Run the decomposition method on the back end that suits `gram`."""
    state = create_state(gram, problem, settings, start, precision)
    return run_decomposition(state, settings, max_iterations, prior_iterations)


@singledispatch
def create_state(
    gram: Gram, problem: DualProblem, settings: Settings, start: Point | None, precision: Precision
) -> State:
    """Return the state at `start`. `widemargin.gpu` registers an overload for its Gram type."""
    if is_worth_caching(gram, int(problem.sizes.min())):
        gram = CachedGram(gram, problem.problem_rows.indices, precision, 0.9 * settings.cache_bytes)
    return LocalState(Iterate(gram, problem, start, precision, settings.thread_pool))


def is_worth_caching(gram: Gram, size: int) -> bool:
    """Whether a problem of `size` variables spends most of its time on costly kernel values."""
    seconds = gram.seconds_per_value
    return (
        seconds > CACHING_THRESHOLD_SECONDS and size**2 * seconds > MATRIX_CACHING_THRESHOLD_SECONDS
    )


def get_single_working_set_size(fold_count: int) -> int:
    """Return the problem size that is worth a full working set, however costly the kernel."""
    return FULL_SIZE * isqrt(fold_count)  # the folds share its kernel values


def run_decomposition(
    state: State, settings: Settings, max_iterations: Indices, prior_iterations: int | Indices
) -> Solution:
    """Iterate until each problem meets `settings.tol` in float64, or cannot.

    A problem that takes its `max_iterations` SMO steps has STALLED. `prior_iterations` count
    toward `settings.max_iter`.
    """
    problem = state.problem
    decomposition = _Decomposition(state, settings)
    iteration_counts = decomposition.iteration_counts
    limits = np.minimum(max_iterations, settings.max_iter - prior_iterations).astype(np.intp)
    targets = np.full(problem.problem_count, settings.tol)
    check_count = 0
    previous_total = -1

    def evaluate(scan: ViolationScan) -> tuple[Vector, Vector, Vector, Mask]:
        violations = scan.compute_violations(problem.constraint_count)
        tol, targets = problem.compute_tolerances(
            settings.tol, scan.equality_multipliers, violations
        )
        return violations, tol, targets, ~(violations <= tol)

    while True:
        scan = decomposition.solve_active_set(TOL_SAFETY_FACTOR * targets, limits)
        violations, tol, targets, unsolved = evaluate(scan)
        timed_out = settings.is_past_deadline()
        total = int(iteration_counts.sum())
        has_progressed = total > previous_total
        previous_total = total
        if has_progressed and not timed_out and (unsolved & (iteration_counts < limits)).any():
            continue  # a variable that was shrunk violates the tolerance
        if (verified := state.verify(scan, tol)) is scan:
            break
        scan = verified
        violations, tol, targets, unsolved = evaluate(scan)
        check_count += 1
        can_continue = (unsolved & (iteration_counts < limits)).any()
        if timed_out or check_count > MAX_FAILED_CHECKS or not can_continue:
            break

    total_counts = iteration_counts + prior_iterations
    statuses = np.zeros(problem.problem_count, np.intp)
    if np.count_nonzero(unsolved):
        statuses[unsolved] = TerminationStatus.STALLED
        statuses[unsolved & (iteration_counts < limits)] = TerminationStatus.ROUNDING
        statuses[unsolved & (total_counts >= settings.max_iter)] = TerminationStatus.MAX_ITER
        statuses[unsolved & timed_out] = TerminationStatus.MAX_TIME
    point = state.get_point()
    return Solution(point, scan.equality_multipliers, violations, total_counts, statuses, {})


class _Decomposition:
    """The outer iterations, which all problems of a batch take together."""

    def __init__(self, state: State, settings: Settings) -> None:
        self._state = state
        self._settings = settings
        self._constraint_count = state.problem.constraint_count
        self.iteration_counts = np.zeros(state.problem.problem_count, np.intp)  # SMO steps
        self._epoch_start = 0  # their sum at the end of the last epoch

        def get_size(value_count: float) -> int:
            """The working-set size at which the batch's blocks hold `value_count` values."""
            return isqrt(int(value_count / len(state.active_counts)))

        itemsize = state.precision().itemsize
        seconds_per_value = state.seconds_per_value / 2 + SECONDS_PER_WRITE  # blocks are symmetric
        # A block of this many values costs as much as the rest of an outer iteration.
        balanced_count = state.seconds_per_iteration / seconds_per_value
        full_count = min(FULL_SIZE_ITERATIONS * balanced_count, MAX_FULL_BLOCK_BYTES / itemsize)
        single_size = get_single_working_set_size(state.problem.fold_count)
        self._full_size = max(get_size(full_count), single_size)
        self._max_size = get_size(min(settings.cache_bytes / (2 * itemsize), MAX_WORKING_SET**2))
        self._size = MIN_WORKING_SET
        self._increase_size(get_size(balanced_count))

    def solve_active_set(self, targets: Vector, limits: Indices) -> ViolationScan:
        """Iterate until each problem's active variables meet its target, or it reaches its limit.

        Returns the scan of all variables, in which those that were shrunk may violate the target.
        """
        state, settings = self._state, self._settings
        is_far = False
        for iteration in count():
            scan = self._scan_violations()
            violations = scan.compute_violations(self._constraint_count)
            unsolved = (violations > targets) & (self.iteration_counts < limits)
            if not np.count_nonzero(unsolved) or settings.is_past_deadline():
                break
            if settings.report_progress:
                settings.report_progress(int(self.iteration_counts.sum()), float(violations.max()))
            is_large = state.active_counts.sum() > self._size
            if is_large and settings.shrinking and self._shrink(scan, unsolved):
                scan = self._scan_violations()
            # `violations` omits the transient increase that an extrapolation causes.
            if has_extrapolated := self._extrapolate(scan, unsolved, limits):
                scan = self._scan_violations()
            free_count = self._constraint_count * int(scan.free_counts.max())
            max_full_size = int(FULL_SIZE_FACTOR * self._size)
            is_far = is_far or bool(np.count_nonzero(violations > FAR_VIOLATION_FACTOR * targets))
            if is_far or iteration >= SLOW_ITERATIONS:
                far_size = max(self._full_size, int(FULL_SIZE_FREE_FACTOR * free_count))
                max_full_size = max(max_full_size, min(far_size, self._max_size))

            state.select_working_set(scan, unsolved, self._size, max_full_size)
            remaining = (limits - self.iteration_counts) * unsolved
            rule = self._build_stopping_rule(violations, targets, remaining, max_full_size)
            result = state.solve_subproblem(scan.equality_multipliers, rule)
            state.update_gradient(result)

            self.iteration_counts += result.iteration_counts
            if not np.count_nonzero(result.delta_beta) and not has_extrapolated:
                limits = self.iteration_counts  # the violation is below the working precision
            if is_large and free_count > self._size:
                self._increase_size(min(2 * self._size, MAX_DOUBLED_WORKING_SET))
        return state.reconstruct_gradient(scan)

    def _extrapolate(self, scan: ViolationScan, unsolved: Mask, limits: Indices) -> bool:
        """End an epoch once SMO has taken a step for each free variable."""
        state = self._state
        step_count = int(self.iteration_counts.sum())
        if step_count <= MIN_MOMENTUM_STEPS_PER_VARIABLE * len(state.variables.beta):
            return False
        free_count = scan.free_counts[unsolved.repeat(self._constraint_count)].sum()
        if step_count < self._epoch_start + free_count:
            return False
        self._epoch_start = step_count
        final_step_count = FINAL_EPOCHS * self._constraint_count * int(scan.free_counts.max())
        return state.extrapolate(
            scan, unsolved & (limits - self.iteration_counts > final_step_count)
        )

    def _increase_size(self, size: int) -> None:
        # Half of the maximum leaves capacity for a full working set.
        self._size = max(self._size, min(size, self._max_size // 2))

    def _scan_violations(self) -> ViolationScan:
        # A bucket has two candidates, so up to two thirds of a working set are new.
        return self._state.scan_violations(self._size // (3 * self._constraint_count) + 1)

    def _shrink(self, scan: ViolationScan, unsolved: Mask) -> bool:
        """Shrink the variables that are in no violating pair, and all of a solved problem's."""
        unsolved = unsolved.repeat(self._constraint_count)
        up_threshold = np.where(unsolved, np.minimum(scan.min_low, scan.max_up), np.inf)
        low_threshold = np.where(unsolved, np.maximum(scan.min_low, scan.max_up), -np.inf)
        return self._state.shrink(up_threshold, low_threshold)

    def _build_stopping_rule(
        self, violations: Vector, targets: Vector, remaining: Indices, max_full_size: int
    ) -> StoppingRule:
        state = self._state
        fold_count = state.problem.fold_count
        sizes = compute_sizes(state.working_set_offsets)
        outside_fraction = 1 - sizes / np.maximum(state.active_counts, 1)
        fraction = np.maximum(
            INNER_TOL_FRACTION * outside_fraction, MIN_INNER_TOL_FRACTION[state.precision]
        )
        target_fraction = TOL_SAFETY_FACTOR - INNER_TARGET_MARGIN * outside_fraction
        inner_tol = np.maximum(
            fraction * violations.reshape(fold_count, -1),
            target_fraction * targets.reshape(fold_count, -1),
        )
        step_seconds = (
            STEP_SECONDS_PER_VARIABLE * fold_count * len(state.working_set.indices) + 1e-9
        )
        max_steps = min(
            MAX_STEPS_PER_VARIABLE * max_full_size, MAX_SUBPROBLEM_SECONDS / step_seconds
        )
        if state.has_momentum and not np.count_nonzero(sizes * outside_fraction):
            overhead_steps = EPOCH_OVERHEAD_FACTOR * state.seconds_per_iteration / step_seconds
            max_steps = min(max_steps, max(float(sizes.max()), overhead_steps))
        return StoppingRule(inner_tol.ravel(), np.minimum(remaining, ceil(max_steps)))
