"""Fit one model of each type, and write them to a ZIP archive with their outputs.

Run this with a release's source on the path, to write `VERSION.zip` beside this script. Each model
has a directory in the archive, with `model.pickle`, `model.svm` (where `save` supports the model),
the test input `X.pickle` and the outputs `expected.npz`. Never rewrite an existing archive.
"""

import pickle
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scipy.sparse as sp
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import widemargin as wm
from widemargin import kernels

METHODS = ("predict", "decision_function", "margin_score", "predict_proba", "score_samples")
PICKLE_ONLY = ("pipeline", "kernel_ridge_function")
ROW_COUNT = 60
TEST_ROW_COUNT = 30


def compute_outputs(model, X):
    """Return the result of each prediction method that `model` supports."""
    outputs = {}
    for method in METHODS:
        is_unsupported = method == "predict_proba" and getattr(model, "task", "") == "regression"
        if hasattr(model, method) and not is_unsupported:
            output = np.asarray(getattr(model, method)(X))
            outputs[method] = output.astype(str) if output.dtype == object else output
    return outputs


def fit_estimators(rng):
    """Yield the name, the fitted model and the test input of each estimator."""
    X = rng.normal(size=(ROW_COUNT, 4)).round(2)
    X_test = rng.normal(size=(TEST_ROW_COUNT, 4)).round(2)
    y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.3 * rng.normal(size=ROW_COUNT)
    binary = np.where(y > 0.7, "yes", "no")
    multiclass = np.digitize(y, [-1, 0, 1]) * 10
    weighted = {"probability": True, "class_weight": "balanced"}
    composed = (2 * kernels.RBF(0.5).on([0, 1]) + kernels.Linear().on(range(2, 4))) ** 2 + 1
    composed += kernels.exp(kernels.Cosine()) * kernels.Laplacian(0.3)
    cases = {
        "svc": (wm.SVC(), binary),
        "svc_multiclass": (wm.SVC(kernel="poly", coef0=1), multiclass),
        "svc_linear_kernel": (wm.SVC(kernel="linear"), multiclass),
        "svc_probability": (wm.SVC(**weighted), binary),
        "svc_probability_multiclass": (wm.SVC(**weighted), multiclass),
        "svc_probability_ovo": (wm.SVC(decision_function_shape="ovo", **weighted), multiclass),
        "svc_probability_ovr": (wm.SVC(multi_class="ovr", **weighted), multiclass),
        "svc_composed_kernel": (wm.SVC(kernel=composed), binary),
        "nu_svc": (wm.NuSVC(nu=0.3, probability=True, class_weight={"yes": 3}), binary),
        "svr": (wm.SVR(), y),
        "nu_svr": (wm.NuSVR(kernel="sigmoid", gamma=0.05), y),
        "one_class_svm": (wm.OneClassSVM(nu=0.3), None),
        "svdd": (wm.SVDD(nu=0.3, kernel="poly", coef0=1), None),
        "linear_svc": (wm.LinearSVC(class_weight="balanced"), multiclass),
        "linear_svr": (wm.LinearSVR(), y),
        "kernel_ridge": (wm.KernelRidge(kernel="rbf"), np.column_stack([y, -y])),
        "kernel_ridge_linear_kernel": (wm.KernelRidge(), y),
        "neighbors": (wm.KernelNeighborsClassifier(weights="distance"), multiclass),
        "svc_search": (wm.SVCCV(Cs=[1, 10], gammas=[0.1, 1], cv=3, **weighted), binary),
        "svr_search": (wm.SVRCV(Cs=[1, 10], gammas=[0.1], epsilons=[0.1], cv=3), y),
        "pipeline": (make_pipeline(StandardScaler(), wm.SVC(**weighted)), multiclass),
    }
    for name, (model, target) in cases.items():
        yield name, model.fit(X, target), X_test

    yield "svc_sparse", wm.SVC().fit(sp.csr_array(X * (X > 0)), multiclass), X_test
    yield "svc_precomputed", wm.SVC(kernel="precomputed").fit(X @ X.T, binary), X_test @ X.T
    yield "linear_svc_sparsified", wm.LinearSVC("l1").fit(X, binary).sparsify(), X_test
    incremental = wm.SVC().partial_fit(X[:30], binary[:30]).partial_fit(X[30:], binary[30:])
    yield "svc_partial_fit", incremental, X_test
    yield "svc_from_sklearn", wm.from_sklearn(SVC(probability=True).fit(X, multiclass)), X_test

    strings = ["".join(row) for row in rng.choice(list("acgt"), (ROW_COUNT + TEST_ROW_COUNT, 8))]
    spectrum = wm.SVC(kernel=kernels.Spectrum(2)).fit(strings[:ROW_COUNT], binary)
    yield "svc_string_kernel", spectrum, strings[ROW_COUNT:]
    yield "kernel_ridge_function", wm.KernelRidge(kernel=np.dot).fit(X, y), X_test


def make_records(rng, row_count):
    """Return records with a column of each type, some missing values, and a regression target."""
    records = []
    for index in range(row_count):
        size, day, color = rng.normal(), rng.integers(700), rng.choice(["red", "Green", "blue"])
        words = rng.choice(["fast", "slow", "cheap", "very", "quiet", "heavy", "new", "old"], 6)
        price = size + day / 400 + (color == "red") + ("cheap" in words) + 0.2 * rng.normal()
        records.append(
            {
                "size": round(size, 2) if index % 9 else None,
                "income": round(float(np.exp(3 * rng.normal())), 2),
                "sold": str(np.datetime64("2020-01-01") + day),
                "color": str(color) if index % 11 else "",
                "used": "yes" if rng.random() < 0.5 else "no",
                "review": " ".join(words),
                "price": round(float(price), 2),
            }
        )
    return records


def fit_table_models(rng):
    """Yield the name, the fitted model and the test records of each table model."""
    records, test_records = make_records(rng, ROW_COUNT), make_records(rng, TEST_ROW_COUNT)
    kinds = {"review": "text"}
    yield "table_regression", wm.fit_table(records, "price", kinds=kinds), test_records
    for record in records:
        record["price"] = ("low", "medium", "high")[np.digitize(record["price"], [1, 2.5])]
    yield "table_classes", wm.fit_table(records, "price", kinds=kinds, balance=True), test_records
    dense = wm.fit_table(records, "price", drop=["review"], kernel="rbf")
    yield "table_classes_without_text", dense, test_records


def main():
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as root:
        for name, model, X in (*fit_estimators(rng), *fit_table_models(rng)):
            directory = Path(root, name)
            directory.mkdir()
            (directory / "model.pickle").write_bytes(pickle.dumps(model))
            (directory / "X.pickle").write_bytes(pickle.dumps(X))
            np.savez(directory / "expected.npz", **compute_outputs(model, X))
            if name not in PICKLE_ONLY:
                wm.save(model, directory / "model.svm")
        shutil.make_archive(str(Path(__file__).with_name(wm.__version__)), "zip", root)


if __name__ == "__main__":
    main()
