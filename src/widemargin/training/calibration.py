"""Platt scaling: class probabilities from out-of-fold decision scores.

Each decision function gets a sigmoid with log odds z = -(A * score + B). With three or more
classes, class i has the logit -log(1 + sum_j exp(-z_ij)), which is exact if the pairwise odds are
consistent, and one temperature compensates for their inconsistency. Every step is monotone, so a
class's probability never decreases as its score increases.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import ceil, exp, log
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax

from widemargin.runtime.arrays import Indices, Mask, Matrix, Vector
from widemargin.runtime.jit import jit
from widemargin.solvers.problem import Settings
from widemargin.training.multiclass import MulticlassStrategy, compute_class_scores
from widemargin.training.out_of_fold import compute_out_of_fold_scores
from widemargin.training.trainer import Trainer

FOLD_COUNT = 5
HEAVY_ROW_FRACTION = 0.02  # of its class's weight
# A weak Gaussian prior on the slope per standard deviation of the score. It affects tiny classes.
PRIOR_SLOPE = 3.0
PRIOR_PRECISION = 0.1
MIN_SLOPE = 1e-3
FLAT_SCORE_RANGE = 1.0  # half the width of the margin
TEMPERATURE_BOUNDS = 0.25, 4.0
MAX_SAMPLE_ROWS = 3000  # enough to estimate one number
MAX_SAMPLE_SCORES = 2**23

# Maps (model index, rows) to chunks: each is a slice of the rows and its `scores[function, row]`.
# Model 0 is trained on all the rows, and model 1 + k without fold k.
type ScoreRows = Callable[[int, Indices], Iterator[tuple[slice, Matrix]]]

_TINY = np.finfo(np.float64).tiny
# Computing the class pairs takes as long as the rest of a one-row prediction.
_get_upper_triangle = lru_cache(8)(np.triu_indices)


class Calibration(NamedTuple):
    """The sigmoids of a classifier's decision functions.

    Methods take `scores[function, row]`, where a positive score favours a pair's first class.
    """

    A: Vector
    B: Vector
    temperature: float
    logit_offsets: Vector  # log(class_weight), for decisions and not for probabilities

    def compute_probabilities(self, scores: Matrix, pairwise: bool) -> Matrix:
        """Return `probabilities[row, class]`."""
        if len(scores) == 1:
            probabilities = expit(self._compute_log_odds(scores).T * (1, -1))
        else:
            probabilities = np.exp(log_softmax(self.compute_logits(scores, pairwise), axis=0)).T
        return np.maximum(probabilities, _TINY, order="C")

    def compute_pair_decisions(self, scores: Matrix) -> Matrix:
        """Return the class-weighted log odds `[pair, row]` of each pair's first class."""
        first, second = _get_upper_triangle(len(self.logit_offsets), 1)
        offsets = self.logit_offsets[first] - self.logit_offsets[second]
        return self._compute_log_odds(scores) + offsets[:, None]

    def compute_class_decisions(self, scores: Matrix, pairwise: bool) -> Matrix:
        """Return the class-weighted log probabilities `[class, row]` of three or more classes."""
        logits = self.compute_logits(scores, pairwise) + self.logit_offsets[:, None]
        return log_softmax(logits, axis=0)

    def predict_class_indices(self, scores: Matrix, pairwise: bool) -> Indices:
        """Return the class with the largest probability times class weight, for each row."""
        if len(scores) == 1:
            return (self.compute_pair_decisions(scores)[0] < 0).view(np.uint8)
        return self.compute_class_decisions(scores, pairwise).argmax(axis=0)

    def compute_logits(self, scores: Matrix, pairwise: bool) -> Matrix:
        """Return the unnormalised log probabilities `[class, row]` of three or more classes."""
        log_odds = self._compute_log_odds(scores)
        if not pairwise:
            return -self.temperature * np.logaddexp(0, -log_odds)
        class_count = len(self.logit_offsets)
        first, second = _get_upper_triangle(class_count, 1)
        exponents = np.zeros((class_count, class_count, scores.shape[1]))  # -z_ij, and 0 for i = j
        exponents[first, second] = -log_odds
        exponents[second, first] = log_odds
        maxima = exponents.max(axis=1)
        sums = np.exp(exponents - maxima[:, None]).sum(axis=1)
        return -self.temperature * (maxima + np.log(sums))

    def _compute_log_odds(self, scores: Matrix) -> Matrix:
        return -(self.A[:, None] * scores + self.B[:, None])


class ClassScoreCalibration(Calibration):
    """One-vs-rest sigmoids on the class scores of a one-vs-one model."""

    def compute_logits(self, scores: Matrix, pairwise: bool) -> Matrix:
        return super().compute_logits(compute_class_scores(scores, len(self.A)), pairwise=False)


class MultilabelCalibration(Calibration):
    """An independent sigmoid for each label, which a positive score favours.

    `logit_offsets` holds the logarithm of the ratio of each label's two class weights.
    """

    def compute_probabilities(self, scores: Matrix, pairwise: bool) -> Matrix:
        return np.maximum(expit(self._compute_log_odds(scores)).T, _TINY, order="C")

    def compute_class_decisions(self, scores: Matrix, pairwise: bool) -> Matrix:
        """Return the class-weighted log odds `[label, row]`."""
        return self._compute_log_odds(scores) + self.logit_offsets[:, None]

    def predict_class_indices(self, scores: Matrix, pairwise: bool) -> Indices:
        """Return the indicator matrix `[row, label]`."""
        return (self.compute_class_decisions(scores, pairwise).T > 0).view(np.uint8)


def compute_fold_weights(sample_weight: Vector) -> Matrix:
    """As `compute_calibration_weights`, for rows that have no single class."""
    labels = np.zeros(len(sample_weight), np.intp)
    return compute_calibration_weights(labels, sample_weight, np.ones(1))


def compute_calibration_weights(
    labels: Indices, sample_weight: Vector, class_weight: Vector, folds: Indices | None = None
) -> Matrix:
    """Return the training weights of the full model (row 0) and of each calibration fold.

    `labels` are the ascending class indices of the unique rows, and `folds` the fold that holds
    out each row. By default each class's rows of positive weight are assigned round-robin.

    A row that holds a large fraction of its class's weight, or whose class lies in a single fold,
    is divided among all folds as its copies would be: no fold could learn that part of the class
    without it. scikit-learn's splitters cannot divide a row.
    """
    rows = sample_weight.nonzero()[0]
    row_labels = labels[rows]
    row_weights = sample_weight[rows]
    class_starts = row_labels.searchsorted(row_labels)
    folds = (np.arange(len(rows)) - class_starts) % FOLD_COUNT if folds is None else folds[rows]
    held_out = (folds == np.arange(FOLD_COUNT)[:, None]).astype(np.float64)
    # The required fraction is larger for fewer copies: 20% for five.
    min_fractions = np.maximum(HEAVY_ROW_FRACTION, 1 / np.maximum(row_weights, 1))
    class_totals = np.bincount(row_labels, row_weights)[row_labels]
    is_heavy = (row_weights >= FOLD_COUNT) & (row_weights / class_totals >= min_fractions)
    has_one_fold = np.bincount(row_labels, folds != folds[class_starts])[row_labels] == 0
    held_out[:, is_heavy | has_one_fold] = 1 / FOLD_COUNT
    weights = np.tile(sample_weight * class_weight[labels], (1 + FOLD_COUNT, 1))
    weights[1:, rows] *= 1 - held_out
    return weights


def fit_calibration(
    trainer: Trainer,
    labels: Indices,
    class_weight: Vector,
    settings: Settings,
    step: int = 0,
    first_fold: int = 0,
) -> Calibration:
    """Apply `calibrate_folds` to the models of formulation `step` on the trainer's path.

    `trainer.weights[first_fold:]` must begin with the result of `compute_calibration_weights`.
    """

    def score_rows(model_index: int, rows: Indices) -> Iterator[tuple[slice, Matrix]]:
        model = trainer.get_result(step, first_fold + model_index)
        for chunk, (scores,) in compute_out_of_fold_scores(trainer, [model], rows, settings):
            yield chunk, scores

    fold_weights = trainer.weights[first_fold : first_fold + 1 + FOLD_COUNT]
    return calibrate_folds(trainer.strategy, fold_weights, labels, class_weight, score_rows)


def calibrate_folds(
    strategy: MulticlassStrategy,
    fold_weights: Matrix,
    labels: Indices,
    class_weight: Vector,
    score_rows: ScoreRows,
) -> Calibration:
    """Fit the sigmoids and the temperature to the class frequencies without `class_weight`.

    For multilabel targets, `class_weight` is `[label, is_present]`, `fold_weights` do not include
    it, and `labels` is ignored.
    """
    function_count = len(strategy.sizes)
    # For each row, the functions that it trains and its sign in each, as [output, row].
    sample_indices, signs, outputs = strategy.gather_samples(slice(None))
    row_functions, row_signs = np.empty((2, strategy.output_count, len(labels)), np.intp)
    row_functions[outputs, sample_indices] = np.arange(function_count).repeat(strategy.sizes)
    row_signs[outputs, sample_indices] = signs

    held_out = fold_weights[0] - fold_weights[1:]
    folds, rows = held_out.nonzero()
    # The temperature and the shifts need all the functions, so they use every `stride`-th row.
    stride = ceil(len(labels) / min(MAX_SAMPLE_ROWS, MAX_SAMPLE_SCORES / function_count))
    row_scores, sampled_scores = [], []
    sample: list[int] = []  # positions in `rows`
    for fold in np.unique(folds):
        fold_rows = rows[folds == fold]
        row_chunks, sampled_chunks = [], []
        for chunk, scores in score_rows(1 + fold, fold_rows):
            row_chunks.append(np.take_along_axis(scores, row_functions[:, fold_rows[chunk]], 0))
            sampled_chunks.append(scores[:, -chunk.start % stride :: stride].copy())
        scores = np.hstack(sampled_chunks)
        shifts = _compute_shifts(score_rows, fold_rows[::stride], scores)
        row_scores.append(np.hstack(row_chunks) + shifts[row_functions[:, fold_rows]])
        sampled_scores.append(scores + shifts[:, None])
        sample.extend(np.flatnonzero(folds == fold)[::stride])

    is_positive = row_signs[:, rows] > 0
    weights = held_out[folds, rows]
    if is_multilabel := class_weight.ndim == 2:
        costs = np.take_along_axis(class_weight, is_positive.view(np.uint8), 1)
    else:
        costs = np.tile(class_weight[labels[rows]], (strategy.output_count, 1))
        weights /= costs[0]
    # A row counts as one observation on average, however small the weights are.
    weights /= min(weights.sum() / np.count_nonzero(fold_weights[0]), 1.0)
    A, B = _fit_sigmoids(
        function_count,
        row_functions[:, rows].ravel(),
        np.hstack(row_scores).ravel(),
        is_positive.ravel(),
        np.tile(weights, strategy.output_count),
        costs.ravel(),
    )
    if is_multilabel:
        return MultilabelCalibration(A, B, 1.0, np.log(class_weight[:, 1] / class_weight[:, 0]))
    calibration = Calibration(A, B, 1.0, np.log(np.maximum(class_weight, _TINY)))
    if function_count == 1:
        return calibration
    logits = calibration.compute_logits(np.hstack(sampled_scores), strategy.pairwise)
    temperature = _fit_temperature(logits, labels[rows[sample]], weights[sample] * stride)
    return calibration._replace(temperature=temperature)


def _compute_shifts(score_rows: ScoreRows, rows: Indices, fold_scores: Matrix) -> Vector:
    """Return the constant to add to each function's `fold_scores[function, row]` on `rows`.

    With a tiny C, one row changes the intercept by more than the scores vary. A function that is
    nearly constant in both the fold's model and the full model is shifted to the latter's mean.
    """
    if not (is_flat := np.ptp(fold_scores, axis=1) < FLAT_SCORE_RANGE).any():
        return np.zeros(len(fold_scores))
    full_scores = np.hstack([scores for _, scores in score_rows(0, rows)])
    is_flat &= np.ptp(full_scores, axis=1) < FLAT_SCORE_RANGE
    return np.where(is_flat, (full_scores - fold_scores).mean(axis=1), 0)


def _fit_sigmoids(
    function_count: int,
    functions: Indices,
    scores: Vector,
    is_positive: Mask,
    weights: Vector,
    costs: Vector,
) -> tuple[Vector, Vector]:
    """Return A and B of each function, by logistic regression with a damped Newton method.

    The arrays have one entry for each example. `functions` holds the index of its function, and
    `costs` its class weight.
    """

    def sum_by_function(values: Any) -> Vector:
        return np.bincount(functions, weights * values, function_count) + _TINY

    positives = sum_by_function(is_positive)
    negatives = sum_by_function(~is_positive)
    mean = sum_by_function(scores) / (positives + negatives)
    x = scores - mean[functions]
    std = np.sqrt(sum_by_function(x * x) / (positives + negatives))
    std = np.where(std > 1e-9, std, 1.0)
    x /= std[functions]

    # Label smoothing keeps the slope finite on separable scores. Platt smooths each side by its
    # own count, which moves the threshold into a small class, so both use the larger count here.
    # Dividing by the cost ratio keeps the smoothing equally small for class-weighted decisions.
    cost_ratio = (sum_by_function(costs * is_positive) / positives) / (
        sum_by_function(costs * ~is_positive) / negatives
    )
    smoothing = 1 / (np.maximum(positives, negatives) + 2)
    positive_target = 1 - smoothing * np.minimum(cost_ratio, 1)
    negative_target = smoothing / np.maximum(cost_ratio, 1)
    targets = np.where(is_positive, positive_target[functions], negative_target[functions])

    def evaluate_loss(slope: Vector, intercept: Vector) -> Matrix:
        terms = np.zeros((6, function_count))
        terms[0] = PRIOR_PRECISION * (slope - PRIOR_SLOPE) ** 2 / 2
        terms[1] = PRIOR_PRECISION * (slope - PRIOR_SLOPE)
        terms[3] = PRIOR_PRECISION
        terms[5] = 1e-12  # keeps the Hessian invertible if every sigmoid saturates
        _add_cross_entropy(functions, x, targets, weights, slope, intercept, terms)
        return terms

    slope = np.ones(function_count)
    intercept = np.log((positives + 1) / (negatives + 1))
    terms = evaluate_loss(slope, intercept)
    for _ in range(100):
        loss, slope_gradient, intercept_gradient, h_slope, h_cross, h_intercept = terms
        determinant = h_slope * h_intercept - h_cross**2
        slope_step = (h_cross * intercept_gradient - h_intercept * slope_gradient) / determinant
        slope_step = np.maximum(slope_step, MIN_SLOPE - slope)
        intercept_step = -(intercept_gradient + h_cross * slope_step) / h_intercept
        decrement = -(slope_gradient * slope_step + intercept_gradient * intercept_step)
        step_size = np.where(decrement > 1e-9 * loss, 1.0, 0.0)
        if not step_size.any():
            break
        for _ in range(40):
            candidate = slope + step_size * slope_step, intercept + step_size * intercept_step
            terms = evaluate_loss(*candidate)
            if (is_lower := terms[0] <= loss).all():
                break
            step_size = np.where(is_lower, step_size, step_size / 2)
        slope, intercept = candidate
    return -slope / std, slope * mean / std - intercept


@jit
def _add_cross_entropy(
    functions: Indices,
    x: Vector,
    targets: Vector,
    weights: Vector,
    slope: Vector,
    intercept: Vector,
    terms: Matrix,
) -> None:
    """Add to `terms[:, function]` the loss, its gradient in (slope, intercept), and the upper
    triangle of its Hessian."""
    for k, function in enumerate(functions):
        z = slope[function] * x[k] + intercept[function]
        odds = exp(-abs(z))  # of the less likely class
        max_probability = 1 / (1 + odds)
        probability = max_probability if z > 0 else odds * max_probability
        residual = weights[k] * (probability - targets[k])
        curvature = weights[k] * odds * max_probability**2
        terms[0, function] += weights[k] * (max(z, 0.0) - log(max_probability) - targets[k] * z)
        terms[1, function] += residual * x[k]
        terms[2, function] += residual
        terms[3, function] += curvature * x[k] ** 2
        terms[4, function] += curvature * x[k]
        terms[5, function] += curvature


def _fit_temperature(logits: Matrix, labels: Indices, weights: Vector) -> float:
    """Return the factor on `logits[class, row]` that minimises the label-smoothed log loss."""
    smoothing = 1 / (weights.sum() + 2)
    logits = logits - logits.max(axis=0)
    true_logits = logits[labels, np.arange(len(labels))]
    target_logits = (1 - smoothing) * true_logits + smoothing * logits.mean(axis=0)

    def compute_loss(temperature: float) -> float:
        normalizers = np.log(np.exp(temperature * logits).sum(axis=0))
        return float(weights @ (normalizers - temperature * target_logits))

    return float(minimize_scalar(compute_loss, bounds=TEMPERATURE_BOUNDS).x)
