"""Products of rows rounded to int16, against each kernel's definition in float64."""

from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

from widemargin import SVC
from widemargin.gram import quantization
from widemargin.gram.base import RaggedIndices, round_up_to_padding
from widemargin.gram.factory import create_gram
from widemargin.gram.standard import QuantizedGram
from widemargin.kernels import RBF, Laplacian, Linear, Polynomial, Sigmoid
from widemargin.runtime.parallel import ThreadPool

FEATURE_COUNT = 201  # odd, so that the last pair is half empty


@pytest.fixture(autouse=True)
def enable_quantization(monkeypatch):
    """The int16 code is correct on every processor, though not always faster."""
    monkeypatch.setattr(quantization, "HAS_FAST_PAIR_PRODUCTS", True)


def make_wide_rows(kind, row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, FEATURE_COUNT))
    if kind == "counts":  # equal entries have equal rounding errors
        X = rng.poisson(0.6, X.shape).astype(float)
    elif kind == "sparse":
        X *= rng.random(X.shape) < 0.18
    elif kind == "images":  # most pairs of features are zero, and one row is empty
        X *= (rng.random((row_count, FEATURE_COUNT // 3)) < 0.2).repeat(3, axis=1)
        X[0] = 0
    elif kind == "extreme":
        X[0] = 0
        X[1] *= 1e-30
        X[2, 0] = X[3, 1] = 40  # one entry holds most of the norm
        X[4], X[5] = 1, -1  # the largest products
    return X / np.sqrt(FEATURE_COUNT)


def compute_float32_matrix(gram, rows, columns):
    out = np.zeros((len(columns.indices), round_up_to_padding(len(rows.indices))), np.float32)
    gram.compute_block(rows, columns, out, ThreadPool())
    return out[:, : len(rows.indices)].T


@pytest.mark.parametrize("kernel", [RBF(0.7), Linear(), Polynomial(3, 1, 1), Sigmoid(0.5)], ids=str)
@pytest.mark.parametrize("kind", ["normal", "counts", "sparse", "images", "extreme"])
def test_error_is_within_the_strict_bound(kernel, kind):
    X, Z = make_wide_rows(kind, 150), make_wide_rows(kind, 70, seed=1)
    gram = create_gram(sp.csr_array(X), kernel).quantize(np.inf, ThreadPool())
    assert isinstance(gram, QuantizedGram)
    assert (gram._quantized_left.rows.columns is not None) == (kind in ("sparse", "images"))
    columns, new_rows = map(RaggedIndices.from_array, (np.arange(150), np.arange(70)))
    for each, rows, A in [(gram, columns, X), (gram.with_rows(Z), new_rows, Z)]:
        K = kernel(A, X)
        bound = each.bound_roundoff(np.float32)
        error = abs(compute_float32_matrix(each, rows, columns) - K)
        assert (error.max(axis=1) <= bound).all()
        assert (np.sqrt((error**2).mean(axis=1)) <= each.estimate_roundoff(np.float32) / 3).all()
        assert bound.max() < 2e-3 * abs(kernel(X, X)).max()
        weights = np.random.default_rng(0).normal(size=(2, 150))
        sums = each.multiply(rows, columns, weights, np.float32, ThreadPool())
        assert (abs(sums - weights @ K.T) <= bound * abs(weights).sum(axis=1)[:, None]).all()
        exact = each.multiply(rows, columns, weights, np.float64, ThreadPool())
        np.testing.assert_allclose(exact, weights @ K.T, 0, 1e-12 * abs(K).max())


@pytest.mark.parametrize(
    ("kernel", "X", "max_roundoff"),
    [
        (RBF(), make_wide_rows("normal", 50), 1e-6),
        (RBF(), make_wide_rows("normal", 50)[:, :20], np.inf),
        (RBF(), np.eye(FEATURE_COUNT), np.inf),
        (Laplacian(), make_wide_rows("normal", 50), np.inf),
        (Linear(), 1e25 * make_wide_rows("normal", 50), np.inf),
    ],
    ids=["too coarse", "narrow", "very sparse", "no product", "out of range"],
)
def test_unsuitable_matrix_is_not_quantized(kernel, X, max_roundoff):
    gram = create_gram(X, kernel)
    assert gram.quantize(max_roundoff, ThreadPool()) is gram


@pytest.mark.parametrize(
    ("kind", "C"), [*product(["normal", "counts"], [1, 20, 1e4]), ("images", 1), ("images", 20)]
)
def test_fit_meets_the_tolerance_in_float64(kind, C):
    X = make_wide_rows(kind, 900)
    y = np.sign(X[:, 0] - X[:, 1] + np.random.default_rng(1).normal(0, 0.05, 900))
    model = SVC(C=C, gamma=0.1).fit(X, y)
    beta = np.zeros(900)
    beta[model.support_] = model.dual_coef_[0]
    gradient = y - rbf_kernel(X, gamma=0.1) @ beta
    violation = gradient[beta < C * (y > 0)].max() - gradient[beta > -C * (y < 0)].min()
    assert violation <= model.tol
    expected = svm.SVC(C=C, gamma=0.1, tol=1e-6).fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.decision_function(X), expected, 0, 5e-3)


def test_labels_near_the_boundary_match_the_float64_scores():
    X = make_wide_rows("normal", 300)
    model = SVC(gamma=0.5).fit(X, X[:, 0] > 0)
    low, high = X[model.predict(X).argmin()], X[model.predict(X).argmax()]
    for _ in range(18):  # bisection, until the scores are far below the int16 error
        middle = (low + high) / 2
        low, high = (low, middle) if model.decision_function([middle])[0] > 0 else (middle, high)
    Z = np.r_[X, low + np.linspace(-20, 20, 1000)[:, None] * (high - low)]
    np.testing.assert_array_equal(model.predict(Z), model.decision_function(Z) > 0)
    assert isinstance(model._expansion._float32_gram, QuantizedGram)
