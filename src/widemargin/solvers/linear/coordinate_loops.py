"""Compiled sweeps of dual coordinate descent, with implicitly centered rows.

W holds X' beta for the rows as stored. With m their mean and S the sum of beta, a centered row's
score is (x - m)' (W - S m) = x' W - S c(x) - sum_i beta_i c(x_i), where the centering term is
c(x) = x' m - m' m / 2. So centering needs only two running sums, and sparse rows stay sparse.
"""

from math import inf

import numpy as np

from widemargin.data.feature_loops import Columns
from widemargin.data.matrix_products import add_row, prefetch_row, prefetch_weights, score_row
from widemargin.runtime.arrays import Floats, Indices, Mask, Matrix, Vector
from widemargin.runtime.jit import jit, jit_inline, jit_inline_no_refcount, jit_reassociate
from widemargin.runtime.simd import prefetch
from widemargin.solvers.linear.optimality import soft_threshold

# Columns of `row_terms`: c(x), and |x - m|^2.
CENTERING, SQUARED_NORM = range(2)
# Rows of `sums`, which has a column for each function. The first three are S, the sum of beta c(x),
# and the intercept for centered rows. The others accumulate over a sweep: the duality gap, the
# objective, the squares of step times curvature, and the number of steps.
BETA_SUM, CENTERING_SUM, INTERCEPT, GAP, OBJECTIVE, STEP_SQUARES, STEP_COUNT, SUM_COUNT = range(8)
# What a sweep updates: `row_terms`, W, `sums`, beta as [row, function], and the penalty on S.
SweepState = tuple[Matrix, Floats, Matrix, Floats, float]


@jit_reassociate
def prepare_rows(
    values: Vector,
    offsets: Indices,
    columns: Columns | None,
    mean: Vector,
    float32_values: Floats,
    row_terms: Matrix,
) -> None:
    """Write `float32_values` and `row_terms`."""
    mean_norm = 0.0
    for column in range(len(mean)):
        mean_norm += mean[column] ** 2
    for row in range(len(row_terms)):
        start = np.uintp(offsets[row])
        nnz = np.uintp(offsets[row + 1] - offsets[row])
        centering = squared_norm = 0.0
        for k in range(nnz):
            column = k if columns is None else columns[start + k]
            centering += values[start + k] * mean[column]
            squared_norm += values[start + k] ** 2
        for k in range(nnz):  # a separate loop, as `jit_reassociate` requires
            float32_values[start + k] = values[start + k]
        centering -= mean_norm / 2
        row_terms[row, CENTERING] = centering
        row_terms[row, SQUARED_NORM] = max(squared_norm - 2 * centering, 0.0)


@jit
def generate_permutations(rows: Indices, permutation_count: int, seed: int) -> Indices:
    """Concatenate Fisher-Yates shuffles of `rows`. NumPy's would dominate a short sweep."""
    bits = np.uint64(seed)
    half_bits = np.uint64(32)
    order = np.empty(permutation_count * len(rows), np.intp)
    for start in range(0, len(order), max(len(rows), 1)):
        for i in range(len(rows)):
            bits = bits * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)  # MMIX
            other = start + np.intp(((bits >> half_bits) * np.uint64(i + 1)) >> half_bits)
            order[start + i] = order[other]
            order[other] = rows[i]
    return order


@jit_inline
def _compute_score_offset(sums: Matrix, function: int, centering: float, penalty: float) -> float:
    """Return what centering, the intercept and the equality penalty add to x' W."""
    offset = sums[INTERCEPT, function] - sums[CENTERING_SUM, function]
    return offset + sums[BETA_SUM, function] * (penalty - centering)


@jit_inline
def _record_step(
    sums: Matrix, function: int, step: float, centering: float, curvature: float
) -> None:
    sums[BETA_SUM, function] += step
    sums[CENTERING_SUM, function] += step * centering
    sums[STEP_SQUARES, function] += (step * curvature) ** 2
    sums[STEP_COUNT, function] += 1


@jit_inline_no_refcount
def _finish_row(position: int, keep: bool, is_active: Mask, sums: Matrix, penalty: float) -> None:
    """Record whether shrinking keeps the row. After a sweep's last row, update the intercepts."""
    index = np.uint32(position) % np.uint32(len(is_active))
    is_active[index] = keep
    if index == len(is_active) - 1:
        for function in range(sums.shape[1]):
            sums[INTERCEPT, function] += penalty * sums[BETA_SUM, function]


@jit_inline_no_refcount
def _prefetch_next_rows(
    values: Floats,
    offsets: Indices,
    columns: Columns | None,
    order: Indices,
    position: int,
    row_terms: Matrix,
    W: Floats,
    beta: Floats,
) -> int:
    """Prefetch for the next rows, which halves a sweep's time. Return the row after next."""
    last = len(order) - 1
    upcoming = order[min(position + 2, last)]
    prefetch(offsets, order[min(position + 5, last)])
    prefetch_row(values, offsets, columns, upcoming)
    prefetch(beta, upcoming * beta.shape[1])
    prefetch(row_terms, upcoming * row_terms.shape[1])
    prefetch_weights(offsets, columns, order[min(position + 1, last)], W)
    return upcoming


@jit
def sweep_boxes(
    values: Vector,
    offsets: Indices,
    columns: Columns | None,
    order: Indices,
    is_active: Mask,
    shrinking_threshold: float,
    state: SweepState,
    boxes: Floats,
    diagonal: Vector,
    epsilon: float,
) -> None:
    """Minimize over each variable in `order`. `boxes[row]` is [linear term, lower, upper]."""
    row_terms, W, sums, beta, penalty = state
    scores, steps = np.zeros(W.size // len(W), W.dtype), np.zeros(W.size // len(W), W.dtype)
    for position in range(len(order)):
        row = order[position]
        upcoming = _prefetch_next_rows(
            values, offsets, columns, order, position, row_terms, W, beta
        )
        score_row(values, offsets, columns, row, W, scores)
        for field in range(3):
            prefetch(boxes, (3 * upcoming + field) * beta.shape[1])
        centering = row_terms[row, CENTERING]
        shift = diagonal[row]
        curvature = max(row_terms[row, SQUARED_NORM] + penalty + shift, 1e-30)
        inverse_curvature, inverse_shift = 1 / curvature, 1 / shift
        may_move = has_moved = False
        for k in range(beta.shape[1]):
            target, lower, upper = boxes[row, 0, k], boxes[row, 1, k], boxes[row, 2, k]
            score = scores[k] + _compute_score_offset(sums, k, centering, penalty)
            residual = target - score
            old = beta[row, k]
            steps[k] = 0
            slack = min(
                epsilon - residual if upper > 0 else inf, epsilon + residual if lower < 0 else inf
            )
            if old == 0 and slack >= 0:
                may_move |= slack < shrinking_threshold
                continue
            excess = soft_threshold(residual, epsilon)
            maximizer = min(max(excess * inverse_shift, lower), upper) if excess != 0 else 0.0
            loss = maximizer * (excess - shift * maximizer / 2)
            sums[GAP, k] += loss - old * (residual - shift * old / 2) + epsilon * abs(old)
            sums[OBJECTIVE, k] += loss + old * score / 2
            unclipped = soft_threshold(old * (curvature - shift) + residual, epsilon)
            unclipped *= inverse_curvature
            beta[row, k] = min(max(unclipped, lower), upper)
            may_move |= abs(unclipped - beta[row, k]) * curvature <= shrinking_threshold
            if beta[row, k] != old:
                steps[k] = beta[row, k] - old
                has_moved = True
                _record_step(sums, k, steps[k], centering, curvature)
        _finish_row(position, may_move or has_moved, is_active, sums, penalty)
        if has_moved:
            add_row(values, offsets, columns, row, steps, W)


@jit_inline
def find_simplex_threshold(values: Vector, total: float) -> float:
    """Return the t for which max(values - t, 0) sums to `total`, by Michelot's algorithm."""
    threshold = -inf
    previous_count = len(values) + 1
    for value in values:
        threshold = max(threshold, value - total)
    while True:
        support_sum, support_count = 0.0, 0
        for value in values:
            if value > threshold:
                support_sum += value
                support_count += 1
        if support_count >= previous_count or support_count == 0:
            return threshold
        threshold = (support_sum - total) / support_count
        previous_count = support_count
        if support_count == 1:
            return threshold


@jit
def sweep_simplices(
    values: Vector,
    offsets: Indices,
    columns: Columns | None,
    order: Indices,
    is_active: Mask,
    shrinking_threshold: float,
    state: SweepState,
    labels: Indices,
    costs: Vector,
) -> None:
    """Minimize Crammer and Singer's dual over each row in `order`, by a simplex projection."""
    row_terms, W, sums, beta, penalty = state
    scores, steps = np.zeros(W.shape[1], W.dtype), np.zeros(W.shape[1], W.dtype)
    point = np.empty(beta.shape[1])  # the input of the projection, and then the new beta
    for position in range(len(order)):
        row = order[position]
        _prefetch_next_rows(values, offsets, columns, order, position, row_terms, W, beta)
        score_row(values, offsets, columns, row, W, scores)
        centering = row_terms[row, CENTERING]
        label, cost = labels[row], costs[row]
        curvature = max(row_terms[row, SQUARED_NORM] + penalty, 1e-30)
        max_margin = -inf
        dual_term = norm_term = 0.0
        for k in range(len(point)):
            score = scores[k] + _compute_score_offset(sums, k, centering, penalty)
            margin = score + (k != label)
            point[k] = margin - curvature * beta[row, k]
            max_margin = max(max_margin, margin)
            dual_term -= beta[row, k] * margin
            norm_term += beta[row, k] * score
        loss = cost * (max_margin - point[label] - curvature * beta[row, label])
        sums[GAP, 0] += loss - dual_term
        sums[OBJECTIVE, 0] += loss + norm_term / 2
        point[label] += curvature * cost
        threshold = find_simplex_threshold(point, curvature * cost)
        candidate_count = 0
        label_beta = 0.0
        for k in range(len(point)):
            candidate_count += point[k] > threshold - shrinking_threshold
            point[k] = np.float32(min(threshold - point[k], 0.0) / curvature)
            label_beta -= point[k] if k != label else 0.0
        point[label] = label_beta
        has_moved = False
        for k in range(len(point)):
            steps[k] = np.float32(point[k]) - beta[row, k]
            if steps[k] != 0:
                beta[row, k] = point[k]
                has_moved = True
                _record_step(sums, k, steps[k], centering, curvature)
        _finish_row(position, candidate_count > 1 or has_moved, is_active, sums, penalty)
        if has_moved:
            add_row(values, offsets, columns, row, steps, W)
