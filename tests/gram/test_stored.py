"""Stored and cached matrices, against NumPy's indexing and scikit-learn's kernels."""

import numpy as np
import pytest
import scipy.sparse as sp
from kernel_cases import make_index_groups
from sklearn.metrics import pairwise

from widemargin.gram.base import RaggedIndices, round_up_to_padding
from widemargin.gram.distances import StoredDistances
from widemargin.gram.factory import create_gram
from widemargin.gram.stored import CachedGram, StoredGram
from widemargin.kernels import RBF, Laplacian, Linear, Polynomial, Sigmoid
from widemargin.runtime import costs
from widemargin.runtime.parallel import ThreadPool

parametrize_precision = pytest.mark.parametrize("precision", [np.float32, np.float64])


def assert_matches_matrix(gram, K, rows, columns, output_count, precision):
    weights = np.random.default_rng(0).normal(size=(output_count, len(columns.indices)))
    out = np.zeros((len(columns.indices), round_up_to_padding(rows.sizes.max())), precision)
    gram.compute_block(rows, columns, out, ThreadPool())
    sums = gram.multiply(rows, columns, weights, precision, ThreadPool())
    atol = 30 * np.finfo(precision).eps * abs(K).max()
    for row_slice, column_slice in zip(rows.iter_slices(), columns.iter_slices(), strict=True):
        block = K[np.ix_(columns.indices[column_slice], rows.indices[row_slice])]
        np.testing.assert_allclose(out[column_slice, : block.shape[1]], block, 0, atol)
        np.testing.assert_allclose(
            sums[:, row_slice], weights[:, column_slice] @ block, 0, 30 * atol
        )


def make_documents(row_count, rng):
    """Word frequencies that fall off as in text, with a few frequent words and many rare ones."""
    words = rng.zipf(1.2, (row_count, 40)) % 3000
    X = sp.csr_array((rng.random(words.size) / 8, (np.arange(row_count).repeat(40), words.ravel())))
    return sp.vstack([X, sp.csr_array((1, X.shape[1]))], "csr")


@parametrize_precision
@pytest.mark.parametrize("output_count", [1, 5, 60])
@pytest.mark.parametrize("row_count", [1, 7, 16, 37, 2501])
def test_stored_values_are_read_in_any_order(row_count, output_count, precision):
    rng = np.random.default_rng(row_count)
    K = rng.normal(size=(row_count, row_count)).astype(precision)
    for sizes in [(131, 0, 1, 17, 5), (3000, 1, 2, 3, 4)]:
        rows, columns = (
            make_index_groups(sizes, row_count, rng),
            make_index_groups([403, 3, 49, 0, 6], row_count, rng),
        )
        assert_matches_matrix(StoredGram(K), K, rows, columns, output_count, precision)


@parametrize_precision
def test_runs_of_consecutive_rows_are_copied(precision):
    rng = np.random.default_rng(0)
    K = rng.normal(size=(900, 900)).astype(precision)
    rows = RaggedIndices(np.r_[500:803, 7:400, 0:101], np.array([0, 600, 600, 797]))
    columns = make_index_groups([700, 5, 90], 900, rng)
    assert_matches_matrix(StoredGram(K), K, rows, columns, 1, precision)


def test_stored_product_does_not_depend_on_thread_count(monkeypatch):
    monkeypatch.setattr(costs, "MIN_SLICE_SECONDS", 1e-9)
    rng = np.random.default_rng(0)
    gram = StoredGram(rng.random((900, 900), np.float32))
    weights = rng.normal(size=(2, 500))
    request = (
        make_index_groups([700], 900, rng),
        make_index_groups([500], 900, rng),
        weights,
        np.float32,
    )
    with ThreadPool(3) as thread_pool:
        np.testing.assert_array_equal(
            gram.multiply(*request, thread_pool), gram.multiply(*request, ThreadPool())
        )


@parametrize_precision
@pytest.mark.parametrize("max_bytes", [0, 5e4, 1e7])
@pytest.mark.parametrize(
    ("kernel", "definition"),
    [
        (RBF(0.7), lambda X: pairwise.rbf_kernel(X, gamma=0.7)),
        (Linear(), pairwise.linear_kernel),
        (Laplacian(0.7), lambda X: pairwise.laplacian_kernel(X, gamma=0.7)),
        (Polynomial(3, 0.5, 1.0), lambda X: pairwise.polynomial_kernel(X, None, 3, 0.5, 1.0)),
        (Sigmoid(0.5, -1.0), lambda X: pairwise.sigmoid_kernel(X, None, 0.5, -1.0)),
    ],
)
def test_columns_of_text_are_cached_from_an_index(kernel, definition, max_bytes, precision):
    rng = np.random.default_rng(0)
    X = make_documents(300, rng)
    source = create_gram(X, kernel)
    cached_rows = np.arange(0, 301, 2)
    assert source.prefers_inverted_index
    gram = CachedGram(source, cached_rows, precision, max_bytes)
    for _ in range(3):
        rows, columns = (
            make_index_groups([120], len(cached_rows), rng),
            make_index_groups([45], len(cached_rows), rng),
        )
        rows, columns = (
            RaggedIndices.from_array(cached_rows[rows.indices]),
            RaggedIndices.from_array(cached_rows[columns.indices]),
        )
        for _ in ("miss", "hit"):
            assert_matches_matrix(gram, definition(X.toarray()), rows, columns, 2, precision)


@parametrize_precision
@pytest.mark.parametrize("cached_count", [0, 40, 85, 100])
def test_block_combines_cached_and_computed_columns(cached_count, precision):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 5))
    source = create_gram(X, RBF(0.2))
    source.seconds_per_value = 1.0  # so that any block that is mostly cached is gathered
    gram = CachedGram(source, np.arange(100), precision, 1e6)
    cached = RaggedIndices.from_array(np.arange(cached_count))
    gram.multiply(cached, cached, np.ones((1, cached_count)), precision, ThreadPool())
    rows = make_index_groups([70, 0, 19], 100, rng)
    assert_matches_matrix(gram, pairwise.rbf_kernel(X, gamma=0.2), rows, rows, 1, precision)


@pytest.mark.parametrize("gamma", [1e-6, 0.03, 1e4])
def test_stored_distances_give_rbf_kernel_for_any_gamma(gamma):
    X = np.random.default_rng(0).normal(size=(37, 20))
    all_rows = RaggedIndices.from_array(np.arange(37))
    gram = StoredDistances(
        create_gram(X, RBF(0.5)), all_rows.indices, ThreadPool()
    ).create_rbf_gram(gamma, ThreadPool())
    gram.compute_block(
        all_rows, all_rows, out := np.zeros((37, round_up_to_padding(37))), ThreadPool()
    )
    np.testing.assert_allclose(out[:, :37], pairwise.rbf_kernel(X, gamma=gamma), 0, 1e-9)


def test_rows_with_frequent_features_do_not_use_inverted_index():
    rng = np.random.default_rng(0)
    X = rng.random((200, 400)) * (rng.random((200, 400)) < 0.2)
    assert not create_gram(X, RBF(1.0)).prefers_inverted_index
