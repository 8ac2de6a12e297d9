"""`KernelRidge`."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning

from widemargin.data.features import compact_columns, expand_columns
from widemargin.estimators.base import CACHE_SIZE, rollback_on_error
from widemargin.estimators.docstrings import NAMED_KERNEL_ENTRIES, fill_docstring
from widemargin.estimators.named_kernels import (
    KERNEL_RULES,
    NamedKernel,
    NamedKernelEstimator,
)
from widemargin.estimators.parameters import (
    NOT_NEGATIVE,
    Rule,
    check_parameters,
    create_option_rule,
)
from widemargin.estimators.progress import open_fit_task
from widemargin.estimators.targets import check_targets
from widemargin.estimators.validation import check_weights
from widemargin.gram.factory import create_gram
from widemargin.gram.prediction import KernelExpansion, select_precomputed_columns
from widemargin.gram.stored import StoredGram
from widemargin.kernels import Linear
from widemargin.kernels.inputs import copy_rows, count_rows
from widemargin.runtime.arrays import Matrix, Vector
from widemargin.runtime.dask_detection import check_not_dask
from widemargin.runtime.parallel import ThreadPool, resolve_thread_count
from widemargin.solvers.problem import Settings
from widemargin.solvers.ridge.kernel import solve_kernel_ridge
from widemargin.solvers.ridge.linear import solve_linear_ridge
from widemargin.training.multiclass import evaluate_linear

_ALPHA_PER_TARGET = Rule(
    lambda values: np.ndim(values) == 1 and all(map(NOT_NEGATIVE.allows, values)),
    "one such number for each target",
)
_RULES = KERNEL_RULES | {
    "alpha": NOT_NEGATIVE | _ALPHA_PER_TARGET,
    "kernel": create_option_rule("precomputed") | KERNEL_RULES["kernel"],
}


@fill_docstring(
    NAMED_KERNEL_ENTRIES,
    coef_="""{ndarray, sparse matrix} of shape (n_targets, n_features)
        The feature weights, which `predict` uses. Only for the linear kernel.""",
)
class KernelRidge(MultiOutputMixin, RegressorMixin, NamedKernelEstimator):
    """Kernel ridge regression, with no intercept.

    It minimizes the summed squared errors plus `alpha * |w|^2`, to the accuracy of float64. A
    kernel matrix larger than `cache_size` is never stored.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $dual_coef_
    $coef_
    $X_fit_
    $kernel_
    $n_features_in_
    $feature_names_in_

    Examples
    --------
    >>> from widemargin import KernelRidge
    >>> model = KernelRidge(alpha=1.0).fit([[1], [2]], [1, 3])
    >>> model.predict([[6]]).round(6).tolist()
    [7.0]
    """

    alpha: Any
    cache_size: float

    def __init__(
        self,
        alpha: float | ArrayLike = 1.0,
        *,
        kernel: NamedKernel = "linear",
        gamma: float | None = None,
        degree: int = 3,
        coef0: float = 1.0,
        kernel_params: dict[str, Any] | None = None,
        cache_size: float = CACHE_SIZE,
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

    @fill_docstring(
        y="""array-like of shape (n_samples,) or (n_samples, n_targets)
        The targets."""
    )
    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        $parameters

        Returns
        -------
        self : object
            The fitted estimator.
        """
        check_parameters(self, _RULES)
        with open_fit_task(self, X, y, sample_weight, params), rollback_on_error(self):
            rows = self._check_rows(X, self.kernel, reset=True)
            row_count = count_rows(rows)
            targets = self._check_targets(y, row_count)
            weights = check_weights(sample_weight, row_count)
            self.kernel_ = self._resolve_kernel(rows)
            with ThreadPool(resolve_thread_count(self.n_jobs)) as thread_pool:
                settings = Settings(cache_bytes=self.cache_size * 2**20, thread_pool=thread_pool)
                coef, residual = self._solve(
                    rows, targets.reshape(row_count, -1).T, weights, settings
                )
            self.dual_coef_ = np.ascontiguousarray(coef.T).reshape(targets.shape)
            self.X_fit_ = np.empty((0, 0)) if self.kernel_ == "precomputed" else copy_rows(rows)
            self._prepare_to_predict()
        if residual:
            matrix_megabytes = 8 * row_count**2 // 2**20 + 1
            hint = f"raise cache_size to {matrix_megabytes} for a direct solution"
            if matrix_megabytes <= self.cache_size:
                hint = "scale the columns, since rounding the kernel's values limits the accuracy"
            warnings.warn(
                f"KernelRidge stopped at a relative residual of {residual:.2g}. Raise alpha, or "
                f"{hint}.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _check_targets(self, y: Any, row_count: int) -> Matrix:
        check_not_dask(self, y, "y")
        if y is not None and (y := np.asarray(y)).ndim == 2 and y.shape[1]:
            return np.column_stack([check_targets(self, column, row_count) for column in y.T])
        return check_targets(self, y, row_count)

    def _solve(
        self, X: Any, targets: Matrix, weights: Vector, settings: Settings
    ) -> tuple[Matrix, float]:
        """Return the dual coefficients and the worst residual. A linear kernel sets `coef_`."""
        alphas = np.array(self.alpha, np.float64, ndmin=1)
        if len(alphas) not in (1, len(targets)):
            raise ValueError(
                f"alpha has {len(alphas)} values, but y has {len(targets)} targets. Pass one "
                "value, or one for each target."
            )
        if is_linear := isinstance(self.kernel_, Linear):
            compact_X, used_columns = compact_columns(X)
            W = np.empty((len(targets), compact_X.shape[1]))
        else:
            gram = StoredGram(X) if self.kernel_ == "precomputed" else create_gram(X, self.kernel_)
        coef, residuals = np.empty(targets.shape), np.empty(len(targets))
        for alpha in np.unique(alphas):
            group = np.broadcast_to(alphas == alpha, len(targets))
            arguments = targets[group], weights, alpha, settings
            if is_linear:
                coef[group], residuals[group], W[group] = solve_linear_ridge(compact_X, *arguments)
            else:
                coef[group], residuals[group] = solve_kernel_ridge(gram, *arguments)
        if is_linear:
            self.coef_ = expand_columns(W, used_columns, X.shape[1])
        return coef, float(residuals.max())

    def _prepare_to_predict(self) -> None:
        kernel, vectors = self.kernel_, self.X_fit_
        if kernel == "precomputed":
            kernel = select_precomputed_columns
            vectors = np.arange(self.n_features_in_)
        coef = self.dual_coef_.reshape(len(self.dual_coef_), -1).T
        self._expansion = KernelExpansion(kernel, vectors, coef, np.array([0, coef.shape[1]]))

    @fill_docstring()
    def predict(self, X: ArrayLike) -> Matrix:
        """Return the fitted function's value at each sample.

        Parameters
        ----------
        $X

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_targets)
            It has columns if the y passed to `fit` had.
        """
        self._check_fitted()
        rows = self._check_rows(X, self.kernel_, reset=False)
        if "coef_" in vars(self):
            values = evaluate_linear(rows, self.coef_, np.zeros(self.coef_.shape[0]), np.transpose)
        else:
            values = self._expansion.evaluate(rows, lambda sums: sums[:, 0].T, self.n_jobs)
        return values.reshape(-1, *self.dual_coef_.shape[1:])
