"""The steps of a kernel SVM's fit: validate the data, train, and set the fitted attributes.

`fit` and `partial_fit`, which call these steps, are in `updating.py`.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from math import inf, nan
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from sklearn.base import clone
from sklearn.callback import CallbackSupportMixin

from widemargin.data.rows import compute_variance
from widemargin.estimators.base import open_solver_settings
from widemargin.estimators.kernel_model import KernelModel
from widemargin.estimators.parameters import PARAMETER_RULES, check_parameters
from widemargin.estimators.placement import select_fit_device
from widemargin.estimators.sklearn_internals import has_callbacks
from widemargin.estimators.validation import check_weights
from widemargin.gram.factory import create_gram
from widemargin.kernels import Kernel, Laplacian, Linear
from widemargin.kernels.inputs import count_rows
from widemargin.kernels.standard import create_standard_kernel
from widemargin.runtime.arrays import Indices, Matrix, Vector, find_max
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.problem import Point, Settings, TerminationStatus
from widemargin.training.formulations import Formulation
from widemargin.training.multiclass import MulticlassStrategy, MultiOutput, SingleProblem
from widemargin.training.progress import get_progress
from widemargin.training.subsampling import (
    DeadlineExceededError,
    compute_subsample_factors,
    train_on_growing_subsamples,
)
from widemargin.training.trainer import FitResult, Trainer
from widemargin.training.training_set import AnyKernel, TrainingSet

MAX_BOUND = 1e150  # on a dual variable, so that its square is finite
INITIAL_SUBSAMPLE_ROWS = 1000  # for a fit with `max_time`; they take milliseconds
# An interrupted fit within this multiple of its tolerance is kept in preference to a subsample's.
NEARLY_CONVERGED_FACTOR = 100


class DataStatistics(Protocol):
    """What `gamma="scale"` needs from data that is in memory or on a cluster."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def compute_variance(self) -> float: ...


class ValidatedData(NamedTuple):
    """The arguments of `fit` after validation, and their unique rows."""

    X: Any
    y: Vector  # regression targets or class indices, or a matrix `[row, output]`
    sample_weight: Vector  # without class weights
    training_set: TrainingSet
    thread_pool: ThreadPool | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape

    def compute_variance(self) -> float:
        duplicates = self.training_set.duplicates
        weights = duplicates.sum_weights(self.sample_weight)
        return compute_variance(self.X, duplicates.unique_rows, weights, self.thread_pool)


class BaseKernelSVM(CallbackSupportMixin, KernelModel):
    """Subclasses provide the formulation, the validation of y, and the prediction methods."""

    degree: int
    gamma: Any
    coef0: float
    tol: float
    shrinking: bool
    verbose: bool | int
    max_iter: int
    max_time: float | None
    support_: Any

    _rules: ClassVar = PARAMETER_RULES

    @abstractmethod
    def _create_formulation(self) -> Formulation: ...

    @abstractmethod
    def _check_targets(self, y: Any, weights: Vector) -> tuple[Vector, Vector]:
        """Return y as numbers, and `weights` multiplied by any class weights."""

    def _create_strategy(self, training_set: TrainingSet) -> MulticlassStrategy:
        y = training_set.y
        return SingleProblem(y) if y.ndim == 1 else MultiOutput(y)

    def _get_class_indices(self, y: Vector) -> Vector:
        """Return the validated y if the rows are grouped by class, and otherwise zeros."""
        return y if self._groups_by_class else np.zeros(len(y))

    def _compute_fold_weights(self, data: ValidatedData) -> Matrix:
        """Return `weights[fold, unique row]`. Fold 0 is the model, and others are calibration's."""
        return data.training_set.weights[None]

    def _open_fit_context(self) -> AbstractContextManager[Settings]:
        check_parameters(self, self._rules)
        return open_solver_settings(self)

    def _validate_fit_data(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        thread_pool: ThreadPool | None = None,
        keep_float32: bool = False,
    ) -> ValidatedData:
        device = select_fit_device(self, X)
        X = self._check_rows(X, self.kernel, reset=True, keep_float32=keep_float32 and not device)
        sample_weight = check_weights(sample_weight, count_rows(X))
        return self._build_fit_data(X, y, sample_weight, device, thread_pool)

    def _build_fit_data(
        self,
        X: Any,
        y: Any,
        sample_weight: Vector,
        device: str | None,
        thread_pool: ThreadPool | None = None,
    ) -> ValidatedData:
        """Validate y and find the unique rows. X and `sample_weight` are already validated."""
        y, weights = self._check_targets(y, sample_weight)
        self._check_max_bound(find_max(weights))
        merge = self._has_features(X, self.kernel)
        by_class = self._groups_by_class
        training_set = TrainingSet.from_arrays(X, y, weights, merge, by_class, thread_pool)
        if device:
            training_set = training_set.to_device(device, X, self.cache_size * 2**20)
        return ValidatedData(X, y, sample_weight, training_set, thread_pool)

    def _check_max_bound(self, max_weight: float) -> None:
        C = float(getattr(self, "C", 1.0))
        if inf != C and C * max_weight > MAX_BOUND:
            raise ValueError(
                f"C={C:g} times the largest sample weight ({max_weight:g}) exceeds {MAX_BOUND:g}, "
                "so its square overflows float64. Reduce C, sample_weight or class_weight, or use "
                "SVC(C=np.inf) for a hard margin."
            )

    def _resolve_kernel(self, data: DataStatistics) -> AnyKernel:
        if isinstance(self.kernel, Kernel):
            return clone(self.kernel)
        if callable(self.kernel) or self.kernel == "precomputed":
            return self.kernel
        if self.kernel == "linear":  # it has no gamma, so the variance is not needed
            return Linear()
        if isinstance(gamma := self.gamma, str):
            gamma = (
                compute_scale_gamma(data, self.kernel) if gamma == "scale" else 1 / data.shape[1]
            )
        if self.kernel == "laplacian":
            return Laplacian(float(gamma))
        return create_standard_kernel(self.kernel, self.degree, float(gamma), self.coef0)

    def _fit_validated(
        self,
        data: ValidatedData,
        settings: Settings,
        warm_start: Point | None = None,
        keep_solver_state: bool = False,
    ) -> FitResult:
        """Train on `data`, or on the largest subsample that `settings.deadline` allows.

        With `keep_solver_state`, `_solver_state` gets the final point and the rows of X behind it.
        """
        self.kernel_ = self._resolve_kernel(data)

        def train(fraction: float, has_fallback: bool) -> FitResult:
            subsample = self._draw_subsample(data, fraction)
            training_set = subsample.training_set
            trainer = Trainer(
                self._create_strategy(training_set),
                training_set.create_kernel_data(data.X, self.kernel_, settings),
                self._compute_fold_weights(subsample),
            )
            trainer.run([self._create_formulation()], settings, warm_start, keep_solver_state)
            fit = trainer.get_result()
            if has_fallback:
                violations = trainer.violations[trainer.statuses == TerminationStatus.MAX_TIME]
                if (violations > NEARLY_CONVERGED_FACTOR * settings.tol * fit.tol_scale).any():
                    raise DeadlineExceededError
            if fraction < 1:  # the violation on the full data is unknown
                fit = fit._replace(
                    statuses=np.where(fit.statuses, fit.statuses, TerminationStatus.MAX_TIME),
                    violations=np.where(fit.statuses, fit.violations, nan),
                )
            self._finalize_fit(subsample, fit, trainer, settings)
            if keep_solver_state:
                self._solver_state = trainer.final_point, training_set.duplicates.unique_rows
            return fit

        initial_fraction = 1.0 if warm_start else INITIAL_SUBSAMPLE_ROWS / len(data.training_set.y)
        fit = train_on_growing_subsamples(train, initial_fraction, settings.deadline)
        return self._report_completion(fit, settings)

    def _draw_subsample(
        self, data: ValidatedData, fraction: float, required_groups: tuple[Indices, ...] = ()
    ) -> ValidatedData:
        """Return a stratified subsample that has a row from each of `required_groups`."""
        if fraction == 1:
            return data
        full_set = data.training_set
        unique_indices = full_set.duplicates.compute_inverse_indices(len(data.y))
        required = np.array([unique_indices[rows].max(initial=0) for rows in required_groups], int)
        labels = self._get_class_indices(full_set.y).astype(np.intp)
        factors = compute_subsample_factors(labels, full_set.weights, fraction, required)
        row_factors = np.append(factors, 0)[unique_indices]  # index -1 is a row of zero weight
        subset = full_set.reweight(row_factors)
        if device_rows := full_set.device_rows:
            subset = subset.to_device(device_rows.device_name, data.X, self.cache_size * 2**20)
        return data._replace(sample_weight=data.sample_weight * row_factors, training_set=subset)

    def _fit_on_cluster(self, X: Any, y: Any, sample_weight: Any, settings: Settings) -> FitResult:
        from widemargin.estimators import dask_fit  # it imports Dask, which is optional

        if self.device not in (None, "cpu"):
            raise ValueError(
                f"device={self.device!r} is not supported with Dask input. Leave `device` as None "
                "to train on the cluster, or pass X.compute() to train on the device."
            )

        def resolve_kernel(data: dask_fit.PartitionedData) -> AnyKernel:
            self._check_max_bound(data.max_weight)
            self.kernel_ = self._resolve_kernel(data)
            return self.kernel_

        specification = dask_fit.KernelFitSpecification(
            estimator=self,
            has_callbacks=has_callbacks(self),
            encode_targets=self._check_targets,
            resolve_kernel=resolve_kernel,
            formulation=self._create_formulation(),
            create_strategy=clone(self)._create_strategy,  # unfitted, because it is pickled
        )
        model = dask_fit.train_kernel_model(specification, X, y, sample_weight, settings)
        kernel = self.kernel_
        assert not isinstance(kernel, str)  # Dask input cannot be a precomputed kernel
        fit = self._adjust_intercept(
            model.result,
            lambda: create_gram(model.support_vectors, kernel).compute_diagonal(),
        )
        self._set_fitted_attributes(model.support_vectors, model.support_targets, fit)
        self.shape_fit_ = model.training_shape
        self.support_ = model.support_indices
        return self._report_completion(fit, settings)

    def _finalize_fit(
        self, data: ValidatedData, fit: FitResult, trainer: Trainer, settings: Settings
    ) -> None:
        """Map the result from unique rows to the rows of X, and set the fitted attributes."""
        gram, gram_rows, *_ = trainer.kernel_data
        fit = self._adjust_intercept(fit, lambda: gram.compute_diagonal()[gram_rows[fit.support]])
        support, coef = data.training_set.distribute_coefficients(fit.support, fit.coef, fit.costs)
        sort_keys = support + len(data.y) * data.y[support] if self._groups_by_class else support
        order = sort_keys.argsort()  # the keys are distinct
        w = trainer.kernel_data.expand_weights(fit.w, data.X)
        result = fit._replace(support=support[order], coef=coef.take(order, axis=1), w=w)
        self._set_fitted_attributes(data.X, data.y[result.support], result)

    def _set_fitted_attributes(self, X: Any, y: Vector, fit: FitResult) -> None:
        self.tol_ = float(self.tol) * fit.tol_scale
        super()._set_fitted_attributes(X, y, fit)

    def _adjust_intercept(self, fit: FitResult, get_diagonal: Callable[[], Vector]) -> FitResult:
        """Allow for rounding in predictions. `get_diagonal` gives each support vector's k(x, x)."""
        return fit

    @staticmethod
    def _report_completion(fit: FitResult, settings: Settings) -> FitResult:
        if progress := get_progress(settings):
            progress.report_completion(int(fit.iteration_counts.sum()), fit.violations.max())
        return fit


def compute_scale_gamma(data: DataStatistics, kernel: Any = "rbf") -> float:
    """Return `gamma="scale"`: 1 / (n_features * X.var()), with X.std() for "laplacian"."""
    variance = data.compute_variance()
    if not variance < inf or 0 < variance < 1e-300:
        raise ValueError(
            "The variance of X is beyond the range of float64, so gamma='scale' has no value. "
            "Scale the columns, for instance with sklearn.preprocessing.MaxAbsScaler."
        )
    spread = variance**0.5 if kernel == "laplacian" else variance
    return 1 / (data.shape[1] * spread) if variance else 1.0
