"""`OneClassSVM` and `SVDD`."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import OutlierMixin

from widemargin.estimators.base import CACHE_SIZE
from widemargin.estimators.dask_predict import map_dask_chunks
from widemargin.estimators.docstrings import fill_docstring
from widemargin.estimators.kernel_fit import ValidatedData
from widemargin.estimators.parameters import GammaSpec, KernelSpec
from widemargin.estimators.placement import select_prediction_device
from widemargin.estimators.updating import IncrementalKernelSVM
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.solvers.problem import Settings
from widemargin.training.calibration import compute_fold_weights
from widemargin.training.contamination import estimate_held_out_sums, find_threshold
from widemargin.training.formulations import OneClassFormulation, SVDDFormulation
from widemargin.training.trainer import FitResult, Trainer
from widemargin.training.training_set import KernelData


class OutlierDetector(OutlierMixin, IncrementalKernelSVM):
    offset_: Any
    contamination: float | None = None  # for a pickle from before the parameter existed
    # As in `LocalOutlierFactor(novelty=True)`, `contamination` is a rate on new samples.
    novelty = True

    def _check_targets(self, y: Any, weights: Vector) -> tuple[Vector, Vector]:
        return np.zeros(len(weights)), weights

    def _compute_fold_weights(self, data: ValidatedData) -> Matrix:
        if self.contamination is None:
            return super()._compute_fold_weights(data)
        return compute_fold_weights(data.training_set.weights)

    def _finalize_fit(
        self, data: ValidatedData, fit: FitResult, trainer: Trainer, settings: Settings
    ) -> None:
        if self.contamination is not None:
            kernel_sums = estimate_held_out_sums(trainer, settings)
            scores = self._compute_decisions(kernel_sums, fit.intercepts, trainer.kernel_data)
            threshold = find_threshold(scores, data.training_set.weights, self.contamination)
            self.intercept_shift_ = -threshold
            self._out_of_fold = data.training_set.duplicates, scores >= threshold
            fit = fit._replace(intercepts=fit.intercepts - threshold)
        super()._finalize_fit(data, fit, trainer, settings)

    def _compute_decisions(
        self, kernel_sums: Vector, intercept: Vector, data: KernelData
    ) -> Vector:
        """Return `decision_function` of the unique rows, from their `K @ coef`."""
        return kernel_sums + intercept

    def _adjust_intercept(self, fit: FitResult, get_diagonal: Callable[[], Vector]) -> FitResult:
        # Samples on the boundary must stay inliers however a prediction's sum is rounded. For a
        # nearly constant kernel the padding is smaller, or it would exceed the scores' variation.
        magnitude = abs(fit.intercepts) + abs(get_diagonal()).max() * fit.coef.sum()
        relative_padding = np.clip(1e-6 * fit.tol_scale, 1e-14, 1e-12)
        return fit._replace(intercepts=fit.intercepts + relative_padding * magnitude)

    @abstractmethod
    def score_samples(self, X: Any) -> Vector:
        """Compute a score for each sample, which is lower for outliers."""

    @fill_docstring()
    def decision_function(self, X: Any) -> Vector:
        """Compute each sample's signed score relative to the boundary.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,)
            `score_samples(X) - offset_`, which is negative for outliers.
        """
        return self.score_samples(X) - self.offset_

    @fill_docstring()
    def predict(self, X: Any) -> Indices:
        """Classify each sample as an inlier or an outlier.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,)
            +1 for inliers, including samples on the boundary, and -1 for outliers.
        """
        return np.where(self.decision_function(X) >= 0, 1, -1)

    @fill_docstring(
        params="""dict
        The other arguments of `fit`, such as `sample_weight`."""
    )
    def fit_predict(self, X: Any, y: Any = None, **params: Any) -> Indices:
        """Fit the model, and classify each training sample.

        With `contamination`, a sample is classified by its out-of-fold score, so that fraction of
        them are outliers. `predict` flags fewer, because the model was fitted to include them.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,)
            +1 for inliers, and -1 for outliers.
        """
        labels = super().fit_predict(X, y, **params)
        if self.contamination is not None:
            (rows, offsets), is_inlier = self._out_of_fold
            labels[rows] = np.where(is_inlier, 1, -1).repeat(np.diff(offsets))
        return labels


@fill_docstring()
class OneClassSVM(OutlierDetector):
    """Outlier detection by the maximum-margin hyperplane between the samples and the origin.

    At most a fraction `nu` of the training samples are outliers. The fraction of new samples can be
    far larger, unless `contamination` sets it.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $kernel_attributes
    $offset_
    $intercept_shift_

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import OneClassSVM
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> OneClassSVM(nu=0.1, gamma=0.1).fit(X).predict([[0, 0], [6, 6]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        contamination: float | None = None,
        kernel: KernelSpec = "rbf",
        degree: int = 3,
        gamma: GammaSpec = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = CACHE_SIZE,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: str | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _create_formulation(self) -> OneClassFormulation:
        return OneClassFormulation(float(self.nu))

    def _set_fitted_attributes(self, X: Any, y: Vector, fit: FitResult) -> None:
        super()._set_fitted_attributes(X, y, fit)
        self.offset_ = -self.intercept_

    @fill_docstring()
    def score_samples(self, X: Any) -> Vector:
        """Compute a score for each sample, which is lower for outliers.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,)
            `sum(dual_coef_ * k(x, support_vectors_))`.
        """
        return self._compute_scores(X) + self.offset_


@fill_docstring(
    kernel="""{"linear", "poly", "rbf", "sigmoid", "laplacian"}, Kernel or callable
    A kernel's name, an object from `widemargin.kernels`, or a function `kernel(A, B)` that returns
    the `len(A)` by `len(B)` matrix of kernel values."""
)
class SVDD(OutlierDetector):
    """Support vector data description: outlier detection by a minimum enclosing ball.

    The ball lies in the kernel's feature space, with the centre
    `sum(dual_coef_ * phi(support_vectors_))`. At most a fraction `nu` of the training samples are
    outside it, unless `contamination` sets the radius.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $kernel_attributes
    $offset_
    $intercept_shift_
    radius_ : float
        The radius of the ball.

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import SVDD
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> SVDD(nu=0.1, gamma=0.1).fit(X).predict([[0, 0], [6, 6]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        contamination: float | None = None,
        kernel: KernelSpec = "rbf",
        degree: int = 3,
        gamma: GammaSpec = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = CACHE_SIZE,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: str | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _create_formulation(self) -> SVDDFormulation:
        if self.kernel == "precomputed":
            raise ValueError(
                "SVDD needs k(x, x) for each new row, which a precomputed matrix does not contain. "
                "Pass the kernel as a function, or use OneClassSVM if k(x, x) is constant."
            )
        return SVDDFormulation(float(self.nu))

    def _compute_decisions(
        self, kernel_sums: Vector, intercept: Vector, data: KernelData
    ) -> Vector:
        return 2 * kernel_sums + intercept - data.gram.compute_diagonal()[data.row_indices]

    def _set_fitted_attributes(self, X: Any, y: Vector, fit: FitResult) -> None:
        super()._set_fitted_attributes(X, y, fit)
        expansion = self._get_expansion(select_prediction_device(self, self.support_vectors_))
        kernel_sums = expansion.evaluate(self.support_vectors_, np.ravel, self.n_jobs)
        center_squared_norm = fit.coef[0] @ kernel_sums
        self.offset_ = -(self.intercept_ + center_squared_norm)
        self.radius_ = float(np.sqrt(max(-self.offset_[0], 0)))

    @fill_docstring()
    @map_dask_chunks
    def score_samples(self, X: Any) -> Vector:
        """Compute a score for each sample, which is lower for outliers.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,)
            The negated squared distance from the centre, in feature space.
        """
        expansion, X = self._prepare_prediction(X)
        kernel_sums = expansion.evaluate(X, np.ravel, self.n_jobs)
        return 2 * kernel_sums - expansion.compute_diagonal(X) + (self.intercept_ + self.offset_)
