"""Files, exports and certificates of models with several outputs, thresholds or calibration."""

import pickle

import numpy as np
import pytest
from samples import compute_scores, make_multilabel_data, make_multitarget_data
from sklearn.base import clone

import widemargin
from widemargin import SVC, SVDD, SVR, LinearSVC, OneClassSVM, QuantileSVR
from widemargin.inspection import certify

ROWS = np.arange(150) % 120  # with duplicates
X, TARGETS = (array[ROWS] for array in make_multitarget_data(120))
LABELS = make_multilabel_data(120)[1][ROWS]
MULTIOUTPUT_CASES = {
    "targets": (SVR(), TARGETS),
    "linear-targets": (SVR(kernel="linear"), TARGETS),
    "quantiles": (QuantileSVR(quantile=[0.45, 0.5, 0.55], C=5), TARGETS[:, 0]),
    "list-of-one-quantile": (QuantileSVR(quantile=[0.2]), TARGETS[:, 0]),
    "two-labels": (SVC(), LABELS[:, :2]),
    "calibrated-labels": (SVC(probability=True, class_weight="balanced"), LABELS),
    "linear-two-labels": (LinearSVC(), LABELS[:, :2]),
    "linear-calibrated-labels": (LinearSVC(probability=True, class_weight="balanced"), LABELS),
}
CASES = MULTIOUTPUT_CASES | {
    "quantile": (QuantileSVR(quantile=0.8), TARGETS[:, 0]),
    "linear-binary": (LinearSVC(probability=True, class_weight={1: 2}), LABELS[:, 0]),
    "linear-multiclass": (LinearSVC(probability=True), LABELS.sum(axis=1)),
    "one-class": (OneClassSVM(nu=0.1, contamination=0.2), None),
    "svdd": (SVDD(nu=0.1, contamination=0.2), None),
}


def fit_case(name):
    model, y = CASES[name]
    return clone(model).fit(X, y)


@pytest.mark.parametrize("name", CASES)
def test_saved_and_pickled_models_give_the_same_outputs(name, tmp_path):
    model = fit_case(name)
    widemargin.save(model, tmp_path / "model.svm")
    for loaded in widemargin.load(tmp_path / "model.svm"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(compute_scores(loaded, X), compute_scores(model, X))
        np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.parametrize("name", CASES)
def test_onnx_export_gives_the_same_predictions(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = fit_case(name)
    proto = widemargin.to_onnx(model, dtype=np.float64)
    rows, _ = make_multitarget_data(200, seed=1)
    predicted, *_ = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"X": rows})
    np.testing.assert_allclose(predicted, model.predict(rows), atol=1e-8)


@pytest.mark.parametrize("name", CASES)
def test_certificate_accepts_the_optimum_and_rejects_a_shifted_intercept(name):
    model = fit_case(name)
    y = CASES[name][1]
    certificate = certify(model, X, y)
    assert certificate.optimal
    assert len(certificate.problems) == len(model.intercept_)
    model.intercept_[-1] += 0.5
    assert not certify(model, X, y).optimal


@pytest.mark.parametrize("name", MULTIOUTPUT_CASES)
def test_libsvm_export_rejects_several_outputs(name, tmp_path):
    with pytest.raises(ValueError, match="one target, label or quantile"):
        widemargin.save_libsvm(fit_case(name), tmp_path / "model")


def test_certificate_rejects_a_y_with_other_columns():
    with pytest.raises(ValueError, match="a column for each output"):
        certify(fit_case("targets"), X, TARGETS[:, 0])


def test_single_output_inspection_rejects_several_outputs():
    with pytest.raises(ValueError, match="Fit a model for that output"):
        widemargin.inspection.explain(fit_case("two-labels"), X[:1])


@pytest.mark.parametrize("name", ["targets", "two-labels", "linear-calibrated-labels"])
def test_inconsistent_output_count_is_not_saved(name, tmp_path):
    model = fit_case(name)
    model.n_outputs_ += 1
    with pytest.raises(ValueError, match=r"shape|n_outputs_"):
        widemargin.save(model, tmp_path / "model.svm")
