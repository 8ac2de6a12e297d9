from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from sklearn.datasets import load_iris

import widemargin as wm
from widemargin.cli.main import main

X, y = load_iris(return_X_y=True)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wm.save(model := wm.SVC(break_ties=False).fit(X, y), "saved.svm")
    return model


def run_export(arguments):
    return CliRunner().invoke(main, ["export", *arguments.split()])


@pytest.mark.parametrize(("option", "dtype"), [("", np.float64), ("--float32", np.float32)])
def test_onnx_export_predicts_like_the_model(option, dtype, model):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert run_export(f"saved.svm -o out.onnx {option}").exit_code == 0
    labels, _ = onnxruntime.InferenceSession("out.onnx").run(None, {"X": X.astype(dtype)})
    assert_array_equal(labels, model.predict(X))


def test_libsvm_export_converts_on_to_onnx(model):
    assert run_export("saved.svm -o out.txt --format libsvm").exit_code == 0
    assert_array_equal(wm.load_libsvm("out.txt").predict(X), model.predict(X))
    onnxruntime = pytest.importorskip("onnxruntime")
    assert run_export("out.txt -o out.onnx").exit_code == 0
    labels, _ = onnxruntime.InferenceSession("out.onnx").run(None, {"X": X})
    assert_array_equal(labels, model.predict(X))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("saved.svm -o out", 2, "pass --format"),
        ("saved.svm -o out.model --float32", 2, "only for ONNX"),
        ("saved.svm -o saved.svm --format onnx", 2, "would be overwritten"),
        ("words.svm -o out.model", 1, "32-bit integers"),
        ("table.svm -o out.model", 1, "Export to ONNX"),
        ("absent.svm -o out.model", 1, "absent.svm"),
    ],
)
def test_invalid_export_prints_an_error_and_keeps_the_output(arguments, code, message, model):
    wm.save(wm.SVC().fit(X, y.astype(str)), "words.svm")
    if arguments.startswith("table"):
        wm.save(wm.fit_table({"x": X[:, 0], "y": y}, target="y"), "table.svm")
    Path("out.model").write_text("old")
    result = run_export(arguments)
    assert result.exit_code == code
    assert message in result.stderr
    assert Path("out.model").read_text() == "old"
