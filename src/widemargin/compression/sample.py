"""The rows on which a compressed model is fitted and validated, and its agreement on them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaincinv, ndtri
from sklearn.base import is_regressor

from widemargin.data.rows import match_rows
from widemargin.estimators.decision_model import DecisionModel
from widemargin.gram.base import RaggedIndices, round_up_to_padding
from widemargin.gram.factory import create_gram
from widemargin.kernels.inputs import concatenate_rows, count_rows, is_feature_matrix, take_rows
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.runtime.parallel import ThreadPool

MAX_OTHER_ROWS = 12_000
MAX_SCORES = 2**26  # limits the rows of a model with thousands of functions
# One in this many support vectors is held out, and one in this many other rows is fitted.
HOLD_OUT_PERIOD = 4
CONFIDENCE = 0.99  # of a one-sided bound


class Agreement(NamedTuple):
    estimate: float
    lower_bound: float


@dataclass(frozen=True, eq=False)
class Sample:
    """A random sample of a model's support vectors, followed by one of the other rows of X.

    The two are strata: a held-out row's weight is the fraction of X that it represents.
    """

    model: DecisionModel
    rows: Any
    vector_indices: Indices  # into `model.vectors`, for the first rows
    scores: Matrix  # [function, row], with the intercepts
    weights: Vector  # zero for the rows that are fitted

    @classmethod
    def draw(cls, model: DecisionModel, X: Any, max_vector_count: int) -> Self:
        """Sample the support vectors of `model`, and the validated rows `X` unless it is None."""
        rng = np.random.default_rng(0)
        max_count = MAX_SCORES // len(model.intercepts)
        vector_indices = rng.permutation(len(model.support))[: min(max_vector_count, max_count)]
        if model.is_precomputed:
            rows = X[model.support[vector_indices]]
        else:
            rows = take_rows(model.vectors, vector_indices)
        weights = (np.arange(len(vector_indices)) % HOLD_OUT_PERIOD == 1).astype(float)
        weights /= max(weights.sum(), 1)
        if X is None:
            # The other training rows lie beyond the margin, so their labels are taken to agree.
            row_count = getattr(model.estimator, "shape_fit_", (len(model.support),))[0]
            weights *= len(model.support) / row_count
        else:
            other_indices = rng.permutation(_find_other_rows(model, X))
            other_fraction = len(other_indices) / count_rows(X)
            other_indices = other_indices[: min(MAX_OTHER_ROWS, max_count)]
            is_held_out = np.arange(len(other_indices)) % HOLD_OUT_PERIOD != 1
            other_weights = is_held_out * other_fraction / max(is_held_out.sum(), 1)
            weights = np.concatenate([weights * (1 - other_fraction), other_weights])
            rows = concatenate_rows(rows, take_rows(X, other_indices))
        return cls(model, rows, vector_indices, model.compute_scores(rows).T, weights)

    def compute_agreement(self, errors: Matrix, residual_diagonal: Vector) -> Agreement:
        """Estimate the agreement on new rows, from the score `errors` of the compressed model."""
        held_out = np.flatnonzero(self.weights)
        if not len(held_out):
            return Agreement(0.0, 0.0)
        weights = self.weights[held_out]
        errors = errors[:, held_out]
        actual = self.scores[:, held_out] - errors
        errors = errors - self._estimate_self_terms(errors, held_out, residual_diagonal)
        expected = actual + errors
        if is_regressor(self.model.estimator):
            return _compute_r2(expected, errors, weights / weights.sum())
        differs = self._predict_labels(actual) != self._predict_labels(expected)
        losses = weights * differs.reshape(len(weights), -1).any(axis=1)
        if hasattr(self.model.estimator, "probA_"):
            # Few vectors can give the right labels with wrong probabilities.
            first, second = map(self._predict_probabilities, (actual, expected))
            changes = abs(first - second)  # a multilabel model has a distribution for each label
            distances = (
                changes.max(axis=1) if self.model.is_multioutput else changes.sum(axis=1) / 2
            )
            losses = max(losses, weights * distances, key=np.sum)
        # Disagreements are too few for a normal bound. This is the gamma bound on a weighted sum of
        # counts, which assumes one more disagreement of the largest weight.
        mean = losses.sum() + weights.max()
        scale = (losses @ losses + weights.max() ** 2) / mean
        bound = scale * gammaincinv(mean / scale, CONFIDENCE)
        # Small score errors are conclusive: their relative size bounds the rate of sign changes.
        relative_error = np.sqrt(1 - _compute_r2(expected, errors, weights / weights.sum())[0])
        return Agreement(1 - losses.sum(), 1 - min(bound, max(losses.sum(), relative_error)))

    def _estimate_self_terms(
        self, errors: Matrix, held_out: Indices, residual_diagonal: Vector
    ) -> Matrix:
        """Return the part of `errors` that arises because a row is itself a support vector.

        Its score has the term `coefficient * k(x, x)`, which no new row has and other vectors
        reproduce only in part. Its neighbours' terms cancel a fraction of the rest, which least
        squares estimates.
        """
        vectors = held_out[held_out < len(self.vector_indices)]
        coefficients = self.model.coefficients[:, self.vector_indices[vectors]].toarray()
        terms = np.zeros(errors.shape)
        terms[:, : len(vectors)] = coefficients * residual_diagonal[vectors]
        return terms * np.clip(np.vdot(terms, errors) / (np.vdot(terms, terms) or 1), 0, 1)

    def _predict_probabilities(self, scores: Matrix) -> Matrix:
        return self.model.estimator._compute_probabilities(np.ascontiguousarray(scores))

    def _predict_labels(self, scores: Matrix) -> NDArray[Any]:
        """Return the class index or the labels of each row, or else whether it is an inlier."""
        estimator = self.model.estimator
        if self.model.classes is None:
            return scores[0] >= 0
        scores = np.ascontiguousarray(scores)
        if calibration := estimator._get_calibration():
            scores = estimator._get_coefficient_sign() * scores
            return calibration.predict_class_indices(scores, self.model.pairwise)
        return estimator._predict_class_indices(scores, self.model.pairwise)


class SampleKernel:
    """The kernel between a sample's rows and its support vectors."""

    def __init__(self, sample: Sample, thread_pool: ThreadPool) -> None:
        self._sample = sample
        self._thread_pool = thread_pool
        self._columns = sample.model.support[sample.vector_indices]  # of a precomputed matrix
        is_precomputed = sample.model.is_precomputed
        self._gram = None if is_precomputed else create_gram(sample.rows, sample.model.kernel)

    def compute_diagonal(self) -> Vector:
        """Return k(x, x) for every row, or with a precomputed kernel for every support vector."""
        if self._gram is None:
            return self._sample.rows[np.arange(len(self._columns)), self._columns]
        return self._gram.compute_diagonal()

    def compute_block(self, row_indices: Indices, vector_indices: Indices) -> Matrix:
        """Return `K[vector, row]`."""
        if self._gram is None:
            return self._sample.rows[np.ix_(row_indices, self._columns[vector_indices])].T
        block = np.empty((len(vector_indices), round_up_to_padding(len(row_indices))))
        rows, columns = map(RaggedIndices.from_array, (row_indices, vector_indices))
        self._gram.compute_block(rows, columns, block, self._thread_pool)
        return block[:, : len(row_indices)]


def _find_other_rows(model: DecisionModel, X: Any) -> Indices:
    """Return the indices of the rows of X that are not support vectors."""
    row_count = count_rows(X)
    vector_count = len(model.support)
    if is_feature_matrix(X) and is_feature_matrix(model.vectors):
        vector_indices = np.arange(vector_count)
        matches = match_rows(
            X, np.zeros(row_count), model.vectors, np.zeros(vector_count), vector_indices
        )
        return np.flatnonzero(matches < 0)
    # Other rows cannot be compared, so X is taken to be the training set if it has that size.
    is_training_set = row_count == getattr(model.estimator, "shape_fit_", (vector_count,))[0]
    return np.setdiff1d(np.arange(row_count), model.support if is_training_set else [])


def _compute_r2(expected: Matrix, errors: Matrix, weights: Vector) -> Agreement:
    """Return the smallest R squared of any function. `weights` sums to 1."""
    variances = (expected - (expected @ weights)[:, None]) ** 2 @ weights
    losses = errors**2 / np.where(variances > 0, variances, 1)[:, None]
    means = losses @ weights
    standard_errors = np.linalg.norm((losses - means[:, None]) * weights, axis=1)
    return Agreement(1 - means.max(), 1 - (means + ndtri(CONFIDENCE) * standard_errors).max())
