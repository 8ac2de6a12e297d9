import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_classification_data, make_regression_data
from sklearn import svm
from sklearn.base import is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widemargin as wm
from widemargin import kernels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TRAIN, TEST = slice(2000), slice(2000, None)
POINTS = np.random.default_rng(0).normal(size=(6000, 2))
DATA = {
    "binary": make_classification_data(6000, 2),
    "three classes": make_classification_data(6000, 2, 3),
    "four classes": make_classification_data(6000, 2, 4),
    "regression": make_regression_data(6000, 2),
    "targets": (POINTS, np.sin(POINTS) + np.random.default_rng(1).normal(0, 0.2, POINTS.shape)),
    "labels": (POINTS, 1 * (POINTS + np.random.default_rng(1).normal(size=POINTS.shape) > 0)),
}
CASES = {
    "targets": (wm.SVR(), "targets"),
    "ridge targets": (wm.KernelRidge(kernel="poly"), "targets"),
    "quantiles": (wm.QuantileSVR(quantile=[0.1, 0.9]), "regression"),
    "labels": (wm.SVC(), "labels"),
    "calibrated labels": (wm.SVC(probability=True), "labels"),
    "contamination": (wm.OneClassSVM(gamma=0.1, contamination=0.1), "binary"),
    "svc": (wm.SVC(), "binary"),
    "calibrated": (wm.SVC(probability=True, class_weight={0: 3}), "binary"),
    "nu-svc": (wm.NuSVC(nu=0.7), "binary"),
    "three pairs": (wm.SVC(probability=True), "three classes"),
    "six pairs": (wm.SVC(), "four classes"),
    "one-vs-rest": (wm.SVC(multi_class="ovr"), "three classes"),
    "linear": (wm.SVC(kernel="linear"), "three classes"),
    "composed": (wm.SVC(kernel=kernels.RBF(0.5) + kernels.Linear()), "binary"),
    "function": (wm.SVC(kernel=rbf_kernel), "binary"),
    "search": (wm.SVCCV(Cs=[1], gammas=[0.5], cv=2), "binary"),
    "svr": (wm.SVR(), "regression"),
    "nu-svr": (wm.NuSVR(), "regression"),
    "ridge": (wm.KernelRidge(kernel="rbf"), "regression"),
    "one-class": (wm.OneClassSVM(nu=0.4, gamma=0.1), "binary"),
    "svdd": (wm.SVDD(nu=0.4, kernel="poly", degree=2, coef0=1), "binary"),
}


@cache
def fit_case(name):
    model, data_name = CASES[name]
    X, y = DATA[data_name]
    return model.fit(X[TRAIN], y[TRAIN]), X


def measure_agreement(original, compressed, X):
    expected, actual = original.predict(X), compressed.predict(X)
    return r2_score(expected, actual) if is_regressor(original) else np.mean(expected == actual)


@pytest.mark.parametrize("has_rows", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_compressed_model_agrees_on_new_rows_and_survives_saving(name, has_rows, tmp_path):
    model, X = fit_case(name)
    before = pickle.dumps(model)
    compressed = wm.compress(model, X[TRAIN] if has_rows else None)
    assert pickle.dumps(model) == before
    assert type(compressed) is type(model)
    record = compressed.compression_
    assert record["vectors"] in compressed.dual_coef_.shape
    assert 8 * record["vectors"] < record["original_vectors"]
    assert record["agreement"] >= 0.995
    assert measure_agreement(model, compressed, X[TEST]) > 0.992
    if name != "function":
        wm.save(compressed, tmp_path / "model.svm")
        loaded = wm.load(tmp_path / "model.svm")
        assert_array_equal(loaded.predict(X[TEST]), compressed.predict(X[TEST]))
        assert loaded.compression_ == record


@pytest.mark.parametrize("name", ["calibrated", "three pairs"])
def test_probabilities_stay_close(name):
    model, X = fit_case(name)
    differences = wm.compress(model, X[TRAIN]).predict_proba(X[TEST]) - model.predict_proba(X[TEST])
    assert abs(differences).mean() < 0.01


def test_pair_scores_follow_the_public_attributes_in_libsvm_and_sklearn(tmp_path):
    model, X = fit_case("six pairs")
    compressed = wm.compress(model).set_params(decision_function_shape="ovo")
    assert_array_equal(compressed.support_vectors_, X[compressed.support_])
    kernel_values = rbf_kernel(X[TEST], compressed.support_vectors_, compressed.kernel_.gamma)
    expected = kernel_values @ compressed.dual_coef_.T + compressed.intercept_
    assert_allclose(compressed.decision_function(X[TEST]), expected, atol=1e-8)
    assert_allclose(wm.to_sklearn(compressed).decision_function(X[TEST]), expected, atol=1e-8)
    wm.save_libsvm(compressed.set_params(break_ties=False), tmp_path / "model")
    assert_array_equal(wm.load(tmp_path / "model").predict(X[TEST]), compressed.predict(X[TEST]))
    gram = rbf_kernel(compressed.support_vectors_, gamma=compressed.kernel_.gamma)
    norms = np.sqrt(np.diag(compressed.dual_coef_ @ gram @ compressed.dual_coef_.T))
    assert_allclose(wm.inspection.distance(compressed, X[TEST]), expected / norms, atol=1e-6)
    explanation = wm.inspection.explain(compressed, X[:2])
    assert_array_equal(explanation.support, compressed.support_)


@pytest.mark.parametrize("name", ["three pairs", "six pairs", "svdd", "ridge"])
def test_compressed_model_exports_to_onnx(name):
    runtime = pytest.importorskip("formats.onnx.runtime")
    model, X = fit_case(name)
    compressed = wm.compress(model)
    actual, *_ = runtime.run_onnx(wm.to_onnx(compressed), X=X[TEST]).values()
    assert_allclose(actual, compressed.predict(X[TEST]), atol=1e-7)


def test_sparse_rows_give_a_sparse_model():
    X, y = DATA["three classes"]
    X = sp.csr_array(X)
    model = wm.SVC().fit(X[TRAIN], y[TRAIN])
    compressed = wm.compress(model, X[TRAIN])
    assert sp.issparse(compressed.support_vectors_)
    assert measure_agreement(model, compressed, X[TEST]) > 0.992


def test_string_kernel_keeps_a_list_of_strings():
    rng = np.random.default_rng(0)
    X = list(map("".join, rng.choice(list("abc"), (1500, 12))))
    y = [text.count("ab") + rng.normal() > 1.5 for text in X]
    model = wm.SVC(kernel=kernels.Spectrum(2)).fit(X[:1000], y[:1000])
    compressed = wm.compress(model, X[:1000])
    assert len(compressed.support_vectors_) <= 9  # the number of two-letter words
    assert measure_agreement(model, compressed, X[1000:]) > 0.99


def test_data_frames_and_tiny_inputs_are_accepted():
    X, y = DATA["binary"]
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = wm.SVC().fit(frame[TRAIN], y[TRAIN])
    assert measure_agreement(model, wm.compress(model, frame), frame) > 0.992
    with pytest.warns(UserWarning, match="was not compressed"):
        wm.compress(wm.SVC().fit([[0], [1]], [0, 1]), [[0.5]])
    with pytest.warns(UserWarning, match="was not compressed"):
        wm.compress(wm.SVR(epsilon=9).fit([[0], [1]], [0, 1]))


def test_precomputed_kernel_requires_the_training_matrix():
    X, y = DATA["binary"]
    K = rbf_kernel(X[:3000], X[:1500])
    model = wm.SVC(kernel="precomputed").fit(K[:1500], y[:1500])
    with pytest.raises(ValueError, match=r"training matrix, of shape \(1500, 1500\)"):
        wm.compress(model)
    compressed = wm.compress(model, K[:1500])
    assert len(compressed.support_) < 100
    assert measure_agreement(model, compressed, K[1500:]) > 0.99


def test_pipeline_transforms_the_rows():
    X, y = DATA["binary"]
    X = 100 * X + 5
    model = make_pipeline(StandardScaler(), wm.SVC()).fit(X[TRAIN], y[TRAIN])
    compressed = wm.compress(model, X[TRAIN])
    assert 8 * len(compressed[-1].support_) < len(model[-1].support_)
    assert measure_agreement(model, compressed, X[TEST]) > 0.992


def test_max_vectors_is_kept_with_a_warning_and_a_true_estimate():
    model, X = fit_case("svr")
    with pytest.warns(UserWarning, match="6 of the .* vectors.*Raise max_vectors"):
        compressed = wm.compress(model, X[TRAIN], max_vectors=6)
    assert len(compressed.support_) == 6
    actual = measure_agreement(model, compressed, X[TEST])
    assert compressed.compression_["agreement"] == pytest.approx(
        actual, abs=0.07
    )  # 2.5 standard errors


def test_incompressible_model_is_returned_whole():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 10)), rng.normal(size=200)
    model = wm.SVR(gamma=0.5).fit(X, y)
    with pytest.warns(UserWarning, match="was not compressed"):
        result = wm.compress(model, X)
    assert_array_equal(result.predict(X), model.predict(X))


def test_compressed_model_is_not_certified_and_refits_to_the_optimum():
    model, X = fit_case("six pairs")
    y = DATA["four classes"][1]
    compressed = wm.compress(model)
    with pytest.raises(ValueError, match="compressed: it approximates the optimum"):
        wm.inspection.certify(compressed, X[TRAIN], y[TRAIN])
    with pytest.raises(ValueError, match="already compressed"):
        wm.compress(compressed)
    compressed.set_params(warm_start=True).fit(X[TRAIN], y[TRAIN])
    assert wm.inspection.certify(compressed, X[TRAIN], y[TRAIN]).optimal


def test_warm_start_from_a_compressed_binary_model_reaches_the_optimum():
    model, X = fit_case("svc")
    y = DATA["binary"][1]
    refitted = wm.compress(model).set_params(warm_start=True).fit(X[TRAIN], y[TRAIN])
    assert wm.inspection.certify(refitted, X[TRAIN], y[TRAIN]).optimal


@pytest.mark.parametrize(
    "arguments",
    [
        *({"max_vectors": value} for value in (0, 2.5)),
        *({"min_agreement": value} for value in (0, 99.5, np.nan, "high")),
    ],
)
def test_invalid_arguments_are_named(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        wm.compress(fit_case("svc")[0], **arguments)


def test_unsuitable_models_and_rows_raise():
    with pytest.raises(NotFittedError):
        wm.compress(wm.SVC())
    with pytest.raises(TypeError, match="from_sklearn"):
        wm.compress(svm.SVC())
    with pytest.raises(TypeError, match="LinearSVC is not such a model"):
        wm.compress(wm.LinearSVC())
    with pytest.raises(ValueError, match="3 features"):
        wm.compress(fit_case("svc")[0], np.zeros((5, 3)))
