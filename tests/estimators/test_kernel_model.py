"""Tests of the kernel estimators against scikit-learn's contract and `sklearn.svm`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.svm
from primal_oracle import to_dense
from samples import (
    KERNEL_ESTIMATORS,
    compute_scores,
    make_classification_data,
    make_data_for_estimator,
)
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import widemargin
from widemargin import SVC, SVCCV, SVDD, SVR, SVRCV, NuSVC, NuSVR, OneClassSVM, QuantileSVR

SMALL_GRID = {"Cs": [1.0, 10.0], "gammas": ["scale"], "cv": 2}


def get_expected_failures(estimator):
    if isinstance(estimator, NuSVC):
        return {"check_class_weight_classifiers": "those weights make nu infeasible"}
    if getattr(estimator, "contamination", None):
        return {"check_outliers_fit_predict": "fit_predict uses out-of-fold scores, unlike predict"}
    return {}


@parametrize_with_checks(
    [
        SVC(),
        SVC(probability=True),
        NuSVC(nu=0.3),
        SVR(),
        NuSVR(),
        QuantileSVR(),
        OneClassSVM(),
        OneClassSVM(contamination=0.2),
        SVDD(),
        SVCCV(**SMALL_GRID),
        SVRCV(**SMALL_GRID),
    ],
    expected_failed_checks=get_expected_failures,
)
@pytest.mark.filterwarnings("ignore:NuSVC.*no margin")  # true of some checks' random labels
def test_estimator_checks(estimator, check):
    if "sample_weight_equivalence" in str(check):
        estimator = clone(estimator).set_params(tol=1e-10)
    check(estimator)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
@pytest.mark.parametrize(
    ("name", "class_count"),
    [
        ("SVC", 2),
        ("SVC", 4),
        ("NuSVC", 2),
        ("NuSVC", 4),
        ("SVR", 0),
        ("NuSVR", 0),
        ("OneClassSVM", 0),
    ],
)
def test_attributes_and_scores_match_scikit_learn(name, class_count, kernel, storage):
    X, y = (
        make_classification_data(90, 5, class_count, separation=1.3)
        if class_count
        else make_data_for_estimator(name)
    )
    X = storage(X + (name == "OneClassSVM"))
    params = {"kernel": kernel, "tol": 1e-9} | ({"gamma": 0.01} if kernel == "sigmoid" else {})
    params |= {"break_ties": True} if class_count else {}
    model, reference_model = (
        getattr(m, name)(**params).fit(X, y) for m in (widemargin, sklearn.svm)
    )
    names = ["support_", "support_vectors_", "n_support_", "dual_coef_", "intercept_", "shape_fit_"]
    names += ["classes_", "class_weight_", "offset_", "coef_", "fit_status_", "n_features_in_"]
    for attribute in names:
        assert hasattr(model, attribute) == hasattr(reference_model, attribute)
        if hasattr(reference_model, attribute):
            actual, expected = getattr(model, attribute), getattr(reference_model, attribute)
            assert sp.issparse(actual) == sp.issparse(expected)
            np.testing.assert_allclose(
                to_dense(actual), to_dense(expected), 2e-3, 2e-3, strict=True
            )
    assert np.shape(model.n_iter_) == np.shape(reference_model.n_iter_)
    np.testing.assert_allclose(
        compute_scores(model, X), compute_scores(reference_model, X), 1e-3, 1e-3
    )
    if class_count:
        model.decision_function_shape = reference_model.decision_function_shape = "ovo"
        np.testing.assert_allclose(
            compute_scores(model, X), compute_scores(reference_model, X), 1e-3, 1e-3
        )


@pytest.mark.parametrize("break_ties", [True, False])
def test_tied_votes_match_scikit_learn(break_ties):
    X, y = make_classification_data(200, 2, 6, separation=0.6)
    X_test = np.random.default_rng(0).normal(0, 2, (3000, 2))
    model, reference_model = (
        m.SVC(break_ties=break_ties, tol=1e-8).fit(X, y) for m in (widemargin, sklearn.svm)
    )
    assert (model.predict(X_test) != reference_model.predict(X_test)).mean() < 0.002
    assert (
        model.predict(X_test) == model.decision_function(X_test).argmax(axis=1)
    ).all() == break_ties


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_one_vs_rest_matches_one_vs_rest_classifier(name):
    X, y = make_classification_data(150, class_count=4)
    params = {"gamma": 0.3, "tol": 1e-8} | ({"nu": 0.2} if name == "NuSVC" else {})
    model = getattr(widemargin, name)(multi_class="ovr", **params).fit(X, y)
    reference_model = OneVsRestClassifier(getattr(sklearn.svm, name)(**params)).fit(X, y)
    np.testing.assert_allclose(
        model.decision_function(X), reference_model.decision_function(X), atol=1e-3
    )
    rebuilt = (
        rbf_kernel(X, model.support_vectors_, gamma=0.3) @ model.dual_coef_.T + model.intercept_
    )
    np.testing.assert_allclose(model.decision_function(X), rebuilt, atol=1e-10)


def test_very_wide_sparse_rows_stay_sparse():
    X, y = make_classification_data(80, 40, class_count=3)
    X_sparse = sp.csr_array(np.where(X > 0.7, X, 0))
    wide = sp.csr_array(
        (X_sparse.data, X_sparse.indices.astype(np.int64) * 10**9, X_sparse.indptr),
        (80, 4 * 10**10),
    )
    expected = SVC(gamma=0.1, tol=1e-8).fit(X_sparse, y).decision_function(X_sparse)
    actual = SVC(gamma=0.1, tol=1e-8).fit(wide, y).decision_function(wide)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("row_count", [80, 1500])
@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_precomputed_and_callable_kernels_match_rbf(name, row_count):
    X, y = make_data_for_estimator(name, row_count)
    X_test, _ = make_data_for_estimator(name, 30, seed=1)
    estimator_class = getattr(widemargin, name)
    expected = compute_scores(estimator_class(gamma=0.5, tol=1e-7).fit(X, y), X_test)
    callable_model = estimator_class(kernel=lambda A, B: rbf_kernel(A, B, gamma=0.5), tol=1e-7).fit(
        X, y
    )
    np.testing.assert_allclose(compute_scores(callable_model, X_test), expected, atol=1e-4)
    if name != "SVDD":
        precomputed_model = estimator_class(kernel="precomputed", tol=1e-7).fit(
            rbf_kernel(X, gamma=0.5), y
        )
        np.testing.assert_allclose(
            compute_scores(precomputed_model, rbf_kernel(X_test, X, gamma=0.5)), expected, atol=1e-4
        )


def test_kernel_function_accepts_arbitrary_objects():
    def count_common_letters(A, B):
        return [[len(set(a) & set(b)) for b in B] for a in A]

    model = SVC(kernel=count_common_letters).fit(["ab", "abc", "xy", "xyz"], [0, 0, 1, 1])
    assert model.predict(["cab", "zy"]).tolist() == [0, 1]


def test_meta_estimators_match_scikit_learn():
    X, y = make_classification_data(150, class_count=3, separation=1.5)
    grid = {"svc__C": [0.01, 10]}
    model, reference_model = (
        GridSearchCV(make_pipeline(StandardScaler(), m.SVC(break_ties=True)), grid).fit(X, y)
        for m in (widemargin, sklearn.svm)
    )
    assert model.best_score_ == pytest.approx(reference_model.best_score_)
    assert BaggingClassifier(SVC(), random_state=0).fit(X, y).score(X, y) > 0.85
    precomputed = cross_val_score(SVC(kernel="precomputed"), rbf_kernel(X, gamma=0.2), y)
    assert precomputed == pytest.approx(cross_val_score(SVC(gamma=0.2), X, y))


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_results_are_identical_after_pickling_and_for_any_n_jobs(name):
    X, y = make_data_for_estimator(name, 3000)
    model = getattr(widemargin, name)(n_jobs=1).fit(X, y)
    expected = compute_scores(model, X)
    assert (compute_scores(pickle.loads(pickle.dumps(model)), X) == expected).all()
    assert (compute_scores(model.set_params(n_jobs=3).fit(X, y), X) == expected).all()
    np.testing.assert_allclose(compute_scores(model, X[:1]), expected[:1], atol=1e-9)


def test_import_compiles_nothing():
    code = """
import sys, numba.core.dispatcher as d, widemargin
d.Dispatcher.compile = None
widemargin.SVC, widemargin.SVR, widemargin.LinearSVC
assert not {"matplotlib", "click", "dask", "onnx", "sklearn.metrics"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_public_name_exists():
    assert all(getattr(widemargin, name) is not None for name in widemargin.__all__)


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC"])
def test_scikit_learn_parameters_are_accepted(name, tmp_path):
    X, y = make_classification_data()
    reference_model = getattr(sklearn.svm, name)()
    model = getattr(widemargin, name)(**reference_model.get_params()).fit(X, y)
    widemargin.save(model, tmp_path / "model")
    for fitted in model, widemargin.load(tmp_path / "model"):
        assert not hasattr(fitted, "predict_proba")
        assert compute_scores(fitted, X) == pytest.approx(
            compute_scores(reference_model.fit(X, y), X), abs=0.02
        )


@pytest.mark.parametrize("storage", [sp.csr_array, sp.csr_matrix])
@pytest.mark.parametrize("interface", ["sparray", "spmatrix"])
def test_sparse_attributes_follow_sparse_interface(interface, storage):
    X, y = make_classification_data(class_count=3)
    with sklearn.config_context(sparse_interface=interface):
        model = SVC(kernel="linear").fit(storage(X), y)
    for attribute in model.support_vectors_, model.dual_coef_, model.coef_:
        assert isinstance(attribute, getattr(sp, interface))
