"""`SVR`, `NuSVR` and `QuantileSVR`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from widemargin.estimators.base import CACHE_SIZE, Regressor
from widemargin.estimators.dask_predict import map_dask_chunks
from widemargin.estimators.docstrings import fill_docstring
from widemargin.estimators.kernel_fit import BaseKernelSVM, ValidatedData
from widemargin.estimators.parameters import UNBOUNDED_C, GammaSpec, KernelSpec
from widemargin.estimators.targets import check_target_matrix, check_targets, is_multioutput
from widemargin.estimators.updating import IncrementalKernelSVM
from widemargin.runtime.arrays import Vector
from widemargin.runtime.devices import to_host
from widemargin.solvers.problem import Settings, TerminationStatus
from widemargin.training.formulations import (
    EpsilonSVRFormulation,
    NuSVRFormulation,
    QuantileFormulation,
)
from widemargin.training.trainer import FitResult, Trainer


class KernelRegressor(Regressor, BaseKernelSVM):
    def _check_targets(self, y: Any, weights: Vector) -> tuple[Vector, Vector]:
        return check_targets(self, y, len(weights)), weights

    @fill_docstring()
    def predict(self, X: Any) -> Vector:
        """Predict the target of each sample.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The values of the fitted function, or of each target's.
        """
        return self._compute_scores(X)


@fill_docstring(
    C="""float
    The weight of the summed loss against the penalty, in the units of y. A smaller C regularises
    more. `np.inf` requires every residual to be within `epsilon`."""
)
class SVR(KernelRegressor, IncrementalKernelSVM):
    """Epsilon-support vector regression.

    It minimises `|w|^2 / 2 + C * sum(max(0, |y - f(x)| - epsilon))`. A y with several columns
    gets a function for each, and they share their kernel values in training and in prediction.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $kernel_attributes
    $n_outputs_

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import SVR
    >>> X = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> SVR(C=10).fit(X, y).score(X, y) > 0.95
    True
    """

    _rules: ClassVar = UNBOUNDED_C

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _check_targets(self, y: Any, weights: Vector) -> tuple[Vector, Vector]:
        if not is_multioutput(y):
            return super()._check_targets(y, weights)
        Y = check_target_matrix(self, y, len(weights))
        self.n_outputs_ = Y.shape[1]
        return Y, weights

    def _create_formulation(self) -> EpsilonSVRFormulation:
        return EpsilonSVRFormulation(float(self.C), float(self.epsilon))

    def _finalize_fit(
        self, data: ValidatedData, fit: FitResult, trainer: Trainer, settings: Settings
    ) -> None:
        if np.inf == self.C:
            bounds = fit.costs * data.training_set.weights[fit.support]
            is_bounded = (abs(fit.coef) >= bounds) & (fit.coef != 0)
            if fit.statuses.max() >= TerminationStatus.ROUNDING or is_bounded.any():
                raise ValueError(
                    f"C=np.inf needs a function within epsilon={self.epsilon} of every row, and "
                    "with this kernel there is none in float64. Use a finite C, or a larger "
                    "epsilon."
                )
        super()._finalize_fit(data, fit, trainer, settings)


@fill_docstring()
class NuSVR(KernelRegressor, IncrementalKernelSVM):
    """Nu-support vector regression.

    It is `SVR` with epsilon optimised too, so that at most a fraction `nu` of the samples have a
    larger residual.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $kernel_attributes

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import NuSVR
    >>> X = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> NuSVR(nu=0.3).fit(X, y).score(X, y) > 0.95
    True
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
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

    def _create_formulation(self) -> NuSVRFormulation:
        return NuSVRFormulation(float(self.C), float(self.nu))


@fill_docstring(
    quantile="""float or list of float
    The quantile of y to predict, in (0, 1), or a strictly increasing list of quantiles."""
)
class QuantileSVR(KernelRegressor, IncrementalKernelSVM):
    """Support vector regression of conditional quantiles.

    For the quantile q it minimises `|w|^2 / 2 + C * sum(max(q * r, (q - 1) * r))`, where
    `r = y - f(x)`. The functions for a list of quantiles share their kernel values, and their
    predictions do not cross.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $kernel_attributes
    $n_outputs_

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import QuantileSVR
    >>> X = np.linspace(0, 6, 1000)[:, None]
    >>> y = np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.3, 1000)
    >>> lower, upper = QuantileSVR(quantile=[0.05, 0.95]).fit(X, y).predict(X).T
    >>> round(float(np.mean((lower <= y) & (y <= upper))), 1)
    0.9
    """

    def __init__(
        self,
        *,
        quantile: float | Sequence[float] = 0.5,
        C: float = 1.0,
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

    def _check_targets(self, y: Any, weights: Vector) -> tuple[Vector, Vector]:
        y, weights = super()._check_targets(y, weights)
        if np.ndim(self.quantile) == 0:
            return y, weights
        self.n_outputs_ = len(self.quantile)
        return np.broadcast_to(y[:, None], (len(y), self.n_outputs_)), weights

    def _create_formulation(self) -> QuantileFormulation:
        return QuantileFormulation(float(self.C), np.array(self.quantile, np.float64, ndmin=1))

    @fill_docstring()
    @map_dask_chunks
    def predict(self, X: Any) -> Vector:
        """Predict the quantiles of each sample's target.

        Parameters
        ----------
        $parameters

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            For a list of quantiles, each row is sorted. That never increases the summed pinball
            loss, and changes nothing where the functions do not cross.
        """
        scores = self._compute_scores(X)
        return np.sort(scores, axis=1) if self._is_multioutput else scores

    @fill_docstring()
    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the fraction of the best constant's pinball loss that the model removes.

        Parameters
        ----------
        $parameters

        Returns
        -------
        float
            `sklearn.metrics.d2_pinball_score`, averaged over the quantiles.
        """
        from sklearn.metrics import d2_pinball_score

        columns = np.atleast_2d(np.asarray(self.predict(X)).T)
        y, weights = to_host(y), to_host(sample_weight)
        scores = [
            d2_pinball_score(y, column, sample_weight=weights, alpha=quantile)
            for column, quantile in zip(columns, np.ravel(self.quantile), strict=True)
        ]
        return float(np.mean(scores))
