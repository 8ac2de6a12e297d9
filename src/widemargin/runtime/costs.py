"""The cost model, and the rule that splits a job of a given cost into chunks for threads.

Costs are estimates for one core. They select algorithms and chunk sizes, and change no optimum.
"""

from math import ceil, log2, sqrt

SECONDS_PER_VALUE = 0.4e-9  # one stored value of X in a matrix-vector product
SECONDS_PER_SCATTER = 0.8e-9  # one addition at a random address
SECONDS_PER_FLOP = 0.025e-9  # one float64 operation in a level-3 BLAS or LAPACK routine
SECONDS_PER_READ = 0.3e-9  # one value loaded from a stored Gram matrix
SECONDS_PER_WRITE = 0.2e-9  # one value stored in a block that exceeds the L2 cache
SECONDS_PER_INDEXED_VALUE = 2e-9  # one kernel value from an inverted index
SECONDS_PER_TILE_CALL = 40e-6  # scratch allocation and dispatch for one chunk of tiles
# For each float32 value of a Gram matrix that is computed in tiles, with 512-bit registers:
SECONDS_PER_ELEMENTWISE = 0.15e-9  # the elementwise function and the weighted sum
SECONDS_PER_DENSE_TERM = 0.009e-9  # one feature
SECONDS_PER_SPARSE_TERM = 0.045e-9  # one nonzero
SECONDS_PER_TRANSPOSED_SUM = 0.04e-9  # using the value again across the diagonal

MIN_SLICE_SECONDS = 100e-6  # about the cost of starting a worker thread
MAX_SLICE_SECONDS = 0.1  # Ctrl-C is handled only between compiled calls
MAX_PARALLEL_CHUNKS = 128  # balances the load on up to 64 cores


def count_chunks(
    seconds: float, overhead_seconds: float = 0.0, max_parallel: int = MAX_PARALLEL_CHUNKS
) -> int:
    """Return the number of chunks for a job that takes one thread `seconds`.

    Each chunk adds `overhead_seconds`, so n chunks on n cores take `seconds / n + n *
    overhead_seconds`, which is smallest near the square root of their ratio. The result exceeds
    `max_parallel` only to keep each chunk under `MAX_SLICE_SECONDS`.
    """
    useful_count = seconds / MIN_SLICE_SECONDS
    if overhead_seconds:
        useful_count = min(useful_count, sqrt(seconds / (2 * overhead_seconds)))
    # A power of two divides evenly among the usual thread counts.
    parallel_count = min(2 ** int(log2(useful_count)), max_parallel) if useful_count >= 2 else 1
    return parallel_count * (ceil(seconds / (parallel_count * MAX_SLICE_SECONDS)) or 1)
