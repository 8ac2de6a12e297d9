"""A kernel's formula as an expression tree, which each back end evaluates in its own way.

The leaves are constants and metrics between two rows, and the other nodes are arithmetic.
`pairwise` evaluates the tree with NumPy. `widemargin.gram` compiles it and bounds its rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from numbers import Real
from typing import Any

from numpy.typing import ArrayLike

from widemargin.kernels.inputs import (
    ColumnSelector,
    as_feature_matrix,
    check_non_negative,
    count_rows,
)


class MetricType(IntEnum):
    """What a metric computes from the rows x and z."""

    DOT = 0
    SQUARED_DISTANCE = 1
    MANHATTAN = 2
    CHI_SQUARED = 3
    DICE = 4


DISTANCES = (MetricType.SQUARED_DISTANCE, MetricType.MANHATTAN, MetricType.CHI_SQUARED)
# The NumPy ufuncs that a formula may call, each with its name in an `Operation`.
FUNCTIONS = {"exp": "exp", "log": "log", "sqrt": "sqrt", "tanh": "tanh", "absolute": "abs"}
FUNCTIONS |= {"minimum": "minimum", "maximum": "maximum"}
_OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}


class Expression:
    """A real function of two rows. It supports arithmetic operators and the ufuncs `FUNCTIONS`."""

    def __add__(self, other: "Operand") -> "Expression":
        return _make_operation("add", self, other)

    def __mul__(self, other: "Operand") -> "Expression":
        return _make_operation("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Expression":
        return self * -1

    def __sub__(self, other: "Operand") -> "Expression":
        return self + -other

    def __rsub__(self, other: float) -> "Expression":
        return -self + other

    def __truediv__(self, other: "Operand") -> "Expression":
        if isinstance(other, Expression):
            return _make_operation("divide", self, other)
        return self * (1 / other)

    def __rtruediv__(self, other: float) -> "Expression":
        return _make_operation("divide", other, self)

    def __pow__(self, exponent: float) -> "Expression":
        if isinstance(exponent, Expression):
            raise _make_unsupported_error("a power whose exponent depends on the rows")
        if exponent == 0.5:
            return _make_operation("sqrt", self)
        if exponent % 1:
            return (_make_operation("log", self) * exponent).exp()
        if exponent < 0:
            return 1 / self**-exponent
        return self if exponent == 1 else _make_operation("pow", self, exponent)

    def __abs__(self) -> "Expression":
        return _make_operation("abs", self)

    def exp(self) -> "Expression":
        return _make_operation("exp", self)

    def tanh(self) -> "Expression":
        return _make_operation("tanh", self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method == "__call__" and not options:
            if name in FUNCTIONS:
                return _make_operation(FUNCTIONS[name], *operands)
            if name in _OPERATORS:  # the left operand is a NumPy scalar
                return getattr(as_expression(operands[0]), f"__{_OPERATORS[name]}__")(operands[1])
            if name == "power":
                return as_expression(operands[0]) ** operands[1]
        raise _make_unsupported_error(f"np.{name}")

    def __bool__(self) -> bool:
        raise _make_unsupported_error("a condition")

    def __float__(self) -> float:
        raise _make_unsupported_error("the math module")

    def find_metrics(self) -> list["Metric"]:
        """Return the unique metrics in this tree, in order of first use."""
        if isinstance(self, Operation):
            metrics = (metric for operand in self.operands for metric in operand.find_metrics())
            return list(dict.fromkeys(metrics))
        return [self] if isinstance(self, Metric) else []


type Operand = Expression | float
type Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class Number(Expression):
    value: float


@dataclass(frozen=True)
class Metric(Expression):
    metric_type: MetricType
    transforms: tuple[Transform, ...] = ()

    def transform_rows(self, X: Any) -> Any:
        """Apply `transforms` to the kernel's input, giving the matrix that this metric compares."""
        for transform in self.transforms:
            row_count = count_rows(X)
            X = as_feature_matrix(transform(X))
            if X.shape[0] != row_count:
                raise ValueError(
                    "The function in pair.of(...) must return one row for each row of X, but it "
                    f"returned {X.shape[0]} rows for {row_count}."
                )
        if self.metric_type == MetricType.CHI_SQUARED:
            check_non_negative(X)
        return X


@dataclass(frozen=True)
class Operation(Expression):
    function: str  # the name of a NumPy function
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Pair:
    """Two symbolic rows x and z, from whose metrics `Kernel.evaluate` builds a formula.

    The metrics are `dot`, `squared_distance`, `manhattan`, `chi_squared` and `dice`. A formula may
    combine them and numbers with + - * / ** and np.exp, log, sqrt, tanh, abs, minimum and maximum.

    Parameters
    ----------
    transforms : tuple of callable, default=()
        The functions applied to the rows, in order, before a metric. `on` and `of` append one.

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin.kernels import Kernel
    >>> class Hellinger(Kernel):
    ...     def evaluate(self, pair):
    ...         return pair.of(np.sqrt).dot
    >>> Hellinger()([[1, 4]], [[9, 16]])
    array([[11.]])
    """

    transforms: tuple[Transform, ...] = ()

    @property
    def dot(self) -> Expression:
        """The dot product x.z."""
        return Metric(MetricType.DOT, self.transforms)

    @property
    def squared_distance(self) -> Expression:
        """The squared Euclidean distance |x - z|^2."""
        return Metric(MetricType.SQUARED_DISTANCE, self.transforms)

    @property
    def manhattan(self) -> Expression:
        """The sum of |x_k - z_k|."""
        return Metric(MetricType.MANHATTAN, self.transforms)

    @property
    def chi_squared(self) -> Expression:
        """The sum of (x_k - z_k)^2 / (x_k + z_k), for rows with no negative entry."""
        return Metric(MetricType.CHI_SQUARED, self.transforms)

    @property
    def dice(self) -> Expression:
        """2 x.z / (x.x + z.z), which is 1 for equal rows, even if they are zero."""
        return Metric(MetricType.DICE, self.transforms)

    def on(self, columns: ArrayLike) -> "Pair":
        """Select columns of both rows.

        Parameters
        ----------
        columns : array-like of int or bool
            Column indices, which may be negative, or a mask over all columns.

        Returns
        -------
        Pair
            The rows x[columns] and z[columns].
        """
        return self.of(ColumnSelector.from_indices(columns))

    def of(self, features: Transform) -> "Pair":
        """Apply a feature map to both rows.

        Parameters
        ----------
        features : callable
            `features(X)` returns a dense or sparse matrix with one row for each row of X. X is a
            NumPy array, a CSR matrix or, if the kernel's `takes_tables` is False, a list.

        Returns
        -------
        Pair
            The features of x and z.
        """
        return Pair((*self.transforms, features))


def as_expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, Real) or getattr(value, "shape", None) == ():
        return Number(float(value))
    raise _make_unsupported_error(f"a value of type {type(value).__name__}")


def _make_operation(function: str, *operands: Any) -> Expression:
    return Operation(function, tuple(map(as_expression, operands)))


def _make_unsupported_error(description: str) -> TypeError:
    return TypeError(
        f"A kernel's formula cannot use {description}. It may use the pair's metrics, numbers, "
        f"+ - * / ** and np.{', np.'.join(FUNCTIONS)}. Otherwise, pass a function kernel(A, B)."
    )
