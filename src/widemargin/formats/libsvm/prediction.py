"""The predictions of `svm-predict`, for a `LibsvmModel` and parsed rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import gen_batches

from widemargin.estimators.decision_model import DecisionModel
from widemargin.formats.files import FormatError
from widemargin.formats.libsvm.model import get_serial_numbers, to_estimator
from widemargin.formats.libsvm.model_text import DENSITY_MARKS, LibsvmModel
from widemargin.formats.libsvm.parser import ParsedRows
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.training.coupling import couple_probabilities
from widemargin.training.multiclass import compute_class_scores

MAX_CHUNK_SCORES = 2**21  # the scores of one row grow as the square of the number of classes


class Predictor:
    """Predicts rows that, as LIBSVM allows, may have features that the model has never seen."""

    def __init__(self, model: LibsvmModel) -> None:
        self.model = model
        self._decision_model: DecisionModel | None = None
        self._feature_count = 0

    def predict(self, rows: ParsedRows) -> Vector:
        labels = np.array(self.model.labels, np.float64)
        if len(labels) == 1:
            return labels.repeat(len(rows.leading_values))
        if len(labels):
            return labels[self.evaluate(rows, self._vote)]
        scores = self.evaluate(rows, np.ravel)
        return scores if self.model.is_regression else np.where(scores > 0, 1.0, -1.0)

    def predict_proba(self, rows: ParsedRows) -> Matrix:
        """Return `[row, label]`. A one-class model's two columns are inlier and outlier."""
        model = self.model
        if model.is_regression or not model.has_probabilities:
            raise FormatError("The model has no probabilities. Train a classifier with -b 1.")
        if len(model.labels) == 1:
            return np.ones((len(rows.leading_values), 1))
        if model.labels:
            A, B = np.array(model.prob_a), np.array(model.prob_b)
            return self.evaluate(rows, lambda scores: couple_probabilities(scores, A, B, "libsvm"))
        ranks = np.array(model.density_marks).searchsorted(self.evaluate(rows, np.ravel), "right")
        inlier_probability = (ranks / DENSITY_MARKS).clip(0.001, 0.999)
        return np.column_stack([inlier_probability, 1 - inlier_probability])

    def predict_output_rows(self, rows: ParsedRows, probabilities: bool) -> Matrix:
        """Return each row's prediction, followed by its probabilities if they are requested."""
        if not probabilities:
            return self.predict(rows)[:, None]
        values = self.predict_proba(rows)
        if self.model.labels:  # the most probable class replaces the vote
            return np.column_stack([np.take(self.model.labels, values.argmax(axis=1)), values])
        return np.column_stack([self.predict(rows), values])

    def evaluate(self, rows: ParsedRows, postprocess: Callable[[Matrix], Any]) -> Any:
        """Concatenate `postprocess(scores[row, function])` over chunks of `rows`."""
        model = self.model
        if model.kernel_type == "precomputed":
            X = extract_kernel_values(rows, int(get_serial_numbers(model.vectors).max(initial=1)))
        else:
            feature_count = self._feature_count or model.vectors.max_index + 1
            X = rows.to_csr(0, max(feature_count, rows.max_index + 1))
        if self._decision_model is None or self._feature_count != X.shape[1]:
            self._feature_count = X.shape[1]
            estimator = to_estimator(replace(model, prob_a=None), 0, X.shape[1])
            self._decision_model = DecisionModel.from_estimator(estimator)
        sign = -1.0 if len(model.labels) == 2 else 1.0
        chunks = gen_batches(X.shape[0], max(MAX_CHUNK_SCORES // len(model.rho), 1))
        prepare, score = self._decision_model.prepare_input, self._decision_model.compute_scores
        return np.concatenate([postprocess(sign * score(prepare(X[chunk]))) for chunk in chunks])

    def _vote(self, scores: Matrix) -> Indices:
        """Return each row's class index. LIBSVM counts a score of zero for the later class."""
        signs = np.ascontiguousarray(np.where(scores.T > 0, 1.0, -1.0))
        return compute_class_scores(signs, len(self.model.labels), False).argmax(axis=0)


def extract_kernel_values(rows: ParsedRows, column_count: int) -> Matrix:
    """Return features 1 to `column_count` of a precomputed kernel's rows, which must list all."""
    is_selected = (rows.indices >= 1) & (rows.indices <= column_count)
    if is_selected.sum() != column_count * len(rows.leading_values):
        raise FormatError(
            f"Wrong input format: each row of a precomputed kernel must list its values 1 to "
            f"{column_count}, zeros included."
        )
    return rows.values[is_selected].reshape(-1, column_count)
