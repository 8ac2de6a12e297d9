"""The `Kernel` base class, and the composite kernels that its operators build."""

from abc import ABC, abstractmethod
from math import inf
from numbers import Integral, Real
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from widemargin.kernels import pairwise
from widemargin.kernels.expressions import Expression, Pair, as_expression
from widemargin.kernels.inputs import as_rows
from widemargin.runtime.arrays import Matrix, Vector


class Kernel(BaseEstimator, ABC):
    """The base class of kernels: a similarity k(x, z) between two rows.

    A subclass stores its parameters unchanged in `__init__`, and writes its formula in `evaluate`.
    Kernels combine with `c * k`, `k + c`, `k1 + k2`, `k1 * k2`, `k ** n`, `exp(k)` and `k.on`.

    Attributes
    ----------
    takes_tables : bool
        Whether X is a numeric matrix. If False, X is a list of objects, such as strings.

    Examples
    --------
    >>> from widemargin.kernels import Kernel
    >>> class Cauchy(Kernel):
    ...     def evaluate(self, pair):
    ...         return 1 / (1 + pair.squared_distance)
    >>> Cauchy()([[0], [1]])
    array([[1. , 0.5],
           [0.5, 1. ]])
    """

    __array_ufunc__ = None  # makes a NumPy scalar defer `c * kernel` to `__rmul__`

    @abstractmethod
    def evaluate(self, pair: Pair) -> Expression:
        """Build the formula of k(x, z).

        Parameters
        ----------
        pair : Pair
            The symbolic rows x and z.

        Returns
        -------
        Expression
            Arithmetic on the metrics of `pair`.
        """

    @property
    def takes_tables(self) -> bool:
        """Whether X is a numeric matrix. If False, X is a list of objects, such as strings."""
        return True

    def expression(self) -> Expression:
        """Build the kernel's formula. Raise ValueError if a parameter is out of range.

        Returns
        -------
        Expression
            The tree that `evaluate` builds for a symbolic pair of rows.
        """
        formula = as_expression(self.evaluate(Pair()))
        if not formula.find_metrics():
            raise ValueError(f"{self!r} ignores the rows. Build it from a metric, like pair.dot.")
        return formula

    def __call__(self, X: ArrayLike, Z: ArrayLike | None = None) -> Matrix:
        """Compute the kernel matrix.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_rows, n_features)
            The rows, or a list of objects if `takes_tables` is False.
        Z : array-like or sparse matrix of shape (n_other_rows, n_features), default=None
            The rows to compare with. None means `X`.

        Returns
        -------
        ndarray of shape (n_rows, n_other_rows)
            k(x, z) for each row x of `X` and z of `Z`.
        """
        X = as_rows(self, X)
        return pairwise.compute_block(self.expression(), X, X if Z is None else as_rows(self, Z))

    def diagonal(self, X: ArrayLike) -> Vector:
        """Compute the diagonal of the kernel matrix.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_rows, n_features)
            The rows, or a list of objects if `takes_tables` is False.

        Returns
        -------
        ndarray of shape (n_rows,)
            k(x, x) for each row x of `X`.
        """
        return pairwise.compute_diagonal(self.expression(), as_rows(self, X))

    def distance(self, X: ArrayLike, Z: ArrayLike | None = None) -> Matrix:
        """Compute distances in the kernel's feature space.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_rows, n_features)
            The rows, or a list of objects if `takes_tables` is False.
        Z : array-like or sparse matrix of shape (n_other_rows, n_features), default=None
            The rows to compare with. None means `X`.

        Returns
        -------
        ndarray of shape (n_rows, n_other_rows)
            sqrt(k(x, x) + k(z, z) - 2 k(x, z)) for each row x of `X` and z of `Z`.
        """
        squared = self.diagonal(X)[:, None] + self.diagonal(X if Z is None else Z) - 2 * self(X, Z)
        return np.sqrt(np.maximum(squared, 0))

    def on(self, columns: ArrayLike) -> "OnColumns":
        """Restrict this kernel to a subset of the columns.

        Parameters
        ----------
        columns : array-like of int or bool
            Column indices, which may be negative, or a mask over all columns.

        Returns
        -------
        OnColumns
            The kernel k(x[columns], z[columns]).
        """
        columns = list(columns) if isinstance(columns, range) else columns
        return _check_kernel(OnColumns(self, columns))

    def __add__(self, other: "Kernel | float") -> "Kernel":
        if isinstance(other, Kernel):
            return _check_kernel(Sum(self, other))
        return _check_kernel(Shifted(self, other)) if isinstance(other, Real) else NotImplemented

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        if isinstance(other, Kernel):
            return _check_kernel(Product(self, other))
        return _check_kernel(Scaled(self, other)) if isinstance(other, Real) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, exponent: int) -> "Kernel":
        return _check_kernel(Power(self, exponent))

    def __truediv__(self, other: float) -> "Kernel":
        return self._raise_not_mercer() if isinstance(other, Kernel) else self * (1 / other)

    def _raise_not_mercer(self, other: object = None) -> NoReturn:
        raise ValueError(
            "Subtracting, negating or dividing by a kernel can break Mercer's condition. These "
            "keep it: c * k and k + c for c >= 0, k1 + k2, k1 * k2, k ** n and exp(k)."
        )

    __neg__ = __sub__ = __rsub__ = __rtruediv__ = _raise_not_mercer

    def _check_float(self, name: str, minimum: float = 0, reason: str = "") -> float:
        """Return the parameter `name`, which must be finite and at least `minimum`."""
        value = getattr(self, name)
        is_number = isinstance(value, (float, int, Real))
        if not (is_number and minimum <= value and abs(value) < inf):
            limit = f", {minimum} or more" if minimum > -inf else ""
            self._raise_invalid_parameter(name, f"a finite number{limit}{reason}")
        return float(value)

    def _check_integer(self, name: str, minimum: int = 0, reason: str = "") -> int:
        value = getattr(self, name)
        if not (isinstance(value, (int, Integral)) and int(value) >= minimum):
            self._raise_invalid_parameter(name, f"an integer, {minimum} or more{reason}")
        return int(value)

    def _raise_invalid_parameter(self, name: str, requirement: str) -> NoReturn:
        raise ValueError(
            f"The {name!r} parameter of {type(self).__name__} must be {requirement}. "
            f"Got {getattr(self, name)!r} instead."
        )


def _check_kernel[KernelT: Kernel](kernel: KernelT) -> KernelT:
    kernel.expression()
    return kernel


_MERCER_REASON = ", or the result breaks Mercer's condition"


class _CompositeKernel(Kernel):
    """A kernel whose operands are the parameters listed in `_operand_names`."""

    _operand_names: tuple[str, ...] = ("kernel",)

    def _get_operand(self, name: str) -> Kernel:
        if not isinstance(operand := getattr(self, name), Kernel):
            self._raise_invalid_parameter(name, "a kernel from widemargin.kernels")
        return operand

    def _evaluate_operands(self, pair: Pair) -> list[Expression]:
        if any(
            self._get_operand(name).takes_tables != self.takes_tables
            for name in self._operand_names
        ):
            raise ValueError(
                "A kernel on tables cannot be combined with one on other objects, such as strings. "
                "Write a kernel whose pair.of(...) takes each part from the row."
            )
        return [
            as_expression(self._get_operand(name).evaluate(pair)) for name in self._operand_names
        ]

    @property
    def takes_tables(self) -> bool:
        return self._get_operand(self._operand_names[0]).takes_tables


class _BinaryKernel(_CompositeKernel):
    _operand_names = ("k1", "k2")

    def __init__(self, k1: Kernel, k2: Kernel) -> None:
        self.k1 = k1
        self.k2 = k2


class Sum(_BinaryKernel):
    """The kernel k1(x, z) + k2(x, z), which `k1 + k2` builds.

    Parameters
    ----------
    k1 : Kernel
        The first operand.
    k2 : Kernel
        The second operand.

    Examples
    --------
    >>> from widemargin.kernels import Linear, Polynomial
    >>> (Linear() + Polynomial(2))([[1, 2]], [[3, 4]])
    array([[132.]])
    """

    def evaluate(self, pair: Pair) -> Expression:
        left, right = self._evaluate_operands(pair)
        return left + right


class Product(_BinaryKernel):
    """The kernel k1(x, z) k2(x, z), which `k1 * k2` builds.

    Parameters
    ----------
    k1 : Kernel
        The first operand.
    k2 : Kernel
        The second operand.

    Examples
    --------
    >>> from widemargin.kernels import Linear
    >>> (Linear() * Linear())([[1, 2]], [[3, 4]])
    array([[121.]])
    """

    def evaluate(self, pair: Pair) -> Expression:
        left, right = self._evaluate_operands(pair)
        return left * right


class Scaled(_CompositeKernel):
    """The kernel factor k(x, z), which `factor * kernel` builds.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    factor : float
        The multiplier, 0 or more.

    Examples
    --------
    >>> from widemargin.kernels import Linear
    >>> (2 * Linear())([[1, 2]], [[3, 4]])
    array([[22.]])
    """

    def __init__(self, kernel: Kernel, factor: float) -> None:
        self.kernel = kernel
        self.factor = factor

    def evaluate(self, pair: Pair) -> Expression:
        return self._evaluate_operands(pair)[0] * self._check_float("factor", reason=_MERCER_REASON)


class Shifted(_CompositeKernel):
    """The kernel k(x, z) + constant, which `kernel + constant` builds.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    constant : float
        The term to add, 0 or more.

    Examples
    --------
    >>> from widemargin.kernels import Linear
    >>> (Linear() + 1)([[1, 2]], [[3, 4]])
    array([[12.]])
    """

    def __init__(self, kernel: Kernel, constant: float) -> None:
        self.kernel = kernel
        self.constant = constant

    def evaluate(self, pair: Pair) -> Expression:
        return self._evaluate_operands(pair)[0] + self._check_float(
            "constant", reason=_MERCER_REASON
        )


class Power(_CompositeKernel):
    """The kernel k(x, z) ** exponent, which `kernel ** exponent` builds.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    exponent : int
        The power, 0 or more.

    Examples
    --------
    >>> from widemargin.kernels import Linear
    >>> (Linear() ** 2)([[1, 2]], [[3, 4]])
    array([[121.]])
    """

    def __init__(self, kernel: Kernel, exponent: int) -> None:
        self.kernel = kernel
        self.exponent = exponent

    def evaluate(self, pair: Pair) -> Expression:
        return self._evaluate_operands(pair)[0] ** self._check_integer(
            "exponent", reason=_MERCER_REASON
        )


class Exp(_CompositeKernel):
    """The kernel exp(k(x, z)), which `exp(kernel)` builds.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.

    Examples
    --------
    >>> from widemargin.kernels import Exp, Linear
    >>> Exp(Linear())([[1]]).round(3)
    array([[2.718]])
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def evaluate(self, pair: Pair) -> Expression:
        return self._evaluate_operands(pair)[0].exp()


class OnColumns(_CompositeKernel):
    """The kernel k(x[columns], z[columns]), which `kernel.on(columns)` builds.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    columns : array-like of int or bool
        Column indices, which may be negative, or a mask over all columns.

    Examples
    --------
    >>> from widemargin.kernels import Linear
    >>> Linear().on([1])([[1, 2]], [[3, 4]])
    array([[8.]])
    """

    def __init__(self, kernel: Kernel, columns: ArrayLike) -> None:
        self.kernel = kernel
        self.columns = columns

    def evaluate(self, pair: Pair) -> Expression:
        if not self.takes_tables:
            self._raise_invalid_parameter(
                "kernel", "a kernel on tables, since other rows have no columns"
            )
        return self._evaluate_operands(pair.on(self.columns))[0]


def exp(kernel: Kernel) -> Kernel:
    """Exponentiate a kernel.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.

    Returns
    -------
    Kernel
        The kernel exp(k(x, z)).

    Examples
    --------
    >>> from widemargin.kernels import Linear, exp
    >>> exp(Linear())
    Exp(kernel=Linear())
    """
    return _check_kernel(Exp(kernel))
