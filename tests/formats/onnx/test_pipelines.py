import sys

import numpy as np
import pytest
from formats.onnx.runtime import run_onnx
from formats.pipeline_samples import fit_column_pipeline, fit_text_pipeline
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_classification_data
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import widemargin as wm

X, y = make_classification_data(class_count=3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_column_pipeline_has_an_input_for_each_column(dtype):
    pipeline, table = fit_column_pipeline(wm.SVC(probability=True))
    proto = wm.to_onnx(pipeline, table[:5], dtype=dtype)
    inputs = {name: table[[name]].to_numpy(dtype) for name in table if name != "plan"}
    inputs["plan"] = table[["plan"]].fillna("").to_numpy(object)
    labels, probabilities = run_onnx(proto, **inputs).values()
    assert_array_equal(labels, pipeline.predict(table))
    assert_allclose(probabilities, pipeline.predict_proba(table), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"ngram_range": (1, 2)}])
def test_text_pipeline_takes_documents(options):
    pipeline, documents = fit_text_pipeline(**options)
    outputs = run_onnx(wm.to_onnx(pipeline), X=np.array(documents, object)[:, None])
    assert_array_equal(outputs["label"], pipeline.predict(documents))
    assert_allclose(outputs["scores"], pipeline.decision_function(documents), atol=1e-5)


@pytest.mark.parametrize(
    "step", [StandardScaler(), wm.ARDScaler(), SimpleImputer(add_indicator=True), "passthrough"]
)
def test_numeric_pipeline_needs_no_rows(step):
    pipeline = make_pipeline(step, make_pipeline(wm.SVR())).fit(X + 1000, y)
    actual = run_onnx(wm.to_onnx(pipeline), X=X + 1000)["prediction"]
    assert_allclose(actual, pipeline.predict(X + 1000), atol=1e-7)


def test_laplacian_kernel_runs_after_a_float32_scaler():
    rows = X.astype(np.float32)
    pipeline = make_pipeline(StandardScaler(), wm.SVR(kernel="laplacian")).fit(rows, y)
    actual = run_onnx(wm.to_onnx(pipeline, rows, dtype=np.float32), X=rows)["prediction"]
    assert_allclose(actual, pipeline.predict(rows), atol=1e-5)


def test_in_place_steps_do_not_overwrite_the_rows():
    pipeline = make_pipeline(StandardScaler(copy=False), wm.SVC()).fit(X + 5, y)
    rows = X + 5
    labels = run_onnx(wm.to_onnx(pipeline, rows), X=rows)["label"]
    assert_array_equal(rows, X + 5)
    assert_array_equal(labels, pipeline.predict(X + 5))


@pytest.mark.parametrize(
    ("rows", "message"), [(X[:, :1], "X has 1 features"), (X[:0], "0 sample"), (X[0], "2D array")]
)
def test_invalid_rows_are_named_as_the_cause(rows, message):
    with pytest.raises(ValueError, match=message):
        wm.to_onnx(make_pipeline(StandardScaler(), wm.SVC()).fit(X, y), rows)


def test_unconvertible_pipelines_raise_with_the_remedy(monkeypatch):
    with pytest.raises(ValueError, match="Pass some rows as X"):
        wm.to_onnx(fit_column_pipeline(wm.SVC())[0])
    pipeline = make_pipeline(FunctionTransformer(np.tanh), wm.SVC()).fit(X, y)
    with pytest.raises(ValueError, match=r"(?s)skl2onnx cannot convert.*FunctionTransformer"):
        wm.to_onnx(pipeline, X)
    with pytest.raises(ValueError, match=r"would differ.*sublinear_tf"):
        wm.to_onnx(*fit_text_pipeline(sublinear_tf=True))
    monkeypatch.setitem(sys.modules, "skl2onnx", None)
    with pytest.raises(ImportError, match="pip install skl2onnx"):
        wm.to_onnx(pipeline, X)
