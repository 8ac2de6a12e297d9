"""Validation of the models that enter or leave through a file format.

Compiled loops do not check their indices, so a loaded model is validated before any prediction.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from widemargin.estimators.decision_model import DecisionModel
from widemargin.estimators.kernel_fit import BaseKernelSVM
from widemargin.estimators.linear import BaseLinearSVM
from widemargin.estimators.outliers import SVDD, OutlierDetector
from widemargin.estimators.parameters import PARAMETER_RULES, check_parameters
from widemargin.formats.files import FormatError, make_foreign_model_error
from widemargin.kernels import Kernel
from widemargin.kernels.inputs import count_rows
from widemargin.training.coupling import COUPLINGS

PREDICTION_PARAMETERS = (
    *("break_ties", "probability", "decision_function_shape"),
    *("n_jobs", "device", "cache_size"),
)


def check_condition(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_exportable(estimator: Any, format_name: str) -> DecisionModel:
    """Return the decision functions of `estimator`, or raise if it has none to export."""
    if not type(estimator).__module__.startswith("widemargin."):
        raise make_foreign_model_error(estimator, f"An export to {format_name}")
    check_is_fitted(estimator)
    if not (hasattr(estimator, "dual_coef_") or hasattr(estimator, "coef_")):
        name = type(estimator).__name__
        raise FormatError(f"{format_name} cannot express a {name}. Use widemargin.save.")
    return DecisionModel.from_estimator(estimator)


def restore_estimator(estimator: Any, fitted: Mapping[str, Any]) -> Any:
    """Set and validate the `fitted` attributes of a new `estimator`, and return it."""
    vars(estimator).update(fitted)
    check_fitted_attributes(estimator)
    estimator.__setstate__({})  # derives the private state that prediction needs
    return estimator


def check_fitted_attributes(model: Any) -> None:
    """Raise unless the shapes, dtypes and ranges of the fitted attributes are consistent."""
    check_parameters(model, {name: PARAMETER_RULES[name] for name in PREDICTION_PARAMETERS})
    feature_count = getattr(model, "n_features_in_", 1)  # absent for rows such as strings
    check_condition(
        isinstance(feature_count, int | np.integer) and 0 < feature_count < 2**63,
        "n_features_in_ is not a positive integer",
    )
    if hasattr(model, "feature_names_in_"):
        _check_shape(model, "feature_names_in_", feature_count)
    if "n_outputs_" in vars(model):
        _check_outputs(model)
    if isinstance(model, BaseKernelSVM):
        _check_kernel_svm(model)
    elif isinstance(model, BaseLinearSVM):
        _check_linear_svm(model)
    elif hasattr(model, "transform"):
        for name in ("scale_", "offset_"):
            _check_floats(model, name, model.n_features_in_)
    elif is_classifier(model):
        _check_neighbors(model)
    else:
        _check_ridge(model)


def _count_classes(model: Any) -> int:
    check_condition(
        isinstance(classes := model.classes_, np.ndarray)
        and classes.ndim == 1
        and len(classes) > 1,
        "classes_ is not an array of two or more labels",
    )
    return len(classes)


def _check_outputs(model: Any) -> None:
    """Check the attributes that describe several targets, labels or quantiles."""
    count = model.n_outputs_
    check_condition(type(count) is int and count > 0, "n_outputs_ is not a positive integer")
    check_condition(
        not vars(model).keys() & {"dual_coef_layout_", "sigmoid_input_", "coupling_"},
        "n_outputs_ conflicts with the attributes of a one-vs-one model",
    )
    if is_classifier(model):
        check_condition(_count_classes(model) == count, "classes_ does not match n_outputs_")
        _check_independent_sigmoids(model, count)


def _check_independent_sigmoids(model: Any, function_count: int) -> None:
    """Check any calibration of a model whose functions are not for pairs of classes."""
    if vars(model).keys() & {"probA_", "probB_", "temperature_", "logit_offset_"}:
        _check_calibration(model, function_count, pairwise=False)
        _check_floats(model, "logit_offset_", len(model.classes_))


def _check_linear_svm(model: Any) -> None:
    function_shape = []
    if is_classifier(model):
        class_count = _count_classes(model)
        function_shape = [getattr(model, "n_outputs_", class_count if class_count > 2 else 1)]
        _check_independent_sigmoids(model, *function_shape)
    _check_floats(model, "coef_", *function_shape, model.n_features_in_)
    if not (isinstance(model.intercept_, float) and model.intercept_ == 0):
        _check_floats(model, "intercept_", *(function_shape or [1]))


def _check_kernel_svm(model: Any) -> None:
    (vector_count,) = model.support_.shape
    if model.kernel_ == "precomputed":
        _check_integers(model, "support_", vector_count, model.n_features_in_ - 1)
    else:
        _check_rows(model, "support_vectors_", vector_count)
    output_count = function_count = getattr(model, "n_outputs_", 1)
    if is_classifier(model) and "n_outputs_" not in vars(model):
        class_count = _count_classes(model)
        _check_integers(model, "n_support_", class_count, vector_count)
        check_condition(model.n_support_.sum() == vector_count, "n_support_ does not add up")
        output_count, function_count = class_count - 1, class_count * (class_count - 1) // 2
        pairwise = True
        if "dual_coef_layout_" in vars(model):  # after `compress`
            check_condition(
                model.dual_coef_layout_ == "pairs" and class_count > 2,
                "dual_coef_layout_ is invalid",
            )
            output_count = function_count
        elif class_count > 2 and model.dual_coef_.shape[0] == class_count:  # one-vs-rest
            output_count = function_count = class_count
            pairwise = False
        if "logit_offset_" in vars(model):
            _check_floats(model, "logit_offset_", class_count)
        if "class_order_" in vars(model):
            _check_integers(model, "class_order_", class_count, class_count - 1)
            check_condition(len(set(model.class_order_)) == class_count, "class_order_ has repeats")
        if vars(model).keys() & {"probA_", "probB_", "temperature_", "coupling_"}:
            if has_class_sigmoids := "sigmoid_input_" in vars(model):
                check_condition(pairwise and class_count > 2, "sigmoid_input_ is invalid")
            sigmoid_count = class_count if has_class_sigmoids else function_count
            _check_calibration(model, sigmoid_count, pairwise and not has_class_sigmoids)
    _check_floats(model, "dual_coef_", output_count, vector_count)
    _check_floats(model, "intercept_", function_count)
    if "coef_" in vars(model):
        _check_floats(model, "coef_", function_count, model.n_features_in_)
    if "X_seen_" in vars(model) and model.kernel_ != "precomputed":
        (row_count,) = model.y_seen_.shape
        _check_rows(model, "X_seen_", row_count)
        _check_floats(model, "weights_seen_", row_count)
    if isinstance(model, OutlierDetector):
        _check_floats(model, "offset_", 1)
    if isinstance(model, SVDD):
        check_condition(isinstance(vars(model)["radius_"], float), "radius_ is not a number")
    if hasattr(model, "Cs"):  # SVCCV or SVRCV
        check_condition(isinstance(vars(model)["best_params_"], dict), "best_params_ is not a dict")


def _check_neighbors(model: Any) -> None:
    (row_count,), (class_count,) = model.labels_.shape, model.classes_.shape
    _check_integers(model, "labels_", row_count, class_count - 1)
    check_condition(model.weights in ("uniform", "distance"), "weights has an unknown value")
    _check_rows(model, "X_fit_", row_count)


def _check_ridge(model: Any) -> None:
    is_precomputed = model.kernel_ == "precomputed"
    row_count = model.n_features_in_ if is_precomputed else len(model.dual_coef_)
    _check_floats(model, "dual_coef_", row_count, *model.dual_coef_.shape[1:2])
    if not is_precomputed:
        _check_rows(model, "X_fit_", row_count)
    if "coef_" in vars(model):
        _check_floats(model, "coef_", model.dual_coef_[0].size, model.n_features_in_)


def _check_calibration(model: Any, function_count: int, pairwise: bool) -> None:
    _check_floats(model, "probA_", function_count)
    _check_floats(model, "probB_", function_count)
    if "coupling_" in vars(model):
        check_condition(pairwise and model.coupling_ in COUPLINGS, "coupling_ is invalid")
    if "temperature_" in vars(model) or "coupling_" not in vars(model):
        check_condition(
            isinstance(model.temperature_, float) and 0 < model.temperature_ < np.inf,
            "temperature_ is not a positive number",
        )


def _check_rows(model: Any, name: str, row_count: int) -> None:
    """Check `kernel_`, and the training rows that the attribute `name` stores for it."""
    kernel = model.kernel_
    rows = getattr(model, name)
    check_condition(callable(kernel), "kernel_ is not a kernel")
    if isinstance(kernel, Kernel):
        kernel.expression()  # checks its parameters
        check_condition(
            kernel.takes_tables != isinstance(rows, list), f"{name} does not match the kernel"
        )
    if isinstance(rows, list) or not isinstance(kernel, Kernel):  # a function takes any container
        check_condition(count_rows(rows) == row_count, f"{name} does not have {row_count} rows")
    else:
        _check_floats(model, name, row_count, model.n_features_in_)


def _check_shape(model: Any, name: str, *shape: int) -> Any:
    array = vars(model)[name]
    check_condition(array.shape == shape, f"{name} has shape {array.shape}, not {shape}")
    return array


def _check_floats(model: Any, name: str, *shape: int) -> None:
    array = _check_shape(model, name, *shape)
    if sp.issparse(array):
        check_condition(array.has_canonical_format, f"the indices of {name} do not ascend")
        array = array.data
    check_condition(
        array.dtype == np.float64 and np.isfinite(array).all(),
        f"{name} does not hold finite float64 numbers",
    )


def _check_integers(model: Any, name: str, length: int, max_value: int) -> None:
    array = _check_shape(model, name, length)
    check_condition(
        array.dtype.kind == "i" and ((array >= 0) & (array <= max_value)).all(),
        f"{name} does not hold integers from 0 to {max_value}",
    )
