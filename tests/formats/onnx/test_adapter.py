"""skl2onnx's own `to_onnx`, on pipelines that end in our estimators."""

import subprocess
import sys

import numpy as np
import pytest
import skl2onnx
from formats.onnx.runtime import run_onnx
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_classification_data
from sklearn import svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widemargin as wm

X, y = make_classification_data(class_count=3)
X = X.astype(np.float32)
NAMES = np.array(["a", "b", "c"])[y]
SCRIPT = """
import widemargin
widemargin.patch_sklearn()
import numpy as np, onnxruntime, skl2onnx
from sklearn.svm import SVC, LinearSVC

X = np.arange(20, dtype=np.float32)[:, None]
for model in (SVC(probability=True), SVC(), LinearSVC()):
    proto = skl2onnx.to_onnx(model.fit(X, np.arange(20) // 10), X)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert (session.run(None, {"X": X})[0] == model.predict(X)).all()
"""


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "parameters", "targets"),
    [
        ("SVC", {}, NAMES),
        ("SVC", {"probability": True}, NAMES),
        ("NuSVC", {"probability": True}, y),
        ("LinearSVC", {}, y),
        ("SVR", {}, y),
        ("OneClassSVM", {"nu": 0.1}, None),
    ],
)
def test_outputs_have_the_names_that_sklearn_gets(name, parameters, targets):
    pipeline, reference = (
        make_pipeline(StandardScaler(), getattr(module, name)(**parameters)).fit(X, targets)
        for module in (wm, svm)
    )
    rows = X + 0.25
    outputs = run_onnx(skl2onnx.to_onnx(pipeline, X), X=rows)
    assert list(outputs) == [
        output.name for output in skl2onnx.to_onnx(reference[-1], X).graph.output
    ]
    first, *others = outputs.values()
    if name == "SVR":
        assert_allclose(first, pipeline.predict(rows)[:, None], atol=1e-5)
        return
    assert_array_equal(first, pipeline.predict(rows))
    if "probability" in parameters:
        actual = [[row[label] for label in pipeline.classes_] for row in others[0]]
        assert_allclose(actual, pipeline.predict_proba(rows), atol=1e-5)
    else:
        assert_allclose(others[0], pipeline.decision_function(rows), atol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("opset", [13, 21])
def test_zipmap_and_opset_options_apply(opset):
    coupled = wm.from_sklearn(svm.SVC(probability=True).fit(X, y))
    for model in (wm.SVC(probability=True).fit(X, y), coupled):
        proto = skl2onnx.to_onnx(model, X, options={"zipmap": False}, target_opset=opset)
        assert_allclose(run_onnx(proto, X=X)["probabilities"], model.predict_proba(X), atol=1e-6)


def test_conversion_works_if_skl2onnx_is_imported_under_the_patch():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
