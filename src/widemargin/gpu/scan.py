"""The violation scan and the shrinking test of `solvers.smo.working_set`, on tensors."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from widemargin.gpu.tensors import download, launch, upload
from widemargin.runtime.arrays import Vector
from widemargin.solvers.smo.working_set import Variables, ViolationScan

# Variables and buckets in one program's step. Four adjacent float64 fill a memory sector. The
# interpreter's time goes with the number of programs and steps, whatever their size.
SCAN_TILE = (8, 512) if triton.knobs.runtime.interpret else (256, 4)
MARK_TILE = 1024
MAX_MARK_PROGRAMS = 1024


def scan_violations(variables: Variables, bucket_count: int = 1024) -> ViolationScan:
    """`variables` holds tensors, `epsilon` included. Only the candidates return to the host."""
    segment_count = len(variables.offsets) - 1
    out = torch.empty(
        (3, segment_count, 2, bucket_count), dtype=torch.float64, device=variables.beta.device
    )
    grid = segment_count, triton.cdiv(bucket_count, SCAN_TILE[1])
    launch(find_candidates, grid, out, *variables, bucket_count, *SCAN_TILE)
    ((gradients, indices, free_counts),) = download(out)
    free_counts = free_counts[:, 0].sum(axis=1).astype(np.intp)
    return ViolationScan.from_candidates(gradients, indices.astype(np.intp), free_counts)


def find_active_variables(
    variables: Variables, up_threshold: Vector, low_threshold: Vector
) -> Tensor:
    """Return a mask of the variables that shrinking keeps."""
    mask = torch.empty_like(variables.beta, dtype=torch.int8)
    segment_count = len(up_threshold)
    program_count = triton.cdiv(min(len(mask) // MARK_TILE + 1, MAX_MARK_PROGRAMS), segment_count)
    thresholds = upload(mask.device, up_threshold, low_threshold)
    launch(
        mark_active_variables,
        (segment_count, program_count),
        mask,
        *variables,
        *thresholds,
        MARK_TILE,
    )
    return mask


@triton.jit
def _load_gradients(
    lower_bound: tl.tensor,
    upper_bound: tl.tensor,
    beta: tl.tensor,
    negative_gradient: tl.tensor,
    epsilon: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:
    """Return the negative gradient in I_up (else -inf) and in I_low (else inf)."""
    values = tl.load(beta + indices, mask, 0.0)
    gradient = tl.load(negative_gradient + indices, mask, 0.0)
    offset = tl.load(epsilon)
    up = gradient + tl.where(values < 0, offset, -offset)
    low = gradient + tl.where(values > 0, -offset, offset)
    up = tl.where(values < tl.load(upper_bound + indices, mask, 0.0), up, -float("inf"))
    low = tl.where(values > tl.load(lower_bound + indices, mask, 0.0), low, float("inf"))
    return up, low


@triton.jit(
    do_not_specialize=["bucket_count"],
    do_not_specialize_on_alignment=["upper_bound", "beta", "negative_gradient"],
)
def find_candidates(
    out: tl.tensor,
    offsets: tl.tensor,
    lower_bound: tl.tensor,
    upper_bound: tl.tensor,
    beta: tl.tensor,
    negative_gradient: tl.tensor,
    epsilon: tl.tensor,
    bucket_count: tl.tensor,
    TILE_DEPTH: tl.constexpr,
    TILE_BUCKETS: tl.constexpr,
) -> None:
    """`out[:, segment, UP or LOW, bucket]` is the extreme gradient, its index and a free count."""
    segment = tl.program_id(0)
    buckets = tl.program_id(1) * TILE_BUCKETS + tl.arange(0, TILE_BUCKETS)
    is_bucket = buckets < bucket_count
    stop = tl.load(offsets + segment + 1)
    max_up = tl.full((TILE_DEPTH, TILE_BUCKETS), -float("inf"), tl.float64)
    min_low = tl.full((TILE_DEPTH, TILE_BUCKETS), float("inf"), tl.float64)
    up_index = tl.zeros((TILE_DEPTH, TILE_BUCKETS), tl.int64)
    low_index = tl.zeros((TILE_DEPTH, TILE_BUCKETS), tl.int64)
    free_count = tl.zeros((TILE_DEPTH, TILE_BUCKETS), tl.int32)
    for start in range(tl.load(offsets + segment), stop, TILE_DEPTH * bucket_count):
        indices = start + tl.arange(0, TILE_DEPTH)[:, None] * bucket_count + buckets[None, :]
        mask = (indices < stop) & is_bucket[None, :]
        up, low = _load_gradients(
            lower_bound, upper_bound, beta, negative_gradient, epsilon, indices, mask
        )
        free_count += (up == low).to(tl.int32)
        up_index = tl.where(up > max_up, indices, up_index)
        low_index = tl.where(low < min_low, indices, low_index)
        max_up = tl.maximum(up, max_up)
        min_low = tl.minimum(low, min_low)
    bucket_up = tl.max(max_up, 0)
    bucket_low = tl.min(min_low, 0)
    bucket_up_index = tl.min(tl.where(max_up == bucket_up[None, :], up_index, stop), 0)
    bucket_low_index = tl.min(tl.where(min_low == bucket_low[None, :], low_index, stop), 0)
    out += segment * 2 * bucket_count + buckets
    section = tl.num_programs(0) * 2 * bucket_count
    tl.store(out, bucket_up, is_bucket)
    tl.store(out + bucket_count, bucket_low, is_bucket)
    tl.store(out + section, bucket_up_index.to(tl.float64), is_bucket)
    tl.store(out + section + bucket_count, bucket_low_index.to(tl.float64), is_bucket)
    tl.store(out + 2 * section, tl.sum(free_count, 0).to(tl.float64), is_bucket)


@triton.jit(do_not_specialize_on_alignment=["upper_bound", "beta", "negative_gradient"])
def mark_active_variables(
    out: tl.tensor,
    offsets: tl.tensor,
    lower_bound: tl.tensor,
    upper_bound: tl.tensor,
    beta: tl.tensor,
    negative_gradient: tl.tensor,
    epsilon: tl.tensor,
    up_threshold: tl.tensor,
    low_threshold: tl.tensor,
    TILE_SIZE: tl.constexpr,
) -> None:
    """The grid is (segments, programs that take the segment's tiles in turn)."""
    segment = tl.program_id(0)
    first = tl.load(offsets + segment) + tl.program_id(1) * TILE_SIZE
    stop = tl.load(offsets + segment + 1)
    for start in range(first, stop, tl.num_programs(1) * TILE_SIZE):
        indices = start + tl.arange(0, TILE_SIZE)
        up, low = _load_gradients(
            lower_bound, upper_bound, beta, negative_gradient, epsilon, indices, indices < stop
        )
        keeps_up = (up >= tl.load(up_threshold + segment)) & (up > -float("inf"))
        keeps_low = (low <= tl.load(low_threshold + segment)) & (low < float("inf"))
        tl.store(out + indices, (keeps_up | keeps_low).to(tl.int8), indices < stop)
