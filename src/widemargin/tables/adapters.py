"""Adapters that give saved estimators and LIBSVM models the interface of `TableModel`."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from sklearn.base import is_outlier_detector

from widemargin import inspection
from widemargin.formats.files import PathLike
from widemargin.formats.libsvm.model_text import is_libsvm_model, read_model
from widemargin.formats.libsvm.parser import ParsedRows
from widemargin.formats.libsvm.prediction import Predictor
from widemargin.formats.model_file import load
from widemargin.runtime.arrays import FeatureMatrix, Matrix
from widemargin.tables.cells.batch import Batch, Cells
from widemargin.tables.cells.numbers import read_numbers
from widemargin.tables.columns.encoder import Encoder
from widemargin.tables.columns.kinds import Number
from widemargin.tables.columns.target import Target
from widemargin.tables.errors import TableError, format_count
from widemargin.tables.model import TableModel
from widemargin.tables.training_file import TrainingFile


def open_model(path: PathLike) -> TableModel:
    """Load any model file as a model that reads tables."""
    if is_libsvm_model(path):
        return LibsvmTableModel(Predictor(read_model(path)))
    model = load(path)
    if isinstance(model, TableModel):
        return model
    if hasattr(model, "steps"):
        raise TableError(f"{path} holds a Pipeline. Use it from Python, with widemargin.load.")
    labels = [-1, 1] if is_outlier_detector(model) else getattr(model, "classes_", None)
    return EstimatorTableModel(model, None if labels is None else np.asarray(labels).tolist())


class EstimatorTableModel(TableModel):
    """Passes numbers unscaled: by name if it was fitted on a data frame, and otherwise in order."""

    def __init__(self, estimator: Any, labels: list[Any] | None) -> None:
        if labels is None:
            target = Target("prediction", "regression")
        else:
            labels = [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels]
            target = Target("prediction", "classification", labels, case_sensitive=True)
        names = list(map(str, getattr(estimator, "feature_names_in_", ())))
        encoder = Encoder([Number(name) for name in names])
        super().__init__(estimator, target, encoder, TrainingFile(names), {})
        self._label_indices = {label: index for index, label in enumerate(target.labels)}
        self._target_name: str | None = None  # set by `evaluate`, and excluded from the features

    def explain_encoded(self, X: FeatureMatrix) -> Any:
        from widemargin.inspection.models import is_svm  # slow to import, and unused by predict

        if not is_svm(self.estimator):
            kind = type(self.estimator).__name__
            raise TableError(f"Only an SVM can be explained, and this is a {kind}.")
        names = [f"feature {n}" for n in range(1, X.shape[1] + 1)]
        return inspection.explain(self.estimator, X, groups=self._names or names)

    def get_label(self, value: Any) -> Any:
        return value

    def select_cells(self, batch: Batch) -> list[Cells]:
        if batch.source_info.is_libsvm:
            return []
        if self._names and batch.source_info.has_header:
            return super().select_cells(batch)
        return [batch[name] for name in batch.columns if name != self._target_name]

    def encode(self, batch: Batch) -> FeatureMatrix:
        if not (feature_count := getattr(self.estimator, "n_features_in_", None)):
            raise TableError("This model's rows are not numbers, so use it from Python.")
        if not batch.source_info.is_libsvm:
            return self._read_matrix(batch, feature_count)
        X = batch.columns["features"]
        if X.nnz and not 1 <= X.indices.min() <= X.indices.max() <= feature_count:
            invalid_index = X.indices.max() if X.indices.all() else 0
            raise TableError(
                f"{batch.source_info.name} has a feature {invalid_index}, but the model's "
                f"run from 1 to {feature_count}."
            )
        return sp.csr_array((X.data, X.indices - 1, X.indptr), (X.shape[0], feature_count))

    def _read_matrix(self, batch: Batch, feature_count: int) -> Matrix:
        if len(columns := self.select_cells(batch)) != feature_count:
            raise TableError(
                f"{batch.source_info.name} has {format_count(len(columns), 'column')}, but the "
                f"model takes {feature_count}. It has no feature names, so pass only those "
                "columns, in the order of its training."
            )
        X = np.array(list(map(read_numbers, columns))).T
        X[batch.find_empty_rows()] = 0  # Their predictions are not written.
        for row, column in np.argwhere(np.isnan(X))[:1]:
            problem = "is missing, and only a model from `fit` can fill it in."
            raise columns[column].create_error(columns[column].values[row], problem)
        return X

    def predict_proba_encoded(self, X: FeatureMatrix) -> Matrix:
        return self.estimator.predict_proba(X) if X.shape[0] else np.zeros((0, len(self._labels)))

    def _predict_raw(self, X: FeatureMatrix) -> NDArray[Any]:
        raw = self.estimator.predict(X) if X.shape[0] else np.zeros(0)
        if raw.size > len(raw):
            raise TableError(f"This model predicts {raw[0].size} targets, so use it from Python.")
        if not self._target.is_classification:
            return raw.ravel()  # it may have been fitted on a y of one column
        return np.array([self._label_indices[label] for label in raw.tolist()], np.intp)

    def _select_target_column(self, batch: Batch, selector: str | int | None) -> str:
        if selector is None and not batch.source_info.is_libsvm:
            raise TableError("Say which column holds the true values, with --target.")
        self._target_name = batch.resolve_column("label" if selector is None else selector)
        return self._target_name

    def describe(self) -> dict[str, Any]:
        support = getattr(self.estimator, "support_", None)
        return {
            "estimator": repr(self.estimator),
            "task": self.task,
            "labels": self.labels,
            "features": getattr(self.estimator, "n_features_in_", None),
            "support_vectors": None if support is None else len(support),
        }


class LibsvmTableModel(EstimatorTableModel):
    """Predicts as `svm-predict` does, for rows with any number of features."""

    def __init__(self, predictor: Predictor) -> None:
        model = predictor.model
        labels = None if model.is_regression else list(model.labels) or [1, -1]
        super().__init__(_PredictorAdapter(predictor), labels)

    def encode(self, batch: Batch) -> FeatureMatrix:
        if batch.source_info.is_libsvm:
            return batch.columns["features"]
        X = self._read_matrix(batch, self.estimator.predictor.model.vectors.max_index)
        return sp.csr_array(np.column_stack([np.zeros(len(X)), X]))

    @property
    def _has_probabilities(self) -> bool:
        return self._target.is_classification and self.estimator.predictor.model.has_probabilities

    def explain_encoded(self, X: FeatureMatrix) -> Any:
        raise TableError(
            "A LIBSVM model file cannot be explained here. Use widemargin.inspection.explain on "
            "widemargin.load_libsvm's result."
        )

    def describe(self) -> dict[str, Any]:
        model = self.estimator.predictor.model
        return super().describe() | {
            "estimator": f"LIBSVM {model.svm_type}, {model.kernel_type} kernel",
            "features": model.vectors.max_index,
            "support_vectors": len(model.vectors.leading_values),
        }


class _PredictorAdapter:
    """A `Predictor` with an estimator's methods. Column j is feature j."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(self, X: Any) -> NDArray[Any]:
        return self.predictor.predict(self._convert_rows(X))

    def predict_proba(self, X: Any) -> Matrix:
        return self.predictor.predict_proba(self._convert_rows(X))

    def _convert_rows(self, X: Any) -> ParsedRows:
        return ParsedRows(np.zeros((X.shape[0], 1)), X.indptr.astype(np.intp), X.indices, X.data)
