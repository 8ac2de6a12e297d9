import numpy as np
import pytest
import scipy.sparse as sp

from widemargin.gram.preprocessing import RowPreprocessor
from widemargin.kernels.expressions import MetricType
from widemargin.runtime import costs
from widemargin.runtime.parallel import ThreadPool


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_sparse_rows_are_centred_only_where_that_adds_no_entries(storage):
    values = np.random.default_rng(0).uniform(1, 2, 30)
    X = np.zeros((30, 40))
    X[:, 0] = 1e9 + values  # an offset, which would cancel
    X[:20, 1] = values[:20]  # like a pixel
    X[:20, 2] = 1  # a binary feature, which centring makes sparser
    row_indices = np.arange(30)
    preprocessor = RowPreprocessor.fit(storage(X), row_indices, MetricType.SQUARED_DISTANCE)
    entries, offsets, columns, _ = preprocessor.transform(storage(X)).rows
    expected = X - np.r_[np.sort(X[:, 0])[15], 0, 1, np.zeros(37)]
    actual = sp.csr_array((entries, columns, offsets), X.shape)
    np.testing.assert_array_equal(actual.toarray(), expected)
    assert actual.nnz == np.count_nonzero(expected) == pytest.approx(30 * preprocessor.mean_row_nnz)


@pytest.mark.parametrize("density", [0.1, 1])
def test_threads_give_the_same_rows(density, monkeypatch):
    monkeypatch.setattr(costs, "MIN_SLICE_SECONDS", 1e-7)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 40)) * (rng.random((90, 40)) < density)
    row_indices = rng.permutation(90)
    preprocessor = RowPreprocessor.fit(X, row_indices, MetricType.MANHATTAN)
    expected = preprocessor.transform(X, row_indices)
    with ThreadPool(3) as thread_pool:
        actual = preprocessor.transform(X, row_indices, thread_pool)
    np.testing.assert_equal(tuple(actual.rows), tuple(expected.rows))
    assert actual.max_squared_norm == expected.max_squared_norm
