"""Tests of `probability=True`."""

import numpy as np
import pytest
import sklearn.svm
from samples import make_classification_data
from scipy.special import log_softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier

from widemargin import SVC, NuSVC
from widemargin.estimators.classification import fit_with_calibration_folds

MODELS = [
    SVC(probability=True),
    SVC(probability=True, multi_class="ovr"),
    SVC(probability=True, kernel="linear", class_weight="balanced"),
    NuSVC(probability=True, nu=0.4),
]


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_predict_agrees_with_scores_and_weighted_probabilities(model, class_count):
    X, y = make_classification_data(200, class_count=class_count, separation=0.6)
    X_test = np.random.default_rng(0).normal(0, 3, (2000, 4))
    probabilities = model.fit(X, y).predict_proba(X_test)
    scores = model.decision_function(X_test)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert ((probabilities * model.class_weight_).argmax(axis=1) == model.predict(X_test)).all()
    assert (
        (scores > 0 if class_count == 2 else scores.argmax(axis=1)) == model.predict(X_test)
    ).all()
    assert np.exp(model.predict_log_proba(X_test)) == pytest.approx(probabilities)


@pytest.mark.parametrize("class_count", [2, 6])
@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_log_loss_matches_calibrated_classifier_cv(class_count, multi_class):
    X, y = make_classification_data(3600, class_count=class_count, separation=0.8)
    model = SVC(probability=True, multi_class=multi_class).fit(X[:600], y[:600])
    base_model = (
        sklearn.svm.SVC() if multi_class == "ovo" else OneVsRestClassifier(sklearn.svm.SVC())
    )
    reference_model = CalibratedClassifierCV(base_model, ensemble=False).fit(X[:600], y[:600])
    losses = [log_loss(y[600:], m.predict_proba(X[600:])) for m in (model, reference_model)]
    assert losses[0] <= 1.02 * losses[1]


def test_probability_increases_with_uncalibrated_margin_score():
    X, y = make_classification_data(200, separation=0.5)
    model = SVC(probability=True, tol=1e-7).fit(X, y)
    raw = sklearn.svm.SVC(tol=1e-7).fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.margin_score(X), raw, atol=1e-4)
    assert (np.diff(model.predict_proba(X)[model.margin_score(X).argsort(), 1]) >= 0).all()


@pytest.mark.parametrize("seed", range(4))
def test_overfitted_noise_gives_probabilities_near_one_half(seed):
    X, y = make_classification_data(300, 10, separation=0, seed=seed)
    model = SVC(probability=True, C=100).fit(X, y)
    assert model.probA_[0] < 0
    assert abs(model.predict_proba(X) - 0.5).mean() < 0.12


@pytest.mark.parametrize("class_size", [1, 2, 4])
def test_tiny_classes_are_predicted(class_size):
    centres = 8 * np.eye(3)
    y = np.repeat([0, 1, 2], [40, class_size, class_size])
    X = centres[y] + np.random.default_rng(0).normal(0, 0.3, (len(y), 3))
    assert SVC(probability=True, C=10).fit(X, y).predict(centres).tolist() == [0, 1, 2]


def test_heavily_repeated_rows_get_confident_probabilities():
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]).repeat(200, axis=0)
    y = X[:, 0] ^ X[:, 1]
    assert (SVC(probability=True).fit(X, y).predict_proba(X)[np.arange(800), y] > 0.95).all()


def test_predict_proba_requires_fit_with_probability():
    model = SVC().fit(*make_classification_data())
    assert not hasattr(model, "predict_proba")
    with pytest.raises(ValueError, match="Fit again"):
        model.set_params(probability=True).predict_proba(make_classification_data()[0])


@pytest.mark.parametrize("C", [1e-5, 1e-3, 0.01])
def test_tiny_c_predicts_every_class(C):
    X, y = load_iris(return_X_y=True)
    assert SVC(C=C, probability=True).fit(X, y).score(X, y) > 0.88


def test_normalized_weights_do_not_flatten_probabilities():
    X, y = make_classification_data()
    normalized = SVC(C=120, probability=True, tol=1e-7).fit(X, y, np.full(120, 1 / 120))
    unweighted = SVC(probability=True, tol=1e-7).fit(X, y)
    np.testing.assert_allclose(normalized.predict_proba(X), unweighted.predict_proba(X), atol=1e-4)


def test_uniform_weights_keep_rows_out_of_their_calibration_fold():
    X, y = make_classification_data(90, 10, separation=0)
    model = SVC(probability=True, C=10).fit(X, y, np.full(90, 8))
    assert abs(model.predict_proba(X) - 0.5).mean() < 0.2


def test_probabilities_are_invariant_to_class_order_and_chunk_size(monkeypatch):
    X, y = make_classification_data(900, separation=0.2)
    expected = SVC(probability=True, gamma=2.0, tol=1e-7).fit(X, y).predict_proba(X)
    monkeypatch.setattr("widemargin.training.out_of_fold.CHUNK_SCORES", 1)
    swapped = SVC(probability=True, gamma=2.0, tol=1e-7).fit(X, 1 - y).predict_proba(X)
    np.testing.assert_allclose(swapped[:, ::-1], expected, atol=1e-4)


def sample_embeddings(centers, labels, rng):
    rows = centers[labels] + 0.8 * rng.normal(size=(len(labels), centers.shape[1]))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("class_sizes", [[1, 300], [1, 1, 30, 30], [1, 2, 3, 5, 150, 150]])
@pytest.mark.parametrize("options", [{}, {"multi_class": "ovr"}, {"class_weight": "balanced"}])
def test_calibration_keeps_the_accuracy_of_small_classes(class_sizes, options):
    rng = np.random.default_rng(3)
    centers = rng.normal(size=(len(class_sizes), 80))
    y = np.arange(len(centers)).repeat(class_sizes)
    y_test = np.arange(len(centers)).repeat(40)
    X, X_test = (sample_embeddings(centers, labels, rng) for labels in (y, y_test))
    model = SVC(kernel="linear", C=10, **options)
    expected = model.fit(X, y).score(X_test, y_test)
    actual = model.set_params(probability=True).fit(X, y).score(X_test, y_test)
    assert actual > expected - 0.06


@pytest.mark.parametrize("rates", [[0.9, 0.1], [0.75, 0.2, 0.05]])
@pytest.mark.parametrize(
    "model",
    [
        SVC(class_weight="balanced"),
        SVC(class_weight={1: 20}, multi_class="ovr"),
        SVC(class_weight={0: 0.05}, kernel="linear"),
        NuSVC(class_weight="balanced", nu=0.7),
    ],
    ids=repr,
)
def test_class_weight_changes_decisions_but_not_mean_probabilities(model, rates):
    X, y = make_classification_data(900, class_count=len(rates), separation=0.6, priors=rates)
    probabilities = model.set_params(probability=True).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(probabilities.mean(axis=0), np.bincount(y) / len(y), atol=0.03)
    assert (model.predict(X) == 1).sum() > (probabilities.argmax(axis=1) == 1).sum()
    weighted = np.log(probabilities * model.class_weight_)
    expected = weighted[:, 1] - weighted[:, 0] if len(rates) == 2 else log_softmax(weighted, axis=1)
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-9)


def test_pair_log_odds_include_class_weights():
    X, y = make_classification_data(class_count=3)
    options = {"class_weight": {1: 4}, "decision_function_shape": "ovo"}
    model = SVC(probability=True, **options).fit(X, y)
    expected = -(model.probA_ * model.margin_score(X) + model.probB_) + np.log([1 / 4, 1, 4])
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-12)


def test_sample_weight_changes_mean_probabilities():
    X, y = make_classification_data(600, separation=0.5, priors=[0.9, 0.1])
    weights = np.where(y == 1, 4, 1)
    model = SVC(kernel="linear", probability=True).fit(X, y, weights)
    probabilities = model.predict_proba(X)[:, 1]
    expected = np.average(y, weights=weights)
    assert np.average(probabilities, weights=weights) == pytest.approx(expected, abs=0.03)


def test_model_without_logit_offset_predicts_the_most_probable_class():
    X, y = make_classification_data(class_count=3)
    model = SVC(probability=True, class_weight={1: 9}).fit(X, y)
    del model.logit_offset_  # as in a model saved by release 0.1.0
    np.testing.assert_array_equal(model.predict(X), model.predict_proba(X).argmax(axis=1))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(4))
def test_nu_svc_probabilities_are_finite_without_a_margin(seed):
    X, y = make_classification_data(120, 2, 3, separation=0.7, seed=seed)
    X = np.round(X) * (np.random.default_rng(seed).random(X.shape) < 0.4)  # many rows are zero
    probabilities = NuSVC(kernel="poly", probability=True).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_calibration_folds_keep_groups_together():
    rng = np.random.default_rng(0)
    groups = np.arange(40).repeat(5)
    X = rng.normal(size=(40, 8))[groups] + rng.normal(0, 0.01, (200, 8))
    y = groups % 2  # independent of X, but constant within a group of near duplicates
    model = SVC(probability=True, C=10)
    assert model.fit(X, y).predict_proba(X).max(axis=1).mean() > 0.9
    fit_with_calibration_folds(model, X, y, groups % 5)
    assert model.predict_proba(X).max(axis=1).mean() < 0.75
    assert "_calibration_folds" not in vars(model)
