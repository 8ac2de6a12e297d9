import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from formats.libsvm.reference import X, classes, targets
from formats.onnx.runtime import run_onnx
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone, is_regressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import widemargin as wm
from widemargin import kernels
from widemargin.formats.files import FormatError

ROWS = np.random.default_rng(1).normal(size=(400, 4))  # enough that some votes tie
STRING_LABELS = np.char.add("é", classes.astype(str))


def assert_export_matches(model, rows=ROWS, atol=1e-10):
    outputs = run_onnx(wm.to_onnx(model), X=rows)
    if is_regressor(model):
        assert_allclose(outputs.pop("prediction"), model.predict(rows), atol=atol, strict=True)
    else:
        assert next(iter(outputs)) == "label"
        assert outputs.pop("label").tolist() == model.predict(rows).tolist()
        if hasattr(model, "predict_proba"):
            assert_allclose(outputs.pop("probabilities"), model.predict_proba(rows), atol=atol)
        else:
            assert_allclose(
                outputs.pop("scores"), model.decision_function(rows), atol=atol, strict=True
            )
    assert not outputs


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (wm.SVC(), classes > 0),
        (wm.SVC(), STRING_LABELS),
        (wm.SVC(break_ties=False), classes.astype(float)),
        (wm.SVC(decision_function_shape="ovo"), classes),
        (wm.SVC(multi_class="ovr"), classes),
        (wm.SVC(probability=True), classes > 0),
        (wm.NuSVC(probability=True, nu=0.8), STRING_LABELS.astype(object)),
        (wm.SVC(probability=True, multi_class="ovr"), classes),
        (wm.SVC(probability=True, class_weight={True: 4}), classes > 0),
        (wm.SVC(probability=True, class_weight={0: 4, 7: 0.5}), classes),
        (wm.SVR(), targets),
        (wm.SVR(epsilon=99), targets),
        (wm.NuSVR(), targets),
        (wm.OneClassSVM(coef0=1), None),
        (wm.SVDD(), None),
    ],
)
def test_kernel_models_match(model, y, kernel):
    assert_export_matches(clone(model).set_params(kernel=kernel, gamma=0.1).fit(X + 0.5, y))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (wm.LinearSVC(), classes > 0),
        (wm.LinearSVC(fit_intercept=False), STRING_LABELS),
        (wm.LinearSVR(), targets),
        (wm.KernelRidge(), targets),
        (wm.KernelRidge(kernel="rbf"), np.c_[targets, classes]),
        (wm.SVC(), classes),
        (wm.SVC(kernel="linear"), classes),
        (wm.SVCCV(Cs=[1, 2], gammas=[0.5]), classes),
    ],
)
def test_models_fitted_on_sparse_rows_match(model, y):
    assert_export_matches(clone(model).fit(sp.csr_array(X), y))


@pytest.mark.parametrize("model", [wm.SVC(), wm.SVDD()])
@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Laplacian(0.3),
        kernels.ChiSquared(0.3),
        kernels.Tanimoto(),
        kernels.exp(kernels.Cosine()),
        2 * kernels.RBF(sigma=2).on([0, -1]) + (kernels.Linear().on([1, 2]) + 1) ** 2,
    ],
)
def test_every_formula_kernel_matches(model, kernel):
    rows = np.maximum(ROWS, 0)  # some are all zeros
    assert_export_matches(
        clone(model).set_params(kernel=kernel).fit(np.maximum(X, 0), classes), rows
    )


def test_precomputed_kernel_matches():
    assert_export_matches(wm.SVC(kernel="precomputed").fit(X @ X.T, classes), ROWS @ X.T)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("coupling", ["scikit-learn", "libsvm"])
@pytest.mark.parametrize("y", [classes > 0, STRING_LABELS])
def test_imported_models_keep_their_probabilities(y, coupling):
    model = wm.from_sklearn(svm.SVC(probability=True, random_state=0).fit(X, y))
    model.coupling_ = coupling
    assert_export_matches(model)


@pytest.mark.parametrize("y", [classes > 0, STRING_LABELS])
def test_unscaled_columns_need_float64(y):
    scale, offset = np.array([1, 30, 1e-3, 50]), np.array([0, 1.7e9, 5, -1e6])
    model = wm.SVC(probability=True, gamma=1e-3).fit(X * scale + offset, y)
    assert_export_matches(model, ROWS * scale + offset)
    with pytest.raises(FormatError, match="float32 may be too coarse"):
        wm.to_onnx(model, dtype=np.float32)


def test_float32_suffices_for_scaled_columns():
    model = wm.SVC(probability=True).fit(X, STRING_LABELS)
    outputs = run_onnx(wm.to_onnx(model, ROWS, dtype="float32"), X=ROWS.astype(np.float32))
    assert outputs["probabilities"].dtype == np.float32
    assert_allclose(outputs["probabilities"], model.predict_proba(ROWS), atol=1e-6)


@pytest.mark.parametrize("break_ties", [False, True])
@pytest.mark.parametrize("class_count", [2, 3])
def test_zero_scores_follow_the_model_tie_rule(class_count, break_ties):
    model = wm.SVC(kernel="linear", break_ties=break_ties).fit(
        np.eye(class_count), range(class_count)
    )
    model.intercept_[:] = 0
    assert_export_matches(model, np.zeros((1, class_count)))


def test_export_that_differs_raises(monkeypatch):
    monkeypatch.setattr(
        "widemargin.formats.onnx.graph.Tensor.argmax",
        lambda scores: scores.apply("ArgMin", axis=1, keepdims=0),
    )
    with pytest.raises(FormatError, match="label would differ"):
        wm.to_onnx(wm.SVC().fit(X, classes))


def test_metadata_has_labels_and_columns():
    frame = pd.DataFrame(X, columns=list("abcd"))
    proto = wm.to_onnx(wm.SVC().fit(frame, classes), frame)
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert metadata == {"labels": [-2, 0, 3, 7], "columns": list("abcd")}


@pytest.mark.parametrize(
    ("model", "rows", "y", "reason"),
    [
        (wm.SVC(kernel=lambda A, B: A @ B.T), X, classes, "a formula on rows of numbers"),
        (wm.SVC(kernel=kernels.Spectrum(1)), ["a", "b"], [0, 1], "a formula on rows of numbers"),
        (wm.SVC(), X, classes.astype("M8[ns]"), "all strings"),
        (wm.SVC(), X[:2], np.array([1, "a"], object), "all strings"),
        (wm.KernelNeighborsClassifier(), X, classes, "cannot express"),
        (svm.SVC(), X, classes, "from_sklearn"),
        (make_pipeline(svm.SVC()), X, classes, "from_sklearn"),
        (GridSearchCV(wm.SVC(), {"C": [1]}), X, classes, "best_estimator_"),
    ],
)
def test_unsupported_model_raises(model, rows, y, reason):
    with pytest.raises(FormatError, match=reason):
        wm.to_onnx(model.fit(rows, y))


def test_oversized_model_raises_before_densifying():
    wide = sp.csr_array(([1.0, 1.0], [0, 2**31 - 2], [0, 1, 2]), (2, 2**31 - 1))
    with pytest.raises(FormatError, match="2 GB"):
        wm.to_onnx(wm.SVC().fit(wide, [0, 1]))


def test_libsvm_class_order_decides_tied_votes_and_coupling():
    model = wm.from_sklearn(svm.SVC(gamma=2).fit(X, classes)).set_params(probability=True)
    model.probA_ = -np.arange(1.0, 7)
    model.probB_ = np.zeros(6)
    model.coupling_ = "libsvm"
    rows = np.random.default_rng(0).normal(0.5, 1, (1000, 4))
    sorted_order_labels = model.predict(rows)
    model.class_order_ = np.array([3, 0, 2, 1])
    assert (model.predict(rows) != sorted_order_labels).any()
    assert_export_matches(model, rows)


@pytest.mark.parametrize("y", [classes > 0, classes])
def test_sparsify_does_not_change_the_graph(y):
    model = wm.LinearSVC(penalty="l1", C=0.05).fit(X, y)
    expected = wm.to_onnx(model).SerializeToString()
    assert wm.to_onnx(model.sparsify()).SerializeToString() == expected
