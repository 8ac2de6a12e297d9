"""`compare_table`: the tuned SVM beside other kinds of model, on one table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin

from widemargin.inspection.comparison import Comparison, compare, standard_models
from widemargin.runtime.arrays import FeatureMatrix, Indices, Matrix, Vector
from widemargin.tables.cells.batch import Options
from widemargin.tables.dataset import Dataset
from widemargin.tables.errors import escape_control_characters
from widemargin.tables.model import ProgressCallback, TableSource
from widemargin.tables.split_selection import select_split
from widemargin.tables.trainer import TableKernel, TableTrainer


@dataclass(frozen=True, repr=False, eq=False)
class TableComparison(Comparison):
    """The result of `compare_table`. Iterate over it, or index it by a model's name.

    Attributes
    ----------
    scoring : str
        The name of the metric.
    results : list of Result
        Each model's fold scores and times, best first.
    split : dict
        The split that gave the folds, as in `TableModel.summary["split"]`.
    """

    split: dict[str, Any]

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{escape_control_characters(self.split['description'])}"


def compare_table(
    source: TableSource,
    target: str | int | None = None,
    *,
    task: Literal["classification", "regression"] | None = None,
    kinds: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
    kernel: TableKernel | None = None,
    balance: bool = False,
    split: str | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> TableComparison:
    """Score the SVM of `fit_table` and scikit-learn's standard models on the same folds.

    Parameters
    ----------
    source : path, file, data frame, dict of columns or list of dicts
        As for `fit_table`.
    target : str or int, optional
        As for `fit_table`.
    task : {"classification", "regression"}, optional
        As for `fit_table`.
    kinds : mapping, optional
        As for `fit_table`.
    drop : iterable of str, default=()
        As for `fit_table`.
    kernel : {"learned", "rbf", "laplacian", "linear"}, optional
        As for `fit_table`.
    balance : bool, default=False
        As for `fit_table`.
    split : str, optional
        As for `fit_table`.
    seed : int, default=0
        As for `fit_table`.
    progress : callable, optional
        As for `fit_table`.
    **options : dict
        As for `fit_table`.

    Returns
    -------
    TableComparison
        Each model's scores, best first.

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import compare_table
    >>> x = np.random.default_rng(0).uniform(-3, 3, 60)
    >>> comparison = compare_table({"x": x, "y": np.sin(x) + np.resize([0.2, -0.2], 60)}, "y")
    >>> comparison["SVM"].mean > comparison["baseline"].mean
    True
    """
    read_options = Options.from_keywords(options, ["target", *(compare_table.__kwdefaults__ or ())])
    data = Dataset.read(source, target, task, kinds or {}, drop, read_options)
    trainer = TableTrainer(data, select_split(data, split, kinds or {}, seed), kernel, balance)
    data.batch.source_info.emit_warnings()
    folds = trainer.split.create_scoring_folds()
    if trainer.metric in ("roc_auc", "r2"):  # which are undefined on a constant target
        folds = [fold for fold in folds if np.ptp(data.y[fold[1]])] or folds
    task = "classification" if data.target.is_classification else "regression"
    baselines = standard_models(task, seed)
    baselines.pop("SVM", None)
    svm = _TableClassifier(trainer) if data.target.is_classification else _TableRegressor(trainer)
    fit_counter = count(1)
    fit_count = len(folds) * (len(baselines) + 1)
    results = []
    # X holds row indices, so that the SVM can tune on folds that respect the split.
    for models, preprocess in (({"SVM": svm}, None), (baselines, _RowEncoder(trainer))):
        results += compare(
            np.arange(len(data.y))[:, None],
            data.target.fit(data.y).encode(data.y),
            cv=folds,
            scoring=trainer.metric,
            task=task,
            preprocess=preprocess,
            models=models,
            progress=progress and (lambda *_: progress("Comparing", next(fit_counter) / fit_count)),
        ).results
    results.sort(key=lambda result: np.nan_to_num(-result.mean, nan=np.inf))
    return TableComparison(trainer.metric, results, trainer.split.describe())


class _RowEstimator(BaseEstimator):
    """An estimator whose X is one column of row indices into `trainer.data`."""

    def __init__(self, trainer: TableTrainer) -> None:
        self.trainer = trainer

    def fit(self, X: Indices, y: Vector) -> Self:
        tuning = self.trainer.tune(X[:, 0])
        self.model_ = self.trainer.train(*self.trainer.prepare_training(X[:, 0], tuning))
        self.encoder_ = self.model_.encoder
        return self

    def _encode(self, X: Indices) -> FeatureMatrix:
        return self.trainer.data.encode(self.encoder_, X[:, 0])


class _RowEncoder(TransformerMixin, _RowEstimator):
    def fit(self, X: Indices, y: Vector) -> Self:
        self.encoder_ = self.trainer.data.fit_encoder(X[:, 0])
        return self

    def transform(self, X: Indices) -> FeatureMatrix:
        return self._encode(X)


class _TableRegressor(RegressorMixin, _RowEstimator):
    def predict(self, X: Indices) -> Vector:
        data = self.trainer.data
        return data.target.fit(data.y).encode(self.model_.predict_encoded(self._encode(X)))


class _TableClassifier(ClassifierMixin, _RowEstimator):
    @property
    def classes_(self) -> Any:
        return self.model_.estimator.classes_

    def predict(self, X: Indices) -> Vector:
        return self.model_.estimator.predict(self._encode(X))

    def predict_proba(self, X: Indices) -> Matrix:
        return self.model_.estimator.predict_proba(self._encode(X))
