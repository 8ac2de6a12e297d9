import numpy as np
import pytest
from sklearn import metrics

from widemargin.tables.columns.target import Target
from widemargin.tables.metrics import Predictions, compute_scores, select_primary_metric

REGRESSION = Target("y", "regression")


def score_predictions(target, predictions, **options):
    target = target.fit(predictions.actual)
    return compute_scores(target, predictions, select_primary_metric(target), **options)


def make_predictions(actual, predicted):
    return Predictions(actual, predicted, np.empty((len(actual), 0)))


@pytest.mark.parametrize(
    ("priors", "metric"),
    [((0.5, 0.5), "accuracy"), ((0.1, 0.9), "roc_auc"), ((0.6, 0.35, 0.05), "f1_macro")],
)
def test_classification_scores_match_scikit_learn(priors, metric):
    rng = np.random.default_rng(0)
    class_count = len(priors)
    y = rng.choice(class_count, 2000, p=priors)
    probabilities = 0.8 * rng.dirichlet(np.ones(class_count), len(y)) + 0.2 * np.eye(class_count)[y]
    predicted = probabilities.argmax(axis=1)
    target = Target("y", "classification", list(range(class_count)))
    result = score_predictions(target, Predictions(y, predicted, probabilities))
    expected = {
        "accuracy": metrics.accuracy_score(y, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
        "f1_macro": metrics.f1_score(y, predicted, average="macro"),
        "log_loss": metrics.log_loss(y, probabilities),
    }
    if class_count == 2:
        rare = np.bincount(y).argmin()
        expected["roc_auc"] = metrics.roc_auc_score(y, probabilities[:, 1])
        expected["average_precision"] = metrics.average_precision_score(
            y == rare, probabilities[:, rare]
        )
    assert result["metrics"] == pytest.approx(expected)
    assert result["metric"] == metric
    assert result["baselines"]["accuracy"] == pytest.approx(np.bincount(y).max() / len(y))
    assert result["confusion"] == metrics.confusion_matrix(y, predicted).tolist()
    if metric == "accuracy":
        binomial_error = np.sqrt(result["score"] * (1 - result["score"]) / len(y))
        assert result["standard_error"] == pytest.approx(binomial_error, rel=0.4)


def test_regression_scores_match_their_definitions():
    y, noise = np.random.default_rng(0).normal(5, 2, (2, 100))
    errors = noise / 9
    result = score_predictions(REGRESSION, make_predictions(y, y + errors))
    squared_error = np.mean(errors**2)
    assert result["metrics"] == pytest.approx(
        {"r2": 1 - squared_error / y.var(), "rmse": squared_error**0.5, "mae": abs(errors).mean()}
    )
    assert result["baseline"] == pytest.approx(0)


def test_undefined_metrics_are_none():
    target = Target("y", "classification", [0, 1]).fit(np.arange(10) == 0)
    predictions = Predictions(np.zeros(30), np.zeros(30), np.full((30, 2), 0.5))
    result = compute_scores(target, predictions, "roc_auc")
    assert (result["score"], result["standard_error"]) == (None, None)
    assert result["metrics"]["accuracy"] == 1


def test_copies_within_a_group_do_not_shrink_the_standard_error():
    y, noise = np.random.default_rng(0).normal(size=(2, 100))
    predictions = make_predictions(y, y + noise)
    groups = np.arange(100).repeat(9)
    expected = score_predictions(REGRESSION, predictions)["standard_error"]
    actual = score_predictions(REGRESSION, predictions.select_rows(groups), groups=groups)
    assert actual["standard_error"] == pytest.approx(expected)


def test_drift_between_periods_earns_no_score():
    """Each prediction is its period's mean, which pooled over periods would have R^2 near 1."""
    parts = [make_predictions(mean + np.arange(-2.0, 3), np.full(5, mean)) for mean in (0, 50, 99)]
    periods = [(REGRESSION.fit(part.actual), part) for part in parts]
    result = score_predictions(REGRESSION, Predictions.concatenate(parts), periods=periods)
    assert result["score"] == pytest.approx(0)
