"""`fit` and `partial_fit` of the kernel SVMs, and their warm starts from a previous model."""

from math import inf
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if

from widemargin.data.rows import match_rows
from widemargin.estimators.docstrings import fill_docstring
from widemargin.estimators.kernel_fit import BaseKernelSVM, ValidatedData
from widemargin.estimators.placement import select_fit_device
from widemargin.estimators.progress import open_fit_task, warn_if_unsolved
from widemargin.estimators.targets import OneClassError, check_column
from widemargin.estimators.validation import check_weights
from widemargin.kernels import Kernel
from widemargin.kernels.inputs import concatenate_rows, copy_rows, count_rows
from widemargin.runtime.arrays import Indices, to_dense
from widemargin.runtime.dask_detection import is_dask
from widemargin.solvers.problem import Point, Settings
from widemargin.training.trainer import FitResult

type Attributes = dict[str, Any]  # a copy of an estimator's `vars`


def _check_partial_fit_available(estimator: "IncrementalKernelSVM") -> bool:
    if estimator.kernel == "precomputed":
        raise AttributeError("partial_fit needs rows, not a precomputed kernel. Use warm_start.")
    if estimator.__sklearn_is_fitted__() and "X_seen_" not in vars(estimator):
        raise AttributeError(
            "A model from 'fit' keeps only its support vectors, so it cannot take more rows. "
            "Use partial_fit from the first batch, or refit on all rows with warm_start=True."
        )
    return True


class IncrementalKernelSVM(BaseKernelSVM):
    warm_start: bool

    @fill_docstring()
    def fit(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Fit the model. Except in `QuantileSVR`, a Dask X is trained on its cluster.

        Parameters
        ----------
        $parameters

        Returns
        -------
        self
            The fitted estimator.
        """
        previous = dict(vars(self)) if self.warm_start else {}

        def train_stage(settings: Settings) -> FitResult:
            fit = self._fit_validated(data, settings, self._build_warm_start(data, previous))
            previous.update(vars(self))  # with callbacks, each stage starts from the previous one
            return fit

        with (
            open_fit_task(self, X, y, sample_weight, params) as task,
            self._open_fit_context() as settings,
        ):
            if is_dask(X):
                fit = self._fit_on_cluster(X, y, sample_weight, settings)
            else:
                data = self._validate_fit_data(
                    X, y, sample_weight, settings.thread_pool, keep_float32=True
                )
                fit = task.run_stages(train_stage, settings)
        warn_if_unsolved(self, fit.statuses, fit.violations)
        return self

    @available_if(_check_partial_fit_available)
    @fill_docstring(
        classes="""array-like of shape (n_classes,)
        All the labels that any batch may contain. It is optional, and only validates y."""
    )
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Add a batch of samples, and update the model to the optimum for all batches so far.

        The estimator keeps every sample, in `X_seen_`, `y_seen_` and `weights_seen_`.

        Parameters
        ----------
        $parameters

        Returns
        -------
        self
            The updated estimator. A classifier is unfitted until it has seen two classes.
        """
        previous = dict(vars(self))
        with (
            open_fit_task(self, X, y, sample_weight, params, method="partial_fit"),
            self._open_fit_context() as settings,
        ):
            device = select_fit_device(self, X)
            self._append_batch(X, y, sample_weight, previous)
            if classes is not None:
                _check_labels_listed(self.y_seen_, classes)
            try:
                data = self._build_fit_data(self.X_seen_, self.y_seen_, self.weights_seen_, device)
            except OneClassError:
                return self
            warm_start = self._build_warm_start(data, previous, previous.get("_solver_state"))
            fit = self._fit_validated(data, settings, warm_start, keep_solver_state=True)
        warn_if_unsolved(self, fit.statuses, fit.violations)
        return self

    def _append_batch(self, X: Any, y: Any, sample_weight: Any, previous: Attributes) -> None:
        """Set `X_seen_`, `y_seen_` and `weights_seen_` to the previous samples and this batch."""
        is_first = "X_seen_" not in previous
        for name in previous.keys() & {"n_features_in_", "feature_names_in_"}:
            setattr(self, name, previous[name])
        X = self._check_rows(X, self.kernel, reset=is_first)
        weights = check_weights(sample_weight, count_rows(X), is_first)
        is_supervised = self.__sklearn_tags__().target_tags.required
        y = check_column(self, y, len(weights)) if is_supervised else np.zeros(len(weights))
        if is_first:
            self.X_seen_ = copy_rows(X)
            self.y_seen_ = y.copy()
            self.weights_seen_ = weights.copy()
            return
        self.X_seen_ = concatenate_rows(previous["X_seen_"], X)
        kinds = {previous["y_seen_"].dtype.kind, y.dtype.kind}
        dtype = None if len(kinds) == 1 or kinds <= set("biuf") else object
        self.y_seen_ = np.concatenate([previous["y_seen_"], y], dtype=dtype)
        self.weights_seen_ = np.concatenate([previous["weights_seen_"], weights])

    def _build_warm_start(
        self,
        data: ValidatedData,
        previous: Attributes,
        solver_state: tuple[Point, Indices] | None = None,
    ) -> Point | None:
        """Return the previous model as `[output, unique row]`, or None if it is not usable.

        `solver_state` is the previous `partial_fit`'s, whose rows keep their indices.
        """
        if not self._can_warm_start(data, previous):
            return None
        if solver_state:
            return self._restore_solver_state(data, previous["kernel_"], *solver_state)
        vectors = previous["support_vectors_"]
        if self._has_features(data.X, self.kernel) and self._has_features(
            vectors, previous["kernel_"]
        ):
            labels = np.arange(len(previous["n_support_"]), dtype=float).repeat(
                previous["n_support_"]
            )
            unique_rows = data.training_set.duplicates.unique_rows
            class_indices = self._get_class_indices(data.y)
            indices = match_rows(vectors, labels, data.X, class_indices, unique_rows)
        else:
            indices = _find_unique_indices(data, previous["support_"])
        coef = to_dense(previous["dual_coef_"])
        beta = np.zeros((len(coef), len(data.training_set.y) + 1))  # a spare column for index -1
        np.add.at(beta.T, indices, coef.T)
        return Point(self._get_coefficient_sign() * beta[:, :-1])

    def _can_warm_start(self, data: ValidatedData, previous: Attributes) -> bool:
        """Return whether the previous model has the same features, classes and outputs."""
        return (
            "dual_coef_" in previous
            # A warm start bypasses the subsamples of a time-limited fit, so it must be close.
            and (self.max_time in (None, inf) or 2 * previous["shape_fit_"][0] >= len(data.y))
            and previous["dual_coef_"].shape[0]
            == self._create_strategy(data.training_set).output_count
            and previous.get("n_features_in_") == getattr(self, "n_features_in_", None)
            and np.array_equal(previous.get("classes_", ()), getattr(self, "classes_", ()))
        )

    def _restore_solver_state(
        self, data: ValidatedData, kernel: Any, point: Point, rows: Indices
    ) -> Point:
        """Map `point` to the current unique rows. Its kernel products hold for an equal kernel."""
        shape = len(point.beta), len(data.training_set.y) + 1  # a spare column for index -1
        padded = Point(np.zeros(shape), np.full(shape, np.nan), np.zeros(shape))
        indices = _find_unique_indices(data, rows)
        for padded_field, field in zip(padded, point, strict=True):
            padded_field[:, indices] = field
        restored = Point(*(field[:, :-1] for field in padded))
        is_complete = np.count_nonzero(~np.isnan(restored.kernel_product)) == point.beta.size
        if is_complete and _are_kernels_equal(self._resolve_kernel(data), kernel):
            return restored
        return Point(restored.beta)


def _check_labels_listed(y: Any, classes: ArrayLike) -> None:
    if unlisted := set(y.tolist()) - set(np.ravel(classes).tolist()):
        raise ValueError(f"y contains {sorted(map(str, unlisted))}, which `classes` does not list.")


def _find_unique_indices(data: ValidatedData, rows: Indices) -> Indices:
    """Return each row's index in the training set, or -1 if it has no weight or does not exist."""
    unique_indices = data.training_set.duplicates.compute_inverse_indices(len(data.y) + 1)
    return unique_indices[np.minimum(rows, len(data.y))]


def _are_kernels_equal(first: Any, second: Any) -> bool:
    """Return False for kernel functions, which may have hidden state."""
    if not isinstance(first, Kernel) or type(first) is not type(second):
        return False
    pairs = zip(first.get_params(False).values(), second.get_params(False).values(), strict=True)
    return all(
        _are_kernels_equal(a, b) if isinstance(a, Kernel) else np.array_equal(a, b)
        for a, b in pairs
    )
