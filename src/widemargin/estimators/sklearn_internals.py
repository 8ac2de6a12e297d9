"""Every private name of scikit-learn that this package uses, so that an upgrade breaks one file."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from sklearn import get_config
from sklearn.callback import CallbackContext
from sklearn.callback._callback_support import callback_management_context
from sklearn.utils import _align_api_if_sparse, _safe_indexing
from sklearn.utils.metadata_routing import process_routing


def has_callbacks(estimator: Any) -> bool:
    """Return whether callbacks were set on `estimator`, or propagated from a meta-estimator."""
    return bool(vars(estimator).get("_skl_callbacks"))


@contextmanager
def open_callback_context(estimator: Any, max_subtasks: int) -> Iterator[CallbackContext]:
    """Set up the estimator's callbacks, yield the root context, and tear them down."""
    with callback_management_context(estimator):
        yield estimator._init_callback_context(max_subtasks=max_subtasks)


def route_callback_metadata(
    estimator: Any, method: str, sample_weight: Any, params: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return the metadata for each callback hook, from the arguments of `method`."""
    if not get_config()["enable_metadata_routing"]:
        if params:
            raise TypeError(
                f"{type(estimator).__name__}.{method} got unexpected keyword arguments "
                f"{sorted(params)}. Metadata for callbacks requires "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        return estimator._get_manual_callback_params(sample_weight)
    return process_routing(estimator, method, sample_weight=sample_weight, **params)["callback"]


def apply_sparse_interface(X: Any) -> Any:
    """Return X as a sparse array or a sparse matrix, as the `sparse_interface` setting requests."""
    return _align_api_if_sparse(X)


def index_samples(X: Any, indices: Any) -> Any:
    """Return the samples at `indices` of an array, sparse matrix, data frame or list."""
    return _safe_indexing(X, indices)


def scorer_accepts_sample_weight(scorer: Any) -> bool:
    """Return whether `scorer(estimator, X, y)` takes a `sample_weight` argument."""
    # A scorer from `make_scorer` accepts any argument and forwards it to its metric.
    parameters = inspect.signature(getattr(scorer, "_score_func", scorer)).parameters.values()
    return any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)


def get_platt_parameters(model: Any) -> tuple[Any, Any]:
    """Return A and B of a fitted `sklearn.svm.SVC`, whose public attributes are deprecated."""
    return model._probA, model._probB


def get_resolved_gamma(model: Any) -> float:
    """Return the number that a fitted `sklearn.svm` model used for gamma="scale" or "auto"."""
    return float(model._gamma)


def get_training_rows(model: Any) -> Any:
    """Return the X that a `sklearn.svm` model with a callable kernel was fitted on."""
    return model._BaseLibSVM__Xfit


def get_original_svm_object(name: str) -> Any:
    """Return scikit-learn's `sklearn.svm.<name>`, even under `patch_sklearn`."""
    module = "_bounds" if name == "l1_min_c" else "_classes"
    return getattr(import_module(f"sklearn.svm.{module}"), name)


def set_libsvm_state(
    model: Any, gamma: float, vector_counts: Any, sigmoids: tuple[Any, Any], training_rows: Any
) -> None:
    """Set the private attributes of a `sklearn.svm` kernel model whose public ones are set.

    `training_rows` is the second argument of a callable kernel.
    """
    sign = -1 if len(getattr(model, "classes_", ())) == 2 else 1
    model._dual_coef_ = sign * model.dual_coef_
    model._intercept_ = sign * model.intercept_
    model._sparse = hasattr(model.dual_coef_, "indptr")
    model._gamma = gamma
    model._n_support = vector_counts.repeat(2) if len(vector_counts) == 1 else vector_counts
    model._probA, model._probB = sigmoids
    model._effective_probability = bool(len(model._probA))
    model._BaseLibSVM__Xfit = training_rows
