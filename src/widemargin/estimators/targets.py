"""Validation of y, as regression targets or class labels, and of `class_weight`."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from sklearn.utils.validation import column_or_1d

from widemargin.runtime.arrays import Indices, Mask, Matrix, Vector
from widemargin.runtime.dask_detection import check_not_dask
from widemargin.runtime.devices import to_host
from widemargin.runtime.memory import check_memory

MAX_CLASSES = 20_000


class OneClassError(ValueError):
    """A classifier was given fewer than two classes of positive weight."""


def check_column(estimator: Any, y: Any, row_count: int) -> NDArray[Any]:
    """Return y as a one-dimensional array of length `row_count`."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    if not (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind != "c"):
        check_not_dask(estimator, y, "y")
        if is_multioutput(y):
            raise ValueError(
                f"y should be a 1d array for this call of {type(estimator).__name__}, but it has "
                "several columns. Only `fit` of SVR, SVC and LinearSVC takes those, and not with "
                "Dask input. Train on one column at a time, as sklearn.multioutput does."
            )
        y = column_or_1d(to_host(y), warn=True)
    _check_length(y, row_count)
    return np.asarray(y)


def is_multioutput(y: Any) -> bool:
    """Return whether y has two or more columns. A single column is an ordinary target."""
    shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
    return len(shape) == 2 and shape[1] > 1


def check_target_matrix(estimator: Any, y: Any, row_count: int) -> Matrix:
    """Return a y with several columns as finite float64 values."""
    return _convert_targets(_to_matrix(estimator, y, row_count))


def check_multilabel(estimator: Any, y: Any, weights: Vector) -> tuple[Matrix, Matrix]:
    """Return an indicator matrix as +1 and -1, and the class weights `[label, is_present]`."""
    Y = _to_matrix(estimator, y, len(weights))
    if Y.dtype.kind == "O":  # pandas' NA cannot be compared
        _check_not_missing(~np.vectorize(is_missing)(Y).any(axis=1))
    is_present = Y == 1
    if not (is_valid := is_present | (Y == 0)).all():
        row, column = np.argwhere(~is_valid)[0]
        raise ValueError(
            f"A y with several columns is multilabel, so it must hold only 0 and 1, but it has "
            f"{Y.item(row, column)!r} at row {row}, column {column}. Encode label sets with "
            "sklearn.preprocessing.MultiLabelBinarizer, or use sklearn.multioutput."
            "MultiOutputClassifier for columns with other classes."
        )
    class_weight = estimator.class_weight or {}
    if class_weight == "balanced":
        totals = np.column_stack([weights @ ~is_present, weights @ is_present])
        is_mixed = totals.all(axis=1, keepdims=True)
        multipliers = np.divide(weights.sum() / 2, totals, np.ones(totals.shape), where=is_mixed)
    elif class_weight.keys() <= {0, 1} and all(0 < w < np.inf for w in class_weight.values()):
        multipliers = np.tile([class_weight.get(k, 1.0) for k in (0, 1)], (Y.shape[1], 1))
    else:
        raise ValueError(
            "For a multilabel y, class_weight must be 'balanced', or give positive weights to 0 "
            f"(absent) and 1 (present), which apply to every label. Got {class_weight}."
        )
    return np.where(is_present, 1.0, -1.0), multipliers.astype(np.float64)


def check_targets(estimator: Any, y: Any, row_count: int) -> Vector:
    """Return the targets of a regression as finite float64 values."""
    return _convert_targets(check_column(estimator, y, row_count))


def check_labels(estimator: Any, y: Any, row_count: int) -> tuple[NDArray[Any], Indices]:
    """Return the sorted classes, and each row's index among them."""
    y = check_column(estimator, y, row_count)
    if y.dtype.kind == "O":
        classes, class_indices = _encode_objects(y)
    else:
        if y.dtype.kind in "fmM":
            _check_not_missing(np.isfinite(y))
        classes, class_indices = _encode_values(y)
    labels = classes.tolist()
    is_numeric = y.dtype.kind == "f" or all(isinstance(label, Number) for label in labels)
    if is_numeric and any(label % 1 for label in labels):
        raise ValueError(
            "Unknown label type: continuous. y holds fractions, which suggest a regression "
            "target. Use SVR, or convert the labels to strings if they are classes."
        )
    return classes, class_indices


def check_classes(
    estimator: Any, y: Any, weights: Vector
) -> tuple[NDArray[Any], Vector, Indices, Vector]:
    """Return the classes, their class weights, each row's class index, and `weights` times the
    class weights.

    A class of zero weight is omitted. Its rows, whose weight is zero, get an adjacent class index.
    """
    classes, class_indices = check_labels(estimator, y, len(weights))
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} different labels, and the limit is {MAX_CLASSES:,} classes. "
            "If y is a quantity, use a regressor. Otherwise merge or drop the rare classes."
        )
    totals: Any = np.bincount(class_indices, weights)
    is_complete = "X_seen_" not in vars(estimator)
    multipliers = compute_class_multipliers(estimator.class_weight, classes, totals, is_complete)
    if estimator.class_weight is not None:
        weights = weights * multipliers[class_indices]
        totals = totals * multipliers
    if np.count_nonzero(totals) < len(totals):
        has_weight = totals > 0
        class_indices = np.maximum(has_weight.cumsum() - 1, 0)[class_indices]
        classes = classes[has_weight]
        multipliers = multipliers[has_weight]
    if len(classes) < 2:
        raise OneClassError(
            f"The number of classes has to be greater than one; got {len(classes)} class with "
            "positive weight. Add rows of another class, or use OneClassSVM for a single class."
        )
    return classes, multipliers, class_indices, weights


def compute_class_multipliers(
    class_weight: Any, classes: NDArray[Any], totals: Vector, is_complete: bool = True
) -> Vector:
    """Return each class's factor on its sample weights, whose sums by class are `totals`.

    `is_complete` is false if a later `partial_fit` may add classes.
    """
    if class_weight is None:
        return np.ones(len(classes))
    if not isinstance(class_weight, Mapping):  # "balanced"
        mean_total = totals.sum() / np.count_nonzero(totals)
        return np.divide(mean_total, totals, np.zeros(len(totals)), where=totals > 0)
    labels = set(classes)
    unlisted = [label for label in classes if label not in class_weight]
    unknown = [label for label in class_weight if label not in labels]
    # A fold may lack a listed class, but a mismatch in both directions means a misspelt label.
    if is_complete and unlisted and unknown:
        raise ValueError(
            f"class_weight names {unknown}, which y lacks, and omits "
            f"{np.array(unlisted).tolist()}. Its keys must equal the labels in y."
        )
    multipliers = np.array([class_weight.get(label, 1.0) for label in classes], np.float64)
    if not ((multipliers >= 0) & (multipliers < np.inf)).all():
        raise ValueError(f"class_weight must hold finite numbers, 0 or more. Got {class_weight}.")
    return multipliers


def check_label_types(labels: NDArray[Any], classes: NDArray[Any]) -> None:
    """Raise an error if no label has the type of a class, as for numbers and strings."""

    def get_types(values: NDArray[Any]) -> set[tuple[bool, ...]]:
        return {tuple(isinstance(v, t) for t in (str, bytes, Number | np.bool_)) for v in values}

    if get_types(labels).isdisjoint(get_types(classes)):
        raise ValueError(
            f"y has labels such as {labels[:1].tolist()}, but the model's classes are like "
            f"{classes[:1].tolist()}. Pass labels of the type that was used in fit."
        )


def is_missing(label: Any) -> bool:
    """Return whether `label` is None, NaN, NaT or pandas' NA."""
    is_equal = label == label  # NA for pandas' NA, which has no truth value
    return label is None or not (is_equal is True or is_equal is np.True_)


def _check_length(y: Any, row_count: int) -> None:
    if y.shape[0] != row_count:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {row_count} rows and {y.shape[0]} "
            "targets. Pass one target for each row."
        )


def _to_matrix(estimator: Any, y: Any, row_count: int) -> NDArray[Any]:
    check_not_dask(estimator, y, "y")
    y = y if sp.issparse(y) else np.asarray(to_host(y))
    _check_length(y, row_count)
    check_memory(16 * row_count * y.shape[1], "y as a dense matrix", "Use fewer columns of y.")
    if y.dtype.kind == "c":
        raise ValueError("Complex data not supported in y. Pass each part as a separate column.")
    return y.toarray() if sp.issparse(y) else y


def _convert_targets(y: NDArray[Any]) -> NDArray[np.float64]:
    try:
        y = np.ascontiguousarray(y, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"y must hold numbers for a regression ({error}). For labels, use a classifier."
        ) from error
    _check_not_missing(np.isfinite(y) if y.ndim == 1 else np.isfinite(y).all(axis=1))
    return y


def _check_not_missing(is_present: Mask) -> None:
    if np.count_nonzero(is_present) < len(is_present):
        raise ValueError(
            f"Input y contains NaN, infinity or a missing value at row {is_present.argmin()}. "
            "Drop the rows whose target is unknown."
        )


def _encode_values(y: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """As `np.unique(y, return_inverse=True)`, but with no sort for two numeric classes."""
    if y.dtype.kind not in "biuf" or not len(y):
        classes = np.unique(y)
        return classes, classes.searchsorted(y)
    extremes = y.take([y.argmin(), y.argmax()])
    is_largest = y == extremes[1]
    if np.count_nonzero(y == extremes[0]) + np.count_nonzero(is_largest) == len(y):
        return extremes, is_largest.astype(np.intp)
    sorted_y = np.sort(y)  # faster than NumPy's hashing
    classes = np.concatenate([sorted_y[:1], sorted_y[1:][sorted_y[1:] != sorted_y[:-1]]])
    return classes, classes.searchsorted(y)


def _encode_objects(y: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """As `np.unique(y, return_inverse=True)`, which fails on labels of mixed types."""
    unique_labels = set(y)
    if missing := set(filter(is_missing, unique_labels)):
        _check_not_missing(np.array([label not in missing for label in y]))
    try:
        classes = sorted(unique_labels)
    except TypeError:
        classes = sorted(unique_labels, key=lambda label: (type(label).__name__, str(label)))
    indices = {label: index for index, label in enumerate(classes)}
    return np.fromiter(classes, object), np.fromiter(map(indices.get, y), np.intp, len(y))
