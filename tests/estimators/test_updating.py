import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from primal_oracle import compute_kkt_violation
from samples import (
    KERNEL_ESTIMATORS,
    compute_scores,
    make_classification_data,
    make_data_for_estimator,
)
from sklearn.exceptions import NotFittedError

import widemargin
from widemargin import SVC


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_warm_start_reaches_the_cold_optimum_in_fewer_iterations(name):
    X, y = make_data_for_estimator(name, 600)
    estimator_class = getattr(widemargin, name)
    warm = estimator_class(gamma=0.3, tol=1e-6, warm_start=True).fit(X[:590], y[:590])
    X, y = X[::-1], y[::-1]
    weights = np.where(np.arange(600) % 100, 1.0, 2.0)
    cold = estimator_class(gamma=0.3, tol=1e-6).fit(X, y, weights)
    np.testing.assert_allclose(
        compute_scores(warm.fit(X, y, weights), X), compute_scores(cold, X), atol=1e-4
    )
    warm.set_params(tol=1e-3).fit(X, y, weights)
    assert np.sum(warm.n_iter_) < np.sum(cold.set_params(tol=1e-3).fit(X, y, weights).n_iter_) / 10


@pytest.mark.parametrize(
    "change", [{"C": 20}, {"C": 0.05}, {"gamma": 2.0}, {"multi_class": "ovr"}, {"kernel": "linear"}]
)
def test_warm_start_after_parameter_change(change):
    X, y = make_classification_data(class_count=3)
    warm = SVC(tol=1e-7, warm_start=True).fit(X, y).set_params(**change).fit(X, y)
    np.testing.assert_allclose(
        compute_scores(warm, X), compute_scores(SVC(tol=1e-7, **change).fit(X, y), X), atol=1e-4
    )


def test_warm_start_is_ignored_for_different_classes_and_features():
    warm = SVC(warm_start=True).fit(*make_classification_data(class_count=3))
    X, y = make_classification_data(feature_count=6)
    assert (compute_scores(warm.fit(X, y), X) == compute_scores(SVC().fit(X, y), X)).all()


@pytest.mark.parametrize("gamma", [0.3, "scale"])
@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_partial_fit_equals_fit_on_all_batches(name, gamma):
    X, y = make_data_for_estimator(name, 700)
    estimator_class = getattr(widemargin, name)
    X[600:650], y[600:650] = X[:50], y[:50]
    weights = np.arange(700) % 3
    model = estimator_class(gamma=gamma, tol=1e-7)
    for rows, storage in [
        (slice(400), np.array),
        (slice(400, 690), sp.csr_array),
        (slice(690, 700), np.array),
    ]:
        model.partial_fit(storage(X[rows]), y[rows], sample_weight=weights[rows])
    expected = estimator_class(gamma=gamma, tol=1e-7).fit(X, y, weights)
    np.testing.assert_allclose(compute_scores(model, X), compute_scores(expected, X), atol=1e-4)


def test_partial_fit_meets_tol_after_many_batches_and_pickling():
    X, y = make_classification_data(2400, separation=0.6)
    model = SVC(C=30, gamma=0.3).partial_fit(X[:2000], y[:2000])
    for start in range(2000, 2400, 20):
        model = pickle.loads(pickle.dumps(model)) if start == 2100 else model
        model.partial_fit(X[start : start + 20], y[start : start + 20])
    assert compute_kkt_violation(model, X, y) <= 1e-3


def test_partial_fit_accepts_one_class_per_batch():
    X, y = make_classification_data(class_count=3)
    frame = pd.DataFrame(X, columns=list("abcd"))
    names = np.array(["c", "aa", "bbb"])[y]
    model = SVC(tol=1e-7)
    model.partial_fit(frame[y == 0], names[y == 0], classes=["aa", "bbb", "c"])
    with pytest.raises(NotFittedError, match="only one class"):
        model.predict(frame)
    model.partial_fit(frame[y == 1], names[y == 1]).partial_fit(frame[y == 2], names[y == 2])
    np.testing.assert_allclose(
        compute_scores(model, frame), compute_scores(SVC(tol=1e-7).fit(X, names), X), atol=1e-4
    )


def test_invalid_batch_preserves_the_seen_rows():
    X, y = make_classification_data()
    model = SVC().partial_fit(X, y)
    with pytest.raises(ValueError, match="expecting 4 features"):
        model.partial_fit(X[:, :2], y)
    with pytest.raises(ValueError, match="does not list"):
        model.partial_fit(X, y + 1, classes=[0, 1])
    assert (model.X_seen_ == X).all()


def test_partial_fit_is_unavailable_after_fit():
    X, y = make_classification_data()
    model = SVC().partial_fit(X, y).fit(X, y)
    assert not hasattr(model, "partial_fit")
    assert not hasattr(model, "X_seen_")


def test_class_weight_may_name_a_class_of_a_later_batch():
    X, y = make_classification_data(class_count=3)
    model = (
        SVC(class_weight={2: 5}).partial_fit(X[y < 2], y[y < 2]).partial_fit(X[y == 2], y[y == 2])
    )
    assert model.class_weight_.tolist() == [1, 1, 5]
