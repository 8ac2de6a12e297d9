"""Tests of a y with several columns, against a separate fit for each column."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.svm
from primal_oracle import to_dense
from samples import compute_scores, make_multilabel_data, make_multitarget_data
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score

from widemargin import SVC, SVCCV, SVR, SVRCV, LinearSVC, LinearSVR, NuSVC, NuSVR
from widemargin.gram.tiled import TiledGram
from widemargin.training import shared_rows, trainer

X, TARGETS = make_multitarget_data(500)
_, LABELS = make_multilabel_data(500)
WEIGHTS = np.random.default_rng(1).choice([0, 0.5, 1, 2], 500)


def get_targets(model):
    return LABELS if "SVC" in type(model).__name__ else TARGETS


def fit_each_column(model, X, Y, sample_weight=None):
    return np.column_stack([compute_scores(clone(model).fit(X, y, sample_weight), X) for y in Y.T])


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("column_count", [2, 3])
@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_each_output_equals_libsvm(name, column_count, kernel, storage):
    parameters = {"kernel": kernel, "gamma": 0.3, "tol": 1e-6}
    model = {"SVC": SVC, "SVR": SVR}[name](**parameters)
    Y = get_targets(model)[:, :column_count]
    expected = fit_each_column(getattr(sklearn.svm, name)(**parameters), X, Y, WEIGHTS + 0.5)
    model.fit(storage(X), Y, WEIGHTS + 0.5)
    np.testing.assert_allclose(compute_scores(model, X), expected, atol=2e-3)
    np.testing.assert_allclose(compute_scores(model, X[:1]), expected[:1], atol=2e-3)
    assert model.dual_coef_.shape == (model.n_outputs_, len(model.support_))
    assert model.n_iter_.shape == (column_count,)


@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 3}])
@pytest.mark.parametrize(
    "model",
    [
        SVC(tol=1e-7),
        LinearSVC(tol=1e-10),
        LinearSVC("l1", tol=1e-9),
        LinearSVC(loss="hinge", tol=1e-10),
    ],
    ids=repr,
)
def test_weights_apply_within_each_label(model, class_weight):
    model = clone(model).set_params(class_weight=class_weight)
    rows = np.arange(500) % 300  # with duplicates
    expected = fit_each_column(model, X[rows], LABELS[rows], WEIGHTS)
    model.fit(X[rows], LABELS[rows], WEIGHTS)
    scores = model.decision_function(X[rows])
    np.testing.assert_allclose(scores, expected, atol=2e-3)
    np.testing.assert_array_equal(model.predict(X[rows]), scores > 0)


def test_rows_equal_in_only_one_target_are_not_merged():
    rows = np.vstack([X[:50], X[:50]])
    Y = np.column_stack([np.tile(TARGETS[:50, 0], 2), TARGETS[:100, 1]])
    model = SVR(tol=1e-7)
    expected = fit_each_column(model, rows, Y)
    np.testing.assert_allclose(model.fit(rows, Y).predict(rows), expected, atol=1e-4)


def test_targets_in_different_units_each_meet_their_tolerance():
    units = np.array([1e-6, 1e-2, 1e9])
    model = SVR(epsilon=0)
    Y = TARGETS[:200] * units
    expected = fit_each_column(model, X[:200], Y)
    assert (abs(model.fit(X[:200], Y).predict(X[:200]) - expected) < 0.02 * units).all()


def test_many_targets_are_divided_into_batches(monkeypatch):
    expected = SVR(tol=1e-6).fit(X, TARGETS).predict(X)
    monkeypatch.setattr(trainer, "MAX_SHARED_PROBLEMS", 2)
    np.testing.assert_allclose(SVR(tol=1e-6).fit(X, TARGETS).predict(X), expected, atol=1e-4)


@pytest.mark.parametrize("together", [False, True])
def test_large_problems_finish_at_the_same_optimum(together, monkeypatch):
    monkeypatch.setattr(shared_rows, "_is_cheaper_together", lambda *_: together)
    rows, Y = make_multitarget_data(3000)
    model = SVR(tol=1e-5)
    expected = fit_each_column(model, rows, Y)
    np.testing.assert_allclose(model.fit(rows, Y).predict(rows), expected, atol=1e-3)
    with pytest.warns(ConvergenceWarning, match="max_iter=300"):
        assert model.set_params(max_iter=300).fit(rows, Y).n_iter_.tolist() == [300] * 3


def test_targets_share_kernel_values(monkeypatch):
    value_counts = []
    prepare_chunks = TiledGram._prepare_chunks

    def count_values(gram, rows, columns, precision):
        value_counts.append(rows.sizes @ columns.sizes)
        return prepare_chunks(gram, rows, columns, precision)

    monkeypatch.setattr(TiledGram, "_prepare_chunks", count_values)
    rows, Y = make_multitarget_data(2000, 10)
    fit_each_column(SVR(), rows, Y)
    separate_count = sum(value_counts)
    value_counts.clear()
    SVR().fit(rows, Y).predict(rows)
    assert sum(value_counts) < separate_count / 3


@pytest.mark.parametrize("probability", [False, True])
@pytest.mark.parametrize("model", [SVC(), SVC(kernel="linear"), LinearSVC()], ids=repr)
def test_constant_label_is_predicted_as_constant(model, probability):
    Y = np.column_stack([np.zeros(500), LABELS[:, 0], np.ones(500)])
    model = clone(model).set_params(probability=probability, class_weight="balanced")
    predicted = model.fit(X, Y).predict(X)
    np.testing.assert_array_equal(predicted[:, [0, 2]], Y[:, [0, 2]])


def test_linear_kernel_on_tall_data_equals_separate_fits():
    rows, Y = make_multilabel_data(6000)
    model = SVC(kernel="linear", tol=1e-5)
    expected = np.column_stack([fit_each_column(model, rows, Y[:, :2]), -np.ones(6000)])
    Y[:, 2] = 0
    np.testing.assert_allclose(model.fit(rows, Y).decision_function(rows), expected, atol=1e-3)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("estimator_class", [SVC, LinearSVC])
def test_label_probabilities_are_as_accurate_as_separate_fits(estimator_class, class_weight):
    model = estimator_class(probability=True, class_weight=class_weight)
    test_rows, test_labels = make_multilabel_data(2000, seed=1)
    probabilities = model.fit(X, LABELS).predict_proba(test_rows)
    for y, test_y, actual in zip(LABELS.T, test_labels.T, probabilities.T, strict=True):
        expected = clone(model).fit(X, y).predict_proba(test_rows)[:, 1]
        assert log_loss(test_y, actual) == pytest.approx(log_loss(test_y, expected), abs=0.01)
    absent_weight, present_weight = model.class_weight_.T
    is_present = probabilities * present_weight > (1 - probabilities) * absent_weight
    np.testing.assert_array_equal(model.predict(test_rows), is_present)
    np.testing.assert_array_equal(model.decision_function(test_rows) > 0, is_present)


@pytest.mark.parametrize("convert", [sp.csr_array, pd.DataFrame, np.ndarray.tolist, np.bool_])
def test_indicator_matrix_may_be_any_container(convert):
    expected = SVC().fit(X, LABELS).predict(X)
    np.testing.assert_array_equal(SVC().fit(X, convert(LABELS)).predict(X), expected)


@pytest.mark.parametrize("model", [SVC(), LinearSVC()], ids=repr)
def test_multilabel_scorers_work(model):
    for scoring in "f1_micro", "roc_auc", None:
        assert cross_val_score(model, X, LABELS, scoring=scoring, cv=2).min() > 0.2


@pytest.mark.parametrize("model", [SVC(warm_start=True), SVR(warm_start=True)], ids=repr)
def test_warm_start_resumes_and_adapts_to_a_single_column(model):
    model, Y = clone(model), get_targets(model)
    cold_count = model.fit(X, Y).n_iter_.sum()
    assert model.fit(X, Y).n_iter_.sum() < cold_count / 10
    expected = fit_each_column(model, X, Y[:, :1])[:, 0]
    np.testing.assert_allclose(compute_scores(model.fit(X, Y[:, 0]), X), expected, atol=0.01)


@pytest.mark.parametrize(
    "model", [SVC(probability=True), SVR(), LinearSVC(probability=True)], ids=repr
)
def test_max_time_returns_every_output(model):
    rows, Y = (make_multitarget_data if isinstance(model, SVR) else make_multilabel_data)(5000)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = clone(model).set_params(max_time=1e-9).fit(rows, Y)
    assert np.isfinite(compute_scores(model, rows)).sum() == Y.size


def test_duplicates_keep_their_class_weighted_bounds():
    rows = np.arange(500) % 100
    model = SVC(C=0.1, class_weight={1: 3}).fit(X[rows], LABELS[rows])
    coef = to_dense(model.dual_coef_)
    assert (coef.min(), coef.max()) == pytest.approx((-0.1, 0.3))


@pytest.mark.parametrize(
    "train",
    [model.fit for model in (NuSVC(), NuSVR(), LinearSVR(), SVCCV(), SVRCV())]
    + [SVC().partial_fit, SVR().partial_fit],
)
def test_other_methods_reject_several_columns(train):
    with pytest.raises(ValueError, match="Only `fit` of SVR, SVC and LinearSVC"):
        train(X, LABELS)


@pytest.mark.parametrize(
    ("model", "Y", "message"),
    [
        (SVC(), 2 * LABELS + 2, r"only 0 and 1, but it has \d at row 0, column 0"),
        (LinearSVC(), LABELS.astype(str), "only 0 and 1"),
        (SVC(), np.full((500, 2), pd.NA), "missing value at row 0"),
        (SVC(), LABELS[:10], "500 rows and 10 targets"),
        (SVC(C=np.inf), LABELS, "C=np.inf is not supported"),
        (SVC(class_weight={2: 5}), LABELS, "apply to every label"),
        (LinearSVC(multi_class="crammer_singer"), LABELS, "Use multi_class='ovr'"),
        (SVR(), np.where(np.arange(1500).reshape(-1, 3) == 22, np.nan, TARGETS), "at row 7"),
    ],
)
def test_invalid_targets_are_rejected_by_cause(model, Y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y)
