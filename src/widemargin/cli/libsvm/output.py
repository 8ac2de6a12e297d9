"""The lines that `svm-train` and `svm-predict` print: the training log and the test scores."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from widemargin.cli.libsvm.options import EPSILON_SVR, NU_SVC, NU_SVR, ONE_CLASS, TrainingOptions
from widemargin.formats.libsvm.model_text import LibsvmModel
from widemargin.formats.libsvm.parser import ParsedRows
from widemargin.formats.libsvm.prediction import Predictor
from widemargin.runtime.arrays import Indices, Vector, compute_offsets, to_dense

BOUND_FRACTION = 1 - 1e-9  # a coefficient past this fraction of its bound counts as bounded


class RunningScores:
    """Accuracy, mean squared error and squared correlation, accumulated over batches.

    A score that is undefined, for no rows or for constant values, is NaN, as in LIBSVM.
    """

    def __init__(self) -> None:
        self.row_count = self.correct_count = 0
        self._squared_error = 0.0
        self._moments = np.zeros((3, 3))  # Z'Z for the columns Z = [prediction, target, 1]

    @np.errstate(all="ignore")
    def add_batch(self, predictions: Vector, targets: Vector) -> None:
        if not self.row_count:  # moments about the first row, so that an offset cannot cancel
            self._origin = np.array([predictions[0], targets[0], 0])
        self.row_count += len(targets)
        self.correct_count += int((predictions == targets).sum())
        self._squared_error += float(((predictions - targets) ** 2).sum())
        columns = np.column_stack([predictions, targets, np.ones(len(targets))]) - self._origin
        self._moments += columns.T @ columns

    @np.errstate(all="ignore")
    def format_scores(self, is_regression: bool) -> list[str]:
        if not is_regression:
            return [f"Accuracy = {np.divide(100 * self.correct_count, self.row_count):g}%"]
        covariance = self.row_count * self._moments - np.outer(self._moments[2], self._moments[2])
        r_squared = covariance[0, 1] ** 2 / (covariance[0, 0] * covariance[1, 1])
        return [
            f"Mean squared error = {np.divide(self._squared_error, self.row_count):g}",
            f"Squared correlation coefficient = {r_squared:g}",
        ]


def format_laplace_model(sigma: float, padding: str = "") -> str:
    """Describe a regressor's error model. Only `svm-train` pads `sigma` with a space."""
    return (
        "Prob. model for test data: target value = predicted value + z,\n"
        f"z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma={padding}{sigma:g}"
    )


def format_single_problem_log(
    model: LibsvmModel, estimator: Any, rows: ParsedRows, y: Vector, options: TrainingOptions
) -> Iterator[str]:
    """Yield the log of a regression or one-class `estimator`, fitted on `rows` and targets `y`."""
    support = estimator.support_
    coef = to_dense(estimator.dual_coef_)[0]
    predictor = Predictor(model)
    scores = predictor.evaluate(rows.take(support), np.ravel) if len(coef) else np.zeros(0)
    objective = float(coef @ (scores + model.rho[0]) / 2)
    bound = 1.0 if options.svm_type == ONE_CLASS else options.C
    yield f"optimization finished, #iter = {estimator.n_iter_}"
    if options.svm_type == EPSILON_SVR:
        objective += options.epsilon * abs(coef).sum() - y[support] @ coef
        yield f"nu = {abs(coef).sum() / (options.C * len(y)):f}"
    elif options.svm_type == NU_SVR:
        objective -= y[support] @ coef
        errors = abs(y - predictor.predict(rows))
        yield f"epsilon = {_compute_tube_width(errors, support, coef, bound):f}"
    yield from _format_solution(objective, model.rho[0], coef, bound)
    if model.prob_a:
        yield format_laplace_model(model.prob_a[0], " ")


def format_classifier_log(
    model: LibsvmModel, estimator: Any, rows: ParsedRows, y: Indices, options: TrainingOptions
) -> Iterator[str]:
    """Yield the log of each class pair of `estimator`, fitted on `rows` and class indices `y`."""
    class_count = len(model.labels)
    pairs = np.array(list(combinations(range(class_count), 2)))
    boundaries = compute_offsets(estimator.n_support_)[1:-1]
    # scikit-learn negates LIBSVM's coefficients for two classes.
    dual_coef = to_dense(estimator.dual_coef_).T * (-1 if class_count == 2 else 1)
    class_coefs = np.split(dual_coef, boundaries)
    # |w|^2 is the sum of coef * score over a pair's support vectors: rho cancels, as sum(coef) = 0.
    squared_norms = np.zeros(len(pairs))
    predictor = Predictor(model)
    for class_index, support in enumerate(np.split(estimator.support_, boundaries)):
        if len(support):
            has_class = (pairs == class_index).any(axis=1)
            scores = predictor.evaluate(rows.take(support), lambda f: f[:, has_class])  # noqa: B023
            squared_norms[has_class] += (class_coefs[class_index] * scores).sum(axis=0)
    class_sizes = np.bincount(y)[estimator.classes_]
    class_C = options.C * estimator.class_weight_
    for pair_index, (i, j) in enumerate(pairs):
        coef = np.append(class_coefs[i][:, j - 1], class_coefs[j][:, i])
        mean_alpha = abs(coef).sum() / (class_sizes[i] + class_sizes[j])
        objective = squared_norms[pair_index] / 2
        yield f"optimization finished, #iter = {estimator.n_iter_[pair_index]}"
        if options.svm_type == NU_SVC:
            bound = mean_alpha / estimator.nu
            yield f"C = {bound:f}"
        else:
            bound = np.where(coef > 0, class_C[i], class_C[j])
            objective -= abs(coef).sum()
            if class_C[i] == class_C[j]:
                yield f"nu = {mean_alpha / class_C[i]:f}"
        yield from _format_solution(objective, model.rho[pair_index], coef, bound)
    yield f"Total nSV = {sum(model.counts)}"


def _format_solution(objective: float, rho: float, coef: Vector, bound: Any) -> Iterator[str]:
    is_bounded = (abs(coef) >= BOUND_FRACTION * bound) & (coef != 0)
    yield f"obj = {objective:f}, rho = {rho:f}"
    yield f"nSV = {np.count_nonzero(coef)}, nBSV = {is_bounded.sum()}"


def _compute_tube_width(errors: Vector, support: Indices, coef: Vector, bound: float) -> float:
    """Return nu-SVR's epsilon: the mean absolute error of the free support vectors.

    With none, it is the midpoint between the errors inside the tube and those outside it.
    """
    if (is_free := abs(coef) < BOUND_FRACTION * bound).any():
        return float(errors[support[is_free]].mean())
    max_inside = np.delete(errors, support).max(initial=0)
    return float((max_inside + errors[support].min(initial=errors.max())) / 2)
