"""Tests of `LinearSVC(probability=True)`."""

import numpy as np
import pytest
import scipy.sparse as sp
from samples import make_classification_data
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss

from widemargin import SVC, LinearSVC


@pytest.mark.parametrize(
    "parameters", [{}, {"penalty": "l1"}, {"multi_class": "crammer_singer"}], ids=repr
)
@pytest.mark.parametrize("class_count", [2, 4])
def test_log_loss_is_as_low_as_with_sklearn_calibration(class_count, parameters):
    X, y = make_classification_data(3000, class_count=class_count)
    model = LinearSVC(probability=True, **parameters).fit(X[:1000], y[:1000])
    reference = CalibratedClassifierCV(svm.LinearSVC(max_iter=10**6, **parameters), ensemble=False)
    expected = reference.fit(X[:1000], y[:1000]).predict_proba(X[1000:])
    probabilities = model.predict_proba(X[1000:])
    assert log_loss(y[1000:], probabilities) < log_loss(y[1000:], expected) + 0.005
    np.testing.assert_array_equal(model.predict(X[1000:]), probabilities.argmax(axis=1))
    uncalibrated = LinearSVC(**parameters).fit(X[:1000], y[:1000])
    np.testing.assert_array_equal(model.margin_score(X), uncalibrated.decision_function(X))


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("class_count", [2, 3])
def test_hinge_loss_gives_the_probabilities_of_svc(class_count, storage):
    X, y = make_classification_data(200, class_count=class_count)
    parameters = {"probability": True, "class_weight": {0: 3}, "multi_class": "ovr", "tol": 1e-9}
    weights = np.arange(200) % 3
    actual = LinearSVC(loss="hinge", **parameters).fit(storage(X), y, weights)
    expected = SVC(kernel="linear", **parameters).fit(X, y, weights)
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=0.01)
    np.testing.assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=0.1)


def test_probabilities_of_random_labels_are_not_overconfident():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 300)), rng.integers(2, size=400)
    rows = np.arange(400) % 200  # duplicates must not leak between folds
    model = LinearSVC(probability=True).fit(X[rows], y[rows])
    assert log_loss(y[200:], model.predict_proba(X[200:])) < 0.75


def test_predict_proba_requires_the_parameter():
    assert not hasattr(LinearSVC(), "predict_proba")
