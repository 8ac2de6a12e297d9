import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from formats.libsvm.reference import X, classes, targets
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import kernel_ridge, svm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import widemargin as wm

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
ROWS = np.random.default_rng(1).normal(size=(400, 4))  # enough that some votes tie
NAMES = np.array(["no", "yes"])[1 * (classes > 0)]


def assert_conversion_matches(original, rows=ROWS):
    converted = wm.from_sklearn(original)
    assert type(converted) is getattr(wm, type(original).__name__)
    if is_classifier(original):
        assert_array_equal(converted.predict(rows), original.predict(rows), strict=True)
    methods = ["decision_function", "score_samples", "predict_proba"]
    for method in methods + ["predict"] * (not is_classifier(original)):
        if hasattr(original, method):
            assert_allclose(
                getattr(converted, method)(rows), getattr(original, method)(rows), atol=1e-9
            )
    return converted


@pytest.mark.parametrize("container", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (svm.SVC(), NAMES),
        (svm.SVC(class_weight="balanced"), classes),
        (svm.SVC(break_ties=True, gamma="auto"), classes),
        (svm.SVC(probability=True, random_state=0), NAMES),
        (
            svm.NuSVC(nu=0.8, probability=True, random_state=0, decision_function_shape="ovo"),
            classes,
        ),
        (svm.SVR(coef0=0.5, degree=2), targets),
        (svm.NuSVR(), targets),
        (svm.OneClassSVM(), None),
    ],
)
def test_kernel_models_match_and_save(model, y, kernel, container, tmp_path):
    converted = assert_conversion_matches(
        clone(model).set_params(kernel=kernel).fit(container(X), y), container(ROWS)
    )
    wm.save(converted, tmp_path / "model")
    assert_array_equal(wm.load(tmp_path / "model").predict(ROWS), converted.predict(ROWS))
    assert len(converted.fit(X, y).predict(ROWS)) == len(ROWS)
    assert not hasattr(converted, "coupling_")


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (svm.LinearSVC(), NAMES),
        (svm.LinearSVC(penalty="l1", fit_intercept=False), classes),
        (svm.LinearSVC(multi_class="crammer_singer"), NAMES),
        (svm.LinearSVR(intercept_scaling=3, max_iter=10**5), targets),
    ],
)
def test_linear_models_match(model, y, sparse):
    model = clone(model).fit(X.astype(np.float32), y)
    assert_conversion_matches(model.sparsify() if sparse and is_classifier(model) else model)


def test_precomputed_and_callable_kernels_match():
    def count_common_letters(A, B):
        return np.array([[len(set(a) & set(b)) for b in B] for a in A], float)

    assert_conversion_matches(svm.SVC(kernel="precomputed").fit(X @ X.T, classes), ROWS @ X.T)
    assert_conversion_matches(svm.SVC(kernel=lambda A, B: (A @ B.T) ** 2).fit(X, classes))
    assert_conversion_matches(
        svm.SVR(kernel=count_common_letters).fit(["ab", "bc", "cd"], [0, 1, 3]), ["abc", "d"]
    )


def test_zero_weights_and_empty_support_match():
    assert_conversion_matches(svm.SVC().fit(X, classes, sample_weight=np.arange(len(X)) % 3))
    assert_conversion_matches(svm.SVR(epsilon=99).fit(X, targets))


def test_feature_names_are_kept_and_arrays_are_copied():
    frame = pd.DataFrame(X, columns=list("abcd"))
    original = svm.SVC().fit(frame, classes)
    converted = assert_conversion_matches(original, frame)
    assert list(converted.feature_names_in_) == list("abcd")
    assert not np.shares_memory(converted.support_vectors_, original.support_vectors_)


def test_other_models_raise():
    with pytest.raises(NotFittedError):
        wm.from_sklearn(svm.SVC())
    with pytest.raises(ValueError, match="is not one"):
        wm.from_sklearn(make_pipeline(svm.SVC()).fit(X, classes))
    with pytest.raises(ValueError, match="already widemargin's"):
        wm.from_sklearn(wm.SVC().fit(X, classes))
    with pytest.raises(ValueError, match="already scikit-learn's"):
        wm.to_sklearn(svm.SVC().fit(X, classes))


@pytest.mark.parametrize("labels", [NAMES, classes], ids=["binary", "multiclass"])
@pytest.mark.parametrize("estimator", [svm.SVC(class_weight="balanced"), wm.SVC()], ids=repr)
def test_calibrated_classifier_keeps_its_outputs(estimator, labels, tmp_path):
    original = CalibratedClassifierCV(estimator, ensemble=False).fit(X, labels)
    wm.save(wm.from_sklearn(original), tmp_path / "model.svm")
    converted = wm.load(tmp_path / "model.svm")
    assert type(converted) is wm.SVC
    assert_allclose(converted.predict_proba(ROWS), original.predict_proba(ROWS), atol=1e-9)
    assert_array_equal(converted.predict(ROWS), original.predict(ROWS))


def test_calibrated_classifier_exports_to_onnx():
    runtime = pytest.importorskip("formats.onnx.runtime")
    original = CalibratedClassifierCV(svm.SVC(), ensemble=False).fit(X, classes)
    outputs = runtime.run_onnx(wm.to_onnx(wm.from_sklearn(original)), X=ROWS)
    assert_allclose(outputs["probabilities"], original.predict_proba(ROWS), atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"ensemble": False, "method": "isotonic"}])
def test_other_calibrations_raise(options):
    with pytest.raises(ValueError, match="ensemble=False and method='sigmoid'"):
        wm.from_sklearn(CalibratedClassifierCV(svm.SVC(), **options).fit(X, NAMES))


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (wm.SVC(), NAMES),
        (wm.SVC(kernel="linear"), classes),
        (wm.NuSVC(nu=0.2, kernel="poly", coef0=1, break_ties=True), classes),
        (wm.SVC(kernel=wm.kernels.RBF(0.3)), classes),
        (wm.SVC(kernel=wm.kernels.RBF(0.3) + wm.kernels.Linear()), classes),
        (wm.SVC(probability=True, class_weight={"no": 3}), NAMES),
        (wm.SVR(), targets),
        (wm.NuSVR(kernel="sigmoid", gamma=0.01), targets),
        (wm.OneClassSVM(), None),
        (wm.LinearSVC(), classes),
        (wm.LinearSVR(), targets),
        (wm.KernelRidge(kernel="rbf"), targets),
    ],
)
def test_to_sklearn_gives_the_same_outputs(model, y, container):
    model = clone(model).fit(container(X), y)
    converted = wm.to_sklearn(model)
    name = type(model).__name__
    assert type(converted) is getattr(kernel_ridge if name == "KernelRidge" else svm, name)
    rows = container(ROWS)
    if is_classifier(model):
        assert_array_equal(converted.predict(rows), model.predict(rows))
    method = "decision_function" if hasattr(model, "decision_function") else "predict"
    assert_allclose(getattr(converted, method)(rows), getattr(model, method)(rows), atol=1e-9)
    if hasattr(model, "predict_proba"):  # scikit-learn iterates to this tolerance
        assert_allclose(converted.predict_proba(rows), model.predict_proba(rows), atol=0.01)
    clone(converted).fit(X, y)


def test_to_sklearn_converts_precomputed_kernels():
    for model, y in [(wm.SVC(), classes), (wm.KernelRidge(), targets)]:
        model.set_params(kernel="precomputed").fit(X @ X.T, y)
        actual = wm.to_sklearn(model).predict(ROWS @ X.T)
        assert_allclose(actual, model.predict(ROWS @ X.T), atol=1e-9)


def test_to_sklearn_names_what_it_cannot_express():
    with pytest.raises(ValueError, match="no SVDD"):
        wm.to_sklearn(wm.SVDD().fit(X))
    with pytest.raises(ValueError, match="multi_class='ovo'"):
        wm.to_sklearn(wm.SVC(multi_class="ovr").fit(X, classes))
    with pytest.warns(UserWarning, match="uncalibrated scores"):
        wm.to_sklearn(wm.SVC(probability=True).fit(X, classes))
