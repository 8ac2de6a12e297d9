"""Cross-validation of a tuned SVM and baseline models on the same folds."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Integral
from time import perf_counter
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn import ensemble, linear_model, model_selection, neighbors, neural_network
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import get_scorer
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, StandardScaler
from sklearn.utils import column_or_1d, get_tags, indexable
from threadpoolctl import threadpool_limits

from widemargin.estimators.search import SVCCV, SVRCV
from widemargin.estimators.sklearn_internals import index_samples
from widemargin.inspection.task import Task, infer_task, is_regression
from widemargin.inspection.text import format_table
from widemargin.runtime.arrays import Vector
from widemargin.runtime.dask_detection import check_not_dask

# With its defaults an MLP on small data stops far from convergence, and with only more iterations
# it overfits.
MLP_PARAMETERS = {"learning_rate_init": 0.01, "max_iter": 1000, "alpha": 1.0}
MIN_OPENMP_ROWS = 10_000
MAX_DENSIFIED_VALUES = 2**25  # 256 MB, for models that do not accept sparse input


def select_thread_count(row_count: int) -> AbstractContextManager[Any]:
    """Disable OpenMP on small data, where it gains nothing and its threads spin under load."""
    return threadpool_limits(1 if row_count < MIN_OPENMP_ROWS else None, user_api="openmp")


def standard_models(
    task: Task = "classification", random_state: int | np.random.RandomState | None = 0
) -> dict[str, Any]:
    """Create the unfitted models that `compare` uses by default.

    The SVM tunes itself. The others keep scikit-learn's defaults, except where they would often
    fail: QDA is regularised, logistic regression and the neural network get more iterations, and
    the network gets a larger learning rate, a larger penalty and a standardised target.

    Parameters
    ----------
    task : {"classification", "regression"}, default="classification"
        The type of the models.
    random_state : int, RandomState or None, default=0
        The seed of the models that have one.

    Returns
    -------
    dict of str to estimator
        New estimators, by name.

    Examples
    --------
    >>> from widemargin import inspection
    >>> list(inspection.standard_models("regression"))[:3]
    ['SVM', 'ridge regression', 'KNN']
    """
    seed = {"random_state": random_state}
    if not is_regression(task):
        return {
            "SVM": SVCCV(),
            "LDA": LinearDiscriminantAnalysis(),
            "QDA": QuadraticDiscriminantAnalysis(reg_param=0.01),
            "naive Bayes": GaussianNB(),
            "KNN": neighbors.KNeighborsClassifier(),
            "logistic regression": linear_model.LogisticRegression(max_iter=1000),
            "neural network": neural_network.MLPClassifier(**MLP_PARAMETERS, **seed),
            "random forest": ensemble.RandomForestClassifier(**seed),
            "gradient boosting": ensemble.HistGradientBoostingClassifier(**seed),
            "baseline": DummyClassifier(),
        }
    network = neural_network.MLPRegressor(**MLP_PARAMETERS, **seed)
    return {
        "SVM": SVRCV(),
        "ridge regression": linear_model.RidgeCV(),
        "KNN": neighbors.KNeighborsRegressor(),
        "neural network": TransformedTargetRegressor(network, transformer=StandardScaler()),
        "random forest": ensemble.RandomForestRegressor(**seed),
        "gradient boosting": ensemble.HistGradientBoostingRegressor(**seed),
        "baseline": DummyRegressor(),
    }


class Result(NamedTuple):
    """One model's scores. If it failed they are NaN, and `note` has the error."""

    name: str
    scores: Vector  # for each fold
    mean: float
    std: float
    fit_seconds: float  # the mean over folds, including any tuning
    predict_seconds: float
    note: str


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`. It is iterable, and `comparison["SVM"]` selects a result by name.

    Parameters
    ----------
    scoring : str
        The name of the metric.
    results : list of Result
        Best first. Each has `name`, `scores` (one for each fold), `mean`, `std`, `fit_seconds`,
        `predict_seconds`, and a `note` with any warning or error.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from widemargin import SVC, inspection
    >>> comparison = inspection.compare(*load_iris(return_X_y=True), models={"SVM": SVC()})
    >>> comparison.scoring, len(comparison["SVM"].scores)
    ('accuracy', 5)
    """

    scoring: str
    results: list[Result]

    def __getitem__(self, name: str) -> Result:
        return {result.name: result for result in self.results}[name]

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __repr__(self) -> str:
        rows = [
            (name, f"{mean:.4f}", f"{std:.4f}", f"{fit_seconds:.3f}", f"{predict_seconds:.3f}")
            for name, _, mean, std, fit_seconds, predict_seconds, _ in self.results
        ]
        title = f"{self.scoring} on {len(self.results[0].scores)} folds, best first"
        table = format_table([("", "mean", "std", "fit (s)", "predict (s)"), *rows])
        notes = [f"{result.name}: {result.note}" for result in self.results if result.note]
        return "\n".join([title, *table, *notes])


class _FoldResult(NamedTuple):
    score: float
    fit_seconds: float
    predict_seconds: float
    note: str


def compare(
    X: ArrayLike,
    y: ArrayLike,
    *,
    cv: Any = 5,
    scoring: str | Callable[..., float] | None = None,
    groups: ArrayLike | None = None,
    task: Task | None = None,
    preprocess: Literal["scale"] | TransformerMixin | None = "scale",
    models: Mapping[str, BaseEstimator] | None = None,
    random_state: int | np.random.RandomState | None = 0,
    progress: Callable[[int, int], object] | None = None,
) -> Comparison:
    """Cross-validate a tuned SVM and other models on the same folds.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows.
    y : array-like of shape (n_samples,)
        The labels or targets.
    cv : int, splitter or iterable, default=5
        As in `cross_val_score`, except that an integer shuffles the rows.
    scoring : str or callable, optional
        A scikit-learn scorer. By default accuracy or R².
    groups : array-like of shape (n_samples,), optional
        Rows with the same group label stay in the same fold.
    task : {"classification", "regression"}, optional
        By default a classification if y is not numeric, has two values, or has up to 100 nearly
        consecutive integers that average five rows each.
    preprocess : "scale", transformer or None, default="scale"
        Fitted on each fold's training rows. "scale" standardises dense columns, and divides
        sparse ones by their largest absolute value.
    models : dict of str to estimator, optional
        The models to compare. By default, `standard_models(task)`.
    random_state : int, RandomState or None, default=0
        The seed of the folds and of the default models.
    progress : callable, optional
        Called as `progress(done, total)` after each fit.

    Returns
    -------
    Comparison
        Each model's scores and times, best first.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.dummy import DummyClassifier
    >>> from widemargin import SVC, inspection
    >>> models = {"constant": DummyClassifier(), "SVM": SVC()}
    >>> [result.name for result in inspection.compare(*load_iris(return_X_y=True), models=models)]
    ['SVM', 'constant']
    """
    check_not_dask("compare", X, "X")
    check_not_dask("compare", y, "y")
    X, targets, groups = indexable(X, column_or_1d(y), groups)
    task = task or (infer_task(targets)[0] if targets.dtype.kind in "fiu" else "classification")
    if not is_regression(task) and targets.dtype.kind == "f" and (targets % 1 > 0).any():
        targets = targets.astype(str)  # scikit-learn rejects fractional class labels
    models = standard_models(task, random_state) if models is None else models
    if not models:
        raise ValueError("models is empty. Give at least one, as {name: estimator}.")
    scoring = scoring or ("r2" if is_regression(task) else "accuracy")
    scorer = get_scorer(scoring)
    if isinstance(preprocess, str):
        if preprocess != "scale":
            raise ValueError(f"preprocess must be 'scale', None or a transformer: {preprocess!r}.")
        preprocess = MaxAbsScaler() if sp.issparse(X) else StandardScaler()
    splitter = _create_splitter(cv, task, groups is not None, random_state)
    folds = list(splitter.split(X, targets, groups))
    fold_results: dict[str, list[_FoldResult]] = {name: [] for name in models}
    with select_thread_count(len(targets)):
        for train, test in folds:
            transformer = FunctionTransformer() if preprocess is None else clone(preprocess)
            X_train = transformer.fit_transform(index_samples(X, train), targets[train])
            X_test = transformer.transform(index_samples(X, test))
            for name, model in models.items():
                data = X_train, targets[train], X_test, targets[test]
                fold_results[name].append(_fit_and_score(clone(model), scorer, *data))
                if progress:
                    progress(sum(map(len, fold_results.values())), len(folds) * len(models))
    results = [_summarize_folds(*item) for item in fold_results.items()]
    if all(np.isnan(result.mean) for result in results):
        raise ValueError(f"No model could be scored. {results[0].name}: {results[0].note}")
    results.sort(key=lambda result: np.inf if np.isnan(result.mean) else -result.mean)
    return Comparison(scoring if isinstance(scoring, str) else "score", results)


def _create_splitter(cv: Any, task: Task, has_groups: bool, random_state: Any) -> Any:
    if not isinstance(cv, Integral):
        return model_selection.check_cv(cv)
    if is_regression(task):
        cls = model_selection.GroupKFold if has_groups else model_selection.KFold
    else:
        cls = (
            model_selection.StratifiedGroupKFold if has_groups else model_selection.StratifiedKFold
        )
    return cls(cv, shuffle=True, random_state=random_state)


def _fit_and_score(
    model: Any, scorer: Any, X_train: Any, y_train: Any, X_test: Any, y_test: Any
) -> _FoldResult:
    """Score `model` on one fold. The first line of its error or first warning is the note."""
    can_densify = (
        sp.issparse(X_train) and X_train.shape[0] * X_train.shape[1] <= MAX_DENSIFIED_VALUES
    )
    if can_densify and not get_tags(model).input_tags.sparse:
        X_train, X_test = X_train.toarray(), X_test.toarray()
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        try:
            start_time = perf_counter()
            model.fit(X_train, y_train)
            fit_end_time = perf_counter()
            score = float(scorer(model, X_test, y_test))
        except (ValueError, TypeError, AttributeError, MemoryError) as error:
            return _FoldResult(np.nan, np.nan, np.nan, f"failed: {_get_first_line(error)}")
    note = _get_first_line(caught[0].message) if caught else ""
    return _FoldResult(score, fit_end_time - start_time, perf_counter() - fit_end_time, note)


def _get_first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]


def _summarize_folds(name: str, folds: list[_FoldResult]) -> Result:
    values = np.array([fold[:3] for fold in folds])
    scores = values[:, 0]
    mean, fit_seconds, predict_seconds = values.mean(axis=0).tolist()
    # An error takes precedence over a warning.
    note = max(folds, key=lambda fold: (np.isnan(fold.score), bool(fold.note))).note
    return Result(name, scores, mean, float(scores.std()), fit_seconds, predict_seconds, note)
