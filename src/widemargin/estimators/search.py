"""`SVCCV` and `SVRCV`: parameter searches by cross-validation."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from copy import copy
from itertools import chain
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import BaseCrossValidator, check_cv
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing

from widemargin.estimators.base import CACHE_SIZE, is_fitted_attribute
from widemargin.estimators.classification import KernelClassifier
from widemargin.estimators.classifiers import SVC
from widemargin.estimators.cross_validation import (
    CrossValidation,
    GridResult,
    Params,
    RowScorer,
    Split,
    format_results,
)
from widemargin.estimators.docstrings import fill_docstring
from widemargin.estimators.kernel_fit import BaseKernelSVM, DataStatistics, ValidatedData
from widemargin.estimators.parameters import (
    PARAMETER_RULES,
    ClassWeight,
    KernelSpec,
    RandomSeed,
    Rule,
)
from widemargin.estimators.progress import open_fit_task, warn_if_unsolved
from widemargin.estimators.regressors import SVR, KernelRegressor
from widemargin.estimators.search_space import (
    build_classification_axes,
    build_regression_axes,
    has_gamma,
)
from widemargin.estimators.sklearn_internals import index_samples, scorer_accepts_sample_weight
from widemargin.kernels import Kernel
from widemargin.runtime.arrays import Indices, Vector
from widemargin.runtime.devices import to_host
from widemargin.solvers.problem import Settings, TerminationStatus
from widemargin.training.formulations import Formulation
from widemargin.training.grid import Axis
from widemargin.training.subsampling import train_on_growing_subsamples

type SearchResult = tuple[list[GridResult], list[tuple[Indices, Vector]]]  # statuses, violations

SEARCH_ATTRIBUTES = ("best_params_", "best_score_", "best_index_", "cv_results_", "n_splits_")
INITIAL_SEARCH_ROWS = 400  # the first subsample of a search with `max_time`
SEARCH_ENTRIES = {
    "kernel": """str, Kernel, callable or list of str or Kernel
        As for `SVC`. Each kernel in a list gets a separate search, and the best is refitted.""",
    "max_time": """float
        The time limit in seconds for the search, and separately for the refit. Each uses the
        largest subsample that its time allows, and then emits a `ConvergenceWarning`.""",
}


def _is_kernel_list(kernels: Any) -> bool:
    return (
        isinstance(kernels, list | tuple)
        and bool(kernels)
        and all(
            kernel.takes_tables
            if isinstance(kernel, Kernel)
            else isinstance(kernel, str)
            and kernel != "precomputed"
            and PARAMETER_RULES["kernel"].allows(kernel)
            for kernel in kernels
        )
    )


class BaseSearch(BaseKernelSVM):
    """Subclasses provide the estimator to tune, and the axes of its grid."""

    __metadata_request__fit: ClassVar = {"groups": UNUSED}  # it is routed to the splitter
    _rules: ClassVar = PARAMETER_RULES | {
        "kernel": PARAMETER_RULES["kernel"]
        | Rule(_is_kernel_list, "a list of kernels on rows of numbers")
    }
    _estimator_class: type[BaseKernelSVM]
    gammas: Any

    @abstractmethod
    def _build_axes(self, data: ValidatedData) -> list[Axis]: ...

    @fill_docstring()
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Cross-validate the grid, and refit its best parameters on all the samples.

        Parameters
        ----------
        $parameters

        Returns
        -------
        self
            The fitted estimator.
        """
        with (
            open_fit_task(self, X, y, sample_weight, params),
            self._open_fit_context() as settings,
        ):
            data = self._validate_fit_data(X, y, sample_weight)
            splits = self._split_rows(data, to_host(groups), params)
            score_rows = self._create_row_scorer(X, y, data, sample_weight is not None)
            if self.kernel == "rbf" and self.max_time is None:  # so that the refit has them too
                data = self._store_distances(data, self._build_axes(data)[-1], settings)
            _, convergence = self._run_search(data, splits, score_rows, settings)
            fit = self._fit_validated(data, settings.reset_deadline(self.max_time))
        statuses, violations = zip((fit.statuses, fit.violations), *convergence, strict=True)
        warn_if_unsolved(self, np.concatenate(statuses), np.concatenate(violations))
        return self

    @fill_docstring()
    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Score the refitted model with `scoring`.

        Parameters
        ----------
        $parameters

        Returns
        -------
        float
            The score, which is accuracy or R squared if `scoring` is None.
        """
        if self.scoring is None:
            return self.best_estimator_.score(X, y, sample_weight)
        params = {} if sample_weight is None else {"sample_weight": to_host(sample_weight)}
        return self._apply_scorer(self.best_estimator_, X, y, params)

    @property
    def best_estimator_(self) -> Any:
        """The refitted model, as an `SVC` or `SVR` with `best_params_`."""
        self._check_fitted()
        model = self._create_estimator(self.best_params_)
        for name, value in vars(self).items():
            if is_fitted_attribute(name) and name not in SEARCH_ATTRIBUTES:
                vars(model)[name] = value
        return model

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the metadata routing of this estimator, its callbacks and its splitter.

        Returns
        -------
        MetadataRouter
            `fit` consumes `sample_weight`, and routes `groups` to `cv`.
        """
        mapping = MethodMapping().add(caller="fit", callee="split")
        return super().get_metadata_routing().add(splitter=self.cv, method_mapping=mapping)

    def _split_rows(self, data: ValidatedData, groups: Any, params: Params) -> list[Split]:
        split_params = {} if groups is None else {"groups": groups}
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **split_params, **params)
            split_params = routed["splitter"]["split"]
        y = data.y.astype(np.intp) if is_classifier(self) else data.y
        splitter = check_cv(self.cv, y, classifier=is_classifier(self))
        rows = np.arange(len(y))  # indexing it converts masks to indices
        return [
            (rows[train], rows[test]) for train, test in splitter.split(data.X, y, **split_params)
        ]

    def _create_row_scorer(
        self, X: Any, y: Any, data: ValidatedData, is_weighted: bool
    ) -> RowScorer | None:
        """Return a function that applies `scoring` to rows of the user's X and y."""
        if self.scoring is None:
            return None
        X = data.X if self.kernel == "precomputed" else to_host(X)
        y = to_host(y)

        def score_rows(model: BaseKernelSVM, rows: Indices, weights: Vector) -> float:
            # A subsample can have weights even if the user gave none.
            params = {"sample_weight": weights} if is_weighted or (weights != 1).any() else {}
            return self._apply_scorer(model, index_samples(X, rows), index_samples(y, rows), params)

        return score_rows

    def _apply_scorer(self, model: BaseKernelSVM, X: Any, y: Any, weight_params: Params) -> float:
        scorer = get_scorer(self.scoring)
        if weight_params and not scorer_accepts_sample_weight(scorer):
            weight_params = {}
        return float(scorer(model, to_host(X), to_host(y), **weight_params))

    def _run_search(
        self,
        data: ValidatedData,
        splits: list[Split],
        score_rows: RowScorer | None,
        settings: Settings,
    ) -> SearchResult:
        """Set `SEARCH_ATTRIBUTES`, and return the grid's points and the problems' convergence."""
        searches = self._split_by_kernel()
        grids = [search._build_axes(data) for search in searches]

        def search(fraction: float, has_fallback: bool) -> SearchResult:
            subsample = self._draw_subsample(data, fraction, tuple(chain(*splits)))
            points: list[GridResult] = []
            convergence = []
            for each, axes in zip(searches, grids, strict=True):
                stored = each._store_distances(subsample, axes[-1], settings)
                validation = CrossValidation(each, stored, splits, score_rows, has_fallback)
                kernel = {} if each is self else {"kernel": each.kernel}
                points += (
                    point._replace(params=point.params | kernel)
                    for point in validation.search_grid(axes, settings)
                )
                convergence += validation.convergence
            if fraction < 1:  # the violation on the full data is unknown
                convergence = [(np.array([TerminationStatus.MAX_TIME]), np.array([np.nan]))]
            return points, convergence

        initial_fraction = INITIAL_SEARCH_ROWS / len(data.training_set.y)
        points, convergence = train_on_growing_subsamples(
            search, initial_fraction, settings.deadline
        )
        self.cv_results_ = format_results(points)
        self.n_splits_ = len(splits)
        self.best_index_ = int(self.cv_results_["rank_test_score"].argmin())
        self.best_params_ = self.cv_results_["params"][self.best_index_]
        self.best_score_ = float(self.cv_results_["mean_test_score"][self.best_index_])
        return points, convergence

    def _split_by_kernel(self) -> list[Self]:
        """Return a search for each kernel in a list, or else this search."""
        if not isinstance(self.kernel, list | tuple):
            return [self]
        searches = [copy(self) for _ in self.kernel]
        for search, kernel in zip(searches, self.kernel, strict=True):
            search.kernel = kernel
            search.gammas = self.gammas if has_gamma(kernel) else None
        return searches

    def _store_distances(
        self, data: ValidatedData, axis: Axis, settings: Settings
    ) -> ValidatedData:
        """Share the RBF kernel's distances between the values of gamma, if there are several."""
        coordinates = axis.get_initial_coordinates()
        if axis.name != "gamma" or len(coordinates) < 2 or data.training_set.distances:
            return data
        model = self._create_estimator({"gamma": axis.get_value(coordinates[0])})
        kernel = model._resolve_kernel(data)
        return data._replace(
            training_set=data.training_set.store_distances(data.X, kernel, settings)
        )

    def _create_estimator(self, params: Params) -> Any:
        """Return an unfitted `SVC` or `SVR` for one grid point."""
        model = self._estimator_class()
        params = {
            name: vars(self)[name] for name in vars(model).keys() & vars(self).keys()
        } | params
        if isinstance(params["kernel"], Kernel) and "gamma" in params:
            params["kernel"] = clone(params["kernel"]).set_params(gamma=params.pop("gamma"))
        model.__dict__.update(params)
        return model

    def _create_formulation(self) -> Formulation:
        return self._create_estimator(self.best_params_)._create_formulation()

    def _resolve_kernel(self, data: DataStatistics) -> Any:
        return self._create_estimator(self.best_params_)._resolve_kernel(data)


def cross_validate_grid(search: BaseSearch, X: Any, y: Any) -> dict[str, Any]:
    """Return the `cv_results_` of `search.fit(X, y)` and "mean_support_count", with no refit."""
    with search._open_fit_context() as settings:
        data = search._validate_fit_data(X, y, None)
        score_rows = search._create_row_scorer(X, y, data, is_weighted=False)
        points, _ = search._run_search(
            data, search._split_rows(data, None, {}), score_rows, settings
        )
    return search.cv_results_ | {"mean_support_count": [point.support_count for point in points]}


@fill_docstring(SEARCH_ENTRIES)
class SVCCV(BaseSearch, KernelClassifier):  # type: ignore[misc]  # `score` has a decorator
    """`SVC` with C and gamma selected by cross-validation.

    Without a grid, it derives the ranges from the data. After `fit` it is the best model, refitted
    on all the samples. With `probability=True`, the calibrated predictions are scored.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $search_attributes
    $kernel_attributes
    $classifier_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from widemargin import SVCCV
    >>> X, y = load_iris(return_X_y=True)
    >>> search = SVCCV(Cs=[0.01, 10], gammas=[0.1]).fit(X, y)
    >>> search.best_params_
    {'C': 10.0, 'gamma': 0.1}
    """

    _estimator_class = SVC

    def __init__(
        self,
        *,
        Cs: int | ArrayLike | None = None,
        gammas: int | ArrayLike | None = None,
        cv: int | BaseCrossValidator | Iterable[Split] = 5,
        scoring: str | Callable[..., float] | None = None,
        kernel: KernelSpec | list[KernelSpec] = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = CACHE_SIZE,
        class_weight: ClassWeight = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        decision_function_shape: Literal["ovr", "ovo"] = "ovr",
        break_ties: bool = True,
        multi_class: Literal["ovo", "ovr"] = "ovo",
        random_state: RandomSeed = None,
        n_jobs: int | None = None,
        device: str | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _build_axes(self, data: ValidatedData) -> list[Axis]:
        return build_classification_axes(self, data)


@fill_docstring(SEARCH_ENTRIES)
class SVRCV(BaseSearch, KernelRegressor):  # type: ignore[misc]  # `score` has a decorator
    """`SVR` with C, epsilon and gamma selected by cross-validation.

    Without a grid, it derives the ranges from the scales of X and y. After `fit` it is the best
    model, refitted on all the samples.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $search_attributes
    $kernel_attributes

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import SVRCV
    >>> X = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> SVRCV().fit(X, y).score(X, y) > 0.95
    True
    """

    _estimator_class = SVR

    def __init__(
        self,
        *,
        Cs: int | ArrayLike | None = None,
        gammas: int | ArrayLike | None = None,
        epsilons: int | ArrayLike | None = None,
        cv: int | BaseCrossValidator | Iterable[Split] = 5,
        scoring: str | Callable[..., float] | None = None,
        kernel: KernelSpec | list[KernelSpec] = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = CACHE_SIZE,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        n_jobs: int | None = None,
        device: str | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _build_axes(self, data: ValidatedData) -> list[Axis]:
        return build_regression_axes(self, data)
