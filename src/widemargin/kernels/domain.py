"""Kernels for particular kinds of data: heavy tails, histograms, fingerprints and strings."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from widemargin.kernels.base import Kernel
from widemargin.kernels.expressions import Expression, Pair
from widemargin.kernels.inputs import normalize_rows
from widemargin.kernels.standard import KernelParameters, KernelType, StandardKernel
from widemargin.runtime.arrays import FeatureMatrix, compute_offsets, concatenate_ranges

HASH_BITS = 62  # two of a million distinct substrings share a hash with probability 1e-7
_HASH_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


class Laplacian(StandardKernel):
    """The Laplacian kernel, k(x, z) = exp(-gamma sum |x_k - z_k|).

    Parameters
    ----------
    gamma : float, default=1.0
        The scale of the distance, 0 or more. A larger value gives a narrower kernel.

    Examples
    --------
    >>> from widemargin.kernels import Laplacian
    >>> Laplacian(gamma=0.25)([[1, 2]], [[3, 4]]).round(3)
    array([[0.368]])
    """

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = gamma

    @property
    def formula(self) -> KernelParameters:
        return KernelParameters(KernelType.LAPLACIAN, self._check_float("gamma"))


class ChiSquared(Kernel):
    """The chi-squared kernel, k(x, z) = exp(-gamma sum (x_k - z_k)^2 / (x_k + z_k)).

    It compares counts or histograms, and raises ValueError for a negative entry.

    Parameters
    ----------
    gamma : float, default=1.0
        The scale of the distance, 0 or more. A larger value gives a narrower kernel.

    Examples
    --------
    >>> from widemargin.kernels import ChiSquared
    >>> ChiSquared()([[1, 0]], [[3, 0]]).round(3)
    array([[0.368]])
    """

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = gamma

    def evaluate(self, pair: Pair) -> Expression:
        return (-self._check_float("gamma") * pair.chi_squared).exp()


class Tanimoto(Kernel):
    """The Tanimoto kernel, k(x, z) = x.z / (x.x + z.z - x.z), and 1 between two rows of zeros.

    On binary fingerprints it is the Jaccard index: intersection over union.

    Examples
    --------
    >>> from widemargin.kernels import Tanimoto
    >>> Tanimoto()([[1, 1, 1, 0]], [[0, 1, 1, 1]])
    array([[0.5]])
    """

    def evaluate(self, pair: Pair) -> Expression:
        return pair.dice / (2 - pair.dice)


class Cosine(Kernel):
    """The cosine kernel, k(x, z) = x.z / (|x| |z|), and 0 for a row of zeros.

    Examples
    --------
    >>> from widemargin.kernels import Cosine
    >>> Cosine()([[3, 4]], [[2, 0]])
    array([[0.6]])
    """

    def evaluate(self, pair: Pair) -> Expression:
        return pair.of(normalize_rows).dot


class Spectrum(Kernel):
    """The spectrum kernel on strings: the dot product of their substring counts.

    X is a list of strings, or a single column of them.

    Parameters
    ----------
    length : int, default=3
        The length of the substrings, 1 or more.
    normalize : bool, default=False
        Whether to divide by sqrt(k(x, x) k(z, z)), which removes the effect of string length.

    Examples
    --------
    >>> from widemargin.kernels import Spectrum
    >>> Spectrum(length=2)(["GATTA"], ["ATTIC"])
    array([[2.]])
    """

    takes_tables = False

    def __init__(self, length: int = 3, normalize: bool = False) -> None:
        self.length = length
        self.normalize = normalize

    def evaluate(self, pair: Pair) -> Expression:
        self._check_integer("length", 1)
        if not isinstance(self.normalize, bool | np.bool_):
            self._raise_invalid_parameter("normalize", "True or False")
        return pair.of(self._count_substrings).dot

    def _count_substrings(self, strings: list[Any]) -> FeatureMatrix:
        """Count each substring in the column given by its hash, so that no vocabulary is stored."""
        for row, string in enumerate(strings):
            if not isinstance(string, str):
                raise ValueError(
                    f"Spectrum compares strings, but row {row} is {string!r:.40}. Pass one str for "
                    "each row, and '' for one that is missing."
                )
        code_points = np.frombuffer("".join(strings).encode("utf-32-le", "surrogatepass"), "<u4")
        string_lengths = np.fromiter(map(len, strings), np.intp, len(strings))
        substring_counts = np.maximum(string_lengths - self.length + 1, 0)
        starts = concatenate_ranges(compute_offsets(string_lengths)[:-1], substring_counts)
        hashes = np.full(len(starts), _HASH_MULTIPLIER)
        for offset in range(self.length if len(starts) else 0):
            hashes = (hashes ^ code_points[starts + offset]) * _HASH_MULTIPLIER
            hashes ^= hashes >> np.uint64(29)
        columns = (hashes >> np.uint64(64 - HASH_BITS)).astype(np.int64)
        shape = len(strings), 2**HASH_BITS
        offsets = compute_offsets(substring_counts)
        features = sp.csr_array((np.ones(len(columns)), columns, offsets), shape)
        features.sum_duplicates()
        return normalize_rows(features) if self.normalize else features
