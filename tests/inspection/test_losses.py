import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import make_classification
from sklearn.linear_model import HuberRegressor, LogisticRegression

from widemargin import SVC, SVR
from widemargin.inspection import empirical_risk

X, Y = make_classification(60, 4, flip_y=0.3, random_state=0)
WEIGHTS = np.arange(60) % 3


def test_class_losses_match_scikit_learn_metrics():
    names = np.array(["no", "yes"])[Y]
    svm, logistic = SVC().fit(X, names), LogisticRegression().fit(X, names)
    for model, loss, metric, predictions in [
        (svm, None, metrics.zero_one_loss, svm.predict(X)),
        (svm, "hinge", metrics.hinge_loss, svm.decision_function(X)),
        (logistic, "logistic", metrics.log_loss, logistic.predict_proba(X)),
    ]:
        expected = metric(names, predictions, sample_weight=WEIGHTS)
        assert empirical_risk(model, X, names, loss, sample_weight=WEIGHTS) == pytest.approx(
            expected
        )


def test_regression_losses_match_closed_form():
    model = SVR(epsilon=2).fit([[0], [1]], [-1, 1])  # which predicts zero
    rows, y = [[0], [1]], [1, -5]
    assert empirical_risk(model, rows, y) == 13
    assert empirical_risk(model, rows, y, "absolute") == 3
    assert empirical_risk(model, rows, y, "epsilon_insensitive") == 1.5
    assert empirical_risk(model, rows, y, "epsilon_insensitive", epsilon=0.5) == 2.5


@pytest.mark.parametrize(
    ("model", "y", "loss", "message"),
    [
        (SVC(), Y, "squared", "must be one of"),
        (SVC(), WEIGHTS, "hinge", "two classes"),
        (HuberRegressor(), Y, "epsilon_insensitive", "epsilon="),
    ],
)
def test_inapplicable_loss_raises(model, y, loss, message):
    with pytest.raises(ValueError, match=message):
        empirical_risk(model.fit(X, y), X, y, loss)
