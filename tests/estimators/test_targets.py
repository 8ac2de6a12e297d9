"""Tests of labels, `class_weight` and `sample_weight`."""

from datetime import date

import numpy as np
import pytest
import scipy.sparse as sp
from samples import (
    KERNEL_ESTIMATORS,
    compute_scores,
    make_classification_data,
    make_data_for_estimator,
)
from sklearn.metrics.pairwise import rbf_kernel

import widemargin
from widemargin import SVC, KernelNeighborsClassifier, LinearSVC, NuSVC


def make_repeat_counts(row_count):
    return np.random.default_rng(2).choice([0, 1, 2, 5], row_count)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_sample_weight_equals_repeated_rows(name, storage):
    X, y = make_data_for_estimator(name)
    weights = make_repeat_counts(100)
    estimator_class = getattr(widemargin, name)
    weighted = estimator_class().fit(storage(X), y, weights)
    repeated = estimator_class().fit(storage(X.repeat(weights, axis=0)), y.repeat(weights))
    np.testing.assert_allclose(compute_scores(weighted, X), compute_scores(repeated, X), atol=1e-9)
    assert weights[weighted.support_].all()
    assert (sp.csr_array(weighted.support_vectors_).toarray() == X[weighted.support_]).all()


@pytest.mark.parametrize(
    "model",
    [
        SVC(class_weight="balanced"),
        SVC(multi_class="ovr", class_weight={2: 3}),
        SVC(probability=True),
        SVC(probability=True, class_weight="balanced"),
        NuSVC(nu=0.3, multi_class="ovr", class_weight="balanced"),
    ],
    ids=repr,
)
def test_sample_weight_equals_repeated_rows_with_many_classes(model):
    X, y = make_classification_data(class_count=3)
    weights = make_repeat_counts(120)
    expected = model.fit(X.repeat(weights, axis=0), y.repeat(weights)).decision_function(X)
    np.testing.assert_allclose(model.fit(X, y, weights).decision_function(X), expected, atol=1e-8)


def test_sample_weight_equals_repeated_rows_with_precomputed_kernel():
    X, y = make_classification_data(class_count=3)
    weights = make_repeat_counts(120)
    K = rbf_kernel(X)
    rows = np.arange(120).repeat(weights)
    weighted = SVC(kernel="precomputed", tol=1e-8).fit(K, y, weights)
    repeated = SVC(kernel="precomputed", tol=1e-8).fit(K[np.ix_(rows, rows)], y[rows])
    np.testing.assert_allclose(
        compute_scores(weighted, K), compute_scores(repeated, K[:, rows]), atol=1e-6
    )


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_class_weight_equals_sample_weight_by_class(multi_class):
    X, y = make_classification_data(class_count=3)
    by_class = SVC(gamma=0.3, multi_class=multi_class, class_weight={1: 7}).fit(X, y)
    by_row = SVC(gamma=0.3, multi_class=multi_class).fit(X, y, np.where(y == 1, 7, 1))
    assert (by_class.decision_function(X) == by_row.decision_function(X)).all()


@pytest.mark.parametrize("omitted_class", [0, 1, 3])
def test_class_with_zero_weight_is_omitted(omitted_class):
    X, y = make_classification_data(class_count=4)
    weighted = SVC().fit(X, y, y != omitted_class)
    without = SVC().fit(X[y != omitted_class], y[y != omitted_class])
    assert (weighted.classes_ == without.classes_).all()
    assert (weighted.decision_function(X) == without.decision_function(X)).all()


def test_duplicate_rows_respect_their_individual_bounds():
    X, y = make_classification_data(40, separation=0.3)
    X, y = X.repeat(3, axis=0), y.repeat(3)
    weights = np.tile([0.5, 1.0, 2.0], 40)
    model = SVC(C=0.1).fit(X, y, weights)
    alphas = abs(model.dual_coef_[0])
    bounds = 0.1 * weights[model.support_]
    assert (alphas <= bounds).all()
    assert np.bincount(model.support_[alphas < bounds] // 3).max() == 1


@pytest.mark.parametrize(
    "names",
    [
        np.array(["ant", "bee", "cow"]),
        np.array([-5.0, 0.0, 2.0]),
        np.array([1, 2, 3], object),
        np.array([date(2020, 1, day) for day in (1, 2, 3)]),
        np.array(["2020-01", "2020-02", "2020-03"], "datetime64[M]"),
        np.array([1, 2, "other"], object),
    ],
)
def test_label_type_does_not_change_predictions(names):
    X, y = make_classification_data(class_count=3)
    labeled_model, indexed_model = SVC().fit(X, names[y]), SVC().fit(X, y)
    assert (labeled_model.predict(X) == names[indexed_model.predict(X)]).all()
    assert labeled_model.score(X, names[y]) == pytest.approx(indexed_model.score(X, y))


@pytest.mark.parametrize("estimator_class", [SVC, LinearSVC, KernelNeighborsClassifier])
@pytest.mark.parametrize(
    ("fit_labels", "score_labels"),
    [
        (np.array(["0", "1"], object), np.array([0, 1])),
        (np.array(["0", "1"]), np.array([0, 1])),
        (np.array([b"0", b"1"]), np.array(["0", "1"])),
        (np.array([0, 1], object), np.array(["0", "1"])),
    ],
)
def test_score_rejects_labels_of_another_type(estimator_class, fit_labels, score_labels):
    X, y = make_classification_data()
    model = estimator_class().fit(X, fit_labels[y])
    with pytest.raises(ValueError, match="type"):
        model.score(X, score_labels[y])
