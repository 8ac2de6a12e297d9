import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from kernel_cases import CASES, compute_reference_matrix, make_rows

from widemargin.gram.prediction import KernelExpansion
from widemargin.kernels import RBF


@pytest.mark.parametrize(
    "name", ["rbf", "polynomial", "sigmoid", "laplacian", "degree 0", "gamma 0", "columns"]
)
@pytest.mark.parametrize(("wide", "to_format"), [(False, np.asarray), (True, sp.csr_array)])
@pytest.mark.parametrize("row_count", [1, 8, 200])
@pytest.mark.parametrize("offsets", [[0, 0], [0, 1], [0, 17, 17, 50]])
@pytest.mark.parametrize("as_function", [False, True])
def test_sums_match_the_definition(name, wide, to_format, row_count, offsets, as_function):
    (kernel, k), V, X = (
        CASES[name],
        make_rows(50, wide)[: offsets[-1]],
        make_rows(200, wide, 1)[:row_count],
    )
    weights = np.random.default_rng(0).normal(size=(2, len(V)))
    expansion = KernelExpansion(
        kernel.__call__ if as_function else kernel, to_format(V), weights, np.array(offsets)
    )
    sums = expansion.evaluate(to_format(X), lambda sums: sums.T, 2)
    K = compute_reference_matrix(k, X, V)
    for group in range(len(offsets) - 1):
        column_slice = slice(offsets[group], offsets[group + 1])
        np.testing.assert_allclose(
            sums[:, group], K[:, column_slice] @ weights[:, column_slice].T, 1e-10, 1e-11
        )
    np.testing.assert_allclose(expansion.compute_diagonal(to_format(X)), k(X, X), 1e-12)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda A, B: B @ A.T, r"returned shape \(9, 4\)"), (lambda A, B: A @ B.T + np.nan, "NaN")],
)
def test_invalid_function_result_raises(function, message):
    with pytest.raises(ValueError, match=message):
        KernelExpansion(function, make_rows(9), np.ones((1, 9)), np.array([0, 9])).evaluate(
            make_rows(4), np.ravel, 1
        )


def test_memory_is_bounded_with_a_million_sums_per_row():
    """One-vs-one on 1,000 classes has 999 outputs and 1,000 groups, which take 8 MB per row."""
    vectors, X = make_rows(1000), make_rows(64, seed=1)
    expansion = KernelExpansion(RBF(), vectors, np.ones((999, 1000)), np.arange(1001))
    tracemalloc.start()
    try:
        actual = expansion.evaluate(X, lambda sums: sums[-1].sum(axis=0), 1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(actual, RBF()(X, vectors).sum(axis=1))
    assert peak_bytes < 200e6


@pytest.mark.parametrize(("intercept", "uses_float32"), [(100.0, True), (0.0, False)])
def test_large_error_bound_uses_float32_only_if_most_scores_exceed_it(intercept, uses_float32):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(100, 4)).repeat(2, axis=0) + rng.normal(0, 1e-5, (200, 4))
    weights = np.tile([[3e3, -3e3]], 100)  # they nearly cancel, as a compressed model's do
    expansion = KernelExpansion(RBF(0.5), vectors, weights, np.array([0, 200]))
    X = rng.normal(size=(8000, 4))
    float32_row_counts = []

    def classify_sums(sums):
        return (sums.ravel() + intercept > 0).astype(np.intp)

    def find_certain_labels(sums, bounds):
        assert bounds.mean() > 1
        float32_row_counts.append(len(bounds))
        return np.where(abs(sums.ravel() + intercept) > bounds, classify_sums(sums), -1)

    labels = expansion.classify(X, classify_sums, find_certain_labels, n_jobs=1)
    assert (labels == classify_sums(RBF(0.5)(X, vectors) @ weights.T)).all()
    assert (sum(float32_row_counts) > len(X)) == uses_float32
