"""Multilabel targets and calibration for linear classifiers, on top of `train_path`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from time import monotonic

import numpy as np

from widemargin.runtime.arrays import FeatureMatrix, Indices, Matrix, Vector
from widemargin.solvers.problem import DualProblem, Settings
from widemargin.training.calibration import (
    FOLD_COUNT,
    Calibration,
    calibrate_folds,
    compute_calibration_weights,
    compute_fold_weights,
)
from widemargin.training.linear import LinearFit, LinearObjective, train_path
from widemargin.training.multiclass import (
    MulticlassStrategy,
    MultiOutput,
    OneVsRest,
    SingleProblem,
    evaluate_linear,
)
from widemargin.training.progress import track_batches
from widemargin.training.training_set import TrainingSet


@dataclass(frozen=True)
class MultilabelObjective(LinearObjective):
    """A binary problem for each label. A row's y is an index into `label_sets`.

    `class_count` is zero, because a subsample need not contain every label set.
    """

    label_sets: Matrix = field(kw_only=True)  # `[label set, label]`, of +1 and -1
    class_weight: Matrix = field(kw_only=True)  # `[label, is_present]`

    @property
    def function_count(self) -> int:
        return self.label_sets.shape[1]

    @property
    def binary(self) -> LinearObjective:
        """The objective of one label."""
        return LinearObjective(2, self.squared, l1=self.l1, intercept=self.intercept)

    def build_problem(self, function: int, y: Vector, weights: Vector, C: float) -> DualProblem:
        is_present = (self.label_sets[y.astype(np.intp), function] > 0).view(np.uint8)
        weights = weights * self.class_weight[function, is_present]
        return self.binary.build_problem(0, is_present.astype(np.float64), weights, C)


def train_calibrated(
    X: FeatureMatrix,
    y: Vector,
    weights: Vector,
    objective: LinearObjective,
    C: float,
    class_weight: Vector,
    settings: Settings,
) -> tuple[LinearFit, Calibration]:
    """Return the fit of `train_path`, and its calibration on out-of-fold scores.

    `weights` include `class_weight`, unless the objective is multilabel.
    """
    is_multilabel = isinstance(objective, MultilabelObjective)
    # Duplicates are merged, so that no fold trains on a copy of a row that it holds out.
    training_set = TrainingSet.from_arrays(X, y, weights, merge=True, by_class=not is_multilabel)
    unique_rows = training_set.duplicates.unique_rows
    labels = training_set.y.astype(np.intp)
    strategy: MulticlassStrategy
    if isinstance(objective, MultilabelObjective):
        strategy = MultiOutput(objective.label_sets[labels])
        fold_weights = compute_fold_weights(training_set.weights)
    else:
        strategy = OneVsRest(np.bincount(labels))
        if objective.class_count == 2:
            strategy = SingleProblem(1 - 2 * training_set.y)
        sample_weight = training_set.weights / class_weight[labels]
        fold_weights = compute_calibration_weights(labels, sample_weight, class_weight)

    fits: list[LinearFit] = []
    finish_fit = track_batches(settings, 1 + FOLD_COUNT)
    for index, unique_weights in enumerate(fold_weights):
        row_weights = np.bincount(unique_rows, unique_weights, len(y)) if index else weights
        # Each remaining fit gets an equal part of the remaining time.
        seconds = (settings.deadline - monotonic()) / (len(fold_weights) - index)
        fold_settings = replace(settings, deadline=monotonic() + seconds)
        fits += train_path(X, y, row_weights, objective, [C], fold_settings)
        finish_fit()

    def score_rows(model_index: int, rows: Indices) -> Iterator[tuple[slice, Matrix]]:
        fit = fits[model_index]
        scores = evaluate_linear(X[unique_rows[rows]], fit.coef, fit.intercepts, np.transpose).T
        # A single function is positive for the second class, and its sigmoid is for the first.
        yield slice(0, len(rows)), -scores if len(scores) == 1 else scores

    return fits[0], calibrate_folds(strategy, fold_weights, labels, class_weight, score_rows)
