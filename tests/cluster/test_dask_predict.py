"""Lazy predictions for Dask collections."""

import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from samples import make_classification_data
from sklearn.exceptions import NotFittedError

import widemargin
from cluster.helpers import to_uncomputable_dask
from widemargin import SVC

X, y = make_classification_data(200, class_count=3)
X_dask = da.from_array(X, ((0, 130, 0, 69, 1), 2))


@pytest.mark.parametrize(
    ("name", "params", "methods"),
    [
        ("SVC", {"probability": True}, "predict decision_function margin_score predict_log_proba"),
        ("SVR", {}, "predict"),
        ("OneClassSVM", {}, "predict decision_function score_samples"),
        ("SVDD", {}, "predict score_samples"),
        ("LinearSVC", {}, "predict decision_function margin_score"),
        ("LinearSVR", {}, "predict"),
    ],
)
def test_predictions_are_lazy_and_match_local_ones(name, params, methods):
    model = getattr(widemargin, name)(**params).fit(X, y)
    for method in (getattr(model, method_name) for method_name in methods.split()):
        assert method(to_uncomputable_dask(X)).shape == method(X).shape
        np.testing.assert_allclose(method(X_dask).compute(), method(X), atol=1e-12)


def test_lazy_prediction_of_frame_is_unaffected_by_later_fit():
    frame = pd.DataFrame(X, columns=list("pqrs"))
    dask_frame = dd.from_pandas(frame, npartitions=3)
    labels = np.array(["a", "b", "c"], object)[y]
    model = SVC().fit(frame, labels)
    expected = model.predict(frame[frame["p"] > 0])
    lazy = model.predict(dask_frame[dask_frame["p"] > 0])
    model.fit(frame, labels[::-1])
    assert (lazy.compute() == expected).all()
    with pytest.raises(ValueError, match="feature names"):
        model.predict(dask_frame[list("qprs")])
    with pytest.raises(NotFittedError):
        SVC().predict(X_dask)


@pytest.mark.parametrize("error_class", [FileNotFoundError, TimeoutError])
def test_kernel_function_error_in_prediction_propagates(error_class):
    client_pid = os.getpid()

    def compute_kernel(A, B):
        if os.getpid() != client_pid:
            raise error_class("raised by the kernel")
        return A @ B.T

    predictions = SVC(kernel=compute_kernel).fit(X, y).predict(X_dask)
    with pytest.raises(error_class, match="raised by the kernel"):
        predictions.compute()
