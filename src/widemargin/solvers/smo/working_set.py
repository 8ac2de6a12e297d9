"""The scan for KKT violations, and the selection of the active set and the working set."""

from math import inf
from typing import NamedTuple, Self

import numpy as np

from widemargin.gram.base import RaggedIndices
from widemargin.runtime.arrays import Indices, Mask, Matrix, Vector
from widemargin.runtime.jit import jit_inline, jit_no_refcount

UP, LOW = 0, 1  # the second axis of a scan's candidates: I_up and I_low


class Variables(NamedTuple):
    """All or some of a batch's variables, in the layout of `DualProblem`."""

    offsets: Indices
    lower_bound: Vector
    upper_bound: Vector
    beta: Vector
    negative_gradient: Vector
    epsilon: float


class ViolationScan(NamedTuple):
    """Each segment's maximal violating pair, and its candidates for the working set.

    Variable k of a segment belongs to bucket `k % bucket_count`, and each bucket's candidates are
    its extremes in I_up and I_low. One pass thus finds most of the few hundred largest violators,
    and always the largest.
    """

    max_up: Vector  # m(alpha): the maximum negative gradient over I_up
    min_low: Vector  # M(alpha): the minimum over I_low
    equality_multipliers: Vector  # the midpoint of the two
    free_counts: Indices
    candidate_gradients: Matrix  # [segment, UP or LOW, bucket]
    candidate_indices: Indices

    @classmethod
    def from_candidates(cls, gradients: Matrix, indices: Indices, free_counts: Indices) -> Self:
        """Reduce each bucket's candidates to its segment's maximal violating pair."""
        extremes = np.empty((3, len(free_counts)))
        _reduce_candidates(gradients, extremes)
        return cls(extremes[0], extremes[1], extremes[2], free_counts, gradients, indices)

    def compute_violations(self, constraint_count: int) -> Vector:
        """Return each problem's KKT violation."""
        gaps = self.max_up - self.min_low
        return gaps if constraint_count == 1 else np.maximum(gaps[::2], gaps[1::2])


@jit_inline
def get_up_offset(beta: float, upper_bound: float, epsilon: float) -> float:
    """Return the term that `epsilon |beta|` adds to the negative gradient of an increasing
    variable, or -inf if the variable is not in I_up."""
    return (epsilon if beta < 0 else -epsilon) if beta < upper_bound else -inf


@jit_inline
def get_low_offset(beta: float, lower_bound: float, epsilon: float) -> float:
    """As `get_up_offset`, for a decreasing variable, and inf if it is not in I_low."""
    return (-epsilon if beta > 0 else epsilon) if beta > lower_bound else inf


def scan_violations(variables: Variables, bucket_count: int = 64) -> ViolationScan:
    """Scan all of `variables` in one pass."""
    shape = len(variables.offsets) - 1, 2, bucket_count
    outputs = np.empty(shape), np.empty(shape, np.intp), np.empty(shape[0], np.intp)
    _find_candidates(*variables, *outputs)
    return ViolationScan.from_candidates(*outputs)


@jit_no_refcount
def _find_candidates(
    offsets: Indices,
    lower_bound: Vector,
    upper_bound: Vector,
    beta: Vector,
    negative_gradient: Vector,
    epsilon: float,
    gradients: Matrix,
    indices: Indices,
    free_counts: Indices,
) -> None:
    bucket_count = gradients.shape[2]
    for segment in range(len(free_counts)):
        for bucket in range(bucket_count):
            gradients[segment, UP, bucket] = -inf
            gradients[segment, LOW, bucket] = inf
        free_count = 0
        for start in range(offsets[segment], offsets[segment + 1], bucket_count):
            for bucket in range(min(bucket_count, offsets[segment + 1] - start)):
                t = np.uintp(start + bucket)
                up = negative_gradient[t] + get_up_offset(beta[t], upper_bound[t], epsilon)
                low = negative_gradient[t] + get_low_offset(beta[t], lower_bound[t], epsilon)
                free_count += up == low
                if up > gradients[segment, UP, bucket]:
                    gradients[segment, UP, bucket] = up
                    indices[segment, UP, bucket] = start + bucket
                if low < gradients[segment, LOW, bucket]:
                    gradients[segment, LOW, bucket] = low
                    indices[segment, LOW, bucket] = start + bucket
        free_counts[segment] = free_count


@jit_no_refcount
def _reduce_candidates(gradients: Matrix, extremes: Matrix) -> None:
    for segment in range(len(gradients)):
        max_up, min_low = -inf, inf
        for bucket in range(gradients.shape[2]):
            max_up = max(max_up, gradients[segment, UP, bucket])
            min_low = min(min_low, gradients[segment, LOW, bucket])
        extremes[0, segment], extremes[1, segment] = max_up, min_low
        if max_up == -inf or min_low == inf:  # the whole segment is at one bound
            max_up = min_low = max_up if max_up > -inf else min_low if min_low < inf else 0.0
        extremes[2, segment] = (max_up + min_low) / 2


def find_active_variables(
    variables: Variables, up_threshold: Vector, low_threshold: Vector
) -> Mask:
    """Return a mask of the variables that shrinking keeps: those in I_up whose negative gradient
    is >= their segment's `up_threshold`, and those in I_low where it is <= `low_threshold`."""
    mask = np.empty(len(variables.beta), np.bool_)
    _mark_active_variables(*variables, up_threshold, low_threshold, mask)
    return mask


@jit_no_refcount
def _mark_active_variables(
    offsets: Indices,
    lower_bound: Vector,
    upper_bound: Vector,
    beta: Vector,
    negative_gradient: Vector,
    epsilon: float,
    up_threshold: Vector,
    low_threshold: Vector,
    mask: Mask,
) -> None:
    for segment in range(len(up_threshold)):
        min_up, max_low = up_threshold[segment], low_threshold[segment]
        for t in range(np.uintp(offsets[segment]), np.uintp(offsets[segment + 1])):
            up = negative_gradient[t] + get_up_offset(beta[t], upper_bound[t], epsilon)
            low = negative_gradient[t] + get_low_offset(beta[t], lower_bound[t], epsilon)
            mask[t] = (up >= min_up) & (up > -inf) | (low <= max_low) & (low < inf)


def select_working_set(
    offsets: Indices,
    scan: ViolationScan,
    unsolved: Mask,
    size: int,
    max_full_size: int,
    retained: RaggedIndices,
) -> RaggedIndices:
    """Return the next working set, as indices into the first fold, grouped by segment.

    Each problem that is `unsolved` in any fold contributes up to `size` variables: the scan's
    violating candidates, and then those `retained` from the previous working set, newest first.
    A problem with at most `max_full_size` variables contributes all of them.
    """
    offsets = offsets[: len(retained.offsets)]
    if (variable_count := offsets[-1]) <= max_full_size:
        return RaggedIndices(np.arange(variable_count), offsets)
    capacity = min(variable_count, len(unsolved) * max(size, max_full_size))
    out = RaggedIndices(np.empty(capacity, np.intp), np.zeros(len(offsets), np.intp))
    selected = np.zeros(variable_count, np.bool_)
    _select_variables(offsets, scan, unsolved, size, max_full_size, retained, selected, out)
    return RaggedIndices(out.indices[: out.offsets[-1]], out.offsets)


@jit_no_refcount
def _select_variables(
    offsets: Indices,
    scan: ViolationScan,
    unsolved: Mask,
    size: int,
    max_full_size: int,
    retained: RaggedIndices,
    selected: Mask,
    out: RaggedIndices,
) -> None:
    max_up, min_low, multipliers, _, gradients, candidate_indices = scan
    constraint_count = len(max_up) // len(unsolved)
    segment_count = len(offsets) - 1  # in one fold
    count = 0
    for segment in range(segment_count):
        is_unsolved = False
        for s in range(segment, len(max_up), segment_count):
            is_unsolved |= unsolved[s // constraint_count]
        first = segment - segment % constraint_count
        if is_unsolved and offsets[first + constraint_count] - offsets[first] <= max_full_size:
            for t in range(offsets[segment], offsets[segment + 1]):
                out.indices[count] = t
                count += 1
        elif is_unsolved:
            max_count = count + size // constraint_count
            for slot in range(2 * gradients.shape[2]):
                # Of the folds' candidates in a bucket, take the farthest from its multiplier.
                bucket, side = divmod(slot, 2)
                max_distance, t = -inf, -1
                for s in range(segment, len(max_up), segment_count):
                    gradient = gradients[s, side, bucket]
                    violates = gradient < max_up[s] if side == LOW else gradient > min_low[s]
                    distance = (gradient - multipliers[s]) * (-1 if side == LOW else 1)
                    if unsolved[s // constraint_count] and violates and distance > max_distance:
                        max_distance = distance
                        t = candidate_indices[s, side, bucket] % len(selected)
                if t >= 0 and count < max_count and not selected[t]:
                    out.indices[count] = t
                    selected[t] = True
                    count += 1
            for k in range(retained.offsets[segment], retained.offsets[segment + 1]):
                if count < max_count and not selected[retained.indices[k]]:
                    out.indices[count] = retained.indices[k]
                    count += 1
        out.offsets[segment + 1] = count
