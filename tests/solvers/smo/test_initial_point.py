"""An initial point from a subsample saves SMO steps, and leads to LIBSVM's optimum."""

import numpy as np
import pytest
from samples import make_classification_data
from sklearn import svm

import widemargin
from widemargin.solvers.smo import initial_point


@pytest.mark.parametrize("name", ["NuSVC", "OneClassSVM"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_initial_point_saves_steps_and_keeps_the_optimum(name, is_weighted, monkeypatch):
    X, y = make_classification_data(3000, 2, separation=2)
    weights = np.random.default_rng(0).integers(1, 4, len(y)) if is_weighted else np.ones(len(y))
    model = getattr(widemargin, name)(nu=0.5, gamma=0.1, tol=1e-5)
    monkeypatch.setattr(initial_point, "MIN_INITIAL_GRADIENT_SECONDS", np.inf)
    default_step_count = np.sum(model.fit(X, y, weights).n_iter_)
    monkeypatch.setattr(initial_point, "MIN_INITIAL_GRADIENT_SECONDS", 0)
    assert np.sum(model.fit(X, y, weights).n_iter_) < default_step_count / 2
    reference = getattr(svm, name)(nu=0.5, gamma=0.1, tol=1e-6).fit(X, y, weights)
    np.testing.assert_allclose(model.decision_function(X), reference.decision_function(X), 0, 2e-3)


@pytest.mark.parametrize("class_size", [3, 20, 200])
def test_small_classes_and_calibration_folds(class_size, monkeypatch):
    monkeypatch.setattr(initial_point, "MIN_INITIAL_GRADIENT_SECONDS", 0)
    X, _ = make_classification_data(700)
    y = np.minimum(np.arange(700) // class_size, 2)
    params = {"nu": class_size / 700, "gamma": 2, "tol": 1e-6, "decision_function_shape": "ovo"}
    model = widemargin.NuSVC(probability=True, **params).fit(X, y)
    reference = svm.NuSVC(**params | {"tol": 1e-9}).fit(X, y)
    np.testing.assert_allclose(model.intercept_, reference.intercept_, 1e-3, 1e-3)
