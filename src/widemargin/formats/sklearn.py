"""Conversion of fitted estimators from and to `sklearn.svm`."""

import warnings
from copy import deepcopy
from inspect import signature
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.kernel_ridge import KernelRidge
from sklearn.utils.validation import check_is_fitted

import widemargin
from widemargin.estimators.decision_model import DecisionModel
from widemargin.estimators.sklearn_internals import (
    apply_sparse_interface,
    get_original_svm_object,
    get_platt_parameters,
    get_resolved_gamma,
    get_training_rows,
    set_libsvm_state,
)
from widemargin.formats.files import FormatError
from widemargin.formats.libsvm.model import group_by_class
from widemargin.formats.validation import check_exportable, restore_estimator
from widemargin.kernels.standard import STANDARD_KERNELS, create_standard_kernel
from widemargin.runtime.arrays import to_dense

ESTIMATOR_NAMES = ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC", "LinearSVR")
COPIED_ATTRIBUTES = (
    *("n_features_in_", "feature_names_in_", "classes_", "class_weight_", "n_iter_"),
    *("fit_status_", "shape_fit_", "support_", "n_support_", "intercept_", "offset_"),
)


def from_sklearn(model: BaseEstimator) -> Any:
    """Convert a fitted `sklearn.svm` estimator, without training.

    Parameters
    ----------
    model : estimator
        A fitted `SVC`, `NuSVC`, `SVR`, `NuSVR`, `OneClassSVM`, `LinearSVC` or `LinearSVR` of
        `sklearn.svm`, or a `CalibratedClassifierCV(SVC(), ensemble=False)` with the sigmoid method.

    Returns
    -------
    estimator
        The widemargin estimator of the same name, with copies of the arrays. It keeps the
        parameters, the rule for tied votes and the probability coupling of `model`.

    Examples
    --------
    >>> import sklearn.svm, widemargin
    >>> original = sklearn.svm.SVC().fit([[0], [1]], [3, 7])
    >>> widemargin.from_sklearn(original).predict([[0.9]])
    array([7])
    """
    if isinstance(model, CalibratedClassifierCV):
        return _convert_calibrated(model)
    name = type(model).__name__
    if type(model).__module__.startswith("widemargin."):
        raise FormatError(f"This {name} is already widemargin's. Use it as it is.")
    if name not in ESTIMATOR_NAMES or not isinstance(model, get_original_svm_object(name)):
        raise FormatError(
            f"from_sklearn converts the estimators of sklearn.svm, and {type(model).__module__}."
            f"{name} is not one. From a pipeline or a search, pass its last step or its "
            "best_estimator_."
        )
    check_is_fitted(model)
    cls = getattr(widemargin, name)
    original = model.get_params(deep=False)
    parameters = {key: original[key] for key in signature(cls).parameters if key in original}
    fitted = {key: getattr(model, key) for key in COPIED_ATTRIBUTES if hasattr(model, key)}
    if "kernel" not in parameters:
        fitted["coef_"] = to_dense(model.coef_).astype(np.float64)
        return restore_estimator(cls(**parameters), deepcopy(fitted))
    fitted |= _extract_support_vectors(model)
    if "probability" in parameters:
        A, B = get_platt_parameters(model)
        parameters["probability"] = bool(len(A))
        if parameters["probability"]:
            fitted |= {"probA_": A, "probB_": B, "coupling_": "scikit-learn"}
    kernel = model.kernel
    if isinstance(kernel, str) and kernel != "precomputed":
        kernel = create_standard_kernel(
            kernel, model.degree, get_resolved_gamma(model), model.coef0
        )
    return restore_estimator(cls(**parameters), deepcopy(fitted) | {"kernel_": kernel})


def _extract_support_vectors(model: Any) -> dict[str, Any]:
    """Return the fitted attributes that hold the support vectors and their coefficients."""
    vectors, coef = model.support_vectors_, model.dual_coef_
    if callable(model.kernel):  # then `support_vectors_` is empty
        X = get_training_rows(model)
        if not ("n_features_in_" in vars(model) or len(model.shape_fit_) == 2 or sp.issparse(X)):
            return {"support_vectors_": [X[index] for index in model.support_], "dual_coef_": coef}
        vectors = (sp.csr_array(X) if sp.issparse(X) else np.asarray(X))[model.support_]
    if sp.issparse(vectors):
        vectors, coef = vectors.astype(np.float64).sorted_indices(), coef.sorted_indices()
    return {"support_vectors_": vectors, "dual_coef_": coef, "n_features_in_": model.shape_fit_[1]}


def _convert_calibrated(model: CalibratedClassifierCV) -> Any:
    """Return a classifier with `probability=True` whose sigmoids are those of `model`."""
    check_is_fitted(model)
    calibrated, *others = model.calibrated_classifiers_
    if others or calibrated.method != "sigmoid":
        raise FormatError(
            "from_sklearn converts one SVM with sigmoids, and this CalibratedClassifierCV has "
            f"{1 + len(others)} SVMs with method={calibrated.method!r}. Fit it with ensemble=False "
            "and method='sigmoid'."
        )
    svm = calibrated.estimator
    svm = svm.estimator if type(svm).__name__ == "FrozenEstimator" else svm
    svm = deepcopy(svm) if type(svm).__module__.startswith("widemargin.") else from_sklearn(svm)
    is_binary = len(svm.classes_) == 2
    if hasattr(svm, "temperature_") or not np.array_equal(svm.classes_, model.classes_):
        raise FormatError(
            "The SVM in this CalibratedClassifierCV has its own probabilities, or other classes. "
            "Fit it with probability=False, on all the classes."
        )
    if not is_binary and getattr(svm, "decision_function_shape", "ovr") != "ovr":
        raise FormatError(
            "This CalibratedClassifierCV took scores of pairs for scores of classes. Fit it with "
            "decision_function_shape='ovr'."
        )
    A, B = np.array([(item.a_, item.b_) for item in calibrated.calibrators], float).T.copy()
    # Our binary sigmoid is that of the first class, and scikit-learn's that of the second.
    fitted: dict[str, Any] = {"probA_": A, "probB_": -B if is_binary else B, "temperature_": 1.0}
    fitted["logit_offset_"] = np.zeros(len(svm.classes_))
    if DecisionModel.from_estimator(svm).pairwise:
        fitted["sigmoid_input_"] = "class scores"
    vars(svm).pop("coupling_", None)
    return restore_estimator(svm.set_params(probability=True), fitted)


def to_sklearn(model: Any) -> Any:
    """Convert a fitted estimator to scikit-learn's class of the same name, without training.

    Parameters
    ----------
    model : estimator
        A fitted `SVC`, `NuSVC`, `SVR`, `NuSVR`, `OneClassSVM`, `LinearSVC`, `LinearSVR` or
        `KernelRidge`. `SVCCV` and `SVRCV` give their `best_estimator_`.

    Returns
    -------
    estimator
        scikit-learn's estimator, with copies of the arrays and the parameters that it has.

    Raises
    ------
    ValueError
        If scikit-learn has no such model.

    Warns
    -----
    UserWarning
        If scikit-learn cannot compute the model's calibrated labels or probabilities.

    Examples
    --------
    >>> import sklearn.svm, widemargin
    >>> converted = widemargin.to_sklearn(widemargin.SVC().fit([[0], [1]], [3, 7]))
    >>> type(converted) is sklearn.svm.SVC, converted.predict([[0.9]])
    (True, array([7]))
    """
    if isinstance(model, widemargin.SVCCV | widemargin.SVRCV):
        model = model.best_estimator_
    if type(model).__module__.startswith("sklearn.svm."):
        raise FormatError(
            f"This {type(model).__name__} is already scikit-learn's. Use it as it is."
        )
    functions = check_exportable(model, "scikit-learn")
    name = type(model).__name__
    if name == "KernelRidge":
        return _convert_ridge(model)
    if name not in ESTIMATOR_NAMES or functions.is_multioutput:
        kind = f"{name} with several outputs" if name in ESTIMATOR_NAMES else name
        raise FormatError(f"sklearn.svm has no {kind}. Keep this model, or export it to ONNX.")
    cls = get_original_svm_object(name)
    original = model.get_params(deep=False)
    names = (signature(cls).parameters.keys() & original.keys()) - {"probability"}
    # scikit-learn's linear estimators reject these values, so they get its defaults.
    unset = {"intercept_scaling": None, "max_iter": -1}
    names -= {key for key, value in unset.items() if original.get(key) == value}
    result = cls(**{key: original[key] for key in names})
    fitted = {key: vars(model)[key] for key in vars(model).keys() & set(COPIED_ATTRIBUTES)}
    fitted.pop("n_support_", None)  # a property there
    vars(result).update(deepcopy(fitted))
    is_calibrated = hasattr(model, "temperature_")
    if is_calibrated and (functions.is_primal or len(model.classes_) > 2):
        warnings.warn(
            f"sklearn.svm.{name} predicts from the uncalibrated scores, so some labels will differ "
            "from this model's, and so will any probabilities. Fit with probability=False for "
            "equal outputs.",
            stacklevel=2,
        )
    if functions.is_primal:
        result.coef_ = deepcopy(model.coef_)
    else:
        _set_support_vectors(result, functions)
    return result


def _set_support_vectors(result: Any, model: DecisionModel) -> None:
    """Give the `sklearn.svm` estimator `result` the kernel, vectors and sigmoids of `model`."""
    estimator = model.estimator
    is_binary = model.classes is not None and len(model.classes) == 2
    if model.classes is not None and not (is_binary or model.pairwise):
        raise FormatError(
            "sklearn.svm votes between pairs of classes, and this model sets each class against "
            "the rest. Fit it with multi_class='ovo'."
        )
    model = group_by_class(model)
    coef = np.array(model.dual_coef, order="C")
    sigmoids = np.zeros(0), np.zeros(0)
    if hasattr(estimator, "probA_") and not hasattr(estimator, "sigmoid_input_"):
        result.probability = True
        sigmoids = estimator.probA_.copy(), estimator.probB_.copy()
    if is_binary and hasattr(estimator, "temperature_"):
        # scikit-learn predicts the sign of the score, so the score becomes the weighted log odds.
        slope = -estimator.probA_.item()
        offset = np.diff(getattr(estimator, "logit_offset_", [0.0, 0.0]))
        coef *= slope
        result.intercept_ = slope * model.intercepts + estimator.probB_ + offset
        sigmoids = np.array([-1.0]), -offset
    kernel = model.kernel
    kernel_name = next((k for k, cls in STANDARD_KERNELS.items() if type(kernel) is cls), None)
    vectors = deepcopy(model.vectors)
    result.support_ = model.support.astype(np.int32)
    result.support_vectors_ = np.empty((0, 0))
    vars(result).setdefault(
        "shape_fit_", (len(model.support), getattr(estimator, "n_features_in_", 0))
    )
    gamma = 0.0
    if kernel_name:
        parameters = kernel.formula
        gamma = parameters.gamma
        if not isinstance(estimator.kernel, str):
            result.gamma = gamma
        result.set_params(kernel=kernel_name, degree=int(parameters.degree), coef0=parameters.coef0)
        result.support_vectors_ = vectors
        if sp.issparse(vectors):
            result.support_vectors_ = _convert_to_libsvm_csr(vectors)
            # LIBSVM reads the data of this matrix as a dense array, so zeros must be stored.
            stored = _convert_to_libsvm_csr(np.ones(coef.shape))
            stored.data = coef.ravel()
            coef = stored
    elif not model.is_precomputed:  # the kernel is called on the support vectors only
        result.kernel = deepcopy(kernel)
        result.support_ = np.arange(len(model.support), dtype=np.int32)
        result.shape_fit_ = (len(model.support), *result.shape_fit_[1:])
    result.dual_coef_ = coef
    set_libsvm_state(result, gamma, model.vector_counts.astype(np.int32), sigmoids, vectors)


def _convert_to_libsvm_csr(matrix: Any) -> Any:
    matrix = sp.csr_array(matrix)
    matrix.indices, matrix.indptr = sp.safely_cast_index_arrays(matrix, np.int32)
    return apply_sparse_interface(matrix)


def _convert_ridge(model: Any) -> KernelRidge:
    if not isinstance(model.kernel, str):
        raise FormatError(
            f"The kernel {model.kernel!r} has no name in scikit-learn's KernelRidge. Fit with a "
            "kernel's name, or with kernel='precomputed'."
        )
    result = KernelRidge(**{key: getattr(model, key) for key in signature(KernelRidge).parameters})
    names = ("n_features_in_", "feature_names_in_", "dual_coef_", "X_fit_")
    vars(result).update({key: deepcopy(vars(model)[key]) for key in names if key in vars(model)})
    if model.kernel == "precomputed":  # only its row count is read
        result.X_fit_ = np.zeros((model.n_features_in_, 1))
    return result
