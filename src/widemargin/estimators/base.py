"""Base classes of all estimators: parameter storage, pickling, atomic fits and scores."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from math import inf
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metadata_routing import AutoRequestMixin

from widemargin import __version__
from widemargin.estimators.docstrings import fill_docstring
from widemargin.estimators.onnx_protocol import OnnxProtocolMixin
from widemargin.estimators.scores import compute_accuracy, compute_r2
from widemargin.estimators.targets import check_label_types, check_labels
from widemargin.estimators.validation import check_weights
from widemargin.runtime.devices import to_host
from widemargin.runtime.memory import clamp_cache_bytes
from widemargin.runtime.parallel import ThreadPool, resolve_thread_count
from widemargin.solvers.problem import Settings
from widemargin.training.progress import Progress

CACHE_SIZE = 1024  # megabytes
DERIVED = ("_expansion", "_layout", "_solver_state", "_out_of_fold")  # not pickled or saved


@cache
def is_fitted_attribute(name: str) -> bool:
    return name[-1] == "_" or name in DERIVED


class Estimator(OnnxProtocolMixin, AutoRequestMixin, BaseEstimator, ABC):
    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()` unmodified, as scikit-learn requires."""
        self.__dict__.update(arguments)
        del self.__dict__["self"]

    @abstractmethod
    def __sklearn_is_fitted__(self) -> bool: ...

    @property
    def _is_multioutput(self) -> bool:
        """Whether predictions have a column for each target, label or quantile."""
        return "n_outputs_" in vars(self)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            hint = " 'partial_fit' has seen only one class." if "X_seen_" in vars(self) else ""
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.{hint}"
            )

    def __getstate__(self) -> dict[str, Any]:
        state = {name: v for name, v in super().__getstate__().items() if name not in DERIVED}
        return state | {"_widemargin_version": __version__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {name: _unwrap_memory_map(value) for name, value in state.items()}
        version = state.pop("_widemargin_version", "0.1.0")
        if _parse_version(version) > _parse_version(__version__):  # older pickles are supported
            warnings.warn(
                f"This {type(self).__name__} was pickled by widemargin {version}, and version "
                f"{__version__} may compute different outputs from it. Upgrade widemargin.",
                stacklevel=2,
            )
        super().__setstate__(state)


def _unwrap_memory_map(value: Any) -> Any:
    """Replace the `np.memmap` arrays of `joblib.load(mmap_mode="r")` with views of their data."""
    if isinstance(value, sp.csr_array | sp.csr_matrix) and isinstance(value.data, np.memmap):
        arrays = np.asarray(value.data), np.asarray(value.indices), np.asarray(value.indptr)
        return type(value)(arrays, value.shape)
    return np.asarray(value) if isinstance(value, np.memmap) else value


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


@contextmanager
def rollback_on_error(estimator: BaseEstimator) -> Iterator[None]:
    """Remove the fitted attributes, and restore them if the block raises or is interrupted."""
    previous_state = vars(estimator)
    try:
        estimator.__dict__ = {k: v for k, v in previous_state.items() if not is_fitted_attribute(k)}
        yield
    except BaseException:
        estimator.__dict__ = previous_state
        raise


@contextmanager
def open_solver_settings(estimator: Any, measure: str = "violation") -> Iterator[Settings]:
    """Yield the solver settings for an estimator's validated parameters, with a thread pool and
    within `rollback_on_error`. `measure` is as in `Progress`."""
    name = type(estimator).__name__
    with (
        rollback_on_error(estimator),
        Progress(name, estimator.tol, measure) if estimator.verbose else nullcontext() as progress,
        ThreadPool(resolve_thread_count(estimator.n_jobs)) as thread_pool,
    ):
        yield Settings(
            tol=float(estimator.tol),
            max_iter=inf if estimator.max_iter < 0 else estimator.max_iter,
            shrinking=getattr(estimator, "shrinking", True),
            cache_bytes=clamp_cache_bytes(getattr(estimator, "cache_size", CACHE_SIZE) * 2**20),
            thread_pool=thread_pool,
            report_progress=progress,
        ).reset_deadline(estimator.max_time)


class Classifier(ClassifierMixin):
    @fill_docstring()
    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`.

        Parameters
        ----------
        $parameters

        Returns
        -------
        float
            The weighted fraction of samples whose predicted label equals `y`.
        """
        y = to_host(y)
        sample_weight = to_host(sample_weight)
        if getattr(self, "classes_", np.empty(0)).dtype.kind not in "OSMm":
            return compute_accuracy(y, self.predict(X), sample_weight)
        # `accuracy_score` rejects dates, bytes and most labels of object dtype.
        predicted = np.asarray(self.predict(X))
        labels, label_indices = check_labels(self, np.asarray(y), len(predicted))
        check_label_types(labels, self.classes_)
        weights = check_weights(sample_weight, len(predicted))
        return float(np.average(predicted == labels[label_indices], weights=weights))


class Regressor(RegressorMixin):
    @fill_docstring()
    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the coefficient of determination of the predictions.

        Parameters
        ----------
        $parameters

        Returns
        -------
        float
            R squared, which is 1 for exact predictions.
        """
        return compute_r2(to_host(y), self.predict(X), to_host(sample_weight))
