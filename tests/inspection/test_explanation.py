from itertools import permutations

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_classification
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from widemargin import SVC, SVDD, SVR, LinearSVC, LinearSVR, NuSVC, OneClassSVM
from widemargin.inspection import certify, explain
from widemargin.kernels import Spectrum

X, LABELS = make_classification(
    80, 4, n_informative=4, n_redundant=0, n_classes=4, n_clusters_per_class=1, random_state=0
)
BINARY_LABELS = LABELS % 2
WIDE = np.random.default_rng(0).normal(size=(80, 12))


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("data", [X, WIDE * (WIDE > -1)], ids=["exact", "sampled"])
@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        SVC(kernel="linear"),
        NuSVC(kernel="poly"),
        SVR(),
        OneClassSVM(),
        SVDD(kernel="linear"),
    ],
    ids=repr,
)
def test_both_decompositions_sum_to_the_score(model, data, container):
    model.fit(container(data), BINARY_LABELS)
    rows = container(data[:5])
    explanation = explain(model, rows)
    score = getattr(model, "decision_function", model.predict)(rows)
    assert_allclose(explanation.score, score, atol=1e-9)
    assert_allclose(explanation.intercept + explanation.contributions.sum(axis=1), score, atol=1e-9)
    assert_allclose(explanation.baseline_score + explanation.effects.sum(axis=1), score, atol=1e-9)


def test_contribution_is_coefficient_times_kernel_value():
    model = SVC(gamma=0.3).fit(X, BINARY_LABELS)
    explanation = explain(model, X[:3])
    expected = model.dual_coef_ * rbf_kernel(X[:3], X[model.support_], gamma=0.3)
    assert_allclose(explanation.contributions, expected)
    largest = abs(expected[2]).argmax()
    assert explanation.top_vectors(2, 1) == [
        (model.support_[largest], pytest.approx(expected[2, largest]))
    ]


def test_effects_equal_the_mean_over_all_permutations():
    model = SVC(gamma=0.3).fit(X, BINARY_LABELS)
    expected = np.zeros(4)
    for order in permutations(range(4)):
        point = X.mean(axis=0)
        for feature in order:
            before = model.decision_function([point])[0]
            point[feature] = X[7, feature]
            expected[feature] += (model.decision_function([point])[0] - before) / 24
    assert_allclose(explain(model, X[[7]], baseline=X).effects[0], expected)


def test_sampled_effects_are_exact_for_a_quadratic_score():
    model = SVC(kernel="poly", degree=2, gamma=1).fit(WIDE, BINARY_LABELS)
    form = model.support_vectors_.T * model.dual_coef_ @ model.support_vectors_
    explanation = explain(model, WIDE[:3], baseline=np.zeros((1, 12)))
    assert_allclose(explanation.effects, WIDE[:3] * (WIDE[:3] @ form), atol=1e-9)


def test_sampled_effects_approximate_exact_effects(monkeypatch):
    model = SVC().fit(WIDE, WIDE[:, 0] * WIDE[:, 1] > 0)
    sampled = explain(model, WIDE[:4]).effects
    monkeypatch.setattr("widemargin.inspection.shapley.MAX_BATCH_VALUES", 100)
    assert_allclose(explain(model, WIDE[:4]).effects, sampled, atol=1e-12)
    monkeypatch.setattr("widemargin.inspection.shapley.MAX_EXACT_PLAYERS", 12)
    exact = explain(model, WIDE[:4]).effects
    assert abs(sampled - exact).max() < 0.05 * abs(exact).max()


def test_linear_effects_are_w_times_x_and_sum_over_groups():
    model = SVC(kernel="linear").fit(X, BINARY_LABELS)
    terms = model.coef_ * X[:3]
    assert_allclose(explain(model, X[:3]).effects, terms)
    explanation = explain(model, X[:3], groups=["size", "colour", "colour", "size"])
    assert explanation.feature_names == ["size", "colour"]
    assert_allclose(
        explanation.effects, np.c_[terms[:, 0] + terms[:, 3], terms[:, 1] + terms[:, 2]]
    )


def test_linear_models_have_effects_and_no_contributions():
    regressor = LinearSVR().fit(X, LABELS)
    explanation = explain(regressor, X)
    assert_allclose(explanation.effects, regressor.coef_ * X)
    assert explanation.contributions.shape == (80, 0)
    assert "by support vector" not in str(explanation)
    crammer_singer = LinearSVC(multi_class="crammer_singer").fit(X, LABELS)
    explanation = explain(crammer_singer, X)
    ranked = np.sort(crammer_singer.decision_function(X))
    assert_allclose(
        explanation.baseline_score + explanation.effects.sum(axis=1), ranked[:, -1] - ranked[:, -2]
    )


def test_calibrated_model_is_explained_by_its_raw_score():
    model = SVC(probability=True).fit(X, BINARY_LABELS)
    assert_allclose(explain(model, X).score, model.margin_score(X))


def test_later_changes_to_model_or_rows_have_no_effect():
    model = SVC().fit(X, BINARY_LABELS)
    rows = X[:3].copy()
    explanation = explain(model, rows)
    expected = explain(model, rows).effects
    model.fit(X, 1 - BINARY_LABELS)
    rows[:] = 0
    assert_allclose(explanation.importance, abs(expected).mean(axis=0))
    assert_allclose(explanation.effects, expected)


def test_group_is_one_player():
    model = SVC().fit(X, BINARY_LABELS)
    base, row = X[1], X[0]
    corners = [base, np.r_[row[:3], base[3]], np.r_[base[:3], row[3]], row]
    none, first, second, both = model.decision_function(corners)
    explanation = explain(model, [row], baseline=[base], groups="aaab")
    assert explanation.effects[0, 0] == pytest.approx((first - none + both - second) / 2)


def test_one_vs_one_explains_predicted_class_against_closest_class():
    names = np.array(list("abcd"))[LABELS]
    model = SVC(decision_function_shape="ovo").fit(X, names)
    pair_scores = np.full((80, 4, 4), np.inf)
    first, second = np.triu_indices(4, 1)
    pair_scores[:, first, second] = model.decision_function(X)
    pair_scores[:, second, first] = -model.decision_function(X)
    predicted_class_scores = pair_scores[
        np.arange(80), model.classes_.searchsorted(model.predict(X))
    ]
    explanation = explain(model, X)
    assert_array_equal(explanation.label, model.predict(X))
    assert_array_equal(explanation.rival, model.classes_[predicted_class_scores.argmin(axis=1)])
    assert_allclose(explanation.score, predicted_class_scores.min(axis=1))
    assert_allclose(
        explanation.intercept + explanation.contributions.sum(axis=1), explanation.score
    )
    assert_allclose(explanation.baseline_score + explanation.effects.sum(axis=1), explanation.score)
    assert_allclose(explain(model, X, label="d", rival="b").score, pair_scores[:, 3, 1])


def test_one_vs_rest_explains_a_class_against_the_rest():
    model = SVC(multi_class="ovr").fit(X, LABELS)
    explanation = explain(model, X)
    assert_allclose(
        explanation.intercept + explanation.contributions.sum(axis=1),
        model.decision_function(X).max(1),
    )
    assert_allclose(explain(model, X, label=2).score, model.decision_function(X)[:, 2])
    assert "- for the rest" in str(explanation)


def test_binary_label_and_rival_flip_the_sign():
    model = SVC().fit(X, BINARY_LABELS)
    assert_allclose(explain(model, X, label=0).score, -model.decision_function(X))
    assert_allclose(explain(model, X, rival=1).score, -model.decision_function(X))


def test_pipeline_keeps_feature_names_and_ranks_the_relevant_feature_first():
    frame = pd.DataFrame(X * [1, 1000, 1, 1], columns=["age", "income", "rooms", "cars"])
    model = make_pipeline(StandardScaler(), SVC()).fit(frame, frame.income > 0)
    explanation = explain(model, frame, baseline=frame)
    assert explanation.feature_names[explanation.importance.argmax()] == "income"
    assert_allclose(explanation.baseline, 0, atol=1e-12)
    assert "  income" in str(explanation)
    assert str(explanation).endswith("and 77 more rows")


@pytest.mark.parametrize(
    ("kernel", "data"),
    [
        ("precomputed", rbf_kernel(X[:4])),
        (Spectrum(2), ["abab", "cdcd", "abba", "dccd"]),
    ],
)
def test_kernel_without_features_has_only_contributions(kernel, data):
    model = SVC(kernel=kernel).fit(data, [0, 1, 0, 1])
    explanation = explain(model, data)
    assert_allclose(
        explanation.intercept + explanation.contributions.sum(axis=1), model.decision_function(data)
    )
    assert "by feature" not in str(explanation)
    with pytest.raises(ValueError, match="no features"):
        explanation.top_features()


def test_model_without_support_vectors_has_only_an_intercept():
    explanation = explain(SVR(epsilon=5).fit(X, BINARY_LABELS), X[:2])
    assert_allclose(explanation.score, explanation.intercept)
    assert explanation.top_vectors() == explanation.top_features() == []


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (SVC(), {"groups": ["a"]}, "1 names"),
        (SVC(), {"label": 9}, "not among the classes"),
        (SVC(), {"label": 1, "rival": 1}, "must differ"),
        (SVC(multi_class="ovr"), {"label": 1, "rival": 2}, "pairs of classes"),
        (SVR(), {"label": 1}, "only to classifiers"),
    ],
)
def test_invalid_options_raise(model, options, message):
    with pytest.raises(ValueError, match=message):
        explain(model.fit(X, LABELS), X, **options)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_kernel_function_gets_the_container_that_it_was_fitted_on(container):
    rows = container((4 * X).astype(int))

    def compute_kernel(A, B):
        assert type(A) is type(B) is type(rows)
        return rbf_kernel(np.asarray(A), np.asarray(B), gamma=0.02)

    model = SVC(kernel=compute_kernel, tol=1e-8).fit(rows, BINARY_LABELS)
    reference = SVC(gamma=0.02, tol=1e-8).fit(rows, BINARY_LABELS)
    actual, expected = (explain(svm, rows[:2], baseline=rows) for svm in (model, reference))
    assert_allclose(actual.effects, expected.effects, atol=1e-5)
    assert_allclose(actual.baseline_score, expected.baseline_score, atol=1e-5)
    assert certify(model, rows, BINARY_LABELS).optimal
