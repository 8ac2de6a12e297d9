"""SMO on a working set, with the second-order selection of Fan, Chen and Lin (2005).

With g the negative gradient, each step increases the variable i that maximises g_i over I_up, and
decreases by the same amount the j in I_low that maximises (g_i - g_j)^2 / (K_ii + K_jj - 2 K_ij).

Steps between similar rows partly undo each other, so they are over-relaxed: they go past the
pair's minimum. Any step shorter than twice the exact one still lowers the objective.

The searches load a cache line at a time, since one register would wait on its running maximum.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from widemargin.gram.base import PADDING, RaggedIndices
from widemargin.runtime.arrays import Floats, Indices, Mask, Vector, allocate_aligned
from widemargin.runtime.jit import jit_inline, jit_no_refcount
from widemargin.runtime.parallel import ThreadPool
from widemargin.runtime.simd import (
    CACHE_LINE_BYTES,
    broadcast,
    get_itemsize,
    load_line,
    maximum,
    reduce_max,
    select_if_greater,
    store,
)
from widemargin.solvers.smo.working_set import Variables, get_low_offset, get_up_offset

# The rows of a thread's scratch array. Each offset has a row for each equality constraint.
GRADIENT, DIAGONAL, INDEX, UP_OFFSET, LOW_OFFSET, SCRATCH_ROWS = 0, 1, 2, 3, 5, 7
RELAXATION = 0.5  # of a step between equal rows; it saves 10% to 25% of the steps
STEP_SECONDS_PER_VARIABLE = 0.3e-9


class StoppingRule(NamedTuple):
    """When SMO stops, for each problem of a batch."""

    inner_tol: Vector
    max_iterations: Indices


class SubproblemResult(NamedTuple):
    """The update that SMO made to a working set."""

    delta_beta: Vector  # for each variable of the working set, in each fold
    iteration_counts: Indices  # for each problem
    gradient_delta: Vector  # `K @ delta_beta` on the working set, or empty if not requested
    # For each variable of the working set, whether the next one should hold it too: in some fold it
    # is free or has not moved. Without the free ones, each subproblem would undo the last. The
    # unmoved ones pair with the next violators, which are often nearby rows of the opposite sign.
    # A batch of several problems omits them, since its blocks cost more than its iterations.
    is_retained: Mask


def solve_subproblems(
    block: Floats,
    variables: Variables,
    working_set: RaggedIndices,
    equality_multipliers: Vector,
    rule: StoppingRule,
    thread_pool: ThreadPool,
    with_gradient_delta: bool = False,
) -> SubproblemResult:
    """Run SMO on each problem's working set, and update `variables.beta` in place.

    `block` holds the working sets' kernel matrices, stacked as `Gram.compute_block` writes them.
    """
    fold_count = len(equality_multipliers) // (len(working_set.offsets) - 1)
    problem_count = len(rule.inner_tol)
    size = fold_count * len(working_set.indices)
    result = SubproblemResult(
        np.zeros(size),
        np.zeros(problem_count, np.intp),
        np.zeros(size * with_gradient_delta),
        np.zeros(len(working_set.indices), np.bool_),
    )
    machine_epsilon = float(np.finfo(block.dtype).eps)
    inputs = block, machine_epsilon, variables, working_set, equality_multipliers, rule

    def solve_chunk(chunk_index: int, chunk_count: int) -> None:
        scratch = allocate_aligned(SCRATCH_ROWS * block.shape[1], block.dtype.type)
        _run_smo(*inputs, chunk_index, chunk_count, scratch.reshape(SCRATCH_ROWS, -1), result)

    seconds = fold_count * block.size * STEP_SECONDS_PER_VARIABLE
    thread_pool.run_chunks(solve_chunk, seconds if problem_count > 1 else 0)
    return result


@jit_no_refcount
def _run_smo(
    block: Floats,
    machine_epsilon: float,
    variables: Variables,
    working_set: RaggedIndices,
    equality_multipliers: Vector,
    rule: StoppingRule,
    chunk_index: int,
    chunk_count: int,
    scratch: Floats,
    result: SubproblemResult,
) -> None:
    """`i`, `j` and `t` index one problem's working set, `k` the batch's, and `v` the variables."""
    offsets, lower_bound, upper_bound, beta, negative_gradient, epsilon = variables
    inner_tol, max_iterations = rule
    constraint_count = len(equality_multipliers) // len(inner_tol)
    segment_count = len(working_set.offsets) - 1  # in one fold
    for problem in range(chunk_index, len(inner_tol), chunk_count):
        if max_iterations[problem] <= 0:
            continue
        fold, segment = divmod(problem * constraint_count, segment_count)
        start = working_set.offsets[segment]
        size = working_set.offsets[segment + constraint_count] - start
        fold_offset = offsets[fold * segment_count]
        result_offset = fold * len(working_set.indices) + start

        for t in range(-(-size // PADDING) * PADDING):
            scratch[GRADIENT, t] = scratch[DIAGONAL, t] = 0
            scratch[INDEX, t] = t
            for constraint in range(constraint_count):
                scratch[UP_OFFSET + constraint, t] = -inf
                scratch[LOW_OFFSET + constraint, t] = inf
        for constraint in range(constraint_count):
            # Relative to the multiplier, the gradient keeps its precision in float32.
            multiplier = equality_multipliers[problem * constraint_count + constraint]
            stop = working_set.offsets[segment + constraint + 1]
            for k in range(working_set.offsets[segment + constraint], stop):
                v, t = fold_offset + working_set.indices[k], k - start
                scratch[GRADIENT, t] = negative_gradient[v] - multiplier
                scratch[DIAGONAL, t] = block[k, t]
                scratch[UP_OFFSET + constraint, t] = get_up_offset(beta[v], upper_bound[v], epsilon)
                scratch[LOW_OFFSET + constraint, t] = get_low_offset(
                    beta[v], lower_bound[v], epsilon
                )
                result.delta_beta[result_offset + t] = beta[v]

        i = j = constraint = converged_count = iteration_count = 0
        step = 0.0
        relaxation = RELAXATION * (size > PADDING)  # exact steps solve a tiny problem exactly
        while size and iteration_count < max_iterations[problem]:
            constraint = constraint_count - 1 - constraint  # two constraints alternate
            up_row, low_row = UP_OFFSET + constraint, LOW_OFFSET + constraint
            i = _select_first_index(block, start + i, start + j, step, size, up_row, scratch)
            max_up = scratch[GRADIENT, i] + scratch[up_row, i]
            min_curvature = machine_epsilon * abs(scratch[DIAGONAL, i]) + 1e-30
            j, violation = _select_second_index(
                block, start, i, max_up, min_curvature, size, low_row, scratch
            )
            slope = float(max_up - (scratch[GRADIENT, j] + scratch[low_row, j]))
            # If every gain underflowed, j is arbitrary and its slope need not be positive.
            if not (violation > inner_tol[problem] and slope > 0):
                step = 0.0
                converged_count += 1
                if converged_count == constraint_count:
                    break
                continue
            diagonal_sum = float(scratch[DIAGONAL, i]) + scratch[DIAGONAL, j]
            curvature = max(diagonal_sum - 2.0 * block[start + i, j], min_curvature)
            similarity = 1 - curvature / max(diagonal_sum, curvature)
            v_i = fold_offset + working_set.indices[start + i]
            v_j = fold_offset + working_set.indices[start + j]
            # The slope of epsilon |beta| changes at zero, so a step stops there as at a bound.
            upper, lower = upper_bound[v_i], lower_bound[v_j]
            upper = min(upper, 0.0) if epsilon > 0 and beta[v_i] < 0 else upper
            lower = max(lower, 0.0) if epsilon > 0 and beta[v_j] > 0 else lower
            max_step = min(upper - beta[v_i], beta[v_j] - lower)
            step = min((1 + relaxation * similarity) * slope / curvature, max_step)
            beta[v_i] = _add_step(beta[v_i], step, upper)
            beta[v_j] = -_add_step(-beta[v_j], step, -lower)
            for v, t in ((v_i, i), (v_j, j)):
                scratch[up_row, t] = get_up_offset(beta[v], upper_bound[v], epsilon)
                scratch[low_row, t] = get_low_offset(beta[v], lower_bound[v], epsilon)
            iteration_count += 1
            converged_count = 0

        result.iteration_counts[problem] = iteration_count
        for k in range(start, start + size):
            v = fold_offset + working_set.indices[k]
            delta = beta[v] - result.delta_beta[result_offset + k - start]
            result.delta_beta[result_offset + k - start] = delta
            is_free = (lower_bound[v] < beta[v]) & (beta[v] < upper_bound[v]) & (beta[v] != 0)
            is_unmoved = (delta == 0) & (lower_bound[v] < upper_bound[v])
            if is_free | is_unmoved & (segment_count == constraint_count):
                result.is_retained[k] = True
            for t in range(size if delta != 0 and len(result.gradient_delta) else 0):
                result.gradient_delta[np.uintp(result_offset + t)] += delta * block[np.uintp(k), t]


@jit_inline
def _add_step(beta: float, step: float, bound: float) -> float:
    """Round to `bound`, since a variable a rounding error short of it would count as free."""
    return bound if (bound - beta) - step <= 1e-14 * step else beta + step


@jit_inline
def _select_first_index(
    block: Floats, row_i: int, row_j: int, step: float, size: int, up_row: int, scratch: Floats
) -> int:
    """Apply the previous step to the negative gradient, and return its argmax over I_up."""
    stride = block.shape[1]
    best = broadcast(load_line(scratch, 0), -inf)
    best_index = broadcast(best, 0)
    for t in range(0, size, CACHE_LINE_BYTES // get_itemsize(block)):
        difference = load_line(block, row_i * stride + t) - load_line(block, row_j * stride + t)
        gradient = load_line(scratch, GRADIENT * stride + t) - step * difference
        store(scratch, GRADIENT * stride + t, gradient)
        up = gradient + load_line(scratch, up_row * stride + t)
        best_index = select_if_greater(up, best, load_line(scratch, INDEX * stride + t), best_index)
        best = maximum(up, best)
    return int(reduce_max(select_if_greater(reduce_max(best), best, 0, best_index)))


@jit_inline
def _select_second_index(
    block: Floats,
    start: int,
    i: int,
    max_up: float,
    min_curvature: float,
    size: int,
    low_row: int,
    scratch: Floats,
) -> tuple[int, float]:
    """Return the j in I_low whose step with `i` gains the most, and the KKT violation."""
    stride = block.shape[1]
    k_ii = scratch[DIAGONAL, i]
    best = best_index = violation = broadcast(load_line(scratch, 0), 0)
    for t in range(0, size, CACHE_LINE_BYTES // get_itemsize(block)):
        low = load_line(scratch, GRADIENT * stride + t) + load_line(scratch, low_row * stride + t)
        slope = maximum(max_up - low, 0)
        k_it = load_line(block, (start + i) * stride + t)
        curvature = maximum(
            k_ii + load_line(scratch, DIAGONAL * stride + t) - 2 * k_it, min_curvature
        )
        gain = slope * slope / curvature
        best_index = select_if_greater(
            gain, best, load_line(scratch, INDEX * stride + t), best_index
        )
        best = maximum(gain, best)
        violation = maximum(slope, violation)
    j = int(reduce_max(select_if_greater(reduce_max(best), best, 0, best_index)))
    return j, reduce_max(violation)
