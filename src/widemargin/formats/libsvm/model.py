"""`load_libsvm` and `save_libsvm`, and conversion between `LibsvmModel` and estimators."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import squareform

from widemargin.estimators.classifiers import SVC, NuSVC
from widemargin.estimators.decision_model import DecisionModel
from widemargin.estimators.outliers import OneClassSVM
from widemargin.estimators.regressors import SVR, NuSVR
from widemargin.formats.files import FormatError, PathLike
from widemargin.formats.libsvm.data import count_features
from widemargin.formats.libsvm.model_text import (
    KERNEL_PARAMETERS,
    SVM_TYPES,
    LibsvmModel,
    read_model,
    write_model,
)
from widemargin.formats.libsvm.parser import MAX_FEATURE_INDEX, ParsedRows
from widemargin.formats.validation import check_exportable, restore_estimator
from widemargin.kernels.inputs import take_rows
from widemargin.kernels.standard import STANDARD_KERNELS
from widemargin.runtime.arrays import Indices, Matrix, Vector, compute_offsets, concatenate_ranges

ESTIMATORS = dict(zip(SVM_TYPES, (SVC, NuSVC, OneClassSVM, SVR, NuSVR), strict=True))
# LIBSVM's name for each kernel, and scikit-learn's.
KERNEL_NAMES = {name: "poly" if name == "polynomial" else name for name in KERNEL_PARAMETERS}
MAX_SCORE_ERROR = 1e-6  # beyond this, a linear model is written as its weights


def load_libsvm(path: PathLike, *, n_features: int | None = None, zero_based: bool = False) -> Any:
    """Read a LIBSVM model file as a fitted estimator that predicts as `svm-predict` does.

    Parameters
    ----------
    path : str or path-like
        A file that `svm-train` or `save_libsvm` wrote.
    n_features : int, optional
        The number of columns, which the file does not state. By default, as many as its largest
        index needs.
    zero_based : bool, default=False
        Whether column 0 is feature 0. Otherwise it is feature 1.

    Returns
    -------
    SVC, NuSVC, OneClassSVM, SVR or NuSVR
        The model. `classes_` is sorted. If the file lists three or more classes in another order,
        `class_order_` holds their indices in that order, which decides tied votes.

    Examples
    --------
    >>> import tempfile, widemargin
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     widemargin.save_libsvm(widemargin.SVC().fit([[1], [2]], [3, 7]), f"{directory}/model")
    ...     model = widemargin.load_libsvm(f"{directory}/model")
    >>> model.predict([[1.9]])
    array([7])
    """
    model = read_model(path)
    if len(model.labels) == 1:
        raise FormatError(f"{path} has one class, and always predicts {model.labels[0]}.")
    rows = model.vectors
    if model.kernel_type == "precomputed":
        rows = rows._replace(indices=get_serial_numbers(rows))
        zero_based = False
    elif not zero_based and not rows.indices.all():
        raise FormatError(f"{path} has a feature 0. Use load_libsvm(path, zero_based=True).")
    feature_count = count_features(rows, n_features, zero_based)
    if model.labels == sorted(model.labels):
        return to_estimator(model, int(not zero_based), feature_count)
    order = np.argsort(model.labels)
    estimator = to_estimator(_reorder_classes(model, order), int(not zero_based), feature_count)
    if len(order) > 2:
        estimator.class_order_ = order.argsort()
    return estimator


def save_libsvm(model: Any, path: PathLike) -> None:
    """Write a fitted estimator as a LIBSVM model file, in which column 0 is feature 1.

    Parameters
    ----------
    model : estimator
        A fitted widemargin estimator with one of LIBSVM's kernels. Labels must be 32-bit integers.
    path : str or path-like
        The file to write. A failure leaves an existing file unchanged.

    Raises
    ------
    ValueError
        If LIBSVM cannot express the model.

    Warns
    -----
    UserWarning
        If the model has three or more classes, and `break_ties=True` or `probability=True`.
        LIBSVM has other rules for tied votes and for combining probabilities.

    Examples
    --------
    >>> import tempfile, widemargin
    >>> model = widemargin.SVC().fit([[1], [2]], [3, 7])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     widemargin.save_libsvm(model, f"{directory}/model")
    """
    converted = from_estimator(model)
    is_calibrated = hasattr(model, "temperature_")
    if hasattr(model, "class_order_"):
        converted = _reorder_classes(converted, model.class_order_)
    elif is_calibrated and len(converted.labels) == 2:
        converted = _apply_calibration(converted, model)
    write_model(converted, path)
    if is_calibrated and len(converted.labels) > 2:
        warnings.warn(
            "LIBSVM predicts by votes, and couples pairwise probabilities by another method, so "
            "its probabilities, and its labels in close cases, will differ from this model's. "
            "ONNX preserves both.",
            stacklevel=2,
        )
    elif getattr(model, "break_ties", False) and len(converted.labels) > 2:
        warnings.warn(
            "Where votes tie, LIBSVM will choose the earlier class, and this model chooses by the "
            "scores. Set break_ties=False to make them agree.",
            stacklevel=2,
        )


def get_serial_numbers(rows: ParsedRows) -> Any:
    """Return the one-based training row number of each row of a precomputed kernel."""
    return rows.values[rows.offsets[:-1]].astype(np.int32)


def to_estimator(model: LibsvmModel, first_index: int, feature_count: int) -> Any:
    """Return a fitted estimator whose column 0 is the feature `first_index`."""
    vectors = model.vectors
    kernel_name = KERNEL_NAMES[model.kernel_type]
    parameters: dict[str, Any] = {"kernel": kernel_name, **model.kernel_parameters}
    sign = -1.0 if len(model.labels) == 2 else 1.0  # a positive score predicts classes_[1]
    fitted = {
        "n_features_in_": feature_count,
        "n_support_": np.array(model.counts or [len(vectors.leading_values)], np.int32),
        "dual_coef_": np.ascontiguousarray(sign * vectors.leading_values.T),
        "intercept_": -sign * np.array(model.rho),
    }
    if kernel_name == "precomputed":
        fitted["kernel_"] = kernel_name
        fitted["support_"] = get_serial_numbers(vectors) - 1
        fitted["support_vectors_"] = np.empty((0, 0))
    else:
        fitted["kernel_"] = STANDARD_KERNELS[kernel_name](**model.kernel_parameters)
        fitted["support_"] = np.arange(len(vectors.leading_values), dtype=np.int32)
        fitted["support_vectors_"] = vectors.to_csr(first_index, feature_count)
    if model.svm_type == "one_class":
        fitted["offset_"] = np.array(model.rho)
    if model.labels:
        parameters |= {"break_ties": False, "probability": model.has_probabilities}
        fitted["classes_"] = np.array(model.labels)
        if model.has_probabilities:
            fitted["coupling_"] = "libsvm"
            fitted["probA_"], fitted["probB_"] = np.array(model.prob_a), np.array(model.prob_b)
    return restore_estimator(ESTIMATORS[model.svm_type](**parameters), fitted)


def _reorder_classes(model: LibsvmModel, order: Indices) -> LibsvmModel:
    """Return the same classifier with `model.labels[order[i]]` as its class i.

    A pair whose classes change order has its coefficients, `rho` and `prob_b` negated.
    """
    counts = np.array(model.counts)[order]
    class_offsets = compute_offsets(np.array(model.counts))[order]
    vectors = model.vectors.take(concatenate_ranges(class_offsets, counts))
    # [new class, coefficient column]: the former index of the other class of that column's pair.
    other_classes = np.array([np.delete(order, index) for index in range(len(order))])
    was_later = other_classes > order[:, None]
    is_later = np.arange(1, len(order)) > np.arange(len(order))[:, None]
    columns = other_classes - was_later
    signs = np.where(was_later == is_later, 1, -1)
    coef = np.take_along_axis(vectors.leading_values, columns.repeat(counts, axis=0), axis=1)

    first, second = order[np.array(np.triu_indices(len(order), 1))]
    pairs = squareform(np.arange(len(first)))[first, second]
    pair_signs = np.sign(second - first)
    return replace(
        model,
        vectors=vectors._replace(leading_values=coef * signs.repeat(counts, axis=0)),
        rho=(np.take(model.rho, pairs) * pair_signs).tolist(),
        labels=np.take(model.labels, order).tolist(),
        counts=counts.tolist(),
        prob_a=model.prob_a and np.take(model.prob_a, pairs).tolist(),
        prob_b=model.prob_b and (np.take(model.prob_b, pairs) * pair_signs).tolist(),
    )


def _apply_calibration(model: LibsvmModel, estimator: Any) -> LibsvmModel:
    """Return a binary model whose score is minus `estimator.decision_function`.

    LIBSVM predicts the sign of its score f, whereas a calibrated estimator predicts the sign of
    its log odds A f + B plus the log ratio of the class weights. Moving that affine map into the
    coefficients preserves both the labels and the probabilities.
    """
    slope = estimator.probA_.item()
    weight_offset = np.diff(getattr(estimator, "logit_offset_", [0.0, 0.0])).item()
    return replace(
        model,
        vectors=model.vectors._replace(leading_values=-slope * model.vectors.leading_values),
        rho=[estimator.probB_.item() + weight_offset - slope * model.rho[0]],
        prob_a=[-1.0],
        prob_b=[0 - weight_offset],
    )


def from_estimator(estimator: Any, first_index: int = 1) -> LibsvmModel:
    """Return the raw decision functions and sigmoids, with column 0 as feature `first_index`."""
    if hasattr(estimator, "to_state"):
        raise FormatError(
            "A LIBSVM model cannot hold a table model's scaling and categories. Export to ONNX, "
            "or train on a LIBSVM data file with widemargin-svm-train."
        )
    model = check_exportable(estimator, "LIBSVM")
    kernel_type = _get_kernel_type(model)
    parameters = {key: getattr(model.kernel.formula, key) for key in KERNEL_PARAMETERS[kernel_type]}
    if model.is_svdd and kernel_type != "rbf":
        raise FormatError("LIBSVM has no SVDD, and only an RBF one equals a one-class model.")
    if model.is_multioutput or (model.classes is None and len(model.intercepts) > 1):
        raise FormatError(
            "A LIBSVM model has one target, label or quantile. Fit a model for each, or export to "
            "ONNX."
        )
    labels = [] if model.classes is None else _convert_labels(model.classes)
    vectors, coef, intercepts, counts = _convert_functions(model, len(labels))
    if model.is_precomputed:  # each vector is written as 0:serial_number
        vectors = vectors[:, None] + 1.0
        first_index = 0
    vectors = sp.csr_array(vectors)
    if vectors.shape[1] - 1 + first_index > MAX_FEATURE_INDEX:
        raise FormatError(f"LIBSVM's feature indices stop at {MAX_FEATURE_INDEX}.")
    sign = -1 if len(labels) == 2 else 1  # LIBSVM's binary score is positive for the first label
    rows = ParsedRows(sign * coef.T, vectors.indptr, vectors.indices + first_index, vectors.data)
    rho = model.is_svdd - sign * intercepts  # SVDD subtracts k(x, x), which is 1
    # LIBSVM has a sigmoid for each pair of classes, which one-vs-rest sigmoids cannot become.
    is_pairwise = model.pairwise and not hasattr(estimator, "sigmoid_input_")
    has_sigmoids = hasattr(estimator, "probA_") and (is_pairwise or len(labels) == 2)
    return LibsvmModel(
        _get_svm_type(model),
        kernel_type,
        parameters,
        rows,
        rho.tolist(),
        labels,
        counts if labels else [],
        estimator.probA_.tolist() if has_sigmoids else None,
        estimator.probB_.tolist() if has_sigmoids else None,
    )


def _get_kernel_type(model: DecisionModel) -> str:
    for kernel_type, name in KERNEL_NAMES.items():
        if model.kernel == name or type(model.kernel) is STANDARD_KERNELS.get(name):
            return kernel_type
    raise FormatError(
        "LIBSVM has only the linear, polynomial, RBF, sigmoid and precomputed kernels, and "
        f"this model's is {model.kernel!r}. Use one of those, or export to ONNX."
    )


def _get_svm_type(model: DecisionModel) -> str:
    if model.classes is not None:
        return "nu_svc" if isinstance(model.estimator, NuSVC) else "c_svc"
    if hasattr(model.estimator, "offset_"):
        return "one_class"
    return "nu_svr" if isinstance(model.estimator, NuSVR) else "epsilon_svr"


def _convert_functions(
    model: DecisionModel, class_count: int
) -> tuple[Any, Matrix, Vector, list[int]]:
    """Return the vectors, coefficients, intercepts and vectors per class of one-vs-one form."""
    class_count = max(class_count, 2)
    first, second = np.triu_indices(class_count, 1)
    other_classes = np.arange(1, class_count)[:, None]
    if class_count > 2 and not model.pairwise:
        if model.weights is None:
            raise FormatError(
                "LIBSVM votes between pairs of classes, and this model sets each class against the "
                "rest. Fit it with multi_class='ovo', or export to ONNX."
            )
        # If a pair's score is the difference of two class scores, the argmax wins all its pairs.
        coef = np.where(other_classes > np.arange(class_count), 1.0, -1.0)
        intercepts = model.intercepts[first] - model.intercepts[second]
        return model.weights, coef, intercepts, [1] * class_count
    if model.is_primal or (model.weights is not None and _loses_precision(model)):
        # Each pair's weight vector is one support vector of the pair's first class.
        coef = 1.0 * (other_classes == second)
        return model.weights, coef, model.intercepts, list(reversed(range(class_count)))
    model = group_by_class(model)
    return model.vectors, model.dual_coef, model.intercepts, model.vector_counts.tolist()


def group_by_class(model: DecisionModel) -> DecisionModel:
    """Return `model` with its vectors and `dual_coef` in LIBSVM's layout.

    There a vector belongs to one class, and has a coefficient only in that class's pairs. So the
    vectors that all pairs of a compressed model share are repeated for each class but the last.
    """
    if not model.layout.is_dense:
        return model
    group_count = len(model.classes) - 1
    vector_count = len(model.support)
    first, second = np.triu_indices(group_count + 1, 1)
    coef = np.zeros((group_count, group_count, vector_count))
    coef[second - 1, first] = model.dual_coef
    indices = np.tile(np.arange(vector_count), group_count)
    return replace(
        model,
        vectors=take_rows(model.vectors, indices),
        support=model.support[indices],
        vector_counts=np.array([vector_count] * group_count + [0]),
        dual_coef=coef.reshape(group_count, -1),
    )


def _loses_precision(model: DecisionModel) -> bool:
    """Return whether the sum over support vectors loses digits of `weights` by cancellation."""
    errors = model.compute_dual_weights() - sp.csr_array(model.weights)
    score_errors = abs(errors) @ abs(sp.csr_array(model.vectors)).T
    return bool(score_errors.data.max(initial=0) > MAX_SCORE_ERROR)


def _convert_labels(classes: Any) -> list[int]:
    for label in classes.tolist():
        is_number = isinstance(label, int | float | np.number) and classes.dtype.kind not in "mM"
        if not (is_number and -(2**31) <= label < 2**31 and label == int(label)):
            raise FormatError(
                f"LIBSVM's labels are 32-bit integers, and this model has the label {label!r}. "
                "Number the classes and fit again, or export to ONNX."
            )
    return list(map(int, classes))
