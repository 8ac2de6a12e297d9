"""`LinearSVC` and `LinearSVR`."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.callback import CallbackSupportMixin
from sklearn.utils import Tags

from widemargin.estimators.base import Estimator, Regressor, open_solver_settings
from widemargin.estimators.dask_predict import map_dask_chunks
from widemargin.estimators.docstrings import LINEAR_ENTRIES, fill_docstring
from widemargin.estimators.parameters import (
    FLAG,
    NONE,
    PARAMETER_RULES,
    POSITIVE,
    Rule,
    check_parameters,
    create_option_rule,
    is_enabled,
)
from widemargin.estimators.probabilities import CalibratedClassifier
from widemargin.estimators.progress import open_fit_task, warn_if_unsolved
from widemargin.estimators.sklearn_internals import apply_sparse_interface
from widemargin.estimators.targets import (
    OneClassError,
    check_classes,
    check_labels,
    check_targets,
    is_multioutput,
)
from widemargin.estimators.validation import check_and_multiply, check_feature_matrix, check_weights
from widemargin.runtime.arrays import FeatureMatrix, Matrix, Vector, find_max, to_dense
from widemargin.runtime.dask_detection import is_dask
from widemargin.solvers.problem import Settings
from widemargin.training.linear import LinearFit, LinearObjective, train_path
from widemargin.training.linear_classification import MultilabelObjective, train_calibrated
from widemargin.training.progress import get_progress
from widemargin.training.training_set import index_unique_targets

type EncodedTargets = tuple[Vector, Vector, LinearObjective]

_MEASURE = "relative duality gap"
LINEAR_RULES = PARAMETER_RULES | {
    "dual": create_option_rule("auto") | FLAG,
    "fit_intercept": FLAG,
    "intercept_scaling": NONE | POSITIVE,
    "penalty": create_option_rule("l1", "l2"),
    "multi_class": create_option_rule("ovr", "crammer_singer"),
}


class BaseLinearSVM(CallbackSupportMixin, Estimator):
    """Subclasses validate the targets and define the objective."""

    C: float
    loss: str
    fit_intercept: bool
    intercept_scaling: float | None
    coef_: Any
    intercept_: Any

    _loss_rule: Rule

    @abstractmethod
    def _encode_targets(self, y: Any, weights: Vector) -> EncodedTargets:
        """Return numeric targets, the weights times any class weights, and the objective."""

    @property
    def _intercept(self) -> float | None:
        """The value for `LinearObjective.intercept`."""
        if not self.fit_intercept:
            return 0.0
        return None if self.intercept_scaling is None else float(self.intercept_scaling)

    @fill_docstring(LINEAR_ENTRIES)
    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Fit the model. A Dask array X is trained on its cluster.

        Parameters
        ----------
        $parameters

        Returns
        -------
        self : object
            The fitted estimator.
        """
        check_parameters(self, LINEAR_RULES | {"loss": self._loss_rule})
        with (
            open_fit_task(self, X, y, sample_weight, params) as fit_task,
            open_solver_settings(self, _MEASURE) as settings,
        ):
            if is_dask(X):
                from widemargin.estimators import dask_fit  # imports Dask

                specification = dask_fit.LinearFitSpecification(
                    estimator=self,
                    has_callbacks=fit_task.context is not None,
                    encode_targets=self._encode_targets,
                    C=float(self.C),
                )
                result = dask_fit.train_linear_model(specification, X, y, sample_weight, settings)
                self._set_fitted_attributes(result)
            else:
                matrix = check_feature_matrix(self, X, reset=True)
                targets = self._encode_targets(y, check_weights(sample_weight, matrix.shape[0]))
                result = fit_task.run_stages(partial(self._train, matrix, targets), settings)
        if progress := get_progress(settings):
            progress.report_completion(self.n_iter_, self.duality_gap_)
        warn_if_unsolved(self, result.statuses, result.gaps, _MEASURE)
        return self

    def _train(self, X: FeatureMatrix, targets: EncodedTargets, settings: Settings) -> LinearFit:
        (result,) = train_path(X, *targets, [self.C], settings)
        self._set_fitted_attributes(result)
        return result

    def _set_fitted_attributes(self, result: LinearFit) -> None:
        self.coef_ = result.coef if isinstance(self, ClassifierMixin) else result.coef[0]
        self.intercept_ = result.intercepts if self.fit_intercept else 0.0
        self.n_iter_ = int(find_max(result.iteration_counts))
        self.duality_gap_ = float(find_max(result.gaps))

    def _compute_scores(self, X: ArrayLike) -> Matrix:
        self._check_fitted()
        scores = check_and_multiply(self, X, self.coef_.T)
        scores += self.intercept_
        return scores

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@fill_docstring(LINEAR_ENTRIES)
class LinearSVC(CalibratedClassifier, BaseLinearSVM):
    """Linear support vector classification, for dense or sparse data of any size.

    It minimises `|w|^2 / 2`, or `|w|_1`, plus C times the summed loss. Unlike scikit-learn's, the
    intercept is not penalised by default, and `tol` bounds the distance from the optimum. A y with
    several columns of 0 and 1 is multilabel, and gets a binary classifier for each label.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $coef_
    $intercept_
    $classifier_attributes
    $n_outputs_
    $duality_gap_
    $n_iter_
    $n_features_in_
    $feature_names_in_

    Examples
    --------
    >>> from widemargin import LinearSVC
    >>> model = LinearSVC().fit([[0, 0], [1, 1], [3, 3], [4, 4]], ["a", "a", "b", "b"])
    >>> model.predict([[0, 1], [4, 3]]).tolist()
    ['a', 'b']
    """

    penalty: str
    multi_class: str
    class_weight: Any

    _loss_rule = create_option_rule("hinge", "squared_hinge")

    def __init__(
        self,
        penalty: Literal["l2", "l1"] = "l2",
        loss: Literal["squared_hinge", "hinge"] = "squared_hinge",
        *,
        dual: bool | Literal["auto"] = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: Literal["ovr", "crammer_singer"] = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        probability: bool = False,
        verbose: bool | int = 0,
        random_state: int | np.random.RandomState | None = None,
        max_iter: int = -1,
        max_time: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _encode_targets(self, y: Any, weights: Vector) -> EncodedTargets:
        if is_multioutput(y):
            return self._encode_label_sets(y, weights)
        try:
            self.classes_, self.class_weight_, labels, weights = check_classes(self, y, weights)
        except OneClassError:
            # A bootstrap sample may give weight to one class only. The model then predicts it.
            self.classes_, labels = check_labels(self, y, len(weights))
            self.class_weight_ = np.ones(len(self.classes_))
            has_one_class = len(self.classes_) > 1 and not np.ptp(labels[weights > 0])
            if is_enabled(self.probability) or not has_one_class:
                raise
        crammer_singer = self.multi_class == "crammer_singer"  # ignores `loss` and `penalty`
        objective = LinearObjective(
            len(self.classes_),
            squared=self.loss == "squared_hinge" and not crammer_singer,
            l1=self.penalty == "l1" and not crammer_singer,
            crammer_singer=crammer_singer,
            intercept=self._intercept,
        )
        return labels.astype(np.float64), weights, objective

    def _encode_label_sets(self, y: Any, weights: Vector) -> EncodedTargets:
        if self.multi_class == "crammer_singer":
            raise ValueError(
                "multi_class='crammer_singer' selects one class for each row, so it cannot fit a "
                "multilabel y. Use multi_class='ovr'."
            )
        label_sets, indices = index_unique_targets(self._encode_multilabel(y, weights))
        objective = MultilabelObjective(
            class_count=0,
            squared=self.loss == "squared_hinge",
            l1=self.penalty == "l1",
            intercept=self._intercept,
            label_sets=label_sets,
            class_weight=self.class_weight_,
        )
        return indices, weights, objective

    def _train(self, X: FeatureMatrix, targets: EncodedTargets, settings: Settings) -> LinearFit:
        if not is_enabled(self.probability):
            return super()._train(X, targets, settings)
        result, calibration = train_calibrated(X, *targets, self.C, self.class_weight_, settings)
        self._set_fitted_attributes(result)
        self._set_calibration(calibration)
        return result

    def _predict_probabilities(self, X: Any) -> Matrix:
        calibration = self._get_calibration()
        assert calibration
        scores = self._compute_scores(X).T
        return calibration.compute_probabilities(-scores if len(scores) == 1 else scores, False)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.multi_class != "crammer_singer"
        return tags

    @map_dask_chunks
    @fill_docstring(LINEAR_ENTRIES)
    def decision_function(self, X: ArrayLike) -> Matrix:
        """Return the scores by which `predict` selects a class.

        They equal `margin_score` or, with `probability=True`, the log odds (for two classes, or for
        labels) or log probabilities after multiplying each probability by `class_weight_`.

        Parameters
        ----------
        $X

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, a positive score predicts `classes_[1]`.
        """
        scores = self._compute_scores(X)
        calibration = self._get_calibration()
        if scores.shape[1] == 1:
            return (
                -calibration.compute_pair_decisions(-scores.T)[0] if calibration else scores[:, 0]
            )
        return calibration.compute_class_decisions(scores.T, False).T if calibration else scores

    @map_dask_chunks
    @fill_docstring(LINEAR_ENTRIES)
    def margin_score(self, X: ArrayLike) -> Matrix:
        """Return the raw scores `X @ coef_.T + intercept_`, which are +1 or -1 on the margin.

        Parameters
        ----------
        $X

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            The result of `decision_function` with `probability=False`.
        """
        scores = self._compute_scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @map_dask_chunks
    @fill_docstring(LINEAR_ENTRIES)
    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the class with the highest score.

        Parameters
        ----------
        $X

        Returns
        -------
        labels : ndarray of shape (n_samples,) or (n_samples, n_labels)
            Labels from `classes_` or, after a multilabel fit, 0 or 1 for each label.
        """
        scores = self.decision_function(X)
        is_binary = scores.ndim == 1 or self._is_multioutput
        return self.classes_.take(
            (scores > 0).view(np.uint8) if is_binary else scores.argmax(axis=1)
        )

    def sparsify(self) -> Self:
        """Store `coef_` in CSR format, which saves memory after a fit with `penalty="l1"`.

        Returns
        -------
        self : object
            The estimator.
        """
        self._check_fitted()
        self.coef_ = apply_sparse_interface(sp.csr_array(self.coef_))
        return self

    def densify(self) -> Self:
        """Store `coef_` as an ndarray again.

        Returns
        -------
        self : object
            The estimator.
        """
        self._check_fitted()
        self.coef_ = to_dense(self.coef_)
        return self


@fill_docstring(
    LINEAR_ENTRIES,
    loss="""{"epsilon_insensitive", "squared_epsilon_insensitive"}
        The loss `max(0, abs(y - prediction) - epsilon)`, or its square.""",
)
class LinearSVR(Regressor, BaseLinearSVM):
    """Linear support vector regression, for dense or sparse data of any size.

    It minimises `|w|^2 / 2` plus C times the summed loss. Unlike scikit-learn's, the intercept is
    not penalised by default, and `tol` bounds the distance from the optimum.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $coef_
    $intercept_
    $duality_gap_
    $n_iter_
    $n_features_in_
    $feature_names_in_

    Examples
    --------
    >>> from widemargin import LinearSVR
    >>> model = LinearSVR(C=10).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> model.predict([[4]]).round(1).tolist()
    [9.0]
    """

    epsilon: float

    _loss_rule = create_option_rule("epsilon_insensitive", "squared_epsilon_insensitive")

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-4,
        C: float = 1.0,
        loss: Literal["epsilon_insensitive", "squared_epsilon_insensitive"] = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float | None = None,
        dual: bool | Literal["auto"] = "auto",
        verbose: bool | int = 0,
        random_state: int | np.random.RandomState | None = None,
        max_iter: int = -1,
        max_time: float | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _encode_targets(self, y: Any, weights: Vector) -> EncodedTargets:
        squared = self.loss.startswith("squared")
        objective = LinearObjective(0, squared, float(self.epsilon), intercept=self._intercept)
        return check_targets(self, y, len(weights)), weights, objective

    @map_dask_chunks
    @fill_docstring(LINEAR_ENTRIES)
    def predict(self, X: ArrayLike) -> Vector:
        """Return `X @ coef_ + intercept_`.

        Parameters
        ----------
        $X

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
            The predicted targets.
        """
        return self._compute_scores(X)
