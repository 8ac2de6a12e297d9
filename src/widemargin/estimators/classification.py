"""The base class of the kernel classifiers: classes, voting and probabilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from widemargin.estimators.dask_predict import map_dask_chunks
from widemargin.estimators.docstrings import fill_docstring
from widemargin.estimators.kernel_fit import BaseKernelSVM, ValidatedData
from widemargin.estimators.parameters import is_enabled
from widemargin.estimators.probabilities import CalibratedClassifier
from widemargin.estimators.targets import check_classes
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.solvers.problem import Settings
from widemargin.training.calibration import (
    compute_calibration_weights,
    compute_fold_weights,
    fit_calibration,
)
from widemargin.training.coupling import couple_probabilities
from widemargin.training.multiclass import (
    MulticlassStrategy,
    OneVsOne,
    OneVsRest,
    SingleProblem,
    compute_class_scores,
    find_certain_labels,
)
from widemargin.training.trainer import FitResult, Trainer
from widemargin.training.training_set import TrainingSet


class KernelClassifier(CalibratedClassifier, BaseKernelSVM):
    """Private methods take `scores[function, row]`, with the sign of `dual_coef_`."""

    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    multi_class: str

    _calibration_folds: Indices | None = None  # set only within `fit_with_calibration_folds`

    @property
    def _groups_by_class(self) -> bool:
        return not self._is_multioutput

    def _check_targets(self, y: Any, weights: Vector) -> tuple[Vector, Vector]:
        if self.multi_class == "ovr" and self.decision_function_shape == "ovo":
            raise ValueError(
                "multi_class='ovr' trains no pairs, so decision_function_shape must be 'ovr'."
            )
        self.classes_, self.class_weight_, labels, weights = check_classes(self, y, weights)
        return labels.astype(np.float64), weights

    def _create_strategy(self, training_set: TrainingSet) -> MulticlassStrategy:
        if training_set.y.ndim == 2:
            return super()._create_strategy(training_set)
        if training_set.y[-1] == 1:  # y is ascending, so there are two classes
            return SingleProblem(1.0 - 2.0 * training_set.y)
        class_sizes = np.bincount(training_set.y.astype(np.intp))
        return OneVsOne(class_sizes) if self.multi_class == "ovo" else OneVsRest(class_sizes)

    def _get_coefficient_sign(self) -> float:
        # The solver's positive class is a pair's first, and scikit-learn's is `classes_[1]`.
        return -1.0 if len(self.classes_) == 2 and not self._is_multioutput else 1.0

    def _compute_fold_weights(self, data: ValidatedData) -> Matrix:
        if not is_enabled(self.probability):
            return super()._compute_fold_weights(data)
        if self._is_multioutput:
            return compute_fold_weights(data.training_set.weights)
        labels = data.training_set.y.astype(np.intp)
        duplicates = data.training_set.duplicates
        sample_weight = duplicates.sum_weights(data.sample_weight)
        if (folds := self._calibration_folds) is not None:
            folds = folds[duplicates.unique_rows]
        return compute_calibration_weights(labels, sample_weight, self.class_weight_, folds)

    def _finalize_fit(
        self, data: ValidatedData, fit: FitResult, trainer: Trainer, settings: Settings
    ) -> None:
        super()._finalize_fit(data, fit, trainer, settings)
        if is_enabled(self.probability):
            labels = self._get_class_indices(data.training_set.y).astype(np.intp)
            self._set_calibration(fit_calibration(trainer, labels, self.class_weight_, settings))

    @fill_docstring()
    @map_dask_chunks
    def margin_score(self, X: Any) -> Matrix:
        """Compute the uncalibrated SVM scores, which are -1 or +1 on the margin of a function.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            The result of `decision_function` with `probability=False`.
        """
        return self._evaluate(X, self._format_scores, self._count_score_columns())

    @fill_docstring()
    @map_dask_chunks
    def decision_function(self, X: Any) -> Matrix:
        """Compute the scores by which `predict` selects a class.

        With `probability=True` they are log odds (for two classes, or for pairs) or log
        probabilities, after multiplying each class's probability by `class_weight_`.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            For two classes, one score that is positive for `classes_[1]`. Otherwise the columns
            follow `decision_function_shape`.
        """
        if not (calibration := self._get_calibration()):
            return self.margin_score(X)

        def calibrate_scores(scores: Matrix) -> Matrix:
            if len(scores) == 1:
                return -calibration.compute_pair_decisions(-scores)[0]
            if self._returns_pair_scores():
                return calibration.compute_pair_decisions(scores).T.copy()
            return calibration.compute_class_decisions(scores, self._layout.pairwise).T.copy()

        return self._evaluate(X, calibrate_scores, self._count_score_columns())

    @fill_docstring()
    @map_dask_chunks
    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the class of each sample.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_labels)
            Labels from `classes_` or, after a multilabel fit, 0 or 1 for each label.
        """
        calibration = self._get_calibration()

        def select_classes(scores: Matrix) -> Indices:
            if not calibration:
                return self._predict_class_indices(scores, self._layout.pairwise)
            scores = self._get_coefficient_sign() * scores
            return calibration.predict_class_indices(scores, self._layout.pairwise)

        if self._is_multioutput:
            class_indices = self._evaluate(X, select_classes, len(self.classes_))
        else:
            find_certain = None if calibration else self._find_certain_labels
            class_indices = self._evaluate(X, select_classes, 1, find_certain)
        return self.classes_.take(class_indices)

    def _predict_probabilities(self, X: Any) -> Matrix:
        return self._evaluate(X, self._compute_probabilities, len(self.classes_))

    def _returns_pair_scores(self) -> bool:
        return self._layout.pairwise and self.decision_function_shape == "ovo"

    def _count_score_columns(self) -> int:
        self._check_fitted()
        return len(self.intercept_ if self._returns_pair_scores() else self.classes_)

    def _format_scores(self, scores: Matrix) -> Matrix:
        if len(scores) == 1:
            return scores[0]
        if self._layout.pairwise and not self._returns_pair_scores():
            scores = compute_class_scores(scores, len(self.classes_))
        return np.ascontiguousarray(scores.T)

    def _predict_class_indices(self, scores: Matrix, pairwise: bool) -> Indices:
        if len(scores) == 1:
            return (scores[0] > 0.0).view(np.uint8)
        if self._is_multioutput:
            return (scores.T > 0).view(np.uint8)
        if pairwise:
            scores = compute_class_scores(scores, len(self.classes_), self.break_ties)
        if (order := vars(self).get("class_order_")) is not None:  # a LIBSVM file's order for ties
            return order[scores[order].argmax(axis=0)]
        return scores.argmax(axis=0)

    def _find_certain_labels(self, scores: Matrix, error_bounds: Vector) -> Indices:
        return find_certain_labels(scores, error_bounds, len(self.classes_), self._layout.pairwise)

    def _compute_probabilities(self, scores: Matrix) -> Matrix:
        scores = self._get_coefficient_sign() * scores
        if "coupling_" in vars(self):  # a model imported from LIBSVM or scikit-learn
            order = vars(self).get("class_order_")
            return couple_probabilities(scores.T, self.probA_, self.probB_, self.coupling_, order)
        calibration = self._get_calibration()
        assert calibration
        return calibration.compute_probabilities(scores, self._layout.pairwise)


def fit_with_calibration_folds(
    classifier: KernelClassifier, X: Any, y: Any, fold_indices: Indices
) -> None:
    """Fit `classifier`, holding sample i out of calibration fold `fold_indices[i]`.

    The indices are in `range(FOLD_COUNT)`, and equal samples must have equal indices.
    """
    classifier._calibration_folds = np.asarray(fold_indices)
    try:
        classifier.fit(X, y)
    finally:
        del classifier._calibration_folds
