"""The kernel that `fit_table` learns, and its two row transforms."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widemargin.kernels.base import Kernel
from widemargin.kernels.expressions import Expression, Pair
from widemargin.runtime.arrays import FeatureMatrix, Matrix, to_dense
from widemargin.runtime.jit import jit


@dataclass(frozen=True, eq=False)
class Warp:
    """A continuous piecewise-linear function of each feature, constant beyond its outer knots.

    Feature k's function rises by `increments[k, b]` from `knots[k, b]` to `knots[k, b + 1]`.
    """

    knots: Matrix
    increments: Matrix

    @cached_property
    def active_features(self) -> Any:
        """The features whose function is not zero, or else the first. Only they are output."""
        return np.flatnonzero(self.increments.any(axis=1)) if self.increments.any() else [0]

    def __call__(self, X: FeatureMatrix) -> Matrix:
        X = _check_feature_count(X, len(self.knots))
        return apply_warps(X, self.knots, self.increments).take(self.active_features, axis=1)


@dataclass(frozen=True, eq=False)
class Projection:
    """The linear map `X @ matrix`."""

    matrix: Matrix

    def __call__(self, X: FeatureMatrix) -> Matrix:
        return _project_rows(_check_feature_count(X, len(self.matrix)), self.matrix)


class LearnedKernel(Kernel):
    """The sum of a Laplacian kernel on warped features and a Cauchy kernel on projected ones.

    k(x, z) = a exp(-|u(x) - u(z)|_1) + b / (1 + |(x - z) P|^2), where u applies a piecewise-linear
    function to each feature. The first term fits steps along single features, and the second fits
    smooth functions of their linear combinations. `fit_table` learns these parameters.

    An optional nugget term, c exp(-gamma |u(x) - u(z)|_1) with a large gamma, is nearly 0 unless
    the rows are equal. In training it acts like a squared loss, and it recalls repeated rows.

    Parameters
    ----------
    knots : array-like of shape (n_features, n_segments + 1)
        Each feature's nondecreasing knots. u is constant beyond the outer ones.
    increments : array-like of shape (n_features, n_segments)
        The rise of u between consecutive knots.
    projection : array-like of shape (n_features, n_components)
        The matrix P.
    laplacian_weight : float, default=0.5
        The weight a, 0 or more.
    cauchy_weight : float, default=0.5
        The weight b, 0 or more.
    nugget_weight : float, default=0.0
        The weight c, 0 or more.
    nugget_gamma : float, default=100.0
        The nugget's gamma, 0 or more.

    Examples
    --------
    >>> from widemargin.kernels import LearnedKernel
    >>> LearnedKernel(knots=[[0, 1, 5]], increments=[[2, 0]], projection=[[0.5]])([[1]], [[3]])
    array([[0.75]])
    """

    def __init__(
        self,
        knots: ArrayLike,
        increments: ArrayLike,
        projection: ArrayLike,
        laplacian_weight: float = 0.5,
        cauchy_weight: float = 0.5,
        nugget_weight: float = 0.0,
        nugget_gamma: float = 100.0,
    ) -> None:
        self.knots = knots
        self.increments = increments
        self.projection = projection
        self.laplacian_weight = laplacian_weight
        self.cauchy_weight = cauchy_weight
        self.nugget_weight = nugget_weight
        self.nugget_gamma = nugget_gamma

    def evaluate(self, pair: Pair) -> Expression:
        knots, increments, matrix = map(self._check_matrix, ("knots", "increments", "projection"))
        if (np.diff(knots) < 0).any():
            self._raise_invalid_parameter("knots", "nondecreasing in each row")
        if increments.shape != np.diff(knots).shape or increments[np.diff(knots) == 0].any():
            self._raise_invalid_parameter(
                "increments", "one value for each pair of consecutive knots, and 0 for equal knots"
            )
        if len(matrix) != len(knots):
            self._raise_invalid_parameter("projection", "a matrix with as many rows as knots")
        distance = pair.of(Warp(knots, increments)).manhattan
        denominator = 1 + pair.of(Projection(matrix)).squared_distance
        total = self._check_float("laplacian_weight") * (-distance).exp()
        total += self._check_float("cauchy_weight") / denominator
        if nugget_weight := self._check_float("nugget_weight"):
            total += nugget_weight * (-self._check_float("nugget_gamma") * distance).exp()
        return total

    def _check_matrix(self, name: str) -> Matrix:
        matrix = np.array(getattr(self, name), np.float64, order="C")
        if matrix.ndim != 2 or not matrix.size or not np.isfinite(matrix).all():
            self._raise_invalid_parameter(name, "a nonempty matrix of finite numbers")
        return matrix


def _check_feature_count(X: FeatureMatrix, feature_count: int) -> Matrix:
    if X.shape[1] != feature_count:
        raise ValueError(f"X has {X.shape[1]} features, but the kernel has {feature_count}.")
    return np.array(to_dense(X), order="C")  # one specialisation of the compiled loops


@jit
def apply_warps(X: Matrix, knots: Matrix, increments: Matrix) -> Matrix:
    """Return each feature's function of `Warp`, including those that are zero."""
    warped = np.empty(X.shape)
    for row in range(X.shape[0]):
        for feature in range(X.shape[1]):
            x = X[row, feature]
            total = 0.0
            for segment in range(increments.shape[1]):
                start, stop = knots[feature, segment], knots[feature, segment + 1]
                if x <= start or start == knots[feature, -1]:
                    break
                fraction = (x - start) / (stop - start) if x < stop else 1.0
                total += fraction * increments[feature, segment]
            warped[row, feature] = total
    return warped


@jit
def _project_rows(X: Matrix, matrix: Matrix) -> Matrix:
    """Return `X @ matrix`. Unlike with BLAS, a row's rounding does not depend on the other rows."""
    projected = np.zeros((X.shape[0], matrix.shape[1]))
    for row in range(X.shape[0]):
        for feature in range(X.shape[1]):
            x = X[row, feature]
            if x != 0:
                for component in range(matrix.shape[1]):
                    projected[row, component] += x * matrix[feature, component]
    return projected
