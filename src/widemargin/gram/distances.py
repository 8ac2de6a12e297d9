"""Stored squared distances, from which the RBF kernel for any gamma costs one exp per value."""

import numpy as np

from widemargin.gram.base import Gram
from widemargin.gram.elementwise import ELEMENTWISE_BYTES, GAUSSIAN_KERNEL, apply_elementwise
from widemargin.gram.standard import StandardGram
from widemargin.gram.stored import StoredGram, compute_full_matrix
from widemargin.runtime.arrays import Indices, Matrix, Vector, allocate_aligned
from widemargin.runtime.costs import SECONDS_PER_READ
from widemargin.runtime.jit import jit_no_refcount
from widemargin.runtime.parallel import ThreadPool, map_slices


def get_rbf_gamma(gram: Gram) -> float:
    """Return gamma if `gram` is an RBF kernel's matrix without cancellation, and otherwise 0."""
    if isinstance(gram, StandardGram) and gram.parameters.kernel_type == GAUSSIAN_KERNEL:
        return gram.parameters.gamma
    return 0.0


class StoredDistances:
    """Stores log2(K) for one gamma, which is proportional to the squared distances."""

    def __init__(self, gram: Gram, row_indices: Indices, thread_pool: ThreadPool) -> None:
        """`get_rbf_gamma(gram)` must be positive."""
        assert isinstance(gram, StandardGram)
        self._gamma = gram.parameters.gamma
        self._exponents = compute_full_matrix(gram.without_elementwise(), row_indices, thread_pool)

    def create_rbf_gram(self, gamma: float, thread_pool: ThreadPool) -> StoredGram:
        out = allocate_aligned(self._exponents.size, np.float64).reshape(self._exponents.shape)

        def write_chunk(chunk: slice) -> None:
            buffer = np.zeros(len(out[0]) + ELEMENTWISE_BYTES)
            _compute_powers(self._exponents[chunk], gamma / self._gamma, buffer, out[chunk])

        map_slices(thread_pool, len(out), 6 * out.size * SECONDS_PER_READ, write_chunk)
        return StoredGram(out)


@jit_no_refcount
def _compute_powers(exponents: Matrix, scale: float, buffer: Vector, out: Matrix) -> None:
    """Write `2 ** (scale * exponents)` to `out`."""
    for j in range(len(out)):
        for i in range(out.shape[1]):
            buffer[i] = scale * exponents[j, i]
        apply_elementwise(GAUSSIAN_KERNEL, 1, buffer, 0, out.shape[1])
        for i in range(out.shape[1]):
            out[j, i] = buffer[i]
