"""The probability methods that kernel and linear classifiers share."""

from abc import abstractmethod
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from widemargin.estimators.base import Classifier, Estimator
from widemargin.estimators.dask_predict import map_dask_chunks
from widemargin.estimators.docstrings import fill_docstring
from widemargin.estimators.parameters import is_enabled
from widemargin.estimators.targets import check_multilabel
from widemargin.runtime.arrays import Matrix, Vector
from widemargin.training.calibration import (
    Calibration,
    ClassScoreCalibration,
    MultilabelCalibration,
)


def _check_probability_enabled(classifier: "CalibratedClassifier") -> bool:
    if not is_enabled(classifier.probability):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class CalibratedClassifier(Classifier, Estimator):
    """A classifier with the parameter `probability`."""

    probability: bool = False  # for a pickle from before `LinearSVC` had the parameter

    @abstractmethod
    def _predict_probabilities(self, X: Any) -> Matrix: ...

    def _encode_multilabel(self, y: Any, weights: Vector) -> Matrix:
        """Return an indicator matrix as +1 and -1, and set the attributes of its labels."""
        signs, self.class_weight_ = check_multilabel(self, y, weights)
        self.n_outputs_ = signs.shape[1]
        self.classes_ = np.arange(self.n_outputs_)  # so `classes_.take` maps 0 and 1 to themselves
        return signs

    def _set_calibration(self, calibration: Calibration) -> None:
        self.probA_, self.probB_, self.temperature_, self.logit_offset_ = calibration

    def _get_calibration(self) -> Calibration | None:
        if "temperature_" not in vars(self):
            return None
        # In a model from release 0.1.0, the class weights are part of the sigmoids.
        offsets = vars(self).get("logit_offset_", np.zeros(len(self.classes_)))
        calibration_class = MultilabelCalibration if self._is_multioutput else Calibration
        if "sigmoid_input_" in vars(self):  # converted from a `CalibratedClassifierCV`
            calibration_class = ClassScoreCalibration
        return calibration_class(self.probA_, self.probB_, self.temperature_, offsets)

    @available_if(_check_probability_enabled)
    @fill_docstring()
    @map_dask_chunks
    def predict_proba(self, X: Any) -> Matrix:
        """Estimate the probability of each class. It requires `probability=True`.

        The probabilities follow the class frequencies of the training data, counting
        `sample_weight` but not `class_weight`.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`. After a multilabel fit they are
            independent, so a row need not sum to 1.
        """
        self._check_fitted()
        if "probA_" not in vars(self):
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False. Fit again."
            )
        return self._predict_probabilities(X)

    @available_if(_check_probability_enabled)
    @fill_docstring()
    def predict_log_proba(self, X: Any) -> Matrix:
        """Compute the natural logarithm of `predict_proba`.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The log probabilities, in the order of `classes_`.
        """
        return np.log(self.predict_proba(X))
