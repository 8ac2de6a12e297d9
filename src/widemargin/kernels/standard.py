"""LIBSVM's four kernels: linear, polynomial, RBF and sigmoid."""

from abc import abstractmethod
from enum import IntEnum
from itertools import combinations_with_replacement
from math import comb, factorial, inf, prod, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widemargin.kernels.base import Kernel
from widemargin.kernels.expressions import Expression, Pair
from widemargin.kernels.inputs import as_rows
from widemargin.runtime.arrays import Matrix, to_dense

MAX_FEATURE_MAP_VALUES = 2**28  # 2 GB


class KernelType(IntEnum):
    """A metric and the elementwise function that is applied to it."""

    POWER = 0  # (gamma x.z + coef0) ** degree
    TANH = 1  # tanh(gamma x.z + coef0)
    GAUSSIAN = 2  # exp(-gamma |x - z|^2)
    LAPLACIAN = 3  # exp(-gamma sum |x_k - z_k|)


class KernelParameters(NamedTuple):
    """A standard kernel's type and parameters, as in LIBSVM's model files."""

    kernel_type: KernelType
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 1


class StandardKernel(Kernel):
    """A kernel that `KernelParameters` describes completely."""

    @property
    @abstractmethod
    def formula(self) -> KernelParameters:
        """The kernel's type and parameters. Raises ValueError if one is out of range."""

    def evaluate(self, pair: Pair) -> Expression:
        kernel_type, gamma, coef0, degree = self.formula
        if kernel_type == KernelType.GAUSSIAN:
            return (-gamma * pair.squared_distance).exp()
        if kernel_type == KernelType.LAPLACIAN:
            return (-gamma * pair.manhattan).exp()
        affine = gamma * pair.dot + coef0
        return affine.tanh() if kernel_type == KernelType.TANH else affine**degree


def get_standard_parameters(kernel: object) -> KernelParameters | None:
    """Return the parameters of a standard kernel that does not override `evaluate`, or None."""
    if isinstance(kernel, StandardKernel) and type(kernel).evaluate is StandardKernel.evaluate:
        return kernel.formula
    return None


class Linear(StandardKernel):
    """The linear kernel, k(x, z) = x.z.

    Examples
    --------
    >>> from widemargin.kernels import Linear
    >>> Linear()([[1, 2]], [[3, 4]])
    array([[11.]])
    """

    @property
    def formula(self) -> KernelParameters:
        return KernelParameters(KernelType.POWER)


class Polynomial(StandardKernel):
    """The polynomial kernel, k(x, z) = (gamma x.z + coef0) ** degree.

    It meets Mercer's condition if coef0 >= 0.

    Parameters
    ----------
    degree : int, default=3
        The power, 0 or more.
    gamma : float, default=1.0
        The scale of the dot product, 0 or more.
    coef0 : float, default=0.0
        The constant term.

    Examples
    --------
    >>> from widemargin.kernels import Polynomial
    >>> Polynomial(degree=2, coef0=1)([[1, 2]], [[3, 4]])
    array([[144.]])
    """

    def __init__(self, degree: int = 3, gamma: float = 1.0, coef0: float = 0.0) -> None:
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0

    @property
    def formula(self) -> KernelParameters:
        gamma, coef0 = self._check_float("gamma"), self._check_float("coef0", -inf)
        return KernelParameters(KernelType.POWER, gamma, coef0, self._check_integer("degree"))

    def feature_map(self, X: ArrayLike) -> Matrix:
        """Compute the explicit features Phi, for which `Phi @ Phi.T` equals `kernel(X)`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_rows, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_rows, n_monomials)
            Each monomial times the square root of its multinomial coefficient, in lexicographic
            order with the constant last: x1^2, x1 x2, x1, x2^2, x2, 1.
        """
        _, gamma, _, degree = self.formula
        coef0 = self._check_float("coef0", reason=", for a real feature map to exist")
        matrix = as_rows(self, X)
        row_count = matrix.shape[0]
        variable_count = matrix.shape[1] + (coef0 > 0)
        monomial_count = comb(variable_count + degree - 1, degree)
        if max(row_count, 64) * monomial_count > MAX_FEATURE_MAP_VALUES:
            raise ValueError(
                f"The feature map would have {row_count:,} rows of {monomial_count:,} features, "
                "which is too large. kernel(X) gives their inner products directly."
            )
        factors = np.c_[sqrt(gamma) * to_dense(matrix), np.full(row_count, sqrt(coef0))]
        features = np.empty((row_count, monomial_count))
        monomials = combinations_with_replacement(range(variable_count), degree)
        for index, monomial in enumerate(monomials):
            coefficient = factorial(degree) // prod(
                factorial(monomial.count(k)) for k in set(monomial)
            )
            features[:, index] = sqrt(coefficient) * factors[:, list(monomial)].prod(axis=1)
        return features


class RBF(StandardKernel):
    """The Gaussian radial basis function kernel, k(x, z) = exp(-gamma |x - z|^2).

    Parameters
    ----------
    gamma : float, default=None
        The scale of the squared distance, 0 or more. None means 1, unless `sigma` is given.
    sigma : float, default=None
        The bandwidth, which sets gamma = 1 / (2 sigma^2). It cannot be given with `gamma`.

    Examples
    --------
    >>> from widemargin.kernels import RBF
    >>> RBF(sigma=2)([[1, 2]], [[3, 4]]).round(3)
    array([[0.368]])
    """

    def __init__(self, gamma: float | None = None, *, sigma: float | None = None) -> None:
        self.gamma = gamma
        self.sigma = sigma

    @property
    def formula(self) -> KernelParameters:
        if self.sigma is None:
            gamma = 1.0 if self.gamma is None else self._check_float("gamma")
            return KernelParameters(KernelType.GAUSSIAN, gamma)
        if self.gamma is not None:
            self._raise_invalid_parameter("gamma", "None when sigma is given")
        sigma = self._check_float("sigma", 1e-150)
        return KernelParameters(KernelType.GAUSSIAN, 0.5 / sigma / sigma)


class Sigmoid(StandardKernel):
    """The sigmoid kernel, k(x, z) = tanh(gamma x.z + coef0).

    Whether it meets Mercer's condition depends on the data: see `check_mercer`.

    Parameters
    ----------
    gamma : float, default=1.0
        The scale of the dot product, 0 or more.
    coef0 : float, default=0.0
        The constant term.

    Examples
    --------
    >>> from widemargin.kernels import Sigmoid
    >>> Sigmoid(coef0=-10)([[1, 2]], [[3, 4]]).round(3)
    array([[0.762]])
    """

    def __init__(self, gamma: float = 1.0, coef0: float = 0.0) -> None:
        self.gamma = gamma
        self.coef0 = coef0

    @property
    def formula(self) -> KernelParameters:
        gamma, coef0 = self._check_float("gamma"), self._check_float("coef0", -inf)
        return KernelParameters(KernelType.TANH, gamma, coef0)


STANDARD_KERNELS: dict[str, Any] = {
    "linear": Linear,
    "poly": Polynomial,
    "rbf": RBF,
    "sigmoid": Sigmoid,
}


def create_standard_kernel(name: str, degree: int, gamma: float, coef0: float) -> StandardKernel:
    """Create the kernel that scikit-learn calls `name`, ignoring the parameters that it lacks."""
    arguments = {"poly": (degree, gamma, coef0), "rbf": (gamma,), "sigmoid": (gamma, coef0)}
    return STANDARD_KERNELS[name](*arguments.get(name, ()))
