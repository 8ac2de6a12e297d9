"""The inputs that a Dask fit accepts, and its errors for the others."""

import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from samples import make_classification_data, make_data_for_estimator, make_regression_data
from sklearn.exceptions import ConvergenceWarning

import widemargin
from cluster.helpers import assert_scores_close, to_dask, to_uncomputable_dask
from widemargin import SVC, SVCCV, SVR, KernelRidge, LinearSVC, NuSVC, kernels

X, y = make_classification_data(200, class_count=3)
X_dask = da.from_array(X, ((0, 130, 0, 69, 1), 2))


@pytest.mark.parametrize(
    ("model", "setting"),
    [
        (SVC(probability=True), "probability=True"),
        (SVC(C=np.inf), "C=inf"),
        (SVC(kernel="precomputed"), "kernel='precomputed'"),
        (SVC(kernel=kernels.Spectrum()), "kernel=Spectrum"),
        (SVR(warm_start=True), "warm_start=True"),
        (widemargin.QuantileSVR(), "quantile=0.5"),
        (widemargin.SVDD(contamination=0.1), "contamination=0.1"),
        (LinearSVC(probability=True), "probability=True"),
        (LinearSVC(penalty="l1"), "penalty='l1'"),
        (LinearSVC(multi_class="crammer_singer"), "crammer_singer"),
    ],
)
def test_unsupported_parameters_are_rejected_by_name(model, setting):
    with pytest.raises(ValueError, match=f"cannot train on a Dask collection with .*{setting}"):
        model.fit(to_uncomputable_dask(X), y)


@pytest.mark.parametrize(
    "call",
    [
        lambda X: SVCCV().fit(X, y),
        lambda X: SVC().partial_fit(X, y),
        lambda X: SVC(kernel=lambda A, B: A @ B.T).partial_fit(X, y),
        lambda X: KernelRidge().fit(X, y),
        lambda X: widemargin.KernelNeighborsClassifier().fit(X, y),
        lambda X: widemargin.l1_min_c(X, y),
        lambda X: widemargin.inspection.certify(SVC().fit(*make_data_for_estimator("SVC")), X, y),
        lambda X: SVC().fit(np.zeros(X.shape), to_uncomputable_dask(y)),
    ],
)
def test_unsupported_calls_raise_without_computing_chunks(call):
    with pytest.raises(TypeError, match="is a Dask collection"):
        call(to_uncomputable_dask(X))


def insert_nan(array):
    array = array.astype(float)
    array[140] = np.nan
    return da.from_array(array, X_dask.chunks[: array.ndim])


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (SVC(), (insert_nan(X), y), "row 0 is row 130 of X: Input X contains NaN at row 10,"),
        (SVR(), (X_dask, insert_nan(y)), "row 130 of X: Input y contains NaN"),
        (SVC(), (X_dask, y, -y), "cannot be negative"),
        (SVC(), (X_dask, y, 0 * y), "Every sample weight is zero"),
        (SVC(), (X_dask, da.from_array(y[1:])), "200 rows and 199 values"),
        (SVC(), (X_dask, X[:, 0]), "Unknown label type: continuous"),
        (SVC(), (X_dask, 0 * y), "number of classes has to be greater than one"),
        (SVC(), (X_dask, None), "requires y"),
        (SVC(), (X_dask[:, 0], y), "rows by a known number of columns"),
        (SVC(), (X_dask[:0], y[:0]), "X has no rows"),
        (NuSVC(nu=0.999), (X_dask, y), "nu is infeasible"),
    ],
)
def test_invalid_input_error_names_cause(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert not hasattr(model, "n_features_in_")


def test_fit_without_client_raises(monkeypatch):
    def raise_no_client():
        raise ValueError("No global client found and no address provided")

    monkeypatch.setattr("distributed.get_client", raise_no_client)
    with pytest.raises(ValueError, match=r"no dask\.distributed Client\. Start one"):
        SVC().fit(X_dask, y)


def test_filtered_and_shuffled_frame_matches_local_fit():
    X, y = make_classification_data(1200)
    frame = pd.DataFrame(X, columns=list("pqrs")).assign(label=np.where(y, "yes", "no"))
    dask_frame = dd.from_pandas(frame, npartitions=5)
    dask_frame = dask_frame[dask_frame["p"] > -1].shuffle("q")  # of unknown chunk sizes
    model = SVC(tol=1e-7).fit(dask_frame[list("pqrs")], dask_frame["label"])
    frame = frame[frame["p"] > -1]
    expected = SVC(tol=1e-7).fit(frame[list("pqrs")], frame["label"])
    assert_scores_close(model, expected, frame[list("pqrs")])
    assert model.feature_names_in_.tolist() == list("pqrs")


def test_targets_and_weights_may_be_local():
    X, y = make_regression_data(800)
    assert_scores_close(
        SVR(tol=1e-7).fit(to_dask(X), y.tolist(), 2), SVR(C=2, tol=1e-7).fit(X, y), X
    )


@pytest.mark.parametrize("model", [SVC(max_iter=5), LinearSVC(loss="hinge", max_iter=1, tol=1e-9)])
def test_max_iter_limits_iterations(model):
    X, y = make_classification_data(900)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert np.max(model.fit(to_dask(X), y).n_iter_) == model.max_iter


def test_saved_model_predicts_without_dask(tmp_path):
    X, y = make_classification_data(800)
    model = SVC().fit(to_dask(X), y)
    widemargin.save(model, tmp_path / "model")
    code = (
        "import sys; sys.modules['dask'] = sys.modules['distributed'] = None\n"
        "import widemargin\n"
        "print(widemargin.load(sys.argv[1]).decision_function([[1, 0, 2, 0]])[0])"
    )
    stdout = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"])
    assert float(stdout) == pytest.approx(model.decision_function([[1, 0, 2, 0]])[0])


@pytest.mark.parametrize("model", [SVC(), SVR(), LinearSVC()], ids=repr)
def test_several_columns_of_y_are_rejected_by_name(model):
    with pytest.raises(ValueError, match="not with Dask input"):
        model.fit(to_dask(X), np.eye(3)[y])
