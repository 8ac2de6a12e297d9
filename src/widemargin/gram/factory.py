"""Selection of the `Gram` implementation for a kernel."""

from typing import Any

import numpy as np

from widemargin.gram.base import Gram
from widemargin.gram.callable_kernel import FunctionGram
from widemargin.gram.composed import ComposedGram
from widemargin.gram.standard import StandardGram
from widemargin.kernels.base import Kernel
from widemargin.kernels.inputs import KernelFunction, count_rows, take_rows
from widemargin.kernels.standard import get_standard_parameters
from widemargin.runtime.arrays import Indices
from widemargin.runtime.parallel import ThreadPool


def create_gram(
    X: Any,
    kernel: Kernel | KernelFunction,
    row_indices: Indices | None = None,
    thread_pool: ThreadPool | None = None,
) -> Gram:
    """Return the Gram matrix of `X[row_indices]`, which defaults to all of `X`.

    Raises ValueError if a kernel parameter is out of range, or the kernel is undefined on `X`.
    """
    row_indices = np.arange(count_rows(X)) if row_indices is None else row_indices
    if parameters := get_standard_parameters(kernel):
        gram = StandardGram.from_rows(X, parameters, row_indices, thread_pool)
        if not gram.has_cancellation:
            return gram
    X = take_rows(X, row_indices)
    if isinstance(kernel, Kernel):
        return ComposedGram.from_rows(X, kernel.expression())
    return FunctionGram(kernel, X, X)
