"""The `DecisionModel` of any model that a caller passes, and its per-class quantities."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from widemargin.estimators.decision_model import DecisionModel
from widemargin.estimators.kernel_model import KernelModel
from widemargin.estimators.linear import BaseLinearSVM
from widemargin.kernels.inputs import as_feature_matrix, count_rows, take_rows
from widemargin.runtime.arrays import Indices, Matrix, Vector

REST = -1  # the class index of "all the others" in one-vs-rest


def unwrap_estimator(model: Any) -> tuple[tuple[Any, ...], Any]:
    """Return the transformers and the final estimator inside any pipelines and searches."""
    if hasattr(model, "best_estimator_"):
        return unwrap_estimator(model.best_estimator_)
    if not isinstance(model, Pipeline):
        return (), model
    inner_transformers, estimator = unwrap_estimator(model[-1])
    transformers = (step for _, step in model.steps[:-1] if step not in (None, "passthrough"))
    return (*transformers, *inner_transformers), estimator


def is_svm(model: Any) -> bool:
    """Return whether `model` is, or ends in, one of widemargin's SVMs."""
    return isinstance(unwrap_estimator(model)[1], KernelModel | BaseLinearSVM)


def extract_decision_model(model: Any, allow_multioutput: bool = False) -> DecisionModel:
    """Return the decision functions of an SVM, which may be inside a pipeline or a search."""
    transformers, estimator = unwrap_estimator(model)
    if not is_svm(estimator):
        module = type(estimator).__module__
        hint = " Convert it with widemargin.from_sklearn." * module.startswith("sklearn.svm.")
        raise TypeError(
            "Expected one of widemargin's SVMs, alone or at the end of a Pipeline, but got "
            f"{module}.{type(estimator).__name__}.{hint}"
        )
    check_is_fitted(estimator)
    result = replace(DecisionModel.from_estimator(estimator), transformers=transformers)
    if result.is_multioutput and not allow_multioutput:
        raise ValueError(
            f"This {type(estimator).__name__} has an output for each of several targets, labels or "
            "quantiles, and this function takes a model with one. Fit a model for that output."
        )
    if len(result.intercepts) == 1 or getattr(estimator, "multi_class", "") != "crammer_singer":
        return result
    # Crammer and Singer's margins lie between pairs of classes, where their scores differ by 1.
    first, second = np.triu_indices(len(result.classes), 1)
    weights, intercepts = (v[first] - v[second] for v in (result.weights, result.intercepts))
    return replace(result, weights=weights, intercepts=intercepts, pairwise=True)


def get_class_pairs(model: DecisionModel) -> Indices:
    """Return `[function, 2]`: the index of each function's positive and negative class."""
    class_count = len(model.classes)
    if class_count == 2:
        return np.array([[1, 0]])
    if model.pairwise:
        return np.transpose(np.triu_indices(class_count, 1))
    return np.column_stack([np.arange(class_count), np.full(class_count, REST)])


def get_function_names(model: DecisionModel) -> list[str]:
    if model.is_multioutput:
        return [f"output {index}" for index in range(len(model.intercepts))]
    if model.classes is None:
        return [type(model.estimator).__name__]
    labels = [*map(str, model.classes), "the rest"]
    return [f"{labels[first]} against {labels[second]}" for first, second in get_class_pairs(model)]


def compute_training_scores(model: DecisionModel, X: Any, y: Indices | Vector) -> Matrix:
    """Return each row's scores in the problems of its class index `y`, in `dual_coef_`'s layout.

    With many classes these are a small fraction of all pairs' scores, which may exceed memory.
    """
    if not model.pairwise:
        return model.compute_scores(X).T
    class_pairs = get_class_pairs(model)
    scores = np.empty((len(model.classes) - 1, len(y)))
    for class_index in np.unique(y):
        row_indices = np.flatnonzero(y == class_index)
        pair_indices = np.flatnonzero((class_pairs == class_index).any(axis=1))
        scores[:, row_indices] = model.compute_scores(take_rows(X, row_indices), pair_indices).T
    return scores


def has_features(model: DecisionModel, X: Any) -> bool:
    """Return whether the prepared rows `X` are numeric features, not objects or kernel values."""
    if model.is_precomputed or len(getattr(X, "shape", ())) != 2:
        return False
    return sp.issparse(X) or np.asarray(X).dtype.kind in "fiub"


def convert_like(points: Any, X: Any) -> Any:
    """Return `points` as a data frame if `X` is one, for code that selects columns by name."""
    if not hasattr(X, "columns"):
        return points
    return type(X)(dict(zip(X.columns, points.T, strict=True)))


def matches_training_rows(model: DecisionModel, X: Any) -> bool:
    """Return whether X has the training row count, with the support vectors at their indices."""
    if count_rows(X) != getattr(model.estimator, "shape_fit_", (None,))[0]:
        return False
    if not (len(model.support) and has_features(model, X)):
        return True
    actual, expected = map(as_feature_matrix, (take_rows(X, model.support), model.vectors))
    if sp.issparse(actual) or sp.issparse(expected):
        actual, expected = sp.csr_array(actual), sp.csr_array(expected)
    # A pipeline's `transform` may round differently from its `fit_transform`.
    return bool(abs(actual - expected).max() <= 1e-6 * abs(expected).max())


def encode_labels(classes: Any, labels: Any) -> Indices:
    """Return each label's index in `classes`."""
    indices = {label: index for index, label in enumerate(classes.tolist())}
    try:
        return np.array([indices[label] for label in np.asarray(labels).tolist()], np.intp)
    except KeyError as error:
        raise ValueError(f"{error} is not among the classes {list(indices)}.") from None
