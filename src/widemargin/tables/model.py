"""`TableModel`: a fitted estimator together with the encoder of its columns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from widemargin import inspection
from widemargin.formats.files import PathLike, open_atomic
from widemargin.formats.validation import check_condition
from widemargin.runtime.arrays import FeatureMatrix, Matrix, Vector
from widemargin.tables.cells.batch import Batch, Cells
from widemargin.tables.columns.encoder import Encoder
from widemargin.tables.columns.kinds import Features, restore_column
from widemargin.tables.columns.target import Target
from widemargin.tables.dataset import read_known_targets
from widemargin.tables.errors import TableError, quote
from widemargin.tables.explanations import find_rows, format_row_values, summarize_explanation
from widemargin.tables.intervals import compute_bounds, compute_half_width
from widemargin.tables.metrics import (
    Predictions,
    compute_scores,
    find_positive_class,
    select_primary_metric,
)
from widemargin.tables.reading.frames import convert_frame, is_record
from widemargin.tables.reading.sources import read_batches
from widemargin.tables.report.sections import build_summary_sections, format_sections
from widemargin.tables.training_file import TrainingFile

type ProgressCallback = Callable[[str, float], object]  # the stage, and the fraction done
# A path, an open file, a data frame of any library, a dict or a list of dicts.
type TableSource = Any


class TableModel:
    """An SVM that predicts from a table's raw columns. `fit_table` and `load` return one.

    The `source` of each method is a path, a file, a data frame, a dict or a list of dicts. Its
    `options` say how to read a file, as for `fit_table`. `print(model)` shows the summary.

    Parameters
    ----------
    estimator : SVC or SVR
        The fitted estimator.
    target : Target
        The target column's name, task and encoding.
    encoder : Encoder
        Converts the columns to the estimator's features.
    file : TrainingFile
        The training file's layout and conventions.
    summary : dict
        See Attributes.

    Attributes
    ----------
    estimator : SVC or SVR
        The fitted estimator.
    summary : dict
        JSON values: each column's treatment, the `split`, the `tuning`, the held-out `scores`,
        each column's `importance`, the optimality `certificate` and the `warnings`.
    target : str
        The name of the predicted column.
    task : {"classification", "regression"}
        The kind of prediction.
    labels : list
        The classes, in the order of `predict_proba`.
    columns : dict
        The kind of each column that a prediction needs.
    scores : dict
        Each metric on the held-out rows.

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import fit_table
    >>> height, width = np.random.default_rng(0).uniform(1, 9, (2, 60))
    >>> shape = np.where(height > width, "tall", "wide")
    >>> model = fit_table({"height": height, "width": width, "shape": shape}, "shape")
    >>> model.predict({"height": 8, "width": 2})
    'tall'
    """

    def __init__(
        self,
        estimator: Any,
        target: Target,
        encoder: Encoder,
        file: TrainingFile,
        summary: dict[str, Any],
    ) -> None:
        self.estimator = estimator
        self.encoder = encoder
        self.summary = summary
        self._target = target
        self._file = file
        self._names = [column.name for column in encoder.columns]
        self._labels = np.array(target.labels, object if str in map(type, target.labels) else None)

    @property
    def target(self) -> str:
        """The name of the predicted column."""
        return self._target.name

    @property
    def task(self) -> str:
        """Either "classification" or "regression"."""
        return self._target.task

    @property
    def labels(self) -> list[Any]:
        """The classes, in the order of `predict_proba`."""
        return list(self._target.labels)

    @property
    def columns(self) -> dict[str, str]:
        """The kind of each column that a prediction needs."""
        return {column.name: column.kind for column in self.encoder.columns}

    @property
    def scores(self) -> dict[str, float]:
        """Each metric on the held-out rows."""
        return dict(self.summary["scores"]["metrics"])

    def predict(
        self, source: TableSource, *, threshold: float | None = None, **options: Any
    ) -> Any:
        """Predict the target of each row.

        Parameters
        ----------
        source : table or dict
            The rows, or a dict of one row's values.
        threshold : float, optional
            Of two classes, predict the rarer one wherever its probability is at least this.
            `summary["scores"]["thresholds"]` names that class.
        **options : dict
            How to read a file.

        Returns
        -------
        ndarray of shape (n_rows,), or a scalar for one dict
            Labels, or numbers in the target's units.
        """
        predictions = self._predict_batches(
            source, options, lambda X: self.predict_encoded(X, threshold)
        )
        return predictions.item() if is_record(source) else predictions

    def predict_proba(self, source: TableSource, **options: Any) -> Any:
        """Predict the probability of each class.

        Parameters
        ----------
        source : table or dict
            The rows, or a dict of one row's values.
        **options : dict
            How to read a file.

        Returns
        -------
        ndarray of shape (n_rows, n_classes), or a dict by label for one dict
            The probabilities, in the order of `labels`.
        """
        self.check_probabilities()
        probabilities = self._predict_batches(source, options, self.predict_proba_encoded)
        if is_record(source):
            return dict(zip(self.labels, probabilities[0].tolist(), strict=True))
        return probabilities

    def predict_interval(self, source: TableSource, coverage: float = 0.9, **options: Any) -> Any:
        """Predict a range that contains a regression's target, from the held-out residuals.

        The coverage holds on average over new rows that resemble the held-out ones, not for each
        row: every interval has the same width on the scale on which the model was fitted.

        Parameters
        ----------
        source : table or dict
            The rows, or a dict of one row's values.
        coverage : float, default=0.9
            The fraction of rows whose interval should contain the target.
        **options : dict
            How to read a file.

        Returns
        -------
        ndarray of shape (n_rows, 2), or a tuple for one dict
            The lower and the upper bound.
        """
        half_width = compute_half_width(self._target, self.summary, coverage)
        predictions = self._predict_batches(source, options, self.predict_encoded)
        bounds = compute_bounds(self._target, predictions, half_width)
        return tuple(bounds[0].tolist()) if is_record(source) else bounds

    def evaluate(
        self, source: TableSource, target: str | int | None = None, **options: Any
    ) -> dict[str, Any]:
        """Score the model on rows whose target is known.

        Parameters
        ----------
        source : table
            Rows that the model was not trained on.
        target : str or int, optional
            The column of true values. By default it has the name that it had in training.
        **options : dict
            How to read a file.

        Returns
        -------
        dict
            Laid out as `summary["scores"]`: the primary `metric` with its `score`, `baseline` and
            `standard_error`, and all `metrics` and `baselines`.
        """
        parts = []
        for batch in self.read_batches(source, **options):
            name = self._select_target_column(batch, target)
            y, indices = read_known_targets(self._target, batch, name)
            if self._target.is_classification:
                unseen = np.asarray(batch.row_numbers)[indices][y == len(self._labels)].tolist()
                batch.source_info.record_rows(
                    "labels that training never saw count as mistakes", unseen
                )
            parts.append(self.collect_predictions(self.encode(batch)[indices], y))
        predictions = Predictions.concatenate(parts)
        if not len(predictions.actual):
            raise TableError(
                f"{batch.source_info.name} has no row with a known {quote(self.target)}."
            )
        if self.summary:
            return compute_scores(self._target, predictions, self.summary["scores"]["metric"])
        fitted_target = self._target.fit(predictions.actual)  # a plain estimator stores no priors
        return compute_scores(fitted_target, predictions, select_primary_metric(fitted_target))

    def explain(
        self,
        source: TableSource,
        rows: int | Iterable[int] | None = None,
        top: int = 5,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Attribute predictions to columns, by Shapley values, and to training rows.

        Parameters
        ----------
        source : table or dict
            The rows, or a dict of one row's values.
        rows : int or iterable of int, optional
            Row numbers, as an editor shows them, or from 0 in a data frame. By default the first 3.
        top : int, default=5
            The number of columns, and of training rows, to list.
        **options : dict
            How to read a file.

        Returns
        -------
        list of dict
            For each `row`: its `prediction`, its `score`, the `baseline` score of the mean row, and
            the effects of `columns` and `training_rows`. Effects are in the target's units, or are
            SVM scores in favor of `label` against `rival`.
        """
        items = []
        for batch, indices in find_rows(self.read_batches(source, **options), rows):
            X = self.encode(batch)
            cells = dict(zip(self._names, self.select_cells(batch), strict=False))
            for index in indices:
                item = summarize_explanation(
                    self.explain_encoded(X[[index]]),
                    self.predict_encoded(X[[index]]).item(),
                    format_row_values(batch, cells, index),
                    self._target,
                    self.get_label,
                    self._file.support_rows,
                    top,
                )
                items.append({"row": batch.row_numbers[index], **item})
        return items

    def report(self, path: PathLike) -> None:
        """Write the summary as one self-contained HTML file.

        Parameters
        ----------
        path : path-like
            The file to write.
        """
        from widemargin.tables.report.html import render_page  # which imports Matplotlib

        if not self.summary:
            raise TableError("Only a model from `fit` has the scores and decisions of a report.")
        page = render_page(self.summary)
        with open_atomic(path) as file:
            file.write(page.encode(errors="replace"))

    def __str__(self) -> str:
        return format_sections(build_summary_sections(self.describe()))

    def __repr__(self) -> str:
        return f"<TableModel: {self.task} of {quote(self.target)} from {len(self._names)} columns>"

    # The steps of a prediction, for callers that stream batches.

    def read_batches(
        self, source: TableSource, progress: ProgressCallback | None = None, **options: Any
    ) -> Iterator[Batch]:
        """Yield the batches of `source`, and then issue their warnings as `TableWarning`.

        Parameters
        ----------
        source : table
            The rows.
        progress : callable, optional
            Called as `progress(stage, fraction_done)`.
        **options : dict
            How to read a file.

        Returns
        -------
        iterator of Batch
            Consecutive rows.
        """
        names = [*self._names, self.target]
        read_options = self._file.create_options(options)
        for batch in read_batches(source, read_options, names, keep_empty_rows=True):
            yield batch
            if progress:
                progress("Predicting", batch.progress)
        batch.source_info.emit_warnings()

    def select_cells(self, batch: Batch) -> list[Cells]:
        """Return the cells of `batch` for each of the model's columns.

        Parameters
        ----------
        batch : Batch
            One item of `read_batches`.

        Returns
        -------
        list of Cells
            In the order of `columns`.
        """
        if isinstance(self.encoder.columns[0], Features) and not batch.source_info.is_libsvm:
            raise TableError(
                f"{batch.source_info.name} is not LIBSVM text, which this model needs."
            )
        return self._file.select_cells(batch, self._names, self.target)

    def encode(self, batch: Batch) -> FeatureMatrix:
        """Return the feature matrix of `batch`.

        Parameters
        ----------
        batch : Batch
            One item of `read_batches`.

        Returns
        -------
        ndarray or sparse matrix
            The input of `estimator`.
        """
        pairs = zip(self.encoder.columns, self.select_cells(batch), strict=True)
        values = [column.read_checked(cells) for column, cells in pairs]
        return self.encoder.transform(values, len(batch.row_numbers))

    def predict_encoded(self, X: FeatureMatrix, threshold: float | None = None) -> NDArray[Any]:
        """Return the label or number for each row of the feature matrix `X`.

        Parameters
        ----------
        X : ndarray or sparse matrix
            The result of `encode`.
        threshold : float, optional
            As for `predict`.

        Returns
        -------
        ndarray of shape (n_rows,)
            As from `predict`.
        """
        predicted = (
            self._predict_raw(X) if threshold is None else self._apply_threshold(X, threshold)
        )
        return self._labels[predicted] if self._target.is_classification else predicted

    def predict_proba_encoded(self, X: FeatureMatrix) -> Matrix:
        """Return each label's probability for each row of the feature matrix `X`.

        Parameters
        ----------
        X : ndarray or sparse matrix
            The result of `encode`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            As from `predict_proba`.
        """
        probabilities = np.zeros((X.shape[0], len(self._labels)))
        if X.shape[0]:  # A fold's estimator can lack a rare class.
            probabilities[:, self.estimator.classes_] = self.estimator.predict_proba(X)
        return probabilities

    def collect_predictions(self, X: FeatureMatrix, y: Vector) -> Predictions:
        """Return the predictions for the feature matrix `X`, beside the true values `y`.

        Parameters
        ----------
        X : ndarray or sparse matrix
            The result of `encode`.
        y : ndarray of shape (n_rows,)
            Numbers or class indices.

        Returns
        -------
        Predictions
            The input of the metrics.
        """
        if self._has_probabilities:
            return Predictions(y, self._predict_raw(X), self.predict_proba_encoded(X))
        return Predictions(y, self._predict_raw(X), np.empty((len(y), 0)))

    def explain_encoded(self, X: FeatureMatrix) -> Any:
        """Return `inspection.explain` by column, against the mean row, or zero if it is sparse.

        Parameters
        ----------
        X : ndarray or sparse matrix
            The result of `encode`.

        Returns
        -------
        Explanation
            In the estimator's units.
        """
        # A linear model's effects are cheap enough to compute for each word.
        groups = self.encoder.get_feature_groups(by_word=self.estimator.kernel == "linear")
        if self.encoder.is_sparse:
            return inspection.explain(self.estimator, sp.csr_array(X), groups=groups)
        baseline = self._file.feature_means[None]
        return inspection.explain(self.estimator, X, baseline=baseline, groups=groups)

    def get_label(self, estimator_class: Any) -> Any:
        """Return the label of one of `estimator.classes_`.

        Parameters
        ----------
        estimator_class : int
            The index of a class.

        Returns
        -------
        object
            An item of `labels`.
        """
        return self._target.labels[estimator_class]

    def describe(self) -> dict[str, Any]:
        """Return the values that `widemargin inspect` shows.

        Returns
        -------
        dict
            The `summary`.
        """
        return self.summary

    def check_probabilities(self) -> None:
        """Raise `TableError` unless the model predicts probabilities."""
        if not self._has_probabilities:
            cause = "predicts a number" if self.task == "regression" else "was not trained for them"
            raise TableError(f"This model gives no probabilities, because it {cause}.")

    @property
    def _has_probabilities(self) -> bool:
        return self._target.is_classification and hasattr(self.estimator, "predict_proba")

    def _predict_raw(self, X: FeatureMatrix) -> NDArray[Any]:
        """Return class indices, or numbers in the target's units."""
        raw = self.estimator.predict(X) if X.shape[0] else np.zeros(0, np.intp)
        target = self._target
        return raw if target.is_classification else target.decode(raw)

    def _apply_threshold(self, X: FeatureMatrix, threshold: float) -> NDArray[Any]:
        """Return class indices: the rarer class wherever its probability reaches `threshold`."""
        self.check_probabilities()
        if len(self._labels) != 2:
            raise TableError(
                f"A threshold needs 2 classes, and this model has {len(self._labels)}."
            )
        if not 0 <= threshold <= 1:
            raise TableError(f"threshold is a probability, from 0 to 1. Got {threshold}.")
        # A plain estimator stores no priors. The summary's class is the one that the report shows.
        positive_class = find_positive_class(self._target) if self.summary else 1
        if curve := self.summary.get("scores", {}).get("thresholds"):
            positive_class = self.labels.index(curve["label"])
        is_positive = self.predict_proba_encoded(X)[:, positive_class] >= threshold
        return np.where(is_positive, positive_class, 1 - positive_class)

    def _predict_batches(
        self, source: TableSource, options: dict[str, Any], predict: Callable[[Any], Any]
    ) -> NDArray[Any]:
        if type(source) is not dict:
            batches = self.read_batches(source, **options)
            return np.concatenate([predict(self.encode(batch)) for batch in batches])
        batch = convert_frame(source, self._file.create_options(options))
        predictions = predict(self.encode(batch))
        batch.source_info.emit_warnings()
        return predictions

    def _select_target_column(self, batch: Batch, requested: str | int | None) -> str:
        if requested is not None:
            return batch.resolve_column(requested)
        return self._file.find_target_column(batch, self._names, self.target)

    def to_state(self) -> dict[str, Any]:
        """Return the arrays and JSON values that `widemargin.save` stores.

        Returns
        -------
        dict
            The estimator, target, columns, layout and summary.
        """
        return {
            "estimator": self.estimator,
            "target": asdict(self._target),
            "columns": [{"kind": column.kind, **asdict(column)} for column in self.encoder.columns],
            "layout": asdict(self._file),
            "summary": self.summary,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Invert `to_state`. An absent or inconsistent part raises an error that `load` reports.

        Parameters
        ----------
        state : dict
            The result of `to_state`.

        Returns
        -------
        TableModel
            The restored model.
        """
        columns = [restore_column(column) for column in state["columns"]]
        target = Target.from_state(state["target"])
        file = TrainingFile.from_state(state["layout"])
        estimator = state["estimator"]
        encoder = Encoder(columns)
        model = cls(estimator, target, encoder, file, state["summary"])
        check_condition(
            encoder.feature_count == estimator.n_features_in_, "its columns do not fit its SVM"
        )
        check_condition(
            len(target.class_priors) == len(target.labels), "its labels do not fit its class priors"
        )
        check_condition(
            set(model._names) <= set(file.columns)
            and set(map(type, file.columns + file.missing)) == {str}
            and (encoder.is_sparse or file.feature_means.shape == (encoder.feature_count,))
            and file.support_rows.shape == estimator.support_.shape,
            "its layout does not fit its columns or its SVM",
        )
        check_condition("scores" in model.summary, "its summary has no scores")
        # One prediction and one formatted summary check each part against the others.
        with np.errstate(all="ignore"):
            X = encoder.transform([column.create_example_values() for column in columns], 1)
        predicted = model.collect_predictions(X, np.zeros(1)).predicted
        check_condition(np.isfinite(predicted).all(), "it predicts no number")
        model.predict_encoded(X)
        str(model)
        return model
