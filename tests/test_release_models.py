"""Models that an earlier release saved or pickled must load and give the same outputs."""

import io
import pickle
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from release_models.create_archive import compute_outputs
from sklearn.base import BaseEstimator, clone

import widemargin

ARCHIVE = ZipFile(Path(__file__).with_name("release_models") / "0.1.0.zip")
MODEL_FILES = sorted(name for name in ARCHIVE.namelist() if "/model." in name)

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
    pytest.mark.filterwarnings("ignore::widemargin.TableWarning"),
]


def load_model(model_file, output_directory):
    if model_file.endswith(".pickle"):
        return pickle.loads(ARCHIVE.read(model_file))
    return widemargin.load(ARCHIVE.extract(model_file, output_directory))


def assert_release_outputs(model, case_name):
    actual = compute_outputs(model, pickle.loads(ARCHIVE.read(f"{case_name}/X.pickle")))
    expected = np.load(io.BytesIO(ARCHIVE.read(f"{case_name}/expected.npz")))
    assert "predict" in expected
    for method, values in expected.items():
        if values.dtype.kind == "f":  # the order of a sum depends on the CPU's vector width
            np.testing.assert_allclose(actual[method], values, 1e-9, 1e-11, err_msg=method)
        else:
            np.testing.assert_array_equal(actual[method], values, err_msg=method)


@pytest.mark.parametrize("model_file", MODEL_FILES)
def test_release_model_gives_the_same_outputs(model_file, tmp_path):
    model, case_name = load_model(model_file, tmp_path), model_file.partition("/")[0]
    assert_release_outputs(model, case_name)
    assert_release_outputs(pickle.loads(pickle.dumps(model)), case_name)
    if f"{case_name}/model.svm" in MODEL_FILES:
        widemargin.save(model, tmp_path / "saved_again.svm")
        assert_release_outputs(widemargin.load(tmp_path / "saved_again.svm"), case_name)
    if isinstance(model, BaseEstimator):  # every constructor parameter is present
        assert repr(clone(model)) == repr(model)


@pytest.mark.parametrize("suffix", ["svm", "pickle"])
def test_release_model_resumes_partial_fit(suffix, tmp_path):
    model = load_model(f"svc_partial_fit/model.{suffix}", tmp_path).set_params(tol=1e-8)
    X = pickle.loads(ARCHIVE.read("svc_partial_fit/X.pickle"))
    y = np.where(X[:, 0] > 0, "yes", "no")
    expected = clone(model).fit(np.vstack([model.X_seen_, X]), np.append(model.y_seen_, y))
    actual = model.partial_fit(X, y)
    np.testing.assert_allclose(actual.margin_score(X), expected.margin_score(X), atol=1e-5)


@pytest.mark.parametrize("suffix", ["svm", "pickle"])
def test_release_search_keeps_its_best_estimator(suffix, tmp_path):
    search = load_model(f"svc_search/model.{suffix}", tmp_path)
    assert search.best_params_ == search.cv_results_["params"][search.best_index_]
    assert_release_outputs(search.best_estimator_, "svc_search")


@pytest.mark.parametrize("model_file", [name for name in MODEL_FILES if name.startswith("table")])
def test_release_table_model_evaluates_explains_and_reports(model_file, tmp_path):
    model = load_model(model_file, tmp_path)
    records = pickle.loads(ARCHIVE.read(f"{model_file.partition('/')[0]}/X.pickle"))
    for record, prediction in zip(records, model.predict(records).tolist(), strict=True):
        record["price"] = prediction
    assert model.evaluate(records)["score"] == pytest.approx(1)
    assert len(model.explain(records, rows=[1])) == 1
    assert model.columns["sold"] == "date"
    assert "price" in str(model)
    model.report(tmp_path / "report.html")
    assert "price" in (tmp_path / "report.html").read_text()
