"""Tests of input validation: errors name their cause, and containers do not affect the model."""

import tracemalloc
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from samples import make_classification_data

from widemargin import SVC, SVCCV, SVDD, SVR, KernelRidge, NuSVC, NuSVR, OneClassSVM
from widemargin.kernels import RBF, Laplacian

X, y = make_classification_data(30)


def replace_entry(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (SVC(), (replace_entry(X, (3, 1), np.nan), y), "NaN at row 3, column 1.*SimpleImputer"),
        (
            SVR(),
            (sp.csr_array(replace_entry(X, (4, 2), -np.inf)), y),
            "infinity at row 4, column 2",
        ),
        (SVR(), (X, replace_entry(y, 5, np.nan)), "y contains NaN.* row 5"),
        (SVR(), (X, ["a"] * 30), "numbers for a regression"),
        (SVC(), (X, ["a", "b", None] * 10), "missing value at row 2"),
        (SVC(), (X, pd.Series(["a", pd.NA, "b"] * 10, dtype="string")), "missing value at row 1"),
        (SVC(), (X, replace_entry(y * 1.0, 5, np.inf)), "y contains NaN, infinity.* row 5"),
        (SVC(), (X, replace_entry(X[:, 0], 7, np.nan)), "y contains NaN.* row 7"),
        (SVC(), (X, X[:, 0]), "continuous.*Use SVR"),
        (SVC(), (X, X[:, 0].astype(object)), "Unknown label type: continuous"),
        (SVC(), (X, [Decimal(i) / 4 for i in range(30)]), "Unknown label type: continuous"),
        (NuSVC(class_weight={0: 1e9}), (X, np.arange(30) % 2), "infeasible.*nu <= 1.99999e-09"),
        (SVC(), (X, np.ones(30)), "got 1 class.*OneClassSVM"),
        (SVC(), (X, y, y), "got 1 class"),
        (SVC(), (X, y[1:]), "30 rows and 29 targets"),
        (SVC(), (X, y, np.ones(29)), "one weight for each row"),
        (SVC(), (X, y, replace_entry(y, 7, -1)), "-1.0 at row 7.*negative"),
        (OneClassSVM(), (X, None, np.zeros(30)), "Every sample weight is zero"),
        (SVC(class_weight={0: -1}), (X, y), "0 or more"),
        (SVC(class_weight={"1": 2}), (X, y), r"names \['1'\], which y lacks"),
        (NuSVC(nu=0.9), (X, np.arange(30) < 6), "infeasible.*nu <= 0.4"),
        (SVC(kernel="precomputed"), (X, y), "square matrix"),
        (SVDD(kernel="precomputed"), (X @ X.T,), "as a function"),
        (SVC(kernel=lambda A, B: A), (X, y), r"shape \(len\(A\), len\(B\)\)"),
        (SVC(kernel=RBF), (X, y), r"the class RBF.*RBF\(\)"),
        (KernelRidge(kernel=RBF), (X, y), r"the class RBF.*RBF\(\)"),
        (SVC(kernel=lambda a, b: a @ b), (X, y), "takes two rows.*wrap it"),
        (SVR(kernel=lambda a, b: np.exp(-np.sum((a - b) ** 2))), (X, y), "takes two rows"),
        (SVC(kernel=lambda A, B: int("user error")), (X, y), "user error"),
        (SVC(), (X * 1e200, y), "Scale the columns"),
        (SVC(C=1e300), (X, y, np.full(30, 1e100)), "times the largest sample weight"),
        (SVC(multi_class="ovr", decision_function_shape="ovo"), (X, y), "trains no pairs"),
        (SVCCV(kernel="linear", gammas=[1.0]), (X, y), "no gamma to tune"),
    ],
)
def test_invalid_data_error_names_the_cause(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)


@pytest.mark.parametrize(
    "model",
    [
        *(SVC(C=0), SVC(C=np.nan), NuSVR(C=np.inf), SVC(gamma=-1), SVC(gamma="big"), SVC(tol=0)),
        *(SVC(kernel="gauss"), SVC(degree=2.5), SVR(epsilon=-1), NuSVC(nu=0), SVDD(nu=1.5)),
        *(SVC(n_jobs=0), SVC(max_iter=-2), SVC(max_time=0), SVC(cache_size=0), SVCCV(Cs=[])),
    ],
    ids=repr,
)
def test_invalid_parameter_error_names_the_parameter(model):
    name = repr(model).split("(")[1].split("=")[0]
    with pytest.raises(ValueError, match=f"The '{name}' parameter of .* must be"):
        model.fit(X, y)


def test_predict_rejects_mismatched_columns():
    with pytest.raises(ValueError, match="3 features, but SVC is expecting 4"):
        SVC().fit(X, y).predict(X[:, :3])
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match="same order"):
        SVC().fit(frame, y).predict(frame[list("dcba")])


@pytest.mark.parametrize(
    ("library", "cell"),
    [(pd, "red"), (pd, date(2024, 1, 1)), (pd, pd.Timestamp(2024, 1, 1)), (pl, "red")],
)
def test_error_names_non_numeric_columns(library, cell):
    frame = library.DataFrame({"size": X[:, 0], "other": [cell] * 30})
    model = SVC().fit(library.DataFrame({"size": X[:, 0], "other": X[:, 1]}), y)
    for call in model.predict, lambda frame: model.fit(frame, y):
        with pytest.raises(ValueError, match=r"do not: \['other'\].*fit_table"):
            call(frame)


def test_sparse_indices_outside_the_shape_are_rejected():
    X_sparse = sp.csr_array(X)
    X_sparse.indices[0] = 10**6
    with pytest.raises(ValueError, match="malformed"):
        SVC().fit(X_sparse, y)


def test_failed_fit_keeps_the_previous_model():
    model = SVC().fit(X, y)
    expected = model.decision_function(X)
    with pytest.raises(ValueError, match="1 class"):
        model.fit(X[:, :2], np.zeros(30))
    assert (model.decision_function(X) == expected).all()


def split_entries_into_duplicates(X):
    X_sparse = sp.csr_array(X)
    return sp.csr_array(
        (X_sparse.data.repeat(2) / 2, X_sparse.indices.repeat(2), 2 * X_sparse.indptr),
        X_sparse.shape,
    )


def convert_to_int64_indices(X):
    X_sparse = sp.csr_array(X)
    X_sparse.indices, X_sparse.indptr = (
        X_sparse.indices.astype(np.int64),
        X_sparse.indptr.astype(np.int64),
    )
    return X_sparse


CONTAINERS = [
    *(lambda X, kind=kind: X.astype(kind) for kind in ("f2", "f4", ">f8", "i1", "u8", object)),
    *(sp.coo_array, sp.csc_matrix, sp.lil_array, sp.dok_array, sp.bsr_array),
    *(np.asfortranarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame),
    *(
        split_entries_into_duplicates,
        convert_to_int64_indices,
        lambda X: X.repeat(2, axis=1)[:, ::2],
    ),
]


@pytest.mark.parametrize("container", CONTAINERS)
def test_container_type_does_not_change_the_model(container):
    X, y = make_classification_data(60, class_count=3)
    X = np.round(abs(X) * 2)
    expected = SVC().fit(X, y).decision_function(X)
    model = SVC().fit(container(X), y)
    np.testing.assert_allclose(model.decision_function(container(X)), expected, atol=1e-9)


def test_input_arrays_are_neither_modified_nor_referenced():
    X, y = make_classification_data()
    X_sparse = split_entries_into_duplicates(X)
    weights = np.linspace(0, 2, len(y))
    before = [array.copy() for array in (X_sparse.data, X_sparse.indices, y, weights)]
    SVC(class_weight="balanced").fit(X_sparse, y, weights).predict(X_sparse)
    assert all(map(np.array_equal, before, (X_sparse.data, X_sparse.indices, y, weights)))
    model = SVC().fit(X, y)
    X_test = X.copy()
    expected = SVC().fit(X_test, y).decision_function(X_test)
    X[:] = 0
    assert (model.decision_function(X_test) == expected).all()


@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear", Laplacian(0.2)], ids=str)
@pytest.mark.parametrize("offset", [0, 3e6], ids=["centered", "two distant clusters"])
def test_float32_input_gives_the_model_of_its_float64_copy(kernel, offset):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 6)).astype(np.float32).repeat(2, axis=0)
    y = X[:, 1] > 0
    X[::4, 0] += offset * (kernel not in ("poly", "linear"))
    model, expected = (SVC(kernel=kernel, gamma=0.3).fit(A, y) for A in (X, X.astype(float)))
    assert model.support_vectors_.dtype == np.float64
    np.testing.assert_array_equal(model.support_, expected.support_)
    for rows in (X, X[:1]):
        np.testing.assert_allclose(
            model.decision_function(rows), expected.decision_function(rows.astype(float)), 0, 1e-9
        )


def test_float32_input_is_not_copied():
    X = np.random.default_rng(0).normal(size=(20_000, 100)).astype(np.float32)
    model = SVC(n_jobs=1).fit(X[:50], X[:50, 0] > 0)
    model.decision_function(X[:100])
    tracemalloc.start()
    try:
        model.decision_function(X)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < X.nbytes
