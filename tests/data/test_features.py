import numpy as np
import pytest
import scipy.sparse as sp
from linear_oracle import make_linear_data
from numpy.testing import assert_allclose, assert_array_equal

from widemargin.data.features import (
    SparseFeatures,
    compact_columns,
    compress_if_sparse,
    create_features,
    expand_columns,
    sample_evenly,
)
from widemargin.data.matrix_products import multiply_matrix, multiply_matrix_transposed
from widemargin.runtime.arrays import to_dense
from widemargin.runtime.parallel import ThreadPool

X = make_linear_data(9000, 80, density=0.25)[0].toarray()
X[7] = 0
GENERATOR = np.random.default_rng(0)
W = GENERATOR.normal(size=(80, 11))
V = GENERATOR.normal(size=(9000, 11)) * (X[:, :1] == 0)


@pytest.fixture(params=[np.asarray, sp.csr_array])
def storage(request):
    return request.param


def test_products_match_numpy(storage):
    features = create_features(storage(X))
    rows = np.arange(1, 9000, 2)
    weights = V[rows, 0]
    Z = np.column_stack([X, np.ones(len(X))])[rows]
    with ThreadPool(2) as thread_pool:
        pairs = [
            (features.multiply(W[:, 0].copy(), thread_pool), X @ W[:, 0]),
            (features.multiply_transposed(V[:, 0].copy(), thread_pool), V[:, 0] @ X),
            (features.compute_normal_matrix(rows, weights, thread_pool), (Z.T * weights) @ Z),
            (
                features.compute_row_gram(rows[:300], rows[:70], thread_pool),
                X[rows[:300]] @ X[rows[:70]].T,
            ),
            (features.compute_column_squares(V[:, 0].copy()), V[:, 0] @ X**2),
            (multiply_matrix(features, W, thread_pool), X @ W),
            (multiply_matrix_transposed(features, V, thread_pool), X.T @ V),
        ]
    for actual, expected in pairs:
        assert_allclose(actual, expected, atol=1e-10)


def test_only_columns_with_a_large_offset_are_centered(storage):
    shifted = X + 1e9 * (np.arange(80) == 3)
    features, center = create_features(storage(shifted)).center_columns()
    assert center.nonzero()[0].tolist() == [3]
    assert_array_equal(sp.csr_array(features.matrix).toarray(), shifted - center)


def test_mostly_zero_matrix_is_compressed():
    with ThreadPool(2) as thread_pool:
        assert_array_equal(compress_if_sparse(create_features(X), thread_pool).matrix.toarray(), X)
        assert not isinstance(
            compress_if_sparse(create_features(X + 1), thread_pool), SparseFeatures
        )


@pytest.mark.parametrize("period", [2, 3, 8, 16])
def test_sample_does_not_alias_with_periodic_data(period):
    fractions = np.bincount(sample_evenly(16_000, 1000) % period, minlength=period) / 1000
    assert_allclose(fractions, 1 / period, rtol=0.25)


@pytest.mark.parametrize("rows", [[], [7], [8999, 7, 3, 3]], ids=str)
@pytest.mark.parametrize("columns", [[], [0, 41, 79], range(80)], ids=str)
def test_subsets_match_numpy(storage, rows, columns):
    rows, columns = np.array(rows, np.intp), np.array(columns, np.intp)
    subset = create_features(storage(X)).take(rows).take_columns(columns)
    expected = X[np.ix_(rows, columns)]
    assert_array_equal(to_dense(subset.matrix), expected)
    assert_array_equal(to_dense(subset.transpose().matrix), expected.T)


@pytest.mark.parametrize("feature_count", [8000, 2**30])
def test_expand_columns_inverts_compact_columns(feature_count):
    narrow = sp.csr_array(X[:100])
    wide = sp.csr_array((narrow.data, narrow.indices * 99, narrow.indptr), (100, feature_count))
    compact, used = compact_columns(wide)
    assert_array_equal(compact.toarray(), X[:100])
    assert (expand_columns(compact, used, feature_count) != wide).nnz == 0
