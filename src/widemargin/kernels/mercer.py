"""A test of Mercer's condition: the kernel matrix is symmetric and positive semidefinite."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from widemargin.kernels.base import Kernel
from widemargin.kernels.inputs import (
    KernelFunction,
    as_rows,
    check_not_class,
    count_rows,
    vectorize_kernel_function,
)
from widemargin.runtime.arrays import Vector, to_dense

MAX_ROW_COUNT = 10_000  # the time is cubic
ROUNDING_ULPS = 64  # of the matrix's norm, for the kernel's own rounding and the eigensolver's


@dataclass(frozen=True)
class MercerCheck:
    """The result of `check_mercer`. Its truth value is `holds`.

    A failure proves that the function is not a Mercer kernel. A pass covers only the tested rows.

    Attributes
    ----------
    holds : bool
        Whether the kernel matrix K is symmetric and positive semidefinite, up to rounding.
    smallest_eigenvalue : float
        The smallest eigenvalue of (K + K') / 2.
    witness : ndarray of shape (n_rows,) or None
        If that eigenvalue is negative, a unit vector c with c' K c = `smallest_eigenvalue`.
    asymmetric_pair : tuple of int or None
        If K is not symmetric, the indices of two rows for which k(x, z) differs from k(z, x).

    Examples
    --------
    >>> from widemargin.kernels import RBF, check_mercer
    >>> check_mercer(RBF(), [[0], [1]]).holds
    True
    """

    holds: bool
    smallest_eigenvalue: float
    witness: Vector | None
    asymmetric_pair: tuple[int, int] | None

    def __bool__(self) -> bool:
        return self.holds

    def __str__(self) -> str:
        smallest = f"the smallest eigenvalue is {self.smallest_eigenvalue:.3g}"
        if self.asymmetric_pair:
            i, j = self.asymmetric_pair
            return f"Mercer's condition fails: swapping rows {i} and {j} changes the value."
        if self.holds:
            return f"Mercer's condition holds on these rows, to rounding: {smallest}."
        return f"Mercer's condition fails: {smallest}, which is c' K c for c = witness."


def check_mercer(kernel: Kernel | KernelFunction, X: ArrayLike) -> MercerCheck:
    """Test whether a kernel meets Mercer's condition on the rows of X.

    Parameters
    ----------
    kernel : Kernel or callable
        A kernel, a function of two sets of rows that returns a matrix, or a function of two rows
        that returns a number.
    X : array-like, sparse matrix or list
        From 1 to 10,000 rows, in a form that `kernel` takes.

    Returns
    -------
    MercerCheck
        Whether the condition holds, and a counterexample if it fails.

    Examples
    --------
    >>> from widemargin.kernels import check_mercer
    >>> result = check_mercer(lambda x, z: ((x - z) ** 2).sum(), [[0], [2]])
    >>> result.holds, round(result.smallest_eigenvalue)
    (False, -4)
    """
    check_not_class(kernel)
    X = as_rows(kernel, X)
    if not 0 < count_rows(X) <= MAX_ROW_COUNT:
        raise ValueError(
            f"check_mercer takes from 1 to {MAX_ROW_COUNT:,} rows, and got {count_rows(X):,}. "
            "Pass a sample: a failure on it holds for all rows."
        )
    function = kernel if isinstance(kernel, Kernel) else vectorize_kernel_function(kernel, X)
    K = to_dense(function(X, X), None)
    epsilon = np.finfo(np.float32 if K.dtype == np.float32 else np.float64).eps
    K = K.astype(np.float64, copy=False)
    if not np.isfinite(K).all():
        raise ValueError("The function returned NaN or infinity, so it is not a kernel on X.")
    tolerance = ROUNDING_ULPS * epsilon * scipy.linalg.norm(K.ravel())
    i, j = divmod(int(abs(K - K.T).argmax()), len(K))
    is_symmetric = abs(K[i, j] - K[j, i]) <= tolerance
    (smallest,), vectors = scipy.linalg.eigh(K / 2 + K.T / 2, subset_by_index=(0, 0))
    is_semidefinite = smallest >= -tolerance
    return MercerCheck(
        holds=bool(is_symmetric and is_semidefinite),
        smallest_eigenvalue=float(smallest),
        witness=None if is_semidefinite else vectors[:, 0],
        asymmetric_pair=None if is_symmetric else (i, j),
    )
