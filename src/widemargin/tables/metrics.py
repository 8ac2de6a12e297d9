"""Held-out metrics, their standard errors, and the scores of a constant baseline."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtr, stdtrit
from sklearn import metrics

from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.tables.columns.target import Target

RARE_CLASS_THRESHOLD = 0.4  # a class's prior times the number of classes
JACKKNIFE_BLOCK_COUNT = 20
CALIBRATION_BIN_COUNT = 10
THRESHOLDS = np.arange(1, 100) / 100
MAX_STORED_RESIDUALS = 1000

REGRESSION_METRICS: dict[str, Callable[..., float]] = {
    "r2": partial(metrics.r2_score, force_finite=False),
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
}
LABEL_METRICS: dict[str, Callable[..., float]] = {
    "accuracy": metrics.accuracy_score,
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "f1_macro": partial(metrics.f1_score, average="macro"),
}
RANKING_METRICS: dict[str, Callable[..., float]] = {
    "roc_auc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
}


class Predictions(NamedTuple):
    """True and predicted values or class indices. `probabilities` may have no columns."""

    actual: Vector
    predicted: Vector
    probabilities: Matrix

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select_rows(self, rows: Any) -> Predictions:
        return Predictions(*(values[rows] for values in self))


def select_primary_metric(target: Target) -> str:
    """Return the name of the main metric. Accuracy would reward ignoring a rare class."""
    if not target.is_classification:
        return "r2"
    if min(target.class_priors) * len(target.class_priors) >= RARE_CLASS_THRESHOLD:
        return "accuracy"
    return "roc_auc" if len(target.labels) == 2 else "f1_macro"


def to_json_float(value: Any) -> float | None:
    """Return `value` as a float, or None if it is not finite."""
    return float(value) if np.isfinite(value) else None


def compute_scores(
    target: Target,
    predictions: Predictions,
    metric: str,
    groups: Indices | None = None,
    periods: Sequence[tuple[Target, Predictions]] = (),
    variance_factor: float = 1.0,
) -> dict[str, Any]:
    """Return the `scores` entry of a summary, with `metric` as the primary metric.

    The standard error treats rows with the same entry in `groups` as one observation, and its
    variance is multiplied by `variance_factor`. With `periods`, each a fitted target and the
    predictions that follow its training rows, every metric is a mean over the periods: pooling
    them would credit the model for the drift between them.
    """
    names = list(LABEL_METRICS if target.is_classification else REGRESSION_METRICS)
    if class_count := predictions.probabilities.shape[1]:
        names += [*RANKING_METRICS, "log_loss"] if class_count == 2 else ["log_loss"]
    metric = metric if metric in names else "balanced_accuracy"
    periods = periods or [(target, predictions)]
    sizes = [len(period.actual) for _, period in periods]

    def compute_by_period(name: str, baseline: bool = False) -> Any:
        parts = [_predict_baseline(*period) if baseline else period[1] for period in periods]
        return np.ma.masked_invalid([_compute_metric(name, target, part) for part in parts])

    def compute_means(baseline: bool) -> dict[str, float | None]:
        means = (np.ma.average(compute_by_period(name, baseline), 0, sizes) for name in names)
        return {
            name: None if mean is np.ma.masked else float(mean)
            for name, mean in zip(names, means, strict=True)
        }

    values, baselines = compute_means(baseline=False), compute_means(baseline=True)
    period_scores = compute_by_period(metric).compressed()
    if len(period_scores) > 1:  # The next period is one more draw, so this does not shrink to 0.
        variance = period_scores.var(ddof=1) * (1 + 1 / len(period_scores))
        standard_error = _compute_standard_error(variance, len(period_scores))
    else:
        standard_error = _estimate_jackknife_error(metric, target, predictions, groups)
        standard_error = standard_error and standard_error * variance_factor**0.5
    summarize = _summarize_classes if target.is_classification else _summarize_residuals
    return {
        "rows": len(predictions.actual),
        "metric": metric,
        "score": values[metric],
        "baseline": baselines[metric],
        "standard_error": standard_error,
        "metrics": values,
        "baselines": baselines,
        **summarize(target, predictions),
    }


def _predict_baseline(target: Target, predictions: Predictions) -> Predictions:
    """Predict the training rows' mean, or their most frequent class, for every row."""
    constant = np.argmax(target.class_priors) if target.is_classification else target.center
    row_count = len(predictions.actual)
    priors = np.tile(target.class_priors, (row_count, 1))
    return Predictions(predictions.actual, np.full(row_count, constant), priors)


def find_positive_class(target: Target) -> int:
    """Return the index of the rarest class. A tie goes to the later one, such as "yes" or 1."""
    return len(target.class_priors) - 1 - int(np.argmin(target.class_priors[::-1]))


def _compute_metric(name: str, target: Target, predictions: Predictions) -> float:
    """Return the metric `name`, which is not finite where it is undefined."""
    actual, predicted, probabilities = predictions
    with warnings.catch_warnings(action="ignore"):  # a few rows often lack a class
        if name in RANKING_METRICS:
            positive_class = find_positive_class(target)
            is_positive = actual == positive_class
            if is_positive.all() or not is_positive.any():
                return np.nan
            return RANKING_METRICS[name](is_positive, probabilities[:, positive_class])
        if name == "log_loss":  # a label that training never saw has probability 0
            padded = np.pad(probabilities, ((0, 0), (0, 1)))
            return metrics.log_loss(actual, padded, labels=np.arange(padded.shape[1]))
        return (LABEL_METRICS | REGRESSION_METRICS)[name](actual, predicted)


def _estimate_jackknife_error(
    metric: str, target: Target, predictions: Predictions, groups: Indices | None
) -> float | None:
    """Return the standard error of `metric`, by leaving out one block of groups at a time."""
    row_count = len(predictions.actual)
    groups = np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]
    block_count = min(JACKKNIFE_BLOCK_COUNT, int(groups.max()) + 1)
    if row_count < JACKKNIFE_BLOCK_COUNT or block_count < 2:
        return None
    blocks = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % block_count
    values = [
        _compute_metric(metric, target, predictions.select_rows(blocks != block))
        for block in range(block_count)
    ]
    if not np.isfinite(values).all():
        return None
    return _compute_standard_error((block_count - 1) * np.var(values), block_count)


def _compute_standard_error(variance: Any, sample_count: int) -> float | None:
    """Return sqrt(`variance`), widened by Student's t so that two errors cover 95%."""
    return to_json_float(np.sqrt(variance) * stdtrit(sample_count - 1, ndtr(2.0)) / 2)


def _summarize_classes(target: Target, predictions: Predictions) -> dict[str, Any]:
    """Return each class's recall and precision, the confusion matrix and the calibration curve."""
    actual, predicted, probabilities = predictions
    class_indices = np.arange(len(target.labels) + 1)  # the last is for labels unseen in training
    precisions, recalls, _, row_counts = metrics.precision_recall_fscore_support(
        actual, predicted, labels=class_indices, average=None, zero_division=np.nan
    )
    confusion = metrics.confusion_matrix(actual, predicted, labels=class_indices)
    summary = {
        "classes": [
            {
                "label": label,
                "rows": int(row_counts[index]),
                "recall": to_json_float(recalls[index]),
                "precision": to_json_float(precisions[index]),
            }
            for index, label in enumerate(target.labels)
        ],
        "confusion": confusion[:-1, :-1].tolist(),
    }
    if probabilities.shape[1]:
        summary["calibration"] = _compute_calibration_curve(target, predictions)
    if probabilities.shape[1] == 2:
        summary["thresholds"] = _compute_threshold_curve(target, predictions)
    return summary


def _compute_threshold_curve(target: Target, predictions: Predictions) -> dict[str, Any]:
    """Return the rarer class's precision and recall if it is predicted from each probability."""
    positive_class = find_positive_class(target)
    probability = predictions.probabilities[:, positive_class]
    predicted_counts, correct_counts = (
        len(values) - np.sort(values).searchsorted(THRESHOLDS)
        for values in (probability, probability[predictions.actual == positive_class])
    )
    with np.errstate(invalid="ignore"):
        precisions = correct_counts / predicted_counts
        recalls = correct_counts / np.sum(predictions.actual == positive_class)
    return {
        "label": target.labels[positive_class],
        "threshold": THRESHOLDS.tolist(),
        "precision": list(map(to_json_float, precisions)),
        "recall": list(map(to_json_float, recalls)),
    }


def _compute_calibration_curve(target: Target, predictions: Predictions) -> dict[str, Any]:
    """Bin the probability of the rarer of two classes, or else that of the predicted class."""
    actual, classes, probabilities = predictions
    label = None
    if len(target.labels) == 2:
        classes = np.full(len(actual), find_positive_class(target))
        label = target.labels[classes[0]]
    probability = probabilities[np.arange(len(actual)), classes.astype(np.intp)]
    bins = (probability * CALIBRATION_BIN_COUNT).astype(np.intp).clip(max=CALIBRATION_BIN_COUNT - 1)
    _, bins, row_counts = np.unique(bins, return_inverse=True, return_counts=True)
    return {
        "label": label,
        "promised": (np.bincount(bins, probability) / row_counts).tolist(),
        "observed": (np.bincount(bins, actual == classes) / row_counts).tolist(),
        "rows": row_counts.tolist(),
    }


def _summarize_residuals(target: Target, predictions: Predictions) -> dict[str, Any]:
    rows = np.random.default_rng(0).permutation(len(predictions.actual))[:MAX_STORED_RESIDUALS]
    actual, predicted, _ = predictions.select_rows(rows)
    return {"residuals": {"actual": actual.tolist(), "predicted": predicted.tolist()}}
