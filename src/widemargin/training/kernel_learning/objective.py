"""The validation loss of a kernel ridge fit to a batch of rows, and its gradient in the kernel.

Ridge regression stands in for the SVM, because its leave-one-out predictions have a closed form
(Sundararajan and Keerthi, 2001). The loss is squared, or logistic for two classes.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack
from scipy.special import expit, logit

from widemargin.data.rows import find_duplicates
from widemargin.runtime.arrays import FeatureMatrix, Floats, Indices, Mask, Vector

MAX_SAMPLE_VALUES = 2**22  # of X and the targets, which bounds the cost of learning
MIN_SAMPLE_ROWS = 2048
TEST_FRACTION_RANGE = 0.2, 0.5  # of a batch that is split by time or by group
INTERCEPT_VARIANCE = 0.3  # added to the kernel, in place of an unpenalised intercept
JITTER = 2e-3  # keeps a float32 kernel matrix positive definite
LINK_STEP = 0.3  # the fraction of a Newton step that the logistic link takes in each batch


class Sample(NamedTuple):
    """Shuffled unique rows. `targets` are each one's mean number, or its class frequencies."""

    X: FeatureMatrix
    targets: Floats
    weights: Floats
    is_binary: bool
    groups: Indices | None = None  # rows of one group never validate each other
    times: Vector | None = None  # rows are validated only by fits to earlier rows
    trend_features: Any = ()  # those that prediction clips to the training range

    @classmethod
    def from_arrays(
        cls,
        X: FeatureMatrix,
        y: Any,
        weights: Vector,
        is_classification: bool,
        groups: Indices | None = None,
        times: Vector | None = None,
    ) -> Self:
        """Merge equal rows, which would leak each other's targets, and limit the row count."""
        duplicates = find_duplicates(X, np.zeros(len(y)), weights.nonzero()[0])
        if is_classification:
            y = np.unique(np.where(weights > 0, y, y[weights.argmax()]), return_inverse=True)[1]
        output_count = int(y.max()) + 1 if is_classification else 1
        max_rows = MAX_SAMPLE_VALUES // (X.size // len(y) + output_count)
        offsets = duplicates.offsets[: max(max_rows, MIN_SAMPLE_ROWS) + 1]
        rows = duplicates.row_indices[: offsets[-1]]
        targets = y[rows, None] == np.arange(output_count) if is_classification else y[rows, None]
        totals = np.add.reduceat(weights[rows], offsets[:-1])
        means = np.add.reduceat(targets * weights[rows, None], offsets[:-1]) / totals[:, None]
        if not is_classification:  # before the conversion to float32
            means = (means - means.mean()) / (np.ptp(means) or 1)
        rows = rows[offsets[:-1]]
        return cls(
            X[rows],
            means[:, int(output_count == 2) :].astype(np.float32),
            (totals / totals.mean()).astype(np.float32),
            output_count == 2,
            None if groups is None else groups[rows],
            None if times is None else times[rows],
        )

    def split_batch(self, rows: Indices, rng: np.random.Generator) -> tuple[Any, Mask | None]:
        """Return the features of `rows`, and a mask of the test rows, or None to leave one out."""
        X = self.X[rows]
        if self.times is None and self.groups is None:
            return X, None
        if self.groups is None:
            keys = self.times[rows]  # type: ignore[index]
        else:
            _, first_rows, groups = np.unique(self.groups[rows], True, True)
            has_times = self.times is not None
            keys = (self.times[rows][first_rows] if has_times else rng.random(len(rows)))[groups]  # type: ignore[index]
        is_test = keys > np.quantile(keys, 1 - rng.uniform(*TEST_FRACTION_RANGE))
        for feature in self.trend_features:
            X[:, feature] = X[:, feature].clip(max=X[~is_test, feature].max())
        return X, is_test


@dataclass
class RidgeObjective:
    """The loss on batches of `sample`. It adapts its scale and its link function as it goes."""

    sample: Sample
    coefficient_squares: list[float] = field(default_factory=list)  # the mean of each batch

    def __post_init__(self) -> None:
        targets, weights = self.sample.targets, self.sample.weights
        mean = np.average(targets, axis=0, weights=weights)
        variance = np.average((targets - mean) ** 2, axis=0, weights=weights).mean()
        self._standardized = (targets - mean) / (np.sqrt(variance) or np.float32(1))
        self._slope = 2.0
        self._intercept = float(logit(np.clip(mean[0], 1e-4, 1 - 1e-4)))
        self._mean_squared_error = 0.0

    def compute_gradient(
        self, K: Floats, noise: float, rows: Indices, is_test: Mask | None
    ) -> tuple[Floats, float]:
        """Return the loss's gradient in the symmetric kernel matrix of `rows`, and in log noise."""
        penalties = noise / self.sample.weights[rows].clip(1e-4) + JITTER
        K = K + INTERCEPT_VARIANCE
        np.einsum("ii->i", K)[:] += penalties
        Y = self._standardized[rows]
        if is_test is None:
            inverse = _invert(K)
            coefficients = inverse @ Y
            diagonal = inverse.diagonal()[:, None]
            residuals = coefficients / diagonal
            slopes = self._compute_loss_slopes(rows, Y - residuals) / diagonal
            gradient = (inverse * -(slopes * residuals).sum(axis=1)) @ inverse
            adjoint = inverse @ slopes
        else:
            inverse = _invert(K[~is_test][:, ~is_test])
            cross = K[is_test][:, ~is_test]
            coefficients, adjoint = np.zeros((2, *Y.shape), np.float32)
            coefficients[~is_test] = inverse @ Y[~is_test]
            slopes = self._compute_loss_slopes(rows[is_test], cross @ coefficients[~is_test])
            adjoint[is_test] = slopes
            adjoint[~is_test] = -inverse @ (cross.T @ slopes)
            gradient = np.zeros_like(K)
        gradient += np.hstack([adjoint, coefficients]) @ np.hstack([coefficients, adjoint]).T / 2
        self.coefficient_squares.append(float((coefficients**2).sum() / len(inverse) / Y.shape[1]))
        return gradient, float(gradient.diagonal() @ (penalties - JITTER))

    def _compute_loss_slopes(self, rows: Indices, predictions: Floats) -> Floats:
        """Return the derivative of the negative log likelihood in each prediction."""
        weights = self.sample.weights[rows, None]
        if not self.sample.is_binary:
            errors = predictions - self._standardized[rows]
            error = float((weights * errors**2).sum()) / max(len(rows), 1) + 1e-6
            self._mean_squared_error = 0.8 * (self._mean_squared_error or error) + 0.2 * error
            return weights * errors / self._mean_squared_error
        probabilities = expit(self._slope * predictions + self._intercept)
        errors = weights * (probabilities - self.sample.targets[rows])
        curvatures = weights * probabilities * (1 - probabilities)
        slopes = self._slope * errors
        slope_step = (errors * predictions).sum() / ((curvatures * predictions**2).sum() + 1)
        self._slope *= float(np.exp(np.clip(-LINK_STEP * slope_step / self._slope, -0.1, 0.1)))
        self._intercept -= float(LINK_STEP * errors.sum() / (curvatures.sum() + 5))
        return slopes


def _invert(K: Floats) -> Floats:
    """Return the inverse of a symmetric matrix that is positive definite but for rounding."""
    factor, failure = lapack.spotrf(K.T, lower=True)
    if failure:
        return _invert(K + np.diag(K.diagonal() / 100))
    inverse_factor = lapack.strtri(factor, lower=True, overwrite_c=True)[0]
    return inverse_factor.T @ inverse_factor
