"""A kernel function receives the caller's container and dtype, in every estimator."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from sklearn import kernel_ridge, svm

from widemargin import SVC, KernelNeighborsClassifier, KernelRidge
from widemargin.kernels import check_mercer
from widemargin.kernels.inputs import count_rows, take_rows

CODES = np.random.default_rng(0).integers(3, size=(40, 4))
LETTERS = np.array(list("abc"))[CODES]
y = CODES[:, 0] == 1
INPUTS = {
    "large integers": 2**60 + CODES,
    "float32": CODES.astype(np.float32),
    "strings": LETTERS,
    "three dimensions": CODES.reshape(-1, 2, 2),
    "NaN": np.where(CODES == 2, np.nan, CODES),
    "pandas": pd.DataFrame(LETTERS, columns=list("pqrs"), index=np.arange(40)[::-1]),
    "polars": pl.DataFrame(LETTERS, schema=list("pqrs"), orient="row"),
    "series": pd.Series(map("".join, LETTERS), index=np.arange(40)[::-1]),
    "list": list(map("".join, LETTERS)),
    "sparse integers": sp.csr_array(CODES),
}
K = (CODES[:, None] == CODES).sum(axis=2).astype(float)
parametrize_input = pytest.mark.parametrize("X", INPUTS.values(), ids=INPUTS)


def to_symbols(rows):
    array = rows.toarray() if sp.issparse(rows) else np.asarray(rows)
    array = np.array([list(row) for row in array]) if array.ndim == 1 else array
    return array.reshape(len(array), -1).astype(str)


def count_matches(A, B):
    return (to_symbols(A)[:, None] == to_symbols(B)).sum(axis=2)


def make_checking_kernel(X):
    def compute_kernel(A, B):
        assert type(A) is type(B) is type(X)
        assert getattr(A, "dtype", None) == getattr(B, "dtype", None) == getattr(X, "dtype", None)
        return count_matches(A, B)

    return compute_kernel


@parametrize_input
def test_fit_and_partial_fit_match_the_precomputed_kernel(X):
    expected = svm.SVC(kernel="precomputed", tol=1e-8).fit(K, y).decision_function(K)
    model = SVC(kernel=make_checking_kernel(X), tol=1e-8)
    np.testing.assert_allclose(model.fit(X, y).decision_function(X), expected, atol=1e-4)
    model = SVC(kernel=make_checking_kernel(X), tol=1e-8)
    for batch in (slice(0, 25), slice(25, 40)):
        model.partial_fit(take_rows(X, batch), y[batch])
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4)


@parametrize_input
def test_ridge_neighbors_and_mercer_check_match_the_precomputed_kernel(X):
    kernel = make_checking_kernel(X)
    expected = kernel_ridge.KernelRidge(kernel="precomputed").fit(K, 1.0 * y).predict(K)
    np.testing.assert_allclose(KernelRidge(kernel=kernel).fit(X, y).predict(X), expected, atol=1e-8)
    distances, _ = KernelNeighborsClassifier(3, kernel).fit(X, y).kneighbors(X)
    np.testing.assert_allclose(distances, np.sort(np.sqrt(8 - 2 * K))[:, :3])
    assert check_mercer(kernel, X).holds


@parametrize_input
def test_pickled_model_predicts_the_same(X):
    model = SVC(kernel=count_matches).fit(X, y)
    assert count_rows(model.support_vectors_) == len(model.support_)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def test_model_fitted_on_float64_converts_new_rows():
    X = 100.0 * CODES
    model = SVC(kernel=lambda A, B: A[:, :2] @ B[:, :2].T).fit(X, y)
    for new_rows in (X.astype(np.uint8), X.tolist(), pd.DataFrame(X)):
        np.testing.assert_allclose(model.decision_function(new_rows), model.decision_function(X))
