"""The terms of a learned kernel. Each embeds rows, and backpropagates to its parameters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.extmath import row_norms

from widemargin.gram.base import RaggedIndices, round_up_to_padding
from widemargin.gram.factory import create_gram
from widemargin.kernels import Laplacian
from widemargin.kernels.learned import apply_warps
from widemargin.runtime.arrays import FeatureMatrix, Floats, Matrix, Vector, to_dense
from widemargin.runtime.jit import jit, jit_reassociate
from widemargin.runtime.parallel import ThreadPool

SEGMENT_COUNT = 24  # of each feature's warp
MAX_STATISTICS_ROWS = 8192  # from which knots and variances are estimated
BINARY_FEATURE_SPREAD = 2 / 3  # of its range; its standard deviation would inflate a rare value
# The precisions of the parameters' Gaussian priors.
SCALE_PRECISION = 1.0
SHAPE_PRECISION = 0.5
MIXING_PRECISION = 20.0  # times the feature count
MOMENTUM = 0.8
SQUARE_MOMENTUM = 0.95


@dataclass
class Parameter:
    """An array with a Gaussian prior, which Adam (Kingma and Ba, 2015) optimises."""

    value: Any
    precision: Any = 0.0
    relative_rate: Any = 1.0
    # Entries along these axes share a step size, so that those with only noise move less.
    pooled_axes: tuple[int, ...] = ()
    has_free_mean: bool = False  # whether the prior is centred on the mean entry instead of zero
    gradient: Any = 0.0
    _momentum: Any = 0.0
    _mean_square: Any = 0.0

    def update(self, step: int, rate: float, prior_weight: float) -> None:
        """Take the step number `step`, from 1, for `gradient` and a fraction of the prior."""
        deviation = self.value - self.value.mean() if self.has_free_mean else self.value
        gradient = self.gradient + prior_weight * self.precision * deviation
        square = np.mean(gradient**2, self.pooled_axes, keepdims=True)
        self._momentum += (1 - MOMENTUM) * (gradient - self._momentum)
        self._mean_square += (1 - SQUARE_MOMENTUM) * (square - self._mean_square)
        magnitude = np.sqrt(self._mean_square / (1 - SQUARE_MOMENTUM**step)) + 1e-6
        direction = self._momentum / (1 - MOMENTUM**step) / magnitude
        self.value = self.value - rate * self.relative_rate * direction


class CauchyTerm:
    """1 / (1 + |v(x) - v(z)|^2), where v scales each feature. X may be sparse."""

    def __init__(self, X: FeatureMatrix) -> None:
        spreads = compute_spreads(X)
        self.spreads = spreads
        self._units = np.divide(1, spreads, np.zeros_like(spreads), where=spreads > 0)
        self._center = 0 if sp.issparse(X) else X[:MAX_STATISTICS_ROWS].mean(axis=0)
        self._units *= 0.5 / np.sqrt(np.count_nonzero(spreads) or 1)
        self.log_scales = Parameter(np.zeros(X.shape[1]), SCALE_PRECISION, has_free_mean=True)
        self.parameters = [self.log_scales]

    @property
    def scales(self) -> Vector:
        return self._units * np.exp(self.log_scales.value)

    def embed(self, X: FeatureMatrix) -> FeatureMatrix:
        return self._scale_rows(X)

    def compute_kernel(self, embedded: FeatureMatrix) -> Floats:
        if not sp.issparse(embedded):
            embedded = embedded - embedded.mean(axis=0)  # a batch can be far from the origin
        norms = row_norms(embedded, squared=True)
        K = to_dense(embedded @ (-2 * embedded.T))
        K += norms[:, None]
        K += norms + 1
        return np.reciprocal(K.clip(1, out=K), dtype=np.float32)

    def backpropagate(self, X: Any, embedded: Any, K: Floats, kernel_gradient: Floats) -> None:
        """Set each parameter's `gradient`, given the loss's gradient in `K`."""
        slopes = kernel_gradient * K * K
        laplacian = slopes - np.diag(slopes.sum(axis=0, dtype=np.float64))
        gradient = 4 * laplacian @ embedded
        scaled = self._scale_rows(X)
        self.log_scales.gradient = (scaled * self._unmix_gradient(scaled, gradient)).sum(axis=0)

    def _scale_rows(self, X: FeatureMatrix) -> FeatureMatrix:
        if sp.issparse(X):
            return sp.csr_array((X.data * self.scales[X.indices], X.indices, X.indptr), X.shape)
        return (X - self._center) * self.scales

    def _unmix_gradient(self, scaled: Any, gradient: Matrix) -> Matrix:
        return gradient


class MixedCauchyTerm(CauchyTerm):
    """A `CauchyTerm` whose scaled features are multiplied by the matrix I + `mixing`."""

    def __init__(self, X: Matrix) -> None:
        super().__init__(X)
        count = X.shape[1]
        self.mixing = Parameter(
            np.zeros((count, count)), MIXING_PRECISION * count, 0.3 / count**0.5, (0, 1)
        )
        self.parameters.append(self.mixing)

    @property
    def projection(self) -> Matrix:
        return np.diag(self.scales) + self.scales[:, None] * self.mixing.value

    def embed(self, X: Matrix) -> Matrix:
        return (X - self._center) @ self.projection

    def _unmix_gradient(self, scaled: Matrix, gradient: Matrix) -> Matrix:
        self.mixing.gradient = scaled.T @ gradient
        return gradient + gradient @ self.mixing.value.T


class LaplacianTerm:
    """exp(-|u(x) - u(z)|_1), where u is an increasing piecewise-linear function of each feature."""

    def __init__(self, X: Matrix) -> None:
        X = X[:MAX_STATISTICS_ROWS]
        self.knots = np.array([_select_knots(column) for column in X.T])
        # The initial warp is between the rank and a logarithm-like function of the z-score.
        z_scores = (self.knots - np.median(X, axis=0)[:, None]) / X.std(axis=0).clip(1e-12)[:, None]
        rises = np.diff(np.arcsinh(z_scores)), np.diff(self.knots) > 0
        units = np.add(*(rise / rise.sum(axis=1, keepdims=True).clip(1e-12) for rise in rises))
        spreads = compute_spreads(apply_warps(X, self.knots, units)).clip(1e-12)
        self._units = units / spreads[:, None] * 0.7 / X.shape[1]
        self.log_scales = Parameter(np.zeros(X.shape[1]), SCALE_PRECISION, has_free_mean=True)
        self.log_shapes = Parameter(np.zeros(units.shape), SHAPE_PRECISION, 0.7, (1,))
        self.parameters = [self.log_scales, self.log_shapes]

    @property
    def increments(self) -> Matrix:
        return self._units * np.exp(self.log_scales.value[:, None] + self.log_shapes.value)

    def embed(self, X: Matrix) -> Matrix:
        return apply_warps(X, self.knots, self.increments)

    def compute_kernel(self, embedded: Matrix) -> Floats:
        count = len(embedded)
        rows = RaggedIndices.from_array(np.arange(count))
        K = np.empty((count, round_up_to_padding(count)), np.float32)
        create_gram(embedded, Laplacian()).compute_block(rows, rows, K, ThreadPool())
        return K[:, :count]

    def backpropagate(self, X: Matrix, embedded: Any, K: Floats, kernel_gradient: Floats) -> None:
        """Set each parameter's `gradient`, given the loss's gradient in `K`."""
        columns = np.ascontiguousarray(embedded.T, np.float32)
        gradient = -2 * _sum_signed_slopes(columns, kernel_gradient * K)
        self.log_shapes.gradient = _sum_by_segment(X, self.knots, gradient) * self.increments
        self.log_scales.gradient = self.log_shapes.gradient.sum(axis=1)


def compute_spreads(X: FeatureMatrix) -> Vector:
    """Return each feature's standard deviation, or a fraction of its range if it is binary or X is
    sparse. Either is 0 for a constant feature."""
    X = X[:MAX_STATISTICS_ROWS]
    low, high = (to_dense(extreme(axis=0)).ravel() for extreme in (X.min, X.max))
    ranges = high - low
    if sp.issparse(X):
        return BINARY_FEATURE_SPREAD * ranges
    is_binary = ((low == X) | (high == X)).all(axis=0)
    relative_std = ((X - low) / np.where(ranges > 0, ranges, 1)).std(axis=0)  # cannot overflow
    return np.where(is_binary, BINARY_FEATURE_SPREAD, relative_std) * ranges


def _select_knots(column: Vector) -> Vector:
    """Return quantiles, padded with the maximum. A frequent value takes few of them."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) > SEGMENT_COUNT + 1:
        quantiles = np.linspace(0, 1, SEGMENT_COUNT + 1)
        values = np.unique(
            np.quantile(values, quantiles, weights=counts**0.5, method="inverted_cdf")
        )
    return np.pad(values, (0, SEGMENT_COUNT + 1 - len(values)), "edge")


@jit_reassociate
def _sum_signed_slopes(columns: Floats, slopes: Floats) -> Matrix:
    """Return at [i, k] the sum over j of `slopes[i, j] * sign(columns[k, i] - columns[k, j])`."""
    sums = np.empty((columns.shape[1], columns.shape[0]))
    for i in range(columns.shape[1]):
        row = slopes[i]
        for feature in range(columns.shape[0]):
            values = columns[feature]
            value = values[i]
            total = np.float32(0)
            for j in range(len(values)):
                total += row[j] * (np.float32(value > values[j]) - np.float32(value < values[j]))
            sums[i, feature] = total
    return sums


@jit
def _sum_by_segment(X: Matrix, knots: Matrix, gradient: Matrix) -> Matrix:
    """Return the gradient in the increments, given that in the result of `apply_warps`."""
    sums = np.zeros((knots.shape[0], knots.shape[1] - 1))
    for row in range(X.shape[0]):
        for feature in range(X.shape[1]):
            x = X[row, feature]
            for segment in range(sums.shape[1]):
                start, stop = knots[feature, segment], knots[feature, segment + 1]
                if x <= start or start == knots[feature, -1]:
                    break
                fraction = (x - start) / (stop - start) if x < stop else 1.0
                sums[feature, segment] += fraction * gradient[row, feature]
    return sums
