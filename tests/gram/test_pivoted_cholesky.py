import numpy as np
import pytest
from samples import make_classification_data

from widemargin.gram.pivoted_cholesky import compute_pivoted_cholesky
from widemargin.gram.stored import StoredGram
from widemargin.runtime.parallel import ThreadPool

X = make_classification_data(300, 3)[0] * np.geomspace(1e-3, 1e3, 300)[:, None]
ROWS = np.arange(300)


def test_factor_has_small_relative_error_on_rows_of_every_scale():
    K = (X @ X.T) ** 2
    factor = compute_pivoted_cholesky(StoredGram(K), ROWS, 0.0, 300, ThreadPool())
    scales = np.sqrt(np.outer(K.diagonal(), K.diagonal()))
    assert factor.shape[1] < 12  # the exact rank is 6
    assert abs((factor @ factor.T - K) / scales).max() < 1e-12


@pytest.mark.parametrize("K", [np.eye(300), np.tanh(X @ X.T + 1)], ids=["high rank", "indefinite"])
def test_returns_none_without_low_rank_factor(K):
    assert compute_pivoted_cholesky(StoredGram(K), ROWS, 0.0, 100, ThreadPool()) is None
